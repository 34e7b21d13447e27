"""GridPolicy: its features, and one model on grids of different sizes."""

import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch as th
from typer.testing import CliRunner

import sb3_nr
from sb3_nr import GridPolicy, InputError, MaskedDQN
from sb3_nr.cli.main import app


def run_episode(model, env):
    observation, info = env.reset()
    while "is_success" not in info:
        observation, *_, info = env.step(model.predict(observation, deterministic=True)[0])
    return env.unwrapped.get_schedule()


def test_slot_features_are_free_bandwidth_inverse_length_and_allocation_flag():
    # Four columns, and slots of 4, 2 and 1 columns. The flow has an allocation in the second half.
    state = th.tensor([[0.2, 0.6, 0.5, 0.5, 0, 0, 2 / 3, 2 / 3, 0, 0, 0, 0, 0]])
    mask = th.zeros(1, 4, 3, 3)
    for column_index, numerology in ((0, 1), (0, 2), (1, 2), (2, 1)):
        mask[0, column_index, numerology] = 1
    extractor = MaskedDQN(GridPolicy, "NRSlice-v0").q_net.features_extractor
    features = extractor({"state": state, "action_mask": mask.flatten(1)}).reshape(4, 3, 3)
    expected = [[0.4 / 0.8, 0.5, 0], [1, 1, 0], [0.4 / 0.8, 1, 0], [0.5 / 0.8, 0.5, 1]]
    assert features[mask[0, :, :, 0] > 0].numpy() == pytest.approx(np.array(expected))
    assert not features[mask[0, :, :, 0] == 0].any()


@pytest.mark.parametrize("packed", [False, True])
def test_saved_model_schedules_any_cell_as_in_its_env(packed, tmp_path):
    MaskedDQN(GridPolicy, gym.make("NRSlice-v0", packed=packed), seed=0).save(tmp_path / "model")
    model = MaskedDQN.load(tmp_path / "model")
    slices = [{"rate_mbps": 5, "latency_ms": 1}]
    unusual_grids = [{"numerologies": [0, 3], "window_ms": 1.375}, {"numerologies": [0], "window_ms": 1}]
    ues = [{"count": 3, "mcs": 9, "slices": slices}]
    scenarios = [{"bandwidth_mhz": 20, "ues": ues, **grid} for grid in unusual_grids]
    scenarios += [sb3_nr.random_scenario(seed, "tune", ues=(1, 8)) for seed in range(6)]
    for scenario in scenarios:
        env = gym.make("NRSlice-v0", scenario=scenario, packed=packed, strict=True, max_steps=10_000)
        expected = run_episode(model, env)
        result = sb3_nr.schedule(scenario, tmp_path / "model.zip", leftovers=False)
        assert result.bits.tolist() == expected.bits.tolist()
        assert sb3_nr.check(scenario, result.to_dict()).valid


def test_training_continues_in_cell_of_another_size(tmp_path):
    model = MaskedDQN(GridPolicy, "NRSlice-v0", learning_starts=8, batch_size=4, seed=0).learn(20)
    model.save(tmp_path / "model")
    model.set_env(gym.make("NRSlice-v0", scenario="factory", strict=True))
    loaded_model = MaskedDQN.load(tmp_path / "model", gym.make("NRSlice-v0", scenario="factory", strict=True))
    for resized_model in (model, loaded_model):
        initial_update_count = resized_model._n_updates
        resized_model.learn(24, reset_num_timesteps=False)
        assert resized_model._n_updates > initial_update_count
        assert resized_model.replay_buffer.size() == 24


@pytest.mark.parametrize(
    ("env_id", "options"),
    [("NRSlicePaper-v0", {}), ("NRSlice-v0", {"max_prbs": 3}), ("NRSlice-v0", {"scale_observation": False})],
)
def test_unsupported_env_is_rejected(env_id, options):
    env = gym.make(env_id, **options)
    with pytest.raises(InputError, match="MlpPolicy"):
        MaskedDQN(GridPolicy, env)
    with pytest.raises(InputError, match="does not fit"):
        MaskedDQN(GridPolicy, gym.make("NRSlice-v0", scenario="factory")).set_env(env)


def test_observation_of_paper_env_is_rejected():
    with pytest.raises(InputError, match="observation of NRSlice-v0"):
        MaskedDQN(GridPolicy, "NRSlice-v0").predict(gym.make("NRSlicePaper-v0").reset()[0])


def test_onnx_graph_matches_predict(tmp_path):
    model = MaskedDQN(GridPolicy, "NRSlice-v0", seed=0)
    env = gym.make("NRSlice-v0", strict=True)
    model.save(tmp_path / "model.zip")
    assert CliRunner().invoke(app, ["export", str(tmp_path / "model.zip"), str(tmp_path / "model.onnx")]).exit_code == 0
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    observation, _ = env.reset()
    for _ in range(5):
        inputs = {"state": observation["state"][None], "action_mask": observation["action_mask"][None] > 0}
        action = model.predict(observation, deterministic=True)[0]
        assert session.run(["action"], inputs)[0] == [action]
        observation = env.step(action)[0]


def test_stored_model_reproduces_stored_allocations():
    """The fixtures come from a release, and must not be regenerated."""
    fixture_directory = Path(__file__).parents[1] / "fixtures" / "v2"
    allocations = sb3_nr.schedule("factory", fixture_directory / "grid_policy.zip", leftovers=False).allocations
    assert allocations == json.loads((fixture_directory / "grid_policy_allocations.json").read_text())
