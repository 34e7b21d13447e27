"""The section on latency of `sb3-nr reproduce calibration`."""

import pytest

from sb3_nr.evaluation.report import Report
from sb3_nr.papers import calibration_latency


def list_claim_results(output_directory, row_groups):
    report = Report(output_directory, "Latency", {})
    calibration_latency.fill_report(report, row_groups)
    return [claim.holds for claim in report.claims]


def test_latencies_match_tr_37_910(tmp_path):
    row_groups = calibration_latency.simulate_latencies(tmp_path, seed=0)
    for reference, rows in zip(calibration_latency.REFERENCES, row_groups, strict=True):
        assert [row["simulated_ms"] for row in rows] == pytest.approx(reference.latencies_ms, abs=0.1)
        assert [row["block_error_rate"] for row in rows] == pytest.approx([reference.bler] * len(rows), abs=0.01)
    assert list_claim_results(tmp_path / "measured", row_groups) == [True] * 7

    row_groups[0][-1]["simulated_ms"] += 0.2
    assert list_claim_results(tmp_path / "biased", row_groups) == [False] + [True] * 6
