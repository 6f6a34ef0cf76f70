"""Hashing of the code of the user-defined manifolds in a spec."""

from collections.abc import Iterator, Mapping
from typing import Any

from manifold_sae.core.code_description import fingerprint_user_classes
from manifold_sae.manifolds.base import KINDS, Manifold


def fingerprint_manifolds(spec_data: Any) -> str | None:
    """Hash the user-defined manifold classes that a spec references.

    Args:
        spec_data: The result of a spec's `to_dict()`.

    Returns:
        16 hexadecimal digits, or None if all its manifolds are built in.
    """
    return fingerprint_user_classes(_find_manifold_classes(spec_data), Manifold)


def _find_manifold_classes(spec_data: Any) -> Iterator[type[Manifold]]:
    """Yield the class of each manifold in a spec's `to_dict()`, at any depth."""
    if isinstance(spec_data, Mapping):
        if str(spec_data.get("kind")) in KINDS:
            yield KINDS[spec_data["kind"]]
        spec_data = list(spec_data.values())
    for item in spec_data if isinstance(spec_data, list) else ():
        yield from _find_manifold_classes(item)
