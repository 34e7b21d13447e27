"""The reward of NRQoS-v0. Each decision is charged at once with its expected outcome on the true channel.

The constants are prices of outcomes. One that multiplies a feature applies to its scaled value, as in `FEATURES`.
"""

import math

import numpy as np

from sb3_nr._jit.decorators import inline_kernel, kernel
from sb3_nr.cell.phy import compute_power_fraction, compute_rbg_sinrs, compute_tb_sinr, recover_last_interference
from sb3_nr.cell.state import SimState
from sb3_nr.link.error_model import compute_bler
from sb3_nr.mac.gnb_state import FlowState, GnbState, compute_age_slots, has_deadline
from sb3_nr.mac.link_adaptation import find_lowest_mcs
from sb3_nr.mac.resource_grid import SlotGrants
from sb3_nr.schedulers.cell.deadlines import count_tx_opportunities, get_slot_ticks
from sb3_nr.schedulers.cell.decision_process.features import (
    NEIGHBOUR_LOSS_SCALE,
    FeatureRow,
    get_laxity_slots,
    get_predicted_sinr_db,
    tolerates_two_nacks,
)
from sb3_nr.schedulers.cell.decision_process.link_estimates import compute_ul_power_backoff_db, get_supported_bits
from sb3_nr.schedulers.cell.decision_process.muting import count_candidate_actions
from sb3_nr.schedulers.cell.decision_process.state import FLOW_SCORE_SCALE, DecisionState, McsOption
from sb3_nr.schedulers.cell.decision_process.tdd_capacity import has_later_occasion

# A flow decision: what waiting would cost a candidate, in units of the PRBs that its data takes now
_LAST_CHANCE_PRICE = 4.0  # for losing all the occasions at which a packet could still be sent
_EXPIRED_PRICE = 0.4  # its packets are late anyway, but they delay those that follow
_BEST_EFFORT_PRICE = 0.25  # for the largest relative loss of throughput
_MAX_RATE_RATIO = 300.0
_LONG_DELAY_SLOTS = 16  # beyond this head-of-line delay, a best-effort flow's loss grows in proportion to the delay
_IDLE_SLOT_PENALTY = 16.0  # for a choice that would leave all PRBs of the slot idle
_MULTIPLEXING_PENALTY = 4.0  # for best-effort data, which raises the BLER of a transport block with a deadline
_MAX_LOOKAHEAD_SLOTS = 100
_MIN_RELATIVE_NEIGHBOUR_LOSS = 0.05  # limits the penalty for muting an RBG that no other cell uses
_MIN_SINR = 1e-6  # linear: keeps the logarithm finite

# An MCS decision: the cost of a transport block (TB), where a factor of e in PRBs costs about 1.
_PRB_PRICE = 0.7
_LOADED_PRB_PRICE = 0.8  # added in proportion to `max_demand_ratio`
_LIGHT_PRB_USAGE = 0.9  # below this `prb_usage`, a flow with a deadline gets a discount on its PRBs
_MAX_LIGHT_FLOW_DISCOUNT = 0.9
_FULL_IDLE_FRACTION = 0.4  # if this fraction of the slot would stay unused, all of _MAX_IDLE_DISCOUNT applies
_MAX_IDLE_DISCOUNT = 0.75
_SATURATION_LOAD = 0.75  # above this `load`, lateness is discounted
_SATURATION_DISCOUNT = 4.0
_MULTI_CELL_IDLE_FACTOR = 0.3  # idle PRBs still save interference
_RETX_PRICE = 1.0  # a retransmission also takes a UE grant, and keeps the UE's new data out of its slot
_BEST_EFFORT_RETX_DELAY_PRICE = 1.5  # its surcharge for a best-effort flow in an idle slot, where only delay matters
_TOLERANT_COST_SCALE = 3.0  # where only PRBs are at stake, the other decisions' noise would hide their few per cent
# The model of the probability that a packet is late
_BASE_TAIL_EXPONENT = 0.25
_TAIL_EXPONENT_PER_NINE = 0.65
_CAPACITY_RISK_EXPONENT = 6  # on `capacity_ratio`
_RETX_BLOCKING_RISK = 0.5  # that a retransmission delays the rest of a queue without laxity past its deadline
_RETX_BLOCKING_DECAY = 4  # with `laxity`
_REFERENCE_STD_COUNT = 0.35  # fades are measured from this many standard deviations above the predicted SINR
_NARROW_TB_MARGIN_DB = 1.2  # added to that for a TB of up to two RBGs, whose fades a wideband report hides
_NEGLIGIBLE_PROBABILITY = 1e-3


