"""SB3's `VecEnv` interface for a batch of envs that one compiled call steps."""

import os
import time
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common import env_util
from stable_baselines3.common.monitor import Monitor, ResultsWriter
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvStepReturn

from sb3_nr.masked_dqn.masks import has_mask_entry
from sb3_nr.masked_dqn.wrappers import MASK_METHOD

_MONITOR_DECIMALS = 6  # SB3's `Monitor` rounds returns and times to this precision


def has_compiled_vector_env(env_id: str) -> bool:
    """Return whether sb3-nr has a compiled vector env for an env.

    :param env_id: A registered Gymnasium id.
    """
    return str(gym.spec(env_id).vector_entry_point).startswith("sb3_nr.")


def make_vec_env(
    env_id: str,
    n_envs: int,
    seed: int | None = None,
    monitor_dir: str | os.PathLike[str] | None = None,
    **env_kwargs: Any,
) -> VecEnv:
    """Make a VecEnv with the same episodes as SB3's `make_vec_env`, stepped in one compiled call.

    An env for which `has_compiled_vector_env` is false gets SB3's `DummyVecEnv`.

    :param env_id: A registered Gymnasium id.
    :param n_envs: The number of envs.
    :param seed: The seed of the first env. Each further env adds 1.
    :param monitor_dir: A directory for a `monitor.csv` of all episodes.
    :param env_kwargs: The arguments of each env.
    """
    monitor_path = None if monitor_dir is None else os.fspath(monitor_dir)
    # `max_episode_steps` adds a `TimeLimit` wrapper, which needs single envs.
    if not has_compiled_vector_env(env_id) or "max_episode_steps" in env_kwargs:
        return env_util.make_vec_env(env_id, n_envs, seed, monitor_dir=monitor_path, env_kwargs=env_kwargs)
    vector_env: Any = gym.make_vec(env_id, n_envs, **env_kwargs)
    env = CompiledVecEnv(vector_env.batch, env_id, monitor_path)
    env.seed(seed)
    return env


class CompiledVecEnv(VecEnv):
    """A `VecEnv` over a compiled batch of envs, which also records episodes as SB3's `Monitor` does.

    An `info` is empty except at the last step of an episode.

    :param batch: An `sb3_nr.envs.vector.EnvBatch`.
    :param env_id: The env id for the header of the monitor file.
    :param monitor_dir: The directory of the monitor file, or None to write none.
    """

    def __init__(self, batch: Any, env_id: str, monitor_dir: str | None = None) -> None:
        self.batch = batch
        self._observations: Any = None
        super().__init__(batch.size, batch.template_env.observation_space, batch.template_env.action_space)
        self._start_time_s = time.time()
        self._results_writer: ResultsWriter | None = None
        if monitor_dir is not None:
            header: dict[str, float | str] = {"t_start": self._start_time_s, "env_id": env_id}
            self._results_writer = ResultsWriter(os.path.join(monitor_dir, f"0.{Monitor.EXT}"), header)

    def reset(self) -> Any:
        """Reset all envs, and return their observations."""
        self._observations = self.batch.reset(self._seeds)
        self._reset_seeds()
        self._reset_options()
        self._step_count = 0
        self._episode_start_steps = np.zeros(self.num_envs, int)
        self._episode_returns = np.zeros(self.num_envs)
        return self._observations

    def step_async(self, actions: np.ndarray) -> None:
        """Store the actions for `step_wait`.

        :param actions: One action for each env.
        """
        self._actions = actions

    def step_wait(self) -> VecEnvStepReturn:
        """Step all envs, and reset those whose episode has ended.

        :return: The observations, rewards, done flags and infos.
        """
        self._observations, rewards, terminated, truncated = self.batch.step(self._actions)
        self._step_count += 1
        self._episode_returns += rewards
        dones = terminated | truncated
        infos: list[dict[str, Any]] = [{} for _ in range(self.num_envs)]
        done_indices = dones.nonzero()[0]
        if len(done_indices) > 0:
            final_infos = self._finish_episodes(done_indices, truncated=~terminated[done_indices])
            for env_index, info in zip(done_indices.tolist(), final_infos, strict=True):
                infos[env_index] = info
            self.batch.restart_envs(done_indices, self._observations)
        return self._observations, rewards.astype(np.float32), dones, infos

    def _finish_episodes(self, env_indices: np.ndarray, truncated: np.ndarray) -> list[dict[str, Any]]:
        """Record the finished episodes of `env_indices`, reset their statistics, and return their last infos."""
        infos = self.batch.get_final_infos(env_indices)
        elapsed_s = round(time.time() - self._start_time_s, _MONITOR_DECIMALS)
        observations = self._copy_observations(env_indices)
        returns = self._episode_returns[env_indices].round(_MONITOR_DECIMALS).tolist()
        lengths = (self._step_count - self._episode_start_steps[env_indices]).tolist()
        self._episode_returns[env_indices] = 0.0
        self._episode_start_steps[env_indices] = self._step_count
        episodes = zip(infos, observations, truncated.tolist(), returns, lengths, strict=True)
        for info, observation, is_truncated, episode_return, length in episodes:
            info["terminal_observation"] = observation
            info["TimeLimit.truncated"] = is_truncated
            info["episode"] = {"r": episode_return, "l": length, "t": elapsed_s}
            if self._results_writer is not None:
                self._results_writer.write_row(info["episode"])
        return infos

    def _copy_observations(self, env_indices: np.ndarray) -> Any:
        """Return a copy of the current observation of each of `env_indices`."""
        observations = self._observations
        if not isinstance(observations, dict):
            return observations[env_indices]
        entries = [entry[env_indices] for entry in observations.values()]
        # The lengths are equal by construction, and `strict` would slow this hot path.
        return [dict(zip(observations, values)) for values in zip(*entries)]  # noqa: B905

    def close(self) -> None:
        """Close the monitor file."""
        if self._results_writer is not None:
            self._results_writer.close()

    def get_images(self) -> Sequence[np.ndarray | None]:
        """Render every env."""
        return [self.batch.render(env_index) for env_index in range(self.num_envs)]

    def has_attr(self, attr_name: str) -> bool:
        """Return whether the envs have an attribute. They have `action_masks` if the observation has a mask.

        :param attr_name: The attribute's name.
        """
        if attr_name == MASK_METHOD:
            return has_mask_entry(self.observation_space)
        return super().has_attr(attr_name)

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        """Return an attribute of each selected env.

        :param attr_name: The attribute's name.
        :param indices: The indices of the envs. None selects all.
        """
        env_indices = self._get_indices(indices)
        return [self.batch.get_env_attribute(env_index, attr_name, self._observations) for env_index in env_indices]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        """Raise `NotImplementedError`: the settings of a compiled batch are fixed when it is made.

        :param attr_name: The attribute's name.
        :param value: The new value.
        :param indices: The indices of the envs.
        """
        raise NotImplementedError(
            f"cannot set {attr_name!r} on a compiled vector env: pass settings as arguments to make_vec_env"
        )

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        """Call a method of each selected env, and return the results.

        :param method_name: The method's name. `reset` and `step` are not supported.
        :param args: The method's positional arguments.
        :param indices: The indices of the envs. None selects all.
        :param kwargs: The method's keyword arguments.
        """
        return [method(*args, **kwargs) for method in self.get_attr(method_name, indices)]

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        """Return for each selected env whether it has a wrapper. Only `Monitor` counts, which this class emulates.

        :param wrapper_class: The wrapper's class.
        :param indices: The indices of the envs. None selects all.
        """
        return [wrapper_class is Monitor for _ in self._get_indices(indices)]
