"""The resource grid of one scheduling occasion: which PRBs are free, and what each link's transport block holds.

A link's PRBs form one transport block, into which its flows are multiplexed. Each PRB is allocated on behalf of one
flow, and counts for that flow's quota. Schedulers read these records, and get PRBs through `sb3_nr.mac.allocator`.
All PRBs here are those of the occasion's numerology.
"""

from typing import NamedTuple

import numpy as np

from sb3_nr._jit.arithmetic import ceil_div
from sb3_nr._jit.decorators import inline_kernel, kernel
from sb3_nr._jit.records import Flag, Record, RecordArray
from sb3_nr._jit.state_tuple import state_tuple
from sb3_nr.mac.gnb_state import INVALID_INDEX, GnbState, get_bwp
from sb3_nr.mac.grant import HOPPING, BandwidthPart, Grant, count_prb_runs, get_prb_run
from sb3_nr.nr import MAX_PRBS

# The bits of `SlotGrants.prb_usage`. A PRB without any is free.
FIRST_HOP = 1  # a grant of this occasion has it in the first half of its symbols
SECOND_HOP = 2
BOTH_HOPS = FIRST_HOP | SECOND_HOP
BLOCKED = 4  # a grant of another occasion has it, or a guard band
RESERVED = 8  # kept free for a configured grant or another numerology
AVOIDED = 16  # left out of the current search
UNAVAILABLE = BLOCKED | RESERVED | AVOIDED


class GridTotals(Record):
    """The totals over the carrier."""

    free_prbs: int
    link_count: int  # the valid length of `SlotGrants.granted_links`
    hop_time_index: int  # the `time_index` of the grants that hop, which must all be equal, or INVALID_INDEX
    free_run_count: int  # the valid length of `SlotGrants.free_runs`
    max_efficiency: int  # of the link of `SlotGrants.efficiency_sums`, in any RBG that it could use
    unmet_quota_prbs: float  # by which the quotas' reservations exceeded the free PRBs before the first grant

    # The links with an active flow or a pending retransmission, before the first grant
    waiting_link_count: int
    demand_prbs: int  # an estimate of what they need, each at most the whole carrier
    demand_cces: int
    max_aggregation_level: int
    max_time_index: int  # their longest default grant
    max_repetitions: int

    # The PDCCH
    free_cces: int
    free_ue_grants: int  # the further UEs that `max_ues_per_slot` allows
    mean_aggregation_level: int  # of the waiting links, rounded up
    remaining_grants: int  # the further DCIs of that level that both of these limits allow
    dci_prbs: int  # the free PRBs that the DCIs of a monitoring occasion inside a slot take


class RbgUsage(Record):
    """The usage of one resource block group."""

    first_prb: int
    end_prb: int  # one past its last PRB
    free_prbs: int
    run_first_prb: int  # its longest run of free PRBs
    run_prbs: int
    owner_link_index: int  # the link that took its last PRB, or INVALID_INDEX while it has free PRBs
    has_released_prbs: Flag  # a grant has given up PRBs in it


class FreeRun(Record):
    """Adjacent free PRBs, with none before or after them."""

    first_prb: int
    end_prb: int  # one past its last PRB


class EfficiencySum(Record):
    """For a PRB in one RBG or at its end, a link's efficiency sums to `offset` + PRB * `slope` over all lower PRBs."""

    offset: int
    slope: int


class FlowGrant(Record):
    """One flow's part of its link's grant."""

    prb_count: int
    allocated_bits: int
    pending_bits: int  # the queued bits that the transport block does not hold
    is_backlogged: Flag  # it counts in its quota's `backlogged_count`
    # The head-of-line packet: the oldest one that the transport block does not complete
    hol_bits: int  # its remaining bits
    hol_arrival_ms: float


class QuotaUsage(Record):
    """The limits and the usage of one quota."""

    dedicated_prbs: int
    min_prbs: int
    max_prbs: int
    booked_prbs: float  # those of earlier grants that are still running
    used_prbs: float  # including `booked_prbs`. A retransmission counts for each of its flows with a fraction
    unreserved_prbs: int  # the free PRBs that no other quota reserves
    available_prbs: int  # what its flows may still be allocated, of those
    backlogged_count: int  # its flows with pending bits, plus its pending retransmissions
    link_count: int  # the links whose DCI was allocated on its behalf
    can_add_link: Flag  # `GridTotals.remaining_grants` allows it another link


