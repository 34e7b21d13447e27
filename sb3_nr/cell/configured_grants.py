"""Configured grants (CG) in the uplink, and semi-persistent scheduling in the downlink (TS 38.321 5.8).

A link's CG recurs on the same PRBs with the same MCS, and needs no DCI. The engine allocates it before it calls the
scheduler, whose dynamic grant may override it. The first configuration is in place when the run starts. A later one
takes a DCI: when the link's mean SINR has changed, or when another grant has its PRBs. If the CG cannot be allocated,
the scheduler sees its data as queued bits.
"""

import math

from sb3_nr._jit.decorators import inline_kernel, kernel
from sb3_nr.cell.state import ConfiguredGrant, SimState
from sb3_nr.mac.gnb_state import INVALID_INDEX, GnbState, LinkState, get_bwp
from sb3_nr.mac.grant import HOPPING, Grant
from sb3_nr.mac.link_adaptation import CQI_COUNT, find_lowest_mcs, get_offset_index, update_olla_offset_db
from sb3_nr.mac.pdcch import allocate_dci, can_send_dci, count_usable_prbs
from sb3_nr.mac.placement import NO_RUN_SCORE, PrbRun, begin_run_search, count_used_up_prbs, find_best_run, place_run
from sb3_nr.mac.precoding import apply_reported_precoder, keep_rank
from sb3_nr.mac.quotas import ROUNDING_PRBS
from sb3_nr.mac.resource_grid import (
    AVOIDED,
    BOTH_HOPS,
    RESERVED,
    SlotGrants,
    block_grant_prbs,
    clear_avoided_prbs,
    recount_free_prbs,
)
from sb3_nr.mac.transport_block import compute_mcs_and_tbs, multiplex_flows, set_spectral_efficiency
from sb3_nr.nr.tdd import UL

_HYSTERESIS_DB = 2.0  # the change in the SINR on which a CG's MCS is based, at which a DCI changes that MCS
_DIVERSITY_GAIN = 0.5  # a CG cannot avoid a fade, so on a fading channel it hops or is interleaved
_ROUNDING_DB = 1e-6


@kernel
def update_cg_occasions(sim: SimState, gnb: GnbState, link_index: int) -> None:
    """Make a link's CG due, if the occasion has its length. Its `next_occasion_ms` must have been reached.

    :param sim: The simulator's state.
    :param gnb: The gNB's state.
    :param link_index: A link of the occasion.
    """
    occasion = gnb.occasion[0]
    link = gnb.links[link_index]
    cg = sim.configured_grants[link_index]
    for time_index in range(occasion.first_time_index, occasion.end_time_index):
        if gnb.times[time_index].nominal_symbols == cg.nominal_symbols and gnb.times[time_index].is_recurring:
            cg.time_index = time_index
            cg.due_tick = occasion.start_tick
    if cg.due_tick != occasion.start_tick:
        return

    cg.next_occasion_ms = math.inf
    for flow_index in range(link.first_flow_index, link.end_flow_index):
        buffer = sim.buffers[flow_index]
        if buffer.cg_bits:
            first_occasion_ms = buffer.cg_phase_ms + sim.queues.flows[flow_index].processing_ms
            occasion_count = math.floor((occasion.start_ms - first_occasion_ms) / buffer.cg_period_ms) + 1
            if link.direction == UL:  # in the downlink, the gNB sees the queue
                buffer.cg_due_count += max(occasion_count - buffer.cg_occasion_count, 0)
            buffer.cg_occasion_count = max(occasion_count, 0)
            next_occasion_ms = first_occasion_ms + buffer.cg_occasion_count * buffer.cg_period_ms
            cg.next_occasion_ms = min(cg.next_occasion_ms, next_occasion_ms)


