"""A vector of complex numbers that kernels keep in SIMD registers. numba does not vectorise loops this short.

An array of `VectorRecord` holds vectors in memory. A kernel reads one with `load`, computes with `+`, `-` and `*`, and
writes one with `store`. The right operand may be a real or complex scalar::

    store(sums[row], load(sums[row]) + load(values[row]) * conjugate(load(weights[row])) * 0.5)

The Python body of each function here says what it computes. In a kernel, the LLVM IR below it takes its place.
"""

import math
import operator
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import lower_builtin, models, register_model, type_callable

from sb3_nr._jit.decorators import inline_kernel
from sb3_nr._jit.numba_internals import cgutils
from sb3_nr._jit.records import Record, create_aligned_array

LANE_COUNT = 32  # LLVM splits a vector over several registers

Vector = Any
"""The annotation for a vector of LANE_COUNT complex64 numbers."""

_FLOAT_BYTES = 4
_FLAGS = ("contract", "nsz")
_INDEX_TYPE = ir.IntType(32)
_FLOAT_LANES = ir.VectorType(ir.FloatType(), LANE_COUNT)
_DOUBLE_LANES = ir.VectorType(ir.DoubleType(), LANE_COUNT)
_MIN_POSITIVE = 1e-30
_TAYLOR_DEGREE = 11  # of the sine and cosine up to a quarter of a cycle, where the error is then below 1e-6


class VectorRecord(Record):
    """A vector in memory."""

    real: Annotated[np.ndarray, (np.float32, LANE_COUNT)]
    imag: Annotated[np.ndarray, (np.float32, LANE_COUNT)]


def create_vectors(*shape: int) -> Any:
    """Create an array of zero vectors that starts at a cache line.

    :param shape: The shape of the array.
    """
    return create_aligned_array(shape, VectorRecord.dtype)


def pack_vectors(values: np.ndarray) -> Any:
    """Convert complex numbers to an array of `VectorRecord`.

    :param values: An array whose last axis has LANE_COUNT entries.
    """
    vectors = create_vectors(*values.shape[:-1])
    vectors["real"] = values.real
    vectors["imag"] = values.imag
    return vectors


class _VectorType(types.Type):
    pass


_VECTOR = _VectorType("ComplexVector")
_VECTOR_IR = ir.ArrayType(_FLOAT_LANES, 2)
register_model(_VectorType)(lambda manager, numba_type: models.PrimitiveModel(manager, numba_type, _VECTOR_IR))


class _Parts(NamedTuple):
    real: ir.Value
    imag: ir.Value | None  # None for a real scalar, whose products take half of the instructions


def _repeat_scalar(builder: Any, scalar: ir.Value) -> ir.Value:
    vector = builder.insert_element(ir.VectorType(scalar.type, LANE_COUNT)(None), scalar, _INDEX_TYPE(0))
    return builder.shuffle_vector(vector, vector, ir.VectorType(_INDEX_TYPE, LANE_COUNT)(None))


def _split_parts(context: Any, builder: Any, numba_type: Any, value: ir.Value) -> _Parts:
    """Return the real and imaginary lanes of a vector, or of a scalar in every lane."""
    if numba_type == _VECTOR:
        return _Parts(builder.extract_value(value, 0), builder.extract_value(value, 1))
    if not isinstance(numba_type, types.Complex):
        return _Parts(_repeat_scalar(builder, context.cast(builder, value, numba_type, types.float32)), None)
    scalar = context.cast(builder, value, numba_type, types.complex64)
    return _Parts(*(_repeat_scalar(builder, builder.extract_value(scalar, index)) for index in range(2)))


def _join_parts(builder: Any, real: ir.Value, imag: ir.Value | None) -> ir.Value:
    return cgutils.pack_array(builder, [real, imag or _FLOAT_LANES(None)])


def _call_llvm(builder: Any, name: str, lanes: ir.Value) -> ir.Value:
    """Call an LLVM intrinsic that maps each lane."""
    suffix = f"v{LANE_COUNT}f32" if lanes.type == _FLOAT_LANES else f"v{LANE_COUNT}f64"
    function_type = ir.FunctionType(lanes.type, [lanes.type])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, f"llvm.{name}.{suffix}"), [lanes])


