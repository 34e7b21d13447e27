"""Reproduce the delay paper: Figure 5 (training) and Figure 6 (delay, throughput and queue length)."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sb3_nr._utils.pretrained import pretrained
from sb3_nr.cell.delay import FIRST_TEST_SEED, DelayCell, evaluate, solve
from sb3_nr.evaluation.campaign import Campaign, Job, Outcome
from sb3_nr.evaluation.report import Report
from sb3_nr.evaluation.training import create_training_job
from sb3_nr.papers import delay_report
from sb3_nr.papers.delay_results import (
    ALGORITHM_1_AGENT,
    CLASSICAL_SCHEDULERS,
    MLP_AGENT,
    PRETRAINED_AGENT,
    RECURRENT_AGENT,
    DelayResults,
)

ENV_ID = "NRDelay-v0"
TEST_EPISODE_COUNT = 1000
_FULL_SEED_COUNT = 5
_ZOO_ARGS = ("--eval-freq", "-1", "--verbose", "0")


@dataclass(frozen=True)
class _AgentConfig:
    algo: str
    hyperparams: tuple[str, ...] = ()  # These override the algorithm's NRDelay-v0 entry in zoo_configs/.


_AGENT_CONFIGS = {
    RECURRENT_AGENT: _AgentConfig("recurrentdqn"),
    ALGORITHM_1_AGENT: _AgentConfig(
        "recurrentdqn",
        hyperparams=(
            "target_update_interval:1",
            "double_q:False",
            "loss:'mse'",
            "policy_kwargs:'dict(activation_fn=nn.SiLU)'",
            "env_wrapper:'sb3_nr.envs.delay.RunningMeanReward'",
        ),
    ),
    MLP_AGENT: _AgentConfig("maskeddqn"),
}


class _Variant(NamedTuple):
    """A scheduler's label in the report, and its training seed if this reproduction trains it."""

    label: str
    training_seed: int | None = None

    def __str__(self) -> str:
        if self.training_seed is None:
            return self.label
        return f"{self.label}, seed {self.training_seed}"


def run_reproduction(campaign: Campaign, quick: bool = False, seed: int = 0) -> Report:
    """Train each agent for the paper's number of episodes, test all schedulers, and write the report.

    :param campaign: Runs the jobs, and gives the report's directory.
    :param quick: Whether each agent is trained on one seed, instead of five.
    :param seed: The first training seed. It also selects the test episodes.
    :return: The written report.
    """
    seed_count = 1 if quick else _FULL_SEED_COUNT
    training_seeds = list(range(seed, seed + seed_count))
    first_test_seed = FIRST_TEST_SEED + seed * TEST_EPISODE_COUNT
    settings = {
        "quick": quick,
        "training_seeds": training_seeds,
        "test_episodes": TEST_EPISODE_COUNT,
        "first_test_seed": first_test_seed,
    }
    report = Report(campaign.output_directory, "The delay paper, reproduced", settings)
    results = DelayResults()

    schedulers: dict[_Variant, str | Path] = {_Variant(label): name for label, name in CLASSICAL_SCHEDULERS.items()}
    schedulers[_Variant(PRETRAINED_AGENT)] = pretrained(ENV_ID)
    training_jobs = {
        _Variant(label, training_seed): _make_training_job(label, training_seed)
        for label in _AGENT_CONFIGS
        for training_seed in training_seeds
    }
    for variant, outcome in _run_jobs(campaign, report, training_jobs, "Training").items():
        results.training_curves.setdefault(variant.label, {})[variant.training_seed] = outcome.value
        schedulers[variant] = outcome.directory / outcome.value["model"]

    test_settings = {"n_episodes": TEST_EPISODE_COUNT, "first_seed": first_test_seed}
    test_jobs = {
        variant: Job(f"test {variant}", _test_scheduler, {"scheduler": scheduler, **test_settings})
        for variant, scheduler in schedulers.items()
    }
    for variant, outcome in _run_jobs(campaign, report, test_jobs, "Testing").items():
        metrics = {name: np.array(values) for name, values in outcome.value["metrics"].items()}
        results.test_metrics.setdefault(variant.label, {})[variant.training_seed] = metrics
        if outcome.value["lower_bound"] is not None:
            results.lower_bound = outcome.value["lower_bound"]

    delay_report.fill_report(report, results, first_test_seed)
    report.write()
    return report


def _make_training_job(label: str, training_seed: int) -> Job:
    config = _AGENT_CONFIGS[label]
    zoo_args = list(_ZOO_ARGS)
    if config.hyperparams:
        zoo_args += ["--hyperparams", *config.hyperparams]
    job = create_training_job(config.algo, ENV_ID, training_seed, zoo_args)
    return replace(job, name=f"train {_Variant(label, training_seed)}")


def _run_jobs(
    campaign: Campaign, report: Report, jobs: Mapping[_Variant, Job], description: str
) -> dict[_Variant, Outcome]:
    """Run the jobs, list the failed ones in `report`, and return the outcomes of the others."""
    outcomes = campaign.run(list(jobs.values()), description)
    report.add_outcomes(outcomes)
    return {variant: outcome for variant, outcome in zip(jobs, outcomes, strict=True) if outcome.error is None}


def _test_scheduler(output_directory: Path, scheduler: str | Path, n_episodes: int, first_seed: int) -> dict[str, Any]:
    """Evaluate a built-in scheduler or a saved model on the paper's cell, as a campaign job."""
    cell = DelayCell()
    policy: Any = scheduler
    if isinstance(scheduler, Path):
        from sb3_nr.deployment.loading import load_model  # This imports torch, which only models need.

        policy = load_model(scheduler, device="cpu")
    metrics = evaluate(policy, cell, n_episodes, first_seed)
    lower_bound = solve(cell).lower_bound if scheduler == "optimal" else None
    return {"metrics": metrics, "lower_bound": lower_bound}
