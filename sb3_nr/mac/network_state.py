"""What the one scheduler of a layout knows of all its cells: their bands, their powers, RSRP reports and grants."""

from typing import NamedTuple

import numpy as np

from sb3_nr._jit.records import Record
from sb3_nr._jit.state_tuple import state_tuple
from sb3_nr.nr.tdd import DIRECTIONS

MAX_REPORTED_CELLS = 8  # maxCellReport of TS 38.331 6.4
# With joint scheduling, a CSI report assumes that each other cell uses this fraction of its PRBs.
JOINT_CSI_LOAD = 0.5


class RbgActivity(Record):
    """The latest grants of one cell in one RBG and direction."""

    link_index: int  # the link with the largest of them
    end_tick: int  # when the last of them ends
    prb_fraction: float  # of the RBG
    power: float  # their mean power over the RBG, relative to the nominal one


@state_tuple
class NetworkState(NamedTuple):
    """The value of `GnbState.network`. A scenario without a layout has one cell and no reports."""

    # [cell, RBG]: the downlink power per PRB, relative to the nominal one. An RBG with 0 is not used.
    dl_power: np.ndarray
    cell_bands: np.ndarray  # [cell, RBG]: whether `frequency_reuse` lets the cell use the RBG, in both directions
    edge_bands: np.ndarray  # [cell, RBG]: the same for its UEs with `LinkState.is_edge`
    link_band_prbs: np.ndarray  # [link, RBG]: the size of each RBG that the link may use and reports on, else 0
    # [link, cell]: the linear SNR from (DL) or at (UL) a cell at the nominal power, by the UE's RSRP report. The cells
    # that it does not report have equal parts of the remaining interference, which its SS-SINR report gives.
    reported_snrs: np.ndarray
    activity: np.ndarray  # [direction, cell, RBG] of RbgActivity
    # [direction, cell, RBG]: what CSI reports assume with joint scheduling. DL: the cell's relative power.
    # UL: the interference that it receives, relative to the noise.
    joint_csi_interference: np.ndarray


def create_network_state(cell_count: int, link_count: int, rbg_sizes: np.ndarray) -> NetworkState:
    """Create the state of cells that use the whole carrier at the nominal power.

    :param cell_count: The number of cells.
    :param link_count: The number of links.
    :param rbg_sizes: The size of each RBG.
    """
    shape = (cell_count, len(rbg_sizes))
    return NetworkState(
        dl_power=np.ones(shape, np.float32),
        cell_bands=np.ones(shape, np.uint8),
        edge_bands=np.ones(shape, np.uint8),
        link_band_prbs=np.tile(rbg_sizes, (link_count, 1)),
        reported_snrs=np.zeros((link_count, cell_count), np.float32),
        activity=RbgActivity.zeros((len(DIRECTIONS), *shape)),
        joint_csi_interference=np.zeros((len(DIRECTIONS), *shape), np.float32),
    )
