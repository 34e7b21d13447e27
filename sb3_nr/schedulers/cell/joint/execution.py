"""Prepares the grants that the joint plan has for the occasion's cell. The policy then makes them."""

from sb3_nr._jit.decorators import inline_kernel, kernel
from sb3_nr._jit.sorting import sort_indices
from sb3_nr.mac.gnb_state import INVALID_INDEX, GnbState
from sb3_nr.mac.link_adaptation import EFFICIENCY_STEPS
from sb3_nr.mac.resource_grid import SlotGrants
from sb3_nr.mac.transport_block import set_time_allocation
from sb3_nr.schedulers.cell.joint.plan import UNPLANNED, JointPlan
from sb3_nr.schedulers.cell.joint.planner import complete_plan, compute_efficiency
from sb3_nr.schedulers.cell.joint.requests import add_fixed_grants


@kernel
def list_planned_requests(gnb: GnbState, grants: SlotGrants, plan: JointPlan) -> int:
    """Complete the plan, and list in `plan.order` the occasion's requests with RBGs, by phase and then by value.

    Their links get the grant length of the request, and the spectral efficiencies under the planned interference.

    :param gnb: The gNB's state, at an occasion that is no preview.
    :param grants: The configured grants of the occasion.
    :param plan: A plan that `is_plan_current`.
    :return: The number of listed requests.
    """
    if not plan.header[0].is_complete:
        add_fixed_grants(gnb, plan)
        complete_plan(gnb, plan)
    occasion = gnb.occasion[0]
    request_count = 0
    request_index = plan.cells[occasion.cell_index].first_request_index
    while request_index != INVALID_INDEX:
        request = plan.requests[request_index]
        if request.phase != UNPLANNED and gnb.links[request.link_index].listed_occasion == occasion.sequence_number:
            if request.rbg_mask or len(grants.quotas) > 1:  # a minimum quota may give it other RBGs
                _apply_planned_interference(gnb, grants, plan, request_index)
            if request.rbg_mask:
                plan.order[request_count] = request_index
                plan.sort_keys[request_index] = request.phase + 1 / (2 + request.bit_value)
                request_count += 1
        request_index = request.next_request_index
    sort_indices(plan.order[:request_count], plan.sort_keys)
    return request_count


@inline_kernel
def _apply_planned_interference(gnb: GnbState, grants: SlotGrants, plan: JointPlan, request_index: int) -> None:
    request = plan.requests[request_index]
    link_index = request.link_index
    grant = grants.links[link_index]
    if grant.prb_count == 0:
        if request.time_index < gnb.occasion[0].end_time_index:
            set_time_allocation(gnb, grants, link_index, request.time_index)
        grant.olla_flow_index = request.olla_flow_index
    efficiency_sum = 0
    planned_rbg_count = 0
    for rbg_index in range(len(grants.rbgs)):
        sinr = plan.signals[request_index, rbg_index] / plan.interference[rbg_index, request.victim_index]
        grants.efficiency[link_index, rbg_index] = int(EFFICIENCY_STEPS * compute_efficiency(request, sinr)) + 1
        if request.rbg_mask >> rbg_index & 1:
            efficiency_sum += grants.efficiency[link_index, rbg_index]
            planned_rbg_count += 1
    if planned_rbg_count:
        grant.wideband_efficiency = efficiency_sum // planned_rbg_count
