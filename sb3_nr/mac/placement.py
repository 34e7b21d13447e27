"""Finds the best free PRBs that a DCI can signal for a grant of a given size."""

from typing import NamedTuple

from sb3_nr._jit.decorators import inline_kernel, kernel
from sb3_nr.mac.gnb_state import INVALID_INDEX, GnbState, get_bwp
from sb3_nr.mac.grant import (
    HOPPING,
    INTERLEAVED,
    TYPE0,
    TYPE1,
    BandwidthPart,
    deinterleave_prb,
    is_within_bwp,
    map_prb_run,
)
from sb3_nr.mac.resource_grid import UNAVAILABLE, SlotGrants, get_run_hops, take_grant_prbs
from sb3_nr.nr.tdd import DL

# A run that abuts used PRBs or the carrier's edge leaves the free PRBs in one piece. If the other links need the whole
# carrier, it wins against a run with this many times its spectral efficiency. Type 0 grants can skip a used RBG.
_PACKING_GAIN_WITH_TYPE0 = 1.15
_PACKING_GAIN_WITHOUT_TYPE0 = 3.0
_MIN_PACKING_GAIN = 1.001
# Type 0 grants cannot use the rest of a partly used RBG. A run that starts there saves this fraction of an RBG.
_SAVED_RBG_FRACTION = 0.5
_MAX_ANCHOR_PENALTY = 1e-4  # decides among equals only
# Fibonacci hashing: 2^16 over the golden ratio, whose multiples spread most evenly over 16 bits.
_HASH_MULTIPLIER = 40503
_HASH_BITS = 16
NO_RUN_SCORE = -1.0


class PrbRun(NamedTuple):
    """A position for a grant of type 1. The first three fields are those of `Grant`."""

    allocation: int
    first_prb: int
    hop_offset_prbs: int
    efficiency_sum: int  # over its PRBs
    score: float  # NO_RUN_SCORE if there is no such position


@inline_kernel
def get_rotating_index(gnb: GnbState, link_index: int, count: int) -> int:
    """Return an index that varies from slot to slot, so that a tie does not give a link the same unreported fade.

    :param gnb: The gNB's state.
    :param link_index: The link.
    :param count: The result is below this.
    """
    slot_hash = (gnb.occasion[0].pxsch_slot + link_index) * _HASH_MULTIPLIER & ((1 << _HASH_BITS) - 1)
    return slot_hash * count >> _HASH_BITS


@inline_kernel
def has_spare_prbs(gnb: GnbState, grants: SlotGrants, prb_count: int) -> bool:
    """Return whether the occasion has PRBs that no link would use. A hop whose other half stays empty needs them.

    :param gnb: The gNB's state.
    :param grants: The grants so far.
    :param prb_count: The number of unused PRBs that it needs.
    """
    return grants.totals[0].demand_prbs + prb_count <= gnb.occasion[0].prb_count


@kernel
def find_longest_free_run(gnb: GnbState, grants: SlotGrants) -> int:
    """List the runs of free PRBs in `grants.free_runs`, and return the length of the longest.

    :param gnb: The gNB's state.
    :param grants: The grants so far.
    """
    run_count = 0
    for rbg in grants.rbgs:
        if rbg.run_prbs < rbg.free_prbs:
            for prb in range(rbg.first_prb, rbg.end_prb):
                if not grants.prb_usage[prb]:
                    run_count = _append_free_prbs(grants, run_count, prb, 1)
        elif rbg.free_prbs:
            run_count = _append_free_prbs(grants, run_count, rbg.run_first_prb, rbg.run_prbs)
    grants.totals[0].free_run_count = run_count
    max_prbs = 0
    for run in grants.free_runs[:run_count]:
        max_prbs = max(max_prbs, run.end_prb - run.first_prb)
    return max_prbs


@inline_kernel
def _append_free_prbs(grants: SlotGrants, run_count: int, first_prb: int, prb_count: int) -> int:
    """Extend the last of `run_count` free runs or start another, and return their new number."""
    if run_count == 0 or grants.free_runs[run_count - 1].end_prb != first_prb:
        grants.free_runs[run_count].first_prb = first_prb
        run_count += 1
    grants.free_runs[run_count - 1].end_prb = first_prb + prb_count
    return run_count


