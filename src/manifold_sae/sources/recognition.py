"""Records of an SAE's training rows, and selection of the rows for its evaluation."""

import base64
import zlib
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from pydantic import Field

from manifold_sae.core.errors import UserError
from manifold_sae.core.spec import Spec
from manifold_sae.sources.migration import is_same_data
from manifold_sae.sources.scan import MAX_HASH, find_hash_limit
from manifold_sae.sources.splits import RowSplit, find_frequent_hashes
from manifold_sae.sources.stored import ArraySource
from manifold_sae.sources.subset import RowSubset

METADATA_KEY = "training_data"

_MAX_RECORDED_HASHES = 2048
_MIN_OVERLAP_FRACTION = 0.01  # independent samples of text share a few rows
_MIN_UNSEEN_ROWS = 100

SplitName = Literal["validation", "unseen", "in_sample", "unknown"]


class TrainingData(Spec):
    """The record of stored training rows in an SAE's metadata. Arrays are base64-encoded."""

    source: dict[str, int | str]
    """The `ArraySource.identity` of all rows, before the split."""
    exclude_outliers: bool = True
    validation_steps: str = ""
    """The differences between consecutive indices of validation rows."""
    hashes: str = ""
    """Those hashes of training rows that are at most `hash_limit`."""
    hash_limit: str = Field(default="0", pattern="^[0-9a-f]{1,16}$")
    """The hash threshold, in hexadecimal because many JSON parsers round 64-bit integers."""


class RowSelection(NamedTuple):
    """The rows of a source on which an SAE is scored."""

    rows: RowSubset
    split: SplitName
    """`validation`: those that training held out. `unseen`: others that it did not train on.
    `in_sample`: they include training rows. `unknown`: the SAE has no record of stored rows."""
    outlier_indices: np.ndarray
    training_fraction: float | None
    """The estimated fraction of the source's rows that trained the SAE."""

    def to_dict(self) -> dict[str, Any]:
        """Return the counts, as JSON data."""
        return {
            "split": self.split,
            "total_rows": len(self.rows.parent),
            "selected_rows": len(self.rows),
            "outlier_rows": len(self.outlier_indices),
            "training_fraction": self.training_fraction,
        }

    def get_indices(self) -> np.ndarray:
        """Return the ascending indices of `rows` in the source."""
        return self.rows.get_parent_indices(torch.arange(len(self.rows))).numpy()

    def get_warnings(self) -> list[str]:
        """Return a message for excluded outliers, and one if the figures are in-sample."""
        warnings = describe_outliers(len(self.outlier_indices))
        if self.split == "in_sample":
            warnings.append(
                f"These figures are in-sample: {self.training_fraction:.0%} of the rows trained "
                "the SAE. Score other rows to measure how it generalizes."
            )
        elif self.split == "unseen" and (self.training_fraction or 0) >= _MIN_OVERLAP_FRACTION:
            warnings.append(
                f"{self.training_fraction:.0%} of the rows trained the SAE, so the figures are "
                f"of {len(self.rows):,} rows that did not."
            )
        return warnings


def describe_outliers(outlier_count: int) -> list[str]:
    """Format the warning about excluded outliers.

    Args:
        outlier_count: The number of excluded rows.

    Returns:
        A list of one message, or an empty list if `outlier_count` is 0.
    """
    message = f"Outlier rows excluded, with a norm far beyond the other rows': {outlier_count:,}."
    return [message] if outlier_count else []


def record_training_data(split: RowSplit, exclude_outliers: bool) -> dict[str, Any]:
    """Build the record by which an SAE's training rows are recognized later.

    Args:
        split: The split used for training.
        exclude_outliers: Whether training excluded outliers.

    Returns:
        A `TrainingData` as JSON data of bounded size.
    """
    source, scan = split.source, split.source.scan
    hashes = scan.sampled_hashes[~np.isin(scan.sampled_indices, split.excluded_indices)]
    hashes = np.setdiff1d(hashes, find_frequent_hashes(scan))
    hash_limit = min(scan.hash_limit, find_hash_limit(hashes, _MAX_RECORDED_HASHES))
    return TrainingData(
        source=ArraySource.identity(source),
        exclude_outliers=exclude_outliers,
        validation_steps=_pack_integers(np.diff(split.validation_indices, prepend=0)),
        hashes=_pack_integers(hashes[hashes <= hash_limit]),
        hash_limit=f"{hash_limit:x}",
    ).to_dict()


