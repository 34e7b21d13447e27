"""The error model: the block error rate (BLER) of a transport block, by its MCS, its size and the SINR of its PRBs.

A code block of K bits fails with probability Q((ln SINR - log_threshold) * steepness * sqrt(K) - shift), which is the
form of the finite-blocklength normal approximation. `scripts/fit_block_errors.py` fits it to the PDSCH tables and EESM
betas of NVIDIA's Sionna 2.2.0 (Apache-2.0). Those tables end at a BLER of 3e-4 and at 2000 bits, so lower error rates
and longer blocks are extrapolated.
"""

import math
from functools import cache
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from sb3_nr._jit.arithmetic import ceil_div
from sb3_nr._jit.decorators import inline_kernel
from sb3_nr._jit.records import Record, RecordMatrix
from sb3_nr.nr.mcs import CQI_TABLES, MAX_CQI, MCS_TABLES, McsEntry, validate_mcs
from sb3_nr.nr.tbs import (
    BG1_MAX_CODE_BLOCK_BITS,
    BG2_MAX_CODE_BLOCK_BITS,
    BG2_MAX_CODE_RATE_X1024,
    CRC_BITS,
    MAX_SMALL_TBS_BITS,
    SHORT_CRC_BITS,
)

# Sionna's receiver is ideal, and 5G-LENA's curves need 2 to 4 dB more SINR.
DEFAULT_IMPLEMENTATION_LOSS_DB = 1.5

_LN_PER_DB = math.log(10) / 10  # converts a power ratio in dB to its natural logarithm
_MIN_CODE_RATE = 1 / 5  # of LDPC base graph 2; rate matching reaches lower rates by repetition
_CQI_TARGET_BLERS = {1: 0.1, 2: 0.1, 3: 1e-5}  # by CQI table (TS 38.214 5.2.2.1)
_CQI_REFERENCE_RE_COUNT = 16 * 144  # a sub-band of 16 PRBs, each with 144 resource elements for data


class BlerCurve(Record):
    """The parameters of the BLER curve of one MCS. The module's docstring has the formula."""

    log_threshold: float  # the natural logarithm of the linear SINR that an infinitely long code block requires
    steepness: float
    shift: float
    eesm_beta: float  # linear
    max_code_block_bits: int  # of the LDPC base graph


ErrorModel = RecordMatrix[BlerCurve]
"""The BLER curves, indexed by [mcs_table, mcs]. Tables are numbered from 1, so row 0 is unused."""


class BlerFit(NamedTuple):
    """The fitted coefficients. Each has one value for QPSK, 16QAM, 64QAM and 256QAM. R is the code rate."""

    # A long block requires the Shannon SINR plus gap_db + slope_db * R + curvature_db * R^8.
    gap_db: tuple[float, ...]
    slope_db: tuple[float, ...]
    curvature_db: tuple[float, ...]
    # The waterfall region is spread + spread_curvature * R^8 times as wide as that of an ideal code.
    spread: tuple[float, ...]
    spread_curvature: tuple[float, ...]
    shift: tuple[float, ...]  # the offset of the waterfall region, in units of its width
    # The EESM beta is beta * R^beta_exponent.
    beta: tuple[float, ...]
    beta_exponent: tuple[float, ...]


SIONNA_FIT = BlerFit(
    gap_db=(0.963, 1.752, 2.518, 5.566),
    slope_db=(0.069, -0.753, -0.939, -4.874),
    curvature_db=(6.071, 10.098, 1.697, 3.024),
    spread=(1.011, 1.096, 1.149, 1.098),
    spread_curvature=(0.445, 1.289, 0.42, 0.701),
    shift=(-0.019, -0.231, -0.446, -0.45),
    beta=(1.845, 9.018, 38.586, 171.075),
    beta_exponent=(0.072, 0.752, 1.601, 2.62),
)


