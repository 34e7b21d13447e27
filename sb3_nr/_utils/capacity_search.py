"""The search for the largest count or load that passes a test. It knows nothing about what is simulated."""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

_MIN_PEAK_STEP = 0.05  # the relative gap between tested values below which a peak is not explored further
_PEAK_STANDARD_ERRORS = 2  # nor is it if the possible gain is within this many, since that would follow noise
_OVERLOAD_MISS_FACTOR = 4  # with this many times the allowed misses, a value may be overloaded


class Outcome(NamedTuple):
    """The result of testing one value."""

    passes: bool
    met_fraction: float  # of the flows, in the worst slice
    standard_error: float = 0.0  # of `met_fraction`


def _compute_midpoint(low: float, high: float) -> float:
    return (low + high) / 2


def search_capacity(
    is_passing: Callable[[float], bool],
    *,
    initial: float,
    minimum: float,
    maximum: float,
    precision: float,
    split_interval: Callable[[float, float], float] = _compute_midpoint,
) -> float:
    """Find the largest count or load that passes a test: double or halve until the outcome changes, then bisect.

    The test must be monotonic from `initial` on. Where it may not be, `scan_range` finds an `initial`.

    :param is_passing: The test. It is called at most once with each value.
    :param initial: The first value to test, which is clipped to `maximum`. Pass `maximum` to search downwards only.
    :param minimum: The lowest value to test. It must be positive and at most `initial`.
    :param maximum: The highest value to test.
    :param precision: The search ends once a failing value is within this fraction of a passing one.
    :param split_interval: Selects the next value from the highest that passed, or 0, and the lowest that failed. The
        search ends if it returns either of them.
    :return: The largest value that passed, or 0 if none did.
    """
    highest_passing = 0.0
    lowest_failing = math.inf
    value = float(min(initial, maximum))
    while highest_passing < value < lowest_failing:
        if is_passing(value):
            highest_passing = value
        else:
            lowest_failing = value
        if lowest_failing <= highest_passing * (1 + precision):
            break
        if lowest_failing == math.inf:
            value = min(2 * highest_passing, maximum)
        else:
            value = max(split_interval(highest_passing, lowest_failing), minimum)
    return highest_passing


def scan_range(
    evaluate_value: Callable[[float], Outcome],
    *,
    initial: float,
    minimum: float,
    maximum: float,
    satisfied: float,
    round_value: Callable[[float], float],
) -> float:
    """Find a passing value within a factor of 2 of the largest, even if lower values fail.

    A few UEs without coverage fail a low count, and are within the allowance of a higher one. So the scan doubles until
    the cell is overloaded, halves until a value passes, and then explores a peak of the met fraction above that value.

    :param evaluate_value: The test. It is called at most once with each value.
    :param initial: The first value to test, from `minimum` to `maximum`.
    :param minimum: The lowest value to test.
    :param maximum: The highest value to test.
    :param satisfied: The met fraction at which a value passes.
    :param round_value: Rounds a value to one that can be tested.
    :return: The largest value that passed, or 0 if none did.
    """
    outcomes: dict[float, Outcome] = {}
    overload_fraction = max(1 - _OVERLOAD_MISS_FACTOR * (1 - satisfied), satisfied / 2)

    def get_outcome(value: float) -> Outcome:
        if value not in outcomes:
            outcomes[value] = evaluate_value(value)
        return outcomes[value]

    def get_highest_passing() -> float:
        return max((value for value, outcome in outcomes.items() if outcome.passes), default=0.0)

    def halve_value(value: float) -> float:
        return max(round_value(value / 2), minimum)

    def is_overloaded(value: float, lower_value: float) -> bool:
        passes, met_fraction, _ = get_outcome(value)
        if passes or met_fraction >= overload_fraction or lower_value == value:
            return False
        return met_fraction <= get_outcome(lower_value).met_fraction

    value = initial
    lower_value = halve_value(initial)
    while not is_overloaded(value, lower_value) and value < maximum:
        lower_value = value
        value = min(2 * value, maximum)

    while not get_highest_passing() and min(outcomes) > minimum:
        get_outcome(halve_value(min(outcomes)))

    while peak_value := _select_value_near_peak(outcomes, get_highest_passing(), satisfied, round_value):
        get_outcome(peak_value)
    return get_highest_passing()


def _select_value_near_peak(
    outcomes: dict[float, Outcome], highest_passing: float, satisfied: float, round_value: Callable[[float], float]
) -> float | None:
    """Return the next value to test, beside the best of those above `highest_passing`, or else None."""
    values = sorted(value for value in outcomes if value > highest_passing)
    peak_value = max(values, key=lambda value: outcomes[value].met_fraction, default=None)
    for low, high in pairwise(values):
        # More UEs do not help the flows that miss their SLA, but only dilute them.
        miss_fraction = 1 - outcomes[low].met_fraction
        max_gain = miss_fraction * (1 - low / high)
        is_measurable = max_gain > _PEAK_STANDARD_ERRORS * outcomes[low].standard_error
        # Without a passing value, the peak itself is the result.
        is_useful = is_measurable and (not highest_passing or miss_fraction - max_gain < 1 - satisfied)
        middle = round_value(_compute_midpoint(low, high))
        if peak_value in (low, high) and is_useful and low < middle < high and high > low * (1 + _MIN_PEAK_STEP):
            return middle
    return None
