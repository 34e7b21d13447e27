"""The MMSE-IRC receiver: the SINR of each layer under the other cells' precoded transmissions.

With the precoded channel H and the covariance R of noise and interference, layer k has the SINR 1 / E[k, k] - 1, where
E = (I + H^H R^-1 H)^-1. The receiver knows H and R exactly. R is n I + G G^H, with the white noise n and a column of G
for each interfering layer. A UE has few antennas, and factorizes R. A gNB has many, and factorizes n I + G^H G, since
n H^H R^-1 H = H^H H - H^H G (n I + G^H G)^-1 G^H H by the Woodbury identity.
"""

import numpy as np

from sb3_nr._jit.decorators import inline_kernel, kernel
from sb3_nr._jit.records import RecordMatrix
from sb3_nr._jit.simd import Vector, broadcast, conjugate, invert_sqrt, load, store
from sb3_nr.link.mimo.channel import clear_columns, expand_steering, get_receive_antenna_count, precode_paths, sum_paths
from sb3_nr.link.mimo.state import MAX_INTERFERING_LAYERS, NO_PAIR, ArrayChannels, Transmission, Workspace
from sb3_nr.nr.tdd import DL

# The noise is at least this fraction of the received power. That caps SINRs at 60 dB, which float32 can resolve.
_MIN_RELATIVE_NOISE = 1e-6
_MIN_EXACT_INR = 0.05  # an interferer whose mean power is below this fraction of the noise counts as white noise


@kernel
def measure_interference(
    channels: ArrayChannels,
    ue_index: int,
    direction: int,
    time_s: float,
    rbg_mask: np.ndarray,
    transmissions: RecordMatrix[Transmission],
) -> int:
    """Evaluate the other cells' transmissions at a link's receiver, and write `work.interference_factor`.

    That is the Cholesky factor of R in the downlink, and of n I + G^H G in the uplink.

    :param channels: The channels.
    :param ue_index: The link's UE.
    :param direction: DL or UL.
    :param time_s: The time at which the channels are evaluated.
    :param rbg_mask: Not 0 for the RBGs to evaluate.
    :param transmissions: The transmissions in this direction, indexed by [cell, RBG].
    :return: The number of columns of G.
    """
    work = channels.work
    serving_cell = channels.ues[ue_index].serving_cell
    row_count = get_receive_antenna_count(channels, ue_index, direction)
    store(work.noise[0], 1.0)
    rbg_count = 0
    for rbg_index in range(len(rbg_mask)):
        if rbg_mask[rbg_index]:
            work.interference_counts[rbg_index] = 0
            work.rbg_indices[rbg_count] = rbg_index
            rbg_count += 1
    column_count = 0
    for cell_index in range(len(transmissions)):
        if cell_index == serving_cell:
            continue
        precoded_key = (NO_PAIR, 0, 0)  # what `work.path_gains` holds
        for rbg_index in work.rbg_indices[:rbg_count]:
            transmission = transmissions[cell_index, rbg_index]
            if transmission.power == 0:
                continue
            pair_ue, pair_cell = (ue_index, cell_index) if direction == DL else (transmission.ue_index, serving_cell)
            mean_inr = channels.mean_snrs[direction, pair_ue, pair_cell] * transmission.power
            pair_index = channels.pair_indices[pair_ue, pair_cell]
            layers = transmission.layers
            beam_index = transmission.beam_index
            start_column = work.interference_counts[rbg_index]
            end_column = start_column + layers
            if pair_index == NO_PAIR or mean_inr < _MIN_EXACT_INR or end_column > MAX_INTERFERING_LAYERS:
                work.noise[0].real[rbg_index] += mean_inr
                continue
            if (pair_index, layers, beam_index) != precoded_key:
                if pair_index != precoded_key[0]:
                    expand_steering(channels, pair_index, time_s)
                precode_paths(channels, pair_index, direction, layers, beam_index, row_count)
                precoded_key = (pair_index, layers, beam_index)
            if end_column > column_count:
                clear_columns(work.interference[column_count:end_column], row_count)
                column_count = end_column
            sum_paths(channels, pair_index, rbg_index, mean_inr, row_count, work.interference[start_column:end_column])
            work.interference_counts[rbg_index] = end_column

    _factorize_interference(work, direction, column_count, row_count)
    return column_count


@kernel
def _factorize_interference(work: Workspace, direction: int, column_count: int, row_count: int) -> None:
    columns = work.interference
    factor = work.interference_factor
    if direction == DL:
        for row in range(row_count):
            for other_row in range(row + 1):
                covariance = broadcast(0.0)
                for column in range(column_count):
                    covariance += load(columns[column, row]) * conjugate(load(columns[column, other_row]))
                store(factor[row, other_row], covariance)
    else:
        compute_gram(columns, column_count, row_count, factor)
    size = row_count if direction == DL else column_count
    store(work.noise[0], load(work.noise[0]) + _compute_trace(factor, size) * _MIN_RELATIVE_NOISE)
    _factorize_cholesky(factor, size, load(work.noise[0]))