def compute_bler_curve(entry: McsEntry, implementation_loss_db: float, fit: BlerFit = SIONNA_FIT) -> BlerCurve:
    """Compute the BLER curve of one modulation and code rate.

    :param entry: An entry of an MCS or CQI table.
    :param implementation_loss_db: The SINR that the receiver requires beyond an ideal one.
    :param fit: The fitted coefficients.
    """
    modulation_index = entry.modulation_order // 2 - 1
    code_rate = max(entry.code_rate_x1024 / 1024, _MIN_CODE_RATE)
    repetition_factor = code_rate * 1024 / entry.code_rate_x1024
    shannon_sinr = 2 ** (entry.modulation_order * code_rate) - 1
    gap_db = (
        fit.gap_db[modulation_index]
        + fit.slope_db[modulation_index] * code_rate
        + fit.curvature_db[modulation_index] * code_rate**8
        + implementation_loss_db
    )
    # The width of an ideal code's waterfall region follows from the dispersion of the Gaussian channel.
    ideal_spread = math.sqrt(entry.modulation_order * code_rate * (1 + 2 / shannon_sinr))
    spread_factor = fit.spread[modulation_index] + fit.spread_curvature[modulation_index] * code_rate**8
    ideal_receiver_beta = fit.beta[modulation_index] * code_rate ** fit.beta_exponent[modulation_index]
    uses_base_graph_2 = entry.code_rate_x1024 <= BG2_MAX_CODE_RATE_X1024
    curves = BlerCurve.zeros(
        1,
        log_threshold=math.log(shannon_sinr / repetition_factor) + gap_db * _LN_PER_DB,
        steepness=1 / (ideal_spread * spread_factor),
        shift=fit.shift[modulation_index],
        eesm_beta=ideal_receiver_beta * math.exp(implementation_loss_db * _LN_PER_DB),
        max_code_block_bits=BG2_MAX_CODE_BLOCK_BITS if uses_base_graph_2 else BG1_MAX_CODE_BLOCK_BITS,
    )
    return curves[0]


@cache
def get_error_model(implementation_loss_db: float) -> ErrorModel:
    """Return the BLER curves of every MCS.

    :param implementation_loss_db: The SINR that the receiver requires beyond an ideal one.
    """
    max_mcs_count = max(map(len, MCS_TABLES.values()))
    model = BlerCurve.zeros((len(MCS_TABLES) + 1, max_mcs_count))
    for mcs_table, entries in MCS_TABLES.items():
        model[mcs_table, : len(entries)] = [compute_bler_curve(entry, implementation_loss_db) for entry in entries]
    return model


@inline_kernel
def segment_transport_block(tbs_bits: int, max_code_block_bits: int) -> tuple[int, float]:
    """Segment a transport block into code blocks (TS 38.212 7.2.1 and 5.2.2).

    :param tbs_bits: The size of the transport block, without its CRC.
    :param max_code_block_bits: The maximum code block size of the LDPC base graph.
    :return: The number of code blocks, and the bits of each including CRCs.
    """
    bits_with_crc = tbs_bits + (CRC_BITS if tbs_bits > MAX_SMALL_TBS_BITS else SHORT_CRC_BITS)
    if bits_with_crc <= max_code_block_bits:
        return 1, float(bits_with_crc)
    code_block_count = ceil_div(bits_with_crc, max_code_block_bits - CRC_BITS)
    return code_block_count, bits_with_crc / code_block_count + CRC_BITS


