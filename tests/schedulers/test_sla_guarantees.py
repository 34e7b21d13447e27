"""The SLA guarantees of `learned`, which is the default slot scheduler, and of `tuned`."""

import numpy as np
import pytest

from sb3_nr import load_scenario, simulate
from sb3_nr.scenario.qos_generator import random_qos_cell

URLLC = {"name": "urllc", "latency_ms": 4, "reliability": 0.999, "traffic": {"rate_mbps": 0.8, "packet_bytes": 200}}
VIDEO = {"name": "video", "latency_ms": 30, "rate_mbps": 3, "traffic": {"rate_mbps": 3, "packet_bytes": 1400}}
GBR = {"name": "gbr", "rate_mbps": 1, "traffic": {"rate_mbps": 1}}
OVERLOAD = {"name": "overload", "latency_ms": 300, "priority": 90, "traffic": {"rate_mbps": 30}}
FLOODS = {
    "best effort": {"traffic": {"rate_mbps": 100}},
    "full buffer": {"traffic": {"pattern": "full-buffer"}},
    "over contract": {"rate_mbps": 1, "latency_ms": 2, "priority": 1, "traffic": {"rate_mbps": 100}},
}
SMALL_PACKET_TRAFFIC = {"rate_mbps": 0.512, "packet_bytes": 64, "pattern": "periodic"}


@pytest.fixture(params=["learned", "tuned"])
def scheduler(request):
    return request.param


def create_scenario(*slices_by_ue_group, direction="down", **settings):
    """Create a cell with a group of four UEs for each list of slices."""
    ues = [
        {"count": 4, "channel": {"snr_db": 15}, "slices": [sla | {"direction": direction} for sla in slices]}
        for slices in slices_by_ue_group
    ]
    return {"bandwidth_mhz": 20, "numerology": 1, "ues": ues, **settings}


@pytest.mark.parametrize("flood_name", FLOODS)
@pytest.mark.parametrize("shares_ues", [False, True])
@pytest.mark.parametrize("direction", ["down", "up"])
def test_flood_does_not_break_other_slas(scheduler, flood_name, shares_ues, direction):
    urllc = URLLC | {"latency_ms": 12} if direction == "up" else URLLC
    flood = {"name": "flood", **FLOODS[flood_name]}
    ue_groups = [[urllc, flood], [VIDEO, GBR]] if shares_ues else [[urllc], [VIDEO, GBR], [flood]]
    result = simulate(create_scenario(*ue_groups, direction=direction), scheduler, duration_s=6)
    slices = {row["slice"]: row for row in result.slices}
    assert [slices[name]["sla_met_share"] for name in ("urllc", "video", "gbr")] == [1, 1, 1]
    assert slices["flood"]["met"] is not False
    assert slices["flood"]["throughput_mbps"] > 8


def test_flood_barely_delays_light_best_effort_flow(scheduler):
    light = {"name": "light", "traffic": URLLC["traffic"]}
    flood = {"name": "flood", **FLOODS["best effort"]}
    result = simulate(create_scenario([light], [flood]), scheduler)
    assert result.slices[0]["packet_delay_p99_ms"] < 6


@pytest.mark.parametrize("favoured_index", [0, 1])
def test_lower_priority_value_is_met_in_overload(scheduler, favoured_index):
    slices = [
        {
            "name": str(slice_index),
            "latency_ms": latency_ms,
            "priority": 10 if slice_index == favoured_index else 60,
            "traffic": {"rate_mbps": 8},
        }
        for slice_index, latency_ms in enumerate((15, 40))
    ]
    rows = simulate(create_scenario(slices[:1], slices[1:]), scheduler, duration_s=3).slices
    assert (rows[favoured_index]["met"], rows[1 - favoured_index]["met"]) == (True, False)


def test_priority_of_flow_beyond_its_link_capacity_does_not_starve_others(scheduler):
    edge = {"channel": {"snr_db": -3}, "slices": [{"name": "edge", "five_qi": 2, "traffic": {"rate_mbps": 5}}]}
    near = {"count": 8, "channel": {"snr_db": 18}, "slices": [{"five_qi": 7, "traffic": {"rate_mbps": 2}}]}
    rows = simulate(create_scenario(ues=[edge, near]), scheduler, duration_s=1).slices
    assert [row["sla_met_share"] for row in rows] == [0, 1]


