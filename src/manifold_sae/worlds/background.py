"""The real rows under a planted world: their three splits, and their location on disk."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

import numpy as np

from manifold_sae.core.errors import UserError
from manifold_sae.core.seeds import derive_seed
from manifold_sae.sources import ArraySource, Shards, Source, open_activations
from manifold_sae.sources.splits import split_rows
from manifold_sae.sources.subset import RowSubset

_MIN_ROWS = 100
_MAX_SAMPLED_ROWS, _MAX_SAMPLED_VALUES = 300_000, 2**27
_HELD_OUT_FRACTION, _MAX_HELD_OUT_ROWS = 0.3, 300_000
_SELECTION_FRACTION = 1 / 3  # of the held-out rows
_MIN_RELATIVE_GAP = 0.02  # a narrower gap is an outlier or a duplicate inside a block


@dataclass(frozen=True, eq=False)
class Background:
    """Stored activations, with their absolute path if they came from one."""

    source: ArraySource
    path: str | None

    @classmethod
    def from_data(cls, data: Any) -> Self:
        """Open anything that `open_activations` accepts, or sample any other `Source`."""
        if isinstance(data, Source) and not isinstance(data, ArraySource):
            count = data.distinct(min(_MAX_SAMPLED_ROWS, _MAX_SAMPLED_VALUES // data.d))
            data = data.rows(derive_seed(0, "background"), 0, count)
        source = open_activations(data)
        if len(source) < _MIN_ROWS:
            raise UserError(
                f"the background has {len(source)} rows; planting needs at least {_MIN_ROWS}, "
                "to split them into training, selection and test rows"
            )
        path = source.directory if isinstance(source, Shards) else data
        is_path = isinstance(path, str | os.PathLike)
        return cls(source, str(Path(path).expanduser().resolve()) if is_path else None)

    @classmethod
    def from_record(cls, record: Mapping[str, Any], directory: Path, data: Any = None) -> Self:
        """Open the background of the world in `directory`: `data`, or else the recorded path."""
        path = record["path"]
        if data is None and not (path and Path(path).exists()):
            location = f"is no longer at {path}" if path else "was not in a file"
            raise UserError(
                f"the background of {directory} {location}; "
                f"pass it again: `plant(PATH, '{directory}')`, or `PATH --plant {directory}`"
            )
        background = cls.from_data(path if data is None else data)
        if background.source.scan.digest != record["digest"]:
            name = background.path or "the data"
            raise UserError(f"{name} differs from the background that {directory} was saved with")
        return background

    def to_record(self) -> dict[str, Any]:
        """Return the JSON data from which `from_record` opens this background again."""
        return {"path": self.path, "rows": len(self.source), "digest": self.source.scan.digest}

    @cached_property
    def splits(self) -> dict[str, RowSubset]:
        """The training, selection and test rows: about 70%, 10% and 20%, without outliers."""
        split = split_rows(
            self.source, min(_HELD_OUT_FRACTION, _MAX_HELD_OUT_ROWS / len(self.source))
        )
        held_out = split.validation_indices
        is_selection = _mark_selection_rows(held_out)
        if not is_selection.any():
            raise UserError("the background has too few distinct rows to split into three parts")
        return {
            "training": RowSubset(self.source, split.excluded_indices, invert=True),
            "selection": RowSubset(self.source, held_out[is_selection]),
            "test": RowSubset(self.source, held_out[~is_selection]),
        }


def _mark_selection_rows(held_out: np.ndarray) -> np.ndarray:
    """Mark a third of the ascending indices `held_out`, in whole blocks and so whole documents."""
    gaps = np.diff(held_out)
    starts = np.flatnonzero(gaps > max(1, _MIN_RELATIVE_GAP * gaps.max(initial=0))) + 1
    is_selection, selected_count = np.zeros(len(held_out), bool), 0
    for start, stop in pairwise([0, *starts, len(held_out)]):
        if selected_count + (stop - start) / 2 < _SELECTION_FRACTION * stop:
            is_selection[start:stop] = True
            selected_count += stop - start
    return is_selection
