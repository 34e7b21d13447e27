"""The grants that the selected flow could get. Each MCS option has a plan, with the PRBs that it is then given."""

from sb3_nr._jit.decorators import inline_kernel, kernel
from sb3_nr.mac.allocator import (
    MAX_RUN_RBGS,
    allocate_best_rbgs,
    allocate_planned_prbs,
    find_run_within_quotas,
    get_available_prbs,
    release_for_replacement,
)
from sb3_nr.mac.gnb_state import LATEST_REPORT, GnbState, has_deadline
from sb3_nr.mac.grant import TYPE0, Grant
from sb3_nr.mac.placement import begin_run_search
from sb3_nr.mac.resource_grid import SlotGrants, take_grant_prbs
from sb3_nr.mac.transport_block import compute_mcs_and_tbs, count_flow_bits, set_explicit_mcs, set_time_allocation
from sb3_nr.schedulers.cell.decision_process.state import Candidate, DecisionState

_SIMILAR_SINR_DB = 0.75  # RBGs whose predicted SINR is this close to the best one's are planned together
_DIVERSITY_GAIN = 0.2  # of a split grant, as in `sb3_nr.mac.placement.find_best_run`


@kernel
def begin_planning(gnb: GnbState, grants: SlotGrants, state: DecisionState, candidate: Candidate) -> None:
    """Set the limits of the selected flow's plans, and release its link's PRBs until `end_planning`.

    Where grants can be whole RBGs, it may have as many PRBs as the free RBGs that are similar to its best one, unless
    no other candidate competes.

    :param gnb: The gNB's state.
    :param grants: The grants so far.
    :param state: The state of the decision process.
    :param candidate: The selected flow.
    """
    decision = state.decision[0]
    flow = gnb.flows[candidate.flow_index]
    grant = grants.links[flow.link_index]
    rbg_count, planned_prbs = _list_planned_rbgs(gnb, grants, state, candidate)
    available_prbs = get_available_prbs(gnb, grants, candidate.flow_index)
    max_prbs = grant.prb_count + available_prbs
    decision.target_bits = flow.queued_bits
    if not decision.is_uncontested:
        # Beyond `full_power_prbs` each PRB adds fewer bits, so a contested grant at most doubles in one step.
        max_prbs = int(min(max_prbs, max(gnb.links[flow.link_index].full_power_prbs, 2 * grant.prb_count, 1)))
        if candidate.has_due_time and not has_deadline(flow):  # data beyond a guaranteed rate is best effort
            decision.target_bits = candidate.due_bits

    decision.max_used_prbs = release_for_replacement(gnb, grants, flow.link_index, available_prbs)
    decision.max_run_prbs = min(max_prbs, decision.max_used_prbs, begin_run_search(gnb, grants, flow.link_index))
    decision.max_rbg_prbs = 0
    if not gnb.occasion[0].allows_type0:
        return
    decision.max_run_prbs = min(decision.max_run_prbs, grant.prb_count + planned_prbs)
    whole_rbg_count = 0
    for rbg_index in state.planned_rbgs[:rbg_count]:
        rbg = grants.rbgs[rbg_index]
        if rbg.free_prbs == rbg.end_prb - rbg.first_prb and decision.max_rbg_prbs + rbg.free_prbs <= max_prbs:
            state.planned_rbgs[whole_rbg_count] = rbg_index
            whole_rbg_count += 1
            decision.max_rbg_prbs += rbg.free_prbs
    if decision.max_rbg_prbs > grant.prb_count and not decision.is_uncontested:
        decision.max_run_prbs = min(decision.max_run_prbs, decision.max_rbg_prbs)  # a longer run has worse PRBs


@inline_kernel
def end_planning(gnb: GnbState, grants: SlotGrants, link_index: int) -> None:
    """Give a link back the PRBs that `begin_planning` has released.

    :param gnb: The gNB's state.
    :param grants: The grants so far.
    :param link_index: The selected flow's link.
    """
    if grants.links[link_index].prb_count:
        take_grant_prbs(gnb, grants, link_index)


