"""Whether one group of an SAE holds a concept of GPT-2's layer 7; see docs/adaptive.md.

python -m benchmarks concept_groups [--backgrounds DIR]
"""

from functools import partial
from pathlib import Path

import numpy as np
import torch

import manifold_sae as ms
from benchmarks.background import DEFAULT_DIRECTORY
from benchmarks.planted import open_background
from benchmarks.store import round_scores
from benchmarks.tables import print_tables
from manifold_sae.language.concepts import CONCEPTS
from manifold_sae.language.groups import EncodedMentions
from manifold_sae.language.model import LanguageModel
from manifold_sae.language.splicing import compute_spliced_loss

SEED, SETTINGS = 100, {"width": 2048, "l0": 32, "samples": 1_000_000}
MIN_MENTIONS, SPLICED_TOKENS = 5, 4096
STEERED_CONCEPTS = ("weekdays", "months")
WORDS = {
    # These four were seen during development.
    "weekdays": " ".join(CONCEPTS["weekdays"].words),
    "months": " ".join(CONCEPTS["months"].words),
    "numbers": "two three four five six seven eight nine ten",
    "directions": "north south east west",
    # These eight were chosen before any run was scored on them.
    "seasons": "spring summer autumn winter",
    "ordinals": "first second third fourth fifth",
    "modal verbs": "can could may might must should will would",
    "relatives": "father mother son daughter brother wife",
    "currencies": "dollar yen mark sterling franc",
    "crops": "wheat corn rice barley maize cotton sugar",
    "metals": "gold silver copper steel iron zinc",
    "countries": "Japan China France Britain Canada Brazil India",
}


def measure_run(store, directory, arch, seed):
    rows = open_background("gpt2-600k", directory)
    out = store.work_directory / f"{arch}-{seed}"
    sae = ms.train(rows, arch, seed=seed, out=out, progress=False, **SETTINGS)
    discovery, texts = ms.discover(sae, rows), np.array(rows.read_texts("text"))
    own = [(sae.groups == label).cpu().numpy() for label in sae.groups.unique()]
    discovered = own + [group.latents for group in discovery.ranked]
    groups_by_kind = {"own": own, "discovered": discovered, "all": [np.arange(sae.width)]}
    model = LanguageModel(layer=7)
    scores = compute_spliced_loss(sae, rows, SPLICED_TOKENS, model=model)
    scores["fvu"] = sae.metadata["validation_fvu"]
    for name, words in WORDS.items():
        mentions = [np.flatnonzero(texts == f" {word}") for word in words.split()]
        mentions = [torch.from_numpy(each) for each in mentions if len(each) >= MIN_MENTIONS]
        labels = torch.repeat_interleave(torch.tensor([len(each) for each in mentions]))
        encoded = EncodedMentions(sae, rows.take(torch.cat(mentions)).numpy(), labels.numpy())
        for kind, groups in groups_by_kind.items():
            scores[f"{name} {kind}"] = max(map(encoded.compute_explained_variance, groups))
    for name in STEERED_CONCEPTS if arch == "adaptive" else ():
        methods = ms.steer(sae, name, model, progress=False)["methods"]
        scores[f"{name} steered"] = methods["group"]["success"]
    return round_scores(scores)


def tabulate_concepts(store, backgrounds):
    """Variance between a concept's words in the best own / discovered group / in all latents."""
    runs = [{"arch": arch, "seed": SEED} for arch in ("adaptive", "batchtopk")]
    scores = [store.get_scores(r, partial(measure_run, store, backgrounds, **r)) for r in runs]
    yield "", *(f"`{run['arch']}`" for run in runs)
    for name in WORDS:
        keys = [f"{name} {kind}" for kind in ("own", "discovered", "all")]
        yield name, *(" / ".join(f"{each[key]:.2f}" for key in keys) for each in scores)
    for name in STEERED_CONCEPTS:
        yield f"steering {name} with own groups", f"{scores[0][f'{name} steered']:.2f}", ""
    yield "FVU", *(f"{s['fvu']:.3f}" for s in scores)
    yield "loss added", *(f"{s['loss_added']:.3f} ± {s['loss_added_error']:.3f}" for s in scores)


def run_benchmark(parser, arguments):
    parser.add_argument("--backgrounds", type=Path, default=DEFAULT_DIRECTORY, metavar="DIR")
    print_tables((tabulate_concepts,), parser, arguments, "concept_groups")
