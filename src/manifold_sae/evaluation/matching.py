"""Assignment of an SAE's groups to manifolds, using only the selection split.

Every quantity is a quadratic form in the sparse codes, so nothing is decoded.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy.sparse
from scipy.optimize import linear_sum_assignment

from manifold_sae.evaluation.encoded_split import EncodedSplit
from manifold_sae.evaluation.group_reconstruction import compute_output_gram, compute_variation
from manifold_sae.worlds import Firings

_MIN_ISOLATION_GAIN = 0.002
_MAX_CANDIDATES = 512


class Match(NamedTuple):
    """The groups that are assigned to one manifold."""

    groups: list[int]
    by_factor: bool = False
    """Whether a product manifold is matched by one group for each factor."""


class Matcher:
    """Matches groups, numbered from 0, to manifolds. A gain is a decrease in Σ‖y − t‖²."""

    def __init__(self, decoder: np.ndarray, groups: np.ndarray, split: EncodedSplit) -> None:
        self.decoder, self.groups, self.split = decoder, groups, split
        self.group_count = groups.max() + 1
        self.energies = self._compute_energies()
        self._overlaps = [self._compute_overlap(firings) for firings in split.manifolds]

    def match_own_groups(self) -> list[Match]:
        """Assign one group to each manifold, one to one, maximizing the total isolation."""
        scales = np.array([max(compute_variation(truth), 1e-30) for truth in self.split.manifolds])
        gains = np.stack([self._compute_gains(overlap) for overlap in self._overlaps])
        # Negative gains are compressed, so that they only break ties in the assignment.
        utility = gains / scales[:, None]
        utility = np.where(utility > 0, utility, 1e-6 * np.tanh(utility))
        matches = [Match([]) for _ in gains]
        for manifold, group in zip(*linear_sum_assignment(utility, maximize=True), strict=True):
            matches[manifold] = Match([int(group)])
        for index in range(len(matches)):
            matches[index] = self._match_by_factor(index, matches) or matches[index]
        return matches

    def find_best_grouping(self, index: int) -> Match:
        """Add groups to manifold `index` greedily, while each raises its isolation enough."""
        gains = self._compute_gains(self._overlaps[index])
        overlap = gains + self.energies
        candidates = np.argsort(-overlap)[:_MAX_CANDIDATES]
        candidates = np.union1d(candidates[overlap[candidates] > 0], [gains.argmax()])
        gains, cross_terms = gains[candidates], self._compute_cross_terms(candidates)
        min_gain = _MIN_ISOLATION_GAIN * compute_variation(self.split.manifolds[index])
        selected: list[int] = []
        while gains[best := gains.argmax()] > min_gain:
            selected.append(int(candidates[best]))
            gains = gains - 2 * cross_terms[best]
            gains[best] = -np.inf
        return Match(selected)

    def _match_by_factor(self, index: int, matches: list[Match]) -> Match | None:
        spec, overlap = self.split.manifolds[index].manifold.spec, self._overlaps[index]
        slices = getattr(spec.shape, "factor_slices", None)
        if not slices or spec.coupling:
            return None
        gains = np.stack([self._compute_gains(overlap[:, columns]) for columns in slices])
        assigned = [g for i, match in enumerate(matches) if i != index for g in match.groups]
        gains[:, assigned] = 0
        factors, groups = linear_sum_assignment(gains, maximize=True)
        if len(groups) < len(slices) or (gains[factors, groups] <= 0).any():
            return None
        groups = np.sort(groups)
        total_gains = self._compute_gains(overlap)
        cross_term = np.triu(self._compute_cross_terms(groups), 1).sum()
        joint_gain = total_gains[groups].sum() - 2 * cross_term
        current_gain = total_gains[matches[index].groups].sum()
        return Match(groups.tolist(), True) if joint_gain > current_gain else None

    def _compute_gains(self, overlap: np.ndarray) -> np.ndarray:
        return 2 * np.bincount(self.groups, overlap.sum(1), self.group_count) - self.energies

    def _compute_overlap(self, firings: Firings) -> np.ndarray:
        """Sum over rows each latent's output times each coordinate of t, as [width, span]."""
        codes = self._codes_csr[firings.rows.numpy()]
        projections = self.decoder @ firings.manifold.frame.double().numpy().T
        return (codes.T @ firings.in_frame.double().numpy()) * projections

    @cached_property
    def _codes_csr(self) -> scipy.sparse.csr_array:
        return self.split.codes_csc.tocsr()

    def _compute_gram(self, latents: np.ndarray) -> np.ndarray:
        return compute_output_gram(self.split.codes_csc[:, latents], self.decoder[latents])

    def _compute_energies(self) -> np.ndarray:
        """Compute Σ‖y‖² for each group."""
        latent_energies = self.split.codes_csc.power(2).sum(0) * np.square(self.decoder).sum(1)
        energies = np.bincount(self.groups, latent_energies, self.group_count)
        for group in np.flatnonzero(np.bincount(self.groups) > 1):
            energies[group] = self._compute_gram(np.flatnonzero(self.groups == group)).sum()
        return energies

    def _compute_cross_terms(self, groups: np.ndarray) -> np.ndarray:
        """Compute Σ y_g·y_h for each pair of `groups`, which are sorted."""
        latents = np.flatnonzero(np.isin(self.groups, groups))
        positions = np.searchsorted(groups, self.groups[latents])
        entries = np.ones(len(latents)), (positions, np.arange(len(latents)))
        membership = scipy.sparse.csr_array(entries, (len(groups), len(latents)))
        return membership @ (membership @ self._compute_gram(latents)).T
