"""Admission control: which flows the search tries to serve, and in what order.

The admission tests are necessary conditions: no schedule serves a set of flows that fails one. So they never reject a
flow of a feasible scenario, and the highest load that passes them is an upper bound on the headroom.
"""

from typing import NamedTuple

import numpy as np

from sb3_nr._jit.bound_kernel import BoundKernel
from sb3_nr._jit.decorators import inline_kernel, kernel
from sb3_nr._jit.records import Int32, Record, RecordArray
from sb3_nr._jit.sorting import sort_indices
from sb3_nr.scenario.schema import TICKS_PER_MS
from sb3_nr.slicing.field_types import Int32PerNumerology
from sb3_nr.slicing.grid.allocator import get_max_tb_prbs
from sb3_nr.slicing.grid.slot_tree import (
    ALL_NUMEROLOGIES,
    NODES_PER_TICK,
    NUMEROLOGY_COUNT,
    count_slots_before,
    get_max_numerology,
    get_min_numerology,
    get_numerology,
    get_start_tick,
)
from sb3_nr.slicing.grid.state import INVALID_INDEX, PRB_AREA, GridState
from sb3_nr.slicing.grid.tbs_tables import compute_min_prbs

_INFEASIBLE_COUNT = 1 << 20  # more ticks, and more PRBs, than any window has
_INFEASIBLE_SLOT_COUNT = _INFEASIBLE_COUNT // TICKS_PER_MS

# The service order sorts by one float key, in which each criterion outweighs the next.
_DEADLINE_KEY_WEIGHT = 32  # per tick
_MIN_NUMEROLOGY_KEY_WEIGHT = 4
_FLOW_PRBS_KEY_DIVISOR = 64  # a flow's PRBs against those of its UE


class FlowAdmission(Record):
    """The admission state of one flow."""

    is_admitted: Int32
    next_ue_flow: Int32  # the UE's next admitted flow in service order, or INVALID_INDEX
    order_index: Int32  # its index in `Admission.service_order`
    min_prbs: Int32  # lower bound on the PRBs that carry its required bits
    penalty_weight: float  # on its missing PRBs; grows with each repair that the search starts for it
    min_ticks: Int32PerNumerology  # lower bound on its UE's time with that numerology; all equal with switching


class UeAdmission(Record):
    """The admission state of one UE."""

    first_flow: Int32  # the head of the linked list of its admitted flows, or INVALID_INDEX
    numerologies: Int32  # bit mask of those with which all its admitted flows have enough time
    demand_prbs: float  # the sum over its flows


class Admission(NamedTuple):
    """The admission state of a grid."""

    flows: RecordArray[FlowAdmission]
    ues: RecordArray[UeAdmission]
    service_order: np.ndarray  # flow indices, earliest deadline first
    size_order: np.ndarray  # flow indices, smallest demand first
    sort_keys: np.ndarray  # [flow]: scratch space
    remaining_area: np.ndarray  # [numerology, tick]: before that tick, for flows that can use no lower numerology


