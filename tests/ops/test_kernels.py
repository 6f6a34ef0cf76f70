"""Each CPU kernel against its reference, and the reference against dense linear algebra."""

import copy
import importlib
import pkgutil
from dataclasses import fields, is_dataclass

import pytest
import torch
from torch.nn.functional import normalize
from torch.testing import assert_close

from manifold_sae import ops
from manifold_sae.ops import Codes
from manifold_sae.ops.adam import AdamState, apply_adam_step
from manifold_sae.ops.codes import compute_offsets, count_firings, filter_pattern, transpose_codes
from manifold_sae.ops.dispatch import DispatchedOp
from manifold_sae.ops.frames import gather_group_entries, orthonormalize_groups
from manifold_sae.ops.layers import compute_nested_residuals
from manifold_sae.ops.products import LazySparseProduct, sddmm, spmm_add_
from manifold_sae.ops.pursuit import GroupLayout, encode_by_pursuit
from manifold_sae.ops.random import derive_keys, sample_uniform
from manifold_sae.ops.select import above, compute_group_norms, top_per_row

pytestmark = pytest.mark.usefixtures("threads")
sizes = pytest.mark.parametrize(
    ("n", "width", "d"), [(0, 5, 3), (1, 1, 1), (3, 7, 5), (67, 131, 33), (40, 1100, 16)]
)


def assert_approx_equal(actual, expected):
    assert_close(actual, expected, rtol=1e-4, atol=2e-4)


def assert_codes_equal(actual, expected):
    assert torch.equal(actual.pattern.offsets, expected.pattern.offsets)
    assert torch.equal(actual.columns, expected.columns)
    assert torch.equal(actual.values, expected.values)


def find_ops_with_cpu_kernels():
    modules = pkgutil.iter_modules(ops.__path__, f"{ops.__name__}.")
    return {
        value
        for module in modules
        for value in vars(importlib.import_module(module.name)).values()
        if isinstance(value, DispatchedOp) and "cpu" in value._kernels
    }


def build_example_arguments(make_codes):
    """Return arguments for each op, with 9 rows, 6 latents in 3 groups, and 8 dimensions."""
    codes, x, scores = make_codes(9, 6), torch.randn(9, 8), torch.randn(9, 6)
    weight, bias = torch.linalg.qr(torch.randn(8, 6)).Q.T.contiguous(), torch.randn(6)
    order, offsets = torch.randperm(6), torch.tensor([0, 1, 3, 6])
    tiers, gradient = codes.columns % 2, LazySparseProduct(make_codes(6, 9), x)
    layout = GroupLayout(offsets, torch.full((3,), 0.5), torch.zeros(3, dtype=torch.bool), 3)
    state = AdamState.create_zeros(weight)
    return {
        above: (scores, bias),
        apply_adam_step: (weight, state, None, gradient, 0.05, (0.9, 0.99), True),
        compute_group_norms: (scores, bias, offsets, torch.rand(3)),
        compute_nested_residuals: (codes, weight, x[0], x, tiers, torch.rand(2), True),
        count_firings: (codes,),
        encode_by_pursuit: (x, weight, layout, 2, 2),
        filter_pattern: (codes.pattern, codes.values > 0),
        gather_group_entries: (make_codes(9, 3).pattern, order, offsets, scores),
        orthonormalize_groups: (torch.randn(6, 8), order, offsets),
        sample_uniform: (derive_keys(7, torch.arange(9)), 5),
        sddmm: (codes.pattern, x, weight),
        spmm_add_: (codes, weight, x),
        top_per_row: (scores, bias, 2),
        transpose_codes: (codes, tiers, 2),
    }


def flatten_tensors(value):
    if isinstance(value, torch.Tensor):
        return [value]
    if is_dataclass(value):
        value = tuple(getattr(value, field.name) for field in fields(value))
    if isinstance(value, tuple):
        return [tensor for item in value for tensor in flatten_tensors(item)]
    return []


def test_every_cpu_kernel_matches_its_reference(make_codes):
    """A new kernel fails here until it has example arguments. In-place updates are compared too."""
    examples = build_example_arguments(make_codes)
    assert examples.keys() == find_ops_with_cpu_kernels()
    for op, arguments in examples.items():
        results = []
        for implementation in (op, op.reference):
            inputs = copy.deepcopy(arguments)
            output = implementation(*inputs)
            results.append({op.reference.__name__: flatten_tensors((output, inputs))})
        assert_approx_equal(*results)


@sizes
def test_spmm_add_matches_dense_product(make_codes, n, width, d):
    codes, matrix, start = make_codes(n, width), torch.randn(d, width).T, torch.randn(n, d)
    for implementation in (spmm_add_, spmm_add_.reference):
        assert_approx_equal(
            implementation(codes, matrix, start.clone()), start + codes.to_dense() @ matrix
        )


