"""The dynamics study: feature emergence and failure modes during training."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from manifold_sae.studies.catalogue.scales import DEFAULT_ARCHS, build_real_sweep, build_sweep
from manifold_sae.studies.design import Design
from manifold_sae.studies.summary import Section, StudyResults, select_rows, summarize_scores
from manifold_sae.studies.sweep import Sweep

CURVES = "world"

_EMERGENCE_SCORES = ("frequent_f1", "rare_f1", "recovery_best_grouping", "recovery")
_FAILURE_SCORES = ("latents_per_scalar", "absorption", "latents_in_span", "dead_fraction")
_LABEL_FREE_SCORES = ("fvu", "dead_fraction", "alike_share", "grouped_share")


def build_design(scale: str) -> Design:
    """Build the dynamics study at `scale`."""
    archs = DEFAULT_ARCHS if scale == "quick" else ["batchtopk", "matryoshka", "adaptive"]
    sweeps = {CURVES: build_sweep(scale, archs=archs, extras=["curves"])}
    question = "When do features and manifolds emerge, and is a real model's training alike?"
    return Design(question, sweeps, _summarize_results, real=build_real_curve_sweep(scale))


def build_real_curve_sweep(scale: str) -> Sweep:
    """Build the sweep on stored activations. `hypotheses` shares it, so its runs can be copied."""
    return build_real_sweep(scale, extras=["curves", "fingerprint"])


def find_halfway_progress(curve: pd.DataFrame, score: str) -> float:
    """Return the fraction of training at which `score` first reaches half of its final value."""
    values, progress = curve[score].to_numpy(float), curve["progress"].to_numpy()
    if not values[-1] > 0:
        return np.nan
    return float(np.interp(values[-1] / 2, [0, *np.fmax.accumulate(values)], [0, *progress]))


def _summarize_results(results: StudyResults) -> Iterator[Section]:
    synthetic = select_rows(results.curves, part=CURVES)
    note = "Progress is the share of training. The rarest and commonest quarters of the scalars."
    yield summarize_scores(synthetic, "Emergence", "progress", _EMERGENCE_SCORES, note)
    times = pd.DataFrame(
        {"arch": arch}
        | {f"{score}_halfway": find_halfway_progress(curve, score) for score in _EMERGENCE_SCORES}
        for (arch, _), curve in synthetic.groupby(["arch", "seed"], sort=False)
    )
    note = "The share of training at which a score reaches half of its own last value."
    scores = [f"{score}_halfway" for score in _EMERGENCE_SCORES]
    yield summarize_scores(times, "Halfway", None, scores, note)
    title = "Splitting, absorption and dead latents"
    yield summarize_scores(synthetic, title, "progress", _FAILURE_SCORES)
    for world, table in results.curves.groupby("world", sort=False):
        yield summarize_scores(table, f"Without labels: {world}", "progress", _LABEL_FREE_SCORES)
