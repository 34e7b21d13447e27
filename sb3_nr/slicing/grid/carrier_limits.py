"""The rows that each numerology may occupy. Wider subcarriers need wider guard bands (TS 38.101-1 and -2, 5.3)."""

from functools import cache

from sb3_nr import nr
from sb3_nr.scenario.schema import Scenario

IDEALISED_GRID_NOTE = (
    "The grid is the slicing paper's idealised one: the standard does not list all its numerologies for this carrier."
)


def is_idealised(scenario: Scenario) -> bool:
    """Return whether the standard lacks one of the numerologies for the carrier. Each may then occupy all rows.

    :param scenario: A scenario with `window_ms`.
    """
    return not nr.get_mixed_carrier_prb_counts(
        scenario.bandwidth_mhz, scenario.allowed_numerologies, scenario.frequency_range
    )


def get_row_limits(scenario: Scenario) -> tuple[int, ...]:
    """Return, for each of numerologies 0 to 3, the rows that it and the higher ones may occupy together at any time.

    :param scenario: A scenario with `window_ms`.
    """
    return _compute_row_limits(
        scenario.bandwidth_mhz, scenario.allowed_numerologies, scenario.frequency_range, scenario.frequency_unit_count
    )


@cache
def _compute_row_limits(
    bandwidth_mhz: int, numerologies: tuple[int, ...], frequency_range: int | None, row_count: int
) -> tuple[int, ...]:
    carrier_prbs = nr.get_mixed_carrier_prb_counts(bandwidth_mhz, numerologies, frequency_range)
    row_limits = []
    row_limit = row_count
    for numerology in nr.NUMEROLOGIES:
        if numerology in carrier_prbs:
            row_limit = min(row_limit, carrier_prbs[numerology] << numerology)
        row_limits.append(row_limit)
    return tuple(row_limits)
