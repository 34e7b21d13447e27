"""The propagation paths between UEs and sites: the clusters of TR 38.901 7.5, to which all numbers here refer.

The standard has 20 rays in each of 12 to 25 clusters. A link here keeps the direct ray and a stratified sample of the
others, each with its own angles, delay, Doppler shift and polarization matrix. All cells of a site share the paths.
"""

from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import numpy as np

from sb3_nr._jit.records import Float32, Record
from sb3_nr._jit.simd import LANE_COUNT
from sb3_nr.link.mimo import cluster_parameters
from sb3_nr.link.mimo.antennas import compute_field_rotations
from sb3_nr.link.mimo.cluster_parameters import ANGLE_SCALES, LARGE_SCALE_NAMES, LOS, NLOS, O2I, ClusterParameters
from sb3_nr.link.rng import UeGenerator

PATH_COUNT = LANE_COUNT
DIRECT_PATH = 0  # its power is 0 without line of sight

_RAY_COUNT = PATH_COUNT - 1
_MIN_RELATIVE_CLUSTER_POWER = 10**-2.5  # step 6
_MAX_AZIMUTH_SPREAD_DEG = 104  # step 4
_MAX_ZENITH_SPREAD_DEG = 52
_CHUNK_SITE_COUNT = 4  # sites that are sampled at once, which bounds the temporary arrays
_UE_TILT_DEG = 90  # a UE lies flat, with a random bearing (Table 7.8-2)
_ANGLE_COUNT = 4  # the azimuth and the zenith angle of departure and arrival
_SPLIT_CLUSTER_COUNT = 2  # the strongest clusters have three sub-clusters (step 11)

# The offset angle of each ray (Table 7.5-3), and the delay of its sub-cluster in cluster delay spreads (Table 7.5-5).
_POSITIVE_RAY_OFFSETS = np.array([0.0447, 0.1413, 0.2492, 0.3715, 0.5129, 0.6797, 0.8844, 1.1481, 1.5195, 2.1551])
_POSITIVE_RAY_DELAYS = np.array([0, 0, 0, 0, 1.28, 1.28, 2.56, 2.56, 1.28, 0])
_RAY_OFFSETS = np.concatenate([-_POSITIVE_RAY_OFFSETS[::-1], _POSITIVE_RAY_OFFSETS])
_RAY_DELAYS = np.concatenate([_POSITIVE_RAY_DELAYS[::-1], _POSITIVE_RAY_DELAYS])


class Path(Record):
    """One ray between a site and a UE."""

    power: Float32  # linear; the sum over a link's paths is 1
    delay_s: Float32
    azimuth_rad: Float32  # of its direction at the site, counterclockwise from the x axis
    zenith_rad: Float32
    ue_axis_cosine: Float32  # of the angle between its direction at the UE and the row of the UE's antennas
    motion_cosine: Float32  # the same for the UE's velocity: its Doppler shift over the maximum
    ue_rotation_rad: Float32  # of the fields of the UE's antennas, in its direction
    cross_amplitude: Float32  # of the off-diagonal entries of its polarization matrix
    phases_rad: Annotated[np.ndarray, (np.float32, (2, 2))]  # of that matrix: [UE's, site's], vertical or horizontal


class SiteLinks(NamedTuple):
    """The large-scale state of the links between UEs and sites."""

    model: str  # a layout's `model`
    carrier_ghz: float
    site_height_m: float
    volume_per_surface_m: float  # of a factory hall
    offsets_m: np.ndarray  # [UE, site]: from the site to the UE on the ground, as complex numbers
    ue_height_m: np.ndarray  # [UE, 1]
    is_indoor: np.ndarray  # [UE, 1]: in a building that the sites are outside of
    is_los: np.ndarray  # [UE, site]: for a UE in a building, up to its wall
    shadowing_scores: np.ndarray  # [UE, site]: the shadow fading in standard deviations, positive for a gain


