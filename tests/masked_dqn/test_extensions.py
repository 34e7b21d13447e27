"""Dueling networks, prioritized replay, MultiDiscrete actions, and device selection."""

import itertools
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from torch import nn
from toy_envs import CandidateEnv, MultiDiscreteEnv, RandomMaskEnv

from sb3_nr import MaskedDQN, MaskObservation, RecurrentDQN
from sb3_nr.masked_dqn.device import select_device
from sb3_nr.masked_dqn.masks import pack_masks
from sb3_nr.masked_dqn.priorities import Priorities

HYPERPARAMETERS = {"learning_rate": 0.003, "train_freq": 1, "target_update_interval": 100, "gamma": 0.5, "seed": 0}
ALL_EXTENSIONS = {"dueling": True, "prioritized_replay": True, "double_q": True, "n_steps": 2}
MLP = partial(MaskedDQN, "MlpPolicy")
LSTM = partial(RecurrentDQN, "MlpLstmPolicy")


@pytest.mark.parametrize(("algorithm", "extensions"), [(MLP, {}), (MLP, ALL_EXTENSIONS), (LSTM, ALL_EXTENSIONS)])
def test_learns_multi_discrete_actions(algorithm, extensions, tmp_path):
    model = algorithm(make_vec_env(MultiDiscreteEnv, 8, seed=0), **HYPERPARAMETERS, **extensions).learn(6000)
    model.save(tmp_path / "model")
    test_env = make_vec_env(MultiDiscreteEnv, 50, seed=100, wrapper_class=MaskObservation)
    mean_return, _ = evaluate_policy(type(model).load(tmp_path / "model"), test_env, 200)
    # The maxima of two and of three uniform samples average 2/3 + 3/4 per step. A random policy averages 1.
    assert mean_return / MultiDiscreteEnv.EPISODE_LENGTH > 1.33


def test_greedy_multi_discrete_action_matches_exhaustive_search():
    network = MLP(MultiDiscreteEnv(), dueling=True, seed=0).q_net
    observations = th.rand(20, 7)
    masks = np.random.default_rng(0).random((20, 7)) < 0.5
    masks[:, [2, 4]] = True
    with th.no_grad():
        greedy = network.select_best_actions(observations, pack_masks(masks))
        for batch_index, mask in enumerate(masks):
            actions = th.tensor(list(itertools.product(np.flatnonzero(mask[:3]), np.flatnonzero(mask[3:]))))
            q_values = network.compute_action_values(observations[batch_index].expand(len(actions), 7), actions)
            assert greedy.actions[batch_index].tolist() == actions[q_values.argmax()].tolist()
            assert greedy.values[batch_index] == pytest.approx(q_values.max().item(), abs=1e-6)


def test_empty_mask_in_one_dimension_raises():
    with pytest.raises(ValueError, match="allows no action"):
        MLP(MultiDiscreteEnv()).predict(np.zeros(7), action_masks=np.arange(7) < 3)


@pytest.mark.parametrize("extension", ["dueling", "prioritized_replay"])
def test_q_values_converge_to_masked_returns(extension):
    """Action a earns a / 6. In the second of two steps only actions 0 to 2 are allowed, so the best earns 2 / 6."""

    def make_env():
        env = RandomMaskEnv("method", episode_length=2)
        env.sample_mask = lambda: np.arange(6) < (6 if env.step_count == 0 else 3)
        return gym.wrappers.TransformObservation(env, lambda obs: obs * np.float32([1, 0, 1]), None)

    model = MLP(make_vec_env(make_env, 8, seed=0), exploration_final_eps=1, **HYPERPARAMETERS, **{extension: True})
    q_values = model.learn(4000).q_net(th.tensor([[0, 0, 0.5]]))[0]
    assert q_values.tolist() == pytest.approx(np.arange(6) / 6 + 0.5 * 2 / 6, abs=0.03)


def test_dueling_mean_q_value_equals_state_value():
    network = MLP(RandomMaskEnv("info"), policy_kwargs={"dueling": True}).q_net
    observations = th.rand(5, 3)
    th.testing.assert_close(network(observations).mean(dim=1, keepdim=True), network.state_value(observations))


def test_candidate_policy_supports_extensions_and_needs_context_for_dueling():
    assert MaskedDQN("CandidatePolicy", CandidateEnv(context=True), **ALL_EXTENSIONS).learn(120)._n_updates == 5
    with pytest.raises(ValueError, match="context"):
        MaskedDQN("CandidatePolicy", CandidateEnv(), dueling=True)


def test_sampling_is_proportional_and_weights_correct_the_bias():
    np.random.seed(0)
    priorities = Priorities(alpha=0.5)
    for index, td_error in enumerate([1.0, -4.0, 9.0, 16.0, 0.25]):  # The tree grows during this loop.
        priorities.add_transitions(index, index + 1)
        priorities.update(np.array([index]), np.array([td_error]))
    # The sixth transition is new, so it has the maximum priority.
    indices, weights = priorities.sample(14_500, stored_count=6, beta=1.0)
    assert np.bincount(indices) == pytest.approx([1000, 2000, 3000, 4000, 500, 4000], abs=2)
    assert np.bincount(indices, weights) == pytest.approx([500] * 6, abs=2)


def test_prioritized_replay_oversamples_rare_reward():
    model = MLP(RandomMaskEnv(None, episode_length=1), prioritized_replay=True, gradient_steps=0, seed=0).learn(200)
    model.replay_buffer.rewards[:200] = 0
    model.replay_buffer.rewards[77] = 100
    model.train(30, 32)
    assert np.mean(model.replay_buffer.sample_batch(1000).indices == 77) > 10 / 200


def test_auto_device_selects_gpu_only_for_large_network(monkeypatch):
    monkeypatch.setattr(th.cuda, "is_available", lambda: True)
    monkeypatch.setattr(th.cuda, "manual_seed_all", lambda seed: None)
    small_network = nn.Linear(64, 3072)
    networks = (small_network, nn.Linear(1024, 1024), nn.Conv2d(1, 1, 1))
    assert [select_device("auto", network, 128).type for network in networks] == ["cpu", "cuda", "cuda"]
    assert select_device("cuda", small_network, 128).type == "cuda"
    assert MLP(RandomMaskEnv()).device.type == "cpu"
