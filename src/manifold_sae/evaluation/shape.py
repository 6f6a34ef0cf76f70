"""Scores of how well a group preserves a manifold's distances, topology, curvature and roundness.

Each estimator is applied to the decoded points y / r and to the true points of the same rows, so
its bias cancels and an oracle scores 1.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy.spatial.distance import pdist

from manifold_sae.evaluation.correlations import compute_ranks
from manifold_sae.evaluation.group_reconstruction import GroupReconstruction
from manifold_sae.evaluation.scores import NotApplicable
from manifold_sae.geometry import (
    CurvatureError,
    DoesNotApply,
    Homology,
    Roundness,
    bottleneck,
    circularity,
    curvature_error,
    gaussian_null,
    homology,
    sphericity,
    topology_score,
)
from manifold_sae.geometry.cloud import Array, Indices, compute_rms_radius, create_rng
from manifold_sae.geometry.persistence import select_landmarks
from manifold_sae.manifolds import Circle, Manifold, Sphere
from manifold_sae.worlds import Firings

_ALIGNMENT = ("alignment", "alignment_in_latents")
_TOPOLOGY = ("topology", "bottleneck", "betti", "betti_right")
_CURVATURE = ("curvature", "curvature_error", "gaussian_curvature_error")
SHAPE_SCORES = (*_ALIGNMENT, *_TOPOLOGY, *_CURVATURE, "circularity", "sphericity")

_MAX_ROWS = 3000
_MIN_FIRINGS_FOR_SHAPE = 240
_PAIRWISE_ROWS = 300
_LANDMARKS, _LANDMARKS_ON_CURVE = 100, 32
_TIE_NOISE_STD = 1e-3
_MIN_ORACLE_SCORE = 0.3
_MIN_CURVATURE = 1e-3


class Diagrams(NamedTuple):
    """Persistence diagrams in φ's units, with the decoded cloud scaled to the true radius."""

    found: Homology
    truth: Homology


@dataclass(frozen=True, eq=False)
class ShapeReference:
    """The measurements of one true manifold, cached for all the groups compared with it."""

    truth: Firings
    seed: int = 0

    @property
    def shape(self) -> Manifold:
        return self.truth.manifold.shape

    @cached_property
    def cloud(self) -> Array:
        return self.truth.embedded[:_MAX_ROWS].double().numpy()

    @cached_property
    def geodesics(self) -> Array:
        points = self.truth.points[:_PAIRWISE_ROWS].double()
        distances = self.shape.distance(points[:, None], points[None]).numpy()
        return distances[np.triu_indices(len(points), 1)].round(4)  # discrete points must tie

    @cached_property
    def landmark_indices(self) -> Indices:
        """The rows that initialize k-means, in the true cloud and in each group's cloud.

        A discrete point gets one landmark, which averages out its noise.
        """
        max_count = _LANDMARKS_ON_CURVE if self.shape.intrinsic_dim == 1 else _LANDMARKS
        count = min(max_count, self.truth.manifold.spec.points or max_count)
        return select_landmarks(self.cloud, count, self.seed)

    @cached_property
    def homology(self) -> Homology:
        return homology(self.cloud, seed=self.seed, starts=self.cloud[self.landmark_indices])

    @cached_property
    def null_topology(self) -> float:
        """The chance score of a Gaussian cloud, whose short bars partly match true ones."""
        null_cloud = gaussian_null(self.cloud, self.seed)
        found = homology(null_cloud, seed=self.seed, starts=null_cloud[self.landmark_indices])
        return min(topology_score(found, self.homology), 1 - _MIN_ORACLE_SCORE)

    @cached_property
    def curvature_error(self) -> CurvatureError:
        return curvature_error(self.cloud, self.shape, self.truth.points[:_MAX_ROWS], self.seed)

    def correlate_distances(self, values: Array, geodesics: Array) -> float:
        """Compute Spearman's correlation of the pairwise distances of `values` with `geodesics`.

        Small noise breaks ties, so that the result does not depend on rounding error.
        """
        if not values.size or not compute_rms_radius(values) or not np.ptp(geodesics):
            return 0.0
        distances = pdist(values / compute_rms_radius(values))
        distances += create_rng(self.seed, "ties").normal(0, _TIE_NOISE_STD, len(distances))
        return float(np.corrcoef(compute_ranks(geodesics), compute_ranks(distances))[1, 0])


