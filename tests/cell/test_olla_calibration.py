"""After the default warm-up, each OLLA has its target BLER, although it has had almost no NACKs."""

import pytest

from sb3_nr import simulate

FAST_CHANNEL = {"snr_db": 12, "speed_kmh": 30}


def create_scenario(count, channel, target_bler, period_ms, packet_bytes, sla=None, **keys):
    traffic = {"period_ms": period_ms, "packet_bytes": packet_bytes}
    slices = [{"target_bler": target_bler, "traffic": traffic, **(sla or {})}]
    return {
        "bandwidth_mhz": 40,
        "numerology": 1,
        "ues": [{"count": count, "channel": channel, "slices": slices}],
    } | keys


@pytest.mark.parametrize(
    ("scenario", "scheduler"),
    [
        pytest.param(create_scenario(15, FAST_CHANNEL | {"snr_db": 16}, 0.001, 1, 32), "edf", id="strict"),
        pytest.param(create_scenario(8, {"snr_db": 20, "rx_antennas": 1}, 0.002, 1, 100), "round-robin", id="unranked"),
        pytest.param(create_scenario(200, FAST_CHANNEL | {"speed_kmh": 100}, 0.03, 500, 1000), "pf", id="sparse"),
        pytest.param(create_scenario(20, FAST_CHANNEL, 0.01, 10, 300, {"direction": "up"}, tdd="DDSU"), "pf", id="up"),
        pytest.param(create_scenario(10, {"snr_db": 9, "fading": "none"}, 0.01, 5, 500), "pf", id="constant"),
        pytest.param(
            create_scenario(20, FAST_CHANNEL | {"rx_antennas": 1}, 0.01, 10, 200, {"configured_grant": True}),
            "pf",
            id="configured",
        ),
    ],
)
def test_bler_is_at_its_target_after_the_warmup(scenario, scheduler):
    target_bler = scenario["ues"][0]["slices"][0]["target_bler"]
    bler = simulate(scenario, scheduler, duration_s=3).cell["block_error_rate"]
    assert target_bler / 3 < bler < 1.7 * target_bler  # without the calibration, it is 0 or 2 to 10 times the target


def test_bler_is_at_its_target_under_bursty_interference():
    slices = [{"target_bler": 0.02, "traffic": {"rate_mbps": 1, "packet_bytes": 3000}}]
    ues = [{"count": 30, "channel": {"speed_kmh": 3}, "slices": slices}]
    scenario = {"bandwidth_mhz": 40, "numerology": 1, "layout": {"model": "inh", "sites": 4}, "ues": ues}
    assert 0.01 < simulate(scenario, "pf").cell["block_error_rate"] < 0.04  # 0.08 without the calibration


def test_bler_allows_for_reports_from_before_a_sleep():
    scenario = create_scenario(16, {"snr_db": 14, "speed_kmh": 10}, 0.01, 20, 200, dtx={"period_ms": 40, "on_ms": 8})
    bler = simulate(scenario, "pf", duration_s=4).cell["block_error_rate"]
    assert 0.01 / 3 < bler < 3 * 0.01  # twice that if every report counts as fresh


def test_configured_grants_under_a_joint_plan_have_settled():
    sla = {"configured_grant": True, "latency_ms": 10}
    layout = {"model": "inh", "sites": 2, "sectors": 1}
    scenario = create_scenario(16, {"speed_kmh": 30}, 0.003, 4, 200, sla, layout=layout)

    def sum_prb_shares(warmup_s):
        results = [simulate(scenario, "coordinated", seed=seed, warmup_s=warmup_s) for seed in range(4)]
        return sum(result.cell["prb_share"] for result in results)

    assert sum_prb_shares(None) == pytest.approx(sum_prb_shares(8), rel=0.15)  # 30% more after large steps alone


def test_bler_of_a_window_planner_is_near_its_target():
    slices = [{"rate_mbps": 0.5, "latency_ms": 20}]
    ues = [{"count": 10, "channel": {"snr_db": 12, "speed_kmh": 100}, "slices": slices}]
    cell = simulate({"bandwidth_mhz": 20, "window_ms": 2, "ues": ues}, "edf", duration_s=0.5).cell
    assert cell["block_error_rate"] == pytest.approx(0.1, abs=0.04)


@pytest.mark.parametrize("numerology", [0, 2])
def test_bler_of_a_window_planner_is_at_a_strict_target(numerology):
    """With one antenna, the target needs the diversity of a wide grant, and a PRB's width depends on the numerology."""
    channel = FAST_CHANNEL | {"snr_db": 14, "rx_antennas": 1}
    sla = {"rate_mbps": 0.6, "latency_ms": 2}
    scenario = create_scenario(8, channel, 0.005, 1, 50, sla, numerology=None, numerologies=[numerology], window_ms=1)
    assert 0.005 / 3 < simulate(scenario, "edf", duration_s=1).cell["block_error_rate"] < 1.7 * 0.005


def test_disabled_olla_is_not_calibrated():
    scenario = create_scenario(2, {"cqi": 9}, 0.001, 5, 500, outer_loop_step_db=0)
    warm, cold = (simulate(scenario, "pf", duration_s=0.5, warmup_s=warmup_s).cell for warmup_s in (0.5, 0))
    assert warm["prb_share"] == pytest.approx(cold["prb_share"], rel=0.02)
