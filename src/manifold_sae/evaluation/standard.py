"""The scores of SynthSAEBench: reconstruction, and the recovery of scalar features."""

from typing import Any

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.nn.functional import normalize

from manifold_sae.evaluation.encoded_split import EncodedSplit, RunningTotals
from manifold_sae.evaluation.scores import NotApplicable
from manifold_sae.ops import matmul_no_grad
from manifold_sae.worlds import World

FEATURE_SCORES = (
    "mcc",
    "uniqueness",
    "precision",
    "recall",
    "f1",
    "feature_f1",
    "feature_f1_weighted",
    "feature_f1_by_rate",
)
_BUCKETS = 4  # of features, by firing rate
_MATCHING_ROUNDS = 12


def compute_label_free_scores(totals: RunningTotals) -> dict[str, Any]:
    """Compute the scores that need no ground truth."""
    constant = NotApplicable("the data has no variance")
    fvu = totals.error / totals.total_variance if totals.total_variance else None
    return {
        "l0": int(totals.firings.sum()) / totals.row_count,
        "fvu": constant if fvu is None else fvu,
        "explained_variance": constant if fvu is None else 1 - fvu,
        "dead_fraction": float((totals.firings == 0).double().mean()),
        "shrinkage": totals.norm_ratios / totals.nonzero_rows if totals.nonzero_rows else constant,
    }


def compute_feature_scores(decoder: Tensor, world: World, split: EncodedSplit) -> dict[str, Any]:
    """Compute `FEATURE_SCORES` for `decoder`, [width, d], against the world's scalar features."""
    if not len(world.directions):
        return dict.fromkeys(FEATURE_SCORES, NotApplicable("the world has no scalar features"))
    unit = normalize(decoder)
    cosines = matmul_no_grad(unit, normalize(world.directions), "float32").abs_()
    max_cosines, nearest = cosines.max(1)
    latents = torch.arange(len(unit))
    if world.manifolds:
        span_cosines = torch.stack([m.compute_span_cosines(unit) for m in world.manifolds])
        latents = latents[max_cosines >= span_cosines.amax(0)]
        cosines, nearest = cosines[latents], nearest[latents]
    matched, features = map(torch.from_numpy, _match_features(cosines.numpy(), nearest.numpy()))

    counts = split.scalars.count_firings()
    feature_f1 = torch.zeros(len(counts), dtype=torch.float64)
    feature_f1[features] = _score_detectors(split, latents[matched], features)[2]
    buckets = counts.argsort(descending=True, stable=True).tensor_split(min(_BUCKETS, len(counts)))
    by_feature = {
        "feature_f1": float(feature_f1.mean()),
        "feature_f1_weighted": float(feature_f1 @ counts.double() / counts.sum().clamp(min=1)),
        "feature_f1_by_rate": [
            {
                "rate": float(counts[bucket].double().mean()) / split.totals.row_count,
                "feature_f1": float(feature_f1[bucket].mean()),
            }
            for bucket in buckets
        ],
    }
    if not len(latents):
        absent = NotApplicable("every latent is nearer a manifold than a scalar feature")
        return dict.fromkeys(FEATURE_SCORES, absent) | by_feature
    precision, recall, f1 = _score_detectors(split, latents, nearest)
    by_feature["mcc"] = float(cosines[matched, features].double().mean())
    if not world.has_complete_truth:
        absent = NotApplicable("most latents model the background, whose features are not known")
        return dict.fromkeys(FEATURE_SCORES, absent) | by_feature
    return {
        "mcc": by_feature["mcc"],
        "uniqueness": len(nearest.unique()) / len(latents),
        "precision": float(precision.mean()),
        "recall": float(recall.mean()),
        "f1": float(f1.mean()),
    } | by_feature


def _match_features(cosines: np.ndarray, nearest: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Find the one-to-one matching of latents and features with the largest total |cosine|.

    Most latents keep their nearest feature, so only conflicting ones go to the solver. If its
    solution takes no other latent's feature, the matching is optimal.
    """
    assigned, is_reassigned = nearest.copy(), np.zeros(len(cosines), bool)
    for _ in range(_MATCHING_ROUNDS if len(cosines) <= cosines.shape[1] else 0):
        is_conflict = np.bincount(assigned)[assigned] > 1
        if not is_conflict.any():
            return np.arange(len(assigned)), assigned
        is_reassigned |= is_conflict
        if is_reassigned.mean() > 0.5:
            break
        assigned[is_reassigned] = linear_sum_assignment(cosines[is_reassigned], maximize=True)[1]
    rows, columns = linear_sum_assignment(cosines, maximize=True)
    return rows, columns


def _score_detectors(
    split: EncodedSplit, latents: Tensor, features: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Compute the precision, recall and F1 of each latent as a detector of its feature."""
    codes, truth = split.codes, split.scalars
    target = torch.full((codes.width,), -1).index_put_((latents,), features)[codes.columns]
    predicted_keys = torch.where(target >= 0, codes.rows * truth.width + target, -1).numpy()
    true_keys = np.sort((truth.rows * truth.width + truth.columns).numpy())
    is_correct = np.append(true_keys, -2)[true_keys.searchsorted(predicted_keys)] == predicted_keys
    hits = torch.bincount(codes.columns[is_correct], minlength=codes.width)[latents].double()
    predicted, actual = split.totals.firings[latents], truth.count_firings()[features]
    f1 = 2 * hits / (predicted + actual).clamp(min=1)
    return hits / predicted.clamp(min=1), hits / actual.clamp(min=1), f1
