"""The transport block size (TBS) of TS 38.214 5.1.3.2, computed exactly in fixed-point arithmetic."""

from functools import cache

import numpy as np

from sb3_nr._utils.errors import InputError
from sb3_nr.nr.carrier import MAX_PRBS
from sb3_nr.nr.mcs import get_mcs_table, validate_mcs

MAX_RE_PER_PRB = 156  # the cap on N'_RE in step 1
MAX_LAYERS = 4  # of one codeword

# CRC attachment and LDPC code block segmentation (TS 38.212 7.2.1, 7.2.2 and 5.2.2).
MAX_SMALL_TBS_BITS = 3824  # a transport block up to this size has the short CRC
SHORT_CRC_BITS = 16
CRC_BITS = 24  # of a larger transport block, and of each code block of a segmented one
BG1_MAX_CODE_BLOCK_BITS = 8448
BG2_MAX_CODE_BLOCK_BITS = 3840
BG2_MAX_CODE_RATE_X1024 = 256  # up to R = 1/4, a transport block of any size uses base graph 2

# TS 38.214 Table 5.1.3.2-1
_SMALL_TBS_BITS = np.array([
    24, 32, 40, 48, 56, 64, 72, 80, 88, 96, 104, 112, 120, 128, 136, 144, 152, 160, 168, 176, 184, 192, 208, 224, 240,
    256, 272, 288, 304, 320, 336, 352, 368, 384, 408, 432, 456, 480, 504, 528, 552, 576, 608, 640, 672, 704, 736, 768,
    808, 848, 888, 928, 984, 1032, 1064, 1128, 1160, 1192, 1224, 1256, 1288, 1320, 1352, 1416, 1480, 1544, 1608, 1672,
    1736, 1800, 1864, 1928, 2024, 2088, 2152, 2216, 2280, 2408, 2472, 2536, 2600, 2664, 2728, 2792, 2856, 2976, 3104,
    3240, 3368, 3496, 3624, 3752, 3824,
])  # fmt: skip
_MIN_LARGE_INFO_BITS = 3840  # the lower bound on N'_info in step 4

# Every code rate is a multiple of 1/2048, so N_info is exact as a fixed-point number with 11 fraction bits.
_FRACTION_BITS = 11


def _floor_log2(fixed_point: np.ndarray) -> np.ndarray:
    return np.frexp(fixed_point)[1].astype(np.int64) - 1 - _FRACTION_BITS


def _compute_small_tbs(info_bits_fixed: np.ndarray) -> np.ndarray:
    """Quantize N_info and look up the next size in the table (step 3)."""
    step_log2 = np.maximum(3, _floor_log2(info_bits_fixed) - 6)  # n in the standard
    quantized_bits = info_bits_fixed >> (step_log2 + _FRACTION_BITS) << step_log2  # N'_info
    return _SMALL_TBS_BITS[np.searchsorted(_SMALL_TBS_BITS, np.minimum(MAX_SMALL_TBS_BITS, quantized_bits))]


def _compute_large_tbs(info_bits_fixed: np.ndarray, code_rates_x1024: np.ndarray) -> np.ndarray:
    """Quantize N_info and round it up to code blocks of equal size in whole bytes (step 4)."""
    payload_bits_fixed = np.maximum(info_bits_fixed, MAX_SMALL_TBS_BITS << _FRACTION_BITS)
    payload_bits_fixed -= CRC_BITS << _FRACTION_BITS
    step_log2 = _floor_log2(payload_bits_fixed) - 5  # n in the standard
    half_step_fixed = 1 << (step_log2 + _FRACTION_BITS - 1)  # ties round up, whereas np.round rounds them to even
    rounded_bits = (payload_bits_fixed + half_step_fixed) >> (step_log2 + _FRACTION_BITS) << step_log2
    quantized_bits = np.maximum(_MIN_LARGE_INFO_BITS, rounded_bits)  # N'_info

    # The integers below are far smaller than 2^53, so np.ceil of their quotients is exact.
    bits_with_crc = quantized_bits + CRC_BITS
    bg1_payload_bits = BG1_MAX_CODE_BLOCK_BITS - CRC_BITS
    bg2_payload_bits = BG2_MAX_CODE_BLOCK_BITS - CRC_BITS
    code_block_counts = np.select(
        [code_rates_x1024 <= BG2_MAX_CODE_RATE_X1024, quantized_bits > bg1_payload_bits],
        [np.ceil(bits_with_crc / bg2_payload_bits), np.ceil(bits_with_crc / bg1_payload_bits)],
        default=1,
    )
    return 8 * code_block_counts * np.ceil(bits_with_crc / (8 * code_block_counts)) - CRC_BITS


@cache
def get_tbs_table(mcs_table: int = 1, layers: int = 1, re_per_prb: int = MAX_RE_PER_PRB) -> np.ndarray:
    """Return the TBS of every MCS and PRB count.

    :param mcs_table: The number of the MCS table.
    :param layers: The number of MIMO layers, 1 to 4.
    :param re_per_prb: The resource elements that carry data in each PRB. At most 156 of them count.
    :return: A read-only int32 array of sizes in bits, indexed by [mcs, prb_count] for 0 to 275 PRBs.
    """
    entries = get_mcs_table(mcs_table)
    if not 1 <= layers <= MAX_LAYERS:
        raise InputError(f"layers: must be 1 to {MAX_LAYERS}, not {layers}")
    if re_per_prb < 1:
        raise InputError(f"re_per_prb: must be at least 1, not {re_per_prb}")
    modulation_orders, code_rates_x1024 = np.array(entries).T[:, :, None]
    re_counts = min(MAX_RE_PER_PRB, re_per_prb) * np.arange(MAX_PRBS + 1)  # N_RE (step 1)
    efficiencies_fixed = (2**_FRACTION_BITS / 1024 * code_rates_x1024 * modulation_orders).astype(np.int64)
    info_bits_fixed = efficiencies_fixed * re_counts * layers  # N_info (step 2)

    table = np.where(
        info_bits_fixed <= MAX_SMALL_TBS_BITS << _FRACTION_BITS,
        _compute_small_tbs(info_bits_fixed),
        _compute_large_tbs(info_bits_fixed, code_rates_x1024),
    ).astype(np.int32)
    table[:, 0] = 0
    table.flags.writeable = False
    return table


def compute_tbs(mcs: int, prb_count: int, mcs_table: int = 1, layers: int = 1, re_per_prb: int = MAX_RE_PER_PRB) -> int:
    """Compute the size of one transport block in bits.

    :param mcs: The MCS index.
    :param prb_count: The PRBs of the whole grant. The TBS is not additive over PRBs.
    :param mcs_table: The number of the MCS table.
    :param layers: The number of MIMO layers, 1 to 4.
    :param re_per_prb: The resource elements that carry data in each PRB. At most 156 of them count.
    """
    validate_mcs(mcs, mcs_table)
    if not 0 <= prb_count <= MAX_PRBS:
        raise InputError(f"prb_count: must be 0 to {MAX_PRBS} for a transport block, not {prb_count}")
    return int(get_tbs_table(mcs_table, layers, re_per_prb)[mcs, prb_count])
