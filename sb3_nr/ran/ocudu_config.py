"""The cell of an OCUDU or srsRAN Project config. An absent key has OCUDU's default."""

from collections.abc import Mapping
from typing import Any

from sb3_nr import nr
from sb3_nr._utils.errors import InputError
from sb3_nr.nr.tbs import MAX_LAYERS
from sb3_nr.ran.config_section import ConfigSection, merge_configs
from sb3_nr.ran.imported_cell import FIRST_FR2_BAND, TDD_BANDS, ImportedCell, TddPattern
from sb3_nr.ran.protocol import NO_SD, SliceId

DEFAULT_PLMN = "00101"

_NUMEROLOGIES = {f"{15 << numerology}{unit}": numerology for unit in ("", "khz") for numerology in nr.NUMEROLOGIES}
_MCS_TABLES = {"qam64": 1, "qam256": 2, "qam64lowse": 3}
_RESOURCE_ALLOCATIONS = {"type0": "dynamic", "type1": "type1", "dynamic_switch": "dynamic"}
_RBG_CONFIGURATIONS = {"config1": 1, "config2": 2}
_QUOTA_KEYS = {"dedicated": "ded_prb_policy_ratio", "min": "min_prb_policy_ratio", "max": "max_prb_policy_ratio"}
_IDENTITY_KEYS = ("pci", "tac", "sector_id", "dl_arfcn", "additional_plmns", "additional_tacs")

_DEFAULT_ARFCN = 536020
_DEFAULT_BANDWIDTH_MHZ = 20
_DEFAULT_TARGET_BLER = 0.1
_DEFAULT_OLLA_INCREMENT_DB = 0.001
_DEFAULT_RETRANSMISSIONS = 4
_DEFAULT_K_SLOTS = 4  # of both K1 and K2
_DEFAULT_REPORT_PERIOD_MS = 20  # of both scheduling requests and CSI
_DEFAULT_METRICS_PERIOD_MS = 1000
_DEFAULT_TDD_KEYS = {  # in the order of `TddPattern`
    "dl_ul_tx_period": 10,
    "nof_dl_slots": 6,
    "nof_dl_symbols": 8,
    "nof_ul_slots": 3,
    "nof_ul_symbols": 0,
}

# The NR-ARFCNs of TS 38.104 Table 5.4.2.3-1 from which OCUDU derives a TDD band: n39, n34, n40 outside n30, and n53
# with n41 up to n7. From 3 GHz on, all bands are TDD.
_TDD_ARFCN_RANGES = ((376000, 384000), (402000, 405000), (460000, 469999), (472001, 480000), (496700, 523999))
_FIRST_ARFCN_FROM_3_GHZ = 600000
_FIRST_FR2_ARFCN = 2016667


def read_ocudu_cell(document: Mapping[str, Any], cell_index: int) -> ImportedCell:
    """Convert the settings of one cell.

    :param document: The parsed config.
    :param cell_index: The index into its `cells`, whose entries override `cell_cfg`.
    """
    imported = ImportedCell()
    config = ConfigSection(document)
    cell_overrides = config.get_value("cells", []) or [{}]
    if not isinstance(cell_overrides, list):
        raise InputError(f"cells: must be a list, not {cell_overrides!r:.60}")
    cell_keys = merge_configs(config.get_value("cell_cfg", {}), imported.select_cell(cell_overrides, cell_index))
    cell = ConfigSection(cell_keys, "cell_cfg")

    _read_carrier(cell, imported)
    _read_grant_settings(cell, imported)
    _read_link_adaptation(cell, imported)
    plmn = str(cell.get_value("plmn", DEFAULT_PLMN))
    # Older releases of srsRAN Project list the slices at the top level.
    for entry in cell.get_sections("slicing") or config.get_sections("slicing"):
        slice_id = SliceId(plmn, entry.get_integer("sst"), entry.get_integer("sd", NO_SD))
        ratios = entry.get_section("sched_cfg")
        imported.slices[slice_id] = {
            name: ratios.get_integer(key) for name, key in _QUOTA_KEYS.items() if key in ratios
        }

    imported.add_unread_keys(cell, _IDENTITY_KEYS)
    if "qos" in config:
        imported.notes.append("Not carried over: the bearers under qos. Give each slice its `five_qi` and `rlc`.")
    _note_control_settings(config, imported)
    return imported


def _read_carrier(cell: ConfigSection, imported: ImportedCell) -> None:
    if "band" in cell and str(cell.get_value("band")).lower() != "auto":
        band = cell.get_integer("band")
        is_fr2 = band >= FIRST_FR2_BAND
        is_tdd = band in TDD_BANDS
    else:
        arfcn = cell.get_integer("dl_arfcn", _DEFAULT_ARFCN)
        is_fr2 = arfcn >= _FIRST_FR2_ARFCN
        is_tdd = arfcn >= _FIRST_ARFCN_FROM_3_GHZ or any(first <= arfcn <= last for first, last in _TDD_ARFCN_RANGES)
        is_tdd |= "tdd_ul_dl_cfg" in cell
        imported.notes.append(f"cell_cfg has no band. With dl_arfcn {arfcn}, it is {'TDD' if is_tdd else 'FDD'}.")
    imported.scenario_keys |= {
        "bandwidth_mhz": cell.get_integer("channel_bandwidth_MHz", _DEFAULT_BANDWIDTH_MHZ),
        "numerology": cell.get_choice("common_scs", _NUMEROLOGIES, "15"),
        "frequency_range": 2 if is_fr2 else 1,
    }
    if is_tdd:
        first_pattern = cell.get_section("tdd_ul_dl_cfg")
        patterns = [
            TddPattern(*(section.get_integer(key, default) for key, default in _DEFAULT_TDD_KEYS.items()))
            for section in (first_pattern, *first_pattern.get_sections("pattern2"))
        ]
        imported.set_tdd(patterns, first_pattern.path)