@kernel
def compute_flow_reward(sim: SimState, gnb: GnbState, grants: SlotGrants, state: DecisionState, action: int) -> float:
    """Return the reward of a flow decision: the log of the waiting cost that it avoids, less its mean over the list.

    :param sim: The simulator's state.
    :param gnb: The gNB's state.
    :param grants: The grants before the action.
    :param state: The state of the decision process before the action.
    :param action: The action.
    """
    action_count = count_candidate_actions(state)
    if action == action_count:
        row = state.rows[state.row_indices[action]]
        return math.log(_compute_relative_neighbour_loss(row) + _MIN_RELATIVE_NEIGHBOUR_LOSS)
    log_cost_sum = 0.0
    selected_log_cost = 0.0
    for listed_action in range(action_count):
        log_cost = _compute_log_waiting_cost(sim, gnb, grants, state, state.row_indices[listed_action])
        log_cost_sum += log_cost
        if listed_action == action:
            selected_log_cost = log_cost
    return selected_log_cost - log_cost_sum / action_count


@kernel
def compute_mcs_cost(
    sim: SimState,
    gnb: GnbState,
    grants: SlotGrants,
    state: DecisionState,
    interference: np.ndarray,
    flow_index: int,
    action: int,
    late_price: float,
) -> float:
    """Return minus the reward of an MCS decision: the cost of its PRBs, its retransmissions and its risk of lateness.

    :param sim: The simulator's state.
    :param gnb: The gNB's state.
    :param grants: The grants after the action.
    :param state: The state of the decision process after the action.
    :param interference: Scratch space with the shape of `sim.interference`.
    :param flow_index: The flow of the decision.
    :param action: The selected option.
    :param late_price: The cost of a transport block that makes a packet late.
    """
    config = gnb.config[0]
    row = state.rows[state.row_indices[action]]
    option = state.mcs_options[action]
    link_index = gnb.flows[flow_index].link_index
    link = gnb.links[link_index]
    if grants.links[link_index].prb_count == 0:
        return 0.0
    recover_last_interference(sim, interference)
    if state.decision[0].sees_neighbours:  # the downlink grants that other cells have made are being sent
        for indices in np.ndindex(interference.shape):
            interference[indices] = max(interference[indices], sim.interference[indices])
    light_flow_factor = 0.0  # a wide margin costs the cell little if the flow takes few PRBs
    if row.has_due_time and not row.is_gbr:
        light_flow_factor = max(1 - row.prb_usage / _LIGHT_PRB_USAGE, 0.0)

    on_time_probability = 1.0
    for tb_flow_index in range(link.first_flow_index, link.end_flow_index):
        flow = gnb.flows[tb_flow_index]
        history = state.flows[tb_flow_index]
        if grants.flows[tb_flow_index].allocated_bits and has_deadline(flow) and not history.is_expired:
            tx_count = int(count_tx_opportunities(gnb, grants, flow, history.due_time_ms))
            tail_exponent = max(_BASE_TAIL_EXPONENT - _TAIL_EXPONENT_PER_NINE * math.log10(1 - flow.reliability), 1.0)
            tail_exponent *= 1 + light_flow_factor
            _, residual_bler = _predict_harq(
                sim, gnb, grants, state, interference, option, flow, tx_count, tail_exponent
            )
            on_time_probability *= 1 - residual_bler
    has_due_packet = row.capacity_ratio > 0
    if row.exceeds_capacity:
        on_time_probability = 0.0
    elif has_due_packet and has_later_occasion(gnb, state.tdd_capacity, state.flows[flow_index].due_tick):
        on_time_probability *= 1 - row.capacity_ratio**_CAPACITY_RISK_EXPONENT
    max_tx_count = config.max_retransmissions + 1
    expected_nacks, _ = _predict_harq(
        sim, gnb, grants, state, interference, option, gnb.flows[flow_index], max_tx_count, 1.0
    )
    if has_due_packet and grants.flows[flow_index].pending_bits:
        blocking_risk = _RETX_BLOCKING_RISK * min(expected_nacks, 1.0) * math.exp(-_RETX_BLOCKING_DECAY * row.laxity)
        on_time_probability *= 1 - blocking_risk

    idle_factor = min(max((1 - row.prb_demand) / _FULL_IDLE_FRACTION, 0.0), 1.0)
    if config.cell_count > 1:
        idle_factor *= _MULTI_CELL_IDLE_FACTOR
    delay_surcharge = 0.0 if row.has_due_time else _BEST_EFFORT_RETX_DELAY_PRICE * idle_factor
    retx_price = _RETX_PRICE * (1 + row.is_sr_only + delay_surcharge)
    resource_cost = (1 - _MAX_IDLE_DISCOUNT * idle_factor) * row.prb_cost + retx_price * expected_nacks
    prb_price = _PRB_PRICE + _LOADED_PRB_PRICE * row.max_demand_ratio
    prb_price *= 1 + _compute_relative_neighbour_loss(row)
    prb_price *= 1 - _MAX_LIGHT_FLOW_DISCOUNT * light_flow_factor
    # In a full cell, the PRBs that keep one packet in time make another one late.
    saturation = max(row.load - _SATURATION_LOAD, 0.0) / (1 - _SATURATION_LOAD)
    late_price /= 1 + _SATURATION_DISCOUNT * saturation * (1 - light_flow_factor)
    cost = prb_price * resource_cost + late_price * (1 - on_time_probability)
    return cost * _TOLERANT_COST_SCALE if tolerates_two_nacks(row) else cost


