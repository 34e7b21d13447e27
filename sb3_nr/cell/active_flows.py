"""Lists what a scheduling occasion can serve, and sets each of those links' defaults for the scheduler."""

import math

from sb3_nr._jit.decorators import inline_kernel, kernel
from sb3_nr.cell.bsr import has_pending_data, update_buffer_status
from sb3_nr.cell.configured_grants import update_cg_occasions
from sb3_nr.cell.harq import select_pending_retx
from sb3_nr.cell.queues import discard_expired_packets
from sb3_nr.cell.state import NO_HARQ_PROCESS, OUT_OF_COVERAGE, SimState
from sb3_nr.mac.gnb_state import INVALID_INDEX, GnbState, get_bwp, has_deadline
from sb3_nr.mac.precoding import apply_reported_precoder
from sb3_nr.mac.quotas import reset_quotas
from sb3_nr.mac.resource_grid import SlotGrants
from sb3_nr.mac.retransmission import is_backing_off
from sb3_nr.mac.transport_block import (
    estimate_required_prbs,
    select_time_allocation,
    set_spectral_efficiency,
    set_time_allocation,
    update_hol_packet,
)


@kernel
def list_active_flows(sim: SimState, gnb: GnbState, grants: SlotGrants) -> None:
    """Fill `gnb.active_flows`, `gnb.retx_links` and the demand in `grants.totals`.

    :param sim: The simulator's state.
    :param gnb: The gNB's state, whose `occasion` gives the cell, the direction, the numerology and the time.
    :param grants: The grants, in which no link has PRBs.
    """
    occasion = gnb.occasion[0]
    occasion.sequence_number += 1
    occasion.active_flow_count = 0
    occasion.retx_link_count = 0
    totals = grants.totals[0]
    totals.waiting_link_count = 0
    totals.demand_prbs = 0
    totals.demand_cces = 0
    totals.max_aggregation_level = 0
    totals.max_time_index = 0
    totals.max_repetitions = 1
    reset_quotas(gnb, grants)

    time_ms = sim.clock[0].tick / gnb.config[0].ticks_per_ms
    link_indices = sim.first_link_indices[occasion.direction]
    for link_index in range(link_indices[occasion.cell_index], link_indices[occasion.cell_index + 1]):
        link = gnb.links[link_index]
        ue_link = sim.links[link_index]
        if link.numerology != occasion.numerology or ue_link.busy_until_tick > occasion.start_tick:
            continue
        if link.is_edge != occasion.is_edge_zone:
            continue
        link.retx_re_count = 0
        link.retx_prbs = 0
        if ue_link.pending_retx_count:
            select_pending_retx(sim, gnb, link_index)
            tx_count = sim.harq_processes[link_index, ue_link.retx_harq_id].tx_count
            failed_grant = sim.harq_grants[link_index, ue_link.retx_harq_id]
            if link.retx_re_count and is_backing_off(gnb, link, tx_count, failed_grant):
                link.retx_re_count = 0
        if sim.configured_grants[link_index].next_occasion_ms <= occasion.start_ms:
            update_cg_occasions(sim, gnb, link_index)
        first_active_index = occasion.active_flow_count
        for flow_index in range(link.first_flow_index, link.end_flow_index):
            _list_flow(sim, gnb, grants, flow_index, time_ms)
        if occasion.active_flow_count > first_active_index or link.retx_re_count:
            _prepare_link(sim, gnb, grants, link_index, first_active_index, time_ms)


@inline_kernel
def _list_flow(sim: SimState, gnb: GnbState, grants: SlotGrants, flow_index: int, time_ms: float) -> None:
    occasion = gnb.occasion[0]
    flow = gnb.flows[flow_index]
    link = gnb.links[flow.link_index]
    flow.queued_bits = 0
    grants.flows[flow_index].pending_bits = 0
    grants.flows[flow_index].is_backlogged = False
    if occasion.do_dcis_take_prbs and gnb.config[0].discard_late:  # inside a slot, in the downlink
        discard_expired_packets(sim.queues, flow_index, occasion.delivery_ms)
    if not has_pending_data(sim, gnb, flow_index, time_ms) or (occasion.is_preempting and not flow.is_low_latency):
        return
    if not link.in_coverage:
        sim.wait_counts[flow_index, OUT_OF_COVERAGE] += not occasion.is_preview
    elif link.free_harq_count == 0:
        sim.wait_counts[flow_index, NO_HARQ_PROCESS] += not occasion.is_preview
    else:
        gnb.active_flows[occasion.active_flow_count] = flow_index
        occasion.active_flow_count += 1


