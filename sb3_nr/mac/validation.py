"""Checks the grants of a scheduling occasion before they are committed.

Grants made with `sb3_nr.mac.allocator` are always valid. This module recounts them from the record of each grant, so
that it also catches a scheduler that writes to the `SlotGrants` directly.
"""

import numpy as np

from sb3_nr._jit.decorators import inline_kernel, kernel
from sb3_nr._utils.errors import InputError
from sb3_nr.mac.gnb_state import INVALID_INDEX, GnbState, get_bwp
from sb3_nr.mac.grant import (
    ALLOCATION_NAMES,
    HOPPING,
    INTERLEAVED,
    TYPE0,
    TYPE1,
    Grant,
    count_prb_runs,
    get_prb_run,
    is_within_bwp,
)
from sb3_nr.mac.pdcch import count_dci_prbs, is_scheduled_in_slot
from sb3_nr.mac.quotas import update_quotas
from sb3_nr.mac.resource_grid import BLOCKED, UNAVAILABLE, SlotGrants, get_run_hops
from sb3_nr.nr import MAX_PRBS
from sb3_nr.nr.tdd import DIRECTIONS, DL, UL

# The violations that `validate_grants` reports. These concern the occasion as a whole:
VALID = 0
_TOO_MANY_UES = 1
_TOO_MANY_CCES = 2
_NO_PRBS_FOR_DCIS = 3
_QUOTA_VIOLATED = 4
# These concern one link:
_LINK_NOT_LISTED = 5
_INVALID_ALLOCATION = 6
_PRBS_IN_USE = 7
_INVALID_SYMBOLS = 8
_INVALID_DCI = 9
_INVALID_RETX_PRBS = 10
_PRB_SUM_MISMATCH = 11
_INVALID_MCS = 12
_BIT_SUM_MISMATCH = 13
_TBS_EXCEEDED = 14

_ALLOCATION_FIELDS = ("first_prb", "prb_count", "rbg_mask", "hop_offset_prbs", "tdra_index")


class GrantError(InputError):
    """A scheduler has made grants that violate a constraint."""


@kernel
def validate_grants(gnb: GnbState, grants: SlotGrants) -> tuple[int, int]:
    """Find the first constraint that the grants violate. It also recomputes the PRBs' and the quotas' usage.

    :param gnb: The gNB's state.
    :param grants: The scheduler's grants.
    :return: VALID or the violation, and the index of the link concerned, or else INVALID_INDEX.
    """
    occasion = gnb.occasion[0]
    totals = grants.totals[0]
    prb_usage = grants.prb_usage
    for prb in range(len(prb_usage)):
        prb_usage[prb] &= UNAVAILABLE
    for usage in grants.quotas:
        usage.used_prbs = usage.booked_prbs

    cce_count = 0
    ue_count = 0
    for link_index in grants.granted_links[: totals.link_count]:
        violation = _validate_resources(gnb, grants, link_index)
        if violation == VALID:
            violation = _validate_transport_block(gnb, grants, link_index)
        if violation != VALID:
            return violation, link_index
        cce_count += grants.links[link_index].aggregation_level
        if grants.links[link_index].aggregation_level and not is_scheduled_in_slot(gnb, gnb.links[link_index]):
            ue_count += 1

    totals.free_prbs = occasion.prb_count - len(prb_usage)
    for prb in range(len(prb_usage)):
        totals.free_prbs += prb_usage[prb] == 0
    if ue_count > occasion.max_ue_count:
        return _TOO_MANY_UES, INVALID_INDEX
    if cce_count > occasion.cce_count:
        return _TOO_MANY_CCES, INVALID_INDEX
    if occasion.do_dcis_take_prbs and count_dci_prbs(gnb, cce_count) > totals.free_prbs:
        return _NO_PRBS_FOR_DCIS, INVALID_INDEX
    if not update_quotas(grants):
        return _QUOTA_VIOLATED, INVALID_INDEX
    return VALID, INVALID_INDEX