def find_excluded_outliers(metadata: Mapping[str, Any], source: ArraySource) -> np.ndarray:
    """Find the outlier rows that an SAE's evaluation must exclude.

    Args:
        metadata: The SAE's metadata.
        source: The stored rows.

    Returns:
        Ascending row indices, [n]. They are empty if the SAE was trained with outliers.
    """
    record = _parse_record(metadata)
    return source.scan.outliers if not record or record.exclude_outliers else np.zeros(0, np.int64)


def select_scoring_rows(metadata: Mapping[str, Any], source: ArraySource) -> RowSelection:
    """Select the rows of `source` that are not outliers and, if possible, not training rows.

    Rows are recognized by value, so this also works for a reordered copy, a subset or a superset.

    Args:
        metadata: The SAE's metadata.
        source: The stored rows.

    Returns:
        The selected rows, and their relation to the training rows.
    """
    record, outliers = _parse_record(metadata), find_excluded_outliers(metadata, source)
    inliers = RowSubset(source, outliers, invert=True)
    if record is None:
        return RowSelection(inliers, "unknown", outliers, None)
    if is_same_data(source, record.source):
        steps = _unpack_integers(record.validation_steps, len(source))
        validation = np.cumsum(steps, dtype=np.int64)
        if ((validation < 0) | (validation >= len(source))).any():
            raise UserError(f"{METADATA_KEY}.validation_steps is damaged: an index is out of range")
        validation = np.setdiff1d(validation, outliers)
        fraction = (len(inliers) - len(validation)) / len(source)
        if len(validation):
            return RowSelection(RowSubset(source, validation), "validation", outliers, fraction)
        return RowSelection(inliers, "in_sample", outliers, fraction)
    if not record.hashes:
        return RowSelection(inliers, "unknown", outliers, None)

    scan, hash_limit = source.scan, int(record.hash_limit, 16)
    is_testable = (scan.sampled_hashes <= hash_limit) & ~np.isin(scan.sampled_indices, outliers)
    is_seen = np.isin(
        scan.sampled_hashes[is_testable], _unpack_integers(record.hashes, _MAX_RECORDED_HASHES)
    )
    if not len(is_seen):
        return RowSelection(inliers, "unknown", outliers, None)
    fraction, unseen = float(is_seen.mean()), scan.sampled_indices[is_testable][~is_seen]
    if fraction < _MIN_OVERLAP_FRACTION:
        return RowSelection(inliers, "unseen", outliers, fraction)
    # If every row was tested, fewer unseen rows suffice when they are at least 10% of the source.
    is_exact = min(hash_limit, scan.hash_limit) == MAX_HASH
    if len(unseen) >= _MIN_UNSEEN_ROWS or (is_exact and 10 * len(unseen) >= len(source)):
        return RowSelection(RowSubset(source, unseen), "unseen", outliers, fraction)
    return RowSelection(inliers, "in_sample", outliers, fraction)


def _parse_record(metadata: Mapping[str, Any]) -> TrainingData | None:
    if METADATA_KEY not in metadata:
        return None
    return TrainingData.parse(metadata[METADATA_KEY], f"the SAE's {METADATA_KEY}")


def _pack_integers(values: np.ndarray) -> str:
    return base64.b64encode(zlib.compress(values.astype("<u8").tobytes())).decode()


def _unpack_integers(text: str, max_count: int) -> np.ndarray:
    try:
        content = zlib.decompressobj().decompress(base64.b64decode(text), 8 * max_count)
        return np.frombuffer(content, "<u8")
    except (ValueError, zlib.error) as error:
        raise UserError(f"the SAE's {METADATA_KEY} is damaged: {error}") from None
