"""What the scripts that compare capacities share: test layouts, the best published rule, and ratios."""

import itertools
import math
from typing import NamedTuple

import numpy as np

from sb3_nr import simulate
from sb3_nr.evaluation.statistics import estimate_mean
from sb3_nr.scenario.qos_generator import override_keys, random_layout

PUBLISHED_SCHEDULERS = ("m-lwdf", "exp-pf", "pf", "edf", "lena-qos", "srsran-qos", "max-weight")
TARGET_BLERS = (0.1, 0.03, 0.01)
REUSE_SCHEMES = {
    "none": None,
    "hard 2": {"scheme": "hard", "factor": 2},
    "hard 3": {"scheme": "hard", "factor": 3},
    "soft 3": {"scheme": "soft", "factor": 3},
}
MINI_SLOT_GRANT_SYMBOLS = (2, 4, 7, 14)
ARRAY = {"rows": 4, "columns": 4, "polarizations": 2, "port_rows": 2, "port_columns": 4}
MAX_ARRAY_CELL_COUNT = 9

SATISFIED = 0.9
WARMUP_S = 0.25
DURATION_S = 1.0
MIN_LOAD = 0.1
MAX_LOAD = 16.0
SCREENING_LOAD_STEP = 1.3
MIN_SCREENING_MET_FRACTION = 0.6  # if no setting reaches this, the screening load is too high to rank them


class Setting(NamedTuple):
    """A scheduler with the scenario keys that are chosen for it."""

    scheduler: str
    target_bler: float = 0.1
    reuse: str = "none"
    grant_symbols: int = 0  # the only length of its grants, or 0 for the scenario's lengths

    def configure_scenario(self, scenario):
        keys = {"target_bler": self.target_bler, "frequency_reuse": REUSE_SCHEMES[self.reuse]}
        if self.grant_symbols:
            keys["grant_symbols"] = [self.grant_symbols]
        return override_keys(scenario, keys, {}, {})


def generate_layouts(first_seed, has_array, split="test"):
    """Yield the seed and the scenario of one `random_layout` after the other. Those with 16 ports are small."""
    for seed in itertools.count(first_seed):
        scenario = random_layout(seed, split)
        if not has_array:
            yield seed, scenario
        elif scenario.cell_count <= MAX_ARRAY_CELL_COUNT:
            yield seed, override_keys(scenario, {"gnb_array": ARRAY}, {}, {})


def measure_setting(scenario, seed, setting, load):
    """Return the fraction of met SLAs in the worst slice of one run, and minus the share of late packets."""
    result = simulate(
        setting.configure_scenario(scenario),
        setting.scheduler,
        seed=seed,
        load=load,
        duration_s=DURATION_S,
        warmup_s=WARMUP_S,
    )
    met_fractions = [row["sla_met_share"] for row in result.slices if row["sla_met_share"] is not None]
    return min(met_fractions), -result.cell["late_share"]


def screen_published_settings(scenario, measure, load):
    """Return the best two settings of the published rules, and the load at which they were ranked.

    The keys are screened under the first rule, and then the rules under the best keys.

    :param scenario: The scenario.
    :param measure: A cached `measure_setting` of it, which takes a setting and a load.
    :param load: The first load to try.
    """
    reuse_schemes = REUSE_SCHEMES if scenario.cell_count > 1 else ["none"]
    grant_lengths = (0, *MINI_SLOT_GRANT_SYMBOLS) if scenario.pdcch_period_symbols < 14 else (0,)
    all_keys = itertools.product(TARGET_BLERS, reuse_schemes, grant_lengths)
    settings, load = rank_settings(measure, [Setting(PUBLISHED_SCHEDULERS[0], *keys) for keys in all_keys], load)
    other_settings = [settings[0]._replace(scheduler=name) for name in PUBLISHED_SCHEDULERS[1:]]
    settings, load = rank_settings(measure, settings[:2] + other_settings, load)
    return settings[:2], load


def rank_settings(measure, settings, load):
    """Rank settings at a load at which at most two pass and one comes near, and return them with that load."""
    while max(measure(setting, load) for setting in settings)[0] < MIN_SCREENING_MET_FRACTION and load > MIN_LOAD:
        load = max(load / SCREENING_LOAD_STEP**2, MIN_LOAD)
    while True:
        settings = sorted(settings, key=lambda setting: measure(setting, load), reverse=True)
        passing_settings = [setting for setting in settings if measure(setting, load)[0] >= SATISFIED]
        if len(passing_settings) <= 2 or load >= MAX_LOAD:
            return settings, load
        settings = passing_settings
        load *= SCREENING_LOAD_STEP


def print_ratios(label, capacities):
    """Print the statistics of the ratios of capacities, which are given by [scenario, numerator or denominator]."""
    has_capacity = capacities > 0
    ratios = np.divide(*capacities[has_capacity.all(axis=1)].T)
    if len(ratios) > 1:
        estimate = estimate_mean(np.log(ratios))
        low, high = np.exp(estimate.interval)
        print(
            f"{label}: {len(ratios)} scenarios, geometric mean {math.exp(estimate.mean):.2f} "
            f"({low:.2f} to {high:.2f}), "
            f"median {np.median(ratios):.2f}, range {ratios.min():.2f} to {ratios.max():.2f}; without a capacity: "
            f"{(~has_capacity[:, 0]).sum()} against {(~has_capacity[:, 1]).sum()}"
        )
