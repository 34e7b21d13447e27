"""The forward and backward passes of `nn.LSTM` on the CPU, without autograd.

Sequences are time-major. A row of gates has torch's four blocks of columns: input, forget, cell and output.
"""

from typing import Any, NamedTuple

import numpy as np
from torch import nn

from sb3_nr._jit.decorators import inline_kernel, vectorized_kernel
from sb3_nr.masked_dqn.fast_path.activations import HALF, ONE, compute_tanh
from sb3_nr.masked_dqn.fast_path.layer_views import LayerViews
from sb3_nr.masked_dqn.fast_path.products import TransposedWeight, multiply_matrices, sum_rows

_GATE_COUNT = 4
_PARAMETERS_PER_LAYER = 4  # The input and hidden weights, and then their biases


class LayerTrace(NamedTuple):
    """What the forward pass of one layer keeps for the backward pass."""

    inputs: np.ndarray  # (time * batch, features)
    gates: np.ndarray  # (time, batch, 4 * units), after their activations
    states: np.ndarray  # (2, time + 1, batch, units): h and c, from the state before the first step on
    cell_tanhs: np.ndarray  # (time, batch, units)

    @property
    def outputs(self) -> np.ndarray:
        """The hidden state after each step, of shape (time * batch, units)."""
        return self.states[0, 1:].reshape(len(self.inputs), -1)


class Lstm(LayerViews):
    """Evaluates an `nn.LSTM`. It takes the arguments of `LayerViews`."""

    def __init__(self, module: nn.LSTM, parent_modules: list[nn.Module]) -> None:
        super().__init__(module, parent_modules)
        self._unit_count = module.hidden_size
        self._input_weights = [TransposedWeight(weight) for weight in self._arrays[::_PARAMETERS_PER_LAYER]]
        self._hidden_weights = [TransposedWeight(weight) for weight in self._arrays[1::_PARAMETERS_PER_LAYER]]

    @classmethod
    def _has_supported_structure(cls, module: Any) -> bool:
        if type(module) is not nn.LSTM or not module.bias:
            return False
        return not (module.batch_first or module.bidirectional or module.dropout or module.proj_size)

    @staticmethod
    def _list_parameters(modules: list[Any]) -> list[Any]:
        return [parameter for layer_parameters in modules[0].all_weights for parameter in layer_parameters]

    def unroll_sequences(self, inputs: np.ndarray, state: np.ndarray) -> list[LayerTrace]:
        """Run sequences through each layer.

        :param inputs: The inputs, of shape (time * batch, features)
        :param state: h and c before the first step, of shape (2, layers, batch, units)
        """
        _, layer_count, batch_size, unit_count = state.shape
        if (layer_count, unit_count) != (len(self._input_weights), self._unit_count):
            raise RuntimeError(
                f"Expected the state of {len(self._input_weights)} LSTM layer(s) with {self._unit_count} units, "
                f"but got the shape {state.shape}."
            )
        traces = []
        for layer_index in range(layer_count):
            _, _, input_bias, hidden_bias = _get_layer_entries(self._arrays, layer_index)
            input_weight = self._input_weights[layer_index].prepare_operand(len(inputs))
            hidden_weight = self._hidden_weights[layer_index].prepare_operand(batch_size)
            gates = multiply_matrices(inputs, input_weight, input_bias).reshape(-1, batch_size, len(input_bias))
            states = np.empty((2, len(gates) + 1, batch_size, unit_count), np.float32)
            states[:, 0] = state[:, layer_index]
            cell_tanhs = np.empty((len(gates), batch_size, unit_count), np.float32)
            hidden_terms = np.empty_like(gates[0])
            for step in range(len(gates)):
                multiply_matrices(states[0, step], hidden_weight, hidden_bias, outputs=hidden_terms)
                _advance_cells(step, hidden_terms, gates, states, cell_tanhs)
            traces.append(LayerTrace(inputs, gates, states, cell_tanhs))
            inputs = traces[-1].outputs
        return traces

    def backpropagate_layers(self, traces: list[LayerTrace], grad_outputs: np.ndarray) -> np.ndarray:
        """Overwrite the `grad` of every parameter, and return the gradient with respect to the inputs.

        :param traces: The result of `unroll_sequences`. Its gates are overwritten.
        :param grad_outputs: The gradient of the loss with respect to the last layer's outputs
        """
        for layer_index, (inputs, gates, states, cell_tanhs) in reversed(list(enumerate(traces))):
            input_weight, hidden_weight, _, _ = _get_layer_entries(self._arrays, layer_index)
            grad_outputs = np.ascontiguousarray(grad_outputs).reshape(cell_tanhs.shape)
            grad_hidden, grad_cell = np.zeros_like(states[:, 0])
            for step in reversed(range(len(gates))):
                _backpropagate_cells(step, gates, states, cell_tanhs, grad_outputs, grad_hidden, grad_cell)
                multiply_matrices(gates[step], hidden_weight, outputs=grad_hidden)

            grad_gates = gates.reshape(len(inputs), -1)
            gradients = _get_layer_entries(self._gradients, layer_index)
            grad_input_weight, grad_hidden_weight, grad_input_bias, grad_hidden_bias = gradients
            multiply_matrices(grad_gates.T, inputs, outputs=grad_input_weight)
            multiply_matrices(grad_gates.T, states[0, :-1].reshape(len(inputs), -1), outputs=grad_hidden_weight)
            sum_rows(grad_gates, grad_input_bias)
            grad_hidden_bias[:] = grad_input_bias
            grad_outputs = multiply_matrices(grad_gates, input_weight)
        self._assign_gradients()
        return grad_outputs


