"""The cost of a flow's missed SLA in one period, which NRQuota-v0 and NRPower-v0 subtract from their rewards."""

import math

from sb3_nr._jit.decorators import inline_kernel
from sb3_nr.cell.metrics.summary import MIN_RATE_FRACTION
from sb3_nr.cell.metrics.totals import FlowTotals
from sb3_nr.mac.gnb_state import BITS_PER_MS_PER_MBPS, RATE_GRACE_MS, FlowState

# The first axis of an array of the totals at both ends of a period.
PERIOD_START = 0
PERIOD_END = 1

_MAX_DEFICIT_S = 1.0  # the highest cost of a missed guaranteed rate


@inline_kernel
def compute_lateness(flow: FlowState, start: FlowTotals, end: FlowTotals) -> float:
    """Return a flow's fraction of late packets in a period, relative to the fraction that its SLA allows.

    :param flow: The flow's state.
    :param start: Its totals at the start of the period.
    :param end: Its totals at the end.
    """
    if flow.is_over_contract:
        return 0.0
    evaluated_packets = end.evaluated_packets - start.evaluated_packets
    return (end.late_packets - start.late_packets) / max(evaluated_packets, 1) / (1 - flow.reliability)


@inline_kernel
def compute_deficit_bits(flow: FlowState, start: FlowTotals, end: FlowTotals, time_ms: float) -> float:
    """Return the bits that a flow lacks of its guaranteed rate since the start of the run, or 0 if it meets the rate.

    :param flow: The flow's state.
    :param start: Its totals at the start of the period.
    :param end: Its totals at the end.
    :param time_ms: The end of the period.
    """
    required_bits = BITS_PER_MS_PER_MBPS * flow.rate_mbps * time_ms
    if not flow.is_full_buffer:
        required_bits = min(required_bits, end.arrived_bits)
        max_wait_ms = flow.latency_ms if flow.latency_ms < math.inf else RATE_GRACE_MS
        if end.hol_delay_ms <= max_wait_ms and end.dropped_bits == start.dropped_bits:
            return 0.0
    return max(MIN_RATE_FRACTION * required_bits - end.delivered_bits, 0.0)


@inline_kernel
def compute_sla_cost(flow: FlowState, lateness: float, deficit_bits: float) -> float:
    """Return log2(1 + `lateness`), plus the deficit in seconds at the guaranteed rate, up to 1.

    :param flow: The flow's state.
    :param lateness: The result of `compute_lateness`.
    :param deficit_bits: The result of `compute_deficit_bits`.
    """
    cost = math.log2(1 + lateness)
    if deficit_bits:
        cost += min(deficit_bits / (1e6 * flow.rate_mbps), _MAX_DEFICIT_S)
    return cost
