"""The allocator: a policy ranks the flows, and these functions make the grants within every constraint.

A grant is a set of PRBs that a DCI can signal, at every step. The other constraints are the free PRBs, the PDCCH, the
slice quotas and the UE's uplink power.
"""

from sb3_nr._jit.decorators import inline_kernel, kernel
from sb3_nr.mac.gnb_state import INVALID_INDEX, GnbState, get_bwp
from sb3_nr.mac.grant import HOPPING, TYPE0, TYPE1, Grant, get_prb_run
from sb3_nr.mac.pdcch import allocate_dci, can_send_dci, count_usable_cces, count_usable_prbs
from sb3_nr.mac.placement import (
    PrbRun,
    begin_run_search,
    find_best_run,
    get_rotating_index,
    has_spare_prbs,
    place_rbgs,
    place_run,
)
from sb3_nr.mac.quotas import count_consumable_prbs
from sb3_nr.mac.resource_grid import (
    BOTH_HOPS,
    SlotGrants,
    find_free_run,
    get_run_hops,
    release_grant_prbs,
    take_grant_prbs,
    take_rbg_prbs,
)
from sb3_nr.mac.transport_block import compute_mcs_and_tbs, count_flow_bits, multiplex_flows

UNLIMITED_BITS = 1 << 62  # as `max_bits`: allocate for the whole queue
UNLIMITED_PRBS = 1 << 16

# The ways in which a grant can grow into an RBG.
_NO_GROWTH = 0
_EXTEND_UP = 1  # it is a run, and the next PRB is free
_EXTEND_DOWN = 2
_ADD_RBG = 3  # it takes the whole RBG, and gives up its PRBs in any RBG that it has only partly
_NEW_RUN = 4  # it gives up any PRBs that it has, for a longer run

_RBG_INDEX_BITS = 5  # enough for MAX_RBGS

MAX_RUN_RBGS = 2  # whole RBGs are preferred for a grant that needs more


@inline_kernel
def get_available_prbs(gnb: GnbState, grants: SlotGrants, flow_index: int) -> int:
    """Return the PRBs that a flow may still be allocated, if they lie where its grant can grow.

    :param gnb: The gNB's state.
    :param grants: The grants so far.
    :param flow_index: The flow.
    """
    flow = gnb.flows[flow_index]
    grant = grants.links[flow.link_index]
    if grant.is_retx or not (grant.aggregation_level or can_send_dci(gnb, grants, flow.link_index, flow.quota_index)):
        return 0
    available_prbs = min(grants.quotas[flow.quota_index].available_prbs, grant.max_prbs - grant.prb_count)
    if len(grants.quotas) > 1 and grant.allocation == HOPPING:
        available_prbs = min(available_prbs, _limit_hopping_growth(gnb, grants, flow_index))
    return max(min(available_prbs, count_usable_prbs(gnb, grants, flow.link_index)), 0)


@kernel
def _limit_hopping_growth(gnb: GnbState, grants: SlotGrants, flow_index: int) -> int:
    """Return by how many PRBs a hopping grant may grow, which it does by moving, without taking reserved ones.

    The move frees no PRB whose other half another grant has, and no quota is charged for taking that length again.
    """
    flow = gnb.flows[flow_index]
    grant = grants.links[flow.link_index]
    uncharged_prbs = grant.prb_count
    for run_index in range(2):
        first_prb, end_prb = get_prb_run(get_bwp(gnb), grant, run_index)
        for prb in range(first_prb, end_prb):
            uncharged_prbs -= grants.prb_usage[prb] == get_run_hops(HOPPING, run_index)
    if uncharged_prbs <= 0:
        return UNLIMITED_PRBS
    if count_consumable_prbs(grants, flow.quota_index, 0) < uncharged_prbs:
        return 0
    return grants.quotas[flow.quota_index].unreserved_prbs - uncharged_prbs


@inline_kernel
def can_use_rbg(gnb: GnbState, grants: SlotGrants, flow_index: int, rbg_index: int) -> bool:
    """Return whether a flow's grant would be legal with more PRBs from an RBG.

    :param gnb: The gNB's state.
    :param grants: The grants so far.
    :param flow_index: The flow.
    :param rbg_index: The RBG.
    """
    available_prbs = get_available_prbs(gnb, grants, flow_index)
    return _find_growth(gnb, grants, gnb.flows[flow_index].link_index, rbg_index, available_prbs) != _NO_GROWTH


