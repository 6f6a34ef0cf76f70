"""Products of manifolds, and the flat torus."""

import math
from collections.abc import Iterator, Mapping
from itertools import accumulate, pairwise
from typing import Any, Literal

import numpy as np
import torch
from pydantic import Field, model_validator
from torch import Tensor

from manifold_sae.core.errors import UserError
from manifold_sae.manifolds.base import AnyManifold, Manifold
from manifold_sae.manifolds.calculus import Patch
from manifold_sae.manifolds.curves import Circle


class Product(Manifold):
    """A Cartesian product. φ concatenates the factors' embeddings, with equal variance in each."""

    kind: str = "product"
    factors: tuple[AnyManifold, ...] = Field(min_length=2, max_length=64)

    @property
    def intrinsic_dim(self) -> int:
        return sum(factor.intrinsic_dim for factor in self.factors)

    @property
    def draw_dim(self) -> int:
        return sum(factor.draw_dim for factor in self.factors)

    @property
    def betti(self) -> tuple[int, int, int]:
        numbers = np.ones(1, dtype=int)
        for factor in self.factors:  # Künneth's formula
            numbers = np.convolve(numbers, factor.betti)
        return int(numbers[0]), int(numbers[1]), int(numbers[2])

    @property
    def diameter(self) -> float:
        return math.hypot(*(factor.diameter for factor in self.factors))

    @property
    def cyclic(self) -> bool:
        return self.factors[0].cyclic

    @property
    def constant_norm(self) -> bool:
        return all(factor.constant_norm for factor in self.factors)

    @property
    def factor_slices(self) -> tuple[slice, ...]:
        """The columns of φ that belong to each factor."""
        edges = accumulate((factor.span for factor in self.factors), initial=0)
        return tuple(slice(start, stop) for start, stop in pairwise(edges))

    def from_uniform(self, u: Tensor) -> Tensor:
        return torch.cat([f.from_uniform(part) for f, part in self._split(u, "draw_dim")], dim=-1)

    def plain_embed(self, points: Tensor) -> Tensor:
        return self._join_embeddings([f.plain_embed(part) for f, part in self._split(points)])

    def distance(self, p: Tensor, q: Tensor) -> Tensor:
        pairs = zip(self._split(p), self._split(q), strict=True)
        return torch.stack([f.distance(a, b) for (f, a), (_, b) in pairs]).square().sum(0).sqrt()

    def color_coordinate(self, points: Tensor) -> Tensor:
        first, part = next(self._split(points))
        return first.color_coordinate(part)

    def _split(
        self, data: Tensor, size_name: str = "point_dim"
    ) -> Iterator[tuple[Manifold, Tensor]]:
        """Pair each factor with its columns of `data`, whose count is its `size_name`."""
        parts = data.split([getattr(factor, size_name) for factor in self.factors], dim=-1)
        return zip(self.factors, parts, strict=True)

    def _join_embeddings(self, embeddings: list[Tensor]) -> Tensor:
        return torch.cat(embeddings, dim=-1) / math.sqrt(len(embeddings))

    def _embed_without_offset(self, points: Tensor) -> Tensor:
        return self._join_embeddings([f.embed(part) for f, part in self._split(points)])

    def _step(self, points: Tensor, step: Tensor) -> Tensor:
        pairs = zip(self._split(points), self._split(step, "intrinsic_dim"), strict=True)
        return torch.cat([f._step(part, stride) for (f, part), (_, stride) in pairs], dim=-1)

    def _confine(self, points: Tensor) -> Tensor:
        return torch.cat([f._confine(part) for f, part in self._split(points)], dim=-1)

    def _patch(self, points: Tensor) -> Patch:
        def embed_steps(steps: Tensor) -> Tensor:
            pairs = zip(self._split(points), self._split(steps, "intrinsic_dim"), strict=True)
            embeddings = [f._patch(p)(s) for (f, p), (_, s) in pairs]
            return self._append_offset(self._join_embeddings(embeddings))

        return embed_steps

    def _grid(self, n: int) -> Tensor:
        dim = self.intrinsic_dim
        side = round(n ** (1 / dim))
        if side**dim != n:
            lower_side = int(n ** (1 / dim))
            raise UserError(
                f"a grid on {self.kind} requires n=side^{dim}, such as {lower_side**dim} or "
                f"{(lower_side + 1) ** dim}, got n={n}"
            )
        grids = [factor._grid(side**factor.intrinsic_dim) for factor in self.factors]
        rows = torch.cartesian_prod(*(torch.arange(len(grid)) for grid in grids))
        return torch.cat([grid[row] for grid, row in zip(grids, rows.T, strict=True)], dim=-1)

    def _nearest(self, y: Tensor) -> Tensor:
        parts = self._split(y * math.sqrt(len(self.factors)), "span")
        return torch.cat([f.nearest(part) for f, part in parts], dim=-1)


class Torus(Product):
    """The flat torus: a product of unit circles."""

    kind: Literal["torus"] = "torus"
    dim: int = Field(default=2, ge=2, le=16)
    """The number of circles."""
    factors: tuple[AnyManifold, ...] = Field(default=(), exclude=True, repr=False)

    @model_validator(mode="before")
    @classmethod
    def _validate_factors(cls, data: Any) -> Any:
        factors = data.get("factors", ()) if isinstance(data, Mapping) else ()
        if not isinstance(factors, tuple) or any(factor != Circle() for factor in factors):
            raise ValueError(f"a torus takes dim, not factors={factors!r:.80}; use a product")
        return data

    def model_post_init(self, context: Any, /) -> None:
        object.__setattr__(self, "factors", (Circle(),) * self.dim)
