"""Read a trace file: select its columns and rows, and parse its times and values."""

import csv
import functools
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd

from sb3_nr._utils.documents import validate_document
from sb3_nr._utils.errors import InputError
from sb3_nr.link.specs import MAX_PACKET_BYTES, Channel, Traffic
from sb3_nr.link.trace_spec import CsvOptions
from sb3_nr.link.traces import rows
from sb3_nr.link.traces.rows import MISSING_VALUES, normalize_name, parse_numbers, reject_first_field
from sb3_nr.link.traces.series import check_single_series, detect_mixed_directions
from sb3_nr.link.traces.timestamps import GAPS_HINT, parse_times

TraceKind = Literal["cqi", "snr", "packets"]
MAX_FILE_BYTES = 200_000_000
_VALUE_RANGES = {  # the minimum, the maximum and their description
    "cqi": (0, 15, "a CQI is 0 to 15 (for other values, use --kind packets, or --kind snr or `trace_kind: snr`)"),
    "snr": (-60, 120, "an SNR is -60 to 120 dB (for a power ratio, set snr_unit to linear)"),
    "packets": (1, MAX_PACKET_BYTES, f"a packet has a whole number of bytes, from 1 to {MAX_PACKET_BYTES:,}"),
}
_DECIMAL_NUMBER_PATTERN = re.compile(r"[+-]?(?![1-9]\d{0,2}[.,]\d{3}$)\d+([.,])\d+")  # 7,5, but not 7,500
_DECIMAL_MARK_BY_DELIMITER = {",": ".", ";": ","}  # evidence for that mark, but not against the other
_MAX_PLAIN_SNR_DB = 60  # Higher values without a unit, and without a negative one, suggest power ratios.
_MIN_SKEW_SAMPLES = 20
_RATE_BIN_COUNT = 200
_MAX_REORDERING_S = 1.0  # A larger step backwards is a clock reset.
_MAX_DECREASING_FRACTION = 0.1  # If more of its steps decrease, a column without a name probably holds gaps.
# Formats whose headers omit the unit, by the normalized names of their first columns.
_SRSUE_METRICS_HEADER = "time cc earfcn pci"  # in milliseconds
_NS3_LTE_SINR_HEADER = "time cell_id imsi rnti rsrp sinr"  # power ratios


@dataclass(frozen=True)
class Trace:
    """The samples of a trace in time order, and a description of where in the file they were found."""

    kind: TraceKind
    times_s: np.ndarray  # the time of each sample, starting at 0
    values: np.ndarray  # CQIs, SNRs in dB or packet sizes in bytes, according to `kind`
    period_s: float  # the time at which a replay wraps around
    time_column: str
    time_unit: str
    value_column: str
    skipped_rows: int  # the number of rows that lack a time or a value
    sources: dict[str, int]  # for a capture, the packet counts of the most frequent source addresses
    mixed_directions: str | None  # for a capture that may hold both directions, why, and the key that selects one

    @property
    def duration_s(self) -> float:
        """The time from the first sample to the last."""
        return float(self.times_s[-1])

    def to_dict(self) -> dict[str, Any]:
        """Return the summary that `sb3-nr trace --json` prints."""
        summary: dict[str, Any] = {
            "format_version": 1,
            "kind": self.kind,
            "samples": len(self.values),
            "duration_s": self.duration_s,
            "mean": float(self.values.mean()),
            "min": float(self.values.min()),
            "max": float(self.values.max()),
            "longest_gap_s": float(np.diff(self.times_s).max()),
        } | {name: getattr(self, name) for name in ("skipped_rows", "time_column", "time_unit", "value_column")}
        if self.kind == "packets":
            summary["rate_mbps"] = float(8e-6 * self.values.sum() / self.duration_s)
            summary |= {"sources": self.sources, "mixed_directions": self.mixed_directions}
        return summary

    def create_figure(self) -> Any:
        """Return a matplotlib figure of a capture's data rate, or of a log's values as they are replayed."""
        from sb3_nr._utils.plotting import create_figure

        figure, axes = create_figure(size_in=(9, 3.5))
        if self.kind == "packets":
            bytes_per_bin, bin_edges_s = np.histogram(self.times_s, _RATE_BIN_COUNT, weights=self.values)
            axes.stairs(8e-6 * bytes_per_bin / np.diff(bin_edges_s), bin_edges_s, fill=True)
            axes.set(xlabel="time (s)", ylabel=f"Mbit/s, over {bin_edges_s[1]:.3g} s")
        else:
            axes.step([*self.times_s, self.period_s], [*self.values, self.values[-1]], where="post", lw=0.8)
            label, limits = ("CQI", (-0.3, 15.3)) if self.kind == "cqi" else ("SNR (dB)", None)
            axes.set(xlabel="time (s)", ylabel=label, ylim=limits)
        return figure


