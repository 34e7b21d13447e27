"""The slot engine against queueing theory, the standard's transport block sizes and its documented timing."""

import numpy as np
import pandas as pd
import pytest

from sb3_nr import nr, simulate
from sb3_nr.link.error_model import compute_bler, compute_required_sinr, get_error_model

# The carrier of `create_scenario`
SLOT_MS = 0.5
CARRIER_PRBS = 51
RE_PER_PRB = 144
BARE_CARRIER = {"re_per_prb": RE_PER_PRB, "l2_headers": False}  # a transport block is all payload

SPARSE_TRAFFIC = {"rate_mbps": 0.008, "packet_bytes": 50}  # one packet in 100 slots
FULL_BUFFER = {"pattern": "full-buffer"}
NO_TRAFFIC = {"rate_mbps": 0}


def create_scenario(channel, traffic, ue_count=1, ue_keys=None, sla=None, **settings):
    slices = [{"name": "a", "traffic": traffic, **(sla or {})}]
    ues = [{"count": ue_count, "channel": channel, "slices": slices, **(ue_keys or {})}]
    return {"bandwidth_mhz": 20, "numerology": 1, "ues": ues, **BARE_CARRIER, **settings}


def simulate_with_logs(scenario, scheduler, log_directory, **options):
    """Return the result, and the rows of packets.csv and of grants.csv."""
    result = simulate(scenario, scheduler, logs=log_directory, **options)
    return result, pd.read_csv(log_directory / "packets.csv"), pd.read_csv(log_directory / "grants.csv")


@pytest.mark.parametrize("utilization", [0.3, 0.7])
def test_one_packet_per_slot_gives_the_delay_of_a_slotted_m_d_1_queue(utilization):
    tbs_bits = nr.compute_tbs(nr.map_cqi_to_mcs(9), CARRIER_PRBS, re_per_prb=RE_PER_PRB)
    traffic = {"rate_mbps": utilization * tbs_bits / (1000 * SLOT_MS), "packet_bytes": tbs_bits / 8}
    metrics = simulate(create_scenario({"cqi": 9}, traffic, target_bler=0), "pf", duration_s=60).cell
    # Half a slot until the next one starts, the Pollaczek-Khinchine waiting time, and one slot of transmission
    expected_slots = 0.5 + utilization / (2 * (1 - utilization)) + 1
    assert metrics["packet_delay_mean_ms"] == pytest.approx(SLOT_MS * expected_slots, rel=0.02)


@pytest.mark.parametrize(
    ("tdd", "special_slot", "gap_slots"),
    [("DDDSU", [10, 2, 2], [1, 1, 1, 2]), ("DSUUU", [2, 2, 10], [5]), ("DDDDDDDSUU", [6, 4, 4], [1] * 7 + [3])],
)
def test_packet_waits_for_the_next_downlink_slot(tdd, special_slot, gap_slots):
    scenario = create_scenario({"cqi": 9}, SPARSE_TRAFFIC, 8, target_bler=0, tdd=tdd, special_slot=special_slot)
    residual_slots = np.square(gap_slots).sum() / (2 * sum(gap_slots))  # the mean residual time of a random arrival
    delay_ms = simulate(scenario, "pf", duration_s=40).cell["packet_delay_mean_ms"]
    assert delay_ms == pytest.approx(SLOT_MS * (residual_slots + 1), rel=0.02)


@pytest.mark.parametrize(("sr_period_slots", "k2_slots"), [(1, 2), (10, 2), (20, 4)])
def test_uplink_delay_follows_from_sr_period_and_k2(sr_period_slots, k2_slots):
    scenario = create_scenario(
        {"cqi": 9},
        SPARSE_TRAFFIC | {"rate_mbps": 0.001},
        ue_count=16,
        sla={"direction": "up"},
        target_bler=0,
        sr_period_slots=sr_period_slots,
        k2_slots=k2_slots,
    )
    # The wait for an SR opportunity, the slot of the SR, the time from the grant to the PUSCH, and the PUSCH slot
    expected_slots = sr_period_slots / 2 + 1 + k2_slots + 1
    delay_ms = simulate(scenario, "pf", duration_s=100).cell["packet_delay_mean_ms"]
    assert delay_ms == pytest.approx(SLOT_MS * expected_slots, rel=0.025)


