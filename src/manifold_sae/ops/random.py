"""Counter-based random numbers (SplitMix64): each is a pure function of a key and a position."""

import math

import numpy as np
import torch
from numba import prange
from torch import Tensor

from manifold_sae.ops.dispatch import DispatchedOp, compile_inline, compile_kernel

_GAMMA = np.uint64(0x9E3779B97F4A7C15)
_MIXERS = (np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB))
_LEVELS = 2**23  # the midpoint of every level is exact in float32 and strictly inside (0, 1)


def derive_keys(keys: Tensor | int, positions: Tensor | int) -> Tensor:
    """Compute the random int64 at each position of each key's stream.

    Args:
        keys: The streams' keys.
        positions: Indices into the streams, broadcast against `keys`.

    Returns:
        int64 values of the broadcast shape. Each can be used as a key.
    """

    def shift_right(z: Tensor, bits: int) -> Tensor:
        return (z >> bits) & ((1 << (64 - bits)) - 1)

    z = keys + (torch.as_tensor(positions) + 1) * int(_GAMMA.view(np.int64))
    z = (z ^ shift_right(z, 30)) * int(_MIXERS[0].view(np.int64))
    z = (z ^ shift_right(z, 27)) * int(_MIXERS[1].view(np.int64))
    return z ^ shift_right(z, 31)


@compile_inline
def derive_key(key: int, position: int) -> np.uint64:
    """Compute one value of `derive_keys`, inside a kernel.

    Args:
        key: The stream's key.
        position: An index into the stream.

    Returns:
        The value, as uint64.
    """
    z = np.uint64(key) + np.uint64(position + 1) * _GAMMA
    z = (z ^ (z >> np.uint64(30))) * _MIXERS[0]
    z = (z ^ (z >> np.uint64(27))) * _MIXERS[1]
    return z ^ (z >> np.uint64(31))


@compile_inline
def sample_uniform_at(key: int, position: int) -> float:
    """Compute one value of `sample_uniform`, inside a kernel.

    Args:
        key: The stream's key.
        position: An index into the stream.

    Returns:
        A number in (0, 1).
    """
    return (np.int32(derive_key(key, position) & np.uint64(_LEVELS - 1)) + 0.5) / _LEVELS


@DispatchedOp
def sample_uniform(keys: Tensor, count: int, start: int = 0) -> Tensor:
    """Sample uniform numbers from each key's stream.

    Args:
        keys: [n] int64 keys.
        count: The number of values per key.
        start: The first position in each stream.

    Returns:
        [n, count] values in (0, 1).
    """
    positions = torch.arange(start, start + count, device=keys.device)
    return ((derive_keys(keys[:, None], positions) & (_LEVELS - 1)).float() + 0.5) / _LEVELS


@sample_uniform.on_cpu
def _sample_uniform_cpu(keys: Tensor, count: int, start: int = 0) -> Tensor:
    out = torch.empty(len(keys), count, dtype=torch.float32)
    _fill_uniform(keys.contiguous(), start, out)
    return out


@compile_kernel
def _fill_uniform(keys: np.ndarray, start: int, out: np.ndarray) -> None:
    for row in prange(len(keys)):
        for j in range(out.shape[1]):
            out[row, j] = sample_uniform_at(keys[row], start + j)


def sample_normal(keys: Tensor, count: int, start: int = 0, std: float = 1.0) -> Tensor:
    """Sample Gaussian numbers, as the inverse CDF of `sample_uniform`.

    Args:
        keys: [n] int64 keys.
        count: The number of values per key.
        start: The first position in each stream.
        std: The standard deviation.

    Returns:
        [n, count] values with mean 0.
    """
    return sample_uniform(keys, count, start).mul_(2).sub_(1).erfinv_().mul_(math.sqrt(2) * std)
