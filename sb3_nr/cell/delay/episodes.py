"""The queue dynamics of the delay paper's cell, for a batch of episodes.

The kernels share these arrays:

- `states[step, episode, ue, column]` holds the observations, with the columns that `model` names.
- `admitted_bits[episode, ue, step]` is the cumulative number of bits that entered the queue before that step.
- `scheduled_bits[step, episode, ue]` is the capacity allocated to the UE, whether it was used or not.
"""

from collections.abc import Sequence

import numpy as np

from sb3_nr._jit.arithmetic import ceil_div
from sb3_nr._jit.decorators import inline_kernel, kernel
from sb3_nr.cell.delay.model import ARRIVALS_COLUMN, DELAY_COLUMN, FIRST_CAPACITY_COLUMN, QUEUE_COLUMN, DelayCell


@inline_kernel
def _count_admitted_arrivals(ue_state: np.ndarray, max_queue_bits: int) -> int:
    """Return the bits that arrive in this step and fit into the UE's queue."""
    return min(int(ue_state[ARRIVALS_COLUMN]), max_queue_bits - int(ue_state[QUEUE_COLUMN]))


@inline_kernel
def _compute_queue_and_delay(
    ue_state: np.ndarray, ue_admitted_bits: np.ndarray, step: int, capacity_bits: int, max_queue_bits: int
) -> tuple[int, int]:
    """Return one UE's queue length (eq. 1) and head-of-line delay after a step in which it gets `capacity_bits`."""
    queue_bits = min(int(ue_state[QUEUE_COLUMN] + ue_state[ARRIVALS_COLUMN]), max_queue_bits) - capacity_bits
    if queue_bits <= 0:
        return 0, 0
    # In a FIFO queue, the head-of-line bit arrived in the first step by whose end more bits were admitted than have
    # been sent. The search starts from the arrival step of the previous head-of-line bit.
    hol_arrival_step = step - int(ue_state[DELAY_COLUMN])
    sent_bits = ue_admitted_bits[step] + _count_admitted_arrivals(ue_state, max_queue_bits) - queue_bits
    while hol_arrival_step < step and ue_admitted_bits[hol_arrival_step + 1] <= sent_bits:
        hol_arrival_step += 1
    return queue_bits, step - hol_arrival_step + 1


@inline_kernel
def _decode_action(ue_states: np.ndarray, action: int, capacity_bits: np.ndarray) -> None:
    """Set `capacity_bits[ue_index]` to the total capacity of the RBs that `action` allocates to that UE (eq. 2)."""
    ue_count, column_count = ue_states.shape
    capacity_bits[:] = 0
    for column in range(FIRST_CAPACITY_COLUMN, column_count):
        ue_index = action % ue_count
        capacity_bits[ue_index] += int(ue_states[ue_index, column])
        action //= ue_count


@kernel
def _advance_episode(
    states: np.ndarray,
    admitted_bits: np.ndarray,
    scheduled_bits: np.ndarray,
    max_queue_bits: int,
    step: int,
    episode_index: int,
    action: int,
) -> float:
    """Apply `action` in one episode, and return the reward."""
    ue_states = states[step, episode_index]
    next_ue_states = states[step + 1, episode_index]
    capacity_bits = scheduled_bits[step, episode_index]
    _decode_action(ue_states, action, capacity_bits)
    total_delay_steps = 0
    for ue_index in range(len(ue_states)):
        ue_state = ue_states[ue_index]
        ue_admitted_bits = admitted_bits[episode_index, ue_index]
        queue_bits, delay_steps = _compute_queue_and_delay(
            ue_state, ue_admitted_bits, step, capacity_bits[ue_index], max_queue_bits
        )
        ue_admitted_bits[step + 1] = ue_admitted_bits[step] + _count_admitted_arrivals(ue_state, max_queue_bits)
        next_ue_states[ue_index, QUEUE_COLUMN] = queue_bits
        next_ue_states[ue_index, DELAY_COLUMN] = delay_steps
        total_delay_steps += delay_steps
    return -total_delay_steps / len(ue_states)


