"""Check that twice the warm-up moves no result of a shipped scenario beyond its confidence interval.

    python scripts/check_warmup.py [SCENARIO ...] [--scheduler NAME ...] [--duration-s T] [--max-sites N]

A metric is an outlier if its mean with the longer warm-up lies outside its 95% interval on 10 seeds. Two runs of one
seed diverge, so chance alone makes up to one metric in seven an outlier. Each outlier is therefore measured again on
fresh seeds. The exit status is 1 if one persists, unless it is a delay or a late share of an overloaded flow.
"""

import argparse
import math
import sys
from collections import Counter
from itertools import product

import pandas as pd
import yaml
from joblib import delayed

import sb3_nr
from sb3_nr._utils.processes import create_worker_pool
from sb3_nr.evaluation.comparison_results import METRICS
from sb3_nr.evaluation.run_length import resolve_run_length
from sb3_nr.evaluation.statistics import estimate_mean
from sb3_nr.scenario.loader import list_shipped_scenarios, read_shipped_scenario
from sb3_nr.schedulers.registry import get_scheduler_kind

SCHEDULERS = ("pf", "edf", "learned")
CHECKED_METRICS = (*METRICS, "block_error_rate", "prb_share")
SEED_COUNT = 10  # the default of `compare`
MAX_REPEAT_COUNT = 3  # each on SEED_COUNT fresh seeds
# A metric that is the same on every seed has an interval of width 0. It may move by this fraction of its value.
MIN_RELATIVE_HALF_WIDTH = 0.001
MIN_SERVED_FRACTION = 0.98  # of the traffic that a flow offers on all seeds. With less, it is overloaded


def measure_run(scenario, scheduler, seed, duration_s, warmup_s):
    """Return the metrics of all flows and of each slice by name, and the rows of the flows."""
    result = sb3_nr.simulate(scenario, scheduler, seed=seed, duration_s=duration_s, warmup_s=warmup_s)
    rows = {"all": result.cell}
    if len(result.slices) > 1:
        rows |= {row["slice"]: row for row in result.slices}
    metrics = {f"{name}: {key}": row.get(key) for name, row in rows.items() for key in CHECKED_METRICS}
    return metrics, result.flows


def is_growing(metric, runs):
    """Return whether a metric is a delay or a late share that includes an overloaded flow, and so cannot settle."""
    name, key = metric.split(": ")
    flows = pd.concat(pd.DataFrame(flow_rows) for _, flow_rows in runs)
    if name != "all":
        flows = flows[flows["slice"] == name]
    rates = flows[["offered_mbps", "throughput_mbps"]].groupby(level=0).sum()
    is_overloaded = (rates["throughput_mbps"] < MIN_SERVED_FRACTION * rates["offered_mbps"]).any()
    return is_overloaded and ("delay" in key or "late" in key)


def compute_half_width(values):
    """Return the half-width that the interval of SEED_COUNT of these values would have."""
    half_width = (estimate_mean(values).half_width or 0) * math.sqrt(len(values) / SEED_COUNT)
    return max(half_width, MIN_RELATIVE_HALF_WIDTH * abs(values.mean()))


def check_scheduler(name, scenario, scheduler, duration_s, parallel):
    """Print the metrics that persist as outliers, and count the metrics by outcome.

    :param name: The scenario's name.
    :param scenario: The scenario.
    :param scheduler: A built-in name.
    :param duration_s: The measured time, or None for the default.
    :param parallel: Runs the simulations.
    """
    length = resolve_run_length(scenario, duration_s)
    runs_by_factor = {1: [], 2: []}

    def add_seeds():
        tables = []
        for factor, runs in runs_by_factor.items():
            runs += parallel(
                delayed(measure_run)(scenario, scheduler, seed, length.duration_s, factor * length.warmup_s)
                for seed in range(len(runs), len(runs) + SEED_COUNT)
            )
            tables.append(pd.DataFrame([metrics for metrics, _ in runs], dtype=float).dropna(axis=1, how="all"))
        return tables

    def select_outliers(metrics, first_seed):
        shifts = longer[first_seed:].mean() - default[first_seed:].mean()
        return [metric for metric in metrics if abs(shifts[metric]) > compute_half_width(default[metric].dropna())]

    default, longer = add_seeds()
    outliers = select_outliers(default.columns, first_seed=0)
    counts = Counter(metrics=len(default.columns), outliers=len(outliers))
    outliers = [metric for metric in outliers if not is_growing(metric, runs_by_factor[1])]
    counts["overloaded"] = counts["outliers"] - len(outliers)
    for _ in range(MAX_REPEAT_COUNT):
        if outliers:
            default, longer = add_seeds()
            outliers = select_outliers(outliers, first_seed=SEED_COUNT)
    counts["persistent"] = len(outliers)

    print(f"{name}, {scheduler}, {len(default)} seeds: {dict(+counts)}", flush=True)
    for metric in outliers:
        half_width = compute_half_width(default[metric].dropna())
        print(f"    {metric}: {default[metric].mean():.4g} ± {half_width:.2g} becomes {longer[metric].mean():.4g}")
    return counts


def load_reduced_scenario(name, max_sites):
    """Load a shipped scenario, with at most `max_sites` sites unless that is None."""
    scenario = sb3_nr.load_scenario(name)
    if not (max_sites and scenario.layout):
        return scenario
    document = yaml.safe_load(read_shipped_scenario(name))
    document["layout"]["sites"] = min(scenario.layout.deployment.sites, max_sites)
    return sb3_nr.load_scenario(document)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scenarios", nargs="*", metavar="SCENARIO", help="default: all shipped scenarios")
    parser.add_argument("--scheduler", action="append", help=f"a built-in name; default: {', '.join(SCHEDULERS)}")
    parser.add_argument("--duration-s", type=float, help="the measured time of each run; default: as in simulate")
    parser.add_argument("--max-sites", type=int, help="reduce each layout to this many sites")
    parser.add_argument("--workers", type=int, default=-1, help="the number of CPU cores to use; default: all")
    arguments = parser.parse_args()

    counts = Counter()
    with create_worker_pool(arguments.workers) as parallel:
        names = arguments.scenarios or list_shipped_scenarios()
        for name, scheduler in product(names, arguments.scheduler or SCHEDULERS):
            scenario = load_reduced_scenario(name, arguments.max_sites)
            if scheduler in get_scheduler_kind(scenario).builtin:
                counts += check_scheduler(name, scenario, scheduler, arguments.duration_s, parallel)
    print(
        f"Of {counts['metrics']} metrics, {counts['outliers']} are outliers on the first seeds. Of those, "
        f"{counts['overloaded']} grow with an overloaded flow, and {counts['persistent']} others persist."
    )
    sys.exit(counts["persistent"] > 0)


if __name__ == "__main__":
    main()
