"""The QoS weights by which 5G-LENA and srsRAN multiply a UE's PF metric. Only flows with pending bits count."""

import numpy as np

from sb3_nr._jit.decorators import inline_kernel
from sb3_nr._jit.records import RecordArray
from sb3_nr.mac.gnb_state import BITS_PER_MS_PER_MBPS, GnbState
from sb3_nr.mac.resource_grid import SlotGrants
from sb3_nr.nr.tdd import UL
from sb3_nr.schedulers.cell.average_rate import PF_WINDOW_SLOTS, AverageRate, update_average_rate

# From 5G-LENA's QoS scheduler
LENA_WINDOW_SLOTS = 99.0
_LENA_PRIORITY_BASE = 100  # a flow's weight is this minus its priority
_LENA_MIN_WEIGHT = 1  # 5G-LENA asserts a positive weight, so a priority above 99 counts as 99
_LENA_LATE_SLACK_MS = 0.1  # replaces the slack of a packet that is past its deadline
# From srsRAN's QoS scheduler
_SRSRAN_MAX_PRIORITY = 127
_SRSRAN_MAX_ARP = 15  # the lowest allocation and retention priority. A scenario has no ARP, so all flows get this one
_SRSRAN_PRIORITY_RANGE = _SRSRAN_MAX_PRIORITY * _SRSRAN_MAX_ARP + 1


@inline_kernel
def compute_lena_weight(gnb: GnbState, grants: SlotGrants, link_index: int) -> float:
    """Compute 5G-LENA's weight: the sum over a downlink's flows, or that of an uplink's highest priority.

    :param gnb: The gNB's state.
    :param grants: The grants so far.
    :param link_index: The link.
    """
    link = gnb.links[link_index]
    link_weight = 0.0
    for flow_index in range(link.first_flow_index, link.end_flow_index):
        if not grants.flows[flow_index].pending_bits:
            continue
        flow = gnb.flows[flow_index]
        flow_weight = float(max(_LENA_PRIORITY_BASE - flow.priority, _LENA_MIN_WEIGHT))
        if link.direction == UL:
            link_weight = max(link_weight, flow_weight)
            continue
        if flow.is_delay_critical:
            slack_ms = flow.latency_ms - _get_hol_delay_ms(gnb, grants, flow_index)
            flow_weight *= flow.latency_ms / (slack_ms if slack_ms > 0 else _LENA_LATE_SLACK_MS)
        link_weight += flow_weight
    return link_weight


@inline_kernel
def compute_srsran_weights(
    gnb: GnbState, grants: SlotGrants, flow_rates: RecordArray[AverageRate], link_index: int
) -> tuple[float, float]:
    """Compute srsRAN's weights. Its delay weight covers flows of every resource type, but only in the downlink.

    :param gnb: The gNB's state.
    :param grants: The grants so far.
    :param flow_rates: The average rate of each flow.
    :param link_index: The link.
    :return: The GBR weight, which exceeds 1 while the guaranteed rates are not reached, and the product of all weights.
    """
    link = gnb.links[link_index]
    gbr_weight = 0.0
    delay_weight = 0.0
    min_priority = _SRSRAN_MAX_PRIORITY
    for flow_index in range(link.first_flow_index, link.end_flow_index):
        if not grants.flows[flow_index].pending_bits:
            continue
        flow = gnb.flows[flow_index]
        average_bits_per_slot = update_average_rate(
            flow_rates[flow_index], flow.granted_bits, gnb.occasion[0].pxsch_slot, PF_WINDOW_SLOTS
        )
        gbr_weight += BITS_PER_MS_PER_MBPS * flow.rate_mbps * gnb.config[0].slot_ms / average_bits_per_slot
        if link.direction != UL:
            delay_weight += np.floor(_get_hol_delay_ms(gnb, grants, flow_index)) / flow.latency_ms
        min_priority = min(min_priority, flow.priority)
    priority_weight = 1 - min_priority * _SRSRAN_MAX_ARP / _SRSRAN_PRIORITY_RANGE
    return gbr_weight, (gbr_weight if gbr_weight else 1.0) * (delay_weight if delay_weight else 1.0) * priority_weight


@inline_kernel
def _get_hol_delay_ms(gnb: GnbState, grants: SlotGrants, flow_index: int) -> float:
    return max(gnb.occasion[0].start_ms - grants.flows[flow_index].hol_arrival_ms, 0.0)
