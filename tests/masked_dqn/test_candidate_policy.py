"""CandidatePolicy: one set of weights for any number of candidates."""

import pickle

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from toy_envs import CandidateEnv, RandomMaskEnv

from sb3_nr import MaskedDQN
from sb3_nr._jit.mlp import CompiledMlp
from sb3_nr._utils.errors import InputError
from sb3_nr.masked_dqn.candidates import CandidateReplayBuffer
from sb3_nr.masked_dqn.transitions import restore_terminal_observations

BATCH_SIZE = 200
NETWORK_VARIANTS = [(False, "mean"), (True, "mean"), (True, "max")]


def sample_observations(candidate_count, context=False):
    env_kwargs = {"candidate_count": candidate_count, "context": context}
    return make_vec_env(CandidateEnv, BATCH_SIZE, seed=500, env_kwargs=env_kwargs).reset()


def compute_masked_argmax(scores, observations):
    return np.where(observations["action_mask"], scores, -np.inf).argmax(axis=1)


@pytest.mark.parametrize(("context", "baseline"), NETWORK_VARIANTS)
def test_learned_ranking_generalizes_to_more_candidates(context, baseline):
    env = make_vec_env(CandidateEnv, 4, seed=0, env_kwargs={"context": context})
    settings = {"learning_rate": 0.003, "train_freq": 1, "target_update_interval": 100, "gamma": 0.5, "seed": 0}
    model = MaskedDQN("CandidatePolicy", env, double_q=context, policy_kwargs={"baseline": baseline}, **settings)
    observations = sample_observations(100, context)
    actions, _ = model.learn(2000).predict(observations, deterministic=True)
    rewards = observations["candidates"] @ [1, -1, 0]
    optimal_reward = rewards[range(BATCH_SIZE), compute_masked_argmax(rewards, observations)].mean()
    assert rewards[range(BATCH_SIZE), actions].mean() > 0.9 * optimal_reward  # A random policy averages 0.


@pytest.mark.parametrize(("context", "baseline"), NETWORK_VARIANTS)
def test_compact_candidates_give_values_and_gradients_of_padded_candidates(context, baseline):
    env = make_vec_env(CandidateEnv, 6, seed=0, env_kwargs={"context": context})
    model = MaskedDQN("CandidatePolicy", env, policy_kwargs={"baseline": baseline}, seed=0)
    network = model.q_net
    observations = env.reset()
    actions = compute_masked_argmax(observations["candidates"][..., 2], observations)
    # Each reward is the index of its env, which identifies the sampled transitions.
    model.replay_buffer.add(observations, observations, actions, np.arange(6), np.zeros(6), [{}] * 6)
    batch = model.replay_buffer.sample_batch(20).to_tensors(model.device)
    env_indices = batch.returns.astype(int)

    padded_q_values = network({key: th.as_tensor(entry) for key, entry in observations.items()})
    results = []
    for q_values in (
        network.compute_action_values(batch.observations, batch.actions),
        padded_q_values[env_indices, actions[env_indices]],
    ):
        results.append((q_values, *th.autograd.grad(q_values @ th.arange(20.0) / 20, list(network.parameters()))))
    th.testing.assert_close(*results)
    if context:
        allowed_q_values = padded_q_values[0, th.as_tensor(observations["action_mask"][0]).bool()]
        state_value = network.value_net(th.as_tensor(observations["context"]))[0, 0]
        th.testing.assert_close(getattr(allowed_q_values, baseline)(), state_value)


@pytest.mark.parametrize("use_fast_path", [True, False])
@pytest.mark.parametrize(("context", "baseline"), NETWORK_VARIANTS)
def test_batch_of_only_terminal_transitions_keeps_weights_finite(context, baseline, use_fast_path):
    settings = {"batch_size": 1, "n_steps": 3, "double_q": True, "policy_kwargs": {"baseline": baseline}}
    model = MaskedDQN("CandidatePolicy", CandidateEnv(context=context), use_fast_path=use_fast_path, **settings)
    assert np.isfinite(model.learn(120).policy.parameters_to_vector()).all()


