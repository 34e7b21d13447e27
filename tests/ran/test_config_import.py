"""`sb3-nr import-config`: the scenarios of OCUDU's and OpenAirInterface's configs, and the errors for other files."""

import pytest
import yaml
from typer.testing import CliRunner

import sb3_nr
from sb3_nr.cli.main import app
from sb3_nr.ran.config_import import import_config

OCUDU_CONFIG = """
cell_cfg:
  band: 78
  channel_bandwidth_MHz: 40
  common_scs: 30
  plmn: 001001
  nof_antennas_dl: 4
  tdd_ul_dl_cfg: {dl_ul_tx_period: 5, nof_dl_slots: 3, nof_dl_symbols: 6, nof_ul_slots: 1, nof_ul_symbols: 4}
  pdsch: {mcs_table: qam64, max_rank: 2, olla_target_bler: 0.05, max_pdschs_per_slot: 8, max_ue_mcs: 20}
  pusch: {min_k2: 2, olla_target_bler: 0.2, olla_snr_inc_step: 0.01}
  pucch: {sr_period_ms: 2.5}
  pdcch: {dedicated: {coreset1_duration: 2}}
  slicing:
    - {sst: 1, sd: 0x10, sched_cfg: {min_prb_policy_ratio: 30, ded_prb_policy_ratio: 10, priority: 3}}
    - {sst: 2, sched_cfg: {max_prb_policy_ratio: 60}}
"""
OAI_CONFIG = """
gNBs = ({
  plmn_list = ({ mcc = 001; mnc = 01; mnc_length = 2; snssaiList = ({ sst = 1; sd = 0xffffff }, { sst = 1; sd = 2 }) });
  min_rxtxtime = 5; min_k1 = 6; force_256qam_off = 1; do_SRS = 1;
  pdsch_AntennaPorts_XP = 2; pdsch_AntennaPorts_N1 = 2; maxMIMO_layers = 3;
  servingCellConfigCommon = ({
    dl_frequencyBand = 78; dl_subcarrierSpacing = 1; dl_carrierBandwidth = 106;  # 40 MHz
    dl_UL_TransmissionPeriodicity = 8;
    nrofDownlinkSlots = 3; nrofDownlinkSymbols = 6; nrofUplinkSlots = 2; nrofUplinkSymbols = 4;
    pattern2: { dl_UL_TransmissionPeriodicity2 = 4; nrofDownlinkSlots2 = 4; };
  });
});
@include "mac.conf"
"""


def import_text(directory, text, file_name="gnb.yml", cell_index=0):
    """Return the scenario's keys, the slice map and the notes of a config."""
    (directory / file_name).write_text(text)
    imported = import_config([directory / file_name], cell_index)
    return yaml.safe_load(imported.scenario_yaml), yaml.safe_load(imported.slice_map_yaml), "\n".join(imported.notes)


def test_ocudu_config(tmp_path):
    keys, slice_map, notes = import_text(tmp_path, OCUDU_CONFIG)
    groups = keys.pop("ues")
    assert keys == {
        "bandwidth_mhz": 40,
        "numerology": 1,
        "frequency_range": 1,
        "tdd": "DDDSU",
        "special_slot": [6, 4, 4],
        "resource_allocation": "type1",
        "coreset_symbols": 2,
        "max_ues_per_slot": 8,
        "harq_delay_slots": 4,
        "k2_slots": 2,
        "sr_period_slots": 5,
        "cqi_period_slots": 40,
        "cqi_report": "wideband",
        "target_bler": 0.05,
        "outer_loop_step_db": 0.04,  # four ACKs of 0.01 dB balance one NACK at a BLER of 0.2
        "max_retransmissions": 4,
        "quotas": {"sst1-sd16": {"dedicated": 10, "min": 30}, "sst2": {"max": 60}},
    }
    assert [(group["mcs_table"], group["layers"]) for group in groups] == [(1, 2), (1, 2)]
    assert slice_map == {
        "sst1-sd16": {"plmn": "001001", "sst": 1, "sd": 16, "rntis": []},
        "sst2": {"plmn": "001001", "sst": 2, "rntis": []},
    }
    assert "Not carried over from cell_cfg: pdsch.max_ue_mcs, slicing.sched_cfg.priority." in notes
    assert "`target_bler` is the downlink's, 0.05. The uplink's is 0.2." in notes
    assert "remote_control.enabled" in notes


@pytest.mark.parametrize(
    ("cell_keys", "expected"),
    [
        ("band: 3", {"bandwidth_mhz": 20, "numerology": 0, "tdd": None}),
        ("dl_arfcn: 368500", {"tdd": None}),
        ("dl_arfcn: 632628, common_scs: 30", {"tdd": "DDDDDDSUUU", "special_slot": [8, 6, 0]}),
        ("band: 258, common_scs: 120, channel_bandwidth_MHz: 100", {"frequency_range": 2, "numerology": 3}),
        ("band: 41, tdd_ul_dl_cfg: {nof_dl_slots: 7, nof_dl_symbols: 0}", {"tdd": "DDDDDDDUUU", "special_slot": None}),
        ("band: 41, tdd_ul_dl_cfg: {nof_ul_slots: 2}", {"tdd": "DDDDDDSSUU", "special_slot": [4, 10, 0]}),
        ("pdsch: {resource_allocation: type0, rbg_size: config2}", {"rbg_configuration": 2}),
    ],
)
def test_ocudu_carriers_and_defaults(tmp_path, cell_keys, expected):
    keys, _, _ = import_text(tmp_path, f"cell_cfg: {{{cell_keys}}}")
    assert {key: keys.get(key) for key in expected} == expected


