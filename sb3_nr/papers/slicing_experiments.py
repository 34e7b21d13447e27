"""The slicing paper's experiments.

Each function whose first parameter is `output_directory` is a campaign job for one scheduler and one bandwidth, and
returns rows of one of the report's CSV files. A configuration is one of the eight cells of the paper's Table II.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from sb3_nr import nr
from sb3_nr.evaluation.simulation import simulate
from sb3_nr.scenario import Scenario, load_slicing_scenario
from sb3_nr.scenario.ues import UEGroup
from sb3_nr.schedulers.slicing import headroom, make_scheduler, schedule
from sb3_nr.slicing.grid import Grid
from sb3_nr.slicing.grid.bounds import compute_headroom_bound
from sb3_nr.slicing.grid.schedule import Schedule

Rows = list[dict[str, Any]]


class Band(NamedTuple):
    """The cells of Table II that share a bandwidth and a window length, and thus an agent.

    :param training_scenario: The name of the scenario on which the agent trains.
    :param configurations: The numbers of the two configurations.
    """

    training_scenario: str
    configurations: tuple[int, int]


class TrafficExperiment(NamedTuple):
    """The setup of Figure 3 or 4.

    :param figure_number: The figure's number in the paper.
    :param scenario: The name of its scenario.
    """

    figure_number: int
    scenario: str


class ScalingExperiment(NamedTuple):
    """The setup of one curve of Figure 5.

    :param configuration: The configuration whose UE count is varied.
    :param ue_counts: The UE counts to test, under `PER_UE_RATES` and under `SHARED_RATES`.
    """

    configuration: int
    ue_counts: dict[str, range]


# The paper does not state the rates of Figure 5, so both interpretations are tested.
PER_UE_RATES = "Table II's rates for each UE"
SHARED_RATES = "Table II's total eMBB rate, shared"

# The keys of these three are bandwidths in MHz.
BANDS = {
    20: Band("training-cell", configurations=(1, 2)),
    40: Band("training-cell-40", configurations=(3, 4)),
    100: Band("training-cell-100", configurations=(5, 6)),
    400: Band("training-cell-400", configurations=(7, 8)),
}
TRAFFIC_EXPERIMENTS = {
    400: TrafficExperiment(figure_number=3, scenario="paper-traffic-1"),
    100: TrafficExperiment(figure_number=4, scenario="paper-traffic-2"),
}
SCALING_EXPERIMENTS = {
    40: ScalingExperiment(configuration=4, ue_counts={PER_UE_RATES: range(1, 31), SHARED_RATES: range(2, 65, 2)}),
    400: ScalingExperiment(configuration=7, ue_counts={PER_UE_RATES: range(1, 17), SHARED_RATES: range(4, 121, 4)}),
}

# The example of Figure 1.
EXAMPLE_ACTIONS = ((0, 3, 1), (4, 1, 2), (1, 3, 1), (2, 2, 1), (4, 1, 1), (2, 2, 1))  # The paper's (t, mu, N).
_EXAMPLE_UES = ((0.125, 1), (1.0, 3), (0.25, 1), (0.5, 2))  # Each UE's latency in ms, and its demand in PRBs.
_EXAMPLE_MCS = 16
_EXAMPLE_MAX_PRBS = 2  # The paper's N_max.

_BITS_PER_MS_PER_MBPS = 1000


def replay_example() -> list[Schedule]:
    """Apply the actions of Figure 1 in NRSlicePaper-v0, and return the schedule after each.

    The paper's grid is 8 frequency units high. No NR carrier is that narrow, so this one has 25.
    """
    ues = []
    for latency_ms, prb_count in _EXAMPLE_UES:
        rate_mbps = nr.compute_tbs(_EXAMPLE_MCS, prb_count) / _BITS_PER_MS_PER_MBPS  # One transport block per window.
        ues.append({"mcs": _EXAMPLE_MCS, "slices": [{"rate_mbps": rate_mbps, "latency_ms": latency_ms}]})
    cell = {"bandwidth_mhz": 5, "window_ms": 1, "numerologies": list(nr.NUMEROLOGIES), "ues": ues}
    env: Any = gym.make("NRSlicePaper-v0", scenario=cell, max_prbs=_EXAMPLE_MAX_PRBS, strict=True).unwrapped
    env.reset()
    schedules = []
    for column, numerology, prb_count in EXAMPLE_ACTIONS:
        env.step((column * len(nr.NUMEROLOGIES) + numerology) * _EXAMPLE_MAX_PRBS + prb_count - 1)
        schedules.append(env.get_schedule())
    return schedules


def load_paper_cell(name: str, switching: bool) -> Scenario:
    """Load a built-in scenario, with numerology switching on or off.

    :param name: The scenario's name.
    :param switching: Whether a UE may switch its numerology between slots.
    """
    return load_slicing_scenario(name).model_copy(update={"numerology_switching": switching})


def compute_cell_peak_rate_mbps(cell: Scenario) -> float:
    """Compute the paper's "maximum value", which is the peak data rate of TS 38.306 for one layer at the cell's MCS.

    :param cell: A scenario whose UEs all have the same fixed MCS.
    """
    numerology = nr.get_carrier_numerologies(cell.bandwidth_mhz)[0]
    prb_count = cell.frequency_unit_count >> numerology
    modulation_order, code_rate_x1024 = nr.get_mcs_entry(_get_fixed_mcs(cell))
    frequency_range = nr.get_default_frequency_range(cell.bandwidth_mhz)
    layer_count = 1
    return nr.compute_peak_rate_mbps(
        prb_count, numerology, modulation_order, layer_count, frequency_range, code_rate_x1024 / 1024
    )


def _get_fixed_mcs(cell: Scenario) -> int:
    mcs = cell.ues[0].mcs
    if mcs is None:
        raise ValueError(f"scenario {cell.name!r}: ues[0].mcs is not set, but this experiment needs a fixed MCS")
    return mcs


def _compute_throughput_bound_mbps(cell: Scenario) -> float:
    """Return the throughput if every PRB carried the highest TBS per PRB that the cell's MCS has."""
    tbs_bits = nr.get_tbs_table()[_get_fixed_mcs(cell), 1:]
    max_bits_per_prb = (tbs_bits / np.arange(1, len(tbs_bits) + 1)).max()
    # In any numerology, one frequency unit carries one PRB per ms.
    return float(cell.frequency_unit_count * max_bits_per_prb / _BITS_PER_MS_PER_MBPS)


