"""A view of a subset of a source's rows."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from manifold_sae.sources.stored import ArraySource


class RowSubset(ArraySource):
    """The rows of `parent` at `indices` (ascending and unique) or, with `invert`, all others."""

    def __init__(self, parent: ArraySource, indices: np.ndarray, invert: bool = False) -> None:
        self.parent, self.d, self._invert = parent, parent.d, invert
        # With `invert`, store the number of included rows that precede each excluded row.
        self._indices = indices - np.arange(len(indices)) if invert else indices
        self._window = range(len(parent) - len(indices) if invert else len(indices))

    @property
    def origin(self) -> dict[str, Any]:
        return self.parent.origin

    def get_parent_indices(self, indices: Tensor) -> Tensor:
        """Return the index in `parent`, [n], of the row at each of `indices`, [n]."""
        rows = indices.numpy() + self._window.start
        if self._invert:
            return torch.from_numpy(rows + self._indices.searchsorted(rows, side="right"))
        return torch.from_numpy(self._indices[rows])

    def take(self, indices: Tensor) -> Tensor:
        return self.parent.take(self.get_parent_indices(indices))

    def find_sequence_starts(self) -> np.ndarray:
        return np.zeros(0, np.int64)
