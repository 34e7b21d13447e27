"""Check `capacity` on random scenarios, every second of which is a layout, against a sweep on other seeds.

    python scripts/check_capacity.py [--split tune] [--first 0] [--count 30]

For each scenario it searches from two counts in the file, measures the answer again, and sweeps downwards from an
overloaded count until one passes. The sweep applies the definition in docs/capacity.md directly, with no margin on the
SLAs and none of the search's statistics. Its own sample can mislead it, so a sweep that ends outside the answer's
interval is repeated with more runs, and with long runs that show a slight overload.
It all takes about 25 minutes on one core. The exit status is 1 if a check fails.
"""

import argparse
import math
import sys
import time
from functools import cache

import numpy as np

from sb3_nr import capacity, load_scenario, simulate
from sb3_nr.evaluation.measured_run import start_measured_run
from sb3_nr.evaluation.run_length import resolve_run_length
from sb3_nr.scenario.sampling import SPLITS, get_split_index, sample_choice, sample_keys

SATISFIED = 0.95
DURATION_S = 0.6
FILE_COUNTS = (1, 90)
FRESH_SEED = 10_000  # the first one. `capacity` starts at 0

SCREENING_FLOW_COUNT = 100  # of the varied entry
MIN_LAYOUT_SCREENING_RUN_COUNT = 5  # so that one rare drop that overloads a cell does not reject a count
MAX_SCREENING_MISS_FRACTION = 0.25  # of those, with which the sweep goes on to a lower count
# A count is then measured in stages, each with the flows of the smallest slice and a factor on the allowed misses. It
# fails early with that factor, and from the second stage on it passes early with its inverse.
STAGES = ((100, 3), (200, 2), (400, 1.6), (1200, 1.2), (3000, 1))
# Flows of one run miss together, so a run counts as no more than this many.
FLOWS_PER_SAMPLE = 12
LAYOUT_FLOWS_PER_SAMPLE = 6
MAX_FIRST_SWEEP_RUN_COUNT = 60
MAX_RUN_COUNT = 200
LONG_RUN_COUNT = 5
LONG_DURATION_S = 10
OVERLOAD_MISS_FRACTION = 0.5
MAX_SAFE_DELAY_RATIO = 0.5  # of the deadline
# Both steps are relative. Every count up to MAX_FINE_COUNT is tested, and higher ones finely only near one that passes.
SWEEP_STEP = 0.05
COARSE_SWEEP_STEP = 0.15
MAX_FINE_COUNT = 20

SERVICES = {
    "video": {"latency_ms": 30, "reliability": 0.9, "traffic": {"rate_mbps": 0.6, "pattern": "xr"}},
    "data": {"latency_ms": 20, "reliability": 0.95, "traffic": {"rate_mbps": 0.6, "packet_bytes": 400}},
    "voice": {"latency_ms": 60, "traffic": {"period_ms": 20, "packet_bytes": 700}},
    "control": {"latency_ms": 20, "reliability": 0.999, "traffic": {"period_ms": 8, "packet_bytes": 400}},
    "camera": {
        "direction": "up",
        "latency_ms": 50,
        "reliability": 0.9,
        "traffic": {"rate_mbps": 0.3, "pattern": "xr"},
    },
}
LAYOUTS = (
    {"model": "umi", "sites": 1, "sectors": 1, "high_loss_share": 0.2, "carrier_ghz": 3.5},
    {"model": "umi", "sites": 1, "indoor_share": 0.3, "carrier_ghz": 3.5},
    {"model": "uma", "sites": 1, "site_distance_m": 300, "high_loss_share": 0, "carrier_ghz": 2},
    {"model": "inh", "sites": 2, "sectors": 1},
    {"model": "inf-sh", "sites": 2},
)


