"""The decision process of NRSlice-v0 with `windows`, within one window. `NRSliceRunEnv` has the specification.

The env and the compiled scheduler both run these kernels. They read only the grid and its `FlowStatus` records.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from sb3_nr._jit.decorators import inline_kernel, kernel
from sb3_nr._jit.records import Record, RecordArray
from sb3_nr._jit.sorting import sort_indices
from sb3_nr._jit.state_tuple import state_tuple
from sb3_nr.nr import MAX_PRBS
from sb3_nr.scenario.schema import TICKS_PER_MS, Scenario
from sb3_nr.slicing.grid.allocator import (
    get_available_prbs,
    get_available_rows,
    resize_tb,
    set_flow_mcs,
)
from sb3_nr.slicing.grid.edf_order import sort_by_deadline
from sb3_nr.slicing.grid.flow_status import REFERENCE_SIZE_INDEX, SIZE_COUNT, FlowStatus
from sb3_nr.slicing.grid.packet_features import (
    NINES_SCALE,
    SINR_SCALE_DB,
    SPREAD_SCALE_DB,
    ActionFeatures,
    clip_feature,
    compute_log_ratio,
    view_as_matrix,
)
from sb3_nr.slicing.grid.slot_tree import (
    MAX_NUMEROLOGY,
    NUMEROLOGY_COUNT,
    count_slots_before,
    get_node,
    get_numerology,
    get_start_tick,
)
from sb3_nr.slicing.grid.state import PRB_AREA, GridState
from sb3_nr.slicing.grid.tbs_tables import compute_tb_prbs, replace_mcs

MAX_COUNTED_TXS = 4
_ROUNDING_MS = 1e-9
_ORDER_TIE_WEIGHT = 1e-9  # on a flow's index in `edf`'s order, which breaks ties between order keys
_MIN_UNRELIABILITY = 1e-9  # keeps the logarithm finite at a reliability of 1
_REFERENCE_TB_ROWS = 16
_REFERENCE_TB_BITS = 2000
_MARGIN_STD_COUNT = 3  # the divisor of `normalized_margin`
_MIN_FADING_STD_DB = 1.0


class DecisionConfig(Record):
    """The constants of a scenario."""

    window_ms: float
    harq_delay_slots: int
    max_tx_count: int  # of one transport block, up to MAX_COUNTED_TXS
    max_numerology: int


class Decision(Record):
    """The pending decision."""

    order_index: int  # of the current flow in `flow_order`
    flow_index: int
    size_index: int  # of the flow's transport blocks, once it has one
    waiting_prbs: float  # what the flows after it need at the reference size
    action_count: int  # the valid length of `options` and `rows`


class ActionOption(Record):
    """One allowed action."""

    node: int
    size_index: int
    prb_count: int
    tx_count: int  # the transmissions of the block that would meet the due packets' deadline


class _SizeOption(Record):
    """One allowed size of the current flow."""

    size_index: int
    mcs_entry: int
    required_prbs: int  # for all missing bits in one transport block, or MAX_PRBS + 1


@state_tuple
class PacketMdp(NamedTuple):
    """The state of the process, and its scratch space."""

    config: RecordArray[DecisionConfig]  # one element
    decision: RecordArray[Decision]  # one element
    flow_order: np.ndarray
    sort_keys: np.ndarray  # [flow]
    sizes: RecordArray[_SizeOption]
    options: RecordArray[ActionOption]
    rows: RecordArray[ActionFeatures]  # those of `options`
    features: np.ndarray  # the memory of `rows`, indexed by [row, feature]
    first_actions: np.ndarray  # [node]: the env's action for the slot's first size

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore_packet_mdp, (tuple(self),)  # a copy of `features` would not share the memory of `rows`


def _restore_packet_mdp(fields: tuple[Any, ...]) -> PacketMdp:
    mdp = PacketMdp(*fields)
    return mdp._replace(features=view_as_matrix(mdp.rows))


def count_actions(scenario: Scenario) -> int:
    """Return the size of the action space: columns x numerologies x sizes.

    :param scenario: A scenario with `window_ms`.
    """
    return scenario.column_count * len(scenario.allowed_numerologies) * SIZE_COUNT


def create_packet_mdp(scenario: Scenario, state: GridState) -> PacketMdp:
    """Create the state of the process, which serves all windows of a scenario.

    :param scenario: A scenario with `window_ms`.
    :param state: Any grid of the scenario.
    """
    numerologies = scenario.allowed_numerologies
    first_actions = np.zeros(len(state.slots), np.int64)
    _fill_first_actions(first_actions, np.array(numerologies), scenario.tick_count)
    rows = ActionFeatures.zeros(len(state.slots) * SIZE_COUNT)
    return PacketMdp(
        config=DecisionConfig.zeros(
            1,
            window_ms=scenario.step_ms,
            harq_delay_slots=scenario.harq_delay_slots,
            max_tx_count=min(scenario.max_retransmissions + 1, MAX_COUNTED_TXS),
            max_numerology=numerologies[-1],
        ),
        decision=Decision.zeros(1, order_index=len(state.flows)),
        flow_order=np.zeros(len(state.flows), np.int64),
        sort_keys=np.zeros(len(state.flows)),
        sizes=_SizeOption.zeros(SIZE_COUNT),
        options=ActionOption.zeros(len(rows)),
        rows=rows,
        features=view_as_matrix(rows),
        first_actions=first_actions,
    )


@kernel
def _fill_first_actions(first_actions: np.ndarray, numerologies: np.ndarray, tick_count: int) -> None:
    for numerology_index, numerology in enumerate(numerologies):
        for slot_index in range(count_slots_before(tick_count, numerology)):
            column = slot_index << (numerologies[-1] - numerology)
            first_actions[get_node(numerology, slot_index)] = (
                column * len(numerologies) + numerology_index
            ) * SIZE_COUNT


@kernel
def begin_plan(state: GridState, statuses: RecordArray[FlowStatus], mdp: PacketMdp) -> None:
    """Order the flows of a window.

    :param state: A grid without new data.
    :param statuses: Its flows' statuses.
    :param mdp: The state of the process.
    """
    sort_by_deadline(state, mdp.flow_order, mdp.sort_keys)
    decision = mdp.decision[0]
    decision.order_index = -1
    decision.waiting_prbs = 0.0
    for order_index, flow_index in enumerate(mdp.flow_order):
        mdp.sort_keys[flow_index] = statuses[flow_index].order_key + _ORDER_TIE_WEIGHT * order_index
        decision.waiting_prbs += _estimate_missing_prbs(state, statuses[flow_index], flow_index)
    sort_indices(mdp.flow_order, mdp.sort_keys)


@kernel
def prepare_decision(state: GridState, statuses: RecordArray[FlowStatus], mdp: PacketMdp) -> bool:
    """List the actions of the first flow that has missing bits and an allowed slot. Return False if there is none.

    :param state: The grid.
    :param statuses: Its flows' statuses.
    :param mdp: The state of the process, after `begin_plan`.
    """
    decision = mdp.decision[0]
    decision.action_count = 0
    while decision.order_index < len(state.flows):
        if decision.order_index >= 0:
            flow = state.flows[decision.flow_index]
            status = statuses[decision.flow_index]
            if flow.feasible_numerologies and flow.allocated_bits < status.pending_bits:
                _list_actions(state, status, mdp)
                if decision.action_count:
                    return True
        decision.order_index += 1
        if decision.order_index < len(state.flows):
            decision.flow_index = mdp.flow_order[decision.order_index]
            decision.waiting_prbs -= _estimate_missing_prbs(state, statuses[decision.flow_index], decision.flow_index)
    return False


@inline_kernel
def apply_option(state: GridState, statuses: RecordArray[FlowStatus], mdp: PacketMdp, option_index: int) -> None:
    """Allocate a transport block to the current flow. The first one sets the MCS of all its blocks in the window.

    :param state: The grid.
    :param statuses: Its flows' statuses.
    :param mdp: The state of the process, with a pending decision.
    :param option_index: An index into `mdp.options`.
    """
    decision = mdp.decision[0]
    option = mdp.options[option_index]
    status = statuses[decision.flow_index]
    if status.has_errors:
        set_flow_mcs(state, decision.flow_index, status.mcs[option.size_index])
    decision.size_index = option.size_index
    resize_tb(state, decision.flow_index, option.node, option.prb_count)


@inline_kernel
def get_action(mdp: PacketMdp, option_index: int) -> int:
    """Return the index of an option in the env's action space.

    :param mdp: The state of the process.
    :param option_index: An index into `mdp.options`.
    """
    option = mdp.options[option_index]
    return mdp.first_actions[option.node] + option.size_index


@inline_kernel
def get_retx_start_ms(config: DecisionConfig, start_ms: float, numerology: int) -> float:
    """Return the start of the first window that can hold the retransmission of a block.

    :param config: The constants of the scenario.
    :param start_ms: The start of the block's slot, from the start of the current window.
    :param numerology: The slot's numerology.
    """
    feedback_ms = start_ms + config.harq_delay_slots / (1 << numerology)
    return math.ceil(feedback_ms / config.window_ms - _ROUNDING_MS) * config.window_ms


@inline_kernel
def _count_timely_txs(config: DecisionConfig, node: int, due_ms: float) -> int:
    """Count the transmissions of a block that end by `due_ms`, if each retransmission gets a window's first slot."""
    numerology = get_numerology(node)
    start_ms = get_start_tick(node) / TICKS_PER_MS
    tx_count = 0
    while tx_count < config.max_tx_count and start_ms + 1 / (1 << numerology) <= due_ms + _ROUNDING_MS:
        tx_count += 1
        start_ms = get_retx_start_ms(config, start_ms, numerology)
    return tx_count


