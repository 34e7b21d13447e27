"""The metrics by which `tuned` ranks flows with an SLA, retransmissions and best-effort flows."""

import math

import numpy as np

from sb3_nr._jit.decorators import inline_kernel, kernel
from sb3_nr.mac.allocator import UNLIMITED_BITS, find_best_rbg, get_available_prbs
from sb3_nr.mac.gnb_state import (
    INVALID_INDEX,
    LATEST_REPORT,
    FlowState,
    GnbState,
    compute_age_slots,
    has_deadline,
)
from sb3_nr.mac.link_adaptation import EFFICIENCY_STEPS
from sb3_nr.mac.resource_grid import SlotGrants
from sb3_nr.schedulers.cell.average_rate import PF_WINDOW_SLOTS, update_average_rate
from sb3_nr.schedulers.cell.deadlines import (
    compute_due_time_ms,
    compute_flow_slack_slots,
    compute_gbr_deficit_bits,
    compute_risk_threshold_slots,
    count_timely_tx,
    estimate_retx_service_time_slots,
    estimate_slot_re_per_prb,
    exceeds_link_capacity,
    find_retx_due_time,
    get_harq_rtt_slots,
)
from sb3_nr.schedulers.cell.grant_length import can_avoid_preemption
from sb3_nr.schedulers.cell.pdcch_budget import count_remaining_grants
from sb3_nr.schedulers.cell.tuned.parameters import TunedParameters
from sb3_nr.schedulers.cell.tuned.state import NOT_ELIGIBLE, TunedState

_PRIORITY_LEVEL_WEIGHT = 1000.0  # the metric per level of `priority`, which outweighs all other terms
_MIN_SERVICE_TIME_SLOTS = 0.02  # added to a service time before its logarithm is taken
_MAX_DELAY_BUDGET_MS = 1e4  # replaces the infinite `latency_ms` of a GBR flow
_FULL_SLACK_RTT_COUNT = 8  # with a slack of this many HARQ round trips, all of `slack_fade_weight` applies
_MIN_DEFER_BUDGET_FRACTION = 0.5  # a packet is deferred only if this fraction of its delay budget remains afterwards
MAX_WAIT_SLOTS = 16  # a best-effort flow's weight grows with its head-of-line delay up to this
_MULTIPLEXED_WEIGHT = 1e-9  # on the metric of best-effort data that would join a transport block with a deadline


@kernel
def update_priority_metrics(gnb: GnbState, grants: SlotGrants, state: TunedState) -> None:
    """Compute the metric of each active flow and pending retransmission at the start of an occasion.

    :param gnb: The gNB's state.
    :param grants: The grants so far.
    :param state: Receives the metrics.
    """
    occasion = gnb.occasion[0]
    parameters: TunedParameters = state.parameters[0]
    active_flows = gnb.active_flows[: occasion.active_flow_count]
    retx_links = gnb.retx_links[: occasion.retx_link_count]

    # Sum the backlog, and find the least important priority level that has an SLA.
    backlog_slots = 0.0
    default_priority = 0
    has_large_best_effort_flow = False
    for flow_index in active_flows:
        _reset_flow(gnb, grants, state, flow_index)
        flow = gnb.flows[flow_index]
        tuned_flow = state.flows[flow_index]
        if tuned_flow.sla_bits:
            backlog_slots += tuned_flow.service_time_slots
            default_priority = max(default_priority, flow.priority)
        elif 2 * flow.queued_bits > tuned_flow.carrier_bits:
            has_large_best_effort_flow = True
    for link_index in retx_links:
        backlog_slots += estimate_retx_service_time_slots(gnb, link_index)
        flow_index, due_time_ms = find_retx_due_time(gnb, link_index)
        if due_time_ms < np.inf:
            default_priority = max(default_priority, gnb.flows[flow_index].priority)
    risk_threshold_slots = compute_risk_threshold_slots(gnb, backlog_slots)
    # Small packets could take all UE grants and leave most PRBs empty, which a large flow would fill.
    reserves_ue_grant = has_large_best_effort_flow and len(active_flows) + len(retx_links) > count_remaining_grants(
        grants
    )
    full_slack_slots = _FULL_SLACK_RTT_COUNT * get_harq_rtt_slots(gnb)

    # A flow's own priority level counts only while it is at risk.
    for flow_index in active_flows:
        flow = gnb.flows[flow_index]
        tuned_flow = state.flows[flow_index]
        due_time_ms = compute_due_time_ms(gnb, grants, flow_index)
        tuned_flow.priority_metric = NOT_ELIGIBLE
        if (
            due_time_ms < np.inf
            and tuned_flow.sla_bits
            and not can_avoid_preemption(gnb, state.lengths, flow, due_time_ms)
        ):
            slack_slots = compute_flow_slack_slots(gnb, flow, due_time_ms)
            priority = (
                flow.priority if _is_at_risk(gnb, flow_index, slack_slots, risk_threshold_slots) else default_priority
            )
            tuned_flow.priority_metric = _compute_priority_metric(
                gnb, parameters, flow, tuned_flow.service_time_slots, slack_slots, priority, 0.0
            )
            tuned_flow.can_defer = reserves_ue_grant and _can_defer(gnb, grants, flow, due_time_ms)
            slack_fraction = min(max(slack_slots, 0.0) / full_slack_slots, 1.0)
            tuned_flow.fade_weight = parameters.fade_weight + parameters.slack_fade_weight * slack_fraction
    for link_index in retx_links:
        flow_index, due_time_ms = find_retx_due_time(gnb, link_index)
        flow = gnb.flows[flow_index]
        state.links[link_index].retx_priority_metric = NOT_ELIGIBLE
        if due_time_ms < np.inf and not can_avoid_preemption(gnb, state.lengths, flow, due_time_ms):
            slack_slots = compute_flow_slack_slots(gnb, flow, due_time_ms)
            priority = (
                flow.priority if _is_at_risk(gnb, flow_index, slack_slots, risk_threshold_slots) else default_priority
            )
            service_time_slots = estimate_retx_service_time_slots(gnb, link_index)
            state.links[link_index].retx_priority_metric = _compute_priority_metric(
                gnb, parameters, flow, service_time_slots, slack_slots, priority, parameters.retx_bonus
            )


