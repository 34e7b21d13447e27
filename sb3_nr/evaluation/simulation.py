"""Simulate a scenario over time, and summarize the delays and throughput of its packets."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from sb3_nr._utils.errors import InputError
from sb3_nr._utils.files import name_path_on_full_disk
from sb3_nr.cell.engine import Engine
from sb3_nr.cell.metrics.logs import CsvLogWriter
from sb3_nr.cell.metrics.summary import MIN_ALLOWED_LATE_PACKETS, RunMetrics
from sb3_nr.evaluation.grid_sample import GridSample, check_grid_start, sample_grid
from sb3_nr.evaluation.measured_run import MeasuredRun, start_measured_run
from sb3_nr.evaluation.run_length import RunLength, describe_trace_coverage, resolve_run_length
from sb3_nr.evaluation.simulation_result import LOG_FILES, Simulation
from sb3_nr.scenario import ScenarioSpec, load_scenario
from sb3_nr.schedulers.seeding import check_seed
from sb3_nr.schedulers.user_code import SchedulerSpec

if TYPE_CHECKING:
    from sb3_nr.link.layouts.geometry import Geometry

MIN_LOAD = 1e-6
MAX_LOAD = 1e3
_MAX_QUEUED_FRACTION = 0.04  # of a slice's bits at the end of a run, above which a note warns of growing queues


class SimulationInterrupted(KeyboardInterrupt):
    """Raised by `simulate` on Ctrl-C.

    :param result: The result of the time simulated until then, or None if no step after the warm-up was completed.
    """

    def __init__(self, result: Simulation | None) -> None:
        super().__init__()
        self.result = result


def simulate(
    scenario: ScenarioSpec,
    scheduler: SchedulerSpec | None = None,
    *,
    duration_s: float | None = None,
    warmup_s: float | None = None,
    seed: int = 0,
    load: float = 1.0,
    tries: int | None = None,
    time_limit_s: float | None = None,
    logs: str | os.PathLike[str] | None = None,
    grid_start_ms: float = 0.0,
    progress: Callable[[float], None] | None = None,
) -> Simulation:
    """Run traffic through a scenario, slot by slot or window by window.

    :param scenario: A path, a mapping, the name of a shipped scenario, or a `Scenario`.
    :param scheduler: A built-in name, a saved model's path, a callable, or `module:callable`. Default: `learned`.
    :param duration_s: Measured time, rounded up to whole slots or windows. Default: 2, or up to 20 for long deadlines.
        By default a recorded trace is covered whole: in one piece up to 60 s, and else by segments spread over it.
    :param warmup_s: Simulated time before that, which counts in no result. It is rounded up to whole TDD periods.
        Default: 0.5, or up to 5 for long deadlines. Windows without a `channel` may get less.
    :param seed: One seed gives every scheduler the same arrivals and channels. For a user's scheduler it also seeds
        the global generators of Python, NumPy and torch, whose state is restored afterwards.
    :param load: Factor on all traffic. A capture is replayed faster by this factor. SLAs are not scaled.
    :param tries: For the window schedulers `greedy` and `learned`, as in `schedule`.
    :param time_limit_s: Time limit of `optimal` in each window.
    :param logs: Directory in which to write packets.csv and grants.csv. The files must not exist yet.
    :param grid_start_ms: The start of the ten slots that `Simulation.plot_grid` shows, from the end of the warm-up.
    :param progress: Called periodically with the seconds simulated since its last call, in the warm-up too.
    :return: The metrics of the cell, its slices, UEs and flows.
    """
    check_load(load)
    scenario = load_scenario(scenario)
    seed = check_seed(seed)
    length = resolve_run_length(scenario, duration_s, warmup_s, load)
    check_grid_start(grid_start_ms, length.duration_s)
    _prepare_log_directory(logs)
    options = {"tries": tries, "time_limit_s": time_limit_s}
    run = None
    grid = None
    try:
        with (
            start_measured_run(scenario, scheduler, options, seed, load, length, progress) as run,
            _write_logs(run.engine, logs),
        ):
            grid = sample_grid(run, grid_start_ms, length.duration_s)
            run.run_until(length.duration_s)
    except KeyboardInterrupt:
        if run is None or run.engine.step_count == run.engine.warmup_steps:
            raise SimulationInterrupted(None) from None
        raise SimulationInterrupted(_build_result(run, seed, load, length, grid, interrupted=True)) from None
    return _build_result(run, seed, load, length, grid, interrupted=False)


def check_load(load: float) -> None:
    """Raise an `InputError` if a load is out of range.

    :param load: Factor on all traffic.
    """
    if not MIN_LOAD <= load <= MAX_LOAD:
        raise InputError(f"a load must be from {MIN_LOAD:g} to {MAX_LOAD:g}, not {load}")


def _prepare_log_directory(directory: str | os.PathLike[str] | None) -> None:
    """Create the directory for the logs, so that a bad one is reported before the warm-up."""
    if directory is None:
        return
    for name in LOG_FILES:
        if (path := Path(directory, name)).exists():
            raise InputError(f"{path}: exists already; choose another directory for the logs")
    Path(directory).mkdir(parents=True, exist_ok=True)


@contextmanager
def _write_logs(engine: Engine[Any], directory: str | os.PathLike[str] | None) -> Iterator[None]:
    """Log the packets and grants of the block to `directory`, unless that is None."""
    if directory is None:
        yield
        return
    packets_path, grants_path = (Path(directory, name) for name in LOG_FILES)
    with (
        name_path_on_full_disk(directory),
        packets_path.open("w", newline="", encoding="utf-8") as packets_file,
        grants_path.open("w", newline="", encoding="utf-8") as grants_file,
        engine.write_logs(CsvLogWriter(packets_file, grants_file, engine.warmup_steps * engine.step_ms)),
    ):
        yield


def _build_result(
    run: MeasuredRun, seed: int, load: float, length: RunLength, grid: GridSample | None, interrupted: bool
) -> Simulation:
    engine = run.engine
    metrics = engine.compute_metrics()
    ue_rows = metrics.ues
    cell_rows = []
    if engine.geometry:
        ue_rows = _add_ue_geometry(ue_rows, engine.geometry)
        cell_rows = _add_cell_geometry(metrics.cells, engine.geometry)
    return Simulation(
        kind=engine.scenario.kind,
        scheduler=run.resolved.name,
        **run.resolved.options,
        seed=seed,
        load=float(load),
        warmup_s=length.warmup_s,
        duration_s=metrics.duration_ms / 1000,
        interrupted=interrupted,
        cell=metrics.cell,
        slices=metrics.slices,
        ues=ue_rows,
        flows=metrics.flows,
        cells=cell_rows,
        grid=grid,
        notes=[
            *_generate_notes(metrics),
            *describe_trace_coverage(engine.scenario, length, load),
            *engine.get_assumptions(),
        ],
        timeline=engine.get_time_series().get_columns(),
        delay_histograms={
            name: metrics.get_delay_histogram(flow_indices)
            for name, flow_indices in metrics.flow_indices_by_slice.items()
        },
    )


def _add_ue_geometry(ue_rows: list[dict[str, Any]], geometry: Geometry) -> list[dict[str, Any]]:
    x_m, y_m, height_m = geometry.ue_positions_m.T
    columns = {
        "cell": geometry.serving_cell,
        "coupling_loss_db": geometry.serving_loss_db,
        "geometry_sinr_db": geometry.geometry_sinr_db,
        "x_m": x_m,
        "y_m": y_m,
        "height_m": height_m,
    }
    if geometry.position_indices is not None:
        columns["position_index"] = geometry.position_indices
    return [row | _get_column_values(columns, row["ue"]) for row in ue_rows]


def _add_cell_geometry(cell_rows: list[dict[str, Any]], geometry: Geometry) -> list[dict[str, Any]]:
    x_m, y_m = geometry.cell_positions_m.T
    columns = {"x_m": x_m, "y_m": y_m, "azimuth_deg": geometry.cell_azimuths_deg}
    return [
        {"cell": cell_index} | _get_column_values(columns, cell_index) | row for cell_index, row in enumerate(cell_rows)
    ]


def _get_column_values(columns: dict[str, np.ndarray], row_index: int) -> dict[str, Any]:
    """Return one row of the columns, with None for NaN."""
    return {name: None if np.isnan(column[row_index]) else column[row_index].item() for name, column in columns.items()}


def _generate_notes(metrics: RunMetrics) -> Iterator[str]:
    """Yield, for each slice, why its SLAs are missed and what the run was too short to show."""
    for row, flow_indices in zip(metrics.slices, metrics.flow_indices_by_slice.values(), strict=True):
        name = row["slice"]
        flow_count = len(flow_indices)
        if row["cause"]:
            missed_count = np.count_nonzero(metrics.is_evaluated[flow_indices] & ~metrics.is_sla_met[flow_indices])
            yield (
                f"{name}: {missed_count} of {flow_count} flows miss their SLA, most likely because {row['cause']}. "
                f"Try {row['remedy']}."
            )

        over_contract_count = np.count_nonzero(metrics.is_over_contract[flow_indices])
        if over_contract_count:
            yield (
                f"{name}: {over_contract_count} of {flow_count} flows send more than their rate_mbps, "
                "and are evaluated on it alone."
            )

        on_time_flows = flow_indices[metrics.is_deadline_enforced[flow_indices] & metrics.is_sla_met[flow_indices]]
        queued_fraction = metrics.queued_bits[on_time_flows].sum() / max(row["arrived_bits"], 1)
        if queued_fraction > _MAX_QUEUED_FRACTION:
            yield (
                f"{name}: {queued_fraction:.0%} of its data still waits, so its queues may be growing. Run for longer."
            )

        if row["enough_packets"] is False:
            packet_count = metrics.evaluated_packets[flow_indices].sum()
            required_count = MIN_ALLOWED_LATE_PACKETS / (1 - row["reliability"])
            yield (
                f"{name}: too few packets ({packet_count:,}) to show a reliability of "
                f"{100 * row['reliability']:.10g}%, which takes {required_count:,.0f}. Run for longer."
            )
