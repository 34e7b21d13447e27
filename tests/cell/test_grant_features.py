"""The PDCCH, headers, RLC, buffer reports, configured grants, repetitions, mini-slots and mixed numerologies."""

import math

import numpy as np
import pandas as pd
import pytest

from sb3_nr import InputError, nr, simulate
from sb3_nr.nr.layer2 import SHORT_BSR_LEVELS_BITS
from sb3_nr.nr.pdcch import select_aggregation_level

FULL_BUFFER = {"traffic": {"pattern": "full-buffer"}}
CONTROL = {"latency_ms": 1, "traffic": {"period_ms": 2, "packet_bytes": 32}}
FADING = {"channel": {"snr_db": 12}}


def create_group(count, sla, name="a", **keys):
    """Without a `channel`, the UEs have an error-free link."""
    link = {} if {"channel", "cqi"} & set(keys) else {"mcs": 16}
    return {"count": count, "slices": [{"name": name, **sla}], **link, **keys}


def create_scenario(*groups, **settings):
    return {"bandwidth_mhz": 20, "numerology": 1, "ues": list(groups), **settings}


def simulate_grants(scenario, log_directory, scheduler="pf", duration_s=0.2):
    result = simulate(scenario, scheduler, duration_s=duration_s, logs=log_directory)
    return result, pd.read_csv(log_directory / "grants.csv")


def test_aggregation_level_keeps_a_dci_below_the_code_rate_of_the_cqi():
    # 64 bits on 108 per CCE, against R * 1024 = 78, 120, 193, 308, 449 and 602 for CQIs 1 to 6
    assert [select_aggregation_level(cqi, 1) for cqi in range(9)] == [16, 8, 8, 4, 2, 2, 2, 1, 1]


@pytest.mark.parametrize(("cqi", "coreset_symbols", "expected_dcis"), [(9, 1, 8), (9, 3, 24), (5, 1, 4), (5, 2, 8)])
def test_cces_limit_the_dcis_of_a_slot(tmp_path, cqi, coreset_symbols, expected_dcis):
    sla = {"traffic": {"period_ms": 20, "packet_bytes": 4}}
    group = create_group(1000, sla, cqi=cqi)
    scenario = create_scenario(group, coreset_symbols=coreset_symbols, max_ues_per_slot=64, l2_headers=False)
    _, grants = simulate_grants(scenario, tmp_path, duration_s=0.02)
    assert grants.groupby("dci_ms").size().max() == expected_dcis
    assert set(grants.re_per_prb) == {156 - 12 * coreset_symbols}


def test_neither_direction_starves_the_other_of_cces():
    groups = [create_group(60, CONTROL | {"direction": direction}, direction) for direction in ("down", "up")]
    downlink, uplink = simulate(create_scenario(*groups, coreset_symbols=1), "pf", duration_s=0.5).slices
    assert downlink["throughput_mbps"] == pytest.approx(60 * 0.128, rel=0.05)
    assert uplink["throughput_mbps"] == pytest.approx(60 * 0.128, rel=0.05)


@pytest.mark.parametrize(("rlc", "header_bytes"), [("um", 2 + 1 + 2), ("am", 3 + 3 + 2)])
def test_headers_take_bits_of_the_transport_block(rlc, header_bytes):
    tbs_bytes = nr.compute_tbs(16, 1, re_per_prb=132) // 8

    def count_prbs(packet_bytes):
        group = create_group(1, {"rlc": rlc, "traffic": {"period_ms": 0.5, "packet_bytes": packet_bytes}})
        metrics = simulate(create_scenario(group), "pf", duration_s=0.1).cell
        assert metrics["throughput_mbps"] == pytest.approx(packet_bytes * 8 / 500, rel=0.01)
        return round(51 * metrics["prb_share"])

    assert [count_prbs(tbs_bytes - header_bytes), count_prbs(tbs_bytes - header_bytes + 1)] == [1, 2]


@pytest.mark.parametrize("direction", ["down", "up"])
def test_acknowledged_mode_delivers_what_harq_gives_up(direction):
    def simulate_mode(rlc):
        group = create_group(4, {"rlc": rlc, "direction": direction, "traffic": {"rate_mbps": 1}}, **FADING)
        return simulate(create_scenario(group, max_retransmissions=0), "pf", duration_s=3).cell

    unacknowledged = simulate_mode("um")
    acknowledged = simulate_mode("am")
    assert unacknowledged["drop_share"] > 0.05  # about the target BLER
    assert acknowledged["drop_share"] == 0
    assert acknowledged["throughput_mbps"] == pytest.approx(acknowledged["offered_mbps"], rel=0.02)
    assert acknowledged["packet_delay_p99_ms"] > 20  # t-Reassembly


