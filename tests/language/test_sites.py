"""Agreement of sites with TransformerLens and SAELens, and validation of an SAE's origin."""

import json
import shutil
from pathlib import Path

import pytest
import sae_lens
import torch
from datasets import Dataset
from sae_lens.load_model import load_model
from safetensors.torch import load_file, save_file
from sparsify import SparseCoder, SparseCoderConfig

import manifold_sae as ms
from manifold_sae.interop.origin import get_sae_origin
from manifold_sae.language.concepts import CONCEPTS, Prompt
from manifold_sae.language.model import LanguageModel

TEXTS = ["It rained all day.", "Then it was dry."]
TOKENS = [0, *range(40, 50)]
HOOKS = ["resid_pre", "resid_mid", "resid_post", "attn_out", "mlp_out"]
HOOK_NAMES = [f"blocks.2.hook_{hook}" for hook in HOOKS]
HOOK_NAMES += ["blocks.1.attn.hook_z", "blocks.1.mlp.hook_post"]
WEEKDAYS = CONCEPTS["weekdays"].replace(prompts=[Prompt(text="Today is {}. Tomorrow is")])


def read_rows(shards):
    return shards.take(torch.arange(len(shards)))


def save_saelens_sae(directory, d=16, **metadata):
    config = sae_lens.TopKSAEConfig(d_in=d, d_sae=32, k=8)
    for key, value in metadata.items():
        config.metadata[key] = value
    with torch.random.fork_rng():
        torch.manual_seed(0)
        sae_lens.TopKSAE(config).save_model(directory)
    return directory


@pytest.fixture(scope="module")
def llama(save_tiny_model):
    return save_tiny_model("llama")


@pytest.mark.parametrize("model_type", ["gpt2", "llama", "gemma2", "gpt_neox"])
@pytest.mark.slow
def test_site_read_and_replace_match_transformer_lens(save_tiny_model, model_type):
    name, tokens = save_tiny_model(model_type), torch.tensor([TOKENS])
    bridge = load_model("TransformerBridge", name, "cpu").eval().requires_grad_(False)
    _, cache = bridge.run_with_cache(tokens)
    for hook_name in HOOK_NAMES:
        if model_type == "gpt_neox" and "resid_mid" in hook_name:  # its blocks are parallel
            with pytest.raises(ms.UserError, match=r"has no blocks\.2\.hook_resid_mid"):
                LanguageModel(name, site=hook_name)
            continue
        model = LanguageModel(name, site=hook_name)
        (x,) = (activations.x for activations in model.compute_activations([TOKENS]))
        torch.testing.assert_close(x, cache[hook_name][0].flatten(1), atol=1e-3, rtol=1e-3)
        # TransformerLens reads resid_mid at the MLP's norm, so edit attn_out instead.
        if "resid_mid" in hook_name:
            before = cache["blocks.2.hook_resid_pre"]
            edit = ("blocks.2.hook_attn_out", lambda out, hook, x=before: (x + out) / 2 - x)
        else:
            edit = (hook_name, lambda value, hook: value / 2)
        expected = bridge.run_with_hooks(tokens, fwd_hooks=[edit])
        actual = model.compute_logits(TOKENS, x[None] / 2)
        torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("path", ["model.layers.0", "model.layers.1.mlp.up_proj", "model.norm"])
def test_module_path_activations_match_saelens(llama, path):
    proxy = load_model("AutoModelForCausalLM", llama, "cpu")
    _, cache = proxy.run_with_cache(torch.tensor([TOKENS]), names_filter=[path])
    (activations,) = LanguageModel(llama, site=path).compute_activations([TOKENS])
    torch.testing.assert_close(activations.x, cache[path][0], atol=1e-4, rtol=1e-4)


def test_gpt2_activation_module_is_a_valid_site(save_tiny_model):
    name = save_tiny_model("gpt2")
    sites = ("transformer.h.1.mlp.act", "blocks.1.mlp.hook_post")
    actual, expected = (LanguageModel(name, site=s).compute_activations([TOKENS])[0] for s in sites)
    torch.testing.assert_close(actual.x, expected.x)