@inline_kernel
def _get_reference_bits_per_prb(state: GridState, status: FlowStatus, flow_index: int) -> float:
    """Return the bits per PRB of a flow's widest transport block at the reference size."""
    mcs_entry = int(np.int64(state.flows[flow_index].mcs_entry))
    if status.has_errors:
        mcs_entry = replace_mcs(mcs_entry, status.mcs[REFERENCE_SIZE_INDEX])
    return state.tbs_tables[mcs_entry, MAX_PRBS].tbs_bits / MAX_PRBS


@kernel
def _estimate_missing_prbs(state: GridState, status: FlowStatus, flow_index: int) -> float:
    flow = state.flows[flow_index]
    if not flow.feasible_numerologies or status.pending_bits == 0:
        return 0.0
    return (status.pending_bits - flow.allocated_bits) / _get_reference_bits_per_prb(state, status, flow_index)


@inline_kernel
def _list_sizes(state: GridState, status: FlowStatus, mdp: PacketMdp) -> int:
    """Fill `mdp.sizes`, and return their count. Of several sizes with the same PRBs, only the safest is listed."""
    decision = mdp.decision[0]
    flow = state.flows[decision.flow_index]
    missing_bits = status.pending_bits - flow.allocated_bits
    if flow.prb_count or not status.has_errors:
        mdp.sizes[0].size_index = decision.size_index if flow.prb_count else 0
        mdp.sizes[0].mcs_entry = flow.mcs_entry
        mdp.sizes[0].required_prbs = compute_tb_prbs(state.tbs_tables[flow.mcs_entry], missing_bits)
        return 1
    size_count = 0
    for size_index in range(SIZE_COUNT):
        mcs_entry = replace_mcs(flow.mcs_entry, status.mcs[size_index])
        required_prbs = compute_tb_prbs(state.tbs_tables[mcs_entry], missing_bits)
        if size_count:
            previous = mdp.sizes[size_count - 1]
            size_count -= previous.mcs_entry == mcs_entry or previous.required_prbs == required_prbs <= MAX_PRBS
        mdp.sizes[size_count].size_index = size_index
        mdp.sizes[size_count].mcs_entry = mcs_entry
        mdp.sizes[size_count].required_prbs = required_prbs
        size_count += 1
    return size_count


