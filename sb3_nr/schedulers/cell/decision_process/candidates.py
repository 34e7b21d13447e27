"""The candidates of an occasion, which are its active flows and pending retransmissions, and when each is due."""

import numpy as np

from sb3_nr._jit.decorators import inline_kernel, kernel
from sb3_nr._jit.sorting import sort_indices
from sb3_nr.mac.gnb_state import INVALID_INDEX, FlowState, GnbState, has_deadline
from sb3_nr.mac.resource_grid import SlotGrants
from sb3_nr.schedulers.cell.average_load import update_average_load
from sb3_nr.schedulers.cell.average_rate import PF_WINDOW_SLOTS, update_average_rate
from sb3_nr.schedulers.cell.deadlines import (
    compute_due_time_ms,
    compute_flow_slack_slots,
    compute_gbr_deficit_bits,
    compute_risk_threshold_slots,
    estimate_retx_service_time_slots,
    exceeds_link_capacity,
    find_retx_due_time,
)
from sb3_nr.schedulers.cell.decision_process.link_estimates import (
    compute_ul_power_backoff_db,
    credit_expected_nack,
    estimate_sinr_db,
    get_supported_bits,
    update_link_estimate,
)
from sb3_nr.schedulers.cell.decision_process.state import Candidate, DecisionState, FlowHistory
from sb3_nr.schedulers.cell.decision_process.tdd_capacity import (
    compute_capacity,
    has_later_occasion,
    update_occasion_capacity,
)
from sb3_nr.schedulers.cell.grant_length import can_avoid_preemption, record_grant_lengths, select_grant_lengths
from sb3_nr.schedulers.cell.pdcch_budget import count_remaining_grants

_MAX_SERVICE_TIME_SLOTS = 100.0  # also that of a full buffer
_MAX_SLACK_SLOTS = 1e6  # keeps `due_tick` finite
_MAX_DEMAND_RATIO = 2.0
_OPTIMISM_MARGIN_DB = 2.0  # a packet is expired if it would be late even at an SINR this far above the prediction
_ARRIVAL_TOLERANCE_MS = 1e-6  # arrival times that are closer belong to the same packet
# Offsets on the sort key, which put these candidates after those that can still meet a due time
_EXPIRED_SORT_OFFSET = 1e12
_BEST_EFFORT_SORT_OFFSET = 2e12
_RETX_SORT_TIME_MS = -1.0  # puts a best-effort retransmission before any packet's arrival


@kernel
def begin_occasion(gnb: GnbState, grants: SlotGrants, state: DecisionState) -> None:
    """Create and sort the candidates of a scheduling occasion.

    :param gnb: The gNB's state.
    :param grants: The grants so far, which hold the configured grants.
    :param state: The state of the decision process.
    """
    occasion = gnb.occasion[0]
    decision = state.decision[0]
    decision.candidate_count = occasion.active_flow_count + occasion.retx_link_count
    decision.selected_index = INVALID_INDEX
    decision.is_last_ue_grant = False
    decision.max_grant_count = max(count_remaining_grants(grants), 1)
    decision.due_prbs = 0.0
    decision.backlog_slots = 0.0
    decision.pending_slots = 0.0
    update_occasion_capacity(gnb, state.tdd_capacity)
    select_grant_lengths(gnb, grants, state.lengths)

    for candidate_index in range(decision.candidate_count):
        candidate = state.candidates[candidate_index]
        candidate.is_retx = candidate_index >= occasion.active_flow_count
        candidate.rbg_index = INVALID_INDEX
        candidate.service_time_slots = 0.0
        if candidate.is_retx:
            _init_retx_candidate(gnb, state, candidate, gnb.retx_links[candidate_index - occasion.active_flow_count])
        else:
            _init_flow_candidate(gnb, grants, state, candidate_index)
            allocated_bits = grants.flows[candidate.flow_index].allocated_bits  # by a configured grant
            if allocated_bits:
                update_due_packet(gnb, grants, state, candidate, allocated_bits)

        flow = gnb.flows[candidate.flow_index]
        candidate.is_closed = can_avoid_preemption(gnb, state.lengths, flow, candidate.due_time_ms)
        if candidate.has_due_time:
            decision.backlog_slots += candidate.service_time_slots
            sort_offset = _EXPIRED_SORT_OFFSET if candidate.is_expired else 0.0
            state.sort_keys[candidate_index] = sort_offset + candidate.due_tick
        else:
            since_ms = _RETX_SORT_TIME_MS if candidate.is_retx else grants.flows[candidate.flow_index].hol_arrival_ms
            state.sort_keys[candidate_index] = _BEST_EFFORT_SORT_OFFSET + since_ms
        state.candidate_order[candidate_index] = candidate_index
    sort_indices(state.candidate_order[: decision.candidate_count], state.sort_keys)
    _compute_demand_ratios(gnb, state)


