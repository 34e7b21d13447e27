"""The delay paper's cell: its queue dynamics, its schedulers and its optimum."""

import itertools
from collections import deque

import numpy as np
import pytest

from sb3_nr._utils.errors import InputError
from sb3_nr.cell.delay import DelayCell, EpisodeBatch, evaluate, solve

# The columns of one UE's part of an observation, as documented.
ARRIVALS, QUEUE, DELAY, FIRST_CAPACITY = range(4)


def simulate_step_bit_by_bit(queues, ue_states, action, step, max_queue):
    """Apply one step of the paper's model to `queues`, which hold the arrival step of each queued bit.

    Returns each UE's head-of-line delay, and the number of dropped bits.
    """
    ue_count = len(queues)
    dropped_bits = 0
    for queue, ue_state in zip(queues, ue_states, strict=True):
        for _ in range(int(ue_state[ARRIVALS])):
            if len(queue) < max_queue:
                queue.append(step)
            else:
                dropped_bits += 1
    for rb_index in range(ue_states.shape[1] - FIRST_CAPACITY):
        ue_index = action // ue_count**rb_index % ue_count
        for _ in range(int(ue_states[ue_index, FIRST_CAPACITY + rb_index])):
            if queues[ue_index]:
                queues[ue_index].popleft()
    return [step - queue[0] + 1 if queue else 0 for queue in queues], dropped_bits


@pytest.mark.parametrize(
    "cell_kwargs",
    [
        {},
        {"n_ues": 3, "n_blocks": 4, "max_queue": 17},
        {"n_blocks": 2, "arrivals": {"values": [30, 0], "probabilities": [0.2, 0.8]}, "capacities": {"poisson": 2}},
        {"n_ues": 1, "n_blocks": 1, "arrivals": 3, "capacities": 0, "max_queue": 10},
    ],
)
def test_queues_match_bit_by_bit_simulation(cell_kwargs):
    step_count = 120
    episode_count = 3
    cell = DelayCell(**cell_kwargs, episode_steps=step_count)
    episodes = EpisodeBatch(cell, [np.random.default_rng(seed) for seed in range(episode_count)])
    all_actions = np.random.default_rng(9).integers(cell.n_actions, size=(step_count, episode_count))
    queues = [[deque() for _ in range(cell.n_ues)] for _ in range(episode_count)]
    delays = [[] for _ in range(episode_count)]
    dropped_bits = np.zeros(episode_count)
    for step, actions in enumerate(all_actions):
        rewards = episodes.apply_actions(actions)
        for episode_index, ue_queues in enumerate(queues):
            states, next_states = episodes.observations[step : step + 2, episode_index].reshape(2, cell.n_ues, -1)
            expected_delays, step_dropped_bits = simulate_step_bit_by_bit(
                ue_queues, states, actions[episode_index], step, cell.max_queue
            )
            assert next_states[:, QUEUE].tolist() == [len(queue) for queue in ue_queues]
            assert next_states[:, DELAY].tolist() == expected_delays
            assert rewards[episode_index] == pytest.approx(-np.mean(expected_delays))
            delays[episode_index] += expected_delays
            dropped_bits[episode_index] += step_dropped_bits

    metrics = episodes.compute_metrics()
    arrived_bits = episodes.observations[:step_count, :, ARRIVALS :: FIRST_CAPACITY + cell.n_blocks].sum(axis=(0, 2))
    queued_bits = np.array([sum(map(len, ue_queues)) for ue_queues in queues])
    assert metrics["mean"] == pytest.approx(np.mean(delays, axis=1))
    assert metrics["p99"] == pytest.approx(np.quantile(delays, 0.99, axis=1, method="inverted_cdf"))
    assert metrics["drop_share"] == pytest.approx(dropped_bits / arrived_bits)
    assert metrics["delivered"] * step_count * cell.n_ues == pytest.approx(arrived_bits - dropped_bits - queued_bits)


def test_samples_follow_paper_distributions():
    step_count = 100_000
    episodes = EpisodeBatch(DelayCell(episode_steps=step_count), [np.random.default_rng(0)])
    states = episodes.observations[:, 0].reshape(step_count + 1, 2, -1).astype(int)
    poisson_arrivals = states[:, 0, ARRIVALS]
    uniform_arrivals = states[:, 1, ARRIVALS]
    last_rb_capacities = states[:, 1, -1]
    assert (poisson_arrivals.mean(), poisson_arrivals.var()) == pytest.approx((8, 8), rel=0.02)
    assert np.bincount(uniform_arrivals) / step_count == pytest.approx([0] * 6 + [0.2] * 5, abs=0.005)
    assert np.bincount(last_rb_capacities) / step_count == pytest.approx([0] * 2 + [0.25] * 4, abs=0.005)


