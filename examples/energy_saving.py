"""Train one policy for the power and sleep of all cells, and plot its energy against late packets beside fixed `dtx`.

Run `python examples/energy_saving.py`.
"""

from pathlib import Path
from typing import Any

from stable_baselines3.common.utils import LinearSchedule

import sb3_nr

OUTPUT_DIRECTORY = Path("results/energy")
SLOT_SCHEDULER = "tuned"  # The default of NRPower-v0, so the baselines have it too.
DTX_CYCLES = [{"period_ms": period_ms, "on_ms": on_ms} for period_ms in (40, 50) for on_ms in (10, 20, 30)]

# Training uses the env's random scenarios of three cells, so the agent has seen no layout of this size.
TEST_SCENARIO: dict[str, Any] = {
    "name": "nine cells",
    "bandwidth_mhz": 20,
    "numerology": 1,
    "tdd": "DDDSU",
    "layout": {"model": "umi", "sites": 3, "carrier_ghz": 3.5},
    "ues": [{"count": 45, "slices": [{"latency_ms": 50, "traffic": {"rate_mbps": 0.8, "packet_bytes": 1000}}]}],
}


def train_model(steps: int) -> sb3_nr.MaskedDQN:
    """Train with the zoo's settings. `VecSharedPolicy` makes each of the 64 x 3 cells an env of its own.

    :param steps: The number of training steps, each of which is one cell's period.
    """
    env = sb3_nr.VecSharedPolicy(sb3_nr.make_vec_env("NRPower-v0", n_envs=64, seed=0))
    model = sb3_nr.MaskedDQN(
        "MlpPolicy",
        env,
        learning_rate=LinearSchedule(2e-3, end=0.0, end_fraction=1.0),
        learning_starts=10_000,
        batch_size=512,
        gamma=0.9,
        train_freq=1,
        gradient_steps=4,
        n_steps=2,
        target_update_interval=6000,
        exploration_fraction=0.2,
        exploration_final_eps=0.03,
        double_q=True,
        dueling=True,
        policy_kwargs={"net_arch": [64, 64]},
        seed=0,
    )
    return model.learn(steps, progress_bar=True)


def main(steps: int = 900_000, seeds: int = 8, duration_s: float = 2.0, workers: int | None = None) -> Path:
    """Train the agent, compare it with cells that never sleep and with `dtx`, and plot the result.

    :param steps: The number of training steps.
    :param seeds: The number of test runs of each policy, at least 2. Each has another drop of UEs.
    :param duration_s: The simulated time of a test run.
    :param workers: The number of processes for the test runs. By default, one for each core.
    :return: The path of the plot.
    """
    agent = sb3_nr.as_scheduler(train_model(steps), sb3_nr.parallel_env)
    sb3_nr.compare(
        TEST_SCENARIO,
        {SLOT_SCHEDULER: SLOT_SCHEDULER, "agent": agent},
        dtx=DTX_CYCLES,
        seeds=seeds,
        duration_s=duration_s,
        workers=workers,
        out=OUTPUT_DIRECTORY,
    )
    return OUTPUT_DIRECTORY / "scenario-1-power.png"


if __name__ == "__main__":
    print(f"The plot is {main()}, and the report is beside it.")
