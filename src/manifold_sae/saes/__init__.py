"""The SAE architectures. Importing a module registers its class."""

from manifold_sae.saes import (
    adaptive,
    batchtopk,
    dictionary,
    gated,
    grouped,
    hierarchical,
    jumprelu,
    least_squares,
    matryoshka,
    parametric,
    relu,
    topk,
    whitened_dictionary,
)
from manifold_sae.saes.base import SAE, SAESpec
from manifold_sae.saes.hooks import Edit, Outcome, Review, Step
from manifold_sae.saes.linear import LinearSAE

__all__ = [
    "SAE",
    "Edit",
    "LinearSAE",
    "Outcome",
    "Review",
    "SAESpec",
    "Step",
    "adaptive",
    "batchtopk",
    "dictionary",
    "gated",
    "grouped",
    "hierarchical",
    "jumprelu",
    "least_squares",
    "matryoshka",
    "parametric",
    "relu",
    "topk",
    "whitened_dictionary",
]
