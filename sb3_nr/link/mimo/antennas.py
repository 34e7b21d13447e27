"""The response of a cell's antenna ports to a direction (TR 38.901 7.1 and 7.3). Angles are in radians unless named."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sb3_nr.link.mimo.spec import GnbArray

_SLANTS_RAD = {1: (0.0,), 2: (math.pi / 4, -math.pi / 4)}  # by the number of polarizations
_MIN_SUBARRAY_GAIN = 1e-6  # linear; keeps a loss finite in a null


class Element(NamedTuple):
    """The radiation pattern of an antenna element."""

    max_gain_dbi: float
    beamwidth_deg: float
    max_attenuation_db: float

    def compute_gain_db(self, azimuth_deg: np.ndarray, elevation_deg: np.ndarray) -> np.ndarray:
        """Compute the gain in dBi.

        :param azimuth_deg: The horizontal angle from the boresight, from -180 to 180.
        :param elevation_deg: The vertical angle from the boresight.
        """
        attenuation_db = 12 * (azimuth_deg**2 + elevation_deg**2) / self.beamwidth_deg**2
        return self.max_gain_dbi - np.minimum(attenuation_db, self.max_attenuation_db)


SECTOR_ELEMENT = Element(max_gain_dbi=8, beamwidth_deg=65, max_attenuation_db=30)  # TR 38.901 Table 7.3-1
CEILING_ELEMENT = Element(max_gain_dbi=5, beamwidth_deg=90, max_attenuation_db=25)  # ITU-R M.2412, Indoor Hotspot
ISOTROPIC_ELEMENT = Element(max_gain_dbi=0, beamwidth_deg=math.inf, max_attenuation_db=0)


def compute_line_array_gain(element_count: int, phase_step_cycles: np.ndarray) -> np.ndarray:
    """Compute the linear power gain of a line of equally fed elements, relative to one element.

    :param element_count: The number of elements.
    :param phase_step_cycles: The phase difference between adjacent elements, after steering.
    """
    if element_count == 1:
        return np.ones_like(phase_step_cycles)
    wrapped_step = phase_step_cycles - np.rint(phase_step_cycles)
    array_factor = np.sinc(element_count * wrapped_step) / np.sinc(wrapped_step)
    return np.maximum(element_count * array_factor**2, _MIN_SUBARRAY_GAIN)


def compute_field_rotations(tilt_deg: float, azimuths: np.ndarray, zeniths: np.ndarray) -> np.ndarray:
    """Compute the angle by which an antenna's mechanical tilt rotates its field in a direction (equation 7.1-15).

    :param tilt_deg: The tilt of the antenna's boresight below the horizon.
    :param azimuths: The azimuths of the directions, from the antenna's bearing.
    :param zeniths: Their zenith angles.
    """
    tilt = math.radians(tilt_deg)
    return np.arctan2(
        math.sin(tilt) * np.sin(azimuths),
        math.cos(tilt) * np.sin(zeniths) - math.sin(tilt) * np.cos(zeniths) * np.cos(azimuths),
    )


def compute_unit_fields(rotations: np.ndarray, slants: Sequence[float]) -> np.ndarray:
    """Compute the direction of each polarization's field (model 2 of 7.3.2).

    :param rotations: The result of `compute_field_rotations`.
    :param slants: The slant angle of each polarization.
    :return: An array indexed by [..., vertical or horizontal, polarization], after the axes of `rotations`.
    """
    angles = rotations[..., None] + np.array(slants, np.float32)
    return np.stack([np.cos(angles), np.sin(angles)], axis=-2)


class LocalDirections(NamedTuple):
    """Directions in a panel's own coordinates, with the gain of one element."""

    row_cosines: np.ndarray  # the component of the unit vector from one row of elements to the next
    column_cosines: np.ndarray  # the same from one column to the next
    element_gains: np.ndarray  # linear