@kernel
def allocate_unchanged_cgs(sim: SimState, gnb: GnbState, grants: SlotGrants) -> None:
    """Allocate the due CGs whose MCS still suits their link, and whose PRBs are free.

    :param sim: The simulator's state.
    :param gnb: The gNB's state.
    :param grants: The empty grants of the occasion.
    """
    for flow_index in gnb.active_flows[: gnb.occasion[0].active_flow_count]:
        link_index = gnb.flows[flow_index].link_index
        cg = sim.configured_grants[link_index]
        if not cg.is_active or not _is_due(sim, gnb, grants, flow_index):
            continue
        configuration = sim.cg_grants[link_index]
        run = _get_position(configuration)
        is_mcs_suitable = abs(compute_cg_sinr_db(gnb.links[link_index], cg) - cg.sinr_db) < _HYSTERESIS_DB
        if is_mcs_suitable and _can_place(gnb, grants, flow_index, run, configuration.prb_count, 0):
            _place_cg(sim, gnb, grants, flow_index, run)


@kernel
def reserve_later_cgs(sim: SimState, gnb: GnbState, grants: SlotGrants, end_tick: int) -> None:
    """Reserve the PRBs of the CGs whose next occasion may begin before a tick. `recount_free_prbs` must follow.

    :param sim: The simulator's state.
    :param gnb: The gNB's state.
    :param grants: The grants so far.
    :param end_tick: The tick by which the occasion's grants end.
    """
    occasion = gnb.occasion[0]
    config = gnb.config[0]
    link_indices = sim.first_link_indices[occasion.direction]
    for link_index in range(link_indices[occasion.cell_index], link_indices[occasion.cell_index + 1]):
        cg = sim.configured_grants[link_index]
        if not cg.is_active:
            continue
        # The last monitoring period of the CG's numerology before `end_tick`
        configuration = sim.cg_grants[link_index]
        interval_ms = occasion.interval_ms * 2.0 ** (occasion.numerology - configuration.numerology)
        last_start_ms = math.floor((end_tick - 1) / config.ticks_per_ms / interval_ms) * interval_ms
        if cg.next_occasion_ms <= last_start_ms:
            block_grant_prbs(gnb, grants, configuration, RESERVED)


@kernel
def configure_due_cgs(sim: SimState, gnb: GnbState, grants: SlotGrants) -> None:
    """Configure anew and allocate the other due CGs, as long as the pending retransmissions keep their PRBs.

    :param sim: The simulator's state.
    :param gnb: The gNB's state.
    :param grants: The grants so far.
    """
    occasion = gnb.occasion[0]
    _cancel_covered_reservations(grants)
    retx_prbs = 0
    for link_index in gnb.retx_links[: occasion.retx_link_count]:
        retx_prbs += gnb.links[link_index].retx_prbs
    for flow_index in gnb.active_flows[: occasion.active_flow_count]:
        if _is_due(sim, gnb, grants, flow_index):
            _configure_cg(sim, gnb, grants, flow_index, retx_prbs)


@inline_kernel
def apply_cg_feedback(cg: ConfiguredGrant, is_nack: bool, step_db: float) -> None:
    """Update the OLLA of a CG with the feedback on one first transmission.

    :param cg: The CG.
    :param is_nack: Whether the transmission failed.
    :param step_db: The decrease after a NACK.
    """
    cg.olla_offset_db = update_olla_offset_db(cg.olla_offset_db, is_nack, step_db, cg.target_bler)


@inline_kernel
def _cancel_covered_reservations(grants: SlotGrants) -> None:
    """A dynamic grant that overrides a CG may move elsewhere. The quotas then count on the CG's PRBs becoming free."""
    for prb in range(len(grants.prb_usage)):
        if grants.prb_usage[prb] & BOTH_HOPS:
            grants.prb_usage[prb] &= ~RESERVED


@inline_kernel
def _is_due(sim: SimState, gnb: GnbState, grants: SlotGrants, flow_index: int) -> bool:
    """A retransmission overrides its link's CG."""
    link_index = gnb.flows[flow_index].link_index
    is_occasion = sim.configured_grants[link_index].due_tick == gnb.occasion[0].start_tick
    is_link_free = grants.links[link_index].prb_count == 0 and gnb.links[link_index].retx_prbs == 0
    return is_occasion and is_link_free and sim.buffers[flow_index].cg_bits > 0


