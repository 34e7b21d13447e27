"""Recomputes a result's metrics from the logs."""

import math

import numpy as np
import pytest

from recount.config import SYMBOLS_PER_SLOT, get_direction, get_slot_ticks, get_symbol_ticks, is_full_buffer
from recount.grid import count_units


def check_flow_metrics(run):
    end_ms = 1000 * run.result.duration_s
    for sla, row, flow_packets in list_flows(run):
        verify_flow_counts(sla, row, flow_packets)
        verify_flow_delays(row, flow_packets)

        is_reliability_met = True
        if "latency_ms" in sla:
            late_count, evaluated_count = count_late_packets(flow_packets, sla["latency_ms"], end_ms)
            assert row["late_share"] == approximate_ratio(late_count, evaluated_count)
            is_reliability_met = bool(late_count <= (1 - sla.get("reliability", 0.99)) * evaluated_count + 1e-9)
        if flow_packets.empty and not is_full_buffer(sla):
            assert row["met"] is None
        elif "rate_mbps" in sla:
            verify_rate_sla(run.config.document, sla, row, flow_packets, end_ms, is_reliability_met)
        else:
            assert row["met"] is (is_reliability_met if "latency_ms" in sla else None)


def check_cell_metrics(run):
    cell = run.result.cell
    met_flags = [row["met"] for row in run.result.flows if row["met"] is not None]
    assert cell["sla_met_share"] == approximate_ratio(sum(met_flags), len(met_flags))

    packet_counts = np.zeros(2, int)
    for sla, _, flow_packets in list_flows(run):
        if "latency_ms" in sla:
            packet_counts += count_late_packets(flow_packets, sla["latency_ms"], 1000 * run.result.duration_s)
    assert cell["late_share"] == approximate_ratio(*packet_counts)


def check_block_error_rate(run):
    """A first transmission counts once, after its last repetition."""
    newtx_list = [transmission for transmission in run.transmissions if transmission.first.row.transmission == 1]
    failed_count = sum(not transmission.last.row.decoded for transmission in newtx_list)
    max_unfinished_count = sum(run.may_be_unfinished(transmission) for transmission in newtx_list)
    expected_rates = [
        approximate_ratio(failed_count - unfinished_count, len(newtx_list) - unfinished_count)
        for unfinished_count in range(max_unfinished_count + 1)
    ]
    assert run.result.cell["block_error_rate"] in expected_rates, f"expected a block_error_rate in {expected_rates}"


