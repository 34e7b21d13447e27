"""The compiled step of NRPower-v0: it applies each cell's action, and runs a slot scheduler for one period."""

import numpy as np

from sb3_nr._jit.decorators import kernel
from sb3_nr._jit.state_table import load_state
from sb3_nr.cell.metrics.totals import compute_flow_totals
from sb3_nr.cell.slot_loop import AWAITING_GRANTS, GRANTS_REJECTED, SLOT_REACHED, advance_slots
from sb3_nr.cell.state import SimState
from sb3_nr.envs.period_base import PeriodEnvState, schedule_occasion
from sb3_nr.envs.power_control import apply_action, update_cells
from sb3_nr.envs.power_demand import measure_demand
from sb3_nr.envs.power_estimates import update_estimates
from sb3_nr.envs.power_features import compute_cell_reward, observe_cell
from sb3_nr.envs.power_state import PowerState
from sb3_nr.envs.sla_cost import PERIOD_END, PERIOD_START
from sb3_nr.envs.slot_base import ACTION_PENDING, AWAITING_ACTION, INVALID_GRANTS, PAUSED, RESUMING, TRUNCATED
from sb3_nr.mac.gnb_state import GnbState
from sb3_nr.nr.tdd import DL, UL


def step_power_envs(
    template: PeriodEnvState,
    state_buffer: np.ndarray,
    actions: np.ndarray,
    statuses: np.ndarray,
    rewards: np.ndarray,
    action_masks: np.ndarray,
    observations: np.ndarray,
    start_index: int,
    end_index: int,
) -> None:
    """Step a range of envs, as `SlotEnv.get_step_kernel` specifies. It is compiled once for each scheduler.

    An attached run may end an episode within a period. The next episode completes it before it takes an action.

    :param template: The state table's template.
    :param state_buffer: The state table's buffer.
    :param actions: The actions by [env, cell].
    :param statuses: The status of each env, which is read and updated.
    :param rewards: The output by env.
    :param action_masks: The output by [env, cell and action].
    :param observations: The output by [env, cell, feature].
    :param start_index: The first env to step.
    :param end_index: The index after the last env to step.
    """
    for env_index in range(start_index, end_index):
        if statuses[env_index] > RESUMING:
            continue
        sim, gnb, grants, power, scheduler_state, stop_slot, episode_end_slot = load_state(
            state_buffer[env_index], template
        )
        clock = power.clock[0]
        if statuses[env_index] == ACTION_PENDING and sim.clock[0].step == clock.end_slot:
            _start_period(sim, gnb, power, actions[env_index])
        engine_status = SLOT_REACHED
        while engine_status != GRANTS_REJECTED:
            if engine_status == AWAITING_GRANTS:
                schedule_occasion(gnb, grants, *scheduler_state)
            else:
                if sim.clock[0].step == clock.control_slot < clock.end_slot:
                    clock.control_slot = update_cells(sim, gnb, power)
                if sim.clock[0].step >= min(stop_slot, clock.end_slot):
                    break
            engine_status = advance_slots(sim, gnb, grants, min(stop_slot, clock.control_slot))

        slot = sim.clock[0].step
        if engine_status == GRANTS_REJECTED:
            statuses[env_index] = INVALID_GRANTS
        elif slot < min(clock.end_slot, episode_end_slot):
            statuses[env_index] = PAUSED
        else:
            rewards[env_index] = _evaluate_period(sim, gnb, power, action_masks[env_index], observations[env_index])
            statuses[env_index] = AWAITING_ACTION if slot < episode_end_slot else TRUNCATED


@kernel
def _start_period(sim: SimState, gnb: GnbState, power: PowerState, actions: np.ndarray) -> None:
    clock = power.clock[0]
    clock.control_slot = clock.end_slot
    clock.end_slot += clock.period_slots
    sim.config[0].has_sleep = True
    for flow_index in range(len(gnb.flows)):
        power.totals[PERIOD_START, flow_index] = power.totals[PERIOD_END, flow_index]
    for cell_index, cell in enumerate(power.cells):
        cell.start_energy = sim.energies[cell_index].extra_energy
        apply_action(sim, gnb, power, cell_index, actions[cell_index])


@kernel
def _evaluate_period(
    sim: SimState, gnb: GnbState, power: PowerState, action_mask: np.ndarray, observation: np.ndarray
) -> float:
    """Write all cells' observations and masks. Return their mean reward, or 0 unless a period has just ended."""
    clock = power.clock[0]
    reward_sum = 0.0
    has_period_ended = clock.start_slot < clock.end_slot == sim.clock[0].step
    if has_period_ended:
        clock.start_slot = clock.end_slot
        compute_flow_totals(sim.queues, sim.counters, clock.end_slot * gnb.config[0].slot_ms, power.totals[PERIOD_END])
        update_estimates(sim, gnb, power)
    action_count = len(power.actions)
    for cell_index in range(len(power.cells)):
        if sim.clock[0].step == clock.end_slot:  # the controller reads the demands, so they stay fixed within a period
            for direction in (DL, UL):
                measure_demand(sim, gnb, power, cell_index, direction)
        if has_period_ended:
            power.rewards[cell_index] = compute_cell_reward(sim, gnb, power, cell_index)
            reward_sum += power.rewards[cell_index]
        cell_mask = action_mask[cell_index * action_count : (cell_index + 1) * action_count]
        observe_cell(sim, gnb, power, cell_index, observation[cell_index], cell_mask)
    return reward_sum / len(power.cells)
