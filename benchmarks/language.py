"""Discovery, steering, reconstruction and transfer for GPT-2's calendar concepts.

    python -m benchmarks language corpus calendar steering fidelity transfer

`corpus` is the output directory of `language_corpus`.
"""

from functools import cache
from pathlib import Path

import torch

import manifold_sae as ms
from benchmarks.tables import format_mean, print_tables
from manifold_sae.language.concepts import CONCEPTS
from manifold_sae.language.model import LanguageModel
from manifold_sae.language.splicing import compute_spliced_loss
from manifold_sae.report.table import format_value
from manifold_sae.training import Trainer, TrainSpec
from manifold_sae.training.run import build_sae_spec

TOKEN_COUNTS = {"natural": 1_200_000, "dated": None, "held-out": 60_000}
TRAINING_SETTINGS = {
    "natural": {"width": 4096, "l0": 32, "samples": 2_400_000},
    "dated": {"width": 2048, "l0": 32, "samples": 1_200_000},
    "calendar": {},
}
FIDELITY_SETTINGS = {"width": 2048, "l0": 32, "samples": 1_200_000}
TRANSFER_SETTINGS = {"width": 512, "l0": 16, "samples": 400_000}
PRETRAINING_SAMPLES = 2_000_000  # after 400,000 the SAE recovers no calendar feature
RUNS = [("natural", "batchtopk"), ("dated", "batchtopk")]
CYCLIC_CONCEPTS = ("weekdays", "months")
CPU = torch.device("cpu")


@cache
def load_model():
    return LanguageModel(layer=7, precision="bfloat16")


@cache
def load_source(store, corpus, name):
    if name == "calendar":
        return ms.load_world(name)
    settings = {"tokens": TOKEN_COUNTS[name], "out": store.work_directory / name, "progress": False}
    return ms.collect(corpus / f"{name}.jsonl", load_model(), **settings)


@cache
def train_sae(store, corpus, text, arch):
    return ms.train(
        load_source(store, corpus, text),
        arch,
        out=store.work_directory / f"{text}-{arch}",
        progress=False,
        **TRAINING_SETTINGS[text],
    )


@cache
def discover_groups(store, corpus, text, arch):
    return ms.discover(train_sae(store, corpus, text, arch), load_source(store, corpus, text))


def probe_concepts(sae, data, discovery):
    results = {name: ms.probe(sae, data, name, discovery) for name in CONCEPTS}
    return {name: r["group"] and r["group"] | {"picture": None} for name, r in results.items()}


def measure_probes(store, corpus, text, arch):
    sae, data = train_sae(store, corpus, text, arch), load_source(store, corpus, text)
    return probe_concepts(sae, data, discover_groups(store, corpus, text, arch)) | {
        "lobes": ms.lobes(sae, data)
    }


def measure_steering(store, corpus, text, arch, concept):
    settings = {
        "groups": discover_groups(store, corpus, text, arch),
        "baseline": train_sae(store, corpus, text, "batchtopk"),
    }
    result = ms.steer(
        train_sae(store, corpus, text, arch), concept, load_model(), progress=False, **settings
    )
    return {key: result[key] for key in ("pairs", "group", "methods", "ranks", "prompts")}


def measure_fidelity(store, corpus, arch):
    sae = ms.train(load_source(store, corpus, "natural"), arch, progress=False, **FIDELITY_SETTINGS)
    scores = ms.evaluate(sae, load_source(store, corpus, "held-out"), 30_000, tokens=0).standard
    losses = compute_spliced_loss(
        sae, load_source(store, corpus, "held-out"), 4096, model=load_model()
    )
    return {key: scores[key] for key in ("fvu", "l0", "dead_fraction")} | losses


def run_trainer(data, arch, seed, samples, pretrained_trainer=None):
    """Train from the weights of `pretrained_trainer`, whose normalized units suit any source."""
    spec = build_sae_spec(data, arch, TRANSFER_SETTINGS["width"], TRANSFER_SETTINGS["l0"], {})
    trainer = Trainer(spec, TrainSpec(samples=samples, seed=seed), data, CPU)
    if pretrained_trainer:
        weights = {
            name: t
            for name, t in pretrained_trainer.sae.state_dict().items()
            if name != "next_survey"
        }
        trainer.sae.load_state_dict(weights, strict=False)
    while not trainer.is_done:
        trainer.advance()
    return trainer


