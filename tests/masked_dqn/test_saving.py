"""Saved models and replay buffers: round trips, portability, invalid files, and files of earlier versions."""

import base64
import io
import json
import pickle
import tempfile
import zipfile
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from sb3_contrib import QRDQN
from stable_baselines3.common.vec_env import DummyVecEnv
from toy_envs import CandidateEnv, MultiDiscreteEnv, RandomMaskEnv

from sb3_nr import MaskedDQN, RecurrentDQN
from sb3_nr._utils.errors import InputError
from sb3_nr._utils.model_metadata import read_metadata
from sb3_nr.deployment.loading import load_model
from sb3_nr.zoo.algorithms import ZooMaskablePPO

REPOSITORY_ROOT = Path(__file__).parents[2]
# Released versions saved these files. They must never be regenerated.
V1_FIXTURES = REPOSITORY_ROOT / "tests" / "fixtures" / "v1"
V2_FIXTURES = REPOSITORY_ROOT / "tests" / "fixtures" / "v2"


@pytest.fixture
def model():
    settings = {"n_steps": 2, "learning_starts": 20, "policy_kwargs": {"input_scale": 4.0}, "seed": 0}
    return MaskedDQN("MlpPolicy", RandomMaskEnv("info"), **settings).learn(60)


@pytest.fixture
def model_path(model, tmp_path):
    model.save(tmp_path / "new_directory" / "model")
    return tmp_path / "new_directory" / "model.zip"


def test_loaded_model_makes_same_updates(model, model_path, tmp_path):
    model.save_replay_buffer(tmp_path / "replay")
    loaded_model = MaskedDQN.load(model_path.with_suffix(""), RandomMaskEnv("info"))
    loaded_model.load_replay_buffer(tmp_path / "replay")
    loaded_model.set_logger(model.logger)
    for learner in (model, loaded_model):
        np.random.seed(0)
        learner.train(3, 8)
    assert np.array_equal(loaded_model.policy.parameters_to_vector(), model.policy.parameters_to_vector())


def test_gentle_resume_keeps_epsilon_and_refills_replay_before_training(model, model_path):
    loaded_model = MaskedDQN.load(model_path, RandomMaskEnv("info"))
    epsilons = []
    update_counts = []

    def record_step(*_):
        epsilons.append(loaded_model.exploration_rate)
        update_counts.append(loaded_model._n_updates)
        return len(epsilons) < 40

    loaded_model.learn(10_000, record_step, reset_num_timesteps=False, gentle_resume=True)
    assert max(epsilons) == 0.05
    assert update_counts[19] == model._n_updates < update_counts[20]


@pytest.mark.parametrize(("decay", "expected_epsilon"), [(None, 0.3 + 0.2 * 0.4), (0.99, 0.5 * 0.99**5)])
def test_gentle_resume_applies_exploration_settings_passed_to_load(decay, expected_epsilon, tmp_path):
    MaskedDQN("MlpPolicy", RandomMaskEnv(), exploration_decay=decay).learn(40).save(tmp_path / "model")
    overrides = {"exploration_initial_eps": 0.5, "exploration_final_eps": 0.3, "exploration_fraction": 1.0}
    model = MaskedDQN.load(tmp_path / "model", RandomMaskEnv(), **overrides)
    model.learn(60, lambda *_: model.num_timesteps < 60, reset_num_timesteps=False, gentle_resume=True)
    assert model.exploration_rate == pytest.approx(expected_epsilon)


def test_round_trip_through_open_file_and_policy_file(model, tmp_path):
    file = io.BytesIO()
    inputs = th.rand(2, 3)
    model.save(file)
    model.policy.save(tmp_path / "policy.pt")
    policy = type(model.policy).load(tmp_path / "policy.pt")
    assert th.equal(MaskedDQN.load(file).q_net(inputs), model.q_net(inputs))
    assert th.equal(policy.q_net(inputs), model.q_net(inputs))
    assert policy.requires_mask


