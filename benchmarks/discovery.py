"""The tables of docs/discovery.md: false discoveries, power, GPT-2's atlas and cost.

    python -m benchmarks discovery [TABLE]... [--backgrounds DIR]

The activations are collected in DIR if they are not there, and SAEs are trained in DIR/saes.
"""

import tempfile
import time
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import torch

import manifold_sae as ms
from benchmarks.background import DEFAULT_DIRECTORY
from benchmarks.null_datasets import (
    DATASETS,
    TRAINING_STATES,
    build_dataset,
    build_null_sae,
    build_saelens_world,
)
from benchmarks.planted import open_background
from benchmarks.tables import format_mean, print_tables
from benchmarks.timing import run_in_subprocess
from manifold_sae.discovery import Family
from manifold_sae.language.concepts import CONCEPTS
from manifold_sae.saes import SAESpec

SEEDS = (100, 101, 102)
SAMPLES = 1_000_000
GPT2_ROWS, GPT2_SETTINGS = "gpt2-600k", {"width": 4096, "l0": 32, "samples": 1_800_000}
TOP_COUNT, LARGE_WIDTH = 30, 16_384


def train_batchtopk(source, out, seed, **settings):
    return ms.train(source, "batchtopk", seed=seed, out=out, progress=False, **settings)


def measure_null(dataset, seed):
    x, width, l0 = build_dataset(dataset, seed)
    counts = {}
    for state in TRAINING_STATES:
        found = ms.discover(build_null_sae(x, width, l0, state, seed), x, seed=seed)
        named_count = sum(feature.shape is not None for feature in found.ranked)
        counts[state] = [found.tested_count, len(found.ranked), named_count]
    return counts


def tabulate_nulls(store, **_):
    """Candidates tested / features reported / shapes named, in datasets without a manifold."""
    yield "Dataset", *TRAINING_STATES
    for dataset in DATASETS:
        run = {"dataset": dataset, "seed": SEEDS[1]}
        counts = store.get_scores(run, partial(measure_null, **run))
        yield dataset, *(" / ".join(map(str, each)) for each in counts.values())


def measure_scalar_world(directory, name, seed):
    with tempfile.TemporaryDirectory() as temporary:
        is_saelens = name == "SAELens"
        world = build_saelens_world(temporary, seed) if is_saelens else ms.load_world(name, seed)
        settings = {"width": 512, "l0": 16} if is_saelens else {}
        out = directory / "saes" / f"{name.replace(':', '-')}-{seed}"
        found = ms.discover(train_batchtopk(world, out, seed, samples=SAMPLES, **settings), world)
    return {"width": len(found.groups), "tested": found.tested_count, "share": found.grouped_share}


def tabulate_scalars(store, backgrounds):
    """The fraction of latents that are grouped in worlds of scalar features."""
    yield "World", "Seed", "Latents", "Candidates", "Grouped"
    for name, seed in product(("linear:small", "SAELens"), range(100, 104)):
        run = {"name": name, "seed": seed}
        scores = store.get_scores(run, partial(measure_scalar_world, backgrounds, **run))
        yield name, seed, scores["width"], scores["tested"], f"{scores['share']:.1%}"


def measure_power(directory, world_name, seed):
    if world_name == "quick":
        world, settings = ms.load_world(world_name, seed), {}
    else:
        world = ms.plant(open_background("distilgpt2", directory), world_name, seed)
        settings = {"samples": SAMPLES}
    sae = train_batchtopk(world, directory / "saes" / f"{world_name}-{seed}", seed, **settings)
    found = ms.discover(sae, world.get_split("training"))
    scores = ms.evaluate(sae, world, groups=found.groups, geometry=False)
    matches = [found.features.get(entry["groups"][0]) for entry in scores.manifolds]
    pairs = [(f, m.shape) for f, m in zip(matches, world.manifolds, strict=True) if f]
    matched = {feature for feature, _ in pairs}
    return {
        "Isolation": scores.summary["isolation"],
        "Best grouping": scores.summary["isolation_best_grouping"],
        "Manifolds": len(matches),
        "Reported": len(pairs),
        "Right name": sum(f.kind == shape.kind for f, shape in pairs),
        "Wrong name": sum(bool(f.shape) and f.kind != shape.kind for f, shape in pairs),
        "Other features": len(found.features) - len(matched),
        "Named": sum(bool(f.shape) for f in found.features.values() if f not in matched),
    }


def tabulate_power(store, backgrounds):
    """Mean isolation after `discover` on BatchTopK, and counts summed over three seeds."""
    for index, world_name in enumerate(("quick", "strong")):
        runs = [{"world_name": world_name, "seed": seed} for seed in SEEDS]
        rows = [store.get_scores(run, partial(measure_power, backgrounds, **run)) for run in runs]
        names = [*rows[0]]
        if not index:
            yield "World", *names
        means = (format_mean([row[name] for row in rows], digits=2) for name in names[:2])
        yield f"`{world_name}`", *means, *(sum(row[name] for row in rows) for name in names[2:])


