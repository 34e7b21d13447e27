"""Buffer status: the gNB knows each downlink queue exactly, and each uplink queue as far as the UE has reported it.

A UE asks for an uplink grant with a scheduling request (SR), and each of its transport blocks then carries a buffer
status report (BSR), as in TS 38.321 5.4.4 and 5.4.5. A BSR gives each flow's remaining bits, rounded up to a level of
its table. It also gives the age of the flow's oldest data to 1 ms, as the delay status report of Release 18 does.
"""

import math

import numpy as np

from sb3_nr._jit.decorators import inline_kernel, kernel
from sb3_nr.cell.queues import get_head_header_bits
from sb3_nr.cell.rlc import get_due_retx_bits, get_hol_arrival_ms, get_sendable_bits
from sb3_nr.cell.state import FlowBuffer, SimState
from sb3_nr.mac.gnb_state import MAX_LISTED_PACKETS, GnbState
from sb3_nr.mac.resource_grid import SlotGrants
from sb3_nr.mac.transport_block import compute_mcs_and_tbs
from sb3_nr.nr.layer2 import LONG_BSR_LEVELS_BITS, SHORT_BSR_LEVELS_BITS
from sb3_nr.nr.power import AWAKE
from sb3_nr.nr.tdd import UL

# OpenAirInterface answers a scheduling request with this many PRBs of a whole slot. A shorter grant gets as many bits,
# since a smaller one would only delay the rest of the data until its BSR has arrived.
_SR_GRANT_PRBS = 5


@inline_kernel
def has_pending_data(sim: SimState, gnb: GnbState, flow_index: int, time_ms: float) -> bool:
    """Return whether the gNB knows of ungranted bits, a due configured grant or a scheduling request of a flow.

    :param sim: The simulator's state.
    :param gnb: The gNB's state, at an occasion of the flow's direction.
    :param flow_index: The flow.
    :param time_ms: The current time.
    """
    buffer = sim.buffers[flow_index]
    queue = sim.queues.flows[flow_index]
    if gnb.occasion[0].direction == UL and not queue.is_full_buffer:
        has_new_data = _count_reported_bits(buffer) > 0 or buffer.cg_due_count + buffer.sr_pending > 0
    else:
        has_new_data = queue.enqueued_bits > queue.dequeued_bits
    return has_new_data or get_due_retx_bits(sim, flow_index, time_ms) > 0


@kernel
def update_buffer_status(sim: SimState, gnb: GnbState, grants: SlotGrants, flow_index: int, time_ms: float) -> None:
    """Write a flow's `queued_bits` and its packet list to the gNB's state.

    :param sim: The simulator's state.
    :param gnb: The gNB's state.
    :param grants: The empty grants of the occasion, with the link's spectral efficiency set.
    :param flow_index: A flow for which `has_pending_data` is true.
    :param time_ms: The current time.
    """
    buffer = sim.buffers[flow_index]
    flow = gnb.flows[flow_index]
    retx_bits = get_due_retx_bits(sim, flow_index, time_ms)
    is_downlink = gnb.occasion[0].direction != UL
    if is_downlink and not flow.is_full_buffer and not retx_bits and _reuse_packet_list(sim, gnb, flow_index):
        return
    flow.queued_bits = 0
    flow.listed_packet_count = 0
    flow.is_sr_only = False
    buffer.listed_start_bit = -1
    if retx_bits:
        _list_bits(gnb, flow_index, retx_bits, sim.lost_ranges[flow_index, 0].arrival_ms)

    if flow.is_full_buffer:  # it has no packets, so its data counts as waiting since its last grant
        since_ms = (buffer.last_granted_slot + 1) * gnb.config[0].slot_ms
        _list_bits(gnb, flow_index, get_sendable_bits(sim, flow_index), since_ms)
    elif is_downlink:
        _list_packets(sim, gnb, flow_index)
    else:
        _list_bits(gnb, flow_index, _count_reported_bits(buffer), buffer.reported_arrival_ms)
        if buffer.cg_due_count:
            due_count = buffer.cg_due_count if buffer.is_cg_aligned else 1
            _list_bits(gnb, flow_index, due_count * buffer.cg_bits, _compute_cg_arrival_ms(buffer))
        elif buffer.sr_pending and flow.queued_bits == 0:
            flow.is_sr_only = True
            _list_bits(gnb, flow_index, _compute_sr_grant_bits(gnb, grants, flow.link_index), buffer.sr_arrival_ms)


