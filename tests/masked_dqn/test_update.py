"""The gradient step and the schedules, compared with SB3's DQN and with analytically derived values."""

import copy
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import DQN
from stable_baselines3.common.envs import FakeImageEnv
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import DummyVecEnv
from torch import nn
from toy_envs import RandomMaskEnv

from sb3_nr import MaskedDQN
from sb3_nr.masked_dqn import MaskedPolicy
from sb3_nr.masked_dqn.masks import sample_integers, unpack_masks
from sb3_nr.masked_dqn.networks import MaskedQNetwork


class BatchNormExtractor(BaseFeaturesExtractor):
    def __init__(self, observation_space):
        super().__init__(observation_space, features_dim=8)
        self.layers = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8))

    def forward(self, observations):
        return self.layers(observations)


@pytest.mark.parametrize("use_fast_path", [True, False])
@pytest.mark.parametrize(
    ("n_actions", "settings"),
    [
        (6, {}),
        (6, {"max_grad_norm": 0.05}),
        (6, {"n_steps": 3}),
        (300, {}),
        (6, {"policy_kwargs": {"optimizer_class": th.optim.RMSprop, "activation_fn": nn.Tanh}}),
        (6, {"policy_kwargs": {"optimizer_kwargs": {"weight_decay": 0.1, "betas": (0.5, 0.9)}}}),
        (6, {"policy_kwargs": {"features_extractor_class": BatchNormExtractor}}),
    ],
)
def test_all_true_mask_gives_loss_and_update_of_sb3(n_actions, settings, use_fast_path, monkeypatch):
    # SB3's buffer must sample the same indices.
    monkeypatch.setattr(np.random, "randint", lambda low, high, size: low + sample_integers(high - low, size))
    settings = {"learning_starts": 40, "gradient_steps": 0, "tau": 0.3, "target_update_interval": 1, **settings}
    make_env = partial(RandomMaskEnv, "method", n_actions, episode_length=5, truncates=True, allowed_fraction=1)
    masked_model = MaskedDQN("MlpPolicy", make_env(), seed=0, use_fast_path=use_fast_path, **copy.deepcopy(settings))
    masked_model.learn(40)
    sb3_model = DQN("MlpPolicy", make_env(), seed=0, **copy.deepcopy(settings)).learn(40)
    sb3_model.policy.load_state_dict(masked_model.policy.state_dict())
    columns = masked_model.replay_buffer.columns
    assert np.array_equal(sb3_model.replay_buffer.observations[:40, 0], columns["now/"][:40])
    sb3_model.replay_buffer.actions[:40, 0, 0] = columns["action"][:40]
    sb3_model.replay_buffer.rewards[:40, 0] = columns["reward"][:40]
    initial_weights = masked_model.policy.parameters_to_vector()

    for seed in range(5):
        for model in (masked_model, sb3_model):
            np.random.seed(seed)
            model.train(gradient_steps=1, batch_size=32)
            model._on_step()
        expected_loss = sb3_model.logger.name_to_value["train/loss"]
        assert masked_model.logger.name_to_value["train/loss"] == pytest.approx(expected_loss, rel=1e-4)
    assert np.abs(masked_model.policy.parameters_to_vector() - initial_weights).max() > 1e-4
    for name, expected in sb3_model.policy.state_dict().items():
        if "features_extractor.layers.0.bias" in name:  # Before batch norm, its gradient is only rounding noise.
            continue
        tolerance = 1e-3 if "running_mean" in name else 5e-6
        th.testing.assert_close(masked_model.policy.state_dict()[name], expected, atol=tolerance, rtol=1e-4)


def set_constant_q_values(network, q_values):
    network.q_net[-1].weight.data.zero_()
    network.q_net[-1].bias.data = th.tensor(q_values)


@pytest.mark.parametrize("use_fast_path", [True, False])
@pytest.mark.parametrize(
    ("settings", "terminated", "expected_loss"),
    [
        ({"loss": "mse"}, False, (1 + 0.5 * 20 - 3) ** 2),  # 20 is the target network's best allowed value.
        ({"loss": "huber"}, False, 1 + 0.5 * 20 - 3 - 0.5),
        ({"loss": "mse", "double_q": True}, False, (1 + 0.5 * 10 - 3) ** 2),  # The online network selects action 0.
        ({"loss": "mse", "max_grad_norm": None}, True, (1 - 3) ** 2),
    ],
)
def test_target_uses_only_allowed_actions(settings, terminated, expected_loss, use_fast_path):
    env = RandomMaskEnv(n_actions=3)
    model = MaskedDQN("MlpPolicy", env, gamma=0.5, learning_starts=0, use_fast_path=use_fast_path, **settings).learn(0)
    set_constant_q_values(model.q_net, [3.0, 2.0, 9.0])
    set_constant_q_values(model.q_net_target, [np.inf if terminated else 10.0, 20.0, np.inf])
    obs = {"observation": np.zeros((1, 3)), "action_mask": np.array([[1, 1, 1]])}
    next_obs = {**obs, "action_mask": np.array([[0, 0, 0] if terminated else [1, 1, 0]])}
    model.replay_buffer.add(obs, next_obs, np.array([0]), np.array([1.0]), np.array([terminated]), [{}])
    model.train(1, 4)
    assert model.logger.name_to_value["train/loss"] == pytest.approx(expected_loss)


