"""Train an XR scheduler with a custom reward and a custom feature, and measure its capacity in an indoor office.

The capacity is the largest number of UEs per cell at which 90% of the UEs are satisfied. A UE is satisfied if 99% of
its video frames meet their deadline. To train in minutes, the office has four cells with one antenna each, and a light
video stream. The shipped scenario `xr-indoor-hotspot` is the full-size case, with arrays.

Run `python examples/xr_scheduler.py`.
"""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from matplotlib.figure import Figure

import sb3_nr

OUTPUT_DIRECTORY = "results/xr"
PLOT_PATH = f"{OUTPUT_DIRECTORY}/capacity.pdf"

CELL_COUNT = 4
TRAINING_UES_PER_CELL = 12
FIRST_TEST_SEED = 100
MIN_SATISFIED_FRACTION = 0.9
LATE_PACKET_PENALTY = 0.1
FEATURE_LIMIT = 4  # The features of NRQoS-v0 lie between -FEATURE_LIMIT and FEATURE_LIMIT.

Observation = dict[str, np.ndarray]


def make_office_scenario(ue_count: int) -> dict[str, Any]:
    """Build an indoor hotspot in which each UE receives one XR video stream.

    :param ue_count: The total number of UEs in all cells.
    """
    video = {"name": "video", "latency_ms": 15, "traffic": {"rate_mbps": 8, "pattern": "xr", "fps": 60}}
    return {
        "name": "office",
        "bandwidth_mhz": 100,
        "numerology": 1,
        "tdd": "DDDSU",
        "layout": {"model": "inh", "sites": CELL_COUNT, "sectors": 1},
        "ues": [{"count": ue_count, "channel": {"speed_kmh": 3, "rx_antennas": 4}, "slices": [video]}],
    }


class FrameAware(gym.Wrapper):
    """Adds each flow's fraction of late packets as a feature, and a penalty for each late packet to the reward.

    :param env: An NRQoS-v0 env.
    """

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        max_candidates, feature_count = env.observation_space["candidates"].shape
        candidate_space = gym.spaces.Box(-FEATURE_LIMIT, FEATURE_LIMIT, (max_candidates, feature_count + 1))
        self.observation_space = gym.spaces.Dict({**env.observation_space, "candidates": candidate_space})

    def reset(self, **kwargs: Any) -> tuple[Observation, dict]:
        """Reset the env, and add the feature to its first observation."""
        observation, info = self.env.reset(**kwargs)
        flow_counters = info["figures"]  # Each flow's totals since the start of the run.
        self.late_packet_count = flow_counters["late_packets"].sum()
        return self._add_feature(observation, flow_counters), info

    def step(self, action: int) -> tuple[Observation, float, bool, bool, dict]:
        """Step the env, add the feature, and subtract the penalty for the packets that became late in this step."""
        observation, reward, terminated, truncated, info = self.env.step(action)
        flow_counters = info["figures"]
        late_packet_count = flow_counters["late_packets"].sum()
        reward -= LATE_PACKET_PENALTY * (late_packet_count - self.late_packet_count)
        self.late_packet_count = late_packet_count
        return self._add_feature(observation, flow_counters), reward, terminated, truncated, info

    def _add_feature(self, observation: Observation, flow_counters: Any) -> Observation:
        flow_indices = self.unwrapped.row_flows  # The flow of each valid candidate. The remaining rows are padding.
        late_packets = flow_counters["late_packets"][flow_indices]
        evaluated_packets = flow_counters["judged_packets"][flow_indices]
        late_fractions = np.zeros((len(observation["candidates"]), 1), np.float32)
        late_fractions[: len(flow_indices), 0] = late_packets / np.maximum(evaluated_packets, 1)
        return observation | {"candidates": np.hstack([observation["candidates"], late_fractions])}


def make_env(scenario: Any) -> gym.Env:
    """Create the wrapped env, both for training and for `as_scheduler`.

    :param scenario: The scenario to simulate.
    """
    return FrameAware(gym.make("NRQoS-v0", scenario=scenario))


