"""NRDelay-v0: the delay paper's Markov decision process."""

import operator
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from sb3_nr._utils.model_metadata import label_space
from sb3_nr.cell.delay import DelayCell, EpisodeBatch
from sb3_nr.cell.delay.model import DELAY_COLUMN, QUEUE_COLUMN
from sb3_nr.envs.rendering import BAR_WIDTH_PIXELS, render_bars, validate_render_mode

# The features of one UE. The last has an entry for each resource block.
FEATURES = ("arrival_bits", "queued_bits", "hol_delay", "rb_capacity_bits")

_BAR_HEIGHT_PIXELS = 32  # the render mode `rgb_array` shows one horizontal bar for each UE


def build_final_infos(episodes: EpisodeBatch) -> list[dict[str, Any]]:
    """Build the `info` of each episode's last step.

    :param episodes: A batch of finished episodes.
    """
    metrics = episodes.compute_metrics()
    return [
        {"metrics": {f"delay/{name}": float(values[episode_index]) for name, values in metrics.items()}}
        for episode_index in range(episodes.size)
    ]


class NRDelayEnv(gym.Env[np.ndarray, int]):
    """Allocate B resource blocks (RBs) to U UEs in every step, so as to minimise the head-of-line delay.

    ## Description
    This is the model of Zhang, Shen, Mao and Chang, "Delay-aware Cellular Traffic Scheduling with Deep Reinforcement
    Learning". In a step, the arrivals join each UE's queue, the bits beyond `max_queue` are dropped, and the UE's RBs
    serve the queue in FIFO order. The head-of-line delay d is then 0 for an empty queue. Otherwise it is the age in
    steps of the oldest queued bit, which is 1 for a bit that arrived in this step.

    ## Action Space
    `Discrete(U**B)`. Digit b of the action in base U, least significant first, is the index of the UE that gets RB b.
    Every action is valid.

    ## Observation Space
    A flat, unscaled float32 `Box`. It has these 3 + B entries for UE 0, then for UE 1, and so on:

    | Index     | Observation                                    | Min | Max                  | Unit  |
    |-----------|------------------------------------------------|-----|----------------------|-------|
    | 0         | Arrivals in this step, before any are dropped  | 0   | The largest arrival  | bits  |
    | 1         | Queue length before those arrivals             | 0   | `max_queue`          | bits  |
    | 2         | d after the previous step                      | 0   | `episode_steps`      | steps |
    | 3 ... 2+B | Capacity of each RB for this UE in this step   | 0   | The largest capacity | bits  |

    ## Rewards
    The reward is minus the mean of d over the UEs.

    ## Starting State
    All queues are empty. Arrivals and capacities depend only on the seed, and never on the actions.

    ## Episode End
    An episode is truncated after `episode_steps` steps. It never terminates.

    ## Information
    In the last step, `info["metrics"]` holds the metrics of `EpisodeBatch.compute_metrics` under the TensorBoard keys
    `delay/mean`, `delay/p99`, `delay/queue_mean`, `delay/throughput`, `delay/delivered` and `delay/drop_share`.

    ## Arguments
    :param render_mode: `human` prints a line of text in each step, and `ansi` returns that line. `rgb_array` shows each
        queue length as a fraction of `max_queue`.
    :param cell_kwargs: The arguments of `DelayCell`: `n_ues` (U), `n_blocks` (B), `arrivals`, `capacities`, `max_queue`
        and `episode_steps`.

    ## Version History
    - v0: Initial version.
    """

    metadata = {"render_modes": ["human", "ansi", "rgb_array"], "render_fps": 30}  # noqa: RUF012

    def __init__(self, render_mode: str | None = None, **cell_kwargs: Any) -> None:
        validate_render_mode(render_mode, self.metadata)
        cell = DelayCell(**cell_kwargs)
        self.cell = cell
        self.render_mode = render_mode
        upper_bounds = [
            [arrivals.values[-1], cell.max_queue, cell.episode_steps, *[capacities.values[-1]] * cell.n_blocks]
            for arrivals, capacities in zip(cell.arrivals, cell.capacities, strict=True)
        ]
        # Gymnasium's env checker warns about an upper bound that equals the lower bound.
        observation_space = spaces.Box(0, np.maximum(np.ravel(upper_bounds), 1).astype(np.float32))
        self.observation_space = label_space(observation_space, "NRDelay-v0", FEATURES)
        self.action_space = spaces.Discrete(cell.n_actions)  # type: ignore[assignment]

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        """Start an episode, and sample all its arrivals and capacities.

        :param seed: The seed of the env's random generator, or None to continue with its current state.
        :param options: Not used.
        :return: The first observation and an empty info.
        """
        super().reset(seed=seed)
        self._episode = EpisodeBatch(self.cell, [self.np_random])
        return self._episode.observations[0, 0].copy(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        """Allocate the RBs of one step.

        :param action: The UE of each RB, encoded in base U.
        :return: The observation, the reward, `terminated`, `truncated` and the info.
        """
        episode = self._episode
        reward = episode.apply_single_action(operator.index(action))
        if self.render_mode == "human":
            self.render()
        truncated = episode.is_finished
        info = build_final_infos(episode)[0] if truncated else {}
        return episode.observations[episode.step, 0].copy(), reward, False, truncated, info

    def render(self) -> str | np.ndarray | None:  # type: ignore[override]
        """Render the queues in the env's `render_mode`."""
        if self.render_mode is None:
            return None
        ue_states = self._episode.observations[self._episode.step].reshape(self.cell.n_ues, -1).astype(int)
        if self.render_mode == "rgb_array":
            return self._render_bars(ue_states[:, QUEUE_COLUMN])
        text = f"step {self._episode.step}: " + "; ".join(
            f"UE {ue_index} queue {ue_state[QUEUE_COLUMN]} bits, delay {ue_state[DELAY_COLUMN]}"
            for ue_index, ue_state in enumerate(ue_states)
        )
        if self.render_mode == "ansi":
            return text
        print(text)
        return None

    def _render_bars(self, queue_bits: np.ndarray) -> np.ndarray:
        is_filled = np.arange(BAR_WIDTH_PIXELS) * self.cell.max_queue < queue_bits[:, None] * BAR_WIDTH_PIXELS
        return render_bars(is_filled).repeat(_BAR_HEIGHT_PIXELS, axis=0)


class RunningMeanReward(gym.RewardWrapper):
    """Replaces each reward by the mean reward of the episode so far, as in the paper's Algorithm 1."""

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:  # type: ignore[override]
        """Reset the env and the running mean.

        :param kwargs: The arguments of the env's `reset`.
        :return: The first observation and the info.
        """
        self._reward_sum = 0.0
        self._step_count = 0
        return super().reset(**kwargs)

    def reward(self, reward: Any) -> float:
        """Update the running mean, and return it.

        :param reward: The env's reward for this step.
        """
        self._reward_sum += reward
        self._step_count += 1
        return self._reward_sum / self._step_count
