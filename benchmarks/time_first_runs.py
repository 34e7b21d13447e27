"""Time each command's first run, which compiles its kernels, and its second run, which loads them from the cache.

    python benchmarks/time_first_runs.py

Each command gets an empty cache directory, and may use all cores.
"""

import os
import tempfile
from pathlib import Path

from timing import CommandRun

from sb3_nr import pretrained
from sb3_nr.cli.output import print_table

COMMANDS = (
    "schedule paper-4 --json",
    "check paper-4 schedule.json",
    "headroom paper-4",
    "capacity factory --group machine --one-window",
    "simulate factory-tdd",
    "simulate paper-traffic-1",
    "capacity xr-office --seeds 2 --duration-s 0.2",
    "compare three-slices --scheduler m-lwdf --scheduler learned --seeds 2 --duration-s 0.2",
    "trace log.csv",
    "export model.zip model.onnx",
)


def time_command(command, working_directory, cache_directory):
    """Return the wall-clock time of a command in seconds.

    :param command: One of the COMMANDS.
    :param working_directory: The directory with the command's input files.
    :param cache_directory: The directory of numba's cache.
    """
    environment = os.environ | {"NUMBA_CACHE_DIR": str(cache_directory)}
    run = CommandRun(command.split(), cwd=working_directory, env=environment)
    if command.startswith("schedule"):
        (working_directory / "schedule.json").write_bytes(run.stdout)  # the input of `check`
    (working_directory / "model.onnx").unlink(missing_ok=True)  # so that the next run can export again
    return run.wall_s


def main():
    rows = []
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        (directory / "log.csv").write_text("time_s,cqi\n0,7\n1,9\n")
        pretrained("NRQoS-v0").copy(directory / "model.zip")
        for command_index, command in enumerate(COMMANDS):
            cache_directory = directory / f"cache-{command_index}"
            first_run_s = time_command(command, directory, cache_directory)
            second_run_s = time_command(command, directory, cache_directory)
            rows.append((command, first_run_s, second_run_s))
    print_table("Wall-clock time", ["command", "first run (s)", "second run (s)"], rows)


if __name__ == "__main__":
    main()
