"""Pseudorandom permutations of any number of rows, in constant memory."""

import numpy as np
import torch
from numba import prange
from torch import Tensor

from manifold_sae.ops.dispatch import compile_kernel
from manifold_sae.ops.random import derive_key

_FEISTEL_ROUNDS = 6


def shuffle_indices(positions: Tensor, total: int, key: int) -> Tensor:
    """Map stream positions to row indices, with a new permutation for each epoch.

    A Feistel network permutes the next power of four, and is applied again while the result is at
    least `total` (cycle walking).

    Args:
        positions: [n], int64.
        total: The number of rows in an epoch.
        key: The stream's key.

    Returns:
        [n] indices in [0, total).
    """
    rows = torch.empty_like(positions)
    _permute_positions(positions, total, max(2, -(-(total - 1).bit_length() // 2)), key, rows)
    return rows


@compile_kernel
def _permute_positions(
    positions: np.ndarray, total: int, half_bits: int, key: int, rows: np.ndarray
) -> None:
    mask = (1 << half_bits) - 1
    for i in prange(len(positions)):
        row, epoch_key = positions[i] % total, derive_key(key, positions[i] // total)
        while True:
            left, right = row >> half_bits, row & mask
            for round_ in range(_FEISTEL_ROUNDS):
                round_key = np.int64(derive_key(epoch_key, right * _FEISTEL_ROUNDS + round_))
                left, right = right, left ^ (round_key & mask)
            row = (left << half_bits) | right
            if row < total:
                break
        rows[i] = row
