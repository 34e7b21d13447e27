"""The slicing paper's Markov decision process (its section III), compiled. `NRSliceEnv` has the specification.

A column is a slot of the scenario's highest numerology. The frequency boundary is the number of rows, in each column,
that are allocated or lie unusable below an allocation.
"""

from typing import Any

import numpy as np
from numba.extending import register_jitable

from sb3_nr._jit.arithmetic import ceil_div
from sb3_nr._jit.decorators import inline_kernel, kernel
from sb3_nr._jit.records import Flag, Float32, Record, RecordArray, copy_records
from sb3_nr.nr import MAX_PRBS
from sb3_nr.scenario.schema import TICKS_PER_MS
from sb3_nr.scenario.ues import MAX_FLOWS
from sb3_nr.slicing.grid.allocator import get_available_prbs, reserve_rows, reset_grid, resize_tb
from sb3_nr.slicing.grid.edf_order import compute_edf_order
from sb3_nr.slicing.grid.schedule import Schedule
from sb3_nr.slicing.grid.scores import compute_latency_ratio, compute_throughput_ratio, count_met_slas
from sb3_nr.slicing.grid.slot_tree import (
    MAX_NUMEROLOGY,
    NUMEROLOGY_COUNT,
    count_slots_before,
    get_max_numerology,
    get_min_numerology,
    get_node,
    get_start_tick,
)
from sb3_nr.slicing.grid.stacking import ALLOCATION_FIELDS, stack_transport_blocks
from sb3_nr.slicing.grid.state import GridState
from sb3_nr.slicing.grid.tbs_tables import compute_tb_prbs
from sb3_nr.slicing.grid.window import Grid

SIZE_FRACTION_COUNT = 3  # without `max_prbs`, an action asks for all, half or a quarter of the missing bits
MAX_THROUGHPUT_RATIO = 2.0  # the paper's O_thg_max

# The status of an episode.
RUNNING = 0
ALL_SLAS_MET = 1
SLAS_MISSED = 2  # no feasible action remains, and at least one SLA is missed


class MdpState(Record):
    """The options of an episode, and its current flow."""

    numerologies: int  # bit mask of the scenario's
    numerology_count: int
    size_count: int  # the sizes among which an action chooses
    has_absolute_sizes: Flag  # a size is a PRB count up to the paper's N_max, and not a fraction of the missing bits
    masks_late_slots: Flag
    scales_observation: Flag
    is_packed: Flag
    order_index: int  # of the current flow in the flow order
    flow_index: int  # the current flow


class _SlaObservation(Record):
    """The last entries of an observation, with the paper's symbols."""

    throughput_ratio: Float32  # O_thg
    latency_ratio: Float32  # O_lat
    throughput_met_count: Float32  # N_thg
    latency_met_count: Float32  # N_lat
    min_throughput_ratio: Float32  # Min_thg


_SLA_OBSERVATION_DTYPE = _SlaObservation.dtype
_SLA_OBSERVATION_SIZE = len(_SlaObservation.__annotations__)


@inline_kernel
def _fill_action_mask(state: GridState, mdp: MdpState, flow_index: int, mask: np.ndarray) -> bool:
    """Set the flow's feasible actions in the zeroed `mask`, and return whether there are any."""
    end_tick = state.flows[flow_index].deadline_tick if mdp.masks_late_slots else state.config[0].tick_count
    max_numerology = get_max_numerology(mdp.numerologies)
    numerology_index = 0
    has_action = False
    for numerology in range(NUMEROLOGY_COUNT):
        if not mdp.numerologies & (1 << numerology):
            continue
        for slot_index in range(count_slots_before(end_tick, numerology)):
            available_prbs = get_available_prbs(state, flow_index, get_node(numerology, slot_index))
            if available_prbs:
                column = slot_index << (max_numerology - numerology)
                first_action = (column * mdp.numerology_count + numerology_index) * mdp.size_count
                action_count = min(available_prbs, mdp.size_count) if mdp.has_absolute_sizes else mdp.size_count
                for action in range(first_action, first_action + action_count):
                    mask[action] = 1
                has_action = True
        numerology_index += 1
    return has_action