class _LinkParameters:
    """Looks up the `ClusterParameters` of each link, as arrays indexed by [UE, site, 1]."""

    def __init__(self, links: SiteLinks) -> None:
        self.columns = cluster_parameters.get_cluster_parameters(
            links.model, links.carrier_ghz, links.volume_per_surface_m
        )
        self.conditions = np.select([links.is_indoor, links.is_los], [O2I, LOS], NLOS)
        self.values: Any = ClusterParameters._make(map(self.select_by_condition, zip(*self.columns, strict=True)))
        self.has_direct_ray = self.conditions[..., None] == LOS

    def select_by_condition(self, values_by_condition: object) -> np.ndarray:
        """Return each link's entry. If entries are tuples, their items are along the first axis of the result."""
        return np.array(values_by_condition).T[..., self.conditions, None]


class _Clusters(NamedTuple):
    """Arrays by [UE, site, cluster], with the clusters in order of delay."""

    powers: np.ndarray  # without the direct ray; the sum is 1
    delays_s: np.ndarray
    angles_deg: np.ndarray  # [AOD, AOA, ZOD or ZOA, UE, site, cluster]
    angle_spreads_deg: np.ndarray  # [AOD, AOA, ZOD or ZOA, UE, site, 1]: within a cluster
    direct_power: np.ndarray  # [UE, site, 1]: the fraction of the link's power in the direct ray


def sample_paths(links: SiteLinks, rng: UeGenerator) -> np.ndarray:
    """Sample the paths of each link, and each UE's orientation and direction of motion.

    :param links: The large-scale state of the links.
    :param rng: The random number generator.
    :return: An array of `Path`, indexed by [UE, site, path].
    """
    bearing, motion_azimuth = 2 * np.pi * _sample_arrays(rng.random, 2, (len(links.offsets_m), 1, 1))
    chunks = []
    for first_site in range(0, links.offsets_m.shape[1], _CHUNK_SITE_COUNT):
        sites = np.s_[:, first_site : first_site + _CHUNK_SITE_COUNT]
        chunk_links = links._replace(
            offsets_m=links.offsets_m[sites], is_los=links.is_los[sites], shadowing_scores=links.shadowing_scores[sites]
        )
        chunks.append(_sample_chunk(chunk_links, bearing, motion_azimuth, rng))
    return np.concatenate(chunks, axis=1)


