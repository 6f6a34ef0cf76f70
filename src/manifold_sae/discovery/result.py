"""The result of discovery, and its serialization."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from manifold_sae.core.console import show_progress
from manifold_sae.core.errors import UserError
from manifold_sae.core.files import (
    PathLike,
    lock_output_directory,
    read_document,
    require_path,
    write_document,
)
from manifold_sae.core.html_cards import format_truncation_note, render_card
from manifold_sae.core.tensors import hash_tensors, read_tensors, write_tensors
from manifold_sae.discovery.description import Description
from manifold_sae.discovery.display import build_feature_tile
from manifold_sae.discovery.families import Family
from manifold_sae.discovery.feature import Feature
from manifold_sae.discovery.replication import Replication
from manifold_sae.geometry import Order
from manifold_sae.grouping.evidence import Evidence
from manifold_sae.saes import SAE

RECORD_FILE = "discovery.json"
FEATURES_FILE = "features.json"
ARRAYS_FILE = "features.safetensors"
_ARRAY_FIELDS = ("latents", "axes", "cloud", "activations", "center", "rows")
_FAMILY_ARRAY_FIELDS = (*_ARRAY_FIELDS, "gate", "tokens", "examples", "means")
_FAMILY_SCALAR_FIELDS = ("threshold", "rate", "coverage", "reliability", "flatness")
_RECORD_FIELDS = ("rate", "threshold", "q_value", "is_significant", "duplicate_of")
_SUMMARY_FIELDS = ("outlier_rows", "tested_count")
_MAX_TILES, _MAX_DESCRIBED_RANK = 12, 64


@dataclass(frozen=True, eq=False)
class Discovery:
    """The groups, features and token families that `discover` found in an SAE."""

    groups: Tensor
    """[width]: each latent's group. A new group has the lowest label among its latents."""
    features: dict[int, Feature]
    """The SAE's own groups of two or more latents and the significant linked groups, by label."""
    samples: int
    seed: int
    decoder_digest: str
    families: dict[int, Family] = field(default_factory=dict)
    """A language model's token families, by gate. They overlap, so `groups` omits them."""
    outlier_rows: int = 0
    """The number of stored rows that were excluded for their norm."""
    fdr: float | None = None
    """The false discovery rate; None in a discovery that was saved without q-values."""
    tested_count: int = 0
    """The number of candidates that were tested, including the linked groups that failed."""
    replicate_digest: str | None = None
    """The digest of the second SAE's decoder, if features were searched for in one."""

    def __repr__(self) -> str:
        return f"Discovery(features={len(self.features)}, grouped_share={self.grouped_share:.3g})"

    def _repr_html_(self) -> str:
        fields = {
            "latents": len(self.groups),
            "features": len(self.features),
            "grouped share": self.grouped_share,
            "rows": self.samples,
        }
        if self.families:
            fields["families"] = len(self.families)
        listed = [*dict.fromkeys([*self.ranked, *self.features.values()])]
        tiles = [build_feature_tile(feature.label, feature) for feature in listed[:_MAX_TILES]]
        notes = format_truncation_note(len(tiles), len(listed), "features, best supported first")
        return render_card("Discovery", fields, tiles=tiles, notes=notes)

    @property
    def is_replicated(self) -> bool:
        return self.replicate_digest is not None

    @property
    def ranked(self) -> list[Feature]:
        """The significant features and families without duplicates, the best supported first."""
        candidates = *self.features.values(), *self.families.values()
        distinct = (f for f in candidates if f.is_significant and not f.duplicate_of)
        return sorted(distinct, key=lambda feature: -feature.strength)

    @property
    def grouped_share(self) -> float:
        """The fraction of latents that are in a group of two or more."""
        return sum(len(feature.latents) for feature in self.features.values()) / len(self.groups)

    def describe(self, progress: bool = False) -> list[Description]:
        """Fit and measure every feature and the best families now, instead of on first use.

        Args:
            progress: Whether to show a progress bar.

        Returns:
            The descriptions, in the order of `features`.
        """
        descriptions, described = [], self._list_described()
        with show_progress("describing", len(described), visible=progress) as update_progress:
            for feature in described:
                descriptions.append(feature.description)
                update_progress(len(descriptions), "")
        return descriptions[: len(self.features)]

    def to_dict(self) -> dict[str, Any]:
        """Return a summary as JSON data."""
        described = self._list_described()
        return {
            "width": len(self.groups),
            "samples": self.samples,
            "outlier_rows": self.outlier_rows,
            "grouped_share": self.grouped_share,
            "fdr": self.fdr,
            "tested_count": self.tested_count,
            "ranked": [feature.name for feature in self.ranked],
            "features": [{"group": g} | f.to_dict() for g, f in self.features.items()],
            "families": [f.to_dict(f in described) for f in self.families.values()],
        }

    def save(self, path: PathLike) -> None:
        """Save the groups, features and families.

        Args:
            path: A directory that is new, is empty, or holds an identical discovery.
        """
        arrays = {"groups": self.groups}
        for label, feature in self.features.items():
            arrays |= _pack_arrays(str(label), feature, _ARRAY_FIELDS)
        for label, family in self.families.items():
            names = *_FAMILY_ARRAY_FIELDS, *_FAMILY_SCALAR_FIELDS
            arrays |= _pack_arrays(f"families/{label}", family, names)
        identity = {"decoder": self.decoder_digest, "samples": self.samples, "seed": self.seed}
        identity |= {"fdr": self.fdr, "digest": hash_tensors(arrays)}
        replication = {"replicate": self.replicate_digest} if self.is_replicated else {}
        # A replication may be added to a saved discovery, but not replaced or removed.
        with lock_output_directory(
            path, "discovery", identity | replication, migrate_record=lambda old: replication | old
        ) as directory:
            described = self._list_described()
            content: dict[str, Any] = {
                name: {label: _pack_record(f, f in described) for label, f in features.items()}
                for name, features in (("features", self.features), ("families", self.families))
            }
            content |= {name: getattr(self, name) for name in _SUMMARY_FIELDS}
            write_tensors(directory / ARRAYS_FILE, arrays)
            write_document(directory / FEATURES_FILE, "features", content)

    def _list_described(self) -> list[Feature]:
        """List the features whose shape is reported. Fitting every family would be slow."""
        return [*dict.fromkeys([*self.features.values(), *self.ranked[:_MAX_DESCRIBED_RANK]])]