@state_tuple
class SlotGrants(NamedTuple):
    """The output of a slot scheduler."""

    totals: RecordArray[GridTotals]  # one element
    prb_usage: np.ndarray  # [PRB]
    rbgs: RecordArray[RbgUsage]
    links: RecordArray[Grant]
    rbg_prbs: np.ndarray  # [link, RBG]: the allocated PRBs, in both hops
    efficiency: np.ndarray  # [link, RBG]: the basis of the MCS, in 1 / EFFICIENCY_STEPS bits per resource element
    flows: RecordArray[FlowGrant]
    quotas: RecordArray[QuotaUsage]
    granted_links: np.ndarray  # indices of the links that have PRBs
    # Scratch space, which `sb3_nr.mac.placement.begin_run_search` fills
    free_runs: RecordArray[FreeRun]
    efficiency_sums: RecordArray[EfficiencySum]  # [RBG]


def create_slot_grants(gnb: GnbState) -> SlotGrants:
    """Create an empty resource grid.

    :param gnb: The gNB's state, which gives the numbers of links, flows, RBGs and quotas.
    """
    link_count = len(gnb.links)
    rbg_count = len(gnb.rbg_sizes)
    prb_count = max(MAX_PRBS, gnb.bwps["prb_count"].max())
    return SlotGrants(
        totals=GridTotals.zeros(1),
        prb_usage=np.zeros(prb_count, np.uint8),
        rbgs=RbgUsage.zeros(rbg_count, owner_link_index=INVALID_INDEX),
        links=Grant.zeros(link_count),
        rbg_prbs=np.zeros((link_count, rbg_count), np.uint8),
        efficiency=np.zeros((link_count, rbg_count), np.int32),
        flows=FlowGrant.zeros(len(gnb.flows)),
        quotas=QuotaUsage.zeros(gnb.quotas.shape[1]),
        granted_links=np.zeros(link_count, np.int64),
        free_runs=FreeRun.zeros(ceil_div(prb_count, 2)),
        efficiency_sums=EfficiencySum.zeros(rbg_count),
    )


@inline_kernel
def reset_grid(gnb: GnbState, grants: SlotGrants) -> None:
    """Make all PRBs of the occasion's bandwidth part free.

    :param gnb: The gNB's state.
    :param grants: The grants, in which no link has PRBs.
    """
    bwp = get_bwp(gnb)
    totals = grants.totals[0]
    totals.free_prbs = bwp.prb_count
    totals.link_count = 0
    totals.hop_time_index = INVALID_INDEX
    prb_usage = grants.prb_usage
    for prb in range(len(prb_usage)):
        prb_usage[prb] = 0
    for rbg_index, rbg in enumerate(grants.rbgs):
        rbg.first_prb = bwp.rbg_starts[rbg_index]
        rbg.end_prb = bwp.rbg_starts[rbg_index + 1]
        rbg.free_prbs = rbg.end_prb - rbg.first_prb
        rbg.run_first_prb = rbg.first_prb
        rbg.run_prbs = rbg.free_prbs
        rbg.owner_link_index = INVALID_INDEX
        rbg.has_released_prbs = False


@inline_kernel
def block_grant_prbs(gnb: GnbState, grants: SlotGrants, grant: Grant, usage: int) -> None:
    """Mark the PRBs that overlap a grant of another occasion, and a guard band if it has another numerology.

    `recount_free_prbs` must follow.

    :param gnb: The gNB's state.
    :param grants: The grants so far.
    :param grant: A committed grant.
    :param usage: BLOCKED, RESERVED or AVOIDED.
    """
    bwp = gnb.bwps[grant.numerology]
    for run_index in range(count_prb_runs(bwp, grant)):
        first_prb, end_prb = get_prb_run(bwp, grant, run_index)
        block_frequencies(gnb, grants, grant.numerology, first_prb, end_prb, usage)


