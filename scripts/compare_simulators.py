"""Compare sb3-nr with linkgym on one link with delayed feedback, and with 5G-LENA and isaac-net on one cell's uplink.

    python scripts/compare_simulators.py PATH

PATH is a Python with `linkgym` and `isaac-net` installed. The comparison takes about ten minutes. The settings of
sb3-nr follow the peers' descriptions, and none is tuned.
"""

import argparse
import itertools
import json
import math
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from sb3_nr import simulate
from sb3_nr.evaluation.report import format_markdown_table

PEER_DIRECTORY = Path(__file__).with_name("peers")
# linkgym has no headers, and the uplink's captures include theirs.
CARRIER = {"bandwidth_mhz": 20, "numerology": 1, "re_per_prb": 144, "l2_headers": False}


class LinkCase(NamedTuple):
    """One link with a full buffer."""

    snr_db: float
    speed_kmh: float
    feedback_delay_slots: int
    delay_spread_ns: float  # at 0, the fading has the same distribution in both simulators


LINK_CASES = [
    LinkCase(snr_db, speed_kmh, feedback_delay_slots, delay_spread_ns)
    for snr_db, delay_spread_ns in ((5, 100), (15, 100), (15, 0))
    for speed_kmh in (10.8, 54)
    for feedback_delay_slots in (1, 4)
]
LINK_VARIANTS = {
    "sb3-nr": {},
    "no implementation loss": {"implementation_loss_db": 0},
    "and OLLA steps of 1 dB": {"implementation_loss_db": 0, "outer_loop_step_db": 1},
}
LINK_SEED_COUNT = 16
LINK_DURATION_S = 2


class UplinkMetrics(NamedTuple):
    """The result of an uplink run. A frame that misses its deadline is lost."""

    lost_fraction: float
    median_delay_ms: float
    p95_delay_ms: float
    prb_fraction: float

    def __str__(self):
        return (
            f"{self.lost_fraction:.0%}, {self.median_delay_ms:.0f} / {self.p95_delay_ms:.0f}, {self.prb_fraction:.0%}"
        )


class UplinkCase(NamedTuple):
    """One cell in which each UE sends a frame at random, at most once in each step."""

    ue_count: int
    frame_bytes: int
    load: float  # in units of UNIT_LOAD_BITS_PER_S
    lena_metrics: UplinkMetrics


# 5G-LENA 5.1, as measured by isaac-net's authors: docs/validation-5g-lena.md of ZzZTripleZzZ/isaac-net at 108657f.
UPLINK_CASES = (
    UplinkCase(8, 4000, 0.3, UplinkMetrics(0, 42, 77, 0.59)),
    UplinkCase(8, 30000, 0.61, UplinkMetrics(0.07, 121, 460, 0.75)),
    UplinkCase(8, 30000, 1.21, UplinkMetrics(0.32, 503, 1636, 1)),
    UplinkCase(16, 4000, 0.6, UplinkMetrics(0.06, 58, 157, 0.98)),
    UplinkCase(16, 30000, 0.88, UplinkMetrics(0.19, 335, 1440, 1)),
    UplinkCase(32, 4000, 0.9, UplinkMetrics(0.24, 136, 1431, 1)),
    UplinkCase(64, 4000, 0.1, UplinkMetrics(0, 33, 69, 0.25)),
    UplinkCase(64, 4000, 0.6, UplinkMetrics(0.09, 157, 1031, 1)),
    UplinkCase(64, 4000, 1.2, UplinkMetrics(0.46, 322, 1728, 1)),
    UplinkCase(64, 30000, 1.18, UplinkMetrics(0.61, 1145, 1881, 1)),
)
LENA_LOSS_DB = 3.4  # the SNR that 5G-LENA's BLER tables require beyond Sionna's, according to that page
UPLINK_VARIANTS = {"sb3-nr": {}, f"sb3-nr, {LENA_LOSS_DB} dB of loss": {"implementation_loss_db": LENA_LOSS_DB}}

# The uplink's traffic. A drop is one sample of the UEs' positions and frames.
DROP_COUNT = 6
STEP_MS = 100
STEP_COUNT = 325
TRAFFIC_STEP_COUNT = 300  # the remaining steps drain the queues
DEADLINE_MS = 2000
UNIT_LOAD_BITS_PER_S = 8e6
PACKET_PAYLOAD_BYTES = 1400
PACKET_HEADER_BYTES = 50
CAPTURE_END_S = 60  # after the end of a run
BUFFER_BYTES = 10**8  # large enough never to overflow

