"""The hypothesis study: a world for each theory of representation, classified without labels."""

from collections.abc import Iterator

import pandas as pd
from scipy.stats import binomtest

from manifold_sae.studies.catalogue.dynamics import build_real_curve_sweep
from manifold_sae.studies.catalogue.scales import DEFAULT_ARCHS, build_sweep
from manifold_sae.studies.design import REAL, Design
from manifold_sae.studies.label_free_metrics import STATISTICS
from manifold_sae.studies.summary import Section, StudyResults, select_rows, summarize_scores
from manifold_sae.studies.sweep import Sweep

PARENTS = "parents"

_WORLDS, _SUPERPOSITION = "worlds", "superposition"
_THEORIES = ("linear", "manifolds", "superposed", "compositional")
_ARCHS = ["batchtopk", "grouped", "adaptive"]
_SCORES = (
    "recovery",
    "recovery_discovered",
    "recovery_best_grouping",
    "feature_f1",
    "latents_in_span",
)
_PARENT_SCORES = [
    f"{s}_parent_{state}" for s in ("recovery", "detection") for state in ("seen", "hidden")
]


def build_design(scale: str) -> Design:
    """Build the hypothesis study at `scale`."""
    worlds = {name: f"{name}:{scale}" for name in _THEORIES}
    # A level of 0.05 needs one dimension per feature, which would make the small world large.
    superposed = f"superposed:{'full' if scale == 'full' else 'quick'}"
    levels = [0.05, 0.3] if scale == "quick" else [0.05, 0.1, 0.2, 0.3]
    grid = {"world.superposition": levels}
    sweeps = {
        _WORLDS: build_sweep(scale, worlds=worlds, archs=_ARCHS, extras=["fingerprint"]),
        PARENTS: build_parent_sweep(scale),
        _SUPERPOSITION: build_sweep(scale, worlds=[superposed], grid=grid),
    }
    question = "Can an SAE, without labels, tell theories of representation apart?"
    return Design(question, sweeps, _summarize_results, real=build_real_curve_sweep(scale))


def build_parent_sweep(scale: str) -> Sweep:
    """Build the sweep on the world whose manifolds are children of scalar features."""
    return build_sweep(
        scale,
        worlds={"hierarchical": f"hierarchical:{scale}"},
        archs=[*_ARCHS, "hierarchical"],
        extras=["fingerprint", "hidden_parents"],
    )


def compute_world_distances(
    reference: pd.DataFrame, queries: pd.DataFrame, worlds: pd.DataFrame | None = None
) -> pd.DataFrame:
    """Return the distance from each run in `queries` to each world's mean over the runs `worlds`.

    The distance is the root mean square over the statistics, each divided by its standard deviation
    over `reference`. `worlds` defaults to `reference`.
    """
    worlds = reference if worlds is None else worlds
    std = reference[list(STATISTICS)].astype(float).std()[lambda values: values > 0]
    centroids = worlds[list(STATISTICS)].astype(float).groupby(worlds["world"], sort=False).mean()
    points = queries[list(STATISTICS)].astype(float)
    return pd.DataFrame(
        {
            world: ((points - centroid) / std).pow(2).mean(axis=1) ** 0.5
            for world, centroid in centroids.iterrows()
        }
    )


def _compute_held_out_distances(runs: pd.DataFrame) -> pd.DataFrame:
    """Compute each run's world distances, excluding the runs of its seed from the reference."""
    seeds = runs["seed"]
    parts = (
        compute_world_distances(runs[seeds != seed], runs[seeds == seed]) for seed in seeds.unique()
    )
    return pd.concat(parts).dropna(how="all")


def score_world_classification(worlds: pd.DataFrame) -> Section:
    """Score the accuracy of classifying each run's world by the nearest centroid."""
    rows = []
    for arch, runs in worlds.groupby("arch", sort=False):
        if runs["world"].nunique() < len(_THEORIES):
            continue
        distances = _compute_held_out_distances(runs)
        if count := len(distances):
            test = binomtest(int(distances.idxmin(axis=1).eq(runs["world"]).sum()), count)
            low, high = test.proportion_ci()
            accuracy = {"value": test.statistic, "low": low, "high": high, "n": count}
            estimates = {"named_rightly": accuracy}
            rows.append({"arch": arch, "x": None, "n": count, "estimates": estimates})
    note = (
        "Each run is named after the world whose mean statistics, over the other seeds, are "
        "nearest. Chance is 0.2. These intervals are Clopper and Pearson's."
    )
    return Section("Telling the worlds apart", note, None, ["named_rightly"] * bool(rows), rows)


def _tabulate_real_distances(worlds: pd.DataFrame, real: pd.DataFrame) -> pd.DataFrame:
    rows = []
    for arch, queries in real.groupby("arch", sort=False):
        if len(reference := select_rows(worlds, arch=arch)):
            distances = compute_world_distances(reference, queries)
            table = distances.melt(var_name="to", value_name="distance")
            held_out = _compute_held_out_distances(reference).iterrows()
            own = pd.Series(
                [row.get(reference["world"][run]) for run, row in held_out], dtype=float
            )
            baseline = pd.DataFrame({"to": "yardstick", "distance": own})
            rows.append(pd.concat([table, baseline]).assign(arch=arch))
    return pd.concat(rows) if rows else pd.DataFrame()


def _summarize_results(results: StudyResults) -> Iterator[Section]:
    runs = results.runs
    worlds, real = select_rows(runs, part=[_WORLDS, PARENTS]), select_rows(runs, part=REAL)
    yield summarize_scores(worlds, "Worlds", "world", _SCORES)
    note = "Each level is reached by choosing the dimension, and then pushing directions apart."
    levels = select_rows(runs, part=_SUPERPOSITION).rename(columns={"world.superposition": "level"})
    yield summarize_scores(levels, "Superposition", "level", _SCORES[:-1], note)
    note = (
        "Scores of the child manifolds, with the best grouping. The same rows are scored again "
        "with every parent's direction taken out, so that no parent can be detected."
    )
    parents = select_rows(runs, part=PARENTS)
    yield summarize_scores(parents, "A missed parent", None, _PARENT_SCORES, note)
    if len(composed := select_rows(results.manifolds, world="compositional")):
        kinds = composed["manifold"].str.extract("(summand|product|coupled)")[0]
        scores = ["recovery", "recovery_best_grouping", "latents_best_grouping"]
        means = composed[scores].astype(float).groupby([composed["arch"], composed["seed"], kinds])
        table = means.mean().rename_axis(["arch", "seed", "composition"]).reset_index()
        yield summarize_scores(table, "Composition", "composition", scores)
    compared = select_rows(pd.concat([worlds, real]), arch=DEFAULT_ARCHS)
    yield summarize_scores(compared, "Statistics without labels", "world", STATISTICS)
    if len(worlds):
        yield score_world_classification(worlds)
    note = (
        "The distance of its statistics to each world's, in units of their spread over the worlds. "
        "The yardstick is how far a held-out run lies from its own world."
    )
    for name, table in real.groupby("world", sort=False):
        distances = _tabulate_real_distances(worlds, table)
        yield summarize_scores(distances, f"Which world {name} resembles", "to", ["distance"], note)
