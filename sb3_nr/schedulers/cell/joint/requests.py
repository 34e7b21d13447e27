"""Converts the preview of a cell's occasion into the requests of the joint plan."""

import numpy as np

from sb3_nr._jit.decorators import inline_kernel, kernel
from sb3_nr.mac.gnb_state import INVALID_INDEX, GnbState
from sb3_nr.mac.grant import HOPPING
from sb3_nr.mac.link_adaptation import get_offset_index
from sb3_nr.mac.resource_grid import SlotGrants
from sb3_nr.mac.transport_block import compute_shannon_sinr, estimate_required_prbs
from sb3_nr.nr.mcs import MAX_CQI
from sb3_nr.nr.tdd import DL
from sb3_nr.schedulers.cell.deadlines import exceeds_link_capacity
from sb3_nr.schedulers.cell.grant_length import GrantLengths, fits_length_limit
from sb3_nr.schedulers.cell.joint.parameters import JointParameters
from sb3_nr.schedulers.cell.joint.plan import (
    BEST_EFFORT,
    FORCED_BEST_EFFORT,
    FORCED_SLA,
    SLA,
    UNPLANNED,
    JointPlan,
    Request,
    Weight,
)
from sb3_nr.schedulers.cell.joint.planner import add_entry

_MAX_FORCED_BUDGET_SLOTS = 8  # a low-latency flow with a longer delay budget can wait for the other cells
_PRIORITY_EXPONENT = 5.0  # a bit's value grows with this power of the priority levels by which its flow leads, plus 1


@kernel
def begin_requests(gnb: GnbState, grants: SlotGrants, lengths: GrantLengths, plan: JointPlan) -> None:
    """Add a cell's free resources and its retransmissions to the plan. The first preview of a symbol starts a new plan.

    `request_new_data` follows for each link with an active flow that has no request yet.

    :param gnb: The gNB's state, at a preview.
    :param grants: The configured grants of the occasion.
    :param lengths: The policy's limits on the lengths of grants.
    :param plan: The plan, with the weights of the occasion's flows and retransmissions.
    """
    occasion = gnb.occasion[0]
    if not is_plan_current(gnb, plan):
        _start_plan(gnb, plan)
    cell = plan.cells[occasion.cell_index]
    cell.free_cces = grants.totals[0].free_cces
    cell.free_ue_grants = grants.totals[0].free_ue_grants
    for rbg_index, rbg in enumerate(grants.rbgs):
        plan.free_prbs[occasion.cell_index, rbg_index] = rbg.run_prbs
    for quota_index, usage in enumerate(grants.quotas):
        plan.quota_prbs[occasion.cell_index, quota_index] = usage.available_prbs

    header = plan.header[0]
    header.min_priority_level = np.inf
    header.max_priority_level = -np.inf
    for flow_index in gnb.active_flows[: occasion.active_flow_count]:
        weight = plan.flow_weights[flow_index]
        if weight.is_due:
            header.min_priority_level = min(header.min_priority_level, weight.priority_level)
            header.max_priority_level = max(header.max_priority_level, weight.priority_level)

    for link_index in gnb.retx_links[: occasion.retx_link_count]:
        if not grants.links[link_index].prb_count and fits_length_limit(gnb, grants, lengths, link_index):
            _request_retx(gnb, grants, plan, link_index)


@kernel
def request_new_data(gnb: GnbState, grants: SlotGrants, plan: JointPlan, link_index: int, is_postponed: bool) -> None:
    """Request the bits that a link's SLAs need or, if there are none, its best-effort data.

    :param gnb: The gNB's state, at a preview.
    :param grants: The configured grants of the occasion, with the link's spectral efficiencies.
    :param plan: The plan, after `begin_requests`.
    :param link_index: A link with an active flow and no request.
    :param is_postponed: Whether the policy gives its due data no grant at this occasion.
    """
    parameters: JointParameters = plan.parameters[0]
    link = gnb.links[link_index]
    grant = grants.links[link_index]
    request = _append_request(gnb, plan, link_index)
    request.has_cg = grant.prb_count > 0
    request.demand_bits = 0.0
    request.bit_value = 0.0
    due_flow_index = find_due_flow(gnb, plan, link_index)
    for flow_index in range(link.first_flow_index, link.end_flow_index):
        flow = gnb.flows[flow_index]
        weight = plan.flow_weights[flow_index]
        if flow.queued_bits == 0:
            continue
        if due_flow_index == INVALID_INDEX:
            request.demand_bits += flow.queued_bits
            if weight.bit_value > request.bit_value:
                request.bit_value = weight.bit_value
                request.quota_index = flow.quota_index
        elif weight.is_due:
            request.demand_bits += min(flow.queued_bits, weight.due_bits)

    if due_flow_index == INVALID_INDEX:
        request.phase = UNPLANNED if gnb.occasion[0].is_preempting else BEST_EFFORT
    else:
        weight = plan.flow_weights[due_flow_index]
        request.bit_value = _compute_due_bit_value(plan, weight)
        if exceeds_link_capacity(gnb, due_flow_index):
            request.bit_value *= parameters.overload_factor
        request.quota_index = gnb.flows[due_flow_index].quota_index
        required_prbs = estimate_required_prbs(gnb, grants, link_index, int(request.demand_bits))
        is_small = required_prbs <= parameters.max_forced_rbgs * gnb.rbg_sizes[0]
        flow = gnb.flows[due_flow_index]
        is_forced = is_small or (
            flow.is_low_latency and flow.latency_ms <= _MAX_FORCED_BUDGET_SLOTS * gnb.config[0].slot_ms
        )
        request.phase = FORCED_SLA if is_forced and weight.priority_level == plan.header[0].min_priority_level else SLA
        if is_postponed:
            request.phase = UNPLANNED
    request.max_prbs = grant.max_prbs
    _describe_link(gnb, grants, plan, request)


