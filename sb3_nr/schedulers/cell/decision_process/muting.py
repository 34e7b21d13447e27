"""The features that describe the other cells' grants, and the action that leaves an RBG empty for their sake."""

import math

from sb3_nr._jit.decorators import inline_kernel, kernel
from sb3_nr.mac.gnb_state import INVALID_INDEX, GnbState
from sb3_nr.mac.neighbours import estimate_interference, estimate_neighbour_loss
from sb3_nr.mac.resource_grid import SlotGrants
from sb3_nr.schedulers.cell.decision_process.features import FEATURE_LIMIT, NEIGHBOUR_LOSS_SCALE, FeatureRow
from sb3_nr.schedulers.cell.decision_process.state import MAX_ACTIONS, DecisionState


@kernel
def write_neighbour_features(gnb: GnbState, link_index: int, rbg_mask: int, row: FeatureRow) -> None:
    """Compute what a grant would suffer and cause, as means over its RBGs.

    :param gnb: The gNB's state.
    :param link_index: The link of the grant.
    :param rbg_mask: A bit for each of its RBGs.
    :param row: Receives the features.
    """
    interference_sum = 0.0
    loss_sum = 0.0
    rbg_count = 0
    for rbg_index in range(len(gnb.rbg_sizes)):
        if rbg_mask >> rbg_index & 1:
            interference_sum += estimate_interference(gnb, link_index, rbg_index)
            loss_sum += estimate_neighbour_loss(gnb, link_index, rbg_index)
            rbg_count += 1
    row.interference = min(math.log10(1 + interference_sum / max(rbg_count, 1)), FEATURE_LIMIT)
    row.neighbour_loss = min(loss_sum / max(rbg_count, 1) / NEIGHBOUR_LOSS_SCALE, FEATURE_LIMIT)


@kernel
def append_mute_action(gnb: GnbState, grants: SlotGrants, state: DecisionState) -> None:
    """Add to a flow decision the action that mutes the wholly free RBG in which the other cells would lose most.

    :param gnb: The gNB's state.
    :param grants: The grants so far.
    :param state: The state of the decision process, with at least one action, whose row is up to date.
    """
    decision = state.decision[0]
    first_row_index = state.row_indices[0]
    link_index = gnb.flows[state.candidates[first_row_index].flow_index].link_index
    max_loss = -1.0
    for rbg_index, rbg in enumerate(grants.rbgs):
        if rbg.free_prbs == rbg.end_prb - rbg.first_prb:
            loss = estimate_neighbour_loss(gnb, link_index, rbg_index)
            if loss > max_loss:
                max_loss = loss
                decision.mute_rbg_index = rbg_index
    if decision.mute_rbg_index == INVALID_INDEX:
        return
    row_index = len(state.rows) - 1
    state.rows[row_index] = state.rows[first_row_index]
    state.rows[row_index].is_mute = True
    write_neighbour_features(gnb, link_index, 1 << decision.mute_rbg_index, state.rows[row_index])
    state.scores[row_index] = math.nan
    decision.action_count = min(decision.action_count + 1, MAX_ACTIONS)
    state.row_indices[decision.action_count - 1] = row_index


@inline_kernel
def count_candidate_actions(state: DecisionState) -> int:
    """Return the number of a flow decision's actions that select a candidate. Any further one mutes an RBG.

    :param state: The state of the decision process.
    """
    return state.decision[0].action_count - (state.decision[0].mute_rbg_index != INVALID_INDEX)
