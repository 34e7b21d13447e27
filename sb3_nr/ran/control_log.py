"""The rows in which the controller's events are shown and logged."""

import csv
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any, TextIO

from sb3_nr._utils.spreadsheets import escape_formula
from sb3_nr.envs.quota_ocudu import FEATURES
from sb3_nr.ran.controller import ControlEvent

_METRIC_COLUMNS = ("ues", "unknown_ues", "dl_mbps", "ul_mbps", "dl_buffer_bytes", "ul_buffer_bytes")
_COLUMNS = ("time", "event", "slice", *_METRIC_COLUMNS, *FEATURES, "min_percent", "max_percent")


def build_event_rows(event: ControlEvent, slice_names: Sequence[str]) -> list[dict[str, Any]]:
    """Return a row for each slice. The rows of a restoration have no metrics and no features.

    :param event: The event.
    :param slice_names: The scenario's slices.
    """
    time_text = datetime.now(UTC).isoformat(timespec="milliseconds")
    rows = []
    for slice_index, (name, ratios) in enumerate(zip(slice_names, event.ratios, strict=True)):
        row = {
            "time": time_text,
            "event": event.kind,
            "slice": name,
            "min_percent": ratios.min,
            "max_percent": ratios.max,
        }
        if event.features is not None:
            ues = event.ues[slice_index]
            row |= dict(zip(FEATURES, event.features[slice_index], strict=True))
            row |= {
                "ues": len(ues),
                "unknown_ues": event.unknown_ue_count,
                "dl_mbps": sum(ue.dl_brate for ue in ues) / 1e6,
                "ul_mbps": sum(ue.ul_brate for ue in ues) / 1e6,
                "dl_buffer_bytes": round(sum(ue.dl_bs for ue in ues)),
                "ul_buffer_bytes": round(sum(ue.bsr for ue in ues)),
            }
        rows.append(row)
    return rows


class CsvLog:
    """Appends rows to a CSV file, and flushes them, so that a run that is killed loses none.

    :param file: The file, open for appending. If it is empty, it gets the header.
    """

    def __init__(self, file: TextIO) -> None:
        self._file = file
        self._writer = csv.DictWriter(file, _COLUMNS)
        if file.tell() == 0:
            self._writer.writeheader()

    def write_rows(self, rows: Sequence[dict[str, Any]]) -> None:
        """Write the rows of one event.

        :param rows: The result of `build_event_rows`.
        """
        self._writer.writerows(row | {"slice": escape_formula(row["slice"])} for row in rows)
        self._file.flush()
