"""Alignment of a point cloud with the nodes of a shape, by iterative closest points."""

from functools import cache
from itertools import islice, product

import numpy as np

from manifold_sae.geometry.cloud import (
    Array,
    Indices,
    compute_polar_factor,
    compute_principal_axes,
    compute_principal_scores,
)

_MAX_ALIGNED_POINTS = 128
_ITERATION_COUNT = 5


def fit_rotations(
    points: Array,
    nodes: Array,
    rotations: Array,
    iteration_count: int,
    coverage_weight: float = 0.0,
) -> tuple[Array, Array]:
    """Run iterative closest points from several initial rotations at once.

    Args:
        points: The point cloud, [n, r].
        nodes: The nodes of the shape, [m, k], with k ≤ r.
        rotations: Initial maps from `points` to `nodes`, [starts, r, k], with orthonormal columns.
        iteration_count: The number of iterations, at least 1.
        coverage_weight: The weight of the mean squared distance from a node to its nearest point,
            relative to that from a point to its nearest node.

    Returns:
        The fitted rotations, [starts, r, k], and the node that the last iteration matched to each
        point, [starts, n, k].
    """
    for _ in range(iteration_count):
        matched_nodes = nodes[_find_nearest(points @ rotations, nodes)]
        covariance = points.T @ matched_nodes
        if coverage_weight:
            matched_points = points[_find_nearest(nodes @ rotations.mT, points)]
            covariance += coverage_weight * len(points) / len(nodes) * matched_points.mT @ nodes
        rotations = compute_polar_factor(covariance)
    return rotations, matched_nodes


def match_nodes(cloud: Array, nodes: Array) -> Indices:
    """Align a cloud with a shape, and assign each row to its nearest node.

    Principal axes determine the rotation only up to signs, and not at all where variances tie, so
    the fit runs from several initial rotations.

    Args:
        cloud: The point cloud, [n, r].
        nodes: The embedded nodes of the shape, [m, k].

    Returns:
        Node indices, [n].
    """
    nodes = nodes - nodes.mean(0)
    nodes = (nodes @ compute_principal_axes(nodes)[1].T).astype(np.float32)
    scores = compute_principal_scores(cloud, nodes.shape[1])
    scores = (scores * nodes.std(0) / scores.std(0)).astype(np.float32)
    points, rotations = scores[:_MAX_ALIGNED_POINTS], _build_initial_rotations(nodes.shape[1])
    rotations, matched_nodes = fit_rotations(points, nodes, rotations, _ITERATION_COUNT)
    errors = ((points @ rotations - matched_nodes) ** 2).sum((1, 2))
    return _find_nearest(scores @ rotations[errors.argmin()], nodes)


def _find_nearest(queries: Array, candidates: Array) -> Indices:
    """Return the index, [...], of the row of `candidates` nearest to each query, [..., k]."""
    affinity = queries.reshape(-1, candidates.shape[1]) @ candidates.T
    affinity -= (candidates**2).sum(1) / 2
    return affinity.argmax(1).reshape(queries.shape[:-1])


@cache
def _build_initial_rotations(dim: int) -> Array:
    from scipy.stats import ortho_group

    reflections = [np.diag(signs) for signs in islice(product((1, -1), repeat=dim), 8)]
    rotations = ortho_group.rvs(dim, 4 * dim, random_state=0) if dim > 1 else []
    return np.stack([*reflections, *rotations]).astype(np.float32)
