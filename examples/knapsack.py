"""Train a `CandidatePolicy` on knapsack problems with 20 items, and test it on problems with 20 and with 200.

The policy scores each item with the same network, so the number of items may change after training.

Run `python examples/knapsack.py`.
"""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.utils import LinearSchedule

from sb3_nr import MaskedDQN

MAX_ITEM_WEIGHT = 50
CAPACITY = 100
TRAINING_ITEM_COUNT = 20
TEST_ITEM_COUNTS = (20, 200)
FIRST_TEST_SEED = 1000  # Above the seeds of the training envs.

Observation = dict[str, np.ndarray]


class Knapsack(gym.Env):
    """The 0/1 knapsack problem. Each action packs one item, and the reward is that item's value.

    The episode terminates when no remaining item fits. The observation has the keys that `CandidatePolicy` reads:

    - `candidates`: for each item, its value, its weight and the free capacity, each scaled to [0, 1].
    - `action_mask`: 1 for each item that is not packed yet and fits.
    - `context`: the free capacity, from which the policy learns the state value.

    :param item_count: The number of items in a problem.
    """

    def __init__(self, item_count: int = TRAINING_ITEM_COUNT) -> None:
        self.item_count = item_count
        self.action_space = spaces.Discrete(item_count)
        self.observation_space = spaces.Dict(
            candidates=spaces.Box(0, 1, (item_count, 3)),
            action_mask=spaces.MultiBinary(item_count),
            context=spaces.Box(0, 1, (1,)),
        )

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Observation, dict]:
        """Sample a new problem."""
        super().reset(seed=seed)
        self.values = self.np_random.random(self.item_count)
        self.weights = self.np_random.integers(1, MAX_ITEM_WEIGHT + 1, self.item_count)
        self.is_packed = np.zeros(self.item_count, dtype=bool)
        self.free_capacity = CAPACITY
        return self._get_observation(), {}

    def step(self, action: int) -> tuple[Observation, float, bool, bool, dict]:
        """Pack the item with index `action`."""
        self.is_packed[action] = True
        self.free_capacity -= self.weights[action]
        observation = self._get_observation()
        terminated = not observation["action_mask"].any()
        return observation, self.values[action], terminated, False, {}

    def _get_observation(self) -> Observation:
        free_fraction = self.free_capacity / CAPACITY
        features = [self.values, self.weights / MAX_ITEM_WEIGHT, np.full(self.item_count, free_fraction)]
        is_valid = ~self.is_packed & (self.weights <= self.free_capacity)
        return {
            "candidates": np.stack(features, axis=1, dtype=np.float32),
            "action_mask": is_valid.astype(np.int8),
            "context": np.array([free_fraction], dtype=np.float32),
        }


def compute_optimal_value(env: Knapsack) -> float:
    """Solve a problem exactly, by dynamic programming.

    :param env: An env that has been reset.
    :return: The highest total value that fits.
    """
    best_value_by_capacity = np.zeros(CAPACITY + 1)
    for value, weight in zip(env.values, env.weights, strict=True):
        values_with_item = best_value_by_capacity[:-weight] + value
        best_value_by_capacity[weight:] = np.maximum(best_value_by_capacity[weight:], values_with_item)
    return best_value_by_capacity[-1]


def measure_optimality(select_item: Callable[[Observation], int], item_count: int, problem_count: int) -> float:
    """Return a policy's total value as a fraction of the optimum, averaged over the test problems.

    :param select_item: The policy, which maps an observation to an action.
    :param item_count: The number of items in a problem.
    :param problem_count: The number of test problems.
    """
    env = Knapsack(item_count)
    fractions = []
    for seed in range(FIRST_TEST_SEED, FIRST_TEST_SEED + problem_count):
        observation, _ = env.reset(seed=seed)
        total_value = 0.0
        terminated = False
        while not terminated:
            observation, reward, terminated, _, _ = env.step(select_item(observation))
            total_value += reward
        fractions.append(total_value / compute_optimal_value(env))
    return np.mean(fractions)


def select_by_value(observation: Observation) -> int:
    """Select the valid item with the highest value.

    :param observation: An observation of `Knapsack`.
    """
    values, _, _ = observation["candidates"].T
    return np.where(observation["action_mask"], values, -np.inf).argmax()


def select_by_value_per_weight(observation: Observation) -> int:
    """Select the valid item with the highest ratio of value to weight.

    :param observation: An observation of `Knapsack`.
    """
    values, weights, _ = observation["candidates"].T
    return np.where(observation["action_mask"], values / weights, -np.inf).argmax()


def main(steps: int = 20_000, problems: int = 200) -> dict[str, list[float]]:
    """Train the policy, and compare it with two greedy heuristics.

    :param steps: The number of training steps.
    :param problems: The number of test problems of each size.
    :return: For each policy, its fraction of the optimum at each of `TEST_ITEM_COUNTS`.
    """
    model = MaskedDQN(
        "CandidatePolicy",
        make_vec_env(Knapsack, n_envs=8),
        learning_rate=LinearSchedule(0.005, 0.0, end_fraction=1.0),
        batch_size=128,
        gamma=1.0,
        train_freq=1,
        target_update_interval=500,
        double_q=True,
        seed=0,
    )
    model.learn(steps, progress_bar=True)

    policies = {
        "learned": lambda observation: model.predict(observation, deterministic=True)[0],
        "most value": select_by_value,
        "most value per weight": select_by_value_per_weight,
    }
    optimality = {}
    for name, select_item in policies.items():
        optimality[name] = []
        for item_count in TEST_ITEM_COUNTS:
            fraction = measure_optimality(select_item, item_count, problems)
            optimality[name].append(fraction)
            print(f"{name:22} {fraction:.1%} of the optimum with {item_count} items")
    return optimality


if __name__ == "__main__":
    main()
