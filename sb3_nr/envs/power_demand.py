"""Each cell's backlog and load in NRPower-v0, and the sleeps and power levels that its deadlines allow.

An absence is a time in which a cell is not available. A service time is for the whole carrier.
"""

import math

from sb3_nr._jit.decorators import inline_kernel, kernel
from sb3_nr.cell.bsr import get_known_backlog
from sb3_nr.cell.state import EMPTY, WAITING_ACK, SimState
from sb3_nr.envs.power_estimates import LOW_POWER_DB, compute_coverage_margin_db, compute_guard_ms, is_reachable
from sb3_nr.envs.power_state import CellDemand, PowerState
from sb3_nr.mac.gnb_state import GnbState
from sb3_nr.nr.power import AWAKE
from sb3_nr.nr.tdd import DL, UL

MAX_TIME_MS = 1e4  # stands for an infinite slack or budget
# A scheduler does not serve in order of arrival, so the oldest packet waits for about this fraction of the backlog.
QUEUEING_FRACTION = 0.25

_MAX_LOAD = 0.7  # that a lower power may cause
_MAX_LOW_POWER_DELAY_MS = 3.0  # what a lower power may take of the guard time


@kernel
def measure_demand(sim: SimState, gnb: GnbState, state: PowerState, cell_index: int, direction: int) -> None:
    """Update an element of `state.demands`, and the guard times of its flows.

    :param sim: The simulator's state, between two slots.
    :param gnb: The gNB's state.
    :param state: The env's state.
    :param cell_index: The cell.
    :param direction: DL or UL.
    """
    slot_ms = gnb.config[0].slot_ms
    time_ms = sim.clock[0].step * slot_ms
    demand = state.demands[cell_index, direction]
    demand.slack_ms = MAX_TIME_MS
    demand.empty_slack_ms = MAX_TIME_MS
    demand.service_ms = 0.0
    demand.low_power_service_ms = 0.0
    demand.load = 0.0
    demand.low_power_load = 0.0
    demand.coverage_margin_db = math.inf
    flow_indices = state.first_flow_indices[direction]
    for flow_index in range(flow_indices[cell_index], flow_indices[cell_index + 1]):
        link_index = gnb.flows[flow_index].link_index
        link = state.links[link_index]
        flow = state.flows[flow_index]
        flow.guard_ms = compute_guard_ms(gnb, state, flow_index)
        demand.empty_slack_ms = min(demand.empty_slack_ms, flow.budget_ms - flow.guard_ms)
        deadline_ms = time_ms + flow.budget_ms  # of the data that the gNB does not know of
        if direction == UL:
            previous_sr_slot = sim.links[link_index].next_sr_slot - sim.config[0].sr_period_slots
            deadline_ms = previous_sr_slot * slot_ms + flow.budget_ms
        if is_reachable(gnb, state, link_index):
            bit_count, arrival_ms = get_ungranted_data(sim, gnb, flow_index)
            if link.sample_count:
                demand.service_ms += bit_count / link.bits_per_ms
                demand.low_power_service_ms += bit_count / link.low_power_bits_per_ms
                demand.load += flow.bits_per_ms / link.bits_per_ms
                demand.low_power_load += flow.bits_per_ms / link.low_power_bits_per_ms
                margin_db = compute_coverage_margin_db(gnb, state, link_index)
                demand.coverage_margin_db = min(demand.coverage_margin_db, margin_db)
                arrival_ms -= _estimate_head_service_ms(sim, gnb, state, flow_index, bit_count)
            deadline_ms = min(deadline_ms, arrival_ms + flow.budget_ms)
            is_bsr_expected = direction == UL and sim.buffers[flow_index].sr_pending != 0
            for harq in sim.harq_processes[link_index]:
                if harq.state != EMPTY:
                    deadline_ms = min(deadline_ms, harq.deadline_ms)
                    is_bsr_expected |= direction == UL
            # A request after a sleep does not say how old its data is, so the cell must stay awake for the report.
            if is_bsr_expected and sim.sleeps[cell_index].state == AWAKE:
                deadline_ms = min(deadline_ms, time_ms + flow.guard_ms)
        demand.slack_ms = max(min(demand.slack_ms, deadline_ms - flow.guard_ms - time_ms), -MAX_TIME_MS)


