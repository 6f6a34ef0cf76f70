"""Validated access to the tensors of another library's SAE."""

from collections.abc import Mapping
from pathlib import Path
from typing import Self

from torch import Tensor

from manifold_sae.core.errors import UserError
from manifold_sae.core.tensors import as_float32, read_tensors


class WeightReader:
    """A reader of another library's weights that validates each tensor, and rejects extras."""

    def __init__(self, tensors: Mapping[str, Tensor], location: Path | str) -> None:
        """Wrap `tensors`. Error messages name `location`."""
        self.location, self._remaining = location, dict(tensors)

    @classmethod
    def from_file(cls, path: Path) -> Self:
        return cls(read_tensors(path), path)

    def __contains__(self, name: str) -> bool:
        return name in self._remaining

    def pop_tensor(self, name: str, *shape: int | None) -> Tensor:
        """Remove the tensor `name` and return it as float32. None in `shape` matches any size."""
        if name not in self._remaining:
            raise UserError(f"{self.location} has no tensor '{name}'")
        tensor = self._remaining.pop(name)
        if tensor.ndim != len(shape) or any(
            expected not in (None, size) for expected, size in zip(shape, tensor.shape, strict=True)
        ):
            actual = tuple(tensor.shape)
            raise UserError(f"{self.location}: '{name}' has shape {actual}, not {shape}")
        return as_float32(tensor, f"{self.location}: '{name}'")

    def require_consumed(self, *unused: str) -> None:
        """Reject remaining tensors other than `unused`, since they may affect the forward pass."""
        if unknown := sorted(self._remaining.keys() - set(unused)):
            raise UserError(f"{self.location} holds unknown tensors: {', '.join(unknown)}")
