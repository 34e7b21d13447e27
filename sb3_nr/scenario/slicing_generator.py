"""Generators of random slicing scenarios, which have `window_ms`."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from sb3_nr import nr
from sb3_nr._utils.errors import InputError
from sb3_nr.nr.tdd import DL
from sb3_nr.scenario.sampling import Split, get_split_index, sample_choice
from sb3_nr.scenario.schema import TICKS_PER_MS, Scenario

# The first word of each generator's seed.
_RANDOM_STREAM = 0
_EXACT_FIT_STREAM = 1

# A choice that is listed several times is proportionally more likely.
_FREQUENCY_RANGES = (1, 1, 1, 2)
_WINDOWS_MS = (1, 1, 1, 2, 3, 4)
_DEADLINES_TICKS = (1, 2, 4, 8, 16, 80, 80, 80)
_MCS_TABLES = (1, 1, 1, 1, 2, 3)
_LAYERS = (1, 1, 1, 1, 2, 4)
_COMMON_MCS_COUNT = min(map(len, nr.MCS_TABLES.values()))  # the MCS indices that exist in every table
_MAX_SLICES_PER_UE = 3
_MIN_PRBS_PER_FLOW = 2
_LARGE_GROUPS_PROBABILITY = 0.25  # a few groups of identical UEs, as in the paper; otherwise all UEs differ
_RESTRICTED_NUMEROLOGIES_PROBABILITY = 1 / 3
_URGENT_LOAD_FACTOR = 0.5  # reduces the load of a slice whose deadline is before the end of the window

_EXACT_FIT_BANDWIDTHS_MHZ = (5, 10, 15, 20)
_EXACT_FIT_WINDOWS_MS = (1, 1, 2)
_EXACT_FIT_SLICES_PER_UE = 2
_EXACT_FIT_SEED_PERIOD = 10  # one training scenario in this many is an exact fit
_TILING_ATTEMPTS_PER_TICK = 3  # in each pass
_FIRST_PASS_ACCEPTANCE_PROBABILITY = 0.25


class _Allocation(NamedTuple):
    """One rectangle of a tiling: some PRBs in one slot."""

    ue_index: int
    prb_count: int
    end_tick: int


def _sample_grid(
    rng: np.random.Generator, carrier: tuple[int, int], window_ms: float, switching: bool | None
) -> Scenario:
    """Return a scenario with either the paper's or the standard's numerologies, and a placeholder UE."""
    bandwidth_mhz, frequency_range = carrier
    numerologies = sample_choice(rng, (nr.NUMEROLOGIES, nr.get_carrier_numerologies(bandwidth_mhz, frequency_range)))
    if switching is None:
        switching = sample_choice(rng, (False, True))
    return Scenario.model_validate(
        {
            "bandwidth_mhz": bandwidth_mhz,
            "frequency_range": frequency_range,
            "window_ms": window_ms,
            "numerologies": list(numerologies),
            "numerology_switching": switching,
            "ues": [{"mcs": 0, "slices": [{"rate_mbps": 1, "latency_ms": 1}]}],
        }
    )


def random_scenario(
    seed: int,
    split: Split = "test",
    *,
    ues: int | tuple[int, int] = (1, 200),
    switching: bool | None = None,
    window_ms: float | None = None,
    load: float | None = None,
) -> Scenario:
    """Generate a slicing scenario on any carrier, with 1 to 3 slices per UE and mixed MCSs, deadlines and numerologies.

    :param seed: The seed within the split.
    :param split: "train", "tune" or "test".
    :param ues: The number of UEs, or a range from which it is sampled log-uniformly. A carrier that is too small to
        give each flow two PRBs gets fewer UEs.
    :param switching: Whether UEs may switch numerology. By default they may in half of the scenarios.
    :param window_ms: The length of the window. By default it is sampled from 1 to 4.
    :param load: The sum of the rates, as a fraction of the grid's nominal capacity. By default it is sampled from 0.5
        to 1.
    """
    rng = np.random.default_rng([_RANDOM_STREAM, get_split_index(split), seed])
    min_ue_count, max_ue_count = (ues, ues) if isinstance(ues, int) else ues
    if not 1 <= min_ue_count <= max_ue_count:
        raise InputError(f"ues must be a count of at least 1, or a (min, max) pair of such counts, not {ues}")
    log_ue_count = rng.uniform(math.log(min_ue_count), math.log(max_ue_count + 1))
    remaining_ue_count = min(max_ue_count, int(math.exp(log_ue_count)))
    frequency_range = sample_choice(rng, _FREQUENCY_RANGES)
    carrier = sample_choice(rng, [carrier for carrier in nr.CARRIERS if carrier[1] == frequency_range])
    scenario = _sample_grid(rng, carrier, window_ms or sample_choice(rng, _WINDOWS_MS), switching)

    # By tick: how many more flows may have a deadline up to that tick. A PRB of any numerology has the area of one
    # frequency unit for TICKS_PER_MS ticks.
    area_by_tick = scenario.frequency_unit_count * np.arange(scenario.tick_count + 1)
    flow_capacity = area_by_tick // (_MIN_PRBS_PER_FLOW * TICKS_PER_MS)
    has_large_groups = rng.random() < _LARGE_GROUPS_PROBABILITY
    groups = []
    while remaining_ue_count > 0 and flow_capacity[-1] != 0:
        group_size = 1
        if has_large_groups:
            sampled_size = rng.integers(math.ceil(remaining_ue_count / 2), remaining_ue_count + 1)
            group_size = int(min(sampled_size, flow_capacity[-1]))
        groups.append(_sample_group(rng, scenario, group_size, flow_capacity))
        remaining_ue_count -= group_size

    _convert_weights_to_rates(scenario, groups, load or rng.uniform(0.5, 1))
    return scenario.model_copy(update={"ues": groups})


def _sample_group(
    rng: np.random.Generator, scenario: Scenario, group_size: int, flow_capacity: np.ndarray
) -> dict[str, Any]:
    """Sample a UE group whose slices can each get a separate slot before their deadlines.

    Its flows are subtracted from `flow_capacity`. Each slice has a "load_weight" instead of its `rate_mbps`.
    """
    tick_count = scenario.tick_count
    numerologies = [
        numerology for numerology in scenario.allowed_numerologies if TICKS_PER_MS >> numerology <= tick_count
    ]
    if rng.random() < _RESTRICTED_NUMEROLOGIES_PROBABILITY:
        numerologies = sorted({sample_choice(rng, numerologies), sample_choice(rng, numerologies)})
    slot_ticks = TICKS_PER_MS >> numerologies[-1]

    slice_count = rng.integers(1, _MAX_SLICES_PER_UE + 1)
    sampled_deadlines = sorted(sample_choice(rng, _DEADLINES_TICKS) for _ in range(slice_count))
    slices = []
    for slice_index, sampled_deadline in enumerate(sampled_deadlines):
        min_deadline_ticks = (slice_index + 1) * slot_ticks
        if min_deadline_ticks > tick_count or flow_capacity[-1] < group_size:
            break
        deadline_ticks = max(sampled_deadline, min_deadline_ticks)
        while deadline_ticks < tick_count and flow_capacity[deadline_ticks:].min() < group_size:
            deadline_ticks *= 2
        flow_capacity[min(deadline_ticks, tick_count) :] -= group_size
        load_weight = rng.lognormal(0, 0.8)
        if deadline_ticks < tick_count:
            load_weight = load_weight * (deadline_ticks / tick_count) * _URGENT_LOAD_FACTOR
        slices.append({"load_weight": load_weight, "latency_ms": deadline_ticks / TICKS_PER_MS})
    return {
        "count": group_size,
        "mcs": int(rng.integers(_COMMON_MCS_COUNT)),
        "mcs_table": sample_choice(rng, _MCS_TABLES),
        "layers": sample_choice(rng, _LAYERS),
        "numerologies": numerologies,
        "slices": slices[::-1],
    }


def _convert_weights_to_rates(scenario: Scenario, groups: list[dict[str, Any]], load: float) -> None:
    """Divide `load` of the grid by the slices' "load_weight", and replace that key with a three-digit `rate_mbps`."""
    total_weight = sum(group["count"] * sla["load_weight"] for group in groups for sla in group["slices"])
    prbs_per_us_per_weight = load * scenario.frequency_unit_count / 1000 / total_weight
    for group in groups:
        bits_per_re = nr.get_mcs_entry(group["mcs"], group["mcs_table"]).bits_per_re
        bits_per_prb = bits_per_re * scenario.grant_settings.re_per_prb[DL] * group["layers"]
        for sla in group["slices"]:
            rate_mbps = sla.pop("load_weight") * prbs_per_us_per_weight * bits_per_prb
            sla["rate_mbps"] = float(f"{rate_mbps:.3g}")