@kernel
def begin_run_search(gnb: GnbState, grants: SlotGrants, link_index: int) -> int:
    """Prepare calls of `find_best_run` for one link, and return the length of the longest run of free PRBs.

    It must be called again once any PRB or the link's efficiency has changed.

    :param gnb: The gNB's state.
    :param grants: The grants so far.
    :param link_index: The link.
    """
    totals = grants.totals[0]
    has_hops = totals.hop_time_index != INVALID_INDEX  # which leave halves of PRBs that do not count as free
    efficiencies = grants.efficiency[link_index]
    efficiency_sum = 0
    max_efficiency = 0
    for rbg_index in range(len(efficiencies)):
        rbg = grants.rbgs[rbg_index]
        efficiency = efficiencies[rbg_index]
        grants.efficiency_sums[rbg_index].offset = efficiency_sum - rbg.first_prb * efficiency
        grants.efficiency_sums[rbg_index].slope = efficiency
        efficiency_sum += (rbg.end_prb - rbg.first_prb) * efficiency
        max_efficiency = max(max_efficiency, efficiency * (rbg.free_prbs + has_hops > 0))
    totals.max_efficiency = max_efficiency
    return find_longest_free_run(gnb, grants)


@kernel
def find_best_run(
    gnb: GnbState,
    grants: SlotGrants,
    link_index: int,
    prb_count: int,
    max_used_prbs: int,
    diversity_gain: float,
    anchor_prb: int,
) -> PrbRun:
    """Find the free position with the highest spectral efficiency for a run, preferring one that splits no free run.

    :param gnb: The gNB's state.
    :param grants: The grants so far, after `begin_run_search` for this link.
    :param link_index: The link.
    :param prb_count: The length of the run.
    :param max_used_prbs: The free PRBs that it may use up. A hopping grant uses twice its length, until another takes
        the other halves.
    :param diversity_gain: The fraction of its efficiency that the link gives up for two parts that fade independently,
        by interleaving in the downlink or by hopping in the uplink. With 0, the run has one part.
    :param anchor_prb: Among equal positions, the one nearest to this PRB wins.
    """
    occasion = gnb.occasion[0]
    totals = grants.totals[0]
    bwp = get_bwp(gnb)
    contention = min(max(totals.demand_prbs - prb_count, 0) / bwp.prb_count, 1.0)
    if occasion.allows_type0 and grants.links[link_index].needs_best_prbs:
        contention = 0.0
    max_packing_gain = _PACKING_GAIN_WITH_TYPE0 if occasion.allows_type0 else _PACKING_GAIN_WITHOUT_TYPE0
    packing_gain = _MIN_PACKING_GAIN + (max_packing_gain - _MIN_PACKING_GAIN) * contention
    can_hop = totals.hop_time_index in (INVALID_INDEX, grants.links[link_index].time_index)
    can_hop &= occasion.direction != DL and diversity_gain > 0 and prb_count <= bwp.hop_offset_prbs
    can_interleave = occasion.direction == DL and diversity_gain > 0 and prb_count > 1

    can_split = can_interleave or (can_hop and 2 * prb_count <= max_used_prbs)
    split_gain = 1 + diversity_gain if can_split else 1.0
    max_efficiency_sum = prb_count * totals.max_efficiency
    penalty_per_prb = _MAX_ANCHOR_PENALTY / bwp.prb_count

    best_run = PrbRun(TYPE1, 0, 0, 0, NO_RUN_SCORE)
    for free_run in grants.free_runs[: totals.free_run_count]:
        first_prb = free_run.first_prb
        end_prb = free_run.end_prb
        last_start_prb = max(end_prb - prb_count, first_prb)
        prb = first_prb
        while True:  # both ends of the free run, and the RBG boundaries between them
            weight = 1 - penalty_per_prb * abs(prb - anchor_prb)
            if prb in (first_prb, last_start_prb):
                weight *= packing_gain
                rbg = grants.rbgs[bwp.rbg_indices[first_prb if prb == first_prb else end_prb - 1]]
                if occasion.allows_type0 and rbg.free_prbs < rbg.end_prb - rbg.first_prb:
                    weight *= 1 + contention * _SAVED_RBG_FRACTION * grants.rbgs[0].end_prb / prb_count
            if prb + prb_count <= end_prb:
                efficiency_sum = _sum_efficiency(bwp, grants, prb, prb + prb_count)
                if weight * efficiency_sum > best_run.score:
                    best_run = PrbRun(TYPE1, prb, 0, efficiency_sum, weight * efficiency_sum)
            weight *= split_gain
            if can_split and weight * max_efficiency_sum > best_run.score:
                if can_interleave:
                    run = PrbRun(INTERLEAVED, deinterleave_prb(bwp, prb), 0, 0, 0.0)
                    best_run = _try_split_run(bwp, grants, run, prb_count, max_used_prbs, weight, best_run)
                else:
                    offset = bwp.hop_offset_prbs if 2 * prb < bwp.prb_count else -bwp.hop_offset_prbs
                    run = PrbRun(HOPPING, prb, offset, 0, 0.0)
                    best_run = _try_split_run(bwp, grants, run, prb_count, max_used_prbs, weight, best_run)
            if prb == last_start_prb:
                break
            prb = min(bwp.rbg_starts[bwp.rbg_indices[prb] + 1], last_start_prb)
            if split_gain * max_efficiency_sum <= best_run.score:  # only a position with the packing gain can win
                prb = last_start_prb

    if can_hop:  # the reverse of another grant's hop takes the halves that it leaves
        weight = packing_gain**2 * (1 + diversity_gain)
        for other_link_index in grants.granted_links[: totals.link_count]:
            other = grants.links[other_link_index]
            if other.allocation == HOPPING and other_link_index != link_index:
                run = PrbRun(HOPPING, other.first_prb + other.hop_offset_prbs, -other.hop_offset_prbs, 0, 0.0)
                best_run = _try_split_run(bwp, grants, run, prb_count, max_used_prbs, weight, best_run)
    return best_run