# The expected delays come from an independent simulator.
@pytest.mark.parametrize(
    ("scheduler", "expected_delay", "tolerance"),
    [
        ("round-robin", 1.17, 0.02),
        ("max-cqi", 2.2, 0.1),
        ("max-cqi-random-ties", 0.67, 0.015),
        ("pf", 0.60, 0.01),
        ("m-lwdf-useful-bits", 0.244, 0.006),
        ("exp-pf-useful-bits", 0.228, 0.006),
        ("best-next-step", 0.118, 0.002),
    ],
)
def test_scheduler_matches_reference_delay(scheduler, expected_delay, tolerance):
    assert evaluate(scheduler)["mean"].mean() == pytest.approx(expected_delay, abs=tolerance)


def test_queue_aware_schedulers_have_lower_delay_than_paper_baselines():
    expected_order = ["exp-pf", "m-lwdf", "max-weight", "pf", "round-robin", "random"]
    delays = [evaluate(scheduler, n_episodes=100)["mean"].mean() for scheduler in expected_order]
    assert delays == sorted(delays)


# An RB's capacity is uniform on 2..5, with a mean of 3.5. The maximum of two such capacities has a mean of 4.125.
@pytest.mark.parametrize(("scheduler", "mean_bits_per_rb"), [("round-robin", 3.5), ("max-cqi", 4.125)])
def test_throughput_matches_analytical_value(scheduler, mean_bits_per_rb):
    cell = DelayCell(n_ues=2, n_blocks=5)
    expected_throughput = cell.n_blocks * mean_bits_per_rb / cell.n_ues
    assert evaluate(scheduler, n_episodes=200)["throughput"].mean() == pytest.approx(expected_throughput, rel=0.002)


def test_optimal_policy_reaches_lower_bound_on_paper_cell():
    cell = DelayCell()
    assert solve(cell).lower_bound == pytest.approx(0.117, abs=0.001)
    assert evaluate("optimal", cell)["mean"].mean() == pytest.approx(solve(cell).lower_bound, abs=0.002)


def test_value_iteration_matches_brute_force():
    cell = DelayCell(n_blocks=2, arrivals={"uniform": [1, 3]}, capacities={"uniform": [1, 3]}, max_queue=3)
    # Every equally likely outcome of a step: the two arrivals, and the capacities by (UE, RB).
    outcomes = np.array(list(itertools.product(range(1, 4), repeat=6)))
    arrival_bits = outcomes[:, :2]
    rb_capacity_bits = outcomes[:, 2:].reshape(-1, 2, 2)
    allocated_bits = np.array(  # By (action, outcome, UE).
        [(rb_capacity_bits * np.equal.outer([0, 1], ue_indices)).sum(axis=2) for ue_indices in np.ndindex(2, 2)]
    )
    values = np.zeros((4, 4))
    for _ in range(60):
        updated_values = np.zeros((4, 4))
        for queue_bits in np.ndindex(4, 4):
            next_queue_bits = np.maximum(np.minimum(arrival_bits + queue_bits, cell.max_queue) - allocated_bits, 0)
            delays = (next_queue_bits > 0).astype(int) + (allocated_bits < queue_bits)
            costs = delays.mean(axis=2) + values[next_queue_bits[..., 0], next_queue_bits[..., 1]]
            updated_values[queue_bits] = costs.min(axis=0).mean()
        gain = updated_values[0, 0]
        values = updated_values - gain
    assert solve(cell).lower_bound == pytest.approx(gain, abs=2e-4)
    assert solve(cell).values == pytest.approx(values, abs=1e-3)


@pytest.mark.parametrize(
    "cell_kwargs", [{"n_ues": 3}, {"capacities": {"uniform": [1, 900]}}, {"arrivals": {"poisson": 90}}]
)
def test_value_iteration_rejects_unsupported_cell(cell_kwargs):
    with pytest.raises(InputError, match="best-next-step"):
        solve(DelayCell(**cell_kwargs))


@pytest.mark.parametrize(
    ("cell_kwargs", "message"),
    [
        ({"n_ues": 4, "n_blocks": 9}, "NRQoS-v0"),
        ({"n_ues": 0}, "n_ues"),
        ({"max_queue": 2.5}, "max_queue"),
        ({"episode_steps": 10**9}, "episode_steps"),
        ({"arrivals": [1, 2, 3]}, "3 distributions for 2 UEs"),
        ({"arrivals": {"poison": 8}}, "'poisson': mean"),
        ({"arrivals": [8, {"poisson": float("nan")}]}, r"arrivals\[1\]"),
        ({"capacities": {"uniform": [5, 2]}}, "highest"),
        ({"capacities": {"values": [1, 2], "probabilities": [0.5, 0.6]}}, "add up to 1"),
    ],
)
def test_error_message_names_invalid_argument(cell_kwargs, message):
    with pytest.raises(InputError, match=message):
        DelayCell(**cell_kwargs)
