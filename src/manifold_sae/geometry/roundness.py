"""Circularity and sphericity, on held-out points and against the Gaussian null."""

from typing import Any, NamedTuple

import numpy as np

from manifold_sae.geometry.cloud import (
    Array,
    center_cloud,
    compute_principal_axes,
    gaussian_null,
    split_train_test,
    to_point_cloud,
)
from manifold_sae.manifolds import Circle, Manifold, Sphere

# The angular radius of the widest empty cap. A hexagon has full coverage, and a triangle has none,
# since a circle passes through any three points.
_FULL_COVERAGE_ANGLE, _ZERO_COVERAGE_ANGLE = np.pi / 6, np.pi / 3


class Roundness(NamedTuple):
    """The fit of a circle or sphere to a point cloud."""

    score: float
    """The value coverage · (1 − error / null_error), clipped at 0."""
    error: float
    """The held-out points' RMS distance from the fitted circle or sphere, over its radius."""
    null_error: float
    coverage: float


def circularity(cloud: Any, seed: int = 0) -> Roundness:
    """Score how well the cloud's leading principal plane matches a complete circle.

    Args:
        cloud: The points, [n, r], with n ≥ 24.
        seed: The seed for the split and the null.

    Returns:
        The score, from 0 to 1, with its components.
    """
    return _compute_roundness(to_point_cloud(cloud, min_rows=24), Circle(), seed)


def sphericity(cloud: Any, seed: int = 0) -> Roundness:
    """Score how well the cloud's three leading principal axes match a complete sphere.

    Args:
        cloud: The points, [n, r], with n ≥ 48.
        seed: The seed for the split and the null.

    Returns:
        The score, from 0 to 1, with its components.
    """
    return _compute_roundness(to_point_cloud(cloud, min_rows=48), Sphere(), seed)


def _compute_roundness(cloud: Array, shape: Manifold, seed: int) -> Roundness:
    rows = center_cloud(np.concatenate(split_train_test(cloud, 5000, seed)))
    test_rows = _normalize_by_sphere_fit(rows, shape.span, seed)
    null = _normalize_by_sphere_fit(gaussian_null(rows, seed), shape.span, seed)
    error, null_error = (
        float(np.sqrt(np.mean((np.linalg.norm(part, axis=1) - 1) ** 2)))
        for part in (test_rows, null)
    )
    directions = test_rows / np.linalg.norm(test_rows, axis=1, keepdims=True).clip(min=1e-12)
    grid_directions = shape.embed(shape.grid(360)).numpy()
    cosine = min((directions @ grid_directions.T).max(0).min(), 1)
    gap_angle = 2 * np.arctan2(np.sqrt(1 - cosine), np.sqrt(max(1 + cosine, 0)))
    coverage = float(np.interp(gap_angle, [_FULL_COVERAGE_ANGLE, _ZERO_COVERAGE_ANGLE], [1, 0]))
    return Roundness(coverage * max(0.0, 1 - error / null_error), error, null_error, coverage)


def _normalize_by_sphere_fit(cloud: Array, dim: int, seed: int) -> Array:
    """Fit a sphere to half of the rows, and return the rest in units of that sphere."""
    train_rows, test_rows = split_train_test(cloud / np.abs(cloud).max(), len(cloud), seed)
    axes = compute_principal_axes(center_cloud(train_rows))[1][:dim]
    axes = np.pad(axes, ((0, dim - len(axes)), (0, 0)))
    x = train_rows @ axes.T
    # ‖x‖² = 2c·x + (R² − ‖c‖²) is linear in the center c.
    center = np.linalg.lstsq(np.c_[2 * x, np.ones(len(x))], (x**2).sum(1))[0][:-1]
    return (test_rows @ axes.T - center) / np.linalg.norm(x - center, axis=1).mean()
