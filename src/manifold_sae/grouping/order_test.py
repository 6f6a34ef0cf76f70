"""The order test: whether the means of a candidate's patches differ from a tree of scalars.

Squared distances in a tree of orthogonal features obey the four-point condition, which
`geometry.order` explains, and the triangle inequality, so no three points form an obtuse angle.
Rings and surfaces violate the first condition, and smooth curves the second. Both are measured on
the activations themselves, in whitened units.
"""

from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import pdist, squareform

from manifold_sae.geometry.cloud import Array, Indices, create_rng

RESOLUTION = 3.0

_QUADRUPLE_COUNT, _SURROGATE_COUNT = 3000, 64
_MIN_NOISE_FRACTION = 0.05  # limits the correction of an axis that holds no noise
_MERGE_RELATIVE_DISTANCE = 0.2  # of the root mean square norm
_MAGNITUDE_STD = 0.3  # of the same norm: the line that a child's varying magnitude traces
_SELECTION_FACTOR = 1.15  # linking selects the scalars that overlap most by chance
# Fitted patches straddle a few rays. These bound the effect in the null datasets used for tuning.
BLEND_GAP, BLEND_GAP_STD = 0.25, 0.03
_BLEND_OBTUSENESS, _BLEND_OBTUSENESS_STD = 0.008, 0.006


class OrderStatistic(NamedTuple):
    """The violations of a tree's two conditions."""

    gap: float
    """The root mean square four-point gap, relative to the variance."""
    null_gap: float
    obtuseness: float
    """The mean of max(0, −cos) over the angles between three patches."""
    z_score: float
    """The larger of the two statistics' z-scores under the null hypothesis."""


def compute_order_statistic(
    means: Array,
    counts: Indices,
    rate: float,
    d: float,
    is_fitted: bool,
    seed: int,
    resolution: float = RESOLUTION,
) -> OrderStatistic:
    """Compare patch means with surrogate trees that have the same patch sizes and edge lengths.

    Args:
        means: The mean of each patch's rows, centered and whitened, [patches, dimensions].
        counts: The number of rows in each patch, [patches].
        rate: The fraction of all rows that the patches represent.
        d: The dimension in which the null hypothesis draws the scalars' directions.
        is_fitted: Whether the patches were fitted to the rows, and not given as tokens are.
        seed: The random seed.
        resolution: Patches closer than this many standard deviations of the noise are merged.

    Returns:
        The statistics, which are zero for fewer than four distinct patches.
    """
    points = _shrink_leading_axis(_scale_to_noise(means, counts, rate), counts)
    points, weights = _merge_patches(points, counts, d, resolution)
    points = points - weights @ points
    squared_norms, rng = np.square(points).sum(1), create_rng(seed, "quadruples")
    quadruples = rng.choice(len(points), (4, _QUADRUPLE_COUNT), p=weights)
    quadruples = quadruples[:, np.diff(np.sort(quadruples, 0), axis=0).all(0)]
    if not quadruples.size:
        return OrderStatistic(0.0, BLEND_GAP, 0.0, -BLEND_GAP / BLEND_GAP_STD)

    lengths = np.sqrt(squared_norms / (1 - weights))
    cosines = rng.standard_normal((_SURROGATE_COUNT, len(points), len(points)))
    surrogates = (cosines + cosines.mT) / np.sqrt(2 * d) * np.outer(lengths, lengths)
    grams = np.concatenate([(points @ points.T)[None], surrogates]) / (weights @ squared_norms)
    value, *null_gaps = _compute_gaps(grams, quadruples).tolist()
    null, null_std = _SELECTION_FACTOR * float(np.mean(null_gaps)), float(np.std(null_gaps))
    if is_fitted:
        null, null_std = max(null, BLEND_GAP), float(np.hypot(null_std, BLEND_GAP_STD))
    obtuseness = _compute_obtuseness(points, weights)
    z_scores = (value - null) / null_std, compute_obtuseness_z_score(obtuseness)
    return OrderStatistic(value, null, obtuseness, max(z_scores))


def compute_obtuseness_z_score(obtuseness: float) -> float:
    return (obtuseness - _BLEND_OBTUSENESS) / _BLEND_OBTUSENESS_STD


def _scale_to_noise(means: Array, counts: Indices, rate: float) -> Array:
    """Undo the whitening of the candidate's own variance, which would flatten any spectrum."""
    weighted = means.astype(np.float64) * np.sqrt(counts / counts.sum())[:, None]
    _, singular_values, axes = np.linalg.svd(weighted, full_matrices=False)
    return means @ axes.T / np.sqrt((1 - rate * singular_values**2).clip(min=_MIN_NOISE_FRACTION))


def _shrink_leading_axis(points: Array, counts: Indices) -> Array:
    """Remove from the leading principal axis the excess variance that magnitudes could explain."""
    weights = counts / counts.sum()
    centered = points - weights @ points
    _, stds, axes = np.linalg.svd(centered * np.sqrt(weights)[:, None], full_matrices=False)
    if len(stds) < 2 or not stds[0]:
        return points
    allowance = _MAGNITUDE_STD**2 * (weights @ np.square(points).sum(1))
    factor = np.sqrt(max(stds[0] ** 2 - allowance, stds[1] ** 2)) / stds[0]
    return points - (1 - factor) * np.outer(centered @ axes[0], axes[0])


def _merge_patches(
    points: Array, counts: Indices, d: float, resolution: float
) -> tuple[Array, Array]:
    """Merge the nearest patches until all are distinct. Return their means and row fractions."""
    sizes = counts.astype(np.float64)
    mean_square = np.average(np.square(points).sum(1), weights=sizes)
    limit = max(resolution**2, _MERGE_RELATIVE_DISTANCE**2 * mean_square)
    while len(points) > 1:
        sampling_errors = 0.7 * d * np.add.outer(1 / sizes, 1 / sizes)
        distances = squareform(pdist(points, "sqeuclidean")) - sampling_errors
        np.fill_diagonal(distances, np.inf)
        if distances.min() > limit:
            break
        pair = [*divmod(int(distances.argmin()), len(points))]
        others, size = [i for i in range(len(points)) if i not in pair], sizes[pair].sum()
        points = np.vstack([points[others], sizes[pair] @ points[pair] / size])
        sizes = np.append(sizes[others], size)
    return points, sizes / sizes.sum()


def _compute_obtuseness(points: Array, weights: Array) -> float:
    edges = points - points[:, None]
    edges /= np.linalg.norm(edges, axis=2, keepdims=True).clip(min=1e-30)
    return float((-edges @ edges.mT).clip(min=0) @ weights @ weights @ weights)


def _compute_gaps(grams: Array, quadruples: Indices) -> Array:
    """Compute the root mean square gap of each Gram matrix. Omitted quadruples count as zero."""
    a, b, c, d = quadruples
    pairings = (a, b, c, d), (a, c, b, d), (a, d, b, c)
    entries = grams.transpose(1, 2, 0).copy()
    x, y, z = (entries[p, q] + entries[r, s] for p, q, r, s in pairings)
    low, high = np.minimum(x, y), np.maximum(x, y)
    gaps = z.clip(low, high) - np.minimum(low, z)  # the median less the minimum
    return 2 * np.sqrt(np.square(gaps).sum(0) / _QUADRUPLE_COUNT)
