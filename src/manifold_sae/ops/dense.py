"""The dense matrix product of a training step, in the fastest precision of the hardware."""

from functools import cache
from typing import Literal

import torch
from torch import Tensor

from manifold_sae.core.errors import UserError
from manifold_sae.ops.avx2 import can_emit_avx2, matmul_avx2
from manifold_sae.ops.codes import Codes
from manifold_sae.ops.int8 import compute_upper_bounds, matmul_int8
from manifold_sae.ops.products import sddmm
from manifold_sae.ops.select import above

Precision = Literal["float32", "bfloat16", "int8"]

# Below this range, quantization costs as much as it saves; above it, its error is too large.
_AVX2_DIMENSIONS = range(64, 4097)
_MIN_ONEDNN_ELEMENTS = 4096
_MIN_DIMENSION_FOR_BOUNDS = 256
_MAX_CANDIDATE_FRACTION = 0.1  # a candidate costs about five entries of a dense product


def resolve_precision(
    requested: Precision | Literal["auto"], device: torch.device, d: int
) -> Precision:
    """Resolve the precision of the dense product.

    Args:
        requested: A precision, or `auto`, which depends on the instruction set and not on timing,
            so that it is deterministic.
        device: The device that computes the product.
        d: The input dimension.

    Returns:
        The precision to pass to `matmul_no_grad`.
    """
    capabilities = torch.cpu.get_capabilities() if device.type == "cpu" else {}
    if requested == "int8" and not capabilities.get("avx2"):
        raise UserError(f"precision 'int8' needs a CPU with AVX2, but device={device} has none")
    if requested != "auto":
        return requested
    if device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False):
        return "bfloat16"
    if capabilities.get("avx512_vnni"):
        return "int8"
    if any(capabilities.get(name) for name in ("amx_bf16", "avx512_bf16", "bf16")):
        return "bfloat16"
    if capabilities.get("avx2") and not capabilities.get("avx512_f") and d in _AVX2_DIMENSIONS:
        return "int8" if can_emit_avx2() else "float32"
    return "float32"


def matmul_no_grad(x: Tensor, weight: Tensor, precision: Precision) -> Tensor:
    """Compute x @ weight.T without gradients.

    Args:
        x: [n, d].
        weight: [width, d].
        precision: The operands' precision. Below float32, use the result only to select entries.
            `int8` computes in float32 if there is no VNNI and Numba may not emit AVX2.

    Returns:
        [n, width] in float32.
    """
    if precision == "int8":
        if _has_cpu_feature("avx512_vnni"):
            return matmul_int8(x, weight)
        if can_emit_avx2():
            return matmul_avx2(x, weight)
        precision = "float32"
    if precision == "float32" and _is_onednn_faster(x):
        return torch.ops.mkldnn._linear_pointwise(x.detach(), weight.detach(), None, "none", [], "")
    x, weight = x.detach(), weight.detach()
    if x.is_cuda and precision == "bfloat16":  # float32 output saves a pass over the scores
        return torch.mm(x.bfloat16(), weight.bfloat16().T, out_dtype=torch.float32)
    dtype = getattr(torch, precision)
    return (x.to(dtype) @ weight.to(dtype).T).float()


def matmul_above(x: Tensor, weight: Tensor, thresholds: Tensor, precision: Precision) -> Codes:
    """Compute the entries of x @ weight.T that exceed their column's threshold.

    In float32, a large product is computed only where an int8 upper bound exceeds the threshold.

    Args:
        x: [n, d].
        weight: [width, d].
        thresholds: [width].
        precision: As in `matmul_no_grad`.

    Returns:
        [n, width] codes, without gradients.
    """
    is_large = min(*x.shape, len(weight)) >= _MIN_DIMENSION_FOR_BOUNDS
    if precision == "float32" and is_large and x.is_cpu and _has_cpu_feature("avx512_vnni"):
        candidates = above(compute_upper_bounds(x, weight), thresholds)
        if len(candidates.columns) <= _MAX_CANDIDATE_FRACTION * len(x) * len(weight):
            values = sddmm(candidates.pattern, x, weight)
            is_above = values > thresholds.index_select(0, candidates.columns)
            return candidates.with_values(values).filter_entries(is_above)
    return above(matmul_no_grad(x, weight, precision), thresholds)


def _is_onednn_faster(x: Tensor) -> bool:
    """Return whether oneDNN beats torch's default, MKL, which does not use AVX-512 on AMD CPUs."""
    return x.is_cpu and x.numel() >= _MIN_ONEDNN_ELEMENTS and _has_cpu_feature("avx512_f")


@cache
def _has_cpu_feature(feature: str) -> bool:
    return bool(torch.cpu.get_capabilities().get(feature))
