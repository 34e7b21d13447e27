"""Gymnasium's array wrappers convert the `info` of every env, single and vector."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th

import sb3_nr  # noqa: F401

pytest.importorskip("array_api_compat")

ENV_KWARGS_BY_ID = {
    "NRDelay-v0": {"episode_steps": 3},
    "NRPower-v0": {"episode_periods": 2},
    "NRQoS-v0": {"episode_slots": 3},
    "NRQuota-v0": {"episode_periods": 2, "period_ms": 10},
    "NRSlice-v0": {},
    "NRSlicePaper-v0": {"max_steps": 3},
    "NRSliceCandidates-v0": {"scenario": "training-cell"},
}


def run_to_episode_end(env, action):
    """Return the `info` of the first step that ends an episode."""
    env.reset(seed=0)
    while True:
        _, _, terminated, truncated, info = env.step(action)
        if th.as_tensor(terminated | truncated).any():
            return info


@pytest.mark.parametrize(("env_id", "env_kwargs"), ENV_KWARGS_BY_ID.items())
def test_single_env_info_is_converted(env_id, env_kwargs):
    env = gym.make(env_id, **env_kwargs)
    action = np.zeros(env.action_space.shape, int).tolist()
    expected_info = run_to_episode_end(env, action)
    info = run_to_episode_end(gym.wrappers.NumpyToTorch(gym.make(env_id, **env_kwargs)), th.tensor(action))
    assert info.keys() == expected_info.keys()
    for key in {"metrics", "figures"} & info.keys():
        for name, expected_values in expected_info[key].items():
            assert isinstance(info[key][name], th.Tensor)
            np.testing.assert_allclose(info[key][name], expected_values, rtol=1e-6)


@pytest.mark.parametrize("vectorization_mode", [None, "sync"])
@pytest.mark.parametrize(("env_id", "env_kwargs"), ENV_KWARGS_BY_ID.items())
def test_vector_env_info_is_converted(env_id, env_kwargs, vectorization_mode):
    env = gym.wrappers.vector.NumpyToTorch(gym.make_vec(env_id, 2, vectorization_mode, **env_kwargs))
    info = run_to_episode_end(env, th.zeros(env.action_space.shape, dtype=th.int64))
    assert all(isinstance(values, th.Tensor) and values.shape == (2,) for values in info["metrics"].values())
    if env_id.startswith("NRSlice"):
        assert callable(info["grid_image"][info["_grid_image"].int().argmax()])
    elif env_id != "NRDelay-v0" and vectorization_mode == "sync":
        assert all(isinstance(figures["delivered_bits"], th.Tensor) for figures in info["figures"])
