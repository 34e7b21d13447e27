"""What a gNB knows at a scheduling occasion. The simulator writes it, and schedulers and envs read it.

It shares no memory with the simulator's ground truth. So it gives no access to the true channel, to a CRC result before
its HARQ feedback, to uplink data before its buffer status report, or to future arrivals.

A link is one UE in one direction, and a flow is one slice of a link. Links are sorted by direction, cell and UE, and
flows by link and priority.
"""

import math
from typing import NamedTuple

import numpy as np

from sb3_nr._jit.decorators import inline_kernel
from sb3_nr._jit.records import Flag, Record, RecordArray, RecordMatrix
from sb3_nr._jit.state_tuple import state_tuple
from sb3_nr.mac.grant import BandwidthPart
from sb3_nr.mac.link_adaptation import LinkTables
from sb3_nr.mac.network_state import NetworkState
from sb3_nr.mac.occasion_table import TimeAllocation
from sb3_nr.mac.tdd import TddSlot

BITS_PER_MS_PER_MBPS = 1e3
INVALID_INDEX = -1  # in place of the index of a link, a flow, an RBG or an MCS
HARQ_PROCESS_COUNT = 16  # per link (TS 38.214 5.1 and 6.1)
MAX_LISTED_PACKETS = 32  # per flow
RATE_GRACE_MS = 20.0  # the time for which bits without a deadline may wait before they count against a guaranteed rate

# The second axis of `GnbState.cqi`.
LATEST_REPORT = 0
PREVIOUS_REPORT = 1

_ROUNDING_SLOTS = 1e-9  # keeps a deadline on a slot boundary from rounding down
_MIN_VARIANCE_DB2 = 1e-6  # avoids a division by 0 on a constant channel


class CellConfig(Record):
    """The settings that all cells of a run share."""

    cell_count: int
    prb_count: int  # in the carrier's numerology, as `slot_ms` and all counts of slots are
    cce_count: int  # in one monitoring occasion, for all numerologies together
    coreset_symbols: int
    guard_prbs: int
    has_preemption: Flag
    has_mixed_numerologies: Flag
    has_array: Flag
    has_power_pattern: Flag  # a cell has, or has had, an RBG that it does not use at the nominal power
    has_edge_zone: Flag  # under soft frequency reuse, a cell's edge UEs have an occasion before that of the others
    is_joint: Flag  # a preview of every cell's occasion comes before the first of them; a joint scheduler sets this
    max_ues_per_slot: int
    max_retransmissions: int
    cqi_period_slots: int
    is_wideband_cqi: Flag  # a report has one CQI for all RBGs
    discard_late: Flag  # packets that cannot meet their deadline are discarded
    slot_ms: float
    ticks_per_ms: int  # a tick is a symbol of the highest numerology in use
    ticks_per_slot: int
    sr_tdra_index: int  # that of the longest uplink grant, in which the answer to a scheduling request is sized
    olla_step_db: float  # the decrease of the OLLA offset after a NACK


class SchedulingOccasion(Record):
    """One cell's decision for one direction and numerology: the grants that start at one symbol."""

    sequence_number: int  # counts the occasions of the run, from 1
    pdcch_slot: int  # the current slot, in which the grants are made
    pxsch_slot: int  # the slot of the PDSCH or PUSCH that is being filled
    direction: int  # DL or UL
    cell_index: int
    numerology: int
    prb_count: int  # of the carrier, in that numerology
    allows_type0: Flag  # a grant may be any set of whole RBGs; otherwise it is one run of PRBs
    cce_count: int  # the CCEs that its DCIs may take
    max_ue_count: int  # the further UEs that `max_ues_per_slot` allows in its slot
    is_inside_slot: Flag  # its DCIs are sent after the start of a slot
    do_dcis_take_prbs: Flag  # they take PRBs of this occasion
    is_preempting: Flag  # only low-latency flows are active, and the PRBs of other running grants count as free
    is_edge_zone: Flag  # only the links with `is_edge` are listed; otherwise only the others are
    is_preview: Flag  # its grants are discarded, and the same occasion follows after the other cells' previews

    start_tick: int  # the first symbol of its grants
    start_ms: float
    interval_ms: float  # between the monitoring occasions of this numerology
    first_time_index: int  # the lengths that a grant may have are `GnbState.times[first_time_index:end_time_index]`
    end_time_index: int
    delivery_ms: float  # when the shortest grant would be delivered
    tdra_index: int  # of the longest grant: an index into `LinkTables.tbs_bits`
    re_per_prb: int  # the resource elements that carry data in one PRB of the longest grant

    active_flow_count: int  # the valid length of `GnbState.active_flows`
    retx_link_count: int  # the valid length of `GnbState.retx_links`


