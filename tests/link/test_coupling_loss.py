"""Layouts whose coupling losses come from a user's file."""

import json
import math

import numpy as np
import pytest
import yaml

import sb3_nr
from sb3_nr import InputError, load_scenario
from sb3_nr.cell.builder import build_initial_state
from sb3_nr.evaluation.simulation_plot import plot_simulation
from sb3_nr.link.channel import compute_channel_snrs
from sb3_nr.link.layouts.coupling_loss import NO_SIGNAL_LOSS_DB, read_coupling_losses
from sb3_nr.link.layouts.geometry import drop_ues
from sb3_nr.link.layouts.spec import Layout
from sb3_nr.link.timing import NO_WARMUP

SURVEY = "x,y,north,south\n1,2,70,90\n3,4,100,80\n5,6,85,95\n7,8,,\n"


def write_scenario(directory, text=SURVEY, layout_keys=None, **ue_keys):
    (directory / "losses.csv").write_text(text, encoding="utf-8")
    layout = {"coupling_loss": "losses.csv", "power_dbm": 20} | (layout_keys or {})
    group = {"slices": [{"latency_ms": 20, "traffic": {"period_ms": 2, "packet_bytes": 100}}]} | ue_keys
    path = directory / "scenario.yml"
    path.write_text(yaml.safe_dump({"bandwidth_mhz": 20, "numerology": 1, "layout": layout, "ues": [group]}))
    return path


@pytest.mark.parametrize(
    "text",
    [
        "80.5,95\n101,77\n",
        "\N{BYTE ORDER MARK}a,b\r\n80.5,95\r\n\r\n101,77",
        "Survey of hall 3\n\nX (m);Y (m);Cell 1;Cell 2;\nm;m;dB;dB;\n12;40;80,5;95;\n30;55,5;101;77;\n;;;;\n",
        "position\t101\t102\nP1\t80.5 dB\t95 dB\nP2\t101 dB\t77 dB\nAverage\t90.75\t86\n",
        "P1,80.5,95\nP2,101,77\nEnd of report,,\n",
        ",0,1\n0,80.5,95\n1,101,77\n",  # pandas
        "0,1\n80.5,95\n101,77\n",  # pandas, without its index
        "# x y a b\n2.0e+01 3.0e+01 8.05e+01 9.5e+01\n4.0e+01  3.0e+01  1.01e+02  7.7e+01\n",  # NumPy
        'rx_id,indoor,a,b\n-,-,-,-\n17,no,"80,5",95\nrx_id,indoor,a,b\n18,yes,101,77\n',
    ],
)
def test_file_is_read_as_tools_save_it(tmp_path, text):
    path = tmp_path / "losses.csv"
    path.write_text(text, encoding="utf-8")
    assert read_coupling_losses(path).tolist() == [[80.5, 95], [101, 77]]


def test_empty_and_infinite_losses_mean_no_signal(tmp_path):
    path = tmp_path / "losses.csv"
    path.write_text("inf,inf\n80,\nNaN,999\n")
    assert (read_coupling_losses(path) == NO_SIGNAL_LOSS_DB).tolist() == [[True, True], [False, True], [True, True]]


@pytest.mark.parametrize(
    ("text", "keys", "message"),
    [
        ("a,b\n", {}, "no row holds losses"),
        ("a,b\n-80,-95\n", {}, "line 2: '-80' in column 'a' is not a loss.*gain"),
        ("0,80,95\n1,90,70\n", {}, "line 1: '0' in column 1"),
        ("a,b\n80,95\n#DIV/0!,70\n", {}, "line 3.*not a number"),
        ("a,b\n80,95\n90\n85,70\n", {}, "line 3 has 1 fields"),
        ("x,a,b\n11,12,80,95\n", {}, "line 1 names 3 columns"),
        ("x,y,pci,loss\n1,2,101,80\n1,2,102,95\n", {}, "'pci' lists cells in rows"),
        (",".join(["80"] * 65), {}, "65 columns.*64"),
        (SURVEY, {"layout_keys": {"coupling_loss": "missing.csv"}}, "missing.csv: No such file"),
        (SURVEY, {"layout_keys": {"model": "uma"}}, "model and coupling_loss"),
        (SURVEY, {"layout_keys": {"sectors": 3}}, "sectors.*coupling_loss"),
        (SURVEY, {"positions_m": [[0, 0]]}, "positions_m.*coupling_loss"),
    ],
)
def test_invalid_file_or_key_is_rejected_by_name(tmp_path, text, keys, message):
    with pytest.raises(InputError, match=message):
        load_scenario(write_scenario(tmp_path, text, **keys))


