"""NRPower-v0 as a PettingZoo `ParallelEnv`, with an agent for each cell."""

from typing import Any

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

from sb3_nr._utils.cell_spaces import get_cell_observation_space, split_observation
from sb3_nr._utils.errors import InputError
from sb3_nr.envs.power import NRPowerEnv
from sb3_nr.envs.slot_base import Observation
from sb3_nr.scenario import ScenarioSpec

_Infos = dict[str, dict[str, Any]]


def parallel_env(scenario: ScenarioSpec | None = None, **env_kwargs: Any) -> NRPowerParallelEnv:
    """Create NRPower-v0 as a PettingZoo `ParallelEnv` with the agents `cell_0`, `cell_1` and so on.

    :param scenario: A scenario without `window_ms` and `dtx`. Default: a random one in each episode.
    :param env_kwargs: The other arguments of `sb3_nr.envs.power.NRPowerEnv`.
    """
    return NRPowerParallelEnv(NRPowerEnv(scenario, **env_kwargs))


class NRPowerParallelEnv(ParallelEnv[str, Observation, int]):
    """Each cell is an agent with a `Discrete` action, its own reward, and its row of the central observation and mask.

    An agent's `info` has its `action_mask` and, in the last step, the `metrics` of all cells. `state` is the features
    of all cells, for a central critic.

    :param central_env: The env with one agent, which `sb3_nr.envs.power.NRPowerEnv` specifies.
    """

    metadata = {"name": "NRPower-v0", **NRPowerEnv.metadata}  # noqa: RUF012

    def __init__(self, central_env: NRPowerEnv) -> None:
        cell_count = len(central_env.cell_rewards)
        self.central_env = central_env
        self.render_mode = central_env.render_mode
        self.possible_agents = [f"cell_{cell_index}" for cell_index in range(cell_count)]
        self.agents: list[str] = []
        self.state_space = spaces.flatten_space(central_env.observation_space["observation"])
        self.action_spaces = {agent: spaces.Discrete(len(central_env.action_names)) for agent in self.possible_agents}
        self.observation_spaces = {
            agent: get_cell_observation_space(central_env.observation_space, cell_count)
            for agent in self.possible_agents
        }

    def observation_space(self, agent: str) -> spaces.Space:
        """Return an agent's observation space.

        :param agent: The agent's name.
        """
        return self.observation_spaces[agent]

    def action_space(self, agent: str) -> spaces.Space:
        """Return an agent's action space.

        :param agent: The agent's name.
        """
        return self.action_spaces[agent]

    def reset(
        self, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, Observation], _Infos]:
        """Start an episode, and return each agent's first observation and info.

        :param seed: The seed of the run and, without a fixed scenario, of the scenario.
        :param options: Not used.
        """
        self.agents = list(self.possible_agents)
        return self._split_among_agents(*self.central_env.reset(seed=seed))

    def step(
        self, actions: dict[str, int]
    ) -> tuple[dict[str, Observation], dict[str, float], dict[str, bool], dict[str, bool], _Infos]:
        """Apply all agents' actions, and run one period.

        :param actions: An action for each of `agents`.
        :return: By agent: the observation, the reward, `terminated` (always False), `truncated` and the info.
        """
        agents = self.agents
        if not agents:
            raise RuntimeError("no episode is in progress; call reset() before step()")
        if mismatched_agents := sorted(set(agents) ^ set(actions), key=str):
            raise InputError(f"actions must have one entry for each of `agents`, but differ in {mismatched_agents}")
        observation, _, _, truncated, info = self.central_env.step([actions[agent] for agent in agents])
        observations, infos = self._split_among_agents(observation, info)
        rewards = dict(zip(agents, self.central_env.cell_rewards.tolist(), strict=True))
        if truncated:
            self.agents = []
        return observations, rewards, dict.fromkeys(agents, False), dict.fromkeys(agents, truncated), infos

    def state(self) -> np.ndarray:
        """Return the features of all cells, as an element of `state_space`."""
        return self._features.flatten()

    def render(self) -> str | np.ndarray | None:
        """Render the central env."""
        return self.central_env.render()

    def _split_among_agents(
        self, observation: Observation, info: dict[str, Any]
    ) -> tuple[dict[str, Observation], _Infos]:
        self._features = observation["observation"].copy()
        entries = split_observation(observation, self.observation_spaces[self.agents[0]])
        observations = {}
        infos = {}
        for cell_index, agent in enumerate(self.agents):
            observations[agent] = {key: values[cell_index] for key, values in entries.items()}
            infos[agent] = {"action_mask": entries["action_mask"][cell_index].copy()}
            if "metrics" in info:
                infos[agent]["metrics"] = info["metrics"]
        return observations, infos