@inline_kernel
def compute_effective_sinr(
    model: ErrorModel, mcs_table: int, mcs: int, sinrs: np.ndarray, prb_counts: np.ndarray
) -> float:
    """Compute the linear SINR of the flat channel with the same BLER, by exponential effective SINR mapping (EESM).

    :param model: The BLER curves.
    :param mcs_table: The number of the MCS table.
    :param mcs: The MCS index.
    :param sinrs: The linear SINR of each RBG.
    :param prb_counts: The allocated PRBs in each RBG, which weight `sinrs`. If all are 0, the result is 0.
    """
    beta = model[mcs_table, mcs].eesm_beta
    min_sinr = math.inf
    for rbg_index in range(len(prb_counts)):
        if prb_counts[rbg_index] and sinrs[rbg_index] < min_sinr:
            min_sinr = sinrs[rbg_index]
    weighted_sum = 0.0
    total_prbs = 0.0
    for rbg_index in range(len(prb_counts)):
        if prb_counts[rbg_index]:
            # Exponents are relative to the minimum SINR, so that the sum cannot underflow.
            weighted_sum += prb_counts[rbg_index] * math.exp((min_sinr - sinrs[rbg_index]) / beta)
            total_prbs += prb_counts[rbg_index]
    if total_prbs == 0:
        return 0.0
    return min_sinr - beta * math.log(weighted_sum / total_prbs)


@inline_kernel
def compute_bler(model: ErrorModel, mcs_table: int, mcs: int, tbs_bits: int, sinr: float) -> float:
    """Compute the probability that at least one code block of a transport block fails.

    :param model: The BLER curves.
    :param mcs_table: The number of the MCS table.
    :param mcs: The MCS index.
    :param tbs_bits: The size of the transport block.
    :param sinr: The linear effective SINR.
    """
    if sinr <= 0:
        return 1.0
    curve = model[mcs_table, mcs]
    code_block_count, code_block_bits = segment_transport_block(tbs_bits, curve.max_code_block_bits)
    z_score = (math.log(sinr) - curve.log_threshold) * curve.steepness * math.sqrt(code_block_bits) - curve.shift
    code_block_bler = 0.5 * math.erfc(z_score * math.sqrt(0.5))
    if code_block_count == 1 or code_block_bler == 1:
        return code_block_bler
    return -math.expm1(code_block_count * math.log1p(-code_block_bler))


def _invert_bler_curve(curve: BlerCurve, tbs_bits: int, target_bler: float) -> float:
    """Return the linear SINR at which `compute_bler` gives `target_bler`."""
    # The Python function is called, so that building a table does not trigger a compilation.
    segment = getattr(segment_transport_block, "py_func", segment_transport_block)
    code_block_count, code_block_bits = segment(tbs_bits, int(curve["max_code_block_bits"]))
    code_block_bler = -math.expm1(math.log1p(-target_bler) / code_block_count)
    z_score = -NormalDist().inv_cdf(code_block_bler)
    log_margin = (z_score + curve["shift"]) / (curve["steepness"] * math.sqrt(code_block_bits))
    return math.exp(curve["log_threshold"] + log_margin)


def compute_required_sinr(model: ErrorModel, mcs_table: int, mcs: int, tbs_bits: int, target_bler: float) -> float:
    """Compute the linear effective SINR at which a transport block has a given BLER.

    :param model: The BLER curves.
    :param mcs_table: The number of the MCS table.
    :param mcs: The MCS index.
    :param tbs_bits: The size of the transport block.
    :param target_bler: The BLER, strictly between 0 and 1.
    """
    validate_mcs(mcs, mcs_table)
    return _invert_bler_curve(model[mcs_table, mcs], tbs_bits, target_bler)


@cache
def get_cqi_sinr_thresholds(mcs_table: int, implementation_loss_db: float) -> np.ndarray:
    """Return the minimum linear SINR of CQIs 0 to 15, at which a reference block has the CQI table's target BLER.

    :param mcs_table: The number of the MCS table and of the corresponding CQI table.
    :param implementation_loss_db: The SINR that the receiver requires beyond an ideal one.
    """
    thresholds = np.zeros(MAX_CQI + 1)
    for cqi, entry in enumerate(CQI_TABLES[mcs_table], start=1):
        curve = compute_bler_curve(entry, implementation_loss_db)
        tbs_bits = round(entry.bits_per_re * _CQI_REFERENCE_RE_COUNT)
        thresholds[cqi] = _invert_bler_curve(curve, tbs_bits, _CQI_TARGET_BLERS[mcs_table])
    thresholds.flags.writeable = False
    return thresholds