def generate_exact_fit_scenario(seed: int, split: Split = "test") -> Scenario:
    """Generate a small scenario whose SLAs are derived from a random tiling of the whole grid, and so are feasible.

    :param seed: The seed within the split.
    :param split: "train", "tune" or "test".
    """
    rng = np.random.default_rng([_EXACT_FIT_STREAM, get_split_index(split), seed])
    while True:
        fr1_carrier = (sample_choice(rng, _EXACT_FIT_BANDWIDTHS_MHZ), 1)
        scenario = _sample_grid(rng, fr1_carrier, sample_choice(rng, _EXACT_FIT_WINDOWS_MS), switching=None)
        ue_count = int(rng.integers(2, 7))
        if scenario.numerology_switching:
            numerologies_by_ue = [scenario.allowed_numerologies] * ue_count
        else:
            numerologies_by_ue = [(sample_choice(rng, scenario.allowed_numerologies),) for _ in range(ue_count)]
        allocations, used_units = _sample_tiling(rng, scenario, numerologies_by_ue)
        if _is_valid_tiling(scenario, used_units):
            break

    groups = []
    for ue_index in range(ue_count):
        ue_allocations = [allocation for allocation in allocations if allocation.ue_index == ue_index]
        if ue_allocations:
            groups.append(_sample_group_from_allocations(rng, ue_allocations, scenario.step_ms))
    return scenario.model_copy(update={"ues": groups})


