"""State tuples and state tables, as kernels read and write them."""

import pickle
from typing import NamedTuple

import numpy as np

from sb3_nr._jit.bound_kernel import BoundKernel
from sb3_nr._jit.decorators import kernel
from sb3_nr._jit.state_table import StateTable, load_state
from sb3_nr._jit.state_tuple import state_tuple


@state_tuple
class Counters(NamedTuple):
    values: np.ndarray
    steps: np.ndarray


@state_tuple
class State(NamedTuple):
    scale: float
    counters: Counters
    matrices: tuple[np.ndarray, np.ndarray]


def create_state(length):
    counters = Counters(np.zeros(length), np.arange(length, dtype=np.int32))
    return State(2.0, counters, (np.ones((1, 1)), np.full((2, 3), length, float)))


@kernel
def add_steps(counters, scale):
    for index in range(len(counters.values)):
        counters.values[index] += scale * counters.steps[index]


@kernel
def advance_state(state):
    add_steps(state.counters, state.scale)
    return state.counters.values[-1] + state.matrices[1][1, 2]


@kernel
def advance_states(state_buffer, template):
    total = 0.0
    for buffer_row in state_buffer:
        state, weights = load_state(buffer_row, template)
        total += weights[0] * advance_state(state)
    return total


def test_kernels_read_and_write_nested_states():
    state = create_state(4)
    assert [advance_state(state), advance_state(state)] == [2 * 3 + 4, 4 * 3 + 4]
    assert state.counters.values.tolist() == [0, 4, 8, 12]


def test_table_holds_states_of_different_sizes_after_the_call_that_stored_them():
    table = StateTable([(create_state(2), np.ones(1)), (create_state(3), np.ones(1))])
    table[1] = (create_state(5), np.full(1, 10.0))
    assert advance_states(table.state_buffer, table.template) == (2 + 2) + 10 * (8 + 5)
    copy = pickle.loads(pickle.dumps(table))
    assert advance_states(copy.state_buffer, copy.template) == (4 + 2) + 10 * (16 + 5)


def test_pinned_calls_follow_a_change_of_arguments():
    bound_kernel = BoundKernel(advance_state)
    states = {length: create_state(length) for length in (2, 3)}
    results = [bound_kernel.call_pinned(states[length]) for length in (2, 2, 2, 3, 3, 2)]
    assert results == [2 + 2, 4 + 2, 6 + 2, 4 + 3, 8 + 3, 8 + 2]
