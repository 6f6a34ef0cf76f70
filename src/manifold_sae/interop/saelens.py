"""Import of SAELens directories: inference SAEs, checkpoints, and configs before version 6."""

import re
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from manifold_sae.core.errors import UserError
from manifold_sae.core.files import read_json
from manifold_sae.core.limits import require_shallow
from manifold_sae.interop import generic
from manifold_sae.interop.imported import Imported
from manifold_sae.interop.saelens_registry import find_overrides
from manifold_sae.interop.weights import WeightReader
from manifold_sae.saes import SAE

CONFIG_FILE = "cfg.json"
WEIGHTS_FILE = "sae_weights.safetensors"
GROUPS_FILE = "groups.safetensors"
"""Written by `export_sae`, since SAELens rejects extra tensors in its weight file."""
_SCALER_FILE = "activation_scaler.json"
_WHITENING_FILE = "activation_whitening.safetensors"
FILES = (CONFIG_FILE, WEIGHTS_FILE, GROUPS_FILE, _SCALER_FILE, _WHITENING_FILE)

_TOP_K = ("topk", "abstopk", "topk_bsf")
_BATCH_TOP_K = ("batchtopk", "matryoshka_batchtopk", "batchtopk_bsf")
_JUMP_RELU = ("jumprelu", "jumprelu_bsf")
_ARCHITECTURES = ("standard", "gated", *_JUMP_RELU, *_TOP_K, *_BATCH_TOP_K)
_TRAINER_NORMALIZATIONS = ("expected_average_only_in", "covariance_whitening")
_RESIDUAL_HOOK = re.compile(r"hook_(resid_(pre|mid|post)|mlp_out|attn_out)$")
_RMS_NORM_MODEL = re.compile(r"gemma|llama|mi[sx]tral|qwen", re.IGNORECASE)
_OLD_NAMES = {
    "hook_point": "hook_name",
    "hook_point_head_index": "hook_head_index",
    "activation_fn_str": "activation_fn",
}
_OLD_METADATA = (
    "model_name",
    "model_class_name",
    "model_from_pretrained_kwargs",
    "hook_name",
    "hook_head_index",
    "context_size",
    "prepend_bos",
    "dataset_path",
    "neuronpedia_id",
)


def read_saelens(directory: Path) -> SAE:
    """Read the SAE in a SAELens directory."""
    stored = read_json(directory / CONFIG_FILE)
    config = _upgrade_config(stored | find_overrides(directory, stored), directory)
    require_shallow(config, directory / CONFIG_FILE)
    if config["architecture"] == generic.ARCHITECTURE:
        sae = generic.read_generic_sae(config, directory / WEIGHTS_FILE)
        sae.metadata = config["metadata"]
        return sae
    require_supported_architecture(config["architecture"], directory)
    return convert_saelens(config, WeightReader.from_file(directory / WEIGHTS_FILE), directory)


def _upgrade_config(config: dict[str, Any], directory: Path) -> dict[str, Any]:
    """Convert a config from before version 6 to the current keys."""
    if "metadata" in config:
        if not isinstance(config["metadata"], dict):
            raise UserError(f"{directory / CONFIG_FILE}: metadata must be a JSON object")
        return {"architecture": "standard"} | config
    old = {_OLD_NAMES.get(name, name): value for name, value in config.items()}
    new: dict[str, Any] = {"architecture": "standard"} | old
    new["metadata"] = {name: old[name] for name in _OLD_METADATA if name in old}
    new["metadata"].setdefault("prepend_bos", True)
    # Versions that wrote this key let TransformerLens center the model, without recording it.
    if "hook_point" in config and str(old.get("model_name")).startswith("gpt2"):
        kwargs = old.get("model_from_pretrained_kwargs") or {}
        new["metadata"]["model_from_pretrained_kwargs"] = {"center_writing_weights": True} | kwargs
    activation, arguments = old.get("activation_fn", "relu"), old.get("activation_fn_kwargs") or {}
    if activation == "topk":
        new["architecture"] = "abstopk" if arguments.get("signed") else "topk"
        new["k"] = arguments.get("k")
    elif activation != "relu":
        raise UserError(f"{directory}: cannot import SAELens's activation '{activation}'")
    if old.get("normalize_activations") is True:
        new["normalize_activations"] = "expected_average_only_in"
    return new


def require_supported_architecture(name: Any, location: Path | str) -> None:
    """Raise a `UserError` that names `location` unless `convert_saelens` supports `name`."""
    if name not in _ARCHITECTURES:
        advice = (
            "only SAEs that reconstruct each row from that row alone can be scored"
            if "transcoder" in str(name) or name == "temporal"
            else "load it with SAELens and pass it to manifold_sae.adapt"
        )
        raise UserError(f"{location}: cannot import SAELens's '{name}'; {advice}")


