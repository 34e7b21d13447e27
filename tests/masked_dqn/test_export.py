"""Exported ONNX graphs give the same actions and Q-values in onnxruntime as the model does."""

import json
import sys

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import DQN
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from toy_envs import CandidateEnv, MultiDiscreteEnv, RandomMaskEnv

from sb3_nr import MaskedDQN, MaskObservation, RecurrentDQN
from sb3_nr.cli.main import main
from sb3_nr.deployment.export import export_onnx


def run_graph(path, batch):
    session = onnxruntime.InferenceSession(path)
    inputs = {**batch, "action_mask": batch["action_mask"].astype(bool)}
    return session.run(None, {tensor.name: inputs[tensor.name] for tensor in session.get_inputs()})


def run_export_command(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["sb3-nr", "export", *map(str, arguments)])
    with pytest.raises(SystemExit) as exit_info:
        main()
    return exit_info.value.code


def test_command_exports_model_without_mask_in_observation(tmp_path, monkeypatch, capsys):
    model = MaskedDQN("MlpPolicy", gym.make("Taxi-v4"), policy_kwargs={"input_scale": 0.1}, seed=0).learn(4)
    model.save(tmp_path / "model")
    assert run_export_command(monkeypatch, tmp_path / "model.zip", tmp_path / "model.onnx", "--json") == 0
    tensors = json.loads(capsys.readouterr().out)["tensors"]
    assert tensors[1] == {"role": "input", "name": "action_mask", "type": "bool", "shape": ["batch", 6]}
    assert b"site-packages" not in (tmp_path / "model.onnx").read_bytes()

    batch = make_vec_env("Taxi-v4", 9, seed=0, wrapper_class=MaskObservation).reset()
    expected, _ = model.predict(batch, deterministic=True)
    batch["action_mask"][0] = 0
    expected[0] = -1
    actions, q_values = run_graph(tmp_path / "model.onnx", batch)
    assert np.array_equal(actions, expected)
    assert np.array_equal(np.isfinite(q_values), batch["action_mask"])


@pytest.mark.parametrize("names", [("model.zip", "out.onnx"), ("missing.zip", "out.onnx"), ("out.onnx", "model.zip")])
def test_invalid_input_exits_with_status_2_and_writes_nothing(names, tmp_path, monkeypatch):
    (tmp_path / "model.zip").write_text("not a model")
    assert run_export_command(monkeypatch, *(tmp_path / name for name in names)) == 2
    assert [path.read_text() for path in tmp_path.iterdir()] == ["not a model"]


def test_graph_supports_image_and_mixed_spaces(tmp_path):
    entries = {"image": spaces.Box(0, 255, (1, 36, 36), np.uint8), "digits": spaces.MultiDiscrete([2, 3])}
    space = spaces.Dict(entries | {"table": spaces.Box(0, 1, (2, 2), float)}, seed=0)
    env = gym.wrappers.TransformObservation(RandomMaskEnv("method"), lambda _: space.sample(), space)
    model = MaskedDQN("MultiInputPolicy", env, seed=0)
    export_onnx(model.policy, tmp_path / "model.onnx")
    batch = make_vec_env(lambda: MaskObservation(env)).reset()
    actions, q_values = run_graph(tmp_path / "model.onnx", batch)
    assert actions == model.predict(batch, deterministic=True)[0]
    expected = model.q_net({key: th.as_tensor(value) for key, value in batch.items()}).detach().numpy()
    np.testing.assert_allclose(q_values, np.where(batch["action_mask"], expected, -np.inf), atol=1e-5)


def test_graph_accepts_any_candidate_count(tmp_path):
    model = MaskedDQN("CandidatePolicy", CandidateEnv(context=True), seed=0)
    export_onnx(model.policy, tmp_path / "model.onnx")
    for env_count, candidate_count in ((1, 1), (20, 70)):
        batch = make_vec_env(CandidateEnv, env_count, seed=0, env_kwargs={"candidate_count": candidate_count}).reset()
        actions, _ = run_graph(tmp_path / "model.onnx", batch)
        assert np.array_equal(actions, model.predict(batch, deterministic=True)[0])