@inline_kernel
def find_max_new_aggregation_level(gnb: GnbState, grants: SlotGrants) -> int:
    """Return up to which aggregation level every waiting link without a grant may take any free PRB.

    It saves asking for each flow. The result is INVALID_INDEX if the answer depends on the flow's quota or its UE.

    :param gnb: The gNB's state.
    :param grants: The grants so far.
    """
    for usage in grants.quotas:
        if usage.backlogged_count and not (usage.can_add_link and usage.available_prbs):
            return INVALID_INDEX
    return count_usable_cces(gnb, grants)


@kernel
def find_best_rbg(gnb: GnbState, grants: SlotGrants, link_index: int) -> int:
    """Return the RBG with the highest spectral efficiency into which a link's grant can grow, or INVALID_INDEX.

    :param gnb: The gNB's state.
    :param grants: The grants so far.
    :param link_index: The link.
    """
    rbg_count = len(grants.rbgs)
    rbg_index = get_rotating_index(gnb, link_index, rbg_count)
    best_rbg_index = _find_best_free_rbg(grants, link_index, rbg_index)
    if best_rbg_index == INVALID_INDEX or _find_growth(gnb, grants, link_index, best_rbg_index, UNLIMITED_PRBS):
        return best_rbg_index
    best_rbg_index = INVALID_INDEX
    best_efficiency = -1
    for _ in range(rbg_count):
        efficiency = grants.efficiency[link_index, rbg_index]
        if efficiency > best_efficiency and _find_growth(gnb, grants, link_index, rbg_index, UNLIMITED_PRBS):
            best_rbg_index = rbg_index
            best_efficiency = efficiency
        rbg_index = rbg_index + 1 if rbg_index + 1 < rbg_count else 0
    return best_rbg_index


@inline_kernel
def _find_best_free_rbg(grants: SlotGrants, link_index: int, start_index: int) -> int:
    """Return a link's best RBG with free PRBs, or INVALID_INDEX. Among equals, the first from `start_index` on wins."""
    efficiencies = grants.efficiency[link_index]
    index_mask = (1 << _RBG_INDEX_BITS) - 1
    best_key = 0
    for rbg_index in range(len(efficiencies)):  # one maximum of keys has no branch to mispredict
        rank = 2 * efficiencies[rbg_index] + (rbg_index >= start_index)
        key = rank << _RBG_INDEX_BITS | index_mask - rbg_index
        best_key = max(best_key, key * (grants.rbgs[rbg_index].free_prbs > 0))
    return index_mask - (best_key & index_mask) if best_key else INVALID_INDEX


