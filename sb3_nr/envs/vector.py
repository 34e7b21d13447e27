"""The Gymnasium vector env for a batch of envs that one compiled call steps, and the base class of such batches."""

import copy
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from itertools import pairwise
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from sb3_nr._utils.errors import InputError

Seeds = Sequence[int | None]
"""One seed for each env. An env whose seed is None continues with its current random generator."""

# The minimum work for which a thread is used. Waking a thread can take a fifth of this time.
_MIN_THREAD_WORK_S = 500e-6
# The estimated time per env at most doubles from one call to the next, plus this term, which lets it grow from 0.
_ESTIMATE_INCREMENT_S = 1e-6


class EnvBatch:
    """The base class for envs of one kind that step together.

    A batch never resets an env by itself. `CompiledVectorEnv` does so by Gymnasium's convention, and
    `sb3_nr.zoo.vec_env.CompiledVecEnv` by SB3's. Observations are an array, or a dict of arrays, whose first axis is
    the env index. They are newly allocated at each step.

    :param make_env: Creates a single env with the batch's arguments.
    :param size: The number of envs.
    """

    unsupported_methods: ClassVar[tuple[str, ...]] = ("reset", "step")
    """The methods of a single env that would not act on the batch's state."""

    def __init__(self, make_env: Callable[[], Any], size: int) -> None:
        if not isinstance(size, int | np.integer) or size < 1:
            raise InputError(f"the number of envs must be an integer of at least 1, not {size!r}")
        self.size = size
        self.template_env = make_env()
        """A single env with the same arguments, which provides the spaces and the settings."""
        self.envs = [copy.copy(self.template_env) for _ in range(size)]
        """For each index, a single env that holds its attributes, such as `np_random`."""

    def reset(self, seeds: Seeds) -> Any:
        """Start a new episode in every env, and return the observations.

        :param seeds: One seed, or None, for each env.
        """
        raise NotImplementedError

    def step(self, actions: np.ndarray) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray]:
        """Step every env. An env whose episode has ended ignores its action, and gets a reward of 0.

        :param actions: One action for each env.
        :return: The observations, the rewards, and the `terminated` and `truncated` flags.
        """
        raise NotImplementedError

    def end_episodes(self, env_indices: np.ndarray) -> None:
        """End running episodes early, so that `step` ignores their envs until `restart_envs`.

        :param env_indices: The envs whose episodes end.
        """
        raise NotImplementedError

    def restart_envs(self, env_indices: np.ndarray, observations: Any) -> None:
        """Start the next episode in envs whose episode has ended.

        :param env_indices: The envs to restart.
        :param observations: The observations of the whole batch. The entries at `env_indices` are overwritten.
        """
        raise NotImplementedError

    def get_final_infos(self, env_indices: np.ndarray) -> list[dict[str, Any]]:
        """Return the `info` of an episode's last step, for each of some envs.

        :param env_indices: Envs whose episode has ended, and which have not been restarted yet.
        """
        raise NotImplementedError

    def render(self, env_index: int) -> Any:
        """Render one env in the batch's `render_mode`.

        :param env_index: The env's index in the batch.
        """
        raise InputError('this vector env does not render: use a single env, or vectorization_mode="sync"')

    def get_env_attribute(self, env_index: int, name: str, observations: Any) -> Any:
        """Return an attribute or a bound method of one env, as a single env would have it.

        :param env_index: The env's index in the batch.
        :param name: The attribute's name.
        :param observations: The batch's latest observations, which hold the action masks.
        """
        if name in self.unsupported_methods:
            return partial(_reject_call, name)
        if name == "render" and self.template_env.render_mode is not None:
            return partial(self.render, env_index)
        if name == "action_masks" and isinstance(observations, dict) and "action_mask" in observations:
            return partial(observations["action_mask"][env_index].astype, bool)
        return getattr(self.envs[env_index], name)

    def _seed_envs(self, seeds: Seeds) -> None:
        for env, seed in zip(self.envs, seeds, strict=True):
            gym.Env.reset(env, seed=seed)


def _reject_call(method_name: str, *args: Any, **kwargs: Any) -> None:
    raise NotImplementedError(
        f"cannot call {method_name!r} on the single envs of a compiled vector env, since their state is in the batch"
    )


