"""Small envs that raise on a forbidden action, so that no fallback can hide a masking bug."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

MASK_SOURCES = ("observation", "method", "info")


class RandomMaskEnv(gym.Env):
    """An env with random masks. The observation is (step, episode, noise), and the reward is action / n_actions.

    `source` is one of `MASK_SOURCES`, None for no masks, or any other string for masks that are enforced but not shown.
    """

    def __init__(
        self, source="observation", n_actions=6, episode_length=4, truncates=False, start=0, allowed_fraction=0.4
    ):
        self.source = source
        self.episode_length = episode_length
        self.truncates = truncates
        self.allowed_fraction = allowed_fraction
        self.action_space = spaces.Discrete(n_actions, start=start)
        self.observation_space = spaces.Box(-np.inf, np.inf, (3,))
        if source == "observation":
            entries = {"observation": self.observation_space, "action_mask": spaces.MultiBinary(n_actions)}
            self.observation_space = spaces.Dict(entries)
        if source == "method":
            self.action_masks = lambda: self.mask.copy()
        self.episode_index = -1
        self.action_history = []
        self.next_mask_history = []

    def sample_mask(self):
        mask = self.np_random.random(self.action_space.n) < self.allowed_fraction
        mask[self.np_random.integers(self.action_space.n)] = True
        return mask

    def sample_observation(self, terminated=False):
        self.mask = self.sample_mask()
        if terminated:
            self.mask = np.zeros_like(self.mask)
        vector = np.array([self.step_count, self.episode_index, self.np_random.random()], dtype=np.float32)
        if self.source == "observation":
            return {"observation": vector, "action_mask": self.mask.astype(np.int8)}, {}
        if self.source == "info":
            return vector, {"action_mask": self.mask.astype(np.int8)}
        return vector, {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        self.episode_index += 1
        return self.sample_observation()

    def step(self, action):
        action_index = action - self.action_space.start
        assert self.action_space.contains(action)
        assert self.source is None or self.mask[action_index], "forbidden action"
        self.step_count += 1
        is_last_step = self.step_count == self.episode_length
        terminated = is_last_step and not self.truncates
        truncated = is_last_step and self.truncates
        observation, info = self.sample_observation(terminated)
        self.action_history.append(int(action_index))
        self.next_mask_history.append(self.mask)
        return observation, action_index / self.action_space.n, terminated, truncated, info


class CandidateEnv(gym.Env):
    """An env of three choices among random candidates. The reward is a candidate's first feature minus its second."""

    EPISODE_LENGTH = 3
    MAX_ALLOWED_COUNT = 5

    def __init__(self, candidate_count=16, context=False, feature_count=3):
        entries = {
            "candidates": spaces.Box(0, 1, (candidate_count, feature_count)),
            "action_mask": spaces.MultiBinary(candidate_count),
        }
        if context:
            entries["context"] = spaces.Box(0, self.EPISODE_LENGTH, (1,))
        self.observation_space = spaces.Dict(entries)
        self.action_space = spaces.Discrete(candidate_count)

    def sample_observation(self):
        self.candidates = self.np_random.random(self.observation_space["candidates"].shape, dtype=np.float32)
        self.mask = np.zeros(len(self.candidates), dtype=np.int8)
        allowed_indices = self.np_random.integers(len(self.candidates), size=self.MAX_ALLOWED_COUNT)
        if self.step_count < self.EPISODE_LENGTH:
            self.mask[allowed_indices] = 1
        observation = {"candidates": self.candidates, "action_mask": self.mask}
        if "context" in self.observation_space.spaces:
            observation["context"] = np.array([self.step_count], dtype=np.float32)
        return observation

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return self.sample_observation(), {}

    def step(self, action):
        assert self.mask[action], "forbidden action"
        reward = float(self.candidates[action, 0] - self.candidates[action, 1])
        self.step_count += 1
        return self.sample_observation(), reward, self.step_count == self.EPISODE_LENGTH, False, {}


class MultiDiscreteEnv(gym.Env):
    """An env with MultiDiscrete actions. The observation holds the reward of each choice in each dimension."""

    EPISODE_LENGTH = 3

    observation_space = spaces.Box(0, 1, (7,))
    action_space = spaces.MultiDiscrete([3, 4], start=[1, 0])

    def action_masks(self):
        return self.mask

    def sample_observation(self):
        self.rewards = self.np_random.random(7, dtype=np.float32)
        self.mask = np.ones(7, dtype=bool)
        self.mask[[self.np_random.integers(3), self.np_random.integers(3, 7)]] = False
        return self.rewards

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return self.sample_observation(), {}

    def step(self, action):
        mask_indices = [action[0] - 1, action[1] + 3]
        assert self.action_space.contains(action)
        assert self.mask[mask_indices].all(), "forbidden action"
        reward = float(self.rewards[mask_indices].sum())
        self.step_count += 1
        return self.sample_observation(), reward, False, self.step_count == self.EPISODE_LENGTH, {}