class _ReadOptions(CsvOptions):
    kind: list[TraceKind]  # the acceptable kinds, in order of preference
    source: str | None = None
    destination: str | None = None


def read_trace(path: str | Path, kind: TraceKind | list[TraceKind] | None = None, **options: Any) -> Trace:
    """Read a CQI log, an SNR log or a packet capture. Rows without a value or a time are skipped.

    :param path: The CSV file.
    :param kind: "cqi", "packets" or "snr", or a list of them, by default all. The first that has a column applies.
    :param options: The keys of `CsvOptions`, and `source` or `destination` to select packets by an address.
    """
    default_kinds = ["packets"] if options.get("source") or options.get("destination") else list(rows.KINDS)
    options["kind"] = [kind] if isinstance(kind, str) else kind or default_kinds
    options["where"] = {column_name: str(value).strip() for column_name, value in (options.get("where") or {}).items()}
    options_json = validate_document(_ReadOptions, options, path).model_dump_json()
    try:
        status = Path(path).stat()
        if status.st_size > MAX_FILE_BYTES or not Path(path).is_file():
            raise InputError(f"a trace must be a file of at most {MAX_FILE_BYTES // 10**6} MB")
        return _parse_file(Path(path).absolute(), (status.st_mtime_ns, status.st_size), options_json)
    except (InputError, csv.Error, pd.errors.ParserError, OSError) as error:
        raise InputError(f"{path}: {getattr(error, 'strerror', error)}") from None


def load_spec_trace(spec: Channel | Traffic) -> Trace:
    """Read the trace of a scenario entry. Unlike `read_trace`, this rejects a capture with both directions.

    :param spec: A `channel` or `traffic` entry that has a `trace`.
    """
    assert spec.trace is not None
    kinds: list[TraceKind] = ["packets"] if isinstance(spec, Traffic) else ["cqi", "snr"]
    if spec.trace_kind not in (None, *kinds):
        raise InputError(f"{spec.trace}: trace_kind applies only to a channel")
    trace = read_trace(spec.trace, spec.trace_kind or kinds, **spec.model_dump(include=set(_ReadOptions.model_fields)))
    if trace.mixed_directions:
        raise InputError(f"{spec.trace}: {trace.mixed_directions}")
    return trace


