"""The FIFO packet queue of each flow, with tail drop, and the counts of delivered, late and dropped packets.

The bits that enter a flow's queue are numbered from 0, so the flow's part of a transport block is a range of bit
offsets. `dequeue_bits` returns that range at the first transmission, and `record_delivery` takes it once the block is
decoded or dropped. In between, its bits are in flight. Bits that are queued or in flight are outstanding.

A packet's headers are part of that numbering, spread evenly over the packet. All counters count payload.

The bits that are outstanding at the end of a warm-up are its backlog. They are served like any others.
"""

import math
from typing import NamedTuple

import numpy as np
from numba.extending import register_jitable

from sb3_nr._jit.arithmetic import ceil_div
from sb3_nr._jit.decorators import inline_kernel, kernel
from sb3_nr._jit.numba_internals import NO_RUNTIME_OPTIONS
from sb3_nr._jit.records import Bool, Flag, Int32, Record, RecordArray
from sb3_nr._jit.state_tuple import state_tuple
from sb3_nr.cell.delay_histogram import DELAY_BIN_COUNT, get_delay_bin
from sb3_nr.link.traffic import Arrivals, check_packet_limit
from sb3_nr.nr.layer2 import MAX_SHORT_PDU_BITS, MTU_BITS

ROUNDING_MS = 1e-9  # the tolerance of time comparisons: a packet that is this much past its deadline is not late
_SHORT_SUBHEADER_BITS = 16  # the part of `packet_header_bits` that is not in the RLC PDU


class FlowQueue(Record):
    """The queue of one flow, and its counters since the start."""

    buffer_bits: int  # the capacity
    latency_ms: float  # infinite without a deadline
    is_full_buffer: Flag  # it has no packets, and is refilled with as many bits as are dequeued
    packet_header_bits: int  # as in `sb3_nr.nr.layer2.HeaderSizes`
    segment_header_bits: int
    processing_ms: float  # the sender's time from a packet's arrival until it can be sent

    # Indices into `Queues.packets`, in ascending order
    start_index: int  # the first packet that is stored for this flow
    oldest_index: int  # the oldest packet with outstanding bits
    head_index: int  # the oldest packet with queued bits
    tail_index: int  # one past the newest packet
    # Indices into `Queues.arrivals`
    next_arrival_index: int
    end_arrival_index: int
    # Bit offsets
    enqueued_bits: int  # the end of the queue
    dequeued_bits: int  # the head of the queue
    warmup_end_bit: int  # the offset after the backlog, or 0 until a warm-up has ended

    unsent_packet_bits: int  # the payload of the packets from `head_index` on
    backlog_bits: int
    backlog_delivered_bits: int
    delay_max_ms: float  # of the delivered packets that arrived after the warm-up

    # The fields from here on are sums, from which `Queues.get_measured_flows` subtracts the part of the warm-up.
    arrived_bits: int
    delivered_bits: int
    dropped_bits: int
    arrived_packets: int
    delivered_packets: int
    dropped_packets: int
    late_delivered_packets: int  # the part of `delivered_packets` that missed the deadline
    overflow_packets: int  # the part of `dropped_packets` that found the buffer full
    harq_late_packets: int  # late or dropped, although their first transmission met the deadline
    delay_sum_ms: float  # of the delivered packets


class Packet(Record):
    """A packet in a queue. Its fields are narrow, since a queue can hold millions."""

    arrival_ms: float
    delivery_ms: float  # of its latest delivered bits; infinite once any are lost
    end_bit: int  # the offset after its last bit
    bits: Int32  # its payload
    header_bits: Int32
    outstanding_bits: Int32  # of its payload
    is_dropped: Bool


class Arrival(Record):
    """A packet that arrives in the current chunk."""

    arrival_ms: float
    bits: Int32
    is_overflow: Bool  # it found the buffer full


