"""Computes the occasion and candidate features of a row. `features` describes each, with its scale and limit."""

import math
from typing import NamedTuple

import numpy as np

from sb3_nr._jit.decorators import inline_kernel, kernel
from sb3_nr.mac.gnb_state import PREVIOUS_REPORT, GnbState, compute_age_slots, has_deadline
from sb3_nr.mac.resource_grid import SlotGrants
from sb3_nr.mac.sinr_prediction import compute_csi_age_periods
from sb3_nr.schedulers.cell.average_rate import PF_WINDOW_SLOTS
from sb3_nr.schedulers.cell.deadlines import count_timely_tx, get_slot_ticks
from sb3_nr.schedulers.cell.decision_process.candidates import estimate_carrier_bits
from sb3_nr.schedulers.cell.decision_process.features import (
    FEATURE_LIMIT,
    LOG_BUDGET_OFFSET,
    SINR_SCALE_DB,
    FeatureRow,
    half_log,
)
from sb3_nr.schedulers.cell.decision_process.link_estimates import (
    compute_ul_power_backoff_db,
    estimate_sinr_db,
    get_supported_bits,
)
from sb3_nr.schedulers.cell.decision_process.muting import write_neighbour_features
from sb3_nr.schedulers.cell.decision_process.state import Candidate, DecisionState, FlowHistory
from sb3_nr.schedulers.cell.decision_process.tdd_capacity import (
    compute_capacity,
    compute_elapsed_capacity,
    get_last_tick_with_retx,
)
from sb3_nr.schedulers.cell.grant_length import get_interval_ticks

_MAX_HOL_DELAY_SLOTS = 16
_MIN_SERVICE_TIME_SLOTS = 0.02  # added to a service time before its logarithm is taken
_MAX_DEFER_AGE_FRACTION = 0.5  # an older packet does not count as able to wait


class CsiSummary(NamedTuple):
    """The means of the CSI reports over some PRBs."""

    latest_sinr_db: float
    previous_sinr_db: float
    lowest_cqi_fraction: float  # the fraction of the PRBs whose CQI is `LinkEstimate.lowest_cqi`


@kernel
def write_candidate_row(gnb: GnbState, grants: SlotGrants, state: DecisionState, candidate_index: int) -> None:
    """Compute a candidate's row in a flow decision.

    :param gnb: The gNB's state.
    :param grants: The grants so far.
    :param state: The state of the decision process.
    :param candidate_index: A candidate whose `rbg_index` is up to date.
    """
    prb_count = gnb.occasion[0].prb_count
    decision = state.decision[0]
    candidate = state.candidates[candidate_index]
    flow_index = candidate.flow_index
    flow = gnb.flows[flow_index]
    flow_grant = grants.flows[flow_index]
    link = gnb.links[flow.link_index]
    grant = grants.links[flow.link_index]
    row = state.rows[candidate_index]

    write_occasion_features(gnb, state, row)

    estimate = state.estimates.links[flow.link_index]
    # A run spans many RBGs, or lies beside another grant, so the best RBG says little about it.
    csi = CsiSummary(estimate.wideband_sinr_db, estimate.previous_wideband_sinr_db, 0.0)
    if gnb.occasion[0].allows_type0:
        cqi_sinrs_db = gnb.tables.cqi_sinr_db[link.profile_index]
        csi = CsiSummary(
            cqi_sinrs_db[candidate.cqi],
            cqi_sinrs_db[gnb.cqi[flow.link_index, PREVIOUS_REPORT, candidate.rbg_index]],
            1.0 if candidate.cqi == estimate.lowest_cqi else 0.0,
        )
    # The next allocation of a power-limited UE at most doubles its PRBs.
    sinr_db = write_link_features(gnb, grants, state, candidate, csi, 2 * grant.prb_count, row)

    due_service_time_slots = candidate.service_time_slots
    if candidate.has_due_time and not candidate.is_retx:
        missing_bits = max(candidate.due_bits - flow_grant.allocated_bits, 0)
        due_service_time_slots = missing_bits / estimate_carrier_bits(gnb, state, flow_index)
    write_deadline_features(gnb, grants, state, flow_index, candidate, due_service_time_slots, row)

    row.is_retx = candidate.is_retx
    row.service_time = 1 + half_log(candidate.service_time_slots + _MIN_SERVICE_TIME_SLOTS)
    row.demand_ratio = candidate.demand_ratio
    row.max_demand_ratio = candidate.max_demand_ratio if candidate.demand_ratio else decision.max_demand_ratio

    slots_per_carrier_slot = gnb.config[0].ticks_per_slot / get_slot_ticks(gnb)
    hol_delay_slots = float(_MAX_HOL_DELAY_SLOTS)
    if not flow.is_full_buffer and not candidate.is_retx:
        hol_delay_slots = max(compute_age_slots(gnb, flow_grant.hol_arrival_ms) * slots_per_carrier_slot, 1.0)
    row.hol_delay = half_log(min(hol_delay_slots / _MAX_HOL_DELAY_SLOTS, 1.0))

    row.pf_metric = 0.0
    if not candidate.has_due_time and not candidate.is_retx:
        average_bits = state.average_rates[flow_index].bits_per_slot + (flow_grant.allocated_bits + 1) / PF_WINDOW_SLOTS
        slot_bits = get_supported_bits(gnb, state.estimates, link, sinr_db, prb_count) / flow.repetitions
        row.pf_metric = half_log(slot_bits * slots_per_carrier_slot / average_bits)

    row.idle_prbs = 0.0
    if decision.is_last_ue_grant and grant.prb_count == 0 and not candidate.is_retx:
        retx_laxity = row.second_retx_laxity if row.second_retx_fits else row.retx_laxity
        can_wait = not candidate.has_due_time or (row.age_fraction < _MAX_DEFER_AGE_FRACTION and retx_laxity > 0)
        if can_wait:
            idle_fraction = max(grants.totals[0].free_prbs / prb_count - candidate.service_time_slots, 0.0)
            row.idle_prbs = min(2 * idle_fraction, 1.0)

    if decision.sees_neighbours:
        rbg_mask = 1 << candidate.rbg_index if gnb.occasion[0].allows_type0 else -1
        write_neighbour_features(gnb, flow.link_index, rbg_mask, row)

    candidate.is_row_stale = False
    finalize_row(state, candidate_index)