@functools.lru_cache(maxsize=64)
def _parse_file(path: Path, file_version: tuple[int, int], options_json: str) -> Trace:
    """Parse a file once for all UEs and runs. `file_version` is part of the cache key, so that edits take effect."""
    options = _ReadOptions.model_validate_json(options_json)
    # Each filter is a role, a selector and a value. With `gaps`, a row that is filtered out needs all its fields too.
    filters: list[tuple[str, Any, str]] = [("", key, str(text)) for key, text in (options.where or {}).items()]
    filters += [(role, None, text.strip()) for role in ("source", "destination") if (text := getattr(options, role))]
    filter_values = set() if options.gaps else {text for *_, text in filters}
    table, delimiter, field_count_error = rows.read_table(path, options, filter_values)
    header = " ".join(map(normalize_name, table))
    time_fields, unit = _find_time_column(table, options.time_column)
    unit = options.time_unit or unit or ("ms" if header.startswith(_SRSUE_METRICS_HEADER) else None)
    kinds: list[TraceKind] = ["snr"] if options.snr_unit and "snr" in options.kind else options.kind
    kind, value_fields = _find_value_column(table, kinds, options.value_column)
    is_capture = kind == "packets"
    filtered = functools.reduce(_filter_rows, filters, table.loc[time_fields.index])
    is_incomplete = value_fields.isin(MISSING_VALUES) | (time_fields.isin(MISSING_VALUES) & (options.gaps is None))
    samples = filtered[~is_incomplete[filtered.index]]
    has_one_direction = options.both_directions or options.source or options.destination
    mixed_directions = None if has_one_direction else detect_mixed_directions(samples, is_capture)
    if error := (None if is_capture else mixed_directions) or field_count_error:
        raise InputError(error)
    if len(samples) < 2:
        raise InputError(f"fewer than two rows have both a time and a value in column {value_fields.name!r}")

    other_fields = {*table.head(rows.MAX_HEADER_LINE).to_numpy().flat, *value_fields.unique()}
    decimal_marks = {match[1] for match in map(_DECIMAL_NUMBER_PATTERN.fullmatch, other_fields) if match}
    decimal_marks |= set(_DECIMAL_MARK_BY_DELIMITER.get(delimiter, "")) & set("".join(time_fields.to_numpy()))
    time_fields = time_fields if options.gaps else time_fields[samples.index]
    times_s, unit, period_s = parse_times(time_fields, unit, options.gaps, decimal_marks, is_capture)
    times_s = times_s[samples.index].to_numpy()
    snr_unit = options.snr_unit or ("linear" if header.startswith(_NS3_LTE_SINR_HEADER) else None)
    values = _parse_values(value_fields[samples.index], kind, snr_unit)
    steps_s = np.diff(times_s, prepend=times_s[0])
    is_newest_first = (steps_s <= 0).all()
    order = np.arange(len(times_s))[::-1] if is_newest_first else np.argsort(times_s, kind="stable")
    if not (options.one_series or mixed_directions):
        labels = samples.loc[:, ~samples.columns.isin([time_fields.name, value_fields.name])].take(order)
        check_single_series(labels, times_s[order], None if is_capture else values[order])
    # Captures often reorder neighbouring packets, but sorting across a clock reset would interleave two recordings.
    may_be_gaps = str(options.time_column).isdecimal() and np.mean(steps_s < 0) > _MAX_DECREASING_FRACTION
    is_reset = steps_s < -(0 if may_be_gaps else min(_MAX_REORDERING_S, np.ptp(times_s) / 2))
    problem = f"is earlier than the row before: sort the rows by time, select one series with where {GAPS_HINT}"
    reject_first_field(time_fields[samples.index], is_reset & ~is_newest_first, problem)

    sorted_times_s = times_s[order] - times_s.min()
    if period_s <= sorted_times_s[-1] * (1 + 1e-12):  # the factor allows for rounding errors
        period_s = float(sorted_times_s[-1] + np.median(np.diff(np.unique(sorted_times_s))))
    sources = rows.match_columns(samples, "source") if is_capture else []
    return Trace(
        kind=kind,
        times_s=sorted_times_s,
        values=values[order],
        period_s=period_s,
        time_column=str(time_fields.name),
        time_unit=unit,
        value_column=str(value_fields.name),
        skipped_rows=len(filtered) - len(samples),
        sources=sources[0].value_counts().head(rows.MAX_LISTED_VALUES).to_dict() if sources else {},
        mixed_directions=mixed_directions,
    )


def _find_column(table: pd.DataFrame, role: str, selector: str | int | None, key: str) -> pd.Series:
    """Return the only column of `match_columns`, or raise an `InputError` that asks for `key` and lists the names."""
    matches = rows.match_columns(table, role, selector)
    if len(matches) == 1:
        return matches[0]
    label = ("value" if role in rows.KINDS else role) if selector is None else repr(selector)
    names = ", ".join(repr(name) for name in [column.name for column in matches] or table if name)
    problem = f"{len(matches)} columns could be the {label}:" if matches else f"no {label} column among"
    raise InputError(f"{problem} {names}: give its name or its position, from 1, as {key}")


