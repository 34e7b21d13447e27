"""The Type I single-panel codebook, mode 1, for 1 to 4 layers (TS 38.214 5.2.2.2.1).

The standard lists 13 dual-polarized port layouts. Others get the same construction, and with one polarization each
layer takes one of a set of orthogonal beams.
"""

import itertools
import math
from collections.abc import Iterator
from functools import cache
from typing import Annotated, NamedTuple

import numpy as np

from sb3_nr._jit.records import Int32, Record, RecordMatrix
from sb3_nr._jit.simd import LANE_COUNT, VectorRecord, pack_vectors
from sb3_nr._jit.state_tuple import state_tuple
from sb3_nr.link.mimo.spec import GnbArray
from sb3_nr.nr.tbs import MAX_LAYERS

_OVERSAMPLING = 4  # O1, and O2 unless N2 is 1
_MIN_SPLIT_PORTS = 16  # from this size on, ranks 3 and 4 co-phase the two halves of the array
_HALF_COPHASE_COUNT = 4
_MAX_OFFSET_COUNT = 4  # the values of i1,3
# The sign of each layer in the second polarization, by rank (Tables 5.2.2.2.1-5 to 5.2.2.2.1-8).
_LAYER_SIGNS = {1: (1,), 2: (1, -1), 3: (1, 1, -1), 4: (1, 1, -1, -1)}


class Codeword(Record):
    """One precoder. With two polarizations, layers 3 and 4 have the beams of layers 1 and 2."""

    beam_indices: Annotated[np.ndarray, (np.int32, MAX_LAYERS)]  # [layer], into `Codebook.beams`
    cophases: Annotated[np.ndarray, (np.complex64, MAX_LAYERS)]  # [layer]: the factor on the second polarization


class CodewordRange(Record):
    """The codewords of one rank whose first layer points in the direction of one grid beam."""

    start_index: Int32
    end_index: Int32


@state_tuple
class Codebook(NamedTuple):
    """The precoders of an array. A precoding matrix indicator (PMI) is an index into one rank's row of `codewords`."""

    second_port_count: int  # N2. A port position is N2 times its index in the first dimension, plus that in the second
    beams: np.ndarray  # [beam, port position]: complex weights of modulus 1. The oversampled DFT grid comes first
    codewords: RecordMatrix[Codeword]  # [rank - 1, PMI]
    ranges: RecordMatrix[CodewordRange]  # [rank - 1, grid beam]
    grid_vectors: RecordMatrix[VectorRecord]  # [block of grid beams, port position], with a beam in each lane


