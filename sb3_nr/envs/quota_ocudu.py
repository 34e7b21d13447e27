"""What NRQuota-v0 sees and sets with `observation="ocudu"`. `sb3-nr control` runs the same code on a real gNB."""

import math
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from sb3_nr import nr
from sb3_nr.envs.quota_metrics import NO_CQI, MetricsMessage, UeMetrics
from sb3_nr.nr.mcs import MAX_CQI, get_cqi_efficiencies
from sb3_nr.nr.tdd import DIRECTIONS, DL, UL, compute_data_re_per_prb, get_slot_symbol_counts
from sb3_nr.scenario import Scenario
from sb3_nr.scenario.schema import Quota

# The features of one slice. A rate is given as the fraction of the PRBs that it takes at its UE's spectral efficiency.
# No rate counts above the UE's guaranteed rate, and none in a slice without an SLA, so a flood there changes none.
FEATURES = {
    "min_ratio": "the minimum quota that is in force",
    "acked_load": "the acknowledged rate",
    "demand": "that rate, plus the rate that would send the waiting bytes within their deadline",
    "peak_demand": "the demand if each of its UEs had the highest of their demands",
    "active_fraction": "of its UEs, those with a demand",
    "behind_fraction": "of its UEs, those whose demand exceeds their acknowledged rate by half",
    "cqi": "the mean of its UEs' CQIs, divided by 15",
    "ue_fraction": "its fraction of all UEs",
    "has_deadline": "1 if its SLA has a deadline",
}
FEATURE_DTYPE = np.dtype([(name, np.float32) for name in FEATURES])
MAX_FEATURE_VALUE = 1.0

_ASSUMED_CQI = 7  # for a UE that has neither a report nor a transmission
_MIN_BITS_PER_RE = 0.1  # keeps the features of a UE that is out of coverage finite
_DEFAULT_DEADLINE_S = 1.0  # for the waiting bytes of a slice that has only a guaranteed rate
_BEHIND_FACTOR = 1.5
# A slice floods the cell if this many carriers could not send its waiting bytes in time. A burst often exceeds 1.
_FLOOD_BACKLOG_LOAD = 1.5
# From this period on, a quota that follows the reports comes too late for much of a burst, so two slices with bursts
# both miss their SLAs. The mask then reserves PRBs in advance.
_MIN_RESERVATION_PERIOD_MS = 500
_PEAK_FACTOR = 2  # on `peak_demand`, since a report averages a UE's rate over its idle time too
_DEMAND_MARGIN = 1.25  # on a reserved demand, which varies from one period to the next
_ROUNDING_PERCENT = 1e-9  # keeps a whole percentage from rounding down
_GET_LINK_METRICS = {
    DL: attrgetter("dl_brate", "dl_bs", "dl_mcs", "dl_ri", "dl_nof_ok", "dl_nof_nok"),
    UL: attrgetter("ul_brate", "bsr", "ul_mcs", "ul_ri", "ul_nof_ok", "ul_nof_nok"),
}

SliceFinder = Callable[[UeMetrics], Sequence[int]]
"""Returns the indices of a UE's slices in `scenario.slice_names`: none for an unknown UE."""


class Ratios(NamedTuple):
    """The quota of one slice in whole percentages of the PRBs. OCUDU applies it to both directions of all cells."""

    min: int
    max: int


def get_scenario_ratios(scenario: Scenario) -> list[Ratios]:
    """Return the quota of each slice, with its minimum rounded down and its maximum rounded up.

    :param scenario: The scenario.
    """
    quotas = (scenario.quotas.get(name, Quota()) for name in scenario.slice_names)
    return [Ratios(math.floor(quota.guaranteed), math.ceil(quota.max)) for quota in quotas]


class _Contract(NamedTuple):
    """The SLA of a UE in one slice and direction."""

    max_rate_bps: float  # the guaranteed rate; infinite with only a deadline, and 0 without an SLA
    deadline_s: float
    mcs_table: int


class _UeLoad(NamedTuple):
    """The rates of a UE in one slice and direction, as fractions of a cell's PRBs."""

    acked_load: float
    demand: float
    backlog_load: float  # would send its waiting bytes within their deadline; its contract does not limit this one


