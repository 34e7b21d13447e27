"""The actions of an MCS decision: one row for each MCS, and each length, that the selected flow's grant could have."""

import math

import numpy as np

from sb3_nr._jit.arithmetic import ceil_div
from sb3_nr._jit.decorators import inline_kernel, kernel
from sb3_nr.mac.allocator import get_available_prbs
from sb3_nr.mac.gnb_state import LATEST_REPORT, PREVIOUS_REPORT, GnbState, get_bwp, has_deadline
from sb3_nr.mac.grant import HOPPING, INTERLEAVED, Grant, compute_touched_rbg_mask, count_prb_runs, get_prb_run
from sb3_nr.mac.link_adaptation import find_lowest_mcs
from sb3_nr.mac.resource_grid import SlotGrants
from sb3_nr.mac.transport_block import set_time_allocation
from sb3_nr.nr.tdd import UL
from sb3_nr.schedulers.cell.deadlines import count_tx_opportunities, needs_best_prbs
from sb3_nr.schedulers.cell.decision_process.candidates import estimate_carrier_bits
from sb3_nr.schedulers.cell.decision_process.feature_extraction import (
    CsiSummary,
    finalize_row,
    write_deadline_features,
    write_link_features,
    write_occasion_features,
)
from sb3_nr.schedulers.cell.decision_process.features import FeatureRow, half_log, tolerates_two_nacks
from sb3_nr.schedulers.cell.decision_process.grant_plan import begin_planning, end_planning, find_min_prbs, plan_prbs
from sb3_nr.schedulers.cell.decision_process.link_estimates import (
    compute_ul_power_backoff_db,
    estimate_sinr_db,
    get_supported_bits,
    get_supported_mcs,
)
from sb3_nr.schedulers.cell.decision_process.muting import write_neighbour_features
from sb3_nr.schedulers.cell.decision_process.state import MAX_ACTIONS, Candidate, DecisionState
from sb3_nr.schedulers.cell.decision_process.tdd_capacity import compute_capacity
from sb3_nr.schedulers.cell.grant_length import find_longest_time_index, find_max_time_index

# The options have about these SINR margins, in units of _BASE_MARGIN_UNIT_DB plus the prediction error.
NORMALIZED_MARGINS = (-1.3, -0.85, -0.5, -0.2, 0.1, 0.45, 0.85, 1.35, 2.0, 2.8, 3.8, 5.0, 6.5)
_BASE_MARGIN_UNIT_DB = 1.5
_MAX_TOLERANT_MARGIN = 2.8  # the widest of them for a transport block that `tolerates_two_nacks`
_MIN_UNREPORTED_MARGIN = 0.85  # the narrowest for a best-effort block into which a UE may put data with a deadline
_FUTURE_CAPACITY_FRACTION = 0.6  # the fraction of later slots that the due packet is assumed to get

assert 2 * len(NORMALIZED_MARGINS) <= MAX_ACTIONS  # a decision has up to two lengths


@kernel
def list_mcs_options(gnb: GnbState, grants: SlotGrants, state: DecisionState, candidate: Candidate) -> None:
    """List the MCS options for the selected flow, from the highest MCS down, and compute their plans and rows.

    If its grant is short so that a retransmission fits, the options of the longest grant that is in time follow.

    :param gnb: The gNB's state.
    :param grants: The grants so far.
    :param state: The state of the decision process.
    :param candidate: The selected flow.
    """
    decision = state.decision[0]
    flow = gnb.flows[candidate.flow_index]
    grant = grants.links[flow.link_index]
    usable_prbs = grants.totals[0].free_prbs - decision.withheld_prbs
    reachable_prbs = grant.prb_count + min(get_available_prbs(gnb, grants, candidate.flow_index), usable_prbs)
    begin_planning(gnb, grants, state, candidate)
    decision.action_count = 0
    _list_length_options(gnb, grants, state, candidate, reachable_prbs)

    default_time_index = grant.time_index
    time_index = find_max_time_index(gnb, state.lengths, flow.link_index)
    if time_index > default_time_index and grant.prb_count == 0 and has_deadline(flow) and not candidate.is_expired:
        time_index = find_longest_time_index(gnb, flow, candidate.due_time_ms, 1, time_index)
        if time_index > default_time_index:
            set_time_allocation(gnb, grants, flow.link_index, time_index)
            _list_length_options(gnb, grants, state, candidate, reachable_prbs)
            set_time_allocation(gnb, grants, flow.link_index, default_time_index)
    decision.has_several_lengths = state.plans[decision.action_count - 1].time_index != default_time_index
    end_planning(gnb, grants, flow.link_index)


