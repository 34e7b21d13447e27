"""How `learned` and `tuned` use mini-slots, pre-emption, repetitions and mixed numerologies."""

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest

from sb3_nr import simulate
from sb3_nr.schedulers.cell.decision_process.features import FEATURES

CHANNEL = {"snr_db": 15}
EMBB = {"name": "embb", "traffic": {"pattern": "full-buffer"}}
RUN_LENGTH = {"duration_s": 0.3, "warmup_s": 0.05}


@pytest.fixture(params=["learned", "tuned"])
def scheduler(request):
    return request.param


def create_control_slice(latency_ms, rate_mbps=0.128, **keys):
    traffic = {"rate_mbps": rate_mbps, "packet_bytes": 32}
    return {"name": "control", "latency_ms": latency_ms, "reliability": 0.999, "traffic": traffic, **keys}


def create_scenario(control, control_count, **settings):
    ues = [
        {"count": control_count, "channel": CHANNEL, "slices": [control]},
        {"count": 4, "channel": CHANNEL, "slices": [EMBB]},
    ]
    return {"bandwidth_mhz": 40, "numerology": 1, "pdcch_period_symbols": 2, "ues": ues, **settings}


def test_grants_are_short_only_if_a_packet_cannot_wait_for_a_slot(scheduler, tmp_path):
    def measure_run(latency_ms):
        directory = tmp_path / str(latency_ms)
        result = simulate(create_scenario(create_control_slice(latency_ms), 8), scheduler, logs=directory, **RUN_LENGTH)
        grants = pd.read_csv(directory / "grants.csv").query("ue >= 8 and transmission == 1")
        return result.slices[0]["late_share"], grants.symbol_count.max()

    tight_late_fraction, tight_symbols = measure_run(0.5)
    relaxed_late_fraction, relaxed_symbols = measure_run(2)
    assert (tight_symbols, relaxed_symbols) == (4, 14)
    assert max(tight_late_fraction, relaxed_late_fraction) < 0.01


def test_long_grant_does_not_block_urgent_flow_of_same_ue(scheduler):
    """Pre-emption cannot help here, since a UE receives one grant at a time."""
    ues = [{"channel": CHANNEL, "slices": [create_control_slice(0.5), EMBB]}]
    scenario = create_scenario(None, 0, preemption=True) | {"ues": ues}
    assert simulate(scenario, scheduler, duration_s=1, warmup_s=0.05).slices[0]["late_share"] < 0.02


@pytest.mark.parametrize("latency_ms", [0.5, 1])
def test_frequent_preemption_does_not_collapse_best_effort(scheduler, latency_ms):
    control = create_control_slice(latency_ms)
    control_row, embb_row = simulate(create_scenario(control, 16, preemption=True), scheduler, **RUN_LENGTH).slices
    _, baseline_row = simulate(create_scenario(control, 16), scheduler, **RUN_LENGTH).slices
    assert control_row["late_share"] < 0.01
    assert embb_row["block_error_rate"] < 0.15
    assert embb_row["throughput_mbps"] > 0.9 * baseline_row["throughput_mbps"]


def test_rare_preemption_saves_overhead_of_short_grants(scheduler):
    control = create_control_slice(0.5, rate_mbps=0.02)
    control_row, embb_row = simulate(create_scenario(control, 4, preemption=True), scheduler, **RUN_LENGTH).slices
    _, baseline_row = simulate(create_scenario(control, 4), scheduler, **RUN_LENGTH).slices
    assert control_row["late_share"] == 0
    assert embb_row["throughput_mbps"] > 1.05 * baseline_row["throughput_mbps"]


def collect_first_rows(scenario):
    """Return the first row of each MCS decision in a short episode of a single UE."""
    env = gym.make("NRQoS-v0", scenario=scenario, episode_slots=20_000, strict=True)
    observation, _ = env.reset(seed=0)
    rows = []
    for _ in range(50):
        rows.append(observation["candidates"][0])
        observation, _, _, truncated, _ = env.step(observation["action_mask"].sum() - 1)
        if truncated:
            break
    return pd.DataFrame(rows, columns=list(FEATURES))


@pytest.mark.parametrize(("repetitions", "expected_tx_count"), [(1, 3), (2, 2), (4, 1)])
def test_retx_features_allow_for_repetitions(repetitions, expected_tx_count):
    """A packet has 9 slots. With n repetitions and a round trip of 4 slots, k transmissions take kn + 3(k - 1)."""
    control = create_control_slice(4.99, rate_mbps=0.002, repetitions=repetitions)
    control["traffic"]["pattern"] = "periodic"
    scenario = {"bandwidth_mhz": 20, "numerology": 1, "ues": [{"channel": CHANNEL, "slices": [control]}]}
    row = collect_first_rows(scenario).iloc[0]
    assert 1 + row.retx_fits + row.second_retx_fits == expected_tx_count


@pytest.mark.parametrize("numerology", [0, 1, 2])
def test_features_count_slots_of_ue_numerology(numerology):
    """A packet that has waited for its first slot can wait for all but two more slots of its budget."""
    latency_ms = 8
    ues = [{"numerology": numerology, "channel": CHANNEL, "slices": [create_control_slice(latency_ms, rate_mbps=0.05)]}]
    rows = collect_first_rows({"bandwidth_mhz": 20, "numerology": 1, "ues": ues})
    budget_slots = latency_ms * 2**numerology
    assert np.exp(2 * (rows.delay_budget + 1.5)).median() == pytest.approx(budget_slots, rel=1e-3)
    assert np.expm1(2 * rows.laxity).median() == pytest.approx(budget_slots - 2, abs=0.01)
