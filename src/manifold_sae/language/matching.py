"""Loading of an SAE's model, and validation of activations against the SAE's origin."""

import torch

from manifold_sae.core.errors import UserError
from manifold_sae.interop.origin import get_sae_origin, require_matching_origin
from manifold_sae.language.checkpoints import fingerprint_weights, load_network
from manifold_sae.language.model import DEFAULT_MODEL, LanguageModel, Precision
from manifold_sae.language.placement import DeviceMap
from manifold_sae.saes import SAE
from manifold_sae.sources.model_names import resolve_model_name
from manifold_sae.sources.origin import Origin
from manifold_sae.sources.sites import parse_site


def open_model(
    defaults: Origin,
    model: str | LanguageModel | None,
    layer: int | None,
    site: str | None,
    precision: Precision,
    device: str | torch.device | None,
    device_map: DeviceMap | None = None,
    truncate: bool = False,
) -> LanguageModel:
    """Load a model with a hook at `layer` or `site`, or validate a loaded one against them.

    Args:
        defaults: The origin that supplies `model`, `layer` and `site` where they are None.
        model: A repository, a directory or a loaded model.
        layer: The index of the block whose input is hooked.
        site: A hook name or a module path, instead of `layer`.
        precision: The precision of a newly loaded model.
        device: The device of a newly loaded model.
        device_map: Instead of `device`, its placement over several devices.
        truncate: Whether a newly loaded model ends at the site.

    Returns:
        The model.
    """
    if isinstance(model, LanguageModel):
        sites = (model.site, parse_site(model.origin.module) if model.origin.module else None)
        if layer not in (None, model.layer) or (site and parse_site(site) not in sites):
            requested = f"site='{site}'" if site else f"layer={layer}"
            raise UserError(f"{requested} differs from the model's hook, which is at {model.site}")
        return model
    if layer is None and site is None:
        layer, site = defaults.layer, defaults.site
    name = model or resolve_model_name(defaults.model or DEFAULT_MODEL)
    return LanguageModel(
        name, layer, precision, device, site, device_map=device_map, truncate=truncate
    )


def check_activations(sae: SAE, actual: Origin) -> list[str]:
    """Raise a `UserError` unless `sae` was trained on activations from `actual`.

    An imported SAE records its model's name but no fingerprint. If the names differ, the
    fingerprint is computed from the named model's local files. Nothing is downloaded.

    Args:
        sae: Any SAE. One that records no origin accepts all activations.
        actual: The origin of the activations.

    Returns:
        A warning, with the cause, if two models could not be compared; otherwise an empty list.
    """
    expected = get_sae_origin(sae)
    is_comparable = expected.is_same_model(actual) or (expected.weights and actual.weights)
    if expected.model and actual.model and not is_comparable:
        try:
            expected_weights = expected.weights or _fingerprint_local_model(expected.model)
            actual_weights = actual.weights or _fingerprint_local_model(actual.model)
        except UserError as error:
            messages = require_matching_origin(expected, actual)
            return [f"{message} (from local files, {error})" for message in messages]
        if expected_weights == actual_weights:
            actual = actual.replace(model=expected.model)
        else:
            expected = expected.replace(weights=expected_weights)
            actual = actual.replace(weights=actual_weights)
    return require_matching_origin(expected, actual)


def _fingerprint_local_model(name: str) -> str:
    return fingerprint_weights(load_network(name, local_files_only=True))