@kernel
def _list_length_options(
    gnb: GnbState, grants: SlotGrants, state: DecisionState, candidate: Candidate, reachable_prbs: int
) -> None:
    """Append the options at the present length of the flow's grant, which could grow to `reachable_prbs`."""
    decision = state.decision[0]
    carrier_prbs = gnb.occasion[0].prb_count
    flow = gnb.flows[candidate.flow_index]
    link = gnb.links[flow.link_index]
    grant = grants.links[flow.link_index]
    time = gnb.times[grant.time_index]
    estimate = state.estimates.links[flow.link_index]
    tbs_bits = gnb.tables.tbs_bits[link.profile_index, grant.tdra_index]  # [MCS, PRB count]

    other_flows_bits = grant.allocated_bits - grants.flows[candidate.flow_index].allocated_bits
    link_queued_bits = 0
    min_normalized_margin = -np.inf
    for flow_index in range(link.first_flow_index, link.end_flow_index):
        link_queued_bits += gnb.flows[flow_index].queued_bits
        if link.direction == UL and has_deadline(gnb.flows[flow_index]) and not has_deadline(flow):
            min_normalized_margin = _MIN_UNREPORTED_MARGIN

    has_due_packet = has_deadline(flow) and not candidate.is_expired
    tx_count = count_tx_opportunities(gnb, grants, flow, candidate.due_time_ms)
    grant.needs_best_prbs = has_due_packet and needs_best_prbs(flow, tx_count)

    # The nominal transport block has no margin. Its features go into the first row, which the others copy.
    first_action = decision.action_count
    first_row = state.rows[len(state.candidates) + first_action]
    sinr_db = _write_nominal_features(gnb, grants, state, candidate, first_row)
    slot_bits = get_supported_bits(gnb, state.estimates, link, sinr_db, carrier_prbs)
    nominal_bits_per_prb = slot_bits * time.prb_weight / carrier_prbs
    max_normalized_margin = _MAX_TOLERANT_MARGIN if tolerates_two_nacks(first_row) else np.inf
    margin_unit_db = _BASE_MARGIN_UNIT_DB + estimate.sinr_std_db

    future_grant_count = 0.0  # of this size and of the whole carrier
    if has_due_packet:
        capacity_slots = compute_capacity(gnb, state.tdd_capacity, candidate.due_tick)
        capacity_slots -= compute_capacity(gnb, state.tdd_capacity, gnb.occasion[0].start_tick + time.duration_ticks)
        future_re = max(capacity_slots, 0.0) * state.tdd_capacity.occasion[0].slot_re
        future_grant_count = _FUTURE_CAPACITY_FRACTION * future_re / (time.re_per_prb * flow.repetitions)
    other_links_fraction = 1 - (grants.totals[0].free_prbs - decision.withheld_prbs) / carrier_prbs
    other_demand = other_links_fraction + decision.pending_slots - candidate.service_time_slots

    previous_mcs = len(tbs_bits)  # above every MCS
    prb_count = 0
    predicted_sinr_db = 0.0
    prb_sinr_db = 0.0
    diversity = 0.0
    for normalized_margin in NORMALIZED_MARGINS:
        mcs = get_supported_mcs(state.estimates, link, sinr_db - normalized_margin * margin_unit_db)
        if mcs >= previous_mcs or not min_normalized_margin <= normalized_margin <= max_normalized_margin:
            continue
        action = decision.action_count
        plan = state.plans[action]
        required_prbs = find_min_prbs(gnb, grants, state, candidate.flow_index, mcs)
        if required_prbs == prb_count:  # the best PRBs depend only on their number
            state.plans[action] = state.plans[action - 1]
        else:
            if required_prbs == state.nominal_plan[0].prb_count:
                state.plans[action] = state.nominal_plan[0]
            else:
                plan_prbs(gnb, grants, state, candidate.flow_index, required_prbs, plan)
            prb_count = plan.prb_count
            csi = _summarize_csi(gnb, state, flow.link_index, plan)
            predicted_sinr_db = estimate_sinr_db(link, estimate, csi.latest_sinr_db)
            prb_sinr_db = predicted_sinr_db - compute_ul_power_backoff_db(link, prb_count)
            diversity = _compute_diversity(grants, plan)
        if action > first_action and tbs_bits[mcs, prb_count] <= other_flows_bits:
            break  # the selected flow would get no bits
        if tbs_bits[mcs, prb_count] > link_queued_bits:
            mcs = find_lowest_mcs(tbs_bits, mcs, prb_count, link_queued_bits)
        plan.mcs = mcs
        previous_mcs = mcs
        data_bits = min(tbs_bits[mcs, prb_count], link_queued_bits)

        decision.action_count += 1
        option = state.mcs_options[action]
        option.predicted_sinr_db = predicted_sinr_db
        option.margin_db = prb_sinr_db - state.estimates.required_sinr_db[link.profile_index, mcs]

        row_index = len(state.candidates) + action
        state.row_indices[action] = row_index
        state.rows[row_index] = first_row
        row = state.rows[row_index]
        row.sinr_margin = option.margin_db / 4
        row.normalized_margin = option.margin_db / margin_unit_db
        row.prb_cost = 2 * half_log(prb_count * nominal_bits_per_prb / data_bits)
        row.tb_size = half_log(data_bits / 1000)
        row.diversity = diversity
        row.capacity_ratio = 0.0
        if has_due_packet:
            capacity_bits = tbs_bits[mcs, reachable_prbs] + future_grant_count * tbs_bits[mcs, carrier_prbs]
            row.capacity_ratio = min((other_flows_bits + candidate.due_bits) / capacity_bits, 2.0)
        row.exceeds_capacity = row.capacity_ratio > 1
        row.prb_demand = min(other_demand + prb_count / carrier_prbs * link_queued_bits / data_bits, 1.5)
        finalize_row(state, row_index)


