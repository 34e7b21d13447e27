"""Divides a carrier between numerologies, whose grants are made at different times.

Otherwise the numerology that decides first would take the whole carrier, and a long slot would block the short ones
that follow. So each numerology keeps a zone of PRBs that the others leave free. The zones follow the demand from one
occasion to the next, and PRBs in no zone go to whichever numerology takes them first.
"""

import math
from typing import Annotated

import numpy as np

from sb3_nr._jit.arithmetic import ceil_div
from sb3_nr._jit.decorators import kernel
from sb3_nr._jit.records import Record, RecordArray
from sb3_nr.mac.gnb_state import BITS_PER_MS_PER_MBPS, FlowState, GnbState, has_deadline
from sb3_nr.mac.resource_grid import RESERVED, SlotGrants, block_frequencies
from sb3_nr.mac.transport_block import estimate_required_prbs

# Demand is served tier by tier.
_LOW_LATENCY = 0  # it cannot wait for the next long slot, so its recent peak stays reserved
_GUARANTEED = 1  # other deadlines, guaranteed rates and minimum quotas
_BEST_EFFORT = 2
_TIER_COUNT = 3

_PEAK_WINDOW_MS = 200.0  # the time constant with which that peak decays
_MAX_PEAK_FRACTION = 0.5  # of the carrier, which a past burst may keep empty
_LOW_LATENCY_DEMAND_FACTOR = 1.5  # for a conservative MCS and for retransmissions
_GBR_DEMAND_FACTOR = 1.5  # for catching up, and for the slots of the other direction
_MIN_PEAK_UNITS = 0.5  # a peak that has decayed to this reserves nothing


class NumerologyDemand(Record):
    """What one numerology needs in one direction, in frequency units of 180 kHz."""

    units: Annotated[np.ndarray, (np.float64, _TIER_COUNT)]  # by tier
    link_count: int  # its waiting links, which weight its part of a tier that does not fit
    update_ms: float
    zone_units: float
    missing_units: float  # of the tier that is being divided


@kernel
def update_demand(gnb: GnbState, grants: SlotGrants, demands: RecordArray[NumerologyDemand]) -> None:
    """Record the demand of the current occasion's numerology.

    :param gnb: The gNB's state, with the occasion's active flows and retransmissions.
    :param grants: The empty grants of the occasion.
    :param demands: Those of the occasion's direction, by numerology.
    """
    occasion = gnb.occasion[0]
    demand = demands[occasion.numerology]
    low_latency_prbs = 0.0
    guaranteed_prbs = 0.0
    total_prbs = 0.0
    for flow_index in gnb.active_flows[: occasion.active_flow_count]:
        flow = gnb.flows[flow_index]
        prb_count = estimate_required_prbs(gnb, grants, flow.link_index, flow.queued_bits)
        total_prbs += prb_count
        if flow.is_low_latency:
            low_latency_prbs += max(prb_count, _estimate_prbs_at_last_mcs(gnb, grants, flow))
        elif has_deadline(flow):
            guaranteed_prbs += prb_count
        elif flow.rate_mbps:
            gbr_bits = int(_GBR_DEMAND_FACTOR * BITS_PER_MS_PER_MBPS * flow.rate_mbps * 2.0**-occasion.numerology)
            guaranteed_prbs += min(estimate_required_prbs(gnb, grants, flow.link_index, gbr_bits), prb_count)
    for link_index in gnb.retx_links[: occasion.retx_link_count]:
        link = gnb.links[link_index]
        total_prbs += link.retx_prbs
        if gnb.flows[link.retx_flow_index].is_low_latency:
            low_latency_prbs += link.retx_prbs
        else:
            guaranteed_prbs += link.retx_prbs
    min_quota_prbs = 0
    for usage in grants.quotas:
        if usage.backlogged_count:
            min_quota_prbs += usage.min_prbs
    guaranteed_prbs = max(guaranteed_prbs, min(min_quota_prbs, total_prbs) - low_latency_prbs)

    prb_units = 1 << occasion.numerology
    peak_units = demand.units[_LOW_LATENCY] * math.exp((demand.update_ms - occasion.start_ms) / _PEAK_WINDOW_MS)
    peak_units = min(peak_units, _MAX_PEAK_FRACTION * occasion.prb_count * prb_units)
    peak_units = max(peak_units, _LOW_LATENCY_DEMAND_FACTOR * low_latency_prbs * prb_units)
    demand.units[_LOW_LATENCY] = peak_units if peak_units > _MIN_PEAK_UNITS else 0.0
    demand.units[_GUARANTEED] = guaranteed_prbs * prb_units
    demand.units[_BEST_EFFORT] = max(total_prbs - low_latency_prbs - guaranteed_prbs, 0.0) * prb_units
    demand.link_count = max(occasion.active_flow_count + occasion.retx_link_count, 1)
    demand.update_ms = occasion.start_ms


