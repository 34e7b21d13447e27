"""The capacity of the symbols before a deadline under the TDD pattern, and which of them leave time to retransmit.

Capacities are in multiples of the capacity of the whole slot that is being filled, in the occasion's numerology.
"""

import math
from typing import NamedTuple

import numpy as np

from sb3_nr._jit.arithmetic import ceil_div
from sb3_nr._jit.decorators import inline_kernel
from sb3_nr._jit.records import Record, RecordArray
from sb3_nr._jit.state_tuple import state_tuple
from sb3_nr.mac.gnb_state import GnbState
from sb3_nr.schedulers.cell.deadlines import estimate_slot_re_per_prb, get_slot_ticks
from sb3_nr.schedulers.cell.grant_length import get_interval_ticks


class OccasionCapacity(Record):
    """What the capacities of the current occasion are relative to."""

    start_re: int  # the resource elements of one PRB from the start of the run to the start of its grants
    slot_re: float  # those of its whole slot
    min_end_tick: int  # the end of its shortest grant, rounded up to the monitoring period
    min_capacity: float  # up to that tick


@state_tuple
class TddCapacity(NamedTuple):
    """Lookup tables by [numerology, direction, tick of the period]."""

    # The resource elements of one PRB in the period's earlier ticks. An extra last entry has the period's total.
    cumulative_re: np.ndarray
    # How many ticks earlier a transmission must end, so that its retransmission ends by this tick
    retx_lead_ticks: np.ndarray
    occasion: RecordArray[OccasionCapacity]  # one element


def build_tdd_capacity(gnb: GnbState) -> TddCapacity:
    """Build the tables for a run's occasion table.

    :param gnb: The gNB's state of the run.
    """
    times = gnb.times
    tdd_ticks = len(gnb.tdd_slots) * gnb.config["ticks_per_slot"][0]
    period_ticks = math.lcm(tdd_ticks, gnb.config["ticks_per_ms"][0] >> times["numerology"].min())
    ticks = np.arange(period_ticks)
    shape = (len(gnb.bwps), 2, period_ticks)
    bwp_indices = (times["numerology"], times["direction"])

    is_covered = (ticks - times["start_tick"][:, None]) % period_ticks < times["duration_ticks"][:, None]
    re_per_tick = np.zeros(shape)
    np.maximum.at(re_per_tick, bwp_indices, is_covered * (times["re_per_prb"] / times["duration_ticks"])[:, None])
    cumulative_re = np.zeros((*shape[:2], period_ticks + 1), np.int64)
    cumulative_re[:, :, 1:] = re_per_tick.cumsum(axis=2).round()

    retx_ticks = times["harq_rtt_ticks"] + times["duration_ticks"][times["retx_index"]]  # from the start to its end
    idle_ticks = (ticks - (times["start_tick"] + retx_ticks)[:, None]) % period_ticks
    retx_lead_ticks = np.full(shape, np.iinfo(np.int64).max)
    np.minimum.at(retx_lead_ticks, bwp_indices, idle_ticks + (retx_ticks - times["duration_ticks"])[:, None])
    return TddCapacity(cumulative_re=cumulative_re, retx_lead_ticks=retx_lead_ticks, occasion=OccasionCapacity.zeros(1))


@inline_kernel
def update_occasion_capacity(gnb: GnbState, tables: TddCapacity) -> None:
    """Set `tables.occasion`. This precedes the other functions at each scheduling occasion.

    :param gnb: The gNB's state.
    :param tables: The tables of the run.
    """
    occasion = gnb.occasion[0]
    capacity = tables.occasion[0]
    capacity.start_re = _count_re(gnb, tables, occasion.start_tick)
    capacity.slot_re = estimate_slot_re_per_prb(gnb)
    slot_ticks = get_slot_ticks(gnb)
    interval_ticks = get_interval_ticks(gnb)
    slot_start_tick = occasion.start_tick // slot_ticks * slot_ticks
    end_offset_ticks = occasion.start_tick + gnb.times[occasion.first_time_index].duration_ticks - slot_start_tick
    capacity.min_end_tick = slot_start_tick + min(
        ceil_div(end_offset_ticks, interval_ticks) * interval_ticks, slot_ticks
    )
    capacity.min_capacity = compute_capacity(gnb, tables, capacity.min_end_tick)


@inline_kernel
def compute_capacity(gnb: GnbState, tables: TddCapacity, end_tick: int) -> float:
    """Return the capacity from the start of the occasion's grants up to a tick.

    :param gnb: The gNB's state.
    :param tables: The tables of the run.
    :param end_tick: The first tick that does not count.
    """
    return (_count_re(gnb, tables, end_tick) - tables.occasion[0].start_re) / tables.occasion[0].slot_re


@inline_kernel
def has_later_occasion(gnb: GnbState, tables: TddCapacity, end_tick: int) -> bool:
    """Return whether any capacity is left between the occasion's shortest grant and a tick.

    :param gnb: The gNB's state.
    :param tables: The tables of the run.
    :param end_tick: The first tick that does not count.
    """
    return compute_capacity(gnb, tables, end_tick) > tables.occasion[0].min_capacity


@inline_kernel
def compute_elapsed_capacity(tables: TddCapacity) -> float:
    """Return the capacity from the start of the run up to the end of the occasion's shortest grant.

    :param tables: The tables of the run.
    """
    capacity = tables.occasion[0]
    return capacity.start_re / capacity.slot_re + capacity.min_capacity


@inline_kernel
def get_last_tick_with_retx(gnb: GnbState, tables: TddCapacity, retx_end_tick: int) -> int:
    """Return the last tick at which a transmission can end, and leave time for a retransmission.

    :param gnb: The gNB's state.
    :param tables: The tables of the run.
    :param retx_end_tick: The tick by which the retransmission must end.
    """
    occasion = gnb.occasion[0]
    lead_ticks = tables.retx_lead_ticks[occasion.numerology, occasion.direction]
    return retx_end_tick - lead_ticks[retx_end_tick % len(lead_ticks)]


@inline_kernel
def _count_re(gnb: GnbState, tables: TddCapacity, end_tick: int) -> int:
    """Count the resource elements of one PRB from the start of the run."""
    occasion = gnb.occasion[0]
    cumulative_re = tables.cumulative_re[occasion.numerology, occasion.direction]
    period_count, tick = divmod(end_tick, len(cumulative_re) - 1)
    return period_count * cumulative_re[-1] + cumulative_re[tick]
