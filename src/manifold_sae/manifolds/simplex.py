"""The probability simplex."""

import math
from typing import ClassVar, Literal

import torch
from pydantic import Field
from scipy.linalg import helmert
from torch import Tensor

from manifold_sae.manifolds.base import Manifold
from manifold_sae.manifolds.numerics import cache_constant, compute_norms


class Simplex(Manifold):
    """Weights that sum to 1, with Euclidean distance. φ is a centered regular simplex."""

    kind: Literal["simplex"] = "simplex"
    vertices: int = Field(default=4, ge=2, le=1024)

    betti: ClassVar[tuple[int, int, int]] = (1, 0, 0)
    diameter: ClassVar[float] = math.sqrt(2)

    @property
    def intrinsic_dim(self) -> int:
        return self.vertices - 1

    @property
    def _scale(self) -> float:
        return math.sqrt(self.vertices * (self.vertices + 1) / (self.vertices - 1))

    @cache_constant
    def _get_basis(self) -> Tensor:
        """Return an orthonormal basis, [vertices − 1, vertices], of the vectors that sum to 0."""
        return torch.from_numpy(helmert(self.vertices))

    @cache_constant
    def _get_exponents(self) -> Tensor:
        return 1 / torch.arange(self.intrinsic_dim, 0, -1, dtype=torch.float64)

    def from_uniform(self, u: Tensor) -> Tensor:
        # Stick breaking is bijective, so it preserves the even spacing of a lattice.
        remainder = (u ** self._get_exponents(u)).cumprod(-1)
        pad = torch.nn.functional.pad
        return pad(remainder, (1, 0), value=1.0) - pad(remainder, (0, 1))

    def plain_embed(self, points: Tensor) -> Tensor:
        return self._scale * points @ self._get_basis(points).T

    def distance(self, p: Tensor, q: Tensor) -> Tensor:
        return compute_norms(p - q)[..., 0]

    def color_coordinate(self, points: Tensor) -> Tensor:
        return (points * torch.linspace(0, 1, self.vertices).to(points)).sum(-1).clamp(0, 1)

    def _grid(self, n: int) -> Tensor:
        return torch.eye(n, dtype=torch.float64) if n == self.vertices else super()._grid(n)

    def _step(self, points: Tensor, step: Tensor) -> Tensor:
        return points + step @ self._get_basis(points)

    def _confine(self, points: Tensor) -> Tensor:
        shifted = points - points.amax(-1, keepdim=True)
        totals, counts = self._compute_topk_sums(shifted)
        return (shifted - ((totals - 1) / counts).amax(-1, keepdim=True)).relu()

    def _nearest(self, y: Tensor) -> Tensor:
        return self._confine(y @ self._get_basis(y) / self._scale)

    def _nearest_ray(self, y: Tensor) -> Tensor:
        # Project y onto the cone of the vertices. Their Gram matrix is a multiple of I + β·11ᵀ, so
        # the weights are the scores above a threshold that the k highest scores determine.
        scores = y @ self.embed(torch.eye(self.vertices).to(y)).T
        beta = self.offset / ((1 - self.offset) * self._scale**2) - 1 / self.vertices
        totals, counts = self._compute_topk_sums(scores)
        thresholds = (beta * totals / (1 + beta * counts))[:, : self.span]
        ranked = scores.sort(descending=True)
        support_size = (ranked.values[:, : self.span] > thresholds).sum(-1, keepdim=True)
        weights = (scores - thresholds.gather(1, (support_size - 1).relu())).relu()
        total = weights.sum(-1, keepdim=True)
        vertex = torch.zeros_like(scores).scatter(1, ranked.indices[:, :1], 1.0)
        return torch.where((support_size > 0) & (total > 0), weights / total, vertex)

    def _compute_topk_sums(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """Return the sum of the k highest `scores` for each k, and the values of k."""
        counts = torch.arange(1, self.vertices + 1, dtype=scores.dtype, device=scores.device)
        return scores.sort(descending=True).values.cumsum(-1), counts
