"""HARQ: a transport block (TB) is granted, acknowledged and, after a NACK, granted again."""

import math

from sb3_nr._jit.arithmetic import ceil_div
from sb3_nr._jit.decorators import inline_kernel, kernel
from sb3_nr.cell.bookings import book_grant
from sb3_nr.cell.bsr import handle_bsr
from sb3_nr.cell.configured_grants import apply_cg_feedback
from sb3_nr.cell.events import TX_START, schedule_event
from sb3_nr.cell.phy import compute_power_fraction
from sb3_nr.cell.rlc import assign_retx_range, deliver_segment, fill_transport_block
from sb3_nr.cell.state import EMPTY, PENDING_RETX, WAITING_ACK, SimState, convert_tick_to_ms
from sb3_nr.mac.gnb_state import INVALID_INDEX, FlowState, GnbState
from sb3_nr.mac.grant import count_rbg_prbs
from sb3_nr.mac.link_adaptation import find_lowest_mcs, update_olla_offset_db
from sb3_nr.mac.precoding import keep_rank
from sb3_nr.mac.resource_grid import SlotGrants
from sb3_nr.nr.tdd import DL, UL

# A retransmission needs the RE count of the first transmission. After RETX_TIMEOUT_SLOTS without a grant, the minimum
# falls linearly to 1 PRB over another RETX_TIMEOUT_SLOTS, so that the HARQ process is always released.
RETX_TIMEOUT_SLOTS = 16


@kernel
def commit_grant(sim: SimState, gnb: GnbState, grants: SlotGrants, link_index: int) -> int:
    """Assign a link's grant to a HARQ process, book its resources, and schedule its transmission.

    :param sim: The simulator's state.
    :param gnb: The gNB's state.
    :param grants: The validated grants of the occasion.
    :param link_index: A link that has a grant.
    :return: The HARQ process.
    """
    occasion = gnb.occasion[0]
    link = gnb.links[link_index]
    grant = grants.links[link_index]
    ue_link = sim.links[link_index]
    if grant.is_retx:
        harq_id = ue_link.retx_harq_id
        ue_link.pending_retx_count -= 1
        previous_grant = sim.harq_grants[link_index, harq_id]
        keep_rank(link, grant, previous_grant)
        grant.mcs = previous_grant.mcs
        grant.tbs_bits = previous_grant.tbs_bits
        grant.repetitions = previous_grant.repetitions
        grant.is_error_free = previous_grant.is_error_free
    else:
        harq_id = 0
        while sim.harq_processes[link_index, harq_id].state != EMPTY:
            harq_id += 1
        _init_harq_process(sim, gnb, grants, link_index, harq_id)

    grant.link_index = link_index
    grant.numerology = occasion.numerology
    grant.start_tick = occasion.start_tick
    grant.dci_ms = convert_tick_to_ms(sim, gnb, sim.clock[0].tick)
    grant.csi_measurement_slot = link.csi_measurement_slot
    grant.power_fraction = compute_power_fraction(gnb, link_index, grant.prb_count)
    sim.harq_grants[link_index, harq_id] = grant
    count_rbg_prbs(gnb.bwps[grant.numerology], grant, sim.harq_rbg_prbs[link_index, harq_id])
    if link.direction == DL and not grant.is_retx:
        fill_transport_block(sim, gnb, link_index, harq_id)

    harq = sim.harq_processes[link_index, harq_id]
    harq.state = WAITING_ACK
    harq.repetition_count = 0
    harq.preempted_fraction = 0.0
    harq.punctured_fraction = 0.0
    book_grant(sim, gnb, link_index, harq_id)
    schedule_event(sim, link_index, harq_id, TX_START, grant.start_tick)
    return harq_id


