"""The geometry of point clouds: dimension, homology, curvature and shape.

Every SAE imports this package. scikit-learn, ripser, persim and `scipy.stats` together take longer
to import than PyTorch, so the functions that use them import them.
"""

from lazy_loader import attach

from manifold_sae.geometry.cloud import DoesNotApply, gaussian_null, typical_rows
from manifold_sae.geometry.dimension import intrinsic_dimension, rank, span
from manifold_sae.geometry.irreducibility import mixture_index, separability
from manifold_sae.geometry.order import Order, order
from manifold_sae.geometry.persistence import (
    Homology,
    bottleneck,
    homology,
    shell_homology,
    topology_score,
)
from manifold_sae.geometry.quadratics import Curvature, CurvatureError, curvature, curvature_error
from manifold_sae.geometry.roundness import Roundness, circularity, sphericity
from manifold_sae.geometry.shapes import SHAPES, ShapeFit, fit_shape

# The public name of `grouping.linking.link`, which loads on first use.
__getattr__, _, _ = attach("manifold_sae", submod_attrs={"grouping.linking": ["link"]})

__all__ = [
    "SHAPES",
    "Curvature",
    "CurvatureError",
    "DoesNotApply",
    "Homology",
    "Order",
    "Roundness",
    "ShapeFit",
    "bottleneck",
    "circularity",
    "curvature",
    "curvature_error",
    "fit_shape",
    "gaussian_null",
    "homology",
    "intrinsic_dimension",
    "link",
    "mixture_index",
    "order",
    "rank",
    "separability",
    "shell_homology",
    "span",
    "sphericity",
    "topology_score",
    "typical_rows",
]
