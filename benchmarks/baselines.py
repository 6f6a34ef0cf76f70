"""The tables of docs/architectures.md."""

import tempfile
from collections import deque
from pathlib import Path
from statistics import fmean

import manifold_sae as ms
from benchmarks.store import round_scores
from benchmarks.tables import format_mean, format_means, print_tables

SEEDS, TUNING_SEED = (100, 101, 102), 0
SAMPLES, TEST_ROWS = 768_000, 30_000
SAELENS_ARCHS = ("relu", "gated", "jumprelu", "topk", "batchtopk", "matryoshka", "grouped")
BASELINE_ARCHS = (*SAELENS_ARCHS, "parametric", "hierarchical")
LEARNING_RATES = {"ours": (0.02, 0.05, 0.125), "saelens": (0.002, 0.005, 0.0125)}
MARGINS = {"explained_variance": 0.005, "mcc": 0.02, "f1": 0.02}
STANDARD_SCORES = ("l0", *MARGINS, "feature_f1")
SUMMARY_SCORES = ("recovery", "recovery_best_grouping", "r2")
UNDISTORTED_MANIFOLDS = ("circle", "uneven circle", "sphere")


def measure_run(world, arch, seed, side, uses_ground_truth, **settings):
    loaded_world, log, scores = ms.load_world(world, seed), deque(maxlen=10), {}
    settings |= {"seed": seed} | (
        build_ground_truth_options(loaded_world, arch) if uses_ground_truth else {}
    )
    if side == "saelens":
        from benchmarks import saelens_reference

        with tempfile.TemporaryDirectory() as output_directory:
            sae = saelens_reference.train_sae(
                loaded_world, arch, Path(output_directory), **settings
            )
    else:
        sae = ms.train(
            loaded_world,
            arch,
            progress=False,
            observer=lambda _, line: log.append(line),
            **settings,
        )
        scores["training_l0"] = fmean(line["l0"] for line in log)
    result = ms.evaluate(sae, loaded_world, TEST_ROWS, geometry=False, discover=False)
    scores |= {name: result.standard[name] for name in STANDARD_SCORES}
    scores |= {name: result.summary[name] for name in SUMMARY_SCORES}
    if arch in ("parametric", "hierarchical"):
        scores |= {
            m["name"]: m["recovery"] for m in result.manifolds if m["name"] in UNDISTORTED_MANIFOLDS
        }
    return round_scores(scores)


def get_scores(store, world, arch, seed, side="ours", uses_ground_truth=False, **settings):
    parameters = {
        "world": world,
        "arch": arch,
        "seed": seed,
        "side": side,
        "told": uses_ground_truth,
    }
    return store.get_scores(
        parameters | settings,
        lambda: measure_run(world, arch, seed, side, uses_ground_truth, **settings),
    )


def get_seed_scores(store, world, arch, **settings):
    return [get_scores(store, world, arch, seed, samples=SAMPLES, **settings) for seed in SEEDS]


def build_ground_truth_options(world, arch):
    """Return the options that give `arch` the true shapes and tree, as an upper bound."""
    shapes = {"shapes": tuple(dict.fromkeys(manifold.shape for manifold in world.manifolds))}
    tree = world.spec.trees.model_dump(include={"roots", "branching", "depth"})
    return shapes | ({"tree": tree} if arch == "hierarchical" else {})


def format_differences(first, second, names):
    pairs = list(zip(first, second, strict=True))
    return [format_mean([a[name] - b[name] for a, b in pairs], "+") for name in names]


def get_tuned_scores(store, arch, side):
    """Return the scores of `SEEDS` at the learning rate that is best for BatchTopK of `side`."""

    def compute_objective(lr):
        scores = get_scores(store, "quick", "batchtopk", TUNING_SEED, side, samples=SAMPLES, lr=lr)
        return sum(scores[name] for name in MARGINS)

    return get_seed_scores(
        store, "quick", arch, side=side, lr=max(LEARNING_RATES[side], key=compute_objective)
    )


