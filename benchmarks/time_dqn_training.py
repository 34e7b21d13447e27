"""Measure the training speed of MaskedDQN and RecurrentDQN beside that of SB3, SBX, Tianshou and TorchRL.

    pip install ".[bench]"
    python benchmarks/time_dqn_training.py [CASE ...]

It requires Linux, and a C++ compiler for `torch.compile`. It runs on one core.
All algorithms have the same network and batch size, and make one update per step. The env's cost is
negligible, and its masks allow a random half of the actions. SB3 and SBX have no action masks, so they skip that work.
"""

import argparse
import math
import multiprocessing
import os
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import gymnasium as gym
import numpy as np
import sbx
import torch as th
import torch._dynamo
from gymnasium import spaces
from noise_env import NoiseEnv
from stable_baselines3 import DQN
from stable_baselines3.common.torch_layers import create_mlp
from tensordict.nn import TensorDictModule, TensorDictSequential
from tianshou.algorithm import DQN as TianshouDQN
from tianshou.algorithm.modelfree.dqn import DiscreteQLearningPolicy
from tianshou.algorithm.optim import AdamOptimizerFactory
from tianshou.data import Collector, VectorReplayBuffer
from tianshou.env import DummyVectorEnv
from tianshou.utils.net.common import Net, Recurrent
from tianshou.utils.torch_utils import policy_within_training_step
from timing import measure_cpu_s
from torch import nn
from torchrl import collectors, data, envs, modules, objectives

from sb3_nr import MaskedDQN, RecurrentDQN
from sb3_nr.cli.output import print_table

ROUND_COUNT = 21
ROUND_DURATION_S = 0.25
ROLLOUT_STEPS = 20  # TorchRL collects this many steps at a time, so each round has a multiple of it
COMPILATION_STEPS = 40
CALIBRATION_STEPS = 20  # from which the number of steps in a round is estimated

LEARNING_STARTS = 500
BUFFER_SIZE = 20_000
EXPLORATION_RATE = 0.05
LEARNING_RATE = 5e-4
HARD_TARGET_UPDATE_INTERVAL = 500
SOFT_TARGET_UPDATE_TAU = 0.001

MLP_OBSERVATION_SIZE = 53
MLP_HIDDEN_SIZES = [64, 64]
MLP_BATCH_SIZE = 128
MLP_EPISODE_STEPS = 20

CANDIDATE_COUNT = 64
CANDIDATE_FEATURE_COUNT = 26
CANDIDATE_HIDDEN_SIZES = [32, 32]  # the default of CandidatePolicy

LSTM_OBSERVATION_SIZE = 16
LSTM_ACTION_COUNT = 32
LSTM_HIDDEN_SIZE = 50  # the default of RecurrentDQN
LSTM_SEQUENCE_LENGTH = ROLLOUT_STEPS
LSTM_BATCH_SIZE = 32
LSTM_EPISODE_STEPS = 300

Trainer = Callable[[int], Any]
"""Trains a model for a number of steps."""


def create_sb3_trainer(algorithm: Any, policy: str, env: gym.Env, **hyperparameters: Any) -> Trainer:
    """Create a model with SB3's interface, and fill its replay buffer up to LEARNING_STARTS.

    :param algorithm: The model's class.
    :param policy: The policy's alias.
    :param env: The env.
    :param hyperparameters: The model's other arguments.
    """
    model = algorithm(
        policy,
        env,
        learning_rate=LEARNING_RATE,
        buffer_size=BUFFER_SIZE,
        learning_starts=LEARNING_STARTS,
        train_freq=1,
        exploration_initial_eps=EXPLORATION_RATE,
        exploration_final_eps=EXPLORATION_RATE,
        seed=0,
        **hyperparameters,
    )
    model.learn(LEARNING_STARTS)
    return partial(model.learn, reset_num_timesteps=False)