class Panel(NamedTuple):
    """A cell's array as it is mounted. Each port feeds a rectangular subarray with a fixed beam."""

    array: GnbArray
    element: Element
    mechanical_tilt_deg: float  # 0 for an upright panel, and 90 for one that faces down
    electrical_tilt_deg: float  # of a subarray's beam, below the boresight
    electrical_azimuth_deg: float = 0.0

    def convert_directions(self, paths: np.ndarray, bearings_rad: np.ndarray) -> LocalDirections:
        """Convert the paths' directions to the panel's coordinates (equations 7.1-7 and 7.1-8).

        :param paths: An array of `Path`.
        :param bearings_rad: The azimuth of the panel's boresight, broadcast against `paths`.
        """
        tilt = math.radians(self.mechanical_tilt_deg)
        azimuth = paths["azimuth_rad"] - bearings_rad
        horizontal = np.sin(paths["zenith_rad"])
        vertical = np.cos(paths["zenith_rad"])
        forward = horizontal * np.cos(azimuth)
        boresight_cosines = math.cos(tilt) * forward - math.sin(tilt) * vertical
        row_cosines = np.clip(math.sin(tilt) * forward + math.cos(tilt) * vertical, -1, 1)
        column_cosines = horizontal * np.sin(azimuth)
        gains_db = self.element.compute_gain_db(
            np.degrees(np.arctan2(column_cosines, boresight_cosines)), np.degrees(np.arcsin(row_cosines))
        )
        return LocalDirections(row_cosines, column_cosines, np.exp(math.log(10) / 10 * gains_db))

    def compute_path_gains(self, paths: np.ndarray, directions: LocalDirections) -> np.ndarray:
        """Compute each path's power times a port's linear gain in its direction.

        :param paths: An array of `Path`.
        :param directions: The result of `convert_directions` for them.
        """
        array = self.array
        port_rows, port_columns = array.port_shape
        tilt = math.radians(self.electrical_tilt_deg)
        steered_column_cosine = math.cos(tilt) * math.sin(math.radians(self.electrical_azimuth_deg))
        row_steps = array.row_spacing * (directions.row_cosines + math.sin(tilt))
        column_steps = array.column_spacing * (directions.column_cosines - steered_column_cosine)
        subarray_gains = compute_line_array_gain(array.rows // port_rows, row_steps)
        subarray_gains *= compute_line_array_gain(array.columns // port_columns, column_steps)
        return paths["power"] * directions.element_gains * subarray_gains

    def compute_mean_gains(self, paths: np.ndarray, directions: LocalDirections) -> np.ndarray:
        """Compute each link's mean linear gain from a port to one of two crossed isotropic antennas.

        This is the RSRP of TR 36.873 equation 8.1-1, averaged over the paths' phases.

        :param paths: An array of `Path`, whose last axis is summed.
        :param directions: The result of `convert_directions` for them.
        """
        return np.sum(self.compute_path_gains(paths, directions) * (1 + paths["cross_amplitude"] ** 2) / 2, axis=-1)

    def compute_port_fields(self, paths: np.ndarray, bearings_rad: np.ndarray) -> np.ndarray:
        """Return the result of `compute_unit_fields` for the panel's polarizations.

        :param paths: An array of `Path`.
        :param bearings_rad: The azimuth of the panel's boresight, broadcast against `paths`.
        """
        rotations = compute_field_rotations(
            self.mechanical_tilt_deg, paths["azimuth_rad"] - bearings_rad, paths["zenith_rad"]
        )
        return compute_unit_fields(rotations, _SLANTS_RAD[self.array.polarizations])

    def compute_phase_steps(self, directions: LocalDirections) -> np.ndarray:
        """Compute the phase difference between adjacent ports along each dimension of the codebook.

        :param directions: The result of `convert_directions`.
        :return: An array with one more axis than the directions have, at the end. The longer side comes first.
        """
        array = self.array
        port_rows, port_columns = array.port_shape
        row_cycles = array.rows // port_rows * array.row_spacing * directions.row_cosines
        column_cycles = array.columns // port_columns * array.column_spacing * directions.column_cosines
        cycles = (row_cycles, column_cycles) if port_rows > port_columns else (column_cycles, row_cycles)
        return 2 * math.pi * np.stack(cycles, axis=-1)
