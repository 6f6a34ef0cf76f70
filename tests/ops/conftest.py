import pytest
import torch

from manifold_sae.ops import Codes


@pytest.fixture(autouse=True)
def fixed_seed():
    torch.manual_seed(0)


@pytest.fixture
def make_codes():
    """A factory of codes with an empty first row, a full last row, and unsorted columns."""

    def build_codes(row_count, width):
        dense = torch.randn(row_count, width) * (torch.rand(row_count, width) < 0.3)
        dense[-1:], dense[:1] = torch.randn(width), 0
        codes = Codes.from_dense(dense)
        order = (codes.rows + torch.rand(len(codes.rows)) / 2).argsort()
        pattern = type(codes.pattern)(codes.pattern.offsets, codes.columns[order], width)
        return Codes(pattern, codes.values[order])

    return build_codes
