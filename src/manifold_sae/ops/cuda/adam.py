"""The sparse weight gradient and row-wise Adam, in one pass over the weights."""

import triton
import triton.language as tl
from torch import Tensor

from manifold_sae.ops.adam import _EPSILON, AdamState, apply_adam_step
from manifold_sae.ops.cuda.rows import launch_row_kernel, load_row, store_row, sum_entries
from manifold_sae.ops.products import LazySparseProduct

# A frequent latent has an entry for most rows of a batch, and one program would take longer to sum
# them than all others take together. So whole chunks of its entries are summed in parallel first.
_CHUNK_SIZE = 64


@apply_adam_step.on_cuda
def _adam_step(
    matrix: Tensor,
    adam_state: AdamState,
    dense: Tensor | None,
    sparse: LazySparseProduct | None,
    lr: float | Tensor,
    betas: tuple[float, float],
    unit_rows: bool,
) -> None:
    terms: tuple[Tensor | None, ...] = (None,) * 5
    if sparse is not None:
        weights, vectors = sparse
        chunk_sums = matrix.new_empty(len(weights.values) // _CHUNK_SIZE + 1, matrix.shape[1])
        terms = (weights.pattern.offsets, weights.columns, weights.values, vectors, chunk_sums)
        launch_row_kernel(_sum_chunk, chunk_sums, *terms, len(matrix), _CHUNK_SIZE)
    state = [tensor.contiguous() for tensor in (matrix, *adam_state)]
    lr = lr if isinstance(lr, Tensor) else matrix.new_full((), lr)
    lerp_weights = (1.0 - beta for beta in betas)
    launch_row_kernel(
        _update_row,
        matrix,
        *state,
        dense,
        *terms,
        _CHUNK_SIZE,
        lr,
        *lerp_weights,
        _EPSILON,
        unit_rows,
    )
    for tensor, updated in zip((matrix, *adam_state), state, strict=True):
        if updated is not tensor:
            tensor.copy_(updated)


@triton.jit(do_not_specialize=["row_count"])
def _sum_chunk(
    offsets: tl.tensor,
    row_indices: tl.tensor,
    weights: tl.tensor,
    vectors: tl.tensor,
    chunk_sums: tl.tensor,
    row_count: tl.tensor,
    CHUNK: tl.constexpr,
    d: tl.constexpr,
    D: tl.constexpr,
    E: tl.constexpr,
) -> None:
    """Sum a chunk of entries if they all belong to one row."""
    chunk = tl.program_id(0).to(tl.int64)
    start = chunk * CHUNK
    if start + CHUNK <= tl.load(offsets + row_count):
        low, high = row_count * 0, row_count
        while high - low > 1:  # a binary search for the row that holds `start`
            middle = (low + high) // 2
            is_before = tl.load(offsets + middle) <= start
            low, high = tl.where(is_before, middle, low), tl.where(is_before, high, middle)
        if start + CHUNK <= tl.load(offsets + high):
            total = sum_entries(start, start + CHUNK, row_indices, weights, vectors, d, D, E)
            store_row(chunk_sums, chunk, total, d, D)


@triton.jit
def _update_row(
    matrix: tl.tensor,
    momentum: tl.tensor,
    statistics: tl.tensor,
    dense: tl.tensor,
    offsets: tl.tensor,
    row_indices: tl.tensor,
    weights: tl.tensor,
    vectors: tl.tensor,
    chunk_sums: tl.tensor,
    CHUNK: tl.constexpr,
    lr: tl.tensor,
    first_lerp_weight: tl.tensor,
    second_lerp_weight: tl.tensor,
    epsilon: tl.constexpr,
    unit_rows: tl.constexpr,
    d: tl.constexpr,
    D: tl.constexpr,
    E: tl.constexpr,
) -> None:
    i = tl.program_id(0).to(tl.int64)
    gradient = tl.zeros((D,), tl.float32)
    if offsets is not None:
        start, stop = tl.load(offsets + i), tl.load(offsets + i + 1)
        first_chunk, end_chunk = tl.cdiv(start, CHUNK), stop // CHUNK
        if first_chunk < end_chunk:
            gradient += sum_entries(
                start, first_chunk * CHUNK, row_indices, weights, vectors, d, D, E
            )
            for chunk in range(first_chunk, end_chunk):
                gradient += load_row(chunk_sums, chunk, d, D)
            start = end_chunk * CHUNK
        gradient += sum_entries(start, stop, row_indices, weights, vectors, d, D, E)
    if dense is not None:
        gradient += load_row(dense, i, d, D)
    row, mean, row_statistics = (
        load_row(matrix, i, d, D),
        load_row(momentum, i, d, D),
        statistics + 3 * i,
    )
    second_moment, first_weight, second_weight = (
        tl.load(row_statistics),
        tl.load(row_statistics + 1),
        tl.load(row_statistics + 2),
    )
    tl.debug_barrier()  # every warp must have read the old state before one overwrites it
    if unit_rows:
        gradient -= tl.sum(gradient * row) * row
    mean += first_lerp_weight * (gradient - mean)
    second_moment += second_lerp_weight * (tl.sum(gradient * gradient) - second_moment)
    first_weight += first_lerp_weight * (1 - first_weight)
    second_weight += second_lerp_weight * (1 - second_weight)
    row -= tl.load(lr) / first_weight / (tl.sqrt(second_moment / second_weight) + epsilon) * mean
    if unit_rows:
        row /= tl.sqrt(tl.sum(row * row)) + epsilon
    store_row(matrix, i, row, d, D)
    store_row(momentum, i, mean, d, D)
    tl.store(row_statistics, second_moment)
    tl.store(row_statistics + 1, first_weight)
    tl.store(row_statistics + 2, second_weight)
