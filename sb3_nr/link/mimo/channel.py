"""Evaluates a matrix channel: first each path's gain at one time, and then their sum at each frequency."""

import math

import numpy as np

from sb3_nr._jit.decorators import inline_kernel, kernel
from sb3_nr._jit.simd import LANE_COUNT, broadcast, compute_phasors, get_lane, load, set_lane, store, sum_lanes
from sb3_nr.link.mimo.paths import PATH_COUNT
from sb3_nr.link.mimo.state import ArrayChannels
from sb3_nr.nr.tbs import MAX_LAYERS
from sb3_nr.nr.tdd import DL


@inline_kernel
def get_port_count(channels: ArrayChannels) -> int:
    """Return the number of ports of a gNB.

    :param channels: The channels.
    """
    return channels.responses.shape[1] * len(channels.work.steering)


@inline_kernel
def get_receive_antenna_count(channels: ArrayChannels, ue_index: int, direction: int) -> int:
    """Return the number of rows of a channel matrix.

    :param channels: The channels.
    :param ue_index: The UE.
    :param direction: DL or UL.
    """
    return channels.ues[ue_index].antenna_count if direction == DL else get_port_count(channels)


@inline_kernel
def get_distinct_beam_count(channels: ArrayChannels) -> int:
    """Return the number of layers after which the beams of a codeword repeat.

    :param channels: The channels.
    """
    return MAX_LAYERS // channels.responses.shape[1]


@inline_kernel
def get_rbg_count(channels: ArrayChannels) -> int:
    """Return the number of frequencies at which the channels are evaluated.

    :param channels: The channels.
    """
    return channels.sinrs.shape[2]


@inline_kernel
def expand_steering(channels: ArrayChannels, pair_index: int, time_s: float) -> None:
    """Write a pair's phasor at each port position, times that of its Doppler shift, to `work.steering`.

    :param channels: The channels.
    :param pair_index: The UE and the cell.
    :param time_s: The time at which the channel is evaluated.
    """
    steering = channels.work.steering
    second_port_count = channels.codebook.second_port_count
    store(steering[0], compute_phasors(channels.dopplers_hz[pair_index], time_s))
    for position in range(1, second_port_count):
        store(steering[position], load(steering[position - 1]) * load(channels.steering_steps[pair_index, 1]))
    first_step = load(channels.steering_steps[pair_index, 0])
    for position in range(second_port_count, len(steering)):
        store(steering[position], load(steering[position - second_port_count]) * first_step)


@kernel
def precode_paths(
    channels: ArrayChannels, pair_index: int, direction: int, layers: int, beam_index: int, row_count: int
) -> None:
    """Write each layer's gain over each path to `work.path_gains`, for a total power of 1, after `expand_steering`.

    :param channels: The channels.
    :param pair_index: The UE and the cell.
    :param direction: DL or UL.
    :param layers: The rank.
    :param beam_index: The precoder, as in `Transmission`.
    :param row_count: The receive antennas.
    """
    path_gains = channels.work.path_gains
    responses = channels.responses[pair_index]
    steering = channels.work.steering
    if direction != DL:
        for layer in range(layers):
            for polarization in range(len(responses)):
                response = load(responses[polarization, beam_index + layer]) * (1 / math.sqrt(layers))
                first_port = polarization * len(steering)
                for position in range(len(steering)):
                    store(path_gains[layer, first_port + position], response * load(steering[position]))
        return

    codeword = channels.codebook.codewords[layers - 1, beam_index]
    beam_gains = channels.work.beam_gains
    amplitude = 1 / math.sqrt(layers * get_port_count(channels))
    for layer in range(layers):
        first_layer = 0  # the first one with the same beam
        while codeword.beam_indices[first_layer] != codeword.beam_indices[layer]:
            first_layer += 1
        if first_layer == layer:
            beam = channels.codebook.beams[codeword.beam_indices[layer]]
            beam_gain = broadcast(0.0)
            for position in range(len(steering)):
                beam_gain += load(steering[position]) * beam[position]
            store(beam_gains[layer], beam_gain * amplitude)
        for row in range(row_count):
            response = load(responses[0, row])
            if len(responses) > 1:
                response += load(responses[1, row]) * codeword.cophases[layer]
            store(path_gains[layer, row], response * load(beam_gains[first_layer]))


@inline_kernel
def sum_paths(
    channels: ArrayChannels, pair_index: int, rbg_index: int, power: float, row_count: int, columns: np.ndarray
) -> None:
    """Sum `work.path_gains` over the paths at the frequency of one RBG.

    :param channels: The channels.
    :param pair_index: The UE and the cell.
    :param rbg_index: The RBG, and so the lane that is written.
    :param power: A factor on the power: the mean SNR of the transmission.
    :param row_count: The receive antennas.
    :param columns: The output, indexed by [column, row]. Its length is the number of columns that are summed.
    """
    delay_phasors = compute_phasors(channels.delays_s[pair_index], -channels.frequencies_hz[rbg_index])
    delay_phasors *= math.sqrt(power)
    for column in range(len(columns)):
        for row in range(row_count):
            value = sum_lanes(load(channels.work.path_gains[column, row]) * delay_phasors)
            set_lane(columns[column, row], rbg_index, value)


@inline_kernel
def clear_columns(columns: np.ndarray, row_count: int) -> None:
    """Set the first rows of a matrix to 0.

    :param columns: The matrix, indexed by [column, row].
    :param row_count: The number of rows.
    """
    for column in range(len(columns)):
        for row in range(row_count):
            store(columns[column, row], 0.0)


@kernel
def compute_port_channel(channels: ArrayChannels, ue_index: int, time_s: float) -> None:
    """Write the downlink channel from each port of the serving cell to `work.signal`, on all RBGs.

    :param channels: The channels.
    :param ue_index: The UE.
    :param time_s: The time at which the channel is evaluated.
    """
    ue = channels.ues[ue_index]
    pair_index = channels.pair_indices[ue_index, ue.serving_cell]
    responses = channels.responses[pair_index]
    work = channels.work
    expand_steering(channels, pair_index, time_s)
    for path_index, delay_s in enumerate(channels.delays_s[pair_index]):
        store(work.delay_phasors[path_index], compute_phasors(channels.frequencies_hz, -delay_s))
        for lane in range(get_rbg_count(channels), LANE_COUNT):
            set_lane(work.delay_phasors[path_index], lane, 0j)
    amplitude = math.sqrt(channels.mean_snrs[DL, ue_index, ue.serving_cell])
    gains = work.path_gains[0, 0]
    for polarization in range(len(responses)):
        for row in range(ue.antenna_count):
            response = load(responses[polarization, row]) * amplitude
            for position in range(len(work.steering)):
                store(gains, response * load(work.steering[position]))
                # For all RBGs, this is faster than `sum_paths`. Two sums keep the processor's adders busy.
                even_sum = broadcast(0.0)
                odd_sum = broadcast(0.0)
                for path_index in range(0, PATH_COUNT, 2):
                    even_sum += load(work.delay_phasors[path_index]) * get_lane(gains, path_index)
                    odd_sum += load(work.delay_phasors[path_index + 1]) * get_lane(gains, path_index + 1)
                store(work.signal[polarization * len(work.steering) + position, row], even_sum + odd_sum)
