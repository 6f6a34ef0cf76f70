"""CPU speed against SAELens and sparsify: the timing tables of docs/speed.md.

Both sides of a ratio are timed in turn, three times. Use an idle machine.
"""

import tempfile
from functools import cache, wraps
from pathlib import Path
from statistics import fmean

import numpy as np
import torch

import manifold_sae as ms
from benchmarks.speed_jobs import ARCHS_WITH_PEERS
from benchmarks.tables import print_tables
from benchmarks.timing import (
    format_comparison,
    format_duration,
    run_in_subprocess,
    time_call,
    time_median_call,
)
from benchmarks.worlds import (
    BATCH_SIZE,
    PUBLISHED_WORLD,
    SEED,
    build_unorthogonalized_world,
    load_cached_world,
)
from manifold_sae.saes import SAESpec
from manifold_sae.sources import ArraySource
from manifold_sae.training import TrainSpec
from manifold_sae.training.trainer import _MAX_REVIEW_PROGRESS, Trainer
from manifold_sae.worlds import get_preset

CPU = torch.device("cpu")
TRAINING_ROWS, TEST_ROWS = 500 * BATCH_SIZE, 50_000


@cache
def import_peers():
    """Import the peers lazily, so that they do not count toward our peak memory."""
    from benchmarks import peer_timings

    return peer_timings


def take_medians(measure):
    """Make `measure`, which times ours and then the peers, return each time's median of three."""

    @wraps(measure)
    def measure_repeatedly(**parameters):
        runs = [measure(**parameters) for _ in range(3)]
        return {key: np.median([run[key] for run in runs], 0).tolist() for key in runs[0]}

    return measure_repeatedly


def time_sampling(world):
    return time_median_call(lambda: world.rows(0, 0, world.block), 1.5) * BATCH_SIZE / world.block


def train_batchtopk(source, rows, **settings):
    return ms.train(source, "batchtopk", samples=rows, progress=False, **settings)


def time_training(source, rows, **settings):
    return time_call(lambda: train_batchtopk(source, rows, **settings))


def time_building():
    return {
        "ours": time_call(lambda: ms.load_world(PUBLISHED_WORLD, SEED)),
        "saelens": import_peers().time_building(
            get_preset(PUBLISHED_WORLD).orthogonalisation.steps
        ),
    }


@take_medians
def time_pipeline():
    world = load_cached_world()
    warm_up = train_batchtopk(world, BATCH_SIZE, width=256)  # loads the kernels
    ms.evaluate(warm_up, world, BATCH_SIZE)
    x, trained = world.sample(4 * BATCH_SIZE).x, []
    model, their_sampling = import_peers().find_fastest_sampler()
    their_step = import_peers().time_steps("batchtopk", x.split(BATCH_SIZE), 4096, 25)["saelens"]
    training = time_call(lambda: trained.append(train_batchtopk(world, TRAINING_ROWS)))
    with tempfile.TemporaryDirectory() as directory:
        exported = ms.export_sae(trained[0], Path(directory) / "sae")
        their_evaluation = import_peers().time_evaluation(model, exported, TEST_ROWS)
    steps = TRAINING_ROWS / BATCH_SIZE
    return {
        "sampling": [time_sampling(world), their_sampling],
        "training": [training / steps, their_sampling + their_step],
        "evaluation": [
            time_call(lambda: ms.evaluate(trained[0], world, TEST_ROWS)),
            their_evaluation,
        ],
    }


@cache
def sample_stored_rows(d):
    return ArraySource.from_data(build_unorthogonalized_world(d=d).sample(32_768).x)


