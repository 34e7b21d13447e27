"""The result of `simulate`, and its files."""

import json
import os
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from sb3_nr._utils.errors import InputError
from sb3_nr._utils.files import link_or_copy
from sb3_nr.evaluation.grid_sample import GridSample
from sb3_nr.evaluation.results import FORMAT_VERSION, METRIC_LABELS, Table, migrate_window_metric, open_result

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Row = dict[str, Any]

LOG_FILES = ("packets.csv", "grants.csv")
_CSV_NAMES = ("cell", "slices", "ues", "flows", "timeline", "delays")
#: The files that `Simulation.save` writes besides report.md and the logs.
SAVED_FILES = ("result.json", "simulation.png", "grid.png", *(f"{name}.csv" for name in _CSV_NAMES))

# The fields of `Simulation` by kind, in their order in the JSON document.
_SETTING_FIELDS = (
    "kind",
    "scheduler",
    "tries",
    "time_limit_s",
    "seed",
    "load",
    "warmup_s",
    "duration_s",
    "interrupted",
)
_LIST_FIELDS = ("slices", "ues", "flows", "cells", "notes")
_ARRAY_FIELDS = ("timeline", "delay_histograms")

_MAX_SLICE_ROWS = 12
_MAX_FLOW_ROWS = 5
_NO_DEADLINE_MS = 1e6  # ranks a flow without a deadline after those with one
# The headers are short, so that a row fits a terminal.
_COLUMN_HEADERS = {
    "slice": "slice",
    "ue": "UE",
    "direction": "link",
    "sla_met_share": "SLAs met",
    "met": "met",
    "latency_ms": "budget ms",
    "late_share": "late",
    "packet_delay_p99_ms": "p99 ms",
    "throughput_mbps": "Mbit/s",
    "drop_share": "dropped",
    "prb_share": "PRBs",
}
_MET_LABELS = {True: "yes", False: "NO", None: None}
_PACKET_COLUMNS = ("late_share", "packet_delay_p99_ms", "throughput_mbps", "drop_share")
_SLICE_COLUMNS = ("slice", "sla_met_share", "latency_ms", *_PACKET_COLUMNS, "prb_share")
_FLOW_COLUMNS = ("ue", "slice", "direction", "met", *_PACKET_COLUMNS)
_CELL_METRICS = (
    "sla_met_share",
    "late_share",
    "window_sla_met_share",
    "offered_mbps",
    "throughput_mbps",
    "hol_delay_ms",
    "packet_delay_mean_ms",
    "packet_delay_p99_ms",
    "drop_share",
    "block_error_rate",
    "prb_share",
    "relative_power",
)