@inline_kernel
def _compute_log_waiting_cost(
    sim: SimState, gnb: GnbState, grants: SlotGrants, state: DecisionState, candidate_index: int
) -> float:
    """Return the logarithm of what a candidate loses for each PRB that it does not get now."""
    candidate = state.candidates[candidate_index]
    row = state.rows[candidate_index]
    occasion = gnb.occasion[0]
    link_index = gnb.flows[candidate.flow_index].link_index
    link = gnb.links[link_index]

    _compute_true_sinrs(sim, gnb, link_index, occasion.start_tick)
    sinr = sim.sinr_per_rbg[candidate.rbg_index] if occasion.allows_type0 else np.mean(sim.sinr_per_rbg)
    sinr_db = _convert_to_db(sinr) - compute_ul_power_backoff_db(link, 2 * grants.links[link_index].prb_count)
    bits = get_supported_bits(gnb, state.estimates, link, sinr_db, occasion.prb_count)

    if candidate.has_due_time:
        # The data behind a scheduling request is unknown, and all of it waits for this small grant.
        laxity_slots = 0.0 if row.is_sr_only else get_laxity_slots(row)
        is_lost = candidate.is_expired and not row.is_sr_only
        cost = _EXPIRED_PRICE if is_lost else 1 + _LAST_CHANCE_PRICE / (1 + laxity_slots)
        if not candidate.is_retx:  # its bits would need another number of PRBs on the later channel
            wait_slots = 1 + min(laxity_slots / 2, _MAX_LOOKAHEAD_SLOTS)
            _compute_true_sinrs(sim, gnb, link_index, occasion.start_tick + int(wait_slots * get_slot_ticks(gnb)))
            later_sinr_db = _convert_to_db(np.mean(sim.sinr_per_rbg))
            cost *= bits / get_supported_bits(gnb, state.estimates, link, later_sinr_db, occasion.prb_count)
        log_cost = FLOW_SCORE_SCALE * math.log(cost)
    else:
        rate_ratio = _MAX_RATE_RATIO  # the relative loss of throughput
        if not candidate.is_retx:
            predicted_bits = get_supported_bits(
                gnb, state.estimates, link, get_predicted_sinr_db(row), occasion.prb_count
            )
            rate_ratio = math.exp(2 * row.pf_metric)
            if not gnb.flows[candidate.flow_index].is_full_buffer:
                hol_delay_slots = compute_age_slots(gnb, grants.flows[candidate.flow_index].hol_arrival_ms)
                rate_ratio *= max(hol_delay_slots / _LONG_DELAY_SLOTS, 1.0)
            rate_ratio = min(rate_ratio, _MAX_RATE_RATIO) * bits / predicted_bits
        log_cost = FLOW_SCORE_SCALE * math.log(_BEST_EFFORT_PRICE) + math.log(rate_ratio / _MAX_RATE_RATIO)
        log_cost -= _MULTIPLEXING_PENALTY * row.is_multiplexed
    return log_cost - _IDLE_SLOT_PENALTY * row.idle_prbs


