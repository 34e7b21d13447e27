"""One scheduling occasion: prepares the resource grid for the scheduler, and commits its grants."""

from sb3_nr._jit.arithmetic import ceil_div, sum_integers
from sb3_nr._jit.decorators import inline_kernel, kernel
from sb3_nr.cell.active_flows import list_active_flows
from sb3_nr.cell.bookings import (
    block_booked_prbs,
    compute_end_tick,
    count_idle_dl_prbs,
    preempt_bookings,
    puncture_bookings,
    remove_ended_bookings,
)
from sb3_nr.cell.configured_grants import allocate_unchanged_cgs, configure_due_cgs, reserve_later_cgs
from sb3_nr.cell.harq import commit_grant
from sb3_nr.cell.sleep import open_occasion
from sb3_nr.cell.state import (
    NO_PRBS,
    NOT_SCHEDULED,
    OUT_OF_COVERAGE,
    PDCCH_BLOCKED,
    QUOTA_LIMIT,
    RETX_IN_SLOT,
    UE_LIMIT,
    SimState,
)
from sb3_nr.mac.allocator import find_best_rbg
from sb3_nr.mac.gnb_state import INVALID_INDEX, GnbState, get_bwp
from sb3_nr.mac.neighbours import record_activity
from sb3_nr.mac.numerology_sharing import reserve_other_zones, update_demand
from sb3_nr.mac.pdcch import can_send_dci, count_dci_prbs, count_usable_prbs, is_scheduled_in_slot
from sb3_nr.mac.power_pattern import block_unusable_rbgs
from sb3_nr.mac.quotas import accept_unmet_quotas
from sb3_nr.mac.resource_grid import SlotGrants, recount_free_prbs, reset_grid

# Low-latency flows pre-empt unless the idle PRBs hold this multiple of their demand, since a scheduler may select a
# more conservative MCS, and the idle PRBs may not be adjacent.
_PREEMPTION_DEMAND_FACTOR = 2


@kernel
def begin_occasion(sim: SimState, gnb: GnbState, grants: SlotGrants, has_counterpart: bool) -> bool:
    """List the cell's active flows and pending retransmissions, prepare the grid, and allocate configured grants.

    :param sim: The simulator's state.
    :param gnb: The gNB's state, whose `occasion` gives the cell, the direction, the numerology and the time.
    :param grants: The grants, in which no link has PRBs.
    :param has_counterpart: Whether the other direction follows in the same monitoring occasion.
    :return: Whether there is anything to schedule.
    """
    occasion = gnb.occasion[0]
    totals = grants.totals[0]
    if sim.config[0].has_sleep and not open_occasion(sim, gnb):
        return False
    remove_ended_bookings(sim, occasion.direction, occasion.cell_index)
    occasion.is_preempting = gnb.config[0].has_preemption and occasion.do_dcis_take_prbs
    while True:
        list_active_flows(sim, gnb, grants)
        if not occasion.is_preempting or _needs_preemption(sim, gnb, grants):
            break
        occasion.is_preempting = False
    sim.cells[occasion.cell_index].demand_cces[occasion.direction] = totals.demand_cces
    if gnb.config[0].has_mixed_numerologies:
        update_demand(gnb, grants, sim.numerology_demands[occasion.direction])
    if totals.waiting_link_count == 0:
        return False

    reset_grid(gnb, grants)
    if gnb.config[0].has_power_pattern:
        block_unusable_rbgs(gnb, grants)
    _open_pdcch(sim, gnb, grants, has_counterpart)
    end_tick = _limit_grant_lengths(gnb, grants) if sim.config[0].has_reservations else occasion.start_tick + 1
    if block_booked_prbs(sim, gnb, grants, end_tick):
        recount_free_prbs(grants)
    accept_unmet_quotas(grants)
    if sim.config[0].has_reservations or sim.config[0].has_configured_grants:
        _allocate_reserved_prbs(sim, gnb, grants, end_tick)
    return True


