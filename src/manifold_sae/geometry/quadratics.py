"""The curvature of a cloud, from quadratic fits to its neighborhoods."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from manifold_sae.core.errors import UserError
from manifold_sae.geometry.cloud import (
    Array,
    DoesNotApply,
    Indices,
    compute_principal_scores,
    compute_rms_radius,
    sample_row_indices,
    to_point_cloud,
)
from manifold_sae.geometry.patches import iterate_local_patches
from manifold_sae.manifolds import Manifold, calculus

_MAX_POINTS = 4000
_CENTER_COUNT = 48
_MAX_SHARP_THICKNESS = 0.12
_MAX_THICKNESS = 0.3
_MAX_RESIDUAL_RATIO = 1.5


@dataclass(frozen=True, eq=False)
class Curvature:
    """Curvature estimates at some rows of a cloud."""

    rows: Indices
    """The indices of those rows."""
    extrinsic: Array
    """The root mean square principal curvature at each, as `Manifold.curvature` defines it."""
    gaussian: Array | None
    """The Gaussian curvature at each, or None unless the intrinsic dimension is 2."""
    blur: float
    """The relative thickness, from 0 for a thin curve or surface to 1 at the accepted maximum."""


class CurvatureError(NamedTuple):
    """Median errors, relative to the true value or to 1 / diameter, whichever is greater."""

    extrinsic: float
    gaussian: float | None


class _NoManifoldError(DoesNotApply):
    """The error for a cloud with enough points, but no manifold of the requested dimension."""


class _QuadraticFit(NamedTuple):
    form: torch.Tensor
    noise_bias: Array
    """The expected contribution of noise to each squared extrinsic curvature."""
    residual: float
    """The median over patches of the largest residual variance in a normal direction."""
    thickness: float
    """The residual variance divided by the smallest tangent variance."""


def curvature(cloud: Any, dim: int, seed: int = 0) -> Curvature:
    """Estimate the curvature at 48 random rows of a cloud.

    It uses the largest patch size whose quadratic fits have nearly the minimum residual.

    Args:
        cloud: The points, [n, r].
        dim: The intrinsic dimension.
        seed: The seed for subsampling.

    Returns:
        The estimates, in the cloud's units.
    """
    if dim < 1:
        raise UserError(f"dim={dim} must be at least 1")
    patch_size = 5 * (dim + 1) * (dim + 2)
    points = to_point_cloud(cloud, min_rows=4 * patch_size)
    rows = sample_row_indices(len(points), _MAX_POINTS, seed)
    radius = compute_rms_radius(points[rows])
    if not radius:
        raise _NoManifoldError("all the points coincide")
    scores = compute_principal_scores(points[rows], 12)
    if scores.shape[1] < dim:
        raise _NoManifoldError(f"the cloud spans fewer than {dim} dimensions")
    if len(np.unique((scores / radius).round(4), axis=0)) < 3 * patch_size:
        raise _NoManifoldError("the cloud has too few distinct points to be curved")
    scores = np.pad(scores / radius, ((0, 0), (0, int(scores.shape[1] == dim))))

    patches = iterate_local_patches(scores, _CENTER_COUNT, patch_size)
    fits = [_fit_quadratics(patch, dim) for patch in patches]
    # A patch no wider than the noise has no tangent plane, so its small residual is meaningless.
    thinnest = min(fits, key=lambda fit: fit.thickness)
    thin_fits = [fit for fit in fits if fit.thickness < _MAX_SHARP_THICKNESS] or [thinnest]
    if thinnest.thickness > _MAX_THICKNESS:
        # The boundary of a solid cloud would show about the curvature of a sphere of its size.
        raise _NoManifoldError(f"the cloud is too thick to have dimension {dim} at any scale")
    max_residual = _MAX_RESIDUAL_RATIO * min(fit.residual for fit in thin_fits) + 1e-12
    best = [fit for fit in thin_fits if fit.residual <= max_residual][-1]

    squared = calculus.compute_extrinsic_curvature(best.form).numpy() ** 2 - best.noise_bias
    gaussian = (
        calculus.compute_gaussian_curvature(best.form).numpy() / radius**2 if dim == 2 else None
    )
    blur = float(np.interp(thinnest.thickness, [_MAX_SHARP_THICKNESS, _MAX_THICKNESS], [0, 1]))
    return Curvature(rows[:_CENTER_COUNT], np.sqrt(squared.clip(min=0)) / radius, gaussian, blur)


def curvature_error(cloud: Any, manifold: Manifold, points: Any, seed: int = 0) -> CurvatureError:
    """Compare the curvature of a cloud with that of the true manifold.

    Args:
        cloud: The points, [n, r], in the units of φ.
        manifold: The true manifold.
        points: Each row's true point on it, [n, point_dim].
        seed: The seed for subsampling.

    Returns:
        Median relative errors, interpolated toward 1 by the cloud's `blur`. They are 1 for a cloud
        that forms no curve or surface.
    """
    true_points = torch.as_tensor(to_point_cloud(points))
    if true_points.shape != (len(cloud), manifold.point_dim):
        raise UserError(
            f"points must have shape {(len(cloud), manifold.point_dim)}, "
            f"got shape={tuple(true_points.shape)}"
        )
    try:
        measured = curvature(cloud, manifold.intrinsic_dim, seed)
    except _NoManifoldError:
        return CurvatureError(1.0, 1.0 if manifold.intrinsic_dim == 2 else None)
    centers = true_points[measured.rows]

    def compute_error(estimate: Array, truth: torch.Tensor, floor: float) -> float:
        exact = truth.numpy()
        median = float(np.median(np.abs(estimate - exact) / np.abs(exact).clip(min=floor)))
        return median + measured.blur * max(1 - median, 0)

    extrinsic = manifold.curvature(centers)
    floor = 1 / manifold.diameter
    gaussian = None
    if measured.gaussian is not None:
        # On a flat torus it is a difference of squared principal curvatures, which set its scale.
        scale = max(floor, float(extrinsic.median())) ** 2
        gaussian = compute_error(measured.gaussian, manifold.gaussian_curvature(centers), scale)
    return CurvatureError(compute_error(measured.extrinsic, extrinsic, floor), gaussian)


def _fit_quadratics(patch: Array, dim: int) -> _QuadraticFit:
    """Fit each patch's normal coordinates as a quadratic in its centered tangent coordinates."""
    tangent, heights = patch[..., :dim] - patch[:, :1, :dim], patch[..., dim:]
    i, j = np.triu_indices(dim)
    products = tangent[..., i] * tangent[..., j] * np.where(i == j, 0.5, 1)
    linear = np.concatenate([np.ones_like(tangent[..., :1]), tangent], axis=-1)
    chord_factor = np.ones_like(tangent[..., :1])
    for _ in range(3):
        design = np.concatenate([linear, products * chord_factor], axis=-1)
        inverse = np.linalg.pinv(design.mT @ design, hermitian=True)
        weights = inverse @ (design.mT @ heights)
        # A circle's height is quadratic in the chord length, not in the tangent coordinate.
        # Rescaling one to the other removes the bias of wide patches.
        quadratic = design[..., dim + 1 :] @ weights[:, dim + 1 :]
        slope = _compute_squared_norms(quadratic) / (_compute_squared_norms(tangent) + 1e-12)
        chord_factor = 1 + slope.clip(max=1)

    variance = ((heights - design @ weights) ** 2).sum(1) / (design.shape[1] - design.shape[2])
    uncertainty = np.diagonal(inverse, axis1=1, axis2=2)[:, dim + 1 :] @ np.where(i == j, 1, 2)
    jacobian = np.concatenate(
        [np.tile(np.eye(dim), (len(patch), 1, 1)), weights[:, 1 : dim + 1]], -1
    )
    hessian = np.zeros((len(patch), dim, dim, patch.shape[-1]))
    hessian[:, i, j, dim:] = hessian[:, j, i, dim:] = weights[:, dim + 1 :]
    return _QuadraticFit(
        form=calculus.compute_second_fundamental_form(
            torch.from_numpy(jacobian), torch.from_numpy(hessian)
        ),
        noise_bias=variance.sum(1) * uncertainty / dim,
        residual=float(np.median(variance.max(1))),
        thickness=float(np.median(variance.max(1) / (tangent.var(1).min(1) + 1e-12))),
    )


def _compute_squared_norms(vectors: Array) -> Array:
    return np.einsum("...i,...i", vectors, vectors)[..., None]