@kernel
def block_frequencies(
    gnb: GnbState, grants: SlotGrants, numerology: int, first_prb: int, end_prb: int, usage: int
) -> None:
    """Do what `block_grant_prbs` does, for one run of PRBs.

    :param gnb: The gNB's state.
    :param grants: The grants so far.
    :param numerology: The numerology of the run.
    :param first_prb: Its first PRB.
    :param end_prb: The PRB after its last.
    :param usage: BLOCKED, RESERVED or AVOIDED.
    """
    if first_prb >= end_prb:
        return
    occasion = gnb.occasion[0]
    if numerology != occasion.numerology:
        guard_units = gnb.config[0].guard_prbs << max(numerology, occasion.numerology)  # of 180 kHz
        first_prb = max((first_prb << numerology) - guard_units, 0) >> occasion.numerology
        end_prb = min(ceil_div((end_prb << numerology) + guard_units, 1 << occasion.numerology), occasion.prb_count)
    for prb in range(first_prb, end_prb):
        grants.prb_usage[prb] |= usage


@inline_kernel
def clear_avoided_prbs(grants: SlotGrants) -> None:
    """Remove the mark AVOIDED from all PRBs.

    :param grants: The grants so far.
    """
    for prb in range(len(grants.prb_usage)):
        grants.prb_usage[prb] &= ~AVOIDED
    recount_free_prbs(grants)


@kernel
def restrict_to_rbgs(grants: SlotGrants, link_index: int, rbg_mask: int) -> None:
    """Hide from the allocator the RBGs outside a mask in which a link has no PRBs. `unrestrict_rbgs` must follow.

    Their PRBs still count as free in the totals, since the quotas' reservations and the DCIs may lie there.

    :param grants: The grants so far.
    :param link_index: The link that is allocated next.
    :param rbg_mask: A bit for each RBG that it may take.
    """
    for rbg_index, rbg in enumerate(grants.rbgs):
        if rbg.free_prbs and not rbg_mask >> rbg_index & 1 and not grants.rbg_prbs[link_index, rbg_index]:
            hide_rbg(grants, rbg)


@inline_kernel
def hide_rbg(grants: SlotGrants, rbg: RbgUsage) -> None:
    """Do for one RBG what `restrict_to_rbgs` does.

    :param grants: The grants so far.
    :param rbg: One of their RBGs.
    """
    for prb in range(rbg.first_prb, rbg.end_prb):
        grants.prb_usage[prb] |= AVOIDED
    rbg.free_prbs = 0
    rbg.run_prbs = 0


@inline_kernel
def unrestrict_rbgs(grants: SlotGrants) -> None:
    """Reverse `restrict_to_rbgs`.

    :param grants: The grants so far.
    """
    free_prbs = grants.totals[0].free_prbs
    clear_avoided_prbs(grants)
    grants.totals[0].free_prbs = free_prbs


@kernel
def recount_free_prbs(grants: SlotGrants) -> None:
    """Update the free PRBs of all RBGs from `prb_usage`.

    :param grants: The grants so far.
    """
    for rbg in grants.rbgs:
        _recount_rbg(grants, rbg)


@inline_kernel
def take_grant_prbs(gnb: GnbState, grants: SlotGrants, link_index: int) -> None:
    """Mark the PRBs that a link's grant names as used.

    :param gnb: The gNB's state.
    :param grants: The grants so far, in which those PRBs are free.
    :param link_index: The link.
    """
    _mark_grant_prbs(get_bwp(gnb), grants, link_index, True)


@inline_kernel
def release_grant_prbs(gnb: GnbState, grants: SlotGrants, link_index: int) -> None:
    """Mark the PRBs of a link's grant as free. The grant keeps its fields, so `take_grant_prbs` reverses this.

    :param gnb: The gNB's state.
    :param grants: The grants so far.
    :param link_index: The link.
    """
    _mark_grant_prbs(get_bwp(gnb), grants, link_index, False)


