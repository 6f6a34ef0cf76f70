"""A permutation test of whether word means are arranged in the order of their word list."""

from itertools import combinations
from typing import NamedTuple

import numpy as np

from manifold_sae.evaluation.correlations import compute_ranks
from manifold_sae.geometry.cloud import Array, Indices, create_rng

MAX_AXES = 4
_PERMUTATION_COUNT = 9999


class Ordering(NamedTuple):
    """The result of the permutation test."""

    axes: tuple[int, ...]
    """The 0-based indices of the principal plane, or axis, that best preserves the order."""
    agreement: float
    """In a plane, |mean e^i(θ ∓ φ)| for observed θ and evenly spaced φ. On an axis, |Spearman|."""
    neighbours: float
    """The fraction of consecutive words that are adjacent in rank. 1 is the exact order."""
    p: float
    """The fraction of permutations that agree at least as well, each in its best plane or axis."""


def score_ordering(
    means: Array, word_indices: Indices, period: int | None, seed: int = 0
) -> Ordering:
    """Measure how well the word means follow the word order, against random permutations.

    Args:
        means: The words' coordinates on principal axes, [words, r].
        word_indices: The words' ascending indices in the word list, [words].
        period: The length of the list if it is cyclic, which requires r ≥ 2; otherwise None.
        seed: The seed of the permutations.

    Returns:
        The scores of the best plane or axis among the first `MAX_AXES` axes.
    """
    scores = means[:, :MAX_AXES] - means[:, :MAX_AXES].mean(0)
    scores /= scores.std(0).clip(min=1e-30)
    count = len(word_indices)
    permutations = np.tile(np.arange(count), (_PERMUTATION_COUNT + 1, 1))
    permutations[1:] = create_rng(seed, "names").permuted(permutations[1:], axis=1)
    subspaces = list(combinations(range(scores.shape[1]), 2 if period else 1))
    if period:
        coordinates = np.array([np.arctan2(scores[:, b], scores[:, a]) for a, b in subspaces])
        expected, observed = (
            np.exp(2j * np.pi * word_indices / period)[permutations],
            np.exp(1j * coordinates).T,
        )
        agreements = np.maximum(abs(expected @ observed), abs(expected @ observed.conj())) / count
    else:
        coordinates = scores.T
        ranks = _standardize_rows(np.array([*map(compute_ranks, coordinates)]))
        expected_ranks = _standardize_rows(np.arange(count))
        agreements = abs(expected_ranks[permutations] @ ranks.T) / count
    adjacencies = [_compute_adjacency(coordinate, bool(period)) for coordinate in coordinates]
    best = max(range(len(subspaces)), key=lambda i: (adjacencies[i] == 1, agreements[0, i]))
    p = (agreements.max(1) >= agreements[0, best] - 1e-9).mean()
    return Ordering(subspaces[best], float(agreements[0, best]), adjacencies[best], float(p))


def _standardize_rows(values: np.ndarray) -> Array:
    centered = values - values.mean(-1, keepdims=True)
    return centered / centered.std(-1, keepdims=True).clip(min=1e-30)


def _compute_adjacency(coordinate: Array, cyclic: bool) -> float:
    ranks = compute_ranks(coordinate)  # tied words have equal ranks, and are not adjacent
    steps = abs(np.diff(ranks, append=ranks[:1] if cyclic else []))
    return float(np.isin(steps, [1, len(ranks) - 1] if cyclic else [1]).mean())
