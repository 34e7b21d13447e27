"""The reason for each missed SLA. Every reason but the last two follows from the scenario alone, for any scheduler."""

from collections import defaultdict

import numpy as np

from sb3_nr import nr
from sb3_nr._jit.records import RecordArray
from sb3_nr.scenario.schema import TICKS_PER_MS, Scenario
from sb3_nr.scenario.ues import NO_MCS
from sb3_nr.slicing.grid.admission import compute_min_flow_prbs, compute_min_flow_ticks
from sb3_nr.slicing.grid.carrier_limits import get_row_limits
from sb3_nr.slicing.grid.slot_tree import NUMEROLOGY_COUNT, get_min_numerology
from sb3_nr.slicing.grid.state import PRB_AREA, FlowState
from sb3_nr.slicing.grid.tbs_tables import get_mcs
from sb3_nr.slicing.grid.window import Grid


def explain_missed_slas(scenario: Scenario, flows: RecordArray[FlowState], missed_flows: list[int]) -> dict[int, str]:
    """Return the reason for each missed SLA, by flow index.

    :param scenario: The scenario that was scheduled.
    :param flows: The records of all flows after scheduling.
    :param missed_flows: The indices of the flows whose SLA is missed.
    """
    if not missed_flows:
        return {}
    analysis = _DemandAnalysis(scenario, flows)
    return {flow_index: analysis.explain_miss(flow_index) for flow_index in missed_flows}


class _DemandAnalysis:
    """Lower bounds on the PRBs and on each UE's time that are due by each tick."""

    def __init__(self, scenario: Scenario, flows: RecordArray[FlowState]) -> None:
        self._scenario = scenario
        self._flows = flows
        self._mcs = get_mcs(flows["mcs_entry"])
        state = Grid(scenario, demand_bits=flows["required_bits"], mcs=self._mcs).state
        numerology_masks = flows["feasible_numerologies"].tolist()
        self._deadline_ticks = flows["deadline_tick"].tolist()
        self._min_ticks = [compute_min_flow_ticks(state, index, mask) for index, mask in enumerate(numerology_masks)]
        self._min_numerologies = [get_min_numerology(mask) for mask in numerology_masks]
        self._ticks = np.arange(scenario.tick_count + 1)

        # [numerology, tick]: the PRBs of the flows that can use no lower numerology.
        due_prbs = np.zeros((NUMEROLOGY_COUNT, len(self._ticks)), np.int64)
        self._due_ticks_by_ue: dict[int, np.ndarray] = defaultdict(lambda: np.zeros(scenario.tick_count + 1, np.int64))
        for flow_index, ue_index in enumerate(flows["ue_index"].tolist()):
            deadline_tick = self._deadline_ticks[flow_index]
            if self._min_ticks[flow_index] <= deadline_tick:
                min_numerology = self._min_numerologies[flow_index]
                due_prbs[: min_numerology + 1, deadline_tick] += compute_min_flow_prbs(state, flow_index)
                self._due_ticks_by_ue[ue_index][deadline_tick] += self._min_ticks[flow_index]
        self._required_prbs = due_prbs.cumsum(axis=1)
        self._available_prbs = np.outer(get_row_limits(scenario), self._ticks) // PRB_AREA
        self._overloaded_ticks = [np.flatnonzero(mask) for mask in self._required_prbs > self._available_prbs]

    def explain_miss(self, flow_index: int) -> str:
        """Return the first reason that applies to the flow `flow_index`."""
        flow = self._scenario.flows[flow_index]
        deadline_tick = self._deadline_ticks[flow_index]
        if self._mcs[flow_index] == NO_MCS:
            return "out of range: CQI 0"
        if not self._flows["feasible_numerologies"][flow_index]:
            min_slot_ms = nr.get_slot_duration_ms(self._scenario.get_numerologies(flow.group)[-1])
            return f"no slot short enough: the UE's shortest is {min_slot_ms:g} ms"
        if self._min_ticks[flow_index] > deadline_tick:
            return f"more than the UE can receive in {deadline_tick / TICKS_PER_MS:g} ms, even alone"
        is_ue_overloaded = self._due_ticks_by_ue[flow.ue].cumsum() > self._ticks
        if is_ue_overloaded[deadline_tick:].any():
            return "more than the UE can receive beside its other slices, one block at a time"
        for numerology in range(self._min_numerologies[flow_index] + 1):
            overloaded_ticks = self._overloaded_ticks[numerology]
            if len(overloaded_ticks) and deadline_tick <= overloaded_ticks[-1]:
                tick = overloaded_ticks[np.searchsorted(overloaded_ticks, deadline_tick)]
                return self._describe_overload(numerology, tick)
        if self._flows["late_prb_count"][flow_index]:
            return "served after its deadline"
        return "the scheduler found no room for it"

    def _describe_overload(self, numerology: int, tick: int) -> str:
        qualifier = f" of numerology {numerology} or higher" if numerology else ""
        return (
            f"the cell is full: the SLAs due by {tick / TICKS_PER_MS:g} ms need at least "
            f"{self._required_prbs[numerology, tick]} PRBs{qualifier}, "
            f"and there are {self._available_prbs[numerology, tick]}"
        )
