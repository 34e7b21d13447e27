"""Products of small matrices on SIMD vectors. numba does not vectorise loops this short, and BLAS is slow to start."""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.extending import intrinsic

from sb3_nr._jit.decorators import inline_kernel
from sb3_nr._jit.numba_internals import cgutils

SIMD_LANES = 16  # LLVM splits a vector where the processor's registers are shorter

_TILE_ROWS = 6  # concurrent accumulators: enough to keep the adders busy, and few enough for AVX2's registers
# With AVX-512's 32 registers, a tile spans two vectors, which halves the loads of inputs.
_HAS_WIDE_TILES = "x86_64" in binding.get_process_triple() and bool(binding.get_host_cpu_features().get("avx512f"))
_FLOAT_BYTES = 4
_LANE_INDEX_TYPE = ir.IntType(32)
_VECTOR_TYPE = ir.VectorType(ir.FloatType(), SIMD_LANES)


@inline_kernel
def apply_dense_layer(
    inputs: np.ndarray, weights: np.ndarray, bias: np.ndarray, min_output: Any, outputs: np.ndarray
) -> None:
    """Compute `outputs = maximum(inputs @ weights + bias, min_output)` in float32.

    :param inputs: [row, input].
    :param weights: [input, output], with contiguous rows and at least SIMD_LANES columns.
    :param bias: [output].
    :param min_output: 0 for a ReLU, or minus infinity for no activation.
    :param outputs: [row, output], with contiguous rows. It must not overlap the other arrays.
    """
    lower_bound = np.float32(min_output)
    row = 0
    last_row = len(inputs) - 1
    last_column = weights.shape[1] - SIMD_LANES  # an incomplete last vector overlaps the one before it
    while last_row - row >= _TILE_ROWS // 2:
        # An incomplete tile repeats the last row.
        rows = (row, row + 1, row + 2, row + 3, min(row + 4, last_row), min(row + 5, last_row))
        column = 0
        while column < weights.shape[1]:
            if _HAS_WIDE_TILES and column < last_column:
                columns = (column, min(column + SIMD_LANES, last_column))
                _compute_tile(inputs, weights, bias, lower_bound, outputs, rows, columns)
                column += SIMD_LANES
            else:
                _compute_tile(inputs, weights, bias, lower_bound, outputs, rows, (min(column, last_column),))
            column += SIMD_LANES
        row += _TILE_ROWS
    while row <= last_row:  # for the last few rows, a tile spans three vectors to have enough accumulators
        for column in range(0, weights.shape[1], 3 * SIMD_LANES):
            second_column = min(column + SIMD_LANES, last_column)
            vectors = (min(column, last_column), second_column, min(second_column + SIMD_LANES, last_column))
            _compute_tile(inputs, weights, bias, lower_bound, outputs, (row, min(row + 1, last_row)), vectors)
        row += 2


class _TypedValue(NamedTuple):
    numba_type: Any
    value: ir.Value


def _generate_tile_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
    """Generate the LLVM IR of `apply_dense_layer` for a tuple of rows and a tuple of vectors' first columns."""
    inputs, weights, bias, min_output, outputs, row_tuple, column_tuple = map(
        _TypedValue, signature.args, arguments, strict=True
    )

    def get_array_struct(array: _TypedValue) -> Any:
        return context.make_array(array.numba_type)(context, builder, array.value)

    def get_pointer(array: _TypedValue, *indices: Any) -> Any:
        return cgutils.get_item_pointer(context, builder, array.numba_type, get_array_struct(array), indices)

    def get_vector_pointer(array: _TypedValue, *indices: Any) -> Any:
        return builder.bitcast(get_pointer(array, *indices), _VECTOR_TYPE.as_pointer())

    def broadcast_scalar(scalar: Any) -> Any:
        vector = builder.insert_element(_VECTOR_TYPE(None), scalar, _LANE_INDEX_TYPE(0))
        return builder.shuffle_vector(vector, vector, ir.VectorType(_LANE_INDEX_TYPE, SIMD_LANES)(None))

    rows = cgutils.unpack_tuple(builder, row_tuple.value)
    columns = cgutils.unpack_tuple(builder, column_tuple.value)
    bias_vectors = [builder.load(get_vector_pointer(bias, column), align=_FLOAT_BYTES) for column in columns]
    accumulators = [[cgutils.alloca_once_value(builder, vector) for vector in bias_vectors] for _ in rows]
    input_count = builder.extract_value(get_array_struct(weights).shape, 0)
    with cgutils.for_range(builder, input_count) as loop:
        weight_pointers = [get_vector_pointer(weights, loop.index, column) for column in columns]
        weight_vectors = [builder.load(pointer, align=_FLOAT_BYTES) for pointer in weight_pointers]
        for row, row_accumulators in zip(rows, accumulators, strict=True):
            input_vector = broadcast_scalar(builder.load(get_pointer(inputs, row, loop.index)))
            for weight_vector, accumulator in zip(weight_vectors, row_accumulators, strict=True):
                product = builder.fmul(weight_vector, input_vector, flags=["contract"])
                builder.store(builder.fadd(builder.load(accumulator), product, flags=["contract"]), accumulator)
    min_vector = broadcast_scalar(min_output.value)
    for row, row_accumulators in zip(rows, accumulators, strict=True):
        for column, accumulator in zip(columns, row_accumulators, strict=True):
            total = builder.load(accumulator)
            clipped = builder.select(builder.fcmp_ordered("<", total, min_vector), min_vector, total)
            builder.store(clipped, get_vector_pointer(outputs, row, column), align=_FLOAT_BYTES)


def _define_tile(
    typing_context: Any, inputs: Any, weights: Any, bias: Any, min_output: Any, outputs: Any, rows: Any, columns: Any
) -> Any:
    row_tuple = types.UniTuple(types.intp, len(rows))
    column_tuple = types.UniTuple(types.intp, len(columns))
    return types.void(inputs, weights, bias, min_output, outputs, row_tuple, column_tuple), _generate_tile_code


_compute_tile: Any = intrinsic(_define_tile)
