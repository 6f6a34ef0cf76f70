"""The label-free shape fit and measures of a feature's cloud."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, Self

import numpy as np

from manifold_sae.geometry import (
    DoesNotApply,
    Homology,
    ShapeFit,
    fit_shape,
    intrinsic_dimension,
    mixture_index,
    separability,
    shell_homology,
    span,
)
from manifold_sae.geometry.cloud import Array, is_cone, to_point_cloud
from manifold_sae.geometry.shapes import MIN_SHAPE_ROWS
from manifold_sae.manifolds import Interval

_MIN_INTERVAL_OBTUSENESS = 0.008  # an arc has 0.03 or more


@dataclass(frozen=True, eq=False)
class Description:
    """The shape fit, homology and scalar measures of one feature."""

    fit: ShapeFit
    homology: Homology | None
    measures: dict[str, Any]
    reasons: dict[str, str]
    """For each measure that is None, the reason that it does not apply."""

    @classmethod
    def from_cloud(
        cls, cloud: Array, is_significant: bool, seed: int, obtuseness: float = 1.0
    ) -> Self:
        """Measure `cloud`, [n, r], and fit a shape if the feature `is_significant`.

        An interval can be fitted through any few clusters, and has no loop that would refute it.
        It is therefore named only if the feature's `obtuseness` shows points between others.
        """
        if not len(cloud):
            names = ("span", "intrinsic_dim", "betti", "separability", "mixture_index")
            reason = "it was never active on the held-out rows"
            return cls(ShapeFit(reason), None, dict.fromkeys(names), dict.fromkeys(names, reason))
        projected = _remove_offset(cloud)

        @cache
        def compute_homology() -> Homology:
            return shell_homology(to_point_cloud(cloud, min_rows=MIN_SHAPE_ROWS), seed)

        if is_significant:
            homology = compute_homology() if len(cloud) >= MIN_SHAPE_ROWS else None
            fit = fit_shape(cloud, seed=seed, homology=homology)
            if isinstance(fit.manifold, Interval) and obtuseness < _MIN_INTERVAL_OBTUSENESS:
                reason = "an interval fits, but no part of the cloud lies between two others"
                fit = ShapeFit(reason, fit.gain, fit.z, fit.gains, fit.clusters)
        else:
            fit = ShapeFit("it is not significantly different from a set of scalar features")

        def estimate_dimension() -> int:
            return fit.manifold.intrinsic_dim if fit.manifold else intrinsic_dimension(cloud, seed)

        estimators: dict[str, Callable[[], Any]] = {
            "span": lambda: span(cloud),
            "intrinsic_dim": estimate_dimension,
            "betti": lambda: list(compute_homology().betti),
            "separability": lambda: separability(projected, seed=seed),
            "mixture_index": lambda: mixture_index(projected, seed=seed),
        }
        measures, reasons = dict.fromkeys(estimators), {}
        for name, estimate in estimators.items():
            try:
                measures[name] = estimate()
            except DoesNotApply as error:
                reasons[name] = str(error)
        return cls(fit, None if "betti" in reasons else compute_homology(), measures, reasons)

    def to_dict(self) -> dict[str, Any]:
        homology = self.homology.to_dict() if self.homology else None
        return vars(self) | {"fit": self.fit.to_dict(), "homology": homology}

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Self:
        homology = Homology.from_dict(data["homology"]) if data["homology"] else None
        return cls(ShapeFit.from_dict(data["fit"]), homology, data["measures"], data["reasons"])


def _remove_offset(cloud: Array) -> Array:
    """Project out a cone's axis, which encodes only magnitude but could be a principal axis."""
    if cloud.shape[1] < 3 or not is_cone(cloud):
        return cloud
    mean = cloud.mean(0, dtype=np.float64)
    return cloud - np.outer(cloud @ mean, mean) / (mean @ mean)
