"""Tensor utilities shared by the manifolds."""

from collections.abc import Callable
from functools import lru_cache, wraps
from typing import Any

import torch
from torch import Tensor


def cache_constant(build: Callable[[Any], Tensor]) -> Callable[[Any, Tensor], Tensor]:
    """Cache a method's constant tensor for each dtype and device.

    The cache is keyed by the manifold's value, so instances hold no state and remain comparable.

    Args:
        build: A method without arguments that returns a float64 tensor.

    Returns:
        A method that takes a tensor `like`, and returns the constant with its dtype and device.
    """
    build_cached = lru_cache(maxsize=64)(build)

    @lru_cache(maxsize=256)
    def convert_constant(owner: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
        # A tensor created in inference mode cannot be used by autograd later.
        with torch.inference_mode(False), torch.no_grad():
            return build_cached(owner).to(device, dtype)

    @wraps(build)
    def get_constant(owner: Any, like: Tensor) -> Tensor:
        return convert_constant(owner, like.dtype, like.device)

    return get_constant


def compute_norms(vectors: Tensor) -> Tensor:
    """Compute the Euclidean norms, [..., 1], of `vectors`, [..., k]."""
    norms: Tensor = torch.linalg.vector_norm(vectors, dim=-1, keepdim=True)
    return norms


def normalize(vectors: Tensor) -> Tensor:
    """Normalize `vectors`, [..., k]. A zero vector maps to the first basis vector."""
    norms = compute_norms(vectors)
    first_axis = torch.eye(1, vectors.shape[-1], dtype=vectors.dtype, device=vectors.device)[0]
    return torch.where(norms > 0, vectors / norms, first_axis)


def clip_norms(vectors: Tensor, radius: float) -> Tensor:
    return vectors * (radius / compute_norms(vectors).clamp(min=radius))


def compute_angle(vectors: Tensor) -> Tensor:
    """Compute the polar angle, in [0, 2π], of the first two coordinates of `vectors`."""
    return torch.atan2(vectors[..., 1], vectors[..., 0]).remainder(2 * torch.pi)


def build_lattice(n: int, dim: int) -> Tensor:
    """Build a low-discrepancy lattice in the open unit cube: for dim=2, the Fibonacci lattice.

    Args:
        n: The number of points.
        dim: The dimension of the cube.

    Returns:
        [n, dim], float64.
    """
    ratio = 2.0
    for _ in range(64):  # the root of x^dim = x + 1 generalizes the golden ratio
        ratio = (1 + ratio) ** (1 / max(dim, 2))
    index = torch.arange(n, dtype=torch.float64)[:, None]
    strides = ratio ** -torch.arange(1, dim, dtype=torch.float64)
    return torch.cat([(index + 0.5) / n, (0.5 + index * strides).frac()], dim=1)
