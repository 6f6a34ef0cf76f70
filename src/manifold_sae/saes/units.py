"""The geometry of a parametric unit, whose outputs form a cone: r·φ(z), for any r ≥ 0."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from manifold_sae.geometry.alignment import fit_rotations
from manifold_sae.geometry.cloud import Array, compute_polar_factor
from manifold_sae.manifolds import Circle, Disk, Interval, Manifold, Simplex, Sphere, Torus
from manifold_sae.manifolds.numerics import build_lattice, cache_constant
from manifold_sae.ops.layers import require_first_order

_CURVE_NODE_COUNT, _SURFACE_NODE_COUNT = 128, 512
_DIFFERENCE_STEP = 1e-4
_MAX_FITTED_SHAPES = 4
_START_COUNT, _COARSE_POINT_COUNT, _ITERATION_COUNT = 32, 96, 8
_COVERAGE_QUANTILE = 0.02
# Discrete features such as weekdays leave gaps on their shape, so coverage has a lower weight.
_COVERAGE_WEIGHT = 0.5


def _compute_halving_weights(count: int) -> tuple[float, ...]:
    return tuple(2**power / (2**count - 1) for power in reversed(range(count)))


_CLOSED_SHAPES = (
    *(Circle(harmonics=_compute_halving_weights(count)) for count in range(1, 5)),
    Sphere(),
    Torus(),
)
_BOUNDED_SHAPES = (
    *(Interval(harmonics=_compute_halving_weights(count)) for count in (2, 3)),
    Disk(),
    Simplex(),
)
COMMON_SHAPES: tuple[Manifold, ...] = _CLOSED_SHAPES + tuple(
    shape.replace(offset=offset)
    for shape in _CLOSED_SHAPES + _BOUNDED_SHAPES
    for offset in (0.25, 0.5, 0.75)
)


def compute_freedom(shape: Manifold) -> float:
    """Compute the free parameters per code entry: a point and a magnitude, divided by the span."""
    return min(1.0, (shape.intrinsic_dim + 1) / shape.span)


def is_cone_full_span(shape: Manifold) -> bool:
    """Return whether the shape's cone contains every vector, as for a plain circle or sphere."""
    return shape.constant_norm and compute_freedom(shape) == 1


def project_to_cone(shape: Manifold, y: Tensor) -> Tensor:
    """Project each row of `y`, [n, span], to the nearest point of the shape's cone."""
    return _ConeProjection.apply(y, shape)


class _ConeProjection(torch.autograd.Function):
    """The projection P onto a cone, whose search for the nearest ray has no gradient.

    P is the gradient of ‖P‖² / 2, so its Jacobian is symmetric, and the backward pass is one
    directional derivative. A central difference in float64 computes it for any shape or boundary.
    """

    @staticmethod
    def forward(ctx: Any, y: Tensor, shape: Manifold) -> Tensor:
        ctx.save_for_backward(y)
        ctx.shape = shape
        return _project_to_rays(normalize(shape.embed(shape.nearest_ray(y))), y)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        require_first_order("the projection onto a unit's shape")
        # P is positively homogeneous, so its Jacobian depends only on the direction of y.
        y, steps = normalize(ctx.saved_tensors[0].double()), normalize(grad.double(), eps=1e-300)
        endpoints = torch.cat([y + _DIFFERENCE_STEP * steps, y - _DIFFERENCE_STEP * steps])
        after, before = project_to_cone(ctx.shape, endpoints).chunk(2)
        scale = grad.double().norm(dim=1, keepdim=True) / (2 * _DIFFERENCE_STEP)
        return ((after - before) * scale).to(grad), None


def project_to_mesh(shape: Manifold, y: Tensor) -> Tensor:
    """Approximate `project_to_cone` by table lookup, which is accurate enough for training."""
    rays = _build_rays(shape, y)
    return _project_to_rays(rays[(y @ rays.T).argmax(1)], y)


def _project_to_rays(rays: Tensor, y: Tensor) -> Tensor:
    return rays * (rays * y).sum(1, keepdim=True).relu()


