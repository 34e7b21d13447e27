"""The mask applies wherever an action is selected, for every source of masks."""

import copy
import signal
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_checker import check_env
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv, VecEnvWrapper, VecMonitor, VecNormalize
from toy_envs import MASK_SOURCES, RandomMaskEnv

from sb3_nr import MaskedDQN, MaskObservation, RecurrentDQN
from sb3_nr.masked_dqn.masks import pack_masks, sample_valid_actions, select_greedy_actions, unpack_masks

SHORT_RUN = {"learning_starts": 20, "batch_size": 8, "exploration_fraction": 0.5, "seed": 0}
ALGORITHMS = [partial(MaskedDQN, "MlpPolicy"), partial(RecurrentDQN, "MlpLstmPolicy")]


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("truncates", [False, True])
@pytest.mark.parametrize("source", [*MASK_SOURCES, None])
def test_training_takes_only_allowed_actions(algorithm, source, truncates):
    env = VecMonitor(DummyVecEnv([partial(RandomMaskEnv, source, truncates=truncates)] * 3))
    model = algorithm(env, n_steps=2, **SHORT_RUN).learn(240)
    assert model._n_updates > 0
    assert all(parameter.isfinite().all() for parameter in model.q_net.parameters())


def test_replay_stores_one_bit_per_action():
    env = RandomMaskEnv("info", n_actions=4001, allowed_fraction=0.001)
    buffer = MaskedDQN("MlpPolicy", env, buffer_size=10**9, **SHORT_RUN).learn(100).replay_buffer
    assert buffer.nbytes / 100 < 4001 / 8 + 64


def test_action_space_with_nonzero_start():
    env = RandomMaskEnv(start=-2)
    model = MaskedDQN("MlpPolicy", env, **SHORT_RUN).learn(60)
    mask = np.array([1, 0, 0, 0, 0, 0])
    assert model.predict(env.reset()[0], action_masks=mask)[0] == -2


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.floats(width=32, allow_nan=False), st.booleans()), min_size=1, max_size=200))
def test_greedy_action_is_first_allowed_maximum(entries):
    q_values = np.array([q_value for q_value, _ in entries], dtype=np.float32)
    mask = np.array([is_allowed for _, is_allowed in entries])
    mask[-1] = True
    greedy = select_greedy_actions(q_values[None], pack_masks(mask[None]))
    assert greedy.values[0] == q_values[mask].max()
    assert greedy.actions[0] == max(np.flatnonzero(mask), key=lambda action: q_values[action])


