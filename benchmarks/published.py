"""Quality on `synthsaebench-16k` (width 4096, L0 25, batch size 1024), for docs/speed.md.

SAELens's trainer takes about 10 core-minutes.
"""

import time
from functools import partial
from itertools import product

import manifold_sae as ms
from benchmarks.store import round_scores
from benchmarks.tables import format_means, print_tables
from benchmarks.worlds import load_cached_world

SEEDS = (100, 101)  # of the world and of training
SCORE_NAMES = ("l0", "explained_variance", "mcc", "f1")
# Its best learning rate on `quick` (see baselines.py), scaled by 1/√d to keep the angular step.
SAELENS_LR = 0.002


def measure_run(store, arch, samples, side, seed):
    world, start = load_cached_world("synthsaebench-16k", seed), time.process_time()
    if side == "saelens":
        from benchmarks import saelens_reference

        output_directory = store.work_directory / f"saelens-{arch}-{samples}-{seed}"
        settings = {"samples": samples, "seed": seed, "lr": SAELENS_LR}
        sae = saelens_reference.train_sae(world, arch, output_directory, autocast=True, **settings)
    else:
        sae = ms.train(world, arch, samples=samples, seed=seed)
    minutes = (time.process_time() - start) / 60
    return round_scores(ms.evaluate(sae, world).standard | {"core_minutes": minutes})


def get_scores(store, **run):
    return store.get_scores(run, partial(measure_run, store, **run))


def tabulate_parity(store):
    """Compare the BatchTopK trainers after the same 2M samples."""
    yield "trainer", *SCORE_NAMES
    for side in ("saelens", "ours"):
        scores = get_scores(store, arch="batchtopk", samples=2_000_000, side=side, seed=SEEDS[0])
        yield side, *format_means([scores], SCORE_NAMES)


def tabulate_paper(store):
    """Reproduce the paper's two rows with 4M samples instead of its 200M."""
    yield "architecture", "seed", "core-minutes", *SCORE_NAMES
    for arch, seed in product(("batchtopk", "matryoshka"), SEEDS):
        scores = get_scores(store, arch=arch, samples=4_000_000, side="ours", seed=seed)
        yield arch, seed, f"{scores['core_minutes']:.1f}", *format_means([scores], SCORE_NAMES)


def run_benchmark(parser, arguments):
    tables = (tabulate_parity, tabulate_paper)
    print_tables(tables, parser, arguments, "published")
