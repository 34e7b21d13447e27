"""Compare models for NRQuota-v0 with `observation="ocudu"` with their baselines, all over srsran-qos.

    python scripts/evaluate_ocudu_models.py MODEL.zip ... [--cells 100] [--burst-scale 1] [--fixed-split 1 0 0]
    python scripts/evaluate_ocudu_models.py MODEL.zip ... --flood

The models must come from the zoo. The cells are those of the test split, and the fixed split is chosen on those of the
tune split, unless --fixed-split gives it. With --flood, one cell is flooded by each of its slices.
"""

import argparse

import gymnasium as gym
import numpy as np
from tqdm import tqdm

import sb3_nr
from sb3_nr.cli.output import print_table
from sb3_nr.envs.quota_baselines import FairSharesByDemand, FixedSplit
from sb3_nr.evaluation.statistics import estimate_mean
from sb3_nr.ran.policies import load_model_policy
from sb3_nr.scenario.qos_generator import SHIFTING_SLICES, generate_shifting_cell, override_keys

DURATION_S = 10
WARMUP_S = 1  # the first period, in which no policy has had a report
# Successive halving: each round adds this many cells, and keeps this many splits.
SEARCH_ROUNDS = ((3, 16), (6, 5), (16, 1))
FLOOD_SEEDS = 3
# The flooding slice offers about twice the cell's capacity.
FLOOD_UE_COUNT = 12
FLOOD_UE_MBPS = 8


def generate_cells(count, split, burst_scale):
    """Return random cells whose on and off times are multiplied by `burst_scale`."""

    def scale_bursts(sla):
        traffic = sla["traffic"]
        return sla | {
            "traffic": traffic | {key: burst_scale * traffic[key] for key in ("on_ms", "off_ms") & traffic.keys()}
        }

    return [override_keys(generate_shifting_cell(seed, split), {}, {}, {}, scale_bursts) for seed in range(count)]


def create_flooded_cell(flooding_slice):
    """Return a cell with steady traffic in each slice. The slice of that name, if any, floods it."""
    slas_and_rates = [
        ({"name": "interactive", "latency_ms": 50, "reliability": 0.95}, 4),
        ({"name": "video", "latency_ms": 150, "reliability": 0.95}, 5),
        ({"name": "broadband", "rate_mbps": 3}, 3),
    ]
    ues = []
    for sla, rate_mbps in slas_and_rates:
        is_flooding = sla["name"] == flooding_slice
        count = FLOOD_UE_COUNT if is_flooding else 2
        traffic = {"rate_mbps": FLOOD_UE_MBPS if is_flooding else rate_mbps}
        ues.append({"count": count, "channel": {"snr_db": 15}, "slices": [sla | {"traffic": traffic}]})
    return {"bandwidth_mhz": 20, "numerology": 0, "discard_late": True, "ues": ues}


def create_heuristic_scheduler(policy, period_ms=1000):
    """Return a scheduler whose quotas are set by `policy`, a baseline with continuous actions."""
    env_kwargs = {"observation": "ocudu", "continuous": True, "period_ms": period_ms}
    return sb3_nr.as_scheduler(policy, lambda scenario: gym.make("NRQuota-v0", scenario=scenario, **env_kwargs))


def simulate_cell(scenario, scheduler, seed):
    """Return the result of one run."""
    return sb3_nr.simulate(scenario, scheduler, duration_s=DURATION_S, warmup_s=WARMUP_S, seed=seed)


def score_cells(scenarios, scheduler, seeds):
    """Return the fractions of met SLAs and of late packets, by [cell, metric]. A seed is also its cell's index."""
    cells = (simulate_cell(scenarios[seed], scheduler, seed).cell for seed in seeds)
    return np.array([(cell["sla_met_share"], cell["late_share"] or 0.0) for cell in cells])


