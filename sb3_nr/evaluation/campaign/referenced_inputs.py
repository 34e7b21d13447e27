"""Find the inputs that the zoo's arguments, a zoo config or a saved model refer to by name.

The search errs on the safe side: each string that names an existing file or module counts as an input.
"""

import base64
import json
import os
import pickletools
import re
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import yaml

from sb3_nr.evaluation.campaign.cache_key import compute_file_digest
from sb3_nr.evaluation.campaign.user_modules import is_user_module, resolve_module_file

_QUOTED_STRING = re.compile(r"""(['"])(.*?)\1""")
_DOTTED_NAME = re.compile(r"[^\W\d]\w*([.:][^\W\d]\w*)+")  # `module.Class` or `module:callable`
_PYTHON_TAG = re.compile(r"python/[\w/]+:([\w.]+)")  # as in `!!python/name:module.Class`
# The zoo passes strings to `eval`. These can compute a file's name or read from elsewhere: a call other than a
# conversion, an operation on a string, a subscript and a URL.
_DYNAMIC_EXPRESSION = re.compile(r"""\b(?!(dict|int|float)\()\w+\(|['"]\s*[+%]|\+\s*['"]|\bf['"]|\w\[|://""")
_MAX_DOCUMENT_BYTES = 10**6  # the limit on a scenario file
_DATA_SUFFIXES = (".csv", ".pkl")  # such files name no others


@dataclass
class ReferencedInputs:
    """Collects inputs for a `Job`."""

    files: set[Path] = field(default_factory=set)  # absolute paths
    modules: set[str] = field(default_factory=set)  # names of the user's modules
    is_complete: bool = True  # False if code was found that may read further inputs

    @property
    def has_user_code(self) -> bool:
        """Whether a job with these inputs runs code that may read undeclared files."""
        return bool(self.modules) or not self.is_complete

    def add_zoo_value(self, text: str, directory: Path = Path()) -> None:
        """Add what a command-line argument of the zoo, or a string in its config, refers to.

        :param text: The argument or string.
        :param directory: Searched for a relative path, besides the working directory.
        """
        if self._add_files_named(text, directory):
            return
        if _DYNAMIC_EXPRESSION.search(text):
            self.is_complete = False
        if _DOTTED_NAME.fullmatch(text):
            self.add_module(text.partition(":")[0])
        for _, quoted_text in _QUOTED_STRING.findall(text):
            self.add_zoo_value(quoted_text, directory)

    def add_module(self, dotted_name: str) -> None:
        """Add the user's module with which a name starts, if there is one.

        :param dotted_name: Name of a module, or of an object in it.
        """
        module_name = dotted_name
        while module_name and resolve_module_file(module_name) is None:
            module_name = module_name.rpartition(".")[0]
        if module_name and is_user_module(module_name):
            self.modules.add(module_name)

    def add_zoo_config(self, path: Path) -> None:
        """Add a zoo config or a run's `args.yml`, and what it refers to.

        :param path: Path of the file. Nothing is added if it does not exist.
        """
        path = Path(os.path.abspath(path))
        if not os.path.isfile(path):
            return
        self.add_file(path)
        for text in _read_strings(path, compute_file_digest(path)):
            self.add_zoo_value(text, path.parent)

    def add_file(self, path: Path) -> None:
        """Add a file, and what it refers to: a scenario's traces, or a model's zoo run and classes.

        :param path: Path of an existing file.
        """
        path = Path(os.path.abspath(path))
        if path in self.files:
            return
        self.files.add(path)
        if path.suffix == ".py":
            self.is_complete = False
        elif zipfile.is_zipfile(path):
            self._add_model_inputs(path)
        elif path.suffix not in _DATA_SUFFIXES and path.stat().st_size <= _MAX_DOCUMENT_BYTES:
            for text in _read_strings(path, compute_file_digest(path)):
                self._add_files_named(text, path.parent)

    def _add_files_named(self, text: str, directory: Path) -> bool:
        """Add each file that `text` can name, and return whether there is one."""
        name = os.path.expanduser(text)
        candidates = [base / (name + suffix) for base in (directory, Path()) for suffix in ("", ".zip")]
        paths = [path for path in candidates if os.path.isfile(path) and os.access(path, os.R_OK)]
        for path in paths:
            self.add_file(path)
        return bool(paths)

    def _add_model_inputs(self, model_path: Path) -> None:
        for module_name in _read_pickled_module_names(model_path, compute_file_digest(model_path)):
            if module_name.startswith("cloudpickle"):  # rebuilds a function or class whose code is in the file
                self.is_complete = False
            elif is_user_module(module_name):
                self.modules.add(module_name)
        for arguments_path in model_path.parent.glob("*/args.yml"):
            if arguments_path not in self.files:
                self.add_zoo_config(arguments_path)
                self.add_zoo_config(arguments_path.with_name("config.yml"))
                self._add_files_named(str(arguments_path.with_name("vecnormalize.pkl")), Path())


@cache
def _read_strings(path: Path, digest: str) -> list[str]:
    """Return the scalars of a YAML or JSON file, and the names in its Python tags. `digest` only keys the cache."""
    strings = []
    try:
        content = path.read_bytes()
        if path.suffix.lower() == ".json":  # YAML refuses some valid JSON, such as indentation with tabs
            content = json.dumps(json.loads(content), ensure_ascii=False).encode()
        for event in _parse_yaml(content):
            strings += _PYTHON_TAG.findall(getattr(event, "tag", None) or "")
            if isinstance(event, yaml.ScalarEvent):
                strings.append(event.value)
    except yaml.YAMLError, ValueError, RecursionError:
        return []  # not a document, or the job reports the error
    return list(dict.fromkeys(strings))


def _parse_yaml(content: bytes) -> list[yaml.Event]:
    """Parse with libyaml, as for a scenario, or else in Python, as the zoo does. Their grammars differ, as on tabs."""
    try:
        return list(yaml.parse(content, yaml.CSafeLoader))
    except yaml.YAMLError:
        return list(yaml.parse(content, yaml.SafeLoader))


@cache
def _read_pickled_module_names(path: Path, digest: str) -> set[str]:
    """Return the modules that loading an SB3 zip imports, without loading it. `digest` only keys the cache."""
    module_names: set[str] = set()
    try:
        with zipfile.ZipFile(path) as archive:
            attributes = json.loads(archive.read("data"))
        for value in attributes.values():
            if isinstance(value, dict) and ":serialized:" in value:
                module_names.update(_scan_pickle(base64.b64decode(value[":serialized:"])))
    except zipfile.BadZipFile, LookupError, ValueError, AttributeError:
        pass  # not a model, or the job reports the error
    return module_names


def _scan_pickle(content: bytes) -> Iterator[str]:
    """Yield the module of each global in a pickle of protocol 4 or later."""
    pushed: list[object] = []  # each opcode's argument; STACK_GLOBAL follows the module's name and the global's
    memo: list[object] = []
    for opcode, argument, _ in pickletools.genops(content):
        if opcode.name == "MEMOIZE":
            memo.append(pushed[-1])
        elif opcode.name in ("BINGET", "LONG_BINGET") and isinstance(argument, int):
            pushed.append(memo[argument])
        elif opcode.name == "STACK_GLOBAL":
            yield str(pushed[-2])
            pushed.append(None)
        elif opcode.name != "FRAME":
            pushed.append(argument)
