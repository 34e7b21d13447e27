"""The observation, action mask and reward of NRQuota-v0, computed from the flow totals at the two ends of a period."""

import math
from typing import NamedTuple

import numpy as np

from sb3_nr._jit.decorators import inline_kernel, kernel
from sb3_nr._jit.records import Record, RecordArray, RecordMatrix
from sb3_nr.cell.metrics.totals import FlowTotals
from sb3_nr.envs.sla_cost import PERIOD_END, PERIOD_START, compute_deficit_bits, compute_lateness, compute_sla_cost
from sb3_nr.mac.gnb_state import LATEST_REPORT, GnbState
from sb3_nr.mac.link_adaptation import EFFICIENCY_STEPS
from sb3_nr.nr.mcs import MAX_CQI

# The features of one slice in the last period. An amount of data is given as the fraction of a period's PRBs that it
# would take at the mean reported spectral efficiency of its flow.
FEATURES = {
    "quota": "the fraction that the action set",
    "prb_fraction": "the fraction of the PRBs that it used",
    "throughput": "the data delivered",
    "offered": "the data that arrived; for a full buffer, its guaranteed rate",
    "buffer": "the data outstanding at the end, except in full buffers",
    "delay": "its packets' mean delay, relative to their deadline, or to the period if they have none",
    "late_fraction": "of its packets that were delivered, dropped or became overdue",
    "rate_deficit": "the data that its flows lack of their guaranteed rates since the start, divided by 10",
    "sla_missed_fraction": "of its flows with an SLA",
    "mean_cqi": "of the latest reports, divided by 15",
    "sla_flow_fraction": "its fraction of all flows with an SLA",
}
FEATURE_DTYPE = np.dtype([(name, np.float32) for name in FEATURES])
MAX_FEATURE_VALUE = 4.0

_DEFICIT_SCALE_PERIODS = 10
_MIN_BITS_PER_RE = 0.1  # keeps the features of a UE that is out of coverage finite
_MIN_DELAY_SCALE_MS = 1.0  # for the empty period before the first action


class PeriodClock(Record):
    """The timing of the current period."""

    period_slots: int
    start_slot: int
    end_slot: int  # less than `start_slot + period_slots` if the episode ends earlier
    max_lateness: float  # the multiple of a flow's allowed late fraction from which a period costs no more


class SliceCounts(Record):
    """The divisors of one slice's features."""

    flow_count: int
    sla_flow_count: int
    delivered_packets: int
    evaluated_packets: int


class PeriodState(NamedTuple):
    """The state of NRQuota-v0 beside that of the engine."""

    clock: RecordArray[PeriodClock]  # one element
    splits: np.ndarray  # [action, slice]; without rows if the actions are continuous
    has_flows: np.ndarray  # [direction, slice]
    totals: RecordMatrix[FlowTotals]  # [PERIOD_START or PERIOD_END, flow]
    features: np.ndarray  # [slice] of FEATURE_DTYPE, before clipping
    counts: RecordArray[SliceCounts]  # [slice]


@kernel
def evaluate_period(gnb: GnbState, period: PeriodState, action_mask: np.ndarray, observation: np.ndarray) -> float:
    """Write the observation and the action mask at the end of a period, and return the reward.

    :param gnb: The gNB's state.
    :param period: The period, with the totals at both of its ends.
    :param action_mask: The output by action.
    :param observation: The output by [slice, feature].
    """
    for slice_index, features in enumerate(period.features):
        features.prb_fraction = 0.0
        features.throughput = 0.0
        features.offered = 0.0
        features.buffer = 0.0
        features.delay = 0.0
        features.late_fraction = 0.0
        features.rate_deficit = 0.0
        features.sla_missed_fraction = 0.0
        features.mean_cqi = 0.0
        counts = period.counts[slice_index]
        counts.flow_count = 0
        counts.sla_flow_count = 0
        counts.delivered_packets = 0
        counts.evaluated_packets = 0
    total_cost = 0.0
    for flow_index in range(len(gnb.flows)):
        total_cost += _add_flow_to_slice(gnb, period, flow_index)

    sla_flow_count = period.counts["sla_flow_count"].sum()
    for slice_index, features in enumerate(period.features):
        counts = period.counts[slice_index]
        features.delay /= max(counts.delivered_packets, 1)
        features.late_fraction /= max(counts.evaluated_packets, 1)
        features.sla_missed_fraction /= max(counts.sla_flow_count, 1)
        features.mean_cqi /= counts.flow_count
        features.sla_flow_fraction = counts.sla_flow_count / max(sla_flow_count, 1)
    for flat_index, value in enumerate(period.features.view(np.float32)):
        observation.flat[flat_index] = min(value, MAX_FEATURE_VALUE)

    for action, split in enumerate(period.splits):
        action_mask[action] = 1
        for slice_index, fraction in enumerate(split):
            if fraction == 0 and period.counts[slice_index].evaluated_packets:
                action_mask[action] = 0
    return -total_cost / max(sla_flow_count, 1)


