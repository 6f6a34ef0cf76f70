"""The tables of docs/adaptive.md. The architecture was tuned on seeds below 10."""

import time
from functools import partial
from typing import get_args

import manifold_sae as ms
from benchmarks import novel_shapes
from benchmarks.null_datasets import DATASETS, build_dataset
from benchmarks.store import round_scores
from benchmarks.tables import format_means, print_tables
from benchmarks.worlds import load_cached_world
from manifold_sae.saes.adaptive.sae import Part

SEEDS = range(100, 105)
LARGE_WORLD_SAMPLES = {
    "manifold-16k": 6_000_000,
    "synthsaebench-16k": 3_000_000,
    "manifold-12k": 2_000_000,
}
HARDER_WORLDS = ("anisotropic", "clustered", "lopsided", "overlapping", "hierarchical", "realistic")
HALF_L0S = dict.fromkeys(HARDER_WORLDS[:5], 3.5) | {"realistic": 6.2}
SAELENS_LR = 0.005  # its best on `quick`; see baselines.py
NULL_SAMPLES = 400_000
TEST_ROWS, LARGE_ORACLE_ROWS = 50_000, 20_000


def compute_grouped_fraction(sae):
    return float((sae.groups.bincount()[sae.groups] > 1).float().mean())


def measure_run(store, world, arch, seed, **settings):
    if world in LARGE_WORLD_SAMPLES:
        loaded_world = load_cached_world(world, seed)
    else:
        loaded_world = ms.load_world(novel_shapes.SPEC if world == "novel" else world, seed)
    start = time.process_time()
    if arch == "oracle":
        sae = loaded_world.oracle_sae()
    elif arch.startswith("saelens "):
        from benchmarks import saelens_reference

        output_directory = store.work_directory / f"{arch}-{seed}"
        sae = saelens_reference.train_sae(
            loaded_world, arch.split()[1], output_directory, seed=seed, lr=SAELENS_LR
        )
    else:
        sae = ms.train(loaded_world, arch, seed=seed, progress=False, **settings)
    minutes = (time.process_time() - start) / 60
    rows = LARGE_ORACLE_ROWS if arch == "oracle" and world in LARGE_WORLD_SAMPLES else TEST_ROWS
    geometry = world.startswith("manifold-") and arch != "matryoshka"
    scores = ms.evaluate(sae, loaded_world, rows, seed=seed, geometry=geometry, discover=False)
    recoveries = {
        entry["name"]: entry["recovery"] for entry in scores.manifolds if world == "novel"
    }
    extra = {"grouped": compute_grouped_fraction(sae), "core_minutes": minutes}
    return round_scores(scores.standard | scores.summary | recoveries | extra)


def get_scores(store, **run):
    return store.get_scores(run, partial(measure_run, store, **run))


def format_scores(store, names, seeds, **settings):
    """Format the number of `seeds` that are available, and the means of `names` over them."""
    runs = [settings | {"seed": seed} for seed in seeds]
    scores = [get_scores(store, **run) for run in runs if store.can_get_scores(run)]
    return len(scores), *(format_means(scores, names) if scores else ["not measured"] * len(names))


def compare_architectures(store, world, archs, names, seeds=SEEDS, **settings):
    yield world, "seeds", *names
    for arch in archs:
        yield arch, *format_scores(store, names, seeds, world=world, arch=arch, **settings)


def tabulate_quick(store):
    """Compare architectures on `quick`, after 2M samples."""
    archs = ("oracle", "adaptive", "batchtopk", "matryoshka")
    names = ("recovery", "isolation", "isolation_best_grouping", "rank_right", "feature_f1", "l0")
    yield from compare_architectures(store, "quick", archs, names)
    _, *rows = compare_architectures(
        store, "quick", ("saelens batchtopk", "saelens grouped"), names, SEEDS[:3]
    )
    yield from rows


def tabulate_harder(store):
    """Score `adaptive` on the harder worlds, after 1M samples.

    Scores of the first two seeds exposed faults that were then fixed, so those are left out.
    """
    names = ("isolation", "isolation_best_grouping", "feature_f1")
    yield "world", "seeds", "isolation", "best grouping", "`feature_f1`", "Matryoshka's"
    for world in HARDER_WORLDS:
        format_arch = partial(format_scores, store, seeds=SEEDS[2:], world=world, samples=1_000_000)
        baseline = format_arch(["feature_f1"], arch="matryoshka")[1]
        yield f"`{world}`", *format_arch(names, arch="adaptive"), baseline