@inline_kernel
def _get_new_tb_prbs(state: GridState, flow_index: int, node: int) -> int:
    """Return the PRBs that a slot has for a new transport block of a flow."""
    return 0 if state.tb_prbs[flow_index, node] else get_available_prbs(state, flow_index, node)


@kernel
def _list_actions(state: GridState, status: FlowStatus, mdp: PacketMdp) -> None:
    """Fill `mdp.options` and `mdp.rows` for the current flow."""
    config = mdp.config[0]
    decision = mdp.decision[0]
    flow_index = decision.flow_index
    flow = state.flows[flow_index]
    missing_bits = status.pending_bits - flow.allocated_bits
    reference_bits_per_prb = _get_reference_bits_per_prb(state, status, flow_index)
    size_count = _list_sizes(state, status, mdp)
    is_last_window = status.due_ms + _ROUNDING_MS < config.window_ms + 1 / (1 << config.max_numerology)
    due_tick = int(min(status.due_ms + _ROUNDING_MS, config.window_ms) * TICKS_PER_MS)

    for numerology in range(NUMEROLOGY_COUNT):
        slot_count = count_slots_before(flow.deadline_tick, numerology)
        timely_prbs = 0
        if is_last_window:
            for slot_index in range(min(slot_count, count_slots_before(due_tick, numerology))):
                timely_prbs += _get_new_tb_prbs(state, flow_index, get_node(numerology, slot_index))
        for slot_index in range(slot_count):
            node = get_node(numerology, slot_index)
            available_prbs = _get_new_tb_prbs(state, flow_index, node)
            if available_prbs == 0:
                continue
            tx_count = _count_timely_txs(config, node, status.due_ms)
            for size in mdp.sizes[:size_count]:
                tbs_table = state.tbs_tables[size.mcs_entry]
                prb_count = tbs_table[min(size.required_prbs, available_prbs)].min_prbs
                tb_bits = min(tbs_table[prb_count].tbs_bits, missing_bits)
                if tb_bits == 0:  # its segment header would fill it
                    continue
                option = mdp.options[decision.action_count]
                row = mdp.rows[decision.action_count]
                decision.action_count += 1
                option.node = node
                option.size_index = size.size_index
                option.prb_count = prb_count
                option.tx_count = tx_count
                row.prb_cost = compute_log_ratio(prb_count * reference_bits_per_prb, tb_bits)
                row.missing_fraction = 1 - tb_bits / missing_bits
                row.overflow_fraction = 0.0
                if timely_prbs and tb_bits < missing_bits:
                    timely_bits = timely_prbs * tbs_table[prb_count].tbs_bits / prb_count
                    row.overflow_fraction = max(1 - timely_bits / (missing_bits * status.due_fraction), 0.0)
                _write_link_features(status, option, tb_bits, row)
    _write_grid_features(state, status, mdp, missing_bits / reference_bits_per_prb)


