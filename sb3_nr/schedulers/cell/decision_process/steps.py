"""The steps of the decision process: preparing the next decision, and applying its action."""

from sb3_nr._jit.decorators import inline_kernel, kernel
from sb3_nr.mac.allocator import find_best_rbg, get_available_prbs
from sb3_nr.mac.gnb_state import INVALID_INDEX, LATEST_REPORT, GnbState
from sb3_nr.mac.pdcch import can_send_dci, is_scheduled_in_slot
from sb3_nr.mac.placement import find_longest_free_run
from sb3_nr.mac.resource_grid import SlotGrants, hide_rbg, unrestrict_rbgs
from sb3_nr.mac.retransmission import allocate_retx
from sb3_nr.schedulers.cell.decision_process.candidates import end_occasion, get_prb_weight, update_due_packet
from sb3_nr.schedulers.cell.decision_process.feature_extraction import write_candidate_row
from sb3_nr.schedulers.cell.decision_process.grant_plan import allocate_error_free_grant, allocate_mcs_option
from sb3_nr.schedulers.cell.decision_process.mcs_options import list_mcs_options
from sb3_nr.schedulers.cell.decision_process.muting import append_mute_action, count_candidate_actions
from sb3_nr.schedulers.cell.decision_process.state import MAX_ACTIONS, Candidate, DecisionState
from sb3_nr.schedulers.cell.grant_length import fits_length_limit
from sb3_nr.schedulers.cell.pdcch_budget import count_remaining_grants

_MAX_DUE_ACTIONS = MAX_ACTIONS - 4  # for candidates with a due time; the other actions are reserved for best effort
_ANY_PRIORITY = 1 << 62  # above every `priority`


@kernel
def prepare_decision(gnb: GnbState, grants: SlotGrants, state: DecisionState) -> int:
    """Advance to the occasion's next decision that has several actions. A sole action is applied at once.

    :param gnb: The gNB's state.
    :param grants: The grants so far.
    :param state: The state of the decision process.
    :return: The number of actions, or 0 if the occasion is complete.
    """
    decision = state.decision[0]
    while True:
        is_flow_decision = decision.selected_index == INVALID_INDEX
        if is_flow_decision:
            _list_candidates(gnb, grants, state)
            if decision.action_count > 1 or decision.sees_neighbours:
                _complete_flow_decision(gnb, grants, state)
        if decision.action_count != 1:
            break
        apply_action(gnb, grants, state, 0)

    if decision.action_count == 0:
        if decision.sees_neighbours:
            unrestrict_rbgs(grants)
        end_occasion(gnb, grants, state)
    return decision.action_count


@inline_kernel
def _complete_flow_decision(gnb: GnbState, grants: SlotGrants, state: DecisionState) -> None:
    decision = state.decision[0]
    for candidate_index in state.row_indices[: decision.action_count]:
        if state.candidates[candidate_index].is_row_stale:
            write_candidate_row(gnb, grants, state, candidate_index)
    if decision.sees_neighbours and decision.action_count:
        append_mute_action(gnb, grants, state)


@kernel
def apply_action(gnb: GnbState, grants: SlotGrants, state: DecisionState, action: int) -> None:
    """Apply an action of the current decision. Selecting a flow starts its MCS decision, unless its link is error-free.

    :param gnb: The gNB's state.
    :param grants: The grants so far.
    :param state: The state of the decision process.
    :param action: An index below `action_count`.
    """
    decision = state.decision[0]
    if decision.selected_index != INVALID_INDEX:
        serve_candidate(gnb, grants, state, decision.selected_index, action)
    elif action == count_candidate_actions(state):
        hide_rbg(grants, grants.rbgs[decision.mute_rbg_index])
    else:
        serve_candidate(gnb, grants, state, state.row_indices[action], INVALID_INDEX)


