"""Users' functions and classes as schedulers, and the errors for invalid ones."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from sb3_nr import InputError, schedule, simulate


def test_class_is_instantiated_per_run_and_cell_and_offers_stay_valid():
    instances = []

    class OfferRecorder:
        def __init__(self):
            self.records = []
            instances.append(self)

        def __call__(self, offer):
            self.records.append((offer, offer.slot, offer.cqi, offer.mean_rate_mbps.copy()))
            assert offer.owners[offer.group] == -1
            assert offer.free_prbs[offer.group] > 0
            assert offer.ue_count == 6
            assert offer.group_prbs.sum() == 51
            return 0

    ues = [{"count": 6, "traffic": {"rate_mbps": 20}}]
    scenario = {"bandwidth_mhz": 20, "numerology": 1, "layout": {"model": "umi", "sites": 1}, "ues": ues}
    cell_count = 3
    for _ in range(2):
        simulate(scenario, OfferRecorder, duration_s=0.02)

    offer_counts = [len(instance.records) for instance in instances]
    assert offer_counts[:cell_count] == offer_counts[cell_count:]
    assert sum(offer_counts[:cell_count]) > 100
    for cell_index, instance in enumerate(instances[:cell_count]):
        for offer, slot, cqi, mean_rate_mbps in instance.records:
            assert (offer.cell, offer.slot) == (cell_index, slot)
            np.testing.assert_array_equal(offer.cqi, cqi)
            np.testing.assert_array_equal(offer.mean_rate_mbps, mean_rate_mbps)


def test_offer_has_slice_and_sla_and_none_leaves_prbs_empty():
    seen_slas = set()
    seen_directions = set()

    def select_control_slice(offer):
        seen_slas.update(zip(offer.slices, offer.latency_ms, offer.reliability, offer.priority, strict=True))
        seen_directions.add(offer.direction)
        control_indices = np.flatnonzero(offer.slices == "control")
        return control_indices[0] if len(control_indices) else None

    control, video, office = simulate("factory-tdd", select_control_slice, duration_s=0.1).slices
    assert seen_slas == {("control", 5, 0.9999, 20), ("video", 30, 0.99, 50), ("office", np.inf, 0.99, 50)}
    assert seen_directions == {"down", "up"}
    assert control["prb_share"] > video["prb_share"] == office["prb_share"] == 0
    assert "leaves it waiting" in video["cause"]


@pytest.mark.parametrize(("target_bler", "expected_mcs"), [(0.1, 28), (0, 15)])
def test_explicit_mcs_is_capped_only_on_error_free_link(target_bler, expected_mcs, tmp_path):
    ues = [{"channel": {"cqi": 9}, "traffic": {"pattern": "full-buffer"}}]
    scenario = {"bandwidth_mhz": 20, "numerology": 1, "target_bler": target_bler, "ues": ues}
    result = simulate(scenario, lambda offer: (0, 28), duration_s=0.02, logs=tmp_path)
    assert set(pd.read_csv(tmp_path / "grants.csv").mcs) == {expected_mcs}
    assert result.cell["block_error_rate"] == (1 if target_bler else 0)


@pytest.mark.parametrize("return_value", [-1, 32, 0.5, "0", (0, 29), (0, 1, 2)])
def test_invalid_candidate_index_or_mcs_is_rejected(return_value):
    with pytest.raises(InputError, match=r"index into offer\.ues|table has 0 to 28"):
        simulate("busy-cell", lambda offer: return_value, duration_s=0.01)


class NeedsArguments:
    def __init__(self, weight):
        self.weight = weight

    def __call__(self, offer):
        return 0


@pytest.mark.parametrize(("run_scheduler", "scenario"), [(simulate, "busy-cell"), (schedule, "paper-1")])
def test_invalid_signature_is_rejected_before_run(run_scheduler, scenario):
    with pytest.raises(InputError, match=r"NeedsArguments is a class.*'weight'"):
        run_scheduler(scenario, NeedsArguments)
    with pytest.raises(InputError, match="must take one"):
        run_scheduler(scenario, lambda: 0)


@pytest.mark.parametrize(
    ("scenario", "source"),
    [
        ("busy-cell", "def select(offer):\n    open('no-such-file')"),
        ("factory", "def select(grid):\n    raise ValueError"),
        ("busy-cell", "pass\nimport no_such_module"),
    ],
)
def test_command_prints_traceback_of_user_code(scenario, source, tmp_path):
    (tmp_path / "user_module.py").write_text(source)
    command = [sys.executable, "-m", "sb3_nr", "simulate", scenario, "--scheduler", "user_module:select"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 1
    assert 'user_module.py", line 2' in process.stderr


def test_annotation_may_name_type_checking_only_import():
    def select_first(offer: NotImported) -> int:  # noqa: F821
        return 0

    assert simulate("busy-cell", select_first, duration_s=0.01).cell["throughput_mbps"] > 0
