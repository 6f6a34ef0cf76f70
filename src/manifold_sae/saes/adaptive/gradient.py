"""The gradient of the atoms, with the codes held fixed."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from manifold_sae.ops import Codes, CsrIndices
from manifold_sae.ops.layers import inject_weight_gradient
from manifold_sae.ops.products import sddmm, spmm_add_
from manifold_sae.ops.select import Reduce, reduce_identity

_TIER_COUNT = 4


def assign_tiers(rates: Tensor, shift: Tensor) -> Tensor:
    """Assign tiers by firing rate, [width], from 0 for the most frequent latents.

    `shift`, from 0 to 1, moves the boundaries, so that any two latents often differ in tier.
    """
    rarity = (rates.max() / rates).log()
    median = rarity.where(rates > 0, torch.nan).nanmedian(0).values
    depth = rarity / median * (_TIER_COUNT - 1.5) + shift
    return depth.nan_to_num(0).clamp(0, _TIER_COUNT - 1).long()


def compute_targets(
    codes: Codes,
    residual: Tensor,
    atoms: Tensor,
    tiers: Tensor,
    nesting: Tensor,
    reduce: Reduce = reduce_identity,
) -> Tensor:
    """Compute what each tier must explain, [rows, tiers, d].

    With `nesting` 1, that is all that the more frequent tiers leave, so a parent cannot pass its
    part to its children; their mean is left to the bias. With 0, it is the residual.
    """
    by_tier, _ = codes.split_by_tier(tiers[codes.columns], _TIER_COUNT)
    out = spmm_add_(by_tier, atoms, residual.new_zeros(by_tier.row_count, residual.shape[1]))
    out, rarer = out.unflatten(0, (-1, _TIER_COUNT)), torch.zeros_like(residual)
    for own in reversed(out.unbind(1)):
        target = residual.addcmul(rarer - reduce(rarer.mean(0)), nesting)
        rarer += own
        own.copy_(target)
    return out


def compute_leaks(codes: Codes, u: Tensor, atoms: Tensor) -> Tensor:
    """Compute each entry's projection minus its code: what the other active latents add to it.

    This distinguishes a child from the child plus part of its parent; reconstruction does not.
    """
    return sddmm(codes.pattern, u, atoms) - codes.values


def build_surrogate_loss(
    atoms: Tensor, weights: Codes, targets: Tensor, tiers: Tensor, u: Tensor, leaks: Tensor | None
) -> Tensor:
    """Build a zero whose gradient moves atoms toward their tiers' targets, and away from `u`.

    Each entry acts by its weight and by its leak. The gradient is one sparse term, which the
    optimizer applies without a dense copy.
    """
    terms, indices = weights.with_values(-weights.values), tiers[weights.columns]
    if leaks is not None:  # every entry gets a second one, for `u` as a further tier
        pattern = CsrIndices(
            2 * terms.pattern.offsets, terms.columns.repeat_interleave(2), len(atoms)
        )
        values = torch.stack([terms.values, terms.pattern.zero_padding(leaks)], 1)
        terms = Codes(pattern, values.flatten())
        indices = pad(indices[:, None], (0, 1), value=targets.shape[1]).flatten()
        targets = torch.cat([targets, u[:, None]], 1)
    return inject_weight_gradient(atoms, terms, targets, indices)
