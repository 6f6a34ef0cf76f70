"""Metrics of how an SAE allocates its latents to a world's true features."""

from typing import Any

import scipy.sparse
import torch
from torch import Tensor
from torch.nn.functional import normalize

from manifold_sae.core.seeds import derive_seed
from manifold_sae.ops import Codes, matmul_no_grad
from manifold_sae.saes import SAE
from manifold_sae.worlds import Batch, World

ALIGNMENT_THRESHOLD = 0.9
METRIC_ROWS = 16_384

_MIN_MATCH_COSINE, _MIN_PARENT_COSINE, _MIN_ABSORBER_COSINE = 0.5, 0.7, 0.25
_MIN_FIRING_DENOMINATOR = 3
_MIN_PLANTED_ENERGY_FRACTION = 0.5


@torch.no_grad()
def compute_dictionary_metrics(sae: SAE, world: World) -> dict[str, Any]:
    """Count the features found and the latents per feature, from the live decoder directions.

    A metric that does not apply to `world` is None. In a planted world, only the latents that
    fire mainly on one planted feature count, since one of the background may have a like direction.
    """
    test = world.get_split("test")
    batch = test.generate_batch(derive_seed(0, "sample"), 0, test.distinct(METRIC_ROWS))
    codes = sae.encode(batch.x).to_input_units().cpu()
    firings, decoder = codes.count_firings(), sae.W_dec.detach().cpu()
    is_counted = firings > 0 if world.has_complete_truth else _find_planted_latents(codes, batch)
    rows = normalize(decoder) * is_counted[:, None]
    counts: dict[str, Any] = dict.fromkeys(
        ("scalars_found", "latents_per_scalar", "absorption", "manifolds_found", "latents_in_span")
    )
    max_span_cosines, matched = torch.zeros(sae.width), torch.zeros(0)
    if world.manifolds:
        span_cosines = torch.stack([m.compute_span_cosines(rows) for m in world.manifolds])
        in_span_counts = (span_cosines >= ALIGNMENT_THRESHOLD).sum(1)
        max_span_cosines = span_cosines.amax(0)
        is_found = (in_span_counts > 0) | _has_own_latent(codes, batch)
        counts["manifolds_found"] = int(is_found.sum())
        counts["latents_in_span"] = int(in_span_counts.sum()) / len(in_span_counts)
    if len(world.directions):
        cosines = matmul_no_grad(rows, normalize(world.directions), "float32").abs_()
        max_cosines, nearest = cosines.max(1)
        matched = nearest[(max_cosines >= _MIN_MATCH_COSINE) & (max_cosines > max_span_cosines)]
        counts["scalars_found"] = int((cosines.amax(0) >= ALIGNMENT_THRESHOLD).sum())
        if len(matched):
            counts["latents_per_scalar"] = len(matched) / len(matched.unique())
        counts["absorption"] = compute_absorption(codes, decoder, batch.scalars, world)
    feature_count = len(matched.unique()) + (counts["manifolds_found"] or 0)
    return counts | {"features_found": feature_count, "firings": firings.tolist()}


def _find_planted_latents(codes: Codes, batch: Batch) -> Tensor:
    """Mark, as [width], the latents that have most of their energy on one feature's firings."""
    energies = codes.to_scipy().power(2)
    manifold_masks = [scipy.sparse.csr_array(m.active[:, None].numpy()) for m in batch.manifolds]
    is_active = scipy.sparse.hstack([batch.scalars.to_scipy() != 0, *manifold_masks])
    max_energies = (energies.T @ is_active).max(axis=1).toarray()
    return torch.from_numpy(max_energies > _MIN_PLANTED_ENERGY_FRACTION * energies.sum(0))


def _has_own_latent(codes: Codes, batch: Batch) -> Tensor:
    """Test by firings whether each manifold has a dedicated latent.

    Directions are not enough: a drifting bias moves every decoder row out of the manifold's span.
    """
    is_active = codes.to_scipy() != 0
    firings = codes.count_firings().clamp(min=_MIN_FIRING_DENOMINATOR).numpy()
    precisions = [(is_active[m.rows.numpy()].sum(0) / firings).max() for m in batch.manifolds]
    return torch.tensor(precisions) >= ALIGNMENT_THRESHOLD


def find_scalar_parents(world: World) -> Tensor:
    """Return the indices of the scalar features that have children."""
    parents = world.distribution.parents.unique()
    return parents[(parents >= 0) & (parents < len(world.directions))]


def compute_absorption(codes: Codes, decoder: Tensor, truth: Codes, world: World) -> float | None:
    """Return the fraction of parent firings on which other latents replace the parent's latent.

    They replace it if it is inactive, and they are aligned with the parent and reconstruct half of
    its magnitude. A parent with no dedicated latent counts too, since its children may have
    absorbed it completely.
    """
    parents = find_scalar_parents(world)
    fired = truth.to_scipy()[:, parents.numpy()]
    if not fired.nnz:
        return None
    directions = normalize(world.directions)
    projections = decoder @ directions[parents].T
    cosines = (projections / decoder.norm(dim=1, keepdim=True)).abs().nan_to_num(0)
    # A latent is dedicated to a parent only if no other scalar feature is nearer.
    max_cosines, own_latents = cosines.max(0)
    nearest = matmul_no_grad(decoder[own_latents], directions, "float32").abs_().argmax(1)
    has_own = (max_cosines >= _MIN_PARENT_COSINE) & (nearest == parents)
    values = codes.to_scipy()
    absorber_weights = scipy.sparse.csr_array(projections * (cosines > _MIN_ABSORBER_COSINE))
    rows, columns = fired.nonzero()
    is_on = (values[rows, own_latents.numpy()[columns]] != 0) & has_own.numpy()[columns]
    absorbed = (values @ absorber_weights)[rows, columns]
    magnitudes = fired.data * world.directions[parents].norm(dim=1).numpy()[columns]
    return float((~is_on & (absorbed >= magnitudes / 2)).mean())