def tabulate_half_l0(store):
    """Compare recovery with `parametric`'s at half of the true L0, after 1M samples."""
    yield "architecture", *(f"`{world}`" for world in HALF_L0S)
    format_arch = partial(format_scores, store, ["recovery"], SEEDS[2:], samples=1_000_000)
    for arch in ("adaptive", "parametric"):
        cells = (format_arch(world=world, l0=l0, arch=arch)[1] for world, l0 in HALF_L0S.items())
        yield f"`{arch}`", *cells


def tabulate_zoo(store):
    """Compare `adaptive` with the oracle on `zoo`, after 1M samples."""
    names = ("r2", "recovery", "rank_right")
    yield from compare_architectures(store, "zoo", ("oracle", "adaptive"), names, samples=1_000_000)


def tabulate_linear(store):
    """Report the fraction of latents that are grouped without manifolds, after 1M samples."""
    names = ("grouped", "feature_f1")
    yield from compare_architectures(store, "linear:small", ["adaptive"], names, samples=1_000_000)


def measure_null(dataset, seed):
    x, width, l0 = build_dataset(dataset, seed)
    sae = ms.train(x, "adaptive", width, l0, samples=NULL_SAMPLES, seed=seed, progress=False)
    return {"width": width, "grouped": compute_grouped_fraction(sae)}


def tabulate_nulls(store):
    """Report the fraction of latents that are grouped in discovery's null datasets, by seed."""
    yield "dataset", *(f"seed {seed}" for seed in SEEDS[2:])
    for dataset in DATASETS:
        runs = ({"dataset": dataset, "seed": seed} for seed in SEEDS[2:])
        yield dataset, *(format_null(store, run) for run in runs)


def format_null(store, run):
    if not store.can_get_scores(run):
        return "not measured"
    return f"{store.get_scores(run, partial(measure_null, **run))['grouped']:.1%}"


def tabulate_novel(store):
    """Report the recovery of shapes that no preset has, after 1M samples."""
    names = (*ms.load_world(novel_shapes.SPEC).spec.manifold_names, "feature_f1")
    yield from compare_architectures(
        store, "novel", ("oracle", "adaptive"), names, SEEDS[:3], samples=1_000_000
    )


def tabulate_ablations(store):
    """Disable each component on `quick`, with 1M samples."""
    names = ("recovery", "rank_right", "feature_f1")
    variants = {"everything": {}} | {
        f"without {part}": {"without": [part]} for part in get_args(Part)
    }
    variants |= {"without repulsion": {"repulsion": 0}, "one round": {"rounds": 1}}
    yield "adaptive", "seeds", *names
    for label, options in variants.items():
        settings = {"world": "quick", "arch": "adaptive", "samples": 1_000_000} | options
        yield label, *format_scores(store, names, SEEDS[:3], **settings)


def tabulate_large(store):
    """Compare architectures on the large worlds, with one seed."""
    names = ("recovery", "rank_right", "betti_right", "f1", "feature_f1", "l0", "core_minutes")
    for world, samples in LARGE_WORLD_SAMPLES.items():
        archs = ("adaptive", "matryoshka", "oracle")
        yield from compare_architectures(store, world, archs, names, SEEDS[:1], samples=samples)


def tabulate_large_ablations(store):
    """Disable each component on `synthsaebench-16k`, with 1M samples and one seed."""
    names = ("f1", "feature_f1", "grouped")
    variants = {"everything": {}, "without turnover": {"turnover": 0}} | {
        f"without {part}": {"without": [part]} for part in ("growth", "nesting", "pruning")
    }
    yield "adaptive", "seeds", *names
    for label, options in variants.items():
        settings = {"world": "synthsaebench-16k", "arch": "adaptive", "samples": 1_000_000}
        yield label, *format_scores(store, names, SEEDS[:1], **settings | options)


def run_benchmark(parser, arguments):
    tables = (
        tabulate_quick,
        tabulate_harder,
        tabulate_half_l0,
        tabulate_zoo,
        tabulate_linear,
        tabulate_nulls,
        tabulate_novel,
        tabulate_ablations,
        tabulate_large,
        tabulate_large_ablations,
    )
    print_tables(tables, parser, arguments, "adaptive")
