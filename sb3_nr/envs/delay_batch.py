"""NRDelay-v0 as a vector env."""

from functools import partial
from typing import Any

import numpy as np

from sb3_nr.cell.delay import EpisodeBatch
from sb3_nr.envs.delay import NRDelayEnv, build_final_infos
from sb3_nr.envs.vector import CompiledVectorEnv, EnvBatch, Seeds


class DelayBatch(EnvBatch):
    """A batch of NRDelay-v0 envs. Every episode has the same length, so all envs start and end together.

    :param size: The number of envs.
    :param env_kwargs: The arguments of `NRDelayEnv`.
    """

    def __init__(self, size: int, **env_kwargs: Any) -> None:
        super().__init__(partial(NRDelayEnv, **env_kwargs), size)

    def reset(self, seeds: Seeds) -> np.ndarray:
        """Start a new episode in every env, and return the observations.

        :param seeds: One seed, or None, for each env.
        """
        self._seed_envs(seeds)
        self._episodes = EpisodeBatch(self.template_env.cell, [env.np_random for env in self.envs])
        self._has_ended = False
        return self._episodes.observations[0].copy()

    def step(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Step every env. After the last step, the observations are a buffer for `restart_envs` to fill.

        :param actions: One action for each env.
        :return: The observations, the rewards, and the `terminated` and `truncated` flags.
        """
        episodes = self._episodes
        terminated = np.zeros(self.size, bool)
        truncated = np.zeros(self.size, bool)
        if self._has_ended:
            return np.empty_like(episodes.observations[0]), np.zeros(self.size), terminated, truncated
        rewards = episodes.apply_actions(actions)
        if episodes.is_finished:
            truncated[:] = True
            self._has_ended = True
        return episodes.observations[episodes.step].copy(), rewards, terminated, truncated

    def end_episodes(self, env_indices: np.ndarray) -> None:
        """End every episode early.

        :param env_indices: Not used, since it always lists every env.
        """
        self._has_ended = True

    def restart_envs(self, env_indices: np.ndarray, observations: np.ndarray) -> None:
        """Start the next episode in every env.

        :param env_indices: Not used, since it always lists every env.
        :param observations: Overwritten with the first observations.
        """
        observations[:] = self.reset([None] * self.size)

    def get_final_infos(self, env_indices: np.ndarray) -> list[dict[str, Any]]:
        """Return the `info` of each env's last step.

        :param env_indices: Not used, since it always lists every env.
        """
        return build_final_infos(self._episodes)


def make_vector(num_envs: int, max_episode_steps: int | None = None, **env_kwargs: Any) -> CompiledVectorEnv:
    """Create the vector env. This is the `vector_entry_point` of NRDelay-v0.

    :param num_envs: The number of envs.
    :param max_episode_steps: As for `CompiledVectorEnv`.
    :param env_kwargs: The arguments of `NRDelayEnv`.
    """
    return CompiledVectorEnv(DelayBatch(num_envs, **env_kwargs), max_episode_steps)