class OcuduAdapter:
    """Converts metrics messages to observations, and splits to quotas. It keeps no state between two calls.

    Of the scenario, it reads only what an operator knows: the carrier, the quotas, and each slice's SLA and MCS table.

    :param scenario: The scenario.
    :param splits: The fraction of each slice under each discrete action. Without rows, observations have no mask.
    :param period_ms: The time between two reports.
    """

    def __init__(self, scenario: Scenario, splits: np.ndarray, period_ms: float) -> None:
        self.scenario_ratios = get_scenario_ratios(scenario)
        """The quota of each slice before the first action."""
        self._splits = splits
        self._contracts = _build_contracts(scenario)
        deadline_names = {flow.slice_name for flow in scenario.flows if flow.sla.latency_ms}
        self._has_deadline = np.array([name in deadline_names for name in scenario.slice_names])
        self._uses_reservations = period_ms >= _MIN_RESERVATION_PERIOD_MS
        self._deadlines_s = [min(contract.deadline_s for contract in entry.values()) for entry in self._contracts]
        symbol_counts = np.array(get_slot_symbol_counts(scenario.tdd, scenario.special_slot))  # [slot, direction]
        prbs_per_s = 1000 * scenario.get_prb_count(scenario.allowed_numerologies[0]) / scenario.slot_ms
        self._re_per_s = [
            prbs_per_s * np.mean([compute_data_re_per_prb(re_per_prb, count) for count in counts])
            for re_per_prb, counts in zip(scenario.grant_settings.re_per_prb, symbol_counts.T, strict=True)
        ]

    def convert_split(self, split: np.ndarray) -> list[Ratios]:
        """Return the quotas that set a split as the minima. The scenario's maxima stay, and limit them.

        :param split: The fraction of each slice. The sum is at most 1.
        """
        return [
            Ratios(min(math.floor(100 * fraction + _ROUNDING_PERCENT), ratios.max), ratios.max)
            for fraction, ratios in zip(split.tolist(), self.scenario_ratios, strict=True)
        ]

    def compute_observation(
        self, message: MetricsMessage, find_slices: SliceFinder, ratios: Sequence[Ratios]
    ) -> dict[str, np.ndarray]:
        """Compute the observation of one period.

        A message does not tell a UE's bearers apart, so the slices of a UE that use a direction share it equally. A
        slice that uses both directions has one quota for both, so it gets the greater of their values.

        :param message: The scheduler's metrics.
        :param find_slices: Assigns the UEs to slices.
        :param ratios: The quota of each slice that is in force.
        """
        cqis_by_slice: list[list[float]] = [[] for _ in self._contracts]
        loads: dict[tuple[int, int], list[_UeLoad]] = {}  # by slice and direction
        for ue in message.ues:
            slice_indices = find_slices(ue)
            for slice_index in slice_indices:
                cqis_by_slice[slice_index].append(_ASSUMED_CQI if ue.cqi == NO_CQI else ue.cqi)
                for direction, contract in self._contracts[slice_index].items():
                    sharing_count = sum(direction in self._contracts[index] for index in slice_indices)
                    load = self._compute_ue_load(ue, direction, contract, sharing_count)
                    loads.setdefault((slice_index, direction), []).append(load)

        features = np.zeros(len(self._contracts), FEATURE_DTYPE)
        features["min_ratio"] = [slice_ratios.min / 100 for slice_ratios in ratios]
        features["has_deadline"] = self._has_deadline
        features["cqi"] = [sum(cqis) / max(len(cqis), 1) / MAX_CQI for cqis in cqis_by_slice]
        ue_counts = np.array([len(cqis) for cqis in cqis_by_slice])
        features["ue_fraction"] = ue_counts / max(ue_counts.sum(), 1)
        slice_backlog_loads = np.zeros(len(features))
        cell_count = len(message.cells)
        for (slice_index, _), ue_loads in loads.items():
            acked_loads, demands, backlog_loads = zip(*ue_loads, strict=True)
            slice_backlog_loads[slice_index] = max(slice_backlog_loads[slice_index], sum(backlog_loads) / cell_count)
            behind_count = sum(load.demand > _BEHIND_FACTOR * load.acked_load for load in ue_loads)
            values = {
                "acked_load": sum(acked_loads) / cell_count,
                "demand": sum(demands) / cell_count,
                "peak_demand": max(demands) * len(ue_loads) / cell_count,
                "active_fraction": sum(demand > 0 for demand in demands) / len(ue_loads),
                "behind_fraction": behind_count / len(ue_loads),
            }
            for name, value in values.items():
                features[name][slice_index] = min(max(features[name][slice_index], value), MAX_FEATURE_VALUE)

        observation: dict[str, np.ndarray] = {"slices": features.view(np.float32).reshape(len(features), -1)}
        if len(self._splits):
            observation["action_mask"] = self._compute_mask(features, slice_backlog_loads)
        return observation

    def _compute_ue_load(self, ue: UeMetrics, direction: int, contract: _Contract, sharing_count: int) -> _UeLoad:
        """Return one slice's part of a UE's load, which `sharing_count` slices share."""
        rate_bps, buffer_bytes, mcs, rank, ack_count, nack_count = _GET_LINK_METRICS[direction](ue)
        if ack_count:
            mcs_entries = nr.MCS_TABLES[contract.mcs_table]
            bits_per_re = mcs_entries[min(round(mcs), len(mcs_entries) - 1)].bits_per_re
            bits_per_re *= ack_count / (ack_count + nack_count)
        else:
            bits_per_re = get_cqi_efficiencies(contract.mcs_table)[_ASSUMED_CQI if ue.cqi < 0 else round(ue.cqi)]
        capacity_bps = self._re_per_s[direction] * max(bits_per_re, _MIN_BITS_PER_RE) * max(rank, 1)
        acked_bps = rate_bps / sharing_count
        backlog_bps = 8 * buffer_bytes / contract.deadline_s / sharing_count
        return _UeLoad(
            acked_load=min(acked_bps, contract.max_rate_bps) / capacity_bps,
            demand=min(acked_bps + backlog_bps, contract.max_rate_bps) / capacity_bps,
            backlog_load=backlog_bps / capacity_bps,
        )

    def _compute_mask(self, features: np.ndarray, backlog_loads: np.ndarray) -> np.ndarray:
        """Allow the splits that isolate the slices that need at most an equal share, and set no needless minimum."""
        demands = features["demand"]
        is_flooding = backlog_loads > _FLOOD_BACKLOG_LOAD
        part_count = round(1 / self._splits[self._splits > 0].min())
        equal_parts = part_count // len(demands)
        demanded_parts = np.ceil(demands * part_count)
        if (is_flooding & self._has_deadline).any() or not demands.any():
            # A slice's demand says nothing before its first traffic, and includes the backlog that a flood has caused.
            deadline_parts = np.full(len(demands), equal_parts)
        else:
            # An equal share would not meet a greater demand, so it may as well save the SLAs of another slice.
            deadline_parts = np.where(demanded_parts <= equal_parts, demanded_parts, 0)
        # A guaranteed rate can be made up from the PRBs that the other slices leave unused, if they leave any.
        is_greedy = is_flooding | ~self._has_deadline
        has_greedy_rival = is_greedy.sum() > is_greedy
        rate_parts = np.minimum(demanded_parts, equal_parts) * has_greedy_rival
        min_parts = np.where(self._has_deadline, deadline_parts, rate_parts)
        if self._uses_reservations:
            for slice_index, load in self._list_reservations(features, backlog_loads):
                usable_parts = math.ceil(self.scenario_ratios[slice_index].max * part_count / 100)
                missing_parts = min(math.ceil(load * part_count), usable_parts) - min_parts[slice_index]
                min_parts[slice_index] += np.clip(missing_parts, 0, part_count - min_parts.sum())
        # Only a slice with a deadline gains from more than its demand, since its bursts cannot wait.
        max_parts = np.where(self._has_deadline | ~self._has_deadline.any(), part_count, demanded_parts)
        parts = np.rint(self._splits * part_count)
        return ((min_parts <= parts) & (parts <= max_parts)).all(axis=1).astype(np.int8)

    def _list_reservations(self, features: np.ndarray, backlog_loads: np.ndarray) -> list[tuple[int, float]]:
        """Return pairs of a slice with a deadline and a fraction of the PRBs to reserve for it, by precedence.

        The order of the slices does not depend on their traffic, since one period without PRBs can break an SLA.
        """
        demands = features["demand"]
        has_idle_ues = features["active_fraction"] < 1
        # No quota can save a slice that floods the cell, or whose steady traffic exceeds the carrier.
        is_overloaded = backlog_loads > np.where(has_idle_ues, _FLOOD_BACKLOG_LOAD, 1)
        slice_indices = sorted(
            np.flatnonzero(self._has_deadline & ~is_overloaded).tolist(),
            key=lambda index: (-features["ue_fraction"][index], self._deadlines_s[index]),
        )
        peak_loads = np.where(has_idle_ues, _PEAK_FACTOR * features["peak_demand"], demands)
        return [(index, loads[index]) for loads in (peak_loads, _DEMAND_MARGIN * demands) for index in slice_indices]


def _build_contracts(scenario: Scenario) -> list[dict[int, _Contract]]:
    """Return each slice's contract by direction. If its flows differ, it has the highest rate and lowest deadline."""
    contracts: list[dict[int, _Contract]] = [{} for _ in scenario.slice_names]
    for flow in scenario.flows:
        has_deadline = flow.sla.latency_ms is not None
        max_rate_bps = 1e6 * flow.rate_mbps or (math.inf if has_deadline else 0.0)
        deadline_s = flow.latency_ms / 1000 if has_deadline else _DEFAULT_DEADLINE_S
        direction = DIRECTIONS.index(flow.sla.direction)
        slice_contracts = contracts[scenario.slice_names.index(flow.slice_name)]
        contract = slice_contracts.get(direction, _Contract(max_rate_bps, deadline_s, flow.group.mcs_table))
        slice_contracts[direction] = contract._replace(
            max_rate_bps=max(contract.max_rate_bps, max_rate_bps), deadline_s=min(contract.deadline_s, deadline_s)
        )
    return contracts
