"""Simulates the points of a capacity search, each on as many seeds as its verdict requires."""

import math
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from sb3_nr.cell.metrics.causes import Diagnosis, select_diagnosis
from sb3_nr.evaluation.capacity_point import Criterion, SliceVerdict, evaluate_slice, get_resolved_fraction
from sb3_nr.evaluation.capacity_sample import SliceSample

_FIRST_RUN_COUNT = 2  # enough to reject a point that fails clearly
_MAX_RUN_COUNT = 1000  # unless `seeds` is higher
# The size of a sample is given by the missed flows, or the pooled late packets, that it allows.
_SEARCH_ALLOWANCE = 1
_FINAL_ALLOWANCE = 4  # the least with which the 95% interval of a sample without a miss is within the limit
_FINAL_CLUSTER_ALLOWANCE = 3  # of the cell clusters in all runs of a layout. Then no miss is a one-sided bound at 95%
_CELLS_PER_CLUSTER = 3  # an overloaded cell interferes all the time, and so overloads its nearest neighbours too
# The answer also runs up to the first of these limits, both in units of `seeds`. The allowance is that of all slices
# together, so that a small slice beside a large one does not multiply the cost.
_TOTAL_ALLOWANCE_PER_SEED = 2.5
_MAX_RUNS_PER_SEED = 10
_SEARCH_FRACTION = 0.2  # of those runs, for the other points
# An unresolved slice runs up to this allowance of its own, or these runs, again in units of `seeds`.
_UNRESOLVED_ALLOWANCE_PER_SEED = 20
_MAX_UNRESOLVED_RUNS_PER_SEED = 20
_FUTILITY_FRACTION = 0.2  # of those runs, after which a slice that is unlikely to pass stops
_ROUNDING_TOLERANCE = 1e-9

RunSamples = dict[str, SliceSample]
"""The samples of one run, by the slice's name."""


@dataclass(frozen=True)
class Point:
    """The verdicts at one count or load."""

    verdicts: dict[str, SliceVerdict]  # by the slice's name

    @property
    def has_data(self) -> bool:
        """Whether any flow with an SLA offered data."""
        return any(verdict.flow_count for verdict in self.verdicts.values())

    @property
    def passes(self) -> bool:
        """Whether every slice passes. A load that is too low for any packet shows nothing, and fails."""
        return self.has_data and all(verdict.passes for verdict in self.verdicts.values())

    @property
    def fails_clearly(self) -> bool:
        """Whether a slice fails with its whole confidence interval."""
        return not self.has_data or any(verdict.fails_clearly for verdict in self.verdicts.values())

    @property
    def worst_misses(self) -> Criterion:
        """The fraction of missed flows in the slice in which it is highest."""
        return max((verdict.sla_misses for verdict in self.verdicts.values()), key=lambda misses: misses.mean)

    @property
    def met_fraction(self) -> float:
        """The lowest fraction of met flows in any slice, or 0 without data."""
        return 1 - self.worst_misses.mean if self.has_data else 0.0

    def describe_outcome(self) -> str:
        """Return `met`, or each failing slice as `missed` or, if it fails only by the margin, as `unresolved`."""
        outcomes = [
            f"{name} {'missed' if verdict.fails_clearly or verdict.is_unlikely_to_pass else 'unresolved'}"
            for name, verdict in self.verdicts.items()
            if not verdict.passes
        ]
        return ", ".join(outcomes) or "met"


