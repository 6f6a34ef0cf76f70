"""Selection of sparse entries from a dense score matrix."""

from collections.abc import Callable

import numpy as np
import torch
from numba import prange
from torch import Tensor

from manifold_sae.ops.codes import Capacity, Codes, CsrIndices, compute_offsets, find_range_ids
from manifold_sae.ops.dispatch import DispatchedOp, compile_inline, compile_kernel
from manifold_sae.ops.vectors import (
    LANES,
    compare_greater,
    count_set_bits,
    count_trailing_zeros,
    load_vector,
)

Reduce = Callable[[Tensor], Tensor]
"""The mean of a tensor over all training processes."""

_BIN_COUNT = 4096
_TILE_ROWS = 32
# `update_batch_threshold` bins a positive float32 by its leading bits: 128 bins for each power of
# two from 2^−20 to 2^12.
LOG_BIN_SHIFT, FIRST_LOG_BIN, LOG_BIN_COUNT = 16, (127 - 20) * 128, 32 * 128
_MAX_SCORE = np.float32(3e38)


def reduce_identity(tensor: Tensor) -> Tensor:
    """Reduce over a single process.

    Args:
        tensor: Any tensor.

    Returns:
        `tensor` itself.
    """
    return tensor


@DispatchedOp
def above(scores: Tensor, floors: Tensor, capacity: Capacity | None = None) -> Codes:
    """Select the entries of `scores` that exceed their column's threshold.

    Args:
        scores: [n, width].
        floors: [width] thresholds, or one scalar.
        capacity: If given, the result is padded or truncated to its `entry_count`.

    Returns:
        [n, width] codes.
    """
    is_above = scores > floors
    if capacity is None:
        rows, columns = is_above.nonzero().T.contiguous()
        return Codes(CsrIndices.from_coo(rows, columns, *scores.shape), scores[rows, columns])
    rows, columns = is_above.nonzero_static(size=capacity.entry_count).T
    offsets = capacity.clamp_offsets(compute_offsets(is_above.sum(1)))
    pattern = CsrIndices.from_padded(offsets, columns, scores.shape[1])
    return Codes(pattern, pattern.zero_padding(scores[rows, columns]))


