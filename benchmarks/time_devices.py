"""Measure the training speed of each policy on the CPU, on a GPU and with `device="auto"`, in wall-clock time.

    python benchmarks/time_devices.py [CASE ...]

It requires a CUDA GPU. There is one update per step, and torch has its default number of threads.
"""

import argparse
import time
from functools import partial

import numpy as np
import torch as th
from noise_env import NoiseEnv
from stable_baselines3.common.envs import FakeImageEnv

from sb3_nr import GridPolicy, MaskedDQN, RecurrentDQN
from sb3_nr.cli.output import print_table

DEVICES = ("cpu", "cuda", "auto")
ROUND_COUNT = 5
ROUND_DURATION_S = 0.2
LEARNING_STARTS = 200
WARMUP_STEPS = 10
EPISODE_STEPS = 100
EXPLORATION_RATE = 0.05


def create_mlp_model(layer_size, batch_size, action_count=96, **kwargs):
    """Create a MaskedDQN with two hidden layers of `layer_size` units."""
    env = NoiseEnv((53,), action_count, EPISODE_STEPS, ("observation", "action_mask"))
    return MaskedDQN("MlpPolicy", env, batch_size=batch_size, policy_kwargs={"net_arch": [layer_size] * 2}, **kwargs)


def create_candidate_model(layer_size, batch_size, **kwargs):
    """Create a MaskedDQN that scores 64 candidates, half of them allowed, with two layers of `layer_size` units."""
    env = NoiseEnv((64, 26), 64, EPISODE_STEPS, ("candidates", "action_mask"))
    policy_kwargs = {"net_arch": [layer_size] * 2}
    return MaskedDQN("CandidatePolicy", env, batch_size=batch_size, policy_kwargs=policy_kwargs, **kwargs)


def create_lstm_model(layer_size, **kwargs):
    """Create a RecurrentDQN whose three layers have `layer_size` units, for 32 sequences of 20 steps."""
    policy_kwargs = {"pre_lstm_arch": [layer_size], "lstm_hidden_size": layer_size, "net_arch": [layer_size]}
    return RecurrentDQN("MlpLstmPolicy", NoiseEnv((16,), 32, EPISODE_STEPS), policy_kwargs=policy_kwargs, **kwargs)


# A name gives the size of the layers, and then the batch size.
CASES = {
    "mlp-64-128": partial(create_mlp_model, 64, 128),
    "mlp-128-256": partial(create_mlp_model, 128, 256),
    "mlp-256-256": partial(create_mlp_model, 256, 256),
    "mlp-512-32": partial(create_mlp_model, 512, 32),
    "mlp-512-256": partial(create_mlp_model, 512, 256),
    "mlp-1024-32": partial(create_mlp_model, 1024, 32),
    "mlp-1024-512": partial(create_mlp_model, 1024, 512),
    "3072-actions-64-128": partial(create_mlp_model, 64, 128, 3072),
    "candidates-32-128": partial(create_candidate_model, 32, 128),
    "candidates-32-1024": partial(create_candidate_model, 32, 1024),
    "candidates-128-512": partial(create_candidate_model, 128, 512),
    "lstm-50-32": partial(create_lstm_model, 50),
    "lstm-80-32": partial(create_lstm_model, 80),
    "lstm-256-32": partial(create_lstm_model, 256),
    "grid-64-128": partial(MaskedDQN, GridPolicy, "NRSlice-v0", batch_size=128),
    "cnn-84x84-32": lambda **kwargs: MaskedDQN("CnnPolicy", FakeImageEnv(), **kwargs),
}


def measure_steps_per_s(model, step_count):
    """Train for `step_count` further steps, and return their rate."""
    start_s = time.perf_counter()
    model.learn(step_count, reset_num_timesteps=False)
    th.cuda.synchronize()
    return step_count / (time.perf_counter() - start_s)


def time_case(create_model):
    """Return the median steps per second on each of DEVICES, and the device that "auto" selects."""
    models = [
        create_model(
            device=device,
            buffer_size=10_000,
            learning_starts=LEARNING_STARTS,
            train_freq=1,
            exploration_initial_eps=EXPLORATION_RATE,
            exploration_final_eps=EXPLORATION_RATE,
            seed=0,
        ).learn(LEARNING_STARTS + WARMUP_STEPS)
        for device in DEVICES
    ]
    step_counts = [int(ROUND_DURATION_S * measure_steps_per_s(model, WARMUP_STEPS)) + 1 for model in models]
    speeds = [list(map(measure_steps_per_s, models, step_counts, strict=True)) for _ in range(ROUND_COUNT)]
    return *np.median(speeds, axis=0), models[-1].device.type


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", choices=CASES, help="default: all")
    arguments = parser.parse_args()
    if not th.cuda.is_available():
        parser.error("torch finds no CUDA device")
    rows = [(case, *time_case(CASES[case])) for case in arguments.cases or CASES]
    title = f"Steps per second: {th.cuda.get_device_name()}, torch {th.__version__}, {th.get_num_threads()} threads"
    print_table(title, ["case", *DEVICES, "auto selects"], rows)


if __name__ == "__main__":
    main()
