"""Reading rows of memory-mapped files without keeping their pages in resident memory."""

import ctypes
import math
import mmap
import os
import sys
from bisect import bisect_right
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor

from manifold_sae.core.errors import UserError
from manifold_sae.sources.arrays import Array

_MAX_FAULT_BYTES = 2**21  # one page fault may map this much around its address
_MIN_BYTES_BETWEEN_ROWS = 2**14  # below this, mapping every page is faster than a call per row


class MappedArray:
    """An array, [..., d], whose values are unchanged if its pages are unmapped."""

    def __init__(self, array: Array, path: Path | None, file_offset: int) -> None:
        """`path` is a file that holds the array at `file_offset`, if one is known."""
        self._array, self._file_offset = _get_backing_array(array), file_offset
        self._is_lazy = self._array is not array
        is_contiguous = not self._is_lazy and (
            array.is_contiguous() if isinstance(array, Tensor) else array.flags.c_contiguous
        )
        self._path = path if is_contiguous else None
        self._inode = path.stat().st_ino if path else None
        self._row_bytes = array.shape[-1] * self._array.itemsize

    def read_scattered_rows(self, rows: np.ndarray) -> Array | None:
        """Return the rows at `rows` (ascending) from the file, or None to use the mapping.

        A page fault maps many pages, which costs ten times as much as reading one row.
        """
        skipped_bytes = (rows[-1] - rows[0] - len(rows)) * self._row_bytes
        if self._path is None or skipped_bytes < len(rows) * _MIN_BYTES_BETWEEN_ROWS:
            return None
        buffer = np.empty((len(rows), self._row_bytes), np.uint8)
        offsets = (self._file_offset + rows * self._row_bytes).tolist()
        try:
            with self._path.open("rb", buffering=0) as file:
                descriptor = file.fileno()
                if os.fstat(descriptor).st_ino != self._inode:
                    return None
                pairs = zip(buffer, offsets, strict=True)
                byte_count = sum(os.preadv(descriptor, [row], offset) for row, offset in pairs)
        except FileNotFoundError:  # the mapping outlives a deleted or replaced file
            return None
        if byte_count != buffer.nbytes:
            raise UserError(f"{self._path} was truncated while it was being read")
        if isinstance(self._array, Tensor):
            return torch.from_numpy(buffer).view(self._array.dtype)
        return buffer.view(self._array.dtype)

    def release_pages(self, rows: np.ndarray) -> None:
        """Unmap the pages around `rows` (ascending). They stay in the system's page cache."""
        rows_per_index = math.prod(self._array.shape[1:-1])
        first, last = rows[0] // rows_per_index, rows[-1] // rows_per_index
        part = self._array if self._is_lazy else self._array[first : last + 1]
        (start, stop), (lowest, highest) = map(_get_address_range, (part, self._array))
        start = max(lowest, start - _MAX_FAULT_BYTES) // mmap.PAGESIZE * mmap.PAGESIZE
        size = min(highest, stop + _MAX_FAULT_BYTES) - start
        _unmap_pages(start, size)


def find_mapped_arrays(arrays: Sequence[Array], names: Sequence[str]) -> list[MappedArray | None]:
    """Return a `MappedArray` for each array whose pages can be unmapped, and None for the others.

    They can if it lies in a shared file mapping, or in an unmodified private mapping of the file
    in `names`. Only Linux is supported.
    """
    if sys.platform != "linux":
        return [None] * len(arrays)
    mappings, bounds = _list_mappings()

    def find_mapped_array(array: Array, name: str) -> MappedArray | None:
        if not array.nbytes or (isinstance(array, Tensor) and not array.is_cpu):
            return None
        start, stop = _get_address_range(_get_backing_array(array))
        index = bisect_right(bounds, start, key=lambda bound: bound[0]) - 1
        mapping, (lowest, highest), path = mappings[index], bounds[index], Path(name).resolve()
        is_unmodified_file = mapping.path == str(path) and not mapping.anonymous and path.exists()
        is_shared_file = mapping.perms.endswith("s") and Path(mapping.path).is_file()
        if stop > highest or not (is_unmodified_file or is_shared_file):
            return None
        is_whole_file = is_unmodified_file and highest - lowest >= path.stat().st_size
        return MappedArray(array, path if is_whole_file else None, start - lowest)

    return list(map(find_mapped_array, arrays, names))


def create_page_releaser(tensors: Sequence[Tensor]) -> Callable[[], None]:
    """Return a function that unmaps the pages of the unmodified files in which `tensors` lie.

    The caller must not write to `tensors` while it uses the function. Only Linux is supported;
    elsewhere the function does nothing.
    """
    mappings, bounds = _list_mappings() if sys.platform == "linux" else ([], [])
    storages = [tensor.untyped_storage() for tensor in tensors if tensor.is_cpu]
    # Each storage keeps its file mapped, so that the address range is not reused for other data.
    storages_by_bounds = {
        (start, stop): storage
        for mapping, (start, stop) in zip(mappings, bounds, strict=True)
        if mapping.path.startswith("/") and not mapping.anonymous and not mapping.swap
        for storage in storages
        if start <= storage.data_ptr() < stop
    }

    def release_pages() -> None:
        for start, stop in storages_by_bounds:
            _unmap_pages(start, stop - start)

    return release_pages


def _list_mappings() -> tuple[list[Any], list[list[int]]]:
    """Return this process's memory mappings, and the start and stop address of each."""
    mappings = psutil.Process().memory_maps(grouped=False)
    return mappings, [[int(part, 16) for part in mapping.addr.split("-")] for mapping in mappings]


def _unmap_pages(start: int, size: int) -> None:
    ctypes.pythonapi.madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_DONTNEED)


def _get_backing_array(array: Any) -> Array:
    """Return `array` or, for a lazy selection of another array's rows, its `base`."""
    return array if isinstance(array, np.ndarray | Tensor) else array.base


def _get_address_range(array: Array) -> tuple[int, int]:
    if isinstance(array, np.ndarray):
        return np.lib.array_utils.byte_bounds(array)
    extents = zip(array.shape, array.stride(), strict=True)
    value_count = 1 + sum((size - 1) * stride for size, stride in extents)
    return array.data_ptr(), array.data_ptr() + value_count * array.element_size()
