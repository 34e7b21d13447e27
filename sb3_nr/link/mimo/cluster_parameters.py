"""The fast fading parameters of TR 38.901 V16.1.0: Tables 7.5-2, 7.5-4 and 7.5-6 to 7.5-11.

A coefficient is written as the table has it. Later versions narrow UMa's departure angles, and the calibration
results that exist predate them.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

# The large-scale parameters, in the order in which clause 7.5 correlates them: shadow fading, Ricean K-factor, delay
# spread, and the azimuth and zenith spreads of departure and arrival.
LARGE_SCALE_NAMES = ("SF", "K", "DS", "ASD", "ASA", "ZSD", "ZSA")

# The propagation conditions, which index the result of `get_cluster_parameters`.
LOS = 0
NLOS = 1
O2I = 2  # outdoor to indoor

# By cluster count: the scaling factors of the azimuth angles (Table 7.5-2) and of the zenith angles (Table 7.5-4).
ANGLE_SCALES = {12: (1.146, 1.104), 15: (1.211, 1.1088), 19: (1.273, 1.184), 20: (1.289, 1.178), 25: (1.358, 1.282)}

# Below these frequencies, the parameters are those at these frequencies (Notes 6 and 7 of Table 7.5-6).
_MIN_CARRIER_GHZ = {"uma": 6, "umi": 2, "inh": 6}
_DEFAULT_CLUSTER_DELAY_SPREAD_NS = 3.91  # where the table gives none (7.5, step 11)


class ClusterParameters(NamedTuple):
    """One column of Table 7.5-6. A pair is the mean and the standard deviation of a normal distribution."""

    log_delay_spread: tuple[float, float]  # log10 of seconds
    log_asd: tuple[float, float]  # log10 of degrees, as are the next two
    log_asa: tuple[float, float]
    log_zsa: tuple[float, float]
    xpr_db: tuple[float, float]  # the cross-polarization power ratio
    cluster_count: int
    delay_scaling: float
    cluster_shadowing_std_db: float
    cluster_delay_spread_ns: float
    cluster_asd_deg: float
    cluster_asa_deg: float
    cluster_zsa_deg: float
    correlations: dict[str, float]  # between two of LARGE_SCALE_NAMES; a pair that is missing has none
    k_factor_db: tuple[float, float] = (0, 0)  # used only in line of sight

    def compute_correlation_root(self) -> np.ndarray:
        """Return the Cholesky factor of the correlation matrix of LARGE_SCALE_NAMES."""
        matrix = np.eye(len(LARGE_SCALE_NAMES))
        for pair, correlation in self.correlations.items():
            row, column = map(LARGE_SCALE_NAMES.index, pair.split("_"))
            matrix[row, column] = correlation
            matrix[column, row] = correlation
        return np.linalg.cholesky(matrix)


class ZodParameters(NamedTuple):
    """The zenith angles of departure of each link (Tables 7.5-7 to 7.5-11)."""

    log_zsd_mean: np.ndarray  # log10 of degrees
    log_zsd_std: np.ndarray
    offset_deg: np.ndarray


# fmt: off
_O2I = ClusterParameters(
    log_delay_spread=(-6.62, 0.32), log_asd=(1.25, 0.42), log_asa=(1.76, 0.16), log_zsa=(1.01, 0.43),
    xpr_db=(9, 5), cluster_count=12, delay_scaling=2.2, cluster_shadowing_std_db=4,
    cluster_delay_spread_ns=11, cluster_asd_deg=5, cluster_asa_deg=8, cluster_zsa_deg=3,
    correlations={
        "ASD_DS": 0.4, "ASA_DS": 0.4, "ASD_SF": 0.2, "DS_SF": -0.5,
        "ZSD_DS": -0.6, "ZSA_DS": -0.2, "ZSD_ASD": -0.2, "ZSA_ASA": 0.5, "ZSD_ZSA": 0.5,
    },
)


def _get_uma_parameters(carrier_ghz: float) -> tuple[ClusterParameters, ...]:
    log_f = math.log10(carrier_ghz)
    cluster_delay_spread_ns = max(0.25, 6.5622 - 3.4084 * log_f)
    los = ClusterParameters(
        log_delay_spread=(-6.955 - 0.0963 * log_f, 0.66), log_asd=(1.06 + 0.1114 * log_f, 0.28),
        log_asa=(1.81, 0.2), log_zsa=(0.95, 0.16), k_factor_db=(9, 3.5),
        xpr_db=(8, 4), cluster_count=12, delay_scaling=2.5, cluster_shadowing_std_db=3,
        cluster_delay_spread_ns=cluster_delay_spread_ns, cluster_asd_deg=5, cluster_asa_deg=11, cluster_zsa_deg=7,
        correlations={
            "ASD_DS": 0.4, "ASA_DS": 0.8, "ASA_SF": -0.5, "ASD_SF": -0.5, "DS_SF": -0.4, "ASA_K": -0.2, "DS_K": -0.4,
            "ZSA_SF": -0.8, "ZSD_DS": -0.2, "ZSD_ASD": 0.5, "ZSD_ASA": -0.3, "ZSA_ASA": 0.4,
        },
    )
    nlos = ClusterParameters(
        log_delay_spread=(-6.28 - 0.204 * log_f, 0.39), log_asd=(1.5 - 0.1144 * log_f, 0.28),
        log_asa=(2.08 - 0.27 * log_f, 0.11), log_zsa=(1.512 - 0.3236 * log_f, 0.16),
        xpr_db=(7, 3), cluster_count=20, delay_scaling=2.3, cluster_shadowing_std_db=3,
        cluster_delay_spread_ns=cluster_delay_spread_ns, cluster_asd_deg=2, cluster_asa_deg=15, cluster_zsa_deg=7,
        correlations={
            "ASD_DS": 0.4, "ASA_DS": 0.6, "ASD_SF": -0.6, "DS_SF": -0.4, "ASD_ASA": 0.4,
            "ZSA_SF": -0.4, "ZSD_DS": -0.5, "ZSD_ASD": 0.5, "ZSA_ASD": -0.1,
        },
    )
    return los, nlos, _O2I


def _get_umi_parameters(carrier_ghz: float) -> tuple[ClusterParameters, ...]:
    log_f = math.log10(1 + carrier_ghz)
    los = ClusterParameters(
        log_delay_spread=(-0.24 * log_f - 7.14, 0.38), log_asd=(-0.05 * log_f + 1.21, 0.41),
        log_asa=(-0.08 * log_f + 1.73, 0.014 * log_f + 0.28), log_zsa=(-0.1 * log_f + 0.73, -0.04 * log_f + 0.34),
        k_factor_db=(9, 5), xpr_db=(9, 3), cluster_count=12, delay_scaling=3, cluster_shadowing_std_db=3,
        cluster_delay_spread_ns=5, cluster_asd_deg=3, cluster_asa_deg=17, cluster_zsa_deg=7,
        correlations={
            "ASD_DS": 0.5, "ASA_DS": 0.8, "ASA_SF": -0.4, "ASD_SF": -0.5, "DS_SF": -0.4, "ASD_ASA": 0.4,
            "ASD_K": -0.2, "ASA_K": -0.3, "DS_K": -0.7, "SF_K": 0.5, "ZSA_DS": 0.2, "ZSD_ASD": 0.5, "ZSA_ASD": 0.3,
        },
    )
    nlos = ClusterParameters(
        log_delay_spread=(-0.24 * log_f - 6.83, 0.16 * log_f + 0.28),
        log_asd=(-0.23 * log_f + 1.53, 0.11 * log_f + 0.33),
        log_asa=(-0.08 * log_f + 1.81, 0.05 * log_f + 0.3), log_zsa=(-0.04 * log_f + 0.92, -0.07 * log_f + 0.41),
        xpr_db=(8, 3), cluster_count=19, delay_scaling=2.1, cluster_shadowing_std_db=3,
        cluster_delay_spread_ns=11, cluster_asd_deg=10, cluster_asa_deg=22, cluster_zsa_deg=7,
        correlations={
            "ASA_DS": 0.4, "ASA_SF": -0.4, "DS_SF": -0.7, "ZSD_DS": -0.5, "ZSD_ASD": 0.5, "ZSA_ASD": 0.5, "ZSA_ASA": 0.2
        },
    )
    return los, nlos, _O2I


def _get_office_parameters(carrier_ghz: float) -> tuple[ClusterParameters, ...]:
    log_f = math.log10(1 + carrier_ghz)
    los = ClusterParameters(
        log_delay_spread=(-0.01 * log_f - 7.692, 0.18), log_asd=(1.6, 0.18),
        log_asa=(-0.19 * log_f + 1.781, 0.12 * log_f + 0.119), log_zsa=(-0.26 * log_f + 1.44, -0.04 * log_f + 0.264),
        k_factor_db=(7, 4), xpr_db=(11, 4), cluster_count=15, delay_scaling=3.6, cluster_shadowing_std_db=6,
        cluster_delay_spread_ns=_DEFAULT_CLUSTER_DELAY_SPREAD_NS,
        cluster_asd_deg=5, cluster_asa_deg=8, cluster_zsa_deg=9,
        correlations={
            "ASD_DS": 0.6, "ASA_DS": 0.8, "ASA_SF": -0.5, "ASD_SF": -0.4, "DS_SF": -0.8, "ASD_ASA": 0.4,
            "DS_K": -0.5, "SF_K": 0.5, "ZSD_SF": 0.2, "ZSA_SF": 0.3, "ZSA_K": 0.1,
            "ZSD_DS": 0.1, "ZSA_DS": 0.2, "ZSD_ASD": 0.5, "ZSA_ASA": 0.5,
        },
    )
    nlos = ClusterParameters(
        log_delay_spread=(-0.28 * log_f - 7.173, 0.1 * log_f + 0.055), log_asd=(1.62, 0.25),
        log_asa=(-0.11 * log_f + 1.863, 0.12 * log_f + 0.059), log_zsa=(-0.15 * log_f + 1.387, -0.09 * log_f + 0.746),
        xpr_db=(10, 4), cluster_count=19, delay_scaling=3, cluster_shadowing_std_db=3,
        cluster_delay_spread_ns=_DEFAULT_CLUSTER_DELAY_SPREAD_NS,
        cluster_asd_deg=5, cluster_asa_deg=11, cluster_zsa_deg=9,
        correlations={
            "ASD_DS": 0.4, "ASA_SF": -0.4, "DS_SF": -0.5, "ZSD_DS": -0.27, "ZSA_DS": -0.06,
            "ZSD_ASD": 0.35, "ZSA_ASD": 0.23, "ZSD_ASA": -0.08, "ZSA_ASA": 0.43, "ZSD_ZSA": 0.42,
        },
    )
    return los, nlos


def _get_factory_parameters(carrier_ghz: float, volume_per_surface_m: float) -> tuple[ClusterParameters, ...]:
    log_f = math.log10(1 + carrier_ghz)
    los = ClusterParameters(
        log_delay_spread=(math.log10(26 * volume_per_surface_m + 14) - 9.35, 0.15), log_asd=(1.56, 0.25),
        log_asa=(-0.18 * log_f + 1.78, 0.12 * log_f + 0.2), log_zsa=(-0.2 * log_f + 1.5, 0.35),
        k_factor_db=(7, 8), xpr_db=(12, 6), cluster_count=25, delay_scaling=2.7, cluster_shadowing_std_db=4,
        cluster_delay_spread_ns=_DEFAULT_CLUSTER_DELAY_SPREAD_NS,
        cluster_asd_deg=5, cluster_asa_deg=8, cluster_zsa_deg=9,
        correlations={"ASD_K": -0.5, "DS_K": -0.7},
    )
    nlos = los._replace(
        log_delay_spread=(math.log10(30 * volume_per_surface_m + 32) - 9.44, 0.19), log_asd=(1.57, 0.2),
        log_asa=(1.72, 0.3), log_zsa=(-0.13 * log_f + 1.45, 0.45),
        xpr_db=(11, 6), delay_scaling=3, cluster_shadowing_std_db=3, correlations={},
    )
    return los, nlos
# fmt: on


def get_cluster_parameters(
    model: str, carrier_ghz: float, volume_per_surface_m: float
) -> tuple[ClusterParameters, ...]:
    """Return the parameters for LOS, NLOS and, outdoors, O2I.

    :param model: A layout's `model`.
    :param carrier_ghz: The carrier frequency.
    :param volume_per_surface_m: The volume of a factory hall over its surface. The other models do not use it.
    """
    if model not in _MIN_CARRIER_GHZ:
        return _get_factory_parameters(carrier_ghz, volume_per_surface_m)
    get_parameters = {"uma": _get_uma_parameters, "umi": _get_umi_parameters, "inh": _get_office_parameters}[model]
    return get_parameters(max(carrier_ghz, _MIN_CARRIER_GHZ[model]))


def compute_zod_parameters(
    model: str,
    carrier_ghz: float,
    distance_2d_m: np.ndarray,
    ue_height_m: np.ndarray,
    site_height_m: float,
    is_los: np.ndarray,
) -> ZodParameters:
    """Compute the distribution of each link's zenith angles of departure.

    :param model: A layout's `model`.
    :param carrier_ghz: The carrier frequency.
    :param distance_2d_m: The horizontal distances, indexed by [UE, site].
    :param ue_height_m: The UE heights, indexed by [UE, 1].
    :param site_height_m: The height of the sites.
    :param is_los: Whether each link has line of sight: for a UE in a building, up to its wall.
    """
    carrier_ghz = max(carrier_ghz, _MIN_CARRIER_GHZ.get(model, 0))
    distance_km = distance_2d_m / 1000
    los: tuple[ArrayLike, ...] = (1.35, 0.35, 0)  # in a factory
    nlos: tuple[ArrayLike, ...] = (1.2, 0.55, 0)
    if model == "uma":
        log_f = math.log10(carrier_ghz)
        relative_height_m = ue_height_m - 1.5
        slope_term = -2.1 * distance_km - 0.01 * relative_height_m
        log_distance = np.log10(np.maximum(distance_2d_m, 25))
        exponent = (0.208 * log_f - 0.782) * log_distance - 0.13 * log_f + 2.03 - 0.07 * relative_height_m
        los = (np.maximum(slope_term + 0.75, -0.5), 0.4, 0)
        nlos = (np.maximum(slope_term + 0.9, -0.5), 0.49, 7.66 * log_f - 5.96 - 10**exponent)
    elif model == "umi":
        relative_height_m = ue_height_m - site_height_m
        offset_deg = -(10 ** (-1.5 * np.log10(np.maximum(distance_2d_m, 10)) + 3.3))
        los = (np.maximum(-14.8 * distance_km + 0.01 * np.abs(relative_height_m) + 0.83, -0.21), 0.35, 0)
        nlos = (np.maximum(-3.1 * distance_km + 0.01 * np.maximum(relative_height_m, 0) + 0.2, -0.5), 0.35, offset_deg)
    elif model == "inh":
        log_f = math.log10(1 + carrier_ghz)
        los = (-1.43 * log_f + 2.228, 0.13 * log_f + 0.3, 0)
        nlos = (1.08, 0.36, 0)
    return ZodParameters(*(np.where(is_los, *values) for values in zip(los, nlos, strict=True)))