def measure_language(directory, seeds):
    rows = open_background(GPT2_ROWS, directory)
    sae, other = (
        train_batchtopk(rows, directory / "saes" / f"gpt2-{seed}", seed, **GPT2_SETTINGS)
        for seed in seeds
    )
    found = ms.discover(sae, rows, replicate=other)

    def summarize_feature(feature):
        is_family = isinstance(feature, Family)
        return {
            "name": feature.name,
            "tokens": rows.read_texts("text", torch.tensor(feature.examples)) if is_family else [],
            "q_value": feature.q_value,
            "order": [feature.test.order, feature.test.order_null],
            "replication": feature.replication.to_dict(),
        }

    counts = {"tested": found.tested_count, "significant": len(found.ranked)}
    return counts | {"ranked": [*map(summarize_feature, found.ranked[: 2 * TOP_COUNT])]}


def get_language_scores(store, backgrounds):
    run = {"seeds": SEEDS[:2]}
    return store.get_scores(run, partial(measure_language, backgrounds, **run))


def find_concept_rank(ranked, concept):
    """Return the first rank whose tokens and the concept's words have a Jaccard index of 0.5."""
    words = set(CONCEPTS[concept].words)
    for rank, feature in enumerate(ranked, 1):
        tokens = {token.strip() for token in feature["tokens"]}
        if len(tokens & words) >= len(tokens | words) / 2:
            return rank
    return f"below {len(ranked)}"


def tabulate_language(store, backgrounds):
    """Discovery in GPT-2's layer 7 on natural text, replicated under a second seed."""
    scores = get_language_scores(store, backgrounds)
    returning = sum(f["replication"]["returns"] for f in scores["ranked"][:TOP_COUNT])
    ranks = (find_concept_rank(scores["ranked"], name) for name in ("weekdays", "months"))
    yield "Candidates", "Features", "Rank of weekdays", "Of months", "Top 30 that return"
    yield scores["tested"], scores["significant"], *ranks, returning


def tabulate_atlas(store, backgrounds):
    """The top 30 of that discovery."""
    yield "Rank", "Name", "Tokens", "q", "Order / null", "Jaccard", "Overlap"
    for rank, f in enumerate(get_language_scores(store, backgrounds)["ranked"][:TOP_COUNT], 1):
        tokens = f"{len(f['tokens'])}: {' '.join(token.strip() for token in f['tokens'][:10])}"
        order = " / ".join(f"{value:.2f}" for value in f["order"])
        match = (f["replication"][name] for name in ("jaccard", "overlap"))
        yield rank, f["name"], tokens, f"{f['q_value']:.0e}", order, *match


@torch.no_grad()
def build_ground_truth_sae(world):
    """Build an untrained BatchTopK SAE of the true directions, with both signs for manifolds."""
    frames = torch.cat([manifold.frame for manifold in world.manifolds])
    rows = torch.cat([frames, -frames, world.directions])[:LARGE_WIDTH]
    spec = SAESpec(arch="batchtopk", d_in=world.d, width=LARGE_WIDTH, l0=world.spec.defaults.l0)
    sae, x = spec.build(), world.sample(2048).x
    sae.load_state_dict(sae.state_dict() | sae.fresh_rows(rows))
    sae.b_dec.copy_(x.mean(0))
    sae.calibrate(x)
    return sae


def time_discovery(sae_path, rows_path, thread_count):
    torch.set_num_threads(thread_count)
    sae, start = ms.load_sae(sae_path), time.perf_counter()
    found = ms.discover(sae, rows_path)
    found.describe()
    counts = {"tested": found.tested_count, "features": len(found.ranked)}
    return counts | {"seconds": time.perf_counter() - start}


def measure_cost(directory, row_count):
    sae_path, rows_path = directory / "saes" / "true-16k", directory / f"16k-{row_count}.npy"
    if not rows_path.exists():
        world = ms.load_world("manifold-16k", SEEDS[0])
        if not sae_path.exists():
            build_ground_truth_sae(world).save(sae_path)
        np.save(rows_path, torch.cat([*world.stream(0, row_count)]).numpy())
    scores, gigabytes = run_in_subprocess(time_discovery, sae_path, rows_path, 2)
    return scores | {"gigabytes": gigabytes}


def tabulate_cost(store, backgrounds):
    """Wall time on two threads, and peak memory, for 16,384 latents of `manifold-16k`."""
    yield "Rows", "Candidates", "Features", "Seconds", "Peak GB"
    for row_count in (20_000, 200_000):
        run = store.get_timing(measure_cost, backgrounds, thread_count=2, row_count=row_count)
        counts = f"{row_count:,}", run["tested"], run["features"]
        yield *counts, f"{run['seconds']:.0f}", run["gigabytes"]


def run_benchmark(parser, arguments):
    parser.add_argument("--backgrounds", type=Path, default=DEFAULT_DIRECTORY, metavar="DIR")
    tables = (tabulate_nulls, tabulate_scalars, tabulate_power, tabulate_language, tabulate_atlas)
    print_tables((*tables, tabulate_cost), parser, arguments, "discovery")
