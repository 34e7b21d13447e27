"""Parse a column of timestamps, dates or gaps as seconds, and reject ambiguous or unusable times."""

import re
import warnings

import numpy as np
import pandas as pd

from sb3_nr.link.trace_spec import GapMode
from sb3_nr.link.traces.rows import MISSING_VALUES, NUMBER_PATTERN, parse_numbers, reject_first_field

_DAY_S = 86_400
_UNITS_PER_SECOND = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9, "min": 1 / 60, "h": 1 / 3600, "days": 1 / _DAY_S}
_EPOCH_RANGE_S = (9.4e8, 4.1e9)  # about the years 2000 to 2099
_SERIAL_DATE_RANGE = (25_569, 73_051)  # a spreadsheet's days of the years 1970 to 2099
_MAX_DURATION_DAYS = 366
_MAX_DATE_SPAN_S = 300 * _DAY_S  # A format that reads the day as the year makes each midnight a jump of a year.
# Plain times suggest a smaller unit than seconds with this many steps of at least this size, or in a longer capture.
_SUSPECT_STEP_COUNTS = {100: 1, 10: 100, 2: 5000}  # by median step
_MAX_PLAIN_CAPTURE_S = 10_000
_MAX_LOG_ROWS_PER_TIMESTAMP = 30  # on average
GAPS_HINT = "or, if these are the gaps between rows, set gaps (--gaps) to until-next or since-previous"

_COMPACT_DATE_PATTERN = r"^(20\d\d)(0\d|1[0-2])([0-3]\d)[ _T-]?([0-2]\d)([0-5]\d)([0-5]\d)(?!\d{4})[.,]?(\d*)"
_DATE_REWRITES = {
    r"^(\d{4})\.(\d\d)\.(\d\d)_(\d\d)\.(\d\d)\.(\d\d)": r"\1-\2-\3 \4:\5:\6",  # G-NetTrack Pro's 2019.12.16_13.40.04
    _COMPACT_DATE_PATTERN: r"\1-\2-\3 \4:\5:\6.\g<7>0",  # 20240131135958
    r"(:\d\d),(\d)": r"\1.\2",  # 13:40:04,25
}
# The groups are the local time, the time zone and an optional trailing year: "Mar 30 01:59:59", "GMT+1", " 2025".
_ZONED_TIME_PATTERN = r"^(.*?\d:\d\d[\d:.]*+(?:\s?[AaPp][Mm]\b)?+)\s*+(\D.*?)(\s\d{4})?$"
# A zone that states its UTC offset, such as "Z", "+0100 CET" or "(UTC+9:30)". The groups are sign, hours and minutes.
_UTC_OFFSET_PATTERN = (
    r"(?i)^\(?(?:GMT|UTC?|Z|(?=[+\u2212-]))\s?(?:([+\u2212-])(\d\d?)(?::?(\d\d))?)?\)?(?:\s*[(\[]?[^\W\d]\D*)?$"
)


