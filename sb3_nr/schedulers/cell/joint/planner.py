"""The joint allocation: a greedy search over pairs of cell and RBG, by gain less the loss of the other cells' links."""

import math

import numpy as np

from sb3_nr._jit.decorators import inline_kernel, kernel, vectorized_kernel
from sb3_nr._jit.sorting import sort_indices
from sb3_nr.mac.gnb_state import INVALID_INDEX, GnbState
from sb3_nr.mac.placement import get_rotating_index
from sb3_nr.mac.power_pattern import get_tx_power
from sb3_nr.nr.tdd import DL
from sb3_nr.schedulers.cell.joint.parameters import JointParameters
from sb3_nr.schedulers.cell.joint.plan import (
    FORCED_BEST_EFFORT,
    FORCED_SLA,
    PHASE_COUNT,
    JointPlan,
    Request,
)

_PASS_COUNT = 2  # later links take bits from earlier ones, whose demand the second pass completes
_STALE_GAIN_TOLERANCE = 0.8  # a pair whose gain has fallen to no less than this fraction still counts as the best
_MAX_LINEAR_GROWTH = 0.25  # up to this relative growth of its interference, a link's loss is taken from the slope
_MIN_EFFICIENCY = 0.2  # in bits per resource element: about that of MCS 0
_RBG_STRIDE = 23  # a prime above MAX_RBGS, so that its multiples reach every RBG
_BITS_PER_NAT = 1 / math.log(2)


@kernel
def complete_plan(gnb: GnbState, plan: JointPlan) -> None:
    """Assign the RBGs of all cells to the requests.

    :param gnb: The gNB's state.
    :param plan: A plan with the requests of all cells, and with the entries of their fixed grants.
    """
    header = plan.header[0]
    for phase in range(PHASE_COUNT):
        request_count = 0
        for request_index in range(header.request_count):
            if plan.requests[request_index].phase == phase:
                plan.order[request_count] = request_index
                plan.sort_keys[request_index] = -plan.requests[request_index].bit_value
                request_count += 1
        if request_count == 0:
            continue
        if phase in (FORCED_SLA, FORCED_BEST_EFFORT):
            sort_indices(plan.order[:request_count], plan.sort_keys)
            for request_index in plan.order[:request_count]:
                _force_request(gnb, plan, request_index)
        else:
            for _ in range(_PASS_COUNT):
                _plan_greedily(gnb, plan, phase)
    header.is_complete = True


@kernel
def add_entry(gnb: GnbState, plan: JointPlan, request_index: int, rbg_index: int, prb_count: float) -> None:
    """Add a request's transmission to an RBG, and take from the other links there the bits that they lose.

    :param gnb: The gNB's state.
    :param plan: The plan so far.
    :param request_index: The request.
    :param rbg_index: The RBG.
    :param prb_count: Its PRBs in that RBG.
    """
    request = plan.requests[request_index]
    interference = plan.interference[rbg_index]
    victim_count = plan.header[0].request_count if plan.header[0].direction == DL else len(plan.cells)
    power = _compute_power(gnb, request, rbg_index, prb_count)
    _add_scaled(interference[:victim_count], plan.couplings[request.first_coupling_index :], np.float32(power))

    entries = plan.entries[rbg_index]
    entry_index = 0
    while entry_index < plan.entry_counts[rbg_index] and entries[entry_index].request_index != request_index:
        entry_index += 1
    new_entry = entries[entry_index]
    if entry_index == plan.entry_counts[rbg_index]:
        plan.entry_counts[rbg_index] += 1
        new_entry.request_index = request_index
        new_entry.victim_index = request.victim_index
        new_entry.re_count = 0.0
        new_entry.efficiency = 0.0
    request.planned_bits += prb_count * request.re_per_prb * new_entry.efficiency
    new_entry.re_count += prb_count * request.re_per_prb
    new_entry.signal = plan.signals[request_index, rbg_index] * _compute_power_fraction(request, prb_count)
    request.rbg_mask |= 1 << rbg_index
    request.planned_prbs += math.ceil(prb_count)

    for entry in entries[: plan.entry_counts[rbg_index]]:
        owner = plan.requests[entry.request_index]
        efficiency = compute_efficiency(owner, entry.signal / interference[entry.victim_index])
        owner.planned_bits += entry.re_count * (efficiency - entry.efficiency)
        entry.efficiency = efficiency
        planned_fraction = 0.0 if owner.is_retx else min(owner.planned_bits / owner.demand_bits, 1.0)
        owner.current_bit_value = owner.bit_value * (1 - plan.parameters[0].value_decay * planned_fraction)


