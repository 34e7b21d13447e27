"""A simulation as OCUDU's remote control interface shows it. NRQuota-v0 and the mock gNB both use this."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sb3_nr.cell.engine import SlotEngine
from sb3_nr.cell.metrics.link_totals import LinkTotals
from sb3_nr.envs.quota_kernel import FIRST_SLICE_QUOTA
from sb3_nr.envs.quota_metrics import NO_CQI, MetricsMessage, UeMetrics
from sb3_nr.envs.quota_ocudu import OcuduAdapter, Ratios
from sb3_nr.nr.tdd import DL, UL
from sb3_nr.scenario import Scenario

FIRST_RNTI = 0x4601  # the C-RNTI of OCUDU's first UE

_FIRST_PCI = 1
_KEY_PREFIXES = {DL: "dl", UL: "ul"}
_BUFFER_KEYS = {DL: "dl_bs", UL: "bsr"}
_IDLE_UE_KEYS = {name: 0 if field.is_required() else field.default for name, field in UeMetrics.model_fields.items()}


def get_ue_slices(scenario: Scenario) -> list[list[int]]:
    """Return the indices of each UE's slices in `scenario.slice_names`, in ascending order.

    :param scenario: The scenario.
    """
    slice_indices: list[set[int]] = [set() for _ in scenario.ue_groups]
    for flow in scenario.flows:
        slice_indices[flow.ue].add(scenario.slice_names.index(flow.slice_name))
    return [sorted(indices) for indices in slice_indices]


def set_slice_ratios(engine: SlotEngine, slice_index: int, ratios: Ratios) -> bool:
    """Set a quota as OCUDU does: rounded down to PRBs, in both directions, and a change clears its dedicated PRBs.

    :param engine: An engine on which `assign_quota_per_slice` was called.
    :param slice_index: The slice's index in `scenario.slice_names`.
    :param ratios: The quota.
    :return: False if the minimum exceeds the maximum in PRBs, in which case nothing changes.
    """
    min_prbs, max_prbs = (int(engine.gnb.config["prb_count"][0]) * ratio // 100 for ratio in ratios)
    if min_prbs > max_prbs:
        return False
    for limits in engine.gnb.quotas[:, FIRST_SLICE_QUOTA + slice_index]:
        if (limits["min_prbs"], limits["max_prbs"]) != (min_prbs, max_prbs):
            limits["dedicated_prbs"] = 0
            limits["min_prbs"] = min_prbs
            limits["max_prbs"] = max_prbs
    return True


class MetricsReporter:
    """Generates the scheduler metrics that OCUDU would send.

    :param engine: The simulation. The first period starts at its current slot.
    :param rntis: The C-RNTI of each UE of the scenario.
    """

    def __init__(self, engine: SlotEngine, rntis: Sequence[int]) -> None:
        self._engine = engine
        self._rntis = rntis
        self._start_slot = engine.step_count
        self._start_totals = engine.compute_link_totals()

    def generate_message(self) -> dict[str, Any]:
        """Return the JSON message on the slots since the last call, without its timestamp."""
        engine = self._engine
        end_totals = engine.compute_link_totals()
        totals = LinkTotals(*np.subtract(end_totals, self._start_totals))
        period_s = max(engine.step_count - self._start_slot, 1) * engine.scenario.slot_ms / 1000
        self._start_slot = engine.step_count
        self._start_totals = end_totals

        tx_divisors = np.maximum(totals.ack_counts + totals.nack_counts, 1)
        columns = {
            "brate": (totals.acked_bits / period_s).tolist(),
            "mcs": np.rint(totals.mcs_sums / tx_divisors).astype(int).tolist(),
            "ri": np.maximum(totals.layer_sums / tx_divisors, 1).tolist(),
            "nof_ok": totals.ack_counts.tolist(),
            "nof_nok": totals.nack_counts.tolist(),
        }
        cqis = np.where(totals.cqi_counts > 0, np.rint(totals.cqi_sums / np.maximum(totals.cqi_counts, 1)), NO_CQI)
        buffer_bytes = (end_totals.buffer_bits // 8).tolist()

        ues_by_cell: list[dict[int, dict[str, Any]]] = [{} for _ in range(engine.gnb.config["cell_count"][0])]
        links = engine.gnb.links[["ue_index", "cell_index", "direction"]].tolist()
        for link_index, (ue_index, cell_index, direction) in enumerate(links):
            identity = {"rnti": self._rntis[ue_index], "ue": ue_index, "pci": _FIRST_PCI + cell_index}
            ue = ues_by_cell[cell_index].setdefault(ue_index, _IDLE_UE_KEYS | identity)
            ue |= {f"{_KEY_PREFIXES[direction]}_{name}": values[link_index] for name, values in columns.items()}
            ue[_BUFFER_KEYS[direction]] = buffer_bytes[link_index]
            # The simulator has no downlink for a UE without downlink traffic, so its uplink's CQI stands in.
            if direction == DL or ue["cqi"] == NO_CQI:
                ue["cqi"] = int(cqis[link_index])
        cells = [
            {"cell_metrics": {"pci": _FIRST_PCI + cell_index}} | ({"ue_list": list(ues.values())} if ues else {})
            for cell_index, ues in enumerate(ues_by_cell)
        ]
        return {"cells": cells}


class OcuduRun:
    """One episode of NRQuota-v0 with `observation="ocudu"`, which reaches the engine only by messages and ratios.

    :param engine: An engine on which `assign_quota_per_slice` was called.
    :param splits: As for `OcuduAdapter`.
    :param period_ms: The time between two reports.
    """

    def __init__(self, engine: SlotEngine, splits: np.ndarray, period_ms: float) -> None:
        self._engine = engine
        self._adapter = OcuduAdapter(engine.scenario, splits, period_ms)
        self._ue_slices = get_ue_slices(engine.scenario)
        self._reporter = MetricsReporter(engine, range(FIRST_RNTI, FIRST_RNTI + len(self._ue_slices)))
        self._message_slot: int | None = None
        self.ratios = self._adapter.scenario_ratios
        """The quota of each slice that is in force."""

    def apply_split(self, split: np.ndarray) -> None:
        """Set the quotas for the next period.

        :param split: The fraction of each slice.
        """
        self.ratios = self._adapter.convert_split(split)
        for slice_index, ratios in enumerate(self.ratios):
            set_slice_ratios(self._engine, slice_index, ratios)

    def compute_observation(self) -> dict[str, np.ndarray]:
        """Compute the observation of the period that has just ended."""
        if self._message_slot != self._engine.step_count:  # a reset that continues a run observes the same period
            self._message_slot = self._engine.step_count
            self._message = MetricsMessage.model_validate(self._reporter.generate_message())
        return self._adapter.compute_observation(
            self._message, lambda ue: self._ue_slices[ue.rnti - FIRST_RNTI], self.ratios
        )
