"""The codes of stored rows on disk, sorted by latent.

Each shard holds a range of rows in compressed sparse column format. It is named by its first row
and written atomically, so an interrupted build resumes after the last complete shard.
"""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse
import torch

from manifold_sae.core.console import show_progress
from manifold_sae.core.errors import UserError
from manifold_sae.core.files import lock_output_directory
from manifold_sae.core.serialization import hash_json
from manifold_sae.core.tensors import read_tensors, write_tensors
from manifold_sae.geometry.cloud import Array, Indices
from manifold_sae.saes import SAE
from manifold_sae.saes.checks import QUICK_CHECK_ROWS, check_external_sae
from manifold_sae.saes.fingerprint import fingerprint_sae
from manifold_sae.sources import ArraySource
from manifold_sae.sources.recognition import find_excluded_outliers

_KIND = "latent-index"
_LAYOUT_VERSION = 1
_BATCH_ROWS = 4096
_SHARD_ROWS, _SHARD_ENTRIES = 2**16, 2**22  # a shard ends at either limit
_SAMPLE_BLOCK_ROWS = 256  # a sample takes consecutive rows, so that tokens keep their contexts

Shard = dict[str, np.ndarray]


class CodeStore:
    """Memory-mapped codes, in the input's units. A position is an index into `rows`."""

    def __init__(self, directory: Path, shards: list[Shard]) -> None:
        self.directory, self._shards = directory, shards
        self.rows: Indices = np.concatenate([shard["rows"] for shard in shards])
        """The index in the source of each encoded row, ascending."""
        self._first_positions = np.cumsum([0, *(len(shard["rows"]) for shard in shards[:-1])])

    def read_latent(self, latent: int) -> tuple[Indices, Array]:
        """Return the ascending positions at which `latent` is nonzero, and its values there."""
        positions, values = [], []
        for shard, first_position in zip(self._shards, self._first_positions, strict=True):
            entries = slice(*shard["offsets"][latent : latent + 2])
            positions.append(shard["positions"][entries] + first_position)
            values.append(shard["values"][entries])
        return np.concatenate(positions), np.concatenate(values)

    def read_latents(self, latents: Indices) -> scipy.sparse.csr_array:
        """Return the codes of `latents` at every position, [len(rows), len(latents)]."""
        positions, values = zip(*map(self.read_latent, latents), strict=True)
        arrays = (
            np.concatenate(values),
            np.concatenate(positions),
            np.cumsum([0, *map(len, values)]),
        )
        return scipy.sparse.csc_array(arrays, (len(self.rows), len(latents))).tocsr()


def open_code_store(
    sae: SAE,
    source: ArraySource,
    row_identity: Mapping[str, Any],
    samples: int | None,
    cache_directory: Path,
    progress: bool,
) -> CodeStore:
    """Open the stored codes of `source`, and first encode the rows that are missing.

    Args:
        sae: The SAE that encodes the rows.
        source: The rows. Outliers are excluded, as they are from an evaluation.
        row_identity: `ArraySource.identity(source)`.
        samples: The approximate maximum number of rows to encode, or None for all.
        cache_directory: The parent of all stores. Each is named by a hash of its inputs.
        progress: Whether to show a progress bar while encoding.

    Returns:
        The complete store.
    """
    samples = min(samples or len(source), len(source))
    identity = {"layout": _LAYOUT_VERSION, "sae": fingerprint_sae(sae), "samples": samples}
    identity["source"] = dict(row_identity)
    directory = cache_directory / "codes" / hash_json(identity)
    shards, stop = _read_shards(directory)
    if stop < len(source):
        check_external_sae(sae, source.rows(0, 0, QUICK_CHECK_ROWS))
        with lock_output_directory(directory, _KIND, identity, wait=True):
            # Another process may have added shards while this one waited for the lock.
            _write_shards(directory, sae, source, samples, _read_shards(directory)[1], progress)
        shards, _ = _read_shards(directory)
    return CodeStore(directory, shards)


def _get_shard_path(directory: Path, start: int) -> Path:
    return directory / f"codes-{start:012}.safetensors"


def _read_shards(directory: Path) -> tuple[list[Shard], int]:
    """Return the shards before the first missing or truncated one, and the row where they stop."""
    shards, stop = [], 0
    with suppress(UserError):
        while True:
            tensors = read_tensors(_get_shard_path(directory, stop))
            shards.append({name: tensor.numpy() for name, tensor in tensors.items()})
            stop = int(tensors["stop"])
    return shards, stop


@torch.no_grad()
def _write_shards(
    directory: Path, sae: SAE, source: ArraySource, samples: int, start: int, progress: bool
) -> None:
    """Encode the sampled rows from index `start` on, with at most one shard in memory."""
    outliers = find_excluded_outliers(sae.metadata, source)
    block_rows, stride = min(_SAMPLE_BLOCK_ROWS, samples), -(-len(source) // samples)
    pending_rows, pending_codes = [], []
    row_count = entry_count = 0
    with show_progress("indexing", len(source), start, progress) as update_progress:
        for batch_start in range(start, len(source), _BATCH_ROWS * stride):
            stop = min(batch_start + _BATCH_ROWS * stride, len(source))
            rows = np.arange(batch_start, stop)
            rows = np.setdiff1d(rows[rows // block_rows % stride == 0], outliers, True)
            codes = sae.encode(source.take(torch.from_numpy(rows))).to_input_units().to_scipy()
            pending_rows.append(rows)
            pending_codes.append(codes)
            row_count, entry_count = row_count + len(rows), entry_count + codes.nnz
            if stop == len(source) or row_count >= _SHARD_ROWS or entry_count >= _SHARD_ENTRIES:
                shard = _pack_shard(pending_rows, pending_codes, stop)
                write_tensors(_get_shard_path(directory, start), shard)
                pending_rows, pending_codes = [], []
                start, row_count, entry_count = stop, 0, 0
            update_progress(stop, "")


def _pack_shard(
    rows: list[Indices], codes: list[scipy.sparse.csr_array], stop: int
) -> dict[str, torch.Tensor]:
    columns = scipy.sparse.vstack(codes, format="csr").tocsc()
    return {
        "rows": torch.from_numpy(np.concatenate(rows)),
        "offsets": torch.from_numpy(columns.indptr).long(),
        "positions": torch.from_numpy(columns.indices).int(),
        "values": torch.from_numpy(columns.data).float(),
        "stop": torch.tensor(stop),
    }
