"""Carries out the action of each cell in NRPower-v0: its power levels, its sleep, and the service before that sleep."""

import math

from sb3_nr._jit.decorators import inline_kernel, kernel
from sb3_nr.cell.sleep_commands import (
    compute_wake_slot,
    find_idle_tick,
    request_sleep,
    request_wake_up,
    set_min_csi_interference,
)
from sb3_nr.cell.state import EMPTY, SimState
from sb3_nr.envs.power_demand import QUEUEING_FRACTION, compute_max_absence_ms, get_ungranted_data
from sb3_nr.envs.power_estimates import is_reachable
from sb3_nr.envs.power_state import AWAITING_FEEDBACK, HOLDING, SERVING, PowerState
from sb3_nr.mac.gnb_state import GnbState
from sb3_nr.mac.power_pattern import set_dl_powers
from sb3_nr.nr.power import AWAKE
from sb3_nr.nr.tdd import DL, UL

# A cell does not wait for the feedback on a block that has this fraction of its delay budget left. The next sleep is
# then a little shorter, which costs less than that wait.
_RECENT_BUDGET_FRACTION = 0.7
_SERVICE_WINDOW = 4  # the services over which `CellControl.service_ms` is averaged


@kernel
def apply_action(sim: SimState, gnb: GnbState, state: PowerState, cell_index: int, action_index: int) -> None:
    """Start a cell's action. A cell that is serving its backlog goes on with the same backlog.

    :param sim: The simulator's state, at the start of a period.
    :param gnb: The gNB's state.
    :param state: The env's state.
    :param cell_index: The cell.
    :param action_index: An index into `state.actions`.
    """
    action = state.actions[action_index]
    cell = state.cells[cell_index]
    sleep = sim.sleeps[cell_index]
    cell.sleep_state = action.sleep_state
    if action.sleep_state != AWAKE and not action.serves_first:
        cell.phase = HOLDING
        request_sleep(sim, gnb, cell_index, action.sleep_state)
        return

    _set_power_levels(gnb, state, cell_index, action_index)
    if action.serves_first and cell.phase != HOLDING:
        return
    wake_slot = 0
    if action.serves_first and sleep.state != AWAKE:  # the request is made as late in the period as deadlines allow
        absence_ms = compute_max_absence_ms(state, cell_index, action.power_db, action.band_fraction, True)
        wake_slot = compute_wake_slot(gnb, sleep.state, sleep.start_slot, state.clock[0].end_slot)
        wake_slot = min(wake_slot, sim.clock[0].step + int(absence_ms / gnb.config[0].slot_ms))
    cell.phase = SERVING if action.serves_first else HOLDING
    cell.serve_slot = request_wake_up(sim, gnb, cell_index, wake_slot)
    sleep.is_paused = False


@kernel
def update_cells(sim: SimState, gnb: GnbState, state: PowerState) -> int:
    """Advance the cells that serve their backlog, and return the next slot at whose start this must be called.

    :param sim: The simulator's state, between two slots.
    :param gnb: The gNB's state.
    :param state: The env's state.
    """
    config = gnb.config[0]
    slot = sim.clock[0].step
    next_slot = state.clock[0].end_slot
    for cell_index, cell in enumerate(state.cells):
        if cell.phase == HOLDING:
            continue
        if slot > cell.serve_slot:
            if _has_backlog(sim, gnb, state, cell_index):
                cell.phase = SERVING
            elif cell.phase == SERVING:
                cell.phase = AWAITING_FEEDBACK
                cell.backlog_end_ms = find_idle_tick(sim, cell_index) / config.ticks_per_ms + config.slot_ms / 2
        sim.sleeps[cell_index].is_paused = cell.phase == AWAITING_FEEDBACK
        if cell.phase == AWAITING_FEEDBACK and not _awaits_feedback(sim, gnb, state, cell_index):
            cell.phase = HOLDING
            cell.service_ms += ((slot - cell.serve_slot) * config.slot_ms - cell.service_ms) / _SERVICE_WINDOW
            request_sleep(sim, gnb, cell_index, cell.sleep_state)
        else:
            next_slot = min(next_slot, max(slot, cell.serve_slot) + 1)
    if state.clock[0].has_interference and _emulate_interference(sim, gnb, state):
        return slot + 1
    return next_slot


