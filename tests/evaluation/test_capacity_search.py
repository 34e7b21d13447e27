"""The search and the statistics of `capacity`, on curves and samples whose answers are known."""

import math
from collections import Counter

import numpy as np
import pytest
from scipy.stats import binomtest

from sb3_nr._utils.capacity_search import Outcome, scan_range, search_capacity
from sb3_nr.evaluation.capacity_evaluator import PointEvaluator
from sb3_nr.evaluation.capacity_point import evaluate_slice
from sb3_nr.evaluation.capacity_sample import SliceSample
from sb3_nr.evaluation.proportions import estimate_proportion

SATISFIED = 0.95
PACKETS_PER_HALF = 100


@pytest.mark.parametrize("initial", [0.05, 1, 4, 100])
@pytest.mark.parametrize(("threshold", "expected"), [(0.01, 0), (0.05, 0.05), (1.7, 1.7), (9, 4)])
def test_search_finds_threshold_within_precision_and_range(initial, threshold, expected):
    tested_values = []

    def is_passing(value):
        tested_values.append(value)
        return value <= threshold

    value = search_capacity(is_passing, initial=initial, minimum=0.05, maximum=4, precision=0.02)
    assert expected / 1.02 <= value <= expected
    assert len(set(tested_values)) == len(tested_values)
    assert all(0.05 <= tested_value <= 4 for tested_value in tested_values)


@pytest.mark.parametrize("overload_count", [1, 7, 19, 22, 27, 45, 70, 110, 300, 2000])
@pytest.mark.parametrize("uncovered_ues", [(), (0,), (1,), (0, 1, 2), (40, 41, 42, 43), range(12)])
def test_scan_passes_a_dip_and_finds_the_highest_passing_range(uncovered_ues, overload_count):
    def evaluate_count(count):
        miss_count = sum(ue_index < count for ue_index in uncovered_ues) + 4 * max(count - overload_count, 0)
        met_fraction = max(1 - miss_count / count, 0)
        return Outcome(met_fraction >= SATISFIED - 1e-9, met_fraction)

    passing_counts = [count for count in range(1, 1025) if evaluate_count(count).passes]
    count = scan_range(evaluate_count, initial=32, minimum=1, maximum=1024, satisfied=SATISFIED, round_value=math.floor)
    if passing_counts:
        assert set(range(count, passing_counts[-1] + 1)) <= set(passing_counts)
    else:
        assert count == 0


@pytest.mark.parametrize(("event_count", "trial_count"), [(0, 80), (3, 50), (20, 20)])
def test_interval_of_one_run_is_the_exact_binomial_interval(event_count, trial_count):
    estimate = estimate_proportion([event_count], [trial_count])
    assert (estimate.low, estimate.high) == pytest.approx(binomtest(event_count, trial_count).proportion_ci())


def test_interval_covers_the_mean_of_correlated_trials():
    rng = np.random.default_rng(0)
    true_mean = 0.1
    run_probabilities = rng.beta(3, 27, size=(300, 10))
    estimates = [estimate_proportion(rng.binomial(500, row), [500] * 10) for row in run_probabilities]
    assert 0.91 <= np.mean([estimate.low <= true_mean <= estimate.high for estimate in estimates]) <= 0.99
    assert all(0 <= estimate.low <= estimate.high <= 1 for estimate in estimates)


@pytest.mark.parametrize(("flow_count", "run_count"), [(4, 20), (10, 50), (100, 10)])
def test_upper_bound_rarely_passes_a_mean_at_the_limit(flow_count, run_count):
    rng = np.random.default_rng(0)
    limit = 1 - SATISFIED
    miss_counts = rng.binomial(flow_count, rng.beta(4, 4 / limit - 4, size=(400, run_count)))
    bounds = [estimate_proportion(row, [flow_count] * run_count).upper_bound for row in miss_counts]
    assert np.mean(np.less_equal(bounds, limit)) <= 0.04


def test_upper_bound_is_the_mean_if_all_runs_agree():
    assert estimate_proportion([3] * 10, [62] * 10).upper_bound == 3 / 62


def create_evaluator(count_misses, flow_counts, layout_cell_count=None):
    """Return an evaluator of slices with the given sizes, whose runs have `count_misses(name, run_index)` misses."""

    def create_sample(flow_count, miss_count):
        is_met = np.arange(flow_count) >= miss_count
        no_packets = np.zeros((2, flow_count))
        zeros = np.zeros(flow_count)
        return SliceSample(flow_count, is_met, is_met, zeros, no_packets, no_packets, zeros, 0, Counter(), Counter())

    def measure_runs(value, run_indices):
        return [
            {name: create_sample(count, count_misses(name, run_index)) for name, count in flow_counts.items()}
            for run_index in run_indices
        ]

    return PointEvaluator(measure_runs, SATISFIED, 10, lambda *_: None, layout_cell_count)


