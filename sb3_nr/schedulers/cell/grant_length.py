"""The lengths of the grants of `tuned` and `learned`, where a scenario offers several, and when they pre-empt.

A long grant has the least overhead, but it keeps its PRBs and its UE until it ends. So each link has a limit, up to
which a low-latency packet can wait for its grants. The packet then has time for one transmission, with a wide margin.
It keeps the time for a retransmission if its SLA is very strict, or if the low-latency packets of a slot are too many
for one monitoring occasion.

With pre-emption, the limit only keeps a UE from blocking its own packets, unless low-latency packets are so frequent
that they would damage most long transport blocks.
"""

import math
from typing import NamedTuple

import numpy as np

from sb3_nr._jit.decorators import inline_kernel, kernel
from sb3_nr._jit.records import Record, RecordArray, RecordMatrix
from sb3_nr._jit.state_tuple import state_tuple
from sb3_nr.mac.gnb_state import FlowState, GnbState, get_bwp, has_deadline
from sb3_nr.mac.pdcch import count_usable_prbs
from sb3_nr.mac.resource_grid import SlotGrants
from sb3_nr.mac.transport_block import set_time_allocation
from sb3_nr.nr.tdd import DL
from sb3_nr.schedulers.cell.average_rate import PF_WINDOW_SLOTS
from sb3_nr.schedulers.cell.deadlines import count_timely_tx

_MAX_PREEMPTION_RATE = 0.3  # low-latency grants per slot; above it, short grants cost less than pre-emption does
_MAX_CCE_FRACTION = 0.75  # of one monitoring occasion, which the low-latency grants of a slot may need on average
_MAX_SINGLE_TX_RELIABILITY = 0.9999  # a stricter SLA is not left to a single transmission
_PREFERRED_TX_COUNT = 2  # a grant is shortened to leave time for this many transmissions, and not for more


class LinkLimits(Record):
    """The longest time for which a link's grant may keep low-latency packets waiting, or infinity."""

    own_ticks: float  # for those of its UE
    cell_ticks: float  # for those of all UEs of its cell, direction and numerology
    retx_ticks: float  # the same, if each of them keeps the time for a retransmission


class CellActivity(Record):
    """The recent grants of one cell in one direction."""

    end_tick: int  # by which all have ended
    slot: int  # of the latest occasion
    # Moving averages per slot, over the new transport blocks with low-latency data
    low_latency_rate: float
    low_latency_cces: float


@state_tuple
class GrantLengths(NamedTuple):
    """The state of one run."""

    limits: RecordArray[LinkLimits]
    activities: RecordMatrix[CellActivity]  # [direction, cell]


def create_grant_lengths(gnb: GnbState) -> GrantLengths:
    """Create the state at the start of a run.

    :param gnb: The gNB's state of the run.
    """
    links = gnb.links
    limits = LinkLimits.zeros(len(links), own_ticks=np.inf, cell_ticks=np.inf, retx_ticks=np.inf)
    has_several_lengths = len(np.unique(gnb.times["nominal_symbols"])) > 1
    is_protected = (gnb.flows["is_low_latency"] != 0) & (gnb.flows["is_over_contract"] == 0) & has_several_lengths
    for flow in gnb.flows[is_protected]:
        link = links[flow["link_index"]]
        is_same_bwp = (links["numerology"] == link["numerology"]) & (links["direction"] == link["direction"])
        is_same_cell = is_same_bwp & (links["cell_index"] == link["cell_index"])
        max_wait_ticks, retx_wait_ticks = _compute_max_waits(gnb, flow)
        np.minimum.at(limits["own_ticks"], flow["link_index"], max_wait_ticks)
        np.minimum.at(limits["cell_ticks"], is_same_cell, max_wait_ticks)
        np.minimum.at(limits["retx_ticks"], is_same_cell, retx_wait_ticks)
    return GrantLengths(limits=limits, activities=CellActivity.zeros((2, gnb.config["cell_count"][0])))


