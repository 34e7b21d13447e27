"""The masked argmax of a linear layer's outputs, with four dot products at a time on SIMD vectors.

A dot product of 64 numbers takes four vector multiplications, and then eight instructions to sum the lanes. Four dot
products can share that reduction, but LLVM does not find this optimization, so the IR is generated here.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from sb3_nr._jit.decorators import inline_kernel, vectorized_kernel
from sb3_nr._jit.matmul import SIMD_LANES
from sb3_nr.masked_dqn.masks import WORD_BITS

_GROUP_SIZE = 4  # Dot products that share one reduction
_FLOAT32_BYTES = 4
_UINT64_ONE = np.uint64(1)
_INT32 = ir.IntType(32)


@cache
def get_argmax_kernel(input_size: int) -> Callable[..., None]:
    """Return the masked argmax kernel for layers with the given number of inputs.

    The kernel takes `(hidden, weight, bias, packed_masks, best_actions, best_values)`, all contiguous. It fills the
    last two with each sample's highest allowed output. A tie goes to the lowest index.

    :param input_size: The layer's input count, over which the kernel is unrolled
    """

    def fill_argmax(
        hidden: Any, weight: Any, bias: Any, packed_masks: Any, best_actions: Any, best_values: Any
    ) -> None:
        for sample_index in range(len(hidden)):
            best_actions[sample_index] = 0
            best_values[sample_index] = -np.inf
        # The outer loop is over mask words, so that the weights of one word's actions stay in the L1 cache.
        for first_action in range(0, len(weight), WORD_BITS):
            word_weight = weight[first_action:]
            word_bias = bias[first_action:]
            # Bits beyond the last action would cause an out-of-bounds read.
            valid_bits = ~np.uint64(0) >> np.uint64(max(WORD_BITS - len(word_weight), 0))
            for sample_index in range(len(hidden)):
                word = packed_masks[sample_index, first_action // WORD_BITS] & valid_bits
                inputs = hidden[sample_index]
                best_action = best_actions[sample_index]
                best_value = best_values[sample_index]
                if not word:
                    continue
                if best_value == -np.inf:  # The result must be an allowed action, even if all outputs are NaN.
                    best_action = first_action + np.int64(_count_trailing_zeros(word))
                # The highest set bit pads an incomplete last group.
                padding = (_UINT64_ONE << np.uint64(WORD_BITS - 1)) >> _count_leading_zeros(word)
                while word:
                    bit_0, word = _pop_lowest_bit(word, padding)
                    bit_1, word = _pop_lowest_bit(word, padding)
                    bit_2, word = _pop_lowest_bit(word, padding)
                    bit_3, word = _pop_lowest_bit(word, padding)
                    has_improvement, value_0, value_1, value_2, value_3 = _compute_output_group(
                        inputs, word_weight, word_bias, (bit_0, bit_1, bit_2, bit_3), input_size, best_value
                    )
                    if has_improvement:
                        for bit, value in ((bit_0, value_0), (bit_1, value_1), (bit_2, value_2), (bit_3, value_3)):
                            if value > best_value:
                                best_action = first_action + np.int64(bit)
                                best_value = value
                best_actions[sample_index] = best_action
                best_values[sample_index] = best_value

    # numba names the cache file after the function, and processes that write one file concurrently can corrupt it.
    fill_argmax.__qualname__ = f"fill_argmax_{input_size}"
    return vectorized_kernel(fill_argmax)


@inline_kernel
def _pop_lowest_bit(word: Any, padding: Any) -> Any:
    """Return the index of the lowest set bit of `word` (of `padding` if `word` is 0), and `word` without that bit."""
    return _count_trailing_zeros(word | padding), word & (word - _UINT64_ONE)


def _define_count_trailing_zeros(_typing_context: Any, word: Any) -> Any:
    def generate_code(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], ir.IntType(1)(0))  # The flag makes the result defined for 0.

    return word(word), generate_code


def _define_count_leading_zeros(_typing_context: Any, word: Any) -> Any:
    def generate_code(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.ctlz(arguments[0], ir.IntType(1)(0))

    return word(word), generate_code


def _define_output_group(
    _typing_context: Any, inputs: Any, weight: Any, bias: Any, output_indices: Any, input_size: Any, threshold: Any
) -> Any:
    """Define the intrinsic for `weight[output_indices] @ inputs + bias[output_indices]`, with four indices.

    It returns whether any result exceeds `threshold`, followed by the four results. The arrays must be contiguous, and
    `input_size` must be a compile-time constant.
    """

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        inputs_pointer, weight_pointer, bias_pointer = (
            context.make_array(array_type)(context, builder, array).data
            for array_type, array in zip(signature.args[:3], arguments[:3], strict=True)
        )
        index_tuple, _, threshold_value = arguments[3:]
        size = input_size.literal_value

        partial_sums = []
        for group_index in range(_GROUP_SIZE):
            output_index = builder.extract_value(index_tuple, group_index)
            row_pointer = builder.gep(weight_pointer, [builder.mul(output_index, output_index.type(size))])
            total = _load_vector(builder, builder.gep(bias_pointer, [output_index]), 0, 1)
            for start in range(0, size, SIMD_LANES):
                input_vector = _load_vector(builder, inputs_pointer, start, size)
                weight_vector = _load_vector(builder, row_pointer, start, size)
                product = builder.fmul(input_vector, weight_vector, flags=["contract"])
                total = builder.fadd(total, product, flags=["contract"])
            partial_sums.append(total)

        first_pair = _add_halves(builder, partial_sums[0], partial_sums[1], SIMD_LANES)
        second_pair = _add_halves(builder, partial_sums[2], partial_sums[3], SIMD_LANES)
        sums = _add_halves(builder, first_pair, second_pair, SIMD_LANES // 2)
        # A butterfly reduction leaves each sum in four adjacent lanes, and needs only short shuffles.
        for stride in (2, 1):
            sums = builder.fadd(
                sums, _shuffle_lanes(builder, sums, sums, [lane ^ stride for lane in range(SIMD_LANES)])
            )

        thresholds = builder.insert_element(sums.type(None), threshold_value, _INT32(0))
        thresholds = _shuffle_lanes(builder, thresholds, thresholds, [0] * SIMD_LANES)
        exceeds_bits = builder.bitcast(builder.fcmp_ordered(">", sums, thresholds), ir.IntType(SIMD_LANES))
        any_exceeds = builder.icmp_unsigned("!=", exceeds_bits, ir.IntType(SIMD_LANES)(0))
        outputs = [
            builder.extract_element(sums, _INT32(lane)) for lane in range(0, SIMD_LANES, SIMD_LANES // _GROUP_SIZE)
        ]
        return context.make_tuple(builder, signature.return_type, [any_exceeds, *outputs])

    return_type = types.Tuple([types.boolean, *[weight.dtype] * _GROUP_SIZE])
    return return_type(inputs, weight, bias, output_indices, input_size, weight.dtype), generate_code


_count_trailing_zeros: Any = intrinsic(_define_count_trailing_zeros)
_count_leading_zeros: Any = intrinsic(_define_count_leading_zeros)
_compute_output_group: Any = intrinsic(prefer_literal=True)(_define_output_group)


def _load_vector(builder: Any, pointer: Any, start: int, stop: int) -> Any:
    """Load the elements from `start` on into one vector, with zeros in the lanes from `stop` on."""
    element_count = min(SIMD_LANES, stop - start)
    vector_type = ir.VectorType(pointer.type.pointee, element_count)
    vector_pointer = builder.bitcast(builder.gep(pointer, [_INT32(start)]), vector_type.as_pointer())
    vector = builder.load(vector_pointer, align=_FLOAT32_BYTES)
    return _shuffle_lanes(builder, vector, vector_type(None), [min(lane, element_count) for lane in range(SIMD_LANES)])


def _add_halves(builder: Any, left: Any, right: Any, block_size: int) -> Any:
    """Add the two halves of each block of `block_size` lanes, which reduces two vectors to one."""
    half_size = block_size // 2
    lower_lanes = [lane for lane in range(2 * SIMD_LANES) if lane % block_size < half_size]
    lower = _shuffle_lanes(builder, left, right, lower_lanes)
    upper = _shuffle_lanes(builder, left, right, [lane + half_size for lane in lower_lanes])
    return builder.fadd(lower, upper)


def _shuffle_lanes(builder: Any, left: Any, right: Any, lanes: list[int]) -> Any:
    """Build a vector from the given lanes of the concatenation of `left` and `right`."""
    return builder.shuffle_vector(left, right, ir.VectorType(_INT32, len(lanes))(lanes))
