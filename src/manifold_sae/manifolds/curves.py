"""The interval and the circle, with optional higher harmonics."""

import math
from typing import ClassVar, Literal

import torch
from pydantic import Field, PositiveFloat, field_validator
from torch import Tensor

from manifold_sae.manifolds.base import Manifold
from manifold_sae.manifolds.calculus import Patch
from manifold_sae.manifolds.numerics import cache_constant, compute_angle

_TWO_PI = 2 * math.pi
_SEGMENT_LENGTH = math.sqrt(12)  # a uniform segment of this length has variance 1


class HarmonicCurve(Manifold):
    """A curve parameterized by arc length, whose φ is a truncated Fourier series."""

    harmonics: tuple[PositiveFloat, ...] = Field(default=(1.0,), min_length=1, max_length=16)
    """The fraction of the variance in each harmonic, in ascending order. They sum to 1."""

    intrinsic_dim: ClassVar[int] = 1

    @field_validator("harmonics")
    @classmethod
    def _validate_harmonics(cls, fractions: tuple[float, ...]) -> tuple[float, ...]:
        if fractions and abs(sum(fractions) - 1) > 0.011:  # thirds may be written as 0.33
            raise ValueError(f"harmonics={fractions} must sum to 1, not {sum(fractions):g}")
        return fractions

    def _compute_spectrum(self) -> tuple[Tensor, Tensor]:
        """Return the order and the amplitude of each harmonic."""
        fractions = torch.tensor(self.harmonics, dtype=torch.float64)
        return torch.arange(1, len(fractions) + 1).double(), (fractions / fractions.sum()).sqrt()

    def _step(self, points: Tensor, step: Tensor) -> Tensor:
        return points + step


class Interval(HarmonicCurve):
    """The interval t in [0, 1], with φ linear and centered, or φ_h = √(2·fraction_h)·cos hπt."""

    kind: Literal["interval"] = "interval"
    harmonics: tuple[PositiveFloat, ...] = Field(default=(), max_length=16)
    """The fraction of the variance in each harmonic. If empty, φ is linear in t."""

    betti: ClassVar[tuple[int, int, int]] = (1, 0, 0)
    diameter: ClassVar[float] = 1.0

    def from_uniform(self, u: Tensor) -> Tensor:
        return u.clone()

    def plain_embed(self, points: Tensor) -> Tensor:
        if not self.harmonics:
            return _SEGMENT_LENGTH * (points - 0.5)
        return math.sqrt(2) * torch.cos(math.pi * points)

    def distance(self, p: Tensor, q: Tensor) -> Tensor:
        return (p - q)[..., 0].abs()

    def color_coordinate(self, points: Tensor) -> Tensor:
        return points[..., 0]

    @cache_constant
    def _get_fourier_terms(self) -> Tensor:
        orders, amplitudes = self._compute_spectrum()
        return torch.stack([math.pi * orders, math.sqrt(2) * amplitudes])

    def _embed_without_offset(self, points: Tensor) -> Tensor:
        if not self.harmonics:
            return self.plain_embed(points)
        frequencies, amplitudes = self._get_fourier_terms(points)
        return amplitudes * torch.cos(frequencies * points)

    def _confine(self, points: Tensor) -> Tensor:
        return points.clamp(0, 1)

    def _nearest(self, y: Tensor) -> Tensor:
        if self.harmonics:
            return super()._nearest(y)
        return self._confine(y / _SEGMENT_LENGTH + 0.5)

    def _nearest_ray(self, y: Tensor) -> Tensor:
        if self.harmonics or self.offset:
            return super()._nearest_ray(y)
        return (y >= 0).to(y)  # among the tied points, an endpoint minimizes the magnitude

    def _patch(self, points: Tensor) -> Patch:
        if not self.harmonics:
            return super()._patch(points)

        # dφ/dt is zero at the endpoints, so parameterize by x = cos πt, in which cos hπt is the
        # Chebyshev polynomial T_h.
        def embed_steps(steps: Tensor) -> Tensor:
            x = torch.cos(math.pi * points) - steps
            terms = [torch.ones_like(x), x]
            for _ in self.harmonics[1:]:
                terms.append(2 * x * terms[-1] - terms[-2])
            _, amplitudes = self._get_fourier_terms(points)
            return self._append_offset(amplitudes * torch.cat(terms[1:], dim=-1))

        return embed_steps


class Circle(HarmonicCurve):
    """An angle θ in [0, 2π), with φ = √fraction_h·(cos hθ, sin hθ) for each harmonic h."""

    kind: Literal["circle"] = "circle"

    betti: ClassVar[tuple[int, int, int]] = (1, 1, 0)
    diameter: ClassVar[float] = math.pi
    cyclic: ClassVar[bool] = True
    constant_norm: ClassVar[bool] = True

    def from_uniform(self, u: Tensor) -> Tensor:
        return _TWO_PI * u

    def plain_embed(self, points: Tensor) -> Tensor:
        return torch.cat([points.cos(), points.sin()], dim=-1)

    def distance(self, p: Tensor, q: Tensor) -> Tensor:
        difference = (p - q)[..., 0].abs().remainder(_TWO_PI)
        return torch.minimum(difference, _TWO_PI - difference)

    def color_coordinate(self, points: Tensor) -> Tensor:
        return (points[..., 0] / _TWO_PI).remainder(1)

    @cache_constant
    def _get_fourier_terms(self) -> Tensor:
        orders, amplitudes = (part.repeat_interleave(2) for part in self._compute_spectrum())
        phases = orders.new_tensor([0, -math.pi / 2]).repeat(len(self.harmonics))
        return torch.stack([orders, phases, amplitudes])

    def _embed_without_offset(self, points: Tensor) -> Tensor:
        orders, phases, amplitudes = self._get_fourier_terms(points)
        return amplitudes * torch.addcmul(phases, orders, points).cos()

    def _confine(self, points: Tensor) -> Tensor:
        return points.remainder(_TWO_PI)

    def _grid(self, n: int) -> Tensor:
        return torch.arange(n, dtype=torch.float64)[:, None] * (_TWO_PI / n)

    def _nearest(self, y: Tensor) -> Tensor:
        if len(self.harmonics) > 1:
            return super()._nearest(y)
        return compute_angle(y)[:, None]
