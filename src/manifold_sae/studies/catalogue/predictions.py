"""The prediction study, which tests each claim in predictions.toml against its interval."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from manifold_sae.evaluation.correlations import Estimate
from manifold_sae.evaluation.intervals import estimate_mean
from manifold_sae.evaluation.predictions import Plan
from manifold_sae.studies.catalogue import dynamics, hypotheses, scaling
from manifold_sae.studies.catalogue.scales import BASE_WORLD, build_sweep
from manifold_sae.studies.design import REAL, Design
from manifold_sae.studies.summary import (
    Section,
    StudyResults,
    fit_exponents,
    select_rows,
    summarize_scores,
)

PLAN = Path(__file__).with_suffix(".toml")

_SHAPES, _SUPERPOSED = "shapes", "superposed"
_STANDARD_ARCH = "batchtopk"
_SHAPE_SCORES = ("alignment", "topology", "latents_per_manifold")


def build_design(scale: str) -> Design:
    """Build the prediction study. Most of its runs can be copied from the other studies."""
    shapes = build_sweep(scale, archs=[_STANDARD_ARCH, "parametric", "adaptive"])
    worlds = {
        scaling.WITH_MANIFOLDS: BASE_WORLD[scale],
        scaling.WITHOUT_MANIFOLDS: f"linear:{scale}",
        _SUPERPOSED: f"superposed:{scale}",
    }
    widths, parents = scaling.build_width_sweep(scale), hypotheses.build_parent_sweep(scale)
    sweeps = {
        _SHAPES: shapes.replace(scoring=shapes.scoring.replace(geometry=True)),
        scaling.WIDTHS: widths.replace(worlds=worlds, archs=[_STANDARD_ARCH]),
        hypotheses.PARENTS: parents.replace(archs=[_STANDARD_ARCH, "hierarchical"]),
        dynamics.CURVES: build_sweep(scale, archs=[_STANDARD_ARCH], extras=["curves"]),
    }
    real = dynamics.build_real_curve_sweep(scale).replace(archs=[_STANDARD_ARCH])
    question = "Which of the research plan's predictions hold?"
    return Design(question, sweeps, _summarize_results, real=real, judge=_judge_predictions)


def _average_by_seed(table: pd.DataFrame, score: str, **labels: Any) -> pd.Series:
    """Average `score` by seed over the rows with `labels`. The result is empty if none match."""
    selected = select_rows(table, **labels).reindex(columns=["seed", score])
    return selected[score].astype(float).groupby(selected["seed"]).mean()


def _compute_measures(results: StudyResults) -> dict[str, pd.Series]:
    """Compute each measure for each seed. Ratios and differences pair runs of the same seed."""
    runs, manifolds = results.runs, results.manifolds
    curves = select_rows(results.curves, arch=_STANDARD_ARCH)
    shapes, widths = select_rows(runs, part=_SHAPES), select_rows(runs, part=scaling.WIDTHS)
    measures: dict[str, pd.Series] = {}
    for role, arch, grouping in (
        ("standard", _STANDARD_ARCH, "_best_grouping"),
        ("aware", "adaptive", ""),
    ):
        for score in ("mcc", "dead_fraction", *_SHAPE_SCORES):
            column = score + grouping if score in _SHAPE_SCORES else score
            measures[f"{role}.{score}"] = _average_by_seed(shapes, column, arch=arch)
        error = _average_by_seed(manifolds, f"curvature_error{grouping}", part=_SHAPES, arch=arch)
        measures[f"{role}.curvature_error"] = error
    default_widths = list(shapes.reindex(columns=["width"])["width"])
    linear_runs = select_rows(widths, world=scaling.WITHOUT_MANIFOLDS)
    for score in ("mcc", "dead_fraction", "latents_per_scalar"):
        measures[f"linear.{score}"] = _average_by_seed(linear_runs, score, width=default_widths)

    fits = fit_exponents(widths, "width", ["mcc", "features_found"], ["world", "seed"])
    linear = _average_by_seed(fits, "mcc_exponent", world=scaling.WITHOUT_MANIFOLDS)
    measures["linear.mcc_exponent"] = linear
    with_manifolds = _average_by_seed(fits, "mcc_exponent", world=scaling.WITH_MANIFOLDS)
    measures["standard.mcc_exponent_less_linear"] = with_manifolds - linear
    growth = _average_by_seed(fits, "features_found_exponent", world=_SUPERPOSED)
    measures["superposed.features_found_exponent"] = growth

    circles = select_rows(manifolds, part=_SHAPES, arch=_STANDARD_ARCH, kind="circle")
    circles = circles.assign(tiled=circles.get("regime_best_grouping") == "tiled")
    measures["standard.circles_tiled"] = _average_by_seed(circles, "tiled", arch=_STANDARD_ARCH)
    alignment = _average_by_seed(shapes, "alignment_best_grouping", arch="parametric")
    measures["parametric.alignment_over_standard"] = alignment / measures["standard.alignment"]
    for role, arch in (("standard", _STANDARD_ARCH), ("hierarchical", "hierarchical")):
        seen, hidden = (
            _average_by_seed(runs, f"recovery_parent_{s}", arch=arch) for s in ("seen", "hidden")
        )
        measures[f"{role}.recovery_kept_without_parent"] = hidden / seen
    for score in ("dead_fraction", "alike_share"):
        measures[f"real.{score}_gap"] = _compute_max_gap(curves, score)
    return measures


def _compute_max_gap(curves: pd.DataFrame, score: str) -> pd.Series:
    """Return each seed's largest gap in `score` between the synthetic and real training curves."""
    real, world = select_rows(curves, part=REAL), select_rows(curves, part=dynamics.CURVES)
    if real.empty or world.empty:
        return pd.Series(dtype=float)
    merged = real.merge(world, on=["seed", "progress"])
    return (merged[f"{score}_x"] - merged[f"{score}_y"]).abs().groupby(merged["seed"]).max()


def _judge_predictions(results: StudyResults) -> dict[str, Any]:
    def estimate_measure(values: pd.Series) -> Estimate | None:
        value, low, high = estimate_mean(values).values()
        return None if pd.isna(low) else Estimate(value, low, high, int(values.count()))

    measures = _compute_measures(results)
    return Plan.from_file(PLAN).evaluate_claims(
        {name: estimate_measure(v) for name, v in measures.items()}
    )


def _summarize_results(results: StudyResults) -> Iterator[Section]:
    shapes = select_rows(results.runs, part=_SHAPES)
    yield summarize_scores(shapes, "Own groups", None, ("mcc", "dead_fraction", *_SHAPE_SCORES))
    best_scores = [f"{score}_best_grouping" for score in _SHAPE_SCORES]
    yield summarize_scores(shapes, "Best grouping", None, best_scores)
    for world, table in select_rows(results.runs, part=scaling.WIDTHS).groupby("world", sort=False):
        scores = ("mcc", "features_found", "latents_per_scalar", "dead_fraction")
        yield summarize_scores(table, f"By width: {world}", "width", scores)
