"""Asking for the removed scheduler `plan` or the removed env NRCell-v0 names the replacement."""

import shutil
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import pytest

import sb3_nr

NRCELL_MODEL_PATH = Path(__file__).parents[1] / "fixtures" / "v2" / "nrcell_policy.zip"


def test_scheduler_plan_names_learned():
    command = [sys.executable, "-m", "sb3_nr", "simulate", "busy-cell", "--scheduler", "plan"]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode != 0
    assert "'plan' was removed; use 'learned'" in process.stderr
    assert "Traceback" not in process.stderr


@pytest.mark.parametrize("function", [gym.make, gym.make_vec, sb3_nr.pretrained])
def test_nrcell_names_nrqos(function):
    with pytest.raises(sb3_nr.InputError, match="NRCell-v0 was removed; use NRQoS-v0"):
        function("NRCell-v0")


def test_nrcell_with_its_arguments_names_nrqos():
    with pytest.raises(sb3_nr.InputError, match="NRCell-v0 was removed; use NRQoS-v0"):
        gym.make("NRCell-v0", scenario="busy-cell", episode_slots=20)


@pytest.mark.parametrize("scenario", ["busy-cell", "factory"])
def test_nrcell_model_as_scheduler_names_replacements(scenario):
    with pytest.raises(sb3_nr.InputError, match=r"nrcell_policy\.zip.*NRCell-v0.*removed.*'learned'.*NRQoS-v0"):
        sb3_nr.simulate(scenario, NRCELL_MODEL_PATH)


@pytest.mark.parametrize("config", ["{}", "frame_stack: 4"])
def test_nrcell_zoo_run_as_scheduler_names_replacements(config, tmp_path):
    model_path = shutil.copy(NRCELL_MODEL_PATH, tmp_path / "NRCell-v0.zip")
    parameter_directory = tmp_path / "NRCell-v0"
    parameter_directory.mkdir()
    (parameter_directory / "args.yml").write_text("{algo: maskeddqn, env: NRCell-v0}")
    (parameter_directory / "config.yml").write_text(config)
    with pytest.raises(sb3_nr.InputError, match=r"NRCell-v0, which was removed.*'learned'.*NRQoS-v0"):
        sb3_nr.simulate("busy-cell", model_path)


def test_nrcell_model_loads_and_predicts_allowed_actions():
    model = sb3_nr.MaskedDQN.load(NRCELL_MODEL_PATH)
    model.observation_space.seed(0)
    for _ in range(10):
        observation = model.observation_space.sample()
        observation["action_mask"][0] = 1
        action, _ = model.predict(observation, deterministic=True)
        assert observation["action_mask"][action]