@kernel
def reserve_other_zones(gnb: GnbState, grants: SlotGrants, demands: RecordArray[NumerologyDemand]) -> None:
    """Mark the zones of the other numerologies as reserved. `recount_free_prbs` must follow.

    The zones lie from the widest spacing up, and the narrowest ends at the carrier's upper edge, since its PRBs reach
    furthest.

    :param gnb: The gNB's state.
    :param grants: The grants so far.
    :param demands: Those of the occasion's direction, by numerology.
    """
    zone_count = 0
    min_numerology = len(demands)
    max_numerology = 0
    for numerology, demand in enumerate(demands):
        demand.zone_units = 0.0
        if demand.units[_LOW_LATENCY] + demand.units[_GUARANTEED] + demand.units[_BEST_EFFORT] > 0:
            zone_count += 1
            min_numerology = min(min_numerology, numerology)
            max_numerology = numerology
    if zone_count == 0:
        return
    # Each border takes a guard band, and up to one wide PRB by rounding.
    guard_units = gnb.config[0].guard_prbs << max_numerology
    carrier_units = gnb.bwps[min_numerology].prb_count << min_numerology
    free_units = float(carrier_units - (zone_count - 1) * (guard_units + (1 << max_numerology)))
    for tier in range(_TIER_COUNT):
        free_units = _divide_tier(demands, tier, free_units)

    first_unit = 0
    for numerology in range(max_numerology, min_numerology - 1, -1):
        prb_count = math.ceil(demands[numerology].zone_units / (1 << numerology))
        if prb_count == 0:
            continue
        bwp_prbs = gnb.bwps[numerology].prb_count
        first_prb = ceil_div(first_unit, 1 << numerology)
        end_prb = min(first_prb + prb_count, bwp_prbs)
        if numerology == min_numerology < max_numerology:
            first_prb = max(bwp_prbs - prb_count, first_prb)
            end_prb = bwp_prbs
        if numerology != gnb.occasion[0].numerology:
            block_frequencies(gnb, grants, numerology, first_prb, end_prb, RESERVED)
        first_unit = (end_prb << numerology) + guard_units


@kernel
def _estimate_prbs_at_last_mcs(gnb: GnbState, grants: SlotGrants, flow: FlowState) -> float:
    """A scheduler that sets the MCS may need far more PRBs than the OLLA would. Before any grant, the result is 0."""
    if flow.granted_bits == 0:
        return 0.0
    grant = grants.links[flow.link_index]
    prb_count = gnb.occasion[0].prb_count
    carrier_bits = gnb.tables.tbs_bits[grant.profile_index, grant.tdra_index, grant.mcs, prb_count]
    return prb_count * min(flow.queued_bits / carrier_bits, 1.0)


@kernel
def _divide_tier(demands: RecordArray[NumerologyDemand], tier: int, free_units: float) -> float:
    """Add to each zone its weighted max-min fair part of one tier, and return the units that are left."""
    for demand in demands:
        demand.missing_units = demand.units[tier]
    for _ in range(len(demands)):  # each round satisfies a numerology, or uses up the units
        total_weight = 0
        for demand in demands:
            if demand.missing_units > 0:
                total_weight += demand.link_count
        units_per_link = max(free_units, 0.0) / max(total_weight, 1)
        for demand in demands:
            added_units = min(demand.missing_units, units_per_link * demand.link_count)
            demand.zone_units += added_units
            demand.missing_units -= added_units
            free_units -= added_units
    return free_units
