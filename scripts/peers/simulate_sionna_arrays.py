"""Compute SINRs with Sionna's TR 38.901 channel and LMMSE equaliser, for `compare_sionna_arrays.py`.

    python scripts/peers/simulate_sionna_arrays.py CASE.npz SINRS.npz

It requires `sionna-no-rt` only. One site has three cells. Each UE is an independent drop without path loss, whose cell
takes the best of all precoders of each rank. `compare_sionna_arrays.build_case` describes the input. The output has
the linear SINRs of each rank, indexed by [UE, frequency, layer].
"""

import sys

import numpy as np
import sionna.phy
import torch
from sionna.phy.channel import cir_to_ofdm_channel
from sionna.phy.channel.tr38901 import InH, PanelArray, UMa, UMi
from sionna.phy.mimo import StreamManagement
from sionna.phy.ofdm import LMMSEPostEqualizationSINR, ResourceGrid

BATCH_SIZE = 4
CELL_COUNT = 3
MAX_LAYERS = 4


def create_channel_model(case):
    """Return Sionna's channel model, and the matrix that feeds the gNB's elements from its ports."""
    carrier_hz = float(case["carrier_hz"])
    rows, columns, port_rows, port_columns = case["array_shape"].tolist()
    row_spacing = float(case["row_spacing"])
    gnb_array = PanelArray(rows, columns, "dual", "cross", "38.901", carrier_hz, element_vertical_spacing=row_spacing)
    ue_array = PanelArray(1, 2, "dual", "VH", "omni", carrier_hz)
    settings = {"enable_pathloss": False, "enable_shadow_fading": False, "spec_version": "16.1"}
    if case["model"] == "inh":
        model = InH(carrier_hz, ue_array, gnb_array, "downlink", **settings)
    else:
        model = {"uma": UMa, "umi": UMi}[str(case["model"])](
            carrier_hz, "low", ue_array, gnb_array, "downlink", **settings
        )

    _, y_m, z_m = gnb_array.ant_pos.numpy().T
    column_indices = np.unique(y_m.round(6), return_inverse=True)[1]
    row_indices = np.unique(z_m.round(6), return_inverse=True)[1]
    polarizations = np.isin(np.arange(len(y_m)), gnb_array.ant_ind_pol2.numpy())
    rows_per_port = rows // port_rows
    ports = (polarizations * port_columns + column_indices) * port_rows + row_indices // rows_per_port
    phase_step = 2 * np.pi * row_spacing * np.sin(np.radians(case["downtilt_deg"]))
    feed = np.zeros((len(y_m), 2 * port_rows * port_columns), np.complex64)
    feed[np.arange(len(y_m)), ports] = np.exp(1j * phase_step * (row_indices % rows_per_port)) / np.sqrt(rows_per_port)
    return model, torch.from_numpy(feed)


def sample_channels(model, feed, case, ue_indices):
    """Return the channels of some UEs, indexed by [UE, cell, frequency, UE antenna, port], relative to the noise."""
    ue_count = len(ue_indices)
    ue_orientations = torch.zeros(ue_count, 1, 3)
    ue_orientations[..., 0].uniform_(0, 2 * np.pi)
    ue_orientations[..., 1] = np.pi / 2  # as in TR 38.901 Table 7.8-2
    cell_orientations = torch.zeros(ue_count, CELL_COUNT, 3)
    cell_orientations[..., 0] = torch.tensor(np.radians(case["cell_azimuths_deg"]))
    model.set_topology(
        torch.tensor(case["ue_positions_m"][ue_indices, None], dtype=torch.float32),
        torch.tensor([0, 0, float(case["site_height_m"])]).repeat(ue_count, CELL_COUNT, 1),
        ue_orientations,
        cell_orientations,
        torch.zeros(ue_count, 1, 3),
        torch.tensor(case["is_indoor"][ue_indices, None]) | (str(case["model"]) == "inh"),
        bs_site_ids=torch.zeros(CELL_COUNT, dtype=torch.int64),
    )
    gains, delays_s = model(1, 1.0)
    port_gains = torch.einsum("buacept,eq->buacqpt", gains, feed)
    channels = cir_to_ofdm_channel(torch.tensor(case["frequencies_hz"], dtype=torch.float32), port_gains, delays_s)
    return channels[:, 0, :, :, :, 0].permute(0, 2, 4, 1, 3) * float(case["snr"]) ** 0.5


def select_precoder(channel, interference, precoders):
    """Return the precoder with the highest sum of log(1 + SINR), by exhaustive search.

    :param channel: [frequency, UE antenna, port].
    :param interference: [frequency, UE antenna, interfering layer].
    :param precoders: [PMI, port, layer].
    """
    covariance = interference @ interference.mH + torch.eye(channel.shape[1])
    whitened = torch.linalg.solve_triangular(torch.linalg.cholesky(covariance), channel, upper=False)
    signals = torch.einsum("fap,kpl->kfal", whitened, precoders)
    grams = (signals.conj()[..., None] * signals[..., None, :]).sum(dim=-3)
    errors = torch.linalg.inv(grams + torch.eye(precoders.shape[-1]))
    return precoders[errors.diagonal(dim1=-2, dim2=-1).real.log().sum(dim=(1, 2)).argmin()]


def main():
    torch.set_num_threads(1)
    sionna.phy.config.seed = 0
    case = dict(np.load(sys.argv[1]))
    model, feed = create_channel_model(case)
    # The equaliser sees the serving cell and one transmitter with the other cells' layers, padded with empty ones.
    grid = ResourceGrid(1, len(case["frequencies_hz"]), 15e3, num_tx=2, num_streams_per_tx=MAX_LAYERS)
    equalizer = LMMSEPostEqualizationSINR(grid, StreamManagement(np.eye(2, dtype=int), MAX_LAYERS))
    precoders = {rank: torch.tensor(case[f"precoders_{rank}"], dtype=torch.complex64) for rank in case["ranks"]}
    sinrs = {rank: [] for rank in precoders}
    for ue_indices in np.arange(len(case["serving_cells"])).reshape(-1, BATCH_SIZE):
        for ue_index, channels in zip(ue_indices, sample_channels(model, feed, case, ue_indices), strict=True):
            serving_cell = case["serving_cells"][ue_index]
            received = channels @ precoders[2][case["interfering_pmis"][ue_index]]
            interference = torch.cat([received[cell] for cell in range(CELL_COUNT) if cell != serving_cell], dim=-1)
            for rank, rank_precoders in precoders.items():
                signal = channels[serving_cell] @ select_precoder(channels[serving_cell], interference, rank_precoders)
                streams = torch.stack([torch.nn.functional.pad(signal, (0, MAX_LAYERS - rank)), interference])
                effective_channel = streams.permute(2, 0, 3, 1)[None, None, ..., None, :]
                both_receivers = effective_channel.repeat(1, 2, 1, 1, 1, 1, 1)
                sinrs[rank].append(equalizer(both_receivers, torch.ones(1))[0, 0, :, 0, :rank].numpy())
    np.savez(sys.argv[2], **{str(rank): np.array(values) for rank, values in sinrs.items()})


if __name__ == "__main__":
    with torch.no_grad():
        main()
