"""Adam with one second moment per row, fused with the sparse gradient that feeds it."""

from typing import NamedTuple

import numpy as np
import torch
from numba import prange
from torch import Tensor

from manifold_sae.ops.dispatch import DispatchedOp, compile_kernel
from manifold_sae.ops.products import LazySparseProduct, add_rows, dot
from manifold_sae.ops.vectors import prefetch_line

_EPSILON = 1e-12
_MIN_MOMENTUM = np.float32(1e-30)


class AdamState(NamedTuple):
    """The optimizer state of one matrix. Zeroing a row of both tensors resets that row."""

    momentum: Tensor
    """[rows, d]: the first moment."""
    statistics: Tensor
    """[rows, 3]: the moving squared gradient norm, and the bias corrections of both moments."""

    @classmethod
    def create_zeros(cls, matrix: Tensor) -> "AdamState":
        return cls(torch.zeros_like(matrix), matrix.new_zeros(len(matrix), 3))


@DispatchedOp
def apply_adam_step(
    matrix: Tensor,
    adam_state: AdamState,
    dense: Tensor | None,
    sparse: LazySparseProduct | None,
    lr: float | Tensor,
    betas: tuple[float, float],
    unit_rows: bool,
) -> None:
    """Apply one row-wise Adam update to `matrix`, in place.

    One second moment per row makes the update invariant to a change of basis.

    Args:
        matrix: [rows, d] weights.
        adam_state: The optimizer state of `matrix`, updated in place.
        dense: [rows, d] dense term of the gradient, or None.
        sparse: The sparse term of the gradient, or None.
        lr: The approximate norm of each row's update.
        betas: The decay rates of the first and second moments.
        unit_rows: Whether to constrain the rows to the unit sphere.
    """
    gradient = torch.zeros_like(matrix) if sparse is None else sparse.to_dense()
    if dense is not None:
        gradient += dense
    if unit_rows:
        gradient -= torch.linalg.vecdot(gradient, matrix)[:, None] * matrix
    second_moment, first_correction, second_correction = adam_state.statistics.T
    adam_state.momentum.lerp_(gradient, 1 - betas[0])
    second_moment.lerp_(gradient.square().sum(1), 1 - betas[1])
    first_correction += (1 - betas[0]) * (1 - first_correction)
    second_correction += (1 - betas[1]) * (1 - second_correction)
    step = lr / first_correction / ((second_moment / second_correction).sqrt() + _EPSILON)
    matrix -= step[:, None] * adam_state.momentum
    if unit_rows:
        matrix /= matrix.norm(dim=1, keepdim=True) + _EPSILON


@apply_adam_step.on_cpu
def _apply_adam_step_cpu(
    matrix: Tensor,
    adam_state: AdamState,
    dense: Tensor | None,
    sparse: LazySparseProduct | None,
    lr: float | Tensor,
    betas: tuple[float, float],
    unit_rows: bool,
) -> None:
    # Empty arrays replace absent arguments, so that one compiled kernel covers every case.
    empty, no_indices = matrix[:0], torch.empty(0, dtype=torch.int64)
    terms = (no_indices, no_indices, empty.flatten(), empty)
    if sparse is not None:
        weights = sparse.weights
        terms = (weights.pattern.offsets, weights.columns, weights.values, sparse.vectors)
    dense = empty if dense is None else dense.contiguous()
    _update_rows(matrix, *adam_state, dense, *terms, float(lr), *betas, unit_rows)


@compile_kernel
def _update_rows(
    matrix: np.ndarray,
    momentum: np.ndarray,
    statistics: np.ndarray,
    dense: np.ndarray,
    offsets: np.ndarray,
    indices: np.ndarray,
    weights: np.ndarray,
    vectors: np.ndarray,
    lr: float,
    beta1: float,
    beta2: float,
    unit_rows: bool,
) -> None:
    row_count, d = matrix.shape
    alpha = np.float32(1 - beta1)
    task_count = min(row_count, 64)
    for task in prange(task_count):
        gradient = np.empty(d, np.float32)
        # Frequent latents are adjacent, so strided blocks balance the load across threads.
        for block in range(16 * task, row_count, 16 * task_count):
            for i in range(block, min(block + 16, row_count)):
                row, mean, stats = matrix[i], momentum[i], statistics[i]
                for j in range(0, d, 16):  # overlap the loads with the gradient sum
                    prefetch_line(row, j)
                    prefetch_line(mean, j)
                if len(dense):
                    for j in range(d):
                        gradient[j] = dense[i, j]
                else:
                    for j in range(d):
                        gradient[j] = 0
                if len(offsets):
                    start, stop = offsets[i], offsets[i + 1]
                    add_rows(gradient, indices[start:stop], weights[start:stop], vectors)
                if unit_rows:
                    radial = dot(gradient, row)
                    for j in range(d):
                        gradient[j] -= radial * row[j]
                stats[0] += (1 - beta2) * (dot(gradient, gradient) - stats[0])
                stats[1] += (1 - beta1) * (1 - stats[1])
                stats[2] += (1 - beta2) * (1 - stats[2])
                step = np.float32(lr / stats[1] / (np.sqrt(stats[0] / stats[2]) + _EPSILON))
                for j in range(d):
                    updated = mean[j] + alpha * (gradient[j] - mean[j])
                    # Without gradient, the momentum would decay into slow subnormal numbers.
                    mean[j] = np.float32(0) if abs(updated) < _MIN_MOMENTUM else updated
                    row[j] -= step * updated
                if unit_rows:
                    inverse_norm = np.float32(1 / (np.sqrt(dot(row, row)) + _EPSILON))
                    for j in range(d):
                        row[j] *= inverse_norm
