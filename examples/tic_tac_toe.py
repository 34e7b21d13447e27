"""Train `MaskedDQN` on a custom env with an action mask: tic-tac-toe against a random opponent.

Run `python examples/tic_tac_toe.py`.
"""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_nr import MaskedDQN, MaskObservation

# The first index of the board.
AGENT = 0
OPPONENT = 1

SQUARE_COUNT = 9
WINNING_LINES = np.array([[0, 1, 2], [3, 4, 5], [6, 7, 8], [0, 3, 6], [1, 4, 7], [2, 5, 8], [0, 4, 8], [2, 4, 6]])


class TicTacToe(gym.Env):
    """Tic-tac-toe, in which the agent moves first, and the opponent selects a free square at random.

    An action is the index of a square, row by row. The observation has one bit for each of the agent's squares, and
    then one for each of the opponent's. The reward is 1 for a win, -1 for a loss, and 0 otherwise.
    """

    observation_space = spaces.MultiBinary(2 * SQUARE_COUNT)
    action_space = spaces.Discrete(SQUARE_COUNT)

    def action_masks(self) -> np.ndarray:
        """Return True for each free square. `MaskedDQN` calls the method of this name, as `MaskablePPO` does."""
        return ~self.board.any(axis=0)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        """Clear the board."""
        super().reset(seed=seed)
        self.board = np.zeros((2, SQUARE_COUNT), dtype=np.int8)
        return self.board.flatten(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        """Mark the square `action` for the agent, and then let the opponent move, unless the game has ended."""
        reward = 0.0
        self._mark_square(AGENT, action)
        if self._has_won(AGENT):
            reward = 1.0
        elif self.action_masks().any():
            free_squares = np.flatnonzero(self.action_masks())
            self._mark_square(OPPONENT, self.np_random.choice(free_squares))
            if self._has_won(OPPONENT):
                reward = -1.0
        terminated = reward != 0 or not self.action_masks().any()
        return self.board.flatten(), reward, terminated, False, {}

    def _mark_square(self, player: int, square: int) -> None:
        if not self.action_masks()[square]:
            raise ValueError(f"square {square} is already marked")
        self.board[player, square] = 1

    def _has_won(self, player: int) -> bool:
        return bool(self.board[player, WINNING_LINES].all(axis=1).any())


def main(steps: int = 40_000) -> np.ndarray:
    """Train the agent, and test it in 1,000 games.

    :param steps: The number of training steps.
    :return: The return of each test game.
    """
    model = MaskedDQN(
        "MlpPolicy",
        make_vec_env(TicTacToe, n_envs=8),
        learning_rate=0.002,
        batch_size=128,
        train_freq=1,
        target_update_interval=500,
        double_q=True,
        seed=0,
    )
    model.learn(steps, progress_bar=True)

    # `evaluate_policy` passes only the observation to the model, so `MaskObservation` adds the mask to it.
    test_env = make_vec_env(TicTacToe, n_envs=50, seed=1000, wrapper_class=MaskObservation)
    episode_returns, _ = evaluate_policy(model, test_env, n_eval_episodes=1000, return_episode_rewards=True)
    returns = np.array(episode_returns)
    print(f"Won {np.mean(returns > 0):.1%} and lost {np.mean(returns < 0):.1%} of {len(returns)} games.")
    return returns


if __name__ == "__main__":
    main()
