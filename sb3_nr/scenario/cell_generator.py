"""Generators of random slot-by-slot cells whose traffic has no SLAs."""

import math
from typing import Any

import numpy as np

from sb3_nr import nr
from sb3_nr.link.error_model import DEFAULT_IMPLEMENTATION_LOSS_DB, get_cqi_sinr_thresholds
from sb3_nr.link.specs import Channel
from sb3_nr.nr.mcs import MAX_CQI, get_cqi_efficiencies
from sb3_nr.nr.tdd import DL
from sb3_nr.scenario.grant_settings import get_default_re_per_prb
from sb3_nr.scenario.sampling import Split, get_split_index, sample_choice, sample_keys
from sb3_nr.scenario.schema import Scenario
from sb3_nr.scenario.ues import UEGroup

_CQI_TABLE = 1
_PERTURBATION_STREAM = 1  # the last word of the seed; `qos_generator` uses 2 to 4

# (bandwidth in MHz, numerology). The most common carrier is listed twice.
_CARRIERS = ((10, 0), (20, 0), (20, 1), (20, 1), (40, 1), (50, 1), (100, 1), (100, 3))
_UE_COUNT_RANGE = (8, 64)
_LOAD_RANGE = (0.75, 0.95)
_FADING_PROBABILITY = 2 / 3
_NEWTX_FRACTION = 0.9  # of the PRBs, at the default target BLER of 0.1
_PACKET_BYTES = (200, 500, 900, 1200, 1500)
_PATTERN_PROBABILITIES = {"poisson": 0.7, "periodic": 0.15, "bursty": 0.15}

_PERTURBED_LOAD_RANGE = (0.5, 0.85)  # lower, since coarse or outdated CSI reduces the capacity
_PERTURBED_CHANNEL_KEYS = {"doppler_hz": (2.0, 10.0, 30.0, 100.0), "delay_spread_ns": (30.0, 300.0, 1000.0)}
_PERTURBED_CELL_KEYS: dict[str, tuple[Any, ...]] = {
    "rbg_configuration": (1, 1, 2),
    "cqi_report": ("group", "group", "wideband"),
    "cqi_delay_slots": (1, 4, 10),
    "target_bler": (0.01, 0.1, 0.1),
    "harq_delay_slots": (2, 4, 8),
}
_MIN_PERTURBED_SNR_DB = 0.0
_MIN_PERTURBED_CQI = 2
_DB_PER_CQI = 2  # the approximate spacing of the CQI thresholds


def estimate_spectral_efficiency(snr_db: float | np.ndarray) -> np.ndarray:
    """Estimate the bits per resource element at an SNR, by interpolating between the entries of CQI table 1.

    :param snr_db: One mean SNR, or an array of them.
    """
    thresholds = get_cqi_sinr_thresholds(_CQI_TABLE, DEFAULT_IMPLEMENTATION_LOSS_DB)
    return np.interp(10 ** (snr_db / 10), thresholds, get_cqi_efficiencies(_CQI_TABLE))


def generate_cell(
    seed: int,
    split: Split = "test",
    *,
    ues: tuple[int, int] = _UE_COUNT_RANGE,
    loads: tuple[float, float] = _LOAD_RANGE,
) -> Scenario:
    """Generate a cell with a random carrier, UEs with different channels, and one to three traffic classes.

    Two thirds of the cells have Rayleigh fading. The others have constant CQIs, as between two samples of a trace.

    :param seed: The seed within the split.
    :param split: "train", "tune" or "test".
    :param ues: The range of the UE count, which is sampled log-uniformly.
    :param loads: The range of the load: the fraction of the carrier that the traffic would need with every UE at its
        mean SNR, one retransmission in ten transmissions, and no padding.
    """
    rng = np.random.default_rng([get_split_index(split), seed])
    bandwidth_mhz, numerology = sample_choice(rng, _CARRIERS)
    frequency_range = 2 if numerology == 3 else 1
    ue_count = round(math.exp(rng.uniform(*np.log(ues))))
    channels, efficiencies = _sample_channels(rng, ue_count)

    traffic_classes = [_sample_traffic_class(rng) for _ in range(rng.integers(1, 4))]
    class_indices = np.arange(ue_count) % len(traffic_classes)
    rate_weights = rng.uniform(0.3, 1, len(traffic_classes))[class_indices]
    prb_count = nr.get_carrier_prb_count(bandwidth_mhz, numerology, frequency_range)
    re_per_us = prb_count * (get_default_re_per_prb(prb_count)[DL] / 1000) / nr.get_slot_duration_ms(numerology)
    load = rng.uniform(*loads)
    rates_mbps = load * _NEWTX_FRACTION * re_per_us * rate_weights / (rate_weights / efficiencies).sum()
    groups = [
        {"channel": channel, "traffic": traffic_classes[class_index] | {"rate_mbps": float(rate_mbps)}}
        for channel, class_index, rate_mbps in zip(channels, class_indices, rates_mbps, strict=True)
    ]
    return Scenario.model_validate(
        {"bandwidth_mhz": bandwidth_mhz, "numerology": numerology, "frequency_range": frequency_range, "ues": groups}
    )