@inline_kernel
def _fill_observation(state: GridState, mdp: MdpState, observation: np.ndarray) -> None:
    config = state.config[0]
    flow = state.flows[mdp.flow_index]
    is_scaled = mdp.scales_observation
    max_numerology = get_max_numerology(mdp.numerologies)
    column_count = count_slots_before(config.tick_count, max_numerology)
    for column in range(column_count):
        boundary_rows = config.row_count - state.slots[get_node(max_numerology, column)].free_rows
        observation[column] = boundary_rows / config.row_count if is_scaled else boundary_rows
        observation[column_count + column] = 0 if is_scaled else -1  # the UE is idle

    throughput_met_count = 0
    latency_met_count = 0
    min_throughput_ratio = MAX_THROUGHPUT_RATIO
    for other_index in range(len(state.flows)):
        other = state.flows[other_index]
        if other_index != mdp.flow_index:
            if other.allocated_bits >= other.required_bits:
                throughput_met_count += 1
            if other.prb_count > 0 and other.late_prb_count == 0:
                latency_met_count += 1
            min_throughput_ratio = min(min_throughput_ratio, compute_throughput_ratio(other))
        if other.ue_index != flow.ue_index or other.prb_count == 0:
            continue
        for numerology in range(max_numerology + 1):
            width = 1 << (max_numerology - numerology)
            for slot_index in range(count_slots_before(config.tick_count, numerology)):
                if state.tb_prbs[other_index, get_node(numerology, slot_index)]:
                    value = (numerology + 1) / (max_numerology + 1) if is_scaled else numerology
                    for column in range(slot_index * width, (slot_index + 1) * width):
                        observation[column_count + column] = value

    count_scale = max(1, len(state.flows) - 1) if is_scaled else 1
    ratio_scale = MAX_THROUGHPUT_RATIO if is_scaled else 1.0
    sla: _SlaObservation = observation[2 * column_count :].view(_SLA_OBSERVATION_DTYPE)[0]
    sla.throughput_ratio = min(compute_throughput_ratio(flow), MAX_THROUGHPUT_RATIO) / ratio_scale
    sla.latency_ratio = compute_latency_ratio(flow)
    sla.throughput_met_count = throughput_met_count / count_scale
    sla.latency_met_count = latency_met_count / count_scale
    sla.min_throughput_ratio = min_throughput_ratio / ratio_scale


@kernel
def _select_next_flow(
    state: GridState, mdps: RecordArray[MdpState], flow_order: np.ndarray, observation: np.ndarray, mask: np.ndarray
) -> int:
    """Select the next flow that has missing bits and a feasible action, fill the outputs, and return the status."""
    mdp = mdps[0]
    flow_count = len(state.flows)
    first_offset = 0 if mdp.is_packed else 1  # when packed, the current flow continues until it has its bits
    status = SLAS_MISSED
    for offset in range(first_offset, flow_count + 1):
        order_index = (mdp.order_index + offset) % flow_count
        flow_index = flow_order[order_index]
        flow = state.flows[flow_index]
        is_in_range = state.tbs_tables[flow.mcs_entry, MAX_PRBS].tbs_bits > 0
        if flow.allocated_bits < flow.required_bits and is_in_range and _fill_action_mask(state, mdp, flow_index, mask):
            mdp.order_index = order_index
            mdp.flow_index = flow_index
            status = RUNNING
            break
    _fill_observation(state, mdp, observation)
    if status != RUNNING and count_met_slas(state.flows) == flow_count:
        return ALL_SLAS_MET
    return status


@kernel
def reset_episode(
    state: GridState, mdps: RecordArray[MdpState], flow_order: np.ndarray, observation: np.ndarray, mask: np.ndarray
) -> None:
    """Empty the grid, and select the first flow.

    :param state: The grid.
    :param mdps: The episode's one record.
    :param flow_order: The flow indices, in the order in which flows are selected.
    :param observation: Receives the observation.
    :param mask: A zeroed array, which receives the action mask.
    """
    reset_grid(state, 1.0)
    mdps[0].order_index = 0 if mdps[0].is_packed else len(state.flows) - 1
    _select_next_flow(state, mdps, flow_order, observation, mask)


