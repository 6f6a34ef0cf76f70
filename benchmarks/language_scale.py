"""The weight memory of `collect`, and streamed training against stored training.

    python -m benchmarks language_scale weights streaming memory

The text is that of `python -m benchmarks background`.
"""

import gc
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import torch

import manifold_sae as ms
from benchmarks.background import load_documents
from benchmarks.tables import print_tables
from benchmarks.timing import get_peak_memory, run_in_subprocess
from manifold_sae.language.model import LanguageModel

WEIGHTS_MODEL, WEIGHTS_LAYER = "HuggingFaceTB/SmolLM2-135M-Instruct", 15
MODEL, LAYER = "distilbert/distilgpt2", 3
SAMPLE_COUNT, BUFFER_SIZE, TEST_COUNT = 40_960, 10_240, 4096
TRAINING = {"arch": "batchtopk", "width": 1024, "l0": 32, "batch_size": 256, "device": "cpu"}
SEEDS = (100, 101, 102)


def measure_weight_memory():
    """Return the parameters' bytes and the growth of peak memory, once the model is loaded."""
    import transformers

    # The baseline includes the libraries' code, and the tokenizer's memory, which is reused.
    transformers.AutoTokenizer.from_pretrained(WEIGHTS_MODEL)
    collect, _ = ms.collect, transformers.LlamaForCausalLM
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    baseline, sizes = psutil.Process().memory_info().rss, []

    def iterate_texts():
        weights = [x for x in gc.get_objects() if type(x) is torch.nn.Parameter and not x.is_meta]
        sizes.extend([sum(x.nbytes for x in weights), get_peak_memory() * 1e9 - baseline])
        yield "It rained all day."

    with TemporaryDirectory() as directory:
        options = {"precision": "bfloat16", "device": "cpu", "progress": False}
        collect(iterate_texts(), WEIGHTS_MODEL, WEIGHTS_LAYER, out=directory, **options)
    return sizes


def tabulate_weights():
    """Report the memory of SmolLM2's layer 15 of 30 in bfloat16, in a new process."""
    yield "Parameters, MB", "Peak growth while loading, MB"
    yield [f"{size / 1e6:.0f}" for size in run_in_subprocess(measure_weight_memory)[0]]


def measure_cpu_seconds(function, *arguments, **keywords):
    start = time.process_time()
    return function(*arguments, **keywords, progress=False), time.process_time() - start


def describe_sae(sae, seed, x):
    """Return the table cells of the SAE's name and seed, and of its FVU and L0 on `x`."""
    fvu = float((sae(x) - x).square().sum() / (x - x.mean(0)).square().sum())
    l0 = float(sae.encode(x).count_firings().sum()) / len(x)
    return f"`{sae.arch}`, {sae.width:,}", seed, f"{fvu:.4f}", l0


def tabulate_streaming():
    """Train on one pass over DistilGPT-2's layer 3, and score on documents that neither run reads.

    A rate counts the rows that the model computes, validation rows included, per second of CPU
    time. Loading the model is not timed. The last SAE has the default settings.
    """
    documents, settings = load_documents(), TRAINING | {"samples": SAMPLE_COUNT}
    model = LanguageModel(MODEL, LAYER, device="cpu", truncate=True)
    stream = ms.stream_activations(documents, model, buffer_size=BUFFER_SIZE)
    with TemporaryDirectory() as name:
        directory = Path(name)
        # These two calls also load the kernels of the model and of the trainer.
        test_rows = ms.collect(documents[::-1], model, out=directory / "test", tokens=TEST_COUNT)
        ms.train(test_rows, **TRAINING, samples=1024, progress=False)
        x = test_rows.take(torch.arange(TEST_COUNT))
        sae, seconds = measure_cpu_seconds(
            ms.train, stream, **settings, seed=SEEDS[0], out=directory / "run"
        )
        row_count = sae.metadata["training_rows"] + sae.metadata["validation_rows"]
        rows, collect_seconds = measure_cpu_seconds(
            ms.collect, documents, model, out=directory / "rows", tokens=row_count
        )
        yield (
            "Rows",
            "SAE",
            "Seed",
            "Test FVU",
            "Test L0",
            "Rate of `collect`",
            "Rate with training",
        )
        yield "streamed", *describe_sae(sae, SEEDS[0], x), "", f"{row_count / seconds:.0f}"
        variants = [settings | {"seed": seed} for seed in SEEDS]
        for variant in [*variants, {"samples": SAMPLE_COUNT, "seed": SEEDS[0], "device": "cpu"}]:
            sae, seconds = measure_cpu_seconds(ms.train, rows, **variant)
            rates = (f"{row_count / (collect_seconds + extra):.0f}" for extra in (0, seconds))
            yield "stored", *describe_sae(sae, variant["seed"], x), *rates


def measure_stream_memory():
    """Return the peak memory in GB at each quarter of one run."""
    peaks = {}

    def record_peak(_, record):
        if record["samples"] % 2**17 == 0:
            peaks[record["samples"]] = get_peak_memory()

    stream = ms.stream_activations(load_documents(), layer=0, buffer_size=2**15, device="cpu")
    options = {"device": "cpu", "observer": record_peak, "progress": False}
    ms.train(stream, "topk", 64, 4, samples=2**19, **options)
    return peaks


def tabulate_memory():
    """Report the peak memory during a run on GPT-2's layer 0, with a buffer of 32,768 rows."""
    yield "Samples", "Rows read, GB", "Peak GB"
    for sample_count, peak in run_in_subprocess(measure_stream_memory)[0].items():
        yield f"{sample_count:,}", sample_count * 768 * 4 / 1e9, peak


def run_benchmark(parser, arguments):
    print_tables((tabulate_weights, tabulate_streaming, tabulate_memory), parser, arguments)
