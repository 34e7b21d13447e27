"""What the search estimates about a flow before it generates candidates, and the slots that it selects for them."""

from typing import NamedTuple

from sb3_nr._jit.decorators import inline_kernel
from sb3_nr._jit.records import RecordArray
from sb3_nr.nr import MAX_PRBS
from sb3_nr.scenario.schema import TICKS_PER_MS
from sb3_nr.slicing.grid.admission import Admission
from sb3_nr.slicing.grid.allocator import get_available_rows, get_permitted_numerologies, is_ue_busy_in_tick, is_ue_idle
from sb3_nr.slicing.grid.slot_tree import (
    MAX_NUMEROLOGY,
    NO_NODE,
    NUMEROLOGY_COUNT,
    ROOT_INDEX,
    TREE_INDEX_MASK,
    count_slots_before,
    get_max_numerology,
    get_node,
)
from sb3_nr.slicing.grid.state import INVALID_INDEX, GridState
from sb3_nr.slicing.grid.tbs_tables import TbsEntry, compute_min_prbs, compute_tb_prbs
from sb3_nr.slicing.search.state import PERCENT, CandidateSet, sample_int

MAX_CANDIDATE_SLOTS = 2 * NUMEROLOGY_COUNT + 1  # two idle slots per numerology, and one with a TB of the flow
# A flow with a smaller fraction of the pending PRBs gets one idle slot per numerology: later flows fill the gaps.
_MIN_DEMAND_FRACTION_FOR_TWO_SLOTS = 0.03
_SCANNED_SLOTS_PER_WORK = 8
_MAX_ROWS = 1 << 30  # more than any grid has


class Lookahead(NamedTuple):
    """The quantities that all candidates of one flow share. A tick is usable if the UE is idle and a row is free."""

    missing_bits: int
    missing_prbs: float  # at the flow's maximum bits per PRB
    single_tb_prbs: float  # for the missing bits in one TB
    min_prbs: int  # for the missing bits in any number of TBs
    later_flow_prbs: float  # the missing PRBs of the UE's later flows
    slack_ticks: int  # the usable ticks that the flow can take without starving those flows; at least 1
    flow_free_area: int  # in the usable ticks before the flow's deadline
    ue_free_area: int  # in the usable ticks before the UE's last deadline
    mean_free_rows: float  # over the usable ticks before the flow's deadline
    target_prbs_per_tick: float  # if the UE's time is divided among its flows in proportion to their missing PRBs
    demand_fraction: float  # `missing_prbs` over itself plus all pending PRBs


@inline_kernel
def get_usable_numerologies(state: GridState, admission: Admission, flow_index: int) -> int:
    """Return the bit mask of the numerologies that a flow's deadline, its UE's TBs and the admission state all allow.

    :param state: The grid.
    :param admission: Its admission state.
    :param flow_index: The flow.
    """
    flow = state.flows[flow_index]
    numerologies = flow.feasible_numerologies & get_permitted_numerologies(state, flow)
    return numerologies & admission.ues[flow.ue_index].numerologies


@inline_kernel
def estimate_single_tb_prbs(tbs_table: RecordArray[TbsEntry], bits: int) -> float:
    """Return the PRB count of one TB that carries `bits`, extrapolated linearly beyond MAX_PRBS.

    :param tbs_table: The table of one MCS entry.
    :param bits: The payload.
    """
    max_tbs_bits = tbs_table[MAX_PRBS].tbs_bits
    return compute_tb_prbs(tbs_table, bits) if bits <= max_tbs_bits else bits / max_tbs_bits * MAX_PRBS


@inline_kernel
def _count_usable_ticks(state: GridState, ue_index: int, start_tick: int, end_tick: int) -> tuple[int, int]:
    """Return the number of usable ticks in [`start_tick`, `end_tick`), and their free area."""
    tick_count = 0
    free_area = 0
    for tick in range(start_tick, end_tick):
        free_rows = state.slots[get_node(MAX_NUMEROLOGY, tick)].free_rows
        usable_rows = 0 if is_ue_busy_in_tick(state, ue_index, tick) else free_rows
        free_area += usable_rows
        if usable_rows > 0:
            tick_count += 1
    return tick_count, free_area