@inline_kernel
def compute_efficiency(request: Request, sinr: float) -> float:
    """Return the bits per resource element that a request's MCS would have.

    :param request: The request.
    :param sinr: An entry of `JointPlan.signals` over the interference and the noise.
    """
    return math.log2(np.float32(1 + min(sinr, request.max_sinr)))


@kernel
def _force_request(gnb: GnbState, plan: JointPlan, request_index: int) -> None:
    """Give a request the RBGs with the highest net gain, even if that is negative, until it has enough."""
    request = plan.requests[request_index]
    while True:
        best_gain = -np.inf
        best_rbg_index = INVALID_INDEX
        best_prb_count = 0
        for rank in range(len(gnb.rbg_sizes)):
            rbg_index = _get_ranked_rbg(gnb, request.link_index, rank)
            prb_count, gain = _evaluate_request(gnb, plan, request_index, rbg_index)
            if prb_count == 0:
                continue
            if plan.free_prbs[request.cell_index, rbg_index] < gnb.rbg_sizes[rbg_index]:
                # This leaves whole RBGs for large grants.
                gain += plan.parameters[0].packing_bonus * request.re_per_prb * request.current_bit_value
            if gain > best_gain:
                gain -= _compute_loss(gnb, plan, request, rbg_index, prb_count)
            if gain > best_gain:
                best_gain = gain
                best_rbg_index = rbg_index
                best_prb_count = prb_count
        if best_rbg_index == INVALID_INDEX:
            return
        _assign_prbs(gnb, plan, request_index, best_rbg_index, best_prb_count)


@kernel
def _plan_greedily(gnb: GnbState, plan: JointPlan, phase: int) -> None:
    """Repeatedly assign the pair of cell and RBG with the highest net gain, while that is positive.

    An assignment seldom raises another pair's gain, so a pair is evaluated again only when its old gain is the highest.
    """
    rbg_count = len(gnb.rbg_sizes)
    for cell_index, cell in enumerate(plan.cells):
        cell.max_gain = 0.0
        if _has_open_request(plan, cell_index, phase):
            for rbg_index in range(rbg_count):
                plan.gains[cell_index, rbg_index] = _find_best_request(gnb, plan, cell_index, rbg_index, phase)[2]
                cell.max_gain = max(cell.max_gain, plan.gains[cell_index, rbg_index])

    while True:
        cell_index = 0
        for other_index, cell in enumerate(plan.cells):
            if cell.max_gain > plan.cells[cell_index].max_gain:
                cell_index = other_index
        cell = plan.cells[cell_index]
        if cell.max_gain <= 0:
            return
        gains = plan.gains[cell_index]
        rbg_index = 0
        for rank in range(rbg_count):  # a run starts at the carrier's edge, which leaves the other RBGs in one piece
            rbg_index = _get_ranked_rbg(gnb, cell_index, rank) if plan.header[0].allows_type0 else rank
            if gains[rbg_index] == cell.max_gain:
                break

        request_index, prb_count, gains[rbg_index] = _find_best_request(gnb, plan, cell_index, rbg_index, phase)
        if gains[rbg_index] >= _STALE_GAIN_TOLERANCE * cell.max_gain:
            _assign_prbs(gnb, plan, request_index, rbg_index, prb_count)
            if not plan.header[0].allows_type0:  # the run can now grow into the next RBGs
                for next_index in range(max(rbg_index - 1, 0), min(rbg_index + 2, rbg_count)):
                    gains[next_index] = _find_best_request(gnb, plan, cell_index, next_index, phase)[2]
        cell.max_gain = 0.0
        for gain in gains:
            cell.max_gain = max(cell.max_gain, gain)


