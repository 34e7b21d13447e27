"""Means with confidence intervals."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import stdtrit

CONFIDENCE = 0.95
_MAX_DECIMALS = 6


class Estimate(NamedTuple):
    """A mean and the half-width of its confidence interval. The half-width of a single sample is None."""

    mean: float
    half_width: float | None

    @property
    def limits(self) -> tuple[float, float]:
        """The range of the quantity, at which its interval is cut off."""
        return -math.inf, math.inf

    @property
    def interval(self) -> tuple[float, float]:
        """The lower and the upper end of the confidence interval. Both are the mean for a single sample."""
        min_value, max_value = self.limits
        half_width = self.half_width or 0.0
        return max(self.mean - half_width, min_value), min(self.mean + half_width, max_value)

    def __format__(self, format_spec: str) -> str:
        """Format both numbers as floats. With no precision or type, the half-width gets two significant digits."""
        if format_spec in ("", "+"):
            format_spec += f".{self._get_decimal_count()}f"
        unsigned_spec = format_spec.lstrip("+")
        mean_text = format(self.mean, format_spec if self.mean else unsigned_spec)
        if not self.half_width:
            return mean_text
        low, high = self.interval
        if (low, high) != (self.mean - self.half_width, self.mean + self.half_width):
            return f"{mean_text} ({low:{format_spec}} to {high:{format_spec}})"
        return f"{mean_text} ± {self.half_width:{unsigned_spec}}"

    def _get_decimal_count(self) -> int:
        resolution = self.half_width or abs(self.mean) / 100  # an exact mean gets four significant digits
        if not resolution:
            return 0
        return min(_MAX_DECIMALS, max(0, 1 - math.floor(math.log10(resolution))))

    @property
    def differs_from_zero(self) -> bool:
        """Whether the confidence interval excludes 0."""
        return self.half_width is not None and abs(self.mean) > self.half_width


class FractionEstimate(Estimate):
    """The estimate of a fraction."""

    @property
    def limits(self) -> tuple[float, float]:
        """0 and 1."""
        return 0.0, 1.0


class FractionDifferenceEstimate(Estimate):
    """The estimate of a difference between two fractions."""

    @property
    def limits(self) -> tuple[float, float]:
        """-1 and 1."""
        return -1.0, 1.0


def compute_standard_error(samples: np.ndarray) -> float:
    """Return the standard error of the mean, or 0 for a single sample.

    :param samples: Independent samples.
    """
    if len(samples) <= 1:
        return 0.0
    return float(samples.std(ddof=1) / math.sqrt(len(samples)))


def estimate_mean(samples: ArrayLike) -> Estimate:
    """Return the mean with its Student's t interval.

    :param samples: Independent samples. Pass differences to get a paired interval.
    """
    values = np.asarray(samples, dtype=float)
    if len(values) == 1:
        return Estimate(float(values[0]), None)
    if np.ptp(values) == 0:  # the sums below would leave rounding noise
        return Estimate(float(values[0]), 0.0)
    t_quantile = stdtrit(len(values) - 1, (1 + CONFIDENCE) / 2)
    return Estimate(float(values.mean()), float(t_quantile * compute_standard_error(values)))
