"""The transport block of a grant: its symbols, its MCS and size, and each flow's part of it."""

import math

import numpy as np

from sb3_nr._jit.arithmetic import ceil_div
from sb3_nr._jit.decorators import inline_kernel, kernel
from sb3_nr.mac.gnb_state import INVALID_INDEX, LATEST_REPORT, GnbState
from sb3_nr.mac.grant import HOPPING
from sb3_nr.mac.link_adaptation import EFFICIENCY_STEPS, get_offset_index
from sb3_nr.mac.pdcch import allocate_dci
from sb3_nr.mac.quotas import update_quotas
from sb3_nr.mac.resource_grid import SlotGrants

_MIN_SINR = 0.18  # linear: about that of MCS 0, without the gap to the Shannon limit


@inline_kernel
def select_time_allocation(gnb: GnbState, deadline_ms: float) -> int:
    """Return the occasion's longest time allocation that leaves time for one retransmission, or else its shortest.

    :param gnb: The gNB's state.
    :param deadline_ms: An absolute time, which may be infinite.
    :return: An index into `gnb.times`.
    """
    occasion = gnb.occasion[0]
    deadline_ticks = deadline_ms * gnb.config[0].ticks_per_ms - occasion.start_tick
    time_index = occasion.end_time_index - 1
    while time_index > occasion.first_time_index and gnb.times[time_index].retx_delivery_ticks > deadline_ticks:
        time_index -= 1
    return time_index


@inline_kernel
def set_time_allocation(gnb: GnbState, grants: SlotGrants, link_index: int, time_index: int) -> None:
    """Set the length of a link's grant, and the PRBs that its pending retransmission needs at that length.

    :param gnb: The gNB's state.
    :param grants: The grants so far.
    :param link_index: A link without PRBs.
    :param time_index: One of range(`first_time_index`, `end_time_index`) of the occasion.
    """
    link = gnb.links[link_index]
    grant = grants.links[link_index]
    grant.time_index = time_index
    grant.tdra_index = gnb.times[time_index].tdra_index
    if link.retx_re_count:
        link.retx_prbs = ceil_div(link.retx_re_count, gnb.times[time_index].re_per_prb)
        link.retx_min_prbs = ceil_div(link.retx_min_re_count, gnb.times[time_index].re_per_prb)


