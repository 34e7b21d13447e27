"""Random numbers that do not depend on the scheduler or on the other UEs."""

import zlib
from collections.abc import Callable, Sequence

import numpy as np

from sb3_nr._jit.decorators import inline_kernel

# Counters are `step * _STREAM_COUNT + stream_index`, so stream indices below this never share a counter.
_STREAM_COUNT = 8192
_MANTISSA_BITS = 53  # of a float64


def derive_seed(seed: np.random.SeedSequence, stream: str, *indices: int) -> np.random.SeedSequence:
    """Return an independent child of a seed. Unlike with `spawn`, it does not depend on which other children exist.

    :param seed: The parent, which is not modified.
    :param stream: The name of the random process.
    :param indices: Identify one instance of that process.
    """
    return np.random.SeedSequence(seed.entropy, spawn_key=(*seed.spawn_key, zlib.crc32(stream.encode()), *indices))


class UeGenerator:
    """Samples arrays with one row for each UE. A row depends on its UE group and its index in it, not on group sizes.

    :param seed: The parent seed.
    :param stream: The name of the random process.
    :param group_sizes: The number of UEs in each UE group.
    """

    def __init__(self, seed: np.random.SeedSequence, stream: str, group_sizes: Sequence[int]) -> None:
        self._seed = derive_seed(seed, stream)
        self._group_sizes = group_sizes

    def random(self, shape: tuple[int, ...]) -> np.ndarray:
        """Sample uniformly from [0, 1).

        :param shape: The shape of the result, whose first axis is the UE.
        """
        return self._sample_rows(np.random.Generator.random, shape)

    def standard_normal(self, shape: tuple[int, ...]) -> np.ndarray:
        """Sample the standard normal distribution.

        :param shape: The shape of the result, whose first axis is the UE.
        """
        return self._sample_rows(np.random.Generator.standard_normal, shape)

    def _sample_rows(self, sample: Callable[..., np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
        # Each call has new generators, whose position therefore does not depend on the rows of the previous call.
        rngs = np.random.default_rng(self._seed.spawn(1)[0]).spawn(len(self._group_sizes))
        rows = [sample(rng, (size, *shape[1:])) for rng, size in zip(rngs, self._group_sizes, strict=True)]
        return np.concatenate(rows).reshape(shape)


@inline_kernel
def hash_uniform(seed: int, stream_index: int, step: int) -> float:
    """Hash the arguments to a uniform sample in [0, 1), with SplitMix64.

    The generator has no state, so a sample does not depend on which other samples a scheduler causes to be drawn.

    :param seed: The seed that all streams share.
    :param stream_index: The index of the stream, such as a link index.
    :param step: The position in the stream, such as a slot.
    """
    counter = np.uint64(step) * np.uint64(_STREAM_COUNT) + np.uint64(stream_index)
    # The increment, shifts and multipliers are SplitMix64's.
    state = np.uint64(seed) + counter * np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    state = state ^ (state >> np.uint64(31))
    return float(state >> np.uint64(64 - _MANTISSA_BITS)) * 2.0**-_MANTISSA_BITS
