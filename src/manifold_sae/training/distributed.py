"""Data-parallel training under `torchrun`: each process takes one shard of every batch."""

import atexit
import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from manifold_sae.core.errors import UserError
from manifold_sae.core.seeds import derive_seed
from manifold_sae.ops.select import Reduce, reduce_identity


@dataclass(frozen=True)
class DistributedContext:
    """The device and rank of this process, and the collective operations of its group."""

    device: torch.device
    rank: int = 0
    world_size: int = 1

    @classmethod
    def from_environment(cls, device: torch.device) -> "DistributedContext":
        """Join the process group that `torchrun` started, or return a single-process context."""
        if not _is_torchrun_process():
            return cls(device)
        if device.type == "cuda" and device.index == 0:
            device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
            torch.cuda.set_device(device)
        if not dist.is_initialized():
            dist.init_process_group(dist.get_default_backend_for_device(device))
            atexit.register(dist.destroy_process_group)
        return cls(device, dist.get_rank(), dist.get_world_size())

    @property
    def is_main_process(self) -> bool:
        """Whether this process has rank 0. Only that one reads and writes the run directory."""
        return self.rank == 0

    @property
    def reduce(self) -> Reduce:
        return reduce_identity if self.world_size == 1 else self._reduce_mean

    def _reduce_mean(self, tensor: Tensor) -> Tensor:
        total = tensor.detach().clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total / self.world_size

    def reduce_any(self, flag: bool) -> bool:
        """Return whether `flag` is true in any process."""
        if self.world_size == 1:
            return flag
        return bool(self._reduce_mean(torch.tensor(float(flag), device=self.device)))

    def broadcast(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite `tensors` in every process with the values of rank 0."""
        for tensor in tensors if self.world_size > 1 else ():
            buffer = tensor.detach().to(self.device).contiguous()
            dist.broadcast(buffer, 0)
            tensor.detach().copy_(buffer)

    def require_same_identity(self, identity: Mapping[str, Any]) -> None:
        """Raise a `UserError` in every process unless all pass the same `identity`."""
        local_hash = derive_seed(0, json.dumps(identity, sort_keys=True)) % 2**62
        self.broadcast([main_hash := torch.tensor(local_hash)])
        if self.reduce_any(int(main_hash) != local_hash):
            raise UserError(f"data or settings differ among the {self.world_size} torchrun ranks")


def is_secondary_process() -> bool:
    """Check whether `torchrun` started this process with a rank above 0.

    Returns:
        True if the main process reports the results instead of this one.
    """
    return _is_torchrun_process() and int(os.environ["RANK"]) > 0


def _is_torchrun_process() -> bool:
    return dist.is_available() and dist.is_torchelastic_launched()