def generate_scenario(index, split):
    """Return a small scenario whose first entry of `ues` has no count, the key for that count, and a scheduler.

    :param index: Determines the scenario. An odd one gives a layout.
    :param split: One of SPLITS.
    """
    rng = np.random.default_rng([get_split_index(split), index])
    scenario = sample_keys(rng, {"bandwidth_mhz": (5, 10), "numerology": (0,), "tdd": (None, None, "DDSU")})
    groups = []
    for name in rng.choice(list(SERVICES), sample_choice(rng, (1, 1, 2)), replace=False).tolist():
        channel = {"doppler_hz": sample_choice(rng, (5, 10, 30))}
        if index % 2 == 0:
            channel["snr_db"] = round(rng.uniform(6, 20))
        groups.append({"name": name, "channel": channel, "slices": [SERVICES[name] | {"name": name}]})
    for group in groups[1:]:
        group["count"] = 4
    count_key = "count"
    if index % 2:
        scenario["layout"] = sample_choice(rng, LAYOUTS)
        count_key = sample_choice(rng, ("count", "count_per_cell"))
    return scenario | {"ues": groups}, count_key, sample_choice(rng, ("pf", "edf", "m-lwdf", "tuned", "learned"))


def simulate_flows(scenario, scheduler, seed):
    """Return by slice an array with a column for each flow: whether it is met, and the packets of each half."""
    length = resolve_run_length(scenario, DURATION_S)
    with start_measured_run(scenario, scheduler, {}, seed, 1.0, length) as run:
        run.run_until(DURATION_S / 2)
        first = run.engine.compute_metrics()
        run.run_until(DURATION_S)
        final = run.engine.compute_metrics()
    columns = np.array(
        [
            final.is_sla_met,
            first.late_fractions,
            first.queues["delay_max_ms"] / first.flow_states["latency_ms"],
            final.late_packets - first.late_packets,
            (final.evaluated_packets - first.evaluated_packets) * final.allowed_late_fraction,
            final.evaluated_packets * final.allowed_late_fraction < 3,
        ]
    )
    return {name: columns[:, flows[final.is_evaluated[flows]]] for name, flows in final.flow_indices_by_slice.items()}


def compute_violation(runs, factor=1):
    """Return the worst slice's missed flows or pooled late packets over `factor` times those allowed."""
    violations = []
    allowed_fraction = factor * (1 - SATISFIED)
    for name in runs[0]:
        columns = np.hstack([run[name] for run in runs])
        is_met, first_late_fractions, first_delay_ratios, late_packets, allowed_packets, is_sparse = columns
        if is_sparse.mean() > 1 - SATISFIED:
            is_at_risk = (first_late_fractions > 0) | (first_delay_ratios > MAX_SAFE_DELAY_RATIO)
            left_out_count = min(int(allowed_fraction * len(is_met)), np.count_nonzero(is_at_risk))
            counted_flows = np.lexsort((-first_delay_ratios, -first_late_fractions))[left_out_count:]
            violations.append(late_packets[counted_flows].sum() / allowed_packets[counted_flows].sum() / factor)
        else:
            violations.append((1 - is_met.mean()) / allowed_fraction)
    return max(violations)


def is_overloaded(scenario, scheduler):
    """Return whether long runs miss more than MAX_SCREENING_MISS_FRACTION of the flows."""
    seeds = range(FRESH_SEED, FRESH_SEED + LONG_RUN_COUNT)
    runs = [simulate(scenario, scheduler, seed=seed, duration_s=LONG_DURATION_S) for seed in seeds]
    return 1 - np.mean([run.cell["sla_met_share"] for run in runs]) > MAX_SCREENING_MISS_FRACTION


