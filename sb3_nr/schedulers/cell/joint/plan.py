"""The state of a joint allocation: each link's request, each cell's resources, and the links in each RBG.

A source of interference is a cell in the downlink and a request in the uplink. A victim is a request in the downlink
and a cell in the uplink.
"""

from typing import NamedTuple

import numpy as np

from sb3_nr._jit.records import Flag, Record, RecordArray, RecordMatrix, create_parameter_record
from sb3_nr._jit.state_tuple import state_tuple
from sb3_nr.mac.gnb_state import INVALID_INDEX, GnbState
from sb3_nr.mac.neighbours import zero_serving_cells
from sb3_nr.nr.tdd import DL, UL
from sb3_nr.schedulers.cell.joint.parameters import JointParameters

# The values of `Request.phase`, in the order in which they are planned. A forced request ignores what others lose.
FORCED_SLA = 0  # a retransmission or a small transport block
SLA = 1
FORCED_BEST_EFFORT = 2  # a retransmission
BEST_EFFORT = 3
PHASE_COUNT = 4
UNPLANNED = PHASE_COUNT  # only its running or configured grant is in the plan


class PlanHeader(Record):
    """The occasions that the plan is for."""

    pdcch_slot: int
    start_tick: int
    direction: int
    allows_type0: Flag
    is_complete: Flag
    request_count: int
    coupling_row_length: int
    # The range of the priority levels of the due flows, in the cell of the latest preview
    min_priority_level: float
    max_priority_level: float


class Weight(Record):
    """What a policy says of an active flow or of a pending retransmission, at a preview."""

    bit_value: float
    is_due: Flag  # it is served ahead of best effort. Only then are the next two fields valid
    priority_level: float  # the `priority` that is in effect
    due_bits: int  # the most bits that a flow gets ahead of best effort


class Request(Record):
    """What one link asks for, and what the plan gives it."""

    link_index: int
    cell_index: int
    first_coupling_index: int  # where its source's row of `JointPlan.couplings` starts
    victim_index: int
    next_request_index: int  # the next one of its cell, or INVALID_INDEX

    phase: int
    is_retx: Flag
    has_cg: Flag  # its link's configured grant is due
    quota_index: int
    time_index: int
    olla_flow_index: int  # as in its grant at the preview
    aggregation_level: int  # the CCEs that its first planned RBG takes
    bit_value: float
    demand_bits: float
    max_prbs: int  # what a retransmission needs, or what the UE's power allows
    re_per_prb: float  # on all its layers
    max_sinr: float  # at which the Shannon capacity is that of the highest MCS
    full_power_prbs: float

    rbg_mask: int
    planned_prbs: int
    planned_bits: float
    current_bit_value: float  # falls as `planned_bits` grow


class CellBudget(Record):
    """What a cell can still grant, besides PRBs."""

    first_request_index: int  # or INVALID_INDEX
    free_cces: int
    free_ue_grants: int
    max_gain: float  # the highest of its row of `JointPlan.gains`


class RbgEntry(Record):
    """PRBs of one RBG that the plan gives to a request."""

    request_index: int
    victim_index: int
    re_count: float
    signal: float  # as in `JointPlan.signals`, at the link's power
    efficiency: float  # in bits per resource element, under the interference planned so far


@state_tuple
class JointPlan(NamedTuple):
    """The state of one run."""

    parameters: np.ndarray  # one record with the fields of JointParameters
    header: RecordArray[PlanHeader]  # one element
    # Constant during a run, and relative to the noise
    csi_interference: np.ndarray  # [link, RBG]: the interference and the noise that the link's CSI reports assume
    neighbour_snrs: np.ndarray  # [link, cell]: `NetworkState.reported_snrs`, with 0 for the serving cell
    bit_values: np.ndarray  # [link]: that of its latest request

    flow_weights: RecordArray[Weight]  # [flow]
    retx_weights: RecordArray[Weight]  # [link]
    requests: RecordArray[Request]
    request_indices: np.ndarray  # [link]: valid if that request is of the plan and names the link
    signals: np.ndarray  # [request, RBG]: the SNR whose Shannon capacity is that of the link's MCS, with its margin
    configured_prbs: np.ndarray  # [request, RBG]: valid with `has_cg`
    couplings: np.ndarray  # [source * `coupling_row_length` + victim]
    interference: np.ndarray  # [RBG, victim], with the noise
    entries: RecordMatrix[RbgEntry]  # [RBG, entry]
    entry_counts: np.ndarray  # [RBG]
    cells: RecordArray[CellBudget]
    free_prbs: np.ndarray  # [cell, RBG]
    quota_prbs: np.ndarray  # [cell, quota]: what is still available
    gains: np.ndarray  # [cell, RBG]: the net gain per PRB of the cell's best request, when it was last evaluated
    order: np.ndarray  # a work buffer of request indices
    sort_keys: np.ndarray  # [request]


def create_joint_plan(gnb: GnbState, parameters: JointParameters) -> JointPlan:
    """Create the state at the start of a run, and ask the engine for previews.

    :param gnb: The gNB's state of a run that has not started.
    :param parameters: The constants of the joint allocation.
    """
    gnb.config["is_joint"] = True
    network = gnb.network
    link_count, cell_count = network.reported_snrs.shape
    rbg_count = len(gnb.rbg_sizes)
    cell_indices = gnb.links["cell_index"]
    neighbour_snrs = zero_serving_cells(gnb, network.reported_snrs)
    csi_interference = np.where(
        gnb.links["direction"][:, None] == DL,
        neighbour_snrs @ network.joint_csi_interference[DL],
        network.joint_csi_interference[UL, cell_indices],
    )
    if gnb.config["has_array"][0]:
        parameters = parameters._replace(interference_floor=parameters.array_interference_floor)
    return JointPlan(
        parameters=create_parameter_record(parameters),
        header=PlanHeader.zeros(1, start_tick=-1),
        csi_interference=1 + csi_interference,
        neighbour_snrs=neighbour_snrs,
        bit_values=np.ones(link_count),
        flow_weights=Weight.zeros(len(gnb.flows)),
        retx_weights=Weight.zeros(link_count),
        requests=Request.zeros(link_count),
        request_indices=np.zeros(link_count, np.int64),
        signals=np.zeros((link_count, rbg_count), np.float32),
        configured_prbs=np.zeros((link_count, rbg_count)),
        couplings=np.zeros(link_count * cell_count, np.float32),
        interference=np.zeros((rbg_count, max(link_count, cell_count)), np.float32),
        entries=RbgEntry.zeros((rbg_count, link_count)),
        entry_counts=np.zeros(rbg_count, np.int64),
        cells=CellBudget.zeros(cell_count, first_request_index=INVALID_INDEX),
        free_prbs=np.zeros((cell_count, rbg_count), np.int64),
        quota_prbs=np.zeros((cell_count, gnb.quotas.shape[1]), np.int64),
        gains=np.zeros((cell_count, rbg_count)),
        order=np.zeros(link_count, np.int64),
        sort_keys=np.zeros(link_count),
    )
