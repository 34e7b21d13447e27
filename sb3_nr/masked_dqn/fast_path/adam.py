"""Gradient clipping and Adam in compiled kernels. For a small network, the overhead of torch's exceeds the math."""

import math
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch as th
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from sb3_nr._jit.decorators import vectorized_kernel
from sb3_nr.masked_dqn.fast_path.hooks import get_hook_dicts
from sb3_nr.masked_dqn.fast_path.layer_views import is_cpu_float32
from sb3_nr.masked_dqn.optimization import FusedAdam

_CLIP_EPSILON = 1e-6  # The value that `clip_grad_norm_` adds to the norm


class _AdamViews(NamedTuple):
    """Flat NumPy views of an optimizer's parameters and state."""

    state: Any  # The optimizer's `state`, which `load_state_dict` replaces
    data_pointers: list[int]  # Assigning to a parameter's `data` changes its pointer.
    hook_dicts: list[Any]
    step_counts: np.ndarray
    arrays: list[tuple[np.ndarray, np.ndarray, np.ndarray]]  # Per parameter: its values, `exp_avg` and `exp_avg_sq`
    gradients: list[
        tuple[Any, Any]
    ]  # Per parameter: its latest `grad` and the flat view of it, which is slow to create


# The views are stored outside the optimizers, because a copy of an optimizer must not inherit them.
_VIEWS: WeakKeyDictionary[th.optim.Optimizer, _AdamViews] = WeakKeyDictionary()


def try_adam_step(optimizer: th.optim.Optimizer, max_grad_norm: float | None) -> bool:
    """Apply `clip_grad_norm_` and `optimizer.step` in compiled kernels, if they support the optimizer.

    :param optimizer: The optimizer, whose parameters have their gradients
    :param max_grad_norm: The maximum norm of the gradient, or None for no clipping
    :return: Whether the step was applied. If not, the parameters and the gradients are unchanged.
    """
    # torch's learning rate schedulers replace `step` on the instance.
    if type(optimizer) is not FusedAdam or len(optimizer.param_groups) > 1 or "step" in vars(optimizer):
        return False
    group = optimizer.param_groups[0]
    if group["amsgrad"] or group["decoupled_weight_decay"] or group["maximize"]:
        return False
    views = _get_views(optimizer, group["params"])
    if views is None or any(views.hook_dicts):
        return False
    for parameter_index, parameter in enumerate(group["params"]):
        grad = parameter.grad
        if grad is None:
            return False
        if grad is not views.gradients[parameter_index][0]:  # A `LayerViews` assigns the same tensors at each step.
            views.gradients[parameter_index] = (grad, grad.numpy().ravel())

    gradients = [gradient for _, gradient in views.gradients]
    grad_scale = 1.0
    if max_grad_norm is not None and max_grad_norm < math.inf:
        grad_norm = math.sqrt(sum(map(_sum_squares, gradients)))
        grad_scale = min(1.0, max_grad_norm / (grad_norm + _CLIP_EPSILON))
    hyperparameters = np.array([grad_scale, group["lr"], *group["betas"], group["eps"], group["weight_decay"]])
    for parameter_index, gradient in enumerate(gradients):
        _apply_adam(*views.arrays[parameter_index], gradient, views.step_counts, parameter_index, hyperparameters)
    return True


def _get_views(optimizer: FusedAdam, parameters: list[nn.Parameter]) -> _AdamViews | None:
    """Return up-to-date views, or None if the kernels cannot work on the optimizer's tensors."""
    if len(optimizer.state) != len(parameters):  # torch creates the state in the first `step`.
        _VIEWS.pop(optimizer, None)
        return None
    data_pointers = [parameter.data_ptr() for parameter in parameters]
    views = _VIEWS.get(optimizer)
    if views is not None and views.state is optimizer.state and views.data_pointers == data_pointers:
        return views

    states = [optimizer.state[parameter] for parameter in parameters]
    arrays: list[Any] = []
    for parameter, state in zip(parameters, states, strict=True):
        tensors = (parameter.detach(), state["exp_avg"], state["exp_avg_sq"])
        if not all(map(is_cpu_float32, tensors)):
            return None
        arrays.append(tuple(tensor.numpy().ravel() for tensor in tensors))
    # Each parameter's step count becomes a view of one array, which the kernel increments.
    step_counts = th.stack([state["step"] for state in states])
    for state, step_count in zip(states, step_counts, strict=True):
        state["step"] = step_count
    hook_dicts = get_hook_dicts(
        optimizer.register_step_pre_hook,
        optimizer.register_step_post_hook,
        register_optimizer_step_pre_hook,
        register_optimizer_step_post_hook,
    )
    _VIEWS[optimizer] = _AdamViews(
        optimizer.state, data_pointers, hook_dicts, step_counts.numpy(), arrays, [(None, None)] * len(arrays)
    )
    return _VIEWS[optimizer]


@vectorized_kernel
def _sum_squares(values: np.ndarray) -> float:
    total = np.float32(0)
    for index in range(len(values)):
        total += values[index] * values[index]
    return float(total)


@vectorized_kernel
def _apply_adam(
    weights: np.ndarray,
    exp_avg: np.ndarray,
    exp_avg_sq: np.ndarray,
    gradients: np.ndarray,
    step_counts: np.ndarray,
    parameter_index: int,
    hyperparameters: np.ndarray,
) -> None:
    """Apply Algorithm 1 of Kingma and Ba (2015) to one parameter, after scaling its gradients."""
    grad_scale, learning_rate, beta1, beta2, epsilon, weight_decay = hyperparameters
    step_counts[parameter_index] += 1
    bias_correction = math.sqrt(1 - beta2 ** float(step_counts[parameter_index]))
    step_size = np.float32(learning_rate * bias_correction / (1 - beta1 ** float(step_counts[parameter_index])))
    for index in range(len(weights)):
        gradient = np.float32(grad_scale) * gradients[index] + np.float32(weight_decay) * weights[index]
        first_moment = exp_avg[index] + np.float32(1 - beta1) * (gradient - exp_avg[index])
        second_moment = np.float32(beta2) * exp_avg_sq[index] + np.float32(1 - beta2) * gradient * gradient
        weights[index] -= step_size * first_moment / (np.sqrt(second_moment) + np.float32(epsilon * bias_correction))
        exp_avg[index] = first_moment
        exp_avg_sq[index] = second_moment
