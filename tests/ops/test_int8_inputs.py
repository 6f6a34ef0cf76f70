"""The int8 products on outlier dimensions, and under a generic Numba target."""

import os
import subprocess
import sys

import pytest
import torch
from torch.nn.functional import normalize

from manifold_sae.ops.avx2 import matmul_avx2
from manifold_sae.ops.int8 import matmul_int8

CAPABILITIES = torch.cpu.get_capabilities()
pytestmark = pytest.mark.skipif(not CAPABILITIES.get("avx2"), reason="needs AVX2")
may_saturate = pytest.mark.skipif(
    bool(CAPABILITIES.get("avx512_f") and not CAPABILITIES.get("avx512_vnni")),
    reason="oneDNN's int8 product saturates on AVX-512 without VNNI",
)
PRODUCTS = [matmul_avx2, pytest.param(matmul_int8, marks=may_saturate)]


def measure_agreement(product, d, scale, weight_exponent, columns=(7,)):
    """Return the fraction of each row's top 32 latents in float32 that `product` also selects."""
    generator = torch.Generator().manual_seed(0)
    x, weight = (torch.randn(row_count, d, generator=generator) for row_count in (128, 2048))
    x[:, columns] *= scale
    weight[:, columns] *= scale**weight_exponent
    weight = normalize(weight)
    is_selected = torch.zeros(128, 2048).scatter_(1, (x @ weight.T).topk(32).indices, 1)
    return is_selected.gather(1, product(x, weight).topk(32).indices).mean().item()


@pytest.mark.pitfall("int8 outlier dimension")
@pytest.mark.parametrize("product", PRODUCTS)
@pytest.mark.parametrize("weight_exponent", [-1, 0, 1])
@pytest.mark.parametrize(("d", "scale"), [(192, 100), (768, 100), (768, 300)])
def test_outlier_dimension_keeps_top_32_agreement(product, d, scale, weight_exponent):
    assert round(measure_agreement(product, d, scale, weight_exponent), 2) >= 0.99


@pytest.mark.parametrize("product", PRODUCTS)
@pytest.mark.parametrize("weight_exponent", [-1, 1])
def test_moderate_outlier_dimensions_do_not_lower_agreement(product, weight_exponent):
    baseline = measure_agreement(product, 256, 1, 0)
    assert measure_agreement(product, 256, 20, weight_exponent, (0, 7, 99, 255)) > baseline - 0.01


@pytest.mark.slow
@pytest.mark.pitfall("generic Numba target")
def test_int8_runs_under_a_generic_numba_target(tmp_path):
    script = (
        "import torch\n"
        "from manifold_sae.ops.dense import matmul_no_grad, resolve_precision\n"
        "x = torch.eye(200)\n"
        "for precision in ('int8', resolve_precision('auto', x.device, 200)):\n"
        "    print(round(matmul_no_grad(x, x, precision).sum().item()))"
    )
    environment = os.environ | {"NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": str(tmp_path)}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert output.split() == ["200", "200"]