@inline_kernel
def _emulate_interference(sim: SimState, gnb: GnbState, state: PowerState) -> bool:
    """Add to CSI reports the cells that sleep or are about to, and return whether the next slot needs that too.

    Such a cell sends at full load when it wakes. A block whose MCS assumes 1 / n of that interference is still decoded
    after n transmissions.
    """
    min_load = 1 / (1 + gnb.config[0].max_retransmissions)
    has_awake_cell = False
    has_sleeping_cell = False
    for cell_index, sleep in enumerate(sim.sleeps):
        has_awake_cell |= sleep.state == AWAKE or sleep.wake_step < state.clock[0].end_slot
        if sleep.state != AWAKE or state.cells[cell_index].sleep_state != AWAKE:
            has_sleeping_cell = True
            set_min_csi_interference(sim, gnb, cell_index, min_load)
    return has_awake_cell and has_sleeping_cell


@kernel
def _set_power_levels(gnb: GnbState, state: PowerState, cell_index: int, action_index: int) -> None:
    cell = state.cells[cell_index]
    cell.power_db = 0.0
    has_changed = False
    for rbg_index, subband_index in enumerate(state.subband_indices):
        level = state.action_powers[action_index, subband_index]
        if level > 0:
            level = 1.0 if cell.has_fixed_mcs else level
            cell.power_db += 10 * math.log10(level) / len(state.subband_indices)
        state.new_powers[rbg_index] = level * state.nominal_powers[cell_index, rbg_index]
        has_changed |= state.new_powers[rbg_index] != gnb.network.dl_power[cell_index, rbg_index]
    if has_changed:
        set_dl_powers(gnb, cell_index, state.new_powers)


@kernel
def _estimate_resume_ms(sim: SimState, gnb: GnbState, state: PowerState, cell_index: int, direction: int) -> float:
    """Return by when the oldest data would be sent after the shortest sleep that can start now."""
    slot = sim.clock[0].step
    wake_slot = compute_wake_slot(gnb, state.cells[cell_index].sleep_state, slot, state.clock[0].end_slot)
    load = state.demands[cell_index, direction].load
    return gnb.config[0].slot_ms * (slot + (wake_slot - slot) * (1 + QUEUEING_FRACTION * load))


@kernel
def _has_backlog(sim: SimState, gnb: GnbState, state: PowerState, cell_index: int) -> bool:
    """Return whether data from before the service, or data that cannot wait for the sleep to end, may be ungranted.

    In the phase SERVING, newer data counts too if it fills a slot.
    """
    cell = state.cells[cell_index]
    slot_ms = gnb.config[0].slot_ms
    for direction in (DL, UL):
        resume_ms = _estimate_resume_ms(sim, gnb, state, cell_index, direction)
        # The arrival time of a scheduling request is an estimate, which its wait for an uplink slot makes later.
        max_arrival_ms = slot_ms * (cell.serve_slot + (len(gnb.tdd_slots) if direction == UL else 0))
        service_ms = 0.0
        flow_indices = state.first_flow_indices[direction]
        for flow_index in range(flow_indices[cell_index], flow_indices[cell_index + 1]):
            link_index = gnb.flows[flow_index].link_index
            if not is_reachable(gnb, state, link_index):
                continue
            bit_count, arrival_ms = get_ungranted_data(sim, gnb, flow_index)
            flow = state.flows[flow_index]
            if arrival_ms <= max(max_arrival_ms, resume_ms + flow.guard_ms - flow.budget_ms):
                return True
            if direction == UL and sim.links[link_index].next_sr_slot <= cell.serve_slot:
                return True
            if bit_count and gnb.links[link_index].in_coverage:
                service_ms += bit_count / max(state.links[link_index].bits_per_ms, 1.0)
        if cell.phase == SERVING and service_ms >= slot_ms:
            return True
    return False


@kernel
def _awaits_feedback(sim: SimState, gnb: GnbState, state: PowerState, cell_index: int) -> bool:
    """Return whether an unacknowledged block could not be retransmitted after the sleep, or is old backlog."""
    cell = state.cells[cell_index]
    time_ms = sim.clock[0].step * gnb.config[0].slot_ms
    for direction in (DL, UL):
        resume_ms = _estimate_resume_ms(sim, gnb, state, cell_index, direction)
        flow_indices = state.first_flow_indices[direction]
        for flow_index in range(flow_indices[cell_index], flow_indices[cell_index + 1]):
            flow = state.flows[flow_index]
            for harq in sim.harq_processes[gnb.flows[flow_index].link_index]:
                if harq.state == EMPTY:
                    continue
                is_backlog = harq.tx_count == 0 or harq.first_delivery_ms <= cell.backlog_end_ms
                is_recent = time_ms + _RECENT_BUDGET_FRACTION * flow.budget_ms <= harq.deadline_ms < math.inf
                # An uplink block cannot wait, since it carries a buffer status report.
                if harq.deadline_ms < resume_ms + flow.guard_ms or (is_backlog and (direction == UL or not is_recent)):
                    return True
    return False
