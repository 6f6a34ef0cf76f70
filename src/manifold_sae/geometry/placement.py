"""The affine fit of one manifold to a point cloud."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from manifold_sae.geometry.alignment import match_nodes
from manifold_sae.geometry.cloud import Array
from manifold_sae.geometry.density import NOISE_FLOOR, NodeMixture, fit_mixture
from manifold_sae.manifolds import Manifold, parse_manifold
from manifold_sae.manifolds.curves import HarmonicCurve
from manifold_sae.manifolds.mesh import refine_by_gauss_newton

_MIN_ENERGY_FRACTION = 0.02
_ROW_CHUNK_SIZE = 8192


@dataclass(frozen=True, eq=False)
class ManifoldPose:
    """An affine image of a manifold, with a probability density around it."""

    manifold: Manifold
    nodes: Tensor
    mixture: NodeMixture

    @classmethod
    def fit(cls, manifold: Manifold, rows: Array, null_log_density: Array) -> Self:
        """Fit `manifold` to `rows`, [n, r], of RMS norm 1, given their null log density, [n]."""
        dim = manifold.intrinsic_dim
        nodes = manifold.grid({1: 128, 2: 16, 3: 7}.get(dim, 4) ** dim).double()
        initial_nodes = match_nodes(rows, manifold.plain_embed(nodes).numpy())
        # Learned weights let a curve be discrete or nonuniform. With them, a full-dimensional shape
        # could fit any cloud, and a surface has too many nodes to learn them.
        is_nonlinear_curve = dim == 1 and manifold.span > 1
        basis = _append_constant(manifold.embed(nodes)).numpy()
        mixture = fit_mixture(rows, null_log_density, basis, initial_nodes, is_nonlinear_curve)
        return cls(manifold, nodes, mixture)

    def to_dict(self) -> dict[str, Any]:
        mixture = {name: np.asarray(value).tolist() for name, value in vars(self.mixture).items()}
        return {"manifold": self.manifold.to_dict(), "nodes": self.nodes.tolist()} | mixture

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Self:
        means, weights, nodes = (np.array(data[name]) for name in ("means", "weights", "nodes"))
        mixture = NodeMixture(means, weights, data["noise_variance"], data["magnitude_variance"])
        return cls(parse_manifold(data["manifold"]), torch.from_numpy(nodes), mixture)

    def embed_points(self, points: Tensor) -> Tensor:
        """Map points of the manifold, [..., point_dim], to the cloud's coordinates, [..., r]."""
        return _append_constant(self.manifold.embed(points)) @ self._affine_map

    def estimate_points(self, rows: Array) -> Tensor:
        """Estimate each row's point, [n, point_dim], by Gauss–Newton from its likeliest node."""
        points = []
        for chunk in np.array_split(rows, len(rows) // _ROW_CHUNK_SIZE + 1):
            node_indices = self.mixture.compute_log_joint(chunk).argmax(1)
            magnitudes = self.mixture.estimate_magnitudes(chunk, node_indices).clip(min=1e-3)
            targets = torch.from_numpy(chunk / magnitudes[:, None])
            move, dim = self.manifold.move, self.manifold.intrinsic_dim
            points.append(
                refine_by_gauss_newton(
                    targets, self.nodes[node_indices], self.embed_points, move, lambda p: p, dim
                )
            )
        return torch.cat(points)

    def compute_max_gap(self, rows: Array) -> float:
        """Compute the maximum distance from a node to the data, as a fraction of the diameter."""
        node_indices = self.mixture.compute_log_joint(rows).argmax(1)
        counts = np.bincount(node_indices, minlength=len(self.nodes))
        # Drop the least occupied nodes, 2% of all rows, so that outliers cannot fill a gap.
        order = counts.argsort()
        occupied = self.nodes[order[counts[order].cumsum() > 0.02 * len(rows)]]
        gaps = self.manifold.distance(self.nodes[:, None], occupied[None]).amin(1)
        return float(gaps.max()) / self.manifold.diameter

    def compute_magnitude_asymmetry(self, rows: Array) -> float:
        """Compute (q₉₀ − q₅₀) / (q₅₀ − q₁₀) of the rows' norms, each relative to its node's."""
        means = self.mixture.means[self.mixture.compute_log_joint(rows).argmax(1)]
        magnitudes = np.linalg.norm(rows, axis=1) / np.linalg.norm(means, axis=1).clip(min=1e-9)
        lower, upper = np.diff(np.quantile(magnitudes, [0.1, 0.5, 0.9])).clip(min=NOISE_FLOOR)
        return float(upper / lower)

    def compute_distortion(self) -> float:
        """Compute the condition number of the linear map from the plain embedding to the cloud."""
        plain = _append_constant(self.manifold.plain_embed(self.nodes)).numpy()
        singular_values = np.linalg.svdvals(np.linalg.lstsq(plain, self.mixture.means)[0][:-1])
        return float(singular_values[0] / max(singular_values[-1], 1e-12))

    def estimate_parameters(self) -> Self:
        """Return a copy whose manifold has the harmonic weights and the offset of the fit."""
        linear, constant = self._affine_map[:-1].numpy(), self._affine_map[-1].numpy()
        manifold = self.manifold
        if isinstance(manifold, HarmonicCurve) and manifold.harmonics:
            power = (linear**2).sum(1).reshape(len(manifold.harmonics), -1).sum(1)
            power *= manifold.harmonics
            count = np.flatnonzero(power > _MIN_ENERGY_FRACTION * power.sum())[-1] + 1
            fractions = (power[:count] / power[:count].sum()).round(3).clip(min=0.001)
            linear = linear[: count * len(linear) // len(power)]
            manifold = manifold.replace(harmonics=tuple(fractions.tolist()))
        orthogonal = constant - linear.T @ np.linalg.lstsq(linear.T, constant, rcond=0.02)[0]
        offset = float(orthogonal @ orthogonal / (self.mixture.means**2).sum(1).mean())
        if offset > _MIN_ENERGY_FRACTION:
            manifold = manifold.replace(offset=min(round(offset, 3), 0.999))
        return replace(self, manifold=manifold)

    @cached_property
    def _affine_map(self) -> Tensor:
        basis = _append_constant(self.manifold.embed(self.nodes)).numpy()
        return torch.from_numpy(np.linalg.lstsq(basis, self.mixture.means, rcond=1e-9)[0])


def _append_constant(features: Tensor) -> Tensor:
    return torch.nn.functional.pad(features, (0, 1), value=1.0)
