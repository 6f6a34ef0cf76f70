"""The tables of docs/planted.md: every architecture on manifolds planted in real activations.

    python -m benchmarks planted [TABLE]... [--backgrounds DIR]

The backgrounds are built in DIR if they are not there; see `python -m benchmarks background`.
"""

import tempfile
from functools import cache, partial
from pathlib import Path
from statistics import fmean, median

import numpy as np
from scipy.stats import spearmanr

import manifold_sae as ms
from benchmarks.background import DEFAULT_DIRECTORY, build_background
from benchmarks.store import round_scores
from benchmarks.tables import format_mean, format_means, print_tables
from benchmarks.timing import get_cpu_seconds, run_in_subprocess
from manifold_sae.sources import open_activations
from manifold_sae.training import TrainSpec

SEEDS, TUNING_SEED, SAMPLES = (100, 101, 102), 0, 1_000_000
PLANTINGS = ("strong", "faint", "rare")
RANKED_PLANTINGS = PLANTINGS[:2]  # on `rare`, nearly all methods tie at 0
SYNTHETIC_WORLDS = (
    *("quick", "anisotropic", "clustered", "lopsided", "overlapping", "hierarchical", "realistic"),
)
SAELENS = {"SAELens BatchTopK": "batchtopk", "SAELens block SAE": "grouped"}
ARCHITECTURES = (
    *("relu", "gated", "jumprelu", "topk", "batchtopk", "matryoshka"),
    *("grouped", "parametric", "hierarchical", "adaptive"),
)
METHODS = (*ARCHITECTURES, *SAELENS)
ORACLE, FROZEN, UNPLANTED = CONTROLS = ("oracle", "frozen random", "background alone")
LEADER_COUNT = 3
LEARNING_RATES = {"batchtopk": (0.02, 0.05, 0.125), "SAELens BatchTopK": (0.0008, 0.002, 0.005)}
HEADLINE = "isolation_label_free"
SUMMARY_SCORES = tuple(
    f"{name}{suffix}"
    for name in ("isolation", "recovery")
    for suffix in ("", "_discovered", "_best_grouping", "_label_free")
)


@cache
def open_background(name, directory):
    is_built = (directory / name / "manifest.json").exists()
    return open_activations(directory / name) if is_built else build_background(name, directory)


def build_sae(world, method, seed, lr):
    defaults, settings = world.spec.defaults, {"samples": SAMPLES, "seed": seed, "lr": lr}
    if method == ORACLE:
        return world.oracle_sae()
    if method == FROZEN:
        return ms.build_random_sae(world, defaults.width, defaults.l0, seed=seed)
    if method == UNPLANTED:
        rows = world.background.splits["training"]
        return ms.train(rows, "batchtopk", defaults.width, defaults.l0, progress=False, **settings)
    if method in SAELENS:
        from benchmarks import saelens_reference

        with tempfile.TemporaryDirectory() as directory:
            return saelens_reference.train_sae(world, SAELENS[method], Path(directory), **settings)
    return ms.train(world, method, progress=False, **settings)


def measure_run(directory, source, planting, method, seed, lr):
    if planting:
        world = ms.plant(open_background(source, directory), planting, seed)
    else:
        world = ms.load_world(source, seed)
    start = get_cpu_seconds()
    sae = build_sae(world, method, seed, lr)
    trained = get_cpu_seconds()
    result = ms.evaluate(sae, world, geometry=False)
    scores = {name: result.standard[name] for name in ("fvu", "l0", "feature_f1")}
    scores |= {name: result.summary[name] for name in SUMMARY_SCORES}
    seconds = {"training_seconds": trained - start, "scoring_seconds": get_cpu_seconds() - trained}
    return round_scores(scores | seconds)


