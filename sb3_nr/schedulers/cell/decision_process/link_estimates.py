"""The predicted SINR of each link, with an OLLA on its HARQ feedback, and the MCS and the bits that it supports."""

import math
from functools import cache
from typing import NamedTuple

import numpy as np

from sb3_nr._jit.decorators import inline_kernel, kernel
from sb3_nr._jit.records import Flag, Record, RecordArray
from sb3_nr._jit.state_tuple import state_tuple
from sb3_nr.mac.gnb_state import INVALID_INDEX, LATEST_REPORT, PREVIOUS_REPORT, GnbState, LinkState
from sb3_nr.mac.link_adaptation import CQI_COUNT, step_olla_offset_db
from sb3_nr.mac.sinr_prediction import CsiAgingModel, estimate_csi_accuracy, predict_sinr_db
from sb3_nr.nr import MCS_TABLES
from sb3_nr.nr.mcs import get_cqi_efficiencies
from sb3_nr.schedulers.cell.deadlines import estimate_slot_re_per_prb

# The SINR axis of `LinkEstimates.mcs`
_MIN_SINR_DB = -12.0
_SINR_STEP_DB = 1 / 8
_SINR_STEP_COUNT = 416  # up to 40 dB
_MCS_INDEX_COUNT = 32  # the MCS field of a DCI has 5 bits

# A slow channel's correlation falls with the square of the time. Reports cannot resolve how fast a fast channel is, so
# the exponent on the age goes down to 1 with the correlation.
_AGING_MODEL = CsiAgingModel(
    min_correlation=0.01, decay=1.0, age_exponent=1.0, age_exponent_slope=1.0, wideband_std_db=0.0
)

_OLLA_LIMITS_DB = (-12.0, 4.0)
_NO_LIMITS_DB = (-np.inf, np.inf)
# The OLLA step is 1 / (2 + transport blocks / 10) dB, down to a floor, so that the offset converges fast at first.
_INITIAL_STEPS_PER_DB = 2
_STEP_DECAY_TB_COUNT = 10
_MIN_OLLA_STEP_DB = 0.12
_NACK_WINDOW_SLOTS = 12
# Blocks that seldom fail are no evidence for a higher MCS. Without a pull towards 0, a small bias in their expected
# BLER would raise the offset for many seconds, and so erode their margin.
_MIN_INFORMATIVE_BLER = 0.03
_PULL_STEPS_PER_DB = 0.05

# The model of the BLER at a given margin: the SINR at which decoding fails is Gaussian.
_DECODING_MEDIAN_DB = 1  # its median is this far below the SINR that an MCS requires
_DECODING_VARIANCE_DB2 = 1
_LOGISTIC_SCALE = 1.7  # gives the logistic function that is nearest to the Gaussian CDF


class LinkEstimate(Record):
    """The channel estimate of one link."""

    slot: int  # for which the next five fields hold
    csi_correlation: float  # between the latest report and the SINR in that slot
    sinr_std_db: float  # the standard deviation of the prediction error
    wideband_sinr_db: float  # the mean of the latest report over all RBGs
    previous_wideband_sinr_db: float  # that of the report before
    lowest_cqi: int  # in the latest report, or INVALID_INDEX if all its CQIs are equal

    has_mcs: Flag  # an MCS decision was made at this occasion
    margin_db: float  # the SINR margin of that MCS

    # Only a joint plan sets these. A gain is that of the SINR under the planned interference over the reported one.
    plan_gain_db: float  # that of the planned RBGs while the link's grant is made, and else 0
    max_plan_gain_db: float  # that without any interference

    olla_offset_db: float
    tb_count: int  # its transport blocks with an MCS decision, since the start
    processed_nack_count: int  # the part of `LinkState.explicit_mcs_nack_count` that the OLLA has processed
    recent_nacks: float  # a decaying sum of its NACKs
    expected_nacks: float  # the same sum of the BLERs that its margins predicted


@state_tuple
class LinkEstimates(NamedTuple):
    """The estimates of all links, and the tables between SINR and MCS."""

    links: RecordArray[LinkEstimate]
    required_sinr_db: np.ndarray  # [profile, MCS]: for a BLER of 10%, on the scale of the CSI reports
    mcs: np.ndarray  # [profile, SINR step]: the highest MCS that the SINR supports, or 0


