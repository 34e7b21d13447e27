"""The grants that are made and have not ended, and what they mean for later occasions.

They block their PRBs, and so make the resource grid over time. A pre-empting grant overwrites them instead, and so do
the DCIs inside a slot that find no free PRBs.
"""

from sb3_nr._jit.decorators import inline_kernel, kernel
from sb3_nr.cell.state import SimState
from sb3_nr.mac.gnb_state import HARQ_PROCESS_COUNT, GnbState
from sb3_nr.mac.grant import Grant, count_common_prbs
from sb3_nr.mac.pdcch import count_dci_prbs
from sb3_nr.mac.power_pattern import is_rbg_usable
from sb3_nr.mac.resource_grid import BLOCKED, SlotGrants, block_grant_prbs
from sb3_nr.nr.carrier import SUBCARRIERS_PER_PRB
from sb3_nr.nr.tdd import DL


@inline_kernel
def compute_end_tick(gnb: GnbState, start_tick: int, time_index: int, repetitions: int) -> int:
    """Return the tick after the last repetition of a grant.

    :param gnb: The gNB's state.
    :param start_tick: The start of its first repetition.
    :param time_index: The time allocation of that one.
    :param repetitions: Their number.
    """
    for _ in range(repetitions - 1):
        start_tick += gnb.times[time_index].repetition_ticks
        time_index = gnb.times[time_index].repetition_index
    return start_tick + gnb.times[time_index].duration_ticks


@inline_kernel
def book_grant(sim: SimState, gnb: GnbState, link_index: int, harq_id: int) -> None:
    """Add the grant of a HARQ process to its cell's bookings. It keeps its PRBs and its link until it ends.

    :param sim: The simulator's state.
    :param gnb: The gNB's state.
    :param link_index: The link.
    :param harq_id: The HARQ process.
    """
    link = gnb.links[link_index]
    grant = sim.harq_grants[link_index, harq_id]
    harq = sim.harq_processes[link_index, harq_id]
    harq.booked_start_tick = grant.start_tick
    harq.booked_end_tick = compute_end_tick(gnb, grant.start_tick, grant.time_index, grant.repetitions)
    sim.links[link_index].busy_until_tick = harq.booked_end_tick
    booking_counts = sim.cells[link.cell_index].booking_counts
    first_index = sim.first_link_indices[link.direction, link.cell_index] * HARQ_PROCESS_COUNT
    sim.bookings[first_index + booking_counts[link.direction]] = link_index * HARQ_PROCESS_COUNT + harq_id
    booking_counts[link.direction] += 1


@inline_kernel
def remove_ended_bookings(sim: SimState, direction: int, cell_index: int) -> None:
    """Remove the bookings that have ended. This must precede each occasion's grants, which may reuse their processes.

    :param sim: The simulator's state.
    :param direction: DL or UL.
    :param cell_index: The cell.
    """
    first_index = sim.first_link_indices[direction, cell_index] * HARQ_PROCESS_COUNT
    booking_count = 0
    for booking_index in range(sim.cells[cell_index].booking_counts[direction]):
        link_index, harq_id = _get_booking(sim, direction, cell_index, booking_index)
        if sim.harq_processes[link_index, harq_id].booked_end_tick > sim.clock[0].tick:
            sim.bookings[first_index + booking_count] = sim.bookings[first_index + booking_index]
            booking_count += 1
    sim.cells[cell_index].booking_counts[direction] = booking_count


@kernel
def block_booked_prbs(sim: SimState, gnb: GnbState, grants: SlotGrants, end_tick: int) -> bool:
    """Block the PRBs of the bookings that overlap the occasion, and charge them to their quotas.

    :param sim: The simulator's state.
    :param gnb: The gNB's state.
    :param grants: The empty grants of the occasion.
    :param end_tick: The tick by which the occasion's grants end.
    :return: Whether any PRB was blocked.
    """
    occasion = gnb.occasion[0]
    has_blocked = False
    for booking_index in range(sim.cells[occasion.cell_index].booking_counts[occasion.direction]):
        link_index, harq_id = _get_booking(sim, occasion.direction, occasion.cell_index, booking_index)
        harq = sim.harq_processes[link_index, harq_id]
        if harq.booked_end_tick <= occasion.start_tick or harq.booked_start_tick >= end_tick:
            continue
        if occasion.is_preempting and _is_preemptible(sim, gnb, link_index, harq_id):
            continue
        grant = sim.harq_grants[link_index, harq_id]
        block_grant_prbs(gnb, grants, grant, BLOCKED)
        has_blocked = True
        prb_count = (grant.prb_count << grant.numerology) / (1 << occasion.numerology)
        for flow_index in range(gnb.links[link_index].first_flow_index, gnb.links[link_index].end_flow_index):
            usage = grants.quotas[gnb.flows[flow_index].quota_index]
            usage.booked_prbs += prb_count * sim.sdu_segments[flow_index, harq_id].tb_fraction
            usage.used_prbs = usage.booked_prbs
    return has_blocked


