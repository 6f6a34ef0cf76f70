"""Loading of a model in its stored dtype, truncated at the site."""

import shutil
from pathlib import Path

import pytest
import torch
import xxhash
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import manifold_sae as ms
from manifold_sae.core.tensors import hash_tensors
from manifold_sae.language import checkpoints
from manifold_sae.language.model import LanguageModel
from manifold_sae.sources.sites import parse_site

TOKENS = [0, *range(40, 50)]


def compute_rows(model):
    return model.compute_activations([TOKENS])[0].x


@pytest.fixture(scope="module")
def mixed_llama(save_tiny_model):
    """A checkpoint with bfloat16 matrices, and float32 norms that bfloat16 would round."""
    path = Path(save_tiny_model("llama"), "model.safetensors")
    tensors = {n: t.bfloat16() if t.ndim > 1 else t + 1e-3 for n, t in load_file(path).items()}
    save_file(tensors, path)
    return str(path.parent)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_truncated_model_has_hashes_of_complete_float32_model(mixed_llama, precision, monkeypatch):
    monkeypatch.setattr(checkpoints, "_MAX_RESIDENT_BYTES", 0)
    monkeypatch.setattr(checkpoints, "_CHECKSUM_CHUNK_SIZE", 100)
    network = AutoModelForCausalLM.from_pretrained(mixed_llama, dtype=torch.float32)
    weights = [weight.detach().flatten() for weight in network.parameters()]
    model = LanguageModel(mixed_llama, 1, precision, "cpu", truncate=True)
    assert model.origin.weights == hash_tensors({str(i): w[-256:] for i, w in enumerate(weights)})
    assert model.origin.weights_checksum == xxhash.xxh3_128_hexdigest(torch.cat(weights).numpy())
    expected = network(torch.tensor([TOKENS]), output_hidden_states=True).hidden_states[1][0]
    error = (compute_rows(model) - expected).norm() / expected.norm()
    assert error < {"float32": 1e-6, "bfloat16": 0.02}[precision]


def test_load_network_keeps_stored_dtypes(mixed_llama):
    dtypes = {(w.ndim, w.dtype) for w in checkpoints.load_network(mixed_llama).parameters()}
    assert dtypes == {(2, torch.bfloat16), (1, torch.float32)}


def test_truncated_model_holds_only_earlier_weights_in_bfloat16(mixed_llama):
    model = LanguageModel(mixed_llama, 1, "bfloat16", truncate=True)
    matrices = {n: w.dtype for n, w in model.network.named_parameters() if w.ndim == 2}
    assert set(matrices.values()) == {torch.bfloat16}
    assert all(name.startswith(("model.embed_tokens.", "model.layers.0.")) for name in matrices)
    with pytest.raises(ms.UserError, match="no logits"):
        model.compute_logits(TOKENS, compute_rows(model)[None])
    with pytest.raises(ms.UserError, match="ends before layer 2"):
        model.copy_with_site(parse_site("layers.1"))


@pytest.mark.parametrize(
    ("model_type", "site"),
    [
        ("gpt2", "blocks.1.hook_resid_mid"),
        ("gpt2", "blocks.0.hook_resid_pre"),
        ("gpt_neox", "blocks.1.hook_mlp_out"),
        ("gemma2", "blocks.1.hook_attn_out"),
        ("mixtral", "blocks.2.hook_resid_post"),
        ("llama", "model.norm"),
    ],
)
def test_truncated_bfloat16_rows_match_complete_model(save_tiny_model, model_type, site):
    name = save_tiny_model(model_type)
    truncated = LanguageModel(name, None, "bfloat16", site=site, truncate=True)
    complete = LanguageModel(name, None, "bfloat16", site=site)
    assert truncated.origin == complete.origin
    assert torch.equal(compute_rows(truncated), compute_rows(complete))
    expected = compute_rows(LanguageModel(name, site=site))
    assert (compute_rows(truncated) - expected).norm() < 0.05 * expected.norm()


def test_truncated_model_rejects_bidirectional_attention(save_tiny_model):
    with pytest.raises(ms.UserError, match="bidirectional"):
        LanguageModel(save_tiny_model("bert"), 0, "bfloat16", truncate=True)


def test_missing_weight_after_site_is_rejected(mixed_llama, tmp_path):
    path = shutil.copytree(mixed_llama, tmp_path / "model") / "model.safetensors"
    tensors = load_file(Path(mixed_llama, path.name))
    del tensors["model.layers.2.mlp.up_proj.weight"]
    save_file(tensors, path)
    with pytest.raises(ms.UserError, match="incomplete"):
        LanguageModel(str(path.parent), 1, truncate=True)


@pytest.mark.parametrize("device_map", ["auto", "sequential", {"model": "cpu", "lm_head": "cpu"}])
def test_device_map_gives_rows_of_single_device(mixed_llama, device_map):
    model = LanguageModel(mixed_llama, 2, device_map=device_map, truncate=True)
    expected = compute_rows(LanguageModel(mixed_llama, 2, device="cpu"))
    torch.testing.assert_close(compute_rows(model), expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("device_map", "message"),
    [
        ("atuo", "did you mean 'auto'"),
        ({"model.layers": "cpu"}, "no device for the parameter model.embed_tokens"),
        ({"": "disk"}, "cannot use device 'disk'"),
    ],
)
def test_collect_rejects_invalid_device_map(mixed_llama, tmp_path, device_map, message):
    with pytest.raises(ms.UserError, match=message):
        ms.collect(["abc"], mixed_llama, out=tmp_path, device_map=device_map)
