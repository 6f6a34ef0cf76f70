"""An approximate x @ weight.T in 8-bit integers, for x86 CPUs whose widest vectors are AVX2.

Libraries accumulate in 32 bits, which on AVX2 is no faster than float32. Here each row is scaled to
a norm below √2¹⁵, so by Cauchy–Schwarz every dot product fits in 16 bits, and wraparound in partial
sums does not affect the result. That doubles the products per instruction. The error of an entry is
about ‖x‖·‖w‖ / 430, independent of d.
"""

from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir
from numba import prange, types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic
from torch import Tensor

from manifold_sae.ops.dispatch import compile_inline, compile_kernel
from manifold_sae.ops.memory_pool import allocate_pooled
from manifold_sae.ops.outlier_columns import split_outlier_columns
from manifold_sae.ops.products import dot

_MAX_NORM = 181  # ⌊√2¹⁵⌋
_ROWS, _COLUMNS = 6, 32  # a tile's accumulators use twelve of the sixteen vector registers
_PANELS_PER_TASK, _TILES_PER_TASK = 8, 16
# About 30 times the root mean square. Splitting off such a column leaves this product's ordinary
# top-32 agreement with float32, 0.87 to 0.96, short of the 0.99 required on such data.
_MAX_ENERGY_RATIO = 400


@cache
def can_emit_avx2() -> bool:
    """Return whether Numba may emit AVX2, which `NUMBA_CPU_NAME=generic` forbids on any CPU."""
    _triple, _cpu_name, features = cpu_target.target_context.codegen().magic_tuple()
    return "+avx2" in features.split(",")