@inline_kernel
def _estimate_head_service_ms(
    sim: SimState, gnb: GnbState, state: PowerState, flow_index: int, bit_count: int
) -> float:
    """Return the time for a flow's oldest packet or, in the uplink, for its `bit_count` at the UE's power limit."""
    link_index = gnb.flows[flow_index].link_index
    link = gnb.links[link_index]
    bits_per_ms = state.links[link_index].bits_per_ms
    if link.direction == UL:
        band_fraction = max(link.full_power_prbs, 1.0) / gnb.network.link_band_prbs[link_index].sum()
        return bit_count / (bits_per_ms * min(band_fraction, 1.0))
    queue = sim.queues.flows[flow_index]
    return sim.queues.packets[queue.head_index].bits / bits_per_ms if queue.head_index < queue.tail_index else 0.0


@kernel
def get_ungranted_data(sim: SimState, gnb: GnbState, flow_index: int) -> tuple[int, float]:
    """Return `get_known_backlog`, with the arrival time of data that HARQ has given up and RLC will retransmit.

    :param sim: The simulator's state, between two slots.
    :param gnb: The gNB's state.
    :param flow_index: The flow.
    """
    bit_count, arrival_ms = get_known_backlog(sim, gnb, flow_index)
    if sim.buffers[flow_index].lost_range_count == 0:
        return bit_count, arrival_ms
    for harq in sim.harq_processes[gnb.flows[flow_index].link_index]:
        if harq.state == WAITING_ACK and harq.tx_count > gnb.config[0].max_retransmissions:
            return bit_count, arrival_ms  # the gNB may not know of the loss yet
    return bit_count, min(arrival_ms, sim.lost_ranges[flow_index, 0].arrival_ms)


@kernel
def compute_max_absence_ms(
    state: PowerState, cell_index: int, power_db: float, band_fraction: float, has_backlog: bool
) -> float:
    """Return the longest absence after which a cell still delivers its data in time.

    :param state: The env's state.
    :param cell_index: The cell.
    :param power_db: The downlink's power level after the absence.
    :param band_fraction: The fraction of the carrier that the downlink then uses.
    :param has_backlog: Whether the absence starts now, or else when the backlog has been delivered.
    """
    max_absence_ms = math.inf
    for direction, demand in enumerate(state.demands[cell_index]):
        service_ms = demand.service_ms
        load = demand.load
        if direction == DL:
            service_ms, load = _scale_demand(demand, power_db, band_fraction)
        slack_ms = demand.slack_ms - QUEUEING_FRACTION * service_ms if has_backlog else demand.empty_slack_ms
        max_absence_ms = min(max_absence_ms, slack_ms / (1 + QUEUEING_FRACTION * load))
    return max_absence_ms


@kernel
def has_enough_capacity(downlink: CellDemand, power_db: float, band_fraction: float, wake_ms: float) -> bool:
    """Return whether a downlink carries its load and its backlog at a power level. The nominal one always counts.

    :param downlink: The cell's demand.
    :param power_db: The power level.
    :param band_fraction: The fraction of the carrier that it uses.
    :param wake_ms: The time until the cell is available.
    """
    if power_db == 0 and band_fraction == 1:
        return True
    service_ms, load = _scale_demand(downlink, power_db, band_fraction)
    return load <= _MAX_LOAD and wake_ms + QUEUEING_FRACTION * service_ms <= downlink.slack_ms + _MAX_LOW_POWER_DELAY_MS


@inline_kernel
def _scale_demand(demand: CellDemand, power_db: float, band_fraction: float) -> tuple[float, float]:
    """Return the service time and the load at a power level. Each grows by a constant factor per dB."""
    exponent = power_db / LOW_POWER_DB
    service_ms = demand.service_ms
    load = demand.load
    if service_ms:
        service_ms *= (demand.low_power_service_ms / service_ms) ** exponent
    if load:
        load *= (demand.low_power_load / load) ** exponent
    return service_ms / band_fraction, load / band_fraction
