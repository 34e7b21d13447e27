"""The public functions `schedule` and `headroom`, which run a window scheduler on one window."""

import math
import time
from dataclasses import dataclass
from functools import cache
from typing import Any

from sb3_nr.scenario import Scenario, ScenarioSpec, load_slicing_scenario
from sb3_nr.schedulers.registry import WINDOW_SCHEDULERS, ResolvedScheduler, resolve_scheduler
from sb3_nr.schedulers.seeding import check_seed
from sb3_nr.schedulers.user_code import SchedulerSpec
from sb3_nr.slicing.grid import Grid, WindowScheduler
from sb3_nr.slicing.grid.allocator import place_transport_blocks
from sb3_nr.slicing.grid.bounds import bisect_load_factor, compute_covered_factor, compute_headroom_bound
from sb3_nr.slicing.grid.leftovers import finalize_grid
from sb3_nr.slicing.grid.schedule import FORMAT_VERSION, Schedule
from sb3_nr.slicing.grid.stacking import stack_transport_blocks

_BISECTION_STEPS = 13  # resolves about 0.01% of the upper bound
_SIGNIFICANT_DIGITS = 10
_RELATIVE_ROUNDING_ERROR = 1e-15  # of one floating-point product
_WARMUP_SCENARIO = "training-cell"


