"""The classical and exhaustive schedulers for the delay paper's cell."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from sb3_nr.cell.delay.episodes import EpisodeBatch
from sb3_nr.cell.delay.optimum import solve

DelayScheduler = Callable[[EpisodeBatch, np.random.Generator], Iterator[np.ndarray]]
"""Takes the episodes and a random generator, and returns an iterator that gives each step's actions, by episode."""

_WeightFunction = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]
"""Maps queue lengths and delays, both by (episode, UE), and each UE's mean RB capacity to weights by (episode, UE)."""

_EPSILON = 1e-9  # Avoids division by zero, and scales the terms that break ties.


def _schedule_randomly(episodes: EpisodeBatch, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Allocate each RB to a UE that is selected uniformly at random."""
    while True:
        yield rng.integers(episodes.cell.n_actions, size=episodes.size)


def _schedule_round_robin(episodes: EpisodeBatch, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Allocate all RBs of a step to one UE, in cyclic order."""
    cell = episodes.cell
    while True:
        ue_index = episodes.step % cell.n_ues
        yield np.full(episodes.size, ue_index * cell.digit_weights.sum())


def _schedule_max_cqi(episodes: EpisodeBatch, rng: np.random.Generator, random_ties: bool) -> Iterator[np.ndarray]:
    """Allocate each RB to the UE with the highest capacity on it (eq. 15). A tie goes to the first or a random UE."""
    while True:
        priorities = episodes.rb_capacity_bits
        if random_ties:
            priorities = priorities + rng.random(priorities.shape)
        yield priorities.argmax(axis=1) @ episodes.cell.digit_weights


def _schedule_proportional_fair(episodes: EpisodeBatch, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Allocate each RB to the UE with the highest ratio of its capacity to its cumulative scheduled bits (eq. 16)."""
    total_scheduled_bits = np.full((episodes.size, episodes.cell.n_ues), _EPSILON)
    while True:
        priorities = episodes.rb_capacity_bits / total_scheduled_bits[:, :, None]
        yield priorities.argmax(axis=1) @ episodes.cell.digit_weights
        total_scheduled_bits += episodes.last_scheduled_bits


def _schedule_by_weight(
    episodes: EpisodeBatch,
    rng: np.random.Generator,
    compute_weights: _WeightFunction,
    useful_bits_only: bool = False,
    ties_to_longer_queue: bool = False,
) -> Iterator[np.ndarray]:
    """Allocate the RBs one at a time, each to the UE with the highest product of weight and capacity.

    The weights are computed from the bits that the earlier RBs of the step leave in the queues.

    :param compute_weights: The scheduler's weight function.
    :param useful_bits_only: Whether a capacity is capped at the UE's queue length.
    :param ties_to_longer_queue: Whether the longer queue wins a tie, instead of the shorter. Ties are common with such
        small integers, and each scheduler uses the setting that gives it the lower delay.
    """
    tie_break_per_bit = _EPSILON if ties_to_longer_queue else -_EPSILON
    cell = episodes.cell
    episode_indices = np.arange(episodes.size)
    mean_capacity_bits = np.array([max(distribution.mean, _EPSILON) for distribution in cell.capacities])
    while True:
        rb_capacity_bits = episodes.rb_capacity_bits
        allocated_bits = np.zeros((episodes.size, cell.n_ues), dtype=np.int64)
        actions = np.zeros(episodes.size, dtype=np.int64)
        for rb_index, digit_weight in enumerate(cell.digit_weights):
            # The allocation so far is the only candidate.
            queue_bits, delay_steps = episodes.predict_outcomes(allocated_bits[:, None])
            queue_bits = queue_bits[:, 0]
            delay_steps = delay_steps[:, 0]
            capacity_bits = rb_capacity_bits[:, :, rb_index]
            if useful_bits_only:
                capacity_bits = np.minimum(capacity_bits, queue_bits)
            priorities = compute_weights(queue_bits, delay_steps, mean_capacity_bits) * capacity_bits
            ue_indices = np.where(queue_bits > 0, priorities + tie_break_per_bit * queue_bits, -np.inf).argmax(axis=1)
            allocated_bits[episode_indices, ue_indices] += rb_capacity_bits[episode_indices, ue_indices, rb_index]
            actions += ue_indices * digit_weight
        yield actions


def _get_queue_weights(queue_bits: np.ndarray, delay_steps: np.ndarray, mean_capacity_bits: np.ndarray) -> np.ndarray:
    return queue_bits


def _compute_m_lwdf_weights(
    queue_bits: np.ndarray, delay_steps: np.ndarray, mean_capacity_bits: np.ndarray
) -> np.ndarray:
    return delay_steps / mean_capacity_bits


def _compute_exp_pf_weights(
    queue_bits: np.ndarray, delay_steps: np.ndarray, mean_capacity_bits: np.ndarray
) -> np.ndarray:
    # EXP/PF subtracts the mean delay. Subtracting the maximum gives the same order, and cannot overflow.
    relative_delays = delay_steps - delay_steps.max(axis=1, keepdims=True)
    return np.exp(relative_delays / (1 + np.sqrt(delay_steps.mean(axis=1, keepdims=True)))) / mean_capacity_bits


def _search_all_actions(
    episodes: EpisodeBatch, compute_future_cost: Callable[[np.ndarray], np.ndarray]
) -> Iterator[np.ndarray]:
    """Yield the actions that minimise this step's mean delay plus the future cost of the remaining queues."""
    cell = episodes.cell
    all_actions = np.arange(cell.n_actions)
    ue_index_table = all_actions[:, None] // cell.digit_weights % cell.n_ues  # By (action, RB).
    while True:
        rb_capacity_bits = episodes.rb_capacity_bits
        allocated_bits = np.zeros((episodes.size, cell.n_actions, cell.n_ues), dtype=np.int64)
        for rb_index in range(cell.n_blocks):
            ue_indices = ue_index_table[:, rb_index]
            allocated_bits[:, all_actions, ue_indices] += rb_capacity_bits[:, ue_indices, rb_index]
        queue_bits, delay_steps = episodes.predict_outcomes(allocated_bits)
        yield (_sum_over_ues(delay_steps) / cell.n_ues + compute_future_cost(queue_bits)).argmin(axis=1)


def _sum_over_ues(values: np.ndarray) -> np.ndarray:
    """Reduce (episode, action, UE) to (episode, action). On a short last axis, `einsum` is faster than `sum`."""
    return np.einsum("eau->ea", values)


def _schedule_best_next_step(episodes: EpisodeBatch, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Minimise this step's delay, and then the queued bits. This evaluates all U^B actions, so it does not scale."""
    # Full queues cost less than one step of delay for one UE, so the queued bits only break ties.
    cost_per_bit = 1 / (episodes.cell.n_ues**2 * episodes.cell.max_queue + 1)
    return _search_all_actions(episodes, lambda queue_bits: cost_per_bit * _sum_over_ues(queue_bits))


def _schedule_optimally(episodes: EpisodeBatch, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Follow the greedy policy of value iteration, which needs a cell with two UEs."""
    return _search_all_actions(episodes, solve(episodes.cell).estimate_future_delay)


SCHEDULERS: dict[str, DelayScheduler] = {
    "random": _schedule_randomly,
    "round-robin": _schedule_round_robin,
    "max-cqi": partial(_schedule_max_cqi, random_ties=False),
    "max-cqi-random-ties": partial(_schedule_max_cqi, random_ties=True),
    "pf": _schedule_proportional_fair,
    "max-weight": partial(_schedule_by_weight, compute_weights=_get_queue_weights),
    "m-lwdf": partial(_schedule_by_weight, compute_weights=_compute_m_lwdf_weights, ties_to_longer_queue=True),
    "m-lwdf-useful-bits": partial(_schedule_by_weight, compute_weights=_compute_m_lwdf_weights, useful_bits_only=True),
    "exp-pf": partial(_schedule_by_weight, compute_weights=_compute_exp_pf_weights, ties_to_longer_queue=True),
    "exp-pf-useful-bits": partial(_schedule_by_weight, compute_weights=_compute_exp_pf_weights, useful_bits_only=True),
    "best-next-step": _schedule_best_next_step,
    "optimal": _schedule_optimally,
}
"""The built-in schedulers by name. `docs/delay-env.md` describes each."""
