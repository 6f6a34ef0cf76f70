"""Public functions on an SAE that is on a GPU, as `train` returns it there by default."""

import pytest
import torch
from torch.testing import assert_close

import manifold_sae as ms

pytestmark = pytest.mark.slow

TRAINING = {"width": 32, "l0": 4, "samples": 1024, "batch_size": 256, "progress": False}


@pytest.fixture
def rows():
    return torch.randn(3000, 16, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def sae(cuda, rows):
    # Resident rows need no prefetch thread, in which the fake device would be inactive.
    return ms.train(rows, "batchtopk", device=cuda, **TRAINING | {"samples": 4096})


def test_bench_ranks_a_run_on_a_planted_world(cuda, rows, tmp_path):
    world = ms.plant(rows, {"manifolds": [{"shape": "circle", "rate": 0.2, "magnitude": 1.5}]})
    results = ms.bench(world, ["topk"], out=tmp_path, geometry=False, device=cuda, **TRAINING)
    assert results["ranking"] == ["topk"]


def test_stored_rows_get_the_same_fvu_as_on_the_cpu(sae, rows):
    on_device = ms.evaluate(sae, rows).standard["fvu"]
    assert on_device == pytest.approx(ms.evaluate(sae.cpu(), rows).standard["fvu"], rel=1e-3)


def test_decompose_gives_the_same_rows_as_on_the_cpu(sae, rows):
    on_device = ms.decompose(sae, rows[:300]).rows["cosine"].to_numpy()
    on_cpu = ms.decompose(sae.cpu(), rows[:300]).rows["cosine"].to_numpy()
    assert on_device == pytest.approx(on_cpu, abs=1e-3)


def test_export_loads_on_the_cpu_with_the_same_output(sae, rows, tmp_path):
    ms.check_sae(sae, rows[:300])
    loaded = ms.load_sae(ms.export_sae(sae, tmp_path))
    assert_close(loaded(rows[:50]), sae(rows[:50]).cpu())


@pytest.mark.parametrize("arch", ["batchtopk", "parametric", "adaptive"])
def test_input_gradient_matches_the_cpu(cuda, rows, arch):
    sae = ms.train(rows, arch, device="cpu", **TRAINING)
    on_cpu, on_device = rows[:50].clone().requires_grad_(), rows[:50].to(cuda).requires_grad_()
    sae(on_cpu).square().sum().backward()
    sae.to(cuda)(on_device).square().sum().backward()
    assert on_cpu.grad.any()
    assert_close(on_device.grad.cpu(), on_cpu.grad, rtol=1e-3, atol=1e-3)
