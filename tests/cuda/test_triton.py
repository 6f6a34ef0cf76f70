"""Each Triton kernel against its reference."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import pytest
import scipy.stats
import torch
from torch.nn.functional import normalize
from torch.testing import assert_close

from manifold_sae.ops import Codes
from manifold_sae.ops.adam import AdamState, apply_adam_step
from manifold_sae.ops.codes import Capacity, transpose_codes
from manifold_sae.ops.frames import orthonormalize_groups
from manifold_sae.ops.layers import compute_nested_residuals
from manifold_sae.ops.products import LazySparseProduct, sddmm, spmm_add_
from manifold_sae.ops.pursuit import GroupLayout, sweep_slots
from manifold_sae.ops.random import derive_keys
from manifold_sae.ops.select import above, compute_group_norms, top_per_row, update_batch_threshold
from manifold_sae.worlds.distribution import FeatureDistribution
from manifold_sae.worlds.sampler import draw_firings

sizes = pytest.mark.parametrize(
    ("n", "width", "d"), [(0, 5, 3), (1, 1, 1), (4, 70, 5), (3, 9, 1100)]
)


@pytest.fixture
def randn(cuda, use_kernels):
    use_kernels()
    return lambda *shape: torch.randn(shape, device=cuda)


@pytest.fixture
def sparse(randn):
    """Makes codes with an empty first row and a full last one."""

    def make(height, width):
        dense = randn(height, width) * (randn(height, width) > 0.5)
        dense[:1], dense[-1:] = 0, randn(width)
        return Codes.from_dense(dense)

    return make


def assert_near(actual, expected):
    assert_close(actual, expected, rtol=1e-4, atol=2e-4)


@sizes
def test_spmm_add_matches_its_reference(randn, sparse, n, width, d):
    codes, matrix, out = sparse(n, width), randn(d, width).T, randn(d, n).T
    expected = spmm_add_.reference(codes, matrix, out.clone())
    assert spmm_add_(codes, matrix, out) is out
    assert_near(out, expected)


@sizes
def test_sddmm_matches_its_reference(randn, sparse, n, width, d):
    arguments = (sparse(n, width).pattern, randn(d, n).T, randn(width, d))
    assert_near(sddmm(*arguments), sddmm.reference(*arguments))


@sizes
@pytest.mark.parametrize(("depth", "with_slopes"), [(1, True), (3, True), (2, False)])
@pytest.mark.slow
def test_nested_residuals_match_their_reference(randn, sparse, n, width, d, depth, with_slopes):
    codes, weight = sparse(n, width), normalize(randn(width, d))
    tier = randn(width, depth).argmax(1)[codes.columns]
    arguments = (codes, weight, randn(d), randn(n, d), tier, randn(depth).abs(), with_slopes)
    assert_near(
        compute_nested_residuals(*arguments), compute_nested_residuals.reference(*arguments)
    )


@pytest.mark.parametrize(
    ("width", "d", "parts", "unit_rows"),
    [(3, 1, "dense", False), (4, 5, "sparse", True), (3, 300, "dense sparse", True)],
)
@pytest.mark.slow
def test_adam_step_matches_its_reference(randn, sparse, width, d, parts, unit_rows):
    matrix = normalize(randn(d, width).T)
    fast = (matrix, AdamState.create_zeros(matrix))
    plain = copy.deepcopy(fast)
    for _ in range(3):
        dense = randn(width, d) if "dense" in parts else None
        sums = LazySparseProduct(sparse(width, 200), randn(200, d)) if "sparse" in parts else None
        apply_adam_step(*fast, dense, sums, 0.05, (0.9, 0.99), unit_rows)
        apply_adam_step.reference(*plain, dense, sums, 0.05, (0.9, 0.99), unit_rows)
    assert_near(fast, plain)


def assert_same_codes(actual, expected):
    tensors = [(c.pattern.offsets, c.columns, c.values, c.pattern.mask) for c in (actual, expected)]
    assert_close(*tensors, rtol=0, atol=0)


@pytest.mark.parametrize(("n", "width"), [(0, 5), (1, 1), (5, 70), (2, 17_000)])
@pytest.mark.slow
def test_above_matches_its_reference(randn, n, width):
    scores, floors = randn(n, width), randn(width) + 1
    scores[:1, :40] = 9  # a word with all 32 bits set
    assert_same_codes(above(scores, floors), above.reference(scores, floors))


@pytest.mark.parametrize("entry_count", [40, 700])
def test_above_pads_or_truncates_to_the_capacity(randn, cuda, entry_count):
    scores, floors = randn(6, 100), randn(100)
    fast, plain = (Capacity(entry_count, torch.zeros((), device=cuda).long()) for _ in range(2))
    assert_same_codes(above(scores, floors, fast), above.reference(scores, floors, plain))
    assert fast.peak_demand == plain.peak_demand == (scores > floors).sum()


@pytest.mark.parametrize(("width", "k"), [(1, 1), (70, 5), (70, 70), (2100, 33)])
@pytest.mark.parametrize("offset", [-9, 0])
@pytest.mark.slow
def test_top_per_row_matches_its_reference(randn, width, k, offset):
    arguments = (randn(3, width), randn(width) + offset, k)
    assert_same_codes(top_per_row(*arguments), top_per_row.reference(*arguments))


def test_top_per_row_breaks_ties_by_column_and_selects_nan(randn):
    scores = randn(2, 200) * 0 + 1
    scores[1, 150] = torch.nan
    assert top_per_row(scores, scores[0], 3).columns.tolist() == [0, 1, 2, 0, 1, 150]


@pytest.mark.parametrize("previous", [0, 1.2, 50])
@pytest.mark.parametrize(("per_row", "has_costs"), [(300, False), (300, True), (2000, False)])
@pytest.mark.slow
def test_update_batch_threshold_matches_its_reference(randn, cuda, previous, per_row, has_costs):
    costs = randn(2100).abs().ceil() if has_costs else None
    arguments = (randn(10, 2100), randn(2100) / 4, costs, per_row)
    actual, expected = (torch.full((), float(previous), device=cuda) for _ in range(2))
    update_batch_threshold(*arguments, actual)
    update_batch_threshold.reference(*arguments, expected)
    assert_close(actual, expected)
    assert (actual == 0) == (per_row == 2000)


@pytest.mark.parametrize(("n", "width"), [(0, 5), (1, 1), (4, 140)])
@pytest.mark.parametrize("depth", [1, 3])
@pytest.mark.slow
def test_transpose_matches_its_reference(randn, sparse, n, width, depth):
    codes = sparse(n, width)
    codes = codes.with_values(codes.values.relu())
    arguments = (codes, codes.columns % depth, depth)
    identity = torch.eye(n * depth + 1, device=codes.device)
    if n:
        assert_near(
            *(
                LazySparseProduct(f(*arguments), identity).to_dense()
                for f in (transpose_codes, transpose_codes.reference)
            )
        )
    assert transpose_codes(*arguments).pattern.offsets[-1] == codes.values.count_nonzero()


@pytest.fixture
def group_offsets(cuda):
    return torch.tensor([0, 1, 2, 3, 5, 8, 13], device=cuda)


def test_group_norms_matches_its_reference(randn, group_offsets):
    arguments = (randn(3, 13), randn(13), group_offsets, randn(6))
    assert_near(compute_group_norms(*arguments), compute_group_norms.reference(*arguments))


def test_orthonormalize_groups_matches_its_reference(randn, group_offsets):
    actual, order = normalize(randn(13, 20)), randn(13).argsort()
    expected = actual.clone()
    orthonormalize_groups(actual, order, group_offsets)
    orthonormalize_groups.reference(expected, order, group_offsets)
    assert_near(actual, expected)


@pytest.mark.parametrize("d", [20, 1100])
@pytest.mark.slow
def test_sweep_slots_matches_its_reference(randn, cuda, group_offsets, d):
    layout = GroupLayout(group_offsets, randn(6).abs(), torch.arange(6, device=cuda) == 0, 8)
    slots = randn(5, 8).argsort(1).sub(2).clamp(min=-1)
    dictionary = normalize(randn(13, d))
    actual = (randn(5, d), randn(5, 8, 8) * 0)
    expected = copy.deepcopy(actual)
    energies = sweep_slots(actual[0], dictionary, layout, slots, actual[1], 2)
    assert_near(
        energies, sweep_slots.reference(expected[0], dictionary, layout, slots, expected[1], 2)
    )
    assert_near(actual, expected)
    assert 0 < energies.count_nonzero() < 30


@pytest.fixture
def distribution(randn, cuda):
    """Three levels, rivals with and without a parent, and magnitudes that may be cut to zero."""
    columns = {
        "rates": [0.9, 0.5, 0.3, 1.0, 0.0, 0.002, 0.8, 0.6, 0.7, 0.4, 1.0, 0.5],
        "means": [4.0, 1.0, 3.0, 2.0, 5.0, 5.0, 3.0, 2.0, 6.0, 1.0, 7.0, 2.0],
        "stds": [0.5, 2.0, 0.1, 1.5, 1.0, 1.0, 0.5, 0.3, 1.0, 1.0, 0.2, 0.4],
        "parents": [-1, -1, -1, -1, -1, -1, 0, 0, 0, 0, 6, 1],
        "rivals": [-1, 2, -1, 2, -1, -1, 0, -1, 0, 0, -1, -1],
        "scaled": [bool(node % 2 == 0) for node in range(12)],
    }
    tensors = {name: torch.tensor(values, device=cuda) for name, values in columns.items()}
    return FeatureDistribution(factors=randn(12, 3).renorm(2, 0, 0.8), **tensors)


@pytest.mark.slow
def test_draw_firings_matches_the_reference_distribution(randn, cuda, distribution):
    """The two use different random numbers."""
    n = 40_000
    arguments = (distribution, derive_keys(5, torch.arange(n, device=cuda)), randn(n, 3))
    actual, plain = (
        draw(*arguments).to_dense().cpu() for draw in (draw_firings, draw_firings.reference)
    )
    actual_counts, expected_counts = (
        (on := (values > 0).float()).T @ on for values in (actual, plain)
    )
    assert (
        actual_counts[1, 3]
        == actual_counts[6, 8]
        == actual_counts[6, 9]
        == actual_counts[8, 9]
        == actual_counts[4, 4]
        == 0
    )
    assert torch.equal(actual_counts[10], actual_counts[6])
    assert (
        (actual_counts - expected_counts).abs()
        <= 4.5 * ((actual_counts + expected_counts) * (1 - expected_counts / n)).sqrt()
    ).all()
    for a, b in zip(actual.T.numpy(), plain.T.numpy(), strict=True):
        assert scipy.stats.ks_2samp(a, b, method="asymp").pvalue > 1e-4


@pytest.mark.slow
def test_a_drawn_row_depends_only_on_its_key(randn, cuda, distribution):
    keys, shared = derive_keys(5, torch.arange(50, device=cuda)), randn(50, 3)
    whole = draw_firings(distribution, keys, shared).to_dense()
    for rows in (slice(0, 0), slice(7, 8), slice(20, 50)):
        assert_near(draw_firings(distribution, keys[rows], shared[rows]).to_dense(), whole[rows])


@pytest.mark.slow
def test_every_kernel_compiles_for_an_h100(tmp_path):
    pytest.importorskip("triton")
    settings = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    script = Path(__file__).with_name("compile_kernels.py")
    subprocess.run([sys.executable, script], env=settings, check=True)
