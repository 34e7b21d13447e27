"""The state of a window's grid, as the kernels read and write it.

Frequency is counted in rows of 180 kHz and time in ticks of 1/8 ms, and an area is rows x ticks. A PRB of numerology
mu is 2^mu rows high and 8 / 2^mu ticks long, so it has the same area in every numerology. A row is what
`Scenario` calls a frequency unit.
"""

from typing import NamedTuple

import numpy as np

from sb3_nr._jit.decorators import inline_kernel
from sb3_nr._jit.records import Flag, Int32, Record, RecordArray, RecordMatrix
from sb3_nr.scenario.schema import TICKS_PER_MS
from sb3_nr.slicing.field_types import IntPerNumerology
from sb3_nr.slicing.grid.tbs_tables import TbsEntry

PRB_AREA = TICKS_PER_MS  # rows x ticks
INVALID_INDEX = -1
UNLOCKED = -1  # `UeState.locked_numerology` of a UE that may use any of its numerologies


class GridConfig(Record):
    """The dimensions and constraints of the grid."""

    row_count: int
    tick_count: int
    allows_switching: Flag  # a UE may use several numerologies in the window
    row_limits: IntPerNumerology  # the rows that a numerology and the higher ones may occupy together
    guard_prbs: int  # of the higher numerology, between TBs of different numerologies
    retx_count: int  # the valid length of `GridState.retransmissions`


class FlowState(Record):
    """The requirement and the allocation of one slice of one UE."""

    ue_index: Int32
    slice_index: Int32  # within the UE's slices
    mcs_entry: Int32  # the first index into `GridState.tbs_tables`
    allowed_numerologies: Int32  # bit mask of the UE's numerologies
    feasible_numerologies: Int32  # those with a slot that ends by the deadline; empty if the UE is out of range
    deadline_tick: Int32  # the end of the last such slot
    retx_ticks: Int32  # before `deadline_tick`, in which its UE receives a retransmission
    max_bits_per_prb: float  # upper bound over all allocations that carry `required_bits`
    demand_bits: float  # rate x window, before scaling and rounding
    required_bits: int  # `demand_bits` times the load factor, rounded up, and at most `queue_bits`
    queue_bits: int  # the maximum that the flow can use
    allocated_bits: int  # the sum of its TB sizes
    prb_count: Int32
    late_prb_count: Int32  # in slots that end after `deadline_tick`


class UeState(Record):
    """The allocation of one UE over all its flows."""

    locked_numerology: Int32  # without switching, the numerology of its TBs; else UNLOCKED
    prb_count: Int32


class SlotState(Record):
    """The occupancy of one node of the slot tree. Its subtree is the slot and the shorter slots inside it."""

    free_rows: Int32  # the minimum over its ticks
    free_area: Int32  # the sum of the free rows over its ticks
    restricted_rows: Int32  # the part of `free_rows` that the row limits and the guard bands deny to its numerology
    allocated_rows: Int32  # to the TBs of exactly this slot, including retransmissions
    subtree_rows: Int32  # the peak, over its ticks, of the rows that its subtree takes, with each slot's guard band
    max_subtree_rows: Int32  # the limit on `subtree_rows`, given the TBs of the enclosing slots


class Retransmission(Record):
    """A HARQ retransmission that is booked before the scheduler runs. It counts for no flow's bits."""

    ue_index: int
    harq_id: int
    node: int
    prb_count: int


class GridState(NamedTuple):
    """A partly allocated window."""

    config: RecordArray[GridConfig]  # one record
    flows: RecordArray[FlowState]
    ues: RecordArray[UeState]
    slots: RecordArray[SlotState]  # [node]
    ue_busy_ticks: np.ndarray  # [UE, ms]: bit mask of the ticks in which the UE receives a TB
    tb_prbs: np.ndarray  # [flow, node]: the PRB count of the flow's transport block (TB) in that slot
    retransmissions: RecordArray[Retransmission]
    tbs_tables: RecordMatrix[TbsEntry]  # [MCS entry, PRB count]; shared between grids and read-only


def get_retransmissions(state: GridState) -> RecordArray[Retransmission]:
    """Return the booked retransmissions, for a caller that is no kernel.

    :param state: The grid.
    """
    return state.retransmissions[: int(state.config["retx_count"][0])]


@inline_kernel
def copy_array(source: np.ndarray, target: np.ndarray) -> None:
    """Copy an array inside a kernel, where slice assignment is unavailable because it may allocate.

    :param source: The array to read.
    :param target: An array of the same size and type.
    """
    for index in range(source.size):
        target.flat[index] = source.flat[index]
