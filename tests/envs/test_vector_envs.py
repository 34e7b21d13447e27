"""The compiled vector envs, compared with those of Gymnasium and SB3, which step single envs in a loop."""

import copy
import os

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import load_results
from stable_baselines3.common.vec_env import DummyVecEnv

import sb3_nr
from sb3_nr.envs import vector

# The env id, its arguments, and enough steps to end an episode in each env.
CASES = [
    ("NRQoS-v0", {"episode_slots": 12}, 400),
    ("NRQuota-v0", {"episode_periods": 7}, 17),  # An episode is longer than the engine's first chunk of arrivals.
    ("NRQuota-v0", {"episode_periods": 3, "period_ms": 10, "continuous": True}, 8),
    ("NRPower-v0", {"episode_periods": 4, "cells": 2}, 10),
    ("NRDelay-v0", {"episode_steps": 9}, 25),
    ("NRSlice-v0", {}, 80),
    ("NRSlice-v0", {"scenario": "paper-1", "packed": True, "crowding_cost": 0.5}, 150),
    ("NRSlice-v0", {"windows": 6, "max_steps": 25}, 60),
    ("NRSlicePaper-v0", {"max_steps": 7}, 20),
]
TIME_LIMIT_CASES = [
    ("NRQoS-v0", {"max_episode_steps": 5}, 15),
    ("NRQoS-v0", {"episode_slots": 3, "max_episode_steps": 12}, 60),
    ("NRQuota-v0", {"period_ms": 10, "max_episode_steps": 1}, 5),
    ("NRDelay-v0", {"max_episode_steps": 4}, 12),
    ("NRDelay-v0", {"episode_steps": 4, "max_episode_steps": -1}, 12),
    ("NRSlice-v0", {"max_episode_steps": 12}, 80),
]
ENV_COUNT = 3


def assert_nested_close(actual, expected):
    """Compare the values and dtypes of two arrays, or of two nested dicts of arrays."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key in expected:
            assert_nested_close(actual[key], expected[key])
    else:
        assert np.asarray(actual).dtype == np.asarray(expected).dtype
        np.testing.assert_allclose(actual, expected, rtol=1e-12)


@pytest.mark.parametrize(("env_id", "env_kwargs", "step_count"), [*CASES, *TIME_LIMIT_CASES])
def test_compiled_vector_env_matches_sync_vector_env(env_id, env_kwargs, step_count):
    env = gym.make_vec(env_id, ENV_COUNT, **env_kwargs)
    reference_env = gym.make_vec(env_id, ENV_COUNT, vectorization_mode="sync", **env_kwargs)
    assert isinstance(env, vector.CompiledVectorEnv)
    assert env.metadata["autoreset_mode"] == reference_env.metadata["autoreset_mode"]
    assert env.observation_space == reference_env.observation_space
    assert env.action_space == reference_env.action_space
    assert_nested_close(env.reset(seed=5)[0], reference_env.reset(seed=5)[0])

    reference_env.action_space.seed(0)
    episode_count = 0
    for _ in range(step_count):
        actions = reference_env.action_space.sample()  # These include masked actions.
        *outputs, info = env.step(actions)
        *expected_outputs, expected_info = reference_env.step(actions)
        for output, expected_output in zip(outputs, expected_outputs, strict=True):
            assert_nested_close(output, expected_output)
        for key in {"metrics", "_metrics", "action_mask", "is_success"} & expected_info.keys():
            assert_nested_close(info[key], expected_info[key])
        _, _, terminated, truncated = outputs
        episode_count += np.sum(terminated | truncated)
    assert episode_count >= ENV_COUNT


@pytest.mark.parametrize(("env_id", "env_kwargs", "step_count"), CASES)
def test_compiled_vec_env_matches_dummy_vec_env(env_id, env_kwargs, step_count, tmp_path):
    env = sb3_nr.make_vec_env(env_id, ENV_COUNT, seed=5, monitor_dir=tmp_path, **env_kwargs)
    reference_env = make_vec_env(env_id, ENV_COUNT, seed=5, env_kwargs=env_kwargs)
    assert_nested_close(env.reset(), reference_env.reset())
    has_masks = "action_mask" in getattr(reference_env.observation_space, "spaces", ())
    assert env.has_attr("action_masks") == has_masks

    reference_env.action_space.seed(0)
    episode_returns = []
    for _ in range(step_count):
        actions = np.array([reference_env.action_space.sample() for _ in range(ENV_COUNT)])
        *outputs, infos = env.step(actions)
        *expected_outputs, expected_infos = reference_env.step(actions)
        for output, expected_output in zip(outputs, expected_outputs, strict=True):
            assert_nested_close(output, expected_output)
        if has_masks:
            assert_nested_close(env.env_method("action_masks"), reference_env.env_method("action_masks"))
        _, _, dones = outputs
        for env_index in np.flatnonzero(dones):
            info = infos[env_index]
            expected_info = expected_infos[env_index]
            for key in ("terminal_observation", "TimeLimit.truncated", "metrics"):
                assert_nested_close(info[key], expected_info[key])
            for key in ("r", "l"):
                assert info["episode"][key] == pytest.approx(expected_info["episode"][key])
            if "grid_image" in info and not episode_returns:  # Rendering is slow, so only the first image is compared.
                assert_nested_close(info["grid_image"](), expected_info["grid_image"]())
            episode_returns.append(info["episode"]["r"])
    assert len(episode_returns) >= ENV_COUNT
    assert sorted(load_results(tmp_path)["r"]) == pytest.approx(sorted(episode_returns))


@pytest.mark.parametrize("env_id", ["NRQoS-v0", "NRQuota-v0", "NRSlice-v0", "NRDelay-v0"])
def test_call_and_get_attr_match_sync_vector_env(env_id):
    env = gym.make_vec(env_id, ENV_COUNT)
    reference_env = gym.make_vec(env_id, ENV_COUNT, vectorization_mode="sync")
    for vector_env in (env, reference_env):
        vector_env.reset(seed=5)
        vector_env.step(np.arange(ENV_COUNT))
    assert env.get_attr("np_random_seed") == reference_env.get_attr("np_random_seed") == (5, 6, 7)
    assert env.call("render") == env.get_attr("render_mode") == (None,) * ENV_COUNT
    if env_id != "NRDelay-v0":
        assert_nested_close(env.call("action_masks"), reference_env.call("action_masks"))
    with pytest.raises(NotImplementedError, match="cannot call 'step'"):
        env.call("step", 0)
    with pytest.raises(AttributeError, match="missing"):
        env.get_attr("missing")


@pytest.mark.parametrize("max_episode_steps", [0, 2.5])
def test_invalid_time_limit_is_rejected(max_episode_steps):
    with pytest.raises(sb3_nr.InputError, match="max_episode_steps must be an integer of at least 1"):
        gym.make_vec("NRDelay-v0", 2, max_episode_steps=max_episode_steps)


def collect_rewards(env, step_count):
    """Step a vector env with a constant action, and return each step's rewards."""
    return [env.step(np.full(env.num_envs, 3))[1] for _ in range(step_count)]


