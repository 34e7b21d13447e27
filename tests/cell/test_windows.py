"""Runs by windows: traffic through consecutive plans, with HARQ and RLC."""

import numpy as np
import pandas as pd
import pytest

from sb3_nr import nr, schedule, simulate
from sb3_nr.mac.validation import GrantError
from sb3_nr.slicing.grid.slot_tree import get_node

CARRIER_PRBS = 106  # in the scenarios of `create_single_ue_scenario`
IDEAL_LINK_ADAPTATION = {"target_bler": 0, "cqi_period_slots": 1, "cqi_delay_slots": 0}
LOSSY_LINK = {"channel": {"cqi": 9}}  # a constant channel, on which the OLLA lets a tenth of the blocks fail
SPARSE_TRAFFIC = {"rate_mbps": 0.4, "packet_bytes": 1000, "pattern": "periodic"}
FULL_BUFFER = {"pattern": "full-buffer"}
REASSEMBLY_MS = 20  # RLC's t-Reassembly


def create_single_ue_scenario(traffic, link_keys=None, rate_mbps=5, latency_ms=1, **settings):
    slices = [{"rate_mbps": rate_mbps, "latency_ms": latency_ms, "traffic": traffic}]
    ues = [{**(link_keys or {"mcs": 16}), "slices": slices}]
    return {"bandwidth_mhz": 20, "window_ms": 1, "numerologies": [0], "ues": ues, **settings}


def record_required_bits(traffic, duration_s):
    """Return the result under a planner that allocates nothing, and the flow's required bits at each call."""
    required_bits = []
    scenario = create_single_ue_scenario(traffic)
    result = simulate(
        scenario, lambda grid: required_bits.append(grid.missing_bits(0)), duration_s=duration_s, warmup_s=0
    )
    return result, required_bits


@pytest.mark.parametrize("scenario_name", ["paper-traffic-1", "paper-traffic-2"])
def test_paper_traffic_meets_every_sla_in_every_window(scenario_name):
    result = simulate(scenario_name, "greedy", duration_s=0.6)
    assert result.cell["window_sla_met_share"] == result.cell["latency_ratio_min"] == 1
    assert np.nanmin(result.timeline["throughput_ratio_min"]) >= 1
    assert result.cell["drop_share"] == 0
    assert result.cell["throughput_mbps"] == pytest.approx(result.cell["offered_mbps"], rel=0.05)


@pytest.mark.parametrize("scheduler", ["random", "round-robin", "edf", "greedy"])
def test_overloaded_cell_conserves_bits_and_has_the_same_arrivals_under_every_scheduler(scheduler):
    traffic = {"rate_mbps": 12, "pattern": "bursty", "buffer_bytes": 40_000}
    slices = [{"rate_mbps": 8, "latency_ms": 2, "traffic": traffic}, {"rate_mbps": 0.3, "latency_ms": 0.5}]
    scenario = {"bandwidth_mhz": 20, "window_ms": 2, "ues": [{"count": 6, "channel": {"snr_db": 6}, "slices": slices}]}
    result = simulate(scenario, scheduler, duration_s=0.4, seed=4)
    for row in (result.cell, *result.slices, *result.ues):
        assert row["arrived_bits"] == row["delivered_bits"] + row["dropped_bits"] + row["queued_bits"]
    assert result.cell["dropped_bits"] > 0
    assert result.cell["window_sla_met_share"] < 1
    assert result.cell["arrived_bits"] == simulate(scenario, "edf", duration_s=0.4, seed=4).cell["arrived_bits"]


def test_packet_waits_for_the_next_window_and_is_delivered_at_the_end_of_its_slot():
    metrics = simulate(create_single_ue_scenario({"rate_mbps": 1, "packet_bytes": 100}), "edf", duration_s=3).cell
    assert metrics["packet_delay_mean_ms"] == pytest.approx(0.5 + 1, abs=0.02)
    assert metrics["packet_delay_max_ms"] <= 2


def test_required_bits_are_capped_by_the_sla_and_unused_prbs_carry_the_rest():
    result, required_bits = record_required_bits({"rate_mbps": 200}, duration_s=0.05)
    assert set(required_bits) == {5000}
    assert result.cell["delivered_bits"] == 49 * nr.compute_tbs(16, CARRIER_PRBS)  # the first window has no data


def test_required_bits_are_capped_by_the_queue_and_empty_windows_are_not_planned():
    traffic = {"rate_mbps": 0.08, "packet_bytes": 100, "pattern": "periodic"}
    _, required_bits = record_required_bits(traffic, duration_s=0.101)
    assert required_bits == [800] * 10


