"""Time Sionna's system-level PF loop on 32 UEs and 13 RBGs, for `time_layouts.py`. It requires `sionna-no-rt` only.

    python benchmarks/peers/time_sionna.py '[{"batch_size": 1}, {"batch_size": 16}]'

It prints a JSON list with the slots per second of each case. The loop has PF, OLLA and block errors from Sionna's
link-level tables. Buffers are always full, so it has no packets, queues or retransmissions. Three choices favour
Sionna: the fading is sampled before the timer starts, a slot has one symbol to schedule, and the effective SINR is an
arithmetic mean.
"""

import json
import sys
import time

import torch
from sionna.sys import OuterLoopLinkAdaptation, PFSchedulerSUMIMO, PHYAbstraction

UE_COUNT = 32
RBG_COUNT = 13
RE_PER_RBG = 4 * 156  # 4 PRBs
MEAN_SINR = 10**1.3  # 13 dB
WARMUP_SLOTS = 10
TOTAL_SLOTS = 300  # summed over a batch
MIN_SLOTS = 10


def measure_slots_per_s(phy, batch_size):
    """Return the slots per second of CPU time, summed over the batch.

    :param phy: Sionna's `PHYAbstraction`.
    :param batch_size: The number of independent cells.
    """
    slot_count = max(MIN_SLOTS, TOTAL_SLOTS // batch_size)
    scheduler = PFSchedulerSUMIMO(UE_COUNT, RBG_COUNT, 1, batch_size=batch_size)
    olla = OuterLoopLinkAdaptation(phy, num_ut=UE_COUNT, batch_size=batch_size)
    sinrs = MEAN_SINR * torch.empty(WARMUP_SLOTS + slot_count, batch_size, RBG_COUNT, UE_COUNT).exponential_()
    rates = torch.log2(1 + sinrs).unsqueeze(2)
    decoded_bits = torch.zeros(batch_size, UE_COUNT)
    harq_feedback = torch.full((batch_size, UE_COUNT), -1, dtype=torch.int32)
    for slot, (sinr, rate) in enumerate(zip(sinrs, rates, strict=True)):
        if slot == WARMUP_SLOTS:
            start_s = time.process_time()
        is_scheduled = scheduler(decoded_bits.float(), rate)[:, 0, :, :, 0]
        rbg_counts = is_scheduled.sum(dim=1, dtype=torch.int32)
        effective_sinr = (sinr * is_scheduled).sum(dim=1) / rbg_counts.clamp(min=1)
        re_counts = rbg_counts * RE_PER_RBG
        mcs = olla(re_counts, harq_feedback, effective_sinr, mcs_category=1)
        decoded_bits, harq_feedback, *_ = phy(mcs, sinr_eff=effective_sinr, num_allocated_re=re_counts, mcs_category=1)
    assert decoded_bits.sum() > 0, "no bits were decoded in the last slot"
    return batch_size * slot_count / (time.process_time() - start_s)


def main():
    torch.set_num_threads(1)
    phy = PHYAbstraction()
    with torch.no_grad():
        print(json.dumps([measure_slots_per_s(phy, **case) for case in json.loads(sys.argv[1])]))


if __name__ == "__main__":
    main()
