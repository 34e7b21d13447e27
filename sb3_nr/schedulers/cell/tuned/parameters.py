"""The parameters of `tuned`."""

from typing import NamedTuple


class TunedParameters(NamedTuple):
    """The constants of the priority and the MCS margin. `scripts/tune_slot_heuristic.py` finds the defaults."""

    # The priority metric is -ln(slack in slots + 1) plus these terms.
    service_time_weight: float = 0.064  # times ln(service time in slots)
    efficiency_weight: float = 1.957  # times ln(mean spectral efficiency)
    reliability_weight: float = 2.126  # times ln(1 - ln(1 - reliability))
    age_weight: float = 3.065  # times the fraction of the delay budget that has passed
    late_bonus: float = -4.224  # if the deadline has passed
    lateness_weight: float = -0.935  # then also times ln(1 + lateness / delay budget)
    retx_bonus: float = 2.599  # for a retransmission
    # These terms are evaluated again before each RBG.
    fade_weight: float = 0.314  # per dB by which the RBG's reported SINR exceeds the link's mean
    slack_fade_weight: float = 0.481  # added to `fade_weight` in proportion to the slack
    started_bonus: float = 0.204  # if the flow already has PRBs in this slot

    # The target BLER is (late_budget_fraction * (1 - reliability)) ** (1 / transmissions ** tx_count_exponent).
    late_budget_fraction: float = 0.093
    tx_count_exponent: float = 1.106
    max_target_bler: float = 0.055

    # The SINR margin is base_margin_db + (z - z_offset) * dB per z, where z = sqrt(-2 ln(target BLER)).
    base_margin_db: float = -0.564
    z_offset: float = 1.592
    # The dB per z are the sum of four terms.
    z_base_db: float = -0.097
    z_std_weight: float = 0.357  # times the standard deviation of the predicted SINR
    z_small_tb_db: float = 1.29  # times about 1 / sqrt(queued kilobits)
    z_idle_db: float = 0.484  # times the fraction of the PRBs that flows with an SLA leave unused
    lowest_cqi_margin_db: float = 1.996  # added in the RBGs with a report's lowest CQI

    wideband_std_db: float = 0.609  # the extra prediction error of a wideband report
    correlation_decay: float = 0.797  # the exponent on the CSI correlation for a report that is one period old
    olla_step_db: float = 0.017  # the increase of the margin for each NACK beyond the target BLER
    diversity_per_std_db: float = 0.15  # the fraction of its efficiency that a run gives up to have two parts


DEFAULT_PARAMETERS = TunedParameters()
