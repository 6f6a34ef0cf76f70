"""Validation, subsampling, principal axes and the Gaussian null of point clouds."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from manifold_sae.core.errors import UserError
from manifold_sae.core.seeds import derive_seed

Array = NDArray[np.floating[Any]]
Indices = NDArray[np.intp]


class DoesNotApply(UserError):
    """The error for a measure that is undefined for a cloud. Reports display its message."""


def to_point_cloud(data: Any, min_rows: int = 0) -> Array:
    """Validate an array or tensor, [n, r], and convert it to a float64 array.

    Raises:
        UserError: If it is not a finite, real matrix; `DoesNotApply` if n < `min_rows`.
    """
    if isinstance(data, torch.Tensor):
        data = data.detach().cpu()
        data = data.double() if data.is_floating_point() else data
    array = np.asarray(data)
    if array.dtype.kind not in "fiub":
        raise UserError(f"cloud must hold real numbers, got dtype={array.dtype}")
    if array.ndim != 2 or array.shape[1] == 0:
        raise UserError(f"cloud must have shape [points, dimensions], got shape={array.shape}")
    if not np.isfinite(array).all():
        raise UserError(f"cloud of shape={array.shape} contains NaN or infinite values")
    if len(array) < min_rows:
        raise DoesNotApply(f"needs at least {min_rows} points; there are {len(array)}")
    return array.astype(np.float64, copy=False)


def create_rng(seed: int, label: str) -> np.random.Generator:
    """Create a NumPy generator for the random stream `label` of `seed`."""
    return np.random.default_rng(derive_seed(seed, "geometry", label))


def derive_sklearn_seed(seed: int, label: str) -> int:
    """Derive a 31-bit `random_state` for scikit-learn from `seed` and `label`."""
    return int(create_rng(seed, label).integers(2**31))


@contextmanager
def suppress_convergence_warnings() -> Iterator[None]:
    """Suppress scikit-learn's warnings for fits that stop early or find too few clusters."""
    from sklearn.exceptions import ConvergenceWarning

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        yield


def sample_row_indices(n: int, limit: int, seed: int) -> Indices:
    """Sample row indices without replacement.

    Args:
        n: The number of rows.
        limit: The maximum number of indices.
        seed: The random seed.

    Returns:
        Indices in random order, [min(n, limit)].
    """
    return create_rng(seed, "rows").choice(n, min(n, limit), replace=False)


def subsample_rows(cloud: Array, limit: int, seed: int) -> Array:
    """Sample at most `limit` rows of `cloud`, [n, r], without replacement."""
    return cloud[sample_row_indices(len(cloud), limit, seed)]


def split_train_test(cloud: Array, limit: int, seed: int) -> tuple[Array, Array]:
    """Sample disjoint training and test rows of `cloud`, at most `limit` of each."""
    rows = subsample_rows(cloud, 2 * limit, seed)
    return rows[::2], rows[1::2]


def compute_rms_radius(cloud: Array) -> float:
    """Compute the root mean square distance of the points from their mean.

    Args:
        cloud: The points, [n, r].

    Returns:
        The radius, or 0 if the points differ only by rounding error.
    """
    radius = float(np.sqrt(cloud.var(0).sum()))
    return radius if radius > 1e-6 * np.abs(cloud).max() else 0.0


def center_cloud(cloud: Array) -> Array:
    """Subtract the mean of `cloud`, [n, r]. Raise `DoesNotApply` if all points coincide."""
    if not compute_rms_radius(cloud):
        raise DoesNotApply("all the points coincide")
    return cloud - cloud.mean(0)


def compute_principal_axes(cloud: Array) -> tuple[Array, Array]:
    """Compute the uncentered principal axes, without those of zero energy.

    Each axis points in the direction of the cloud's skew, so the axes rotate with the cloud.

    Args:
        cloud: The points, [n, r].

    Returns:
        The mean square along each axis in descending order, [k], and the axes, [k, r].
    """
    eigenvalues: np.ndarray
    axes: np.ndarray
    if len(cloud) < cloud.shape[1]:
        _, singular_values, axes = np.linalg.svd(cloud, full_matrices=False)
        eigenvalues = singular_values**2
    else:
        eigenvalues, columns = np.linalg.eigh(cloud.T @ cloud)
        eigenvalues, axes = eigenvalues[::-1], columns.T[::-1]
    mask = eigenvalues > 1e-10 * eigenvalues.max(initial=0)
    eigenvalues, axes = eigenvalues[mask], axes[mask]
    scores = cloud @ axes.T
    signs = np.where((scores * np.abs(scores)).sum(0) < 0, -1, 1)
    return eigenvalues / max(len(cloud), 1), axes * signs[:, None]


def compute_principal_scores(cloud: Array, limit: int) -> Array:
    """Project the centered cloud onto its leading principal axes.

    Args:
        cloud: The points, [n, r].
        limit: The maximum number of axes.

    Returns:
        The scores, [n, k], with k ≤ `limit`.
    """
    centered = center_cloud(cloud)
    return centered @ compute_principal_axes(centered)[1][:limit].T


def compute_polar_factor(matrices: Array) -> Array:
    """Compute the nearest matrix with orthonormal rows or columns to each of `matrices`."""
    left, _, right = np.linalg.svd(matrices, full_matrices=False)
    return left @ right


def is_cone(cloud: Array) -> bool:
    """Return whether the cloud lies on one side of the origin, along the direction of its mean."""
    mean = cloud.mean(0)
    return bool(np.mean(cloud @ mean > 0.2 * (mean @ mean)) > 0.9)


def gaussian_null(cloud: Any, seed: int = 0) -> Array:
    """Sample Gaussian points with exactly the cloud's mean and covariance.

    Permuting rows does not change a shape, so this is the null model for every measure of shape.

    Args:
        cloud: The points, [n, r].
        seed: The random seed.

    Returns:
        The Gaussian points, [n, r].
    """
    points = to_point_cloud(cloud, min_rows=1)
    mean = points.mean(0)
    variances, axes = compute_principal_axes(points - mean)
    samples = create_rng(seed, "null").standard_normal((len(points), len(variances)))
    whitened = compute_polar_factor(samples - samples.mean(0))
    return mean + (whitened * np.sqrt(len(points) * variances)) @ axes


def typical_rows(cloud: Any) -> Array:
    """Select the rows whose norms are in the interquartile range.

    They form a thin shell when magnitudes are unknown. Normalizing the rows instead would map any
    noise to a sphere.

    Args:
        cloud: The points, [n, r].

    Returns:
        The selected rows, about [n / 2, r].
    """
    points = to_point_cloud(cloud, min_rows=1)
    norms = np.linalg.norm(points, axis=1)
    low, high = np.quantile(norms, [0.25, 0.75], method="nearest")
    return points[(norms >= low * (1 - 1e-6)) & (norms <= high * (1 + 1e-6))]


def normalize_rows(rows: Array) -> Array:
    """Scale each of `rows` to norm 1, in float32. A zero row stays zero."""
    norms = np.linalg.norm(rows, axis=1, keepdims=True)
    return (rows / norms.clip(min=1e-30)).astype(np.float32)


def compute_typical_size(sizes: Array) -> float:
    """Compute the mean of `sizes` weighted by their squares, which downweights weak firings.

    Args:
        sizes: Non-negative magnitudes, [n].

    Returns:
        The weighted mean, or 0 if all are zero.
    """
    squares = np.square(sizes, dtype=np.float64)
    return float(squares @ sizes / max(squares.sum(), 1e-300))
