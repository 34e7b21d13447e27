"""What the compiled network assumes about the feature rows. These tests need no model, so they cover a new feature."""

import numpy as np
import pytest

import sb3_nr
from sb3_nr.cell.factory import create_engine
from sb3_nr.mac.gnb_state import INVALID_INDEX
from sb3_nr.schedulers.cell.decision_process.candidates import begin_occasion
from sb3_nr.schedulers.cell.decision_process.feature_extraction import write_candidate_row
from sb3_nr.schedulers.cell.decision_process.features import FEATURES, CandidateFeatures, OccasionFeatures
from sb3_nr.schedulers.cell.decision_process.state import create_decision_state
from sb3_nr.schedulers.cell.decision_process.steps import apply_action, prepare_decision

# A cached row keeps these when other links take PRBs. The shipped model was trained with that approximation.
APPROXIMATE_FEATURES = {"sinr_trend", "idle_prbs"}


@pytest.fixture(scope="module")
def decisions():
    """For each flow decision its cached and its recomputed rows, and for each MCS decision its rows."""
    recorded = {"flow": [], "mcs": []}
    engine = create_engine(sb3_nr.load_scenario("three-slices"), seed=0)
    state = create_decision_state(engine.gnb)

    def schedule_occasion(gnb, grants):
        begin_occasion(gnb, grants, state)
        while action_count := prepare_decision(gnb, grants, state):
            row_indices = state.row_indices[:action_count]
            rows = state.rows[row_indices]
            if state.decision["selected_index"][0] == INVALID_INDEX:
                for candidate_index in row_indices:
                    write_candidate_row(gnb, grants, state, candidate_index)
                recorded["flow"].append((rows, state.rows[row_indices]))
                state.rows[row_indices] = rows
            else:
                recorded["mcs"].append(rows)
            apply_action(gnb, grants, state, action_count // 2)

    engine.run_until(schedule_occasion, until_step=300)
    assert min(map(len, recorded.values())) > 100
    return recorded


def find_varying_features(row_sets):
    return {name for name in FEATURES if any(np.ptp(rows[name]) > 0 for rows in row_sets)}


def test_cached_rows_equal_recomputed_rows(decisions):
    stale_features = {
        name
        for name in FEATURES
        if not all(np.allclose(cached[name], recomputed[name], atol=1e-5) for cached, recomputed in decisions["flow"])
    }
    assert stale_features <= APPROXIMATE_FEATURES


def test_rows_of_a_flow_decision_differ_only_in_candidate_features(decisions):
    row_sets = [cached for cached, _ in decisions["flow"]]
    assert not find_varying_features(row_sets) & OccasionFeatures.descriptions.keys()
    mcs_features = FEATURES.keys() - CandidateFeatures.descriptions.keys()
    assert [name for name in mcs_features if any(rows[name].any() for rows in row_sets)] == []


def test_rows_of_an_mcs_decision_differ_only_in_mcs_features(decisions):
    assert not find_varying_features(decisions["mcs"]) & CandidateFeatures.descriptions.keys()
