"""The compiled step of NRQuota-v0: it sets the quotas, and runs a slot scheduler for one period."""

import numpy as np

from sb3_nr._jit.decorators import kernel
from sb3_nr._jit.state_table import load_state
from sb3_nr.cell.metrics.totals import compute_flow_totals
from sb3_nr.cell.slot_loop import AWAITING_GRANTS, GRANTS_REJECTED, advance_slots
from sb3_nr.envs.period_base import PeriodEnvState, schedule_occasion
from sb3_nr.envs.quota_features import PeriodState, evaluate_period
from sb3_nr.envs.sla_cost import PERIOD_END, PERIOD_START
from sb3_nr.envs.slot_base import ACTION_PENDING, AWAITING_ACTION, INVALID_GRANTS, PAUSED, RESUMING, TRUNCATED
from sb3_nr.mac.gnb_state import GnbState

FIRST_SLICE_QUOTA = 1  # the quota index of slice 0. Quota 0 is for slices without a quota, and stays unused here

_ROUNDING_PRBS = 1e-9  # keeps a whole number of PRBs from rounding down


def step_envs(
    template: PeriodEnvState,
    state_buffer: np.ndarray,
    splits: np.ndarray,
    statuses: np.ndarray,
    rewards: np.ndarray,
    action_masks: np.ndarray,
    observations: np.ndarray,
    start_index: int,
    end_index: int,
) -> None:
    """Step a range of envs, as `SlotEnv.get_step_kernel` specifies. It is compiled once for each scheduler.

    :param template: The state table's template.
    :param state_buffer: The state table's buffer.
    :param splits: The action of each env, as a fraction for each slice.
    :param statuses: The status of each env, which is read and updated.
    :param rewards: The output by env.
    :param action_masks: The output by [env, action].
    :param observations: The output by [env, slice, feature].
    :param start_index: The first env to step.
    :param end_index: The index after the last env to step.
    """
    for env_index in range(start_index, end_index):
        if statuses[env_index] > RESUMING:
            continue
        sim, gnb, grants, period, scheduler_state, stop_slot, episode_end_slot = load_state(
            state_buffer[env_index], template
        )
        clock = period.clock[0]
        if statuses[env_index] == ACTION_PENDING:
            _start_period(gnb, period, splits[env_index], episode_end_slot)
        while True:
            engine_status = advance_slots(sim, gnb, grants, min(stop_slot, clock.end_slot))
            if engine_status != AWAITING_GRANTS:
                break
            schedule_occasion(gnb, grants, *scheduler_state)

        slot = sim.clock[0].step
        if engine_status == GRANTS_REJECTED:
            statuses[env_index] = INVALID_GRANTS
        elif slot < clock.end_slot:
            statuses[env_index] = PAUSED
        else:
            compute_flow_totals(sim.queues, sim.counters, slot * gnb.config[0].slot_ms, period.totals[PERIOD_END])
            rewards[env_index] = evaluate_period(gnb, period, action_masks[env_index], observations[env_index])
            statuses[env_index] = AWAITING_ACTION if clock.end_slot < episode_end_slot else TRUNCATED


@kernel
def _start_period(gnb: GnbState, period: PeriodState, split: np.ndarray, episode_end_slot: int) -> None:
    """Set the minimum quotas. In each direction, the slices that use it split the PRBs that are not dedicated."""
    clock = period.clock[0]
    clock.start_slot = clock.end_slot
    clock.end_slot = min(clock.end_slot + clock.period_slots, episode_end_slot)
    for flow_index in range(len(gnb.flows)):
        period.totals[PERIOD_START, flow_index] = period.totals[PERIOD_END, flow_index]

    for direction, all_limits in enumerate(gnb.quotas):
        shared_prbs = gnb.config[0].prb_count
        fraction_sum = 0.0
        for slice_index, fraction in enumerate(split):
            shared_prbs -= all_limits[FIRST_SLICE_QUOTA + slice_index].dedicated_prbs
            if period.has_flows[direction, slice_index]:
                fraction_sum += fraction
        for slice_index, fraction in enumerate(split):
            limits = all_limits[FIRST_SLICE_QUOTA + slice_index]
            min_prbs = limits.dedicated_prbs
            if fraction and period.has_flows[direction, slice_index]:
                min_prbs += int(fraction / fraction_sum * shared_prbs + _ROUNDING_PRBS)
            limits.min_prbs = min(min_prbs, limits.max_prbs)
            period.features[slice_index].quota = fraction
