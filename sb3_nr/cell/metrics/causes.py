"""Diagnoses from a run's counters why a flow misses its SLA.

The counters of the flow give a symptom, such as waiting for PRBs. A poor link has the same symptoms as a full carrier,
so the link's SINR and the load of the cells then decide between the two, and between noise and interference.
"""

from collections import Counter
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from sb3_nr.cell.metrics.remedies import describe_remedy
from sb3_nr.cell.state import (
    CELL_ASLEEP,
    NO_HARQ_PROCESS,
    NO_PRBS,
    NOT_SCHEDULED,
    OUT_OF_COVERAGE,
    PDCCH_BLOCKED,
    QUOTA_LIMIT,
    RETX_IN_SLOT,
    UE_LIMIT,
    SimState,
)
from sb3_nr.mac.gnb_state import BITS_PER_MS_PER_MBPS, GnbState
from sb3_nr.nr.carrier import SYMBOLS_PER_SLOT
from sb3_nr.nr.tdd import DIRECTIONS, DL, UL, get_slot_symbol_counts

if TYPE_CHECKING:
    from sb3_nr.cell.metrics.summary import RunMetrics

# Stored results hold these texts, and users' programs match them, so they must not change.
CAUSES = {
    "prbs": "the carrier is full",
    "ue_limit": "more UEs wait than max_ues_per_slot allows",
    "pdcch": "PDCCH blocking leaves no CCEs for its grants",
    "quota": "the quotas leave it too few PRBs",
    "errors": "blocks fail, and no retransmission gets through in time",
    "harq_processes": "all of a UE's HARQ processes wait for feedback",
    "coverage": "the channel is too weak",
    "interference": "inter-cell interference lowers its SINR",
    "scheduler": "the scheduler leaves it waiting although PRBs are free",
    "sleep": "its cell sleeps for too long",
    "buffer": "its buffer overflows",
    "timing": "the wait for the next window, slot of its direction or scheduling request is too long",
}

_CAUSE_BY_WAIT_REASON = {
    NO_PRBS: "prbs",
    UE_LIMIT: "ue_limit",
    PDCCH_BLOCKED: "pdcch",
    QUOTA_LIMIT: "quota",
    RETX_IN_SLOT: "errors",
    NO_HARQ_PROCESS: "harq_processes",
    OUT_OF_COVERAGE: "coverage",
    NOT_SCHEDULED: "scheduler",
    CELL_ASLEEP: "sleep",
}
# One occasion without a grant can delay many packets, but rare ones do not explain why most packets are late.
_MAX_LATE_PACKETS_PER_WAIT = 20
_RARELY_LATE_RATIO = 20  # with more arrived packets than this for each late one, even rare waits explain the lateness
_MIN_WAITS_PER_PACKET = 0.5  # from which waits can explain that a retransmission is too late
_MAX_LATE_RETX_FRACTION = 0.8  # of the failed blocks. With more, the deadline fits no retransmission at all
_SATURATED_FRACTION = 0.8  # of a cell's PRBs that its traffic needs, or of the occasions at which a flow waits
_DOMINANT_FRACTION = 0.5  # of the PRBs that a cell's traffic needs: a flow that needs more is limited by its own link
_WEAK_SINR = 1.0  # linear. Below 0 dB, a link has less than a tenth of the peak rate
_MIN_INTERFERENCE_GAIN = 1.5  # the factor on a link's rate without interference, from which that is a cause


class Diagnosis(NamedTuple):
    """Why a flow misses its SLA, and what could help."""

    cause: str  # a text of CAUSES
    remedy: str


