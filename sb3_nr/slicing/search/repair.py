"""The large-neighbourhood search that follows the first pass.

While a flow is underserved, a repair releases TBs of its UE and of a few others, serves their flows again with random
dropout of candidates, and keeps the result unless its cost is higher by more than a random tolerance.
"""

import numpy as np

from sb3_nr._jit.arithmetic import ceil_div
from sb3_nr._jit.decorators import inline_kernel, kernel
from sb3_nr._jit.mlp import CompiledMlp
from sb3_nr._jit.sorting import sort_indices
from sb3_nr.scenario.schema import TICKS_PER_MS
from sb3_nr.slicing.grid.admission import set_admitted
from sb3_nr.slicing.grid.allocator import is_ue_busy_in_tick, resize_tb
from sb3_nr.slicing.grid.slot_tree import NODES_PER_MS, NUMEROLOGY_COUNT, get_end_tick, get_start_tick
from sb3_nr.slicing.grid.state import INVALID_INDEX, GridState
from sb3_nr.slicing.search.serving import (
    ENQUEUE,
    NO_DROPOUT,
    estimate_missing_prbs,
    is_underserved,
    restart_search,
    serve_pending_flows,
    update_pending_prbs,
)
from sb3_nr.slicing.search.state import PERCENT, Effort, Search, sample_int

_MAX_WORK = 1e8  # several seconds, during which the kernel cannot be interrupted
_SAVED_NODES_PER_WORK = 32
_SCANNED_FLOWS_PER_WORK = 32

# The following parameters were tuned on the generator's `tune` split. The results are insensitive to small changes.
# The cost, in PRBs:
_MISSING_PRB_PENALTY = 2.5
_UNDERSERVED_FLOW_PENALTY = 1.0
_PENALTY_GROWTH = 1.03  # per repair of a flow, so that other flows eventually yield to it even at a cost in PRBs
_MAX_PENALTY_WEIGHT = 1000.0
# The neighbourhood:
_GROUP_BY_UE_PERCENT = 60  # the batch is served UE by UE, and not in the common service order
_TARGET_LAST_ONE_IN = 8  # the underserved flow's UE is then served last
_WASTEFUL_PARTNER_PERCENT = 30
_MAX_PARTNER_SAMPLES = 16
# A local repair:
_SINGLE_SLOT_PERCENT = 88  # it releases only the ticks of one slot, which is cheaper and preserves more
_LOCAL_MAX_PARTNERS = 2
_LOCAL_DROPOUT_STEP_PERCENT = 17  # times 1 to _LOCAL_DROPOUT_LEVELS
_LOCAL_DROPOUT_LEVELS = 4
_LOCAL_TOLERANCE_STEP_PRBS = 0.01  # times 0 to _TOLERANCE_LEVELS - 1
# A perturbation, which replaces some local repairs once those keep failing:
_PERTURBATION_MIN_PENALTY_WEIGHT = 1.2
_PERTURBATION_ONE_IN = 2
_PERTURBATION_MAX_PARTNERS = 7
_PERTURBATION_DROPOUT_STEP_PERCENT = 15  # times 0 to _PERTURBATION_DROPOUT_LEVELS - 1
_PERTURBATION_DROPOUT_LEVELS = 3
_PERTURBATION_TOLERANCE_STEP_PRBS = 0.05
_FORCED_NUMEROLOGY_PERCENT = 70
_TOLERANCE_LEVELS = 100


@inline_kernel
def release_transport_blocks(state: GridState, flow_index: int, start_tick: int, end_tick: int) -> None:
    """Remove a flow's TBs that overlap a range of ticks.

    :param state: The grid.
    :param flow_index: The flow.
    :param start_tick: The first tick of the range.
    :param end_tick: The first tick after it.
    """
    start_node = start_tick // TICKS_PER_MS * NODES_PER_MS
    end_node = min(len(state.slots), ceil_div(end_tick, TICKS_PER_MS) * NODES_PER_MS)
    for node in range(start_node, end_node):
        if state.tb_prbs[flow_index, node] and get_start_tick(node) < end_tick and get_end_tick(node) > start_tick:
            resize_tb(state, flow_index, node, 0)


