"""SAELens's cached activations: a Hugging Face dataset with a row for each sequence."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from manifold_sae.core.errors import UserError
from manifold_sae.core.extras import import_optional
from manifold_sae.core.files import read_json, require_path
from manifold_sae.sources.outliers import NORM_SAMPLE_ROWS, compute_norm_limit
from manifold_sae.sources.stored import ArraySource
from manifold_sae.sources.subset import RowSubset

RECORD_FILE = "dataset_info.json"

_STATE_FILE = "state.json"
_TOKEN_COLUMN = "token_ids"
_MAX_SAMPLE_VALUES = 2**24


class _Batch(NamedTuple):
    """Consecutive sequences of one Arrow file."""

    file: Path
    hook_name: str
    x: np.ndarray
    """[sequences, context, d], memory-mapped."""
    token_ids: np.ndarray | None
    """[sequences, context]"""


class CachedActivations(RowSubset):
    """A memory-mapped cache, without its BOS tokens and without first tokens that are sinks."""

    def __init__(self, batches: list[_Batch]) -> None:
        all_rows = ArraySource(
            [batch.x for batch in batches], [str(batch.file) for batch in batches]
        )
        bos_id, excluded = _find_bos_id(batches), np.zeros(0, np.int64)
        if bos_id is not None:
            masks = [np.ravel(batch.token_ids == bos_id) for batch in batches]
            excluded = np.flatnonzero(np.concatenate(masks))
        elif _starts_with_sinks(batches):
            excluded = all_rows.find_sequence_starts()
        super().__init__(all_rows, excluded, invert=True)
        if not len(self):
            raise UserError(f"{batches[0].file.parent} contains only the activations of BOS tokens")
        self._hook_name, self._has_bos = batches[0].hook_name, bos_id is not None
        self._excluded = excluded

    def find_sequence_starts(self) -> np.ndarray:
        starts = self.parent.find_sequence_starts()
        starts = np.unique(starts - self._excluded.searchsorted(starts)) - self._window.start
        return starts[(starts >= 0) & (starts < len(self))]

    @property
    def origin(self) -> dict[str, Any]:
        # A cache records no model, and `seqpos_slice` may have removed the BOS and part of the
        # context.
        return {"site": self._hook_name} | ({"bos": True} if self._has_bos else {})


def open_cache(directory: Path) -> CachedActivations:
    """Open the data files that the cache's `state.json` lists. Other Arrow files are indices."""
    state_path = require_path(directory) / _STATE_FILE
    try:
        files = [directory / entry["filename"] for entry in read_json(state_path)["_data_files"]]
    except (KeyError, TypeError):
        raise UserError(f"{state_path} does not list the dataset's files in _data_files") from None
    batches = [batch for file in files for batch in _read_batches(require_path(file))]
    if not batches:
        raise UserError(f"{directory} contains no cached activations")
    return CachedActivations(batches)


def _find_bos_id(batches: list[_Batch]) -> int | None:
    """Return the token that starts every sequence, if there is one. A cache has no tokenizer."""
    first_ids = [batch.token_ids[:, 0] for batch in batches if batch.token_ids is not None]
    if len(first_ids) < len(batches) or sum(map(len, first_ids)) < 2:
        return None
    distinct_ids = np.unique(np.concatenate(first_ids))
    return int(distinct_ids[0]) if len(distinct_ids) == 1 else None


def _starts_with_sinks(batches: list[_Batch]) -> bool:
    """Return whether most first rows are outliers. They are not if `seqpos_slice` skipped them."""
    _, context, d = batches[0].x.shape
    if context < 2:
        return False
    row_count = min(NORM_SAMPLE_ROWS, _MAX_SAMPLE_VALUES // d)
    sampled = batches[:: -(-len(batches) * context // row_count)]
    sequence_count = -(-row_count // (context * len(sampled)))
    x = torch.from_numpy(np.concatenate([batch.x[:sequence_count] for batch in sampled])).float()
    limit = compute_norm_limit(x[:, 1:].flatten(0, 1))
    return bool(limit.find_outliers(x[:, 0]).float().mean() > 0.5)


def _read_batches(file: Path) -> Iterator[_Batch]:
    arrow = import_optional("pyarrow")
    try:
        table = arrow.ipc.open_stream(arrow.memory_map(str(file))).read_all()
    except (arrow.ArrowInvalid, OSError) as error:
        raise UserError(f"{file} is truncated or is not an Arrow file: {error}") from None
    fields = [field for field in table.schema if _is_matrix(field)]
    if len(fields) != 1:
        raise UserError(
            f"{file.parent} has the columns {', '.join(table.column_names)}; "
            "expected exactly one column of [context, d] activations (for text, use `msae collect`)"
        )
    for batch in filter(len, table.to_batches()):
        column = batch[fields[0].name]
        rows = getattr(column, "storage", column).flatten()
        shape = (len(batch), len(rows) // len(batch))
        x = rows.flatten().to_numpy(zero_copy_only=False).reshape(*shape, -1)
        token_ids = None
        if _TOKEN_COLUMN in table.column_names and not batch[_TOKEN_COLUMN].null_count:
            token_ids = batch[_TOKEN_COLUMN].flatten().to_numpy().reshape(shape)
        yield _Batch(file, fields[0].name, x, token_ids)


def _is_matrix(field: Any) -> bool:
    """Check for an Array2D column: an extension type if `datasets` is imported, else metadata."""
    return "Array2D" in f"{field.type}{field.metadata}"
