from dataclasses import replace

import pytest
import torch

from manifold_sae.ops import Codes


@pytest.mark.parametrize("shape", [(5,), (0, 5), (4, 5), (2, 3, 5), (2, 0, 5)])
def test_from_dense_to_dense_round_trips(shape):
    dense = torch.randn(shape).relu()
    codes = Codes.from_dense(dense)
    assert codes.shape == shape
    assert torch.equal(codes.to_dense(), dense)


def test_counts_ignore_stored_zeros():
    codes = Codes.from_dense(torch.ones(2, 3)).with_values(torch.tensor([1.0, 0, -2, 0, 0, 3]))
    assert codes.l0 == 1.5
    assert codes.count_firings().tolist() == [1, 0, 2]


def test_filtering_concatenation_and_to_scipy_match_dense(make_codes):
    parts = [make_codes(row_count, 7) for row_count in (4, 0, 9)]
    concatenated = Codes.concatenate(parts)
    dense = torch.cat([part.to_dense() for part in parts])
    assert torch.equal(concatenated.to_dense(), dense)
    assert torch.equal(
        concatenated.filter_entries(concatenated.values > 0).to_dense(), dense.relu()
    )
    assert (concatenated.to_scipy().toarray() == dense.numpy()).all()


def test_concatenate_preserves_row_scales_and_shifts(make_codes):
    parts = [replace(make_codes(n, 7), scale=torch.rand(n), shift=torch.rand(n)) for n in (4, 9)]
    concatenated = Codes.concatenate(parts)
    expected = torch.cat([part.to_dense() * part.scale[:, None] for part in parts])
    assert torch.equal(concatenated.to_input_units().to_dense(), expected)
    assert torch.equal(concatenated.shift[4:], parts[1].shift)
