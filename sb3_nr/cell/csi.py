"""Periodic CSI reports: the CQIs that reach the gNB (TS 38.214 5.2.2.1) and, with a gNB array, rank and beam."""

import numpy as np

from sb3_nr._jit.decorators import inline_kernel, kernel
from sb3_nr.cell.array_phy import apply_power_pattern, combine_layers, get_channel_time_s
from sb3_nr.cell.phy import compute_rbg_sinrs
from sb3_nr.cell.state import ArrayState, SimState
from sb3_nr.link.error_model import compute_effective_sinr
from sb3_nr.link.mimo.precoder_search import search_precoders
from sb3_nr.mac.gnb_state import LATEST_REPORT, PREVIOUS_REPORT, GnbState, LinkState
from sb3_nr.mac.link_adaptation import CQI_COUNT, get_cqi_mcs, get_offset_index
from sb3_nr.mac.network_state import JOINT_CSI_LOAD
from sb3_nr.nr.csi import MAX_SUBBAND_CQI_OFFSET, MIN_SUBBAND_CQI_OFFSET
from sb3_nr.nr.mcs import MAX_CQI
from sb3_nr.nr.power import AWAKE
from sb3_nr.nr.tdd import DL

_EMA_WINDOW_REPORTS = 128  # of the averages in `LinkState`. Up to this many reports, they are arithmetic means
_WARMUP_REPORTS = 32  # generated before a fading link's first report, as if its UE had been connected for some time
_ARRAY_WARMUP_REPORTS = 8  # the same with a gNB array, where a report takes far longer
_MAX_CQI_SEARCH_STEP = 2  # the largest decrease of the wideband CQI in one iteration of its search


@kernel
def handle_csi_reports(sim: SimState, gnb: GnbState, slot: int) -> None:
    """Give the gNB the latest CSI report of each link for which one is due, unless its cell sleeps.

    :param sim: The simulator's state.
    :param gnb: The gNB's state.
    :param slot: The current slot.
    """
    period_slots = gnb.config[0].cqi_period_slots
    for link_index, ue_link in enumerate(sim.links):
        if ue_link.next_csi_report_slot > slot or sim.sleeps[gnb.links[link_index].cell_index].state != AWAKE:
            continue
        latest_slot = slot - (slot - ue_link.next_csi_report_slot) % period_slots
        first_slot = latest_slot
        if gnb.links[link_index].csi_report_count == 0:
            first_slot -= _count_warmup_reports(sim.array, sim, link_index) * period_slots
        for report_slot in range(first_slot, latest_slot + 1, period_slots):
            receive_csi_report(sim, gnb, link_index, report_slot)
        ue_link.next_csi_report_slot = latest_slot + period_slots


@inline_kernel
def _count_warmup_reports(array: ArrayState | None, sim: SimState, link_index: int) -> int:
    if array is not None:
        return _ARRAY_WARMUP_REPORTS
    return _WARMUP_REPORTS if sim.channels.links[link_index].fading_antenna_count else 0