@dataclass(frozen=True, eq=False)
class ShapeComparison:
    """A comparison of one group's point cloud with the true one."""

    group: GroupReconstruction
    reference: ShapeReference

    def compute_scores(self) -> dict[str, Any]:
        """Compute all of `SHAPE_SCORES`, with `NotApplicable` for those that do not apply."""
        if (firings := len(self.reference.cloud)) < _MIN_FIRINGS_FOR_SHAPE:
            rare = NotApplicable(f"it fired only {firings} times; use more samples")
            return dict.fromkeys(SHAPE_SCORES, rare)
        scorers: dict[tuple[str, ...], Callable[[], tuple[Any, ...]]] = {
            _ALIGNMENT: self.score_alignment,
            _TOPOLOGY: self.score_topology,
            _CURVATURE: self.score_curvature,
            ("circularity",): lambda: (self.score_roundness(Circle, circularity),),
            ("sphericity",): lambda: (self.score_roundness(Sphere, sphericity),),
        }
        scores: dict[str, Any] = {}
        for names, scorer in scorers.items():
            try:
                scores |= zip(names, scorer(), strict=True)
            except DoesNotApply as error:
                scores |= dict.fromkeys(names, NotApplicable(str(error)))
        return scores

    def score_alignment(self) -> tuple[float, float]:
        """Score distances, with missed firings at the origin, against a permutation null."""
        reference, geodesics = self.reference, self.reference.geodesics
        decoded = self.group.cloud[:_PAIRWISE_ROWS]
        permuted = create_rng(reference.seed, "null").permutation(geodesics)
        null = reference.correlate_distances(decoded, permuted)
        oracle = reference.correlate_distances(reference.cloud[:_PAIRWISE_ROWS], geodesics)
        if oracle - null < 0.1:
            raise DoesNotApply("even the true points' distances hardly follow the geodesics")
        codes = self.group.true_firing_codes[:_PAIRWISE_ROWS].toarray()
        in_latents = reference.correlate_distances(codes, geodesics)
        actual = reference.correlate_distances(decoded, geodesics)
        return _normalize_score(actual - null, oracle - null), in_latents

    @cached_property
    def diagrams(self) -> Diagrams:
        reference, starts = self.reference, self.reference.landmark_indices
        starts = starts[self._is_detected[starts]]
        # Remove shrinkage, which would mask the low-persistence loop of a few discrete points.
        size = compute_rms_radius(self._cloud) if len(self._cloud) else 0
        scale = reference.homology.radius / size if size else 1.0
        centers = scale * self.group.cloud[starts] if len(starts) >= 4 else None
        found = homology(scale * self._cloud, seed=reference.seed, starts=centers)
        return Diagrams(found, reference.homology)

    def score_topology(self) -> tuple[float, float, list[int], bool]:
        betti = self.reference.shape.betti
        if not any(betti[1:]):
            raise DoesNotApply("the manifold has no loop or void")
        found, truth = self.diagrams
        distance = max(bottleneck(found.diagrams[k], truth.diagrams[k]) for k in (1, 2))
        null = self.reference.null_topology
        score = _normalize_score(topology_score(found, truth) - null, 1 - null)
        return score, distance, list(found.betti), found.betti == betti

    def score_curvature(self) -> tuple[Any, ...]:
        reference, shape = self.reference, self.reference.shape
        if reference.truth.manifold.spec.points is not None:
            raise DoesNotApply("the manifold is discrete")
        points = reference.truth.points[:_MAX_ROWS]
        if shape.curvature(points[:32]).max() < _MIN_CURVATURE:
            raise DoesNotApply("the manifold is flat, and so is any cloud in its span")
        oracle = reference.curvature_error
        if 1 - oracle.extrinsic < _MIN_ORACLE_SCORE:
            raise DoesNotApply("even the true points' curvature cannot be estimated")
        try:
            error = curvature_error(self._cloud, shape, points[self._is_detected], reference.seed)
        except DoesNotApply:  # the truth has enough rows, so the group missed them
            error = CurvatureError(1.0, 1.0)
        is_surface = shape.intrinsic_dim == 2
        gaussian = error.gaussian if is_surface else NotApplicable("the manifold is no surface")
        score = _normalize_score(1 - error.extrinsic, 1 - oracle.extrinsic)
        return score, error.extrinsic, gaussian

    def score_roundness(
        self, kind: type[Manifold], measure: Callable[[Any, int], Roundness]
    ) -> float:
        shape, seed = self.reference.shape, self.reference.seed
        if not isinstance(shape, kind) or shape.intrinsic_dim > 2:
            raise DoesNotApply(f"the manifold is no ordinary {kind.__name__.lower()}")
        oracle = measure(self.reference.cloud, seed).score
        if oracle < _MIN_ORACLE_SCORE:
            raise DoesNotApply("even the true points do not look round along their leading axes")
        try:
            return _normalize_score(measure(self._cloud, seed).score, oracle)
        except DoesNotApply:
            return 0.0

    @cached_property
    def _is_detected(self) -> np.ndarray:
        return self.group.found[:_MAX_ROWS]

    @cached_property
    def _cloud(self) -> Array:
        return self.group.cloud[:_MAX_ROWS][self._is_detected]


def _normalize_score(score: float, oracle: float) -> float:
    return min(max(score / oracle, 0.0), 1.0)
