"""RLC: fills a transport block with each flow's data and, in acknowledged mode, retransmits what HARQ gives up.

A flow's part of a block has at most one retransmitted range of bits and one new range. Each of them takes a segment
header unless it starts with a new packet, whose headers are part of the queue.
"""

import math

from sb3_nr._jit.decorators import inline_kernel, kernel
from sb3_nr.cell.queues import compute_expiry_ms, dequeue_bits, get_arrival_ms, get_head_header_bits, record_delivery
from sb3_nr.cell.state import SduSegment, SimState
from sb3_nr.mac.gnb_state import GnbState

_REASSEMBLY_MS = 20.0  # t-Reassembly, after which the receiver reports a gap (TS 38.322 5.2.3.2.4); srsRAN's default


@inline_kernel
def get_due_retx_bits(sim: SimState, flow_index: int, time_ms: float) -> int:
    """Return the bits of a flow's oldest lost range with their header, or 0 unless a status report has named it.

    :param sim: The simulator's state.
    :param flow_index: The flow.
    :param time_ms: The current time.
    """
    if sim.buffers[flow_index].lost_range_count == 0:
        return 0
    lost_range = sim.lost_ranges[flow_index, 0]
    if lost_range.due_ms > time_ms:
        return 0
    return lost_range.end_bit - lost_range.start_bit + sim.queues.flows[flow_index].segment_header_bits


@inline_kernel
def get_hol_arrival_ms(sim: SimState, flow_index: int, time_ms: float) -> float:
    """Return the arrival time of the data that a flow sends next.

    :param sim: The simulator's state.
    :param flow_index: A flow with queued bits or a due lost range.
    :param time_ms: The current time, which is the result for a full buffer.
    """
    if get_due_retx_bits(sim, flow_index, time_ms):
        return sim.lost_ranges[flow_index, 0].arrival_ms
    return get_arrival_ms(sim.queues, flow_index, sim.queues.flows[flow_index].dequeued_bits, time_ms)


@inline_kernel
def assign_retx_range(sim: SimState, flow_index: int, segment: SduSegment, time_ms: float) -> int:
    """Give a new transport block as much of a flow's due lost range as its granted bits hold.

    :param sim: The simulator's state.
    :param flow_index: The flow.
    :param segment: The flow's part of the block, with its `granted_bits`.
    :param time_ms: The current time.
    :return: The granted bits that this takes.
    """
    segment.retx_start_bit = 0
    segment.retx_end_bit = 0
    used_bits = min(get_due_retx_bits(sim, flow_index, time_ms), segment.granted_bits)
    data_bits = used_bits - sim.queues.flows[flow_index].segment_header_bits
    if data_bits <= 0:
        return 0
    lost_ranges = sim.lost_ranges[flow_index]
    segment.retx_start_bit = lost_ranges[0].start_bit
    segment.retx_end_bit = segment.retx_start_bit + data_bits
    lost_ranges[0].start_bit = segment.retx_end_bit
    if lost_ranges[0].start_bit == lost_ranges[0].end_bit:
        sim.buffers[flow_index].lost_range_count -= 1
        for range_index in range(sim.buffers[flow_index].lost_range_count):
            lost_ranges[range_index] = lost_ranges[range_index + 1]
    return used_bits


@kernel
def fill_transport_block(sim: SimState, gnb: GnbState, link_index: int, harq_id: int) -> None:
    """Dequeue each flow's granted bits, and fill the rest of the block with newer data by priority.

    :param sim: The simulator's state.
    :param gnb: The gNB's state.
    :param link_index: The link.
    :param harq_id: The HARQ process of a new transport block.
    """
    link = gnb.links[link_index]
    harq = sim.harq_processes[link_index, harq_id]
    queues = sim.queues
    spare_bits = sim.harq_grants[link_index, harq_id].tbs_bits
    for flow_index in range(link.first_flow_index, link.end_flow_index):
        segment = sim.sdu_segments[flow_index, harq_id]
        segment.new_bits = min(segment.granted_bits - segment.retx_bits, get_sendable_bits(sim, flow_index))
        spare_bits -= segment.retx_bits + segment.new_bits

    harq.expiry_ms = 0.0
    for flow_index in range(link.first_flow_index, link.end_flow_index):
        segment = sim.sdu_segments[flow_index, harq_id]
        max_new_bits = min(get_sendable_bits(sim, flow_index), segment.max_bits - segment.retx_bits)
        extra_bits = max(min(max_new_bits - segment.new_bits, spare_bits), 0)
        spare_bits -= extra_bits
        segment.new_bits += extra_bits
        data_bits = max(segment.new_bits - get_head_header_bits(queues, flow_index), 0)
        segment.start_bit, segment.end_bit = dequeue_bits(queues, flow_index, data_bits)
        segment.payload_bits = 0
        newest_end_bit = segment.end_bit if data_bits else segment.retx_end_bit
        if newest_end_bit:
            harq.expiry_ms = max(harq.expiry_ms, compute_expiry_ms(queues, flow_index, newest_end_bit))