class CauseAnalyzer:
    """Diagnoses the flows of a snapshot. Its arrays and flow indices follow the order of `scenario.flows`.

    :param metrics: The snapshot.
    :param sim: The simulator's state at that time.
    :param gnb: The gNB's state at that time.
    """

    def __init__(self, metrics: RunMetrics, sim: SimState, gnb: GnbState) -> None:
        self._scenario = metrics.scenario
        self._step_count = metrics.step_count
        self._flow_states = metrics.flow_states
        self._queues = metrics.queues
        self._counters = metrics.counters
        self._late_packets = metrics.late_packets
        self._served_bits = metrics.served_bits
        self._duration_ms = metrics.duration_ms
        self._wait_counts = sim.wait_counts[np.argsort(gnb.flows["scenario_index"])]
        self._links = gnb.links[metrics.flow_states["link_index"]]
        self._cell_prbs = np.maximum(sim.directions["total_prbs"] / self._scenario.cell_count, 1)  # by direction
        self._coupling = sim.coupling  # by link; constant
        self._cqi_sinr_db = gnb.tables.cqi_sinr_db

    def count_diagnoses(self, flow_indices: np.ndarray) -> Counter[Diagnosis]:
        """Count flows by the most likely cause of their late packets or their low rate.

        :param flow_indices: The flows to diagnose.
        """
        diagnoses: Counter[Diagnosis] = Counter()
        for flow_index in flow_indices.tolist():
            cause = self._find_cause(flow_index)
            uses_target_bler = not self._links["explicit_mcs_nack_count"][flow_index]
            remedy = describe_remedy(cause, self._scenario, self._scenario.flows[flow_index], uses_target_bler)
            diagnoses[Diagnosis(CAUSES[cause], remedy)] += 1
        return diagnoses

    def _find_cause(self, flow_index: int) -> str:
        """Return a key of CAUSES."""
        symptom = self._find_symptom(flow_index)
        is_weak = self._sinrs[flow_index] < _WEAK_SINR
        snr = self._snrs[flow_index]
        is_interfered = self._interference_gains[flow_index] >= _MIN_INTERFERENCE_GAIN and snr >= _WEAK_SINR
        if symptom == "coverage" and is_interfered:
            return "interference"
        if symptom == "errors":
            # Beyond the highest CQI, no block would fail without interference.
            if is_interfered and (is_weak or snr >= self._peak_sinrs[flow_index]):
                return "interference"
            if is_weak:
                return "coverage"
        if symptom == "prbs":
            is_in_same_cell = self._cell_keys == self._cell_keys[flow_index]
            if (
                is_interfered
                and (self._demands / self._interference_gains)[is_in_same_cell].sum() < _SATURATED_FRACTION
            ):
                return "interference"
            cell_demand = self._demands[is_in_same_cell].sum()
            is_dominant = self._demands[flow_index] > _DOMINANT_FRACTION * cell_demand
            if is_weak and (is_dominant or cell_demand < _SATURATED_FRACTION):
                return "interference" if is_interfered else "coverage"
        return symptom

    def _find_symptom(self, flow_index: int) -> str:
        """Return the key of CAUSES that the flow's own counters point to."""
        queue = self._queues[flow_index]
        late_packets = self._late_packets[flow_index]
        wait_counts = self._wait_counts[flow_index]
        if late_packets and 2 * queue["harq_late_packets"] >= late_packets:
            return self._find_retx_symptom(flow_index)
        # Any buffer overflows if its flow is served too slowly all the time.
        occasion_count = self._occasion_counts[self._links["direction"][flow_index]]
        is_saturated = wait_counts.sum() >= _SATURATED_FRACTION * occasion_count
        if 2 * queue["overflow_packets"] >= max(late_packets, 1) and not is_saturated:
            return "buffer"
        if wait_counts.any():
            are_waits_frequent = _MAX_LATE_PACKETS_PER_WAIT * wait_counts.max() >= late_packets
            is_rarely_late = _RARELY_LATE_RATIO * late_packets < queue["arrived_packets"]
            if are_waits_frequent or is_rarely_late or is_saturated:
                return _CAUSE_BY_WAIT_REASON[int(wait_counts.argmax())]
        return "timing" if late_packets else "errors"

    def _find_retx_symptom(self, flow_index: int) -> str:
        """Return the key of CAUSES for a flow whose late packets were first sent in time.

        If the deadline fits a retransmission that usually succeeds, then waiting has used up the time for it.
        """
        # A single flow has too few failed blocks for these ratios.
        is_in_slice = self._flow_states["slice_index"] == self._flow_states["slice_index"][flow_index]
        tb_count = max(self._counters["newtx_count"][is_in_slice].sum(), 1)
        bler = self._counters["failed_newtx_count"][is_in_slice].sum() / tb_count
        packet_count = self._queues["arrived_packets"][is_in_slice].sum()
        late_fraction = self._queues["harq_late_packets"][is_in_slice].sum() / max(packet_count, tb_count)
        # Without waits, a failed block is late either always, or only as often as its retransmission fails too.
        has_late_retx = bler**2 < late_fraction < _MAX_LATE_RETX_FRACTION * bler
        wait_counts = self._wait_counts[flow_index]
        waits_often = wait_counts.max() >= _MIN_WAITS_PER_PACKET * self._queues["arrived_packets"][flow_index]
        if self._scenario.max_retransmissions and has_late_retx and waits_often:
            return _CAUSE_BY_WAIT_REASON[int(wait_counts.argmax())]
        return "errors"

    @cached_property
    def _occasion_counts(self) -> np.ndarray:
        """About how many scheduling occasions a cell had in each direction."""
        symbol_counts = np.array(get_slot_symbol_counts(self._scenario.tdd, self._scenario.special_slot))
        occasions_per_step = SYMBOLS_PER_SLOT // self._scenario.pdcch_period_symbols
        return self._step_count * occasions_per_step * (symbol_counts > 0).mean(axis=0)

    @cached_property
    def _cell_keys(self) -> np.ndarray:
        """A number for each flow that is equal for those of the same cell and direction."""
        return self._links["cell_index"] * len(DIRECTIONS) + self._links["direction"]

    @cached_property
    def _prb_fractions(self) -> np.ndarray:
        """The fraction of its cell's PRBs that each flow used."""
        return self._counters["prb_count"] / self._cell_prbs[self._links["direction"]]

    @cached_property
    def _demands(self) -> np.ndarray:
        """The fraction of its cell's PRBs that each flow would need for its traffic, or a full buffer for its rate."""
        guaranteed_bits = self._flow_states["rate_mbps"] * BITS_PER_MS_PER_MBPS * self._duration_ms
        offered_bits = np.where(self._queues["is_full_buffer"], guaranteed_bits, self._queues["arrived_bits"])
        return self._prb_fractions * offered_bits / np.where(self._served_bits, self._served_bits, np.inf)

    @cached_property
    def _sinrs(self) -> np.ndarray:
        """The linear mean SINR of each flow's link, from its CSI reports."""
        return 10 ** (self._links["mean_sinr_db"] / 10)

    @cached_property
    def _peak_sinrs(self) -> np.ndarray:
        """The linear SINR of the highest CQI of each flow's link."""
        return 10 ** (self._cqi_sinr_db[self._links["profile_index"], -1] / 10)

    @cached_property
    def _snrs(self) -> np.ndarray:
        """What `_sinrs` would be without the other cells, which interfere in proportion to the PRBs that they used."""
        coupling = self._coupling[self._flow_states["link_index"]]
        cell_indices = self._links["cell_index"]
        is_downlink = self._links["direction"] == DL
        cell_activities = np.bincount(cell_indices, self._prb_fractions * is_downlink, coupling.shape[1])
        grant_prbs = np.maximum(self._counters["prb_count"] / np.maximum(self._counters["newtx_count"], 1), 1)
        power_fractions = np.minimum(self._links["full_power_prbs"] / grant_prbs, 1)
        ue_activities = self._prb_fractions * power_fractions * (self._links["direction"] == UL)
        interference = np.where(is_downlink, coupling @ cell_activities, (ue_activities @ coupling)[cell_indices])
        return self._sinrs * (1 + interference)

    @cached_property
    def _interference_gains(self) -> np.ndarray:
        """The factor by which each flow's rate would rise without the other cells, by Shannon's formula."""
        return np.maximum(np.log1p(np.minimum(self._snrs, self._peak_sinrs)) / np.log1p(self._sinrs), 1)


def select_diagnosis(diagnoses: Counter[Diagnosis]) -> Diagnosis | None:
    """Return the cause of the most flows with its most common remedy, or None if there are no flows.

    :param diagnoses: The number of flows by diagnosis.
    """
    cause_counts: Counter[str] = Counter()
    for diagnosis, flow_count in diagnoses.items():
        cause_counts[diagnosis.cause] += flow_count
    return max(diagnoses, key=lambda diagnosis: (cause_counts[diagnosis.cause], diagnoses[diagnosis]), default=None)
