"""Time `sb3-nr compare` with one worker, with two, and with every run cached.

    python benchmarks/time_campaign.py

The wall-clock times include the start-up and the report. The benchmark requires two idle cores.
"""

import json
import tempfile
from pathlib import Path

from timing import CommandRun

from sb3_nr.cli.output import print_table

COMMAND = "compare busy-cell --scheduler pf --scheduler m-lwdf --scheduler exp-pf --json"
DURATION_S = 45
SEED_COUNT = 22


def time_comparison(output_directory, worker_count, duration_s, seed_count):
    """Run the comparison, and return its wall-clock time in seconds and the results of its runs.

    :param output_directory: The directory of the report and of the cached runs.
    :param worker_count: The number of concurrent runs.
    :param duration_s: The simulated time of each run.
    :param seed_count: The number of runs for each scheduler.
    """
    options = ["--duration-s", duration_s, "--seeds", seed_count, "--workers", worker_count, "--out", output_directory]
    run = CommandRun([*COMMAND.split(), *options])
    return run.wall_s, json.loads(run.stdout)["runs"]


def main():
    with tempfile.TemporaryDirectory() as directory:
        time_comparison(Path(directory, "compilation"), 1, duration_s=0.1, seed_count=1)
        serial_s, serial_runs = time_comparison(Path(directory, "serial"), 1, DURATION_S, SEED_COUNT)
        parallel_s, parallel_runs = time_comparison(Path(directory, "parallel"), 2, DURATION_S, SEED_COUNT)
        cached_s, cached_runs = time_comparison(Path(directory, "parallel"), 2, DURATION_S, SEED_COUNT)
    print_table(
        f"{len(serial_runs)} runs of busy-cell",
        ["campaign", "wall-clock time (s)", "speed-up", "equal results"],
        [
            ("1 worker", serial_s, 1.0, None),
            ("2 workers", parallel_s, serial_s / parallel_s, parallel_runs == serial_runs),
            ("all runs cached", cached_s, serial_s / cached_s, cached_runs == serial_runs),
        ],
    )


if __name__ == "__main__":
    main()
