"""Time isaac-net's NR engine, for `time_layouts.py`. It requires `isaac-net` only.

    python benchmarks/peers/time_isaac_net.py CASES

CASES is a JSON list with the arguments of `measure_slots_per_s` for each case. It prints a JSON list of the results.
"""

import json
import sys
import time

import torch
from isaac_net import NRConfig, make_engine

SITE_DISTANCE_M = 200
HEXAGON_AREA = 0.866  # sqrt(3) / 2, in units of the squared site distance
WARMUP_STEPS = 1
TOTAL_STEPS = 8  # summed over a batch; a step lasts 100 ms
MIN_STEPS = 2


def measure_slots_per_s(batch_size, cell_count, ue_count, ul_frame_bytes, dl_frame_bytes):
    """Return the slots per second of CPU time, summed over the batch. Each UE has a frame in every step.

    :param batch_size: The number of independent runs.
    :param cell_count: The number of cells.
    :param ue_count: The number of UEs in all cells.
    :param ul_frame_bytes: The size of an uplink frame.
    :param dl_frame_bytes: The size of a downlink frame, or 0 for no downlink traffic.
    """
    config = NRConfig(
        n_cells=cell_count,
        cell_layout="hex",
        cell_isd_m=SITE_DISTANCE_M,
        cell_center_m=(0.0, 0.0),
        channel="tr38901",
        tr38901_scenario="UMi",
        noise_model="thermal",
        dl=bool(dl_frame_bytes),
        msg_sizes=(ul_frame_bytes,),
    )
    engine = make_engine("L2", batch_size, ue_count, "cpu", config, seed=0)
    positions_m = (torch.rand(batch_size, ue_count, 2) - 0.5) * SITE_DISTANCE_M * (HEXAGON_AREA * cell_count) ** 0.5

    def run_step():
        """Submit a frame for each UE, and return the number of delivered frames."""
        engine.submit(None, torch.ones(batch_size, ue_count, dtype=torch.long))
        if dl_frame_bytes:
            engine.add_dl_frames(None, torch.full((batch_size, ue_count), float(dl_frame_bytes)))
        return engine.step(None, positions_m)["delivered"].sum().item()

    for _ in range(WARMUP_STEPS):
        run_step()
    step_count = max(MIN_STEPS, TOTAL_STEPS // batch_size)
    start_s = time.process_time()
    delivered_frames = sum(run_step() for _ in range(step_count))
    cpu_s = time.process_time() - start_s
    frame_count = batch_size * step_count * ue_count
    assert delivered_frames > frame_count / 2, f"only {delivered_frames} of {frame_count} frames were delivered"
    return batch_size * step_count * config.slots_per_step / cpu_s


def main():
    torch.set_num_threads(1)
    torch.manual_seed(0)
    with torch.no_grad():
        print(json.dumps([measure_slots_per_s(**case) for case in json.loads(sys.argv[1])]))


if __name__ == "__main__":
    main()
