"""The fitness that evolution strategies maximise for NRQoS-v0 and the rules: few late packets near the capacity."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from sb3_nr._jit.mlp import CompiledMlp
from sb3_nr._utils.capacity_search import search_capacity
from sb3_nr.cell.engine import SlotEngine
from sb3_nr.cell.metrics.summary import RunMetrics
from sb3_nr.mac.gnb_state import GnbState
from sb3_nr.mac.scheduler import SlotScheduler
from sb3_nr.scenario import Scenario
from sb3_nr.scenario.sampling import Split
from sb3_nr.scenario.training_generator import generate_single_training_cell, generate_training_layout
from sb3_nr.schedulers.cell.coordinated import create_coordinated_scheduler
from sb3_nr.schedulers.cell.decision_process.features import (
    FEATURE_COUNT,
    FEATURES,
    NEIGHBOUR_FEATURES,
    find_row_columns,
)
from sb3_nr.schedulers.cell.joint_learned import create_joint_learned_scheduler
from sb3_nr.training.evolution import Weights
from sb3_nr.training.score_terms import apply_offsets

__all__ = ["EVOLUTION", "FEATURE_SETS", "KIND", "SchedulerFitness", "compute_run_fitness", "create_refined_scheduler"]

KIND = "cell"
FEATURE_SETS = (tuple(FEATURES), (*FEATURES, *NEIGHBOUR_FEATURES))
EVOLUTION: dict[str, Any] = {"pair_count": 24, "noise_std": 1.0, "learning_rate": 0.2, "problems_per_pair": True}

_TRAINING_CELL_COUNT = 300
_TRAINING_LAYOUT_COUNT = 80
_RUN_SLOTS = 1500
_LAYOUT_RUN_SLOTS = 800  # a layout has many more flows
_RUN_SEED_RANGE = (2**32, 2**62)  # disjoint from the small seeds with which users test
# A run's load, as a multiple of the capacity load
_RELATIVE_LOAD_RANGE = (0.85, 1.2)
_OVERLOAD_PROBABILITY = 0.1
_RELATIVE_OVERLOAD = 1.5

# The search for the capacity load, which is a factor on a scenario's traffic
_MIN_CAPACITY_LOAD = 0.6  # if the reference fails even here, the load is not the cause
_MAX_CAPACITY_LOAD = 6.0  # assumed to fail
_CAPACITY_STEP_COUNT = 32  # geometric steps from the lower of these loads to the higher
_CAPACITY_SLA_FRACTION = 0.9

# The terms of the fitness. Each floor is added before a logarithm is taken.
_LATE_FRACTION_WEIGHT = 5.0  # keeps a cost on each further late packet of a flow that has missed its SLA
_SLA_COST_FLOOR = 0.05
_MET_FRACTION_WEIGHT = 3.0
_UTILIZATION_WEIGHT = 5.0
_UTILIZATION_EXPONENT = 4  # PRBs matter only in a cell that is nearly full
_CONGESTION_WEIGHT = 1.0
_CONGESTION_FLOOR = 0.02
_THROUGHPUT_WEIGHT = 3
_EFFICIENCY_FLOOR_BITS_PER_S_HZ = 0.3
_UNFAIRNESS_WEIGHT = 3
_DELAY_WEIGHT = 2.0
_DELAY_WEIGHT_BESIDE_SLAS = 0.3
_DELAY_FLOOR_SLOTS = 0.05

_capacity_load_by_scenario: dict[str, float] = {}  # a cache by JSON text, for the lifetime of a worker


@cache
def _get_scenario(generate_scenario: Callable[[int, Split], Scenario], seed: int) -> Scenario:
    return generate_scenario(seed, "train")


class SchedulerFitness:
    """The fitness of a parameterised scheduler, mostly at 0.85 to 1.2 times the load that `coordinated` can carry.

    :param create_scheduler: Creates the scheduler from its weights and the gNB's state of a run.
    :param scenarios: The scenarios to train on. If empty, generated ones are used.
    :param seed: Determines each problem's scenario, seed and load.
    :param uses_layouts: Whether the generated scenarios are layouts, or else single cells.
    """

    def __init__(
        self,
        create_scheduler: Callable[[Weights, GnbState], SlotScheduler],
        scenarios: Sequence[Scenario],
        seed: int,
        uses_layouts: bool = False,
    ) -> None:
        self._generate_scenario = generate_training_layout if uses_layouts else generate_single_training_cell
        self._generated_count = _TRAINING_LAYOUT_COUNT if uses_layouts else _TRAINING_CELL_COUNT
        self._create_scheduler = create_scheduler
        self._scenarios = scenarios
        self._seed = seed

    def __call__(self, weights: Weights, problem_index: int) -> float:
        """Simulate one problem, and return its `compute_run_fitness`.

        :param weights: The scheduler's weights.
        :param problem_index: Selects the scenario, the seed and the load.
        """
        rng = np.random.default_rng([self._seed, problem_index])
        scenario_index = int(rng.integers(len(self._scenarios) or self._generated_count))
        scenario = (
            self._scenarios[scenario_index]
            if self._scenarios
            else _get_scenario(self._generate_scenario, scenario_index)
        )
        run_seed = int(rng.integers(*_RUN_SEED_RANGE))
        if scenario.layout and not self._scenarios:
            run_seed = scenario_index  # a layout's capacity depends on the UE positions, which the seed determines
        relative_load = rng.uniform(*_RELATIVE_LOAD_RANGE)
        if rng.random() < _OVERLOAD_PROBABILITY:
            relative_load = _RELATIVE_OVERLOAD
        load = _estimate_capacity_load(scenario, scenario_index) * relative_load
        return compute_run_fitness(_simulate_run(scenario, partial(self._create_scheduler, weights), run_seed, load))


def compute_run_fitness(metrics: RunMetrics) -> float:
    """Score a run. Each late packet lowers the score, and a flow's first one most.

    So do a low or unfair throughput of full buffers without an SLA, and the delay of other flows without one.

    :param metrics: The metrics of the run.
    """
    has_sla = metrics.has_sla
    is_full_buffer = metrics.flow_states["is_full_buffer"] > 0
    fitness = 0.0

    if has_sla.any():
        late_fractions = metrics.late_fractions * metrics.is_deadline_enforced
        costs = np.log1p(late_fractions / metrics.allowed_late_fraction)
        costs += _LATE_FRACTION_WEIGHT * late_fractions
        costs += metrics.is_evaluated & ~metrics.is_sla_met
        fitness -= np.log(costs[has_sla].mean() + _SLA_COST_FLOOR)
        fitness += _MET_FRACTION_WEIGHT * metrics.is_sla_met[has_sla].mean()
        fitness -= _compute_congestion_cost(metrics)

    is_throughput_flow = is_full_buffer & ~has_sla
    if is_throughput_flow.any():
        bits_per_ms = metrics.queues["delivered_bits"][is_throughput_flow] / metrics.duration_ms
        bits_per_s_hz = bits_per_ms / metrics.scenario.bandwidth_mhz / 1e3
        scaled_efficiencies = bits_per_s_hz * is_throughput_flow.sum()
        fitness += _THROUGHPUT_WEIGHT * np.log(scaled_efficiencies + _EFFICIENCY_FLOOR_BITS_PER_S_HZ).mean()
    if is_throughput_flow.all() and not metrics.scenario.layout:
        # Proportional fairness gives all flows of a cell about the same PRBs.
        fitness -= _UNFAIRNESS_WEIGHT * np.log(metrics.counters["prb_count"] + 1).std()

    is_delay_flow = ~is_full_buffer & ~has_sla
    if is_delay_flow.any():
        hol_delays_slots = metrics.counters["hol_delay_sum_steps"][is_delay_flow] / metrics.step_count
        weight = _DELAY_WEIGHT_BESIDE_SLAS if has_sla.any() else _DELAY_WEIGHT
        fitness -= weight * np.log(np.sqrt(np.mean(hol_delays_slots**2)) + _DELAY_FLOOR_SLOTS)
    return float(fitness)


def _compute_congestion_cost(metrics: RunMetrics) -> float:
    """Measure how near a run is to its capacity. Late packets are too rare to show a gain of a few per cent.

    In a single cell that is the fraction of the PRBs that all SLA traffic would need. In a layout, where PRBs can be
    reused or left empty, it is the root mean square of the fraction of its delay budget that a flow waits.
    """
    has_deadline = metrics.is_deadline_enforced
    if not has_deadline.any():
        return 0.0
    if metrics.scenario.cell_count > 1:
        mean_hol_delays_ms = metrics.counters["hol_delay_sum_steps"] / metrics.step_count * metrics.scenario.step_ms
        budget_fractions = np.minimum(mean_hol_delays_ms / metrics.flow_states["latency_ms"], 1.0)
        return _CONGESTION_WEIGHT * np.log(np.sqrt(np.mean(budget_fractions[has_deadline] ** 2)) + _CONGESTION_FLOOR)
    cost = 0.0
    for direction, total_prbs in enumerate(metrics.total_prbs):
        is_counted = has_deadline & (metrics.directions == direction)
        queues = metrics.queues[is_counted]
        if queues["delivered_bits"].any():
            prb_fraction = metrics.counters["prb_count"][is_counted].sum() / total_prbs
            utilization = prb_fraction * queues["arrived_bits"].sum() / queues["delivered_bits"].sum()
            cost += _UTILIZATION_WEIGHT * np.log1p(utilization**_UTILIZATION_EXPONENT)
    return cost


def create_refined_scheduler(network: Weights, offsets: Weights, gnb: GnbState) -> SlotScheduler:
    """Create the scheduler of a network whose score terms are being optimised.

    :param network: A result of `add_term_units`.
    :param offsets: The offsets of their weights.
    :param gnb: The gNB's state of a run.
    """
    weights = apply_offsets(network, offsets)
    unit_count, feature_count = weights["weight_0"].shape  # that of the env, with or without `neighbours`
    row_weights = np.zeros((unit_count, FEATURE_COUNT), np.float32)
    row_weights[:, find_row_columns(FEATURE_SETS[-1][:feature_count])] = weights["weight_0"]
    return create_joint_learned_scheduler(gnb, CompiledMlp.from_arrays(weights | {"weight_0": row_weights}))


def _simulate_run(
    scenario: Scenario, create_scheduler: Callable[[GnbState], SlotScheduler], seed: int, load: float
) -> RunMetrics:
    engine = SlotEngine(scenario, seed, load)
    engine.run_until(create_scheduler(engine.gnb), _LAYOUT_RUN_SLOTS if scenario.layout else _RUN_SLOTS)
    return engine.compute_metrics()


def _estimate_capacity_load(scenario: Scenario, seed: int) -> float:
    """Return about the highest load at which `coordinated` meets 90% of the SLAs, or 1 if there is no deadline."""
    if not any(flow.sla.latency_ms for flow in scenario.flows):
        return 1.0

    def compute_load(step: float) -> float:
        return _MIN_CAPACITY_LOAD * (_MAX_CAPACITY_LOAD / _MIN_CAPACITY_LOAD) ** (step / _CAPACITY_STEP_COUNT)

    def is_passing(step: float) -> bool:
        if step == _CAPACITY_STEP_COUNT:
            return False
        metrics = _simulate_run(scenario, create_coordinated_scheduler, seed, compute_load(step))
        return metrics.is_sla_met.sum() >= _CAPACITY_SLA_FRACTION * metrics.is_evaluated.sum()

    cache_key = scenario.model_dump_json()
    if cache_key not in _capacity_load_by_scenario:
        step = search_capacity(
            is_passing,
            initial=_CAPACITY_STEP_COUNT,
            minimum=1,
            maximum=_CAPACITY_STEP_COUNT,
            precision=0,
            split_interval=lambda low, high: (low + high) // 2,
        )
        _capacity_load_by_scenario[cache_key] = compute_load(step)
    return _capacity_load_by_scenario[cache_key]