def check_actions(actions: Any, env_count: int, action_count: int) -> np.ndarray:
    """Validate a batch of discrete actions, since kernels do not check array bounds.

    :param actions: One integer for each env, in any shape.
    :param env_count: The number of envs.
    :param action_count: The size of the action space.
    :return: The actions as int64, with shape (env_count,).
    """
    actions = np.asarray(actions)
    if actions.size != env_count or actions.dtype.kind not in "iu":
        raise InputError(f"expected {env_count} integer action(s), not {actions.dtype} of shape {actions.shape}")
    actions = actions.astype(np.int64).reshape(env_count)
    # A negative action is very large as an unsigned integer, so one comparison checks both bounds.
    unsigned_actions = actions.view(np.uint64)
    if unsigned_actions.max() >= action_count:
        raise InputError(
            f"action {actions[unsigned_actions.argmax()]} is outside 0 to {action_count - 1}; "
            "is the model for another env or cell?"
        )
    return actions


class ParallelRunner:
    """Splits the envs of a kernel call among threads, if earlier calls took long enough to outweigh the overhead."""

    def __init__(self) -> None:
        self._max_threads = os.process_cpu_count() or 1
        self._time_per_env_s = 0.0

    def call_kernel(
        self, kernel: Callable[..., Any], arguments: tuple[Any, ...], env_count: int, active_env_count: int
    ) -> None:
        """Run a kernel on the env indices from 0 to `env_count - 1`.

        :param kernel: Called as `kernel(*arguments, start, stop)` for the envs in `range(start, stop)`. It must
            release the GIL.
        :param arguments: The kernel's other arguments.
        :param env_count: The number of envs.
        :param active_env_count: The number of envs that the kernel does not skip, which predicts the call's duration.
        """
        useful_threads = int(self._time_per_env_s * active_env_count / _MIN_THREAD_WORK_S)
        thread_count = max(min(useful_threads, self._max_threads, active_env_count), 1)
        start_time_s = time.perf_counter()
        if thread_count == 1:
            kernel(*arguments, 0, env_count)
        else:
            _call_in_threads(kernel, arguments, env_count, thread_count)
        time_per_env_s = (time.perf_counter() - start_time_s) * thread_count / max(active_env_count, 1)
        # The limit keeps one slow call, such as the one that compiles the kernel, from starting threads.
        self._time_per_env_s = min(time_per_env_s, 2 * self._time_per_env_s + _ESTIMATE_INCREMENT_S)