def create_tianshou_trainer(
    network: Any, env: gym.Env, batch_size: int, sequence_length: int = 1, double_q: bool = False
) -> Trainer:
    """Create Tianshou's collector and DQN, without the overhead of its trainer. It has no soft target update.

    :param network: The Q-network.
    :param env: The env.
    :param batch_size: The number of samples in an update.
    :param sequence_length: The number of observations in a sample.
    :param double_q: Whether to use double Q-learning.
    """
    policy = DiscreteQLearningPolicy(model=network, action_space=env.action_space, eps_training=EXPLORATION_RATE)
    optimizer = AdamOptimizerFactory(lr=LEARNING_RATE)
    algorithm = TianshouDQN(
        policy=policy,
        optim=optimizer,
        target_update_freq=HARD_TARGET_UPDATE_INTERVAL,
        is_double=double_q,
        huber_loss_delta=1,
    )
    buffer = VectorReplayBuffer(BUFFER_SIZE, 1, stack_num=sequence_length, ignore_obs_next=sequence_length > 1)
    collector = Collector(algorithm, DummyVectorEnv([lambda: env]), buffer, exploration_noise=True)
    collector.reset()
    collector.collect(n_step=LEARNING_STARTS)

    def train(step_count: int) -> None:
        with policy_within_training_step(policy):
            for _ in range(step_count):
                collector.collect(n_step=1)
                algorithm.update(buffer, batch_size)

    return train


