"""The cell of an OpenAirInterface config, which is in libconfig syntax or in YAML."""

import logging
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import libconf

from sb3_nr import nr
from sb3_nr._utils.errors import InputError
from sb3_nr.nr.tbs import MAX_LAYERS
from sb3_nr.ran.config_section import ConfigSection
from sb3_nr.ran.imported_cell import FIRST_FR2_BAND, TDD_BANDS, ImportedCell, TddPattern
from sb3_nr.ran.protocol import NO_SD, SliceId

_logger = logging.getLogger(__name__)

_INCLUDE_PATTERN = re.compile(r'^[ \t]*@include\s*"(.*)".*$', re.MULTILINE)
_LEADING_ZEROS_PATTERN = re.compile(r'(?<![\w."])0+(?=\d)')  # as in `mcc = 001`, which libconf cannot convert
_MAX_INCLUDE_DEPTH = 4

_NUMEROLOGIES = {str(numerology): numerology for numerology in nr.NUMEROLOGIES}
_TDD_PERIODS_MS = {str(index): period for index, period in enumerate((0.5, 0.625, 1, 1.25, 2, 2.5, 5, 10, 3, 4))}
_ANTENNA_PORT_KEYS = ("pdsch_AntennaPorts_XP", "pdsch_AntennaPorts_N1", "pdsch_AntennaPorts_N2")
_IDENTITY_KEYS = (
    *("gNB_ID", "gNB_DU_ID", "gNB_name", "nr_cellid", "physCellId", "tracking_area_code", "plmn_list"),
    *("SCTP", "amf_ip_address", "NETWORK_INTERFACES", "tr_s_preference", "tr_n_preference"),
    *("local_n_address", "remote_n_address", "local_s_address", "remote_s_address"),
)

_DEFAULT_BAND = 78
_DEFAULT_TARGET_BLER = 0.1
_DEFAULT_OLLA_STEP_DB = 0.2
_DEFAULT_HARQ_ROUNDS = 4
_DEFAULT_K_SLOTS = 2  # of both K1 and K2
_DEFAULT_TDD_KEYS = {"nrofDownlinkSlots": 7, "nrofDownlinkSymbols": 6, "nrofUplinkSlots": 2, "nrofUplinkSymbols": 4}


def parse_libconfig(text: str, directory: Path) -> dict[str, Any]:
    """Parse a config in libconfig syntax, with the files that it includes.

    :param text: The contents of the file.
    :param directory: The directory to which `@include` is relative. An absent file is skipped with a warning,
        since most hold only neighbour cells or channel models.
    """
    try:
        return libconf.loads(_LEADING_ZEROS_PATTERN.sub("", _expand_includes(text, directory, depth=0)))
    except (libconf.ConfigParseError, ValueError, RecursionError) as error:
        raise InputError(f"not valid libconfig: {error}".replace(" in '<unknown>'", "")) from error


def _expand_includes(text: str, directory: Path, depth: int) -> str:
    def read_included_file(match: re.Match[str]) -> str:
        path = directory / match[1]
        if depth == _MAX_INCLUDE_DEPTH:
            raise ValueError(f"@include {match[1]!r} is nested more than {_MAX_INCLUDE_DEPTH} deep")
        if not path.is_file():
            _logger.warning("%s is included but absent, so its settings are not imported", path)
            return ""
        return _expand_includes(path.read_text(encoding="utf-8", errors="replace"), directory, depth + 1)

    return _INCLUDE_PATTERN.sub(read_included_file, text)


