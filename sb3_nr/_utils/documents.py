"""Reads users' YAML and JSON files into validated models, with errors that name the file and the field."""

import json
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from pydantic import BaseModel, ValidationError

from sb3_nr._utils.errors import InputError

_MAX_DEPTH = 32
_MAX_VALUES = 1_000_000  # after aliases are expanded
_MAX_EXACT_INTEGER = 2**53  # in a float
_TEXT_KEYS = ("name", "plmn")  # their values are whatever was typed, also `00101` or `no`


class _StrictLoader(yaml.CSafeLoader):
    """Rejects duplicate keys, and reads numbers as decimals. YAML 1.1 makes `2e-1` text, `016` 14 and `1:30` 90."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, pattern) for tag, pattern in resolvers if not tag.endswith((":int", ":float", ":timestamp"))]
        for first, resolvers in yaml.CSafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping = super().construct_mapping(node, deep)
        for text_key in _TEXT_KEYS:
            values = [value for key, value in node.value if key.value == text_key]
            if values and isinstance(values[-1], yaml.ScalarNode) and mapping[text_key] is not None:
                mapping[text_key] = values[-1].value
        return mapping

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        # Once per node: afterwards it also holds the keys that `<<` merged in, which its own may override.
        if not getattr(node, "flattened", False):
            seen = set()
            for key, _ in node.value:
                if str(key.value) in seen:
                    raise ValueError(f"{key.value}: the key is repeated on line {key.start_mark.line + 1}")
                seen.add(str(key.value))
            super().flatten_mapping(node)
            vars(node)["flattened"] = True


_StrictLoader.add_implicit_resolver(
    "!number", re.compile(r"[-+]?(\d+(_\d+)*\.?\d*|\.\d+)([eE][-+]?\d+)?$"), "-+.0123456789"
)
_StrictLoader.add_constructor("!number", lambda _, node: float(node.value))


def _check_yaml_size(data: bytes) -> None:
    """Deep nesting would overflow libyaml's stack, and aliases can make a small file stand for billions of values."""
    value_count = 0
    open_collections = []
    value_count_by_anchor = {}
    for event in yaml.parse(data, _StrictLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, value_count))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, count_before = open_collections.pop()
            value_count_by_anchor[anchor] = value_count - count_before
        elif isinstance(event, yaml.AliasEvent):
            if any(event.anchor == anchor for anchor, _ in open_collections):
                raise ValueError(f"the alias *{event.anchor} contains itself")
            value_count += value_count_by_anchor.get(event.anchor, 0)
        value_count += 1
        if len(open_collections) > _MAX_DEPTH or value_count > _MAX_VALUES:
            raise ValueError(f"it has more than {_MAX_DEPTH} levels or {_MAX_VALUES:,} values")


def _build_unique_mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        duplicate_key, _ = Counter(key for key, _ in pairs).most_common(1)[0]
        raise ValueError(f"{duplicate_key}: the key is repeated")
    return mapping


def read_document(path: Path, max_mb: int, as_json: bool = False) -> Any:
    """Parse a `.json` file as JSON and any other as YAML. Both parsers take UTF-8 and UTF-16, and run no code.

    :param path: The file.
    :param max_mb: The largest file size that is accepted, in megabytes.
    :param as_json: Parse it as JSON whatever its suffix.
    """
    try:
        with path.open("rb") as file:
            data = file.read(max_mb * 10**6 + 1)
        if len(data) > max_mb * 10**6:
            raise ValueError(f"the file is larger than the limit of {max_mb} MB")
        if as_json or path.suffix.lower() == ".json":
            return json.loads(data, object_pairs_hook=_build_unique_mapping)
        _check_yaml_size(data)
        return yaml.load(data, _StrictLoader)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except (yaml.reader.ReaderError, UnicodeDecodeError) as error:
        raise InputError(f"{path}: not UTF-8 or UTF-16 text ({error.reason}); save it as UTF-8") from error
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        hint = ""
        if re.search(rb"(?m)^ *\t", data):
            hint += "; indent with spaces, not tabs"
        if "\N{NO-BREAK SPACE}".encode() in data:
            hint += "; replace its no-break spaces with plain ones"
        raise InputError(f"{path}: line {line}: not valid YAML: {error.problem}{hint}") from error
    except json.JSONDecodeError as error:
        raise InputError(f"{path}: line {error.lineno}: not valid JSON: {error.msg}") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: {error}") from error
    except (LookupError, AttributeError, TypeError) as error:  # what PyYAML's constructors raise
        raise InputError(f"{path}: not valid YAML: a value does not suit its !tag") from error


def _normalize_value(value: Any) -> Any:
    """Convert tuples to lists, NumPy values to Python's, and whole floats to integers, for strict validation."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: _normalize_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [_normalize_value(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < _MAX_EXACT_INTEGER else value


def _find_model(schema: Any, location: tuple[int | str, ...]) -> Any:
    """Return the model class that a validation error's location points into."""
    while not (isinstance(schema, type) and issubclass(schema, BaseModel)):
        schema = schema.__args__[0]  # list[Model] or Model | None
    names = [part for part in location if isinstance(part, str)]
    return _find_model(schema.model_fields[names[0]].annotation, tuple(names[1:])) if names else schema


def _format_error(model: type[BaseModel], error: Any) -> str:
    field = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in error["loc"]).lstrip(".")
    if error["type"] == "extra_forbidden":
        return f"{field}: unknown key; allowed: {', '.join(_find_model(model, error['loc'][:-1]).model_fields)}"
    if error["type"] == "value_error":
        problem = str(error["ctx"]["error"])
    elif error["type"] == "missing":
        problem = "is required"
    elif error["type"] in ("too_long", "too_short"):
        problem = error["msg"].replace(" after validation", "")
    else:
        expected = "should be a mapping of keys to values" if error["type"] == "model_type" else error["msg"]
        problem = f"{expected.removeprefix('Input ')}, not {error['input']!r:.60}"
    return f"{field}: {problem}" if field else problem


def validate_document[Model: BaseModel](
    model: type[Model], document: Any, source: object, directory: Path = Path()
) -> Model:
    """Validate a document, and raise an InputError that names the source and the field if it is invalid.

    :param model: The pydantic model to build.
    :param document: The parsed file, or a user's mapping.
    :param source: What the error message starts with, such as the file's path.
    :param directory: The directory to which paths in the document are relative.
    """
    try:
        return model.model_validate(_normalize_value(document), context={"directory": directory})
    except ValidationError as error:
        # A misspelt key also shows as a missing one; the misspelling is the cause.
        cause = min(error.errors(include_url=False), key=lambda entry: entry["type"] != "extra_forbidden")
        raise InputError(f"{source}: {_format_error(model, cause)}") from None
    except RecursionError:
        raise InputError(f"{source}: it is nested too deeply") from None
