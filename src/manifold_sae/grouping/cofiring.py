"""Pairs of correlated latents or similar decoder rows, found without a width × width matrix."""

from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np
import scipy.sparse
from scipy.special import gammaincinv

from manifold_sae.geometry.cloud import (
    Array,
    Indices,
    compute_typical_size,
    normalize_rows,
    subsample_rows,
)
from manifold_sae.ops.dispatch import compile_inline
from manifold_sae.ops.vectors import prefetch_line

_MIN_RELATIVE_MAGNITUDE = 0.25
"""The fraction of a latent's typical magnitude below which a firing counts as interference."""

_PAIR_CHUNK_SIZE = 2**23
_PREFETCH_DISTANCE = 4
_MIN_ROWS_FOR_ESTIMATE = 32
_MEDIAN_NORMAL_SQUARED = 2 * gammaincinv(0.5, 0.5)


class LatentPairs(NamedTuple):
    """Pairs of latent indices, each listed once, with a value per pair."""

    first: Indices
    second: Indices
    value: Array

    def apply_mask(self, mask: np.ndarray) -> "LatentPairs":
        return LatentPairs(*(part[mask] for part in self))

    @classmethod
    def concatenate(cls, parts: list["LatentPairs"]) -> "LatentPairs":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))


class _CompressedMatrix(NamedTuple):
    """The arrays of a CSR or CSC matrix, with fixed dtypes so that one compilation serves all."""

    indptr: np.ndarray
    indices: np.ndarray
    data: Array

    @classmethod
    def from_scipy(cls, matrix: scipy.sparse.csr_array | scipy.sparse.csc_array) -> Self:
        indptr, indices = matrix.indptr.astype(np.intp), matrix.indices.astype(np.uint32)
        return cls(indptr, indices, np.ascontiguousarray(matrix.data, np.float32))


def estimate_interference_threshold(norms: Array) -> float:
    """Estimate the norm below which a feature's firings are interference.

    It is where the histogram's mode near 0 ends. A fixed fraction of the typical norm would either
    keep interference or remove the center of a solid shape.

    Args:
        norms: The norms of the feature's output where it fires, [n].

    Returns:
        The threshold, in the units of `norms`.
    """
    counts, edges = np.histogram(norms, 12, (0, 0.6 * compute_typical_size(norms)))
    peak = counts[:4].argmax()
    tail_counts = counts[peak:]
    return float(
        edges[peak + np.argmax(tail_counts <= 1.3 * tail_counts.min() + np.sqrt(tail_counts.max()))]
    )


def compute_typical_sizes(codes: scipy.sparse.sparray) -> Array:
    """Compute `compute_typical_size` of each latent's entries, [width]; 0 for a dead latent."""
    magnitudes = abs(codes).astype(np.float64)
    return magnitudes.power(3).sum(0) / magnitudes.power(2).sum(0).clip(min=1e-300)


def filter_weak_firings(codes: scipy.sparse.sparray) -> scipy.sparse.csc_array:
    """Remove the entries below a quarter of their latent's typical magnitude.

    Args:
        codes: The codes, [n, width].

    Returns:
        A float32 copy with sorted indices, [n, width].
    """
    filtered = scipy.sparse.csc_array(codes, dtype=np.float32, copy=True)
    thresholds = np.repeat(
        _MIN_RELATIVE_MAGNITUDE * compute_typical_sizes(filtered), np.diff(filtered.indptr)
    )
    filtered.data[np.abs(filtered.data) < thresholds] = 0
    filtered.eliminate_zeros()
    filtered.sort_indices()
    return filtered


def find_correlated_pairs(codes: scipy.sparse.csc_array, min_correlation: float) -> LatentPairs:
    """Find the pairs of latents whose Pearson correlation exceeds `min_correlation`.

    Args:
        codes: The codes, [n, width].
        min_correlation: A positive threshold.

    Returns:
        The pairs, with `first` < `second`, and their correlations.
    """
    row_count, width = codes.shape
    means = codes.sum(0) / row_count
    stds = np.sqrt((codes.power(2).sum(0) / row_count - means**2).clip(min=1e-12))
    by_column, by_row = map(_CompressedMatrix.from_scipy, (codes.tocsc(), codes.tocsr()))
    cursors, products = by_row.indptr[:-1].copy(), np.zeros(width)
    scores = (means / stds).astype(np.float64), (row_count**-0.5 / stds).astype(np.float64)
    seconds, values = zip(
        *(
            _correlate_latent(first, by_column, by_row, cursors, products, *scores, min_correlation)
            for first in range(width)
        ),
        strict=True,
    )
    firsts = np.repeat(np.arange(width), [len(second) for second in seconds])
    return LatentPairs(firsts, np.concatenate(seconds), np.concatenate(values))


