"""The jobs of `speed_table`: each has a command line and an equivalent Python call.

A job runs in the input directory of one size, and `n` is its size parameter. Large libraries are
imported lazily, because process startup is part of the measurement.
"""

import json
import re
from collections.abc import Callable
from itertools import cycle, islice
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import manifold_sae as ms

SIZES = ("small", "large")
MODEL, LAYER = "distilbert/distilgpt2", 2
D, WIDTH, L0, BATCH_SIZE = 97, 452, 7, 1000
SHAPES = {"small": (D, WIDTH, L0), "large": (301, 1452, 19)}
"""d, width and L0 of the architectures' jobs. The large one has ten times the weights."""
STEP_COUNT = 300
FEATURE_COUNT, FEATURES_PER_TREE = 1201, 130
ARCHS_WITH_PEERS = ("topk", "batchtopk", "matryoshka", "grouped", "relu", "gated", "jumprelu")
ARCHS = (*ARCHS_WITH_PEERS, "parametric", "hierarchical", "adaptive")


class Job(NamedTuple):
    unit: str
    sizes: tuple
    command_line: str
    """The command without `--out`. `{n}` is the size, and `@name` is another job's output."""
    function: Callable
    """A function of the size and the output path."""

    def list_dependencies(self):
        return re.findall(r"@([\w-]+)", self.command_line)


def sample_world(n, out):
    import numpy as np

    np.save(out, ms.load_world("../small/world").sample(n).x.numpy())


def discover_features(n, out):
    discovery = ms.discover(ms.load_sae("../small/batchtopk"), "../small/manifolds.toml", n)
    discovery.describe()
    discovery.save(out)


def create_training_job(arch):
    def train_sae(n, out):
        settings = {"samples": STEP_COUNT * BATCH_SIZE, "batch_size": BATCH_SIZE}
        ms.train("x.npy", arch, *n[1:], out=out, **settings)

    command_line = f"train x.npy --arch {arch} --width {{n[1]}} --l0 {{n[2]}}"
    command_line += f" --samples {STEP_COUNT * BATCH_SIZE} --batch-size {BATCH_SIZE}"
    return Job("d, width, L0", tuple(SHAPES.values()), command_line, train_sae)


