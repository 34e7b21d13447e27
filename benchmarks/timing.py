"""The measurements of time and memory that the benchmarks share."""

import resource
import subprocess
import sys
import time
import tracemalloc

import numpy as np

from sb3_nr import simulate

_SEED_COUNT = 3
_WARMUP_DURATION_S = 0.01


class CpuTimer:
    """Accumulates the CPU time of the functions that it wraps in `total_s`."""

    def __init__(self):
        self.total_s = 0.0

    def wrap(self, function):
        """Return a function that calls `function` and adds its CPU time to `total_s`."""

        def timed_function(*args, **kwargs):
            start_s = time.process_time()
            result = function(*args, **kwargs)
            self.total_s += time.process_time() - start_s
            return result

        return timed_function


def measure_cpu_s(function, *args, **kwargs):
    """Return the CPU time of `function(*args, **kwargs)`."""
    start_s = time.process_time()
    function(*args, **kwargs)
    return time.process_time() - start_s


def measure_peak_mb(function, *args, **kwargs):
    """Return the peak of the memory that `function(*args, **kwargs)` allocates."""
    tracemalloc.start()
    function(*args, **kwargs)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak_bytes / 1e6


def measure_real_time_factor(scenario, scheduler, duration_s):
    """Return the simulated seconds per second of CPU time, as the median of three seeds and without compilation.

    :param scenario: The scenario, as for `simulate`.
    :param scheduler: The scheduler, as for `simulate`.
    :param duration_s: The simulated time of each run.
    """
    simulate(scenario, scheduler, duration_s=_WARMUP_DURATION_S, warmup_s=0)
    cpu_times_s = [
        measure_cpu_s(simulate, scenario, scheduler, duration_s=duration_s, warmup_s=0, seed=seed)
        for seed in range(_SEED_COUNT)
    ]
    return duration_s / np.median(cpu_times_s)


class CommandRun:
    """One run of the command `sb3-nr` in a new process. Its times include the start-up.

    :param arguments: The command's arguments.
    :param options: Passed to `subprocess.run`, such as `cwd`.
    """

    def __init__(self, arguments, **options):
        command = [sys.executable, "-m", "sb3_nr", *map(str, arguments)]
        start_cpu_s = _get_child_cpu_s()
        start_wall_s = time.perf_counter()
        self.stdout = subprocess.run(command, check=True, capture_output=True, **options).stdout
        self.wall_s = time.perf_counter() - start_wall_s
        self.cpu_s = _get_child_cpu_s() - start_cpu_s


def _get_child_cpu_s():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
