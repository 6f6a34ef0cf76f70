"""Defects that users of other tools reported. `pytest -m pitfall` runs all their tests.

This file has those that apply to every architecture. The others are in each package's tests.
"""

import copy

import pytest
import torch
from torch.overrides import TorchFunctionMode

import manifold_sae as ms
from manifold_sae.core.errors import TrainingDiverged
from manifold_sae.saes import Review, SAESpec
from manifold_sae.saes.base import list_trainable_architectures
from manifold_sae.training import read_metrics

SETTINGS = {"batch_size": 256, "device": "cpu", "progress": False}

every_architecture = pytest.mark.parametrize("arch", list_trainable_architectures())


@pytest.fixture(scope="module")
def raw_rows():
    return ms.load_world("tiny").sample(16_384).x * 50 + 1000


@pytest.mark.parametrize("l0", [8, 32])
@every_architecture
@pytest.mark.pitfall("l0")
@pytest.mark.slow
def test_training_reaches_requested_l0(raw_rows, arch, l0):
    sae = ms.train(raw_rows[4096:], arch, width=128, l0=l0, samples=60 * 256, **SETTINGS)
    min_l0 = 0.8 * ms.load_world("tiny").sample(4096).l0 if sae.l0_is_ceiling else 0.95 * l0
    assert min_l0 <= sae.encode(raw_rows[:4096]).l0 <= 1.05 * l0


@every_architecture
@pytest.mark.pitfall("nan loss")
@pytest.mark.pitfall("checkpoint")
@pytest.mark.slow
def test_nan_loss_stops_training_and_keeps_a_usable_checkpoint(raw_rows, tmp_path, arch):
    def inject_nan(trainer, _metrics):
        if trainer.step == 8:
            trainer.loader.get_batch(8)[0] = torch.nan

    settings = SETTINGS | {"samples": 12 * 256, "l0": 4, "width": 48, "checkpoint_seconds": 0}
    with pytest.raises(TrainingDiverged, match="not finite at step 8"):
        ms.train(raw_rows, arch, out=tmp_path, observer=inject_nan, **settings)
    sae = ms.load_sae(tmp_path)
    assert sae.metadata["samples"] == 8 * 256
    scores = ms.evaluate(sae, raw_rows[:2048]).standard
    assert scores["fvu"] == pytest.approx(read_metrics(tmp_path)[-1]["fvu"], abs=0.1)


class MaxTensorSizeRecorder(TorchFunctionMode):
    size = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.size = max(self.size, result.numel())
        return result


@every_architecture
@pytest.mark.pitfall("wide codes")
@pytest.mark.slow
def test_encode_allocates_no_dense_matrix_for_65k_latents(arch):
    x = torch.randn(600, 8, generator=torch.Generator().manual_seed(0))
    sae = SAESpec(arch=arch, d_in=8, width=2**16, l0=4).build().requires_grad_(False)
    sae.initialise(x[:64], torch.Generator().manual_seed(0))
    with MaxTensorSizeRecorder() as recorder:
        codes = sae.encode(x)
        assert sae.decode(codes).shape == x.shape
    assert 0 < codes.l0 < 64
    assert 0 < recorder.size <= 2**24


@every_architecture
@pytest.mark.pitfall("revival")
def test_revival_is_unchanged_when_data_and_bias_shift_together(raw_rows, arch):
    x = (raw_rows[:4096] - 1000) / 50
    sae, rows = ms.train(x, arch, width=32, l0=4, samples=256, **SETTINGS), []
    for shift in (0, 3):
        sae.b_dec += shift
        generator = torch.Generator().manual_seed(0)
        review = Review(0.1, torch.zeros(32), lambda n, shift=shift: x[:n] + shift, generator, 1)
        revised = copy.deepcopy(sae)
        rows.append(revised.revise(review).rows[sae.unit_norm_parameter])
    torch.testing.assert_close(*rows, atol=1e-3, rtol=0)
