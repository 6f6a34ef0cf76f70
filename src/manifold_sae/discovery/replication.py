"""Matching of features by their rows and directions, between two SAEs or within one."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.sparse

from manifold_sae.geometry.cloud import Array, Indices

_MIN_JACCARD, _MIN_OVERLAP = 0.5, 0.5


class Replication(NamedTuple):
    """A feature's best match among the significant features of a second SAE."""

    match: str | None
    """The name of the match, or None if no feature shares a row."""
    jaccard: float
    """The Jaccard index of the rows on which the two are active."""
    overlap: float
    """The fraction of the feature's variance in the span of the match's latents."""

    @property
    def returns(self) -> bool:
        return self.jaccard >= _MIN_JACCARD and self.overlap >= _MIN_OVERLAP

    def to_dict(self) -> dict[str, str | float | None]:
        return {"returns": self.returns} | self._asdict()


class Footprint(NamedTuple):
    """The rows and directions that a feature occupies."""

    name: str
    rows: Indices
    factors: Array
    """[r, d]: the principal axes of its centered output, scaled by their standard deviations."""
    decoder: Array
    """[latents, d]"""


def match_footprints(
    footprints: Sequence[Footprint], others: Sequence[Footprint], row_count: int
) -> list[Replication]:
    """Find the best match among `others` for each of `footprints`."""
    jaccards = _compute_jaccards(footprints, others, row_count)
    return [_find_match(each, others, row) for each, row in zip(footprints, jaccards, strict=True)]


def find_duplicates(footprints: Sequence[Footprint], row_count: int) -> dict[str, str]:
    """Map the name of each footprint that repeats an earlier one to the name of that one."""
    jaccards, duplicates = _compute_jaccards(footprints, footprints, row_count), {}
    is_original = np.zeros(len(footprints), bool)
    for index, footprint in enumerate(footprints):
        result = _find_match(footprint, footprints, jaccards[index] * is_original)
        if result.match and result.returns:
            duplicates[footprint.name] = result.match
        else:
            is_original[index] = True
    return duplicates


def _find_match(footprint: Footprint, others: Sequence[Footprint], jaccards: Array) -> Replication:
    """Prefer a match that passes both bounds, since two features may be active on the same rows."""
    if not jaccards.any():
        return Replication(None, 0.0, 0.0)
    matches = (
        Replication(others[i].name, float(jaccards[i]), _compute_overlap(footprint, others[i]))
        for i in np.flatnonzero(jaccards >= min(float(jaccards.max()), _MIN_JACCARD)).tolist()
    )
    return max(matches, key=lambda match: (match.returns, match.jaccard))


def _compute_jaccards(
    footprints: Sequence[Footprint], others: Sequence[Footprint], row_count: int
) -> Array:
    if not footprints or not others:
        return np.zeros((len(footprints), len(others)))
    first, second = (_build_indicator(each, row_count) for each in (footprints, others))
    shared = (first @ second.T).toarray()
    return shared / (np.add.outer(first.sum(1), second.sum(1)) - shared).clip(min=1)


def _build_indicator(footprints: Sequence[Footprint], row_count: int) -> scipy.sparse.csr_array:
    indices = np.concatenate([each.rows for each in footprints])
    offsets = np.cumsum([0, *(len(each.rows) for each in footprints)])
    entries = np.ones(len(indices)), indices, offsets
    return scipy.sparse.csr_array(entries, (len(footprints), row_count))


def _compute_overlap(footprint: Footprint, other: Footprint) -> float:
    projected = footprint.factors @ np.linalg.qr(other.decoder.T).Q
    return float(np.square(projected).sum() / max(np.square(footprint.factors).sum(), 1e-300))
