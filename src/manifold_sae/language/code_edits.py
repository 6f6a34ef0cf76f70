"""Differentiable edits of sparse codes, and their effect on the activations."""

from dataclasses import replace

import torch
from torch import Tensor

from manifold_sae.language.latent_sets import LatentSet, gather_latents
from manifold_sae.ops import Codes
from manifold_sae.saes import SAE


def ablate_latents(codes: Codes, target: LatentSet, rows: Tensor) -> Codes:
    """Remove the entries of `target` from `codes`, in the rows of the mask `rows`, [n]."""
    return codes.filter_entries(~(target.find_entries(codes, codes) & rows[codes.rows]))


def assign_latents(codes: Codes, latents: Tensor, rows: Tensor, values: Tensor) -> Codes:
    """Set `latents`, [k], to `values`, [selected, k], in the rows of the mask `rows`, [n].

    Zeros in `values` become entries, so that they get gradients.
    """
    kept = codes.filter_entries(~(torch.isin(codes.columns, latents) & rows[codes.rows]))
    assigned = Codes.from_coo(
        torch.cat([kept.rows, rows.nonzero()[:, 0].repeat_interleave(len(latents))]),
        torch.cat([kept.columns, latents.repeat(len(values))]),
        torch.cat([kept.values, values.flatten()]),
        (codes.row_count, codes.width),
    )
    return replace(codes, pattern=assigned.pattern, values=assigned.values)


def move_output(
    codes: Codes, target: LatentSet, rows: Tensor, axes: Tensor, points: Tensor
) -> Codes:
    """Move the decoded output of some latents along `axes`, and keep its other components.

    Args:
        codes: [n, width].
        target: The latents.
        rows: The mask of the rows to edit, [n].
        axes: [r, d]: orthonormal rows in the span of the latents' decoder rows.
        points: [selected, r]: the new output along `axes`, in the input's units.

    Returns:
        The codes after the smallest change that has this effect.
    """
    values = gather_latents(codes, target.latents)[rows]
    scale = 1.0 if codes.scale is None else codes.scale[rows, None]
    shifts = points / scale - values @ (target.sae.W_dec[target.latents] @ axes.T)
    moved = values + shifts @ (axes @ target.inverse_decoder)
    return assign_latents(codes, target.latents, rows, moved)


def compute_edit_delta(sae: SAE, codes: Codes, edited: Codes) -> Tensor:
    """Compute the change of the activations, [n, d], if the SAE's error term is kept.

    If `edited` equals `codes`, the result and its gradient in the SAE's input are exactly zero.
    """
    return sae.decode(edited.to_input_units()) - sae.decode(codes.to_input_units())
