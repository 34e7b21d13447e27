"""One drop of UEs in a layout, and the resulting link budget."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sb3_nr.link.layouts import propagation
from sb3_nr.link.layouts.placement import (
    compute_hall_bounds,
    compute_site_offsets,
    compute_site_points,
    sample_ue_points,
)
from sb3_nr.link.layouts.spec import Deployment, Layout
from sb3_nr.link.mimo.antennas import CEILING_ELEMENT, ISOTROPIC_ELEMENT, SECTOR_ELEMENT, Panel
from sb3_nr.link.mimo.paths import SiteLinks, sample_paths
from sb3_nr.link.mimo.spec import GnbArray
from sb3_nr.link.rng import UeGenerator, derive_seed
from sb3_nr.nr.carrier import BASE_PRB_BANDWIDTH_HZ

UE_POWER_DBM = 23.0  # the maximum of power class 3 (TS 38.101-1 6.2.1)
_THERMAL_NOISE_DBM_PER_HZ = -174.0
_SECTOR_AZIMUTHS_DEG = np.array([30.0, 150.0, 270.0])
_MAX_INDOOR_DISTANCE_M = 25  # TR 38.901 7.4.3.1
_CAR_LOSS_DB = 9  # TR 38.901 7.4.3.2
_CAR_LOSS_STD_DB = 5
_MIN_HALL_HEIGHT_M = 10  # of a factory (TR 38.901 Table 7.8-7)

# A building has 4 to 8 floors (TR 36.873 Table 6-1).
_MIN_FLOOR_COUNT = 4
_MAX_FLOOR_COUNT = 8
_FLOOR_HEIGHT_M = 3


class Geometry(NamedTuple):
    """The positions and the large-scale fading of every link. The cells of a site have consecutive indices."""

    coupling_loss_db: np.ndarray  # [UE, cell]: path loss, shadowing and penetration loss, less the antenna gain
    serving_cell: np.ndarray  # [UE]: the index of the cell with the lowest coupling loss
    geometry_sinr_db: np.ndarray  # [UE]: in the downlink, with every cell at full power
    ue_positions_m: np.ndarray  # [UE, (x, y, height)]
    cell_positions_m: np.ndarray  # [cell, (x, y)]
    cell_azimuths_deg: np.ndarray  # [cell]: counterclockwise from the x axis; NaN for an isotropic antenna
    position_indices: np.ndarray | None = None  # [UE]: the row of a `coupling_loss` file; all positions are then NaN
    is_indoor: np.ndarray | None = None  # [UE]: in a building that the sites are outside of; None with such a file
    paths: np.ndarray | None = None  # [UE, site, path] of `Path`; None without a gNB array

    @property
    def cell_bearings_rad(self) -> np.ndarray:
        """The azimuth of each cell's array. That of a site's only cell is along the x axis."""
        return _convert_to_bearings_rad(self.cell_azimuths_deg)

    @property
    def serving_loss_db(self) -> np.ndarray:
        """The coupling loss from each UE to its serving cell."""
        return self.coupling_loss_db.min(axis=1)

    def select_ues(self, ue_indices: np.ndarray) -> Geometry:
        """Return the geometry of some of the UEs. Every field whose name does not start with `cell_` is indexed by UE.

        :param ue_indices: The UEs to keep, in their new order.
        """
        ue_fields = [name for name in self._fields if not name.startswith("cell_") and getattr(self, name) is not None]
        return self._replace(**{name: getattr(self, name)[ue_indices] for name in ue_fields})


class LinkBudget(NamedTuple):
    """The mean linear SNR of every link, in one PRB and at one receive antenna."""

    dl_snr: np.ndarray  # [UE, cell], with the cell's power spread evenly over all PRBs
    ul_snr: np.ndarray  # [UE, cell], when the UE transmits one PRB
    full_power_prbs: np.ndarray  # [UE]: the PRB count at which the UE reaches its maximum power


class _Buildings(NamedTuple):
    """The building of each UE. All arrays are indexed by [UE, 1], so that they broadcast over sites."""

    is_indoor: np.ndarray
    is_high_loss: np.ndarray
    indoor_distance_m: np.ndarray  # from the outer wall; 0 outdoors
    floor_index: np.ndarray  # 0 on the ground floor and outdoors


def _db_to_linear(values_db: np.ndarray) -> np.ndarray:
    return 10 ** (values_db / 10)


def _convert_to_bearings_rad(azimuths_deg: np.ndarray) -> np.ndarray:
    return np.radians(np.nan_to_num(azimuths_deg), dtype=np.float32)


def compute_noise_dbm(bandwidth_hz: float, noise_figure_db: float) -> float:
    """Compute a receiver's noise power.

    :param bandwidth_hz: The bandwidth.
    :param noise_figure_db: The receiver's noise figure.
    """
    return _THERMAL_NOISE_DBM_PER_HZ + 10 * math.log10(bandwidth_hz) + noise_figure_db


def _sample_buildings(deployment: Deployment, ue_count: int, rng: UeGenerator) -> _Buildings:
    samples = rng.random((ue_count, 6)).T[..., None]
    indoor_samples, loss_samples, floor_count_samples, floor_samples, *distance_samples = samples
    is_indoor = indoor_samples < deployment.indoor_share
    floor_count = _MIN_FLOOR_COUNT + np.floor((_MAX_FLOOR_COUNT - _MIN_FLOOR_COUNT + 1) * floor_count_samples)
    return _Buildings(
        is_indoor=is_indoor,
        is_high_loss=loss_samples < deployment.high_loss_share,
        # The indoor distance is the minimum of two uniform samples (TR 38.901 7.4.3.1).
        indoor_distance_m=np.where(is_indoor, _MAX_INDOOR_DISTANCE_M * np.minimum(*distance_samples), 0.0),
        floor_index=np.where(is_indoor, np.floor(floor_samples * floor_count), 0.0),
    )


def compute_geometry_sinr_db(layout: Layout, coupling_loss_db: np.ndarray, bandwidth_mhz: float) -> np.ndarray:
    """Compute each UE's wideband downlink SINR from its strongest cell, with all other cells interfering.

    :param layout: The layout.
    :param coupling_loss_db: The losses, indexed by [UE, cell].
    :param bandwidth_mhz: The channel bandwidth.
    """
    noise_dbm = compute_noise_dbm(1e6 * bandwidth_mhz, layout.ue_noise_figure_db)
    snrs = np.sort(_db_to_linear(layout.compute_cell_power_dbm(bandwidth_mhz) - coupling_loss_db - noise_dbm), axis=1)
    return 10 * np.log10(snrs[:, -1] / (1 + snrs[:, :-1].sum(axis=1)))


def mount_panel(layout: Layout, array: GnbArray) -> Panel:
    """Return the element and the orientation that a layout gives its cells' arrays.

    :param layout: The layout.
    :param array: The array.
    """
    deployment = layout.deployment
    if deployment.sectors > 1:
        return Panel(array, SECTOR_ELEMENT, mechanical_tilt_deg=0, electrical_tilt_deg=deployment.downtilt_deg)
    if layout.is_outdoor or layout.coupling_loss is not None:
        return Panel(array, ISOTROPIC_ELEMENT, mechanical_tilt_deg=0, electrical_tilt_deg=0)
    return Panel(array, CEILING_ELEMENT, mechanical_tilt_deg=90, electrical_tilt_deg=0)


def _compute_volume_per_surface_m(layout: Layout) -> float:
    """Compute the ratio on which a factory's delay spread depends."""
    _, hall_size = compute_hall_bounds(layout)
    height_m = max(layout.deployment.site_height_m, _MIN_HALL_HEIGHT_M)
    return 1 / (2 / hall_size.real + 2 / hall_size.imag + 2 / height_m)


