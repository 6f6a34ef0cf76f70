"""Confidence intervals over seeds."""

from collections.abc import Iterable

import pandas as pd
import scipy.stats


def estimate_mean(values: Iterable[float | None]) -> dict[str, float]:
    """Estimate the mean of `values` with Student's 95% confidence interval.

    Args:
        values: One value per seed. None is ignored.

    Returns:
        The mean as `value`, and the interval as `low` and `high`, which are NaN for one value.
    """
    series = pd.Series(list(values), dtype=float)
    mean, half_width = series.mean(), scipy.stats.t.ppf(0.975, series.count() - 1) * series.sem()
    return {"value": mean, "low": mean - half_width, "high": mean + half_width}