@split_outlier_columns(_MAX_ENERGY_RATIO)
def matmul_avx2(x: Tensor, weight: Tensor) -> Tensor:
    """Approximate x @ weight.T, [n, width], for `x` [n, d] and `weight` [width, d]."""
    pairs = -(-x.shape[1] // 2)
    tiles, panels = -(-len(x) // _ROWS), -(-len(weight) // _COLUMNS)
    left, left_scales = np.empty((tiles, pairs, _ROWS), np.uint32), np.empty(len(x), np.float32)
    right = np.empty((panels, pairs, _COLUMNS), np.uint16)
    right_scales = np.empty(len(weight), np.float32)
    initial = np.empty((panels, _COLUMNS), np.int16)
    _pack_inputs(x.contiguous(), left, left_scales)
    _pack_weights(weight.contiguous(), right, right_scales, initial)
    out = allocate_pooled(len(x), len(weight))
    _multiply_packed(left, left_scales, right, right_scales, initial, out)
    return out


@compile_inline
def _quantize_row(row: np.ndarray, max_level: int, out: np.ndarray) -> tuple[Any, np.int32]:
    """Quantize `row` into `out`, and return its scale and the sum of its integers."""
    norm = np.sqrt(dot(row, row))
    gain = np.float32((_MAX_NORM - 2 - len(row) / 2000) / norm if 0 < norm < np.inf else 0)
    while True:
        squares, total, peak = np.int32(0), np.int32(0), np.int32(0)
        for j in range(len(row)):
            level = np.int32(np.rint(row[j] * gain)) if gain else np.int32(0)
            out[j] = level
            squares, total = np.int32(squares + level * level), np.int32(total + level)
            peak = max(peak, np.int32(abs(level)))
        if squares <= _MAX_NORM**2 and peak <= max_level:
            return (1 / gain if gain else norm), total
        gain *= np.float32(min(0.98, max_level / peak))


@compile_kernel
def _pack_inputs(x: np.ndarray, packed: np.ndarray, scales: np.ndarray) -> None:
    """Quantize `x`, storing each pair unsigned and twice to fill a 32-bit broadcast."""
    for tile in prange(len(packed)):
        levels = np.zeros(2 * packed.shape[1], np.int8)
        pairs = levels.view(np.uint16)
        for i in range(_ROWS):
            row = tile * _ROWS + i
            if row < len(x):
                scales[row] = _quantize_row(x[row], 127, levels)[0]
            for k in range(len(pairs)):
                packed[tile, k, i] = (pairs[k] ^ 0x8080) * 0x10001


@compile_kernel
def _pack_weights(
    weight: np.ndarray, packed: np.ndarray, scales: np.ndarray, initial: np.ndarray
) -> None:
    """Quantize `weight` to ±63, so that the sum of a pair's products never saturates.

    `initial` receives each accumulator's initial value, which cancels the inputs' offset of 128.
    """
    for panel in prange(len(packed)):
        levels = np.zeros(2 * packed.shape[1], np.int8)
        pairs = levels.view(np.uint16)
        for i in range(_COLUMNS):
            row = panel * _COLUMNS + i
            if row < len(weight):
                scales[row], total = _quantize_row(weight[row], 63, levels)
                initial[panel, i] = -128 * total
            for k in range(len(pairs)):
                packed[panel, k, i] = pairs[k]


@intrinsic
def _multiply_tile(_: Any, left: Any, right: Any, initial: Any, out: Any) -> Any:
    """Emit out[_ROWS, _COLUMNS] = initial + left·right with vpmaddubsw, which LLVM does not use."""

    def emit_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        arrays = [
            context.make_array(ir_type)(context, builder, value)
            for ir_type, value in zip(signature.args, arguments, strict=True)
        ]
        bytes_, words = ir.VectorType(ir.IntType(8), 32), ir.VectorType(ir.IntType(16), 16)
        doubles = ir.VectorType(ir.IntType(32), 8)
        multiply = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(words, [bytes_, bytes_]), "llvm.x86.avx2.pmadd.ub.sw"
        )

        def get_pointer(array: int, ir_type: Any, index: Any, stride: int, offset: int) -> Any:
            flat = builder.add(builder.mul(index, index.type(stride)), index.type(offset))
            return builder.gep(builder.bitcast(arrays[array].data, ir_type.as_pointer()), [flat])

        zero, halves = cgutils.intp_t(0), range(_COLUMNS // 16)
        first = [builder.load(get_pointer(2, words, zero, 0, h), align=2) for h in halves]
        sums = [[cgutils.alloca_once_value(builder, v) for v in first] for _ in range(_ROWS)]
        with cgutils.for_range(builder, builder.extract_value(arrays[0].shape, 0)) as loop:
            pointers = [get_pointer(1, bytes_, loop.index, 2, h) for h in halves]
            weights = [builder.load(pointer, align=2) for pointer in pointers]
            for row in range(_ROWS):
                pair = builder.load(get_pointer(0, doubles.element, loop.index, _ROWS, row))
                lanes = builder.insert_element(doubles(None), pair, ir.IntType(32)(0))
                inputs = builder.bitcast(
                    builder.shuffle_vector(lanes, lanes, doubles(None)), bytes_
                )
                for total, weight in zip(sums[row], weights, strict=True):
                    product = builder.call(multiply, [inputs, weight])
                    builder.store(builder.add(builder.load(total), product), total)
        for position, total in enumerate(total for row in sums for total in row):
            builder.store(builder.load(total), get_pointer(3, words, zero, 0, position), align=2)

    return types.void(left, right, initial, out), emit_ir


@compile_kernel
def _multiply_packed(
    left: np.ndarray,
    left_scales: np.ndarray,
    right: np.ndarray,
    right_scales: np.ndarray,
    initial: np.ndarray,
    out: np.ndarray,
) -> None:
    bands, chunks = -(-len(right) // _PANELS_PER_TASK), -(-len(left) // _TILES_PER_TASK)
    for task in prange(bands * chunks):
        sums = np.empty((_ROWS, _COLUMNS), np.int16)
        band, chunk = np.int64(task) // chunks, np.int64(task) % chunks
        first_panel, first_tile = int(band * _PANELS_PER_TASK), int(chunk * _TILES_PER_TASK)
        for tile in range(first_tile, min(first_tile + _TILES_PER_TASK, len(left))):
            for panel in range(first_panel, min(first_panel + _PANELS_PER_TASK, len(right))):
                _multiply_tile(left[tile], right[panel], initial[panel], sums)
                column = np.uint64(panel * _COLUMNS)
                for i in range(min(_ROWS, len(out) - tile * _ROWS)):
                    row = np.uint64(tile * _ROWS + i)
                    scale = left_scales[row]
                    if column + _COLUMNS <= out.shape[1]:  # a constant length vectorizes fully
                        for j in range(np.uint64(_COLUMNS)):
                            step = scale * right_scales[column + j]
                            out[row, column + j] = np.float32(sums[i, j]) * step
                    else:
                        for j in range(np.uint64(out.shape[1]) - column):
                            step = scale * right_scales[column + j]
                            out[row, column + j] = np.float32(sums[i, j]) * step