@kernel
def handle_harq_feedback(sim: SimState, gnb: GnbState, link_index: int, harq_id: int) -> None:
    """Give the gNB the CRC result of a transmission and, if it is decoded, the BSR in it.

    :param sim: The simulator's state.
    :param gnb: The gNB's state.
    :param link_index: The link.
    :param harq_id: The HARQ process.
    """
    config = gnb.config[0]
    harq = sim.harq_processes[link_index, harq_id]
    grant = sim.harq_grants[link_index, harq_id]
    ue_link = sim.links[link_index]
    is_nack = not harq.is_decoded
    ue_link.mcs_sum += grant.mcs
    ue_link.layer_sum += grant.layers
    if is_nack:
        ue_link.nack_count += 1
    else:
        ue_link.ack_count += 1
        ue_link.acked_bits += grant.tbs_bits

    if harq.tx_count == 1 and not grant.is_error_free and not harq.preempted_fraction:
        if grant.is_configured:
            apply_cg_feedback(sim.configured_grants[link_index], is_nack, config.olla_step_db)
        elif grant.olla_flow_index != INVALID_INDEX:
            apply_olla_feedback(gnb.flows[grant.olla_flow_index], is_nack, config.olla_step_db)
        elif is_nack:
            gnb.links[link_index].explicit_mcs_nack_count += 1
    if is_nack and harq.tx_count <= config.max_retransmissions:
        harq.state = PENDING_RETX
        ue_link.pending_retx_count += 1
    else:
        _release_harq_process(sim, gnb, link_index, harq_id)


@inline_kernel
def apply_olla_feedback(olla_flow: FlowState, is_nack: bool, step_db: float) -> None:
    """Update an OLLA offset with the feedback on one transmission.

    :param olla_flow: The flow that holds the offset.
    :param is_nack: Whether the transmission failed.
    :param step_db: The decrease after a NACK.
    """
    olla_flow.olla_offset_db = update_olla_offset_db(olla_flow.olla_offset_db, is_nack, step_db, olla_flow.target_bler)
    if olla_flow.repetitions > 1:  # a higher MCS would cancel what the repetitions gain
        olla_flow.olla_offset_db = min(olla_flow.olla_offset_db, 0.0)


@kernel
def select_pending_retx(sim: SimState, gnb: GnbState, link_index: int) -> None:
    """Write to the gNB's state the most urgent of a link's pending retransmissions that fit into the carrier.

    With `discard_late`, it first gives up those whose data would all be late.

    :param sim: The simulator's state.
    :param gnb: The gNB's state, in which the link's `retx_re_count` is 0.
    :param link_index: The link.
    """
    occasion = gnb.occasion[0]
    config = gnb.config[0]
    if config.discard_late:
        discard_expired_retx(sim, gnb, link_index, occasion.delivery_ms)
    min_key = (math.inf, math.inf)
    for harq_id, harq in enumerate(sim.harq_processes[link_index]):
        if harq.state != PENDING_RETX or (occasion.is_preempting and not harq.is_low_latency):
            continue
        pending_slots = (sim.clock[0].tick - harq.feedback_tick) / config.ticks_per_slot
        required_fraction = min(2 - pending_slots / RETX_TIMEOUT_SLOTS, 1.0)
        min_re_count = max(math.ceil(harq.re_count * required_fraction), 1)
        key = (harq.deadline_ms, harq.first_delivery_ms)
        if min_re_count <= occasion.prb_count * occasion.re_per_prb and key < min_key:
            min_key = key
            set_pending_retx(sim, gnb, link_index, harq_id, min_re_count)


@kernel
def set_pending_retx(sim: SimState, gnb: GnbState, link_index: int, harq_id: int, min_re_count: int) -> None:
    """Write to the gNB's state the retransmission that a grant with `is_retx` sends at this occasion.

    :param sim: The simulator's state.
    :param gnb: The gNB's state.
    :param link_index: The link.
    :param harq_id: One of its HARQ processes in PENDING_RETX.
    :param min_re_count: The fewest resource elements on which it may be sent.
    """
    link = gnb.links[link_index]
    harq = sim.harq_processes[link_index, harq_id]
    sim.links[link_index].retx_harq_id = harq_id
    link.retx_re_count = harq.re_count
    link.retx_min_re_count = min_re_count
    link.retx_deadline_ms = harq.deadline_ms
    # In descending order, so that `retx_flow_index` ends as the first flow with data in the block.
    for flow_index in range(link.end_flow_index - 1, link.first_flow_index - 1, -1):
        gnb.flows[flow_index].retx_fraction = sim.sdu_segments[flow_index, harq_id].tb_fraction
        if gnb.flows[flow_index].retx_fraction:
            link.retx_flow_index = flow_index


