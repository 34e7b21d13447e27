"""Digests of what a job's result depends on: its call, its files, sb3-nr, the libraries and the user's modules.

A stored result is reused only if all three of these hold:

1. The cache key is equal. It covers what is known before the job runs.
2. All inputs are declared (`Task.is_reusable`). The user's code can open any file, so only the user can assert this.
3. The user's modules that the worker had loaded by the end of the job are unchanged (`ModuleTracker`).
"""

import hashlib
import importlib.metadata
import json
import os
import platform
import subprocess
import time
from collections.abc import Collection, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import sb3_nr
from sb3_nr.evaluation.campaign.user_modules import (
    LIBRARIES,
    PACKAGE_DIRECTORY,
    REPORTED_LIBRARIES,
    get_loaded_user_modules,
    get_module_file,
    get_site_directories,
    is_installed,
    unload_user_modules,
)

_SOURCE_SUFFIXES = (".py", ".yml", ".zip", ".csv")
_SOURCE_DIGEST_LENGTH = 16  # hexadecimal digits
_CACHE_KEY_LENGTH = 20  # hexadecimal digits


def compute_file_digest(path: Path) -> str:
    """Return the SHA-256 of a file's content. The file is read again only if its size or timestamps change.

    :param path: Path of the file.
    """
    status = path.stat()
    return _hash_file(path.absolute(), status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@cache
def _hash_file(path: Path, *file_version: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _hash_json(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def _compute_source_file_digests(directory: Path, prefix: str = "") -> dict[str, str]:
    """Return the digest of each source file below `directory`, by `prefix` and its relative path."""
    return {
        prefix + path.relative_to(directory).as_posix(): compute_file_digest(path)
        for path in directory.rglob("*", recurse_symlinks=True)
        if path.suffix in _SOURCE_SUFFIXES and path.is_file()
    }


def compute_source_digest() -> str:
    """Return a digest of sb3-nr's code, scenarios, models and zoo configs, equal in a checkout and once installed."""
    digests = _compute_source_file_digests(PACKAGE_DIRECTORY)
    if not (PACKAGE_DIRECTORY / "zoo_configs").is_dir():  # a checkout has them beside the package
        digests |= _compute_source_file_digests(PACKAGE_DIRECTORY.parent / "zoo_configs", "zoo_configs/")
    # The start-up hook is installed as a top-level package of its own.
    digests = {name: digest for name, digest in digests.items() if not name.startswith("zoo/hook/")}
    return _hash_json(digests)[:_SOURCE_DIGEST_LENGTH]


@cache
def _get_library_version(name: str) -> str:
    return importlib.metadata.version(name)


def _get_versions(libraries: Collection[str]) -> dict[str, str]:
    return {
        "sb3_nr": sb3_nr.__version__,
        "source_digest": compute_source_digest(),
        "python": platform.python_version(),
        **{name: _get_library_version(name) for name in libraries},
    }


def get_revision() -> dict[str, str | None]:
    """Return what a report states about the code: the git commit of a checkout, the source digest and versions."""
    return {"commit": _describe_git_commit(), **_get_versions(REPORTED_LIBRARIES)}


def _describe_git_commit() -> str | None:
    checkout = PACKAGE_DIRECTORY.parent
    if not (checkout / ".git").exists():
        return None
    command = ["git", "--no-optional-locks", "describe", "--always", "--dirty"]
    try:
        return subprocess.run(command, cwd=checkout, capture_output=True, text=True).stdout.strip() or None
    except OSError:  # git is not installed
        return None


def compute_code_digest() -> str:
    """Return a digest of the code that every job depends on: sb3-nr, Python, `LIBRARIES` and `PYTHONPATH`."""
    # A library that runs from a checkout, as the zoo often does, changes without a new version number.
    checkouts = {}
    for name in LIBRARIES:
        path = get_module_file(name)
        if path is not None and not is_installed(path):
            checkouts[name] = _compute_source_file_digests(path.parent)
    return _hash_json([_get_versions(LIBRARIES), checkouts, os.environ.get("PYTHONPATH", "")])


def compute_installed_packages_digest() -> str:
    """Return a digest of all installed packages, any of which the user's code may import."""
    digests = {}
    for directory in get_site_directories():
        for metadata in Path(directory).glob("*.*-info"):
            record = metadata / "RECORD"  # lists a hash of each installed file
            digests[str(metadata)] = compute_file_digest(record) if record.is_file() else None
    return _hash_json(digests)


def compute_cache_key(serialized_call: str, file_digests: Mapping[str, str], code_digests: Collection[str]) -> str:
    """Return the key under which a job's result is stored.

    :param serialized_call: The job's function and settings as text.
    :param file_digests: Digest of each input file and of each module that the job refers to, by name.
    :param code_digests: Digests of the code that the job runs on.
    """
    return _hash_json([serialized_call, file_digests, list(code_digests)])[:_CACHE_KEY_LENGTH]


class ModuleTracker:
    """Records the user's modules that the jobs of one worker process load, however they import them."""

    def __init__(self) -> None:
        self._start_time_ns = time.time_ns()
        self._retained_digests: dict[str, str | None] = {}

    def end_job(self, import_roots: Collection[Path]) -> dict[str, str | None]:
        """Unload the user's modules, so that their state cannot affect the next job, and return their digests.

        :param import_roots: The directories whose modules are unloaded. Others stay, since a package from elsewhere
            may not support a second import.
        :return: The digest of each module's file, by module name. It is None, which matches no file, if the file was
            written after the worker started and so may differ from the code that ran.
        """
        digests = dict(self._retained_digests)
        for name, path in get_loaded_user_modules().items():
            is_modified = path.stat().st_ctime_ns >= self._start_time_ns
            digests[name] = None if is_modified else compute_file_digest(path)
        unload_user_modules(import_roots)
        if get_loaded_user_modules():  # these may refer to the unloaded ones, which later jobs then use unseen
            self._retained_digests = digests
        return digests
