"""Lets one policy of SB3 act for every cell of NRPower-v0, by making each cell an env of a `VecEnv`.

The configs of saved runs name `VecSharedPolicy`: do not move or rename it.
"""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvStepReturn

from sb3_nr._utils.cell_spaces import get_cell_observation_space, split_observation
from sb3_nr._utils.errors import InputError
from sb3_nr.masked_dqn.wrappers import MASK_METHOD

CELL_REWARDS = "cell_rewards"  # the attribute of an env that has each cell's reward


def has_cells(venv: VecEnv) -> bool:
    """Return whether each env of a `VecEnv` has an action and a reward for each of its cells.

    :param venv: Any `VecEnv`.
    """
    return isinstance(venv.action_space, spaces.MultiDiscrete) and venv.has_attr(CELL_REWARDS)


class _SimultaneousDones(np.ndarray):
    """The done flags of one env's cells. `rl_zoo3.enjoy` tests those of a single env for truth."""

    def __bool__(self) -> bool:
        return bool(np.asarray(self).all())


class VecSharedPolicy(VecEnvWrapper):
    """Give each cell of each env its own index, observation, action and reward, as the agents of `parallel_env` have.

    A model that is trained on it serves any number of cells. An attribute or a method of a cell is that of its env.

    :param venv: A `VecEnv` of NRPower-v0. What its wrappers add to the reward is added to that of each cell.
    """

    def __init__(self, venv: VecEnv) -> None:
        if not has_cells(venv):
            raise InputError(f"VecSharedPolicy needs a VecEnv of NRPower-v0, not one with actions {venv.action_space}")
        action_counts = cast(spaces.MultiDiscrete, venv.action_space).nvec
        self._cell_count = len(action_counts)
        observation_space = get_cell_observation_space(venv.observation_space, self._cell_count)
        super().__init__(venv, observation_space, spaces.Discrete(action_counts[0]))
        self.num_envs = venv.num_envs * self._cell_count

    def reset(self) -> Any:
        """Reset all envs, and return the observations of their cells."""
        return split_observation(self.venv.reset(), self.observation_space)

    def step_async(self, actions: np.ndarray) -> None:
        """Pass on the actions.

        :param actions: One action for each cell, env by env.
        """
        self.venv.step_async(np.reshape(actions, (-1, self._cell_count)))

    def step_wait(self) -> VecEnvStepReturn:
        """Step all envs. At the end of an episode, each cell's `info` has the return and the metrics of its env."""
        observations, env_rewards, env_dones, env_infos = self.venv.step_wait()
        rewards = np.array(self.venv.get_attr(CELL_REWARDS))
        rewards += (env_rewards - rewards.mean(axis=1))[:, None]
        infos = [dict(info) for info in env_infos for _ in range(self._cell_count)]
        for env_index in env_dones.nonzero()[0]:
            terminal = split_observation(env_infos[env_index]["terminal_observation"], self.observation_space)
            for cell_index in range(self._cell_count):
                cell_terminal = {key: values[cell_index] for key, values in terminal.items()}
                infos[env_index * self._cell_count + cell_index]["terminal_observation"] = cell_terminal
        dones = env_dones.repeat(self._cell_count)
        if self.venv.num_envs == 1:
            dones = dones.view(_SimultaneousDones)
        return split_observation(observations, self.observation_space), rewards.ravel().astype(np.float32), dones, infos

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        """Return an attribute of the env of each selected cell.

        :param attr_name: The attribute's name.
        :param indices: The indices of the cells. None selects all.
        """
        return self.venv.get_attr(attr_name, self._get_env_indices(indices))

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        """Set an attribute of the env of each selected cell.

        :param attr_name: The attribute's name.
        :param value: The new value.
        :param indices: The indices of the cells. None selects all.
        """
        self.venv.set_attr(attr_name, value, self._get_env_indices(indices))

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        """Call a method once in the env of each selected cell. `action_masks` gives the mask of that cell alone.

        :param method_name: The method's name.
        :param args: The method's positional arguments.
        :param indices: The indices of the cells. None selects all.
        :param kwargs: The method's keyword arguments.
        """
        env_indices = sorted(set(self._get_env_indices(indices)))
        results = dict(
            zip(env_indices, self.venv.env_method(method_name, *args, indices=env_indices, **kwargs), strict=True)
        )
        cells = [divmod(index, self._cell_count) for index in self._get_indices(indices)]
        if method_name == MASK_METHOD:
            return [results[env_index].reshape(self._cell_count, -1)[cell_index] for env_index, cell_index in cells]
        return [results[env_index] for env_index, _ in cells]

    def env_is_wrapped(self, wrapper_class: Any, indices: VecEnvIndices = None) -> list[bool]:
        """Return whether the env of each selected cell has a wrapper.

        :param wrapper_class: The wrapper's class.
        :param indices: The indices of the cells. None selects all.
        """
        return self.venv.env_is_wrapped(wrapper_class, self._get_env_indices(indices))

    def _get_env_indices(self, indices: VecEnvIndices) -> Sequence[int]:
        return [index // self._cell_count for index in self._get_indices(indices)]
