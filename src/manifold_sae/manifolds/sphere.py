"""Spheres of two or more dimensions."""

import math
from typing import ClassVar, Literal

import torch
from pydantic import Field
from torch import Tensor

from manifold_sae.manifolds.base import Manifold
from manifold_sae.manifolds.numerics import compute_norms, normalize


class Sphere(Manifold):
    """The unit vectors of dim + 1 dimensions, with the angle between them as distance."""

    kind: Literal["sphere"] = "sphere"
    dim: int = Field(default=2, ge=2, le=1024)
    """The intrinsic dimension. For 1, use a circle."""

    diameter: ClassVar[float] = math.pi
    constant_norm: ClassVar[bool] = True

    @property
    def intrinsic_dim(self) -> int:
        return self.dim

    @property
    def draw_dim(self) -> int:
        return 2 if self.dim == 2 else self.dim + 1

    @property
    def betti(self) -> tuple[int, int, int]:
        return 1, 0, int(self.dim == 2)

    def from_uniform(self, u: Tensor) -> Tensor:
        if self.dim > 2:
            return normalize(torch.special.ndtri(u))
        # Height is uniform (Archimedes), so the default grid is the Fibonacci sphere.
        height, angle = 1 - 2 * u[:, 0], 2 * math.pi * u[:, 1]
        radius = (1 - height.square()).sqrt()
        return torch.stack([radius * angle.cos(), radius * angle.sin(), height], dim=-1)

    def plain_embed(self, points: Tensor) -> Tensor:
        return points.clone()

    def distance(self, p: Tensor, q: Tensor) -> Tensor:
        return 2 * torch.atan2(compute_norms(p - q), compute_norms(p + q))[..., 0]

    def color_coordinate(self, points: Tensor) -> Tensor:
        return ((1 + points[..., -1]) / 2).clamp(0, 1)

    def _step(self, points: Tensor, step: Tensor) -> Tensor:
        # A reflection maps the tangent plane at the nearer pole to the one at each point.
        equatorial, height = points[..., :-1], points[..., -1:]
        overlap = (equatorial * step).sum(-1, keepdim=True)
        lateral = step - equatorial * overlap / (1 + height.abs())
        velocity = torch.cat([lateral, torch.where(height < 0, overlap, -overlap)], dim=-1)
        angle = compute_norms(step)
        return angle.cos() * points + torch.sinc(angle / math.pi) * velocity

    def _confine(self, points: Tensor) -> Tensor:
        return points / compute_norms(points)

    def _nearest(self, y: Tensor) -> Tensor:
        return normalize(y)
