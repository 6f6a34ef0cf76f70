"""A world of shapes that are not built in, with unequal rates and magnitudes."""

import math
from typing import ClassVar, Literal

import torch

from manifold_sae.manifolds import Axis, Chart

_ANGLE, _SIDE = Axis(0, 2 * math.pi, periodic=True), Axis(-1, 1)


class Trefoil(Chart):
    kind: Literal["trefoil"] = "trefoil"
    betti: ClassVar = (1, 1, 0)
    axes: ClassVar = (_ANGLE,)

    def position(self, points):
        t = points[..., 0]
        return torch.stack(
            [t.sin() + 2 * (2 * t).sin(), t.cos() - 2 * (2 * t).cos(), (3 * t).sin()], dim=-1
        )


class Saddle(Chart):
    kind: Literal["saddle"] = "saddle"
    betti: ClassVar = (1, 0, 0)
    axes: ClassVar = (_SIDE, _SIDE)

    def position(self, points):
        a, b = points.unbind(-1)
        return torch.stack([a, b, a * b], dim=-1)


class Cylinder(Chart):
    kind: Literal["cylinder"] = "cylinder"
    betti: ClassVar = (1, 1, 0)
    axes: ClassVar = (_ANGLE, _SIDE)

    def position(self, points):
        angle, height = points.unbind(-1)
        return torch.stack([angle.cos(), angle.sin(), height], dim=-1)


class TwistedCubic(Chart):
    kind: Literal["twisted_cubic"] = "twisted_cubic"
    betti: ClassVar = (1, 0, 0)
    axes: ClassVar = (_SIDE,)

    def position(self, points):
        t = points[..., 0]
        return torch.stack([t, 2 * t**2 - 1, 4 * t**3 - 3 * t], dim=-1)


SPEC = {
    "extends": "quick",
    "name": "novel",
    "manifolds": [
        {"shape": Trefoil(), "rate": 0.15, "magnitude": 4},
        {"shape": Saddle(offset=0.4), "rate": 0.01, "magnitude": 12},
        {"shape": Cylinder(), "rate": 0.04, "magnitude": 8},
        {"shape": TwistedCubic(offset=0.3), "rate": 0.08, "magnitude": 3},
        {"shape": {"kind": "sphere", "dim": 4}, "rate": 0.02, "magnitude": 6},
    ],
}