@cache_constant
def _build_rays(shape: Manifold) -> Tensor:
    """Build the unit directions of a mesh on `shape`, [nodes, span]."""
    count = _CURVE_NODE_COUNT if shape.intrinsic_dim == 1 else _SURFACE_NODE_COUNT
    return normalize(shape.embed(shape.from_uniform(build_lattice(count, shape.draw_dim))))


class UnitFit(NamedTuple):
    """The fit of one shape's cone to a point cloud."""

    error: float
    """The two-sided mean squared distance between cloud and shape, over the shape's variance."""
    kind: int
    """The index of the shape among the candidates."""
    frame: Tensor
    """[span, r]: orthonormal rows that map the shape into the cloud's coordinates."""


def fit_unit(
    shapes: Sequence[Manifold], cloud: Tensor, generator: torch.Generator
) -> UnitFit | None:
    """Find the shape and frame whose rays best match the directions of a point cloud.

    Args:
        shapes: The candidate shapes.
        cloud: The point cloud, [n, r], on the CPU.
        generator: The source of the random initial frames.

    Returns:
        The fit with the lowest error, or None if every shape's span exceeds r.
    """
    directions = normalize(cloud)
    spectrum, _ = _compute_spectrum(directions)
    rays = {
        kind: _build_rays(shape, cloud)
        for kind, shape in enumerate(shapes)
        if shape.span <= cloud.shape[1]
    }

    def compute_spectral_distance(kind: int) -> float:
        shape_spectrum, _ = _compute_spectrum(rays[kind])
        padded = pad(shape_spectrum, (0, len(spectrum) - len(shape_spectrum)))
        return float((padded - spectrum).square().sum())

    kinds = sorted(rays, key=compute_spectral_distance)[:_MAX_FITTED_SHAPES]
    fits = [_fit_frame(kind, rays[kind], directions, generator) for kind in kinds]
    return min(fits, key=lambda fit: fit.error, default=None)


def _compute_spectrum(points: Tensor) -> tuple[Tensor, Tensor]:
    """Return the root mean square along each uncentered principal axis, and the axes as rows."""
    _, mean_squares, axes = torch.linalg.svd(points.T @ points / len(points))
    return mean_squares.sqrt(), axes


def _fit_frame(kind: int, rays: Tensor, directions: Tensor, generator: torch.Generator) -> UnitFit:
    # Each start randomly pairs axes of similar length, and aligns the two means.
    shape_spectrum, shape_axes = _compute_spectrum(rays)
    cloud_spectrum, cloud_axes = _compute_spectrum(directions)
    similarity = (-(((shape_spectrum[:, None] - cloud_spectrum) / 0.1) ** 2)).exp()
    pairings = torch.randn(_START_COUNT, *similarity.shape, generator=generator) * similarity
    means = 20 * torch.outer(rays.mean(0), directions.mean(0))
    starts = compute_polar_factor((shape_axes.T @ pairings @ cloud_axes + means).mT.numpy())
    subset = torch.randperm(len(rays), generator=generator)[:_COARSE_POINT_COUNT].numpy()
    nodes, points = rays.numpy(), directions.numpy()
    _, coarse = _refine_best(points[:_COARSE_POINT_COUNT], nodes[subset], starts, _ITERATION_COUNT)
    error, rotation = _refine_best(points, nodes, coarse[None], _ITERATION_COUNT // 2)
    return UnitFit(error / float(rays.var(0).sum()), kind, torch.from_numpy(rotation.T))


def _refine_best(
    points: Array, nodes: Array, starts: Array, iteration_count: int
) -> tuple[float, Array]:
    """Refine each initial rotation, and return the lowest error with its rotation."""
    rotations, _ = fit_rotations(points, nodes, starts, iteration_count, _COVERAGE_WEIGHT)
    cosines = nodes @ rotations.mT @ points.T
    # A few outliers would fill any gap, so coverage uses a node's k-th nearest point.
    k = max(1, int(_COVERAGE_QUANTILE * len(points)))
    coverage_errors = 2 - 2 * np.partition(cosines, -k)[..., -k].mean(1)
    errors = 2 - 2 * cosines.max(1).mean(1) + _COVERAGE_WEIGHT * coverage_errors
    return float(errors.min()), rotations[errors.argmin()]
