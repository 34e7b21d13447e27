"""The scheduler `optimal`: a long run of the search finds schedules, and HiGHS improves them and proves a bound."""

import time
from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from sb3_nr._jit.mlp import CompiledMlp
from sb3_nr.slicing.grid import Grid
from sb3_nr.slicing.grid.allocator import place_transport_blocks, reset_grid
from sb3_nr.slicing.grid.bounds import (
    bisect_load_factor,
    compute_covered_factor,
    compute_headroom_bound,
    compute_met_count_bound,
)
from sb3_nr.slicing.grid.scores import count_met_slas
from sb3_nr.slicing.optimum.program import ProgramTooLargeError, WindowProgram
from sb3_nr.slicing.search.planning import plan_window, resume_search
from sb3_nr.slicing.search.realtime import LEARNED_WORK_PER_MS
from sb3_nr.slicing.search.repair import try_load_factor
from sb3_nr.slicing.search.serving import create_search
from sb3_nr.slicing.search.state import LCG_MODULUS, SINGLE_PASS, Effort

_RELATIVE_TOLERANCE = 1e-12  # two load factors this close are the same ratio of bits to a demand
_BITS_PER_BYTE = 8  # a TBS is a whole number of bytes (TS 38.214 5.1.3.2)

_SEARCH_TIME_FRACTION = 1 / 3  # of the time limit, before the solver starts
_SOLVER_TIME_FRACTION = 3 / 4  # of the time that then remains
_MIN_PASSES_PER_ROUND = 2.0
_MAX_ROUND_MULTIPLIER = 64
_SOLUTION_REPAIR_EFFORT = Effort(pass_count=0.0, min_work=200_000)  # a relaxed solution can lack a few bits

# The search for the highest load factor:
_INITIAL_BISECTION_STEPS = 10
_RESTART_PROBABILITY = 0.25  # the other rounds continue from the previous round's TBs
_PASS_WORK_PER_FLOW = 40  # an estimate, since a round that continues has no full first pass to measure
_PASS_OVERHEAD_FLOWS = 8
_INITIAL_STEP_FRACTION = 0.5  # of the gap between the best factor and the bound
_STEP_GROWTH = 2  # after an improvement
_STEP_DECAY = 0.8  # after a failure
_MIN_STEP_FRACTION = 0.02  # below this, the step is reset to the whole gap


@dataclass(frozen=True, eq=False)
class OptimalScheduler:
    """A window scheduler that maximises the lowest throughput ratio or, if not every SLA can be met, the number met.

    :param scorer: The network that scores the search's candidates.
    :param time_limit_s: The time after which it returns its best schedule without a proof.
    """

    scorer: CompiledMlp
    time_limit_s: float

    def __call__(self, grid: Grid) -> None:
        """Allocate one window, and store the proven bounds in `grid.proof`.

        :param grid: An empty grid.
        """
        deadline_s = time.perf_counter() + self.time_limit_s
        flows = grid.state.flows
        count_problem = _MetCountProblem(grid.create_empty_copy(), self.scorer)
        count_problem.solve(deadline_s)
        tb_prbs = count_problem.best_tb_prbs
        if count_problem.best_value < len(flows):
            grid.proof = {"optimal": count_problem.is_proven, "slas_met_bound": int(count_problem.bound)}

        # The throughput ratio is relative to `required_bits`. A flow that can use no slot is excluded from the minimum.
        required_bits = np.where(flows["feasible_numerologies"] > 0, flows["required_bits"], 0)
        feasible_count = np.count_nonzero(required_bits == flows["required_bits"])
        can_use_more_bits = np.any((required_bits > 0) & (flows["queue_bits"] > required_bits))
        if count_problem.best_value == feasible_count and can_use_more_bits:
            factor_problem = _LoadFactorProblem(grid.create_empty_copy(required_bits), self.scorer)
            factor_problem.submit_schedule(tb_prbs)
            factor_problem.solve(deadline_s)
            tb_prbs = factor_problem.best_tb_prbs
            if not grid.proof:
                grid.proof = {"optimal": factor_problem.is_proven, "throughput_ratio_bound": factor_problem.bound}
        place_transport_blocks(grid.state, tb_prbs)

    def maximize_load_factor(self, grid: Grid) -> tuple[float, float, np.ndarray]:
        """Maximise the factor on all demands at which every SLA is met.

        :param grid: The grid, whose TBs and requirements are overwritten.
        :return: The highest factor found, an upper bound on it, and its PRB counts, indexed by [flow, node].
        """
        deadline_s = time.perf_counter() + self.time_limit_s
        problem = _LoadFactorProblem(grid, self.scorer)
        problem.solve(deadline_s)
        return problem.best_value, problem.bound, problem.best_tb_prbs

    def warm_up(self, grid: Grid) -> None:
        """Run each stage once, regardless of the time limit, so that compilation does not count against it later.

        :param grid: A small grid, which is not modified.
        """
        _MetCountProblem(grid.create_empty_copy(), self.scorer).warm_up()
        _LoadFactorProblem(grid.create_empty_copy(), self.scorer).warm_up()


