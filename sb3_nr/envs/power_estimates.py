"""What a gNB knows of its traffic and its links, from which NRPower-v0 controls and observes a cell.

Of the simulator's state it reads only the downlink queues, the buffer status reports and the counts of HARQ feedback.
"""

from sb3_nr._jit.decorators import inline_kernel, kernel
from sb3_nr.cell.configured_grants import map_sinr_to_efficiency
from sb3_nr.cell.state import SimState
from sb3_nr.envs.power_state import PowerState
from sb3_nr.mac.gnb_state import GnbState
from sb3_nr.mac.link_adaptation import EFFICIENCY_STEPS
from sb3_nr.nr.mcs import MAX_CQI
from sb3_nr.nr.tdd import DL

LOW_POWER_DB = -6.0  # the level of `LinkAverages.low_power_bits_per_ms`
MIN_COVERAGE_MARGIN_DB = 3.0  # a link with less is weak: a fade can take it out of coverage

_MIN_REACHABLE_COVERAGE = 0.2
_MAX_BLER = 0.75  # keeps a link's estimated rate above 0
# The guard time beside the HARQ round trips. An exposed link gets time for an RLC retransmission, up to a fraction of
# its delay budget, and a weak one gets time for a fade to end.
_RLC_GUARD_MS = 24.0
_MAX_RLC_GUARD_FRACTION = 0.25
_FADE_GUARD_FRACTION = 0.5

# The windows of the exponential moving averages. Up to this many samples, they are arithmetic means.
_SINR_WINDOW_SAMPLES = 8  # a sample is the latest report of a period
_COVERAGE_WINDOW_SAMPLES = 64
_BLER_WINDOW_BLOCKS = 50
_TRAFFIC_WINDOW_MS = 500


@kernel
def update_estimates(sim: SimState, gnb: GnbState, state: PowerState) -> None:
    """Add the period that has just ended to the averages of all links and flows.

    :param sim: The simulator's state.
    :param gnb: The gNB's state.
    :param state: The env's state.
    """
    for link_index, link in enumerate(gnb.links):
        estimate = state.links[link_index]
        ue_link = sim.links[link_index]
        nack_count = ue_link.nack_count - estimate.nack_count
        block_count = ue_link.ack_count - estimate.ack_count + nack_count
        estimate.bler += (nack_count - block_count * estimate.bler) / max(block_count, _BLER_WINDOW_BLOCKS)
        estimate.ack_count = ue_link.ack_count
        estimate.nack_count = ue_link.nack_count
        if link.csi_report_count == estimate.report_count:
            continue
        estimate.report_count = link.csi_report_count
        estimate.sample_count += 1
        weight = 1 / min(estimate.sample_count, _SINR_WINDOW_SAMPLES)
        sinr_db = gnb.tables.cqi_sinr_db[link.profile_index, link.wideband_cqi]
        if link.direction == DL:
            sinr_db -= state.cells[link.cell_index].power_db
        if estimate.sample_count > 1 and link.wideband_cqi == 0:  # the lowest and the highest CQI give only a bound
            sinr_db = min(sinr_db, estimate.sinr_db)
        elif estimate.sample_count > 1 and link.wideband_cqi == MAX_CQI:
            sinr_db = max(sinr_db, estimate.sinr_db)
        estimate.sinr_db += weight * (sinr_db - estimate.sinr_db)
        estimate.saturation += weight * ((link.wideband_cqi == MAX_CQI) - estimate.saturation)
        coverage_weight = 1 / min(estimate.sample_count, _COVERAGE_WINDOW_SAMPLES)
        estimate.coverage += coverage_weight * (link.in_coverage - estimate.coverage)
        low_sinr_db = estimate.sinr_db + LOW_POWER_DB if link.direction == DL else estimate.sinr_db
        re_per_ms = estimate.re_per_ms * (1 - min(estimate.bler, _MAX_BLER))
        estimate.bits_per_ms = re_per_ms * _estimate_bits_per_re(gnb, link_index, estimate.sinr_db)
        estimate.low_power_bits_per_ms = re_per_ms * _estimate_bits_per_re(gnb, link_index, low_sinr_db)

    clock = state.clock[0]
    slot_ms = gnb.config[0].slot_ms
    period_ms = clock.period_slots * slot_ms
    window_ms = max(min(clock.end_slot * slot_ms, _TRAFFIC_WINDOW_MS), period_ms)
    for flow_index, flow_estimate in enumerate(state.flows):
        known_bits = sim.queues.flows[flow_index].enqueued_bits
        if gnb.links[gnb.flows[flow_index].link_index].direction != DL:
            known_bits = max(sim.buffers[flow_index].reported_end_bits, sim.buffers[flow_index].granted_new_bits)
        new_bits = max(known_bits - flow_estimate.known_bits, 0)
        flow_estimate.known_bits += new_bits
        flow_estimate.bits_per_ms += (new_bits - period_ms * flow_estimate.bits_per_ms) / window_ms


@inline_kernel
def is_reachable(gnb: GnbState, state: PowerState, link_index: int) -> bool:
    """Return whether a link is in coverage, is so often enough to wait for it, or may be so at the nominal power.

    :param gnb: The gNB's state.
    :param state: The env's state.
    :param link_index: The link.
    """
    estimate = state.links[link_index]
    if gnb.links[link_index].in_coverage or estimate.sample_count == 0:
        return True
    return estimate.coverage >= _MIN_REACHABLE_COVERAGE or compute_coverage_margin_db(gnb, state, link_index) >= 0


@inline_kernel
def compute_coverage_margin_db(gnb: GnbState, state: PowerState, link_index: int) -> float:
    """Return by how much a link's average SINR at the nominal power exceeds that of CQI 1.

    :param gnb: The gNB's state.
    :param state: The env's state.
    :param link_index: A link that has had a report.
    """
    return state.links[link_index].sinr_db - gnb.tables.cqi_sinr_db[gnb.links[link_index].profile_index, 1]


@kernel
def compute_guard_ms(gnb: GnbState, state: PowerState, flow_index: int) -> float:
    """Return the time that a sleep must leave before a flow's deadline.

    :param gnb: The gNB's state.
    :param state: The env's state.
    :param flow_index: The flow.
    """
    link_index = gnb.flows[flow_index].link_index
    link = state.links[link_index]
    budget_ms = state.flows[flow_index].budget_ms
    is_weak = link.sample_count > 0 and compute_coverage_margin_db(gnb, state, link_index) < MIN_COVERAGE_MARGIN_DB
    if is_weak and is_reachable(gnb, state, link_index):
        return link.harq_guard_ms + _FADE_GUARD_FRACTION * budget_ms
    return link.harq_guard_ms + link.is_exposed * min(_RLC_GUARD_MS, _MAX_RLC_GUARD_FRACTION * budget_ms)


@kernel
def _estimate_bits_per_re(gnb: GnbState, link_index: int, sinr_db: float) -> float:
    link = gnb.links[link_index]
    sinr_db = min(sinr_db, gnb.tables.cqi_sinr_db[link.profile_index, MAX_CQI])
    return link.layers * map_sinr_to_efficiency(gnb, link, sinr_db) / EFFICIENCY_STEPS
