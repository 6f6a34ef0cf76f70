"""Training rows from an `ActivationStream`, shuffled in a buffer of bounded size.

The run is cut into segments of equal length. Each fills the buffer, and its rows are read once in a
random order. A segment depends only on the stream position at which it starts, so a run resumes
exactly from a log of those positions, and no activations are saved.
"""

import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from manifold_sae.core.console import show_progress
from manifold_sae.core.errors import UserError
from manifold_sae.core.files import append_line, write_text
from manifold_sae.core.resources import require_memory
from manifold_sae.core.seeds import derive_seed
from manifold_sae.sources import ArraySource, Source
from manifold_sae.sources.outliers import NormLimit
from manifold_sae.sources.scan import read_chunks
from manifold_sae.sources.splits import count_validation_rows
from manifold_sae.sources.streamed import ActivationStream
from manifold_sae.sources.subset import RowSubset
from manifold_sae.training.spec import TrainSpec

SEGMENTS_FILE = "segments.jsonl"

_DEFAULT_VALIDATION_FRACTION = 0.1
_MAX_VALIDATION_ROWS = 16_384  # calibration and scoring read no more
_NO_INDICES = np.zeros(0, np.int64)


class ShuffleBuffer(Source):
    """The training rows of one run on `stream`. Call `start` before reading any."""

    training: ArraySource
    """The rows of the segment that was read last."""
    validation: ArraySource

    def __init__(self, stream: ActivationStream, spec: TrainSpec) -> None:
        if (buffer_size := stream.buffer_size) < (batch_size := spec.batch_size):
            raise UserError(f"{buffer_size=} must be at least {batch_size=}")
        self._stream, self._spec, self.d = stream, spec, stream.d
        segment_count = -(-spec.steps // (buffer_size // batch_size))
        self._segment_size = -(-spec.steps // segment_count) * batch_size
        self._row_count = spec.steps * batch_size
        self._segments: list[dict[str, Any]] = []
        self._segment_index = -1
        self._log_path: Path | None = None
        self._norm_limit: NormLimit | None = None

    def identity(self) -> dict[str, Any]:
        return self._stream.identity()

    @property
    def origin(self) -> dict[str, Any]:
        return self._stream.origin

    @property
    def block(self) -> int:
        """One batch, since reading ahead would replace the segment that training still samples."""
        return self._spec.batch_size

    def require_same_input(self, directory: Path) -> None:
        """Raise a `UserError` unless the run in `directory` read the stream's present input."""
        for segment in _read_segments(directory / SEGMENTS_FILE)[-1:]:
            self._stream.require_same_input(segment["end"])

    def start(self, directory: Path | None, progress: bool) -> None:
        """Compute the first segment and the validation rows, and open the log in `directory`."""
        if directory:
            self._log_path = directory / SEGMENTS_FILE
            if segments := _read_segments(self._log_path):
                write_text(self._log_path, "".join(json.dumps(s) + "\n" for s in segments))
            self._segments = segments
        fraction, stream = self._spec.validation_fraction, self._stream
        held_count = min(count_validation_rows(self._row_count, fraction), _MAX_VALIDATION_ROWS)
        total = self._segment_size + held_count
        require_memory(total * self.d * stream.dtype.itemsize, f"buffer_size={stream.buffer_size}")
        self._reader = stream.create_reader(fraction or _DEFAULT_VALIDATION_FRACTION, held_count)
        self._buffer = torch.empty(self._segment_size, self.d, dtype=stream.dtype)
        with show_progress("filling the buffer", total, 0, progress) as update_bar:
            self._load_segment(0, lambda count: update_bar(count, ""))
            x = _copy_rows(
                self._reader.iterate_validation_rows(),
                torch.empty(held_count, self.d, dtype=stream.dtype),
                lambda count: update_bar(self._segment_size + count, ""),
            )
            update_bar(total, "")
        self.validation = (
            self._drop_outliers(x) if len(x) else RowSubset(self.training, _NO_INDICES)
        )

    def rows(self, key: int, start: int, count: int) -> Tensor:
        """Read rows of the run. `key` selects their order within each segment."""
        index, offset = divmod(start, self._segment_size)
        if index != self._segment_index:
            for missing_index in range(min(index, len(self._segments)), index + 1):
                self._load_segment(missing_index)
        size = min(count, self._segment_size - offset)
        # If sinks or outliers shortened the segment, that many of its rows are read twice.
        x = self.training.rows(derive_seed(key, index), offset, size)
        return x if size == count else torch.cat([x, self.rows(key, start + size, count - size)])

    def count_rows(self) -> dict[str, int]:
        """Return the counts of `RowSplit.count_rows`, up to the present segment."""
        segments = self._segments[: self._segment_index + 1]
        return {
            "training_rows": sum(segment["rows"] for segment in segments),
            "validation_rows": len(self.validation),
            "outlier_rows": sum(segment["outliers"] for segment in segments),
        }

    def _load_segment(self, index: int, report: Callable[[int], None] = lambda _: None) -> None:
        size = min(self._segment_size, self._row_count - index * self._segment_size)
        start = self._segments[index - 1]["end"] if index else {}
        x = _copy_rows(self._reader.iterate_rows(start, size), self._buffer[:size], report)
        if not len(x):
            raise UserError(f"all {size:,} tokens of segment {index} are attention sinks")
        self.training, self._segment_index = self._drop_outliers(x), index
        if index < len(self._segments):
            if self._reader.position != (end := self._segments[index]["end"]):
                self._stream.require_same_input(end)
                raise UserError(f"{self._log_path} does not match the stream; use a new directory")
            return
        counts = {"rows": len(self.training), "outliers": len(x) - len(self.training)}
        self._segments.append(counts | {"end": self._reader.position})
        if self._log_path:
            append_line(self._log_path, json.dumps(self._segments[-1]))

    def _drop_outliers(self, x: Tensor) -> ArraySource:
        """Wrap the rows `x`, [n, d], without those beyond the first segment's norm limit."""
        source = ArraySource([x], ["the stream"])
        if not self._spec.exclude_outliers:
            return source
        limit = self._norm_limit = self._norm_limit or source.estimate_norm_limit()
        outliers = [rows[limit.find_outliers(chunk).numpy()] for rows, chunk in read_chunks(source)]
        inliers = RowSubset(source, np.concatenate(outliers), invert=True)
        if not len(inliers):
            raise UserError(
                f"{len(x):,} consecutive rows of the stream are outliers relative to its first "
                "rows; shuffle the text, or set exclude_outliers=false"
            )
        return inliers


def _copy_rows(chunks: Iterable[Tensor], out: Tensor, report: Callable[[int], None]) -> Tensor:
    """Copy `chunks` into `out`, [n, d], dropping any excess. Return the part that was written."""
    row_count = 0
    for chunk in chunks:
        size = min(len(chunk), len(out) - row_count)
        out[row_count : row_count + size] = chunk[:size]
        report(row_count := row_count + size)
    return out[:row_count]


def _read_segments(path: Path) -> list[dict[str, Any]]:
    """Read the log, ignoring an incomplete last line."""
    lines = path.read_text(encoding="utf-8").split("\n")[:-1] if path.exists() else []
    try:
        return [json.loads(line) for line in lines]
    except ValueError:
        raise UserError(f"{path} is damaged; delete it to recompute the stream") from None