@kernel
def receive_csi_report(sim: SimState, gnb: GnbState, link_index: int, report_slot: int) -> None:
    """Measure a link's CQIs `cqi_delay_slots` before `report_slot`, and update the gNB's averages with them.

    :param sim: The simulator's state.
    :param gnb: The gNB's state.
    :param link_index: The link.
    :param report_slot: The slot in which the report arrives. It is negative for a report from before the run.
    """
    config = sim.config[0]
    link = gnb.links[link_index]
    rbg_count = len(gnb.rbg_sizes)
    link.csi_measurement_slot = report_slot - config.cqi_delay_slots
    # The interference of `report_slot` itself is not known until its end.
    interference_slot = min(link.csi_measurement_slot, report_slot - 1)
    wideband_cqi = _measure_link(sim.array, sim, gnb, link_index, interference_slot)

    sinr_db_by_cqi = gnb.tables.cqi_sinr_db[link.profile_index]
    efficiency_by_cqi = gnb.tables.efficiency[link.profile_index, get_offset_index(0.0)]
    thresholds = gnb.tables.cqi_thresholds[link.profile_index]
    link.csi_report_count += 1
    sim.links[link_index].cqi_sum += wideband_cqi
    link.wideband_cqi = wideband_cqi
    link.in_coverage = False
    band_prbs = gnb.network.link_band_prbs[link_index]
    band_rbg_count = 0
    efficiency_sum = 0.0
    sinr_sum_db = 0.0
    square_sum_db2 = 0.0
    change_sum_db2 = 0.0
    for first_rbg_index in range(0, rbg_count, config.rbgs_per_subband):
        end_rbg_index = min(first_rbg_index + config.rbgs_per_subband, rbg_count)
        cqi = wideband_cqi
        if end_rbg_index - first_rbg_index < rbg_count:
            subband_sinr = _compute_mean_sinr(sim.sinr_per_rbg, band_prbs, first_rbg_index, end_rbg_index)
            cqi = _map_sinr_to_cqi(thresholds, subband_sinr, min(wideband_cqi + MAX_SUBBAND_CQI_OFFSET, MAX_CQI))
            cqi = max(cqi, wideband_cqi + MIN_SUBBAND_CQI_OFFSET)
        for rbg_index in range(first_rbg_index, end_rbg_index):
            if not band_prbs[rbg_index]:  # the link cannot use it; this keeps a mean over all RBGs near its band's
                gnb.cqi[link_index, PREVIOUS_REPORT, rbg_index] = gnb.cqi[link_index, LATEST_REPORT, rbg_index]
                gnb.cqi[link_index, LATEST_REPORT, rbg_index] = wideband_cqi
                continue
            band_rbg_count += 1
            link.in_coverage |= cqi > 0
            previous_cqi = gnb.cqi[link_index, LATEST_REPORT, rbg_index] if link.csi_report_count > 1 else cqi
            gnb.cqi[link_index, PREVIOUS_REPORT, rbg_index] = previous_cqi
            gnb.cqi[link_index, LATEST_REPORT, rbg_index] = cqi
            efficiency_sum += efficiency_by_cqi[cqi]
            sinr_sum_db += sinr_db_by_cqi[cqi]
            square_sum_db2 += sinr_db_by_cqi[cqi] ** 2
            change_sum_db2 += (sinr_db_by_cqi[cqi] - sinr_db_by_cqi[previous_cqi]) ** 2

    weight = 1 / min(link.csi_report_count, _EMA_WINDOW_REPORTS)
    link.mean_efficiency += weight * (efficiency_sum / band_rbg_count - link.mean_efficiency)
    link.mean_sinr_db += weight * (sinr_sum_db / band_rbg_count - link.mean_sinr_db)
    variance_db2 = (square_sum_db2 - 2 * link.mean_sinr_db * sinr_sum_db) / band_rbg_count + link.mean_sinr_db**2
    link.sinr_variance_db2 += weight * (max(variance_db2, 0.0) - link.sinr_variance_db2)
    link.sinr_change_db2 += weight * (change_sum_db2 / band_rbg_count - link.sinr_change_db2)


@inline_kernel
def _measure_link(
    array: ArrayState | None, sim: SimState, gnb: GnbState, link_index: int, interference_slot: int
) -> int:
    """Write the SINRs under a slot's average interference to `sim.sinr_per_rbg`, and return their wideband CQI."""
    link = gnb.links[link_index]
    time_ms = link.csi_measurement_slot * gnb.config[0].slot_ms
    if array is not None:
        return _select_rank(array, sim, gnb, link_index, time_ms, interference_slot)
    interference = sim.avg_interference[interference_slot % len(sim.avg_interference)]
    if gnb.config[0].is_joint:  # the interference is measured on the other cells' CSI-RS, and not on their data
        interference = gnb.network.joint_csi_interference
    band_prbs = gnb.network.link_band_prbs[link_index]
    compute_rbg_sinrs(sim, gnb, link_index, time_ms, interference, band_prbs)
    return _find_wideband_cqi(sim, gnb, link, sim.sinr_per_rbg, band_prbs)


