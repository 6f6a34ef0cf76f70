"""Sources of activations: arrays, files, shards and caches."""

from manifold_sae.sources.base import Source
from manifold_sae.sources.loading import open_activations
from manifold_sae.sources.shards import Shards, write_shards
from manifold_sae.sources.stored import ArraySource

__all__ = ["ArraySource", "Shards", "Source", "open_activations", "write_shards"]
