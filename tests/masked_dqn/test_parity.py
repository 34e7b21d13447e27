"""Programs for SB3's DQN work with MaskedDQN, and give DQN's results wherever both can run them."""

import copy
import inspect
import pickle
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import DQN, HerReplayBuffer, dqn
from stable_baselines3.common import vec_env
from stable_baselines3.common.buffers import DictReplayBuffer, ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv, FakeImageEnv
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.dqn.policies import DQNPolicy, QNetwork
from torch import nn
from toy_envs import MASK_SOURCES, MultiDiscreteEnv, RandomMaskEnv

from sb3_nr import MaskedDQN, MaskObservation, RecurrentDQN
from sb3_nr.masked_dqn import VecFrameStack

BUFFER_ARRAY_NAMES = ("observations", "next_observations", "actions", "rewards", "dones", "timeouts")
ENV_FACTORIES = {
    "box": partial(RandomMaskEnv, None, truncates=True),
    "dict with a mask": partial(RandomMaskEnv, allowed_fraction=1),
    "discrete": partial(gym.make, "FrozenLake-v1"),
    "image": partial(FakeImageEnv, screen_height=36, screen_width=36),
}


def get_policy_name(env):
    return "MultiInputPolicy" if isinstance(env.observation_space, spaces.Dict) else "MlpPolicy"


def create_model_pair(make_env, **settings):
    """Return a MaskedDQN and a DQN with the same settings."""
    policy_name = get_policy_name(make_env())
    settings = {"buffer_size": 30, "seed": 0, **settings}
    return [algorithm(policy_name, make_env(), **settings) for algorithm in (MaskedDQN, DQN)]


def assert_same_samples(masked_buffer, sb3_buffer):
    indices = np.arange(30)
    th.testing.assert_close(tuple(masked_buffer._get_samples(indices)), tuple(sb3_buffer._get_samples(indices)))


def test_masked_dqn_extends_dqn_directly():
    assert MaskedDQN.__bases__ == (DQN,)


def test_signatures_and_attributes_match_dqn():
    for method_name in ("__init__", "learn", "load", "predict", "save", "set_env", "collect_rollouts"):
        expected = list(inspect.signature(getattr(DQN, method_name)).parameters.values())
        actual = list(inspect.signature(getattr(MaskedDQN, method_name)).parameters.values())[: len(expected)]
        assert [parameter.name for parameter in actual] == [parameter.name for parameter in expected]
        if method_name == "__init__":
            assert [parameter.default for parameter in actual] == [parameter.default for parameter in expected]
    masked_model, sb3_model = create_model_pair(ENV_FACTORIES["box"])
    assert [name for name in vars(sb3_model) if not hasattr(masked_model, name)] == []
    assert masked_model.exploration_rate == sb3_model.exploration_rate


@pytest.mark.parametrize("n_envs", [1, 2])
@pytest.mark.parametrize("env_name", ENV_FACTORIES)
def test_replay_arrays_and_samples_match_sb3(env_name, n_envs):
    make_env = partial(make_vec_env, ENV_FACTORIES[env_name], n_envs)
    masked_buffer, sb3_buffer = (model.replay_buffer for model in create_model_pair(make_env))

    def add_to_both_buffers(*transition):
        masked_buffer.add(*copy.deepcopy(transition))
        sb3_buffer.add(*copy.deepcopy(transition))

    env = make_env()
    collector = DQN(get_policy_name(env), env, buffer_size=1)
    collector.replay_buffer.add = add_to_both_buffers
    collector.learn(40)
    assert masked_buffer.pos == sb3_buffer.pos
    assert masked_buffer.full == sb3_buffer.full
    assert masked_buffer.size() == sb3_buffer.size()
    for name in BUFFER_ARRAY_NAMES:
        actual = getattr(masked_buffer, name)
        expected = getattr(sb3_buffer, name)
        if isinstance(expected, dict):
            for key in expected:
                np.testing.assert_array_equal(actual[key], expected[key], strict=True)
        else:
            np.testing.assert_array_equal(actual, expected, strict=True)
    if n_envs == 1:
        assert_same_samples(masked_buffer, sb3_buffer)


def test_n_step_samples_match_sb3():
    models = create_model_pair(ENV_FACTORIES["box"], n_steps=3)
    masked_buffer, sb3_buffer = (model.learn(40).replay_buffer for model in models)
    for name in BUFFER_ARRAY_NAMES:
        getattr(sb3_buffer, name)[:] = getattr(masked_buffer, name)
    assert_same_samples(masked_buffer, sb3_buffer)


