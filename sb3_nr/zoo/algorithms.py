"""The algorithms that sb3-nr adds to the zoo, and the wrappers that pass action masks to them."""

from types import ModuleType
from typing import Any, Self

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from sb3_contrib import MaskablePPO
from sb3_contrib.common.maskable.utils import is_masking_supported
from stable_baselines3.common import vec_env
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.type_aliases import MaybeCallback

from sb3_nr._utils.model_metadata import PathOrFile
from sb3_nr.callbacks import MetricsCallback, append_callbacks
from sb3_nr.masked_dqn import MaskedDQN, MaskObservation, VecFrameStack
from sb3_nr.masked_dqn.masks import MASK_KEY, has_mask_entry
from sb3_nr.masked_dqn.save_util import open_for_atomic_write
from sb3_nr.masked_dqn.wrappers import MASK_METHOD
from sb3_nr.recurrent_dqn import RecurrentDQN


class ZooMaskablePPO(MaskablePPO):
    """sb3-contrib's MaskablePPO, with a `predict` that reads the mask from the observation.

    The zoo's evaluation and `enjoy` pass no `action_masks`, so the base class would ignore the mask there.

    :param policy: As for MaskablePPO. "MlpPolicy" becomes "MultiInputPolicy" if the observation space is a Dict.
    :param env: The env to learn from.
    :param args: The other positional arguments of MaskablePPO.
    :param kwargs: The other keyword arguments of MaskablePPO.
    """

    def __init__(self, policy: Any, env: Any, *args: Any, **kwargs: Any) -> None:
        # The config's `default` entry serves every env, and `expose_mask` makes a Dict only of those with a mask.
        if policy == "MlpPolicy" and isinstance(getattr(env, "observation_space", None), spaces.Dict):
            policy = "MultiInputPolicy"
        super().__init__(policy, env, *args, **kwargs)

    def learn(self, total_timesteps: int, callback: MaybeCallback = None, **kwargs: Any) -> Self:  # type: ignore[override]
        """Train, with masking if the env supports it, and log the env's metrics.

        :param total_timesteps: The number of env steps to train for.
        :param callback: The user's callbacks.
        :param kwargs: The other arguments of `MaskablePPO.learn`.
        :return: The trained model.
        """
        assert self.env is not None
        kwargs = {"tb_log_name": "MaskablePPO", "use_masking": is_masking_supported(self.env), **kwargs}
        return super().learn(total_timesteps, append_callbacks(callback, MetricsCallback()), **kwargs)

    def save(self, path: PathOrFile, *args: Any, **kwargs: Any) -> None:
        """Save the model atomically, so that Ctrl-C cannot leave a truncated best model.

        :param path: The path or file object of the zip.
        :param args: The other positional arguments of `MaskablePPO.save`.
        :param kwargs: The other keyword arguments of `MaskablePPO.save`.
        """
        with open_for_atomic_write(path, ".zip") as file:
            super().save(file, *args, **kwargs)

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, Any]:
        """Select a valid action.

        :param observation: One observation or a batch.
        :param state: Unused, since the policy is not recurrent.
        :param episode_start: Unused, since the policy is not recurrent.
        :param deterministic: Whether to take the most probable action instead of sampling one.
        :param action_masks: The masks. By default, the observation's `action_mask` entry if it has one.
        :return: The actions and the recurrent state.
        """
        if action_masks is None and has_mask_entry(self.observation_space):
            action_masks = np.asarray(observation[MASK_KEY], dtype=bool)
        return super().predict(observation, state, episode_start, deterministic, action_masks)


def expose_mask(env: gym.Env) -> gym.Env:
    """Make an env's mask available both in the observation and from `action_masks()`.

    The configs of saved runs name this function, so that `enjoy` applies it too: do not move or rename it.

    :param env: Any env.
    :return: `env` in a `MaskObservation`, or `env` itself if it has no mask or already provides both.
    """
    has_observation_mask = has_mask_entry(env.observation_space)
    has_mask_method = env.has_wrapper_attr(MASK_METHOD)
    if has_observation_mask and has_mask_method:
        return env
    # This reset changes no result, since the seeded reset comes later.
    if has_observation_mask or has_mask_method or MASK_KEY in env.reset()[1]:
        return MaskObservation(env, hidden=True)
    return env


def replace_frame_stack_class(zoo_module: ModuleType) -> None:
    """Make the zoo's `frame_stack` leave the mask unstacked. Envs without a mask are stacked as by SB3's class.

    :param zoo_module: A module of the zoo that imports SB3's `VecFrameStack`.
    """
    if zoo_module.VecFrameStack is vec_env.VecFrameStack:
        zoo_module.VecFrameStack = VecFrameStack  # type: ignore[attr-defined]


ALGORITHMS: dict[str, type[BaseAlgorithm]] = {
    "maskeddqn": MaskedDQN,
    "recurrentdqn": RecurrentDQN,
    "maskableppo": ZooMaskablePPO,
}
