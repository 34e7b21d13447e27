"""The transmissions of a transport block: their start, their end, their repetitions and their CRC result.

A retransmission or a repetition has the MCS and the size of the first transmission, and the receiver adds up their
SINRs (chase combining).
"""

from sb3_nr._jit.decorators import inline_kernel, kernel
from sb3_nr.cell.bsr import attach_bsr
from sb3_nr.cell.energy import count_active_energy, count_load_energy
from sb3_nr.cell.events import FEEDBACK, TX_END, TX_START, schedule_event
from sb3_nr.cell.metrics.counters import count_transmission, get_step_log_entry, log_transmission
from sb3_nr.cell.phy import add_interference, compute_grant_sinr, is_tb_decoded
from sb3_nr.cell.rlc import deliver_segment, fill_transport_block, handle_lost_segment
from sb3_nr.cell.state import SimState, convert_tick_to_ms
from sb3_nr.mac.gnb_state import GnbState
from sb3_nr.nr.mcs import MAX_CQI
from sb3_nr.nr.tdd import UL

# No SINR makes up for lost coded bits. So before a block's lost resource elements are taken off its mutual information,
# its SINR is limited to this multiple of the highest CQI's.
_MAX_PUNCTURED_SINR_RATIO = 2.0
_ROUNDING_FRACTION = 1e-9


@kernel
def start_transmission(sim: SimState, gnb: GnbState, link_index: int, harq_id: int) -> None:
    """Begin to send the grant of a HARQ process. A UE fills a new transport block only at this point.

    :param sim: The simulator's state.
    :param gnb: The gNB's state.
    :param link_index: The link.
    :param harq_id: The HARQ process.
    """
    harq = sim.harq_processes[link_index, harq_id]
    grant = sim.harq_grants[link_index, harq_id]
    if gnb.links[link_index].direction == UL and harq.tx_count == 0 and harq.repetition_count == 0:
        sim.links[link_index].unsent_tb_count -= 1
        fill_transport_block(sim, gnb, link_index, harq_id)
        attach_bsr(sim, gnb, link_index, harq_id)
    if gnb.config[0].cell_count > 1:
        add_interference(sim, gnb, grant, sim.harq_rbg_prbs[link_index, harq_id])
    end_tick = grant.start_tick + gnb.times[grant.time_index].duration_ticks
    count_active_energy(sim, gnb, grant, end_tick)
    schedule_event(sim, link_index, harq_id, TX_END, end_tick)


@kernel
def end_transmission(sim: SimState, gnb: GnbState, link_index: int, harq_id: int) -> None:
    """Receive a transmission, and schedule its next repetition or its feedback. Only the last repetition is decoded.

    :param sim: The simulator's state, in which all transmissions that overlap this one have started.
    :param gnb: The gNB's state.
    :param link_index: The link.
    :param harq_id: The HARQ process.
    """
    link = gnb.links[link_index]
    harq = sim.harq_processes[link_index, harq_id]
    grant = sim.harq_grants[link_index, harq_id]
    time = gnb.times[grant.time_index]
    harq.repetition_count += 1
    is_last_repetition = harq.repetition_count == grant.repetitions
    _combine_transmission(sim, gnb, link_index, harq_id, is_last_repetition)

    count_load_energy(sim, gnb, grant, sim.harq_rbg_prbs[link_index, harq_id], 1 - harq.preempted_fraction)
    tx_count = harq.tx_count + 1
    used_prbs = grant.prb_count * time.prb_weight * (1 - harq.preempted_fraction)
    for flow_index in range(link.first_flow_index, link.end_flow_index):
        tb_fraction = sim.sdu_segments[flow_index, harq_id].tb_fraction
        is_newtx = is_last_repetition and tx_count == 1
        count_transmission(sim.counters[flow_index], tb_fraction, used_prbs, grant.layers, is_newtx, harq.is_decoded)
    if len(sim.grant_log):
        slot_start_tick = grant.start_tick - time.start_symbol * time.duration_ticks // time.symbol_count
        slot_start_ms = convert_tick_to_ms(sim, gnb, slot_start_tick)
        log_transmission(sim, grant, slot_start_ms, harq_id, tx_count, harq.is_decoded, harq.preempted_fraction > 0)

    if not is_last_repetition:
        grant.start_tick += time.repetition_ticks
        grant.time_index = time.repetition_index
        grant.aggregation_level = 0
        harq.punctured_fraction = 0.0
        schedule_event(sim, link_index, harq_id, TX_START, grant.start_tick)
        return

    harq.tx_count = tx_count
    harq.feedback_tick = grant.start_tick + time.feedback_ticks
    schedule_event(sim, link_index, harq_id, FEEDBACK, harq.feedback_tick)
    delivery_ms = convert_tick_to_ms(sim, gnb, grant.start_tick + time.delivery_ticks)
    if tx_count == 1:
        harq.first_delivery_ms = delivery_ms
    for flow_index in range(link.first_flow_index, link.end_flow_index):
        segment = sim.sdu_segments[flow_index, harq_id]
        if harq.is_decoded:
            deliver_segment(sim, flow_index, segment, delivery_ms, harq.first_delivery_ms)
            get_step_log_entry(sim.step_log, sim.clock[0]).delivered_bits += segment.payload_bits
        elif tx_count > gnb.config[0].max_retransmissions:
            handle_lost_segment(sim, gnb, flow_index, segment, delivery_ms, harq.first_delivery_ms)


@inline_kernel
def _combine_transmission(sim: SimState, gnb: GnbState, link_index: int, harq_id: int, should_decode: bool) -> None:
    """Add a transmission to what the receiver holds of a block, and set `is_decoded`."""
    harq = sim.harq_processes[link_index, harq_id]
    grant = sim.harq_grants[link_index, harq_id]
    if grant.is_error_free:  # only pre-emption makes it fail, until it has had all its resource elements
        harq.received_fraction += 1 - harq.preempted_fraction
        harq.is_decoded = should_decode and harq.received_fraction >= 1 - _ROUNDING_FRACTION
        return
    sinr = compute_grant_sinr(sim, gnb, grant, sim.harq_rbg_prbs[link_index, harq_id])
    lost_fraction = min(harq.preempted_fraction + harq.punctured_fraction, 1.0)
    if lost_fraction:
        max_sinr = _MAX_PUNCTURED_SINR_RATIO * gnb.tables.cqi_thresholds[grant.profile_index, MAX_CQI]
        sinr = (1 + min(sinr, max_sinr)) ** (1 - lost_fraction) - 1
    # A transmission on fewer resource elements than the first adds proportionally less energy.
    harq.combined_sinr += sinr * min(grant.prb_count * gnb.times[grant.time_index].re_per_prb / harq.re_count, 1.0)
    harq.is_decoded = should_decode and is_tb_decoded(
        sim, gnb, link_index, grant.start_tick, grant.mcs, grant.tbs_bits, harq.combined_sinr
    )
