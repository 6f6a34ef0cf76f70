"""Gram–Schmidt within groups of rows."""

import triton
import triton.language as tl
from torch import Tensor

from manifold_sae.ops.cuda.rows import launch_kernel, load_row, store_row
from manifold_sae.ops.frames import _JITTER, orthonormalize_groups


@orthonormalize_groups.on_cuda
def _orthonormalize_groups(matrix: Tensor, order: Tensor, offsets: Tensor) -> None:
    sizes = (matrix.shape[1], triton.next_power_of_2(matrix.shape[1]))
    launch_kernel(_orthonormalize_run, (len(offsets) - 1,), matrix, order, offsets, _JITTER, *sizes)


@triton.jit
def _orthonormalize_run(
    matrix: tl.tensor,
    order: tl.tensor,
    offsets: tl.tensor,
    jitter: tl.constexpr,
    d: tl.constexpr,
    D: tl.constexpr,
) -> None:
    start, stop = tl.load(offsets + tl.program_id(0)), tl.load(offsets + tl.program_id(0) + 1)
    for i in range(start, tl.where(stop - start > 1, stop, start)):
        row = load_row(matrix, tl.load(order + i), d, D)
        remainder, squared_norm = row, tl.sum(row * row)
        for k in range(start, i):
            finished = load_row(matrix, tl.load(order + k), d, D)
            overlap = tl.sum(row * finished)
            remainder -= overlap * finished
            squared_norm -= overlap * overlap
        remainder /= tl.sqrt(tl.maximum(squared_norm, 0.0) + jitter)
        store_row(matrix, tl.load(order + i), remainder, d, D)
        tl.debug_barrier()