@inline_kernel
def _get_ranked_rbg(gnb: GnbState, owner_index: int, rank: int) -> int:
    """Return the RBG with some rank in the order that breaks the ties of a link or a cell.

    Wideband reports make many gains equal. For frequency diversity, the order skips RBGs and changes in each slot.
    """
    rbg_count = len(gnb.rbg_sizes)
    return (get_rotating_index(gnb, owner_index, rbg_count) + rank * _RBG_STRIDE) % rbg_count


@inline_kernel
def _has_open_request(plan: JointPlan, cell_index: int, phase: int) -> bool:
    request_index = plan.cells[cell_index].first_request_index
    while request_index != INVALID_INDEX:
        request = plan.requests[request_index]
        if request.phase <= phase and not _is_satisfied(request):
            return True
        request_index = request.next_request_index
    return False


@inline_kernel
def _is_satisfied(request: Request) -> bool:
    return request.planned_prbs >= request.max_prbs or request.planned_bits >= request.demand_bits


@kernel
def _find_best_request(
    gnb: GnbState, plan: JointPlan, cell_index: int, rbg_index: int, phase: int
) -> tuple[int, int, float]:
    """Return a cell's request with the highest net gain per PRB in an RBG, its PRBs there, and that gain or 0."""
    best_request_index = INVALID_INDEX
    best_prb_count = 0
    best_gain = 0.0
    loss = 0.0
    loss_key = (INVALID_INDEX, 0)  # in the downlink, all requests of a cell cause the same loss on the same PRBs
    request_index = plan.cells[cell_index].first_request_index
    while request_index != INVALID_INDEX and plan.free_prbs[cell_index, rbg_index]:
        request = plan.requests[request_index]
        if request.phase <= phase:
            prb_count, gain = _evaluate_request(gnb, plan, request_index, rbg_index)
            if gain > best_gain and loss_key != (request.first_coupling_index, prb_count):
                loss_key = (request.first_coupling_index, prb_count)
                loss = _compute_loss(gnb, plan, request, rbg_index, prb_count)
            if gain - loss > best_gain:
                best_request_index = request_index
                best_prb_count = prb_count
                best_gain = gain - loss
        request_index = request.next_request_index
    return best_request_index, best_prb_count, best_gain


@inline_kernel
def _evaluate_request(gnb: GnbState, plan: JointPlan, request_index: int, rbg_index: int) -> tuple[int, float]:
    """Return the PRBs of an RBG that a request's grant could legally take, and the value of its bits in one of them."""
    request = plan.requests[request_index]
    cell = plan.cells[request.cell_index]
    free_prbs = plan.free_prbs[request.cell_index, rbg_index]
    max_prbs = min(free_prbs, plan.quota_prbs[request.cell_index, request.quota_index])
    if max_prbs <= 0 or _is_satisfied(request) or not gnb.network.link_band_prbs[request.link_index, rbg_index]:
        return 0, 0.0
    if request.aggregation_level and (request.aggregation_level > cell.free_cces or cell.free_ue_grants == 0):
        return 0, 0.0
    is_new_rbg = not request.rbg_mask >> rbg_index & 1
    is_further_rbg = is_new_rbg and request.rbg_mask != 0
    is_whole_rbg = free_prbs == gnb.rbg_sizes[rbg_index]
    is_adjacent = (request.rbg_mask << 1 | request.rbg_mask >> 1) >> rbg_index & 1
    if is_further_rbg and not (is_whole_rbg and (is_adjacent or plan.header[0].allows_type0)):
        return 0, 0.0

    sinr = plan.signals[request_index, rbg_index] / plan.interference[rbg_index, request.victim_index]
    efficiency = compute_efficiency(request, sinr)
    required_prbs = request.max_prbs - request.planned_prbs
    if not request.is_retx:
        if efficiency < _MIN_EFFICIENCY and request.phase != FORCED_SLA:
            return 0, 0.0
        missing_bits = request.demand_bits - request.planned_bits
        required_prbs = math.ceil(min(missing_bits / (efficiency * request.re_per_prb), required_prbs))
    if is_new_rbg and not is_whole_rbg and required_prbs > free_prbs:  # such a grant could not be signalled
        return 0, 0.0
    prb_count = min(required_prbs, max_prbs)
    if request.planned_prbs + prb_count > request.full_power_prbs and not request.is_retx:
        efficiency = _compute_marginal_efficiency(request, sinr * _compute_power_fraction(request, prb_count))
    if is_further_rbg and not is_adjacent:
        efficiency *= prb_count / free_prbs
        prb_count = free_prbs
    return prb_count, request.current_bit_value * request.re_per_prb * efficiency


