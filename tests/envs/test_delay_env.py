"""NRDelay-v0 as a single env."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import sb3_nr  # noqa: F401
from sb3_nr.cell.delay import evaluate


@pytest.mark.parametrize("env_kwargs", [{}, {"n_ues": 4, "n_blocks": 8, "arrivals": 0}])
def test_env_passes_gymnasium_checker(env_kwargs):
    check_env(gym.make("NRDelay-v0", **env_kwargs).unwrapped)


def test_deterministic_episode_matches_expected_values():
    env = gym.make("NRDelay-v0", n_blocks=3, arrivals=[4, 5], capacities=[2, 3], max_queue=8, episode_steps=3)
    queue_and_delay_indices = [1, 2, 7, 8]
    observation, _ = env.reset(seed=0)
    assert observation.tolist() == [4, 0, 0, 2, 2, 2, 5, 0, 0, 3, 3, 3]

    observation, reward, *_ = env.step(0b001)  # RB 0 goes to UE 1, and the others to UE 0.
    assert observation[queue_and_delay_indices].tolist() == [0, 0, 2, 1]
    assert reward == -0.5

    observation, reward, *_ = env.step(0b000)
    assert observation[queue_and_delay_indices].tolist() == [0, 0, 7, 2]
    assert reward == -1

    observation, reward, terminated, truncated, info = env.step(0b100)  # UE 1 drops 4 bits and sends its oldest 3.
    assert observation[queue_and_delay_indices].tolist() == [0, 0, 5, 2]
    assert (reward, terminated, truncated) == (-1, False, True)
    assert info["metrics"] == pytest.approx(
        {
            "delay/mean": 5 / 6,
            "delay/p99": 2,
            "delay/queue_mean": 14 / 6,
            "delay/throughput": 20 / 6,
            "delay/delivered": 18 / 6,
            "delay/drop_share": 4 / 27,
        }
    )
    with pytest.raises(RuntimeError, match="reset"):
        env.step(0)


@pytest.mark.parametrize("action", [-1, 32])
def test_out_of_range_action_is_rejected(action):
    env = gym.make("NRDelay-v0")
    env.reset(seed=0)
    with pytest.raises(ValueError, match="0 to 31"):
        env.step(action)


class LongestQueueFirst:
    """Allocates all five RBs of the default cell to the UE with more queued and arriving bits."""

    def predict(self, observations, **kwargs):
        ue0_bits = observations[..., 0:2].sum(axis=-1)
        ue1_bits = observations[..., 8:10].sum(axis=-1)
        return np.where(ue1_bits > ue0_bits, 0b11111, 0b00000), None


def test_evaluate_runs_same_episodes_as_env():
    env = gym.make("NRDelay-v0")
    model = LongestQueueFirst()
    expected_delays = []
    for seed in (7, 8, 9):
        observation, _ = env.reset(seed=seed)
        for _ in range(300):
            action, _ = model.predict(observation)
            observation, *_, info = env.step(action)
        expected_delays.append(info["metrics"]["delay/mean"])
    assert evaluate(model, n_episodes=3, first_seed=7)["mean"].tolist() == expected_delays


def test_arrivals_and_capacities_do_not_depend_on_actions():
    env = gym.make("NRDelay-v0")
    queue_and_delay_indices = [1, 2, 9, 10]
    arrivals_and_capacities = []
    for action in (0b00000, 0b10101):
        env.reset(seed=3)
        observations = [env.step(action)[0] for _ in range(300)]
        arrivals_and_capacities.append(np.delete(observations, queue_and_delay_indices, axis=1))
    assert np.array_equal(*arrivals_and_capacities)
