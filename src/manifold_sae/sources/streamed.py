"""The interface of activations that are computed in order during training, and never stored."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

Position = dict[str, Any]
"""JSON data: a reader's offset, and a hash of the input before it. It is empty at the start."""


class StreamReader(ABC):
    """A sequential reader of a stream's training rows, which never runs out."""

    position: Position

    @abstractmethod
    def iterate_validation_rows(self) -> Iterator[Tensor]:
        """Yield the held-out rows in chunks, [n, d]."""

    @abstractmethod
    def iterate_rows(self, start: Position, row_count: int) -> Iterator[Tensor]:
        """Yield about `row_count` training rows after `start` in chunks, [n, d].

        Afterwards `position` is their end. It depends only on the arguments and the input.
        """


class ActivationStream(ABC):
    """Rows without random access, which `train` reads through a shuffle buffer."""

    d: int
    dtype: torch.dtype
    buffer_size: int
    """The maximum number of rows in the shuffle buffer."""
    origin: dict[str, Any]
    """JSON data with the fields of `Origin`."""

    @abstractmethod
    def identity(self) -> dict[str, Any]:
        """Return the settings that determine the rows. Each `Position` identifies the input."""

    @abstractmethod
    def create_reader(self, validation_fraction: float, validation_count: int) -> StreamReader:
        """Create a reader that holds out `validation_fraction` of the input as it starts.

        It holds out no more once it has about `validation_count` rows.
        """

    @abstractmethod
    def require_same_input(self, position: Position) -> None:
        """Raise a `UserError` if the input before `position` has changed since it was recorded."""
