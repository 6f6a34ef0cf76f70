"""The exact gradient of the codes that `encode_by_pursuit` computes.

The pursuit stops before it converges, so its codes are not the least-squares fit on their support.
Given which groups each update kept, they are a linear function of the input. The backward pass
repeats the pursuit to record the updates, and applies their transposes in reverse order. The
forward pass therefore stores nothing but its inputs.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from manifold_sae.ops.codes import Codes, CsrIndices, expand_ranges
from manifold_sae.ops.layers import require_first_order
from manifold_sae.ops.products import sddmm, spmm_add_
from manifold_sae.ops.pursuit import GroupLayout, encode_in_slots, sweep_slots

_CHUNK_SIZE = 2**22  # elements of a [rows, width] or [rows, d] matrix


def attach_pursuit_gradient(
    codes: Codes,
    u: Tensor,
    dictionary: Tensor,
    layout: GroupLayout,
    round_count: int,
    proposal_count: int,
) -> Tensor:
    """Make the result of `encode_by_pursuit` differentiable in `u` and `dictionary`.

    Args:
        codes: Its codes for the other arguments, [n, width].
        u: [n, d] inputs.
        dictionary: [width, d], in the order of `layout`.
        layout: The groups of `dictionary`.
        round_count: The number of rounds.
        proposal_count: The maximum number of groups that a round adds to a sample.

    Returns:
        The values of `codes`, [entries].
    """
    return _Pursuit.apply(u, dictionary, codes, (layout, round_count, proposal_count))


class _Pursuit(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, u: Tensor, dictionary: Tensor, codes: Codes, settings: Any) -> Tensor:
        ctx.save_for_backward(u, dictionary)
        ctx.pattern, ctx.settings = codes.pattern, settings
        return codes.values.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        require_first_order("an encoder by pursuit")
        u, dictionary = (tensor.detach() for tensor in ctx.saved_tensors)
        layout, round_count, proposal_count = ctx.settings
        grad_u = torch.zeros_like(u)
        grad_dictionary = torch.zeros_like(dictionary) if ctx.needs_input_grad[1] else None
        nonzero = Codes(ctx.pattern, grad).filter_entries(grad != 0)
        if len(nonzero.values):
            for rows in nonzero.rows.unique().split(max(1, _CHUNK_SIZE // max(dictionary.shape))):
                updates: list[_SlotUpdate] = []
                sweep = partial(_record_sweeps, updates)
                _, residual = encode_in_slots(
                    sweep, u[rows], dictionary, layout, round_count, proposal_count
                )
                grad_codes = nonzero.select_rows(rows).to_dense()
                grad_u[rows] = _reverse_updates(
                    updates, dictionary, residual, grad_codes, grad_dictionary
                )
        return grad_u, grad_dictionary, None, None


class _SlotUpdate(NamedTuple):
    """One group per row, refitted as `new = is_kept * (old + frame @ residual)`."""

    change: Codes
    """[n, width]: `new - old`."""
    is_kept: Tensor
    """[entries]"""


def _record_sweeps(
    updates: list[_SlotUpdate],
    residual: Tensor,
    dictionary: Tensor,
    layout: GroupLayout,
    slots: Tensor,
    coefficients: Tensor,
    sweep_count: int,
) -> Tensor:
    """Run `sweep_slots` on one slot at a time, and append each update to `updates`."""
    sizes = layout.offsets.diff()[slots] * (slots >= 0)
    energies = residual.new_zeros(slots.shape)
    used_slots = sizes.any(0).nonzero()[:, 0].tolist()
    for slot in used_slots * sweep_count:
        rank, groups = int(sizes[:, slot].max()), slots[:, slot : slot + 1]
        current = coefficients[:, slot : slot + 1, :rank]
        old = current.clone()
        energy = sweep_slots.reference(residual, dictionary, layout, groups, current, 1)
        energies[:, slot] = energy[:, 0]
        starts = layout.offsets[groups[:, 0]]
        columns, rows = expand_ranges(starts, sizes[:, slot])
        pattern = CsrIndices.from_coo(rows, columns, len(slots), len(dictionary))
        change = (current - old)[rows, 0, columns - starts[rows]]
        updates.append(_SlotUpdate(Codes(pattern, change), energies[rows, slot] > 0))
    return energies


def _reverse_updates(
    updates: list[_SlotUpdate],
    dictionary: Tensor,
    residual: Tensor,
    grad_codes: Tensor,
    grad_dictionary: Tensor | None,
) -> Tensor:
    """Backpropagate `grad_codes`, [n, width], and return the gradient of the input, [n, d].

    `residual` is the pursuit's last. It and `grad_codes` are overwritten, and the gradient of
    `dictionary` is added to `grad_dictionary`.
    """
    grad_residual = torch.zeros_like(residual)
    for change, is_kept in reversed(updates):
        rows, columns = change.rows, change.columns
        grad_change = -sddmm(change.pattern, grad_residual, dictionary)
        grad_fit = is_kept * (grad_codes[rows, columns] + grad_change)
        grad_codes[rows, columns] = grad_fit - grad_change
        if grad_dictionary is not None:
            spmm_add_(change, dictionary, residual)
            terms = grad_fit[:, None] * residual[rows]
            terms -= change.values[:, None] * grad_residual[rows]
            grad_dictionary.index_add_(0, columns, terms)
        spmm_add_(change.with_values(grad_fit), dictionary, grad_residual)
    return grad_residual
