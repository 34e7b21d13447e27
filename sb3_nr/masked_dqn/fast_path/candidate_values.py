"""The Q-values of a `CandidateNetwork` and their gradients, computed by perceptrons from the compact candidates."""

from typing import Any, NamedTuple

import numpy as np

from sb3_nr._jit.decorators import kernel
from sb3_nr.masked_dqn.candidate_network import CANDIDATES_KEY, CONTEXT_KEY, is_compact, is_standard_network
from sb3_nr.masked_dqn.fast_path.layer_views import get_views
from sb3_nr.masked_dqn.fast_path.perceptron import Perceptron, PerceptronOutputs
from sb3_nr.masked_dqn.masks import MASK_KEY, GreedyActions


class CandidateOutputs(NamedTuple):
    """Q-values that are a state value plus a weighted sum of scores. It is a `CompiledValues`."""

    scores: PerceptronOutputs
    sample_indices: np.ndarray  # For each score, the observation whose Q-value it enters
    coefficients: np.ndarray  # For each score, its factor in that Q-value
    state_values: PerceptronOutputs | None
    values: np.ndarray

    def set_gradients(self, grad_values: np.ndarray) -> None:
        """Overwrite the `grad` of the network's parameters.

        :param grad_values: The gradient of the loss with respect to `values`
        """
        self.scores.set_gradients(self.coefficients * grad_values[self.sample_indices])
        if self.state_values is not None:
            self.state_values.set_gradients(grad_values)


class CandidateEvaluator(NamedTuple):
    """Evaluates a `CandidateNetwork` without autograd."""

    scorer: Perceptron
    value_net: Perceptron | None
    baseline: str

    def compute_action_values(self, obs: Any, actions: np.ndarray) -> CandidateOutputs:
        """Compute the Q-value of one action per observation. Only the scores that it depends on get gradients.

        :param obs: A batch of observations with compact candidates
        :param actions: For each observation, an index among its allowed candidates
        """
        candidates = obs[CANDIDATES_KEY]
        masks = obs[MASK_KEY]
        counts = np.count_nonzero(masks, axis=1)
        offsets = counts.cumsum() - counts
        sample_indices = counts.nonzero()[0]  # A terminal observation has no candidate.
        row_indices = (offsets + actions)[sample_indices]
        coefficients = np.ones(len(row_indices), np.float32)

        if self.value_net is not None and self.baseline == "mean":
            sample_indices = np.arange(len(counts)).repeat(counts)
            coefficients = np.float32(-1) / counts.astype(np.float32)[sample_indices]
            coefficients[row_indices] += 1
        else:
            if self.value_net is not None:
                best_row_indices = offsets + self.score_candidates(candidates, masks)[0].actions
                row_indices = np.concatenate((row_indices, best_row_indices[sample_indices]))
                sample_indices = np.concatenate((sample_indices, sample_indices))
                coefficients = np.concatenate((coefficients, -coefficients))
            candidates = candidates.take(row_indices, axis=0)
        scores = _compute_single_output(self.scorer, candidates)
        q_values = np.bincount(sample_indices, coefficients * scores.values, len(counts)).astype(np.float32)
        state_values = self._compute_state_values(obs)
        if state_values is not None:
            q_values += state_values.values
        return CandidateOutputs(scores, sample_indices, coefficients, state_values, q_values)

    def select_best_actions(self, obs: Any) -> GreedyActions:
        """Return each observation's best allowed candidate and its Q-value.

        :param obs: A batch of observations with compact candidates
        """
        best, mean_scores = self.score_candidates(obs[CANDIDATES_KEY], obs[MASK_KEY])
        state_values = self._compute_state_values(obs)
        if state_values is None:
            return best
        if self.baseline == "max":
            return GreedyActions(best.actions, state_values.values)
        return GreedyActions(best.actions, best.values - mean_scores + state_values.values)

    def score_candidates(self, allowed_candidates: np.ndarray, masks: np.ndarray) -> tuple[GreedyActions, np.ndarray]:
        """Return the index and the score of each observation's best allowed candidate, and the mean of its scores.

        :param allowed_candidates: The compact candidates
        :param masks: The boolean masks, of shape (batch, N)
        """
        allowed_count = np.count_nonzero(masks)
        if len(allowed_candidates) != allowed_count:
            raise RuntimeError(f"The masks allow {allowed_count} candidates, but got {len(allowed_candidates)} rows.")
        scores = _compute_single_output(self.scorer, allowed_candidates).values
        best = GreedyActions(np.zeros(len(masks), np.int64), np.zeros(len(masks), np.float32))
        mean_scores = np.zeros(len(masks), np.float32)
        _reduce_scores(scores, masks, *best, mean_scores)
        return best, mean_scores

    def _compute_state_values(self, obs: Any) -> PerceptronOutputs | None:
        return None if self.value_net is None else _compute_single_output(self.value_net, obs[CONTEXT_KEY])


def get_candidate_evaluator(network: Any, candidates: Any) -> CandidateEvaluator | None:
    """Return the evaluator that is equivalent to a network, or None if there is none.

    :param network: A `CandidateNetwork`
    :param candidates: The candidates that it will get, which must be a compact array
    """
    if not is_standard_network(network) or not isinstance(candidates, np.ndarray) or not is_compact(candidates):
        return None
    scorer = get_views(Perceptron, network, "q_net")
    value_net = None if network.value_net is None else get_views(Perceptron, network, "value_net")
    if scorer is None or (value_net is None) != (network.value_net is None):
        return None
    return CandidateEvaluator(scorer, value_net, network.baseline)


def _compute_single_output(perceptron: Perceptron, inputs: np.ndarray) -> PerceptronOutputs:
    return perceptron.compute_selected_outputs(inputs.astype(np.float32, copy=False), np.zeros(len(inputs), np.int64))


@kernel
def _reduce_scores(
    scores: np.ndarray, masks: np.ndarray, best_actions: np.ndarray, best_scores: np.ndarray, mean_scores: np.ndarray
) -> None:
    """Fill the argmax, the maximum and the mean of each observation's compact scores. An empty mask fills nothing."""
    row_index = 0
    for sample_index in range(len(masks)):
        first_row_index = row_index
        total = 0.0
        for action in range(masks.shape[1]):
            if not masks[sample_index, action]:
                continue
            score = scores[row_index]
            # The result must be an allowed action, even if all scores are NaN.
            if row_index == first_row_index or score > best_scores[sample_index]:
                best_actions[sample_index] = action
                best_scores[sample_index] = score
            total += score
            row_index += 1
        if row_index > first_row_index:
            mean_scores[sample_index] = total / (row_index - first_row_index)
