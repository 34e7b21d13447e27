"""Converts a window's transport blocks to grants, which are validated and committed like those of a slot scheduler.

Each slot of each numerology is one scheduling occasion. Its grants are committed when it starts, so that they can reuse
the HARQ processes of earlier slots of the window.
"""

import numpy as np

from sb3_nr._jit.decorators import inline_kernel, kernel
from sb3_nr.cell.bookings import block_booked_prbs, remove_ended_bookings
from sb3_nr.cell.harq import commit_grant, set_pending_retx
from sb3_nr.cell.occasion import clear_grant
from sb3_nr.cell.rlc import get_due_retx_bits, get_hol_arrival_ms, get_sendable_bits
from sb3_nr.cell.slot_loop import end_tick, run_start_events
from sb3_nr.cell.state import NO_HARQ_PROCESS, SimState, convert_tick_to_ms
from sb3_nr.cell.window_state import WindowFlow, WindowState
from sb3_nr.mac.gnb_state import INVALID_INDEX, GnbState
from sb3_nr.mac.grant import TYPE1
from sb3_nr.mac.quotas import reset_quotas
from sb3_nr.mac.resource_grid import SlotGrants, reset_grid
from sb3_nr.mac.validation import VALID, describe_invalid_grants, validate_grants
from sb3_nr.mac.window_occasion_table import get_window_time_index
from sb3_nr.nr import MAX_PRBS
from sb3_nr.nr.carrier import SYMBOLS_PER_SLOT
from sb3_nr.nr.tdd import DL
from sb3_nr.scenario.schema import TICKS_PER_MS
from sb3_nr.scenario.ues import NO_MCS
from sb3_nr.slicing.grid.slot_tree import (
    NODES_PER_TICK,
    NUMEROLOGY_COUNT,
    count_slots_before,
    get_end_tick,
    get_node,
    get_numerology,
    get_start_tick,
)
from sb3_nr.slicing.grid.stacking import assign_rows, stack_slots
from sb3_nr.slicing.grid.state import GridState
from sb3_nr.slicing.grid.tbs_tables import get_mcs

# The results of `send_window`. A grid that was filled through its allocator always gives the first.
WINDOW_SENT = 0
_GRANTS_REJECTED = 1  # by `validate_grants`
_OUTSIDE_WINDOW = 2
_NUMEROLOGY_NOT_ALLOWED = 3
_NUMEROLOGY_CHANGED = 4
_UE_BUSY = 5

_REASONS = {
    _OUTSIDE_WINDOW: "ends after the window",
    _NUMEROLOGY_NOT_ALLOWED: "has a numerology that the UE may not use in this window",
    _NUMEROLOGY_CHANGED: "changes the UE's numerology without numerology_switching",
    _UE_BUSY: "overlaps another transport block of the UE",
}