@kernel
def get_known_backlog(sim: SimState, gnb: GnbState, flow_index: int) -> tuple[int, float]:
    """Return the ungranted bits of a flow that the gNB knows of, and when the oldest arrived, or else infinity.

    Unlike `update_buffer_status`, it needs no occasion and writes nothing.

    :param sim: The simulator's state, between two slots.
    :param gnb: The gNB's state.
    :param flow_index: The flow.
    :return: A full buffer has always waited. A scheduling request and a configured grant have a time, but no bits.
    """
    time_ms = sim.clock[0].step * gnb.config[0].slot_ms
    buffer = sim.buffers[flow_index]
    queue = sim.queues.flows[flow_index]
    if queue.is_full_buffer:
        return queue.buffer_bits, -math.inf
    bit_count = get_due_retx_bits(sim, flow_index, time_ms)
    is_uplink = gnb.links[gnb.flows[flow_index].link_index].direction == UL
    if not is_uplink:
        bit_count += queue.enqueued_bits - queue.dequeued_bits
    arrival_ms = get_hol_arrival_ms(sim, flow_index, time_ms) if bit_count else math.inf
    if is_uplink and _count_reported_bits(buffer):
        bit_count += _count_reported_bits(buffer)
        arrival_ms = min(arrival_ms, buffer.reported_arrival_ms)
    if buffer.sr_pending:
        arrival_ms = min(arrival_ms, buffer.sr_arrival_ms)
    if buffer.cg_bits and _compute_cg_arrival_ms(buffer) <= time_ms:
        arrival_ms = min(arrival_ms, _compute_cg_arrival_ms(buffer))
    return bit_count, arrival_ms


@kernel
def attach_bsr(sim: SimState, gnb: GnbState, link_index: int, harq_id: int) -> None:
    """Add to an uplink transport block the report on what its UE still holds. It is a long BSR for several flows.

    :param sim: The simulator's state.
    :param gnb: The gNB's state.
    :param link_index: The link.
    :param harq_id: The HARQ process of a block that has just been filled.
    """
    link = gnb.links[link_index]
    time_ms = sim.clock[0].tick / gnb.config[0].ticks_per_ms
    backlogged_count = 0
    for queue in sim.queues.flows[link.first_flow_index : link.end_flow_index]:
        backlogged_count += queue.enqueued_bits > queue.dequeued_bits
    for flow_index in range(link.first_flow_index, link.end_flow_index):
        queue = sim.queues.flows[flow_index]
        segment = sim.sdu_segments[flow_index, harq_id]
        sim.buffers[flow_index].bsr_sent_bits = queue.enqueued_bits
        segment.bsr_bits = 0
        if queue.head_index < queue.tail_index:
            levels_bits = LONG_BSR_LEVELS_BITS if backlogged_count > 1 else SHORT_BSR_LEVELS_BITS
            segment.bsr_bits = _round_up_to_level(levels_bits, get_sendable_bits(sim, flow_index))
            age_ms = math.floor(time_ms - sim.queues.packets[queue.head_index].arrival_ms) + 0.5
            segment.bsr_arrival_ms = time_ms - age_ms


@inline_kernel
def handle_bsr(sim: SimState, gnb: GnbState, link_index: int, harq_id: int) -> None:
    """Give the gNB the BSR of an uplink block that is decoded, unless it has a later one, or lose it with the block.

    :param sim: The simulator's state.
    :param gnb: The gNB's state.
    :param link_index: The link.
    :param harq_id: The HARQ process that is being released.
    """
    harq = sim.harq_processes[link_index, harq_id]
    ue_link = sim.links[link_index]
    if harq.first_delivery_ms < ue_link.bsr_time_ms:
        return
    for flow_index in range(gnb.links[link_index].first_flow_index, gnb.links[link_index].end_flow_index):
        buffer = sim.buffers[flow_index]
        segment = sim.sdu_segments[flow_index, harq_id]
        if harq.is_decoded:
            ue_link.bsr_time_ms = harq.first_delivery_ms
            buffer.reported_end_bits = segment.bsr_base_bits + segment.bsr_bits
            buffer.reported_arrival_ms = segment.bsr_arrival_ms
        else:  # the UE may send another scheduling request
            buffer.bsr_sent_bits = 0