@inline_kernel
def compute_cg_sinr_db(link: LinkState, cg: ConfiguredGrant) -> float:
    """Return the SINR on which a CG's MCS is based. The MCS outlasts the fades, so this is a low quantile.

    :param link: The link's state.
    :param cg: Its configured grant.
    """
    return link.mean_sinr_db - cg.margin_std_count * math.sqrt(link.sinr_variance_db2) + cg.olla_offset_db


@inline_kernel
def _get_position(configuration: Grant) -> PrbRun:
    return PrbRun(configuration.allocation, configuration.first_prb, configuration.hop_offset_prbs, 0, 0.0)


@kernel
def _can_place(
    gnb: GnbState, grants: SlotGrants, flow_index: int, run: PrbRun, prb_count: int, spare_prbs: int
) -> bool:
    """Return whether a position is free, is within the flow's quota, and leaves `spare_prbs` free PRBs."""
    flow = gnb.flows[flow_index]
    totals = grants.totals[0]
    usage = grants.quotas[flow.quota_index]
    time_index = grants.links[flow.link_index].time_index
    if run.score == NO_RUN_SCORE or (
        run.allocation == HOPPING and totals.hop_time_index not in (INVALID_INDEX, time_index)
    ):
        return False
    used_up_prbs = count_used_up_prbs(get_bwp(gnb), grants, run, prb_count)
    max_used_up_prbs = min(usage.unreserved_prbs, totals.free_prbs - totals.dci_prbs - spare_prbs)
    is_within_maximum = usage.used_prbs + prb_count <= usage.max_prbs + ROUNDING_PRBS
    return is_within_maximum and 0 <= used_up_prbs <= max(max_used_up_prbs, 0)


@kernel
def _place_cg(sim: SimState, gnb: GnbState, grants: SlotGrants, flow_index: int, run: PrbRun) -> None:
    flow = gnb.flows[flow_index]
    grant = grants.links[flow.link_index]
    configuration = sim.cg_grants[flow.link_index]
    place_run(gnb, grants, flow.link_index, run, configuration.prb_count)
    grant.is_configured = True
    keep_rank(gnb.links[flow.link_index], grant, configuration)
    grant.mcs = configuration.mcs
    grant.tbs_bits = gnb.tables.tbs_bits[grant.profile_index, grant.tdra_index, grant.mcs, grant.prb_count]
    grants.flows[flow_index].prb_count = grant.prb_count
    grants.quotas[flow.quota_index].used_prbs += grant.prb_count
    multiplex_flows(gnb, grants, flow.link_index, flow_index)


@kernel
def _configure_cg(sim: SimState, gnb: GnbState, grants: SlotGrants, flow_index: int, spare_prbs: int) -> None:
    flow = gnb.flows[flow_index]
    link_index = flow.link_index
    link = gnb.links[link_index]
    grant = grants.links[link_index]
    cg = sim.configured_grants[link_index]
    configuration = sim.cg_grants[link_index]
    if cg.is_active:
        if not can_send_dci(gnb, grants, link_index, flow.quota_index):
            return
        spare_prbs += (
            grants.totals[0].free_prbs - grants.totals[0].dci_prbs - count_usable_prbs(gnb, grants, link_index)
        )
    sinr_db = compute_cg_sinr_db(link, cg)
    efficiency = map_sinr_to_efficiency(gnb, link, sinr_db)
    prb_count, mcs = _size_cg(gnb, grants, link_index, cg, efficiency)
    if prb_count == 0:
        return

    run = _get_position(configuration)
    if not (cg.is_active and _can_place(gnb, grants, flow_index, run, prb_count, spare_prbs)):
        for rbg_index in range(len(grants.rbgs)):  # the current fades say nothing about later occasions
            grants.efficiency[link_index, rbg_index] = efficiency
        run = _find_position(sim, gnb, grants, link_index, prb_count)
        set_spectral_efficiency(gnb, grants, link_index, gnb.flows[grant.olla_flow_index].olla_offset_db)
        if not _can_place(gnb, grants, flow_index, run, prb_count, spare_prbs):
            return

    if cg.is_active:
        allocate_dci(gnb, grants, link_index, flow.quota_index)
        grant.max_prbs = prb_count  # that DCI cannot be a dynamic grant as well
    cg.is_active = True
    cg.sinr_db = sinr_db
    configuration.numerology = link.numerology
    configuration.allocation = run.allocation
    configuration.first_prb = run.first_prb
    configuration.hop_offset_prbs = run.hop_offset_prbs
    configuration.prb_count = prb_count
    apply_reported_precoder(link, configuration)
    configuration.mcs = mcs
    _place_cg(sim, gnb, grants, flow_index, run)