def test_replay_masks_support_array_indexing():
    masks = MaskedDQN("MlpPolicy", RandomMaskEnv(), buffer_size=8).learn(8).replay_buffer.observations["action_mask"]
    expected = np.array(masks)
    for case_index, index in enumerate([3, (2, 0), (slice(2, 5), 0, 1), (..., 4), (np.array([1, 6]), ...)]):
        masks[index] = case_index % 2
        expected[index] = case_index % 2
        assert np.array_equal(masks[index], expected[index])
        assert np.array_equal(masks, expected)


def test_trains_on_transitions_written_to_replay_arrays():
    model = MaskedDQN("MlpPolicy", RandomMaskEnv(None), learning_rate=0.01, buffer_size=9000, seed=0)
    buffer = model.replay_buffer
    buffer.actions[:6000] = 2
    buffer.rewards[:6000] = 5
    buffer.dones = np.ones((9000, 1))
    buffer.pos = 6000
    model.set_logger(Logger(None, []))
    model.train(200, 8)
    assert model.q_net(th.zeros(1, 3))[0, 2].item() == pytest.approx(5, abs=0.1)


@pytest.mark.parametrize("algorithm", [partial(MaskedDQN, "MlpPolicy"), partial(RecurrentDQN, "MlpLstmPolicy")])
def test_manually_added_transition_needs_next_mask_unless_terminal(algorithm):
    model = algorithm(RandomMaskEnv("method"), loss="mse").learn(8)
    observation = np.zeros((1, 3))
    add_transition = partial(model.replay_buffer.add, observation, observation, np.array([0]), np.array([1.0]))
    with pytest.raises(ValueError, match="action_mask"):
        add_transition(np.array([False]), [{}])
    add_transition(np.array([True]), [{}])
    add_transition(np.array([False]), [{"action_mask": np.eye(6)[4]}])
    assert model.replay_buffer._get_samples(np.array([9])).next_action_masks.nonzero().tolist() == [[0, 4]]
    assert np.isfinite(model.learn(120, reset_num_timesteps=False).policy.parameters_to_vector()).all()
    model.replay_buffer.dones[:] = 0
    with pytest.raises(ValueError, match="missing or empty next mask"):
        model.train(5, 64)


@pytest.mark.parametrize("make_env", [ENV_FACTORIES["image"], partial(RandomMaskEnv, truncates=True)])
def test_optimize_memory_usage_stores_observations_once_without_loss(make_env):
    buffers = []
    samples = []
    for optimize_memory_usage in (False, True):
        env = make_vec_env(make_env, 2)
        for inner_env in env.envs:
            inner_env.observation_space.seed(0)
        model = MaskedDQN(
            "MlpPolicy", env, optimize_memory_usage=optimize_memory_usage, buffer_size=50, n_steps=2, seed=0
        )
        buffers.append(model.learn(72).replay_buffer)
        np.random.seed(0)
        samples.append(tuple(model.replay_buffer.sample(200)))
    th.testing.assert_close(*samples)
    if make_env is ENV_FACTORIES["image"]:
        assert buffers[1].nbytes < 0.6 * buffers[0].nbytes


class RewardShapingBuffer(ReplayBuffer):
    """A buffer for SB3's DQN, which samples 2 * reward + 1."""

    def add(self, obs, next_obs, action, reward, done, infos):
        super().add(obs, next_obs, action, 2 * reward, done, infos)

    def sample(self, batch_size, env=None):
        samples = super().sample(batch_size, env)
        self.last_samples = samples._replace(rewards=samples.rewards + 1)
        return self.last_samples


@pytest.mark.parametrize("source", [*MASK_SOURCES, None])
def test_custom_replay_buffer_class(source):
    model = MaskedDQN("MlpPolicy", RandomMaskEnv(source), replay_buffer_class=RewardShapingBuffer, buffer_size=200)
    buffer = pickle.loads(pickle.dumps(model.learn(120).replay_buffer))
    assert isinstance(buffer, RewardShapingBuffer)
    th.testing.assert_close(buffer.last_samples.rewards, buffer.last_samples.actions / 3 + 1)


def test_hindsight_experience_replay():
    env = BitFlippingEnv(4, max_steps=4)
    env.action_masks = lambda: np.arange(4) > 0
    model = MaskedDQN("MultiInputPolicy", MaskObservation(env), replay_buffer_class=HerReplayBuffer, buffer_size=200)
    assert model.learn(120).replay_buffer.actions[:120].min() == 1
    assert model._n_updates == 5


def test_replay_buffer_that_cannot_store_masks_is_rejected():
    class CustomDictBuffer(DictReplayBuffer):
        pass

    env = BitFlippingEnv(4)
    env.action_masks = lambda: np.arange(4) > 0
    with pytest.raises(ValueError, match="MaskObservation"):
        MaskedDQN("MultiInputPolicy", env, replay_buffer_class=CustomDictBuffer, buffer_size=9).learn(4)