def check_scenario(index, split):
    """Print and return whether the answer ignores the file's count, holds on fresh seeds, and agrees with the sweep.

    :param index: For `generate_scenario`.
    :param split: For `generate_scenario`.
    """
    document, count_key, scheduler = generate_scenario(index, split)
    results = []
    start_s = time.process_time()
    for file_count in FILE_COUNTS:
        document["ues"][0][count_key] = file_count
        results.append(capacity(document, scheduler, group=0, satisfied=SATISFIED, duration_s=DURATION_S, workers=1))
    search_s = (time.process_time() - start_s) / len(results)
    result = results[0]
    scenario = load_scenario(document)
    ues_per_step = scenario.cell_count if count_key == "count_per_cell" else 1

    min_screening_run_count = MIN_LAYOUT_SCREENING_RUN_COUNT if scenario.layout else 1
    max_flows_per_run = LAYOUT_FLOWS_PER_SAMPLE if scenario.layout else FLOWS_PER_SAMPLE

    @cache
    def get_run(count, seed):
        return simulate_flows(scenario.with_count(0, count), scheduler, seed)

    def get_runs(count, run_count):
        return [get_run(count, FRESH_SEED + run_index) for run_index in range(math.ceil(run_count))]

    def compute_miss_fraction(count):
        runs = get_runs(count, max(SCREENING_FLOW_COUNT / (count * ues_per_step), min_screening_run_count))
        return 1 - np.hstack([run[document["ues"][0]["name"]][0] for run in runs]).mean()

    def measure_count(count, max_run_count):
        flows_per_run = min(count * ues_per_step, max_flows_per_run, *(group["count"] for group in document["ues"][1:]))
        for stage_index, (flow_count, factor) in enumerate(STAGES):
            runs = get_runs(count, min(flow_count / flows_per_run, max_run_count))
            if compute_violation(runs, factor) > 1 or (stage_index and compute_violation(runs, 1 / factor) <= 1):
                break
        return runs

    @cache
    def is_passing(count, max_run_count):
        return (
            compute_miss_fraction(count) <= MAX_SCREENING_MISS_FRACTION
            and compute_violation(measure_count(count, max_run_count)) <= 1
            and not (max_run_count == MAX_RUN_COUNT and is_overloaded(scenario.with_count(0, count), scheduler))
        )

    def sweep_counts(max_run_count):
        failing_count = 8
        while compute_miss_fraction(failing_count) < OVERLOAD_MISS_FRACTION:
            failing_count *= 2
        while (count := math.floor(failing_count * (1 - COARSE_SWEEP_STEP))) > MAX_FINE_COUNT:
            if is_passing(count, max_run_count):
                break
            failing_count = count
        while (count := math.floor(failing_count * (1 - SWEEP_STEP))) and not is_passing(count, max_run_count):
            failing_count = count
        return count * ues_per_step, (failing_count - 1) * ues_per_step

    low, high = result.interval
    for max_run_count in (MAX_FIRST_SWEEP_RUN_COUNT, MAX_RUN_COUNT):
        swept_low, swept_high = sweep_counts(max_run_count)
        if is_covered := low <= swept_high and swept_low <= high:
            break

    fresh_violation = 0
    if result.count:
        fresh_violation = compute_violation(measure_count(result.count // ues_per_step, MAX_RUN_COUNT))
    checks = (results[0] == results[1], bool(fresh_violation <= 1), is_covered)
    print(
        f"{index}: {scheduler}, {result.describe_value()} in {search_s:.1f} s; sweep {swept_low} to {swept_high} on up "
        f"to {max_run_count} runs; misses over those allowed on fresh seeds {fresh_violation:.2f}; "
        f"{result.limit}; checks {checks}",
        flush=True,
    )
    return checks


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--split", choices=SPLITS, default="test")
    parser.add_argument("--first", type=int, default=0, help="the index of the first scenario")
    parser.add_argument("--count", type=int, default=30)
    options = parser.parse_args()
    checks = [check_scenario(index, options.split) for index in range(options.first, options.first + options.count)]
    same_count, holding_count, covered_count = np.sum(checks, axis=0)
    print(
        f"Of {len(checks)} answers, {same_count} are the same from both counts, {holding_count} hold on fresh seeds, "
        f"and {covered_count} have the sweep's capacity within their interval."
    )
    sys.exit(not np.all(checks))


if __name__ == "__main__":
    main()
