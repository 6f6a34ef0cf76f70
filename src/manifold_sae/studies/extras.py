"""Optional per-run measurements, which a sweep requests through `extras`."""

from bisect import bisect_right
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

from manifold_sae.evaluation import compute_scores
from manifold_sae.saes import SAE
from manifold_sae.sources import Source
from manifold_sae.studies.dictionary_metrics import (
    METRIC_ROWS,
    compute_dictionary_metrics,
    find_scalar_parents,
)
from manifold_sae.studies.label_free_metrics import compute_label_free_metrics
from manifold_sae.training.run import Observer, read_metrics
from manifold_sae.training.trainer import Trainer
from manifold_sae.worlds import World

Extra = Literal["curves", "fingerprint", "hidden_parents"]

STAGES = (0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.7, 1.0)
"""The fractions of training at which the `curves` extra scores the SAE."""


def create_curve_observer(directory: Path, test: Source) -> Observer:
    """Create an observer that adds scores on `test` to the run's log at each of `STAGES`.

    The log is used because a resumed run keeps it consistent with the weights.
    """

    def record_stage(trainer: Trainer, line: dict[str, Any]) -> None:
        stage_count = bisect_right(STAGES, line["step"] / trainer.spec.steps)
        if stage_count and STAGES[stage_count - 1] not in (
            point["progress"] for point in read_curves(directory)
        ):
            scores = _score_snapshot(trainer.export(), test)
            line["stage"] = {"progress": STAGES[stage_count - 1]} | scores

    return record_stage


def read_curves(directory: Path) -> list[dict[str, Any]]:
    """Read the scores that `create_curve_observer` logged in the run `directory`."""
    return [line["stage"] for line in read_metrics(directory) if "stage" in line]


def _score_snapshot(sae: SAE, test: Source) -> dict[str, Any]:
    scores = compute_scores(sae, test, METRIC_ROWS, geometry=False, discover=False)
    point = {name: scores.standard[name] for name in ("fvu", "dead_fraction", "feature_f1")}
    point |= {name: scores.summary[name] for name in ("recovery", "recovery_best_grouping")}
    if bands := scores.standard["feature_f1_by_rate"]:
        point |= {"frequent_f1": bands[0]["feature_f1"], "rare_f1": bands[-1]["feature_f1"]}
    if isinstance(test, World):
        point |= compute_dictionary_metrics(sae, test)
        del point["firings"]
    return point | compute_label_free_metrics(sae, test)


def score_hidden_parents(
    sae: SAE, world: World, seen: list[dict[str, Any]], samples: int, seed: int
) -> dict[str, float]:
    """Score the child manifolds with and without their parents' directions in the input.

    `seen` holds the manifold scores on `world`. Without those directions no SAE can detect a
    parent, and the rows are otherwise identical.
    """
    ablated = world.hide_scalars(find_scalar_parents(world))
    hidden = compute_scores(
        sae, ablated, samples, seed=seed, geometry=False, discover=False
    ).manifolds
    children = [
        index
        for index, manifold in enumerate(world.spec.manifolds)
        if isinstance(manifold.parent, int) and seen[index]["recovery"] is not None
    ]
    return {
        f"{score}_parent_{state}": fmean(
            max(0, scores[index]["best_grouping"][score]) for index in children
        )
        for score in (("recovery", "detection") if children else ())
        for state, scores in (("seen", seen), ("hidden", hidden))
    }
