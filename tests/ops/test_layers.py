"""The sparse layers' values and gradients against dense autograd."""

import pytest
import torch
from torch.testing import assert_close

from manifold_sae.ops import Codes, project_sparse, sparse_matmul, squared_error
from manifold_sae.ops.dispatch import DispatchedOp
from manifold_sae.ops.layers import defer_gradients

N, WIDTH, D = 37, 21, 11


@pytest.fixture(autouse=True, params=["kernels", "references"])
def implementation(request, monkeypatch):
    if request.param == "references":
        monkeypatch.setattr(DispatchedOp, "__call__", lambda self, *args: self.reference(*args))


def create_leaf_tensors(*shapes):
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def assert_values_and_gradients_close(actual, dense, inputs):
    grad_output = torch.randn_like(dense)
    results = [(out, *torch.autograd.grad(out, inputs, grad_output)) for out in (actual, dense)]
    assert_close(*results, rtol=1e-4, atol=1e-4)


def test_sparse_matmul_matches_dense_autograd(make_codes):
    codes, (weight,) = make_codes(N, WIDTH), create_leaf_tensors((WIDTH, D))
    inputs = [codes.values.requires_grad_(), weight]
    assert_values_and_gradients_close(
        sparse_matmul(codes, weight), codes.to_dense() @ weight, inputs
    )


@pytest.mark.parametrize("is_precomputed", [True, False])
def test_project_sparse_matches_dense_autograd(make_codes, is_precomputed):
    codes, (x, weight) = make_codes(N, WIDTH), create_leaf_tensors((N, D), (WIDTH, D))
    dense = (x @ weight.T)[codes.rows, codes.columns]
    actual = project_sparse(x, weight, codes.pattern, dense.detach() if is_precomputed else None)
    assert_values_and_gradients_close(actual, dense, [x, weight])


@pytest.mark.parametrize("nested", [True, False])
def test_squared_error_matches_dense_autograd(make_codes, nested):
    codes, (weight, bias), x = (
        make_codes(N, WIDTH),
        create_leaf_tensors((WIDTH, D), (D,)),
        torch.randn(N, D),
    )
    inputs = [codes.values.requires_grad_(), weight, bias]
    tiers, tier_weights = torch.randint(3, (WIDTH,)), torch.tensor([0.2, 0.5, 0.7])
    errors = torch.stack(
        [
            ((codes.to_dense() * (tiers <= t)) @ weight + bias - x).square().sum() / N
            for t in range(3)
        ]
    )
    loss, full_error = squared_error(
        codes, weight, bias, x, *((tiers, tier_weights) if nested else ())
    )
    assert_close(full_error, errors[-1])
    assert_values_and_gradients_close(loss, errors @ tier_weights if nested else errors[-1], inputs)


def test_empty_codes_give_zero_weight_gradient():
    (weight, bias), codes = (
        create_leaf_tensors((WIDTH, D), (D,)),
        Codes.from_dense(torch.zeros(N, WIDTH)),
    )
    squared_error(codes, weight, bias, torch.zeros(N, D))[0].backward()
    assert not weight.grad.any()
    assert_close(bias.grad, 2 * bias.detach())


def test_deferred_gradients_sum_to_dense_gradients(make_codes):
    pattern, x = make_codes(N, WIDTH).pattern, torch.randn(N, D)
    tied, other, bias = create_leaf_tensors((WIDTH, D), (WIDTH, D), (D,))

    def compute_loss():
        codes = Codes(pattern, project_sparse(x, tied, pattern))
        decoded = sparse_matmul(codes, tied) + sparse_matmul(codes, other)
        return squared_error(codes, tied, bias, x)[0] + decoded.square().mean() + tied.sum()

    expected = torch.autograd.grad(compute_loss(), [tied, other])
    with defer_gradients([tied]) as deferred:
        compute_loss().backward()
    assert len(deferred[tied]) == 3
    assert torch.equal(tied.grad, torch.ones(WIDTH, D))  # only the dense term
    total = tied.grad + sum(part.to_dense() for part in deferred[tied])
    assert_close((total, other.grad), expected, rtol=1e-4, atol=1e-3)
    assert_close(torch.autograd.grad(compute_loss(), [tied, other]), expected)