@inline_kernel
def compute_mcs_and_tbs(
    gnb: GnbState, grants: SlotGrants, link_index: int, prb_count: int, efficiency_sum: int
) -> tuple[int, int]:
    """Return the MCS and the transport block size in bits that a grant would have (TS 38.214 5.1.3).

    The MCS suits the mean spectral efficiency of the PRBs, unless the scheduler has set `explicit_mcs`.

    :param gnb: The gNB's state.
    :param grants: The grants so far.
    :param link_index: The link.
    :param prb_count: The PRBs of the grant, at least 1.
    :param efficiency_sum: The sum of `grants.efficiency` over those PRBs.
    """
    link = gnb.links[link_index]
    grant = grants.links[link_index]
    efficiency = np.int64(np.uint32(efficiency_sum) // np.uint32(prb_count))  # the fastest kind of integer division
    if prb_count > link.full_power_prbs:
        sinr = compute_shannon_sinr(int(efficiency)) * link.full_power_prbs / prb_count
        efficiency = np.int64(EFFICIENCY_STEPS * math.log2(1 + sinr))
    mcs = link.fixed_mcs
    if mcs == INVALID_INDEX:
        mcs = gnb.tables.mcs[link.profile_index, efficiency]
    if grant.explicit_mcs != INVALID_INDEX:
        # On an error-free link, an aggressive MCS would add capacity at no risk.
        mcs = min(mcs, grant.explicit_mcs) if grant.is_error_free else grant.explicit_mcs
    return mcs, gnb.tables.tbs_bits[link.profile_index, grant.tdra_index, mcs, prb_count]


@inline_kernel
def count_flow_bits(gnb: GnbState, grants: SlotGrants, flow_index: int, prb_count: int, tbs_bits: int) -> int:
    """Return the bits that a flow could have if its link's grant grew on its behalf.

    :param gnb: The gNB's state.
    :param grants: The grants so far.
    :param flow_index: The flow.
    :param prb_count: The PRBs of the larger grant.
    :param tbs_bits: The size of its transport block.
    """
    link_index = gnb.flows[flow_index].link_index
    grant = grants.links[link_index]
    flow_grant = grants.flows[flow_index]
    if gnb.links[link_index].has_mixed_quotas:
        return tbs_bits * (flow_grant.prb_count + prb_count - grant.prb_count) // prb_count
    return tbs_bits - (grant.allocated_bits - flow_grant.allocated_bits)


@inline_kernel
def estimate_required_prbs(gnb: GnbState, grants: SlotGrants, link_index: int, bit_count: int) -> int:
    """Estimate the PRBs that some bits need at a link's wideband efficiency and grant length, up to its `max_prbs`.

    :param gnb: The gNB's state.
    :param grants: The grants so far.
    :param link_index: A link of the occasion.
    :param bit_count: The bits.
    """
    grant = grants.links[link_index]
    re_count = gnb.times[grant.time_index].re_per_prb * grant.layers
    bits_per_prb = re_count * (grant.wideband_efficiency + 1) / EFFICIENCY_STEPS
    return math.ceil(min(bit_count / bits_per_prb, grant.max_prbs, gnb.occasion[0].prb_count))


@kernel
def set_spectral_efficiency(gnb: GnbState, grants: SlotGrants, link_index: int, offset_db: float) -> None:
    """Base a link's MCS on its latest CSI report plus an offset, and set the PRB limit that follows from it.

    :param gnb: The gNB's state.
    :param grants: The grants so far.
    :param link_index: The link.
    :param offset_db: Added to the SINR of each reported CQI. It replaces any earlier offset, including the OLLA's.
    """
    link = gnb.links[link_index]
    efficiency_by_cqi = gnb.tables.efficiency[link.profile_index, get_offset_index(offset_db)]
    max_efficiency = 0
    efficiency_sum = 0
    efficiencies = grants.efficiency[link_index]
    for rbg_index, cqi in enumerate(gnb.cqi[link_index, LATEST_REPORT]):
        efficiency = efficiency_by_cqi[cqi]
        efficiencies[rbg_index] = efficiency
        max_efficiency = max(max_efficiency, efficiency)
        efficiency_sum += efficiency
    grants.links[link_index].wideband_efficiency = int(efficiency_sum / len(gnb.rbg_sizes))
    grants.links[link_index].max_prbs = gnb.occasion[0].prb_count
    if link.full_power_prbs < gnb.occasion[0].prb_count:
        # The UE's power may be spread until the SINR per PRB falls to that of the lowest MCS.
        spreading_factor = max(compute_shannon_sinr(max_efficiency) / _MIN_SINR, 1.0)
        grants.links[link_index].max_prbs = max(int(link.full_power_prbs * spreading_factor), 1)


@inline_kernel
def apply_mcs_margin(gnb: GnbState, grants: SlotGrants, link_index: int, margin_db: float) -> None:
    """Make the MCS of a link's grant more conservative than the OLLA's, for all its flows at this occasion.

    The OLLA ignores the feedback on this grant, since it would otherwise cancel the margin. The call has no effect if
    the link already has PRBs, such as those of a configured grant, or a margin.

    :param gnb: The gNB's state.
    :param grants: The grants so far.
    :param link_index: A link with an active flow.
    :param margin_db: Subtracted from the SINR on which the MCS is based.
    """
    grant = grants.links[link_index]
    if grant.prb_count or grant.olla_flow_index == INVALID_INDEX:
        return
    set_spectral_efficiency(gnb, grants, link_index, gnb.flows[grant.olla_flow_index].olla_offset_db - margin_db)
    grant.olla_flow_index = INVALID_INDEX


@inline_kernel
def set_explicit_mcs(gnb: GnbState, grants: SlotGrants, flow_index: int, mcs: int) -> None:
    """Select the MCS of a flow's link at this occasion, in place of the OLLA, which then ignores the feedback.

    :param gnb: The gNB's state.
    :param grants: The grants so far.
    :param flow_index: A flow with available PRBs, so that a DCI can override its link's configured grant.
    :param mcs: The MCS index.
    """
    flow = gnb.flows[flow_index]
    grant = grants.links[flow.link_index]
    grant.explicit_mcs = mcs
    grant.olla_flow_index = INVALID_INDEX
    if grant.prb_count:
        allocate_dci(gnb, grants, flow.link_index, flow.quota_index)
        multiplex_flows(gnb, grants, flow.link_index, flow_index)


@kernel
def multiplex_flows(gnb: GnbState, grants: SlotGrants, link_index: int, scheduled_flow_index: int) -> None:
    """Recompute a link's MCS and transport block size, and each flow's part of the block (TS 38.321 5.4.3).

    The scheduled flow gains or loses bits first. The others keep their bits and get the spare ones, by priority. Flows
    under different quotas each keep to their own PRBs.

    :param gnb: The gNB's state.
    :param grants: The grants so far, in which the link has at least one PRB.
    :param link_index: The link.
    :param scheduled_flow_index: The flow on whose behalf the grant has changed.
    """
    link = gnb.links[link_index]
    grant = grants.links[link_index]
    efficiency_sum = 0
    for rbg_index in range(len(grants.rbgs)):
        efficiency_sum += grants.rbg_prbs[link_index, rbg_index] * grants.efficiency[link_index, rbg_index]
    grant.efficiency_sum = efficiency_sum // 2 if grant.allocation == HOPPING else efficiency_sum
    if not grant.is_configured:
        grant.mcs, grant.tbs_bits = compute_mcs_and_tbs(gnb, grants, link_index, grant.prb_count, grant.efficiency_sum)

    spare_bits = grant.tbs_bits
    for flow_index in range(link.first_flow_index, link.end_flow_index):
        flow_grant = grants.flows[flow_index]
        if link.has_mixed_quotas:
            proportional_bits = grant.tbs_bits * flow_grant.prb_count // grant.prb_count
            flow_grant.allocated_bits = min(gnb.flows[flow_index].queued_bits, proportional_bits)
        elif flow_index == scheduled_flow_index:
            flow_grant.allocated_bits = 0
        else:
            flow_grant.allocated_bits = min(flow_grant.allocated_bits, spare_bits)
        spare_bits -= flow_grant.allocated_bits
    if not link.has_mixed_quotas:
        spare_bits -= _add_spare_bits(gnb, grants, scheduled_flow_index, spare_bits)
        for flow_index in range(link.first_flow_index, link.end_flow_index):
            spare_bits -= _add_spare_bits(gnb, grants, flow_index, spare_bits)
    grant.allocated_bits = grant.tbs_bits - spare_bits

    for flow_index in range(link.first_flow_index, link.end_flow_index):
        update_hol_packet(gnb, grants, flow_index)
        if grants.flows[flow_index].pending_bits == 0:
            clear_backlog(gnb, grants, flow_index)
    update_quotas(grants)


@inline_kernel
def update_hol_packet(gnb: GnbState, grants: SlotGrants, flow_index: int) -> None:
    """Update a flow's `pending_bits`, and find the oldest packet that the transport block does not complete.

    :param gnb: The gNB's state.
    :param grants: The grants so far.
    :param flow_index: The flow.
    """
    flow_grant = grants.flows[flow_index]
    flow_grant.pending_bits = gnb.flows[flow_index].queued_bits - flow_grant.allocated_bits
    if flow_grant.pending_bits == 0:
        return
    for packet_index in range(gnb.flows[flow_index].listed_packet_count):
        packet = gnb.packets[flow_index, packet_index]
        if packet.end_bits > flow_grant.allocated_bits:
            flow_grant.hol_bits = packet.end_bits - flow_grant.allocated_bits
            flow_grant.hol_arrival_ms = packet.arrival_ms
            return


@inline_kernel
def clear_backlog(gnb: GnbState, grants: SlotGrants, flow_index: int) -> None:
    """Stop reserving its quota's minimum for a flow that can use no more PRBs.

    :param gnb: The gNB's state.
    :param grants: The grants so far.
    :param flow_index: The flow.
    """
    if grants.flows[flow_index].is_backlogged:
        grants.quotas[gnb.flows[flow_index].quota_index].backlogged_count -= 1
        grants.flows[flow_index].is_backlogged = False


@inline_kernel
def compute_shannon_sinr(efficiency: int) -> float:
    """Return the linear SINR at which the Shannon capacity is a spectral efficiency.

    :param efficiency: In 1 / EFFICIENCY_STEPS bits per resource element.
    """
    return math.expm1(efficiency * (math.log(2) / EFFICIENCY_STEPS))  # LLVM would evaluate a power on every path


@inline_kernel
def _add_spare_bits(gnb: GnbState, grants: SlotGrants, flow_index: int, spare_bits: int) -> int:
    """Give a flow as many of `spare_bits` as its queue fills, and return their number."""
    added_bits = min(gnb.flows[flow_index].queued_bits - grants.flows[flow_index].allocated_bits, spare_bits)
    grants.flows[flow_index].allocated_bits += added_bits
    return added_bits