@inline_kernel
def get_sendable_bits(sim: SimState, flow_index: int) -> int:
    """Return the bits of a transport block that would empty a flow's queue.

    :param sim: The simulator's state.
    :param flow_index: The flow.
    """
    queue = sim.queues.flows[flow_index]
    if queue.enqueued_bits == queue.dequeued_bits:
        return 0
    return queue.enqueued_bits - queue.dequeued_bits + get_head_header_bits(sim.queues, flow_index)


@kernel
def deliver_segment(
    sim: SimState, flow_index: int, segment: SduSegment, delivery_ms: float, first_delivery_ms: float
) -> None:
    """Record the outcome of a flow's part of a transport block, and set its `payload_bits`.

    :param sim: The simulator's state.
    :param flow_index: The flow.
    :param segment: Its part of the block.
    :param delivery_ms: When the block was delivered, or infinity if its data is dropped.
    :param first_delivery_ms: When its first transmission would have been delivered.
    """
    queues = sim.queues
    if segment.retx_start_bit < segment.retx_end_bit:  # if it is late, then because of block errors
        segment.payload_bits += record_delivery(
            queues, flow_index, segment.retx_start_bit, segment.retx_end_bit, delivery_ms, 0.0
        )
    if segment.start_bit < segment.end_bit:
        segment.payload_bits += record_delivery(
            queues, flow_index, segment.start_bit, segment.end_bit, delivery_ms, first_delivery_ms
        )


@kernel
def handle_lost_segment(
    sim: SimState, gnb: GnbState, flow_index: int, segment: SduSegment, time_ms: float, first_delivery_ms: float
) -> None:
    """Keep for retransmission a flow's part of a block that HARQ has given up, or else drop it.

    :param sim: The simulator's state.
    :param gnb: The gNB's state.
    :param flow_index: The flow.
    :param segment: Its part of the block.
    :param time_ms: The end of the block's last transmission.
    :param first_delivery_ms: When its first transmission would have been delivered.
    """
    due_ms = time_ms + _REASSEMBLY_MS
    for start_bit, end_bit in ((segment.retx_start_bit, segment.retx_end_bit), (segment.start_bit, segment.end_bit)):
        if start_bit == end_bit:
            continue
        is_kept = sim.buffers[flow_index].is_acknowledged_mode != 0
        if is_kept and gnb.config[0].discard_late:
            is_kept = compute_expiry_ms(sim.queues, flow_index, end_bit) > due_ms
        if not (is_kept and _add_lost_range(sim, flow_index, start_bit, end_bit, due_ms)):
            record_delivery(sim.queues, flow_index, start_bit, end_bit, math.inf, first_delivery_ms)


@kernel
def _add_lost_range(sim: SimState, flow_index: int, start_bit: int, end_bit: int, due_ms: float) -> bool:
    """Append a range to a flow's list, or merge it with an adjacent one. Return False if the list is full."""
    buffer = sim.buffers[flow_index]
    lost_ranges = sim.lost_ranges[flow_index]
    for lost_range in lost_ranges[: buffer.lost_range_count]:
        # One status report names all that was lost while its timer ran.
        if lost_range.end_bit == start_bit and lost_range.due_ms > due_ms - _REASSEMBLY_MS:
            lost_range.end_bit = end_bit
            return True
    if buffer.lost_range_count == len(lost_ranges):
        return False
    lost_range = lost_ranges[buffer.lost_range_count]
    buffer.lost_range_count += 1
    lost_range.start_bit = start_bit
    lost_range.end_bit = end_bit
    lost_range.due_ms = due_ms
    lost_range.arrival_ms = get_arrival_ms(sim.queues, flow_index, start_bit, due_ms)
    return True