def drop_ues(
    layout: Layout,
    positions_m: np.ndarray,
    bandwidth_mhz: float,
    seed: np.random.SeedSequence,
    group_sizes: Sequence[int] | None = None,
    array: GnbArray | None = None,
) -> Geometry:
    """Drop UEs in a layout that has a `model`, and compute their coupling losses.

    The samples for a UE depend only on `seed`, its UE group and its index in that group.

    :param layout: The layout.
    :param positions_m: The UE positions, indexed by [UE, (x, y, height)]. Each NaN is replaced by a sampled value.
    :param bandwidth_mhz: The channel bandwidth, for the geometry SINR.
    :param seed: The seed of the drop.
    :param group_sizes: The number of UEs in each UE group. Default: all UEs form one group.
    :param array: Each cell's array. With one, a coupling loss is that of one port over all paths.
    """
    deployment = layout.deployment
    ue_count = len(positions_m)
    position_rng, building_rng, penetration_rng, los_rng, breakpoint_rng, path_rng = (
        UeGenerator(seed, stream, group_sizes or [ue_count])
        for stream in ("position", "building", "penetration", "los", "breakpoint", "path")
    )
    shadowing_rng = np.random.default_rng(derive_seed(seed, "shadowing"))

    buildings = _sample_buildings(deployment, ue_count, building_rng)
    sampled_points = sample_ue_points(layout, ue_count, position_rng)
    sampled_heights_m = deployment.ue_height_m + _FLOOR_HEIGHT_M * buildings.floor_index
    sampled_positions_m = np.column_stack([sampled_points.real, sampled_points.imag, sampled_heights_m])
    ue_positions_m = np.where(np.isnan(positions_m), sampled_positions_m, positions_m)
    ue_points = ue_positions_m[:, 0] + 1j * ue_positions_m[:, 1]
    ue_height_m = ue_positions_m[:, 2:]

    # The losses by [UE, site], which all cells of a site share.
    site_offsets = compute_site_offsets(layout, ue_points)
    distance_2d_m = np.abs(site_offsets)
    outdoor_distance_m = np.maximum(distance_2d_m - buildings.indoor_distance_m, 0)
    is_los = los_rng.random(distance_2d_m.shape) < propagation.compute_los_probability(
        layout, outdoor_distance_m, ue_height_m
    )
    site_loss_db = propagation.compute_path_loss_db(layout, distance_2d_m, ue_height_m, is_los, breakpoint_rng)
    normal_samples = penetration_rng.standard_normal((ue_count, 1)) if layout.shadowing else np.zeros((ue_count, 1))
    penetration_loss_db = propagation.compute_penetration_loss_db(
        deployment.carrier_ghz, buildings.is_high_loss, buildings.indoor_distance_m, normal_samples
    )
    car_loss_db = 0.0 if layout.car_speed_kmh is None else _CAR_LOSS_DB + _CAR_LOSS_STD_DB * normal_samples
    site_loss_db += np.where(buildings.is_indoor, penetration_loss_db, car_loss_db)
    shadowing_scores = np.zeros_like(site_loss_db)
    if layout.shadowing:
        shadowing_scores, std_db = propagation.sample_shadowing(
            layout, ue_points, is_los, buildings.is_indoor, shadowing_rng
        )
        site_loss_db += std_db * shadowing_scores

    site_of_cell = np.repeat(np.arange(deployment.sites), deployment.sectors)
    coupling_loss_db = site_loss_db[:, site_of_cell]
    cell_azimuths_deg = np.full(layout.cell_count, np.nan)
    if deployment.sectors > 1:
        cell_azimuths_deg = np.tile(_SECTOR_AZIMUTHS_DEG, deployment.sites)
    paths = None
    if array is not None:
        links = SiteLinks(
            model=layout.propagation_model,
            carrier_ghz=deployment.carrier_ghz,
            site_height_m=deployment.site_height_m,
            volume_per_surface_m=_compute_volume_per_surface_m(layout),
            offsets_m=site_offsets,
            ue_height_m=ue_height_m,
            is_indoor=buildings.is_indoor,
            is_los=is_los,
            shadowing_scores=-shadowing_scores,
        )
        paths = sample_paths(links, path_rng)
        panel = mount_panel(layout, array)
        for sector_index, bearing_rad in enumerate(_convert_to_bearings_rad(cell_azimuths_deg[: deployment.sectors])):
            mean_gains = panel.compute_mean_gains(paths, panel.convert_directions(paths, bearing_rad))
            coupling_loss_db[:, sector_index :: deployment.sectors] -= 10 * np.log10(mean_gains)
    elif deployment.sectors > 1:
        azimuth_deg = np.angle(site_offsets, deg=True)[:, site_of_cell] - cell_azimuths_deg
        depression_deg = np.degrees(np.arctan2(deployment.site_height_m - ue_height_m, distance_2d_m))[:, site_of_cell]
        coupling_loss_db -= propagation.compute_sector_gain_db(azimuth_deg, depression_deg, deployment.downtilt_deg)

    cell_points = compute_site_points(layout)[site_of_cell]
    return Geometry(
        coupling_loss_db=coupling_loss_db,
        serving_cell=coupling_loss_db.argmin(axis=1),
        geometry_sinr_db=compute_geometry_sinr_db(layout, coupling_loss_db, bandwidth_mhz),
        ue_positions_m=ue_positions_m,
        cell_positions_m=np.column_stack([cell_points.real, cell_points.imag]),
        cell_azimuths_deg=cell_azimuths_deg,
        is_indoor=buildings.is_indoor[:, 0],
        paths=paths,
    )


