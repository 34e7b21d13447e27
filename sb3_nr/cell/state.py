"""The simulator's ground truth: channels, queues, HARQ processes and counters. No scheduler has access to it.

Links and flows have the same indices as in the `GnbState`. A step is a slot or, in a run by windows, a window. Arrivals
are generated ahead for a chunk of steps at a time.
"""

from typing import Annotated, NamedTuple

import numpy as np

from sb3_nr._jit.decorators import inline_kernel
from sb3_nr._jit.records import Flag, Record, RecordArray, RecordMatrix
from sb3_nr._jit.state_tuple import state_tuple
from sb3_nr.cell.power_state import CellEnergy, CellSleep
from sb3_nr.cell.queues import Queues
from sb3_nr.link.channel import Channels
from sb3_nr.link.error_model import ErrorModel
from sb3_nr.link.mimo.state import ArrayChannels
from sb3_nr.mac.gnb_state import GnbState
from sb3_nr.mac.grant import Grant
from sb3_nr.mac.numerology_sharing import NumerologyDemand
from sb3_nr.mac.occasion_table import OccasionEntry
from sb3_nr.nr import NUMEROLOGIES
from sb3_nr.nr.tdd import DIRECTIONS

# The values of `HarqProcess.state`.
EMPTY = 0
WAITING_ACK = 1
PENDING_RETX = 2

# The second axis of `SimState.wait_counts`: why a flow still had pending bits after a scheduling occasion.
NO_PRBS = 0  # the carrier is full, or its free PRBs do not lie where the link's grant can grow
UE_LIMIT = 1  # `max_ues_per_slot` is reached
QUOTA_LIMIT = 2  # its quota allows no more PRBs
RETX_IN_SLOT = 3  # its link's grant is a retransmission
NO_HARQ_PROCESS = 4  # none of its link's HARQ processes is empty
OUT_OF_COVERAGE = 5  # its channel or its UE's power supports no more PRBs
NOT_SCHEDULED = 6  # the scheduler left PRBs free that it could have used
PDCCH_BLOCKED = 7  # too few CCEs are left for its link's DCI
CELL_ASLEEP = 8  # its cell sleeps, or would before the grant starts
WAIT_REASON_COUNT = 9


class SimConfig(Record):
    """The settings of a run that only the simulator needs."""

    decode_index_offset: int  # the tick at which the warm-up ends
    cqi_delay_slots: int  # from the measurement of a CSI report to its arrival at the gNB
    sr_period_slots: int
    rbgs_per_subband: int
    pdcch_period_symbols: int
    period_ticks: int  # of the occasion table
    carrier_units: float  # the width of the widest bandwidth part, in frequency units of 180 kHz
    has_sleep: Flag  # a cell may get a sleep request
    has_configured_grants: Flag
    has_reservations: Flag  # a grant could overlap one that starts later: a configured one, or of another numerology


class Clock(Record):
    """The progress of a run."""

    step: int  # the index of the current step, which is also the number of completed steps
    measurement_start_step: int  # the step at which the warm-up ended, or 0 until then
    chunk_start_step: int
    tick: int  # the current symbol, as `sb3_nr.mac.occasion_table` counts them
    tick_origin_ms: float  # the time of tick 0. It moves only after a window that is no whole number of ticks
    arrival_tick: int  # the latest tick whose arrivals have been enqueued
    # The next scheduling occasion
    period_start_tick: int
    entry_index: int  # into `SimState.occasion_table`
    pass_index: int  # over all cells: first the previews, if any, and in each case first the edge zone, if any
    cell_position: int  # in the order of the cells, which rotates from slot to slot
    is_awaiting_grants: Flag  # `GnbState.occasion` is with the scheduler
    sleeping_cell_count: int  # in the current step
    grant_log_length: int  # the valid length of `SimState.grant_log`