@kernel
def count_idle_dl_prbs(sim: SimState, gnb: GnbState) -> int:
    """Count the PRBs of the occasion's cell and numerology that no downlink grant has at the current tick.

    :param sim: The simulator's state.
    :param gnb: The gNB's state.
    """
    occasion = gnb.occasion[0]
    booked_units = 0  # of 180 kHz
    if gnb.config[0].has_power_pattern:
        for rbg_index, rbg_size in enumerate(gnb.rbg_sizes):
            if not is_rbg_usable(gnb, DL, occasion.cell_index, rbg_index):
                booked_units += int(rbg_size) << occasion.numerology
    for booking_index in range(sim.cells[occasion.cell_index].booking_counts[DL]):
        link_index, harq_id = _get_booking(sim, DL, occasion.cell_index, booking_index)
        grant = sim.harq_grants[link_index, harq_id]
        if _is_running(sim, gnb, grant):
            booked_units += grant.prb_count << grant.numerology
    return max(((occasion.prb_count << occasion.numerology) - booked_units) >> occasion.numerology, 0)


@kernel
def preempt_bookings(sim: SimState, gnb: GnbState, grant: Grant) -> None:
    """Take the resource elements of a pre-empting grant from the running grants that it overlaps.

    :param sim: The simulator's state.
    :param gnb: The gNB's state, at a pre-empting occasion.
    :param grant: A grant of that occasion, which has been committed.
    """
    occasion = gnb.occasion[0]
    for booking_index in range(sim.cells[occasion.cell_index].booking_counts[DL]):
        link_index, harq_id = _get_booking(sim, DL, occasion.cell_index, booking_index)
        if not _is_preemptible(sim, gnb, link_index, harq_id):
            continue
        harq = sim.harq_processes[link_index, harq_id]
        victim = sim.harq_grants[link_index, harq_id]
        common_prbs = count_common_prbs(gnb.bwps[grant.numerology], grant, victim)
        common_ticks = _count_ticks_before(gnb, grant, harq.booked_end_tick)
        victim_size = victim.prb_count * gnb.times[victim.time_index].duration_ticks
        harq.preempted_fraction += common_prbs * common_ticks / victim_size


@kernel
def puncture_bookings(sim: SimState, gnb: GnbState) -> None:
    """Take from the running downlink grants what the DCIs of this monitoring occasion need beyond the idle PRBs.

    A CORESET's CCEs are interleaved over the carrier, so each grant loses the same fraction of its PRBs.

    :param sim: The simulator's state.
    :param gnb: The gNB's state, at an occasion inside a slot whose grants have been committed.
    """
    occasion = gnb.occasion[0]
    cell = sim.cells[occasion.cell_index]
    idle_prbs = count_idle_dl_prbs(sim, gnb)
    missing_prbs = count_dci_prbs(gnb, cell.used_cces[occasion.numerology]) - cell.punctured_prbs - idle_prbs
    if missing_prbs <= 0:
        return
    cell.punctured_prbs += missing_prbs
    lost_re_count = missing_prbs * gnb.config[0].coreset_symbols * SUBCARRIERS_PER_PRB
    for booking_index in range(cell.booking_counts[DL]):
        link_index, harq_id = _get_booking(sim, DL, occasion.cell_index, booking_index)
        grant = sim.harq_grants[link_index, harq_id]
        if _is_running(sim, gnb, grant) and not (occasion.is_preempting and grant.start_tick == occasion.start_tick):
            busy_re_count = (occasion.prb_count - idle_prbs) * gnb.times[grant.time_index].re_per_prb
            sim.harq_processes[link_index, harq_id].punctured_fraction += lost_re_count / busy_re_count


@inline_kernel
def _get_booking(sim: SimState, direction: int, cell_index: int, booking_index: int) -> tuple[int, int]:
    """Return the link index and the HARQ id of a booking."""
    process_index = sim.bookings[sim.first_link_indices[direction, cell_index] * HARQ_PROCESS_COUNT + booking_index]
    return process_index // HARQ_PROCESS_COUNT, process_index % HARQ_PROCESS_COUNT


@inline_kernel
def _count_ticks_before(gnb: GnbState, grant: Grant, end_tick: int) -> int:
    """Count the ticks before `end_tick` in which a grant is sent. There may be gaps between its repetitions."""
    tick_count = 0
    start_tick = grant.start_tick
    time_index = grant.time_index
    for _ in range(grant.repetitions):
        tick_count += max(min(gnb.times[time_index].duration_ticks, end_tick - start_tick), 0)
        start_tick += gnb.times[time_index].repetition_ticks
        time_index = gnb.times[time_index].repetition_index
    return tick_count


@inline_kernel
def _is_running(sim: SimState, gnb: GnbState, grant: Grant) -> bool:
    return grant.start_tick <= sim.clock[0].tick < grant.start_tick + gnb.times[grant.time_index].duration_ticks


@inline_kernel
def _is_preemptible(sim: SimState, gnb: GnbState, link_index: int, harq_id: int) -> bool:
    """A pre-emption indication covers one bandwidth part (TS 38.213 11.2), and so one numerology."""
    grant = sim.harq_grants[link_index, harq_id]
    is_single_tx = grant.repetitions == 1 and grant.numerology == gnb.occasion[0].numerology
    return is_single_tx and not sim.harq_processes[link_index, harq_id].is_low_latency
