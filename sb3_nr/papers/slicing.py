"""Reproduce the slicing paper: train an agent for each bandwidth, then run the experiments of Figures 1 to 5."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from sb3_nr.evaluation.campaign import Campaign, Job, Outcome
from sb3_nr.evaluation.report import Report
from sb3_nr.evaluation.training import create_training_job
from sb3_nr.papers import slicing_experiments as experiments
from sb3_nr.papers import slicing_report
from sb3_nr.papers.slicing_claims import PAPER_NETWORK_HYPERPARAMS, PUBLISHED_AGENT, REPAIRED_AGENT
from sb3_nr.papers.slicing_experiments import BANDS, SCALING_EXPERIMENTS, TRAFFIC_EXPERIMENTS, Rows, load_paper_cell

_AGENT_ENV_IDS = {PUBLISHED_AGENT: "NRSlicePaper-v0", REPAIRED_AGENT: "NRSlice-v0"}
_BUILTIN_SCHEDULERS = ("greedy", "learned", "optimal")
_DEFAULT_BANDWIDTH_MHZ = 20  # The bandwidth of the envs' default scenario.


@dataclass(frozen=True)
class Budget:
    """The amount of training and testing.

    :param repaired_seeds: The repaired agent's numbers of training seeds: for the default bandwidth, for each other
        bandwidth, and for each bandwidth without numerology switching.
    :param published_seeds: The same for the published agent.
    :param published_episodes: The number of training episodes of the published agent.
    :param random_episodes: The number of episodes with random actions, in each env and scenario.
    :param traffic_s: The simulated time of Figures 3 and 4.
    :param solver_limit_s: The time limit of the integer program, for each configuration.
    """

    repaired_seeds: tuple[int, int, int]
    published_seeds: tuple[int, int, int]
    published_episodes: int
    random_episodes: int
    traffic_s: float
    solver_limit_s: float

    def get_seed_count(self, agent: str, bandwidth_mhz: int, switching: bool) -> int:
        """Return the number of training seeds for one agent and cell.

        :param agent: `PUBLISHED_AGENT` or `REPAIRED_AGENT`.
        :param bandwidth_mhz: A key of `BANDS`.
        :param switching: Whether a UE may switch its numerology between slots.
        """
        seed_counts = self.published_seeds if agent == PUBLISHED_AGENT else self.repaired_seeds
        default_count, other_bandwidth_count, no_switching_count = seed_counts
        if not switching:
            return no_switching_count
        return default_count if bandwidth_mhz == _DEFAULT_BANDWIDTH_MHZ else other_bandwidth_count


_FULL_BUDGET = Budget(
    repaired_seeds=(10, 3, 2),
    published_seeds=(3, 1, 0),
    published_episodes=500,
    random_episodes=1000,
    traffic_s=2.0,
    solver_limit_s=3.0,
)
_QUICK_BUDGET = Budget(
    repaired_seeds=(1, 1, 0),
    published_seeds=(1, 1, 0),
    published_episodes=200,
    random_episodes=100,
    traffic_s=0.3,
    solver_limit_s=0.5,
)


@dataclass(frozen=True)
class Variant:
    """A scheduler on one kind of cell. The fields are the first columns of every CSV file.

    :param scheduler: The scheduler's label in the report.
    :param bandwidth_mhz: A key of `BANDS`.
    :param switching: Whether a UE may switch its numerology between slots.
    :param training_seed: An agent's training seed, or None for any other scheduler.
    """

    scheduler: str
    bandwidth_mhz: int
    switching: bool
    training_seed: int | None = None

    def __str__(self) -> str:
        parts = [self.scheduler, f"{self.bandwidth_mhz} MHz"]
        if not self.switching:
            parts.append("no switching")
        if self.training_seed is not None:
            parts.append(f"seed {self.training_seed}")
        return ", ".join(parts)


class _Experiment(NamedTuple):
    table_name: str  # The table, and CSV file, to which its rows are added.
    function: Callable[..., Rows]
    kwargs: dict[str, Any]  # The function's arguments, except for `output_directory` and `bandwidth_mhz`.


def run_reproduction(campaign: Campaign, quick: bool = False, seed: int = 0) -> Report:
    """Train the agents, compare them with `greedy`, `learned` and the bounds, and write the report.

    :param campaign: Runs the jobs, and gives the report's directory.
    :param quick: Whether to use one seed, less training and shorter simulations.
    :param seed: The first training seed, and the seed of the experiments.
    :return: The written report.
    """
    budget = _QUICK_BUDGET if quick else _FULL_BUDGET
    training_outcomes = train_agents(campaign, budget, seed)
    return run_experiments(campaign, training_outcomes, budget, seed)


def train_agents(campaign: Campaign, budget: Budget, seed: int) -> dict[Variant, Outcome]:
    """Train both agents for each bandwidth, with and without numerology switching.

    :param campaign: Runs the jobs.
    :param budget: Gives the numbers of seeds and episodes.
    :param seed: The first training seed.
    :return: The outcome of each training job, including the failed ones.
    """
    jobs = {}
    for (agent, env_id), bandwidth_mhz, switching in product(_AGENT_ENV_IDS.items(), BANDS, (True, False)):
        zoo_args = []
        if bandwidth_mhz != _DEFAULT_BANDWIDTH_MHZ or not switching:
            cell = load_paper_cell(BANDS[bandwidth_mhz].training_scenario, switching)
            zoo_args += ["--env-kwargs", f"scenario:{cell.model_dump(exclude_unset=True)}"]
        if agent == PUBLISHED_AGENT:
            zoo_args += ["--hyperparams", f"max_episodes:{budget.published_episodes}"]
        else:
            zoo_args += ["--hyperparams", *PAPER_NETWORK_HYPERPARAMS]
        for training_seed in range(seed, seed + budget.get_seed_count(agent, bandwidth_mhz, switching)):
            variant = Variant(agent, bandwidth_mhz, switching, training_seed)
            job = create_training_job("maskeddqn", env_id, training_seed, zoo_args)
            jobs[variant] = replace(job, name=f"train {variant}")
    return dict(zip(jobs, campaign.run(list(jobs.values()), "Training"), strict=True))


def run_experiments(campaign: Campaign, training_outcomes: dict[Variant, Outcome], budget: Budget, seed: int) -> Report:
    """Run every experiment on the trained agents and the built-in schedulers, and write the report.

    :param campaign: Runs the jobs, and gives the report's directory.
    :param training_outcomes: The result of `train_agents`.
    :param budget: Gives the length of the experiments.
    :param seed: The first training seed, and the seed of the experiments.
    :return: The written report.
    """
    report = Report(campaign.output_directory, "The slicing paper, reproduced", {"seed": seed, **asdict(budget)})
    report.add_outcomes(training_outcomes.values())
    rows_by_table: defaultdict[str, Rows] = defaultdict(list)
    schedulers: dict[Variant, str | Path] = {}
    for variant, outcome in training_outcomes.items():
        if outcome.error is None:
            schedulers[variant] = outcome.directory / outcome.value["model"]
            rows_by_table["training"] += [asdict(variant) | row for row in _build_training_rows(outcome.value)]
    for name, bandwidth_mhz, switching in product(_BUILTIN_SCHEDULERS, BANDS, (True, False)):
        schedulers[Variant(name, bandwidth_mhz, switching)] = name

    runs = [
        (variant, experiment)
        for variant, scheduler in schedulers.items()
        for experiment in _select_experiments(variant, scheduler, budget, seed)
    ]
    runs += _build_random_action_runs(budget, seed)
    jobs = [
        Job(f"{table_name}: {variant}", function, kwargs | {"bandwidth_mhz": variant.bandwidth_mhz})
        for variant, (table_name, function, kwargs) in runs
    ]
    outcomes = campaign.run(jobs, "Testing")
    report.add_outcomes(outcomes)
    for (variant, experiment), outcome in zip(runs, outcomes, strict=True):
        if outcome.error is None:
            rows_by_table[experiment.table_name] += [asdict(variant) | row for row in outcome.value]

    slicing_report.fill_report(report, {name: pd.DataFrame(rows) for name, rows in rows_by_table.items() if rows})
    report.write()
    return report


def _build_training_rows(training_result: dict[str, Any]) -> Rows:
    """Convert the value of a training job to one row for each episode."""
    episodes = zip(
        training_result["episode_steps"],
        training_result["episode_rewards"],
        training_result["episode_metrics"]["sla/met_share"],
        strict=True,
    )
    return [
        {"episode": episode_number, "steps": step_count, "reward": reward, "met_share": met_fraction}
        for episode_number, (step_count, reward, met_fraction) in enumerate(episodes, start=1)
    ]


def _select_experiments(variant: Variant, scheduler: str | Path, budget: Budget, seed: int) -> Iterator[_Experiment]:
    """Yield the experiments that apply to `variant`. `scheduler` is a built-in name, or the path of a trained model."""
    switching = variant.switching
    has_scaling_experiment = switching and variant.bandwidth_mhz in SCALING_EXPERIMENTS
    if scheduler == "optimal":
        solver_kwargs = {"switching": switching, "time_limit_s": budget.solver_limit_s}
        yield _Experiment("window_bounds", experiments.compute_window_bounds, solver_kwargs)
        if has_scaling_experiment:
            yield _Experiment("scaling_bounds", experiments.compute_scaling_bounds, {})
        return

    kwargs: dict[str, Any] = {"scheduler": scheduler, "seed": seed}
    yield _Experiment("windows", experiments.schedule_configurations, kwargs | {"switching": switching})
    if isinstance(scheduler, Path):
        env_kwargs = {"switching": switching, "env_id": _AGENT_ENV_IDS[variant.scheduler]}
        yield _Experiment("episodes", experiments.run_episodes, kwargs | env_kwargs)
    elif switching:
        yield _Experiment("training_cells", experiments.schedule_training_cell, kwargs)
    if has_scaling_experiment:
        yield _Experiment("scaling", experiments.sweep_ue_counts, kwargs)
    # These plots show a single run, so only an agent's first training seed is used.
    if switching and variant.training_seed in (None, seed):
        if variant.bandwidth_mhz in TRAFFIC_EXPERIMENTS:
            yield _Experiment("traffic", experiments.simulate_traffic, kwargs | {"duration_s": budget.traffic_s})
        if variant.bandwidth_mhz == _DEFAULT_BANDWIDTH_MHZ:
            yield _Experiment("grids", experiments.collect_allocations, kwargs)


def _build_random_action_runs(budget: Budget, seed: int) -> list[tuple[Variant, _Experiment]]:
    """Build the baseline of random valid actions, for each env and bandwidth."""
    runs = []
    for env_id, bandwidth_mhz in product(_AGENT_ENV_IDS.values(), BANDS):
        variant = Variant(f"Random actions, {env_id}", bandwidth_mhz, switching=True)
        kwargs = {
            "scheduler": None,
            "switching": True,
            "env_id": env_id,
            "seed": seed,
            "episode_count": budget.random_episodes,
        }
        runs.append((variant, _Experiment("episodes", experiments.run_episodes, kwargs)))
    return runs