@pytest.mark.parametrize("use_fast_path", [True, False])
@pytest.mark.parametrize("q_value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("allowed_actions", [[68], range(1, 70)])
def test_non_finite_q_values_select_allowed_action(q_value, allowed_actions, use_fast_path):
    model = MaskedDQN("MlpPolicy", RandomMaskEnv("info", n_actions=70), use_fast_path=use_fast_path)
    model.q_net.q_net[-1].bias.data[:] = q_value
    masks = np.tile(np.isin(range(70), allowed_actions), (2, 1))
    assert set(model.predict(np.zeros((2, 3)), deterministic=True, action_masks=masks)[0]) <= set(allowed_actions)


def test_random_actions_are_uniform_over_allowed_actions():
    np.random.seed(0)
    masks = np.tile([[True, False, True, True], [False, True, False, False]], (3000, 1))
    actions = sample_valid_actions(masks)
    assert (actions[1::2] == 1).all()
    assert np.bincount(actions[::2]) / 3000 == pytest.approx([1 / 3, 0, 1 / 3, 1 / 3], abs=0.03)


def test_envs_explore_independently():
    model = MaskedDQN("MlpPolicy", RandomMaskEnv(None, n_actions=500), seed=0)
    model.exploration_rate = 0.3
    observations = np.zeros((2000, 3), dtype=np.float32)
    greedy_actions = model.predict(observations, deterministic=True)[0]
    assert np.mean(model.predict(observations)[0] != greedy_actions) == pytest.approx(0.3, abs=0.04)


@pytest.mark.parametrize("source", MASK_SOURCES)
@pytest.mark.parametrize("vec_env_class", [DummyVecEnv, partial(SubprocVecEnv, start_method="fork")])
def test_replay_stores_next_masks_including_at_truncation(source, vec_env_class):
    env = VecMonitor(vec_env_class([partial(RandomMaskEnv, source, truncates=True)] * 2))
    buffer = MaskedDQN("MlpPolicy", env, **SHORT_RUN).learn(24).replay_buffer
    expected = np.stack(env.get_attr("next_mask_history"), axis=1)
    env.close()
    assert np.array_equal(unpack_masks(buffer._get_next_masks(np.arange(24)), 6), expected.reshape(24, 6))
    assert not buffer.sample(50).dones.any()


class MaskingVecWrapper(VecEnvWrapper):
    """Provides the masks of envs that do not expose them."""

    def reset(self):
        return self.venv.reset()

    def step_wait(self):
        return self.venv.step_wait()

    def action_masks(self):
        return np.array(self.venv.get_attr("mask"))


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_truncation_without_terminal_mask_bootstraps_from_previous_state(algorithm):
    inner_env = RandomMaskEnv("hidden", truncates=True, allowed_fraction=0)
    env = VecMonitor(MaskingVecWrapper(DummyVecEnv([lambda: inner_env])))
    with pytest.warns(UserWarning, match="terminal_action_mask"):
        buffer = algorithm(env, **SHORT_RUN).learn(40).replay_buffer
    assert buffer.next_observations[:4, 0, 0].tolist() == [1, 2, 3, 3]
    assert np.array_equal(buffer._get_samples(np.array([3])).next_action_masks[0], inner_env.next_mask_history[2])


def test_wrapper_mask_is_combined_with_observation_mask():
    class ForbidFirstAction(MaskingVecWrapper):
        def action_masks(self):
            return np.arange(6)[None] > 0

    inner_env = RandomMaskEnv()
    inner_env.sample_mask = lambda: np.arange(6) < 3
    MaskedDQN("MlpPolicy", ForbidFirstAction(DummyVecEnv([lambda: inner_env])), **SHORT_RUN).learn(60)
    assert set(inner_env.action_history) == {1, 2}


class CustomVecEnv(VecEnv):
    """Implements two envs directly, with stubs for the rest of the VecEnv interface."""

    def __init__(self):
        super().__init__(2, gym.spaces.Box(0, 1, (3,)), gym.spaces.Discrete(3))
        self.received_actions = set()

    def reset(self):
        return np.zeros((2, 3), np.float32)

    def step_async(self, actions):
        self.received_actions.update(actions.tolist())

    def step_wait(self):
        return np.zeros((2, 3), np.float32), np.zeros(2), np.zeros(2, bool), [{}, {}]

    def get_attr(self, name, indices=None):
        return [None, None]

    def env_method(self, *args, **kwargs):
        raise NotImplementedError

    close = env_method
    set_attr = env_method
    env_is_wrapped = env_method


@pytest.mark.parametrize(
    ("method_name", "expected_actions"), [(None, {0, 1, 2}), ("action_masks", {1, 2}), ("env_method", {1, 2})]
)
def test_masks_of_custom_vec_env(method_name, expected_actions):
    env = CustomVecEnv()
    if method_name is not None:
        setattr(env, method_name, lambda *_, **__: [[False, True, True]] * 2)
    MaskedDQN("MlpPolicy", VecNormalize(env), **SHORT_RUN).learn(60)
    assert env.received_actions == expected_actions


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("source", MASK_SOURCES)
@pytest.mark.parametrize("shares_vec_env", [True, False])
def test_evaluation_on_training_env_keeps_transitions_consistent(algorithm, source, shares_vec_env):
    env = RandomMaskEnv(source, allowed_fraction=0, episode_length=7)
    model = algorithm(env, **SHORT_RUN)
    evaluation_env = model.get_env() if shares_vec_env else MaskObservation(env)
    model.learn(60, EvalCallback(evaluation_env, eval_freq=10, n_eval_episodes=1, warn=False))
    evaluate_policy(model, evaluation_env, 1, warn=False)
    samples = model.learn(8, reset_num_timesteps=False).replay_buffer._get_samples(np.arange(68))
    if source == "observation":
        differences = samples.next_observations["observation"] - samples.observations["observation"]
    else:
        differences = samples.next_observations - samples.observations
    assert th.equal(differences[:, :2], th.tensor([[1.0, 0.0]] * 68))  # The next step of the same episode


@pytest.mark.parametrize("source", ["method", "info"])
def test_eval_callback_with_vec_normalize_needs_no_mask_wrapper(source):
    make_env = partial(make_vec_env, partial(RandomMaskEnv, source))
    training_env = VecNormalize(make_env(2))
    callback = EvalCallback(VecNormalize(make_env(2)), eval_freq=10)
    MaskedDQN("MlpPolicy", training_env, **SHORT_RUN).learn(40, callback)
    assert callback.last_mean_reward > 0

    wrapped_env = VecNormalize(make_env(wrapper_class=MaskObservation), norm_obs_keys=["observation"])
    with pytest.raises(ValueError, match="MaskObservation"):
        MaskedDQN("MlpPolicy", training_env).learn(4, EvalCallback(wrapped_env))


def test_mask_changed_by_callback_or_between_learn_calls_applies():
    env = RandomMaskEnv("method", allowed_fraction=0)

    def rotate_mask(*_):
        env.mask = np.roll(env.mask, 1)
        return True

    model = MaskedDQN("MlpPolicy", env, **SHORT_RUN).learn(22, rotate_mask)
    rotate_mask()
    assert model.learn(4, reset_num_timesteps=False).replay_buffer.size() == len(env.action_history) == 28


def test_predict_finds_mask_only_for_latest_observation():
    model = MaskedDQN("MlpPolicy", RandomMaskEnv("method", allowed_fraction=0))
    first_observation = model.get_env().reset()
    model.get_env().step(model.predict(first_observation)[0])
    with pytest.raises(ValueError, match="got none"):
        model.predict(first_observation)


def test_env_copy_has_no_probes(tmp_path):
    env = VecNormalize(make_vec_env("Taxi-v4"), norm_obs=False)
    MaskedDQN("MlpPolicy", env).learn(4)
    env.save(tmp_path / "statistics.pkl")
    assert b"sb3_nr" not in (tmp_path / "statistics.pkl").read_bytes()
    taxi = env.envs[0].unwrapped
    original_state = taxi.s
    taxi_copy = copy.deepcopy(taxi)
    taxi_copy.reset(seed=1)
    assert taxi.s == original_state != taxi_copy.s


def test_env_without_masks_has_no_probes():
    env = RandomMaskEnv(None)
    MaskedDQN("MlpPolicy", env).learn(4)
    assert not {"reset", "step"} & vars(env).keys()


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("source", MASK_SOURCES)
def test_predict_rejects_missing_or_empty_mask(algorithm, source, tmp_path):
    trained_model = algorithm(RandomMaskEnv(source), **SHORT_RUN).learn(4)
    trained_model.save(tmp_path / "model")
    model = type(trained_model).load(tmp_path / "model")
    observation = np.zeros(3, dtype=np.float32)
    for predict in (model.predict, model.policy.predict):
        with pytest.raises(ValueError, match="trained with action masks"):
            predict(observation)
        with pytest.raises(ValueError, match="allows no action"):
            predict(observation, action_masks=np.zeros(6))
        with pytest.raises(ValueError, match="6 entries"):
            predict(observation, action_masks=np.ones(5))
        assert predict(observation, action_masks=np.eye(6)[4])[0] == 4
        assert predict(np.zeros((6, 3)), action_masks=np.eye(6))[0].tolist() == list(range(6))


def test_policy_forward_applies_mask():
    model = MaskedDQN("MlpPolicy", RandomMaskEnv())
    assert model.policy({"observation": th.zeros(6, 3), "action_mask": th.eye(6)}).tolist() == list(range(6))


@pytest.mark.parametrize("source", MASK_SOURCES)
def test_empty_mask_in_learn_raises_runtime_error(source):
    env = RandomMaskEnv(source)
    env.sample_mask = lambda: np.full(6, env.step_count < 2)
    with pytest.raises(RuntimeError, match="allows no action"):
        MaskedDQN("MlpPolicy", env).learn(10)


def test_empty_mask_at_truncation_raises():
    env = RandomMaskEnv(truncates=True)
    env.sample_mask = lambda: np.full(6, env.step_count < 4)
    with pytest.raises(RuntimeError, match="truncated"):
        MaskedDQN("MlpPolicy", env).learn(10)


def test_info_mask_missing_from_reset_raises():
    env = RandomMaskEnv("info", allowed_fraction=1)
    original_reset = env.reset
    env.reset = lambda **kwargs: (original_reset(**kwargs)[0], {})
    with pytest.raises(RuntimeError, match="in `reset` too"):
        MaskedDQN("MlpPolicy", env).learn(10)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("source", MASK_SOURCES)
def test_learn_resumes_at_step_where_callback_stopped(algorithm, source):
    env = RandomMaskEnv(source, allowed_fraction=0)
    model = algorithm(env, **SHORT_RUN)
    for _ in range(9):
        model.learn(100, callback=lambda *_: False, reset_num_timesteps=False)
    assert model.replay_buffer.columns["action"][: model.replay_buffer.size()].tolist() == env.action_history
    assert len(env.action_history) == 9
    assert model._episode_num == 2


@pytest.mark.parametrize("source", MASK_SOURCES)
def test_learn_resumes_after_external_reset_or_set_env(source):
    model = MaskedDQN("MlpPolicy", RandomMaskEnv(source, allowed_fraction=0), **SHORT_RUN).learn(4)
    for _ in range(5):
        model.get_env().reset()
        model.learn(4, reset_num_timesteps=False)
        model.set_env(RandomMaskEnv(source, allowed_fraction=0), force_reset=False)
        model.learn(4, reset_num_timesteps=False)
    assert model.replay_buffer.size() == 44


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs POSIX timers")
def test_keyboard_interrupt_propagates_at_any_time():
    """The zoo saves the model only after a KeyboardInterrupt."""
    model = MaskedDQN("MlpPolicy", RandomMaskEnv(n_actions=2000), train_freq=1, batch_size=128).learn(110)
    previous_handler = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for delay_s in np.linspace(0.002, 0.008, 60):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, delay_s)
                for _ in range(20):  # Python discards the exception if the signal arrives inside a finalizer.
                    model.learn(50, reset_num_timesteps=False)
                    signal.setitimer(signal.ITIMER_REAL, delay_s)
            assert th.is_grad_enabled()
            assert th.tensor(1e-38) / 100 > 0
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous_handler)