@pytest.mark.parametrize("algorithm", [MaskedDQN, ZooMaskablePPO])
def test_interrupted_save_keeps_existing_file(algorithm, model_path, monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    original_contents = model_path.read_bytes()
    monkeypatch.setattr(th, "save", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        algorithm("MlpPolicy", RandomMaskEnv()).save(model_path)
    assert model_path.read_bytes() == original_contents
    assert list(model_path.parent.iterdir()) == [model_path]


def assert_portable(path):
    """Check for local paths, the zoo, and cloudpickle, whose bytecode another Python version could not run."""
    data = zipfile.ZipFile(path).read("data")
    pickles = [entry[":serialized:"] for entry in json.loads(data).values() if ":serialized:" in str(entry)]
    forbidden_strings = (f"{tempfile.gettempdir()}/", f"{REPOSITORY_ROOT}/", "site-packages", "cloudpickle", "rl_zoo3")
    for contents in (data, *map(base64.b64decode, pickles)):
        for forbidden_string in forbidden_strings:
            assert forbidden_string.encode() not in contents


@pytest.mark.parametrize(("algorithm", "policy"), [(MaskedDQN, "CandidatePolicy"), (RecurrentDQN, "MlpLstmPolicy")])
def test_zip_contains_no_path_or_bytecode(algorithm, policy, tmp_path):
    algorithm(policy, CandidateEnv()).learn(120).save(tmp_path / "model")
    assert_portable(tmp_path / "model.zip")


@pytest.mark.parametrize("path", sorted(REPOSITORY_ROOT.glob("sb3_nr/models/*.zip")), ids=lambda path: path.stem)
def test_pretrained_model_is_portable_and_predicts_in_its_env(path):
    assert_portable(path)
    env = gym.make(path.stem)
    observation, _ = env.reset(seed=0)
    assert env.action_space.contains(int(load_model(path, env=env).predict(observation, deterministic=True)[0]))


def test_invalid_files_raise_input_error(model_path, tmp_path):
    contents = model_path.read_bytes()
    invalid_path = tmp_path / "invalid.zip"
    middle = len(contents) // 2
    truncations = [contents[:length] for length in range(0, len(contents), 997)]
    for invalid_contents in (*truncations, b"text", contents[:middle] + b"damage" + contents[middle + 6 :]):
        invalid_path.write_bytes(invalid_contents)
        with pytest.raises(InputError, match=r"invalid\.zip.*truncated or damaged"):
            MaskedDQN.load(invalid_path)
    with zipfile.ZipFile(invalid_path, "w") as archive:
        archive.writestr("notes.txt", "")
    with pytest.raises(InputError, match="not a Stable-Baselines3 model"):
        MaskedDQN.load(invalid_path)
    QRDQN("MlpPolicy", "CartPole-v1", buffer_size=1).save(invalid_path)
    with pytest.raises(InputError, match="another algorithm"):
        MaskedDQN.load(invalid_path)
    with pytest.raises(InputError, match=r"load it with MaskedDQN\.load"):
        RecurrentDQN.load(model_path)


def test_corrupt_zip_header_is_ignored_or_raises_input_error(model_path):
    contents = model_path.read_bytes()
    for offset in (*range(40), *range(len(contents) - 450, len(contents))):
        try:
            algorithm_name = read_metadata(io.BytesIO(contents[:offset] + b"\xff" + contents[offset + 1 :])).algorithm
        except InputError:
            continue
        assert algorithm_name == "MaskedDQN"


def test_incompatible_env_is_rejected(model, model_path):
    with pytest.raises(InputError, match=r"Discrete\(6\).*Discrete\(7\)"):
        MaskedDQN.load(model_path, RandomMaskEnv("info", n_actions=7))
    with pytest.raises(InputError, match="does not fit"):
        model.set_env(RandomMaskEnv("info", n_actions=7))
    with pytest.raises(InputError, match="MaskObservation"):
        MaskedDQN.load(model_path, RandomMaskEnv("observation"))
    with pytest.raises(InputError, match="another size"):
        model.predict(np.zeros(6), action_masks=np.ones(6))
    with pytest.raises(RuntimeError, match="the env provides none"):
        MaskedDQN.load(model_path, RandomMaskEnv(None)).learn(10)


def test_replay_buffer_of_another_env_is_rejected(model, tmp_path):
    MaskedDQN("MlpPolicy", RandomMaskEnv("info", n_actions=7)).learn(4).save_replay_buffer(tmp_path / "replay")
    with pytest.raises(InputError, match="another policy or env"):
        model.load_replay_buffer(tmp_path / "replay")


@pytest.mark.parametrize(
    ("module_name", "name"),
    [
        ("masked_dqn.grafting", "_new"),  # In pickles of a user's subclass of an SB3 policy or replay buffer
        ("masked_dqn.candidate_rows", "CandidateRows"),  # In pickles of a `CandidateReplayBuffer`
        ("masked_dqn.optimization", "FusedAdam"),  # In the files of `policy.save`
        ("masked_dqn.policies", "CnnPolicy"),
        ("recurrent_dqn.policies", "CnnLstmPolicy"),
    ],
)
def test_pickled_names_without_fixture_resolve(module_name, name):
    assert callable(pickle.Unpickler(io.BytesIO()).find_class(f"sb3_nr.{module_name}", name))


@pytest.mark.parametrize("name", ["masked_dqn", "candidate_policy", "recurrent_dqn"])
def test_v1_model_predicts_recorded_actions_and_trains(name):
    observations = dict(np.load(V1_FIXTURES / f"{name}_actions.npz"))
    expected_actions = observations.pop("actions")
    model = load_model(V1_FIXTURES / f"{name}.zip")
    assert np.array_equal(model.predict(observations, deterministic=True)[0], expected_actions)
    model.set_env(CandidateEnv(8, context=True))
    assert model.learn(120, reset_num_timesteps=False)._n_updates > 5


@pytest.mark.parametrize(
    ("name", "create_model", "step_count"),
    [
        ("masked_dqn", partial(MaskedDQN, "MlpPolicy", RandomMaskEnv(start=2)), 32),
        ("candidate_policy", partial(MaskedDQN, "CandidatePolicy", CandidateEnv(8, context=True)), 16),
        (
            "recurrent_dqn",
            partial(RecurrentDQN, "MlpLstmPolicy", RandomMaskEnv("info"), policy_kwargs={"lstm_hidden_size": 4}),
            16,
        ),
    ],
)
def test_v1_replay_buffer_matches_repeated_run(name, create_model, step_count):
    """Version 0.1.0 saved the fixtures from these same runs."""
    model = create_model(buffer_size=24, seed=0, prioritized_replay=True).learn(step_count)
    indices = np.arange(model.replay_buffer.size())
    expected = model.replay_buffer._get_samples(indices)
    model.load_replay_buffer(V1_FIXTURES / f"{name}_replay.pkl")
    actual = model.replay_buffer._get_samples(indices)
    if name == "masked_dqn":  # Format 1 has no mask for an episode's first transition, or for the oldest stored one.
        has_mask = actual.observations["observation"][:, 0] > 0
        has_mask[model.replay_buffer.pos] = False
        for samples in (actual, expected):
            samples.observations["action_mask"][~has_mask] = 0
    th.testing.assert_close(tuple(actual), tuple(expected))
    assert th.equal(actual.next_action_masks, expected.next_action_masks)
    assert model.learn(120, reset_num_timesteps=False)._n_updates > 5


def test_v1_transitions_without_terminal_mask_bootstrap_from_previous_state():
    env = DummyVecEnv([partial(RandomMaskEnv, "method", truncates=True)] * 2)
    model = MaskedDQN("MlpPolicy", env, seed=0)
    model.load_replay_buffer(V1_FIXTURES / "lost_masks_replay.pkl")
    samples = model.replay_buffer._get_samples(np.array([3, 7]))
    assert th.equal(samples.next_observations, samples.observations)
    assert th.equal(samples.next_action_masks.nonzero()[:, 1:], samples.actions)
    assert np.isfinite(model.learn(120).policy.parameters_to_vector()).all()


def test_v2_dueling_multi_discrete_model_predicts_recorded_actions_and_trains_on_prioritized_replay():
    recorded = dict(np.load(V2_FIXTURES / "dueling_parts_actions.npz"))
    model = MaskedDQN.load(V2_FIXTURES / "dueling_parts.zip", MultiDiscreteEnv())
    actions, _ = model.predict(recorded["observations"], deterministic=True, action_masks=recorded["masks"])
    assert np.array_equal(actions, recorded["actions"])
    model.load_replay_buffer(V2_FIXTURES / "dueling_parts_replay.pkl")
    assert model.replay_buffer.size() == 24
    update_count = model._n_updates
    assert model.learn(20, reset_num_timesteps=False)._n_updates > update_count


def write_zip_with_foreign_bytecode(attribute_name, path):
    """Copy the v1 model, with a lambda of Python 3.11 as one attribute. Return the unmodified model."""
    serialized = base64.b64encode((V1_FIXTURES / "lambda-of-python-3.11.pkl").read_bytes()).decode()
    with zipfile.ZipFile(V1_FIXTURES / "masked_dqn.zip") as source, zipfile.ZipFile(path, "w") as destination:
        data = json.dumps(json.loads(source.read("data")) | {attribute_name: {":serialized:": serialized}})
        for member in source.namelist():
            destination.writestr(member, data if member == "data" else source.read(member))
    return MaskedDQN.load(V1_FIXTURES / "masked_dqn.zip")


def test_learning_rate_with_foreign_bytecode_keeps_last_value(tmp_path):
    original_model = write_zip_with_foreign_bytecode("learning_rate", tmp_path / "model.zip")
    with pytest.warns(UserWarning, match="function of Python 3.11"):
        model = MaskedDQN.load(tmp_path / "model.zip")
    assert model.lr_schedule(0.5) == original_model.policy.optimizer.param_groups[0]["lr"]
    th.testing.assert_close(model.policy.state_dict(), original_model.policy.state_dict())
    assert MaskedDQN.load(tmp_path / "model.zip", learning_rate=0.25).lr_schedule(0.5) == 0.25


def test_other_foreign_bytecode_requires_custom_objects(tmp_path):
    original_model = write_zip_with_foreign_bytecode("policy_class", tmp_path / "model.zip")
    with pytest.raises(ValueError, match=r"Python 3\.11.*custom_objects=\{'policy_class'"):
        MaskedDQN.load(tmp_path / "model.zip")
    model = MaskedDQN.load(tmp_path / "model.zip", custom_objects={"policy_class": original_model.policy_class})
    th.testing.assert_close(model.policy.state_dict(), original_model.policy.state_dict())
