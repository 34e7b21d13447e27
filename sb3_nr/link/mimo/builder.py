"""Builds the matrix channels of a drop of UEs."""

from typing import NamedTuple

import numpy as np

from sb3_nr._jit.simd import LANE_COUNT, pack_vectors
from sb3_nr.link.layouts.geometry import Geometry
from sb3_nr.link.mimo.antennas import Panel, compute_unit_fields
from sb3_nr.link.mimo.codebook import get_codebook
from sb3_nr.link.mimo.paths import DIRECT_PATH
from sb3_nr.link.mimo.state import NO_PAIR, ArrayChannels, ArrayUe, create_workspace
from sb3_nr.nr.tbs import MAX_LAYERS

EXACT_NEIGHBOUR_COUNT = 6  # a UE's strongest other cells; the weaker ones are white noise that does not fade

_UE_ANTENNA_SPACING = 0.5  # in wavelengths, between pairs of crossed antennas
_UE_SLANTS_RAD = (np.pi / 2, 0)  # since a UE lies flat, the first is vertical towards the horizon


class UeRadios(NamedTuple):
    """The settings of each UE's channel, as arrays by UE."""

    antenna_counts: np.ndarray
    max_dopplers_hz: np.ndarray
    has_fading: np.ndarray  # if not, each of its links consists of the direct ray


def build_array_channels(
    panel: Panel,
    geometry: Geometry,
    radios: UeRadios,
    mean_snrs: np.ndarray,
    frequencies_hz: np.ndarray,
    neighbour_count: int = EXACT_NEIGHBOUR_COUNT,
) -> ArrayChannels:
    """Combine the paths of a drop with the antennas at both ends.

    :param panel: The array of every cell.
    :param geometry: A drop with paths.
    :param radios: The UEs' settings.
    :param mean_snrs: The linear SNRs that follow from the coupling losses, indexed by [direction, UE, cell].
    :param frequencies_hz: The offsets within the carrier at which the channels will be evaluated: up to LANE_COUNT.
    :param neighbour_count: The number of other cells whose channel to a UE is evaluated exactly.
    """
    assert geometry.paths is not None and len(frequencies_hz) <= LANE_COUNT
    ue_count, cell_count = geometry.coupling_loss_db.shape
    losses_db = np.where(np.arange(cell_count) == geometry.serving_cell[:, None], -np.inf, geometry.coupling_loss_db)
    exact_cells = losses_db.argsort(axis=1, kind="stable")[:, : neighbour_count + 1]
    pair_cells = exact_cells.ravel()
    pair_ues = np.repeat(np.arange(ue_count), exact_cells.shape[1])
    pair_indices = np.full((ue_count, cell_count), NO_PAIR)
    pair_indices[pair_ues, pair_cells] = np.arange(len(pair_cells))

    cells_per_site = cell_count // geometry.paths.shape[1]
    paths = geometry.paths[pair_ues, pair_cells // cells_per_site]
    paths["power"][~radios.has_fading[pair_ues]] = np.arange(paths.shape[1]) == DIRECT_PATH
    bearings_rad = geometry.cell_bearings_rad[pair_cells, None]
    directions = panel.convert_directions(paths, bearings_rad)
    # The mean SNR already has the port's mean gain.
    relative_gains = panel.compute_path_gains(paths, directions) / panel.compute_mean_gains(paths, directions)[:, None]
    cross_amplitudes = np.where(np.eye(2, dtype=bool), 1, paths["cross_amplitude"][..., None, None])
    polarization_matrices = cross_amplitudes * _convert_to_phasors(paths["phases_rad"])
    ue_fields = compute_unit_fields(paths["ue_rotation_rad"], _UE_SLANTS_RAD)
    # [pair, path, polarization at the UE, polarization at the site]
    fields = _multiply_matrices(
        ue_fields.mT, _multiply_matrices(polarization_matrices, panel.compute_port_fields(paths, bearings_rad))
    )
    fields *= np.sqrt(relative_gains)[..., None, None]

    max_antenna_count = int(radios.antenna_counts.max())
    position_indices, field_indices = np.divmod(np.arange(max_antenna_count), 2)
    antenna_offsets = (_UE_ANTENNA_SPACING * position_indices).astype(np.float32)
    ue_phasors = _convert_to_phasors(2 * np.pi * paths["ue_axis_cosine"][..., None] * antenna_offsets)
    responses = fields[:, :, field_indices] * ue_phasors[..., None]
    max_dopplers_hz = np.where(radios.has_fading, radios.max_dopplers_hz, 0.0)
    return ArrayChannels(
        ues=ArrayUe.zeros(ue_count, serving_cell=geometry.serving_cell, antenna_count=radios.antenna_counts),
        mean_snrs=np.ascontiguousarray(mean_snrs, np.float32),
        pair_indices=pair_indices,
        dopplers_hz=max_dopplers_hz[pair_ues, None] * paths["motion_cosine"],
        delays_s=paths["delay_s"].astype(float),
        responses=pack_vectors(responses.transpose(0, 3, 2, 1)),
        steering_steps=pack_vectors(_convert_to_phasors(panel.compute_phase_steps(directions)).mT),
        frequencies_hz=np.pad(np.array(frequencies_hz, float), (0, LANE_COUNT - len(frequencies_hz))),
        codebook=get_codebook(panel.array),
        work=create_workspace(panel.array, max_antenna_count),
        sinrs=np.zeros((MAX_LAYERS, MAX_LAYERS, len(frequencies_hz)), np.float32),
        best_beam_indices=np.zeros(MAX_LAYERS, np.int64),
    )


def _multiply_matrices(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return `left @ right` for an inner size of 2. NumPy's own product is slow on many small matrices."""
    return left[..., :1] * right[..., :1, :] + left[..., 1:] * right[..., 1:, :]


def _convert_to_phasors(phases_rad: np.ndarray) -> np.ndarray:
    """Return exp(j `phases_rad`). NumPy's complex exponential is about ten times slower than its sine and cosine."""
    return np.cos(phases_rad) + 1j * np.sin(phases_rad)