def tabulate_saelens(store):
    """Report the scores of SAELens's implementations."""
    yield "architecture", *STANDARD_SCORES, "recovery"
    for arch in SAELENS_ARCHS:
        yield (
            arch,
            *format_means(get_tuned_scores(store, arch, "saelens"), (*STANDARD_SCORES, "recovery")),
        )


def tabulate_parity(store):
    """Report our scores minus SAELens's, paired by seed."""
    yield "architecture", *MARGINS, "within margin"
    for arch in SAELENS_ARCHS:
        ours, theirs = (
            get_tuned_scores(store, arch, "ours"),
            get_tuned_scores(store, arch, "saelens"),
        )
        is_within_margin = all(
            fmean(scores[name] for scores in ours)
            >= fmean(scores[name] for scores in theirs) - margin
            for name, margin in MARGINS.items()
        )
        yield arch, *format_differences(ours, theirs, MARGINS), "yes" if is_within_margin else "no"


def tabulate_comparison(store):
    """Compare every architecture on `quick`."""
    names = (*MARGINS, "recovery", "recovery_best_grouping")
    yield "architecture", *names
    for arch in BASELINE_ARCHS:
        results = (
            get_tuned_scores(store, arch, "ours")
            if arch in SAELENS_ARCHS
            else get_seed_scores(store, "quick", arch)
        )
        yield arch, *format_means(results, names)


def tabulate_shapes(store):
    """Report the recovery of the undistorted circles and sphere of `quick`, per seed."""
    yield "parametric", *UNDISTORTED_MANIFOLDS, "all twelve"
    for label, results in {
        "default settings": [get_scores(store, "quick", "parametric", seed) for seed in SEEDS],
        f"{SAMPLES:,} samples": get_seed_scores(store, "quick", "parametric"),
        "the same, given the shapes (uses labels)": get_seed_scores(
            store, "quick", "parametric", uses_ground_truth=True
        ),
    }.items():
        cells = (
            ", ".join(f"{scores[name]:.2f}" for scores in results)
            for name in (*UNDISTORTED_MANIFOLDS, "recovery")
        )
        yield label, *cells


def tabulate_tree(store):
    """Compare models with and without a tree on the `hierarchical` world."""
    names = (*MARGINS, "recovery")
    flat, inferred = (
        get_seed_scores(store, "hierarchical", arch) for arch in ("parametric", "hierarchical")
    )
    yield "model", *names
    yield "no tree (parametric)", *format_means(flat, names)
    yield "inferred tree", *format_means(inferred, names)
    yield "their difference", *format_differences(inferred, flat, names)
    upper_bound = get_seed_scores(store, "hierarchical", "hierarchical", uses_ground_truth=True)
    yield "given the shapes and tree (uses labels)", *format_means(upper_bound, names)


def tabulate_zoo(store):
    """Score 256 groups of 4 latents, with 4 groups active."""
    yield "architecture", "r2", "explained_variance"
    yield (
        "grouped",
        *format_means(get_seed_scores(store, "zoo", "grouped"), ("r2", "explained_variance")),
    )


def tabulate_sparsity(store):
    """Report L0 on test rows of `quick`, and in parentheses before the final calibration."""
    yield "architecture", "requested 8", "requested 32"
    for arch in BASELINE_ARCHS:
        results = [get_scores(store, "quick", arch, SEEDS[0], **l0) for l0 in ({}, {"l0": 32})]
        yield arch, *(f"{scores['l0']:.2f} ({scores['training_l0']:.2f})" for scores in results)


def run_benchmark(parser, arguments):
    tables = (
        tabulate_saelens,
        tabulate_parity,
        tabulate_comparison,
        tabulate_shapes,
        tabulate_tree,
        tabulate_zoo,
        tabulate_sparsity,
    )
    print_tables(tables, parser, arguments, "baselines")