@inline_kernel
def take_rbg_prbs(grants: SlotGrants, link_index: int, rbg_index: int, first_prb: int, end_prb: int, hops: int) -> None:
    """Mark a run of PRBs within one RBG as used by a link.

    :param grants: The grants so far.
    :param link_index: The link.
    :param rbg_index: The RBG.
    :param first_prb: The first PRB of the run.
    :param end_prb: The PRB after its last.
    :param hops: FIRST_HOP, SECOND_HOP or BOTH_HOPS.
    """
    grant = grants.links[link_index]
    rbg = grants.rbgs[rbg_index]
    for prb in range(first_prb, end_prb):
        grants.prb_usage[prb] |= hops
    grants.rbg_prbs[link_index, rbg_index] += end_prb - first_prb
    if hops == BOTH_HOPS and rbg.free_prbs == end_prb - first_prb:
        grants.totals[0].free_prbs -= rbg.free_prbs
        rbg.free_prbs = 0
        rbg.run_prbs = 0
    else:
        _recount_rbg(grants, rbg)
    if rbg.free_prbs == 0:
        rbg.owner_link_index = link_index
    if hops == BOTH_HOPS and grants.rbg_prbs[link_index, rbg_index] == rbg.end_prb - rbg.first_prb:
        grant.rbg_mask |= 1 << rbg_index
        grant.whole_rbg_prbs += rbg.end_prb - rbg.first_prb


@inline_kernel
def find_free_run(bwp: BandwidthPart, grants: SlotGrants, prb: int) -> tuple[int, int]:
    """Return the first PRB of the next run of free PRBs, and the PRB after its last. Both are equal if there is none.

    :param bwp: The occasion's bandwidth part.
    :param grants: The grants so far.
    :param prb: The PRB at which the search starts.
    """
    while prb < bwp.prb_count and grants.prb_usage[prb]:
        rbg = grants.rbgs[bwp.rbg_indices[prb]]
        prb = prb + 1 if rbg.free_prbs else rbg.end_prb
    end_prb = prb
    while end_prb < bwp.prb_count and not grants.prb_usage[end_prb]:
        rbg = grants.rbgs[bwp.rbg_indices[end_prb]]
        end_prb = end_prb + rbg.run_prbs if end_prb == rbg.run_first_prb else end_prb + 1
    return prb, end_prb


@inline_kernel
def get_run_hops(allocation: int, run_index: int) -> int:
    """Return the bits of `SlotGrants.prb_usage` that one of a grant's runs sets.

    :param allocation: The grant's `allocation`.
    :param run_index: The index of the run.
    """
    if allocation != HOPPING:
        return BOTH_HOPS
    return SECOND_HOP if run_index else FIRST_HOP


@kernel
def _mark_grant_prbs(bwp: BandwidthPart, grants: SlotGrants, link_index: int, is_used: bool) -> None:
    grant = grants.links[link_index]
    grant.whole_rbg_prbs = 0
    for run_index in range(count_prb_runs(bwp, grant)):
        first_prb, end_prb = get_prb_run(bwp, grant, run_index)
        hops = get_run_hops(grant.allocation, run_index)
        while first_prb < end_prb:
            rbg_index = bwp.rbg_indices[first_prb]
            rbg = grants.rbgs[rbg_index]
            next_prb = min(rbg.end_prb, end_prb)
            if is_used:
                take_rbg_prbs(grants, link_index, rbg_index, first_prb, next_prb, hops)
            else:
                for prb in range(first_prb, next_prb):
                    grants.prb_usage[prb] &= ~hops
                grants.rbg_prbs[link_index, rbg_index] = 0
                rbg.owner_link_index = INVALID_INDEX
                rbg.has_released_prbs = True
                _recount_rbg(grants, rbg)
            first_prb = next_prb


@kernel
def _recount_rbg(grants: SlotGrants, rbg: RbgUsage) -> None:
    free_prbs = 0
    run_prbs = 0
    rbg.run_prbs = 0
    for prb in range(rbg.first_prb, rbg.end_prb):
        if grants.prb_usage[prb]:
            run_prbs = 0
            continue
        free_prbs += 1
        run_prbs += 1
        if run_prbs > rbg.run_prbs:
            rbg.run_prbs = run_prbs
            rbg.run_first_prb = prb + 1 - run_prbs
    grants.totals[0].free_prbs += free_prbs - rbg.free_prbs
    rbg.free_prbs = free_prbs
