"""Stacking: the assignment of rows to the transport blocks of a grid, which makes them rectangles.

`stack_slots` gives the shortest slots the lowest rows. All that lies below a TB is then a whole number of its PRBs, so
every TB starts at a PRB boundary of its numerology, as a grant must. A `Schedule` without guard bands has the longest
slots lowest instead, where each TB lies directly on those below it.
"""

import numpy as np

from sb3_nr._jit.decorators import inline_kernel, kernel
from sb3_nr._jit.records import Record, RecordArray
from sb3_nr.slicing.grid.slot_tree import (
    FIRST_LEAF_INDEX,
    ROOT_INDEX,
    TREE_INDEX_MASK,
    count_slots_before,
    get_numerology,
    get_start_tick,
)
from sb3_nr.slicing.grid.state import GridState


class Rectangle(Record):
    """One allocation. The field names are the keys of an entry of `allocations` in a schedule's JSON document."""

    ue: int
    slice: int  # index within the UE's slices
    numerology: int
    slot: int  # index among the slots of that numerology
    row: int  # the lowest
    prbs: int


ALLOCATION_FIELDS = tuple(Rectangle.__annotations__)


class SlotStack(Record):
    """The rows of one slot's TBs."""

    row_count: int
    next_row: int  # the lowest of them that `assign_rows` has not assigned
    end_row: int  # above all TBs of the slot's subtree and their guard bands


def stack_transport_blocks(state: GridState, tb_count: int | None = None) -> np.ndarray:
    """Stack the TBs of a grid, and return their rectangles.

    :param state: The grid.
    :param tb_count: The number of TBs in the grid, if the caller has counted them.
    :return: Integers, indexed by [TB, field of ALLOCATION_FIELDS].
    """
    if tb_count is None:
        tb_count = int(np.count_nonzero(state.tb_prbs))
    rectangles = Rectangle.zeros(tb_count)
    _fill_rectangles(state, SlotStack.zeros(len(state.slots)), rectangles)
    return rectangles.view(np.int64).reshape(-1, len(ALLOCATION_FIELDS))


@kernel
def stack_slots(state: GridState, stacks: RecordArray[SlotStack]) -> None:
    """Find the rows of each slot, which lie above those of the shorter slots inside it.

    :param state: The grid.
    :param stacks: The output, by node.
    """
    for stack in stacks:
        stack.row_count = 0
    for flow_index in range(len(state.flows)):
        for node in range(len(stacks)):
            if state.tb_prbs[flow_index, node]:
                stacks[node].row_count += state.tb_prbs[flow_index, node] << get_numerology(node)
    for retx in state.retransmissions[: state.config[0].retx_count]:
        stacks[retx.node].row_count += retx.prb_count << get_numerology(retx.node)

    for node in range(len(stacks) - 1, 0, -1):
        stack = stacks[node]
        tree_index = node & TREE_INDEX_MASK
        stack.next_row = 0
        if 0 < tree_index < FIRST_LEAF_INDEX:
            stack.next_row = max(stacks[node + tree_index].end_row, stacks[node + tree_index + 1].end_row)
        stack.end_row = stack.next_row
        if stack.row_count:
            stack.end_row += stack.row_count + (state.config[0].guard_prbs << get_numerology(node))


@inline_kernel
def assign_rows(stacks: RecordArray[SlotStack], node: int, prb_count: int) -> int:
    """Assign the next rows of a slot to one of its TBs, and return the lowest.

    :param stacks: The output of `stack_slots`.
    :param node: The slot's node.
    :param prb_count: The PRBs of the TB.
    """
    first_row = stacks[node].next_row
    stacks[node].next_row += prb_count << get_numerology(node)
    return first_row


@kernel
def _fill_rectangles(state: GridState, stacks: RecordArray[SlotStack], rectangles: RecordArray[Rectangle]) -> None:
    """Fill one rectangle for each TB. `stacks` is scratch space."""
    stack_slots(state, stacks)
    if state.config[0].guard_prbs == 0:
        for node, stack in enumerate(stacks):
            tree_index = node & TREE_INDEX_MASK
            parent = stacks[node - tree_index + (tree_index >> 1)]
            stack.next_row = parent.next_row + parent.row_count if tree_index > ROOT_INDEX else 0
    tb_index = 0
    for flow_index in range(len(state.flows)):
        for node in range(len(state.slots)):
            prb_count = state.tb_prbs[flow_index, node]
            if prb_count:
                numerology = get_numerology(node)
                rectangle = rectangles[tb_index]
                rectangle.ue = state.flows[flow_index].ue_index
                rectangle.slice = state.flows[flow_index].slice_index
                rectangle.numerology = numerology
                rectangle.slot = count_slots_before(get_start_tick(node), numerology)
                rectangle.row = assign_rows(stacks, node, prb_count)
                rectangle.prbs = prb_count
                tb_index += 1
