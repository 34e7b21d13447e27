"""Link adaptation: the tables from CQI to MCS and transport block size, and outer loop link adaptation (OLLA)."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from sb3_nr._jit.decorators import inline_kernel
from sb3_nr._jit.state_tuple import state_tuple
from sb3_nr.link.error_model import compute_required_sinr, get_cqi_sinr_thresholds, get_error_model
from sb3_nr.nr import MAX_PRBS, MCS_TABLES, get_tbs_table, map_cqi_to_mcs
from sb3_nr.nr.mcs import MAX_CQI, get_cqi_efficiencies
from sb3_nr.nr.pdcch import select_aggregation_level

EFFICIENCY_STEPS = 2048  # every spectral efficiency in the MCS and CQI tables is a multiple of 1 / 2048 bits
CQI_COUNT = MAX_CQI + 1
# The range of the offset on a reported SINR.
MIN_OFFSET_DB = -24.0
MAX_OFFSET_DB = 4.0

_OFFSET_STEPS_PER_DB = 16
_OFFSET_COUNT = round((MAX_OFFSET_DB - MIN_OFFSET_DB) * _OFFSET_STEPS_PER_DB) + 1
_MAX_MCS_COUNT = 29  # in one table of TS 38.214 5.1.3.1
_MAX_EFFICIENCY = 9 * EFFICIENCY_STEPS  # above the highest CQI's at MAX_OFFSET_DB
_THRESHOLD_TOLERANCE_DB = 1e-4  # lets a channel at exactly a CQI's threshold report that CQI
# The operating point for which the initial OLLA offset is computed.
_REFERENCE_CQI = 9
_REFERENCE_TBS_BITS = 4000


@state_tuple
class LinkTables(NamedTuple):
    """Lookup tables by profile, which is a pair of MCS table and layer count."""

    mcs_tables: np.ndarray  # [profile]: the number of its MCS table
    efficiency: np.ndarray  # [profile, offset index, CQI], in 1 / EFFICIENCY_STEPS bits per RE; 0 only for CQI 0
    mcs: np.ndarray  # [profile, efficiency]: the highest MCS that does not exceed it
    tbs_bits: np.ndarray  # [profile, TDRA index, MCS, PRB count]
    cqi_sinr_db: np.ndarray  # [profile, CQI]: the lowest SINR at which the CQI is reported
    cqi_thresholds: np.ndarray  # [profile, CQI]: the same as a linear ratio, less _THRESHOLD_TOLERANCE_DB
    aggregation_levels: np.ndarray  # [profile, CQI]: the CCEs that a DCI needs


@lru_cache(maxsize=64)
def build_link_tables(
    profiles: tuple[tuple[int, int], ...], re_per_prb_by_tdra: tuple[int, ...], implementation_loss_db: float
) -> LinkTables:
    """Build the lookup tables. The result is cached, so callers must not write to it.

    :param profiles: Pairs of MCS table and layer count.
    :param re_per_prb_by_tdra: The resource elements per PRB of each time domain resource allocation.
    :param implementation_loss_db: The receiver's loss in the error model.
    """
    profile_count = len(profiles)
    offsets_db = np.arange(_OFFSET_COUNT) / _OFFSET_STEPS_PER_DB + MIN_OFFSET_DB
    tables = LinkTables(
        mcs_tables=np.array([mcs_table for mcs_table, _ in profiles]),
        efficiency=np.zeros((profile_count, len(offsets_db), CQI_COUNT), np.int32),
        mcs=np.zeros((profile_count, _MAX_EFFICIENCY), np.uint8),
        tbs_bits=np.zeros((profile_count, len(re_per_prb_by_tdra), _MAX_MCS_COUNT, MAX_PRBS + 1), np.int32),
        cqi_sinr_db=np.zeros((profile_count, CQI_COUNT)),
        cqi_thresholds=np.zeros((profile_count, CQI_COUNT)),
        aggregation_levels=np.array(
            [[select_aggregation_level(cqi, mcs_table) for cqi in range(CQI_COUNT)] for mcs_table, _ in profiles]
        ),
    )
    for profile_index, (mcs_table, layers) in enumerate(profiles):
        # An offset scales the SINR at which Shannon's formula gives the CQI's efficiency.
        shannon_sinrs = 2 ** get_cqi_efficiencies(mcs_table)[1:] - 1
        efficiencies = np.log2(1 + np.outer(10 ** (offsets_db / 10), shannon_sinrs))
        tables.efficiency[profile_index, :, 1:] = np.maximum(np.rint(efficiencies * EFFICIENCY_STEPS), 1)

        mcs_entries = MCS_TABLES[mcs_table]
        for mcs, entry in enumerate(mcs_entries):
            tables.mcs[profile_index, round(entry.bits_per_re * EFFICIENCY_STEPS) :] = mcs
        for tdra_index, re_per_prb in enumerate(re_per_prb_by_tdra):
            tables.tbs_bits[profile_index, tdra_index, : len(mcs_entries)] = get_tbs_table(
                mcs_table, layers, re_per_prb
            )

        sinrs_db = tables.cqi_sinr_db[profile_index]
        sinrs_db[1:] = 10 * np.log10(get_cqi_sinr_thresholds(mcs_table, implementation_loss_db)[1:])
        sinrs_db[0] = 2 * sinrs_db[1] - sinrs_db[2]  # CQI 0 has no threshold, so its SINR is extrapolated
    tables.cqi_thresholds[:] = 10 ** ((tables.cqi_sinr_db - _THRESHOLD_TOLERANCE_DB) / 10)
    return tables


@lru_cache(maxsize=256)
def compute_initial_olla_offset_db(mcs_table: int, target_bler: float) -> float:
    """Return the offset at which a channel at exactly its CQI's threshold has about the target BLER.

    :param mcs_table: The number of the MCS table.
    :param target_bler: The target error rate of first transmissions. 0 means an error-free link.
    """
    if not target_bler:
        return 0.0
    mcs = map_cqi_to_mcs(_REFERENCE_CQI, mcs_table) or 0
    required_sinr = compute_required_sinr(get_error_model(0.0), mcs_table, mcs, _REFERENCE_TBS_BITS, target_bler)
    # In whole dB, so that the BLER by which a CQI is defined gives the MCS of the standard's tables.
    return float(math.trunc(10 * math.log10(get_cqi_sinr_thresholds(mcs_table, 0.0)[_REFERENCE_CQI] / required_sinr)))


@inline_kernel
def step_olla_offset_db(offset_db: float, step_db: float, step_count: float, limits_db: tuple[float, float]) -> float:
    """Return an OLLA offset after some steps. Every OLLA is built on this, with its own step size and limits.

    An OLLA steps down for each NACK, and up so that the steps balance at the expected BLER. With a fixed target, it
    steps up after each ACK, as in `update_olla_offset_db`. A scheduler that sets the MCS expects a different BLER for
    each transport block, and steps up by that fraction of a step when it makes the grant.

    :param offset_db: The offset on the SINR. A lower one gives a more conservative MCS.
    :param step_db: The size of one step.
    :param step_count: The number of steps up, which is negative for steps down.
    :param limits_db: The lowest and the highest offset.
    """
    min_offset_db, max_offset_db = limits_db
    return min(max(offset_db + step_db * step_count, min_offset_db), max_offset_db)


@inline_kernel
def update_olla_offset_db(offset_db: float, is_nack: bool, step_db: float, target_bler: float) -> float:
    """Return the gNB's OLLA offset after the feedback on one first transmission.

    :param offset_db: The offset before the feedback.
    :param is_nack: Whether the transmission failed.
    :param step_db: The decrease after a NACK.
    :param target_bler: The target error rate of first transmissions.
    """
    limits_db = (MIN_OFFSET_DB, MAX_OFFSET_DB)
    if is_nack:
        return step_olla_offset_db(offset_db, step_db, -1.0, limits_db)
    up_step_db = step_db * target_bler / (1 - target_bler)
    return step_olla_offset_db(offset_db, up_step_db, 1.0, limits_db)


@inline_kernel
def get_offset_index(offset_db: float) -> int:
    """Return the index into `LinkTables.efficiency` of the nearest tabulated offset.

    :param offset_db: The offset on a reported SINR.
    """
    return int((min(max(offset_db, MIN_OFFSET_DB), MAX_OFFSET_DB) - MIN_OFFSET_DB) * _OFFSET_STEPS_PER_DB + 0.5)


@inline_kernel
def get_cqi_mcs(tables: LinkTables, profile_index: int, cqi: int) -> int:
    """Return the highest MCS whose spectral efficiency does not exceed that of a CQI.

    :param tables: The lookup tables.
    :param profile_index: The link's profile.
    :param cqi: The CQI.
    """
    return tables.mcs[profile_index, tables.efficiency[profile_index, get_offset_index(0.0), cqi]]


@inline_kernel
def find_lowest_mcs(tbs_bits: np.ndarray, max_mcs: int, prb_count: int, data_bits: int) -> int:
    """Return the lowest MCS whose transport block holds `data_bits`, or `max_mcs` if no lower one does.

    :param tbs_bits: Transport block sizes by [MCS, PRB count].
    :param max_mcs: The MCS that link adaptation allows.
    :param prb_count: The PRBs of the grant.
    :param data_bits: The bits that the transport block must hold.
    """
    lowest_mcs = max_mcs
    for mcs in range(max_mcs - 1, -1, -1):
        if tbs_bits[mcs, prb_count] >= data_bits:
            lowest_mcs = mcs
        elif mcs < lowest_mcs - 1:  # the first MCS of a modulation can have smaller blocks than the one before it
            break
    return lowest_mcs