@kernel
def _advance_episodes(
    states: np.ndarray,
    admitted_bits: np.ndarray,
    scheduled_bits: np.ndarray,
    max_queue_bits: int,
    step: int,
    actions: np.ndarray,
    rewards: np.ndarray,
) -> None:
    for episode_index in range(len(actions)):
        rewards[episode_index] = _advance_episode(
            states, admitted_bits, scheduled_bits, max_queue_bits, step, episode_index, actions[episode_index]
        )


@kernel
def _predict_outcomes(
    step_states: np.ndarray,
    admitted_bits: np.ndarray,
    max_queue_bits: int,
    step: int,
    capacity_bits: np.ndarray,
    queue_bits: np.ndarray,
    delay_steps: np.ndarray,
) -> None:
    """Fill `queue_bits` and `delay_steps`, which have the shape of `capacity_bits`: (episode, candidate, UE)."""
    episode_count, candidate_count, ue_count = capacity_bits.shape
    for episode_index in range(episode_count):
        for ue_index in range(ue_count):
            ue_state = step_states[episode_index, ue_index]
            ue_admitted_bits = admitted_bits[episode_index, ue_index]
            for candidate_index in range(candidate_count):
                index = (episode_index, candidate_index, ue_index)
                queue_bits[index], delay_steps[index] = _compute_queue_and_delay(
                    ue_state, ue_admitted_bits, step, capacity_bits[index], max_queue_bits
                )


