"""`sb3-nr train`."""

from pathlib import Path
from typing import Annotated

import typer

from sb3_nr.cli.campaign import exit_on_failures, manage_campaign_output
from sb3_nr.cli.options import IncludeOption, InputsDeclaredOption, JsonOption, RayOption, WorkersOption
from sb3_nr.cli.output import print_json, print_table

_MAX_SEED_COUNT = 10_000
_MAX_FIRST_SEED = 2**31  # keeps every seed below 2**32, the limit of NumPy's global generator


def train_models(
    algo: Annotated[str, typer.Option(help="An algorithm of the zoo, such as maskeddqn, recurrentdqn or ppo.")],
    env: Annotated[str, typer.Option(help="A Gymnasium id, such as NRDelay-v0.")],
    zoo_args: Annotated[
        list[str] | None, typer.Argument(help="After `--`: more options for rl_zoo3.train.", metavar="[-- ZOO_OPTIONS]")
    ] = None,
    seeds: Annotated[int, typer.Option(min=1, max=_MAX_SEED_COUNT, help="The number of seeds to train.")] = 5,
    seed: Annotated[int, typer.Option(min=0, max=_MAX_FIRST_SEED, help="The first seed.")] = 0,
    config: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, help="A zoo config that replaces the default one.")
    ] = None,
    test_episodes: Annotated[int, typer.Option(min=1, help="The number of test episodes for each final model.")] = 20,
    output_directory: Annotated[
        Path | None,
        typer.Option(
            "--out",
            help="The directory for models and logs. An interrupted run resumes from it.",
            show_default="results/ALGO-ENV",
        ),
    ] = None,
    workers: WorkersOption = None,
    ray: RayOption = None,
    included_files: IncludeOption = None,
    inputs_declared: InputsDeclaredOption = False,
    as_json: JsonOption = False,
) -> None:
    """Train with the zoo on several seeds in parallel, and test each model on the same episodes."""
    from sb3_nr.evaluation import training
    from sb3_nr.evaluation.campaign import Campaign

    campaign = Campaign(output_directory or Path("results", f"{algo}-{env}"), workers, ray)
    with manage_campaign_output():
        result = training.train_seeds(
            campaign,
            algo,
            env,
            seeds=range(seed, seed + seeds),
            zoo_args=zoo_args or (),
            config=config,
            test_episodes=test_episodes,
            include=included_files or (),
            inputs_declared=inputs_declared,
        )
    if as_json:
        print_json(result.to_dict())
    elif result.runs:
        rows = [(run["seed"], run["test_reward"], run["model"]) for run in result.runs]
        print_table(result.report.title, ("seed", "test reward", "model"), rows)
        print(f"Mean test reward, with its 95% confidence interval: {result.test_reward}")
        print(f"Report and curves: {result.report.path}")
    exit_on_failures(result.report.failures)
