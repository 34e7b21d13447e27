"""The constructive pass of the search: queueing the admitted flows, and serving each with its best candidates."""

import numpy as np

from sb3_nr._jit.decorators import inline_kernel, kernel
from sb3_nr._jit.mlp import CompiledMlp, find_best_row
from sb3_nr.slicing.grid.admission import admit_flows, create_admission, reset_admission
from sb3_nr.slicing.grid.allocator import is_ue_busy_in_tick, reset_grid, resize_tb
from sb3_nr.slicing.grid.slot_tree import get_end_tick, get_max_numerology, get_min_numerology, get_start_tick
from sb3_nr.slicing.grid.state import GridState
from sb3_nr.slicing.search.candidates import create_candidate_set, generate_candidates
from sb3_nr.slicing.search.state import LCG_MODULUS, CandidateSet, Search

_MAX_BATCH_SIZE = 64  # the flows that one repair may reallocate

# The `sign` of `update_pending_prbs`.
ENQUEUE = 1.0
DEQUEUE = -1.0
NO_DROPOUT = 0


def create_search(state: GridState, seed: int) -> Search:
    """Create the state of a search.

    :param state: The grid.
    :param seed: The seed of the search's random number generator.
    """
    batch_size = min(len(state.flows), _MAX_BATCH_SIZE)
    return Search(
        admission=create_admission(state),
        candidates=create_candidate_set(state, seed),
        batch=np.empty(batch_size, np.int64),
        saved_tb_prbs=np.empty((batch_size, len(state.slots)), np.int16),
        best_tb_prbs=np.empty_like(state.tb_prbs),
    )


def reset_search(state: GridState, search: Search, seed: int) -> None:
    """Make the search of an earlier window equal to a new one, which is much faster than creating that.

    :param state: The grid.
    :param search: The search on a grid of the same scenario.
    :param seed: The seed of the search's random number generator.
    """
    reset_admission(state, search.admission)
    search.candidates.context.view(np.uint8).fill(0)
    search.candidates.context["rng_state"] = seed % LCG_MODULUS


@inline_kernel
def estimate_missing_prbs(state: GridState, flow_index: int) -> float:
    """Return a flow's missing bits, in PRBs at its maximum bits per PRB.

    :param state: The grid.
    :param flow_index: The flow.
    """
    flow = state.flows[flow_index]
    return max(0, flow.required_bits - flow.allocated_bits) / flow.max_bits_per_prb


@inline_kernel
def is_underserved(state: GridState, search: Search, flow_index: int) -> bool:
    """Return whether a flow is admitted and has missing bits.

    :param state: The grid.
    :param search: The search.
    :param flow_index: The flow.
    """
    flow = state.flows[flow_index]
    return search.admission.flows[flow_index].is_admitted != 0 and flow.allocated_bits < flow.required_bits


@inline_kernel
def update_pending_prbs(state: GridState, search: Search, flow_indices: np.ndarray, sign: float) -> None:
    """Add the missing PRBs of some flows to the pending totals, or subtract them.

    :param state: The grid.
    :param search: The search.
    :param flow_indices: The flows. Those that are not admitted are skipped.
    :param sign: ENQUEUE or DEQUEUE.
    """
    candidates = search.candidates
    context = candidates.context[0]
    for flow_index in flow_indices:
        if not is_underserved(state, search, flow_index):
            continue
        flow = state.flows[flow_index]
        delta_prbs = sign * estimate_missing_prbs(state, flow_index)
        numerologies = flow.feasible_numerologies & search.admission.ues[flow.ue_index].numerologies
        context.pending_prbs += delta_prbs
        context.pending_prbs_by_min_numerology[get_min_numerology(numerologies)] += delta_prbs
        context.pending_prbs_by_max_numerology[get_max_numerology(numerologies)] += delta_prbs
        candidates.pending_prbs_by_ue[flow.ue_index] += delta_prbs
        if state.ues[flow.ue_index].prb_count:
            for tick in range(state.config[0].tick_count):
                is_busy = is_ue_busy_in_tick(state, flow.ue_index, tick)
                candidates.busy_pending_prbs[tick] += delta_prbs if is_busy else 0.0


@inline_kernel
def allocate_candidate(state: GridState, candidates: CandidateSet, flow_index: int, candidate_index: int) -> None:
    """Allocate one candidate.

    :param state: The grid.
    :param candidates: The flow's candidates.
    :param flow_index: The flow.
    :param candidate_index: The candidate.
    """
    node = candidates.nodes[candidate_index]
    if state.tb_prbs[flow_index, node] == 0:  # the UE becomes busy in this slot
        for tick in range(get_start_tick(node), get_end_tick(node)):
            candidates.busy_pending_prbs[tick] += candidates.pending_prbs_by_ue[state.flows[flow_index].ue_index]
    resize_tb(state, flow_index, node, candidates.prb_counts[candidate_index])


@inline_kernel
def _serve_flow(state: GridState, search: Search, scorer: CompiledMlp, flow_index: int, dropout_percent: int) -> None:
    """Allocate the flow's best candidate until it has its required bits, or has no candidate even without dropout."""
    flow = state.flows[flow_index]
    candidates = search.candidates
    while flow.allocated_bits < flow.required_bits:
        candidate_count = generate_candidates(state, search.admission, candidates, flow_index, dropout_percent)
        if candidate_count:
            allocate_candidate(
                state, candidates, flow_index, find_best_row(scorer, candidates.features, candidate_count)
            )
        elif dropout_percent:
            dropout_percent = NO_DROPOUT
        else:
            return


@kernel
def serve_pending_flows(
    state: GridState, search: Search, scorer: CompiledMlp, flow_indices: np.ndarray, dropout_percent: int
) -> None:
    """Dequeue and serve some flows, in order.

    :param state: The grid.
    :param search: The search.
    :param scorer: The network that scores candidates.
    :param flow_indices: Flows that `update_pending_prbs` has enqueued. Those that are not admitted are skipped.
    :param dropout_percent: As for `generate_candidates`.
    """
    for index, flow_index in enumerate(flow_indices):
        if search.admission.flows[flow_index].is_admitted:
            update_pending_prbs(state, search, flow_indices[index : index + 1], DEQUEUE)
            _serve_flow(state, search, scorer, flow_index, dropout_percent)


@kernel
def admit_and_enqueue(state: GridState, search: Search) -> int:
    """Reset the work counter, admit flows and enqueue them. The grid keeps its TBs.

    :param state: The grid.
    :param search: The search.
    :return: The number of rejected flows.
    """
    context = search.candidates.context[0]
    context.work = 0
    context.pending_prbs = 0.0
    context.pending_prbs_by_min_numerology[:] = 0.0
    context.pending_prbs_by_max_numerology[:] = 0.0
    search.candidates.pending_prbs_by_ue[:] = 0.0
    search.candidates.busy_pending_prbs[:] = 0.0
    rejected_count = admit_flows(state, search.admission)
    update_pending_prbs(state, search, search.admission.service_order, ENQUEUE)
    return rejected_count


@kernel
def restart_search(state: GridState, search: Search, load_factor: float) -> int:
    """Empty the grid, scale the demands, and admit and enqueue flows.

    :param state: The grid.
    :param search: The search.
    :param load_factor: The factor on all demands.
    :return: The number of rejected flows.
    """
    reset_grid(state, load_factor)
    return admit_and_enqueue(state, search)
