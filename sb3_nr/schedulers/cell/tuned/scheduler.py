"""The order in which `tuned` allocates: SLAs, minimum quotas, other retransmissions, and then best effort."""

from sb3_nr._jit.decorators import inline_kernel, kernel
from sb3_nr.mac.allocator import (
    UNLIMITED_BITS,
    UNLIMITED_PRBS,
    allocate_best_rbgs,
    allocate_rbg,
    allocate_run,
    can_use_rbg,
    find_best_rbg,
    get_available_prbs,
    suits_run,
)
from sb3_nr.mac.gnb_state import INVALID_INDEX, GnbState, has_deadline
from sb3_nr.mac.quotas import get_missing_min_prbs
from sb3_nr.mac.resource_grid import SlotGrants
from sb3_nr.mac.retransmission import allocate_retx
from sb3_nr.schedulers.cell.average_load import update_average_load
from sb3_nr.schedulers.cell.compiled_scheduler import CompiledScheduler
from sb3_nr.schedulers.cell.grant_length import fits_length_limit, record_grant_lengths, select_grant_lengths
from sb3_nr.schedulers.cell.pdcch_budget import count_remaining_grants
from sb3_nr.schedulers.cell.rbg_candidates import RbgCandidates, create_rbg_candidates, find_next_candidates
from sb3_nr.schedulers.cell.tuned.mcs_margin import credit_expected_nacks
from sb3_nr.schedulers.cell.tuned.parameters import DEFAULT_PARAMETERS, TunedParameters
from sb3_nr.schedulers.cell.tuned.priorities import (
    compute_best_effort_metric,
    compute_sla_metric,
    update_priority_metrics,
)
from sb3_nr.schedulers.cell.tuned.state import NOT_ELIGIBLE, TunedState, create_tuned_state
from sb3_nr.schedulers.cell.tuned.urgent_packets import prepare_link_adaptation


class TunedScheduler(CompiledScheduler):
    """The scheduler `tuned`.

    :param gnb: The gNB's state of the run.
    :param parameters: The constants of its priority metric and its MCS margin.
    """

    def __init__(self, gnb: GnbState, parameters: TunedParameters = DEFAULT_PARAMETERS) -> None:
        super().__init__(_schedule_occasion, create_rbg_candidates(gnb), create_tuned_state(gnb, parameters))


@kernel
def _schedule_occasion(gnb: GnbState, grants: SlotGrants, candidates: RbgCandidates, state: TunedState) -> None:
    select_grant_lengths(gnb, grants, state.lengths)
    update_priority_metrics(gnb, grants, state)
    _allocate_slas(gnb, grants, state)
    if allocate_min_quotas(gnb, grants, state):  # this releases the UE grants that were reserved for them
        _allocate_slas(gnb, grants, state)

    update_average_load(gnb, state.loads, sum_weighted_prbs(gnb, grants))

    if not gnb.occasion[0].is_preempting:  # only a deadline justifies overwriting another grant
        for link_index in gnb.retx_links[: gnb.occasion[0].retx_link_count]:
            _allocate_retx(gnb, grants, state, link_index)
        _allocate_best_effort(gnb, grants, candidates, state)
    credit_expected_nacks(grants, state)
    record_grant_lengths(gnb, grants, state.lengths)


@inline_kernel
def _allocate_retx(gnb: GnbState, grants: SlotGrants, state: TunedState, link_index: int) -> bool:
    return fits_length_limit(gnb, grants, state.lengths, link_index) and allocate_retx(gnb, grants, link_index)


@inline_kernel
def sum_weighted_prbs(gnb: GnbState, grants: SlotGrants) -> float:
    """Return the PRBs of the grants so far, as `update_average_load` counts them.

    :param gnb: The gNB's state.
    :param grants: The grants so far.
    """
    weighted_prbs = 0.0
    for link_index in grants.granted_links[: grants.totals[0].link_count]:
        link = gnb.links[link_index]
        grant = grants.links[link_index]
        repetitions = gnb.flows[link.retx_flow_index].repetitions if grant.is_retx else 1
        for flow_index in range(link.first_flow_index, link.end_flow_index):
            if grants.flows[flow_index].allocated_bits:
                repetitions = max(repetitions, gnb.flows[flow_index].repetitions)
        weighted_prbs += grant.prb_count * gnb.times[grant.time_index].prb_weight * repetitions
    return weighted_prbs