@kernel
def _prepare_link(
    sim: SimState, gnb: GnbState, grants: SlotGrants, link_index: int, first_active_index: int, time_ms: float
) -> None:
    """Set a waiting link's link adaptation, buffer status, grant length and aggregation level."""
    occasion = gnb.occasion[0]
    totals = grants.totals[0]
    link = gnb.links[link_index]
    grant = grants.links[link_index]
    flow_indices = gnb.active_flows[first_active_index : occasion.active_flow_count]

    # The flows share one transport block, so its MCS must suit the strictest of them.
    strictest_flow_index = flow_indices[0] if len(flow_indices) else link.first_flow_index
    for flow_index in flow_indices:
        if gnb.flows[flow_index].target_bler < gnb.flows[strictest_flow_index].target_bler:
            strictest_flow_index = flow_index
    apply_reported_precoder(link, grant)
    grant.explicit_mcs = INVALID_INDEX
    grant.needs_best_prbs = False
    grant.olla_flow_index = gnb.flows[strictest_flow_index].olla_flow_index
    grant.is_error_free = gnb.flows[strictest_flow_index].target_bler == 0
    set_spectral_efficiency(gnb, grants, link_index, gnb.flows[grant.olla_flow_index].olla_offset_db)

    queued_bits = 0
    deadline_ms = link.retx_deadline_ms if link.retx_re_count else math.inf
    for flow_index in flow_indices:
        flow = gnb.flows[flow_index]
        update_buffer_status(sim, gnb, grants, flow_index, time_ms)
        update_hol_packet(gnb, grants, flow_index)
        grants.flows[flow_index].is_backlogged = True
        grants.quotas[flow.quota_index].backlogged_count += 1
        queued_bits += flow.queued_bits
        totals.max_repetitions = max(totals.max_repetitions, flow.repetitions)
        if has_deadline(flow):
            deadline_ms = min(deadline_ms, grants.flows[flow_index].hol_arrival_ms + flow.latency_ms)

    cg = sim.configured_grants[link_index]
    has_cg = cg.due_tick == occasion.start_tick and not link.retx_re_count
    set_time_allocation(gnb, grants, link_index, cg.time_index if has_cg else select_time_allocation(gnb, deadline_ms))
    pdcch_link = gnb.links[link.pdcch_link_index]
    aggregation_level = gnb.tables.aggregation_levels[pdcch_link.profile_index, pdcch_link.wideband_cqi]
    link.aggregation_level = min(aggregation_level, get_bwp(gnb).max_aggregation_level)
    link.listed_occasion = occasion.sequence_number

    totals.waiting_link_count += 1
    totals.demand_prbs += (
        link.retx_prbs if link.retx_prbs else estimate_required_prbs(gnb, grants, link_index, queued_bits)
    )
    totals.demand_cces += link.aggregation_level
    totals.max_aggregation_level = max(totals.max_aggregation_level, link.aggregation_level)
    totals.max_time_index = max(totals.max_time_index, grant.time_index)
    if link.retx_re_count:
        _list_retx(sim, gnb, grants, link_index)


@kernel
def _list_retx(sim: SimState, gnb: GnbState, grants: SlotGrants, link_index: int) -> None:
    """Insert a link into `gnb.retx_links`, which stays sorted with the most urgent retransmission first."""
    occasion = gnb.occasion[0]
    totals = grants.totals[0]
    link = gnb.links[link_index]
    grants.quotas[gnb.flows[link.retx_flow_index].quota_index].backlogged_count += 1
    repetitions = sim.harq_grants[link_index, sim.links[link_index].retx_harq_id].repetitions
    totals.max_repetitions = max(totals.max_repetitions, repetitions)
    if link.retx_min_prbs > occasion.prb_count:
        totals.max_time_index = occasion.end_time_index - 1

    sort_key = _get_retx_sort_key(sim, gnb, link_index)
    insert_index = occasion.retx_link_count
    while insert_index > 0 and _get_retx_sort_key(sim, gnb, gnb.retx_links[insert_index - 1]) > sort_key:
        gnb.retx_links[insert_index] = gnb.retx_links[insert_index - 1]
        insert_index -= 1
    gnb.retx_links[insert_index] = link_index
    occasion.retx_link_count += 1


@inline_kernel
def _get_retx_sort_key(sim: SimState, gnb: GnbState, link_index: int) -> tuple[float, float]:
    """Order pending retransmissions by deadline, and then by age."""
    harq = sim.harq_processes[link_index, sim.links[link_index].retx_harq_id]
    return gnb.links[link_index].retx_deadline_ms, harq.first_delivery_ms
