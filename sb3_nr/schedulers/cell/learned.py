"""`learned`: at each step of the decision process, a network scores the rows, and the best row is the action."""

import numpy as np

from sb3_nr._jit.decorators import inline_kernel, kernel
from sb3_nr._jit.mlp import MAX_BATCH_SIZE, CompiledMlp, score_batch
from sb3_nr.mac.gnb_state import INVALID_INDEX, GnbState
from sb3_nr.mac.resource_grid import SlotGrants
from sb3_nr.schedulers.cell.compiled_scheduler import CompiledScheduler
from sb3_nr.schedulers.cell.decision_process.candidates import begin_occasion
from sb3_nr.schedulers.cell.decision_process.features import (
    FEATURE_COUNT,
    FIRST_CANDIDATE_COLUMN,
    FIRST_MCS_COLUMN,
    NEIGHBOUR_FEATURES,
    find_row_columns,
)
from sb3_nr.schedulers.cell.decision_process.state import MAX_ACTIONS, DecisionState, create_decision_state
from sb3_nr.schedulers.cell.decision_process.steps import apply_action, prepare_decision

assert MAX_ACTIONS <= MAX_BATCH_SIZE  # the rows of one decision are scored in one batch


class LearnedScheduler(CompiledScheduler):
    """The scheduler `learned`, or any other model of NRQoS-v0 with a CandidatePolicy.

    :param gnb: The gNB's state of the run.
    :param mlp: The network, from one row of ROW_FEATURES to its score.
    """

    def __init__(self, gnb: GnbState, mlp: CompiledMlp) -> None:
        super().__init__(_schedule_occasion, create_decision_state(gnb, reads_neighbour_features(mlp)), mlp.copy())


def reads_neighbour_features(mlp: CompiledMlp) -> bool:
    """Return whether a network was trained with the env's option `neighbours`, so that it mutes RBGs by itself.

    :param mlp: The network, from one row of ROW_FEATURES to its score.
    """
    return mlp.reads_any_feature(find_row_columns(NEIGHBOUR_FEATURES))


@kernel
def _schedule_occasion(gnb: GnbState, grants: SlotGrants, state: DecisionState, mlp: CompiledMlp) -> None:
    begin_occasion(gnb, grants, state)
    while prepare_decision(gnb, grants, state):
        apply_action(gnb, grants, state, select_best_action(state, mlp))


@kernel
def select_best_action(state: DecisionState, mlp: CompiledMlp) -> int:
    """Return the action of the current decision whose row has the highest score, and the first among equals.

    :param state: The state of the decision process.
    :param mlp: The network.
    """
    row_indices = state.row_indices[: state.decision[0].action_count]
    score_changed_rows(state, mlp, row_indices)
    best_action = 0
    for action, row_index in enumerate(row_indices):
        if state.scores[row_index] > state.scores[row_indices[best_action]]:
            best_action = action
    return best_action


@inline_kernel
def score_changed_rows(state: DecisionState, mlp: CompiledMlp, row_indices: np.ndarray) -> None:
    """Compute the `scores` that are NaN. The other rows have not changed since an earlier decision scored them.

    :param state: The state of the decision process.
    :param mlp: The network.
    :param row_indices: At most MAX_BATCH_SIZE rows of the current kind of decision.
    """
    decision = state.decision[0]
    scores = state.scores
    features = state.rows.view(np.float32).reshape(len(state.rows), FEATURE_COUNT)
    batch_size = 0
    for row_index in row_indices:
        if np.isnan(scores[row_index]):
            mlp.batch_indices[batch_size] = row_index
            batch_size += 1
    if batch_size == 0:
        return
    is_mcs_decision = decision.selected_index != INVALID_INDEX
    # The options of one length differ only in the MCS features, which are 0 in a flow decision.
    shared_count = FIRST_MCS_COLUMN if is_mcs_decision and not decision.has_several_lengths else FIRST_CANDIDATE_COLUMN
    nonzero_count = FEATURE_COUNT if is_mcs_decision else FIRST_MCS_COLUMN
    score_batch(mlp, features, batch_size, shared_count, nonzero_count)
    for batch_index in range(batch_size):
        scores[mlp.batch_indices[batch_index]] = mlp.scores[batch_index]