@kernel
def place_run(gnb: GnbState, grants: SlotGrants, link_index: int, run: PrbRun, prb_count: int) -> None:
    """Make a run the PRBs of a link's grant.

    :param gnb: The gNB's state.
    :param grants: The grants so far, in which the link's earlier PRBs have been released.
    :param link_index: The link.
    :param run: A free position.
    :param prb_count: The length of the run.
    """
    grant = grants.links[link_index]
    _list_granted_link(grants, link_index)
    grant.allocation = run.allocation
    grant.first_prb = run.first_prb
    grant.hop_offset_prbs = run.hop_offset_prbs
    grant.prb_count = prb_count
    grant.rbg_mask = 0
    if run.allocation == HOPPING:
        grants.totals[0].hop_time_index = grant.time_index
    take_grant_prbs(gnb, grants, link_index)


@inline_kernel
def place_rbgs(gnb: GnbState, grants: SlotGrants, link_index: int, rbg_mask: int, prb_count: int) -> None:
    """Make whole RBGs the PRBs of a link's grant.

    :param gnb: The gNB's state.
    :param grants: The grants so far, in which the link's earlier PRBs have been released.
    :param link_index: The link.
    :param rbg_mask: A bit for each of the RBGs, which are wholly free.
    :param prb_count: Their PRBs.
    """
    grant = grants.links[link_index]
    _list_granted_link(grants, link_index)
    grant.allocation = TYPE0
    grant.rbg_mask = rbg_mask
    grant.prb_count = prb_count
    take_grant_prbs(gnb, grants, link_index)


@inline_kernel
def _list_granted_link(grants: SlotGrants, link_index: int) -> None:
    """Add a link to `granted_links`, if it is about to get its first PRBs."""
    if grants.links[link_index].prb_count == 0:
        totals = grants.totals[0]
        grants.granted_links[totals.link_count] = link_index
        totals.link_count += 1


