"""Correlations with distribution-free 95% confidence intervals."""

from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

MIN_ROWS = 5

_MIN_RESIDUAL_VARIANCE = 1e-10  # a smaller unexplained fraction is rounding error


class Estimate(NamedTuple):
    """A point estimate, its confidence interval, and the sample size."""

    value: float
    low: float
    high: float
    n: int


def estimate_pearson(
    x: np.ndarray, y: np.ndarray, given: np.ndarray | None = None
) -> Estimate | None:
    """Estimate Pearson's correlation, ignoring rows with a non-finite value.

    Args:
        x: [n].
        y: [n].
        given: [n, controls] covariates. With them, the result is the partial correlation.

    Returns:
        The estimate, or None if too few rows remain or a variable has no residual variance.
    """
    data = _stack_finite_rows(x, y) if given is None else _stack_finite_rows(x, y, given)
    control_count = data.shape[1] - 2
    if len(data) < MIN_ROWS + control_count or not np.ptp(data[:, :2], axis=0).all():
        return None
    data = data - data.mean(0)
    pair, covariates = data[:, :2], data[:, 2:]
    residuals = pair - covariates @ np.linalg.lstsq(covariates, pair)[0] if control_count else pair
    if (residuals.var(0) < _MIN_RESIDUAL_VARIANCE * pair.var(0)).any():
        return None
    u, v = (residuals / residuals.std(0)).T
    return _build_estimate(u, v, _compute_influence(u, v), len(data) - 2 - control_count)


def estimate_spearman(x: np.ndarray, y: np.ndarray) -> Estimate | None:
    """Estimate Spearman's correlation, ignoring rows with a non-finite value.

    Args:
        x: [n]. Ties get their mean rank.
        y: [n].

    Returns:
        The estimate, or None if too few rows remain or a variable is constant.
    """
    data = _stack_finite_rows(x, y)
    if len(data) < MIN_ROWS or not np.ptp(data, axis=0).all():
        return None
    levels = [np.unique(column, return_inverse=True)[1] for column in data.T]
    ranked = [_sum_weights_below(level, np.ones(len(data))) for level in levels]
    u, v = ((rank - rank.mean()) / rank.std() for rank in ranked)
    r, influence = np.mean(u * v), _compute_influence(u, v)
    # A row also affects the correlation through the ranks of the other rows.
    for level, rank, slope in zip(levels, ranked, (v - r * u, u - r * v), strict=True):
        influence -= _sum_weights_below(level, slope) / rank.std()
    return _build_estimate(u, v, influence, len(data) - 2)


def compute_ranks(values: np.ndarray) -> np.ndarray:
    """Rank `values`, faster than SciPy's `rankdata`, which uses a stable sort.

    Args:
        values: [n].

    Returns:
        [n] ranks, starting at 1. Ties get their mean rank.
    """
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (counts.cumsum() - (counts - 1) / 2)[inverse]


def _stack_finite_rows(*columns: np.ndarray) -> np.ndarray:
    data = np.column_stack(columns).astype(float)
    return np.asfortranarray(data[np.isfinite(data).all(1)])


def _sum_weights_below(levels: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Sum, for each row, the weights at lower levels and half of the weights at its own level."""
    totals = np.bincount(levels, weights)
    return (totals.cumsum() - totals / 2)[levels]


def _compute_influence(u: np.ndarray, v: np.ndarray) -> np.ndarray:
    """Compute each row's jackknife influence on the correlation of standardized `u` and `v`."""
    n, r = len(u), np.mean(u * v)
    variances = (n - 1 - u * u) * (n - 1 - v * v)
    leave_one_out = ((n - 1) * r - u * v) / np.sqrt(variances.clip(min=1e-12))
    return (n - 1) * (r - leave_one_out.clip(-1, 1))


def _build_estimate(u: np.ndarray, v: np.ndarray, influence: np.ndarray, dof: int) -> Estimate:
    n, r = len(u), float(np.clip(np.mean(u * v), -1, 1))
    if 1 - r * r < _MIN_RESIDUAL_VARIANCE:
        return Estimate(r, r, r, n)
    half_width = stdtrit(dof, 0.975) * influence.std() / dof**0.5 / (1 - r * r)
    low, high = np.tanh(np.arctanh(r) + np.array([-half_width, half_width]))
    return Estimate(r, float(low), float(high), n)
