"""Measure the speed and the memory of simulation on one core, with traffic and fading included.

    python benchmarks/time_simulation.py

It prints the speed of `simulate`, the latency of `learned`, the times of whole commands and the peak memory.
"""

import os

os.environ["OMP_NUM_THREADS"] = "1"  # must be set before NumPy is imported

import tempfile
import time
from pathlib import Path

import numpy as np
from timing import CommandRun, measure_peak_mb, measure_real_time_factor

from sb3_nr import load_scenario, simulate
from sb3_nr.cell.engine import SlotEngine
from sb3_nr.cli.output import print_table
from sb3_nr.scenario.qos_generator import random_qos_cell
from sb3_nr.schedulers.registry import SLOT_SCHEDULERS, SchedulerContext, resolve_scheduler

SCHEDULERS = ("pf", "tuned", "learned")
UE_COUNTS = (64, 256, 1024)
DECISION_SLOT_COUNT = 4000
RANDOM_CELL_COUNT = 12
CAPTURE_PACKET_COUNTS = (5_000, 50_000, 500_000)
MEMORY_DURATIONS_S = (2, 40)
COMMANDS = (
    "simulate busy-cell --scheduler pf",
    "simulate busy-cell --duration-s 2",
    "simulate busy-cell --duration-s 20",
    "simulate busy-cell --out results",
    "simulate paper-traffic-1",
    "capacity factory-tdd --group robot --workers 1",
)

BUSY_CELL = load_scenario("busy-cell")
MINI_SLOT_CELL = BUSY_CELL.model_copy(update={"pdcch_period_symbols": 2, "grant_symbols": [2]})
LARGE_WINDOW_CELL = {
    "bandwidth_mhz": 100,
    "window_ms": 1,
    "ues": [
        {
            "count": 100,
            "channel": {"snr_db": 18},
            "slices": [
                {"rate_mbps": 2.5, "latency_ms": 10, "traffic": {"rate_mbps": 2}},
                {"rate_mbps": 0.2, "latency_ms": 0.5, "traffic": {"rate_mbps": 0.1, "packet_bytes": 20}},
            ],
        }
    ],
}


def build_four_flow_cell(ue_count):
    """Return a 100 MHz cell of `ue_count` UEs. Each has four flows, and all flows have the same packet rate."""
    traffic = {"rate_mbps": 0.03, "packet_bytes": 200}
    slices = [{"latency_ms": latency_ms, "traffic": traffic} for latency_ms in (20, 21, 22, 23)]
    ue_group = {"count": ue_count, "channel": {"snr_db": 15}, "slices": slices}
    return {"bandwidth_mhz": 100, "numerology": 1, "ues": [ue_group]}


def select_by_rate_and_delay(offer):
    """Select the candidate with the highest rate, weighted by its delay. This stands for a user's Python scheduler."""
    return np.argmax(offer.group_bits * np.sqrt(offer.hol_delay_ms))


def time_simulation(name, scenario, scheduler, duration_s):
    """Return a table row: `name`, the slots or windows per second, and the real-time factor.

    :param name: The row's label.
    :param scenario: The scenario, as for `simulate`.
    :param scheduler: The scheduler, as for `simulate`.
    :param duration_s: The simulated time of each run.
    """
    real_time_factor = measure_real_time_factor(scenario, scheduler, duration_s)
    return name, 1000 / load_scenario(scenario).step_ms * real_time_factor, real_time_factor


