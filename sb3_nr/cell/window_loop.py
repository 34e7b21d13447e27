"""The start and the end of a window. `windows.py` runs a window in these steps:

1. `start_window` gives the demands and the MCSs, with which `load_grid` initializes the grid.
2. `window_retx.book_pending_retx` books the HARQ retransmissions in that grid.
3. The planner allocates new data, and `allocate_leftovers` follows it.
4. `window_grants.send_window` commits the grid's transport blocks slot by slot.
5. `end_window` counts the slicing paper's ratios.
"""

import numpy as np

from sb3_nr._jit.decorators import inline_kernel, kernel
from sb3_nr.cell.csi import handle_csi_reports
from sb3_nr.cell.harq import discard_expired_retx
from sb3_nr.cell.metrics.counters import end_step, get_step_log_entry
from sb3_nr.cell.queues import (
    ROUNDING_MS,
    Queues,
    count_header_bits,
    discard_expired_packets,
    enqueue_arrivals,
    get_queued_payload_bits,
)
from sb3_nr.cell.rlc import get_due_retx_bits, get_hol_arrival_ms
from sb3_nr.cell.sleep import update_sleep_states
from sb3_nr.cell.state import CELL_ASLEEP, NO_HARQ_PROCESS, NO_PRBS, OUT_OF_COVERAGE, WAITING_ACK, SimState
from sb3_nr.cell.window_state import WindowState
from sb3_nr.cell.window_status import update_flow_statuses
from sb3_nr.mac.gnb_state import INVALID_INDEX, FlowState, GnbState
from sb3_nr.mac.link_adaptation import get_offset_index
from sb3_nr.nr.layer2 import MTU_BITS
from sb3_nr.nr.tdd import DL
from sb3_nr.scenario.ues import NO_MCS
from sb3_nr.slicing.grid.allocator import initialize_grid
from sb3_nr.slicing.grid.scores import compute_latency_ratio, is_sla_met
from sb3_nr.slicing.grid.state import PRB_AREA, GridState

_ROUNDING_SLOTS = 1e-9  # keeps a window's start on a slot boundary from rounding down


@kernel
def start_window(sim: SimState, gnb: GnbState, window: WindowState) -> tuple[bool, int]:
    """Handle arrivals and CSI reports, and fill `window`. Packets that arrive later wait for the next window.

    :param sim: The simulator's state, whose current chunk holds the window.
    :param gnb: The gNB's state.
    :param window: The window's state.
    :return: Whether any flow has queued bits, and the number of pending retransmissions. A sleeping cell has neither.
    """
    config = gnb.config[0]
    clock = sim.clock[0]
    time_ms = clock.step * window.config[0].window_ms
    clock.tick_origin_ms = time_ms - clock.tick / config.ticks_per_ms
    enqueue_arrivals(sim.queues, time_ms + ROUNDING_MS, True)
    slot = int(time_ms / config.slot_ms + _ROUNDING_SLOTS)
    handle_csi_reports(sim, gnb, slot)
    if sim.config[0].has_sleep:
        update_sleep_states(sim, gnb, slot, window.config[0].window_ms)

    earliest_delivery_ms = time_ms + window.config[0].min_slot_ms
    retx_count = 0
    for link_index, ue_link in enumerate(sim.links):
        if ue_link.pending_retx_count and config.discard_late:
            discard_expired_retx(sim, gnb, link_index, earliest_delivery_ms)
        retx_count += ue_link.pending_retx_count

    has_data = False
    for flow_index, flow in enumerate(gnb.flows):
        if config.discard_late:
            discard_expired_packets(sim.queues, flow_index, earliest_delivery_ms)
        queue = sim.queues.flows[flow_index]
        window_flow = window.flows[flow.scenario_index]
        window_flow.queued_bits = (
            queue.enqueued_bits - queue.dequeued_bits + get_due_retx_bits(sim, flow_index, time_ms)
        )
        sla_bits = window_flow.sla_bits * _compute_header_factor(sim.queues, flow_index)
        window.demand_bits[flow.scenario_index] = min(window_flow.queued_bits, sla_bits)
        window_flow.sent_bits = 0
        if window_flow.queued_bits:
            has_data = True
            window_flow.hol_deadline_ms = get_hol_arrival_ms(sim, flow_index, time_ms) + flow.latency_ms

        window.mcs[flow.scenario_index] = NO_MCS
        if not gnb.links[flow.link_index].in_coverage:
            window_flow.wait_reason = OUT_OF_COVERAGE
        elif clock.sleeping_cell_count:
            window_flow.wait_reason = CELL_ASLEEP
        elif not _can_get_harq_process(sim, gnb, flow.link_index):
            window_flow.wait_reason = NO_HARQ_PROCESS
        else:
            window_flow.wait_reason = NO_PRBS
            window.mcs[flow.scenario_index] = _select_mcs(gnb, flow)
    update_flow_statuses(sim, gnb, window, time_ms)
    return (False, 0) if clock.sleeping_cell_count else (has_data, retx_count)


