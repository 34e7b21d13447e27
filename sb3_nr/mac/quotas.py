"""Slice quotas: the PRBs and UE grants that each slice may still take at a scheduling occasion.

A slice's dedicated PRBs are always reserved, and the rest of its minimum while it has data (the RRM policy ratios of
TS 28.541). UE grants are reserved too: otherwise a full PDCCH could deny a slice its minimum in a crowded cell.
"""

from sb3_nr._jit.arithmetic import ceil_div
from sb3_nr._jit.decorators import inline_kernel, kernel
from sb3_nr.mac.gnb_state import GnbState
from sb3_nr.mac.resource_grid import QuotaUsage, SlotGrants

ROUNDING_PRBS = 1e-6  # the tolerance for sums of `QuotaUsage.used_prbs`, which holds fractions


@inline_kernel
def reset_quotas(gnb: GnbState, grants: SlotGrants) -> None:
    """Convert the limits to PRBs of the occasion's numerology, and clear the usage.

    :param gnb: The gNB's state.
    :param grants: The grants, in which no link has PRBs.
    """
    occasion = gnb.occasion[0]
    scale = occasion.prb_count / gnb.config[0].prb_count
    if gnb.config[0].has_power_pattern and len(grants.quotas) > 1:  # a quota is a ratio of the cell's own band
        for rbg_index, is_in_band in enumerate(gnb.network.cell_bands[occasion.cell_index]):
            if not is_in_band:
                scale -= gnb.rbg_sizes[rbg_index] / gnb.config[0].prb_count
    for quota_index, usage in enumerate(grants.quotas):
        limits = gnb.quotas[occasion.direction, quota_index]
        usage.dedicated_prbs = int(scale * limits.dedicated_prbs + ROUNDING_PRBS)
        usage.min_prbs = int(scale * limits.min_prbs + ROUNDING_PRBS)
        usage.max_prbs = int(scale * limits.max_prbs + ROUNDING_PRBS)
        usage.booked_prbs = 0.0
        usage.used_prbs = 0.0
        usage.backlogged_count = 0
        usage.link_count = 0


@kernel
def accept_unmet_quotas(grants: SlotGrants) -> None:
    """Update the quotas after PRBs were blocked. Reservations that no longer fit are not a grant error.

    :param grants: The grants, before the scheduler has made any.
    """
    totals = grants.totals[0]
    totals.unmet_quota_prbs = max(_sum_reserved_prbs(grants) - totals.free_prbs, 0.0)
    update_quotas(grants)


@kernel
def update_quotas(grants: SlotGrants) -> bool:
    """Recompute `available_prbs` and `can_add_link` of every quota, and `remaining_grants`.

    :param grants: The grants so far.
    :return: Whether the grants exceed no maximum and leave all reserved PRBs free.
    """
    totals = grants.totals[0]
    remaining_ue_grants = min(totals.free_ue_grants, ceil_div(totals.free_cces, totals.mean_aggregation_level))
    totals.remaining_grants = remaining_ue_grants
    reserved_prbs = 0.0
    reserved_ue_grants = 0
    unserved_quota_count = 0
    is_within_maxima = True
    for usage in grants.quotas:
        reserved_prbs += _get_reserved_prbs(usage)
        reserved_ue_grants += _get_reserved_ue_grants(usage)
        if _get_reserved_ue_grants(usage) > 0 and usage.link_count == 0:
            unserved_quota_count += 1
        is_within_maxima &= usage.used_prbs <= max(usage.max_prbs, usage.booked_prbs) + ROUNDING_PRBS

    for usage in grants.quotas:
        unreserved_prbs = totals.free_prbs - reserved_prbs + _get_reserved_prbs(usage)
        usage.unreserved_prbs = max(int(unreserved_prbs + ROUNDING_PRBS), 0)
        usage.available_prbs = max(min(int(usage.max_prbs - usage.used_prbs + ROUNDING_PRBS), usage.unreserved_prbs), 0)
        if _get_reserved_ue_grants(usage) == 0:
            usage.can_add_link = remaining_ue_grants > reserved_ue_grants
        elif usage.link_count:
            # Every slice below its minimum gets a first UE before this one gets another.
            usage.can_add_link = remaining_ue_grants > unserved_quota_count
        else:
            usage.can_add_link = remaining_ue_grants > 0
    return is_within_maxima and reserved_prbs <= totals.free_prbs + totals.unmet_quota_prbs + ROUNDING_PRBS


@inline_kernel
def count_consumable_prbs(grants: SlotGrants, quota_index: int, added_prbs: int) -> int:
    """Return the free PRBs that are not reserved once a slice has been charged for `added_prbs` more.

    A hopping grant uses up more PRBs than its slice is charged for, so it must also spare the slice's own reservation.

    :param grants: The grants so far.
    :param quota_index: The slice's quota.
    :param added_prbs: The growth of the grant.
    """
    totals = grants.totals[0]
    reserved_prbs = _sum_reserved_prbs(grants) - min(_get_reserved_prbs(grants.quotas[quota_index]), float(added_prbs))
    return int(totals.free_prbs + totals.unmet_quota_prbs - reserved_prbs + ROUNDING_PRBS)


@inline_kernel
def get_missing_min_prbs(usage: QuotaUsage) -> int:
    """Return the whole PRBs that a slice lacks of its minimum, or 0 if it has no data.

    :param usage: The slice's quota at this occasion.
    """
    if usage.backlogged_count == 0:
        return 0
    return max(int(usage.min_prbs - usage.used_prbs + ROUNDING_PRBS), 0)


@inline_kernel
def _sum_reserved_prbs(grants: SlotGrants) -> float:
    reserved_prbs = 0.0
    for usage in grants.quotas:
        reserved_prbs += _get_reserved_prbs(usage)
    return reserved_prbs


@inline_kernel
def _get_reserved_prbs(usage: QuotaUsage) -> float:
    guaranteed_prbs = usage.min_prbs if usage.backlogged_count else usage.dedicated_prbs
    return max(guaranteed_prbs - usage.used_prbs, 0.0)


@inline_kernel
def _get_reserved_ue_grants(usage: QuotaUsage) -> int:
    return min(usage.backlogged_count, get_missing_min_prbs(usage))