def test_cells_and_later_files_override_cell_cfg(tmp_path):
    (tmp_path / "base.yml").write_text(OCUDU_CONFIG)
    (tmp_path / "more.yml").write_text("cell_cfg: {pusch: {min_k2: 3}}\ncells: [{pci: 1}, {channel_bandwidth_MHz: 20}]")
    imported = import_config([tmp_path / "base.yml", tmp_path / "more.yml"], cell_index=1)
    keys = yaml.safe_load(imported.scenario_yaml)
    assert (keys["bandwidth_mhz"], keys["k2_slots"], keys["outer_loop_step_db"]) == (20, 3, 0.04)


def test_oai_config(tmp_path):
    (tmp_path / "mac.conf").write_text("MACRLCs = ({ dl_bler_target = 0.05; dl_harq_round_max = 02; });")
    keys, slice_map, notes = import_text(tmp_path, OAI_CONFIG, "gnb.conf")
    expected = {
        "bandwidth_mhz": 40,
        "numerology": 1,
        "tdd": "DDDSUUDDDD",  # 3 ms and 2 ms
        "special_slot": [6, 4, 4],
        "harq_delay_slots": 6,
        "k2_slots": 5,
        "target_bler": 0.05,
        "max_retransmissions": 1,
    }
    assert {key: keys[key] for key in expected} == expected
    assert (keys["ues"][0]["mcs_table"], keys["ues"][0]["layers"]) == (1, 3)
    assert [(entry["plmn"], entry.get("sd")) for entry in slice_map.values()] == [("00101", None), ("00101", 2)]
    assert "Not carried over from gNBs[0]: do_SRS." in notes


def test_oai_yaml_config_with_numbers_as_text(tmp_path):
    cell = "{dl_frequencyBand: '66', dl_subcarrierSpacing: 0, dl_carrierBandwidth: 50}"
    keys, _, notes = import_text(tmp_path, f"gNBs: [{{servingCellConfigCommon: [{cell}]}}]")
    assert (keys["bandwidth_mhz"], keys.get("tdd")) == (10, None)
    assert "no standard carrier has 50 PRBs. This one has 52" in notes


@pytest.mark.parametrize(
    ("file_name", "text", "message"),
    [
        ("enb.conf", "[enb]\nn_prb = 50\n", "INI file, as of srsRAN 4G"),
        ("enb.conf", "eNBs = ({ eNB_ID = 1; });", "LTE eNB"),
        ("cu.conf", "gNBs = ({ gNB_ID = 1; });", "config of a CU"),
        ("cu.yml", "cu_cp: {amf: {port: 1}}", "config of a CU"),
        ("cell.yml", "bandwidth_mhz: 20\nues: []", "already a scenario"),
        ("other.yml", "services: {}", "its keys are services"),
        ("empty.yml", "", "has no keys"),
        ("gnb.conf", "gNBs = ({ a = ; });", "not valid libconfig"),
        ("gnb.conf", '@include "gnb.conf"', "nested more than 4 deep"),
        ("gnb.yml", "cell_cfg: [", "not valid YAML"),
        ("gnb.yml", "cell_cfg: {common_scs: 25}", r"cell_cfg.common_scs: must be one of 15, 30"),
        ("gnb.yml", "cell_cfg: {pdsch: 3}", r"cell_cfg.pdsch: must be a mapping"),
        ("gnb.yml", "cell_cfg: {slicing: [{sd: 1}]}", r"cell_cfg.slicing\[0\].sst: is required"),
        ("gnb.yml", "cell_cfg: {band: 78, tdd_ul_dl_cfg: {nof_dl_slots: 9}}", "must fit a period"),
        ("gnb.yml", "cell_cfg: {channel_bandwidth_MHz: 100}", "invalid scenario: .*numerology"),
    ],
)
def test_other_files_are_rejected_with_the_reason(tmp_path, file_name, text, message):
    with pytest.raises(sb3_nr.InputError, match=f"{file_name}: .*{message}"):
        import_text(tmp_path, text, file_name)


def test_notes_name_the_settings_that_control_needs(tmp_path):
    (tmp_path / "gnb.yml").write_text(OCUDU_CONFIG + "metrics: {enable_json: true, layers: {enable_sched_ue: false}}")
    assert [note.split()[3] for note in import_config([tmp_path / "gnb.yml"]).notes if "sb3-nr control" in note] == [
        "remote_control.enabled:",
        "metrics.layers.enable_sched_ue:",
    ]


def test_command_writes_a_scenario_that_runs_and_keeps_an_edited_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "gnb.yml").write_text(OCUDU_CONFIG)
    printed = CliRunner().invoke(app, ["import-config", "gnb.yml"]).stdout
    assert CliRunner().invoke(app, ["import-config", "gnb.yml", "--out", "cell.yml"]).exit_code == 0
    assert (tmp_path / "cell.yml").read_text() == printed
    assert sb3_nr.simulate("cell.yml", "srsran-qos", duration_s=0.3).cell["sla_met_share"] == 1

    (tmp_path / "cell.yml").write_text("edited")
    assert "--overwrite" in str(CliRunner().invoke(app, ["import-config", "gnb.yml", "--out", "cell.yml"]).exception)
    result = CliRunner().invoke(app, ["import-config", "gnb.yml", "--out", "gnb.yml", "--overwrite"])
    assert "is also the gNB's config" in str(result.exception)
