"""Detects torch hooks, which the fast path must not bypass.

torch has no public list of hooks. However, the handle of a registered hook refers to the dict that holds all hooks of
that kind, so registering and removing a no-op hook yields a dict that is empty until the user adds a hook.
"""

import copy
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn
from torch.utils.hooks import RemovableHandle

_MODULE_HOOK_KINDS = ("forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook")
_MODULE_HOOK_DICTS: WeakKeyDictionary[nn.Module, list[Any]] = WeakKeyDictionary()


def get_hook_dicts(*register_functions: Callable[[Any], RemovableHandle]) -> list[Any]:
    """Return the dicts in which torch stores hooks of the given kinds.

    :param register_functions: Functions that register a hook, such as `Tensor.register_hook`
    """
    hook_dicts = []
    for register in register_functions:
        with register(lambda *_: None) as handle:
            hook_dicts.append(handle.hooks_dict_ref())
    return hook_dicts


def get_module_hook_dicts(module: nn.Module) -> list[Any]:
    """Return the dicts of a module's forward and backward hooks.

    :param module: The module to inspect
    """
    hook_dicts = _MODULE_HOOK_DICTS.get(module)
    if hook_dicts is None:
        # A shallow copy shares the dicts, but not the flag with which a full backward hook bars the deprecated kind.
        module_copy = copy.copy(module)
        try:
            hook_dicts = get_hook_dicts(*(getattr(module_copy, f"register_{kind}") for kind in _MODULE_HOOK_KINDS))
        except RuntimeError:  # The module has a deprecated backward hook, so it always counts as hooked.
            hook_dicts = [True]
        _MODULE_HOOK_DICTS[module] = hook_dicts
    return hook_dicts


def is_unmodified(module: nn.Module, *module_types: type) -> bool:
    """Return whether a module has exactly one of the given types, and no hooks, such as those of pruning.

    :param module: The module to inspect
    :param module_types: The accepted types. Their subclasses are not accepted.
    """
    return type(module) in module_types and not any(get_module_hook_dicts(module))
