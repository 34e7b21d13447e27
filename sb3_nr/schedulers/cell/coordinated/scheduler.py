"""The policy of `coordinated`: the metrics and the margins of `tuned` weight the joint plan, and set its MCSs."""

import math

import numpy as np

from sb3_nr._jit.decorators import inline_kernel, kernel
from sb3_nr._jit.records import create_parameter_record
from sb3_nr.mac.allocator import UNLIMITED_BITS, allocate_best_rbgs
from sb3_nr.mac.gnb_state import INVALID_INDEX, GnbState, has_deadline
from sb3_nr.mac.link_adaptation import EFFICIENCY_STEPS
from sb3_nr.mac.resource_grid import SlotGrants, restrict_to_rbgs, unrestrict_rbgs
from sb3_nr.mac.retransmission import allocate_retx
from sb3_nr.schedulers.cell.average_load import update_average_load
from sb3_nr.schedulers.cell.compiled_scheduler import CompiledScheduler
from sb3_nr.schedulers.cell.coordinated.parameters import DEFAULT_PARAMETERS, CoordinatedParameters, ValueParameters
from sb3_nr.schedulers.cell.grant_length import record_grant_lengths, select_grant_lengths
from sb3_nr.schedulers.cell.joint.execution import list_planned_requests
from sb3_nr.schedulers.cell.joint.plan import FORCED_BEST_EFFORT, JointPlan, Request, Weight, create_joint_plan
from sb3_nr.schedulers.cell.joint.requests import (
    begin_requests,
    find_due_flow,
    find_request,
    is_plan_current,
    request_new_data,
)
from sb3_nr.schedulers.cell.tuned import TunedScheduler
from sb3_nr.schedulers.cell.tuned.mcs_margin import credit_expected_nacks
from sb3_nr.schedulers.cell.tuned.priorities import MAX_WAIT_SLOTS, split_priority_metric, update_priority_metrics
from sb3_nr.schedulers.cell.tuned.scheduler import allocate_min_quotas, sum_weighted_prbs
from sb3_nr.schedulers.cell.tuned.state import NOT_ELIGIBLE, TunedState, create_tuned_state
from sb3_nr.schedulers.cell.tuned.urgent_packets import prepare_link_adaptation

_MAX_BEST_EFFORT_FACTOR = 100.0  # limits the value of the bits of a flow whose average rate is near 0


def create_coordinated_scheduler(
    gnb: GnbState, parameters: CoordinatedParameters = DEFAULT_PARAMETERS
) -> CompiledScheduler:
    """Create the scheduler `coordinated`. In a single cell it is `tuned`.

    :param gnb: The gNB's state of a run that has not started.
    :param parameters: Its constants in a layout.
    """
    if gnb.config["cell_count"][0] == 1:
        return TunedScheduler(gnb)
    return CompiledScheduler(
        _schedule_occasion,
        create_tuned_state(gnb, parameters.tuned),
        create_parameter_record(parameters.values),
        create_joint_plan(gnb, parameters.joint),
    )


@kernel
def _schedule_occasion(
    gnb: GnbState, grants: SlotGrants, tuned: TunedState, value_parameters: np.ndarray, plan: JointPlan
) -> None:
    if gnb.occasion[0].is_preview:
        select_grant_lengths(gnb, grants, tuned.lengths)
        update_priority_metrics(gnb, grants, tuned)
        _add_requests(gnb, grants, tuned, value_parameters[0], plan)
        return
    if not is_plan_current(gnb, plan):
        return

    sla_prbs = 0.0
    for request_index in plan.order[: list_planned_requests(gnb, grants, plan)]:
        request = plan.requests[request_index]
        _allocate_request(gnb, grants, plan, request)
        if request.phase < FORCED_BEST_EFFORT:
            sla_prbs = sum_weighted_prbs(gnb, grants)
    allocate_min_quotas(gnb, grants, tuned)  # a slice's minimum holds whatever the neighbours lose
    update_average_load(gnb, tuned.loads, sla_prbs)
    credit_expected_nacks(grants, tuned)
    record_grant_lengths(gnb, grants, tuned.lengths)


