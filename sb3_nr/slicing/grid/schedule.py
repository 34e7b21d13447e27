"""The result of scheduling one window: its allocations, each flow's scores, and the JSON document."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from sb3_nr._jit.records import RecordArray
from sb3_nr.scenario.schema import Scenario
from sb3_nr.slicing.grid.carrier_limits import IDEALISED_GRID_NOTE, is_idealised
from sb3_nr.slicing.grid.miss_reasons import explain_missed_slas
from sb3_nr.slicing.grid.scores import METRIC_TAGS, fill_flow_scores, fill_metrics
from sb3_nr.slicing.grid.stacking import ALLOCATION_FIELDS
from sb3_nr.slicing.grid.state import PRB_AREA, FlowState

FORMAT_VERSION = 1
_ONE_WINDOW_NOTE = (
    "This is one window: all data is there at its start, deadlines count from then, and no block fails. "
    "`simulate` shows what packets get."
)


class _FlowScores(NamedTuple):
    throughput_ratios: np.ndarray
    latency_ratios: np.ndarray
    met: np.ndarray


@dataclass(frozen=True, eq=False)
class Schedule:
    """The result of scheduling one window. Per-flow arrays are in the order of `scenario.flows`.

    :param scenario: The scenario that was scheduled.
    :param flow_records: The final state of each flow.
    :param rectangles: The allocations, indexed by [allocation, field of ALLOCATION_FIELDS].
    :param scheduler: The scheduler's name.
    :param decision_ms: The wall time from the loaded scenario to the rectangles.
    :param proof: The bounds that `optimal` has proven, by JSON key.
    """

    scenario: Scenario
    flow_records: RecordArray[FlowState]
    rectangles: np.ndarray
    scheduler: str = ""
    decision_ms: float = 0.0
    proof: dict[str, float | bool] = field(default_factory=dict)

    @property
    def allocations(self) -> list[dict[str, int]]:
        """The rectangles, each as a mapping from field name to value."""
        return [dict(zip(ALLOCATION_FIELDS, rectangle, strict=True)) for rectangle in self.rectangles.tolist()]

    @property
    def bits(self) -> np.ndarray:
        """The allocated bits of each flow."""
        return self.flow_records["allocated_bits"]

    @property
    def throughput_ratios(self) -> np.ndarray:
        """Each flow's allocated over required bits (the paper's O_thg, not capped), or 1 if it requires none."""
        return self._compute_scores().throughput_ratios

    @property
    def latency_ratios(self) -> np.ndarray:
        """The fraction of each flow's PRBs that end by its deadline (the paper's O_lat), or 0 if it has no PRBs."""
        return self._compute_scores().latency_ratios

    @property
    def met(self) -> np.ndarray:
        """Whether each flow's SLA is met."""
        return self._compute_scores().met

    @property
    def worst_delays_ms(self) -> np.ndarray:
        """The delay of a packet that arrives just after a window is planned, for each flow; NaN if it has no PRBs.

        It is the length of the window plus the end of the flow's last slot.
        """
        ue_indices, slice_indices, numerologies, slots, _, _ = self.rectangles.T
        first_flow_by_ue = np.flatnonzero(self.flow_records["slice_index"] == 0)
        last_end_ms = np.full(len(self.flow_records), np.nan)
        np.fmax.at(last_end_ms, first_flow_by_ue[ue_indices] + slice_indices, (slots + 1) / 2.0**numerologies)
        return self.scenario.step_ms + last_end_ms

    @property
    def assumptions(self) -> list[str]:
        """The simplifications behind this result, as sentences."""
        if self.idealised_grid:
            return [_ONE_WINDOW_NOTE, IDEALISED_GRID_NOTE]
        return [_ONE_WINDOW_NOTE]

    @property
    def slas_met(self) -> int:
        """The number of flows whose SLA is met."""
        return int(self.met.sum())

    @property
    def throughput_mbps(self) -> float:
        """The allocated bits of all flows over the length of the window."""
        return int(self.bits.sum()) / self.scenario.step_ms / 1000

    @property
    def used_fraction(self) -> float:
        """The fraction of the grid's area that is allocated."""
        return int(self.flow_records["prb_count"].sum()) / (
            self.scenario.frequency_unit_count * self.scenario.tick_count / PRB_AREA
        )

    @property
    def idealised_grid(self) -> bool:
        """Whether the standard lacks one of the numerologies for the carrier, so that guard bands are ignored."""
        return is_idealised(self.scenario)

    def compute_metrics(self) -> dict[str, float]:
        """Return the window's metrics, by TensorBoard tag."""
        metrics = np.empty(len(METRIC_TAGS))
        fill_metrics(self.flow_records, metrics)
        return dict(zip(METRIC_TAGS, metrics.tolist(), strict=True))

    def to_brief_dict(self) -> dict[str, Any]:
        """Return the part of the JSON document that the results of `headroom` and `capacity` include."""
        document = self.to_dict()
        return {key: document[key] for key in ("allocations", "flows", "idealised_grid", "assumptions")}

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON document. A flow whose SLA is missed also has a `reason`."""
        scores = self._compute_scores()
        columns = [column.tolist() for column in (self.bits, *scores, self.worst_delays_ms)]
        flows = [
            {
                "ue": flow.ue,
                "slice": flow.slice,
                "bits": bits,
                "throughput_ratio": throughput_ratio,
                "latency_ratio": latency_ratio,
                "met": is_met,
                "worst_delay_ms": None if math.isnan(delay_ms) else delay_ms,
            }
            for flow, bits, throughput_ratio, latency_ratio, is_met, delay_ms in zip(
                self.scenario.flows, *columns, strict=True
            )
        ]
        missed_flows = np.flatnonzero(~scores.met).tolist()
        for flow_index, reason in explain_missed_slas(self.scenario, self.flow_records, missed_flows).items():
            flows[flow_index]["reason"] = reason
        return {
            "format_version": FORMAT_VERSION,
            "scheduler": self.scheduler,
            "allocations": self.allocations,
            "flows": flows,
            "slas_met": self.slas_met,
            "throughput_mbps": self.throughput_mbps,
            "decision_ms": self.decision_ms,
            "idealised_grid": self.idealised_grid,
            "assumptions": self.assumptions,
            **self.proof,
        }

    def _compute_scores(self) -> _FlowScores:
        flow_count = len(self.flow_records)
        scores = _FlowScores(np.empty(flow_count), np.empty(flow_count), np.empty(flow_count, bool))
        fill_flow_scores(self.flow_records, *scores)
        return scores
