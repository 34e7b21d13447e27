"""Measure what mixed numerologies, mini-slots and pre-emption gain, with 1 ms control traffic beside eMBB.

    python scripts/compare_grant_features.py [--seeds 4] [--duration-s 1]

It prints the tables of "What each feature gains" in docs/grants.md.
"""

import argparse
import itertools
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

import sb3_nr
from sb3_nr.cli.output import print_table
from sb3_nr.evaluation.statistics import estimate_mean

RELIABILITY = 0.999
CHANNEL = {"snr_db": 15}
EMBB_UE_COUNT = 4
PERIOD_MS = 2
MINI_SLOTS = {"numerology": 1, "pdcch_period_symbols": 2}
# The keys of the cell, and those of the control UEs
FEATURES = {
    "15 kHz": ({"numerology": 0}, {}),
    "30 kHz": ({"numerology": 1}, {}),
    "60 kHz": ({"numerology": 2}, {}),
    "mixed: control at 60 kHz, eMBB at 15 kHz": ({"numerology": 0}, {"numerology": 2}),
    "mixed: control at 60 kHz, eMBB at 30 kHz": ({"numerology": 1}, {"numerology": 2}),
    "mini-slots at 30 kHz": (MINI_SLOTS, {}),
    "mini-slots and pre-emption at 30 kHz": (MINI_SLOTS | {"preemption": True}, {}),
}
# The number of control UEs, and their deadline in ms
WORKLOADS = ((16, 1.0), (4, 0.5))

PUBLISHED_SCHEDULERS = ("edf", "m-lwdf", "lena-qos", "srsran-qos")
PUBLISHED_TARGET_BLERS = (0.1, 0.001)  # of the control slice
SELECTION_SEED = 100  # the best published configuration is selected on a seed that no result uses
SELECTION_DURATION_S = 0.5
WARMUP_S = 0.1


class Measurement(NamedTuple):
    """The results of one configuration."""

    late_fraction: float  # of all control packets
    embb_mbps: float
    half_width_mbps: float | None  # of its 95% interval over the seeds

    def get_rank_key(self):
        """Return a key that is lowest for the highest throughput at which the control SLA is met."""
        return max(self.late_fraction, 1 - RELIABILITY), -self.embb_mbps


def create_scenario(feature, workload, target_bler=None):
    """Create a 40 MHz FDD cell. Its processing capability is 2 with every feature.

    :param feature: A key of FEATURES.
    :param workload: An element of WORKLOADS.
    :param target_bler: That of the control slice, for a published scheduler.
    """
    cell_keys, control_keys = FEATURES[feature]
    ue_count, latency_ms = workload
    control = {
        "name": "control",
        "latency_ms": latency_ms,
        "reliability": RELIABILITY,
        "priority": 10,
        "target_bler": target_bler,
        # Arrivals with a period of whole slots would keep their phase, so that a short run would sample few phases.
        "traffic": {"pattern": "poisson", "packet_bytes": 32, "rate_mbps": 32 * 8 / PERIOD_MS / 1000},
    }
    ues = [
        {"count": ue_count, "channel": CHANNEL, "slices": [control], **control_keys},
        {"name": "embb", "count": EMBB_UE_COUNT, "channel": CHANNEL, "traffic": {"pattern": "full-buffer"}},
    ]
    return {"bandwidth_mhz": 40, "processing_capability": 2, "ues": ues, **cell_keys}


def measure_configuration(scenario, scheduler, seeds, duration_s):
    """Simulate `scenario` under `scheduler` for `duration_s` with each of the `seeds`, and return a `Measurement`."""
    runs = [sb3_nr.simulate(scenario, scheduler, duration_s=duration_s, warmup_s=WARMUP_S, seed=seed) for seed in seeds]
    late_fraction = np.mean([run.slices[0]["late_share"] for run in runs])
    return Measurement(late_fraction, *estimate_mean([run.slices[1]["throughput_mbps"] for run in runs]))


def select_published_configuration(feature, workload):
    """Return the best scheduler and target BLER for `feature` and `workload`, by one short run each."""

    def get_rank_key(configuration):
        scheduler, target_bler = configuration
        scenario = create_scenario(feature, workload, target_bler)
        return measure_configuration(scenario, scheduler, [SELECTION_SEED], SELECTION_DURATION_S).get_rank_key()

    return min(itertools.product(PUBLISHED_SCHEDULERS, PUBLISHED_TARGET_BLERS), key=get_rank_key)


def format_measurement(measurement):
    """Return the late packets and the eMBB throughput of `measurement`. The latter is bold if the SLA is met."""
    throughput = f"{measurement.embb_mbps:.0f} ± {measurement.half_width_mbps:.0f}"
    is_met = measurement.late_fraction <= 1 - RELIABILITY
    return f"{measurement.late_fraction:.2%}", f"**{throughput}**" if is_met else throughput


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, default=4, help="at least 2")
    parser.add_argument("--duration-s", type=float, default=1.0)
    arguments = parser.parse_args()
    if arguments.seeds < 2:
        parser.error(f"an interval needs --seeds of at least 2, not {arguments.seeds}")
    seeds = range(arguments.seeds)
    for workload in WORKLOADS:
        rows = []
        for feature in tqdm(FEATURES):
            scheduler, target_bler = select_published_configuration(feature, workload)
            scenario = create_scenario(feature, workload, target_bler)
            published = measure_configuration(scenario, scheduler, seeds, arguments.duration_s)
            tuned = measure_configuration(create_scenario(feature, workload), "tuned", seeds, arguments.duration_s)
            configuration = f"`{scheduler}`, {target_bler}"
            rows.append((feature, configuration, *format_measurement(published), *format_measurement(tuned)))
        headers = ["Feature", "Best published", "Late", "eMBB (Mbit/s)", "`tuned`: late", "`tuned`: eMBB (Mbit/s)"]
        print_table("{} control UEs with a deadline of {} ms".format(*workload), headers, rows)


if __name__ == "__main__":
    main()
