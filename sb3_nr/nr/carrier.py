"""Numerologies, carrier sizes, resource block groups (RBGs) and the peak data rate."""

from collections.abc import Collection

from sb3_nr._utils.errors import InputError

NUMEROLOGIES = (0, 1, 2, 3)  # those that carry data in FR1 and FR2-1 (TS 38.300 Table 5.1-1)
MAX_PRBS = 275  # in a carrier, and therefore in a transport block (TS 38.300 5.1)
SUBCARRIERS_PER_PRB = 12
BASE_PRB_BANDWIDTH_HZ = SUBCARRIERS_PER_PRB * 15e3  # at numerology 0 (TS 38.211 4.2)
SYMBOLS_PER_SLOT = 14  # with the normal cyclic prefix
CYCLIC_PREFIX_NS = 1e9 * 144 / 2048 / 15e3  # the normal one at numerology 0 (TS 38.211 5.3.1)

FREQUENCY_RANGES_GHZ = {1: (0.41, 7.125), 2: (24.25, 71.0)}  # TS 38.101-2 Table 5.1-1
TYPICAL_CARRIERS_GHZ = {1: 3.5, 2: 28.0}  # by frequency range
FR2_2_MIN_GHZ = 52.6  # the upper part of frequency range 2 starts here
# Its carriers up to numerology 3, as (bandwidth in MHz, numerology): those of band n263 (TS 38.101-2 Table 5.3.5-1)
FR2_2_CARRIERS = ((100, 3), (400, 3))

# N_RB by frequency range, bandwidth in MHz and numerology (Table 5.3.2-1 of TS 38.101-1 and of TS 38.101-2).
_CARRIER_PRB_COUNTS = {
    1: {
        5: {0: 25, 1: 11},
        10: {0: 52, 1: 24, 2: 11},
        15: {0: 79, 1: 38, 2: 18},
        20: {0: 106, 1: 51, 2: 24},
        25: {0: 133, 1: 65, 2: 31},
        30: {0: 160, 1: 78, 2: 38},
        35: {0: 188, 1: 92, 2: 44},
        40: {0: 216, 1: 106, 2: 51},
        45: {0: 242, 1: 119, 2: 58},
        50: {0: 270, 1: 133, 2: 65},
        60: {1: 162, 2: 79},
        70: {1: 189, 2: 93},
        80: {1: 217, 2: 107},
        90: {1: 245, 2: 121},
        100: {1: 273, 2: 135},
    },
    2: {50: {2: 66, 3: 32}, 100: {2: 132, 3: 66}, 200: {2: 264, 3: 132}, 400: {3: 264}},
}
_MAX_FR1_BANDWIDTH_MHZ = max(_CARRIER_PRB_COUNTS[1])

# Every standard carrier, as (bandwidth in MHz, frequency range).
CARRIERS = tuple(
    (bandwidth_mhz, frequency_range)
    for frequency_range, bandwidths_mhz in _CARRIER_PRB_COUNTS.items()
    for bandwidth_mhz in bandwidths_mhz
)

# The nominal RBG size for configurations 1 to 3, by the maximum size of the bandwidth part. All sizes are in PRBs
# (TS 38.214 Table 5.1.2.2.1-1).
_NOMINAL_RBG_SIZES = {36: (2, 4, 8), 72: (4, 8, 16), 144: (8, 16, 32), MAX_PRBS: (16, 16, 32)}

# The constants of the peak data rate (TS 38.306 4.1.2).
_MAX_CODE_RATE = 948 / 1024
_DL_OVERHEAD_BY_FREQUENCY_RANGE = {1: 0.14, 2: 0.18}


def get_slot_duration_ms(numerology: int) -> float:
    """Return the duration of a slot (TS 38.211 4.3.2).

    :param numerology: The numerology, whose subcarrier spacing is 15 kHz * 2^numerology.
    """
    return 2.0**-numerology


def get_default_frequency_range(bandwidth_mhz: float) -> int:
    """Return 1 for a bandwidth up to the maximum of FR1, and 2 for a wider one.

    :param bandwidth_mhz: The channel bandwidth.
    """
    return 1 if bandwidth_mhz <= _MAX_FR1_BANDWIDTH_MHZ else 2


def find_frequency_range(carrier_ghz: float) -> int | None:
    """Return the frequency range that contains a carrier frequency, or None if neither does.

    :param carrier_ghz: The carrier frequency.
    """
    for frequency_range, (min_ghz, max_ghz) in FREQUENCY_RANGES_GHZ.items():
        if min_ghz <= carrier_ghz <= max_ghz:
            return frequency_range
    return None


