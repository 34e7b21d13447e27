"""Train with the zoo as a campaign, with one job for each seed."""

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np

from sb3_nr._utils.errors import InputError
from sb3_nr._utils.files import get_relative_path
from sb3_nr.evaluation.campaign import Campaign, Job
from sb3_nr.evaluation.campaign.referenced_inputs import ReferencedInputs
from sb3_nr.evaluation.report import Report, check_output_directory
from sb3_nr.evaluation.statistics import Estimate, estimate_mean

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_RESERVED_ZOO_OPTIONS = ("--algo", "--env", "--seed", "-f", "--log-folder", "-optimize", "--optimize-hyperparameters")
# Prefixes of the zoo's options, which argparse lets users abbreviate.
_CONFIG_OPTION_PREFIXES = ("-c", "--c")  # --conf-file
_PACKAGES_OPTION_PREFIXES = ("--g",)  # --gym-packages
_TRAINED_AGENT_OPTION_PREFIXES = ("-i", "--trai")  # --trained-agent
_CURVE_POINT_COUNT = 100


def _run_training_job(directory: Path, **settings: Any) -> dict[str, Any]:
    from sb3_nr.evaluation.zoo_run import run_zoo_training  # only workers need torch

    if os.getcwd() not in sys.path:  # as under `python -m rl_zoo3.train`
        sys.path.insert(0, os.getcwd())
    return run_zoo_training(directory, **settings)


def create_training_job(
    algo: str,
    env_id: str,
    seed: int,
    zoo_args: Sequence[str] = (),
    config: str | os.PathLike[str] | None = None,
    test_episodes: int = 0,
    include: Sequence[str | os.PathLike[str]] = (),
    inputs_declared: bool = False,
) -> Job:
    """Create a job that runs `python -m rl_zoo3.train`, with the job's directory as the zoo's log folder.

    The files and modules that `zoo_args` or `config` refer to are inputs of the job.

    :param algo: Name of an algorithm of the zoo.
    :param env_id: Gymnasium id of the env.
    :param seed: The training seed.
    :param zoo_args: Further command-line arguments for the zoo.
    :param config: Path of a zoo config that replaces the algorithm's default one.
    :param test_episodes: Number of episodes on which the final model is tested. They are equal for all seeds.
    :param include: Data files that the user's code reads.
    :param inputs_declared: Whether `include` is complete, so that a result of the user's code may be reused.
    :return: A job whose value has `model`, the zip's path within the job's directory; `episode_steps` and
        `episode_rewards`, the step at which each training episode ended and its reward; `episode_metrics`, a list for
        each tag of `info["metrics"]`; and `test_rewards`.
    """
    for argument in zoo_args:
        if argument.split("=")[0] in _RESERVED_ZOO_OPTIONS:
            raise InputError(f"the zoo's {argument} cannot be used here: a campaign sets it, or cannot run with it")
    inputs = _find_zoo_inputs(zoo_args, config)
    if env_id not in gym.registry:  # another package defines it
        inputs.is_complete = False
    settings = {
        "arguments": ["--algo", algo, "--env", env_id, "--seed", str(seed), *zoo_args],
        "config": None if config is None else Path(config),
        "test_episodes": test_episodes,
    }
    return Job(
        name=f"{algo} on {env_id}, seed {seed}",
        function=_run_training_job,
        settings=settings,
        modules=sorted(inputs.modules),
        files=[*sorted(inputs.files), *map(Path, include)],
        inputs_declared=inputs_declared if inputs.has_user_code else None,
    )


def _find_zoo_inputs(zoo_args: Sequence[str], config: str | os.PathLike[str] | None) -> ReferencedInputs:
    inputs = ReferencedInputs()
    if config is not None:
        inputs.add_zoo_config(Path(config))
    option = ""
    for argument in zoo_args:
        value = argument
        if argument.startswith("-i"):  # argparse accepts a one-letter option's value without a separator
            option = "-i"
            value = argument.removeprefix(option).removeprefix("=")
        elif argument.startswith("-"):
            option, _, value = argument.partition("=")
        if not value:
            continue
        inputs.add_zoo_value(value)
        if option.startswith(_CONFIG_OPTION_PREFIXES) and os.path.isfile(value):
            inputs.add_zoo_config(Path(value))
        elif option.startswith((*_CONFIG_OPTION_PREFIXES, *_PACKAGES_OPTION_PREFIXES)):  # a config can be a module
            inputs.add_module(value)
        elif option.startswith(_TRAINED_AGENT_OPTION_PREFIXES):  # the zoo also loads these, if they exist
            model_directory = Path(value).parent
            for path in [*model_directory.glob("replay_buffer.pkl"), *model_directory.glob("*/vecnormalize.pkl")]:
                inputs.add_file(path)
    return inputs


