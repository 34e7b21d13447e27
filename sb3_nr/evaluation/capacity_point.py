"""One point of the capacity search: decide from several runs whether a slice passes, and how certain that is."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from sb3_nr.cell.metrics.causes import Diagnosis
from sb3_nr.cell.metrics.summary import MIN_ALLOWED_LATE_PACKETS
from sb3_nr.evaluation.capacity_sample import MAX_QUEUE_GROWTH, SliceSample
from sb3_nr.evaluation.proportions import estimate_proportion
from sb3_nr.evaluation.statistics import compute_standard_error, estimate_mean

_QUEUE_GROWTH_STANDARD_ERRORS = 2  # by which the growth must exceed its limit for a slice to fail
_MIN_RESOLVED_FRACTION = 0.01  # no sample can show that all flows are met, so `satisfied=1` is resolved to this
_MAX_SAFE_DELAY_RATIO = 0.5  # of the deadline. A pooled flow with no longer delay in the first half is never left out
_ROUNDING_TOLERANCE = 1e-9


class Criterion(NamedTuple):
    """An estimate of a quantity that must not exceed a limit."""

    mean: float
    standard_error: float
    low: float
    high: float
    tested_value: float  # the mean with the margin that the decision applies
    limit: float

    @property
    def passes(self) -> bool:
        """Whether the tested value is within the limit."""
        return self.tested_value <= self.limit + _ROUNDING_TOLERANCE


@dataclass(frozen=True)
class SliceVerdict:
    """One slice at one point, over several runs."""

    run_count: int
    flow_count: int  # in all runs, with an SLA and data
    sla_flows_per_run: int  # including those without data
    left_out_flow_count: int
    is_pooled: bool  # whether the late packets of its flows are counted together
    allowed_late_packets: float  # among the packets that `late_ratio` counts
    sla_misses: Criterion  # as a fraction of the flows
    rate_misses: Criterion
    late_ratio: Criterion | None  # late packets over those allowed; None if no packet has a deadline
    queue_growth: Criterion
    # The sums of the samples' fields
    miss_diagnoses: Counter[Diagnosis]
    growth_diagnoses: Counter[Diagnosis]

    @property
    def sla_criteria(self) -> dict[str, Criterion]:
        """The criteria that stand for the SLAs, by their keys in `Capacity.points`."""
        if not self.is_pooled or self.late_ratio is None:
            return {"sla_met_share": self.sla_misses}
        return {"late_over_allowed": self.late_ratio, "rate_met_share": self.rate_misses}

    @property
    def criteria(self) -> dict[str, Criterion]:
        """All criteria that the slice must pass, by their keys in `Capacity.points`."""
        return self.sla_criteria | {"queue_growth": self.queue_growth}

    @property
    def deciding_key(self) -> str:
        """The key of the first criterion that fails or, if none does, of the first one."""
        failing_keys = (key for key, criterion in self.criteria.items() if not criterion.passes)
        return next(failing_keys, next(iter(self.criteria)))

    @property
    def passes(self) -> bool:
        """Whether the slice passes every criterion."""
        return all(criterion.passes for criterion in self.criteria.values())

    @property
    def passes_clearly(self) -> bool:
        """Whether the slice passes with its whole confidence intervals. One that offered no data does."""
        if not self.flow_count:
            return True
        return self.passes and all(
            criterion.high <= (criterion.limit or _MIN_RESOLVED_FRACTION) for criterion in self.sla_criteria.values()
        )

    @property
    def is_unlikely_to_pass(self) -> bool:
        """Whether the slice would fail even without a margin."""
        return any(criterion.mean > criterion.limit for criterion in self.sla_criteria.values())

    @property
    def fails_clearly(self) -> bool:
        """Whether a whole confidence interval lies above its limit."""
        return any(not criterion.passes and criterion.low > criterion.limit for criterion in self.criteria.values())

    def may_pass_after(self, run_count: int) -> bool:
        """Return whether the slice would pass with more runs, if they lowered its misses by one standard deviation.

        :param run_count: The number of runs in all, including those so far.
        """
        run_fraction = self.run_count / run_count

        def predict_tested_value(criterion: Criterion) -> float:
            if criterion is self.late_ratio:
                # Its margin falls to almost 0 in one step, once the worst flows are clearly within their allowance.
                return criterion.mean
            margin = (criterion.tested_value - criterion.mean) * math.sqrt(run_fraction)
            return criterion.mean + margin - criterion.standard_error * math.sqrt(1 - run_fraction)

        return all(predict_tested_value(criterion) <= criterion.limit for criterion in self.sla_criteria.values())

    @property
    def has_enough_packets(self) -> bool:
        """Whether the pooled packets resolve the reliability."""
        return not self.is_pooled or self.allowed_late_packets >= MIN_ALLOWED_LATE_PACKETS

    def to_dict(self) -> dict[str, Any]:
        """Return the keys of a row of `Capacity.points` that follow from this verdict alone."""
        return {
            "seeds": self.run_count,
            "flows": self.flow_count,
            "passes": self.passes,
            "resolved": self.passes_clearly or self.fails_clearly,
            "criterion": self.deciding_key,
            **_describe_criterion("sla_met_share", self._convert_to_met_fraction(self.sla_misses)),
            **_describe_criterion("rate_met_share", self._convert_to_met_fraction(self.rate_misses)),
            **_describe_criterion("late_over_allowed", self.late_ratio),
            **_describe_criterion("queue_growth", self.queue_growth),
            "pooled": self.is_pooled,
            "left_out_flows": self.left_out_flow_count,
            "enough_packets": self.has_enough_packets,
        }

    def _convert_to_met_fraction(self, misses: Criterion) -> Criterion | None:
        if not self.flow_count:
            return None
        return misses._replace(mean=1 - misses.mean, low=1 - misses.high, high=1 - misses.low)


def get_resolved_fraction(satisfied: float) -> float:
    """Return the fraction of missed flows that a sample must be large enough to resolve.

    :param satisfied: Fraction of a slice's flows that must meet their SLA.
    """
    return 1 - satisfied or _MIN_RESOLVED_FRACTION


def evaluate_slice(samples: Sequence[SliceSample], satisfied: float) -> SliceVerdict:
    """Estimate a slice's criteria. The late packets of flows that have too few for their reliability are pooled.

    :param samples: The slice's sample in each run.
    :param satisfied: Fraction of its flows that must meet their SLA.
    """
    flows = _FlowSample(samples)
    allowed_packets = flows.allowed_late_fraction * flows.evaluated_packets.sum(axis=0)
    is_sparse = (allowed_packets > 0) & (allowed_packets < MIN_ALLOWED_LATE_PACKETS * (1 - _ROUNDING_TOLERANCE))
    is_pooled = bool(is_sparse.sum() > (1 - satisfied) * flows.count)  # fewer sparse flows could not change the verdict
    if is_pooled:
        is_counted = flows.select_pooled_flows(1 - satisfied)
        late_ratio = _estimate_pooled_late_ratio(flows, is_counted, satisfied)
        allowed_packets = flows.allowed_late_fraction * flows.evaluated_packets[1]
    else:
        is_counted = np.ones(flows.count, bool)
        late_ratio = flows.estimate_late_ratio(flows.late_packets.sum(axis=0), flows.evaluated_packets.sum(axis=0))
    return SliceVerdict(
        run_count=len(samples),
        flow_count=flows.count,
        sla_flows_per_run=samples[0].sla_flow_count,
        left_out_flow_count=int(np.count_nonzero(~is_counted)),
        is_pooled=is_pooled,
        allowed_late_packets=float(allowed_packets[is_counted].sum()),
        sla_misses=flows.estimate_flow_fraction(~flows.is_sla_met, 1 - satisfied),
        rate_misses=flows.estimate_flow_fraction(~flows.is_rate_met, 1 - satisfied),
        late_ratio=late_ratio,
        queue_growth=_estimate_queue_growth(np.array([sample.queue_growth for sample in samples])),
        miss_diagnoses=sum((sample.miss_diagnoses for sample in samples), Counter()),
        growth_diagnoses=sum((sample.growth_diagnoses for sample in samples), Counter()),
    )


class _FlowSample:
    """The arrays of several `SliceSample`s, concatenated along their axis of flows."""

    def __init__(self, samples: Sequence[SliceSample]) -> None:
        self.is_sla_met = np.concatenate([sample.is_sla_met for sample in samples])
        self.is_rate_met = np.concatenate([sample.is_rate_met for sample in samples])
        self.allowed_late_fraction = np.concatenate([sample.allowed_late_fraction for sample in samples])
        self.late_packets = np.hstack([sample.late_packets for sample in samples])
        self.evaluated_packets = np.hstack([sample.evaluated_packets for sample in samples])
        self.first_half_delay_ratios = np.concatenate([sample.first_half_delay_ratios for sample in samples])
        first_half_late_fractions = self.late_packets[0] / np.maximum(self.evaluated_packets[0], 1)
        self.severities = np.where(self.is_rate_met, first_half_late_fractions, np.inf)
        self.count = len(self.is_sla_met)
        self._flow_counts = [len(sample.is_sla_met) for sample in samples]
        self._run_indices = np.repeat(np.arange(len(samples)), self._flow_counts)

    def estimate_flow_fraction(self, flags: np.ndarray, limit: float) -> Criterion:
        """Estimate the fraction of the flows whose flag is set."""
        return Criterion._make((*estimate_proportion(self._sum_by_run(flags), self._flow_counts), limit))

    def estimate_late_ratio(self, late_packets: np.ndarray, evaluated_packets: np.ndarray) -> Criterion | None:
        """Estimate the ratio of late packets to those allowed, or return None if no packet was evaluated."""
        if not evaluated_packets.any():
            return None
        allowed_fraction = float(np.average(self.allowed_late_fraction, weights=evaluated_packets))
        late_fraction = estimate_proportion(self._sum_by_run(late_packets), self._sum_by_run(evaluated_packets))
        return Criterion._make(value / allowed_fraction for value in (*late_fraction, allowed_fraction))

    def select_pooled_flows(self, max_left_out_fraction: float) -> np.ndarray:
        """Flag all flows but the worst in the first half: by missed rate, then by late packets, then by longest delay.

        A choice that looked at the second half would remove the very packets that are counted there. The delays reveal
        a slightly overloaded cell before its packets are late. One such run could outweigh hundreds of others.
        """
        is_safe = (self.severities == 0) & (self.first_half_delay_ratios <= _MAX_SAFE_DELAY_RATIO)
        max_left_out_count = math.floor(max(max_left_out_fraction, 0) * self.count + _ROUNDING_TOLERANCE)
        worst_flows = np.lexsort((-self.first_half_delay_ratios, -self.severities))[:max_left_out_count]
        is_counted = np.ones(self.count, bool)
        is_counted[worst_flows] = is_safe[worst_flows]
        return is_counted

    def _sum_by_run(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self._run_indices, values, len(self._flow_counts))


def _estimate_pooled_late_ratio(flows: _FlowSample, is_counted: np.ndarray, satisfied: float) -> Criterion | None:
    """Estimate the late ratio of the counted flows in the second half, or return None if they have no packets there.

    Other runs would have more or fewer flows to leave out. So each bound also shifts the allowance by that uncertainty.
    """

    def estimate_late_ratio(is_included: np.ndarray) -> Criterion | None:
        return flows.estimate_late_ratio(is_included * flows.late_packets[1], is_included * flows.evaluated_packets[1])

    late_ratio = estimate_late_ratio(is_counted)
    if late_ratio is None:
        return None
    # Flows that were only almost late fill what the others leave of the allowance, so they add no uncertainty to it.
    left_out = flows.estimate_flow_fraction(~is_counted & (flows.severities > 0), 1 - satisfied)

    def estimate_at(left_out_fraction: float) -> Criterion:
        allowance = left_out.limit + left_out.mean - left_out_fraction if satisfied < 1 else 0
        return estimate_late_ratio(flows.select_pooled_flows(allowance)) or late_ratio

    return late_ratio._replace(
        low=min(late_ratio.low, estimate_at(left_out.low).low),
        high=max(late_ratio.high, estimate_at(left_out.high).high),
        tested_value=max(late_ratio.tested_value, estimate_at(left_out.tested_value).tested_value),
    )


def _estimate_queue_growth(growths: np.ndarray) -> Criterion:
    """Estimate the mean of `growths`. A stable queue grows in half of all runs, so the margin is in its favour."""
    mean, half_width = estimate_mean(growths)
    standard_error = compute_standard_error(growths)
    return Criterion(
        mean=mean,
        standard_error=standard_error,
        low=mean - (half_width or 0),
        high=mean + (half_width or 0),
        tested_value=mean - _QUEUE_GROWTH_STANDARD_ERRORS * standard_error,
        limit=MAX_QUEUE_GROWTH,
    )


def _describe_criterion(key: str, criterion: Criterion | None) -> dict[str, Any]:
    if criterion is None:
        return {key: None, f"{key}_interval": None}
    return {key: criterion.mean, f"{key}_interval": [criterion.low, criterion.high]}