@kernel
def _allocate_slas(gnb: GnbState, grants: SlotGrants, state: TunedState) -> None:
    """Repeatedly serve the flow or retransmission with the highest metric, until none is eligible or no PRB is free."""
    occasion = gnb.occasion[0]
    retx_links = gnb.retx_links[: occasion.retx_link_count]
    for link_index in retx_links:
        state.links[link_index].is_retx_tried = False

    while grants.totals[0].free_prbs:
        best_metric = NOT_ELIGIBLE
        best_flow_index = INVALID_INDEX
        # The UE grants that remain once each flow that cannot be deferred has one
        spare_ue_grants = count_remaining_grants(grants)
        for flow_index in gnb.active_flows[: occasion.active_flow_count]:
            metric = compute_sla_metric(gnb, grants, state, flow_index)
            if metric == NOT_ELIGIBLE:
                continue
            if not state.flows[flow_index].can_defer and not grants.links[gnb.flows[flow_index].link_index].prb_count:
                spare_ue_grants -= 1
            if metric > best_metric:
                best_metric = metric
                best_flow_index = flow_index

        best_retx_link_index = INVALID_INDEX
        for link_index in retx_links:
            tuned_link = state.links[link_index]
            if tuned_link.retx_priority_metric > best_metric and not tuned_link.is_retx_tried:
                best_metric = tuned_link.retx_priority_metric
                best_retx_link_index = link_index

        if best_retx_link_index != INVALID_INDEX:
            state.links[best_retx_link_index].is_retx_tried = True
            _allocate_retx(gnb, grants, state, best_retx_link_index)
            continue
        if best_flow_index == INVALID_INDEX:
            return
        needs_ue_grant = grants.links[gnb.flows[best_flow_index].link_index].prb_count == 0
        if state.flows[best_flow_index].can_defer and needs_ue_grant and spare_ue_grants <= 1:
            state.flows[best_flow_index].priority_metric = NOT_ELIGIBLE
        else:
            _allocate_sla_flow(gnb, grants, state, best_flow_index)


@kernel
def _allocate_sla_flow(gnb: GnbState, grants: SlotGrants, state: TunedState, flow_index: int) -> None:
    """Allocate a flow's best free RBG, or else a run for all its data. With a deadline, a run may have two parts."""
    flow = gnb.flows[flow_index]
    grant = grants.links[flow.link_index]
    tuned_link = state.links[flow.link_index]
    sla_bits = state.flows[flow_index].sla_bits
    diversity_gain = 0.0
    if has_deadline(flow) and not grant.is_error_free:
        if not tuned_link.has_margin:
            prepare_link_adaptation(gnb, grants, state, flow_index)
            if tuned_link.is_postponed:
                return
        diversity_gain = tuned_link.diversity_fraction
    is_run = tuned_link.best_rbg_index == INVALID_INDEX or suits_run(gnb, grants, flow_index, sla_bits)
    if is_run or allocate_rbg(gnb, grants, flow_index, tuned_link.best_rbg_index, sla_bits) == 0:
        allocate_run(gnb, grants, flow_index, sla_bits, UNLIMITED_PRBS, diversity_gain)
        state.flows[flow_index].priority_metric = NOT_ELIGIBLE
    tuned_link.best_rbg_index = INVALID_INDEX
    _complete_multiplexed_flows(gnb, grants, state, flow_index)


