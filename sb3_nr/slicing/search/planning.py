"""The top level of the search: it distributes spare capacity if every SLA is met, and selects among SLAs if not."""

import numpy as np

from sb3_nr._jit.decorators import inline_kernel, kernel
from sb3_nr._jit.mlp import CompiledMlp
from sb3_nr.slicing.grid.admission import set_admitted
from sb3_nr.slicing.grid.allocator import (
    allocate_best_tb,
    count_newtx_prbs,
    place_transport_blocks,
    reset_grid,
    set_required_bits,
)
from sb3_nr.slicing.grid.scores import count_met_slas
from sb3_nr.slicing.grid.slot_tree import get_start_tick
from sb3_nr.slicing.grid.state import INVALID_INDEX, GridState, copy_array
from sb3_nr.slicing.search.lookahead import get_usable_numerologies
from sb3_nr.slicing.search.repair import release_transport_blocks, restore_batch, save_batch, serve_and_repair
from sb3_nr.slicing.search.serving import (
    ENQUEUE,
    NO_DROPOUT,
    admit_and_enqueue,
    is_underserved,
    restart_search,
    serve_pending_flows,
    update_pending_prbs,
)
from sb3_nr.slicing.search.state import Effort, Search

# Overload:
_MAX_EVICTIONS = 4
_MAX_FLOWS_FOR_MIN_TB_COUNT = 64

# The upper limit on the load factor:
_FILL_FACTOR_ITERATIONS = 4
_MAX_ADMISSION_STEPS = 8
_FIRST_ADMISSION_FRACTION = 0.97  # of the limit, which is usually almost reached
_ADMISSION_RESOLUTION = 1.04  # the ratio of the interval's ends at which the bisection stops

# The search at higher load factors:
_MAX_LOAD_STEPS = 4
_FIRST_LOAD_STEP_FRACTION = 0.9  # of the interval; later steps halve it
_LOAD_RESOLUTION = 1.03  # the ratio of the interval's ends at which the search stops
_RESTART_WORK_PER_FLOW = 2  # for emptying the grid and admitting
_SETUP_RESTARTS = 3  # the restarts charged for finding the upper limit and restoring the best schedule
_MIN_PASSES_PER_STEP = 2
_MAX_PASSES_PER_STEP = 4


@inline_kernel
def _find_largest_flow(state: GridState, end_tick: int) -> int:
    """Return the flow with the most PRBs in slots that start before `end_tick`, or INVALID_INDEX."""
    largest_index = INVALID_INDEX
    max_prbs = 0
    for flow_index in range(len(state.flows)):
        if state.flows[flow_index].prb_count <= max_prbs:
            continue
        prb_count = 0
        for node in range(len(state.slots)):
            if get_start_tick(node) < end_tick:
                prb_count += state.tb_prbs[flow_index, node]
        if prb_count > max_prbs:
            largest_index = flow_index
            max_prbs = prb_count
    return largest_index


@kernel
def _try_eviction(state: GridState, search: Search, scorer: CompiledMlp) -> bool:
    """Evict the largest flow that blocks several underserved ones, if that meets more SLAs. Return whether it does."""
    underserved_count = 0
    last_deadline_tick = 0
    for flow_index in search.admission.size_order:
        if is_underserved(state, search, flow_index) and underserved_count < len(search.batch) - 1:
            search.batch[underserved_count] = flow_index
            underserved_count += 1
            last_deadline_tick = max(last_deadline_tick, state.flows[flow_index].deadline_tick)
    if underserved_count < 2:
        return False
    evicted_index = _find_largest_flow(state, last_deadline_tick)
    if evicted_index == INVALID_INDEX:
        return False

    search.batch[underserved_count] = evicted_index  # a duplicate if it is underserved itself, which is harmless
    old_met_count = count_met_slas(state.flows)
    save_batch(state, search, underserved_count + 1)
    release_transport_blocks(state, evicted_index, 0, state.config[0].tick_count)
    set_admitted(state, search.admission, evicted_index, False)
    update_pending_prbs(state, search, search.batch[:underserved_count], ENQUEUE)
    serve_pending_flows(state, search, scorer, search.batch[:underserved_count], NO_DROPOUT)
    if count_met_slas(state.flows) > old_met_count:
        return True
    restore_batch(state, search, underserved_count + 1)
    set_admitted(state, search.admission, evicted_index, True)
    return False