@kernel
def allocate_rbg(gnb: GnbState, grants: SlotGrants, flow_index: int, rbg_index: int, max_bits: int) -> int:
    """Allocate free PRBs of one RBG to a flow, and return by how many PRBs its grant has grown.

    It takes no more than it needs for min(`queued_bits`, `max_bits`), unless only the whole RBG is legal. A grant that
    cannot grow into the RBG moves there, if the free run that starts there is longer than the grant.

    :param gnb: The gNB's state.
    :param grants: The grants so far.
    :param flow_index: The flow.
    :param rbg_index: The RBG.
    :param max_bits: The limit on the flow's bits at this occasion, or UNLIMITED_BITS.
    """
    flow = gnb.flows[flow_index]
    link_index = flow.link_index
    grant = grants.links[link_index]
    rbg = grants.rbgs[rbg_index]
    available_prbs = get_available_prbs(gnb, grants, flow_index)
    target_bits = min(flow.queued_bits, max_bits)
    if rbg.free_prbs == 0 or available_prbs == 0 or grants.flows[flow_index].allocated_bits >= target_bits:
        return 0
    old_prbs = grant.prb_count
    efficiency = grants.efficiency[link_index, rbg_index]
    growth = _find_growth(gnb, grants, link_index, rbg_index, available_prbs)
    if growth == _ADD_RBG:
        has_partial_rbgs = grant.whole_rbg_prbs < old_prbs
        if has_partial_rbgs:
            release_grant_prbs(gnb, grants, link_index)
        grant.allocation = TYPE0
        if has_partial_rbgs:
            take_grant_prbs(gnb, grants, link_index)
        take_rbg_prbs(grants, link_index, rbg_index, rbg.first_prb, rbg.end_prb, BOTH_HOPS)
        grant.prb_count = grant.whole_rbg_prbs
    elif growth in (_EXTEND_UP, _EXTEND_DOWN):
        max_prbs = old_prbs + min(_count_adjacent_prbs(grants, link_index, rbg_index, growth), available_prbs)
        base_sum = grant.efficiency_sum - old_prbs * efficiency
        grant.prb_count = _find_min_prbs(gnb, grants, flow_index, target_bits, base_sum, efficiency, max_prbs)
        first_prb = grant.first_prb + old_prbs
        if growth == _EXTEND_DOWN:
            grant.first_prb -= grant.prb_count - old_prbs
            first_prb = grant.first_prb
        take_rbg_prbs(grants, link_index, rbg_index, first_prb, first_prb + grant.prb_count - old_prbs, BOTH_HOPS)
    else:
        max_prbs = rbg.run_prbs
        if growth == _NO_GROWTH:
            first_prb, end_prb = find_free_run(get_bwp(gnb), grants, rbg.run_first_prb)
            max_prbs = min(end_prb - first_prb, old_prbs + rbg.run_prbs)
            if max_prbs <= old_prbs:
                return 0
        max_prbs = min(max_prbs, old_prbs + available_prbs)
        prb_count = _find_min_prbs(gnb, grants, flow_index, target_bits, 0, efficiency, max_prbs)
        run = PrbRun(TYPE1, rbg.run_first_prb, 0, 0, 0.0)
        if old_prbs:
            release_grant_prbs(gnb, grants, link_index)
        place_run(gnb, grants, link_index, run, prb_count)
    return _charge_growth(gnb, grants, flow_index, old_prbs)


@kernel
def allocate_run(
    gnb: GnbState, grants: SlotGrants, flow_index: int, max_bits: int, max_prbs: int, diversity_gain: float
) -> int:
    """Replace a flow's grant by the best longer run of PRBs, and return by how many PRBs it has grown.

    The run holds min(`queued_bits`, `max_bits`) of the flow, or is as long as possible.

    :param gnb: The gNB's state.
    :param grants: The grants so far.
    :param flow_index: The flow.
    :param max_bits: The limit on the flow's bits at this occasion, or UNLIMITED_BITS.
    :param max_prbs: The limit on the length of the run, or UNLIMITED_PRBS.
    :param diversity_gain: As for `sb3_nr.mac.placement.find_best_run`.
    """
    flow = gnb.flows[flow_index]
    link_index = flow.link_index
    grant = grants.links[link_index]
    available_prbs = get_available_prbs(gnb, grants, flow_index)
    target_bits = min(flow.queued_bits, max_bits)
    if available_prbs == 0 or grants.flows[flow_index].allocated_bits >= target_bits:
        return 0
    old_prbs = grant.prb_count
    max_used_prbs = release_for_replacement(gnb, grants, link_index, available_prbs)
    max_prbs = min(max_prbs, max_used_prbs, old_prbs + available_prbs, begin_run_search(gnb, grants, link_index))

    # The length depends on the position's efficiency, so the search starts from the length at the best RBG's.
    efficiency = 0
    for rbg_index, rbg in enumerate(grants.rbgs):
        if rbg.free_prbs:
            efficiency = max(efficiency, grants.efficiency[link_index, rbg_index])
    run = PrbRun(TYPE1, 0, 0, 0, 0.0)
    prb_count = old_prbs
    while prb_count < max_prbs:
        required_prbs = _find_min_prbs(gnb, grants, flow_index, target_bits, 0, efficiency, max_prbs)
        if required_prbs <= prb_count:
            break
        prb_count = required_prbs
        run = find_run_within_quotas(gnb, grants, flow_index, prb_count, max_used_prbs, diversity_gain)
        efficiency = run.efficiency_sum // prb_count

    if run.efficiency_sum == 0:
        if old_prbs:
            take_grant_prbs(gnb, grants, link_index)
        return 0
    place_run(gnb, grants, link_index, run, prb_count)
    return _charge_growth(gnb, grants, flow_index, old_prbs)


