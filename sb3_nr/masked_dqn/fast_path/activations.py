"""Activation functions in float32 that run on SIMD vectors, which calls of `math.tanh` and `math.exp` do not."""

import numpy as np
from numpy.polynomial import Polynomial

from sb3_nr._jit.decorators import vectorized_kernel

HALF = np.float32(0.5)
ONE = np.float32(1)

_TANH_DEPTH = 13  # With this many terms of the continued fraction, the error of 3e-7 is that of rounding.
_TANH_LIMIT = np.float32(9)  # From here on, tanh rounds to 1.


def _expand_tanh_fraction() -> list[tuple[np.float32, ...]]:
    """Return P and Q, highest power first, for which x P(x^2) / Q(x^2) is x / (1 + x^2 / (3 + x^2 / (5 + ...)))."""
    numerator = Polynomial([0])
    denominator = Polynomial([1])
    for term in range(2 * _TANH_DEPTH - 1, 0, -2):
        numerator, denominator = denominator, term * denominator + Polynomial([0, 1]) * numerator
    return [tuple((part.coef[::-1] / denominator.coef[0]).astype(np.float32)) for part in (numerator, denominator)]


_TANH_NUMERATOR, _TANH_DENOMINATOR = _expand_tanh_fraction()


@vectorized_kernel
def compute_tanh(value: np.float32) -> np.float32:
    """Evaluate Lambert's continued fraction for tanh.

    :param value: The argument
    """
    square = value * value
    ratio = value * _evaluate_polynomial(_TANH_NUMERATOR, square) / _evaluate_polynomial(_TANH_DENOMINATOR, square)
    ratio = ONE if value > _TANH_LIMIT else ratio
    return -ONE if value < -_TANH_LIMIT else ratio


@vectorized_kernel
def _evaluate_polynomial(coefficients: tuple[np.float32, ...], argument: np.float32) -> np.float32:
    c6, c5, c4, c3, c2, c1, c0 = coefficients  # LLVM does not vectorize around a loop over a tuple.
    return (((((c6 * argument + c5) * argument + c4) * argument + c3) * argument + c2) * argument + c1) * argument + c0


@vectorized_kernel
def apply_tanh(values: np.ndarray, derivatives: np.ndarray) -> None:
    """Apply `nn.Tanh` in place.

    :param values: A flat array
    :param derivatives: Receives the derivative at each value
    """
    for index in range(len(values)):
        output = compute_tanh(values[index])
        values[index] = output
        derivatives[index] = ONE - output * output


@vectorized_kernel
def apply_silu(values: np.ndarray, derivatives: np.ndarray) -> None:
    """Apply `nn.SiLU` in place.

    :param values: A flat array
    :param derivatives: Receives the derivative at each value
    """
    for index in range(len(values)):
        sigmoid = HALF * compute_tanh(HALF * values[index]) + HALF
        output = values[index] * sigmoid
        values[index] = output
        derivatives[index] = sigmoid + output * (ONE - sigmoid)
