"""Estimates of a point cloud's linear and intrinsic dimension."""

from typing import Any

import numpy as np

from manifold_sae.core.errors import UserError
from manifold_sae.geometry.cloud import (
    compute_principal_axes,
    compute_principal_scores,
    compute_rms_radius,
    subsample_rows,
    to_point_cloud,
)
from manifold_sae.geometry.patches import iterate_local_patches

_MIN_SPECTRAL_GAP = 4.0


def rank(cloud: Any, share: float = 0.9) -> int:
    """Count the uncentered principal axes that are needed for a fraction of the squared norm.

    Args:
        cloud: The points, [n, r].
        share: That fraction, in (0, 1].

    Returns:
        The minimum number of axes.
    """
    if not 0 < share <= 1:
        raise UserError(f"share={share} must be in (0, 1]")
    energy = compute_principal_axes(to_point_cloud(cloud))[0]
    preceding_energy = np.cumsum(energy) - energy
    return int((preceding_energy < (share - 1e-9) * energy.sum()).sum())


def span(cloud: Any, floor: float = 0.005) -> int:
    """Count the uncentered principal axes that each exceed a fraction of the squared norm.

    Unlike `rank`, the count does not grow with weak noise in many dimensions.

    Args:
        cloud: The points, [n, r].
        floor: That fraction.

    Returns:
        The number of axes.
    """
    energy = compute_principal_axes(to_point_cloud(cloud))[0]
    return int((energy > floor * energy.sum()).sum())


def intrinsic_dimension(cloud: Any, seed: int = 0) -> int:
    """Estimate the intrinsic dimension from gaps in the local principal variances.

    Args:
        cloud: The points, [n, r], with n ≥ 30.
        seed: The seed for subsampling.

    Returns:
        The lowest number of axes before a gap, over all patch sizes. Without a gap, the dimension
        of the cloud's affine span, up to 16.
    """
    points = subsample_rows(to_point_cloud(cloud, min_rows=30), 3000, seed)
    if not compute_rms_radius(points):
        return 0
    scores = compute_principal_scores(points, 16)
    dimension = scores.shape[1]
    for patch in iterate_local_patches(scores, center_count=48, min_rows=30):
        spectrum = np.median(patch.var(1), axis=0)
        if spectrum[0] < 1e-10 * scores[:, 0].var():
            return 0
        gaps = np.flatnonzero(spectrum[:-1] > _MIN_SPECTRAL_GAP * spectrum[1:])
        dimension = int((gaps + 1).min(initial=dimension))
    return dimension