@inline_kernel
def map_sinr_to_efficiency(gnb: GnbState, link: LinkState, sinr_db: float) -> int:
    """Return the spectral efficiency that an SINR supports, in the unit of `LinkTables.efficiency`.

    :param gnb: The gNB's state.
    :param link: The link's state.
    :param sinr_db: The SINR, on the scale of the CSI reports.
    """
    cqi_sinrs_db = gnb.tables.cqi_sinr_db[link.profile_index]
    cqi = CQI_COUNT - 1
    while cqi > 1 and cqi_sinrs_db[cqi] > sinr_db + _ROUNDING_DB:
        cqi -= 1
    return gnb.tables.efficiency[link.profile_index, get_offset_index(sinr_db - cqi_sinrs_db[cqi]), cqi]


@inline_kernel
def _size_cg(
    gnb: GnbState, grants: SlotGrants, link_index: int, cg: ConfiguredGrant, efficiency: int
) -> tuple[int, int]:
    """Return the fewest PRBs that hold a CG's bits at its shortest occasions, or 0, and the lowest MCS that does."""
    tbs_table = gnb.tables.tbs_bits[gnb.links[link_index].profile_index, cg.min_tdra_index]
    max_prbs = min(grants.links[link_index].max_prbs, gnb.occasion[0].prb_count)  # the UE's power may allow more
    for prb_count in range(1, max_prbs + 1):
        mcs, _ = compute_mcs_and_tbs(gnb, grants, link_index, prb_count, prb_count * efficiency)
        if tbs_table[mcs, prb_count] >= cg.required_bits:
            return prb_count, find_lowest_mcs(tbs_table, mcs, prb_count, cg.required_bits)
    return 0, 0


@kernel
def _find_position(sim: SimState, gnb: GnbState, grants: SlotGrants, link_index: int, prb_count: int) -> PrbRun:
    """Find the lowest free position. A CG that has to move prefers PRBs that no other CG has, to move only once."""
    occasion = gnb.occasion[0]
    diversity_gain = _DIVERSITY_GAIN if gnb.links[link_index].sinr_variance_db2 > _ROUNDING_DB else 0.0
    max_used_prbs = grants.totals[0].free_prbs + prb_count
    if sim.configured_grants[link_index].is_active:
        link_indices = sim.first_link_indices[occasion.direction]
        for other_index in range(link_indices[occasion.cell_index], link_indices[occasion.cell_index + 1]):
            if other_index != link_index and sim.configured_grants[other_index].is_active:
                block_grant_prbs(gnb, grants, sim.cg_grants[other_index], AVOIDED)
        recount_free_prbs(grants)
        begin_run_search(gnb, grants, link_index)
        run = find_best_run(gnb, grants, link_index, prb_count, max_used_prbs, diversity_gain, 0)
        clear_avoided_prbs(grants)
        if run.score != NO_RUN_SCORE:
            return run
    begin_run_search(gnb, grants, link_index)
    return find_best_run(gnb, grants, link_index, prb_count, max_used_prbs, diversity_gain, 0)