@inline_kernel
def _compute_marginal_efficiency(request: Request, sinr: float) -> float:
    """Return the bits per resource element that further PRBs add, if they take their power from the grant's others."""
    efficiency = compute_efficiency(request, sinr)
    return efficiency - _BITS_PER_NAT * sinr / (1 + sinr) if request.planned_prbs else efficiency


@kernel
def _compute_loss(gnb: GnbState, plan: JointPlan, request: Request, rbg_index: int, prb_count: int) -> float:
    """Return the priced value of the bits that the links in an RBG lose if a request joins them, per PRB of it."""
    parameters: JointParameters = plan.parameters[0]
    power = _compute_power(gnb, request, rbg_index, prb_count)
    couplings = plan.couplings[request.first_coupling_index :]
    interference = plan.interference[rbg_index]
    loss = 0.0
    for entry in plan.entries[rbg_index, : plan.entry_counts[rbg_index]]:
        owner = plan.requests[entry.request_index]
        old_interference = interference[entry.victim_index]
        added_interference = power * couplings[entry.victim_index]
        new_interference = old_interference + added_interference
        if entry.signal >= owner.max_sinr * new_interference:
            continue
        if added_interference < _MAX_LINEAR_GROWTH * old_interference:
            mean_interference = old_interference + added_interference / 2
            slope = entry.signal / (mean_interference * (mean_interference + entry.signal))
            lost_efficiency = _BITS_PER_NAT * added_interference * slope
        else:
            lost_efficiency = entry.efficiency - compute_efficiency(owner, entry.signal / new_interference)
        loss += owner.current_bit_value * entry.re_count * lost_efficiency
    price = parameters.loss_price if plan.header[0].direction == DL else parameters.uplink_loss_price
    return price * loss / prb_count


@inline_kernel
def _assign_prbs(gnb: GnbState, plan: JointPlan, request_index: int, rbg_index: int, prb_count: int) -> None:
    request = plan.requests[request_index]
    cell = plan.cells[request.cell_index]
    if request.aggregation_level:
        cell.free_cces -= request.aggregation_level
        cell.free_ue_grants -= 1
        request.aggregation_level = 0
    plan.free_prbs[request.cell_index, rbg_index] -= prb_count
    plan.quota_prbs[request.cell_index, request.quota_index] -= prb_count
    add_entry(gnb, plan, request_index, rbg_index, float(prb_count))


@inline_kernel
def _compute_power_fraction(request: Request, added_prbs: float) -> float:
    return min(request.full_power_prbs / (request.planned_prbs + added_prbs), 1.0)


@inline_kernel
def _compute_power(gnb: GnbState, request: Request, rbg_index: int, prb_count: float) -> float:
    """Return the mean power over an RBG of a request's further PRBs in it, relative to the nominal power."""
    power = get_tx_power(gnb, gnb.links[request.link_index], rbg_index) * _compute_power_fraction(request, prb_count)
    return power * prb_count / gnb.rbg_sizes[rbg_index]


@vectorized_kernel
def _add_scaled(sums: np.ndarray, values: np.ndarray, factor: np.float32) -> None:
    for index in range(len(sums)):
        sums[index] += factor * values[index]
