"""Compare an SAE's reported FVU with its FVU on ordinary rows, on a model that has attention sinks.

    python -m benchmarks language_outliers /usr/share/common-licenses runs/outliers 14 18

Each file of the directory is cut every 1,000 characters into documents, and is not otherwise
changed. Every fifth document is withheld from `collect`. The ordinary rows are computed with
Transformers alone: all positions of a window but the first, with at most 5 times the median norm.
"""

import json
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import manifold_sae as ms
from manifold_sae.sources.recognition import select_scoring_rows

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DOCUMENT_CHARACTERS, CONTEXT, MAX_NORM_RATIO = 1000, 128, 5


def read_documents(directory):
    paths = sorted({path.resolve() for path in directory.iterdir()})
    texts = [path.read_text(encoding="utf-8") for path in paths]
    size = DOCUMENT_CHARACTERS
    documents = [text[i : i + size] for text in texts for i in range(0, len(text), size)]
    return list(filter(str.strip, documents))


@torch.no_grad()
def compute_ordinary_rows(documents, layer):
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    network = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).model
    network.layers = network.layers[: layer + 1]
    windows = [
        w for ids in tokenizer(documents).input_ids for w in torch.tensor(ids).split(CONTEXT)
    ]
    outputs = (network(window[None], output_hidden_states=True) for window in windows)
    x = torch.cat([output.hidden_states[layer][0, 1:] for output in outputs])
    norms = x.norm(dim=1)
    return x[norms <= MAX_NORM_RATIO * norms.median()]


@torch.no_grad()
def compute_fvu(sae, x):
    return float((sae(x) - x).square().sum() / (x - x.mean(0)).square().sum())


def measure_layer(documents, layer, output_directory, settings):
    collected = [text for index, text in enumerate(documents) if index % 5]
    shards = ms.collect(collected, MODEL, layer, out=output_directory / "rows")
    sae = ms.train(shards, out=output_directory / "sae", **settings).cpu()
    rows = select_scoring_rows(sae.metadata, shards).rows
    indices = shards.read_numbers("document", rows.get_parent_indices(torch.arange(len(rows))))
    # A few rows of other documents join the validation rows as duplicates.
    is_validation = (
        indices.bincount(minlength=len(collected)) > shards.read_numbers("document").bincount() / 2
    )
    validation = [text for text, flag in zip(collected, is_validation, strict=True) if flag]
    return {
        "layer": layer,
        "rows": len(shards),
        "excluded": shards.state["excluded"],
        "reported_fvu": ms.evaluate(sae, shards, tokens=0).standard["fvu"],
        "validation_documents_fvu": compute_fvu(sae, compute_ordinary_rows(validation, layer)),
        "withheld_documents_fvu": compute_fvu(sae, compute_ordinary_rows(documents[::5], layer)),
    } | {key: sae.metadata[key] for key in ("outlier_rows", "training_fvu", "validation_fvu")}


def run_benchmark(parser, arguments):
    parser.add_argument("text_directory", type=Path)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("layers", type=int, nargs="+")
    parser.add_argument("--settings", type=json.loads, default={}, help="of `train`, as JSON")
    options = parser.parse_args(arguments)
    for layer in options.layers:
        directory = options.output_directory / f"layer-{layer}"
        documents = read_documents(options.text_directory)
        print(json.dumps(measure_layer(documents, layer, directory, options.settings)), flush=True)