class Runs:
    """Measures runs on demand, or reads them from `store`."""

    def __init__(self, store, backgrounds):
        self.store, self.directory = store, backgrounds

    def get_scores(self, source, planting, method, seed=SEEDS[0], lr=None):
        run = self._describe_run(source, planting, method, seed, lr)
        return self.store.get_scores(run, partial(measure_run, self.directory, **run))

    def is_available(self, source, planting, method, seed=SEEDS[0], lr=None):
        return self.store.can_get_scores(self._describe_run(source, planting, method, seed, lr))

    def format_headline(self, source, planting, method, seeds=SEEDS[:1]):
        """Format the label-free isolation over those `seeds` that are available."""
        runs = [(source, planting, method, seed) for seed in seeds]
        values = [self.get_scores(*run)[HEADLINE] for run in runs if self.is_available(*run)]
        if not values:
            return "not measured"
        suffix = "" if len(values) == len(seeds) else f" ({len(values)} of {len(seeds)} seeds)"
        return format_mean(values, digits=2) + suffix

    def format_isolations(self, planting, method, lr=None):
        """Format the first seed's three isolations on distilgpt2, if they are available."""
        if not self.is_available("distilgpt2", planting, method, lr=lr):
            return "not measured"
        scores = self.get_scores("distilgpt2", planting, method, lr=lr)
        return " / ".join(f"{scores[name]:.2f}" for name in SUMMARY_SCORES[:3])

    def _describe_run(self, source, planting, method, seed, lr):
        if lr is None and method in SAELENS:
            lr = self.select_learning_rate("SAELens BatchTopK")
        elif lr is None and method not in (ORACLE, FROZEN):
            lr = TrainSpec().lr
        return {"source": source, "planting": planting, "method": method, "seed": seed, "lr": lr}

    def get_tuning_score(self, method, lr):
        return self.get_scores("distilgpt2", "strong", method, TUNING_SEED, lr)[HEADLINE]

    def select_learning_rate(self, method):
        return max(LEARNING_RATES[method], key=partial(self.get_tuning_score, method))

    def get_mean_headline(self, method):
        """Return the first seed's mean over the ranked plantings of distilgpt2."""
        return fmean(self.get_scores("distilgpt2", p, method)[HEADLINE] for p in RANKED_PLANTINGS)

    def select_leaders(self):
        """Return the best methods on the first seed."""
        return sorted(METHODS, key=self.get_mean_headline, reverse=True)[:LEADER_COUNT]


def format_method(method):
    return method if method in (*SAELENS, *CONTROLS) else f"`{method}`"


def tabulate_tuning(**options):
    """Label-free isolation of each trainer's BatchTopK on `strong`, on the tuning seed."""
    runs = Runs(**options)
    yield "method", "learning rate", "isolation"
    for method, rates in LEARNING_RATES.items():
        for lr in rates:
            yield format_method(method), f"{lr:g}", runs.get_tuning_score(method, lr)


def tabulate_architectures(**options):
    """Isolation on distilgpt2, first seed: own groups / discovered groups / best grouping."""
    runs = Runs(**options)
    strong = {m: runs.get_scores("distilgpt2", "strong", m) for m in (*METHODS, *CONTROLS)}
    ranked = sorted(METHODS, key=lambda method: -strong[method][HEADLINE])
    yield "method", *(f"`{name}`" for name in PLANTINGS), "recovery", "`feature_f1`", "FVU"
    for method in (ORACLE, *ranked, FROZEN, UNPLANTED):
        cells = (runs.format_isolations(planting, method) for planting in PLANTINGS)
        scores = (strong[method][name] for name in ("recovery_label_free", "feature_f1"))
        yield format_method(method), *cells, *scores, f"{strong[method]['fvu']:.3f}"


def tabulate_learning_rates(**options):
    """The same on `strong`, at the default rate and at the best one for BatchTopK."""
    runs = Runs(**options)
    rates = TrainSpec().lr, runs.select_learning_rate("batchtopk")
    yield "method", *(f"lr {lr:g}" for lr in rates)
    for method in ("batchtopk", "matryoshka", "grouped", "adaptive"):
        yield format_method(method), *(runs.format_isolations("strong", method, lr) for lr in rates)


def tabulate_quick(**options):
    """Isolation on the synthetic world `quick`, over three seeds."""
    runs = Runs(**options)
    yield "method", "own groups", "discovered groups"
    for method in ("adaptive", "batchtopk"):
        rows = [runs.get_scores("quick", None, method, seed) for seed in SEEDS]
        yield format_method(method), *format_means(rows, SUMMARY_SCORES[:2])


