"""The complex SIMD vector, against NumPy."""

import numpy as np
import pytest

from sb3_nr._jit import simd
from sb3_nr._jit.decorators import kernel


@kernel
def apply_operations(vectors, rates, factor):
    left = simd.load(vectors[0])
    right = simd.load(vectors[1])
    simd.store(vectors[2], left * simd.conjugate(right) - left * 0.5 + right * (1 - 2j) - 3)
    simd.store(vectors[3], simd.invert_sqrt(left * simd.conjugate(left)) + simd.broadcast(1j))
    simd.store(vectors[4], simd.compute_phasors(rates, factor))
    return simd.sum_lanes(left)


def test_operations_match_numpy():
    rng = np.random.default_rng(0)
    values = rng.standard_normal((5, simd.LANE_COUNT, 2)).view(complex)[..., 0]
    left, right = values[:2]
    vectors = simd.pack_vectors(values)
    rates_hz = rng.uniform(-5000, 5000, simd.LANE_COUNT)
    time_s = 86_400.123

    assert apply_operations(vectors, rates_hz, time_s) == pytest.approx(left.sum(), abs=1e-5)
    results = vectors["real"] + 1j * vectors["imag"]
    assert results[2] == pytest.approx(left * right.conj() - left / 2 + right * (1 - 2j) - 3, abs=1e-5)
    assert results[3] == pytest.approx(1 / abs(left) + 1j, rel=1e-5)
    assert results[4] == pytest.approx(np.exp(2j * np.pi * rates_hz * time_s), abs=1e-5)
