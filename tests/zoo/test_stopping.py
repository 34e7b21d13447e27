"""Training that is stopped by SIGTERM or SIGKILL, as a batch system does."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from typer.testing import CliRunner

from sb3_nr import MaskedDQN, pretrained
from sb3_nr.cli.main import app

ZOO_PROGRAM = "from rl_zoo3.train import train; train()"
CLI_PROGRAM = "from sb3_nr.cli.main import main; main()"
STARTUP_TIMEOUT_S = 200
EXIT_TIMEOUT_S = 60
NO_CHECKPOINT_S = 3600  # longer than any test
INTERRUPTED_STATUS = 130


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_and_signal(program, arguments, checkpoint_interval_s, awaited_glob, signal_number):
    """Run a program until a file matches `awaited_glob`, and signal both it and its process group, as `timeout` does.

    Returns its standard error and its exit status.
    """
    code = f"from sb3_nr._utils import signals; signals.CHECKPOINT_INTERVAL_S = {checkpoint_interval_s}; {program}"
    command = [sys.executable, "-c", code, *arguments.split()]
    with subprocess.Popen(
        command, start_new_session=True, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
    ) as process:
        try:
            deadline_s = time.monotonic() + STARTUP_TIMEOUT_S
            while not any(Path().glob(awaited_glob)):
                assert process.poll() is None
                assert time.monotonic() < deadline_s
                time.sleep(0.05)
        finally:
            os.kill(process.pid, signal_number)
            time.sleep(0.02)
            os.killpg(process.pid, signal_number)
        _, stderr = process.communicate(timeout=EXIT_TIMEOUT_S)
        return stderr.decode(), process.returncode


def test_sigterm_saves_zoo_run():
    arguments = "--algo maskeddqn --env NRDelay-v0 -n 100000000 --eval-freq -1 --save-freq 200"
    stderr, status = run_and_signal(ZOO_PROGRAM, arguments, NO_CHECKPOINT_S, "logs/*/*/rl_model_*", signal.SIGTERM)
    assert status == 0, stderr
    assert MaskedDQN.load("logs/maskeddqn/NRDelay-v0_1/NRDelay-v0.zip").num_timesteps > 100


def test_sigkill_leaves_last_checkpoint_of_zoo_run():
    arguments = "--algo maskeddqn --env NRDelay-v0 -n 100000000 --eval-freq -1 -params normalize:True"
    run_and_signal(ZOO_PROGRAM, arguments, 0.2, "logs/*/*/NRDelay-v0.zip", signal.SIGKILL)
    assert MaskedDQN.load("logs/maskeddqn/NRDelay-v0_1/NRDelay-v0.zip").num_timesteps > 0
    assert Path("logs/maskeddqn/NRDelay-v0_1/NRDelay-v0/vecnormalize.pkl").is_file()


def test_campaign_does_not_record_interrupted_training_as_finished():
    arguments = "train --algo maskeddqn --env NRDelay-v0 --seeds 1 -- -n 100000000 --eval-freq -1 --save-freq 200"
    stderr, status = run_and_signal(CLI_PROGRAM, arguments, NO_CHECKPOINT_S, "results/**/rl_model_*", signal.SIGTERM)
    assert status == INTERRUPTED_STATUS, stderr
    assert "Finished jobs are kept" in stderr
    assert not any(Path().rglob("result.json"))


def test_refine_saves_periodically_and_on_sigterm():
    arguments = "refine learned refined.zip --scenario paper-1 --generations 100000 --workers 1"
    stderr, status = run_and_signal(CLI_PROGRAM, arguments, 0, "refined.zip", signal.SIGTERM)
    assert status == INTERRUPTED_STATUS, stderr
    assert "the weights are saved in refined.zip" in stderr
    initial_weights = MaskedDQN.load(pretrained("NRSliceCandidates-v0")).policy.get_scorer_arrays()
    refined_weights = MaskedDQN.load("refined.zip").policy.get_scorer_arrays()
    assert (initial_weights["weight_0"] != refined_weights["weight_0"]).any()


@pytest.mark.parametrize(
    "command", ["refine learned file/refined.zip", "train --algo ppo --env NRDelay-v0 --out file/runs"]
)
def test_unwritable_output_path_is_rejected_before_training(command):
    Path("file").touch()
    arguments = command.split()
    assert str(CliRunner().invoke(app, arguments).exception).startswith(f"{arguments[-1]}: cannot write")
