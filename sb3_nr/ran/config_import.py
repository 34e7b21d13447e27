"""The conversion of a gNB's config to a scenario and a slice map."""

import re
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from sb3_nr._utils.documents import read_document, validate_document
from sb3_nr._utils.errors import InputError
from sb3_nr.ran.config_section import merge_configs
from sb3_nr.ran.imported_cell import ImportedCell
from sb3_nr.ran.oai_config import parse_libconfig, read_oai_cell
from sb3_nr.ran.ocudu_config import DEFAULT_PLMN, read_ocudu_cell
from sb3_nr.ran.protocol import NO_SD, SliceId
from sb3_nr.scenario import Scenario

_MAX_FILE_MB = 1
_LINE_WIDTH = 120
_YAML_SUFFIXES = (".yml", ".yaml", ".json")
_LIBCONFIG_PATTERN = re.compile(r"^\s*(\w+\s*=|@include)", re.MULTILINE)
_INI_SECTION_PATTERN = re.compile(r"^\[\w+\]\s*$", re.MULTILINE)
_EXPECTED_CONFIGS = (
    "expected OCUDU's or srsRAN Project's YAML with `cell_cfg`, or OpenAirInterface's config with `gNBs`"
)
# Why a config that has one of these top-level keys, and no cell, cannot be imported.
_REASONS_BY_KEY = {
    "ues": "this is already a scenario",
    "eNBs": "this is the config of an LTE eNB",
    "cell_list": "this is the config of an LTE eNB",
    "uicc0": "this is the config of a UE",
    "cu_cp": "this is the config of a CU, or a part of a config, without a cell; add the file that has `cell_cfg`",
    "cu_up": "this is the config of a CU, without a cell; import that of the DU",
}

_URLLC_SST = 2  # TS 23.501 Table 5.15.2.2-1
_PLACEHOLDER_UE_COUNT = 3  # in each slice
_PLACEHOLDER_SNR_DB = 20
_PLACEHOLDER_BITS_PER_HZ = 0.5  # the load of all slices together, in the downlink's slots
_PLACEHOLDER_LATENCY_MS = 100
_PLACEHOLDER_URLLC_LATENCY_MS = 20
_MIN_RX_ANTENNAS = 2


class ImportedConfig(NamedTuple):
    """The result of `import_config`."""

    scenario_yaml: str  # with the notes as comments
    slice_map_yaml: str
    notes: list[str]  # a sentence for each setting that was approximated or left out


def import_config(paths: Sequence[Path], cell_index: int = 0) -> ImportedConfig:
    """Convert the config of an OCUDU, srsRAN Project or OpenAirInterface gNB. Any other file raises `InputError`.

    :param paths: The config's files. Later ones override earlier ones, as with several `-c` options of OCUDU.
    :param cell_index: The index of the cell, if the config has several.
    """
    document = reduce(merge_configs, map(_read_config_file, paths))
    source = ", ".join(map(str, paths))
    try:
        cell = _read_cell(document, cell_index)
    except InputError as error:
        raise InputError(f"{source}: {error}") from None
    if len(cell.slices) < 2:
        cell.notes.append("The config has fewer than two slices. NRQuota-v0 and `sb3-nr control` need two or more.")
    slice_ids = _name_slices(cell.slices or [SliceId(DEFAULT_PLMN, 1, NO_SD)])
    scenario_keys = _build_scenario_keys(cell, slice_ids)
    validate_document(Scenario, scenario_keys, f"{source}: its settings give an invalid scenario")
    scenario_header = [
        f"Imported from {', '.join(path.name for path in paths)}.",
        "The UEs, their channels, their traffic and their SLAs are placeholders, since a gNB's config has none.",
        *cell.notes,
    ]
    slice_map_header = ["Select each slice's UEs with `rntis`, `ue_indices`, `pcis` or `default: true`."]
    slice_map: dict[str, Any] = {name: slice_id.to_json() | {"rntis": []} for name, slice_id in slice_ids.items()}
    return ImportedConfig(
        scenario_yaml=_format_yaml(scenario_header, scenario_keys),
        slice_map_yaml=_format_yaml(slice_map_header, slice_map),
        notes=cell.notes,
    )


