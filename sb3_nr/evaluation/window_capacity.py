"""The slicing paper's capacity: how many UEs of one group fit into one error-free window."""

from bisect import bisect_left
from dataclasses import dataclass
from functools import cache
from typing import Any

from sb3_nr._utils.capacity_search import search_capacity
from sb3_nr.scenario import ScenarioSpec, load_slicing_scenario
from sb3_nr.schedulers.registry import WINDOW_SCHEDULERS, resolve_scheduler
from sb3_nr.schedulers.slicing import schedule
from sb3_nr.schedulers.user_code import SchedulerSpec
from sb3_nr.slicing.grid import Grid
from sb3_nr.slicing.grid.bounds import is_admissible
from sb3_nr.slicing.grid.schedule import FORMAT_VERSION, Schedule


@dataclass(frozen=True)
class WindowCapacity:
    """A count at which a scheduler meets every SLA but fails with one more UE, and a bound for any scheduler."""

    count: int
    upper_bound: int | None  # None if the limit on the number of flows is reached first
    limit: str | None  # why an SLA is missed with one more UE
    schedule: Schedule  # with `count` UEs, or with one if `count` is 0

    def to_dict(self) -> dict[str, Any]:
        """Return the document of `sb3-nr capacity --one-window --json`."""
        return {
            "format_version": FORMAT_VERSION,
            "scheduler": self.schedule.scheduler,
            "count": self.count,
            "upper_bound": self.upper_bound,
            "limit": self.limit,
            **self.schedule.to_brief_dict(),
        }


def find_window_capacity(
    scenario: ScenarioSpec, scheduler: SchedulerSpec | None = None, *, group: str | int | None = None, **options: Any
) -> WindowCapacity:
    """Find by bisection the largest `count` of one entry of `ues` at which every SLA of the cell is met.

    :param scenario: A scenario with a `window_ms`.
    :param scheduler: A window scheduler, as for `schedule`.
    :param group: Name or index of the entry of `ues`. It may be omitted if there is only one.
    :param options: Keyword arguments for `schedule`.
    """
    base_scenario = load_slicing_scenario(scenario)
    group_index = base_scenario.find_group_index(group)
    counts = range(1, base_scenario.get_max_count(group_index) + 1)
    # A solver would spend its whole time limit on distributing the unused PRBs.
    options = {"leftovers": not resolve_scheduler(WINDOW_SCHEDULERS, scheduler).factory.proves_bound} | options

    @cache
    def get_schedule(count: int) -> Schedule:
        return schedule(base_scenario.with_count(group_index, count), scheduler, **options)

    def is_infeasible(count: int) -> bool:
        return not is_admissible(Grid(base_scenario.with_count(group_index, count)))

    # `counts` starts at 1, so the index of the first failing count equals the last passing count.
    upper_bound = bisect_left(counts, True, key=is_infeasible)
    count = int(
        search_capacity(
            lambda count: bool(get_schedule(int(count)).met.all()),
            initial=upper_bound,
            minimum=1,
            maximum=upper_bound,
            precision=0,
            split_interval=lambda low, high: (low + high + 1) // 2,
        )
    )
    if count == len(counts):
        return WindowCapacity(count=count, upper_bound=None, limit=None, schedule=get_schedule(count))

    failing_schedule = get_schedule(count + 1)
    if failing_schedule.proof.get("optimal"):
        upper_bound = count
    return WindowCapacity(
        count=count,
        upper_bound=upper_bound if upper_bound < len(counts) else None,
        limit=next(flow["reason"] for flow in failing_schedule.to_dict()["flows"] if not flow["met"]),
        schedule=get_schedule(max(count, 1)),
    )
