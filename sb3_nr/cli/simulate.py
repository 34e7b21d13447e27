"""`sb3-nr simulate`."""

import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sb3_nr._utils.errors import InputError
from sb3_nr.cli.exit_status import ExitStatus
from sb3_nr.cli.options import (
    JsonOption,
    PlotOption,
    ScenarioArgument,
    SchedulerOption,
    SeedOption,
    TimeLimitOption,
    TriesOption,
    WarmupOption,
    check_plot_option,
)
from sb3_nr.cli.output import print_json, print_notes, print_table, redirect_stdout_to_stderr, show_progress_bar

if TYPE_CHECKING:
    from sb3_nr.evaluation.simulation_result import Simulation


def simulate_scenario(
    scenario: ScenarioArgument,
    scheduler: SchedulerOption = None,
    duration_s: Annotated[
        float | None, typer.Option(help="Measured seconds.", show_default="2 to 20, or what covers the traces")
    ] = None,
    warmup_s: WarmupOption = None,
    load: Annotated[float, typer.Option(help="A factor on all traffic.")] = 1.0,
    seed: SeedOption = 0,
    tries: TriesOption = None,
    time_limit_s: TimeLimitOption = None,
    output_directory: Annotated[
        Path | None,
        typer.Option("--out", file_okay=False, help="A directory for CSV files, plots, result.json and a report."),
    ] = None,
    logs: Annotated[bool, typer.Option("--logs", help="Also write packets.csv and grants.csv to --out.")] = False,
    plot: PlotOption = None,
    plot_grid: Annotated[
        Path | None, typer.Option(dir_okay=False, help="A PNG, PDF or SVG file for a plot of ten slots' grants.")
    ] = None,
    grid_start_ms: Annotated[float, typer.Option(help="When those slots start, after the warm-up.")] = 0.0,
    as_json: JsonOption = False,
) -> None:
    """Simulate traffic and channels over time, and report delays and throughput. Ctrl-C gives a partial result."""
    from sb3_nr.evaluation import simulation
    from sb3_nr.evaluation.run_length import resolve_run_length
    from sb3_nr.scenario import load_scenario

    loaded_scenario = load_scenario(scenario)
    check_plot_option(plot)
    check_plot_option(plot_grid)
    simulation.check_load(load)
    length = resolve_run_length(loaded_scenario, duration_s, warmup_s, load)
    total_s = length.warmup_s + length.duration_s
    _check_output_directory(output_directory, logs)
    log_context = tempfile.TemporaryDirectory(prefix=".logs-", dir=output_directory) if logs else nullcontext()
    with log_context as log_directory:
        try:
            with redirect_stdout_to_stderr(), show_progress_bar("Simulating", total_s) as advance_progress:
                result = simulation.simulate(
                    loaded_scenario,
                    scheduler,
                    duration_s=duration_s,
                    warmup_s=warmup_s,
                    seed=seed,
                    load=load,
                    tries=tries,
                    time_limit_s=time_limit_s,
                    logs=log_directory,
                    grid_start_ms=grid_start_ms,
                    progress=advance_progress,
                )
        except simulation.SimulationInterrupted as interruption:
            if interruption.result is None:
                raise
            result = interruption.result
        # Save before printing, which ends the process if the pipe is closed, as with `| head`. Print even if saving
        # fails, so that a full disk does not lose the metrics.
        try:
            if output_directory:
                result.save(output_directory, log_directory)
            if plot:
                _save_plot(result, plot)
            if plot_grid and result.grid:
                _save_grid_plot(result, plot_grid)
        finally:
            _print_result(result, as_json)
    if result.interrupted:
        print(f"Interrupted: these are the results of the first {result.duration_s:g} s.", file=sys.stderr)
        raise typer.Exit(ExitStatus.INTERRUPTED)


def _check_output_directory(output_directory: Path | None, writes_logs: bool) -> None:
    if output_directory is None:
        if writes_logs:
            raise InputError("--logs needs --out, the directory for the log files")
        return
    from sb3_nr.evaluation.report import check_output_directory
    from sb3_nr.evaluation.simulation_result import LOG_FILES, SAVED_FILES

    check_output_directory(output_directory, [*SAVED_FILES, *LOG_FILES] if writes_logs else SAVED_FILES)


def _save_plot(result: Simulation, path: Path) -> None:
    from sb3_nr._utils.plotting import save_figure
    from sb3_nr.evaluation.simulation_plot import plot_simulation

    save_figure(plot_simulation(result), path)


def _save_grid_plot(result: Simulation, path: Path) -> None:
    from sb3_nr._utils.plotting import save_figure

    save_figure(result.plot_grid(), path)


def _print_result(result: Simulation, as_json: bool) -> None:
    if as_json:
        print_json(result.to_dict())
        return
    for table in result.build_tables():
        print_table(*table)
    print_notes(result.notes)
