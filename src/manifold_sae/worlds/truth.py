"""Sampled batches with their ground truth."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from manifold_sae.manifolds import Manifold
from manifold_sae.ops import Codes
from manifold_sae.worlds.spec import ManifoldSpec


@dataclass(frozen=True, eq=False)
class TrueManifold:
    """A ground-truth manifold of a world."""

    name: str
    spec: ManifoldSpec
    frame: Tensor
    """The map from φ's coordinates to x, [span, d]. Orthonormal unless the world has a spectrum."""

    @property
    def shape(self) -> Manifold:
        return self.spec.shape

    @cached_property
    def basis(self) -> Tensor:
        """The orthonormal basis of its subspace that is nearest to `frame`, [span, d], float64."""
        left, _, right = torch.linalg.svd(self.frame.double(), full_matrices=False)
        return left @ right

    @cached_property
    def dual_frame(self) -> Tensor:
        """The pseudoinverse of `frame`, [d, span], float64: it maps x to φ's coordinates."""
        return torch.linalg.pinv(self.frame.double())

    def to_basis(self, coordinates: Tensor) -> Tensor:
        """Convert `coordinates`, [n, span], from `frame` to `basis`, where norms are those in x."""
        return coordinates.double() @ (self.frame.double() @ self.basis.T)

    def compute_span_cosines(self, unit_rows: Tensor) -> Tensor:
        """Compute the cosine, [n], of each of `unit_rows`, [n, d], with its subspace."""
        return (unit_rows @ self.basis.T.to(unit_rows)).norm(dim=1)

    def remove_distortion(self, rows: Tensor) -> Tensor:
        """Apply to float64 `rows`, [n, d], the linear map that takes `frame` to `basis`.

        The component outside the subspace is divided by the RMS norm of the frame's rows. For an
        orthonormal frame, this is the identity.
        """
        outside = rows - rows @ self.basis.T @ self.basis
        scale = self.frame.double().square().sum(1).mean().sqrt()
        return rows @ self.dual_frame @ self.basis + outside / scale


@dataclass(frozen=True, eq=False)
class Firings:
    """The firings of one manifold in a batch of n (`height`) rows.

    The tensor fields have an entry per firing. `active`, `magnitude`, `point` and `contribution`
    have an entry per row.
    """

    manifold: TrueManifold
    height: int
    rows: Tensor
    magnitudes: Tensor
    points: Tensor
    embedded: Tensor
    """φ of each point, not scaled by the magnitude, [firings, span]."""

    @classmethod
    def concatenate(cls, parts: Sequence["Firings"]) -> "Firings":
        """Concatenate the firings of one manifold in consecutive batches.

        Args:
            parts: The firings of each batch, in order.

        Returns:
            The firings, with `rows` indexing the concatenated batch.
        """
        height, rows = 0, []
        for part in parts:
            rows.append(part.rows + height)
            height += part.height
        fields = ("magnitudes", "points", "embedded")
        concatenated = (torch.cat([getattr(part, field) for part in parts]) for field in fields)
        return cls(parts[0].manifold, height, torch.cat(rows), *concatenated)

    @property
    def in_frame(self) -> Tensor:
        """The coordinates r·φ(z) in the manifold's frame, [firings, span]."""
        return self.magnitudes[:, None] * self.embedded

    @property
    def active(self) -> Tensor:
        """The boolean mask of the rows in which the manifold fires, [n]."""
        return self.magnitude > 0

    @property
    def magnitude(self) -> Tensor:
        """The magnitude r in each row, [n]. It is zero in inactive rows."""
        return self._scatter_to_rows(self.magnitudes)

    @property
    def point(self) -> Tensor:
        """The point z in each row, [n, point_dim]. It is zero in inactive rows."""
        return self._scatter_to_rows(self.points)

    @property
    def contribution(self) -> Tensor:
        """The manifold's additive contribution to x, [n, d]."""
        return self._scatter_to_rows(self.in_frame @ self.manifold.frame)

    def _scatter_to_rows(self, values: Tensor) -> Tensor:
        return values.new_zeros(self.height, *values.shape[1:]).index_put_((self.rows,), values)


@dataclass(frozen=True, eq=False)
class Batch:
    """Rows `x`, [n, d], of a world, with the ground-truth scalars and manifolds."""

    x: Tensor
    scalars: Codes
    manifolds: list[Firings]

    @property
    def l0(self) -> float:
        """The mean number of non-zero true code entries per row. A manifold counts as `span`."""
        manifold_entry_count = sum(firings.embedded.numel() for firings in self.manifolds)
        return self.scalars.l0 + manifold_entry_count / max(len(self.x), 1)
