"""An approximate x @ weight.T in 8-bit integers, for CPUs with AVX-512 VNNI or AMX.

Each row is scaled so that its largest entry is ±127, and oneDNN multiplies the integers. For
Gaussian rows, an entry's error is about 1% of the entries' standard deviation.
"""

import numpy as np
import torch
from numba import prange
from torch import Tensor

from manifold_sae.ops.dispatch import compile_kernel
from manifold_sae.ops.memory_pool import allocate_pooled
from manifold_sae.ops.outlier_columns import split_outlier_columns

_MAX_LEVEL = np.float32(127)
_FLOAT32_TOLERANCE = 1e-5


@split_outlier_columns()
def matmul_int8(x: Tensor, weight: Tensor) -> Tensor:
    """Approximate x @ weight.T, [n, width], for `x` [n, d] and `weight` [width, d]."""
    if x.shape[1] == 1:  # `_int_mm` misreads the strides of a one-row right operand
        return x.detach() * weight.detach().T
    return _matmul_quantized(*quantize_matrix(x), *quantize_matrix(weight))


def compute_upper_bounds(x: Tensor, weight: Tensor) -> Tensor:
    """Compute an upper bound on each entry of x @ weight.T, for d ≥ 2.

    With x̂ and ŵ quantized, x·w − x̂·ŵ = (x − x̂)·w + x̂·(w − ŵ), and Cauchy–Schwarz bounds each
    term.
    """
    left, right = quantize_matrix(x), quantize_matrix(weight)
    (x_norm, x_error), (w_norm, w_error) = _compute_norms(x, *left), _compute_norms(weight, *right)
    rows = torch.stack([x_error + _FLOAT32_TOLERANCE * x_norm, x_norm + x_error], 1)
    return _matmul_quantized(*left, *right).addmm_(rows, torch.stack([w_norm, w_error]))


def _matmul_quantized(
    left: Tensor, left_scales: Tensor, right: Tensor, right_scales: Tensor
) -> Tensor:
    out = allocate_pooled(len(left), len(right))
    torch._int_mm(left, right.T, out=out.view(torch.int32))
    _dequantize_product(out, left_scales, right_scales)
    return out


def _compute_norms(matrix: Tensor, levels: Tensor, scales: Tensor) -> Tensor:
    """Compute [2, rows]: the norm of each row, and of its quantization error."""
    norms = matrix.new_empty(2, len(matrix))
    _fill_norms(matrix.contiguous(), levels, scales, norms)
    return norms


@compile_kernel
def _fill_norms(
    matrix: np.ndarray, levels: np.ndarray, scales: np.ndarray, norms: np.ndarray
) -> None:
    for i in prange(len(matrix)):
        energy = error_energy = 0.0  # float64, in which no square underflows
        for j in range(matrix.shape[1]):
            energy += np.float64(matrix[i, j]) ** 2
            error_energy += np.float64(matrix[i, j] - np.float32(levels[i, j]) * scales[i]) ** 2
        norms[0, i], norms[1, i] = np.sqrt(energy), np.sqrt(error_energy)


def quantize_matrix(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Quantize `matrix` to int8, and return the integers and the scale of each row."""
    levels, scales = torch.empty(matrix.shape, dtype=torch.int8), matrix.new_empty(len(matrix))
    _quantize_rows(matrix.contiguous(), levels, scales)
    return levels, scales


@compile_kernel
def _quantize_rows(matrix: np.ndarray, levels: np.ndarray, scales: np.ndarray) -> None:
    bits = matrix.view(np.int32)
    for i in prange(len(matrix)):
        max_bits = np.int32(0)  # magnitudes order like their bits, and an integer max vectorizes
        for j in range(matrix.shape[1]):
            max_bits = max(max_bits, np.int32(bits[i, j] & 0x7FFFFFFF))
        max_abs = np.int32(max_bits).view(np.float32)
        scales[i] = max_abs / _MAX_LEVEL
        if not 1e-30 < max_abs < np.inf:  # NaN and infinity propagate through the scale
            levels[i] = 0
            continue
        gain = _MAX_LEVEL / max_abs
        for j in range(matrix.shape[1]):
            levels[i, j] = np.int32(np.rint(matrix[i, j] * gain))


@compile_kernel
def _dequantize_product(out: np.ndarray, row_scales: np.ndarray, column_scales: np.ndarray) -> None:
    """Convert `out`, which holds the bits of int32 values, to scaled float32 in place."""
    for i in prange(len(out)):
        row, scale = out[i], row_scales[i]
        for j in range(len(row)):
            row[j] = np.float32(np.float32(row[j]).view(np.int32)) * (scale * column_scales[j])