@inline_kernel
def _write_link_features(status: FlowStatus, option: ActionOption, tb_bits: int, row: ActionFeatures) -> None:
    """Write the features that are 0 on a link without errors."""
    has_errors = status.has_errors
    margin_db = status.margins_db[option.size_index]
    row.has_errors = has_errors
    row.is_last_tx = has_errors * (option.tx_count == 1)
    row.is_second_last_tx = has_errors * (option.tx_count == 2)
    row.is_third_last_tx = has_errors * (option.tx_count == 3)
    row.predicted_sinr = has_errors * clip_feature(status.predicted_sinr_db / SINR_SCALE_DB)
    row.prediction_std = has_errors * clip_feature(status.prediction_std_db / SPREAD_SCALE_DB)
    row.fading_std = has_errors * clip_feature(status.fading_std_db / SPREAD_SCALE_DB)
    row.wideband_loss = has_errors * clip_feature(status.wideband_loss_db / SPREAD_SCALE_DB)
    row.sinr_margin = has_errors * clip_feature(margin_db / SINR_SCALE_DB)
    std_count = margin_db / (status.fading_std_db + _MIN_FADING_STD_DB)
    row.normalized_margin = has_errors * clip_feature(std_count / _MARGIN_STD_COUNT)
    row.tb_width = 0.0
    row.tb_size = 0.0
    if has_errors:
        row.tb_width = compute_log_ratio(option.prb_count << get_numerology(option.node), _REFERENCE_TB_ROWS)
        row.tb_size = compute_log_ratio(tb_bits, _REFERENCE_TB_BITS)


@inline_kernel
def _write_grid_features(state: GridState, status: FlowStatus, mdp: PacketMdp, missing_prbs: float) -> None:
    """Write the features that depend on the whole grid, or on all listed actions."""
    decision = mdp.decision[0]
    free_prbs = 0.0
    for tick in range(state.config[0].tick_count):
        free_prbs += state.slots[get_node(MAX_NUMEROLOGY, tick)].free_rows / PRB_AREA
    waiting_prbs = max(decision.waiting_prbs, 0.0)
    nines = -math.log10(max(1 - status.reliability, _MIN_UNRELIABILITY))

    max_rows = 0
    max_numerology = 0
    for option in mdp.options[: decision.action_count]:
        max_rows = max(max_rows, get_available_rows(state, option.node))
        max_numerology = max(max_numerology, get_numerology(option.node))
    for option_index, option in enumerate(mdp.options[: decision.action_count]):
        row = mdp.rows[option_index]
        row.own_load = missing_prbs / (missing_prbs + free_prbs)
        row.waiting_load = waiting_prbs / (waiting_prbs + free_prbs)
        row.due_fraction = status.due_fraction
        row.reliability_nines = status.has_errors * nines / NINES_SCALE
        row.free_rows = get_available_rows(state, option.node) / max_rows
        row.inverse_length = 1 / (1 << (max_numerology - get_numerology(option.node)))
        row.is_late = option.tx_count == 0
