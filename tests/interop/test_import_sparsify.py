import pytest
import sae_lens
import torch
from sparsify import SparseCoder, SparseCoderConfig

import manifold_sae as ms
import manifold_sae.interop.saelens_plugin


def save_sparsify_sae(directory, **config):
    coder = SparseCoder(12, SparseCoderConfig(k=4, **config)).requires_grad_(False)
    for tensor in coder.parameters():
        tensor.normal_(std=0.5)
    coder.save_to_disk(directory)
    return coder


@pytest.mark.parametrize("size", [{"num_latents": 20}, {"expansion_factor": 3}])
@pytest.mark.parametrize("activation", ["topk", "groupmax"])
def test_sparsify_sae_round_trips_through_import_save_and_export(
    assert_outputs, x, tmp_path, activation, size
):
    reference = save_sparsify_sae(tmp_path / "sparsify", activation=activation, **size)
    values, latents, preactivations = reference.encode(x)
    codes = torch.zeros_like(preactivations).scatter(1, latents, values)
    imported = ms.load_sae(tmp_path / "sparsify")
    assert_outputs(imported, x, codes, reference.decode(values, latents))

    imported.save(tmp_path / "imported")
    assert_outputs(ms.load_sae(tmp_path / "imported"), x, codes, reference.decode(values, latents))

    exported = sae_lens.SAE.load_from_disk(ms.export_sae(imported, tmp_path / "saelens"))
    assert_outputs(imported, x, exported.encode(x), exported(x))


@pytest.mark.parametrize(
    ("key", "name"), [("transcode", "transcoder"), ("skip_connection", "skip connection")]
)
def test_unsupported_variant_raises_error_with_its_name(tmp_path, key, name):
    save_sparsify_sae(tmp_path, **{key: True})
    with pytest.raises(ms.UserError, match=f"cannot import a sparsify .*{name}"):
        ms.load_sae(tmp_path)