def test_keyboard_interrupt_while_entering_denormal_mode_restores_it(monkeypatch):
    def set_mode_and_interrupt(mode, set_mode=th.set_flush_denormal):
        set_mode(mode)
        if mode:
            raise KeyboardInterrupt

    monkeypatch.setattr(th, "set_flush_denormal", set_mode_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        MaskedDQN("MlpPolicy", RandomMaskEnv()).learn(120)
    assert th.tensor(1e-38) / 100 > 0


def test_learn_resumes_after_keyboard_interrupt():
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    model = MaskedDQN("MlpPolicy", RandomMaskEnv(allowed_fraction=0), **SHORT_RUN)
    for _ in range(5):
        with pytest.raises(KeyboardInterrupt):
            model.learn(10, callback=raise_interrupt, reset_num_timesteps=False)
    assert model.learn(8, reset_num_timesteps=False).replay_buffer.size() == 8


@pytest.mark.parametrize("source", MASK_SOURCES)
def test_evaluate_policy_with_mask_observation_runs_model_trained_without_it(source):
    model = MaskedDQN("MlpPolicy", RandomMaskEnv(source), **SHORT_RUN).learn(30)
    env = MaskObservation(RandomMaskEnv(source))
    assert evaluate_policy(model, env, return_episode_rewards=True, warn=False)[1] == [4] * 10
    assert np.array_equal(env.reset()[0]["action_mask"], env.action_masks())


def test_mask_observation_on_gymnasium_envs():
    check_env(MaskObservation(gym.make("Taxi-v4")))
    with pytest.raises(ValueError, match="found no mask"):
        MaskObservation(gym.make("CartPole-v1")).reset()


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_replay_stores_raw_observations_under_vec_normalize(algorithm):
    env = VecNormalize(make_vec_env(partial(RandomMaskEnv, truncates=True), 2), norm_obs_keys=["observation"])
    buffer = algorithm(env, **SHORT_RUN).learn(80).replay_buffer
    assert buffer.columns["next/observation"][:8:2, 0] == pytest.approx([1, 2, 3, 4], abs=1e-3)


def test_solves_taxi():
    model = MaskedDQN(
        "MlpPolicy",
        make_vec_env("Taxi-v4", 8, seed=0),
        learning_rate=0.004,
        batch_size=128,
        gamma=0.95,
        train_freq=1,
        target_update_interval=400,
        exploration_fraction=0.5,
        double_q=True,
        seed=0,
    )
    model.learn(32_000)
    test_env = make_vec_env("Taxi-v4", 50, seed=100, wrapper_class=MaskObservation)
    returns, _ = evaluate_policy(model, test_env, 50, return_episode_rewards=True)
    assert np.median(returns) >= 6  # The optimal mean is about 8, and an episode without a drop-off returns -200.


def test_training_continues_from_env_without_masks_to_env_with_masks():
    class DropInfo(gym.Wrapper):
        def reset(self, **kwargs):
            return self.env.reset(**kwargs)[0], {}

        def step(self, action):
            return *self.env.step(action)[:4], {}

    model = MaskedDQN("MlpPolicy", DropInfo(gym.make("Taxi-v4")), **SHORT_RUN).learn(24)
    model.set_env(gym.make("Taxi-v4"))
    masks = unpack_masks(model.learn(24).replay_buffer.columns["next/action_mask"][:48], 6)
    assert masks[:24].all()
    assert not masks[24:].all()