@kernel
def _select_rank(
    array: ArrayState, sim: SimState, gnb: GnbState, link_index: int, time_ms: float, interference_slot: int
) -> int:
    """Do the work of `_measure_link` for the rank whose best precoder gives the largest block, and report both."""
    link = gnb.links[link_index]
    channels = array.channels
    min_layers = array.rank_ranges[link_index].min_layers
    max_layers = array.rank_ranges[link_index].max_layers
    time_s = get_channel_time_s(sim, link_index, time_ms)
    transmissions = array.history[interference_slot % len(array.history), link.direction]
    if gnb.config[0].is_joint:
        for cell_index, cell_transmissions in enumerate(transmissions):
            for rbg_index in range(len(cell_transmissions)):
                transmission = array.grant_transmissions[cell_index, rbg_index]
                array.grant_transmissions[cell_index, rbg_index] = cell_transmissions[rbg_index]
                transmission.power = gnb.network.joint_csi_interference[DL, cell_index, rbg_index]
                if link.direction != DL:
                    transmission.power = JOINT_CSI_LOAD * gnb.network.cell_bands[cell_index, rbg_index]
        transmissions = array.grant_transmissions
    search_precoders(
        channels, link.ue_index, link.direction, time_s, gnb.rbg_sizes, transmissions, min_layers, max_layers
    )

    efficiency_by_cqi = gnb.tables.efficiency[link.profile_index, get_offset_index(0.0)]
    best_layers = min_layers
    best_cqi = 0
    old_rank_cqi = 0
    for layer_prbs in array.report_prbs:
        for rbg_index in range(len(layer_prbs)):
            layer_prbs[rbg_index] = gnb.network.link_band_prbs[link_index, rbg_index]
    for layers in range(min_layers, max_layers + 1):
        apply_power_pattern(array, gnb, link, layers)
        sinrs = channels.sinrs[layers - 1, :layers].reshape(-1)
        cqi = _find_wideband_cqi(sim, gnb, link, sinrs, array.report_prbs[:layers].reshape(-1))
        if layers == link.layers:
            old_rank_cqi = cqi
        if layers * efficiency_by_cqi[cqi] > best_layers * efficiency_by_cqi[best_cqi]:
            best_layers = layers
            best_cqi = cqi

    if best_layers != link.layers:
        _convert_averages(gnb, link_index, best_cqi - old_rank_cqi)
    link.profile_index += best_layers - link.layers  # the profiles of an MCS table are in order of rank
    link.layers = best_layers
    link.beam_index = channels.best_beam_indices[best_layers - 1]
    mcs = get_cqi_mcs(gnb.tables, link.profile_index, best_cqi)
    combine_layers(array, sim, link.mcs_table, mcs, best_layers, gnb.rbg_sizes)
    return best_cqi


@inline_kernel
def _convert_averages(gnb: GnbState, link_index: int, cqi_change: int) -> None:
    """Convert a link's earlier reports to a new rank, whose CQI is `cqi_change` above that of the old one.

    A change of rank would otherwise count as fading in the averages, from which schedulers predict the SINR.
    """
    link = gnb.links[link_index]
    sinr_db_by_cqi = gnb.tables.cqi_sinr_db[link.profile_index]
    efficiency_by_cqi = gnb.tables.efficiency[link.profile_index, get_offset_index(0.0)]
    old_cqi = link.wideband_cqi
    new_cqi = min(max(old_cqi + cqi_change, 0), MAX_CQI)
    link.mean_sinr_db += sinr_db_by_cqi[new_cqi] - sinr_db_by_cqi[old_cqi]
    link.mean_efficiency = max(link.mean_efficiency + efficiency_by_cqi[new_cqi] - efficiency_by_cqi[old_cqi], 0.0)
    latest_cqis = gnb.cqi[link_index, LATEST_REPORT]
    for rbg_index in range(len(latest_cqis)):
        latest_cqis[rbg_index] = min(max(latest_cqis[rbg_index] + cqi_change, 0), MAX_CQI)


@inline_kernel
def _find_wideband_cqi(sim: SimState, gnb: GnbState, link: LinkState, sinrs: np.ndarray, prb_counts: np.ndarray) -> int:
    """Return the highest CQI that the effective SINR of a whole carrier supports."""
    thresholds = gnb.tables.cqi_thresholds[link.profile_index]
    # The effective SINR depends on the MCS, so the search descends from the mean SINR's CQI until a CQI is supported.
    tested_cqi = CQI_COUNT
    cqi = _map_sinr_to_cqi(thresholds, _compute_mean_sinr(sinrs, prb_counts, 0, len(sinrs)), MAX_CQI)
    while 0 < cqi < tested_cqi:
        tested_cqi = cqi
        mcs = get_cqi_mcs(gnb.tables, link.profile_index, tested_cqi)
        sinr = compute_effective_sinr(sim.error_model, link.mcs_table, mcs, sinrs, prb_counts)
        cqi = max(_map_sinr_to_cqi(thresholds, sinr, tested_cqi), tested_cqi - _MAX_CQI_SEARCH_STEP)
    return cqi


@inline_kernel
def _compute_mean_sinr(sinrs: np.ndarray, prb_counts: np.ndarray, first_index: int, end_index: int) -> float:
    """Return the mean of the SINRs in a range of indices whose PRB count is not 0, or 0 if there is none."""
    sinr_sum = 0.0
    sinr_count = 0
    for index in range(first_index, end_index):
        if prb_counts[index]:
            sinr_sum += sinrs[index]
            sinr_count += 1
    return sinr_sum / max(sinr_count, 1)


@inline_kernel
def _map_sinr_to_cqi(thresholds: np.ndarray, sinr: float, max_cqi: int) -> int:
    """Return the highest CQI up to `max_cqi` whose threshold a linear SINR reaches."""
    cqi = 0
    for threshold_index in range(1, CQI_COUNT):  # counting has no branch to mispredict, unlike a search
        cqi += thresholds[threshold_index] <= sinr
    return min(cqi, max_cqi)
