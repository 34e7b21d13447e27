"""Gives a window's planner the `FlowStatus` of each flow: its packets' deadlines, and its predicted channel."""

import math

from sb3_nr._jit.decorators import inline_kernel, kernel
from sb3_nr.cell.queues import ROUNDING_MS
from sb3_nr.cell.state import SimState
from sb3_nr.cell.window_state import WindowFlow, WindowState
from sb3_nr.mac.gnb_state import INVALID_INDEX, MAX_LISTED_PACKETS, FlowState, GnbState
from sb3_nr.mac.link_adaptation import get_offset_index
from sb3_nr.mac.sinr_prediction import predict_sinr_db
from sb3_nr.schedulers.cell.decision_process.link_estimates import get_supported_mcs, update_link_estimate
from sb3_nr.slicing.grid.flow_status import SIZE_MARGINS_DB, FlowStatus


@kernel
def update_flow_statuses(sim: SimState, gnb: GnbState, window: WindowState, time_ms: float) -> None:
    """Fill `window.statuses` from `window.flows`, the queues and the CSI reports.

    :param sim: The simulator's state, of which only the downlink queues are read.
    :param gnb: The gNB's state.
    :param window: The window's state.
    :param time_ms: The start of the window.
    """
    # The SINRs are predicted for the middle of the window.
    gnb.occasion[0].pxsch_slot = math.ceil((time_ms + window.config[0].window_ms / 2) / gnb.config[0].slot_ms)
    for scenario_index, window_flow in enumerate(window.flows):
        flow = gnb.flows[window_flow.flow_index]
        status = window.statuses[scenario_index]
        status.pending_bits = window_flow.queued_bits
        if flow.is_over_contract or flow.is_full_buffer:  # the leftovers carry the rest
            status.pending_bits = math.ceil(window.demand_bits[scenario_index])
        if status.pending_bits == 0:
            continue
        status.reliability = flow.reliability
        status.has_errors = gnb.links[flow.link_index].fixed_mcs == INVALID_INDEX and flow.target_bler > 0
        status.order_key = _compute_order_key(gnb, flow, window_flow, time_ms)
        _set_due_packets(sim, window, window_flow.flow_index, time_ms, status)
        if status.has_errors:
            _set_sizes(gnb, window, flow, status)


@inline_kernel
def _compute_order_key(gnb: GnbState, flow: FlowState, window_flow: WindowFlow, time_ms: float) -> float:
    """Return the flow's latency, less up to half of it by M-LWDF's metric. So half the latency always comes first."""
    link = gnb.links[flow.link_index]
    metric = max(1 - (window_flow.hol_deadline_ms - time_ms) / flow.latency_ms, 0.0)
    if link.fixed_mcs == INVALID_INDEX and link.mean_efficiency > 0:
        efficiency = gnb.tables.efficiency[link.profile_index, get_offset_index(0.0), link.wideband_cqi]
        metric *= efficiency / link.mean_efficiency
    return flow.latency_ms * (1 + 1 / (1 + metric)) / 2


@inline_kernel
def _set_due_packets(sim: SimState, window: WindowState, flow_index: int, time_ms: float, status: FlowStatus) -> None:
    """Set `due_ms` and `due_fraction`. If no listed packet can be on time, they are those of a new packet."""
    config = window.config[0]
    queue = sim.queues.flows[flow_index]
    status.due_ms = queue.latency_ms
    status.due_fraction = 1.0
    for packet in sim.queues.packets[queue.head_index : min(queue.head_index + MAX_LISTED_PACKETS, queue.tail_index)]:
        due_ms = packet.arrival_ms + queue.latency_ms - time_ms
        if due_ms + ROUNDING_MS >= config.min_slot_ms:
            span_ms = sim.queues.packets[queue.tail_index - 1].arrival_ms - packet.arrival_ms
            status.due_ms = due_ms
            status.due_fraction = config.window_ms / max(span_ms, config.window_ms)
            return


@inline_kernel
def _set_sizes(gnb: GnbState, window: WindowState, flow: FlowState, status: FlowStatus) -> None:
    """Set the channel's fields, and the MCS of each size. They do not depend on `target_bler` or an OLLA."""
    link = gnb.links[flow.link_index]
    estimates = window.link_estimates
    update_link_estimate(gnb, estimates, flow.link_index)
    estimate = estimates.links[flow.link_index]
    status.predicted_sinr_db = predict_sinr_db(link, estimate.csi_correlation, estimate.wideband_sinr_db)
    status.prediction_std_db = estimate.sinr_std_db
    status.fading_std_db = math.sqrt(link.sinr_variance_db2)
    status.wideband_loss_db = estimate.wideband_sinr_db - gnb.tables.cqi_sinr_db[link.profile_index, link.wideband_cqi]
    for size_index, margin_db in enumerate(SIZE_MARGINS_DB):
        mcs = get_supported_mcs(estimates, link, status.predicted_sinr_db - margin_db)
        status.mcs[size_index] = mcs
        status.margins_db[size_index] = status.predicted_sinr_db - estimates.required_sinr_db[link.profile_index, mcs]