def test_recurrent_graph_returns_next_lstm_state(tmp_path):
    policy_kwargs = {"n_lstm_layers": 2, "lstm_skip": True}
    model = RecurrentDQN("MlpLstmPolicy", RandomMaskEnv(start=3), policy_kwargs=policy_kwargs, seed=0)
    export_onnx(model.policy, tmp_path / "model.onnx")
    env = make_vec_env(RandomMaskEnv, 5, seed=0, env_kwargs={"start": 3})
    batch = env.reset()
    state = None
    lstm_h, lstm_c = np.zeros((2, 2, 5, 50), dtype=np.float32)
    for _ in range(3):
        expected, state = model.predict(batch, state, deterministic=True)
        actions, _, lstm_h, lstm_c = run_graph(tmp_path / "model.onnx", {**batch, "lstm_h": lstm_h, "lstm_c": lstm_c})
        assert np.array_equal(actions, expected)
        np.testing.assert_allclose((lstm_h, lstm_c), state, atol=1e-5)
        batch = env.step(actions)[0]


def test_graph_supports_multi_discrete_actions_and_dueling(tmp_path):
    model = MaskedDQN("MlpPolicy", MultiDiscreteEnv(), dueling=True, prioritized_replay=True, seed=0).learn(120)
    export_onnx(model.policy, tmp_path / "model.onnx")
    batch = make_vec_env(MultiDiscreteEnv, 30, seed=0, wrapper_class=MaskObservation).reset()
    expected, _ = model.predict(batch, deterministic=True)
    batch["action_mask"][0, :3] = 0
    expected[0, 0] = 0  # `start - 1`, for the empty mask of the first dimension
    assert np.array_equal(run_graph(tmp_path / "model.onnx", batch)[0], expected)


@pytest.mark.parametrize(("algorithm", "mask_source"), [(MaskedDQN, "observation"), (DQN, None)])
def test_graph_applies_vec_normalize_statistics(algorithm, mask_source, tmp_path, monkeypatch):
    env = make_vec_env(RandomMaskEnv, 4, env_kwargs={"source": mask_source})
    env = VecNormalize(env, norm_obs_keys=["observation"] if mask_source else None, clip_obs=1.2)
    # MaskedDQN saves the statistics in its zip. For SB3's DQN they are in a separate file.
    checkpoints = CheckpointCallback(16, tmp_path, save_vecnormalize=algorithm is DQN)
    policy = "MultiInputPolicy" if mask_source else "MlpPolicy"
    model = algorithm(policy, env, buffer_size=99, seed=0).learn(64, checkpoints)
    assert run_export_command(monkeypatch, tmp_path / "rl_model_64_steps.zip", tmp_path / "model.onnx") == 0
    original_obs = env.get_original_obs()
    expected = model.q_net(model.policy.obs_to_tensor(env.normalize_obs(original_obs))[0]).detach().numpy()
    batch = original_obs if mask_source else {"observation": original_obs, "action_mask": np.ones((4, 6))}
    q_values = run_graph(tmp_path / "model.onnx", batch)[1]
    np.testing.assert_allclose(q_values, np.where(batch["action_mask"], expected, -np.inf), atol=1e-5)


def test_learned_selects_the_shipped_model_of_an_env(tmp_path, monkeypatch, capsys):
    env_id = "NRSliceCandidates-v0"
    assert run_export_command(monkeypatch, "learned", tmp_path / "model.onnx", "--env", env_id, "--json") == 0
    _, feature_count = gym.make(env_id).observation_space["candidates"].shape
    assert json.loads(capsys.readouterr().out)["tensors"][0]["shape"] == ["batch", "rows", feature_count]
    assert run_export_command(monkeypatch, "model.zip", tmp_path / "other.onnx", "--env", env_id) == 2
