"""A source over existing activations, in memory or in files."""

import copy
import math
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from manifold_sae.core.errors import UserError
from manifold_sae.core.files import require_path
from manifold_sae.core.limits import MAX_ACTIVATION_DIM
from manifold_sae.core.seeds import derive_seed
from manifold_sae.core.tensors import as_array, as_float32, require_real
from manifold_sae.sources.arrays import READERS, Array, open_arrays, select_activations
from manifold_sae.sources.base import Source
from manifold_sae.sources.mapped_pages import MappedArray, find_mapped_arrays
from manifold_sae.sources.outliers import NORM_SAMPLE_ROWS, NormLimit, compute_norm_limit
from manifold_sae.sources.scan import RowScan, scan_rows
from manifold_sae.sources.shuffle import shuffle_indices

_MAX_RESIDENT_BYTES = 2**28  # the pages of smaller data stay mapped
_REGION_BYTES = 2**26
_MIN_NORM_SAMPLE_ROWS = 1024


class ArraySource(Source):
    """The rows of one or more [..., d] arrays. Each stream reshuffles them in every epoch."""

    def __init__(self, arrays: Sequence[Array], names: Sequence[str]) -> None:
        for array, name in zip(arrays, names, strict=True):
            require_real(array, name)
            shape = tuple(array.shape)
            if len(shape) < 2:
                raise UserError(f"{name} has shape {shape}; expected [rows, d]")
            if shape[-1] != arrays[0].shape[-1]:
                raise UserError(
                    f"{name} has {shape[-1]} dimensions, but {names[0]} has {arrays[0].shape[-1]}"
                )
        self._arrays, self._names = arrays, names
        self._offsets = np.cumsum([0, *(math.prod(array.shape[:-1]) for array in arrays)])
        self._window = range(self._offsets[-1])
        self.d = arrays[0].shape[-1]
        if self.d > MAX_ACTIVATION_DIM:
            raise UserError(
                f"{names[0]} has d={self.d:,}, above the limit of {MAX_ACTIVATION_DIM:,}; "
                "activations must be [rows, d], so it may be transposed"
            )
        if not len(self) or not self.d:
            raise UserError(f"{names[0]} is empty: its shape is {tuple(arrays[0].shape)}")

    @classmethod
    def from_data(cls, data: Any) -> Self:
        """Create a source from in-memory data or from a list of files.

        Args:
            data: A tensor or array-like [..., d], a mapping that contains one, or a list of paths.

        Returns:
            A source that shares memory with `data` where possible.
        """
        if isinstance(data, list | tuple) and data and all(isinstance(x, str | Path) for x in data):
            return cls._from_files([require_path(name) for name in data])
        data = select_activations(data, "the data") if isinstance(data, Mapping) else data
        return cls([data.detach() if isinstance(data, Tensor) else as_array(data)], ["the data"])

    @classmethod
    def from_path(cls, path: Path) -> Self:
        """Open an array file, or a directory's array files in natural order (2 before 10)."""
        files = [path]
        if path.is_dir():
            visible = (file for file in path.iterdir() if not file.name.startswith("."))
            files = [file for file in visible if file.suffix.lower() in READERS]
            files.sort(key=_get_natural_sort_key)
            if not files:
                raise UserError(f"{path} contains no world and no {', '.join(READERS)} files")
        return cls._from_files(files)

    @classmethod
    def _from_files(cls, files: Sequence[Path]) -> Self:
        return cls(open_arrays(files), [str(file) for file in files])

    def __len__(self) -> int:
        return len(self._window)

    def distinct(self, wanted: int) -> int:
        return min(wanted, len(self))

    def split(self, last: int) -> tuple[Self, Self]:
        """Split the source into its leading rows and its `last` trailing rows."""
        if not 0 < last < len(self):
            raise UserError(f"cannot hold out last={last} of {len(self)} rows")
        return self._copy_window(self._window[:-last]), self._copy_window(self._window[-last:])

    def _copy_window(self, window: range) -> Self:
        part = copy.copy(self)
        part._window = window
        return part

    def __getstate__(self) -> dict[str, Any]:
        """Omit cached values: a copy may have other rows, or hold them outside a file mapping."""
        cached_names = ("scan", "_mapped_arrays", "_region_starts")
        return {name: value for name, value in vars(self).items() if name not in cached_names}

    def find_sequence_starts(self) -> np.ndarray:
        """Return the indices of the rows at position 0 of [..., positions, d] arrays."""
        bounds = zip(self._arrays, self._offsets, self._offsets[1:], strict=False)
        starts = [
            np.arange(start, stop, array.shape[-2])
            for array, start, stop in bounds
            if array.ndim > 2 and array.shape[-2] > 1
        ]
        indices = np.concatenate([np.zeros(0, np.int64), *starts]) - self._window.start
        return indices[(indices >= 0) & (indices < len(self))]

    def rows(self, key: int, start: int, count: int) -> Tensor:
        return self.take(self.get_stream_indices(key, start, count))

    def get_stream_indices(self, key: int, start: int, count: int) -> Tensor:
        """Return the row indices, [count], that `rows` reads for the same arguments."""
        return shuffle_indices(torch.arange(start, start + count), len(self), key)

    def take(self, indices: Tensor) -> Tensor:
        """Read rows by index.

        Args:
            indices: [n], int64, on the CPU.

        Returns:
            A float32 copy, [n, d].
        """
        rows = indices.numpy() + self._window.start
        if len(self._arrays) == 1 and not self._mapped_arrays[0]:
            return self._read_rows(0, rows)
        out = torch.empty(len(rows), self.d)
        order = rows.argsort()
        regions = self._region_starts.searchsorted(rows[order], side="right")
        for positions in np.split(order, np.flatnonzero(np.diff(regions)) + 1) if len(rows) else ():
            shard = int(self._offsets.searchsorted(rows[positions[0]], side="right")) - 1
            values = self._read_region(shard, rows[positions] - self._offsets[shard]).cpu()
            if len(positions) == len(rows) and (np.diff(positions) == 1).all():
                return values
            out[positions] = values
        return out

    @cached_property
    def _mapped_arrays(self) -> list[MappedArray | None]:
        """For each array, its `MappedArray` if its pages must be released after a read."""
        if sum(array.nbytes for array in self._arrays) <= _MAX_RESIDENT_BYTES:
            return [None] * len(self._arrays)
        return find_mapped_arrays(self._arrays, self._names)

    @cached_property
    def _region_starts(self) -> np.ndarray:
        """The first row of each region that `take` reads in one call: an array, or part of one."""
        starts = []
        for shard, array in enumerate(self._arrays):
            count = -(-array.nbytes // _REGION_BYTES) if self._mapped_arrays[shard] else 1
            start, stop = self._offsets[shard : shard + 2]
            starts.append(start + (stop - start) * np.arange(count) // count)
        return np.concatenate(starts)

    def _read_region(self, shard: int, rows: np.ndarray) -> Tensor:
        if (mapped := self._mapped_arrays[shard]) is None:
            return self._read_rows(shard, rows)
        if (scattered := mapped.read_scattered_rows(rows)) is not None:
            return as_float32(scattered, self._names[shard])
        values = self._read_rows(shard, rows)
        mapped.release_pages(rows)
        return values

    def _read_rows(self, shard: int, rows: np.ndarray) -> Tensor:
        array = self._arrays[shard]
        if isinstance(array, Tensor) and array.ndim == 2:  # copies whole rows, which is faster
            selected: Array = array.index_select(0, torch.from_numpy(rows).to(array.device))
        else:
            selected = array[np.unravel_index(rows, tuple(array.shape[:-1]))]
        return as_float32(selected, self._names[shard])

    @cached_property
    def scan(self) -> RowScan:
        """The result of one pass over all rows: their hashes, and the outliers among them."""
        return scan_rows(self, self.estimate_norm_limit())

    def estimate_norm_limit(self) -> NormLimit:
        """Fit the limit without position 0, since sinks are frequent in short sequences."""
        count = min(NORM_SAMPLE_ROWS, max(_MIN_NORM_SAMPLE_ROWS, self.block), len(self))
        indices = self.get_stream_indices(derive_seed(0, "outliers"), 0, count).cpu().numpy()
        indices = np.setdiff1d(indices, self.find_sequence_starts())
        return compute_norm_limit(self.take(torch.from_numpy(indices)))

    def identity(self) -> dict[str, Any]:
        """Return the shape, and a hash of every row's float32 values."""
        return {"rows": len(self), "d": self.d, "digest": self.scan.digest}


def _get_natural_sort_key(path: Path) -> list[str | int]:
    parts = re.split(r"(\d+)", path.name.lower())
    return [int(part) if part.isdecimal() else part for part in parts]