def _sample_chunk(links: SiteLinks, bearing: np.ndarray, motion_azimuth: np.ndarray, rng: UeGenerator) -> np.ndarray:
    """Sample the paths to some sites, for UEs whose bearings and velocities have the given azimuths in radians."""
    parameters = _LinkParameters(links)
    azimuth_deg = np.angle(links.offsets_m, deg=True)
    zenith_deg = np.degrees(np.arctan2(np.abs(links.offsets_m), links.ue_height_m - links.site_height_m))
    direct_angles_deg = np.array([azimuth_deg, azimuth_deg + 180, zenith_deg, 180 - zenith_deg])[..., None]
    clusters = _sample_clusters(links, parameters, direct_angles_deg, rng)

    link_shape = links.offsets_m.shape
    cluster_indices, ray_indices = _select_rays(clusters.powers, rng.random((*link_shape, 1)))
    # The first angle is stratified, and the others are coupled to it at random (step 8).
    coupled_indices = len(_RAY_OFFSETS) * _sample_arrays(rng.random, _ANGLE_COUNT - 1, ray_indices.shape)
    ray_offsets = _RAY_OFFSETS[np.concatenate([ray_indices[None], coupled_indices.astype(int)])]
    ray_angles_deg = np.take_along_axis(clusters.angles_deg, cluster_indices[None], -1)
    ray_angles_deg += clusters.angle_spreads_deg * ray_offsets
    angles_rad = np.radians(np.concatenate([direct_angles_deg, ray_angles_deg], axis=-1), dtype=np.float32)
    departure_azimuth, arrival_azimuth = angles_rad[:2]
    departure_zenith, arrival_zenith = np.abs((angles_rad[2:] + np.pi) % (2 * np.pi) - np.pi)

    min_split_power = np.sort(clusters.powers)[..., -_SPLIT_CLUSTER_COUNT, None]
    is_split = np.take_along_axis(clusters.powers, cluster_indices, -1) >= min_split_power
    subcluster_delays_s = is_split * _RAY_DELAYS[ray_indices] * 1e-9 * parameters.values.cluster_delay_spread_ns
    xpr_mean_db, xpr_std_db = parameters.values.xpr_db
    xpr_db = xpr_mean_db + xpr_std_db * rng.standard_normal(ray_indices.shape)

    ue_azimuth = arrival_azimuth - bearing.astype(np.float32)
    paths = Path.zeros(
        (*link_shape, PATH_COUNT),
        azimuth_rad=departure_azimuth,
        zenith_rad=departure_zenith,
        ue_axis_cosine=np.sin(arrival_zenith) * np.sin(ue_azimuth),
        ue_rotation_rad=compute_field_rotations(_UE_TILT_DEG, ue_azimuth, arrival_zenith),
        motion_cosine=np.sin(arrival_zenith) * np.cos(arrival_azimuth - motion_azimuth.astype(np.float32)),
        phases_rad=2 * np.pi * rng.random((*link_shape, PATH_COUNT, 2, 2)),
    )
    rays = paths[..., DIRECT_PATH + 1 :]
    rays["power"] = (1 - clusters.direct_power) / _RAY_COUNT
    rays["delay_s"] = np.take_along_axis(clusters.delays_s, cluster_indices, -1) + subcluster_delays_s
    rays["cross_amplitude"] = 10 ** (-xpr_db / 20)
    direct_rays = paths[..., DIRECT_PATH]
    direct_rays["power"] = clusters.direct_power[..., 0]
    direct_rays["phases_rad"][..., 1, 1] = direct_rays["phases_rad"][..., 0, 0] + np.pi  # equation 7.5-29
    return paths


def _sample_arrays(sample: Callable[[tuple[int, ...]], np.ndarray], count: int, shape: tuple[int, ...]) -> np.ndarray:
    """Call a method of `UeGenerator` for `count` arrays of one shape, and stack them along a new first axis."""
    return np.moveaxis(sample((*shape, count)), -1, 0)