def check_prb_share(run):
    """`prb_share` is the used part of the slots that can carry data, where a special slot counts as a whole one."""
    config = run.config
    slot_ticks = get_slot_ticks(config.numerology)
    used_units = 0.0
    for interval in run.intervals:
        unit_count = count_units(interval.unit_masks.values())
        if unit_count == 0:
            continue
        for slot in range(interval.start // slot_ticks, math.ceil(interval.end / slot_ticks)):
            tick_count = min(interval.end, (slot + 1) * slot_ticks) - max(interval.start, slot * slot_ticks)
            symbol_count = tick_count / get_symbol_ticks(config.numerology)
            used_units += unit_count * symbol_count / config.count_slot_symbols(slot, interval.direction)

    slot_units = max(len(run.result.cells), 1) * config.get_max_unit_count(config.ue_numerologies)
    min_slot_count, max_slot_count = count_data_slots(run)
    min_share = used_units / (max_slot_count * slot_units)
    max_share = used_units / (min_slot_count * slot_units) if min_slot_count else 1
    share = run.result.cell["prb_share"]
    assert min_share - 1e-9 <= share <= max_share + 1e-9, f"prb_share={share} is not from {min_share} to {max_share}"


def count_data_slots(run):
    """Return bounds on the slots that can carry data, summed over the directions that have flows.

    They are equal for whole slots of one numerology. Otherwise, a few symbols may be too few for any grant.
    """
    config = run.config
    has_whole_slots = config.grant_symbols == [SYMBOLS_PER_SLOT] and config.ue_numerologies == {config.numerology}
    min_count = 0
    max_count = 0
    for direction in {direction for _, direction in config.slices_by_link}:
        for slot in range(round(run.end / get_slot_ticks(config.numerology))):
            symbol_count = config.count_slot_symbols(slot, direction)
            is_whole_slot_usable = symbol_count > 1 and config.compute_slot_re_count(direction, symbol_count) > 0
            if has_whole_slots and not config.has_mini_slots:
                min_count += is_whole_slot_usable
                max_count += is_whole_slot_usable
            else:
                min_count += symbol_count == SYMBOLS_PER_SLOT and min(config.ue_numerologies) >= config.numerology
                max_count += symbol_count > 0
    return min_count, max_count


def list_flows(run):
    """Return each flow's slice, its row of the result and its packets."""
    packets_by_flow = dict(list(run.packets.groupby(["ue", "slice", "direction"])))
    flows = []
    for (ue, sla), row in zip(run.config.flows, run.result.flows, strict=True):
        flow_key = (ue, sla["name"], get_direction(sla))
        assert (row["ue"], row["slice"], row["direction"]) == flow_key
        flows.append((sla, row, packets_by_flow.get(flow_key, run.packets[:0])))
    return flows


def approximate_ratio(numerator, denominator):
    return pytest.approx(numerator / denominator) if denominator else None


def get_delays_ms(flow_packets):
    return (flow_packets.delivered_ms - flow_packets.arrival_ms).dropna()


def verify_flow_counts(sla, row, flow_packets):
    delivered = flow_packets.dropna(subset="delivered_ms")
    assert row["arrived_bits"] == row["delivered_bits"] + row["dropped_bits"] + row["queued_bits"]
    assert (row["packets"], row["delivered_packets"]) == (len(flow_packets), len(delivered))
    if not is_full_buffer(sla):
        assert row["arrived_bits"] == 8 * flow_packets.bytes.sum()
        assert 8 * delivered.bytes.sum() <= row["delivered_bits"]


def verify_flow_delays(row, flow_packets):
    delays_ms = get_delays_ms(flow_packets)
    if len(delays_ms) == 0:
        return
    assert row["packet_delay_mean_ms"] == pytest.approx(delays_ms.mean())
    assert row["packet_delay_max_ms"] == pytest.approx(delays_ms.max())
    for name, quantile in (("p99", 0.99), ("p999", 0.999)):
        expected_ms = np.quantile(delays_ms, quantile, method="inverted_cdf")
        assert row[f"packet_delay_{name}_ms"] == pytest.approx(expected_ms, rel=0.011)


def count_late_packets(flow_packets, latency_ms, end_ms):
    """Return the numbers of late and of evaluated packets."""
    is_outstanding = flow_packets.delivered_ms.isna() & (flow_packets.dropped == 0)
    evaluated_count = len(flow_packets) - (is_outstanding & (flow_packets.arrival_ms + latency_ms > end_ms)).sum()
    on_time_count = (get_delays_ms(flow_packets) <= latency_ms + 1e-9).sum()
    return evaluated_count - on_time_count, evaluated_count


def verify_rate_sla(document, sla, row, flow_packets, end_ms, is_reliability_met):
    traffic = sla["traffic"]
    offered_mbps = traffic.get("rate_mbps", math.inf)
    if "period_ms" in traffic:
        offered_mbps = 8 * traffic["packet_bytes"] / traffic["period_ms"] / 1000
    is_over_contract = offered_mbps > 1.1 * sla["rate_mbps"]
    assert row["over_contract"] == is_over_contract
    min_required_bits = 1000 * sla["rate_mbps"] * end_ms
    max_required_bits = min_required_bits
    if not is_full_buffer(sla):
        # The log has whole packets, so for one that is partly delivered it gives only bounds.
        grace_ms = 20
        if get_direction(sla) == "up":
            grace_ms += document.get("sr_period_slots", 10) / 2 ** document.get("numerology", 0)
        is_recent = flow_packets.arrival_ms + sla.get("latency_ms", grace_ms) > end_ms
        is_not_due = is_recent & flow_packets.delivered_ms.isna()
        min_required_bits = min(min_required_bits, 8 * flow_packets[~is_not_due].bytes.sum())
        max_required_bits = min(max_required_bits, 8 * flow_packets.bytes.sum())
    if not (is_reliability_met or is_over_contract) or row["delivered_bits"] < 0.99 * min_required_bits:
        assert row["met"] is False
    elif row["delivered_bits"] >= 0.99 * max_required_bits:
        assert row["met"] is True