def test_compute_logits_warns_and_runs_all_blocks_if_skipping_changes_them(llama):
    model, block_outputs = LanguageModel(llama, 2), []
    blocks = model.network.model.layers
    blocks[0].register_forward_hook(lambda *call: block_outputs.append(call[-1]))
    blocks[2].register_forward_hook(lambda *call: call[-1] + block_outputs[-1])
    (activations,) = model.compute_activations([TOKENS])
    with pytest.warns(UserWarning, match="before layer=2 .* all blocks will run"):
        logits = model.compute_logits(TOKENS, activations.x[None])
    torch.testing.assert_close(logits, model.network(torch.tensor([TOKENS])).logits)


def test_warning_gives_cause_if_sae_model_cannot_be_loaded(llama, tmp_path):
    sae = save_saelens_sae(tmp_path / "sae", model_name=str(tmp_path / "sae"))
    with pytest.warns(UserWarning, match="assumed to be a copy.*cannot load the causal model"):
        ms.collect(TEXTS, llama, sae=sae, out=tmp_path / "rows")


@pytest.mark.pitfall("site")
@pytest.mark.slow
def test_evaluate_accepts_site_aliases_and_rejects_other_sites(llama, tmp_path):
    site_aliases = [
        ["blocks.1.hook_resid_pre"],
        ["blocks.2.hook_resid_pre", "blocks.1.hook_resid_post", "model.layers.1"],
        ["blocks.1.hook_resid_mid"],
        ["blocks.1.hook_mlp_out", "model.layers.1.mlp"],
        ["blocks.1.hook_attn_out", "model.layers.1.self_attn"],
    ]
    site_aliases[1].append("transformer.h.1")
    collected = [
        ms.collect(TEXTS, llama, site=names[0], out=tmp_path / names[0]) for names in site_aliases
    ]
    for index, names in enumerate(site_aliases):
        for name in names:
            sae = ms.load_sae(save_saelens_sae(tmp_path / "saes" / name, hook_name=name))
            default_shards = ms.collect(TEXTS, llama, sae=sae, out=tmp_path / "own" / name)
            assert torch.equal(read_rows(default_shards), read_rows(collected[index]))
            assert ms.evaluate(sae, collected[index], tokens=0).standard["l0"] > 0
            for other in collected[:index] + collected[index + 1 :]:
                with pytest.raises(ms.UserError, match="do not match the SAE"):
                    ms.evaluate(sae, other, tokens=0)


def test_mlp_module_differs_from_mlp_out_with_post_norm(save_tiny_model, tmp_path):
    sae = save_saelens_sae(tmp_path / "sae", hook_name="model.layers.1.mlp")
    with pytest.raises(ms.UserError, match=r"on blocks\.1\.mlp, not blocks\.1\.hook_mlp_out"):
        ms.collect(
            TEXTS, save_tiny_model("gemma2"), site="blocks.1.hook_mlp_out", sae=sae, out=tmp_path
        )


@pytest.mark.parametrize("directory", ["layers.1", "layers.1/seed0"])
def test_sparsify_hookpoint_resolves_to_block_output(llama, tmp_path, directory):
    SparseCoder(16, SparseCoderConfig(k=4)).save_to_disk(sae := tmp_path / "run" / directory)
    run = {"hookpoints": ["layers.1"], "model": llama, "ctx_len": 8}
    (tmp_path / "run/config.json").write_text(json.dumps(run))
    origin = ms.collect(TEXTS, sae=sae, out=tmp_path / "rows").origin
    assert (origin["model"], origin["layer"], origin["context"]) == (llama, 2, 8)
    with pytest.raises(ms.UserError, match="trained on layer 2, not 1"):
        ms.collect(TEXTS, layer=1, sae=sae, out=tmp_path / "other")


