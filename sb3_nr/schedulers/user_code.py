"""Finds a user's saved model or callable, and separates errors in that code from invalid input."""

import annotationlib
import functools
import inspect
import os
import pkgutil
import re
import sys
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from sb3_nr._utils.errors import InputError
from sb3_nr._utils.files import path_exists
from sb3_nr._utils.removed import check_scheduler_not_removed

SchedulerSpec = str | os.PathLike[str] | Callable[..., Any]
"""A built-in name, the path of a saved model, `module:callable`, or a callable."""


class SchedulerError(RuntimeError):
    """An error in a user's code. The commands print its traceback, unlike that of an `InputError`."""


def get_display_name(spec: SchedulerSpec) -> str:
    """Return the name under which results list a scheduler or another callable.

    :param spec: A name, a path or a callable.
    """
    if callable(spec):
        return getattr(spec, "__name__", type(spec).__name__)
    return os.fspath(spec)


def find_model_or_callable(spec: SchedulerSpec, builtin_names: Collection[str]) -> Path | Callable[..., Any]:
    """Return the path of an existing saved model, or a user's callable.

    :param spec: A path, `module:callable` or a callable.
    :param builtin_names: The built-in schedulers, which the error message lists.
    """
    if callable(spec):
        return spec
    if not isinstance(spec, str | os.PathLike):
        raise InputError(
            f"scheduler: must be a name, a path or a callable, not a {type(spec).__name__}; save a model first"
        )
    text = os.fspath(spec)
    for path in (Path(text), Path(f"{text}.zip")):  # SB3 lets users omit the suffix
        if path_exists(path) and path.is_file():
            return path
    if is_import_path(text):
        return import_callable(text)
    check_scheduler_not_removed(text)
    raise InputError(
        f"scheduler {text!r} is not a file, and this scenario has no built-in scheduler of that name; "
        f"give one of {', '.join(builtin_names)}, a saved model's path, or module:callable"
    )


def is_import_path(text: str) -> bool:
    """Return whether a string has the form `module:callable`.

    :param text: The string.
    """
    return bool(re.fullmatch(r"\w+(\.\w+)*:\w+(\.\w+)*", text)) and not text.endswith(".zip")


def import_callable(import_path: str, role: str = "scheduler") -> Callable[..., Any]:
    """Import a callable, also from a module in the working directory.

    :param import_path: A string of the form `module:callable`.
    :param role: What error messages call the callable.
    """
    # A console script, unlike `python -m`, does not have the working directory on its path.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    module_name = import_path.partition(":")[0]
    try:
        pkgutil.resolve_name(f"{module_name}:")
    except Exception as error:
        is_missing = isinstance(error, ModuleNotFoundError) and f"{module_name}.".startswith(f"{error.name}.")
        is_invalid_name = module_name[0].isdigit()
        error_type = InputError if is_missing or is_invalid_name else SchedulerError
        raise error_type(f"{role} {import_path!r} cannot be imported: {error}") from error
    try:
        imported = pkgutil.resolve_name(import_path)
    except (AttributeError, ValueError) as error:
        raise InputError(f"{role} {import_path!r} cannot be imported: {error}") from error
    if not callable(imported):
        raise InputError(f"{role} {import_path!r} is a {type(imported).__name__}, not a callable")
    return imported


def get_signature(function: Callable[..., Any]) -> inspect.Signature:
    """Return a signature with its annotations as strings, since they may name what only a type checker imports.

    :param function: Any callable.
    """
    return inspect.signature(function, annotation_format=annotationlib.Format.STRING)


def check_signature(function: Callable[..., Any], usage: str) -> None:
    """Raise an `InputError` unless a function takes one argument, or a class can be instantiated without any.

    :param function: A user's function or class.
    :param usage: Describes the expected function in the error message.
    """
    try:
        if isinstance(function, type):
            usage = "is a class, which each run instantiates without arguments: give them defaults, or pass an instance"
            get_signature(function).bind()
        else:
            get_signature(function).bind(None)
    except TypeError as error:
        raise InputError(f"scheduler {get_display_name(function)} {usage} ({error})") from None
    except ValueError:  # a compiled function may have no signature
        pass


def instantiate_for_run(function: Callable[..., Any]) -> Callable[[Any], Any]:
    """Return the callable for one run. A class gets a new instance, so that no state leaks between runs.

    :param function: A user's function or class.
    """

    def call_user_code(callee: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return callee(*arguments)
        except OSError as error:  # a command would report it as an error in one of the command's files
            raise SchedulerError(f"scheduler {get_display_name(function)} failed: {error}") from error

    instance = call_user_code(function) if isinstance(function, type) else function
    if not callable(instance):
        raise InputError(f"scheduler {get_display_name(function)} is a class, and needs a `__call__` method")
    return functools.partial(call_user_code, instance)
