"""Classification of a cloud's shape: the likeliest candidate manifold, or none.

Each test below names what it rules out. The cloud must have:
- clusters that are more ordered than orthogonal directions (a parent's exclusive children);
- at most 47% of its rows on three rays, or 10% on a fifth (a few latents that mostly fire alone).

A candidate must have:
- the loops and voids of `shell_homology` or, with neither, a connected cloud (a circle with no
  loop);
- rows that cover it, and a stretch below 3 to 1 (an arc as a circle; a flattened sphere);
- for a curve, a first harmonic that is the largest, with 40% of the variance, and for a helix, no
  gap over 6% of its length (a curve through arbitrary clusters).

The best candidate must:
- beat a Gaussian on held-out rows by 0.05 nats and 3.5 standard errors (noise);
- have magnitudes that reach at most 1.7 times as far above their median as below, from the 10th to
  the 90th percentile (thresholded noise);
- have a gain of which four free rays reach at most 85% (overlapping clusters);
- beat a sum of independent scalar features (features that merely fire together);
- gain at least 70% of what a free Gaussian mixture gains (a shape that is no candidate);
- if it is solid, fit better than any circle, sphere or torus (a noisy sphere as a ball).
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from manifold_sae.core.errors import UserError
from manifold_sae.geometry.baseline_densities import (
    compute_gaussian_log_density,
    compute_independent_log_density,
    compute_mixture_log_density,
    compute_ray_log_density,
)
from manifold_sae.geometry.cloud import (
    Array,
    DoesNotApply,
    compute_principal_axes,
    create_rng,
    split_train_test,
    to_point_cloud,
)
from manifold_sae.geometry.clusters import are_ordered, find_direction_clusters, has_few_rays
from manifold_sae.geometry.dimension import span
from manifold_sae.geometry.persistence import Homology, shell_homology
from manifold_sae.geometry.placement import ManifoldPose
from manifold_sae.manifolds import Chart, Circle, Interval, Manifold, parse_manifold
from manifold_sae.manifolds.curves import HarmonicCurve

SHAPES: tuple[Manifold, ...] = tuple(
    parse_manifold(shape)
    for shape in (
        *("circle", "interval", {"kind": "interval", "harmonics": [1]}, "sphere", "torus", "disk"),
        *({"kind": "simplex", "vertices": 3}, "simplex", "hyperbolic_disk"),
        *({"kind": "disk", "dim": 3}, {"kind": "sphere", "dim": 3}),
        *("ring_torus", "mobius", "swiss_roll", "helix"),
    )
)
"""The default candidates. Among nearly equal fits, the earliest is selected."""

type _Betti = tuple[int, int, int]

MIN_SHAPE_ROWS = 60
_MAX_ROWS = 700
_MAX_SPAN = 13
_MIN_THICKNESS = 0.07
_MAX_JITTER = 0.12
_MIN_CLUSTERS_ON_CHART = 24
_MAX_GAP = 0.22
_MAX_CHART_CURVE_GAP = 0.06
_MAX_DISTORTION = 3.0
_MIN_FIRST_HARMONIC = 0.4
_TIE_RATIO = 0.9
_MIN_GAIN = 0.05
_MIN_Z = 3.5
_MIN_MIXTURE_GAIN_FRACTION = 0.7
_MAX_RAY_GAIN_FRACTION = 0.85
_MAX_MAGNITUDE_ASYMMETRY = 1.7
_MAX_BASELINE_RESOLUTION = 0.08


@dataclass(frozen=True, eq=False)
class ShapeFit:
    """The result of `fit_shape`. Gains are in nats per held-out row, over the Gaussian null."""

    reason: str
    """The explanation of the result, for reports."""
    gain: float | None = None
    """The gain of the best candidate, whether or not it was accepted."""
    z: float | None = None
    """That gain in standard errors."""
    gains: dict[Manifold, float] = field(default_factory=dict)
    """The gain of each candidate that the cloud covers without much distortion."""
    clusters: int | None = None
    """The number of separate points, if the cloud is discrete."""
    _pose: ManifoldPose | None = field(default=None, repr=False)
    _axes: Array = field(default_factory=lambda: np.empty((0, 0)), repr=False)

    @property
    def manifold(self) -> Manifold | None:
        """The shape, with its fitted harmonics and offset; None if no candidate was accepted."""
        return self._pose.manifold if self._pose else None

    def coordinates(self, cloud: Any) -> Tensor:
        """Estimate each row's point on the manifold, up to the manifold's symmetries.

        Args:
            cloud: Rows in the coordinates of the fitted cloud, [n, r].

        Returns:
            The points, [n, point_dim].
        """
        pose, rows = self._require_pose(), to_point_cloud(cloud)
        if rows.shape[1] != self._axes.shape[1]:
            raise UserError(
                f"cloud must have {self._axes.shape[1]} dimensions, not {rows.shape[1]}"
            )
        return pose.estimate_points(rows @ np.linalg.pinv(self._axes)).float()

    def embed(self, point: Any) -> Tensor:
        """Map points of the manifold into the cloud, at its mean magnitude.

        Args:
            point: Points of the manifold, [..., point_dim].

        Returns:
            Their images, [..., r].
        """
        pose = self._require_pose()
        points = torch.atleast_1d(torch.as_tensor(point, dtype=torch.float64, device="cpu"))
        if points.shape[-1] != pose.manifold.point_dim:
            raise UserError(
                f"point of kind='{pose.manifold.kind}' has {pose.manifold.point_dim} "
                f"coordinates; got shape={tuple(points.shape)}"
            )
        return (pose.embed_points(points) @ torch.from_numpy(self._axes)).float()

    def to_dict(self) -> dict[str, Any]:
        """Convert to JSON data, the inverse of `from_dict`."""
        return {
            **{name: getattr(self, name) for name in ("reason", "gain", "z", "clusters")},
            "gains": [[shape.to_dict(), gain] for shape, gain in self.gains.items()],
            "placement": self._pose.to_dict() if self._pose else None,
            "axes": self._axes.tolist(),
        }

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Self:
        gains = {parse_manifold(shape): gain for shape, gain in data["gains"]}
        pose = ManifoldPose.from_dict(data["placement"]) if data["placement"] else None
        statistics = data["reason"], data["gain"], data["z"]
        return cls(*statistics, gains, data["clusters"], pose, np.array(data["axes"]))

    def _require_pose(self) -> ManifoldPose:
        if self._pose is None:
            raise DoesNotApply(f"no shape was found: {self.reason}")
        return self._pose


def fit_shape(
    cloud: Any,
    candidates: Sequence[Any] = SHAPES,
    seed: int = 0,
    *,
    homology: Homology | None = None,
) -> ShapeFit:
    """Find the candidate manifold on which one feature's values lie.

    Only candidates with the cloud's loops and voids are fitted. One is selected on half of the
    rows, and tested on the other half.

    Args:
        cloud: The values where the feature fires, [n, r]. Do not center them: the magnitude scales
            them about the origin.
        candidates: Manifolds, or specs that `parse_manifold` accepts.
        seed: The random seed.
        homology: The cloud's `shell_homology`, if it is already computed.

    Returns:
        The fit. If no candidate is accepted, `manifold` is None and `reason` explains why.
    """
    shapes = [parse_manifold(candidate).replace(offset=0.0) for candidate in candidates]
    points = to_point_cloud(cloud)
    points = points[points.any(axis=1)]
    if len(points) < MIN_SHAPE_ROWS:
        return ShapeFit(f"needs at least {MIN_SHAPE_ROWS} non-zero rows; there are {len(points)}")
    train, test = split_train_test(points, _MAX_ROWS, seed)
    energy, axes = compute_principal_axes(train)
    axes, scale = axes[: min(max(span(train), 1), _MAX_SPAN)], np.sqrt(energy.sum())
    train, test = train @ axes.T / scale, test @ axes.T / scale

    if len(axes) == 1 and np.mean(train < 0) < 0.05:
        return ShapeFit("one direction with a varying magnitude: a scalar feature")
    centers = find_direction_clusters(train) if len(axes) > 1 else None
    clusters = None if centers is None else len(centers)
    if centers is not None and not are_ordered(centers):
        return ShapeFit(f"{clusters} separate directions in no order", clusters=clusters)
    if len(axes) > 1 and has_few_rays(train):
        return ShapeFit("a few rays hold about half of its rows or more", clusters=clusters)
    if clusters is not None and clusters < _MIN_CLUSTERS_ON_CHART:
        # A helix or a Swiss roll can interpolate almost any small set of points.
        shapes = [shape for shape in shapes if not isinstance(shape, Chart)]
    betti = (homology or shell_homology(points, seed)).betti
    fit = _select_shape(shapes, betti, *_jitter_magnitudes(train, test, seed), seed)
    return replace(fit, clusters=clusters, _axes=axes * scale)


def _matches_betti_numbers(shape: Manifold, betti: _Betti) -> bool:
    """Return whether a cloud whose `shell_homology` has `betti` can be a sample of `shape`."""
    _, loop_count, void_count = betti
    if not loop_count and not void_count:
        return betti == shape.betti
    # Landmarks bridge the turns of a helix or a Swiss roll, and fill the tube of a ring torus.
    is_unresolved = isinstance(shape, Chart) and loop_count == 1 and void_count <= 1
    return is_unresolved or betti[1:] == shape.betti[1:]


def _jitter_magnitudes(train: Array, test: Array, seed: int) -> tuple[Array, Array]:
    """Add noise to the magnitudes if the cloud has a nearly constant offset.

    Otherwise the Gaussian null would fit better, with less variance along the offset than any mesh
    of nodes can have.
    """
    variances, axes = np.linalg.eigh(np.atleast_2d(np.cov(train.T)))
    variance_deficit = max(_MIN_THICKNESS**2 - variances[0], 0)
    jitter = min(np.sqrt(variance_deficit / np.mean((train @ axes[:, 0]) ** 2)), _MAX_JITTER)
    rng = create_rng(seed, "thicken")
    first, second = (rows * rng.normal(1, jitter, (len(rows), 1)) for rows in (train, test))
    return first, second


def _select_shape(
    shapes: list[Manifold], betti: _Betti, train: Array, test: Array, seed: int
) -> ShapeFit:
    matching = [shape for shape in shapes if _matches_betti_numbers(shape, betti)]
    if not matching:
        return ShapeFit(f"no candidate has its Betti numbers, {betti}")
    train_null = compute_gaussian_log_density(train, train)
    test_null = compute_gaussian_log_density(train, test)
    poses, train_gains = _fit_covered_poses(matching, train, train_null)
    if not poses:
        return ShapeFit(f"it covers none of the candidates with its Betti numbers, {betti}")

    best = int(np.argmax(train_gains >= min(train_gains.max(), _TIE_RATIO * train_gains.max())))
    gains = [p.mixture.compute_log_density(test, test_null) - test_null for p in poses]
    gain = float(gains[best].mean())
    z = gain * float(np.sqrt(len(test) / max(gains[best].var(), 1e-12)))
    shape_gains = {p.manifold: float(g.mean()) for p, g in zip(poses, gains, strict=True)}

    if gain < _MIN_GAIN or z < _MIN_Z:
        return ShapeFit("no candidate fits clearly better than a Gaussian", gain, z, shape_gains)
    if reason := _find_simpler_explanation(poses[best], gain, train, test, test_null, seed):
        return ShapeFit(reason, gain, z, shape_gains)
    if poses[best].manifold.intrinsic_dim > 1 and not any(betti[1:]):
        # Noise can fill a hole, so the absence of one does not prove that the shape is solid.
        hollow = [s for s in shapes if any(s.betti[1:]) and not isinstance(s, Chart)]
        if (_fit_covered_poses(hollow, train, train_null)[1] > train_gains.max()).any():
            reason = f"the likeliest shape has a hole, but its Betti numbers are {betti}"
            return ShapeFit(reason, gain, z, shape_gains)
    pose = poses[best].estimate_parameters()
    reason = f"the {pose.manifold.kind} gains {gain:.2f} nats a row over a Gaussian"
    return ShapeFit(reason, gain, z, shape_gains, _pose=pose)


def _fit_covered_poses(
    shapes: list[Manifold], rows: Array, null_log_density: Array
) -> tuple[list[ManifoldPose], Array]:
    """Fit `shapes`, and return the poses that `rows` cover, with their Akaike-penalized gains."""
    feasible = _iterate_feasible_shapes(shapes, rows)
    fitted = (ManifoldPose.fit(shape, rows, null_log_density) for shape in feasible)
    poses = [pose for pose in fitted if _is_covered(pose, rows)]
    gains = [
        np.mean(mixture.compute_log_density(rows, null_log_density) - null_log_density)
        - mixture.free_weight_count / len(rows)
        for mixture in (pose.mixture for pose in poses)
    ]
    return poses, np.array(gains)


def _is_covered(pose: ManifoldPose, rows: Array) -> bool:
    """Return whether `rows` reach every part of the shape, and the fit keeps its proportions."""
    # With large higher harmonics or large gaps, a curve can interpolate any few clusters.
    shape = pose.estimate_parameters().manifold
    harmonics = shape.harmonics if isinstance(shape, HarmonicCurve) else ()
    if harmonics and harmonics[0] < max(_MIN_FIRST_HARMONIC, *harmonics):
        return False
    is_chart_curve = isinstance(shape, Chart) and shape.intrinsic_dim == 1
    max_gap = _MAX_CHART_CURVE_GAP if is_chart_curve else _MAX_GAP
    return pose.compute_distortion() < _MAX_DISTORTION and pose.compute_max_gap(rows) < max_gap


def _find_simpler_explanation(
    pose: ManifoldPose, gain: float, train: Array, test: Array, test_null: Array, seed: int
) -> str | None:
    """Return the reason to reject `pose`, whose held-out gain is `gain`, or None."""
    if pose.compute_magnitude_asymmetry(train) > _MAX_MAGNITUDE_ASYMMETRY:
        return "its magnitudes decay from their minimum, as those of thresholded noise do"
    # An SAE's threshold moves rows onto the planes of its latents. Baselines must not gain by that.
    min_std = min(np.sqrt(pose.mixture.noise_variance), _MAX_BASELINE_RESOLUTION)
    if train.shape[1] > 1:
        ray_gain = np.mean(compute_ray_log_density(train, test, seed) - test_null)
        if ray_gain > _MAX_RAY_GAIN_FRACTION * gain:
            return "four rays or clusters fit about as well"
        independent = compute_independent_log_density(train, test, min_std, seed)
        if gain < np.mean(independent - test_null):
            return "independent scalar features fit better"
    mixture_gain = np.mean(compute_mixture_log_density(train, test, min_std, seed) - test_null)
    if gain < _MIN_MIXTURE_GAIN_FRACTION * mixture_gain:
        return "the cloud has structure that no candidate explains"
    return None


def _iterate_feasible_shapes(shapes: list[Manifold], rows: Array) -> Iterator[Manifold]:
    """Yield the shapes whose dimension suits the cloud's spectrum, with harmonics for curves."""
    mean = rows.mean(0)
    variances = compute_principal_axes(rows - mean)[0]
    max_dim = max(rows.shape[1] - int(mean @ mean > 0.05), 1)  # an offset takes one dimension
    for shape in shapes:
        required_dims = shape.plain_embed(shape.grid(1)).shape[-1]
        if required_dims > len(variances):
            continue
        if isinstance(shape, Circle | Interval) and shape.harmonics:
            count = (max_dim + 1) // 2 if isinstance(shape, Circle) else min(max_dim, 4)
            yield shape.replace(harmonics=(1 / count,) * count)
        elif variances[: shape.span].sum() > 0.7 * variances.sum():
            yield shape
