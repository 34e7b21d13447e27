"""Check that `learned` is safe as a default: what it does to SLAs in overload, and to best-effort traffic.

    python scripts/evaluate_qos_overload.py [--model MODEL.zip] [--count 30] [--split test]

Each scenario is a single cell that is simulated once under each scheduler, with the same seed.
"""

import argparse

import numpy as np
from tqdm import tqdm

from sb3_nr import simulate
from sb3_nr.cli.output import print_table
from sb3_nr.evaluation.statistics import estimate_mean
from sb3_nr.scenario.cell_generator import generate_cell, generate_perturbed_cell
from sb3_nr.scenario.qos_generator import random_qos_cell

FIRST_SEED = 3100
DURATION_S = 1.0
OVERLOAD = 1.3  # the fraction of the carrier that the traffic would need at the UEs' mean SNRs
MODERATE_LOAD = 0.5
BEST_EFFORT_OVERLOAD_FACTOR = 1.5  # on the traffic of a busy cell without SLAs


def measure_met_share(scheduler, seed, split):
    scenario = random_qos_cell(seed, split, loads=(OVERLOAD, OVERLOAD))
    return simulate(scenario, scheduler, seed=seed, duration_s=DURATION_S).cell["sla_met_share"]


def measure_best_effort_mbps(scheduler, seed, split):
    """Return the throughput of the full buffers beside SLAs, or NaN if the scenario has none."""
    scenario = random_qos_cell(seed, split, loads=(MODERATE_LOAD, MODERATE_LOAD))
    if scenario.ues[-1].name != "best-effort":
        return np.nan
    return simulate(scenario, scheduler, seed=seed, duration_s=DURATION_S).slices[-1]["throughput_mbps"]


def measure_p99_delay_ms(scheduler, seed, split):
    scenario = (generate_perturbed_cell if seed % 2 else generate_cell)(seed, split)
    result = simulate(scenario, scheduler, seed=seed, load=BEST_EFFORT_OVERLOAD_FACTOR, duration_s=DURATION_S)
    return result.cell["packet_delay_p99_ms"]


# The measurement, the baseline, and whether the two are compared by their ratio or else by their difference
COMPARISONS = {
    "share of SLAs met in overload": (measure_met_share, "tuned", False),
    "best-effort throughput beside SLAs": (measure_best_effort_mbps, "tuned", True),
    "p99 delay in overload without SLAs": (measure_p99_delay_ms, "m-lwdf", True),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="learned")
    parser.add_argument("--count", type=int, default=30, help="of scenarios in each comparison")
    parser.add_argument("--split", default="test", help="train, tune or test")
    arguments = parser.parse_args()
    rows = []
    for label, (measure, baseline, is_ratio) in COMPARISONS.items():
        seeds = tqdm(range(FIRST_SEED, FIRST_SEED + arguments.count), label)
        pairs = [[measure(name, seed, arguments.split) for name in (arguments.model, baseline)] for seed in seeds]
        pairs = np.array(pairs, float)
        pairs = pairs[~np.isnan(pairs).any(axis=1)]
        differences = np.subtract(*(np.log(pairs) if is_ratio else pairs).T)
        estimate = estimate_mean(differences)
        statistics = np.array([estimate.mean, *estimate.interval, differences.min(), differences.max()])
        statistics = np.exp(statistics) if is_ratio else statistics
        rows.append((label, f"{'over' if is_ratio else 'minus'} {baseline}", len(pairs), *statistics.round(3)))
    print_table(None, ["metric", "comparison", "scenarios", "mean", "95% from", "to", "minimum", "maximum"], rows)


if __name__ == "__main__":
    main()
