"""Export of any SAE as a SAELens directory."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from manifold_sae.core.errors import build_unknown_name_error
from manifold_sae.core.files import PathLike, lock_output_directory, write_text
from manifold_sae.core.tensors import hash_tensors, write_tensors
from manifold_sae.interop import generic, saelens
from manifold_sae.interop.origin import convert_to_saelens_metadata, get_sae_origin
from manifold_sae.saes import SAE

_TARGETS = ("saelens",)
_CONFIG_VERSION = "6.0.0"  # without a version of 6 or later, SAELens reads a config as an old one


class ExportData(NamedTuple):
    """An SAE's architecture name, config and tensors in SAELens's format."""

    architecture: str
    config: dict[str, Any]
    tensors: dict[str, Tensor]


def export_sae(sae: SAE, out: PathLike, to: str = "saelens") -> Path:
    """Write `sae` to a directory that `sae_lens.SAE.load_from_disk` opens.

    If SAELens has no class for the architecture, it loads the directory after `import
    manifold_sae.interop.saelens_plugin`. `load_sae` reads both kinds.

    Args:
        sae: The SAE to export.
        out: The output directory.
        to: The target format. Only `saelens` is supported.

    Returns:
        The path of the output directory.
    """
    if to.lower() not in _TARGETS:
        raise build_unknown_name_error("export target", to, _TARGETS)
    state, spec = sae.state_dict(), sae.spec.to_dict()
    native = _convert_to_native(sae)
    export = native or ExportData(generic.ARCHITECTURE, {"spec": spec}, generic.pack_state(state))
    metadata = sae.metadata | convert_to_saelens_metadata(get_sae_origin(sae))
    is_hook_z = str(metadata.get("hook_name")).endswith("hook_z")
    config = {
        "architecture": export.architecture,
        "d_in": sae.d_in,
        "d_sae": sae.width,
        "dtype": "float32",
        "apply_b_dec_to_input": True,
        "normalize_activations": "none",
        "reshape_activations": "hook_z" if is_hook_z else "none",
        "metadata": metadata | {"sae_lens_version": _CONFIG_VERSION},
    } | export.config
    identity = {"to": "saelens", "sae": spec, "digest": hash_tensors(state)}
    with lock_output_directory(out, "export", identity) as directory:
        if native:
            extra_tensors = {name: state[name] for name in ("groups", "input_mean", "input_scale")}
            write_tensors(directory / saelens.GROUPS_FILE, extra_tensors)
        write_tensors(directory / saelens.WEIGHTS_FILE, export.tensors)
        write_text(directory / saelens.CONFIG_FILE, json.dumps(config, indent=2) + "\n")
    return directory


def _convert_to_native(sae: Any) -> ExportData | None:
    """Convert to a built-in SAELens class, or return None if none has the same forward pass.

    The dispatch is on `arch` and not on the class, since a subclass may override the encoder.
    """
    match sae.arch:
        case "relu":
            return _convert_linear(sae, "standard", {})
        case "gated":
            shared = _convert_linear(sae, "gated", {}, b_mag=sae.b_mag, r_mag=sae.r_mag)
            shared.tensors["b_gate"] = shared.tensors.pop("b_enc")
            return shared
        case "topk":
            return _convert_linear(sae, "topk", {"k": int(sae.l0)})
        case "jumprelu" | "batchtopk" | "matryoshka":
            return _convert_linear(sae, "jumprelu", {}, threshold=sae.threshold.expand(sae.width))
        case "grouped" if len(sae.sizes.unique()) == 1 and (sae.costs == sae.sizes).all():
            size = int(sae.sizes[0])
            norms = sae.threshold.expand(len(sae.sizes)) * size**0.5  # from a root mean square
            return _convert_linear(sae, "jumprelu_bsf", {"block_size": size}, threshold=norms)
        case "imported" if sae.options.rule != "groupmax":
            return _convert_imported(sae)
    return None


def _convert_imported(sae: Any) -> ExportData:
    options = sae.options
    config, suffix = {"normalize_activations": options.normalise}, ""
    if options.block_size:
        config, suffix = config | {"block_size": options.block_size}, "_bsf"
    if options.rule == "topk":
        return _convert_linear(sae, f"topk{suffix}", config | {"k": options.k})
    return _convert_linear(sae, f"jumprelu{suffix}", config, threshold=sae.threshold)


def _convert_linear(sae: Any, name: str, config: dict[str, Any], **tensors: Tensor) -> ExportData:
    shared = {"W_enc": sae.W_enc, "b_enc": sae.b_enc, "W_dec": sae.W_dec, "b_dec": sae.b_dec}
    return ExportData(name, config, shared | tensors)
