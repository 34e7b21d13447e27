"""The commands of a sleep controller, between two slots. The caller sets `SimConfig.has_sleep` first."""

import math

from sb3_nr._jit.arithmetic import ceil_div
from sb3_nr._jit.decorators import inline_kernel, kernel
from sb3_nr.cell.power_state import NEVER, CellSleep
from sb3_nr.cell.state import ArrayState, SimState
from sb3_nr.mac.gnb_state import GnbState
from sb3_nr.nr.power import AWAKE, TRANSITION_MS
from sb3_nr.nr.tdd import DL, UL

_WAKE_UP_FRACTION = 0.5  # of a transition. TR 38.864 gives only the sum of falling asleep and waking up


@kernel
def request_sleep(sim: SimState, gnb: GnbState, cell_index: int, state: int) -> None:
    """Let a cell sleep from the end of its last grant until `request_wake_up`. One that sleeps already is unchanged.

    :param sim: The simulator's state.
    :param gnb: The gNB's state.
    :param cell_index: The cell.
    :param state: LIGHT_SLEEP or DEEP_SLEEP.
    """
    sleep = sim.sleeps[cell_index]
    if sleep.state == AWAKE:
        sleep.planned_state = state
        sleep.sleep_step = ceil_div(find_idle_tick(sim, cell_index), gnb.config[0].ticks_per_slot)
        sleep.wake_step = NEVER


@inline_kernel
def request_wake_up(sim: SimState, gnb: GnbState, cell_index: int, min_wake_slot: int) -> int:
    """Wake a cell or cancel its planned sleep, and return the first slot in which it is available.

    :param sim: The simulator's state.
    :param gnb: The gNB's state.
    :param cell_index: The cell.
    :param min_wake_slot: A sleeping cell wakes no earlier, unless another request says so.
    """
    slot = sim.clock[0].step
    sleep = sim.sleeps[cell_index]
    if sleep.state == AWAKE:
        sleep.sleep_step = NEVER
        return slot
    wake_slot = max(compute_wake_slot(gnb, sleep.state, sleep.start_slot, slot), min_wake_slot)
    sleep.wake_step = min(sleep.wake_step, wake_slot)
    return sleep.wake_step


@inline_kernel
def compute_wake_slot(gnb: GnbState, state: int, start_slot: int, request_slot: int) -> int:
    """Return the first slot in which a sleeping cell can be available.

    :param gnb: The gNB's state.
    :param state: The sleep state.
    :param start_slot: The slot in which the sleep starts.
    :param request_slot: The slot at whose start the wake-up is requested.
    """
    transition_slots = TRANSITION_MS[state] / gnb.config[0].slot_ms
    return math.ceil(max(start_slot + transition_slots, request_slot + _WAKE_UP_FRACTION * transition_slots))


@inline_kernel
def is_waking(sleep: CellSleep) -> bool:
    """Return whether a cell has a wake-up request, and is not available yet.

    :param sleep: The cell's sleep.
    """
    return sleep.state != AWAKE and sleep.wake_step != NEVER


@kernel
def set_min_csi_interference(sim: SimState, gnb: GnbState, cell_index: int, min_load: float) -> None:
    """Raise the average interference from a cell's downlink, on which its neighbours' CSI reports are based.

    This models an interference measurement on a CSI-RS that emulates that cell.

    :param sim: The simulator's state, between two slots.
    :param gnb: The gNB's state.
    :param cell_index: The cell.
    :param min_load: The fraction of its current power with which the cell counts at least.
    """
    ring_index = (sim.clock[0].step - 1) % len(sim.avg_interference)
    averages = sim.avg_interference[ring_index, DL, cell_index]
    for rbg_index, power in enumerate(gnb.network.dl_power[cell_index]):
        averages[rbg_index] = max(averages[rbg_index], min_load * power)
        _set_min_beam_power(sim.array, sim.clock[0].step - 1, cell_index, rbg_index, min_load * power)


@inline_kernel
def _set_min_beam_power(array: ArrayState | None, slot: int, cell_index: int, rbg_index: int, power: float) -> None:
    if array is not None:
        transmission = array.history[slot % len(array.history), DL, cell_index, rbg_index]
        transmission.power = max(transmission.power, power)


@kernel
def find_idle_tick(sim: SimState, cell_index: int) -> int:
    """Return the tick by which all grants of a cell have ended, which is at least the current one.

    :param sim: The simulator's state.
    :param cell_index: The cell.
    """
    idle_tick = sim.clock[0].tick
    for direction in (DL, UL):
        link_indices = sim.first_link_indices[direction]
        for link_index in range(link_indices[cell_index], link_indices[cell_index + 1]):
            idle_tick = max(idle_tick, sim.links[link_index].busy_until_tick)
    return idle_tick
