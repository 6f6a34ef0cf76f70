"""Detection of discrete clusters of directions, and tests of their number and order."""

import numpy as np
from scipy.spatial.distance import cdist, pdist

from manifold_sae.geometry.cloud import Array, compute_rms_radius, normalize_rows

_MAX_CLUSTERS = 80
_MIN_HEIGHT_RATIO = 2.0
_MIN_HEIGHT = 0.02
_MIN_RELATIVE_CLUSTER_SIZE = 0.1
_RAY_RADIUS = 0.1
_MAX_THREE_RAY_FRACTION = 0.47
_MIN_FIFTH_RAY_FRACTION = 0.1


def find_direction_clusters(cloud: Array) -> Array | None:
    """Return the mean direction of each tight cluster, [k, r], or None for a continuous cloud.

    Time and memory are quadratic in the rows of `cloud`, [n, r], so n should be a few hundred.
    """
    from scipy.cluster.hierarchy import fcluster, linkage

    directions = normalize_rows(cloud)
    tree = linkage(directions, "average")
    heights = tree[::-1, 2][: min(_MAX_CLUSTERS, len(cloud) // 5)].clip(min=_MIN_HEIGHT)
    ratios = heights[:-1] / heights[1:]
    if ratios.max() < _MIN_HEIGHT_RATIO:
        return None
    labels = fcluster(tree, heights[ratios.argmax() + 1] * 1.001, "distance")
    cluster_ids, sizes = np.unique(labels, return_counts=True)
    large_ids = cluster_ids[sizes > _MIN_RELATIVE_CLUSTER_SIZE * len(cloud) / len(cluster_ids)]
    return np.stack([directions[labels == cluster_id].mean(0) for cluster_id in large_ids])


def has_few_rays(cloud: Array) -> bool:
    """Return whether about half of the rows, [n, r], are on three rays, with no heavy fifth ray.

    A few latents that mostly fire alone give such a cloud. Their joint firings connect the rays, so
    `find_direction_clusters` finds no gap. Time and memory are quadratic in n.
    """
    directions = normalize_rows(cloud)
    is_neighbor = cdist(directions, directions) <= _RAY_RADIUS * compute_rms_radius(directions)
    fractions = []
    for _ in range(5):
        members = is_neighbor[is_neighbor.sum(1).argmax()].copy()
        fractions.append(members.mean())
        is_neighbor[:, members] = False
    return bool(
        sum(fractions[:3]) > _MAX_THREE_RAY_FRACTION and fractions[4] < _MIN_FIFTH_RAY_FRACTION
    )


def are_ordered(centers: Array) -> bool:
    """Return whether `centers`, [k, r], differ from orthogonal offsets from a common point.

    Such offsets, like a parent's exclusive children, have squared distances a_i + a_j for any
    lengths. The test is a large residual from that model, which fits any three points exactly.
    """
    if len(centers) < 4:
        return False
    squared = pdist(centers, "sqeuclidean")
    i, j = np.triu_indices(len(centers), 1)
    incidence = np.eye(len(centers))[i] + np.eye(len(centers))[j]
    residual = squared - incidence @ np.linalg.lstsq(incidence, squared)[0]
    tolerance = 0.15 + 0.3 / len(centers)  # random points deviate more when there are few
    return bool(np.sqrt(np.mean(residual**2)) > tolerance * squared.mean())
