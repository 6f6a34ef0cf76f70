"""Sparse codes in compressed sparse row (CSR) format."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from manifold_sae.core.resources import require_memory
from manifold_sae.ops.dispatch import DispatchedOp, compile_inline


def compute_offsets(counts: Tensor) -> Tensor:
    """Compute the exclusive prefix sum of `counts`, followed by their total.

    Args:
        counts: [ranges] lengths of consecutive ranges.

    Returns:
        [ranges + 1]: the start of each range, and the end of the last.
    """
    return torch.nn.functional.pad(counts.cumsum(0), (1, 0))


def count_occurrences(indices: Tensor, size: int) -> Tensor:
    """Compute `bincount` for `indices` below `size`, without reading their maximum on the host."""
    return indices.new_zeros(size).index_add_(0, indices, torch.ones_like(indices))


def find_range_ids(offsets: Tensor, count: int) -> Tensor:
    """Find the range of each of `count` entries. Entries past `offsets[-1]` get the last range."""
    if offsets.is_cpu and offsets[-1] == count:
        return torch.repeat_interleave(offsets.diff())
    entries = torch.arange(count, device=offsets.device)
    return torch.searchsorted(offsets[1:-1], entries, right=True)


def expand_ranges(
    starts: Tensor, lengths: Tensor, count: int | None = None
) -> tuple[Tensor, Tensor]:
    """Enumerate the indices of several ranges.

    Args:
        starts: [ranges] first indices.
        lengths: [ranges] lengths.
        count: A fixed length for the results. Surplus indices are arbitrary.

    Returns:
        The indices, and the range that each belongs to, both [entries].
    """
    offsets = compute_offsets(lengths)
    range_ids = find_range_ids(offsets, int(offsets[-1]) if count is None else count)
    shifts = (starts - offsets[:-1]).index_select(0, range_ids)
    return torch.arange(len(range_ids), device=range_ids.device) + shifts, range_ids


@dataclass(frozen=True, eq=False)
class Capacity:
    """A fixed number of entries for sparse codes, so that no shape depends on the data."""

    entry_count: int
    peak_demand: Tensor
    """The largest entry count that a selection needed. Above `entry_count`, it was truncated."""

    def clamp_offsets(self, offsets: Tensor) -> Tensor:
        """Record the demand `offsets[-1]`, and return `offsets` limited to `entry_count`."""
        self.peak_demand.clamp_(min=offsets[-1])
        return offsets.clamp(max=self.entry_count)


@dataclass(frozen=True, eq=False)
class CsrIndices:
    """The sparsity pattern of a [rows, width] matrix, in CSR format."""

    offsets: Tensor
    """Row i holds the entries from `offsets[i]` up to `offsets[i + 1]`."""
    columns: Tensor
    width: int
    mask: Tensor | None = None
    """With a `Capacity`: false for the padding past `offsets[-1]`, whose values must be zero."""

    @classmethod
    def from_coo(cls, rows: Tensor, columns: Tensor, row_count: int, width: int) -> "CsrIndices":
        """Build a pattern from `rows` and `columns`, both [entries] and sorted by row."""
        return cls(compute_offsets(count_occurrences(rows, row_count)), columns, width)

    @classmethod
    def from_padded(cls, offsets: Tensor, columns: Tensor, width: int) -> "CsrIndices":
        """Build a pattern whose `columns` past `offsets[-1]` are arbitrary."""
        entries = torch.arange(len(columns), device=columns.device)
        mask = entries < offsets[-1]
        # Padding in a single column would serialize a GPU's atomic additions.
        return cls(offsets, columns.where(mask, entries % width), width, mask)

    @property
    def row_count(self) -> int:
        return self.offsets.numel() - 1

    @property
    def device(self) -> torch.device:
        return self.columns.device

    @cached_property
    def rows(self) -> Tensor:
        return find_range_ids(self.offsets, len(self.columns))

    def zero_padding(self, values: Tensor) -> Tensor:
        """Return `values` (one for each entry) with zeros at the padding."""
        return values if self.mask is None else values.where(self.mask, 0)

    def with_columns(self, columns: Tensor, width: int) -> "CsrIndices":
        """Return the same rows with other `columns`, which are arbitrary at the padding."""
        build = CsrIndices if self.mask is None else CsrIndices.from_padded
        return build(self.offsets, columns, width)


@DispatchedOp
def filter_pattern(pattern: CsrIndices, mask: Tensor) -> tuple[CsrIndices, Tensor]:
    """Return the pattern of the entries where `mask` is true, and their indices in `pattern`.

    A padded pattern keeps its length: the other entries become padding, and their indices follow.
    """
    if pattern.mask is None:
        indices = mask.nonzero()[:, 0]
    else:
        indices = (~(mask & pattern.mask)).byte().argsort(stable=True)
    filtered = replace(pattern, offsets=compute_offsets(mask)[pattern.offsets])
    return filtered.with_columns(pattern.columns[indices], pattern.width), indices


@filter_pattern.on_cpu
def _filter_pattern_cpu(pattern: CsrIndices, mask: Tensor) -> tuple[CsrIndices, Tensor]:
    if pattern.mask is not None:
        return filter_pattern.reference(pattern, mask)
    if mask.shape != pattern.columns.shape:
        raise IndexError(f"mask has shape {mask.shape}, expected {pattern.columns.shape}")
    offsets, indices = map(torch.from_numpy, _filter_offsets(pattern.offsets.numpy(), mask.numpy()))
    return CsrIndices(offsets, pattern.columns.index_select(0, indices), pattern.width), indices


@compile_inline
def _filter_offsets(offsets: np.ndarray, mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    prefix_counts = np.empty(len(mask) + 1, np.int64)
    indices, count = np.empty(np.count_nonzero(mask) + 1, np.int64), 0
    for entry in range(len(mask)):
        prefix_counts[entry], indices[count] = count, entry
        count += mask[entry] != 0  # an unconditional write avoids branch mispredictions
    prefix_counts[-1] = count
    return prefix_counts[offsets], indices[:count]


@dataclass(frozen=True, eq=False)
class Codes:
    """A sparse [..., width] matrix of latent values. Leading dimensions are flattened into rows."""

    pattern: CsrIndices
    values: Tensor
    leading: tuple[int, ...] | None = None
    """The leading dimensions, or None for a two-dimensional matrix."""
    scale: Tensor | None = None
    """[rows]: multiplies each decoded row, for SAEs that normalize each input."""
    shift: Tensor | None = None
    """[rows]: is added to each decoded row, after `scale`."""

    @classmethod
    def from_dense(cls, dense: Tensor) -> "Codes":
        """Build codes from the non-zero entries of a dense tensor, preserving gradients.

        Args:
            dense: [..., width] latent values.

        Returns:
            Codes of the same shape.
        """
        flat = dense.reshape(math.prod(dense.shape[:-1]), dense.shape[-1])
        rows, columns = flat.nonzero().T.contiguous()
        pattern = CsrIndices.from_coo(rows, columns, *flat.shape)
        return cls(pattern, flat[rows, columns], None if dense.ndim == 2 else dense.shape[:-1])

    @classmethod
    def from_coo(
        cls, rows: Tensor, columns: Tensor, values: Tensor, shape: tuple[int, int]
    ) -> "Codes":
        """Build codes from entries in any order, adding duplicates and preserving gradients."""
        row_count, width = shape
        keys, indices = (rows * width + columns).unique(return_inverse=True)
        pattern = CsrIndices.from_coo(keys // width, keys % width, row_count, width)
        return cls(pattern, values.new_zeros(len(keys)).index_add(0, indices, values))

    @classmethod
    def concatenate(cls, parts: Sequence["Codes"]) -> "Codes":
        """Concatenate `parts`, which have equal widths, along the rows."""
        if len(parts) == 1:
            return parts[0]

        def concatenate_field(field: str) -> Tensor | None:
            tensors = [getattr(part, field) for part in parts]
            return None if tensors[0] is None else torch.cat(tensors)

        offsets = compute_offsets(torch.cat([part.pattern.offsets.diff() for part in parts]))
        pattern = CsrIndices(offsets, torch.cat([part.columns for part in parts]), parts[0].width)
        values = torch.cat([part.values for part in parts])
        return cls(pattern, values, None, concatenate_field("scale"), concatenate_field("shift"))

    @property
    def rows(self) -> Tensor:
        return self.pattern.rows

    @property
    def columns(self) -> Tensor:
        return self.pattern.columns

    @property
    def row_count(self) -> int:
        return self.pattern.row_count

    @property
    def width(self) -> int:
        return self.pattern.width

    @property
    def shape(self) -> tuple[int, ...]:
        return (*((self.row_count,) if self.leading is None else self.leading), self.width)

    @property
    def device(self) -> torch.device:
        return self.values.device

    @property
    def l0(self) -> float:
        """The mean number of non-zero entries in a row."""
        return int(self.values.count_nonzero()) / max(self.row_count, 1)

    def count_firings(self) -> Tensor:
        """Count the rows in which each latent is non-zero, as [width]."""
        return count_firings(self)

    def with_values(self, values: Tensor) -> "Codes":
        """Return codes with the same pattern and the given `values`, [entries]."""
        return replace(self, values=self.pattern.zero_padding(values))

    def filter_entries(self, mask: Tensor) -> "Codes":
        """Return only the entries where `mask`, [entries], is true."""
        pattern, indices = filter_pattern(self.pattern, mask)
        values = pattern.zero_padding(self.values.index_select(0, indices))
        return replace(self, pattern=pattern, values=values)

    def select_rows(self, indices: Tensor) -> "Codes":
        """Return the rows at `indices`, [...], as [..., width]. Index −1 gives an empty row."""
        flat, offsets = indices.flatten(), self.pattern.offsets

        def select_values(values: Tensor, empty_value: float) -> Tensor:
            return torch.nn.functional.pad(values, (0, 1), value=empty_value)[flat]

        counts = select_values(offsets.diff(), 0)
        entries, _ = expand_ranges(offsets[flat], counts)
        return Codes(
            CsrIndices(compute_offsets(counts), self.columns[entries], self.width),
            self.values[entries],
            None if indices.ndim == 1 else tuple(indices.shape),
            None if self.scale is None else select_values(self.scale, 1),
            None if self.shift is None else select_values(self.shift, 0),
        )

    def split_by_tier(self, tier: Tensor, tier_count: int) -> tuple["Codes", Tensor]:
        """Return codes with one row per row and tier, and the permutation of the entries."""
        row_count, mask = self.row_count * tier_count, self.pattern.mask
        rows = self.rows * tier_count + tier
        rows, order = (rows if mask is None else rows.where(mask, row_count)).sort(stable=True)
        offsets = compute_offsets(count_occurrences(rows, row_count + 1)[:-1])
        pattern = CsrIndices(offsets, self.columns[order], self.width, mask)
        return Codes(pattern, self.values[order]), order

    def to_input_units(self) -> "Codes":
        """Return codes in the input's units: `scale` is multiplied in and `shift` is dropped."""
        values = self.values if self.scale is None else self.values * self.scale[self.rows]
        return Codes(self.pattern, values, self.leading)

    def cpu(self) -> "Codes":
        pattern = CsrIndices(self.pattern.offsets.cpu(), self.columns.cpu(), self.width)
        scale, shift = (None if part is None else part.cpu() for part in (self.scale, self.shift))
        return Codes(pattern, self.values.cpu(), self.leading, scale, shift)

    def to_dense(self) -> Tensor:
        """Convert the codes to a dense tensor.

        Returns:
            [..., width] latent values.
        """
        if self.values.is_cpu:
            require_memory(4 * self.row_count * self.width, "a dense matrix of these codes")
        dense = self.values.new_zeros(self.row_count, self.width)
        return dense.index_put_((self.rows, self.columns), self.values).reshape(self.shape)

    def to_scipy(self) -> scipy.sparse.csr_array:
        """Copy the codes to SciPy's CSR format.

        Returns:
            A [rows, width] sparse array.
        """
        parts = (self.values.detach(), self.columns, self.pattern.offsets)
        arrays = tuple(part.cpu().numpy() for part in parts)
        return scipy.sparse.csr_array(arrays, shape=(self.row_count, self.width), copy=True)

    def __repr__(self) -> str:
        return f"Codes(shape={self.shape}, l0={self.l0:.2f})"


