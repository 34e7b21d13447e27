"""Simulate one link with OLLA in linkgym, for `compare_simulators.py`. It requires `linkgym` only.

    python scripts/peers/simulate_linkgym.py < CASES.json

The input is a JSON list with the arguments of `simulate_link` for each case. It prints a JSON list of the results.
"""

import json
import sys

import torch
from linkgym.sim import LinkSimulator, run_episode

PRB_COUNT = 51
SLOT_COUNT = 1000
BATCH_SIZE = 64
KMH_PER_M_PER_S = 3.6


def simulate_link(snr_db, speed_kmh, feedback_delay_slots, delay_spread_ns):
    """Return the throughput in Mbit/s and the BLER.

    :param snr_db: The mean SNR.
    :param speed_kmh: The UE's speed.
    :param feedback_delay_slots: The delay of CSI reports and HARQ feedback.
    :param delay_spread_ns: The channel's delay spread.
    """
    simulator = LinkSimulator(
        SLOT_COUNT,
        batch_size=BATCH_SIZE,
        snr_db=snr_db,
        speed=speed_kmh / KMH_PER_M_PER_S,
        delay_spread=1e-9 * delay_spread_ns,
        num_prbs=PRB_COUNT,
    )
    result = run_episode(simulator, "olla", feedback_delay=feedback_delay_slots)
    throughput_mbps = result.decoded_bits.float().mean().item() / simulator.slot_duration / 1e6
    return throughput_mbps, 1 - result.ack.float().mean().item()


def main():
    torch.set_num_threads(1)
    with torch.no_grad():
        print(json.dumps([simulate_link(**case) for case in json.load(sys.stdin)]))


if __name__ == "__main__":
    main()