@inline_kernel
def _add_flow_to_slice(gnb: GnbState, period: PeriodState, flow_index: int) -> float:
    """Add a flow's terms to the sums in its slice's features and counts, and return its cost."""
    config = gnb.config[0]
    clock = period.clock[0]
    flow = gnb.flows[flow_index]
    link = gnb.links[flow.link_index]
    features = period.features[flow.slice_index]
    counts = period.counts[flow.slice_index]
    start = period.totals[PERIOD_START, flow_index]
    end = period.totals[PERIOD_END, flow_index]
    slot_count = clock.end_slot - clock.start_slot
    period_ms = slot_count * config.slot_ms
    has_deadline = flow.latency_ms < math.inf

    # The bits that the flow could get in this period on all PRBs of its direction
    tdd_data_slots = 0.0
    tdd_re_per_prb = 0.0
    for tdd_slot in gnb.tdd_slots[:, link.direction]:
        if tdd_slot.re_per_prb > 0:
            tdd_data_slots += 1
            tdd_re_per_prb += tdd_slot.re_per_prb
    prbs_per_tdd_slot = config.cell_count * config.prb_count * max(slot_count, 1) / len(gnb.tdd_slots)
    bits_per_re = max(link.mean_efficiency / EFFICIENCY_STEPS, _MIN_BITS_PER_RE)
    capacity_bits = prbs_per_tdd_slot * tdd_re_per_prb * link.layers * bits_per_re

    deficit_bits = compute_deficit_bits(flow, start, end, clock.end_slot * config.slot_ms)
    lateness = compute_lateness(flow, start, end)
    features.prb_fraction += (end.prb_count - start.prb_count) / (prbs_per_tdd_slot * tdd_data_slots)
    features.throughput += (end.delivered_bits - start.delivered_bits) / capacity_bits
    if flow.is_full_buffer:
        features.offered += 1e3 * flow.rate_mbps * period_ms / capacity_bits
    else:
        features.offered += (end.arrived_bits - start.arrived_bits) / capacity_bits
        features.buffer += end.outstanding_bits / capacity_bits
    delay_scale_ms = flow.latency_ms if has_deadline else max(period_ms, _MIN_DELAY_SCALE_MS)
    features.delay += (end.delay_sum_ms - start.delay_sum_ms) / delay_scale_ms
    features.late_fraction += end.late_packets - start.late_packets
    features.mean_cqi += gnb.cqi[flow.link_index, LATEST_REPORT].sum() / len(gnb.rbg_sizes) / MAX_CQI
    if deficit_bits or lateness > 1:
        features.sla_missed_fraction += 1
    counts.flow_count += 1
    if has_deadline or flow.rate_mbps > 0:
        counts.sla_flow_count += 1
    counts.delivered_packets += end.delivered_packets - start.delivered_packets
    counts.evaluated_packets += end.evaluated_packets - start.evaluated_packets
    features.rate_deficit += deficit_bits / capacity_bits / _DEFICIT_SCALE_PERIODS
    return compute_sla_cost(flow, min(lateness, clock.max_lateness), deficit_bits)
