"""The slot loop: the order of events within a tick, which is one symbol.

1. At the start of a slot, CSI reports arrive, expired packets are discarded, and cells fall asleep or wake.
2. Packets and HARQ feedback arrive, and the transmissions that were granted earlier start.
3. Each cell has the scheduling occasions that the occasion table lists. Downlink transmissions start at once.
4. The transmissions that end with this tick are decoded.
5. At the end of a slot, UEs send scheduling requests.
"""

from sb3_nr._jit.decorators import inline_kernel, kernel
from sb3_nr.cell.bsr import handle_scheduling_requests
from sb3_nr.cell.csi import handle_csi_reports
from sb3_nr.cell.events import TX_START, get_event_list, pop_event
from sb3_nr.cell.harq import handle_harq_feedback
from sb3_nr.cell.metrics.counters import end_step
from sb3_nr.cell.occasion import begin_occasion, end_occasion, end_preview
from sb3_nr.cell.phy import update_avg_interference
from sb3_nr.cell.queues import ROUNDING_MS, discard_expired_packets, enqueue_arrivals
from sb3_nr.cell.sleep import defer_feedback, update_sleep_states
from sb3_nr.cell.state import SimState
from sb3_nr.cell.transmission import end_transmission, start_transmission
from sb3_nr.mac.gnb_state import INVALID_INDEX, GnbState
from sb3_nr.mac.occasion_table import OccasionEntry
from sb3_nr.mac.resource_grid import SlotGrants
from sb3_nr.mac.validation import VALID, validate_grants
from sb3_nr.nr.carrier import SYMBOLS_PER_SLOT
from sb3_nr.nr.tdd import DL, UL

# The results of `advance_slots`.
SLOT_REACHED = 0
AWAITING_GRANTS = 1  # the scheduler must fill the grants for `GnbState.occasion`
GRANTS_REJECTED = 2  # `sb3_nr.mac.validation.describe_invalid_grants` gives the reason


@kernel
def advance_slots(sim: SimState, gnb: GnbState, grants: SlotGrants, until_slot: int) -> int:
    """Commit the grants of the previous occasion, and run until the next occasion with data or a retransmission.

    :param sim: The simulator's state.
    :param gnb: The gNB's state.
    :param grants: The scheduler's grants, if the previous call returned AWAITING_GRANTS.
    :param until_slot: The slot at whose start the run stops at the latest. It must lie within the current chunk.
    :return: SLOT_REACHED, AWAITING_GRANTS or GRANTS_REJECTED.
    """
    clock = sim.clock[0]
    while True:
        if clock.is_awaiting_grants and gnb.occasion[0].is_preview:
            end_preview(gnb, grants)
            clock.is_awaiting_grants = False
        if clock.is_awaiting_grants:
            violation, _ = validate_grants(gnb, grants)
            if violation != VALID:
                return GRANTS_REJECTED
            end_occasion(sim, gnb, grants)
            clock.is_awaiting_grants = False
        if not _advance_to_entry(sim, gnb, until_slot):
            return SLOT_REACHED
        entry = _select_next_occasion(sim, gnb)
        clock.is_awaiting_grants = begin_occasion(sim, gnb, grants, entry.has_counterpart != 0)
        if clock.is_awaiting_grants and grants.totals[0].free_prbs:
            return AWAITING_GRANTS


@inline_kernel
def run_start_events(sim: SimState, gnb: GnbState) -> None:
    """Handle the HARQ feedback of the current tick, and start its transmissions.

    :param sim: The simulator's state.
    :param gnb: The gNB's state.
    """
    event_list = get_event_list(sim, sim.clock[0].tick, False)
    while event_list.first_process_index != INVALID_INDEX:
        link_index, harq_id = pop_event(sim, event_list)
        if sim.harq_processes[link_index, harq_id].event == TX_START:
            start_transmission(sim, gnb, link_index, harq_id)
        elif not (sim.config[0].has_sleep and defer_feedback(sim, gnb, link_index, harq_id)):
            handle_harq_feedback(sim, gnb, link_index, harq_id)


@inline_kernel
def end_tick(sim: SimState, gnb: GnbState) -> None:
    """Advance the clock by a tick, and end the transmissions whose last symbol that was.

    :param sim: The simulator's state.
    :param gnb: The gNB's state.
    """
    sim.clock[0].tick += 1
    event_list = get_event_list(sim, sim.clock[0].tick, True)
    while event_list.first_process_index != INVALID_INDEX:
        link_index, harq_id = pop_event(sim, event_list)
        end_transmission(sim, gnb, link_index, harq_id)