def measure_transfer(store, corpus, arch, pretrained, seed):
    world = ms.load_world({"extends": "calendar", "d": 768}, seed)
    pretrained_trainer = run_trainer(world, arch, seed, PRETRAINING_SAMPLES) if pretrained else None
    training, test = load_source(store, corpus, "dated").split(16_000)
    sae = run_trainer(
        training, arch, seed, TRANSFER_SETTINGS["samples"], pretrained_trainer
    ).export()
    scores = ms.evaluate(sae, test, tokens=0).standard
    result = {key: scores[key] for key in ("fvu", "l0")}
    if pretrained_trainer:
        before = ms.evaluate(
            pretrained_trainer.export(), world, 20_000, geometry=False, discover=False
        )
        result["recovery_before"] = before.summary["recovery"]
    return result | probe_concepts(sae, training, ms.discover(sae, training))


def get_scores(store, corpus, job, **run):
    jobs = {
        "probed": measure_probes,
        "steered": measure_steering,
        "scored": measure_fidelity,
        "transferred": measure_transfer,
    }
    return store.get_scores({"job": job} | run, lambda: jobs[job](store, corpus, **run))


def tabulate_calendar(store, corpus):
    """Describe the group that represents each concept."""
    keys = ("recall", "precision", "share", "neighbours", "agreement")
    keys += ("circularity", "separability", "mixture_index")
    yield "Source", "SAE", "Concept", "Latents", "Dimension", "Axes", "p", *keys
    lobes = []
    for text, arch in [*RUNS, ("calendar", "batchtopk")]:
        result = get_scores(store, corpus, job="probed", text=text, arch=arch)
        lobes += [(text, arch, kind, test) for kind, test in result["lobes"].items()]
        for name in CONCEPTS:
            if not (group := result[name]):
                yield text, arch, name, "not found"
                continue
            axes = ", ".join(str(axis + 1) for axis in group["axes"])
            cells = (group["latents"], group["dimension"], axes, format_value(group["p"], 4))
            yield text, arch, name, *cells, *(format_value(group[key], 2) for key in keys)
    for text, arch, kind, test in lobes:
        yield text, arch, f"lobes in {kind}", *(f"{k} {value:.3f}" for k, value in test.items())


def tabulate_steering(store, corpus):
    """Steer on the built-in prompts, none of which was used in tuning."""
    rates = ("success", "outright", "amplified", "left_out", "midpoints")
    yield "Text", "SAE", "Concept", "Pairs", "Moving", *rates
    for text, arch in RUNS:
        for concept in CYCLIC_CONCEPTS:
            result = get_scores(store, corpus, job="steered", text=text, arch=arch, concept=concept)
            run = (text, arch, concept, result["pairs"])
            for name, method_rates in result["methods"].items():
                yield *run, name, *(format_value(method_rates[rate], 2) for rate in rates)
            yield *run, "by rank", *(f"{r}: {rate:.2f}" for r, rate in result["ranks"].items())


def tabulate_fidelity(store, corpus):
    """Report reconstruction error and spliced loss on held-out text."""
    keys = ("l0", "fvu", "clean_loss", "spliced_loss", "loss_added_error", "zero_loss", "kl")
    yield "SAE", *keys
    for arch in ("batchtopk", "adaptive"):
        result = get_scores(store, corpus, job="scored", arch=arch)
        yield arch, *(format_value(result[key], 3) for key in keys)


def tabulate_transfer(store, corpus):
    """Compare pretraining over three seeds. A concept that is not found has `share` 0."""
    yield (
        "SAE",
        "FVU",
        "L0",
        *(f"{name}: {column}" for name in CYCLIC_CONCEPTS for column in ("share", "in order")),
    )
    for arch, pretrained in (("adaptive", True), ("adaptive", False), ("batchtopk", False)):
        runs = [
            get_scores(store, corpus, job="transferred", arch=arch, pretrained=pretrained, seed=s)
            for s in (1, 2, 3)
        ]
        cells = [format_mean([run[key] for run in runs]) for key in ("fvu", "l0")]
        for name in CYCLIC_CONCEPTS:
            groups = [run[name] or {"share": 0, "neighbours": 0} for run in runs]
            exact = sum(group["neighbours"] == 1 for group in groups)
            cells += [format_mean([group["share"] for group in groups]), f"{exact} of {len(runs)}"]
        yield arch + ", pretrained" * pretrained, *cells


def run_benchmark(parser, arguments):
    parser.add_argument("corpus", type=Path)
    tables = (tabulate_calendar, tabulate_steering, tabulate_fidelity, tabulate_transfer)
    print_tables(tables, parser, arguments, "language")