def test_mcs_follows_a_cqi_trace(tmp_path):
    trace_path = tmp_path / "log.csv"
    trace_path.write_text("time,cqi\n0,15\n0.2,0\n0.3,4\n0.5,4\n")
    link_keys = {"channel": {"trace": trace_path}}
    scenario = create_single_ue_scenario({"rate_mbps": 300}, link_keys, **IDEAL_LINK_ADAPTATION)
    timeline = simulate(scenario, "greedy", duration_s=0.4).timeline
    expected_bits = [
        nr.compute_tbs(28, CARRIER_PRBS, re_per_prb=144),
        0,
        nr.compute_tbs(4, CARRIER_PRBS, re_per_prb=144),
    ]
    assert (1000 * timeline["throughput_mbps"][[199, 200, 399]]).tolist() == pytest.approx(expected_bits)
    assert timeline["throughput_ratio_min"][250] == 0


def test_slice_without_traffic_offers_its_sla_rate_times_the_load():
    result = simulate("paper-3", "greedy", duration_s=0.5, load=0.5)
    assert [row["offered_mbps"] for row in result.slices] == pytest.approx([27.5, 1], rel=0.01)


def test_packets_can_be_late_although_every_window_meets_its_sla():
    scenario = create_single_ue_scenario({"rate_mbps": 1, "packet_bytes": 100}, latency_ms=1.25)
    metrics = simulate(scenario, "greedy", duration_s=3).cell
    assert metrics["window_sla_met_share"] == 1
    assert metrics["sla_met_share"] == 0
    assert metrics["late_share"] == pytest.approx(0.75, abs=0.02)  # all that wait over 0.25 ms for their window


def test_worst_delay_of_a_schedule_matches_the_simulated_maximum():
    planned_flows = schedule("factory").to_dict()["flows"]
    simulated_flows = simulate("factory", duration_s=0.05).flows
    assert max(flow["worst_delay_ms"] for flow in planned_flows) == 2
    assert 1.9 < max(flow["packet_delay_max_ms"] for flow in simulated_flows) <= 2


def simulate_with_logs(scenario, scheduler, directory, **options):
    """Return the result of a run without a warm-up, its packets and its grants."""
    result = simulate(scenario, scheduler, warmup_s=0, logs=directory, **options)
    return result, pd.read_csv(directory / "packets.csv"), pd.read_csv(directory / "grants.csv")


def test_failed_block_is_retransmitted_after_the_harq_delay(tmp_path):
    scenario = create_single_ue_scenario(SPARSE_TRAFFIC, LOSSY_LINK, rate_mbps=10, harq_delay_slots=3)
    result, _, grants = simulate_with_logs(scenario, "edf", tmp_path, duration_s=10)
    assert result.cell["block_error_rate"] == pytest.approx(0.1, abs=0.03)
    assert result.cell["dropped_bits"] == 0
    failed = grants[grants.decoded == 0].reset_index()
    retransmitted = grants[grants.transmission == 2].reset_index()
    assert (retransmitted.start_ms == failed.start_ms + 3).all()
    assert retransmitted[["process", "prbs", "mcs", "bits"]].equals(failed[["process", "prbs", "mcs", "bits"]])
    assert retransmitted.decoded.all()  # chase combining adds 3 dB


@pytest.mark.parametrize("rlc", ["um", "am"])
def test_rlc_mode_decides_whether_a_block_that_harq_gives_up_is_lost(rlc, tmp_path):
    scenario = create_single_ue_scenario(SPARSE_TRAFFIC, LOSSY_LINK, rate_mbps=10, max_retransmissions=0)
    scenario["ues"][0]["slices"][0]["rlc"] = rlc
    _, packets, grants = simulate_with_logs(scenario, "edf", tmp_path, duration_s=4)
    failed_count = (grants.decoded == 0).sum()
    assert failed_count > 10
    assert (grants.transmission == 1).all()
    assert packets.dropped.sum() == (failed_count if rlc == "um" else 0)
    assert ((packets.delivered_ms - packets.arrival_ms).max() > REASSEMBLY_MS) == (rlc == "am")


def test_retransmission_leaves_the_only_slot_of_an_urgent_flow(tmp_path):
    slices = [
        {"name": "video", "rate_mbps": 10, "latency_ms": 30, "traffic": SPARSE_TRAFFIC},
        {"name": "control", "rate_mbps": 0.1, "latency_ms": 0.5, "target_bler": 0},
    ]
    ues = [{**LOSSY_LINK, "slices": slices}]
    scenario = {"bandwidth_mhz": 20, "window_ms": 1, "numerologies": [1], "ues": ues}
    result, _, grants = simulate_with_logs(scenario, "greedy", tmp_path, duration_s=2)
    assert (grants.transmission > 1).sum() > 3
    assert result.slices[1]["window_sla_met_share"] == 1