@take_medians
def time_step(arch, d, width, l0, batch):
    """Time one step. Only ours includes loading, shuffling and the amortized `revise` call."""
    steps = max(32, min(256, 2**27 // (d * width)))
    spec = SAESpec(arch=arch, d_in=d, width=width, l0=l0)
    trainer = Trainer(
        spec, TrainSpec(samples=2000 * batch, batch_size=batch), sample_stored_rows(d), CPU
    )
    period, trainer._review_interval = trainer._review_interval, 10**9
    times = [time_call(trainer.advance) for _ in range(steps)]
    trainer._review_interval = period
    ours = (
        fmean(times[steps // 2 :])
        + _MAX_REVIEW_PROGRESS * time_call(trainer._review_dictionary) / period
    )
    batches = [trainer.loader.get_batch(step) for step in range(4)]
    del trainer
    return {"ours": ours} | import_peers().time_steps(arch, batches, width, l0)


def time_sources():
    """Time training from memory and from a file in the page cache, and time sampling."""
    world, settings = build_unorthogonalized_world(), {"width": 4096, "l0": 25}
    x = world.sample(200 * BATCH_SIZE).x
    with tempfile.TemporaryDirectory() as directory:
        np.save(path := Path(directory) / "x.npy", x.numpy())
        time_training(x, BATCH_SIZE, **settings)
        memory, file, file_again, memory_again = (
            time_training(s, len(x), **settings) for s in (x, path, path, x)
        )
    return {
        "memory": (memory + memory_again) / 2,
        "file": (file + file_again) / 2,
        "scalars": time_sampling(world),
        "manifolds": time_sampling(build_unorthogonalized_world("manifold-16k")),
    }


def time_sampling_by_features(count):
    world = build_unorthogonalized_world(
        scalars=get_preset(PUBLISHED_WORLD).scalars.replace(count=count)
    )
    return time_sampling(world)


def time_training_by_width(width):
    world = load_cached_world()
    time_training(world, BATCH_SIZE, width=64)
    return time_training(world, 100 * BATCH_SIZE, width=width)


def time_training_by_rows(rows):
    world = load_cached_world()
    time_training(world, BATCH_SIZE, width=64)
    return time_training(world, rows)


def time_evaluation_by_rows(rows):
    world = load_cached_world()
    sae = train_batchtopk(world, 100 * BATCH_SIZE)
    return time_call(lambda: ms.evaluate(sae, world, rows))


GROWTH_JOBS = {
    "sample_features": time_sampling_by_features,
    "train_width": time_training_by_width,
    "train_rows": time_training_by_rows,
    "evaluate_rows": time_evaluation_by_rows,
}


def time_growth(job, size):
    return [run_in_subprocess(GROWTH_JOBS[job], size * factor) for factor in (1, 10)]


def measure_memory():
    return {
        "ours": run_in_subprocess(time_training_by_rows, 200 * BATCH_SIZE)[1],
        "saelens": run_in_subprocess(import_peers().run_three_steps)[1],
    }


def tabulate_pipeline(store):
    """Time each stage on `synthsaebench-16k`: BatchTopK, width 4096, L0 25, batch 1024."""
    yield "job", "ours", "SAELens", "ratio"
    times, building = store.get_timing(time_pipeline), store.get_timing(time_building)
    jobs = {
        "sampling, a batch": times["sampling"],
        "training end to end, a batch": times["training"],
        f"evaluation, {TEST_ROWS:,} rows": times["evaluation"],
        "building the world": [building["ours"], building["saelens"]],
    }
    for job, (ours, theirs) in jobs.items():
        yield job, format_duration(ours), *format_comparison(ours, theirs)
    peaks = store.get_timing(measure_memory)
    yield "peak memory in training", *(f"{peak:.2f} GB" for peak in peaks.values()), ""


def generate_step_rows(store, sizes, archs=ARCHS_WITH_PEERS):
    """Yield our time and the peer's over ours, with a column for each (d, width, L0, batch)."""
    yield "architecture", "peer", *(", ".join(map(str, size)) for size in sizes)
    settings = [dict(zip(("d", "width", "l0", "batch"), size, strict=True)) for size in sizes]
    for arch in archs:
        times = [store.get_timing(time_step, arch=arch, **each) for each in settings]
        for key, peer in {"saelens": "SAELens", "sparsify": "sparsify"}.items():
            if key in times[0]:
                yield arch, peer, *(format_step(each["ours"], each[key]) for each in times)


def format_step(ours, theirs):
    return f"{format_duration(ours)}, {format_comparison(ours, theirs)[1]}"


def tabulate_step(store):
    """Time one step on stored activations, at the published size and at two small ones."""
    sizes = [(768, 4096, 25, 1024), (64, 512, 8, 1024), (128, 1024, 16, 333)]
    yield from generate_step_rows(store, sizes)


def tabulate_large(store):
    """Time one step at a large size."""
    yield from generate_step_rows(store, [(2304, 16_384, 64, 1000)])


def tabulate_largest(store):
    """Time one step at the largest size, which needs about 12 GB for SAELens."""
    yield from generate_step_rows(store, [(2304, 65_536, 128, 1024)], ("batchtopk",))


def tabulate_sources(store):
    """Report the overhead of sampling manifolds and of reading a file."""
    yield "job", "time", "compared with", "its time", "relative speed"
    times = store.get_timing(time_sources)
    for job, ours, base, theirs in (
        ("sampling `manifold-16k`", times["manifolds"], f"`{PUBLISHED_WORLD}`", times["scalars"]),
        ("200 steps from a `.npy` file", times["file"], "a tensor", times["memory"]),
    ):
        yield job, format_duration(ours), base, format_duration(theirs), f"{theirs / ours:.0%}"


def tabulate_growth(store):
    """Report time and memory at two sizes that differ tenfold, each in a new process."""
    yield "job", "sizes", "time", "ratio", "peak memory"
    for label, job, size in (
        ("sampling a batch, by features", "sample_features", 16_384),
        ("training 100 steps, by width", "train_width", 4096),
        ("training, by rows", "train_rows", 100 * BATCH_SIZE),
        ("evaluation, by rows", "evaluate_rows", 50_000),
    ):
        (before, low), (after, high) = store.get_timing(time_growth, job=job, size=size)
        times, ratio = (
            f"{format_duration(before)} → {format_duration(after)}",
            f"{after / before:.1f}×",
        )
        yield label, f"{size:,} → {10 * size:,}", times, ratio, f"{low:.2f} → {high:.2f} GB"


def run_benchmark(parser, arguments):
    tables = (
        tabulate_pipeline,
        tabulate_step,
        tabulate_large,
        tabulate_largest,
        tabulate_sources,
        tabulate_growth,
    )
    print_tables(tables, parser, arguments, "speed")
