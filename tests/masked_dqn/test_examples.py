"""The examples that train MaskedDQN on custom envs, with fewer training steps than their defaults."""

import runpy
from pathlib import Path

import numpy as np

EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "examples"


def load_main(file_name):
    return runpy.run_path(str(EXAMPLES_DIRECTORY / file_name))["main"]


def test_tic_tac_toe_agent_wins_more_often_than_random_player():
    returns = load_main("tic_tac_toe.py")(steps=8000)
    assert np.mean(returns > 0) > 0.85  # A random first player wins 58.5% of the games.


def test_knapsack_policy_generalizes_to_ten_times_as_many_items():
    optimality = load_main("knapsack.py")(steps=8000, problems=30)
    _, greedy_optimality_on_200_items = optimality["most value"]
    assert min(optimality["learned"]) > 0.85 > greedy_optimality_on_200_items
    assert np.max(list(optimality.values())) <= 1