def _find_time_column(table: pd.DataFrame, selector: str | int | None) -> tuple[pd.Series, str | None]:
    """Return the time column without a row of units, and the unit that this row or the column's name gives."""
    columns = rows.match_columns(table, "time", selector)
    if sorted(normalize_name(column.name) for column in columns) == ["date", "time"]:
        dates, times = columns if normalize_name(columns[0].name) == "date" else reversed(columns)
        return (dates + " " + times).mask(times.isin(MISSING_VALUES), "").rename(f"{dates.name} {times.name}"), None
    column = _find_column(table, "time", selector, "time_column")
    first_field = next(iter(column), "")
    if not re.search(r"\d", first_field) and (match := re.search(rows.TIME_UNIT_PATTERN, normalize_name(first_field))):
        return column[column != first_field], match.lastgroup  # Concatenated logs repeat the row.
    match = re.search(rows.TIME_UNIT_PATTERN, normalize_name(column.name))
    return column, match.lastgroup if match else None


def _find_value_column(table: pd.DataFrame, kinds: list[TraceKind], selector: Any) -> tuple[TraceKind, pd.Series]:
    """Return the kind of the trace, which is one of `kinds`, and its value column."""
    role = next((kind for kind in kinds if rows.match_columns(table, kind)), kinds[0])
    column = _find_column(table, role, selector, "value_column")
    name = normalize_name(column.name)
    kind = role if selector is None else next((kind for kind in kinds if rows.match_name(name, kind)), kinds[0])
    # Many other quantities have values from 0 to 15, so the range check would not detect a wrong column.
    if kind == "cqi" and selector is None and not rows.match_name(name, "dl_cqi"):
        raise InputError(f"{column.name!r} may not be the downlink CQI: name the column with value_column")
    is_kind_unknown = len(kinds) > 1 and str(selector).isdecimal() and selector != column.name
    is_in_db = re.search(r"si?nr|(^|_)db(_|$)", name)
    if kind == "cqi" and (is_kind_unknown or is_in_db) and not rows.match_name(name, "cqi"):
        raise InputError(f"{column.name!r} may not contain CQIs: set --kind to cqi, snr or packets, or trace_kind")
    return kind, column


def _filter_rows(table: pd.DataFrame, row_filter: tuple[str, Any, str]) -> pd.DataFrame:
    role, selector, text = row_filter
    column = _find_column(table, role, selector, "where")
    if not (is_kept := column == text).any():
        common_values = ", ".join(map(repr, column.value_counts().index[: rows.MAX_LISTED_VALUES]))
        raise InputError(f"no row has {text!r} in column {column.name!r}, which holds {common_values or 'nothing'}")
    return table[is_kept]


def _parse_values(column: pd.Series, kind: TraceKind, snr_unit: str | None) -> np.ndarray:
    """Parse CQIs, SNRs or packet sizes, convert linear SNRs to dB, and check the range."""
    codes, _ = pd.factorize(column)
    column = column.drop_duplicates()  # Most values repeat.
    if kind == "packets" and not column.str.contains("[.,]000$").all():  # Sizes are integers, so 1.500 is 1500.
        column = column.str.replace(r"^([1-9]\d{0,2})[.,](\d{3})$", r"\1\2", regex=True)
    values = parse_numbers(column)
    minimum, maximum, description = _VALUE_RANGES[kind]
    name = normalize_name(column.name)
    if kind == "snr" and snr_unit != "db" and (snr_unit or re.search(r"linear|(\b|_|r)lin(\b|_)", name)):
        # A ratio of 0 is clamped to the minimum SNR. A negative ratio maps to -inf, and fails the range check.
        values = np.where(values < 0, -np.inf, 10 * np.log10(np.maximum(values, 10 ** (minimum / 10))))
    elif kind == "snr" and snr_unit is None and "db" not in name and values.min() >= 0:
        is_ratio = (values > _MAX_PLAIN_SNR_DB) | _is_skewed_like_ratios(pd.Series(values[codes]))
        reject_first_field(column, is_ratio, "may be a power ratio: set snr_unit to linear or db")
    is_invalid = (values < minimum) | (values > maximum) | ((values % 1 != 0) & (kind == "packets"))
    reject_first_field(column, is_invalid, f"is out of range: {description}")
    return values[codes]


def _is_skewed_like_ratios(values: pd.Series) -> bool:
    """Return whether fractional SNRs crowd above 0 with a long upper tail, which their logarithms do not have."""
    may_be_ratios = len(values) >= _MIN_SKEW_SAMPLES and values.min() > 0 and (values % 1).any()
    return may_be_ratios and values.std() > 0.7 * values.mean() and np.log(values).skew() < 0.5 < values.skew()