@dataclass(frozen=True)
class Headroom:
    """The result of `headroom`.

    :param headroom: The largest factor on all rates at which the scheduler meets every SLA.
    :param upper_bound: A proven bound on that factor, for any schedule.
    :param schedule: The schedule at `headroom` times the rates, or at the scenario's rates if `headroom` is 0.
    """

    headroom: float
    upper_bound: float
    schedule: Schedule

    @property
    def optimal(self) -> bool:
        """Whether it is proven that no schedule has more headroom."""
        return self.headroom >= self.upper_bound

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON document."""
        return {
            "format_version": FORMAT_VERSION,
            "scheduler": self.schedule.scheduler,
            "headroom": self.headroom,
            "upper_bound": self.upper_bound,
            "optimal": self.optimal,
            **self.schedule.to_brief_dict(),
        }


def make_scheduler(
    spec: SchedulerSpec | None = None, tries: int | None = None, time_limit_s: float | None = None
) -> WindowScheduler:
    """Create the callable that allocates a `Grid`.

    :param spec: A built-in name (default: `learned`), a saved model's path, `module:callable` or a callable.
    :param tries: As for `schedule`.
    :param time_limit_s: As for `schedule`.
    """
    return resolve_scheduler(WINDOW_SCHEDULERS, spec, tries, time_limit_s).create()


@cache
def _warm_up_kernels(scheduler_name: str) -> None:
    """Schedule a small window once, so that neither `decision_ms` nor a time limit includes loading or compiling."""
    grid = Grid(load_slicing_scenario(_WARMUP_SCENARIO))
    resolved = resolve_scheduler(WINDOW_SCHEDULERS, scheduler_name)
    scheduler = resolved.create()
    if resolved.factory.proves_bound:
        scheduler.warm_up(grid)
    else:
        scheduler(grid)
    finalize_grid(grid.state)


def _resolve_and_warm_up(
    spec: SchedulerSpec | None, tries: int | None, time_limit_s: float | None
) -> ResolvedScheduler:
    resolved = resolve_scheduler(WINDOW_SCHEDULERS, spec, tries, time_limit_s)
    _warm_up_kernels(resolved.factory.warmup_scheduler)
    return resolved


def _run_scheduler(
    scenario: Scenario,
    scheduler: WindowScheduler,
    name: str,
    seed: int,
    load_factor: float = 1.0,
    leftovers: bool = True,
) -> Schedule:
    """Run `scheduler` on an empty grid at `load_factor` times the demands, and time it."""
    start_s = time.perf_counter()
    demand_bits = None if load_factor == 1 else scenario.flow_table.demand_bits * load_factor
    grid = Grid(scenario, seed, demand_bits)
    if not leftovers:
        grid.state.flows["queue_bits"] = grid.state.flows["required_bits"]
    scheduler(grid)
    rectangles = finalize_grid(grid.state) if leftovers else stack_transport_blocks(grid.state)
    return Schedule(
        scenario=scenario,
        flow_records=grid.state.flows,
        rectangles=rectangles,
        scheduler=name,
        decision_ms=1000 * (time.perf_counter() - start_s),
        proof=grid.proof,
    )


def schedule(
    scenario: ScenarioSpec,
    scheduler: SchedulerSpec | None = None,
    *,
    seed: int = 0,
    tries: int | None = None,
    time_limit_s: float | None = None,
    leftovers: bool = True,
) -> Schedule:
    """Schedule one window. The scheduler meets as many SLAs as it can, and leftover PRBs go to the lowest ratios.

    :param scenario: A scenario with `window_ms`: a built-in name, a path, a mapping or a loaded scenario.
    :param scheduler: A built-in name (default: `learned`), a saved model's path, `module:callable` or a callable.
    :param seed: The seed of the scheduler's random choices.
    :param tries: For `greedy` and `learned`: the work budget, as a multiple of one pass. Default: a budget that keeps
        the decision shorter than the window.
    :param time_limit_s: For `optimal`: its time limit. Default: 10.
    :param leftovers: If False, the PRBs that the scheduler does not allocate stay empty.
    """
    loaded = load_slicing_scenario(scenario)
    resolved = _resolve_and_warm_up(scheduler, tries, time_limit_s)
    return _run_scheduler(loaded, resolved.create(), resolved.name, check_seed(seed), leftovers=leftovers)


def _round_down(load_factor: float) -> float:
    """Truncate to _SIGNIFICANT_DIGITS, so that rates multiplied by the result never require an additional bit."""
    if not load_factor:
        return 0.0
    scale = 10 ** (_SIGNIFICANT_DIGITS - 1 - math.floor(math.log10(load_factor)))
    return math.floor(load_factor * scale * (1 + _RELATIVE_ROUNDING_ERROR)) / scale


def headroom(
    scenario: ScenarioSpec,
    scheduler: SchedulerSpec | None = None,
    *,
    seed: int = 0,
    tries: int | None = None,
    time_limit_s: float | None = None,
) -> Headroom:
    """Find the largest common factor on all rates at which a scheduler meets every SLA, and a proven upper bound.

    The factor is found by bisection, except for `optimal`, which maximises it directly and proves a tighter bound.

    :param scenario: A scenario with `window_ms`: a built-in name, a path, a mapping or a loaded scenario.
    :param scheduler: A built-in name (default: `learned`), a saved model's path, `module:callable` or a callable.
    :param seed: The seed of the scheduler's random choices.
    :param tries: For `greedy` and `learned`: the work budget at each factor, as for `schedule`.
    :param time_limit_s: For `optimal`: its time limit. Default: 10.
    """
    loaded = load_slicing_scenario(scenario)
    resolved = _resolve_and_warm_up(scheduler, tries, time_limit_s)
    find_headroom = _solve_headroom if resolved.factory.proves_bound else _bisect_headroom
    return find_headroom(loaded, resolved.create(), resolved.name, check_seed(seed))


def _solve_headroom(scenario: Scenario, solver: Any, name: str, seed: int) -> Headroom:
    """Find the headroom with `solver`, an `OptimalScheduler`."""
    load_factor, bound, tb_prbs = solver.maximize_load_factor(Grid(scenario, seed))
    result = _run_scheduler(
        scenario, lambda grid: place_transport_blocks(grid.state, tb_prbs), name, seed, load_factor or 1.0
    )
    return Headroom(_round_down(load_factor), _round_down(bound), result)


def _bisect_headroom(scenario: Scenario, scheduler: WindowScheduler, name: str, seed: int) -> Headroom:
    passing_schedules: dict[float, Schedule] = {}

    def meets_all_slas(load_factor: float) -> bool:
        result = _run_scheduler(scenario, scheduler, name, seed, load_factor)
        if result.slas_met == len(scenario.flows):
            passing_schedules[load_factor] = result
        return load_factor in passing_schedules

    bound = compute_headroom_bound(Grid(scenario))
    load_factor = bisect_load_factor(meets_all_slas, 0.0, bound, _BISECTION_STEPS) if bound else 0.0
    if not load_factor:
        return Headroom(0.0, _round_down(bound), _run_scheduler(scenario, scheduler, name, seed))
    # Requirements are whole bits, so the scheduler gives the same schedule up to the factor at which one increases.
    best_schedule = passing_schedules[load_factor]
    flows = best_schedule.flow_records
    max_factor = min(bound, load_factor * compute_covered_factor(flows["required_bits"], flows["demand_bits"]))
    return Headroom(_round_down(max_factor), _round_down(bound), best_schedule)