def create_admission(state: GridState) -> Admission:
    """Create the admission state of a grid, with its flows sorted. `admit_flows` fills in the rest.

    :param state: The grid.
    """
    flow_count = len(state.flows)
    admission = Admission(
        flows=FlowAdmission.zeros(flow_count),
        ues=UeAdmission.zeros(len(state.ues)),
        service_order=np.arange(flow_count),
        size_order=np.arange(flow_count),
        sort_keys=np.empty(flow_count),
        remaining_area=np.empty((NUMEROLOGY_COUNT, len(state.slots) // NODES_PER_TICK + 1), np.int64),
    )
    _BOUND_SORT_FLOWS.call(state, admission)
    return admission


def reset_admission(state: GridState, admission: Admission) -> None:
    """Make the admission state of an earlier window equal to a new one.

    :param state: The grid.
    :param admission: The admission state of a grid of the same scenario.
    """
    admission.flows.view(np.uint8).fill(0)
    admission.ues.view(np.uint8).fill(0)
    _BOUND_SORT_FLOWS.call(state, admission)


@kernel
def _sort_flows(state: GridState, admission: Admission) -> None:
    """Sort `size_order` and `service_order`."""
    sort_keys = admission.sort_keys
    total_prbs = 1.0  # never 0, since it is a divisor
    for ue in admission.ues:
        ue.numerologies = ALL_NUMEROLOGIES
    for flow_index in range(len(state.flows)):
        flow = state.flows[flow_index]
        ue = admission.ues[flow.ue_index]
        demand_prbs = flow.demand_bits / flow.max_bits_per_prb
        sort_keys[flow_index] = demand_prbs
        ue.demand_prbs += demand_prbs
        total_prbs += demand_prbs
        if not state.config[0].allows_switching and ue.numerologies & flow.feasible_numerologies:
            ue.numerologies &= flow.feasible_numerologies
    sort_indices(admission.size_order, sort_keys)

    # The most constrained flows come first: by deadline, then by the highest minimum and the lowest maximum
    # numerology, then by the UE's demand, then by the flow's demand.
    for flow_index in range(len(state.flows)):
        flow = state.flows[flow_index]
        ue = admission.ues[flow.ue_index]
        numerologies = flow.feasible_numerologies & ue.numerologies
        numerology_key = _MIN_NUMEROLOGY_KEY_WEIGHT * get_min_numerology(numerologies)
        numerology_key -= get_max_numerology(numerologies)
        demand_key = (ue.demand_prbs + sort_keys[flow_index] / _FLOW_PRBS_KEY_DIVISOR) / total_prbs / 2  # below 1
        sort_keys[flow_index] = _DEADLINE_KEY_WEIGHT * flow.deadline_tick - numerology_key - demand_key
    sort_indices(admission.service_order, sort_keys)
    for order_index, flow_index in enumerate(admission.service_order):
        admission.flows[flow_index].order_index = order_index


_BOUND_SORT_FLOWS = BoundKernel(_sort_flows)  # it runs for every window


@inline_kernel
def compute_min_flow_prbs(state: GridState, flow_index: int) -> int:
    """Return a lower bound on the PRBs that carry a flow's required bits.

    :param state: The grid.
    :param flow_index: A flow with at least one feasible numerology.
    """
    flow = state.flows[flow_index]
    return compute_min_prbs(state.tbs_tables[flow.mcs_entry], flow.required_bits, flow.max_bits_per_prb)


@inline_kernel
def compute_min_flow_ticks(state: GridState, flow_index: int, numerologies: int) -> int:
    """Return a lower bound on the ticks for which a flow's required bits occupy its UE.

    :param state: The grid.
    :param flow_index: The flow.
    :param numerologies: Bit mask of the numerologies to use. If none is feasible, the result exceeds any window.
    """
    flow = state.flows[flow_index]
    numerologies &= flow.feasible_numerologies
    if not numerologies:
        return _INFEASIBLE_COUNT
    max_bits_per_ms = 0
    for numerology in range(NUMEROLOGY_COUNT):
        if numerologies & (1 << numerology):
            max_tbs_bits = state.tbs_tables[flow.mcs_entry, get_max_tb_prbs(state, numerology)].tbs_bits
            max_bits_per_ms = max(max_bits_per_ms, max_tbs_bits << numerology)
    max_numerology = get_max_numerology(numerologies)
    slot_count = np.ceil(flow.required_bits * float(1 << max_numerology) / max_bits_per_ms)
    return int(min(slot_count, _INFEASIBLE_SLOT_COUNT)) * (TICKS_PER_MS >> max_numerology)


@inline_kernel
def _find_schedulable_numerologies(state: GridState, admission: Admission, ue_index: int) -> int:
    """Return the bit mask of the numerologies with which the UE's admitted flows, in EDF order, all finish in time."""
    numerologies = 0
    for numerology in range(NUMEROLOGY_COUNT):
        flow_index = admission.ues[ue_index].first_flow
        end_tick = 0
        while flow_index != INVALID_INDEX:
            end_tick += admission.flows[flow_index].min_ticks[numerology]
            if end_tick + state.flows[flow_index].retx_ticks > state.flows[flow_index].deadline_tick:
                break
            flow_index = admission.flows[flow_index].next_ue_flow
        is_schedulable = flow_index == INVALID_INDEX
        if state.config[0].allows_switching:  # `min_ticks` is then the same for every numerology
            return ALL_NUMEROLOGIES if is_schedulable else 0
        if is_schedulable:
            numerologies |= 1 << numerology
    return numerologies


@inline_kernel
def set_admitted(state: GridState, admission: Admission, flow_index: int, is_admitted: bool) -> None:
    """Insert a flow into its UE's list of admitted flows or remove it, and recompute the UE's numerologies.

    :param state: The grid.
    :param admission: Its admission state.
    :param flow_index: The flow, which may be in the list or not.
    :param is_admitted: Whether it is to be in the list.
    """
    flows = admission.flows
    ue_index = state.flows[flow_index].ue_index
    ue = admission.ues[ue_index]
    predecessor = INVALID_INDEX
    successor = ue.first_flow
    while successor != INVALID_INDEX and flows[successor].order_index <= flows[flow_index].order_index:
        if successor != flow_index:
            predecessor = successor
        successor = flows[successor].next_ue_flow
    flows[flow_index].is_admitted = is_admitted
    flows[flow_index].next_ue_flow = successor if is_admitted else INVALID_INDEX
    linked_flow = flow_index if is_admitted else successor
    if predecessor == INVALID_INDEX:
        ue.first_flow = linked_flow
    else:
        flows[predecessor].next_ue_flow = linked_flow
    ue.numerologies = _find_schedulable_numerologies(state, admission, ue_index)


@kernel
def admit_flows(state: GridState, admission: Admission) -> int:
    """Admit flows, smallest first, while each UE's time and the area before each deadline suffice.

    :param state: The grid, whose TBs are ignored.
    :param admission: Its admission state, which is recomputed.
    :return: The number of rejected flows. A flow that requires no bits is neither admitted nor rejected.
    """
    config = state.config[0]
    remaining_area = admission.remaining_area
    for numerology in range(NUMEROLOGY_COUNT):
        usable_rows = (config.row_limits[numerology] >> numerology) << numerology  # whole PRBs
        for tick in range(config.tick_count + 1):
            remaining_area[numerology, tick] = usable_rows * tick
    for retx in state.retransmissions[: config.retx_count]:
        start_tick = get_start_tick(retx.node)
        retx_rows = retx.prb_count << get_numerology(retx.node)
        for numerology in range(get_numerology(retx.node) + 1):
            for tick in range(start_tick, config.tick_count + 1):
                remaining_area[numerology, tick] -= min(retx_rows * (tick - start_tick), PRB_AREA * retx.prb_count)
    for ue in admission.ues:
        ue.first_flow = INVALID_INDEX

    rejected_count = 0
    for flow_index in admission.size_order:
        flow = state.flows[flow_index]
        entry = admission.flows[flow_index]
        entry.is_admitted = False
        entry.next_ue_flow = INVALID_INDEX
        entry.min_prbs = 0
        entry.penalty_weight = 1.0
        if flow.required_bits == 0:
            continue

        min_ticks = compute_min_flow_ticks(state, flow_index, ALL_NUMEROLOGIES)
        is_feasible = min_ticks <= flow.deadline_tick
        entry.min_prbs = compute_min_flow_prbs(state, flow_index) if is_feasible else _INFEASIBLE_COUNT
        for numerology in range(NUMEROLOGY_COUNT):
            if config.allows_switching:
                entry.min_ticks[numerology] = min_ticks
            else:
                entry.min_ticks[numerology] = compute_min_flow_ticks(state, flow_index, 1 << numerology)

        # The flow's area is due at its deadline. If only one slot ends by then, it accrues from the first tick.
        min_numerology = get_min_numerology(flow.feasible_numerologies)
        max_numerology = get_max_numerology(flow.feasible_numerologies)
        first_tick = 1 if count_slots_before(flow.deadline_tick, max_numerology) == 1 else flow.deadline_tick
        row_count = entry.min_prbs << max_numerology
        area = PRB_AREA * entry.min_prbs
        for numerology in range(min_numerology + 1):
            for tick in range(first_tick, config.tick_count + 1):
                is_feasible &= remaining_area[numerology, tick] >= min(row_count * tick, area)
        if is_feasible:
            set_admitted(state, admission, flow_index, True)
            if not admission.ues[flow.ue_index].numerologies:
                set_admitted(state, admission, flow_index, False)
        if not entry.is_admitted:
            rejected_count += 1
            continue
        for numerology in range(min_numerology + 1):
            for tick in range(first_tick, config.tick_count + 1):
                remaining_area[numerology, tick] -= min(row_count * tick, area)
    return rejected_count
