"""The observation, action mask and reward of one cell in NRPower-v0."""

import math

import numpy as np

from sb3_nr._jit.decorators import inline_kernel, kernel
from sb3_nr.cell.sleep_commands import compute_wake_slot, is_waking
from sb3_nr.cell.state import SimState
from sb3_nr.envs.power_demand import MAX_TIME_MS, compute_max_absence_ms, has_enough_capacity
from sb3_nr.envs.power_estimates import MIN_COVERAGE_MARGIN_DB, is_reachable
from sb3_nr.envs.power_state import AWAITING_FEEDBACK, HOLDING, PowerState
from sb3_nr.envs.sla_cost import PERIOD_END, PERIOD_START, compute_deficit_bits, compute_lateness, compute_sla_cost
from sb3_nr.mac.gnb_state import GnbState
from sb3_nr.nr.carrier import SYMBOLS_PER_SLOT
from sb3_nr.nr.power import AWAKE, DEEP_SLEEP, FULL_DL_POWER, IDLE_POWER, LIGHT_SLEEP, SLEEP_POWERS, TRANSITION_MS
from sb3_nr.nr.tdd import DL, UL

# The features of one cell. The slack is the time until the earliest deadline of the data that it has or may have, less
# the guard time that the mask keeps. The margin is what would remain of the slack when the cell is available
# again, if it slept for this period. A service time is for the whole carrier at the mean reported SINRs. A mean over
# the downlinks weights each by its load.
FEATURES = {
    "is_light_sleep": "1 in light sleep",
    "is_deep_sleep": "1 in deep sleep",
    "is_serving": "1 while it wakes for its backlog or serves it",
    "is_awaiting_feedback": "1 while it waits for the HARQ feedback on that backlog",
    "wake_time": "the time until it is available after a wake-up request, in 20 ms",
    "power_level": "its mean power level, in -6 dB",
    "slack": "ln(1 + the downlink's slack in 10 ms)",
    "margin": "the downlink's margin, in 10 ms",
    "laxity": "that margin less the service time of its backlog, in 10 ms",
    "low_power_laxity": "the same with 6 dB less power",
    "backlog": "ln(1 + that service time in 5 ms)",
    "service_duration": "ln(1 + the mean time that its latest services took, in 5 ms)",
    "uplink_margin": "the uplink's margin, in 10 ms",
    "uplink_backlog": "ln(1 + the service time of its reported backlog in 5 ms)",
    "deadline": "ln(the shortest delay budget in 40 ms)",
    "reliability": "the nines of the highest reliability, less 2",
    "load": "the fraction of the downlink that its traffic needs, in 20%",
    "low_power_load_ratio": "log2 of the factor on that load with 6 dB less power",
    "uplink_load": "the fraction of the uplink that its traffic needs, in 20%",
    "mean_sinr": "the mean SINR at the nominal power, in 10 dB",
    "min_sinr": "the lowest SINR of a downlink that is reachable, in 10 dB",
    "saturation": "the mean fraction of the reports that have the highest CQI",
    "sinr_change": "the mean change of an RBG's SINR between reports, in 4 dB",
    "block_error_rate": "the mean fraction of the blocks that fail, in 20%",
    "interference": "the mean of the neighbours' RSRP over the noise, in 20 dB",
    "awake_neighbours": "the mean fraction of that RSRP that is from cells that are awake",
    "waking_neighbours": "the same for the cells that are waking up",
    "flow_count": "ln(1 + its flows) / 2",
    "downlink_fraction": "the downlink's fraction of the symbols, which is 1 with FDD",
    "slot_duration": "in ms",
}
FEATURE_DTYPE = np.dtype([(name, np.float32) for name in FEATURES])
MAX_FEATURE_VALUE = 4.0
REWARD_POWER = 100.0  # the relative power that gives a reward of -1

_SERVICE_POWER = FULL_DL_POWER - SLEEP_POWERS[LIGHT_SLEEP]  # what the reward charges for each ms of backlog
_MAX_CHARGED_SERVICE_MS = 100.0
_LOAD_UNIT = 0.2
_LATENESS_WINDOW_MS = 1000
_MIN_WEIGHT = 1e-4  # the load with which a downlink without traffic counts in a mean


