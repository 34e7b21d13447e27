"""Compare the SINR after equalisation with that of Sionna's TR 38.901 channel and LMMSE equaliser, on the same arrays.

    python scripts/compare_sionna_arrays.py PATH

PATH is a Python with `sionna-no-rt` installed. The comparison takes about four minutes. Both sides get the same UE
positions around one site and the same codebook, and sample their own channels without path loss. A UE has four
antennas, and the site's two other cells interfere with random precoders of rank 2.
"""

import argparse
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from sb3_nr.evaluation.report import format_markdown_table
from sb3_nr.link.layouts.geometry import drop_ues, mount_panel
from sb3_nr.link.layouts.spec import Layout
from sb3_nr.link.mimo.builder import UeRadios, build_array_channels
from sb3_nr.link.mimo.codebook import compute_precoders
from sb3_nr.link.mimo.precoder_search import search_precoders
from sb3_nr.link.mimo.spec import GnbArray
from sb3_nr.link.mimo.state import Transmission
from sb3_nr.nr.tbs import MAX_LAYERS
from sb3_nr.nr.tdd import DL

PEER_SCRIPT = Path(__file__).with_name("peers") / "simulate_sionna_arrays.py"
MACRO_ARRAY = GnbArray(rows=8, columns=8, port_rows=2, row_spacing=0.8)
ARRAYS = {"uma": MACRO_ARRAY, "umi": MACRO_ARRAY, "inh": GnbArray(rows=4, columns=4)}
RANKS = (1, 2, 4)
PERCENTILES = (5, 50, 95)
UE_COUNT = 1000
UE_ANTENNA_COUNT = 4
CARRIER_GHZ = 4.0
BANDWIDTH_MHZ = 100
FREQUENCIES_HZ = np.linspace(-40e6, 40e6, 6)
SNR = 10.0  # linear, between isotropic antennas


def drop_around_site(model):
    """Return a layout of one site, and its UEs. Each is served by the cell that points towards it."""
    site_distance_m = 40.0 if model == "inh" else 200.0
    layout = Layout(model=model, site_positions_m=((0, 0),), site_distance_m=site_distance_m, carrier_ghz=CARRIER_GHZ)
    positions_m = np.full((UE_COUNT, 3), np.nan)
    geometry = drop_ues(layout, positions_m, BANDWIDTH_MHZ, np.random.SeedSequence(0), array=ARRAYS[model])
    x_m, y_m, _ = geometry.ue_positions_m.T
    boresight_cosines = np.cos(np.arctan2(y_m, x_m)[:, None] - geometry.cell_bearings_rad)
    return layout, geometry._replace(serving_cell=boresight_cosines.argmax(axis=1))


def build_case(layout, geometry):
    """Return the input of PEER_SCRIPT."""
    array = ARRAYS[layout.model]
    precoders = {f"precoders_{rank}": compute_precoders(array, rank) for rank in RANKS}
    pmi_shape = (UE_COUNT, layout.cell_count, len(FREQUENCIES_HZ))
    return precoders | {
        "model": layout.model,
        "carrier_hz": 1e9 * CARRIER_GHZ,
        "array_shape": (array.rows, array.columns, *array.port_shape),
        "row_spacing": array.row_spacing,
        "downtilt_deg": layout.deployment.downtilt_deg,
        "site_height_m": layout.deployment.site_height_m,
        "cell_azimuths_deg": geometry.cell_azimuths_deg,
        "ue_positions_m": geometry.ue_positions_m,
        "is_indoor": geometry.is_indoor,
        "serving_cells": geometry.serving_cell,
        "frequencies_hz": FREQUENCIES_HZ,
        "snr": SNR,
        "ranks": RANKS,
        "interfering_pmis": np.random.default_rng(0).integers(len(precoders["precoders_2"]), size=pmi_shape),
    }


def compute_sinrs(layout, geometry, interfering_pmis):
    """Return sb3-nr's linear SINRs by rank, each indexed by [UE, layer, frequency]."""
    panel = mount_panel(layout, ARRAYS[layout.model])
    directions = panel.convert_directions(geometry.paths, geometry.cell_bearings_rad[:, None])
    mean_snrs = SNR * panel.compute_mean_gains(geometry.paths, directions)
    radios = UeRadios(np.full(UE_COUNT, UE_ANTENNA_COUNT), np.zeros(UE_COUNT), np.ones(UE_COUNT, bool))
    channels = build_array_channels(panel, geometry, radios, mean_snrs[None], FREQUENCIES_HZ)
    rbg_mask = np.ones(len(FREQUENCIES_HZ), np.uint8)
    sinrs = []
    for ue_index, pmis in enumerate(interfering_pmis):
        transmissions = Transmission.zeros(pmis.shape, layers=2, beam_index=pmis, power=1)
        search_precoders(channels, ue_index, DL, 0.0, rbg_mask, transmissions, 1, MAX_LAYERS)
        sinrs.append(channels.sinrs.copy())
    return {rank: np.array(sinrs)[:, rank - 1, :rank] for rank in RANKS}


def compute_sionna_sinrs(peer_python, case):
    """Run PEER_SCRIPT in `peer_python`, and return its linear SINRs by rank."""
    with tempfile.TemporaryDirectory() as directory:
        case_path = Path(directory, "case.npz")
        result_path = Path(directory, "sinrs.npz")
        np.savez(case_path, **case)
        subprocess.run([peer_python, PEER_SCRIPT, case_path, result_path], check=True)
        with np.load(result_path) as sinrs:
            return {rank: sinrs[str(rank)] for rank in RANKS}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("peer_python", metavar="PATH")
    peer_python = parser.parse_args().peer_python
    rows = []
    for model in ARRAYS:
        print(f"Comparing {model}", flush=True)
        layout, geometry = drop_around_site(model)
        case = build_case(layout, geometry)
        both_sinrs = compute_sionna_sinrs(peer_python, case), compute_sinrs(layout, geometry, case["interfering_pmis"])
        for rank in RANKS:
            percentiles_db = [10 * np.log10(np.percentile(sinrs[rank], PERCENTILES)) for sinrs in both_sinrs]
            rows.append([model, rank, *(" / ".join(f"{value:.1f}" for value in row) for row in percentiles_db)])
    print(format_markdown_table(("model", "rank", "Sionna, dB at 5 / 50 / 95%", "sb3-nr"), rows))


if __name__ == "__main__":
    main()
