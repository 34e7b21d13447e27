"""One window as an integer program on PRB counts.

For each flow and each slot before its deadline, a binary variable says whether the flow has a TB there, and weights
over the TB's possible sizes sum to that variable. In the exact program the weights are binary. In the relaxed program
they are continuous, over the vertices of the sizes' concave envelope. That program is much smaller and its bound is
still valid. Its integer PRB counts form a valid schedule, which may carry fewer bits than the program assumed.
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from itertools import product
from typing import NamedTuple

import numpy as np

from sb3_nr import nr
from sb3_nr.slicing.grid.admission import compute_min_flow_prbs, compute_min_flow_ticks
from sb3_nr.slicing.grid.allocator import get_max_tb_prbs
from sb3_nr.slicing.grid.slot_tree import count_slots_before, get_end_tick, get_node, get_numerology, get_start_tick
from sb3_nr.slicing.grid.state import GridState, get_retransmissions
from sb3_nr.slicing.grid.tbs_tables import compute_tb_prbs
from sb3_nr.slicing.optimum.milp import Milp, Term

_MAX_EXACT_VARIABLES = 4_000
_MAX_RELAXED_VARIABLES = 60_000  # beyond this, HiGHS takes many seconds for its first LP and overruns its time limit
_VARIABLES_PER_TB = 2  # those of `_TbVariables`, in addition to the weights
_SOLVER_TOLERANCE = 1e-6  # HiGHS's default, for feasibility and integrality
_COUNT_TOLERANCE = 1e3 * _SOLVER_TOLERANCE  # for a sum of many binary variables
_REQUIREMENT_SLACK_BITS = 0.5  # a TBS is a whole number of bytes, so this keeps tolerances from deciding feasibility


class Solution(NamedTuple):
    """The result of solving a `WindowProgram`."""

    bound: float  # upper bound on the objective; minus infinity if the program is infeasible
    tb_prbs: np.ndarray | None  # [flow, node]: the best schedule, or None if none was found


class ProgramTooLargeError(Exception):
    """Even the relaxed program has too many variables to be solved in useful time."""


class _TbSize(NamedTuple):
    prb_count: int
    bits: int


class _TbVariables(NamedTuple):
    """The indices of the variables of one possible TB."""

    node: int
    is_used: int
    prb_count: int


class _SlotVariables(NamedTuple):
    """The indices of the variables of one slot, over all flows."""

    node: int
    prb_count: int


def _find_envelope_vertices(sizes: list[_TbSize]) -> list[_TbSize]:
    """Return the vertices of the upper concave envelope of `sizes`, which are sorted by PRB count."""
    vertices: list[_TbSize] = []
    for size in sizes:
        while len(vertices) > 1:
            base, last = vertices[-2:]
            # The slopes from `base`, multiplied by both denominators.
            last_slope = (last.bits - base.bits) * (size.prb_count - base.prb_count)
            new_slope = (size.bits - base.bits) * (last.prb_count - base.prb_count)
            if last_slope > new_slope:
                break
            vertices.pop()
        vertices.append(size)
    return vertices


@cache
def _get_ticks(node: int) -> range:
    return range(get_start_tick(node), get_end_tick(node))


class WindowProgram:
    """The constraints of a grid as an integer program. Each instance serves one call of a `maximize_` method.

    :param state: The grid, with the flows' requirements.
    :param max_useful_bits: A cap on the bits that each flow's TBs count for, which tightens the relaxation.
    :param exact: Whether to build the exact program or the relaxed one. Default: exact if it is small enough.
    :raises ProgramTooLargeError: If `exact` is None and neither program is small enough.
    """

    def __init__(self, state: GridState, max_useful_bits: np.ndarray, exact: bool | None = None) -> None:
        self._state = state
        self._max_useful_bits = max_useful_bits.tolist()
        self._retx_ticks_by_ue: dict[int, set[int]] = defaultdict(set)
        for ue_index, node in get_retransmissions(state)[["ue_index", "node"]].tolist():
            self._retx_ticks_by_ue[ue_index].update(_get_ticks(node))
        self._get_sizes = cache(self._compute_sizes)
        if exact is None:
            exact = self._has_at_most_variables(_MAX_EXACT_VARIABLES, exact=True)
            if not exact and not self._has_at_most_variables(_MAX_RELAXED_VARIABLES, exact=False):
                raise ProgramTooLargeError(f"the relaxed program has more than {_MAX_RELAXED_VARIABLES} variables")
        self.exact = exact
        self._milp = Milp()
        self._tb_variables_by_flow: list[list[_TbVariables]] = [[] for _ in state.flows]
        self._bit_terms_by_flow: list[list[Term]] = [[] for _ in state.flows]
        for flow_index, nodes, sizes in self._iterate_slots(exact):
            for node in nodes:
                self._add_tb(flow_index, node, sizes)
        slots = self._add_row_constraints()
        if state.config["guard_prbs"][0]:
            self._add_guard_constraints(slots)
        if state.config["allows_switching"][0]:
            self._add_one_tb_per_tick_constraints()
        else:
            self._add_one_numerology_constraints()

    def maximize_load_factor(self, max_factor: float, time_limit_s: float, seed: int) -> Solution:
        """Maximise the factor on all demands, among the schedules that meet every flow's current requirement.

        :param max_factor: A known upper bound on the factor.
        :param time_limit_s: The solver's time limit.
        :param seed: The solver's seed.
        """
        # HiGHS's tolerances are absolute, so the objective is the factor as a fraction of `max_factor`.
        factor_fraction = self._milp.add_variable(1, is_integer=False, objective=1)
        constant_one = self._milp.add_variable(1)
        self._milp.add_constraint([(constant_one, 1)], lower=1)
        flows = self._state.flows
        for flow_index in np.flatnonzero(flows["required_bits"]).tolist():
            self._add_requirement(flow_index, constant_one)
            max_bits = flows["demand_bits"][flow_index] * max_factor
            terms = [(variable, bits / max_bits) for variable, bits in self._bit_terms_by_flow[flow_index]]
            self._milp.add_constraint([*terms, (factor_fraction, -1)], lower=0)
        bound, tb_prbs = self._solve_program(time_limit_s, seed)
        return Solution((bound + 2 * _SOLVER_TOLERANCE) * max_factor, tb_prbs)

    def maximize_met_count(self, min_count: int, time_limit_s: float, seed: int) -> Solution:
        """Maximise the number of flows that get their required bits. Flows that require none are not counted.

        :param min_count: The program is infeasible unless this count is reached.
        :param time_limit_s: The solver's time limit.
        :param seed: The solver's seed.
        """
        requiring_flows = np.flatnonzero(self._state.flows["required_bits"]).tolist()
        is_met_by_flow = {
            flow_index: self._milp.add_variable(1, objective=1)
            for flow_index in requiring_flows
            if self._bit_terms_by_flow[flow_index]
        }
        for flow_index, is_met in is_met_by_flow.items():
            self._add_requirement(flow_index, is_met)
        self._milp.add_constraint([(is_met, 1) for is_met in is_met_by_flow.values()], lower=min_count)
        bound, tb_prbs = self._solve_program(time_limit_s, seed)
        return Solution(float(np.floor(bound + _COUNT_TOLERANCE)), tb_prbs)

    def _compute_sizes(self, mcs_entry: int, numerology: int, max_useful_bits: int, exact: bool) -> list[_TbSize]:
        """Return the distinct TB sizes up to the first that carries `max_useful_bits`, or their envelope's vertices."""
        tbs_table = self._state.tbs_tables[mcs_entry]
        max_prbs = min(get_max_tb_prbs(self._state, numerology), compute_tb_prbs(tbs_table, max_useful_bits))
        prb_counts = np.unique(tbs_table["min_prbs"][1 : max_prbs + 1])
        sizes = [
            _TbSize(prb_count, min(tbs_bits, max_useful_bits))
            for prb_count, tbs_bits in zip(prb_counts.tolist(), tbs_table["tbs_bits"][prb_counts].tolist(), strict=True)
        ]
        return sizes if exact else _find_envelope_vertices(sizes)

    def _iterate_slots(self, exact: bool) -> Iterator[tuple[int, list[int], list[_TbSize]]]:
        """Yield, for each flow and feasible numerology, the flow's index, its slots' nodes and their TB sizes."""
        columns = self._state.flows[["ue_index", "mcs_entry", "feasible_numerologies", "deadline_tick"]]
        for flow_index, (ue_index, mcs_entry, numerologies, deadline_tick) in enumerate(columns.tolist()):
            max_useful_bits = self._max_useful_bits[flow_index]
            if not max_useful_bits:
                continue
            for numerology in nr.NUMEROLOGIES:
                if numerologies & (1 << numerology):
                    slot_count = count_slots_before(deadline_tick, numerology)
                    nodes = [get_node(numerology, slot_index) for slot_index in range(slot_count)]
                    nodes = [node for node in nodes if self._retx_ticks_by_ue[ue_index].isdisjoint(_get_ticks(node))]
                    yield flow_index, nodes, self._get_sizes(mcs_entry, numerology, max_useful_bits, exact)

    def _has_at_most_variables(self, max_count: int, exact: bool) -> bool:
        variable_count = 0
        for _, nodes, sizes in self._iterate_slots(exact):
            variable_count += len(nodes) * (len(sizes) + _VARIABLES_PER_TB)
            if variable_count > max_count:
                return False
        return True

    def _add_tb(self, flow_index: int, node: int, sizes: list[_TbSize]) -> None:
        milp = self._milp
        tb = _TbVariables(node=node, is_used=milp.add_variable(1), prb_count=milp.add_variable(sizes[-1].prb_count))
        sizes_by_weight = {milp.add_variable(1, is_integer=self.exact): size for size in sizes}
        weight_terms = [(weight, 1) for weight in sizes_by_weight]
        prb_terms = [(weight, size.prb_count) for weight, size in sizes_by_weight.items()]
        milp.add_constraint([(tb.is_used, -1), *weight_terms], lower=0, upper=0)
        milp.add_constraint([(tb.prb_count, -1), *prb_terms], lower=0, upper=0)
        self._tb_variables_by_flow[flow_index].append(tb)
        self._bit_terms_by_flow[flow_index] += [(weight, size.bits) for weight, size in sizes_by_weight.items()]

    def _iterate_tb_variables(self) -> Iterator[tuple[int, _TbVariables]]:
        """Yield each possible TB with the index of its UE."""
        for ue_index, tb_variables in zip(
            self._state.flows["ue_index"].tolist(), self._tb_variables_by_flow, strict=True
        ):
            for tb in tb_variables:
                yield ue_index, tb

    def _add_row_constraints(self) -> list[_SlotVariables]:
        """Limit the rows that each numerology and the higher ones occupy in each tick, and return the usable slots."""
        prb_terms_by_node = defaultdict(list)
        for _, tb in self._iterate_tb_variables():
            prb_terms_by_node[tb.node].append((tb.prb_count, 1))
        for node, prb_count in get_retransmissions(self._state)[["node", "prb_count"]].tolist():
            retx_prbs = self._milp.add_variable(prb_count)
            self._milp.add_constraint([(retx_prbs, 1)], lower=prb_count)
            prb_terms_by_node[node].append((retx_prbs, 1))
        row_limits = self._state.config["row_limits"][0].tolist()
        slots = []
        row_terms = defaultdict(list)  # by tick and by the limit that applies to them
        for node, prb_terms in prb_terms_by_node.items():
            numerology = get_numerology(node)
            slot_prbs = self._milp.add_variable(row_limits[numerology] >> numerology)
            self._milp.add_constraint([(slot_prbs, -1), *prb_terms], lower=0, upper=0)
            slots.append(_SlotVariables(node, slot_prbs))
            for tick, row_limit in product(_get_ticks(node), set(row_limits[: numerology + 1])):
                row_terms[tick, row_limit].append((slot_prbs, 1 << numerology))
        for (_, row_limit), terms in row_terms.items():
            self._milp.add_constraint(terms, upper=row_limit)
        return slots

    def _add_guard_constraints(self, slots: list[_SlotVariables]) -> None:
        """If a slot is used, then the guard bands of the used slots inside it count against its row limit too."""
        guard_prbs = int(self._state.config["guard_prbs"][0])
        row_limits = self._state.config["row_limits"][0].tolist()
        inner_terms_by_tick: dict[int, list[Term]] = defaultdict(
            list
        )  # the rows of the shorter slots, with guard bands
        for node, slot_prbs in sorted(slots, key=lambda slot: -get_numerology(slot.node)):
            numerology = get_numerology(node)
            is_used = self._milp.add_variable(1)
            self._milp.add_constraint([(slot_prbs, 1), (is_used, -(row_limits[numerology] >> numerology))], upper=0)
            max_guard_rows = sum(guard_prbs << higher for higher in nr.NUMEROLOGIES[numerology + 1 :])
            for tick in _get_ticks(node):
                inner_terms = inner_terms_by_tick[tick]
                terms = [*inner_terms, (slot_prbs, 1 << numerology), (is_used, max_guard_rows)]
                self._milp.add_constraint(terms, upper=row_limits[numerology] + max_guard_rows)
                inner_terms += [(slot_prbs, 1 << numerology), (is_used, guard_prbs << numerology)]

    def _add_one_tb_per_tick_constraints(self) -> None:
        """With numerology switching: a UE receives at most one TB in each tick."""
        terms_by_ue_and_tick = defaultdict(list)
        for ue_index, tb in self._iterate_tb_variables():
            for tick in _get_ticks(tb.node):
                terms_by_ue_and_tick[ue_index, tick].append((tb.is_used, 1))
        for terms in terms_by_ue_and_tick.values():
            self._milp.add_constraint(terms, upper=1)

    def _add_one_numerology_constraints(self) -> None:
        """Without switching: a UE selects one numerology, and receives at most one TB in each of its slots."""
        terms_by_ue_and_node = defaultdict(list)
        for ue_index, tb in self._iterate_tb_variables():
            terms_by_ue_and_node[ue_index, tb.node].append((tb.is_used, 1))
        selectors_by_ue: dict[int, dict[int, int]] = defaultdict(dict)  # a binary variable for each numerology
        for (ue_index, node), terms in terms_by_ue_and_node.items():
            selectors = selectors_by_ue[ue_index]
            numerology = get_numerology(node)
            if numerology not in selectors:
                selectors[numerology] = self._milp.add_variable(1)
            self._milp.add_constraint([(selectors[numerology], -1), *terms], upper=0)
        for selectors in selectors_by_ue.values():
            self._milp.add_constraint([(selector, 1) for selector in selectors.values()], upper=1)

    def _add_requirement(self, flow_index: int, is_met: int) -> None:
        """Require the flow's bits if the binary variable `is_met` is 1.

        The minimum PRBs, ticks and TBs that those bits imply are added as cuts, which tighten the LP relaxation.
        """
        state = self._state
        tb_variables = self._tb_variables_by_flow[flow_index]
        required_bits = int(state.flows["required_bits"][flow_index])
        min_prbs = compute_min_flow_prbs(state, flow_index)
        min_ticks = compute_min_flow_ticks(state, flow_index, int(state.flows["feasible_numerologies"][flow_index]))
        for terms, minimum in (
            (self._bit_terms_by_flow[flow_index], required_bits - _REQUIREMENT_SLACK_BITS),
            ([(tb.prb_count, 1) for tb in tb_variables], min_prbs),
            ([(tb.is_used, len(_get_ticks(tb.node))) for tb in tb_variables], min_ticks),
            ([(tb.is_used, 1) for tb in tb_variables], 1),
        ):
            self._milp.add_constraint([*terms, (is_met, -minimum)], lower=0)

    def _solve_program(self, time_limit_s: float, seed: int) -> Solution:
        bound, values = self._milp.maximize(time_limit_s, seed)
        if values is None:
            return Solution(bound, None)
        tb_prbs = np.zeros_like(self._state.tb_prbs)
        for flow_index, tb_variables in enumerate(self._tb_variables_by_flow):
            for tb in tb_variables:
                tb_prbs[flow_index, tb.node] = round(values[tb.prb_count])
        return Solution(bound, tb_prbs)