@inline_kernel
def compute_sla_metric(gnb: GnbState, grants: SlotGrants, state: TunedState, flow_index: int) -> float:
    """Return a flow's metric for its best free RBG, and store that RBG in its link's `best_rbg_index`.

    :param gnb: The gNB's state.
    :param grants: The grants so far, which must leave a PRB free.
    :param state: The scheduler's state.
    :param flow_index: An active flow.
    :return: The metric, or NOT_ELIGIBLE if the flow's SLA needs no more PRBs or it may get none.
    """
    flow = gnb.flows[flow_index]
    tuned_flow = state.flows[flow_index]
    flow_grant = grants.flows[flow_index]
    if (
        tuned_flow.priority_metric == NOT_ELIGIBLE
        or state.links[flow.link_index].is_postponed
        or flow_grant.allocated_bits >= min(flow.queued_bits, tuned_flow.sla_bits)
        or not get_available_prbs(gnb, grants, flow_index)
    ):
        return NOT_ELIGIBLE
    link = gnb.links[flow.link_index]
    tuned_link = state.links[flow.link_index]
    if tuned_link.best_rbg_index == INVALID_INDEX or not grants.rbgs[tuned_link.best_rbg_index].free_prbs:
        tuned_link.best_rbg_index = find_best_rbg(gnb, grants, flow.link_index)
    cqi = gnb.links[flow.link_index].wideband_cqi  # a grant that cannot grow into any RBG may move
    if tuned_link.best_rbg_index != INVALID_INDEX:
        cqi = gnb.cqi[flow.link_index, LATEST_REPORT, tuned_link.best_rbg_index]
    if not cqi:
        return NOT_ELIGIBLE
    fade_db = gnb.tables.cqi_sinr_db[link.profile_index, cqi] - link.mean_sinr_db
    metric = tuned_flow.priority_metric + tuned_flow.fade_weight * fade_db
    if flow_grant.prb_count:
        metric += state.parameters[0].started_bonus
    return metric


@inline_kernel
def compute_best_effort_metric(
    gnb: GnbState, grants: SlotGrants, state: TunedState, flow_index: int, rbg_index: int
) -> float:
    """Return a flow's proportional fair metric for an RBG, times its head-of-line delay.

    More data raises the error rate of a transport block, so one with a deadline gets it only if no other flow competes.

    :param gnb: The gNB's state.
    :param grants: The grants so far.
    :param state: The scheduler's state.
    :param flow_index: An active flow.
    :param rbg_index: The RBG.
    """
    link_index = gnb.flows[flow_index].link_index
    if state.links[link_index].is_postponed:
        return 0.0
    metric = grants.efficiency[link_index, rbg_index] * state.flows[flow_index].best_effort_weight
    if state.links[link_index].has_margin:
        metric *= _MULTIPLEXED_WEIGHT
    return metric


