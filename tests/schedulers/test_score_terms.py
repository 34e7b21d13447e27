"""The terms that `sb3-nr refine` adds to a model of NRQoS-v0, and the joint plan that such a model weights."""

import gymnasium as gym
import numpy as np
import pytest
from typer.testing import CliRunner

import sb3_nr
from sb3_nr.cli.main import app
from sb3_nr.scenario.qos_generator import random_qos_cell
from sb3_nr.scenario.training_generator import generate_training_cell
from sb3_nr.schedulers.cell.decision_process.features import FEATURES
from sb3_nr.training.score_terms import add_term_units, apply_offsets, create_offsets

COLUMNS = {name: index for index, name in enumerate(FEATURES)}


def create_network(layer_sizes):
    rng = np.random.default_rng(0)
    sizes = [len(FEATURES), *layer_sizes, 1]
    network = {}
    for index in range(len(sizes) - 1):
        network[f"weight_{index}"] = rng.normal(0, 0.3, (sizes[index + 1], sizes[index])).astype(np.float32)
        network[f"bias_{index}"] = rng.normal(0, 0.3, sizes[index + 1]).astype(np.float32)
    return network


def compute_scores(network, rows):
    for index in range(len(network) // 2):
        rows = (np.maximum(rows, 0) if index else rows) @ network[f"weight_{index}"].T + network[f"bias_{index}"]
    return rows[:, 0].astype(float)


@pytest.fixture(scope="module")
def decisions():
    """The rows of decisions in training scenarios and in a layout."""
    rows = []
    for scenario in [*map(generate_training_cell, range(10)), random_qos_cell(0, layout=True)]:
        env = gym.make("NRQoS-v0", scenario=scenario, episode_slots=10_000)
        observation, _ = env.reset(seed=0)
        for _ in range(150):
            rows.append(observation["candidates"][observation["action_mask"] > 0])
            observation, *_ = env.step(len(rows[-1]) // 2)
    return rows


@pytest.mark.parametrize("layer_sizes", [[8], [8, 6], [8, 6, 4]])
def test_new_units_leave_mcs_decisions_in_single_cells_unchanged(decisions, layer_sizes):
    network = create_network(layer_sizes)
    wider_network = add_term_units(network)
    for rows in decisions:
        if rows[0, COLUMNS["is_mcs"]] and not rows[0, COLUMNS["has_neighbours"]]:
            assert np.ptp(compute_scores(wider_network, rows) - compute_scores(network, rows)) < 1e-3


@pytest.mark.parametrize("layer_sizes", [[8], [8, 6]])
def test_distance_term_peaks_at_its_target_margin(layer_sizes):
    network = add_term_units({name: 0 * array for name, array in create_network(layer_sizes).items()})
    margins = np.linspace(-2, 4, 13)
    rows = np.zeros((len(margins), len(FEATURES)))
    rows[:, [COLUMNS[name] for name in ("has_neighbours", "is_mcs", "has_due_time")]] = 1
    rows[:, COLUMNS["normalized_margin"]] = margins
    assert compute_scores(network, rows) == pytest.approx(-2 * abs(margins - 1), abs=1e-3)


@pytest.mark.parametrize("has_neighbours", [False, True])
def test_offsets_change_only_their_kind_of_scenario(decisions, has_neighbours):
    network = add_term_units(create_network([8, 6]))
    offsets = {key: values + 1 for key, values in create_offsets({has_neighbours}).items()}
    rows = np.concatenate(decisions)
    changes = np.abs(compute_scores(apply_offsets(network, offsets), rows) - compute_scores(network, rows))
    is_same_kind = rows[:, COLUMNS["has_neighbours"]] == has_neighbours
    assert changes[~is_same_kind].max() == 0
    assert np.median(changes[is_same_kind]) > 0.05


def test_only_a_refined_model_leaves_prbs_empty_for_its_neighbours(tmp_path):
    """Two full buffers that interfere fully fill both carriers without a joint plan, and one with it."""
    losses_path = tmp_path / "losses.csv"
    losses_path.write_text("a,b\n80,81\n81,80\n")
    ues = [
        {"count_per_cell": 1, "channel": {"fading": "none", "rx_antennas": 1}, "traffic": {"pattern": "full-buffer"}}
    ]
    layout = {
        "bandwidth_mhz": 20,
        "numerology": 1,
        "layout": {"coupling_loss": str(losses_path), "power_dbm": 30},
        "ues": ues,
    }
    scenario_path = tmp_path / "cell.json"
    scenario_path.write_text(random_qos_cell(0, "tune", ues=(3, 3)).model_dump_json(exclude_unset=True))
    sb3_nr.MaskedDQN("CandidatePolicy", "NRQoS-v0", seed=0).save(tmp_path / "new.zip")
    paths = [str(tmp_path / name) for name in ("new.zip", "refined.zip")]
    options = ["--scenario", str(scenario_path), "--generations", "1", "--workers", "1"]
    CliRunner().invoke(app, ["refine", *paths, *options], catch_exceptions=False)
    sb3_nr.MaskedDQN.load(paths[1]).save(paths[1])

    new_share, refined_share = (sb3_nr.simulate(layout, path, duration_s=0.05).cell["prb_share"] for path in paths)
    assert new_share > 0.95
    assert refined_share == pytest.approx(0.5, abs=0.05)


def test_layouts_option_is_refused_with_a_scenario(tmp_path):
    arguments = ["refine", "learned", str(tmp_path / "refined.zip"), "--layouts", "--scenario", "uma-7"]
    with pytest.raises(sb3_nr.InputError, match="--layouts: applies only"):
        CliRunner().invoke(app, arguments, catch_exceptions=False)
