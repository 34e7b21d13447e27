"""The state of the decision process."""

from typing import NamedTuple

import numpy as np

from sb3_nr._jit.records import Flag, Record, RecordArray, RecordMatrix
from sb3_nr._jit.state_tuple import state_tuple
from sb3_nr.mac.gnb_state import INVALID_INDEX, GnbState
from sb3_nr.mac.grant import Grant
from sb3_nr.schedulers.cell.average_load import AverageLoad, create_average_loads
from sb3_nr.schedulers.cell.average_rate import AverageRate
from sb3_nr.schedulers.cell.decision_process.features import FeatureRow
from sb3_nr.schedulers.cell.decision_process.link_estimates import LinkEstimates, create_link_estimates
from sb3_nr.schedulers.cell.decision_process.tdd_capacity import TddCapacity, build_tdd_capacity
from sb3_nr.schedulers.cell.grant_length import GrantLengths, create_grant_lengths

MAX_ACTIONS = 32  # the rows of one decision
# A due candidate's reward is this times the logarithm of its waiting cost. A joint plan divides each score by it.
FLOW_SCORE_SCALE = 3.0


class Decision(Record):
    """The current occasion and the current decision. Service times are in slots of the whole carrier."""

    candidate_count: int  # the valid length of `DecisionState.candidates`
    backlog_slots: float  # the service time of the candidates with a due time, at the start of the occasion
    pending_slots: float  # the service time that all candidates still need
    max_demand_ratio: float  # over all candidates
    due_prbs: float  # what candidates with a due time have taken, as `update_average_load` counts it
    max_grant_count: int  # the UEs that the PDCCH and `max_ues_per_slot` allowed at the start of the occasion
    is_last_ue_grant: Flag  # they have come down to one more UE

    sees_neighbours: Flag  # the NEIGHBOUR_FEATURES are computed, and an action can mute an RBG; constant in a run
    mute_rbg_index: int  # the RBG that the last action of a flow decision mutes, or INVALID_INDEX
    action_count: int  # the valid length of `DecisionState.row_indices`
    is_uncontested: Flag  # the last flow decision had one candidate, and none was left out
    withheld_prbs: int  # the free PRBs that a joint plan hides from the selected candidate
    selected_index: int  # the candidate of an MCS decision; INVALID_INDEX in a flow decision
    has_several_lengths: Flag  # the options of the MCS decision differ in their time allocation

    # The limits of the grants that are planned for the selected candidate
    target_bits: int  # a grant grows until the flow has this many
    is_split: Flag  # a run in two parts is preferred, for frequency diversity
    max_used_prbs: int  # the free PRBs that a run may use up
    max_run_prbs: int
    max_rbg_prbs: int  # those of all RBGs in `DecisionState.planned_rbgs`


class Candidate(Record):
    """An active flow or a pending retransmission."""

    flow_index: int
    is_retx: Flag
    is_closed: Flag  # it cannot be selected again at this occasion
    is_row_stale: Flag  # its row of features must be computed again
    rbg_index: int  # its best free RBG when last searched, or INVALID_INDEX
    cqi: int  # of that RBG. Its row stays valid while its best free RBG has this CQI

    # The due packet is its oldest unallocated one that can meet its deadline.
    has_due_time: Flag  # it has a deadline, or its guaranteed rate is due
    is_expired: Flag  # no packet can meet its deadline
    due_time_ms: float
    due_tick: int  # the latest end of a transmission that is in time
    due_bits: int  # the queued bits up to the end of the due packet, or those that its guaranteed rate needs
    is_at_risk: Flag  # its slack is so short that its `priority` takes effect

    service_time_slots: float  # for all its pending bits
    demand_ratio: float  # the service time of all that is due by `due_tick`, over the time until then
    max_demand_ratio: float  # the highest `demand_ratio` of this or a later candidate in `candidate_order`


