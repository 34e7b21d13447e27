"""Matrix products in float32: compiled where the right operand fits the cache, and otherwise with torch."""

import math

import numpy as np
import torch as th

from sb3_nr._jit.decorators import kernel, vectorized_kernel
from sb3_nr._jit.matmul import SIMD_LANES, apply_dense_layer

# Up to this size of the right operand, the compiled product is faster than torch's, and has a tenth of its overhead.
MAX_COMPILED_MATRIX_SIZE = 20_480
# Up to this many rows in the left operand, one dot product per output is faster than transposing the weights.
MAX_DOT_PRODUCT_ROWS = 2
_ZERO_BIAS = np.zeros(MAX_COMPILED_MATRIX_SIZE, np.float32)


class TransposedWeight:
    """Provides the transpose of a layer's weights, which may change in place, as `right` of `multiply_matrices`.

    :param weight: The weights, of shape (outputs, inputs)
    """

    def __init__(self, weight: np.ndarray) -> None:
        self._weight = weight
        self._buffer = _create_aligned_matrix(weight.T.shape) if _is_compiled_operand(weight.T) else None

    def prepare_operand(self, row_count: int) -> np.ndarray:
        """Return the transpose, as a contiguous copy where that is faster than a view.

        :param row_count: The number of rows that it will multiply
        """
        if self._buffer is None or row_count <= MAX_DOT_PRODUCT_ROWS:
            return self._weight.T
        _fill_transposed(self._weight, self._buffer)
        return self._buffer


def multiply_matrices(
    left: np.ndarray,
    right: np.ndarray,
    bias: np.ndarray | None = None,
    applies_relu: bool = False,
    outputs: np.ndarray | None = None,
) -> np.ndarray:
    """Return `left @ right + bias`.

    :param left: A matrix, which may be a transposed view
    :param right: Likewise
    :param bias: One value per column of `right`, or None for 0
    :param applies_relu: Whether negative results become 0
    :param outputs: A contiguous matrix that receives the result. By default, a new one.
    """
    input_size, output_size = right.shape
    if left.shape[1:] != (input_size,) or left.dtype != np.float32:
        raise RuntimeError(
            f"A linear layer expected float32 inputs with {input_size} features, "
            f"but got {left.dtype} inputs of shape {left.shape}."
        )
    if outputs is None:
        outputs = np.empty((len(left), output_size), np.float32)
    min_output = 0.0 if applies_relu else -np.inf
    if right.flags.c_contiguous and _is_compiled_operand(right):
        apply_dense_layer(left, right, _ZERO_BIAS if bias is None else bias, min_output, outputs)
    elif len(left) <= MAX_DOT_PRODUCT_ROWS and right.flags.f_contiguous and bias is not None:
        _compute_dot_products(left, right.T, bias, min_output, outputs)
    else:
        output_tensor = th.mm(th.from_numpy(left), th.from_numpy(right), out=th.from_numpy(outputs))
        if bias is not None:
            output_tensor += th.from_numpy(bias)
        if applies_relu:
            output_tensor.relu_()
    return outputs


@vectorized_kernel
def sum_rows(matrix: np.ndarray, sums: np.ndarray) -> None:
    """Sum a matrix over its first axis.

    :param matrix: The matrix
    :param sums: Receives one sum per column
    """
    for column_index in range(len(sums)):
        sums[column_index] = 0
    for row_index in range(len(matrix)):
        for column_index in range(len(sums)):
            sums[column_index] += matrix[row_index, column_index]


def _is_compiled_operand(matrix: np.ndarray) -> bool:
    return matrix.shape[1] >= SIMD_LANES and 0 < matrix.size <= MAX_COMPILED_MATRIX_SIZE


def _create_aligned_matrix(shape: tuple[int, ...]) -> np.ndarray:
    """Create a matrix that starts at a cache line, which makes a product up to a quarter faster."""
    buffer = np.zeros(math.prod(shape) + SIMD_LANES, np.float32)
    return np.ndarray(shape, np.float32, buffer, offset=-buffer.ctypes.data % (SIMD_LANES * buffer.itemsize))


@kernel
def _fill_transposed(source: np.ndarray, target: np.ndarray) -> None:
    for row_index in range(target.shape[0]):
        for column_index in range(target.shape[1]):
            target[row_index, column_index] = source[column_index, row_index]


@vectorized_kernel
def _compute_dot_products(
    inputs: np.ndarray, weight: np.ndarray, bias: np.ndarray, min_output: float, outputs: np.ndarray
) -> None:
    for row_index in range(len(inputs)):
        for output_index in range(len(weight)):
            total = bias[output_index]
            for input_index in range(weight.shape[1]):
                total += inputs[row_index, input_index] * weight[output_index, input_index]
            outputs[row_index, output_index] = min_output if total < min_output else total
