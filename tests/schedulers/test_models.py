"""A model that is used as a scheduler makes the same decisions as in its env."""

import runpy
import shlex
import sys
from pathlib import Path

import cloudpickle
import gymnasium as gym
import numpy as np
import pytest
from gymnasium.wrappers import FlattenObservation, FrameStackObservation
from sb3_contrib import MaskablePPO, RecurrentPPO
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import sb3_nr
from sb3_nr import InputError, MaskedDQN, as_scheduler
from sb3_nr.evaluation.comparison import Comparison
from sb3_nr.zoo.vec_env import CompiledVecEnv

EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "examples"
SLOT_COUNT = 40  # 20 ms
SEED = 4


def make_env_factory(env_id, *wrappers, **env_kwargs):
    def make_env(scenario):
        env = gym.make(env_id, scenario=scenario, **env_kwargs)
        for wrapper in wrappers:
            env = wrapper(env)
        return env

    return make_env


def stack_frames(env):
    return FrameStackObservation(FlattenObservation(env), 3)


def run_episode(model, env):
    """Run one seeded episode, and return its metrics."""
    env = DummyVecEnv([lambda: env]) if isinstance(env, gym.Env) else env
    env.seed(SEED)
    observation = env.reset()
    state = None
    dones = [False]
    while not dones[0]:
        mask_kwargs = {}
        if isinstance(model, MaskablePPO | MaskedDQN):
            mask_kwargs["action_masks"] = np.stack(env.env_method("action_masks"))
        action, state = model.predict(observation, state, deterministic=True, **mask_kwargs)
        observation, _, dones, (info,) = env.step(action)
    return info["metrics"]


def assert_scheduler_reproduces(metrics, scenario, scheduler, **simulate_kwargs):
    if "sla/met_share" in metrics:
        assert sb3_nr.schedule(scenario, scheduler, leftovers=False).compute_metrics() == metrics
    else:
        result = sb3_nr.simulate(scenario, scheduler, duration_s=0.02, warmup_s=0, seed=SEED, **simulate_kwargs)
        for name in ("throughput_mbps", "packet_delay_p99_ms"):
            assert result.cell[name] == metrics[f"packets/{name}"] > 0


make_qos_env = make_env_factory("NRQoS-v0", episode_slots=SLOT_COUNT)
QUOTA_ENV_KWARGS = {"period_ms": 2, "episode_periods": 10}


@pytest.mark.parametrize(
    ("algorithm", "policy", "scenario", "make_env"),
    [
        (MaskablePPO, "MultiInputPolicy", "three-slices", make_qos_env),
        (MaskedDQN, "MlpPolicy", "xr-office", make_env_factory("NRQoS-v0", stack_frames, episode_slots=SLOT_COUNT)),
        (MaskablePPO, "MultiInputPolicy", "mixed-cell", make_qos_env),
        (
            SAC,
            "MlpPolicy",
            "three-slices",
            make_env_factory("NRQuota-v0", stack_frames, continuous=True, **QUOTA_ENV_KWARGS),
        ),
        (
            RecurrentPPO,
            "MultiInputLstmPolicy",
            "three-slices",
            make_env_factory("NRQuota-v0", continuous=True, **QUOTA_ENV_KWARGS),
        ),
        (MaskablePPO, "MultiInputPolicy", "paper-3", make_env_factory("NRSlice-v0")),
        (MaskablePPO, "MultiInputPolicy", "paper-3", make_env_factory("NRSliceCandidates-v0", load=1.0)),
    ],
)
def test_scheduler_matches_env_for_each_algorithm(algorithm, policy, scenario, make_env):
    algorithm_kwargs = {"buffer_size": 10} if algorithm is SAC else {}
    model = algorithm(policy, make_env(scenario), seed=0, **algorithm_kwargs)
    metrics = run_episode(model, make_env(scenario))
    scheduler = as_scheduler(model, make_env)
    unpickled_scheduler = cloudpickle.loads(cloudpickle.dumps(scheduler))
    assert_scheduler_reproduces(metrics, scenario, scheduler)
    assert_scheduler_reproduces(metrics, scenario, scheduler)  # a second run must not depend on the first
    assert_scheduler_reproduces(metrics, scenario, unpickled_scheduler)


