"""Books the pending HARQ retransmissions in a window's grid, before the planner runs.

A retransmission keeps its PRB count, which carries as many resource elements in every numerology. A planner allocates
bits and may split them, so it could not provide that size. It sees a grid with fewer free rows instead.
"""

from sb3_nr._jit.decorators import inline_kernel, kernel
from sb3_nr._jit.sorting import sort_indices
from sb3_nr.cell.queues import ROUNDING_MS
from sb3_nr.cell.state import PENDING_RETX, RETX_IN_SLOT, SimState
from sb3_nr.cell.window_state import WindowState
from sb3_nr.mac.gnb_state import HARQ_PROCESS_COUNT, GnbState, LinkState
from sb3_nr.scenario.schema import TICKS_PER_MS
from sb3_nr.slicing.grid.allocator import book_retx, get_available_rows, is_ue_idle
from sb3_nr.slicing.grid.slot_tree import (
    NO_NODE,
    NUMEROLOGY_COUNT,
    count_slots_before,
    get_end_tick,
    get_max_numerology,
    get_node,
    get_numerology,
    get_start_tick,
)
from sb3_nr.slicing.grid.state import GridState

# What a retransmission in a slot does to the new data of its UE, which receives one block at a time.
_NO_CONFLICT = 0
_DELAYS_DATA = 1  # a flow has no slot left in this window
_MAKES_DATA_LATE = 2  # and the next window is too late for it

_MIN_DEFERRED_WINDOWS = 2  # for which a retransmission waits before it may make other data late


@kernel
def book_pending_retx(sim: SimState, gnb: GnbState, window: WindowState, grid: GridState) -> None:
    """Book the pending retransmissions, earliest deadline first. One that gets no slot waits for the next window.

    :param sim: The simulator's state, after `start_window`.
    :param gnb: The gNB's state.
    :param window: The window's state.
    :param grid: An empty grid, with space for all pending retransmissions.
    """
    retx_count = 0
    for link_index, ue_link in enumerate(sim.links):
        if ue_link.pending_retx_count == 0:
            continue
        for harq_id, harq in enumerate(sim.harq_processes[link_index]):
            if harq.state == PENDING_RETX:
                # The block of a flow that exceeds its contract has no deadline, but it must not wait indefinitely.
                latency_ms = gnb.flows[_find_tb_flow(sim, gnb.links[link_index], harq_id)].latency_ms
                process_index = link_index * HARQ_PROCESS_COUNT + harq_id
                window.retx_deadlines_ms[process_index] = min(harq.deadline_ms, harq.first_delivery_ms + latency_ms)
                window.retx_order[retx_count] = process_index
                retx_count += 1

    sort_indices(window.retx_order[:retx_count], window.retx_deadlines_ms)
    for process_index in window.retx_order[:retx_count]:
        link_index, harq_id = divmod(process_index, HARQ_PROCESS_COUNT)
        node, conflict = _select_slot(sim, gnb, window, grid, link_index, harq_id)
        if node == NO_NODE:
            continue
        book_retx(grid, link_index, harq_id, node, sim.harq_grants[link_index, harq_id].prb_count)
        if conflict != _NO_CONFLICT:
            link = gnb.links[link_index]
            for window_flow in window.flows[link.first_flow_index : link.end_flow_index]:
                window_flow.wait_reason = RETX_IN_SLOT


@kernel
def _select_slot(
    sim: SimState, gnb: GnbState, window: WindowState, grid: GridState, link_index: int, harq_id: int
) -> tuple[int, int]:
    """Return the node of the best slot for a retransmission, or NO_NODE, and its conflict with the UE's new data."""
    link = gnb.links[link_index]
    grant = sim.harq_grants[link_index, harq_id]
    grid_flow = grid.flows[gnb.flows[_find_tb_flow(sim, link, harq_id)].scenario_index]
    window_ms = window.config[0].window_ms
    start_ms = sim.clock[0].step * window_ms
    budget_ms = window.retx_deadlines_ms[link_index * HARQ_PROCESS_COUNT + harq_id] - start_ms + ROUNDING_MS
    pending_ticks = sim.clock[0].tick - sim.harq_processes[link_index, harq_id].feedback_tick
    can_wait = pending_ticks < _MIN_DEFERRED_WINDOWS * sim.config[0].period_ticks or budget_ms >= 2 * window_ms
    urgent_end_tick = 0  # the slots before this tick are the only ones of flows with a shorter deadline
    for other_flow in grid.flows:
        if other_flow.required_bits and other_flow.deadline_tick < grid_flow.deadline_tick:
            urgent_end_tick = max(urgent_end_tick, other_flow.deadline_tick)

    best_node = NO_NODE
    best_cost = (False, 0, False, False, 0)
    for numerology in range(NUMEROLOGY_COUNT):
        if not grid_flow.allowed_numerologies & (1 << numerology):
            continue
        for slot_index in range(count_slots_before(grid.config[0].tick_count, numerology)):
            node = get_node(numerology, slot_index)
            spare_rows = get_available_rows(grid, node) - (grant.prb_count << numerology)
            if spare_rows < 0 or not is_ue_idle(grid, link_index, node):
                continue
            conflict = _find_conflict(window, grid, link, node, start_ms + window_ms)
            if conflict == _MAKES_DATA_LATE and can_wait:
                continue
            cost = (
                get_end_tick(node) > budget_ms * TICKS_PER_MS,
                conflict,
                get_start_tick(node) < urgent_end_tick,
                numerology != grant.numerology,  # the planner selected it to suit the other UEs
                -spare_rows,
            )
            if best_node == NO_NODE or cost < best_cost:
                best_node = node
                best_cost = cost
    return best_node, best_cost[1]


@kernel
def _find_conflict(window: WindowState, grid: GridState, link: LinkState, node: int, next_window_ms: float) -> int:
    """Return the worst effect on a link's flows of a retransmission in the slot `node`. Each needs its own slot."""
    conflict = _NO_CONFLICT
    link_flows = grid.flows[link.first_flow_index : link.end_flow_index]
    for flow_offset, flow in enumerate(link_flows):
        if not (flow.required_bits and flow.feasible_numerologies):
            continue
        missing_slots = 0
        for other_flow in link_flows:
            missing_slots += other_flow.required_bits > 0 and 0 < other_flow.deadline_tick <= flow.deadline_tick
        numerology = get_numerology(node)
        if grid.config[0].allows_switching:
            numerology = get_max_numerology(flow.feasible_numerologies)
        for slot_index in range(count_slots_before(flow.deadline_tick, numerology)):
            other_node = get_node(numerology, slot_index)
            is_inside = get_start_tick(node) <= get_start_tick(other_node) < get_end_tick(node)
            if not is_inside and is_ue_idle(grid, link.ue_index, other_node):
                missing_slots -= 1
                if missing_slots == 0:
                    break
        if missing_slots:
            hol_deadline_ms = window.flows[link.first_flow_index + flow_offset].hol_deadline_ms
            is_late = hol_deadline_ms + ROUNDING_MS < next_window_ms + flow.deadline_tick / TICKS_PER_MS
            conflict = max(conflict, _MAKES_DATA_LATE if is_late else _DELAYS_DATA)
    return conflict


@inline_kernel
def _find_tb_flow(sim: SimState, link: LinkState, harq_id: int) -> int:
    """Return the index of the one flow whose data a HARQ process holds."""
    flow_index = link.first_flow_index
    while sim.sdu_segments[flow_index, harq_id].granted_bits == 0:
        flow_index += 1
    return flow_index
