"""Saved models hold their env id and feature names, and one migration identifies the released files that do not."""

import json
import zipfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import sb3_nr
from sb3_nr._jit.mlp import CompiledMlp, find_best_row
from sb3_nr._utils.model_metadata import METADATA_MEMBER, get_space_label, read_metadata

FIXTURES = Path(__file__).parents[1] / "fixtures"
ENV_IDS = ["NRQoS-v0", "NRQuota-v0", "NRSlice-v0", "NRSlicePaper-v0", "NRSliceCandidates-v0", "NRDelay-v0"]


def save_model(env, path, policy="MlpPolicy"):
    sb3_nr.MaskedDQN(policy, env, buffer_size=10).save(path)
    return path


def read_stored_fields(path):
    return json.loads(zipfile.Path(path, METADATA_MEMBER).read_text())


def copy_in_released_format(source_path, copy_path):
    with zipfile.ZipFile(source_path) as source, zipfile.ZipFile(copy_path, "w") as copy:
        for name in source.namelist():
            is_metadata = name == METADATA_MEMBER
            copy.writestr(name, '{"format_version": 1, "algorithm": "MaskedDQN"}' if is_metadata else source.read(name))
    return copy_path


@pytest.mark.parametrize("env_id", ENV_IDS)
def test_saved_model_holds_env_id_and_feature_names(env_id, tmp_path):
    env = gym.make(env_id).unwrapped
    env.spec = None  # as if its class were called directly
    _, feature_names = get_space_label(env.observation_space)
    fields = read_stored_fields(save_model(env, tmp_path / "model.zip"))
    assert (fields["env_id"], tuple(fields["feature_names"])) == (env_id, feature_names)


@pytest.mark.parametrize("env_id", ["NRQuota-v0", "NRSlice-v0", "NRSlicePaper-v0", "NRDelay-v0"])
def test_migration_identifies_model_by_its_spaces(env_id, tmp_path):
    path = save_model(env_id, tmp_path / "model.zip")
    assert read_metadata(copy_in_released_format(path, tmp_path / "released.zip")) == read_metadata(path)


@pytest.mark.parametrize("env_id", ["NRQoS-v0", "NRSliceCandidates-v0", "NRDelay-v0"])
def test_env_still_has_every_released_feature(env_id, tmp_path):
    metadata = read_metadata(copy_in_released_format(sb3_nr.pretrained(env_id), tmp_path / "released.zip"))
    _, feature_names = get_space_label(gym.make(env_id).observation_space)
    assert metadata.env_id == read_stored_fields(sb3_nr.pretrained(env_id))["env_id"] == env_id
    assert tuple(name for name in feature_names if name in metadata.feature_names) == metadata.feature_names


@pytest.mark.parametrize(
    ("name", "env_id"),
    [
        ("v1/slice_agent.zip", "NRSlice-v0"),
        ("v1/candidate_policy.zip", None),
        ("v2/grid_policy.zip", "NRSlice-v0"),
        ("v2/qos_policy.zip", "NRQoS-v0"),
        ("v2/nrcell_policy.zip", "NRCell-v0"),
        ("v2/dueling_parts.zip", None),
    ],
)
def test_released_model_gains_its_env_id_when_saved_again(name, env_id, tmp_path):
    sb3_nr.MaskedDQN.load(FIXTURES / name).save(tmp_path / "model.zip")
    assert read_stored_fields(tmp_path / "model.zip")["env_id"] == env_id


def test_model_of_a_foreign_env_holds_its_id_without_feature_names(tmp_path):
    metadata = read_metadata(save_model("CartPole-v1", tmp_path / "model.zip"))
    assert (metadata.env_id, metadata.feature_names) == ("CartPole-v1", None)


def test_model_with_replaced_features_is_not_inferred_from_its_spaces(tmp_path):
    env = gym.make("NRSliceCandidates-v0")
    space = env.observation_space["candidates"]
    subspaces = dict(env.observation_space.spaces) | {"candidates": gym.spaces.Box(space.low, space.high)}
    env = gym.wrappers.TransformObservation(env, lambda observation: observation, gym.spaces.Dict(subspaces))
    path = save_model(env, tmp_path / "model.zip", "CandidatePolicy")
    with pytest.raises(sb3_nr.InputError, match="features have no names"):
        sb3_nr.schedule("paper-4", path)


def test_model_of_another_env_is_rejected_by_name():
    with pytest.raises(sb3_nr.InputError, match=r"another env \(NRQoS-v0\): it reads the feature 'is_mcs'"):
        sb3_nr.schedule("paper-4", FIXTURES / "v2/qos_policy.zip")


def test_compiled_model_ignores_features_that_its_env_has_gained():
    path = FIXTURES / "v2/qos_policy.zip"
    stored_names = read_metadata(path).feature_names
    stored_mlp = CompiledMlp.load(path)
    widened_mlp = CompiledMlp.load(path, [*stored_names[:5], "new_feature", *stored_names[5:]])
    rows = np.random.default_rng(0).normal(size=(20, len(stored_names) + 1)).astype(np.float32)
    assert find_best_row(widened_mlp, rows, 20) == find_best_row(stored_mlp, np.delete(rows, 5, axis=1), 20)
    assert widened_mlp.scores == pytest.approx(stored_mlp.scores, abs=1e-5)