def parse_times(
    column: pd.Series, unit: str | None, gap_mode: GapMode | None, decimal_marks: set[str], is_capture: bool
) -> tuple[pd.Series, str, float]:
    """Return the time of each row in seconds, the column's unit or "date", and the sum of its gaps or else 0.

    :param column: The text of each field, indexed by line number.
    :param unit: The unit of numbers, or None for epoch times or seconds.
    :param gap_mode: Whether a field is the gap after or before its row. None for timestamps.
    :param decimal_marks: The decimal marks in the rest of the file.
    :param is_capture: Whether the rows are packets, many of which may share a timestamp.
    """
    if gap_mode:
        is_boundary = column.index == column.index[-1 if gap_mode == "until-next" else 0]  # This gap may be missing.
        gaps = parse_numbers(column.mask(is_boundary & column.isin(MISSING_VALUES), "0"), decimal_marks)
        ends_s = pd.Series(gaps / _UNITS_PER_SECOND[unit or "s"], column.index).cumsum()
        is_invalid = (gaps < 0) | (ends_s > _MAX_DURATION_DAYS * _DAY_S)
        reject_first_field(column, is_invalid, "is not a valid gap: it is negative, or ends after more than a year")
        return ends_s.shift(fill_value=0) if gap_mode == "until-next" else ends_s, unit or "s", float(ends_s.iloc[-1])
    first_field = column.iloc[0]
    if not NUMBER_PATTERN.fullmatch(first_field) or (unit is None and re.match(_COMPACT_DATE_PATTERN, first_field)):
        seconds = _parse_dates(column)
        unit = "date"
        is_rounded = not (seconds % 60).any() and not re.search(r":\d\d:(?!00)", first_field)
    else:
        timestamps = parse_numbers(column, decimal_marks)
        unit = unit or _infer_unit(column, timestamps, is_capture)
        with np.errstate(over="ignore"):  # An infinite duration is rejected below.
            seconds = (timestamps - timestamps[0]) / _UNITS_PER_SECOND[unit]
        is_rounded = bool(re.fullmatch(r"\d(?:[.,]\d{1,11})?[eE]\+?(?:0?9|1\d)", first_field))  # an epoch time
    problem = f"is over a year from the first time, {first_field!r}: remove the wrong row, or set time_unit"
    reject_first_field(column, np.abs(seconds) > _MAX_DURATION_DAYS * _DAY_S, problem)
    rows_per_timestamp = len(seconds) / len(np.unique(seconds))
    is_unusable = (
        np.ptp(seconds) < 1 / _UNITS_PER_SECOND["ns"]
        or (rows_per_timestamp > _MAX_LOG_ROWS_PER_TIMESTAMP and not is_capture)
        or (rows_per_timestamp > 1 and is_rounded)
        or all(re.fullmatch(r"\d(?:[.,]\d{1,5})?[eE]\+?(?:0?9|1\d)", field) for field in column)  # 1.67E+12
    )
    problem = f"is rounded or repeats, so the clock is unusable: export the log again with full precision {GAPS_HINT}"
    reject_first_field(column, is_unusable, problem)
    return pd.Series(seconds, column.index), unit, 0.0


