"""`sb3-nr capacity`."""

import sys
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from sb3_nr.cli.options import (
    JsonOption,
    PlotOption,
    ScenarioArgument,
    SchedulerOption,
    SeedOption,
    TimeLimitOption,
    TriesOption,
    WarmupOption,
    WorkersOption,
    check_plot_option,
)
from sb3_nr.cli.output import print_json, print_notes, print_table, redirect_stdout_to_stderr, show_spinner
from sb3_nr.cli.schedule_output import print_assumptions, save_grid_plot

if TYPE_CHECKING:
    from sb3_nr.evaluation.capacity_result import Capacity
    from sb3_nr.evaluation.window_capacity import WindowCapacity


def find_capacity(
    scenario: ScenarioArgument,
    group: Annotated[
        str | None,
        typer.Option(help="The entry of `ues` whose count, or count_per_cell, is varied: its name or index."),
    ] = None,
    by: Annotated[
        Literal["count", "load"], typer.Option(help="What to maximize: a UE count, or a factor on all traffic.")
    ] = "count",
    satisfied: Annotated[
        float, typer.Option(help="The fraction of each slice's flows that must meet their SLA.")
    ] = 0.95,
    scheduler: SchedulerOption = None,
    seeds: Annotated[int, typer.Option(min=1, help="The minimum number of seeds on which the answer rests.")] = 10,
    seed: SeedOption = 0,
    duration_s: Annotated[float | None, typer.Option(help="Simulated seconds per run.", show_default="2 to 20")] = None,
    warmup_s: WarmupOption = None,
    one_window: Annotated[
        bool,
        typer.Option("--one-window", help="Solve the slicing paper's one-window problem instead, with a proven bound."),
    ] = False,
    tries: TriesOption = None,
    time_limit_s: TimeLimitOption = None,
    workers: WorkersOption = None,
    plot: PlotOption = None,
    as_json: JsonOption = False,
) -> None:
    """Find by simulation how many UEs of one group, or how much traffic, the cell carries within its SLAs."""
    from sb3_nr.evaluation.capacity import capacity

    check_plot_option(plot)
    with redirect_stdout_to_stderr(), show_spinner("Searching"):
        result = capacity(
            scenario,
            scheduler,
            group=group,
            by=by,
            satisfied=satisfied,
            seeds=seeds,
            seed=seed,
            duration_s=duration_s,
            warmup_s=warmup_s,
            workers=workers,
            one_window=one_window,
            progress=_print_progress,
            tries=tries,
            time_limit_s=time_limit_s,
        )
    if one_window:
        save_grid_plot(result.schedule, plot)
    elif plot:
        from sb3_nr._utils.plotting import save_figure

        save_figure(result.create_figure(), plot)
    if as_json:
        print_json(result.to_dict())
    elif one_window:
        _print_window_capacity(result)
    else:
        _print_simulated_capacity(result)


def _print_progress(line: str) -> None:
    escaped_line = ascii(line)[1:-1]  # without the quotes
    print(escaped_line, file=sys.stderr, flush=True)


def _print_simulated_capacity(result: Capacity) -> None:
    rows = [
        (
            row["slice"],
            row["flows"],
            _format_estimate(row, "sla_met_share"),
            _format_estimate(row, "late_over_allowed"),
        )
        for row in result.slices
    ]
    position = _describe_position(result, result.slices[0])
    print_table(f"At {position}", ["slice", "flows", "share met", "late packets over those allowed"], rows)

    satisfied_text = f"{100 * result.settings['satisfied']:.4g}% of each slice's flows"
    runs_text = f"{result.slices[0]['seeds']} runs of {result.settings['duration_s']:g} s"
    if result.value:
        summary = f"{result.scheduler} carries {result.describe_value()}, with {satisfied_text} met in {runs_text}."
        if any(row["pooled"] for row in result.slices):
            summary += " A pooled slice is evaluated on its late packets over those allowed, and not on its share met."
    else:
        summary = (
            f"{result.scheduler} carries {result.describe_value()}: no {result.by} has {satisfied_text} met. "
            f"The best share is {100 * result.best_share:.3g}%, at {position} in {runs_text}."
        )
    if result.limiting_point:
        limit_note = f"At {_describe_position(result, result.limiting_point)}, the limit is set by {result.limit}."
        if result.remedy:
            limit_note += f" Try {result.remedy}."
    else:
        limit_note = f"That is the maximum {result.by} that a scenario supports."
    print_notes([summary, limit_note, *result.notes])


def _describe_position(result: Capacity, row: dict[str, Any]) -> str:
    key = result.varied_key or result.by
    return f"{key} {row[key]:g}"


def _format_estimate(row: dict[str, Any], key: str) -> str | None:
    if row[key] is None:
        return None
    low, high = row[f"{key}_interval"]
    return f"{row[key]:.3g} ({low:.3g} to {high:.3g})"


def _print_window_capacity(result: WindowCapacity) -> None:
    upper_bound = "above the maximum flow count" if result.upper_bound is None else result.upper_bound
    print_table(None, ["scheduler", "UEs", "upper bound"], [(result.schedule.scheduler, result.count, upper_bound)])
    if result.limit:
        print(f"With {result.count + 1} UEs, an SLA is missed: {result.limit}.")
    print_assumptions(result.schedule)
