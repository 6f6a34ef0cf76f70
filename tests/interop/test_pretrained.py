"""`saelens://` URLs, with random weights in each publisher's file format and a mock hub."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import sae_lens
import torch
from huggingface_hub.errors import LocalEntryNotFoundError
from sae_lens.loading import pretrained_sae_loaders as loaders
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

import manifold_sae as ms
from manifold_sae.cli.app import app
from manifold_sae.interop.origin import check_origin, get_sae_origin
from manifold_sae.interop.pretrained import get_releases
from manifold_sae.sources.model_names import resolve_model_name

D, WIDTH = 12, 24
GEMMA_SCOPE = "gemma-scope-2b-pt-res-canonical/layer_12/width_16k/canonical"
LLAMA_SCOPE = "llama_scope_lxr_8x/l5r_8x"
DICTIONARY_LEARNING = "llama-3.1-8b-instruct-andyrdt/resid_post_layer_3_trainer_1"
HOOK_Z = "gpt2-small-hook-z-kk/blocks.0.hook_z"


class MockHub:
    """A replacement for SAELens's download functions that serves a local directory."""

    def __init__(self, root, monkeypatch):
        self.root, self.monkeypatch, self.downloads = root, monkeypatch, []
        monkeypatch.setattr(loaders, "hf_hub_download", self.download_file)
        monkeypatch.setattr(loaders, "get_safetensors_tensor_shapes", self.read_shapes)

    def download_file(self, repo_id, filename, subfolder="", **_):
        path = self.root / repo_id / subfolder / filename
        if not path.exists():
            raise LocalEntryNotFoundError(f"no such file: {filename}")
        self.downloads.append(path.name)
        return str(path)

    def read_shapes(self, repo_id, filename):
        return {k: list(v.shape) for k, v in load_file(self.root / repo_id / filename).items()}

    def get_path(self, name):
        """Return the path of RELEASE/ID in its repository. The parent directory is created."""
        release_name, sae_id = name.split("/", 1)
        release = get_releases()[release_name]
        path = self.root / release.repo_id / release.saes_map[sae_id]
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def create_directory(self, name):
        (path := self.get_path(name)).mkdir()
        return path

    def override_config(self, name, **config):
        self.monkeypatch.setattr(get_releases()[name.split("/")[0]], "config_overrides", config)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    return MockHub(tmp_path / "hub", monkeypatch)


def sample_weights():
    shapes = {"W_enc": (D, WIDTH), "W_dec": (WIDTH, D), "b_enc": (WIDTH,), "b_dec": (D,)}
    return {name: torch.randn(shape) / 2 for name, shape in shapes.items()}


def sample_linear_weights(decoder_bias_name):
    """Return the weights of two `nn.Linear` modules."""
    weights = sample_weights()
    return {
        "encoder.weight": weights["W_enc"].T.contiguous(),
        "encoder.bias": weights["b_enc"],
        "decoder.weight": weights["W_dec"].T.contiguous(),
        decoder_bias_name: weights["b_dec"],
    }


def write_gemma_scope(hub, name):
    hub.override_config(name, d_in=D, d_sae=WIDTH)  # the loader infers at least 2304 × 4096
    weights = sample_weights() | {"threshold": torch.rand(WIDTH) + 0.5}
    arrays = {key: tensor.numpy() for key, tensor in weights.items()}
    np.savez(hub.create_directory(name) / "params.npz", **arrays)


def write_gemma_scope_2(hub, name):
    directory = hub.create_directory(name)
    weights = {key.lower(): tensor for key, tensor in sample_weights().items()}
    save_file(weights | {"threshold": torch.rand(WIDTH) + 0.5}, directory / "params.safetensors")
    config = {"architecture": "jump_relu", "model_name": "gemma-v3-1b-pt"}
    (directory / "config.json").write_text(json.dumps(config))


def write_llama_scope(hub, name):
    directory = hub.create_directory(name)
    weights = {k: v.bfloat16() for k, v in sample_linear_weights("decoder.bias").items()}
    (directory / "checkpoints").mkdir()
    save_file(weights, directory / "checkpoints/final.safetensors")
    config = {"d_model": D, "d_sae": WIDTH, "hook_point_in": "blocks.5.hook_resid_post"}
    config |= {"jump_relu_threshold": 0.4, "dataset_average_activation_norm": {"in": 2, "out": 2}}
    (directory / "hyperparams.json").write_text(json.dumps(config))
    return {key: tensor.float() for key, tensor in weights.items()}


