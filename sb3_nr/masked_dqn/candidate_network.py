"""The Q-network of `CandidatePolicy`, in plain torch."""

from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import create_mlp
from torch import nn

from sb3_nr.masked_dqn.masks import MASK_KEY, GreedyActions, mask_q_values, pack_masks, select_greedy_actions
from sb3_nr.masked_dqn.networks import MaskedQNetwork

CANDIDATES_KEY = "candidates"
CONTEXT_KEY = "context"


class CandidateNetwork(MaskedQNetwork):
    """Q = score(candidate). With a context, Q = V(context) + score(candidate) - baseline of the allowed scores.

    The entry `candidates` is either padded, of shape (batch, N, F), or compact: the allowed candidates of all
    observations in order, of shape (rows, F). The Q-values of forbidden candidates are undefined.

    :param context_arch: The hidden layers of V
    :param baseline: "mean" or "max"
    :param kwargs: The arguments of `MaskedQNetwork`
    """

    def __init__(self, context_arch: list[int], baseline: str, **kwargs: Any) -> None:
        space = kwargs["observation_space"]
        feature_count = space[CANDIDATES_KEY].shape[1]
        super().__init__(**{**kwargs, "action_space": spaces.Discrete(1), "features_dim": feature_count})
        self.baseline = baseline
        self.value_net = None
        if CONTEXT_KEY in space.spaces:
            self.value_net = nn.Sequential(*create_mlp(space[CONTEXT_KEY].shape[0], 1, context_arch))

    def forward(self, obs: Any) -> th.Tensor:
        """Return the Q-values of all candidates, with the shape of the masks.

        :param obs: A batch of observations, with padded or compact candidates
        """
        candidates = obs[CANDIDATES_KEY]
        masks = obs[MASK_KEY].bool()
        scores = self.compute_scores(candidates)
        if is_compact(candidates):
            scores = scores.new_zeros(masks.shape).masked_scatter(masks, scores)
        if self.value_net is None:
            return scores
        # The mask of a terminal observation is empty, and its baseline is 0.
        if self.baseline == "max":
            baseline = mask_q_values(scores, masks).amax(dim=1, keepdim=True).nan_to_num(neginf=0.0)
        else:
            allowed_counts = masks.sum(dim=1, keepdim=True).clamp(min=1)
            baseline = th.where(masks, scores, 0.0).sum(dim=1, keepdim=True) / allowed_counts
        return scores + (self._run_layers(self.value_net, obs[CONTEXT_KEY].float()) - baseline)

    def compute_scores(self, candidates: th.Tensor) -> th.Tensor:
        """Return one score per candidate.

        :param candidates: The candidates' features, of shape (..., F)
        """
        return self._run_layers(self.q_net, candidates.float()).squeeze(-1)

    def select_best_candidates(self, allowed_candidates: th.Tensor, masks: np.ndarray) -> GreedyActions:
        """Return the index and the score of each observation's best allowed candidate. Gradients must be disabled.

        :param allowed_candidates: The compact candidates
        :param masks: The boolean masks, of shape (batch, N)
        """
        scores = np.zeros(masks.shape, dtype=np.float32)
        scores[masks] = self.compute_scores(allowed_candidates).cpu().numpy()
        return select_greedy_actions(scores, pack_masks(masks))

    def _predict(self, observation: Any, deterministic: bool = True) -> th.Tensor:
        # V is omitted, because adding it could round two different scores to a tie.
        scores = self.compute_scores(observation[CANDIDATES_KEY])
        return self.layout.compute_greedy_env_actions(scores, observation[MASK_KEY])


def is_compact(candidates: th.Tensor | np.ndarray) -> bool:
    """Return whether a batch's candidates are compact, instead of padded.

    :param candidates: The entry `candidates` of a batch
    """
    return candidates.ndim == 2


def is_standard_network(network: Any) -> bool:
    """Return whether a network is a `CandidateNetwork` that overrides neither `forward` nor `compute_scores`.

    :param network: Any Q-network
    """
    return (
        isinstance(network, CandidateNetwork)
        and type(network).forward is CandidateNetwork.forward
        and type(network).compute_scores is CandidateNetwork.compute_scores
    )
