"""The base class of all manifolds, and the registry of their kinds."""

import math
from abc import abstractmethod
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Annotated, Any

import torch
from pydantic import (
    BeforeValidator,
    Field,
    SerializeAsAny,
    SerializerFunctionWrapHandler,
    model_serializer,
)
from torch import Tensor

from manifold_sae.core.errors import UserError, match_name
from manifold_sae.core.spec import Spec
from manifold_sae.manifolds import calculus, mesh
from manifold_sae.manifolds.numerics import build_lattice, cache_constant, normalize

KINDS: dict[str, type["Manifold"]] = {}

_SEARCH_CHUNK_SIZE = 8192
_FLOAT64 = torch.empty(0, dtype=torch.float64)


class Manifold(Spec):
    """A space of points with a reference metric, and an embedding φ of mean squared norm 1.

    A subclass sets `kind`, which registers it, and implements the abstract members. The other
    members default to the metric induced by `plain_embed`; override them with closed forms.
    """

    kind: str
    offset: float = Field(default=0.0, ge=0, lt=1)
    """The fraction of the mean ‖φ‖² in an additional constant coordinate, appended last."""

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        super().__pydantic_init_subclass__(**kwargs)
        kind = cls.model_fields["kind"].default
        if isinstance(kind, str):
            # Allow redefinition of the same class, as when a notebook cell is rerun.
            if KINDS.get(kind, cls).__qualname__ != cls.__qualname__:
                raise UserError(f"kind='{kind}' is already registered by {KINDS[kind].__name__}")
            KINDS[kind] = cls

    @model_serializer(mode="wrap")
    def _serialize_with_kind(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {"kind": self.kind, **dump(self)}

    # Abstract members. Tensors may have any leading axes, except in `from_uniform`.

    @property
    @abstractmethod
    def intrinsic_dim(self) -> int:
        """The number of free coordinates."""

    @property
    @abstractmethod
    def betti(self) -> tuple[int, int, int]:
        """The Betti numbers b₀, b₁ and b₂: the counts of components, loops and voids."""

    @abstractmethod
    def from_uniform(self, u: Tensor) -> Tensor:
        """Map uniform random numbers to uniformly distributed points, independently per row.

        Args:
            u: [n, draw_dim], in (0, 1).

        Returns:
            [n, point_dim].
        """

    @abstractmethod
    def plain_embed(self, points: Tensor) -> Tensor:
        """Compute φ without higher harmonics or offset.

        Args:
            points: [..., point_dim].

        Returns:
            [..., k], where k is at most `span`.
        """

    @abstractmethod
    def color_coordinate(self, points: Tensor) -> Tensor:
        """Compute a scalar coordinate for coloring plots.

        Args:
            points: [..., point_dim].

        Returns:
            [...], in [0, 1].
        """

    @abstractmethod
    def _step(self, points: Tensor, step: Tensor) -> Tensor:
        """Apply `step` without wrapping or clipping at boundaries, so the result is smooth."""

    @abstractmethod
    def _confine(self, points: Tensor) -> Tensor:
        """Wrap or clip the result of `_step` back into the manifold."""

    # Properties

    @property
    def constant_norm(self) -> bool:
        """Whether ‖φ‖ is constant."""
        return False

    @property
    def cyclic(self) -> bool:
        """Whether `color_coordinate` is periodic."""
        return False

    @property
    def draw_dim(self) -> int:
        """The number of uniform random numbers per point in `from_uniform`."""
        return self.intrinsic_dim

    @property
    def point_dim(self) -> int:
        """The number of stored coordinates of a point."""
        return _infer_dimensions(self)[0]

    @property
    def span(self) -> int:
        """The dimension of φ."""
        return _infer_dimensions(self)[1]

    @property
    def diameter(self) -> float:
        """The maximum geodesic distance."""
        return float(self._get_mesh_distances(_FLOAT64).max())

    # Points

    def sample(self, n: int, generator: torch.Generator | None = None) -> Tensor:
        """Sample uniformly distributed points.

        Args:
            n: The number of points.
            generator: The random generator, which also determines the device.

        Returns:
            [n, point_dim].
        """
        device = generator.device if generator else None
        u = torch.rand(n, self.draw_dim, generator=generator, device=device)
        return self.from_uniform(u.clamp(min=2**-25))

    def grid(self, n: int) -> Tensor:
        """Build a deterministic set of evenly spaced points.

        Args:
            n: The exact number of points.

        Returns:
            [n, point_dim], float32.
        """
        if n < 1:
            raise UserError(f"a grid needs at least one point, got n={n}")
        return self._grid(n).float()

    def embed(self, points: Tensor) -> Tensor:
        """Compute the embedding φ.

        Args:
            points: [..., point_dim].

        Returns:
            [..., span].
        """
        return self._append_offset(self._embed_without_offset(points))

    def move(self, points: Tensor, step: Tensor) -> Tensor:
        """Move points by tangent vectors, stopping at a boundary.

        Args:
            points: [n, point_dim].
            step: [n, intrinsic_dim], in an orthonormal basis of the reference metric.

        Returns:
            [n, point_dim].
        """
        return self._confine(self._step(points, step))

    def distance(self, p: Tensor, q: Tensor) -> Tensor:
        """Compute geodesic distances in the reference metric.

        Args:
            p: [..., point_dim].
            q: [..., point_dim]. The leading axes broadcast with those of `p`.

        Returns:
            [...].
        """
        nodes = self.plain_embed(self._get_mesh_points(p))
        x, y = self.plain_embed(p), self.plain_embed(q)
        return mesh.compute_path_distance(x, y, nodes, self._get_mesh_distances(p))

    def nearest(self, y: Tensor) -> Tensor:
        """Find the points that minimize ‖y − φ‖. The result is not differentiable.

        Args:
            y: [..., span].

        Returns:
            [..., point_dim].
        """
        return self._solve_in_chunks(lambda rows: self._nearest(self._remove_offset(rows)), y)

    def nearest_ray(self, y: Tensor) -> Tensor:
        """Find the points that maximize ⟨y, φ⟩ / ‖φ‖: `nearest` for an unknown positive scale.

        Args:
            y: [..., span].

        Returns:
            [..., point_dim].
        """
        return self._solve_in_chunks(self._nearest_ray, y)

    # Differential geometry of the embedding

    def tangents(self, points: Tensor) -> Tensor:
        """Compute an orthonormal basis of the tangent space of φ.

        Args:
            points: [n, point_dim].

        Returns:
            [n, intrinsic_dim, span].
        """
        jacobian = calculus.compute_jacobian(self._patch(points), self.intrinsic_dim, points)
        return calculus.orthonormalize_vectors(jacobian)

    def curvature(self, points: Tensor) -> Tensor:
        """Compute the root mean square principal curvature of the image of φ.

        Args:
            points: [n, point_dim].

        Returns:
            [n]. It is 1 on the unit circle or sphere.
        """
        return calculus.compute_extrinsic_curvature(self._compute_second_form(points)).to(points)

    def gaussian_curvature(self, points: Tensor) -> Tensor:
        """Compute the Gaussian curvature of the image of φ. This requires `intrinsic_dim` 2.

        Args:
            points: [n, point_dim].

        Returns:
            [n]. It may differ from the curvature of the reference metric.
        """
        if self.intrinsic_dim != 2:
            raise UserError(
                f"Gaussian curvature requires intrinsic_dim=2, but {self.kind} has "
                f"intrinsic_dim={self.intrinsic_dim}"
            )
        return calculus.compute_gaussian_curvature(self._compute_second_form(points)).to(points)

    # Default implementations that subclasses may override

    def _embed_without_offset(self, points: Tensor) -> Tensor:
        """Compute φ without the offset coordinate."""
        return self.plain_embed(points)

    def _grid(self, n: int) -> Tensor:
        return self.from_uniform(build_lattice(n, self.draw_dim))

    def _nearest(self, y: Tensor) -> Tensor:
        """Find the points whose `_embed_without_offset` is nearest to `y`."""
        return self._search_mesh(y, self._embed_without_offset)

    def _nearest_ray(self, y: Tensor) -> Tensor:
        if self.constant_norm:
            return self._nearest(normalize(self._remove_offset(y)))
        return self._search_mesh(normalize(y), lambda p: normalize(self.embed(p)))

    def _patch(self, points: Tensor) -> calculus.Patch:
        """Build a smooth, regular local parameterization of φ centered on each point."""
        return lambda steps: self.embed(self._step(points, steps))

    # Internal helpers

    def _append_offset(self, varying: Tensor) -> Tensor:
        if not self.offset:
            return varying
        scaled = varying * math.sqrt(1 - self.offset)
        return torch.nn.functional.pad(scaled, (0, 1), value=math.sqrt(self.offset))

    def _remove_offset(self, y: Tensor) -> Tensor:
        return y[..., :-1] / math.sqrt(1 - self.offset) if self.offset else y

    def _solve_in_chunks(self, solve: Callable[[Tensor], Tensor], y: Tensor) -> Tensor:
        if y.shape[-1:] != (self.span,):
            raise UserError(f"y has shape {tuple(y.shape)}, but {self.kind} has span {self.span}")
        chunks = y.detach().reshape(-1, self.span).split(_SEARCH_CHUNK_SIZE)
        return torch.cat([solve(chunk) for chunk in chunks]).reshape(*y.shape[:-1], self.point_dim)

    def _search_mesh(self, targets: Tensor, image: Callable[[Tensor], Tensor]) -> Tensor:
        nodes = self._get_mesh_points(targets)
        start = nodes[mesh.find_nearest_nodes(targets, image(nodes))[:, 0]]
        return mesh.refine_by_gauss_newton(
            targets, start, image, self._step, self._confine, self.intrinsic_dim
        )

    def _compute_second_form(self, points: Tensor) -> Tensor:
        points64 = points.detach().cpu().double()  # second differences need float64
        patch, dim = self._patch(points64), self.intrinsic_dim
        return calculus.compute_second_fundamental_form(
            calculus.compute_jacobian(patch, dim, points64),
            calculus.compute_hessian(patch, dim, points64),
        )

    @cache_constant
    def _get_mesh_points(self) -> Tensor:
        node_count = 128 if self.intrinsic_dim == 1 else 987
        return self.from_uniform(build_lattice(node_count, self.draw_dim))

    @cache_constant
    def _get_mesh_distances(self) -> Tensor:
        return mesh.compute_path_lengths(self.plain_embed(self._get_mesh_points(_FLOAT64)))


@lru_cache(maxsize=1024)
def _infer_dimensions(manifold: Manifold) -> tuple[int, int]:
    point = manifold.from_uniform(build_lattice(1, manifold.draw_dim))
    return point.shape[-1], manifold.embed(point).shape[-1]


def parse_manifold(data: Any) -> Manifold:
    """Parse a manifold specification.

    Args:
        data: A `Manifold`, a kind, or a mapping with `kind` and that kind's fields.

    Returns:
        The manifold.
    """
    if isinstance(data, Manifold):
        return data
    if isinstance(data, str):
        data = {"kind": data}
    if not isinstance(data, Mapping) or not isinstance(data.get("kind"), str):
        raise UserError(f"a manifold needs a 'kind', one of: {', '.join(sorted(KINDS))}")
    kind = match_name("manifold", data["kind"], KINDS)
    return KINDS[kind].parse({**data, "kind": kind}, origin=kind)


AnyManifold = Annotated[SerializeAsAny[Manifold], BeforeValidator(parse_manifold)]
"""A pydantic field type that is parsed by `parse_manifold` and serialized with all its fields."""
