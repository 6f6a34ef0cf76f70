"""Training speed on one device, beside SAELens, sparsify and the bare encoder product.

    python -m benchmarks device --device cuda [--out FILE] [kernels] [steps] [end_to_end]

`kernels` runs the tests that compare each kernel with its reference. The other parts print tables,
and append their times to FILE as JSON lines. Each ratio is from one run. Use an idle machine.
"""

import gc
import subprocess
import sys
from contextlib import contextmanager
from functools import cache, partial
from itertools import product
from pathlib import Path

import torch

import manifold_sae as ms
from benchmarks import REPOSITORY_ROOT
from benchmarks import peer_timings as peers
from benchmarks.store import append_record, get_commit
from benchmarks.tables import print_table
from benchmarks.timing import time_async_call, time_call
from benchmarks.worlds import BATCH_SIZE, build_unorthogonalized_world
from manifold_sae.ops import matmul_no_grad
from manifold_sae.saes import SAESpec
from manifold_sae.sources import ArraySource
from manifold_sae.training import Trainer, TrainSpec

SIZES = ((768, 4096, 25, 1024), (768, 16_384, 32, 4096), (2304, 65_536, 64, 4096))
"""d, width, L0 and batch size."""
RUN_STEPS = 2000


@contextmanager
def allow_tf32():
    """Enable TF32, as sparsify's trainer does. It can only speed up SAELens."""
    torch.set_float32_matmul_precision("high")
    yield
    torch.set_float32_matmul_precision("highest")


def time_on_device(job, device):
    gc.collect()
    return time_async_call(job, torch.get_device_module(device).synchronize)


@cache
def sample_rows(d, device):
    return ArraySource.from_data(
        build_unorthogonalized_world(d=d).to(device).sample(131_072).x.cpu()
    )


def time_our_step(arch, size, device):
    """Return the mean over whole review periods, with reading, logging and reviews included."""
    d, width, l0, batch_size = size
    training = TrainSpec(samples=RUN_STEPS * batch_size, batch_size=batch_size)
    spec = SAESpec(arch=arch, d_in=d, width=width, l0=l0)
    trainer = Trainer(spec, training, sample_rows(d, device), device)
    period = trainer._review_interval

    def run_periods(count):
        for _ in range(count * period):
            trainer.advance()
        torch.get_device_module(device).synchronize()

    run_periods(1)
    return time_call(partial(run_periods, 2)) / (2 * period), trainer


@allow_tf32()
def time_peer_steps(arch, batches, width, l0):
    """Return the time of each peer's step at each of its settings."""
    device, times = batches[0].device, {}
    variants = {"": {}, ", compiled": {"compiled": True}}
    if arch == "topk":
        variants[", sparse"] = {"use_sparse_activations": True}
    for (label, settings), autocast in product(variants.items(), (True, False)):
        if autocast or not settings:
            torch.compiler.reset()
            step = peers.create_saelens_step(arch, batches, width, l0, autocast, **settings)
            times[f"SAELens{', bfloat16' * autocast}{label}"] = time_on_device(step, device)
    if arch == "topk":
        times["sparsify"] = time_on_device(
            peers.create_sparsify_step(batches, width, l0, True), device
        )
    return times


def measure_steps(options):
    for index, arch in product(options.sizes, options.archs):
        _, width, l0, _ = size = SIZES[index]
        ours, trainer = time_our_step(arch, size, options.device)
        batches = [trainer.loader.get_batch(step).clone() for step in range(4)]
        operands = (batches[0].bfloat16(), trainer.sae.W_dec.detach().bfloat16())
        limit = time_on_device(partial(matmul_no_grad, *operands, "bfloat16"), options.device)
        del trainer, operands
        times = time_peer_steps(arch, batches, width, l0)
        yield {"job": arch, "size": size, "ours": ours, "product": limit, "peers": times}


def measure_end_to_end(options):
    """Time a whole call of `train`, after a short one that loads the kernels."""
    world, device = build_unorthogonalized_world(), options.device
    train = partial(ms.train, world, "batchtopk", device=device, progress=False)
    train(samples=100 * BATCH_SIZE)
    ours = time_call(partial(train, samples=options.samples)) * BATCH_SIZE / options.samples
    model, times = peers.build_synthetic_model(device=str(device)), {}
    with torch.no_grad():
        batches = [model.sample(BATCH_SIZE)]
    for model.use_sparse_tensors, compiled in product((False, True), repeat=2):
        step = peers.create_saelens_step("batchtopk", batches, 4096, 25, True, compiled)

        def sample_and_step(step=step):
            with torch.no_grad(), peers.enable_autocast(True, device):
                batches[0] = model.sample(BATCH_SIZE).float()
            step()

        label = f"SAELens, bfloat16{', sparse' * model.use_sparse_tensors}{', compiled' * compiled}"
        with allow_tf32():
            times[label] = time_on_device(sample_and_step, device)
    yield {
        "job": f"{world.name}, {options.samples:,} samples",
        "size": SIZES[0],
        "ours": ours,
        "peers": times,
    }


def format_row(result):
    cells = [result["job"], ", ".join(map(str, result["size"])), f"{1000 * result['ours']:.2f}"]
    fastest = min(result["peers"].values())
    for peer in ("SAELens", "sparsify"):
        times = [time for label, time in result["peers"].items() if label.startswith(peer)]
        cells.append(f"{1000 * min(times):.2f}" if times else "")
    cells.append(f"{fastest / result['ours']:.1f}×")
    cells.append(f"{1000 * result['product']:.2f}" if "product" in result else "")
    return cells


def run_benchmark(parser, arguments):
    measurements = {"steps": measure_steps, "end_to_end": measure_end_to_end}
    parser.add_argument("parts", nargs="*", help="default: all")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--sizes", nargs="+", type=int, default=range(len(SIZES)), help="indices")
    parser.add_argument("--archs", nargs="+", default=["topk", "batchtopk"])
    parser.add_argument("--samples", type=int, default=20_000_000, help="of end_to_end")
    parser.add_argument("--out", type=Path)
    options = parser.parse_args(arguments)
    if unknown_parts := set(options.parts) - {"kernels", *measurements}:
        parser.error(f"unknown parts={sorted(unknown_parts)}")
    options.device = device = torch.empty(0, device=options.device).device
    parts = options.parts or ["kernels", *measurements]
    if "kernels" in parts:
        tests = REPOSITORY_ROOT / "tests" / ("ops" if device.type == "cpu" else "cuda")
        subprocess.run([sys.executable, "-m", "pytest", "-q", tests], check=True)
    is_cpu = device.type == "cpu"
    name = (
        torch.cpu.get_capabilities()["cpu_name"] if is_cpu else torch.cuda.get_device_name(device)
    )
    context = {"commit": get_commit(), "device": name, "torch": torch.__version__}
    print(f"{name}, torch {torch.__version__}; milliseconds for a batch\n")

    def generate_rows():
        yield (
            "job",
            "d, width, L0, batch",
            "ours",
            "SAELens",
            "sparsify",
            "ratio",
            "encoder product",
        )
        for part in filter(measurements.get, parts):
            for result in measurements[part](options):
                if options.out:
                    append_record(options.out, context | result)
                yield format_row(result)

    print_table(generate_rows())
