"""Selection from a dense score matrix. Each kernel reads the matrix at most once.

A *word* is 32 adjacent columns of a row.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from manifold_sae.ops.codes import Capacity, Codes, CsrIndices
from manifold_sae.ops.cuda.rows import launch_kernel
from manifold_sae.ops.select import (
    FIRST_LOG_BIN,
    LOG_BIN_COUNT,
    LOG_BIN_SHIFT,
    above,
    build_rectangular_codes,
    compute_group_norms,
    top_per_row,
    update_batch_threshold,
)

_TILE_WORDS = 64
_MAX_REGISTER_VALUES = 16_384  # of one program, which selects among them
_HISTOGRAM_COPIES = 8  # atomic additions to one address are serial
_FLOOR_PER_THRESHOLD = 0.9


@above.on_cuda
def _select_above(scores: Tensor, floors: Tensor, capacity: Capacity | None = None) -> Codes:
    row_count, width = scores.shape
    word_count = triton.cdiv(width, 32)
    marks = scores.new_empty(row_count, word_count, dtype=torch.int32)
    counts = scores.new_zeros(row_count + 1, dtype=torch.int64)
    grid = (row_count, triton.cdiv(word_count, _TILE_WORDS))
    launch_kernel(
        _mark_above, grid, scores, floors.expand(width), marks, counts, width, _TILE_WORDS
    )
    offsets = counts.cumsum(0)
    mask = None
    if capacity is not None:
        offsets = capacity.clamp_offsets(offsets)
        mask = scores.new_empty(capacity.entry_count, dtype=torch.bool)
    columns = offsets.new_empty(int(offsets[-1]) if mask is None else len(mask))
    values = scores.new_empty(len(columns))
    tile = min(triton.next_power_of_2(word_count), 512)
    results = (columns, values, mask, len(columns))
    launch_kernel(_gather_marked, (row_count,), scores, marks, offsets, *results, width, tile)
    return Codes(CsrIndices(offsets, columns, width, mask), values)


@triton.jit
def _load_words(
    scores: tl.tensor, vector: tl.tensor, words: tl.tensor, width: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return `words` of this program's row and of `vector` as [words, 32], and their columns."""
    columns = words[:, None] * 32 + tl.arange(0, 32)[None, :]
    row = scores + tl.program_id(0).to(tl.int64) * width
    values = tl.load(row + columns, columns < width, float("-inf"))
    return values, tl.load(vector + columns, columns < width, 0.0), columns


