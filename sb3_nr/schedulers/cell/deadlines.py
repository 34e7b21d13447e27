"""When a flow's data is due, by its deadline or its guaranteed bit rate (GBR), and how many transmissions fit by then.

`tuned` and `learned` share these definitions.
"""

import numpy as np

from sb3_nr._jit.decorators import inline_kernel, kernel
from sb3_nr.mac.allocator import UNLIMITED_BITS
from sb3_nr.mac.gnb_state import (
    BITS_PER_MS_PER_MBPS,
    RATE_GRACE_MS,
    FlowState,
    GnbState,
    compute_slack_slots,
    has_deadline,
)
from sb3_nr.mac.link_adaptation import EFFICIENCY_STEPS
from sb3_nr.mac.resource_grid import SlotGrants
from sb3_nr.nr.tdd import UL

_GBR_LEAD_MS = 30.0  # a GBR flow is served this far ahead of its rate, whenever half of that lead is used up
_MIN_GBR_SLACK_MS = 5.0  # the shortest time in which a GBR flow's data becomes due
_MIN_FREE_HARQ_COUNT = 4  # with fewer free HARQ processes, a pending retransmission may block the link's SLAs
# A flow is at risk if its slack is below this multiple of the backlog plus this many HARQ round trips.
_RISK_BACKLOG_FACTOR = 1.5
_RISK_HARQ_RTT_COUNT = 2
_MIN_OVERLOAD_AGE_FRACTION = 0.5  # of the delay budget; a younger queue may hold a single burst
_UNREPORTED_BUDGET_FRACTION = 0.25  # of the delay budget, assumed to be left for unreported data in a failed block
_STRICT_RELIABILITY = 0.9999
_ROUNDING_TICKS = 1e-6  # keeps a delivery exactly at its deadline in time


@inline_kernel
def compute_gbr_deficit_bits(gnb: GnbState, flow: FlowState) -> int:
    """Return the bits that a flow needs now to stay ahead of its guaranteed rate, or 0 if it needs none.

    :param gnb: The gNB's state.
    :param flow: The flow's state.
    """
    if not flow.rate_mbps:
        return 0
    lead_ms = _compute_gbr_lead_ms(gnb, flow)
    if lead_ms > _GBR_LEAD_MS / 2:
        return 0
    return int(min(BITS_PER_MS_PER_MBPS * flow.rate_mbps * (_GBR_LEAD_MS - lead_ms) + 1, UNLIMITED_BITS))


@inline_kernel
def compute_due_time_ms(gnb: GnbState, grants: SlotGrants, flow_index: int) -> float:
    """Return the deadline of a flow's head-of-line packet, or the time at which it would fall behind its GBR.

    :param gnb: The gNB's state.
    :param grants: The grants so far.
    :param flow_index: The flow.
    :return: An absolute time, which is infinite for a best-effort flow.
    """
    flow = gnb.flows[flow_index]
    hol_arrival_ms = grants.flows[flow_index].hol_arrival_ms
    if has_deadline(flow) or not flow.rate_mbps:
        return hol_arrival_ms + flow.latency_ms
    gbr_slack_ms = max(_compute_gbr_lead_ms(gnb, flow), _MIN_GBR_SLACK_MS)
    return max(hol_arrival_ms + RATE_GRACE_MS, gnb.occasion[0].start_ms + gbr_slack_ms)


