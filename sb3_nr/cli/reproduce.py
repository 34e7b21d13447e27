"""`sb3-nr reproduce`."""

from enum import StrEnum
from importlib import import_module
from pathlib import Path
from typing import Annotated

import typer

from sb3_nr.cli.campaign import exit_on_failures, manage_campaign_output
from sb3_nr.cli.options import JsonOption, RayOption, SeedOption, WorkersOption
from sb3_nr.cli.output import print_json, print_table


class Paper(StrEnum):
    """The available reproductions. Each value names a module of `sb3_nr.papers`."""

    SLICING = "slicing"
    DELAY = "delay"
    CALIBRATION = "calibration"


def reproduce_paper(
    paper: Annotated[Paper, typer.Argument(help="A paper, or the calibration of the radio model.")],
    quick: Annotated[bool, typer.Option("--quick", help="Less training and fewer seeds: under 5 minutes.")] = False,
    output_directory: Annotated[
        Path | None,
        typer.Option(
            "--out",
            help="The directory for the report. An interrupted run resumes from it.",
            show_default="results/PAPER[-quick]",
        ),
    ] = None,
    seed: SeedOption = 0,
    workers: WorkersOption = None,
    ray: RayOption = None,
    as_json: JsonOption = False,
) -> None:
    """Reproduce a paper or the calibration of the radio model, and compare the results with the reference values."""
    from sb3_nr.evaluation.campaign import Campaign
    from sb3_nr.evaluation.report import check_output_directory

    if output_directory is None:
        output_directory = Path("results", f"{paper}-quick" if quick else paper)
    campaign = Campaign(output_directory, workers, ray)
    check_output_directory(campaign.output_directory, ())
    with manage_campaign_output():
        report = import_module(f"sb3_nr.papers.{paper}").run_reproduction(campaign, quick=quick, seed=seed)
    if as_json:
        print_json(report.to_dict())
    else:
        rows = [(claim.source, claim.paper, claim.measured, claim.verdict) for claim in report.claims]
        print_table(report.title, ("where", report.reference_name.lower(), "our figure", "verdict"), rows)
        print(f"Report, plots and raw data: {report.path}")
    exit_on_failures(report.failures)
