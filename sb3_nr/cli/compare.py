"""`sb3-nr compare`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from sb3_nr._utils.errors import InputError
from sb3_nr.cli.campaign import exit_on_failures, manage_campaign_output
from sb3_nr.cli.options import (
    SCHEDULER_HELP,
    IncludeOption,
    InputsDeclaredOption,
    JsonOption,
    RayOption,
    TimeLimitOption,
    TriesOption,
    WarmupOption,
    WorkersOption,
)
from sb3_nr.cli.output import print_json, print_table

_DEFAULT_OUTPUT_DIRECTORY = Path("results/compare")


def compare_schedulers(
    scenarios: Annotated[list[str], typer.Argument(help="YAML or JSON files, or the names of shipped scenarios.")],
    schedulers: Annotated[
        list[str] | None,
        typer.Option(
            "--scheduler",
            help=f"{SCHEDULER_HELP} Repeatable. The first is the baseline for the differences.",
            show_default="all built-in except optimal",
        ),
    ] = None,
    loads: Annotated[
        list[float] | None,
        typer.Option("--load", help="A factor on all traffic. Repeat it to sweep the load.", show_default="1"),
    ] = None,
    counts: Annotated[
        list[int] | None, typer.Option("--count", min=1, help="A `count` or `count_per_cell` for --group. Repeatable.")
    ] = None,
    group: Annotated[
        str | None, typer.Option(help="The entry of `ues` to sweep: its name, or its index from 0.")
    ] = None,
    seeds: Annotated[int, typer.Option(min=1, help="The number of seeds.")] = 10,
    seed: Annotated[int, typer.Option(min=0, help="The first seed.")] = 0,
    duration_s: Annotated[
        float | None,
        typer.Option(
            help="Measured seconds per run.", show_default="as in simulate, or one window of a static scenario"
        ),
    ] = None,
    warmup_s: WarmupOption = None,
    paired: Annotated[
        bool, typer.Option("--paired", help="Also give each scenario's paired differences from the first scenario.")
    ] = False,
    dtx_cycles: Annotated[
        list[str] | None,
        typer.Option(
            "--dtx",
            metavar="PERIOD_MS:ON_MS",
            help="Also run the first scheduler with this sleep cycle, and plot power against late packets. Repeatable.",
        ),
    ] = None,
    tries: TriesOption = None,
    time_limit_s: TimeLimitOption = None,
    custom_metrics: Annotated[
        list[str] | None,
        typer.Option("--figure", help="A custom metric: module:callable, which maps a Simulation to a number."),
    ] = None,
    output_directory: Annotated[
        Path, typer.Option("--out", help="The directory for the report. An interrupted run resumes from it.")
    ] = _DEFAULT_OUTPUT_DIRECTORY,
    plot_format: Annotated[Literal["pdf", "svg"], typer.Option(help="The plots' format, in addition to PNG.")] = "pdf",
    workers: WorkersOption = None,
    ray: RayOption = None,
    included_files: IncludeOption = None,
    inputs_declared: InputsDeclaredOption = False,
    as_json: JsonOption = False,
) -> None:
    """Compare schedulers with common random numbers and paired confidence intervals."""
    from sb3_nr.evaluation import comparison

    with manage_campaign_output():
        result = comparison.compare(
            scenarios,
            schedulers or None,
            seeds=range(seed, seed + seeds),
            loads=loads or [1.0],
            counts=counts or (),
            group=group,
            duration_s=duration_s,
            warmup_s=warmup_s,
            paired=paired,
            dtx=[_parse_dtx_cycle(text) for text in dtx_cycles or ()],
            tries=tries,
            time_limit_s=time_limit_s,
            figures=custom_metrics or (),
            out=output_directory,
            plot_format=plot_format,
            workers=workers,
            ray_address=ray,
            include=included_files or (),
            inputs_declared=inputs_declared,
        )
    if as_json:
        print_json(result.to_dict())
    else:
        for scenario_name in result.scenarios:
            for table in result.build_tables(scenario_name):
                print_table(*table)
        print(f"Report, plots and raw data: {output_directory / 'report.md'}")
    exit_on_failures(result.failures)


def _parse_dtx_cycle(text: str) -> dict[str, float]:
    try:
        period_ms, on_ms = map(float, text.split(":"))
    except ValueError:
        raise InputError(f"--dtx: must be PERIOD_MS:ON_MS, such as 40:10, not {text!r}") from None
    return {"period_ms": period_ms, "on_ms": on_ms}
