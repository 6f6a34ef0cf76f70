"""The primary scores of one manifold: detection, isolation, coordinates, and their minimum."""

import math
from typing import Any

import numpy as np
import torch

from manifold_sae.evaluation.group_reconstruction import GroupReconstruction, compute_variation
from manifold_sae.evaluation.scores import NotApplicable
from manifold_sae.worlds import Firings

MIN_FIRINGS_TO_SCORE = 10
_MEDOID_CANDIDATES, _MEDOID_TARGETS = 128, 1024
_MIN_RANK_ENERGY = 0.9
_NEGLIGIBLE_ENERGY = 1e-6


def compute_recovery_scores(group: GroupReconstruction, freedom: np.ndarray) -> dict[str, Any]:
    """Compute the recovery scores of `group`. `freedom`, [width], is from `SAE.freedom`."""
    truth, firing_count = group.truth, max(int(group.is_active.sum()), 1)
    parameter_count = float(freedom[group.latents][group.codes.indices].sum())
    costs = {
        "latents": len(group.latents),
        "entries_per_firing": group.codes.nnz / firing_count,
        "parameters_per_firing": parameter_count / firing_count,
        "rank": compute_decoder_rank(group),
    }
    if len(truth.rows) < MIN_FIRINGS_TO_SCORE or not compute_variation(truth):
        rare = NotApplicable(f"it fired only {len(truth.rows)} times; use more samples")
        names = ("recovery", "detection", "isolation", "coordinates", "r2", "rank_right")
        return dict.fromkeys(names, rare) | costs
    parts = {
        "detection": compute_detection(group),
        "isolation": 1 - group.compute_error(group.codes) / compute_variation(truth),
        "coordinates": compute_coordinate_score(group),
    }
    t = truth.manifold.to_basis(truth.in_frame)
    min_rank, max_rank = compute_true_ranks(truth)
    return (
        {"recovery": max(0.0, min(parts.values()))}
        | parts
        | {
            "r2": 1
            - group.compute_error(group.true_firing_codes) / float((t - t.mean(0)).square().sum())
        }
        | costs
        | {"rank_right": min_rank <= costs["rank"] <= max_rank}
    )


def compute_matthews(true_positives: int, predicted: int, actual: int, total: int) -> float:
    """Compute Matthews' correlation from counts. It is 0 if either variable is constant."""
    denominator = math.sqrt(predicted * (total - predicted) * actual * (total - actual))
    return (true_positives * total - predicted * actual) / denominator if denominator else 0.0


def compute_detection(group: GroupReconstruction) -> float:
    """Compute Matthews' correlation between the firings of `group` and of its manifold."""
    counts = int(group.found.sum()), int(group.is_active.sum()), len(group.found)
    return compute_matthews(*counts, len(group.is_active))


def compute_coordinate_score(group: GroupReconstruction) -> float:
    """Average 1 − error / d₀ over firings, counting misses and false positives as 0.

    d₀ is the mean geodesic error of the best constant prediction.
    """
    truth, found = group.truth, group.found
    shape, points = truth.manifold.shape, truth.points
    distances = shape.distance(points[:_MEDOID_CANDIDATES, None], points[None, -_MEDOID_TARGETS:])
    medoid = points[distances.mean(1).argmin()]
    constant_error = shape.distance(medoid[None], points).mean()
    errors = shape.distance(group.nearest_points, points[found])
    union_count = int(group.is_active.sum() + (~found).sum())
    return float((1 - errors / constant_error).double().sum()) / union_count


def compute_decoder_rank(group: GroupReconstruction) -> int:
    """Compute the rank of the decoder rows of the latents that fire."""
    rows = group.decoder[np.unique(group.codes.indices)]
    return int(np.linalg.matrix_rank(rows, rtol=1e-4)) if len(rows) else 0


def compute_true_ranks(truth: Firings) -> tuple[int, int]:
    """Compute the ranks that hold 90% and all of the true contribution's squared norm."""
    energies = torch.linalg.svdvals(truth.manifold.to_basis(truth.in_frame)).square()
    fractions = energies / energies.sum()
    min_rank = int((fractions.cumsum(0) < _MIN_RANK_ENERGY).sum()) + 1
    return min_rank, int((fractions > _NEGLIGIBLE_ENERGY).sum())