class DirectionState(Record):
    """The state of the downlink or the uplink of all cells."""

    total_prbs: float  # all PRBs that could have carried data, since the end of the warm-up


class CellState(Record):
    """One cell's bookings and its PDCCH."""

    booking_counts: Annotated[np.ndarray, (np.int64, len(DIRECTIONS))]  # the valid lengths in `SimState.bookings`
    demand_cces: Annotated[np.ndarray, (np.int64, len(DIRECTIONS))]  # at each direction's latest occasion
    # The latest monitoring occasion
    monitoring_tick: int
    used_cces: Annotated[np.ndarray, (np.int64, len(NUMEROLOGIES))]
    punctured_prbs: int  # what its DCIs have taken from running grants


class UeCount(Record):
    """The UEs that have a DCI for one slot, in one cell and direction."""

    slot: int
    ue_count: int


class EventList(Record):
    """The HARQ processes whose event is due at one tick. A process index is link index * HARQ_PROCESS_COUNT + id."""

    first_process_index: int  # INVALID_INDEX if the list is empty
    last_process_index: int


class UeLink(Record):
    """The simulator's state of one UE in one direction."""

    decode_seed: int  # of the counter-based RNG that decides each CRC result
    next_csi_report_slot: int
    next_sr_slot: int  # its next opportunity for a scheduling request
    busy_until_tick: int  # the end of its latest grant
    bsr_time_ms: float  # when the latest BSR that the gNB has was sent
    unsent_tb_count: int  # new uplink transport blocks that are granted but not yet sent
    pending_retx_count: int  # its HARQ processes in PENDING_RETX
    retx_harq_id: int  # the most urgent of those, valid while `LinkState.retx_prbs` is not 0

    # The counters behind `LinkTotals`
    ack_count: int
    nack_count: int
    acked_bits: int
    mcs_sum: int
    layer_sum: int
    cqi_sum: int  # of the wideband CQIs


class FlowBuffer(Record):
    """The buffer status of one flow, and its configured grant. Bit offsets are those of `sb3_nr.cell.queues`."""

    last_granted_slot: int
    listed_start_bit: int  # the head of the queue when its row of `GnbState.packets` was built, or -1

    is_acknowledged_mode: Flag
    lost_range_count: int  # the valid length of its row of `SimState.lost_ranges`

    # The uplink
    bsr_sent_bits: int  # the offset of the queue's end in the UE's latest buffer status report (BSR)
    granted_new_bits: int  # since the start, without RLC retransmissions
    reported_end_bits: int  # the value of `granted_new_bits` that covers the latest BSR that the gNB has decoded
    reported_arrival_ms: float  # of the oldest data in that BSR
    sr_pending: Flag  # a scheduling request has arrived, and no grant has answered it
    sr_arrival_ms: float  # the gNB's estimate of when the data behind that request arrived

    # Its part of its link's configured grant (CG)
    cg_bits: int  # per occasion, or 0 without a configured grant
    cg_period_ms: float
    cg_phase_ms: float  # the arrival of the data for its first occasion
    is_cg_aligned: Flag  # the traffic is periodic, and each occasion matches one packet
    cg_occasion_count: int  # its occasions since the start
    cg_due_count: int  # those in the uplink that have not been granted


class LostRange(Record):
    """Bits that HARQ has given up, and that RLC will retransmit."""

    start_bit: int
    end_bit: int
    due_ms: float  # when a status report has named them
    arrival_ms: float  # of the first of them


class ConfiguredGrant(Record):
    """The configured grant of one link. `SimState.cg_grants` has its PRBs and its MCS."""

    nominal_symbols: int  # its length, as in `TimeAllocation`
    min_tdra_index: int  # that of its occasions with the fewest resource elements
    required_bits: int
    target_bler: float
    margin_std_count: float  # the standard deviations of the SINR by which its MCS stays below the mean

    next_occasion_ms: float  # it is due at the first opportunity from then on; infinite without a configured grant
    due_tick: int  # the start of its latest occasion
    time_index: int  # the time allocation of that occasion

    is_active: Flag  # it has been given PRBs and an MCS
    sinr_db: float  # on which that MCS is based
    olla_offset_db: float