@inline_kernel
def write_occasion_features(gnb: GnbState, state: DecisionState, row: FeatureRow) -> None:
    """Compute the features that do not depend on the candidate. `is_mcs` is set by `list_mcs_options`.

    :param gnb: The gNB's state.
    :param state: The state of the decision process.
    :param row: Receives the features.
    """
    config = gnb.config[0]
    occasion = gnb.occasion[0]
    decision = state.decision[0]
    row.is_wideband = config.is_wideband_cqi
    row.is_uplink = occasion.direction
    row.has_neighbours = config.cell_count > 1
    row.discards_late = config.discard_late
    row.backlog = half_log(1 + decision.backlog_slots)
    row.load = state.loads[occasion.direction, occasion.cell_index].prb_fraction
    row.contention = min(decision.candidate_count / decision.max_grant_count, 2.0)


@kernel
def write_link_features(
    gnb: GnbState,
    grants: SlotGrants,
    state: DecisionState,
    candidate: Candidate,
    csi: CsiSummary,
    prb_count: int,
    row: FeatureRow,
) -> float:
    """Compute the features of a candidate's link and of the PRBs that it would get.

    :param gnb: The gNB's state.
    :param grants: The grants so far.
    :param state: The state of the decision process.
    :param candidate: The candidate.
    :param csi: The CSI reports for those PRBs.
    :param prb_count: The PRBs over which the UE would spread its uplink power.
    :param row: Receives the features.
    :return: The predicted SINR in dB.
    """
    flow = gnb.flows[candidate.flow_index]
    link = gnb.links[flow.link_index]
    estimate = state.estimates.links[flow.link_index]
    correlation = estimate.csi_correlation

    row.is_sr_only = flow.is_sr_only and not candidate.is_retx
    row.allocated_prbs = grants.links[flow.link_index].prb_count / gnb.occasion[0].prb_count
    row.is_multiplexed = False
    for flow_index in range(link.first_flow_index, link.end_flow_index):
        is_other_flow = flow_index != candidate.flow_index
        if is_other_flow and grants.flows[flow_index].allocated_bits and has_deadline(gnb.flows[flow_index]):
            row.is_multiplexed = True

    sinr_db = estimate_sinr_db(link, estimate, csi.latest_sinr_db) - compute_ul_power_backoff_db(link, prb_count)
    row.predicted_sinr = sinr_db / SINR_SCALE_DB - 1
    row.sinr_gain = (csi.latest_sinr_db - link.mean_sinr_db) / 4
    row.weighted_sinr_gain = correlation * row.sinr_gain
    row.wideband_sinr_gain = correlation * (estimate.wideband_sinr_db - link.mean_sinr_db) / 4
    row.sinr_trend = correlation * (csi.latest_sinr_db - csi.previous_sinr_db) / 4
    row.lowest_cqi_fraction = csi.lowest_cqi_fraction
    row.csi_correlation = correlation
    row.sinr_std = estimate.sinr_std_db / 2
    row.csi_age = compute_csi_age_periods(gnb, link)
    row.olla_offset = estimate.olla_offset_db / 2
    row.recent_nacks = estimate.recent_nacks / 2
    row.expected_nacks = estimate.expected_nacks / 2
    return sinr_db


