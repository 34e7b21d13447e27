"""Train PPO to set the PRB quotas of three slices every 100 ms, and test how well it isolates them under overload.

In the test, the broadband slice first sends its guaranteed rate, and then overloads the cell.

Run `python examples/quota_controller.py`.
"""

from typing import Any

import gymnasium as gym
from stable_baselines3 import PPO

import sb3_nr
from sb3_nr.envs.quota_baselines import FixedSplit, SharesByDemand

OUTPUT_DIRECTORY = "results/quotas"
GUARANTEED_BROADBAND_MBPS = 0.3  # Per UE.
OVERLOAD_BROADBAND_MBPS = 20  # Per UE.


def make_test_scenario(broadband_mbps: float) -> dict[str, Any]:
    """Build a cell with three slices. Training uses the env's random cells, so the agent has not seen this one.

    :param broadband_mbps: The offered load of each broadband UE. Its guaranteed rate does not depend on it.
    """
    bursty = {"pattern": "bursty", "on_ms": 1500, "off_ms": 2500}
    interactive = {
        "name": "interactive",
        "latency_ms": 50,
        "reliability": 0.95,
        "traffic": {"rate_mbps": 1.5, **bursty},
    }
    video = {"name": "video", "latency_ms": 150, "reliability": 0.95, "traffic": {"rate_mbps": 2, **bursty}}
    broadband = {"name": "broadband", "rate_mbps": GUARANTEED_BROADBAND_MBPS, "traffic": {"rate_mbps": broadband_mbps}}
    return {
        "name": f"{broadband_mbps} Mbit/s",
        "bandwidth_mhz": 20,
        "numerology": 0,
        "discard_late": True,
        "ues": [
            {"count": 4, "channel": {"snr_db": 15}, "slices": [interactive]},
            {"count": 4, "channel": {"snr_db": 15}, "slices": [video]},
            {"count": 10, "channel": {"snr_db": 15}, "slices": [broadband]},
        ],
    }


def make_env(scenario: Any) -> gym.Env:
    """Create the env through which `as_scheduler` runs a controller. Its arguments must match those of training.

    :param scenario: The scenario that is being simulated.
    """
    return gym.make("NRQuota-v0", scenario=scenario, continuous=True)


def main(steps: int = 40_000, seeds: int = 10, duration_s: float = 10.0, workers: int | None = None) -> Any:
    """Train the controller, compare it with three baselines, and write a report to `OUTPUT_DIRECTORY`.

    :param steps: The number of training steps.
    :param seeds: The number of test runs for each scenario and scheduler.
    :param duration_s: The simulated time of a test run.
    :param workers: The number of processes for the test runs. By default, one for each core.
    :return: The result of `sb3_nr.compare`.
    """
    training_env = sb3_nr.make_vec_env("NRQuota-v0", n_envs=32, seed=0, continuous=True)
    model = PPO("MultiInputPolicy", training_env, learning_rate=2e-3, n_steps=32, batch_size=256, gamma=0.5, seed=0)
    model.learn(steps, progress_bar=True)

    schedulers = {
        "no quotas": "pf",
        "thirds": sb3_nr.as_scheduler(FixedSplit([1, 1, 1]), make_env),
        "by demand": sb3_nr.as_scheduler(SharesByDemand(), make_env),
        "mine": sb3_nr.as_scheduler(model, make_env),
    }
    scenarios = [make_test_scenario(GUARANTEED_BROADBAND_MBPS), make_test_scenario(OVERLOAD_BROADBAND_MBPS)]
    return sb3_nr.compare(
        scenarios, schedulers, seeds=seeds, duration_s=duration_s, workers=workers, out=OUTPUT_DIRECTORY
    )


if __name__ == "__main__":
    print(main())
    print(f"\nReport and plots: {OUTPUT_DIRECTORY}/report.md")