def test_rewards_do_not_depend_on_thread_count(monkeypatch):
    def make_env(cpu_count):
        with monkeypatch.context() as patch:
            patch.setattr(os, "process_cpu_count", lambda: cpu_count)
            env = gym.make_vec("NRQoS-v0", 5)
        env.reset(seed=0)
        return env

    monkeypatch.setattr(vector, "_MIN_THREAD_WORK_S", 1e-6)
    serial_env = make_env(cpu_count=1)
    threaded_env = make_env(cpu_count=3)
    assert_nested_close(collect_rewards(threaded_env, 100), collect_rewards(serial_env, 100))


def test_deep_copy_shares_no_state_with_original():
    env = gym.make_vec("NRQoS-v0", 2)
    env.reset(seed=0)
    env_copy = copy.deepcopy(env)
    assert_nested_close(collect_rewards(env_copy, 50), collect_rewards(env, 50))


@pytest.mark.parametrize("env_id", ["NRQoS-v0", "NRQuota-v0", "NRSlice-v0", "NRDelay-v0"])
@pytest.mark.parametrize("actions", [[0, -1], [0, 10_000], [0], [0.5, 1.0]])
def test_invalid_actions_are_rejected(env_id, actions):
    env = gym.make_vec(env_id, 2)
    env.reset(seed=0)
    with pytest.raises(ValueError, match="action"):
        env.step(np.array(actions))


@pytest.mark.parametrize("env_id", ["NRQoS-v0", "NRSlice-v0"])
def test_strict_env_rejects_masked_action(env_id):
    env = gym.make_vec(env_id, 2, strict=True)
    _, info = env.reset(seed=0)
    with pytest.raises(sb3_nr.InputError, match="forbidden"):
        env.step(info["action_mask"].argmin(axis=1))


def test_env_without_compiled_step_uses_dummy_vec_env():
    env = sb3_nr.make_vec_env("Pendulum-v1", 2, g=7.0)
    assert isinstance(env, DummyVecEnv)
    assert env.get_attr("g") == [7.0, 7.0]