def test_small_packets_use_under_a_third_of_prbs(scheduler):
    ues = [{"count": 80, "channel": {"cqi": 15}, "traffic": SMALL_PACKET_TRAFFIC}]
    scenario = {"bandwidth_mhz": 100, "numerology": 1, "target_bler": 0, "ues": ues}
    metrics = simulate(scenario, scheduler, duration_s=0.5).cell
    assert metrics["prb_share"] < 1 / 3
    assert metrics["throughput_mbps"] == pytest.approx(metrics["offered_mbps"], rel=0.01)


@pytest.mark.parametrize(
    "name", ["factory-tdd", "three-slices", "xr-office", "factory", "factory-urllc", "mixed-numerology"]
)
def test_default_scheduler_meets_slas_of_shipped_scenarios(name):
    assert simulate(name).cell["sla_met_share"] == 1


def test_misses_fewer_slas_than_published_policies_on_unseen_cells(scheduler):
    scenarios = [random_qos_cell(seed, loads=(0.4, 0.7)) for seed in range(9000, 9008)]

    def sum_missed_sla_fractions(name):
        return sum(1 - simulate(scenario, name, duration_s=1).cell["sla_met_share"] for scenario in scenarios)

    best_published = min(sum_missed_sla_fractions(name) for name in ("m-lwdf", "exp-pf", "lena-qos"))
    assert sum_missed_sla_fractions(scheduler) < 0.7 * best_published


@pytest.mark.parametrize("sla", [{}, {"latency_ms": 10}])
def test_small_flows_leave_ue_grant_to_large_flow(scheduler, sla):
    ues = [
        {"count": 40, "channel": {"snr_db": 15}, "slices": [{"name": "small", "traffic": SMALL_PACKET_TRAFFIC, **sla}]},
        {"name": "large", "count": 10, "channel": {"snr_db": 15}, "traffic": {"rate_mbps": 12}},
    ]
    for row in simulate({"bandwidth_mhz": 100, "numerology": 1, "ues": ues}, scheduler).slices:
        assert row["throughput_mbps"] > 0.97 * row["offered_mbps"]


@pytest.mark.parametrize("direction", ["down", "up"])
def test_low_priority_overload_does_not_block_gbr_retransmissions(scheduler, direction):
    scenario = create_scenario([GBR | {"priority": 1}], [OVERLOAD], direction=direction)
    assert [row["met"] for row in simulate(scenario, scheduler, duration_s=4).slices] == [True, False]


def test_best_effort_retransmissions_do_not_exhaust_harq_processes_of_sla(scheduler):
    urllc = URLLC | {"priority": 1, "latency_ms": 20}
    lossy_best_effort = {"name": "best-effort", "target_bler": 0.5, **FLOODS["full buffer"]}
    bursty_overload = OVERLOAD | {"traffic": {"rate_mbps": 10, "pattern": "bursty", "on_ms": 500, "off_ms": 500}}
    scenario = create_scenario([urllc, lossy_best_effort], [bursty_overload], harq_delay_slots=14)
    assert simulate(scenario, scheduler, duration_s=6).slices[0]["late_share"] < 0.01


def test_full_buffer_throughput_matches_pf(scheduler):
    ues = [{"count": 2, "channel": {"snr_db": snr_db}, **FLOODS["full buffer"]} for snr_db in (4, 12, 20)]

    def measure_throughputs_mbps(name):
        return np.array([flow["throughput_mbps"] for flow in simulate(create_scenario(ues=ues), name).flows])

    ratios = measure_throughputs_mbps(scheduler) / measure_throughputs_mbps("pf")
    assert ratios.min() > 0.9
    assert ratios.prod() > 0.95


@pytest.mark.parametrize("pattern", ["poisson", "periodic", "xr"])
def test_best_effort_configured_grant_does_not_break_sla(scheduler, pattern):
    sla = {"name": "deadline", "latency_ms": 30, "traffic": {"rate_mbps": 1}}
    flood = {"name": "flood", "configured_grant": True, "traffic": {"rate_mbps": 10, "pattern": pattern}}
    scenario = create_scenario([sla], [flood], direction="up", tdd="DDDSU")
    assert simulate(scenario, scheduler, duration_s=3).slices[0]["met"]


