"""The search for each rank's best wideband precoder: the one with the highest sum of log(1 + SINR) over the carrier.

In the downlink, it finds the grid beam with the most received power after whitening, and then tries every codeword
whose first layer has that beam. In the uplink, it tries each selection of the UE's transmit antennas.
"""

import math

import numpy as np

from sb3_nr._jit.decorators import inline_kernel, kernel
from sb3_nr._jit.records import RecordMatrix
from sb3_nr._jit.simd import LANE_COUNT, broadcast, conjugate, invert_sqrt, load, store, sum_lanes
from sb3_nr.link.mimo.channel import compute_port_channel, get_distinct_beam_count, get_port_count, get_rbg_count
from sb3_nr.link.mimo.codebook import Codeword
from sb3_nr.link.mimo.receiver import (
    compute_gram,
    compute_layer_sinrs,
    compute_mean_square_errors,
    measure_interference,
    solve_lower,
    store_layer_sinrs,
)
from sb3_nr.link.mimo.spec import UE_TRANSMIT_ANTENNA_COUNT
from sb3_nr.link.mimo.state import ArrayChannels, Transmission
from sb3_nr.nr.tbs import MAX_LAYERS
from sb3_nr.nr.tdd import DL, UL

_NO_BEAM = -1


@kernel
def search_precoders(
    channels: ArrayChannels,
    ue_index: int,
    direction: int,
    time_s: float,
    rbg_mask: np.ndarray,
    transmissions: RecordMatrix[Transmission],
    min_rank: int,
    max_rank: int,
) -> None:
    """Write each rank's best precoder to `channels.best_beam_indices`, and its SINRs to `channels.sinrs`.

    :param channels: The channels.
    :param ue_index: The link's UE.
    :param direction: DL or UL.
    :param time_s: The time at which the channels are evaluated.
    :param rbg_mask: An array by RBG without a 0.
    :param transmissions: The interfering transmissions in this direction, indexed by [cell, RBG].
    :param min_rank: The lowest rank to search.
    :param max_rank: The highest one, up to the antennas at either end.
    """
    interference_count = measure_interference(channels, ue_index, direction, time_s, rbg_mask, transmissions)
    for rank in range(min_rank, max_rank + 1):
        channels.work.best_scores[rank - 1] = 0.0
    if direction == DL:
        _search_codebook(channels, ue_index, time_s, min_rank, max_rank)
        return
    antenna_count = min(channels.ues[ue_index].antenna_count, max(UE_TRANSMIT_ANTENNA_COUNT, max_rank))
    for rank in range(min_rank, max_rank + 1):
        last_index = antenna_count - rank
        for beam_index in range(last_index + 1):
            compute_layer_sinrs(channels, ue_index, UL, time_s, rbg_mask, rank, beam_index, 1.0, interference_count)
            _update_best_precoder(channels, rank, beam_index)
        best_index = channels.best_beam_indices[rank - 1]
        if best_index != last_index:  # `channels.sinrs` holds those of the last selection
            compute_layer_sinrs(channels, ue_index, UL, time_s, rbg_mask, rank, best_index, 1.0, interference_count)


@kernel
def _search_codebook(channels: ArrayChannels, ue_index: int, time_s: float, min_rank: int, max_rank: int) -> None:
    work = channels.work
    codebook = channels.codebook
    row_count = channels.ues[ue_index].antenna_count
    compute_port_channel(channels, ue_index, time_s)
    for port in range(get_port_count(channels)):
        solve_lower(work.interference_factor, 0, row_count, work.signal[port])
    grid_beam_index = _find_strongest_beam(channels, row_count)
    for layer in range(MAX_LAYERS):
        work.beam_signal_indices[layer] = _NO_BEAM

    for rank in range(min_rank, max_rank + 1):
        codeword_range = codebook.ranges[rank - 1, grid_beam_index]
        for pmi in range(codeword_range.start_index, codeword_range.end_index):
            _apply_codeword(channels, codebook.codewords[rank - 1, pmi], rank, row_count)
            compute_gram(work.candidate, rank, row_count, work.gram)
            compute_mean_square_errors(work, rank)
            if _update_best_precoder(channels, rank, pmi):
                store_layer_sinrs(channels, rank)


@kernel
def _find_strongest_beam(channels: ArrayChannels, row_count: int) -> int:
    """Return the grid beam in which `work.signal` has the most power, over all RBGs and polarizations."""
    work = channels.work
    position_count = len(work.steering)
    for position in range(position_count):
        for other_position in range(position + 1):
            product = broadcast(0.0)
            for first_port in range(0, get_port_count(channels), position_count):
                for row in range(row_count):
                    other_signal = load(work.signal[first_port + other_position, row])
                    product += load(work.signal[first_port + position, row]) * conjugate(other_signal)
            work.port_covariance[position, other_position] = sum_lanes(product)

    # The diagonal adds the same to every beam, and the upper triangle doubles the real part, so both are left out.
    best_index = 0
    max_power = -math.inf
    for block_index, weights in enumerate(channels.codebook.grid_vectors):
        powers = broadcast(0.0)
        for position in range(1, position_count):
            row_sum = broadcast(0.0)
            for other_position in range(position):
                row_sum += conjugate(load(weights[other_position])) * work.port_covariance[position, other_position]
            powers += row_sum * load(weights[position])
        store(work.result[0], powers)
        for lane in range(min(LANE_COUNT, channels.codebook.ranges.shape[1] - block_index * LANE_COUNT)):
            if work.result[0].real[lane] > max_power:
                max_power = work.result[0].real[lane]
                best_index = block_index * LANE_COUNT + lane
    return best_index


@kernel
def _apply_codeword(channels: ArrayChannels, codeword: Codeword, rank: int, row_count: int) -> None:
    """Write `work.signal` times a precoder to `work.candidate`. Consecutive codewords share their beams' signals."""
    work = channels.work
    position_count = len(work.steering)
    scale = 1 / math.sqrt(rank * get_port_count(channels))
    for layer in range(rank):
        cache_index = layer % get_distinct_beam_count(channels)
        beam_signal = work.beam_signals[cache_index]
        if work.beam_signal_indices[cache_index] != codeword.beam_indices[layer]:
            work.beam_signal_indices[cache_index] = codeword.beam_indices[layer]
            beam = channels.codebook.beams[codeword.beam_indices[layer]]
            for polarization in range(len(beam_signal)):
                for row in range(row_count):
                    total = broadcast(0.0)
                    for position in range(position_count):
                        total += load(work.signal[polarization * position_count + position, row]) * beam[position]
                    store(beam_signal[polarization, row], total)
        for row in range(row_count):
            value = load(beam_signal[0, row])
            if len(beam_signal) > 1:
                value += load(beam_signal[1, row]) * codeword.cophases[layer]
            store(work.candidate[layer, row], value * scale)


@inline_kernel
def _update_best_precoder(channels: ArrayChannels, rank: int, beam_index: int) -> bool:
    """Keep a precoder if `work.mean_square_errors` gives it the highest capacity so far, and return whether it does."""
    work = channels.work
    # The product of sqrt(1 + SINR) rises with the capacity, and needs no logarithm.
    errors = load(work.mean_square_errors[0])
    for layer in range(1, rank):
        errors *= load(work.mean_square_errors[layer])
    store(work.result[0], invert_sqrt(errors))
    score = 1.0
    for rbg_index in range(get_rbg_count(channels)):
        score *= work.result[0].real[rbg_index]
    if score <= work.best_scores[rank - 1]:
        return False
    work.best_scores[rank - 1] = score
    channels.best_beam_indices[rank - 1] = beam_index
    return True
