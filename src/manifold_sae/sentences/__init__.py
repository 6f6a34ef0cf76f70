"""Sentence embedding, and decomposition of the embeddings into an SAE's atoms."""

from manifold_sae.sentences.decomposition import Decomposition, decompose
from manifold_sae.sentences.embedding import Embeddings, embed

__all__ = ["Decomposition", "Embeddings", "decompose", "embed"]
