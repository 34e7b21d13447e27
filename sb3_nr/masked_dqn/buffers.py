"""A replay buffer with packed action masks, n-step returns and priorities, behind the interface of SB3's."""

from typing import Any, Self

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize

from sb3_nr.masked_dqn.batches import TransitionBatch, to_tensors
from sb3_nr.masked_dqn.masks import MASK_KEY, MaskError, pack_masks, sample_integers, to_mask_batch, unpack_masks
from sb3_nr.masked_dqn.priorities import Priorities
from sb3_nr.masked_dqn.storage import (
    CURRENT,
    CURRENT_MASK_COLUMN,
    NEXT,
    NEXT_MASK_COLUMN,
    NON_DICT_KEY,
    TransitionStorage,
)


class _NextMasksMixin:
    """Adds `next_action_masks` as an attribute, not as a field, so that the samples still unpack as SB3's do."""

    next_action_masks: th.Tensor | None = None  # Of shape (batch, actions). None if the env has no masks.

    def _replace(self, **fields: Any) -> Self:
        samples = super()._replace(**fields)  # type: ignore[misc]
        samples.next_action_masks = self.next_action_masks
        return samples


class MaskedSamples(_NextMasksMixin, ReplayBufferSamples):  # type: ignore[misc]
    """SB3's `ReplayBufferSamples`, with `next_action_masks`."""


class MaskedDictSamples(_NextMasksMixin, DictReplayBufferSamples):  # type: ignore[misc]
    """SB3's `DictReplayBufferSamples`, with `next_action_masks`."""


