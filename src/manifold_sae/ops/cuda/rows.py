"""Kernel launchers and subroutines. Most kernels run one program per row, held in registers.

Their last three arguments are `d`, the row's length; `D`, that rounded up to a power of two; and
`E`, the number of sparse entries that a program loads at once.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_TILE = 4096  # values that a program handles at once
_MAX_ENTRIES = 32


def launch_kernel(kernel: Any, grid: tuple[int, ...], *arguments: Any, **settings: Any) -> None:
    """Launch `kernel` on contiguous `arguments`. An output must already be contiguous."""
    inputs = [a.detach().contiguous() if isinstance(a, Tensor) else a for a in arguments]
    with torch.cuda.device_of(inputs[0]):
        kernel[grid](*inputs, enable_fp_fusion=True, **settings)


def launch_row_kernel(kernel: Any, matrix: Tensor, *arguments: Any) -> None:
    """Launch `kernel` with one program for each row of `matrix`, and its `d`, `D` and `E`."""
    row_count, d = matrix.shape
    padded = triton.next_power_of_2(d)
    entries = max(1, min(_MAX_ENTRIES, _TILE // padded))
    warps = max(1, min(16, entries * padded // 1024))
    launch_kernel(kernel, (row_count,), *arguments, d=d, D=padded, E=entries, num_warps=warps)


@triton.jit
def load_row(matrix: tl.tensor, row: tl.tensor, d: tl.constexpr, D: tl.constexpr) -> tl.tensor:
    return tl.load(matrix + row * d + tl.arange(0, D), tl.arange(0, D) < d, 0.0)


@triton.jit
def store_row(
    matrix: tl.tensor, row: tl.tensor, values: tl.tensor, d: tl.constexpr, D: tl.constexpr
) -> None:
    tl.store(matrix + row * d + tl.arange(0, D), values, tl.arange(0, D) < d)


@triton.jit
def gather_rows(
    matrix: tl.tensor, row_indices: tl.tensor, mask: tl.tensor, d: tl.constexpr, D: tl.constexpr
) -> tl.tensor:
    """Return [E, D]: the rows of `matrix` at `row_indices`, or zeros where `mask` is false."""
    rows, j = tl.load(row_indices, mask, 0)[:, None], tl.arange(0, D)[None, :]
    return tl.load(matrix + rows * d + j, mask[:, None] & (j < d), 0.0)


@triton.jit
def sum_entries(
    start: tl.tensor,
    stop: tl.tensor,
    row_indices: tl.tensor,
    weights: tl.tensor,
    matrix: tl.tensor,
    d: tl.constexpr,
    D: tl.constexpr,
    E: tl.constexpr,
) -> tl.tensor:
    """Return Σ weights[i]·matrix[row_indices[i]] for i from `start` up to `stop`."""
    total = tl.zeros((D,), tl.float32)
    for first in range(start, stop, E):
        entries = first + tl.arange(0, E)
        mask = entries < stop
        weight = tl.load(weights + entries, mask, 0.0)[:, None]
        total += tl.sum(weight * gather_rows(matrix, row_indices + entries, mask, d, D), 0)
    return total