@inline_kernel
def find_min_prbs(gnb: GnbState, grants: SlotGrants, state: DecisionState, flow_index: int, mcs: int) -> int:
    """Return the fewest PRBs that hold `target_bits` of a flow at an MCS, from those of its grant up to the limits.

    :param gnb: The gNB's state.
    :param grants: The grants after `begin_planning`, with the length that the plan is to have.
    :param state: The state of the decision process.
    :param flow_index: The selected flow.
    :param mcs: The MCS.
    """
    decision = state.decision[0]
    link_index = gnb.flows[flow_index].link_index
    grant = grants.links[link_index]
    tbs_bits = gnb.tables.tbs_bits[gnb.links[link_index].profile_index, grant.tdra_index, mcs]
    min_prbs = max(grant.prb_count, 1)
    max_prbs = max(decision.max_run_prbs, decision.max_rbg_prbs, min_prbs)
    spare_bits = count_flow_bits(gnb, grants, flow_index, max_prbs, tbs_bits[max_prbs]) - decision.target_bits
    if spare_bits < 0:
        return max_prbs
    # A block's size is nearly proportional to its PRBs, so this estimate is seldom off by more than 1.
    prb_count = max(max_prbs - int(max_prbs * spare_bits / tbs_bits[max_prbs]), min_prbs)
    while count_flow_bits(gnb, grants, flow_index, prb_count, tbs_bits[prb_count]) < decision.target_bits:
        prb_count += 1
    while prb_count > min_prbs:
        if count_flow_bits(gnb, grants, flow_index, prb_count - 1, tbs_bits[prb_count - 1]) < decision.target_bits:
            break
        prb_count -= 1
    return prb_count


@kernel
def plan_prbs(
    gnb: GnbState, grants: SlotGrants, state: DecisionState, flow_index: int, prb_count: int, plan: Grant
) -> None:
    """Find the best legal set of at least `prb_count` PRBs for the selected flow.

    :param gnb: The gNB's state.
    :param grants: The grants after `begin_planning`, with the length that the plan is to have.
    :param state: The state of the decision process.
    :param flow_index: The selected flow.
    :param prb_count: The result of `find_min_prbs`.
    :param plan: Receives the grant, without an MCS. It has the link's present PRBs, if they are that many.
    """
    decision = state.decision[0]
    grant = grants.links[gnb.flows[flow_index].link_index]
    plan.time_index = grant.time_index
    plan.allocation = grant.allocation
    plan.first_prb = grant.first_prb
    plan.hop_offset_prbs = grant.hop_offset_prbs
    plan.rbg_mask = grant.rbg_mask
    plan.prb_count = grant.prb_count
    if prb_count == grant.prb_count:
        return

    # A run wastes no PRBs on a small block, but whole RBGs can be the best ones wherever those lie.
    is_large = prb_count > MAX_RUN_RBGS * grants.rbgs[0].end_prb
    prefers_rbgs = prb_count == decision.max_rbg_prbs or (is_large and prb_count < decision.max_rbg_prbs)
    if prefers_rbgs or prb_count > decision.max_run_prbs:
        plan.allocation = TYPE0
        plan.rbg_mask = 0
        plan.prb_count = 0
        for rbg_index in state.planned_rbgs:
            plan.rbg_mask |= 1 << rbg_index
            plan.prb_count += grants.rbgs[rbg_index].free_prbs
            if plan.prb_count >= prb_count:
                return
    diversity_gain = _DIVERSITY_GAIN if decision.is_split else 0.0
    run = find_run_within_quotas(gnb, grants, flow_index, prb_count, decision.max_used_prbs, diversity_gain)
    plan.allocation = run.allocation
    plan.first_prb = run.first_prb
    plan.hop_offset_prbs = run.hop_offset_prbs
    plan.prb_count = prb_count


@inline_kernel
def allocate_mcs_option(gnb: GnbState, grants: SlotGrants, state: DecisionState, flow_index: int, action: int) -> None:
    """Make the grant of an MCS option.

    :param gnb: The gNB's state.
    :param grants: The grants so far.
    :param state: The state of the decision process.
    :param flow_index: The selected flow.
    :param action: The index of the option.
    """
    link_index = gnb.flows[flow_index].link_index
    plan = state.plans[action]
    set_time_allocation(gnb, grants, link_index, plan.time_index)
    if plan.prb_count > grants.links[link_index].prb_count:
        # The MCS and the PRBs change in one step, since a lower MCS on the old PRBs would take bits from other flows.
        grants.links[link_index].explicit_mcs = plan.mcs
        allocate_planned_prbs(gnb, grants, flow_index, plan)
    set_explicit_mcs(gnb, grants, flow_index, plan.mcs)  # the feedback goes to the OLLA of `link_estimates`
    state.estimates.links[link_index].has_mcs = True
    state.estimates.links[link_index].margin_db = state.mcs_options[action].margin_db


