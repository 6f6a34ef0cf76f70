"""A memory pool for the large tensors that every step allocates."""

import math
import weakref
from functools import lru_cache

import torch
from torch import Tensor

_MIN_POOLED_ELEMENTS = 2**21


def allocate_pooled(*shape: int) -> Tensor:
    """Allocate an uninitialized float32 CPU tensor of `shape`, reusing unreferenced memory.

    The system allocator unmaps large blocks, and their page faults on reallocation take as long as
    the matrix product that fills them.
    """
    size = math.prod(shape)
    if size < _MIN_POOLED_ELEMENTS:
        return torch.empty(shape, dtype=torch.float32)
    free_list = _get_free_list(size)
    try:
        block = free_list.pop()
    except IndexError:
        block = torch.empty(size, dtype=torch.float32)
    array = block.numpy().reshape(shape)  # lives as long as any view of the result
    weakref.finalize(array, free_list.append, block)
    return torch.from_numpy(array)


@lru_cache(maxsize=3)
def _get_free_list(size: int) -> list[Tensor]:
    return []
