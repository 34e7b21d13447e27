"""Compare models for NRQuota-v0 with their baselines, on random cells that are not used in training.

    python scripts/evaluate_quota_models.py MODEL.zip ... [--cells 24] [--split test]

The models must come from the zoo. Differences are relative to the first model.
"""

import argparse
from typing import NamedTuple

import gymnasium as gym
import numpy as np

import sb3_nr
from sb3_nr.cli.output import print_table
from sb3_nr.envs.quota_baselines import FixedSplit, SharesByDemand
from sb3_nr.evaluation.statistics import estimate_mean
from sb3_nr.scenario.qos_generator import generate_shifting_cell
from sb3_nr.scenario.sampling import SPLITS

DURATION_S = 10
SCHEDULERS_WITHOUT_QUOTAS = ("pf", "m-lwdf", "lena-qos", "tuned")


class Scores(NamedTuple):
    """A scheduler's metrics, with one value for each cell."""

    sla_met_fractions: np.ndarray
    late_fractions: np.ndarray


def evaluate_scheduler(scenarios, scheduler):
    """Simulate each cell once, and return the `Scores`.

    :param scenarios: The cells. Each one's index is its seed.
    :param scheduler: The scheduler, as for `simulate`.
    """
    cell_metrics = [
        sb3_nr.simulate(scenario, scheduler, duration_s=DURATION_S, seed=seed).cell
        for seed, scenario in enumerate(scenarios)
    ]
    return Scores(
        sla_met_fractions=np.array([metrics["sla_met_share"] for metrics in cell_metrics]),
        late_fractions=np.array([metrics["late_share"] or 0.0 for metrics in cell_metrics]),
    )


def create_quota_scheduler(policy):
    """Return a scheduler whose quotas are set by `policy`, a baseline with continuous actions."""
    return sb3_nr.as_scheduler(policy, lambda scenario: gym.make("NRQuota-v0", scenario=scenario, continuous=True))


def evaluate_baselines(scenarios):
    """Return the `Scores` of each baseline on the `scenarios`, by name."""
    splits = gym.make("NRQuota-v0").get_wrapper_attr("splits")
    split_scores = [evaluate_scheduler(scenarios, create_quota_scheduler(FixedSplit(split))) for split in splits]
    sla_met_fractions = np.array([scores.sla_met_fractions for scores in split_scores])  # [split, cell]
    late_fractions = np.array([scores.late_fractions for scores in split_scores])
    best_by_cell = (sla_met_fractions.argmax(axis=0), np.arange(len(scenarios)))
    best_split_index = sla_met_fractions.mean(axis=1).argmax()
    scores_by_name = {
        "the best fixed split for each cell": Scores(sla_met_fractions[best_by_cell], late_fractions[best_by_cell]),
        f"the best fixed split for all cells, {splits[best_split_index]}": split_scores[best_split_index],
        "quotas by demand": evaluate_scheduler(scenarios, create_quota_scheduler(SharesByDemand())),
    }
    for scheduler in SCHEDULERS_WITHOUT_QUOTAS:
        scores_by_name[f"{scheduler}, no quotas"] = evaluate_scheduler(scenarios, scheduler)
    return scores_by_name


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", metavar="MODEL.zip")
    parser.add_argument("--cells", type=int, default=24, help="the number of cells")
    parser.add_argument("--split", choices=SPLITS, default="test")
    arguments = parser.parse_args()
    scenarios = [generate_shifting_cell(seed, arguments.split) for seed in range(arguments.cells)]
    scores_by_name = {path: evaluate_scheduler(scenarios, path) for path in arguments.models}
    scores_by_name |= evaluate_baselines(scenarios)
    reference = scores_by_name[arguments.models[0]]
    rows = []
    for name, scores in scores_by_name.items():
        sla_met = estimate_mean(scores.sla_met_fractions)
        difference = estimate_mean(scores.sla_met_fractions - reference.sla_met_fractions)
        rows.append((name, f"{sla_met}", f"{difference:+}", f"{scores.late_fractions.mean():.2%}"))
    print_table("Means with 95% intervals", ["quotas", "SLAs met", "difference", "late packets"], rows)


if __name__ == "__main__":
    main()