LARGE_PERIODIC_PACKETS = {"rate_mbps": 0.2, "packet_bytes": 1250, "pattern": "periodic"}


def test_large_uplink_packet_needs_a_second_grant_after_the_bsr(tmp_path):
    scenario = create_scenario({"cqi": 9}, LARGE_PERIODIC_PACKETS, sla={"direction": "up"}, target_bler=0)
    _, _, grants = simulate_with_logs(scenario, "pf", tmp_path, duration_s=0.1)
    assert grants.prbs[0] == 5
    assert grants.start_ms[1] - grants.start_ms[0] == 2


def test_configured_grant_needs_no_sr_bsr_or_scheduler():
    sla = {"direction": "up", "configured_grant": True, "latency_ms": 10}
    scenario = create_scenario({"cqi": 9}, LARGE_PERIODIC_PACKETS, sla=sla, target_bler=0)
    metrics = simulate(scenario, lambda offer: None, duration_s=1).cell
    assert metrics["delivered_packets"] >= 19
    assert metrics["packet_delay_max_ms"] <= 1


@pytest.mark.parametrize("max_retransmissions", [0, 1, 2])
def test_residual_error_rate_is_the_product_of_chase_combined_blers(max_retransmissions):
    mcs = 9
    loss_db = 1.5
    tx_count = max_retransmissions + 1
    error_model = get_error_model(loss_db)
    tbs_bits = nr.compute_tbs(mcs, 1, re_per_prb=RE_PER_PRB)
    # At this SNR, even the last transmission has a BLER of 0.4.
    snr_db = 10 * np.log10(compute_required_sinr(error_model, 1, mcs, tbs_bits, 0.4) / tx_count)
    scenario = create_scenario(
        {"snr_db": snr_db, "fading": "none"},
        {"rate_mbps": tbs_bits / 10_000, "packet_bytes": tbs_bits / 8, "pattern": "periodic"},
        ue_count=8,
        sla={"rlc": "um"},
        max_retransmissions=max_retransmissions,
        implementation_loss_db=loss_db,
    )
    combined_snrs = np.arange(1, tx_count + 1) * 10 ** (snr_db / 10)
    expected_rate = np.prod([compute_bler(error_model, 1, mcs, tbs_bits, snr) for snr in combined_snrs])
    metrics = simulate(scenario, lambda offer: (0, mcs), duration_s=10).cell
    assert 0.1 < expected_rate < 0.9
    assert metrics["dropped_packets"] / metrics["packets"] == pytest.approx(expected_rate, abs=0.02)


@pytest.mark.parametrize(("cqi", "mcs_table", "layers"), [(1, 1, 1), (10, 1, 1), (15, 2, 4), (7, 3, 2)])
def test_full_buffer_gets_the_exact_tbs_in_each_slot_with_downlink_symbols(cqi, mcs_table, layers):
    ue_keys = {"mcs_table": mcs_table, "layers": layers}
    scenario = create_scenario({"cqi": cqi}, FULL_BUFFER, ue_keys=ue_keys, target_bler=0, tdd="DDDSU")
    mcs = nr.map_cqi_to_mcs(cqi, mcs_table)
    full_slot_bits = nr.compute_tbs(mcs, CARRIER_PRBS, mcs_table, layers, RE_PER_PRB)
    special_slot_bits = nr.compute_tbs(mcs, CARRIER_PRBS, mcs_table, layers, 96)
    metrics = simulate(scenario, "pf", duration_s=0.05).cell  # 20 TDD periods
    assert metrics["delivered_bits"] == 20 * (3 * full_slot_bits + special_slot_bits)
    assert metrics["prb_share"] == 1


def test_sixteen_harq_processes_limit_a_ue_with_slow_feedback():
    scenario = create_scenario({"cqi": 9}, FULL_BUFFER, target_bler=0, harq_delay_slots=64)
    assert simulate(scenario, "pf", duration_s=0.32).cell["prb_share"] == 16 / 64


