"""Pages of single latents and of groups, built from a stored index of an SAE's codes."""

from manifold_sae.latents.index import LatentIndex, index_latents, write_feature_pages
from manifold_sae.latents.page import LatentPage

__all__ = ["LatentIndex", "LatentPage", "index_latents", "write_feature_pages"]