@kernel
def end_occasion(sim: SimState, gnb: GnbState, grants: SlotGrants) -> None:
    """Count why flows still have pending bits, pass the grants to HARQ, and clear them.

    :param sim: The simulator's state.
    :param gnb: The gNB's state.
    :param grants: The validated grants of the occasion.
    """
    occasion = gnb.occasion[0]
    cell = sim.cells[occasion.cell_index]
    for flow_index in gnb.active_flows[: occasion.active_flow_count]:
        if grants.flows[flow_index].pending_bits:
            sim.wait_counts[flow_index, _find_wait_reason(gnb, grants, flow_index)] += 1

    ue_count = sim.ue_counts[occasion.direction, occasion.cell_index, occasion.pxsch_slot % sim.ue_counts.shape[2]]
    for link_index in grants.granted_links[: grants.totals[0].link_count]:
        link = gnb.links[link_index]
        grant = grants.links[link_index]
        commit_grant(sim, gnb, grants, link_index)
        if gnb.config[0].cell_count > 1:
            record_activity(gnb, grants, link_index)
        if occasion.is_preempting:
            preempt_bookings(sim, gnb, grant)
        if grant.aggregation_level:
            cell.used_cces[occasion.numerology] += grant.aggregation_level
            ue_count.ue_count += not is_scheduled_in_slot(gnb, link)
            link.last_dynamic_slot = occasion.pxsch_slot
        clear_grant(gnb, grants, link_index)
    if occasion.is_inside_slot:
        puncture_bookings(sim, gnb)


@inline_kernel
def end_preview(gnb: GnbState, grants: SlotGrants) -> None:
    """Discard the grants of a preview.

    :param gnb: The gNB's state.
    :param grants: The configured grants of the occasion.
    """
    for link_index in grants.granted_links[: grants.totals[0].link_count]:
        clear_grant(gnb, grants, link_index)


@kernel
def clear_grant(gnb: GnbState, grants: SlotGrants, link_index: int) -> None:
    """Empty a link's grant once it is committed.

    :param gnb: The gNB's state.
    :param grants: The grants of the occasion.
    :param link_index: The link.
    """
    link = gnb.links[link_index]
    grant = grants.links[link_index]
    grant.prb_count = 0
    grant.rbg_mask = 0
    grant.whole_rbg_prbs = 0
    grant.efficiency_sum = 0
    grant.tbs_bits = 0
    grant.allocated_bits = 0
    grant.aggregation_level = 0
    grant.is_retx = False
    grant.is_configured = False
    for rbg_index in range(len(gnb.rbg_sizes)):
        grants.rbg_prbs[link_index, rbg_index] = 0
    for flow_grant in grants.flows[link.first_flow_index : link.end_flow_index]:
        flow_grant.prb_count = 0
        flow_grant.allocated_bits = 0


@inline_kernel
def _needs_preemption(sim: SimState, gnb: GnbState, grants: SlotGrants) -> bool:
    totals = grants.totals[0]
    required_prbs = _PREEMPTION_DEMAND_FACTOR * totals.demand_prbs + count_dci_prbs(gnb, totals.demand_cces)
    return totals.waiting_link_count > 0 and required_prbs > count_idle_dl_prbs(sim, gnb)