def _get_remaining_s(deadline_s: float) -> float:
    return max(0.0, deadline_s - time.perf_counter())


class _Problem(ABC):
    """A maximisation problem, with its best schedule so far and a proven upper bound. It overwrites `grid`."""

    def __init__(self, grid: Grid, scorer: CompiledMlp, bound: float) -> None:
        self._grid = grid
        self._state = grid.state
        self._scorer = scorer.copy()
        self._search = create_search(grid.state, grid.seed)
        self._round_count = 0
        self._real_time_effort = Effort(pass_count=1.0, min_work=int(LEARNED_WORK_PER_MS * grid.scenario.step_ms))
        self.best_tb_prbs = np.zeros_like(grid.state.tb_prbs)
        self.best_value = 0.0
        self.bound = bound

    @property
    def is_proven(self) -> bool:
        """Whether the best schedule reaches the bound."""
        return self.best_value >= self.bound

    def solve(self, deadline_s: float) -> None:
        """Search, run the solver, and search on from its solution, until a proof or `deadline_s`."""
        self._run_initial_search()
        self._search_until(time.perf_counter() + _SEARCH_TIME_FRACTION * _get_remaining_s(deadline_s))
        remaining_s = _get_remaining_s(deadline_s)
        if not self.is_proven and remaining_s > 0:
            with suppress(ProgramTooLargeError):
                self._run_solver(time.perf_counter() + _SOLVER_TIME_FRACTION * remaining_s)
        self._search_until(deadline_s)

    def warm_up(self) -> None:
        """Run each stage once, with the minimum effort."""
        self._run_initial_search()
        self._run_search_round(SINGLE_PASS)
        self._run_solver(deadline_s=0.0)

    def submit_schedule(self, tb_prbs: np.ndarray) -> None:
        """Load the valid schedule `tb_prbs` into the grid, and keep it if it is the best so far."""
        reset_grid(self._state, 1.0)
        place_transport_blocks(self._state, tb_prbs)
        self._update_best()

    def _search_until(self, deadline_s: float) -> None:
        while not self.is_proven and time.perf_counter() < deadline_s:
            self._round_count += 1
            # The lowest set bit gives 1, 2, 1, 4, 1, 2, 1, 8, ...: as in Luby's restarts, long rounds are rare.
            multiplier = min(self._round_count & -self._round_count, _MAX_ROUND_MULTIPLIER)
            self._run_search_round(Effort(pass_count=_MIN_PASSES_PER_ROUND * multiplier, min_work=0))

    def _update_best(self) -> bool:
        """Keep the grid's schedule unless it is worse than the best, and return whether it is strictly better."""
        value = self._evaluate_grid()
        is_better = value > self.best_value
        if value >= self.best_value:
            self.best_tb_prbs = self._state.tb_prbs.copy()
            self.best_value = value
        if self.best_value >= self.bound * (1 - _RELATIVE_TOLERANCE):
            self.bound = self.best_value
        return is_better

    @abstractmethod
    def _evaluate_grid(self) -> float:
        """Return the objective of the schedule in the grid."""

    @abstractmethod
    def _run_initial_search(self) -> None:
        """Match the real-time search, however short the time limit is."""

    @abstractmethod
    def _run_search_round(self, effort: Effort) -> None:
        """Search once, and update the best schedule."""

    @abstractmethod
    def _run_solver(self, deadline_s: float) -> None:
        """Solve the integer program until `deadline_s`, and update the bound and the best schedule."""


