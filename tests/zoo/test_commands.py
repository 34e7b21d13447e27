"""The unmodified zoo's commands, run outside the checkout. Most run in this process, since importing torch is slow."""

import os
import runpy
import shlex
import signal
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from typer.testing import CliRunner

from sb3_nr import InputError, MaskedDQN, RecurrentDQN, SlicePolicy, check, headroom, schedule, simulate
from sb3_nr.cli.main import app
from sb3_nr.scenario.fading_generator import generate_fading_cell

SLICE_OPTIONS = "--algo maskeddqn --env NRSlice-v0"
ONE_WINDOW_OPTIONS = f"{SLICE_OPTIONS} --env-kwargs windows:None"
SLICE_RUN_DIRECTORY = Path("logs/maskeddqn/NRSlice-v0_1")
SLICE_MODEL_PATH = SLICE_RUN_DIRECTORY / "NRSlice-v0.zip"
SLA_TAGS = {
    f"sla/{ratio}_ratio_{statistic}" for ratio in ("throughput", "latency") for statistic in ("min", "mean", "max")
}
PACKET_TAGS = {
    f"slice/{name}/{metric}" for name in ("control", "embb") for metric in ("late_share", "packet_delay_p99_ms")
}


class TrainingRun(NamedTuple):
    working_directory: Path
    stdout: str


@pytest.fixture
def zoo_runner(tmp_path, monkeypatch, capsys):
    """A function that runs `python -m rl_zoo3.COMMAND` in this process, and returns its standard output."""
    monkeypatch.chdir(tmp_path)

    def run_command(command):
        module_name, *arguments = shlex.split(command)
        monkeypatch.setattr(sys, "argv", [module_name, *arguments, "--seed", "1"])
        runpy.run_module(f"rl_zoo3.{module_name}", run_name="__main__")
        return capsys.readouterr().out

    return run_command


def read_tensorboard_events(run_directory, subdirectory=""):
    (log_directory,) = (run_directory / "tensorboard").iterdir()
    return EventAccumulator(str(log_directory / subdirectory)).Reload()


def start_training(options, working_directory):
    command = [sys.executable, "-u", "-m", "rl_zoo3.train", *shlex.split(options)]
    # A shell starts background jobs with SIGINT ignored. A child process inherits that, but not a handler.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    process = subprocess.Popen(
        command,
        cwd=working_directory,
        start_new_session=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )
    signal.signal(signal.SIGINT, previous_handler)
    return process


@pytest.fixture(scope="module")
def main_run(tmp_path_factory):
    """A finished run of the main command, `rl_zoo3.train --algo maskeddqn --env NRSlice-v0`."""
    working_directory = tmp_path_factory.mktemp("main")
    process = start_training(f"{SLICE_OPTIONS} --seed 100", working_directory)
    stdout, stderr = process.communicate()
    assert process.returncode == 0, stderr
    assert "Warning" not in stderr
    return TrainingRun(working_directory, stdout)


def test_main_run_logs_metrics_and_loads_in_enjoy(main_run, zoo_runner):
    os.chdir(main_run.working_directory)
    events = read_tensorboard_events(SLICE_RUN_DIRECTORY)
    assert SLA_TAGS | PACKET_TAGS | {"sla/met_share", "eval/success_rate"} <= set(events.Tags()["scalars"])
    assert events.Images("sla/grid")[-1].step == events.Scalars("sla/met_share")[-1].step
    assert MaskedDQN.load(SLICE_MODEL_PATH)._episode_num == 500
    first_evaluation, *_, last_evaluation = events.Scalars("eval/mean_reward")  # all_plots needs at least two
    assert first_evaluation.step == 0
    assert last_evaluation.value > first_evaluation.value
    for option in ("--no-render", "--load-best"):
        assert "Mean reward" in zoo_runner(f"enjoy {SLICE_OPTIONS} -f logs -n 200 {option} --env-kwargs strict:True")
    stdout = zoo_runner(f"enjoy {SLICE_OPTIONS} -f logs -n 200 --no-render --env-kwargs \"scenario:'factory'\"")
    assert "Success rate: 100.00%" in stdout


def test_main_model_makes_fewer_packets_late_than_tuned_rules_and_untrained_model_does_not(main_run, tmp_path):
    cells = [generate_fading_cell(seed, "tune").model_dump(exclude_unset=True) for seed in (3, 5, 9, 10)]

    def compute_late_fraction(scheduler, control_bler=0.1):
        """Return the mean over the cells of the worse slice's fraction of late packets."""
        for cell in cells:
            for ue in cell["ues"]:
                ue["slices"][0]["target_bler"] = control_bler
        results = [simulate(cell, scheduler, duration_s=0.5, warmup_s=0.3, load=1.5) for cell in cells]
        return np.mean([max(row["late_share"] for row in result.slices) for result in results])

    MaskedDQN(SlicePolicy, gym.make("NRSlice-v0", windows=1), seed=100).save(tmp_path / "untrained")
    rule_fraction = min(compute_late_fraction(rule, bler) for rule in ("edf", "greedy") for bler in (0.01, 1e-4))
    assert compute_late_fraction(main_run.working_directory / SLICE_MODEL_PATH) < rule_fraction / 2
    assert compute_late_fraction(tmp_path / "untrained.zip") > rule_fraction