@kernel
def apply_action(
    state: GridState,
    mdps: RecordArray[MdpState],
    flow_order: np.ndarray,
    action: int,
    observation: np.ndarray,
    mask: np.ndarray,
) -> tuple[int, float, tuple[int, ...]]:
    """Allocate one rectangle to the current flow, and select the next flow.

    :param state: The grid.
    :param mdps: The episode's one record.
    :param flow_order: The flow indices, in the order in which flows are selected.
    :param action: A feasible action.
    :param observation: Receives the next observation.
    :param mask: A zeroed array, which receives the next action mask.
    :return: The episode's status, the increase in the flow's O_thg, and the rectangle as ALLOCATION_FIELDS.
    """
    mdp = mdps[0]
    flow_index = mdp.flow_index
    flow = state.flows[flow_index]
    size_index = action % mdp.size_count
    numerology_index = action // mdp.size_count % mdp.numerology_count
    column = action // (mdp.numerology_count * mdp.size_count)
    numerologies = mdp.numerologies
    for _ in range(numerology_index):
        numerologies &= numerologies - 1  # clears the lowest bit
    numerology = get_min_numerology(numerologies)
    slot_index = column >> (get_max_numerology(mdp.numerologies) - numerology)
    node = get_node(numerology, slot_index)

    current_prbs = state.tb_prbs[flow_index, node]
    if mdp.has_absolute_sizes:
        added_prbs = size_index + 1
    else:
        requested_bits = ceil_div(flow.required_bits - flow.allocated_bits, 1 << size_index)
        tbs_table = state.tbs_tables[flow.mcs_entry]
        requested_prbs = compute_tb_prbs(tbs_table, tbs_table[current_prbs].tbs_bits + requested_bits) - current_prbs
        added_prbs = min(requested_prbs, get_available_prbs(state, flow_index, node))

    first_row = state.config[0].row_count - state.slots[node].free_rows
    old_ratio = min(compute_throughput_ratio(flow), MAX_THROUGHPUT_RATIO)
    resize_tb(state, flow_index, node, current_prbs + added_prbs)
    if not mdp.is_packed:
        # The rectangle starts at the maximum of the boundary over its slot, and the free rows below it become unusable.
        for tick in range(get_start_tick(node), get_start_tick(node) + (TICKS_PER_MS >> numerology)):
            leaf_node = get_node(MAX_NUMEROLOGY, tick)
            unusable_rows = state.slots[leaf_node].free_rows - state.slots[node].free_rows
            if unusable_rows:
                reserve_rows(state, leaf_node, unusable_rows)
    ratio_gain = min(compute_throughput_ratio(flow), MAX_THROUGHPUT_RATIO) - old_ratio
    rectangle = (int(flow.ue_index), int(flow.slice_index), numerology, slot_index, first_row, added_prbs)
    return _select_next_flow(state, mdps, flow_order, observation, mask), ratio_gain, rectangle


@register_jitable(_nrt=False, forceinline=True)
def compute_crowding(rectangle: tuple[int, ...], row_count: int, max_numerology: int) -> float:
    """Return the fraction of the rows that lie below a rectangle, plus log2 of its length in columns.

    :param rectangle: The rectangle, as `apply_action` returns it.
    :param row_count: The rows of the grid.
    :param max_numerology: The scenario's highest numerology.
    """
    _, _, numerology, _, first_row, _ = rectangle
    return first_row / row_count + max_numerology - numerology


def infer_grid_size(observation_size: int, action_count: int, max_prbs: int | None = None) -> tuple[int, int]:
    """Infer the size of a grid from its env's spaces.

    :param observation_size: The length of the observation's `state`.
    :param action_count: The length of the action mask.
    :param max_prbs: The env's `max_prbs`.
    :return: The column count and the numerology count.
    """
    column_count = (observation_size - _SLA_OBSERVATION_SIZE) // 2
    size_count = max_prbs or SIZE_FRACTION_COUNT
    return column_count, action_count // max(column_count, 1) // size_count


def get_process_options(observation_space: Any) -> dict[str, Any] | None:
    """Return the options of `PaperEpisode` that `NRSliceEnv` stores in its observation space, or None for another env.

    :param observation_space: The observation space of an env or a model.
    """
    state_space = getattr(observation_space, "spaces", {}).get("state")
    return getattr(state_space, "process_options", None)


