"""The commands for one window: `sb3-nr schedule`, `headroom` and `check`."""

from decimal import ROUND_CEILING, ROUND_FLOOR, Context
from pathlib import Path
from typing import Annotated

import typer

from sb3_nr.cli.exit_status import ExitStatus
from sb3_nr.cli.options import (
    JsonOption,
    ScenarioArgument,
    SchedulerOption,
    SeedOption,
    TimeLimitOption,
    TriesOption,
    check_plot_option,
)
from sb3_nr.cli.output import print_json, print_table, redirect_stdout_to_stderr, show_spinner
from sb3_nr.cli.schedule_output import print_assumptions, print_flow_table, save_grid_plot

GridPlotOption = Annotated[
    Path | None, typer.Option(dir_okay=False, help="A PNG, PDF or SVG file for a plot of the resource grid.")
]

_MAX_VIOLATION_ROWS = 20
_SIGNIFICANT_DIGITS = 5


def schedule_window(
    scenario: ScenarioArgument,
    scheduler: SchedulerOption = None,
    tries: TriesOption = None,
    time_limit_s: TimeLimitOption = None,
    seed: SeedOption = 0,
    plot: GridPlotOption = None,
    as_json: JsonOption = False,
) -> None:
    """Schedule one window, and show whether each SLA is met."""
    from sb3_nr.schedulers import slicing

    check_plot_option(plot)
    with redirect_stdout_to_stderr(), show_spinner("Scheduling"):
        result = slicing.schedule(scenario, scheduler, seed=seed, tries=tries, time_limit_s=time_limit_s)
    save_grid_plot(result, plot)
    document = result.to_dict()
    if as_json:
        print_json(document)
        return
    print_flow_table(result.scenario, document["flows"])
    print(
        f"{result.scheduler}: {result.slas_met} of {len(document['flows'])} SLAs met, "
        f"{result.throughput_mbps:.1f} Mbit/s, {result.used_fraction:.0%} of the grid used, "
        f"decided in {result.decision_ms:.3g} ms"
    )
    if "throughput_ratio_bound" in document:
        min_ratio = _format_achieved_value(result.throughput_ratios.min())
        upper_bound = _format_upper_bound(document["throughput_ratio_bound"])
        print(f"Lowest throughput ratio {min_ratio}: {_describe_optimality(document['optimal'], upper_bound)}")
    if "slas_met_bound" in document:
        print(f"{result.slas_met} SLAs met: {_describe_optimality(document['optimal'], document['slas_met_bound'])}")
    print_assumptions(result)


def find_headroom(
    scenario: ScenarioArgument,
    scheduler: SchedulerOption = None,
    tries: TriesOption = None,
    time_limit_s: TimeLimitOption = None,
    seed: SeedOption = 0,
    plot: GridPlotOption = None,
    as_json: JsonOption = False,
) -> None:
    """Find the largest factor on all rates at which every SLA is met, and a proven upper bound on it."""
    from sb3_nr.schedulers import slicing

    check_plot_option(plot)
    with redirect_stdout_to_stderr(), show_spinner("Searching"):
        result = slicing.headroom(scenario, scheduler, seed=seed, tries=tries, time_limit_s=time_limit_s)
    save_grid_plot(result.schedule, plot)
    if as_json:
        print_json(result.to_dict())
        return
    headroom = _format_achieved_value(result.headroom)
    gap = f"{1 - result.headroom / result.upper_bound:.2%}" if result.upper_bound else None
    row = (result.schedule.scheduler, headroom, _format_upper_bound(result.upper_bound), gap)
    print_table(None, ["scheduler", "headroom", "upper bound", "gap"], [row])
    if result.headroom:
        suffix = " (optimal)" if result.optimal else ""
        print(f"Every SLA is met at {headroom} times its rate{suffix}.")
    else:
        print("The scheduler misses an SLA at every factor on the rates. At the scenario's rates:")
        print_flow_table(result.schedule.scenario, result.schedule.to_dict()["flows"])
    print_assumptions(result.schedule)


def check_schedule(
    scenario: ScenarioArgument,
    schedule: Annotated[Path, typer.Argument(help="A JSON file with `allocations`, from any program.")],
    as_json: JsonOption = False,
) -> None:
    """Validate a schedule. The exit status is 1 if it violates a constraint. A missed SLA is not a violation."""
    from sb3_nr.scenario import load_slicing_scenario
    from sb3_nr.slicing.grid import checker

    loaded_scenario = load_slicing_scenario(scenario)
    result = checker.check(loaded_scenario, schedule)
    if as_json:
        print_json(result.to_dict())
    elif result.valid:
        print_flow_table(loaded_scenario, result.to_dict()["flows"])
        print(f"The schedule is valid, and meets {result.slas_met} of {len(result.flows)} SLAs.")
    else:
        rows = [
            (constraint, ", ".join(map(str, allocation_indices)), message)
            for constraint, allocation_indices, message in result.violations[:_MAX_VIOLATION_ROWS]
        ]
        print_table(None, ["rule", "allocations (from 0)", "what is wrong"], rows)
        omitted_count = len(result.violations) - len(rows)
        suffix = f" --json lists {omitted_count} more violations." if omitted_count else ""
        print(f"The schedule is invalid.{suffix}")
    raise typer.Exit(ExitStatus.SUCCESS if result.valid else ExitStatus.FAILURE)


def _format_achieved_value(value: float) -> str:
    """Round down, so that the printed value is achievable."""
    return f"{Context(_SIGNIFICANT_DIGITS, ROUND_FLOOR).create_decimal(str(value)):f}"


def _format_upper_bound(value: float) -> str:
    """Round up, so that the printed value is still an upper bound."""
    return f"{Context(_SIGNIFICANT_DIGITS, ROUND_CEILING).create_decimal(str(value)):f}"


def _describe_optimality(is_optimal: bool, upper_bound: object) -> str:
    return "optimal" if is_optimal else f"no schedule exceeds {upper_bound}"