# The uplink's link budget. The gNB is in a corner of a square.
AREA_SIDE_M = 100
MIN_DISTANCE_M = 1
UE_POWER_DBM = 23
PATH_LOSS_AT_1_M_DB = 40
PATH_LOSS_PER_DECADE_DB = 35
SHADOWING_STD_DB = 6
THERMAL_NOISE_DBM_PER_HZ = -174
NOISE_BANDWIDTH_HZ = 50 * 360e3  # 50 PRBs at 30 kHz
NOISE_FIGURE_DB = 7
MIN_SNR_DB = 0  # positions below this are discarded
MAX_SNR_DB = 60
POSITIONS_PER_UE = 4  # that are sampled, so that enough of them reach MIN_SNR_DB


def run_peer(peer_python, script_name, cases):
    """Run a peer's script, and return its result for each case.

    :param peer_python: The Python that runs the peer.
    :param script_name: The script in PEER_DIRECTORY.
    :param cases: The keyword arguments of each case.
    """
    print(f"Running {script_name} ...", file=sys.stderr)
    output = subprocess.check_output([peer_python, PEER_DIRECTORY / script_name], input=json.dumps(cases), text=True)
    return json.loads(output)


def simulate_link(case, overrides):
    """Return the mean throughput in Mbit/s and the BLER. As in linkgym, there is one antenna and no HARQ.

    :param case: The link.
    :param overrides: Scenario keys to set.
    """
    channel = {
        "snr_db": case.snr_db,
        "speed_kmh": case.speed_kmh,
        "delay_spread_ns": case.delay_spread_ns,
        "rx_antennas": 1,
    }
    scenario = CARRIER | {
        "cqi_period_slots": 1,
        "cqi_delay_slots": case.feedback_delay_slots,
        "harq_delay_slots": case.feedback_delay_slots,
        "max_retransmissions": 0,
        "ues": [{"channel": channel, "traffic": {"pattern": "full-buffer"}}],
    }
    samples = []
    for seed in range(LINK_SEED_COUNT):
        metrics = simulate(scenario | overrides, "pf", duration_s=LINK_DURATION_S, seed=seed).cell
        samples.append((metrics["throughput_mbps"], metrics["block_error_rate"]))
    return np.mean(samples, axis=0)


def compare_links(peer_python):
    """Print the throughput and the BLER of sb3-nr and of linkgym, which runs in `peer_python`."""
    peer_results = run_peer(peer_python, "simulate_linkgym.py", [case._asdict() for case in LINK_CASES])
    rows = []
    for case, peer_result in zip(LINK_CASES, peer_results, strict=True):
        results = [peer_result, *(simulate_link(case, overrides) for overrides in LINK_VARIANTS.values())]
        rows.append([*case, *(f"{throughput_mbps:.1f} ({bler:.0%})" for throughput_mbps, bler in results)])
    headers = ("SNR (dB)", "speed (km/h)", "feedback delay (slots)", "delay spread (ns)", "linkgym", *LINK_VARIANTS)
    print(format_markdown_table(headers, rows), end="\n\n")


def sample_drop(case, drop_index):
    """Sample the UEs and their frames.

    :param case: The uplink.
    :param drop_index: The drop, which is part of the seed.
    :return: Each UE's SNR in dB, and whether a frame arrives, by [step, UE].
    """
    rng = np.random.default_rng([case.ue_count, drop_index])
    x_m, y_m = rng.uniform(0, AREA_SIDE_M, (2, POSITIONS_PER_UE * case.ue_count))
    distance_m = np.hypot(x_m, y_m).clip(min=MIN_DISTANCE_M)
    mean_power_dbm = UE_POWER_DBM - PATH_LOSS_AT_1_M_DB - PATH_LOSS_PER_DECADE_DB * np.log10(distance_m)
    noise_dbm = THERMAL_NOISE_DBM_PER_HZ + 10 * np.log10(NOISE_BANDWIDTH_HZ) + NOISE_FIGURE_DB
    snr_db = mean_power_dbm + rng.normal(0, SHADOWING_STD_DB, len(distance_m)) - noise_dbm

    max_bits_per_s = case.ue_count * case.frame_bytes * 8 * 1000 / STEP_MS
    has_frame = rng.random((STEP_COUNT, case.ue_count)) < case.load * UNIT_LOAD_BITS_PER_S / max_bits_per_s
    has_frame[TRAFFIC_STEP_COUNT:] = False
    return snr_db[snr_db >= MIN_SNR_DB][: case.ue_count].clip(max=MAX_SNR_DB), has_frame


