"""Import of a TopK SAE of sentence embeddings from one `torch.save` file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from manifold_sae.core.errors import UserError
from manifold_sae.core.serialization import to_jsonable
from manifold_sae.core.tensors import as_float32, read_pickled
from manifold_sae.interop.imported import Imported
from manifold_sae.saes import SAE

SUFFIXES = (".pt", ".pth", ".ckpt", ".bin")

_STATE_KEY = "state_dict_bf16"
_REQUIRED_KEYS = (_STATE_KEY, "d_in", "n_feats", "k", "x_mean", "scale")
_ROLE_NAMES = {
    "encoder": ("W_enc", "encoder.weight"),
    "decoder": ("W_dec", "decoder.weight"),
    "b_enc": ("b_enc", "encoder.bias"),
    "b_pre": ("b_pre",),
}
_TRAINING_ONLY = "steps_since_fire"
# These are stored as [d, width]. For a square matrix, only the name gives the orientation.
_TRANSPOSED_NAMES = ("W_enc", "decoder.weight")


def read_checkpoint(path: Path) -> SAE:
    """Read the SAE in `path`. It selects the top k per row, even if trained with BatchTopK."""
    content = read_pickled(path)
    if not isinstance(content, Mapping):
        raise UserError(f"{path} holds a {type(content).__name__}, not a TopK checkpoint")
    if missing := [key for key in _REQUIRED_KEYS if key not in content]:
        raise UserError(
            f"{path} is not a TopK checkpoint: it lacks {', '.join(missing)}, "
            f"and holds {_format_keys(content)}"
        )
    d, width, k = (_read_positive_int(content, key, path) for key in ("d_in", "n_feats", "k"))
    weights = _read_weights(content[_STATE_KEY], d, width, path)
    mean, scale = (as_float32(content[key], f"{path}: '{key}'") for key in ("x_mean", "scale"))
    if mean.numel() != d:
        raise UserError(f"{path}: 'x_mean' has shape {tuple(mean.shape)}, not ({d},)")
    if scale.numel() != 1 or scale <= 0:
        raise UserError(f"{path}: 'scale' should be one positive number, not {scale}")
    mean, scale = mean.reshape(d), scale.reshape(())
    # The scale is folded into the matrices, so that the codes equal the checkpoint's.
    tensors = {
        "encoder": weights["encoder"] / scale,
        "b_enc": weights.get("b_enc", torch.zeros(width)),
        "W_dec": weights["decoder"] * scale,
        "b_dec": weights["b_pre"] * scale + mean,
        "input_mean": mean,
        "input_scale": scale,
    }
    sae = Imported.from_tensors(tensors, path, rule="topk", k=k)
    metadata_keys = ("batchtopk", "aux_k", "final_metrics")
    sae.metadata = {key: to_jsonable(content[key]) for key in metadata_keys if key in content}
    return sae


def _read_positive_int(content: Mapping[str, Any], key: str, path: Path) -> int:
    value = to_jsonable(content[key])
    if not isinstance(value, int) or value < 1:
        raise UserError(f"{path}: '{key}' should be a positive whole number, not {value!r:.40}")
    return value


def _read_weights(state: Any, d: int, width: int, path: Path) -> dict[str, Tensor]:
    """Return the float32 weights by role, with the matrices as [width, d]."""
    if not isinstance(state, Mapping):
        raise UserError(f"{path}: '{_STATE_KEY}' should map names to tensors, not be {state!r:.40}")
    present = {role: name for role, names in _ROLE_NAMES.items() for name in names if name in state}
    missing_roles = _ROLE_NAMES.keys() - {*present, "b_enc"}
    if missing_roles or state.keys() - {*present.values(), _TRAINING_ONLY}:
        expected = ", ".join(" or ".join(names) for names in _ROLE_NAMES.values())
        raise UserError(f"{path}: the weights are {_format_keys(state)}; they should be {expected}")
    weights = {}
    for role, name in present.items():
        tensor = as_float32(state[name], f"{path}: '{name}'")
        shape = {"b_enc": (width,), "b_pre": (d,)}.get(role, (width, d))
        if tensor.shape == (d, width) and (d != width or name in _TRANSPOSED_NAMES):
            tensor = tensor.T
        if tensor.shape != shape:
            raise UserError(f"{path}: '{name}' has shape {tuple(tensor.shape)}, not {shape}")
        weights[role] = tensor
    return weights


def _format_keys(names: Mapping[Any, Any]) -> str:
    return ", ".join(map(str, names)) or "nothing"