class BiasedQNetwork(QNetwork):
    def forward(self, obs):
        return super().forward(obs) + th.arange(6.0) * 100


class BiasedPolicy(DQNPolicy):
    def make_q_net(self):
        return BiasedQNetwork(**self._update_features_extractor(self.net_args))


@pytest.mark.parametrize("use_fast_path", [True, False])
@pytest.mark.parametrize("policy_class", [dqn.MlpPolicy, BiasedPolicy])
def test_sb3_policy_classes_and_subclasses_apply_mask(policy_class, use_fast_path, tmp_path):
    model = MaskedDQN(policy_class, RandomMaskEnv("method"), double_q=True, use_fast_path=use_fast_path)
    model.learn(120).save(tmp_path / "model")
    model = MaskedDQN.load(tmp_path / "model")
    model.policy.save(tmp_path / "policy.pt")
    assert isinstance(model.policy, policy_class)
    for predictor in (model, type(model.policy).load(tmp_path / "policy.pt"), pickle.loads(pickle.dumps(model.policy))):
        assert predictor.predict(np.zeros((6, 3)), action_masks=np.eye(6))[0].tolist() == list(range(6))
        with pytest.raises(ValueError, match="got none"):
            predictor.predict(np.zeros(3))


@pytest.mark.parametrize(
    ("env_name", "policy_name", "n_steps"),
    [("box", "MlpPolicy", 2), ("dict with a mask", "MultiInputPolicy", 1), ("image", "CnnPolicy", 1)],
)
def test_loads_zip_and_replay_buffer_of_dqn(env_name, policy_name, n_steps, tmp_path):
    make_env = ENV_FACTORIES[env_name]
    sb3_model = DQN(policy_name, make_env(), buffer_size=30, learning_starts=8, batch_size=2, n_steps=n_steps).learn(12)
    sb3_model.save(tmp_path / "model")
    sb3_model.save_replay_buffer(tmp_path / "replay")
    masked_model = MaskedDQN.load(tmp_path / "model", make_env())
    observation = sb3_model.policy.obs_to_tensor(make_env().reset()[0])[0]
    th.testing.assert_close(masked_model.q_net(observation), sb3_model.q_net(observation))
    assert masked_model.learn(8, reset_num_timesteps=False)._n_updates == 3
    masked_model.load_replay_buffer(tmp_path / "replay")
    assert masked_model.learn(8, reset_num_timesteps=False).replay_buffer.size() == 20


def record_resumed_run(model, run_name, reset_num_timesteps):
    """Train for 60 steps, and return the counters and the schedules at each step."""
    history = []

    def record_step(local_variables, _):
        learning_rate = model.policy.optimizer.param_groups[0]["lr"]
        dones = local_variables["dones"]
        history.append((model.num_timesteps, model.exploration_rate, model._n_updates, learning_rate, *dones))
        return len(history) < 60

    model.learn(300, record_step, tb_log_name=run_name, reset_num_timesteps=reset_num_timesteps)
    if reset_num_timesteps:  # MaskedDQN resets epsilon before the first step, and DQN after it.
        return history[1:]
    return history


@pytest.mark.parametrize("env_name", ["box", "dict with a mask"])
@pytest.mark.parametrize(
    ("load_kwargs", "reset_num_timesteps"),
    [
        ({}, True),
        ({}, False),
        ({"force_reset": False}, False),
        ({"custom_objects": {"exploration_initial_eps": 0.5, "exploration_final_eps": 0.3}}, False),
        ({"exploration_fraction": 1.0, "learning_rate": 0.5, "learning_starts": 50}, False),
    ],
)
def test_resumed_run_matches_dqn(env_name, load_kwargs, reset_num_timesteps, tmp_path):
    settings = {"learning_starts": 8, "train_freq": 1, "tensorboard_log": str(tmp_path / "logs")}
    results = []
    for model in create_model_pair(ENV_FACTORIES[env_name], **settings):
        run_name = type(model).__name__
        model.learn(10, tb_log_name=run_name).save(tmp_path / "model")
        loaded_model = type(model).load(tmp_path / "model", model.get_env(), **load_kwargs)
        history = record_resumed_run(loaded_model, run_name, reset_num_timesteps)
        results.append((history, loaded_model.logger.dir.replace("Masked", "")))
    assert results[0] == results[1]


def test_deep_copy_predicts_and_trains_with_changed_gamma():
    model = copy.deepcopy(MaskedDQN("MlpPolicy", MultiDiscreteEnv()).learn(104))
    assert model.predict(np.zeros(7), action_masks=[0, 1, 0, 0, 0, 0, 1])[0].tolist() == [2, 3]
    model.gamma = 0.5
    assert set(model.learn(8, reset_num_timesteps=False)._sample_batch(32).discounts) == {0.5}


