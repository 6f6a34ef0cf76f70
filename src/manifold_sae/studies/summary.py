"""Tables of finished runs, and estimates over seeds."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
import scipy.stats

from manifold_sae.evaluation.intervals import estimate_mean
from manifold_sae.studies.trial import Entry, read_result

LABEL_FREE = "recovery_label_free"
HEADLINE_SCORES = (
    *(LABEL_FREE, "recovery", "recovery_discovered", "isolation_discovered"),
    *("recovery_best_grouping", "feature_f1", "explained_variance"),
)


@dataclass(frozen=True)
class StudyResults:
    """The finished runs of a study, as tables."""

    runs: pd.DataFrame
    """A row for each finished run: its labels, `run` (its directory name) and its scores."""
    manifolds: pd.DataFrame
    """A row for each true manifold of each run."""
    curves: pd.DataFrame
    """A row for each training stage of each run with the `curves` extra."""
    directory: Path

    @classmethod
    def from_entries(cls, directory: Path, entries: Iterable[Entry]) -> Self:
        """Read the results of the finished `entries` in the study `directory`."""
        runs, manifolds, curves = [], [], []
        for entry in entries:
            result = read_result(entry.trial.get_directory(directory))
            scores, spec = result["scores"], result["spec"]
            labels = entry.labels | {"run": entry.trial.key}
            metadata = {"width": spec["width"], "trained_on": result["trained_on"]}
            measured = scores["standard"] | scores["summary"] | (scores["language"] or {})
            measured["measured_l0"] = measured.pop("l0")  # `l0` is the target
            del measured["feature_f1_by_rate"]  # not a scalar, even where it is null
            runs.append(labels | metadata | _select_scalars(measured | result["census"]) | labels)
            for each in scores["manifolds"]:
                for grouping in ("best_grouping", "discovered"):
                    each |= {f"{k}_{grouping}": v for k, v in (each.pop(grouping, 0) or {}).items()}
                manifolds.append(labels | {"manifold": each.pop("name")} | _select_scalars(each))
            curves += [labels | stage for stage in result.get("curves", ())]
        return cls(pd.DataFrame(runs), pd.DataFrame(manifolds), pd.DataFrame(curves), directory)


@dataclass(frozen=True)
class Section:
    """One table of a report, with a plot for each of its scores."""

    title: str
    note: str
    x: str | None
    """The label on the x axis. If it is None, the architectures are on the x axis."""
    scores: list[str]
    rows: list[dict[str, Any]]
    """Each has `arch`, `x`, `n`, and under `estimates` each score's mean, interval and own `n`."""
    axes: Literal["linear", "log-log"] = "linear"
    differences: list[dict[str, Any]] = field(default_factory=list)
    """Like `rows`, for `arch` minus `baseline`: every pair of architectures, paired by seed."""


def summarize_scores(
    table: pd.DataFrame,
    title: str,
    x: str | None = None,
    scores: Sequence[str] = HEADLINE_SCORES,
    note: str = "",
    axes: Literal["linear", "log-log"] = "linear",
) -> Section:
    """Estimate the mean and 95% interval of `scores` for each architecture and value of `x`."""
    present = [score for score in scores if score in table and table[score].notna().any()]
    if not present:
        return Section(title, note, x, [], [], axes)
    rows = [
        {
            "arch": key[0],
            "x": key[1] if x else None,
            "n": len(group),
            "estimates": _estimate_scores(group[present]),
        }
        for key, group in table.groupby(["arch", x] if x else ["arch"], sort=False, dropna=False)
    ]
    return Section(title, note, x, present, rows, axes, _estimate_differences(table, x, present))


def _estimate_scores(table: pd.DataFrame) -> dict[str, dict[str, float]]:
    return {score: estimate_mean(values) | {"n": values.count()} for score, values in table.items()}