def test_result_has_the_rows_losses_and_no_positions(tmp_path):
    result = sb3_nr.simulate(write_scenario(tmp_path, count=4), "pf", duration_s=0.2)
    ues = sorted(result.ues, key=lambda ue: ue["position_index"])
    assert [(ue["cell"], ue["coupling_loss_db"], ue["met"]) for ue in ues[:3]] == [
        (0, 70, True),
        (1, 80, True),
        (0, 85, True),
    ]
    assert ues[3]["met"] is False
    noise_mw = 10 ** ((-174 + 9) / 10) * 20e6
    assert ues[0]["geometry_sinr_db"] == pytest.approx(10 * math.log10(1e-5 / (1e-7 + noise_mw)))
    assert ues[0]["throughput_mbps"] == pytest.approx(0.4, rel=0.03)  # 100 bytes every 2 ms
    assert {row["x_m"] for row in result.ues + result.cells} == {None}
    json.dumps([result.ues, result.cells], allow_nan=False)
    assert "geometry SINR (dB)" in [axes.get_ylabel() for axes in plot_simulation(result).axes]


@pytest.mark.parametrize(
    ("model", "bandwidth_mhz", "expected_power_dbm"),  # TR 38.901 Tables 7.8-1 and 7.8-7
    [("uma", 20, 49), ("umi", 20, 44), ("inh", 20, 24), ("inf-sh", 100, 30)],
)
def test_default_power_is_that_of_the_deployment_from_which_the_losses_come(
    tmp_path, model, bandwidth_mhz, expected_power_dbm
):
    geometry = drop_ues(Layout(model=model), np.full((300, 3), np.nan), bandwidth_mhz, np.random.SeedSequence(0))
    rows_without_signal = np.full_like(geometry.coupling_loss_db, np.inf)
    np.savetxt(tmp_path / "losses.csv", np.vstack([geometry.coupling_loss_db, rows_without_signal]), "%.1f", ",")
    layout = Layout(coupling_loss=tmp_path / "losses.csv")
    assert layout.compute_cell_power_dbm(bandwidth_mhz) == pytest.approx(expected_power_dbm)


def test_coverage_hole_in_a_hall_misses_its_sla_at_the_default_power(tmp_path):
    """At 23 dBm in 20 MHz, a loss of 130 dB leaves an SNR of -15 dB. A macro cell's 49 dBm would leave 11 dB."""
    path = write_scenario(tmp_path, "66\n72\n130\n", {"power_dbm": None}, count=3)
    result = sb3_nr.simulate(path, "pf", duration_s=0.2)
    ues = sorted(result.ues, key=lambda ue: ue["position_index"])
    assert ues[2]["geometry_sinr_db"] == pytest.approx(-15, abs=0.1)
    assert [ue["met"] for ue in ues] == [True, True, False]
    assert any("power_dbm is 23.0, that of inf-sh" in note for note in result.notes)


def test_count_per_cell_draws_from_each_cells_rows(tmp_path):
    scenario = load_scenario(write_scenario(tmp_path, count_per_cell=3))
    geometry = build_initial_state(scenario, 0, 1.0, NO_WARMUP).geometry
    assert sorted(geometry.position_indices) == [0, 1, 1, 1, 2, 3]
    with pytest.raises(InputError, match="count_per_cell: cell 1 is the strongest in no row"):
        sb3_nr.simulate(write_scenario(tmp_path, "70,90\n", count_per_cell=1), "pf", duration_s=0.01)


@pytest.mark.parametrize(("layers", "rx_antennas"), [(1, 2), (2, 2), (2, 4), (4, 4)])
def test_layers_have_the_snr_of_a_zero_forcing_receiver(tmp_path, layers, rx_antennas):
    path = write_scenario(tmp_path, "100\n", count=200, layers=layers, channel={"rx_antennas": rx_antennas})
    channels = build_initial_state(load_scenario(path), 0, 1.0, NO_WARMUP).sim.channels
    snrs = np.zeros((200, 10, 13), np.float32)
    for link_index, time_index in np.ndindex(snrs.shape[:2]):
        compute_channel_snrs(
            channels, link_index, 90.0 * time_index, np.ones(13, np.uint8), snrs[link_index, time_index]
        )

    antenna_snr = 10 ** ((20 - 100 + 174 - 9) / 10) / (51 * 360e3)
    samples = np.random.default_rng(0).normal(0, math.sqrt(0.5), (20_000, rx_antennas, layers, 2))
    matrices = samples @ [1, 1j] * math.sqrt(antenna_snr / layers)
    gram_matrices = matrices.conj().mT @ matrices
    expected_snrs = 1 / np.linalg.inv(gram_matrices)[:, 0, 0].real
    percentiles = (10, 50, 90)
    np.testing.assert_allclose(np.percentile(snrs, percentiles), np.percentile(expected_snrs, percentiles), rtol=0.1)
    shannon_capacity = np.log2(np.linalg.det(np.eye(layers) + gram_matrices).real).mean()
    assert layers * np.log2(1 + snrs).mean() < 1.01 * shannon_capacity


def test_comparison_reruns_after_the_file_changes(tmp_path):
    def get_throughput_mbps(text):
        path = write_scenario(tmp_path, text)
        comparison = sb3_nr.compare(path, ["pf"], seeds=1, duration_s=0.1, workers=1, out=tmp_path / "out")
        return comparison.runs[0]["throughput_mbps"]

    assert get_throughput_mbps("100\n") > 0.3
    assert get_throughput_mbps("200\n") == 0