def test_retx_follows_after_the_harq_delay_and_counts_in_the_hol_delay(tmp_path):
    traffic = {"rate_mbps": 0.08, "packet_bytes": 100, "pattern": "periodic"}
    scenario = create_scenario({"cqi": 9}, traffic, harq_delay_slots=6)
    result, packets, grants = simulate_with_logs(scenario, "pf", tmp_path, duration_s=20)
    is_retx = grants.transmission > 1
    assert is_retx.sum() > 50
    assert set(grants.start_ms.diff()[is_retx]) == {6 * SLOT_MS}
    # With one packet at a time, the head-of-line delay after each of its n slots but the last is 1, 2, ... n - 1.
    delay_slots = np.floor((packets.delivered_ms - packets.arrival_ms).dropna() / SLOT_MS)
    expected_ms = SLOT_MS * (delay_slots * (delay_slots - 1) / 2).sum() / (20_000 / SLOT_MS)
    assert result.cell["hol_delay_ms"] == pytest.approx(expected_ms, rel=0.01)


@pytest.mark.parametrize("target_bler", [0.01, 0.1, 0.3])
def test_olla_reaches_the_target_bler_of_each_slice_under_fading(target_bler):
    scenario = create_scenario({"snr_db": 10}, {"rate_mbps": 4}, 2, sla={"target_bler": target_bler})
    scenario["ues"] += [{"name": "b", "count": 2, "channel": {"snr_db": 10}, "traffic": {"rate_mbps": 4}}]
    custom_slice, default_slice = simulate(scenario, "m-lwdf", duration_s=20).slices
    assert custom_slice["block_error_rate"] == pytest.approx(target_bler, rel=0.15)
    assert default_slice["block_error_rate"] == pytest.approx(0.1, rel=0.15)


def test_grant_uses_the_fewest_prbs_and_then_the_lowest_mcs_that_hold_its_data(tmp_path):
    traffic = {"rate_mbps": 0.512, "packet_bytes": 64, "pattern": "periodic"}
    scenario = create_scenario({"cqi": 15}, traffic, 20, target_bler=0, bandwidth_mhz=100)
    _, _, grants = simulate_with_logs(scenario, "pf", tmp_path, duration_s=0.02)
    expected_mcs = min(mcs for mcs in range(29) if nr.compute_tbs(mcs, 1, re_per_prb=RE_PER_PRB) >= 8 * 64)
    assert set(grants.prbs) == {1}
    assert set(grants.mcs) == {expected_mcs}


def test_flows_of_a_ue_are_multiplexed_into_one_transport_block(tmp_path):
    scenario = create_scenario({"cqi": 9}, {"rate_mbps": 20, "pattern": "periodic"}, target_bler=0)
    scenario["ues"][0]["slices"].append({"name": "b", "traffic": {"rate_mbps": 20, "pattern": "periodic"}})
    result, _, grants = simulate_with_logs(scenario, "round-robin", tmp_path, duration_s=0.1)
    assert grants.start_ms.is_unique
    assert [row["prb_share"] for row in result.slices] == pytest.approx([0.5, 0.5], abs=0.04)


@pytest.mark.parametrize("direction", ["down", "up"])
def test_discard_late_delivers_no_packet_after_its_deadline(direction):
    sla = {"latency_ms": 20, "direction": direction}
    scenario = create_scenario({"cqi": 9}, {"rate_mbps": 60}, sla=sla, target_bler=0)
    without_discard = simulate(scenario | {"discard_late": False}, "pf", duration_s=0.1, warmup_s=0).cell
    with_discard = simulate(scenario | {"discard_late": True}, "pf", duration_s=0.1, warmup_s=0).cell
    assert without_discard["drop_share"] == 0
    assert with_discard["packet_delay_max_ms"] <= 20 < without_discard["packet_delay_max_ms"]
    assert with_discard["late_share"] < without_discard["late_share"]


