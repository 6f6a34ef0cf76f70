"""Imported, adapted and exported SAEs have the gradients of the originals."""

import pytest
import sae_lens
import torch
from torch.testing import assert_close

import manifold_sae as ms
import manifold_sae.interop.saelens_plugin


def compute_gradients(sae, x, *parameters):
    """Differentiate a loss on the reconstruction and the codes, in `x` and in `parameters`."""
    x = x[1:].clone().requires_grad_()  # SAELens's layer norm has no gradient at a row of zeros
    codes = sae.encode(x)
    loss = sae.decode(codes).sin().sum() + codes.to_dense().square().sum()
    return torch.autograd.grad(loss, (x, *parameters))


def assert_gradients_close(actual, expected):
    for a, b in zip(actual, expected, strict=True):
        assert 0 <= (a - b).norm() < 1e-4 * b.norm()


@pytest.mark.parametrize("normalization", ["none", "constant_norm_rescale", "layer_norm"])
@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("standard", {}),
        ("gated", {}),
        ("jumprelu", {}),
        ("topk", {"k": 5}),
        ("topk", {"k": 5, "rescale_acts_by_decoder_norm": True, "apply_b_dec_to_input": False}),
        ("abstopk", {"k": 5}),
        ("topk_bsf", {"k": 2, "block_size": 3}),
        ("jumprelu_bsf", {"block_size": 4}),
    ],
)
def test_imported_sae_has_gradients_of_saelens(
    make_saelens_sae, x, tmp_path, name, config, normalization
):
    reference = make_saelens_sae(name, normalize_activations=normalization, **config)
    reference.save_model(tmp_path)
    imported = ms.load_sae(tmp_path)
    assert_gradients_close(compute_gradients(imported, x), compute_gradients(reference, x))
    if name != "gated" and "apply_b_dec_to_input" not in config:  # the import reparameterizes those
        imported.requires_grad_(True), reference.requires_grad_(True)
        actual = compute_gradients(imported, x, imported.W_dec, imported.b_dec, imported.encoder)
        expected = compute_gradients(
            reference, x, reference.W_dec, reference.b_dec, reference.W_enc
        )
        assert_gradients_close((*actual[:-1], actual[-1].T), expected)


def test_adapted_sae_has_gradients_of_external_object_and_stays_frozen(make_saelens_sae, x):
    external = make_saelens_sae("standard").requires_grad_(True)
    sae = ms.adapt(external)
    assert_gradients_close(
        compute_gradients(sae, x, external.W_enc), compute_gradients(external, x, external.W_enc)
    )
    assert not sae(x).requires_grad


def test_generic_class_has_gradients_of_original(tmp_path):
    world = ms.load_world("tiny")
    sae, x = world.oracle_sae(), world.sample(32).x
    exported = sae_lens.SAE.load_from_disk(ms.export_sae(sae, tmp_path))
    sae.requires_grad_(True)
    actual = compute_gradients(exported, x, exported.W_dec)
    assert_close(actual, compute_gradients(sae, x, sae.W_dec), atol=1e-3, rtol=1e-3)
