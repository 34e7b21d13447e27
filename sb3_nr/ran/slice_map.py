"""The slice map, which ties each slice of a scenario to a slice of the network and to its UEs."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, field_validator

from sb3_nr._utils.documents import read_document, validate_document
from sb3_nr._utils.errors import InputError
from sb3_nr._utils.strict_model import StrictModel
from sb3_nr.envs.quota_metrics import UeMetrics
from sb3_nr.ran.config_section import parse_integer
from sb3_nr.ran.protocol import MAX_SST, NO_SD, SliceId, is_valid_plmn

_logger = logging.getLogger(__name__)

_MAX_FILE_MB = 1
_MAX_RNTI = 0xFFFF
_MAX_PCI = 1007  # TS 38.211 7.4.2.1

_Integer = Annotated[int, BeforeValidator(parse_integer)]  # also in hexadecimal, as a gNB prints RNTIs


class SliceEntry(StrictModel):
    """One slice of the map. A UE belongs to it if any of the three lists has the UE."""

    plmn: str
    sst: int = Field(ge=0, le=MAX_SST)
    sd: _Integer = Field(default=NO_SD, ge=0, le=NO_SD)
    rntis: list[Annotated[_Integer, Field(ge=1, le=_MAX_RNTI)]] = Field(default=[])
    ue_indices: list[Annotated[int, Field(ge=0)]] = Field(default=[])
    """The DU's indices of the UEs."""
    pcis: list[Annotated[int, Field(ge=0, le=_MAX_PCI)]] = Field(default=[])
    """Cells whose UEs all belong to the slice."""
    default: bool = False
    """The slice also has every UE that no list in the map has."""

    @property
    def slice_id(self) -> SliceId:
        """The slice of the network."""
        return SliceId(self.plmn, self.sst, self.sd)

    @field_validator("plmn")
    @classmethod
    def _validate_plmn(cls, plmn: str) -> str:
        if not is_valid_plmn(plmn):
            raise ValueError(f"must be the 5 or 6 digits of the MCC and the MNC, such as 00101, not {plmn!r:.60}")
        return plmn


class SliceMap:
    """A slice map file. An invalid one raises `InputError`.

    :param path: The YAML or JSON file, with an entry for each slice.
    :param slice_names: The scenario's slices.
    """

    def __init__(self, path: Path, slice_names: Sequence[str]) -> None:
        self._path = path
        self._slice_names = slice_names
        self._file_version = self._get_file_version()
        self.entries = self._read_entries()
        """The entry of each of `slice_names`."""
        self.slice_ids = [entry.slice_id for entry in self.entries]

    def find_slices(self, ue: UeMetrics) -> list[int]:
        """Return the indices of a UE's slices: none if the map does not cover it.

        :param ue: The UE's metrics.
        """
        listed_indices = [
            slice_index
            for slice_index, entry in enumerate(self.entries)
            if ue.rnti in entry.rntis or ue.ue in entry.ue_indices or ue.pci in entry.pcis
        ]
        return listed_indices or [slice_index for slice_index, entry in enumerate(self.entries) if entry.default]

    def reload_if_changed(self) -> None:
        """Take over the UEs of a file that has changed. If it is invalid or names other slices, only warn."""
        file_version = self._get_file_version()
        if file_version == self._file_version:
            return
        self._file_version = file_version
        try:
            entries = self._read_entries()
            if [entry.slice_id for entry in entries] != self.slice_ids:
                raise InputError(f"{self._path}: plmn, sst and sd must not change during a run")
        except InputError as error:
            _logger.warning("%s. The previous slice map stays in use.", error)
            return
        self.entries = entries
        _logger.info("Reloaded %s.", self._path)

    def _get_file_version(self) -> tuple[int, int] | None:
        try:
            status = self._path.stat()
        except OSError:
            return None
        return status.st_mtime_ns, status.st_size

    def _read_entries(self) -> list[SliceEntry]:
        document: Any = read_document(self._path, _MAX_FILE_MB)
        if not isinstance(document, dict):
            raise InputError(f"{self._path}: must hold an entry for each slice, not {document!r:.60}")
        keys_by_name = {
            str(parse_integer(name)) if type(name) is float else name: keys for name, keys in document.items()
        }
        if set(keys_by_name) != set(self._slice_names):
            raise InputError(
                f"{self._path}: must have an entry for each of the scenario's slices, {', '.join(self._slice_names)}, "
                f"but has {', '.join(map(str, keys_by_name))}"
            )
        entries = []
        names_by_id: dict[SliceId, str] = {}
        for name in self._slice_names:
            entry = validate_document(SliceEntry, keys_by_name[name], f"{self._path}: {name}")
            if names_by_id.setdefault(entry.slice_id, name) != name:
                raise InputError(
                    f"{self._path}: {names_by_id[entry.slice_id]} and {name} have the same plmn, sst and sd"
                )
            entries.append(entry)
        return entries