@inline_kernel
def find_run_within_quotas(
    gnb: GnbState, grants: SlotGrants, flow_index: int, prb_count: int, max_used_prbs: int, diversity_gain: float
) -> PrbRun:
    """Find the best run that replaces a flow's grant and leaves the reserved PRBs free.

    :param gnb: The gNB's state.
    :param grants: The grants after `release_for_replacement` and `sb3_nr.mac.placement.begin_run_search`.
    :param flow_index: The flow.
    :param prb_count: The length of the run.
    :param max_used_prbs: The result of `release_for_replacement`.
    :param diversity_gain: As for `sb3_nr.mac.placement.find_best_run`.
    """
    flow = gnb.flows[flow_index]
    added_prbs = prb_count - grants.links[flow.link_index].prb_count
    max_used_prbs = min(max_used_prbs, max(count_consumable_prbs(grants, flow.quota_index, added_prbs), prb_count))
    if not flow.is_low_latency and not has_spare_prbs(gnb, grants, prb_count):
        max_used_prbs = prb_count  # it hops only into the halves that another grant leaves
    anchor_prb = get_rotating_index(gnb, flow.link_index, gnb.occasion[0].prb_count)
    return find_best_run(gnb, grants, flow.link_index, prb_count, max_used_prbs, diversity_gain, anchor_prb)


@inline_kernel
def release_for_replacement(gnb: GnbState, grants: SlotGrants, link_index: int, available_prbs: int) -> int:
    """Release a link's PRBs, and return how many free PRBs the grant that replaces them may use up.

    Either that grant is placed next, or `take_grant_prbs` restores the old one.

    :param gnb: The gNB's state.
    :param grants: The grants so far.
    :param link_index: The link.
    :param available_prbs: The result of `get_available_prbs` for the flow on whose behalf the grant grows.
    """
    old_free_prbs = grants.totals[0].free_prbs
    if grants.links[link_index].prb_count:
        release_grant_prbs(gnb, grants, link_index)
    return available_prbs + grants.totals[0].free_prbs - old_free_prbs


@kernel
def allocate_planned_prbs(gnb: GnbState, grants: SlotGrants, flow_index: int, plan: Grant) -> int:
    """Replace the PRBs of a flow's grant by those of a plan, and return by how many PRBs it has grown.

    :param gnb: The gNB's state.
    :param grants: The grants so far.
    :param flow_index: The flow.
    :param plan: A grant with more PRBs, which were found free after `release_for_replacement` and within its limit.
    """
    link_index = gnb.flows[flow_index].link_index
    old_prbs = grants.links[link_index].prb_count
    if old_prbs:
        release_grant_prbs(gnb, grants, link_index)
    if plan.allocation == TYPE0:
        place_rbgs(gnb, grants, link_index, plan.rbg_mask, plan.prb_count)
    else:
        run = PrbRun(plan.allocation, plan.first_prb, plan.hop_offset_prbs, 0, 0.0)
        place_run(gnb, grants, link_index, run, plan.prb_count)
    return _charge_growth(gnb, grants, flow_index, old_prbs)


@kernel
def allocate_best_rbgs(gnb: GnbState, grants: SlotGrants, flow_index: int, max_bits: int) -> None:
    """Allocate a flow's best free PRBs until it has min(`queued_bits`, `max_bits`) or may get no more.

    :param gnb: The gNB's state.
    :param grants: The grants so far.
    :param flow_index: The flow.
    :param max_bits: The limit on the flow's bits at this occasion, or UNLIMITED_BITS.
    """
    link_index = gnb.flows[flow_index].link_index
    while not suits_run(gnb, grants, flow_index, max_bits):
        rbg_index = find_best_rbg(gnb, grants, link_index)
        if rbg_index == INVALID_INDEX or grants.efficiency[link_index, rbg_index] == 0:
            break
        if allocate_rbg(gnb, grants, flow_index, rbg_index, max_bits) == 0:
            break
    allocate_run(gnb, grants, flow_index, max_bits, UNLIMITED_PRBS, 0.0)


