"""Manifolds: sampling, embedding, nearest points, geodesic distance and curvature."""

from manifold_sae.manifolds.base import KINDS, AnyManifold, Manifold, parse_manifold
from manifold_sae.manifolds.chart import Axis, Chart
from manifold_sae.manifolds.curves import Circle, Interval
from manifold_sae.manifolds.disk import Disk
from manifold_sae.manifolds.hyperbolic import HyperbolicDisk
from manifold_sae.manifolds.product import Product, Torus
from manifold_sae.manifolds.simplex import Simplex
from manifold_sae.manifolds.sphere import Sphere
from manifold_sae.manifolds.zoo import Helix, Mobius, RingTorus, SwissRoll

__all__ = [
    "KINDS",
    "AnyManifold",
    "Axis",
    "Chart",
    "Circle",
    "Disk",
    "Helix",
    "HyperbolicDisk",
    "Interval",
    "Manifold",
    "Mobius",
    "Product",
    "RingTorus",
    "Simplex",
    "Sphere",
    "SwissRoll",
    "Torus",
    "parse_manifold",
]
