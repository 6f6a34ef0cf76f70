"""A single pass over stored rows, in bounded memory, that hashes them and finds the outliers."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np
import torch
import xxhash
from torch import Tensor

from manifold_sae.sources.outliers import NormLimit

MAX_HASH = 2**64 - 1

_MAX_SAMPLED_ROWS = 2**17
_CHUNK_VALUES = 2**19


class IndexedRows(Protocol):
    """Random access to a finite number of rows of dimension `d`."""

    d: int

    def __len__(self) -> int: ...

    def take(self, indices: Tensor) -> Tensor: ...


class RowScan(NamedTuple):
    """The result of `scan_rows`. A row's hash depends only on its float32 values."""

    digest: str
    """The hash of all rows, in order."""
    outliers: np.ndarray
    """The indices of the outlier rows, ascending."""
    hash_limit: int
    """The maximum hash of a sampled row. It selects all rows, or a random subset of 131,072."""
    sampled_indices: np.ndarray
    """The indices of the sampled rows, ascending."""
    sampled_hashes: np.ndarray


def scan_rows(source: IndexedRows, norm_limit: NormLimit) -> RowScan:
    """Hash every row of `source`, and find the rows that exceed `norm_limit`."""
    digest, hash_limit = xxhash.xxh3_128(), MAX_HASH
    outliers, sampled_indices, sampled_hashes = [], [], []
    sampled_count = 0
    for indices, x in read_chunks(source):
        hashes = hash_rows(x)
        digest.update(hashes.astype("<u8").tobytes())
        outliers.append(indices[norm_limit.find_outliers(x).numpy()])
        sampled_indices.append(indices[hashes <= hash_limit])
        sampled_hashes.append(hashes[hashes <= hash_limit])
        sampled_count += len(sampled_indices[-1])
        is_last = indices[-1] == len(source) - 1
        if sampled_count > _MAX_SAMPLED_ROWS * (1 if is_last else 2):
            indices, hashes = np.concatenate(sampled_indices), np.concatenate(sampled_hashes)
            hash_limit = find_hash_limit(hashes, _MAX_SAMPLED_ROWS)
            sampled_indices = [indices[hashes <= hash_limit]]
            sampled_hashes = [hashes[hashes <= hash_limit]]
            sampled_count = len(sampled_indices[0])
    return RowScan(
        digest.hexdigest(),
        np.concatenate(outliers),
        hash_limit,
        np.concatenate(sampled_indices),
        np.concatenate(sampled_hashes),
    )


def read_chunks(source: IndexedRows) -> Iterator[tuple[np.ndarray, Tensor]]:
    """Yield all rows in order, on the CPU, as pairs of indices, [n], and values, [n, d]."""
    chunk_size = max(1, _CHUNK_VALUES // source.d)
    for start in range(0, len(source), chunk_size):
        indices = torch.arange(start, min(start + chunk_size, len(source)))
        yield indices.numpy(), source.take(indices).cpu()


def hash_rows(x: Tensor) -> np.ndarray:
    """Return a uint64 hash, [n], of each row of `x`, [n, d] float32."""
    rows = (x + 0.0).contiguous().numpy()  # the sum turns -0.0 into 0.0
    return np.fromiter(map(xxhash.xxh3_64_intdigest, rows), np.uint64, len(x))


def find_shared_rows(source: IndexedRows, x: Tensor) -> np.ndarray:
    """Find the rows of `source` that also occur in `x`, by their hashes.

    Args:
        source: The rows to search.
        x: [n, d], float32, on the CPU.

    Returns:
        Ascending indices into `source`, int64.
    """
    chunk_size = max(1, _CHUNK_VALUES // source.d)
    hashes = {value for chunk in x.split(chunk_size) for value in hash_rows(chunk).tolist()}
    matches = []
    for indices, rows in read_chunks(source):
        matches.append(indices[[value in hashes for value in hash_rows(rows).tolist()]])
    return np.concatenate(matches)


def find_hash_limit(hashes: np.ndarray, max_count: int) -> int:
    """Return the largest value that at most `max_count` of `hashes` do not exceed."""
    if len(hashes) <= max_count:
        return MAX_HASH
    return int(np.partition(hashes, max_count)[max_count]) - 1