@DispatchedOp
def count_firings(codes: Codes) -> Tensor:
    """Count the non-zero entries in each column of `codes`, as [width]."""
    counts = codes.columns.new_zeros(codes.width)
    return counts.index_add_(0, codes.columns, (codes.values != 0).long())


@count_firings.on_cpu
def _count_firings_cpu(codes: Codes) -> Tensor:
    values = codes.values.detach().numpy()
    return torch.from_numpy(_count_nonzero(codes.columns.numpy(), values, codes.width))


@compile_inline
def _count_nonzero(columns: np.ndarray, values: np.ndarray, width: int) -> np.ndarray:
    counts = np.zeros(width, np.int64)
    for entry in range(len(columns)):
        counts[columns[entry]] += values[entry] != 0
    return counts


@DispatchedOp
def transpose_codes(codes: Codes, tiers: Tensor, tier_count: int) -> Codes:
    """Transpose `codes` to [width, rows·tier_count], without gradients. Zeros may be dropped.

    An entry of row i moves to column i·tier_count + its tier. `tiers` is not read if `tier_count`
    is 1.
    """
    indices = codes.rows if tier_count == 1 else codes.rows * tier_count + tiers
    order = codes.columns.argsort(stable=True)
    pattern = CsrIndices.from_coo(
        codes.columns, indices[order], codes.width, codes.row_count * tier_count
    )
    return Codes(pattern, codes.values.detach()[order])


