"""Each flow's running totals, with the one count of late packets. They are cheap enough for a reward in every slot."""

import math

import numpy as np

from sb3_nr._jit.decorators import inline_kernel, kernel
from sb3_nr._jit.records import Record, RecordArray
from sb3_nr.cell.queues import ROUNDING_MS, FlowQueue, Queues
from sb3_nr.cell.state import FlowCounters


class FlowTotals(Record):
    """One flow's totals since the start. A packet is overdue if it is outstanding past its deadline."""

    arrived_packets: int
    evaluated_packets: int  # delivered, dropped or overdue; 0 for a flow without a deadline
    late_packets: int  # delivered late, dropped or overdue; 0 for a flow without a deadline
    delivered_packets: int
    arrived_bits: int
    delivered_bits: int
    dropped_bits: int
    outstanding_bits: int  # queued or in flight
    prb_count: float
    delay_sum_ms: float  # of the delivered packets
    hol_delay_ms: float  # the current age of its oldest outstanding packet


@kernel
def compute_flow_totals(
    queues: Queues, counters: RecordArray[FlowCounters], time_ms: float, all_totals: RecordArray[FlowTotals]
) -> None:
    """Compute the totals of every flow.

    :param queues: The queues of the `SimState`.
    :param counters: Its counters.
    :param time_ms: The start of the current step.
    :param all_totals: The output, in the order of `GnbState.flows`.
    """
    for flow_index, queue in enumerate(queues.flows):
        totals = all_totals[flow_index]
        totals.late_packets, totals.evaluated_packets = _count_late_packets(
            queue, queue, queues.packets, time_ms, queue.enqueued_bits
        )
        totals.arrived_packets = queue.arrived_packets
        totals.delivered_packets = queue.delivered_packets
        totals.arrived_bits = queue.arrived_bits
        totals.delivered_bits = queue.delivered_bits
        totals.dropped_bits = queue.dropped_bits
        totals.outstanding_bits = queue.arrived_bits - queue.delivered_bits - queue.dropped_bits
        totals.prb_count = counters[flow_index].warmup_prb_count + counters[flow_index].prb_count
        totals.delay_sum_ms = queue.delay_sum_ms
        totals.hol_delay_ms = 0.0
        if queue.oldest_index < queue.tail_index:
            totals.hol_delay_ms = time_ms - queues.packets[queue.oldest_index].arrival_ms


@kernel
def count_measured_late_packets(queues: Queues, time_ms: float, counts: np.ndarray) -> None:
    """Count each flow's late and evaluated packets as in `FlowTotals`, but without the packets of the warm-up.

    :param queues: The queues of the `SimState`.
    :param time_ms: The start of the current step.
    :param counts: The output, indexed by [flow, (late, evaluated)].
    """
    for flow_index, queue in enumerate(queues.flows):
        late_packets, evaluated_packets = _count_late_packets(
            queue, queue, queues.packets, time_ms, queue.enqueued_bits
        )
        warmup_late_packets, warmup_evaluated_packets = _count_late_packets(
            queue, queues.warmup_flows[flow_index], queues.packets, time_ms, queue.warmup_end_bit
        )
        counts[flow_index, 0] = late_packets - warmup_late_packets
        counts[flow_index, 1] = evaluated_packets - warmup_evaluated_packets


@inline_kernel
def _count_late_packets(
    queue: FlowQueue, sums: FlowQueue, packets: np.ndarray, time_ms: float, end_bit: int
) -> tuple[int, int]:
    """Count the late and the evaluated packets of `queue` up to `end_bit`, whose known outcomes are in `sums`."""
    if queue.latency_ms == math.inf:
        return 0, 0
    missing_packets = sums.dropped_packets + _count_overdue_packets(queue, packets, time_ms, end_bit)
    return sums.late_delivered_packets + missing_packets, sums.delivered_packets + missing_packets


@inline_kernel
def _count_overdue_packets(queue: FlowQueue, packets: np.ndarray, time_ms: float, end_bit: int) -> int:
    """Count a flow's packets up to `end_bit` that are past their deadline, and neither delivered nor dropped."""
    max_arrival_ms = time_ms - ROUNDING_MS - queue.latency_ms
    first_unsent_index = min(queue.head_index + 1, queue.tail_index)
    overdue_packets = 0
    for packet_index in range(queue.oldest_index, first_unsent_index):
        packet = packets[packet_index]
        if packet.end_bit > end_bit:
            return overdue_packets
        if packet.outstanding_bits > 0 and not packet.is_dropped and packet.arrival_ms <= max_arrival_ms:
            overdue_packets += 1

    # All packets behind the head are outstanding. An overloaded queue is long, so they are counted by binary search.
    low = first_unsent_index
    high = queue.tail_index
    while low < high:
        middle = (low + high) // 2
        if packets[middle].arrival_ms <= max_arrival_ms and packets[middle].end_bit <= end_bit:
            low = middle + 1
        else:
            high = middle
    return overdue_packets + low - first_unsent_index