def run_episodes(
    output_directory: Path,
    scheduler: Path | None,
    bandwidth_mhz: int,
    switching: bool,
    env_id: str,
    seed: int,
    episode_count: int = 1,
) -> Rows:
    """Measure the fraction of an env's episodes in which a policy meets every SLA.

    :param output_directory: The campaign job's directory, which is not used.
    :param scheduler: The path of a `MaskedDQN` model, or None for uniformly random valid actions.
    :param bandwidth_mhz: A key of `BANDS`.
    :param switching: Whether a UE may switch its numerology between slots.
    :param env_id: NRSlice-v0 or NRSlicePaper-v0.
    :param seed: The seed of the random actions.
    :param episode_count: The number of episodes in each scenario. One is enough for a model, which is deterministic.
    :return: One row for the band's training scenario, and one for each of its configurations.
    """
    select_action = _make_policy(scheduler, seed)
    band = BANDS[bandwidth_mhz]
    rows = []
    for name in (band.training_scenario, *(f"paper-{configuration}" for configuration in band.configurations)):
        env = gym.make(env_id, scenario=load_paper_cell(name, switching)).unwrapped
        successes = [_run_episode(env, select_action) for _ in range(episode_count)]
        rows.append({"scenario": name, "success_share": np.mean(successes)})
    return rows


def _make_policy(model_path: Path | None, seed: int) -> Callable[[Any], Any]:
    """Return a function from an observation to the model's action, or to a random valid action if there is no model."""
    if model_path is not None:
        from sb3_nr.masked_dqn import MaskedDQN  # This imports torch, which only models need.

        model = MaskedDQN.load(model_path, device="cpu")
        return lambda observation: model.predict(observation, deterministic=True)[0]

    rng = np.random.default_rng(seed)

    def sample_valid_action(observation: Any) -> Any:
        valid_actions = observation["action_mask"].nonzero()[0]
        return valid_actions[int(rng.random() * len(valid_actions))]

    return sample_valid_action


def _run_episode(env: gym.Env, select_action: Callable[[Any], Any]) -> bool:
    """Run one episode, and return whether it met every SLA."""
    observation, info = env.reset()
    while "is_success" not in info:
        observation, _, _, _, info = env.step(select_action(observation))
    return info["is_success"]


def schedule_training_cell(output_directory: Path, scheduler: str, bandwidth_mhz: int, seed: int) -> Rows:
    """Measure the fraction of SLAs that a built-in scheduler meets in the agents' training scenario.

    :param output_directory: The campaign job's directory, which is not used.
    :param scheduler: The scheduler's name.
    :param bandwidth_mhz: A key of `BANDS`.
    :param seed: The scheduler's seed.
    :return: One row.
    """
    return [{"met_share": schedule(BANDS[bandwidth_mhz].training_scenario, scheduler, seed=seed).met.mean()}]