def _infer_unit(column: pd.Series, timestamps: np.ndarray, is_capture: bool) -> str:
    """Return the unit in which the timestamps are epoch times, or else seconds, unless the values contradict that."""
    for unit in ("s", "ms", "us", "ns"):
        if _EPOCH_RANGE_S[0] < timestamps.max() / _UNITS_PER_SECOND[unit] < _EPOCH_RANGE_S[1]:
            return unit
    problem = "is too large for seconds, and is not an epoch time: set time_unit"
    reject_first_field(column, abs(timestamps) >= _EPOCH_RANGE_S[1], problem)
    span = np.ptp(timestamps)
    is_serial_date = _SERIAL_DATE_RANGE[0] < timestamps.min() < _SERIAL_DATE_RANGE[1] and 0 < span < _MAX_DURATION_DAYS
    reject_first_field(column, is_serial_date and (timestamps % 1).any(), "may be a date: set time_unit to s or days")
    is_hhmmss = all(re.fullmatch(r"[0-2]?\d[0-5]\d[0-5]\d(?:[.,]\d+)?", field) for field in column)
    problem = "may be seconds or hhmmss: set time_unit to s, or write times as hh:mm:ss"
    reject_first_field(column, is_hhmmss and np.ptp(timestamps // 100) > 0, problem)  # They agree within one minute.
    steps = np.diff(np.unique(timestamps))
    step = np.median(steps) if span else 0
    is_too_long = any(step >= min_step and len(steps) >= count for min_step, count in _SUSPECT_STEP_COUNTS.items())
    problem = f"starts times with steps of {step:g} and a span of {span:g}, which may not be seconds: set time_unit"
    reject_first_field(column, is_too_long or (is_capture and span > _MAX_PLAIN_CAPTURE_S), problem)
    return "s"


def _parse_dates(column: pd.Series) -> np.ndarray:
    """Parse dates or times of day, with or without time zones, as seconds since the first row."""
    text = column
    for pattern, replacement in _DATE_REWRITES.items():
        text = text.str.replace(pattern, replacement, regex=True)
    local_text = text.str.replace(_ZONED_TIME_PATTERN, r"\1\3", regex=True)
    seconds = _parse_local_times(column, local_text)
    zones = text[local_text != text].str.replace(_ZONED_TIME_PATTERN, r"\2", regex=True).reindex(text.index).fillna("")
    if zones.nunique() > 1:  # A constant zone cancels out. pandas would read GMT+1 as POSIX does, as UTC-1.
        is_invalid = (zones != zones.iloc[0]) & ~zones.str.match(_UTC_OFFSET_PATTERN).all()
        reject_first_field(column, is_invalid, "is not in the first row's time zone: export times in UTC")
        sign, hours, minutes = zones.str.extract(_UTC_OFFSET_PATTERN).fillna("0").to_numpy().T
        seconds = seconds - np.where(sign == "+", 1, -1) * (3600 * hours.astype(int) + 60 * minutes.astype(int))
    return seconds - seconds[0]


def _parse_local_times(column: pd.Series, text: pd.Series) -> np.ndarray:
    """Parse `text`, the normalized form of `column`, in the format of its first row."""
    reject_first_field(column, text.str.fullmatch(r"\d+:[\d.]+"), "may be hours or minutes: write times as hh:mm:ss")
    is_time_of_day = text.str.match(r"\d\d?:\d\d:\d\d")
    if is_time_of_day.iloc[0]:  # These may cross midnight.
        seconds = _parse_datetimes(column, "2000-01-01 " + text)
        unwrapped_s = np.unwrap(seconds, period=_DAY_S)
        is_descending = len(seconds) > 2 and (np.diff(unwrapped_s) <= 0).all()
        return unwrapped_s if is_descending else seconds + _DAY_S * np.cumsum(np.diff(seconds, prepend=0) < -_DAY_S / 2)
    reject_first_field(column, is_time_of_day, "has no date: give every row one")  # pandas would assume today's date
    if not re.match(date_pattern := r"^(\d{1,2}[./-]\d{1,2}[./-]\d{2,4})\b(.*)", text.iloc[0]):
        return _parse_datetimes(column, text)
    groups = text.str.extract(date_pattern).fillna("")
    # A date such as 24/01/15 is accepted if every plausible order of its fields gives the same intervals.
    date_text = groups[0].str.replace(r"\D", "/", regex=True)
    formats = ("%d/%m/%Y", "%m/%d/%Y", "%d/%m/%y", "%m/%d/%y", "%y/%m/%d")
    dates = np.array([pd.to_datetime(date_text, format=form, errors="coerce") for form in formats], "datetime64[s]")
    parsed = (dates - dates[:, :1]) / np.timedelta64(1, "s")
    reject_first_field(column, min(map(np.isnan, parsed), key=np.sum), "is neither a date nor a number")
    candidates = [seconds for seconds in parsed if not np.isnan(seconds).any()]
    candidates = [seconds for seconds in candidates if np.ptp(seconds) < _MAX_DATE_SPAN_S] or candidates
    problem = "may have the day or the month first: write dates as 2024-01-31"
    reject_first_field(column, np.ptp(candidates, axis=0) > 0, problem)
    return candidates[0] + _parse_datetimes(column, "2000-01-01" + groups[1])


def _parse_datetimes(column: pd.Series, text: pd.Series) -> np.ndarray:
    with warnings.catch_warnings(action="ignore"):
        dates = pd.to_datetime(text, errors="coerce", utc=True)  # in the format of the first row
        if dates.isna().any():  # for example, only some rows have a fraction of a second
            dates = pd.to_datetime(text, format="mixed", errors="coerce", utc=True)
    has_three_fields = text.str.contains(r"\d\D+\d+\D+\d")
    reject_first_field(column, dates.isna() | ~has_three_fields, "is neither a date nor a number")
    return (dates - dates.iloc[0]).dt.total_seconds().to_numpy(float)
