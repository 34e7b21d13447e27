"""Allocates PRBs to HARQ retransmissions, which keep the size of their transport block."""

from sb3_nr._jit.decorators import inline_kernel, kernel
from sb3_nr.mac.gnb_state import GnbState, LinkState, compute_slack_slots
from sb3_nr.mac.grant import Grant
from sb3_nr.mac.pdcch import allocate_dci, can_send_dci, count_usable_prbs
from sb3_nr.mac.placement import (
    begin_run_search,
    find_best_run,
    find_best_whole_rbgs,
    get_rotating_index,
    has_spare_prbs,
    place_rbgs,
    place_run,
)
from sb3_nr.mac.quotas import update_quotas
from sb3_nr.mac.resource_grid import SlotGrants
from sb3_nr.mac.transport_block import clear_backlog, set_time_allocation

_DIVERSITY_GAIN = 0.1  # the report has just proved wrong, so two parts that fade independently are preferred
_BACKOFF_STEP_COUNT = 3  # a backoff is 0, 1 or 2 slots of the link's direction


@kernel
def allocate_retx(gnb: GnbState, grants: SlotGrants, link_index: int) -> bool:
    """Allocate a link's best free PRBs to its most urgent pending retransmission.

    If too few PRBs are available at the length of the link's grant, it tries the occasion's longer ones.

    :param gnb: The gNB's state.
    :param grants: The grants so far.
    :param link_index: The link.
    :return: Whether it was allocated. It is not if the link has a grant already, or if it does not fit.
    """
    link = gnb.links[link_index]
    grant = grants.links[link_index]
    quota_index = gnb.flows[link.retx_flow_index].quota_index
    if grant.prb_count or link.retx_prbs == 0 or not can_send_dci(gnb, grants, link_index, quota_index):
        return False

    initial_time_index = grant.time_index
    for time_index in range(initial_time_index, gnb.occasion[0].end_time_index):
        set_time_allocation(gnb, grants, link_index, time_index)
        if _place_retx(gnb, grants, link_index):
            break
    if grant.prb_count:
        grant.is_retx = True
        allocate_dci(gnb, grants, link_index, quota_index)
        _charge_quotas(gnb, grants, link_index, grant.prb_count)
        grants.quotas[quota_index].backlogged_count -= 1
        for flow_index in range(link.first_flow_index, link.end_flow_index):
            clear_backlog(gnb, grants, flow_index)
    else:
        set_time_allocation(gnb, grants, link_index, initial_time_index)
    update_quotas(grants)
    return grant.is_retx != 0


@kernel
def is_backing_off(gnb: GnbState, link: LinkState, tx_count: int, failed_grant: Grant) -> bool:
    """Return whether a link's pending retransmission waits, so as not to collide with that of another cell again.

    Two cells whose transport blocks fail by each other's interference get their NACKs at the same time. Without a
    backoff, all their retransmissions would collide too. So from the second NACK on, each cell waits for a number of
    slots that depends on its index, unless that would make the block late.

    :param gnb: The gNB's state.
    :param link: A link with a pending retransmission.
    :param tx_count: The failed transmissions of its transport block.
    :param failed_grant: The grant of the last one.
    """
    config = gnb.config[0]
    occasion = gnb.occasion[0]
    if config.cell_count == 1 or tx_count < 2:
        return False
    slack_ticks = compute_slack_slots(gnb, link.retx_deadline_ms) * config.ticks_per_slot
    if 0 <= slack_ticks < gnb.times[occasion.first_time_index].next_slot_ticks:
        return False
    # Consecutive retransmissions use different digits of the index, so two cells rarely have equal backoffs twice.
    cell_digit = link.cell_index // _BACKOFF_STEP_COUNT if tx_count % 2 else link.cell_index
    failed_time = gnb.times[failed_grant.time_index]
    start_tick = failed_grant.start_tick + failed_time.harq_rtt_ticks
    time_index = failed_time.retx_index
    # Slots of the other direction do not count, or different backoffs would end in the same slot.
    for _ in range((cell_digit + start_tick // config.ticks_per_slot) % _BACKOFF_STEP_COUNT):
        start_tick += gnb.times[time_index].next_slot_ticks
        time_index = gnb.times[time_index].next_slot_index
    return occasion.start_tick < start_tick


@inline_kernel
def allocate_all_retx(gnb: GnbState, grants: SlotGrants) -> None:
    """Allocate every pending retransmission that fits, most urgent first. Most schedulers start with this.

    :param gnb: The gNB's state.
    :param grants: The grants so far.
    """
    for link_index in gnb.retx_links[: gnb.occasion[0].retx_link_count]:
        allocate_retx(gnb, grants, link_index)


@kernel
def _place_retx(gnb: GnbState, grants: SlotGrants, link_index: int) -> bool:
    """Give a retransmission whole RBGs if they fit it exactly or if no run does, and otherwise a run."""
    occasion = gnb.occasion[0]
    link = gnb.links[link_index]
    usable_prbs = count_usable_prbs(gnb, grants, link_index)
    prb_count = min(link.retx_prbs, usable_prbs)
    while prb_count >= link.retx_min_prbs and not _fits_quotas(gnb, grants, link_index, prb_count, prb_count):
        prb_count -= 1
    if prb_count < link.retx_min_prbs:
        return False

    run_prbs = min(prb_count, begin_run_search(gnb, grants, link_index))
    if occasion.allows_type0 and (run_prbs < prb_count or prb_count > grants.rbgs[0].end_prb):
        rbg_mask, rbg_prbs = find_best_whole_rbgs(gnb, grants, link_index, prb_count)
        is_better = rbg_prbs == prb_count or run_prbs < min(prb_count, rbg_prbs)
        is_allowed = link.retx_min_prbs <= rbg_prbs <= usable_prbs
        if is_better and is_allowed and _fits_quotas(gnb, grants, link_index, rbg_prbs, rbg_prbs):
            place_rbgs(gnb, grants, link_index, rbg_mask, rbg_prbs)
            return True
    if run_prbs < link.retx_min_prbs or not _fits_quotas(gnb, grants, link_index, run_prbs, run_prbs):
        return False

    can_spare_hop = has_spare_prbs(gnb, grants, run_prbs) and _fits_quotas(
        gnb, grants, link_index, run_prbs, 2 * run_prbs
    )
    max_used_prbs = 2 * run_prbs if can_spare_hop else run_prbs
    anchor_prb = get_rotating_index(gnb, link_index, occasion.prb_count)
    run = find_best_run(gnb, grants, link_index, run_prbs, max_used_prbs, _DIVERSITY_GAIN, anchor_prb)
    place_run(gnb, grants, link_index, run, run_prbs)
    return True


@kernel
def _fits_quotas(gnb: GnbState, grants: SlotGrants, link_index: int, prb_count: int, used_prbs: int) -> bool:
    """Return whether the quotas allow a retransmission of `prb_count` PRBs that uses up `used_prbs` free ones."""
    totals = grants.totals[0]
    _charge_quotas(gnb, grants, link_index, prb_count)
    totals.free_prbs -= used_prbs
    is_within_quotas = update_quotas(grants)
    totals.free_prbs += used_prbs
    _charge_quotas(gnb, grants, link_index, -prb_count)
    return is_within_quotas


@inline_kernel
def _charge_quotas(gnb: GnbState, grants: SlotGrants, link_index: int, prb_count: int) -> None:
    link = gnb.links[link_index]
    for flow in gnb.flows[link.first_flow_index : link.end_flow_index]:
        grants.quotas[flow.quota_index].used_prbs += prb_count * flow.retx_fraction