def simulate_isaac_net_uplinks(peer_python):
    """Run isaac-net in `peer_python`, and return the frame delays and the PRB fraction, by [case, drop]."""
    batches = []
    for _, cases in itertools.groupby(UPLINK_CASES, lambda case: case.ue_count):  # a batch has one number of UEs
        batch: dict[str, list] = {"snr_db": [], "has_frame": [], "frame_bytes": []}
        for case, drop_index in itertools.product(cases, range(DROP_COUNT)):
            snr_db, has_frame = sample_drop(case, drop_index)
            batch["snr_db"].append(snr_db.tolist())
            batch["has_frame"].append(has_frame.tolist())
            batch["frame_bytes"].append(case.frame_bytes)
        batches.append(batch)
    runs = itertools.chain.from_iterable(run_peer(peer_python, "simulate_isaac_net.py", batches))
    return list(itertools.batched(runs, DROP_COUNT, strict=True))


def write_capture(path, has_frame, frame_bytes):
    """Write a UE's frames as a packet capture.

    :param path: The CSV file.
    :param has_frame: Whether a frame arrives in each step.
    :param frame_bytes: The size of a frame, without the headers of its packets.
    """
    total_bytes = frame_bytes + PACKET_HEADER_BYTES * math.ceil(frame_bytes / PACKET_PAYLOAD_BYTES)
    frames = [(step * STEP_MS / 1000, total_bytes) for step in np.flatnonzero(has_frame)]
    # A replay starts at its first row and repeats after its last, so a one-byte packet marks each end.
    pd.DataFrame([(0, 1), *frames, (CAPTURE_END_S, 1)], columns=["Time", "Length"]).to_csv(path, index=False)


def simulate_uplink(case, drop_index, overrides):
    """Simulate a drop in sb3-nr. Each UE replays a capture, so that it has the same frames as in isaac-net.

    :param case: The uplink.
    :param drop_index: The drop.
    :param overrides: Scenario keys to set.
    :return: The delays of the delivered frames in ms, and the fraction of the PRBs that was used.
    """
    snrs_db, has_frame = sample_drop(case, drop_index)
    with tempfile.TemporaryDirectory() as directory:
        ues = []
        for ue_index, snr_db in enumerate(snrs_db.tolist()):
            capture_path = Path(directory, f"{ue_index}.csv")
            write_capture(capture_path, has_frame[:, ue_index], case.frame_bytes)
            traffic = {"trace": capture_path, "time_unit": "s", "buffer_bytes": BUFFER_BYTES}
            uplink_slice = {"direction": "up", "latency_ms": DEADLINE_MS, "traffic": traffic}
            ues.append({"channel": {"snr_db": snr_db, "fading": "none"}, "slices": [uplink_slice]})
        scenario = CARRIER | {"tdd": "DDDSU", "special_slot": [10, 4, 0], "discard_late": True, "ues": ues}
        duration_s = STEP_COUNT * STEP_MS / 1000
        # isaac-net starts cold too.
        result = simulate(
            scenario | overrides, "pf", duration_s=duration_s, warmup_s=0, seed=drop_index, logs=directory
        )
        frames = pd.read_csv(Path(directory, "packets.csv")).query("bytes > 1")
    return (frames.delivered_ms - frames.arrival_ms).dropna(), result.slices[0]["prb_share"]


def compute_uplink_metrics(case, runs):
    """Return the mean of the drops' metrics.

    :param case: The uplink.
    :param runs: The frame delays in ms and the PRB fraction of each drop.
    """
    samples = []
    for drop_index, (delays_ms, prb_fraction) in enumerate(runs):
        _, has_frame = sample_drop(case, drop_index)
        on_time_delays_ms = [delay_ms for delay_ms in delays_ms if delay_ms < DEADLINE_MS]
        lost_fraction = 1 - len(on_time_delays_ms) / has_frame.sum()
        median_delay_ms, p95_delay_ms = np.percentile(on_time_delays_ms, (50, 95))
        samples.append(UplinkMetrics(lost_fraction, median_delay_ms, p95_delay_ms, prb_fraction))
    return UplinkMetrics(*np.mean(samples, axis=0))


def compare_uplinks(peer_python):
    """Print the uplink metrics of 5G-LENA, of sb3-nr and of isaac-net, which runs in `peer_python`."""
    rows = []
    for case, isaac_net_runs in zip(UPLINK_CASES, simulate_isaac_net_uplinks(peer_python), strict=True):
        metrics = [case.lena_metrics, compute_uplink_metrics(case, isaac_net_runs)]
        for overrides in UPLINK_VARIANTS.values():
            runs = [simulate_uplink(case, drop_index, overrides) for drop_index in range(DROP_COUNT)]
            metrics.append(compute_uplink_metrics(case, runs))
        rows.append([case.ue_count, case.frame_bytes, case.load, *map(str, metrics)])
    print(format_markdown_table(("UEs", "frame bytes", "load", "5G-LENA", "isaac-net", *UPLINK_VARIANTS), rows))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("peer_python", metavar="PATH")
    peer_python = parser.parse_args().peer_python
    compare_links(peer_python)
    compare_uplinks(peer_python)


if __name__ == "__main__":
    main()
