"""`learned` in a layout: the network's scores weight the joint plan, and it selects the MCS of each planned grant."""

import math

import numpy as np

from sb3_nr._jit.decorators import inline_kernel, kernel
from sb3_nr._jit.mlp import MAX_BATCH_SIZE, CompiledMlp
from sb3_nr.mac.allocator import UNLIMITED_BITS
from sb3_nr.mac.gnb_state import INVALID_INDEX, LATEST_REPORT, GnbState, has_deadline
from sb3_nr.mac.link_adaptation import get_offset_index
from sb3_nr.mac.quotas import get_missing_min_prbs
from sb3_nr.mac.resource_grid import SlotGrants, restrict_to_rbgs, unrestrict_rbgs
from sb3_nr.schedulers.cell.compiled_scheduler import CompiledScheduler
from sb3_nr.schedulers.cell.decision_process.candidates import begin_occasion, end_occasion
from sb3_nr.schedulers.cell.decision_process.feature_extraction import write_candidate_row
from sb3_nr.schedulers.cell.decision_process.link_estimates import estimate_sinr_db
from sb3_nr.schedulers.cell.decision_process.state import FLOW_SCORE_SCALE, DecisionState, create_decision_state
from sb3_nr.schedulers.cell.decision_process.steps import can_be_served, serve_candidate, update_best_rbg
from sb3_nr.schedulers.cell.joint.execution import list_planned_requests
from sb3_nr.schedulers.cell.joint.parameters import JointParameters
from sb3_nr.schedulers.cell.joint.plan import FORCED_BEST_EFFORT, JointPlan, create_joint_plan
from sb3_nr.schedulers.cell.joint.requests import begin_requests, find_request, is_plan_current, request_new_data
from sb3_nr.schedulers.cell.learned import (
    LearnedScheduler,
    reads_neighbour_features,
    score_changed_rows,
    select_best_action,
)

_MAX_LOG_VALUE = 30.0  # keeps a bit's value finite and above 0, whatever the network
# The plan assumes a margin of this many dB plus this many standard deviations of the predicted SINR.
_PLAN_MARGIN_DB = 1.0
_PLAN_MARGIN_STD_COUNT = 0.3
_MAX_EXCESS_SINR = 2.0  # an RBG's SINR counts up to this multiple of what the highest MCS requires
_ALL_RBGS = -1  # as a mask


def create_joint_learned_scheduler(gnb: GnbState, mlp: CompiledMlp) -> CompiledScheduler:
    """Create the scheduler of a refined model. It plans jointly in a layout, unless the model mutes RBGs by itself.

    :param gnb: The gNB's state of a run that has not started.
    :param mlp: The network. In a layout, the score of a candidate gives the value of its bits.
    """
    if gnb.config["cell_count"][0] == 1 or reads_neighbour_features(mlp):
        return LearnedScheduler(gnb, mlp)
    plan = create_joint_plan(gnb, JointParameters())
    state = create_decision_state(gnb)
    state.estimates.links["max_plan_gain_db"] = 10 * np.log10(plan.csi_interference.mean(axis=1))
    return CompiledScheduler(_schedule_occasion, state, mlp.copy(), plan)


@kernel
def _schedule_occasion(
    gnb: GnbState, grants: SlotGrants, state: DecisionState, mlp: CompiledMlp, plan: JointPlan
) -> None:
    begin_occasion(gnb, grants, state)
    if gnb.occasion[0].is_preview:
        _set_weights(gnb, grants, state, mlp, plan)
        _add_requests(gnb, grants, state, plan)
        return

    state.decision[0].is_uncontested = True  # the plan has divided the RBGs
    if is_plan_current(gnb, plan):
        for request_index in plan.order[: list_planned_requests(gnb, grants, plan)]:
            request = plan.requests[request_index]
            _serve_request(gnb, grants, state, mlp, plan, request_index, request.rbg_mask)
            if request.is_retx:  # if it did not fit into its planned RBGs
                _serve_request(gnb, grants, state, mlp, plan, request_index, _ALL_RBGS)
    if len(grants.quotas) > 1 and not gnb.occasion[0].is_preempting:
        _serve_min_quotas(gnb, grants, state, mlp)
    end_occasion(gnb, grants, state)


@kernel
def _set_weights(gnb: GnbState, grants: SlotGrants, state: DecisionState, mlp: CompiledMlp, plan: JointPlan) -> None:
    """Score all candidates. The `priority` of one that is not at risk is the highest value among those that are due."""
    candidate_count = state.decision[0].candidate_count
    default_priority = 0
    for candidate_index, candidate in enumerate(state.candidates[:candidate_count]):
        update_best_rbg(gnb, grants, candidate, False)
        candidate.rbg_index = max(candidate.rbg_index, 0)  # a configured grant that cannot grow needs a value too
        write_candidate_row(gnb, grants, state, candidate_index)
        if candidate.has_due_time:
            default_priority = max(default_priority, gnb.flows[candidate.flow_index].priority)
    for first_index in range(0, candidate_count, MAX_BATCH_SIZE):
        end_index = min(first_index + MAX_BATCH_SIZE, candidate_count)
        score_changed_rows(state, mlp, state.candidate_order[first_index:end_index])

    for candidate_index, candidate in enumerate(state.candidates[:candidate_count]):
        flow = gnb.flows[candidate.flow_index]
        weight = plan.retx_weights[flow.link_index] if candidate.is_retx else plan.flow_weights[candidate.flow_index]
        weight.bit_value = math.exp(
            min(max(state.scores[candidate_index] / FLOW_SCORE_SCALE, -_MAX_LOG_VALUE), _MAX_LOG_VALUE)
        )
        weight.is_due = candidate.has_due_time and not candidate.is_closed
        weight.priority_level = flow.priority if candidate.is_at_risk else default_priority
        weight.due_bits = UNLIMITED_BITS if has_deadline(flow) else candidate.due_bits