@inline_kernel
def compute_lookahead(state: GridState, admission: Admission, candidates: CandidateSet, flow_index: int) -> Lookahead:
    """Compute a flow's lookahead, and fill `candidates.slack_ticks`.

    :param state: The grid.
    :param admission: Its admission state.
    :param candidates: The search's candidate set.
    :param flow_index: An admitted flow with missing bits.
    """
    flow = state.flows[flow_index]
    missing_bits = flow.required_bits - flow.allocated_bits
    missing_prbs = missing_bits / flow.max_bits_per_prb
    flow_ticks, flow_free_area = _count_usable_ticks(state, flow.ue_index, 0, flow.deadline_tick)
    for numerology in range(NUMEROLOGY_COUNT):
        candidates.slack_ticks[numerology] = flow_ticks
        candidates.reserved_ticks[numerology] = 0

    ue_ticks = flow_ticks
    ue_free_area = flow_free_area
    later_flow_prbs = 0.0
    horizon_tick = flow.deadline_tick
    later_index = admission.flows[flow_index].next_ue_flow
    while later_index != INVALID_INDEX:
        later_flow = state.flows[later_index]
        if later_flow.allocated_bits < later_flow.required_bits:
            tick_count, free_area = _count_usable_ticks(state, flow.ue_index, horizon_tick, later_flow.deadline_tick)
            ue_ticks += tick_count
            ue_free_area += free_area
            horizon_tick = later_flow.deadline_tick
            later_flow_prbs += (later_flow.required_bits - later_flow.allocated_bits) / later_flow.max_bits_per_prb
            if later_flow.prb_count == 0:  # a flow that has a TB can enlarge it without more time
                for numerology in range(NUMEROLOGY_COUNT):
                    candidates.reserved_ticks[numerology] += admission.flows[later_index].min_ticks[numerology]
                    unreserved_ticks = ue_ticks - candidates.reserved_ticks[numerology]
                    candidates.slack_ticks[numerology] = min(candidates.slack_ticks[numerology], unreserved_ticks)
        later_index = admission.flows[later_index].next_ue_flow

    max_numerology = get_max_numerology(get_usable_numerologies(state, admission, flow_index))
    slack_ticks = max(1, candidates.slack_ticks[max_numerology])
    proportional_ticks = max(1.0, min(slack_ticks, ue_ticks * missing_prbs / (missing_prbs + later_flow_prbs)))
    tbs_table = state.tbs_tables[flow.mcs_entry]
    return Lookahead(
        missing_bits=missing_bits,
        missing_prbs=missing_prbs,
        single_tb_prbs=estimate_single_tb_prbs(tbs_table, missing_bits),
        min_prbs=compute_min_prbs(tbs_table, missing_bits, flow.max_bits_per_prb),
        later_flow_prbs=later_flow_prbs,
        slack_ticks=slack_ticks,
        flow_free_area=flow_free_area,
        ue_free_area=ue_free_area,
        mean_free_rows=max(1.0, flow_free_area / max(1, flow_ticks)),
        target_prbs_per_tick=missing_prbs / proportional_ticks,
        demand_fraction=missing_prbs / (missing_prbs + max(0.0, candidates.context[0].pending_prbs)),
    )


@inline_kernel
def is_split_avoided(state: GridState, ue_index: int, node: int) -> bool:
    """Return whether a TB in this slot splits no longer slot in which the UE is idle.

    :param state: The grid.
    :param ue_index: The UE.
    :param node: The slot's node.
    """
    sibling_node = node ^ 1
    return (node & TREE_INDEX_MASK) == ROOT_INDEX or not is_ue_idle(state, ue_index, sibling_node)


@inline_kernel
def select_slots(
    state: GridState,
    admission: Admission,
    candidates: CandidateSet,
    flow_index: int,
    lookahead: Lookahead,
    dropout_percent: int,
) -> int:
    """Fill `candidates.slot_nodes` with the slots in which to generate candidates.

    For each numerology, these are the idle slot with the most available rows, and the best fit for the missing bits or
    else the slot with the second most rows. The last is the slot with the most rows in which the flow has a TB.

    :param state: The grid.
    :param admission: Its admission state.
    :param candidates: The search's candidate set.
    :param flow_index: The flow.
    :param lookahead: The flow's lookahead.
    :param dropout_percent: The probability of skipping each slot.
    :return: The number of slots.
    """
    flow = state.flows[flow_index]
    context = candidates.context[0]
    numerologies = get_usable_numerologies(state, admission, flow_index)
    selected_count = 0
    existing_tb_node = NO_NODE
    existing_tb_rows = 0
    for numerology in range(NUMEROLOGY_COUNT):
        if not numerologies & (1 << numerology):
            continue
        first_node = NO_NODE
        first_key = 0
        second_node = NO_NODE
        second_key = 0
        best_fit_node = NO_NODE
        best_fit_rows = _MAX_ROWS
        slot_count = count_slots_before(flow.deadline_tick, numerology)
        for slot_index in range(slot_count):
            node = get_node(numerology, slot_index)
            available_rows = get_available_rows(state, node)
            available_prbs = available_rows >> numerology
            if available_prbs == 0:
                continue
            if dropout_percent and sample_int(context, PERCENT) < dropout_percent:
                continue
            if is_ue_idle(state, flow.ue_index, node):
                key = 2 * available_rows + int(is_split_avoided(state, flow.ue_index, node))  # which breaks ties
                if key >= first_key:
                    second_node = first_node
                    second_key = first_key
                    first_node = node
                    first_key = key
                elif key >= second_key:
                    second_node = node
                    second_key = key
                if lookahead.single_tb_prbs <= available_prbs and available_rows < best_fit_rows:
                    best_fit_node = node
                    best_fit_rows = available_rows
            elif available_rows > existing_tb_rows and 0 < state.tb_prbs[flow_index, node] < MAX_PRBS:
                existing_tb_node = node
                existing_tb_rows = available_rows
        context.work += slot_count // _SCANNED_SLOTS_PER_WORK

        has_time = candidates.slack_ticks[numerology] >= (TICKS_PER_MS >> numerology)
        if has_time and first_node != NO_NODE:
            candidates.slot_nodes[selected_count] = first_node
            selected_count += 1
            if second_node != NO_NODE and lookahead.demand_fraction > _MIN_DEMAND_FRACTION_FOR_TWO_SLOTS:
                has_other_fit = best_fit_node != NO_NODE and best_fit_node != first_node
                candidates.slot_nodes[selected_count] = best_fit_node if has_other_fit else second_node
                selected_count += 1
    if existing_tb_node != NO_NODE:
        candidates.slot_nodes[selected_count] = existing_tb_node
        selected_count += 1
    return selected_count