@kernel
def _validate_resources(gnb: GnbState, grants: SlotGrants, link_index: int) -> int:
    """Check a grant's DCI, symbols and PRBs, and mark those PRBs as used."""
    occasion = gnb.occasion[0]
    bwp = get_bwp(gnb)
    link = gnb.links[link_index]
    grant = grants.links[link_index]
    if link.listed_occasion != occasion.sequence_number:
        return _LINK_NOT_LISTED
    if grant.aggregation_level != link.aggregation_level and (grant.aggregation_level or not grant.is_configured):
        return _INVALID_DCI
    if not occasion.first_time_index <= grant.time_index < occasion.end_time_index:
        return _INVALID_SYMBOLS
    if grant.tdra_index != gnb.times[grant.time_index].tdra_index or not _is_legal_allocation(gnb, grants, grant):
        return _INVALID_ALLOCATION

    conflicts = 0
    prb_count = 0
    for run_index in range(count_prb_runs(bwp, grant)):
        first_prb, end_prb = get_prb_run(bwp, grant, run_index)
        hops = get_run_hops(grant.allocation, run_index)
        for prb in range(first_prb, end_prb):
            conflicts |= grants.prb_usage[prb] & (BLOCKED | hops)
            grants.prb_usage[prb] |= hops
        prb_count += end_prb - first_prb
    if grant.allocation == TYPE0 and prb_count != grant.prb_count:
        return _INVALID_ALLOCATION
    return _PRBS_IN_USE if conflicts else VALID


@inline_kernel
def _is_legal_allocation(gnb: GnbState, grants: SlotGrants, grant: Grant) -> bool:
    occasion = gnb.occasion[0]
    bwp = get_bwp(gnb)
    if not 1 <= grant.prb_count <= MAX_PRBS:
        return False
    if grant.allocation == TYPE0:
        return occasion.allows_type0 != 0
    if grant.allocation == HOPPING:
        has_common_hop = grant.time_index == grants.totals[0].hop_time_index
        is_legal = occasion.direction == UL and abs(grant.hop_offset_prbs) == bwp.hop_offset_prbs and has_common_hop
    else:
        is_legal_type = grant.allocation == TYPE1 or (grant.allocation == INTERLEAVED and occasion.direction == DL)
        is_legal = is_legal_type and grant.hop_offset_prbs == 0
    return is_legal and is_within_bwp(bwp, grant.allocation, grant.first_prb, grant.prb_count, grant.hop_offset_prbs)


@kernel
def _validate_transport_block(gnb: GnbState, grants: SlotGrants, link_index: int) -> int:
    """Check a grant's size and its flows' parts, and charge its PRBs to their quotas."""
    link = gnb.links[link_index]
    grant = grants.links[link_index]
    re_count = grant.prb_count * gnb.times[grant.time_index].re_per_prb
    if grant.is_retx and not (link.retx_re_count and re_count >= link.retx_min_re_count):
        return _INVALID_RETX_PRBS

    flow_prb_sum = 0.0
    flow_bit_sum = 0
    for flow_index in range(link.first_flow_index, link.end_flow_index):
        flow = gnb.flows[flow_index]
        flow_prbs = grant.prb_count * flow.retx_fraction if grant.is_retx else grants.flows[flow_index].prb_count
        grants.quotas[flow.quota_index].used_prbs += flow_prbs
        flow_prb_sum += flow_prbs
        flow_bit_sum += grants.flows[flow_index].allocated_bits
    if grant.prb_count != round(flow_prb_sum):
        return _PRB_SUM_MISMATCH
    if grant.is_retx:  # it keeps the MCS and the data of its HARQ process
        return VALID

    tbs_table = gnb.tables.tbs_bits[grant.profile_index, grant.tdra_index]
    if not 0 <= grant.mcs < len(tbs_table):
        return _INVALID_MCS
    if not 0 < flow_bit_sum == grant.allocated_bits:
        return _BIT_SUM_MISMATCH
    return _TBS_EXCEEDED if grant.allocated_bits > tbs_table[grant.mcs, grant.prb_count] else VALID


