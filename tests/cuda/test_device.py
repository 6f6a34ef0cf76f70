"""Sampling, training and scoring on a GPU."""

import pytest
import torch
from torch.testing import assert_close

import manifold_sae as ms
from manifold_sae.ops import dispatch
from manifold_sae.saes import SAESpec
from manifold_sae.saes.base import list_trainable_architectures
from manifold_sae.sources import ArraySource
from manifold_sae.training import TrainSpec
from manifold_sae.training.trainer import Trainer

CPU = torch.device("cpu")


def build_trainer(arch, source, device, width, **settings):
    sae = SAESpec(arch=arch, d_in=source.d, width=width, l0=4)
    return Trainer(sae, TrainSpec(precision="float32", **settings), source, device)


def test_fake_device_rejects_mixed_device_operations(cuda):
    on_cpu, on_gpu = torch.ones(3), torch.ones(3, device=cuda)
    invalid_calls = (
        lambda: on_cpu + on_gpu,
        lambda: on_cpu[on_gpu.long()],
        lambda: on_gpu.numpy(),
        lambda: torch.stack([on_cpu[0], on_gpu[0]]),
        lambda: on_cpu[0].add_(on_gpu[0]),
        lambda: torch.rand(3, device=cuda, generator=torch.Generator()),
    )
    for invalid_call in invalid_calls:
        with pytest.raises((RuntimeError, TypeError)):
            invalid_call()
    assert (on_gpu[on_cpu.long()] * on_cpu[0]).device == cuda


@pytest.mark.parametrize("name", ["quick", "zoo", "compositional", "calendar"])
@pytest.mark.slow
def test_sampling_stays_on_the_device(fake_cuda, cuda, name):
    world = ms.load_world(name).to(cuda)
    world.sample(300)
    fake_cuda.transfer_sizes.clear()
    batch = world.sample(300, seed=1)
    assert batch.x.device == batch.manifolds[0].contribution.device == cuda
    assert max(fake_cuda.transfer_sizes, default=0) <= 1


@pytest.mark.parametrize("arch", list_trainable_architectures())
@pytest.mark.slow
def test_cpu_run_resumes_on_the_device_without_transfers(fake_cuda, cuda, arch):
    """It is moved just before its second review, when there is structure to revise."""
    world, settings = ms.load_world("tiny"), {"batch_size": 256, "samples": 60_000, "lr": 0.15}
    with torch._C.DisableTorchFunction():  # the fake device is slow
        first = build_trainer(arch, world, CPU, 64, **settings)
        for _ in range(99):
            first.advance()
    run = build_trainer(arch, world, cuda, 64, **settings)
    run.load_state_dict(first.state_dict())
    for _ in range(2):  # a new unit brings over its shape's table, once
        run.advance()
    fake_cuda.transfer_sizes.clear()
    lines = [run.advance() for _ in range(2)]
    assert max(fake_cuda.transfer_sizes, default=0) <= 1
    assert lines[-1]["fvu"] < 0.6
    assert run.export().encode(world.sample(5).x).device == cuda


@pytest.mark.slow
def test_device_run_scores_the_same_after_loading_on_the_cpu(cuda, tmp_path):
    world = ms.load_world("tiny")
    sae = ms.train(world, "topk", samples=4096, device=cuda, out=tmp_path)
    on_cpu, on_gpu = (
        ms.evaluate(one, world, 1000).standard for one in (ms.load_sae(tmp_path), sae)
    )
    assert sae.device == cuda
    assert on_gpu["fvu"] == pytest.approx(on_cpu["fvu"], abs=0.03)


@pytest.mark.slow
def test_discover_accepts_device_inputs(cuda):
    world = ms.load_world("tiny").to(cuda)
    sae, x = world.oracle_sae(), world.sample(4000).x
    assert sae.device == cuda
    assert ms.discover(sae, x).features


@pytest.mark.parametrize("arch", ["matryoshka", "gated", "adaptive"])
@pytest.mark.slow
def test_training_with_kernels_matches_the_cpu(cuda, use_kernels, arch):
    data = ArraySource.from_data(torch.randn(500, 8))
    runs = [
        build_trainer(arch, data, device, 6, batch_size=8, samples=16) for device in (cuda, CPU)
    ]
    use_kernels()
    for run in runs:
        if not torch.cuda.is_available():
            run._review_interval = 3  # the interpreter would take minutes for a review's rows
        while not run.is_done:
            run.advance()
    assert_close(
        runs[0].state_dict(), runs[1].state_dict(), rtol=1e-3, atol=1e-3, check_device=False
    )


def test_cpu_training_loads_no_triton_kernel(monkeypatch):
    monkeypatch.setattr(dispatch, "load_cuda_kernels", lambda: pytest.fail("it was loaded"))
    assert ms.train("tiny", "topk", samples=2048, device=CPU, progress=False).device == CPU


def test_environment_variable_disables_kernels(monkeypatch):
    monkeypatch.setenv("MSAE_TRITON", "0")
    assert not dispatch.load_cuda_kernels.__wrapped__()
