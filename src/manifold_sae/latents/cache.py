"""The cache directory, and the stored hashes of activation files."""

import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path

from manifold_sae.core.errors import UserError
from manifold_sae.core.files import PathLike, read_document, write_document
from manifold_sae.core.serialization import hash_json
from manifold_sae.sources import ArraySource, open_activations

_KIND = "row-hash"
# A file that changed within the file system's timestamp resolution could change again unnoticed.
_TIMESTAMP_RESOLUTION_NS = 2 * 10**9


def resolve_cache_directory(directory: PathLike | None) -> Path:
    """Return `directory`, or else $MSAE_CACHE, or else the user's cache directory."""
    default = os.environ.get("MSAE_CACHE") or user_cache_path("manifold-sae-bench")
    path = Path(directory or default).expanduser()
    if path.exists() and not path.is_dir():
        raise UserError(f"the cache directory {path} is a file")
    return path


def open_hashed_rows(data: Any, cache_directory: Path) -> tuple[ArraySource, dict[str, Any]]:
    """Open stored activations, and hash their values.

    The hash of a path is stored, and reused while the size, inode, modification time and status
    change time of each of its files stay the same.

    Args:
        data: Anything that `open_activations` accepts.
        cache_directory: The directory of the stored hashes.

    Returns:
        The rows, and their `ArraySource.identity`.
    """
    if not (isinstance(data, str | os.PathLike) and data):
        source = open_activations(data)
        return source, ArraySource.identity(source)
    path, start_time = Path(data).expanduser().resolve(), time.time_ns()
    statuses = _stat_files(path)
    source = open_activations(data)
    record_path = cache_directory / "rows" / f"{hash_json(statuses)}.json"
    with suppress(UserError):  # a missing or damaged record is computed again
        return source, read_document(record_path, _KIND)
    identity = ArraySource.identity(source)
    last_change = max(status[-1] for status in statuses.values())
    if start_time - last_change > _TIMESTAMP_RESOLUTION_NS and _stat_files(path) == statuses:
        write_document(record_path, _KIND, identity)
    return source, identity


def _stat_files(path: Path) -> dict[str, tuple[int, int, int, int]]:
    """Return the size, inode, mtime and ctime of the file `path`, or of each file in it."""
    files = sorted(path.glob("[!.]*")) if path.is_dir() else [path]
    statuses = {str(file): file.stat() for file in files if file.is_file()}
    return {
        name: (status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns)
        for name, status in statuses.items()
    }
