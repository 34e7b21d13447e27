"""A generator of random window cells with fading, in which a control slice runs beside eMBB."""

from typing import Any

import numpy as np

from sb3_nr.scenario.cell_generator import estimate_spectral_efficiency
from sb3_nr.scenario.sampling import Split, get_split_index, sample_choice, sample_keys
from sb3_nr.scenario.schema import Scenario

MAX_COLUMN_COUNT = 4
MAX_NUMEROLOGY_COUNT = 3

_FADING_STREAM = 27  # the last word of the generator's seed

# A choice that is listed several times is proportionally more likely.
_BANDWIDTHS_MHZ = (10, 20, 20, 40, 40, 50)
_GRIDS = ((0.5, [1, 2]), (1, [0, 1, 2]), (1, [0, 1, 2]), (1, [1, 2]), (2, [0, 1]))  # (window_ms, numerologies)
_CELL_KEYS: dict[str, tuple[Any, ...]] = {
    "numerology_switching": (False, True),
    "cqi_period_slots": (5, 10, 10, 20),
    "discard_late": (False, False, True),
}
_CHANNEL_KEYS: dict[str, tuple[Any, ...]] = {
    "speed_kmh": (3, 3, 10, 30, 60),
    "delay_spread_ns": (100.0, 300.0, 300.0, 1000.0),
    "rx_antennas": (2, 2, 2, 4),
}
_MEAN_SNR_RANGE_DB = (12, 22)
_MAX_SNR_DEVIATION_DB = 4
_CONTROL_PACKET_BYTES = (32, 64, 128, 256)
_CONTROL_INTERVALS_MS = (1, 1, 2, 4)
_MAX_CONTROL_LOAD = 0.12  # its packets are halved until it needs at most this fraction of the carrier
_EMBB_LATENCIES_MS = (20, 30, 50)
_PATTERNS = ("periodic", "poisson")
_RE_PER_US_PER_MHZ = 0.72  # about 5 rows of 144 resource elements for each MHz and millisecond
# The SLAs' rates are generous, so that they limit no classical planner up to twice the load.
_CONTROL_SLA_PACKETS = 4  # per window, or per interval if that is shorter
_EMBB_SLA_FACTOR = 2

_TEST_LOAD = 0.4
_TEST_UE_RANGE = (4, 12)
# With stricter SLAs, the classical planners mostly have no capacity, and a short run cannot verify the reliability.
_TEST_SLAS = {"reliability": (0.99, 0.99, 0.99, 0.999), "latency_windows": (2, 2, 3, 4, 5)}

_TRAINING_LOAD_RANGE = (0.2, 0.8)
_TRAINING_UE_RANGE = (3, 6)
_TRAINING_SLAS = {"reliability": (0.99, 0.99, 0.999, 0.999, 0.9999), "latency_windows": (1, 1.5, 2, 2, 3, 4, 5)}
_TRAINING_CHANNEL_KEYS = {"rx_antennas": (1, 2, 2, 2, 4), "delay_spread_ns": (30.0, 100.0, 300.0, 300.0, 1000.0)}
_TRAINING_LINKS = (*["fading"] * 7, "constant", "error-free", "error-free")
_CQI_RANGE = (3, 15)


def generate_fading_cell(seed: int, split: Split = "test") -> Scenario:
    """Generate a window cell in which each UE has the slices `control` and `embb`, and its own mean SNR.

    A cell of the split "train" has fewer UEs, any load, and more kinds of links, some of them without block errors.

    :param seed: The seed within the split.
    :param split: "train", "tune" or "test".
    """
    rng = np.random.default_rng([get_split_index(split), seed, _FADING_STREAM])
    is_training = split == "train"
    bandwidth_mhz = sample_choice(rng, _BANDWIDTHS_MHZ)
    window_ms, numerologies = sample_choice(rng, _GRIDS)
    ue_count = rng.integers(*(_TRAINING_UE_RANGE if is_training else _TEST_UE_RANGE), endpoint=True)
    snrs_db = rng.uniform(*_MEAN_SNR_RANGE_DB) + _MAX_SNR_DEVIATION_DB * rng.uniform(-1, 1, ue_count)
    # The rate of every UE at which the carrier is full, without fading and block errors.
    full_rate_mbps = float(_RE_PER_US_PER_MHZ * bandwidth_mhz / np.sum(1 / estimate_spectral_efficiency(snrs_db)))

    sla = sample_keys(rng, _TRAINING_SLAS if is_training else _TEST_SLAS)
    control = _sample_control_slice(rng, window_ms, full_rate_mbps, **sla)
    load = rng.uniform(*_TRAINING_LOAD_RANGE) if is_training else _TEST_LOAD
    embb_mbps = load * full_rate_mbps - control["traffic"]["rate_mbps"]
    embb = {
        "name": "embb",
        "rate_mbps": _EMBB_SLA_FACTOR * embb_mbps,
        "latency_ms": sample_choice(rng, _EMBB_LATENCIES_MS),
        "traffic": {"rate_mbps": embb_mbps},
    }

    channel = sample_keys(rng, _CHANNEL_KEYS | _TRAINING_CHANNEL_KEYS if is_training else _CHANNEL_KEYS)
    link_kind = sample_choice(rng, _TRAINING_LINKS) if is_training else "fading"

    def build_link(snr_db: float) -> dict[str, Any]:
        if link_kind == "error-free":
            return {"cqi": int(rng.integers(*_CQI_RANGE, endpoint=True))}
        return {"channel": {"snr_db": snr_db} | (channel if link_kind == "fading" else {"fading": "none"})}

    return Scenario.model_validate(
        {
            "bandwidth_mhz": bandwidth_mhz,
            "window_ms": window_ms,
            "numerologies": numerologies,
            "ues": [build_link(snr_db) | {"slices": [control, embb]} for snr_db in snrs_db.tolist()],
            **sample_keys(rng, _CELL_KEYS),
        }
    )


def _sample_control_slice(
    rng: np.random.Generator, window_ms: float, full_rate_mbps: float, reliability: float, latency_windows: float
) -> dict[str, Any]:
    interval_ms = sample_choice(rng, _CONTROL_INTERVALS_MS)
    packet_bytes: float = sample_choice(rng, _CONTROL_PACKET_BYTES)
    while (rate_mbps := 8e-3 * packet_bytes / interval_ms) > _MAX_CONTROL_LOAD * full_rate_mbps:
        packet_bytes /= 2
    return {
        "name": "control",
        "rate_mbps": _CONTROL_SLA_PACKETS * 8e-3 * packet_bytes / min(window_ms, interval_ms),
        "latency_ms": window_ms * latency_windows,
        "reliability": reliability,
        "traffic": {"rate_mbps": rate_mbps, "packet_bytes": packet_bytes, "pattern": sample_choice(rng, _PATTERNS)},
    }
