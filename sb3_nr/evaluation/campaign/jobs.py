"""A campaign's unit of work: how the user defines it (`Job`), and how a worker receives and runs it (`Task`)."""

import hashlib
import io
import json
import pickle
import re
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import cloudpickle

from sb3_nr._utils.errors import InputError
from sb3_nr._utils.files import get_relative_path, name_path_on_full_disk, path_exists
from sb3_nr.evaluation.campaign import cache_key
from sb3_nr.evaluation.campaign.cache_key import ModuleTracker, compute_file_digest
from sb3_nr.evaluation.campaign.user_modules import (
    get_import_root,
    get_module_file,
    get_top_level_name,
    is_installed,
    is_user_module,
)

RESULT_FILE = "result.json"
LOG_FILE = "output.log"
PROGRESS_FILE = ".progress"

_RESULT_FORMAT_VERSION = 2
_MAX_DIRECTORY_PREFIX_LENGTH = 60  # characters of the job's name
_INPUT_DIGEST_LENGTH = 32  # hexadecimal digits in the name of an uploaded file

# A worker imports this module before any of the user's.
_module_tracker = ModuleTracker()


@dataclass(frozen=True)
class Job:
    """A call of `function(directory, **settings)`, which may write files into `directory`.

    :param name: Shown in progress, errors and directory names.
    :param function: Returns a value that JSON can hold.
    :param settings: JSON values, callables, and a `Path` for each input file. A file counts by its content, and the
        function gets a path that is valid on its worker.
    :param modules: Modules that the function imports by name, so that Ray uploads them.
    :param files: Other files that the job reads. A Ray worker finds those below the working directory by the same
        relative path.
    :param inputs_declared: Whether `settings` and `files` name every input other than imported modules. Only then is
        a stored result reused. By default this holds only for a job that runs none of the user's code.
    """

    name: str
    function: Callable[..., Any]
    settings: Mapping[str, Any] = field(default_factory=dict)
    modules: Sequence[str] = ()
    files: Sequence[Path] = ()
    inputs_declared: bool | None = None


class Failure(NamedTuple):
    """The error with which a job ended."""

    message: str
    bad_input: bool = False


def report_progress(directory: Path, fraction: float) -> None:
    """Advance the campaign's progress bar from within a long job.

    :param directory: The job's directory.
    :param fraction: The completed fraction of the job, from 0 to 1.
    """
    (directory / PROGRESS_FILE).write_text(f"{fraction:.4f}")


@dataclass(frozen=True)
class Task:
    """A job that is ready to be sent to a worker."""

    name: str
    key: str  # the cache key
    pickled_call: bytes  # the function and its settings, with each input file as a key of `files`
    files: dict[str, Path]  # input files and source files, by their relative path on a Ray worker
    file_digests: dict[str, str]  # by the same keys
    import_roots: frozenset[Path]  # the directories in which the user's modules are found
    runs_user_code: bool
    is_reusable: bool  # whether a stored result may replace a run

    @property
    def directory_name(self) -> str:
        """The name of the directory that holds the job's output."""
        prefix = re.sub(r"[^A-Za-z0-9]+", "-", self.name).strip("-")[-_MAX_DIRECTORY_PREFIX_LENGTH:]
        return f"{prefix}-{self.key}".lstrip("-")

    def run(self, directory: Path, files: Mapping[str, Path]) -> Failure | None:
        """Run the job in a worker, and write its result and log.

        :param directory: The job's output directory.
        :param files: Where this worker finds each entry of `self.files`.
        :return: The error, or None on success.
        """
        with (
            name_path_on_full_disk(directory),
            (directory / LOG_FILE).open("w", buffering=1, encoding="utf-8") as log,
            redirect_stdout(log),
            redirect_stderr(log),
        ):
            try:
                with name_path_on_full_disk(directory):
                    document = self._compute_result(directory, files)
                    (directory / RESULT_FILE).write_text(json.dumps(document, default=_convert_array), encoding="utf-8")
            except (Exception, SystemExit) as error:
                traceback.print_exc()
                if isinstance(error, InputError):
                    return Failure(str(error), bad_input=True)
                return Failure(f"{type(error).__name__}: {error}")
            finally:
                (directory / PROGRESS_FILE).unlink(missing_ok=True)
        return None

    def _compute_result(self, directory: Path, files: Mapping[str, Path]) -> dict[str, Any]:
        module_digests = {}
        try:
            function, settings = pickle.loads(self.pickled_call)
            value = function(directory, **_map_paths(settings, lambda name: files[name.as_posix()]))
        finally:
            if self.runs_user_code:  # on Ray, the user's modules are in the working directory
                module_digests = _module_tracker.end_job([*self.import_roots, Path.cwd()])
        for name, digest in self.file_digests.items():
            if compute_file_digest(files[name]) != digest:
                raise InputError(f"{files[name]} changed while the campaign ran")
        return {
            "format_version": _RESULT_FORMAT_VERSION,
            "name": self.name,
            "module_digests": module_digests,
            "value": value,
        }