@kernel
def write_deadline_features(
    gnb: GnbState,
    grants: SlotGrants,
    state: DecisionState,
    flow_index: int,
    due: Candidate | FlowHistory,
    service_time_slots: float,
    row: FeatureRow,
) -> None:
    """Compute the features of a flow's SLA and of the time that its due packet has left.

    :param gnb: The gNB's state.
    :param grants: The grants so far, with the length of the flow's grant.
    :param state: The state of the decision process.
    :param flow_index: The flow.
    :param due: Its due packet: the current one, or the one at the start of the occasion.
    :param service_time_slots: The service time up to the end of that packet.
    :param row: Receives the features.
    """
    row.has_due_time = due.has_due_time
    row.is_expired = due.is_expired
    row.due_service_time = 1 + half_log(service_time_slots + _MIN_SERVICE_TIME_SLOTS)
    # Rows are reused, so the features that may not apply are cleared first.
    row.is_gbr = 0.0
    row.reliability_nines = 0.0
    row.delay_budget = 0.0
    row.age_fraction = 0.0
    row.late_ratio = 0.0
    row.prb_usage = 0.0
    row.laxity = 0.0
    row.retx_fits = 0.0
    row.retx_laxity = 0.0
    row.second_retx_fits = 0.0
    row.second_retx_laxity = 0.0
    if not due.has_due_time:
        return

    flow = gnb.flows[flow_index]
    if has_deadline(flow):
        history = state.flows[flow_index]
        budget_ticks = flow.latency_ms * gnb.config[0].ticks_per_ms
        remaining_ticks = due.due_tick - state.tdd_capacity.occasion[0].min_end_tick + get_interval_ticks(gnb)
        allowed_late_fraction = 1 - flow.reliability
        row.reliability_nines = -2 * half_log(allowed_late_fraction) / math.log(10) - 2
        row.delay_budget = half_log(budget_ticks / get_slot_ticks(gnb)) - LOG_BUDGET_OFFSET
        row.age_fraction = min(max(1 - remaining_ticks / budget_ticks, 0.0), 1.0)
        row.late_ratio = min(history.late_packet_count / (1 + allowed_late_fraction * history.seen_packet_count), 1.0)
        elapsed_slots = compute_elapsed_capacity(state.tdd_capacity)
        relative_usage = history.deadline_flow_count * history.weighted_prbs / gnb.occasion[0].prb_count / elapsed_slots
        row.prb_usage = min(math.sqrt(relative_usage), 2.0)
    else:
        row.is_gbr = True
    if due.is_expired:
        return

    row.laxity = _compute_laxity(gnb, state, due.due_tick, service_time_slots)
    tx_count = count_timely_tx(gnb, flow, grants.links[flow.link_index].time_index, 0, due.due_time_ms)
    if tx_count > 1:
        end_tick = get_last_tick_with_retx(gnb, state.tdd_capacity, due.due_tick)
        row.retx_fits = True
        row.retx_laxity = _compute_laxity(gnb, state, end_tick, service_time_slots)
        if tx_count > 2:
            end_tick = get_last_tick_with_retx(gnb, state.tdd_capacity, end_tick)
            row.second_retx_fits = True
            row.second_retx_laxity = _compute_laxity(gnb, state, end_tick, service_time_slots)


@inline_kernel
def finalize_row(state: DecisionState, row_index: int) -> None:
    """Clip a row's features to +-FEATURE_LIMIT, and invalidate its cached score.

    :param state: The state of the decision process.
    :param row_index: The row.
    """
    values = state.rows[row_index : row_index + 1].view(np.float32)
    for column in range(len(values)):
        values[column] = min(max(values[column], np.float32(-FEATURE_LIMIT)), np.float32(FEATURE_LIMIT))
    state.scores[row_index] = np.nan


@inline_kernel
def _compute_laxity(gnb: GnbState, state: DecisionState, end_tick: int, service_time_slots: float) -> float:
    """Return the feature for the slots that data can wait and still be complete by `end_tick`."""
    required_slots = max(service_time_slots, state.tdd_capacity.occasion[0].min_capacity)
    return half_log(1 + max(compute_capacity(gnb, state.tdd_capacity, end_tick) - required_slots, 0.0))
