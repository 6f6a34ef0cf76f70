"""Sharded, resumable storage of a model's activations, with metadata columns for each row."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from manifold_sae.core.console import defer_interrupt
from manifold_sae.core.errors import UserError
from manifold_sae.core.files import (
    PathLike,
    lock_output_directory,
    read_document,
    require_path,
    write_document,
)
from manifold_sae.core.spec import Spec
from manifold_sae.core.tensors import read_tensors, write_tensors
from manifold_sae.sources.origin import Origin
from manifold_sae.sources.stored import ArraySource

RECORD_FILE, MANIFEST_FILE = "activations.json", "manifest.json"
SHARD_BYTES = 2**26
ORIGIN_KEYS = ("model", "weights", "layer", "site", "bos")
"""The provenance keys that are copied into a run's record."""

_FLUSH_INTERVAL_SECONDS = 60  # flush on a timer too, since a slow model fills a shard slowly

Column = Tensor | Sequence[str]


class Manifest(Spec):
    """The index of the committed shards. A shard file that it does not list is ignored."""

    rows: tuple[int, ...] = ()
    """The number of rows in each shard."""
    state: dict[str, Any] = {}  # noqa: RUF012 (pydantic copies it)
    """The writer's state after the last row: its resume position, and any totals."""
    finished: bool = False

    @classmethod
    def from_directory(cls, directory: Path) -> "Manifest":
        path = directory / MANIFEST_FILE
        return cls.parse(read_document(path, "manifest"), path) if path.exists() else cls()


class _PendingRows(NamedTuple):
    x: Tensor
    columns: Mapping[str, Column]
    state: dict[str, Any]


class ShardWriter:
    """A writer that appends rows to a shard directory. `write_shards` creates it."""

    def __init__(self, directory: Path, shard_bytes: int) -> None:
        self.directory, self._shard_bytes = directory, shard_bytes
        self._manifest = Manifest.from_directory(directory)
        self._pending: list[_PendingRows] = []
        self._saved_at = time.monotonic()

    @property
    def finished(self) -> bool:
        return self._manifest.finished

    @property
    def rows(self) -> int:
        """The number of rows added, including those of earlier runs."""
        return sum(self._manifest.rows) + sum(len(part.x) for part in self._pending)

    @property
    def state(self) -> dict[str, Any]:
        """The state passed with the last rows, or an empty dict before any."""
        return dict(self._pending[-1].state if self._pending else self._manifest.state)

    def add(self, x: Tensor, state: Mapping[str, Any], **columns: Column) -> None:
        """Append rows, and flush if the shard is full or the flush interval has elapsed.

        Args:
            x: The activations, [n, d].
            state: JSON data from which a later run can resume after these rows.
            columns: For each column name, a tensor [n, ...] or n strings.
        """
        if x.ndim != 2 or any(len(column) != len(x) for column in columns.values()):
            raise ValueError(f"x.shape={tuple(x.shape)} must be [n, d], with n values per column")
        self._pending.append(_PendingRows(x.detach().cpu(), columns, dict(state)))
        is_full = sum(part.x.nbytes for part in self._pending) >= self._shard_bytes
        if is_full or time.monotonic() - self._saved_at > _FLUSH_INTERVAL_SECONDS:
            self.flush()

    def flush(self) -> None:
        """Write the pending rows as a shard, and commit it to the manifest."""
        if not self._pending:
            return
        with defer_interrupt():
            rows = self._manifest.rows
            if count := sum(len(part.x) for part in self._pending):
                write_tensors(
                    _get_shard_path(self.directory, len(rows)), _pack_shard(self._pending)
                )
                rows = (*rows, count)
            self._update_manifest(rows=rows, state=self.state)
            self._pending, self._saved_at = [], time.monotonic()

    def finish(self, state: Mapping[str, Any] | None = None) -> None:
        """Flush and mark the directory complete. `state`, if given, replaces the last state."""
        self.flush()
        if not self.finished:
            self._update_manifest(finished=True, state=self.state if state is None else dict(state))

    def _update_manifest(self, **changes: Any) -> None:
        manifest = self._manifest.replace(**changes)
        write_document(self.directory / MANIFEST_FILE, "manifest", manifest.model_dump())
        self._manifest = manifest


@contextmanager
def write_shards(
    directory: PathLike, provenance: Mapping[str, Any], shard_bytes: int = SHARD_BYTES
) -> Iterator[ShardWriter]:
    """Start or resume writing shards. Pending rows are flushed even if the block raises.

    Args:
        directory: The output directory. It must be new, empty, or have the same `provenance`.
        provenance: JSON data that identifies the job.
        shard_bytes: The size of pending activations that triggers a flush.

    Yields:
        The writer.
    """
    with lock_output_directory(directory, "activations", provenance) as path:
        writer = ShardWriter(path, shard_bytes)
        try:
            yield writer
        finally:
            writer.flush()


