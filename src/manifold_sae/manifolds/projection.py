"""The 3-D projection used to plot a manifold."""

import math

import torch
from torch import Tensor

from manifold_sae.core.seeds import create_generator
from manifold_sae.manifolds.base import Manifold
from manifold_sae.manifolds.curves import Circle

_TILT = math.radians(55)
_SECOND_FACTOR_SCALE = 0.4  # relative to the first factor, so a torus appears as a ring


def compute_view_matrix(shape: Manifold) -> Tensor:
    """Compute a linear projection of φ whose first two axes also give an informative 2-D plot.

    Args:
        shape: The manifold.

    Returns:
        [span, 3].
    """
    stds = shape.embed(shape.sample(4096, create_generator(0, "view"))).std(0)
    axes = torch.zeros(shape.span, 3)
    if len(factors := getattr(shape, "factor_slices", ())) > 1:
        first, second = (range(shape.span)[part] for part in factors[:2])
        for column, axis in zip(first, (0, 1), strict=False):
            axes[column, axis] = 1
        for column, axis in zip(second, (2, 0), strict=False):
            axes[column, axis] = _SECOND_FACTOR_SCALE
    else:
        top_columns = stds.argsort(descending=True, stable=True)[:3].sort().values
        axes[top_columns, torch.arange(len(top_columns))] = 1
    extents = (stds[:, None] * axes).norm(dim=0)
    if isinstance(shape, Circle) or extents[2] < 0.1 * extents[0]:
        return axes
    cos, sin = math.cos(_TILT), math.sin(_TILT)
    return axes @ torch.tensor([[1, 0, 0], [0, cos, -sin], [0, sin, cos]])
