"""The published scheduling policies, with their published constants.

Each allocates the pending retransmissions first, and then each RBG to the candidate with the highest metric. Where a
grant must be one run of PRBs, that candidate takes all that it needs at once, as in srsRAN. All leave the MCS to the
OLLA. All are buffer-aware: a flow is a candidate only while it has pending bits, and its head-of-line
delay is that of those bits. `docs/slot-schedulers.md` has the formulas.
"""

import math
from typing import NamedTuple

import numpy as np

from sb3_nr._jit.decorators import inline_kernel, kernel
from sb3_nr._jit.records import Flag, Record, RecordArray
from sb3_nr._jit.state_tuple import state_tuple
from sb3_nr.link.rng import hash_uniform
from sb3_nr.mac.allocator import UNLIMITED_BITS, UNLIMITED_PRBS, allocate_run, get_available_prbs
from sb3_nr.mac.gnb_state import INVALID_INDEX, FlowState, GnbState, compute_age_slots
from sb3_nr.mac.link_adaptation import EFFICIENCY_STEPS
from sb3_nr.mac.resource_grid import SlotGrants
from sb3_nr.mac.retransmission import allocate_all_retx
from sb3_nr.schedulers.cell.average_rate import PF_WINDOW_SLOTS, AverageRate, update_average_rate
from sb3_nr.schedulers.cell.compiled_scheduler import CompiledScheduler
from sb3_nr.schedulers.cell.qos_weights import LENA_WINDOW_SLOTS, compute_lena_weight, compute_srsran_weights
from sb3_nr.schedulers.cell.rbg_candidates import (
    RbgCandidates,
    allocate_and_advance,
    create_rbg_candidates,
    find_next_candidates,
)

# Kernels identify a policy by its index in this tuple. PF is the metric from which the others deviate.
POLICY_NAMES = (
    "random",
    "round-robin",
    "max-cqi",
    "pf",
    "max-weight",
    "m-lwdf",
    "exp-pf",
    "edf",
    "lena-qos",
    "srsran-qos",
)
_RANDOM = POLICY_NAMES.index("random")
_ROUND_ROBIN = POLICY_NAMES.index("round-robin")
_MAX_CQI = POLICY_NAMES.index("max-cqi")
_MAX_WEIGHT = POLICY_NAMES.index("max-weight")
_M_LWDF = POLICY_NAMES.index("m-lwdf")
_EXP_PF = POLICY_NAMES.index("exp-pf")
_EDF = POLICY_NAMES.index("edf")
_LENA_QOS = POLICY_NAMES.index("lena-qos")
_SRSRAN_QOS = POLICY_NAMES.index("srsran-qos")

_WIDEBAND = -1  # in place of an RBG: the metric is that of the whole carrier
_MAX_EXPONENT = 500.0  # keeps EXP/PF's exponential within the range of a float


class _Policy(Record):
    """The selected policy, and its state that belongs to no flow."""

    policy_index: int  # into POLICY_NAMES
    seed: int  # for `random`
    sample_count: int  # the random numbers that `random` has used
    has_deadlines: Flag  # some flow of the scenario has a `latency_ms`
    mean_weighted_delay: float  # for EXP/PF: the mean over the active flows at the start of the occasion


class _MetricTerms(Record):
    """The terms of one flow's metric for an RBG: max(rate * rate_weight, min_weighted_rate) * factor + offset.

    The rate is the bits per PRB that the RBG's CSI report predicts. The terms do not depend on the RBG.
    """

    average_bits_per_slot: float
    rate_weight: float
    min_weighted_rate: float
    factor: float
    offset: float
    tie_breaker: float  # the higher value wins among equal metrics
    is_served: Flag  # it has had its run of PRBs in this round


@state_tuple
class _ClassicalState(NamedTuple):
    policy: RecordArray[_Policy]  # one element
    terms: RecordArray[_MetricTerms]  # [flow]
    flow_rates: RecordArray[AverageRate]
    link_rates: RecordArray[AverageRate]
    last_flow_indices: np.ndarray  # [numerology, direction, cell]: the flow that round robin served last