COMMANDS = {
    "world": Job(
        "features",
        (FEATURE_COUNT, 10 * FEATURE_COUNT),
        "world scalars.toml",
        lambda n, out: ms.load_world("scalars.toml").save(out),
    ),
    "sample": Job("rows", (47_000, 470_000), "sample ../small/@world -n {n}", sample_world),
    "train": Job(
        "rows",
        (110_000, 1_100_000),
        "train ../small/@world --arch batchtopk --samples {n}",
        lambda n, out: ms.train("../small/world", "batchtopk", samples=n, out=out),
    ),
    "eval-plain": Job(
        "rows",
        (37_000, 370_000),
        "eval ../small/@train ../small/@world --samples {n} --no-geometry",
        lambda n, out: ms.evaluate(
            ms.load_sae("../small/train"), "../small/world", n, geometry=False
        ),
    ),
    "eval": Job(
        "rows",
        (17_000, 170_000),
        "eval ../small/@adaptive ../small/manifolds.toml --samples {n} --no-discover",
        lambda n, out: ms.evaluate(
            ms.load_sae("../small/adaptive"), "../small/manifolds.toml", n, discover=False
        ),
    ),
    "discover": Job(
        "rows",
        (27_000, 270_000),
        "discover ../small/@batchtopk ../small/manifolds.toml --samples {n}",
        discover_features,
    ),
    "export": Job(
        "weights",
        tuple(d * width for d, width, _ in SHAPES.values()),
        "export @batchtopk",
        lambda n, out: ms.export_sae(ms.load_sae("batchtopk"), out),
    ),
    "bench": Job(
        "training rows",
        (70_000, 700_000),
        "bench ../small/manifolds.toml --arch grouped --samples {n} --test-samples 17000",
        lambda n, out: ms.bench(
            "../small/manifolds.toml", "grouped", out=out, samples=n, test_samples=17_000
        ),
    ),
    "study": Job(
        "runs",
        (2, 20),
        "study sweep.toml --workers 1",
        lambda n, out: ms.study("sweep.toml", out=out, workers=1),
    ),
    "report": Job(
        "rows decomposed",
        (2_900, 29_000),
        "report @decompose",
        lambda n, out: ms.write_report("decompose", out),
    ),
    "decompose": Job(
        "sentences",
        (2_900, 29_000),
        "decompose ../small/@topk embeddings.npy --table table.txt",
        lambda n, out: ms.decompose("../small/topk", "embeddings.npy", "table.txt", out=out),
    ),
    "difficulty": Job(
        "sentences",
        (2_900, 29_000),
        "difficulty ../small/x.npy embeddings.npy --table table.txt"
        " --width 150 --width 300 --seed 0 --samples 50000",
        lambda n, out: ms.study_difficulty(
            *("../small/x.npy", "embeddings.npy", "table.txt"),
            out=out,
            widths=(150, 300),
            seeds=(0,),
            samples=50_000,
        ),
    ),
    "embed": Job(
        "sentences",
        (70, 700),
        "embed sentences.txt",
        lambda n, out: ms.embed("sentences.txt", out=out),
    ),
    "collect": Job(
        "tokens",
        (1_280, 12_800),
        f"collect text.jsonl --model {MODEL} --layer {LAYER} --tokens {{n}}",
        lambda n, out: ms.collect("text.jsonl", MODEL, LAYER, out=out, tokens=n),
    ),
    "explore": Job(
        "tokens",
        (1_280, 12_800),
        f"explore text.jsonl --model {MODEL} --layer {LAYER} --tokens {{n}}"
        " --width 500 --l0 9 --samples 50000",
        lambda n, out: ms.explore(
            "text.jsonl", MODEL, LAYER, out=out, tokens=n, width=500, l0=9, samples=50_000
        ),
    ),
    "steer": Job(
        "concept",
        ("weekdays", "months"),
        "steer ../large/@explore/sae --concept {n}",
        lambda n, out: ms.steer("../large/explore/sae", n, out=out),
    ),
}
JOBS = COMMANDS | {arch: create_training_job(arch) for arch in ARCHS}


def write_inputs(directory: Path, size: str) -> None:
    import numpy as np

    n = {name: job.sizes[SIZES.index(size)] for name, job in JOBS.items()}
    d, width, l0 = SHAPES[size]
    sentences = re.findall(r"[A-Z][a-z ,]{30,200}\.", " ".join(" ".join(topics.values()).split()))
    documents = (" ".join(sentences[i : i + 12]) for i in range(0, len(sentences), 12))
    files = {
        "scalars.toml": f"""extends = "synthsaebench-16k"
            d = {D}
            scalars.count = {n["world"]}
            trees.roots = {n["world"] // FEATURES_PER_TREE}
            defaults = {{ width = {WIDTH}, l0 = {L0} }}""",
        "manifolds.toml": f"""extends = "quick"
            d = {d}
            scalars.count = {2 * width // 3}
            defaults = {{ width = {width}, l0 = {l0} }}""",
        "sweep.toml": f"""worlds = ["../small/manifolds.toml"]
            archs = ["batchtopk"]
            seeds = {list(range(n["study"]))}
            settings.samples = 20_000
            scoring.samples = 3_000""",
        "sentences.txt": "\n".join(sentences[: n["embed"]]),
        "table.txt": "\n".join(islice(cycle(sentences), n["decompose"])),
        "text.jsonl": "\n".join(json.dumps({"text": text}) for text in documents),
    }
    for name, text in files.items():
        (directory / name).write_text(text)
    small = ms.load_world(directory.parent / "small" / "manifolds.toml")
    np.save(directory / "embeddings.npy", small.sample(n["decompose"], seed=1).x.numpy())
    np.save(
        directory / "x.npy", ms.load_world(directory / "manifolds.toml").sample(100_000).x.numpy()
    )
