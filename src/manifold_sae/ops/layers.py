"""Differentiable sparse layers, from which the architectures are built."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from manifold_sae.core.errors import UserError
from manifold_sae.ops.codes import Codes, CsrIndices
from manifold_sae.ops.dispatch import DispatchedOp, compile_kernel
from manifold_sae.ops.memory_pool import allocate_pooled
from manifold_sae.ops.products import LazySparseProduct, add_rows, dot, sddmm, spmm_add_

_SPARSE_GRAD = "sparse_grad"


@contextmanager
def defer_gradients(weights: Iterable[Tensor]) -> Iterator[dict[Tensor, list[LazySparseProduct]]]:
    """Collect the sparse layers' gradients of `weights` as lazy products, instead of in `.grad`.

    The optimizer then computes each gradient row as it uses it, so no [width, d] gradient is
    stored. Inside the context, each weight has its list as the attribute `sparse_grad`.

    Args:
        weights: [width, d] leaf tensors.

    Yields:
        For each weight, the list to which `backward` appends the terms of its gradient.
    """
    gradients: dict[Tensor, list[LazySparseProduct]] = {weight: [] for weight in weights}
    for weight, terms in gradients.items():
        setattr(weight, _SPARSE_GRAD, terms)
    try:
        yield gradients
    finally:
        for weight in gradients:
            delattr(weight, _SPARSE_GRAD)


def require_first_order(operation: str) -> None:
    """Reject `create_graph` in the backward pass of `operation`, which records no graph.

    `once_differentiable` would let `torch.autograd.grad` omit the operation's terms silently.
    """
    if torch.is_grad_enabled():
        raise UserError(f"{operation} has no second derivative, so create_graph must be False")


def _compute_weight_gradient(
    weight: Tensor, codes: Codes, x: Tensor, tiers: Tensor | None = None
) -> Tensor | None:
    """Return the gradient codes.T @ x, or defer it and return None if `weight` collects it."""
    if torch.is_grad_enabled() and tiers is None:  # a backward pass with `create_graph`
        order = codes.columns.argsort(stable=True)
        pattern = CsrIndices.from_coo(codes.columns, codes.rows[order], codes.width, len(x))
        return sparse_matmul(Codes(pattern, codes.values[order]), x)
    gradient = LazySparseProduct.from_transposed(codes, x, tiers)
    if (terms := getattr(weight, _SPARSE_GRAD, None)) is None:
        return gradient.to_dense()
    terms.append(gradient)
    return None


def sparse_matmul(codes: Codes, weight: Tensor) -> Tensor:
    """Compute codes @ weight, with gradients for both.

    Args:
        codes: [rows, width].
        weight: [width, d].

    Returns:
        [rows, d].
    """
    return _SparseMatmul.apply(codes.values, weight, codes.pattern)


class _SparseMatmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, weight: Tensor, pattern: CsrIndices) -> Tensor:
        ctx.save_for_backward(values, weight)
        ctx.pattern = pattern
        return LazySparseProduct(Codes(pattern, values), weight).to_dense()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        values, weight = ctx.saved_tensors
        pattern = ctx.pattern
        grad_values = grad_weight = None
        if ctx.needs_input_grad[0]:
            grad_values = project_sparse(grad, weight, pattern)
        if ctx.needs_input_grad[1]:
            grad_weight = _compute_weight_gradient(weight, Codes(pattern, values), grad)
        return grad_values, grad_weight, None


def project_sparse(
    x: Tensor, weight: Tensor, pattern: CsrIndices, precomputed: Tensor | None = None
) -> Tensor:
    """Compute the entries of x @ weight.T that are in `pattern`, with gradients.

    Args:
        x: [rows, d].
        weight: [width, d].
        pattern: [rows, width] entries to compute.
        precomputed: [entries] values of the result, if known. They skip the forward computation.

    Returns:
        [entries].
    """
    return _SparseProjection.apply(x, weight, pattern, precomputed)


class _SparseProjection(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, pattern: CsrIndices, precomputed: Tensor | None
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.pattern = pattern
        return sddmm(pattern, x, weight) if precomputed is None else precomputed.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        pattern = ctx.pattern
        grad_x = grad_weight = None
        if ctx.needs_input_grad[0]:
            grad_x = sparse_matmul(Codes(pattern, grad), weight)
        if ctx.needs_input_grad[1]:
            grad_weight = _compute_weight_gradient(weight, Codes(pattern, grad), x)
        return grad_x, grad_weight, None, None


def inject_weight_gradient(weight: Tensor, codes: Codes, x: Tensor, tiers: Tensor) -> Tensor:
    """Return a scalar zero whose gradient in `weight` is codes.T @ x.

    Args:
        weight: [width, d].
        codes: [rows, width].
        x: [rows, tier_count, d].
        tiers: [entries] index of the vector in its row of `x` that each entry multiplies.
    """
    return _InjectedGradient.apply(weight, codes, x, tiers)


class _InjectedGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, codes: Codes, x: Tensor, tiers: Tensor) -> Tensor:
        ctx.save_for_backward(weight, x, tiers)
        ctx.codes = codes
        return weight.new_zeros(())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, x, tiers = ctx.saved_tensors
        scaled = Codes(ctx.codes.pattern, ctx.codes.values * grad)
        return _compute_weight_gradient(weight, scaled, x, tiers), None, None, None


def squared_error(
    codes: Codes,
    weight: Tensor,
    bias: Tensor,
    x: Tensor,
    tiers: Tensor | None = None,
    shares: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Compute the mean over rows of ‖codes @ weight + bias − x‖².

    With `tiers` and `shares`, the loss is nested: Σ_t shares[t]·(the error when only the latents of
    tiers up to t are decoded).

    Args:
        codes: [rows, width].
        weight: [width, d] decoder.
        bias: [d].
        x: [rows, d] targets, which get no gradient.
        tiers: [width] integer tier of each latent.
        shares: [tier_count] loss weight of each tier.

    Returns:
        The differentiable loss, and the error of the full code without gradient, both scalars.
    """
    if tiers is None or shares is None:
        tier, shares = torch.zeros_like(codes.columns), x.new_ones(1)
    else:
        tier = tiers.index_select(0, codes.columns)
    return _SquaredError.apply(codes.values, weight, bias, codes.pattern, x, tier, shares)


