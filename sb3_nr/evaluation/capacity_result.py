"""The result of `capacity`."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from sb3_nr.cell.metrics.causes import CAUSES
from sb3_nr.evaluation.results import FORMAT_VERSION
from sb3_nr.evaluation.statistics import CONFIDENCE

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MIN_NOTED_GAIN = 0.2  # a note names an unresolved value that exceeds the capacity by this fraction

# A result that was pickled before its rows had a `remedy` holds no scenario to which one could be fitted.
_REMEDY_BY_STORED_CAUSE = {
    CAUSES["prbs"]: "more bandwidth_mhz, more slots of its direction in tdd, a higher SNR or more layers",
    CAUSES["ue_limit"]: "a higher max_ues_per_slot, or fewer and larger packets",
    CAUSES["quota"]: "a higher max for it, or a lower min or dedicated for the others",
    CAUSES["errors"]: "a latency_ms with time for one more retransmission, a shorter tdd pattern or more rx_antennas",
    CAUSES["harq_processes"]: "a lower harq_delay_slots, or a shorter tdd pattern",
    CAUSES["coverage"]: "a higher SNR, or more rx_antennas",
    CAUSES["scheduler"]: "another scheduler",
    CAUSES["buffer"]: "a larger buffer_bytes",
    CAUSES["timing"]: "a shorter window or tdd pattern, a higher numerology, or in the uplink a configured_grant",
}


@dataclass(frozen=True)
class Capacity:
    """The largest count or load at which every slice passed. Older results lack the last four fields."""

    scheduler: str
    by: str  # `count` or `load`
    group: str | None  # the entry of `ues` whose count was varied
    value: float  # the load, or the count in all cells; 0 if none passed
    settings: dict[str, Any]
    points: list[dict[str, Any]]  # a row for each count or load that was tested, and each slice with an SLA
    upper_bound: None = None  # simulation proves no bound
    interval: tuple[float, float | None] | None = None  # for `value`; its end is None if no value failed clearly
    cell_count: int | None = None
    varied_key: str | None = None  # `count`, `count_per_cell` or `load`
    run_notes: tuple[str, ...] = ()  # what the runs do not cover

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Unpickle a result, and complete the rows of an older one."""
        for row in state["points"]:
            row.setdefault("resolved", True)
            row.setdefault("criterion", "late_over_allowed" if row["pooled"] else "sla_met_share")
            row.setdefault("remedy", _REMEDY_BY_STORED_CAUSE.get(row["cause"]))
        self.__dict__.update(state)

    @property
    def count(self) -> int | None:
        """The capacity in UEs of all cells, or None after a search by load."""
        return int(self.value) if self.by == "count" else None

    @property
    def count_per_cell(self) -> float | None:
        """The capacity in UEs of one cell, or None after a search by load."""
        if self.count is None or self.cell_count is None:
            return None
        return divide_count(self.count, self.cell_count)

    @property
    def load(self) -> float | None:
        """The capacity as a factor on all traffic, or None after a search by count."""
        return self.value if self.by == "load" else None

    @property
    def slices(self) -> list[dict[str, Any]]:
        """The rows of `points` at the capacity or, if that is 0, at the lowest value with `best_share`."""
        fractions = self._get_min_met_fractions()
        value = self.value or max(fractions, key=fractions.__getitem__)
        return [row for row in self.points if row[self.by] == value]

    @property
    def best_share(self) -> float:
        """The highest fraction of met flows that the worst slice reached at any tested value."""
        return max(self._get_min_met_fractions().values())

    @property
    def limiting_point(self) -> dict[str, Any] | None:
        """The row of `points` that explains the capacity. None if the search ended at the scenario's limits.

        It is the first that fails clearly above the capacity or, if that is 0, the worst failing one of `slices`.
        """
        rows = [row for row in self.points if row[self.by] > self.value] if self.value else self.slices
        return min(
            (row for row in rows if not row["passes"]),
            key=lambda row: (not row["resolved"], row[self.by], row["sla_met_share"]),
            default=None,
        )

    @property
    def limit(self) -> str | None:
        """The slice and the cause that limit the capacity."""
        point = self.limiting_point
        if point is None:
            return None
        return f"{point['slice']}: {point['cause']}"

    @property
    def remedy(self) -> str | None:
        """The changes to the scenario that address that cause."""
        point = self.limiting_point
        return None if point is None else point["remedy"]

    @property
    def notes(self) -> list[str]:
        """Caveats about the result."""
        notes = list(self.run_notes)
        for row in self.slices:
            if row["sla_met_share"] is None:
                notes.append(f"{row['slice']}: none of its flows offered data, so it sets no limit.")
            elif row["pooled"]:
                note = f"{row['slice']}: its flows have too few packets to show their reliability, so they are pooled"
                if row.get("left_out_flows"):
                    note += f", without the worst {row['left_out_flows']} of {row['flows']}"
                notes.append(
                    f"{note}." if row["enough_packets"] else f"{note}. They are still too few: raise --duration-s."
                )
        if possible_value := self._find_possible_value():
            notes.append(
                f"At a {self.by} of {possible_value:g} the means meet the SLAs, but not with {CONFIDENCE:.0%} "
                "confidence: raise --seeds to resolve it."
            )
        if self.by == "load" and self.limiting_point is None:
            notes.append("No load broke an SLA. It scales traffic, not guaranteed rates: for those, ask by count.")
        return notes

    def describe_value(self) -> str:
        """Return the capacity with its confidence interval, such as `84 of robot (80 to 87 at 95% confidence)`."""
        text = f"{self.count} of {self.group}" if self.group else f"a load of {self.value:g}"
        if self.interval:
            text += f" ({_format_interval(*self.interval)} at {CONFIDENCE:.0%} confidence)"
        if self.group and self.cell_count and self.cell_count > 1:
            text += f", or {self.count_per_cell:.4g}"
            if self.interval:
                text += f" ({_format_interval(*self.interval, divisor=self.cell_count)})"
            text += f" in each of {self.cell_count} cells"
        return text

    def to_dict(self) -> dict[str, Any]:
        """Return the document of `sb3-nr capacity --json`."""
        point = self.limiting_point
        return {
            "format_version": FORMAT_VERSION,
            "scheduler": self.scheduler,
            self.by: self.value,
            "count_per_cell": self.count_per_cell,
            "interval": self.interval and list(self.interval),
            "best_share": self.best_share,
            "group": self.group,
            "limit": self.limit,
            "limit_slice": None if point is None else point["slice"],
            "remedy": self.remedy,
            "upper_bound": self.upper_bound,
            **self.settings,
            "notes": self.notes,
            "points": self.points,
        }

    def create_figure(self) -> Figure:
        """Plot what decides each slice against the count or load: its met flows, or its pooled late packets."""
        from sb3_nr.evaluation.capacity_plot import plot_capacity

        return plot_capacity(self)

    def _find_possible_value(self) -> float | None:
        """Return the highest value well above the capacity that fails only by the margin of the decision, or None."""
        rows = [row for row in self.points if row[self.by] > self.value * (1 + _MIN_NOTED_GAIN)]
        failing_values = {row[self.by] for row in rows if not (row["passes"] or self._is_mean_within_limit(row))}
        return max({row[self.by] for row in rows} - failing_values, default=None)

    def _is_mean_within_limit(self, row: dict[str, Any]) -> bool:
        if row["criterion"] == "late_over_allowed":
            return row["late_over_allowed"] <= 1 and not row["resolved"]
        return row["criterion"] != "queue_growth" and row[row["criterion"]] >= self.settings["satisfied"]

    def _get_min_met_fractions(self) -> dict[float, float]:
        """Return the lowest `sla_met_share` of any slice at each tested value, in ascending order of the value."""
        fractions: dict[float, float] = {}
        for row in self.points:
            if row["sla_met_share"] is not None:
                fractions[row[self.by]] = min(row["sla_met_share"], fractions.get(row[self.by], 1.0))
        return fractions


def divide_count(count: int, cell_count: int) -> float:
    """Return the mean number of UEs in a cell, as an integer if it is one.

    :param count: The UEs of all cells.
    :param cell_count: The number of cells.
    """
    return count / cell_count if count % cell_count else count // cell_count


def _format_interval(low: float, high: float | None, divisor: int = 1) -> str:
    return f"at least {low / divisor:.4g}" if high is None else f"{low / divisor:.4g} to {high / divisor:.4g}"