@kernel
def _resolve_overload(state: GridState, search: Search, scorer: CompiledMlp) -> None:
    """Evict large flows, release every underserved flow, and then try each unserved flow alone, smallest first."""
    for _ in range(_MAX_EVICTIONS):
        if not _try_eviction(state, search, scorer):
            break
    admission = search.admission
    tick_count = state.config[0].tick_count
    free_prbs = int(count_newtx_prbs(state))
    for flow_index in admission.size_order:
        if is_underserved(state, search, flow_index):
            release_transport_blocks(state, flow_index, 0, tick_count)
            set_admitted(state, admission, flow_index, False)
        free_prbs -= state.flows[flow_index].prb_count
    for order_index, flow_index in enumerate(admission.size_order):
        flow = state.flows[flow_index]
        if flow.allocated_bits >= flow.required_bits or admission.flows[flow_index].min_prbs > free_prbs:
            continue
        set_admitted(state, admission, flow_index, True)
        if get_usable_numerologies(state, admission, flow_index):
            single_flow = admission.size_order[order_index : order_index + 1]
            update_pending_prbs(state, search, single_flow, ENQUEUE)
            serve_pending_flows(state, search, scorer, single_flow, NO_DROPOUT)
        if flow.allocated_bits < flow.required_bits:
            release_transport_blocks(state, flow_index, 0, tick_count)
            set_admitted(state, admission, flow_index, False)
        free_prbs -= flow.prb_count


@kernel
def _restore_best(state: GridState, search: Search) -> None:
    reset_grid(state, 1.0)
    place_transport_blocks(state, search.best_tb_prbs)


@kernel
def _try_min_tb_count(state: GridState, search: Search) -> None:
    """Serve each flow with the fewest TBs, and keep that if it meets more SLAs. Scorers miss some exact fits."""
    old_met_count = count_met_slas(state.flows)
    copy_array(state.tb_prbs, search.best_tb_prbs)
    restart_search(state, search, 1.0)
    for flow_index in search.admission.service_order:
        while is_underserved(state, search, flow_index):
            if not allocate_best_tb(state, flow_index, state.flows[flow_index].required_bits):
                release_transport_blocks(state, flow_index, 0, state.config[0].tick_count)
                break
    if count_met_slas(state.flows) <= old_met_count:
        _restore_best(state, search)


@inline_kernel
def _estimate_fill_factor(state: GridState) -> float:
    """Estimate the load factor at which the demands, each capped by its queue, fill the grid or empty every queue."""
    grid_prbs = count_newtx_prbs(state)
    load_factor = 1.0
    for _ in range(_FILL_FACTOR_ITERATIONS):
        remaining_prbs = grid_prbs
        uncapped_demand_prbs = 0.0
        emptying_factor = load_factor
        for flow in state.flows:
            if not flow.feasible_numerologies:
                continue
            if flow.demand_bits * load_factor < flow.queue_bits:
                uncapped_demand_prbs += flow.demand_bits / flow.max_bits_per_prb
                emptying_factor = max(emptying_factor, flow.queue_bits / flow.demand_bits)
            else:
                remaining_prbs -= flow.queue_bits / flow.max_bits_per_prb
        if uncapped_demand_prbs:
            load_factor = min(emptying_factor, remaining_prbs / uncapped_demand_prbs)
    return load_factor