class EpisodeBatch:
    """Episodes that advance in lockstep.

    All arrivals and capacities are sampled at the start, so they do not depend on the scheduler.

    :param cell: The cell's parameters.
    :param generators: One random generator for each episode.
    """

    def __init__(self, cell: DelayCell, generators: Sequence[np.random.Generator]) -> None:
        self.cell = cell
        self.step = 0
        self.size = len(generators)
        state_count = cell.episode_steps + 1
        # Each UE and step has one random number for the arrivals, and then one for each RB's capacity.
        sample_shape = (state_count, cell.n_ues, 1 + cell.n_blocks)
        uniform_samples = np.stack([generator.random(sample_shape) for generator in generators], axis=1)
        self._states = np.zeros((state_count, self.size, cell.n_ues, FIRST_CAPACITY_COLUMN + cell.n_blocks), np.float32)
        for ue_index in range(cell.n_ues):
            ue_states = self._states[:, :, ue_index]
            ue_samples = uniform_samples[:, :, ue_index]
            ue_states[..., ARRIVALS_COLUMN] = cell.arrivals[ue_index].compute_quantiles(ue_samples[..., 0])
            ue_states[..., FIRST_CAPACITY_COLUMN:] = cell.capacities[ue_index].compute_quantiles(ue_samples[..., 1:])
        self.observations = self._states.reshape(state_count, self.size, -1)
        """The observations by (step, episode, entry). Queues and delays are valid up to index `step`."""
        self._admitted_bits = np.zeros((self.size, cell.n_ues, state_count), np.int64)
        self._scheduled_bits = np.zeros((cell.episode_steps, self.size, cell.n_ues), np.int64)

    @property
    def is_finished(self) -> bool:
        """Whether the episodes have taken their last step."""
        return self.step == self.cell.episode_steps

    @property
    def rb_capacity_bits(self) -> np.ndarray:
        """The bits that each RB can carry in the current step, by (episode, UE, RB)."""
        return self._states[self.step, :, :, FIRST_CAPACITY_COLUMN:].astype(np.int64)

    @property
    def last_scheduled_bits(self) -> np.ndarray:
        """The capacity allocated in the previous step, whether it was used or not, by (episode, UE)."""
        return self._scheduled_bits[self.step - 1]

    def predict_outcomes(self, capacity_bits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Compute the outcome of the current step for candidate allocations, without advancing.

        :param capacity_bits: The capacity that each candidate gives each UE, by (episode, candidate, UE).
        :return: The queue lengths in bits and the head-of-line delays in steps, each in the shape of `capacity_bits`.
        """
        self._check_not_finished()
        capacity_bits = np.ascontiguousarray(capacity_bits, dtype=np.int64)
        if capacity_bits.ndim != 3 or capacity_bits.shape[::2] != (self.size, self.cell.n_ues):
            raise ValueError(
                f"capacity_bits must have the shape ({self.size}, candidates, {self.cell.n_ues}), "
                f"not {capacity_bits.shape}"
            )
        queue_bits = np.empty_like(capacity_bits)
        delay_steps = np.empty_like(capacity_bits)
        step_states = self._states[self.step]
        _predict_outcomes(
            step_states, self._admitted_bits, self.cell.max_queue, self.step, capacity_bits, queue_bits, delay_steps
        )
        return queue_bits, delay_steps

    def apply_actions(self, actions: np.ndarray) -> np.ndarray:
        """Advance every episode by one step, and return the rewards.

        :param actions: One action for each episode.
        """
        self._check_not_finished()
        actions = np.asarray(actions)
        if actions.shape != (self.size,) or actions.dtype.kind not in "iu":
            raise ValueError(f"expected {self.size} integer actions, not {actions.dtype} of shape {actions.shape}")
        self._check_action(actions.min())
        self._check_action(actions.max())
        actions = actions.astype(np.int64)
        rewards = np.empty(self.size)
        _advance_episodes(
            self._states, self._admitted_bits, self._scheduled_bits, self.cell.max_queue, self.step, actions, rewards
        )
        self.step += 1
        return rewards

    def apply_single_action(self, action: int) -> float:
        """Advance a batch of one episode by one step, and return the reward. This is faster than `apply_actions`.

        :param action: The episode's action.
        """
        self._check_not_finished()
        self._check_action(action)
        reward = _advance_episode(
            self._states, self._admitted_bits, self._scheduled_bits, self.cell.max_queue, self.step, 0, action
        )
        self.step += 1
        return reward

    def compute_metrics(self) -> dict[str, np.ndarray]:
        """Compute each episode's metrics over all UEs and the steps so far.

        :return: One value for each episode, under each of these keys:

            - `mean`, `p99`: the mean and the 99th percentile of the head-of-line delay, in steps (eq. 4).
            - `queue_mean`: the mean queue length, in bits (eq. 18).
            - `throughput`: the allocated capacity, whether it was used or not, in bits per UE and step (eq. 17).
            - `delivered`: the bits sent, per UE and step.
            - `drop_share`: the fraction of the arriving bits that were dropped at a full queue.
        """
        step_count = self.step
        next_states = self._states[1 : step_count + 1]
        sorted_delays = np.sort(next_states[..., DELAY_COLUMN].transpose(1, 0, 2).reshape(self.size, -1))
        sample_count = sorted_delays.shape[1]
        p99_index = ceil_div(99 * sample_count, 100) - 1
        arrived_bits = self._states[:step_count, :, :, ARRIVALS_COLUMN].sum(axis=(0, 2), dtype=np.float64)
        admitted_bits = self._admitted_bits[:, :, step_count].sum(axis=1)
        final_queue_bits = next_states[-1, :, :, QUEUE_COLUMN].sum(axis=1, dtype=np.float64)
        return {
            "mean": sorted_delays.sum(axis=1, dtype=np.float64) / sample_count,
            "p99": sorted_delays[:, p99_index].astype(np.float64),
            "queue_mean": next_states[..., QUEUE_COLUMN].sum(axis=(0, 2), dtype=np.float64) / sample_count,
            "throughput": self._scheduled_bits[:step_count].sum(axis=(0, 2)) / sample_count,
            "delivered": (admitted_bits - final_queue_bits) / sample_count,
            "drop_share": (arrived_bits - admitted_bits) / np.maximum(arrived_bits, 1),
        }

    def _check_not_finished(self) -> None:
        if self.step == self.cell.episode_steps:
            raise RuntimeError(f"the episode has ended after episode_steps={self.step}; call reset()")

    def _check_action(self, action: int) -> None:
        if not 0 <= action < self.cell.n_actions:
            raise ValueError(f"an action must be from 0 to {self.cell.n_actions - 1}, not {action}")