@kernel
def serve_candidate(
    gnb: GnbState, grants: SlotGrants, state: DecisionState, candidate_index: int, mcs_action: int
) -> None:
    """Make a candidate's grant, or start its MCS decision if it needs one.

    :param gnb: The gNB's state.
    :param grants: The grants so far.
    :param state: The state of the decision process.
    :param candidate_index: A candidate that `can_be_served`.
    :param mcs_action: The action of its MCS decision, or INVALID_INDEX before that decision.
    """
    decision = state.decision[0]
    candidate = state.candidates[candidate_index]
    link_index = gnb.flows[candidate.flow_index].link_index
    flow_grant = grants.flows[candidate.flow_index]
    grant = grants.links[link_index]
    initial_prbs = grant.prb_count
    initial_bits = flow_grant.allocated_bits

    if candidate.is_retx:
        allocate_retx(gnb, grants, link_index)
        candidate.is_closed = True
        decision.pending_slots -= candidate.service_time_slots
    else:
        if mcs_action != INVALID_INDEX:
            allocate_mcs_option(gnb, grants, state, candidate.flow_index, mcs_action)
        elif grant.is_error_free:
            allocate_error_free_grant(gnb, grants, state, candidate)
        else:
            list_mcs_options(gnb, grants, state, candidate)
            decision.selected_index = candidate_index
            return
        # A candidate whose selection gained nothing is closed, so that the occasion always ends.
        has_progress = grant.prb_count > initial_prbs or flow_grant.allocated_bits > initial_bits
        candidate.is_closed = not has_progress
        decision.selected_index = INVALID_INDEX
    if candidate.has_due_time:
        decision.due_prbs += (grant.prb_count - initial_prbs) * get_prb_weight(
            gnb, grants, gnb.flows[candidate.flow_index]
        )

    # The link's flows share one transport block, so the grant may have changed the queues of all of them.
    link = gnb.links[link_index]
    for flow_index in range(link.first_flow_index, link.end_flow_index):
        flow_candidate_index = state.flows[flow_index].candidate_index
        flow_candidate = state.candidates[flow_candidate_index]
        is_active = flow_candidate_index < gnb.occasion[0].active_flow_count and flow_candidate.flow_index == flow_index
        if is_active:
            flow_candidate.rbg_index = INVALID_INDEX  # the grant can grow into other RBGs than before
            update_due_packet(gnb, grants, state, flow_candidate, grants.flows[flow_index].allocated_bits)
            if not flow_candidate.has_due_time:
                flow_candidate.is_at_risk = False


@kernel
def _list_candidates(gnb: GnbState, grants: SlotGrants, state: DecisionState) -> None:
    """List the actions of a flow decision, in `candidate_order`.

    While a candidate is at risk, those with a higher `priority` value are left out. The remaining UE grants are
    reserved for the earliest due times, but best effort may compete for the last one.
    """
    decision = state.decision[0]
    candidate_order = state.candidate_order[: decision.candidate_count]
    remaining_ue_grants = count_remaining_grants(grants)
    if remaining_ue_grants == 1 and not decision.is_last_ue_grant:
        decision.is_last_ue_grant = True
        for candidate in state.candidates[: decision.candidate_count]:
            candidate.is_row_stale = True  # for the feature `idle_prbs`

    max_priority = _ANY_PRIORITY
    for candidate_index in candidate_order:
        candidate = state.candidates[candidate_index]
        priority = gnb.flows[candidate.flow_index].priority
        if candidate.is_at_risk and priority < max_priority and can_be_served(gnb, grants, state, candidate):
            max_priority = priority

    decision.action_count = 0
    decision.mute_rbg_index = INVALID_INDEX
    has_excluded_candidate = False
    for candidate_index in candidate_order:
        candidate = state.candidates[candidate_index]
        flow = gnb.flows[candidate.flow_index]
        needs_ue_grant = grants.links[flow.link_index].aggregation_level == 0
        is_over_limit = (
            needs_ue_grant and remaining_ue_grants <= 0 and not is_scheduled_in_slot(gnb, gnb.links[flow.link_index])
        )
        is_outranked = flow.priority > max_priority or is_over_limit
        max_action_count = _MAX_DUE_ACTIONS if candidate.has_due_time else MAX_ACTIONS
        if is_outranked and (candidate.has_due_time or not decision.is_last_ue_grant):
            has_excluded_candidate = True
        elif decision.action_count < max_action_count and can_be_served(gnb, grants, state, candidate):
            state.row_indices[decision.action_count] = candidate_index
            decision.action_count += 1
            if needs_ue_grant and candidate.has_due_time:
                remaining_ue_grants -= 1
    decision.is_uncontested = decision.action_count == 1 and not has_excluded_candidate


