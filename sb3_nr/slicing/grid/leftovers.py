"""Allocation of the PRBs that a scheduler leaves unused, by water-filling on the flows' throughput ratios."""

from typing import NamedTuple

import numpy as np

from sb3_nr._jit.decorators import inline_kernel, kernel
from sb3_nr._jit.records import Record, RecordArray
from sb3_nr._jit.sorting import sort_indices
from sb3_nr.slicing.grid.allocator import allocate_best_tb
from sb3_nr.slicing.grid.slot_tree import MAX_NUMEROLOGY, NODES_PER_MS, NODES_PER_TICK, ROOT_INDEX, get_node
from sb3_nr.slicing.grid.stacking import stack_transport_blocks
from sb3_nr.slicing.grid.state import PRB_AREA, GridState

_MAX_ROUNDS = 24  # with a finite water level; one more round allocates whatever is left
_WATER_LEVEL_ITERATIONS = 3
_MAX_FULL_STEP_RATIO = 1.5  # a water level beyond this multiple of the lowest ratio is approached by halves
_OVERSHOOT_PER_ROUND = 0.004  # relative; raises the level in later rounds, so that the last PRBs are allocated


class _DeadlineLoad(Record):
    """The flows that share one deadline, in PRBs at their maximum efficiency."""

    allocated_prbs: float
    required_prbs: float


class LeftoverBuffers(NamedTuple):
    """The scratch space of `allocate_leftovers`."""

    flow_indices: np.ndarray  # the active flows
    ratios: np.ndarray  # [flow]: its throughput ratio
    deadline_loads: RecordArray[_DeadlineLoad]  # [tick]


def finalize_grid(state: GridState) -> np.ndarray:
    """Allocate the leftover PRBs, and stack the TBs.

    :param state: The grid, after the scheduler has returned.
    :return: The rectangles, as from `stack_transport_blocks`.
    """
    return stack_transport_blocks(state, allocate_leftovers(state, create_leftover_buffers(state)))


def create_leftover_buffers(state: GridState) -> LeftoverBuffers:
    """Create the scratch space of `allocate_leftovers`.

    :param state: Any grid of the scenario.
    """
    return LeftoverBuffers(
        flow_indices=np.empty(len(state.flows), np.int64),
        ratios=np.empty(len(state.flows)),
        deadline_loads=_DeadlineLoad.zeros(len(state.slots) // NODES_PER_TICK),
    )


@inline_kernel
def _compute_water_level(
    state: GridState, active_flows: np.ndarray, ratios: np.ndarray, deadline_loads: RecordArray[_DeadlineLoad]
) -> float:
    """Return the throughput ratio to which the free PRBs before each deadline can raise the lowest active flows."""
    water_level = np.inf
    for _ in range(_WATER_LEVEL_ITERATIONS):  # excluding the flows above the level lowers it
        for load in deadline_loads:
            load.allocated_prbs = 0.0
            load.required_prbs = 0.0
        for flow_index in active_flows:
            flow = state.flows[flow_index]
            if ratios[flow_index] <= water_level:
                load = deadline_loads[flow.deadline_tick - 1]
                load.allocated_prbs += flow.allocated_bits / flow.max_bits_per_prb
                load.required_prbs += flow.required_bits / flow.max_bits_per_prb
        usable_prbs = 0.0
        required_prbs = 0.0
        for tick in range(state.config[0].tick_count):
            load = deadline_loads[tick]
            usable_prbs += load.allocated_prbs + state.slots[get_node(MAX_NUMEROLOGY, tick)].free_rows / PRB_AREA
            required_prbs += load.required_prbs
            if load.required_prbs:
                water_level = min(water_level, usable_prbs / required_prbs)
    return water_level


@inline_kernel
def _has_free_prb_area(state: GridState) -> bool:
    free_area = 0
    for root_node in range(ROOT_INDEX, len(state.slots), NODES_PER_MS):
        free_area += state.slots[root_node].free_area
    return free_area >= PRB_AREA


@kernel
def allocate_leftovers(state: GridState, buffers: LeftoverBuffers) -> int:
    """Raise the lowest throughput ratios to a common level, and return the TB count.

    A flow that cannot reach the level, or has no more data, becomes inactive, and the next round raises the others.

    :param state: The grid, after the scheduler has returned.
    :param buffers: Scratch space.
    """
    flow_indices, ratios, deadline_loads = buffers
    active_count = 0
    for flow_index in range(len(state.flows)):
        flow = state.flows[flow_index]
        if flow.feasible_numerologies and flow.required_bits > 0 and flow.allocated_bits < flow.queue_bits:
            flow_indices[active_count] = flow_index
            active_count += 1

    for round_index in range(_MAX_ROUNDS + 1):
        if active_count == 0 or not _has_free_prb_area(state):
            break
        active_flows = flow_indices[:active_count]
        for flow_index in active_flows:
            ratios[flow_index] = state.flows[flow_index].allocated_bits / state.flows[flow_index].required_bits
        sort_indices(active_flows, ratios)
        water_level = _compute_water_level(state, active_flows, ratios, deadline_loads)
        min_ratio = ratios[active_flows[0]]
        if round_index == _MAX_ROUNDS:
            water_level = np.inf
        elif water_level > _MAX_FULL_STEP_RATIO * max(min_ratio, 1.0):
            # In one large step, the first flows could take the only slots that later flows can use.
            water_level = (water_level + max(min_ratio, 1.0)) / 2
        else:
            water_level = max(water_level, min_ratio) * (1 + _OVERSHOOT_PER_ROUND * round_index)

        active_count = 0
        for flow_index in active_flows:
            flow = state.flows[flow_index]
            target_bits = int(min(water_level * flow.required_bits + 1, flow.queue_bits))
            while flow.allocated_bits < target_bits:
                if not allocate_best_tb(state, flow_index, target_bits):
                    break
            if target_bits <= flow.allocated_bits < flow.queue_bits:
                flow_indices[active_count] = flow_index
                active_count += 1

    tb_count = 0
    for prb_count in state.tb_prbs.flat:
        if prb_count:
            tb_count += 1
    return tb_count