def get_final_state(traces: list[LayerTrace]) -> np.ndarray:
    """Return h and c after the last step, of shape (2, layers, batch, units).

    :param traces: The result of `Lstm.unroll_sequences`
    """
    return np.concatenate([trace.states[:, -1:] for trace in traces], axis=1)


def _get_layer_entries(entries: list[np.ndarray], layer_index: int) -> list[np.ndarray]:
    return entries[_PARAMETERS_PER_LAYER * layer_index :][:_PARAMETERS_PER_LAYER]


# Each loop of these kernels touches few arrays, because LLVM vectorizes a loop only with few checks for overlap.
@vectorized_kernel
def _advance_cells(
    step: int, hidden_terms: np.ndarray, gates: np.ndarray, states: np.ndarray, cell_tanhs: np.ndarray
) -> None:
    """Replace the inputs' terms in one step's `gates` with the activations, and fill the state after that step."""
    unit_count = states.shape[3]
    for sample_index in range(len(hidden_terms)):
        row = gates[step, sample_index]
        for column in range(len(row)):
            # sigmoid(x) = tanh(x / 2) / 2 + 1 / 2, so that one loop serves all gates.
            scale = ONE if (column >= 2 * unit_count) & (column < 3 * unit_count) else HALF
            row[column] = scale * compute_tanh(scale * (row[column] + hidden_terms[sample_index, column])) + ONE - scale
        input_gate, forget_gate, cell_gate, output_gate = _split_gates(row)
        previous_cell = states[1, step, sample_index]
        cell = states[1, step + 1, sample_index]
        hidden = states[0, step + 1, sample_index]
        cell_tanh = cell_tanhs[step, sample_index]
        for unit in range(unit_count):
            cell[unit] = forget_gate[unit] * previous_cell[unit] + input_gate[unit] * cell_gate[unit]
        for unit in range(unit_count):
            value = compute_tanh(cell[unit])
            cell_tanh[unit] = value
            hidden[unit] = output_gate[unit] * value


@vectorized_kernel
def _backpropagate_cells(
    step: int,
    gates: np.ndarray,
    states: np.ndarray,
    cell_tanhs: np.ndarray,
    grad_outputs: np.ndarray,
    grad_hidden: np.ndarray,
    grad_cells: np.ndarray,
) -> None:
    """Replace one step's `gates` with the gradients before their activations, and move `grad_cells` one step back."""
    for sample_index in range(len(grad_cells)):
        input_gate, forget_gate, cell_gate, output_gate = _split_gates(gates[step, sample_index])
        previous_cell = states[1, step, sample_index]
        grad_cell = grad_cells[sample_index]
        for unit in range(len(grad_cell)):
            gate = output_gate[unit]
            cell_tanh = cell_tanhs[step, sample_index, unit]
            gradient = gate * (grad_hidden[sample_index, unit] + grad_outputs[step, sample_index, unit])
            output_gate[unit] = gradient * cell_tanh * (ONE - gate)
            grad_cell[unit] += gradient * (ONE - cell_tanh * cell_tanh)
        for unit in range(len(grad_cell)):
            gate = input_gate[unit]
            cell_input = cell_gate[unit]
            gradient = gate * grad_cell[unit]
            input_gate[unit] = gradient * cell_input * (ONE - gate)
            cell_gate[unit] = gradient * (ONE - cell_input * cell_input)
        for unit in range(len(grad_cell)):
            gate = forget_gate[unit]
            gradient = gate * grad_cell[unit]
            forget_gate[unit] = gradient * previous_cell[unit] * (ONE - gate)
            grad_cell[unit] = gradient


@inline_kernel
def _split_gates(row: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    size = len(row) // _GATE_COUNT
    return row[:size], row[size : 2 * size], row[2 * size : 3 * size], row[3 * size :]
