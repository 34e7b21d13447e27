"""The metrics of a run by cell, slice, UE and flow. Reports, `capacity`, `compare` and training all read them."""

from functools import cached_property
from typing import Any

import numpy as np

from sb3_nr._jit.records import RecordArray
from sb3_nr.cell.delay_histogram import DELAY_EDGES_MS, compute_delay_quantile_ms
from sb3_nr.cell.metrics.causes import CauseAnalyzer, select_diagnosis
from sb3_nr.cell.metrics.totals import count_measured_late_packets
from sb3_nr.cell.power_state import CellEnergy
from sb3_nr.cell.queues import ROUNDING_MS, FlowQueue
from sb3_nr.cell.state import FlowCounters, SimState
from sb3_nr.mac.gnb_state import RATE_GRACE_MS, FlowState, GnbState
from sb3_nr.nr.power import IDLE_POWER
from sb3_nr.nr.tdd import DIRECTIONS, UL
from sb3_nr.scenario import Scenario

MIN_RATE_FRACTION = 0.99  # a flow must get this fraction of its guaranteed rate, or of its offered traffic if lower
# The rule of three: with no late packet among 3 / p packets, the late fraction is below p at 95% confidence. So a run
# can show a reliability only if it has so many packets that the SLA allows this many late ones.
MIN_ALLOWED_LATE_PACKETS = 3

_RELATIVE_TOLERANCE = 1e-9  # for products with 1 - reliability, which is not exact in floating point
_MULTI_FLOW_KEYS = ("sla_met_share", "late_share_max")  # left out of the row of a single flow
_LOGGER_KEYS = ("sla_met_share", "late_share", "late_share_max", "packet_delay_p99_ms", "throughput_mbps")

Row = dict[str, Any]
"""Metrics by their names in results. A value is None where there is nothing to measure."""
_RANK_DECIMALS = 6  # removes the rounding errors of the fractions in which flows share a block


