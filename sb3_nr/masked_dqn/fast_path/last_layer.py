"""A linear layer on the CPU that computes only some outputs: that of the action taken, or those of allowed actions."""

import math
from typing import Any

import numpy as np
import torch as th
from torch.nn import functional

from sb3_nr._jit.decorators import vectorized_kernel
from sb3_nr.masked_dqn.fast_path.products import multiply_matrices
from sb3_nr.masked_dqn.fast_path.vector_kernels import get_argmax_kernel
from sb3_nr.masked_dqn.masks import WORD_BITS, GreedyActions, select_greedy_actions

# One dot product per allowed action is faster than the full matrix product within any one of these three limits.
MAX_SPARSE_FRACTION = 3 / 4  # Allowed actions, as a fraction of all actions
MAX_SMALL_OUTPUT_COUNT = 4096  # Batch size times action count
MAX_SMALL_INPUT_SIZE = 128
# For a layer with more inputs, the unrolled kernel takes too long to compile.
MAX_KERNEL_INPUT_SIZE = 1024
# From this many outputs on, the product uses oneDNN. torch's default, MKL, takes twice as long on AMD processors.
MIN_ONEDNN_OUTPUT_COUNT = 65536


class SelectedOutputs(th.autograd.Function):
    """`linear(hidden, weight, bias)[range(batch_size), output_indices]` as a single autograd operation."""

    @staticmethod
    def forward(
        ctx: Any, hidden: th.Tensor, weight: th.Tensor, bias: th.Tensor, output_indices: th.Tensor
    ) -> th.Tensor:
        """Compute one output per sample.

        :param ctx: The autograd context
        :param hidden: The layer's inputs, of shape (batch, inputs)
        :param weight: The layer's weights, of shape (outputs, inputs)
        :param bias: The layer's biases
        :param output_indices: The output to compute for each sample
        """
        arrays = (hidden.numpy(), weight.numpy(), bias.numpy(), output_indices.numpy())
        ctx.arrays = arrays
        outputs = np.empty(len(arrays[0]), dtype=arrays[0].dtype)
        fill_selected_outputs(*arrays, outputs)
        return th.from_numpy(outputs)

    @staticmethod
    def backward(ctx: Any, grad_outputs: Any) -> tuple[th.Tensor | None, ...]:
        """Compute the gradients with respect to the arguments of `forward`.

        :param ctx: The autograd context
        :param grad_outputs: The gradient of the loss with respect to each selected output
        """
        hidden, weight, bias, output_indices = ctx.arrays
        gradients: Any = [np.zeros(array.shape, dtype=array.dtype) for array in (hidden, weight, bias)]
        fill_selected_gradients(hidden, weight, output_indices, grad_outputs.numpy(), *gradients)
        return *map(th.from_numpy, gradients), None


@vectorized_kernel
def fill_selected_outputs(
    hidden: np.ndarray, weight: np.ndarray, bias: np.ndarray, output_indices: np.ndarray, outputs: np.ndarray
) -> None:
    """Compute one output of a linear layer per sample.

    :param hidden: The layer's inputs, of shape (batch, inputs)
    :param weight: The layer's weights, of shape (outputs, inputs)
    :param bias: The layer's biases
    :param output_indices: The output to compute for each sample
    :param outputs: Receives the results
    """
    # A kernel cannot allocate, so its messages cannot include the values.
    if hidden.shape[0] != len(output_indices) or hidden.shape[1] != weight.shape[1]:
        raise RuntimeError("Shape mismatch: `hidden` must have shape (len(output_indices), weight.shape[1]).")
    for sample_index, output_index in enumerate(output_indices):
        if not 0 <= output_index < len(weight):
            raise IndexError("`output_indices` must be in the range [0, len(weight)).")
        total = bias[output_index]
        for unit_index in range(hidden.shape[1]):
            total += hidden[sample_index, unit_index] * weight[output_index, unit_index]
        outputs[sample_index] = total


@vectorized_kernel
def fill_selected_gradients(
    hidden: np.ndarray,
    weight: np.ndarray,
    output_indices: np.ndarray,
    grad_outputs: np.ndarray,
    grad_hidden: np.ndarray,
    grad_weight: np.ndarray,
    grad_bias: np.ndarray,
) -> None:
    """Backpropagate through `fill_selected_outputs`.

    :param hidden: The layer's inputs, of shape (batch, inputs)
    :param weight: The layer's weights, of shape (outputs, inputs)
    :param output_indices: The output that was computed for each sample
    :param grad_outputs: The gradient of the loss with respect to those outputs
    :param grad_hidden: Receives the gradient with respect to `hidden`
    :param grad_weight: Accumulates the gradient with respect to the weights
    :param grad_bias: Accumulates the gradient with respect to the biases
    """
    for sample_index, output_index in enumerate(output_indices):
        grad_output = grad_outputs[sample_index]
        grad_bias[output_index] += grad_output
        for unit_index in range(hidden.shape[1]):
            grad_hidden[sample_index, unit_index] = grad_output * weight[output_index, unit_index]
            grad_weight[output_index, unit_index] += grad_output * hidden[sample_index, unit_index]


def find_best_linear_output(
    hidden: np.ndarray, weight: np.ndarray, bias: np.ndarray, packed_masks: np.ndarray | None
) -> GreedyActions:
    """Return the index and the value of each sample's highest allowed output of a linear layer.

    :param hidden: The layer's inputs, of shape (batch, inputs)
    :param weight: The layer's weights, of shape (outputs, inputs)
    :param bias: The layer's biases
    :param packed_masks: The allowed outputs of each sample, or None to allow all
    """
    output_count = len(hidden) * len(weight)
    input_size = weight.shape[1]
    if packed_masks is not None and input_size <= MAX_KERNEL_INPUT_SIZE:
        is_small = input_size <= MAX_SMALL_INPUT_SIZE or output_count <= MAX_SMALL_OUTPUT_COUNT
        if is_small or np.bitwise_count(packed_masks).sum() <= MAX_SPARSE_FRACTION * output_count:
            return _find_best_sparse_output(hidden, weight, bias, packed_masks)
    if output_count >= MIN_ONEDNN_OUTPUT_COUNT and th.backends.mkldnn.is_available():
        inputs, *parameters = map(th.from_numpy, (hidden, weight, bias))
        outputs = functional.linear(inputs.to_mkldnn(), *parameters).to_dense().numpy()
    else:
        outputs = multiply_matrices(hidden, weight.T, bias)
    return select_greedy_actions(outputs, packed_masks)


def _find_best_sparse_output(
    hidden: np.ndarray, weight: np.ndarray, bias: np.ndarray, packed_masks: np.ndarray
) -> GreedyActions:
    """Compute one dot product per allowed action."""
    action_count, input_size = weight.shape
    batch_size, word_count = packed_masks.shape
    if hidden.shape != (batch_size, input_size) or word_count != math.ceil(action_count / WORD_BITS):
        raise RuntimeError(
            f"Shape mismatch: weight has shape {weight.shape}, hidden {hidden.shape} "
            f"and packed_masks {packed_masks.shape}."
        )
    best = GreedyActions(np.empty(batch_size, dtype=np.int64), np.empty(batch_size, dtype=hidden.dtype))
    get_argmax_kernel(input_size)(*map(np.ascontiguousarray, (hidden, weight, bias)), packed_masks, *best)
    return best
