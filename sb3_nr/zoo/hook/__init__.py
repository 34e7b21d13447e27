"""An import hook that registers sb3_nr with rl_zoo3 when the zoo is imported.

The zoo has no plugin interface, so a startup file calls `install` in every Python process. This module is installed
as `_sb3_nr_hook`, imports only `sys`, and does nothing until the zoo is imported.
"""

import sys

TYPE_CHECKING = False  # importing `typing` would slow the startup of every Python process
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType

# For each module of the zoo, the function of `sb3_nr.zoo` that is called with it after its import.
POST_IMPORT_HOOKS = {"rl_zoo3": "add_algorithms", "rl_zoo3.exp_manager": "extend_experiment_manager"}


class ZooFinder:
    """A meta path finder that delegates to the other finders, and adds a post-import hook to the zoo's loaders."""

    @classmethod
    def find_spec(
        cls, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        """Return the spec of a module in `POST_IMPORT_HOOKS`, and None for any other module.

        :param name: The module's full name.
        :param path: The `__path__` of its parent package.
        :param target: The existing module, on a reload.
        """
        if name not in POST_IMPORT_HOOKS:
            return None
        for finder in sys.meta_path:
            if finder is cls or not hasattr(finder, "find_spec"):
                continue
            spec = finder.find_spec(name, path, target)
            if spec is not None:
                _add_post_import_hook(spec)
                return spec
        return None


def _add_post_import_hook(spec: ModuleSpec) -> None:
    if spec.loader is None:  # a namespace package: a directory that only has the zoo's name
        return
    original_exec_module = spec.loader.exec_module

    def exec_module(module: ModuleType) -> None:
        original_exec_module(module)
        if module.__name__ != spec.name:  # some loaders serve several modules
            return
        try:
            from sb3_nr import zoo

            getattr(zoo, POST_IMPORT_HOOKS[spec.name])(module)
        except Exception as error:  # an error in sb3_nr must not stop zoo runs that do not use it
            import warnings

            warnings.warn(f"sb3_nr could not register with {spec.name}: {error!r}", stacklevel=2)

    spec.loader.exec_module = exec_module  # type: ignore[method-assign]


def install() -> None:
    """Add the finder to `sys.meta_path`. Idempotent. The installed startup files name this function."""
    if ZooFinder not in sys.meta_path:
        sys.meta_path.insert(0, ZooFinder)