class LinkState(Record):
    """What the gNB knows of one UE in one direction."""

    ue_index: int
    cell_index: int
    direction: int  # DL or UL
    first_flow_index: int
    end_flow_index: int  # one past its last flow
    numerology: int  # of the UE's active bandwidth part
    mcs_table: int
    layers: int
    beam_index: int
    profile_index: int  # its pair of MCS table and layers: the first axis of the `LinkTables`
    fixed_mcs: int  # INVALID_INDEX, unless the UE has an `mcs` or `cqi` and no channel; such a link has no errors
    has_mixed_quotas: Flag  # its flows fall under different quotas, or a window planner gives each its own blocks
    is_edge: Flag  # soft frequency reuse confines it to its cell's band
    full_power_prbs: float  # an uplink grant of more PRBs has less power per PRB

    listed_occasion: int  # the `sequence_number` of its latest occasion with an active flow or a retransmission
    pdcch_link_index: int  # the UE's downlink, whose CQI sets the aggregation level, or else this link
    aggregation_level: int  # the CCEs that a DCI needs; valid for the links of this occasion
    last_dynamic_slot: int  # the slot of its latest grant with a DCI
    free_harq_count: int
    explicit_mcs_nack_count: int  # NACKs of first transmissions whose MCS a scheduler set, since the start

    # The most urgent pending retransmission
    retx_re_count: int  # the resource elements that it needs, or 0 if there is none
    retx_min_re_count: int  # the fewest on which it may be sent
    retx_prbs: int  # those two in PRBs, at the length of the link's grant
    retx_min_prbs: int
    retx_flow_index: int  # the first flow with data in it
    retx_deadline_ms: float

    # CSI reports, and exponential moving averages over them
    in_coverage: Flag  # the latest report has a CQI above 0
    wideband_cqi: int  # of the latest report
    csi_report_count: int
    csi_measurement_slot: int  # the slot in which the latest report was measured
    mean_efficiency: float  # in 1 / EFFICIENCY_STEPS bits per resource element
    mean_sinr_db: float
    sinr_variance_db2: float  # the squared distance of an RBG's SINR from `mean_sinr_db`
    sinr_change_db2: float  # the squared change of an RBG's SINR from one report to the next


class FlowState(Record):
    """What the gNB knows of one flow: its SLA, its queue and its OLLA."""

    scenario_index: int  # its index in `scenario.flows`
    link_index: int
    slice_index: int  # into `scenario.slice_names`
    quota_index: int  # 0 for the slices that have no quota

    priority: int  # a lower value is served first
    latency_ms: float  # infinite without a deadline
    reliability: float  # the fraction of packets that must meet the deadline
    rate_mbps: float  # the guaranteed rate, or 0
    is_delay_critical: Flag  # it has a deadline, and a delay-critical 5QI or none
    is_over_contract: Flag  # it offers more traffic than its guaranteed rate
    is_full_buffer: Flag
    is_low_latency: Flag  # after waiting for a whole slot, it would have no time for two retransmissions
    repetitions: int

    queued_bits: int  # known and not yet granted, with headers; valid for the flows of this occasion
    listed_packet_count: int  # the valid length of its row of `GnbState.packets`
    is_sr_only: Flag  # only a scheduling request has arrived, so `queued_bits` is an estimate
    granted_bits: int  # since the start
    harq_dropped_bits: int  # granted bits that HARQ gave up, since the start
    overhead_bits: int  # granted bits that held headers or padding, less the data that filled other bits of a block
    retx_fraction: float  # its fraction of the link's most urgent pending retransmission

    target_bler: float
    olla_flow_index: int  # the link's first flow with its `target_bler` and `repetitions`, which holds their offset
    olla_offset_db: float