def test_short_bsr_levels_are_those_of_the_standard():
    levels_bytes = (SHORT_BSR_LEVELS_BITS // 8).tolist()
    assert levels_bytes[:8] == [10, 14, 20, 28, 38, 53, 74, 102]  # TS 38.321 Table 6.1.3.1-1
    assert levels_bytes[28:30] == [107669, 150000]


def test_scheduler_sees_an_uplink_queue_only_by_bsr_levels():
    queued_bits = set()

    def record_offer(offer):
        if offer.group == 0:
            queued_bits.add(int(offer.queued_bits[0]))
        return 0

    group = create_group(1, {"direction": "up", "traffic": {"period_ms": 50, "packet_bytes": 1000}})
    simulate(create_scenario(group, l2_headers=False), record_offer, duration_s=0.2)
    request_bits = nr.compute_tbs(16, 5, re_per_prb=144)
    assert 745 * 8 < 8000 - request_bits <= 1038 * 8  # two adjacent levels
    assert queued_bits == {request_bits, 1038 * 8}


@pytest.mark.parametrize("packet_bytes", [100, 1000])
def test_uplink_symbols_in_the_special_slot_add_no_delay(packet_bytes):
    def compute_delay_ms(special_slot):
        sla = {"direction": "up", "traffic": {"period_ms": 201.3, "packet_bytes": packet_bytes}}
        scenario = create_scenario(create_group(10, sla, cqi=15), tdd="DDDDDDDSUU", special_slot=special_slot)
        return simulate(scenario | {"bandwidth_mhz": 100}, "pf", duration_s=4).cell["packet_delay_mean_ms"]

    assert compute_delay_ms([6, 4, 4]) <= compute_delay_ms([6, 8, 0])


@pytest.mark.parametrize("direction", ["down", "up"])
def test_configured_grants_need_no_dci_and_keep_their_prbs(tmp_path, direction):
    group = create_group(200, CONTROL | {"direction": direction, "latency_ms": 3, "configured_grant": True})
    scenario = create_scenario(group, bandwidth_mhz=100, tdd="DDSU")
    result, grants = simulate_grants(scenario, tmp_path, lambda offer: None, duration_s=0.05)
    assert result.cell["late_share"] == 0
    assert result.cell["delivered_packets"] > 200 * 23
    assert set(grants.aggregation_level) == {0}
    assert set(grants.groupby("ue")[["prb_ranges", "mcs"]].nunique().to_numpy().ravel()) == {1}


def test_configured_grants_of_another_period_than_the_tdd_pattern_settle(tmp_path):
    sla = CONTROL | {"latency_ms": 5, "reliability": 0.999, "configured_grant": True}
    scenario = create_scenario(create_group(20, sla, **FADING), bandwidth_mhz=100, tdd="DDDSU")
    result, grants = simulate_grants(scenario, tmp_path, duration_s=2)
    assert result.cell["late_share"] < 0.001
    assert (grants[grants.transmission == 1].aggregation_level > 0).mean() < 0.02


def test_repetitions_multiply_the_prbs_and_lower_the_loss():
    def simulate_repetitions(repetitions):
        sla = {"repetitions": repetitions, "traffic": {"period_ms": 4, "packet_bytes": 100}}
        scenario = create_scenario(create_group(4, sla, channel={"cqi": 9}), max_retransmissions=0)
        return simulate(scenario, lambda offer: (0, 21), duration_s=2).cell

    single = simulate_repetitions(1)
    repeated = simulate_repetitions(4)
    assert repeated["prb_share"] == pytest.approx(4 * single["prb_share"], rel=0.02)
    assert 4 * 0.5 <= repeated["packet_delay_mean_ms"] <= repeated["packet_delay_max_ms"] <= 5 * 0.5
    assert repeated["drop_share"] < single["drop_share"] / 10


@pytest.mark.parametrize(("latency_ms", "expected_symbols"), [(0.5, {2}), (100, {14, 12, 10, 8, 6, 4, 2})])
def test_default_grant_is_the_longest_that_leaves_time_to_retransmit(tmp_path, latency_ms, expected_symbols):
    group = create_group(4, {"latency_ms": latency_ms, "traffic": {"rate_mbps": 0.1, "packet_bytes": 32}})
    _, grants = simulate_grants(create_scenario(group, pdcch_period_symbols=2, coreset_symbols=1), tmp_path)
    assert set(grants.symbol_count) == expected_symbols


def test_preemption_serves_urgent_packets_at_the_cost_of_the_overwritten_blocks(tmp_path):
    groups = [create_group(1, CONTROL | {"latency_ms": 0.4, "traffic": {"period_ms": 2.03, "packet_bytes": 32}})]
    groups.append(create_group(1, FULL_BUFFER, "b"))
    scenario = create_scenario(*groups, pdcch_period_symbols=2, coreset_symbols=1)
    blocked, _ = simulate_grants(scenario, tmp_path / "without", "edf")
    preempting, grants = simulate_grants(scenario | {"preemption": True}, tmp_path / "with", "edf")
    assert preempting.slices[0]["late_share"] == 0 < 0.3 < blocked.slices[0]["late_share"]
    assert preempting.slices[1]["throughput_mbps"] < blocked.slices[1]["throughput_mbps"]
    assert set(grants.ue[grants.preempted == 1]) == {1}


@pytest.mark.parametrize("direction", ["down", "up"])
@pytest.mark.parametrize("numerologies", [(0, 1), (1, 2), (0, 1, 2)])
def test_backlogged_numerologies_share_the_carrier_equally(direction, numerologies):
    groups = [create_group(1, FULL_BUFFER | {"direction": direction}, str(mu), numerology=mu) for mu in numerologies]
    result = simulate(create_scenario(*groups, bandwidth_mhz=40), "pf", duration_s=0.1)
    prb_shares = np.array([row["prb_share"] for row in result.slices])
    assert 0.88 < prb_shares.sum() < 1
    assert prb_shares == pytest.approx(prb_shares.mean(), rel=0.15)


def test_numerology_gets_the_whole_carrier_while_the_other_is_idle():
    groups = [create_group(1, FULL_BUFFER, numerology=2), create_group(1, {"traffic": {"rate_mbps": 0}}, "b")]
    result = simulate(create_scenario(*groups, l2_headers=False), "pf", duration_s=0.1)
    assert math.isclose(result.cell["throughput_mbps"], nr.compute_tbs(16, 24, re_per_prb=132) / 250)


def test_scenario_in_which_no_grant_can_carry_data_is_refused():
    with pytest.raises(InputError, match=r"no downlink grant .* grant_symbols=\[2\], coreset_symbols=2"):
        simulate(create_scenario(create_group(1, FULL_BUFFER), grant_symbols=[2]), "pf")