class RunMetrics:
    """A snapshot of a run's metrics. Its arrays and flow indices follow the order of `scenario.flows`.

    Counts of packets and bits, and delays, cover what arrived after the warm-up. Throughput covers all bits that were
    delivered after it, including its backlog, on which an overloaded cell may spend the whole run.

    :param scenario: The scenario.
    :param sim: The simulator's state, which is copied.
    :param gnb: The gNB's state, which is copied.
    """

    def __init__(self, scenario: Scenario, sim: SimState, gnb: GnbState) -> None:
        self.scenario = scenario
        self.step_count = int(sim.clock["step"][0] - sim.clock["measurement_start_step"][0])
        self._time_ms = float(sim.clock["step"][0] * scenario.step_ms)
        self.duration_ms = self.step_count * scenario.step_ms
        self._gnb_flow_indices = np.argsort(gnb.flows["scenario_index"])
        self.flow_states: RecordArray[FlowState] = gnb.flows[self._gnb_flow_indices]
        self.queues: RecordArray[FlowQueue] = sim.queues.get_measured_flows()[self._gnb_flow_indices]
        self.counters: RecordArray[FlowCounters] = sim.counters[self._gnb_flow_indices]
        self._delay_counts = sim.queues.delay_counts[self._gnb_flow_indices]
        self.total_prbs = sim.directions["total_prbs"].copy()
        self._energies = sim.energies.copy()
        self._cell_indices = gnb.links["cell_index"][self.flow_states["link_index"]]
        self._ue_indices = gnb.links["ue_index"][self.flow_states["link_index"]]
        self._layers = gnb.links["layers"][self.flow_states["link_index"]]
        self.directions = gnb.links["direction"][self.flow_states["link_index"]]

        late_counts = np.zeros((len(gnb.flows), 2), np.int64)
        count_measured_late_packets(sim.queues, self._time_ms, late_counts)
        self.late_packets, self.evaluated_packets = late_counts[self._gnb_flow_indices].T
        self.late_fractions = self.late_packets / np.maximum(self.evaluated_packets, 1)

        self.served_bits = self.queues["delivered_bits"] + self.queues["backlog_delivered_bits"]
        """All bits that were delivered after the warm-up."""
        self.queued_bits = self.queues["arrived_bits"] - self.queues["delivered_bits"] - self.queues["dropped_bits"]
        """The bits that arrived after the warm-up, and are queued or in flight. For a full buffer, those in flight."""
        totals = sim.queues.flows[self._gnb_flow_indices]
        self.outstanding_bits = totals["arrived_bits"] - totals["delivered_bits"] - totals["dropped_bits"]
        """The same with the rest of the warm-up's backlog, which shows whether a queue grows."""
        due_bits = self.queues["backlog_bits"] + self.queues["arrived_bits"] - self._sum_not_due_bits(sim, gnb)
        offered_bits = np.where(self.flow_states["is_full_buffer"], np.inf, due_bits)
        required_bits = np.minimum(self.flow_states["rate_mbps"] * 1000 * self.duration_ms, offered_bits)
        self.is_rate_met = self.served_bits >= MIN_RATE_FRACTION * required_bits

        self.has_deadline = np.isfinite(self.flow_states["latency_ms"])
        self.has_sla = self.has_deadline | (self.flow_states["rate_mbps"] > 0)
        self.is_evaluated = self.has_sla & ((self.queues["arrived_packets"] > 0) | (self.queues["is_full_buffer"] > 0))
        """Whether a flow has an SLA and offered data. Any other flow has neither met nor missed an SLA."""
        self.is_over_contract = self.flow_states["is_over_contract"] > 0
        self.is_deadline_enforced = self.has_deadline & ~self.is_over_contract
        """Whether a flow's late packets count against its SLA, as `sb3_nr.mac.gnb_state.has_deadline` defines it."""
        self.allowed_late_fraction = 1 - self.flow_states["reliability"]
        allowed_late_packets = self.allowed_late_fraction * self.evaluated_packets * (1 + _RELATIVE_TOLERANCE)
        is_reliability_met = self.late_packets <= allowed_late_packets
        self.is_sla_met = self.is_evaluated & self.is_rate_met & (is_reliability_met | ~self.is_deadline_enforced)
        self.causes = CauseAnalyzer(self, sim, gnb)

    @cached_property
    def flow_indices_by_slice(self) -> dict[str, np.ndarray]:
        """The indices of each slice's flows, by the slice's name."""
        return dict(zip(self.scenario.slice_names, _group_indices(self.flow_states["slice_index"]), strict=True))

    @cached_property
    def cell(self) -> Row:
        """The metrics of all flows together, with the fairness among UEs and the mean power of the cells."""
        delivered_bits_by_ue = np.bincount(self._ue_indices, self.served_bits)
        row = self._aggregate_flows(np.arange(len(self.flow_states)))
        return row | {"fairness": _compute_jain_index(delivered_bits_by_ue)} | self._aggregate_energy(self._energies)

    @cached_property
    def cells(self) -> list[Row]:
        """The load, the power and the sleep of each cell."""
        cell_count = len(self._energies)
        prb_counts = np.bincount(self._cell_indices, self.counters["prb_count"], cell_count)
        total_prbs = self.total_prbs[np.unique(self.directions)] / cell_count
        return [
            {"prb_share": _divide_sums(prb_counts[cell_index], total_prbs)}
            | self._aggregate_energy(self._energies[cell_index : cell_index + 1])
            for cell_index in range(cell_count)
        ]

    @cached_property
    def slices(self) -> list[Row]:
        """The metrics of each slice."""
        return [self._build_slice_row(name, flow_indices) for name, flow_indices in self.flow_indices_by_slice.items()]

    @cached_property
    def ues(self) -> list[Row]:
        """The metrics of each UE."""
        names = [ue_group.name for ue_group in self.scenario.ue_groups]
        return [
            {"ue": ue_index, "name": names[ue_index]}
            | self._aggregate_flows(flow_indices)
            | {"mean_rank": self._compute_mean_rank(flow_indices)}
            for ue_index, flow_indices in enumerate(_group_indices(self._ue_indices))
        ]

    @cached_property
    def flows(self) -> list[Row]:
        """The metrics of each flow."""
        return [self._build_flow_row(flow_index) for flow_index in range(len(self.scenario.flows))]

    def get_delay_histogram(self, flow_indices: np.ndarray) -> dict[str, np.ndarray]:
        """Return the upper edge (`up_to_ms`) and the delivered `packets` of each delay bin that is not empty.

        :param flow_indices: The flows whose packets are counted.
        """
        bin_counts = self._delay_counts[flow_indices].sum(axis=0)
        return {"up_to_ms": DELAY_EDGES_MS[1:][bin_counts > 0], "packets": bin_counts[bin_counts > 0]}

    def get_logger_metrics(self) -> dict[str, float]:
        """Return the metrics of the cell and of each named slice by their TensorBoard keys."""
        metrics = {f"packets/{key}": self.cell[key] for key in _LOGGER_KEYS}
        metrics |= {f"energy/{key}": self.cell[key] for key in ("relative_power", "sleep_share")}
        # An unnamed slice is labelled by its index, which has no common meaning across episodes.
        explicit_names = {ue_group.name for ue_group in self.scenario.ues if ue_group.traffic}
        explicit_names |= {sla.name for ue_group in self.scenario.ues for sla in ue_group.slices}
        for name, flow_indices in self.flow_indices_by_slice.items():
            if name in explicit_names:
                row = self._aggregate_flows(flow_indices)
                metrics |= {f"slice/{name}/{key}": row[key] for key in (*_LOGGER_KEYS, "prb_share")}
        return {key: float(value) for key, value in metrics.items() if value is not None}

    def _sum_not_due_bits(self, sim: SimState, gnb: GnbState) -> np.ndarray:
        """Return each flow's outstanding bits that may still wait without lowering its rate."""
        is_uplink = gnb.links["direction"][gnb.flows["link_index"]] == UL
        sr_period_ms = self.scenario.sr_period_slots * self.scenario.step_ms
        grace_ms = np.where(is_uplink, RATE_GRACE_MS + sr_period_ms, RATE_GRACE_MS)
        max_wait_ms = np.where(np.isfinite(gnb.flows["latency_ms"]), gnb.flows["latency_ms"], grace_ms)
        packets, packet_flow_indices = sim.queues.get_outstanding_packets()
        is_due = packets["arrival_ms"] + max_wait_ms[packet_flow_indices] <= self._time_ms - ROUNDING_MS
        not_due_bits = np.where(is_due, 0, packets["outstanding_bits"])
        return np.bincount(packet_flow_indices, not_due_bits, len(gnb.flows)).astype(np.int64)[self._gnb_flow_indices]

    def _build_flow_row(self, flow_index: int) -> Row:
        flow = self.scenario.flows[flow_index]
        flow_indices = np.array([flow_index])
        return {
            "ue": flow.ue,
            "slice": flow.slice_name,
            "direction": flow.sla.direction,
            **self._get_strictest_sla(flow_indices),
            "over_contract": bool(self.is_over_contract[flow_index]),
            **{key: value for key, value in self._aggregate_flows(flow_indices).items() if key not in _MULTI_FLOW_KEYS},
        }

    def _build_slice_row(self, name: str, flow_indices: np.ndarray) -> Row:
        directions = {DIRECTIONS[direction] for direction in self.directions[flow_indices]}
        enforced_indices = flow_indices[self.is_deadline_enforced[flow_indices]]
        missed_indices = flow_indices[self.is_evaluated[flow_indices] & ~self.is_sla_met[flow_indices]]
        cause, remedy = select_diagnosis(self.causes.count_diagnoses(missed_indices)) or (None, None)
        has_enough_packets = None
        if len(enforced_indices):
            allowed_packets = self.evaluated_packets[enforced_indices] * self.allowed_late_fraction[enforced_indices]
            has_enough_packets = bool(allowed_packets.sum() * (1 + _RELATIVE_TOLERANCE) >= MIN_ALLOWED_LATE_PACKETS)
        return {
            "slice": name,
            "direction": directions.pop() if len(directions) == 1 else "both",
            "flows": len(flow_indices),
            **self._get_strictest_sla(flow_indices),
            **self._aggregate_flows(flow_indices),
            "fairness": _compute_jain_index(self.served_bits[flow_indices]),
            "enough_packets": has_enough_packets,
            "cause": cause,
            "remedy": remedy,
        }

    def _get_strictest_sla(self, flow_indices: np.ndarray) -> Row:
        flow_states = self.flow_states[flow_indices]
        with_deadline = flow_states[self.has_deadline[flow_indices]]
        return {
            "latency_ms": float(with_deadline["latency_ms"].min()) if len(with_deadline) else None,
            "reliability": float(with_deadline["reliability"].max()) if len(with_deadline) else None,
            "rate_mbps": float(flow_states["rate_mbps"].max()) or None,
        }

    def _compute_mean_rank(self, flow_indices: np.ndarray) -> float:
        """Return the mean rank of some flows' transport blocks or, if they have had none, of their links."""
        counters = self.counters[flow_indices]
        mean_rank = _divide_sums(counters["newtx_layer_sum"], counters["newtx_count"])
        return round(mean_rank or float(self._layers[flow_indices].mean()), _RANK_DECIMALS)

    def _aggregate_energy(self, energies: RecordArray[CellEnergy]) -> Row:
        """Return the mean power of some cells, and the fraction of the time that they spent in light or deep sleep."""
        extra_energies = energies["extra_energy"] - energies["warmup_extra_energy"]
        sleep_step_counts = energies["sleep_step_count"] - energies["warmup_sleep_step_count"]
        return {
            "relative_power": IDLE_POWER + float(extra_energies.mean()) / self.duration_ms if self.step_count else None,
            "sleep_share": _divide_sums(sleep_step_counts, len(energies) * self.step_count),
        }

    def _aggregate_flows(self, flow_indices: np.ndarray) -> Row:
        """Return the metrics that the rows of the cell, a slice, a UE and a flow have in common."""
        queues = self.queues.take(flow_indices)  # indexing would copy the records field by field
        counters = self.counters.take(flow_indices)
        late_packets = self.late_packets[flow_indices]
        evaluated_packets = self.evaluated_packets[flow_indices]
        sla_count = int(self.is_evaluated[flow_indices].sum())
        met_count = int(self.is_sla_met[flow_indices].sum())
        packet_flow_count = int(np.sum(queues["is_full_buffer"] == 0))
        hol_delay_sums_ms = counters["hol_delay_sum_steps"] * self.scenario.step_ms
        total_prbs = self.total_prbs[list(set(self.directions[flow_indices].tolist()))]
        inverse_duration = 1 / self.duration_ms if self.duration_ms else 0.0
        row = {
            "met": met_count == sla_count if sla_count else None,
            "sla_met_share": _divide_sums(met_count, sla_count),
            "late_share": _divide_sums(late_packets, evaluated_packets),
            "late_share_max": float(self.late_fractions[flow_indices].max()) if evaluated_packets.any() else None,
            "offered_mbps": float(queues["arrived_bits"].sum() * inverse_duration / 1000),
            "throughput_mbps": float(self.served_bits[flow_indices].sum() * inverse_duration / 1000),
            "hol_delay_ms": _divide_sums(hol_delay_sums_ms, packet_flow_count * self.step_count),
            **_aggregate_delays(queues, self._delay_counts[flow_indices].sum(axis=0)),
            "drop_share": _divide_sums(queues["dropped_bits"], queues["arrived_bits"]) or 0.0,
            "block_error_rate": _divide_sums(counters["failed_newtx_count"], counters["newtx_count"]),
            "prb_share": _divide_sums(counters["prb_count"], total_prbs),
            "arrived_bits": int(queues["arrived_bits"].sum()),
            "delivered_bits": int(queues["delivered_bits"].sum()),
            "backlog_delivered_bits": int(queues["backlog_delivered_bits"].sum()),
            "dropped_bits": int(queues["dropped_bits"].sum()),
            "packets": int(queues["arrived_packets"].sum()),
            "delivered_packets": int(queues["delivered_packets"].sum()),
            "dropped_packets": int(queues["dropped_packets"].sum()),
            "late_packets": int(late_packets.sum()),
            "queued_bits": int(self.queued_bits[flow_indices].sum()),
        }
        if self.scenario.window_ms:
            row |= _aggregate_window_metrics(counters)
        return row