def read_oai_cell(document: Mapping[str, Any], cell_index: int) -> ImportedCell:
    """Convert the settings of one cell.

    :param document: The parsed config.
    :param cell_index: The index into its `gNBs`.
    """
    imported = ImportedCell()
    config = ConfigSection(document)
    gnbs = config.get_sections("gNBs")
    if not any("servingCellConfigCommon" in gnb for gnb in gnbs):
        raise InputError("gNBs has no servingCellConfigCommon, as in the config of a CU; import that of the DU")
    gnb = imported.select_cell(gnbs, cell_index)
    mac = config.get_section("MACRLCs")
    cell = gnb.get_section("servingCellConfigCommon")
    _read_carrier(cell, imported)

    def read_mac_setting(scenario_key: str, mac_key: str, default: float) -> float:
        dl_value, ul_value = (mac.get_float(f"{prefix}_{mac_key}", default) for prefix in ("dl", "ul"))
        return imported.select_dl_value(scenario_key, dl_value, ul_value)

    retransmissions = (mac.get_integer(f"{prefix}_harq_round_max", _DEFAULT_HARQ_ROUNDS) - 1 for prefix in ("dl", "ul"))
    default_k_slots = gnb.get_integer("min_rxtxtime", _DEFAULT_K_SLOTS)
    imported.scenario_keys |= {
        "resource_allocation": "type1",
        "harq_delay_slots": gnb.get_integer("min_k1", default_k_slots),
        "k2_slots": gnb.get_integer("min_k2", default_k_slots),
        "cqi_report": "wideband",
        "target_bler": read_mac_setting("target_bler", "bler_target", _DEFAULT_TARGET_BLER),
        "outer_loop_step_db": read_mac_setting("outer_loop_step_db", "bler_step", _DEFAULT_OLLA_STEP_DB),
        "max_retransmissions": imported.select_dl_value("max_retransmissions", *retransmissions),
    }
    mcs_tables = (1 if gnb.get_integer(key, 0) else 2 for key in ("force_256qam_off", "force_UL256qam_off"))
    dl_layers = min(math.prod(gnb.get_integer(key, 1) for key in _ANTENNA_PORT_KEYS), MAX_LAYERS)
    max_layers = gnb.get_integer("maxMIMO_layers", -1, minimum=-1)  # -1 is no limit
    if max_layers > 0:
        dl_layers = min(dl_layers, max_layers)
    ul_layers = min(gnb.get_integer("pusch_AntennaPorts", 1), MAX_LAYERS)
    imported.ue_keys |= {
        "mcs_table": imported.select_dl_value("mcs_table", *mcs_tables),
        "layers": imported.select_dl_value("layers", dl_layers, ul_layers),
    }
    for network in gnb.get_sections("plmn_list"):
        mnc_length = network.get_choice("mnc_length", {"2": 2, "3": 3}, "2")
        plmn = f"{network.get_integer('mcc'):03}{network.get_integer('mnc'):0{mnc_length}}"
        for entry in network.get_sections("snssaiList"):
            imported.slices[SliceId(plmn, entry.get_integer("sst"), entry.get_integer("sd", NO_SD))] = {}

    imported.notes.append(
        "The config has no `sr_period_slots` and no `cqi_period_slots`, so these have their defaults."
    )
    imported.add_unread_keys(gnb, (*_IDENTITY_KEYS, "servingCellConfigCommon"))
    imported.add_unread_keys(cell, _IDENTITY_KEYS)
    imported.add_unread_keys(mac, _IDENTITY_KEYS)
    return imported


def _read_carrier(cell: ConfigSection, imported: ImportedCell) -> None:
    band = cell.get_integer("dl_frequencyBand", _DEFAULT_BAND)
    frequency_range = 2 if band >= FIRST_FR2_BAND else 1
    numerology = cell.get_choice("dl_subcarrierSpacing", _NUMEROLOGIES)
    prb_count = cell.get_integer("dl_carrierBandwidth")
    bandwidths_by_prb_count = {
        nr.get_carrier_prb_count(bandwidth_mhz, numerology, frequency_range): bandwidth_mhz
        for bandwidth_mhz, carrier_range in nr.CARRIERS
        if carrier_range == frequency_range and numerology in nr.get_carrier_numerologies(bandwidth_mhz, carrier_range)
    }
    if not bandwidths_by_prb_count:
        raise InputError(f"{cell.path}: band {band} has no carrier with dl_subcarrierSpacing {numerology}")
    standard_prb_count = min(bandwidths_by_prb_count, key=lambda count: abs(count - prb_count))
    if standard_prb_count != prb_count:
        imported.notes.append(
            f"dl_carrierBandwidth: no standard carrier has {prb_count} PRBs. This one has {standard_prb_count}."
        )
    imported.scenario_keys |= {
        "bandwidth_mhz": bandwidths_by_prb_count[standard_prb_count],
        "numerology": numerology,
        "frequency_range": frequency_range,
    }
    imported.select_dl_value("dl_carrierBandwidth", prb_count, cell.get_integer("ul_carrierBandwidth", prb_count))
    if band not in TDD_BANDS:
        return
    reference_numerology = cell.get_choice("referenceSubcarrierSpacing", _NUMEROLOGIES, str(numerology))
    if reference_numerology != numerology:
        raise InputError(
            f"{cell.get_key_path('referenceSubcarrierSpacing')}: must equal dl_subcarrierSpacing, {numerology}, "
            f"not {reference_numerology}"
        )
    patterns = []
    for section, suffix in ((cell, ""), *((second, "2") for second in cell.get_sections("pattern2"))):
        period_ms = section.get_choice(f"dl_UL_TransmissionPeriodicity{suffix}", _TDD_PERIODS_MS)
        period_slots = int(period_ms / nr.get_slot_duration_ms(numerology))
        counts = (section.get_integer(key + suffix, 0 if suffix else count) for key, count in _DEFAULT_TDD_KEYS.items())
        patterns.append(TddPattern(period_slots, *counts))
    imported.set_tdd(patterns, cell.path)
