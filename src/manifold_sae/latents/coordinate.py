"""A scalar coordinate for the rows of a group, and its division into segments."""

from typing import NamedTuple

import numpy as np
import torch

from manifold_sae.discovery import Family, Feature
from manifold_sae.geometry.cloud import Array, Indices, compute_principal_axes

_SEGMENT_COUNT = 12
_MIN_PLANAR_RATIO = 0.5  # of the standard deviations along the two leading principal axes


class RowCoordinates(NamedTuple):
    """The coordinate and the segment of each of n rows."""

    definition: str
    is_cyclic: bool
    values: Array
    """[n], in [0, 1]."""
    labels: Indices
    """[n]: segment labels, which increase with the coordinate."""


def assign_outputs(cloud: Array, feature: Feature | None) -> RowCoordinates:
    """Divide a group's outputs among equal intervals of its coordinate.

    Args:
        cloud: The outputs, [n, r], along `feature.axes`, or else in any orthonormal basis.
        feature: The source of the shape. None for an SAE's own group, which has no fitted shape.
    """
    definition, is_cyclic, values = _compute_coordinate(cloud, feature)
    labels = (values * _SEGMENT_COUNT).astype(np.int64).clip(0, _SEGMENT_COUNT - 1)
    return RowCoordinates(definition, is_cyclic, values, labels)


def assign_tokens(tokens: Indices, family: Family) -> RowCoordinates:
    """Give each row the coordinate of its token's mean, and split the tokens at the widest gaps.

    Args:
        tokens: Each row's token ID, [n]. All are in `family.tokens`.
        family: The source of the means and of the shape.
    """
    definition, is_cyclic, values = _compute_coordinate(family.means, family)
    ascending = np.sort(values)
    widest_gaps = np.sort(np.argsort(-np.diff(ascending))[: _SEGMENT_COUNT - 1])
    labels = ascending[widest_gaps].searchsorted(values)
    indices = family.tokens.searchsorted(tokens)
    return RowCoordinates(definition, is_cyclic, values[indices], labels[indices])


def _compute_coordinate(cloud: Array, feature: Feature | None) -> tuple[str, bool, Array]:
    """Return the coordinate's definition, whether it is cyclic, and its value on `cloud`."""
    if feature is not None and (shape := feature.shape):
        values = shape.color_coordinate(feature.fit.coordinates(torch.from_numpy(cloud)))
        article = "the coordinate" if shape.intrinsic_dim == 1 else "one coordinate"
        definition = f"{article} of the fitted {shape.kind.replace('_', ' ')}"
        return definition, shape.cyclic, values.numpy()
    first, second = project_to_plane(cloud, cloud).T
    if second.std() > _MIN_PLANAR_RATIO * first.std():
        turns = np.arctan2(second, first) / (2 * np.pi)
        ascending = np.sort(turns)
        # The origin follows the widest gap, so that an arc is listed from one end to the other.
        origin = ascending[np.diff(ascending, prepend=ascending[-1] - 1).argmax()]
        return "the angle in the leading principal plane", True, (turns - origin) % 1
    values = (first - first.min()) / (np.ptp(first) or 1)
    return "the first principal component", False, values


def project_to_plane(cloud: Array, reference: Array) -> Array:
    """Project `cloud` to the leading principal plane of `reference`. A missing axis gives zeros."""
    mean = reference.mean(0)
    scores = (cloud - mean) @ compute_principal_axes(reference - mean)[1][:2].T
    return np.pad(scores, ((0, 0), (0, 2 - scores.shape[1])))