@pytest.mark.pitfall("last block")
def test_collect_and_splice_support_last_block_output(llama, build_identity_sae, tmp_path):
    sae = build_identity_sae(16)
    sae.metadata = {"hook_name": "blocks.2.hook_resid_post", "model_name": llama}
    shards = ms.collect(TEXTS, sae=sae, out=tmp_path / "rows")
    by_layer = ms.collect(TEXTS, llama, 3, bos=True, out=tmp_path / "by layer")
    assert torch.equal(read_rows(shards), read_rows(by_layer))
    losses = ms.evaluate(sae, shards).language
    assert losses["loss_added"] == pytest.approx(0, abs=1e-4)
    assert losses["zero_loss"] == pytest.approx(torch.tensor(258).log().item(), abs=1e-4)


@pytest.mark.pitfall("SAE settings")
def test_collect_defaults_to_sae_model_bos_and_context(llama, save_tiny_model, tmp_path):
    directory = save_saelens_sae(tmp_path / "sae")
    config = {"d_in": 16, "d_sae": 32, "hook_point": "blocks.1.hook_resid_pre"}
    config |= {"model_name": llama, "context_size": 8}  # no prepend_bos, which means True
    (directory / "cfg.json").write_text(json.dumps(config))
    origin = ms.collect(TEXTS, sae=directory, out=tmp_path / "rows").origin
    assert [origin[key] for key in ("model", "layer", "bos", "context")] == [llama, 1, True, 8]
    sae_settings = {"model": llama, "layer": 1, "bos": True, "context": 8}
    for changes, message in [
        ({"model": save_tiny_model("llama", seed=1)}, "which has other weights"),
        ({"bos": False}, "with bos=True, not bos=False"),
        ({"context": 9}, "with context=8, not context=9"),
    ]:
        other = ms.collect(TEXTS, out=tmp_path / message, **sae_settings | changes)
        with pytest.raises(ms.UserError, match=message):
            ms.evaluate(directory, other)
    copy = shutil.copytree(llama, tmp_path / "copy")
    shorter = ms.collect(TEXTS, str(copy), 1, bos=True, context=4, out=tmp_path / "shorter")
    warnings = ms.evaluate(directory, shorter, tokens=0).warnings
    assert not any("trained on /" in warning for warning in warnings)


def test_steer_defaults_to_sae_model_and_bos(build_identity_sae, gpt2, monkeypatch):
    def record_call(sae, model, concept, groups, baseline, bos, *_):
        return {"bos": bos, "group": {"name": "any"}}

    monkeypatch.setattr("manifold_sae.pipelines.language.run_steering", record_call)
    sae = build_identity_sae(768)
    sae.metadata = {"hook_name": "blocks.5.hook_resid_post", "model_name": "distilgpt2"}
    result = ms.steer(sae, WEEKDAYS)
    assert (result["model"], result["layer"], result["bos"]) == ("distilbert/distilgpt2", 6, True)
    sae.metadata["hook_name"] = "blocks.6.hook_resid_post"
    with pytest.raises(ms.UserError, match="trained on distilgpt2, not openai-community/gpt2"):
        ms.steer(sae, WEEKDAYS, gpt2)
    sae.metadata["model_name"] = "gpt2-small"
    assert ms.steer(sae, WEEKDAYS, gpt2)["warnings"] == []


def test_explore_skips_training_when_given_sae(llama, tmp_path):
    sae = save_saelens_sae(tmp_path / "sae", hook_name="blocks.0.hook_mlp_out", model_name=llama)
    summary = ms.explore(TEXTS * 8, sae=sae, out=tmp_path / "out", concepts=[], progress=False)
    assert summary["source"] == f"{llama}, blocks.0.hook_mlp_out"
    assert not (tmp_path / "out/sae").exists()
    with pytest.raises(ms.UserError, match="remove: width"):
        ms.explore(TEXTS, sae=sae, out=tmp_path / "out", width=8)