def test_candidate_policy_matches_env_when_compiled_and_with_short_episodes(tmp_path):
    model = MaskedDQN("CandidatePolicy", make_qos_env(None), seed=0)
    model.save(tmp_path / "model")
    metrics = run_episode(model, make_qos_env("factory-tdd"))
    assert_scheduler_reproduces(metrics, "factory-tdd", tmp_path / "model.zip")
    short_episode_scheduler = as_scheduler(model, make_env_factory("NRQoS-v0", max_episode_steps=7, episode_slots=3))
    assert_scheduler_reproduces(metrics, "factory-tdd", short_episode_scheduler, logs=tmp_path)
    assert len((tmp_path / "grants.csv").read_text().splitlines()) > SLOT_COUNT


def test_window_model_schedules_time_varying_channels():
    make_env = make_env_factory("NRSlice-v0")
    ue = {"count": 2, "channel": {"snr_db": 15}, "slices": [{"rate_mbps": 1, "latency_ms": 3}]}
    scenario = {"bandwidth_mhz": 20, "window_ms": 1, "ues": [ue]}
    model = MaskedDQN("MlpPolicy", make_env(scenario | {"ues": [ue | {"mcs": 5}]}), seed=0)
    assert (
        sb3_nr.simulate(scenario, as_scheduler(model, make_env), duration_s=0.05, warmup_s=0.01).cell["throughput_mbps"]
        > 1.8
    )


@pytest.mark.parametrize(("env_id", "scenario"), [("NRQuota-v0", "three-slices"), ("NRQoS-v0", "mixed-cell")])
def test_model_scheduler_runs_through_the_warmup(env_id, scenario):
    def make_env(scenario):
        return gym.make(env_id, scenario=scenario)

    scheduler = as_scheduler(MaskedDQN("MlpPolicy", make_env(scenario), seed=0), make_env)
    result = sb3_nr.simulate(scenario, scheduler, duration_s=0.02, warmup_s=0.015)
    expected = sb3_nr.simulate(scenario, "pf", duration_s=0.02, warmup_s=0.015)
    assert (result.duration_s, result.cell["packets"]) == (0.02, expected.cell["packets"])
    assert result.cell["throughput_mbps"] > 0


def test_vec_normalize_is_reused_or_required(tmp_path):
    make_env = make_env_factory("NRQuota-v0", continuous=True, **QUOTA_ENV_KWARGS)
    env = VecNormalize(DummyVecEnv([lambda: make_env("three-slices")]))
    model = PPO("MultiInputPolicy", env, n_steps=64, seed=0, learning_rate=0.01).learn(64)
    scheduler = as_scheduler(model, make_env)
    env.training = False
    metrics = run_episode(model, env)
    assert metrics != run_episode(model, make_env("three-slices"))
    assert_scheduler_reproduces(metrics, "three-slices", scheduler)
    model.save(tmp_path / "model")
    with pytest.raises(InputError, match="VecNormalize"):
        sb3_nr.simulate("three-slices", as_scheduler(PPO.load(tmp_path / "model"), make_env))
    with pytest.raises(InputError, match="needs its env"):
        sb3_nr.simulate("three-slices", tmp_path / "model.zip")


@pytest.mark.parametrize(
    ("scenario", "make_env", "message"),
    [
        ("xr-office", make_env_factory("NRQuota-v0"), r"'slices': \(3, 11\).*'slices': \(2, 11\)"),
        ("three-slices", make_env_factory("NRQoS-v0"), "trained on observations"),
        ("paper-1", make_env_factory("NRQuota-v0"), "window_ms"),
        ("three-slices", lambda scenario: gym.make("NRDelay-v0"), "take a scenario"),
        ("three-slices", lambda scenario: None, "must return"),
    ],
)
def test_incompatible_env_error_names_the_cause(scenario, make_env, message):
    model = MaskedDQN("MlpPolicy", gym.make("NRQuota-v0"))
    with pytest.raises(InputError, match=message):
        sb3_nr.simulate(scenario, as_scheduler(model, make_env))


@pytest.fixture
def zoo_trainer(tmp_path, monkeypatch):
    """A function that runs `rl_zoo3.train` in this process, and returns the path of the model."""

    def train_model(command):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", ["train", *shlex.split(command), "--seed", "1", "--eval-freq", "-1"])
        sb3_nr.register()
        runpy.run_module("rl_zoo3.train", run_name="__main__")
        (run_directory,) = tmp_path.glob("logs/*/*")
        return run_directory / f"{run_directory.name.removesuffix('_1')}.zip"

    return train_model