@inline_kernel
def _compute_diversity(grants: SlotGrants, plan: Grant) -> float:
    rbg_count = max(plan.prb_count / max(grants.rbgs[0].end_prb, 1), 1.0)
    if plan.allocation == HOPPING:
        rbg_count *= 2
    elif plan.allocation == INTERLEAVED:
        rbg_count = max(rbg_count, plan.prb_count / ceil_div(plan.prb_count, 2))
    return half_log(rbg_count)


@kernel
def _write_nominal_features(
    gnb: GnbState, grants: SlotGrants, state: DecisionState, candidate: Candidate, row: FeatureRow
) -> float:
    """Plan a transport block without a margin, and compute from it the features that the options of a length share.

    :return: Its predicted SINR in dB, after the uplink power backoff.
    """
    link_index = gnb.flows[candidate.flow_index].link_index
    link = gnb.links[link_index]
    estimate = state.estimates.links[link_index]

    reported_sinr_db = estimate.wideband_sinr_db
    if gnb.occasion[0].allows_type0:
        reported_sinr_db = gnb.tables.cqi_sinr_db[link.profile_index, candidate.cqi]
    mcs = get_supported_mcs(state.estimates, link, estimate_sinr_db(link, estimate, reported_sinr_db))
    plan = state.nominal_plan[0]
    prb_count = find_min_prbs(gnb, grants, state, candidate.flow_index, mcs)
    plan_prbs(gnb, grants, state, candidate.flow_index, prb_count, plan)
    csi = _summarize_csi(gnb, state, link_index, plan)

    write_occasion_features(gnb, state, row)
    sinr_db = write_link_features(gnb, grants, state, candidate, csi, plan.prb_count, row)
    flow_index = _find_strictest_flow(gnb, grants, state, candidate.flow_index)
    history = state.flows[flow_index]
    due_service_time_slots = 0.0
    if history.has_due_time:
        due_service_time_slots = history.due_bits / estimate_carrier_bits(gnb, state, flow_index)
    write_deadline_features(gnb, grants, state, flow_index, history, due_service_time_slots, row)
    if state.decision[0].sees_neighbours:
        write_neighbour_features(gnb, link_index, compute_touched_rbg_mask(get_bwp(gnb), plan), row)
    row.is_mcs = True
    row.max_demand_ratio = state.decision[0].max_demand_ratio
    return sinr_db


