"""The origin of an SAE's inputs, from its files and from SAELens's registry."""

import json

import pytest
import sae_lens
import torch
from sae_lens.loading import pretrained_sae_loaders
from sae_lens.loading.pretrained_saes_directory import get_pretrained_saes_directory
from transformer_lens.tools.model_registry.registry_io import resolve_model_alias

import manifold_sae as ms
from manifold_sae.interop.origin import check_origin
from manifold_sae.interop.saelens_registry import find_overrides
from manifold_sae.sources.model_names import resolve_model_name
from manifold_sae.sources.origin import Origin


def list_default_format_releases():
    return [r for r in get_pretrained_saes_directory().values() if r.conversion_func is None]


@pytest.mark.slow
def test_overrides_match_installed_registry(tmp_path):
    for release in list_default_format_releases():
        overrides = {
            k: v for k, v in (release.config_overrides or {}).items() if "dataset" not in k
        }
        snapshot = tmp_path / f"models--{release.repo_id.replace('/', '--')}/snapshots/0123"
        for sae_id, path in release.saes_map.items():
            actual = find_overrides(snapshot / path, {})
            assert actual.pop("norm_scaling_factor", None) == release.norm_scaling_factor.get(
                sae_id
            )
            assert actual == overrides, release.release


def test_short_model_names_resolve_as_in_transformer_lens():
    names = {release.model for release in list_default_format_releases()} - {"gpt2-small"}
    for name in names:
        assert resolve_model_name(name).lower() == (resolve_model_alias(name) or name).lower()


@pytest.mark.parametrize(
    ("release_name", "sae_id", "normalization"),
    [
        ("mistral-7b-res-wg", "blocks.8.hook_resid_pre", "none"),
        ("gemma-2b-res-jb", "blocks.12.hook_resid_post", "expected_average_only_in"),
    ],
)
@pytest.mark.pitfall("registry overrides")
def test_registered_sae_matches_from_pretrained(
    make_saelens_sae, assert_outputs, x, tmp_path, monkeypatch, release_name, sae_id, normalization
):
    release = get_pretrained_saes_directory()[release_name]
    directory = tmp_path / release.saes_map[sae_id]
    make_saelens_sae("standard").save_model(directory)
    config = {
        "d_in": 12,
        "d_sae": 24,
        "dtype": "float32",
        "hook_name": sae_id,
        "model_name": release.model,
    }
    config["normalize_activations"] = normalization
    (directory / "cfg.json").write_text(json.dumps(config))

    def find_local_file(repo_id, filename, **_):
        if not (tmp_path / filename).exists():
            raise pretrained_sae_loaders.EntryNotFoundError(filename)
        return str(tmp_path / filename)

    monkeypatch.setattr(pretrained_sae_loaders, "hf_hub_download", find_local_file)
    reference = sae_lens.SAE.from_pretrained(release_name, sae_id).requires_grad_(False)
    x = x[1:]  # SAELens cannot rescale the row of zeros
    codes = reference.encode(x)
    assert_outputs(ms.load_sae(directory), x, codes, reference.decode(codes))
    assert not torch.allclose(sae_lens.SAE.load_from_disk(directory).encode(x), codes, atol=0.1)


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ("gpt2", "gpt2-small", True),
        ("gpt2-small", "openai-community/gpt2", True),
        ("gemma-2-2b", "google/gemma-2-2b", True),
        ("gpt2", "gpt2-medium", False),
        ("gemma-2-2b", "google/gemma-2-2b-it", False),
        ("gpt2", "/models/copy", None),
        ("meta-llama/Llama-3.2-1B", "mirror/Llama-3.2-1B", None),
    ],
)
def test_model_names_compare_by_repository(first, second, expected):
    assert Origin(model=first).is_same_model(Origin(model=second)) is expected


def test_legacy_origin_is_compared_by_its_four_keys(make_saelens_sae):
    sae = ms.adapt(make_saelens_sae("standard"))
    sae.metadata = {"source": {"model": "gpt2", "weights": "a", "layer": 7, "bos": False}}
    rows = {"model": "/copy", "weights": "a", "layer": 7, "context": 512}
    for tokenizer_bos in (False, True):
        record = rows | {"tokenizer_bos": tokenizer_bos, "bos": tokenizer_bos}
        assert check_origin(sae, record) == []
        with pytest.raises(ms.UserError, match=f"with bos={tokenizer_bos}, not"):
            check_origin(sae, record | {"bos": not tokenizer_bos})


def test_adapted_sae_preserves_origin_and_centering(make_saelens_sae, assert_outputs, x):
    external = make_saelens_sae("standard")
    external.cfg.metadata.hook_name = "blocks.3.hook_resid_post"
    external.cfg.metadata.model_from_pretrained_kwargs = {"center_writing_weights": True}
    sae, mean = ms.adapt(external), x.mean(1, keepdim=True)
    assert_outputs(sae, x, external.encode(x - mean), external(x - mean) + mean)
    with pytest.raises(ms.UserError, match="trained on layer 4, not 3"):
        check_origin(sae, {"layer": 3})


@pytest.mark.pitfall("unchecked SAE")
def test_nonconforming_sae_is_rejected(make_saelens_sae, x, tmp_path):
    with pytest.raises(ms.UserError, match="must not depend on its batch"):
        ms.adapt(make_saelens_sae("batchtopk", training=True, k=3))
    dead_sae = make_saelens_sae("jumprelu")
    dead_sae.threshold += 1e6
    dead_sae.save_model(tmp_path)
    with pytest.raises(ms.UserError, match="some latent must fire"):
        ms.evaluate(tmp_path, x)


def test_check_sae_accepts_an_adapted_sae(make_saelens_sae, x):
    assert ms.check_sae(ms.adapt(make_saelens_sae("topk", k=3)), x) is None
