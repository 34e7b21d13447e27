"""Time the scheduling of one window: in Python, through the envs and the commands, and against HiGHS.

    python benchmarks/time_window_scheduling.py [latency] [scaling] [interfaces] [solver]

Without arguments, it runs all four sections.
"""

import argparse
import time

import gymnasium as gym
import numpy as np
from timing import CommandRun, measure_peak_mb

import sb3_nr
from sb3_nr.cli.output import print_table
from sb3_nr.slicing.grid import Grid
from sb3_nr.slicing.grid.allocator import place_transport_blocks
from sb3_nr.slicing.optimum.program import WindowProgram

SCHEDULERS = ("greedy", "learned")
PAPER_SCENARIOS = {f"paper-{number}": sb3_nr.load_scenario(f"paper-{number}") for number in range(1, 9)}
RELATIVE_LOADS = (0.6, 0.9, 1.0, 1.03, 1.5, 4)  # in units of a cell's headroom
P99_SAMPLE_COUNT = 300
MEDIAN_SAMPLE_COUNT = 30
SCALING_UE_COUNTS = (120, 500, 2000)
SOLVER_UE_COUNTS = (3, 10, 30, 100)
SOLVER_TIME_LIMIT_S = 3
ENV_IDS = ("CartPole-v1", "NRSlice-v0", "NRSlicePaper-v0", "NRSliceCandidates-v0")
ENV_WARMUP_STEPS = 100
ENV_STEP_COUNT = 30_000
COMMANDS = ("schedule paper-4", "headroom paper-4")
COMMAND_SAMPLE_COUNT = 5


