"""Sizes each link's configured grant (CG) to its traffic: its length, its occasions, its bits and its target BLER.

A CG whose traffic is periodic is aligned: it has the first opportunity after each packet.
"""

import math
from collections.abc import Sequence
from statistics import NormalDist

import numpy as np

from sb3_nr._jit.records import RecordArray
from sb3_nr.cell.queues import FlowQueue, count_header_bits
from sb3_nr.cell.state import ConfiguredGrant, FlowBuffer
from sb3_nr.link.traffic import TrafficSource
from sb3_nr.mac.gnb_state import BITS_PER_MS_PER_MBPS, FlowState, GnbState, LinkState
from sb3_nr.mac.link_adaptation import compute_initial_olla_offset_db
from sb3_nr.mac.occasion_table import OccasionTable, Recurrence
from sb3_nr.nr.carrier import SYMBOLS_PER_SLOT
from sb3_nr.scenario import Scenario

_MAX_UNALIGNED_BITS = 1600  # per occasion, unless the traffic's mean rate needs more
_LATE_BUDGET_FRACTION = 0.1  # of 1 - `reliability`, since a fade is deeper than a Gaussian in dB, and outlasts HARQ
_ROUNDING = 1e-9


def build_configured_grants(
    scenario: Scenario,
    gnb: GnbState,
    occasion_table: OccasionTable,
    queues: RecordArray[FlowQueue],
    buffers: RecordArray[FlowBuffer],
    sources: Sequence[TrafficSource],
    stagger_indices: np.ndarray,
    warmup_ms: float,
) -> RecordArray[ConfiguredGrant]:
    """Create each link's CG. A flow that exceeds its contract gets none, since it would bypass the scheduler.

    :param scenario: The scenario.
    :param gnb: The gNB's state.
    :param occasion_table: The scenario's occasion table.
    :param queues: The queue of each flow.
    :param buffers: The buffer of each flow, whose CG fields this function sets.
    :param sources: The traffic source of each flow.
    :param stagger_indices: `RunSeeds.stagger_indices`.
    :param warmup_ms: The time from which the sources' phases count.
    :return: By link. That of a link without a CG is never due.
    """
    all_cgs = ConfiguredGrant.zeros(len(gnb.links), due_tick=-1, next_occasion_ms=math.inf)
    flow_indices_by_link: dict[int, list[int]] = {}
    for flow_index, scenario_index in enumerate(gnb.flows["scenario_index"].tolist()):
        is_configured = scenario.flows[scenario_index].sla.configured_grant and sources[flow_index].mean_mbps
        if is_configured and not gnb.flows[flow_index]["is_over_contract"]:
            flow_indices_by_link.setdefault(gnb.flows[flow_index]["link_index"], []).append(flow_index)

    for link_index, flow_indices in flow_indices_by_link.items():
        link = gnb.links[link_index]
        cg = all_cgs[link_index]
        recurrences = occasion_table.recurrences[link["numerology"], link["direction"]]
        processing_ms = queues["processing_ms"][flow_indices[0]]
        budget_ms = gnb.flows["latency_ms"][flow_indices].min() - processing_ms
        fitting = [recurrence for recurrence in recurrences if recurrence.count_transmissions(budget_ms) > 1]
        recurrence = fitting[-1] if fitting else recurrences[0]
        cg["nominal_symbols"] = recurrence.nominal_symbols
        cg["min_tdra_index"] = recurrence.min_tdra_index
        cg["next_occasion_ms"] = 0.0

        target_blers = []
        for flow_index in flow_indices:
            buffer = buffers[flow_index]
            flow = gnb.flows[flow_index]
            phase_ms = _set_occasions(scenario, link, flow, queues[flow_index], buffer, sources[flow_index])
            if phase_ms is None:
                phase_ms = stagger_indices[link["ue_index"]] * _get_interval_ms(scenario, link) - processing_ms
            buffer["cg_phase_ms"] = (phase_ms + warmup_ms) % buffer["cg_period_ms"]
            cg["required_bits"] += _compute_required_bits(queues[flow_index], buffer, sources[flow_index], recurrence)
            target_blers.append(_compute_target_bler(scenario, flow, recurrence, processing_ms))
        if target_bler := min(target_blers):
            cg["target_bler"] = target_bler
            cg["margin_std_count"] = -NormalDist().inv_cdf(target_bler)
            cg["olla_offset_db"] = compute_initial_olla_offset_db(link["mcs_table"], target_bler)
    return all_cgs


def _get_interval_ms(scenario: Scenario, link: LinkState) -> float:
    return 2.0 ** -link["numerology"] * scenario.pdcch_period_symbols / SYMBOLS_PER_SLOT


def _set_occasions(
    scenario: Scenario, link: LinkState, flow: FlowState, queue: FlowQueue, buffer: FlowBuffer, source: TrafficSource
) -> float | None:
    """Set the period and the bits of a flow's occasions, and return their phase if they are aligned."""
    packet_bits, packet_interval_ms = _describe_packets(queue, source)
    if source.phase_ms is not None:
        buffer["is_cg_aligned"] = True
        buffer["cg_bits"] = packet_bits
        buffer["cg_period_ms"] = packet_interval_ms
        return source.phase_ms
    interval_ms = _get_interval_ms(scenario, link)
    max_period_ms = min(packet_interval_ms, flow["latency_ms"] / 2, scenario.sr_period_slots * scenario.slot_ms / 2)
    period_ms = max(math.floor(max_period_ms / interval_ms + _ROUNDING), 1) * interval_ms
    mean_bits_per_period = packet_bits * period_ms / packet_interval_ms
    buffer["cg_bits"] = math.ceil(max(mean_bits_per_period, min(packet_bits, _MAX_UNALIGNED_BITS)))
    buffer["cg_period_ms"] = period_ms
    return None


def _describe_packets(queue: FlowQueue, source: TrafficSource) -> tuple[int, float]:
    """Return the mean bits of a flow's packets with their headers, and their mean interval in ms."""
    payload_bits = round(source.mean_packet_bits)
    packet_bits = payload_bits + count_header_bits(payload_bits, queue["packet_header_bits"])
    return packet_bits, source.mean_packet_bits / source.mean_mbps / BITS_PER_MS_PER_MBPS


def _compute_required_bits(queue: FlowQueue, buffer: FlowBuffer, source: TrafficSource, recurrence: Recurrence) -> int:
    """Return the bits for what arrives in the longest gap between opportunities, which may span several periods."""
    period_count = math.ceil(recurrence.max_gap_ms / buffer["cg_period_ms"] - _ROUNDING)
    packet_bits, packet_interval_ms = _describe_packets(queue, source)
    mean_bits = packet_bits * period_count * buffer["cg_period_ms"] / packet_interval_ms
    return max(buffer["cg_bits"], math.ceil(mean_bits - _ROUNDING))


def _compute_target_bler(scenario: Scenario, flow: FlowState, recurrence: Recurrence, processing_ms: float) -> float:
    """Return the BLER at which the transmissions that fit a flow's deadline reach its reliability."""
    if flow["latency_ms"] == math.inf:
        return flow["target_bler"]
    tx_count = min(recurrence.count_transmissions(flow["latency_ms"] - processing_ms), scenario.max_retransmissions + 1)
    residual_bler = _LATE_BUDGET_FRACTION * (1 - flow["reliability"])
    return min(flow["target_bler"], residual_bler ** (1 / max(tx_count, 1)))
