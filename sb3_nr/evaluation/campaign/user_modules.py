"""Distinguish the user's modules from libraries, and locate their source files without importing them."""

import os
import site
import sys
import sysconfig
from collections.abc import Collection, Iterator
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

import sb3_nr

PACKAGE_DIRECTORY = Path(sb3_nr.__file__).resolve().parent
#: The libraries whose versions a report lists.
REPORTED_LIBRARIES = ("numpy", "numba", "highspy", "torch", "gymnasium", "stable_baselines3", "rl_zoo3")
#: The libraries that sb3-nr's own jobs compute with. Their versions are part of every cache key.
LIBRARIES = (*REPORTED_LIBRARIES, "sb3_contrib", "scipy", "pandas", "llvmlite", "pydantic", "cloudpickle")


@cache
def get_site_directories() -> tuple[str, ...]:
    """Return the real paths of the directories that hold installed packages."""
    directories = [*site.getsitepackages(), site.getusersitepackages()]
    # A cluster's environment modules and layered venvs add more, through PYTHONPATH or a .pth file.
    directories += [entry for entry in sys.path if Path(entry).name in ("site-packages", "dist-packages")]
    return tuple(dict.fromkeys(map(os.path.realpath, directories)))


@cache
def is_installed(path: str | Path) -> bool:
    """Return whether a file belongs to sb3-nr, the standard library or an installed package.

    :param path: Absolute path of the file.
    """
    return os.path.realpath(path).startswith(_get_installed_prefixes())


@cache
def _get_installed_prefixes() -> tuple[str, ...]:
    directories = [str(PACKAGE_DIRECTORY), sysconfig.get_path("stdlib"), *get_site_directories()]
    return tuple(os.path.realpath(directory) + os.sep for directory in directories)


def get_top_level_name(module_name: str) -> str:
    """Return the first component of a module's name.

    :param module_name: Dotted name of the module.
    """
    return module_name.partition(".")[0]


def _is_library(module_name: str) -> bool:
    return get_top_level_name(module_name) in ("sb3_nr", *LIBRARIES)


def is_user_module(module_name: str) -> bool:
    """Return whether a module is outside sb3-nr, `LIBRARIES` and the standard library. It may be installed.

    :param module_name: Dotted name of the module.
    """
    if _is_library(module_name):
        return False
    top_level_name = get_top_level_name(module_name)
    if top_level_name not in sys.stdlib_module_names:
        return True
    path = get_module_file(top_level_name)  # a user's `sched.py` can shadow the standard library's
    return path is not None and not is_installed(path)


def resolve_module_file(module_name: str) -> Path | None:
    """Return the file that a new process would import for a module, or None if there is none.

    This imports nothing and ignores `sys.modules`. The working directory is searched last.

    :param module_name: Dotted name of the module.
    """
    top_level_name, *submodule_names = module_name.split(".")
    spec = _find_top_level_spec(top_level_name)
    for name in submodule_names:
        if spec is None or spec.submodule_search_locations is None:
            return None
        spec = PathFinder.find_spec(name, list(spec.submodule_search_locations))
    if spec is None or not spec.origin or not os.path.isfile(spec.origin):
        return None
    return Path(spec.origin).absolute()


def _find_top_level_spec(name: str) -> ModuleSpec | None:
    for finder in sys.meta_path:
        if spec := finder.find_spec(name, None):
            return spec
    return PathFinder.find_spec(name, [os.getcwd()])


def get_module_file(module_name: str) -> Path | None:
    """Return the file that a module was loaded from, or would be loaded from. Return None if it has no file.

    :param module_name: Dotted name of the module.
    """
    if module_name not in sys.modules:
        return resolve_module_file(module_name)
    file_name = _get_file_name(sys.modules[module_name])
    if file_name is None or not os.path.isfile(file_name):
        return None
    return Path(file_name).absolute()


def _get_file_name(module: ModuleType) -> str | None:
    # Reading `__dict__` avoids the `__getattr__` of lazily loaded modules.
    file_name = getattr(module, "__dict__", {}).get("__file__")
    return file_name if isinstance(file_name, str) else None


def get_import_root(module_name: str, path: Path) -> Path:
    """Return the entry of `sys.path` below which a module lies.

    :param module_name: Dotted name of the module.
    :param path: Its file.
    """
    depth = module_name.count(".")
    if path.name == "__init__.py":
        depth += 1
    return path.parents[min(depth, len(path.parents) - 1)]


def get_loaded_user_modules() -> dict[str, Path]:
    """Return the file of each loaded module that is neither installed nor one of `LIBRARIES`, by module name."""
    files = {}
    for name, module in list(sys.modules.items()):
        file_name = _get_file_name(module)
        if file_name and not is_installed(file_name) and not _is_library(name) and os.path.isfile(file_name):
            files[name] = Path(file_name).absolute()
    return files


def unload_user_modules(import_roots: Collection[Path]) -> None:
    """Remove the user's packages and modules in some directories from `sys.modules`.

    :param import_roots: The directories.
    """
    real_roots = {root.resolve() for root in import_roots}
    top_level_names = {
        get_top_level_name(name)
        for name, path in get_loaded_user_modules().items()
        if get_import_root(name, path).resolve() in real_roots
    }
    # A package goes as a whole, or it would keep its old submodules as attributes.
    for name, module in list(sys.modules.items()):
        if get_top_level_name(name) in top_level_names:
            file_name = _get_file_name(module)
            if file_name is None or file_name.endswith(".py"):  # an extension module cannot be loaded twice
                del sys.modules[name]


def list_python_files(directory: Path) -> Iterator[Path]:
    """Yield the `.py` files of a directory, and recursively those of its importable subdirectories that have any.

    A subdirectory with no `.py` file at its top, such as a venv or a data set, is not searched further.

    :param directory: The directory.
    """
    paths = [path for path in directory.glob("*.py") if os.access(path, os.R_OK) and not is_installed(path)]
    if not paths:
        return
    yield from paths
    for subdirectory in directory.glob("*/"):
        if subdirectory.name.isidentifier() and not subdirectory.is_symlink():
            yield from list_python_files(subdirectory)