class TaskFactory:
    """Turns the jobs of one campaign run into tasks, and computes the digests that they share once."""

    def __init__(self) -> None:
        self._code_digest = cache_key.compute_code_digest()

    @cached_property
    def _installed_packages_digest(self) -> str:
        return cache_key.compute_installed_packages_digest()

    def create_task(self, job: Job) -> Task:
        """Collect a job's files and modules, and compute its cache key.

        :param job: The job.
        """
        files = {_get_relative_upload_name(path): path.absolute() for path in job.files}

        def register_file(path: Path) -> Path:
            name = _get_digest_upload_name(path)
            files[name] = path.absolute()
            return Path(name)

        call = (job.function, _map_paths(job.settings, register_file))
        serializer = _CallSerializer()
        serialized_call = serializer.serialize(call)
        user_modules = {name for name in (*job.modules, *serializer.module_names) if is_user_module(name)}
        runs_user_code = bool(user_modules) or serializer.has_user_callable or job.inputs_declared is not None

        import_roots = set()
        installed_module_digests = {}
        for name in user_modules:
            path = get_module_file(name)
            if path is None:
                continue
            if is_installed(path):  # every worker has its own copy
                installed_module_digests[name] = compute_file_digest(path)
            else:
                root = get_import_root(name, path)
                import_roots.add(root)
                files[path.relative_to(root).as_posix()] = path
        file_digests = {name: compute_file_digest(path) for name, path in files.items()}

        code_digests = [self._code_digest]
        if runs_user_code:
            code_digests.append(self._installed_packages_digest)
        return Task(
            name=job.name,
            key=cache_key.compute_cache_key(serialized_call, file_digests | installed_module_digests, code_digests),
            pickled_call=cloudpickle.dumps(call),
            files=files,
            file_digests=file_digests,
            import_roots=frozenset(import_roots),
            runs_user_code=runs_user_code,
            is_reusable=not runs_user_code if job.inputs_declared is None else job.inputs_declared,
        )


class _CallSerializer:
    """Serializes a job's call for the cache key, and records whose code it contains."""

    def __init__(self) -> None:
        self.module_names: set[str] = set()
        self.has_user_callable = False

    def serialize(self, call: Any) -> str:
        """Return `call` as JSON, with each other object replaced by the digest of its pickle."""
        return json.dumps(call, default=self._serialize_object)

    def _serialize_object(self, value: Any) -> str:
        if isinstance(value, Path):
            return value.as_posix()
        # A library's callable counts as the user's too, since it can wrap anything, as `functools.partial` does.
        if callable(value) and get_top_level_name(_get_module_name(value)) != "sb3_nr":
            self.has_user_callable = True
            self.module_names.add(_get_module_name(value))
        stream = io.BytesIO()
        _RecordingPickler(stream, self.module_names).dump(value)
        return hashlib.sha256(stream.getvalue()).hexdigest()


class _RecordingPickler(cloudpickle.Pickler):
    """Adds the module of each function, class and module that it pickles to `module_names`."""

    def __init__(self, stream: io.BytesIO, module_names: set[str]) -> None:
        super().__init__(stream)
        self._module_names = module_names

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, FunctionType | type):
            self._module_names.add(_get_module_name(value))
        elif isinstance(value, ModuleType):
            self._module_names.add(value.__name__)
        return super().reducer_override(value)


def _get_module_name(value: Any) -> str:
    return getattr(value, "__module__", None) or "__main__"


def _map_paths(value: Any, convert: Callable[[Path], Any]) -> Any:
    """Return a copy of nested settings in which `convert` has replaced each `Path`."""
    if isinstance(value, Path):
        return convert(value)
    if isinstance(value, Mapping):
        return {key: _map_paths(item, convert) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_map_paths(item, convert) for item in value)
    return value


def _get_digest_upload_name(path: Path) -> str:
    if not (path_exists(path) and path.is_file()):
        raise InputError(f"{path}: no such file")
    return f"inputs/{compute_file_digest(path)[:_INPUT_DIGEST_LENGTH]}/{path.name}"


def _get_relative_upload_name(path: Path) -> str:
    """Return the path relative to the working directory, or a name from its digest if the file is outside it."""
    relative = get_relative_path(path)
    if ".." in relative.parts or relative.is_absolute():
        return _get_digest_upload_name(path)
    return relative.as_posix()


def _convert_array(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"a job must return a value that JSON can hold, not a {type(value).__name__}")