def load_discovery(path: PathLike, sae: SAE | None = None) -> Discovery:
    """Load a result that `Discovery.save` wrote.

    Args:
        path: Its directory.
        sae: The SAE that was analyzed. Only the methods that encode new rows need it.

    Returns:
        The discovery.
    """
    directory = require_path(path)
    if not (directory / RECORD_FILE).exists():
        raise UserError(f"{directory} holds no discovery: {RECORD_FILE} is missing")
    try:
        return _read_discovery(directory, sae)
    except (KeyError, TypeError) as error:
        raise UserError(f"{directory} is damaged: {type(error).__name__}: {error}") from None


def _read_discovery(directory: Path, sae: SAE | None) -> Discovery:
    identity = read_document(directory / RECORD_FILE, "discovery")
    if sae is not None and hash_decoder(sae) != identity["decoder"]:
        raise UserError(
            f"{directory} was discovered in another SAE: its decoder digest is "
            f"{identity['decoder']}, but that of sae is {hash_decoder(sae)}"
        )
    tensors = read_tensors(directory / ARRAYS_FILE)
    content = read_document(directory / FEATURES_FILE, "features")
    arrays: dict[str, dict[str, Any]] = defaultdict(dict)
    for path, tensor in tensors.items():
        prefix, _, name = path.rpartition("/")
        arrays[prefix][name] = tensor.numpy() if tensor.ndim else tensor.item()

    def unpack_fields(prefix: str, record: dict[str, Any]) -> dict[str, Any]:
        center = np.zeros(len(arrays[prefix]["axes"]), np.float32)
        defaults = {"center": center, "activations": np.empty((0, 0))}
        context = {"label": int(prefix.rpartition("/")[2]), "seed": identity["seed"], "sae": sae}
        return defaults | _unpack_record(record) | arrays[prefix] | context

    features = [Feature(**unpack_fields(*item)) for item in content["features"].items()]
    records = {f"families/{label}": record for label, record in content.get("families", {}).items()}
    families = [
        Family(**unpack_fields(prefix, records.get(prefix, {})))
        for prefix in [*arrays]
        if prefix.startswith("families/")
    ]
    return Discovery(
        tensors["groups"],
        {feature.label: feature for feature in features},
        identity["samples"],
        identity["seed"],
        identity["decoder"],
        {family.label: family for family in sorted(families, key=lambda f: -f.coverage)},
        fdr=identity.get("fdr"),
        replicate_digest=identity.get("replicate"),
        **{name: content[name] for name in _SUMMARY_FIELDS if name in content},
    )


def _pack_arrays(prefix: str, feature: Feature, names: Iterable[str]) -> dict[str, Tensor]:
    values = {name: getattr(feature, name) for name in names}
    return {f"{prefix}/{k}": torch.tensor(np.array(v)) for k, v in values.items() if v is not None}


def _pack_record(feature: Feature, is_described: bool) -> dict[str, Any]:
    return {name: getattr(feature, name) for name in _RECORD_FIELDS} | {
        "order": feature.stored_order,
        "test": feature.test._asdict() if feature.test else None,
        "replication": feature.replication._asdict() if feature.replication else None,
        "description": feature.description.to_dict() if is_described else None,
    }


def _unpack_record(record: dict[str, Any]) -> dict[str, Any]:
    order, test, replication, description = map(
        record.get, ("order", "test", "replication", "description")
    )
    return {name: record[name] for name in _RECORD_FIELDS if name in record} | {
        "stored_order": order and Order(*order),
        "test": test and Evidence(**test),
        "replication": replication and Replication(**replication),
        "saved": description and Description.from_dict(description),
    }


def hash_decoder(sae: SAE) -> str:
    """Hash `sae.W_dec`, to identify the SAE to which a discovery belongs."""
    return hash_tensors({"W_dec": sae.W_dec})
