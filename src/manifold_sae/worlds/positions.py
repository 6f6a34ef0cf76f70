"""Sampling of the point on its manifold for each firing."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from manifold_sae.core.errors import UserError
from manifold_sae.ops.random import derive_keys, sample_normal, sample_uniform
from manifold_sae.worlds.spec import Placement

_NEIGHBOR_RADIUS = 1.3  # times the nearest neighbor's distance; excludes grid diagonals
_MAX_PROPOSALS = 2**20
_POINT, _TANGENT, _NORMAL = range(3)


class Positions(NamedTuple):
    points: Tensor
    embedded: Tensor
    """The ground truth φ of the points."""
    observed: Tensor
    """`embedded` plus the normal noise."""


class PositionSampler:
    """A sampler of one `Placement`. Each point depends only on its firing's key."""

    def __init__(self, placement: Placement, device: torch.device) -> None:
        self.placement, self.shape = placement, placement.shape
        if placement.density:
            # A Kronecker sequence spaces the modes evenly, starting at the center of the chart.
            primes = torch.arange(self.shape.draw_dim) * 4.0 + 2
            count = placement.density.modes
            strides = torch.cat([torch.tensor([1 / count]), primes[:-1].sqrt()])
            uniforms = (0.5 + torch.arange(count)[:, None] * strides) % 1
            centers = self.shape.from_uniform(uniforms.clamp(1e-6, 1 - 1e-6))
            self._modes = self.shape.plain_embed(centers).to(device)
        if placement.points is not None:
            self._grid = self.shape.grid(placement.points).to(device)
            self._embedded = self.shape.embed(self._grid)
            self._smoothing = self._smooth_embeddings() - self._embedded
            weights = self._compute_density(self._grid).double()
            self._cumulative = (weights.cumsum(0) / weights.sum()).float()[:-1]

    def sample_positions(self, keys: Tensor, latent: Tensor | None) -> Positions:
        """Sample a point for each firing.

        Args:
            keys: The random key of each firing, [n].
            latent: The standard Gaussian variable, [n], for a placement that has `follows`.

        Returns:
            The points, [n, point_dim], and their true and noisy embeddings, [n, span].
        """
        placement, shape = self.placement, self.shape
        if placement.points is None:
            points, index = self._sample_continuous_points(derive_keys(keys, _POINT), latent), None
        else:
            uniforms = self._sample_uniforms(derive_keys(keys, _POINT), latent, 1)
            index = torch.searchsorted(self._cumulative, uniforms[:, 0].contiguous())
            points = self._grid[index]
        if placement.tangent_noise:
            tangent_keys = derive_keys(keys, _TANGENT)
            step = sample_normal(tangent_keys, shape.intrinsic_dim, std=placement.tangent_noise)
            points = shape.move(points, step)
        moved = index is None or placement.tangent_noise
        embedded = shape.embed(points) if moved else self._embedded[index]
        if placement.smoothing:
            embedded = embedded + self._smoothing[index]
        if not placement.normal_noise:
            return Positions(points, embedded, embedded)
        noise = sample_normal(derive_keys(keys, _NORMAL), shape.span, std=placement.normal_noise)
        noise = noise[:, None]
        tangents = shape.tangents(points)
        noise = noise - noise @ tangents.mT @ tangents
        return Positions(points, embedded, embedded + noise[:, 0])

    def _sample_continuous_points(self, keys: Tensor, latent: Tensor | None) -> Tensor:
        draw_dim = self.shape.draw_dim
        if self.placement.density is None:
            return self.shape.from_uniform(self._sample_uniforms(keys, latent, draw_dim))
        # Rejection sampling: each firing uses the first accepted proposal of its own stream.
        points = torch.empty(len(keys), self.shape.point_dim, device=keys.device)
        pending, attempt_count = torch.arange(len(keys), device=keys.device), 0
        while len(pending):
            if attempt_count > _MAX_PROPOSALS:
                raise UserError(
                    f"density.concentration={self.placement.density.concentration} is too high for "
                    f"rejection sampling on {self.shape.kind}"
                )
            batch_size = max(4, 4096 // len(pending))
            attempts = torch.arange(attempt_count, attempt_count + batch_size, device=keys.device)
            proposal_keys = derive_keys(keys[pending, None], attempts).flatten()
            repeated = None if latent is None else latent[pending].repeat_interleave(batch_size)
            uniforms = self._sample_uniforms(proposal_keys, repeated, draw_dim + 1)
            proposals = self.shape.from_uniform(uniforms[:, :draw_dim])
            is_below = uniforms[:, draw_dim] < self._compute_density(proposals)
            is_accepted, first = is_below.view(-1, batch_size).max(1)
            offsets = batch_size * torch.arange(len(first), device=keys.device)
            points[pending] = proposals[first + offsets]
            pending, attempt_count = pending[~is_accepted], attempt_count + batch_size
        return points

    def _sample_uniforms(self, keys: Tensor, latent: Tensor | None, count: int) -> Tensor:
        uniforms, follows = sample_uniform(keys, count), self.placement.follows
        if follows and latent is not None:
            residual = math.sqrt(1 - follows.strength**2) * torch.special.ndtri(uniforms[:, 0])
            correlated = follows.strength * latent + residual
            uniforms[:, 0] = torch.special.ndtr(correlated).clamp(1e-7, 1 - 1e-7)
        if self.placement.coupling:
            turns = math.sqrt(-2 * math.log(self.placement.coupling)) / (2 * math.pi)
            uniforms[:, 1] = (uniforms[:, 0] + turns * torch.special.ndtri(uniforms[:, 1])) % 1
        return uniforms

    def _compute_density(self, points: Tensor) -> Tensor:
        """Compute the unnormalized density, in [0, 1], relative to the uniform distribution."""
        if self.placement.density is None:
            return points.new_ones(len(points))
        chords = (self.shape.plain_embed(points)[:, None] - self._modes).square().sum(-1)
        return torch.exp(-self.placement.density.concentration / 2 * chords).mean(1)

    def _smooth_embeddings(self) -> Tensor:
        """Average each discrete point's φ with those of its geodesic neighbors."""
        if not self.placement.smoothing:
            return self._embedded
        distances = self.shape.distance(self._grid[:, None], self._grid[None])
        distances.fill_diagonal_(math.inf)
        is_neighbor = distances <= _NEIGHBOR_RADIUS * distances.amin(1, keepdim=True)
        weights = (is_neighbor * self.placement.smoothing).fill_diagonal_(1)
        return weights @ self._embedded / weights.sum(1, keepdim=True)
