"""The flat disk, and balls of other dimensions."""

import math
from typing import ClassVar, Literal

import torch
from pydantic import Field
from torch import Tensor

from manifold_sae.manifolds.base import Manifold
from manifold_sae.manifolds.numerics import clip_norms, compute_angle, compute_norms, normalize


class Disk(Manifold):
    """The solid unit ball, with Euclidean distance."""

    kind: Literal["disk"] = "disk"
    dim: int = Field(default=2, ge=1, le=1024)
    """The intrinsic dimension. For 1, φ is uniformly distributed on a line segment."""

    betti: ClassVar[tuple[int, int, int]] = (1, 0, 0)
    diameter: ClassVar[float] = 2.0

    @property
    def intrinsic_dim(self) -> int:
        return self.dim

    @property
    def draw_dim(self) -> int:
        return self.dim if self.dim <= 2 else self.dim + 1

    @property
    def cyclic(self) -> bool:
        return self.dim > 1

    @property
    def _scale(self) -> float:
        return math.sqrt(1 + 2 / self.dim)

    def from_uniform(self, u: Tensor) -> Tensor:
        if self.dim == 1:
            return 2 * u - 1
        radius = u[:, :1] ** (1 / self.dim)
        if self.dim > 2:
            return radius * normalize(torch.special.ndtri(u[:, 1:]))
        angle = 2 * math.pi * u[:, 1:]
        return radius * torch.cat([angle.cos(), angle.sin()], dim=-1)

    def plain_embed(self, points: Tensor) -> Tensor:
        return self._scale * points

    def distance(self, p: Tensor, q: Tensor) -> Tensor:
        return compute_norms(p - q)[..., 0]

    def color_coordinate(self, points: Tensor) -> Tensor:
        return compute_angle(points) / (2 * math.pi) if self.cyclic else (1 + points[..., 0]) / 2

    def _step(self, points: Tensor, step: Tensor) -> Tensor:
        return points + step

    def _confine(self, points: Tensor) -> Tensor:
        return clip_norms(points, 1)

    def _nearest(self, y: Tensor) -> Tensor:
        return self._confine(y / self._scale)

    def _nearest_ray(self, y: Tensor) -> Tensor:
        if not self.offset:
            return normalize(y)  # all radii tie; the boundary minimizes the magnitude
        position, magnitude = self._remove_offset(y) / self._scale, y[:, -1:] / self.offset**0.5
        return torch.where(
            compute_norms(position) < magnitude, position / magnitude, normalize(position)
        )
