"""The large-scale propagation models of TR 38.901, to which all table and clause numbers here refer.

They cover the line-of-sight (LOS) probability, path loss, shadow fading, outdoor-to-indoor (O2I) penetration loss and
the sector antenna. A coefficient that appears in one formula only is written as the cited table has it.
"""

from typing import NamedTuple

import numpy as np

from sb3_nr.link.layouts.spec import Layout
from sb3_nr.link.mimo.antennas import SECTOR_ELEMENT, compute_line_array_gain
from sb3_nr.link.rng import UeGenerator


class _PathLossModel(NamedTuple):
    """The path loss and shadow fading parameters of one scenario in LOS or NLOS."""

    intercept_db: float  # at 1 m and 1 GHz
    distance_slope_db: float  # per decade of distance
    frequency_slope_db: float  # per decade of frequency
    shadowing_std_db: float
    correlation_distance_m: float  # of the shadow fading

    def compute_loss_db(self, distance_3d_m: np.ndarray, carrier_ghz: float) -> np.ndarray:
        return (
            self.intercept_db
            + self.distance_slope_db * np.log10(distance_3d_m)
            + self.frequency_slope_db * np.log10(carrier_ghz)
        )


class _Clutter(NamedTuple):
    """The machinery on a factory floor."""

    density: float  # the fraction of the floor that it covers
    size_m: float
    height_m: float


# Tables 7.4.1-1 and 7.5-6.
_LOS_MODELS = {
    "uma": _PathLossModel(28, 22, 20, shadowing_std_db=4, correlation_distance_m=37),
    "umi": _PathLossModel(32.4, 21, 20, shadowing_std_db=4, correlation_distance_m=10),
    "inh": _PathLossModel(32.4, 17.3, 20, shadowing_std_db=3, correlation_distance_m=10),
    "inf-sh": _PathLossModel(31.84, 21.5, 19, shadowing_std_db=4.3, correlation_distance_m=10),
    "inf-dh": _PathLossModel(31.84, 21.5, 19, shadowing_std_db=4.3, correlation_distance_m=10),
}
_NLOS_MODELS = {
    "uma": _PathLossModel(13.54, 39.08, 20, shadowing_std_db=6, correlation_distance_m=50),
    "umi": _PathLossModel(22.4, 35.3, 21.3, shadowing_std_db=7.82, correlation_distance_m=13),
    "inh": _PathLossModel(17.3, 38.3, 24.9, shadowing_std_db=8.03, correlation_distance_m=6),
    "inf-sh": _PathLossModel(32.4, 23, 20, shadowing_std_db=5.9, correlation_distance_m=10),
    "inf-dh": _PathLossModel(33.63, 21.9, 20, shadowing_std_db=4, correlation_distance_m=10),
}
_O2I_SHADOWING_STD_DB = 7
_O2I_CORRELATION_DISTANCE_M = 7
_FAR_DISTANCE_SLOPE_DB = 40  # per decade of distance, in LOS beyond the breakpoint
_NLOS_HEIGHT_GAIN_DB_PER_M = {"uma": 0.6, "umi": 0.3}
_MIN_OUTDOOR_UE_HEIGHT_M = 1.5  # the range in which the UMa and UMi formulas apply
_MAX_OUTDOOR_UE_HEIGHT_M = 22.5
_SPEED_OF_LIGHT_M_PER_NS = 0.3
_SHADOWING_SINUSOID_COUNT = 32

# Table 7.8-7.
_CLUTTER = {
    "inf-sh": _Clutter(density=0.2, size_m=10, height_m=2),
    "inf-dh": _Clutter(density=0.6, size_m=2, height_m=6),
}

# O2I penetration (7.4.3.1).
_NON_PERPENDICULAR_LOSS_DB = 5
_INDOOR_LOSS_DB_PER_M = 0.5
_LOW_LOSS_STD_DB = 4.4
_HIGH_LOSS_STD_DB = 6.5

_ELEMENTS_PER_COLUMN = 10  # of the sector antenna in Table 7.8-1, half a wavelength apart


def _compute_uma_height_term(distance_2d_m: np.ndarray, ue_height_m: np.ndarray) -> np.ndarray:
    """Compute UMa's C(d2D, hUT), which raises the LOS probability of UEs above 13 m."""
    relative_height = (np.clip(ue_height_m, 13, 23) - 13) / 10
    term = relative_height**1.5 * 1.25 * (distance_2d_m / 100) ** 3 * np.exp(-distance_2d_m / 150)
    return np.where(distance_2d_m > 18, term, 0.0)


