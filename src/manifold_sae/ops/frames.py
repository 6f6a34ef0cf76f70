"""Operations on groups of latents. Group g holds `order[offsets[g] : offsets[g + 1]]`."""

import numpy as np
import torch
from numba import prange
from torch import Tensor

from manifold_sae.ops.codes import Capacity, Codes, CsrIndices, compute_offsets, expand_ranges
from manifold_sae.ops.dispatch import DispatchedOp, compile_kernel
from manifold_sae.ops.products import add_row, dot

_JITTER = 1e-4  # the rows of a group may be linearly dependent


@DispatchedOp
def gather_group_entries(
    active: CsrIndices,
    order: Tensor,
    offsets: Tensor,
    scores: Tensor,
    capacity: Capacity | None = None,
) -> Codes:
    """Gather the entries of `scores` that belong to each row's active groups.

    Args:
        active: [n, groups] pattern of the active groups.
        order: [width] latent indices, sorted by group.
        offsets: [groups + 1] boundaries of the groups in `order`.
        scores: [n, width].
        capacity: If given, the result is padded or truncated to its `entry_count`.

    Returns:
        [n, width] codes, ordered by group within each row.
    """
    counts = active.zero_padding(offsets.diff()[active.columns])
    entry_count = None if capacity is None else capacity.entry_count
    indices, firing = expand_ranges(offsets[active.columns], counts, entry_count)
    row_offsets, columns = compute_offsets(counts)[active.offsets], order[indices % len(order)]
    if capacity is None:
        pattern = CsrIndices(row_offsets, columns, len(order))
    else:
        pattern = CsrIndices.from_padded(capacity.clamp_offsets(row_offsets), columns, len(order))
    return Codes(pattern, pattern.zero_padding(scores[active.rows[firing], pattern.columns]))


@gather_group_entries.on_cpu
def _gather_group_entries_cpu(
    active: CsrIndices,
    order: Tensor,
    offsets: Tensor,
    scores: Tensor,
    capacity: Capacity | None = None,
) -> Codes:
    if capacity is not None:
        return gather_group_entries.reference(active, order, offsets, scores, capacity)
    sizes = offsets.diff().index_select(0, active.columns)
    starts = compute_offsets(sizes).index_select(0, active.offsets)
    columns = starts.new_empty(int(starts[-1]))
    values = scores.new_empty(len(columns))
    _copy_group_entries(
        active.offsets, active.columns, order, offsets, scores.contiguous(), starts, columns, values
    )
    return Codes(CsrIndices(starts, columns, len(order)), values)


@compile_kernel
def _copy_group_entries(
    active_offsets: np.ndarray,
    groups: np.ndarray,
    order: np.ndarray,
    offsets: np.ndarray,
    scores: np.ndarray,
    starts: np.ndarray,
    columns: np.ndarray,
    values: np.ndarray,
) -> None:
    for row in prange(len(scores)):
        entry = starts[row]
        for firing in range(active_offsets[row], active_offsets[row + 1]):
            for i in range(offsets[groups[firing]], offsets[groups[firing] + 1]):
                columns[entry], values[entry] = order[i], scores[row, order[i]]
                entry += 1


@DispatchedOp
def orthonormalize_groups(matrix: Tensor, order: Tensor, offsets: Tensor) -> None:
    """Orthonormalize the rows of each group in place (Gram–Schmidt), except in groups of one.

    Args:
        matrix: [width, d].
        order: [width] row indices, sorted by group.
        offsets: [groups + 1] boundaries of the groups in `order`.
    """
    sizes = offsets.diff()
    for size in sizes[sizes > 1].unique().tolist():
        rows = order[offsets[:-1][sizes == size, None] + torch.arange(size, device=matrix.device)]
        frames = matrix[rows]
        gram = frames @ frames.mT + _JITTER * torch.eye(size, device=matrix.device)
        lower = torch.linalg.cholesky_ex(gram).L
        matrix[rows] = torch.linalg.solve_triangular(lower, frames, upper=False)


@orthonormalize_groups.on_cpu
@compile_kernel
def _orthonormalize_groups_cpu(matrix: np.ndarray, order: np.ndarray, offsets: np.ndarray) -> None:
    """Compute each row of the Cholesky factor from dot products with the orthonormalized rows."""
    for group in prange(len(offsets) - 1):
        rows = order[offsets[group] : offsets[group + 1]]
        lower = np.empty(len(rows), np.float32)
        for i in range(len(rows) if len(rows) > 1 else 0):
            row = matrix[rows[i]]
            remaining_energy = dot(row, row)
            for k in range(i):
                lower[k] = dot(row, matrix[rows[k]])
                remaining_energy -= lower[k] ** 2
            for k in range(i):
                add_row(row, -lower[k], matrix[rows[k]])
            inverse_norm = np.float32(1 / np.sqrt(max(remaining_energy, 0) + _JITTER))
            for j in range(len(row)):
                row[j] *= inverse_norm
