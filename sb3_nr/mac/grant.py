"""The grant record. It holds its PRBs in the form in which a DCI signals them, so it can hold no other set."""

from typing import Annotated

import numpy as np

from sb3_nr._jit.decorators import inline_kernel, kernel
from sb3_nr._jit.records import Flag, Record
from sb3_nr.nr import MAX_PRBS, NUMEROLOGIES

# The values of `Grant.allocation`.
TYPE0 = 0  # whole RBGs (TS 38.214 5.1.2.2.1)
TYPE1 = 1  # one run of PRBs (TS 38.214 5.1.2.2.2 and 6.1.2.2.2)
INTERLEAVED = 2  # one run of virtual resource blocks, which maps to both halves of the carrier (TS 38.211 7.3.1.6)
HOPPING = 3  # one run, which moves by an offset after half of its symbols (TS 38.214 6.3.1)
ALLOCATION_NAMES = ("type0", "type1", "interleaved", "hopping")

MAX_RBGS = 18  # TS 38.214 Table 5.1.2.2.1-1 allows no more
_BUNDLE_SHIFT = 1  # a shift takes fewer instructions than a division that rounds down
BUNDLE_PRBS = 1 << _BUNDLE_SHIFT  # the unit of interleaving
_MAX_BWP_PRBS = MAX_PRBS << NUMEROLOGIES[-1]  # on a window's idealised grid, numerology 0 may span any carrier


class BandwidthPart(Record):
    """The carrier as one numerology divides it.

    Each numerology has the carrier's number of RBGs, over the same frequencies. Only those of the carrier's own
    numerology are the standard's, so the others serve as CQI sub-bands only, and may hold no PRB.
    """

    prb_count: int
    cce_count: int  # in one monitoring occasion
    max_aggregation_level: int  # the highest that fits into those
    rbg_count: int
    allows_type0: Flag  # in the downlink
    interleaver_prbs: int  # the distance between the two halves of an interleaved grant
    hop_offset_prbs: int  # a UE is configured with this offset, and with the one that reverses it
    rbg_starts: Annotated[np.ndarray, (np.int64, MAX_RBGS + 1)]  # the first PRB of each RBG, and then `prb_count`
    rbg_indices: Annotated[np.ndarray, (np.uint8, _MAX_BWP_PRBS)]  # the RBG of each PRB


class Grant(Record):
    """One transmission of one link's transport block. Links whose grants share PRBs would each have their own."""

    # In frequency
    allocation: int
    prb_count: int
    first_prb: int  # of the run or its first hop; a virtual resource block if it is interleaved; unused with TYPE0
    rbg_mask: int  # a bit for each RBG that it has whole
    hop_offset_prbs: int  # added to `first_prb` for the second hop; it may be negative
    # In time
    time_index: int  # into `GnbState.times`
    tdra_index: int  # that of its time allocation
    repetitions: int
    # The transport block
    profile_index: int  # its pair of MCS table and layers, as in `LinkState`
    layers: int
    beam_index: int
    mcs: int
    tbs_bits: int
    is_retx: Flag
    aggregation_level: int  # the CCEs of its DCI, or 0 without one
    is_configured: Flag  # it has the PRBs and the MCS of the link's configured grant

    # The engine sets these when it commits the grant.
    link_index: int
    numerology: int
    start_tick: int
    dci_ms: float  # the start of the monitoring occasion of its DCI
    csi_measurement_slot: int  # that of the latest report when it was made
    power_fraction: float  # the transmit power per PRB, as a fraction of the full level

    # The allocator's working state
    max_prbs: int  # the limit that the carrier or the UE's power sets
    whole_rbg_prbs: int  # the PRBs in `rbg_mask`
    efficiency_sum: int  # the sum of `SlotGrants.efficiency` over its PRBs
    wideband_efficiency: int  # the mean of `SlotGrants.efficiency` over the RBGs
    allocated_bits: int  # the part of `tbs_bits` that holds data
    explicit_mcs: int  # a scheduler's choice, or INVALID_INDEX for the MCS that suits the mean efficiency
    needs_best_prbs: Flag  # a scheduler's choice: where others can skip RBGs, a run gives up no SINR to abut them
    olla_flow_index: int  # the flow whose OLLA gets the HARQ feedback, or INVALID_INDEX if the scheduler set the MCS
    is_error_free: Flag


@inline_kernel
def count_prb_runs(bwp: BandwidthPart, grant: Grant) -> int:
    """Return the number of runs that `get_prb_run` gives for a grant.

    :param bwp: The grant's bandwidth part.
    :param grant: The grant.
    """
    if grant.allocation == TYPE0:
        return bwp.rbg_count
    return 1 if grant.allocation == TYPE1 else 2


@inline_kernel
def get_prb_run(bwp: BandwidthPart, grant: Grant, run_index: int) -> tuple[int, int]:
    """Return the first physical PRB of one of a grant's runs, and the PRB after its last. A run may be empty.

    :param bwp: The grant's bandwidth part.
    :param grant: The grant.
    :param run_index: An RBG with TYPE0, a half of the carrier if it is interleaved, and a hop if it hops.
    """
    if grant.allocation != TYPE0:
        return map_prb_run(bwp, grant.allocation, grant.first_prb, grant.prb_count, grant.hop_offset_prbs, run_index)
    first_prb = bwp.rbg_starts[run_index]
    return first_prb, bwp.rbg_starts[run_index + 1] if grant.rbg_mask >> run_index & 1 else first_prb