def _sample_clusters(
    links: SiteLinks, parameters: _LinkParameters, direct_angles_deg: np.ndarray, rng: UeGenerator
) -> _Clusters:
    """Run steps 4 to 7."""
    values = parameters.values
    zod = cluster_parameters.compute_zod_parameters(
        links.model, links.carrier_ghz, np.abs(links.offsets_m), links.ue_height_m, links.site_height_m, links.is_los
    )
    log_zsd = np.array([zod.log_zsd_mean, zod.log_zsd_std])[..., None]
    scores = rng.standard_normal((*links.offsets_m.shape, len(LARGE_SCALE_NAMES), 1))
    scores[..., LARGE_SCALE_NAMES.index("SF"), 0] = links.shadowing_scores
    roots = np.array([column.compute_correlation_root() for column in parameters.columns])[parameters.conditions]
    means, stds = np.stack(
        [values.k_factor_db, values.log_delay_spread, values.log_asd, values.log_asa, log_zsd, values.log_zsa], axis=1
    )
    k_factor_db, log_delay_spread, *log_spreads = means + stds * np.moveaxis(roots @ scores, -2, 0)[1:]
    max_spreads_deg = np.repeat([_MAX_AZIMUTH_SPREAD_DEG, _MAX_ZENITH_SPREAD_DEG], 2)[:, None, None, None]
    spreads_deg = np.minimum(10 ** np.array(log_spreads), max_spreads_deg)

    # Delays in delay spreads, and powers (steps 5 and 6).
    shape = (*links.offsets_m.shape, max(column.cluster_count for column in parameters.columns))
    exists = np.arange(shape[-1]) < values.cluster_count
    delays = np.sort(np.where(exists, -values.delay_scaling * np.log1p(-rng.random(shape)), np.inf))
    delays = np.where(exists, delays - delays[..., :1], 0)
    shadowing_db = values.cluster_shadowing_std_db * rng.standard_normal(shape)
    powers = exists * np.exp(-delays * (1 - 1 / values.delay_scaling)) * 10 ** (-shadowing_db / 10)
    powers *= powers >= _MIN_RELATIVE_CLUSTER_POWER * powers.max(axis=-1, keepdims=True)
    powers /= powers.sum(axis=-1, keepdims=True)

    # Line of sight rescales the delays and the angles (equations 7.5-3, 7.5-10 and 7.5-15).
    delay_scale, azimuth_scale, zenith_scale = (
        np.where(parameters.has_direct_ray, np.polynomial.polynomial.polyval(k_factor_db, coefficients), 1)
        for coefficients in (
            (0.7705, -0.0433, 0.0002, 0.000017),
            (1.1035, -0.028, -0.002, 0.0001),
            (1.3086, 0.0339, -0.0077, 0.0002),
        )
    )
    direct_power = parameters.has_direct_ray / (1 + 10 ** (-k_factor_db / 10))
    total_powers = (1 - direct_power) * powers
    total_powers[..., :1] += direct_power

    # Angles (step 7). Those of a cluster without power are never used.
    log_ratios = np.log(total_powers.max(axis=-1, keepdims=True) / np.where(total_powers > 0, total_powers, 1e-9))
    nlos_azimuth_scale, nlos_zenith_scale = parameters.select_by_condition(
        [ANGLE_SCALES[column.cluster_count] for column in parameters.columns]
    )
    azimuth_deviations = 2 / 1.4 * np.sqrt(log_ratios) / (nlos_azimuth_scale * azimuth_scale)
    zenith_deviations = log_ratios / (nlos_zenith_scale * zenith_scale)
    deviations = np.array([azimuth_deviations, azimuth_deviations, zenith_deviations, zenith_deviations])
    deviations *= np.where(_sample_arrays(rng.random, _ANGLE_COUNT, shape) < 0.5, -1, 1)
    deviations += _sample_arrays(rng.standard_normal, _ANGLE_COUNT, shape) / 7
    deviations -= parameters.has_direct_ray * deviations[..., :1]  # the first cluster is in the direct ray's direction
    departure_azimuth, arrival_azimuth, departure_zenith, arrival_zenith = direct_angles_deg
    mean_angles_deg = [
        departure_azimuth,
        arrival_azimuth,
        departure_zenith + zod.offset_deg[..., None],
        np.where(links.is_indoor[..., None], 90, arrival_zenith),
    ]
    cluster_zsd_deg = 3 / 8 * 10 ** log_zsd[0]  # equation 7.5-20
    return _Clusters(
        powers=powers,
        delays_s=10**log_delay_spread * delays / delay_scale,
        angles_deg=np.array(mean_angles_deg) + spreads_deg * deviations,
        angle_spreads_deg=np.array(
            [values.cluster_asd_deg, values.cluster_asa_deg, cluster_zsd_deg, values.cluster_zsa_deg]
        ),
        direct_power=direct_power,
    )


def _select_rays(cluster_powers: np.ndarray, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Sample rays systematically, in proportion to their power. Return each one's cluster and its index in that."""
    upper_edges = cluster_powers.cumsum(axis=-1)
    quantiles = (np.arange(_RAY_COUNT) + offsets) / _RAY_COUNT * upper_edges[..., -1:]
    cluster_indices = np.count_nonzero(upper_edges[..., None, :] <= quantiles[..., None], axis=-1)
    remainders = np.take_along_axis(upper_edges, cluster_indices, -1) - quantiles
    fractions = remainders / np.take_along_axis(cluster_powers, cluster_indices, -1)
    return cluster_indices, np.minimum((fractions * len(_RAY_OFFSETS)).astype(int), len(_RAY_OFFSETS) - 1)
