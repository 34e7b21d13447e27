"""Wrappers that put an env's action mask into the observation, and keep it unchanged there."""

from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common import vec_env
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from sb3_nr.masked_dqn.actions import ActionLayout
from sb3_nr.masked_dqn.masks import MASK_KEY, MaskError, has_mask_entry, to_mask_batch

MASK_METHOD = "action_masks"
OBSERVATION_KEY = "observation"


class MaskObservation(gym.Wrapper):
    """Move an env's mask into the observation, which `evaluate_policy` and the zoo's `enjoy` pass to `predict`.

    The mask is read from `env.action_masks()`, or else from `info["action_mask"]`. A Dict observation gains the entry
    `action_mask`, and any other becomes `{"observation": ..., "action_mask": ...}`. An observation that already has
    the entry is unchanged.

    :param env: An env with Discrete or MultiDiscrete actions.
    :param hidden: Whether the networks of MaskedDQN and RecurrentDQN, including custom features extractors, receive
        the original observation.
    """

    def __init__(self, env: gym.Env, hidden: bool = False) -> None:
        super().__init__(env)
        self._n_actions = ActionLayout(env.action_space).size
        self._mask = np.ones(self._n_actions, dtype=bool)
        self._is_mask_in_observation = has_mask_entry(env.observation_space)
        self._mask_method = env.get_wrapper_attr(MASK_METHOD) if env.has_wrapper_attr(MASK_METHOD) else None
        if not self._is_mask_in_observation:
            original_space = env.observation_space
            is_dict = isinstance(original_space, spaces.Dict)
            subspaces = original_space.spaces if is_dict else {OBSERVATION_KEY: original_space}  # type: ignore[attr-defined]
            mask_space: Any = spaces.MultiBinary(self._n_actions)
            if hidden:
                # Only the space reaches a policy through a VecEnv or a saved model, which pickles this attribute.
                mask_space.added_to = type(original_space)
            self.observation_space = spaces.Dict({**subspaces, MASK_KEY: mask_space})

    def action_masks(self) -> np.ndarray:
        """Return a copy of the current mask, for sb3-contrib's MaskablePPO."""
        return self._mask.copy()

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """Reset the env, and add the mask to the observation.

        :param seed: The seed for the wrapped env.
        :param options: The options for the wrapped env.
        """
        observation, info = self.env.reset(seed=seed, options=options)
        return self._add_mask(observation, info, terminated=False), info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        """Step the env, and add the mask to the observation.

        :param action: The action for the wrapped env.
        """
        observation, reward, terminated, truncated, info = self.env.step(action)
        return self._add_mask(observation, info, terminated), reward, terminated, truncated, info

    def _add_mask(self, observation: Any, info: dict[str, Any], terminated: bool) -> dict[str, Any]:
        if self._is_mask_in_observation:
            mask = observation[MASK_KEY]
        elif terminated:  # an env need not define a mask in a terminal state
            mask = np.zeros(self._n_actions)
        elif self._mask_method is not None:
            mask = self._mask_method()
        elif MASK_KEY in info:
            mask = info[MASK_KEY]
        else:
            raise MaskError(
                "MaskObservation found no mask: the env needs an `action_masks()` method, "
                f"or an `action_mask` entry in the `info` of both `reset` and `step`. `info` has the keys {list(info)}."
            )
        self._mask = to_mask_batch(mask, 1, self._n_actions)[0]
        if self._is_mask_in_observation:
            return observation
        entries = observation if isinstance(observation, dict) else {OBSERVATION_KEY: observation}
        return {**entries, MASK_KEY: self._mask.astype(np.int8)}


def get_original_space(space: Any) -> spaces.Space:
    """Return the observation space of the env inside a `MaskObservation(hidden=True)`.

    :param space: An observation space. It is returned unchanged unless that wrapper made it.
    """
    if not has_mask_entry(space) or not hasattr(space[MASK_KEY], "added_to"):
        return space
    if issubclass(space[MASK_KEY].added_to, spaces.Dict):
        return remove_mask_entry(space)
    return space[OBSERVATION_KEY]


def remove_mask_entry(space: Any) -> spaces.Dict:
    """Return a new Dict space without the `action_mask` entry.

    :param space: A Dict space.
    """
    return spaces.Dict([(key, subspace) for key, subspace in space.spaces.items() if key != MASK_KEY])


class VecFrameStack(vec_env.VecFrameStack):
    """Stack frames as SB3's `VecFrameStack` does, but leave the observation's `action_mask` unstacked.

    :param venv: The vector env to wrap.
    :param n_stack: The number of frames to stack.
    :param channels_order: As in SB3: "first", "last", a dict of these by observation key, or None to detect it.
    """

    stacked_obs: Any

    def __init__(self, venv: vec_env.VecEnv, n_stack: int, channels_order: Any = None) -> None:
        space: Any = venv.observation_space
        self._has_mask = has_mask_entry(space)
        if not self._has_mask:
            super().__init__(venv, n_stack, channels_order)
            return
        self.stacked_obs = vec_env.StackedObservations(venv.num_envs, n_stack, remove_mask_entry(space), channels_order)
        stacked_space: Any = self.stacked_obs.stacked_observation_space
        vec_env.VecEnvWrapper.__init__(self, venv, spaces.Dict({**stacked_space.spaces, MASK_KEY: space[MASK_KEY]}))

    def reset(self) -> VecEnvObs:  # type: ignore[override]
        """Reset all envs, and return the stacked observations."""
        if not self._has_mask:
            return super().reset()
        frames, masks = _split_frames_and_masks(self.venv.reset())
        return {**self.stacked_obs.reset(frames), MASK_KEY: masks}

    def step_wait(self) -> VecEnvStepReturn:  # type: ignore[override]
        """Wait for the step of all envs, and return its result with stacked observations."""
        if not self._has_mask:
            return super().step_wait()
        observations, rewards, dones, infos = self.venv.step_wait()
        frames, masks = _split_frames_and_masks(observations)
        frames, infos = self.stacked_obs.update(frames, dones, infos)
        return {**frames, MASK_KEY: masks}, rewards, dones, infos


def _split_frames_and_masks(observations: Any) -> tuple[Any, np.ndarray]:
    frames = {key: entry for key, entry in observations.items() if key != MASK_KEY}
    return frames, observations[MASK_KEY]