@compile_inline
def _correlate_latent(
    first: int,
    by_column: _CompressedMatrix,
    by_row: _CompressedMatrix,
    cursors: np.ndarray,
    products: Array,
    shifts: Array,
    scales: Array,
    min_correlation: float,
) -> tuple[Indices, Array]:
    """Find the latents after `first` that correlate with it. Call it for 0, 1, 2, ... in order.

    Args:
        first: The latent's index.
        by_column: The codes in CSC format.
        by_row: The codes in CSR format, with sorted indices.
        cursors: Each row's first entry in `by_row` of a latent from `first` on. It is advanced.
        products: A buffer of zeros, [width].
        shifts: Each latent's mean / std.
        scales: Each latent's 1 / (std · √n).
        min_correlation: A positive threshold.

    Returns:
        The latents' indices and their correlations.
    """
    stop = by_column.indptr[first + 1]
    for entry in range(by_column.indptr[first], stop):
        upcoming = cursors[by_column.indices[min(entry + _PREFETCH_DISTANCE, stop - 1)]]
        prefetch_line(by_row.indices, upcoming)
        prefetch_line(by_row.data, upcoming)
        row, value = by_column.indices[entry], np.float64(by_column.data[entry])
        cursors[row] += 1
        for other in range(np.uint64(cursors[row]), np.uint64(by_row.indptr[row + 1])):
            products[by_row.indices[other]] += value * by_row.data[other]
    seconds, values = np.empty(len(products), np.intp), np.empty(len(products))
    count, scale, shift = 0, scales[first], shifts[first]
    for second in range(first + 1, len(products)):
        correlation = products[second] * scale * scales[second] - shift * shifts[second]
        if correlation > min_correlation and products[second] != 0:
            seconds[count], values[count] = second, correlation
            count += 1
        products[second] = 0
    return seconds[:count].copy(), values[:count].copy()


def find_decoder_neighbors(
    decoder: Array, min_cosine: float, max_neighbors: int = 16
) -> LatentPairs:
    """Find the pairs of decoder rows whose absolute cosine exceeds `min_cosine`.

    Args:
        decoder: The decoder rows, [width, d].
        min_cosine: The threshold on the absolute cosine.
        max_neighbors: One row of a pair must be among this many nearest neighbors of the other.

    Returns:
        The pairs, with `first` < `second`, and their signed cosines.
    """
    directions = normalize_rows(decoder)
    shape = len(directions), max_neighbors
    neighbors, values = np.full(shape, -1, np.intp), np.full(shape, min_cosine, np.float32)
    thresholds = np.full(len(directions), min_cosine, np.float32)
    for chunk in _iterate_chunks(len(directions)):
        cosines = directions[chunk] @ directions[chunk.start :].T
        _update_neighbors(cosines, chunk.start, neighbors, values, thresholds)
    mask = neighbors >= 0
    first, second = np.sort([mask.nonzero()[0], neighbors[mask]], axis=0)
    unique = np.unique(first * len(directions) + second, return_index=True)[1]
    return LatentPairs(first, second, values[mask]).apply_mask(unique)


@compile_inline
def _update_neighbors(
    cosines: Array, start: int, neighbors: Indices, values: Array, thresholds: Array
) -> None:
    """Offer each pair above the diagonal of `cosines` to the neighbor lists of both its rows.

    Args:
        cosines: A block of the cosine matrix, from row `start` and column `start`.
        start: The index of the block's first decoder row.
        neighbors: Each row's nearest rows so far, [width, max_neighbors].
        values: Their cosines, by descending magnitude.
        thresholds: The magnitude of each row's last value, [width].
    """
    for i in range(cosines.shape[0]):
        for j in range(i + 1, cosines.shape[1]):
            first, second, cosine = start + i, start + j, cosines[i, j]
            if abs(cosine) > thresholds[first]:
                thresholds[first] = _insert_neighbor(neighbors, values, first, second, cosine)
            if abs(cosine) > thresholds[second]:
                thresholds[second] = _insert_neighbor(neighbors, values, second, first, cosine)


@compile_inline
def _insert_neighbor(
    neighbors: Indices, values: Array, row: int, neighbor: int, cosine: float
) -> float:
    """Insert `neighbor` into the sorted list of `row`, and return the list's lowest magnitude."""
    slot = values.shape[1] - 1
    while slot and abs(values[row, slot - 1]) < abs(cosine):
        neighbors[row, slot], values[row, slot] = neighbors[row, slot - 1], values[row, slot - 1]
        slot -= 1
    neighbors[row, slot], values[row, slot] = neighbor, cosine
    return abs(values[row, -1])


def estimate_effective_dimension(decoder: Array) -> float:
    """Estimate the dimension in which random directions overlap as much as the decoder rows do.

    Args:
        decoder: The decoder rows, [width, d].

    Returns:
        A value from d / 4 to d.
    """
    directions = subsample_rows(normalize_rows(decoder), 1024, seed=0)
    count, d = directions.shape
    if count < _MIN_ROWS_FOR_ESTIMATE:
        return d
    # The median is robust to the pairs of rows that belong to one feature.
    overlap = np.median(np.square(directions @ directions.T)[np.triu_indices(count, 1)])
    return float(np.clip(_MEDIAN_NORMAL_SQUARED / max(overlap, 1e-12), d / 4, d))


def _iterate_chunks(width: int) -> Iterator[slice]:
    chunk_size = max(1, _PAIR_CHUNK_SIZE // width)
    return (slice(start, start + chunk_size) for start in range(0, width, chunk_size))