@dataclass
class PointEvaluator:
    """Keeps the runs of every point, so that no seed runs twice. Its choices do not depend on the number of workers."""

    measure_runs: Callable[[float, range], list[RunSamples]]  # simulates a value on a range of run indices
    satisfied: float
    seed_count: int  # the minimum on which the answer rests
    report_point: Callable[[float, int, Point], None]  # gets a value, its run count and the verdicts on those runs
    layout_cell_count: int | None = None  # None without a layout
    points: dict[float, Point] = field(default_factory=dict)  # by value
    _runs: dict[float, list[RunSamples]] = field(default_factory=dict)

    def evaluate_point(self, value: float, *, is_final: bool = False) -> Point:
        """Add runs to a point until it fails clearly, or until each slice has the minimum sample.

        :param value: The count or load.
        :param is_final: Whether the point is the answer, which needs a larger sample as long as it passes.
        """

        def count_required_runs(point: Point) -> int:
            if point.has_data and point.fails_clearly:
                return 0
            return self._count_min_runs(point, is_final and point.passes)

        return self._extend_point(value, count_required_runs)

    def resolve_point(self, value: float, budget_fraction: float, clear_slices: Collection[str] = ()) -> Point:
        """Add runs to a point until it passes, is unlikely to pass, or reaches its maximum sample.

        :param value: The count or load.
        :param budget_fraction: Scales the maximum sample, from 0 to 1.
        :param clear_slices: The slices that must pass with their whole confidence intervals.
        """

        def count_required_runs(point: Point) -> int:
            if point.fails_clearly:
                return 0
            run_counts = [0]
            for name, verdict in point.verdicts.items():
                if verdict.passes_clearly if name in clear_slices else verdict.passes:
                    continue
                max_run_count = math.ceil(budget_fraction * self._count_max_runs(verdict))
                if verdict.run_count < max_run_count and not verdict.may_pass_after(max_run_count):
                    max_run_count = math.ceil(_FUTILITY_FRACTION * max_run_count)
                if verdict.run_count >= max_run_count:
                    return 0
                run_counts.append(max_run_count)
            return max(run_counts)

        self.evaluate_point(value)
        return self._extend_point(value, count_required_runs)

    def measure_point(self, value: float) -> Point:
        """Add runs to a point until its fractions are precise enough to report, even if it fails clearly.

        :param value: The count or load.
        """
        return self._extend_point(
            value, lambda point: max(self.seed_count, self._count_min_runs(point, is_final=False))
        )

    def diagnose_slice(self, value: float, name: str) -> Diagnosis | None:
        """Return why a slice fails at a point, or None if it passes.

        Above a value that passes, this is the cause that has grown most since then. Flows that miss their SLA at any
        load, for lack of coverage, do not hide what sets the limit.

        :param value: The count or load.
        :param name: The slice's name.
        """
        verdict = self.points[value].verdicts[name]
        if verdict.passes:
            return None
        if verdict.deciding_key == "queue_growth":
            return select_diagnosis(verdict.growth_diagnoses)
        base_value = min((value for value, point in self.points.items() if point.passes), default=math.inf)
        increases: Counter[Diagnosis] = Counter()
        if base_value < value:
            base = self.points[base_value].verdicts[name]
            scale = verdict.flow_count / max(base.flow_count, 1)
            increases = verdict.miss_diagnoses - Counter(
                {key: round(scale * count) for key, count in base.miss_diagnoses.items()}
            )
        return select_diagnosis(increases or verdict.miss_diagnoses)

    def _extend_point(self, value: float, count_required_runs: Callable[[Point], int]) -> Point:
        """Double a point's runs until there are as many as `count_required_runs` returns for them."""
        runs = self._runs.setdefault(value, [])
        required_count = count_required_runs(self.points[value]) if runs else min(_FIRST_RUN_COUNT, self.seed_count)
        while len(runs) < required_count:
            runs += self.measure_runs(value, range(len(runs), min(required_count, 2 * len(runs) or required_count)))
            verdicts = {name: evaluate_slice([run[name] for run in runs], self.satisfied) for name in runs[0]}
            self.points[value] = Point(verdicts)
            required_count = count_required_runs(self.points[value])
            self.report_point(value, len(runs), self.points[value])
        return self.points[value]

    def _count_max_runs(self, verdict: SliceVerdict) -> int:
        """Return the maximum run count of an unresolved slice, which depends only on its own flows."""
        allowed_flows_per_run = get_resolved_fraction(self.satisfied) * verdict.sla_flows_per_run
        run_count = _divide_up(_UNRESOLVED_ALLOWANCE_PER_SEED * self.seed_count, allowed_flows_per_run)
        return min(max(run_count, self.seed_count), _MAX_UNRESOLVED_RUNS_PER_SEED * self.seed_count)

    def _count_min_runs(self, point: Point, is_final: bool) -> int:
        """Return the runs that give every slice enough flows, and enough pooled packets where that is affordable."""
        # A rare burst makes all flows of a run miss together, so few runs without a miss do not show that it is rare.
        flows_per_run = sum(verdict.sla_flows_per_run for verdict in point.verdicts.values())
        allowed_flows_per_run = get_resolved_fraction(self.satisfied) * flows_per_run
        max_run_count = _MAX_RUNS_PER_SEED * self.seed_count
        full_run_count = min(
            _divide_up(_TOTAL_ALLOWANCE_PER_SEED * self.seed_count, allowed_flows_per_run), max_run_count
        )
        run_counts = [self.seed_count, full_run_count] if is_final else [math.ceil(_SEARCH_FRACTION * full_run_count)]
        if is_final and self.layout_cell_count:
            # Some drops of UEs overload a cluster of cells, whose flows then miss together and so count as one sample.
            cluster_count = max(self.layout_cell_count / _CELLS_PER_CLUSTER, 1)
            allowed_clusters_per_run = get_resolved_fraction(self.satisfied) * cluster_count
            run_counts.append(min(_divide_up(_FINAL_CLUSTER_ALLOWANCE, allowed_clusters_per_run), max_run_count))
        allowance = _FINAL_ALLOWANCE if is_final else _SEARCH_ALLOWANCE
        for verdict in point.verdicts.values():
            allowed_flows_per_run = get_resolved_fraction(self.satisfied) * verdict.sla_flows_per_run
            run_counts.append(min(_divide_up(allowance, allowed_flows_per_run), _MAX_RUN_COUNT))
            allowed_packets_per_run = verdict.allowed_late_packets / verdict.run_count
            if verdict.is_pooled and allowed_packets_per_run * max_run_count >= _FINAL_ALLOWANCE:
                run_counts.append(_divide_up(allowance, allowed_packets_per_run))
        return max(run_counts)


def _divide_up(numerator: float, denominator: float) -> int:
    return math.ceil(numerator / denominator - _ROUNDING_TOLERANCE)