class ClassicalScheduler(CompiledScheduler):
    """A published scheduling policy.

    :param name: One of `POLICY_NAMES`.
    :param gnb: The gNB's state of the run.
    :param seed: The seed of the run, which only `random` uses.
    """

    def __init__(self, name: str, gnb: GnbState, seed: int) -> None:
        policy = _Policy.zeros(
            1,
            policy_index=POLICY_NAMES.index(name),
            seed=int(np.random.SeedSequence([seed, 1]).generate_state(1)[0]),
            has_deadlines=np.isfinite(gnb.flows["latency_ms"]).any(),
        )
        state = _ClassicalState(
            policy=policy,
            terms=_MetricTerms.zeros(len(gnb.flows)),
            flow_rates=AverageRate.zeros(len(gnb.flows)),
            link_rates=AverageRate.zeros(len(gnb.links)),
            last_flow_indices=np.full((len(gnb.bwps), 2, gnb.config["cell_count"][0]), INVALID_INDEX),
        )
        super().__init__(_schedule_occasion, create_rbg_candidates(gnb), state)


@kernel
def _schedule_occasion(gnb: GnbState, grants: SlotGrants, candidates: RbgCandidates, state: _ClassicalState) -> None:
    _begin_occasion(gnb, grants, state)
    allocate_all_retx(gnb, grants)
    if not gnb.occasion[0].allows_type0:
        _allocate_runs(gnb, grants, candidates, state)
        return
    candidate_count = find_next_candidates(gnb, grants, candidates, 0)
    while candidate_count:
        rbg_index = candidates.cursor[0].rbg_index
        flow_index = _select_flow(gnb, grants, state, candidates.flow_indices[:candidate_count], rbg_index)
        candidate_count = allocate_and_advance(gnb, grants, candidates, flow_index)
        if candidate_count:  # the grant has changed the queues of that flow's link
            _update_metric_terms(gnb, grants, state, gnb.flows[flow_index].link_index)


@inline_kernel
def _allocate_runs(gnb: GnbState, grants: SlotGrants, candidates: RbgCandidates, state: _ClassicalState) -> None:
    """Give each flow a run of PRBs, in the order of the metric.

    A power-limited UE gains little from further PRBs, so it gets more than an equal part only in a second round.
    """
    active_flows = gnb.active_flows[: gnb.occasion[0].active_flow_count]
    for round_index in range(2):
        for flow_index in active_flows:
            state.terms[flow_index].is_served = False
        while True:
            candidate_count = 0
            for flow_index in active_flows:
                is_waiting = grants.flows[flow_index].pending_bits and not state.terms[flow_index].is_served
                if is_waiting and get_available_prbs(gnb, grants, flow_index):
                    candidates.flow_indices[candidate_count] = flow_index
                    candidate_count += 1
            if candidate_count == 0:
                break
            flow_index = _select_flow(gnb, grants, state, candidates.flow_indices[:candidate_count], _WIDEBAND)
            state.terms[flow_index].is_served = True
            link_index = gnb.flows[flow_index].link_index
            max_prbs = UNLIMITED_PRBS
            if round_index == 0:
                equal_prbs = grants.totals[0].free_prbs / min(
                    candidate_count, max(grants.totals[0].remaining_grants, 1)
                )
                max_prbs = math.ceil(min(max(gnb.links[link_index].full_power_prbs, equal_prbs), UNLIMITED_PRBS))
            allocate_run(gnb, grants, flow_index, UNLIMITED_BITS, max_prbs, 0.0)
            _update_metric_terms(gnb, grants, state, link_index)


