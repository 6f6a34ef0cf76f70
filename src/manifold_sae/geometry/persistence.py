"""Persistent homology of a cloud, and distances between diagrams."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy.spatial.distance import cdist, pdist, squareform

from manifold_sae.core.errors import UserError
from manifold_sae.geometry.cloud import (
    Array,
    DoesNotApply,
    Indices,
    compute_principal_axes,
    compute_rms_radius,
    derive_sklearn_seed,
    is_cone,
    subsample_rows,
    suppress_convergence_warnings,
    to_point_cloud,
)

_MAX_POINTS = 4000
_MAX_LANDMARKS = 400
# The minimum lifetimes of a component, a loop and a void, in units of the cloud's RMS radius.
_MIN_LIFETIMES = (1.0, 0.31, 0.19)

_SHELL_ROWS = 1500
_SHELL_LANDMARKS = 80
_MIN_SHELL_LIFETIME = 0.31
_MIN_RELATIVE_LOOP_LIFETIME = 0.6
_MIN_HOLE_WIDTH = 0.75
_MAX_HOLLOW_RATIO = 0.73


@dataclass(frozen=True, eq=False)
class Homology:
    """The persistence diagrams of a point cloud, up to degree 2."""

    diagrams: tuple[Array, Array, Array]
    """Rows of (birth, death) for H0, H1 and H2, in the cloud's units. One H0 bar is infinite."""
    radius: float
    """The cloud's root mean square distance from its mean."""
    lifetimes: tuple[float, float, float] = _MIN_LIFETIMES
    """The minimum lifetime of a significant bar of each degree, in units of `radius`."""

    def to_dict(self) -> dict[str, Any]:
        """Convert to JSON data, in which an infinite death is None."""
        diagrams = [np.where(np.isinf(bars), np.array(None), bars) for bars in self.diagrams]
        return vars(self) | {"diagrams": [bars.tolist() for bars in diagrams]}

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Self:
        h0, h1, h2 = (
            np.nan_to_num(np.array(bars, dtype=float).reshape(-1, 2), nan=np.inf)
            for bars in data["diagrams"]
        )
        return cls((h0, h1, h2), data["radius"], tuple(data["lifetimes"]))

    def get_persistent_bars(self, degree: int) -> Array:
        """Return the bars of `degree`, [count, 2], that last longer than sampling noise."""
        bars = self.diagrams[degree]
        return bars[_compute_lifetimes(bars) > self.lifetimes[degree] * self.radius]

    @property
    def betti(self) -> tuple[int, int, int]:
        """The Betti numbers. Components are counted at a scale where the loops and voids exist.

        Discrete points on a circle are therefore one component.
        """
        loops, voids = self.get_persistent_bars(1), self.get_persistent_bars(2)
        births, deaths = np.concatenate([loops, voids]).T
        if not len(births):
            return len(self.get_persistent_bars(0)), 0, 0
        scale = max(births.max(), (births.max() + deaths.min()) / 2)
        return int((self.diagrams[0][:, 1] > scale).sum()), len(loops), len(voids)


def homology(cloud: Any, landmarks: int = 100, seed: int = 0, starts: Any = None) -> Homology:
    """Compute Vietoris–Rips persistence up to H2, on k-means landmarks, which average out noise.

    Args:
        cloud: The points, [n, r]. At most 4,000 are used.
        landmarks: The number of k-means centers, from 4 to 400.
        seed: The seed for subsampling and k-means.
        starts: Initial centers, [landmarks, r]. Two clouds that start from corresponding rows get
            similar landmarks, so the randomness of k-means does not affect their comparison.

    Returns:
        The diagrams, in the cloud's units.
    """
    from ripser import ripser

    if not 4 <= landmarks <= _MAX_LANDMARKS:
        raise UserError(f"landmarks={landmarks} must be from 4 to {_MAX_LANDMARKS}")
    points = subsample_rows(to_point_cloud(cloud), _MAX_POINTS, seed)
    empty = np.empty((0, 2))
    if not len(points):
        return Homology((empty, empty, empty), 0.0)
    radius = compute_rms_radius(points)
    if not radius:
        return Homology((np.array([[0, np.inf]]), empty, empty), 0.0)
    mean = points.mean(0)
    axes = compute_principal_axes(points - mean)[1][:32].T / radius
    initial_centers = None if starts is None else (to_point_cloud(starts)[:landmarks] - mean) @ axes
    centers = _fit_landmarks((points - mean) @ axes, landmarks, seed, initial_centers)
    distances = squareform(pdist(centers))
    # Beyond the enclosing radius the complex is a cone, so the homology no longer changes.
    enclosing_radius = distances.max(1).min() * (1 + 1e-5)
    h0, h1, h2 = ripser(distances, maxdim=2, thresh=enclosing_radius, distance_matrix=True)["dgms"]
    return Homology((h0 * radius, h1 * radius, h2 * radius), radius)


def select_landmarks(cloud: Array, count: int, seed: int = 0) -> Indices:
    """Select the rows nearest to k-means centers, to use as `starts` in `homology`.

    Args:
        cloud: The points, [n, r].
        count: The maximum number of centers.
        seed: The seed for k-means.

    Returns:
        Sorted row indices, at most `count`.
    """
    if len(cloud) <= count:
        return np.arange(len(cloud))
    return np.unique(cdist(_fit_landmarks(cloud, count, seed, None), cloud).argmin(1))


