"""The leaderboard study: every architecture on the standard worlds, with equal training budgets."""

from collections.abc import Iterator
from dataclasses import replace

from manifold_sae.pipelines.bench import NULL_MODEL
from manifold_sae.studies.catalogue.scales import (
    build_planted_sweep,
    build_sweep,
    list_seeds,
    resolve_sizes,
)
from manifold_sae.studies.design import Design, PlantedInputs
from manifold_sae.studies.summary import (
    HEADLINE_SCORES,
    LABEL_FREE,
    Section,
    StudyResults,
    has_complete_score,
    rank_rows,
    summarize_scores,
)
from manifold_sae.worlds import World, open_source
from manifold_sae.worlds.loading import load_planting_spec

# Listed explicitly, so that importing a user's architecture does not change the study.
_ARCHS = [
    *("relu", "gated", "jumprelu", "topk", "batchtopk", "matryoshka"),
    *("grouped", "parametric", "hierarchical", "adaptive", NULL_MODEL),
]
_QUESTION = "Which architecture recovers the most at one budget?"
_DEFAULT_PLANTING = "strong"
_L0S = {"quick": [4, 8, 16, 32], "zoo": [8, 16, 32]}
_QUICK_L0S = {"quick": [8, 16], "zoo": [16]}
_SAMPLES = {
    "quick": {"quick": 200_000, "zoo": 100_000},
    "small": {"quick": 1_000_000, "zoo": 400_000, "manifold-16k": 2_000_000},
    "full": {"quick": 20_000_000, "zoo": 20_000_000, "manifold-16k": 200_000_000},
}


def build_design(scale: str) -> Design:
    """Build the leaderboard study at `scale`."""
    shared = {"archs": _ARCHS, "world_seed": 0}
    sweeps = {
        world: build_sweep(
            scale, _SAMPLES[scale][world], worlds=[world], grid={"l0": l0s}, **shared
        )
        for world, l0s in (_QUICK_L0S if scale == "quick" else _L0S).items()
    }
    if budget := _SAMPLES[scale].get(world := "manifold-16k"):
        sweeps[world] = build_sweep(
            scale, budget, worlds=[world], grid={"l0": [32]}, seeds=list_seeds(1), **shared
        )
    return Design(_QUESTION, sweeps, _summarize_results)


def build_planted_design(scale: str, inputs: PlantedInputs) -> Design:
    """Build the leaderboard on a user's activations with a planting, or on their saved worlds."""
    sweeps = {}
    for name, path in inputs.backgrounds.items():
        source, planting = open_source(path), inputs.planting
        if isinstance(source, World):
            defaults = source.spec.defaults
        else:
            spec = load_planting_spec(planting := planting or _DEFAULT_PLANTING)
            defaults, name = spec.to_world_spec(source.d).defaults, f"{name} with {spec.name}"
        _, l0 = resolve_sizes(source.d, defaults, inputs.settings)
        fields = {"worlds": {name: path}, "plant": planting, "archs": _ARCHS, "grid": {"l0": [l0]}}
        sweeps[name] = build_planted_sweep(scale, inputs.settings, world_seed=0, **fields)
    return Design(_QUESTION, sweeps, _summarize_results)


def _summarize_results(results: StudyResults) -> Iterator[Section]:
    for world, table in results.runs.groupby("world", sort=False):
        seeded = table[table["seed"].notna()] if "seed" in table else table[:0]
        trained = seeded[seeded["trained_on"].fillna(0) > 0]
        notes = [
            f"Trained on {samples:,.0f} samples at width {width}."
            for samples, width in trained[["trained_on", "width"]].head(1).to_numpy(int)
        ] + [
            f"{row.arch} was supplied, with width {row.width} and a budget of its own."
            for row in table.drop(seeded.index).itertuples()
        ]
        # A supplied SAE has no target L0, so its measured L0 is used.
        l0 = table["measured_l0"].round(1)
        table = table.assign(l0=table["l0"].fillna(l0) if "l0" in table else l0)
        section = summarize_scores(table, str(world), "l0", (*HEADLINE_SCORES, "measured_l0"))
        if has_complete_score(section, LABEL_FREE):
            score, basis = LABEL_FREE, "label-free recovery"
        else:
            score, basis = "recovery", "recovery with own groups, since some runs lack discovery"
        notes.append(f"Ranked by {basis}. The null model, {NULL_MODEL}, is not trained.")
        yield replace(section, note=" ".join(notes), rows=rank_rows(section.rows, score))