def _read_grant_settings(cell: ConfigSection, imported: ImportedCell) -> None:
    keys = imported.scenario_keys
    pdsch = cell.get_section("pdsch")
    pusch = cell.get_section("pusch")
    pucch = cell.get_section("pucch")
    slot_ms = nr.get_slot_duration_ms(keys["numerology"])
    keys["resource_allocation"] = pdsch.get_choice("resource_allocation", _RESOURCE_ALLOCATIONS, "type1")
    if keys["resource_allocation"] == "dynamic":
        keys["rbg_configuration"] = pdsch.get_choice("rbg_size", _RBG_CONFIGURATIONS, "config1")
    dedicated_pdcch = cell.get_section("pdcch").get_section("dedicated")
    if "coreset1_duration" in dedicated_pdcch:
        keys["coreset_symbols"] = dedicated_pdcch.get_integer("coreset1_duration")
    ue_limits = [
        section.get_integer(key)
        for section, key in ((pdsch, "max_pdschs_per_slot"), (pusch, "max_puschs_per_slot"))
        if key in section
    ]
    if ue_limits:
        keys["max_ues_per_slot"] = imported.select_dl_value("max_ues_per_slot", ue_limits[0], ue_limits[-1])
    keys["harq_delay_slots"] = pucch.get_integer("min_k1", _DEFAULT_K_SLOTS)
    keys["k2_slots"] = pusch.get_integer("min_k2", _DEFAULT_K_SLOTS)
    keys["sr_period_slots"] = round(pucch.get_float("sr_period_ms", _DEFAULT_REPORT_PERIOD_MS) / slot_ms)
    csi_period_ms = cell.get_section("csi").get_float("csi_rs_period", _DEFAULT_REPORT_PERIOD_MS)
    keys["cqi_period_slots"] = round(csi_period_ms / slot_ms)
    keys["cqi_report"] = "wideband"


def _read_link_adaptation(cell: ConfigSection, imported: ImportedCell) -> None:
    pdsch = cell.get_section("pdsch")
    pusch = cell.get_section("pusch")
    channels = (pdsch, pusch)
    if "olla_target_bler" not in pdsch:
        imported.notes.append(
            f"`target_bler` is OCUDU's default, {_DEFAULT_TARGET_BLER}. That of srsRAN Project 25.10 is 0.01."
        )
    dl_bler, ul_bler = (channel.get_float("olla_target_bler", _DEFAULT_TARGET_BLER) for channel in channels)
    # The stack's step is the rise on an ACK, and the scenario's the fall on a NACK. Only the uplink's is in dB.
    increment_db = pusch.get_float("olla_snr_inc_step", _DEFAULT_OLLA_INCREMENT_DB)
    retransmissions = (channel.get_integer("max_nof_harq_retxs", _DEFAULT_RETRANSMISSIONS) for channel in channels)
    imported.scenario_keys |= {
        "target_bler": imported.select_dl_value("target_bler", dl_bler, ul_bler),
        "outer_loop_step_db": round(increment_db * (1 - ul_bler) / ul_bler, 6) if ul_bler else 0,
        "max_retransmissions": imported.select_dl_value("max_retransmissions", *retransmissions),
    }
    mcs_tables = (channel.get_choice("mcs_table", _MCS_TABLES, "qam256") for channel in channels)
    layer_counts = (
        min(cell.get_integer(antenna_key, 1), channel.get_integer("max_rank", MAX_LAYERS), MAX_LAYERS)
        for channel, antenna_key in ((pdsch, "nof_antennas_dl"), (pusch, "nof_antennas_ul"))
    )
    imported.ue_keys |= {
        "mcs_table": imported.select_dl_value("mcs_table", *mcs_tables),
        "layers": imported.select_dl_value("layers", *layer_counts),
    }


def _note_control_settings(config: ConfigSection, imported: ImportedCell) -> None:
    """Note the settings on which `sb3-nr control` depends, if the cell has slices to control."""
    if len(imported.slices) < 2:
        return
    metrics = config.get_section("metrics")
    for section, key, default in (
        (config.get_section("remote_control"), "enabled", False),
        (metrics, "enable_json", False),
        (metrics.get_section("layers"), "enable_sched", True),
        (metrics.get_section("layers"), "enable_sched_ue", True),
    ):
        if section.get_value(key, default) not in (True, "true"):
            imported.notes.append(f"`sb3-nr control` needs {section.get_key_path(key)}: true in the gNB's config.")
    period_ms = metrics.get_section("periodicity").get_integer("du_report_period", _DEFAULT_METRICS_PERIOD_MS)
    if period_ms != _DEFAULT_METRICS_PERIOD_MS:
        imported.notes.append(f"The gNB reports every {period_ms} ms, so train NRQuota-v0 with period_ms:{period_ms}.")