@pytest.mark.parametrize("buffer_size", [30, 10_000])
def test_n_step_returns_stay_within_env_and_episode_and_stop_at_newest_step(buffer_size):
    step_count = 38
    envs = [RandomMaskEnv(episode_length=5), RandomMaskEnv(episode_length=7, truncates=True)]
    envs[1].episode_index += 1000  # The observation then identifies the env.
    vec_env = DummyVecEnv([lambda env=env: env for env in envs])
    settings = {"n_steps": 3, "gamma": 0.5, "buffer_size": buffer_size, "train_freq": 1, "gradient_steps": 0}
    batch = MaskedDQN("MlpPolicy", vec_env, **settings).learn(2 * step_count).replay_buffer.sample_batch(300)
    next_masks = unpack_masks(batch.next_masks, 6)
    for batch_index, (step, episode_index, _) in enumerate(batch.observations["observation"].astype(int).tolist()):
        env = envs[episode_index // 1000]
        start_index = episode_index % 1000 * env.episode_length + step
        length = min(3, env.episode_length - step, step_count - start_index)
        actions = env.action_history[start_index : start_index + length]
        expected_return = sum(0.5**offset * action / 6 for offset, action in enumerate(actions))
        is_terminal = step + length == env.episode_length and not env.truncates
        assert batch.returns[batch_index] == pytest.approx(expected_return)
        assert batch.discounts[batch_index] == (0 if is_terminal else 0.5**length)
        assert batch.next_observations["observation"][batch_index, :2].tolist() == [step + length, episode_index]
        assert np.array_equal(next_masks[batch_index], env.next_mask_history[start_index + length - 1])


def test_n_step_returns_do_not_cross_reset_of_second_learn():
    model = MaskedDQN("MlpPolicy", RandomMaskEnv(None, episode_length=100), n_steps=5).learn(4).learn(4)
    samples = model.replay_buffer.sample(100)
    assert th.equal(samples.observations[:, 1], samples.next_observations[:, 1])


def test_replay_keeps_transitions_while_growing():
    env = DummyVecEnv([partial(RandomMaskEnv, None, episode_length=1000)] * 50)
    buffer = MaskedDQN("MlpPolicy", env, gradient_steps=0).learn(5000).replay_buffer
    assert np.array_equal(buffer.columns["now/"][:5000, 0], np.repeat(np.arange(100), 50))


def test_max_episodes_counts_all_envs_and_drives_schedules():
    env = DummyVecEnv([partial(RandomMaskEnv, episode_length=length) for length in (3, 5)])
    model = MaskedDQN("MlpPolicy", env, max_episodes=7, exploration_fraction=0.5).learn(10**6)
    assert model.num_timesteps == 30  # After 15 steps each, the envs have finished 5 + 3 episodes.
    assert model.exploration_rate == 0.05
    assert model.learn(10**6, reset_num_timesteps=False).num_timesteps == 60


@pytest.mark.parametrize(("unit", "expected_epsilon"), [("episode", 0.9**4), ("step", 0.9**16)])
def test_exploration_decay_multiplies_epsilon(unit, expected_epsilon):
    env = DummyVecEnv([RandomMaskEnv] * 2)
    model = MaskedDQN("MlpPolicy", env, exploration_decay=0.9, exploration_decay_unit=unit)
    assert model.learn(16).exploration_rate == pytest.approx(expected_epsilon)
    assert model.learn(200, reset_num_timesteps=False).exploration_rate == 0.05
    assert model.learn(16).exploration_rate == pytest.approx(expected_epsilon)


def test_seed_determines_weights():
    def train_weights(seed):
        return MaskedDQN("MlpPolicy", RandomMaskEnv(), seed=seed).learn(160).policy.parameters_to_vector()

    weights = train_weights(1)
    assert np.array_equal(train_weights(1), weights)
    assert not np.array_equal(train_weights(2), weights)


def test_network_applies_input_offset_and_scale():
    scaling = {"input_offset": [1, 2, 3], "input_scale": 2}
    scaled_network = MaskedDQN("MlpPolicy", RandomMaskEnv(None), policy_kwargs=scaling, seed=0).q_net
    unscaled_network = MaskedDQN("MlpPolicy", RandomMaskEnv(None), seed=0).q_net
    assert th.equal(scaled_network(th.tensor([[3.0, 2.0, 1.0]])), unscaled_network(th.tensor([[1.0, 0.0, -1.0]])))


def test_layer_and_optimizer_hooks_run():
    no_exploration = {"exploration_initial_eps": 0, "exploration_final_eps": 0}
    model = MaskedDQN("MlpPolicy", RandomMaskEnv(), learning_starts=0, **no_exploration)
    hook_calls = []
    model.q_net.q_net[-1].register_forward_hook(lambda *_: hook_calls.append("layer"))
    model.policy.optimizer.register_step_post_hook(lambda *_: hook_calls.append("optimizer"))
    model.learn(12)
    assert hook_calls.count("optimizer") == 3
    assert hook_calls.count("layer") == 12 + 3


def test_overridden_forward_is_used_for_acting_and_training():
    class BiasedNetwork(MaskedQNetwork):
        def forward(self, obs):
            return super().forward(obs) + th.tensor([0, 0, 0, 1000, 0, 0])

    class BiasedPolicy(MaskedPolicy):
        network_class = BiasedNetwork

    model = MaskedDQN(BiasedPolicy, RandomMaskEnv("info", allowed_fraction=1), seed=0).learn(104)
    assert model.predict(np.zeros(3), deterministic=True, action_masks=np.ones(6))[0] == 3
    assert model.logger.name_to_value["train/loss"] > 100


def test_training_uses_replaced_weights_and_optimizer_state():
    source, destination = (MaskedDQN("MlpPolicy", RandomMaskEnv(), seed=seed).learn(120) for seed in (0, 1))
    weights = nn.utils.parameters_to_vector(source.policy.parameters())
    nn.utils.vector_to_parameters(weights, destination.policy.parameters())
    destination.policy.optimizer.load_state_dict(copy.deepcopy(source.policy.optimizer.state_dict()))
    destination.replay_buffer = source.replay_buffer
    for model in (source, destination):
        np.random.seed(0)
        model.train(3, 8)
    expected_weights = source.policy.parameters_to_vector()
    np.testing.assert_allclose(destination.policy.parameters_to_vector(), expected_weights, atol=1e-7)


def test_custom_extractor_receives_mask():
    class MaskExtractor(BaseFeaturesExtractor):
        def __init__(self, observation_space):
            super().__init__(observation_space, features_dim=6)

        def forward(self, observations):
            assert observations["action_mask"].any(dim=1).all()
            return observations["action_mask"]

    policy_kwargs = {"features_extractor_class": MaskExtractor}
    assert MaskedDQN("MlpPolicy", RandomMaskEnv(truncates=True), policy_kwargs=policy_kwargs).learn(120)._n_updates == 5


def test_image_observations():
    env = FakeImageEnv(screen_height=40, screen_width=40)
    model = MaskedDQN("CnnPolicy", env, learning_starts=4, batch_size=2).learn(8)
    assert env.action_space.contains(int(model.predict(env.reset()[0])[0]))


def test_dict_observation_of_mixed_spaces():
    space = spaces.Dict(
        {"a": spaces.MultiDiscrete([2, 3]), "b": spaces.Discrete(3), "c": spaces.Box(0, 1, (2, 2), float)}
    )
    env = gym.wrappers.TransformObservation(RandomMaskEnv("method"), lambda _: space.sample(), space)
    assert MaskedDQN("MultiInputPolicy", env).learn(120).predict(space.sample(), action_masks=np.eye(6)[2])[0] == 2


@pytest.mark.parametrize("flushes_denormals", [True, False])
def test_learn_restores_thread_count_and_denormal_mode(flushes_denormals):
    thread_counts_during_learn = set()

    def record_thread_count(*_):
        thread_counts_during_learn.add(th.get_num_threads())
        return True

    original_thread_count = th.get_num_threads()
    th.set_num_threads(2)
    th.set_flush_denormal(flushes_denormals)
    MaskedDQN("MlpPolicy", RandomMaskEnv()).learn(120, callback=record_thread_count)
    flushes_after_learn = bool(th.tensor(1e-38) / 100 == 0)
    th.set_flush_denormal(False)
    thread_count_after_learn = th.get_num_threads()
    th.set_num_threads(original_thread_count)
    assert thread_counts_during_learn == {1}
    assert thread_count_after_learn == 2
    assert flushes_after_learn == flushes_denormals


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("loss", "l1"),
        ("max_grad_norm", 0),
        ("n_steps", 0),
        ("max_episodes", 0),
        ("exploration_decay", 1.5),
        ("exploration_decay_unit", "epoch"),
        ("prioritized_replay_alpha", 2),
    ],
)
def test_invalid_hyperparameter_error_names_parameter_and_value(name, value):
    with pytest.raises(ValueError, match=f"{name} .* not {value!r}"):
        MaskedDQN("MlpPolicy", RandomMaskEnv(), **{name: value})
