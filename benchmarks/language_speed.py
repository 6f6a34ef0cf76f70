"""The speed of `collect` against SAELens's activation caching, and its memory.

    python -m benchmarks language_speed corpus/natural.jsonl speed memory

Both tools take GPT-2's layer 7 from raw text to disk, in windows of 128 tokens. Loading the model
is not timed. SAELens's count includes the first token of each window, which `collect` drops.
"""

import time
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import manifold_sae as ms
from benchmarks.tables import print_tables
from benchmarks.timing import run_in_subprocess
from manifold_sae.language.model import DEFAULT_MODEL, LanguageModel
from manifold_sae.language.texts import DocumentReader

TOKEN_COUNT, REPEAT_COUNT = 8192, 3


def create_saelens_collector(
    text_path: Path, autocast: bool, model=DEFAULT_MODEL, layer=7, tokens=TOKEN_COUNT
):
    from datasets import Dataset
    from sae_lens import CacheActivationsRunner, CacheActivationsRunnerConfig

    config = CacheActivationsRunnerConfig(
        dataset_path=text_path.name,
        model_name=model,
        model_batch_size=8,
        autocast_lm=autocast,
        hook_name=f"blocks.{layer}.hook_resid_pre",
        d_in=768,
        training_tokens=tokens,
        context_size=128,
        buffer_size_gb=tokens * 768 * 4 / 1e9 * 1.001,
        shuffle=False,
        device="cpu",
    )
    documents = Dataset.from_dict({"text": list(islice(DocumentReader(text_path), 2000))})
    runner = CacheActivationsRunner(config, override_dataset=documents)

    def collect_tokens(output_directory: str) -> int:
        config.new_cached_activations_path = output_directory
        return len(runner.run()) * config.context_size

    return collect_tokens


def create_our_collector(
    text_path: Path, precision: str, tokens: int = TOKEN_COUNT, layer: int = 7
):
    collect = partial(ms.collect, text_path, LanguageModel(DEFAULT_MODEL, layer, precision, "cpu"))
    return lambda directory: len(collect(out=directory, tokens=tokens, progress=False))


def measure_throughput(collector) -> float:
    with TemporaryDirectory() as directory:
        start = time.perf_counter()
        return collector(directory) / (time.perf_counter() - start)


def tabulate_speed(text_path: Path):
    """Report tokens per second, over interleaved repeats."""
    collectors = {
        "SAELens, float32": create_saelens_collector(text_path, autocast=False),
        "`collect`, float32": create_our_collector(text_path, "float32"),
        "SAELens, bfloat16 autocast": create_saelens_collector(text_path, autocast=True),
        "`collect`, bfloat16": create_our_collector(text_path, "bfloat16"),
    }
    rates = zip(
        *(
            [measure_throughput(collector) for collector in collectors.values()]
            for _ in range(REPEAT_COUNT)
        ),
        strict=True,
    )
    yield "Tool", "Median", "Range"
    for name, tool_rates in zip(collectors, rates, strict=True):
        yield (
            name,
            f"{median(tool_rates):,.0f}",
            f"{min(tool_rates):,.0f} to {max(tool_rates):,.0f}",
        )


def collect_first_layer(text_path: Path, tokens: int) -> None:
    measure_throughput(create_our_collector(text_path, "bfloat16", tokens, layer=0))


def tabulate_memory(text_path: Path):
    """Report the peak memory of a new process at layer 0, which is fast and writes as much."""
    yield "Tokens", "Peak GB"
    for tokens in (100_000, 1_000_000):
        yield f"{tokens:,}", f"{run_in_subprocess(collect_first_layer, text_path, tokens)[1]:.2f}"


def run_benchmark(parser, arguments):
    parser.add_argument("text_path", type=Path)
    print_tables((tabulate_speed, tabulate_memory), parser, arguments)