def test_main_model_keeps_the_headroom_of_edf_on_the_paper_cells(main_run):
    model_path = main_run.working_directory / SLICE_MODEL_PATH
    names = [f"paper-{number}" for number in range(1, 9)]
    assert np.mean([headroom(name, model_path).headroom / headroom(name, "edf").headroom for name in names]) > 0.997


@pytest.mark.parametrize("scenario", ["training-cell", "paper-1", "paper-2", "factory"])
def test_main_model_meets_every_sla_with_default_env_options(main_run, scenario):
    model_path = main_run.working_directory / SLICE_MODEL_PATH
    model = MaskedDQN.load(model_path)
    env = gym.make("NRSlice-v0", scenario=scenario, strict=True)
    observation, info = env.reset()
    while "is_success" not in info:
        observation, *_, info = env.step(model.predict(observation, deterministic=True)[0])
    assert info["is_success"]
    assert check(scenario, schedule(scenario, model_path).to_dict()).slas_met == len(env.unwrapped.scenario.flows)


def test_main_curve_starts_below_edf_and_greedy_and_ends_above_them(main_run):
    run_directory = main_run.working_directory / SLICE_RUN_DIRECTORY
    curve = read_tensorboard_events(run_directory).Scalars("eval/on_time_share")
    assert len(curve) == 11
    for scheduler in ("edf", "greedy"):
        events = read_tensorboard_events(run_directory, scheduler)
        assert {f"eval/{tag}" for tag in SLA_TAGS | PACKET_TAGS} <= set(events.Tags()["scalars"])
        baseline = events.Scalars("eval/on_time_share")
        assert [point.step for point in baseline] == [point.step for point in curve]
        assert curve[0].value + 0.1 < baseline[0].value < curve[-1].value


def test_one_window_run_logs_headroom_with_edf_and_greedy_baselines(zoo_runner):
    zoo_runner(f"train {ONE_WINDOW_OPTIONS} --eval-freq -1 -params max_episodes:2")
    run_directory = SLICE_RUN_DIRECTORY
    curve = read_tensorboard_events(run_directory).Scalars("eval/headroom")
    assert len(curve) == 2
    assert curve[-1].value == pytest.approx(headroom("training-cell", run_directory / "NRSlice-v0.zip").headroom)
    for scheduler in ("edf", "greedy"):
        baseline = read_tensorboard_events(run_directory, f"eval_headroom_{scheduler}").Scalars("eval/headroom")
        assert [point.step for point in baseline] == [point.step for point in curve]
        assert baseline[0].value == pytest.approx(headroom("training-cell", scheduler).headroom)


def test_commands_printed_after_training_work(main_run, zoo_runner):
    os.chdir(main_run.working_directory)
    model_line, *command_lines = main_run.stdout.splitlines()[-4:]
    schedule_command, enjoy_command, tensorboard_command = (line.partition(":")[2].strip() for line in command_lines)
    assert model_line == f"The model is {SLICE_MODEL_PATH}"
    assert CliRunner().invoke(app, schedule_command.removeprefix("sb3-nr")).exit_code == 0
    assert "Mean reward" in zoo_runner(enjoy_command.removeprefix("python -m rl_zoo3."))
    assert tensorboard_command == f"tensorboard --logdir {SLICE_RUN_DIRECTORY}/tensorboard"


def test_printed_enjoy_command_repeats_gym_packages(zoo_runner):
    stdout = zoo_runner("train --algo maskeddqn --env NRDelay-v0 -n 10 --eval-freq -1 --gym-packages json csv")
    (enjoy_command,) = (line for line in stdout.splitlines() if "rl_zoo3.enjoy" in line)
    assert enjoy_command.endswith(" --gym-packages json csv")


def test_cli_env_kwargs_merge_with_config_in_training_evaluation_and_enjoy(zoo_runner):
    zoo_runner(f"train {ONE_WINDOW_OPTIONS} \"scenario:'paper-1'\" max_steps:3 strict:True -n 150")
    evaluations = np.load(SLICE_RUN_DIRECTORY / "evaluations.npz")
    assert (evaluations["ep_lengths"] == 3).all()
    stdout = zoo_runner(f"enjoy {SLICE_OPTIONS} -f logs -n 4 --no-render")
    assert f"Episode Reward: {evaluations['results'][-1, 0]:.2f}\nEpisode Length 3" in stdout
    assert MaskedDQN.load(SLICE_MODEL_PATH).observation_space["state"].process_options["packed"]


