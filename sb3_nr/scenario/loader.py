"""Load and validate a scenario from a file, a mapping or the name of a shipped scenario."""

import os
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from sb3_nr._utils.documents import read_document, validate_document
from sb3_nr._utils.errors import InputError
from sb3_nr._utils.files import path_exists
from sb3_nr.scenario.schema import Scenario

ScenarioSpec = Scenario | Mapping[str, Any] | str | os.PathLike[str]

_SHIPPED_DIRECTORY = Path(__file__).parent / "shipped"
_MAX_FILE_MB = 1
_FORMAT_VERSION = 1


@cache
def list_shipped_scenarios() -> tuple[str, ...]:
    """Return the sorted names of the scenarios that are shipped with the package."""
    return tuple(sorted(path.stem for path in _SHIPPED_DIRECTORY.glob("*.yml")))


def read_shipped_scenario(name: str) -> str:
    """Return the YAML text of a shipped scenario, with its comments.

    :param name: One of `list_shipped_scenarios()`.
    """
    if name not in list_shipped_scenarios():
        raise InputError(f"{name}: no such shipped scenario; shipped: {', '.join(list_shipped_scenarios())}")
    return (_SHIPPED_DIRECTORY / f"{name}.yml").read_text(encoding="utf-8")


def load_scenario(spec: ScenarioSpec) -> Scenario:
    """Load and validate a scenario. Invalid input raises `InputError`.

    :param spec: The path of a YAML or JSON file, a mapping of scenario keys, the name of a shipped scenario, or a
        `Scenario`, which is returned unchanged. A file takes precedence over a shipped scenario of the same name.
    """
    if isinstance(spec, Scenario):
        return spec
    if isinstance(spec, Mapping):
        return _parse_document(spec, "scenario", Path())
    if not isinstance(spec, str | os.PathLike):
        raise InputError(f"a scenario is a path, a mapping or a shipped name, not {spec!r:.60}")
    path = Path(os.path.expanduser(spec))
    if spec in list_shipped_scenarios() and not path.is_file():
        return _load_shipped_scenario(str(spec))
    if not path_exists(path):
        raise InputError(f"{spec}: no such file or shipped scenario; shipped: {', '.join(list_shipped_scenarios())}")
    return _parse_document(read_document(path, _MAX_FILE_MB), path, path.parent)


def load_slicing_scenario(spec: ScenarioSpec) -> Scenario:
    """Load a scenario that must have `window_ms`.

    :param spec: Anything that `load_scenario` accepts.
    """
    scenario = load_scenario(spec)
    if scenario.window_ms is None:
        source = spec if isinstance(spec, str | os.PathLike) else "scenario"
        raise InputError(f"{source}: window_ms: is required here; a scenario without it runs with `simulate`")
    return scenario


@cache
def _load_shipped_scenario(name: str) -> Scenario:
    document = read_document(_SHIPPED_DIRECTORY / f"{name}.yml", _MAX_FILE_MB)
    return _parse_document(document, name, _SHIPPED_DIRECTORY)


def _parse_document(document: Any, source: object, base_directory: Path) -> Scenario:
    """Validate a document. Error messages start with `source`, and trace paths are relative to `base_directory`."""
    if not isinstance(document, Mapping):
        raise InputError(f"{source}: must hold keys such as `bandwidth_mhz: 20` and `ues:`, not {document!r:.60}")
    fields = dict(document)
    version = fields.pop("format_version", _FORMAT_VERSION)
    if version != _FORMAT_VERSION:
        raise InputError(f"{source}: format_version: this sb3-nr reads version {_FORMAT_VERSION}, not {version!r:.60}")
    return validate_document(Scenario, fields, source, base_directory)