@inline_kernel
def map_prb_run(
    bwp: BandwidthPart, allocation: int, first_prb: int, prb_count: int, hop_offset_prbs: int, run_index: int
) -> tuple[int, int]:
    """Return the result of `get_prb_run` for a grant with these fields, whose `allocation` is not TYPE0.

    :param bwp: The bandwidth part.
    :param allocation: TYPE1, INTERLEAVED or HOPPING.
    :param first_prb: As in `Grant`.
    :param prb_count: As in `Grant`.
    :param hop_offset_prbs: As in `Grant`.
    :param run_index: 0 or 1.
    """
    end_prb = first_prb + prb_count
    if allocation != INTERLEAVED:
        return first_prb + run_index * hop_offset_prbs, end_prb + run_index * hop_offset_prbs
    # Even bundles map to the lower half of the carrier, and odd ones to the upper half.
    lower_first_prb = _count_even_bundle_prbs(first_prb)
    lower_end_prb = _count_even_bundle_prbs(end_prb)
    if run_index == 0:
        return lower_first_prb, lower_end_prb
    return bwp.interleaver_prbs + first_prb - lower_first_prb, bwp.interleaver_prbs + end_prb - lower_end_prb


@inline_kernel
def deinterleave_prb(bwp: BandwidthPart, prb: int) -> int:
    """Return the virtual resource block that interleaving maps to a PRB.

    :param bwp: The bandwidth part.
    :param prb: A physical PRB.
    """
    half_index = 1 if prb >= bwp.interleaver_prbs else 0
    prb -= half_index * bwp.interleaver_prbs
    return (2 * (prb >> _BUNDLE_SHIFT) + half_index) * BUNDLE_PRBS + (prb & (BUNDLE_PRBS - 1))


@inline_kernel
def is_within_bwp(bwp: BandwidthPart, allocation: int, first_prb: int, prb_count: int, hop_offset_prbs: int) -> bool:
    """Return whether a run lies within its bandwidth part, in both hops or within the interleaved bundles.

    :param bwp: The bandwidth part.
    :param allocation: TYPE1, INTERLEAVED or HOPPING.
    :param first_prb: As in `Grant`.
    :param prb_count: As in `Grant`.
    :param hop_offset_prbs: As in `Grant`, and 0 unless it hops.
    """
    max_end_prb = min(2 * bwp.interleaver_prbs, bwp.prb_count) if allocation == INTERLEAVED else bwp.prb_count
    return first_prb + min(hop_offset_prbs, 0) >= 0 and first_prb + prb_count + max(hop_offset_prbs, 0) <= max_end_prb


@kernel
def count_rbg_prbs(bwp: BandwidthPart, grant: Grant, rbg_prbs: np.ndarray) -> None:
    """Count a grant's PRBs in each RBG. If it hops, those of both hops count.

    :param bwp: The grant's bandwidth part.
    :param grant: The grant.
    :param rbg_prbs: The output, by RBG.
    """
    for rbg_index in range(len(rbg_prbs)):
        rbg_prbs[rbg_index] = 0
    for run_index in range(count_prb_runs(bwp, grant)):
        first_prb, end_prb = get_prb_run(bwp, grant, run_index)
        while first_prb < end_prb:
            rbg_index = bwp.rbg_indices[first_prb]
            next_prb = min(bwp.rbg_starts[rbg_index + 1], end_prb)
            rbg_prbs[rbg_index] += next_prb - first_prb
            first_prb = next_prb


@kernel
def compute_touched_rbg_mask(bwp: BandwidthPart, grant: Grant) -> int:
    """Return a bit for each RBG in which a grant has a PRB.

    :param bwp: The grant's bandwidth part.
    :param grant: The grant.
    """
    rbg_mask = 0
    for run_index in range(count_prb_runs(bwp, grant)):
        first_prb, end_prb = get_prb_run(bwp, grant, run_index)
        if first_prb < end_prb:
            rbg_mask |= (2 << bwp.rbg_indices[end_prb - 1]) - (1 << bwp.rbg_indices[first_prb])
    return rbg_mask


@inline_kernel
def count_common_prbs(bwp: BandwidthPart, grant: Grant, other_grant: Grant) -> int:
    """Count the PRBs that two downlink grants of one numerology have in common.

    :param bwp: Their bandwidth part.
    :param grant: One grant.
    :param other_grant: The other.
    """
    common_prbs = 0
    for run_index in range(count_prb_runs(bwp, grant)):
        first_prb, end_prb = get_prb_run(bwp, grant, run_index)
        for other_run_index in range(count_prb_runs(bwp, other_grant)):
            other_first_prb, other_end_prb = get_prb_run(bwp, other_grant, other_run_index)
            common_prbs += max(min(end_prb, other_end_prb) - max(first_prb, other_first_prb), 0)
    return common_prbs


@inline_kernel
def _count_even_bundle_prbs(end_vrb: int) -> int:
    """Count the virtual resource blocks before `end_vrb` that lie in even bundles."""
    pair_count = end_vrb >> (_BUNDLE_SHIFT + 1)
    return pair_count * BUNDLE_PRBS + min(end_vrb & (2 * BUNDLE_PRBS - 1), BUNDLE_PRBS)
