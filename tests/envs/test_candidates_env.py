"""NRSliceCandidates-v0, and the `learned` window scheduler that is trained on it."""

import warnings

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from typer.testing import CliRunner

import sb3_nr
from sb3_nr.cli.main import app
from sb3_nr.scenario.slicing_generator import random_scenario
from sb3_nr.slicing.search.realtime import get_greedy_arrays

ENV_ID = "NRSliceCandidates-v0"


def run_episode(env, policy, seed=0):
    """Run one episode with `policy`, which maps an observation to an action. Return the rewards and the last `info`."""
    observation, _ = env.reset(seed=seed)
    rewards = []
    while observation["action_mask"].any():
        assert env.observation_space.contains(observation)
        observation, reward, _, _, info = env.step(policy(observation))
        rewards.append(reward)
    return rewards, info


def test_env_passes_gymnasium_checker():
    with warnings.catch_warnings(action="error"):
        check_env(gymnasium.make(ENV_ID).unwrapped, skip_render_check=True)


def test_unmasked_random_actions_give_valid_schedules():
    env = gymnasium.make(ENV_ID, split="test")
    rng = np.random.default_rng(0)
    for seed in range(25):
        run_episode(env, lambda observation: rng.integers(36), seed)
        schedule = env.unwrapped.get_schedule()
        assert sb3_nr.check(schedule.scenario, schedule.allocations).valid


def test_reward_is_zero_for_greedy_and_negative_for_random_actions():
    env = gymnasium.make(ENV_ID, scenario="paper-3")
    weights = get_greedy_arrays()["weight_0"][0]
    rng = np.random.default_rng(0)

    def select_greedy_action(observation):
        return np.argmax(observation["candidates"][observation["action_mask"] > 0] @ weights)

    greedy_rewards, _ = run_episode(env, select_greedy_action)
    assert greedy_rewards == pytest.approx([0] * len(greedy_rewards), abs=1e-9)
    random_rewards, _ = run_episode(env, lambda observation: rng.integers(observation["action_mask"].sum()))
    assert sum(random_rewards) < 0


def test_compiled_scheduler_matches_torch_policy():
    model = sb3_nr.MaskedDQN.load(sb3_nr.pretrained(ENV_ID))
    compared_count = 0
    for seed in range(30):
        scenario = random_scenario(seed, ues=(3, 30), load=0.6)
        env = gymnasium.make(ENV_ID, scenario=scenario, load=1, strict=True)
        _, info = run_episode(env, lambda observation: model.predict(observation, deterministic=True)[0])
        if info["is_success"]:  # otherwise the scheduler continues with repairs
            compared_count += 1
            assert env.unwrapped.get_schedule().allocations == sb3_nr.schedule(scenario, leftovers=False).allocations
    assert compared_count >= 15


def test_scenario_without_a_servable_flow_is_rejected():
    ues = [{"cqi": 0, "slices": [{"rate_mbps": 1, "latency_ms": 1}]}]
    with pytest.raises(sb3_nr.InputError, match="no flow"):
        gymnasium.make(ENV_ID, scenario={"bandwidth_mhz": 20, "window_ms": 1, "ues": ues})


def test_refine_is_independent_of_worker_count_and_does_not_overwrite(tmp_path):
    def run_refine(output_path, worker_count):
        options = ["--scenario", "paper-4", "--generations", "1", "--workers", str(worker_count)]
        return CliRunner().invoke(app, ["refine", "learned", str(output_path), *options])

    def load_first_layer(path):
        return sb3_nr.MaskedDQN.load(path).policy.get_scorer_arrays()["weight_0"]

    serial_path = tmp_path / "serial.zip"
    parallel_path = tmp_path / "parallel.zip"
    assert run_refine(serial_path, 1).exit_code == 0
    assert run_refine(parallel_path, 2).exit_code == 0
    serial_weights = load_first_layer(serial_path)
    assert np.array_equal(serial_weights, load_first_layer(parallel_path))
    assert not np.array_equal(serial_weights, load_first_layer(sb3_nr.pretrained(ENV_ID)))
    assert sb3_nr.schedule("paper-4", serial_path).met.all()
    assert "exists already" in str(run_refine(serial_path, 1).exception)