@sizes
def test_sddmm_matches_dense_product(make_codes, n, width, d):
    codes, x, matrix = make_codes(n, width), torch.randn(d, n).T, torch.randn(width, d)
    for implementation in (sddmm, sddmm.reference):
        assert_approx_equal(
            implementation(codes.pattern, x, matrix), (x @ matrix.T)[codes.rows, codes.columns]
        )


@sizes
def test_filter_pattern_and_count_firings_match_dense(make_codes, n, width, d):
    codes = make_codes(n, width)
    codes, mask = codes.with_values(codes.values.relu()), codes.values > 0
    for implementation in (filter_pattern, filter_pattern.reference):
        pattern, indices = implementation(codes.pattern, mask)
        assert torch.equal(pattern.rows, codes.rows[mask])
        assert torch.equal(pattern.columns, codes.columns[mask])
        assert torch.equal(codes.values[indices], codes.values[mask])
    for implementation in (count_firings, count_firings.reference):
        assert torch.equal(implementation(codes), codes.to_dense().count_nonzero(0))


@sizes
@pytest.mark.parametrize("tier_count", [1, 3])
def test_transpose_matches_dense(make_codes, n, width, d, tier_count):
    codes = make_codes(n, width)
    codes, tiers = (
        codes.with_values(codes.values.relu()),
        torch.randint(tier_count, codes.values.shape),
    )
    expected = torch.zeros(width, n, tier_count)
    expected[codes.columns, codes.rows, tiers] = codes.values
    for implementation in (transpose_codes, transpose_codes.reference):
        assert torch.equal(implementation(codes, tiers, tier_count).to_dense(), expected.flatten(1))


@pytest.mark.parametrize("lengths", [[1], [4, 4, 4], [1, 7, 0, 2, 12, 1]])
def test_orthonormalize_groups_returns_orthonormal_rows(lengths):
    matrix, order = torch.randn(sum(lengths), 33), torch.randperm(sum(lengths))
    actual, reference, offsets = (
        matrix.clone(),
        matrix.clone(),
        compute_offsets(torch.tensor(lengths)),
    )
    orthonormalize_groups(actual, order, offsets)
    orthonormalize_groups.reference(reference, order, offsets)
    assert_approx_equal(actual, reference)
    for rows in order.split(lengths):
        expected = matrix[rows] @ matrix[rows].T if len(rows) == 1 else torch.eye(len(rows))
        assert_approx_equal(actual[rows] @ actual[rows].T, expected)


@sizes
def test_above_matches_reference_on_ties_and_non_finite_scores(n, width, d):
    scores = torch.randint(-3, 4, (width, n)).float().T  # many equal their threshold exactly
    scores[:1], scores[1:2], scores[2:3, ::2] = -torch.inf, torch.inf, torch.nan
    for floors in (torch.randint(-1, 4, (width,)).float(), torch.tensor(2.0)):
        assert_codes_equal(above(scores, floors), above.reference(scores, floors))
        assert len(above(scores, floors).values) == (scores > floors).sum()


@sizes
def test_top_per_row_matches_reference(n, width, d):
    scores = (torch.randn(n, width) + 4 * torch.randn(n, 1)) * torch.randn(n, 1).exp()
    bias = torch.randn(width)
    for k in {1, min(5, width), width}:
        assert_codes_equal(top_per_row(scores, bias, k), top_per_row.reference(scores, bias, k))


@pytest.mark.parametrize("k", [1, 4, 19])
def test_top_per_row_takes_exactly_k_among_ties(k):
    scores, bias = torch.randint(-1, 2, (50, 19)).float(), torch.zeros(19)
    scores[0], scores[1], scores[2, 3:] = 0, torch.inf, -torch.inf
    for implementation in (top_per_row, top_per_row.reference):
        codes = implementation(scores, bias, k)
        assert (codes.columns.view(50, k).diff() > 0).all()
        assert_close(codes.values.view(50, k).sort(descending=True).values, scores.topk(k).values)


def test_top_per_row_propagates_nan():
    scores = torch.randn(4, 9)
    scores[1, 5] = torch.nan
    for implementation in (top_per_row, top_per_row.reference):
        assert implementation(scores, torch.zeros(9), 2).to_dense()[1, 5].isnan()


@pytest.mark.parametrize("n", [0, 1, 37])
@pytest.mark.parametrize("lengths", [[1], [4] * 70, [2] * 37, [4, 4, 3], [1, 7, 0, 2, 33, 1]])
def test_group_norms_match_dense_norms(n, lengths):
    scores, bias = torch.randn(n, sum(lengths)), torch.randn(sum(lengths))
    gains, offsets = torch.rand(len(lengths)), compute_offsets(torch.tensor(lengths))
    norms = torch.stack([part.norm(dim=1) for part in (scores + bias).split(lengths, 1)], 1)
    for implementation in (compute_group_norms, compute_group_norms.reference):
        assert_approx_equal(implementation(scores, bias, offsets, gains), norms * gains)