@inline_kernel
def _select_flow(
    gnb: GnbState, grants: SlotGrants, state: _ClassicalState, flow_indices: np.ndarray, rbg_index: int
) -> int:
    occasion = gnb.occasion[0]
    policy = state.policy[0]
    if policy.policy_index == _RANDOM:
        policy.sample_count += 1
        return flow_indices[int(hash_uniform(policy.seed, 0, policy.sample_count) * len(flow_indices))]
    if policy.policy_index == _ROUND_ROBIN:
        last_flow_indices = state.last_flow_indices[occasion.numerology, occasion.direction]
        next_index = np.searchsorted(flow_indices, last_flow_indices[occasion.cell_index], side="right")
        last_flow_indices[occasion.cell_index] = flow_indices[next_index % len(flow_indices)]
        return last_flow_indices[occasion.cell_index]
    return _find_best_flow(gnb, grants, flow_indices, rbg_index, state.terms)


@inline_kernel
def _begin_occasion(gnb: GnbState, grants: SlotGrants, state: _ClassicalState) -> None:
    """Update the average rate and the metric terms of each active flow."""
    occasion = gnb.occasion[0]
    policy = state.policy[0]
    active_flows = gnb.active_flows[: occasion.active_flow_count]
    weighted_delay_sum = 0.0
    delay_flow_count = 0
    for flow_index in active_flows:
        flow = gnb.flows[flow_index]
        state.terms[flow_index].average_bits_per_slot = update_average_rate(
            state.flow_rates[flow_index], flow.granted_bits, occasion.pxsch_slot, PF_WINDOW_SLOTS
        )
        if policy.policy_index == _EXP_PF and _has_delay_term(policy, flow):
            weighted_delay_sum += _compute_weighted_delay(gnb, grants, policy, flow_index)
            delay_flow_count += 1
    policy.mean_weighted_delay = weighted_delay_sum / max(delay_flow_count, 1)

    link_index = INVALID_INDEX
    for flow_index in active_flows:  # the flows of a link are adjacent
        if gnb.flows[flow_index].link_index != link_index:
            link_index = gnb.flows[flow_index].link_index
            _update_metric_terms(gnb, grants, state, link_index)


@inline_kernel
def _find_best_flow(
    gnb: GnbState, grants: SlotGrants, flow_indices: np.ndarray, rbg_index: int, terms: RecordArray[_MetricTerms]
) -> int:
    """Return the flow with the highest metric for an RBG."""
    bits_per_efficiency_step = gnb.occasion[0].re_per_prb / EFFICIENCY_STEPS  # in one PRB and layer
    best_flow_index = flow_indices[0]
    best_key = (-np.inf, -np.inf)
    for flow_index in flow_indices:
        flow_terms = terms[flow_index]
        link_index = gnb.flows[flow_index].link_index
        if rbg_index == _WIDEBAND:
            efficiency = grants.links[link_index].wideband_efficiency
        else:
            efficiency = grants.efficiency[link_index, rbg_index]
        rate = efficiency * grants.links[link_index].layers * bits_per_efficiency_step
        weighted_rate = max(rate * flow_terms.rate_weight, flow_terms.min_weighted_rate)
        key = (weighted_rate * flow_terms.factor + flow_terms.offset, flow_terms.tie_breaker)
        if key[0] >= best_key[0] and key > best_key:  # the first test is cheaper, and usually fails
            best_flow_index = flow_index
            best_key = key
    return best_flow_index


