"""The sweeps of pursuit. One program keeps one row's residual in registers throughout."""

import triton
import triton.language as tl
from torch import Tensor

from manifold_sae.ops.cuda.rows import launch_kernel, load_row, store_row
from manifold_sae.ops.pursuit import GroupLayout, sweep_slots


@sweep_slots.on_cuda
def _sweep_slots(
    residual: Tensor,
    dictionary: Tensor,
    layout: GroupLayout,
    slots: Tensor,
    coefficients: Tensor,
    sweep_count: int,
) -> Tensor:
    energies, (row_count, d) = residual.new_zeros(slots.shape), residual.shape
    padded = triton.next_power_of_2(d)
    groups = (layout.offsets, layout.costs, layout.signed)
    inputs = (residual, dictionary, *groups, slots, coefficients, energies)
    sizes = (slots.shape[1], sweep_count, coefficients.shape[2], d, padded)
    launch_kernel(
        _sweep_row, (row_count,), *inputs, *sizes, num_warps=min(16, max(1, padded // 512))
    )
    return energies


@triton.jit(do_not_specialize=["slot_count", "sweep_count"])
def _sweep_row(
    residuals: tl.tensor,
    dictionary: tl.tensor,
    offsets: tl.tensor,
    costs: tl.tensor,
    signed: tl.tensor,
    slots: tl.tensor,
    coefficients: tl.tensor,
    energies: tl.tensor,
    slot_count: tl.tensor,
    sweep_count: tl.tensor,
    RANK: tl.constexpr,
    d: tl.constexpr,
    D: tl.constexpr,
) -> None:
    row, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, RANK)
    residual = load_row(residuals, row, d, D)
    for _ in range(sweep_count):
        for slot in range(row * slot_count, (row + 1) * slot_count):
            group = tl.load(slots + slot)
            if group >= 0:
                first = tl.load(offsets + group)
                size = tl.load(offsets + group + 1) - first
                old = tl.load(coefficients + slot * RANK + lanes)
                new = old
                for k in range(size):
                    overlap = tl.sum(residual * load_row(dictionary, first + k, d, D))
                    new += tl.where(lanes == k, overlap, 0.0)
                is_signed = (size > 1) | (tl.load(signed + group) != 0)
                new = tl.where(is_signed | (new > 0), new, 0.0)
                energy = tl.sum(new * new)
                energy = tl.where(energy > tl.load(costs + group), energy, 0.0)
                new = tl.where(energy > 0, new, 0.0)
                for k in range(size):
                    change = tl.sum(tl.where(lanes == k, new - old, 0.0))
                    residual -= change * load_row(dictionary, first + k, d, D)
                tl.debug_barrier()  # every warp must have read the old coefficients
                tl.store(coefficients + slot * RANK + lanes, new)
                tl.store(energies + slot, energy)
        tl.debug_barrier()
    store_row(residuals, row, residual, d, D)
