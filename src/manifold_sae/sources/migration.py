"""Compatibility with records of format version 1, which hold a partial digest of stored rows."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from manifold_sae.core.files import PathLike, read_document
from manifold_sae.core.tensors import hash_tensors
from manifold_sae.sources.base import Source
from manifold_sae.sources.stored import ArraySource

_PARTIAL_DIGEST_LENGTH = 16
_PARTIAL_DIGEST_VALUES = 2**26


def compute_partial_digest(source: ArraySource) -> str:
    """Compute the version 1 digest: of all rows or, above 256 MB, of evenly spaced rows.

    Args:
        source: The stored rows.

    Returns:
        16 hexadecimal digits.
    """
    indices = torch.arange(0, len(source), -(-len(source) * source.d // _PARTIAL_DIGEST_VALUES))
    hashes = "".join(hash_tensors({"x": source.take(part)}) for part in indices.split(source.block))
    return hash_tensors({hashes: torch.empty(0)})


def has_digest(source: Source, recorded_digest: str) -> bool:
    """Check a recorded digest against `source`.

    Args:
        source: Any source.
        recorded_digest: A current digest, or a partial digest of version 1.

    Returns:
        Whether they match.
    """
    if isinstance(source, ArraySource) and len(recorded_digest) == _PARTIAL_DIGEST_LENGTH:
        return recorded_digest == compute_partial_digest(source)
    return bool(recorded_digest == source.identity()["digest"])


def is_same_data(source: ArraySource, identity: Mapping[str, Any]) -> bool:
    """Return whether the recorded `identity` describes the rows of `source`."""
    is_same_shape = (identity.get("rows"), identity.get("d")) == (len(source), source.d)
    return is_same_shape and has_digest(source, str(identity.get("digest")))


def predates_splits(directory: PathLike, kind: str) -> bool:
    """Check whether a job was started by version 1, and so must resume without a data split.

    Args:
        directory: The job's output directory.
        kind: The job type, which names its record.

    Returns:
        Whether the directory contains results, and a record that has no `split`.
    """
    record = Path(directory, f"{kind}.json").expanduser()
    has_results = any(entry != record for entry in record.parent.glob("[!.]*"))
    return has_results and record.is_file() and "split" not in read_document(record, kind)


def migrate_source_identity(
    record: dict[str, Any], source: Source, key: str = "source"
) -> dict[str, Any]:
    """Upgrade a version 1 identity of `source` in a job's record.

    Such an identity has a partial digest of stored rows, and no hash of a world's user-defined
    manifolds.

    Args:
        record: The stored record.
        source: The job's source.
        key: The key of the source's identity in `record`.

    Returns:
        The record with the current identity, or `record` if it describes other rows.
    """
    identity = record.get(key)
    if not isinstance(identity, dict):
        return record
    if not isinstance(source, ArraySource):
        code = source.identity().get("manifold_code")
        return record | {key: {"manifold_code": code} | identity}
    is_partial = len(str(identity.get("digest"))) == _PARTIAL_DIGEST_LENGTH
    if is_partial and is_same_data(source, identity):
        return record | {key: source.identity()}
    return record