class QueuedPacket(Record):
    """A packet that waits for a grant. The last one listed for a flow also stands for all later ones."""

    end_bits: int  # the flow's queued bits up to the end of this packet
    arrival_ms: float


class QuotaLimits(Record):
    """The PRBs of one slice in one direction, as in the RRM policy ratios of TS 28.541."""

    dedicated_prbs: int  # reserved even while the slice has no data
    min_prbs: int  # reserved while the slice has data
    max_prbs: int


@state_tuple
class GnbState(NamedTuple):
    """The input of a slot scheduler."""

    config: RecordArray[CellConfig]  # one element
    occasion: RecordArray[SchedulingOccasion]  # one element
    tdd_slots: RecordMatrix[TddSlot]  # [slot of the TDD period, direction]
    times: RecordArray[TimeAllocation]  # those of the occasion table's period
    bwps: RecordArray[BandwidthPart]  # [numerology]
    rbg_sizes: np.ndarray  # [RBG], in the carrier's PRBs
    tables: LinkTables
    network: NetworkState
    links: RecordArray[LinkState]
    cqi: np.ndarray  # [link, LATEST_REPORT or PREVIOUS_REPORT, RBG]
    flows: RecordArray[FlowState]
    packets: RecordMatrix[QueuedPacket]  # [flow, MAX_LISTED_PACKETS], oldest first
    quotas: RecordMatrix[QuotaLimits]  # [direction, quota]
    active_flows: np.ndarray  # indices of the flows that have data and can be served at this occasion
    retx_links: np.ndarray  # indices of the links with a pending retransmission, most urgent first


@inline_kernel
def compute_age_steps(arrival_ms: float, step: int, step_ms: float) -> int:
    """Return a packet's age in slots or windows. It is 1 in the first one in which the packet can be sent.

    :param arrival_ms: The packet's arrival time.
    :param step: The index of the slot or window at which the age is taken.
    :param step_ms: The duration of a slot or window.
    """
    return step + 1 - math.ceil(arrival_ms / step_ms)


@inline_kernel
def get_bwp(gnb: GnbState) -> BandwidthPart:
    """Return the bandwidth part of the current scheduling occasion.

    :param gnb: The gNB's state.
    """
    return gnb.bwps[gnb.occasion[0].numerology]


@inline_kernel
def compute_age_slots(gnb: GnbState, arrival_ms: float) -> float:
    """Return a packet's age at the end of the current slot or, with mini-slots, of the current monitoring period.

    :param gnb: The gNB's state.
    :param arrival_ms: The packet's arrival time.
    :return: A whole number of those periods, in slots.
    """
    occasion = gnb.occasion[0]
    period_count = max(np.floor((occasion.start_ms - arrival_ms) / occasion.interval_ms), 0.0) + 1
    return period_count * occasion.interval_ms / gnb.config[0].slot_ms


@inline_kernel
def compute_slack_slots(gnb: GnbState, deadline_ms: float) -> float:
    """Return how long the shortest grant of this occasion could be postponed, and still be delivered by a deadline.

    :param gnb: The gNB's state.
    :param deadline_ms: An absolute time, which may be infinite.
    :return: A whole number of monitoring periods in slots, or infinity. It is negative if this occasion is too late.
    """
    occasion = gnb.occasion[0]
    period_count = np.floor((deadline_ms - occasion.delivery_ms) / occasion.interval_ms + _ROUNDING_SLOTS)
    return period_count * occasion.interval_ms / gnb.config[0].slot_ms


@inline_kernel
def has_deadline(flow: FlowState) -> bool:
    """Return whether a flow's packets are owed a deadline. Those of a flow that exceeds its contract are not.

    :param flow: The flow's state.
    """
    return flow.latency_ms < np.inf and not flow.is_over_contract


@inline_kernel
def compute_csi_correlation(link: LinkState) -> float:
    """Return the correlation between consecutive SINR reports of an RBG. Quantisation noise can make it negative.

    :param link: The link's state.
    """
    return 1 - link.sinr_change_db2 / (2 * link.sinr_variance_db2 + _MIN_VARIANCE_DB2)