@inline_kernel
def can_be_served(gnb: GnbState, grants: SlotGrants, state: DecisionState, candidate: Candidate) -> bool:
    """Return whether a candidate can get PRBs. If so, its `rbg_index` and `cqi` are up to date afterwards.

    :param gnb: The gNB's state.
    :param grants: The grants so far.
    :param state: The state of the decision process.
    :param candidate: The candidate.
    """
    free_prbs = grants.totals[0].free_prbs
    if candidate.is_closed or free_prbs == 0:
        return False
    flow_index = candidate.flow_index
    if candidate.is_retx:
        link_index = gnb.flows[flow_index].link_index
        link = gnb.links[link_index]
        quota_index = gnb.flows[link.retx_flow_index].quota_index
        if free_prbs * gnb.occasion[0].re_per_prb < link.retx_min_re_count:
            return False
        if not fits_length_limit(gnb, grants, state.lengths, link_index):
            return False
        if grants.links[link_index].prb_count or not can_send_dci(gnb, grants, link_index, quota_index):
            return False
    elif grants.flows[flow_index].pending_bits <= 0 or get_available_prbs(gnb, grants, flow_index) <= 0:
        return False
    cqi = update_best_rbg(gnb, grants, candidate, state.decision[0].sees_neighbours != 0)
    return cqi > 0 or candidate.is_retx != 0  # a retransmission is sent even at CQI 0


@kernel
def update_best_rbg(gnb: GnbState, grants: SlotGrants, candidate: Candidate, sees_neighbours: bool) -> int:
    """Update a candidate's best free RBG, and return its CQI, or 0 if no RBG is free.

    :param gnb: The gNB's state.
    :param grants: The grants so far.
    :param candidate: The candidate.
    :param sees_neighbours: Whether its row depends on the RBG, and not only on the CQI.
    """
    if candidate.rbg_index == INVALID_INDEX or not grants.rbgs[candidate.rbg_index].free_prbs:
        link_index = gnb.flows[candidate.flow_index].link_index
        candidate.rbg_index = find_best_rbg(gnb, grants, link_index)
        if candidate.rbg_index == INVALID_INDEX:
            candidate.rbg_index = _find_rbg_to_move_to(gnb, grants, link_index)
        cqi = 0 if candidate.rbg_index == INVALID_INDEX else gnb.cqi[link_index, LATEST_REPORT, candidate.rbg_index]
        if cqi != candidate.cqi or sees_neighbours:
            candidate.cqi = cqi
            candidate.is_row_stale = True
    return candidate.cqi


@inline_kernel
def _find_rbg_to_move_to(gnb: GnbState, grants: SlotGrants, link_index: int) -> int:
    """Return a link's best free RBG if some free run is longer than its grant, and otherwise INVALID_INDEX."""
    best_rbg_index = INVALID_INDEX
    if find_longest_free_run(gnb, grants) > grants.links[link_index].prb_count:
        best_efficiency = -1
        for rbg_index, efficiency in enumerate(grants.efficiency[link_index]):
            if grants.rbgs[rbg_index].free_prbs and efficiency > best_efficiency:
                best_rbg_index = rbg_index
                best_efficiency = efficiency
    return best_rbg_index
