"""Write the missing example files of the current format version.

They represent users' files, so an existing one is never overwritten.
"""

import contextlib
import signal
from pathlib import Path

import numpy as np

import manifold_sae as ms
from manifold_sae.core.files import FORMAT_VERSION
from manifold_sae.core.tensors import write_tensors
from manifold_sae.pipelines.difficulty import study_difficulty
from manifold_sae.pipelines.exploration import save_discovery
from manifold_sae.pipelines.scorecard import Scoring, save_evaluation
from manifold_sae.worlds import open_source

SPEC = {
    "name": "example",
    "d": 8,
    "scalars": {"count": 3, "rates": {"max": 0.5, "min": 0.2}},
    "trees": {"roots": 1, "branching": 2, "depth": 1},
    "correlation": {"rank": 1, "scale": 0.1},
    "manifolds": [{"shape": {"kind": "circle", "offset": 0.5}, "points": 7, "rate": 0.3}],
}
SWEEP = """\
archs = ["topk", "grouped"]
seeds = [0]
settings = { width = 12, l0 = 3, samples = 1024, batch_size = 256 }
scoring = { samples = 500 }

[worlds.example]
name = "example"
d = 8
scalars = { count = 3, rates = { max = 0.5, min = 0.2 } }
manifolds = [{ shape = { kind = "circle" }, rate = 0.3 }]
"""
TEXT = "Monday, naïvely.\nThen Tuesday.\n"
TABLE = 'id,text,score\n007,The cat sat.,0.5\n008,,0.1\n009,"Bonjour, 東京.",\n010,A dog ran.,1\n'
BASELINE_ARCHS = "relu gated jumprelu topk batchtopk matryoshka parametric hierarchical"


def write_outputs(name, sae):
    x = ms.load_world("world").sample(16).x
    write_tensors(Path(name), {"x": x, "codes": sae.encode(x).to_dense(), "decoded": sae(x)})


def write_world(out):
    ms.load_world(SPEC).save(out)


def write_sae(out):
    trained = ms.train("world", "grouped", 8, 3, sizes=(1, 3), samples=20_000, batch_size=256)
    trained.save(out)
    write_outputs("sae_outputs.safetensors", trained)


def write_architectures(out):
    for arch, samples in {
        "adaptive": 200_000,
        **dict.fromkeys(BASELINE_ARCHS.split(), 10_000),
    }.items():
        trained = ms.train("world", arch, 16, 3, samples=samples, batch_size=256)
        trained.save(out / arch)
        write_outputs(out / f"{arch}_outputs.safetensors", trained)


def write_interrupted_run(out, arch, width, l0, source="world"):
    def raise_sigint(trainer, _):
        if trainer.step == 3:
            signal.raise_signal(signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        ms.train(source, arch, width, l0, samples=6 * 1024, out=out, observer=raise_sigint)


def write_run(out):
    write_interrupted_run(out, "topk", 8, 2)


def write_adaptive_run(out):
    write_interrupted_run(out, "adaptive", 16, 3)


def write_activations(out):
    Path("text.txt").write_text(TEXT, encoding="utf-8")
    ms.collect(TEXT.splitlines(), "openai-community/gpt2", 7, out=out)


def write_embeddings(out):
    Path("table.csv").write_text(TABLE, encoding="utf-8")
    ms.embed("table.csv", out=out)


def write_bench(out):
    ms.bench("world", ["topk"], out=out, width=8, l0=3, samples=4096, test_samples=500)


def write_evaluation(out):
    save_evaluation(out, ms.load_sae("sae"), ms.load_world("world"), Scoring(samples=300))


def write_discovery(out):
    save_discovery(out, ms.load_sae("sae"), ms.load_world("world"), 4000, 0, progress=False)


def write_decomposition(out):
    x = ms.load_world("world").sample(12).x
    ms.decompose("sae", x, [f"Sentence {row}." for row in range(len(x))], out=out)


def write_study(out):
    Path("sweep.toml").write_text(SWEEP, encoding="utf-8")
    ms.study("sweep.toml", out=out, workers=1)


def write_stored(out):
    """Write the results of each command on stored rows."""
    out.mkdir()
    rows, world = out / "rows.npy", ms.load_world("world")
    np.save(rows, world.sample(400).x.numpy())
    settings = {"l0": 3, "samples": 4096}
    write_interrupted_run(out / "run", "batchtopk", 8, 3, rows)
    ms.train(rows, "batchtopk", 8, 3, samples=6 * 1024, out=out / "finished_run")
    ms.bench(rows, ["topk"], out=out / "bench", width=8, test_samples=500, **settings)
    save_evaluation(out / "evaluation", ms.load_sae("sae"), open_source(rows), Scoring(samples=300))
    sentences = ["word " * (1 + row % 7) for row in range(120)]
    held_out = world.sample(120, seed=1).x
    np.save(out / "held_out.npy", held_out.numpy())
    study_difficulty(
        rows, held_out, sentences, out=out / "difficulty", widths=[8], seeds=[0], **settings
    )
    sweep = SWEEP.partition("[worlds")[0].replace(', "grouped"', "") + 'worlds = ["rows.npy"]\n'
    (out / "sweep.toml").write_text(sweep, encoding="utf-8")
    ms.study(out / "sweep.toml", out=out / "study", workers=1)


if __name__ == "__main__":
    directory = Path(__file__).resolve().parent / f"version-{FORMAT_VERSION}"
    directory.mkdir(exist_ok=True)
    writers = [
        write_world,
        write_sae,
        write_architectures,
        write_run,
        write_adaptive_run,
        write_activations,
        write_embeddings,
        write_bench,
        write_evaluation,
        write_discovery,
        write_decomposition,
        write_study,
        write_stored,
    ]
    with contextlib.chdir(directory):
        for write_example in writers:
            if not (path := Path(write_example.__name__.removeprefix("write_"))).exists():
                write_example(path)
    for lock in (*directory.rglob(".lock"), *directory.rglob(".trial")):
        lock.unlink()