@inline_kernel
def _compute_relative_neighbour_loss(row: FeatureRow) -> float:
    """Return the bits that the other cells' grants would lose for each bit that a row's grant carries on one layer."""
    if row.neighbour_loss == 0:
        return 0.0
    return NEIGHBOUR_LOSS_SCALE * row.neighbour_loss / math.log2(2 + 10 ** (get_predicted_sinr_db(row) / 10))


@inline_kernel
def _convert_to_db(sinr: float) -> float:
    return 10 * math.log10(sinr + _MIN_SINR)


@inline_kernel
def _compute_true_sinrs(sim: SimState, gnb: GnbState, link_index: int, tick: int) -> None:
    """Write a link's SINRs at a tick, under the latest average interference, to `sim.sinr_per_rbg`."""
    interference = sim.avg_interference[(gnb.occasion[0].pdcch_slot - 1) % len(sim.avg_interference)]
    compute_rbg_sinrs(sim, gnb, link_index, tick / gnb.config[0].ticks_per_ms, interference, gnb.rbg_sizes)


@kernel
def _predict_harq(
    sim: SimState,
    gnb: GnbState,
    grants: SlotGrants,
    state: DecisionState,
    interference: np.ndarray,
    option: McsOption,
    flow: FlowState,
    tx_count: int,
    tail_exponent: float,
) -> tuple[float, float]:
    """Return the expected NACKs of a flow's TB in `tx_count` transmissions, and the probability that all of them fail.

    Failures at 1 in 10,000 are too rare to learn from. So `tail_exponent` multiplies the depth of a fade in dB, and
    divides the logarithm of the BLER: a probability p then becomes about p ** (1 / tail_exponent).
    """
    config = gnb.config[0]
    link_index = flow.link_index
    link = gnb.links[link_index]
    grant = grants.links[link_index]
    tbs_bits = gnb.tables.tbs_bits[grant.profile_index, grant.tdra_index]
    mcs = find_lowest_mcs(tbs_bits, grant.mcs, grant.prb_count, grant.allocated_bits)
    power_fraction = compute_power_fraction(gnb, link_index, grant.prb_count)
    sinr_std_db = state.estimates.links[link_index].sinr_std_db
    reference_sinr_db = option.predicted_sinr_db + _REFERENCE_STD_COUNT * sinr_std_db
    if config.is_wideband_cqi and grant.prb_count <= 2 * gnb.rbg_sizes[0]:
        reference_sinr_db += _NARROW_TB_MARGIN_DB
    reference_sinr = power_fraction * 10 ** (reference_sinr_db / 10)

    tick = gnb.occasion[0].start_tick
    time_index = grant.time_index
    combined_sinr = 0.0
    expected_nacks = 0.0
    residual_bler = 1.0
    for tx_index in range(tx_count):
        # A retransmission takes the best reported RBGs again. With wideband reports it hops, here to the mirrored ones.
        rbg_step = -1 if tx_index % 2 and config.is_wideband_cqi else 1
        rbg_prbs = grants.rbg_prbs[link_index, ::rbg_step]
        for repetition_index in range(flow.repetitions):
            if repetition_index:
                tick += gnb.times[time_index].repetition_ticks
                time_index = gnb.times[time_index].repetition_index
            time_ms = tick / config.ticks_per_ms
            sinr = compute_tb_sinr(interference, sim, gnb, link_index, time_ms, rbg_prbs, power_fraction, mcs)
            combined_sinr += sinr * min(sinr / reference_sinr, 1.0) ** (tail_exponent - 1)
        bler = compute_bler(sim.error_model, link.mcs_table, mcs, tbs_bits[mcs, grant.prb_count], combined_sinr)
        residual_bler *= bler ** (1 / tail_exponent)
        expected_nacks += residual_bler
        if residual_bler < _NEGLIGIBLE_PROBABILITY:
            break
        tick += gnb.times[time_index].harq_rtt_ticks
        time_index = gnb.times[time_index].retx_index
    return expected_nacks, residual_bler
