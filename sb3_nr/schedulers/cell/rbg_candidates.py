"""Scheduling RBG by RBG: the free PRBs of each resource block group, from the lowest up, go to one candidate flow.

A flow takes only the PRBs that it needs, and the rest of the RBG then gets a new list of candidates. A flow is a
candidate only where its grant stays legal. PRBs that a grant gives up for that are offered once more at the end. A
scheduler creates its state with `create_rbg_candidates`, and runs this loop at each occasion::

    candidate_count = find_next_candidates(gnb, grants, candidates, 0)
    while candidate_count:
        flow_index = ...  # one of candidates.flow_indices[:candidate_count], for RBG candidates.cursor[0].rbg_index
        candidate_count = allocate_and_advance(gnb, grants, candidates, flow_index)
"""

from typing import NamedTuple

import numpy as np

from sb3_nr._jit.decorators import inline_kernel, kernel
from sb3_nr._jit.records import Record, RecordArray
from sb3_nr._jit.state_tuple import state_tuple
from sb3_nr.mac.allocator import (
    UNLIMITED_BITS,
    allocate_rbg,
    can_use_rbg,
    find_max_new_aggregation_level,
    get_available_prbs,
)
from sb3_nr.mac.gnb_state import INVALID_INDEX, GnbState, get_bwp
from sb3_nr.mac.resource_grid import SlotGrants, find_free_run


class RbgCursor(Record):
    """The RBG that is being allocated."""

    rbg_index: int
    step: int  # the RBGs that have been passed, in both rounds
    candidate_count: int  # the valid length of `RbgCandidates.flow_indices`


@state_tuple
class RbgCandidates(NamedTuple):
    """An RBG with free PRBs, and the flows that can use them."""

    cursor: RecordArray[RbgCursor]  # one element
    flow_indices: np.ndarray  # in ascending order


def create_rbg_candidates(gnb: GnbState) -> RbgCandidates:
    """Create an empty list of candidates.

    :param gnb: The gNB's state, which gives the number of flows.
    """
    return RbgCandidates(cursor=RbgCursor.zeros(1), flow_indices=np.zeros(len(gnb.flows), np.int64))


@kernel
def find_next_candidates(gnb: GnbState, grants: SlotGrants, candidates: RbgCandidates, step: int) -> int:
    """Find the next RBG whose free PRBs some flow can use, and list those flows.

    :param gnb: The gNB's state.
    :param grants: The grants so far.
    :param candidates: Receives the RBG and the flows.
    :param step: 0 at first, the cursor's `step` to stay at its RBG, and one more to skip that RBG.
    :return: The number of candidates, or 0 if no such RBG is left.
    """
    rbg_count = len(grants.rbgs)
    candidate_count = 0
    rbg_index = 0
    while step < 2 * rbg_count and grants.totals[0].free_prbs:
        rbg_index = step if step < rbg_count else step - rbg_count
        rbg = grants.rbgs[rbg_index]
        if rbg.free_prbs and (step < rbg_count or rbg.has_released_prbs):
            candidate_count = _list_growing_flows(gnb, grants, candidates.flow_indices, rbg_index)
            if candidate_count:
                break
            # Rather than leave the PRBs empty, a grant may move here.
            candidate_count, waiting_count = _list_moving_flows(gnb, grants, candidates.flow_indices, rbg_index)
            if candidate_count or waiting_count == 0:
                break
        step += 1
    candidates.cursor[0].step = step
    candidates.cursor[0].rbg_index = rbg_index
    candidates.cursor[0].candidate_count = candidate_count
    return candidate_count


@inline_kernel
def allocate_and_advance(gnb: GnbState, grants: SlotGrants, candidates: RbgCandidates, flow_index: int) -> int:
    """Allocate to a candidate what it needs of the current RBG, and find the next candidates.

    :param gnb: The gNB's state.
    :param grants: The grants so far.
    :param candidates: The current RBG and its candidates, which are replaced by the next.
    :param flow_index: The selected flow.
    :return: The number of the next candidates, or 0 if the occasion is complete.
    """
    allocate_rbg(gnb, grants, flow_index, candidates.cursor[0].rbg_index, UNLIMITED_BITS)
    return find_next_candidates(gnb, grants, candidates, candidates.cursor[0].step)


@inline_kernel
def _list_growing_flows(gnb: GnbState, grants: SlotGrants, flow_indices: np.ndarray, rbg_index: int) -> int:
    """List the flows whose grant can grow into an RBG with free PRBs. This is the inner loop of most schedulers."""
    max_new_level = find_max_new_aggregation_level(gnb, grants)
    candidate_count = 0
    for flow_index in gnb.active_flows[: gnb.occasion[0].active_flow_count]:
        link_index = gnb.flows[flow_index].link_index
        if grants.flows[flow_index].pending_bits and grants.efficiency[link_index, rbg_index]:
            flow_indices[candidate_count] = flow_index
            if max_new_level != INVALID_INDEX and grants.links[link_index].prb_count == 0:
                candidate_count += gnb.links[link_index].aggregation_level <= max_new_level
            else:
                candidate_count += can_use_rbg(gnb, grants, flow_index, rbg_index)
    return candidate_count


@kernel
def _list_moving_flows(gnb: GnbState, grants: SlotGrants, flow_indices: np.ndarray, rbg_index: int) -> tuple[int, int]:
    """List the flows whose grant is shorter than the free run that starts in an RBG.

    :return: Their number, and that of all flows that could still get PRBs somewhere.
    """
    first_prb, end_prb = find_free_run(get_bwp(gnb), grants, grants.rbgs[rbg_index].run_first_prb)
    candidate_count = 0
    waiting_count = 0
    for flow_index in gnb.active_flows[: gnb.occasion[0].active_flow_count]:
        link_index = gnb.flows[flow_index].link_index
        if grants.flows[flow_index].pending_bits and get_available_prbs(gnb, grants, flow_index):
            waiting_count += 1
            if grants.efficiency[link_index, rbg_index] and grants.links[link_index].prb_count < end_prb - first_prb:
                flow_indices[candidate_count] = flow_index
                candidate_count += 1
    return candidate_count, waiting_count
