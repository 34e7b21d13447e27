"""Each policy gives the same results on a GPU as on the CPU."""

from functools import partial

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch as th
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import FakeImageEnv
from stable_baselines3.common.evaluation import evaluate_policy
from toy_envs import CandidateEnv, MultiDiscreteEnv, RandomMaskEnv

import sb3_nr
from sb3_nr import GridPolicy, MaskedDQN, MaskObservation, RecurrentDQN
from sb3_nr.deployment.export import export_onnx

pytestmark = pytest.mark.skipif(not th.cuda.is_available(), reason="needs a GPU")

GPU = "cuda"
SHORT_RUN = {"learning_starts": 64, "train_freq": 1, "target_update_interval": 32, "buffer_size": 1000, "seed": 0}
EXTENSIONS = {"prioritized_replay": True, "double_q": True, "n_steps": 2}


class ImageEnv(FakeImageEnv):
    """SB3's env of random images, with seeded observations and a reward to learn."""

    def __init__(self):
        super().__init__(screen_height=36, screen_width=36, channel_first=True)

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.observation_space.seed(seed)
        return super().reset(seed=seed, options=options)

    def step(self, action):
        observation, _, *results = super().step(action)
        return observation, float(action), *results


# By name: the algorithm, the policy, the env, and further settings.
CONFIGURATIONS = {
    "mlp": (MaskedDQN, "MlpPolicy", partial(RandomMaskEnv, "method"), {}),
    "dueling": (MaskedDQN, "MlpPolicy", partial(RandomMaskEnv, "info"), EXTENSIONS | {"dueling": True}),
    "multi-discrete": (MaskedDQN, "MlpPolicy", MultiDiscreteEnv, EXTENSIONS),
    "candidates": (MaskedDQN, "CandidatePolicy", CandidateEnv, {}),
    "context": (MaskedDQN, "CandidatePolicy", partial(CandidateEnv, context=True), EXTENSIONS),
    "max baseline": (
        MaskedDQN,
        "CandidatePolicy",
        partial(CandidateEnv, context=True),
        {"policy_kwargs": {"baseline": "max"}},
    ),
    "cnn": (MaskedDQN, "CnnPolicy", ImageEnv, {"double_q": True}),
    "cnn lstm": (RecurrentDQN, "CnnLstmPolicy", ImageEnv, {"batch_size": 4, "sequence_length": 4, "burn_in": 2}),
    "grid": (MaskedDQN, GridPolicy, "NRSlice-v0", {}),
    "lstm": (RecurrentDQN, "MlpLstmPolicy", partial(RandomMaskEnv, "method"), {}),
    "lstm multi-discrete": (RecurrentDQN, "MlpLstmPolicy", MultiDiscreteEnv, EXTENSIONS),
}


def make_env(configuration_name, n_envs, **kwargs):
    _, _, env, _ = CONFIGURATIONS[configuration_name]
    return make_vec_env(env, n_envs, **kwargs)


def sample_observations(configuration_name):
    _, _, env, _ = CONFIGURATIONS[configuration_name]
    return make_env(configuration_name, 16, seed=2, wrapper_class=None if env is ImageEnv else MaskObservation).reset()


def train_model(configuration_name, device, step_count=160, **overrides):
    algorithm, policy, _, settings = CONFIGURATIONS[configuration_name]
    env = make_env(configuration_name, 8, seed=0)
    return algorithm(policy, env, device=device, **SHORT_RUN | settings | overrides).learn(step_count)


def get_weights(model):
    return th.cat([parameter.detach().cpu().flatten() for parameter in model.q_net.parameters()])


@pytest.fixture(autouse=True)
def full_precision(monkeypatch):
    monkeypatch.setattr(th.backends.cudnn, "allow_tf32", False)