class MaskedReplayBuffer(TransitionStorage):
    """The replay buffer of MaskedDQN. Saved buffers pickle this class: its name and attribute names must not change.

    :param buffer_size: The maximum number of transitions, over all envs
    :param observation_space: The observation space of the env
    :param action_space: The action space of the env
    :param device: The device of sampled tensors
    :param n_envs: The number of parallel envs
    :param optimize_memory_usage: Whether to store a next observation only if the next transition does not start from it
    :param handle_timeout_termination: Whether the target bootstraps after a truncation
    :param n_steps: The maximum number of rewards in a return. A return stops at the episode's end or the newest step.
    :param gamma: The discount factor
    """

    # `configure_replay_buffer` sets these.
    requires_masks = False  # Whether `add` rejects a non-terminal transition without a next mask
    network_reads_mask = True  # Whether a batch's observations need their mask entry
    priorities: Priorities | None = None

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        device: th.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        n_steps: int = 1,
        gamma: float = 0.99,
    ) -> None:
        super().__init__(buffer_size, observation_space, action_space, device, n_envs, optimize_memory_usage)
        self.handle_timeout_termination = handle_timeout_termination
        self.n_steps = n_steps
        self.gamma = gamma
        self._reset_bookkeeping()

    def reset(self) -> None:
        """Remove all transitions."""
        super().reset()
        self._reset_bookkeeping()

    def _reset_bookkeeping(self) -> None:
        self._expected: tuple[np.ndarray | None, dict[str, np.ndarray]] | None = None  # From `stage_columns`
        self._adds_by_hand = False  # Whether the last `add` came from user code, without `stage_columns`
        # With `optimize_memory_usage`: the next observations that no stored transition starts from, by index.
        self._finals: dict[int, dict[str, np.ndarray]] = {}
        self.priorities = None if self.priorities is None else Priorities(self.priorities.alpha)
        self.start_new_episodes()

    def start_new_episodes(self) -> None:
        """Record that the envs were reset, so that the next transitions do not continue the stored ones."""
        self._ages = np.zeros(self.n_envs, dtype=np.int32)

    def resize(self, observation_space: spaces.Space, action_space: spaces.Space) -> None:
        """Switch to an env of another size. This removes all transitions, which could not share a batch with new ones.

        :param observation_space: The observation space of the new env
        :param action_space: The action space of the new env
        """
        self.set_spaces(observation_space, action_space)
        self._declare_columns()
        self.reset()

    def is_compatible_with(self, other: MaskedReplayBuffer) -> bool:
        """Return whether another buffer's transitions have the same shapes as this buffer's.

        :param other: A loaded buffer
        """
        return self.n_actions == other.n_actions and self._get_entry_shapes() == other._get_entry_shapes()

    def _get_entry_shapes(self) -> dict[str, Any]:
        return {key: space.shape for key, space in self._get_entry_spaces().items() if key != MASK_KEY}

    def copy_settings_from(self, other: MaskedReplayBuffer) -> None:
        """Adopt another buffer's sampling settings and spaces, because a resumed run may have new hyperparameters.

        :param other: The buffer that this one replaces
        """
        self.n_steps = other.n_steps
        self.gamma = other.gamma
        self.set_spaces(other.observation_space, other.action_space)
        if CURRENT_MASK_COLUMN in other.columns and CURRENT_MASK_COLUMN not in self.columns:
            # Format 1 stored only the next masks. A transition's mask is the next mask of its predecessor.
            self._add_all_true_mask_column(CURRENT_MASK_COLUMN)
            indices = np.arange(self.transition_count)
            indices = indices[self._count_predecessors(indices) > 0]
            self.columns[CURRENT_MASK_COLUMN][indices] = self._get_next_masks(self._shift_indices(indices, -1))

    @property
    def nbytes(self) -> int:
        """The memory that the stored transitions occupy, in bytes."""
        return super().nbytes + sum(entry.nbytes for final in self._finals.values() for entry in final.values())

    def stage_columns(self, next_masks: np.ndarray | None, **extra_columns: np.ndarray) -> None:
        """Supply values for the next `add`, whose signature must remain SB3's because subclasses override it.

        :param next_masks: The masks of the next observations, of shape (n_envs, actions), or None
        :param extra_columns: One value per env for each further column
        """
        self._expected = (next_masks, extra_columns)

    def add(self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: Any) -> None:
        """Store one transition per env.

        :param obs: The observations
        :param next_obs: The next observations
        :param action: The actions, as the env takes them
        :param reward: The rewards
        :param done: Whether each episode ended
        :param infos: One dict per env. Its `action_mask` is the next mask, unless `next_obs` has that entry.
        """
        dones = np.asarray(done, dtype=bool).reshape(self.n_envs)
        done_env_indices = dones.nonzero()[0].tolist()
        timeouts = np.zeros(self.n_envs, dtype=bool)
        if self.handle_timeout_termination:
            for env_index in done_env_indices:
                timeouts[env_index] = infos[env_index].get("TimeLimit.truncated", False)

        is_manual = self._expected is None
        if self._expected is None:
            next_masks = self._read_next_masks(next_obs, infos, dones & ~timeouts)
            extra_columns: dict[str, np.ndarray] = {}
        else:
            next_masks, extra_columns = self._expected
        if is_manual != self._adds_by_hand:  # Manual and collected transitions belong to different episodes.
            self.start_new_episodes()
        self._expected = None
        self._adds_by_hand = is_manual

        values = self._encode_transitions(obs, next_obs, self.layout.from_env(action), next_masks)
        if self.priorities is not None:
            self.priorities.add_transitions(self.pos * self.n_envs, (self.pos + 1) * self.n_envs)
        rewards = np.asarray(reward).reshape(self.n_envs)
        self._write_transitions(
            {**values, "reward": rewards, "done": dones, "timeout": timeouts, "age": self._ages, **extra_columns}
        )
        self._ages += 1
        if done_env_indices:
            self._ages[dones] = 0

    def _read_next_masks(self, next_obs: Any, infos: Any, terminated: np.ndarray) -> np.ndarray | None:
        """Return the validated next masks from the arguments of a manual `add`."""
        if MASK_KEY in self.keys:
            values = next_obs[MASK_KEY]
        elif self.requires_masks or any(MASK_KEY in info for info in infos):
            values = [info.get(MASK_KEY, np.zeros(self.n_actions)) for info in infos]
        else:
            return None
        masks = to_mask_batch(values, self.n_envs, self.n_actions)
        self.validate_next_masks(masks, terminated)
        return masks

    def validate_next_masks(self, next_masks: np.ndarray, terminated: np.ndarray) -> None:
        """Raise `MaskError` if the next mask of a non-terminal transition allows no action.

        :param next_masks: The masks, of shape (batch, actions)
        :param terminated: Whether each transition is terminal
        """
        is_valid = terminated | self.layout.has_valid_action(next_masks)
        if not is_valid.all():
            raise MaskError(
                f"{np.count_nonzero(~is_valid)} of {len(is_valid)} transitions are non-terminal, but have a missing or "
                "empty next mask. Pass it to `replay_buffer.add` as `infos=[{'action_mask': mask}]`, one per env."
            )

    def _encode_transitions(
        self, obs: Any, next_obs: Any, actions: np.ndarray, next_masks: np.ndarray | None
    ) -> dict[str, Any]:
        """Return the values of the observation, action and mask columns, for one transition per env."""
        values = self._encode_observations(obs, next_obs)
        values["action"] = self.layout.to_env(actions).reshape(actions.shape)
        if MASK_KEY in self.keys:
            values[CURRENT_MASK_COLUMN] = pack_masks(np.reshape(obs[MASK_KEY], (self.n_envs, self.n_actions)))
        if next_masks is not None:
            if NEXT_MASK_COLUMN not in self.columns:  # Any earlier transitions came from an env without masks.
                self._add_all_true_mask_column(NEXT_MASK_COLUMN)
            values[NEXT_MASK_COLUMN] = pack_masks(next_masks)
        elif NEXT_MASK_COLUMN in self.columns:
            values[NEXT_MASK_COLUMN] = pack_masks(np.ones((self.n_envs, self.n_actions), dtype=bool))
        return values

    def _add_all_true_mask_column(self, name: str) -> None:
        all_true = pack_masks(np.ones((1, self.n_actions), dtype=bool))
        self.columns[name] = all_true.repeat(self.transition_count, axis=0)

    def _encode_observations(self, obs: Any, next_obs: Any) -> dict[str, np.ndarray]:
        keys = self._get_stored_keys()
        values = {f"{CURRENT}/{key}": self._read_entry(obs, key) for key in keys}
        if not self.optimize_memory_usage:
            return values | {f"{NEXT}/{key}": self._read_entry(next_obs, key) for key in keys}
        # Keep each next observation, and drop the previous one if this transition starts from it.
        for env_index in range(self.n_envs):
            index = self.pos % self.buffer_size * self.n_envs + env_index
            previous_index = (self.pos - 1) % self.buffer_size * self.n_envs + env_index
            previous = self._finals.get(previous_index)
            if previous is not None and all(
                np.array_equal(previous[key], values[f"{CURRENT}/{key}"][env_index]) for key in keys
            ):
                del self._finals[previous_index]
            self._finals[index] = {key: self._read_entry(next_obs, key)[env_index].copy() for key in keys}
        return values

    def _read_entry(self, obs: Any, key: str) -> np.ndarray:
        space: Any = self.observation_space
        if key == NON_DICT_KEY:
            return np.asarray(obs).reshape(self.n_envs, *space.shape)
        return np.asarray(obs[key]).reshape(self.n_envs, *space.spaces[key].shape)

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Any:
        """Sample transitions uniformly, in SB3's format. `rewards` holds the n-step returns.

        :param batch_size: The number of transitions
        :param env: The wrapper that normalizes observations and rewards, if any
        :return: `MaskedSamples`, or `MaskedDictSamples` for Dict observations
        """
        return self._get_samples(sample_integers(self.size(), batch_size), env)

    def _get_samples(self, batch_inds: np.ndarray, env: VecNormalize | None = None) -> Any:
        indices = np.asarray(batch_inds) * self.n_envs + sample_integers(self.n_envs, len(batch_inds))
        returns, last_indices, lengths = self._compute_returns(indices, env)
        fields = {
            "observations": self._normalize_obs(self._get_full_observations(CURRENT, indices), env),
            "actions": self.columns["action"][indices].reshape(len(indices), -1),
            "next_observations": self._normalize_obs(self._get_full_observations(NEXT, last_indices), env),
            "dones": self._get_terminations(last_indices)[:, None],
            "rewards": returns[:, None].astype(np.float32),
        }
        if self.n_steps > 1:
            fields["discounts"] = (self.gamma**lengths)[:, None].astype(np.float32)
        samples_class = MaskedSamples if NON_DICT_KEY in self.keys else MaskedDictSamples
        samples = samples_class(**to_tensors(fields, self.device))
        next_masks = self._get_next_masks(last_indices)
        if next_masks is not None:
            samples.next_action_masks = to_tensors(unpack_masks(next_masks, self.n_actions), self.device)
        return samples

    def _get_full_observations(self, prefix: str, indices: np.ndarray) -> Any:
        """Return observations with the entries, shapes and data types that SB3 samples."""
        obs_shape: Any = self.obs_shape
        if NON_DICT_KEY in self.keys:
            return self._get_entries(prefix, NON_DICT_KEY, indices).reshape(-1, *obs_shape)
        entries = {
            key: self._get_entries(prefix, key, indices).reshape(-1, *obs_shape[key]) for key in self._get_stored_keys()
        }
        if MASK_KEY in self.keys:
            entries[MASK_KEY] = self._get_masks(prefix, indices).astype(self._get_entry_spaces()[MASK_KEY].dtype)
        return entries

    @property
    def has_custom_sampling(self) -> bool:
        """Whether a subclass overrides SB3's sampling methods, so that training must call `sample`."""
        buffer_class = type(self)
        return (
            buffer_class.sample is not MaskedReplayBuffer.sample
            or buffer_class._get_samples is not MaskedReplayBuffer._get_samples
        )

    def sample_batch(self, batch_size: int, env: VecNormalize | None = None, beta: float = 1.0) -> Any:
        """Sample the `TransitionBatch` of a gradient step, by priority if the buffer has priorities.

        :param batch_size: The number of transitions
        :param env: The wrapper that normalizes observations and rewards, if any
        :param beta: The importance-sampling exponent of prioritized replay
        """
        indices, weights = self._sample_indices(batch_size, beta)
        returns, last_indices, lengths = self._compute_returns(indices, env)
        observations, actions, next_observations, next_masks = self._decode_transitions(indices, last_indices)
        return TransitionBatch(
            observations=self._normalize_obs(observations, env),
            actions=actions,
            returns=returns,
            discounts=self._compute_discounts(last_indices, lengths),
            next_observations=self._normalize_obs(next_observations, env),
            next_masks=next_masks,
            indices=indices,
            weights=weights,
        )

    def _sample_indices(self, batch_size: int, beta: float) -> tuple[np.ndarray, np.ndarray | None]:
        """Return transition indices and, with priorities, their importance-sampling weights."""
        if self.priorities is None:
            return sample_integers(self.transition_count, batch_size), None
        return self.priorities.sample(batch_size, self.transition_count, beta)

    def _compute_returns(self, indices: np.ndarray, env: VecNormalize | None) -> tuple[np.ndarray, np.ndarray, Any]:
        """Return the n-step returns from `indices`, the indices of their last transitions, and their lengths."""
        if self.n_steps == 1:
            return self._get_rewards(indices, env), indices, 1
        sequence_indices, is_valid = self._get_sequence_indices(indices, self.n_steps)
        lengths = is_valid.sum(axis=0)
        rewards = np.where(is_valid, self._get_rewards(sequence_indices, env), 0)
        returns = self.gamma ** np.arange(self.n_steps) @ rewards
        return returns, sequence_indices[lengths - 1, np.arange(len(indices))], lengths

    def _decode_transitions(
        self, indices: np.ndarray, last_indices: np.ndarray
    ) -> tuple[Any, np.ndarray, Any, np.ndarray | None]:
        """Return the observations and actions at `indices`, and the next observations and masks at `last_indices`."""
        observations = self._get_network_inputs(CURRENT, indices)
        actions = self.layout.from_env(self.columns["action"][indices])
        return observations, actions, self._get_network_inputs(NEXT, last_indices), self._get_next_masks(last_indices)

    def _get_network_inputs(self, prefix: str, indices: np.ndarray) -> Any:
        """Return observations with only the entries that the network reads."""
        entries = {key: self._get_entries(prefix, key, indices) for key in self._get_stored_keys()}
        if self.network_reads_mask and MASK_KEY in self.keys:
            entries[MASK_KEY] = self._get_masks(prefix, indices)
        return entries.get(NON_DICT_KEY, entries)

    def _get_entries(self, prefix: str, key: str, indices: np.ndarray) -> np.ndarray:
        if prefix == CURRENT or not self.optimize_memory_usage:
            return self.columns[f"{prefix}/{key}"].take(indices, axis=0)
        entries = self.columns[f"{CURRENT}/{key}"].take(self._shift_indices(indices, 1), axis=0)
        for batch_index, index in enumerate(indices.tolist()):
            if index in self._finals:
                entries[batch_index] = self._finals[index][key]
        return entries

    def _get_masks(self, prefix: str, indices: np.ndarray) -> np.ndarray:
        return unpack_masks(self.columns[f"{prefix}/{MASK_KEY}"].take(indices, axis=0), self.n_actions)

    def _get_next_masks(self, indices: np.ndarray) -> np.ndarray | None:
        """Return the packed next masks, or None if the env has no masks."""
        column = self.columns.get(NEXT_MASK_COLUMN)
        return None if column is None else column.take(indices, axis=0)

    def _get_rewards(self, indices: np.ndarray, env: VecNormalize | None) -> np.ndarray:
        return self._normalize_reward(self.columns["reward"][indices], env)

    def _get_terminations(self, indices: np.ndarray) -> np.ndarray:
        """Return 1 for each terminal transition, and 0 for a truncated or continuing one."""
        return self.columns["done"][indices] * (1 - self.columns["timeout"][indices])

    def _compute_discounts(self, last_indices: np.ndarray, lengths: Any) -> np.ndarray:
        return (1 - self._get_terminations(last_indices)) * self.gamma**lengths

    def _get_sequence_indices(self, start_indices: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices (length, batch) of consecutive transitions of one env each, and which of them are valid.

        A sequence is valid up to the end of its episode, or up to the newest stored transition.
        """
        offsets = np.arange(length)[:, None]
        indices = self._shift_indices(start_indices, offsets)
        is_valid = offsets <= (self.pos - 1 - start_indices // self.n_envs) % self.size()
        ages = self.columns["age"][indices]
        is_valid &= ages == ages[0] + offsets
        is_valid[1:] &= self.columns["done"][indices[:-1]] == 0  # A user may have written to `dones`.
        return indices, np.logical_and.accumulate(is_valid)

    def _count_predecessors(self, indices: np.ndarray) -> np.ndarray:
        """Return how many earlier transitions of each transition's episode are still stored."""
        older_step_counts = (indices // self.n_envs - self.pos) % max(self.size(), 1)
        return np.minimum(self.columns["age"][indices], older_step_counts)

    def _shift_indices(self, indices: np.ndarray, step_offsets: Any) -> np.ndarray:
        """Return the indices of the same envs' transitions `step_offsets` steps later."""
        return (indices + step_offsets * self.n_envs) % self.transition_count

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "layout" not in state:  # The buffer was saved in format 1, by version 0.1.0.
            self.optimize_memory_usage = False
            self.set_spaces(self.observation_space, self.action_space)
            self._reset_bookkeeping()
            if self.columns:
                self._migrate_format_1_columns()
            else:
                self._declare_columns()

    def _migrate_format_1_columns(self) -> None:
        """Derive `done` and `timeout` from `terminated` and `lost`, and convert the actions to the env's."""
        indices = np.arange(self.transition_count)
        columns = {name: column[indices] for name, column in self.columns.items()}
        self.columns = columns
        terminated = columns.pop("terminated")
        is_mask_lost = columns.pop("lost")
        is_newest = indices // self.n_envs == (self.pos - 1) % self.buffer_size
        precedes_reset = columns["age"][self._shift_indices(indices, 1)] == 0
        timeouts = is_mask_lost | (precedes_reset & ~terminated & ~is_newest)
        columns["done"] = (terminated | timeouts).astype(np.float32)
        columns["timeout"] = timeouts.astype(np.float32)

        # A transition without its final mask bootstraps from its first observation, where its action was allowed.
        for name, column in columns.items():
            prefix, _, key = name.partition("/")
            if prefix == CURRENT:
                columns[f"{NEXT}/{key}"][is_mask_lost] = column[is_mask_lost]
        if NEXT_MASK_COLUMN in columns:
            one_hot_masks = np.arange(self.n_actions) == columns["action"][is_mask_lost, None]
            columns[NEXT_MASK_COLUMN][is_mask_lost] = pack_masks(one_hot_masks)
        columns["action"] = self.layout.to_env(columns["action"])