@inline_kernel
def _summarize_csi(gnb: GnbState, state: DecisionState, link_index: int, plan: Grant) -> CsiSummary:
    """Average a link's reports over the PRBs of a plan."""
    cqi_sinrs_db = gnb.tables.cqi_sinr_db[gnb.links[link_index].profile_index]
    latest_cqis = gnb.cqi[link_index, LATEST_REPORT]
    previous_cqis = gnb.cqi[link_index, PREVIOUS_REPORT]
    bwp = get_bwp(gnb)
    prb_count = 0
    latest_sum_db = 0.0
    previous_sum_db = 0.0
    lowest_cqi_prbs = 0
    for run_index in range(count_prb_runs(bwp, plan)):
        first_prb, end_prb = get_prb_run(bwp, plan, run_index)
        while first_prb < end_prb:
            rbg_index = bwp.rbg_indices[first_prb]
            rbg_prbs = min(bwp.rbg_starts[rbg_index + 1], end_prb) - first_prb
            first_prb += rbg_prbs
            prb_count += rbg_prbs
            latest_sum_db += rbg_prbs * cqi_sinrs_db[latest_cqis[rbg_index]]
            previous_sum_db += rbg_prbs * cqi_sinrs_db[previous_cqis[rbg_index]]
            if latest_cqis[rbg_index] == state.estimates.links[link_index].lowest_cqi:
                lowest_cqi_prbs += rbg_prbs
    return CsiSummary(latest_sum_db / prb_count, previous_sum_db / prb_count, lowest_cqi_prbs / prb_count)


@inline_kernel
def _find_strictest_flow(gnb: GnbState, grants: SlotGrants, state: DecisionState, selected_flow_index: int) -> int:
    """Return the flow in the selected flow's transport block that needs the lowest BLER per transmission."""
    link = gnb.links[gnb.flows[selected_flow_index].link_index]
    if link.end_flow_index - link.first_flow_index == 1:
        return selected_flow_index
    strictest_flow_index = selected_flow_index
    max_strictness = 0.0
    for flow_index in range(link.first_flow_index, link.end_flow_index):
        flow = gnb.flows[flow_index]
        history = state.flows[flow_index]
        is_in_tb = flow_index == selected_flow_index or grants.flows[flow_index].allocated_bits > 0
        if is_in_tb and has_deadline(flow) and not history.is_expired:
            tx_count = count_tx_opportunities(gnb, grants, flow, history.due_time_ms)
            strictness = -math.log(1 - flow.reliability) / tx_count
            if strictness > max_strictness:
                strictest_flow_index = flow_index
                max_strictness = strictness
    return strictest_flow_index