@kernel
def compute_layer_sinrs(
    channels: ArrayChannels,
    ue_index: int,
    direction: int,
    time_s: float,
    rbg_mask: np.ndarray,
    layers: int,
    beam_index: int,
    power: float,
    interference_count: int,
) -> None:
    """Write the SINRs of one transmission to `channels.sinrs[layers - 1]`, after `measure_interference`.

    :param channels: The channels.
    :param ue_index: The link's UE.
    :param direction: DL or UL.
    :param time_s: The time at which the channel is evaluated.
    :param rbg_mask: Not 0 for the RBGs to evaluate. The SINRs of the others are 0.
    :param layers: The rank.
    :param beam_index: The precoder, as in `Transmission`.
    :param power: The transmit power per PRB, as a fraction of the full level.
    :param interference_count: The result of `measure_interference`.
    """
    work = channels.work
    serving_cell = channels.ues[ue_index].serving_cell
    pair_index = channels.pair_indices[ue_index, serving_cell]
    row_count = get_receive_antenna_count(channels, ue_index, direction)
    mean_snr = channels.mean_snrs[direction, ue_index, serving_cell] * power
    expand_steering(channels, pair_index, time_s)
    precode_paths(channels, pair_index, direction, layers, beam_index, row_count)
    clear_columns(work.signal[:layers], row_count)
    for rbg_index in range(len(rbg_mask)):
        if rbg_mask[rbg_index]:
            sum_paths(channels, pair_index, rbg_index, mean_snr, row_count, work.signal[:layers])

    if direction == DL:
        for layer in range(layers):
            solve_lower(work.interference_factor, 0, row_count, work.signal[layer])
        compute_gram(work.signal, layers, row_count, work.gram)
    else:
        inverse_root = invert_sqrt(load(work.noise[0]))
        for layer in range(layers):
            projections = work.projections[layer]
            for column in range(interference_count):
                store(projections[column], _compute_dot(work.interference[column], work.signal[layer], row_count))
            solve_lower(work.interference_factor, 0, interference_count, projections)
            for other_layer in range(layer + 1):
                product = _compute_dot(work.signal[layer], work.signal[other_layer], row_count)
                product -= _compute_dot(projections, work.projections[other_layer], interference_count)
                store(work.gram[layer, other_layer], product * inverse_root * inverse_root)
    compute_mean_square_errors(work, layers)
    store_layer_sinrs(channels, layers)


@kernel
def compute_mean_square_errors(work: Workspace, layers: int) -> None:
    """Write the diagonal of (I + `work.gram`)^-1 to `work.mean_square_errors`. It overwrites `work.gram`.

    :param work: The workspace.
    :param layers: The size of the matrix.
    """
    noise = _compute_trace(work.gram, layers) * _MIN_RELATIVE_NOISE + 1.0
    _factorize_cholesky(work.gram, layers, noise)
    for layer in range(layers):
        # With the factor L, the entry is the squared norm of this column of L^-1, which is 0 above the diagonal.
        for row in range(layers):
            store(work.inverse_column[row], 1.0 if row == layer else 0.0)
        solve_lower(work.gram, layer, layers, work.inverse_column)
        store(work.mean_square_errors[layer], _compute_dot(work.inverse_column, work.inverse_column, layers) * noise)


@inline_kernel
def store_layer_sinrs(channels: ArrayChannels, layers: int) -> None:
    """Convert `work.mean_square_errors` to `channels.sinrs[layers - 1]`.

    :param channels: The channels.
    :param layers: The rank.
    """
    for layer in range(layers):
        errors = channels.work.mean_square_errors[layer].real
        sinrs = channels.sinrs[layers - 1, layer]
        for rbg_index in range(len(sinrs)):
            sinrs[rbg_index] = max(1 / errors[rbg_index] - 1, 0)


@inline_kernel
def compute_gram(columns: np.ndarray, column_count: int, row_count: int, gram: np.ndarray) -> None:
    """Write the lower triangle of A^H A.

    :param columns: A, indexed by [column, row].
    :param column_count: The number of its columns.
    :param row_count: The number of its rows.
    :param gram: The output, indexed by [row, column].
    """
    for column in range(column_count):
        for other_column in range(column + 1):
            store(gram[column, other_column], _compute_dot(columns[column], columns[other_column], row_count))


@inline_kernel
def solve_lower(factor: np.ndarray, start_row: int, end_row: int, column: np.ndarray) -> None:
    """Replace a column x by L^-1 x, by forward substitution.

    :param factor: L, with the reciprocals on its diagonal.
    :param start_row: The first row in which x is not 0.
    :param end_row: The size of L.
    :param column: x.
    """
    for row in range(start_row, end_row):
        value = load(column[row])
        for previous_row in range(start_row, row):
            value -= load(factor[row, previous_row]) * load(column[previous_row])
        store(column[row], value * load(factor[row, row]))


@inline_kernel
def _compute_dot(left: np.ndarray, right: np.ndarray, length: int) -> Vector:
    """Return left^H right."""
    total = broadcast(0.0)
    for index in range(length):
        total += load(right[index]) * conjugate(load(left[index]))
    return total


@inline_kernel
def _compute_trace(matrix: np.ndarray, size: int) -> Vector:
    trace = broadcast(0.0)
    for row in range(size):
        trace += load(matrix[row, row])
    return trace


@kernel
def _factorize_cholesky(matrix: np.ndarray, size: int, diagonal_term: Vector) -> None:
    """Replace the lower triangle of A by L, where L L^H = A + `diagonal_term` I. The diagonal gets L's reciprocals."""
    for row in range(size):
        for column in range(row):
            value = load(matrix[row, column]) - _compute_dot(matrix[column], matrix[row], column)
            store(matrix[row, column], value * load(matrix[column, column]))
        pivot = load(matrix[row, row]) + diagonal_term - _compute_dot(matrix[row], matrix[row], row)
        store(matrix[row, row], invert_sqrt(pivot))