@inline_kernel
def suits_run(gnb: GnbState, grants: SlotGrants, flow_index: int, max_bits: int) -> bool:
    """Return whether a flow's grant should be a run: if it must be one, or if whole RBGs would be too coarse for it.

    :param gnb: The gNB's state.
    :param grants: The grants so far.
    :param flow_index: The flow.
    :param max_bits: The limit on the flow's bits at this occasion, or UNLIMITED_BITS.
    """
    if not gnb.occasion[0].allows_type0:
        return True
    flow = gnb.flows[flow_index]
    prb_count = MAX_RUN_RBGS * grants.rbgs[0].end_prb
    grant = grants.links[flow.link_index]
    _, tbs_bits = compute_mcs_and_tbs(gnb, grants, flow.link_index, prb_count, prb_count * grant.wideband_efficiency)
    other_flows_bits = grant.allocated_bits - grants.flows[flow_index].allocated_bits
    return other_flows_bits + min(flow.queued_bits, max_bits) <= tbs_bits


@inline_kernel
def _find_growth(gnb: GnbState, grants: SlotGrants, link_index: int, rbg_index: int, available_prbs: int) -> int:
    grant = grants.links[link_index]
    rbg = grants.rbgs[rbg_index]
    if rbg.free_prbs == 0 or available_prbs == 0:
        return _NO_GROWTH
    if grant.prb_count == 0:
        return _NEW_RUN
    if grant.allocation == TYPE1:
        end_prb = grant.first_prb + grant.prb_count
        if rbg.first_prb <= end_prb < rbg.end_prb and not grants.prb_usage[end_prb]:
            return _EXTEND_UP
        if rbg.first_prb < grant.first_prb <= rbg.end_prb and not grants.prb_usage[grant.first_prb - 1]:
            return _EXTEND_DOWN
    if grant.whole_rbg_prbs and gnb.occasion[0].allows_type0 and rbg.free_prbs == rbg.end_prb - rbg.first_prb:
        added_prbs = grant.whole_rbg_prbs + rbg.free_prbs - grant.prb_count
        if 0 < added_prbs <= available_prbs:
            return _ADD_RBG
    return _NEW_RUN if rbg.run_prbs > grant.prb_count else _NO_GROWTH


@inline_kernel
def _count_adjacent_prbs(grants: SlotGrants, link_index: int, rbg_index: int, growth: int) -> int:
    """Count the free PRBs of an RBG by which a run can be extended."""
    grant = grants.links[link_index]
    rbg = grants.rbgs[rbg_index]
    if rbg.run_prbs == rbg.free_prbs:
        return rbg.run_prbs
    step = 1 if growth == _EXTEND_UP else -1
    prb = grant.first_prb + grant.prb_count if growth == _EXTEND_UP else grant.first_prb - 1
    prb_count = 0
    while rbg.first_prb <= prb < rbg.end_prb and not grants.prb_usage[prb]:
        prb += step
        prb_count += 1
    return prb_count


@kernel
def _find_min_prbs(
    gnb: GnbState, grants: SlotGrants, flow_index: int, target_bits: int, base_sum: int, efficiency: int, max_prbs: int
) -> int:
    """Bisect for the shortest longer grant that holds `target_bits` of a flow, up to `max_prbs`.

    A grant of n PRBs has the efficiency sum `base_sum` + n * `efficiency`.
    """
    link_index = gnb.flows[flow_index].link_index
    min_prbs = grants.links[link_index].prb_count + 1
    prb_count = max_prbs  # usually even all PRBs are too few, so that case is tested first
    while min_prbs < max_prbs:
        _, tbs_bits = compute_mcs_and_tbs(gnb, grants, link_index, prb_count, base_sum + prb_count * efficiency)
        if count_flow_bits(gnb, grants, flow_index, prb_count, tbs_bits) >= target_bits:
            max_prbs = prb_count
        else:
            min_prbs = prb_count + 1
        prb_count = (min_prbs + max_prbs) >> 1
    return max_prbs


@inline_kernel
def _charge_growth(gnb: GnbState, grants: SlotGrants, flow_index: int, old_prbs: int) -> int:
    """Charge a grant's DCI and its new PRBs to a flow's quota, refill the transport block, and return those PRBs."""
    flow = gnb.flows[flow_index]
    added_prbs = grants.links[flow.link_index].prb_count - old_prbs
    allocate_dci(gnb, grants, flow.link_index, flow.quota_index)
    grants.flows[flow_index].prb_count += added_prbs
    grants.quotas[flow.quota_index].used_prbs += added_prbs
    multiplex_flows(gnb, grants, flow.link_index, flow_index)
    return added_prbs
