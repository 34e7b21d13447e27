"""The event queue: a timing wheel with a list of HARQ processes for each tick.

A process has at most one pending event, so the lists are linked through the processes. Each tick has two lists. The
transmissions that end with the previous tick come first, since they belong to the previous slot.
"""

from sb3_nr._jit.decorators import inline_kernel
from sb3_nr.cell.state import EventList, HarqProcess, SimState
from sb3_nr.mac.gnb_state import HARQ_PROCESS_COUNT, INVALID_INDEX

# The values of `HarqProcess.event`.
TX_START = 0
TX_END = 1
FEEDBACK = 2  # the gNB can act on the CRC result


@inline_kernel
def get_event_list(sim: SimState, tick: int, is_tx_end: bool) -> EventList:
    """Return one of the two lists of a tick.

    :param sim: The simulator's state.
    :param tick: The tick, which must lie less than the wheel's length ahead.
    :param is_tx_end: Whether the list is that of the TX_END events.
    """
    return sim.events[(2 * tick + is_tx_end) & (len(sim.events) - 1)]


@inline_kernel
def schedule_event(sim: SimState, link_index: int, harq_id: int, event: int, tick: int) -> None:
    """Append the next event of a HARQ process to the list of its tick.

    :param sim: The simulator's state.
    :param link_index: The process's link.
    :param harq_id: The process.
    :param event: TX_START, TX_END or FEEDBACK.
    :param tick: When the event is due.
    """
    harq = sim.harq_processes[link_index, harq_id]
    harq.event = event
    harq.next_process_index = INVALID_INDEX
    process_index = link_index * HARQ_PROCESS_COUNT + harq_id
    event_list = get_event_list(sim, tick, event == TX_END)
    if event_list.first_process_index == INVALID_INDEX:
        event_list.first_process_index = process_index
    else:
        _get_process(sim, event_list.last_process_index).next_process_index = process_index
    event_list.last_process_index = process_index


@inline_kernel
def pop_event(sim: SimState, event_list: EventList) -> tuple[int, int]:
    """Remove the first event of a list that is not empty, and return its link index and HARQ id.

    :param sim: The simulator's state.
    :param event_list: The list.
    """
    process_index = event_list.first_process_index
    event_list.first_process_index = _get_process(sim, process_index).next_process_index
    return process_index // HARQ_PROCESS_COUNT, process_index % HARQ_PROCESS_COUNT


@inline_kernel
def _get_process(sim: SimState, process_index: int) -> HarqProcess:
    return sim.harq_processes[process_index // HARQ_PROCESS_COUNT, process_index % HARQ_PROCESS_COUNT]
