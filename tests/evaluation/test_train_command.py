"""`sb3-nr train`, locally and on Ray."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from sb3_nr.evaluation.campaign import Campaign
from sb3_nr.evaluation.campaign.referenced_inputs import ReferencedInputs
from sb3_nr.evaluation.training import create_training_job, train_seeds

CONFIG = """
NRDelay-v0:
  policy: MlpPolicy
  n_timesteps: 200
  learning_starts: 50
  env_kwargs: {episode_steps: 20}
  env_wrapper: shaping.Doubled
"""
WRAPPER_SOURCE = """
import gymnasium as gym

class Doubled(gym.RewardWrapper):
    def reward(self, reward):
        return 2 * reward
"""


@pytest.fixture(autouse=True)
def project_directory(tmp_path, monkeypatch):
    (tmp_path / "short.yml").write_text(CONFIG)
    (tmp_path / "shaping.py").write_text(WRAPPER_SOURCE)
    monkeypatch.chdir(tmp_path)


def run_cli(*arguments):
    command = [sys.executable, "-P", "-c", "from sb3_nr.cli.main import main; main()", "train", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def test_training_gives_equal_rewards_locally_and_on_ray(ray_address):
    options = "--algo maskeddqn --env NRDelay-v0 --config short.yml --seeds 2 --workers 1 --json -- --eval-freq -1"
    local_runs = json.loads(run_cli(*options.split()).stdout)["runs"]
    ray_training = train_seeds(
        Campaign("ray", 1, ray_address), "maskeddqn", "NRDelay-v0", [1], ["--eval-freq", "-1"], "short.yml"
    )
    assert local_runs[0]["test_reward"] != local_runs[1]["test_reward"] == ray_training.runs[0]["test_reward"]
    assert all(Path(run["model"]).is_file() for run in [*local_runs, *ray_training.runs])
    assert Path("ray/training.png").is_file()
    job = create_training_job(
        "maskeddqn", "NRDelay-v0", 1, ["--eval-freq", "-1"], "short.yml", 20, inputs_declared=True
    )
    assert Campaign("ray").run([job])[0].reused
    # The trained model holds no code of the user's, although the config names a wrapper.
    inputs = ReferencedInputs()
    inputs.add_file(Path(local_runs[0]["model"]).rename("model.zip"))
    assert not inputs.has_user_code


def test_scenario_trace_config_and_wrapper_are_job_inputs():
    Path("my cells").mkdir()
    Path("my cells/town.yml").write_text("ues: [{channel: {trace: drive.csv}}]")
    Path("my cells/drive.csv").touch()
    job = create_training_job("maskeddqn", "NRQoS-v0", 0, ["--env-kwargs", "scenario:'my cells/town.yml'"], "short.yml")
    assert {path.name for path in job.files} == {"town.yml", "drive.csv", "short.yml"}
    assert job.modules == ["shaping"]


def test_unknown_env_is_input_error():
    process = run_cli("--algo", "maskeddqn", "--env", "NRDelai-v0", "--seeds", "1")
    assert process.returncode == 2
    assert "you maybe meant NRDelay-v0" in process.stderr