def shell_homology(cloud: Any, seed: int = 0) -> Homology:
    """Compute the homology of a cloud whose magnitudes are unknown.

    A cone or a hollow cloud is projected onto a sphere about the origin, which removes the
    magnitudes. Any other cloud is used unchanged, since the projection would give it a hole.

    Args:
        cloud: The points, [n, r].
        seed: The random seed.

    Returns:
        The diagrams, with minimum lifetimes that exclude the gaps of a nonuniform sample.
    """
    points = subsample_rows(to_point_cloud(cloud, min_rows=1), _SHELL_ROWS, seed)
    if is_cone(points):
        # The norm of a solid shape is lowest at its center, which must be kept.
        points = _rescale_to_median_norm(points, min_fraction=1 / 3)
    elif _is_hollow(points):
        points = _rescale_to_median_norm(points, min_fraction=1 / 2)
    found = homology(points, _SHELL_LANDMARKS, seed)
    loops, voids = (bars / (found.radius or 1) for bars in found.diagrams[1:])
    # A sparse region has distant landmarks, so its loops last long, but they die at a small scale.
    narrow_loops = loops[loops[:, 1] < _MIN_HOLE_WIDTH]
    min_loop_lifetime = max(
        _MIN_SHELL_LIFETIME,
        1.01 * float(_compute_lifetimes(narrow_loops).max(initial=0)),
        _MIN_RELATIVE_LOOP_LIFETIME * float(_compute_lifetimes(np.r_[loops, voids]).max(initial=0)),
    )
    lifetimes = _MIN_LIFETIMES[0], min_loop_lifetime, _MIN_SHELL_LIFETIME
    return replace(found, lifetimes=lifetimes)


def bottleneck(a: Any, b: Any) -> float:
    """Compute the bottleneck distance between two persistence diagrams.

    Args:
        a: Rows of (birth, death), [m, 2].
        b: Rows of (birth, death), [n, 2].

    Returns:
        The distance, which is infinite if the numbers of infinite bars differ.
    """
    import persim

    first, second = (np.asarray(bars, dtype=float).reshape(-1, 2) for bars in (a, b))
    births = [np.sort(bars[np.isinf(bars[:, 1]), 0]) for bars in (first, second)]
    if len(births[0]) != len(births[1]):
        return np.inf
    finite = [bars[np.isfinite(bars[:, 1])] for bars in (first, second)]
    return float(np.abs(births[0] - births[1]).max(initial=persim.bottleneck(*finite)))


def topology_score(found: Homology, truth: Homology) -> float:
    """Score the agreement of the H1 and H2 diagrams of two clouds in the same units.

    The degree with the larger error sets the score, so a circle does not match a torus.

    Args:
        found: The homology to score.
        truth: The reference, which must have a loop or a void.

    Returns:
        1 for equal diagrams, down to 0 for the error of an empty diagram.
    """
    degrees = (1, 2)
    true_bars = [truth.get_persistent_bars(degree) for degree in degrees]
    scales = [_compute_lifetimes(bars).max(initial=0) / 2 for bars in true_bars]
    if not any(scales):
        raise DoesNotApply("the true shape has no loop or void")
    errors = [
        bottleneck(found.diagrams[degree], truth.diagrams[degree]) / (scale or max(scales))
        for degree, scale in zip(degrees, scales, strict=True)
    ]
    return max(0.0, 1 - float(max(errors)))


def _is_hollow(cloud: Array) -> bool:
    """Return whether the norms vary less than those of a solid ball of the cloud's dimension."""
    low, high = np.quantile(np.linalg.norm(cloud, axis=1), [0.25, 0.75])
    if not low:
        return False
    energy = compute_principal_axes(cloud)[0]
    ball_ratio = 3 ** -(energy @ energy / energy.sum() ** 2)
    return bool(low / high > min(ball_ratio + 0.05, _MAX_HOLLOW_RATIO))


def _rescale_to_median_norm(cloud: Array, min_fraction: float) -> Array:
    """Rescale the rows to the median norm, without those below `min_fraction` of it."""
    norms = np.linalg.norm(cloud, axis=1, keepdims=True)
    is_strong = norms[:, 0] > min_fraction * np.median(norms)
    return cloud[is_strong] * (np.median(norms) / norms[is_strong])


def _compute_lifetimes(bars: Array) -> Array:
    return bars[:, 1] - bars[:, 0]


def _fit_landmarks(points: Array, count: int, seed: int, starts: Array | None) -> Array:
    from sklearn.cluster import KMeans

    # From given centers, two iterations average the noise; more would make the landmarks of similar
    # clouds diverge.
    count, init, max_iter = (count, "k-means++", 20) if starts is None else (len(starts), starts, 2)
    if len(points) <= count:
        return points
    random_state = derive_sklearn_seed(seed, "landmarks")
    model = KMeans(count, init=init, n_init=1, max_iter=max_iter, random_state=random_state)
    with suppress_convergence_warnings():
        model.fit(points)
    # k-means++ favors outliers, and a landmark inside a hole would fill it.
    sizes = np.bincount(model.labels_, minlength=count)
    return model.cluster_centers_[sizes > 0.2 * np.median(sizes[sizes > 0])]
