"""NRSlice-v0 with `windows`, and `SlicePolicy`."""

import copy

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from gymnasium.utils.env_checker import check_env

import sb3_nr
from sb3_nr import InputError, MaskedDQN, SlicePolicy, nr
from sb3_nr.slicing.grid.packet_features import FEATURES

SIZE_COUNT = 8
PACKET_BITS = 800


def create_scenario(channel, latency_ms=2, **settings):
    """Return one UE with a packet in each window of four slots at 60 kHz."""
    traffic = {"packet_bytes": PACKET_BITS // 8, "period_ms": 1}
    ues = [{"channel": channel, "slices": [{"rate_mbps": 4, "latency_ms": latency_ms, "traffic": traffic}]}]
    return {"bandwidth_mhz": 40, "window_ms": 1, "numerologies": [2], "ues": ues, **settings}


def get_feature(observation, name):
    return observation["candidates"][:, FEATURES.index(name)]


def run_episode(env, select_action, seed=0):
    """Return the mean reward and the last info."""
    observation, _ = env.reset(seed=seed)
    rewards = []
    truncated = False
    while not truncated:
        observation, reward, _, truncated, info = env.step(select_action(observation))
        assert observation in env.observation_space
        rewards.append(reward)
    return np.mean(rewards), info


def select_smallest_size(observation):
    return observation["action_mask"].argmax()


def select_largest_size(observation):
    actions = np.flatnonzero(observation["action_mask"])
    return actions[actions // SIZE_COUNT == actions[0] // SIZE_COUNT][-1]


def test_env_passes_the_gymnasium_checker():
    check_env(gym.make("NRSlice-v0", windows=5).unwrapped, skip_render_check=True)


def test_copy_continues_like_the_original():
    env = gym.make("NRSlice-v0", scenario="fading-slices", windows=10)
    observation, _ = env.reset(seed=0)
    copied_env = copy.deepcopy(env)
    for _ in range(20):
        action = select_smallest_size(observation)
        observation, reward, *_ = env.step(action)
        copied_observation, copied_reward, *_ = copied_env.step(action)
        assert copied_reward == reward
        assert np.array_equal(copied_observation["candidates"], observation["candidates"])


def test_larger_size_takes_more_prbs_and_makes_fewer_packets_late():
    env = gym.make("NRSlice-v0", scenario=create_scenario({"snr_db": 15, "doppler_hz": 100}, 1.25), windows=400)
    small_reward, small_info = run_episode(env, select_smallest_size)
    small_prb_fraction = env.unwrapped.figures().cell["prb_share"]
    large_reward, large_info = run_episode(env, select_largest_size)
    assert small_info["metrics"]["packets/late_share"] > 0.2
    assert large_info["metrics"]["packets/late_share"] < 0.01
    assert large_reward > small_reward
    assert env.unwrapped.figures().cell["prb_share"] > 2 * small_prb_fraction


def test_reward_prefers_fewer_prbs_where_no_block_can_fail():
    env = gym.make("NRSlice-v0", scenario=create_scenario({"snr_db": 12, "fading": "none"}), windows=20)

    def select_first_safe_size(observation):
        return np.flatnonzero(observation["action_mask"] * get_feature(observation, "sinr_margin") > 0.5)[0]

    assert run_episode(env, select_first_safe_size)[0] > run_episode(env, select_largest_size)[0]


def test_features_count_the_transmissions_before_the_packet_deadline():
    # A NACK takes 3 slots, so only the first two slots of a window are retransmitted in the next one.
    scenario = create_scenario({"cqi": 9}, latency_ms=2.25, harq_delay_slots=3)
    observation, _ = gym.make("NRSlice-v0", scenario=scenario, windows=5).reset(seed=0)
    actions = [slot * SIZE_COUNT + np.flatnonzero(observation["action_mask"][:SIZE_COUNT])[0] for slot in range(4)]
    assert get_feature(observation, "is_last_tx")[actions].tolist() == [0, 0, 1, 1]
    assert get_feature(observation, "is_second_last_tx")[actions].tolist() == [1, 1, 0, 0]


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    """A model with a few updates, whose choices depend on the observation."""
    path = tmp_path_factory.mktemp("model") / "model.zip"
    model = MaskedDQN(SlicePolicy, gym.make("NRSlice-v0", windows=20), gamma=0, learning_rate=0.01, seed=0)
    model.learn(600).save(path)
    return path


def test_compiled_scheduler_and_as_scheduler_reproduce_the_env(model_path):
    model = MaskedDQN.load(model_path)
    env = gym.make("NRSlice-v0", scenario="fading-slices", windows=30, strict=True)
    run_episode(env, lambda observation: model.predict(observation, deterministic=True)[0], seed=3)
    expected = env.unwrapped.figures().cell
    assert expected["block_error_rate"] > 0
    adapter = sb3_nr.as_scheduler(model, lambda scenario: gym.make("NRSlice-v0", scenario=scenario, windows=1))
    for scheduler in (model_path, adapter):
        result = sb3_nr.simulate("fading-slices", scheduler, duration_s=0.03, warmup_s=0, seed=3)
        for key in ("delivered_bits", "late_packets", "prb_share", "packet_delay_mean_ms"):
            assert result.cell[key] == expected[key]


def test_grants_hold_the_packet_at_the_logged_mcs_and_ignore_target_bler(model_path, tmp_path):
    def read_grants(target_bler):
        scenario = create_scenario({"snr_db": 15}, target_bler=target_bler)
        directory = tmp_path / str(target_bler)
        sb3_nr.simulate(scenario, model_path, duration_s=0.05, warmup_s=0, logs=directory)
        return pd.read_csv(directory / "grants.csv")

    grants = read_grants(0.1)
    assert grants.equals(read_grants(0.001))
    assert len(grants) >= 45
    for grant in grants.itertuples():
        assert grant.bits == nr.compute_tbs(grant.mcs, grant.prbs, re_per_prb=grant.re_per_prb)


def test_flow_over_its_contract_cannot_starve_a_slice_with_a_longer_latency(model_path):
    flood = {"name": "flood", "rate_mbps": 1, "latency_ms": 2, "traffic": {"pattern": "full-buffer"}}
    video = {"name": "video", "rate_mbps": 8, "latency_ms": 20, "traffic": {"rate_mbps": 4}}
    ues = [{"mcs": 16, "slices": [flood]}, {"mcs": 16, "slices": [video]}]
    result = sb3_nr.simulate({"bandwidth_mhz": 20, "window_ms": 1, "ues": ues}, model_path, duration_s=0.2)
    assert result.slices[1]["late_share"] == 0
    assert result.slices[0]["throughput_mbps"] > 10  # the leftovers


def test_model_acts_and_trains_in_the_env_without_windows(model_path):
    env = gym.make("NRSlice-v0", scenario="factory", strict=True)
    model = MaskedDQN.load(model_path, env)
    observation, info = env.reset()
    while "is_success" not in info:
        action = model.predict(observation, deterministic=True)[0]
        assert action % 3 == 0
        observation, *_, info = env.step(action)
    initial_update_count = model._n_updates
    model.learn(120)
    assert model._n_updates > initial_update_count
    assert sb3_nr.check("paper-5", sb3_nr.schedule("paper-5", model_path).to_dict()).valid


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"windows": 0}, "windows must be an integer"),
        ({"windows": 5, "max_steps": 2.5}, "max_steps must be an integer"),
        ({"windows": 5, "packed": True}, "packed: not an argument"),
        ({"windows": 5, "scenario": "three-slices"}, "window_ms: is required"),
    ],
)
def test_invalid_option_is_rejected(options, expected_message):
    with pytest.raises(InputError, match=expected_message):
        gym.make("NRSlice-v0", **options)


def test_slice_policy_rejects_another_env():
    with pytest.raises(InputError, match="SlicePolicy needs NRSlice-v0"):
        MaskedDQN(SlicePolicy, "NRSlicePaper-v0")
