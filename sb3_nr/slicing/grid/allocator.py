"""The constraints of the grid. Every env and scheduler allocates through `get_available_prbs` and `resize_tb`.

Slots nest, so PRB counts that fit into the rows of every tick can always be stacked without gaps. The allocator
therefore only counts rows, and `stacking.py` assigns their positions at the end. Each numerology, together with the
higher ones, is also subject to a row limit (`carrier_limits.py`). A slot that has TBs needs a guard band wherever a
longer slot around it has TBs too.
"""

import numpy as np

from sb3_nr._jit.decorators import inline_kernel, kernel
from sb3_nr._jit.records import RecordArray
from sb3_nr.nr import MAX_PRBS
from sb3_nr.scenario.schema import TICKS_PER_MS
from sb3_nr.slicing.grid.slot_tree import (
    FIRST_LEAF_INDEX,
    LOG2_NODES_PER_MS,
    LOG2_TICKS_PER_MS,
    MAX_NUMEROLOGY,
    NO_NODE,
    NODE_NUMEROLOGIES,
    NODE_TICK_MASKS,
    NODE_TICK_OFFSETS,
    NODES_PER_MS,
    NODES_PER_TICK,
    NUMEROLOGY_COUNT,
    ROOT_INDEX,
    TREE_INDEX_MASK,
    count_slots_before,
    get_end_tick,
    get_max_numerology,
    get_min_numerology,
    get_node,
    get_numerology,
)
from sb3_nr.slicing.grid.state import PRB_AREA, UNLOCKED, FlowState, GridConfig, GridState, Retransmission, SlotState
from sb3_nr.slicing.grid.tbs_tables import (
    MCS_0_ENTRY,
    MCS_ENTRIES_PER_PROFILE,
    compute_max_bits_per_prb,
    compute_tb_prbs,
    replace_mcs,
)

# The columns of a scenario's flow table.
_UE_COLUMN, _SLICE_COLUMN, _PROFILE_COLUMN, MCS_COLUMN, _NUMEROLOGIES_COLUMN, _DEADLINE_COLUMN = range(6)

_UNLIMITED_QUEUE_BITS = 1 << 62
_MAX_REQUIRED_BITS = 1e18  # fits into an int64
_RELATIVE_ROUNDING_ERROR = 1e-14  # of rate x window x load factor, which must not add a bit to the requirement


@kernel
def initialize_grid(state: GridState, flow_table: np.ndarray, mcs: np.ndarray, demand_bits: np.ndarray) -> None:
    """Initialize a state for a window. It may be zeroed but for `config` and `tbs_tables`, or hold an earlier window.

    :param state: The grid.
    :param flow_table: The integer columns of the scenario's flow table.
    :param mcs: Each flow's MCS, or NO_MCS.
    :param demand_bits: Each flow's demand.
    """
    state.config[0].retx_count = 0
    for flow_index in range(len(flow_table)):
        flow = state.flows[flow_index]
        flow.ue_index = flow_table[flow_index, _UE_COLUMN]
        flow.slice_index = flow_table[flow_index, _SLICE_COLUMN]
        flow.allowed_numerologies = flow_table[flow_index, _NUMEROLOGIES_COLUMN]
        profile_index = flow_table[flow_index, _PROFILE_COLUMN]
        flow.mcs_entry = profile_index * MCS_ENTRIES_PER_PROFILE + MCS_0_ENTRY + mcs[flow_index]
        flow.demand_bits = demand_bits[flow_index]
        flow.queue_bits = _UNLIMITED_QUEUE_BITS
        _set_feasible_numerologies(state, flow, flow_table[flow_index, _DEADLINE_COLUMN])
        flow.retx_ticks = 0
        state.ue_busy_ticks[flow.ue_index] = 0
    reset_grid(state, 1.0)