def describe_invalid_grants(gnb: GnbState, grants: SlotGrants) -> str:
    """Return an error message that names the slot, the UEs and the values of the first violation.

    :param gnb: The gNB's state.
    :param grants: Grants that `validate_grants` has rejected.
    """
    violation, index = validate_grants(gnb, grants)
    occasion = gnb.occasion[0]
    link_count = grants.totals[0]["link_count"]
    link_indices = grants.granted_links[:link_count]
    cce_count = grants.links["aggregation_level"][link_indices].sum()
    if violation == _TOO_MANY_UES:
        details = f"the slot has more UEs with a DCI than max_ues_per_slot={gnb.config[0]['max_ues_per_slot']}"
    elif violation == _TOO_MANY_CCES:
        details = f"their DCIs take {cce_count} CCEs, but the monitoring occasion has {occasion['cce_count']} left"
    elif violation == _NO_PRBS_FOR_DCIS:
        details = f"free_prbs={grants.totals[0]['free_prbs']} cannot hold the {cce_count} CCEs of DCIs inside a slot"
    elif violation == _QUOTA_VIOLATED:
        details = _describe_quotas(grants)
    else:
        link_indices = np.array([index])
        details = _describe_link_violation(gnb, grants, violation, index)

    ue_indices = gnb.links["ue_index"][link_indices].tolist()
    subject = f"grant for UE {ue_indices[0]}" if len(ue_indices) == 1 else f"grants for UEs {ue_indices}"
    return (
        f"invalid {subject} in slot {occasion['pxsch_slot']} "
        f"(cell {occasion['cell_index']}, {DIRECTIONS[occasion['direction']]}link): {details}"
    )


def _describe_link_violation(gnb: GnbState, grants: SlotGrants, violation: int, link_index: int) -> str:
    link = gnb.links[link_index]
    grant = grants.links[link_index]
    flow_grants = grants.flows[link["first_flow_index"] : link["end_flow_index"]]
    occasion = gnb.occasion[0]
    prb_count = grant["prb_count"]
    allocated_bits = grant["allocated_bits"]
    mcs = grant["mcs"]
    if violation == _LINK_NOT_LISTED:
        return (
            f"link_index={link_index} (cell {link['cell_index']}, {DIRECTIONS[link['direction']]}link, numerology "
            f"{link['numerology']}) has neither an active flow nor a retransmission at this occasion"
        )
    if violation in (_INVALID_ALLOCATION, _PRBS_IN_USE):
        allocation = dict(enumerate(ALLOCATION_NAMES)).get(grant["allocation"], grant["allocation"])
        fields = ", ".join(f"{name}={grant[name]}" for name in _ALLOCATION_FIELDS)
        reason = "overlaps another grant or a guard band" if violation == _PRBS_IN_USE else "cannot be signalled"
        return f"allocation={allocation} with {fields} {reason} in a carrier of {occasion['prb_count']} PRBs"
    if violation == _INVALID_SYMBOLS:
        return (
            f"time_index={grant['time_index']} is not one of the occasion's, "
            f"{occasion['first_time_index']} to {occasion['end_time_index'] - 1}"
        )
    if violation == _INVALID_DCI:
        return f"aggregation_level={grant['aggregation_level']}, but the UE's DCI needs {link['aggregation_level']}"
    if violation == _INVALID_RETX_PRBS:
        if link["retx_re_count"] == 0:
            return f"is_retx is set with prb_count={prb_count}, but no retransmission is pending"
        return f"prb_count={prb_count} of a retransmission is below retx_min_prbs={link['retx_min_prbs']}"
    if violation == _PRB_SUM_MISMATCH:
        return f"prb_count={prb_count} must equal the sum of its flows' prb_count={flow_grants['prb_count'].tolist()}"
    if violation == _INVALID_MCS:
        return f"mcs={mcs} is not in mcs_table={link['mcs_table']}"
    if violation == _BIT_SUM_MISMATCH:
        return (
            f"allocated_bits={allocated_bits} must be above 0 and equal the sum of its flows' "
            f"allocated_bits={flow_grants['allocated_bits'].tolist()}"
        )
    tbs_bits = gnb.tables.tbs_bits[grant["profile_index"], grant["tdra_index"], mcs, prb_count]
    return f"allocated_bits={allocated_bits} exceeds tbs_bits={tbs_bits} (mcs={mcs}, prb_count={prb_count})"


def _describe_quotas(grants: SlotGrants) -> str:
    descriptions = [
        f"quota {quota_index}: used_prbs={usage['used_prbs']:g}, max_prbs={usage['max_prbs']}, "
        f"min_prbs={usage['min_prbs']}, dedicated_prbs={usage['dedicated_prbs']}"
        for quota_index, usage in enumerate(grants.quotas)
    ]
    return (
        f"a quota's max_prbs is exceeded, or free_prbs={grants.totals[0]['free_prbs']} is less than the quotas reserve "
        f"({'; '.join(descriptions)})"
    )