def test_ue_out_of_coverage_gets_no_grant_and_all_its_packets_are_late():
    scenario = create_scenario({"cqi": 0}, {"rate_mbps": 50, "buffer_bytes": 15_000}, sla={"latency_ms": 5})
    result = simulate(scenario, duration_s=0.1, warmup_s=0)
    assert result.cell["delivered_bits"] == 0
    assert result.cell["queued_bits"] == 8 * 15_000
    assert result.cell["packet_delay_p99_ms"] is None
    assert result.cell["late_share"] == 1
    assert "too weak" in result.notes[0]


@pytest.mark.parametrize("scheduler", ["max-cqi", "pf", "tuned"])
def test_min_dedicated_and_max_quotas_are_enforced(scheduler):
    def simulate_prbs_per_slice(quotas, weak_traffic):
        scenario = {
            "bandwidth_mhz": 20,
            "numerology": 1,
            "target_bler": 0,
            "max_ues_per_slot": 4,
            "quotas": quotas,
            "ues": [
                {"name": "weak", "channel": {"cqi": 4}, "traffic": weak_traffic},
                {"name": "strong", "count": 20, "channel": {"cqi": 15}, "traffic": FULL_BUFFER},
            ],
        }
        return [CARRIER_PRBS * row["prb_share"] for row in simulate(scenario, scheduler, duration_s=0.1).slices]

    assert simulate_prbs_per_slice({"weak": {"min": 60}}, FULL_BUFFER)[0] >= 30
    assert simulate_prbs_per_slice({"weak": {"dedicated": 20, "min": 60}}, NO_TRAFFIC) == pytest.approx([0, 41])
    assert simulate_prbs_per_slice({"strong": {"max": 30}}, NO_TRAFFIC) == pytest.approx([0, 15])


def test_multiplexed_slices_each_stay_within_their_quota():
    scenario = create_scenario({"snr_db": 12}, FULL_BUFFER, 3, quotas={"a": {"max": 20}, "b": {"max": 40}})
    scenario["ues"][0]["slices"].append({"name": "b", "traffic": FULL_BUFFER})
    slice_a, slice_b = simulate(scenario, "pf", duration_s=1).slices
    assert 9 < CARRIER_PRBS * slice_a["prb_share"] <= 10 + 1e-6
    assert 18 < CARRIER_PRBS * slice_b["prb_share"] <= 20 + 1e-6
    assert slice_a["throughput_mbps"] / slice_b["throughput_mbps"] == pytest.approx(0.5, abs=0.06)


@pytest.mark.parametrize("direction", ["down", "up"])
def test_neighbour_cell_interferes_only_while_it_has_traffic(direction):
    def simulate_first_ue(neighbour_traffic):
        ues = [
            {
                "positions_m": [position_m],
                "channel": {"fading": "none"},
                "slices": [{"direction": direction, "traffic": traffic}],
            }
            for position_m, traffic in (([40, 0], FULL_BUFFER), ([60, 0], neighbour_traffic))
        ]
        layout = {"model": "inf-sh", "site_positions_m": [[0, 0], [100, 0]], "shadowing": False}
        scenario = {"bandwidth_mhz": 20, "numerology": 1, "layout": layout, "ues": ues, **BARE_CARRIER}
        result = simulate(scenario, "pf", duration_s=2)
        assert [row["cell"] for row in result.ues] == [0, 1]
        return result.ues[0]

    peak_mbps = nr.compute_tbs(28, CARRIER_PRBS, re_per_prb=RE_PER_PRB) / (1000 * SLOT_MS)
    assert simulate_first_ue(NO_TRAFFIC)["throughput_mbps"] == pytest.approx(peak_mbps, rel=0.02)

    # The two UEs are placed symmetrically, so the uplink has the downlink's SINR. Two receive antennas add 3 dB.
    interfered_ue = simulate_first_ue(FULL_BUFFER)
    single_cell = create_scenario({"snr_db": interfered_ue["geometry_sinr_db"] + 3, "fading": "none"}, FULL_BUFFER)
    expected_mbps = simulate(single_cell, "pf", duration_s=0.5).cell["throughput_mbps"]
    assert interfered_ue["throughput_mbps"] == pytest.approx(expected_mbps, rel=0.05)
