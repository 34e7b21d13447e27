"""Sub-band CQI reporting (TS 38.214 5.2)."""

from sb3_nr.nr.carrier import MAX_PRBS

# A sub-band CQI is reported as a 2-bit offset from the wideband CQI (TS 38.214 Table 5.2.2.1-1).
MIN_SUBBAND_CQI_OFFSET = -1
MAX_SUBBAND_CQI_OFFSET = 2

# The smaller of the two sub-band sizes, by the maximum size of the bandwidth part. All sizes are in PRBs
# (TS 38.214 Table 5.2.1.4-2).
_SUBBAND_SIZES = {72: 4, 144: 8, MAX_PRBS: 16}
_MIN_PRBS_FOR_SUBBANDS = 24


def get_subband_size(prb_count: int) -> int:
    """Return the size of a CQI sub-band in PRBs. A bandwidth part of fewer than 24 PRBs is a single sub-band.

    :param prb_count: The size of the bandwidth part.
    """
    if prb_count < _MIN_PRBS_FOR_SUBBANDS:
        return prb_count
    return next(size for max_prb_count, size in _SUBBAND_SIZES.items() if prb_count <= max_prb_count)
