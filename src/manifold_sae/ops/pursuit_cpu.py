"""The CPU kernel of `encode_by_pursuit`, which stores each row's active groups without padding."""

from typing import NamedTuple

import numpy as np
import torch
from numba import prange
from torch import Tensor

from manifold_sae.ops.codes import Capacity, Codes, CsrIndices, compute_offsets, expand_ranges
from manifold_sae.ops.dense import Precision, matmul_no_grad
from manifold_sae.ops.dispatch import compile_inline, compile_kernel
from manifold_sae.ops.products import add_row, dot
from manifold_sae.ops.pursuit import GroupLayout, encode_by_pursuit, list_sweep_counts


class ActiveSet(NamedTuple):
    """Each sample's active groups, in order of selection, and their coefficients."""

    groups: Codes
    """[n, groups]: the squared norm of each group's coefficients."""
    coefficients: Tensor


@encode_by_pursuit.on_cpu
def _encode_by_pursuit_cpu(
    u: Tensor,
    dictionary: Tensor,
    layout: GroupLayout,
    round_count: int,
    proposal_count: int,
    precision: Precision = "float32",
    capacity: Capacity | None = None,
) -> tuple[Codes, Tensor]:
    if capacity is not None:
        arguments = (u, dictionary, layout, round_count, proposal_count, precision, capacity)
        return encode_by_pursuit.reference(*arguments)
    residual, dictionary = u.detach().clone(), dictionary.detach().contiguous()
    no_indices = layout.offsets[:0]
    empty = CsrIndices(no_indices.new_zeros(len(u) + 1), no_indices, len(layout.costs))
    support = ActiveSet(Codes(empty, u.new_empty(0)), u.new_empty(0))
    proposal_count = min(proposal_count, len(layout.costs))
    for sweep_count in list_sweep_counts(round_count):
        scores = matmul_no_grad(residual, dictionary, precision)
        support = _run_round(
            residual, scores, dictionary, layout, support, proposal_count, sweep_count
        )
    selected = support.groups.columns
    sizes = layout.offsets.diff()[selected]
    columns, _ = expand_ranges(layout.offsets[selected], sizes, len(support.coefficients))
    offsets = compute_offsets(sizes)[support.groups.pattern.offsets]
    return Codes(CsrIndices(offsets, columns, len(dictionary)), support.coefficients), residual


def _run_round(
    residual: Tensor,
    scores: Tensor,
    dictionary: Tensor,
    layout: GroupLayout,
    support: ActiveSet,
    proposal_count: int,
    sweep_count: int,
) -> ActiveSet:
    sizes, active = layout.offsets.diff(), support.groups.pattern
    starts = compute_offsets(sizes[active.columns])[active.offsets]
    # Each row gets scratch space for its active groups and the largest possible proposals.
    steps = torch.arange(len(residual) + 1)
    slot_offsets = active.offsets + steps * proposal_count
    value_offsets = starts + steps * int(sizes.topk(proposal_count).values.sum())
    groups = slot_offsets.new_empty(int(slot_offsets[-1]))
    energies, values = residual.new_empty(len(groups)), residual.new_empty(int(value_offsets[-1]))
    counts = slot_offsets.new_empty(2, len(residual))
    previous = (active.offsets, active.columns, starts, support.coefficients)
    scratch = (slot_offsets, value_offsets, groups, energies, values)
    scalar_count = int((sizes == 1).sum())
    inputs = (scores, dictionary, layout.offsets, layout.costs, layout.signed, scalar_count)
    _update_active_sets(residual, *inputs, *previous, proposal_count, sweep_count, *scratch, counts)
    kept, _ = expand_ranges(slot_offsets[:-1], counts[0])
    pattern = CsrIndices(compute_offsets(counts[0]), groups[kept], active.width)
    value_indices, _ = expand_ranges(value_offsets[:-1], counts[1])
    return ActiveSet(Codes(pattern, energies[kept]), values[value_indices])