@kernel
def handle_scheduling_requests(sim: SimState, gnb: GnbState) -> None:
    """Let each UE with an SR opportunity request a grant for its unreported data, unless its cell sleeps.

    :param sim: The simulator's state, at the end of a slot with uplink symbols.
    :param gnb: The gNB's state.
    """
    slot = sim.clock[0].step
    period_slots = sim.config[0].sr_period_slots
    for link_index in range(sim.first_link_indices[UL, 0], sim.first_link_indices[UL, -1]):
        ue_link = sim.links[link_index]
        if ue_link.next_sr_slot > slot or sim.sleeps[gnb.links[link_index].cell_index].state != AWAKE:
            continue
        ue_link.next_sr_slot += period_slots * (1 + (slot - ue_link.next_sr_slot) // period_slots)
        if ue_link.unsent_tb_count:
            continue  # that transport block will carry a BSR
        for flow_index in range(gnb.links[link_index].first_flow_index, gnb.links[link_index].end_flow_index):
            queue = sim.queues.flows[flow_index]
            buffer = sim.buffers[flow_index]
            if queue.is_full_buffer or buffer.sr_pending or buffer.cg_bits:
                continue
            has_unreported_bits = queue.enqueued_bits > max(buffer.bsr_sent_bits, queue.dequeued_bits)
            if has_unreported_bits and _count_reported_bits(buffer) == 0:
                buffer.sr_pending = True
                # The gNB knows only that the data arrived since the previous opportunity, so it takes the midpoint.
                buffer.sr_arrival_ms = (slot - period_slots / 2) * gnb.config[0].slot_ms


@inline_kernel
def _count_reported_bits(buffer: FlowBuffer) -> int:
    """Return the bits of an uplink flow's latest BSR that have had no grant."""
    return max(buffer.reported_end_bits - buffer.granted_new_bits, 0)


@inline_kernel
def _compute_cg_arrival_ms(buffer: FlowBuffer) -> float:
    """Return when the data arrives for the first occasion of a configured grant that has not been served."""
    return buffer.cg_phase_ms + (buffer.cg_occasion_count - buffer.cg_due_count) * buffer.cg_period_ms


@inline_kernel
def _list_bits(gnb: GnbState, flow_index: int, bit_count: int, arrival_ms: float) -> None:
    """Append bits to a flow's queue in the gNB's state, as one packet unless its list is full."""
    if bit_count <= 0:
        return
    flow = gnb.flows[flow_index]
    flow.queued_bits += bit_count
    if flow.listed_packet_count < MAX_LISTED_PACKETS:
        gnb.packets[flow_index, flow.listed_packet_count].arrival_ms = arrival_ms
        flow.listed_packet_count += 1
    gnb.packets[flow_index, flow.listed_packet_count - 1].end_bits = flow.queued_bits


@inline_kernel
def _list_packets(sim: SimState, gnb: GnbState, flow_index: int) -> None:
    """Append the packets of a downlink queue."""
    queue = sim.queues.flows[flow_index]
    flow = gnb.flows[flow_index]
    if queue.head_index == queue.tail_index:
        return
    if flow.queued_bits == 0:
        sim.buffers[flow_index].listed_start_bit = queue.dequeued_bits
    start_bit = queue.dequeued_bits - flow.queued_bits - get_head_header_bits(sim.queues, flow_index)
    listed_count = flow.listed_packet_count
    for packet_index in range(queue.head_index, queue.tail_index):
        if listed_count == MAX_LISTED_PACKETS:
            break
        packet = sim.queues.packets[packet_index]
        gnb.packets[flow_index, listed_count].end_bits = packet.end_bit - start_bit
        gnb.packets[flow_index, listed_count].arrival_ms = packet.arrival_ms
        listed_count += 1
    flow.listed_packet_count = listed_count
    flow.queued_bits = queue.enqueued_bits - start_bit
    gnb.packets[flow_index, listed_count - 1].end_bits = flow.queued_bits


@inline_kernel
def _reuse_packet_list(sim: SimState, gnb: GnbState, flow_index: int) -> bool:
    """Keep the list of a downlink queue if it has the same packets, which saves a pass over a long queue."""
    queue = sim.queues.flows[flow_index]
    flow = gnb.flows[flow_index]
    if sim.buffers[flow_index].listed_start_bit != queue.dequeued_bits:
        return False
    if flow.listed_packet_count < min(queue.tail_index - queue.head_index, MAX_LISTED_PACKETS):
        return False
    flow.queued_bits = get_sendable_bits(sim, flow_index)
    gnb.packets[flow_index, flow.listed_packet_count - 1].end_bits = flow.queued_bits
    return True


@inline_kernel
def _compute_sr_grant_bits(gnb: GnbState, grants: SlotGrants, link_index: int) -> int:
    grant = grants.links[link_index]
    prb_count = min(_SR_GRANT_PRBS, gnb.occasion[0].prb_count)
    mcs, _ = compute_mcs_and_tbs(gnb, grants, link_index, prb_count, prb_count * grant.wideband_efficiency)
    return gnb.tables.tbs_bits[grant.profile_index, gnb.config[0].sr_tdra_index, mcs, prb_count]


@inline_kernel
def _round_up_to_level(levels_bits: np.ndarray, bit_count: int) -> int:
    """Bisect for the lowest level that holds `bit_count`, or else return the highest."""
    low = 0
    high = len(levels_bits) - 1
    while low < high:
        middle = (low + high) // 2
        if levels_bits[middle] >= bit_count:
            high = middle
        else:
            low = middle + 1
    return levels_bits[low]
