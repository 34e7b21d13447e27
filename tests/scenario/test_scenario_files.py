"""Scenario files, the shipped scenarios and the generators of slicing scenarios."""

import json
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

import sb3_nr
from sb3_nr import InputError, load_scenario
from sb3_nr.cli.main import app
from sb3_nr.scenario import list_shipped_scenarios
from sb3_nr.scenario.slicing_generator import generate_exact_fit_scenario, random_scenario

CELL_YAML = """\
bandwidth_mhz: 40
window_ms: 1
ues:
  - name: "café [b] $x$"
    count: 3
    mcs: 16
    slices:
      - {name: embb, rate_mbps: 13, latency_ms: 10}
      - {name: urllc, rate_mbps: 0.2, latency_ms: 0.25}
"""
FIXTURE_DIRECTORY = Path(__file__).parents[1] / "fixtures" / "v1"


def load_bytes(tmp_path, data, file_name="cell.yml"):
    (tmp_path / file_name).write_bytes(data)
    return load_scenario(tmp_path / file_name)


def test_show_prints_a_file_that_equals_the_shipped_scenario(tmp_path):
    runner = CliRunner()
    assert "factory-tdd" in runner.invoke(app, ["show"]).stdout.splitlines()
    assert load_bytes(tmp_path, runner.invoke(app, ["show", "factory-tdd"]).stdout_bytes) == load_scenario(
        "factory-tdd"
    )
    assert "no such shipped scenario" in str(runner.invoke(app, ["show", "../loader"]).exception)


@pytest.mark.parametrize(
    "data",
    [
        CELL_YAML.encode("utf-8-sig"),
        CELL_YAML.encode("utf-16"),
        b"\xfe\xff" + CELL_YAML.encode("utf-16-be"),
        CELL_YAML.replace("\n", "\r\n").encode(),
        CELL_YAML.replace("0.2,", "2e-1,").encode(),
        CELL_YAML.replace("mcs: 16", "mcs: 016").encode(),
        CELL_YAML.replace("count: 3", "count: 3.0").encode(),
        f"---\n# a comment\n{CELL_YAML}\n\n".encode(),
        f"format_version: 1\n{CELL_YAML}".encode(),
        json.dumps(yaml.safe_load(CELL_YAML)).encode(),
    ],
)
def test_equivalent_encodings_and_notations_give_same_scenario(tmp_path, data):
    assert load_bytes(tmp_path, data).model_dump() == load_scenario(yaml.safe_load(CELL_YAML)).model_dump()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_loads_in_each_encoding(tmp_path, encoding):
    text = json.dumps(yaml.safe_load(CELL_YAML), ensure_ascii=False, indent="\t")
    assert load_bytes(tmp_path, text.encode(encoding), "cell.json").ues[0].name == "café [b] $x$"


@pytest.mark.parametrize("name", ["no", "007", "1.10", "2024-01-01"])
def test_name_is_not_converted_to_another_type(tmp_path, name):
    assert load_bytes(tmp_path, CELL_YAML.replace("embb", name).encode()).ues[0].slices[0].name == name