class PaperEpisode:
    """The decision process on one grid. Each observation and each mask is a new array.

    The options after `grid` are those of `NRSliceEnv`, and saved models store them by these names.

    :param grid: The grid to allocate.
    :param mask_late_slots: Whether slots that end after the flow's deadline are masked.
    :param max_prbs: The paper's N_max, or None for sizes that are fractions of the flow's missing bits.
    :param scale_observation: Whether observations are scaled to [0, 1].
    :param urgent_first: Whether flows are ordered by deadline, and not as in the scenario.
    :param packed: Whether flows are served to completion in EDF order, and rectangles are stacked without gaps.
    """

    def __init__(
        self,
        grid: Grid,
        mask_late_slots: bool,
        max_prbs: int | None,
        scale_observation: bool,
        urgent_first: bool,
        packed: bool = False,
    ) -> None:
        scenario = grid.scenario
        numerology_count = len(scenario.allowed_numerologies)
        size_count = max_prbs or SIZE_FRACTION_COUNT
        self._grid = grid
        self._is_scaled = scale_observation
        self._is_packed = packed
        self._observation_size = 2 * scenario.column_count + _SLA_OBSERVATION_SIZE
        self._action_count = scenario.column_count * numerology_count * size_count
        self.mdps = MdpState.zeros(
            1,
            numerologies=sum(1 << numerology for numerology in scenario.allowed_numerologies),
            numerology_count=numerology_count,
            size_count=size_count,
            has_absolute_sizes=bool(max_prbs),
            masks_late_slots=mask_late_slots,
            scales_observation=scale_observation,
            is_packed=packed,
        )
        if packed:
            self.flow_order = compute_edf_order(grid.state)
        elif urgent_first:
            self.flow_order = np.argsort(grid.state.flows["deadline_tick"], kind="stable")
        else:
            self.flow_order = np.arange(len(grid.flows))
        self.state = grid.state
        self.rectangles: list[tuple[int, ...]] = []  # one for each step, as ALLOCATION_FIELDS

    def get_observation_bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the lower and the upper bound of each observation entry."""
        if self._is_scaled:
            return np.zeros(self._observation_size, np.float32), np.ones(self._observation_size, np.float32)
        scenario = self._grid.scenario
        # Counts are bounded by MAX_FLOWS, so that one model fits every scenario with the same grid.
        bounds = [
            *[(0, scenario.frequency_unit_count)] * scenario.column_count,  # F
            *[(-1, scenario.allowed_numerologies[-1])] * scenario.column_count,  # T
            (0, MAX_THROUGHPUT_RATIO),  # O_thg
            (0, 1),  # O_lat
            (0, MAX_FLOWS),  # N_thg
            (0, MAX_FLOWS),  # N_lat
            (0, MAX_THROUGHPUT_RATIO),  # Min_thg
        ]
        low, high = np.array(bounds, np.float32).T.copy()
        return low, high

    def reset(self) -> tuple[np.ndarray, np.ndarray]:
        """Empty the grid, and return the first observation and action mask."""
        observation = np.empty(self._observation_size, np.float32)
        mask = np.zeros(self._action_count, np.int8)
        self.rectangles = []
        reset_episode(self.state, self.mdps, self.flow_order, observation, mask)
        return observation, mask

    def step(self, action: int) -> tuple[np.ndarray, np.ndarray, int, float]:
        """Allocate one rectangle.

        :param action: A feasible action.
        :return: The observation, the action mask, the episode's status, and the increase in the flow's O_thg.
        """
        observation = np.empty(self._observation_size, np.float32)
        mask = np.zeros(self._action_count, np.int8)
        status, ratio_gain, rectangle = apply_action(self.state, self.mdps, self.flow_order, action, observation, mask)
        self.rectangles.append(rectangle)
        return observation, mask, status, ratio_gain

    def compute_last_crowding(self) -> float:
        """Return `compute_crowding` of the last rectangle."""
        scenario = self._grid.scenario
        return compute_crowding(self.rectangles[-1], scenario.frequency_unit_count, scenario.allowed_numerologies[-1])

    def build_schedule(self) -> Schedule:
        """Return the allocations so far, without leftover PRBs."""
        if self._is_packed or self._grid.scenario.grant_settings.guard_prbs:  # the boundary has no guard bands
            rectangles = stack_transport_blocks(self.state)
        else:
            rectangles = np.array(self.rectangles, np.int64).reshape(-1, len(ALLOCATION_FIELDS))
        return Schedule(self._grid.scenario, copy_records(self.state.flows), rectangles)
