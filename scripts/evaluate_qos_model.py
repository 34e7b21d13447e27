"""Compare the capacity of `learned` with that of our rules and of the best published one, on unseen scenarios.

    python scripts/evaluate_qos_model.py [--cells 60] [--layouts 30] [--arrays 10] [--logs CQI.csv ...] [--ablate]

Each capacity is that of `sb3-nr capacity --by load --satisfied 0.9 --duration-s 1 --warmup-s 0.25 --seeds N`. The
published rule, its `target_bler`, its `frequency_reuse` and its grant length are chosen in hindsight for each scenario:
the settings are screened in single runs, and the capacity of the best two is searched.
"""

import argparse
import io
import itertools
import tempfile
import zipfile
from functools import cache, partial
from pathlib import Path

import numpy as np
from capacity_comparison import (
    DURATION_S,
    SATISFIED,
    WARMUP_S,
    Setting,
    generate_layouts,
    measure_setting,
    print_ratios,
    screen_published_settings,
)
from joblib import Memory, delayed
from qos_test_cells import SUBSETS, generate_cells, generate_out_of_range_cells, generate_recorded_cells

from sb3_nr import capacity, pretrained
from sb3_nr._jit.mlp import ZIP_MEMBER
from sb3_nr._utils.processes import create_worker_pool
from sb3_nr.schedulers.cell.decision_process.features import FEATURES
from sb3_nr.training.score_terms import append_units

FIRST_SEED = 2100
SINGLE_CELLS = "Single cells"
PUBLISHED = "the best published rule"
RULE = "coordinated"  # which is `tuned` in a single cell
SCREENING_LOADS = {False: 0.5, True: 1.0}  # the first to try, by whether the scenario is a layout

# An ablation adds units whose output outweighs the network's score. Each unit is (weights by feature, bias).
ABLATION_WEIGHT = 1000.0
MCS_MARGINS = {"normalized_margin": 1, "has_due_time": -2.0, "retx_fits": 1.2, "second_retx_fits": 0.8}
ABLATIONS = {
    # Due data first, and the least laxity among it. In a layout a score is a weight, which this would not be.
    "least laxity as the order": [({"laxity": 0.1, "is_expired": 0.5, "has_due_time": -1, "is_mcs": -10}, 1.0)],
    # The distance of `normalized_margin` from 2 without time for a retransmission, 0.8 with one, and otherwise 0
    "a fixed margin as the MCS": [
        ({name: sign * weight for name, weight in MCS_MARGINS.items()} | {"is_mcs": 10}, -10.0) for sign in (1, -1)
    ],
}


def save_ablated_model(model_path, units, output_path):
    """Copy a model's zip, with the sum of some ReLU `units` subtracted from the score of its compiled network."""
    with zipfile.ZipFile(model_path) as source, zipfile.ZipFile(output_path, "w") as output:
        network = dict(np.load(source.open(ZIP_MEMBER)))
        weights = np.array([[unit_weights.get(name, 0) for name in FEATURES] for unit_weights, _ in units])
        network = append_units(network, weights, np.array([bias for _, bias in units]), -ABLATION_WEIGHT)
        network_file = io.BytesIO()
        np.savez(network_file, **network)
        for name in source.namelist():
            output.writestr(name, network_file.getvalue() if name == ZIP_MEMBER else source.read(name))


def find_capacity(scenario, seed, seed_count, setting):
    return capacity(
        setting.configure_scenario(scenario),
        setting.scheduler,
        by="load",
        satisfied=SATISFIED,
        seed=seed,
        seeds=seed_count,
        duration_s=DURATION_S,
        warmup_s=WARMUP_S,
        workers=1,
    ).load


def find_published_capacity(scenario, seed, seed_count):
    """Return the capacity of the best published rule, and its setting."""
    load = SCREENING_LOADS[scenario.cell_count > 1]
    settings, _ = screen_published_settings(scenario, cache(partial(measure_setting, scenario, seed)), load)
    return max((find_capacity(scenario, seed, seed_count, setting), setting) for setting in settings)


