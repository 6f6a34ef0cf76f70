"""The in-place constraint that keeps frequent directions out of rarer latents."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from manifold_sae.ops import Codes, above, matmul_no_grad
from manifold_sae.ops.codes import Capacity, find_range_ids
from manifold_sae.ops.dense import Precision
from manifold_sae.ops.frames import gather_group_entries
from manifold_sae.ops.products import spmm_add_
from manifold_sae.ops.select import compute_group_norms
from manifold_sae.saes.dictionary import UsedLatents

_MIN_SHARDS, _ROWS_PER_SHARD = 4, 1024
_MIN_SPAN_OVERLAP = 0.5


def compute_chance_cosine(d: int) -> float:
    """Compute the cosine that two random directions in `d` dimensions seldom exceed."""
    return min(max(4.5 * d**-0.5, 0.2), 0.7)


def prune_ancestors(
    atoms: Tensor,
    used: UsedLatents,
    rates: Tensor,
    signed: Tensor,
    is_prunable: Tensor,
    index: int,
    precision: Precision,
    capacity: Capacity | None = None,
) -> None:
    """Remove from each row its components along more frequent rows that overlap it beyond chance.

    A sparse code is cheapest when a latent holds a feature together with its ancestors, so
    gradients lead to absorption. Each call serves one shard of the used rows, selected by `index`,
    and changes only those in the mask `is_prunable`.
    """
    order, offsets, _ = used
    shard_count = max(_MIN_SHARDS, len(order) // _ROWS_PER_SHARD)
    if not len(shard := order[index % shard_count :: shard_count]):
        return
    cosines = matmul_no_grad(rows := atoms[shard], atoms[order], precision)
    ones, chance = rates.new_ones(len(offsets) - 1), compute_chance_cosine(atoms.shape[1])
    norms = compute_group_norms(cosines, rates.new_zeros(len(order)), offsets, ones)
    near_groups = above(norms, chance * ones, capacity).pattern
    indices = torch.arange(len(order), device=order.device)
    pairs = gather_group_entries(near_groups, indices, offsets, cosines, capacity)
    values, own, others = pairs.values, shard[pairs.rows], order[pairs.columns]
    # A row can lie in a group's span, and take its firings, while near none of its rows.
    span_norms = norms[pairs.rows, find_range_ids(offsets, len(order))[pairs.columns]]
    mask = (values.abs() > chance) | (span_norms.square() > _MIN_SPAN_OVERLAP)
    # Opposite scalars may stay: they are two sides of one line. A group's rows share one rate.
    mask &= (rates[others] > rates[own]) & ((values > 0) | signed[others] | signed[own])
    terms = Codes(pairs.pattern.with_columns(others, len(atoms)), -values)
    pruned = spmm_add_(terms.filter_entries(mask), atoms, rows.clone())
    atoms[shard] = normalize(pruned).where((is_prunable & (rates > 0))[shard, None], rows)
