"""A scenario with three slices and its slice map, for the tests of the controller and of the mock gNB."""

import pytest
import yaml

import sb3_nr
from sb3_nr.ran.slice_map import SliceMap

SCENARIO_KEYS = {
    "bandwidth_mhz": 10,
    "numerology": 0,
    "quotas": {"control": {"min": 60}, "video": {"min": 30}, "broadband": {"max": 80}},
    "ues": [
        {
            "count": 2,
            "channel": {"snr_db": 18},
            "slices": [{"name": "control", "latency_ms": 40, "reliability": 0.95, "traffic": {"rate_mbps": 2.5}}],
        },
        {
            "channel": {"snr_db": 18},
            "slices": [{"name": "video", "latency_ms": 100, "reliability": 0.95, "traffic": {"rate_mbps": 4}}],
        },
        {"count": 12, "channel": {"snr_db": 18}, "slices": [{"name": "broadband", "rate_mbps": 0.1}]},
    ],
}
SLICE_MAP_TEXT = """
control: {plmn: "00101", sst: 2, rntis: [0x4605, 17922]}
video: {plmn: 00101, sst: 1, sd: 2, ue_indices: [2]}
broadband: {plmn: "00101", sst: 1, default: true}
"""


@pytest.fixture
def scenario(tmp_path):
    (tmp_path / "cell.yml").write_text(yaml.safe_dump(SCENARIO_KEYS))
    return sb3_nr.load_scenario(tmp_path / "cell.yml")


@pytest.fixture
def slice_map(tmp_path, scenario):
    (tmp_path / "slices.yml").write_text(SLICE_MAP_TEXT)
    return SliceMap(tmp_path / "slices.yml", scenario.slice_names)