@kernel
def _update_metric_terms(gnb: GnbState, grants: SlotGrants, state: _ClassicalState, link_index: int) -> None:
    """Compute the metric terms of a link's flows that have pending bits."""
    policy = state.policy[0]
    if policy.policy_index in (_LENA_QOS, _SRSRAN_QOS):
        _update_ue_metric_terms(gnb, grants, state, link_index)
        return
    link = gnb.links[link_index]
    for flow_index in range(link.first_flow_index, link.end_flow_index):
        flow = gnb.flows[flow_index]
        flow_grant = grants.flows[flow_index]
        terms = state.terms[flow_index]
        if not flow_grant.pending_bits:
            continue
        terms.rate_weight = 1 / terms.average_bits_per_slot
        terms.factor = 1.0
        terms.tie_breaker = -flow_grant.hol_arrival_ms  # equal CQIs are common, and the UE index would be unfair
        if policy.policy_index == _MAX_CQI:
            terms.rate_weight = 1.0
        elif policy.policy_index == _MAX_WEIGHT:
            terms.rate_weight = flow_grant.pending_bits
        elif policy.policy_index == _EDF:
            terms.factor = 0.0
            terms.offset = -(flow_grant.hol_arrival_ms + flow.latency_ms)
        elif policy.policy_index == _M_LWDF and _has_delay_term(policy, flow):
            terms.factor = _compute_weighted_delay(gnb, grants, policy, flow_index)
        elif policy.policy_index == _EXP_PF and _has_delay_term(policy, flow):
            excess_delay = _compute_weighted_delay(gnb, grants, policy, flow_index) - policy.mean_weighted_delay
            exponent = excess_delay / (1 + math.sqrt(policy.mean_weighted_delay))
            terms.factor = math.exp(min(max(exponent, -_MAX_EXPONENT), _MAX_EXPONENT))


@inline_kernel
def _has_delay_term(policy: _Policy, flow: FlowState) -> bool:
    """A flow without a deadline has the PF metric, unless no flow has a deadline: then all delays count equally."""
    return flow.latency_ms < np.inf or not policy.has_deadlines


@inline_kernel
def _compute_weighted_delay(gnb: GnbState, grants: SlotGrants, policy: _Policy, flow_index: int) -> float:
    """Return the head-of-line delay times the weight of Andrews et al.: -ln(allowed late fraction) / deadline."""
    flow = gnb.flows[flow_index]
    hol_delay_slots = compute_age_slots(gnb, grants.flows[flow_index].hol_arrival_ms)
    if not policy.has_deadlines:
        return hol_delay_slots
    return -math.log(1 - flow.reliability) * hol_delay_slots * gnb.config[0].slot_ms / flow.latency_ms


@inline_kernel
def _update_ue_metric_terms(gnb: GnbState, grants: SlotGrants, state: _ClassicalState, link_index: int) -> None:
    """5G-LENA and srsRAN rank UEs, so a link's flows have equal terms. They are served by priority."""
    link = gnb.links[link_index]
    granted_bits = 0
    has_pending_sr = False
    for flow_index in range(link.first_flow_index, link.end_flow_index):
        granted_bits += gnb.flows[flow_index].granted_bits
        if gnb.flows[flow_index].is_sr_only and grants.flows[flow_index].pending_bits:
            has_pending_sr = True

    is_lena = state.policy[0].policy_index == _LENA_QOS
    window_slots = LENA_WINDOW_SLOTS if is_lena else PF_WINDOW_SLOTS
    average_bits_per_slot = update_average_rate(
        state.link_rates[link_index], granted_bits, gnb.occasion[0].pxsch_slot, window_slots
    )
    gbr_weight = 0.0
    if is_lena:
        rate_weight = 1 / average_bits_per_slot
        qos_weight = compute_lena_weight(gnb, grants, link_index)
    else:
        # srsRAN takes the rate of the whole carrier over the squared average, both in bytes.
        rate_weight = gnb.occasion[0].prb_count * 8 / average_bits_per_slot**2
        gbr_weight, qos_weight = compute_srsran_weights(gnb, grants, state.flow_rates, link_index)
    for flow_index in range(link.first_flow_index, link.end_flow_index):
        terms = state.terms[flow_index]
        terms.rate_weight = rate_weight
        terms.min_weighted_rate = 1.0 if gbr_weight > 1 else 0.0
        terms.factor = qos_weight
        terms.offset = np.inf if has_pending_sr and not is_lena else 0.0  # srsRAN answers a scheduling request first
        terms.tie_breaker = -flow_index