def _sample_channels(rng: np.random.Generator, ue_count: int) -> tuple[list[dict[str, Any]], np.ndarray]:
    """Sample the `channel` entry of each UE, and return them with their spectral efficiencies."""
    has_fading = rng.random() < _FADING_PROBABILITY
    mean_snr_db = rng.uniform(9, 18)
    max_deviation_db = rng.uniform(0, 8)
    snrs_db = mean_snr_db + max_deviation_db * rng.uniform(-1, 1, ue_count)
    fading_keys = {
        "doppler_hz": float(rng.choice([5, 10, 10, 30])),
        "delay_spread_ns": float(rng.choice([100, 300, 300])),
    }
    efficiencies = estimate_spectral_efficiency(snrs_db)
    if has_fading:
        return [{"snr_db": float(snr_db)} | fading_keys for snr_db in snrs_db], efficiencies
    cqi_efficiencies = get_cqi_efficiencies(_CQI_TABLE)
    cqis = cqi_efficiencies.searchsorted(efficiencies, side="right") - 1
    return [{"cqi": int(cqi)} for cqi in cqis], cqi_efficiencies[cqis]


def _sample_traffic_class(rng: np.random.Generator) -> dict[str, Any]:
    """Sample a `traffic` entry without its rate."""
    pattern = str(rng.choice(list(_PATTERN_PROBABILITIES), p=list(_PATTERN_PROBABILITIES.values())))
    traffic = {"pattern": pattern, "packet_bytes": float(rng.choice(_PACKET_BYTES))}
    if pattern == "bursty":
        traffic |= {"on_ms": 10.0, "off_ms": 20.0}
    return traffic


def generate_perturbed_cell(
    seed: int,
    split: Split = "test",
    *,
    ues: tuple[int, int] = _UE_COUNT_RANGE,
    loads: tuple[float, float] = _PERTURBED_LOAD_RANGE,
) -> Scenario:
    """Generate a cell as `generate_cell` does, then perturb its link settings, channels, packet sizes and rates.

    The load stays the same, but is distributed far less evenly over the UEs.

    :param seed: The seed within the split.
    :param split: "train", "tune" or "test".
    :param ues: The range of the UE count.
    :param loads: The range of the load, as `generate_cell` defines it.
    """
    scenario = generate_cell(seed, split, ues=ues, loads=loads)
    rng = np.random.default_rng([get_split_index(split), seed, _PERTURBATION_STREAM])
    fading_keys = sample_keys(rng, _PERTURBED_CHANNEL_KEYS)
    layers = int(rng.integers(1, 3))
    cell_snr_offset_db = rng.uniform(-8, 4)
    packet_size_factor = float(rng.choice([0.25, 1, 1, 6]))
    load_weights = rng.lognormal(0, rng.uniform(0, 1.5), len(scenario.ues))

    originals = [(group.channel, group.traffic) for group in scenario.ues if group.channel and group.traffic]
    total_re_per_us = np.sum([(traffic.rate_mbps or 0) / _get_efficiency(channel) for channel, traffic in originals])
    re_per_us_by_ue = total_re_per_us * load_weights / load_weights.sum()
    groups = []
    for (original_channel, original_traffic), re_per_us in zip(originals, re_per_us_by_ue, strict=True):
        snr_offset_db = cell_snr_offset_db + rng.uniform(-3, 3)
        if original_channel.snr_db is not None:
            channel = Channel(snr_db=max(original_channel.snr_db + snr_offset_db, _MIN_PERTURBED_SNR_DB), **fading_keys)
        else:
            cqi = (original_channel.cqi or 0) + round(snr_offset_db / _DB_PER_CQI)
            channel = Channel(cqi=min(max(cqi, _MIN_PERTURBED_CQI), MAX_CQI))
        traffic = original_traffic.model_copy(
            update={
                "rate_mbps": float(re_per_us * layers * _get_efficiency(channel)),
                "packet_bytes": packet_size_factor * original_traffic.packet_bytes,
            }
        )
        groups.append(UEGroup(channel=channel, traffic=traffic, layers=layers))
    return scenario.model_copy(update={"ues": groups, **sample_keys(rng, _PERTURBED_CELL_KEYS)})


def _get_efficiency(channel: Channel) -> float:
    """Return the bits per resource element at a channel's mean SNR or constant CQI."""
    if channel.snr_db is None:
        return float(get_cqi_efficiencies(_CQI_TABLE)[channel.cqi])
    return float(estimate_spectral_efficiency(channel.snr_db))
