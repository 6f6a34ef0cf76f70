"""Activations with known scalar features and manifolds: synthetic, or planted in real rows."""

from manifold_sae.worlds.loading import load_world, open_source, plant
from manifold_sae.worlds.presets import PRESETS, get_preset
from manifold_sae.worlds.spec import WorldSpec
from manifold_sae.worlds.truth import Batch, Firings, TrueManifold
from manifold_sae.worlds.world import World

__all__ = [
    "PRESETS",
    "Batch",
    "Firings",
    "TrueManifold",
    "World",
    "WorldSpec",
    "get_preset",
    "load_world",
    "open_source",
    "plant",
]
