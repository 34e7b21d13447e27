"""The candidate allocations of a flow, and the features by which `greedy` and `learned` score them."""

from typing import Any

import numpy as np

from sb3_nr._jit.decorators import inline_kernel
from sb3_nr.nr import MAX_PRBS
from sb3_nr.scenario.schema import TICKS_PER_MS
from sb3_nr.slicing.grid.admission import Admission
from sb3_nr.slicing.grid.allocator import get_available_rows
from sb3_nr.slicing.grid.slot_tree import (
    MAX_NUMEROLOGY,
    NODES_PER_TICK,
    NUMEROLOGY_COUNT,
    TREE_INDEX_MASK,
    get_end_tick,
    get_numerology,
    get_start_tick,
)
from sb3_nr.slicing.grid.state import PRB_AREA, GridState
from sb3_nr.slicing.grid.tbs_tables import compute_min_prbs, compute_tb_prbs
from sb3_nr.slicing.search.lookahead import (
    MAX_CANDIDATE_SLOTS,
    Lookahead,
    compute_lookahead,
    estimate_single_tb_prbs,
    is_split_avoided,
    select_slots,
)
from sb3_nr.slicing.search.state import LCG_MODULUS, CandidateSet, SearchContext, sample_int

# Saved models depend on the order and the scaling of these columns. A flow is pending while it is queued behind the
# current one.
FEATURES = {
    "served_fraction": "fraction of the flow's missing bits that the candidate carries",
    "completes_flow": "1 if it carries all of them",
    "efficiency_loss": "its bits per PRB below the flow's maximum, from TBS quantisation",
    "extra_prbs": "PRBs of the candidate and of one more TB for the remaining bits, beyond those of a single TB",
    "extra_prb_fraction": "the same, relative to the candidate's PRBs",
    "prbs_above_minimum": "PRBs beyond the minimum for the missing bits, if the remaining bits are split optimally",
    "relative_free_rows": "the slot's free rows, less half the candidate's, above the mean of the flow's ticks",
    "busy_ue_demand": "pending PRBs of the UEs that are busy during the slot, relative to the mean free rows",
    "water_level_overshoot": "rows taken beyond the level at which the flow would leave all its ticks equally free",
    "fills_slot": "1 if no further PRB fits into the slot",
    "fragmentation_increase": "increase in the free rows that pending flows with higher numerologies cannot use",
    "unreachable_rows": "free rows in the slot's ticks that a TB in this slot cannot use",
    "long_slot_area_loss": "area lost to pending flows that can only use longer slots",
    "relative_rate": "the TB's PRBs per tick, relative to the flow's target for its part of the UE's time",
    "slack_fraction": "fraction of the flow's slack ticks that the candidate takes",
    "ue_time_contention": "the same, weighted by the missing PRBs of the UE's later flows",
    "flow_demand_ratio": "the flow's remaining PRBs, relative to the free area in its remaining ticks",
    "ue_demand_ratio": "the same for all flows of the UE",
    "numerology": "the slot's numerology, divided by 3",
    "locked_numerology": "(numerology + 1) / 4 if the candidate locks the UE to its numerology, else 0",
    "deadline_fraction": "the end of the slot, divided by the deadline",
    "avoids_split": "1 if it splits no longer slot in which the UE is idle",
    "extends_tb": "1 if it enlarges an existing TB",
    "demand_fraction": "the flow's fraction of the missing PRBs of itself and all pending flows",
    "area_fraction": "the candidate's area, relative to the flow's free area",
    "inverse_prb_count": "1 / the candidate's PRBs",
}
_FEATURE_DTYPE = np.dtype([(name, np.float32) for name in FEATURES], align=True)

_SIZES_PER_SLOT = 4
MAX_CANDIDATES = _SIZES_PER_SLOT * MAX_CANDIDATE_SLOTS

# Gains that bring typical values into the responsive range of `_softsign`.
_ROW_RATIO_GAIN = 3
_EFFICIENCY_GAIN = 30

# With dropout, a slot gets a random size, and a candidate is dropped, with probability `dropout_percent` / this value.
_RANDOM_SIZE_DIVISOR = 140
_CANDIDATE_DROPOUT_DIVISOR = 300
_SMALL_FLOW_FREE_AREA_PER_PRB = 8 * PRB_AREA  # a small flow takes less than 1/8 of its free area
_GENERATION_OVERHEAD_WORK = 3