class _SquaredError(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        values: Tensor,
        weight: Tensor,
        bias: Tensor,
        pattern: CsrIndices,
        x: Tensor,
        tier: Tensor,
        tier_weights: Tensor,
    ) -> tuple[Tensor, Tensor]:
        errors, ctx.output_grads, ctx.value_grads = compute_nested_residuals(
            Codes(pattern, values), weight, bias, x, tier, tier_weights, ctx.needs_input_grad[0]
        )
        ctx.save_for_backward(values, weight)
        ctx.pattern, ctx.tier = pattern, tier
        errors = errors.mean(0)
        full_error = errors[-1].clone()
        ctx.mark_non_differentiable(full_error)
        return errors @ tier_weights, full_error

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        values, weight = ctx.saved_tensors
        factor = grad * (2 / ctx.pattern.row_count)
        grad_values = ctx.value_grads * factor if ctx.needs_input_grad[0] else None
        grad_weight = grad_bias = None
        if ctx.needs_input_grad[1]:
            scaled = Codes(ctx.pattern, values * factor)
            grad_weight = _compute_weight_gradient(weight, scaled, ctx.output_grads, ctx.tier)
        if ctx.needs_input_grad[2]:
            grad_bias = ctx.output_grads[:, 0].sum(0) * factor
        return grad_values, grad_weight, grad_bias, None, None, None, None


