"""Label-free discovery of the manifolds that any SAE represents."""

from manifold_sae.discovery.discover import DEFAULT_FDR, check_fdr, discover
from manifold_sae.discovery.families import Family
from manifold_sae.discovery.feature import NO_SHAPE, Feature
from manifold_sae.discovery.result import Discovery, load_discovery

__all__ = [
    "DEFAULT_FDR",
    "NO_SHAPE",
    "Discovery",
    "Family",
    "Feature",
    "check_fdr",
    "discover",
    "load_discovery",
]
