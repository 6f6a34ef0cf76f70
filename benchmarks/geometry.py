"""The tables of docs/scores.md and docs/manifolds.md."""

import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from scipy import stats

import manifold_sae as ms
from benchmarks.tables import print_tables
from benchmarks.timing import run_in_subprocess
from manifold_sae.core.seeds import create_generator
from manifold_sae.evaluation.controls import CONTROLLED_SCORES, Controls
from manifold_sae.geometry import curvature_error, homology
from manifold_sae.manifolds import parse_manifold
from manifold_sae.worlds import get_preset

SEEDS = range(100, 105)
NOISE_LEVELS = (0.0, 0.05, 0.1, 0.2, 0.4, 0.8)
ZOO_KINDS = ("interval", "ring_torus", "mobius", "swiss_roll", "helix")
TRAINED = "trained"
CONDITIONS = ("Oracle", *(f"Noise {noise}" for noise in NOISE_LEVELS[1:]), "Null")


def train_batchtopk(store, world: str, seed: int) -> str:
    """Train a BatchTopK SAE with default settings, and return its directory."""
    directory = store.work_directory / f"{Path(world).name}-{seed}-batchtopk"
    ms.train(ms.load_world(world, seed), "batchtopk", seed=seed, out=directory, progress=False)
    return str(directory)


def get_control_scores(store) -> dict[tuple[str, str], np.ndarray]:
    """Return [seeds, conditions] values by score and manifold name."""
    runs = [
        store.get_scores({"job": "controls", "seed": seed}, partial(compute_control_scores, seed))
        for seed in SEEDS[:3]
    ]
    return {
        (score, name): np.array([[level[score] for level in run[name]] for run in runs])
        for name, levels in runs[0].items()
        for score in levels[0]
    }


def tabulate_controls(store, **_):
    """Report each score for the oracle, at increasing noise, and for the null model."""
    cells = get_control_scores(store)
    limits = ["Worst oracle", "Worst null", "Largest rise", "Rotated and rescaled"]
    yield "Score", "Kinds", *CONDITIONS, *limits
    for score in CONTROLLED_SCORES:
        kinds = np.array([values for (name, _), values in cells.items() if name == score])
        curves, runs = kinds.mean(1)[:, :-1], kinds.reshape(-1, kinds.shape[-1])
        max_increase = max(0.0, np.diff(curves[:, : len(NOISE_LEVELS)]).max())
        bounds = (runs[:, 0].min(), runs[:, -2].max(), max_increase)
        yield f"`{score}`", len(kinds), *curves.mean(0), *bounds, f"{runs[:, -1].max():.0e}"


def tabulate_manifold_controls(store, **_):
    """Report the controls of `topology` and `curvature` for each manifold."""
    yield "Manifold", "Score", *CONDITIONS
    for (score, name), values in get_control_scores(store).items():
        if score in ("topology", "curvature"):
            yield name, f"`{score}`", *values.mean(0)[:-1]


def tabulate_estimators(store, **_):
    """Estimate Betti numbers and curvature from noisy ground truth, over 20 seeds."""
    yield "Shape", "Betti numbers right", "Curvature error: median", "Worst"
    for kind in ("circle", "sphere", "torus", "disk"):
        results = store.get_scores(
            {"job": "estimators", "kind": kind}, partial(run_estimators, kind)
        )
        is_correct, errors = np.array(results).T
        percents = (f"{error:.1%}" for error in (np.median(errors), errors.max()))
        yield kind, f"{is_correct.sum():.0f} of {len(is_correct)}", *percents


def tabulate_cost(store):
    """Report CPU time and peak memory, with each job in a new process."""
    yield "Job", "CPU seconds", "Peak GB"
    quick = ("quick", SEEDS[0])
    jobs = {
        "evaluate `quick`, BatchTopK": [(time_evaluation, *quick, TRAINED, 100_000)],
        "evaluate `quick`, the oracle": [(time_evaluation, *quick, None, 100_000)],
    }
    for label, variants in jobs.items():
        for job in variants:
            run = get_cost(store, *job)
            yield f"{label}, {job[-1]:,} samples", f"{run['seconds']:.0f}", run["gigabytes"]


def get_cost(store, measure, world: str, seed: int, sae: str | None, samples: int):
    """Run `measure` in a new process. `sae` is a path, `TRAINED`, or None for the oracle."""

    def measure_cost(world, seed, sae, samples, job):
        path = train_batchtopk(store, world, seed) if sae == TRAINED else sae
        result, peak_memory = run_in_subprocess(measure, world, seed, path, samples)
        return result | {"gigabytes": peak_memory}

    parameters = {"world": world, "seed": seed, "sae": sae, "samples": samples}
    return store.get_timing(measure_cost, job=measure.__name__, **parameters)


def compute_control_scores(seed: int) -> dict[str, list[dict[str, float]]]:
    """Score each manifold at each noise level, under the null model, and after a rotation."""
    manifolds = [m.to_dict() | {"parent": None} for m in get_preset("quick").manifolds]
    manifolds += [{"name": kind, "shape": kind, "std": 0} for kind in ZOO_KINDS]
    world = ms.load_world({"d": 16, "manifolds": [m | {"rate": 0.2} for m in manifolds]}, seed)
    rotation = torch.from_numpy(stats.ortho_group.rvs(world.d, random_state=seed)).float()
    scores = {}
    for truth in world.sample(15_000, seed).manifolds:
        controls = Controls(truth, seed)
        levels = [controls.oracle(noise) for noise in NOISE_LEVELS]
        rotated = replace(truth.manifold, frame=truth.manifold.frame @ rotation)
        transformed = replace(truth, manifold=rotated, magnitudes=50 * truth.magnitudes)
        transformed_scores = Controls(transformed, seed).oracle(NOISE_LEVELS[2])
        change = {name: abs(transformed_scores[name] - value) for name, value in levels[2].items()}
        scores[truth.manifold.name] = [*levels, controls.null(), change]
    return scores


def run_estimators(kind: str) -> list[tuple[bool, float]]:
    """Test the estimators on 3,000 noisy points in a random frame with two extra dimensions."""
    shape, results = parse_manifold(kind), []
    for seed in range(100, 120):
        points, rng = shape.sample(3000, create_generator(seed)), np.random.default_rng(seed)
        frame = stats.ortho_group.rvs(shape.span + 2, random_state=rng)[: shape.span]
        exact = shape.embed(points).numpy() @ frame
        noise = rng.standard_normal(exact.shape)
        is_correct = homology(exact + 0.1 * noise, seed=seed).betti == shape.betti
        results.append(
            (is_correct, curvature_error(exact + 0.05 * noise, shape, points, seed).extrinsic)
        )
    return results


def time_evaluation(name: str, seed: int, path: str | None, samples: int) -> dict[str, float]:
    world = ms.load_world(name, seed)
    sae = ms.load_sae(path) if path else world.oracle_sae()
    start = time.process_time()
    ms.evaluate(sae, world, samples, discover=False)
    return {"seconds": time.process_time() - start}


def run_benchmark(parser, arguments):
    tables = (tabulate_controls, tabulate_manifold_controls, tabulate_estimators, tabulate_cost)
    print_tables(tables, parser, arguments, "geometry")