def test_callbacks_receive_local_variables_of_dqn():
    variable_names = []
    for model in create_model_pair(ENV_FACTORIES["box"]):
        model.learn(1, lambda local_variables, _: variable_names.append(set(local_variables)))
    masked_names, sb3_names = variable_names
    assert masked_names >= sb3_names


def test_subclass_overrides_predict_and_train():
    class GreedyDQN(MaskedDQN):
        train = DQN.train

        def predict(self, observation, state=None, episode_start=None, deterministic=False):
            return super().predict(observation, state, episode_start, deterministic=True)

    env = RandomMaskEnv("method", allowed_fraction=1)
    model = GreedyDQN("MlpPolicy", env, learning_starts=0, exploration_final_eps=1)
    model.q_net.q_net[-1].bias.data[3] = 1000
    assert model.learn(40)._n_updates == 10
    assert set(env.action_history) == {3}
    GreedyDQN.predict = lambda *_, **__: (np.array([0]), None)
    with pytest.raises(RuntimeError, match="forbids"):
        GreedyDQN("MlpPolicy", RandomMaskEnv("method", allowed_fraction=0), learning_starts=0).learn(40)


def test_q_network_supports_save_load_and_extract_features(tmp_path):
    model = MaskedDQN("MlpPolicy", RandomMaskEnv(), dueling=True, policy_kwargs={"input_scale": 2})
    network = model.q_net
    observation = model.policy.obs_to_tensor(RandomMaskEnv().reset()[0])[0]
    network.save(tmp_path / "network.pt")
    assert th.equal(type(network).load(tmp_path / "network.pt")(observation), network(observation))
    assert th.equal(network.extract_features(observation, network.features_extractor), observation["observation"])


def test_hook_detection_does_not_prevent_deprecated_backward_hooks():
    for module in MaskedDQN("MlpPolicy", RandomMaskEnv("info")).learn(104).q_net.modules():
        assert module.register_backward_hook(print).remove() is None


@pytest.mark.parametrize("module_name", ["", "features_extractor", "q_net", "q_net.0", "q_net.1"])
def test_forward_hook_added_after_learn_runs_in_train(module_name):
    model = MaskedDQN("MlpPolicy", RandomMaskEnv()).learn(104)
    hook_calls = []
    model.q_net.get_submodule(module_name).register_forward_hook(lambda *_: hook_calls.append(module_name))
    model.train(1)
    assert hook_calls


class BoxExtractor(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 8)
        self.layer = nn.Linear(space.shape[0], 8)

    def forward(self, observations):
        return self.layer(observations)


@pytest.mark.parametrize("policy", ["MlpPolicy", BiasedPolicy])
def test_hidden_mask_gives_extractor_original_observation(policy):
    env = MaskObservation(RandomMaskEnv("info"), hidden=True)
    model = MaskedDQN(policy, env, policy_kwargs={"features_extractor_class": BoxExtractor}).learn(120)
    assert model.predict(np.zeros(3), action_masks=np.eye(6)[1])[0] == 1


def test_frame_stack_matches_sb3_and_leaves_mask_unstacked():
    make_env = partial(make_vec_env, partial(RandomMaskEnv, "method", truncates=True, allowed_fraction=0), seed=0)
    envs = (VecFrameStack(make_env(wrapper_class=MaskObservation), 3), vec_env.VecFrameStack(make_env(), 3))
    actual, expected = (MaskedDQN("MlpPolicy", env, seed=0).learn(40).replay_buffer for env in envs)
    assert np.array_equal(actual.next_observations["observation"][:40], expected.next_observations[:40])
    assert np.array_equal(actual._get_next_masks(np.arange(40)), expected._get_next_masks(np.arange(40)))


@pytest.mark.parametrize("env_count", [None, 8])
@pytest.mark.parametrize("has_dict_input", [False, True])
def test_q_net_takes_an_observation_with_a_mask(has_dict_input, env_count):
    def make_env():
        env = RandomMaskEnv("method")
        if has_dict_input:
            env = gym.wrappers.TransformObservation(env, lambda x: {"x": x}, spaces.Dict(x=env.observation_space))
        return MaskObservation(env)

    model = MaskedDQN("MultiInputPolicy", make_env(), seed=0)
    observation = make_vec_env(make_env, env_count, seed=0).reset() if env_count else make_env().reset(seed=0)[0]
    tensors, is_batch = model.q_net.obs_to_tensor(observation)
    assert is_batch == bool(env_count)
    q_values = np.where(observation["action_mask"], model.q_net(tensors).detach().numpy(), -np.inf)
    expected_actions, _ = model.predict(observation, deterministic=True)
    assert np.array_equal(q_values.argmax(axis=1), expected_actions.reshape(-1))
    assert np.array_equal(model.q_net.predict(observation)[0], expected_actions)
