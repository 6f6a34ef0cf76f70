"""Every architecture, trained on data far from unit scale, has the same outputs in SAELens."""

import json
from dataclasses import replace

import pytest
import sae_lens
import torch

import manifold_sae as ms
import manifold_sae.interop.saelens_plugin
from manifold_sae.saes import SAESpec
from manifold_sae.saes.base import ARCHITECTURES

NATIVE = {
    "relu": "standard",
    "gated": "gated",
    "jumprelu": "jumprelu",
    "topk": "topk",
    "batchtopk": "jumprelu",
    "matryoshka": "jumprelu",
    "grouped": "jumprelu_bsf",
}
BUILT_IN = [
    name
    for name, cls in ARCHITECTURES.items()
    if cls.trainable and cls.__module__.startswith("manifold_sae.")
]


@pytest.fixture(scope="module")
def world():
    return ms.load_world("tiny")


@pytest.fixture(scope="module")
def data(world):
    return world.sample(4096).x * 50 + 20


def check_export(sae, x, directory, assert_outputs):
    """Export `sae`, check it in SAELens and after reimport, and return its SAELens name."""
    reference = sae_lens.SAE.load_from_disk(ms.export_sae(sae, directory / "export"))
    codes, reconstruction = reference.encode(x), reference(x)
    assert_outputs(sae, x, codes, reconstruction)
    reimported = ms.load_sae(directory / "export")
    assert_outputs(reimported, x, codes, reconstruction)
    for name in ("groups", "input_mean", "input_scale"):
        assert torch.equal(getattr(reimported, name), getattr(sae, name))
    reference.save_model(directory / "saved by SAELens")
    assert_outputs(ms.load_sae(directory / "saved by SAELens"), x, codes, reconstruction)
    return reference.cfg.architecture()


def train_sae(data, arch, **options):
    settings = {"samples": 60 * 128, "batch_size": 128, "device": "cpu", "progress": False}
    return ms.train(data, arch, width=64, l0=8, **settings, **options)


@pytest.mark.slow
@pytest.mark.parametrize("arch", BUILT_IN)
@pytest.mark.pitfall("units")
def test_export_round_trips_every_architecture(data, assert_outputs, tmp_path, arch):
    x = data[:128].view(4, 32, -1)
    assert check_export(train_sae(data, arch), x, tmp_path, assert_outputs) == NATIVE.get(
        arch, "manifold_sae"
    )


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"sizes": (1, 3)}, {"sizes": (5,)}, {"keep": 2}])
def test_irregular_groups_use_generic_format(data, assert_outputs, tmp_path, options):
    sae = train_sae(data, "grouped", **options)
    assert check_export(sae, data[:128], tmp_path, assert_outputs) == "manifold_sae"


def test_oracle_exports_in_generic_format(world, assert_outputs, tmp_path):
    assert (
        check_export(world.oracle_sae(), world.sample(128).x, tmp_path, assert_outputs)
        == "manifold_sae"
    )


def test_native_export_preserves_reassigned_groups(data, assert_outputs, tmp_path):
    sae = train_sae(data, "topk")
    sae.groups = torch.randint(9, (64,))
    assert check_export(sae, data[:128], tmp_path, assert_outputs) == "topk"


def test_export_preserves_forward_pass_of_subclass(assert_outputs, x, tmp_path, monkeypatch):
    monkeypatch.setitem(ARCHITECTURES, "unit rows", None)  # so that it is unregistered afterwards

    class UnitRows(ARCHITECTURES["topk"]):
        arch = "unit rows"

        def __init__(self, spec):
            super().__init__(spec)
            self.register_buffer("large", torch.tensor(0))

        def code_rows(self, x):
            scale = x.norm(dim=1) + self.large % 2
            return replace(super().code_rows(x / scale[:, None]), scale=scale, shift=-scale)

    sae = SAESpec(arch="unit rows", d_in=12, width=24, l0=3).build().requires_grad_(False)
    sae.large.fill_(2**40 + 1)  # which float32 would round to an even number
    for tensor in sae.parameters():
        tensor.normal_()
    assert check_export(sae, x, tmp_path, assert_outputs) == "manifold_sae"


def test_generic_class_supports_hooks_and_gradients_and_rejects_folding(world, tmp_path):
    directory = ms.export_sae(world.oracle_sae(), tmp_path)
    reference, x = sae_lens.SAE.load_from_disk(directory), world.sample(16).x
    _, cache = reference.run_with_cache(x)
    codes = cache["hook_sae_acts_post"].clone().requires_grad_()
    reference.decode(codes).sum().backward()
    torch.testing.assert_close(codes.grad[0], world.dictionary.sum(1))
    with pytest.raises(NotImplementedError):
        reference.fold_W_dec_norm()
    with pytest.raises(ms.UserError, match="float32"):
        sae_lens.SAE.load_from_disk(directory, dtype="bfloat16")


def test_export_overwrites_only_identical_export(world, tmp_path):
    sae = world.oracle_sae()
    ms.export_sae(sae, tmp_path)
    ms.export_sae(sae, tmp_path, to="SAELens")
    assert json.loads((tmp_path / "cfg.json").read_text())["d_sae"] == sae.width
    sae.b_dec += 1
    with pytest.raises(ms.UserError, match="different export"):
        ms.export_sae(sae, tmp_path)
    with pytest.raises(ms.UserError, match="unknown export target 'onnx'"):
        ms.export_sae(sae, tmp_path, to="onnx")
