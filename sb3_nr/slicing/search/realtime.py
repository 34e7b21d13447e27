"""The schedulers `greedy` and `learned`: the search with a linear scorer, and with a trained network."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from sb3_nr._jit.bound_kernel import BoundKernel
from sb3_nr._jit.mlp import CompiledMlp
from sb3_nr.slicing.grid import Grid
from sb3_nr.slicing.grid.bounds import bisect_load_factor
from sb3_nr.slicing.search.candidates import FEATURES
from sb3_nr.slicing.search.planning import plan_window
from sb3_nr.slicing.search.repair import try_load_factor
from sb3_nr.slicing.search.serving import create_search, reset_search
from sb3_nr.slicing.search.state import Effort

# From scripts/tune_greedy_weights.py.
GREEDY_WEIGHTS = {
    "served_fraction": -0.28,
    "completes_flow": -0.02,
    "efficiency_loss": -0.26,
    "extra_prbs": -0.38,
    "extra_prb_fraction": -0.71,
    "prbs_above_minimum": -1.14,
    "relative_free_rows": -0.2,
    "busy_ue_demand": 2.19,
    "water_level_overshoot": -1.44,
    "fills_slot": 0.17,
    "fragmentation_increase": -0.21,
    "unreachable_rows": -1.59,
    "long_slot_area_loss": -2.37,
    "relative_rate": 1.57,
    "slack_fraction": 0.46,
    "ue_time_contention": -2.37,
    "flow_demand_ratio": -0.2,
    "ue_demand_ratio": -1.03,
    "numerology": -0.07,
    "locked_numerology": 0.78,
    "deadline_fraction": -0.04,
    "avoids_split": 0.09,
    "extends_tb": -0.17,
    "demand_fraction": -0.91,
    "area_fraction": 0.46,
    "inverse_prb_count": 0.07,
}

# The default work budgets, per millisecond of the window. One unit is about the cost of one candidate.
GREEDY_WORK_PER_MS = 3000
LEARNED_WORK_PER_MS = 5000
_OVERHEAD_WORK_PER_FLOW = 8  # for initialization, leftover PRBs and stacking
_MAX_TRIES = 2**32  # keeps an arbitrarily large integer within the range of a float


def get_greedy_arrays() -> dict[str, np.ndarray]:
    """Return GREEDY_WEIGHTS as the arrays of a network with one layer."""
    return {"weight_0": np.array([[GREEDY_WEIGHTS[name] for name in FEATURES]]), "bias_0": np.zeros(1)}


@cache
def get_greedy_scorer() -> CompiledMlp:
    """Return the shared scorer of `greedy`. Copy it before use, since it holds scratch space."""
    return CompiledMlp.from_arrays(get_greedy_arrays())


def estimate_headroom(grid: Grid, scorer: CompiledMlp, effort: Effort, upper_bound: float, step_count: int) -> float:
    """Estimate the search's headroom by bisection, without building a schedule.

    :param grid: The grid, whose TBs and requirements are overwritten.
    :param scorer: The network that scores candidates.
    :param effort: The work budget at each load factor.
    :param upper_bound: The highest load factor to test.
    :param step_count: The number of bisection steps.
    """
    seed = 0
    search = create_search(grid.state, seed)

    def meets_all_slas(load_factor: float) -> bool:
        return try_load_factor(grid.state, search, scorer, effort, load_factor, seed)

    return bisect_load_factor(meets_all_slas, 0.0, upper_bound, step_count)


_BOUND_PLAN_WINDOW = BoundKernel(plan_window)  # every grid, search and scorer has the same numba type


@dataclass(frozen=True, eq=False)
class SearchScheduler:
    """A window scheduler that runs the search with one scorer.

    :param scorer: The network that scores candidates.
    :param work_per_ms: The work budget per millisecond of the window.
    :param tries: If given, the budget is this multiple of the first pass's work instead.
    """

    scorer: CompiledMlp
    work_per_ms: int
    tries: int | None = None

    def __call__(self, grid: Grid) -> None:
        """Allocate one window.

        :param grid: An empty grid.
        """
        if self.tries:
            effort = Effort(pass_count=float(min(self.tries, _MAX_TRIES)), min_work=0)
        else:
            window_work = int(self.work_per_ms * grid.scenario.step_ms)
            effort = Effort(pass_count=1.0, min_work=window_work - _OVERHEAD_WORK_PER_FLOW * len(grid.flows))
        if self in grid.scheduler_buffers:
            reset_search(grid.state, grid.scheduler_buffers[self][0], grid.seed)
        else:
            grid.scheduler_buffers[self] = (create_search(grid.state, grid.seed), self.scorer.copy())
        _BOUND_PLAN_WINDOW.call(grid.state, *grid.scheduler_buffers[self], effort)