@transpose_codes.on_cpu
def _transpose_codes_cpu(codes: Codes, tiers: Tensor, tier_count: int) -> Codes:
    inputs = (codes.pattern.offsets, codes.columns, codes.values.detach(), tiers)
    arrays = _sort_by_column(*(part.numpy() for part in inputs), tier_count, codes.width)
    offsets, columns, values = map(torch.from_numpy, arrays)
    return Codes(CsrIndices(offsets, columns, codes.row_count * tier_count), values)


@compile_inline
def _sort_by_column(
    offsets: np.ndarray,
    columns: np.ndarray,
    values: np.ndarray,
    tiers: np.ndarray,
    tier_count: int,
    width: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    starts = np.zeros(width + 1, np.int64)
    starts[1:] = _count_nonzero(columns, values, width).cumsum()
    cursors, total = starts.copy(), starts[-1]
    indices, sorted_values = np.empty(total + 1, np.int64), np.empty(total + 1, values.dtype)
    for row in range(len(offsets) - 1):
        for entry in range(offsets[row], offsets[row + 1]):
            column, is_nonzero = columns[entry], values[entry] != 0
            target = total + is_nonzero * (cursors[column] - total)  # zeros go to a scratch slot
            indices[target] = row if tier_count == 1 else row * tier_count + tiers[entry]
            sorted_values[target] = values[entry]
            cursors[column] += is_nonzero
    return starts, indices[:total], sorted_values[:total]
