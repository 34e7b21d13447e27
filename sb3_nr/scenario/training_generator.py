"""The training distribution of NRQoS-v0: cells of `random_qos_cell`, and variants with unusual conditions."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from sb3_nr.scenario.qos_generator import override_keys, random_layout, random_qos_cell
from sb3_nr.scenario.sampling import Split, get_split_index, sample_choice, sample_keys
from sb3_nr.scenario.schema import Scenario

_Keys = dict[str, Any]  # the keys of a scenario or of one of its entries, before validation

_TRAINING_STREAM = 4  # the last word of the generator's seed
_LOAD_RANGE = (0.3, 0.9)
_OVERLOAD_RANGE = (0.8, 1.6)
_SMALL_LAYOUT_PROBABILITY = 0.25
_PRIORITIES = (10, 50, 50, 60)

_PERTURBED_CELL_KEYS = {
    "cqi_delay_slots": (1, 4, 8),
    "harq_delay_slots": (3, 4, 4, 6),
    "max_ues_per_slot": (8, 16, 16),
    "rbg_configuration": (1, 1, 2),
}
_PERTURBED_CHANNEL_KEYS = {"rx_antennas": (1, 2, 2, 4), "delay_spread_ns": (30.0, 100.0, 300.0, 1000.0)}
_PERTURBED_UE_KEYS = {"mcs_table": (1, 1, 2)}
_NO_FADING_PROBABILITY = 0.25
_NO_SLAS_PROBABILITY = 0.2
# Each slice of a perturbed cell gets a uniform sample. Below the first threshold it loses its SLA, and above the
# second its SLA becomes a guaranteed rate.
_BEST_EFFORT_THRESHOLD = 0.15
_GUARANTEED_RATE_THRESHOLD = 0.85

_MINI_SLOT_CARRIERS = ((20, 1), (40, 1), (100, 1))
_MINI_SLOT_PERIODS_SYMBOLS = (2, 4, 7)
_MINI_SLOT_LATENCY_FACTOR = 0.4  # on the delay budget of control traffic

# Synthetic SNRs around 15 dB that hold for 20 to 500 ms and then jump, as those of a recorded log do. One step in
# eight is an outage.
_TRACE_PATH = Path(__file__).with_name("training_trace.csv")
_TRACE_DURATION_S = 30.0

_FULL_BUFFER_SNR_RANGE_DB = (0, 28)
_MAX_FULL_BUFFER_UE_COUNT = 8
_FULL_BUFFER_UPLINK_PROBABILITY = 0.25


def generate_training_cell(seed: int, split: Split = "train") -> Scenario:
    """Generate a scenario from the training distribution of `NRQoS-v0`.

    :param seed: The seed within the split.
    :param split: "train", "tune" or "test".
    """
    rng = np.random.default_rng([get_split_index(split), seed, _TRAINING_STREAM])
    return sample_choice(rng, _VARIANTS)(rng, seed, split)


def generate_single_training_cell(seed: int, split: Split = "train") -> Scenario:
    """Generate a scenario as `generate_training_cell` does, but never a layout.

    :param seed: The seed within the split.
    :param split: "train", "tune" or "test".
    """
    rng = np.random.default_rng([get_split_index(split), seed, _TRAINING_STREAM])
    return sample_choice(rng, _SINGLE_CELL_VARIANTS)(rng, seed, split)


def generate_training_layout(seed: int, split: Split = "train") -> Scenario:
    """Generate a `random_layout` or, one time in four, a factory with three cells and any traffic.

    :param seed: The seed within the split.
    :param split: "train", "tune" or "test".
    """
    rng = np.random.default_rng([get_split_index(split), seed, _TRAINING_STREAM])
    if rng.random() < _SMALL_LAYOUT_PROBABILITY:
        return _generate_small_layout(rng, seed, split)
    return random_layout(seed, split)


def _generate_default_cell(rng: np.random.Generator, seed: int, split: Split) -> Scenario:
    return random_qos_cell(seed, split, loads=_LOAD_RANGE)


def _generate_small_layout(rng: np.random.Generator, seed: int, split: Split) -> Scenario:
    return random_qos_cell(seed, split, loads=_LOAD_RANGE, layout=True)


def _generate_perturbed_cell(rng: np.random.Generator, seed: int, split: Split) -> Scenario:
    """Generate a cell with other link settings and channels, some of whose slices have no SLA or a guaranteed rate."""
    scenario = random_qos_cell(seed, split, ues=(4, 64), loads=_LOAD_RANGE, mean_snrs_db=(5, 26))
    if rng.random() < _NO_FADING_PROBABILITY:
        channel_keys: _Keys = {"fading": "none", "speed_kmh": None}
    else:
        channel_keys = sample_keys(rng, _PERTURBED_CHANNEL_KEYS)
    has_slas = rng.random() > _NO_SLAS_PROBABILITY
    samples_by_slice = {name: rng.random() for name in scenario.slice_names}

    def perturb_slice(sla: _Keys) -> _Keys:
        best_effort = {key: sla[key] for key in ("name", "direction", "traffic")}
        sample = samples_by_slice[sla["name"]]
        if not has_slas or (sample < _BEST_EFFORT_THRESHOLD and len(samples_by_slice) > 1):
            return best_effort
        if sample > _GUARANTEED_RATE_THRESHOLD:
            return best_effort | {"rate_mbps": sla["traffic"]["rate_mbps"]}
        return sla

    cell_keys = sample_keys(rng, _PERTURBED_CELL_KEYS)
    ue_keys = sample_keys(rng, _PERTURBED_UE_KEYS)
    return override_keys(scenario, cell_keys, channel_keys, ue_keys, perturb_slice)


def _generate_overloaded_cell(rng: np.random.Generator, seed: int, split: Split) -> Scenario:
    """Generate a cell with more traffic than it can carry, whose slices differ in `priority`."""
    scenario = random_qos_cell(seed, split, loads=_OVERLOAD_RANGE)
    priorities = {name: sample_choice(rng, _PRIORITIES) for name in scenario.slice_names}
    return override_keys(scenario, {}, {}, {}, lambda sla: sla | {"priority": priorities[sla["name"]]})


def _generate_mini_slot_cell(rng: np.random.Generator, seed: int, split: Split) -> Scenario:
    scenario = random_qos_cell(seed, split, ues=(4, 24), loads=(0.2, 0.7), carriers=_MINI_SLOT_CARRIERS)

    def shorten_budget(sla: _Keys) -> _Keys:
        return sla | {"latency_ms": _MINI_SLOT_LATENCY_FACTOR * sla["latency_ms"]} if sla["name"] == "control" else sla

    cell_keys = {"pdcch_period_symbols": sample_choice(rng, _MINI_SLOT_PERIODS_SYMBOLS)}
    return override_keys(scenario, cell_keys, {}, {}, shorten_budget)


def _generate_small_cell(rng: np.random.Generator, seed: int, split: Split) -> Scenario:
    """Generate a cell of three UEs or of one, which has all slices. Best effort may join them, or use their link."""
    document = random_qos_cell(seed, split, ues=(3, 3), loads=(0.05, 0.6)).model_dump(exclude_unset=True)
    if rng.random() < 0.5:
        slices = {sla["name"]: sla for group in document["ues"] for sla in group.get("slices", ())}
        direction = sample_choice(rng, [sla["direction"] for sla in slices.values()])
        bulk = {"name": "bulk", "direction": direction, "traffic": {"pattern": "full-buffer"}}
        document["ues"] = [document["ues"][0] | {"slices": [*slices.values(), bulk]}]
    return Scenario.model_validate(document)


def _generate_full_buffer_cell(rng: np.random.Generator, seed: int, split: Split) -> Scenario:
    """Generate a cell of one or more full buffers with unequal SNRs."""
    document = random_qos_cell(seed, split).model_dump(exclude_unset=True)
    direction = "up" if rng.random() < _FULL_BUFFER_UPLINK_PROBABILITY else "down"
    slices = [{"name": "bulk", "direction": direction, "traffic": {"pattern": "full-buffer"}}]
    snrs_db = rng.uniform(*_FULL_BUFFER_SNR_RANGE_DB, rng.integers(_MAX_FULL_BUFFER_UE_COUNT) + 1)
    channel = document["ues"][0]["channel"]
    document["ues"] = [{"channel": channel | {"snr_db": float(snr_db)}, "slices": slices} for snr_db in snrs_db]
    return Scenario.model_validate(document)


def _generate_trace_cell(rng: np.random.Generator, seed: int, split: Split) -> Scenario:
    """Generate a cell whose UEs replay SNRs with steps and outages."""
    generate_cell = sample_choice(rng, (_generate_default_cell, _generate_full_buffer_cell, _generate_small_cell))
    document = generate_cell(rng, seed, split).model_dump(exclude_unset=True)
    fading = sample_choice(rng, ("none", "none", "rayleigh"))
    for group in document["ues"]:
        group["channel"] = {"trace": _TRACE_PATH, "start_s": rng.uniform(0, _TRACE_DURATION_S), "fading": fading}
    return Scenario.model_validate(document)


# A variant that is listed several times is proportionally more likely.
_SINGLE_CELL_VARIANTS: tuple[Callable[[np.random.Generator, int, Split], Scenario], ...] = (
    *[_generate_default_cell] * 6,
    *[_generate_perturbed_cell] * 4,
    *[_generate_trace_cell] * 2,
    _generate_overloaded_cell,
    _generate_mini_slot_cell,
    _generate_small_cell,
    _generate_full_buffer_cell,
)
_VARIANTS = (*_SINGLE_CELL_VARIANTS, _generate_small_layout)