def _call_in_threads(kernel: Callable[..., Any], arguments: tuple[Any, ...], env_count: int, thread_count: int) -> None:
    """Run the first range of envs in the calling thread, and the other ranges in the thread pool."""
    boundaries = (env_count * thread_index // thread_count for thread_index in range(thread_count + 1))
    first_range, *other_ranges = pairwise(boundaries)
    thread_pool = _get_thread_pool(os.getpid())
    futures = [thread_pool.submit(kernel, *arguments, start, stop) for start, stop in other_ranges]
    try:
        kernel(*arguments, *first_range)
    finally:
        for future in futures:
            future.result()


@cache
def _get_thread_pool(process_id: int) -> ThreadPoolExecutor:
    """Return the pool of process `process_id`. A forked process inherits no threads, so it needs a separate pool."""
    return ThreadPoolExecutor()


class CompiledVectorEnv(VectorEnv):
    """A Gymnasium vector env that gives the same episodes as a `SyncVectorEnv`.

    The autoreset mode is `NEXT_STEP`: the step after an episode's last step starts the next episode. An `info` holds
    the `action_mask`, if the env has one, and the entries that a single env adds at the end of an episode.

    :param batch: The envs.
    :param max_episode_steps: Truncates longer episodes, as Gymnasium's `TimeLimit` does. None or -1 sets no limit.
    """

    def __init__(self, batch: EnvBatch, max_episode_steps: int | None = None) -> None:
        self.max_episode_steps = None if max_episode_steps == -1 else max_episode_steps
        if self.max_episode_steps is not None and not (isinstance(max_episode_steps, int) and max_episode_steps > 0):
            raise InputError(f"max_episode_steps must be an integer of at least 1, not {max_episode_steps!r}")
        template_env = batch.template_env
        self.batch = batch
        self.num_envs = batch.size
        self.single_observation_space = template_env.observation_space
        self.single_action_space = template_env.action_space
        self.observation_space = batch_space(template_env.observation_space, batch.size)
        self.action_space = batch_space(template_env.action_space, batch.size)
        self.metadata = template_env.metadata | {"autoreset_mode": AutoresetMode.NEXT_STEP}
        self.render_mode = template_env.render_mode
        self._done_indices: np.ndarray | None = None  # The envs to restart at the next step. None before `reset`.
        self._observations: Any = None

    def reset(
        self, *, seed: int | Seeds | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Start a new episode in every env.

        :param seed: One seed for each env, or an integer, in which case env `i` gets `seed + i`.
        :param options: Not used. Gymnasium's option `reset_mask` is rejected.
        :return: The observations and the infos.
        """
        if options and "reset_mask" in options:
            raise InputError('reset_mask: this vector env resets its envs by itself; use vectorization_mode="sync"')
        seeds: Seeds
        if seed is None:
            seeds = [None] * self.num_envs
        elif isinstance(seed, int):
            super().reset(seed=seed)
            seeds = range(seed, seed + self.num_envs)
        else:
            seeds = seed
        if len(seeds) != self.num_envs:
            raise InputError(f"seed: expected an integer or {self.num_envs} seeds, one for each env, not {len(seeds)}")
        self._observations = self.batch.reset(seeds)
        self._done_indices = np.zeros(0, int)
        self._episode_steps = np.zeros(self.num_envs, int)
        return self._observations, self._add_action_masks({}, self._observations)

    def step(self, actions: Any) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        """Step every env, and restart those whose episode ended in the previous step.

        :param actions: One action for each env.
        :return: The observations, the rewards, the `terminated` and `truncated` flags, and the infos.
        """
        if self._done_indices is None:
            raise RuntimeError("call reset() before step()")
        observations, rewards, terminated, truncated = self.batch.step(actions)
        if len(self._done_indices):
            self.batch.restart_envs(self._done_indices, observations)
        self._observations = observations
        done_indices = (terminated | truncated).nonzero()[0]
        infos = {}
        if len(done_indices):
            infos = _stack_infos(self.batch.get_final_infos(done_indices), done_indices, self.num_envs)
        if self.max_episode_steps is not None:
            self._apply_time_limit(truncated)
            done_indices = (terminated | truncated).nonzero()[0]
        self._done_indices = done_indices
        return observations, rewards, terminated, truncated, self._add_action_masks(infos, observations)

    def render(self) -> tuple[Any, ...] | None:
        """Return one frame for each env, or None if `render_mode` is None."""
        if self.render_mode is None:
            return None
        return tuple(self.batch.render(env_index) for env_index in range(self.num_envs))

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Call a method of each env, or read an attribute that is not callable, and return the results.

        :param name: The name of the method or attribute. `reset` and `step` are not supported.
        :param args: The method's positional arguments.
        :param kwargs: The method's keyword arguments.
        """
        values = (self.batch.get_env_attribute(index, name, self._observations) for index in range(self.num_envs))
        return tuple(value(*args, **kwargs) if callable(value) else value for value in values)

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """Return an attribute of each env. As in `SyncVectorEnv`, a method is called.

        :param name: The attribute's name.
        """
        return self.call(name)

    def _apply_time_limit(self, truncated: np.ndarray) -> None:
        """Count a step, end the episodes that reach `max_episode_steps`, and set their flags in `truncated`."""
        self._episode_steps += 1
        self._episode_steps[self._done_indices] = 0  # This step has restarted these envs.
        env_indices = (self._episode_steps == self.max_episode_steps).nonzero()[0]
        if len(env_indices):
            self.batch.end_episodes(env_indices)
            truncated[env_indices] = True

    def _add_action_masks(self, infos: dict[str, Any], observations: Any) -> dict[str, Any]:
        if isinstance(observations, dict) and "action_mask" in observations:
            infos["action_mask"] = observations["action_mask"]
            infos["_action_mask"] = np.ones(self.num_envs, bool)
        return infos


def _stack_infos(infos: list[dict[str, Any]], env_indices: np.ndarray, env_count: int) -> dict[str, Any]:
    """Convert the infos of the envs at `env_indices` to Gymnasium's layout.

    That layout has an array of `env_count` values under each `key`, and under `_key` a mask of the envs that have one.
    """
    stacked: dict[str, Any] = {}
    for key in dict.fromkeys(key for info in infos for key in info):
        values = [info[key] for info in infos if key in info]
        indices_with_key = env_indices
        if len(values) < len(env_indices):
            indices_with_key = env_indices[[key in info for info in infos]]
        if isinstance(values[0], dict):
            stacked[key] = _stack_infos(values, indices_with_key, env_count)
        elif isinstance(values[0], int | float):
            stacked[key] = np.zeros(env_count, type(values[0]))
            stacked[key][indices_with_key] = values
        else:
            stacked[key] = np.full(env_count, None)
            stacked[key][indices_with_key] = np.fromiter(values, object)
        stacked[f"_{key}"] = np.zeros(env_count, bool)
        stacked[f"_{key}"][indices_with_key] = True
    return stacked
