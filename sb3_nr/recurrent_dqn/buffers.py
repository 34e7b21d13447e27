"""A replay buffer of sequences. A sequence stays within one env and one episode, and ends at the newest transition."""

from typing import Any, NamedTuple, Self

import numpy as np
import torch as th
from stable_baselines3.common.vec_env import VecNormalize

from sb3_nr.masked_dqn.batches import convert_fields
from sb3_nr.masked_dqn.buffers import MaskedReplayBuffer
from sb3_nr.masked_dqn.masks import sample_integers
from sb3_nr.masked_dqn.storage import CURRENT, NEXT

STATE_COLUMN = "state"


class BurnInBatch(NamedTuple):
    """The `burn_in` observations before each sequence that has that many stored in its episode."""

    sequence_indices: Any  # Those sequences, as indices in the `SequenceBatch`
    observations: Any  # (burn_in * len(sequence_indices), ...), time-major
    state: Any  # (2, layers, len(sequence_indices), units): h and c before the first observation


class SequenceBatch(NamedTuple):
    """The arrays of a gradient step. The fields from `observation_indices` on have one entry per transition."""

    observations: Any  # ((length + 1) * batch, ...), time-major: each sequence's first and all of its next observations
    state: Any  # (2, layers, batch, units): h and c before the first observation, as stored during acting
    burn_in: BurnInBatch | None
    observation_indices: Any  # In `observations`: where the action was selected
    next_observation_indices: Any  # In `observations`: where the target bootstraps
    actions: Any  # Zero-based
    returns: np.ndarray  # The discounted sums of up to `n_steps` rewards
    discounts: np.ndarray  # 0 after a termination
    next_masks: np.ndarray | None  # Packed
    indices: np.ndarray  # In the buffer's columns
    weights: np.ndarray | None  # The importance-sampling weights of prioritized replay

    def to_tensors(self, device: th.device) -> Self:
        """Return the batch with the inputs of the networks as tensors.

        :param device: The device of the tensors
        """
        field_names = ("observations", "state", "observation_indices", "next_observation_indices", "actions")
        burn_in = None if self.burn_in is None else convert_fields(self.burn_in, BurnInBatch._fields, device)
        return convert_fields(self, field_names, device)._replace(burn_in=burn_in)


class SequenceReplayBuffer(MaskedReplayBuffer):
    """The replay buffer of RecurrentDQN. It also stores the LSTM state before each transition.

    Saved buffers pickle this class: its module, name and attribute names must not change.

    :param args: The positional arguments of `MaskedReplayBuffer`
    :param sequence_length: The maximum number of transitions in a sequence
    :param burn_in: The number of steps before a sequence that refresh its stored state, without gradients
    :param kwargs: The keyword arguments of `MaskedReplayBuffer`
    """

    has_custom_sampling = False  # `sample` returns single transitions, which a recurrent update cannot use.

    def __init__(self, *args: Any, sequence_length: int, burn_in: int, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.sequence_length = sequence_length
        self.burn_in = burn_in

    def copy_settings_from(self, other: Any) -> None:
        """Adopt another buffer's sampling settings and spaces.

        :param other: The `SequenceReplayBuffer` that this one replaces
        """
        super().copy_settings_from(other)
        self.sequence_length = other.sequence_length
        self.burn_in = other.burn_in

    def sample_batch(self, batch_size: int, env: VecNormalize | None = None, beta: float = 1.0) -> SequenceBatch:
        """Sample transitions, and return a sequence around each. A sequence has that transition's priority weight.

        :param batch_size: The number of sequences
        :param env: The wrapper that normalizes observations and rewards, if any
        :param beta: The importance-sampling exponent of prioritized replay
        """
        sampled_indices, weights = self._sample_indices(batch_size, beta)
        # A sampled transition lies at a random offset in its sequence. If it were always the first, the first steps of
        # an episode would be replayed less often than the others.
        offsets = sample_integers(self.sequence_length, batch_size)
        offsets = np.minimum(offsets, self._count_predecessors(sampled_indices))
        start_indices = self._shift_indices(sampled_indices, -offsets)
        indices, is_valid = self._get_sequence_indices(start_indices, self.sequence_length)
        lengths = is_valid.sum(axis=0)
        max_length = lengths.max()
        indices = indices[:max_length]
        is_valid = is_valid[:max_length]
        time_indices, sequence_indices = is_valid.nonzero()

        # An n-step return stops at the end of its sequence.
        rewards = np.where(is_valid, self._get_rewards(indices, env), 0)
        returns = rewards.copy()
        for step_offset in range(1, min(self.n_steps, max_length)):
            returns[:-step_offset] += self.gamma**step_offset * rewards[step_offset:]
        return_lengths = np.minimum(self.n_steps, lengths[sequence_indices] - time_indices)
        last_indices = indices[time_indices + return_lengths - 1, sequence_indices]

        # A shorter sequence is padded with its last observation. The outputs for the padding are never read.
        padded_indices = indices[np.minimum(np.arange(max_length)[:, None], lengths - 1), np.arange(batch_size)]
        observations = _concatenate_observations(
            self._get_network_inputs(CURRENT, start_indices), self._get_network_inputs(NEXT, padded_indices.ravel())
        )
        observation_indices = time_indices * batch_size + sequence_indices
        transition_indices = indices[is_valid]
        return SequenceBatch(
            observations=self._normalize_obs(observations, env),
            state=self._get_states(start_indices),
            burn_in=self._get_burn_in(start_indices, env),
            observation_indices=observation_indices,
            next_observation_indices=observation_indices + return_lengths * batch_size,
            actions=self.layout.from_env(self.columns["action"][transition_indices]),
            returns=returns[is_valid],
            discounts=self._compute_discounts(last_indices, return_lengths),
            next_masks=self._get_next_masks(last_indices),
            indices=transition_indices,
            weights=None if weights is None else weights[sequence_indices],
        )

    def _get_burn_in(self, start_indices: np.ndarray, env: VecNormalize | None) -> BurnInBatch | None:
        sequence_indices = (self._count_predecessors(start_indices) >= self.burn_in).nonzero()[0]
        if self.burn_in == 0 or len(sequence_indices) == 0:
            return None
        indices = self._shift_indices(start_indices[sequence_indices], np.arange(-self.burn_in, 0)[:, None])
        observations = self._normalize_obs(self._get_network_inputs(CURRENT, indices.ravel()), env)
        return BurnInBatch(
            sequence_indices=sequence_indices,
            observations=observations,
            state=self._get_states(indices[0]),
        )

    def _get_states(self, indices: np.ndarray) -> np.ndarray:
        """Return the stored LSTM states, with the shape (2, layers, len(indices), units)."""
        return self.columns[STATE_COLUMN].take(indices, axis=0).transpose(1, 2, 0, 3).astype(np.float32, order="C")


def _concatenate_observations(first: Any, second: Any) -> Any:
    if isinstance(first, dict):
        return {key: np.concatenate((first[key], second[key])) for key in first}
    return np.concatenate((first, second))