@inline_kernel
def _set_feasible_numerologies(state: GridState, flow: FlowState, deadline_tick: int) -> None:
    """Set a flow's `feasible_numerologies` and `deadline_tick` from its `allowed_numerologies`."""
    flow.feasible_numerologies = 0
    flow.deadline_tick = 0
    for numerology in range(NUMEROLOGY_COUNT):
        slot_count = count_slots_before(deadline_tick, numerology)
        bits_per_prb = state.tbs_tables[flow.mcs_entry, get_max_tb_prbs(state, numerology)].max_bits_per_prb
        if flow.allowed_numerologies & (1 << numerology) and slot_count > 0 and bits_per_prb > 0:
            flow.feasible_numerologies |= 1 << numerology
            flow.deadline_tick = max(flow.deadline_tick, slot_count * (TICKS_PER_MS >> numerology))


@kernel
def book_retx(state: GridState, ue_index: int, harq_id: int, node: int, prb_count: int) -> None:
    """Book a retransmission, which no scheduler can remove. Without switching, it fixes its UE's numerology.

    :param state: A grid without TBs, whose `retransmissions` have space for another.
    :param ue_index: A UE that is idle in the slot, and may use its numerology.
    :param harq_id: The HARQ process.
    :param node: The slot's node.
    :param prb_count: At most the slot's available PRBs.
    """
    config = state.config[0]
    retx = state.retransmissions[config.retx_count]
    config.retx_count += 1
    retx.ue_index = ue_index
    retx.harq_id = harq_id
    retx.node = node
    retx.prb_count = prb_count
    _reserve_retx(state, retx)
    for flow in state.flows:
        if flow.ue_index != ue_index:
            continue
        if not config.allows_switching:
            flow.allowed_numerologies = 1 << get_numerology(node)
            _set_feasible_numerologies(state, flow, int(np.int64(flow.deadline_tick)))
            set_required_bits(state, flow, 1.0)
        flow.retx_ticks = 0
        for tick in range(flow.deadline_tick):
            flow.retx_ticks += is_ue_busy_in_tick(state, ue_index, tick)


@inline_kernel
def count_newtx_prbs(state: GridState) -> float:
    """Return the area that the retransmissions leave of the grid, in PRBs.

    :param state: The grid.
    """
    config = state.config[0]
    prb_count = config.row_count * config.tick_count / PRB_AREA
    for retx in state.retransmissions[: config.retx_count]:
        prb_count -= retx.prb_count
    return prb_count


@inline_kernel
def _reserve_retx(state: GridState, retx: Retransmission) -> None:
    row_count = retx.prb_count << get_numerology(retx.node)
    state.slots[retx.node].allocated_rows += row_count
    reserve_rows(state, retx.node, row_count)
    state.ue_busy_ticks[retx.ue_index, retx.node >> LOG2_NODES_PER_MS] |= NODE_TICK_MASKS[retx.node & TREE_INDEX_MASK]


