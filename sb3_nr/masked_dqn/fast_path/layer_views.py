"""NumPy views of a module's parameters, through which kernels replace the module and autograd."""

from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch as th
from torch import nn

from sb3_nr.masked_dqn.fast_path.hooks import get_hook_dicts, get_module_hook_dicts

# By network and attribute name. They are stored outside the networks, because a copy must not inherit them.
_VIEWS: WeakKeyDictionary[nn.Module, dict[str, Any]] = WeakKeyDictionary()


class LayerViews:
    """The base class of a compiled equivalent of a module. It shares the module's memory, so it sees in-place updates.

    :param module: A module for which `supports_module` is true
    :param parent_modules: The modules that would call `module`, whose hooks would be bypassed too
    """

    def __init__(self, module: Any, parent_modules: list[nn.Module]) -> None:
        self._modules = self._list_modules(module)
        self._parameters = self._list_parameters(self._modules)
        self._data_pointers = [parameter.data_ptr() for parameter in self._parameters]
        self._hook_dicts = []
        for hooked_module in (*parent_modules, *self._modules):
            self._hook_dicts += get_module_hook_dicts(hooked_module)
        for parameter in self._parameters:
            self._hook_dicts += get_hook_dicts(parameter.register_hook, parameter.register_post_accumulate_grad_hook)
        self._gradient_tensors = [th.zeros_like(parameter) for parameter in self._parameters]
        self._arrays: list[np.ndarray] = [parameter.detach().numpy() for parameter in self._parameters]
        self._gradients: list[np.ndarray] = [gradient.numpy() for gradient in self._gradient_tensors]

    @classmethod
    def supports_module(cls, module: Any) -> bool:
        """Return whether a module has this class's structure, and trainable, unshared float32 parameters on the CPU.

        :param module: Any module
        """
        if not cls._has_supported_structure(module):
            return False
        parameters = cls._list_parameters(cls._list_modules(module))
        if not all(type(parameter) is nn.Parameter and parameter.requires_grad for parameter in parameters):
            return False
        return len(set(parameters)) == len(parameters) and all(map(is_cpu_float32, parameters))

    @classmethod
    def _has_supported_structure(cls, module: Any) -> bool:
        raise NotImplementedError

    @staticmethod
    def _list_parameters(modules: list[Any]) -> list[Any]:
        """Return the parameters of the result of `_list_modules`, in the order of `_arrays`."""
        raise NotImplementedError

    @staticmethod
    def _list_modules(module: Any) -> list[Any]:
        return [module, *module] if type(module) is nn.Sequential else [module]

    def is_up_to_date(self, module: Any) -> bool:
        """Return whether no layer or parameter has been replaced, moved or frozen since construction.

        :param module: The network's current module
        """
        if self._list_modules(module) != self._modules:
            return False
        parameters = self._list_parameters(self._modules)
        return [parameter.data_ptr() for parameter in parameters if parameter.requires_grad] == self._data_pointers

    @property
    def has_hooks(self) -> bool:
        """Whether a module or a parameter has a hook that this class would bypass."""
        return any(self._hook_dicts)

    def _assign_gradients(self) -> None:
        """Make the arrays in `_gradients` the `grad` of the parameters."""
        for parameter, gradient in zip(self._parameters, self._gradient_tensors, strict=True):
            parameter.grad = gradient


def get_views[Views: LayerViews](views_class: type[Views], network: nn.Module, attribute_name: str) -> Views | None:
    """Return the compiled equivalent of one of a network's modules, or None if there is none.

    :param views_class: The kind of equivalent
    :param network: The network that calls the module
    :param attribute_name: The name of the module in `network`
    """
    module = getattr(network, attribute_name)
    views_by_name = _VIEWS.setdefault(network, {})
    views = views_by_name.get(attribute_name)
    if views is None or not views.is_up_to_date(module):
        if not views_class.supports_module(module):
            return None
        views = views_class(module, parent_modules=[network])
        views_by_name[attribute_name] = views
    return None if views.has_hooks else views


def is_cpu_float32(tensor: th.Tensor) -> bool:
    """Return whether the kernels can work on a tensor's memory: it must be contiguous float32 on the CPU.

    :param tensor: The tensor to inspect
    """
    return tensor.is_cpu and tensor.dtype == th.float32 and tensor.is_contiguous()