@inline_kernel
def _bound_admitted_factor(state: GridState, search: Search, high: float, infeasible_count: int) -> float:
    """Return a load factor up to `high`, just above the largest at which only the infeasible flows are rejected."""
    low = 1.0
    load_factor = _FIRST_ADMISSION_FRACTION * high
    for _ in range(_MAX_ADMISSION_STEPS):
        if restart_search(state, search, load_factor) == infeasible_count:
            low = load_factor
        else:
            high = load_factor
        load_factor = np.sqrt(low * high)
        if high < _ADMISSION_RESOLUTION * low:
            break
    return high


@kernel
def _distribute_spare_capacity(
    state: GridState, search: Search, scorer: CompiledMlp, remaining_work: int, infeasible_count: int
) -> None:
    """Search again at higher load factors, and keep the schedule of the highest that succeeds.

    TBs that just meet the SLAs occupy the UEs' time in ways that keep them from receiving the leftover PRBs.
    """
    context = search.candidates.context[0]
    restart_work = _RESTART_WORK_PER_FLOW * len(state.flows)
    pass_work = context.work + restart_work
    remaining_work -= _SETUP_RESTARTS * restart_work
    low = 1.0
    high = _estimate_fill_factor(state)
    if remaining_work < _MIN_PASSES_PER_STEP * pass_work or high < _LOAD_RESOLUTION:
        return
    copy_array(state.tb_prbs, search.best_tb_prbs)
    high = _bound_admitted_factor(state, search, high, infeasible_count)
    for step in range(_MAX_LOAD_STEPS):
        load_factor = low + (high - low) * (_FIRST_LOAD_STEP_FRACTION if step == 0 else 0.5)
        all_served = False
        if restart_search(state, search, load_factor) == infeasible_count:
            effort = Effort(pass_count=1.0, min_work=min(remaining_work // 2, _MAX_PASSES_PER_STEP * pass_work))
            all_served, _ = serve_and_repair(state, search, scorer, effort)
        if all_served:
            low = load_factor
            copy_array(state.tb_prbs, search.best_tb_prbs)
        else:
            high = load_factor
        remaining_work -= context.work + restart_work
        if remaining_work < _MIN_PASSES_PER_STEP * pass_work or high < _LOAD_RESOLUTION * low:
            break
    _restore_best(state, search)


@kernel
def plan_window(state: GridState, search: Search, scorer: CompiledMlp, effort: Effort) -> None:
    """Search from an empty grid for a schedule that meets as many SLAs as possible.

    :param state: The grid, which receives the schedule.
    :param search: The search.
    :param scorer: The network that scores candidates.
    :param effort: The work budget.
    """
    rejected_count = restart_search(state, search, 1.0)
    infeasible_count = 0  # flows that can use no slot, and therefore do not compete for spare capacity
    for flow in state.flows:
        if flow.required_bits > 0 and not flow.feasible_numerologies:
            infeasible_count += 1
    all_served, remaining_work = serve_and_repair(state, search, scorer, effort)
    if all_served and rejected_count == infeasible_count:
        _distribute_spare_capacity(state, search, scorer, remaining_work, infeasible_count)
        return
    _resolve_overload(state, search, scorer)
    is_single_pass = effort.pass_count <= 1 and effort.min_work <= 0
    if not all_served and not is_single_pass and len(state.flows) <= _MAX_FLOWS_FOR_MIN_TB_COUNT:
        _try_min_tb_count(state, search)


@kernel
def resume_search(
    state: GridState, search: Search, scorer: CompiledMlp, effort: Effort, load_factor: float, resolve_overload: bool
) -> None:
    """Continue the search from the TBs in the grid.

    :param state: The grid.
    :param search: The search.
    :param scorer: The network that scores candidates.
    :param effort: The work budget.
    :param load_factor: The factor on all demands.
    :param resolve_overload: Whether to maximise the number of met SLAs if not all are met.
    """
    for flow_index in range(len(state.flows)):
        set_required_bits(state, state.flows[flow_index], load_factor)
    rejected_count = admit_and_enqueue(state, search)
    all_served, _ = serve_and_repair(state, search, scorer, effort)
    if resolve_overload and (not all_served or rejected_count > 0):
        _resolve_overload(state, search, scorer)