def _register_lowering(function: Any, return_type: Any, *argument_types: Any) -> Callable[[Any], Any]:
    """Register a generator of LLVM IR as a function's implementation for arguments of the given type classes."""

    def get_return_type(*arguments: Any) -> Any:
        return return_type if all(map(isinstance, arguments, argument_types, strict=True)) else None

    typers: dict[int, Any] = {1: lambda a: get_return_type(a), 2: lambda a, b: get_return_type(a, b)}  # by arity
    type_callable(function)(lambda context: typers[len(argument_types)])
    return lower_builtin(function, *argument_types)


def load(record: VectorRecord) -> Vector:
    """Read a vector.

    :param record: An element of an array of `VectorRecord`.
    """
    return record["real"] + 1j * record["imag"]


@_register_lowering(load, _VECTOR, types.Record)
def _generate_load(context: Any, builder: Any, signature: Any, arguments: Any) -> ir.Value:
    return builder.load(builder.bitcast(arguments[0], _VECTOR_IR.as_pointer()), align=_FLOAT_BYTES)


def store(record: VectorRecord, vector: Vector) -> None:
    """Write a vector.

    :param record: An element of an array of `VectorRecord`.
    :param vector: A vector, or a scalar for all lanes.
    """
    record["real"] = np.real(vector)
    record["imag"] = np.imag(vector)


@_register_lowering(store, types.none, types.Record, _VectorType)
@_register_lowering(store, types.none, types.Record, types.Number)
def _generate_store(context: Any, builder: Any, signature: Any, arguments: Any) -> ir.Value:
    vector = _join_parts(builder, *_split_parts(context, builder, signature.args[1], arguments[1]))
    builder.store(vector, builder.bitcast(arguments[0], _VECTOR_IR.as_pointer()), align=_FLOAT_BYTES)
    return context.get_dummy_value()


@inline_kernel
def get_lane(record: VectorRecord, lane: int) -> complex:
    """Read one lane of a vector in memory.

    :param record: An element of an array of `VectorRecord`.
    :param lane: The index of the lane.
    """
    return complex(record.real[np.uint64(lane)], record.imag[np.uint64(lane)])  # unsigned indices need no wrap-around


@inline_kernel
def set_lane(record: VectorRecord, lane: int, value: complex) -> None:
    """Write one lane of a vector in memory.

    :param record: An element of an array of `VectorRecord`.
    :param lane: The index of the lane.
    :param value: The value.
    """
    record.real[np.uint64(lane)] = value.real
    record.imag[np.uint64(lane)] = value.imag


def broadcast(scalar: complex) -> Vector:
    """Return a vector with one value in all lanes.

    :param scalar: The value.
    """
    return np.full(LANE_COUNT, scalar, np.complex64)


@_register_lowering(broadcast, _VECTOR, types.Number)
def _generate_broadcast(context: Any, builder: Any, signature: Any, arguments: Any) -> ir.Value:
    return _join_parts(builder, *_split_parts(context, builder, signature.args[0], arguments[0]))


def conjugate(vector: Vector) -> Vector:
    """Return the complex conjugate of each lane.

    :param vector: The vector.
    """
    return np.conjugate(vector)


@_register_lowering(conjugate, _VECTOR, _VectorType)
def _generate_conjugate(context: Any, builder: Any, signature: Any, arguments: Any) -> ir.Value:
    real, imag = _split_parts(context, builder, _VECTOR, arguments[0])
    return _join_parts(builder, real, builder.fneg(imag))


def invert_sqrt(vector: Vector) -> Vector:
    """Return 1 / sqrt(x) of each lane's real part x. It is large but finite where x is not positive.

    :param vector: The vector.
    """
    return np.maximum(np.real(vector), _MIN_POSITIVE) ** -0.5


@_register_lowering(invert_sqrt, _VECTOR, _VectorType)
def _generate_invert_sqrt(context: Any, builder: Any, signature: Any, arguments: Any) -> ir.Value:
    real = builder.extract_value(arguments[0], 0)
    minimum = _FLOAT_LANES(_MIN_POSITIVE)
    root = _call_llvm(builder, "sqrt", builder.select(builder.fcmp_ordered(">", real, minimum), real, minimum))
    return _join_parts(builder, builder.fdiv(_FLOAT_LANES(1.0), root), None)


def sum_lanes(vector: Vector) -> complex:
    """Return the sum of all lanes, as a complex64.

    :param vector: The vector.
    """
    return np.sum(vector)


