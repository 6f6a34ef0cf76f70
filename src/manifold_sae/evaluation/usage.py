"""Scores of how a group's latents cover a manifold, and how they classify its discrete points."""

from typing import Any

import numpy as np
import torch

from manifold_sae.evaluation.group_reconstruction import GroupReconstruction
from manifold_sae.evaluation.recovery import compute_matthews
from manifold_sae.evaluation.scores import NotApplicable
from manifold_sae.grouping.cofiring import filter_weak_firings

_MIN_R2 = 0.5
_MIN_SPANNED_FIELD = 0.3
_MAX_EXCESS_TILES = 1.5


def compute_regime_scores(group: GroupReconstruction, r2: float | NotApplicable) -> dict[str, Any]:
    """Classify the group's `regime` as spanned, tiled or diluted.

    `receptive_field` is the fraction of the manifold on which a typical latent fires strongly.
    """
    if isinstance(r2, NotApplicable) or r2 < _MIN_R2:
        low_r2 = NotApplicable("the group explains under half of the manifold")
        reason = r2 if isinstance(r2, NotApplicable) else low_r2
        return dict.fromkeys(("regime", "receptive_field"), reason)
    shape, strong = group.truth.manifold.shape, filter_weak_firings(group.true_firing_codes)
    energies = strong.power(2).sum(0) * np.square(group.decoder).sum(1)
    field = float(np.average(np.diff(strong.indptr) / strong.shape[0], weights=energies))
    # A non-negative latent covers half of an axis.
    if field >= _MIN_SPANNED_FIELD and np.count_nonzero(energies) <= 2 * shape.span:
        regime = "spanned"
    elif strong.nnz <= (shape.intrinsic_dim + _MAX_EXCESS_TILES) * group.found.sum():
        regime = "tiled"
    else:
        regime = "diluted"
    return {"regime": regime, "receptive_field": field}


def compute_point_matthews(group: GroupReconstruction) -> float | NotApplicable:
    """Average Matthews' correlation over a discrete manifold's points, on all test rows."""
    truth, count = group.truth, group.truth.manifold.spec.points
    if count is None:
        return NotApplicable("the manifold is continuous")
    if not len(truth.rows):
        return NotApplicable("it never fired; use more samples")
    shape, dual_frame = truth.manifold.shape, truth.manifold.dual_frame.numpy()
    images = shape.embed(shape.grid(count)).double()

    def find_nearest_points(values: torch.Tensor) -> np.ndarray:
        blocks = values.double().split(4096)
        return torch.cat([torch.cdist(block, images).argmin(1) for block in blocks]).numpy()

    # A false positive has no true magnitude, so it gets the mean magnitude.
    magnitudes = torch.where(truth.active, truth.magnitude, truth.magnitudes.mean())
    active_rows = np.flatnonzero(group.is_active)
    decoded = torch.from_numpy(group.codes[active_rows] @ (group.decoder @ dual_frame))
    predicted = np.full(len(group.is_active), -1)
    predicted[active_rows] = find_nearest_points(decoded / magnitudes[active_rows, None])
    true = find_nearest_points(truth.embedded)
    hits = true[predicted[truth.rows.numpy()] == true]
    labels = hits, predicted[active_rows], true
    by_point = zip(*(np.bincount(c, minlength=count).tolist() for c in labels), strict=True)
    return float(np.mean([compute_matthews(h, g, t, len(predicted)) for h, g, t in by_point if t]))