def _compute_max_waits(gnb: GnbState, flow: FlowState) -> tuple[float, float]:
    """Return the ticks for which a flow's packet can wait: as its SLA requires, and with time for a retransmission."""
    link = gnb.links[flow["link_index"]]
    times = gnb.times[(gnb.times["numerology"] == link["numerology"]) & (gnb.times["direction"] == link["direction"])]
    shortest = times[times["duration_ticks"].argmin()]
    # The shortest grant may be too small, so the packet gets the time for twice its length.
    tx_ticks = shortest["delivery_ticks"] + (2 * flow["repetitions"] - 1) * shortest["duration_ticks"]
    wait_ticks = flow["latency_ms"] * gnb.config["ticks_per_ms"][0] - shortest["preparation_ticks"] - tx_ticks
    retx_wait_ticks = wait_ticks - shortest["harq_rtt_ticks"]
    if retx_wait_ticks < 0 or gnb.config["max_retransmissions"][0] == 0:  # no retransmission is in time
        return wait_ticks, wait_ticks
    return retx_wait_ticks if flow["reliability"] > _MAX_SINGLE_TX_RELIABILITY else wait_ticks, retx_wait_ticks


@inline_kernel
def select_grant_lengths(gnb: GnbState, grants: SlotGrants, lengths: GrantLengths) -> None:
    """Set the length of each waiting link's grant, unless it has a configured grant or the occasion has one length.

    :param gnb: The gNB's state.
    :param grants: The grants at the start of the occasion.
    :param lengths: The state of the run.
    """
    occasion = gnb.occasion[0]
    if occasion.end_time_index - occasion.first_time_index == 1:
        return
    for flow_index in gnb.active_flows[: occasion.active_flow_count]:
        _select_link_length(gnb, grants, lengths, gnb.flows[flow_index].link_index)
    for link_index in gnb.retx_links[: occasion.retx_link_count]:
        _select_link_length(gnb, grants, lengths, link_index)


@kernel
def find_longest_time_index(gnb: GnbState, flow: FlowState, deadline_ms: float, tx_count: int, max_index: int) -> int:
    """Return the longest time allocation that leaves time for `tx_count` transmissions, or for as many as any does.

    :param gnb: The gNB's state.
    :param flow: The flow's state.
    :param deadline_ms: The deadline of its packet.
    :param tx_count: The transmissions, including the first.
    :param max_index: The longest time allocation of the occasion that is allowed.
    """
    tx_count = min(tx_count, count_timely_tx(gnb, flow, gnb.occasion[0].first_time_index, 0, deadline_ms))
    while count_timely_tx(gnb, flow, max_index, 0, deadline_ms) < tx_count:
        max_index -= 1
    return max_index


@kernel
def find_max_time_index(gnb: GnbState, lengths: GrantLengths, link_index: int) -> int:
    """Return the time allocation within a link's limit that carries the most per time, or else the shortest.

    :param gnb: The gNB's state.
    :param lengths: The state of the run.
    :param link_index: The link.
    """
    occasion = gnb.occasion[0]
    limits = lengths.limits[link_index]
    activity = lengths.activities[occasion.direction, occasion.cell_index]
    max_ticks = limits.cell_ticks
    if activity.low_latency_cces > _MAX_CCE_FRACTION * get_bwp(gnb).cce_count:
        max_ticks = limits.retx_ticks
    elif gnb.config[0].has_preemption and occasion.direction == DL and activity.low_latency_rate < _MAX_PREEMPTION_RATE:
        max_ticks = limits.own_ticks
    if gnb.times[occasion.end_time_index - 1].duration_ticks <= max_ticks:
        return occasion.end_time_index - 1

    interval_ticks = get_interval_ticks(gnb)
    best_time_index = occasion.first_time_index
    best_re_per_tick = 0.0
    for time_index in range(occasion.first_time_index, occasion.end_time_index):
        time = gnb.times[time_index]
        blocked_ticks = math.ceil(time.duration_ticks / interval_ticks) * interval_ticks  # up to the next occasion
        if blocked_ticks <= max_ticks and time.re_per_prb / blocked_ticks > best_re_per_tick:
            best_time_index = time_index
            best_re_per_tick = time.re_per_prb / blocked_ticks
    return best_time_index


@kernel
def fits_length_limit(gnb: GnbState, grants: SlotGrants, lengths: GrantLengths, link_index: int) -> bool:
    """Return whether a retransmission may be allocated. If it has too few PRBs, it would take a longer grant.

    :param gnb: The gNB's state.
    :param grants: The grants so far.
    :param lengths: The state of the run.
    :param link_index: A link with a pending retransmission.
    """
    link = gnb.links[link_index]
    time_index = find_max_time_index(gnb, lengths, link_index)
    if time_index == gnb.occasion[0].end_time_index - 1 or gnb.flows[link.retx_flow_index].is_low_latency:
        return True
    return link.retx_min_re_count <= count_usable_prbs(gnb, grants, link_index) * gnb.times[time_index].re_per_prb


