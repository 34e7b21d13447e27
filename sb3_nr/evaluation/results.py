"""What the results of `simulate` and `compare` share: metric labels, tables, and reading a stored result."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from sb3_nr._utils.documents import read_document
from sb3_nr._utils.errors import InputError

FORMAT_VERSION = 2
_MAX_FILE_MB = 500

#: The label of each metric in tables and plots.
METRIC_LABELS = {
    "headroom": "Headroom (factor on the rates)",
    "offered_mbps": "Offered (Mbit/s)",
    "throughput_mbps": "Throughput (Mbit/s)",
    "hol_delay_ms": "Head of line delay (ms)",  # hyphens would not wrap in a narrow column
    "packet_delay_mean_ms": "Mean packet delay (ms)",
    "packet_delay_p99_ms": "p99 packet delay (ms)",
    "packet_delay_p999_ms": "p99.9 packet delay (ms)",
    "late_share": "Late packets (share)",
    "late_share_max": "Worst flow's late packets (share)",
    "drop_share": "Dropped (share)",
    "fairness": "Fairness (Jain's index)",
    "block_error_rate": "Block errors (share)",
    "prb_share": "PRBs used (share)",
    "relative_power": "Power (TR 38.864 units)",
    "sleep_share": "Time in light or deep sleep (share)",
    "sla_met_share": "SLAs met (share)",
    "window_sla_met_share": "Windows' SLAs met (share)",
    "throughput_ratio_min": "Lowest throughput ratio",
    "latency_ratio_min": "Lowest latency ratio",
}


class Table(NamedTuple):
    """A table for the terminal or a report."""

    title: str
    headers: list[str]
    rows: list[list[Any]]


@contextmanager
def open_result(path: str | os.PathLike[str], description: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """Read a stored result. A missing key or a wrong type in the block becomes an `InputError`.

    :param path: Path of the JSON file.
    :param description: What the file is expected to be, for the error message.
    :return: The format version, and the rest of the document.
    """
    document = read_document(Path(path), _MAX_FILE_MB, as_json=True)
    try:
        version = document.pop("format_version")
        if version not in range(1, FORMAT_VERSION + 1):
            raise InputError(f"{path}: format_version: this sb3-nr reads up to {FORMAT_VERSION}, not {version!r}")
        yield version, document
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path}: not {description}: {error!r}") from error


def migrate_window_metric(rows: Iterable[dict[str, Any]]) -> None:
    """Rename `sla_met_share` of format 1, where it is the slicing paper's metric, to `window_sla_met_share`.

    :param rows: Rows of a simulation's metrics, which are changed in place.
    """
    for row in rows:
        if "sla_met_share" in row:
            row["window_sla_met_share"] = row.pop("sla_met_share")
