"""Measure the speed of the vector envs in CPU time on one core, under random actions and in training.

    python benchmarks/time_vector_envs.py [ENV_ID ...] [--n-envs 256]

It requires Linux. The compiled vector envs are compared with SB3's DummyVecEnv, and with the time of their kernels.
"""

import argparse
import os
from contextlib import contextmanager
from unittest.mock import patch

import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_vec_env as make_dummy_vec_env
from timing import CpuTimer, measure_cpu_s

import sb3_nr
from sb3_nr.cell.delay import episodes
from sb3_nr.cli.output import print_table
from sb3_nr.envs.vector import ParallelRunner
from sb3_nr.masked_dqn.masks import sample_valid_actions

# The vector steps that are timed for each env. They suffice for episodes to end.
STEP_COUNTS = {"NRSlice-v0": 1200, "NRDelay-v0": 1200, "NRQoS-v0": 5000, "NRQuota-v0": 100}
WARMUP_STEPS = 20
DUMMY_ENV_COUNT = 8
DELAY_ACTION_COUNT = 32  # of NRDelay-v0, which has no action mask

TRAINING_ENV_IDS = ("NRSlice-v0", "NRDelay-v0")
ROUND_COUNT = 3
HYPERPARAMETERS = {"batch_size": 256, "train_freq": 1, "learning_starts": 0, "buffer_size": 150_000, "seed": 0}
LOG_INTERVAL_PER_ENV = 4  # in episodes, as in the zoo


@contextmanager
def time_kernels():
    """Run the envs' kernels in one thread, and yield a timer of them. It includes sampling NRDelay-v0's episodes."""
    timer = CpuTimer()

    def call_in_one_thread(runner, kernel, arguments, env_count, active_env_count):
        timer.wrap(kernel)(*arguments, 0, env_count)

    with (
        patch.object(ParallelRunner, "call_kernel", call_in_one_thread),
        patch.object(episodes, "_advance_episodes", timer.wrap(episodes._advance_episodes)),
        patch.object(episodes.EpisodeBatch, "__init__", timer.wrap(episodes.EpisodeBatch.__init__)),
    ):
        yield timer


def sample_actions(observations, env_count):
    """Sample a valid action for each env.

    :param observations: The observations of the vector env.
    :param env_count: The number of envs.
    """
    if not isinstance(observations, dict):
        return sample_valid_actions(np.ones((env_count, DELAY_ACTION_COUNT)))
    masks = observations["action_mask"]
    is_empty = ~masks.any(axis=1, keepdims=True)  # as an episode's last mask can be
    return sample_valid_actions(masks | is_empty)


def time_stepping(env, step_count):
    """Step a vector env with random valid actions.

    :param env: A vector env of SB3 or of Gymnasium.
    :param step_count: The number of vector steps.
    :return: The env steps per second, and the ratio of their time to that of their kernels.
    """
    observations = env.reset()[0] if isinstance(env, gym.vector.VectorEnv) else env.reset()
    step_timer = CpuTimer()
    step_env = step_timer.wrap(env.step)
    with time_kernels() as kernel_timer:
        for step_index in range(WARMUP_STEPS + step_count):
            if step_index == WARMUP_STEPS:
                step_timer.total_s = 0.0
                kernel_timer.total_s = 0.0
            observations, *_ = step_env(sample_actions(observations, env.num_envs))
    ratio = step_timer.total_s / kernel_timer.total_s if kernel_timer.total_s else None
    return step_count * env.num_envs / step_timer.total_s, ratio


def print_stepping_speeds(env_id, env_count):
    """Print the speed of each kind of vector env.

    :param env_id: One of the keys of STEP_COUNTS.
    :param env_count: The number of envs in a compiled vector env.
    """
    step_count = STEP_COUNTS[env_id]
    dummy_speed, _ = time_stepping(make_dummy_vec_env(env_id, DUMMY_ENV_COUNT, 0), step_count)
    rows = [
        ("sb3_nr.make_vec_env", *time_stepping(sb3_nr.make_vec_env(env_id, env_count, 0), step_count)),
        ("gymnasium.make_vec", *time_stepping(gym.make_vec(env_id, env_count), step_count)),
        (f"DummyVecEnv of {DUMMY_ENV_COUNT}", dummy_speed, None),
    ]
    print_table(f"{env_id}, random actions", ["vector env", "steps per second", "time / kernel time"], rows)


def time_training(algorithm, env):
    """Return the steps per second while the replay buffer fills, and once it is full.

    :param algorithm: The model's class.
    :param env: A vector env of SB3.
    """
    policy = "MultiInputPolicy" if isinstance(env.observation_space, gym.spaces.Dict) else "MlpPolicy"
    algorithm(policy, env, **HYPERPARAMETERS).learn(WARMUP_STEPS * env.num_envs)  # loads the compiled kernels
    model = algorithm(policy, env, **HYPERPARAMETERS)
    step_count = HYPERPARAMETERS["buffer_size"]
    log_interval = LOG_INTERVAL_PER_ENV * env.num_envs
    filling_s = measure_cpu_s(model.learn, step_count, log_interval=log_interval)
    full_s = measure_cpu_s(model.learn, step_count, log_interval=log_interval)
    return step_count / filling_s, step_count / full_s


def print_training_speeds(env_id, env_count):
    """Print the median speeds of MaskedDQN on the compiled vector env and of SB3's DQN on a DummyVecEnv.

    :param env_id: One of TRAINING_ENV_IDS.
    :param env_count: The number of envs.
    """
    masked_dqn_rounds = []
    sb3_rounds = []
    for _ in range(ROUND_COUNT):  # interleaved, since the machine's speed drifts
        masked_dqn_rounds.append(time_training(sb3_nr.MaskedDQN, sb3_nr.make_vec_env(env_id, env_count, 0)))
        sb3_rounds.append(time_training(DQN, make_dummy_vec_env(env_id, env_count, 0)))
    masked_dqn_speeds = np.median(masked_dqn_rounds, axis=0)
    sb3_speeds = np.median(sb3_rounds, axis=0)
    rows = zip(("filling", "full"), masked_dqn_speeds, sb3_speeds, masked_dqn_speeds / sb3_speeds, strict=True)
    print_table(f"{env_id}, training steps per second", ["replay buffer", "MaskedDQN", "SB3's DQN", "ratio"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("env_ids", nargs="*", choices=STEP_COUNTS, help="default: all")
    parser.add_argument("--n-envs", type=int, default=256)
    arguments = parser.parse_args()
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    th.set_num_threads(1)
    for env_id in arguments.env_ids or STEP_COUNTS:
        print_stepping_speeds(env_id, arguments.n_envs)
        if env_id in TRAINING_ENV_IDS:
            print_training_speeds(env_id, arguments.n_envs)


if __name__ == "__main__":
    main()
