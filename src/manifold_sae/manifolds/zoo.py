"""Standard curves and surfaces of manifold learning, embedded in three dimensions."""

import math
from abc import abstractmethod
from typing import ClassVar, Literal

import torch
from pydantic import Field
from torch import Tensor

from manifold_sae.manifolds.chart import Axis, Chart
from manifold_sae.manifolds.numerics import compute_norms

_TWO_PI = 2 * math.pi
_ANGLE = Axis(0, _TWO_PI, periodic=True)


def _from_cylindrical(radius: Tensor | float, angle: Tensor, height: Tensor) -> Tensor:
    return torch.stack([radius * angle.cos(), radius * angle.sin(), height], dim=-1)


class RingTorus(Chart):
    """A torus of revolution. A point is the toroidal angle, then the poloidal angle."""

    kind: Literal["ring_torus"] = "ring_torus"
    tube: float = Field(default=0.5, ge=0.15, le=0.75)
    """The ratio of the minor to the major radius, within the range that the mesh resolves."""

    betti: ClassVar[tuple[int, int, int]] = (1, 2, 1)
    axes: ClassVar[tuple[Axis, Axis]] = (_ANGLE, _ANGLE)

    def position(self, points: Tensor) -> Tensor:
        toroidal, poloidal = points.unbind(-1)
        radius, height = 1 + self.tube * poloidal.cos(), self.tube * poloidal.sin()
        return _from_cylindrical(radius, toroidal, height)


class Mobius(Chart):
    """A Möbius strip. A point is the angle, then the signed distance from the center line."""

    kind: Literal["mobius"] = "mobius"
    half_width: float = Field(default=0.5, gt=0, lt=1)
    """Half of the strip's width, in units of the center line's radius."""

    betti: ClassVar[tuple[int, int, int]] = (1, 1, 0)

    @property
    def axes(self) -> tuple[Axis, Axis]:
        return _ANGLE, Axis(-self.half_width, self.half_width)

    def position(self, points: Tensor) -> Tensor:
        angle, lateral = points.unbind(-1)
        radius, height = 1 + lateral * (angle / 2).cos(), lateral * (angle / 2).sin()
        return _from_cylindrical(radius, angle, height)

    def _confine(self, points: Tensor) -> Tensor:
        angle, lateral = points.unbind(-1)
        sign = 1 - 2 * angle.div(_TWO_PI, rounding_mode="floor").remainder(2)  # flips every 2π
        return super()._confine(torch.stack([angle, sign * lateral], dim=-1))


class Unrollable(Chart):
    """A chart that is isometric to a convex flat region, in which geodesics are straight lines."""

    betti: ClassVar[tuple[int, int, int]] = (1, 0, 0)

    @property
    def diameter(self) -> float:
        corners = torch.tensor([axis[:2] for axis in self.axes], dtype=torch.float64).T
        return float(self.distance(*corners))

    def distance(self, p: Tensor, q: Tensor) -> Tensor:
        scale = self._get_normalization(p)[1, 0]
        return compute_norms(self.unroll_points(p) - self.unroll_points(q))[..., 0] * scale

    @abstractmethod
    def unroll_points(self, points: Tensor) -> Tensor:
        """Map `points` to isometric flat coordinates, in the units of `position`."""


class SwissRoll(Unrollable):
    """A Swiss roll. A point is the angle of an Archimedean spiral, then the height."""

    kind: Literal["swiss_roll"] = "swiss_roll"

    axes: ClassVar[tuple[Axis, Axis]] = (Axis(1.5 * math.pi, 4.5 * math.pi), Axis(0, 21))

    def position(self, points: Tensor) -> Tensor:
        angle, height = points.unbind(-1)
        return _from_cylindrical(angle, angle, height)

    def unroll_points(self, points: Tensor) -> Tensor:
        angle, height = points.unbind(-1)
        arc = (angle * (1 + angle.square()).sqrt() + angle.asinh()) / 2
        return torch.stack([arc, height], dim=-1)


class Helix(Unrollable):
    """A circular helix. A point is the cumulative angle."""

    kind: Literal["helix"] = "helix"
    turns: float = Field(default=3.0, gt=0, le=8)
    pitch: float = Field(default=1.0, ge=0.25)
    """The height of one turn, in units of the radius."""

    @property
    def axes(self) -> tuple[Axis]:
        return (Axis(0, _TWO_PI * self.turns),)

    def position(self, points: Tensor) -> Tensor:
        return _from_cylindrical(1.0, points[..., 0], self.pitch / _TWO_PI * points[..., 0])

    def unroll_points(self, points: Tensor) -> Tensor:
        return points * math.hypot(1, self.pitch / _TWO_PI)