@state_tuple
class Queues(NamedTuple):
    """The queues of all flows."""

    flows: RecordArray[FlowQueue]
    warmup_flows: RecordArray[FlowQueue]  # the part of each flow's sums that is due to the arrivals of the warm-up
    packets: RecordArray[Packet]  # flow by flow
    arrivals: RecordArray[Arrival]  # the packets of the current chunk, flow by flow
    delay_counts: np.ndarray  # [flow, delay bin]: the delivered packets that arrived after the warm-up

    @classmethod
    def create(cls, flow_count: int, **settings: object) -> Queues:
        """Create queues that hold no packets.

        :param flow_count: The number of flows.
        :param settings: Each flow's values for the first fields of `FlowQueue`, such as `buffer_bits`.
        """
        flows = FlowQueue.zeros(flow_count, **settings)
        flows["enqueued_bits"] = np.where(flows["is_full_buffer"], flows["buffer_bits"], 0)
        return cls(
            flows=flows,
            warmup_flows=FlowQueue.zeros(len(flows)),
            packets=Packet.zeros(0),
            arrivals=Arrival.zeros(0),
            delay_counts=np.zeros((len(flows), DELAY_BIN_COUNT), np.int64),
        )

    def with_arrivals(self, arrivals: Arrivals) -> Queues:
        """Return the queues for the next chunk, without the packets before each flow's oldest outstanding one.

        :param arrivals: The packets of the next chunk. They follow those that are not enqueued yet.
        """
        flows = self.flows.copy()
        arrival_counts = flows["end_arrival_index"] - flows["next_arrival_index"] + arrivals.packet_counts
        packet_count = int((flows["tail_index"] - flows["oldest_index"] + arrival_counts).sum())
        check_packet_limit(packet_count)
        new_arrivals = Arrival.zeros(int(arrival_counts.sum()))
        _merge_arrivals(flows, self.arrivals, arrivals, new_arrivals)
        packets = Packet.zeros(packet_count)
        _move_packets(flows, self.packets, packets)
        return self._replace(flows=flows, packets=packets, arrivals=new_arrivals)

    def end_warmup(self, time_ms: float) -> None:
        """Attribute all that has arrived before a time to the warm-up.

        :param time_ms: The current time, which must lie in the current chunk.
        """
        enqueue_arrivals(self, time_ms - ROUNDING_MS, False)
        flows = self.flows
        flows["warmup_end_bit"] = np.where(flows["is_full_buffer"], flows["dequeued_bits"], flows["enqueued_bits"])
        flows["backlog_bits"] = flows["arrived_bits"] - flows["delivered_bits"] - flows["dropped_bits"]
        flows["delay_max_ms"] = 0
        self.warmup_flows[:] = flows
        self.delay_counts[:] = 0

    def get_measured_flows(self) -> RecordArray[FlowQueue]:
        """Return a copy of `flows` whose sums cover only what arrived after the warm-up."""
        flows = self.flows.copy()
        names = flows.dtype.names or ()
        for name in names[names.index("arrived_bits") :]:
            flows[name] -= self.warmup_flows[name]
        return flows

    def get_outstanding_packets(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each flow's packets from its oldest outstanding one on, and the flow index of each packet.

        HARQ delivers out of order, so some of them may have no outstanding bits.
        """
        return self.get_packets(self.flows["oldest_index"], self.flows["tail_index"])

    def get_packets(self, start_indices: np.ndarray, end_indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return a copy of a range of each flow's packets, and the flow index of each packet.

        :param start_indices: For each flow, the index of the range's first packet.
        :param end_indices: For each flow, the index after the range's last packet.
        """
        counts = end_indices - start_indices
        output_offsets = counts.cumsum() - counts
        packet_indices = np.arange(counts.sum()) + np.repeat(start_indices - output_offsets, counts)
        return self.packets[packet_indices], np.repeat(np.arange(len(counts)), counts)


@kernel
def _merge_arrivals(
    flows: RecordArray[FlowQueue], old_arrivals: np.ndarray, arrivals: Arrivals, new_arrivals: RecordArray[Arrival]
) -> None:
    """Copy each flow's remaining arrivals and then its next ones to a new array, and update its indices."""
    source_index = 0
    new_index = 0
    for flow_index, queue in enumerate(flows):
        first_index = new_index
        for old_index in range(queue.next_arrival_index, queue.end_arrival_index):
            new_arrivals[new_index] = old_arrivals[old_index]
            new_index += 1
        for _ in range(arrivals.packet_counts[flow_index]):
            new_arrivals[new_index].arrival_ms = arrivals.times_ms[source_index]
            new_arrivals[new_index].bits = arrivals.bits[source_index]
            source_index += 1
            new_index += 1
        queue.next_arrival_index = first_index
        queue.end_arrival_index = new_index


@kernel
def _move_packets(flows: RecordArray[FlowQueue], old_packets: np.ndarray, new_packets: np.ndarray) -> None:
    """Copy each flow's outstanding packets to a new array, leaving space for its arrivals, and update its indices."""
    start_index = 0
    for queue in flows:
        shift = start_index - queue.oldest_index
        for packet_index in range(queue.oldest_index, queue.tail_index):
            new_packets[packet_index + shift] = old_packets[packet_index]
        queue.start_index = start_index
        queue.oldest_index = start_index
        queue.head_index += shift
        queue.tail_index += shift
        start_index = queue.tail_index + queue.end_arrival_index - queue.next_arrival_index


@register_jitable(forceinline=True, **NO_RUNTIME_OPTIONS)
def count_header_bits(payload_bits: int, packet_header_bits: int) -> int:
    """Return the header bits of a packet that is sent unsegmented.

    :param payload_bits: The size of the packet.
    :param packet_header_bits: As in `FlowQueue`. With 0, there are no headers.
    """
    if packet_header_bits == 0:
        return 0
    length_bits = 8 if payload_bits + packet_header_bits - _SHORT_SUBHEADER_BITS > MAX_SHORT_PDU_BITS else 0
    return ceil_div(payload_bits, MTU_BITS) * (packet_header_bits + length_bits)


@inline_kernel
def get_head_header_bits(queues: Queues, flow_index: int) -> int:
    """Return the segment header that the head of a queue needs, or 0 if it is the start of a packet.

    :param queues: The queues.
    :param flow_index: The flow.
    """
    queue = queues.flows[flow_index]
    if queue.head_index < queue.tail_index:
        is_segment = queue.dequeued_bits > _get_start_bit(queues.packets[queue.head_index])
        return queue.segment_header_bits if is_segment else 0
    return queue.segment_header_bits if queue.is_full_buffer else 0


@inline_kernel
def get_queued_payload_bits(queues: Queues, flow_index: int) -> int:
    """Return the payload that a queue of packets holds.

    :param queues: The queues.
    :param flow_index: The flow.
    """
    queue = queues.flows[flow_index]
    if queue.head_index == queue.tail_index:
        return 0
    return queue.unsent_packet_bits - _count_payload_bits(queues.packets[queue.head_index], queue.dequeued_bits)


@kernel
def enqueue_arrivals(queues: Queues, time_ms: float, awaits_processing: bool) -> None:
    """Enqueue the packets that have arrived. A packet that does not fit into its buffer is dropped whole.

    :param queues: The queues.
    :param time_ms: The current time.
    :param awaits_processing: Whether a packet is enqueued only `processing_ms` after its arrival.
    """
    for flow_index, queue in enumerate(queues.flows):
        while queue.next_arrival_index < queue.end_arrival_index:
            arrival = queues.arrivals[queue.next_arrival_index]
            if arrival.arrival_ms + (queue.processing_ms if awaits_processing else 0.0) > time_ms:
                break
            queue.next_arrival_index += 1
            queue.arrived_packets += 1
            queue.arrived_bits += arrival.bits
            max_queued_bits = queue.buffer_bits - arrival.bits
            if (
                queue.unsent_packet_bits > max_queued_bits
                and get_queued_payload_bits(queues, flow_index) > max_queued_bits
            ):
                arrival.is_overflow = True
                queue.dropped_bits += arrival.bits
                queue.dropped_packets += 1
                queue.overflow_packets += 1
            else:
                packet = queues.packets[queue.tail_index]
                packet.header_bits = count_header_bits(arrival.bits, queue.packet_header_bits)
                queue.enqueued_bits += arrival.bits + packet.header_bits
                queue.unsent_packet_bits += arrival.bits
                packet.arrival_ms = arrival.arrival_ms
                packet.end_bit = queue.enqueued_bits
                packet.bits = arrival.bits
                packet.outstanding_bits = arrival.bits
                queue.tail_index += 1


@inline_kernel
def dequeue_bits(queues: Queues, flow_index: int, max_bits: int) -> tuple[int, int]:
    """Remove bits from the head of a queue.

    :param queues: The queues.
    :param flow_index: The flow.
    :param max_bits: The maximum number of bits to remove.
    :return: The offset of the first removed bit, and the offset after the last.
    """
    queue = queues.flows[flow_index]
    start_bit = queue.dequeued_bits
    queue.dequeued_bits = min(start_bit + max_bits, queue.enqueued_bits)
    if queue.is_full_buffer:
        queue.enqueued_bits += queue.dequeued_bits - start_bit
        queue.arrived_bits += _count_stream_bits(queue, start_bit, queue.dequeued_bits)
    while queue.head_index < queue.tail_index and queues.packets[queue.head_index].end_bit <= queue.dequeued_bits:
        queue.unsent_packet_bits -= queues.packets[queue.head_index].bits
        queue.head_index += 1
    return start_bit, queue.dequeued_bits


@inline_kernel
def get_arrival_ms(queues: Queues, flow_index: int, bit_offset: int, default_ms: float) -> float:
    """Return the arrival time of a bit in flight.

    :param queues: The queues.
    :param flow_index: The flow.
    :param bit_offset: The offset of the bit.
    :param default_ms: The result for a full buffer, which has no packets.
    """
    if queues.flows[flow_index].is_full_buffer:
        return default_ms
    return queues.packets[_find_packet(queues, flow_index, bit_offset)].arrival_ms


@inline_kernel
def compute_expiry_ms(queues: Queues, flow_index: int, end_bit: int) -> float:
    """Return the time after which all of a range of bits in flight are late: the deadline of its last bit.

    :param queues: The queues.
    :param flow_index: The flow.
    :param end_bit: The offset after the range's last bit.
    """
    return get_arrival_ms(queues, flow_index, end_bit - 1, math.inf) + queues.flows[flow_index].latency_ms + ROUNDING_MS


@kernel
def record_delivery(
    queues: Queues, flow_index: int, start_bit: int, end_bit: int, delivery_ms: float, first_tx_end_ms: float
) -> int:
    """Record the outcome of a range of bits in flight, and return its payload.

    A packet is delivered with its last outstanding bit, and dropped if any of its bits is lost.

    :param queues: The queues.
    :param flow_index: The flow.
    :param start_bit: The offset of the range's first bit.
    :param end_bit: The offset after its last bit.
    :param delivery_ms: The time at which the bits were received, or infinity if they are lost.
    :param first_tx_end_ms: The end of their first transmission, or infinity if there was none.
    """
    if start_bit == end_bit:
        return 0
    queue = queues.flows[flow_index]
    is_delivered = delivery_ms < math.inf
    warmup_queue = queues.warmup_flows[flow_index]
    payload_bits = 0
    backlog_bits = 0
    if queue.is_full_buffer:
        payload_bits = _count_stream_bits(queue, start_bit, end_bit)
        if start_bit < queue.warmup_end_bit:
            backlog_bits = _count_stream_bits(queue, start_bit, min(end_bit, queue.warmup_end_bit))

    for packet_index in range(_find_packet(queues, flow_index, start_bit), queue.tail_index):
        packet = queues.packets[packet_index]
        if _get_start_bit(packet) >= end_bit:
            break
        packet_bits = _count_payload_bits(packet, end_bit) - _count_payload_bits(packet, start_bit)
        if packet_bits == 0:
            continue
        payload_bits += packet_bits
        if packet.end_bit <= queue.warmup_end_bit:
            backlog_bits += packet_bits
        packet.outstanding_bits -= packet_bits
        packet.delivery_ms = max(packet.delivery_ms, delivery_ms)
        if packet.is_dropped or (is_delivered and packet.outstanding_bits):
            continue
        packet.is_dropped = not is_delivered
        _count_packet(queue, packet, first_tx_end_ms)
        if packet.end_bit <= queue.warmup_end_bit:
            _count_packet(warmup_queue, packet, first_tx_end_ms)
        elif is_delivered:
            delay_ms = packet.delivery_ms - packet.arrival_ms
            queue.delay_max_ms = max(queue.delay_max_ms, delay_ms)
            queues.delay_counts[flow_index, get_delay_bin(delay_ms)] += 1

    while queue.oldest_index < queue.head_index and queues.packets[queue.oldest_index].outstanding_bits == 0:
        queue.oldest_index += 1
    if is_delivered:
        queue.delivered_bits += payload_bits
        queue.backlog_delivered_bits += backlog_bits
        warmup_queue.delivered_bits += backlog_bits
    else:
        queue.dropped_bits += payload_bits
        warmup_queue.dropped_bits += backlog_bits
    return payload_bits


@inline_kernel
def _get_start_bit(packet: Packet) -> int:
    return packet.end_bit - packet.bits - packet.header_bits


@inline_kernel
def _count_payload_bits(packet: Packet, end_bit: int) -> int:
    """Count the payload of a packet that lies before an offset."""
    bit_count = end_bit - _get_start_bit(packet)
    if bit_count <= 0:
        return 0
    if end_bit >= packet.end_bit:
        return packet.bits
    return bit_count * packet.bits // (packet.bits + packet.header_bits)


@inline_kernel
def _count_stream_bits(queue: FlowQueue, start_bit: int, end_bit: int) -> int:
    """Count the payload in a range of a full buffer, which consists of packets of the MTU's size."""
    payload_fraction = MTU_BITS / (MTU_BITS + count_header_bits(MTU_BITS, queue.packet_header_bits))
    return int(end_bit * payload_fraction) - int(start_bit * payload_fraction)


@inline_kernel
def _count_packet(queue: FlowQueue, packet: Packet, first_tx_end_ms: float) -> None:
    """Add a packet that has just been delivered or dropped to the sums of `queue`."""
    deadline_ms = packet.arrival_ms + queue.latency_ms + ROUNDING_MS
    if packet.delivery_ms > deadline_ms and first_tx_end_ms <= deadline_ms:
        queue.harq_late_packets += 1
    if packet.is_dropped:
        queue.dropped_packets += 1
    else:
        queue.delivered_packets += 1
        queue.delay_sum_ms += packet.delivery_ms - packet.arrival_ms
        if packet.delivery_ms > deadline_ms:
            queue.late_delivered_packets += 1


@kernel
def discard_expired_packets(queues: Queues, flow_index: int, earliest_delivery_ms: float) -> None:
    """Drop the queued packets that cannot meet their deadline.

    :param queues: The queues.
    :param flow_index: The flow.
    :param earliest_delivery_ms: The earliest time at which a transmission of the flow could end.
    """
    queue = queues.flows[flow_index]
    while queue.head_index < queue.tail_index:
        packet = queues.packets[queue.head_index]
        if packet.arrival_ms + queue.latency_ms + ROUNDING_MS >= earliest_delivery_ms:
            break
        start_bit, end_bit = dequeue_bits(queues, flow_index, packet.end_bit - queue.dequeued_bits)
        record_delivery(queues, flow_index, start_bit, end_bit, math.inf, math.inf)


@inline_kernel
def _find_packet(queues: Queues, flow_index: int, bit_offset: int) -> int:
    """Return the index of the packet that holds a bit in flight, by binary search."""
    queue = queues.flows[flow_index]
    low = queue.oldest_index
    high = min(queue.head_index, queue.tail_index - 1)
    while low < high:
        middle = (low + high) // 2
        if queues.packets[middle].end_bit > bit_offset:
            high = middle
        else:
            low = middle + 1
    return low