@inline_kernel
def get_interval_ticks(gnb: GnbState) -> int:
    """Return the time between the monitoring occasions of the occasion's numerology.

    :param gnb: The gNB's state.
    """
    return round(gnb.occasion[0].interval_ms * gnb.config[0].ticks_per_ms)


@inline_kernel
def can_avoid_preemption(gnb: GnbState, lengths: GrantLengths, flow: FlowState, deadline_ms: float) -> bool:
    """Return whether the occasion pre-empts, and a packet can instead wait until the running grants have ended.

    :param gnb: The gNB's state.
    :param lengths: The state of the run.
    :param flow: The flow's state.
    :param deadline_ms: The deadline of its packet or of its retransmission.
    """
    return gnb.occasion[0].is_preempting != 0 and can_wait_for_running_grants(gnb, lengths, flow, deadline_ms)


@kernel
def can_wait_for_running_grants(gnb: GnbState, lengths: GrantLengths, flow: FlowState, deadline_ms: float) -> bool:
    """Return whether grants of earlier occasions are running, and a packet would be in time after their end.

    :param gnb: The gNB's state.
    :param lengths: The state of the run.
    :param flow: The flow's state.
    :param deadline_ms: The deadline of its packet or of its retransmission.
    """
    occasion = gnb.occasion[0]
    wait_ticks = lengths.activities[occasion.direction, occasion.cell_index].end_tick - occasion.start_tick
    if wait_ticks <= 0:
        return False
    time_index = occasion.first_time_index
    shortest = gnb.times[time_index]
    if wait_ticks + shortest.duration_ticks > gnb.times[occasion.end_time_index - 1].duration_ticks:
        time_index = shortest.next_slot_index
        wait_ticks = shortest.next_slot_ticks
    # The shortest grant may be too small then, so there must be time for twice its length.
    tx_count = count_timely_tx(gnb, flow, time_index, wait_ticks + shortest.duration_ticks, deadline_ms)
    if flow.reliability > _MAX_SINGLE_TX_RELIABILITY and tx_count == 1:
        return count_timely_tx(gnb, flow, occasion.first_time_index, 0, deadline_ms) == 1
    return tx_count > 0


@kernel
def record_grant_lengths(gnb: GnbState, grants: SlotGrants, lengths: GrantLengths) -> None:
    """Update the activity of the occasion's cell.

    :param gnb: The gNB's state.
    :param grants: The complete grants of the occasion.
    :param lengths: The state of the run.
    """
    occasion = gnb.occasion[0]
    activity = lengths.activities[occasion.direction, occasion.cell_index]
    decay = (1 - 1 / PF_WINDOW_SLOTS) ** max(occasion.pxsch_slot - activity.slot, 0)
    activity.low_latency_rate *= decay
    activity.low_latency_cces *= decay
    activity.slot = occasion.pxsch_slot
    for link_index in grants.granted_links[: grants.totals[0].link_count]:
        end_tick = occasion.start_tick + gnb.times[grants.links[link_index].time_index].duration_ticks
        activity.end_tick = max(activity.end_tick, end_tick)
    for flow_index in gnb.active_flows[: occasion.active_flow_count]:
        if gnb.flows[flow_index].is_low_latency and grants.flows[flow_index].allocated_bits:
            activity.low_latency_rate += 1 / PF_WINDOW_SLOTS
            activity.low_latency_cces += (
                grants.links[gnb.flows[flow_index].link_index].aggregation_level / PF_WINDOW_SLOTS
            )


@kernel
def _select_link_length(gnb: GnbState, grants: SlotGrants, lengths: GrantLengths, link_index: int) -> None:
    """Set the longest length within the link's limit that leaves each of its packets time for a retransmission."""
    link = gnb.links[link_index]
    if grants.links[link_index].prb_count:
        return
    time_index = find_max_time_index(gnb, lengths, link_index)
    if link.retx_re_count:
        time_index = find_longest_time_index(gnb, gnb.flows[link.retx_flow_index], link.retx_deadline_ms, 1, time_index)
    for flow_index in range(link.first_flow_index, link.end_flow_index):
        flow = gnb.flows[flow_index]
        if flow.queued_bits and has_deadline(flow):
            deadline_ms = grants.flows[flow_index].hol_arrival_ms + flow.latency_ms
            time_index = find_longest_time_index(gnb, flow, deadline_ms, _PREFERRED_TX_COUNT, time_index)
    set_time_allocation(gnb, grants, link_index, time_index)