class FlowHistory(Record):
    """What the process remembers of one flow."""

    candidate_index: int  # at the last occasion at which it was active
    deadline_flow_count: int  # the flows with a deadline in its cell and direction
    weighted_prbs: float  # allocated since the start, each times its `prb_weight` and its repetitions
    # Estimates from its head-of-line packets and HARQ failures, since the gNB does not see every packet
    seen_packet_count: int
    late_packet_count: int
    last_seen_arrival_ms: float
    last_late_arrival_ms: float
    harq_dropped_bits: int  # the flow's running total when it was last active

    # These fields of its `Candidate`, as they were at the start of the occasion
    has_due_time: Flag
    is_expired: Flag
    due_time_ms: float
    due_tick: int
    due_bits: int


class McsOption(Record):
    """One action of an MCS decision, beside its element of `DecisionState.plans`."""

    predicted_sinr_db: float  # of its PRBs, at full power per PRB
    margin_db: float  # that SINR, after the uplink power backoff, minus the SINR that its MCS requires


@state_tuple
class DecisionState(NamedTuple):
    """The state of one run. Action `a` of the current decision has the features `rows[row_indices[a]]`."""

    decision: RecordArray[Decision]  # one element
    row_indices: np.ndarray  # [action]. In a flow decision, a row's index is also that of its candidate
    rows: RecordArray[FeatureRow]  # one for each element of `candidates`, and then MAX_ACTIONS for MCS options
    scores: np.ndarray  # [row]: `learned`'s cached score, or NaN if the row has changed since
    candidates: RecordArray[Candidate]  # the active flows, and then the pending retransmissions
    candidate_order: np.ndarray  # indices: by due time, then the expired ones, then the others by head-of-line delay
    sort_keys: np.ndarray  # [candidate]
    planned_rbgs: np.ndarray  # the whole RBGs that the selected flow could have: its own, and then the best first
    plans: RecordArray[Grant]  # [action]: the PRBs, the time allocation and the MCS of an MCS option
    nominal_plan: RecordArray[Grant]  # one element: the plan at the MCS without a margin
    mcs_options: RecordArray[McsOption]  # [action]
    flows: RecordArray[FlowHistory]
    average_rates: RecordArray[AverageRate]  # [flow]
    loads: RecordMatrix[AverageLoad]  # [direction, cell]: of the candidates with a due time
    estimates: LinkEstimates
    tdd_capacity: TddCapacity
    lengths: GrantLengths


def create_decision_state(gnb: GnbState, sees_neighbours: bool = False) -> DecisionState:
    """Create the state at the start of a run.

    :param gnb: The gNB's state of the run.
    :param sees_neighbours: Whether a layout's decisions have the NEIGHBOUR_FEATURES and the action that mutes an RBG.
    """
    flow_count = len(gnb.flows)
    max_candidate_count = flow_count + len(gnb.links)
    row_count = max_candidate_count + MAX_ACTIONS
    flow_links = gnb.links[gnb.flows["link_index"]]
    carrier_indices = 2 * flow_links["cell_index"] + flow_links["direction"]
    deadline_flow_counts = np.bincount(carrier_indices, weights=np.isfinite(gnb.flows["latency_ms"]))
    return DecisionState(
        decision=Decision.zeros(
            1, sees_neighbours=sees_neighbours and gnb.config["cell_count"][0] > 1, mute_rbg_index=INVALID_INDEX
        ),
        row_indices=np.zeros(MAX_ACTIONS, np.int64),
        rows=FeatureRow.zeros(row_count),
        scores=np.zeros(row_count),
        candidates=Candidate.zeros(max_candidate_count),
        candidate_order=np.zeros(max_candidate_count, np.int64),
        sort_keys=np.zeros(max_candidate_count),
        planned_rbgs=np.zeros(len(gnb.rbg_sizes) + 1, np.int64),  # the element after the last valid one is overwritten
        plans=Grant.zeros(MAX_ACTIONS),
        nominal_plan=Grant.zeros(1),
        mcs_options=McsOption.zeros(MAX_ACTIONS),
        flows=FlowHistory.zeros(
            flow_count,
            deadline_flow_count=deadline_flow_counts[carrier_indices],
            last_seen_arrival_ms=-np.inf,
            last_late_arrival_ms=-np.inf,
        ),
        average_rates=AverageRate.zeros(flow_count),
        loads=create_average_loads(gnb, starts_idle=False),
        estimates=create_link_estimates(gnb),
        tdd_capacity=build_tdd_capacity(gnb),
        lengths=create_grant_lengths(gnb),
    )
