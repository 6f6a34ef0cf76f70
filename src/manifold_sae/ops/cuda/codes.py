"""The transpose of sparse codes, by a counting sort."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from manifold_sae.ops.codes import Codes, CsrIndices, transpose_codes
from manifold_sae.ops.cuda.rows import launch_kernel

_TILE = 128


@transpose_codes.on_cuda
def _transpose(codes: Codes, tiers: Tensor, tier_count: int) -> Codes:
    """Transpose with no fixed order within a row. Entries past the last offset are undefined."""
    counts = codes.columns.new_zeros(codes.width + 1, dtype=torch.int32)
    ranks = torch.empty_like(codes.columns, dtype=torch.int32)
    entries = (codes.pattern.offsets, codes.columns, codes.values, ranks)
    launch_kernel(_rank_in_column, (codes.row_count,), *entries, counts, _TILE)
    offsets = counts.cumsum(0)
    columns, values = torch.empty_like(codes.columns), torch.empty_like(codes.values)
    results = (offsets, columns, values)
    launch_kernel(
        _scatter_entries, (codes.row_count,), *entries, tiers, *results, tier_count, _TILE
    )
    return Codes(CsrIndices(offsets, columns, codes.row_count * tier_count), values)


@triton.jit
def _rank_in_column(
    offsets: tl.tensor,
    columns: tl.tensor,
    values: tl.tensor,
    ranks: tl.tensor,
    counts: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    stop = tl.load(offsets + row + 1)
    for first in range(tl.load(offsets + row), stop, TILE):
        entries = first + tl.arange(0, TILE)
        is_kept = tl.load(values + entries, entries < stop, 0.0) != 0
        column = tl.load(columns + entries, is_kept, 0)
        rank = tl.atomic_add(counts + column + 1, 1, is_kept, sem="relaxed")
        tl.store(ranks + entries, rank, is_kept)


@triton.jit
def _scatter_entries(
    offsets: tl.tensor,
    columns: tl.tensor,
    values: tl.tensor,
    ranks: tl.tensor,
    tiers: tl.tensor,
    new_offsets: tl.tensor,
    new_columns: tl.tensor,
    new_values: tl.tensor,
    tier_count: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    stop = tl.load(offsets + row + 1)
    for first in range(tl.load(offsets + row), stop, TILE):
        entries = first + tl.arange(0, TILE)
        value = tl.load(values + entries, entries < stop, 0.0)
        is_kept = value != 0
        targets = tl.load(new_offsets + tl.load(columns + entries, is_kept, 0), is_kept, 0)
        targets += tl.load(ranks + entries, is_kept, 0)
        new_column = tl.full((TILE,), tier_count, tl.int64) * row
        if tier_count > 1:
            new_column += tl.load(tiers + entries, is_kept, 0)
        tl.store(new_columns + targets, new_column, is_kept)
        tl.store(new_values + targets, value, is_kept)
