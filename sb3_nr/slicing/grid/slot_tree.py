"""Index arithmetic for the slots of all numerologies, and for bit masks of numerologies.

Time is counted in ticks of 1/8 ms, the slot length of numerology 3. The 15 slots of one millisecond form a binary tree,
in which a slot's children are its two halves. A slot is identified by its node, 16 x ms + its tree index, where the
tree index is 2^numerology + the slot's index within that millisecond. As in a binary heap, tree index 0 is unused, and
the children of index i are 2i and 2i + 1.
"""

import numpy as np

from sb3_nr._jit.decorators import inline_kernel
from sb3_nr.nr import NUMEROLOGIES
from sb3_nr.scenario.schema import TICKS_PER_MS

NUMEROLOGY_COUNT = len(NUMEROLOGIES)
MAX_NUMEROLOGY = NUMEROLOGY_COUNT - 1
ALL_NUMEROLOGIES = (1 << NUMEROLOGY_COUNT) - 1  # as a bit mask

LOG2_TICKS_PER_MS = MAX_NUMEROLOGY
LOG2_NODES_PER_MS = LOG2_TICKS_PER_MS + 1
NODES_PER_MS = 1 << LOG2_NODES_PER_MS
NODES_PER_TICK = NODES_PER_MS // TICKS_PER_MS
TREE_INDEX_MASK = NODES_PER_MS - 1  # node & TREE_INDEX_MASK is the tree index
ROOT_INDEX = 1  # the tree index of the slot of numerology 0
FIRST_LEAF_INDEX = TICKS_PER_MS  # the tree index of the first tick
NO_NODE = 0

# By tree index: the slot's numerology, its first tick within the millisecond, and its ticks as a bit mask.
NODE_NUMEROLOGIES = np.array([max(index, ROOT_INDEX).bit_length() - 1 for index in range(NODES_PER_MS)])
NODE_TICK_OFFSETS = (np.arange(NODES_PER_MS) << (MAX_NUMEROLOGY - NODE_NUMEROLOGIES)) % TICKS_PER_MS
NODE_TICK_MASKS = ((1 << (TICKS_PER_MS >> NODE_NUMEROLOGIES)) - 1) << NODE_TICK_OFFSETS


@inline_kernel
def get_numerology(node: int) -> int:
    """Return the numerology of a slot.

    :param node: The slot's node.
    """
    return NODE_NUMEROLOGIES[node & TREE_INDEX_MASK]


@inline_kernel
def get_start_tick(node: int) -> int:
    """Return the first tick of a slot.

    :param node: The slot's node.
    """
    ms_index = node >> LOG2_NODES_PER_MS
    return ms_index * TICKS_PER_MS + NODE_TICK_OFFSETS[node & TREE_INDEX_MASK]


@inline_kernel
def get_end_tick(node: int) -> int:
    """Return the first tick after a slot.

    :param node: The slot's node.
    """
    return get_start_tick(node) + (TICKS_PER_MS >> get_numerology(node))


@inline_kernel
def get_node(numerology: int, slot_index: int) -> int:
    """Return the node of a slot.

    :param numerology: The slot's numerology.
    :param slot_index: Its index among the slots of that numerology, from the start of the window.
    """
    slots_per_ms = 1 << numerology
    ms_index = slot_index >> numerology
    return ms_index * NODES_PER_MS + slots_per_ms + (slot_index & (slots_per_ms - 1))


@inline_kernel
def count_slots_before(tick: int, numerology: int) -> int:
    """Count the slots that end at or before a tick.

    :param tick: The tick, from the start of the window.
    :param numerology: The numerology of the slots.
    """
    return tick >> (MAX_NUMEROLOGY - numerology)


@inline_kernel
def get_min_numerology(numerologies: int) -> int:
    """Return the lowest numerology of a bit mask, or 0 if the mask is empty.

    :param numerologies: The bit mask.
    """
    lowest_bit = numerologies & -numerologies
    return NODE_NUMEROLOGIES[lowest_bit & ALL_NUMEROLOGIES]  # that table is also floor(log2(index))


@inline_kernel
def get_max_numerology(numerologies: int) -> int:
    """Return the highest numerology of a bit mask, or 0 if the mask is empty.

    :param numerologies: The bit mask.
    """
    return NODE_NUMEROLOGIES[numerologies & ALL_NUMEROLOGIES]
