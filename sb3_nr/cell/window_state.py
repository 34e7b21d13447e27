"""What a run by windows keeps beside the `SimState`.

Such a run has one link for each UE, so a link's index is its UE's. The flows of a link have the same range of indices
in the `GnbState` and in the `GridState`, but the first sorts them by priority.
"""

from typing import NamedTuple

import numpy as np

from sb3_nr._jit.records import Record, RecordArray
from sb3_nr._jit.state_tuple import state_tuple
from sb3_nr.mac.gnb_state import HARQ_PROCESS_COUNT, GnbState
from sb3_nr.nr import get_slot_duration_ms
from sb3_nr.scenario import Scenario
from sb3_nr.schedulers.cell.decision_process.link_estimates import LinkEstimates, create_link_estimates
from sb3_nr.slicing.grid.flow_status import FlowStatus
from sb3_nr.slicing.grid.stacking import SlotStack
from sb3_nr.slicing.grid.state import GridState


class WindowConfig(Record):
    """The settings of the run."""

    window_ms: float
    min_slot_ms: float  # the slot of the highest allowed numerology


class WindowFlow(Record):
    """One flow in the current window."""

    flow_index: int  # into `GnbState.flows`
    sla_bits: float  # the payload of its guaranteed rate in one window

    queued_bits: int  # with the packets' headers, but without a segment header or a pending HARQ block
    hol_deadline_ms: float  # of its oldest queued data
    sent_bits: int  # the part of `queued_bits` that has been granted
    wait_reason: int  # what counts in `SimState.wait_counts` if that is not all


@state_tuple
class WindowState(NamedTuple):
    """The flows in the current window, and the scratch space of the window's kernels."""

    config: RecordArray[WindowConfig]  # one element
    flows: RecordArray[WindowFlow]  # in the order of `scenario.flows`, as the grid's flows are
    statuses: RecordArray[FlowStatus]  # [flow]: what the planner sees of them
    link_estimates: LinkEstimates

    # The arguments of `initialize_grid`
    flow_table: np.ndarray
    mcs: np.ndarray  # [flow]: that of the link adaptation, or NO_MCS if the link can get no new transport block
    demand_bits: np.ndarray  # [flow]: `queued_bits`, up to those that carry `sla_bits`

    stacks: RecordArray[SlotStack]  # [node]
    retx_order: np.ndarray  # the process indices of the pending retransmissions
    retx_deadlines_ms: np.ndarray  # [process index]


def create_window_state(scenario: Scenario, gnb: GnbState, grid: GridState) -> WindowState:
    """Create the state before the first window.

    :param scenario: A scenario with `window_ms`.
    :param gnb: The gNB's state.
    :param grid: Any grid of the scenario.
    """
    process_count = len(gnb.links) * HARQ_PROCESS_COUNT
    return WindowState(
        config=WindowConfig.zeros(
            1, window_ms=scenario.step_ms, min_slot_ms=get_slot_duration_ms(scenario.allowed_numerologies[-1])
        ),
        flows=WindowFlow.zeros(
            len(gnb.flows),
            flow_index=np.argsort(gnb.flows["scenario_index"]),
            sla_bits=scenario.flow_table.demand_bits,
        ),
        statuses=FlowStatus.zeros(len(gnb.flows)),
        link_estimates=create_link_estimates(gnb),
        flow_table=scenario.flow_table.integer_columns,
        mcs=np.zeros(len(gnb.flows), np.int64),
        demand_bits=np.zeros(len(gnb.flows)),
        stacks=SlotStack.zeros(len(grid.slots)),
        retx_order=np.zeros(process_count, np.int64),
        retx_deadlines_ms=np.zeros(process_count),
    )