def write_dictionary_learning(hub, name, dict_class="BatchTopKSAE"):
    weights = sample_linear_weights("b_dec")
    if dict_class == "AutoEncoder":
        weights["bias"] = weights.pop("b_dec")
    elif dict_class == "GatedAutoEncoder":
        del weights["encoder.bias"]
        weights["decoder_bias"] = weights.pop("b_dec")
        weights |= {key: torch.randn(WIDTH) / 2 for key in ("r_mag", "gate_bias", "mag_bias")}
    elif dict_class == "JumpReluAutoEncoder":
        weights = sample_weights() | {"threshold": torch.rand(WIDTH)}
    else:
        weights |= {"k": torch.tensor(3, dtype=torch.int), "threshold": torch.tensor(0.7)}
    directory = hub.create_directory(name)
    torch.save(weights, directory / "ae.pt")
    trainer = {"dict_class": dict_class, "activation_dim": D, "dict_size": WIDTH, "k": 3}
    trainer |= {"layer": 3, "lm_name": "meta-llama/Llama-3.1-8B-Instruct"}
    config = {"trainer": trainer, "buffer": {"ctx_len": 128}}
    (directory / "config.json").write_text(json.dumps(config))
    return directory / "ae.pt"


def write_qwen_scope(hub, name):
    hub.override_config(name, d_in=D, d_sae=WIDTH, activation_fn_kwargs={"k": 3})
    torch.save({key: tensor.t() for key, tensor in sample_weights().items()}, hub.get_path(name))


def write_saelens(hub, name, **config):
    directory = hub.create_directory(name)
    save_file(sample_weights(), directory / "sae_weights.safetensors")
    config = {"d_in": D, "d_sae": WIDTH, "dtype": "float32", "context_size": 256} | config
    (directory / "cfg.json").write_text(json.dumps(config | {"hook_name": name.split("/")[1]}))


def load_reference(name):
    return sae_lens.SAE.from_pretrained(*name.split("/", 1)).requires_grad_(False)


@pytest.mark.parametrize(
    ("write_files", "name", "model", "site", "context"),
    [
        (write_gemma_scope, GEMMA_SCOPE, "google/gemma-2-2b", "layer 13", 1024),
        (
            write_gemma_scope,
            "gemma-scope-2b-pt-res/embedding/width_4k/average_l0_6",
            *("google/gemma-2-2b", "layer 0", 1024),
        ),
        (
            write_gemma_scope_2,
            "gemma-scope-2-1b-pt-mlp-all/layer_0_width_16k_l0_big",
            *("google/gemma-3-1b-pt", "blocks.0.hook_mlp_out", 1024),
        ),
        (write_llama_scope, LLAMA_SCOPE, "meta-llama/Llama-3.1-8B", "layer 6", 1024),
        (
            write_dictionary_learning,
            DICTIONARY_LEARNING,
            *("meta-llama/Llama-3.1-8B-Instruct", "layer 4", 128),
        ),
        (
            write_qwen_scope,
            "qwen-scope-3-1.7b-base-w32k-l50/layer2",
            *("Qwen/Qwen3-1.7B-Base", "layer 3", 1024),
        ),
        (
            write_saelens,
            "mistral-7b-res-wg/blocks.8.hook_resid_pre",
            *("mistralai/Mistral-7B-v0.1", "layer 8", 256),
        ),
    ],
)
def test_outputs_and_origin_match_saelens(
    hub, assert_outputs, x, tmp_path, write_files, name, model, site, context
):
    write_files(hub, name)
    sae, reference = ms.load_sae(f"saelens://{name}"), load_reference(name)
    assert_outputs(sae, x, reference.encode(x), reference(x))
    sae.save(tmp_path / "saved")
    for copy in (sae, ms.load_sae(tmp_path / "saved")):
        origin = get_sae_origin(copy)
        assert (resolve_model_name(origin.model), str(origin.parsed_site)) == (model, site)
        assert (origin.bos, origin.context) == (True, context)
        assert copy.metadata["saelens_url"] == f"saelens://{name}"


@pytest.mark.parametrize(
    "dict_class", ["AutoEncoder", "AutoEncoderTopK", "GatedAutoEncoder", "JumpReluAutoEncoder"]
)
def test_dictionary_learning_classes_match_saelens(hub, assert_outputs, x, dict_class):
    write_dictionary_learning(hub, DICTIONARY_LEARNING, dict_class)
    sae = ms.load_sae(f"saelens://{DICTIONARY_LEARNING}")
    reference = load_reference(DICTIONARY_LEARNING)
    assert_outputs(sae, x, reference.encode(x), reference(x))


