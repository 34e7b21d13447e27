"""Histograms of packet delays. The bins are logarithmic, so that memory does not grow with the length of a run."""

import math

import numpy as np

from sb3_nr._jit.decorators import inline_kernel

# Each bin is 1% wide, and together they cover 10 us to 17 minutes.
_MIN_DELAY_MS = 0.01
_BINS_PER_E_FOLD = 100
DELAY_BIN_COUNT = 1843
DELAY_EDGES_MS = _MIN_DELAY_MS * np.exp(np.arange(DELAY_BIN_COUNT + 1) / _BINS_PER_E_FOLD)


@inline_kernel
def get_delay_bin(delay_ms: float) -> int:
    """Return the index of the bin that holds a delay. Delays outside the range count in the first or the last bin.

    :param delay_ms: A packet's delay.
    """
    e_folds = math.log(max(delay_ms / _MIN_DELAY_MS, 1.0))
    return min(int(e_folds * _BINS_PER_E_FOLD), DELAY_BIN_COUNT - 1)


def compute_delay_quantile_ms(bin_counts: np.ndarray, quantile: float) -> float:
    """Return a quantile of the delays in a histogram, interpolated linearly within its bin.

    :param bin_counts: The number of packets in each bin. At least one must be above 0.
    :param quantile: A fraction, such as 0.99.
    """
    cumulative_counts = np.cumsum(bin_counts)
    target_count = quantile * cumulative_counts[-1]
    bin_index = int(np.searchsorted(cumulative_counts, target_count))
    lower_ms, upper_ms = DELAY_EDGES_MS[bin_index : bin_index + 2]
    excess_count = cumulative_counts[bin_index] - target_count
    return float(upper_ms - (upper_ms - lower_ms) * excess_count / bin_counts[bin_index])