@kernel
def observe_cell(
    sim: SimState, gnb: GnbState, state: PowerState, cell_index: int, observation: np.ndarray, action_mask: np.ndarray
) -> None:
    """Write a cell's observation and action mask.

    :param sim: The simulator's state, between two slots.
    :param gnb: The gNB's state.
    :param state: The env's state.
    :param cell_index: The cell.
    :param observation: The output by feature, which is 0.
    :param action_mask: The output by action.
    """
    slot = sim.clock[0].step
    slot_ms = gnb.config[0].slot_ms
    cell = state.cells[cell_index]
    sleep = sim.sleeps[cell_index]
    features = observation.view(FEATURE_DTYPE)[0]
    features.is_light_sleep = sleep.state == LIGHT_SLEEP
    features.is_deep_sleep = sleep.state == DEEP_SLEEP
    features.is_serving = cell.phase != HOLDING
    features.is_awaiting_feedback = cell.phase == AWAITING_FEEDBACK
    wake_ms = 0.0
    if sleep.state != AWAKE:
        wake_slot = min(sleep.wake_step, compute_wake_slot(gnb, sleep.state, sleep.start_slot, slot))
        wake_ms = (wake_slot - slot) * slot_ms
    features.wake_time = wake_ms / 20
    features.power_level = cell.power_db / -6
    features.downlink_fraction = gnb.tdd_slots[:, DL]["symbol_count"].mean() / SYMBOLS_PER_SLOT
    features.slot_duration = slot_ms

    absence_ms = _compute_absence_ms(sim, gnb, state, cell_index, LIGHT_SLEEP if sleep.state == AWAKE else sleep.state)
    downlink = state.demands[cell_index, DL]
    uplink = state.demands[cell_index, UL]
    margin_ms = downlink.slack_ms - absence_ms
    features.slack = math.log1p(max(downlink.slack_ms, 0.0) / 10)
    features.margin = margin_ms / 10
    features.laxity = (margin_ms - downlink.service_ms) / 10
    features.low_power_laxity = (margin_ms - downlink.low_power_service_ms) / 10
    features.backlog = math.log1p(downlink.service_ms / 5)
    features.service_duration = math.log1p(cell.service_ms / 5)
    features.uplink_margin = (uplink.slack_ms - absence_ms) / 10
    features.uplink_backlog = math.log1p(uplink.service_ms / 5)
    _write_traffic_features(gnb, state, cell_index, features)
    _write_channel_features(sim, gnb, state, cell_index, features)
    for feature_index in range(len(observation)):
        observation[feature_index] = min(max(observation[feature_index], -MAX_FEATURE_VALUE), MAX_FEATURE_VALUE)
    _write_action_mask(sim, gnb, state, cell_index, wake_ms, action_mask)


@kernel
def _compute_absence_ms(sim: SimState, gnb: GnbState, state: PowerState, cell_index: int, sleep_state: int) -> float:
    """Return how long a cell is unavailable if it starts or continues a sleep now, and wakes after this period."""
    slot = sim.clock[0].step
    sleep = sim.sleeps[cell_index]
    start_slot = sleep.start_slot if sleep.state == sleep_state else slot
    wake_slot = compute_wake_slot(gnb, sleep_state, start_slot, slot + state.clock[0].period_slots)
    return (wake_slot - slot) * gnb.config[0].slot_ms


@kernel
def _write_action_mask(
    sim: SimState, gnb: GnbState, state: PowerState, cell_index: int, wake_ms: float, action_mask: np.ndarray
) -> None:
    sleep = sim.sleeps[cell_index]
    downlink = state.demands[cell_index, DL]
    slot_ms = gnb.config[0].slot_ms
    harq_rtt_ms = max(gnb.tdd_slots[:, DL]["harq_rtt_slots"]) * slot_ms
    max_absence_ms = compute_max_absence_ms(state, cell_index, 0.0, 1.0, True)
    for action_index, action in enumerate(state.actions):
        if action.serves_first:
            min_sleep_ms = slot_ms * compute_wake_slot(gnb, action.sleep_state, 0, state.clock[0].period_slots)
            # Data arrives during the wait for the last feedback. If it could not wait too, the service would never end.
            min_sleep_ms = max(min_sleep_ms, TRANSITION_MS[action.sleep_state] + harq_rtt_ms)
            max_sleep_ms = compute_max_absence_ms(state, cell_index, action.power_db, action.band_fraction, False)
            has_capacity = has_enough_capacity(downlink, action.power_db, action.band_fraction, wake_ms)
            is_allowed = has_capacity and max_sleep_ms > min_sleep_ms
        elif action.sleep_state == AWAKE:
            is_allowed = action.band_fraction > 0
            is_allowed |= max_absence_ms > _compute_absence_ms(sim, gnb, state, cell_index, LIGHT_SLEEP)
        else:
            is_allowed = sleep.state == AWAKE or (sleep.state == action.sleep_state and not is_waking(sleep))
            is_allowed &= max_absence_ms > _compute_absence_ms(sim, gnb, state, cell_index, action.sleep_state)
        max_power = 0.0
        for power in state.action_powers[action_index]:
            is_allowed &= not (state.cells[cell_index].has_fixed_mcs and 0 < power < 1)
            max_power = max(max_power, power)
        if action.band_fraction > 0 and max_power < 1:
            is_allowed &= downlink.coverage_margin_db + 10 * math.log10(max_power) >= MIN_COVERAGE_MARGIN_DB
        action_mask[action_index] = is_allowed


