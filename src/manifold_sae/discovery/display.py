"""Low-dimensional views of discovered features, and the coordinate that colors them."""

from typing import NamedTuple

import numpy as np
import torch
from scipy.cluster.hierarchy import leaves_list, linkage

from manifold_sae.core.html_cards import Tile
from manifold_sae.discovery.families import Family
from manifold_sae.discovery.feature import Feature
from manifold_sae.geometry.cloud import Array, compute_principal_axes
from manifold_sae.manifolds.projection import compute_view_matrix

_MAX_TILE_POINTS = 600
_MIN_VIEW_AXES, _MAX_VIEW_AXES = 3, 4
_MAX_SERIATED_POINTS = 400  # optimal leaf ordering takes cubic time


class FeatureProjection(NamedTuple):
    """An affine map from the frame of a feature's cloud to the k = 3 or 4 axes of its plots."""

    center: Array
    """[r]"""
    matrix: Array
    """[r, k]. Columns beyond the rank of the cloud are zero."""

    def project_points(self, points: Array) -> Array:
        """Map `points`, [n, r], to the plot's axes, [n, k]."""
        return ((points - self.center) @ self.matrix).astype(np.float32)


def build_feature_tile(label: int, feature: Feature) -> Tile:
    """Build the notebook thumbnail of `feature`, titled with its group `label`."""
    has_shape, cloud = feature.shape is not None, feature.cloud[:_MAX_TILE_POINTS]
    points = fit_projection(feature, has_shape).project_points(cloud)
    color = compute_coordinate(feature, cloud) if has_shape else scale_to_unit_range(points[:, 0])
    name = f"{label}: {feature.kind.replace('_', ' ')}"
    caption = f"{len(feature.latents)} latents, on in {feature.rate:.1%} of rows"
    cyclic = bool(feature.shape and feature.shape.cyclic)
    return Tile(name, caption, torch.from_numpy(points[:, :3]), torch.from_numpy(color), cyclic)


def fit_projection(feature: Feature, has_shape: bool) -> FeatureProjection:
    """Choose the axes on which a feature is plotted.

    Args:
        feature: A group or a family.
        has_shape: Whether a shape was named. If False, the lazy shape fit is not triggered.

    Returns:
        A rotation to the standard view of the shape. Without a shape, the principal axes of a
        group's cloud or of a family's token means.
    """
    center: Array = np.zeros(feature.cloud.shape[1])
    if has_shape and (shape := feature.shape):
        embedded = shape.embed(feature.fit.coordinates(feature.cloud)).numpy()
        left, _, right = np.linalg.svd(feature.cloud.T @ embedded, full_matrices=False)
        return FeatureProjection(center, left @ right @ compute_view_matrix(shape).numpy())
    points = feature.means if isinstance(feature, Family) else feature.cloud
    if not points.size:
        return FeatureProjection(center, np.zeros((len(center), _MIN_VIEW_AXES)))
    center = points.mean(0)
    axes = compute_principal_axes(points - center)[1][:_MAX_VIEW_AXES]
    padding = max(0, _MIN_VIEW_AXES - len(axes))
    return FeatureProjection(center, np.pad(axes.T, ((0, 0), (0, padding))))


def compute_coordinate(feature: Feature, points: Array) -> Array:
    """Compute the color coordinate in [0, 1], [n], of `points`, [n, r], on `feature.shape`."""
    assert feature.shape is not None
    return feature.shape.color_coordinate(feature.fit.coordinates(points)).numpy()


def scale_to_unit_range(values: Array) -> Array:
    """Map `values`, [n], affinely onto [0, 1]. Equal values are mapped to 0."""
    if not len(values):
        return values
    return (values - values.min()) / (np.ptp(values) or 1)


def compute_path_coordinate(points: Array) -> Array:
    """Order points along a short path, which follows a ring or a bent line that a PCA axis folds.

    Args:
        points: [n, k]. Beyond 400 points, the first column orders them.

    Returns:
        Each point's rank on the path, scaled to [0, 1], [n].
    """
    if 2 < len(points) <= _MAX_SERIATED_POINTS:
        path = leaves_list(linkage(points, "average", optimal_ordering=True))
    else:
        path = points[:, 0].argsort()
    return scale_to_unit_range(path.argsort().astype(np.float32))