@kernel
def find_best_whole_rbgs(gnb: GnbState, grants: SlotGrants, link_index: int, prb_count: int) -> tuple[int, int]:
    """Select a link's best wholly free RBGs, until they have at least `prb_count` PRBs or none is left.

    :param gnb: The gNB's state.
    :param grants: The grants so far.
    :param link_index: The link.
    :param prb_count: The required PRBs.
    :return: The bit mask of the RBGs, and their PRBs.
    """
    rbg_count = len(grants.rbgs)
    nominal_size = grants.rbgs[0].end_prb
    rbg_mask = 0
    selected_prbs = 0
    while selected_prbs < prb_count:
        best_rbg_index = INVALID_INDEX
        best_key = (False, -1)
        rbg_index = get_rotating_index(gnb, link_index, rbg_count)
        for _ in range(rbg_count):
            rbg = grants.rbgs[rbg_index]
            # The carrier's last RBG may be short. It is selected if it makes the count exact, or if no other is left.
            is_suitable = rbg.free_prbs in (nominal_size, (prb_count - selected_prbs) % nominal_size)
            key = (is_suitable, int(grants.efficiency[link_index, rbg_index]))
            if rbg.free_prbs == rbg.end_prb - rbg.first_prb and not rbg_mask >> rbg_index & 1 and key > best_key:
                best_rbg_index = rbg_index
                best_key = key
            rbg_index = rbg_index + 1 if rbg_index + 1 < rbg_count else 0
        if best_rbg_index == INVALID_INDEX:
            break
        rbg_mask |= 1 << best_rbg_index
        selected_prbs += grants.rbgs[best_rbg_index].free_prbs
    return rbg_mask, selected_prbs


@kernel
def count_used_up_prbs(bwp: BandwidthPart, grants: SlotGrants, run: PrbRun, prb_count: int) -> int:
    """Count the free PRBs that a grant would use up at a position. Those that another hopping grant has do not count.

    :param bwp: The occasion's bandwidth part.
    :param grants: The grants so far.
    :param run: The position.
    :param prb_count: The length of the run.
    :return: The count, or -1 if the position is outside the carrier or overlaps another grant.
    """
    if not is_within_bwp(bwp, run.allocation, run.first_prb, prb_count, run.hop_offset_prbs):
        return -1
    used_up_prbs = 0
    run_count = 1 if run.allocation == TYPE1 else 2
    for run_index in range(run_count):
        first_prb, end_prb = map_prb_run(bwp, run.allocation, run.first_prb, prb_count, run.hop_offset_prbs, run_index)
        conflicts = UNAVAILABLE | get_run_hops(run.allocation, run_index)
        for prb in range(first_prb, end_prb):
            if grants.prb_usage[prb] & conflicts:
                return -1
            used_up_prbs += grants.prb_usage[prb] == 0
    return used_up_prbs


@inline_kernel
def _try_split_run(
    bwp: BandwidthPart,
    grants: SlotGrants,
    run: PrbRun,
    prb_count: int,
    max_used_prbs: int,
    weight: float,
    best_run: PrbRun,
) -> PrbRun:
    """Return an interleaved or hopping position if it is free, has two parts and is better than `best_run`."""
    allocation, first_prb, hop_offset_prbs, _, _ = run
    if not is_within_bwp(bwp, allocation, first_prb, prb_count, hop_offset_prbs):
        return best_run
    efficiency_sum = 0
    for run_index in range(2):
        part_first_prb, part_end_prb = map_prb_run(bwp, allocation, first_prb, prb_count, hop_offset_prbs, run_index)
        # One PRB is tested here, and all of them only if the position would win.
        conflicts = UNAVAILABLE | get_run_hops(allocation, run_index)
        if part_first_prb == part_end_prb or grants.prb_usage[part_first_prb] & conflicts:
            return best_run
        efficiency_sum += _sum_efficiency(bwp, grants, part_first_prb, part_end_prb)
    if allocation == HOPPING:
        efficiency_sum >>= 1
    score = weight * efficiency_sum
    if score > best_run.score and 0 <= count_used_up_prbs(bwp, grants, run, prb_count) <= max_used_prbs:
        return PrbRun(allocation, first_prb, hop_offset_prbs, efficiency_sum, score)
    return best_run


@inline_kernel
def _sum_efficiency(bwp: BandwidthPart, grants: SlotGrants, first_prb: int, end_prb: int) -> int:
    """Sum the efficiency of the link of `begin_run_search` over a run that is not empty."""
    first = grants.efficiency_sums[bwp.rbg_indices[first_prb]]
    last = grants.efficiency_sums[bwp.rbg_indices[end_prb - 1]]
    return last.offset + end_prb * last.slope - first.offset - first_prb * first.slope