def schedule_configurations(
    output_directory: Path, scheduler: str | Path, bandwidth_mhz: int, switching: bool, seed: int
) -> Rows:
    """Schedule one window of each configuration for Figure 2, and measure the scheduler's headroom.

    :param output_directory: The campaign job's directory, which is not used.
    :param scheduler: A scheduler's name, or the path of a model.
    :param bandwidth_mhz: A key of `BANDS`.
    :param switching: Whether a UE may switch its numerology between slots.
    :param seed: The scheduler's seed.
    :return: Two rows for each configuration: with and without the allocation of unused PRBs.
    """
    planner = make_scheduler(scheduler)
    rows = []
    for configuration in BANDS[bandwidth_mhz].configurations:
        cell = load_paper_cell(f"paper-{configuration}", switching)
        headroom_factor = headroom(cell, planner, seed=seed).headroom
        for leftovers in (True, False):
            result = schedule(cell, planner, seed=seed, leftovers=leftovers)
            row = {
                "configuration": configuration,
                "leftovers": leftovers,
                "throughput_mbps": result.throughput_mbps,
                "share_of_peak": result.throughput_mbps / compute_cell_peak_rate_mbps(cell),
                "headroom": headroom_factor,
            }
            rows.append(row | {key.removeprefix("sla/"): value for key, value in result.compute_metrics().items()})
    return rows


def compute_window_bounds(output_directory: Path, bandwidth_mhz: int, switching: bool, time_limit_s: float) -> Rows:
    """Compute the upper bounds on throughput and headroom for Figure 2, and the best headroom that the solver finds.

    :param output_directory: The campaign job's directory, which is not used.
    :param bandwidth_mhz: A key of `BANDS`.
    :param switching: Whether a UE may switch its numerology between slots.
    :param time_limit_s: The solver's time limit for each configuration.
    :return: One row for each configuration.
    """
    rows = []
    for configuration in BANDS[bandwidth_mhz].configurations:
        cell = load_paper_cell(f"paper-{configuration}", switching)
        optimum = headroom(cell, "optimal", time_limit_s=time_limit_s)
        rows.append(
            {
                "configuration": configuration,
                "headroom_found": optimum.headroom,
                "headroom_bound": optimum.upper_bound,
                "peak_mbps": compute_cell_peak_rate_mbps(cell),
                "throughput_bound_mbps": _compute_throughput_bound_mbps(cell),
            }
        )
    return rows


def collect_allocations(output_directory: Path, scheduler: str | Path, bandwidth_mhz: int, seed: int) -> Rows:
    """List a scheduler's allocations in the band's first configuration, without the allocation of unused PRBs.

    :param output_directory: The campaign job's directory, which is not used.
    :param scheduler: A scheduler's name, or the path of a model.
    :param bandwidth_mhz: A key of `BANDS`.
    :param seed: The scheduler's seed.
    :return: One row for each allocation.
    """
    result = schedule(f"paper-{BANDS[bandwidth_mhz].configurations[0]}", scheduler, seed=seed, leftovers=False)
    return [allocation | {"slas_met": result.slas_met} for allocation in result.allocations]


def simulate_traffic(
    output_directory: Path, scheduler: str | Path, bandwidth_mhz: int, duration_s: float, seed: int
) -> Rows:
    """Simulate the Poisson traffic of Figure 3 or 4.

    :param output_directory: The campaign job's directory, which is not used.
    :param scheduler: A scheduler's name, or the path of a model.
    :param bandwidth_mhz: A key of `TRAFFIC_EXPERIMENTS`.
    :param duration_s: The simulated time.
    :param seed: The simulation's seed.
    :return: One row for each window. The columns that start with `run_` repeat the metrics of the whole run.
    """
    experiment = TRAFFIC_EXPERIMENTS[bandwidth_mhz]
    cell = load_slicing_scenario(experiment.scenario)
    # The paper's figures start from empty buffers.
    result = simulate(experiment.scenario, scheduler, duration_s=duration_s, warmup_s=0, seed=seed)
    columns = {key: result.timeline[key] for key in ("time_ms", "throughput_ratio_min", "latency_ratio_min")}
    columns["buffer_kbit"] = result.timeline["buffer_bytes"] * 8 / 1000
    columns["buffer_bound_kbit"] = _compute_buffer_bound_kbit(
        cell, columns["buffer_kbit"], result.timeline["throughput_mbps"]
    )

    run_keys = ("offered_mbps", "throughput_mbps", "window_sla_met_share")
    run_metrics = {f"run_{key}": result.cell[key] for key in run_keys}
    for slice_metrics in result.slices:
        run_metrics[f"run_{slice_metrics['slice']}_delay_p99_ms"] = slice_metrics["packet_delay_p99_ms"]
    return [
        {"figure": experiment.figure_number} | dict(zip(columns, window_values, strict=True)) | run_metrics
        for window_values in zip(*columns.values(), strict=True)
    ]


