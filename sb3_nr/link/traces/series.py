"""Detect a trace whose rows belong to several series: both directions, or several UEs, carriers or devices."""

import re

import numpy as np
import pandas as pd

from sb3_nr._utils.errors import InputError
from sb3_nr.link.traces.rows import MAX_HEADER_LINE, MAX_LISTED_VALUES, MISSING_VALUES, match_columns, match_name

_DIRECTION_LABELS = ({"dl", "downlink", "down"}, {"ul", "uplink", "up"})
_DIRECTION_HINT = "to choose one, or `both_directions: true` to replay all rows as one"
# What loggers write before a UE is identified. 0 is one of these, unless the ids are small indices.
_UNKNOWN_ID_PATTERN = re.compile(r"(?i)-\d+|65535|2147483647|4294967295|(0x)?f{4,}|unknown|\?+")
_ZERO_ID_PATTERN = re.compile(r"(imsi-|0x)?0+(\.0)?")
_MIN_REPEAT_COUNT = 10  # of timestamps; fewer may be handovers
_MIN_SWITCH_FRACTION = 0.25  # A serving cell or beam changes in fewer of the rows.


def detect_mixed_directions(table: pd.DataFrame, is_capture: bool) -> str | None:
    """If the rows may hold both directions, return the reason and the key that selects one.

    :param table: The samples.
    :param is_capture: Whether the rows are packets, whose addresses are checked too.
    """
    for name, column in table.items():
        if _is_direction_column(column):
            labels = _list_labels(column)
            dl_labels, ul_labels = ([text for text in labels if text.lower() in words] for words in _DIRECTION_LABELS)
            if (dl_labels and ul_labels) or (len(labels) == 2 and match_name(name, "direction")):
                hint = f"add `where: {{{name}: {(dl_labels or labels)[0]}}}` (--where) {_DIRECTION_HINT}"
                return f"column {name!r} holds both directions ({', '.join(labels[:MAX_LISTED_VALUES])}): {hint}"
            is_capture &= len(labels) != 1  # The label outweighs the addresses.
    ends = {role: columns[0] for role in ("source", "destination") if (columns := match_columns(table, role))}
    addresses = [set(_list_labels(column)) for column in ends.values()]
    # With only one address column, two addresses may be the two ends of a connection.
    if is_capture and ends and (addresses[0] & addresses[1] if len(ends) == 2 else len(addresses[0]) > 1):
        role, column = next(iter(ends.items()))
        hint = f"add `{role}: ADDRESS` (--{role}) {_DIRECTION_HINT}. The busiest are"
        return f"it may hold both directions: {hint} {', '.join(column.value_counts().index[:MAX_LISTED_VALUES])}"
    return None


def check_single_series(table: pd.DataFrame, times_s: np.ndarray, values: np.ndarray | None) -> None:
    """Raise `InputError` if a column separates the rows into several series.

    :param table: The samples in time order, without their time and value columns.
    :param times_s: The time of each sample.
    :param values: The CQI or SNR of each sample. None for a capture, which may mix protocols and servers.
    """
    for name, column in table.items():
        is_mixed = False
        if match_name(name, "ue") or match_name(name, "connection"):
            ids = [label for label in _list_labels(column) if not _UNKNOWN_ID_PATTERN.fullmatch(label)]
            if re.search("imsi|imei|supi|rnti", name.lower()) or max(map(len, ids), default=0) > 2:
                ids = [label for label in ids if not _ZERO_ID_PATTERN.fullmatch(label)]
            # A UE gets a new RNTI when it reconnects, so only an RNTI that reappears indicates a second UE.
            fields = column[column.isin(ids)].to_numpy()
            is_mixed = int(np.sum(fields[1:] != fields[:-1])) >= (1 if match_name(name, "ue") else len(ids) or 1)
        may_be_label = not (match_name(name, "measurement") or _is_direction_column(column))
        if is_mixed or (values is not None and may_be_label and _are_series_concurrent(column, times_s, values)):
            labels = ", ".join(_list_labels(column)[:MAX_LISTED_VALUES])
            hint = "choose one with where (--where), or set `one_series: true` to replay all rows as one"
            raise InputError(f"column {name!r} holds several UEs ({labels}) or other series: {hint}")


def _are_series_concurrent(column: pd.Series, times_s: np.ndarray, values: np.ndarray) -> bool:
    """Return whether the column's labels explain the repeated timestamps, or the jumps between consecutive values."""
    codes, labels = pd.factorize(column.to_numpy())
    if not 2 <= len(labels) - len(MISSING_VALUES.intersection(labels)) <= (len(codes) + 1) / 2:
        return False
    order = np.argsort(codes.astype(np.min_scalar_type(len(labels))), kind="stable")  # short integers sort fastest
    is_same_series = np.diff(codes[order], prepend=-1) == 0
    ranks = np.cumsum(np.diff(times_s, prepend=-np.inf) > 0)[order]
    if (repeat_count := len(codes) - ranks.max()) >= min(len(codes) / 3, _MIN_REPEAT_COUNT):
        steps = np.where(is_same_series, np.diff(ranks, prepend=0), ranks)  # timestamps since the series' previous row
        explained_fraction = 1 - np.count_nonzero(steps == 0) / repeat_count
        consecutive_fraction = np.mean(steps[(np.bincount(ranks)[ranks] > 1) & (steps > 0)] == 1)
        # One column of a key such as cell and beam explains only a part, so its series must have no holes.
        if explained_fraction > 0.2 and consecutive_fraction > (0.75 if explained_fraction > 0.9 else 0.99):
            return True
    is_interleaved = int(np.sum(np.diff(codes) != 0)) + 1 >= max(2 * len(labels), _MIN_SWITCH_FRACTION * len(codes))
    return is_interleaved and abs(np.diff(values)).mean() > 2 * abs(np.diff(values[order]))[is_same_series[1:]].mean()


def _is_direction_column(column: pd.Series) -> bool:
    first_fields = set(map(str.lower, column.to_numpy()[:MAX_HEADER_LINE]))
    return match_name(column.name, "direction") or any(first_fields & words for words in _DIRECTION_LABELS)


def _list_labels(column: pd.Series) -> list[str]:
    return [label for label in column.unique() if label not in MISSING_VALUES]
