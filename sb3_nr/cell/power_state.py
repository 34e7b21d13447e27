"""The part of the `SimState` that holds each cell's sleep and its energy."""

from typing import Annotated

import numpy as np

from sb3_nr._jit.records import Flag, Record, RecordArray
from sb3_nr.nr.power import select_deepest_sleep
from sb3_nr.nr.tdd import DIRECTIONS
from sb3_nr.scenario import Scenario

NEVER = 1 << 48  # a step, slot or tick beyond any run


class CellSleep(Record):
    """One cell's current or next sleep. It starts and ends on the boundaries of steps."""

    state: int  # AWAKE, or the sleep state
    planned_state: int  # the state from `sleep_step` on
    sleep_step: int  # NEVER if no sleep is planned
    wake_step: int  # the first step in which the cell is available again, or NEVER until a wake-up request
    period_steps: int  # after which this sleep recurs, or 0
    is_paused: Flag  # it is awake, but has only the scheduling occasions at which a retransmission is pending

    # The latest sleep that has started
    start_slot: int
    start_tick: int
    feedback_resume_tick: int  # HARQ feedback that is due after `start_tick` arrives no earlier


class CellEnergy(Record):
    """One cell's totals since the start."""

    extra_energy: float  # above that of an idle cell, in relative power x ms. Sleep makes it negative
    end_ticks: Annotated[np.ndarray, (np.int64, len(DIRECTIONS))]  # of the latest active symbols that it includes
    sleep_step_count: int  # in light or deep sleep

    # The totals at the end of the warm-up
    warmup_extra_energy: float
    warmup_sleep_step_count: int


def create_cell_sleeps(scenario: Scenario, warmup_ms: float) -> RecordArray[CellSleep]:
    """Plan each cell's first sleep under the scenario's `dtx`, so that a period starts when the warm-up ends.

    :param scenario: The scenario.
    :param warmup_ms: The duration of the warm-up.
    """
    dtx = scenario.dtx
    if dtx is None or dtx.on_ms == dtx.period_ms:
        return CellSleep.zeros(scenario.cell_count, sleep_step=NEVER, wake_step=NEVER)
    period_steps = round(dtx.period_ms / scenario.step_ms)
    on_steps = round(dtx.on_ms / scenario.step_ms)
    group_count = period_steps // on_steps if dtx.staggered else 1
    on_start_steps = round(warmup_ms / scenario.step_ms) + np.arange(scenario.cell_count) % group_count * on_steps
    sleep_steps = (on_start_steps + on_steps) % period_steps
    return CellSleep.zeros(
        scenario.cell_count,
        planned_state=select_deepest_sleep(round(dtx.period_ms - dtx.on_ms, 9)),
        sleep_step=sleep_steps,
        wake_step=sleep_steps + period_steps - on_steps,
        period_steps=period_steps,
    )