def test_zoo_run_scheduler_uses_saved_env_kwargs_and_normalization(zoo_trainer, monkeypatch):
    compiled_env_counts = []
    monkeypatch.setattr(CompiledVecEnv, "close", lambda env: compiled_env_counts.append(env.num_envs))
    path = zoo_trainer(
        "--algo maskableppo --env NRQuota-v0 -n 64 -params normalize:True n_envs:2 n_steps:32 batch_size:32 "
        "--env-kwargs period_ms:2 episode_periods:10"
    )
    assert compiled_env_counts == [2]
    env = DummyVecEnv([lambda: gym.make("NRQuota-v0", scenario="three-slices", **QUOTA_ENV_KWARGS)])
    env = VecNormalize.load(path.with_suffix("") / "vecnormalize.pkl", env)
    env.training = False
    metrics = run_episode(MaskablePPO.load(path), env)
    assert_scheduler_reproduces(metrics, "three-slices", path)

    def negate_throughput(result):
        return -result.cell["throughput_mbps"]

    compare_kwargs = {"seeds": [SEED, 9], "duration_s": 0.02, "warmup_s": 0, "workers": 1, "progress": False}
    sb3_nr.compare("three-slices", ["pf", path], figures=[negate_throughput], out="out", **compare_kwargs)
    comparison = Comparison.load_json("out/comparison.json")
    assert comparison.runs[2]["negate_throughput"] == -metrics["packets/throughput_mbps"]
    assert comparison.summary["three-slices", 1.0, str(path)]["negate_throughput"].difference is not None
    assert "negate_throughput" in next(comparison.build_tables("three-slices")).headers
    (path.with_suffix("") / "vecnormalize.pkl").unlink()
    with pytest.raises(InputError, match=r"vecnormalize\.pkl is missing"):
        sb3_nr.simulate("three-slices", path)


def test_normalized_slicing_model_matches_its_env(zoo_trainer):
    path = zoo_trainer(
        "--algo maskeddqn --env NRSlice-v0 -n 300 -params normalize:True n_envs:2 callback:None "
        "--env-kwargs windows:None"
    )
    env = DummyVecEnv([lambda: gym.make("NRSlice-v0", packed=True)])
    env = VecNormalize.load(path.with_suffix("") / "vecnormalize.pkl", env)
    env.training = False
    assert_scheduler_reproduces(run_episode(MaskedDQN.load(path), env), "training-cell", path)
    with pytest.raises(InputError, match="VecNormalize"):
        sb3_nr.schedule("training-cell", path.rename("moved.zip"))


def test_zoo_run_scheduler_uses_saved_wrappers(zoo_trainer):
    wrapper = "gymnasium.wrappers.TimeAwareObservation"
    path = zoo_trainer(
        f"--algo maskeddqn --env NRQuota-v0 -n 20 -params n_envs:2 \"env_wrapper:'{wrapper}'\" "
        "--env-kwargs period_ms:2 episode_periods:10 max_episode_steps:10"
    )
    make_env = make_env_factory(
        "NRQuota-v0", gym.wrappers.TimeAwareObservation, max_episode_steps=10, **QUOTA_ENV_KWARGS
    )
    env = make_env("three-slices")
    assert_scheduler_reproduces(run_episode(MaskedDQN.load(path), env), "three-slices", path)


@pytest.mark.parametrize(
    ("custom_metrics", "message"), [({"fairness": len}, "taken"), (["nothing"], "module:callable")]
)
def test_invalid_custom_metrics_are_rejected_before_simulating(custom_metrics, message):
    with pytest.raises(InputError, match=message):
        sb3_nr.compare("three-slices", figures=custom_metrics)


@pytest.mark.parametrize(
    ("name", "main_kwargs", "output_directory"),
    [
        ("xr_scheduler", {"duration_s": 0.03, "per_cell": [1, 2]}, "xr"),
        ("quota_controller", {"duration_s": 0.2}, "quotas"),
    ],
)
def test_examples_train_compare_and_plot(name, main_kwargs, output_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example = runpy.run_path(str(EXAMPLES_DIRECTORY / f"{name}.py"))
    comparison = example["main"](steps=200, seeds=2, workers=1, **main_kwargs)
    assert not comparison.failures
    assert "mine" in str(comparison)
    assert (tmp_path / "results" / output_directory / "scenario-1.png").is_file()