@kernel
def _open_pdcch(sim: SimState, gnb: GnbState, grants: SlotGrants, has_counterpart: bool) -> None:
    """Set the CCEs and the UEs that the occasion may use. It leaves the other direction up to half of the CCEs."""
    occasion = gnb.occasion[0]
    config = gnb.config[0]
    totals = grants.totals[0]
    cell = sim.cells[occasion.cell_index]
    if cell.monitoring_tick != sim.clock[0].tick:
        cell.monitoring_tick = sim.clock[0].tick
        cell.punctured_prbs = 0
        for numerology in range(len(cell.used_cces)):
            cell.used_cces[numerology] = 0
    used_cces = cell.used_cces[occasion.numerology]
    cce_count = min(get_bwp(gnb).cce_count - used_cces, config.cce_count - sum_integers(cell.used_cces))
    if has_counterpart:
        reserved_cces = min(cell.demand_cces[1 - occasion.direction], get_bwp(gnb).cce_count // 2)
        cce_count = min(cce_count, max(cce_count - reserved_cces, totals.max_aggregation_level))

    ue_count = sim.ue_counts[occasion.direction, occasion.cell_index, occasion.pxsch_slot % sim.ue_counts.shape[2]]
    if ue_count.slot != occasion.pxsch_slot:
        ue_count.slot = occasion.pxsch_slot
        ue_count.ue_count = 0
    occasion.cce_count = cce_count
    occasion.max_ue_count = config.max_ues_per_slot - ue_count.ue_count
    totals.free_cces = cce_count
    totals.free_ue_grants = occasion.max_ue_count
    totals.mean_aggregation_level = ceil_div(totals.demand_cces, totals.waiting_link_count)
    totals.dci_prbs = 0
    if occasion.do_dcis_take_prbs:
        dci_units = 0  # of 180 kHz, which the earlier DCIs of this monitoring occasion take in any numerology
        for numerology in range(len(cell.used_cces)):
            dci_units += count_dci_prbs(gnb, cell.used_cces[numerology]) << numerology
        totals.dci_prbs = max(ceil_div(dci_units, 1 << occasion.numerology) - cell.punctured_prbs, 0)


@kernel
def _limit_grant_lengths(gnb: GnbState, grants: SlotGrants) -> int:
    """Offer no grant longer than any link has by default, and return the tick by which all grants then end.

    A PRB counts as free only if it is free until that tick, so a needless long option would waste PRBs.
    """
    occasion = gnb.occasion[0]
    totals = grants.totals[0]
    occasion.end_time_index = totals.max_time_index + 1
    occasion.tdra_index = gnb.times[totals.max_time_index].tdra_index
    occasion.re_per_prb = gnb.times[totals.max_time_index].re_per_prb
    end_tick = 0
    for time_index in range(occasion.first_time_index, occasion.end_time_index):
        end_tick = max(end_tick, compute_end_tick(gnb, occasion.start_tick, time_index, totals.max_repetitions))
    return end_tick


@kernel
def _allocate_reserved_prbs(sim: SimState, gnb: GnbState, grants: SlotGrants, end_tick: int) -> None:
    """Allocate the configured grants, and keep free what later ones and the other numerologies need."""
    config = sim.config[0]
    if config.has_configured_grants:
        allocate_unchanged_cgs(sim, gnb, grants)
    if config.has_reservations:
        reserve_later_cgs(sim, gnb, grants, end_tick)
        if gnb.config[0].has_mixed_numerologies:
            reserve_other_zones(gnb, grants, sim.numerology_demands[gnb.occasion[0].direction])
        recount_free_prbs(grants)
        accept_unmet_quotas(grants)
    if config.has_configured_grants and not gnb.occasion[0].is_preview:
        configure_due_cgs(sim, gnb, grants)


@inline_kernel
def _find_wait_reason(gnb: GnbState, grants: SlotGrants, flow_index: int) -> int:
    totals = grants.totals[0]
    flow = gnb.flows[flow_index]
    grant = grants.links[flow.link_index]
    rbg_size = grants.rbgs[0].end_prb
    if grant.is_retx:
        return RETX_IN_SLOT
    if count_usable_prbs(gnb, grants, flow.link_index) < rbg_size:
        return NO_PRBS
    if not grant.aggregation_level and not can_send_dci(gnb, grants, flow.link_index, flow.quota_index):
        is_ue_limited = totals.free_ue_grants * gnb.links[flow.link_index].aggregation_level <= totals.free_cces
        return UE_LIMIT if is_ue_limited else PDCCH_BLOCKED
    if grants.quotas[flow.quota_index].available_prbs < rbg_size:
        return QUOTA_LIMIT
    if grant.prb_count >= grant.max_prbs and not grant.is_configured:
        return OUT_OF_COVERAGE
    rbg_index = find_best_rbg(gnb, grants, flow.link_index)
    if rbg_index == INVALID_INDEX:  # the free PRBs do not lie where its grant can grow
        return NO_PRBS
    return NOT_SCHEDULED if grants.efficiency[flow.link_index, rbg_index] else OUT_OF_COVERAGE
