"""Candidate latent groups for a concept, and the statistics that rank them."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import scipy.sparse

from manifold_sae.discovery import Discovery
from manifold_sae.geometry.cloud import Array, Indices, compute_principal_axes
from manifold_sae.saes import SAE

MIN_RECALL, MIN_EXPLAINED_VARIANCE = 0.5, 0.25


class Group(NamedTuple):
    """A set of latents: an SAE's own group, a discovered group or a token family."""

    name: str
    latents: Indices
    gate: Indices
    threshold: float = 0.0
    """The group is active where the decoded output of the `gate` latents exceeds this norm."""
    rate: float | None = None
    axes: Array | None = None
    """[r, d]: the principal axes, which discovery computed without the concept's words."""


def find_candidate_groups(sae: SAE, discovery: Discovery | None) -> Iterator[Group]:
    """Yield the groups that could represent a concept.

    Args:
        sae: The SAE whose latents are grouped.
        discovery: A discovery in `sae`, or None.

    Yields:
        The features and families of `discovery`; without one, the SAE's multi-latent groups.
    """
    if discovery is None:
        groups = sae.groups.cpu().numpy()
        labels, sizes = np.unique(groups, return_counts=True)
        for label in labels[sizes > 1]:
            latents = np.flatnonzero(groups == label)
            yield Group(f"group {label}", latents, latents)
        return
    for label, feature in discovery.features.items():
        if len(feature.cloud):
            axes = compute_principal_axes(feature.cloud - feature.cloud.mean(0))[1] @ feature.axes
            latents = feature.latents
            yield Group(f"group {label}", latents, latents, feature.threshold, feature.rate, axes)
    for label, f in discovery.families.items():
        yield Group(f"family {label}", f.latents, f.gate, f.threshold, f.rate, f.axes)


class EncodedMentions:
    """An SAE's codes on the mentions of a concept's words. Every word has equal weight.

    Args:
        sae: The SAE that encodes `x`.
        x: The activations of the mentions, [n, d].
        words: Each mention's index in the concept's word list, [n].

    Attributes:
        word_indices: The distinct values of `words`, ascending, [words].
        labels: Each mention's index into `word_indices`, [n].
    """

    def __init__(self, sae: SAE, x: Array, words: Indices) -> None:
        self.sae, self.decoder = sae, sae.W_dec.detach().cpu().numpy()
        self.codes = sae.encode(x).to_input_units().to_scipy().tocsc()
        self.word_indices, self.labels, counts = np.unique(
            words, return_inverse=True, return_counts=True
        )
        weights = (1 / counts[self.labels], (self.labels, np.arange(len(x))))
        self._averaging_matrix = scipy.sparse.csr_array(weights, dtype=np.float32)
        self._code_means = self._compute_centered_means(self.codes)
        self._target_means = self._compute_centered_means(x)

    def compute_means(self, values: Array | scipy.sparse.sparray) -> Array:
        """Average `values`, [n, ...], over the mentions of each word, giving [words, ...]."""
        means = self._averaging_matrix @ values
        return means.toarray() if scipy.sparse.issparse(means) else means

    def _compute_centered_means(self, values: Array | scipy.sparse.sparray) -> Array:
        means = self.compute_means(values)
        return means - means.mean(0)

    def decode_latents(self, latents: Indices) -> Array:
        """Decode only `latents`, without the bias, giving [n, d]."""
        return self.codes[:, latents] @ self.decoder[latents]

    def compute_word_recalls(self, group: Group) -> Array:
        """Compute the fraction of each word's mentions on which `group` is active, [words]."""
        codes, rows = self.codes[:, group.gate], self.decoder[group.gate]
        is_active = codes.multiply(codes @ (rows @ rows.T)).sum(1) > group.threshold**2
        return self.compute_means(is_active.astype(np.float32))

    def compute_explained_variance(self, latents: Indices) -> float:
        """Compute the fraction of the variance between word means that `latents` explain."""
        residual = self._target_means - self._code_means[:, latents] @ self.decoder[latents]
        total = max(np.square(self._target_means).sum(), 1e-30)
        return float(1 - np.square(residual).sum() / total)

    def select_latents(self, count: int) -> Indices:
        """Select `count` latents greedily, each maximizing the explained variance."""
        residual, codes = self._target_means, self._code_means
        selected: list[int] = []
        costs = np.square(codes).sum(0) * np.square(self.decoder).sum(1)
        for _ in range(min(count, len(costs))):
            gains = 2 * (codes * (residual @ self.decoder.T)).sum(0) - costs
            gains[selected] = -np.inf
            selected.append(int(gains.argmax()))
            residual = residual - np.outer(codes[:, selected[-1]], self.decoder[selected[-1]])
        return np.array(selected)
