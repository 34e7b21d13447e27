"""The positions of sites and UEs. A point on the ground is a complex number x + jy, in metres."""

import math

import numpy as np

from sb3_nr.link.layouts.spec import CLUSTER_SHIFTS, Layout
from sb3_nr.link.rng import UeGenerator

_ROTATION_60_DEG = np.exp(1j * np.pi / 3)
# The unit vectors from a site to its six neighbours, at 30, 90, ... degrees. Sectors point at every second one.
_NEIGHBOR_DIRECTIONS = np.exp(1j * np.pi / 6) * _ROTATION_60_DEG ** np.arange(6)
_RHOMBI_PER_HEXAGON = 3
_CANDIDATES_PER_UE = 8  # sampled points, of which the first that is far enough from all sites is used


def compute_site_points(layout: Layout) -> np.ndarray:
    """Compute the position of each site.

    :param layout: The layout.
    :return: `site_positions_m` if it is given. Otherwise a hexagonal cluster around the origin outdoors, or a
        rectangular grid in a hall with a corner at the origin.
    """
    if layout.site_positions_m is not None:
        return np.array([complex(*position) for position in layout.site_positions_m])
    if layout.is_outdoor:
        rings = ([0], _NEIGHBOR_DIRECTIONS, _NEIGHBOR_DIRECTIONS * (1 + _ROTATION_60_DEG), 2 * _NEIGHBOR_DIRECTIONS)
        return layout.deployment.site_distance_m * np.concatenate(rings)[: layout.deployment.sites]
    x_m, y_m = (
        size_m / 2 + spacing_m * (np.arange(site_count) - (site_count - 1) / 2)
        for site_count, spacing_m, size_m in zip(*layout.site_grid, strict=True)
    )
    return (x_m + 1j * y_m[:, None]).ravel()


def compute_hall_bounds(layout: Layout) -> tuple[complex, complex]:
    """Compute the corner of an indoor model's hall that has the lowest x and y, and the hall's size.

    :param layout: The layout.
    """
    if layout.hall_m is not None:
        return 0j, complex(*layout.hall_m)
    site_points = compute_site_points(layout)
    wall_margin = layout.deployment.site_distance_m * complex(*layout.wall_margins)
    corner = complex(site_points.real.min(), site_points.imag.min()) - wall_margin
    return corner, complex(np.ptp(site_points.real), np.ptp(site_points.imag)) + 2 * wall_margin


def compute_site_offsets(layout: Layout, points: np.ndarray) -> np.ndarray:
    """Compute the vector from each site to each point. With wrap-around, it starts at the site's nearest image.

    :param layout: The layout.
    :param points: Positions on the ground.
    :return: Complex offsets in metres, indexed by [point, site].
    """
    offsets = points[:, None] - compute_site_points(layout)
    if not layout.is_outdoor or layout.site_positions_m is not None:
        return offsets
    shift_i, shift_j = CLUSTER_SHIFTS[layout.deployment.sites]
    cluster_offsets = layout.deployment.site_distance_m * (shift_i + shift_j * _ROTATION_60_DEG) * _NEIGHBOR_DIRECTIONS
    image_offsets = offsets[..., None] - np.append(0, cluster_offsets)
    nearest_images = np.abs(image_offsets).argmin(axis=-1, keepdims=True)
    return np.take_along_axis(image_offsets, nearest_images, axis=-1)[..., 0]


def sample_ue_points(layout: Layout, ue_count: int, rng: UeGenerator) -> np.ndarray:
    """Sample UE positions uniformly over the hall, or outdoors over the hexagons around the sites.

    :param layout: The layout.
    :param ue_count: The number of positions.
    :param rng: The random number generator.
    """
    site_points = compute_site_points(layout)
    deployment = layout.deployment
    # `u` and `v` are the coordinates within a rhombus or the hall, from 0 to 1.
    rhombus_samples, u, v = np.moveaxis(rng.random((ue_count, _CANDIDATES_PER_UE, 3)), -1, 0)
    if layout.is_outdoor:
        global_rhombus_indices = (rhombus_samples * _RHOMBI_PER_HEXAGON * len(site_points)).astype(int)
        site_indices, rhombus_indices = np.divmod(global_rhombus_indices, _RHOMBI_PER_HEXAGON)
        radius_m = deployment.site_distance_m / math.sqrt(3)
        rhombus_edges = radius_m * _ROTATION_60_DEG ** (2 * rhombus_indices)
        candidates = site_points[site_indices] + rhombus_edges * (u + v * _ROTATION_60_DEG**2)
    else:
        hall_corner, hall_size = compute_hall_bounds(layout)
        candidates = hall_corner + u * hall_size.real + 1j * v * hall_size.imag
    # With the distance capped, argmax selects the first valid candidate, or the farthest if none is valid.
    site_distances_m = np.abs(candidates[..., None] - site_points).min(axis=-1)
    selected = np.minimum(site_distances_m, deployment.min_distance_m).argmax(axis=1)
    return candidates[np.arange(ue_count), selected]
