"""The minimum long-run mean delay of a cell with two UEs, by relative value iteration.

The state space is truncated in two ways. A delay counts as at most 2 steps, so the two queue lengths are the whole
state, and queued bits beyond a cutoff are discarded at no cost. Both favour the scheduler, so the result is a lower
bound for the true cell. Running the resulting policy in the true cell gives an upper bound. The two bounds meet if long
delays are rare.
"""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from sb3_nr._jit.decorators import inline_kernel, vectorized_kernel
from sb3_nr._utils.errors import InputError
from sb3_nr.cell.delay.model import DelayCell, Distribution

_MAX_DELAY_STEPS = 2  # The truncated delay, of a queue that still holds bits from an earlier step.
_CUTOFF_PER_MEAN_ARRIVAL = 1.5  # The queue cutoff, as a multiple of the larger mean arrival.
_MIN_CUTOFF_BITS = 2
_ARRIVAL_TAIL_PROBABILITY = 1e-6  # Arrivals are clipped at the quantile that leaves this tail.
_CONVERGENCE_TOLERANCE_STEPS = 1e-4
_MAX_SWEEPS = 200

# A cell is rejected if it exceeds these limits on memory and time.
_MAX_TABLE_ENTRIES = 20_000_000
_MAX_OPERATIONS_PER_SWEEP = 2e10
_OPERATIONS_PER_COST_ENTRY = 50  # Building a cost in NumPy, relative to one comparison in the kernel.

_LARGE_COST = 1e30  # Above every cost, and finite in float32.


@dataclass(frozen=True)
class Optimum:
    """The result of value iteration.

    :param lower_bound: A lower bound on the long-run mean delay of any scheduler, in steps.
    :param values: The relative value function, indexed by the two queue lengths in bits after a step.
    """

    lower_bound: float
    values: np.ndarray

    def estimate_future_delay(self, queue_bits: np.ndarray) -> np.ndarray:
        """Return the future delay that queues cause, relative to empty queues.

        Beyond the cutoff, the value function is extrapolated with its mean slope.

        :param queue_bits: The two queue lengths, with shape (..., 2).
        """
        cutoff_bits = len(self.values) - 1
        clipped_bits = np.minimum(queue_bits, cutoff_bits)
        excess_bits = np.einsum("...u->...", queue_bits - clipped_bits)
        delay_per_bit = self.values[-1, -1] / (2 * cutoff_bits)
        return self.values[clipped_bits[..., 0], clipped_bits[..., 1]] + delay_per_bit * excess_bits


class _Allocations(NamedTuple):
    """The Pareto-optimal divisions of the RBs between the two UEs, for each channel state."""

    capacity_bits: np.ndarray  # By (allocation, UE). Each distinct pair of capacities appears once.
    indices: np.ndarray  # Rows of `capacity_bits`, concatenated over the channel states.
    offsets: np.ndarray  # Channel state `i` has the allocations `indices[offsets[i] : offsets[i + 1]]`.
    channel_probabilities: np.ndarray


class _Transitions(NamedTuple):
    """One UE's queue dynamics in the truncated model."""

    next_queue_bits: np.ndarray  # By (queue bits, capacity bits, arrival index).
    delay_steps: np.ndarray  # By the same indices.
    arrival_probabilities: np.ndarray


def _check_problem_size(quantity: str, size: float, limit: float) -> None:
    if size > limit:
        raise InputError(
            f"this cell has too many states for value iteration ({size:.3g} {quantity}, limit {limit:.3g}): use "
            "best-next-step, or give arrivals and capacities in larger units"
        )


