"""Measure the speed and the memory of layouts with gNB arrays on one core, and compare the speed with Sionna's.

    python benchmarks/time_arrays.py [--peer-python PATH]

PATH is a Python with `sionna-no-rt` installed. All times are CPU times. Those of sb3-nr include dropping the UEs,
sampling their paths and computing the metrics. Each cell has 32 ports and 10 UEs with four antennas, on 100 MHz.
"""

import os

os.environ["OMP_NUM_THREADS"] = "1"  # must be set before NumPy is imported

import argparse
import json
import resource
import subprocess
from pathlib import Path

from timing import measure_cpu_s

from sb3_nr import load_scenario, simulate
from sb3_nr.cli.output import print_table

PEER_SCRIPT = Path(__file__).with_name("peers") / "time_sionna_arrays.py"
SIONNA_BATCHES = [
    {"ue_count": ue_count, "slot_count": slot_count} for ue_count in (1, 4) for slot_count in (1, 8, 32, 64)
]
DURATION_S = 1.0
SLOTS_PER_S = 2000
UES_PER_CELL = 10

FULL_DOWNLINK = {"traffic": {"pattern": "full-buffer"}}
FULL_UPLINK = FULL_DOWNLINK | {"direction": "up"}
SIONNA_CASE = "21 cells, full downlink, FDD"
# The sites, the TDD pattern and the slices, where None keeps those of `xr-dense-urban`.
CASES = {
    "21 cells, XR video, DDDSU": (7, "DDDSU", None),
    SIONNA_CASE: (7, None, [FULL_DOWNLINK]),
    "21 cells, full uplink, FDD": (7, None, [FULL_UPLINK]),
    "21 cells, both full, DDDSU": (7, "DDDSU", [FULL_DOWNLINK, FULL_UPLINK]),
    "57 cells, full downlink, FDD": (19, None, [FULL_DOWNLINK]),
}


def build_scenario(site_count, tdd, slices):
    """Return a variant of `xr-dense-urban`. `CASES` describes the arguments."""
    scenario = load_scenario("xr-dense-urban").model_dump(exclude_unset=True)
    ue_group = scenario["ues"][0]
    ue_group |= {"count_per_cell": UES_PER_CELL, "slices": slices or ue_group["slices"]}
    return scenario | {"layout": scenario["layout"] | {"sites": site_count}, "tdd": tdd}


def time_cases():
    """Print each case's real-time factor and the process's peak memory up to then, and return the factors."""
    simulate(build_scenario(1, None, None), "pf", duration_s=0.01, warmup_s=0)  # compiles the kernels
    factors = {}
    rows = []
    for name, arguments in CASES.items():
        cpu_s = measure_cpu_s(simulate, build_scenario(*arguments), "pf", duration_s=DURATION_S, warmup_s=0)
        factors[name] = DURATION_S / cpu_s
        rows.append((name, factors[name], resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024))
    print_table("Layouts with arrays, under pf", ["case", "times real time", "peak memory (MB)"], rows)
    return factors


def time_sionna(peer_python, slots_per_s):
    """Print the speed of Sionna at its best batch beside `slots_per_s`, that of sb3-nr in SIONNA_CASE."""
    peer_speeds = json.loads(subprocess.check_output([peer_python, PEER_SCRIPT, json.dumps(SIONNA_BATCHES)]))
    rows = []
    for name, speeds in zip(("with its paths", "given its paths"), zip(*peer_speeds, strict=True), strict=True):
        best_speed = max(speeds)
        best_batch = "{ue_count} x {slot_count}".format(**SIONNA_BATCHES[speeds.index(best_speed)])
        rows.append((name, slots_per_s, best_speed, best_batch, slots_per_s / best_speed))
    print_table("Slots per second", ["Sionna", "sb3-nr", "Sionna, best batch", "UEs x slots", "ratio"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peer-python", metavar="PATH")
    arguments = parser.parse_args()
    factors = time_cases()
    if arguments.peer_python:
        time_sionna(arguments.peer_python, SLOTS_PER_S * factors[SIONNA_CASE])


if __name__ == "__main__":
    main()