@compile_kernel
def _update_active_sets(
    residual: np.ndarray,
    scores: np.ndarray,
    dictionary: np.ndarray,
    offsets: np.ndarray,
    costs: np.ndarray,
    signed: np.ndarray,
    scalar_count: int,
    active_offsets: np.ndarray,
    active: np.ndarray,
    starts: np.ndarray,
    coefficients: np.ndarray,
    proposal_count: int,
    sweep_count: int,
    slot_offsets: np.ndarray,
    value_offsets: np.ndarray,
    groups: np.ndarray,
    energies: np.ndarray,
    values: np.ndarray,
    counts: np.ndarray,
) -> None:
    for tile in prange(-(-len(residual) // 32)):
        gains = np.empty(len(costs), np.float32)
        best = np.empty(proposal_count, np.float32)
        trial = np.empty(dictionary.shape[0], np.float32)
        for row in range(32 * tile, min(32 * tile + 32, len(residual))):
            group_ids = groups[slot_offsets[row] : slot_offsets[row + 1]]
            coeffs, energy = values[value_offsets[row] :], energies[slot_offsets[row] :]
            _compute_gains(scores[row], offsets, costs, signed, scalar_count, gains)
            count = active_offsets[row + 1] - active_offsets[row]
            filled = starts[row + 1] - starts[row]
            for i in range(count):
                group_ids[i] = active[active_offsets[row] + i]
                gains[group_ids[i]] = 0
            for i in range(filled):
                coeffs[i] = coefficients[starts[row] + i]
            for _proposal in range(_select_proposals(gains, best, group_ids[count:])):
                for _ in range(offsets[group_ids[count] + 1] - offsets[group_ids[count]]):
                    coeffs[filled] = 0
                    filled += 1
                count += 1
            target, ids = residual[row], group_ids[:count]
            for _ in range(sweep_count):
                _sweep_groups(
                    target, dictionary, offsets, costs, signed, ids, coeffs, energy, trial
                )
            kept, written, read = 0, 0, 0
            for i in range(count):
                size = offsets[group_ids[i] + 1] - offsets[group_ids[i]]
                if energy[i] > 0:
                    group_ids[kept], energy[kept] = group_ids[i], energy[i]
                    for k in range(size):
                        coeffs[written + k] = coeffs[read + k]
                    kept += 1
                    written += size
                read += size
            counts[0, row], counts[1, row] = kept, written


@compile_inline
def _compute_gains(
    scores: np.ndarray,
    offsets: np.ndarray,
    costs: np.ndarray,
    signed: np.ndarray,
    scalar_count: int,
    gains: np.ndarray,
) -> None:
    for g in range(scalar_count):
        score = scores[g] if signed[g] | (scores[g] > 0) else np.float32(0)
        gains[g] = score * score - costs[g]
    for g in range(scalar_count, len(costs)):
        total = np.float32(0)
        for j in range(offsets[g], offsets[g + 1]):
            total += scores[j] * scores[j]
        gains[g] = total - costs[g]


@compile_inline
def _select_proposals(gains: np.ndarray, best: np.ndarray, selected: np.ndarray) -> int:
    """Write the groups of largest positive gain to `selected`, best first, and return the count."""
    count, threshold = 0, np.float32(0)
    for g in range(len(gains)):
        if gains[g] > threshold:
            i = min(count, len(best) - 1)
            while i > 0 and best[i - 1] < gains[g]:
                best[i], selected[i] = best[i - 1], selected[i - 1]
                i -= 1
            best[i], selected[i] = gains[g], g
            count = min(count + 1, len(best))
            if count == len(best):
                threshold = best[count - 1]
    return count


@compile_inline
def _sweep_groups(
    residual: np.ndarray,
    dictionary: np.ndarray,
    offsets: np.ndarray,
    costs: np.ndarray,
    signed: np.ndarray,
    groups: np.ndarray,
    values: np.ndarray,
    energies: np.ndarray,
    trial: np.ndarray,
) -> None:
    start = 0
    for i, g in enumerate(groups):
        first, size = offsets[g], offsets[g + 1] - offsets[g]
        energy = np.float32(0)
        for k in range(size):
            trial[k] = values[start + k] + dot(residual, dictionary[first + k])
            energy += trial[k] * trial[k]
        is_kept = energy > costs[g] and (size > 1 or signed[g] or trial[0] > 0)
        energies[i] = energy if is_kept else 0
        for k in range(size):
            new = trial[k] if is_kept else np.float32(0)
            if new != values[start + k]:
                add_row(residual, values[start + k] - new, dictionary[first + k])
                values[start + k] = new
        start += size