def evaluate_scenario(scenario, seed, seed_count, schedulers, memory):
    """Return the capacity of each of the `schedulers` by name. That of PUBLISHED is cached in `memory`."""
    capacities = {}
    setting = ""
    for name, scheduler in schedulers.items():
        if name == PUBLISHED:
            capacities[name], setting = memory.cache(find_published_capacity)(scenario, seed, seed_count)
        else:
            capacities[name] = find_capacity(scenario, seed, seed_count, Setting(scheduler))
    slice_names = ", ".join(scenario.slice_names)
    print(f"seed {seed}, {scenario.cell_count} cells, {slice_names}: {capacities} {setting}", flush=True)
    return capacities


def print_group(group, scenarios, rows):
    """Print the capacity of `learned` over each other one in the `rows` of a group's `scenarios`, and that of RULE."""
    for name in list(rows[0])[1:]:
        capacities = np.array([[row["learned"], row[name]] for row in rows])
        print_ratios(f"{group}, learned over {name}", capacities)
        if group == SINGLE_CELLS and name == RULE:
            for subset, is_member in SUBSETS.items():
                print_ratios(f"    {subset}", capacities[[is_member(scenario) for scenario in scenarios]])
    if PUBLISHED in rows[0]:
        print_ratios(f"{group}, {RULE} over {PUBLISHED}", np.array([[row[RULE], row[PUBLISHED]] for row in rows]))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=pretrained("NRQoS-v0"), help="default: the model of `learned`")
    parser.add_argument("--cells", type=int, default=60, help="the number of single cells")
    parser.add_argument("--layouts", type=int, default=30, help="the number of layouts without arrays")
    parser.add_argument("--arrays", type=int, default=10, help="the number of layouts with 16 ports")
    parser.add_argument("--out-of-range", type=int, default=10, help="that of cells outside the training range")
    parser.add_argument("--recorded", type=int, default=10, help="that of cells that replay --logs")
    parser.add_argument("--logs", nargs="*", default=[], help="recorded CQI logs")
    parser.add_argument("--seeds", type=int, default=10, help="as for `sb3-nr capacity`")
    parser.add_argument("--ablate", action="store_true", help="in single cells, also replace the order or the MCS")
    parser.add_argument("--split", default="test", help="train, tune or test")
    parser.add_argument("--cache", help="a directory for the published rules; clear it when the simulator changes")
    parser.add_argument("--workers", type=int, default=-1, help="default: one per core")
    arguments = parser.parse_args()
    split = arguments.split
    # Each group's scenarios, their number, and whether the published rules are run on them
    groups = {
        SINGLE_CELLS: (generate_cells(FIRST_SEED, split), arguments.cells, True),
        "Layouts": (generate_layouts(FIRST_SEED, False, split), arguments.layouts, True),
        "Layouts with arrays": (generate_layouts(2 * FIRST_SEED, True, split), arguments.arrays, True),
        "Outside the training range": (
            generate_out_of_range_cells(3 * FIRST_SEED, split),
            arguments.out_of_range,
            False,
        ),
        "Recorded CQI": (
            generate_recorded_cells(4 * FIRST_SEED, split, arguments.logs),
            arguments.recorded if arguments.logs else 0,
            False,
        ),
    }
    memory = Memory(arguments.cache, verbose=0)
    with tempfile.TemporaryDirectory() as directory, create_worker_pool(arguments.workers) as parallel:
        for group, (generator, count, has_published) in groups.items():
            if count == 0:
                continue
            schedulers = {"learned": str(arguments.model), RULE: RULE} | ({PUBLISHED: None} if has_published else {})
            if arguments.ablate and group == SINGLE_CELLS:
                for index, (name, units) in enumerate(ABLATIONS.items()):
                    schedulers[name] = str(Path(directory, f"{index}.zip"))
                    save_ablated_model(arguments.model, units, schedulers[name])
            seeds, scenarios = zip(*itertools.islice(generator, count), strict=True)
            rows = parallel(
                delayed(evaluate_scenario)(scenario, seed, arguments.seeds, schedulers, memory)
                for seed, scenario in zip(seeds, scenarios, strict=True)
            )
            print_group(group, scenarios, rows)


if __name__ == "__main__":
    main()