def _get_prb_counts(bandwidth_mhz: int, frequency_range: int | None) -> dict[int, int]:
    """Return a carrier's N_RB by numerology."""
    frequency_range = frequency_range or get_default_frequency_range(bandwidth_mhz)
    if frequency_range not in _CARRIER_PRB_COUNTS:
        raise InputError(f"frequency_range: must be 1 or 2, not {frequency_range}")
    carriers = _CARRIER_PRB_COUNTS[frequency_range]
    if bandwidth_mhz not in carriers:
        raise InputError(
            f"bandwidth_mhz: frequency range {frequency_range} has no {bandwidth_mhz} MHz carrier; "
            f"allowed: {', '.join(map(str, carriers))}"
        )
    return carriers[bandwidth_mhz]


def get_carrier_numerologies(bandwidth_mhz: int, frequency_range: int | None = None) -> tuple[int, ...]:
    """Return the numerologies that the standard lists for a carrier, in ascending order.

    :param bandwidth_mhz: The channel bandwidth.
    :param frequency_range: 1 or 2. By default it follows from `bandwidth_mhz`.
    """
    return tuple(_get_prb_counts(bandwidth_mhz, frequency_range))


def get_carrier_prb_count(bandwidth_mhz: int, numerology: int, frequency_range: int | None = None) -> int:
    """Return N_RB, the size of a carrier in PRBs.

    :param bandwidth_mhz: The channel bandwidth.
    :param numerology: The numerology of the PRBs.
    :param frequency_range: 1 or 2. By default it follows from `bandwidth_mhz`.
    """
    prb_counts = _get_prb_counts(bandwidth_mhz, frequency_range)
    if numerology not in prb_counts:
        message = f"numerology: a {bandwidth_mhz} MHz carrier allows {list(prb_counts)}, not {numerology}"
        if numerology in _CARRIER_PRB_COUNTS[2].get(bandwidth_mhz, ()):
            message += "; it is allowed with `frequency_range: 2`"
        raise InputError(message)
    return prb_counts[numerology]


def get_mixed_carrier_prb_counts(
    bandwidth_mhz: int, numerologies: Collection[int], frequency_range: int | None = None
) -> dict[int, int]:
    """Return N_RB for each of several numerologies on one carrier.

    :param bandwidth_mhz: The channel bandwidth.
    :param numerologies: The numerologies that share the carrier.
    :param frequency_range: 1 or 2. By default it follows from `bandwidth_mhz`.
    :return: N_RB by numerology. It is empty unless the standard lists all `numerologies` for this carrier.
    """
    prb_counts = _get_prb_counts(bandwidth_mhz, frequency_range)
    if not set(numerologies) <= set(prb_counts):
        return {}
    return {numerology: prb_counts[numerology] for numerology in numerologies}


def compute_rbg_sizes(prb_count: int, configuration: int = 1) -> tuple[int, ...]:
    """Compute the PRB count of each RBG in a bandwidth part that starts at PRB 0 (TS 38.214 5.1.2.2.1).

    :param prb_count: The size of the bandwidth part.
    :param configuration: The RBG size configuration, 1 to 3.
    """
    if not 1 <= prb_count <= MAX_PRBS:
        raise InputError(f"prb_count: must be 1 to {MAX_PRBS}, not {prb_count}")
    if configuration not in (1, 2, 3):
        raise InputError(f"configuration: must be 1, 2 or 3, not {configuration}")
    nominal_sizes = next(sizes for max_prb_count, sizes in _NOMINAL_RBG_SIZES.items() if prb_count <= max_prb_count)
    nominal_size = nominal_sizes[configuration - 1]
    return tuple(min(nominal_size, prb_count - first_prb) for first_prb in range(0, prb_count, nominal_size))


def compute_peak_rate_mbps(
    prb_count: int,
    numerology: int,
    modulation_order: int,
    layers: int = 1,
    frequency_range: int = 1,
    code_rate: float = _MAX_CODE_RATE,
) -> float:
    """Compute the approximate downlink peak data rate of TS 38.306 4.1.2. It is not an upper bound on the TBS.

    :param prb_count: The size of the carrier.
    :param numerology: The numerology of the PRBs.
    :param modulation_order: Qm, in bits per symbol.
    :param layers: The number of MIMO layers.
    :param frequency_range: 1 or 2, which determines the overhead.
    :param code_rate: The code rate R.
    """
    overhead = _DL_OVERHEAD_BY_FREQUENCY_RANGE[frequency_range]
    symbols_per_us = SYMBOLS_PER_SLOT / get_slot_duration_ms(numerology) / 1000
    return layers * modulation_order * code_rate * SUBCARRIERS_PER_PRB * prb_count * symbols_per_us * (1 - overhead)