@kernel
def allocate_min_quotas(gnb: GnbState, grants: SlotGrants, state: TunedState) -> bool:
    """Allocate to each slice its minimum quota, one RBG at a time.

    :param gnb: The gNB's state.
    :param grants: The grants so far.
    :param state: The scheduler's state.
    :return: Whether anything was allocated.
    """
    occasion = gnb.occasion[0]
    if len(grants.quotas) == 1 or occasion.is_preempting:  # no slice has a quota, or the PRBs are not free
        return False

    has_allocated = False
    for link_index in gnb.retx_links[: occasion.retx_link_count]:
        link = gnb.links[link_index]
        quota_index = gnb.flows[link.retx_flow_index].quota_index
        if link.retx_prbs <= get_missing_min_prbs(grants.quotas[quota_index]):
            has_allocated |= _allocate_retx(gnb, grants, state, link_index)

    while grants.totals[0].free_prbs:
        best_metric = 0.0
        best_flow_index = INVALID_INDEX
        best_rbg_index = INVALID_INDEX
        for flow_index in gnb.active_flows[: occasion.active_flow_count]:
            flow = gnb.flows[flow_index]
            if (
                get_missing_min_prbs(grants.quotas[flow.quota_index])
                and grants.flows[flow_index].pending_bits
                and get_available_prbs(gnb, grants, flow_index)
            ):
                rbg_index = find_best_rbg(gnb, grants, flow.link_index)
                if rbg_index == INVALID_INDEX or not can_use_rbg(gnb, grants, flow_index, rbg_index):
                    continue
                metric = compute_best_effort_metric(gnb, grants, state, flow_index, rbg_index)
                if metric > best_metric:
                    best_metric = metric
                    best_flow_index = flow_index
                    best_rbg_index = rbg_index
        if best_flow_index == INVALID_INDEX:
            break
        has_allocated |= allocate_rbg(gnb, grants, best_flow_index, best_rbg_index, UNLIMITED_BITS) > 0
    return has_allocated


@kernel
def _allocate_best_effort(gnb: GnbState, grants: SlotGrants, candidates: RbgCandidates, state: TunedState) -> None:
    """Allocate each remaining RBG to the flow with the highest best-effort metric."""
    candidate_count = find_next_candidates(gnb, grants, candidates, 0)
    while candidate_count:
        rbg_index = candidates.cursor[0].rbg_index
        is_last_ue_grant = count_remaining_grants(grants) == 1
        best_metric = 0.0
        best_flow_index = INVALID_INDEX
        for flow_index in candidates.flow_indices[:candidate_count]:
            metric = compute_best_effort_metric(gnb, grants, state, flow_index, rbg_index)
            if is_last_ue_grant and grants.links[gnb.flows[flow_index].link_index].prb_count == 0:
                # A short queue on the last UE grant would leave the rest of the slot empty.
                metric *= min(grants.flows[flow_index].pending_bits / state.flows[flow_index].carrier_bits, 1.0) ** 2
            if metric > best_metric:
                best_metric = metric
                best_flow_index = flow_index
        step = candidates.cursor[0].step
        if best_flow_index == INVALID_INDEX:
            step += 1
        else:
            allocate_rbg(gnb, grants, best_flow_index, rbg_index, UNLIMITED_BITS)
            _complete_multiplexed_flows(gnb, grants, state, best_flow_index)
        candidate_count = find_next_candidates(gnb, grants, candidates, step)


@inline_kernel
def _complete_multiplexed_flows(gnb: GnbState, grants: SlotGrants, state: TunedState, served_flow_index: int) -> None:
    """Allocate more PRBs to the link's other flows that are nearly complete.

    Flows under different quotas divide a transport block by their PRBs, so one flow's PRBs can cost the others bits.
    """
    link = gnb.links[gnb.flows[served_flow_index].link_index]
    if not link.has_mixed_quotas:
        return
    for flow_index in range(link.first_flow_index, link.end_flow_index):
        flow_grant = grants.flows[flow_index]
        if flow_index != served_flow_index and 0 < flow_grant.pending_bits < flow_grant.allocated_bits:
            allocate_best_rbgs(gnb, grants, flow_index, state.flows[flow_index].sla_bits)
