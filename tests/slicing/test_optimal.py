"""`optimal` and the bounds, against a brute-force search that uses only the constraints and the TBS formula."""

import itertools
import math
import signal
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import sb3_nr
from sb3_nr import nr
from sb3_nr.slicing.grid import Grid
from sb3_nr.slicing.grid.allocator import reset_grid
from sb3_nr.slicing.optimum.program import WindowProgram

ROW_COUNT = 25  # of a 5 MHz carrier
TICKS_PER_MS = 8


def make_tiny_scenario(seed, load):
    """Return a random scenario with ROW_COUNT rows and a window of 0.25 or 0.5 ms."""
    rng = np.random.default_rng(seed)
    window_ms, slice_counts = [(0.25, [2, 1]), (0.25, [1, 1, 1]), (0.5, [2]), (0.5, [1, 1])][seed % 4]
    ues = []
    for slice_count in slice_counts:
        mcs = int(rng.integers(29))
        rates = load * rng.uniform(0.3, 1.2, slice_count) * nr.compute_tbs(mcs, ROW_COUNT) / 1000 / sum(slice_counts)
        slices = [{"rate_mbps": round(rate, 3), "latency_ms": rng.choice([0.125, 0.25, 1, 1])} for rate in rates]
        ues.append({"mcs": mcs, "numerologies": [[1, 2, 3], [2, 3], [3]][rng.integers(3)], "slices": slices})
    document = {"bandwidth_mhz": 5, "window_ms": window_ms, "numerologies": [0, 1, 2, 3], "ues": ues}
    return sb3_nr.load_scenario(document | {"numerology_switching": bool(rng.integers(2))})


