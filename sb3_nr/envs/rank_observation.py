"""A wrapper that adds the rank to the observation of NRQoS-v0. The env's own spaces stay those of its saved models."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from sb3_nr.envs.qos import NRQoSEnv
from sb3_nr.envs.slot_base import Observation
from sb3_nr.nr.tbs import MAX_LAYERS
from sb3_nr.schedulers.cell.decision_process.features import FEATURE_LIMIT


class RankObservation(gym.ObservationWrapper):
    """Appends a column to `candidates`: the reported rank of the row's link over 4, or 0 in a row that is not allowed.

    :param env: An NRQoS-v0 env.
    """

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        if not isinstance(env.unwrapped, NRQoSEnv) or not isinstance(env.observation_space, spaces.Dict):
            raise TypeError(f"RankObservation wraps NRQoS-v0 with its Dict observation, not {env}")
        self._qos_env = env.unwrapped
        row_count, column_count = env.observation_space["candidates"].shape or ()
        candidate_space = spaces.Box(-FEATURE_LIMIT, FEATURE_LIMIT, (row_count, column_count + 1))
        self.observation_space = spaces.Dict({**env.observation_space, "candidates": candidate_space})

    def observation(self, observation: Observation) -> Observation:
        """Return an observation with the added column.

        :param observation: That of the wrapped env.
        """
        view = self._qos_env.view
        ranks = view.links["layers"][view.flows["link"][self._qos_env.row_flows]]
        column = np.zeros((len(observation["candidates"]), 1), np.float32)
        column[: len(ranks), 0] = ranks / MAX_LAYERS
        return observation | {"candidates": np.hstack([observation["candidates"], column])}
