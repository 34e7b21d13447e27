"""Predicts a link's SINR in the slot that is being filled from a CSI report that is some slots old.

The prediction is the linear minimum mean square error estimate: the reported SINR, shrunk towards the link's mean by
the correlation between the report and the slot.
"""

import math
from typing import NamedTuple

from sb3_nr._jit.decorators import inline_kernel
from sb3_nr.mac.gnb_state import GnbState, LinkState, compute_csi_correlation


class CsiAgingModel(NamedTuple):
    """How a report's correlation with the channel falls with its age.

    With c as the correlation between consecutive reports, a report that is t periods old has the correlation
    c ** (decay * t ** (age_exponent + age_exponent_slope * c)).
    """

    min_correlation: float  # a floor on c, which quantisation noise can make negative
    decay: float
    age_exponent: float
    age_exponent_slope: float
    wideband_std_db: float  # the extra prediction error of a report without sub-band CQIs


@inline_kernel
def compute_csi_age_periods(gnb: GnbState, link: LinkState) -> float:
    """Return the time from the measurement of a link's latest report to the slot that is being filled, in periods.

    :param gnb: The gNB's state.
    :param link: The link's state.
    """
    return (gnb.occasion[0].pxsch_slot - link.csi_measurement_slot) / gnb.config[0].cqi_period_slots


@inline_kernel
def estimate_csi_accuracy(gnb: GnbState, link: LinkState, model: CsiAgingModel) -> tuple[float, float]:
    """Estimate how well a link's latest report predicts the slot that is being filled.

    :param gnb: The gNB's state.
    :param link: The link's state.
    :param model: The scheduler's parameters.
    :return: The correlation for `predict_sinr_db`, and the standard deviation of the prediction error in dB.
    """
    period_correlation = max(compute_csi_correlation(link), model.min_correlation)
    age_exponent = model.age_exponent + model.age_exponent_slope * period_correlation
    correlation = period_correlation ** (model.decay * compute_csi_age_periods(gnb, link) ** age_exponent)
    variance_db2 = link.sinr_variance_db2 * (1 - correlation**2)
    if gnb.config[0].is_wideband_cqi:
        variance_db2 += model.wideband_std_db**2
    return correlation, math.sqrt(variance_db2)


@inline_kernel
def predict_sinr_db(link: LinkState, correlation: float, reported_sinr_db: float) -> float:
    """Return the predicted SINR of some PRBs.

    :param link: The link's state.
    :param correlation: From `estimate_csi_accuracy`.
    :param reported_sinr_db: The SINR of those PRBs in the latest report.
    """
    return link.mean_sinr_db + correlation * (reported_sinr_db - link.mean_sinr_db)
