"""The scheduler `learned`, which is the shipped model of NRQoS-v0."""

import subprocess
import sys
from functools import cache
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
from typer.testing import CliRunner

import sb3_nr
from sb3_nr.cli.main import app
from sb3_nr.scenario.cell_generator import generate_cell
from sb3_nr.scenario.qos_generator import random_qos_cell
from sb3_nr.schedulers.cell.decision_process.features import FEATURES

COLUMNS = {name: index for index, name in enumerate(FEATURES)}


@pytest.fixture(scope="module")
def model():
    return sb3_nr.MaskedDQN.load(sb3_nr.pretrained("NRQoS-v0"))


@cache
def sum_missed_sla_fractions(scheduler):
    scenarios = [random_qos_cell(seed, loads=(0.6, 0.9)) for seed in range(9000, 9024)]
    return sum(1 - sb3_nr.simulate(scenario, scheduler, duration_s=1).cell["sla_met_share"] for scenario in scenarios)


def test_misses_fewer_slas_than_tuned():
    assert sum_missed_sla_fractions("learned") < 0.85 * sum_missed_sla_fractions("tuned")


def test_misses_fewer_slas_than_m_lwdf_and_untrained_networks_miss_more(tmp_path):
    assert sum_missed_sla_fractions("learned") < 0.85 * sum_missed_sla_fractions("m-lwdf")
    tuned_misses = sum_missed_sla_fractions("tuned")
    for seed in range(2):
        model_path = tmp_path / f"{seed}.zip"
        sb3_nr.MaskedDQN("CandidatePolicy", "NRQoS-v0", seed=seed).save(model_path)
        assert sum_missed_sla_fractions(model_path) > 2 * tuned_misses


def test_packet_delay_without_slas_is_below_m_lwdf():
    def measure_delays_ms(scheduler):
        results = [sb3_nr.simulate(generate_cell(seed), scheduler, duration_s=0.5) for seed in range(8)]
        return np.array([result.cell["packet_delay_mean_ms"] for result in results])

    assert np.log(measure_delays_ms("learned") / measure_delays_ms("m-lwdf")).mean() < 0


def create_busy_uplink(latency_ms):
    sla = {"direction": "up", "latency_ms": latency_ms, "traffic": {"rate_mbps": 0.45, "packet_bytes": 1400}}
    ues = [{"count": 16, "channel": {"snr_db": 15, "speed_kmh": 3}, "slices": [sla]}]
    return {"bandwidth_mhz": 20, "numerology": 1, "tdd": "DDDSU", "ues": ues}


@pytest.mark.parametrize("baseline", ["m-lwdf", "edf"])
def test_fewer_packets_are_late_than_under_published_rules_in_busy_uplink(baseline):
    def count_late_packets(scheduler):
        results = [sb3_nr.simulate(create_busy_uplink(40), scheduler, duration_s=3, seed=seed) for seed in range(6)]
        return sum(result.cell["late_packets"] for result in results)

    assert count_late_packets("learned") < count_late_packets(baseline)


def test_late_retx_is_not_starved_by_ue_limit():
    sla = {"latency_ms": 5, "traffic": {"rate_mbps": 0.9, "packet_bytes": 32}}
    ues = [{"count": 37, "channel": {"snr_db": 15, "speed_kmh": 60}, "slices": [sla]}]
    scenario = {"bandwidth_mhz": 40, "numerology": 1, "tdd": "DDDSU", "cqi_report": "wideband", "ues": ues}
    metrics = sb3_nr.simulate(scenario, "learned", duration_s=1).cell
    assert 0 < metrics["late_share"] < 0.01
    assert metrics["packet_delay_max_ms"] < 15  # four transmissions


def test_compiled_network_matches_torch_policy_in_env(model):
    env_scheduler = sb3_nr.as_scheduler(model, lambda scenario: gym.make("NRQoS-v0", scenario=scenario))
    compiled_result = sb3_nr.simulate("factory-tdd", "learned", duration_s=0.02)
    torch_result = sb3_nr.simulate("factory-tdd", env_scheduler, duration_s=0.02)
    assert compiled_result.flows == torch_result.flows


def test_sinr_margin_is_wider_without_retx_and_for_higher_reliability(model):
    def measure_margin_db(latency_ms, reliability):
        sla = {"latency_ms": latency_ms, "reliability": reliability, "traffic": {"rate_mbps": 1, "packet_bytes": 200}}
        ues = [{"count": 8, "channel": {"snr_db": 20, "speed_kmh": 30}, "slices": [sla]}]
        env = gym.make("NRQoS-v0", scenario={"bandwidth_mhz": 20, "numerology": 1, "ues": ues})
        observation, _ = env.reset(seed=0)
        margins_db = []
        for _ in range(400):
            action, _ = model.predict(observation, deterministic=True)
            row = observation["candidates"][action]
            if row[COLUMNS["is_mcs"]]:
                margins_db.append(4 * row[COLUMNS["sinr_margin"]])
            observation, *_ = env.step(action)
        return np.mean(margins_db)

    assert measure_margin_db(30, 0.99) + 3 < measure_margin_db(1.5, 0.99)
    # 3.5 ms allow one retransmission. Without any, both reliabilities take the widest margin.
    assert measure_margin_db(3.5, 0.99) + 1 < measure_margin_db(3.5, 0.9999)


def test_onnx_export_selects_same_actions(model, tmp_path):
    onnx_path = tmp_path / "learned.onnx"
    command = [sys.executable, "-m", "sb3_nr", "export", sb3_nr.pretrained("NRQoS-v0"), onnx_path]
    assert b"leaked" not in subprocess.run(command, check=True, capture_output=True).stderr
    session = onnxruntime.InferenceSession(onnx_path)
    input_names = [graph_input.name for graph_input in session.get_inputs()]
    envs = sb3_nr.make_vec_env("NRQoS-v0", 8, seed=0)
    observations = envs.reset()
    for _ in range(20):
        actions, _ = model.predict(observations, deterministic=True)
        inputs = observations | {"action_mask": observations["action_mask"].astype(bool)}
        onnx_actions, _ = session.run(None, {name: inputs[name] for name in input_names})
        assert onnx_actions.tolist() == actions.tolist()
        observations, *_ = envs.step(actions)


def test_refine_starts_from_shipped_model_and_is_independent_of_worker_count(model, tmp_path):
    scenario_path = tmp_path / "cell.json"
    scenario_path.write_text(random_qos_cell(0, "tune", ues=(3, 3)).model_dump_json(exclude_unset=True))

    def refine_first_layer(worker_count):
        model_path = tmp_path / f"workers-{worker_count}.zip"
        options = ["--scenario", str(scenario_path), "--generations", "1", "--workers", str(worker_count)]
        assert CliRunner().invoke(app, ["refine", "learned", str(model_path), *options]).exit_code == 0
        return sb3_nr.MaskedDQN.load(model_path).policy.get_scorer_arrays()["weight_0"]

    serial_weights = refine_first_layer(1)
    assert np.array_equal(serial_weights, refine_first_layer(2))
    changes = np.abs(serial_weights - model.policy.get_scorer_arrays()["weight_0"])
    assert 0 < changes.max() < 0.2
    assert not changes[serial_weights[:, COLUMNS["has_neighbours"]] > -30].any()  # only the terms of single cells move


def test_feature_columns_stay_compatible_with_stored_model():
    """The fixture must never be saved again: it fails this test if the meaning of a column changes."""
    model_path = Path(__file__).parents[1] / "fixtures" / "v2" / "qos_policy.zip"
    assert sum_missed_sla_fractions(model_path) < sum_missed_sla_fractions("m-lwdf")