def _compute_capacity_fronts(cell: DelayCell) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct Pareto fronts of the two UEs' capacities in one step, and the probability of each.

    `fronts[channel_state, bits]` is the maximum capacity of UE 1 if UE 0 gets at least `bits`. It is negative if UE 0
    cannot get that many.
    """
    ue0_capacity, ue1_capacity = cell.capacities
    front_length = cell.n_blocks * int(ue0_capacity.values.max()) + 1
    infeasible = -1 - cell.n_blocks * int(ue1_capacity.values.max())  # Stays negative if every RB is added to it.
    fronts = np.full((1, front_length), infeasible)
    fronts[0, 0] = 0
    probabilities: np.ndarray = np.ones(1)
    for _ in range(cell.n_blocks):
        entry_count = fronts.size * len(ue0_capacity.values) * len(ue1_capacity.values)
        _check_problem_size("table entries", entry_count, _MAX_TABLE_ENTRIES)
        # Add one RB, with every combination of its two capacities, and allocate it to whichever UE extends the front.
        fronts_if_ue0 = fronts[:, np.maximum(np.arange(front_length) - ue0_capacity.values[:, None], 0)]
        fronts_if_ue1 = fronts[:, None, :] + ue1_capacity.values[:, None]
        extended_fronts = np.maximum(fronts_if_ue0[:, :, None], fronts_if_ue1[:, None]).reshape(-1, front_length)
        extended_fronts[extended_fronts < 0] = infeasible
        fronts, inverse_indices = np.unique(extended_fronts, axis=0, return_inverse=True)
        weights = probabilities[:, None, None] * ue0_capacity.probabilities[:, None] * ue1_capacity.probabilities
        probabilities = np.bincount(inverse_indices.ravel(), weights.ravel())
    return fronts, probabilities


def _find_pareto_allocations(cell: DelayCell) -> _Allocations:
    fronts, channel_probabilities = _compute_capacity_fronts(cell)
    # Only a front's corners are Pareto-optimal. Elsewhere, UE 0 could get one more bit at no cost to UE 1.
    fronts_at_next_bit = np.pad(fronts[:, 1:], ((0, 0), (0, 1)), constant_values=-1)
    channel_states, ue0_bits = np.nonzero((fronts >= 0) & (fronts > fronts_at_next_bit))
    corners = np.stack([ue0_bits, fronts[channel_states, ue0_bits]], axis=1)
    capacity_bits, indices = np.unique(corners, axis=0, return_inverse=True)
    return _Allocations(
        capacity_bits=capacity_bits,
        indices=indices.ravel().astype(np.uint64),  # Unsigned indices let the compiler vectorise.
        offsets=np.searchsorted(channel_states, np.arange(len(fronts) + 1)),
        channel_probabilities=channel_probabilities,
    )


def _build_transitions(
    arrivals: Distribution, max_capacity_bits: int, cutoff_bits: int, max_queue_bits: int
) -> _Transitions:
    # Clipping the largest arrivals favours the scheduler, so the result remains a lower bound.
    max_arrival_bits = arrivals.compute_quantiles(np.array(1 - _ARRIVAL_TAIL_PROBABILITY))
    arrival_bits, inverse_indices = np.unique(np.minimum(arrivals.values, max_arrival_bits), return_inverse=True)
    entry_count = (cutoff_bits + 1) * (max_capacity_bits + 1) * len(arrival_bits)
    _check_problem_size("table entries", entry_count, _MAX_TABLE_ENTRIES)
    queue_bits = np.arange(cutoff_bits + 1)[:, None, None]
    capacity_bits = np.arange(max_capacity_bits + 1)[:, None]
    next_queue_bits = np.maximum(np.minimum(queue_bits + arrival_bits, max_queue_bits) - capacity_bits, 0)
    return _Transitions(
        next_queue_bits=np.minimum(next_queue_bits, cutoff_bits),
        delay_steps=np.where(capacity_bits < queue_bits, _MAX_DELAY_STEPS, next_queue_bits > 0),
        arrival_probabilities=np.bincount(inverse_indices, arrivals.probabilities),
    )


@inline_kernel
def _select_min(first: float, second: float) -> float:
    """Return the smaller value. The built-in `min` handles NaN, which prevents vectorisation."""
    return first if first < second else second


@vectorized_kernel
def _compute_expected_min_cost(
    costs: np.ndarray,
    allocation_indices: np.ndarray,
    offsets: np.ndarray,
    channel_probabilities: np.ndarray,
    arrival_probabilities: np.ndarray,
    min_costs: np.ndarray,
) -> float:
    """Return the expectation, over channel states and arrivals, of the cost of the best allocation.

    `costs` is indexed by (allocation, pair of arrivals), and `min_costs` is a scratch array for one of its rows.
    """
    arrival_count = costs.shape[1]
    expected_cost = 0.0
    for channel_state in range(len(channel_probabilities)):
        min_costs[:] = _LARGE_COST
        last_index = offsets[channel_state + 1] - 1
        # The loop is unrolled by four, because the writes to `min_costs` limit its speed.
        for index in range(offsets[channel_state], last_index + 1, 4):
            allocation_0 = allocation_indices[index]
            allocation_1 = allocation_indices[min(index + 1, last_index)]
            allocation_2 = allocation_indices[min(index + 2, last_index)]
            allocation_3 = allocation_indices[min(index + 3, last_index)]
            for arrival_index in range(arrival_count):
                cost_01 = _select_min(costs[allocation_0, arrival_index], costs[allocation_1, arrival_index])
                cost_23 = _select_min(costs[allocation_2, arrival_index], costs[allocation_3, arrival_index])
                min_costs[arrival_index] = _select_min(min_costs[arrival_index], _select_min(cost_01, cost_23))
        channel_probability = channel_probabilities[channel_state]
        for arrival_index in range(arrival_count):
            expected_cost += channel_probability * arrival_probabilities[arrival_index] * min_costs[arrival_index]
    return expected_cost


def _apply_bellman_update(
    values: np.ndarray, allocations: _Allocations, ue0: _Transitions, ue1: _Transitions
) -> np.ndarray:
    """Return the value function after one sweep over all pairs of queue lengths."""
    arrival_probabilities = np.outer(ue0.arrival_probabilities, ue1.arrival_probabilities).ravel()
    updated_values = np.empty_like(values)
    for ue0_queue_bits, ue1_queue_bits in np.ndindex(values.shape):
        # The two indices broadcast to (allocation, arrivals of UE 0, arrivals of UE 1).
        ue0_index = np.s_[ue0_queue_bits, allocations.capacity_bits[:, 0], :, None]
        ue1_index = np.s_[ue1_queue_bits, allocations.capacity_bits[:, 1], None, :]
        mean_delays = (ue0.delay_steps[ue0_index] + ue1.delay_steps[ue1_index]) / 2
        costs = mean_delays + values[ue0.next_queue_bits[ue0_index], ue1.next_queue_bits[ue1_index]]
        costs = np.ascontiguousarray(costs.reshape(len(costs), -1), dtype=np.float32)
        updated_values[ue0_queue_bits, ue1_queue_bits] = _compute_expected_min_cost(
            costs,
            allocations.indices,
            allocations.offsets,
            allocations.channel_probabilities,
            arrival_probabilities,
            np.empty_like(costs[0]),
        )
    return updated_values


@lru_cache(maxsize=1)
def solve(cell: DelayCell) -> Optimum:
    """Run relative value iteration, and return the lower bound and the value function.

    :param cell: A cell with two UEs. A cell with too many states is rejected with an `InputError`.
    """
    if cell.n_ues != 2:
        raise InputError(f"value iteration needs n_ues=2, not {cell.n_ues}: use best-next-step")
    allocations = _find_pareto_allocations(cell)
    max_mean_arrival_bits = max(arrivals.mean for arrivals in cell.arrivals)
    cutoff_bits = max(_MIN_CUTOFF_BITS, math.ceil(_CUTOFF_PER_MEAN_ARRIVAL * max_mean_arrival_bits))
    cutoff_bits = min(cutoff_bits, cell.max_queue)
    max_capacity_bits = allocations.capacity_bits.max(axis=0).tolist()
    ue0 = _build_transitions(cell.arrivals[0], max_capacity_bits[0], cutoff_bits, cell.max_queue)
    ue1 = _build_transitions(cell.arrivals[1], max_capacity_bits[1], cutoff_bits, cell.max_queue)

    state_count = (cutoff_bits + 1) ** 2
    arrival_count = len(ue0.arrival_probabilities) * len(ue1.arrival_probabilities)
    operations_per_arrival = len(allocations.indices) + _OPERATIONS_PER_COST_ENTRY * len(allocations.capacity_bits)
    operation_count = state_count * arrival_count * operations_per_arrival
    _check_problem_size("operations per sweep", operation_count, _MAX_OPERATIONS_PER_SWEEP)

    values = np.zeros((cutoff_bits + 1, cutoff_bits + 1))
    for _ in range(_MAX_SWEEPS):
        updated_values = _apply_bellman_update(values, allocations, ue0, ue1)
        # The optimal mean cost lies between the minimum and the maximum gain of any sweep (Odoni's bounds).
        gains = updated_values - values
        values = updated_values - updated_values[0, 0]
        if np.ptp(gains) < _CONVERGENCE_TOLERANCE_STEPS:
            break
    return Optimum(lower_bound=max(0.0, float(gains.min())), values=values)