def _read_config_file(path: Path) -> Mapping[str, Any]:
    """Parse a file as YAML or libconfig. Without a YAML suffix, its contents decide."""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        text = file.read(_MAX_FILE_MB * 10**6 + 1)
    if _INI_SECTION_PATTERN.search(text):
        raise InputError(f"{path}: this is an INI file, as of srsRAN 4G; {_EXPECTED_CONFIGS}")
    is_too_large = len(text) > _MAX_FILE_MB * 10**6  # which `read_document` reports
    if path.suffix.lower() not in _YAML_SUFFIXES and _LIBCONFIG_PATTERN.search(text) and not is_too_large:
        try:
            return parse_libconfig(text, path.parent)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
    document = read_document(path, _MAX_FILE_MB)
    if not isinstance(document, Mapping):
        raise InputError(f"{path}: has no keys; {_EXPECTED_CONFIGS}")
    return document


def _read_cell(document: Mapping[str, Any], cell_index: int) -> ImportedCell:
    if "gNBs" in document:
        return read_oai_cell(document, cell_index)
    if "cell_cfg" in document or isinstance(document.get("cells"), list):
        return read_ocudu_cell(document, cell_index)
    unknown_reason = f"its keys are {', '.join(map(str, document)):.120}"
    reason = next((reason for key, reason in _REASONS_BY_KEY.items() if key in document), unknown_reason)
    raise InputError(f"{reason}; {_EXPECTED_CONFIGS}")


def _name_slices(slice_ids: Iterable[SliceId]) -> dict[str, SliceId]:
    """Name each slice by its S-NSSAI, and by its PLMN too if that is needed to tell two apart."""
    slice_ids_by_name = {}
    for slice_id in slice_ids:
        name = f"sst{slice_id.sst}" if slice_id.sd == NO_SD else f"sst{slice_id.sst}-sd{slice_id.sd}"
        if name in slice_ids_by_name:
            name = f"{name}-plmn{slice_id.plmn}"
        slice_ids_by_name[name] = slice_id
    return slice_ids_by_name


def _build_scenario_keys(cell: ImportedCell, slice_ids: dict[str, SliceId]) -> dict[str, Any]:
    """Add the quotas, and for each slice a group of UEs with a light downlink load."""
    keys = dict(cell.scenario_keys)
    quotas = {name: cell.slices[slice_id] for name, slice_id in slice_ids.items() if cell.slices.get(slice_id)}
    if quotas:
        keys["quotas"] = quotas
    slot_types = keys.get("tdd") or "D"
    cell_rate_mbps = _PLACEHOLDER_BITS_PER_HZ * keys["bandwidth_mhz"] * slot_types.count("D") / len(slot_types)
    ue_rate_mbps = round(cell_rate_mbps / len(slice_ids) / _PLACEHOLDER_UE_COUNT, 2)
    keys["ues"] = []
    for name, slice_id in slice_ids.items():
        latency_ms = _PLACEHOLDER_URLLC_LATENCY_MS if slice_id.sst == _URLLC_SST else _PLACEHOLDER_LATENCY_MS
        channel = {"snr_db": _PLACEHOLDER_SNR_DB, "rx_antennas": max(cell.ue_keys["layers"], _MIN_RX_ANTENNAS)}
        sla = {"name": name, "latency_ms": latency_ms, "traffic": {"rate_mbps": ue_rate_mbps}}
        keys["ues"].append(
            {"name": name, "count": _PLACEHOLDER_UE_COUNT, **cell.ue_keys, "channel": channel, "slices": [sla]}
        )
    return keys


def _format_yaml(comments: Sequence[str], document: dict[str, Any]) -> str:
    lines = [textwrap.fill(comment, _LINE_WIDTH, initial_indent="# ", subsequent_indent="#   ") for comment in comments]
    return "\n".join([*lines, yaml.safe_dump(document, sort_keys=False, default_flow_style=None, width=_LINE_WIDTH)])
