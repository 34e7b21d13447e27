"""The state of `tuned`."""

from typing import NamedTuple

import numpy as np

from sb3_nr._jit.records import Flag, Record, RecordArray, RecordMatrix, create_parameter_record
from sb3_nr._jit.state_tuple import state_tuple
from sb3_nr.mac.gnb_state import GnbState
from sb3_nr.schedulers.cell.average_load import AverageLoad, create_average_loads
from sb3_nr.schedulers.cell.average_rate import AverageRate
from sb3_nr.schedulers.cell.grant_length import GrantLengths, create_grant_lengths
from sb3_nr.schedulers.cell.tuned.parameters import TunedParameters

NOT_ELIGIBLE = -np.inf  # the priority metric of a flow or a retransmission that is not served ahead of best effort


class TunedFlow(Record):
    """One active flow at the current occasion."""

    sla_bits: int  # the most bits that it gets ahead of best effort; 0 for a best-effort flow
    can_defer: Flag  # it leaves the slot's last UE grant to a best-effort flow
    priority_metric: float  # without the terms that depend on the RBG
    fade_weight: float  # the metric per dB by which an RBG's reported SINR exceeds the link's mean
    best_effort_weight: float  # the best-effort metric per unit of spectral efficiency
    service_time_slots: float  # the time that the whole carrier needs for its `sla_bits`
    carrier_bits: float  # what the whole carrier holds in this slot, at the link's mean efficiency


class TunedLink(Record):
    """One link. The last two fields persist between occasions."""

    best_rbg_index: int  # its best free RBG when last searched, or INVALID_INDEX
    retx_priority_metric: float
    is_retx_tried: Flag  # this pass has already tried to allocate its retransmission
    is_postponed: Flag  # it gets no grant at this occasion, since its urgent packet would not fit
    has_margin: Flag  # the MCS of this occasion follows from `apply_mcs_margin`, which also sets the next two fields
    target_bler: float
    diversity_fraction: float  # the fraction of its efficiency that a run gives up to have two parts
    olla_offset_db: float  # subtracted from the margin
    processed_nack_count: int  # the part of `LinkState.explicit_mcs_nack_count` that the OLLA has processed


@state_tuple
class TunedState(NamedTuple):
    """The state of one run."""

    parameters: np.ndarray  # one record with the fields of TunedParameters
    flows: RecordArray[TunedFlow]
    links: RecordArray[TunedLink]
    average_rates: RecordArray[AverageRate]  # [flow]
    loads: RecordMatrix[AverageLoad]  # [direction, cell]
    lengths: GrantLengths


def create_tuned_state(gnb: GnbState, parameters: TunedParameters) -> TunedState:
    """Create the state at the start of a run.

    :param gnb: The gNB's state of the run.
    :param parameters: The parameters of the scheduler.
    """
    return TunedState(
        parameters=create_parameter_record(parameters),
        flows=TunedFlow.zeros(len(gnb.flows)),
        links=TunedLink.zeros(len(gnb.links)),
        average_rates=AverageRate.zeros(len(gnb.flows)),
        loads=create_average_loads(gnb, starts_idle=True),
        lengths=create_grant_lengths(gnb),
    )