def plot_training_curves(axes: Axes, runs: Sequence[Mapping[str, Any]], **style: Any) -> None:
    """Plot the mean episode reward against steps, with a band from the worst run to the best.

    :param axes: The axes to plot on.
    :param runs: The values of training jobs.
    :param style: Keyword arguments for `Axes.plot`.
    """
    runs = [run for run in runs if run["episode_steps"]]
    if not runs:
        return
    bin_edges = np.linspace(0, max(run["episode_steps"][-1] for run in runs), _CURVE_POINT_COUNT + 1)
    steps = bin_edges[1:]
    curves = []
    for run in runs:
        episode_counts, _ = np.histogram(run["episode_steps"], bin_edges)
        reward_sums, _ = np.histogram(run["episode_steps"], bin_edges, weights=run["episode_rewards"])
        has_episodes = episode_counts > 0
        curves.append(np.interp(steps, steps[has_episodes], reward_sums[has_episodes] / episode_counts[has_episodes]))
    (line,) = axes.plot(steps, np.mean(curves, axis=0), **style)
    axes.fill_between(steps, np.min(curves, axis=0), np.max(curves, axis=0), color=line.get_color(), alpha=0.2, lw=0)


@dataclass(frozen=True)
class Training:
    """The result of `train_seeds`."""

    runs: list[dict[str, Any]]  # `seed`, `test_reward`, `model` and `log_folder` of each seed that finished
    test_reward: Estimate | None  # over the seeds; None if none finished
    report: Report

    def to_dict(self) -> dict[str, Any]:
        """Return the document of `sb3-nr train --json`."""
        test_reward = None if self.test_reward is None else self.test_reward._asdict()
        return self.report.to_dict() | {"runs": self.runs, "test_reward": test_reward}


def train_seeds(
    campaign: Campaign,
    algo: str,
    env_id: str,
    seeds: Sequence[int],
    zoo_args: Sequence[str] = (),
    config: str | os.PathLike[str] | None = None,
    test_episodes: int = 20,
    include: Sequence[str | os.PathLike[str]] = (),
    inputs_declared: bool = False,
) -> Training:
    """Train once for each seed, test each final model on the same episodes, and write a report with the curves.

    :param campaign: Runs the jobs. The report goes into its output directory.
    :param algo: Name of an algorithm of the zoo.
    :param env_id: Gymnasium id of the env.
    :param seeds: The training seeds.
    :param zoo_args: Further command-line arguments for the zoo.
    :param config: Path of a zoo config that replaces the algorithm's default one.
    :param test_episodes: Number of episodes on which each final model is tested.
    :param include: Data files that the user's code reads.
    :param inputs_declared: Whether `include` is complete, so that results of the user's code may be reused.
    """
    if test_episodes < 1:
        raise InputError(f"test_episodes must be at least 1, not {test_episodes}")
    jobs = [
        create_training_job(algo, env_id, seed, zoo_args, config, test_episodes, include, inputs_declared)
        for seed in seeds
    ]
    check_output_directory(campaign.output_directory, ["runs.csv", "training.png"])
    outcomes = campaign.run(jobs, f"Training {algo} on {env_id}")
    settings = {
        "algo": algo,
        "env": env_id,
        "seeds": list(seeds),
        "zoo_args": list(zoo_args),
        "config": None if config is None else os.fspath(config),
        "test_episodes": test_episodes,
    }
    report = Report(campaign.output_directory, f"{algo} on {env_id}", settings)
    successful_outcomes = report.add_outcomes(outcomes)
    runs: list[dict[str, Any]] = [
        {
            "seed": seed,
            "test_reward": float(np.mean(outcome.value["test_rewards"])),
            "model": str(get_relative_path(outcome.directory / outcome.value["model"])),
            "log_folder": str(get_relative_path(outcome.directory)),
        }
        for seed, outcome in zip(seeds, outcomes, strict=True)
        if outcome.error is None
    ]
    test_reward = None
    if runs:
        test_reward = estimate_mean([run["test_reward"] for run in runs])
        _add_model_section(report, runs, test_reward)
        _add_curve_section(report, [outcome.value for outcome in successful_outcomes])
    report.write()
    return Training(runs, test_reward, report)


def _add_model_section(report: Report, runs: Sequence[Mapping[str, Any]], test_reward: Estimate) -> None:
    report.add_section("Final models", f"Mean test reward over the seeds, with its 95% interval: {test_reward}.")
    rows = [(run["seed"], run["test_reward"], run["model"]) for run in runs]
    report.add_table(("Seed", "Test reward", "Model"), rows)
    report.add_csv("runs", runs)


def _add_curve_section(report: Report, job_values: Sequence[Mapping[str, Any]]) -> None:
    from sb3_nr._utils.plotting import create_figure

    figure, axes = create_figure()
    plot_training_curves(axes, job_values)
    axes.set(xlabel="Training steps", ylabel="Reward per episode")
    report.add_section("Training", "The mean over the seeds, and their range.")
    report.add_figure("training", figure, "Training curve")