def build_two_slice_cell(ue_count, bandwidth_mhz, window_ms=1, numerology_switching=True):
    """Return a cell in which every UE has a broadband flow and a low-latency flow.

    :param ue_count: The number of UEs, which are split evenly among ten MCSs.
    :param bandwidth_mhz: The carrier's bandwidth. The broadband flows require 2 bit/s/Hz in total.
    :param window_ms: The window's duration.
    :param numerology_switching: The scenario key of that name.
    """
    slices = [
        {"rate_mbps": 2 * bandwidth_mhz / ue_count, "latency_ms": 20},
        {"rate_mbps": 0.05, "latency_ms": window_ms / 2},
    ]
    mcs_indices = range(9, 29, 2)
    return sb3_nr.load_scenario(
        {
            "bandwidth_mhz": bandwidth_mhz,
            "window_ms": window_ms,
            "numerologies": [0, 1, 2, 3],
            "numerology_switching": numerology_switching,
            "ues": [{"count": ue_count // len(mcs_indices), "mcs": mcs, "slices": slices} for mcs in mcs_indices],
        }
    )


def measure_schedule_ms(scenario, scheduler, seeds, **options):
    """Return the wall-clock time of `schedule` for each seed, after one call that is not timed.

    :param scenario: The scenario.
    :param scheduler: The scheduler's name.
    :param seeds: The seed of each call.
    :param options: The other arguments of `schedule`.
    """
    sb3_nr.schedule(scenario, scheduler, **options)
    times_ms = []
    for seed in seeds:
        start_s = time.perf_counter()
        sb3_nr.schedule(scenario, scheduler, seed=seed, **options)
        times_ms.append(1000 * (time.perf_counter() - start_s))
    return times_ms


def time_latency():
    """Print the median and the 99th percentile of the time to schedule a window."""
    scenarios = PAPER_SCENARIOS | {
        "100 UEs, 100 MHz": build_two_slice_cell(100, 100),
        "100 UEs, 100 MHz, no switching": build_two_slice_cell(100, 100, numerology_switching=False),
        "100 UEs, 400 MHz": build_two_slice_cell(100, 400),
    }
    rows = []
    for name, scenario in scenarios.items():
        headroom = sb3_nr.headroom(scenario).headroom
        loaded_scenarios = [scenario.scale_load(headroom * load) for load in RELATIVE_LOADS]
        row = [name, scenario.window_ms]
        for scheduler in SCHEDULERS:
            times_ms = [measure_schedule_ms(loaded, scheduler, range(P99_SAMPLE_COUNT)) for loaded in loaded_scenarios]
            percentiles_by_load = np.percentile(times_ms, (50, 99), axis=1)
            row.extend(percentiles_by_load.max(axis=1))
        rows.append(row)
    headers = ["cell", "window", "greedy median", "greedy p99", "learned median", "learned p99"]
    print_table("schedule(), in ms, at the slowest of six loads from 0.6 to 4 times the headroom", headers, rows)


def time_scaling():
    """Print how the time and the memory grow with the number of flows."""
    seeds = range(MEDIAN_SAMPLE_COUNT)
    rows = []
    for ue_count in SCALING_UE_COUNTS:
        scenario = build_two_slice_cell(ue_count, 400, window_ms=4)
        one_pass_ms = np.median(measure_schedule_ms(scenario, "greedy", seeds, tries=1))
        peak_mb = measure_peak_mb(sb3_nr.schedule, scenario, "greedy")
        medians_ms = [np.median(measure_schedule_ms(scenario, scheduler, seeds)) for scheduler in SCHEDULERS]
        rows.append((len(scenario.flows), one_pass_ms, *medians_ms, peak_mb))
    print_table("400 MHz, 4 ms", ["flows", "one pass (ms)", "greedy (ms)", "learned (ms)", "peak MB"], rows)


def measure_solver_s(scenario):
    """Return the time in which the faster of the relaxed and the exact program meets every SLA, or infinity.

    Building the programs is not timed.
    """
    best_s = np.inf
    for exact in (False, True):
        grid = Grid(scenario)
        program = WindowProgram(grid.state, grid.state.flows["required_bits"], exact)
        start_s = time.perf_counter()
        solution = program.maximize_met_count(len(scenario.flows), min(best_s, SOLVER_TIME_LIMIT_S), seed=0)
        if solution.tb_prbs is None:
            continue
        place_transport_blocks(grid.state, solution.tb_prbs)
        if not any(map(grid.missing_bits, grid.flows)):
            best_s = min(best_s, time.perf_counter() - start_s)
    return best_s


def time_solver():
    """Print the times that `learned` and HiGHS, from a cold start, take to meet every SLA at `learned`'s headroom."""
    scenarios = dict(PAPER_SCENARIOS)
    for ue_count in SOLVER_UE_COUNTS:
        scenarios[f"random, {ue_count} UEs"] = sb3_nr.random_scenario(seed=ue_count, ues=ue_count)
    rows = []
    for name, scenario in scenarios.items():
        loaded = scenario.scale_load(sb3_nr.headroom(scenario).headroom)
        learned_ms = np.median(measure_schedule_ms(loaded, "learned", seeds=[0] * MEDIAN_SAMPLE_COUNT))
        solver_s = measure_solver_s(loaded)
        prefix = "over " if solver_s > SOLVER_TIME_LIMIT_S else ""
        solver_s = min(solver_s, SOLVER_TIME_LIMIT_S)
        rows.append((name, learned_ms, f"{prefix}{solver_s:.2f}", f"{prefix}{1000 * solver_s / learned_ms:,.0f}"))
    print_table("Meeting every SLA at learned's headroom", ["cell", "learned (ms)", "HiGHS (s)", "ratio"], rows)


def measure_step_us(env_id):
    """Return the mean wall-clock time of `step` under the first valid action, or in CartPole alternating actions."""
    env = gym.make(env_id)
    _, info = env.reset(seed=0)
    total_s = 0.0
    for step_index in range(ENV_WARMUP_STEPS + ENV_STEP_COUNT):
        if step_index == ENV_WARMUP_STEPS:
            total_s = 0.0
        action = int(info["action_mask"].argmax()) if "action_mask" in info else step_index % 2
        start_s = time.perf_counter()
        _, _, terminated, truncated, info = env.step(action)
        total_s += time.perf_counter() - start_s
        if terminated or truncated:
            _, info = env.reset()
    return 1e6 * total_s / ENV_STEP_COUNT


def time_interfaces():
    """Print the time of a step of each slicing env, and of each command."""
    print_table("Gymnasium", ["env", "step (µs)"], [(env_id, measure_step_us(env_id)) for env_id in ENV_IDS])
    rows = []
    for command in COMMANDS:
        CommandRun(command.split())  # compiles the kernels
        times_s = [CommandRun(command.split()).wall_s for _ in range(COMMAND_SAMPLE_COUNT)]
        rows.append((f"sb3-nr {command}", np.median(times_s)))
    print_table("Commands, with their start-up", ["command", "wall-clock time (s)"], rows)


def main():
    sections = {"latency": time_latency, "scaling": time_scaling, "interfaces": time_interfaces, "solver": time_solver}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sections", nargs="*", choices=sections, help="default: all")
    for name in parser.parse_args().sections or sections:
        sections[name]()


if __name__ == "__main__":
    main()