@dataclass(frozen=True, eq=False)
class Simulation:
    """Metrics of the cell, each slice, each UE and each flow. A metric is None if there was nothing to measure."""

    kind: str
    scheduler: str
    seed: int
    load: float
    duration_s: float  # the measured time, after the warm-up
    interrupted: bool
    cell: Row  # in a layout, all cells together
    slices: list[Row]
    ues: list[Row]
    flows: list[Row]
    cells: list[Row]  # position, azimuth, load, power and sleep of each cell of a layout
    notes: list[str]  # why SLAs are missed, and what the metrics cannot show
    timeline: dict[str, np.ndarray]  # `time_ms` and a column for each metric, with at most 2048 points
    delay_histograms: dict[str, dict[str, np.ndarray]]  # by slice: `packets` delivered in the bin that ends `up_to_ms`
    tries: int | None = None
    time_limit_s: float | None = None
    warmup_s: float = 0.0
    grid: GridSample | None = None  # the grants of ten slots

    def _get_fields(self, names: tuple[str, ...]) -> dict[str, Any]:
        return {name: getattr(self, name) for name in names}

    def to_dict(self) -> dict[str, Any]:
        """Return the document of `sb3-nr simulate --json`. The cell's metrics are at its top level."""
        return {
            "format_version": FORMAT_VERSION,
            **self._get_fields(_SETTING_FIELDS),
            **self.cell,
            **self._get_fields(_LIST_FIELDS),
        }

    def build_tables(self) -> list[Table]:
        """Return tables that fit a screen: the cell, its worst slices and its worst flows."""
        title = f"{self.scheduler}, {self.duration_s:g} s"
        if self.warmup_s:
            title += f" after a warm-up of {self.warmup_s:g} s"
        if self.interrupted:
            title += " (interrupted)"
        cell_rows = [[METRIC_LABELS[key], self.cell[key]] for key in _CELL_METRICS if self.cell.get(key) is not None]
        if self.cell.get("sleep_share"):
            cell_rows.append([METRIC_LABELS["sleep_share"], self.cell["sleep_share"]])
        tables = [
            Table(title, ["cell", "value"], cell_rows),
            _build_truncated_table("Slices", self.slices, _SLICE_COLUMNS, _MAX_SLICE_ROWS),
        ]
        if len(self.flows) > len(self.slices):
            tables.append(_build_truncated_table("Flows", self.flows, _FLOW_COLUMNS, _MAX_FLOW_ROWS))
        return tables

    def plot_grid(self) -> Figure:
        """Plot the resource grid of the ten slots from `grid_start_ms` on. A layout's is that of UE 0's cell."""
        from sb3_nr.evaluation.grid_plot import plot_grid_sample

        if self.grid is None:
            raise InputError("the result has no grid: its run ended too early, or an earlier release saved it")
        return plot_grid_sample(self.grid)

    def save(self, directory: str | os.PathLike[str], logs: str | os.PathLike[str] | None = None) -> None:
        """Write result.json, CSV files, plots and report.md. The files of a previous run move to `earlier/`.

        :param directory: The output directory.
        :param logs: The directory to which `simulate` wrote the logs. They move into the output directory.
        """
        from sb3_nr.evaluation.report import Report, check_output_directory
        from sb3_nr.evaluation.simulation_plot import plot_simulation

        log_paths = [Path(logs, name) for name in LOG_FILES] if logs else []
        check_output_directory(directory, [*SAVED_FILES, *(path.name for path in log_paths)])
        report = Report(directory, "Simulation", self._get_fields(_SETTING_FIELDS))
        with report.create_file("result.json") as path:
            document = self.to_dict() | self._get_fields(_ARRAY_FIELDS)
            document["grid"] = asdict(self.grid) if self.grid else None
            path.write_text(json.dumps(document, default=_convert_to_list, allow_nan=False), encoding="utf-8")
        for log_path in log_paths:
            with report.create_file(log_path.name) as path:
                link_or_copy(log_path, path)
        for table in self.build_tables():
            report.add_section(table.title)
            report.add_table(table.headers, table.rows)
        if self.notes:
            report.add_table(["Notes"], [[note] for note in self.notes])
        report.add_section("Over time")
        caption = "The cell over time, and the distribution of packet delay"
        report.add_figure("simulation", plot_simulation(self), caption)
        if self.grid:
            report.add_figure("grid", self.plot_grid(), "The grants of ten slots, over time and frequency")
        delay_rows = [
            {"slice": name} | row
            for name, histogram in self.delay_histograms.items()
            for row in _convert_to_rows(histogram)
        ]
        csv_tables = ([self.cell], self.slices, self.ues, self.flows, _convert_to_rows(self.timeline), delay_rows)
        for name, rows in zip(_CSV_NAMES, csv_tables, strict=True):
            report.add_csv(name, rows)
        report.write()
        for log_path in log_paths:  # only now, so that a failed save does not lose them
            log_path.unlink()

    @classmethod
    def load_json(cls, path: str | os.PathLike[str]) -> Simulation:
        """Read a result that `save` wrote.

        :param path: Path of its result.json.
        """
        with open_result(path, "a result.json of `sb3-nr simulate --out`") as (version, document):
            if version == 1:
                migrate_window_metric([document, *document["slices"], *document["ues"]])
                document = {"tries": None, "time_limit_s": None, "flows": [], "cells": [], "notes": []} | document
            document.setdefault("warmup_s", 0.0)
            document["grid"] = GridSample(**document["grid"]) if document.get("grid") else None
            values = {field.name: document.pop(field.name) for field in fields(cls) if field.name != "cell"}
            values["timeline"] = {name: np.array(column, float) for name, column in values["timeline"].items()}
            for histogram in values["delay_histograms"].values():
                histogram.update({name: np.array(column) for name, column in histogram.items()})
        return cls(cell=document, **values)  # the remaining keys are the cell's metrics


def _build_truncated_table(title: str, rows: list[Row], columns: tuple[str, ...], max_row_count: int) -> Table:
    """Tabulate `rows`, or only the worst if there are more than `max_row_count`. Empty columns are omitted."""
    if len(rows) > max_row_count:
        title = f"The worst {max_row_count} of {len(rows)} {title.lower()}"
        rows = sorted(rows, key=_get_severity)[-max_row_count:][::-1]
    keys = [key for key in columns if any(row.get(key) is not None for row in rows)]
    values = [[_MET_LABELS[row[key]] if key == "met" else row.get(key) for key in keys] for row in rows]
    return Table(title, [_COLUMN_HEADERS[key] for key in keys], values)


def _get_severity(row: Row) -> tuple[float, ...]:
    """Return a sort key that ranks by a missed SLA, late packets, having an SLA, drops, and delay over its budget."""
    is_missed = row.get("met") is False
    has_sla = row.get("met") is not None
    delay_ratio = (row["packet_delay_p99_ms"] or 0) / (row.get("latency_ms") or _NO_DEADLINE_MS)
    return is_missed, row.get("late_share") or 0, has_sla, row["drop_share"], delay_ratio


def _convert_to_list(column: np.ndarray) -> list[Any]:
    """Return the values with None for NaN, which JSON cannot hold."""
    return np.where(np.isnan(column), None, column).tolist()  # type: ignore[call-overload]


def _convert_to_rows(columns: dict[str, np.ndarray]) -> list[Row]:
    value_lists = [_convert_to_list(column) for column in columns.values()]
    return [dict(zip(columns, values, strict=True)) for values in zip(*value_lists, strict=True)]