def create_candidate_set(state: GridState, seed: int) -> CandidateSet:
    """Create an empty candidate set.

    :param state: The grid.
    :param seed: The seed of the search's random number generator.
    """
    return CandidateSet(
        context=SearchContext.zeros(1, rng_state=seed % LCG_MODULUS),
        nodes=np.zeros(MAX_CANDIDATES, np.int64),
        prb_counts=np.zeros(MAX_CANDIDATES, np.int64),
        features=np.zeros((MAX_CANDIDATES, len(FEATURES)), np.float32),
        slot_nodes=np.empty(MAX_CANDIDATE_SLOTS, np.int64),
        reserved_ticks=np.empty(NUMEROLOGY_COUNT, np.int64),
        slack_ticks=np.empty(NUMEROLOGY_COUNT, np.int64),
        pending_prbs_by_ue=np.empty(len(state.ues)),
        busy_pending_prbs=np.empty(len(state.slots) // NODES_PER_TICK),
    )


@inline_kernel
def _softsign(value: float) -> float:
    return value / (1 + abs(value))


@inline_kernel
def _estimate_pending_losses(
    state: GridState, context: SearchContext, node: int, added_rows: int
) -> tuple[float, float]:
    """Return two costs of allocating `added_rows` in a slot, each averaged over the pending PRBs.

    The first is the increase in the rows that are left over after whole PRBs of a higher numerology. The second is the
    area that the enclosing slot of a lower numerology loses beyond the allocation itself.
    """
    numerology = get_numerology(node)
    free_rows = state.slots[node].free_rows
    remaining_rows = free_rows - added_rows
    fragmentation = 0.0
    area_loss = 0.0
    for other_numerology in range(NUMEROLOGY_COUNT):
        if other_numerology > numerology:
            remainder_mask = (1 << other_numerology) - 1
            remainder_increase = (remaining_rows & remainder_mask) - (free_rows & remainder_mask)
            fragmentation += context.pending_prbs_by_min_numerology[other_numerology] * remainder_increase
        elif other_numerology < numerology:
            level_count = numerology - other_numerology
            enclosing_node = (node & ~TREE_INDEX_MASK) + ((node & TREE_INDEX_MASK) >> level_count)
            lost_rows = max(0, state.slots[enclosing_node].free_rows - remaining_rows)
            excess_loss = (lost_rows << level_count) - added_rows
            area_loss += context.pending_prbs_by_max_numerology[other_numerology] * excess_loss
    scale = 1 / (1 + max(0.0, context.pending_prbs))
    return fragmentation * scale, area_loss * scale


@inline_kernel
def _fill_features(
    state: GridState, candidates: CandidateSet, flow_index: int, lookahead: Lookahead, candidate_index: int
) -> None:
    """Fill the row of `candidates.features` for a candidate whose node and PRB count are set."""
    features: Any = candidates.features[candidate_index].view(_FEATURE_DTYPE)[0]
    node = candidates.nodes[candidate_index]
    prb_count = candidates.prb_counts[candidate_index]
    flow = state.flows[flow_index]
    slot = state.slots[node]
    numerology = get_numerology(node)
    slot_ticks = TICKS_PER_MS >> numerology
    current_prbs = state.tb_prbs[flow_index, node]
    added_prbs = prb_count - current_prbs
    added_rows = added_prbs << numerology
    per_added_prb = 1 / added_prbs

    # The bits that it carries, and the PRBs that TBS quantisation wastes.
    tbs_table = state.tbs_tables[flow.mcs_entry]
    gained_bits = tbs_table[prb_count].tbs_bits - tbs_table[current_prbs].tbs_bits
    remaining_bits = max(0, lookahead.missing_bits - gained_bits)
    remaining_fraction = remaining_bits / lookahead.missing_bits
    extra_prbs = added_prbs + estimate_single_tb_prbs(tbs_table, remaining_bits) - lookahead.single_tb_prbs
    min_remaining_prbs = compute_min_prbs(tbs_table, remaining_bits, flow.max_bits_per_prb)
    features.served_fraction = 1 - remaining_fraction
    features.completes_flow = remaining_bits == 0
    features.efficiency_loss = _softsign(_EFFICIENCY_GAIN * (1 - gained_bits * per_added_prb / flow.max_bits_per_prb))
    features.extra_prbs = _softsign(extra_prbs)
    features.extra_prb_fraction = _softsign(_EFFICIENCY_GAIN * extra_prbs * per_added_prb)
    features.prbs_above_minimum = _softsign(float(added_prbs + min_remaining_prbs - lookahead.min_prbs))

    # The free rows that it leaves to other flows.
    per_mean_row = 1 / lookahead.mean_free_rows
    slot_free_rows = slot.free_area * (1 / TICKS_PER_MS) * (1 << numerology)  # the mean over the slot's ticks
    area_load = PRB_AREA * lookahead.missing_prbs / (lookahead.flow_free_area + 1)
    water_level_rows = lookahead.mean_free_rows * max(0.0, 1 - area_load)
    overshoot_rows = max(0.0, water_level_rows + added_rows - slot_free_rows)
    surplus_rows = slot_free_rows - 0.5 * added_rows - lookahead.mean_free_rows
    available_rows = get_available_rows(state, node)
    unreachable_rows = slot_free_rows - ((available_rows >> numerology) << numerology)
    fragmentation, area_loss = _estimate_pending_losses(state, candidates.context[0], node, added_rows)
    busy_prbs = 0.0
    for tick in range(get_start_tick(node), get_end_tick(node)):
        busy_prbs += candidates.busy_pending_prbs[tick]
    busy_demand = _ROW_RATIO_GAIN * max(0.0, busy_prbs) * (1 << numerology) * per_mean_row / state.config[0].tick_count
    features.relative_free_rows = _softsign(_ROW_RATIO_GAIN * surplus_rows * per_mean_row)
    features.busy_ue_demand = _softsign(busy_demand)
    features.water_level_overshoot = _softsign(_ROW_RATIO_GAIN * overshoot_rows * per_mean_row)
    features.fills_slot = ((available_rows - added_rows) >> numerology) == 0
    features.fragmentation_increase = _softsign(fragmentation)
    features.unreachable_rows = _softsign(_ROW_RATIO_GAIN * unreachable_rows * per_mean_row)
    features.long_slot_area_loss = _softsign(_ROW_RATIO_GAIN * area_loss * per_mean_row)

    # The UE's time. Enlarging a TB takes none. A demand ratio is 1 where demand and free area are equal.
    consumed_ticks = 0 if current_prbs else slot_ticks
    consumed_area = 0 if current_prbs else slot.free_area
    slack_fraction = min(1.0, consumed_ticks / lookahead.slack_ticks)
    flow_free_area = lookahead.flow_free_area - consumed_area if consumed_ticks < lookahead.slack_ticks else 0
    flow_demand_area = PRB_AREA * remaining_fraction * lookahead.missing_prbs
    ue_demand_area = flow_demand_area + PRB_AREA * lookahead.later_flow_prbs
    features.relative_rate = prb_count / (prb_count + lookahead.target_prbs_per_tick * slot_ticks)
    features.slack_fraction = slack_fraction
    features.ue_time_contention = slack_fraction * lookahead.later_flow_prbs / (lookahead.later_flow_prbs + added_prbs)
    features.flow_demand_ratio = 2 * flow_demand_area / (flow_demand_area + flow_free_area + 1)
    features.ue_demand_ratio = 2 * ue_demand_area / (ue_demand_area + lookahead.ue_free_area - consumed_area + 1)

    # The slot and the size.
    locks_ue = not state.config[0].allows_switching and state.ues[flow.ue_index].prb_count == 0
    doubled_area = 2 * PRB_AREA * added_prbs
    features.numerology = numerology * (1 / MAX_NUMEROLOGY)
    features.locked_numerology = (numerology + 1) / NUMEROLOGY_COUNT if locks_ue else 0.0
    features.deadline_fraction = get_end_tick(node) / flow.deadline_tick
    features.avoids_split = is_split_avoided(state, flow.ue_index, node)
    features.extends_tb = current_prbs > 0
    features.demand_fraction = lookahead.demand_fraction
    features.area_fraction = doubled_area / (doubled_area + lookahead.flow_free_area)
    features.inverse_prb_count = per_added_prb


@inline_kernel
def _select_tb_sizes(
    state: GridState, context: SearchContext, flow_index: int, lookahead: Lookahead, node: int, dropout_percent: int
) -> tuple[Any, ...]:
    """Return _SIZES_PER_SLOT PRB counts for the flow's TB in a slot. They may repeat, or add nothing to the TB."""
    tbs_table = state.tbs_tables[state.flows[flow_index].mcs_entry]
    numerology = get_numerology(node)
    current_prbs = state.tb_prbs[flow_index, node]
    if current_prbs:
        required_prbs = compute_tb_prbs(tbs_table, lookahead.missing_bits + tbs_table[current_prbs].tbs_bits)
    else:
        required_prbs = int(lookahead.single_tb_prbs)

    # The size that completes the flow or fills the slot, and the most efficient size just below it.
    available_prbs = get_available_rows(state, node) >> numerology
    max_prbs = tbs_table[min(required_prbs, current_prbs + available_prbs, MAX_PRBS)].min_prbs
    efficient_prbs = tbs_table[max(0, max_prbs - 1)].efficient_prbs_below
    # An efficient size that leaves the flow's ticks equally free.
    area_load = PRB_AREA * lookahead.missing_prbs / (lookahead.flow_free_area + 1)
    surplus_prbs = int(state.slots[node].free_rows - lookahead.mean_free_rows * (1 - area_load)) >> numerology
    leveling_prbs = tbs_table[max(0, min(max_prbs, current_prbs + surplus_prbs))].efficient_prbs_below
    # An efficient size that reaches the flow's target rate.
    target_prbs = int(np.ceil(lookahead.target_prbs_per_tick * (TICKS_PER_MS >> numerology)))
    rate_prbs = tbs_table[min(max_prbs, current_prbs + target_prbs)].efficient_prbs_above

    if dropout_percent and sample_int(context, _RANDOM_SIZE_DIVISOR) < dropout_percent:
        rate_prbs = tbs_table[current_prbs + sample_int(context, max(1, max_prbs - current_prbs))].min_prbs
    elif max_prbs == required_prbs and _SMALL_FLOW_FREE_AREA_PER_PRB * max_prbs < lookahead.flow_free_area:
        # A small flow that fits into one TB is split only if that can save a PRB, and only into more efficient TBs.
        leveling_prbs = 0
        can_save_prb = max_prbs - current_prbs > lookahead.min_prbs
        max_tbs_bits = tbs_table[max_prbs].tbs_bits
        if not can_save_prb or tbs_table[efficient_prbs].tbs_bits * max_prbs <= max_tbs_bits * efficient_prbs:
            efficient_prbs = 0
        if not can_save_prb or tbs_table[rate_prbs].tbs_bits * max_prbs <= max_tbs_bits * rate_prbs:
            rate_prbs = 0
    return np.int64(max_prbs), np.int64(efficient_prbs), np.int64(leveling_prbs), np.int64(rate_prbs)


@inline_kernel
def generate_candidates(
    state: GridState, admission: Admission, candidates: CandidateSet, flow_index: int, dropout_percent: int
) -> int:
    """Fill in the candidates of a flow, with their features.

    :param state: The grid.
    :param admission: Its admission state.
    :param candidates: The candidate set to fill.
    :param flow_index: An admitted flow with missing bits.
    :param dropout_percent: The rate at which slots and sizes are dropped at random, so that a repair finds another
        schedule. With 0, no random number is drawn.
    :return: The number of candidates.
    """
    context = candidates.context[0]
    tbs_table = state.tbs_tables[state.flows[flow_index].mcs_entry]
    lookahead = compute_lookahead(state, admission, candidates, flow_index)
    slot_count = select_slots(state, admission, candidates, flow_index, lookahead, dropout_percent)
    candidate_count = 0
    for node in candidates.slot_nodes[:slot_count]:
        current_bits = tbs_table[state.tb_prbs[flow_index, node]].tbs_bits
        prb_counts = _select_tb_sizes(state, context, flow_index, lookahead, node, dropout_percent)
        first_in_slot = candidate_count
        for size_index, prb_count in enumerate(prb_counts):
            is_valid = tbs_table[prb_count].tbs_bits > current_bits and (size_index == 0 or prb_count < prb_counts[0])
            for earlier_index in range(first_in_slot, candidate_count):
                is_valid &= candidates.prb_counts[earlier_index] != prb_count
            if not is_valid:
                continue
            if dropout_percent and sample_int(context, _CANDIDATE_DROPOUT_DIVISOR) < dropout_percent:
                continue
            candidates.nodes[candidate_count] = node
            candidates.prb_counts[candidate_count] = prb_count
            _fill_features(state, candidates, flow_index, lookahead, candidate_count)
            candidate_count += 1
    context.work += candidate_count + _GENERATION_OVERHEAD_WORK
    return candidate_count
