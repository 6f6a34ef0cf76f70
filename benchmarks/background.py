"""Build the standard backgrounds of the planted benchmark, or reuse them.

    python -m benchmarks background [distilgpt2] [smollm2] [minilm] [gpt2] [--out DIR]

Each is written to DIR/NAME. The text is NLTK's Reuters, ABC, Brown, RTE and IEER corpora, which
`nltk.download` fetches unless they are in a directory that NLTK searches, such as $NLTK_DATA.
"""

import re
import shutil
from functools import cache
from pathlib import Path

import manifold_sae as ms
from benchmarks import REPOSITORY_ROOT
from benchmarks.language_corpus import load_shuffled_documents

DEFAULT_DIRECTORY = REPOSITORY_ROOT / "runs" / "backgrounds"
LANGUAGE_MODELS = {
    "distilgpt2": ("distilbert/distilgpt2", 3, 300_000),
    "smollm2": ("HuggingFaceTB/SmolLM2-135M-Instruct", 14, 150_000),
    "gpt2": ("openai-community/gpt2", 7, 200_000),
    "gpt2-600k": ("openai-community/gpt2", 7, 600_000),
}
"""The model, the layer and the number of rows."""
SENTENCE_MODEL, SENTENCE_COUNT = "sentence-transformers/all-MiniLM-L6-v2", 60_000
SENTENCE_WORDS = range(5, 26)
CORPORA = ("reuters", "abc", "brown", "rte", "ieer")
NAMES = (*LANGUAGE_MODELS, "minilm")


@cache
def load_documents():
    import nltk

    candidates = (Path(path, "corpora") for path in nltk.data.path)
    root = next((p for p in candidates if all((p / name).is_dir() for name in CORPORA)), None)
    if root is None:
        root = REPOSITORY_ROOT / "runs" / "nltk_data" / "corpora"
        for name in (name for name in CORPORA if not (root / name).is_dir()):
            nltk.download(name, root.parent, raise_on_error=True)
            shutil.unpack_archive(root / f"{name}.zip", root)
    return load_shuffled_documents(root)


def build_background(name, directory=DEFAULT_DIRECTORY):
    """Return the rows of the background `name`. An existing one is reused or resumed."""
    if name in LANGUAGE_MODELS:
        model, layer, row_count = LANGUAGE_MODELS[name]
        return ms.collect(load_documents(), model, layer, out=directory / name, tokens=row_count)
    pieces = (re.split(r"(?<=[a-z0-9]{2}[.?!]) (?=[A-Z])", text) for text in load_documents())
    sentences = dict.fromkeys(
        s for piece in pieces for s in piece if len(s.split()) in SENTENCE_WORDS
    )
    # They stay in order, so that a split into contiguous blocks keeps a document on one side.
    return ms.embed(list(sentences)[:SENTENCE_COUNT], SENTENCE_MODEL, out=directory / name)


def run_benchmark(parser, arguments):
    parser.add_argument("names", nargs="*", metavar="NAME", help="default: distilgpt2")
    parser.add_argument("--out", type=Path, default=DEFAULT_DIRECTORY, metavar="DIR")
    options = parser.parse_args(arguments)
    if unknown_names := set(options.names) - set(NAMES):
        parser.error(f"unknown names={sorted(unknown_names)}; choose from {NAMES}")
    for name in options.names or ["distilgpt2"]:
        rows = build_background(name, options.out)
        print(f"{options.out / name}: {len(rows):,} rows of {rows.d} dimensions")