@kernel
def send_window(
    sim: SimState, gnb: GnbState, grants: SlotGrants, window: WindowState, grid: GridState
) -> tuple[int, int, int]:
    """Commit the grid's transport blocks and retransmissions, and run to the end of the window.

    :param sim: The simulator's state, at the start of the window.
    :param gnb: The gNB's state.
    :param grants: Scratch space, in which no link has PRBs.
    :param window: The window's state.
    :param grid: The window's grid.
    :return: WINDOW_SENT or a violation, and the UE and the PRB count concerned, for `describe_invalid_plan`.
    """
    stack_slots(grid, window.stacks)
    start_tick = sim.clock[0].tick
    for grid_tick in range(len(grid.slots) // NODES_PER_TICK):  # a slot of the highest numerology
        for numerology in range(NUMEROLOGY_COUNT):
            node = get_node(numerology, count_slots_before(grid_tick, numerology))
            if grid_tick % (TICKS_PER_MS >> numerology) or window.stacks[node].row_count == 0:
                continue
            _advance_to_tick(sim, gnb, start_tick + grid_tick * SYMBOLS_PER_SLOT)
            _begin_slot(sim, gnb, grants, node)
            violation, ue_index, prb_count = _add_slot_grants(sim, gnb, grants, window, grid, node)
            if violation != WINDOW_SENT:
                return violation, ue_index, prb_count
            if validate_grants(gnb, grants)[0] != VALID:
                return _GRANTS_REJECTED, INVALID_INDEX, 0
            _commit_slot_grants(sim, gnb, grants, window)
    _advance_to_tick(sim, gnb, start_tick + sim.config[0].period_ticks)
    return WINDOW_SENT, INVALID_INDEX, 0


def describe_invalid_plan(gnb: GnbState, grants: SlotGrants, violation: int, ue_index: int, prb_count: int) -> str:
    """Return an error message that names the numerology, the slot within the window, the UE and the values.

    :param gnb: The gNB's state.
    :param grants: The grants that `send_window` left.
    :param violation: The first result of `send_window`.
    :param ue_index: The second.
    :param prb_count: The third.
    """
    numerology, slot_index = gnb.occasion[["numerology", "pxsch_slot"]].item()
    if violation == _GRANTS_REJECTED:
        return f"numerology {numerology}: {describe_invalid_grants(gnb, grants)}"
    return (
        f"numerology {numerology}: invalid grant for UE {ue_index} in slot {slot_index}: "
        f"the block with prb_count={prb_count} {_REASONS[violation]}"
    )


@kernel
def _advance_to_tick(sim: SimState, gnb: GnbState, tick: int) -> None:
    """Handle all events up to those at the start of `tick`."""
    while True:
        run_start_events(sim, gnb)
        if sim.clock[0].tick >= tick:
            return
        end_tick(sim, gnb)


@kernel
def _begin_slot(sim: SimState, gnb: GnbState, grants: SlotGrants, node: int) -> None:
    """Set `gnb.occasion` to a slot that starts now, and block the PRBs of the running grants and their guard bands."""
    occasion = gnb.occasion[0]
    occasion.sequence_number += 1
    occasion.numerology = get_numerology(node)
    occasion.prb_count = gnb.bwps[occasion.numerology].prb_count
    occasion.pxsch_slot = count_slots_before(get_start_tick(node), occasion.numerology)
    occasion.start_tick = sim.clock[0].tick
    occasion.first_time_index = get_window_time_index(occasion.numerology, False)
    occasion.end_time_index = get_window_time_index(occasion.numerology, True) + 1
    remove_ended_bookings(sim, DL, occasion.cell_index)
    reset_grid(gnb, grants)
    block_booked_prbs(sim, gnb, grants, occasion.start_tick + 1)
    reset_quotas(gnb, grants)  # a window has no quotas, so the running grants are charged to none
    grants.totals[0].mean_aggregation_level = 1  # `update_quotas` divides by it


@kernel
def _add_slot_grants(
    sim: SimState, gnb: GnbState, grants: SlotGrants, window: WindowState, grid: GridState, node: int
) -> tuple[int, int, int]:
    """Write a slot's grants to `grants`. A block stays empty if its flow has no data, no MCS or no HARQ process."""
    for retx in grid.retransmissions[: grid.config[0].retx_count]:
        if retx.node == node:
            violation = _validate_ue(sim, gnb, grid, retx.ue_index, node)
            if violation != WINDOW_SENT:
                return violation, retx.ue_index, retx.prb_count
            first_row = assign_rows(window.stacks, node, retx.prb_count)
            _add_grant(gnb, grants, retx.ue_index, first_row, retx.prb_count)
            grants.links[retx.ue_index].is_retx = True
            set_pending_retx(
                sim, gnb, retx.ue_index, retx.harq_id, sim.harq_processes[retx.ue_index, retx.harq_id].re_count
            )

    for scenario_index, window_flow in enumerate(window.flows):
        prb_count = int(np.int64(grid.tb_prbs[scenario_index, node]))
        if prb_count == 0:
            continue
        link_index = gnb.flows[window_flow.flow_index].link_index
        violation = _validate_ue(sim, gnb, grid, link_index, node)
        if violation != WINDOW_SENT:
            return violation, link_index, prb_count
        first_row = assign_rows(window.stacks, node, prb_count)
        mcs = get_mcs(grid.flows[scenario_index].mcs_entry)
        if mcs == NO_MCS:
            continue
        if gnb.links[link_index].free_harq_count:
            _add_newtx_grant(sim, gnb, grants, window_flow, mcs, first_row, prb_count)
        else:
            window_flow.wait_reason = NO_HARQ_PROCESS
    return WINDOW_SENT, INVALID_INDEX, 0


@inline_kernel
def _validate_ue(sim: SimState, gnb: GnbState, grid: GridState, link_index: int, node: int) -> int:
    """Check what `validate_grants` does not: that a link's UE can receive a block in the current slot."""
    occasion = gnb.occasion[0]
    link = gnb.links[link_index]
    busy_until_tick = sim.links[link_index].busy_until_tick
    if get_end_tick(node) > grid.config[0].tick_count:
        return _OUTSIDE_WINDOW
    if not grid.flows[link.first_flow_index].allowed_numerologies & (1 << occasion.numerology):
        return _NUMEROLOGY_NOT_ALLOWED
    if busy_until_tick > occasion.start_tick or link.listed_occasion == occasion.sequence_number:
        return _UE_BUSY
    has_earlier_block = busy_until_tick > sim.clock[0].step * sim.config[0].period_ticks
    if has_earlier_block and link.numerology != occasion.numerology and not grid.config[0].allows_switching:
        return _NUMEROLOGY_CHANGED
    return WINDOW_SENT


@kernel
def _add_newtx_grant(
    sim: SimState, gnb: GnbState, grants: SlotGrants, window_flow: WindowFlow, mcs: int, first_row: int, prb_count: int
) -> None:
    flow_index = window_flow.flow_index
    flow = gnb.flows[flow_index]
    time_ms = convert_tick_to_ms(sim, gnb, sim.clock[0].tick)
    pending_bits = get_sendable_bits(sim, flow_index) + get_due_retx_bits(sim, flow_index, time_ms)
    if pending_bits == 0:
        return
    _add_grant(gnb, grants, flow.link_index, first_row, prb_count)
    grant = grants.links[flow.link_index]
    grant.mcs = mcs
    grant.olla_flow_index = flow.olla_flow_index
    grant.is_error_free = flow.target_bler == 0
    tbs_table = gnb.tables.tbs_bits[grant.profile_index, grant.tdra_index, grant.mcs]
    grant.allocated_bits = min(tbs_table[min(max(prb_count, 0), MAX_PRBS)], pending_bits)
    grants.flows[flow_index].prb_count = prb_count
    grants.flows[flow_index].allocated_bits = grant.allocated_bits
    gnb.packets[flow_index, 0].arrival_ms = get_hol_arrival_ms(sim, flow_index, time_ms)


@kernel
def _add_grant(gnb: GnbState, grants: SlotGrants, link_index: int, first_row: int, prb_count: int) -> None:
    """List a link at the occasion, and give its grant a run of PRBs in the whole slot."""
    occasion = gnb.occasion[0]
    link = gnb.links[link_index]
    link.listed_occasion = occasion.sequence_number
    link.numerology = occasion.numerology
    grants.granted_links[grants.totals[0].link_count] = link_index
    grants.totals[0].link_count += 1
    grant = grants.links[link_index]
    grant.allocation = TYPE1
    grant.first_prb = first_row >> occasion.numerology
    grant.prb_count = prb_count
    grant.time_index = get_window_time_index(occasion.numerology, link.fixed_mcs == INVALID_INDEX)
    grant.tdra_index = gnb.times[grant.time_index].tdra_index
    grant.profile_index = link.profile_index
    grant.layers = link.layers


@kernel
def _commit_slot_grants(sim: SimState, gnb: GnbState, grants: SlotGrants, window: WindowState) -> None:
    for link_index in grants.granted_links[: grants.totals[0].link_count]:
        harq_id = commit_grant(sim, gnb, grants, link_index)
        if not grants.links[link_index].is_retx:
            link = gnb.links[link_index]
            for flow_index in range(link.first_flow_index, link.end_flow_index):
                segment = sim.sdu_segments[flow_index, harq_id]
                sent_bits = segment.retx_bits + segment.end_bit - segment.start_bit
                window.flows[gnb.flows[flow_index].scenario_index].sent_bits += sent_bits
        clear_grant(gnb, grants, link_index)