def compute_los_probability(layout: Layout, distance_2d_m: np.ndarray, ue_height_m: np.ndarray) -> np.ndarray:
    """Compute the LOS probability of each link (Table 7.4.2-1).

    :param layout: The layout.
    :param distance_2d_m: The horizontal distance to the site, without the part inside the UE's building.
    :param ue_height_m: The height of the UE.
    """
    if layout.is_outdoor:
        near_term = 18 / np.maximum(distance_2d_m, 18)
        if layout.model == "umi":
            return near_term + (1 - near_term) * np.exp(-distance_2d_m / 36)
        street_level_probability = near_term + (1 - near_term) * np.exp(-distance_2d_m / 63)
        return street_level_probability * (1 + _compute_uma_height_term(distance_2d_m, ue_height_m))
    if layout.model == "inh":  # the open office
        near_probability = np.exp(-np.maximum(distance_2d_m - 5, 0) / 70.8)
        return np.where(distance_2d_m <= 49, near_probability, 0.54 * np.exp(-(distance_2d_m - 49) / 211.7))
    clutter = _CLUTTER[layout.propagation_model]
    site_height_m = layout.deployment.site_height_m
    height_difference_m = np.maximum(np.abs(site_height_m - ue_height_m), 1e-9)
    lower_end_m = np.minimum(site_height_m, ue_height_m)
    path_fraction_in_clutter = np.clip((clutter.height_m - lower_end_m) / height_difference_m, 0, 1)
    return (1 - clutter.density) ** (path_fraction_in_clutter * distance_2d_m / clutter.size_m)


def _sample_breakpoint_distance_m(
    layout: Layout, distance_2d_m: np.ndarray, ue_height_m: np.ndarray, rng: UeGenerator
) -> np.ndarray:
    """Sample the breakpoint distance d'BP (Note 1 of Table 7.4.1-1).

    Antenna heights count from the effective environment height. That is 1 m, except in UMa, where with probability
    C / (1 + C) it is uniform over 12, 15, ..., hUT - 1.5 m.
    """
    branch_samples, height_samples = np.moveaxis(rng.random((*distance_2d_m.shape, 2)), -1, 0)
    environment_height_m = np.ones_like(distance_2d_m)
    if layout.model == "uma":
        height_term = _compute_uma_height_term(distance_2d_m, ue_height_m)
        is_elevated = (branch_samples * (1 + height_term) > 1) & (ue_height_m >= 13.5)
        height_option_count = (ue_height_m - 13.5) // 3 + 1
        environment_height_m = np.where(is_elevated, 12 + 3 * np.floor(height_samples * height_option_count), 1)
    deployment = layout.deployment
    effective_site_height_m = np.maximum(deployment.site_height_m - environment_height_m, 0.5)
    effective_ue_height_m = ue_height_m - environment_height_m
    return 4 * effective_site_height_m * effective_ue_height_m * deployment.carrier_ghz / _SPEED_OF_LIGHT_M_PER_NS


def compute_path_loss_db(
    layout: Layout, distance_2d_m: np.ndarray, ue_height_m: np.ndarray, is_los: np.ndarray, rng: UeGenerator
) -> np.ndarray:
    """Compute the path loss of each link (Table 7.4.1-1).

    :param layout: The layout.
    :param distance_2d_m: The horizontal distances, indexed by [UE, site].
    :param ue_height_m: The UE heights, indexed by [UE, 1].
    :param is_los: Whether each link has line of sight, indexed by [UE, site].
    :param rng: The generator for UMa's effective environment height.
    """
    los_model = _LOS_MODELS[layout.propagation_model]
    deployment = layout.deployment
    height_difference_m = deployment.site_height_m - ue_height_m
    distance_3d_m = np.maximum(np.hypot(distance_2d_m, height_difference_m), 1)
    los_db = los_model.compute_loss_db(distance_3d_m, deployment.carrier_ghz)
    nlos_db = _NLOS_MODELS[layout.propagation_model].compute_loss_db(distance_3d_m, deployment.carrier_ghz)
    if layout.is_outdoor:
        clipped_height_m = np.clip(ue_height_m, _MIN_OUTDOOR_UE_HEIGHT_M, _MAX_OUTDOOR_UE_HEIGHT_M)
        breakpoint_2d_m = _sample_breakpoint_distance_m(layout, distance_2d_m, clipped_height_m, rng)
        breakpoint_3d_m = np.hypot(breakpoint_2d_m, height_difference_m)
        decades_past_breakpoint = np.log10(np.maximum(distance_3d_m / breakpoint_3d_m, 1))
        los_db += (_FAR_DISTANCE_SLOPE_DB - los_model.distance_slope_db) * decades_past_breakpoint
        nlos_db -= _NLOS_HEIGHT_GAIN_DB_PER_M[layout.propagation_model] * (clipped_height_m - _MIN_OUTDOOR_UE_HEIGHT_M)
    return np.where(is_los, los_db, np.maximum(los_db, nlos_db))


