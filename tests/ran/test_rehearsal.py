"""The controller against the simulated gNB: it decides as in the env, and it isolates the slices."""

import re
import subprocess
import sys
import threading

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3 import PPO
from typer.testing import CliRunner

import sb3_nr
from sb3_nr.cli.main import app
from sb3_nr.envs.quota_ocudu import FEATURES
from sb3_nr.ran.controller import Controller
from sb3_nr.ran.mock_gnb import MockGnb
from sb3_nr.ran.mock_server import MockServer
from sb3_nr.ran.policies import create_demand_policy, load_model_policy

PERIOD_MS = 100


def run_rehearsal(policy, scenario, slice_map, gnb, period_count):
    """Run a controller in lockstep with a mock gNB, and return the event of each decision."""
    events = []

    def run_next_period(event):
        if event.kind == "restored":
            return
        events.append(event)
        message = gnb.run_period(PERIOD_MS)
        if len(events) < period_count:
            server.publish(message)
        else:
            controller.stop()

    def publish_first_report():
        server.has_subscriber.wait()
        server.publish(gnb.run_period(0))

    with MockServer(gnb.set_ratios) as server:
        controller = Controller(policy, scenario, slice_map, server.url, timeout_s=600)  # a period may have to compile
        threading.Thread(target=publish_first_report, daemon=True).start()
        assert controller.run(on_event=run_next_period)
    return events


@pytest.mark.parametrize(
    ("algorithm", "policy_name", "env_kwargs"),
    [
        ("MaskedDQN", "MlpPolicy", {"parts": 12}),
        ("RecurrentDQN", "MlpLstmPolicy", {}),
        ("PPO", "MultiInputPolicy", {"continuous": True}),
    ],
)
def test_model_decides_as_in_its_env(scenario, slice_map, tmp_path, algorithm, policy_name, env_kwargs):
    env = gym.make("NRQuota-v0", scenario=scenario, observation="ocudu", period_ms=PERIOD_MS, **env_kwargs)
    model = (PPO if algorithm == "PPO" else getattr(sb3_nr, algorithm))(policy_name, env, seed=0)
    for parameter in model.policy.parameters():
        parameter.data *= 8  # so that the untrained model's action depends on its observation
    model.save(tmp_path / "model.zip")
    gnb = MockGnb(scenario, slice_map, seed=3)
    events = run_rehearsal(load_model_policy(tmp_path / "model.zip", scenario), scenario, slice_map, gnb, 12)

    observation, _ = env.reset(seed=3)
    state = None
    for event in events:
        np.testing.assert_array_equal(event.features, observation["slices"])
        action, state = model.predict(observation, state, deterministic=True)
        observation, *_ = env.step(action)
        env_minima = np.rint(100 * observation["slices"][:, list(FEATURES).index("min_ratio")])
        assert [ratios.min for ratios in event.ratios] == env_minima.tolist()
    assert len({tuple(event.ratios) for event in events}) > 1
    assert gnb.engine.compute_metrics().flows == env.unwrapped.figures().flows


def test_flooding_slice_costs_the_others_no_sla(scenario, slice_map):
    keys = scenario.model_dump(exclude_unset=True) | {"quotas": {}}
    keys["ues"][2]["slices"] = [{"name": "broadband", "traffic": {"rate_mbps": 0.1}}]
    scenario = sb3_nr.load_scenario(keys)
    keys["ues"][2]["slices"][0]["traffic"]["rate_mbps"] = 20
    flooded_scenario = sb3_nr.load_scenario(keys)

    controlled_gnb = MockGnb(flooded_scenario, slice_map)
    run_rehearsal(create_demand_policy(scenario), scenario, slice_map, controlled_gnb, 40)
    uncontrolled_gnb = MockGnb(flooded_scenario, slice_map)
    uncontrolled_gnb.run_period(40 * PERIOD_MS)
    assert controlled_gnb.engine.compute_metrics().cell["sla_met_share"] == 1
    assert uncontrolled_gnb.engine.compute_metrics().cell["sla_met_share"] < 1


def test_models_that_read_what_no_gnb_reports_are_rejected(scenario, tmp_path):
    sb3_nr.MaskedDQN("MlpPolicy", gym.make("NRQuota-v0")).save(tmp_path / "kpi.zip")
    with pytest.raises(sb3_nr.InputError, match="must be trained on NRQuota-v0 with observation='ocudu'"):
        load_model_policy(tmp_path / "kpi.zip", scenario)
    two_slices = scenario.model_copy(update={"ues": scenario.ues[:2], "quotas": {}})
    sb3_nr.MaskedDQN("MlpPolicy", gym.make("NRQuota-v0", observation="ocudu")).save(tmp_path / "three.zip")
    with pytest.raises(sb3_nr.InputError, match="trained on 3 slices, but the scenario has 2"):
        load_model_policy(tmp_path / "three.zip", two_slices)


def test_both_commands_together(slice_map, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command = [
        sys.executable,
        "-m",
        "sb3_nr",
        "mock-gnb",
        "cell.yml",
        "--slice-map",
        "slices.yml",
        "--period-ms",
        "100",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = next(match[0] for line in process.stdout if (match := re.search(r"ws://127.0.0.1:\d+", line)))
            options = ["--scenario", "cell.yml", "--slice-map", "slices.yml", "--url", url, "--duration-s", "1"]
            result = CliRunner().invoke(app, ["control", "--by-demand", *options])
        finally:
            process.terminate()
        assert "sla_met_share" in process.stdout.read()
    assert result.exit_code == 0
    (log_path,) = tmp_path.glob("results/control-*.csv")
    assert {line.split(",")[1] for line in log_path.read_text().splitlines()} == {"event", "set", "restored"}
