import pytest
import torch
from torch.testing import assert_close

from manifold_sae.ops.codes import Capacity, compute_offsets
from manifold_sae.ops.pursuit import GroupLayout, encode_by_pursuit


def build_dictionary(sizes, d, cost):
    frames = [torch.linalg.qr(torch.randn(d, size)).Q.T for size in sizes]
    signed = torch.arange(len(sizes)) % 2 == 1
    return torch.cat(frames), GroupLayout(
        compute_offsets(torch.tensor(sizes)), torch.full((len(sizes),), cost), signed, max(sizes)
    )


@pytest.mark.usefixtures("threads")
@pytest.mark.parametrize("sizes", [[1], [3, 3], [1] * 21, [1] * 18 + [2, 3, 5]])
@pytest.mark.parametrize(
    ("n", "rounds", "proposals"), [(0, 2, 2), (1, 1, 1), (70, 3, 4), (9, 2, 99)]
)
def test_pursuit_kernel_matches_reference(sizes, n, rounds, proposals):
    rows, layout = build_dictionary(sizes, 17, 0.8)
    u = torch.randn(n, 17)
    u[1:2] = 0
    actual = encode_by_pursuit(u, rows, layout, rounds, proposals)
    codes, residual = encode_by_pursuit.reference(u, rows, layout, rounds, proposals)
    assert_close(actual[0].to_dense(), codes.to_dense(), rtol=1e-4, atol=1e-4)
    assert_close(actual[1], residual, rtol=1e-4, atol=1e-4)
    assert_close(residual, u - codes.to_dense() @ rows, rtol=1e-4, atol=1e-4)


def test_padded_pursuit_gives_the_same_entries_and_records_their_count():
    rows, layout = build_dictionary([1] * 18 + [2, 3, 5], 17, 0.8)
    u, capacity = torch.randn(40, 17), Capacity(2000, torch.tensor(0))
    expected = encode_by_pursuit(u, rows, layout, 3, 4)[0]
    actual = encode_by_pursuit(u, rows, layout, 3, 4, capacity=capacity)[0]
    assert capacity.peak_demand == len(expected.values)
    assert actual.columns[actual.pattern.mask].equal(expected.columns)
    padding = torch.zeros(2000 - len(expected.values))
    assert_close(actual.values, torch.cat([expected.values, padding]), rtol=1e-4, atol=1e-4)


def test_pursuit_on_orthonormal_dictionary_equals_group_thresholding():
    _, layout = build_dictionary([1, 1, 2, 4], 8, 1.0)
    rows, truth = torch.linalg.qr(torch.randn(8, 8)).Q.contiguous(), torch.randn(200, 8)
    parts = list(truth.split([1, 1, 2, 4], 1))
    parts[0] = parts[0].relu()  # the only unsigned group
    expected = torch.cat([part * (part.norm(dim=1, keepdim=True) > 1) for part in parts], 1)
    assert_close(encode_by_pursuit(truth @ rows, rows, layout, 1, 4)[0].to_dense(), expected)


def test_pursuit_recovers_sparse_code_in_overcomplete_dictionary():
    sizes = [1] * 100 + [3] * 10
    rows, layout = build_dictionary(sizes, 64, 0.25)
    is_active = torch.rand(300, len(sizes)).argsort(1) < 3
    truth = (2 + torch.rand(300, 130)) * is_active.repeat_interleave(torch.tensor(sizes), 1)
    recovered = encode_by_pursuit(truth @ rows, rows, layout, 4, 3)[0].to_dense()
    assert ((recovered - truth).norm(dim=1) < 0.05).float().mean() > 0.97


def test_objective_decreases_with_round_count():
    rows, layout = build_dictionary([1] * 30 + [2, 4], 16, 0.3)
    u, objectives = torch.randn(300, 16), []
    for rounds in (1, 2, 4):
        codes, residual = encode_by_pursuit(u, rows, layout, rounds, 2)
        active_count = torch.isin(codes.columns, layout.offsets).sum()
        objectives.append((residual.square().sum() + 0.3 * active_count) / 300)
    assert u.square().sum() / 300 > objectives[0] > objectives[1] > objectives[2]
