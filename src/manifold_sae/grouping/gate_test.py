"""The gate test: whether the norms of a candidate's values have a mode away from zero.

Dense variation has one mode at zero, whatever its covariance and its tails. So do independent
sources with a unimodal distribution, and their mixtures. A feature that switches on has a second.
"""

from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np
import scipy.sparse
from scipy.special import betainc

from manifold_sae.geometry.cloud import Array

LONG_NORM = 1.5
"""A norm, relative to the typical one, that one firing seldom reaches."""

_BIN_COUNT, BINS_PER_UNIT = 20, 10
_WINDOW_WIDTHS = (1, 2, 4)


class GateFilter(NamedTuple):
    """A linear estimate of a candidate's r coordinates, in units of its typical norm."""

    weights: Array
    """[d, r], for centered activations."""
    interference: Array
    """[width, r]: what each unrelated latent adds to the estimate."""
    mean: Array
    """[r]: the mean coordinates over all rows."""


class NormHistograms:
    """Histograms of the norms of several filters' estimates, accumulated over blocks of rows.

    Args:
        filters: The filters.
        mean_code: The mean of the codes over all rows, [width].
    """

    def __init__(self, filters: Sequence[GateFilter], mean_code: Array) -> None:
        self.dimensions = np.array([len(each.mean) for each in filters])
        self.weights, self.interference, mean = (
            np.concatenate(parts, -1, dtype=np.float32) for parts in zip(*filters, strict=True)
        )
        self.offset = (mean + mean_code @ self.interference).astype(np.float32)
        self.counts = np.zeros((len(filters), _BIN_COUNT + 1))  # the last bin holds the overflow

    def add_rows(self, x: Array, codes: scipy.sparse.csr_array) -> None:
        """Count centered activations `x`, [n, d], which have `codes`, [n, width]."""
        values = x @ self.weights - codes @ self.interference + self.offset
        starts = self.dimensions.cumsum() - self.dimensions
        norms = np.sqrt(np.add.reduceat(np.square(values), starts, axis=1))
        bins = (norms * BINS_PER_UNIT).clip(max=_BIN_COUNT).astype(int)
        bins += (_BIN_COUNT + 1) * np.arange(len(starts))
        self.counts += np.bincount(bins.ravel(), minlength=self.counts.size).reshape(
            len(starts), -1
        )

    def count_long_rows(self) -> list[int]:
        return self.counts[:, round(LONG_NORM * BINS_PER_UNIT) :].sum(1).astype(int).tolist()

    def compute_p_values(self) -> list[float]:
        return [*map(compute_gate_p_value, self.counts[:, :-1], self.dimensions.tolist())]


def compute_gate_p_value(counts: Array, dimension: int) -> float:
    """Test a histogram of norms for a valley, or for a hole at the center.

    Each comparison of two windows is an exact binomial test, with a Bonferroni correction.

    Args:
        counts: The number of rows in equal bins that start at zero, [20].
        dimension: The dimension of the vectors whose norms were counted.

    Returns:
        The p-value under the null hypothesis that the density falls along each ray from zero, and
        that the norms have one mode.
    """
    p_values = []
    for width in _WINDOW_WIDTHS:
        windows = counts.reshape(-1, width).sum(1)
        inner, outer = np.array([*combinations(range(len(windows)), 2)]).T
        # A valley has a fuller window on either side.
        rise = _compute_binomial_tail(windows[outer], windows[inner], 0.5)
        fall = _compute_binomial_tail(np.maximum.accumulate(windows)[inner], windows[inner], 0.5)
        p_values.append(np.maximum(rise, (fall * inner.clip(min=1)).clip(max=1)))
        # A shape that is always on has no mode at zero, but its outer shells are denser.
        volumes = np.diff(np.arange(len(windows) + 1.0) ** dimension)
        outer_fractions = volumes[outer] / (volumes[outer] + volumes[inner])
        p_values.append(_compute_binomial_tail(windows[outer], windows[inner], outer_fractions))
    all_p_values = np.concatenate(p_values)
    return float(min(all_p_values.min() * len(all_p_values), 1))


def _compute_binomial_tail(successes: Array, failures: Array, probability: Array | float) -> Array:
    """Compute the probability of at least `successes` in `successes + failures` trials."""
    return np.where(successes > 0, betainc(successes.clip(min=1), failures + 1, probability), 1)
