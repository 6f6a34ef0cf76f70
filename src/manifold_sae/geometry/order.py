"""The four-point test, which distinguishes a manifold from a tree of scalar features.

For sums of orthogonal features along the branches of a tree, squared distances are additive along
paths. For any four points, the two largest of ab + cd, ac + bd and ad + bc are then equal (the
four-point condition). Points on a circle, an arc or a surface violate the condition, whether they
are continuous or, like weekdays, discrete.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from manifold_sae.geometry.cloud import Array, compute_typical_size, create_rng, to_point_cloud
from manifold_sae.ops.dispatch import compile_inline

_MAX_ROWS = 3000
_QUADRUPLE_COUNT = 4000
_SIBLING_COUNT = 12
_MAGNITUDE_STD = 0.12
_MIN_RELATIVE_NORM = 0.5
_MIN_NULL_RATIO = 1.5
_MIN_GAP = 0.18


class Order(NamedTuple):
    """The result of the four-point test."""

    value: float
    """The root mean square gap in the four-point condition, for rows of norm 1."""
    null: float
    """That gap for a parent's exclusive children in random directions, with equal variance."""

    @property
    def passed(self) -> bool:
        return self.value > max(_MIN_NULL_RATIO * self.null, _MIN_GAP)


def order(cloud: Any, d: float, seed: int = 0) -> Order:
    """Run the four-point test on one feature's values.

    Args:
        cloud: The values on the rows where the feature fires, [n, r], with n ≥ 4.
        d: The dimension in which the null model draws its random directions.
        seed: The random seed.

    Returns:
        The gap and its null value.
    """
    points = to_point_cloud(cloud, min_rows=4)
    points = points[:: -(-len(points) // _MAX_ROWS)]
    norms = np.sqrt(np.einsum("ij,ij->i", points, points))
    if not norms.any():
        return Order(0.0, 0.0)
    size = compute_typical_size(norms)
    if (line := _project_to_signed_line(points)) is not None:
        # A line has only two directions, so the test uses the signed magnitudes.
        return Order(_compute_gap(line / size, seed), _compute_antipodal_null(seed))
    is_strong = norms > _MIN_RELATIVE_NORM * size
    directions = points.compress(is_strong, axis=0) / norms[is_strong, None]
    mean = np.ones(len(directions)) @ directions / len(directions)
    parent_fraction = min(round(float(mean @ mean), 2), 1.0)
    null = _compute_sibling_null(parent_fraction, round(d), seed)
    return Order(_compute_gap(directions, seed), null)


def _project_to_signed_line(points: Array) -> Array | None:
    gram = points.T @ points
    min_energy = 0.95 * gram.trace()
    if np.linalg.norm(gram) < min_energy:  # the Frobenius norm bounds the largest eigenvalue
        return None
    energies, axes = np.linalg.eigh(gram)
    line = points @ axes[:, -1:]
    min_side_energy = min(np.square(line[line > 0]).sum(), np.square(line[line < 0]).sum())
    return line if energies[-1] > min_energy and min_side_energy > 0.1 * energies[-1] else None


@lru_cache(maxsize=64)
def _compute_antipodal_null(seed: int) -> float:
    """Compute the gap of two scalar features with opposite directions."""
    rng = create_rng(seed, "opposites")
    signs = rng.choice([-1, 1], (_MAX_ROWS, 1))
    return _compute_gap(signs * rng.normal(1, _MAGNITUDE_STD, (_MAX_ROWS, 1)), seed)


@lru_cache(maxsize=1024)
def _compute_sibling_null(parent_fraction: float, d: int, seed: int) -> float:
    """Compute the gap of a parent, with `parent_fraction` of the energy, plus one child."""
    rng = create_rng(seed, "siblings")
    features = rng.standard_normal((max(d, _SIBLING_COUNT + 1), _SIBLING_COUNT + 1))
    features = np.linalg.qr(features).R.T  # the same angles, in fewer dimensions
    features /= np.linalg.norm(features, axis=1, keepdims=True)
    children = features[1 + rng.integers(_SIBLING_COUNT, size=_MAX_ROWS)]
    children *= rng.normal(1, _MAGNITUDE_STD, (_MAX_ROWS, 1))
    rows = np.sqrt(parent_fraction) * features[0] + np.sqrt(1 - parent_fraction) * children
    return _compute_gap(rows / np.linalg.norm(rows, axis=1, keepdims=True), seed)


def _compute_gap(points: Array, seed: int) -> float:
    return _compute_rms_gap(np.ascontiguousarray(points, np.float32), _sample_quadruples(seed))


@compile_inline
def _compute_rms_gap(points: Array, quadruples: Array) -> float:
    """Compute the gap over `quadruples`, [4, count], which are row indices divided by n."""
    total, n = 0.0, len(points)
    for k in range(quadruples.shape[1]):
        a, b = np.uint32(quadruples[0, k] * n), np.uint32(quadruples[1, k] * n)
        c, d = np.uint32(quadruples[2, k] * n), np.uint32(quadruples[3, k] * n)
        # Each sum of squared distances is a constant minus twice a sum of inner products.
        ab_cd = ac_bd = ad_bc = np.float32(0)
        for i in range(points.shape[1]):
            ab_cd += points[a, i] * points[b, i] + points[c, i] * points[d, i]
            ac_bd += points[a, i] * points[c, i] + points[b, i] * points[d, i]
            ad_bc += points[a, i] * points[d, i] + points[b, i] * points[c, i]
        low, high = min(ab_cd, ac_bd), max(ab_cd, ac_bd)
        total += float(2 * (min(high, ad_bc) - low)) ** 2  # the gap between the two lowest sums
    return np.sqrt(total / quadruples.shape[1])


@lru_cache(maxsize=64)
def _sample_quadruples(seed: int) -> Array:
    return create_rng(seed, "quadruples").random((4, _QUADRUPLE_COUNT))
