"""Find by simulation how many UEs, or how much traffic, a cell carries within its SLAs."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from sb3_nr._utils.capacity_search import Outcome, scan_range, search_capacity
from sb3_nr._utils.errors import InputError
from sb3_nr._utils.processes import create_worker_pool
from sb3_nr.evaluation.capacity_evaluator import Point, PointEvaluator, RunSamples
from sb3_nr.evaluation.capacity_result import Capacity, divide_count
from sb3_nr.evaluation.capacity_sample import compute_packets_per_s, list_sla_sources, measure_slices, plan_run
from sb3_nr.evaluation.run_length import describe_trace_coverage
from sb3_nr.evaluation.simulation import MAX_LOAD
from sb3_nr.scenario import Scenario, ScenarioSpec, load_scenario
from sb3_nr.schedulers.registry import get_scheduler_kind, resolve_scheduler
from sb3_nr.schedulers.seeding import check_seed
from sb3_nr.schedulers.user_code import SchedulerSpec

_DEFAULT_SATISFIED = 0.95
_INITIAL_COUNT = 32  # in all cells together. Lower counts take many runs to resolve `satisfied`
# A bisection ends at these relative gaps between its ends.
_PRECISION = 0.01
_UNRESOLVED_PRECISION = 0.05  # if the failing end may still pass, since finer steps would follow noise
_INTERVAL_PRECISION = 0.15  # for the ends of the capacity's confidence interval
# An unresolved value gets its maximum sample if it would raise the capacity by this fraction, and less in proportion.
_FULL_BUDGET_GAIN = 0.4
# The fractions of that sample while the search doubles or halves, and for the start of the confidence interval
_SCAN_BUDGET_FRACTION = 0.25
_INTERVAL_BUDGET_FRACTION = 0.125
_MIN_INTERVAL_FRACTION = 0.25  # of the capacity. If no value above it passes clearly, the interval starts at 0
# No load is tested below _MIN_LOAD, nor one that is below both other limits: it would pass for lack of packets.
_MIN_LOAD = 1e-3
_MIN_PACKETS_PER_RUN = 12
_MIN_BITS_PER_S_HZ = 0.01


def capacity(
    scenario: ScenarioSpec,
    scheduler: SchedulerSpec | None = None,
    *,
    group: str | int | None = None,
    by: Literal["count", "load"] = "count",
    satisfied: float = _DEFAULT_SATISFIED,
    seeds: int = 10,
    seed: int = 0,
    duration_s: float | None = None,
    warmup_s: float | None = None,
    workers: int | None = None,
    one_window: bool = False,
    progress: Callable[[str], None] | None = None,
    **options: Any,
) -> Any:
    """Find the largest count of one entry of `ues`, or the largest load, at which each slice's flows meet their SLAs.

    The count in the scenario has no effect on the answer. A point passes only if its confidence bound over the seeds
    does, so that the answer holds on other seeds too. docs/capacity.md has the method.

    :param scenario: A path, a mapping, the name of a shipped scenario, or a `Scenario`.
    :param scheduler: A built-in name, a saved model's path, a callable, or `module:callable`. Default: `learned`.
    :param group: Name or index of the entry of `ues`. It may be omitted if there is only one.
    :param by: Whether to vary that entry's `count` or `count_per_cell`, or the `load`, a factor on all traffic.
    :param satisfied: Fraction of each slice's flows that must meet their SLA.
    :param seeds: The minimum number of seeds on which the answer rests. A point with few flows takes more.
    :param seed: The first seed.
    :param duration_s: Measured time of each run. Default: as in `simulate`, or longer if a reliability requires it.
    :param warmup_s: Simulated time before it, which counts in no result. Default: as in `simulate`.
    :param workers: Number of concurrent runs. Default: one per core.
    :param one_window: Solve the slicing paper's one-window problem instead, which has a proven bound.
    :param progress: Called with a line of text after each batch of runs.
    :param options: `tries` and `time_limit_s`, as in `schedule`.
    :return: A `Capacity`, or with `one_window` a `WindowCapacity`. Both have `count`, `limit` and `upper_bound`.
    """
    if one_window:
        from sb3_nr.evaluation.window_capacity import find_window_capacity

        if by != "count" or satisfied != _DEFAULT_SATISFIED or duration_s is not None or warmup_s is not None:
            raise InputError(
                "one_window takes no by, satisfied, duration_s or warmup_s, but got "
                f"{by=}, {satisfied=}, {duration_s=}, {warmup_s=}; `headroom` scales a window's rates"
            )
        return find_window_capacity(scenario, scheduler, group=group, seed=seed, **options)
    from joblib import cpu_count, delayed

    scenario = load_scenario(scenario)
    seed = check_seed(seed)
    resolved = resolve_scheduler(get_scheduler_kind(scenario), scheduler, **options)
    _check_arguments(scenario, by, group, satisfied, seeds, workers)
    if resolved.factory.proves_bound:
        raise InputError(f"scheduler {resolved.name} takes seconds for each window, so it requires --one-window")
    unit_load_plan = plan_run(scenario, 1.0, duration_s, warmup_s)
    axis = _get_count_axis(scenario, group) if by == "count" else _get_load_axis(scenario, unit_load_plan.duration_s)

    def measure_runs(value: float, run_indices: range) -> list[RunSamples]:
        point_scenario, load = axis.get_scenario_and_load(value)
        plan = plan_run(scenario, load, duration_s, warmup_s)
        return parallel(
            delayed(measure_slices)(point_scenario, resolved.spec, resolved.options, seed + run_index, load, plan)
            for run_index in run_indices
        )

    def report_point(value: float, run_count: int, point: Point) -> None:
        if progress:
            progress(f"{axis.key} {value:.4g}, {run_count} seeds: {point.describe_outcome()}")

    with create_worker_pool(min(workers or cpu_count(), seeds)) as parallel:
        layout_cell_count = scenario.cell_count if scenario.layout else None
        evaluator = PointEvaluator(measure_runs, satisfied, int(seeds), report_point, layout_cell_count)
        value, low, high = _find_capacity(evaluator, axis)
    if not any(point.has_data for point in evaluator.points.values()):
        raise InputError(
            f"slices: no flow with an SLA offered data in runs of duration_s={unit_load_plan.duration_s:g}"
        )

    _, reported_load = axis.get_scenario_and_load(value or _get_best_value(evaluator))
    plan = plan_run(scenario, reported_load, duration_s, warmup_s)
    return Capacity(
        scheduler=resolved.name,
        by=by,
        group=axis.group_name,
        value=axis.convert_value(value),
        interval=(axis.convert_value(low), None if high is None else axis.convert_value(high)),
        cell_count=scenario.cell_count,
        varied_key=axis.key,
        run_notes=tuple(describe_trace_coverage(scenario, plan.length, reported_load)),
        settings={
            "satisfied": satisfied,
            "seed": seed,
            "seeds": seeds,
            "duration_s": plan.duration_s,
            "warmup_s": plan.length.warmup_s,
            **resolved.options,
        },
        points=_build_rows(evaluator, axis, scenario.cell_count),
    )


@dataclass(frozen=True)
class _SearchAxis:
    """The quantity that the search varies."""

    key: Literal["count", "count_per_cell", "load"]
    group_name: str | None
    initial: float
    minimum: float
    maximum: float
    round_value: Callable[[float], float]
    convert_value: Callable[[float], float]  # to the result's unit: a load, or the UEs of all cells
    get_scenario_and_load: Callable[[float], tuple[Scenario, float]]

    def split_interval(self, low: float, high: float) -> float:
        """Return the value that can be tested halfway between `low` and `high`."""
        return self.round_value((low + high) / 2)


def _get_count_axis(scenario: Scenario, group: str | int | None) -> _SearchAxis:
    group_index = scenario.find_group_index(group)
    is_per_cell = scenario.ues[group_index].count_per_cell is not None
    ues_per_step = scenario.cell_count if is_per_cell else 1
    max_count = scenario.get_max_count(group_index)
    return _SearchAxis(
        key="count_per_cell" if is_per_cell else "count",
        group_name=scenario.ues[group_index].name or f"ues[{group_index}]",
        initial=min(math.ceil(_INITIAL_COUNT / ues_per_step), max_count),
        minimum=1,
        maximum=max_count,
        round_value=math.floor,
        convert_value=lambda count: int(count) * ues_per_step,
        get_scenario_and_load=lambda count: (scenario.with_count(group_index, int(count)), 1.0),
    )


def _get_load_axis(scenario: Scenario, duration_s: float) -> _SearchAxis:
    def round_load(load: float) -> float:
        return float(f"{load:.3g}")

    packets_per_run = 0.0
    bits_per_s_hz = 0.0
    for flow, source in list_sla_sources(scenario, 1.0):
        packets_per_run += scenario.count_ues(flow.group) * compute_packets_per_s(source) * duration_s
        bits_per_s_hz += scenario.count_ues(flow.group) * source.mean_mbps / scenario.bandwidth_mhz
    sparse_load = 1.0  # full buffers do not scale
    if packets_per_run:
        sparse_load = min(_MIN_PACKETS_PER_RUN / packets_per_run, _MIN_BITS_PER_S_HZ / bits_per_s_hz, 1.0)
    max_loads = [scenario.get_traffic(flow.sla).max_load for flow in scenario.flows if not flow.index_in_group]
    max_load = min(MAX_LOAD, *max_loads)
    return _SearchAxis(
        key="load",
        group_name=None,
        initial=min(1.0, max_load),
        minimum=min(round_load(max(sparse_load, _MIN_LOAD)), max_load),
        maximum=max_load,
        round_value=round_load,
        convert_value=float,
        get_scenario_and_load=lambda load: (scenario, load),
    )


def _find_capacity(evaluator: PointEvaluator, axis: _SearchAxis) -> tuple[float, float, float | None]:
    """Return the capacity and the ends of its confidence interval. The upper end is None if no value fails clearly."""

    def evaluate_value(value: float) -> Outcome:
        point = evaluator.resolve_point(value, _SCAN_BUDGET_FRACTION)
        # Flows with growing queues are met only until the run ends.
        queue_growth = max(verdict.queue_growth.low for verdict in point.verdicts.values())
        return Outcome(point.passes, min(point.met_fraction, 1 - queue_growth), point.worst_misses.standard_error)

    def get_highest_passing() -> float:
        return max((value for value, point in evaluator.points.items() if point.passes), default=0)

    def split_interval(low: float, high: float) -> float:
        if not evaluator.points[high].fails_clearly and high <= low * (1 + _UNRESOLVED_PRECISION):
            return low
        return axis.split_interval(low, high)

    # More runs can overturn a verdict. The search then repeats, which simulates only what it has not yet seen.
    while True:
        scan_range(
            evaluate_value,
            initial=axis.initial,
            minimum=axis.minimum,
            maximum=axis.maximum,
            satisfied=evaluator.satisfied,
            round_value=axis.round_value,
        )
        if value := get_highest_passing():
            _search_above(evaluator, axis, value, lambda point: point.passes, _PRECISION, split_interval)
        value = get_highest_passing()
        if _resolve_higher_values(evaluator, value):
            continue
        if value:
            evaluator.evaluate_point(value, is_final=True)
        if get_highest_passing() == value:
            if not value:
                _measure_best_value(evaluator, axis)
            high = _find_interval_end(evaluator, axis)
            low = _find_interval_start(evaluator, axis, value)
            if get_highest_passing() == value:
                return value, low, high


def _resolve_higher_values(evaluator: PointEvaluator, passing_value: float) -> bool:
    """Add runs to the tested values above `passing_value` until one of them passes, and return whether one does."""
    for value in sorted((value for value in evaluator.points if value > passing_value), reverse=True):
        gain = value / passing_value - 1 if passing_value else math.inf
        if evaluator.resolve_point(value, min(gain / _FULL_BUDGET_GAIN, 1)).passes:
            return True
    return False


def _search_above(
    evaluator: PointEvaluator,
    axis: _SearchAxis,
    initial: float,
    is_accepted: Callable[[Point], bool],
    precision: float,
    split_interval: Callable[[float, float], float],
) -> float:
    """Bisect between `initial`, the highest value that `is_accepted` holds for so far, and the next tested value."""
    return search_capacity(
        lambda value: is_accepted(evaluator.evaluate_point(value)),
        initial=initial,
        minimum=initial,
        maximum=_get_next_value(evaluator, initial) or axis.maximum,
        precision=precision,
        split_interval=split_interval,
    )


def _find_interval_end(evaluator: PointEvaluator, axis: _SearchAxis) -> float | None:
    """Return the value above which every tested one fails clearly, or None if the highest does not."""
    value = max((value for value, point in evaluator.points.items() if not point.fails_clearly), default=0)
    if value:
        value = _search_above(
            evaluator, axis, value, lambda point: not point.fails_clearly, _INTERVAL_PRECISION, axis.split_interval
        )
    failing_value = _get_next_value(evaluator, value)
    if failing_value is None or axis.key == "load":
        return failing_value
    return failing_value - 1


def _find_interval_start(evaluator: PointEvaluator, axis: _SearchAxis, capacity_value: float) -> float:
    """Return the highest value at which the slices that are unresolved at `capacity_value` pass clearly, or 0."""
    if not capacity_value:
        return 0
    verdicts = evaluator.points[capacity_value].verdicts
    names = [name for name, verdict in verdicts.items() if not verdict.passes_clearly]
    if not all(verdicts[name].has_enough_packets for name in names):
        return 0

    def is_clear(point: Point) -> bool:
        return point.passes and all(point.verdicts[name].passes_clearly for name in names)

    def split_interval(low: float, high: float) -> float:
        # Values that the search has tested cost the fewest further runs.
        tested_values = [value for value in evaluator.points if low < value < high * (1 - _INTERVAL_PRECISION / 2)]
        return max(tested_values, default=axis.split_interval(low, high))

    return search_capacity(
        lambda value: is_clear(evaluator.resolve_point(value, _INTERVAL_BUDGET_FRACTION, names)),
        initial=capacity_value,
        minimum=max(axis.round_value(_MIN_INTERVAL_FRACTION * capacity_value), axis.minimum),
        maximum=capacity_value,
        precision=_INTERVAL_PRECISION,
        split_interval=split_interval,
    )


def _get_next_value(evaluator: PointEvaluator, value: float) -> float | None:
    """Return the lowest tested value above `value`."""
    return min((other_value for other_value in evaluator.points if other_value > value), default=None)


def _get_best_value(evaluator: PointEvaluator) -> float:
    """Return the lowest of the values with the highest met fraction."""
    return max(sorted(evaluator.points), key=lambda value: evaluator.points[value].met_fraction)


def _measure_best_value(evaluator: PointEvaluator, axis: _SearchAxis) -> None:
    """Add runs to the best value until it stays the best, since a point that stopped early may owe that to chance."""
    value = None
    while value != (value := _get_best_value(evaluator)):
        evaluator.measure_point(value)
        _find_interval_end(evaluator, axis)  # which may test a better value


def _build_rows(evaluator: PointEvaluator, axis: _SearchAxis, cell_count: int) -> list[dict[str, Any]]:
    """Return a row for each tested value and slice, in ascending order of the value."""
    rows = []
    for value, point in sorted(evaluator.points.items()):
        if not point.has_data:
            continue
        position = {"load": value}
        if axis.key != "load":
            count = int(axis.convert_value(value))
            position = {"count": count, "count_per_cell": divide_count(count, cell_count)}
        for name, verdict in point.verdicts.items():
            cause, remedy = evaluator.diagnose_slice(value, name) or (None, None)
            rows.append(position | {"slice": name} | verdict.to_dict() | {"cause": cause, "remedy": remedy})
    return rows


def _check_arguments(
    scenario: Scenario, by: str, group: object, satisfied: float, seeds: int, workers: int | None
) -> None:
    if by not in ("count", "load"):
        raise InputError(f"by: must be count or load, not {by!r}")
    if by == "load" and group is not None:
        raise InputError(f"group: {group!r} does not apply with by='load', which scales all traffic")
    if not 0 < satisfied <= 1:
        raise InputError(f"satisfied: must be a fraction above 0 and at most 1, not {satisfied}")
    _check_positive_integer("seeds", seeds)
    if workers is not None:
        _check_positive_integer("workers", workers)
    if not any(flow.sla.latency_ms or flow.sla.rate_mbps for flow in scenario.flows):
        raise InputError("slices: none has a latency_ms or a rate_mbps, so there is no SLA that could set a limit")


def _check_positive_integer(name: str, value: object) -> None:
    if not isinstance(value, int | np.integer) or value < 1:
        raise InputError(f"{name}: must be an integer of at least 1, not {value!r}")
