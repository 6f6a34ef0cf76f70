"""Normalized training batches from a source."""

import torch
from torch import Tensor

from manifold_sae.core.errors import UserError
from manifold_sae.core.seeds import derive_seed
from manifold_sae.sources import Source
from manifold_sae.training.distributed import DistributedContext
from manifold_sae.training.shuffle_buffer import ShuffleBuffer

STATISTICS_ROW_COUNT = 16_384


class NormalizedBatchLoader:
    """Loads rows as (x − mean) / scale, with one scalar scale that makes the mean variance 1.

    Args:
        source: The rows to load.
        seed: The seed from which every row stream is derived.
        batch_size: The number of rows in a step, over all processes.
        device: The device of the returned rows.
        distributed: The process group. The default is a single process.
    """

    def __init__(
        self,
        source: Source,
        seed: int,
        batch_size: int,
        device: torch.device,
        distributed: DistributedContext | None = None,
    ) -> None:
        distributed = distributed or DistributedContext(device)
        if batch_size % (world_size := distributed.world_size):
            raise UserError(f"{batch_size=} is not divisible by {world_size=}")
        self.source, self.seed = source.to(device), seed
        self.batch_size, self.device, self.distributed = batch_size, device, distributed
        self._train_key = derive_seed(seed, "train")
        statistics_key = derive_seed(seed, "statistics")
        x = self.auxiliary_source.rows(statistics_key, 0, STATISTICS_ROW_COUNT).to(device)
        origin = x[0].clone()  # subtracted first, so that a large offset loses no precision
        mean = x.sub_(origin).mean(0)
        self.mean = mean + origin
        max_deviation = x.sub_(mean).abs().amax()
        self.scale = float(x.div_(max_deviation).square_().mean().sqrt() * max_deviation)
        if not self.scale > 0:
            raise UserError(f"every row of the data is the same: no variance in {len(x):,} rows")
        self._steps_per_block = max(1, self.source.block // batch_size)
        self._block: tuple[int, Tensor] = (-1, x[:0].clone())

    @property
    def auxiliary_source(self) -> Source:
        """The source or, since a stream has no random access, the present content of its buffer."""
        return self.source.training if isinstance(self.source, ShuffleBuffer) else self.source

    def get_batch(self, step: int) -> Tensor:
        """Return this process's shard of the batch of `step`, as [batch_size / world_size, d]."""
        if self.distributed.world_size > 1:
            shard_size = self.batch_size // self.distributed.world_size
            start = step * self.batch_size + self.distributed.rank * shard_size
            return self._read_rows(self.source, self._train_key, start, shard_size)
        block_index, batch_index = divmod(step, self._steps_per_block)
        if block_index != self._block[0]:
            size = self._steps_per_block * self.batch_size
            x = self._read_rows(self.source, self._train_key, block_index * size, size)
            self._block = block_index, x
        return self._block[1][batch_index * self.batch_size :][: self.batch_size]

    def sample_auxiliary_rows(self, count: int, *labels: str | int) -> Tensor:
        """Sample [count, d] rows from the independent stream that `labels` identify."""
        source, key = self.auxiliary_source, derive_seed(self.seed, *labels)
        if 0 < count <= source.block:
            return self._read_rows(source, key, 0, count)
        out = torch.empty(count, source.d, device=self.device)
        for start, size in source.blocks(count):
            out[start : start + size] = self._read_rows(source, key, start, size)
        return out

    def _read_rows(self, source: Source, key: int, start: int, count: int) -> Tensor:
        return source.rows(key, start, count).to(self.device).sub_(self.mean).div_(self.scale)
