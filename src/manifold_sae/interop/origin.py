"""The origin of an SAE's inputs: lookup, validation, and conversion to SAELens's metadata."""

from collections.abc import Mapping
from typing import Any

from manifold_sae.core.errors import UserError
from manifold_sae.saes import SAE
from manifold_sae.sources.origin import Origin


def get_sae_origin(sae: SAE) -> Origin:
    """Read the origin of the activations that an SAE was trained on.

    Args:
        sae: Any SAE.

    Returns:
        The origin in `sae.metadata`. Fields that it does not record are None.
    """
    record = sae.metadata.get("source")
    origin = Origin.from_record(record if isinstance(record, dict) else {}, "the SAE's metadata")
    if sae.metadata.get("hook_name") is None and sae.metadata.get("model_name") is None:
        return origin
    # An export has both forms. SAELens's keys take precedence if they were edited since.
    exported = convert_to_saelens_metadata(origin)
    if exported and all(sae.metadata.get(key) == value for key, value in exported.items()):
        return origin
    return _parse_saelens_metadata(sae.metadata)


def _parse_saelens_metadata(metadata: Mapping[str, Any]) -> Origin:
    fields = {
        "model": metadata.get("model_name"),
        "site": _get_site_name(metadata),
        # Configs from before version 6 that lack the key mean True.
        "bos": metadata.get("prepend_bos", None if "sae_lens_version" in metadata else True),
        "context": metadata.get("context_size"),
    }
    return Origin.parse(fields, "the SAE's metadata")


def _get_site_name(metadata: Mapping[str, Any]) -> str | None:
    """Return the hook's name, with a suffix in brackets if no module outputs its activations."""
    site, head_index = metadata.get("hook_name"), metadata.get("hook_head_index")
    if site == "hook_embed" and "gemma" in str(metadata.get("model_name")).lower():
        return "blocks.0.hook_resid_pre"  # Gemma adds no position embedding
    if site is not None and head_index is not None:
        return f"{site}[{head_index}]"
    # This option of TransformerLens subtracts each head's value bias from `hook_z`.
    arguments = metadata.get("model_from_pretrained_kwargs") or {}
    if str(site).endswith("hook_z") and arguments.get("fold_value_biases"):
        return f"{site}[fold_value_biases]"
    return site


def convert_to_saelens_metadata(origin: Origin) -> dict[str, Any]:
    """Return the known parts of `origin` under the keys that SAELens reads."""
    hook_name = origin.site
    if hook_name is None and origin.layer is not None:
        hook_name = f"blocks.{origin.layer}.hook_resid_pre"
    hook_name, _, head_index = (hook_name or "").removesuffix("]").partition("[")
    is_module_path = hook_name and "hook_" not in hook_name
    metadata = {
        "model_name": origin.model,
        "model_class_name": "AutoModelForCausalLM" if is_module_path else None,
        "hook_name": hook_name or None,
        "hook_head_index": int(head_index) if head_index.isdecimal() else None,
        "prepend_bos": origin.bos,
        "context_size": origin.context,
    }
    return {key: value for key, value in metadata.items() if value is not None}


def check_origin(sae: SAE, record: Mapping[str, Any]) -> list[str]:
    """Raise a `UserError` if `sae` is not for the activations that `record` describes.

    Args:
        sae: Any SAE. One that records no origin accepts all activations.
        record: `Source.origin`.

    Returns:
        Warnings, as `require_matching_origin` returns them.
    """
    return require_matching_origin(get_sae_origin(sae), Origin.from_record(record))


def require_matching_origin(expected: Origin, actual: Origin) -> list[str]:
    """Raise a `UserError` that lists how two origins differ, if they do.

    Args:
        expected: The origin of the SAE's training data.
        actual: The origin of the activations.

    Returns:
        A warning if two differently named models could not be compared, or else an empty list.
    """
    if mismatches := expected.find_mismatches(actual):
        raise UserError(
            f"these activations do not match the SAE: it was trained {'; '.join(mismatches)}"
        )
    if expected.model and actual.model and expected.is_same_model(actual) is None:
        return [
            f"the SAE was trained on {expected.model}; {actual.model} is assumed to be a copy, "
            "since their weights could not be compared"
        ]
    return []