@kernel
def find_due_flow(gnb: GnbState, plan: JointPlan, link_index: int) -> int:
    """Return a link's due flow with the lowest priority level and then the highest value, or INVALID_INDEX.

    :param gnb: The gNB's state, at a preview.
    :param plan: The plan, with the weights of the occasion's flows.
    :param link_index: A link of the occasion.
    """
    best_flow_index = INVALID_INDEX
    best_key = (-np.inf, 0.0)
    for flow_index in range(gnb.links[link_index].first_flow_index, gnb.links[link_index].end_flow_index):
        weight = plan.flow_weights[flow_index]
        key = (-weight.priority_level, weight.bit_value)
        if gnb.flows[flow_index].queued_bits and weight.is_due and key > best_key:
            best_flow_index = flow_index
            best_key = key
    return best_flow_index


@kernel
def add_fixed_grants(gnb: GnbState, plan: JointPlan) -> None:
    """Start the interference of a plan that has all its requests, with the configured and the running grants.

    :param gnb: The gNB's state.
    :param plan: The plan.
    """
    header = plan.header[0]
    activities = gnb.network.activity[header.direction]
    for cell_activities in activities:
        for activity in cell_activities:
            if activity.end_tick > header.start_tick and find_request(plan, activity.link_index) == INVALID_INDEX:
                request = _append_request(gnb, plan, activity.link_index)
                request.re_per_prb = gnb.occasion[0].re_per_prb * gnb.links[activity.link_index].layers
                for rbg_index in range(len(gnb.rbg_sizes)):
                    signal = gnb.network.reported_snrs[activity.link_index, request.cell_index]
                    plan.signals[header.request_count - 1, rbg_index] = signal

    floor = plan.parameters[0].interference_floor
    for request in plan.requests[: header.request_count]:
        for rbg_index, interference in enumerate(plan.csi_interference[request.link_index]):
            plan.interference[rbg_index, request.victim_index] = 1 + floor * interference

    for cell_activities in activities:
        for rbg_index, activity in enumerate(cell_activities):
            if activity.end_tick > header.start_tick:
                prb_count = activity.prb_fraction * gnb.rbg_sizes[rbg_index]
                add_entry(gnb, plan, find_request(plan, activity.link_index), rbg_index, prb_count)
    for request_index, request in enumerate(plan.requests[: header.request_count]):
        if not request.has_cg:
            continue
        for rbg_index, prb_count in enumerate(plan.configured_prbs[request_index]):
            if prb_count:
                add_entry(gnb, plan, request_index, rbg_index, prb_count)


@inline_kernel
def is_plan_current(gnb: GnbState, plan: JointPlan) -> bool:
    """Return whether a plan is for the current occasion.

    :param gnb: The gNB's state.
    :param plan: The plan.
    """
    occasion = gnb.occasion[0]
    header = plan.header[0]
    is_same_time = header.start_tick == occasion.start_tick and header.pdcch_slot == occasion.pdcch_slot
    return is_same_time and header.direction == occasion.direction


@inline_kernel
def find_request(plan: JointPlan, link_index: int) -> int:
    """Return the index of a link's request, or INVALID_INDEX.

    :param plan: The plan.
    :param link_index: The link.
    """
    request_index = plan.request_indices[link_index]
    is_valid = request_index < plan.header[0].request_count and plan.requests[request_index].link_index == link_index
    return request_index if is_valid else INVALID_INDEX


