"""GPU sources of stored rows: resident in device memory if they fit, otherwise prefetched."""

from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from manifold_sae.sources.base import Source
from manifold_sae.sources.stored import ArraySource

_BLOCK_VALUES = 2**25
_MAX_BLOCK_ROWS = 32_768
_MAX_FREE_MEMORY_FRACTION = 0.25  # the SAE and its scores are allocated later


def get_device_block_size(d: int) -> int:
    """Return the number of rows per read on a GPU.

    Args:
        d: The dimension of a row.

    Returns:
        A row count from 1 to 32,768.
    """
    return max(1, min(_MAX_BLOCK_ROWS, _BLOCK_VALUES // d))


def move_to_device(source: Source, device: torch.device, row_count: int) -> Source:
    """Wrap or move `source` so that it returns the same rows on `device`.

    Args:
        source: Any source.
        device: The target device.
        row_count: The number of rows that the job will read. Stored rows are copied to a GPU up
            front only if they fit and are read more than once.

    Returns:
        A source with the same streams.
    """
    if not isinstance(source, ArraySource) or device.type != "cuda":
        return source.to(device)
    free_bytes, _ = torch.cuda.mem_get_info(device)
    fits = 4 * len(source) * source.d <= _MAX_FREE_MEMORY_FRACTION * free_bytes
    source_class = ResidentSource if fits and row_count > len(source) else PrefetchedSource
    return source_class(source, device)


class DeviceSource(Source):
    """The streams of `stored`, on `device`."""

    def __init__(self, stored: ArraySource, device: torch.device) -> None:
        self.stored, self.device, self.d = stored, device, stored.d

    def identity(self) -> dict[str, Any]:
        return self.stored.identity()

    @property
    def origin(self) -> dict[str, Any]:
        return self.stored.origin

    @property
    def block(self) -> int:
        return get_device_block_size(self.d)


class ResidentSource(DeviceSource):
    """A source that copies all rows to the device once, and shuffles them there."""

    def __init__(self, stored: ArraySource, device: torch.device) -> None:
        super().__init__(stored, device)
        self._rows = torch.empty(len(stored), stored.d, device=device)
        for start, count in stored.blocks(len(stored)):
            self._rows[start : start + count].copy_(stored.take(torch.arange(start, start + count)))

    def rows(self, key: int, start: int, count: int) -> Tensor:
        indices = self.stored.get_stream_indices(key, start, count).pin_memory()
        return self._rows.index_select(0, indices.to(self.device, non_blocking=True))


class PrefetchedSource(DeviceSource):
    """A source that prefetches the next block of a stream into pinned memory."""

    def __init__(self, stored: ArraySource, device: torch.device) -> None:
        super().__init__(stored, device)
        self._executor = ThreadPoolExecutor(1)
        self._prefetched: dict[tuple[int, int, int], Future[Tensor]] = {}

    def rows(self, key: int, start: int, count: int) -> Tensor:
        if future := self._prefetched.get((key, start, count)):
            rows = future.result()
        else:
            rows = self._read_pinned(self.stored.get_stream_indices(key, start, count))
        if start:  # a stream that is read once starts at 0
            request = (key, start + count, count)
            indices = self.stored.get_stream_indices(*request)
            self._prefetched = {request: self._executor.submit(self._read_pinned, indices)}
        return rows.to(self.device, non_blocking=True)

    def _read_pinned(self, indices: Tensor) -> Tensor:
        rows = torch.empty(len(indices), self.d, pin_memory=True)
        for start, count in self.stored.blocks(len(indices)):
            rows[start : start + count].copy_(self.stored.take(indices[start : start + count]))
        return rows