@pytest.mark.parametrize(
    ("original", "replacement", "message"),
    [
        ("mcs: 16", "mcs: 16\n    mcs: 4", "mcs: the key is repeated"),
        ("mcs: 16", "mcs: 29", "mcs"),
        ("mcs: 16", "mcs: yes", "mcs"),
        ("mcs: 16", "cqi: 16", "cqi"),
        ("mcs: 16", "mcs: 16\n    cqi: 3", "not both"),
        ("window_ms", "windows_ms", "windows_ms: unknown key"),
        ("window_ms: 1", "window_ms: 21", "window_ms"),
        ("window_ms: 1", "window_ms: 0.1", "window_ms"),
        ("window_ms: 1", "window_ms: .nan", "window_ms"),
        ("window_ms: 1", "window_ms: 1\nnumerologies: [3]", "numerologies"),
        ("mcs: 16", "mcs: !!bool x", "tag"),
        ("40", "41", "bandwidth_mhz"),
        ("count: 3", "count: 2049", "4,096"),
        ("count: 3", "count: 2.5", "count"),
        ("rate_mbps: 13", "rate_mbps: -1", "ues[0].slices[0].rate_mbps"),
        ("rate_mbps: 13", "rate_mbps: 13 Mbps", "rate_mbps"),
        ("rate_mbps: 0.2", "rate_mbps: 0,2", "ues[0].slices[1]"),
        ("    count", "\tcount", "tabs"),
        ("bandwidth_mhz: ", "bandwidth_mhz:\xa0", "no-break"),
        ("window_ms: 1", "window_ms: !!python/object/apply:os.getpid []", "python/object"),
        ("window_ms: 1", "window_ms: " + "[" * 40 + "]" * 40, "levels"),
        ("window_ms: 1", "window_ms: &a [*a]", "contains itself"),
        ("window_ms: 1", "window_ms: 1\n#" + "x" * 10**6, "1 MB"),
        (CELL_YAML, "", "must hold keys"),
    ],
    ids=lambda value: value[:30],
)
def test_invalid_file_is_rejected_with_file_name_and_cause(tmp_path, original, replacement, message):
    with pytest.raises(InputError) as error:
        load_bytes(tmp_path, CELL_YAML.replace(original, replacement).encode())
    assert "cell.yml" in str(error.value)
    assert message in str(error.value)


def test_exponential_alias_expansion_is_rejected(tmp_path):
    lines = ["a0: &a0 [1, 1]"]
    lines += [f"a{level}: &a{level} [*a{level - 1}, *a{level - 1}]" for level in range(1, 60)]
    with pytest.raises(InputError, match="values"):
        load_bytes(tmp_path, "\n".join(lines).encode())


@pytest.mark.parametrize(("bandwidth_mhz", "expected"), [(20, 106), (40, 216), (100, 546), (400, 2112)])
def test_frequency_unit_count_matches_slicing_paper(bandwidth_mhz, expected):
    document = yaml.safe_load(CELL_YAML) | {"bandwidth_mhz": bandwidth_mhz, "numerologies": [0, 1, 2, 3]}
    assert load_scenario(document).frequency_unit_count == expected


@pytest.mark.parametrize(
    ("rate_mbps", "window_ms", "required_bits"), [(0.7, 3, 2100), (1.1, 3, 3300), (0.0011, 1, 2), (8.3, 1, 8300)]
)
def test_required_bits_have_no_rounding_error(rate_mbps, window_ms, required_bits):
    ues = [{"mcs": 9, "slices": [{"rate_mbps": rate_mbps, "latency_ms": 10}]}]
    result = sb3_nr.schedule({"bandwidth_mhz": 20, "window_ms": window_ms, "ues": ues}, "edf")
    assert result.throughput_ratios[0] == result.bits[0] / required_bits


def test_every_shipped_scenario_loads():
    assert {f"paper-{number}" for number in range(1, 9)} <= set(list_shipped_scenarios())
    assert all(load_scenario(name).ues for name in list_shipped_scenarios())


def test_random_scenarios_are_diverse_reproducible_and_distinct_per_split():
    scenarios = [random_scenario(seed) for seed in range(150)]
    assert {scenario.numerology_switching for scenario in scenarios} == {False, True}
    assert len({(scenario.bandwidth_mhz, scenario.frequency_range) for scenario in scenarios}) > 15
    assert min(len(scenario.ue_groups) for scenario in scenarios) == 1
    assert max(len(scenario.ue_groups) for scenario in scenarios) > 150
    assert random_scenario(3).model_dump() == scenarios[3].model_dump()
    assert len({random_scenario(3, split).model_dump_json() for split in ("train", "tune", "test")}) == 3


def test_exact_fit_scenario_is_feasible():
    assert all(sb3_nr.headroom(generate_exact_fit_scenario(seed), "edf").upper_bound >= 1 for seed in range(10))


def test_version_1_scenario_and_schedule_files_load():
    expected = json.loads((FIXTURE_DIRECTORY / "slicing-schedule.json").read_text())
    result = sb3_nr.check(FIXTURE_DIRECTORY / "slicing.yml", FIXTURE_DIRECTORY / "slicing-schedule.json")
    assert result.to_dict()["flows"] == expected["flows"]