@pytest.mark.parametrize("pattern", ["poisson", "periodic"])
def test_configured_grants_beyond_ue_limit_starve_no_flow(scheduler, pattern):
    traffic = {"rate_mbps": 0.2, "packet_bytes": 50, "pattern": pattern}
    sla = {"latency_ms": 60, "configured_grant": True, "traffic": traffic}
    result = simulate(create_scenario([sla], [sla], direction="up", tdd="DDDSU", max_ues_per_slot=3), scheduler)
    assert min(flow["throughput_mbps"] / flow["offered_mbps"] for flow in result.flows) > 0.95


def test_control_flows_beyond_ue_limit_meet_deadlines_and_leave_best_effort_capacity(scheduler):
    factory = load_scenario("factory-tdd")
    control, _, office = simulate(factory.with_count(0, 56), scheduler, duration_s=1).slices
    assert control["met"]
    assert office["throughput_mbps"] > 28
    crowded_control, _, _ = simulate(factory.with_count(0, 100), scheduler, duration_s=1).slices
    assert crowded_control["late_share"] < 1e-4


def test_throughput_recovers_after_outage_as_under_pf(scheduler, tmp_path):
    trace_path = tmp_path / "outage.csv"
    trace_path.write_text("time,snr\n0,28\n1,-25\n2,28\n4,28\n")
    scenario = create_scenario(ues=[{"channel": {"trace": str(trace_path)}, **FLOODS["full buffer"]}], tdd="DDDSU")

    def measure_recovery_mbit(name):
        early, late = (
            simulate(scenario, name, duration_s=time_s).cell["throughput_mbps"] * time_s for time_s in (2, 2.5)
        )
        return late - early

    assert measure_recovery_mbit(scheduler) > 0.9 * measure_recovery_mbit("pf")


def test_uplink_sla_is_met_beside_upload_of_same_ue(scheduler):
    control = {"name": "control", "latency_ms": 10, "traffic": {"rate_mbps": 0.1, "packet_bytes": 64}}
    slices = [sla | {"direction": "up"} for sla in (control, {"name": "upload", **FLOODS["full buffer"]})]
    scenario = create_scenario(ues=[{"channel": {"snr_db": 15}, "slices": slices}], tdd="DDDSU")
    assert sum(simulate(scenario, scheduler, seed=seed).cell["met"] for seed in range(5)) >= 4


def test_hopping_leaves_no_prbs_empty_in_a_full_uplink(scheduler):
    """A hop needs twice its PRBs, unless another grant hops in the opposite direction."""
    sla = {"direction": "up", "latency_ms": 60, "traffic": {"rate_mbps": 2.5, "packet_bytes": 1400}}
    ues = [{"count": 32, "channel": {"snr_db": 15, "speed_kmh": 3}, "slices": [sla]}]
    scenario = {"bandwidth_mhz": 100, "numerology": 1, "tdd": "DDDSU", "discard_late": True, "ues": ues}
    assert simulate(scenario, scheduler, duration_s=0.5).slices[0]["prb_share"] > 0.98


def test_flow_that_has_missed_its_sla_stays_ahead_of_best_effort(scheduler, tmp_path):
    """An outage at the start makes packets late. Afterwards the flow needs half of the carrier, and must get it."""
    trace_path = tmp_path / "outage.csv"
    trace_path.write_text("time_s,snr_db\n0,-20\n0.1,15\n2,15\n")
    sla = {"name": "video", "latency_ms": 15, "reliability": 0.9999, "traffic": {"rate_mbps": 30}}
    ues = [
        {"channel": {"trace": str(trace_path)}, "slices": [sla]},
        {"channel": {"snr_db": 15}, "traffic": {"pattern": "full-buffer"}},
    ]
    scenario = {"bandwidth_mhz": 20, "numerology": 1, "discard_late": True, "ues": ues}
    assert 0.05 < simulate(scenario, scheduler, duration_s=1).slices[0]["late_share"] < 0.15
