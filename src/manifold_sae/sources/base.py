"""The interface of all activation sources."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, Self

import torch
from torch import Tensor

_BLOCK_VALUES = 2**22


class Source(ABC):
    """A provider of activations: an infinite stream of rows for each integer key.

    A row depends only on the key and its index in the stream, so a resumed or distributed run
    reads the same rows as an uninterrupted single-process run.
    """

    d: int

    @abstractmethod
    def rows(self, key: int, start: int, count: int) -> Tensor:
        """Read a range of rows from a stream.

        Args:
            key: The stream's key.
            start: The index of the first row.
            count: The number of rows.

        Returns:
            [count, d], float32. The caller may modify it in place.
        """

    @abstractmethod
    def identity(self) -> dict[str, Any]:
        """Return JSON data that differs between sources whose rows differ."""

    @property
    def origin(self) -> dict[str, Any]:
        """The known provenance of the rows: JSON data with the fields of `Origin`."""
        return {}

    def to(self, device: torch.device) -> Self:
        """Return an equivalent source that generates its rows on `device`, if it supports that."""
        return self

    @property
    def block(self) -> int:
        """The number of rows per read that amortizes the overhead of a call."""
        return max(1, _BLOCK_VALUES // self.d)

    def blocks(self, total: int) -> Iterator[tuple[int, int]]:
        """Split a range of rows into blocks.

        Args:
            total: The number of rows.

        Returns:
            The (start, count) pair of each block.
        """
        return ((start, min(self.block, total - start)) for start in range(0, total, self.block))

    def stream(self, key: int, total: int, first: int = 0) -> Iterator[Tensor]:
        """Iterate over a range of a stream in blocks.

        Args:
            key: The stream's key.
            total: The number of rows.
            first: The index of the first row.

        Returns:
            Float32 tensors [count, d] of at most `block` rows.
        """
        return (self.rows(key, first + start, count) for start, count in self.blocks(total))

    def distinct(self, wanted: int) -> int:
        """Return how many of the first `wanted` rows of a stream precede any repetition."""
        return wanted