def sample_shadowing(
    layout: Layout, ue_points: np.ndarray, is_los: np.ndarray, is_indoor: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Sample the shadow fading of each link, with the spatial correlation exp(-distance / d_cor) of 7.4.4.

    Each site's shadowing field is a sum of sinusoids sampled from the spectrum of that correlation, so the value at
    one UE does not depend on the other UEs.

    :param layout: The layout.
    :param ue_points: The UE positions on the ground, as complex numbers in metres.
    :param is_los: Whether each link has line of sight, indexed by [UE, site].
    :param is_indoor: Whether each UE is in a building, indexed by [UE, 1].
    :param rng: The random number generator.
    :return: The loss in standard deviations, and the standard deviation in dB. Both are indexed by [UE, site].
    """
    los_model = _LOS_MODELS[layout.propagation_model]
    nlos_model = _NLOS_MODELS[layout.propagation_model]
    conditions = [is_indoor, is_los]
    std_db = np.select(conditions, [_O2I_SHADOWING_STD_DB, los_model.shadowing_std_db], nlos_model.shadowing_std_db)
    correlation_distance_m = np.select(
        conditions, [_O2I_CORRELATION_DISTANCE_M, los_model.correlation_distance_m], nlos_model.correlation_distance_m
    )
    site_count = is_los.shape[1]
    quantiles, directions, initial_phases = rng.random((3, site_count, _SHADOWING_SINUSOID_COUNT))
    wave_vectors = np.sqrt((1 - quantiles) ** -2 - 1) * np.exp(2j * np.pi * directions)
    normalized_points = ue_points[:, None] / correlation_distance_m
    phases_rad = (normalized_points[..., None] * wave_vectors).real + 2 * np.pi * initial_phases
    return np.cos(phases_rad).sum(axis=-1) * np.sqrt(2 / _SHADOWING_SINUSOID_COUNT), std_db


def compute_penetration_loss_db(
    carrier_ghz: float, is_high_loss: np.ndarray, indoor_distance_m: np.ndarray, normal_samples: np.ndarray
) -> np.ndarray:
    """Compute the O2I penetration loss of each UE (7.4.3.1, Release 16).

    :param carrier_ghz: The carrier frequency.
    :param is_high_loss: Whether the high-loss model applies, as opposed to the low-loss model.
    :param indoor_distance_m: The distance from the outer wall to the UE.
    :param normal_samples: Standard normal samples for the random part of the loss.
    """
    material_losses_db = np.array([2 + 0.2 * carrier_ghz, 23 + 0.3 * carrier_ghz, 5 + 4 * carrier_ghz])
    glass_gain, irr_glass_gain, concrete_gain = 10 ** (-material_losses_db / 10)  # IRR: infrared-reflective
    high_loss_gain = 0.7 * irr_glass_gain + 0.3 * concrete_gain
    low_loss_gain = 0.3 * glass_gain + 0.7 * concrete_gain
    wall_loss_db = _NON_PERPENDICULAR_LOSS_DB - 10 * np.log10(np.where(is_high_loss, high_loss_gain, low_loss_gain))
    std_db = np.where(is_high_loss, _HIGH_LOSS_STD_DB, _LOW_LOSS_STD_DB)
    return wall_loss_db + _INDOOR_LOSS_DB_PER_M * indoor_distance_m + std_db * normal_samples


def compute_sector_gain_db(azimuth_deg: np.ndarray, depression_deg: np.ndarray, downtilt_deg: float) -> np.ndarray:
    """Compute the gain of a sector antenna: a vertical column of the elements of Table 7.3-1.

    :param azimuth_deg: The horizontal angle of the UE from the sector's boresight.
    :param depression_deg: The angle of the UE below the horizon.
    :param downtilt_deg: The electrical downtilt of the column.
    """
    element_gain_db = SECTOR_ELEMENT.compute_gain_db((azimuth_deg + 180) % 360 - 180, depression_deg)
    phase_step_cycles = (np.sin(np.radians(depression_deg)) - np.sin(np.radians(downtilt_deg))) / 2
    return element_gain_db + 10 * np.log10(compute_line_array_gain(_ELEMENTS_PER_COLUMN, phase_step_cycles))