def convert_saelens(
    config: dict[str, Any], weights: WeightReader, directory: Path | None = None
) -> SAE:
    """Convert a SAELens SAE of a supported architecture to an `Imported` SAE.

    Args:
        config: Its config, with the keys of version 6.
        weights: Its state dict.
        directory: The directory that may hold its activation scaler and groups. If None, any
            scaling is already folded into `weights`.

    Returns:
        The SAE, with the config's metadata.
    """
    name, location = config["architecture"], directory or weights.location
    size = config.get("block_size") if name.endswith("_bsf") else 1 if name == "abstopk" else None
    normalization = config.get("normalize_activations") or "none"
    options = {
        "rule": "topk" if name in _TOP_K else "threshold",
        "k": config.get("k") if name in _TOP_K else None,
        "block_size": size,
        "normalise": "none" if normalization in _TRAINER_NORMALIZATIONS else normalization,
        "centre": has_centered_inputs(config["metadata"]) or None,
    }
    config_location = directory / CONFIG_FILE if directory else location
    size = Imported.Options.parse(options, config_location).block_size
    tensors = _convert_tensors(config, weights, size)
    if directory and normalization in _TRAINER_NORMALIZATIONS:
        _fold_scaler(tensors, directory, config.get("norm_scaling_factor"))
    if directory and (directory / GROUPS_FILE).exists():
        extra, (width, d) = WeightReader.from_file(directory / GROUPS_FILE), tensors["W_dec"].shape
        shapes = {"groups": (width,), "input_mean": (d,), "input_scale": ()}
        tensors |= {key: extra.pop_tensor(key, *shape) for key, shape in shapes.items()}
    sae = Imported.from_tensors(tensors, location, **options)
    sae.metadata = config["metadata"]
    return sae


def has_centered_inputs(metadata: dict[str, Any]) -> bool:
    """Return whether TransformerLens centered the inputs: a LayerNorm model's residual writes."""
    arguments = metadata.get("model_from_pretrained_kwargs") or {}
    return bool(
        arguments.get("center_writing_weights")
        and _RESIDUAL_HOOK.search(str(metadata.get("hook_name")))
        and not _RMS_NORM_MODEL.search(str(metadata.get("model_name")))
    )


def _convert_tensors(
    config: dict[str, Any], weights: WeightReader, size: int | None
) -> dict[str, Tensor]:
    """Fold gates, decoder rescaling and an unsubtracted `b_dec` into the tensors of `Imported`."""
    name, decoder = config["architecture"], weights.pop_tensor("W_dec", None, None)
    width, d = decoder.shape
    if width % (size or 1):
        raise UserError(f"{weights.location}: blocks of {size} latents do not divide d_sae={width}")
    block_count = width // (size or 1)
    encoder, b_dec = weights.pop_tensor("W_enc", d, width).T, weights.pop_tensor("b_dec", d)
    if name == "gated":
        # The gate and the magnitude share a direction, so the gate thresholds the magnitude.
        gain, b_enc = weights.pop_tensor("r_mag", width).exp(), weights.pop_tensor("b_mag", width)
        encoder = encoder * gain[:, None]
        threshold = b_enc - gain * weights.pop_tensor("b_gate", width)
    else:
        b_enc = weights.pop_tensor("b_enc", width)
        threshold = _read_threshold(name, weights, block_count)
    if config.get("rescale_acts_by_decoder_norm"):
        norms = decoder.reshape(block_count, -1).norm(dim=1).repeat_interleave(size or 1)
        encoder, b_enc = encoder * norms[:, None], b_enc * norms
        decoder = decoder / norms.masked_fill(norms == 0, 1)[:, None]
    if not config.get("apply_b_dec_to_input", True):
        b_enc = b_enc + encoder @ b_dec
    for old_name in ("scaling_factor", "finetuning_scaling_factor"):
        if old_name in weights:
            decoder = decoder * weights.pop_tensor(old_name, width)[:, None]
    weights.require_consumed("block_norm_std")
    biases = {"b_enc": b_enc, "b_dec": b_dec, "threshold": threshold.clamp(min=0)}
    return {"encoder": encoder, "W_dec": decoder} | biases


def _read_threshold(name: str, weights: WeightReader, block_count: int) -> Tensor:
    if name in _BATCH_TOP_K:
        return weights.pop_tensor("topk_threshold").expand(block_count)
    if name not in _JUMP_RELU:
        return torch.zeros(block_count)
    if "log_threshold" in weights:
        return weights.pop_tensor("log_threshold", block_count).exp()
    return weights.pop_tensor("threshold", block_count)


def _fold_scaler(tensors: dict[str, Tensor], directory: Path, default_factor: float | None) -> None:
    """Fold a checkpoint's input transform, (x·factor − mean)·matrix, into `tensors`."""
    scaler = read_json(directory / _SCALER_FILE) if (directory / _SCALER_FILE).exists() else {}
    factor, whitened = scaler.get("scaling_factor") or default_factor, scaler.get("has_whitening")
    if whitened:
        whitening, d = WeightReader.from_file(directory / _WHITENING_FILE), len(tensors["b_dec"])
        inverse = whitening.pop_tensor("inverse_matrix", d, d)
        tensors["encoder"] = tensors["encoder"] @ whitening.pop_tensor("matrix", d, d).T
        tensors["W_dec"] = tensors["W_dec"] @ inverse
        tensors["b_dec"] = tensors["b_dec"] @ inverse + whitening.pop_tensor("mean", d)
    if factor:
        tensors["encoder"] = tensors["encoder"] * factor
        tensors["W_dec"], tensors["b_dec"] = tensors["W_dec"] / factor, tensors["b_dec"] / factor
    if not factor and not whitened:
        warnings.warn(
            f"{directory} was trained on rescaled activations, but has no {_SCALER_FILE} with the "
            "scaling; as in SAELens, its weights are used unchanged",
            stacklevel=2,
        )
