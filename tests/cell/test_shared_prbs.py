"""Configured grants, repetitions, pre-emption and DCIs take no PRBs that other grants need."""

from recount import verify_logs

from sb3_nr import simulate

SPARSE_TRAFFIC = {"rate_mbps": 0.05, "packet_bytes": 60}


def simulate_and_verify(document, scheduler, log_directory):
    result = simulate(document, scheduler, duration_s=0.1, warmup_s=0, logs=log_directory)
    return verify_logs(document, result, log_directory)


def test_configured_grant_for_sparse_traffic_holds_one_packet_whatever_its_period(tmp_path):
    sla = {"name": "a", "direction": "up", "traffic": SPARSE_TRAFFIC}
    document = {
        "bandwidth_mhz": 10,
        "numerology": 2,
        "tdd": "DDSUU",
        "pdcch_period_symbols": 2,
        "sr_period_slots": 1,
        "ues": [{"mcs": 17, "slices": [sla | {"configured_grant": True}]}, {"mcs": 17, "slices": [sla]}],
    }
    run = simulate_and_verify(document, "pf", tmp_path)
    packet_bits = 8 * SPARSE_TRAFFIC["packet_bytes"]
    assert max(grant.row.bits for grant in run.grants if grant.dci_start is None) < 2 * packet_bits
    assert run.result.flows[1]["delivered_packets"] >= run.result.flows[1]["packets"] - 1 > 0


def test_preempting_repetitions_take_nothing_in_the_gaps_between_them(tmp_path):
    control = {"name": "a", "latency_ms": 1, "repetitions": 2, "traffic": {"period_ms": 1.1, "packet_bytes": 32}}
    document = {
        "bandwidth_mhz": 20,
        "numerology": 1,
        "pdcch_period_symbols": 4,
        "grant_symbols": [2, 14],
        "preemption": True,
        "ues": [
            {"mcs": 17, "slices": [control]},
            {"mcs": 17, "slices": [{"name": "b", "traffic": {"pattern": "full-buffer"}}]},
        ],
    }
    run = simulate_and_verify(document, "pf", tmp_path)  # `prb_share` counts the overwritten part of a grant
    assert any(grant.row.preempted for grant in run.grants)


def test_dcis_inside_a_slot_keep_their_prbs_free_of_other_numerologies(tmp_path):
    packet_flow = {"name": "a", "traffic": {"rate_mbps": 1, "packet_bytes": 100}}
    document = {
        "bandwidth_mhz": 20,
        "numerology": 1,
        "pdcch_period_symbols": 2,
        "coreset_symbols": 1,
        "grant_symbols": [2],
        "guard_prbs": 0,
        "ues": [
            {"channel": {"cqi": 4}, "numerology": 2, "slices": [packet_flow]},
            {"channel": {"cqi": 12}, "slices": [{"name": "b", "traffic": {"pattern": "full-buffer"}}]},
        ],
    }
    run = simulate_and_verify(document, "pf", tmp_path)
    starts_by_numerology = [
        {grant.start for grant in run.grants if grant.row.start_symbol and grant.row.numerology == numerology}
        for numerology in (1, 2)
    ]
    assert set.intersection(*starts_by_numerology)
