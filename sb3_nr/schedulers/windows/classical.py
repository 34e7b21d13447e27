"""The classical window schedulers. Each function has its scheduler's name, and uses only slots before a deadline."""

from collections.abc import Callable

import numpy as np

from sb3_nr._jit.bound_kernel import BoundKernel
from sb3_nr._jit.decorators import inline_kernel, kernel
from sb3_nr.slicing.grid import Grid
from sb3_nr.slicing.grid.allocator import allocate_best_tb, get_available_prbs, resize_tb
from sb3_nr.slicing.grid.edf_order import sort_by_deadline
from sb3_nr.slicing.grid.slot_tree import MAX_NUMEROLOGY, NO_NODE, count_slots_before, get_node
from sb3_nr.slicing.grid.state import GridState
from sb3_nr.slicing.grid.tbs_tables import compute_tb_prbs


def _allocate_in_rounds(grid: Grid, allocate_once: Callable[[int], bool]) -> None:
    """Call `allocate_once` for each flow with missing bits, in rounds. A flow for which it returns False drops out."""
    # In deadline order, since a UE's broadband flow could otherwise take the only slot of its low-latency flow.
    active_flows = sorted(grid.flows, key=lambda flow_index: grid.scenario.flows[flow_index].latency_ms)
    while active_flows:
        served_flows = []
        for flow_index in active_flows:
            if grid.missing_bits(flow_index) and allocate_once(flow_index):
                served_flows.append(flow_index)
        active_flows = served_flows


def random(grid: Grid) -> None:
    """Allocate to each flow in turn a random slot, and in it a random PRB count up to what the flow requires.

    :param grid: An empty grid.
    """

    def allocate_once(flow_index: int) -> bool:
        options = grid.options(flow_index)
        if not options:
            return False
        numerology, slot, available_prbs = options[grid.rng.integers(len(options))]
        max_prbs = min(available_prbs, grid.prbs_to_finish(flow_index, numerology, slot))
        grid.place(flow_index, numerology, slot, int(grid.rng.integers(max_prbs)) + 1)
        return True

    _allocate_in_rounds(grid, allocate_once)


def round_robin(grid: Grid) -> None:
    """Allocate to each flow in turn the transport block that brings it closest to its required bits.

    :param grid: An empty grid.
    """
    required_bits = grid.state.flows["required_bits"].tolist()
    _allocate_in_rounds(grid, lambda flow_index: allocate_best_tb(grid.state, flow_index, required_bits[flow_index]))


def edf(grid: Grid) -> None:
    """Serve each flow to completion, earliest deadline first, always in the emptiest of its shortest slots.

    Short slots leave the UE time for its other slices, and an evenly filled grid leaves rows for UEs with long slots.

    :param grid: An empty grid.
    """
    flow_count = len(grid.state.flows)
    _BOUND_ALLOCATE_EDF.call(grid.state, np.empty(flow_count, np.int64), np.empty(flow_count))


@kernel
def _allocate_edf(state: GridState, flow_order: np.ndarray, sort_keys: np.ndarray) -> None:
    sort_by_deadline(state, flow_order, sort_keys)
    for flow_index in flow_order:
        flow = state.flows[flow_index]
        tbs_table = state.tbs_tables[flow.mcs_entry]
        while flow.allocated_bits < flow.required_bits:
            node, available_prbs = _find_emptiest_shortest_slot(state, flow_index)
            if available_prbs == 0:
                break
            current_prbs = state.tb_prbs[flow_index, node]
            required_bits = flow.required_bits - flow.allocated_bits + tbs_table[current_prbs].tbs_bits
            prb_count = min(current_prbs + available_prbs, compute_tb_prbs(tbs_table, required_bits))
            resize_tb(state, flow_index, node, prb_count)


@inline_kernel
def _find_emptiest_shortest_slot(state: GridState, flow_index: int) -> tuple[int, int]:
    """Return the node and the available PRBs of the first such slot before a flow's deadline, or 0 PRBs."""
    best_node = NO_NODE
    max_prbs = 0
    for numerology in range(MAX_NUMEROLOGY, -1, -1):
        for slot_index in range(count_slots_before(state.flows[flow_index].deadline_tick, numerology)):
            available_prbs = get_available_prbs(state, flow_index, get_node(numerology, slot_index))
            if available_prbs > max_prbs:
                best_node = get_node(numerology, slot_index)
                max_prbs = available_prbs
        if max_prbs:
            break
    return best_node, max_prbs


_BOUND_ALLOCATE_EDF = BoundKernel(_allocate_edf)
