"""Evaluate the headroom of the slicing schedulers on scenarios that are used neither in training nor in tuning.

    python scripts/evaluate_slicing_schedulers.py [MODEL.zip ...]

Headrooms are relative to the best known, which is the highest of `optimal` in 10 s and of every evaluated scheduler.
The results of `optimal` are cached in slicing_optima.json. Delete that file to compute them again, which takes about
20 minutes on one core.
"""

import argparse
from pathlib import Path

import numpy as np
from rich.progress import track
from slicing_reference import PAPER_GROUP, PAPER_SCENARIO_NAMES, compute_headrooms, get_optima

from sb3_nr import load_scenario, random_scenario
from sb3_nr.cli.output import print_table
from sb3_nr.scenario.slicing_generator import generate_exact_fit_scenario

CLASSICAL_SCHEDULERS = ("random", "round-robin", "edf")
SEARCH_SCHEDULERS = ("greedy", "learned")
TRY_COUNTS = (1, 8, None)  # None is the scheduler's default
SEED_COUNT = 5  # for a search with several tries
EXACT_FIT_GROUP = "exact fit"  # whose scenarios have a headroom of at least 1 by construction
IN_RANGE_GROUPS = ("switching", "no switching", EXACT_FIT_GROUP)  # those within the training range
NEAR_BEST_RATIO = 0.98
BOUND_TOLERANCE = 1e-8


def generate_scenarios():
    """Return the scenarios by the name of their group."""
    long_windows_ms = (8, 10, 20)
    return {
        "switching": [random_scenario(seed, ues=(1, 100), switching=True) for seed in range(90)],
        "no switching": [random_scenario(seed, ues=(1, 100), switching=False) for seed in range(90, 180)],
        EXACT_FIT_GROUP: [generate_exact_fit_scenario(seed) for seed in range(40)],
        PAPER_GROUP: [load_scenario(name) for name in PAPER_SCENARIO_NAMES],
        "101-200 UEs": [random_scenario(seed, ues=(101, 200)) for seed in range(200, 215)],
        "8-20 ms": [
            random_scenario(seed, ues=(1, 100), window_ms=long_windows_ms[seed % len(long_windows_ms)])
            for seed in range(300, 315)
        ],
    }


def evaluate_schedulers(scenarios, model_paths):
    """Return the headrooms by [seed, scenario], for each pair of a scheduler and a number of tries.

    :param scenarios: The scenarios.
    :param model_paths: Models to evaluate besides the built-in schedulers.
    """
    configurations: list[tuple[str, int | None]] = [(scheduler, None) for scheduler in CLASSICAL_SCHEDULERS]
    configurations += [(scheduler, tries) for scheduler in (*SEARCH_SCHEDULERS, *model_paths) for tries in TRY_COUNTS]
    headrooms = {}
    for scheduler, tries in track(configurations, "Scheduling"):
        seed_count = 1 if tries == 1 or scheduler in CLASSICAL_SCHEDULERS else SEED_COUNT
        headrooms[scheduler, tries] = np.array(
            [compute_headrooms(scenarios, scheduler, tries=tries, seed=seed) for seed in range(seed_count)]
        )
    return headrooms


def print_relative_headrooms(headrooms, best_headrooms, group_masks):
    """Print each scheduler's headroom relative to the best known.

    :param headrooms: The result of `evaluate_schedulers`.
    :param best_headrooms: The best known headroom of each scenario.
    :param group_masks: For each group's name, a mask of its scenarios.
    """
    is_in_range = np.any([group_masks[group] for group in IN_RANGE_GROUPS], axis=0)
    rows = []
    for (scheduler, tries), scheduler_headrooms in headrooms.items():
        ratios = scheduler_headrooms / best_headrooms
        in_range_ratios = ratios[:, is_in_range]
        statistics = [
            in_range_ratios.mean(),
            np.mean(in_range_ratios >= NEAR_BEST_RATIO),
            in_range_ratios[0].min(),
            in_range_ratios.min(),
            *(ratios[:, mask].mean() for mask in group_masks.values()),
        ]
        rows.append([Path(scheduler).stem, tries, *(f"{value:.4f}" for value in statistics)])
    print_table(
        f"Fraction of the best known headroom; the first four statistics are over {is_in_range.sum()} cells",
        ["scheduler", "tries", "mean", f"at {NEAR_BEST_RATIO} or more", "worst, seed 0", "worst", *group_masks],
        rows,
    )


def print_optimality_gaps(gaps, group_masks):
    """Print how far `optimal` remains below its upper bound.

    :param gaps: The relative gap of each scenario.
    :param group_masks: For each group's name, a mask of its scenarios.
    """
    rows = []
    for group, mask in group_masks.items():
        group_gaps = gaps[mask]
        proven_count = int(np.sum(group_gaps == 0))
        rows.append((group, len(group_gaps), f"{group_gaps.mean():.2%}", f"{group_gaps.max():.2%}", proven_count))
    print_table("The gap between `optimal` and its bound", ["cells", "count", "mean", "worst", "proven optimal"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL.zip")
    arguments = parser.parse_args()
    scenarios_by_group = generate_scenarios()
    scenarios = [scenario for group_scenarios in scenarios_by_group.values() for scenario in group_scenarios]
    groups = np.array([group for group, group_scenarios in scenarios_by_group.items() for _ in group_scenarios])
    group_masks = {group: groups == group for group in scenarios_by_group}

    optimal_headrooms, upper_bounds = get_optima(scenarios_by_group)
    headrooms = evaluate_schedulers(scenarios, arguments.models)
    constructed_headrooms = np.where(group_masks[EXACT_FIT_GROUP], 1.0, 0.0)
    best_headrooms = np.vstack([optimal_headrooms, constructed_headrooms, *headrooms.values()]).max(axis=0)
    invalid_indices = np.flatnonzero(best_headrooms > upper_bounds * (1 + BOUND_TOLERANCE)).tolist()
    assert not invalid_indices, f"the best headroom exceeds the upper bound in the scenarios {invalid_indices}"

    print_relative_headrooms(headrooms, best_headrooms, group_masks)
    print_optimality_gaps(1 - optimal_headrooms / upper_bounds, group_masks)
    columns = {scheduler: headrooms[scheduler, None][0] for scheduler in SEARCH_SCHEDULERS}
    columns |= {"optimal": optimal_headrooms, "bound": upper_bounds}
    paper_columns = [column[group_masks[PAPER_GROUP]] for column in columns.values()]
    print_table(PAPER_GROUP, ["cell", *columns], zip(PAPER_SCENARIO_NAMES, *paper_columns, strict=True))


if __name__ == "__main__":
    main()
