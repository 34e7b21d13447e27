"""The decision process of NRSliceCandidates-v0: the search's first pass, one candidate per step."""

import numpy as np

from sb3_nr._jit.decorators import kernel
from sb3_nr._jit.mlp import CompiledMlp
from sb3_nr._jit.records import copy_records
from sb3_nr.slicing.grid import Grid
from sb3_nr.slicing.grid.state import GridState, copy_array
from sb3_nr.slicing.search.candidates import MAX_CANDIDATES, create_candidate_set, generate_candidates
from sb3_nr.slicing.search.serving import (
    DEQUEUE,
    ENQUEUE,
    NO_DROPOUT,
    allocate_candidate,
    create_search,
    estimate_missing_prbs,
    is_underserved,
    restart_search,
    serve_pending_flows,
    update_pending_prbs,
)
from sb3_nr.slicing.search.state import Search

_BEFORE_FIRST_FLOW = -1  # an index into the service order


class CandidateEpisode:
    """One pass over a grid, with the search's service order and candidates, in which the caller selects each candidate.

    `order_index` is the current flow's index in the service order, and `candidate_count` is 0 once the pass has ended.

    :param grid: The grid to allocate.
    :param rollout_scorer: The scorer that completes the pass in `compute_shortfall_prbs`.
    """

    def __init__(self, grid: Grid, rollout_scorer: CompiledMlp) -> None:
        state = grid.state
        self.grid = grid
        self._search = create_search(state, seed=0)
        self._rollout_scorer = rollout_scorer
        self._rollout_state = state._replace(
            flows=copy_records(state.flows),
            ues=copy_records(state.ues),
            slots=copy_records(state.slots),
            ue_busy_ticks=state.ue_busy_ticks.copy(),
            tb_prbs=state.tb_prbs.copy(),
        )
        self._rollout_search = self._search._replace(candidates=create_candidate_set(state, seed=0))
        restart_search(state, self._search, 1.0)
        self.order_index, self.candidate_count = _advance_to_next_choice(state, self._search, _BEFORE_FIRST_FLOW)

    def get_candidates(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the features, with zero rows after the last candidate, and the action mask."""
        features = self._search.candidates.features.copy()
        features[self.candidate_count :] = 0
        mask = np.zeros(MAX_CANDIDATES, np.int8)
        mask[: self.candidate_count] = 1
        return features, mask

    def step(self, candidate_index: int) -> None:
        """Allocate one candidate, and generate the next candidates.

        :param candidate_index: An index below `candidate_count`.
        """
        self.order_index, self.candidate_count = _advance_episode(
            self.grid.state, self._search, self.order_index, candidate_index
        )

    def compute_shortfall_prbs(self) -> float:
        """Return the missing PRBs of the admitted flows after `rollout_scorer` completes the pass on a copy."""
        return _roll_out(
            self.grid.state,
            self._search,
            self._rollout_state,
            self._rollout_search,
            self._rollout_scorer,
            self.order_index,
        )


@kernel
def _advance_to_next_choice(state: GridState, search: Search, order_index: int) -> tuple[int, int]:
    """Find the first flow from `order_index` on that has candidates, and return its order index and their count."""
    service_order = search.admission.service_order
    while order_index < len(service_order):
        if order_index != _BEFORE_FIRST_FLOW and is_underserved(state, search, service_order[order_index]):
            flow_index = service_order[order_index]
            candidate_count = generate_candidates(state, search.admission, search.candidates, flow_index, NO_DROPOUT)
            if candidate_count:
                return order_index, candidate_count
        order_index += 1
        update_pending_prbs(state, search, service_order[order_index : order_index + 1], DEQUEUE)
    return order_index, 0


@kernel
def _advance_episode(state: GridState, search: Search, order_index: int, candidate_index: int) -> tuple[int, int]:
    allocate_candidate(state, search.candidates, search.admission.service_order[order_index], candidate_index)
    return _advance_to_next_choice(state, search, order_index)


@kernel
def _roll_out(
    state: GridState,
    search: Search,
    rollout_state: GridState,
    rollout_search: Search,
    scorer: CompiledMlp,
    order_index: int,
) -> float:
    """Copy the state, complete the pass on the copy, and return the missing PRBs of the admitted flows."""
    copy_array(state.flows, rollout_state.flows)
    copy_array(state.ues, rollout_state.ues)
    copy_array(state.slots, rollout_state.slots)
    copy_array(state.ue_busy_ticks, rollout_state.ue_busy_ticks)
    copy_array(state.tb_prbs, rollout_state.tb_prbs)
    copy_array(search.candidates.context, rollout_search.candidates.context)
    copy_array(search.candidates.pending_prbs_by_ue, rollout_search.candidates.pending_prbs_by_ue)
    copy_array(search.candidates.busy_pending_prbs, rollout_search.candidates.busy_pending_prbs)

    service_order = search.admission.service_order
    # The current flow has been dequeued, and `serve_pending_flows` dequeues it again.
    update_pending_prbs(rollout_state, rollout_search, service_order[order_index : order_index + 1], ENQUEUE)
    serve_pending_flows(rollout_state, rollout_search, scorer, service_order[order_index:], NO_DROPOUT)
    shortfall_prbs = 0.0
    for flow_index in service_order:
        if search.admission.flows[flow_index].is_admitted:
            shortfall_prbs += estimate_missing_prbs(rollout_state, flow_index)
    return shortfall_prbs