@cache
def get_codebook(array: GnbArray) -> Codebook:
    """Return the codebook of an array. The result is cached, so callers must not write to it.

    :param array: The array.
    """
    n2, n1 = sorted(array.port_shape)
    grid_beams = _compute_grid_beams(n1, n2)
    beams = [grid_beams.reshape(-1, n1 * n2)]
    grid_beam_count = len(beams[0])
    is_split = array.polarizations == 2 and array.port_count >= _MIN_SPLIT_PORTS and n1 % 2 == 0
    if is_split:
        half_beams = _compute_grid_beams(n1 // 2, n2).reshape(-1, 1, n1 * n2 // 2)
        half_cophases = np.exp(1j * np.pi / _HALF_COPHASE_COUNT * np.arange(2 * _HALF_COPHASE_COUNT))[:, None]
        halves = np.broadcast_arrays(half_beams, half_cophases * half_beams)
        beams.append(np.concatenate(halves, axis=-1).reshape(-1, n1 * n2))

    max_rank = min(array.port_count, MAX_LAYERS)
    ranges = CodewordRange.zeros((max_rank, grid_beam_count))
    rows = []
    for rank in range(1, max_rank + 1):
        row: list[tuple[list[int], list[complex]]] = []
        for beam_index, (first_index, second_index) in enumerate(np.ndindex(grid_beams.shape[:2])):
            if not is_split or rank <= 2:
                beam_sets = _list_grid_beam_sets(array, rank, first_index, second_index)
            elif first_index % 2 == 0:  # a half has half as many directions
                half_index = first_index // 2 * grid_beams.shape[1] + second_index
                beam_sets = _list_split_beam_sets(grid_beam_count + 2 * _HALF_COPHASE_COUNT * half_index)
            else:
                ranges[rank - 1, beam_index] = ranges[rank - 1, beam_index - grid_beams.shape[1]]
                continue
            start_index = len(row)
            row += _list_codewords(beam_sets, rank, array.polarizations)
            ranges[rank - 1, beam_index] = (start_index, len(row))
        rows.append(np.array(row, Codeword.dtype))

    codewords = Codeword.zeros((max_rank, max(map(len, rows))))
    for rank_index, rank_codewords in enumerate(rows):
        codewords[rank_index, : len(rank_codewords)] = rank_codewords
    padded_beams = np.pad(beams[0], ((0, -grid_beam_count % LANE_COUNT), (0, 0)))
    return Codebook(
        second_port_count=n2,
        beams=np.concatenate(beams).astype(np.complex64),
        codewords=codewords,
        ranges=ranges,
        grid_vectors=pack_vectors(padded_beams.reshape(-1, LANE_COUNT, n1 * n2).transpose(0, 2, 1)),
    )


def compute_precoders(array: GnbArray, rank: int) -> np.ndarray:
    """Compute all precoding matrices of one rank, each with a total power of 1.

    :param array: The array.
    :param rank: The number of layers.
    :return: An array indexed by [PMI, port, layer]. The ports of the first polarization come first.
    """
    codebook = get_codebook(array)
    codewords = codebook.codewords[rank - 1, : codebook.ranges["end_index"][rank - 1].max()]
    beams = codebook.beams[codewords["beam_indices"][:, :rank]]
    polarized_beams = [beams, codewords["cophases"][:, :rank, None] * beams][: array.polarizations]
    return np.concatenate(polarized_beams, axis=-1).transpose(0, 2, 1) / math.sqrt(array.port_count * rank)


def _get_direction_count(port_count: int) -> int:
    return _OVERSAMPLING * port_count if port_count > 1 else 1


def _compute_grid_beams(n1: int, n2: int) -> np.ndarray:
    """Compute the beams v(l, m), indexed by [l, m, port position]."""
    first, second = (
        np.exp(2j * np.pi * np.outer(np.arange(count) / count, np.arange(port_count)))
        for port_count, count in ((n1, _get_direction_count(n1)), (n2, _get_direction_count(n2)))
    )
    return np.einsum("la,mb->lmab", first, second).reshape(len(first), len(second), n1 * n2)


def _list_orthogonal_offsets(n1: int, n2: int, rank: int) -> list[tuple[int, int]]:
    """List the nonzero offsets (k1 / O1, k2 / O2) of Tables 5.2.2.2.1-3 and 5.2.2.2.1-4."""
    if n2 == 1:
        return [(offset, 0) for offset in range(1, min(n1, _MAX_OFFSET_COUNT + 1))]
    if rank == 2 and n1 > n2:
        return [(1, 0), (0, 1), (2, 0)]
    return [offset for offset in ((1, 0), (0, 1), (1, 1), (2, 0)) if offset[0] < n1]


def _list_grid_beam_sets(array: GnbArray, rank: int, first_index: int, second_index: int) -> Iterator[list[int]]:
    """Yield the distinct beams of the codewords whose first layer has the beam v(`first_index`, `second_index`)."""
    n2, n1 = sorted(array.port_shape)
    offsets = _list_orthogonal_offsets(n1, n2, rank)
    if array.polarizations == 2 and rank == 2:
        offsets = [(0, 0), *offsets][:_MAX_OFFSET_COUNT]
    beam_count = min(rank, MAX_LAYERS // array.polarizations)
    for other_offsets in itertools.combinations(offsets, beam_count - 1):
        yield [
            (first_index + _OVERSAMPLING * first_offset) % _get_direction_count(n1) * _get_direction_count(n2)
            + (second_index + _OVERSAMPLING * second_offset) % _get_direction_count(n2)
            for first_offset, second_offset in ((0, 0), *other_offsets)
        ]


def _list_split_beam_sets(first_beam_index: int) -> Iterator[list[int]]:
    """Yield the pairs of beams [v; theta v] and [v; -theta v] of one half-array beam v."""
    for beam_index in range(first_beam_index, first_beam_index + _HALF_COPHASE_COUNT):
        yield [beam_index, beam_index + _HALF_COPHASE_COUNT]


def _list_codewords(
    beam_sets: Iterator[list[int]], rank: int, polarization_count: int
) -> Iterator[tuple[list[int], list[complex]]]:
    """Yield the fields of a `Codeword` for each set of beams and each co-phasing factor."""
    cophases = (1, 1j, -1, -1j) if rank == 1 else (1, 1j)
    signs = _LAYER_SIGNS[rank] + (0,) * (MAX_LAYERS - rank)
    for beam_indices in beam_sets:
        for cophase in cophases if polarization_count == 2 else (0,):
            yield (beam_indices * MAX_LAYERS)[:MAX_LAYERS], [cophase * sign for sign in signs]