@pytest.mark.parametrize("n", [0, 1, 37])
def test_gather_group_entries_matches_dense_mask(make_codes, n):
    lengths = torch.tensor([1, 7, 0, 2, 33, 1])
    active, order, scores = make_codes(n, 6), torch.randperm(44), torch.randn(n, 44)
    arguments = (active.pattern, order, compute_offsets(lengths), scores)
    assert_codes_equal(gather_group_entries(*arguments), gather_group_entries.reference(*arguments))
    mask = (active.to_dense() != 0).repeat_interleave(lengths, 1)[:, order.argsort()]
    assert torch.equal(gather_group_entries(*arguments).to_dense(), scores * mask)


@sizes
@pytest.mark.parametrize("tier_count", [1, 3])
@pytest.mark.parametrize("with_value_gradients", [True, False])
def test_nested_residuals_match_reference(
    make_codes, n, width, d, tier_count, with_value_gradients
):
    codes, weight = make_codes(n, width), torch.randn(width, d) / width**0.5
    tier = torch.randint(tier_count, (width,))[codes.columns]
    arguments = (
        codes,
        weight,
        torch.randn(d),
        torch.randn(n, d),
        tier,
        torch.rand(tier_count),
        with_value_gradients,
    )
    assert_approx_equal(
        compute_nested_residuals(*arguments), compute_nested_residuals.reference(*arguments)
    )


@pytest.mark.parametrize(
    ("n", "count", "start"), [(0, 3, 0), (2, 0, 0), (5, 1, 0), (33, 71, 2**33)]
)
def test_sample_uniform_matches_reference(n, count, start):
    keys = derive_keys(7, torch.arange(n))
    assert torch.equal(
        sample_uniform(keys, count, start), sample_uniform.reference(keys, count, start)
    )


@pytest.mark.parametrize(("width", "d"), [(1, 2), (7, 5), (1100, 33)])
@pytest.mark.parametrize("parts", ["dense", "sparse", "dense sparse"])
@pytest.mark.parametrize("unit_rows", [True, False])
def test_adam_step_matches_reference(make_codes, width, d, parts, unit_rows):
    matrix = normalize(torch.randn(width, d))
    actual = (matrix, AdamState.create_zeros(matrix))
    reference = copy.deepcopy(actual)
    for _ in range(4):
        codes = make_codes(width, 9)
        dense = torch.randn(width, d) if "dense" in parts else None
        sparse_gradient = LazySparseProduct(codes, torch.randn(9, d)) if "sparse" in parts else None
        apply_adam_step(*actual, dense, sparse_gradient, 0.05, (0.9, 0.99), unit_rows)
        apply_adam_step.reference(*reference, dense, sparse_gradient, 0.05, (0.9, 0.99), unit_rows)
    assert_approx_equal(actual, reference)
    if unit_rows:
        assert_approx_equal(matrix.norm(dim=1), torch.ones(width))


def test_adam_step_on_one_column_matches_torch_adam():
    actual = torch.randn(11, 1)
    expected, state = actual.clone(), AdamState.create_zeros(actual)
    adam = torch.optim.Adam([expected], lr=0.05, betas=(0.9, 0.99), eps=1e-12)
    for _ in range(10):
        expected.grad = torch.randn(11, 1)
        apply_adam_step(actual, state, expected.grad, None, 0.05, (0.9, 0.99), False)
        adam.step()
    assert_approx_equal(actual, expected)


def test_adam_step_is_rotation_equivariant():
    rotation = torch.linalg.qr(torch.randn(6, 6)).Q
    matrix = normalize(torch.randn(9, 6))
    states = [(m, AdamState.create_zeros(m)) for m in (matrix, matrix @ rotation)]
    for gradient in torch.randn(5, 9, 6):
        for state, basis_gradient in zip(states, (gradient, gradient @ rotation), strict=True):
            apply_adam_step(*state, basis_gradient, None, 0.05, (0.9, 0.99), True)
    assert_approx_equal(states[0][0] @ rotation, states[1][0])


def test_adam_step_leaves_row_without_gradient_unchanged():
    matrix = normalize(torch.randn(3, 4))
    before, zero_gradient = (
        matrix.clone(),
        LazySparseProduct(Codes.from_dense(torch.zeros(3, 2)), torch.ones(2, 4)),
    )
    apply_adam_step(
        matrix, AdamState.create_zeros(matrix), None, zero_gradient, 0.05, (0.9, 0.99), True
    )
    assert_close(matrix, before)
