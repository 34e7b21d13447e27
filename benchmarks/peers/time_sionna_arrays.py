"""Time Sionna on the links of 21 cells of 10 UEs with arrays, for `time_arrays.py`. It requires `sionna-no-rt` only.

    python benchmarks/peers/time_sionna_arrays.py '[{"ue_count": 10, "slot_count": 16}]'

A case is one batch of UEs and slots. For each, it prints in a JSON list the slots per second of the whole layout: with
the generation of the TR 38.901 channel, and without it. A slot is the channel from every cell to every UE at 18
frequencies, its precoding, and the SINR after LMMSE equalisation. Four choices favour Sionna: the array has only one
element for each of its 32 ports, the precoders are fixed, no scheduler, link adaptation or queue runs, and the time
of a batch of UEs is scaled up to all 210.
"""

import json
import sys
import time

import numpy as np
import torch
from sionna.phy.channel import cir_to_ofdm_channel
from sionna.phy.channel.tr38901 import PanelArray, UMa
from sionna.phy.mimo import StreamManagement
from sionna.phy.ofdm import LMMSEPostEqualizationSINR, ResourceGrid
from sionna.sys import gen_hexgrid_topology

CARRIER_HZ = 4e9
CELL_COUNT = 21
UES_PER_CELL = 10
PORT_COUNT = 32
LAYERS = 2
FREQUENCIES_HZ = torch.linspace(-49e6, 49e6, 18)  # one for each RBG
SLOTS_PER_S = 2000
NOISE_POWER = 1e-12


def create_channel_model(ue_count):
    """Return the channel from 21 cells to the first `ue_count` UEs of a drop."""
    gnb_array = PanelArray(2, 8, "dual", "cross", "38.901", CARRIER_HZ)
    ue_array = PanelArray(1, 2, "dual", "VH", "omni", CARRIER_HZ)
    model = UMa(CARRIER_HZ, "low", ue_array, gnb_array, "downlink", spec_version="16.1")
    ue_positions, cell_positions, ue_orientations, cell_orientations, velocities, is_indoor, *_ = gen_hexgrid_topology(
        batch_size=1, num_rings=1, num_ut_per_sector=UES_PER_CELL, scenario="uma", isd=200.0
    )
    ues = np.s_[:, :ue_count]
    model.set_topology(
        ue_positions[ues], cell_positions, ue_orientations[ues], cell_orientations, velocities[ues], is_indoor[ues]
    )
    return model


def measure_slots_per_s(ue_count, slot_count):
    """Return the layout's slots per second of CPU time, with and without the generation of the paths.

    :param ue_count: The UEs in a batch.
    :param slot_count: The slots in a batch.
    """
    model = create_channel_model(ue_count)
    grid = ResourceGrid(slot_count, len(FREQUENCIES_HZ), 30e3, num_tx=CELL_COUNT, num_streams_per_tx=LAYERS)
    equalizer = LMMSEPostEqualizationSINR(grid, StreamManagement(np.eye(CELL_COUNT, dtype=int), LAYERS))
    precoders = torch.randn(CELL_COUNT, PORT_COUNT, LAYERS, dtype=torch.complex64) / (PORT_COUNT * LAYERS) ** 0.5

    start_s = time.process_time()
    gains, delays_s = model(slot_count, SLOTS_PER_S)
    generated_s = time.process_time()
    # Precoding before the transform to frequencies is 16 times less work than after it.
    precoded_gains = torch.einsum("buacpnt,cpl->buaclnt", gains, precoders)
    channels = cir_to_ofdm_channel(FREQUENCIES_HZ, precoded_gains, delays_s)
    transformed_s = time.process_time()
    # Each cell serves one UE on a frequency, so a slot has CELL_COUNT receivers to equalise, however many UEs it has.
    scheduled_channels = channels[:, torch.arange(CELL_COUNT) % ue_count]
    sinrs = equalizer(scheduled_channels, torch.tensor([NOISE_POWER]))
    equalization_s = time.process_time() - transformed_s
    assert sinrs.mean() > 0, "the equaliser gave no SINR"

    batch_count = CELL_COUNT * UES_PER_CELL / ue_count
    return [
        slot_count / (batch_count * (transformed_s - first_s) + equalization_s) for first_s in (start_s, generated_s)
    ]


def main():
    torch.set_num_threads(1)
    with torch.no_grad():
        measure_slots_per_s(ue_count=1, slot_count=1)  # the first call of each operator is slower
        print(json.dumps([measure_slots_per_s(**case) for case in json.loads(sys.argv[1])]))


if __name__ == "__main__":
    main()
