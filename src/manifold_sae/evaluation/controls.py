"""Synthetic models of one manifold with known scores: an oracle, noisy oracles, and nulls.

They calibrate each score, and can validate it on a custom manifold.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from manifold_sae.core.seeds import create_generator
from manifold_sae.evaluation.gains import compute_gain_scores, probe_encoder
from manifold_sae.evaluation.group_reconstruction import GroupReconstruction
from manifold_sae.evaluation.recovery import compute_detection, compute_recovery_scores
from manifold_sae.evaluation.scores import NotApplicable
from manifold_sae.evaluation.shape import ShapeComparison, ShapeReference
from manifold_sae.evaluation.usage import compute_point_matthews
from manifold_sae.geometry import gaussian_null
from manifold_sae.geometry.cloud import Array, compute_rms_radius, create_rng
from manifold_sae.worlds import Firings

_ROW_SCORES = ("recovery", "detection", "isolation", "coordinates", "point_matthews", "alignment")
_SHAPE_SCORES = ("topology", "curvature", "circularity", "sphericity")
CONTROLLED_SCORES = (*_ROW_SCORES, *_SHAPE_SCORES, "gain_contrast")


@dataclass(frozen=True, eq=False)
class Controls:
    """Control models for one manifold's firings, such as `world.sample(n).manifolds[0]`.

    Each method returns the applicable scores, by name.
    """

    truth: Firings
    seed: int = 0

    def oracle(self, noise: float = 0.0) -> dict[str, float]:
        """Score the ground truth with added Gaussian noise.

        Args:
            noise: The RMS norm of the noise, relative to the shape's radius. Two scores are
                insensitive to such noise: for `detection` it is the fraction of firings dropped,
                and for `gain_contrast` the fraction of a normal perturbation that passes through.

        Returns:
            The applicable scores, by name.
        """
        truth, rng = self.truth, create_rng(self.seed, "control")
        exact = truth.embedded.double().numpy()
        gaussian = rng.standard_normal(exact.shape) / np.sqrt(exact.shape[1])
        scores = self._score_points(exact + noise * compute_rms_radius(exact) * gaussian)
        missing = self._build_reconstruction(exact * (rng.random((len(exact), 1)) >= noise))
        scores["detection"] = compute_detection(missing)
        return _filter_applicable(scores | self._score_gains(noise))

    def null(self) -> dict[str, float]:
        """Score the ground truth on shuffled rows.

        Shuffling preserves the shape, so the shape scores use a Gaussian cloud instead. The null of
        `gain_contrast` passes the manifold's whole span through.

        Returns:
            The applicable scores, by name.
        """
        exact = self.truth.embedded.double().numpy()
        order = create_rng(self.seed, "shuffle").permutation(self.truth.height)
        scores = self._score_points(exact, order) | self._score_gains(1.0)
        null_scores = self._score_points(gaussian_null(exact, self.seed + 1))
        return _filter_applicable(scores | {name: null_scores[name] for name in _SHAPE_SCORES})

    @cached_property
    def _reference(self) -> ShapeReference:
        return ShapeReference(self.truth, self.seed)

    def _build_reconstruction(self, points: Array, order: Any = slice(None)) -> GroupReconstruction:
        truth = self.truth
        values = np.zeros((truth.height, points.shape[1]))
        values[truth.rows.numpy()] = truth.magnitudes.numpy()[:, None] * points
        codes, frame = scipy.sparse.csr_array(values[order]), truth.manifold.frame.double().numpy()
        return GroupReconstruction(truth, np.arange(len(frame)), codes, frame)

    def _score_points(self, points: Array, order: Any = slice(None)) -> dict[str, Any]:
        group = self._build_reconstruction(points, order)
        scores = compute_recovery_scores(group, np.ones(len(group.latents)))
        scores["point_matthews"] = compute_point_matthews(group)
        return scores | ShapeComparison(group, self._reference).compute_scores()

    def _score_gains(self, leak_fraction: float) -> dict[str, Any]:
        truth, manifold = self.truth, self.truth.manifold

        def encode(x: Tensor) -> scipy.sparse.csr_array:
            y = x.double() @ manifold.dual_frame
            if manifold.spec.has_constant_magnitude:
                size = truth.magnitudes.mean()
                on_shape = size * manifold.shape.embed(manifold.shape.nearest(y / size))
            else:
                ray = torch.nn.functional.normalize(
                    manifold.shape.embed(manifold.shape.nearest_ray(y))
                )
                on_shape = ray * (ray * y).sum(1, keepdim=True)
            return scipy.sparse.csr_array(torch.lerp(on_shape, y, leak_fraction).numpy())

        generator = create_generator(self.seed, "control")
        response = probe_encoder(encode, truth.contribution, truth, generator)
        return compute_gain_scores(self._build_reconstruction(truth.embedded.numpy()), response)


def _filter_applicable(scores: dict[str, Any]) -> dict[str, float]:
    return {
        n: float(scores[n]) for n in CONTROLLED_SCORES if not isinstance(scores[n], NotApplicable)
    }