@pytest.mark.parametrize(("period_option", "expected_episode_periods"), [("", 10), ("period_ms:20", 50)])
def test_quota_settings_follow_the_report_period(zoo_runner, period_option, expected_episode_periods):
    options = "--algo maskeddqn --env NRQuota-v0 --eval-freq -1 -n 1 -params n_envs:1"
    stdout = zoo_runner(f"train {options} --env-kwargs \"observation:'ocudu'\" {period_option}")
    assert f"env_kwargs={{'episode_periods': {expected_episode_periods}," in stdout


def test_mlp_model_is_rejected_on_grid_of_another_size(zoo_runner):
    zoo_runner(f"train {ONE_WINDOW_OPTIONS} -n 10 --eval-freq -1 -params \"policy:'MlpPolicy'\"")
    with pytest.raises(ValueError, match="another size"):
        zoo_runner(f"enjoy {SLICE_OPTIONS} -f logs --no-render --env-kwargs \"scenario:'paper-8'\"")


def test_custom_config_with_env_kwargs_and_normalization(zoo_runner):
    hyperparams = {
        "policy": "MlpPolicy",
        "n_timesteps": 120,
        "buffer_size": 1e4,
        "normalize": True,
        "env_kwargs": {"max_steps": 2, "strict": True},
    }
    Path("custom.yml").write_text(yaml.dump({"NRSlice-v0": hyperparams}))
    zoo_runner(f"train {SLICE_OPTIONS} --conf-file custom.yml")
    assert (np.load(SLICE_RUN_DIRECTORY / "evaluations.npz")["ep_lengths"] == 2).all()
    assert "Episode Length 2" in zoo_runner(f"enjoy {SLICE_OPTIONS} -f logs -n 3 --no-render --load-best")


def test_frame_stack_and_normalize_support_masked_env(zoo_runner):
    options = "--algo maskeddqn --env NRSlicePaper-v0"
    zoo_runner(f"train {options} -n 40 --eval-episodes 1 --env-kwargs strict:True -params frame_stack:2")
    assert "Episode Length" in zoo_runner(f"enjoy {options} -f logs -n 100 --no-render")
    zoo_runner(f"train {options} -n 40 --eval-episodes 1 -params normalize:True dueling:True prioritized_replay:True")
    assert MaskedDQN.load("logs/maskeddqn/NRSlicePaper-v0_2/best_model").normalization["mean"]


# There is one update per 4 steps once the replay buffer holds 128 transitions.
@pytest.mark.parametrize(("save_option", "resumed_update_count"), [("", 19), ("--save-replay-buffer", 50)])
def test_resumed_run_continues_timesteps_and_epsilon(zoo_runner, save_option, resumed_update_count):
    command = f"train {ONE_WINDOW_OPTIONS} max_steps:4 -n 200 --eval-freq -1"
    zoo_runner(f"{command} {save_option}")
    zoo_runner(f"{command} -i {SLICE_MODEL_PATH}")
    resumed_model = MaskedDQN.load("logs/maskeddqn/NRSlice-v0_2/NRSlice-v0")
    assert resumed_model.num_timesteps == 400
    assert resumed_model.exploration_rate == pytest.approx(0.99**100)
    assert resumed_model._n_updates == 18 + resumed_update_count


def test_progress_bar_counts_episodes_with_max_episodes(zoo_runner):
    assert "6/6" in zoo_runner(f"train {SLICE_OPTIONS} -P -params max_episodes:6 n_envs:2 --eval-freq -1 --verbose 0")


@pytest.mark.parametrize(
    ("algorithm", "options"),
    [
        (MaskedDQN, f"{SLICE_OPTIONS} -params n_envs:2 learning_starts:100 --env-kwargs strict:True max_steps:20"),
        (RecurrentDQN, "--algo recurrentdqn --env NRDelay-v0 -params learning_starts:140 --eval-episodes 1"),
    ],
)
def test_tuning_completes_and_a_trial_can_be_trained(zoo_runner, algorithm, options):
    study_options = "--storage logs/study.log --study-name test -n 160"
    zoo_runner(f"train {options} {study_options} -optimize --n-trials 2 --no-optim-plots")
    (report_path,) = Path("logs").glob("*/report_*.csv")
    trials = pd.read_csv(report_path)
    assert trials["state"].tolist() == ["COMPLETE"] * 2
    assert np.isfinite(trials["value"]).all()

    for trial_id in (0, 1):
        zoo_runner(f"train {options} {study_options} --trial-id {trial_id} --eval-freq -1 -f trial-{trial_id}")
        (model_path,) = Path(f"trial-{trial_id}").glob("*/*/*.zip")
        model = algorithm.load(model_path)
        assert model.gamma == pytest.approx(1 - trials["params_one_minus_gamma"][trial_id])
        assert model.policy_kwargs  # from the config
    with pytest.raises(InputError, match="no study 'test' with a trial 2"):
        zoo_runner(f"train {options} {study_options} --trial-id 2")
    with pytest.raises(InputError, match="--trial-id 0 requires --storage and --study-name"):
        zoo_runner(f"train {options} --trial-id 0")


