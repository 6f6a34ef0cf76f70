"""Products of a sparse matrix with dense matrices. They record no gradients."""

from typing import NamedTuple

import numpy as np
import torch
from numba import prange
from torch import Tensor

from manifold_sae.ops.codes import Codes, CsrIndices, transpose_codes
from manifold_sae.ops.dispatch import DispatchedOp, compile_inline, compile_kernel


@compile_inline
def add_rows(out: np.ndarray, indices: np.ndarray, weights: np.ndarray, matrix: np.ndarray) -> None:
    """Add Σ weights[i]·matrix[indices[i]] to `out`, unrolled by four to reduce stores."""
    unrolled_count = len(indices) - len(indices) % 4
    for i in range(0, unrolled_count, 4):
        a, b = matrix[indices[i]], matrix[indices[i + 1]]
        c, e = matrix[indices[i + 2]], matrix[indices[i + 3]]
        wa, wb, wc, we = weights[i], weights[i + 1], weights[i + 2], weights[i + 3]
        for j in range(len(out)):
            out[j] += wa * a[j] + wb * b[j] + wc * c[j] + we * e[j]
    for i in range(unrolled_count, len(indices)):
        add_row(out, weights[i], matrix[indices[i]])


@compile_inline
def add_row(out: np.ndarray, weight: float, row: np.ndarray) -> None:
    for j in range(len(out)):
        out[j] += weight * row[j]


@compile_inline
def dot(a: np.ndarray, b: np.ndarray) -> np.float32:
    """Compute the float32 dot product of two vectors, inside a kernel.

    Args:
        a: [d].
        b: [d].

    Returns:
        A scalar.
    """
    total = np.float32(0)
    for j in range(len(a)):
        total += a[j] * b[j]
    return total


@DispatchedOp
def spmm_add_(codes: Codes, matrix: Tensor, out: Tensor) -> Tensor:
    """Add codes @ matrix to `out`, in place.

    Args:
        codes: [rows, width].
        matrix: [width, d].
        out: [rows, d].

    Returns:
        `out`.
    """
    return out.add_(
        torch.nn.functional.embedding_bag(
            codes.columns,
            matrix.detach(),
            codes.pattern.offsets,
            mode="sum",
            per_sample_weights=codes.values.detach(),
            include_last_offset=True,
        )
    )


@spmm_add_.on_cpu
def _spmm_add_cpu(codes: Codes, matrix: Tensor, out: Tensor) -> Tensor:
    values = codes.values.contiguous()
    _accumulate_rows(codes.pattern.offsets, codes.columns, values, matrix.contiguous(), out)
    return out


@compile_kernel
def _accumulate_rows(
    offsets: np.ndarray,
    columns: np.ndarray,
    values: np.ndarray,
    matrix: np.ndarray,
    out: np.ndarray,
) -> None:
    for row in prange(len(out)):
        start, stop = offsets[row], offsets[row + 1]
        add_rows(out[row], columns[start:stop], values[start:stop], matrix)


@DispatchedOp
def sddmm(pattern: CsrIndices, x: Tensor, matrix: Tensor) -> Tensor:
    """Compute the entries of x @ matrix.T that are in `pattern` (a sampled dense-dense product).

    Args:
        pattern: [rows, width] entries to compute.
        x: [rows, d].
        matrix: [width, d].

    Returns:
        [entries].
    """
    chunk_size = max(1, 2**24 // x.shape[1])  # bounds the memory of the gathered rows
    pairs = zip(pattern.rows.split(chunk_size), pattern.columns.split(chunk_size), strict=True)
    x, matrix = x.detach(), matrix.detach()
    return torch.cat([torch.linalg.vecdot(x[rows], matrix[columns]) for rows, columns in pairs])


@sddmm.on_cpu
def _sddmm_cpu(pattern: CsrIndices, x: Tensor, matrix: Tensor) -> Tensor:
    out = x.new_zeros(len(pattern.columns))
    _fill_dot_products(pattern.offsets, pattern.columns, x.contiguous(), matrix.contiguous(), out)
    return out


@compile_kernel
def _fill_dot_products(
    offsets: np.ndarray, columns: np.ndarray, x: np.ndarray, matrix: np.ndarray, out: np.ndarray
) -> None:
    for row in prange(len(x)):
        for entry in range(offsets[row], offsets[row + 1]):
            out[entry] = dot(x[row], matrix[columns[entry]])


class LazySparseProduct(NamedTuple):
    """The unevaluated product `weights @ vectors`: the weight gradient of a sparse layer."""

    weights: Codes
    vectors: Tensor

    @classmethod
    def from_transposed(
        cls, codes: Codes, x: Tensor, tiers: Tensor | None = None
    ) -> "LazySparseProduct":
        """Build codes.T @ x. With `tiers`, [entries], `x` is [rows, tier_count, d]."""
        tier_count = 1 if tiers is None else x.shape[1]
        weights = transpose_codes(codes, codes.columns if tiers is None else tiers, tier_count)
        return cls(weights, x.detach().flatten(0, -2).contiguous())

    def to_dense(self) -> Tensor:
        zeros = self.vectors.new_zeros(self.weights.row_count, self.vectors.shape[1])
        return spmm_add_(self.weights, self.vectors, zeros)