@triton.jit
def _count_bits(bits: tl.tensor) -> tl.tensor:
    bits = (bits & 0x55555555) + ((bits >> 1) & 0x55555555)
    bits = (bits & 0x33333333) + ((bits >> 2) & 0x33333333)
    return (((bits + (bits >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24


@triton.jit
def _mark_above(
    scores: tl.tensor,
    floors: tl.tensor,
    marks: tl.tensor,
    counts: tl.tensor,
    width: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    row, word_count = tl.program_id(0).to(tl.int64), (width + 31) // 32
    words = tl.program_id(1) * TILE + tl.arange(0, TILE)
    values, limits, _ = _load_words(scores, floors, words, width)
    bits = tl.sum((values > limits).to(tl.int32) << tl.arange(0, 32)[None, :], 1)
    tl.store(marks + row * word_count + words, bits, words < word_count)
    count = tl.sum(_count_bits(bits)).to(tl.int64)
    tl.atomic_add(counts + row + 1, count, count > 0, sem="relaxed")


@triton.jit(do_not_specialize=["entry_count"])
def _gather_marked(
    scores: tl.tensor,
    marks: tl.tensor,
    offsets: tl.tensor,
    columns: tl.tensor,
    values: tl.tensor,
    mask: tl.tensor,
    entry_count: tl.tensor,
    width: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    row, word_count = tl.program_id(0).to(tl.int64), (width + 31) // 32
    start, stop = tl.load(offsets + row), tl.load(offsets + row + 1)
    for first in range(0, word_count, TILE):
        words = first + tl.arange(0, TILE)
        bits = tl.load(marks + row * word_count + words, words < word_count, 0)
        counts = _count_bits(bits)
        entries = start + tl.cumsum(counts, 0) - counts
        for i in range(tl.max(counts)):
            column = words * 32 + _count_bits(~bits & (bits - 1))
            is_stored = (i < counts) & (entries + i < stop)
            tl.store(columns + entries + i, column, is_stored)
            tl.store(
                values + entries + i, tl.load(scores + row * width + column, is_stored), is_stored
            )
            bits &= bits - 1
        start += tl.sum(counts)
    if mask is not None:  # the programs divide the padding among them
        row_count = tl.num_programs(0)
        total = tl.load(offsets + row_count)
        for tile in range(row, tl.cdiv(entry_count, 256), row_count):
            indices = tile * 256 + tl.arange(0, 256)
            is_padding = (indices >= total) & (indices < entry_count)
            tl.store(mask + indices, indices < total, indices < entry_count)
            tl.store(columns + indices, indices % width, is_padding)
            tl.store(values + indices, tl.zeros((256,), tl.float32), is_padding)


@update_batch_threshold.on_cuda
def _update_batch_threshold(
    scores: Tensor, bias: Tensor, costs: Tensor | None, per_row: float, threshold: Tensor
) -> None:
    """Count the entries near the last threshold, then the lower ones only if those are too few."""
    row_count, width = scores.shape
    histograms = scores.new_zeros(_HISTOGRAM_COPIES * LOG_BIN_COUNT + 1)
    is_found, bins = histograms[-1:], (LOG_BIN_SHIFT, FIRST_LOG_BIN, LOG_BIN_COUNT)
    for is_retry in (False, True):
        state = (threshold, is_found, histograms, is_retry, _HISTOGRAM_COPIES, *bins)
        sizes = (_FLOOR_PER_THRESHOLD, width, _TILE_WORDS)
        launch_kernel(_count_in_bins, (row_count,), scores, bias, costs, *state, *sizes)
        launch_kernel(_interpolate_cut, (1,), *state, float(per_row * row_count), num_warps=16)


@triton.jit
def _count_in_bins(
    scores: tl.tensor,
    bias: tl.tensor,
    costs: tl.tensor,
    threshold: tl.tensor,
    is_found: tl.tensor,
    histograms: tl.tensor,
    is_retry: tl.constexpr,
    COPIES: tl.constexpr,
    SHIFT: tl.constexpr,
    FIRST: tl.constexpr,
    BINS: tl.constexpr,
    floor_ratio: tl.constexpr,
    width: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    if tl.load(is_found) == 0:
        # The floor is a bin's edge, so that no bin is counted in part.
        floor = (tl.load(threshold) * floor_ratio).to(tl.int32, bitcast=True) >> SHIFT
        histogram = histograms + tl.program_id(0) % COPIES * BINS
        for first in range(0, (width + 31) // 32, TILE):
            values, shifts, columns = _load_words(scores, bias, first + tl.arange(0, TILE), width)
            values += shifts
            bins = values.to(tl.int32, bitcast=True) >> SHIFT
            is_counted = (values > 0) & ((bins < floor) == is_retry)
            weights = tl.full((TILE, 32), 1.0, tl.float32)
            if costs is not None:
                weights = tl.load(costs + columns, columns < width, 0.0)
            bins = tl.minimum(tl.maximum(bins - FIRST, 0), BINS - 1)
            tl.atomic_add(histogram + bins, weights, is_counted, sem="relaxed")


@triton.jit
def _interpolate_cut(
    threshold: tl.tensor,
    is_found: tl.tensor,
    histograms: tl.tensor,
    is_retry: tl.constexpr,
    COPIES: tl.constexpr,
    SHIFT: tl.constexpr,
    FIRST: tl.constexpr,
    BINS: tl.constexpr,
    budget: tl.tensor,
) -> None:
    if tl.load(is_found) == 0:
        bins, counts = BINS - 1 - tl.arange(0, BINS), tl.zeros((BINS,), tl.float32)
        for copy in tl.static_range(COPIES):
            counts += tl.load(histograms + copy * BINS + bins)
        surplus = tl.cumsum(counts, 0) - budget
        last = tl.max(tl.where(surplus >= 0, bins, -1))
        fraction = tl.sum(tl.where(bins == last, surplus / tl.maximum(counts, 1e-30), 0.0))
        bits = ((last + FIRST) << SHIFT) + (fraction * (1 << SHIFT)).to(tl.int32)
        cut = tl.where(last >= 0, bits.to(tl.float32, bitcast=True), 0.0)
        tl.store(threshold, cut, (last >= 0) | is_retry)
        tl.store(is_found, (last >= 0).to(tl.float32))


@top_per_row.on_cuda
def _select_top_per_row(scores: Tensor, bias: Tensor, k: int) -> Codes:
    """Search only the k words with the largest maxima, which hold a row's k largest entries."""
    row_count, width = scores.shape
    word_count = triton.cdiv(width, 32)
    padded = [triton.next_power_of_2(size) for size in (word_count, min(k, word_count))]
    if (register_values := max(padded[0], 32 * padded[1])) > _MAX_REGISTER_VALUES:
        return top_per_row.reference(scores, bias, k)
    inputs = (scores.contiguous(), bias.expand(width).contiguous())
    maxima = scores.new_empty(row_count, word_count, dtype=torch.int32)
    grid = (row_count, triton.cdiv(word_count, _TILE_WORDS))
    launch_kernel(_find_word_maxima, grid, *inputs, maxima, width, _TILE_WORDS)
    columns, values = (
        scores.new_empty(row_count, k, dtype=torch.int64),
        scores.new_empty(row_count, k),
    )
    sizes = (width, k, min(k, word_count), *padded)
    warps = max(1, register_values // 1024)
    launch_kernel(
        _select_top_k, (row_count,), *inputs, maxima, columns, values, *sizes, num_warps=warps
    )
    return build_rectangular_codes(columns, values, width)


@triton.jit
def _to_ordered_keys(values: tl.tensor) -> tl.tensor:
    """Return int32 keys that sort as `values` do. NaN sorts last, so that it shows in the loss."""
    bits = values.to(tl.int32, bitcast=True)
    return tl.where(values == values, bits ^ ((bits >> 31) & 0x7FFFFFFF), 0x7FFFFFFF)


@triton.jit
def _find_word_maxima(
    scores: tl.tensor, bias: tl.tensor, maxima: tl.tensor, width: tl.constexpr, TILE: tl.constexpr
) -> None:
    row, word_count = tl.program_id(0).to(tl.int64), (width + 31) // 32
    words = tl.program_id(1) * TILE + tl.arange(0, TILE)
    values, shifts, _ = _load_words(scores, bias, words, width)
    keys = tl.max(_to_ordered_keys(values + shifts), 1)
    tl.store(maxima + row * word_count + words, keys, words < word_count)


@triton.jit
def _rank_top_k(keys: tl.tensor, k: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return a mask of the k largest `keys`, the first among equals, and their output indices."""
    cut = tl.where(tl.sum((keys >= 0).to(tl.int32)) >= k, 0, -0x80000000).to(tl.int32)
    bit, count = tl.full((), 1 << 30, tl.int32), tl.full((), -1, tl.int32)
    while (bit > 0) & (count != k):  # a binary search for the largest cut that keeps k
        count = tl.sum((keys >= (cut | bit)).to(tl.int32))
        cut = tl.where(count >= k, cut | bit, cut)
        bit >>= 1
    tie_count = k - tl.sum((keys > cut).to(tl.int32))
    is_kept = (keys > cut) | (
        (keys == cut) & (tl.cumsum((keys == cut).to(tl.int32), 0) <= tie_count)
    )
    return is_kept, tl.cumsum(is_kept.to(tl.int32), 0) - 1


@triton.jit
def _select_top_k(
    scores: tl.tensor,
    bias: tl.tensor,
    maxima: tl.tensor,
    columns: tl.tensor,
    values: tl.tensor,
    width: tl.constexpr,
    k: tl.constexpr,
    kept_word_count: tl.constexpr,
    WORDS: tl.constexpr,
    KEPT_WORDS: tl.constexpr,
) -> None:
    row, word_count = tl.program_id(0).to(tl.int64), (width + 31) // 32
    words, scratch = tl.arange(0, WORDS), maxima + row * word_count
    keys = tl.load(scratch + words, words < word_count, -0x80000000)
    is_kept, indices = _rank_top_k(keys, kept_word_count)
    tl.debug_barrier()
    tl.store(scratch + indices, words, is_kept)
    tl.debug_barrier()
    lanes = tl.arange(0, 32 * KEPT_WORDS)
    candidates = tl.load(scratch + lanes // 32, lanes < 32 * kept_word_count, word_count) * 32
    candidates += lanes % 32
    exists = candidates < width
    found = tl.load(scores + row * width + candidates, exists, 0.0)
    totals = _to_ordered_keys(found + tl.load(bias + candidates, exists, 0.0))
    is_top, entries = _rank_top_k(tl.where(exists, totals, -0x80000000), k)
    tl.store(columns + row * k + entries, candidates, is_top)
    tl.store(values + row * k + entries, found, is_top)


@compute_group_norms.on_cuda
def _compute_group_norms(scores: Tensor, bias: Tensor, offsets: Tensor, gains: Tensor) -> Tensor:
    norms, tile = scores.new_empty(len(scores), len(gains)), 512
    grid = (len(scores), triton.cdiv(len(gains), tile))
    launch_kernel(
        _compute_norms, grid, scores, bias, offsets, gains, norms, scores.shape[1], len(gains), tile
    )
    return norms


@triton.jit(do_not_specialize=["width", "group_count"])
def _compute_norms(
    scores: tl.tensor,
    bias: tl.tensor,
    offsets: tl.tensor,
    gains: tl.tensor,
    norms: tl.tensor,
    width: tl.tensor,
    group_count: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    row, groups = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    exists = groups < group_count
    starts = tl.load(offsets + groups, exists, 0).to(tl.int32)
    sizes = tl.load(offsets + groups + 1, exists, 0).to(tl.int32) - starts
    energies = tl.zeros((TILE,), tl.float32)
    for i in range(tl.max(sizes)):
        values = tl.load(scores + row * width + starts + i, i < sizes, 0.0)
        values += tl.load(bias + starts + i, i < sizes, 0.0)
        energies += values * values
    gain = tl.load(gains + groups, exists, 0.0)
    tl.store(norms + row * group_count + groups, tl.sqrt(energies) * gain, exists)
