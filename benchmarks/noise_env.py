"""An env of negligible cost, on which the benchmarks time training."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

ENV_PERIOD_STEPS = 997  # a prime, so that episodes start at different observations


class NoiseEnv(gym.Env):
    """Replays random observations, rewards and action masks.

    :param observation_shape: The shape of the observation, without its mask.
    :param action_count: The number of actions. A mask allows about half of them.
    :param episode_steps: The length of an episode.
    :param keys: The keys of that array and of the mask in a Dict observation. If None, there is no mask.
    """

    def __init__(
        self,
        observation_shape: tuple[int, ...],
        action_count: int,
        episode_steps: int,
        keys: tuple[str, str] | None = None,
    ) -> None:
        rng = np.random.default_rng(0)
        self._arrays = rng.uniform(-1, 1, (ENV_PERIOD_STEPS, *observation_shape)).astype(np.float32)
        self._masks = rng.integers(2, size=(ENV_PERIOD_STEPS, action_count), dtype=np.int8)
        self._keys = keys
        self._episode_steps = episode_steps
        self._step_count = 0
        self.action_space = spaces.Discrete(action_count)
        self.observation_space = spaces.Box(-1, 1, observation_shape)
        if keys:
            array_key, mask_key = keys
            self.observation_space = spaces.Dict(
                {array_key: self.observation_space, mask_key: spaces.MultiBinary(action_count)}
            )

    def _get_observation(self) -> Any:
        index = self._step_count % ENV_PERIOD_STEPS
        if not self._keys:
            return self._arrays[index]
        array_key, mask_key = self._keys
        return {array_key: self._arrays[index], mask_key: self._masks[index]}

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        """Start an episode at the current observation."""
        return self._get_observation(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        """Advance to the next observation. The reward is the entry of the current one that `action` selects."""
        array = self._arrays[self._step_count % ENV_PERIOD_STEPS]
        reward = array.item(int(action) % array.size)
        self._step_count += 1
        terminated = self._step_count % self._episode_steps == 0
        return self._get_observation(), reward, terminated, False, {}
