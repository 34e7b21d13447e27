"""Train MaskedDQN on NRSlice-v0 with the zoo's defaults for several seeds, and evaluate each model on unseen cells.

    python scripts/evaluate_slice_training.py [DIRECTORY] [--scenarios 72] [--seeds 10]

With the defaults, it takes about an hour on one core. The models and the capacities are kept in DIRECTORY
(`results/slice-training`), so an interrupted or a larger run resumes. Delete it after a change to the code.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
from rich.progress import track
from scipy.stats import bootstrap
from slicing_reference import PAPER_GROUP, PAPER_SCENARIO_NAMES, compute_headrooms, get_optima
from window_capacities import (
    LOADS,
    NO_CAPACITY,
    SINGLE_TARGET_SETTINGS,
    SLICE_TARGET_SETTINGS,
    find_best_baseline_index,
    find_load_index,
)

import sb3_nr
from sb3_nr.cli.output import print_table
from sb3_nr.scenario.fading_generator import generate_fading_cell

TRAINING_COMMAND = "-m rl_zoo3.train --algo maskeddqn --env NRSlice-v0"
MODEL_PATH = "logs/maskeddqn/NRSlice-v0_1/NRSlice-v0.zip"
EPISODE_SCENARIO_NAMES = ("training-cell", "paper-1", "paper-2")


def load_or_compute(path, compute):
    """Return the JSON value in a file, which is first written if it does not exist.

    :param path: The file.
    :param compute: Returns the value.
    """
    if not path.is_file():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(compute()))
    return json.loads(path.read_text())


def train_model(seed, directory):
    """Train a model, and return the CPU time of the command in seconds.

    :param seed: The training seed.
    :param directory: The command's working directory, under which it saves the model as MODEL_PATH.
    """
    start = os.times()
    command = [sys.executable, *TRAINING_COMMAND.split(), "--seed", str(seed)]
    subprocess.run(command, cwd=directory, stdout=subprocess.DEVNULL, check=True)
    end = os.times()
    return end.children_user + end.children_system - start.children_user - start.children_system


def measure_baselines(cell_seed, directory):
    """Return the load indices of the better baseline at its best single target, and at its best target for each slice.

    :param cell_seed: The cell's seed.
    :param directory: The directory of the results.
    """

    def search_loads():
        cell = generate_fading_cell(cell_seed)
        single_index = find_best_baseline_index(cell, SINGLE_TARGET_SETTINGS)
        return single_index, find_best_baseline_index(cell, SLICE_TARGET_SETTINGS, single_index)

    return load_or_compute(directory / "baselines" / f"{cell_seed}.json", search_loads)


def measure_model(cell_seed, model_directory, start_index):
    """Return the index of the load that a model carries, with the cell's default OLLA settings.

    :param cell_seed: The cell's seed.
    :param model_directory: The working directory of its training.
    :param start_index: The first load to test.
    """
    return load_or_compute(
        model_directory / f"{cell_seed}.json",
        lambda: find_load_index(generate_fading_cell(cell_seed), model_directory / MODEL_PATH, start_index),
    )


def is_episode_successful(model, scenario):
    """Return whether a model meets every SLA in the env with its default options, which allocates no leftover PRBs.

    :param model: The model.
    :param scenario: The env's scenario.
    """
    env = gym.make("NRSlice-v0", scenario=scenario, strict=True)
    observation, info = env.reset()
    while "is_success" not in info:
        action, _ = model.predict(observation, deterministic=True)
        observation, _, _, _, info = env.step(action)
    return info["is_success"]


def divide_totals(model_loads, baseline_loads, axis=-1):
    """Return the model's total capacity, divided by the baseline's.

    :param model_loads: The model's capacity in each cell.
    :param baseline_loads: The baseline's.
    :param axis: The axis of the cells.
    """
    return model_loads.sum(axis) / baseline_loads.sum(axis)


def compare_capacities(model_indices, baseline_indices):
    """Format the ratio of the total capacities, its median and the cells' outcomes, where the baseline has a capacity.

    The ratio has a 95% interval, by a bootstrap over the cells.

    :param model_indices: The model's load index in each cell.
    :param baseline_indices: The baseline's.
    """
    loads = np.append(LOADS, 0.0)  # so that NO_CAPACITY indexes a load of 0
    has_capacity = baseline_indices != NO_CAPACITY
    model_loads = loads[model_indices[has_capacity]]
    baseline_loads = loads[baseline_indices[has_capacity]]
    ratios = model_loads / baseline_loads
    outcomes = f"{np.sum(ratios > 1)} / {np.sum(ratios == 1)} / {np.sum(ratios < 1)}"
    low, high = bootstrap((model_loads, baseline_loads), divide_totals, paired=True, rng=0).confidence_interval
    total_ratio = divide_totals(model_loads, baseline_loads)
    return f"{total_ratio:.2f} ({low:.2f} to {high:.2f})", f"{np.median(ratios):.2f}", outcomes


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", nargs="?", type=Path, default="results/slice-training", metavar="DIRECTORY")
    parser.add_argument("--scenarios", type=int, default=72, help="the number of test scenarios")
    parser.add_argument("--seeds", type=int, default=10, help="the number of training seeds")
    arguments = parser.parse_args()
    directory = arguments.directory
    cell_seeds = range(arguments.scenarios)  # of the split `test`
    baseline_indices = np.array(
        [measure_baselines(seed, directory) for seed in track(cell_seeds, "Measuring the baselines")]
    ).T
    optimal_headrooms, _ = get_optima({PAPER_GROUP: PAPER_SCENARIO_NAMES})
    best_headrooms = np.maximum(compute_headrooms(PAPER_SCENARIO_NAMES, "learned"), optimal_headrooms)

    capacity_rows = []
    other_rows = []
    indices = np.full(len(cell_seeds), len(LOADS) * 2 // 3)
    for seed in track(range(arguments.seeds), "Training and evaluating"):
        model_directory = directory / f"seed-{seed}"
        cpu_s = load_or_compute(model_directory / "cpu.json", lambda: train_model(seed, model_directory))  # noqa: B023
        starts = zip(cell_seeds, indices.tolist(), strict=True)
        indices = np.array([measure_model(cell_seed, model_directory, max(start, 0)) for cell_seed, start in starts])
        comparisons = [text for baseline in baseline_indices for text in compare_capacities(indices, baseline)]
        capacity_rows.append((seed, *comparisons, int(np.sum(indices == NO_CAPACITY))))

        model = sb3_nr.MaskedDQN.load(model_directory / MODEL_PATH)
        headroom = np.mean(compute_headrooms(PAPER_SCENARIO_NAMES, model_directory / MODEL_PATH) / best_headrooms)
        success_count = sum(is_episode_successful(model, name) for name in EPISODE_SCENARIO_NAMES)
        other_rows.append((seed, f"{headroom:.4f}", f"{success_count} of {len(EPISODE_SCENARIO_NAMES)}", round(cpu_s)))

    single_count, slice_count = np.sum(baseline_indices == NO_CAPACITY, axis=1)
    columns = ["median", "above / equal / below"]
    print_table(
        f"Capacity over that of the better baseline, in {len(cell_seeds)} cells. Left out: {single_count} in which "
        f"it has none with a single target, and {slice_count} with a target for each slice",
        ["seed", "single target", *columns, "slice targets", *columns, "cells without capacity"],
        capacity_rows,
    )
    print_table(
        "Mean headroom on the paper's cells, relative to the higher of those of `learned` and `optimal`",
        ["seed", "headroom", "successful single windows", "CPU time (s)"],
        other_rows,
    )


if __name__ == "__main__":
    main()