@kernel
def end_occasion(gnb: GnbState, grants: SlotGrants, state: DecisionState) -> None:
    """Update the load, the OLLAs and the flow histories with the grants of a scheduling occasion.

    :param gnb: The gNB's state.
    :param grants: The complete grants of the occasion.
    :param state: The state of the decision process.
    """
    occasion = gnb.occasion[0]
    update_average_load(gnb, state.loads, state.decision[0].due_prbs)
    record_grant_lengths(gnb, grants, state.lengths)

    for link_index in grants.granted_links[: grants.totals[0].link_count]:
        credit_expected_nack(state.estimates.links[link_index])
    for candidate in state.candidates[: occasion.active_flow_count]:
        flow_grant = grants.flows[candidate.flow_index]
        history = state.flows[candidate.flow_index]
        flow = gnb.flows[candidate.flow_index]
        history.weighted_prbs += flow_grant.prb_count * get_prb_weight(gnb, grants, flow)
        has_due_packet = has_deadline(flow) and flow_grant.pending_bits > 0 and not candidate.is_expired
        if has_due_packet and not has_later_occasion(gnb, state.tdd_capacity, candidate.due_tick):
            _count_late_packet(history, flow_grant.hol_arrival_ms)


@kernel
def update_due_packet(
    gnb: GnbState, grants: SlotGrants, state: DecisionState, candidate: Candidate, allocated_bits: int
) -> None:
    """Update a flow's service time, and find its due packet or the bits that its guaranteed rate needs.

    :param gnb: The gNB's state.
    :param grants: The grants so far.
    :param state: The state of the decision process.
    :param candidate: The flow's candidate.
    :param allocated_bits: The bits at the head of its queue that count as served.
    """
    flow_index = candidate.flow_index
    flow = gnb.flows[flow_index]
    service_time_slots = _MAX_SERVICE_TIME_SLOTS
    if not flow.is_full_buffer:
        pending_bits = flow.queued_bits - allocated_bits
        service_time_slots = min(pending_bits / estimate_carrier_bits(gnb, state, flow_index), _MAX_SERVICE_TIME_SLOTS)
    state.decision[0].pending_slots += service_time_slots - candidate.service_time_slots
    candidate.service_time_slots = service_time_slots
    candidate.is_row_stale = True

    if not has_deadline(flow):
        candidate.due_bits = min(flow.queued_bits, compute_gbr_deficit_bits(gnb, flow))
        due_time_ms = compute_due_time_ms(gnb, grants, flow_index) if candidate.due_bits > allocated_bits else np.inf
        _set_due_time(gnb, state, candidate, due_time_ms)
        return

    link = gnb.links[flow.link_index]
    estimate = state.estimates.links[flow.link_index]
    prb_count = max(min(gnb.occasion[0].prb_count, grants.links[flow.link_index].max_prbs), 1)
    sinr_db = max(estimate_sinr_db(link, estimate, estimate.wideband_sinr_db), link.mean_sinr_db)
    sinr_db += estimate.max_plan_gain_db - estimate.plan_gain_db
    optimistic_sinr_db = sinr_db - compute_ul_power_backoff_db(link, prb_count) + _OPTIMISM_MARGIN_DB
    max_bits_per_slot = get_supported_bits(gnb, state.estimates, link, optimistic_sinr_db, prb_count) / flow.repetitions
    for packet in gnb.packets[flow_index, : flow.listed_packet_count]:
        if packet.end_bits <= allocated_bits:
            continue
        candidate.due_bits = packet.end_bits
        _set_due_time(gnb, state, candidate, packet.arrival_ms + flow.latency_ms)
        if not candidate.is_expired:
            capacity_slots = compute_capacity(gnb, state.tdd_capacity, candidate.due_tick)
            if packet.end_bits <= max_bits_per_slot * capacity_slots:
                return
            candidate.is_expired = True


@inline_kernel
def estimate_carrier_bits(gnb: GnbState, state: DecisionState, flow_index: int) -> float:
    """Return the bits that the whole carrier would hold for a flow in this slot, divided by its repetitions.

    :param gnb: The gNB's state.
    :param state: The state of the decision process.
    :param flow_index: The flow.
    """
    link_index = gnb.flows[flow_index].link_index
    link = gnb.links[link_index]
    estimate = state.estimates.links[link_index]
    sinr_db = estimate_sinr_db(link, estimate, estimate.wideband_sinr_db)
    carrier_bits = get_supported_bits(gnb, state.estimates, link, sinr_db, gnb.occasion[0].prb_count)
    return carrier_bits / gnb.flows[flow_index].repetitions


@inline_kernel
def get_prb_weight(gnb: GnbState, grants: SlotGrants, flow: FlowState) -> float:
    """Return the slots for which a flow's grant keeps each of its PRBs, with all repetitions.

    :param gnb: The gNB's state.
    :param grants: The grants so far.
    :param flow: A flow of the occasion.
    """
    return gnb.times[grants.links[flow.link_index].time_index].prb_weight * flow.repetitions


