"""The parameters of `coordinated`. `scripts/tune_slot_heuristic.py --scheduler coordinated` finds the defaults."""

from typing import NamedTuple

from sb3_nr.schedulers.cell.joint.parameters import JointParameters
from sb3_nr.schedulers.cell.tuned import TunedParameters


class ValueParameters(NamedTuple):
    """The constants that convert the metrics of `tuned` to values per bit."""

    metric_scale: float = 0.556  # the value of a link's bit is exp(this * its priority metric)
    best_effort_value: float = 0.015  # that of a best-effort bit, for a flow that averages the whole carrier's rate


class CoordinatedParameters(NamedTuple):
    """All constants of `coordinated` in a layout."""

    tuned: TunedParameters
    values: ValueParameters
    joint: JointParameters


DEFAULT_PARAMETERS = CoordinatedParameters(
    tuned=TunedParameters(
        service_time_weight=-0.117,
        efficiency_weight=-0.594,
        reliability_weight=0.999,
        age_weight=0.302,
        late_bonus=-2.934,
        lateness_weight=-1.623,
        retx_bonus=-0.76,
        late_budget_fraction=0.123,
        tx_count_exponent=1.378,
        max_target_bler=0.036,
        base_margin_db=-0.807,
        z_offset=1.3,
        z_base_db=-0.078,
        z_std_weight=0.316,
        z_small_tb_db=1.518,
        z_idle_db=0.668,
        lowest_cqi_margin_db=1.962,
        wideband_std_db=1.237,
        correlation_decay=0.654,
        olla_step_db=0.109,
    ),
    values=ValueParameters(),
    joint=JointParameters(),
)
