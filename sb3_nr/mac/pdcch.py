"""The PDCCH as a budget: each dynamic grant needs a DCI, which takes CCEs and counts against `max_ues_per_slot`.

At the start of a slot, the CORESET has symbols of its own. Inside a slot, a DCI takes PRBs that data could have had.
"""

from sb3_nr._jit.arithmetic import ceil_div
from sb3_nr._jit.decorators import inline_kernel
from sb3_nr.mac.gnb_state import GnbState, LinkState
from sb3_nr.mac.precoding import apply_reported_precoder
from sb3_nr.mac.resource_grid import SlotGrants
from sb3_nr.nr.pdcch import REGS_PER_CCE


@inline_kernel
def can_send_dci(gnb: GnbState, grants: SlotGrants, link_index: int, quota_index: int) -> bool:
    """Return whether the remaining CCEs and `max_ues_per_slot` allow a link's DCI.

    :param gnb: The gNB's state.
    :param grants: The grants so far.
    :param link_index: The link.
    :param quota_index: The quota on whose behalf the link would be scheduled.
    """
    link = gnb.links[link_index]
    if link.aggregation_level > grants.totals[0].free_cces:
        return False
    return grants.quotas[quota_index].can_add_link != 0 or is_scheduled_in_slot(gnb, link)


@inline_kernel
def count_dci_prbs(gnb: GnbState, cce_count: int) -> int:
    """Return the PRBs that some CCEs cover in the symbols of the CORESET.

    :param gnb: The gNB's state.
    :param cce_count: The CCEs.
    """
    return ceil_div(REGS_PER_CCE * cce_count, gnb.config[0].coreset_symbols)


@inline_kernel
def count_usable_prbs(gnb: GnbState, grants: SlotGrants, link_index: int) -> int:
    """Return the free PRBs that are left for a link's data, once all DCIs have theirs, including its own.

    :param gnb: The gNB's state.
    :param grants: The grants so far.
    :param link_index: The link.
    """
    totals = grants.totals[0]
    if not gnb.occasion[0].do_dcis_take_prbs:
        return totals.free_prbs
    usable_prbs = totals.free_prbs - totals.dci_prbs
    if not grants.links[link_index].aggregation_level:
        usable_prbs -= count_dci_prbs(gnb, gnb.links[link_index].aggregation_level)
    return max(usable_prbs, 0)


@inline_kernel
def count_usable_cces(gnb: GnbState, grants: SlotGrants) -> int:
    """Return the most CCEs that one more DCI can take, and still leave a PRB for its data.

    :param gnb: The gNB's state.
    :param grants: The grants so far.
    """
    totals = grants.totals[0]
    if not gnb.occasion[0].do_dcis_take_prbs:
        return totals.free_cces
    spare_prbs = max(totals.free_prbs - totals.dci_prbs - 1, 0)
    return min(totals.free_cces, spare_prbs * gnb.config[0].coreset_symbols // REGS_PER_CCE)


@inline_kernel
def allocate_dci(gnb: GnbState, grants: SlotGrants, link_index: int, quota_index: int) -> None:
    """Give a link's grant a DCI, unless it has one. A configured grant is then a dynamic one. `update_quotas` follows.

    :param gnb: The gNB's state.
    :param grants: The grants so far.
    :param link_index: A link for which `can_send_dci` is true.
    :param quota_index: The quota on whose behalf the link is scheduled.
    """
    grant = grants.links[link_index]
    if grant.aggregation_level:
        return
    link = gnb.links[link_index]
    totals = grants.totals[0]
    grant.aggregation_level = link.aggregation_level
    if grant.is_configured:
        grant.is_configured = False
        apply_reported_precoder(link, grant)
    totals.free_cces -= link.aggregation_level
    if gnb.occasion[0].do_dcis_take_prbs:
        totals.dci_prbs += count_dci_prbs(gnb, link.aggregation_level)
    if not is_scheduled_in_slot(gnb, link):
        totals.free_ue_grants -= 1
    grants.quotas[quota_index].link_count += 1


@inline_kernel
def is_scheduled_in_slot(gnb: GnbState, link: LinkState) -> bool:
    """Return whether an earlier occasion of the slot gave a link a DCI. It counts once against `max_ues_per_slot`.

    :param gnb: The gNB's state.
    :param link: The link's state.
    """
    return link.last_dynamic_slot == gnb.occasion[0].pxsch_slot
