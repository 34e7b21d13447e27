"""Proportions that are counted over several runs, with confidence intervals that stay within 0 and 1."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import betaincinv, ndtri, stdtrit

from sb3_nr.evaluation.statistics import CONFIDENCE, compute_standard_error

_TAIL_PROBABILITY = (1 - CONFIDENCE) / 2


class Proportion(NamedTuple):
    """An estimated proportion, and the ends of its confidence interval."""

    mean: float
    standard_error: float  # from the spread between runs, so 0 if they all agree
    low: float
    high: float
    upper_bound: float  # like `high`, but from that spread alone, so equal to `mean` if all runs agree


def estimate_proportion(event_counts: ArrayLike, trial_counts: ArrayLike) -> Proportion:
    """Estimate the fraction of trials with an event, such as the flows that miss their SLA.

    The trials of one run are correlated. So the interval is Clopper and Pearson's for the number of independent trials
    that would give the observed spread between runs, with Student's correction for few runs.

    :param event_counts: The events in each of several independent runs.
    :param trial_counts: The trials in each run. If there are none, the mean is 0 and the interval is 0 to 1.
    """
    events = np.asarray(event_counts, float)
    trials = np.asarray(trial_counts, float)
    if not trials.any():
        return Proportion(mean=0.0, standard_error=0.0, low=0.0, high=1.0, upper_bound=0.0)
    mean = float(events.sum() / trials.sum())
    standard_error = compute_standard_error(events - mean * trials) / float(trials.mean())
    effective_trials = trials.sum()
    upper_bound = mean
    if standard_error:
        t_quantile = -stdtrit(len(trials) - 1, _TAIL_PROBABILITY)
        equivalent_trials = mean * (1 - mean) / standard_error**2
        upper_bound = _compute_wilson_bound(mean, equivalent_trials, t_quantile)
        correction = t_quantile / ndtri(_TAIL_PROBABILITY)
        effective_trials = min(effective_trials, equivalent_trials / correction**2)
    effective_events = mean * effective_trials
    effective_others = effective_trials - effective_events
    return Proportion(
        mean=mean,
        standard_error=standard_error,
        low=float(betaincinv(effective_events, effective_others + 1, _TAIL_PROBABILITY)) if mean > 0 else 0.0,
        high=float(betaincinv(effective_events + 1, effective_others, 1 - _TAIL_PROBABILITY)) if mean < 1 else 1.0,
        upper_bound=upper_bound,
    )


def _compute_wilson_bound(mean: float, trial_count: float, quantile: float) -> float:
    """Return the upper score bound. Unlike mean + quantile * standard error, it allows for a sample with few events."""
    weight = quantile**2 / trial_count
    return float(mean + weight / 2 + math.sqrt(weight * mean * (1 - mean) + weight**2 / 4)) / float(1 + weight)