@kernel
def compute_cell_reward(sim: SimState, gnb: GnbState, state: PowerState, cell_index: int) -> float:
    """Return a cell's reward for the period that has just ended.

    :param sim: The simulator's state.
    :param gnb: The gNB's state.
    :param state: The env's state, with the totals at both ends of the period.
    :param cell_index: The cell.
    """
    clock = state.clock[0]
    slot_ms = gnb.config[0].slot_ms
    period_ms = clock.period_slots * slot_ms
    cost_sum = 0.0
    sla_flow_count = 0
    for flow_indices in state.first_flow_indices:
        for flow_index in range(flow_indices[cell_index], flow_indices[cell_index + 1]):
            flow = gnb.flows[flow_index]
            start = state.totals[PERIOD_START, flow_index]
            end = state.totals[PERIOD_END, flow_index]
            deficit_bits = compute_deficit_bits(flow, start, end, clock.end_slot * slot_ms)
            lateness = compute_lateness(flow, start, end)
            # A flow that misses its SLA anyway, for example for lack of coverage, would drown the costs of the others.
            estimate = state.flows[flow_index]
            cost_sum += compute_sla_cost(flow, lateness, deficit_bits) / math.sqrt(1 + estimate.lateness)
            estimate.lateness += (lateness - estimate.lateness) * min(period_ms / _LATENESS_WINDOW_MS, 1.0)
            sla_flow_count += flow.latency_ms < math.inf or flow.rate_mbps > 0
    cell = state.cells[cell_index]
    extra_energy = sim.energies[cell_index].extra_energy - cell.start_energy
    # Without this term, a discounted return would favour any action that only postpones a transmission.
    service_ms = min(state.demands[cell_index, DL].service_ms, _MAX_CHARGED_SERVICE_MS)
    extra_energy += _SERVICE_POWER * (service_ms - cell.charged_service_ms)
    cell.charged_service_ms = service_ms
    power = IDLE_POWER + extra_energy / period_ms
    return -power / REWARD_POWER - clock.sla_weight * cost_sum / max(sla_flow_count, 1)


@inline_kernel
def _write_traffic_features(gnb: GnbState, state: PowerState, cell_index: int, features: np.recarray) -> None:
    downlink = state.demands[cell_index, DL]
    features.load = downlink.load / _LOAD_UNIT
    features.uplink_load = state.demands[cell_index, UL].load / _LOAD_UNIT
    if downlink.load > 0:
        features.low_power_load_ratio = math.log2(downlink.low_power_load / downlink.load)
    budget_ms = MAX_TIME_MS
    reliability = 0.0
    flow_count = 0
    for flow_indices in state.first_flow_indices:
        for flow_index in range(flow_indices[cell_index], flow_indices[cell_index + 1]):
            flow_count += 1
            budget_ms = min(budget_ms, state.flows[flow_index].budget_ms)
            reliability = max(reliability, gnb.flows[flow_index].reliability)
    features.deadline = math.log(budget_ms / 40)
    features.reliability = -math.log10(1 - reliability) - 2
    features.flow_count = math.log1p(flow_count) / 2


@inline_kernel
def _write_channel_features(
    sim: SimState, gnb: GnbState, state: PowerState, cell_index: int, features: np.recarray
) -> None:
    weight_sum = 0.0
    features.min_sinr = MAX_FEATURE_VALUE
    for flow_index in range(state.first_flow_indices[DL, cell_index], state.first_flow_indices[DL, cell_index + 1]):
        link_index = gnb.flows[flow_index].link_index
        link = state.links[link_index]
        if link.sample_count == 0 or not is_reachable(gnb, state, link_index):
            continue
        interference = 0.0
        awake_interference = 0.0
        waking_interference = 0.0
        for other_index, snr in enumerate(gnb.network.reported_snrs[link_index]):
            if other_index != cell_index:
                interference += snr
                awake_interference += snr if sim.sleeps[other_index].state == AWAKE else 0.0
                waking_interference += snr if is_waking(sim.sleeps[other_index]) else 0.0
        weight = state.flows[flow_index].bits_per_ms / link.bits_per_ms + _MIN_WEIGHT
        weight_sum += weight
        step = weight / weight_sum  # of a running weighted mean
        features.min_sinr = min(features.min_sinr, link.sinr_db / 10)
        features.mean_sinr += step * (link.sinr_db / 10 - features.mean_sinr)
        features.saturation += step * (link.saturation - features.saturation)
        features.sinr_change += step * (math.sqrt(gnb.links[link_index].sinr_change_db2) / 4 - features.sinr_change)
        features.block_error_rate += step * (link.bler / 0.2 - features.block_error_rate)
        features.interference += step * (math.log10(1 + interference) / 2 - features.interference)
        features.awake_neighbours += step * (awake_interference / (1 + interference) - features.awake_neighbours)
        features.waking_neighbours += step * (waking_interference / (1 + interference) - features.waking_neighbours)
