"""Two tests of whether a feature decomposes into simpler ones (Engels et al., arXiv 2405.14860).

Both use one principal plane of the cloud. An irreducible feature has a high separability index and
a low ε-mixture index.
"""

from typing import Any

import numpy as np
from scipy.special import entr

from manifold_sae.core.errors import UserError
from manifold_sae.geometry.cloud import (
    Array,
    DoesNotApply,
    compute_principal_scores,
    compute_rms_radius,
    create_rng,
    subsample_rows,
    to_point_cloud,
)

_BIN_COUNT = 40
_HISTOGRAM_LIMIT = 3.0


def separability(cloud: Any, plane: tuple[int, int] = (0, 1), seed: int = 0) -> float:
    """Compute the minimum mutual information between a plane's two axes, over rotations.

    A histogram estimate is biased upward in a finite sample, so the estimate for permuted pairs is
    subtracted.

    Args:
        cloud: The points, [n, r], with n ≥ 100.
        plane: The indices of two principal axes, from 0.
        seed: The seed for subsampling and permutation.

    Returns:
        The mutual information, in bits.
    """
    projections = _project_plane(cloud, plane, seed)
    scaled = (projections + _HISTOGRAM_LIMIT) * (_BIN_COUNT / (2 * _HISTOGRAM_LIMIT))
    bins = scaled.clip(0, _BIN_COUNT - 1).astype(int)
    permutation = create_rng(seed, "shuffle").permutation(bins.shape[1])

    def compute_entropy(a: np.ndarray, b: np.ndarray) -> float:
        # `scipy.stats.entropy` takes ten times as long, in checking its arguments.
        return float(entr(np.bincount(a * _BIN_COUNT + b) / len(a)).sum() / np.log(2))

    # Both pairings share their marginals, so their information differs by their joint entropies.
    pairs = zip(*np.split(bins, 2), strict=True)
    information = min(compute_entropy(a, b[permutation]) - compute_entropy(a, b) for a, b in pairs)
    return max(0.0, information)


def mixture_index(
    cloud: Any, epsilon: float = 0.1, plane: tuple[int, int] = (0, 1), seed: int = 0
) -> float:
    """Compute the maximum fraction of points f with |v·f + c| < ε·RMS(v·f + c), over v and c.

    Args:
        cloud: The points, [n, r], with n ≥ 100.
        epsilon: The relative half-width ε, in (0, 1).
        plane: The indices of two principal axes, from 0.
        seed: The seed for subsampling.

    Returns:
        The fraction, from 0 to 1.
    """
    if not 0 < epsilon < 1:
        raise UserError(f"epsilon={epsilon} must be in (0, 1)")
    max_count = 0
    projections = np.sort(_project_plane(cloud, plane, seed), axis=1)
    all_centers = np.linspace(projections[:, 0], projections[:, -1], 256, axis=1)
    radii = epsilon * np.sqrt(projections.var(1, keepdims=True) + all_centers**2)
    for values, centers, radius in zip(projections, all_centers, radii, strict=True):
        counts = values.searchsorted(centers + radius) - values.searchsorted(centers - radius)
        max_count = max(max_count, int(counts.max()))
    return max_count / projections.shape[1]


def _project_plane(cloud: Any, plane: tuple[int, int], seed: int) -> Array:
    """Project the centered plane, scaled to RMS norm 1, onto each whole degree: [180, n]."""
    if len(set(plane)) != 2 or min(plane) < 0:
        raise UserError(f"plane={plane} must be two distinct, non-negative principal axis indices")
    scores = compute_principal_scores(
        subsample_rows(to_point_cloud(cloud, min_rows=100), 5000, seed), max(plane) + 1
    )
    if scores.shape[1] <= max(plane):
        raise DoesNotApply(f"the cloud spans fewer than {max(plane) + 1} dimensions")
    plane_scores = scores[:, list(plane)]
    angles = np.radians(np.arange(180))
    return np.c_[np.cos(angles), np.sin(angles)] @ plane_scores.T / compute_rms_radius(plane_scores)
