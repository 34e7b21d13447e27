"""A minimal builder of mixed-integer linear programs (MILPs), solved by HiGHS."""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait

import highspy
import numpy as np

Term = tuple[int, float]
"""A variable's index and its coefficient."""

_SEED_MODULUS = 2**31  # HiGHS takes a non-negative 32-bit integer
_INTERRUPT_POLL_S = 0.1  # on Windows, Ctrl-C does not interrupt a wait without a timeout


class Milp:
    """A maximisation problem over non-negative variables, which is passed to HiGHS in one call."""

    def __init__(self) -> None:
        self._objective: list[float] = []
        self._variable_upper_bounds: list[float] = []
        self._is_integer: list[bool] = []
        self._constraints: list[Sequence[Term]] = []
        self._constraint_lower_bounds: list[float] = []
        self._constraint_upper_bounds: list[float] = []

    def add_variable(self, upper: float, *, is_integer: bool = True, objective: float = 0.0) -> int:
        """Add a variable, and return its index.

        :param upper: Its upper bound. The lower bound is 0.
        :param is_integer: Whether it takes only integer values.
        :param objective: Its coefficient in the objective.
        """
        self._objective.append(objective)
        self._variable_upper_bounds.append(upper)
        self._is_integer.append(is_integer)
        return len(self._objective) - 1

    def add_constraint(self, terms: Sequence[Term], *, lower: float = -math.inf, upper: float = math.inf) -> None:
        """Add a linear constraint.

        :param terms: The terms of the sum.
        :param lower: The lower bound on the sum.
        :param upper: The upper bound on the sum.
        """
        self._constraints.append(terms)
        self._constraint_lower_bounds.append(lower)
        self._constraint_upper_bounds.append(upper)

    def maximize(self, time_limit_s: float, seed: int) -> tuple[float, np.ndarray | None]:
        """Solve the program.

        :param time_limit_s: The solver's time limit.
        :param seed: The solver's seed.
        :return: An upper bound on the objective, which is minus infinity if the program is infeasible, and the
            variables' values in the best solution, or None if none was found.
        """
        solver = highspy.Highs()
        solver.setOptionValue("output_flag", False)
        solver.setOptionValue("time_limit", time_limit_s)
        solver.setOptionValue("mip_rel_gap", 0.0)
        solver.setOptionValue("random_seed", seed % _SEED_MODULUS)
        solver.passModel(self._build_highs_model())
        _run_interruptibly(solver)
        status = solver.getModelStatus()
        if status == highspy.HighsModelStatus.kInfeasible:
            return -math.inf, None
        if status not in (highspy.HighsModelStatus.kOptimal, highspy.HighsModelStatus.kTimeLimit):
            return math.inf, None
        info = solver.getInfo()
        if info.primal_solution_status != highspy.SolutionStatus.kSolutionStatusFeasible:
            return -info.mip_dual_bound, None
        return -info.mip_dual_bound, np.array(solver.getSolution().col_value)

    def _build_highs_model(self) -> highspy.HighsLp:
        model = highspy.HighsLp()
        model.num_col_ = len(self._objective)
        model.col_cost_ = -np.array(self._objective)  # HiGHS minimises
        model.col_lower_ = np.zeros(len(self._objective))
        model.col_upper_ = self._variable_upper_bounds
        model.integrality_ = [highspy.HighsVarType(int(is_integer)) for is_integer in self._is_integer]
        model.num_row_ = len(self._constraints)
        model.row_lower_ = self._constraint_lower_bounds
        model.row_upper_ = self._constraint_upper_bounds
        matrix = model.a_matrix_
        matrix.format_ = highspy.MatrixFormat.kRowwise
        matrix.start_ = np.cumsum([0, *map(len, self._constraints)]).tolist()
        matrix.index_ = [variable for terms in self._constraints for variable, _ in terms]
        matrix.value_ = [coefficient for terms in self._constraints for _, coefficient in terms]
        return model


def _run_interruptibly(solver: highspy.Highs) -> None:
    """Solve in a thread, so that Ctrl-C is handled. highspy's own mechanism allows only one solver per process."""
    solver.HandleUserInterrupt = True
    solver.setOptionValue("threads", 1)  # HiGHS's worker threads would outlive the calling thread
    with ThreadPoolExecutor(1) as executor:
        try:
            future = executor.submit(solver.run)
            while not future.done():
                wait([future], _INTERRUPT_POLL_S)
            future.result()
        finally:
            solver.cancelSolve()
