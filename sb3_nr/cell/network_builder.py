"""Fills the `NetworkState` of a layout: the UEs' RSRP reports and the frequency reuse plan."""

import numpy as np

from sb3_nr.cell.channel_builder import compute_relative_rbg_centres
from sb3_nr.cell.seeds import RunSeeds
from sb3_nr.link.layouts.geometry import Geometry, LinkBudget
from sb3_nr.link.layouts.reuse import FrequencyReuse, assign_cell_bands
from sb3_nr.link.layouts.spec import Layout
from sb3_nr.link.rng import UeGenerator
from sb3_nr.mac.gnb_state import GnbState
from sb3_nr.mac.neighbours import zero_serving_cells
from sb3_nr.mac.network_state import JOINT_CSI_LOAD, MAX_REPORTED_CELLS
from sb3_nr.nr.tdd import DL, UL
from sb3_nr.scenario import Scenario

# The error of a neighbour's RSRP relative to the serving cell's. UEs do not move, so it lasts for the whole run, and no
# scheduler can average it out.
RSRP_ERROR_STD_DB = 1.5
_MIN_JOINT_CSI_SIR = 2.0  # linear: of a cell's weakest uplink, under the interference that its reports assume


def configure_network(
    scenario: Scenario, gnb: GnbState, geometry: Geometry, budget: LinkBudget, seeds: RunSeeds
) -> None:
    """Write a layout's reports, bands and powers to `gnb.network`, and mark its edge UEs.

    :param scenario: A scenario with a layout.
    :param gnb: The gNB's state.
    :param geometry: The drop of UEs.
    :param budget: Their mean SNRs.
    :param seeds: Determine the errors of the reports.
    """
    assert scenario.layout is not None
    network = gnb.network
    ue_indices = gnb.links["ue_index"]
    cell_indices = gnb.links["cell_index"]
    is_uplink = gnb.links["direction"] == UL
    relative_rsrps = _report_relative_rsrps(scenario, geometry, seeds)[ue_indices]
    # The gNB knows the serving link's SNR from its own power, or from the UE's power headroom report.
    serving_snrs = np.where(is_uplink, budget.ul_snr[ue_indices, cell_indices], budget.dl_snr[ue_indices, cell_indices])
    network.reported_snrs[:] = serving_snrs[:, None] * relative_rsrps

    if scenario.frequency_reuse:
        _apply_reuse(
            scenario.layout, scenario.frequency_reuse, gnb, zero_serving_cells(gnb, relative_rsrps).max(axis=1)
        )

    network.joint_csi_interference[DL] = JOINT_CSI_LOAD * network.dl_power
    uplink_counts = np.bincount(cell_indices[is_uplink], minlength=scenario.cell_count)
    activities = (network.link_band_prbs[is_uplink] > 0) * JOINT_CSI_LOAD / uplink_counts[cell_indices[is_uplink], None]
    ul_interference = zero_serving_cells(gnb, network.reported_snrs)[is_uplink].T @ activities
    # The gNB measures the uplink itself, and a power-limited UE must not be out of coverage for interference that a
    # joint scheduler can avoid.
    min_snrs = np.full(scenario.cell_count, np.inf)
    if scenario.gnb_array is None:  # with an array, reports apply JOINT_CSI_LOAD to the interfering UEs' channels
        np.minimum.at(min_snrs, cell_indices[is_uplink], serving_snrs[is_uplink])
    network.joint_csi_interference[UL] = np.minimum(ul_interference, min_snrs[:, None] / _MIN_JOINT_CSI_SIR)


def _report_relative_rsrps(scenario: Scenario, geometry: Geometry, seeds: RunSeeds) -> np.ndarray:
    """Return each cell's reported RSRP over that of the serving cell, by [UE, cell]."""
    group_sizes = [scenario.count_ues(ue_group) for ue_group in scenario.ues]
    rng = UeGenerator(seeds.derive_shared_seed("reports"), "rsrp", group_sizes)
    losses_db = geometry.coupling_loss_db
    rsrps_db = geometry.serving_loss_db[:, None] - losses_db + RSRP_ERROR_STD_DB * rng.standard_normal(losses_db.shape)
    rsrps = 10 ** (np.rint(rsrps_db) / 10)  # reported in steps of 1 dB (TS 38.133 10.1.6.1)
    serving_entries = (np.arange(len(rsrps)), geometry.serving_cell)
    rsrps[serving_entries] = np.inf

    unreported_indices = np.argsort(-rsrps, axis=1)[:, 1 + MAX_REPORTED_CELLS :]
    if unreported_indices.size:
        means = np.take_along_axis(rsrps, unreported_indices, axis=1).mean(axis=1, keepdims=True)
        np.put_along_axis(rsrps, unreported_indices, means, axis=1)
    rsrps[serving_entries] = 1
    return rsrps


def _apply_reuse(layout: Layout, reuse: FrequencyReuse, gnb: GnbState, max_relative_rsrps: np.ndarray) -> None:
    """Give each cell a band of whole RBGs. `max_relative_rsrps` is that of each link's strongest neighbour."""
    network = gnb.network
    rbg_band_indices = (compute_relative_rbg_centres(gnb) * reuse.factor).astype(int)
    is_in_band = rbg_band_indices == assign_cell_bands(layout, reuse.factor)[:, None]
    link_bands = is_in_band[gnb.links["cell_index"]]
    gnb.config["has_power_pattern"] = True
    network.edge_bands[:] = is_in_band
    if reuse.scheme == "hard":
        network.cell_bands[:] = is_in_band
        network.dl_power[:] = is_in_band
        network.link_band_prbs[~link_bands] = 0
        return

    powers = np.where(is_in_band, 10 ** (reuse.edge_boost_db / 10), 1.0)
    network.dl_power[:] = powers / np.average(powers, axis=1, weights=gnb.rbg_sizes)[:, None]
    is_edge = max_relative_rsrps > 10 ** (-reuse.edge_threshold_db / 10)
    gnb.config["has_edge_zone"] = True
    gnb.links["is_edge"] = is_edge
    network.link_band_prbs[is_edge[:, None] & ~link_bands] = 0
