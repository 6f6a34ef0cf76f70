"""Hashes that change whenever an SAE's outputs can, so that no stale result is reused."""

from collections.abc import Mapping
from typing import Any

from manifold_sae.core.code_description import fingerprint_user_classes
from manifold_sae.core.serialization import hash_json, to_jsonable
from manifold_sae.core.tensors import hash_tensors
from manifold_sae.manifolds.fingerprint import fingerprint_manifolds
from manifold_sae.saes.base import SAE


def fingerprint_architecture(
    cls: type[SAE], options: Mapping[str, Any] | None = None
) -> str | None:
    """Hash the code of a user-defined architecture, with its user-defined bases and helpers.

    Args:
        cls: The architecture.
        options: A spec's `options`. The user-defined manifolds that they name are hashed too.

    Returns:
        16 hexadecimal digits, or None if all of the code is built in.
    """
    parts = fingerprint_user_classes([cls], SAE), fingerprint_manifolds(options)
    return hash_json(parts) if any(parts) else None


def fingerprint_sae(sae: SAE) -> str:
    """Hash an SAE's spec, metadata, weights and architecture into 16 hexadecimal digits."""
    return hash_json(
        {
            "spec": sae.spec.to_dict(),
            "metadata": to_jsonable(sae.metadata),
            "weights": hash_tensors(sae.state_dict()),
            "architecture": fingerprint_architecture(type(sae), sae.spec.options),
        }
    )