@pytest.mark.pitfall("registry overrides")
def test_norm_scaling_factor_is_applied_once(hub, x):
    weights = write_llama_scope(hub, LLAMA_SCOPE)
    factor = get_releases()["llama_scope_lxr_8x"].norm_scaling_factor["l5r_8x"]
    sae = ms.load_sae(f"saelens://{LLAMA_SCOPE}")
    codes = sae.encode(x).to_dense()
    preactivations = factor * x @ weights["encoder.weight"].T + weights["encoder.bias"]
    assert factor > 2 and codes.any()
    torch.testing.assert_close(codes, preactivations * (codes > 0), rtol=1e-4, atol=1e-4)
    expected = (codes @ weights["decoder.weight"].T + weights["decoder.bias"]) / factor
    torch.testing.assert_close(sae(x), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.filterwarnings(r"ignore:\s*This SAE has non-empty")
def test_centered_release_takes_uncentered_rows(hub, assert_outputs, x):
    name, means = "gpt2-small-res-jb/blocks.7.hook_resid_pre", x.mean(1, keepdim=True)
    write_saelens(hub, name, model_name="gpt2-small")
    sae, reference = ms.load_sae(f"saelens://{name}"), load_reference(name)
    assert_outputs(sae, x, reference.encode(x - means), reference(x - means) + means)


def test_folded_value_biases_do_not_match_collected_activations(hub):
    path, site = hub.get_path(HOOK_Z), "blocks.0.attn.hook_z"
    torch.save(sample_weights(), path)
    config = {"act_size": D, "dict_size": WIDTH, "act_name": site}
    path.with_name(f"{path.stem}_cfg.json").write_text(json.dumps(config))
    with pytest.raises(ms.UserError, match=r"trained on .*hook_z\[fold_value_biases\], not"):
        check_origin(ms.load_sae(f"saelens://{HOOK_Z}"), {"site": site})


def test_path_object_and_other_case_resolve_to_same_url(hub):
    write_gemma_scope(hub, GEMMA_SCOPE)
    for url in (Path(f"saelens://{GEMMA_SCOPE}"), f"saelens://{GEMMA_SCOPE.upper()}/"):
        assert ms.load_sae(url).metadata["saelens_url"] == f"saelens://{GEMMA_SCOPE}"


def test_default_output_directories_differ_by_sae_id(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in (GEMMA_SCOPE, GEMMA_SCOPE.replace("layer_12", "layer_13")):
        write_gemma_scope(hub, name)
        result = CliRunner().invoke(app, ["export", f"saelens://{name}"], catch_exceptions=False)
        assert result.exit_code == 0, result.stderr
        exported = ms.load_sae(f"runs/{name.replace('/', '-')}-saelens")
        assert exported.metadata["saelens_url"] == f"saelens://{name}"


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("", "should have the form saelens://RELEASE/ID"),
        ("gpt2-small-res-jb", r"has no SAE ID; append one of: blocks\.0\.hook_resid_pre, "),
        ("gpt2-smal-res-jb/blocks.0.hook_resid_pre", "did you mean 'gpt2-small-res-jb'"),
        (GEMMA_SCOPE.replace("16k", "16"), "did you mean 'layer_12/width_16k/canonical'"),
        ("gemma-scope-2-4b-pt-transcoders-all/layer_0_width_16k_l0_big", "'transcoder'; only"),
        ("mntss-gemma-2-2b-2.5m-clt-as-per-layer/layer_0", "'transcoder'; only"),
        ("temporal-sae-gemma-2-2b/blocks.12.hook_resid_post", "'temporal'; only"),
        ("gemma-2-2b-res-befond-50m/layer_12/width_16k", r"'befond'; .*manifold_sae\.adapt"),
        (LLAMA_SCOPE, f"cannot load saelens://{LLAMA_SCOPE}: .*no such file: .*hyperparams.json"),
    ],
)
def test_invalid_url_raises_user_error(hub, name, message):
    with pytest.raises(ms.UserError, match=message):
        ms.load_sae(f"saelens://{name}")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"architecture": "matching_pursuit"}, "cannot import SAELens's 'matching_pursuit'"),
        ({"d_sae": 10**13}, "needs at least .* of memory"),
    ],
)
def test_config_is_checked_before_weights_are_downloaded(hub, config, message):
    name = "mistral-7b-res-wg/blocks.8.hook_resid_pre"
    write_saelens(hub, name, **config)
    with pytest.raises(ms.UserError, match=message):
        ms.load_sae(f"saelens://{name}")
    assert hub.downloads == ["cfg.json"]


@pytest.mark.parametrize(
    ("write_files", "name", "file_name"),
    [
        (write_gemma_scope, GEMMA_SCOPE, "params.npz"),
        (write_llama_scope, LLAMA_SCOPE, "final.safetensors"),
        (write_dictionary_learning, DICTIONARY_LEARNING, "ae.pt"),
    ],
)
def test_truncated_weights_raise_user_error(hub, write_files, name, file_name):
    write_files(hub, name)
    (path,) = hub.root.rglob(file_name)
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(ms.UserError, match=r"cannot load|is truncated"):
        ms.load_sae(f"saelens://{name}")


class FileCreator:
    """An object that creates a file when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_torch_file_runs_no_code_if_weights_only_is_disabled(hub, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    path = write_dictionary_learning(hub, DICTIONARY_LEARNING)
    torch.save({"W_enc": FileCreator(tmp_path / "marker")}, path)
    with pytest.raises(ms.UserError, match="loading it could run code"):
        ms.load_sae(f"saelens://{DICTIONARY_LEARNING}")
    assert not (tmp_path / "marker").exists()
    assert loaders.torch is torch


def test_numpy_file_runs_no_code(hub, tmp_path):
    path = hub.create_directory(GEMMA_SCOPE) / "params.npz"
    path.write_bytes(pickle.dumps(FileCreator(tmp_path / "marker")))
    with pytest.raises(ms.UserError, match="pickle"):
        ms.load_sae(f"saelens://{GEMMA_SCOPE}")
    assert not (tmp_path / "marker").exists()