def _aggregate_delays(queues: np.ndarray, bin_counts: np.ndarray) -> Row:
    """Return the delay statistics of the delivered packets of some flows, whose joint histogram is `bin_counts`."""
    max_ms = None
    p99_ms = None
    p999_ms = None
    if queues["delivered_packets"].any():
        max_ms = float(queues["delay_max_ms"].max())
        # Interpolation within a bin could exceed the exact maximum.
        p99_ms = min(compute_delay_quantile_ms(bin_counts, 0.99), max_ms)
        p999_ms = min(compute_delay_quantile_ms(bin_counts, 0.999), max_ms)
    return {
        "packet_delay_mean_ms": _divide_sums(queues["delay_sum_ms"], queues["delivered_packets"]),
        "packet_delay_p99_ms": p99_ms,
        "packet_delay_p999_ms": p999_ms,
        "packet_delay_max_ms": max_ms,
    }


def _aggregate_window_metrics(counters: np.ndarray) -> Row:
    """Return the slicing paper's metrics, which measure from the start of each window in which a flow had data."""
    window_counts = counters["active_window_count"]
    row = {"window_sla_met_share": _divide_sums(counters["sla_met_window_count"], window_counts)}
    for name in ("throughput_ratio", "latency_ratio"):
        row[f"{name}_min"] = float(counters[f"{name}_min"].min()) if window_counts.any() else None
        row[f"{name}_mean"] = _divide_sums(counters[f"{name}_sum"], window_counts)
    return row


def _divide_sums(numerators: np.ndarray | int, denominators: np.ndarray | int) -> float | None:
    """Return sum(`numerators`) / sum(`denominators`), or None if the divisor is 0."""
    divisor = np.add.reduce(denominators, axis=None)  # without the overhead of `np.sum`, since each flow has a row
    return float(np.add.reduce(numerators, axis=None) / divisor) if divisor else None


def _group_indices(keys: np.ndarray) -> list[np.ndarray]:
    """Return, for each integer from 0 to max(`keys`), the indices at which `keys` has that value."""
    return np.split(np.argsort(keys, kind="stable"), np.bincount(keys).cumsum()[:-1])


def _compute_jain_index(bits: np.ndarray) -> float:
    """Return Jain's fairness index: 1 if all n values are equal, down to 1 / n if only one is above 0."""
    if not bits.any():
        return 1.0
    return min(1.0, float(bits.mean() ** 2 / np.square(bits, dtype=float).mean()))
