"""The sample of the resource grid in a simulation's result, and its plot."""

import csv

import pytest
from matplotlib.patches import Rectangle
from typer.testing import CliRunner

from sb3_nr import simulate
from sb3_nr._utils.errors import InputError
from sb3_nr.cli.main import app
from sb3_nr.evaluation.grid_plot import plot_grid_sample
from sb3_nr.evaluation.grid_sample import GridSample
from sb3_nr.evaluation.simulation_result import Simulation

FDD_SAMPLE = {
    "cell": 0,
    "start_ms": 0.0,
    "end_ms": 5.0,
    "slot_ms": 0.5,
    "unit_count": 102,
    "tdd": None,
    "special_slot": [10, 2, 2],
    "has_pdcch": True,
}
GRANT = {
    "start_ms": 1.0,
    "direction": "down",
    "ue": 0,
    "numerology": 1,
    "start_symbol": 0,
    "symbol_count": 14,
    "prb_ranges": "0-3",
    "hop_prb_ranges": "",
    "transmission": 1,
    "aggregation_level": 1,
    "preempted": 0,
}


@pytest.mark.parametrize(
    ("scenario", "scheduler", "slot_ms"), [("factory-tdd", "pf", 0.5), ("paper-traffic-2", "greedy", 1.0)]
)
def test_sample_has_the_logged_grants_of_ten_slots_and_changes_no_metric(scenario, scheduler, slot_ms, tmp_path):
    options = {"duration_s": 0.05, "warmup_s": 0.02}
    result = simulate(scenario, scheduler, logs=tmp_path, grid_start_ms=13.2, **options)
    with (tmp_path / "grants.csv").open() as file:
        expected_rows = [row for row in csv.DictReader(file) if 13 <= float(row["start_ms"]) < 13 + 10 * slot_ms]
    assert [{key: str(value) for key, value in row.items()} for row in result.grid.grants] == expected_rows != []
    assert simulate(scenario, scheduler, grid_start_ms=13.2, **options).grid == result.grid
    assert simulate(scenario, scheduler, **options).cell == result.cell


def test_each_hop_is_drawn_at_its_symbols_and_frequencies():
    row = GRANT | {"direction": "up", "start_symbol": 7, "symbol_count": 7, "hop_prb_ranges": "25-28"}
    (axes,) = plot_grid_sample(GridSample(**FDD_SAMPLE, grants=[row])).axes
    bounds = [
        patch.get_bbox().bounds for patch in axes.findobj(Rectangle) if patch.get_fill() and patch is not axes.patch
    ]
    symbol_ms = 0.5 / 14
    assert bounds == [
        pytest.approx((1.25, 0, 3 * symbol_ms, 4 * 0.36)),
        pytest.approx((1.25 + 3 * symbol_ms, 25 * 0.36, 4 * symbol_ms, 4 * 0.36)),
    ]


@pytest.mark.parametrize(
    ("columns", "labels"),
    [
        ({}, ["30 kHz"]),
        ({"numerology": 2, "symbol_count": 2}, ["60 kHz", "mini-slot"]),
        ({"transmission": 2, "preempted": 1}, ["30 kHz", "retransmission", "pre-empted"]),
        ({"aggregation_level": 0, "hop_prb_ranges": "25-28"}, ["30 kHz", "no DCI", "hop"]),
    ],
)
def test_legend_names_the_marks_of_the_grants(columns, labels):
    (legend,) = plot_grid_sample(GridSample(**FDD_SAMPLE, grants=[GRANT | columns])).legends
    assert [text.get_text() for text in legend.get_texts()] == labels


@pytest.mark.parametrize(("numerology", "start_ms", "symbol_count"), [(1, 1.5, 10), (2, 1.75, 6), (0, 1.0, 12)])
def test_all_downlink_symbols_of_a_special_slot_are_no_mini_slot(numerology, start_ms, symbol_count):
    for missing_count in (0, 1):
        row = GRANT | {"numerology": numerology, "start_ms": start_ms, "symbol_count": symbol_count - missing_count}
        (legend,) = plot_grid_sample(GridSample(**FDD_SAMPLE | {"tdd": "DDDSU"}, grants=[row])).legends
        assert ("mini-slot" in [text.get_text() for text in legend.get_texts()]) == bool(missing_count)


def test_command_saves_the_plot_and_its_sample(tmp_path):
    arguments = ["factory-tdd", "--scheduler", "pf", "--duration-s", 0.02, "--warmup-s", 0, "--grid-start-ms", 17]
    arguments += ["--out", tmp_path / "out", "--plot-grid", tmp_path / "grid.svg"]
    assert CliRunner().invoke(app, ["simulate", *map(str, arguments)], catch_exceptions=False).exit_code == 0
    assert (tmp_path / "grid.svg").exists()
    assert (tmp_path / "out" / "grid.png").exists()
    stored = Simulation.load_json(tmp_path / "out" / "result.json")
    assert stored.grid == simulate("factory-tdd", "pf", duration_s=0.02, warmup_s=0, grid_start_ms=17).grid
    assert stored.plot_grid().axes[0].get_xlim() == (17, 20)


@pytest.mark.parametrize("grid_start_ms", [-1, 20, float("nan")])
def test_start_outside_the_run_is_refused(grid_start_ms):
    with pytest.raises(InputError, match="grid_start_ms: must be from 0 to below the run's 20 ms"):
        simulate("factory-tdd", "pf", duration_s=0.02, grid_start_ms=grid_start_ms)