class HarqProcess(Record):
    """One HARQ process of a link, with its transport block (TB). `SimState.harq_grants` has its latest grant."""

    state: int  # EMPTY, WAITING_ACK or PENDING_RETX
    event: int  # its pending event, and the next process in that event's list
    next_process_index: int

    # Set by the first transmission
    re_count: int
    is_low_latency: Flag  # it holds data of such a flow
    first_delivery_ms: float  # when it would have been delivered without a retransmission
    deadline_ms: float  # the earliest deadline of its data, as the gNB knew it at the grant
    expiry_ms: float  # the latest deadline of its data

    # The latest transmission
    booked_start_tick: int
    booked_end_tick: int  # of its last repetition
    feedback_tick: int  # when the gNB learns its CRC result
    repetition_count: int  # those that have ended
    preempted_fraction: float  # of its resource elements, lost to other grants
    punctured_fraction: float  # and lost to DCIs

    tx_count: int  # the transmissions that have ended
    combined_sinr: float  # linear: the sum over its transmissions
    received_fraction: float  # on an error-free link: the sum of what pre-emption left of them
    is_decoded: Flag


class SduSegment(Record):
    """One flow's part of the transport block in a HARQ process."""

    granted_bits: int
    max_bits: int  # the most that the flow may fill, with data that arrived after the grant
    retx_bits: int  # what an RLC retransmission takes of the block, with its header
    retx_start_bit: int  # the range of the flow's bits that it holds
    retx_end_bit: int
    new_bits: int  # the same for data that is sent for the first time
    start_bit: int
    end_bit: int
    payload_bits: int  # of both ranges, once they are delivered
    # The buffer status report that an uplink block carries
    bsr_bits: int
    bsr_arrival_ms: float
    bsr_base_bits: int  # `FlowBuffer.granted_new_bits` up to this block
    tb_fraction: float  # the fraction of the block, and of its PRBs, that counts for the flow


class FlowCounters(Record):
    """One flow's counters since the end of the warm-up, other than those of its queue."""

    warmup_prb_count: float  # `prb_count` at the end of the warm-up, for the totals that envs observe
    hol_delay_sum_steps: int  # its head-of-line delay, summed over the steps
    # A transport block that holds several flows counts for each with its `tb_fraction`.
    prb_count: float
    newtx_count: float
    failed_newtx_count: float
    newtx_layer_sum: float  # the ranks of those first transmissions

    # The slicing paper's metrics, over the windows in which the flow had data
    active_window_count: int
    sla_met_window_count: int
    throughput_ratio_sum: float
    latency_ratio_sum: float
    throughput_ratio_min: float
    latency_ratio_min: float


class StepLogEntry(Record):
    """The totals over all flows in one step."""

    delivered_bits: int
    queued_bits: int  # at the end of the step
    hol_delay_sum_steps: int  # at the end of the step
    # The slicing paper's metrics, which are NaN in a window without data
    throughput_ratio_min: float
    latency_ratio_min: float


class GrantLogEntry(Record):
    """One transmission of a transport block: with its `Grant`, a row of grants.csv."""

    start_ms: float  # of its slot
    harq_id: int
    tx_count: int  # 1 for a first transmission and its repetitions
    is_decoded: Flag
    is_preempted: Flag


class RankRange(Record):
    """The ranks from which a link's CSI reports choose."""

    min_layers: int
    max_layers: int


