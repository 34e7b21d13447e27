"""The fitness of a slicing scorer: how close to a scenario's limit, and with how little work, it meets every SLA."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from sb3_nr._jit.mlp import CompiledMlp
from sb3_nr._utils.errors import InputError
from sb3_nr.scenario import Scenario, ScenarioSpec, load_slicing_scenario
from sb3_nr.scenario.sampling import Split
from sb3_nr.scenario.slicing_generator import generate_training_scenario
from sb3_nr.slicing.grid import Grid
from sb3_nr.slicing.grid.bounds import compute_headroom_bound
from sb3_nr.slicing.search.candidates import FEATURES
from sb3_nr.slicing.search.realtime import estimate_headroom, get_greedy_scorer
from sb3_nr.slicing.search.repair import try_load_factor
from sb3_nr.slicing.search.serving import create_search
from sb3_nr.slicing.search.state import LCG_MODULUS, SINGLE_PASS, Effort
from sb3_nr.training.evolution import Fitness, Weights

__all__ = ["EVOLUTION", "FEATURES", "KIND", "create_fitness"]

KIND = "slicing"
EVOLUTION: dict[str, Any] = {"pair_count": 16, "noise_std": 0.05, "learning_rate": 0.012}

_TRIALS_PER_GENERATION = 60
_TRIAL_RNG_STREAM = 1  # separates the trials' random numbers from the scenarios'

# The generated scenarios:
_GENERATED_SCENARIO_COUNT = 1500
_SCENARIO_SEED_COUNT = 2**32
_EASY_BOUND_FRACTION = 0.98  # a scenario is easy if one pass of `greedy` reaches this fraction of the upper bound
_EASY_BISECTION_STEPS = 7
_EASY_KEEP_PROBABILITY = 0.2  # easy scenarios barely distinguish between scorers

# The reference headroom, from a long run of `greedy`:
_REFERENCE_WORK_PER_MS = 12_000
_REFERENCE_BISECTION_STEPS = 9

# A trial. Its gap is the fraction by which its load is below the reference headroom.
_TRIAL_PASS_COUNT = 2.0
_TRIAL_WORK_PER_MS = 1500
_MAX_INITIAL_GAP = 0.012
_GAP_GROWTH = 1.5  # after each failure, the gap is multiplied by this, and _GAP_INCREMENT is added
_GAP_INCREMENT = 0.008
_MAX_GAP = 0.3
_COST_PER_GAP = 40  # a failure costs 1 plus this times its gap
_SINGLE_PASS_COST_WEIGHT = 0.3


def create_fitness(scenarios: Sequence[ScenarioSpec], seed: int, split: Split = "train") -> Fitness:
    """Create the fitness function of a slicing scorer.

    :param scenarios: The scenarios to train on. If empty, scenarios are generated.
    :param seed: The seed of the generated scenarios and of the trials.
    :param split: The generator's split.
    :return: A function of the scorer's arrays and the generation index, which returns minus the mean trial cost.
    """
    loaded_scenarios = [load_slicing_scenario(scenario) for scenario in scenarios]
    scenario_count = len(loaded_scenarios) or _GENERATED_SCENARIO_COUNT

    @cache
    def get_problem(index: int) -> tuple[Scenario, float]:
        """Return the scenario at `index` and its reference headroom."""
        if loaded_scenarios:
            scenario = loaded_scenarios[index]
        else:
            scenario = _sample_scenario(np.random.default_rng([seed, index]), split)
        return scenario, _estimate_reference_headroom(scenario)

    for index in range(len(loaded_scenarios)):
        _, reference_headroom = get_problem(index)
        if not reference_headroom:
            raise InputError(f"scenario {index + 1} cannot be met at any load; `sb3-nr schedule` reports the reason")

    def evaluate_scorer(arrays: Weights, generation: int) -> float:
        scorer = CompiledMlp.from_arrays(arrays)
        rng = np.random.default_rng([seed, generation, _TRIAL_RNG_STREAM])
        total_cost = 0.0
        for scenario_uniform, gap_uniform, seed_uniform in rng.random((_TRIALS_PER_GENERATION, 3)).tolist():
            scenario, reference_headroom = get_problem(int(scenario_uniform * scenario_count))
            initial_gap = _MAX_INITIAL_GAP * gap_uniform
            search_seed = int(seed_uniform * LCG_MODULUS)
            total_cost += _compute_trial_cost(scenario, reference_headroom, scorer, initial_gap, search_seed)
        return -total_cost / _TRIALS_PER_GENERATION

    return evaluate_scorer


def _sample_scenario(rng: np.random.Generator, split: Split) -> Scenario:
    """Generate a scenario, and reject most of the easy ones."""
    scorer = get_greedy_scorer().copy()
    while True:
        scenario = generate_training_scenario(int(rng.integers(_SCENARIO_SEED_COUNT)), split)
        grid = Grid(scenario)
        bound = compute_headroom_bound(grid)
        single_pass_headroom = estimate_headroom(grid, scorer, SINGLE_PASS, bound, _EASY_BISECTION_STEPS)
        if single_pass_headroom < _EASY_BOUND_FRACTION * bound or rng.random() < _EASY_KEEP_PROBABILITY:
            return scenario


def _estimate_reference_headroom(scenario: Scenario) -> float:
    grid = Grid(scenario)
    bound = compute_headroom_bound(grid)
    effort = Effort(pass_count=1.0, min_work=int(_REFERENCE_WORK_PER_MS * scenario.step_ms))
    return estimate_headroom(grid, get_greedy_scorer().copy(), effort, bound, _REFERENCE_BISECTION_STEPS)


def _compute_trial_cost(
    scenario: Scenario, reference_headroom: float, scorer: CompiledMlp, gap: float, seed: int
) -> float:
    """Increase `gap` until a short search meets every SLA, and then until a single pass does. Each failure costs."""
    state = Grid(scenario).state
    search = create_search(state, seed)
    short_search = Effort(pass_count=_TRIAL_PASS_COUNT, min_work=int(_TRIAL_WORK_PER_MS * scenario.step_ms))
    cost = 0.0
    for effort, weight in ((short_search, 1.0), (SINGLE_PASS, _SINGLE_PASS_COST_WEIGHT)):
        while gap < _MAX_GAP:
            if try_load_factor(state, search, scorer, effort, reference_headroom * (1 - gap), seed):
                break
            cost += weight * (1 + _COST_PER_GAP * gap)
            gap = _GAP_GROWTH * gap + _GAP_INCREMENT
    return cost