@kernel
def _add_requests(
    gnb: GnbState, grants: SlotGrants, tuned: TunedState, parameters: ValueParameters, plan: JointPlan
) -> None:
    active_flows = gnb.active_flows[: gnb.occasion[0].active_flow_count]
    for flow_index in active_flows:
        tuned_flow = tuned.flows[flow_index]
        layers = gnb.links[gnb.flows[flow_index].link_index].layers
        rate_ratio = tuned_flow.best_effort_weight * tuned_flow.carrier_bits / (layers * MAX_WAIT_SLOTS)
        _set_weight(tuned, parameters, tuned_flow.priority_metric, rate_ratio, plan.flow_weights[flow_index])
        plan.flow_weights[flow_index].due_bits = tuned_flow.sla_bits
    for link_index in gnb.retx_links[: gnb.occasion[0].retx_link_count]:
        _set_weight(
            tuned, parameters, tuned.links[link_index].retx_priority_metric, np.inf, plan.retx_weights[link_index]
        )

    begin_requests(gnb, grants, tuned.lengths, plan)
    for flow_index in active_flows:
        link_index = gnb.flows[flow_index].link_index
        if find_request(plan, link_index) == INVALID_INDEX:
            if find_due_flow(gnb, plan, link_index) != INVALID_INDEX and not grants.links[link_index].is_error_free:
                _apply_margin(gnb, grants, tuned, link_index)
            request_new_data(gnb, grants, plan, link_index, tuned.links[link_index].is_postponed != 0)


@inline_kernel
def _set_weight(
    tuned: TunedState, parameters: ValueParameters, metric: float, rate_ratio: float, weight: Weight
) -> None:
    """Convert a priority metric or, if that is NOT_ELIGIBLE, the carrier's rate over the flow's average rate."""
    weight.is_due = metric != NOT_ELIGIBLE
    if weight.is_due:
        weight.priority_level, metric = split_priority_metric(metric)
        metric -= tuned.parameters[0].efficiency_weight * math.log(EFFICIENCY_STEPS)  # keeps the values near 1
        weight.bit_value = math.exp(parameters.metric_scale * metric)
    else:
        weight.bit_value = parameters.best_effort_value * min(rate_ratio, _MAX_BEST_EFFORT_FACTOR)


@inline_kernel
def _apply_margin(gnb: GnbState, grants: SlotGrants, tuned: TunedState, link_index: int) -> None:
    for flow_index in range(gnb.links[link_index].first_flow_index, gnb.links[link_index].end_flow_index):
        if grants.flows[flow_index].pending_bits and has_deadline(gnb.flows[flow_index]):
            prepare_link_adaptation(gnb, grants, tuned, flow_index)
            return


@kernel
def _allocate_request(gnb: GnbState, grants: SlotGrants, plan: JointPlan, request: Request) -> None:
    link_index = request.link_index
    link = gnb.links[link_index]
    restrict_to_rbgs(grants, link_index, request.rbg_mask)
    if request.is_retx:
        allocate_retx(gnb, grants, link_index)
    else:
        for flow_index in range(link.first_flow_index, link.end_flow_index):
            weight = plan.flow_weights[flow_index]
            if grants.flows[flow_index].pending_bits == 0:
                continue
            if request.phase > FORCED_BEST_EFFORT:
                allocate_best_rbgs(gnb, grants, flow_index, UNLIMITED_BITS)
            elif weight.is_due:
                allocate_best_rbgs(gnb, grants, flow_index, weight.due_bits)
    unrestrict_rbgs(grants)
    if request.is_retx:  # if it did not fit into its planned RBGs
        allocate_retx(gnb, grants, link_index)