@kernel
def _add_requests(gnb: GnbState, grants: SlotGrants, state: DecisionState, plan: JointPlan) -> None:
    """Request each link's data at the spectral efficiencies of its predicted SINRs, with a small margin."""
    begin_requests(gnb, grants, state.lengths, plan)
    for flow_index in gnb.active_flows[: gnb.occasion[0].active_flow_count]:
        link_index = gnb.flows[flow_index].link_index
        if find_request(plan, link_index) != INVALID_INDEX:
            continue
        link = gnb.links[link_index]
        estimate = state.estimates.links[link_index]
        if not grants.links[link_index].is_error_free:
            margin_db = _PLAN_MARGIN_DB + _PLAN_MARGIN_STD_COUNT * estimate.sinr_std_db
            for rbg_index, cqi in enumerate(gnb.cqi[link_index, LATEST_REPORT]):
                reported_sinr_db = gnb.tables.cqi_sinr_db[link.profile_index, cqi]
                sinr_db = estimate_sinr_db(link, estimate, reported_sinr_db)
                offset_index = get_offset_index(sinr_db - margin_db - reported_sinr_db)
                grants.efficiency[link_index, rbg_index] = gnb.tables.efficiency[link.profile_index, offset_index, cqi]
        request_new_data(gnb, grants, plan, link_index, False)


@kernel
def _serve_request(
    gnb: GnbState,
    grants: SlotGrants,
    state: DecisionState,
    mlp: CompiledMlp,
    plan: JointPlan,
    request_index: int,
    rbg_mask: int,
) -> None:
    """Serve the candidates that a request stands for, within some RBGs."""
    decision = state.decision[0]
    request = plan.requests[request_index]
    estimate = state.estimates.links[request.link_index]
    restrict_to_rbgs(grants, request.link_index, rbg_mask)
    decision.withheld_prbs = grants.totals[0].free_prbs
    for rbg in grants.rbgs:
        decision.withheld_prbs -= rbg.free_prbs
    estimate.plan_gain_db = _compute_plan_gain_db(plan, request_index)
    for candidate_index, candidate in enumerate(state.candidates[: decision.candidate_count]):
        if gnb.flows[candidate.flow_index].link_index != request.link_index or candidate.is_retx != request.is_retx:
            continue
        if candidate.has_due_time or request.phase >= FORCED_BEST_EFFORT:
            _make_grant(gnb, grants, state, mlp, candidate_index)
    unrestrict_rbgs(grants)
    decision.withheld_prbs = 0
    estimate.plan_gain_db = 0.0


@kernel
def _serve_min_quotas(gnb: GnbState, grants: SlotGrants, state: DecisionState, mlp: CompiledMlp) -> None:
    """Serve the candidates of each slice until it has its minimum quota, which holds whatever the neighbours lose."""
    state.decision[0].is_uncontested = False
    for candidate_index in state.candidate_order[: state.decision[0].candidate_count]:
        quota_index = gnb.flows[state.candidates[candidate_index].flow_index].quota_index
        while get_missing_min_prbs(grants.quotas[quota_index]) and _make_grant(
            gnb, grants, state, mlp, candidate_index
        ):
            pass


@kernel
def _make_grant(
    gnb: GnbState, grants: SlotGrants, state: DecisionState, mlp: CompiledMlp, candidate_index: int
) -> bool:
    """Make a candidate's grant at the MCS with the highest score, and return whether the candidate could be served."""
    candidate = state.candidates[candidate_index]
    candidate.rbg_index = INVALID_INDEX  # other RBGs are hidden than at its last search
    if not can_be_served(gnb, grants, state, candidate):
        return False
    serve_candidate(gnb, grants, state, candidate_index, INVALID_INDEX)
    if state.decision[0].selected_index != INVALID_INDEX:
        serve_candidate(gnb, grants, state, candidate_index, select_best_action(state, mlp))
    return True


@inline_kernel
def _compute_plan_gain_db(plan: JointPlan, request_index: int) -> float:
    """Return the mean over a request's RBGs of the interference that CSI reports assume over the planned one."""
    request = plan.requests[request_index]
    gain_sum_db = 0.0
    rbg_count = 0
    for rbg_index, csi_interference in enumerate(plan.csi_interference[request.link_index]):
        if request.rbg_mask >> rbg_index & 1:
            min_interference = plan.signals[request_index, rbg_index] / (_MAX_EXCESS_SINR * request.max_sinr)
            interference = max(plan.interference[rbg_index, request.victim_index], min_interference)
            gain_sum_db += 10 * math.log10(csi_interference / interference)
            rbg_count += 1
    return gain_sum_db / rbg_count