def create_link_estimates(gnb: GnbState) -> LinkEstimates:
    """Create the estimates at the start of a run.

    :param gnb: The gNB's state of the run.
    """
    tables = [
        _build_mcs_tables(mcs_table, tuple(cqi_sinrs_db))
        for mcs_table, cqi_sinrs_db in zip(gnb.tables.mcs_tables, gnb.tables.cqi_sinr_db, strict=True)
    ]
    return LinkEstimates(
        links=LinkEstimate.zeros(len(gnb.links), slot=-1),
        required_sinr_db=np.array([required_sinrs_db for required_sinrs_db, _ in tables]),
        mcs=np.array([mcs_by_sinr for _, mcs_by_sinr in tables]),
    )


@cache
def _build_mcs_tables(mcs_table: int, cqi_sinrs_db: tuple[float, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Return one profile's `required_sinr_db` and `mcs`. An MCS has the gap to the Shannon limit of the nearby CQIs."""
    mcs_efficiencies = np.array([entry.bits_per_re for entry in MCS_TABLES[mcs_table]])
    mcs_shannon_sinrs_db = 10 * np.log10(2**mcs_efficiencies - 1)
    cqi_shannon_sinrs_db = 10 * np.log10(2 ** get_cqi_efficiencies(mcs_table)[1:] - 1)
    gaps_db = np.interp(mcs_shannon_sinrs_db, cqi_shannon_sinrs_db, cqi_sinrs_db[1:] - cqi_shannon_sinrs_db)
    required_sinrs_db = np.maximum.accumulate(mcs_shannon_sinrs_db + gaps_db)
    sinrs_db = _MIN_SINR_DB + _SINR_STEP_DB * np.arange(_SINR_STEP_COUNT)
    mcs_by_sinr = np.maximum(required_sinrs_db.searchsorted(sinrs_db, side="right") - 1, 0)
    return np.pad(required_sinrs_db, (0, _MCS_INDEX_COUNT - len(required_sinrs_db))), mcs_by_sinr


@inline_kernel
def get_supported_mcs(estimates: LinkEstimates, link: LinkState, sinr_db: float) -> int:
    """Return the highest MCS that an SINR supports without a margin, or 0.

    :param estimates: The estimates of the run.
    :param link: The link's state.
    :param sinr_db: The SINR, on the scale of the CSI reports.
    """
    step_index = int((sinr_db - _MIN_SINR_DB) / _SINR_STEP_DB)
    return estimates.mcs[link.profile_index, min(max(step_index, 0), _SINR_STEP_COUNT - 1)]


@inline_kernel
def get_supported_bits(
    gnb: GnbState, estimates: LinkEstimates, link: LinkState, sinr_db: float, prb_count: int
) -> float:
    """Return the bits that an SINR supports without a margin, in the occasion's whole slot.

    :param gnb: The gNB's state.
    :param estimates: The estimates of the run.
    :param link: The link's state.
    :param sinr_db: The SINR, on the scale of the CSI reports.
    :param prb_count: The PRBs that carry them.
    """
    mcs = get_supported_mcs(estimates, link, sinr_db)
    occasion = gnb.occasion[0]
    tbs_bits = gnb.tables.tbs_bits[link.profile_index, occasion.tdra_index, mcs, prb_count]
    return tbs_bits * estimate_slot_re_per_prb(gnb) / occasion.re_per_prb


@inline_kernel
def estimate_sinr_db(link: LinkState, estimate: LinkEstimate, reported_sinr_db: float) -> float:
    """Return the predicted SINR in the slot that is being filled, including the OLLA offset and any joint plan.

    :param link: The link's state.
    :param estimate: The link's estimate.
    :param reported_sinr_db: The SINR of the PRBs in the latest report.
    """
    return (
        predict_sinr_db(link, estimate.csi_correlation, reported_sinr_db)
        + estimate.olla_offset_db
        + estimate.plan_gain_db
    )


@inline_kernel
def compute_ul_power_backoff_db(link: LinkState, prb_count: int) -> float:
    """Return the loss of power per PRB of an uplink grant that exceeds `full_power_prbs`, and 0 for any other grant.

    :param link: The link's state.
    :param prb_count: The PRBs of the grant.
    """
    if prb_count > link.full_power_prbs:
        return 10 * math.log10(prb_count / link.full_power_prbs)
    return 0.0


@kernel
def update_link_estimate(gnb: GnbState, estimates: LinkEstimates, link_index: int) -> None:
    """Advance a link's estimate to the slot that is being filled, with its new HARQ feedback and its latest report.

    :param gnb: The gNB's state.
    :param estimates: The estimates of the run.
    :param link_index: The link.
    """
    link = gnb.links[link_index]
    estimate = estimates.links[link_index]
    slot = gnb.occasion[0].pxsch_slot
    if estimate.slot == slot:
        return
    nack_count = link.explicit_mcs_nack_count - estimate.processed_nack_count
    decay = _NACK_WINDOW_SLOTS / (_NACK_WINDOW_SLOTS + slot - estimate.slot)
    estimate.slot = slot
    estimate.processed_nack_count = link.explicit_mcs_nack_count
    estimate.recent_nacks = decay * estimate.recent_nacks + nack_count
    estimate.expected_nacks *= decay
    step_db = _get_olla_step_db(estimate)
    estimate.olla_offset_db = step_olla_offset_db(estimate.olla_offset_db, step_db, -float(nack_count), _OLLA_LIMITS_DB)

    estimate.csi_correlation, estimate.sinr_std_db = estimate_csi_accuracy(gnb, link, _AGING_MODEL)
    min_cqi = CQI_COUNT - 1
    max_cqi = 0
    sinr_sum_db = 0.0
    previous_sum_db = 0.0
    for rbg_index, cqi in enumerate(gnb.cqi[link_index, LATEST_REPORT]):
        min_cqi = min(min_cqi, cqi)
        max_cqi = max(max_cqi, cqi)
        sinr_sum_db += gnb.tables.cqi_sinr_db[link.profile_index, cqi]
        previous_sum_db += gnb.tables.cqi_sinr_db[link.profile_index, gnb.cqi[link_index, PREVIOUS_REPORT, rbg_index]]
    estimate.lowest_cqi = min_cqi if min_cqi < max_cqi else INVALID_INDEX
    estimate.wideband_sinr_db = sinr_sum_db / len(gnb.rbg_sizes)
    estimate.previous_wideband_sinr_db = previous_sum_db / len(gnb.rbg_sizes)


@inline_kernel
def estimate_bler(margin_db: float, sinr_std_db: float) -> float:
    """Return the expected BLER of a transport block whose SINR is uncertain.

    :param margin_db: The expected SINR over that which the block's MCS requires.
    :param sinr_std_db: The standard deviation of the SINR.
    """
    z_score = (margin_db + _DECODING_MEDIAN_DB) / math.sqrt(sinr_std_db**2 + _DECODING_VARIANCE_DB2)
    return 1 / (1 + math.exp(_LOGISTIC_SCALE * z_score))


@inline_kernel
def credit_expected_nack(estimate: LinkEstimate) -> None:
    """Raise the OLLA offset by the BLER that the selected margin predicts, so that only a different BLER moves it.

    :param estimate: The estimate of a link that got a grant at this occasion.
    """
    if not estimate.has_mcs:
        return
    estimate.has_mcs = False
    expected_bler = estimate_bler(estimate.margin_db, estimate.sinr_std_db)
    pull_fraction = max(1 - expected_bler / _MIN_INFORMATIVE_BLER, 0.0)
    step_count = expected_bler - pull_fraction * _PULL_STEPS_PER_DB * max(estimate.olla_offset_db, 0.0)
    step_db = _get_olla_step_db(estimate)
    # `update_link_estimate` applies the limits, after it has subtracted the new NACKs.
    estimate.olla_offset_db = step_olla_offset_db(estimate.olla_offset_db, step_db, step_count, _NO_LIMITS_DB)
    estimate.expected_nacks += expected_bler
    estimate.tb_count += 1


@inline_kernel
def _get_olla_step_db(estimate: LinkEstimate) -> float:
    return max(1 / (_INITIAL_STEPS_PER_DB + estimate.tb_count / _STEP_DECAY_TB_COUNT), _MIN_OLLA_STEP_DB)
