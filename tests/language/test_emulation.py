import pytest
import torch

from manifold_sae.language.emulation import Float32Products


@pytest.mark.parametrize("shape", [(5, 16), (2, 5, 16)])
def test_emulated_products_equal_those_of_autocast(shape):
    torch.manual_seed(0)
    layer, x = torch.nn.Linear(16, 8), torch.randn(shape)
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        expected = layer(x) @ layer(x).mT
        with Float32Products():
            actual = layer(x) @ layer(x).mT
    torch.testing.assert_close(actual, expected)
    assert actual.dtype == torch.bfloat16