@kernel
def discard_expired_retx(sim: SimState, gnb: GnbState, link_index: int, earliest_delivery_ms: float) -> None:
    """Give up a link's pending retransmissions whose data would all be late.

    :param sim: The simulator's state.
    :param gnb: The gNB's state.
    :param link_index: The link.
    :param earliest_delivery_ms: The earliest time at which a retransmission could be delivered.
    """
    link = gnb.links[link_index]
    for harq_id, harq in enumerate(sim.harq_processes[link_index]):
        if harq.state == PENDING_RETX and harq.expiry_ms < earliest_delivery_ms:
            for flow_index in range(link.first_flow_index, link.end_flow_index):
                segment = sim.sdu_segments[flow_index, harq_id]
                deliver_segment(sim, flow_index, segment, math.inf, harq.first_delivery_ms)
            sim.links[link_index].pending_retx_count -= 1
            _release_harq_process(sim, gnb, link_index, harq_id)


@kernel
def _init_harq_process(sim: SimState, gnb: GnbState, grants: SlotGrants, link_index: int, harq_id: int) -> None:
    """Set up an empty HARQ process for a new transport block, at the lowest MCS that holds the granted bits."""
    link = gnb.links[link_index]
    grant = grants.links[link_index]
    harq = sim.harq_processes[link_index, harq_id]
    required_bits = grant.allocated_bits
    if link.has_mixed_quotas:
        # Each flow's bits must also fit into its fraction of the PRBs.
        for flow_index in range(link.first_flow_index, link.end_flow_index):
            flow_grant = grants.flows[flow_index]
            if flow_grant.prb_count:
                scaled_bits = ceil_div(flow_grant.allocated_bits * grant.prb_count, flow_grant.prb_count)
                required_bits = max(required_bits, scaled_bits)

    tbs_table = gnb.tables.tbs_bits[grant.profile_index, grant.tdra_index]
    if not grant.is_configured:
        grant.mcs = find_lowest_mcs(tbs_table, grant.mcs, grant.prb_count, required_bits)
    grant.tbs_bits = tbs_table[grant.mcs, grant.prb_count]
    grant.repetitions = 1
    harq.re_count = grant.prb_count * gnb.times[grant.time_index].re_per_prb
    harq.is_low_latency = False
    harq.deadline_ms = math.inf
    harq.tx_count = 0
    harq.combined_sinr = 0.0
    harq.received_fraction = 0.0
    link.free_harq_count -= 1
    if link.direction == UL:
        sim.links[link_index].unsent_tb_count += 1

    time_ms = convert_tick_to_ms(sim, gnb, sim.clock[0].tick)
    for flow_index in range(link.first_flow_index, link.end_flow_index):
        segment = sim.sdu_segments[flow_index, harq_id]
        flow_grant = grants.flows[flow_index]
        segment.granted_bits = flow_grant.allocated_bits
        segment.retx_bits = assign_retx_range(sim, flow_index, segment, time_ms)
        if link.has_mixed_quotas:
            segment.max_bits = grant.tbs_bits * flow_grant.prb_count // grant.prb_count
            segment.tb_fraction = flow_grant.prb_count / grant.prb_count
        else:
            segment.max_bits = grant.tbs_bits
            segment.tb_fraction = flow_grant.allocated_bits / grant.allocated_bits

        flow = gnb.flows[flow_index]
        buffer = sim.buffers[flow_index]
        buffer.sr_pending = False  # the block's BSR covers all flows of the link
        buffer.granted_new_bits += segment.granted_bits - segment.retx_bits
        segment.bsr_base_bits = buffer.granted_new_bits
        if flow_grant.allocated_bits:
            flow.granted_bits += flow_grant.allocated_bits
            buffer.last_granted_slot = gnb.occasion[0].pxsch_slot
            buffer.cg_due_count = 0
            grant.repetitions = max(grant.repetitions, flow.repetitions)
            harq.is_low_latency |= flow.is_low_latency
            if not flow.is_over_contract:
                harq.deadline_ms = min(harq.deadline_ms, gnb.packets[flow_index, 0].arrival_ms + flow.latency_ms)


@kernel
def _release_harq_process(sim: SimState, gnb: GnbState, link_index: int, harq_id: int) -> None:
    """Empty a HARQ process whose block is decoded or given up."""
    link = gnb.links[link_index]
    harq = sim.harq_processes[link_index, harq_id]
    harq.state = EMPTY
    link.free_harq_count += 1
    for flow_index in range(link.first_flow_index, link.end_flow_index):
        segment = sim.sdu_segments[flow_index, harq_id]
        if harq.is_decoded:
            gnb.flows[flow_index].overhead_bits += segment.granted_bits - segment.payload_bits
        else:
            gnb.flows[flow_index].harq_dropped_bits += segment.granted_bits
    if link.direction == UL:
        handle_bsr(sim, gnb, link_index, harq_id)