def _sample_tiling(
    rng: np.random.Generator, scenario: Scenario, numerologies_by_ue: Sequence[Sequence[int]]
) -> tuple[list[_Allocation], np.ndarray]:
    """Sample allocations in two passes: the first with random sizes, and the second filling the remaining gaps.

    :return: The allocations, and by [numerology, tick] the frequency units used by that numerology and higher ones.
    """
    tick_count = scenario.tick_count
    used_units = np.zeros((len(nr.NUMEROLOGIES), tick_count), int)
    is_ue_busy = np.zeros((len(numerologies_by_ue), tick_count), bool)
    allocations = []
    for is_filling in (False, True):
        acceptance_probability = 1 if is_filling else _FIRST_PASS_ACCEPTANCE_PROBABILITY
        for _ in range(_TILING_ATTEMPTS_PER_TICK * tick_count):
            ue_index = int(rng.integers(len(numerologies_by_ue)))
            numerology = sample_choice(rng, numerologies_by_ue[ue_index])
            slot_ticks = TICKS_PER_MS >> numerology
            start_tick = int(rng.integers(tick_count // slot_ticks)) * slot_ticks
            ticks = slice(start_tick, start_tick + slot_ticks)
            free_prb_count = int(scenario.frequency_unit_count - used_units[0, ticks].max()) >> numerology
            if free_prb_count == 0 or is_ue_busy[ue_index, ticks].any() or rng.random() >= acceptance_probability:
                continue
            prb_count = free_prb_count if is_filling else int(rng.integers(1, free_prb_count + 1))
            used_units[: numerology + 1, ticks] += prb_count << numerology
            is_ue_busy[ue_index, ticks] = True
            allocations.append(_Allocation(ue_index, prb_count, end_tick=ticks.stop))
    return allocations, used_units


def _is_valid_tiling(scenario: Scenario, used_units: np.ndarray) -> bool:
    """Return whether a tiling fills the whole grid, and keeps each numerology within its N_RB."""
    if used_units[0].min() != scenario.frequency_unit_count:
        return False
    prb_counts = nr.get_mixed_carrier_prb_counts(
        scenario.bandwidth_mhz, scenario.allowed_numerologies, scenario.frequency_range
    )
    return all(used_units[numerology].max() <= prb_count << numerology for numerology, prb_count in prb_counts.items())


def _sample_group_from_allocations(
    rng: np.random.Generator, allocations: list[_Allocation], window_ms: float
) -> dict[str, Any]:
    """Assign one UE's allocations to random slices, and give each slice the SLA that its allocations just meet."""
    mcs = int(rng.integers(len(nr.MCS_TABLES[1])))
    bits_by_slice = [0] * _EXACT_FIT_SLICES_PER_UE
    end_tick_by_slice = [0] * _EXACT_FIT_SLICES_PER_UE
    for allocation in allocations:
        slice_index = rng.integers(_EXACT_FIT_SLICES_PER_UE)
        bits_by_slice[slice_index] += nr.compute_tbs(mcs, allocation.prb_count)
        end_tick_by_slice[slice_index] = max(end_tick_by_slice[slice_index], allocation.end_tick)
    slices = [
        {"rate_mbps": bits / window_ms / 1000, "latency_ms": end_tick / TICKS_PER_MS}
        for bits, end_tick in zip(bits_by_slice, end_tick_by_slice, strict=True)
        if bits > 0
    ]
    return {"mcs": mcs, "slices": slices}


def generate_training_scenario(seed: int, split: Split = "train", max_ue_count: int = 100) -> Scenario:
    """Generate a scenario from the distribution on which `greedy` and `learned` are tuned.

    One seed in ten gives an exact fit, and the others a `random_scenario`.

    :param seed: The seed within the split.
    :param split: "train", "tune" or "test".
    :param max_ue_count: The maximum number of UEs in a `random_scenario`.
    """
    if seed % _EXACT_FIT_SEED_PERIOD == _EXACT_FIT_SEED_PERIOD - 1:
        return generate_exact_fit_scenario(seed, split)
    return random_scenario(seed, split, ues=(1, max_ue_count))