@pytest.mark.parametrize(
    "site", ["model.layers.0", "model.layers.2", "layers.1.mlp", "layers.1.mlp.down_proj"]
)
@pytest.mark.pitfall("export metadata")
@pytest.mark.slow
def test_saelens_reproduces_rows_from_export_metadata(llama, tmp_path, site):
    shards = ms.collect(["abcdefg"], llama, site=site, bos=True, context=8, out=tmp_path / "rows")
    sae = ms.train(shards, "topk", 8, 2, samples=8, batch_size=4, progress=False)
    export = ms.export_sae(sae, tmp_path / "export")
    assert get_sae_origin(ms.load_sae(export)) == get_sae_origin(sae)
    saelens_sae = sae_lens.SAE.load_from_disk(export)
    metadata = saelens_sae.cfg.metadata
    model = load_model(metadata.model_class_name or "TransformerBridge", metadata.model_name, "cpu")
    dataset = Dataset.from_dict({"text": ["abcdefg"] * 4})
    store = sae_lens.ActivationsStore.from_sae(
        model, saelens_sae, dataset, store_batch_size_prompts=1
    )
    x = store.get_activations(store.get_batch_tokens())[0, 1:]
    torch.testing.assert_close(x, read_rows(shards), atol=1e-3, rtol=1e-3)


@pytest.mark.pitfall("four axes")
@pytest.mark.slow
def test_gemma_3n_rejects_layer_and_accepts_module_site(
    save_tiny_model, build_identity_sae, tmp_path
):
    options = {"num_kv_shared_layers": 0, "vocab_size_per_layer_input": 258, "laurel_rank": 4}
    options |= {"hidden_size_per_layer_input": 4, "activation_sparsity_pattern": [0.0] * 3}
    name = save_tiny_model("gemma3n_text", **options)
    with pytest.raises(ms.UserError, match=r"has 4 axes.*several residual streams"):
        ms.collect(TEXTS, name, 1, out=tmp_path)
    shards = ms.collect(TEXTS, name, site="model.layers.1.mlp", out=tmp_path)
    assert ms.evaluate(build_identity_sae(16), shards).language["loss_added"] == pytest.approx(
        0, abs=1e-4
    )


@pytest.mark.parametrize(
    ("corruption", "message"),
    [
        ("missing", r"incomplete: 1 of the weights.*layers\.1\.mlp\.up_proj"),
        ("misshapen", r"incomplete: 1 of the weights.*layers\.1\.mlp\.up_proj"),
        ("truncated", "cannot load the causal model"),
    ],
)
@pytest.mark.pitfall("incomplete model")
def test_collect_rejects_incomplete_checkpoint(llama, tmp_path, corruption, message):
    path = shutil.copytree(llama, tmp_path / "model") / "model.safetensors"
    tensors = load_file(Path(llama, path.name))
    weight = tensors.pop(name := "model.layers.1.mlp.up_proj.weight")
    save_file(tensors | ({name: weight[:4]} if corruption == "misshapen" else {}), path)
    if corruption == "truncated":
        path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ms.UserError, match=message):
        ms.collect(TEXTS, str(path.parent), out=tmp_path / "rows")


def test_weights_checksum_detects_single_changed_weight(llama, tmp_path):
    path = shutil.copytree(llama, tmp_path / "model") / "model.safetensors"
    shards = ms.collect(TEXTS, str(path.parent), out=tmp_path / "rows")
    tensors = {name: t.clone() for name, t in load_file(Path(llama, path.name)).items()}
    tensors["model.embed_tokens.weight"][40, 0] += 1
    save_file(tensors, path)
    with pytest.raises(ms.UserError, match="weights_checksum"):
        ms.collect(TEXTS, str(path.parent), out=shards.directory)


def test_model_rejects_checkpoint_without_tokenizer_files(save_tiny_model):
    directory = Path(save_tiny_model("gpt2"))
    for path in directory.glob("tokenizer*"):
        path.unlink()
    with pytest.raises(ms.UserError, match="no tokenizer vocabulary"):
        LanguageModel(str(directory))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"site": "model.layers.1.mpl"}, r"did you mean 'blocks\.1\.mlp'"),
        ({"site": "blocks.3.hook_mlp_out"}, "out of range: .* has blocks 0 to 2"),
        ({"site": "model.layers"}, "outputs no tensor"),
        ({"site": "model.layers.1", "layer": 1}, "give only one"),
    ],
)
def test_collect_rejects_invalid_site(llama, tmp_path, settings, message):
    with pytest.raises(ms.UserError, match=message):
        ms.collect(TEXTS, llama, out=tmp_path, **settings)