def test_only_a_ue_with_a_channel_pays_for_the_coreset(tmp_path):
    slices = [{"rate_mbps": 1, "latency_ms": 2}]
    ues = [{"cqi": 9, "slices": slices}, {**LOSSY_LINK, "slices": slices}]
    # 52 PRBs need a CORESET of 2 symbols for 16 CCEs.
    _, _, grants = simulate_with_logs(
        {"bandwidth_mhz": 10, "window_ms": 1, "ues": ues}, "edf", tmp_path, duration_s=0.01
    )
    assert set(zip(grants.ue, grants.re_per_prb, strict=True)) == {(0, 156), (1, 132)}


@pytest.mark.parametrize(("link_keys", "expected_count"), [({"cqi": 9}, 64), ({"channel": {"cqi": 9}}, 16)])
def test_harq_process_count_limits_only_a_ue_with_a_channel(link_keys, expected_count, tmp_path):
    scenario = create_single_ue_scenario(FULL_BUFFER, link_keys, latency_ms=8, window_ms=8, harq_delay_slots=64)
    _, _, grants = simulate_with_logs(scenario, "greedy", tmp_path, duration_s=0.064)
    assert len(grants) == expected_count
    assert set(grants.process) == set(range(16))


def test_slots_count_from_the_start_of_a_window_that_is_no_whole_number_of_slots(tmp_path):
    scenario = create_single_ue_scenario(FULL_BUFFER, latency_ms=2, window_ms=1.3, numerologies=[1])
    _, _, grants = simulate_with_logs(scenario, "greedy", tmp_path, duration_s=0.013)
    assert grants.start_ms.tolist() == pytest.approx([1.3 * index + slot / 2 for index in range(10) for slot in (0, 1)])


def test_grant_can_start_above_the_275_prbs_of_a_standard_carrier(tmp_path):
    ues = [{"count": 2, "mcs": 16, "slices": [{"rate_mbps": 5, "latency_ms": 1, "traffic": FULL_BUFFER}]}]
    ues[0]["numerologies"] = [0]
    scenario = {"bandwidth_mhz": 100, "window_ms": 1, "numerologies": [0, 1], "ues": ues}
    _, _, grants = simulate_with_logs(scenario, "greedy", tmp_path, duration_s=0.001)
    assert int(grants.prb_ranges.iloc[-1].split("-")[1]) > 500  # of 546 rows


def test_headers_take_bits_and_a_split_packet_still_leaves_in_its_window(tmp_path):
    scenario = create_single_ue_scenario(None, rate_mbps=4, numerologies=[2], l2_headers=True)
    _, packets, _ = simulate_with_logs(scenario, "random", tmp_path, duration_s=0.05)
    assert ((packets.delivered_ms - packets.arrival_ms).iloc[:-1] <= 2).all()

    scenario = create_single_ue_scenario(FULL_BUFFER, l2_headers=True)
    # Each block has a segment header of 7 bytes, and each packet of 1,500 bytes has 6 bytes of headers.
    expected_mbps = (nr.compute_tbs(16, CARRIER_PRBS) - 56) * 1500 / 1506 / 1000
    assert simulate(scenario, "greedy", duration_s=0.05).cell["throughput_mbps"] == pytest.approx(expected_mbps, 1e-5)


@pytest.mark.parametrize(
    ("blocks", "expected_message"),
    [
        ([(0, 1, 1, 52)], r"numerology 1: invalid grant for UE 0 in slot 1 .*prb_count=52.* carrier of 51 PRBs"),
        ([(0, 0, 0, 100), (1, 1, 0, 3)], r"invalid grant for UE 0 in slot 0 .*first_prb=8, prb_count=100"),
        ([(0, 0, 0, 1), (0, 1, 1, 2)], r"UE 0 in slot 1: .*prb_count=2 overlaps another transport block"),
        ([(1, 1, 0, 1), (1, 2, 2, 2)], r"UE 1 in slot 2: .*changes the UE's numerology"),
        ([(0, 3, 0, 1)], r"numerology 3: invalid grant for UE 0 in slot 0: .*may not use"),
        ([(0, 2, 5, 1)], r"UE 0 in slot 5: .*ends after the window"),
    ],
)
def test_plan_that_bypasses_the_allocator_is_refused(blocks, expected_message):
    def write_blocks(grid):
        grid.state.flows["queue_bits"] = 0  # no leftovers are allocated
        for flow_index, numerology, slot, prb_count in blocks:
            grid.state.tb_prbs[flow_index, get_node(numerology, slot)] = prb_count

    ues = [{"count": 2, "mcs": 5, "slices": [{"rate_mbps": 5, "latency_ms": 2, "traffic": FULL_BUFFER}]}]
    scenario = {"bandwidth_mhz": 20, "window_ms": 1.25, "guard_prbs": 1, "ues": ues}
    with pytest.raises(GrantError, match=f"window 0, .*{expected_message}"):
        simulate(scenario, write_blocks, warmup_s=0, duration_s=0.01)
