"""Parametric curves and surfaces over a rectangular parameter domain."""

from abc import abstractmethod
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from manifold_sae.manifolds.base import Manifold
from manifold_sae.manifolds.calculus import compute_jacobian, orthonormalize_vectors
from manifold_sae.manifolds.numerics import build_lattice, cache_constant, compute_norms

_TABLE_SIZE = 257
_QUADRATURE_POINTS = 46368  # a Fibonacci number, which minimizes the lattice's discrepancy


class Axis(NamedTuple):
    """The range of one parameter."""

    low: float
    high: float
    periodic: bool = False


class Chart(Manifold):
    """A curve or surface defined by `axes` and `position`. A point is its one or two parameters.

    φ is the position, centered and scaled to mean squared norm 1. The reference metric is induced
    by φ, and sampling is uniform in arc length or area, not in the parameters.
    """

    @property
    @abstractmethod
    def axes(self) -> tuple[Axis] | tuple[Axis, Axis]:
        """The range of each parameter."""

    @abstractmethod
    def position(self, points: Tensor) -> Tensor:
        """Evaluate the parameterization, which must be smooth slightly beyond the range of `axes`.

        Args:
            points: [..., intrinsic_dim].

        Returns:
            [..., k], for any fixed k.
        """

    @property
    def intrinsic_dim(self) -> int:
        return len(self.axes)

    @property
    def cyclic(self) -> bool:
        return self.axes[0].periodic

    def from_uniform(self, u: Tensor) -> Tensor:
        grid = (2 * u - 1).expand(-1, 2).flip(-1)[None, None]
        points = grid_sample(self._get_quantile_table(u), grid, align_corners=True)
        return points[0, :, 0].T.contiguous()

    def plain_embed(self, points: Tensor) -> Tensor:
        center, scale = self._get_normalization(points)
        return (self.position(points) - center) * scale

    def color_coordinate(self, points: Tensor) -> Tensor:
        low, high, _ = self.axes[0]
        return ((points[..., 0] - low) / (high - low)).clamp(0, 1)

    def _step(self, points: Tensor, step: Tensor) -> Tensor:
        jacobian = self._compute_jacobian(points)
        if self.intrinsic_dim == 1:
            return points + step / compute_norms(jacobian[..., 0, :])
        # The Jacobian is triangular in the Gram–Schmidt basis, so back substitution inverts it.
        frame = (jacobian[..., None, :] * orthonormalize_vectors(jacobian)[..., None, :, :]).sum(-1)
        second = step[..., 1] / frame[..., 1, 1]
        first = (step[..., 0] - second * frame[..., 1, 0]) / frame[..., 0, 0]
        return points + torch.stack([first, second], dim=-1)

    def _confine(self, points: Tensor) -> Tensor:
        columns = [
            low + (column - low).remainder(high - low) if periodic else column.clamp(low, high)
            for column, (low, high, periodic) in zip(points.unbind(-1), self.axes, strict=True)
        ]
        return torch.stack(columns, dim=-1)

    def _compute_jacobian(self, points: Tensor) -> Tensor:
        return compute_jacobian(lambda s: self.plain_embed(points + s), self.intrinsic_dim, points)

    @cache_constant
    def _get_quantile_table(self) -> Tensor:
        """Return the inverse CDF table: entry (u₀, u₁) is the point with those quantiles."""
        from scipy.integrate import cumulative_trapezoid  # slow to import

        dim = self.intrinsic_dim
        ticks = [np.linspace(low, high, _TABLE_SIZE) for low, high, _ in self.axes]

        def compute_volume_element(*columns: np.ndarray) -> np.ndarray:
            box = torch.from_numpy(np.stack(np.meshgrid(*columns, indexing="ij"), axis=-1))
            flat = box.reshape(-1, dim)
            jacobian = compute_jacobian(lambda s: self.position(flat + s), dim, flat)
            return (jacobian @ jacobian.mT).det().relu().sqrt().reshape(len(box), -1).numpy()

        def invert_cdf(density: np.ndarray, values: np.ndarray) -> np.ndarray:
            mass = cumulative_trapezoid(density, initial=0)
            return np.interp(np.linspace(0, mass[-1], _TABLE_SIZE), mass, values)

        first = invert_cdf(compute_volume_element(*ticks).sum(1), ticks[0])
        planes = [first[:, None]]
        if dim == 2:
            densities = compute_volume_element(first, ticks[1])
            planes.append(np.stack([invert_cdf(density, ticks[1]) for density in densities]))
        return torch.from_numpy(np.stack(np.broadcast_arrays(*planes)))[None]

    @cache_constant
    def _get_normalization(self) -> Tensor:
        """Return the mean position and the reciprocal RMS distance from it, [2, k]."""
        lattice = build_lattice(_QUADRATURE_POINTS, self.intrinsic_dim)
        positions = self.position(self.from_uniform(lattice))
        center = positions.mean(0)
        scale = (positions - center).square().sum(-1).mean().rsqrt()
        return torch.stack([center, scale.expand_as(center)])