@inline_kernel
def load_grid(window: WindowState, grid: GridState) -> None:
    """Empty the grid, and give it the window's demands, queues and MCSs.

    :param window: The window's state, after `start_window`.
    :param grid: The grid, which may hold an earlier window.
    """
    initialize_grid(grid, window.flow_table, window.mcs, window.demand_bits)
    for scenario_index, grid_flow in enumerate(grid.flows):
        grid_flow.queue_bits = max(window.flows[scenario_index].queued_bits, grid_flow.required_bits)


@kernel
def end_window(sim: SimState, window: WindowState, grid: GridState) -> None:
    """Count the slicing paper's ratios, which measure new data from the window's start and regardless of errors.

    :param sim: The simulator's state, after `send_window`.
    :param window: The window's state.
    :param grid: The window's grid.
    """
    log_entry = get_step_log_entry(sim.step_log, sim.clock[0])
    log_entry.throughput_ratio_min = np.nan
    log_entry.latency_ratio_min = np.nan
    for scenario_index, window_flow in enumerate(window.flows):
        grid_flow = grid.flows[scenario_index]
        if grid_flow.required_bits == 0:
            continue
        throughput_ratio = min(window_flow.sent_bits, window_flow.queued_bits) / grid_flow.required_bits
        latency_ratio = compute_latency_ratio(grid_flow)
        counters = sim.counters[window_flow.flow_index]
        counters.active_window_count += 1
        counters.sla_met_window_count += is_sla_met(grid_flow) and throughput_ratio >= 1
        counters.throughput_ratio_sum += throughput_ratio
        counters.latency_ratio_sum += latency_ratio
        counters.throughput_ratio_min = min(counters.throughput_ratio_min, throughput_ratio)
        counters.latency_ratio_min = min(counters.latency_ratio_min, latency_ratio)
        log_entry.throughput_ratio_min = np.fmin(log_entry.throughput_ratio_min, throughput_ratio)
        log_entry.latency_ratio_min = np.fmin(log_entry.latency_ratio_min, latency_ratio)
        if window_flow.sent_bits < window_flow.queued_bits:
            sim.wait_counts[window_flow.flow_index, window_flow.wait_reason] += 1
    sim.directions[DL].total_prbs += grid.config[0].row_count * grid.config[0].tick_count / PRB_AREA
    end_step(sim, window.config[0].window_ms)


@inline_kernel
def _compute_header_factor(queues: Queues, flow_index: int) -> float:
    """Return the ratio of a queue's bits to their payload."""
    queue = queues.flows[flow_index]
    if queue.is_full_buffer:
        return 1 + count_header_bits(MTU_BITS, queue.packet_header_bits) / MTU_BITS
    payload_bits = get_queued_payload_bits(queues, flow_index)
    return (queue.enqueued_bits - queue.dequeued_bits) / payload_bits if payload_bits else 1.0


@inline_kernel
def _can_get_harq_process(sim: SimState, gnb: GnbState, link_index: int) -> bool:
    """Return whether a link has an empty HARQ process, or one whose feedback arrives within the window."""
    if gnb.links[link_index].free_harq_count:
        return True
    end_tick = sim.clock[0].tick + sim.config[0].period_ticks
    has_feedback = False
    for harq in sim.harq_processes[link_index]:
        has_feedback |= harq.state == WAITING_ACK and harq.feedback_tick < end_tick
    return has_feedback


@inline_kernel
def _select_mcs(gnb: GnbState, flow: FlowState) -> int:
    """The planner does not know which rows a block will get, so the MCS follows the wideband CQI."""
    link = gnb.links[flow.link_index]
    if link.fixed_mcs != INVALID_INDEX:
        return link.fixed_mcs
    offset_index = get_offset_index(gnb.flows[flow.olla_flow_index].olla_offset_db)
    efficiency = gnb.tables.efficiency[link.profile_index, offset_index, link.wideband_cqi]
    return gnb.tables.mcs[link.profile_index, efficiency]