def test_small_slice_beside_a_large_one_is_resolved_on_its_own_flows():
    """2.5% of the small slice's flows miss, which takes about 300 of them to tell from 5%."""
    evaluator = create_evaluator(lambda name, index: name == "small" and index % 10 == 0, {"large": 200, "small": 4})
    assert not evaluator.evaluate_point(1).passes
    assert not evaluator.resolve_point(1, budget_fraction=0.1).passes
    point = evaluator.resolve_point(1, budget_fraction=1)
    assert point.passes
    assert 300 <= point.verdicts["small"].flow_count <= 800


def test_slice_stops_early_if_its_maximum_sample_could_not_pass():
    """4.9% of the flows miss. The margin of 200 runs would be 0.5%."""
    evaluator = create_evaluator(lambda name, index: (0, 1, 2, 1)[index % 4] * (index % 64 != 5), {"data": 20})
    verdict = evaluator.resolve_point(1, budget_fraction=1).verdicts["data"]
    assert not verdict.passes
    assert 40 <= verdict.run_count <= 80


@pytest.mark.parametrize("cell_count", [1, 3])
def test_answer_in_a_layout_has_enough_drops_to_show_overloaded_cells(cell_count):
    """All flows miss in 3 of 30 drops, although the first 27 drops have 2,700 flows without a miss."""

    def count_misses(name, run_index):
        return 100 * (run_index % 30 >= 27)

    assert create_evaluator(count_misses, {"data": 100}).evaluate_point(1, is_final=True).passes
    assert not create_evaluator(count_misses, {"data": 100}, cell_count).evaluate_point(1, is_final=True).passes


def create_samples(first_half_late_flows, second_half_late_flows, delay_ratios=(0.0,) * 200):
    """Return 20 runs of 10 flows at 99.9%. All packets of the given flows, counted over the runs, are late."""
    late_packets = np.zeros((2, 200), int)
    late_packets[0, first_half_late_flows] = PACKETS_PER_HALF
    late_packets[1, second_half_late_flows] = PACKETS_PER_HALF
    return [
        SliceSample(
            sla_flow_count=10,
            is_sla_met=~run_late_packets.any(axis=0),
            is_rate_met=np.ones(10, bool),
            allowed_late_fraction=np.full(10, 0.001),
            late_packets=run_late_packets,
            evaluated_packets=np.full((2, 10), PACKETS_PER_HALF),
            first_half_delay_ratios=run_delay_ratios,
            queue_growth=0.0,
            miss_diagnoses=Counter(),
            growth_diagnoses=Counter(),
        )
        for run_late_packets, run_delay_ratios in zip(
            np.split(late_packets, 20, axis=1), np.reshape(delay_ratios, (20, 10)), strict=True
        )
    ]


@pytest.mark.parametrize(
    ("first_half_late_flows", "second_half_late_flows", "left_out_count", "late_ratio"),
    [
        ([0, 50, 100, 150], [0, 50, 100, 150], 4, 0),
        ([0, 50, 100, 150], [], 4, 0),
        ([], [0, 50], 0, 2 / 200 / 0.001),
        (slice(0, 150, 10), slice(0, 150, 10), 10, 5 / 190 / 0.001),
    ],
)
def test_pooling_selects_on_first_half_and_counts_on_second(
    first_half_late_flows, second_half_late_flows, left_out_count, late_ratio
):
    row = evaluate_slice(create_samples(first_half_late_flows, second_half_late_flows), SATISFIED).to_dict()
    assert (row["pooled"], row["criterion"], row["left_out_flows"]) == (True, "late_over_allowed", left_out_count)
    assert row["late_over_allowed"] == pytest.approx(late_ratio)
    assert row["passes"] == (late_ratio == 0)


def test_pooled_slice_that_fails_only_by_the_margin_of_its_allowance_may_pass_with_more_runs():
    """3% of the flows are always late, all in two runs."""
    late_flows = [0, 1, 2, 10, 11, 12]
    verdict = evaluate_slice(create_samples(late_flows, late_flows), SATISFIED)
    assert not verdict.passes
    assert verdict.may_pass_after(200)
    assert evaluate_slice(10 * create_samples(late_flows, late_flows), SATISFIED).passes


@pytest.mark.parametrize(("delay_ratio", "left_out_count", "late_ratio"), [(0.9, 4, 0), (0.4, 1, 3 / 199 / 0.001)])
def test_pooling_leaves_out_flows_that_were_almost_late_in_the_first_half(delay_ratio, left_out_count, late_ratio):
    """The queues of four flows grow slowly, so only one of them has late packets in the first half."""
    delay_ratios = np.full(200, 0.2)
    delay_ratios[:4] = delay_ratio
    row = evaluate_slice(create_samples([0], slice(4), delay_ratios), SATISFIED).to_dict()
    assert row["left_out_flows"] == left_out_count
    assert row["late_over_allowed"] == pytest.approx(late_ratio)


def test_flows_that_were_only_almost_late_do_not_widen_the_margin():
    delay_ratios = np.where(np.arange(200) < 10, 0.9, 0.2)
    assert evaluate_slice(create_samples([0], [0], delay_ratios), SATISFIED).passes
