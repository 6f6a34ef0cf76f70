"""Partitioning of stored rows into training rows, validation rows and outliers."""

from typing import Any, NamedTuple

import numpy as np
import xxhash

from manifold_sae.core.errors import UserError
from manifold_sae.sources.scan import RowScan
from manifold_sae.sources.shards import Shards
from manifold_sae.sources.stored import ArraySource
from manifold_sae.sources.subset import RowSubset

MIN_SPLIT_ROWS = 20

_TARGET_VALIDATION_ROWS, _MAX_VALIDATION_ROWS = 4096, 100_000
_BLOCK_ROWS = 256
_MIN_BLOCKS, _MAX_BLOCKS = 10, 100
_MIN_DOCUMENTS = 20
_MIN_FREQUENT_COUNT, _MIN_FREQUENT_FRACTION = 8, 0.01


class RowSplit(NamedTuple):
    """Disjoint, ascending indices into `source`. All other rows are training rows."""

    source: ArraySource
    validation_indices: np.ndarray
    outlier_indices: np.ndarray

    @property
    def excluded_indices(self) -> np.ndarray:
        """The ascending indices of the validation rows and the outliers."""
        return np.union1d(self.validation_indices, self.outlier_indices)

    @property
    def training(self) -> ArraySource:
        excluded = self.excluded_indices
        return RowSubset(self.source, excluded, invert=True) if len(excluded) else self.source

    @property
    def validation(self) -> ArraySource:
        return RowSubset(self.source, self.validation_indices)

    def count_rows(self) -> dict[str, int]:
        """Return the number of rows in each of the three parts."""
        validation_count, outlier_count = len(self.validation_indices), len(self.outlier_indices)
        return {
            "training_rows": len(self.source) - validation_count - outlier_count,
            "validation_rows": validation_count,
            "outlier_rows": outlier_count,
        }

    def identity(self) -> dict[str, Any]:
        """Return JSON data that differs between different splits of one source."""
        indices = np.concatenate([self.validation_indices, self.outlier_indices])
        digest = xxhash.xxh3_64_hexdigest(indices.astype("<i8").tobytes())
        return self.count_rows() | {"digest": digest}


def split_rows(
    source: ArraySource, validation_fraction: float | None = None, exclude_outliers: bool = True
) -> RowSplit:
    """Select the validation rows of `source`, deterministically from the data.

    They form contiguous blocks, so that neighboring tokens stay in one split. The blocks are
    stratified over the source, so that they cover data that is sorted by topic.

    Args:
        source: The rows to split.
        validation_fraction: By default 10%, up to 100,000 rows. A small source gives up to 20%,
            to reach 4,096 rows, and one of fewer than 20 rows gives none.
        exclude_outliers: Whether to exclude outliers from both splits.

    Returns:
        The indices of the validation rows and of the outliers.
    """
    row_count, empty = len(source), np.zeros(0, np.int64)
    outliers = source.scan.outliers if exclude_outliers else empty
    if not (target_count := count_validation_rows(row_count, validation_fraction)):
        return RowSplit(source, empty, outliers)
    validation = _select_validation_rows(source, target_count)
    validation = _keep_duplicates_together(source.scan, validation)
    split = RowSplit(source, np.setdiff1d(validation, outliers), outliers)
    if not split.count_rows()["training_rows"]:
        raise UserError(
            f"validation_fraction={validation_fraction} leaves none of {row_count} rows to train on"
        )
    return split


def count_validation_rows(row_count: int, validation_fraction: float | None) -> int:
    """Return how many of `row_count` rows to hold out, as `split_rows` describes."""
    if validation_fraction is not None:
        return int(np.ceil(validation_fraction * row_count))
    if row_count < MIN_SPLIT_ROWS:
        return 0
    small_count = min(row_count // 5, _TARGET_VALIDATION_ROWS)
    return min(max(row_count // 10, small_count), _MAX_VALIDATION_ROWS)


def find_frequent_hashes(scan: RowScan) -> np.ndarray:
    """Return the hashes of rows, such as all zeros, so frequent that new data has them too."""
    hashes, counts = np.unique(scan.sampled_hashes, return_counts=True)
    return hashes[counts > max(_MIN_FREQUENT_COUNT, _MIN_FREQUENT_FRACTION * counts.sum())]


def _select_validation_rows(source: ArraySource, target_count: int) -> np.ndarray:
    """Select whole documents if they are known and come to about `target_count` rows."""
    block_count = min(max(target_count // _BLOCK_ROWS, _MIN_BLOCKS), _MAX_BLOCKS)
    bounds = np.union1d(_find_document_starts(source), [0, len(source)])
    if (document_count := len(bounds) - 1) >= _MIN_DOCUMENTS:
        selected_count = max(1, round(document_count * target_count / len(source)))
        blocks = bounds[_select_blocks(document_count, selected_count, block_count)]
        if target_count / 2 <= np.diff(blocks).sum() <= 2 * target_count:
            return np.concatenate([np.arange(*block) for block in blocks])
    blocks = _select_blocks(len(source), target_count, block_count)
    return np.concatenate([np.arange(*block) for block in blocks])


def _find_document_starts(source: ArraySource) -> np.ndarray:
    if isinstance(source, Shards) and "document" in source.columns:
        return np.flatnonzero(np.diff(source.read_numbers("document").numpy())) + 1
    return source.find_sequence_starts()


def _select_blocks(total_count: int, selected_count: int, block_count: int) -> np.ndarray:
    """Return [blocks, 2] starts and stops: one block at a random offset in each equal stratum."""
    steps = np.arange(min(block_count, selected_count) + 1)
    selected_before = steps * selected_count // steps[-1]
    skipped_before = steps * (total_count - selected_count) // steps[-1]
    offsets = np.random.default_rng(0).integers(np.diff(skipped_before) + 1)
    starts = (selected_before + skipped_before)[:-1] + offsets
    return np.stack([starts, starts + np.diff(selected_before)], axis=1)


def _keep_duplicates_together(scan: RowScan, validation: np.ndarray) -> np.ndarray:
    """Assign all copies of a sampled row to the split of the copy that its hash selects."""
    order = scan.sampled_hashes.argsort(kind="stable")
    order = order[~np.isin(scan.sampled_hashes[order], find_frequent_hashes(scan))]
    indices = scan.sampled_indices[order]
    hashes, starts, counts = np.unique(
        scan.sampled_hashes[order], return_index=True, return_counts=True
    )
    representatives = indices[starts + (hashes % counts.astype(np.uint64)).astype(np.int64)]
    is_validation = np.isin(representatives, validation).repeat(counts)
    return np.union1d(np.setdiff1d(validation, indices), indices[is_validation])