def test_replay_stores_only_allowed_candidates_once():
    buffer = MaskedDQN("CandidatePolicy", CandidateEnv(256, feature_count=20)).learn(96).replay_buffer
    assert buffer.nbytes / 96 < CandidateEnv.MAX_ALLOWED_COUNT * 20 * 4 + 60


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_full_replay_returns_newest_transitions_in_bounded_memory(dtype):
    env = make_vec_env(CandidateEnv, 3, seed=0)
    space = spaces.Dict({**env.observation_space.spaces, "candidates": spaces.Box(0, 1, (16, 3), dtype)})
    buffer = CandidateReplayBuffer(30, space, env.action_space, "cpu", n_envs=3)
    observations = env.reset()
    transitions = []
    for step in range(200):
        actions = observations["action_mask"].argmax(axis=1)
        new_observations, _, dones, infos = env.step(actions)
        next_observations = restore_terminal_observations(new_observations, dones, infos)
        # Each reward identifies its transition.
        buffer.add(observations, next_observations, actions, 3 * step + np.arange(3), dones, infos)
        transitions += [(observations, next_observations, env_index) for env_index in range(3)]
        observations = new_observations
        if step % 70 == 0:
            buffer = pickle.loads(pickle.dumps(buffer))
        samples = buffer.sample(10)
        for sample_index, reward in enumerate(samples.rewards.flatten().int().tolist()):
            *added_pair, env_index = transitions[reward]
            for added, sampled in zip(added_pair, (samples.observations, samples.next_observations), strict=True):
                expected_rows = added["candidates"][env_index][added["action_mask"][env_index] != 0].astype(dtype)
                actual_rows = sampled["candidates"][sample_index][sampled["action_mask"][sample_index]]
                assert np.array_equal(actual_rows, expected_rows)
    assert buffer.nbytes < 2 * 30 * (CandidateEnv.MAX_ALLOWED_COUNT * 3 * 4 + 60)


def test_load_and_set_env_accept_another_candidate_count(tmp_path):
    model = MaskedDQN("CandidatePolicy", CandidateEnv(8), n_steps=2).learn(120)
    model.save(tmp_path / "model")
    assert MaskedDQN.load(tmp_path / "model", CandidateEnv(40)).learn(120).action_space.n == 40
    model.set_env(CandidateEnv(50))
    assert model.learn(40, reset_num_timesteps=False).replay_buffer.size() == 160
    with pytest.raises(InputError, match="does not fit"):
        MaskedDQN.load(tmp_path / "model", CandidateEnv(feature_count=4))
    with pytest.raises(InputError, match="another size"):
        model.predict(CandidateEnv(feature_count=4).reset()[0])


def test_scorer_arrays_reproduce_and_set_policy_ranking(tmp_path):
    model = MaskedDQN("CandidatePolicy", CandidateEnv(context=True), policy_kwargs={"net_arch": [7]}, seed=0)
    model.save(tmp_path / "model")
    assert CompiledMlp.load(tmp_path / "model.zip").widths.tolist() == [3, 7, 1]
    arrays = model.policy.get_scorer_arrays()
    observations = sample_observations(30, context=True)
    hidden = np.maximum(observations["candidates"] @ arrays["weight_0"].T + arrays["bias_0"], 0)
    expected_actions = compute_masked_argmax(hidden @ arrays["weight_1"][0], observations)
    assert np.array_equal(model.predict(observations, deterministic=True)[0], expected_actions)

    model.policy.load_scorer_arrays({name: np.zeros_like(array) for name, array in arrays.items()})
    first_allowed_actions = observations["action_mask"].argmax(axis=1)
    assert np.array_equal(model.predict(observations, deterministic=True)[0], first_allowed_actions)
    assert not model.q_net_target.q_net[0].weight.any()
    with pytest.raises(InputError, match="weight_0"):
        model.policy.load_scorer_arrays({**arrays, "weight_0": np.zeros((7, 4))})


def test_policy_save_and_load_round_trip(tmp_path):
    policy = MaskedDQN("CandidatePolicy", CandidateEnv(context=True), policy_kwargs={"context_arch": [5]}).policy
    policy.save(tmp_path / "policy.pt")
    loaded_policy = type(policy).load(tmp_path / "policy.pt")
    assert np.array_equal(loaded_policy.parameters_to_vector(), policy.parameters_to_vector())


def test_unsupported_space_and_policy_kwargs_are_rejected():
    with pytest.raises(InputError, match="`candidates`"):
        MaskedDQN("CandidatePolicy", RandomMaskEnv())
    with pytest.raises(InputError, match="activation_fn"):
        MaskedDQN("CandidatePolicy", CandidateEnv(), policy_kwargs={"activation_fn": th.nn.Tanh})
