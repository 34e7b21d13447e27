"""NRSlice-v0 and NRSlicePaper-v0 as vector envs."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from sb3_nr._jit.bound_kernel import BoundKernel
from sb3_nr._jit.decorators import kernel
from sb3_nr._jit.records import Record, RecordArray
from sb3_nr._jit.state_table import StateTable, load_state
from sb3_nr._utils.errors import InputError
from sb3_nr.envs.info_types import LazyImage
from sb3_nr.envs.slice import NRSliceEnv
from sb3_nr.envs.slice_base import Observation
from sb3_nr.envs.vector import CompiledVectorEnv, EnvBatch, ParallelRunner, Seeds, check_actions
from sb3_nr.slicing.grid.paper_mdp import (
    ALL_SLAS_MET,
    RUNNING,
    MdpState,
    apply_action,
    compute_crowding,
    reset_episode,
)
from sb3_nr.slicing.grid.scores import MET_FRACTION_INDEX, METRIC_TAGS, fill_metrics
from sb3_nr.slicing.grid.slot_tree import get_max_numerology
from sb3_nr.slicing.grid.state import GridState

_EPISODE_ENDED = -1


class _RewardSettings(Record):
    """The arguments of `NRSliceEnv` that determine rewards and truncation."""

    max_steps: int
    success_reward: float
    failure_reward: float
    step_reward: float
    alpha: float
    crowding_cost: float


class _EnvState(NamedTuple):
    """One env of the batch. The last four arrays are rows of arrays that `SliceBatch` holds."""

    grid: GridState
    mdps: RecordArray[MdpState]  # one record
    flow_order: np.ndarray
    settings: RecordArray[_RewardSettings]  # one record
    step_count: np.ndarray  # one value: the episode's steps so far, or _EPISODE_ENDED
    mask: np.ndarray
    action_history: np.ndarray  # the episode's actions, followed by _EPISODE_ENDED once it has ended
    final_metrics: np.ndarray  # one value for each of METRIC_TAGS


@kernel
def _step_envs(
    template: _EnvState,
    state_buffer: np.ndarray,
    actions: np.ndarray,
    observations: np.ndarray,
    masks: np.ndarray,
    rewards: np.ndarray,
    terminated: np.ndarray,
    truncated: np.ndarray,
    start: int,
    stop: int,
) -> None:
    """Step the envs in [`start`, `stop`) as `NRSliceEnv.step` does. All outputs but `observations` must be zeroed."""
    for env_index in range(start, stop):
        env: _EnvState = load_state(state_buffer[env_index], template)
        settings = env.settings[0]
        step_index = env.step_count[0]
        if step_index == _EPISODE_ENDED:
            continue
        action = actions[env_index]
        while not env.mask[action]:
            action = (action + 1) % len(env.mask)
        status, ratio_gain, rectangle = apply_action(
            env.grid, env.mdps, env.flow_order, action, observations[env_index], masks[env_index]
        )
        _copy_mask(masks[env_index], env.mask)
        env.action_history[step_index] = action
        env.step_count[0] = step_index + 1
        if status != RUNNING or step_index + 1 == settings.max_steps:
            reward = settings.success_reward if status == ALL_SLAS_MET else settings.failure_reward
            terminated[env_index] = status != RUNNING
            truncated[env_index] = status == RUNNING
            env.action_history[step_index + 1] = _EPISODE_ENDED
            env.step_count[0] = _EPISODE_ENDED
            fill_metrics(env.grid.flows, env.final_metrics)
        else:
            reward = settings.alpha * ratio_gain + (1 - settings.alpha) * settings.step_reward
        max_numerology = get_max_numerology(env.mdps[0].numerologies)
        crowding = compute_crowding(rectangle, env.grid.config[0].row_count, max_numerology)
        rewards[env_index] = reward - settings.crowding_cost * crowding


@kernel
def _reset_envs(
    template: _EnvState,
    state_buffer: np.ndarray,
    env_indices: np.ndarray,
    observations: np.ndarray,
    masks: np.ndarray,
    start: int,
    stop: int,
) -> None:
    """Start a new episode in the envs `env_indices[start:stop]`."""
    for env_index in env_indices[start:stop]:
        env: _EnvState = load_state(state_buffer[env_index], template)
        env.step_count[0] = 0
        masks[env_index, :] = 0
        reset_episode(env.grid, env.mdps, env.flow_order, observations[env_index], masks[env_index])
        _copy_mask(masks[env_index], env.mask)


@kernel
def _copy_mask(source: np.ndarray, target: np.ndarray) -> None:
    for action in range(len(source)):
        target[action] = source[action]


class SliceBatch(EnvBatch):
    """A batch of `NRSliceEnv`s that one kernel call steps.

    :param size: The number of envs.
    :param env_kwargs: The arguments of `NRSliceEnv`.
    """

    unsupported_methods = (*EnvBatch.unsupported_methods, "get_schedule")

    def __init__(self, size: int, **env_kwargs: Any) -> None:
        super().__init__(partial(NRSliceEnv, **env_kwargs), size)
        env = self.template_env
        self._env_kwargs = env_kwargs
        self._observation_shape = (size, *env.observation_space["state"].shape)
        self._step_counts = np.full((size, 1), _EPISODE_ENDED)
        self._masks = np.zeros((size, env.action_space.n), np.int8)
        self._action_histories = np.zeros((size, env.max_steps + 1), np.int32)
        self._final_metrics = np.zeros((size, len(METRIC_TAGS)))
        settings = _RewardSettings.zeros(1, **{name: getattr(env, name) for name in _RewardSettings.__annotations__})
        self._table = StateTable(self._create_env_states(settings))
        self._runner = ParallelRunner()
        self._step_kernel = BoundKernel(_step_envs)
        self._reset_kernel = BoundKernel(_reset_envs)

    def __reduce__(self) -> Any:
        # In a copy, the envs' arrays would not be views of the batch's arrays.
        raise TypeError("this vector env cannot be copied or pickled: make another")

    def reset(self, seeds: Seeds) -> Observation:
        """Start a new episode in every env, and return the observations.

        :param seeds: One seed, or None, for each env's `np_random`, which the envs do not use.
        """
        self._seed_envs(seeds)
        observations = self._allocate_observations()
        self.restart_envs(np.arange(self.size), observations)
        return observations

    def step(self, actions: np.ndarray) -> tuple[Observation, np.ndarray, np.ndarray, np.ndarray]:
        """Step every env whose episode has not ended.

        :param actions: One action for each env.
        :return: The observations, the rewards, and the `terminated` and `truncated` flags.
        """
        actions = check_actions(actions, self.size, self._masks.shape[1])
        if self.template_env.strict:
            self._check_masks(actions)
        observations = self._allocate_observations()
        rewards = np.zeros(self.size)
        terminated = np.zeros(self.size, bool)
        truncated = np.zeros(self.size, bool)
        outputs = (observations["state"], observations["action_mask"], rewards, terminated, truncated)
        arguments = (self._table.template, self._table.state_buffer, actions, *outputs)
        self._runner.call_kernel(self._step_kernel.call, arguments, self.size, self.size)
        return observations, rewards, terminated, truncated

    def end_episodes(self, env_indices: np.ndarray) -> None:
        """End some episodes early. See `EnvBatch.end_episodes`."""
        self._step_counts[env_indices] = _EPISODE_ENDED

    def restart_envs(self, env_indices: np.ndarray, observations: Observation) -> None:
        """Start the next episode in some envs.

        :param env_indices: The envs to restart.
        :param observations: The observations of the whole batch. The entries at `env_indices` are overwritten.
        """
        outputs = (observations["state"], observations["action_mask"])
        arguments = (self._table.template, self._table.state_buffer, env_indices, *outputs)
        self._runner.call_kernel(self._reset_kernel.call, arguments, len(env_indices), len(env_indices))

    def get_final_infos(self, env_indices: np.ndarray) -> list[dict[str, Any]]:
        """Return the `info` of an episode's last step, for each of some envs.

        :param env_indices: Envs whose episode has ended, and which have not been restarted yet.
        """
        final_metrics = self._final_metrics[env_indices].tolist()
        return [
            {
                "is_success": metrics[MET_FRACTION_INDEX] == 1,
                "metrics": dict(zip(METRIC_TAGS, metrics)),  # noqa: B905 (`strict` slows this hot path)
                "grid_image": LazyImage(_render_episode, self._env_kwargs, action_history),
            }
            for metrics, action_history in zip(final_metrics, self._action_histories[env_indices], strict=True)
        ]

    def _create_env_states(self, settings: RecordArray[_RewardSettings]) -> Iterator[_EnvState]:
        """Yield each env's state. Each field is a row of one array for all envs, which the processor can prefetch."""
        episode = self.template_env.create_episode()
        shared_tables = {"tbs_tables": episode.state.tbs_tables}
        grid_arrays = {
            name: np.repeat(array[None], self.size, axis=0)
            for name, array in episode.state._asdict().items()
            if name not in shared_tables
        }
        mdps = np.repeat(episode.mdps[None], self.size, axis=0)
        for env_index in range(self.size):
            yield _EnvState(
                grid=GridState(**{name: array[env_index] for name, array in grid_arrays.items()}, **shared_tables),
                mdps=mdps[env_index],
                flow_order=episode.flow_order,
                settings=settings,
                step_count=self._step_counts[env_index],
                mask=self._masks[env_index],
                action_history=self._action_histories[env_index],
                final_metrics=self._final_metrics[env_index],
            )

    def _check_masks(self, actions: np.ndarray) -> None:
        """Raise if an env whose episode is running gets a forbidden action."""
        is_running = self._step_counts[:, 0] != _EPISODE_ENDED
        is_forbidden = is_running & (self._masks[np.arange(self.size), actions] == 0)
        if is_forbidden.any():
            env_index = is_forbidden.argmax()
            raise InputError(f"action {actions[env_index]} is forbidden by the mask of env {env_index}")

    def _allocate_observations(self) -> Observation:
        return {
            "action_mask": np.zeros(self._masks.shape, np.int8),
            "state": np.empty(self._observation_shape, np.float32),
        }


def _render_episode(env_kwargs: dict[str, Any], action_history: np.ndarray) -> np.ndarray:
    """Replay an episode in a single env, and render its grid. Images are rarely requested, so no grid is stored."""
    env = NRSliceEnv(**env_kwargs)
    env.render_mode = "rgb_array"
    env.reset()
    step_count = action_history.tolist().index(_EPISODE_ENDED)
    for action in action_history[:step_count]:
        env.step(action)
    return env.render()


def make_vector(num_envs: int, max_episode_steps: int | None = None, **env_kwargs: Any) -> CompiledVectorEnv:
    """Create the vector env. This is the `vector_entry_point` of NRSlice-v0 and NRSlicePaper-v0.

    :param num_envs: The number of envs.
    :param max_episode_steps: As for `CompiledVectorEnv`.
    :param env_kwargs: The arguments of `NRSliceEnv`.
    """
    if env_kwargs.get("windows") is not None:
        from sb3_nr.envs import slice_run  # a single window does not pay for importing the simulator

        return slice_run.make_vector(num_envs, max_episode_steps, **env_kwargs)
    return CompiledVectorEnv(SliceBatch(num_envs, **env_kwargs), max_episode_steps)