def _estimate_differences(
    table: pd.DataFrame, x: str | None, scores: list[str]
) -> list[dict[str, Any]]:
    """Estimate each pair of architectures' mean difference over their common seeds, at each `x`.

    A run without a seed, such as a supplied SAE, has no partner. Nor has an architecture with
    several rows for one seed.
    """
    if "seed" not in table:
        return []
    seeded, differences = table[table["seed"].notna()], []
    for level, runs in seeded.groupby(x, sort=False, dropna=False) if x else [(None, seeded)]:
        by_arch = {
            arch: group.set_index("seed")[scores].astype(float)
            for arch, group in runs.groupby("arch", sort=False)
            if group["seed"].is_unique
        }
        for baseline, arch in combinations(by_arch, 2):
            first, second = by_arch[arch].align(by_arch[baseline], join="inner", axis=0)
            if len(first):
                labels = {"arch": arch, "baseline": baseline, "x": level, "n": len(first)}
                differences.append(labels | {"estimates": _estimate_scores(first - second)})
    return differences


def has_complete_score(section: Section, score: str) -> bool:
    """Check that `score` exists in every run of `section` that has a recovery."""
    estimates = [row["estimates"] for row in section.rows]
    return score in section.scores and all(
        each[score]["n"] == each["recovery"]["n"] for each in estimates
    )


def rank_rows(rows: Iterable[dict[str, Any]], score: str) -> list[dict[str, Any]]:
    """Sort a section's `rows` by descending mean of `score`. Rows without it come last."""

    def compute_rank_key(row: dict[str, Any]) -> float:
        mean = row["estimates"].get(score, {}).get("value", np.nan)
        return np.inf if np.isnan(mean) else -mean

    return sorted(rows, key=compute_rank_key)


def select_rows(table: pd.DataFrame, **labels: Any) -> pd.DataFrame:
    """Select the rows with these `labels`. A list allows several values; a missing column, none."""
    columns = table.reindex(columns=[*labels])
    allowed = {key: value if isinstance(value, list) else [value] for key, value in labels.items()}
    return table[columns.isin(allowed).all(axis=1)]


def fit_exponents(
    table: pd.DataFrame, x: str, scores: Sequence[str], by: list[str]
) -> pd.DataFrame:
    """Fit b in score ∝ x^b for each group of `by`. It is NaN if a score is ever 0 or missing."""

    def fit_slope(group: pd.DataFrame, score: str) -> float:
        values = group.reindex(columns=[score])[score].to_numpy(float)
        if group[x].nunique() < 2 or not (values > 0).all():
            return np.nan
        return scipy.stats.linregress(np.log(group[x].to_numpy(float)), np.log(values)).slope

    return pd.DataFrame(
        dict(zip(by, key, strict=True)) | {f"{s}_exponent": fit_slope(group, s) for s in scores}
        for key, group in (table.groupby(by, sort=False) if len(table) else ())
    )


def tabulate_estimates(sections: Iterable[Section]) -> pd.DataFrame:
    """Flatten `sections` to a table with a row for each estimate."""
    return _tabulate_rows(((each, row) for each in sections for row in each.rows), ["arch"])


def tabulate_differences(sections: Iterable[Section]) -> pd.DataFrame:
    """Flatten the paired differences of `sections` to a table with a row for each estimate."""
    rows = ((each, row) for each in sections for row in each.differences)
    return _tabulate_rows(rows, ["arch", "baseline"])


def _tabulate_rows(
    rows: Iterable[tuple[Section, dict[str, Any]]], labels: list[str]
) -> pd.DataFrame:
    records = [
        [section.title, *(row[label] for label in labels), section.x, row["x"], score]
        + [estimate[key] for key in ("value", "low", "high", "n")]
        for section, row in rows
        for score, estimate in row["estimates"].items()
    ]
    columns = ["section", *labels, "varied", "at", "score", "mean", "low", "high", "n"]
    return pd.DataFrame(records, columns=columns)


def _select_scalars(scores: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in scores.items() if not isinstance(value, dict | list)}
