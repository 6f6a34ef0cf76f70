"""A geodesic disk in the hyperbolic plane."""

import math
from typing import ClassVar, Literal

import torch
from pydantic import Field
from torch import Tensor

from manifold_sae.manifolds.base import Manifold
from manifold_sae.manifolds.numerics import clip_norms, compute_angle, compute_norms, normalize


def _compute_height(points: Tensor) -> Tensor:
    return (1 + points.square().sum(-1, keepdim=True)).sqrt()


class HyperbolicDisk(Manifold):
    """A cap of the hyperboloid z² = 1 + x² + y², with the metric of curvature −1.

    A point is (x, y), and φ is proportional to (x, y, z): it is not centered.
    """

    kind: Literal["hyperbolic_disk"] = "hyperbolic_disk"
    radius: float = Field(default=1.5, gt=0, le=4)
    """The geodesic distance from the center to the boundary. Float32 is accurate up to about 4."""

    intrinsic_dim: ClassVar[int] = 2
    betti: ClassVar[tuple[int, int, int]] = (1, 0, 0)
    cyclic: ClassVar[bool] = True

    @property
    def diameter(self) -> float:
        return 2 * self.radius

    def from_uniform(self, u: Tensor) -> Tensor:
        height = u[:, :1] * (math.cosh(self.radius) - 1)  # the area is linear in the height
        angle = 2 * math.pi * u[:, 1:]
        return (height * (height + 2)).sqrt() * torch.cat([angle.cos(), angle.sin()], dim=-1)

    def plain_embed(self, points: Tensor) -> Tensor:
        max_height = math.cosh(self.radius)
        mean_square = 2 * (max_height**2 + max_height + 1) / 3 - 1
        return torch.cat([points, _compute_height(points)], dim=-1) / math.sqrt(mean_square)

    def distance(self, p: Tensor, q: Tensor) -> Tensor:
        # Poincaré coordinates avoid catastrophic cancellation.
        lift_p, lift_q = 1 + _compute_height(p), 1 + _compute_height(q)
        chord = compute_norms(p / lift_p - q / lift_q)
        return 2 * torch.asinh(chord * (lift_p * lift_q).sqrt() / 2)[..., 0]

    def color_coordinate(self, points: Tensor) -> Tensor:
        return compute_angle(points) / (2 * math.pi)

    def _step(self, points: Tensor, step: Tensor) -> Tensor:
        step = clip_norms(step, self.diameter + 1)  # a longer step could overflow
        height = _compute_height(points)
        velocity = step + points * (points * step).sum(-1, keepdim=True) / (1 + height)
        step_norm = compute_norms(step).clamp(min=1e-12)
        return step_norm.cosh() * points + step_norm.sinh() / step_norm * velocity

    def _confine(self, points: Tensor) -> Tensor:
        return clip_norms(points, math.sinh(self.radius))

    def _nearest_ray(self, y: Tensor) -> Tensor:
        if self.offset:
            return super()._nearest_ray(y)
        radial, axial, max_slope = compute_norms(y[:, :2]), y[:, 2:], math.tanh(self.radius)
        slope = torch.where(radial < max_slope * axial, radial / axial, max_slope)
        return normalize(y[:, :2]) * slope / (1 - slope.square()).sqrt()