@inline_kernel
def _init_retx_candidate(gnb: GnbState, state: DecisionState, candidate: Candidate, link_index: int) -> None:
    update_link_estimate(gnb, state.estimates, link_index)
    candidate.flow_index, due_time_ms = find_retx_due_time(gnb, link_index)
    _set_due_time(gnb, state, candidate, due_time_ms)
    candidate.is_row_stale = True
    candidate.service_time_slots = estimate_retx_service_time_slots(gnb, link_index)
    state.decision[0].pending_slots += candidate.service_time_slots
    if candidate.is_expired:
        _count_late_packet(state.flows[candidate.flow_index], due_time_ms - gnb.flows[candidate.flow_index].latency_ms)
        # It is due now, since it may also hold later packets, and it blocks the link's other retransmissions.
        candidate.is_expired = False
        candidate.due_time_ms = gnb.occasion[0].delivery_ms
        candidate.due_tick = state.tdd_capacity.occasion[0].min_end_tick


@kernel
def _init_flow_candidate(gnb: GnbState, grants: SlotGrants, state: DecisionState, candidate_index: int) -> None:
    flow_index = gnb.active_flows[candidate_index]
    flow = gnb.flows[flow_index]
    update_link_estimate(gnb, state.estimates, flow.link_index)
    update_average_rate(state.average_rates[flow_index], flow.granted_bits, gnb.occasion[0].pxsch_slot, PF_WINDOW_SLOTS)

    candidate = state.candidates[candidate_index]
    candidate.flow_index = flow_index
    update_due_packet(gnb, grants, state, candidate, 0)

    history = state.flows[flow_index]
    history.candidate_index = candidate_index
    history.has_due_time = candidate.has_due_time
    history.is_expired = candidate.is_expired
    history.due_time_ms = candidate.due_time_ms
    history.due_tick = candidate.due_tick
    history.due_bits = candidate.due_bits
    if not has_deadline(flow):
        return
    hol_packet = gnb.packets[flow_index, 0]
    if hol_packet.arrival_ms > history.last_seen_arrival_ms:
        history.seen_packet_count += 1
        history.last_seen_arrival_ms = hol_packet.arrival_ms
    if flow.harq_dropped_bits > history.harq_dropped_bits:
        history.late_packet_count += 1
    history.harq_dropped_bits = flow.harq_dropped_bits
    if candidate.is_expired or candidate.due_bits > hol_packet.end_bits:
        _count_late_packet(history, hol_packet.arrival_ms)


@kernel
def _compute_demand_ratios(gnb: GnbState, state: DecisionState) -> None:
    """Compare the cumulative demand with the capacity up to each due time, as in an EDF schedulability test."""
    decision = state.decision[0]
    candidate_order = state.candidate_order[: decision.candidate_count]
    risk_threshold_slots = compute_risk_threshold_slots(gnb, decision.backlog_slots)
    demand_slots = 0.0
    for candidate_index in candidate_order:
        candidate = state.candidates[candidate_index]
        slack_slots = (candidate.due_tick - state.tdd_capacity.occasion[0].min_end_tick) / gnb.config[0].ticks_per_slot
        candidate.is_at_risk = candidate.has_due_time and slack_slots < risk_threshold_slots
        if candidate.is_at_risk and exceeds_link_capacity(gnb, candidate.flow_index):
            candidate.is_at_risk = False
        candidate.demand_ratio = 0.0
        if candidate.has_due_time and not candidate.is_expired:
            if candidate.is_retx:
                demand_slots += candidate.service_time_slots
            else:
                demand_slots += candidate.due_bits / estimate_carrier_bits(gnb, state, candidate.flow_index)
            capacity_slots = compute_capacity(gnb, state.tdd_capacity, candidate.due_tick)
            candidate.demand_ratio = min(demand_slots / capacity_slots, _MAX_DEMAND_RATIO)

    decision.max_demand_ratio = 0.0
    for order_index in range(decision.candidate_count - 1, -1, -1):
        candidate = state.candidates[candidate_order[order_index]]
        decision.max_demand_ratio = max(decision.max_demand_ratio, candidate.demand_ratio)
        candidate.max_demand_ratio = decision.max_demand_ratio


@inline_kernel
def _set_due_time(gnb: GnbState, state: DecisionState, candidate: Candidate, due_time_ms: float) -> None:
    slack_slots = min(compute_flow_slack_slots(gnb, gnb.flows[candidate.flow_index], due_time_ms), _MAX_SLACK_SLOTS)
    candidate.has_due_time = due_time_ms < np.inf
    candidate.is_expired = slack_slots < 0
    candidate.due_time_ms = due_time_ms
    candidate.due_tick = state.tdd_capacity.occasion[0].min_end_tick + round(slack_slots * gnb.config[0].ticks_per_slot)


@inline_kernel
def _count_late_packet(history: FlowHistory, arrival_ms: float) -> None:
    """Count a late packet, unless it or a later one has been counted."""
    if arrival_ms > history.last_late_arrival_ms + _ARRIVAL_TOLERANCE_MS:
        history.late_packet_count += 1
        history.last_late_arrival_ms = arrival_ms
