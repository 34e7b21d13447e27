"""The moving average of the fraction of a cell's PRBs that flows with an SLA take."""

from sb3_nr._jit.decorators import inline_kernel
from sb3_nr._jit.records import Record, RecordMatrix
from sb3_nr.mac.gnb_state import GnbState

_WINDOW_SLOTS = 100


class AverageLoad(Record):
    """The average load of one cell in one direction."""

    sample_count: int  # the slots with an occasion that the average holds, up to its window
    slot: int  # the latest of them
    prb_fraction: float


def create_average_loads(gnb: GnbState, starts_idle: bool) -> RecordMatrix[AverageLoad]:
    """Create the averages by [direction, cell].

    :param gnb: The gNB's state of the run.
    :param starts_idle: If true, the cell counts as idle for a whole window before the run. Otherwise the average is the
        plain mean until the window is full, so that it is unbiased in a short episode.
    """
    shape = (2, gnb.config["cell_count"][0])
    return AverageLoad.zeros(shape, slot=-1, sample_count=_WINDOW_SLOTS if starts_idle else 0)


@inline_kernel
def update_average_load(gnb: GnbState, loads: RecordMatrix[AverageLoad], weighted_prbs: float) -> None:
    """Add the current scheduling occasion to its average. The occasions of one slot add up to one sample.

    :param gnb: The gNB's state.
    :param loads: The averages by [direction, cell].
    :param weighted_prbs: The PRBs that flows with an SLA took, each times its `prb_weight` and its repetitions.
    """
    occasion = gnb.occasion[0]
    load = loads[occasion.direction, occasion.cell_index]
    if occasion.pxsch_slot > load.slot:
        load.slot = occasion.pxsch_slot
        load.sample_count = min(load.sample_count + 1, _WINDOW_SLOTS)
        load.prb_fraction -= load.prb_fraction / load.sample_count
    load.prb_fraction = min(load.prb_fraction + weighted_prbs / gnb.config[0].prb_count / load.sample_count, 1.0)