@inline_kernel
def save_batch(state: GridState, search: Search, batch_size: int) -> None:
    """Save the TBs of the flows in the batch.

    :param state: The grid.
    :param search: The search.
    :param batch_size: The number of flows in `search.batch`.
    """
    for batch_index in range(batch_size):
        for node in range(len(state.slots)):
            search.saved_tb_prbs[batch_index, node] = state.tb_prbs[search.batch[batch_index], node]
    search.candidates.context[0].work += batch_size * (1 + len(state.slots) // _SAVED_NODES_PER_WORK)


@kernel
def restore_batch(state: GridState, search: Search, batch_size: int) -> None:
    """Restore the TBs that `save_batch` saved.

    :param state: The grid.
    :param search: The search.
    :param batch_size: The number of flows in `search.batch`.
    """
    for is_release_pass in (True, False):  # changed TBs are removed first, so that no UE ever has two at once
        for batch_index in range(batch_size):
            flow_index = search.batch[batch_index]
            for node in range(len(state.slots)):
                saved_prbs = search.saved_tb_prbs[batch_index, node]
                if state.tb_prbs[flow_index, node] != saved_prbs:
                    resize_tb(state, flow_index, node, 0 if is_release_pass else saved_prbs)


@inline_kernel
def _compute_cost(state: GridState, search: Search, flow_indices: np.ndarray) -> float:
    """Return the PRBs that the flows hold, plus a penalty for each underserved one."""
    cost = 0.0
    for flow_index in flow_indices:
        penalty = 0.0
        if is_underserved(state, search, flow_index):
            penalty = _MISSING_PRB_PENALTY * estimate_missing_prbs(state, flow_index) + _UNDERSERVED_FLOW_PENALTY
        cost += state.flows[flow_index].prb_count + search.admission.flows[flow_index].penalty_weight * penalty
    return cost


@inline_kernel
def _sample_underserved_flow(state: GridState, search: Search) -> int:
    """Return the first underserved flow in a cyclic scan from a random index, or INVALID_INDEX."""
    context = search.candidates.context[0]
    flow_count = len(state.flows)
    flow_index = sample_int(context, flow_count)
    for scanned_count in range(flow_count):
        if is_underserved(state, search, flow_index):
            context.work += scanned_count // _SCANNED_FLOWS_PER_WORK
            return flow_index
        flow_index += 1
        if flow_index == flow_count:
            flow_index = 0
    return INVALID_INDEX


@inline_kernel
def _add_ue_to_batch(search: Search, ue_index: int, batch_size: int, key_offset: int) -> int:
    """Append the UE's admitted flows to the batch, unless it has them, and return the new batch size.

    A flow's sort key is `key_offset` plus its index in the service order.
    """
    admission = search.admission
    flow_index = admission.ues[ue_index].first_flow
    for batch_index in range(batch_size):
        if search.batch[batch_index] == flow_index:
            return batch_size
    while flow_index != INVALID_INDEX and batch_size < len(search.batch):
        search.batch[batch_size] = flow_index
        admission.sort_keys[flow_index] = key_offset + admission.flows[flow_index].order_index
        batch_size += 1
        flow_index = admission.flows[flow_index].next_ue_flow
    return batch_size


@inline_kernel
def _has_excess_prbs(state: GridState, search: Search, ue_index: int) -> bool:
    """Return whether the UE holds more PRBs than the minimum for its admitted flows."""
    min_prbs = 0
    flow_index = search.admission.ues[ue_index].first_flow
    while flow_index != INVALID_INDEX:
        min_prbs += search.admission.flows[flow_index].min_prbs
        flow_index = search.admission.flows[flow_index].next_ue_flow
    return state.ues[ue_index].prb_count > min_prbs


@inline_kernel
def _sample_partner_ue(state: GridState, search: Search, ue_index: int, tick: int) -> int:
    """Sample another UE that is busy in `tick` or, less often, one with excess PRBs. Failing that, return any UE."""
    context = search.candidates.context[0]
    selects_wasteful = sample_int(context, PERCENT) < _WASTEFUL_PARTNER_PERCENT
    partner_index = 0
    for _ in range(_MAX_PARTNER_SAMPLES):
        partner_index = sample_int(context, len(state.ues))
        if partner_index == ue_index:
            continue
        if selects_wasteful:
            is_match = _has_excess_prbs(state, search, partner_index)
        else:
            is_match = is_ue_busy_in_tick(state, partner_index, tick)
        if is_match:
            break
    return partner_index


@inline_kernel
def _force_random_numerologies(state: GridState, search: Search, flow_indices: np.ndarray) -> None:
    """Restrict some of the flows' UEs to one random numerology each, which the scorer might never select."""
    context = search.candidates.context[0]
    for flow_index in flow_indices:
        flow = state.flows[flow_index]
        ue = search.admission.ues[flow.ue_index]
        if flow_index == ue.first_flow and sample_int(context, PERCENT) < _FORCED_NUMEROLOGY_PERCENT:
            numerology_bit = 1 << sample_int(context, NUMEROLOGY_COUNT)
            if numerology_bit & ue.numerologies & flow.feasible_numerologies:
                ue.numerologies = numerology_bit


@kernel
def _repair_flow(state: GridState, search: Search, scorer: CompiledMlp, target_index: int) -> None:
    """Run one repair for the underserved flow `target_index`."""
    context = search.candidates.context[0]
    target = state.flows[target_index]
    target_admission = search.admission.flows[target_index]
    target_admission.penalty_weight = min(_PENALTY_GROWTH * target_admission.penalty_weight, _MAX_PENALTY_WEIGHT)

    # Select the kind of repair, and the ticks to release.
    ue_key_stride = len(state.flows) if sample_int(context, PERCENT) < _GROUP_BY_UE_PERCENT else 0
    is_perturbation = False
    if target_admission.penalty_weight > _PERTURBATION_MIN_PENALTY_WEIGHT:
        is_perturbation = sample_int(context, _PERTURBATION_ONE_IN) == 0
    start_tick = 0
    end_tick = state.config[0].tick_count
    if not is_perturbation and sample_int(context, PERCENT) < _SINGLE_SLOT_PERCENT:
        slot_ticks = 1 << sample_int(context, NUMEROLOGY_COUNT)
        start_tick = sample_int(context, ceil_div(target.deadline_tick, slot_ticks)) * slot_ticks
        end_tick = start_tick + slot_ticks

    # Select the flows to reallocate, and their order.
    target_ue_order = _PERTURBATION_MAX_PARTNERS + 1 if sample_int(context, _TARGET_LAST_ONE_IN) == 0 else 0
    batch_size = _add_ue_to_batch(search, target.ue_index, 0, ue_key_stride * target_ue_order)
    partner_count = 1 + sample_int(context, _PERTURBATION_MAX_PARTNERS if is_perturbation else _LOCAL_MAX_PARTNERS)
    for ue_order in range(1, partner_count + 1):
        tick = start_tick + sample_int(context, min(end_tick, target.deadline_tick) - start_tick)
        partner_index = _sample_partner_ue(state, search, target.ue_index, tick)
        batch_size = _add_ue_to_batch(search, partner_index, batch_size, ue_key_stride * ue_order)
    batch = search.batch[:batch_size]
    sort_indices(batch, search.admission.sort_keys)

    old_cost = _compute_cost(state, search, batch)
    save_batch(state, search, batch_size)
    for flow_index in batch:
        release_transport_blocks(state, flow_index, start_tick, end_tick)
    if is_perturbation:
        _force_random_numerologies(state, search, batch)
        dropout_percent = _PERTURBATION_DROPOUT_STEP_PERCENT * sample_int(context, _PERTURBATION_DROPOUT_LEVELS)
        tolerance_step_prbs = _PERTURBATION_TOLERANCE_STEP_PRBS
    else:
        dropout_percent = _LOCAL_DROPOUT_STEP_PERCENT * (1 + sample_int(context, _LOCAL_DROPOUT_LEVELS))
        tolerance_step_prbs = _LOCAL_TOLERANCE_STEP_PRBS
    update_pending_prbs(state, search, batch, ENQUEUE)
    serve_pending_flows(state, search, scorer, batch, dropout_percent)
    if is_perturbation:
        for flow_index in batch:
            set_admitted(state, search.admission, flow_index, True)  # undoes `_force_random_numerologies`
    if _compute_cost(state, search, batch) > old_cost + tolerance_step_prbs * sample_int(context, _TOLERANCE_LEVELS):
        restore_batch(state, search, batch_size)


@kernel
def serve_and_repair(state: GridState, search: Search, scorer: CompiledMlp, effort: Effort) -> tuple[bool, int]:
    """Serve the enqueued flows, and repair until none is underserved or the budget is spent.

    :param state: The grid.
    :param search: The search, after `admit_and_enqueue` or `restart_search`.
    :param scorer: The network that scores candidates.
    :param effort: The work budget. The first pass always runs in full.
    :return: Whether every admitted flow has its required bits, and the remaining work budget.
    """
    context = search.candidates.context[0]
    serve_pending_flows(state, search, scorer, search.admission.service_order, NO_DROPOUT)
    max_work = min(max(effort.pass_count * context.work, effort.min_work), _MAX_WORK)
    while True:
        flow_index = _sample_underserved_flow(state, search)
        if flow_index == INVALID_INDEX or context.work >= max_work:
            return flow_index == INVALID_INDEX, int(max_work) - context.work
        _repair_flow(state, search, scorer, flow_index)


@kernel
def try_load_factor(
    state: GridState, search: Search, scorer: CompiledMlp, effort: Effort, load_factor: float, seed: int
) -> bool:
    """Search from an empty grid, and return whether every SLA is met.

    :param state: The grid.
    :param search: The search.
    :param scorer: The network that scores candidates.
    :param effort: The work budget.
    :param load_factor: The factor on all demands.
    :param seed: The state of the random number generator, below LCG_MODULUS.
    """
    search.candidates.context[0].rng_state = seed
    if restart_search(state, search, load_factor) > 0:
        return False
    all_served, _ = serve_and_repair(state, search, scorer, effort)
    return all_served