class _MetCountProblem(_Problem):
    """Maximises the number of met SLAs."""

    def __init__(self, grid: Grid, scorer: CompiledMlp) -> None:
        super().__init__(grid, scorer, compute_met_count_bound(grid))
        self._idle_flow_count = int(np.count_nonzero(grid.state.flows["required_bits"] == 0))  # these count as met

    def _evaluate_grid(self) -> float:
        return count_met_slas(self._state.flows)

    def _run_initial_search(self) -> None:
        self._run_search_round(self._real_time_effort)

    def _run_search_round(self, effort: Effort) -> None:
        plan_window(self._state, self._search, self._scorer, effort)
        self._update_best()

    def _run_solver(self, deadline_s: float) -> None:
        reset_grid(self._state, 1.0)
        program = WindowProgram(self._state, self._state.flows["required_bits"])
        min_count = int(self.best_value) - self._idle_flow_count + 1
        solution = program.maximize_met_count(min_count, _get_remaining_s(deadline_s), self._grid.seed)
        self.bound = min(self.bound, max(self.best_value, solution.bound + self._idle_flow_count))
        if solution.tb_prbs is not None:
            self.submit_schedule(solution.tb_prbs)
            resume_search(self._state, self._search, self._scorer, _SOLUTION_REPAIR_EFFORT, 1.0, resolve_overload=True)
            self._update_best()


class _LoadFactorProblem(_Problem):
    """Maximises the factor on all demands that the schedule covers."""

    def __init__(self, grid: Grid, scorer: CompiledMlp) -> None:
        super().__init__(grid, scorer, compute_headroom_bound(grid))
        demand_bits = grid.state.flows["demand_bits"]
        self._positive_demand_bits = demand_bits[demand_bits > 0]
        self._step_fraction = _INITIAL_STEP_FRACTION

    def _evaluate_grid(self) -> float:
        return compute_covered_factor(self._state.flows["allocated_bits"], self._state.flows["demand_bits"])

    def _run_initial_search(self) -> None:
        seed = self._grid.seed % LCG_MODULUS

        def meets_all_slas(load_factor: float) -> bool:
            is_met = try_load_factor(self._state, self._search, self._scorer, self._real_time_effort, load_factor, seed)
            self._update_best()
            return is_met

        if not self.is_proven:
            bisect_load_factor(meets_all_slas, self.best_value, self.bound, _INITIAL_BISECTION_STEPS)

    def _run_search_round(self, effort: Effort) -> None:
        step = self._step_fraction * (self.bound - self.best_value)
        load_factor = max(self._compute_next_factor(), self.best_value + step)
        if self._grid.rng.random() < _RESTART_PROBABILITY:
            reset_grid(self._state, 1.0)
        pass_work = _PASS_WORK_PER_FLOW * (len(self._state.flows) + _PASS_OVERHEAD_FLOWS)
        effort = Effort(pass_count=0.0, min_work=int(effort.pass_count * pass_work))
        resume_search(self._state, self._search, self._scorer, effort, load_factor, resolve_overload=False)
        if self._update_best():
            self._step_fraction = min(1.0, _STEP_GROWTH * self._step_fraction)
        else:
            self._step_fraction *= _STEP_DECAY
        if self._step_fraction < _MIN_STEP_FRACTION:
            self._step_fraction = 1.0

    def _run_solver(self, deadline_s: float) -> None:
        reset_grid(self._state, self.bound)
        max_useful_bits = self._state.flows["required_bits"].copy()
        reset_grid(self._state, self._compute_next_factor())
        program = WindowProgram(self._state, max_useful_bits)
        solution = program.maximize_load_factor(self.bound, _get_remaining_s(deadline_s), self._grid.seed)
        self.bound = max(self.best_value, self._round_down_factor(min(self.bound, solution.bound)))
        self.submit_schedule(self.best_tb_prbs if solution.tb_prbs is None else solution.tb_prbs)

    def _count_whole_bytes(self, load_factor: float) -> np.ndarray:
        """Return each positive demand at `load_factor`, rounded down to bytes."""
        return np.floor(self._positive_demand_bits * load_factor * (1 + _RELATIVE_TOLERANCE) / _BITS_PER_BYTE)

    def _compute_next_factor(self) -> float:
        """Return the lowest factor above `best_value` that a schedule can have."""
        next_bits = _BITS_PER_BYTE * (self._count_whole_bytes(self.best_value) + 1)
        return float((next_bits / self._positive_demand_bits).min())

    def _round_down_factor(self, load_factor: float) -> float:
        """Return the highest factor up to `load_factor` that a schedule can have."""
        return float((_BITS_PER_BYTE * self._count_whole_bytes(load_factor) / self._positive_demand_bits).max())