def create_torchrl_trainer(
    algorithm_name: str, network: nn.Module, env: gym.Env, batch_size: int, double_q: bool = False
) -> Trainer:
    """Create TorchRL's collector and DQN loss as its own examples do, without logging or gradient clipping.

    It alternates ROLLOUT_STEPS steps and as many updates, which is faster than alternating single ones. A recurrent
    network stores each rollout as one sequence, which is faster than sampling slices.

    :param algorithm_name: One of TORCHRL_ALGORITHMS.
    :param network: Maps `observation` to `action_value`.
    :param env: The env. Its mask, if any, is the entry `action_mask`.
    :param batch_size: The number of samples in an update.
    :param double_q: Whether to use double Q-learning.
    """
    torch_env = envs.TransformedEnv(envs.GymWrapper(env, categorical_action_encoding=True))
    lstm = next((module for module in network.modules() if isinstance(module, modules.LSTMModule)), None)
    if lstm is not None:
        torch_env.append_transform(envs.Compose(envs.InitTracker(), lstm.make_tensordict_primer()))
    mask_key = None
    layers = [network]
    if isinstance(env.observation_space, spaces.Dict):
        mask_key = "boolean_mask"
        layers.append(TensorDictModule(lambda mask: mask.bool(), ["action_mask"], [mask_key]))
    spec = torch_env.action_spec
    actor = TensorDictSequential(*layers, modules.QValueModule(spec=spec, action_mask_key=mask_key))
    explorer = modules.EGreedyModule(spec.clone(), EXPLORATION_RATE, EXPLORATION_RATE, action_mask_key=mask_key)
    loss = objectives.DQNLoss(actor, loss_function="smooth_l1", double_dqn=double_q, action_space="categorical")
    if lstm is None:
        target_updater = objectives.SoftUpdate(loss, tau=SOFT_TARGET_UPDATE_TAU)
    else:
        target_updater = objectives.HardUpdate(loss, value_network_update_interval=HARD_TARGET_UPDATE_INTERVAL)
    optimizer = th.optim.Adam(loss.parameters(), LEARNING_RATE, fused=True)
    compute_loss = th.compile(loss) if algorithm_name == "TorchRL, compiled" else loss
    policy = TensorDictSequential(actor, explorer)
    rollouts = iter(collectors.Collector(torch_env, policy, frames_per_batch=ROLLOUT_STEPS, total_frames=-1))
    item_count = BUFFER_SIZE if lstm is None else BUFFER_SIZE // ROLLOUT_STEPS
    buffer = data.ReplayBuffer(storage=data.LazyTensorStorage(item_count), batch_size=batch_size)

    def collect_rollout() -> None:
        rollout = next(rollouts).exclude("action_value", "chosen_action_value", "collector", "embedding", "memory")
        buffer.extend(rollout if lstm is None else rollout.unsqueeze(0))

    def train(step_count: int) -> None:
        for step_index in range(step_count):
            if step_index % ROLLOUT_STEPS == 0:
                collect_rollout()
            optimizer.zero_grad()
            with modules.set_recurrent_mode(True):
                compute_loss(buffer.sample())["loss"].backward()
            optimizer.step()
            target_updater.step()

    for _ in range(LEARNING_STARTS // ROLLOUT_STEPS):
        collect_rollout()
    return train


def wrap_torchrl_layers(layers: list[nn.Module], in_key: str = "observation", out_key: str = "action_value") -> Any:
    """Return a TorchRL module that applies layers in order.

    :param layers: The layers.
    :param in_key: The key of their input.
    :param out_key: The key of their output.
    """
    return TensorDictModule(nn.Sequential(*layers), [in_key], [out_key])


def create_mlp_trainer(algorithm_name: str, action_count: int, masked: bool = True) -> Trainer:
    """Create a DQN with a fully connected network.

    :param algorithm_name: One of MLP_ALGORITHMS.
    :param action_count: The number of actions.
    :param masked: Whether the algorithms that support action masks get them.
    """
    create_env = partial(NoiseEnv, (MLP_OBSERVATION_SIZE,), action_count, MLP_EPISODE_STEPS)
    if algorithm_name == "Tianshou":
        network = Net(state_shape=MLP_OBSERVATION_SIZE, action_shape=action_count, hidden_sizes=MLP_HIDDEN_SIZES)
        return create_tianshou_trainer(network, create_env(("obs", "mask") if masked else None), MLP_BATCH_SIZE)
    if algorithm_name in TORCHRL_ALGORITHMS:
        network = wrap_torchrl_layers(create_mlp(MLP_OBSERVATION_SIZE, action_count, MLP_HIDDEN_SIZES))
        env = create_env(("observation", "action_mask") if masked else None)
        return create_torchrl_trainer(algorithm_name, network, env, MLP_BATCH_SIZE)
    has_mask = masked and algorithm_name == "MaskedDQN"
    return create_sb3_trainer(
        {"MaskedDQN": MaskedDQN, "SB3": DQN, "SBX": sbx.DQN}[algorithm_name],
        "MlpPolicy",
        create_env(("observation", "action_mask") if has_mask else None),
        batch_size=MLP_BATCH_SIZE,
        tau=SOFT_TARGET_UPDATE_TAU,
        target_update_interval=1,
        policy_kwargs={"net_arch": MLP_HIDDEN_SIZES},
    )


def create_candidate_trainer(algorithm_name: str) -> Trainer:
    """Create a DQN in which one network scores each candidate action.

    :param algorithm_name: One of CANDIDATE_ALGORITHMS.
    """
    shape = (CANDIDATE_COUNT, CANDIDATE_FEATURE_COUNT)
    env = NoiseEnv(shape, CANDIDATE_COUNT, MLP_EPISODE_STEPS, ("candidates", "action_mask"))
    if algorithm_name in TORCHRL_ALGORITHMS:
        layers = [*create_mlp(CANDIDATE_FEATURE_COUNT, 1, CANDIDATE_HIDDEN_SIZES), nn.Flatten(start_dim=-2)]
        return create_torchrl_trainer(algorithm_name, wrap_torchrl_layers(layers, "candidates"), env, MLP_BATCH_SIZE)
    return create_sb3_trainer(
        MaskedDQN,
        "CandidatePolicy",
        env,
        batch_size=MLP_BATCH_SIZE,
        tau=SOFT_TARGET_UPDATE_TAU,
        target_update_interval=1,
        policy_kwargs={"net_arch": CANDIDATE_HIDDEN_SIZES},
        use_fast_path=algorithm_name == "MaskedDQN",
    )


def create_lstm_trainer(algorithm_name: str, double_q: bool) -> Trainer:
    """Create a recurrent DQN.

    Tianshou's network is a linear layer, an LSTM and a linear layer, without burn-in, so the others get the same
    layers. Tianshou learns from the last step of each sequence, and the others from every step.

    :param algorithm_name: One of LSTM_ALGORITHMS.
    :param double_q: Whether to use double Q-learning.
    """
    env = NoiseEnv((LSTM_OBSERVATION_SIZE,), LSTM_ACTION_COUNT, LSTM_EPISODE_STEPS)
    if algorithm_name == "Tianshou":
        network = Recurrent(
            layer_num=1,
            state_shape=LSTM_OBSERVATION_SIZE,
            action_shape=LSTM_ACTION_COUNT,
            hidden_layer_size=LSTM_HIDDEN_SIZE,
        )
        return create_tianshou_trainer(network, env, LSTM_BATCH_SIZE, LSTM_SEQUENCE_LENGTH, double_q)
    if algorithm_name in TORCHRL_ALGORITHMS:
        network = TensorDictSequential(
            wrap_torchrl_layers([nn.Linear(LSTM_OBSERVATION_SIZE, LSTM_HIDDEN_SIZE), nn.ReLU()], out_key="embedding"),
            modules.LSTMModule(LSTM_HIDDEN_SIZE, LSTM_HIDDEN_SIZE, in_key="embedding", out_key="memory"),
            wrap_torchrl_layers([nn.Linear(LSTM_HIDDEN_SIZE, LSTM_ACTION_COUNT)], in_key="memory"),
        )
        return create_torchrl_trainer(algorithm_name, network, env, LSTM_BATCH_SIZE, double_q)
    return create_sb3_trainer(
        RecurrentDQN,
        "MlpLstmPolicy",
        env,
        batch_size=LSTM_BATCH_SIZE,
        sequence_length=LSTM_SEQUENCE_LENGTH,
        burn_in=0,
        target_update_interval=HARD_TARGET_UPDATE_INTERVAL,
        double_q=double_q,
        policy_kwargs={"net_arch": []},
    )


TORCHRL_ALGORITHMS = ("TorchRL", "TorchRL, compiled")
# The algorithm of sb3-nr is the first.
MLP_ALGORITHMS = ("MaskedDQN", "SB3", "SBX", "Tianshou", *TORCHRL_ALGORITHMS)
CANDIDATE_ALGORITHMS = ("MaskedDQN", "MaskedDQN, plain torch", *TORCHRL_ALGORITHMS)
LSTM_ALGORITHMS = ("RecurrentDQN", "Tianshou", *TORCHRL_ALGORITHMS)
CASES = {
    "96-actions": (partial(create_mlp_trainer, action_count=96), MLP_ALGORITHMS),
    "3072-actions": (partial(create_mlp_trainer, action_count=3072), MLP_ALGORITHMS),
    "3072-actions-no-mask": (partial(create_mlp_trainer, action_count=3072, masked=False), MLP_ALGORITHMS),
    "candidates": (create_candidate_trainer, CANDIDATE_ALGORITHMS),
    "lstm": (partial(create_lstm_trainer, double_q=False), LSTM_ALGORITHMS),
    "lstm-double-q": (partial(create_lstm_trainer, double_q=True), LSTM_ALGORITHMS),
}


def run_worker(create_trainer: Callable[[], Trainer], connection: Connection) -> None:
    """Time one round of training for each True that arrives, and send its steps per second. Stop on False.

    :param create_trainer: Creates the trainer.
    :param connection: The pipe to the parent process.
    """
    th.set_num_threads(1)  # also rebuilds torch's thread pool, which is invalid after a fork
    train = create_trainer()
    train(COMPILATION_STEPS)
    step_s = measure_cpu_s(train, CALIBRATION_STEPS) / CALIBRATION_STEPS
    step_count = math.ceil(ROUND_DURATION_S / step_s / ROLLOUT_STEPS) * ROLLOUT_STEPS
    connection.send("ready")
    while connection.recv():
        connection.send(step_count / measure_cpu_s(train, step_count))


def measure_steps_per_s(create_trainer: Callable[[str], Trainer], algorithm_names: tuple[str, ...]) -> np.ndarray:
    """Return each algorithm's steps per second of CPU time, as the median of interleaved rounds.

    Each algorithm runs in a separate process, which isolates it from the heap and the threads of the others.

    :param create_trainer: Creates the trainer for an algorithm's name.
    :param algorithm_names: The algorithms.
    """
    context = multiprocessing.get_context("fork")
    connections = []
    for name in algorithm_names:
        connection, worker_connection = context.Pipe()
        context.Process(target=run_worker, args=(partial(create_trainer, name), worker_connection), daemon=True).start()
        worker_connection.close()
        connection.recv()  # waits until the worker is ready
        connections.append(connection)
    speeds = np.empty((ROUND_COUNT, len(connections)))
    for round_index in range(ROUND_COUNT):
        for algorithm_index, connection in enumerate(connections):
            connection.send(True)
            speeds[round_index, algorithm_index] = connection.recv()
    for connection in connections:
        connection.send(False)
    return np.median(speeds, axis=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", choices=CASES, help="default: all")
    arguments = parser.parse_args()
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})  # JAX counts the cores at its first computation
    for case in arguments.cases or CASES:
        create_trainer, algorithm_names = CASES[case]
        speeds = measure_steps_per_s(create_trainer, algorithm_names)
        rows = [(name, speed, speeds[0] / speed) for name, speed in zip(algorithm_names, speeds, strict=True)]
        print_table(case, ["algorithm", "steps per second", f"speed-up of {algorithm_names[0]}"], rows)


if __name__ == "__main__":
    main()
