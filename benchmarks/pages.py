"""The time and memory of latent pages, as in docs/latents.md.

The rows are synthetic shards with GPT-2's dimension and tokens: each row is its token's input
embedding plus its position's, which is layer 0, and the tokens follow Zipf's law. The SAE has
random weights. Pages read GPT-2's real unembedding. Every figure is CPU time, in a new process.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
import torch

import manifold_sae as ms
from benchmarks.timing import get_child_usage, run_in_subprocess
from manifold_sae.language.checkpoints import fingerprint_weights, load_network, load_tokenizer
from manifold_sae.saes import SAESpec
from manifold_sae.sources import open_activations, write_shards

MODEL, CONTEXT, L0 = "openai-community/gpt2", 128, 32
GROUP_SIZE, WINDOWS_PER_BATCH, COMMAND_REPEATS = 8, 128, 3


def write_inputs(directory, row_count, width):
    """Write the shards, and an SAE whose first `GROUP_SIZE` latents are group 0."""
    network, tokenizer = load_network(MODEL), load_tokenizer(MODEL)
    embedding, positional = network.transformer.wte.weight, network.transformer.wpe.weight
    texts = np.array(tokenizer.batch_decode([[i] for i in range(len(embedding))]), object)
    frequencies = 1 / torch.arange(1.0, len(embedding) + 1)
    provenance = {"kind": "tokens", "model": MODEL, "layer": 0, "context": CONTEXT}
    provenance["weights"] = fingerprint_weights(network)
    generator = torch.Generator().manual_seed(100)
    with write_shards(directory / "rows", provenance) as writer:
        while count := min(WINDOWS_PER_BATCH * (CONTEXT - 1), row_count - writer.rows):
            tokens = torch.multinomial(frequencies, count, True, generator=generator)
            positions = torch.arange(count) % (CONTEXT - 1) + 1
            x = embedding[tokens] + positional[positions]
            columns = {"text": texts[tokens.numpy()].tolist(), "opening": [""] * count}
            writer.add(x.bfloat16(), {}, token=tokens, position=positions, **columns)
        writer.finish()
    sae = SAESpec(arch="topk", d_in=x.shape[1], width=width, l0=L0).build().requires_grad_(False)
    sae.initialise(x - x.mean(0), generator)
    sae.b_dec[:], sae.groups[:GROUP_SIZE] = x.mean(0), 0
    sae.save(directory / "sae")


def open_index(directory):
    return ms.index_latents(
        directory / "sae", directory / "rows", cache_directory=directory / "cache", progress=False
    )


def measure_indexing(directory):
    start = time.process_time()
    open_index(directory)
    return time.process_time() - start


def measure_pages(directory):
    """Return the CPU seconds of each step in this process, and the highest firing rate."""
    seconds, _ = {}, ms.index_latents  # its lazy import is not timed

    def measure(label, function):
        start, result = time.process_time(), function()
        seconds[label] = time.process_time() - start
        return result

    index = measure("opening the index", lambda: open_index(directory))
    path = directory / "page.html"
    measure("first page", lambda: index.build_page(100).save(path))
    measure("another page", lambda: index.build_page(101).save(path))
    measure("page of a group", lambda: index.build_page(group=0).save(path))
    x = open_activations(directory / "rows").rows(0, 0, 2048)
    latent = int(ms.load_sae(directory / "sae").encode(x).count_firings().argmax())
    measure("page of the most frequent latent", lambda: index.build_page(latent).save(path))
    return seconds, index.build_page(latent).rate


def time_command(*arguments):
    """Return the median CPU seconds of a Python process with these `arguments`."""
    durations = []
    for _ in range(COMMAND_REPEATS):
        start = get_child_usage()[0]
        subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)
        durations.append(get_child_usage()[0] - start)
    return median(durations)


def measure_all(directory, row_count, width):
    if not (directory / "sae").exists():
        run_in_subprocess(write_inputs, directory, row_count, width)
    if not (directory / "cache").exists():
        seconds, peak_memory = run_in_subprocess(measure_indexing, directory)
        size = sum(path.stat().st_size for path in (directory / "cache").rglob("*")) / 1e6
        print(f"indexing: {seconds:.0f} s, peak {peak_memory:.2f} GB, {size:.0f} MB on disk")
        (steps, _), _ = run_in_subprocess(measure_pages, directory)
        print(f"first page of a model, which stores its unembedding: {steps['first page']:.1f} s")
    (steps, rate), peak_memory = run_in_subprocess(measure_pages, directory)
    for label, seconds in steps.items():
        print(f"{label}: {seconds:.2f} s")
    print(f"that latent's rate is {rate:.0%}; peak {peak_memory:.2f} GB")
    command = ["-m", "manifold_sae.cli", "page", directory / "sae", directory / "rows"]
    command += ["--cache", directory / "cache", "--out", directory / "pages"]
    for name in ("100", "group-0"):
        print(f"msae page {name}: {time_command(*command, name):.2f} s")
    print(f"import torch: {time_command('-c', 'import os, torch; os._exit(0)'):.2f} s")


def run_benchmark(parser, arguments):
    parser.add_argument("directory", type=Path, nargs="?", help="keep and reuse the files here")
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--width", type=int, default=2048)
    options = parser.parse_args(arguments)
    print(torch.cpu.get_capabilities()["cpu_name"], torch.get_num_threads(), "threads")
    with tempfile.TemporaryDirectory() as temporary_directory:
        measure_all(options.directory or Path(temporary_directory), options.rows, options.width)
