"""Cell sleep: a sleeping cell sends and receives nothing.

- A grant is made only if the cell is awake from its DCI to the end of its last repetition. So a configured grant has no
  occasions in a sleep. Their data is sent afterwards.
- HARQ feedback that is due in a sleep arrives at the end of the first slot with uplink symbols after it.
- A scheduling request that is due in a sleep is sent in that slot too.
- A CSI report whose measurement is due in a sleep is measured when the cell wakes. One that was measured before the
  sleep arrives when the cell wakes.
"""

from sb3_nr._jit.decorators import inline_kernel, kernel
from sb3_nr.cell.bookings import compute_end_tick
from sb3_nr.cell.csi import receive_csi_report
from sb3_nr.cell.events import FEEDBACK, schedule_event
from sb3_nr.cell.power_state import NEVER
from sb3_nr.cell.state import CELL_ASLEEP, SimState
from sb3_nr.mac.gnb_state import GnbState
from sb3_nr.nr.power import AWAKE, IDLE_POWER, LIGHT_SLEEP, SLEEP_POWERS, TRANSITION_ENERGIES
from sb3_nr.nr.tdd import DL, UL


@kernel
def update_sleep_states(sim: SimState, gnb: GnbState, slot: int, step_ms: float) -> None:
    """Start and end the sleeps that are due at the start of the current step, and count that step's sleep.

    :param sim: The simulator's state, after the CSI reports of this step.
    :param gnb: The gNB's state.
    :param slot: The slot in which the step starts.
    :param step_ms: The duration of a slot or window.
    """
    clock = sim.clock[0]
    clock.sleeping_cell_count = 0
    for cell_index in range(len(sim.sleeps)):
        sleep = sim.sleeps[cell_index]
        energy = sim.energies[cell_index]
        if sleep.state != AWAKE and clock.step >= sleep.wake_step:
            _end_sleep(sim, gnb, cell_index, slot)
        if sleep.state == AWAKE and clock.step >= sleep.sleep_step:
            sleep.state = sleep.planned_state
            sleep.start_slot = slot
            sleep.start_tick = clock.tick
            sleep.feedback_resume_tick = NEVER
            energy.extra_energy += TRANSITION_ENERGIES[sleep.state]
        if sleep.state != AWAKE:
            clock.sleeping_cell_count += 1
            energy.extra_energy += (SLEEP_POWERS[sleep.state] - IDLE_POWER) * step_ms
            energy.sleep_step_count += sleep.state >= LIGHT_SLEEP


@kernel
def open_occasion(sim: SimState, gnb: GnbState) -> bool:
    """Return whether the cell has the current occasion, and mark as busy the links whose grant could reach a sleep.

    :param sim: The simulator's state.
    :param gnb: The gNB's state, whose `occasion` gives the cell, the direction, the numerology and the time.
    """
    occasion = gnb.occasion[0]
    sleep = sim.sleeps[occasion.cell_index]
    sleep_tick = sleep.sleep_step * gnb.config[0].ticks_per_slot
    is_asleep = occasion.start_tick >= sleep_tick
    has_retx = False
    link_indices = sim.first_link_indices[occasion.direction]
    for link_index in range(link_indices[occasion.cell_index], link_indices[occasion.cell_index + 1]):
        link = gnb.links[link_index]
        if link.numerology != occasion.numerology or link.is_edge != occasion.is_edge_zone:
            continue
        has_retx |= sim.links[link_index].pending_retx_count > 0
        for flow_index in range(link.first_flow_index, link.end_flow_index):
            if is_asleep:
                queue = sim.queues.flows[flow_index]
                if queue.enqueued_bits > queue.dequeued_bits and link.in_coverage and not occasion.is_preview:
                    sim.wait_counts[flow_index, CELL_ASLEEP] += 1
                continue
            repetitions = gnb.flows[flow_index].repetitions
            for time_index in range(occasion.first_time_index, occasion.end_time_index):
                if compute_end_tick(gnb, occasion.start_tick, time_index, repetitions) > sleep_tick:
                    sim.links[link_index].busy_until_tick = sleep_tick
    return not is_asleep and (has_retx or not sleep.is_paused)


@kernel
def defer_feedback(sim: SimState, gnb: GnbState, link_index: int, harq_id: int) -> bool:
    """Postpone the HARQ feedback that is due now if a sleep keeps it from the gNB, and return whether it did.

    :param sim: The simulator's state.
    :param gnb: The gNB's state.
    :param link_index: The link.
    :param harq_id: The HARQ process.
    """
    tick = sim.clock[0].tick
    link = gnb.links[link_index]
    sleep = sim.sleeps[link.cell_index]
    if link.direction == UL or not sleep.start_tick < tick < sleep.feedback_resume_tick:
        return False
    # The end of the sleep may be unknown or beyond the timing wheel, so the event recurs until then.
    retry_ticks = min(gnb.config[0].ticks_per_slot, len(sim.events) // 2 - 1)
    harq = sim.harq_processes[link_index, harq_id]
    harq.feedback_tick = min(tick + retry_ticks, sleep.feedback_resume_tick)
    schedule_event(sim, link_index, harq_id, FEEDBACK, harq.feedback_tick)
    return True


@inline_kernel
def _end_sleep(sim: SimState, gnb: GnbState, cell_index: int, slot: int) -> None:
    tick = sim.clock[0].tick
    sleep = sim.sleeps[cell_index]
    sleep.state = AWAKE
    sleep.sleep_step = sleep.sleep_step + sleep.period_steps if sleep.period_steps else NEVER
    sleep.wake_step += sleep.period_steps
    ul_slot = slot
    while gnb.tdd_slots[ul_slot % len(gnb.tdd_slots), UL].symbol_count == 0:
        ul_slot += 1
    sleep.feedback_resume_tick = tick + (ul_slot + 1 - slot) * gnb.config[0].ticks_per_slot

    delay_slots = sim.config[0].cqi_delay_slots
    for direction in (DL, UL):
        link_indices = sim.first_link_indices[direction]
        for link_index in range(link_indices[cell_index], link_indices[cell_index + 1]):
            ue_link = sim.links[link_index]
            report_slot = ue_link.next_csi_report_slot
            while report_slot <= slot and report_slot - delay_slots < sleep.start_slot:
                receive_csi_report(sim, gnb, link_index, report_slot)
                report_slot += gnb.config[0].cqi_period_slots
            if report_slot - delay_slots >= sleep.start_slot:
                report_slot = max(report_slot, slot + delay_slots)
            ue_link.next_csi_report_slot = report_slot
            for harq in sim.harq_processes[link_index]:  # the timeout of a pending retransmission starts anew
                harq.feedback_tick = max(harq.feedback_tick, tick)
