"""Time a step of NRDelay-v0 beside one of CartPole-v1, and the delay paper's evaluation of 1,000 episodes.

    python benchmarks/time_delay_env.py

All times are CPU times, without compilation.
"""

import gymnasium as gym
import numpy as np
from timing import measure_cpu_s

from sb3_nr.cell.delay import evaluate
from sb3_nr.cli.output import print_table

STEP_COUNT = 60_000
REPETITION_COUNT = 5
SCHEDULERS = ("pf", "exp-pf", "best-next-step", "optimal")


def measure_step_us(env):
    """Return the lowest mean CPU time of a step under random actions. Resets and the final metrics are included."""
    actions = np.random.default_rng(0).integers(env.action_space.n, size=STEP_COUNT)

    def take_actions():
        for action in actions:
            _, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                env.reset()

    cpu_times_s = []
    for _ in range(REPETITION_COUNT):
        env.reset(seed=0)
        cpu_times_s.append(measure_cpu_s(take_actions))
    return 1e6 * min(cpu_times_s) / STEP_COUNT


def main():
    envs = {
        "CartPole-v1": gym.make("CartPole-v1"),
        "NRDelay-v0": gym.make("NRDelay-v0"),
        "NRDelay-v0, 4 UEs and 8 RBs": gym.make("NRDelay-v0", n_ues=4, n_blocks=8),
    }
    rows = [(name, measure_step_us(env), measure_step_us(env.unwrapped)) for name, env in envs.items()]
    print_table("CPU time of a step", ["env", "with Gymnasium's wrappers (µs)", "unwrapped (µs)"], rows)

    evaluate("best-next-step", n_episodes=1)  # compiles the kernels
    evaluation_rows = [(scheduler, measure_cpu_s(evaluate, scheduler)) for scheduler in SCHEDULERS]
    print_table("1,000 episodes", ["scheduler", "CPU time (s)"], evaluation_rows)


if __name__ == "__main__":
    main()
