"""The forward and backward passes of dense layers on the CPU, without autograd, whose overhead exceeds the math."""

from typing import Any, ClassVar, NamedTuple

import numpy as np
from torch import nn

from sb3_nr._jit.decorators import vectorized_kernel
from sb3_nr.masked_dqn.fast_path.activations import apply_silu, apply_tanh
from sb3_nr.masked_dqn.fast_path.last_layer import (
    fill_selected_gradients,
    fill_selected_outputs,
    find_best_linear_output,
)
from sb3_nr.masked_dqn.fast_path.layer_views import LayerViews
from sb3_nr.masked_dqn.fast_path.products import TransposedWeight, multiply_matrices, sum_rows
from sb3_nr.masked_dqn.masks import GreedyActions

# The matrix product applies a ReLU by itself.
_ACTIVATION_KERNELS: dict[type, Any] = {nn.ReLU: None, nn.Tanh: apply_tanh, nn.SiLU: apply_silu}


class Activations(NamedTuple):
    """What a forward pass keeps for the backward pass."""

    values: list[np.ndarray]  # The inputs, and then each hidden layer's outputs
    derivatives: list[np.ndarray | None]  # The derivatives of each hidden layer's activation, or None for a ReLU


class HiddenLayers(LayerViews):
    """Evaluates an `nn.Sequential` of pairs of an `nn.Linear` and an activation. It takes `LayerViews`' arguments."""

    _OUTPUT_LAYER_COUNT: ClassVar[int] = 0

    def __init__(self, module: nn.Sequential, parent_modules: list[nn.Module]) -> None:
        super().__init__(module, parent_modules)
        self._activation_kernels = [_ACTIVATION_KERNELS[type(layer)] for layer in list(module)[1::2]]
        hidden_weights = self._arrays[: 2 * len(self._activation_kernels) : 2]
        self._transposed_weights = [TransposedWeight(weight) for weight in hidden_weights]

    @classmethod
    def _has_supported_structure(cls, module: Any) -> bool:
        if type(module) is not nn.Sequential or len(module) % 2 != cls._OUTPUT_LAYER_COUNT:
            return False
        layer_types = [type(layer) for layer in module]
        return set(layer_types[::2]) <= {nn.Linear} and set(layer_types[1::2]) <= _ACTIVATION_KERNELS.keys()

    @staticmethod
    def _list_parameters(modules: list[Any]) -> list[Any]:
        return [parameter for layer in modules[1::2] for parameter in (layer.weight, layer.bias)]

    def compute_activations(self, inputs: np.ndarray) -> Activations:
        """Run the hidden layers.

        :param inputs: The inputs, of shape (batch, features)
        """
        activations = Activations([np.ascontiguousarray(inputs)], [])
        for layer_index, apply_activation in enumerate(self._activation_kernels):
            weight = self._transposed_weights[layer_index].prepare_operand(len(inputs))
            bias = self._arrays[2 * layer_index + 1]
            outputs = multiply_matrices(activations.values[-1], weight, bias, applies_relu=apply_activation is None)
            derivatives = None
            if apply_activation is not None:
                derivatives = np.empty_like(outputs)
                apply_activation(outputs.ravel(), derivatives.ravel())
            activations.values.append(outputs)
            activations.derivatives.append(derivatives)
        return activations

    def backpropagate_layers(
        self, activations: Activations, grad_hidden: np.ndarray, needs_input_gradient: bool
    ) -> Any:
        """Overwrite the `grad` of every parameter.

        :param activations: The result of the forward pass
        :param grad_hidden: The gradient of the loss with respect to the last activations. It is overwritten.
        :param needs_input_gradient: Whether to compute the result
        :return: The gradient with respect to the inputs, or None
        """
        for layer_index in reversed(range(len(activations.derivatives))):
            grad_weight, grad_bias = self._gradients[2 * layer_index : 2 * layer_index + 2]
            derivatives = activations.derivatives[layer_index]
            if derivatives is None:
                _backpropagate_relu(activations.values[layer_index + 1].ravel(), grad_hidden.ravel())
            else:
                grad_hidden *= derivatives
            sum_rows(grad_hidden, grad_bias)
            multiply_matrices(grad_hidden.T, activations.values[layer_index], outputs=grad_weight)
            if layer_index > 0 or needs_input_gradient:
                grad_hidden = multiply_matrices(grad_hidden, self._arrays[2 * layer_index])
        self._assign_gradients()
        return grad_hidden if needs_input_gradient else None


class Perceptron(HiddenLayers):
    """Evaluates hidden layers and a last `nn.Linear`, of which it computes only the required outputs."""

    _OUTPUT_LAYER_COUNT = 1

    def find_best_outputs(self, inputs: np.ndarray, packed_masks: np.ndarray | None) -> GreedyActions:
        """Return the index and the value of each sample's highest allowed output.

        :param inputs: The inputs, of shape (batch, features)
        :param packed_masks: The allowed outputs of each sample, or None to allow all
        """
        weight, bias = self._arrays[-2:]
        return find_best_linear_output(self.compute_activations(inputs).values[-1], weight, bias, packed_masks)

    def compute_selected_outputs(self, inputs: np.ndarray, output_indices: np.ndarray) -> PerceptronOutputs:
        """Compute one output per sample, and keep the activations for the backward pass.

        :param inputs: The inputs, of shape (batch, features)
        :param output_indices: The output to compute for each sample
        """
        activations = self.compute_activations(inputs)
        weight, bias = self._arrays[-2:]
        outputs = np.empty(len(output_indices), dtype=np.float32)
        fill_selected_outputs(activations.values[-1], weight, bias, output_indices, outputs)
        return PerceptronOutputs(self, activations, output_indices, outputs)

    def backpropagate_outputs(
        self, outputs: PerceptronOutputs, grad_outputs: np.ndarray, needs_input_gradient: bool = False
    ) -> Any:
        """Do what `backpropagate_layers` does, from the selected outputs.

        :param outputs: The result of the forward pass
        :param grad_outputs: The gradient of the loss with respect to those outputs
        :param needs_input_gradient: Whether to return the gradient with respect to the inputs
        """
        hidden = outputs.activations.values[-1]
        grad_weight, grad_bias = self._gradients[-2:]
        grad_weight.fill(0)
        grad_bias.fill(0)
        grad_hidden = np.empty_like(hidden)
        fill_selected_gradients(
            hidden, self._arrays[-2], outputs.output_indices, grad_outputs, grad_hidden, grad_weight, grad_bias
        )
        return self.backpropagate_layers(outputs.activations, grad_hidden, needs_input_gradient)


class PerceptronOutputs(NamedTuple):
    """The result of a forward pass. It is a `CompiledValues`."""

    perceptron: Perceptron
    activations: Activations
    output_indices: np.ndarray
    values: np.ndarray

    def set_gradients(self, grad_values: np.ndarray) -> None:
        """Overwrite the `grad` of the perceptron's parameters.

        :param grad_values: The gradient of the loss with respect to `values`
        """
        self.perceptron.backpropagate_outputs(self, grad_values)


@vectorized_kernel
def _backpropagate_relu(relu_outputs: np.ndarray, gradients: np.ndarray) -> None:
    """Zero the flat `gradients` where the ReLU was inactive."""
    for index in range(len(gradients)):
        gradient = gradients[index]
        gradients[index] = gradient if relu_outputs[index] > 0 else np.float32(0)