@inline_kernel
def split_priority_metric(metric: float) -> tuple[float, float]:
    """Return the priority level that is in effect in a metric, and the sum of its other terms.

    :param metric: A `priority_metric` or a `retx_priority_metric`, other than NOT_ELIGIBLE.
    """
    level = np.rint(-metric / _PRIORITY_LEVEL_WEIGHT)
    return level, metric + _PRIORITY_LEVEL_WEIGHT * level


@inline_kernel
def _is_at_risk(gnb: GnbState, flow_index: int, slack_slots: float, risk_threshold_slots: float) -> bool:
    return slack_slots < risk_threshold_slots and not exceeds_link_capacity(gnb, flow_index)


@inline_kernel
def _reset_flow(gnb: GnbState, grants: SlotGrants, state: TunedState, flow_index: int) -> None:
    """Compute the part of an active flow's state that depends on no other flow."""
    occasion = gnb.occasion[0]
    flow = gnb.flows[flow_index]
    link = gnb.links[flow.link_index]
    tuned_flow = state.flows[flow_index]
    state.links[flow.link_index].has_margin = False
    state.links[flow.link_index].is_postponed = False
    state.links[flow.link_index].best_rbg_index = INVALID_INDEX

    carrier_re_count = occasion.prb_count * estimate_slot_re_per_prb(gnb) * link.layers / flow.repetitions
    tuned_flow.carrier_bits = carrier_re_count * (link.mean_efficiency + 1) / EFFICIENCY_STEPS
    tuned_flow.sla_bits = UNLIMITED_BITS if has_deadline(flow) else compute_gbr_deficit_bits(gnb, flow)
    tuned_flow.service_time_slots = min(flow.queued_bits, tuned_flow.sla_bits) / tuned_flow.carrier_bits

    wait_slots = float(MAX_WAIT_SLOTS)
    if not flow.is_full_buffer:
        wait_slots = min(compute_age_slots(gnb, grants.flows[flow_index].hol_arrival_ms), MAX_WAIT_SLOTS)
    average_bits_per_slot = update_average_rate(
        state.average_rates[flow_index], flow.granted_bits, occasion.pxsch_slot, PF_WINDOW_SLOTS
    )
    tuned_flow.best_effort_weight = link.layers * wait_slots / average_bits_per_slot


@kernel
def _compute_priority_metric(
    gnb: GnbState,
    parameters: TunedParameters,
    flow: FlowState,
    service_time_slots: float,
    slack_slots: float,
    priority: int,
    bonus: float,
) -> float:
    """Return the metric of a flow's new data or its retransmission, without the terms that depend on the RBG."""
    budget_slots = min(flow.latency_ms, _MAX_DELAY_BUDGET_MS) / gnb.config[0].slot_ms
    age_fraction = 1 - slack_slots / budget_slots
    metric = parameters.service_time_weight * math.log(service_time_slots + _MIN_SERVICE_TIME_SLOTS)
    metric -= math.log(max(slack_slots, 0.0) + 1)
    metric += bonus
    metric += parameters.efficiency_weight * math.log(gnb.links[flow.link_index].mean_efficiency + 1)
    metric += parameters.reliability_weight * math.log(1 - math.log(1 - flow.reliability))
    metric += parameters.age_weight * min(max(age_fraction, 0.0), 1.0)
    if slack_slots < 0:
        metric += parameters.late_bonus + parameters.lateness_weight * math.log(age_fraction)
    return metric - _PRIORITY_LEVEL_WEIGHT * priority


@inline_kernel
def _can_defer(gnb: GnbState, grants: SlotGrants, flow: FlowState, due_time_ms: float) -> bool:
    """Return whether the next data slot leaves a packet enough of its delay budget, and all its retransmissions."""
    time_index = grants.links[flow.link_index].time_index
    time = gnb.times[time_index]
    wait_ms = time.next_slot_ticks / gnb.config[0].ticks_per_ms
    deferred_slack_ms = compute_flow_slack_slots(gnb, flow, due_time_ms) * gnb.config[0].slot_ms - wait_ms
    if deferred_slack_ms < _MIN_DEFER_BUDGET_FRACTION * flow.latency_ms:
        return False
    deferred_tx_count = count_timely_tx(gnb, flow, time.next_slot_index, time.next_slot_ticks, due_time_ms)
    return deferred_tx_count >= max(count_timely_tx(gnb, flow, time_index, 0, due_time_ms), 2)
