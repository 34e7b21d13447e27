"""Evaluates a stack of dense layers, and computes only the required outputs of the last layer."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch as th
from torch import nn
from torch.nn import functional

from sb3_nr.masked_dqn.fast_path.hooks import is_unmodified
from sb3_nr.masked_dqn.fast_path.last_layer import SelectedOutputs, find_best_linear_output
from sb3_nr.masked_dqn.masks import GreedyActions, select_greedy_actions


def run_layers(layers: Iterable[Any], inputs: th.Tensor) -> th.Tensor:
    """Return what `nn.Sequential` would, without its call overhead, which equals the arithmetic of a small layer.

    :param layers: The modules to apply, in order
    :param inputs: The inputs of the first module
    """
    activations = inputs
    is_temporary = False  # Only the output of a linear layer may be overwritten in place.
    for layer in layers:
        if is_unmodified(layer, nn.Linear):
            activations = functional.linear(activations, layer.weight, layer.bias)
            is_temporary = True
        elif is_temporary and is_unmodified(layer, nn.ReLU):
            activations = activations.relu_()
            is_temporary = False
        else:
            activations = layer(activations)
            is_temporary = False
    return activations


def compute_selected_outputs(layers: Iterable[Any], inputs: th.Tensor, output_indices: th.Tensor) -> th.Tensor:
    """Compute one output per sample, with gradients.

    :param layers: The modules to apply, in order
    :param inputs: The inputs, of shape (batch, features)
    :param output_indices: The output to compute for each sample
    :return: The outputs, of shape (batch,)
    """
    *hidden_layers, output_layer = layers
    hidden = run_layers(hidden_layers, inputs)
    if _supports_kernels(output_layer, hidden):
        return SelectedOutputs.apply(hidden, output_layer.weight, output_layer.bias, output_indices)
    return output_layer(hidden).gather(1, output_indices.unsqueeze(1)).squeeze(1)


def find_best_outputs(layers: Iterable[Any], inputs: th.Tensor, packed_masks: np.ndarray | None) -> GreedyActions:
    """Return the index and the value of each sample's highest allowed output. Gradients must be disabled.

    :param layers: The modules to apply, in order
    :param inputs: The inputs, of shape (batch, features)
    :param packed_masks: The allowed outputs of each sample, or None to allow all
    """
    *hidden_layers, output_layer = layers
    hidden = run_layers(hidden_layers, inputs)
    if not _supports_kernels(output_layer, hidden):
        return select_greedy_actions(output_layer(hidden).cpu().numpy(), packed_masks)
    weight = output_layer.weight.numpy()
    bias = output_layer.bias.numpy()
    return find_best_linear_output(hidden.numpy(), weight, bias, packed_masks)


def _supports_kernels(layer: nn.Module, inputs: th.Tensor) -> bool:
    return inputs.is_cpu and is_unmodified(layer, nn.Linear) and layer.bias is not None