@_register_lowering(sum_lanes, types.complex64, _VectorType)
def _generate_sum_lanes(context: Any, builder: Any, signature: Any, arguments: Any) -> ir.Value:
    # Each step adds the upper half of both parts to the lower half. After the first, one vector holds both parts.
    first, second = _split_parts(context, builder, _VECTOR, arguments[0])
    width = LANE_COUNT
    while width > 1:
        half = width // 2
        indices = [*range(half), *range(width, width + half)]
        mask_type = ir.VectorType(_INDEX_TYPE, width)
        lower = builder.shuffle_vector(first, second, mask_type(indices))
        upper = builder.shuffle_vector(first, second, mask_type([index + half for index in indices]))
        first = second = builder.fadd(lower, upper)
        width = half
    parts = [builder.extract_element(first, _INDEX_TYPE(index)) for index in range(2)]
    return cgutils.make_anonymous_struct(builder, parts)


def _compute_phasors(rates: np.ndarray, factor: float) -> Vector:
    return np.exp(2j * np.pi * rates * factor)


@_register_lowering(_compute_phasors, _VECTOR, types.Array, types.Float)
def _generate_phasors(context: Any, builder: Any, signature: Any, arguments: Any) -> ir.Value:
    data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    rates = builder.load(builder.bitcast(data, _DOUBLE_LANES.as_pointer()), align=_FLOAT_BYTES)
    cycles = builder.fmul(rates, _repeat_scalar(builder, arguments[1]))
    fraction = builder.fptrunc(builder.fsub(cycles, _call_llvm(builder, "rint", cycles)), _FLOAT_LANES)
    square = builder.fmul(fraction, fraction)

    def evaluate_series(max_degree: int) -> ir.Value:
        """Evaluate the cosine of half of the angle or, for an odd `max_degree`, its sine over `fraction`."""
        total = _FLOAT_LANES(None)
        for degree in range(max_degree, -1, -2):
            coefficient = (-1) ** (degree // 2) * math.pi**degree / math.factorial(degree)
            total = builder.fadd(builder.fmul(total, square, flags=_FLAGS), _FLOAT_LANES(coefficient), flags=_FLAGS)
        return total

    root = _Parts(evaluate_series(_TAYLOR_DEGREE - 1), builder.fmul(evaluate_series(_TAYLOR_DEGREE), fraction))
    return _generate_product(builder, root, root)


@inline_kernel
def compute_phasors(rates: np.ndarray, factor: float) -> Vector:
    """Return exp(2 pi j `rates` `factor`). The product is taken in float64, so that a long time loses no precision.

    :param rates: A contiguous array of LANE_COUNT float64 numbers, such as frequencies.
    :param factor: A float64, such as a time.
    """
    return _compute_phasors(rates, factor)


def _generate_product(builder: Any, left: _Parts, right: _Parts) -> ir.Value:
    real = builder.fmul(left.real, right.real, flags=_FLAGS)
    imag = builder.fmul(left.imag, right.real, flags=_FLAGS)
    if right.imag is not None:
        real = builder.fsub(real, builder.fmul(left.imag, right.imag, flags=_FLAGS), flags=_FLAGS)
        imag = builder.fadd(imag, builder.fmul(left.real, right.imag, flags=_FLAGS), flags=_FLAGS)
    return _join_parts(builder, real, imag)


def _generate_sum(builder: Any, left: _Parts, right: _Parts) -> ir.Value:
    imag = left.imag if right.imag is None else builder.fadd(left.imag, right.imag, flags=_FLAGS)
    return _join_parts(builder, builder.fadd(left.real, right.real, flags=_FLAGS), imag)


def _generate_difference(builder: Any, left: _Parts, right: _Parts) -> ir.Value:
    imag = left.imag if right.imag is None else builder.fsub(left.imag, right.imag, flags=_FLAGS)
    return _join_parts(builder, builder.fsub(left.real, right.real, flags=_FLAGS), imag)


def _register_operators(generate: Callable[[Any, _Parts, _Parts], ir.Value], *operators: Any) -> None:
    """Register operators whose left operand is a vector, and whose right operand is a vector or a scalar."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> ir.Value:
        left, right = (
            _split_parts(context, builder, *argument) for argument in zip(signature.args, arguments, strict=True)
        )
        return generate(builder, left, right)

    for function in operators:
        for right_type in (_VectorType, types.Number):
            _register_lowering(function, _VECTOR, _VectorType, right_type)(generate_code)


_register_operators(_generate_product, operator.mul, operator.imul)
_register_operators(_generate_sum, operator.add, operator.iadd)
_register_operators(_generate_difference, operator.sub, operator.isub)
