"""The files in fixtures/v3/, which have the keys, results and models that later releases must still open whole."""

import json
from pathlib import Path

import numpy as np
import pytest
import yaml

import sb3_nr
from sb3_nr.evaluation.comparison_results import Comparison
from sb3_nr.evaluation.simulation_result import Simulation

FIXTURES = Path(__file__).parent / "fixtures" / "v3"


def test_scenario_keeps_every_key():
    stored = yaml.safe_load((FIXTURES / "scenario.yml").read_text())
    scenario = sb3_nr.load_scenario(FIXTURES / "scenario.yml")
    assert scenario.model_fields_set >= stored.keys()
    assert scenario.grant_settings.grant_symbols == (7, 14)
    assert [flow.sla.repetitions for flow in scenario.flows] == [2, 1, 2, 1]


def test_result_with_warmup_grid_and_cells_loads_completely():
    stored = json.loads((FIXTURES / "result.json").read_text())
    loaded = Simulation.load_json(FIXTURES / "result.json")
    assert loaded.to_dict() == {key: stored[key] for key in stored.keys() - {"timeline", "delay_histograms", "grid"}}
    assert loaded.grid.grants == stored["grid"]["grants"] != []
    assert loaded.plot_grid().axes


def test_paired_comparison_with_dtx_loads_completely():
    stored = json.loads((FIXTURES / "comparison.json").read_text())
    loaded = Comparison.load_json(FIXTURES / "comparison.json")
    assert (loaded.runs, loaded.settings) == (stored["runs"], stored["settings"])
    assert stored["paired_summary"]
    for row, stored_row in zip(loaded.to_dict()["paired_summary"], stored["paired_summary"], strict=True):
        assert {column: row[column] for column in stored_row} == pytest.approx(stored_row)


@pytest.mark.parametrize(
    ("name", "env_id"), [("slice_policy", "NRSlice-v0"), ("quota_policy", "NRQuota-v0"), ("power_policy", "NRPower-v0")]
)
def test_model_keeps_its_env_id_and_predicts_recorded_actions(name, env_id):
    observations = dict(np.load(FIXTURES / f"{name}_actions.npz"))
    expected_actions = observations.pop("actions")
    model = sb3_nr.MaskedDQN.load(FIXTURES / f"{name}.zip")
    assert model.env_id == env_id
    assert np.array_equal(model.predict(observations, deterministic=True)[0], expected_actions)


def test_slice_replay_buffer_loads():
    model = sb3_nr.MaskedDQN.load(FIXTURES / "slice_policy.zip")
    model.load_replay_buffer(FIXTURES / "slice_policy_replay.pkl")
    assert model.replay_buffer.size() == 12
    assert model.replay_buffer._get_samples(np.arange(12)).rewards.sum().item() == pytest.approx(-12.5249, abs=1e-4)
