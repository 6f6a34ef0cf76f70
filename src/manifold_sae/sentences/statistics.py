"""Summary statistics of the per-row metrics, and the measures that a plan can name."""

from collections.abc import Sequence
from itertools import combinations
from typing import Any

import pandas as pd

from manifold_sae.core.csv_output import to_text
from manifold_sae.evaluation.correlations import (
    MIN_ROWS,
    Estimate,
    estimate_pearson,
    estimate_spearman,
)
from manifold_sae.sentences.tables import to_numbers

ROW_METRIC_COLUMNS = (
    "cosine",
    "cosine_normalized",
    "fvu",
    "l0",
    "m90",
    "entropy",
    "effective_atoms",
)
LENGTH_COLUMNS = ("tokens", "words")
_MIN_COLLINEAR_CORRELATION = 0.7
"""At this correlation, two predictors share about half of their variance."""

_QUANTILES = {"min": 0, "p05": 0.05, "p25": 0.25, "median": 0.5, "p75": 0.75, "p95": 0.95, "max": 1}
_GROUPED_METRICS = ["cosine", "fvu", "m90", "effective_atoms", "density"]
_MAX_GROUPS = 16


def find_numeric_columns(table: pd.DataFrame) -> tuple[pd.DataFrame, dict[str, str]]:
    """Convert the numeric and boolean columns of a table to floats.

    Args:
        table: Any table.

    Returns:
        The converted columns, and for each other column the reason that it is not numeric.
    """
    numbers, reasons = {}, {}
    for name in table:
        try:
            numbers[name] = to_numbers(table[name])
        except ValueError as error:
            reasons[name] = str(error)
    return pd.DataFrame(numbers, index=table.index), reasons


def find_length_column(numbers: pd.DataFrame) -> str | None:
    """Find the column that measures sentence length.

    Args:
        numbers: A table of numeric columns.

    Returns:
        `tokens` if present, else `words`, else None.
    """
    return next((name for name in LENGTH_COLUMNS if name in numbers), None)


def summarize_distribution(values: pd.Series) -> dict[str, float]:
    """Compute the count, mean, standard deviation and quantiles of the non-missing `values`."""
    quantiles = values.quantile(list(_QUANTILES.values()))
    moments = {"n": int(values.count()), "mean": values.mean(), "sd": values.std()}
    return moments | dict(zip(_QUANTILES, quantiles, strict=True))


def compute_correlations(numbers: pd.DataFrame, controls: Sequence[str]) -> list[dict[str, Any]]:
    """Correlate each row metric and each of `controls` with every other column.

    `partial` contains one partial correlation per control.
    """
    columns = {name: numbers[name].to_numpy() for name in numbers}
    primary_columns = {*ROW_METRIC_COLUMNS, *controls}
    return [
        {
            "a": a,
            "b": b,
            "pearson": _to_dict(estimate_pearson(columns[a], columns[b])),
            "spearman": _to_dict(estimate_spearman(columns[a], columns[b])),
            "partial": {
                control: _to_dict(estimate_pearson(columns[a], columns[b], columns[control]))
                for control in controls
                if control not in (a, b)
            },
        }
        for a, b in combinations(columns, 2)
        if a in primary_columns or b in primary_columns
    ]


def _to_dict(estimate: Estimate | None) -> dict[str, float] | None:
    return estimate and estimate._asdict()


def find_collinear_pairs(predictors: pd.DataFrame) -> list[dict[str, Any]]:
    """Find the column pairs whose Pearson or Spearman correlation confounds their effects."""
    pearson = predictors.corr(min_periods=MIN_ROWS)
    spearman = predictors.rank().corr(min_periods=MIN_ROWS)
    return [
        {"a": a, "b": b, "pearson": pearson.loc[a, b], "spearman": spearman.loc[a, b]}
        for a, b in combinations(predictors, 2)
        if max(abs(pearson.loc[a, b]), abs(spearman.loc[a, b])) >= _MIN_COLLINEAR_CORRELATION
    ]


def compute_group_means(
    numbers: pd.DataFrame, labels: pd.DataFrame
) -> dict[str, list[dict[str, Any]]]:
    """Average the row metrics by length tercile, and by each low-cardinality column of `labels`."""
    keys = {name: to_text(labels[name]) for name in labels}
    keys = {k: v for k, v in keys.items() if 1 < v.nunique() <= min(_MAX_GROUPS, len(v) // 2)}
    if (length := find_length_column(numbers)) and numbers[length].nunique() > 1:
        terciles = numbers[length].groupby(pd.qcut(numbers[length], 3, duplicates="drop"))
        low, high = terciles.transform("min"), terciles.transform("max")
        ranges = low.map("{:g}".format) + " to " + high.map("{:g}".format)
        keys = {length: ranges[low.dropna().sort_values().index]} | keys
    return {
        name: [
            {"group": value, "n": len(rows)} | rows[_GROUPED_METRICS].mean().to_dict()
            for value, rows in numbers.loc[key.index].groupby(key, sort=name != length)
        ]
        for name, key in keys.items()
    }


def flatten_measures(summary: dict[str, Any]) -> dict[str, float | None]:
    """Flatten `summary` into the measure names that gates and predictions use."""
    atoms = summary["atoms"]
    measures = summary["checks"] | {
        "rows": summary["rows"],
        "pooled(fvu)": summary["fvu"]["data_mean"],
        "pooled(fvu_bias)": summary["fvu"]["decoder_bias"],
        "fired_share": atoms["fired_share"],
        "near_universal": len(atoms["near_universal"]),
    }
    for name, distribution in summary["distributions"].items():
        measures |= {f"{statistic}({name})": value for statistic, value in distribution.items()}
    for pair in summary["correlations"]:
        for arguments in ("{a}, {b}".format(**pair), "{b}, {a}".format(**pair)):
            estimates = {f"{kind}({arguments})": pair[kind] for kind in ("pearson", "spearman")}
            estimates |= {f"partial({arguments} | {c})": r for c, r in pair["partial"].items()}
            measures |= {name: r and r["value"] for name, r in estimates.items()}
    return measures
