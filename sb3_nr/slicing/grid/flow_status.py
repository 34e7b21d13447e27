"""What a planner may know of a flow's packets and channel. A simulation updates it for each window."""

from typing import Annotated

import numpy as np

from sb3_nr._jit.records import Flag, Record, RecordArray
from sb3_nr.scenario.schema import TICKS_PER_MS
from sb3_nr.slicing.grid.state import GridState

# The sizes of an action of NRSlice-v0 with `windows`: each has the highest MCS with this margin on the predicted SINR.
SIZE_MARGINS_DB = (-3.0, -1.0, 1.0, 3.0, 6.0, 9.0, 13.0, 18.0)
SIZE_COUNT = len(SIZE_MARGINS_DB)
REFERENCE_SIZE_INDEX = 1  # the size at which demands are counted: about that of the OLLA at a BLER of 10%


class FlowStatus(Record):
    """One flow at the start of a window. The fields after `has_errors` are valid only if that is set."""

    pending_bits: int  # its queue, or only its SLA's bits if it exceeds its contract
    order_key: float  # flows with a lower key are served first
    # The due packets are the oldest that can still be on time, and those that arrived within one window after them.
    due_ms: float  # their earliest deadline, from the start of the window
    due_fraction: float  # their estimated fraction of `pending_bits`
    reliability: float

    has_errors: Flag  # its transport blocks can fail
    predicted_sinr_db: float
    prediction_std_db: float  # the standard deviation of that prediction's error
    fading_std_db: float  # that of the reported SINRs over time and frequency
    wideband_loss_db: float  # by which the latest wideband CQI is below the mean of the sub-band CQIs
    mcs: Annotated[np.ndarray, (np.int64, SIZE_COUNT)]  # [size]
    margins_db: Annotated[np.ndarray, (np.float64, SIZE_COUNT)]  # [size]: the predicted over the required SINR


def create_static_statuses(state: GridState) -> RecordArray[FlowStatus]:
    """Create the statuses of a single window, whose links have no errors and whose data arrives at its start.

    :param state: The grid.
    """
    return FlowStatus.zeros(
        len(state.flows),
        pending_bits=state.flows["required_bits"],
        due_ms=state.flows["deadline_tick"] / TICKS_PER_MS,
        due_fraction=1.0,
    )