def _compute_buffer_bound_kbit(cell: Scenario, buffer_kbit: np.ndarray, throughput_mbps: np.ndarray) -> np.ndarray:
    """Return a lower bound on each window's backlog per UE.

    It is the backlog of one queue for the whole cell, which has the run's arrivals and is served at the throughput
    bound.
    """
    kbit_per_mbps = cell.step_ms / len(cell.ue_groups)  # Converts the cell's rate to kbit per UE and window.
    arrival_kbit = np.diff(buffer_kbit, prepend=0) + throughput_mbps * kbit_per_mbps
    net_input_kbit = np.cumsum(arrival_kbit - _compute_throughput_bound_mbps(cell) * kbit_per_mbps)
    # This is the solution of Lindley's recursion for a queue that starts empty.
    return net_input_kbit - np.minimum(0, np.minimum.accumulate(net_input_kbit))


def build_scaled_cell(configuration: int, ue_count: int, rates: str) -> Scenario:
    """Build a configuration with another number of UEs.

    :param configuration: The configuration's number.
    :param ue_count: The number of UEs, each with an eMBB and a uRLLC flow.
    :param rates: With `PER_UE_RATES`, each UE keeps its rates. With `SHARED_RATES`, the total eMBB rate is kept.
    """
    cell = load_slicing_scenario(f"paper-{configuration}")
    (ue_group,) = cell.ues
    embb_sla, urllc_sla = ue_group.slices
    if rates == SHARED_RATES:
        embb_sla = embb_sla.scale_load(ue_group.count / ue_count)
    scaled_group = ue_group.model_copy(update={"count": ue_count, "slices": [embb_sla, urllc_sla]})
    return cell.model_copy(update={"ues": [scaled_group]})


def _generate_scaled_cells(bandwidth_mhz: int) -> Iterator[tuple[dict[str, Any], Scenario]]:
    """Yield the identifying CSV columns and the scenario of each point of Figure 5."""
    configuration, ue_counts_by_rates = SCALING_EXPERIMENTS[bandwidth_mhz]
    for rates, ue_counts in ue_counts_by_rates.items():
        for ue_count in ue_counts:
            row = {"configuration": configuration, "rates": rates, "ues": ue_count}
            yield row, build_scaled_cell(configuration, ue_count, rates)


def sweep_ue_counts(output_directory: Path, scheduler: str | Path, bandwidth_mhz: int, seed: int) -> Rows:
    """Count the SLAs that a scheduler misses at each point of Figure 5.

    :param output_directory: The campaign job's directory, which is not used.
    :param scheduler: A scheduler's name, or the path of a model.
    :param bandwidth_mhz: A key of `SCALING_EXPERIMENTS`.
    :param seed: The scheduler's seed.
    :return: One row for each point.
    """
    planner = make_scheduler(scheduler)
    return [
        row | {"slas_missed": len(cell.flows) - schedule(cell, planner, seed=seed).slas_met}
        for row, cell in _generate_scaled_cells(bandwidth_mhz)
    ]


def compute_scaling_bounds(output_directory: Path, bandwidth_mhz: int) -> Rows:
    """Compute a lower bound on the number of missed SLAs at each point of Figure 5.

    :param output_directory: The campaign job's directory, which is not used.
    :param bandwidth_mhz: A key of `SCALING_EXPERIMENTS`.
    :return: One row for each point.
    """
    return [row | {"slas_missed": _count_min_missed_slas(cell)} for row, cell in _generate_scaled_cells(bandwidth_mhz)]


def _count_min_missed_slas(cell: Scenario) -> int:
    """Count the flows that do not fit into the grid's area, even if each flow has a separate UE."""
    (ue_group,) = cell.ues
    admitted_groups: list[UEGroup] = []
    for sla in reversed(ue_group.slices):  # The uRLLC flows are smaller, so they are admitted first.
        candidate_groups = [
            ue_group.model_copy(update={"count": flow_count, "slices": [sla]})
            for flow_count in range(1, ue_group.count + 1)
        ]
        fitting_count = bisect_left(candidate_groups, True, key=partial(_exceeds_grid_area, cell, admitted_groups))
        if fitting_count > 0:
            admitted_groups.append(candidate_groups[fitting_count - 1])
    return len(cell.flows) - sum(group.count for group in admitted_groups)


def _exceeds_grid_area(cell: Scenario, admitted_groups: list[UEGroup], added_group: UEGroup) -> bool:
    return compute_headroom_bound(Grid(cell.model_copy(update={"ues": [*admitted_groups, added_group]}))) < 1