@state_tuple
class ArrayState(NamedTuple):
    """The matrix channels of a run with `gnb_array`, and the beams that its cells use."""

    channels: ArrayChannels
    rank_ranges: RecordArray[RankRange]  # [link]
    # Arrays of `Transmission`, which correspond to `interference` and the arrays after it in `SimState`
    transmissions: np.ndarray  # [direction, cell, RBG] in the current slot
    symbol_transmissions: np.ndarray  # [symbol, direction, cell, RBG]; empty unless grants are shorter than a slot
    grant_transmissions: np.ndarray  # [cell, RBG]: their mean over one grant
    history: np.ndarray  # [ring buffer of slots, direction, cell, RBG]: the latest precoder, with the average power
    layer_prbs: np.ndarray  # [layer, RBG]: the size of the RBG, which weights a layer's SINR
    report_prbs: np.ndarray  # [layer, RBG]: a work buffer for the same within a link's band
    rbg_mask: np.ndarray  # [RBG]: a work buffer


@state_tuple
class SimState(NamedTuple):
    """The ground truth of a run."""

    config: RecordArray[SimConfig]  # one element
    clock: RecordArray[Clock]  # one element
    occasion_table: RecordArray[OccasionEntry]
    directions: RecordArray[DirectionState]  # [direction]
    cells: RecordArray[CellState]
    sleeps: RecordArray[CellSleep]  # [cell]
    energies: RecordArray[CellEnergy]  # [cell]
    ue_counts: np.ndarray  # [direction, cell, ring buffer of slots] of UeCount
    numerology_demands: RecordMatrix[NumerologyDemand]  # [direction, numerology]
    first_link_indices: np.ndarray  # [direction, cell], with one more column for the end of the last cell
    links: RecordArray[UeLink]
    buffers: RecordArray[FlowBuffer]  # [flow]
    queues: Queues
    lost_ranges: RecordMatrix[LostRange]  # [flow, range], oldest first
    configured_grants: RecordArray[ConfiguredGrant]  # [link]
    cg_grants: RecordArray[Grant]  # [link]

    harq_processes: RecordMatrix[HarqProcess]  # [link, HARQ id]
    harq_grants: RecordMatrix[Grant]  # [link, HARQ id]
    harq_rbg_prbs: np.ndarray  # [link, HARQ id, RBG]: the PRBs of the latest transmission
    sdu_segments: RecordMatrix[SduSegment]  # [flow, HARQ id]
    events: RecordArray[EventList]  # the timing wheel, whose length is a power of 2
    bookings: np.ndarray  # process indices. Those of a direction and cell start at its first link's first process

    channels: Channels
    array: ArrayState | None  # with it, `channels` has no fading and is not evaluated
    error_model: ErrorModel
    coupling: np.ndarray  # [link, cell]: the linear SNR from (DL) or at (UL) each other cell; 0 for the serving cell
    # [direction, cell, RBG] in the current slot. DL: the fraction of the RBG on which the cell transmits.
    # UL: the interference power that the cell receives, relative to the noise.
    interference: np.ndarray
    # With grants shorter than a slot: the same by [symbol, direction, cell, RBG], and then their mean over one grant
    symbol_interference: np.ndarray
    avg_interference: np.ndarray  # [ring buffer of slots, direction, cell, RBG]: its moving average after each slot
    sinr_per_rbg: np.ndarray  # [RBG]: the output of `phy.compute_rbg_sinrs`, linear

    counters: RecordArray[FlowCounters]  # [flow]
    wait_counts: np.ndarray  # [flow, wait reason], in scheduling occasions
    step_log: RecordArray[StepLogEntry]  # [step of the chunk]
    grant_log: RecordArray[GrantLogEntry]  # empty unless CSV logs are written
    logged_grants: RecordArray[Grant]  # the grant of each of those entries


@inline_kernel
def convert_tick_to_ms(sim: SimState, gnb: GnbState, tick: float) -> float:
    """Return the time of a tick.

    :param sim: The simulator's state.
    :param gnb: The gNB's state.
    :param tick: The tick. In a run by windows, it must lie in the current one.
    """
    return sim.clock[0].tick_origin_ms + tick / gnb.config[0].ticks_per_ms