@kernel
def allocate_error_free_grant(gnb: GnbState, grants: SlotGrants, state: DecisionState, candidate: Candidate) -> None:
    """Give the selected flow its best PRBs within the limits of a plan, at the MCS that its link's reports give.

    :param gnb: The gNB's state.
    :param grants: The grants so far.
    :param state: The state of the decision process.
    :param candidate: The selected flow.
    """
    decision = state.decision[0]
    link_index = gnb.flows[candidate.flow_index].link_index
    begin_planning(gnb, grants, state, candidate)
    end_planning(gnb, grants, link_index)
    prb_count = max(decision.max_run_prbs, decision.max_rbg_prbs, 1)
    efficiency_sum = prb_count * grants.efficiency[link_index, candidate.rbg_index]
    _, tbs_bits = compute_mcs_and_tbs(gnb, grants, link_index, prb_count, efficiency_sum)
    other_flows_bits = grants.links[link_index].allocated_bits - grants.flows[candidate.flow_index].allocated_bits
    allocate_best_rbgs(gnb, grants, candidate.flow_index, min(decision.target_bits, tbs_bits - other_flows_bits))


@kernel
def _list_planned_rbgs(
    gnb: GnbState, grants: SlotGrants, state: DecisionState, candidate: Candidate
) -> tuple[int, int]:
    """List the link's whole RBGs and then the best free ones, set `is_split`, and count those RBGs and free PRBs."""
    decision = state.decision[0]
    flow = gnb.flows[candidate.flow_index]
    grant = grants.links[flow.link_index]
    estimate = state.estimates.links[flow.link_index]
    cqi_sinrs_db = gnb.tables.cqi_sinr_db[gnb.links[flow.link_index].profile_index]
    cqis = gnb.cqi[flow.link_index, LATEST_REPORT]
    tolerance_db = _SIMILAR_SINR_DB
    if has_deadline(flow):  # diversity matters more than a difference within the prediction error
        tolerance_db = max(tolerance_db, estimate.sinr_std_db)

    planned_count = 0
    for rbg_index in range(len(cqis)):
        if grant.rbg_mask >> rbg_index & 1:
            state.planned_rbgs[planned_count] = rbg_index
            planned_count += 1

    # Each pass adds the free RBGs of one CQI, starting at the best RBG, and finds the next lower CQI.
    planned_prbs = 0
    similar_count = 0
    cqi = 0
    for rbg_index in range(len(cqis)):
        cqi = max(cqi, cqis[rbg_index] * min(grants.rbgs[rbg_index].free_prbs, 1))
    while cqi:
        is_similar = estimate.csi_correlation * (cqi_sinrs_db[candidate.cqi] - cqi_sinrs_db[cqi]) < tolerance_db
        needs_more_rbgs = gnb.occasion[0].allows_type0 or similar_count < 2  # a run needs only `is_split`
        if not (needs_more_rbgs and (is_similar or decision.is_uncontested)):
            break
        next_cqi = 0
        rbg_index = candidate.rbg_index
        for _ in range(len(cqis)):  # without branches, which would be mispredicted
            free_prbs = grants.rbgs[rbg_index].free_prbs
            free_cqi = cqis[rbg_index] * min(free_prbs, 1)
            is_added = free_cqi == cqi
            state.planned_rbgs[planned_count] = rbg_index
            planned_count += is_added
            planned_prbs += free_prbs * is_added
            similar_count += is_similar & is_added
            next_cqi = max(next_cqi, free_cqi * (free_cqi < cqi))
            rbg_index = rbg_index + 1 if rbg_index + 1 < len(cqis) else 0
        cqi = next_cqi
    decision.is_split = has_deadline(flow) and similar_count > 1
    return planned_count, planned_prbs
