"""The RBGs that a cell uses and its downlink power on them, as `frequency_reuse` or a power controller sets them."""

import math

import numpy as np

from sb3_nr._jit.decorators import inline_kernel, kernel
from sb3_nr.mac.gnb_state import LATEST_REPORT, GnbState, LinkState
from sb3_nr.mac.resource_grid import BLOCKED, SlotGrants, recount_free_prbs
from sb3_nr.nr.mcs import MAX_CQI
from sb3_nr.nr.tdd import DL


@inline_kernel
def get_csi_power(gnb: GnbState, link: LinkState, rbg_index: int) -> float:
    """Return the relative power to which a link's SINR in an RBG refers. An RBG that is off has the nominal one.

    :param gnb: The gNB's state.
    :param link: The link's state.
    :param rbg_index: The RBG.
    """
    power = gnb.network.dl_power[link.cell_index, rbg_index]
    return power if link.direction == DL and power > 0 else 1.0


@inline_kernel
def get_tx_power(gnb: GnbState, link: LinkState, rbg_index: int) -> float:
    """Return the factor that the cell's power pattern applies to a link's transmit power in an RBG.

    :param gnb: The gNB's state.
    :param link: The link's state.
    :param rbg_index: The RBG.
    """
    return gnb.network.dl_power[link.cell_index, rbg_index] if link.direction == DL else 1.0


@inline_kernel
def is_rbg_usable(gnb: GnbState, direction: int, cell_index: int, rbg_index: int) -> bool:
    """Return whether a cell may use an RBG.

    :param gnb: The gNB's state.
    :param direction: DL or UL.
    :param cell_index: The cell.
    :param rbg_index: The RBG.
    """
    is_on = direction != DL or gnb.network.dl_power[cell_index, rbg_index] > 0
    return is_on and gnb.network.cell_bands[cell_index, rbg_index] != 0


@kernel
def block_unusable_rbgs(gnb: GnbState, grants: SlotGrants) -> None:
    """Block the RBGs that the occasion's cell or its edge UEs may not use.

    :param gnb: The gNB's state.
    :param grants: The empty grants of the occasion.
    """
    occasion = gnb.occasion[0]
    for rbg_index, rbg in enumerate(grants.rbgs):
        is_in_zone = not occasion.is_edge_zone or gnb.network.edge_bands[occasion.cell_index, rbg_index] != 0
        if not (is_in_zone and is_rbg_usable(gnb, occasion.direction, occasion.cell_index, rbg_index)):
            for prb in range(rbg.first_prb, rbg.end_prb):
                grants.prb_usage[prb] |= BLOCKED
    recount_free_prbs(grants)


@kernel
def set_dl_powers(gnb: GnbState, cell_index: int, powers: np.ndarray) -> None:
    """Change a cell's downlink powers between two slots, and convert its links' reports to them.

    :param gnb: The gNB's state.
    :param cell_index: The cell.
    :param powers: The power per PRB of each RBG, relative to the nominal one. With 0, the RBG is not used.
    """
    for link_index, link in enumerate(gnb.links):
        if link.direction != DL or link.cell_index != cell_index or link.csi_report_count == 0:
            continue
        sinr_db_by_cqi = gnb.tables.cqi_sinr_db[link.profile_index]
        band_prbs = gnb.network.link_band_prbs[link_index]
        mean_change_db = 0.0
        link.in_coverage = False
        for rbg_index, power in enumerate(powers):
            change_db = 10 * math.log10((power if power > 0 else 1.0) / get_csi_power(gnb, link, rbg_index))
            mean_change_db += change_db * band_prbs[rbg_index] / band_prbs.sum()
            for cqis in gnb.cqi[link_index]:
                cqis[rbg_index] = _shift_cqi(sinr_db_by_cqi, cqis[rbg_index], change_db)
            link.in_coverage |= band_prbs[rbg_index] > 0 and gnb.cqi[link_index, LATEST_REPORT, rbg_index] > 0
        link.mean_sinr_db += mean_change_db
        link.wideband_cqi = _shift_cqi(sinr_db_by_cqi, link.wideband_cqi, mean_change_db)
    for rbg_index, power in enumerate(powers):
        gnb.network.dl_power[cell_index, rbg_index] = power
        gnb.config[0].has_power_pattern |= power != 1


@kernel
def _shift_cqi(sinr_db_by_cqi: np.ndarray, cqi: int, change_db: float) -> int:
    """Return the CQI nearest to another's SINR plus a change. CQI 0 gives no lower bound, so it stays."""
    sinr_db = sinr_db_by_cqi[cqi] + change_db
    new_cqi = 0
    while cqi and new_cqi < MAX_CQI and sinr_db_by_cqi[new_cqi] + sinr_db_by_cqi[new_cqi + 1] < 2 * sinr_db:
        new_cqi += 1
    return new_cqi