def find_best_split(burst_scale):
    """Return the one of the env's discrete splits that meets the most SLAs. Fewer late packets break a tie."""
    scenarios = generate_cells(sum(cell_count for cell_count, _ in SEARCH_ROUNDS), "tune", burst_scale)
    totals_by_split = {tuple(split): np.zeros(2) for split in gym.make("NRQuota-v0").unwrapped.splits.tolist()}
    seeds = range(0)
    for cell_count, kept_count in SEARCH_ROUNDS:
        seeds = range(seeds.stop, seeds.stop + cell_count)
        for split, totals in tqdm(totals_by_split.items(), "fixed splits"):
            totals += score_cells(scenarios, create_heuristic_scheduler(FixedSplit(split)), seeds).sum(axis=0)
        ranking = sorted(totals_by_split.items(), key=lambda item: (-round(item[1][0], 6), item[1][1]))
        totals_by_split = dict(ranking[:kept_count])
    return next(iter(totals_by_split))


def create_schedulers(model_paths):
    """Return the models, the shares by demand at each of their periods, and the scheduler without quotas, by name."""
    schedulers = {}
    for path in model_paths:
        period_ms = load_model_policy(path, generate_shifting_cell(0)).period_ms
        schedulers[f"{path}, {period_ms:g} ms"] = path
        schedulers[f"by demand, {period_ms:g} ms"] = create_heuristic_scheduler(FairSharesByDemand(), period_ms)
    return schedulers | {"none": create_heuristic_scheduler(FixedSplit([0, 0, 0]))}


def compare_on_random_cells(schedulers, cell_count, burst_scale, best_split):
    """Print the SLAs that each scheduler meets, with its paired differences from both baselines."""
    fixed_name = f"fixed, {best_split}"
    schedulers = schedulers | {fixed_name: create_heuristic_scheduler(FixedSplit(best_split))}
    scenarios = generate_cells(cell_count, "test", burst_scale)
    scores = {
        name: score_cells(scenarios, scheduler, tqdm(range(cell_count), name)) for name, scheduler in schedulers.items()
    }
    rows = []
    for name, values in scores.items():
        differences = (estimate_mean(values[:, 0] - scores[baseline][:, 0]) for baseline in ("none", fixed_name))
        sla_met = estimate_mean(values[:, 0])
        rows.append((name, f"{sla_met}", *(f"{value:+}" for value in differences), f"{values[:, 1].mean():.1%}"))
    print_table("Means with 95% intervals", ["quotas", "SLAs met", "against none", "against fixed", "late"], rows)


def compare_under_floods(schedulers):
    """Print how many SLAs of the other slices are met while each slice floods the cell."""
    flooding_slices = (None, *SHIFTING_SLICES)
    rows = []
    for name, scheduler in tqdm(schedulers.items()):
        row = [name]
        for flooding_slice in flooding_slices:
            results = (
                simulate_cell(create_flooded_cell(flooding_slice), scheduler, seed) for seed in range(FLOOD_SEEDS)
            )
            outcomes = [flow["met"] for result in results for flow in result.flows if flow["slice"] != flooding_slice]
            row.append(f"{sum(outcomes)} of {len(outcomes)}")
        rows.append(row)
    print_table(
        "SLAs met in the other slices", ["quotas", *(f"{name or 'no'} flood" for name in flooding_slices)], rows
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", metavar="MODEL.zip")
    parser.add_argument("--cells", type=int, default=100, help="the number of test cells")
    parser.add_argument("--burst-scale", type=float, default=1, help="a factor on the traffic's on and off times")
    parser.add_argument("--fixed-split", type=float, nargs=3, help="the result of an earlier search")
    parser.add_argument("--flood", action="store_true", help="test the isolation of the slices instead")
    arguments = parser.parse_args()
    schedulers = create_schedulers(arguments.models)
    if arguments.flood:
        compare_under_floods(schedulers)
    else:
        best_split = arguments.fixed_split or find_best_split(arguments.burst_scale)
        compare_on_random_cells(schedulers, arguments.cells, arguments.burst_scale, best_split)


if __name__ == "__main__":
    main()
