"""The batch-wide top-k threshold, and the low-precision products that compute its scores."""

from functools import partial

import pytest
import torch
from torch.testing import assert_close

from manifold_sae.ops import above, matmul_no_grad, select_batch_topk
from manifold_sae.ops.avx2 import matmul_avx2
from manifold_sae.ops.dense import matmul_above
from manifold_sae.ops.int8 import compute_upper_bounds, matmul_int8, quantize_matrix
from manifold_sae.saes import SAESpec

needs_avx2 = pytest.mark.skipif(not torch.cpu.get_capabilities().get("avx2"), reason="needs AVX2")
LOW_PRECISIONS = ["bfloat16", pytest.param("int8", marks=needs_avx2)]
needs_vnni = pytest.mark.skipif(
    not torch.cpu.get_capabilities().get("avx512_vnni"), reason="needs AVX-512 VNNI"
)
APPROXIMATE_PRODUCTS = [
    pytest.param(partial(matmul_no_grad, precision="bfloat16"), id="bfloat16"),
    pytest.param(matmul_avx2, marks=needs_avx2),
    pytest.param(matmul_int8, marks=needs_vnni),
]


@pytest.mark.parametrize("hint", [0, 0.01, 1.9, 2.5, 100])
def test_batch_topk_selects_largest_entries_for_any_hint(hint):
    scores, bias = torch.randn(256, 300), torch.randn(300) / 4
    codes, threshold = select_batch_topk(scores, bias, 7.5, hint)
    kept, totals = codes.to_dense() != 0, scores + bias
    assert codes.l0 == pytest.approx(7.5, rel=0.005)
    assert totals[~kept].max() - 1e-5 <= threshold <= totals[kept].min() + 1e-5
    assert torch.equal(codes.values, scores[kept])


def test_batch_topk_weights_columns_by_cost():
    costs = torch.randint(1, 6, (300,)).float()
    codes, _ = select_batch_topk(torch.randn(256, 300), torch.zeros(300), 20, 0, costs=costs)
    assert costs[codes.columns].sum() / 256 == pytest.approx(20, rel=0.005)


@pytest.mark.parametrize("hint", [0, 5])
def test_batch_topk_selects_no_negative_entry(hint):
    scores = torch.randn(64, 10) - 1
    codes, threshold = select_batch_topk(scores, torch.zeros(10), 8, hint)
    assert (threshold, len(codes.values)) == (0, (scores > 0).sum())
    assert not select_batch_topk(-scores.abs(), torch.zeros(10), 8, hint)[0].l0


def test_batch_topk_threshold_is_accurate_with_outlier_row():
    scores = torch.randn(1024, 200)
    scores[0] *= 100  # like a language model's first token
    _, threshold = select_batch_topk(scores, torch.zeros(200), 8, 0)
    assert select_batch_topk(scores, torch.zeros(200), 8, threshold)[0].l0 == pytest.approx(
        8, rel=0.02
    )


@pytest.mark.usefixtures("threads")
@pytest.mark.parametrize("product", APPROXIMATE_PRODUCTS)
@pytest.mark.parametrize(("n", "width", "d"), [(1, 1, 193), (7, 33, 201), (103, 290, 768)])
def test_low_precision_product_has_bounded_error(product, n, width, d):
    x = torch.randn(n, d) * (3 * torch.randn(n, 1)).exp()
    weight = torch.randn(width, d) * torch.randn(width, 1).exp()
    x[-1] = weight[0]  # the largest product possible for two norms
    x[1:2], weight[1:2] = 0, 0
    scores = product(x, weight)
    assert scores.dtype == torch.float32
    norms = x.norm(dim=1, keepdim=True) * weight.norm(dim=1)
    assert ((scores - x @ weight.T).abs() <= 0.015 * norms).all()


@pytest.mark.parametrize("precision", LOW_PRECISIONS)
def test_low_precision_selects_similar_latents_with_exact_values(precision):
    sae = SAESpec(arch="topk", d_in=256, width=300, l0=8).build().requires_grad_(False)
    x = torch.randn(200, 256)
    sae.initialise(x, torch.Generator().manual_seed(0))
    exact, sae.precision = sae.code(x).to_dense(), precision
    approximate = sae.code(x)
    assert (exact[approximate.rows, approximate.columns] != 0).float().mean() > 0.95
    assert_close(
        approximate.values, (x @ sae.W_enc + sae.b_enc)[approximate.rows, approximate.columns]
    )


@pytest.mark.parametrize("product", APPROXIMATE_PRODUCTS)
def test_low_precision_product_propagates_nan(product):
    x, weight = torch.randn(3, 200), torch.randn(4, 200)
    x[1, 7] = weight[2, 9] = torch.nan
    assert torch.equal(product(x, weight).isnan(), (x @ weight.T).isnan())


@pytest.mark.parametrize("precision", ["float32", *LOW_PRECISIONS])
@pytest.mark.parametrize(
    ("n", "width", "d"),
    [(0, 5, 3), (4, 0, 3), (900, 0, 5), (9, 7, 1), (9, 1, 5), (1, 6, 2), (150, 70, 33)],
)
def test_matmul_no_grad_accepts_any_shape_and_layout(precision, n, width, d):
    x, weight = torch.randn(d, n).T, torch.randn(width, 2 * d, requires_grad=True)[:, ::2]
    scores, norms = (
        matmul_no_grad(x, weight, precision),
        x.norm(dim=1)[:, None] * weight.norm(dim=1),
    )
    assert scores.shape == (n, width) and not scores.requires_grad
    tolerance = 1e-6 if precision == "float32" else 0.02
    assert ((scores - x @ weight.T).abs() <= tolerance * norms).all()


@needs_vnni
@pytest.mark.parametrize("scale", [1e-25, 1, 1e15])
def test_int8_upper_bounds_hold_for_worst_case_rounding(scale):
    x, weight = torch.randn(40, 300) * torch.randn(300).exp(), torch.randn(60, 300)
    for rows, others in ((x[:10], weight[:10]), (weight[10:20], x[10:20])):
        levels, scales = quantize_matrix(others)
        rows.copy_((others - levels * scales[:, None]).sign())
    x[-1] = 0
    x *= scale
    slack = compute_upper_bounds(x, weight) - x.double() @ weight.double().T
    assert (slack >= 0).all()
    assert (slack <= 0.06 * x.double().norm(dim=1)[:, None] * weight.norm(dim=1)).all()


@pytest.mark.parametrize("floor", [-5, 2.5, 100])
def test_matmul_above_drops_no_entry_in_float32(floor):
    x, weight = torch.randn(260, 256), torch.randn(300, 256) / 16
    floors = floor + torch.rand(300) / 4
    expected = above.reference(x @ weight.T, floors).to_dense()
    assert_close(matmul_above(x, weight, floors, "float32").to_dense(), expected)