def find_capacity(ues_per_cell: Sequence[int], satisfied_fractions: np.ndarray) -> int:
    """Return the largest number of UEs per cell at which enough UEs are satisfied, or 0 if there is none.

    :param ues_per_cell: The tested numbers of UEs per cell.
    :param satisfied_fractions: The fraction of satisfied UEs at each of them.
    """
    return max(np.compress(satisfied_fractions >= MIN_SATISFIED_FRACTION, ues_per_cell), default=0)


def plot_capacity(comparison: Any, scheduler_names: Sequence[str], ues_per_cell: Sequence[int]) -> Figure:
    """Plot the fraction of satisfied UEs. The legend gives each capacity, and its range under the 95% intervals.

    :param comparison: The result of `sb3_nr.compare`.
    :param scheduler_names: The names of the four schedulers.
    :param ues_per_cell: The tested numbers of UEs per cell.
    """
    figure = Figure(figsize=(5, 3.2), layout="constrained")
    axes = figure.subplots()
    markers = ("o", "s", "^", "D")
    x_offsets = (-0.18, -0.06, 0.06, 0.18)  # These keep the error bars from overlapping.
    for name, marker, x_offset in zip(scheduler_names, markers, x_offsets, strict=True):
        summaries = [comparison.summary["office", count * CELL_COUNT, name] for count in ues_per_cell]
        estimates = [summary["sla_met_share"].value for summary in summaries]
        means = np.array([estimate.mean for estimate in estimates])
        half_widths = np.array([estimate.half_width for estimate in estimates])
        capacity = find_capacity(ues_per_cell, means)
        min_capacity = find_capacity(ues_per_cell, means - half_widths)
        max_capacity = find_capacity(ues_per_cell, means + half_widths)
        label = f"{name}: {capacity} ({min_capacity} to {max_capacity})"
        x_positions = np.add(ues_per_cell, x_offset)
        axes.errorbar(x_positions, means, half_widths, marker=marker, markersize=4, capsize=2, label=label)
    axes.axhline(MIN_SATISFIED_FRACTION, color="grey", linestyle=":")
    axes.set(xlabel="UEs per cell", ylabel="Fraction of UEs satisfied", ylim=(0, 1.05), xticks=ues_per_cell)
    axes.legend(title=f"UEs per cell at {MIN_SATISFIED_FRACTION:.0%}", frameon=False)
    return figure


def main(
    steps: int = 150_000,
    seeds: int = 5,
    duration_s: float = 2.0,
    per_cell: Sequence[int] = (8, 10, 12, 14, 16),
    workers: int | None = None,
) -> Any:
    """Train the scheduler, compare it with three built-in ones, and write the results to `OUTPUT_DIRECTORY`.

    :param steps: The number of training steps.
    :param seeds: The number of test runs for each UE count and scheduler.
    :param duration_s: The simulated time of a test run.
    :param per_cell: The numbers of UEs per cell to test.
    :param workers: The number of processes for the test runs. By default, one for each core.
    :return: The result of `sb3_nr.compare`.
    """
    model = sb3_nr.MaskedDQN(
        "CandidatePolicy",
        make_env(make_office_scenario(TRAINING_UES_PER_CELL * CELL_COUNT)),
        learning_rate=lambda progress_remaining: 4e-3 * progress_remaining,
        batch_size=256,
        gamma=0.0,
        train_freq=16,
        exploration_final_eps=0.35,
        loss="mse",
        seed=0,
    )
    model.learn(steps, progress_bar=True)

    schedulers = {"pf": "pf", "m-lwdf": "m-lwdf", "learned": "learned", "mine": sb3_nr.as_scheduler(model, make_env)}
    comparison = sb3_nr.compare(
        make_office_scenario(ue_count=1),  # `counts` replaces this UE count.
        schedulers,
        counts=[count * CELL_COUNT for count in per_cell],
        seeds=range(FIRST_TEST_SEED, FIRST_TEST_SEED + seeds),
        duration_s=duration_s,
        workers=workers,
        out=OUTPUT_DIRECTORY,
    )
    plot_capacity(comparison, list(schedulers), per_cell).savefig(PLOT_PATH)
    return comparison


if __name__ == "__main__":
    print(main())
    print(f"\nCapacity plot: {PLOT_PATH}")
