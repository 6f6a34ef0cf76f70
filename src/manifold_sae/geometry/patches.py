"""Neighborhoods of a cloud at several sizes, each in its own principal axes."""

from collections.abc import Iterator

import numpy as np
from scipy.spatial.distance import cdist

from manifold_sae.geometry.cloud import Array

_PATCH_FRACTIONS = (0.01, 0.02, 0.04, 0.08, 0.16, 0.3)


def iterate_local_patches(cloud: Array, center_count: int, min_rows: int) -> Iterator[Array]:
    """Yield the k nearest neighbors of the first rows, [center_count, k, r], for increasing k.

    Neighbors are sorted by distance. Noise dominates a small patch and curvature biases a large
    one, so callers compare the sizes.
    """
    sizes = np.round(np.multiply(_PATCH_FRACTIONS, len(cloud))).astype(int)
    order = cdist(cloud[:center_count], cloud, "sqeuclidean").argsort(axis=1)
    for size in np.unique(sizes.clip(min_rows, len(cloud))):
        patch = cloud[order[:, :size]]
        patch -= patch.mean(1, keepdims=True)
        yield patch @ np.linalg.eigh(patch.mT @ patch).eigenvectors[..., ::-1]
