"""One run of the capacity search: how long it takes, and what is kept of each slice."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from sb3_nr.cell.metrics.causes import Diagnosis
from sb3_nr.cell.metrics.summary import MIN_ALLOWED_LATE_PACKETS, RunMetrics
from sb3_nr.evaluation.measured_run import start_measured_run
from sb3_nr.evaluation.run_length import RunLength, compute_trace_length_s, resolve_run_length
from sb3_nr.link.traffic import TrafficSource, create_traffic_source
from sb3_nr.scenario import Scenario
from sb3_nr.scenario.ues import Flow
from sb3_nr.schedulers.user_code import SchedulerSpec

MAX_QUEUE_GROWTH = 0.005  # as a fraction of the bits that arrive in a run's second half
_MAX_RELIABILITY_DURATION_S = 6.0  # runs are extended up to this to resolve each flow's reliability
_PACKET_COUNT_MARGIN = 1.2  # on the packets that a reliability requires, since arrivals are random


class RunPlan(NamedTuple):
    """The length of the runs at one point."""

    length: RunLength
    duration_s: float  # the measured time: that of `length`, or twice that if each half replays the traces


class SliceSample(NamedTuple):
    """One slice in one run. The arrays have an element for each flow that has an SLA and offered data."""

    sla_flow_count: int  # including the flows that offered no data
    is_sla_met: np.ndarray
    is_rate_met: np.ndarray
    allowed_late_fraction: np.ndarray
    # [half of the run, flow]. They are 0 for a flow whose deadline is not enforced.
    late_packets: np.ndarray
    evaluated_packets: np.ndarray
    first_half_delay_ratios: np.ndarray  # the longest delay in the run's first half, over the enforced deadline
    queue_growth: float  # of the flows that meet their deadline, over their arrivals in the run's second half
    miss_diagnoses: Counter[Diagnosis]  # of the flows that miss their SLA
    growth_diagnoses: Counter[Diagnosis]  # of the flows that meet their deadline, if their queues grow


def list_sla_sources(scenario: Scenario, load: float) -> Iterator[tuple[Flow, TrafficSource]]:
    """Yield the first flow of each UE group and slice with an SLA, and a source that gives its mean rates.

    :param scenario: The scenario.
    :param load: Factor on all traffic.
    """
    for flow in scenario.flows:
        if (flow.sla.latency_ms or flow.sla.rate_mbps) and not flow.index_in_group:
            traffic = scenario.get_traffic(flow.sla).scale_load(load)
            yield flow, create_traffic_source(traffic, 0, np.random.default_rng(0))


def compute_packets_per_s(source: TrafficSource) -> float:
    """Return a source's mean packet rate.

    :param source: The source.
    """
    return 1e6 * source.mean_mbps / source.mean_packet_bits


def plan_run(scenario: Scenario, load: float, duration_s: float | None, warmup_s: float | None) -> RunPlan:
    """Apply the defaults of `simulate`, and extend the default duration where that resolves a flow's reliability.

    :param scenario: The scenario. The result does not depend on its counts.
    :param load: Factor on all traffic.
    :param duration_s: The requested duration, or None.
    :param warmup_s: The requested warm-up, or None.
    """
    length = resolve_run_length(scenario, duration_s, warmup_s, load)
    if duration_s is not None:
        return RunPlan(length, duration_s)
    required_durations_s = [
        round(_PACKET_COUNT_MARGIN * MIN_ALLOWED_LATE_PACKETS / (1 - flow.sla.reliability) / packets_per_s, 1)
        for flow, source in list_sla_sources(scenario, load)
        if flow.sla.latency_ms and (packets_per_s := compute_packets_per_s(source))
    ]
    affordable_durations_s = [time_s for time_s in required_durations_s if time_s <= _MAX_RELIABILITY_DURATION_S]
    length = length._replace(duration_s=max([length.duration_s, *affordable_durations_s]))
    may_pool = max(required_durations_s, default=0) > length.duration_s
    if may_pool and compute_trace_length_s(scenario, load) > length.duration_s / 2:
        # Pooled packets are counted on the second half alone, which must then cover the traces.
        return RunPlan(length, 2 * length.duration_s)
    return RunPlan(length, length.duration_s)


def measure_slices(
    scenario: Scenario, scheduler: SchedulerSpec, options: Mapping[str, Any], seed: int, load: float, plan: RunPlan
) -> dict[str, SliceSample]:
    """Simulate one run, and return a sample of each slice that has an SLA, by name.

    :param scenario: The scenario.
    :param scheduler: The scheduler, as for `simulate`.
    :param options: The scheduler's options.
    :param seed: The run's seed.
    :param load: Factor on all traffic.
    :param plan: The result of `plan_run`.
    """
    with start_measured_run(scenario, scheduler, options, seed, load, plan.length) as run:
        run.run_until(plan.duration_s / 2)
        halfway_metrics = run.engine.compute_metrics()
        run.run_until(plan.duration_s)
    metrics = run.engine.compute_metrics()
    return {
        name: _sample_slice(metrics, halfway_metrics, flow_indices)
        for name, flow_indices in metrics.flow_indices_by_slice.items()
        if metrics.has_sla[flow_indices].any()
    }


def _sample_slice(metrics: RunMetrics, halfway_metrics: RunMetrics, slice_flows: np.ndarray) -> SliceSample:
    """Summarize the flows with the indices `slice_flows`."""
    flows = slice_flows[metrics.is_evaluated[slice_flows]]
    is_enforced = metrics.is_deadline_enforced[flows]

    def split_into_halves(halfway_counts: np.ndarray, final_counts: np.ndarray) -> np.ndarray:
        return is_enforced * np.array([halfway_counts[flows], final_counts[flows] - halfway_counts[flows]])

    enforced_deadlines_ms = np.where(is_enforced, metrics.flow_states["latency_ms"][flows], np.inf)

    # A long deadline can hide an overload for a whole run, which then shows only in growing queues.
    on_time_flows = flows[is_enforced & metrics.is_sla_met[flows]]
    growth_bits = np.sum((metrics.outstanding_bits - halfway_metrics.outstanding_bits)[on_time_flows])
    arrived_bits = np.sum((metrics.queues["arrived_bits"] - halfway_metrics.queues["arrived_bits"])[on_time_flows])
    queue_growth = float(growth_bits / arrived_bits) if arrived_bits else 0.0

    return SliceSample(
        sla_flow_count=int(metrics.has_sla[slice_flows].sum()),
        is_sla_met=metrics.is_sla_met[flows],
        is_rate_met=metrics.is_rate_met[flows],
        allowed_late_fraction=metrics.allowed_late_fraction[flows],
        late_packets=split_into_halves(halfway_metrics.late_packets, metrics.late_packets),
        evaluated_packets=split_into_halves(halfway_metrics.evaluated_packets, metrics.evaluated_packets),
        first_half_delay_ratios=halfway_metrics.queues["delay_max_ms"][flows] / enforced_deadlines_ms,
        queue_growth=queue_growth,
        miss_diagnoses=metrics.causes.count_diagnoses(flows[~metrics.is_sla_met[flows]]),
        growth_diagnoses=metrics.causes.count_diagnoses(on_time_flows)
        if queue_growth > MAX_QUEUE_GROWTH
        else Counter(),
    )