def time_simulations():
    """Print the speed of `simulate` for several cells and schedulers."""
    rows = []
    for scheduler in SCHEDULERS:
        name = f"32 UEs, 20 MHz, {scheduler}"
        rows.append(time_simulation(name, BUSY_CELL, scheduler, duration_s=5))
        rows.append(time_simulation(f"{name}, twice the traffic", BUSY_CELL.scale_load(2), scheduler, duration_s=2))
    rows.append(time_simulation("32 UEs, 20 MHz, a Python function", BUSY_CELL, select_by_rate_and_delay, duration_s=1))
    rows.append(time_simulation("32 UEs, 20 MHz, 2-symbol mini-slots, pf", MINI_SLOT_CELL, "pf", duration_s=2))
    for scheduler in SCHEDULERS:
        rows.append(time_simulation(f"factory-tdd, {scheduler}", "factory-tdd", scheduler, duration_s=2))
        for ue_count in UE_COUNTS:
            name = f"{ue_count} UEs with 4 flows each, 100 MHz, {scheduler}"
            rows.append(time_simulation(name, build_four_flow_cell(ue_count), scheduler, duration_s=1))
    rows.append(time_simulation("windows, paper-traffic-1, learned", "paper-traffic-1", "learned", duration_s=2))
    rows.append(time_simulation("windows, 100 UEs with fading, learned", LARGE_WINDOW_CELL, "learned", duration_s=1))
    print_table("Simulation", ["run", "slots or windows per second", "times real time"], rows)


def measure_decision_times_us(scenario):
    """Return the CPU time that `learned` takes in each slot with a decision, summed over both directions."""
    engine = SlotEngine(scenario, 0)
    scheduler = resolve_scheduler(SLOT_SCHEDULERS, "learned").create(SchedulerContext.from_engine(engine))
    times_us = np.zeros(DECISION_SLOT_COUNT)
    while engine.advance_to_occasion(DECISION_SLOT_COUNT):
        start_s = time.thread_time()
        scheduler(engine.gnb, engine.grants)
        times_us[engine.step_count] += 1e6 * (time.thread_time() - start_s)
    return times_us[times_us > 0]


def time_decisions():
    """Print the latency of `learned` in cells with 64 UEs, when it is called from Python."""
    scenarios = {
        "busy-cell": BUSY_CELL.with_count(0, 64).scale_load(0.5),
        "busy-cell, twice the traffic": BUSY_CELL.with_count(0, 64),
    }
    for seed in range(RANDOM_CELL_COUNT):
        scenarios[f"random cell {seed}"] = random_qos_cell(seed, ues=(64, 64), loads=(0.7, 0.7))
    rows = []
    for name, scenario in scenarios.items():
        median_us, p99_us = np.percentile(measure_decision_times_us(scenario), [50, 99])
        rows.append((name, len(scenario.flows), median_us, p99_us, p99_us / 1000 / scenario.slot_ms))
    headers = ["cell", "flows", "median (µs)", "p99 (µs)", "p99 / slot duration"]
    print_table("A slot's decisions by `learned`, with 64 UEs", headers, rows)


def write_capture(path, packet_count):
    """Write a packet capture in Wireshark's CSV format.

    :param path: The file.
    :param packet_count: The number of packets. They arrive about 1 ms apart, from two sources.
    """
    lines = (f"{index},{index / 997:.6f},10.0.0.{index % 2},TCP,{60 + index % 1400}\n" for index in range(packet_count))
    path.write_text("No.,Time,Source,Protocol,Length\n" + "".join(lines))


def time_commands():
    """Print the CPU time of whole commands."""
    with tempfile.TemporaryDirectory() as directory:
        rows = [(command, CommandRun(command.split(), cwd=directory).cpu_s) for command in COMMANDS]
        capture_path = Path(directory, "capture.csv")
        for packet_count in CAPTURE_PACKET_COUNTS:
            write_capture(capture_path, packet_count)
            rows.append((f"trace, {packet_count:,} packets", CommandRun(["trace", capture_path]).cpu_s))
    print_table("Commands, with their start-up", ["command", "CPU time (s)"], rows)


def measure_memory():
    """Print the peak memory of a short and a long run."""
    rows = [
        (duration_s, measure_peak_mb(simulate, BUSY_CELL, "pf", duration_s=duration_s))
        for duration_s in MEMORY_DURATIONS_S
    ]
    print_table("32 UEs, 20 MHz, pf", ["simulated time (s)", "peak allocation (MB)"], rows)


def main():
    time_simulations()
    time_decisions()
    time_commands()
    measure_memory()


if __name__ == "__main__":
    main()
