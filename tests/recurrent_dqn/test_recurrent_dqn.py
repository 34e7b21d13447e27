"""RecurrentDQN: the LSTM state during acting and in replay."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_nr import MaskedDQN, RecurrentDQN
from sb3_nr.masked_dqn.fast_path.q_values import get_value_array

LSTM_SIZE = 50
EPISODE_LENGTHS = (4, 13)  # The first env terminates, and the second is truncated.
STEPS_PER_ENV = 45


class CueRecallEnv(gym.Env):
    """Shows a binary cue only in the first observation, and rewards repeating it in the last step."""

    EPISODE_LENGTH = 6

    observation_space = spaces.Box(-1, 1, (2,))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = self.np_random.integers(2)
        self.step_count = 0
        return np.array([2 * self.cue - 1, 0], dtype=np.float32), {}

    def step(self, action):
        self.step_count += 1
        terminated = self.step_count == self.EPISODE_LENGTH
        observation = np.array([0, self.step_count == self.EPISODE_LENGTH - 1], dtype=np.float32)
        return observation, float(terminated and action == self.cue), terminated, False, {}


class CounterEnv(gym.Env):
    """The observation is (env index, episode index, step), and the reward is the step at which the action was taken."""

    observation_space = spaces.Box(0, 100, (3,))
    action_space = spaces.Discrete(3)

    def __init__(self, env_index=0, episode_length=9, truncates=False):
        self.env_index = env_index
        self.episode_length = episode_length
        self.truncates = truncates
        self.episode_index = -1

    def get_observation(self):
        return np.array([self.env_index, self.episode_index, self.step_count], dtype=np.float32)

    def reset(self, *, seed=None, options=None):
        self.episode_index += 1
        self.step_count = 0
        return self.get_observation(), {}

    def step(self, action):
        reward = float(self.step_count)
        self.step_count += 1
        is_last_step = self.step_count == self.episode_length
        return self.get_observation(), reward, is_last_step and not self.truncates, is_last_step and self.truncates, {}


def collect_random_steps(**settings):
    """Return a model that has filled its replay buffer from two envs, without any gradient step."""
    env = DummyVecEnv(
        [partial(CounterEnv, 0, EPISODE_LENGTHS[0]), partial(CounterEnv, 1, EPISODE_LENGTHS[1], truncates=True)]
    )
    settings = {"learning_starts": 10**6, "train_freq": 1, "gamma": 0.5, "sequence_length": 5, "seed": 0, **settings}
    return RecurrentDQN("MlpLstmPolicy", env, **settings).learn(2 * STEPS_PER_ENV)


def create_zero_state(layer_count, batch_size):
    return (th.zeros(layer_count, batch_size, LSTM_SIZE),) * 2


def compute_q_values_from_episode_start(network, env_index, episode_index, last_step):
    observations = th.tensor([[env_index, episode_index, step] for step in range(last_step + 1)], dtype=th.float32)
    q_values, _ = network(observations, create_zero_state(1, 1))
    return q_values[-1]


def test_solves_memory_task_that_masked_dqn_cannot(tmp_path):
    settings = {"learning_rate": 0.003, "train_freq": 1, "target_update_interval": 200, "gamma": 0.9, "seed": 0}
    mean_returns = {}
    for algorithm, policy in ((RecurrentDQN, "MlpLstmPolicy"), (MaskedDQN, "MlpPolicy")):
        algorithm(policy, make_vec_env(CueRecallEnv, 8, seed=0), **settings).learn(4000).save(tmp_path / "model")
        model = algorithm.load(tmp_path / "model")
        mean_returns[algorithm], _ = evaluate_policy(model, make_vec_env(CueRecallEnv, 20, seed=100), 200)
    assert mean_returns[RecurrentDQN] == 1
    assert mean_returns[MaskedDQN] < 0.6


@pytest.mark.parametrize(
    "policy_kwargs", [{}, {"n_lstm_layers": 2, "lstm_skip": True, "pre_lstm_arch": [], "net_arch": []}]
)
def test_stepwise_q_values_match_unrolled_sequence(policy_kwargs):
    network = RecurrentDQN("MlpLstmPolicy", CounterEnv(), policy_kwargs=policy_kwargs).q_net
    sequences = th.rand(7, 4, 3)
    state = create_zero_state(network.lstm.num_layers, 4)
    unrolled_q_values, final_state = network(sequences.flatten(0, 1), state)
    for observations, expected_q_values in zip(sequences, unrolled_q_values.view(7, 4, 3), strict=True):
        q_values, state = network(observations, state)
        th.testing.assert_close(q_values, expected_q_values)
    th.testing.assert_close(state, final_state)


@pytest.mark.parametrize("n_lstm_layers", [1, 2])
def test_stepwise_predict_matches_unrolled_sequence(n_lstm_layers):
    model = RecurrentDQN("MlpLstmPolicy", CounterEnv(), policy_kwargs={"n_lstm_layers": n_lstm_layers}, seed=0)
    sequences = 30 * th.randn(7, 4, 3)
    unrolled_q_values, final_state = model.q_net(sequences.flatten(0, 1), create_zero_state(n_lstm_layers, 4))
    state = None
    for observations, expected_q_values in zip(sequences, unrolled_q_values.view(7, 4, 3), strict=True):
        actions, state = model.predict(observations.numpy(), state, deterministic=True)
        assert np.array_equal(actions, expected_q_values.argmax(dim=1))
    np.testing.assert_allclose(state, th.stack(final_state).detach(), atol=1e-5)


def test_predict_clears_state_per_env_and_advances_it_when_exploring():
    model = RecurrentDQN("MlpLstmPolicy", CounterEnv(), seed=0)
    observations = np.ones((2, 3), dtype=np.float32)
    _, first_state = model.predict(observations, deterministic=True)
    assert np.array_equal(model.predict(observations, deterministic=False)[1], first_state)
    _, second_state = model.predict(observations, first_state, np.array([True, False]))
    np.testing.assert_allclose(second_state[0][:, 0], first_state[0][:, 0])
    assert not np.allclose(second_state[0][:, 1], first_state[0][:, 1])
    with pytest.raises(ValueError, match="`state` must"):
        model.predict(observations[0], first_state)


@pytest.mark.parametrize("double_q", [False, True])
@pytest.mark.parametrize(("burn_in", "n_steps", "buffer_size"), [(0, 1, 1000), (3, 3, 1000), (3, 2, 40), (8, 1, 6)])
def test_replayed_q_values_match_unroll_from_episode_start(burn_in, n_steps, buffer_size, double_q):
    model = collect_random_steps(burn_in=burn_in, n_steps=n_steps, buffer_size=buffer_size, double_q=double_q)
    model.q_net_target.q_net[-1].bias.data += th.tensor([0.3, 0.0, -0.3])
    batch = model.replay_buffer.sample_batch(16)
    q_values, next_values = model._evaluate_fast(batch)
    observations = batch.observations[batch.observation_indices].astype(int).tolist()
    next_observations = batch.observations[batch.next_observation_indices].astype(int).tolist()

    for index, (observation, next_observation) in enumerate(zip(observations, next_observations, strict=True)):
        env_index, episode_index, step = observation
        next_step = next_observation[2]
        return_length = next_step - step
        is_terminal = env_index == 0 and next_step == EPISODE_LENGTHS[0]
        assert next_observation[:2] == [env_index, episode_index]
        assert 1 <= return_length <= n_steps
        assert STEPS_PER_ENV - buffer_size // 2 <= episode_index * EPISODE_LENGTHS[env_index] + step < STEPS_PER_ENV
        assert batch.returns[index] == sum(0.5**offset * (step + offset) for offset in range(return_length))
        assert batch.discounts[index] == (0 if is_terminal else 0.5**return_length)

        expected_q_value = compute_q_values_from_episode_start(model.q_net, *observation)[batch.actions[index]]
        assert get_value_array(q_values)[index] == pytest.approx(expected_q_value.item(), abs=1e-3)
        online_q_values = compute_q_values_from_episode_start(model.q_net, *next_observation)
        target_q_values = compute_q_values_from_episode_start(model.q_net_target, *next_observation)
        expected_next_value = target_q_values[online_q_values.argmax()] if double_q else target_q_values.max()
        assert next_values[index] == pytest.approx(expected_next_value.item(), abs=1e-3)


def test_burn_in_recomputes_stored_state_with_current_weights():
    batch_size = 128
    model = collect_random_steps(burn_in=4)
    model.q_net.lstm.bias_hh_l0.data += 1
    batch = model.replay_buffer.sample_batch(batch_size)
    q_values, _ = model._evaluate_fast(batch)
    checked_count = 0
    for index, observation_index in enumerate(batch.observation_indices):
        sequence_start_step = batch.observations[observation_index % batch_size, 2]
        if sequence_start_step == 4:  # The burn-in starts at the episode's start.
            observation = batch.observations[observation_index].astype(int).tolist()
            expected_q_value = compute_q_values_from_episode_start(model.q_net, *observation)[batch.actions[index]]
            assert get_value_array(q_values)[index] == pytest.approx(expected_q_value.item(), abs=1e-5)
            checked_count += 1
    assert checked_count > 0


def test_steps_of_episode_are_sampled_about_uniformly():
    batch = collect_random_steps().replay_buffer.sample_batch(4000)
    env_indices, episode_indices, steps = batch.observations[batch.observation_indices].astype(int).T
    sample_counts = np.bincount(steps[(env_indices == 1) & (episode_indices == 1)])
    assert len(sample_counts) == EPISODE_LENGTHS[1]
    assert sample_counts.max() < 3 * sample_counts.min()


def test_invalid_sequence_length_and_policy_are_rejected():
    with pytest.raises(ValueError, match="sequence_length"):
        RecurrentDQN("MlpLstmPolicy", CounterEnv(), sequence_length=0)
    with pytest.raises(ValueError, match="MlpLstmPolicy"):
        RecurrentDQN("MlpPolicy", CounterEnv())
    with pytest.raises(ValueError, match="MlpPolicy"):
        MaskedDQN(RecurrentDQN.policy_aliases["MlpLstmPolicy"], CounterEnv())