def tabulate_leaders(**options):
    """Label-free isolation on distilgpt2 over the seeds, and on `strong` in other models."""
    runs, others = Runs(**options), {"smollm2": "SmolLM2", "minilm": "MiniLM"}
    yield "method", *(f"`{name}`" for name in PLANTINGS), *others.values()
    for method in (ORACLE, *runs.select_leaders()):
        cells = [runs.format_headline("distilgpt2", name, method, SEEDS) for name in PLANTINGS]
        cells += [runs.format_headline(source, "strong", method) for source in others]
        yield format_method(method), *cells


def tabulate_synthetic(**options):
    """Label-free isolation on synthetic worlds, and its rank correlation with distilgpt2's."""
    runs = Runs(**options)
    sources = {name: ("distilgpt2", name) for name in RANKED_PLANTINGS}
    sources |= {name: (name, None) for name in SYNTHETIC_WORLDS}
    columns = {
        name: {m: runs.get_scores(*source, m)[HEADLINE] for m in ARCHITECTURES}
        for name, source in sources.items()
    }
    yield "method", *(f"`{name}`" for name in columns)
    for method in sorted(ARCHITECTURES, key=columns["strong"].get, reverse=True):
        yield format_method(method), *(column[method] for column in columns.values())
    for name in RANKED_PLANTINGS:
        tests = (spearmanr([*columns[name].values()], [*c.values()]) for c in columns.values())
        yield f"Spearman with `{name}`", *(float(test.statistic) for test in tests)


def time_stream(source, key):
    start = get_cpu_seconds()
    for _ in source.stream(key, 2 * SAMPLES):
        pass
    return get_cpu_seconds() - start


def measure_read_overhead(directory, source, in_memory):
    rows = open_background(source, directory)
    rows = open_activations(rows.rows(0, 0, len(rows))) if in_memory else rows
    time_stream(ms.plant(rows.rows(0, 0, 1000)), 0)  # loads the kernels
    pairs = [(time_stream(rows, key), time_stream(ms.plant(rows), key)) for key in range(3)]
    plain, planted = map(median, zip(*pairs, strict=True))
    return {"plain": plain, "planted": planted}


def read_planted_epoch(path):
    world = ms.plant(path)
    for _ in world.stream(0, world.distinct(10**9)):
        pass


def measure_peak_memory(row_count):
    with tempfile.TemporaryDirectory() as directory:
        path, generator = Path(directory, "x.npy"), np.random.default_rng(0)
        rows = np.lib.format.open_memmap(path, "w+", np.float16, (row_count, 128))
        for block in np.array_split(rows, row_count // 100_000):
            block[:] = generator.standard_normal(block.shape, np.float32)
        return {"gigabytes": run_in_subprocess(read_planted_epoch, path)[1]}


def tabulate_cost(store, backgrounds):
    """CPU time to read 2M rows, and peak memory to plant in 128 dimensions and read one epoch."""
    yield "rows", "plain", "planted", "overhead"
    for source, in_memory in (("distilgpt2", False), ("distilgpt2", True)):
        times = store.get_timing(
            measure_read_overhead, backgrounds, source=source, in_memory=in_memory
        )
        label = f"{source}, {'a float32 tensor' if in_memory else 'shards'}"
        cells = (f"{times[name]:.2f} s" for name in ("plain", "planted"))
        yield label, *cells, f"{times['planted'] / times['plain'] - 1:.0%}"
    for row_count in (1_200_000, 12_000_000):
        memory = store.get_timing(measure_peak_memory, row_count=row_count)["gigabytes"]
        yield f"{row_count:,} in a file", "", f"{memory:.2f} GB", ""


def run_benchmark(parser, arguments):
    parser.add_argument("--backgrounds", type=Path, default=DEFAULT_DIRECTORY, metavar="DIR")
    tables = (tabulate_tuning, tabulate_architectures, tabulate_learning_rates, tabulate_quick)
    print_tables(
        (*tables, tabulate_leaders, tabulate_synthetic, tabulate_cost), parser, arguments, "planted"
    )
