"""Measure the speed and the memory of multi-cell layouts on one core, and compare the speed with other simulators'.

    python benchmarks/time_layouts.py [--peer-python PATH]

PATH is a Python with `isaac-net` and `sionna-no-rt` installed. All times are CPU times. Those of sb3-nr include
generating the UEs, the channels and the traffic, and computing the metrics. Those of the peers exclude their set-up.
"""

import os

os.environ["OMP_NUM_THREADS"] = "1"  # must be set before NumPy is imported

import argparse
import json
import resource
import subprocess
from pathlib import Path

from timing import measure_real_time_factor

from sb3_nr.cli.output import print_table

PEER_DIRECTORY = Path(__file__).with_name("peers")
CARRIER = {"bandwidth_mhz": 20, "numerology": 1}
SLOTS_PER_S = 2000  # at numerology 1

LAYOUT_SIZES = ((7, 20), (7, 100), (19, 20), (19, 100))  # the number of sites, and the bandwidth in MHz
LAYOUT_DURATION_S = 2
SCHEDULERS = ("pf", "learned", "coordinated")
CELLS_PER_SITE = 3
UES_PER_CELL = 10
VIDEO_SLICE = {"latency_ms": 50, "traffic": {"rate_mbps": 1, "packet_bytes": 1400}}
UPLOAD_SLICE = {"direction": "up", "latency_ms": 100, "traffic": {"rate_mbps": 0.1, "packet_bytes": 500}}

PEER_COMPARISON_DURATION_S = 30
SIONNA_BATCH_SIZES = (1, 16, 64, 256, 1024)
SIONNA_SCENARIO = CARRIER | {
    "re_per_prb": 156,
    "ues": [{"count": 32, "channel": {"snr_db": 13, "rx_antennas": 1}, "traffic": {"pattern": "full-buffer"}}],
}
# The arguments and the batch sizes of each case. isaac-net supports at most seven cells.
ISAAC_NET_CASES = {
    "7 cells, 70 UEs, both directions": (
        {"cell_count": 7, "ue_count": 70, "ul_frame_bytes": 4000, "dl_frame_bytes": 12000},
        (1, 8, 32, 128),
    ),
    "1 cell, 16 UEs, uplink": (
        {"cell_count": 1, "ue_count": 16, "ul_frame_bytes": 4000, "dl_frame_bytes": 0},
        (1, 64, 256, 1024),
    ),
}
MBPS_PER_FRAME_BYTE = 8e-5  # isaac-net sends one frame every 100 ms


def build_uma_scenario(site_count, bandwidth_mhz):
    """Return an urban macro layout in which every UE has a video stream and an upload.

    :param site_count: The number of sites.
    :param bandwidth_mhz: The carrier's bandwidth.
    """
    ue_count = site_count * CELLS_PER_SITE * UES_PER_CELL
    ue_group = {"count": ue_count, "channel": {"speed_kmh": 3}, "slices": [VIDEO_SLICE, UPLOAD_SLICE]}
    layout = {"model": "uma", "sites": site_count, "carrier_ghz": 3.5}
    return CARRIER | {"bandwidth_mhz": bandwidth_mhz, "tdd": "DDDSU", "layout": layout, "ues": [ue_group]}


def build_isaac_net_scenario(cell_count, ue_count, ul_frame_bytes, dl_frame_bytes):
    """Return the scenario that is closest to a case of `peers/time_isaac_net.py`.

    :param cell_count: The number of cells.
    :param ue_count: The number of UEs in all cells.
    :param ul_frame_bytes: The size of an uplink frame.
    :param dl_frame_bytes: The size of a downlink frame, or 0 for no downlink traffic.
    """
    slices = []
    for direction, frame_bytes in (("up", ul_frame_bytes), ("down", dl_frame_bytes)):
        if frame_bytes:
            rate_mbps = MBPS_PER_FRAME_BYTE * frame_bytes
            traffic = {"rate_mbps": rate_mbps, "packet_bytes": frame_bytes, "pattern": "periodic"}
            slices.append({"direction": direction, "traffic": traffic})
    layout = {"model": "umi", "sites": cell_count, "sectors": 1, "carrier_ghz": 3.5, "indoor_share": 0}
    ue_group = {"count": ue_count, "channel": {"doppler_hz": 35, "rx_antennas": 1}, "slices": slices}
    return CARRIER | {"tdd": "DDDSU", "layout": layout, "ues": [ue_group]}


def time_layouts():
    """Print the real-time factor of each layout, and the process's peak memory up to then."""
    rows = []
    for site_count, bandwidth_mhz in LAYOUT_SIZES:
        scenario = build_uma_scenario(site_count, bandwidth_mhz)
        factors = [measure_real_time_factor(scenario, scheduler, LAYOUT_DURATION_S) for scheduler in SCHEDULERS]
        peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
        rows.append((f"{site_count * CELLS_PER_SITE} x {UES_PER_CELL}", bandwidth_mhz, *factors, peak_mb))
    print_table("Layouts, in times real time", ["cells x UEs", "MHz", *SCHEDULERS, "peak memory (MB)"], rows)


def compare_with_peer(scenario, peer_python, script_name, case, batch_sizes):
    """Time sb3-nr and a peer, and return their speeds and the ratios as the values of a table row.

    :param scenario: The scenario for sb3-nr.
    :param peer_python: The Python that runs the peer.
    :param script_name: The peer's script in PEER_DIRECTORY.
    :param case: The script's arguments besides the batch size.
    :param batch_sizes: The batch sizes at which the peer is timed. The first is 1.
    """
    cases = json.dumps([case | {"batch_size": batch_size} for batch_size in batch_sizes])
    peer_speeds = json.loads(subprocess.check_output([peer_python, PEER_DIRECTORY / script_name, cases]))
    unbatched_speed = peer_speeds[0]
    best_speed = max(peer_speeds)
    best_batch_size = batch_sizes[peer_speeds.index(best_speed)]
    speed = SLOTS_PER_S * measure_real_time_factor(scenario, "pf", PEER_COMPARISON_DURATION_S)
    return speed, unbatched_speed, best_speed, best_batch_size, speed / unbatched_speed, speed / best_speed


def time_peers(peer_python):
    """Print the speed of sb3-nr beside those of Sionna and isaac-net, which run in `peer_python`."""
    values = compare_with_peer(SIONNA_SCENARIO, peer_python, "time_sionna.py", {}, SIONNA_BATCH_SIZES)
    rows = [("Sionna: 1 cell, 32 UEs, full buffers", *values)]
    for name, (case, batch_sizes) in ISAAC_NET_CASES.items():
        scenario = build_isaac_net_scenario(**case)
        values = compare_with_peer(scenario, peer_python, "time_isaac_net.py", case, batch_sizes)
        rows.append((f"isaac-net: {name}", *values))
    headers = ["case", "sb3-nr", "peer, one run", "peer, best batch", "batch size", "ratio, one run", "ratio, best"]
    print_table("Slots per second", headers, rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peer-python", metavar="PATH")
    arguments = parser.parse_args()
    time_layouts()
    if arguments.peer_python:
        time_peers(arguments.peer_python)


if __name__ == "__main__":
    main()
