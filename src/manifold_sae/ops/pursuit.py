"""Sparse coding against a dictionary of orthonormal groups, by greedy coordinate descent.

It minimizes ‖u − c·W‖² + Σ cost(g) over the active groups g. A group with orthonormal rows has a
closed-form update: the projection of the other groups' residual, kept if its squared norm exceeds
the group's cost.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from manifold_sae.ops.codes import Capacity, Codes, find_range_ids
from manifold_sae.ops.dense import Precision, matmul_no_grad
from manifold_sae.ops.dispatch import DispatchedOp
from manifold_sae.ops.select import above, compute_group_norms

_SWEEPS = 2
_FINAL_SWEEPS = 4


class GroupLayout(NamedTuple):
    """The groups of a dictionary whose rows are ordered group by group, single rows first."""

    offsets: Tensor
    """Group g holds the rows from `offsets[g]` up to `offsets[g + 1]`."""
    costs: Tensor
    signed: Tensor
    """Whether a single row may take negative values. Larger groups always may."""
    max_size: int


@DispatchedOp
def encode_by_pursuit(
    u: Tensor,
    dictionary: Tensor,
    layout: GroupLayout,
    round_count: int,
    proposal_count: int,
    precision: Precision = "float32",
    capacity: Capacity | None = None,
) -> tuple[Codes, Tensor]:
    """Encode `u` by greedy group pursuit, without gradients.

    Each round scores every dictionary row against the residual, proposes each sample's best groups,
    and sweeps over the active and proposed groups, refitting or dropping each in turn.

    Args:
        u: [n, d] inputs.
        dictionary: [width, d], in the order of `layout`.
        layout: The groups of `dictionary`.
        round_count: The number of rounds.
        proposal_count: The maximum number of groups that a round adds to a sample.
        precision: The precision of the scores that select the proposals.
        capacity: If given, the codes are padded or truncated to its `entry_count`.

    Returns:
        The codes, [n, width], and the residual, [n, d].
    """
    return encode_in_slots(
        sweep_slots, u, dictionary, layout, round_count, proposal_count, precision, capacity
    )


def list_sweep_counts(round_count: int) -> list[int]:
    """List how many times each round visits a sample's groups."""
    return [_SWEEPS] * (round_count - 1) + [_FINAL_SWEEPS]


def encode_in_slots(
    sweep: Callable[..., Tensor],
    u: Tensor,
    dictionary: Tensor,
    layout: GroupLayout,
    round_count: int,
    proposal_count: int,
    precision: Precision = "float32",
    capacity: Capacity | None = None,
) -> tuple[Codes, Tensor]:
    """Run `encode_by_pursuit` with `sweep`, which has the signature of `sweep_slots`."""
    residual, dictionary = u.detach().clone(), dictionary.detach().contiguous()
    lanes = torch.arange(2 ** (layout.max_size - 1).bit_length(), device=u.device)
    slots, coefficients = lanes.new_empty(len(u), 0), u.new_empty(len(u), 0, len(lanes))
    for sweep_count in list_sweep_counts(round_count):
        scores = matmul_no_grad(residual, dictionary, precision)
        proposals = _propose_groups(scores, layout, slots, proposal_count)
        slots = torch.cat([slots, proposals], 1)
        coefficients = pad(coefficients, (0, 0, 0, proposals.shape[1]))
        is_active = sweep(residual, dictionary, layout, slots, coefficients, sweep_count) > 0
        order = (~is_active).byte().argsort(stable=True)
        if capacity is None:
            order = order[:, : int(pad(is_active.sum(1), (0, 1), value=1).max())]
        slots = slots.where(is_active, -1).gather(1, order)
        coefficients = coefficients.take_along_dim(order[..., None], 1)
    sizes = layout.offsets.diff()[slots] * (slots >= 0)
    entries = above((lanes < sizes[..., None]).flatten(1).float(), u.new_zeros(()), capacity)
    indices = entries.rows, entries.columns // len(lanes), entries.columns % len(lanes)
    columns = layout.offsets[slots[indices[:2]]] + indices[2]
    pattern = entries.pattern.with_columns(columns, len(dictionary))
    return Codes(pattern, pattern.zero_padding(coefficients[indices])), residual


def _propose_groups(scores: Tensor, layout: GroupLayout, slots: Tensor, count: int) -> Tensor:
    """Select up to `count` groups per row that are not in `slots`, best first; −1 pads a row."""
    lower_bounds = _compute_lower_bounds(layout)[find_range_ids(layout.offsets, scores.shape[1])]
    ones, zeros = torch.ones_like(layout.costs), torch.zeros_like(lower_bounds)
    norms = compute_group_norms(scores.maximum(lower_bounds), zeros, layout.offsets, ones)
    gains = norms.square_().sub_(layout.costs)
    gains.scatter_reduce_(1, slots.clamp(min=0), torch.where(slots < 0, torch.inf, 0.0), "amin")
    best = gains.topk(min(count, len(layout.costs)))
    return best.indices.where(best.values > 0, -1)


def _compute_lower_bounds(layout: GroupLayout) -> Tensor:
    return torch.where(layout.signed | (layout.offsets.diff() > 1), -torch.inf, 0.0)


@DispatchedOp
def sweep_slots(
    residual: Tensor,
    dictionary: Tensor,
    layout: GroupLayout,
    slots: Tensor,
    coefficients: Tensor,
    sweep_count: int,
) -> Tensor:
    """Refit or drop each row's groups in turn. Updates `residual` and `coefficients` in place.

    Args:
        residual: [n, d].
        dictionary: [latents, d], in the order of `layout`.
        layout: The groups of `dictionary`.
        slots: [n, slots] groups, or −1 for an empty slot.
        coefficients: [n, slots, rank], where rank is a power of two that no group's size exceeds.
        sweep_count: How many times each slot is visited.

    Returns:
        [n, slots]: the squared norm of each slot's coefficients.
    """
    sizes, energies = layout.offsets.diff(), residual.new_zeros(slots.shape)
    lower_bounds = _compute_lower_bounds(layout)
    axes = torch.arange(coefficients.shape[2], device=slots.device)
    for _ in range(sweep_count):
        for slot, group in enumerate(slots.T):
            exists = (group >= 0)[:, None] & (axes < sizes[group, None])
            frame = dictionary[(layout.offsets[:-1][group, None] + axes) * exists]
            frame, old = frame * exists[..., None], coefficients[:, slot]
            new = (old + (frame @ residual[..., None])[..., 0]).maximum(lower_bounds[group, None])
            energies[:, slot] = new.square().sum(1)
            energies[:, slot] *= energies[:, slot] > layout.costs[group]
            new *= energies[:, slot, None] > 0
            residual -= ((new - old)[:, None] @ frame)[:, 0]
            coefficients[:, slot] = new
    return energies