def compute_link_budget(
    layout: Layout, geometry: Geometry, bandwidth_mhz: float, numerology: int, prb_count: int
) -> LinkBudget:
    """Compute the mean SNR of every link, with the uplink under open-loop power control (TS 38.213 7.1.1).

    :param layout: The layout.
    :param geometry: The drop of UEs.
    :param bandwidth_mhz: The channel bandwidth.
    :param numerology: The numerology of the carrier.
    :param prb_count: The size of the carrier.
    """
    prb_bandwidth_hz = BASE_PRB_BANDWIDTH_HZ * 2**numerology
    ue_noise_dbm = compute_noise_dbm(prb_bandwidth_hz, layout.ue_noise_figure_db)
    cell_noise_dbm = compute_noise_dbm(prb_bandwidth_hz, layout.cell_noise_figure_db)
    dl_prb_power_dbm = layout.compute_cell_power_dbm(bandwidth_mhz) - 10 * math.log10(prb_count)
    open_loop_power_dbm = (
        layout.uplink_p0_dbm + 10 * math.log10(2**numerology) + layout.uplink_alpha * geometry.serving_loss_db
    )
    ul_prb_power_dbm = np.minimum(open_loop_power_dbm, UE_POWER_DBM)
    return LinkBudget(
        dl_snr=_db_to_linear(dl_prb_power_dbm - geometry.coupling_loss_db - ue_noise_dbm),
        ul_snr=_db_to_linear(ul_prb_power_dbm[:, None] - geometry.coupling_loss_db - cell_noise_dbm),
        full_power_prbs=_db_to_linear(UE_POWER_DBM - ul_prb_power_dbm),
    )
