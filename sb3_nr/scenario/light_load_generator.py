"""The generator of NRPower-v0's scenarios: cells at a light load, whose deadlines mostly leave time to sleep."""

import math
from typing import Any

import numpy as np

from sb3_nr.nr import tdd
from sb3_nr.scenario.cell_generator import estimate_spectral_efficiency
from sb3_nr.scenario.qos_generator import compute_re_per_us
from sb3_nr.scenario.sampling import Split, get_split_index, sample_choice, sample_keys
from sb3_nr.scenario.schema import DEFAULT_SPECIAL_SLOT, Scenario

MAX_GENERATED_CELLS = 21

_Keys = dict[str, Any]  # the keys of a scenario or of one of its entries, before validation

_LIGHT_LOAD_STREAM = 8  # the last word of the seed, which no other generator uses

# A choice that is listed several times is proportionally more likely.
_CARRIERS = ((10, 0), (20, 0), (20, 1), (20, 1), (20, 1), (40, 1), (100, 1))  # (bandwidth in MHz, numerology)
_CELL_KEYS: dict[str, tuple[Any, ...]] = {
    "tdd": (None, None, None, "DDDSU", "DDDSU", "DDDDDDDSUU"),
    "cqi_report": ("group", "group", "group", "wideband"),
    "discard_late": (False, False, True),
}
_CHANNELS: tuple[_Keys, ...] = (
    {"speed_kmh": 3},
    {"speed_kmh": 3},
    {"speed_kmh": 3},
    {"speed_kmh": 30},
    {"fading": "none"},
)
_DEADLINES_MS = (10, 20, 30, 40, 40, 40, 50, 50, 50, 60, 80, 100, 100, 150, 300)
_RELIABILITIES = (0.95, 0.99, 0.99, 0.99, 0.99, 0.999)
_TRAFFIC: tuple[_Keys, ...] = (
    *({"packet_bytes": packet_bytes} for packet_bytes in (300, 500, 1000, 1500, 1500, 1500, 6000)),
    {"pattern": "bursty", "on_ms": 100, "off_ms": 100},
    {"pattern": "xr", "fps": 30},
)
_UES_PER_CELL_RANGE = (2, 12)
_LOAD_RANGE = (0.03, 0.35)
_UPLINK_PROBABILITY = 0.2
_UPLINK_LOAD_FACTOR = 0.4
_MIN_UPLINK_DEADLINE_MS = 40

# The SINR in dB that gives a model's mean spectral efficiency at such loads
_TYPICAL_SINRS_DB = {"uma": 10, "umi": 10, "inh": 7, "inf-sh": 6}
# Isolated cells are the sites of a factory that lie too far apart to interfere. A UE's distance then sets its SNR.
_ISOLATED_PROBABILITY = 0.5
_ISOLATED_DISTANCE_M = 9000
_ISOLATED_SNR_RANGE_DB = (7, 30)
_ISOLATED_SNR_AT_1_M_DB = 72
_ISOLATED_DB_PER_DECADE = 23  # of InF-SH without line of sight (TR 38.901 Table 7.4.1-1)


def generate_light_load_scenario(seed: int, split: Split = "test", cell_count: int = 3) -> Scenario:
    """Generate cells with a random carrier and traffic, which needs about 3 to 35% of their PRBs.

    Half of the scenarios are a layout of TR 38.901, and the others are cells that do not interfere.

    :param seed: The seed within the split.
    :param split: "train", "tune" or "test".
    :param cell_count: The number of cells, up to MAX_GENERATED_CELLS.
    """
    rng = np.random.default_rng([get_split_index(split), seed, _LIGHT_LOAD_STREAM])
    bandwidth_mhz, numerology = sample_choice(rng, _CARRIERS)
    cell_keys = sample_keys(rng, _CELL_KEYS)
    ue_count = cell_count * int(rng.integers(*_UES_PER_CELL_RANGE, endpoint=True))
    if rng.random() < _ISOLATED_PROBABILITY:
        layout, ue_keys, sinrs_db = _sample_isolated_cells(rng, cell_count, ue_count)
    else:
        layout, ue_keys, sinrs_db = _sample_layout(rng, cell_count)
    symbol_counts = tdd.get_slot_symbol_counts(cell_keys["tdd"], DEFAULT_SPECIAL_SLOT)
    bits_per_re = 1 / np.mean(1 / estimate_spectral_efficiency(sinrs_db))
    rates_mbps = compute_re_per_us(bandwidth_mhz, numerology, symbol_counts) * bits_per_re * cell_count / ue_count
    rates_mbps *= math.exp(rng.uniform(*np.log(_LOAD_RANGE)))

    slices: list[dict[str, Any]] = [_sample_slice(rng, rates_mbps[tdd.DL]) | {"name": "down"}]
    if rng.random() < _UPLINK_PROBABILITY:
        sla = _sample_slice(rng, _UPLINK_LOAD_FACTOR * rates_mbps[tdd.UL])
        slices.append(
            sla | {"name": "up", "direction": "up", "latency_ms": max(sla["latency_ms"], _MIN_UPLINK_DEADLINE_MS)}
        )
    group = {"count": ue_count, "channel": sample_choice(rng, _CHANNELS), "slices": slices, **ue_keys}
    return Scenario.model_validate(
        {"bandwidth_mhz": bandwidth_mhz, "numerology": numerology, **cell_keys, "layout": layout, "ues": [group]}
    )


def _sample_slice(rng: np.random.Generator, rate_mbps: float) -> _Keys:
    return {
        "latency_ms": sample_choice(rng, _DEADLINES_MS),
        "reliability": sample_choice(rng, _RELIABILITIES),
        "traffic": sample_choice(rng, _TRAFFIC) | {"rate_mbps": float(rate_mbps)},
    }


def _sample_layout(rng: np.random.Generator, cell_count: int) -> tuple[_Keys, _Keys, np.ndarray]:
    """Return a `layout`, the further keys of its UEs, and their typical SINRs in dB."""
    has_hexagonal_grid = cell_count in (3, 9, 21)
    model = sample_choice(rng, ("uma", "umi", "inh", "inf-sh") if has_hexagonal_grid else ("inh", "inf-sh"))
    layout: _Keys = {"model": model, "sites": cell_count, "sectors": 1}
    if model in ("uma", "umi"):
        layout = {"model": model, "sites": cell_count // 3, "carrier_ghz": sample_choice(rng, (2, 3.5))}
    return layout, {}, np.array([_TYPICAL_SINRS_DB[model]])


def _sample_isolated_cells(rng: np.random.Generator, cell_count: int, ue_count: int) -> tuple[_Keys, _Keys, np.ndarray]:
    """Do what `_sample_layout` does, for cells that have equal numbers of UEs and no interference."""
    snrs_db = rng.uniform(*_ISOLATED_SNR_RANGE_DB) + rng.uniform(0, 6) * rng.uniform(-1, 1, ue_count)
    distances_m = 10 ** ((_ISOLATED_SNR_AT_1_M_DB - snrs_db) / _ISOLATED_DB_PER_DECADE)
    spacing_m = _ISOLATED_DISTANCE_M * (MAX_GENERATED_CELLS // cell_count)
    site_xs_m = (spacing_m * (np.arange(cell_count) - (cell_count - 1) / 2)).tolist()
    positions_m = [
        [site_xs_m[ue_index % cell_count], distance_m] for ue_index, distance_m in enumerate(distances_m.tolist())
    ]
    layout = {"model": "inf-sh", "site_positions_m": [(x_m, 0) for x_m in site_xs_m], "shadowing": False}
    return layout, {"positions_m": positions_m}, snrs_db