@kernel
def reset_grid(state: GridState, load_factor: float) -> None:
    """Remove all TBs but the retransmissions, and set each flow's requirement.

    :param state: The grid.
    :param load_factor: The factor on all demands.
    """
    config = state.config[0]
    for flow_index in range(len(state.flows)):
        flow = state.flows[flow_index]
        if flow.prb_count:
            state.tb_prbs[flow_index] = 0
            state.ue_busy_ticks[flow.ue_index] = 0
        set_required_bits(state, flow, load_factor)
        flow.allocated_bits = 0
        flow.prb_count = 0
        flow.late_prb_count = 0
        state.ues[flow.ue_index].locked_numerology = UNLOCKED
        state.ues[flow.ue_index].prb_count = 0
    # The slot trees cover whole milliseconds, and the ticks after the window have no rows.
    for tick in range(len(state.slots) // NODES_PER_TICK):
        state.slots[get_node(MAX_NUMEROLOGY, tick)].free_rows = config.row_count if tick < config.tick_count else 0
    for slot in state.slots:
        slot.allocated_rows = 0
        slot.subtree_rows = 0
    for root_node in range(ROOT_INDEX, len(state.slots), NODES_PER_MS):
        reserve_rows(state, root_node, 0)  # recomputes the inner nodes from the leaves
    for retx in state.retransmissions[: config.retx_count]:
        _reserve_retx(state, retx)


@inline_kernel
def set_required_bits(state: GridState, flow: FlowState, load_factor: float) -> None:
    """Set a flow's `required_bits`, and the `max_bits_per_prb` that follows from it.

    :param state: The grid.
    :param flow: A record of `state.flows`.
    :param load_factor: The factor on its demand.
    """
    scaled_bits = min(flow.demand_bits * load_factor, _MAX_REQUIRED_BITS)
    flow.required_bits = min(int(np.ceil(scaled_bits * (1 - _RELATIVE_ROUNDING_ERROR))), flow.queue_bits)
    if flow.feasible_numerologies:
        max_tb_prbs = get_max_tb_prbs(state, get_min_numerology(flow.feasible_numerologies))
        max_tb_count = count_slots_before(flow.deadline_tick, get_max_numerology(flow.feasible_numerologies))
        tbs_table = state.tbs_tables[flow.mcs_entry]
        flow.max_bits_per_prb = compute_max_bits_per_prb(tbs_table, flow.required_bits, max_tb_prbs, max_tb_count)
    else:
        flow.max_bits_per_prb = 1.0  # callers divide by it


@inline_kernel
def set_flow_mcs(state: GridState, flow_index: int, mcs: int) -> None:
    """Set the MCS of a flow's TBs in this window, in place of that of the link adaptation.

    :param state: The grid.
    :param flow_index: A flow that has an MCS, and no TB at another one.
    :param mcs: The MCS.
    """
    flow = state.flows[flow_index]
    flow.mcs_entry = replace_mcs(flow.mcs_entry, mcs)
    set_required_bits(state, flow, 1.0)


@inline_kernel
def get_max_tb_prbs(state: GridState, numerology: int) -> int:
    """Return the PRB count of the largest TB in an empty slot.

    :param state: The grid.
    :param numerology: The slot's numerology.
    """
    return min(MAX_PRBS, state.config[0].row_limits[numerology] >> numerology)


@inline_kernel
def reserve_rows(state: GridState, node: int, row_count: int) -> None:
    """Reserve rows in each tick of a slot, and update the slot tree of its millisecond.

    :param state: The grid.
    :param node: The slot's node.
    :param row_count: The rows to reserve. A negative count releases rows.
    """
    tree = state.slots[node & ~TREE_INDEX_MASK :]
    tree_index = node & TREE_INDEX_MASK
    first_leaf = FIRST_LEAF_INDEX + NODE_TICK_OFFSETS[tree_index]
    for leaf in range(first_leaf, first_leaf + (TICKS_PER_MS >> get_numerology(node))):
        tree[leaf].free_rows -= row_count
        tree[leaf].free_area = tree[leaf].free_rows
    for parent in range(FIRST_LEAF_INDEX - 1, 0, -1):
        left = tree[2 * parent]
        right = tree[2 * parent + 1]
        tree[parent].free_rows = min(left.free_rows, right.free_rows)
        tree[parent].free_area = left.free_area + right.free_area
    config = state.config[0]
    if config.row_limits[MAX_NUMEROLOGY] < config.row_count or config.guard_prbs:
        _update_restricted_rows(config, tree, tree_index)


@inline_kernel
def _update_restricted_rows(config: GridConfig, tree: RecordArray[SlotState], changed_index: int) -> None:
    """Recompute `restricted_rows` in one millisecond's `tree`, after a change to the slot at `changed_index`."""
    while changed_index >= ROOT_INDEX:
        slot = tree[changed_index]
        subtree_rows = 0
        if changed_index < FIRST_LEAF_INDEX:
            subtree_rows = max(tree[2 * changed_index].subtree_rows, tree[2 * changed_index + 1].subtree_rows)
        if slot.allocated_rows:
            subtree_rows += slot.allocated_rows + (config.guard_prbs << NODE_NUMEROLOGIES[changed_index])
        slot.subtree_rows = subtree_rows
        changed_index >>= 1

    # The guard band above the highest TB may lie outside the carrier.
    tree[ROOT_INDEX].max_subtree_rows = config.row_count + (config.guard_prbs << MAX_NUMEROLOGY)
    for tree_index in range(ROOT_INDEX, NODES_PER_MS):
        slot = tree[tree_index]
        numerology = NODE_NUMEROLOGIES[tree_index]
        guard_rows = config.guard_prbs << numerology
        max_end_row = min(slot.max_subtree_rows - guard_rows, config.row_limits[numerology])
        end_row = slot.subtree_rows - (guard_rows if slot.allocated_rows else 0)
        slot.restricted_rows = max(0, slot.free_rows - max(0, max_end_row - end_row))
        if tree_index < FIRST_LEAF_INDEX:
            max_child_rows = max_end_row - slot.allocated_rows if slot.allocated_rows else slot.max_subtree_rows
            tree[2 * tree_index].max_subtree_rows = max_child_rows
            tree[2 * tree_index + 1].max_subtree_rows = max_child_rows


@inline_kernel
def get_available_rows(state: GridState, node: int) -> int:
    """Return the rows that can still be allocated in a slot.

    :param state: The grid.
    :param node: The slot's node.
    """
    return state.slots[node].free_rows - state.slots[node].restricted_rows


@inline_kernel
def is_ue_idle(state: GridState, ue_index: int, node: int) -> bool:
    """Return whether a UE receives no TB in any tick of a slot.

    :param state: The grid.
    :param ue_index: The UE.
    :param node: The slot's node.
    """
    return (state.ue_busy_ticks[ue_index, node >> LOG2_NODES_PER_MS] & NODE_TICK_MASKS[node & TREE_INDEX_MASK]) == 0


@inline_kernel
def is_ue_busy_in_tick(state: GridState, ue_index: int, tick: int) -> bool:
    """Return whether a UE receives a TB in one tick.

    :param state: The grid.
    :param ue_index: The UE.
    :param tick: The tick, from the start of the window.
    """
    busy_ticks = state.ue_busy_ticks[ue_index, tick >> LOG2_TICKS_PER_MS]
    return ((busy_ticks >> (tick & (TICKS_PER_MS - 1))) & 1) == 1


@inline_kernel
def get_permitted_numerologies(state: GridState, flow: FlowState) -> int:
    """Return the bit mask of the numerologies that a flow's UE may use, given the TBs that it has.

    :param state: The grid.
    :param flow: A record of `state.flows`.
    """
    locked_numerology = state.ues[flow.ue_index].locked_numerology
    return flow.allowed_numerologies if locked_numerology == UNLOCKED else 1 << locked_numerology


@inline_kernel
def get_available_prbs(state: GridState, flow_index: int, node: int) -> int:
    """Return the PRBs that a flow can add to its TB in a slot. The flow's deadline is not checked.

    :param state: The grid.
    :param flow_index: The flow.
    :param node: The slot's node.
    """
    flow = state.flows[flow_index]
    numerology = get_numerology(node)
    current_prbs = state.tb_prbs[flow_index, node]
    if current_prbs == 0:
        is_permitted = get_permitted_numerologies(state, flow) & (1 << numerology)
        if not is_permitted or not is_ue_idle(state, flow.ue_index, node):
            return 0
    return min(get_available_rows(state, node) >> numerology, MAX_PRBS - current_prbs)


@inline_kernel
def resize_tb(state: GridState, flow_index: int, node: int, prb_count: int) -> None:
    """Create, resize or remove a flow's TB in a slot. No constraint is checked.

    :param state: The grid.
    :param flow_index: The flow.
    :param node: The slot's node.
    :param prb_count: The new PRB count, which may exceed the current one by at most `get_available_prbs`.
    """
    flow = state.flows[flow_index]
    ue = state.ues[flow.ue_index]
    old_prbs = state.tb_prbs[flow_index, node]
    added_prbs = prb_count - old_prbs
    added_rows = added_prbs << get_numerology(node)
    state.tb_prbs[flow_index, node] = prb_count
    state.slots[node].allocated_rows += added_rows
    reserve_rows(state, node, added_rows)
    old_bits = state.tbs_tables[flow.mcs_entry, old_prbs].tbs_bits
    flow.allocated_bits += state.tbs_tables[flow.mcs_entry, prb_count].tbs_bits - old_bits
    flow.prb_count += added_prbs
    ue.prb_count += added_prbs
    if get_end_tick(node) > flow.deadline_tick:
        flow.late_prb_count += added_prbs
    if (prb_count == 0) != (old_prbs == 0):  # the TB is created or removed
        state.ue_busy_ticks[flow.ue_index, node >> LOG2_NODES_PER_MS] ^= NODE_TICK_MASKS[node & TREE_INDEX_MASK]
    if not state.config[0].allows_switching:
        ue.locked_numerology = get_numerology(node) if ue.prb_count else UNLOCKED


@kernel
def place_transport_blocks(state: GridState, tb_prbs: np.ndarray) -> None:
    """Allocate all TBs of a valid schedule.

    :param state: An empty grid.
    :param tb_prbs: The PRB counts, indexed by [flow, node].
    """
    for flow_index in range(len(state.flows)):
        for node in range(len(state.slots)):
            if tb_prbs[flow_index, node]:
                resize_tb(state, flow_index, node, tb_prbs[flow_index, node])


@inline_kernel
def allocate_best_tb(state: GridState, flow_index: int, target_bits: int) -> bool:
    """Create or enlarge the one TB, before a flow's deadline, that brings the flow closest to `target_bits`.

    Ties go to the fewest added PRBs, then to an existing TB, then to the slot with the most free rows.

    :param state: The grid.
    :param flow_index: The flow.
    :param target_bits: The target for its `allocated_bits`.
    :return: Whether the flow gained any bits.
    """
    flow = state.flows[flow_index]
    tbs_table = state.tbs_tables[flow.mcs_entry]
    missing_bits = target_bits - flow.allocated_bits
    numerologies = flow.feasible_numerologies & get_permitted_numerologies(state, flow)
    new_tb_prbs = compute_tb_prbs(tbs_table, missing_bits)
    best_priority = (0, 0, 0)
    best_node = NO_NODE
    best_prbs = 0
    for numerology in range(NUMEROLOGY_COUNT):
        if not numerologies & (1 << numerology):
            continue
        for slot_index in range(count_slots_before(flow.deadline_tick, numerology)):
            node = get_node(numerology, slot_index)
            available_prbs = get_available_prbs(state, flow_index, node)
            if available_prbs == 0:
                continue
            current_prbs = state.tb_prbs[flow_index, node]
            current_bits = tbs_table[current_prbs].tbs_bits
            required_prbs = compute_tb_prbs(tbs_table, missing_bits + current_bits) if current_prbs else new_tb_prbs
            prb_count = tbs_table[min(required_prbs, current_prbs + available_prbs)].min_prbs
            gained_bits = min(missing_bits, tbs_table[prb_count].tbs_bits - current_bits)
            # One key for the first two tie-breakers: a PRB outweighs the preference for an existing TB.
            prb_cost = 2 * (prb_count - current_prbs) - (1 if current_prbs else 0)
            priority = (gained_bits, -prb_cost, int(np.int64(state.slots[node].free_rows)))
            if gained_bits > 0 and priority > best_priority:
                best_priority = priority
                best_node = node
                best_prbs = prb_count
    if best_node == NO_NODE:
        return False
    resize_tb(state, flow_index, best_node, best_prbs)
    return True
