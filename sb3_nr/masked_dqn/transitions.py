"""Turns the results of a VecEnv's `step` into the transitions that a replay buffer stores."""

import warnings
from typing import Any

import numpy as np

from sb3_nr.masked_dqn.mask_reader import StepMasks

_LOST_MASK_WARNING = (
    "An episode was truncated, and its last action mask is unavailable after the reset, so that step bootstraps from "
    "the state before it. Provide the mask as `info['terminal_action_mask']`."
)


def replace_lost_masks(step_masks: StepMasks, last_obs: Any, last_masks: Any, infos: Any) -> list[dict[str, Any]]:
    """Make each truncated step without a terminal mask bootstrap from the state before it, whose mask is known.

    :param step_masks: The masks after the step. Its `target_masks` is modified in place.
    :param last_obs: The observations before the step
    :param last_masks: The masks before the step
    :param infos: The infos of the step
    :return: A copy of `infos`, with a replaced `terminal_observation` for those envs
    """
    assert step_masks.target_masks is not None
    infos = list(infos)
    for env_index in step_masks.lost_env_indices:
        warnings.warn(_LOST_MASK_WARNING, stacklevel=1)
        step_masks.target_masks[env_index] = last_masks[env_index]
        if isinstance(last_obs, dict):
            observation = {key: entry[env_index] for key, entry in last_obs.items()}
        else:
            observation = last_obs[env_index]
        infos[env_index] = {**infos[env_index], "terminal_observation": observation}
    return infos


def restore_terminal_observations(observations: Any, dones: np.ndarray, infos: Any) -> Any:
    """Return a step's next observations, with each finished episode's last in place of the new episode's first.

    :param observations: The observations that `step` returned, which are not modified
    :param dones: Whether each episode ended
    :param infos: The infos that `step` returned
    """
    terminal_observations = {}
    for env_index in dones.nonzero()[0].tolist():
        if infos[env_index].get("terminal_observation") is not None:
            terminal_observations[env_index] = infos[env_index]["terminal_observation"]
    if not terminal_observations:
        return observations

    if isinstance(observations, dict):
        next_observations = {key: entry.copy() for key, entry in observations.items()}
        for key, entry in next_observations.items():
            for env_index, terminal_observation in terminal_observations.items():
                entry[env_index] = terminal_observation[key]
        return next_observations
    next_observations = observations.copy()
    for env_index, terminal_observation in terminal_observations.items():
        next_observations[env_index] = terminal_observation
    return next_observations
