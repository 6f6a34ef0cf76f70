"""The subject of a page: a latent, one of the SAE's groups, or a discovered feature or family."""

from dataclasses import dataclass
from functools import cached_property
from operator import index as to_index
from typing import Any, Self

import numpy as np
import scipy.sparse

from manifold_sae.core.errors import UserError
from manifold_sae.discovery import Family, Feature
from manifold_sae.geometry.cloud import Array, Indices, compute_principal_axes
from manifold_sae.latents.code_store import CodeStore

_CHUNK_ROWS = 2**16
_MIN_AXIS_NORM_IN_SPAN = 0.99


@dataclass(frozen=True, eq=False)
class PageSubject:
    """Some latents, and the rule by which their codes give one activation per row."""

    name: str
    latents: Indices
    decoder: Array
    """[latents, d]"""
    feature: Feature | None = None

    @classmethod
    def from_request(
        cls, decoder: Array, groups: Indices, subject: Any = None, group: Any = None
    ) -> Self:
        """Validate the arguments of `build_page` against an SAE's `decoder` and `groups`."""
        if (subject is None) == (group is None):
            raise UserError("build_page takes exactly one of `subject` and `group`")
        if isinstance(subject, Feature):
            return cls._from_feature(subject, decoder)
        if subject is None:
            return cls._from_group(group, groups, decoder)
        return cls._from_latent(subject, decoder)

    @classmethod
    def _from_latent(cls, latent: Any, decoder: Array) -> Self:
        index = _require_integer(latent, "a latent's index, or a feature or family of a discovery")
        if not 0 <= index < len(decoder):
            raise UserError(
                f"latent {index} is out of range: the SAE has latents 0 to {len(decoder) - 1}"
            )
        return cls(f"latent {index}", np.array([index]), decoder[[index]])

    @classmethod
    def _from_group(cls, group: Any, groups: Indices, decoder: Array) -> Self:
        label = _require_integer(group, "an integer label for `group`")
        if not len(latents := np.flatnonzero(groups == label)):
            raise UserError(f"group={label} is not a label in sae.groups")
        return cls(f"group {label}", latents, decoder[latents])

    @classmethod
    def _from_feature(cls, feature: Feature, decoder: Array) -> Self:
        if feature.latents.max() < len(decoder) and feature.axes.shape[1] == decoder.shape[1]:
            subject = cls(feature.name, feature.latents, decoder[feature.latents], feature)
            norms = np.linalg.norm(feature.axes @ subject.basis.T, axis=1)
            if (norms > _MIN_AXIS_NORM_IN_SPAN).all():
                return subject
        raise UserError(f"{feature.name} was discovered in another SAE than that of the index")

    @property
    def threshold(self) -> float:
        return float(self.feature.threshold) if self.feature else 0.0

    @property
    def is_group(self) -> bool:
        return len(self.latents) > 1 or self.feature is not None

    @cached_property
    def basis(self) -> Array:
        """[r, d]: an orthonormal basis of the span of `decoder`."""
        return compute_principal_axes(self.decoder.astype(np.float64))[1].astype(np.float32)

    def read_codes(self, store: CodeStore) -> tuple[scipy.sparse.csr_array, Array]:
        """Return the codes at every position of `store`, [n, latents], and the activations, [n].

        A latent's activation is its code. A group's is the norm of its decoded output, and a
        family's is that of its gate's.
        """
        codes = store.read_latents(self.latents)
        if not self.is_group:
            return codes, codes.toarray()[:, 0]
        mixing = self.decoder @ self.basis.T
        if isinstance(self.feature, Family):
            mixing = mixing * np.isin(self.latents, self.feature.gate)[:, None]
        starts = range(0, codes.shape[0], _CHUNK_ROWS)
        norms = [np.linalg.norm(codes[i : i + _CHUNK_ROWS] @ mixing, axis=1) for i in starts]
        return codes, np.concatenate(norms)

    def compute_cosines(self, decoder: Array) -> Array:
        """Compute the cosine of each row of `decoder` with the latent, or with the group's span."""
        norms = np.linalg.norm(decoder, axis=1).clip(min=1e-30)
        if self.is_group:
            return np.linalg.norm(decoder @ self.basis.T, axis=1) / norms
        return decoder @ self.decoder[0] / norms[self.latents[0]] / norms


def _require_integer(value: Any, expected: str) -> int:
    try:
        return to_index(value)
    except TypeError:
        raise UserError(f"expected {expected}, got {value!r:.60}") from None