@kernel
def _advance_to_entry(sim: SimState, gnb: GnbState, until_slot: int) -> bool:
    """Run until the tick of the next `OccasionEntry`, and return True, or until the start of `until_slot`."""
    clock = sim.clock[0]
    config = gnb.config[0]
    entry_tick = clock.period_start_tick + sim.occasion_table[clock.entry_index].dci_tick
    while clock.step < until_slot:
        slot_start_tick = clock.step * config.ticks_per_slot
        has_events = get_event_list(sim, clock.tick, False).first_process_index != INVALID_INDEX
        if clock.arrival_tick != clock.tick and (has_events or clock.tick in (slot_start_tick, entry_tick)):
            clock.arrival_tick = clock.tick
            enqueue_arrivals(sim.queues, clock.tick / config.ticks_per_ms + ROUNDING_MS, True)
            if clock.tick == slot_start_tick:
                _start_slot(sim, gnb)
        if has_events:
            run_start_events(sim, gnb)
        if clock.tick == entry_tick:
            return True
        end_tick(sim, gnb)
        if clock.tick == slot_start_tick + config.ticks_per_slot:
            _end_slot(sim, gnb)
    return False


@kernel
def _start_slot(sim: SimState, gnb: GnbState) -> None:
    slot = sim.clock[0].step
    config = gnb.config[0]
    if config.discard_late:
        tdd_slots = gnb.tdd_slots[slot % len(gnb.tdd_slots)]
        for flow_index in range(len(gnb.flows)):
            min_delivery_ms = tdd_slots[gnb.links[gnb.flows[flow_index].link_index].direction].min_delivery_ms
            discard_expired_packets(sim.queues, flow_index, slot * config.slot_ms + min_delivery_ms)
    handle_csi_reports(sim, gnb, slot)
    if sim.config[0].has_sleep:
        update_sleep_states(sim, gnb, slot, config.slot_ms)


@inline_kernel
def _select_next_occasion(sim: SimState, gnb: GnbState) -> OccasionEntry:
    """Set `gnb.occasion` to the current `OccasionEntry` in the next cell, and return that entry."""
    clock = sim.clock[0]
    config = gnb.config[0]
    entry = sim.occasion_table[clock.entry_index]
    bwp = gnb.bwps[entry.numerology]
    occasion = gnb.occasion[0]
    # A cell that comes later sees more of the other cells' grants, so the cells take turns.
    occasion.cell_index = (clock.cell_position + clock.step) % config.cell_count if config.cell_count > 1 else 0
    zone_count = 2 if config.has_edge_zone else 1
    pass_count = 2 * zone_count if config.is_joint else zone_count
    occasion.is_preview = clock.pass_index < pass_count - zone_count
    occasion.is_edge_zone = config.has_edge_zone and clock.pass_index % 2 == 0
    occasion.direction = entry.direction
    occasion.numerology = entry.numerology
    occasion.prb_count = bwp.prb_count
    occasion.allows_type0 = bwp.allows_type0 and entry.direction == DL
    occasion.is_inside_slot = entry.is_inside_slot
    occasion.do_dcis_take_prbs = entry.is_inside_slot and entry.direction == DL
    occasion.start_tick = clock.tick + entry.lead_ticks
    occasion.start_ms = occasion.start_tick / config.ticks_per_ms
    occasion.interval_ms = sim.config[0].pdcch_period_symbols / (SYMBOLS_PER_SLOT << entry.numerology)
    occasion.pdcch_slot = clock.step
    occasion.pxsch_slot = occasion.start_tick // config.ticks_per_slot
    occasion.first_time_index = entry.first_time_index
    occasion.end_time_index = entry.end_time_index
    delivery_ticks = gnb.times[entry.first_time_index].delivery_ticks
    occasion.delivery_ms = (occasion.start_tick + delivery_ticks) / config.ticks_per_ms
    occasion.tdra_index = gnb.times[entry.end_time_index - 1].tdra_index
    occasion.re_per_prb = gnb.times[entry.end_time_index - 1].re_per_prb

    clock.cell_position += 1
    if clock.cell_position == config.cell_count:
        clock.cell_position = 0
        clock.pass_index += 1
    if clock.pass_index == pass_count:
        clock.pass_index = 0
        clock.entry_index += 1
    if clock.entry_index == len(sim.occasion_table):
        clock.entry_index = 0
        clock.period_start_tick += sim.config[0].period_ticks
    return entry


@kernel
def _end_slot(sim: SimState, gnb: GnbState) -> None:
    slot = sim.clock[0].step
    config = gnb.config[0]
    for direction, tdd_slot in enumerate(gnb.tdd_slots[slot % len(gnb.tdd_slots)]):
        sim.directions[direction].total_prbs += config.cell_count * tdd_slot.capacity_prbs
        if config.cell_count > 1:
            is_measured = tdd_slot.re_per_prb > 0 and sim.clock[0].sleeping_cell_count < config.cell_count
            update_avg_interference(sim, direction, is_measured)
        if direction == UL and tdd_slot.symbol_count:
            handle_scheduling_requests(sim, gnb)
    end_step(sim, config.slot_ms)
