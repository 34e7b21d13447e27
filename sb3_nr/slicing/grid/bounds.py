"""Proven upper bounds on what any schedule achieves, and the bisection that measures a scheduler's headroom.

The headroom is the largest load factor, common to all demands, at which every SLA is met.
"""

import heapq
from collections.abc import Callable

import numpy as np

from sb3_nr._jit.decorators import kernel
from sb3_nr.slicing.grid.admission import (
    Admission,
    admit_flows,
    compute_min_flow_prbs,
    compute_min_flow_ticks,
    create_admission,
)
from sb3_nr.slicing.grid.allocator import reset_grid
from sb3_nr.slicing.grid.slot_tree import get_min_numerology
from sb3_nr.slicing.grid.state import PRB_AREA, GridState
from sb3_nr.slicing.grid.window import Grid

_INITIAL_BOUND_MARGIN = 1.001  # starts the bisection strictly above the load that fills the grid
_MAX_BISECTION_STEPS = 80
_RELATIVE_TOLERANCE = 1e-12


def compute_headroom_bound(grid: Grid) -> float:
    """Return an upper bound on the headroom: the largest load factor at which every flow is admitted.

    :param grid: The grid, whose TBs and requirements are overwritten.
    """
    return _find_max_admitted_factor(grid.state, create_admission(grid.state))


@kernel
def _find_max_admitted_factor(state: GridState, admission: Admission) -> float:
    reset_grid(state, 0.0)  # without a requirement, `max_bits_per_prb` is valid for every load
    demand_prbs = 0.0
    for flow in state.flows:
        demand_prbs += flow.demand_bits / flow.max_bits_per_prb
    config = state.config[0]
    low = 0.0
    high = _INITIAL_BOUND_MARGIN * config.row_count * config.tick_count / PRB_AREA / demand_prbs
    for _ in range(_MAX_BISECTION_STEPS):
        reset_grid(state, (low + high) / 2)
        # Requirements are integers, so an interval of factors has the same outcome. Skipping it makes the result exact.
        interval_start = 0.0
        interval_end = np.inf
        for flow in state.flows:
            if flow.demand_bits:
                interval_start = max(interval_start, (flow.required_bits - 1) / flow.demand_bits)
                interval_end = min(interval_end, flow.required_bits / flow.demand_bits)
        if admit_flows(state, admission) == 0:
            low = interval_end
        else:
            high = interval_start
        if high <= low * (1 + _RELATIVE_TOLERANCE):
            break
    return max(low, high)


def is_admissible(grid: Grid) -> bool:
    """Return whether every flow is admitted. False proves that no schedule meets every SLA.

    :param grid: The grid.
    """
    return admit_flows(grid.state, create_admission(grid.state)) == 0


def compute_met_count_bound(grid: Grid) -> int:
    """Return an upper bound on the number of met SLAs.

    It is the largest number of flows whose minimum PRBs fit before their deadlines, by the Moore-Hodgson algorithm.

    :param grid: The grid.
    """
    state = grid.state
    flows = state.flows
    min_numerology = get_min_numerology(int(np.bitwise_or.reduce(flows["feasible_numerologies"])))
    row_count = state.config["row_limits"][0, min_numerology]
    selected_prbs: list[int] = []  # a max-heap
    total_prbs = 0
    for flow_index in np.argsort(flows["deadline_tick"]).tolist():
        deadline_tick = flows["deadline_tick"][flow_index]
        prb_count = 0
        if flows["required_bits"][flow_index]:
            numerologies = int(flows["feasible_numerologies"][flow_index])
            if compute_min_flow_ticks(state, flow_index, numerologies) > deadline_tick:
                continue
            prb_count = compute_min_flow_prbs(state, flow_index)
        heapq.heappush_max(selected_prbs, prb_count)
        total_prbs += prb_count
        if PRB_AREA * total_prbs > row_count * deadline_tick:
            total_prbs -= heapq.heappop_max(selected_prbs)
    return len(selected_prbs)


def bisect_load_factor(meets_all_slas: Callable[[float], bool], low: float, high: float, step_count: int) -> float:
    """Find the largest load factor that passes a test, by bisection.

    :param meets_all_slas: The test, which takes a load factor.
    :param low: The lower end of the interval, which is not tested.
    :param high: The upper end, which is tested first.
    :param step_count: The number of bisection steps.
    :return: The last factor that passed, or `low` if none did.
    """
    if meets_all_slas(high):
        return high
    for _ in range(step_count):
        middle = (low + high) / 2
        if meets_all_slas(middle):
            low = middle
        else:
            high = middle
    return low


def compute_covered_factor(bits: np.ndarray, demand_bits: np.ndarray) -> float:
    """Return the largest load factor at which `bits` cover every flow's demand, or infinity if there is no demand.

    :param bits: One value per flow.
    :param demand_bits: Each flow's demand at a load factor of 1.
    """
    has_demand = demand_bits > 0
    return float((bits[has_demand] / demand_bits[has_demand]).min(initial=np.inf))
