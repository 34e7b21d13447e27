"""The slicing paper's scores of a flow, and their summary over a window."""

import numpy as np

from sb3_nr._jit.decorators import inline_kernel, kernel
from sb3_nr._jit.records import RecordArray
from sb3_nr.slicing.grid.state import FlowState

METRIC_TAGS = (
    "sla/throughput_ratio_min",
    "sla/throughput_ratio_mean",
    "sla/throughput_ratio_max",
    "sla/latency_ratio_min",
    "sla/latency_ratio_mean",
    "sla/latency_ratio_max",
    "sla/met_share",
)
_THROUGHPUT_METRICS_OFFSET = METRIC_TAGS.index("sla/throughput_ratio_min")
_LATENCY_METRICS_OFFSET = METRIC_TAGS.index("sla/latency_ratio_min")
MET_FRACTION_INDEX = METRIC_TAGS.index("sla/met_share")


@inline_kernel
def compute_throughput_ratio(flow: FlowState) -> float:
    """Return the allocated over the required bits (the paper's O_thg, not capped), or 1 if none are required.

    :param flow: The flow's record.
    """
    return flow.allocated_bits / flow.required_bits if flow.required_bits else 1.0


@inline_kernel
def compute_latency_ratio(flow: FlowState) -> float:
    """Return the fraction of a flow's PRBs that end by its deadline (the paper's O_lat), or 0 if it has no PRBs.

    :param flow: The flow's record.
    """
    return (flow.prb_count - flow.late_prb_count) / flow.prb_count if flow.prb_count else 0.0


@inline_kernel
def is_sla_met(flow: FlowState) -> bool:
    """Return whether a flow has its required bits and no late PRB.

    :param flow: The flow's record.
    """
    return flow.allocated_bits >= flow.required_bits and flow.late_prb_count == 0


@kernel
def count_met_slas(flows: RecordArray[FlowState]) -> int:
    """Count the flows whose SLA is met.

    :param flows: The records of all flows.
    """
    met_count = 0
    for flow in flows:
        if is_sla_met(flow):
            met_count += 1
    return met_count


@kernel
def fill_flow_scores(
    flows: RecordArray[FlowState], throughput_ratios: np.ndarray, latency_ratios: np.ndarray, met: np.ndarray
) -> None:
    """Compute the scores of each flow.

    :param flows: The records of all flows.
    :param throughput_ratios: Receives each `compute_throughput_ratio`.
    :param latency_ratios: Receives each `compute_latency_ratio`.
    :param met: Receives each `is_sla_met`.
    """
    for flow_index in range(len(flows)):
        flow = flows[flow_index]
        throughput_ratios[flow_index] = compute_throughput_ratio(flow)
        latency_ratios[flow_index] = compute_latency_ratio(flow)
        met[flow_index] = is_sla_met(flow)


@kernel
def fill_metrics(flows: RecordArray[FlowState], metrics: np.ndarray) -> None:
    """Compute the metrics of a window.

    :param flows: The records of all flows.
    :param metrics: Receives one value for each of METRIC_TAGS.
    """
    for offset in (_THROUGHPUT_METRICS_OFFSET, _LATENCY_METRICS_OFFSET):
        min_ratio = np.inf
        ratio_sum = 0.0
        max_ratio = 0.0
        for flow in flows:
            ratio = compute_latency_ratio(flow) if offset == _LATENCY_METRICS_OFFSET else compute_throughput_ratio(flow)
            min_ratio = min(min_ratio, ratio)
            ratio_sum += ratio
            max_ratio = max(max_ratio, ratio)
        metrics[offset] = min_ratio
        metrics[offset + 1] = ratio_sum / len(flows)
        metrics[offset + 2] = max_ratio
    metrics[MET_FRACTION_INDEX] = count_met_slas(flows) / len(flows)