@kernel
def find_retx_due_time(gnb: GnbState, link_index: int) -> tuple[int, float]:
    """Return the flow that makes a link's pending retransmission urgent, and the time in ms at which it is due.

    A transport block without a deadline is still due soon if it holds bits of a GBR flow, or if the link has an SLA
    and is running out of HARQ processes. So is an uplink block of a link with a deadline, since the UE puts into it
    whatever urgent data has arrived since its last report.

    :param gnb: The gNB's state.
    :param link_index: A link with a pending retransmission.
    """
    link = gnb.links[link_index]
    if link.retx_deadline_ms == np.inf:
        for flow_index in range(link.first_flow_index, link.end_flow_index):
            flow = gnb.flows[flow_index]
            is_gbr = flow.rate_mbps > 0
            is_harq_limited = link.free_harq_count < _MIN_FREE_HARQ_COUNT and (is_gbr or has_deadline(flow))
            if is_harq_limited or (is_gbr and flow.retx_fraction > 0):
                return flow_index, gnb.occasion[0].start_ms + _MIN_GBR_SLACK_MS
            if link.direction == UL and has_deadline(flow):
                return flow_index, gnb.occasion[0].start_ms + _UNREPORTED_BUDGET_FRACTION * flow.latency_ms
    return link.retx_flow_index, link.retx_deadline_ms


@inline_kernel
def get_slot_ticks(gnb: GnbState) -> int:
    """Return the duration of a slot of the occasion's numerology.

    :param gnb: The gNB's state.
    """
    return gnb.config[0].ticks_per_ms >> gnb.occasion[0].numerology


@inline_kernel
def get_harq_rtt_slots(gnb: GnbState) -> float:
    """Return the time from the occasion's shortest grant to its earliest retransmission, in the carrier's slots.

    :param gnb: The gNB's state.
    """
    return gnb.times[gnb.occasion[0].first_time_index].harq_rtt_ticks / gnb.config[0].ticks_per_slot


@inline_kernel
def estimate_slot_re_per_prb(gnb: GnbState) -> float:
    """Return the resource elements of one PRB in the occasion's whole slot, at the overhead of its longest grant.

    :param gnb: The gNB's state.
    """
    time = gnb.times[gnb.occasion[0].end_time_index - 1]
    return time.re_per_prb / time.prb_weight


@inline_kernel
def estimate_retx_service_time_slots(gnb: GnbState, link_index: int) -> float:
    """Return the time that the whole carrier needs for a link's pending retransmission, in the occasion's slots.

    :param gnb: The gNB's state.
    :param link_index: A link with a pending retransmission.
    """
    link = gnb.links[link_index]
    re_count = link.retx_re_count * gnb.flows[link.retx_flow_index].repetitions
    return re_count / (gnb.occasion[0].prb_count * estimate_slot_re_per_prb(gnb))


@inline_kernel
def compute_risk_threshold_slots(gnb: GnbState, backlog_slots: float) -> float:
    """Return the slack below which a flow is at risk of missing its SLA, so that its `priority` takes effect.

    :param gnb: The gNB's state.
    :param backlog_slots: The time that the whole carrier needs for all data that is due, in the occasion's slots.
    :return: A time in the carrier's slots, as a slack is.
    """
    backlog_ticks = backlog_slots * get_slot_ticks(gnb)
    backlog_term = _RISK_BACKLOG_FACTOR * backlog_ticks / gnb.config[0].ticks_per_slot
    return backlog_term + _RISK_HARQ_RTT_COUNT * get_harq_rtt_slots(gnb)


@kernel
def exceeds_link_capacity(gnb: GnbState, flow_index: int) -> bool:
    """Return whether a flow's queue has built up faster than the whole carrier could serve it.

    Its SLA then fails whatever the other flows give up, so its `priority` does not take effect.

    :param gnb: The gNB's state.
    :param flow_index: A flow of a link of the occasion.
    """
    flow = gnb.flows[flow_index]
    link = gnb.links[flow.link_index]
    age_ms = gnb.occasion[0].start_ms - gnb.packets[flow_index, 0].arrival_ms
    if not has_deadline(flow) or age_ms < _MIN_OVERLOAD_AGE_FRACTION * flow.latency_ms:
        return False
    period_re_count = 0
    for tdd_slot in gnb.tdd_slots[:, link.direction]:
        period_re_count += tdd_slot.re_per_prb * gnb.config[0].prb_count
    re_per_ms = period_re_count / (len(gnb.tdd_slots) * gnb.config[0].slot_ms)
    bits_per_ms = re_per_ms * link.layers * link.mean_efficiency / EFFICIENCY_STEPS / flow.repetitions
    return flow.queued_bits > bits_per_ms * age_ms