class Shards(ArraySource):
    """The rows that `write_shards` wrote, memory-mapped, with their columns and provenance."""

    def __init__(self, directory: PathLike) -> None:
        self.directory = require_path(directory)
        self.provenance = read_document(self.directory / RECORD_FILE, "activations")
        manifest = Manifest.from_directory(self.directory)
        if not manifest.finished:
            raise UserError(
                f"{self.directory} is unfinished; rerun the command that created it to resume"
            )
        if not manifest.rows:
            raise UserError(f"{self.directory} contains no rows")
        self.state = manifest.state
        paths = [_get_shard_path(self.directory, index) for index in range(len(manifest.rows))]
        self._shards = [read_tensors(path) for path in paths]
        for path, shard, rows in zip(paths, self._shards, manifest.rows, strict=True):
            if len(shard.get("x", ())) != rows:
                raise UserError(f"{path} does not contain the {rows} rows that its manifest lists")
        super().__init__([shard["x"] for shard in self._shards], [str(path) for path in paths])

    @property
    def origin(self) -> dict[str, Any]:
        origin = {
            key: self.provenance[key] for key in Origin.model_fields if key in self.provenance
        }
        openings = self._shards[0].get("text/opening/utf8")
        if origin.get("bos") is False and "tokenizer_bos" not in origin and openings is not None:
            # An old record omits whether the tokenizer added a BOS, so infer it: a BOS has no text.
            origin["bos"] = origin["tokenizer_bos"] = not len(openings)
        return origin

    def identity(self) -> dict[str, Any]:
        """Return the identity of the rows with the model and site, so that a run records both."""
        recorded = {key: self.provenance[key] for key in ORIGIN_KEYS if key in self.provenance}
        return recorded | super().identity()

    @property
    def columns(self) -> list[str]:
        return sorted({name.split("/")[1] for name in self._shards[0] if name != "x"})

    def read_numbers(self, name: str, indices: Tensor | None = None) -> Tensor:
        """Read a numeric column.

        Args:
            name: The column.
            indices: The row indices, [n], or None for all rows.

        Returns:
            [n, ...].
        """
        self._require_column(f"column/{name}")
        shards, rows = self._locate_rows(indices)
        columns = [shard[f"column/{name}"] for shard in self._shards]
        out = columns[0].new_empty(len(rows), *columns[0].shape[1:])
        for shard in np.unique(shards):
            out[shards == shard] = columns[shard][rows[shards == shard]]
        return out

    def read_texts(
        self, name: str, indices: Tensor | None = None, default: str | None = None
    ) -> list[str]:
        """Read a text column.

        Args:
            name: The column.
            indices: The row indices, [n], or None for all rows.
            default: The text of the rows in shards that lack the column. If None, it is required.

        Returns:
            n strings.
        """
        utf8_key, bounds_key = f"text/{name}/utf8", f"text/{name}/bounds"
        if default is None:
            self._require_column(utf8_key)
        shards, rows = self._locate_rows(indices)
        texts = np.full(len(rows), default, object)
        for index in np.unique(shards):
            if utf8_key in (shard := self._shards[index]):
                utf8, bounds = shard[utf8_key].numpy(), shard[bounds_key].numpy()
                texts[shards == index] = [
                    utf8[bounds[row] : bounds[row + 1]].tobytes().decode()
                    for row in rows[shards == index]
                ]
        return texts.tolist()

    def _require_column(self, tensor_name: str) -> None:
        if tensor_name not in self._shards[0]:
            kind, name, *_ = tensor_name.split("/")
            column_type = "text" if kind == "text" else "numeric"
            raise UserError(f"{self.directory} has no {column_type} column '{name}'")

    def _locate_rows(self, indices: Tensor | None) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's shard index, and its index within that shard."""
        rows = (np.arange(len(self)) if indices is None else indices.numpy()) + self._window.start
        shards = self._offsets.searchsorted(rows, side="right") - 1
        return shards, rows - self._offsets[shards]


def _get_shard_path(directory: Path, index: int) -> Path:
    return directory / f"shard-{index:05}.safetensors"


def _pack_shard(parts: Sequence[_PendingRows]) -> dict[str, Tensor]:
    tensors = {"x": torch.cat([part.x for part in parts])}
    for name, first in parts[0].columns.items():
        chunks: list[Any] = [part.columns[name] for part in parts]
        if isinstance(first, Tensor):
            tensors[f"column/{name}"] = torch.cat(chunks)
        else:
            texts = [text.encode() for text in chain.from_iterable(chunks)]
            utf8 = np.frombuffer(b"".join(texts), np.uint8)
            tensors[f"text/{name}/utf8"] = torch.from_numpy(utf8.copy())
            tensors[f"text/{name}/bounds"] = torch.tensor([0, *map(len, texts)]).cumsum(0)
    return tensors