@pytest.mark.parametrize("use_fast_path", [True, False])
@pytest.mark.parametrize("configuration_name", CONFIGURATIONS)
def test_gpu_updates_match_cpu(configuration_name, use_fast_path):
    # With only random actions, both models train on the same transitions.
    train = partial(train_model, configuration_name, exploration_final_eps=1.0, use_fast_path=use_fast_path)
    initial_weights = get_weights(train("cpu", 8))
    cpu_weights = get_weights(train("cpu"))
    gpu_model = train(GPU)
    assert gpu_model.device.type == GPU
    assert (get_weights(gpu_model) - cpu_weights).norm() < 0.05 * (cpu_weights - initial_weights).norm()


@pytest.mark.parametrize(("save_device", "load_device"), [(GPU, "cpu"), ("cpu", GPU)])
@pytest.mark.parametrize("configuration_name", CONFIGURATIONS)
def test_model_and_replay_buffer_load_on_another_device(configuration_name, save_device, load_device, tmp_path):
    model = train_model(configuration_name, save_device)
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "replay")
    loaded_model = type(model).load(tmp_path / "model", make_env(configuration_name, 8, seed=1), device=load_device)
    loaded_model.load_replay_buffer(tmp_path / "replay")
    observations = sample_observations(configuration_name)
    expected_actions, _ = model.predict(observations, deterministic=True)
    assert np.array_equal(loaded_model.predict(observations, deterministic=True)[0], expected_actions)
    assert loaded_model.learn(80, reset_num_timesteps=False)._n_updates == model._n_updates + 10
    assert loaded_model.replay_buffer.sample(2).actions.device.type == load_device


@pytest.mark.parametrize("configuration_name", ["dueling", "context", "grid"])
def test_onnx_export_matches_model_and_leaves_it_on_gpu(configuration_name, tmp_path):
    model = train_model(configuration_name, GPU)
    export_onnx(model.policy, tmp_path / "model.onnx")
    observations = sample_observations(configuration_name)
    inputs = observations | {"action_mask": observations["action_mask"] > 0}
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    actions = session.run(None, {tensor.name: inputs[tensor.name] for tensor in session.get_inputs()})[0]
    assert np.array_equal(actions, model.predict(observations, deterministic=True)[0])
    assert model.policy.device.type == GPU


@pytest.mark.parametrize(("configuration_name", "expected_device"), [("mlp", "cpu"), ("lstm", "cpu"), ("cnn", GPU)])
def test_auto_selects_device_by_network_size(configuration_name, expected_device, tmp_path):
    model = train_model(configuration_name, "auto")
    model.save(tmp_path / "model")
    assert model.policy.device.type == type(model).load(tmp_path / "model").policy.device.type == expected_device


def test_learns_on_gpu():
    env = make_vec_env(MultiDiscreteEnv, 8, seed=0)
    model = MaskedDQN("MlpPolicy", env, learning_rate=0.003, gamma=0.5, device=GPU, **SHORT_RUN).learn(6000)
    test_env = make_vec_env(MultiDiscreteEnv, 50, seed=100, wrapper_class=MaskObservation)
    mean_return, _ = evaluate_policy(model, test_env, 200)
    # The optimal policy averages 2/3 + 3/4 per step, and a random policy 1.
    assert mean_return / MultiDiscreteEnv.EPISODE_LENGTH > 1.3


def test_gpu_model_schedules_like_its_saved_zip(tmp_path):
    env = sb3_nr.make_vec_env("NRQoS-v0", 8, 0)
    model = MaskedDQN("CandidatePolicy", env, device=GPU, **SHORT_RUN).learn(400)
    model.save(tmp_path / "model")
    model_scheduler = sb3_nr.as_scheduler(model, lambda scenario: gym.make("NRQoS-v0", scenario=scenario))
    actual = sb3_nr.simulate("busy-cell", model_scheduler, duration_s=0.02)
    expected = sb3_nr.simulate("busy-cell", str(tmp_path / "model.zip"), duration_s=0.02)
    assert actual.cell["throughput_mbps"] == pytest.approx(expected.cell["throughput_mbps"], rel=0.02)
