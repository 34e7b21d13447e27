"""What a grant would suffer from the other cells' grants so far, and what it would cost them, by the RSRP reports."""

import math

import numpy as np

from sb3_nr._jit.decorators import inline_kernel, kernel
from sb3_nr.mac.gnb_state import LATEST_REPORT, GnbState
from sb3_nr.mac.grant import HOPPING
from sb3_nr.mac.power_pattern import get_tx_power
from sb3_nr.mac.resource_grid import SlotGrants
from sb3_nr.nr.tdd import DL

_MIN_RELATIVE_INTERFERENCE = 0.01  # the loss of a link whose interference grows by less is neglected


def zero_serving_cells(gnb: GnbState, values: np.ndarray) -> np.ndarray:
    """Return a copy of an array with 0 for each link's serving cell.

    :param gnb: The gNB's state.
    :param values: An array by [link, cell], such as `NetworkState.reported_snrs`.
    """
    return values * (np.arange(values.shape[1]) != gnb.links["cell_index"][:, None])


@inline_kernel
def get_coupling(gnb: GnbState, victim_index: int, source_index: int) -> float:
    """Return the interference, relative to the noise, that one link's nominal power causes to one in another cell.

    :param gnb: The gNB's state.
    :param victim_index: The link that receives the interference.
    :param source_index: The link that causes it.
    """
    if gnb.links[victim_index].direction == DL:
        return gnb.network.reported_snrs[victim_index, gnb.links[source_index].cell_index]
    return gnb.network.reported_snrs[source_index, gnb.links[victim_index].cell_index]


@kernel
def record_activity(gnb: GnbState, grants: SlotGrants, link_index: int) -> None:
    """Show a committed grant to the other cells.

    :param gnb: The gNB's state.
    :param grants: The grants of the occasion.
    :param link_index: The link of the grant.
    """
    link = gnb.links[link_index]
    grant = grants.links[link_index]
    hop_count = 2 if grant.allocation == HOPPING else 1
    for rbg_index, activity in enumerate(gnb.network.activity[link.direction, link.cell_index]):
        if grants.rbg_prbs[link_index, rbg_index] == 0:
            continue
        if activity.end_tick <= grant.start_tick:
            activity.prb_fraction = 0.0
            activity.power = 0.0
        prb_fraction = grants.rbg_prbs[link_index, rbg_index] / (hop_count * gnb.rbg_sizes[rbg_index])
        if prb_fraction >= activity.prb_fraction:
            activity.link_index = link_index
        prb_fraction = min(prb_fraction, 1 - activity.prb_fraction)
        activity.prb_fraction += prb_fraction
        activity.power += prb_fraction * grant.power_fraction * get_tx_power(gnb, link, rbg_index)
        activity.end_tick = max(activity.end_tick, grant.start_tick + gnb.times[grant.time_index].duration_ticks)


@kernel
def estimate_interference(gnb: GnbState, link_index: int, rbg_index: int) -> float:
    """Return the interference, relative to the noise, that the other cells' grants so far cause to a link in an RBG.

    :param gnb: The gNB's state.
    :param link_index: A link of the occasion.
    :param rbg_index: The RBG.
    """
    occasion = gnb.occasion[0]
    interference = 0.0
    for cell_index, activity in enumerate(gnb.network.activity[occasion.direction, :, rbg_index]):
        if activity.end_tick > occasion.start_tick and cell_index != occasion.cell_index:
            interference += activity.power * get_coupling(gnb, link_index, activity.link_index)
    return interference


@kernel
def estimate_neighbour_loss(gnb: GnbState, link_index: int, rbg_index: int) -> float:
    """Return the bits per resource element that the other cells' grants so far lose if a link joins them in an RBG.

    It is the sum of their losses of Shannon capacity, from the SINRs that they have reported.

    :param gnb: The gNB's state.
    :param link_index: A link of the occasion.
    :param rbg_index: The RBG.
    """
    occasion = gnb.occasion[0]
    power = get_tx_power(gnb, gnb.links[link_index], rbg_index)
    loss = 0.0
    for cell_index, activity in enumerate(gnb.network.activity[occasion.direction, :, rbg_index]):
        if activity.end_tick <= occasion.start_tick or cell_index == occasion.cell_index:
            continue
        victim = gnb.links[activity.link_index]
        cqi = gnb.cqi[activity.link_index, LATEST_REPORT, rbg_index]
        sinr = gnb.tables.cqi_thresholds[victim.profile_index, cqi]
        interference = gnb.network.reported_snrs[activity.link_index, cell_index] / sinr
        growth = power * get_coupling(gnb, activity.link_index, link_index) / interference
        if growth > _MIN_RELATIVE_INTERFERENCE:
            loss += activity.prb_fraction * victim.layers * math.log2((1 + sinr) / (1 + sinr / (1 + growth)))
    return loss
