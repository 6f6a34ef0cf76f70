"""The fit of the `realistic` world to GPT-2 and its distance from GPT-2, for docs/worlds.md.

`--activations` is GPT-2's layer 7, as `python -m benchmarks background gpt2` collects it.
"""

import time
from functools import partial

import pandas as pd
import torch
from torch.nn.functional import normalize

import manifold_sae as ms
from benchmarks import REPOSITORY_ROOT
from benchmarks.store import round_scores
from benchmarks.tables import format_mean, print_tables
from manifold_sae.sources import open_activations
from manifold_sae.sources.splits import split_rows
from manifold_sae.studies.catalogue.hypotheses import PARENTS, compute_world_distances
from manifold_sae.studies.catalogue.scales import build_real_sweep
from manifold_sae.studies.design import REAL
from manifold_sae.studies.label_free_metrics import STATISTICS, compute_label_free_metrics
from manifold_sae.studies.summary import select_rows
from manifold_sae.studies.world_fit import TOLERANCES, compute_world_fit

STUDY_RUNS = REPOSITORY_ROOT / "results" / "hypotheses" / "runs.csv"
SEEDS = (100, 101, 102)  # of the world and of training; the fit uses seed 0
TRAINING_SEEDS = {"batchtopk": SEEDS, "adaptive": SEEDS[:1]}
STUDY_WORLDS = ("linear", "manifolds", "superposed", "compositional", "hierarchical")
ROW_COUNT, AXIS_COUNT = 8192, 64


def open_inliers(activations):
    if activations is None:
        raise SystemExit("measuring this table requires --activations; or pass --stored")
    return split_rows(open_activations(activations), validation_fraction=0).training


def measure_fit(activations):
    open_inliers(activations)
    start = time.process_time()
    fit = compute_world_fit(activations, "quick", {})
    return {
        "spec": fit.spec.model_dump(mode="json", exclude_defaults=True, exclude={"manifolds"}),
        "target": round_scores(fit.target),
        "achieved": round_scores(fit.achieved),
        "core_minutes": round((time.process_time() - start) / 60, 1),
    }


def tabulate_fit(store, activations, **_):
    """Fit a world to the activations. The preset `realistic` holds the stored `spec`."""
    fit = store.get_scores({"measured": "fit"}, partial(measure_fit, activations))
    yield "probe on", *TOLERANCES
    for label, key in (("GPT-2", "target"), ("the fitted world", "achieved")):
        yield label, *(f"{fit[key][name]:.3f}" for name in TOLERANCES)


def measure_sae(arch, seed):
    world = ms.load_world("realistic", seed)
    sae = ms.train(world, arch, seed=seed, **build_real_sweep("small").settings)
    return round_scores(compute_label_free_metrics(sae, world))


def tabulate_distance(store, archs, **_):
    """Compare with the stored GPT-2 runs of the `hypotheses` study, in that study's units."""
    study_runs = pd.read_csv(STUDY_RUNS)
    yield "architecture", "rows", "distance from GPT-2", *STATISTICS
    for arch in archs or ["batchtopk"]:
        reference = select_rows(study_runs, arch=arch, part=["worlds", PARENTS])
        real = select_rows(study_runs, arch=arch, part=REAL)
        runs = pd.DataFrame(
            store.get_scores({"arch": arch, "seed": seed}, partial(measure_sae, arch, seed))
            | {"world": f"realistic, seed {seed}"}
            for seed in TRAINING_SEEDS[arch]
        )
        nearest = compute_world_distances(reference, real).mean().idxmin()
        parts = [select_rows(reference, world=nearest), runs.assign(world="realistic"), runs]
        worlds = pd.concat(parts, ignore_index=True)
        yield arch, "GPT-2", "", *format_statistics(real)
        for name, distances in compute_world_distances(reference, real, worlds).items():
            distance = format_mean(distances.tolist(), digits=2)
            yield arch, name, distance, *format_statistics(select_rows(worlds, world=name))


def format_statistics(runs):
    return [f"{runs[name].mean():.3f}" for name in STATISTICS]


def compute_row_statistics(x):
    """Compute two statistics of the rows `x`, [n, d], that involve no SAE and are not fitted."""
    x = x - x.mean(0)
    scores = x @ torch.linalg.eigh(x.T @ x).eigenvectors[:, -AXIS_COUNT:]
    kurtoses = scores.pow(4).mean(0) / scores.square().mean(0).square() - 3
    unit = normalize(x)
    nearest = torch.cat([(block @ unit.T).topk(2).values[:, 1] for block in unit.split(1024)])
    return {"kurtosis": float(kurtoses.median()), "neighbor_cosine": float(nearest.mean())}


def measure_rows(name, seed, activations):
    source = open_inliers(activations) if name == "GPT-2" else ms.load_world(name, seed)
    return round_scores(compute_row_statistics(source.rows(seed, 0, ROW_COUNT)))


def tabulate_unfitted(store, activations, **_):
    """Compare two statistics that the fit does not use, on 8,192 centered rows."""
    yield "rows", "median excess kurtosis of 64 principal axes", "cosine with the nearest row"
    for name in ("GPT-2", "realistic", *(f"{world}:small" for world in STUDY_WORLDS)):
        runs = [
            store.get_scores(
                {"measured": "rows", "rows": name, "seed": seed},
                partial(measure_rows, name, seed, activations),
            )
            for seed in SEEDS
        ]
        yield name, *(format_mean([run[key] for run in runs], digits=2) for key in runs[0])


def measure_oracle(name, seed):
    world = ms.load_world(name, seed)
    scores = ms.evaluate(world.oracle_sae(), world, 5000, geometry=False, discover=False)
    return round_scores(scores.summary | scores.standard)


def tabulate_oracle(store, **_):
    """Score the oracle of each harder world."""
    score_names = ("isolation", "recovery", "feature_f1")
    yield "world", *score_names
    for name in ("anisotropic", "clustered", "lopsided", "overlapping", "realistic"):
        runs = [
            store.get_scores(
                {"measured": "oracle", "world": name, "seed": seed},
                partial(measure_oracle, name, seed),
            )
            for seed in SEEDS
        ]
        yield name, *(format_mean([run[score] for run in runs]) for score in score_names)


def run_benchmark(parser, arguments):
    parser.add_argument("--activations", help="the directory of GPT-2's activations")
    parser.add_argument(
        "--arch", dest="archs", action="append", choices=TRAINING_SEEDS, help="default: batchtopk"
    )
    tables = (tabulate_fit, tabulate_distance, tabulate_unfitted, tabulate_oracle)
    print_tables(tables, parser, arguments, "realistic")