@pytest.mark.skipif(not hasattr(os, "killpg"), reason="needs POSIX process groups")
def test_sigint_saves_run_with_subprocess_envs(tmp_path):
    process = start_training(f"{ONE_WINDOW_OPTIONS} strict:True --vec-env subproc --eval-freq -1", tmp_path)
    assert any("n_updates" in line for line in process.stdout), process.stderr.read()
    os.killpg(process.pid, signal.SIGINT)  # Ctrl-C in a terminal also reaches the workers
    _, stderr = process.communicate()
    assert process.returncode == 0, stderr
    assert 0 < MaskedDQN.load(tmp_path / SLICE_MODEL_PATH)._episode_num < 500


def test_recurrent_dqn_logs_delay_metrics_and_loads_in_enjoy(zoo_runner):
    zoo_runner("train --algo recurrentdqn --env NRDelay-v0 -n 1200 --eval-episodes 1")
    tags = read_tensorboard_events(Path("logs/recurrentdqn/NRDelay-v0_1")).Tags()["scalars"]
    assert {f"delay/{name}" for name in ("mean", "p99", "queue_mean", "throughput", "drop_share")} <= set(tags)
    assert "Episode Length 300" in zoo_runner("enjoy --algo recurrentdqn --env NRDelay-v0 -f logs -n 300 --no-render")


@pytest.mark.parametrize(
    ("algorithm", "env_id"),
    [
        ("maskableppo", "NRSlice-v0"),
        ("maskableppo", "NRSliceCandidates-v0"),
        ("maskableppo", "NRDelay-v0"),
        ("maskableppo", "NRPower-v0"),
        ("maskeddqn", "NRPower-v0"),
        ("maskeddqn", "NRSlicePaper-v0"),
        ("maskeddqn", "NRSliceCandidates-v0"),
        ("maskeddqn", "NRDelay-v0"),
    ],
)
def test_train_and_enjoy_take_only_valid_actions(zoo_runner, algorithm, env_id):
    options = f"--algo {algorithm} --env {env_id}"
    hyperparams = "n_steps:32 batch_size:64 n_epochs:1" if algorithm == "maskableppo" else "learning_starts:32"
    strict_option = "--env-kwargs strict:True" if env_id != "NRDelay-v0" else ""
    zoo_runner(f"train {options} -n 64 -params n_envs:2 {hyperparams} --eval-freq -1 {strict_option}")
    zoo_runner(f"enjoy {options} -f logs -n 20 --no-render")
    assert sys.modules["rl_zoo3"].ALGOS[algorithm].load(f"logs/{algorithm}/{env_id}_1/{env_id}.zip")._n_updates > 0


@pytest.mark.parametrize("algorithm", ["maskeddqn", "recurrentdqn", "maskableppo"])
def test_mask_in_info_prevents_invalid_action_penalty_in_taxi(zoo_runner, algorithm):
    zoo_runner(f"train --algo {algorithm} --env Taxi-v4 -n 200 -params n_envs:1 --eval-episodes 2")
    run_directory = Path(f"logs/{algorithm}/Taxi-v4_1")
    episodes = pd.read_csv(run_directory / "0.monitor.csv", skiprows=1)
    evaluations = np.load(run_directory / "evaluations.npz")
    assert (episodes["r"] >= -episodes["l"]).all()  # the reward is -1 for a step, and -10 for an invalid pickup
    assert (evaluations["results"] >= -evaluations["ep_lengths"]).all()
    assert "Episode Reward: -200.00" in zoo_runner(f"enjoy --algo {algorithm} --env Taxi-v4 -f logs -n 200 --no-render")


def test_sb3_dqn_trains_on_slice_env(zoo_runner):
    zoo_runner("train --algo dqn --env NRSlice-v0 -n 50 --eval-freq -1 -params \"policy:'MultiInputPolicy'\"")
    assert Path("logs/dqn/NRSlice-v0_1/NRSlice-v0.zip").is_file()


def test_runs_of_other_algorithms_are_unaffected(zoo_runner):
    stdout = zoo_runner("train --algo dqn --env CartPole-v1 -n 50")
    assert "sb3_nr" not in stdout
    assert "zoo_configs" not in stdout
    file_names = {path.name for path in Path("logs/dqn/CartPole-v1_1").iterdir()}
    assert file_names == {"0.monitor.csv", "CartPole-v1", "CartPole-v1.zip"}
