"""The matrix channels of a run, as its kernels read them.

A *pair* is a UE and a cell whose channel is evaluated exactly: the UE's serving cell or one of its strongest
neighbours. Both directions use the pair's paths. The channel from port p of polarization s to UE antenna n is

    sum over paths of responses[s, n] * steering[p] * exp(2 pi j (doppler * time - delay * frequency))

times the square root of the mean SNR. Pairs are read from main memory, so they store `steering` only as its steps.

A vector holds either all paths or all RBGs, so that each operation covers them all. A matrix is stored as
[column, row], and a column is one layer's signal at the receive antennas.
"""

from typing import NamedTuple

import numpy as np

from sb3_nr._jit.records import Record, RecordArray, RecordMatrix
from sb3_nr._jit.simd import LANE_COUNT, VectorRecord, create_vectors
from sb3_nr._jit.state_tuple import state_tuple
from sb3_nr.link.mimo.codebook import Codebook
from sb3_nr.link.mimo.paths import PATH_COUNT
from sb3_nr.link.mimo.spec import GnbArray
from sb3_nr.nr.tbs import MAX_LAYERS

NO_PAIR = -1
MAX_INTERFERING_LAYERS = 48  # on one RBG; any further ones count as white noise


class ArrayUe(Record):
    """The constants of one UE."""

    serving_cell: int
    antenna_count: int


class Transmission(Record):
    """What one cell sends or receives on one RBG."""

    ue_index: int
    layers: int
    beam_index: int  # DL: the PMI. UL: the UE antenna of the first layer, which the other layers follow in order
    power: float  # as a fraction of the full level; 0 if the RBG is idle


@state_tuple
class Workspace(NamedTuple):
    """The buffers of the kernels. The lanes of a vector are RBGs, unless its comment says otherwise."""

    path_gains: RecordMatrix[VectorRecord]  # [layer, receive antenna], with a path in each lane
    steering: RecordArray[VectorRecord]  # [port position] of one pair, with a path in each lane
    delay_phasors: RecordArray[VectorRecord]  # [path] of one pair
    beam_gains: RecordArray[VectorRecord]  # [layer], with a path in each lane
    noise: RecordArray[VectorRecord]  # one element: thermal noise and the interference that is treated as white
    interference: RecordMatrix[VectorRecord]  # [interfering layer, receive antenna]
    rbg_indices: np.ndarray  # the RBGs that are being evaluated
    interference_counts: np.ndarray  # [RBG]: the interfering layers
    interference_factor: RecordMatrix[VectorRecord]  # see `receiver.measure_interference`
    signal: RecordMatrix[VectorRecord]  # [layer or gNB port, receive antenna]
    projections: RecordMatrix[VectorRecord]  # [layer, interfering layer]
    gram: RecordMatrix[VectorRecord]  # [layer, layer]: H^H R^-1 H, in the lower triangle
    inverse_column: RecordArray[VectorRecord]  # [layer]
    mean_square_errors: RecordArray[VectorRecord]  # [layer]: 1 / (1 + SINR)
    port_covariance: np.ndarray  # [port position, port position], complex
    result: RecordArray[VectorRecord]  # one element, through which a kernel reads the lanes of a vector
    beam_signals: np.ndarray  # [layer, polarization, UE antenna] of `VectorRecord`
    beam_signal_indices: np.ndarray  # [layer]: the beam that each entry of `beam_signals` holds
    candidate: RecordMatrix[VectorRecord]  # [layer, UE antenna]: the signal under one codeword
    best_scores: np.ndarray  # [rank - 1]: the product of sqrt(1 + SINR) under the best precoder so far


@state_tuple
class ArrayChannels(NamedTuple):
    """The channels of all UEs."""

    ues: RecordArray[ArrayUe]
    mean_snrs: np.ndarray  # [direction, UE, cell]: linear, between one port and one antenna at the full power
    pair_indices: np.ndarray  # [UE, cell], or NO_PAIR
    dopplers_hz: np.ndarray  # [pair, path]
    delays_s: np.ndarray  # [pair, path]
    responses: np.ndarray  # [pair, polarization, UE antenna] of `VectorRecord`, with a path in each lane
    # [pair, dimension of the codebook]: the phasor from one port to the next, with a path in each lane
    steering_steps: RecordMatrix[VectorRecord]
    frequencies_hz: np.ndarray  # [lane]: each RBG's offset within the carrier, and then zeros
    codebook: Codebook
    work: Workspace
    # The results of `receiver.compute_layer_sinrs` and `precoder_search.search_precoders`
    sinrs: np.ndarray  # [rank - 1, layer, RBG]: linear
    best_beam_indices: np.ndarray  # [rank - 1]


def create_workspace(array: GnbArray, max_antenna_count: int) -> Workspace:
    """Create the buffers of the kernels.

    :param array: The gNB's array.
    :param max_antenna_count: The most antennas that a UE has.
    """
    position_count = array.port_count // array.polarizations
    max_row_count = max(array.port_count, max_antenna_count)
    return Workspace(
        path_gains=create_vectors(MAX_LAYERS, max_row_count),
        steering=create_vectors(position_count),
        delay_phasors=create_vectors(PATH_COUNT),
        beam_gains=create_vectors(MAX_LAYERS),
        noise=create_vectors(1),
        interference=create_vectors(MAX_INTERFERING_LAYERS, max_row_count),
        rbg_indices=np.zeros(LANE_COUNT, np.int64),
        interference_counts=np.zeros(LANE_COUNT, np.int64),
        interference_factor=create_vectors(MAX_INTERFERING_LAYERS, MAX_INTERFERING_LAYERS),
        signal=create_vectors(max(array.port_count, MAX_LAYERS), max_row_count),
        projections=create_vectors(MAX_LAYERS, MAX_INTERFERING_LAYERS),
        gram=create_vectors(MAX_LAYERS, MAX_LAYERS),
        inverse_column=create_vectors(MAX_LAYERS),
        mean_square_errors=create_vectors(MAX_LAYERS),
        port_covariance=np.zeros((position_count, position_count), np.complex64),
        result=create_vectors(1),
        beam_signals=create_vectors(MAX_LAYERS, array.polarizations, max_antenna_count),
        beam_signal_indices=np.zeros(MAX_LAYERS, np.int64),
        candidate=create_vectors(MAX_LAYERS, max_antenna_count),
        best_scores=np.zeros(MAX_LAYERS),
    )