@inline_kernel
def _start_plan(gnb: GnbState, plan: JointPlan) -> None:
    occasion = gnb.occasion[0]
    header = plan.header[0]
    header.pdcch_slot = occasion.pdcch_slot
    header.start_tick = occasion.start_tick
    header.direction = occasion.direction
    header.allows_type0 = occasion.allows_type0
    header.is_complete = False
    header.request_count = 0
    header.coupling_row_length = len(gnb.links) if occasion.direction == DL else len(plan.cells)
    for cell in plan.cells:
        cell.first_request_index = INVALID_INDEX
    for rbg_index in range(len(plan.entry_counts)):
        plan.entry_counts[rbg_index] = 0


@kernel
def _request_retx(gnb: GnbState, grants: SlotGrants, plan: JointPlan, link_index: int) -> None:
    """Request a link's retransmission, unless that is not due and other data of the link is."""
    link = gnb.links[link_index]
    weight = plan.retx_weights[link_index]
    if not weight.is_due and (gnb.occasion[0].is_preempting or find_due_flow(gnb, plan, link_index) != INVALID_INDEX):
        return
    request = _append_request(gnb, plan, link_index)
    request.is_retx = True
    request.max_prbs = link.retx_prbs
    request.quota_index = gnb.flows[link.retx_flow_index].quota_index
    request.phase = FORCED_SLA if weight.is_due else FORCED_BEST_EFFORT
    request.bit_value = _compute_due_bit_value(plan, weight) if weight.is_due else weight.bit_value
    _describe_link(gnb, grants, plan, request)


@inline_kernel
def _compute_due_bit_value(plan: JointPlan, weight: Weight) -> float:
    lead_levels = max(plan.header[0].max_priority_level - weight.priority_level, 0.0)
    return weight.bit_value * (1 + lead_levels) ** _PRIORITY_EXPONENT


@kernel
def _append_request(gnb: GnbState, plan: JointPlan, link_index: int) -> Request:
    """Add a request that asks for nothing, and its couplings with the other cells."""
    header = plan.header[0]
    link = gnb.links[link_index]
    cell = plan.cells[link.cell_index]
    request_index = header.request_count
    header.request_count += 1
    plan.request_indices[link_index] = request_index
    request = plan.requests[request_index]
    request.link_index = link_index
    request.cell_index = link.cell_index
    source_index = link.cell_index if link.direction == DL else request_index
    request.first_coupling_index = source_index * header.coupling_row_length
    request.victim_index = request_index if link.direction == DL else link.cell_index
    request.next_request_index = cell.first_request_index
    cell.first_request_index = request_index

    request.phase = UNPLANNED
    request.is_retx = False
    request.has_cg = False
    request.bit_value = plan.bit_values[link_index]
    request.demand_bits = np.inf
    max_efficiency = gnb.tables.efficiency[link.profile_index, get_offset_index(0.0), MAX_CQI]
    request.max_sinr = compute_shannon_sinr(max_efficiency)
    request.full_power_prbs = link.full_power_prbs
    request.rbg_mask = 0
    request.planned_prbs = 0
    request.planned_bits = 0.0

    for cell_index, snr in enumerate(plan.neighbour_snrs[link_index]):
        if link.direction == DL:
            plan.couplings[cell_index * header.coupling_row_length + request_index] = snr
        else:
            plan.couplings[request.first_coupling_index + cell_index] = snr
    return request


@kernel
def _describe_link(gnb: GnbState, grants: SlotGrants, plan: JointPlan, request: Request) -> None:
    """Complete the latest request with the length, the DCI and the link adaptation of its link's grant."""
    request_index = plan.header[0].request_count - 1
    link_index = request.link_index
    grant = grants.links[link_index]
    request.time_index = grant.time_index
    request.olla_flow_index = grant.olla_flow_index
    request.aggregation_level = gnb.links[link_index].aggregation_level
    request.re_per_prb = gnb.times[grant.time_index].re_per_prb * grant.layers
    request.current_bit_value = request.bit_value
    plan.bit_values[link_index] = request.bit_value
    floor = plan.parameters[0].interference_floor
    hop_count = 2 if grant.allocation == HOPPING else 1
    for rbg_index, efficiency in enumerate(grants.efficiency[link_index]):
        interference = (1 + floor) * plan.csi_interference[link_index, rbg_index]
        plan.signals[request_index, rbg_index] = compute_shannon_sinr(max(efficiency, 1)) * interference
        plan.configured_prbs[request_index, rbg_index] = grants.rbg_prbs[link_index, rbg_index] / hop_count