@DispatchedOp
def compute_nested_residuals(
    codes: Codes,
    weight: Tensor,
    bias: Tensor,
    x: Tensor,
    tier: Tensor,
    tier_weights: Tensor,
    with_value_gradients: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Compute the nested reconstruction errors and their unscaled gradients.

    Args:
        codes: [rows, width].
        weight: [width, d] decoder.
        bias: [d].
        x: [rows, d] targets.
        tier: [entries] tier of each entry.
        tier_weights: [tier_count] loss weight of each tier.
        with_value_gradients: If false, the last result is zero.

    Returns:
        The squared residual norms, [rows, tier_count]. The output gradients, [rows, tier_count, d]:
        for each tier, the weighted sum of the residuals that it contributes to. The value
        gradients, [entries]: the dot product of each entry's output gradient and decoder row.
    """
    tier_count = len(tier_weights)
    tiered, order = codes.split_by_tier(tier, tier_count)
    parts = spmm_add_.reference(tiered, weight, x.new_zeros(tiered.row_count, x.shape[1]))
    residuals = parts.unflatten(0, (-1, tier_count)).cumsum(1) + (bias - x)[:, None]
    output_grads = (residuals * tier_weights[:, None]).flip(1).cumsum(1).flip(1)
    value_grads = torch.zeros_like(codes.values)
    if with_value_gradients:
        value_grads[order] = sddmm.reference(tiered.pattern, output_grads.flatten(0, 1), weight)
    return residuals.square().sum(-1), output_grads, value_grads


@compute_nested_residuals.on_cpu
def _compute_nested_residuals_cpu(
    codes: Codes,
    weight: Tensor,
    bias: Tensor,
    x: Tensor,
    tier: Tensor,
    tier_weights: Tensor,
    with_value_gradients: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    errors = x.new_empty(len(x), len(tier_weights))
    output_grads = allocate_pooled(*errors.shape, x.shape[1])
    value_grads = torch.zeros_like(codes.values)
    entries = (codes.pattern.offsets, codes.columns, codes.values.contiguous(), tier)
    dense = (weight.contiguous(), bias, x.contiguous(), tier_weights)
    _fill_residuals(*entries, *dense, with_value_gradients, errors, output_grads, value_grads)
    return errors, output_grads, value_grads


@compile_kernel
def _fill_residuals(
    offsets: np.ndarray,
    columns: np.ndarray,
    values: np.ndarray,
    tier: np.ndarray,
    weight: np.ndarray,
    bias: np.ndarray,
    x: np.ndarray,
    tier_weights: np.ndarray,
    with_value_gradients: bool,
    errors: np.ndarray,
    output_grads: np.ndarray,
    value_grads: np.ndarray,
) -> None:
    tier_count, d = len(tier_weights), len(bias)
    for row in prange(len(x)):
        start, stop = offsets[row], offsets[row + 1]
        for t in range(tier_count):
            residual, target = output_grads[row, t], x[row]
            previous = output_grads[row, max(t - 1, 0)]
            if t == 0:
                for j in range(d):
                    residual[j] = bias[j] - target[j]
            else:
                for j in range(d):
                    residual[j] = previous[j]
            first = start
            while first < stop:  # each contiguous range of this tier's entries
                last = first
                while last < stop and tier[last] == t:
                    last += 1
                if last > first:
                    add_rows(residual, columns[first:last], values[first:last], weight)
                first = last + 1
            errors[row, t] = dot(residual, residual)
        for t in range(tier_count - 1, -1, -1):
            output_grad, tier_weight = output_grads[row, t], tier_weights[t]
            if t == tier_count - 1:
                for j in range(d):
                    output_grad[j] *= tier_weight
            else:
                next_grad = output_grads[row, t + 1]
                for j in range(d):
                    output_grad[j] = tier_weight * output_grad[j] + next_grad[j]
        if with_value_gradients:  # the decoder rows are still in cache
            for entry in range(start, stop):
                value_grads[entry] = dot(output_grads[row, tier[entry]], weight[columns[entry]])
