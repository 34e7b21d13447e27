"""Simulate one cell's uplink in isaac-net, for `compare_simulators.py`. It requires `isaac-net` only.

    python scripts/peers/simulate_isaac_net.py < CASES.json

The input is a JSON list with the arguments of `simulate_batch` for each batch. It prints a JSON list of the results.
"""

import json
import sys

import torch
from isaac_net import make_engine
from isaac_net.core.config import lena_validation_v2

STEP_MS = 100
SNR_OFFSET_DB = 7  # isaac-net's SNRs refer to full power in 10 of the 50 PRBs


def simulate_batch(snr_db, has_frame, frame_bytes):
    """Return, for each run, the delays of its delivered frames in ms and the fraction of the PRBs that it used.

    :param snr_db: The SNR over the whole band, by [run, UE].
    :param has_frame: Whether a frame arrives, by [run, step, UE].
    :param frame_bytes: The frame size of each run.
    """
    # The package does not include 5G-LENA's BLER tables, so this uses Sionna's.
    config = lena_validation_v2(bler_source="pdsch", harq_combining="cc", msg_sizes=tuple(frame_bytes))
    snr_db = torch.tensor(snr_db) + SNR_OFFSET_DB
    has_frame = torch.tensor(has_frame)
    run_count, step_count, ue_count = has_frame.shape
    engine = make_engine("L2", run_count, ue_count, "cpu", config, seed=0)
    size_indices = torch.arange(1, run_count + 1)[:, None]  # into `msg_sizes`, counted from 1; 0 means no frame
    delays_ms: list[list[float]] = [[] for _ in range(run_count)]
    for has_frame_in_step in has_frame.unbind(1):
        engine.submit(None, has_frame_in_step * size_indices)
        output = engine.step(None, snr_db)
        for run_delays_ms, delays, is_delivered in zip(delays_ms, output["delay"], output["delivered"], strict=True):
            run_delays_ms.extend((STEP_MS * delays[is_delivered]).tolist())
    prb_fractions = engine.net.ul.prb_used_env / (config.nprb * config.ul_slots_per_step * step_count)
    return list(zip(delays_ms, prb_fractions.tolist(), strict=True))


def main():
    torch.set_num_threads(1)
    torch.manual_seed(0)
    with torch.no_grad():
        print(json.dumps([simulate_batch(**batch) for batch in json.load(sys.stdin)]))


if __name__ == "__main__":
    main()