@inline_kernel
def compute_flow_slack_slots(gnb: GnbState, flow: FlowState, due_time_ms: float) -> float:
    """Return the result of `compute_slack_slots` for a flow, whose block is decoded only after its last repetition.

    :param gnb: The gNB's state.
    :param flow: The flow's state.
    :param due_time_ms: An absolute time, which may be infinite.
    """
    _, delay_ticks = find_last_repetition(gnb, gnb.occasion[0].first_time_index, flow.repetitions)
    return compute_slack_slots(gnb, due_time_ms - delay_ticks / gnb.config[0].ticks_per_ms)


@inline_kernel
def find_last_repetition(gnb: GnbState, time_index: int, repetitions: int) -> tuple[int, int]:
    """Return the time allocation of a grant's last repetition, and the ticks from the start of its first one to it.

    :param gnb: The gNB's state.
    :param time_index: The time allocation of the first repetition.
    :param repetitions: Their number.
    """
    delay_ticks = 0
    for _ in range(repetitions - 1):
        delay_ticks += gnb.times[time_index].repetition_ticks
        time_index = gnb.times[time_index].repetition_index
    return time_index, delay_ticks


@kernel
def count_timely_tx(gnb: GnbState, flow: FlowState, time_index: int, wait_ticks: int, deadline_ms: float) -> int:
    """Return how many HARQ transmissions of a transport block would be delivered by a deadline.

    :param gnb: The gNB's state.
    :param flow: The flow whose data it holds.
    :param time_index: The time allocation of its first transmission.
    :param wait_ticks: From the start of the occasion's grants to that transmission.
    :param deadline_ms: An absolute time, which may be infinite.
    """
    config = gnb.config[0]
    remaining_ticks = deadline_ms * config.ticks_per_ms + _ROUNDING_TICKS - gnb.occasion[0].start_tick - wait_ticks
    for tx_count in range(config.max_retransmissions + 1):
        time_index, delay_ticks = find_last_repetition(gnb, time_index, flow.repetitions)
        time = gnb.times[time_index]
        if delay_ticks + time.delivery_ticks > remaining_ticks:
            return tx_count
        remaining_ticks -= delay_ticks + time.harq_rtt_ticks
        time_index = time.retx_index
    return config.max_retransmissions + 1


@inline_kernel
def count_tx_opportunities(gnb: GnbState, grants: SlotGrants, flow: FlowState, deadline_ms: float) -> float:
    """Return `count_timely_tx` at the length of a flow's grant. If even the first one is late, all of them count.

    :param gnb: The gNB's state.
    :param grants: The grants so far.
    :param flow: A flow of the occasion.
    :param deadline_ms: An absolute time, which may be infinite.
    """
    tx_count = count_timely_tx(gnb, flow, grants.links[flow.link_index].time_index, 0, deadline_ms)
    return float(tx_count if tx_count else gnb.config[0].max_retransmissions + 1)


@inline_kernel
def needs_best_prbs(flow: FlowState, tx_count: float) -> bool:
    """Return whether a flow's packet cannot risk a weaker sub-band, whose CQI may hide a fade.

    :param flow: The flow's state.
    :param tx_count: The result of `count_tx_opportunities` for that packet.
    """
    return tx_count == 1 and flow.reliability >= _STRICT_RELIABILITY


@inline_kernel
def _compute_gbr_lead_ms(gnb: GnbState, flow: FlowState) -> float:
    """Return how long a GBR flow could go without a grant and still have had its rate since the start."""
    served_ms = (flow.granted_bits - flow.harq_dropped_bits - flow.overhead_bits) / (
        BITS_PER_MS_PER_MBPS * flow.rate_mbps
    )
    return served_ms - gnb.occasion[0].start_ms