def enumerate_flow_schedules(scenario, flow, start_tick=0):
    """Yield every list of non-overlapping TBs, as (numerology, start tick, PRBs), that end by the flow's deadline."""
    deadline_tick = min(flow.sla.latency_ms, scenario.window_ms) * TICKS_PER_MS
    if start_tick >= deadline_tick:
        yield []
        return
    yield from enumerate_flow_schedules(scenario, flow, start_tick + 1)
    for numerology in flow.group.numerologies:
        slot_ticks = TICKS_PER_MS >> numerology
        if start_tick % slot_ticks == 0 and start_tick + slot_ticks <= deadline_tick:
            prb_counts = range(1, ROW_COUNT // 2**numerology + 1)
            continuations = enumerate_flow_schedules(scenario, flow, start_tick + slot_ticks)
            for prb_count, later_tb_list in itertools.product(prb_counts, continuations):
                yield [(numerology, start_tick, prb_count), *later_tb_list]


def enumerate_ue_schedules(scenario, ue_index, tick_count):
    """Return the rows [schedule, tick] and the bits [schedule, flow] of every valid schedule of one UE."""
    flows = [flow for flow in scenario.flows if flow.ue == ue_index]
    mcs = flows[0].group.mcs
    rows = []
    bits = []
    for tb_list_by_flow in itertools.product(*(enumerate_flow_schedules(scenario, flow) for flow in flows)):
        tb_list = list(itertools.chain.from_iterable(tb_list_by_flow))
        occupancy = [
            (tick, prb_count << numerology)
            for numerology, start_tick, prb_count in tb_list
            for tick in range(start_tick, start_tick + (TICKS_PER_MS >> numerology))
        ]
        rows_by_tick = dict(occupancy)
        has_overlap_in_time = len(rows_by_tick) < len(occupancy)
        switches_numerology = len({numerology for numerology, _, _ in tb_list}) > 1
        if has_overlap_in_time or (switches_numerology and not scenario.numerology_switching):
            continue
        rows.append([rows_by_tick.get(tick, 0) for tick in range(tick_count)])
        bits.append(
            [
                sum(nr.compute_tbs(mcs, prb_count) for _, _, prb_count in flow_tb_list)
                for flow_tb_list in tb_list_by_flow
            ]
        )
    return np.array(rows), np.array(bits)


def enumerate_allocated_bits(scenario):
    """Return the bits of each flow in every valid schedule, indexed by [schedule, flow]."""
    tick_count = int(scenario.window_ms * TICKS_PER_MS)
    rows = np.zeros((1, tick_count), int)
    bits = np.zeros((1, 0), int)
    for ue_index in range(len(scenario.ue_groups)):
        ue_rows, ue_bits = enumerate_ue_schedules(scenario, ue_index, tick_count)
        partial_indices, ue_schedule_indices = np.nonzero((rows[:, None] + ue_rows).max(axis=2) <= ROW_COUNT)
        rows = rows[partial_indices] + ue_rows[ue_schedule_indices]
        bits = np.hstack([bits[partial_indices], ue_bits[ue_schedule_indices]])
    return bits


def compute_required_bits(scenario):
    return np.array([math.ceil(round(flow.sla.rate_mbps * scenario.window_ms * 1000, 6)) for flow in scenario.flows])


def build_hard_program():
    """Return a program that HiGHS does not solve within the tests' time."""
    state = Grid(sb3_nr.load_scenario("paper-4")).state
    return WindowProgram(state, 2 * state.flows["required_bits"])


@pytest.mark.parametrize("seed", range(16))
def test_headroom_and_bounds_match_brute_force(seed):
    scenario = make_tiny_scenario(seed, 1)
    expected = (enumerate_allocated_bits(scenario) / scenario.flow_table.demand_bits).min(axis=1).max()
    result = sb3_nr.headroom(scenario, "optimal", time_limit_s=0.6)
    assert result.headroom == pytest.approx(expected, rel=1e-8)
    assert result.upper_bound >= expected * (1 - 1e-8)
    assert sb3_nr.headroom(scenario, "edf").upper_bound >= expected * (1 - 1e-8)
    assert sb3_nr.check(scenario, result.schedule).valid


@pytest.mark.parametrize("seed", range(16, 32))
def test_schedule_maximizes_met_count_then_min_throughput_ratio(seed):
    scenario = make_tiny_scenario(seed, [0.4, 1.6][seed // 4 % 2])
    ratios = enumerate_allocated_bits(scenario) / compute_required_bits(scenario)
    result = sb3_nr.schedule(scenario, "optimal", time_limit_s=0.6)
    assert result.slas_met == (ratios >= 1).sum(axis=1).max()
    if result.met.all():
        assert result.throughput_ratios.min() == pytest.approx(ratios.min(axis=1).max())
        assert result.proof["throughput_ratio_bound"] >= result.throughput_ratios.min() * (1 - 1e-12)
    else:
        assert result.proof["slas_met_bound"] >= result.slas_met


@pytest.mark.parametrize("seed", range(32, 52))
def test_exact_program_matches_brute_force_and_relaxation_bounds_it(seed):
    scenario = make_tiny_scenario(seed, 1.2)
    allocated_bits = enumerate_allocated_bits(scenario)
    required_bits = compute_required_bits(scenario)
    state = Grid(scenario).state
    max_factor = (allocated_bits / scenario.flow_table.demand_bits).min(axis=1).max()
    max_met_count = (allocated_bits >= required_bits).sum(axis=1).max()
    assert WindowProgram(state, required_bits, exact=True).maximize_met_count(0, 60, 0).bound == max_met_count
    assert WindowProgram(state, required_bits, exact=False).maximize_met_count(0, 60, 0).bound >= max_met_count
    if max_factor:
        reset_grid(state, 0.01)
        exact_bound = WindowProgram(state, 10 * required_bits, exact=True).maximize_load_factor(10, 60, 0).bound
        relaxed_bound = WindowProgram(state, 10 * required_bits, exact=False).maximize_load_factor(10, 60, 0).bound
        assert exact_bound == pytest.approx(max_factor, abs=1e-4)
        assert min(exact_bound, relaxed_bound) >= max_factor


def test_no_kernel_is_compiled_after_warm_up():
    code = """
        import sb3_nr
        from numba.core import caching
        from sb3_nr.schedulers.slicing import _warm_up_kernels

        _warm_up_kernels("optimal")
        caching.Cache.load_overload = None  # a kernel looks up its cache before it compiles, which then raises
        sb3_nr.headroom("paper-1", "optimal", time_limit_s=0.3)
        sb3_nr.schedule(sb3_nr.load_scenario("paper-3").scale_load(2), "optimal", time_limit_s=0.3)
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(code)], check=True)


def test_result_is_optimal_only_with_a_proof():
    unproven = sb3_nr.headroom("paper-1", "optimal", time_limit_s=0.05)
    assert unproven.headroom < unproven.upper_bound
    assert not unproven.optimal
    assert sb3_nr.headroom(make_tiny_scenario(1, 1), "optimal").optimal


@pytest.mark.parametrize(("rate_mbps", "expected_met_count"), [(1e-9, 7), (500_000, 3), (1_000_000, 3)])
def test_extreme_rates_are_solved(rate_mbps, expected_met_count):
    slices = [{"rate_mbps": rate_mbps, "latency_ms": 10}, {"rate_mbps": 1.2, "latency_ms": 1}]
    scenario = {"bandwidth_mhz": 20, "window_ms": 10, "ues": [{"count": 4, "cqi": 9, "slices": slices}]}
    schedule = sb3_nr.schedule(scenario, "optimal", time_limit_s=0.5)
    # Each 1 ms flow requires 12,000 bits, and the first millisecond holds 106 PRBs of about 375 bits: 3 of 4 are met.
    assert sb3_nr.check(scenario, schedule).slas_met == expected_met_count
    result = sb3_nr.headroom(scenario, "optimal", time_limit_s=0.5)
    assert 0 < result.headroom <= result.upper_bound < 1


def test_programs_solve_in_concurrent_threads():
    programs = [build_hard_program(), build_hard_program()]
    with ThreadPoolExecutor(2) as executor:
        solutions = executor.map(lambda program: program.maximize_load_factor(2, 0.5, 0), programs)
        assert all(solution.bound >= 1 for solution in solutions)


def test_sigint_stops_the_solver(capfd):
    program = build_hard_program()
    threading.Timer(0.5, signal.raise_signal, [signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        program.maximize_load_factor(2, 3600, 0)
    assert capfd.readouterr().out == ""