@above.on_cpu
def _select_above_cpu(scores: Tensor, floors: Tensor, capacity: Capacity | None = None) -> Codes:
    if capacity is not None:
        return above.reference(scores, floors, capacity)
    row_count, width = scores.shape
    scores = scores.contiguous()
    masks = np.empty((row_count, -(-width // LANES)), np.uint64)
    offsets = torch.empty(row_count + 1, dtype=torch.int64)
    _mask_rows(scores, floors.expand(width).contiguous(), masks, offsets)
    columns = offsets.new_empty(int(offsets[-1]))
    values = scores.new_empty(len(columns))
    _gather_masked(scores, masks, offsets, columns, values)
    return Codes(CsrIndices(offsets, columns, width), values)


@compile_inline
def _mask_above(line: np.ndarray, floors: np.ndarray, masks: np.ndarray) -> int:
    """Set a bit of `masks` for each entry of `line` above its floor, and return their count."""
    count = 0
    for word in range(len(line) // LANES):
        bits = compare_greater(load_vector(line, LANES * word), load_vector(floors, LANES * word))
        masks[word] = bits
        count += count_set_bits(bits)
    if len(line) % LANES:
        bits = np.uint64(0)
        for i in range(len(line) // LANES * LANES, len(line)):
            bits |= np.uint64(line[i] > floors[i]) << np.uint64(i % LANES)
        masks[-1] = bits
        count += count_set_bits(bits)
    return count


@compile_inline
def _list_set_bits(masks: np.ndarray, indices: np.ndarray) -> None:
    """Write the indices of the set bits to `indices`, which needs two slots of padding."""
    count = 0
    for word in range(len(masks)):
        bits, bit_count = masks[word], count_set_bits(masks[word])
        # Most words have at most two set bits. Always writing two avoids branch mispredictions.
        for i in range(2):
            indices[count + i] = LANES * word + count_trailing_zeros(bits)
            bits &= bits - np.uint64(1)
        while bits:
            indices[count + bit_count - count_set_bits(bits)] = LANES * word + count_trailing_zeros(
                bits
            )
            bits &= bits - np.uint64(1)
        count += bit_count


@compile_kernel
def _mask_rows(
    scores: np.ndarray, floors: np.ndarray, masks: np.ndarray, offsets: np.ndarray
) -> None:
    for row in prange(len(scores)):
        offsets[row + 1] = _mask_above(scores[row], floors, masks[row])
    offsets[0] = 0
    for row in range(len(scores)):
        offsets[row + 1] += offsets[row]


@compile_kernel
def _gather_masked(
    scores: np.ndarray,
    masks: np.ndarray,
    offsets: np.ndarray,
    columns: np.ndarray,
    values: np.ndarray,
) -> None:
    row_count, width = scores.shape
    for tile in prange(-(-row_count // _TILE_ROWS)):
        hits = np.empty(width + 2, np.int64)
        for row in range(_TILE_ROWS * tile, min(_TILE_ROWS * tile + _TILE_ROWS, row_count)):
            _list_set_bits(masks[row], hits)
            for i in range(offsets[row + 1] - offsets[row]):
                columns[offsets[row] + i] = hits[i]
                values[offsets[row] + i] = scores[row, hits[i]]


@DispatchedOp
def top_per_row(scores: Tensor, bias: Tensor, k: int) -> Codes:
    """Select the entries of `scores` at the k largest values of `scores + bias` in each row.

    Args:
        scores: [n, width].
        bias: [width], or one scalar.
        k: The number of entries per row.

    Returns:
        [n, width] codes, in column order within each row.
    """
    columns = (scores + bias).topk(k, sorted=False).indices.sort().values
    return build_rectangular_codes(columns, scores.gather(1, columns), scores.shape[1])


@top_per_row.on_cpu
def _select_topk_cpu(scores: Tensor, bias: Tensor, k: int) -> Codes:
    row_count, width = scores.shape
    columns, values = torch.empty(row_count, k, dtype=torch.int64), scores.new_empty(row_count, k)
    _fill_topk(scores.contiguous(), bias.expand(width).contiguous(), columns, values)
    return build_rectangular_codes(columns, values, width)


def build_rectangular_codes(columns: Tensor, values: Tensor, width: int) -> Codes:
    """Build codes that have the same number of entries in every row.

    Args:
        columns: [rows, k] column indices.
        values: [rows, k].
        width: The number of columns.

    Returns:
        [rows, width] codes.
    """
    offsets = torch.arange(len(columns) + 1, device=columns.device) * columns.shape[1]
    return Codes(CsrIndices(offsets, columns.flatten(), width), values.flatten())


@compile_kernel
def _fill_topk(
    scores: np.ndarray, bias: np.ndarray, columns: np.ndarray, values: np.ndarray
) -> None:
    row_count, width = scores.shape
    k = columns.shape[1]
    lanes = min(width, -(-2 * k // LANES) * LANES)
    for tile in prange(-(-row_count // _TILE_ROWS)):
        line, floors = np.empty(width, np.float32), np.empty(width, np.float32)
        maxima, candidates = np.empty(lanes, np.float32), np.empty(width, np.float32)
        masks, hits = np.empty(-(-width // LANES), np.uint64), np.empty(width + 2, np.int64)
        for row in range(_TILE_ROWS * tile, min(_TILE_ROWS * tile + _TILE_ROWS, row_count)):
            for j in range(width):
                total = scores[row, j] + bias[j]
                # The comparison is false for NaN, which therefore ranks first.
                line[j] = max(total, -_MAX_SCORE) if total < _MAX_SCORE else _MAX_SCORE
            for j in range(lanes):
                maxima[j] = line[j]
            for start in range(lanes, width, lanes):
                part = line[start : start + lanes]
                for j in range(len(part)):
                    maxima[j] = max(maxima[j], part[j])
            # k lanes have a maximum above this bound, so no entry below it is in the top k.
            floor = np.nextafter(_find_kth_largest(maxima, k), np.float32(-np.inf))
            for j in range(width):
                floors[j] = floor
            count = _mask_above(line, floors, masks)
            _list_set_bits(masks, hits)
            for i in range(count):
                candidates[i] = line[hits[i]]
            kth, ties, kept = _find_kth_largest(candidates[:count], k), k, 0
            for i in range(count):
                ties -= candidates[i] > kth
            for i in range(count):
                is_tie = candidates[i] == kth
                hits[kept] = hits[i]
                kept += (candidates[i] > kth) | (is_tie & (ties > 0))
                ties -= is_tie
            for i in range(k):
                columns[row, i], values[row, i] = hits[i], scores[row, hits[i]]


@compile_inline
def _find_kth_largest(values: np.ndarray, k: int) -> np.float32:
    """Find the kth largest value. Each pivot narrows the bounds; counting its rank vectorizes."""
    low, high = np.float32(-np.inf), np.float32(np.inf)
    for pivot in values:
        if (low < pivot) & (pivot < high):
            rank = np.int32(0)
            for j in range(len(values)):
                rank = np.int32(rank + (values[j] >= pivot))
            if rank == k:
                return np.float32(pivot)
            low, high = (pivot, high) if rank > k else (low, pivot)
    return low


def select_batch_topk(
    scores: Tensor,
    bias: Tensor,
    per_row: float,
    hint: float,
    reduce: Reduce = reduce_identity,
    costs: Tensor | None = None,
) -> tuple[Codes, float]:
    """Select the entries where `scores + bias` is positive and largest in the whole batch.

    A histogram of the entries above a fraction of `hint` replaces a sort, so that all processes
    compute the same threshold.

    Args:
        scores: [n, width].
        bias: [width].
        per_row: The mean number of entries to select per row.
        hint: The threshold that the previous call returned, or 0.
        reduce: Averages a tensor over the processes.
        costs: [width] weight with which each column counts toward `per_row`. The default is 1.

    Returns:
        The selected entries of `scores` as [n, width] codes, and the threshold.
    """
    floor = 0.9 * hint
    while True:
        candidates = above(scores, floor - bias)
        columns = candidates.columns
        values = candidates.values + bias.index_select(0, columns)
        weights = torch.ones_like(values) if costs is None else costs.index_select(0, columns)
        if float(reduce(weights.sum() / len(scores))) >= per_row:
            break
        if floor == 0:
            return candidates, 0.0
        floor = 0.7 * floor if floor > 0.2 * hint else 0.0
    # Markov's inequality bounds the threshold by a mean, which is independent of the sharding.
    excess = reduce((values - floor).double().square() @ weights.double() / len(scores))
    span = float(excess / per_row) ** 0.5 * 1.01
    if not 0 < span < np.inf:
        return candidates, floor
    # Square roots make the bins finest near `floor`, where the threshold nearly always lies.
    bins = ((values - floor) / span).clamp(0, 1).sqrt().mul(_BIN_COUNT - 1).long()
    histogram = reduce(torch.bincount(bins, weights, minlength=_BIN_COUNT) / len(scores))
    kept = histogram.flip(0).cumsum(0).flip(0)
    first = int((kept - per_row).abs().argmin())
    return candidates.filter_entries(bins >= first), floor + span * (first / (_BIN_COUNT - 1)) ** 2


@DispatchedOp
def update_batch_threshold(
    scores: Tensor, bias: Tensor, costs: Tensor | None, per_row: float, threshold: Tensor
) -> None:
    """Compute the threshold of `select_batch_topk`, with fixed shapes and no host reads.

    The threshold is interpolated within one bin of a logarithmic histogram of `scores + bias`. It
    is 0 if too few entries are positive.

    Args:
        scores: [n, width].
        bias: [width].
        costs: [width] weight with which each column counts toward `per_row`, or None for 1.
        per_row: The mean number of entries to select per row.
        threshold: The scalar output. A kernel may use its previous value to skip entries.
    """
    values = scores + bias
    bins = ((values.view(torch.int32) >> LOG_BIN_SHIFT) - FIRST_LOG_BIN).clamp(0, LOG_BIN_COUNT - 1)
    weights = (values > 0) * (torch.ones_like(bias) if costs is None else costs)
    histogram = values.new_zeros(LOG_BIN_COUNT).index_add_(0, bins.flatten(), weights.flatten())
    surplus = histogram.flip(0).cumsum(0).flip(0) - per_row * len(scores)
    last = (surplus >= 0).sum(0, keepdim=True) - 1
    fraction = surplus[last] / histogram[last]
    bits = ((last + FIRST_LOG_BIN) << LOG_BIN_SHIFT) + (fraction * 2**LOG_BIN_SHIFT).long()
    threshold.copy_(bits.int().view(torch.float32).where(last >= 0, 0)[0])


@DispatchedOp
def compute_group_norms(scores: Tensor, bias: Tensor, offsets: Tensor, gains: Tensor) -> Tensor:
    """Compute the norm of `scores + bias` over each contiguous group of columns, times its gain.

    Args:
        scores: [n, width].
        bias: [width].
        offsets: [groups + 1] column boundaries.
        gains: [groups].

    Returns:
        [n, groups].
    """
    group_ids = find_range_ids(offsets, scores.shape[1])
    energies = scores.new_zeros(len(scores), len(gains))
    return energies.index_add_(1, group_ids, (scores + bias) ** 2).sqrt() * gains


@compute_group_norms.on_cpu
def _compute_group_norms_cpu(
    scores: Tensor, bias: Tensor, offsets: Tensor, gains: Tensor
) -> Tensor:
    out = scores.new_empty(len(scores), len(gains))
    _fill_group_norms(scores.contiguous(), bias, offsets, gains, out)
    return out


@compile_kernel
def _fill_group_norms(
    scores: np.ndarray, bias: np.ndarray, offsets: np.ndarray, gains: np.ndarray, out: np.ndarray
) -> None:
    common_size = offsets[1] if len(gains) and offsets[0] == 0 else 0
    for g in range(len(gains)):
        if offsets[g + 1] - offsets[g] != common_size:
            common_size = 0
            break
    for row in prange(len(scores)):
        line, norms = scores[row], out[row]
        if common_size == 4:  # a constant size vectorizes across the groups
            _sum_fixed_size_groups(line, bias, 4, norms)
        elif common_size == 2:
            _sum_fixed_size_groups(line, bias, 2, norms)
        else:
            for g in range(len(gains)):
                # Unsigned indices and a while loop: vectorization is slower for small groups.
                j, stop, total = np.uint64(offsets[g]), np.uint64(offsets[g + 1]), np.float32(0)
                while j < stop:
                    total += (line[j] + bias[j]) ** 2
                    j += np.uint64(1)
                norms[g] = total
        for g in range(len(gains)):
            norms[g] = np.sqrt(norms[g]) * gains[g]


@compile_inline
def _sum_fixed_size_groups(line: np.ndarray, bias: np.ndarray, size: int, out: np.ndarray) -> None:
    for g in range(len(out)):
        total = np.float32(0)
        for k in range(size):
            total += (line[size * g + k] + bias[size * g + k]) ** 2
        out[g] = total
