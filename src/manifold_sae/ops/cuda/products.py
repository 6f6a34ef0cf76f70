"""Sparse decoding and sampled dot products, alone and fused into the reconstruction loss."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from manifold_sae.ops.codes import Codes, CsrIndices
from manifold_sae.ops.cuda.rows import (
    gather_rows,
    launch_row_kernel,
    load_row,
    store_row,
    sum_entries,
)
from manifold_sae.ops.layers import compute_nested_residuals
from manifold_sae.ops.products import sddmm, spmm_add_


@spmm_add_.on_cuda
def _spmm_add_(codes: Codes, matrix: Tensor, out: Tensor) -> Tensor:
    entries = (codes.pattern.offsets, codes.columns, codes.values)
    launch_row_kernel(_accumulate_row, out, *entries, matrix, contiguous := out.contiguous())
    return out if contiguous is out else out.copy_(contiguous)


@triton.jit
def _accumulate_row(
    offsets: tl.tensor,
    columns: tl.tensor,
    values: tl.tensor,
    matrix: tl.tensor,
    out: tl.tensor,
    d: tl.constexpr,
    D: tl.constexpr,
    E: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    start, stop = tl.load(offsets + row), tl.load(offsets + row + 1)
    total = sum_entries(start, stop, columns, values, matrix, d, D, E)
    store_row(out, row, load_row(out, row, d, D) + total, d, D)


@sddmm.on_cuda
def _sddmm(pattern: CsrIndices, x: Tensor, matrix: Tensor) -> Tensor:
    out = x.new_zeros(len(pattern.columns))
    launch_row_kernel(_compute_row_dots, x, pattern.offsets, pattern.columns, x, matrix, out)
    return out


@triton.jit
def _compute_row_dots(
    offsets: tl.tensor,
    columns: tl.tensor,
    x: tl.tensor,
    matrix: tl.tensor,
    out: tl.tensor,
    d: tl.constexpr,
    D: tl.constexpr,
    E: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    x_row, stop = load_row(x, row, d, D)[None, :], tl.load(offsets + row + 1)
    for first in range(tl.load(offsets + row), stop, E):
        entries = first + tl.arange(0, E)
        mask = entries < stop
        gathered = gather_rows(matrix, columns + entries, mask, d, D)
        tl.store(out + entries, tl.sum(gathered * x_row, 1), mask)


@compute_nested_residuals.on_cuda
def _compute_nested_residuals(
    codes: Codes,
    weight: Tensor,
    bias: Tensor,
    x: Tensor,
    tier: Tensor,
    tier_weights: Tensor,
    with_value_gradients: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    value_gradients = torch.zeros_like(codes.values)
    results = (
        x.new_empty(len(x), len(tier_weights)),
        x.new_empty(len(x), len(tier_weights), len(bias)),
        value_gradients,
    )
    inputs = (
        codes.pattern.offsets,
        codes.columns,
        codes.values,
        tier,
        weight,
        bias,
        x,
        tier_weights,
    )
    launch_row_kernel(
        _compute_row_residuals, x, *inputs, *results, len(tier_weights), with_value_gradients
    )
    return results


@triton.jit
def _compute_row_residuals(
    offsets: tl.tensor,
    columns: tl.tensor,
    values: tl.tensor,
    tier: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    x: tl.tensor,
    tier_weights: tl.tensor,
    errors: tl.tensor,
    gradients: tl.tensor,
    value_gradients: tl.tensor,
    depth: tl.constexpr,
    with_value_gradients: tl.constexpr,
    d: tl.constexpr,
    D: tl.constexpr,
    E: tl.constexpr,
) -> None:
    """Decode the whole code, then subtract one tier at a time, so that no residual is stored."""
    row = tl.program_id(0).to(tl.int64)
    start, stop = tl.load(offsets + row), tl.load(offsets + row + 1)
    residual = load_row(bias, 0, d, D) - load_row(x, row, d, D)
    residual += sum_entries(start, stop, columns, values, weight, d, D, E)
    gradient = tl.zeros((D,), tl.float32)
    for t in range(depth - 1, -1, -1):
        gradient += tl.load(tier_weights + t) * residual
        store_row(gradients, row * depth + t, gradient, d, D)
        tl.store(errors + row * depth + t, tl.sum(residual * residual))
        for first in range(start, stop, E):
            entries = first + tl.arange(0, E)
            mask = tl.load(tier + entries, entries < stop, -1) == t
            gathered = gather_rows(weight, columns + entries, mask, d, D)
            if with_value_gradients:
                tl.store(value_gradients + entries, tl.sum(gathered * gradient[None, :], 1), mask)
            if depth > 1:
                residual -= tl.sum(tl.load(values + entries, mask, 0.0)[:, None] * gathered, 0)
