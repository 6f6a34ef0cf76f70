"""The `explore` and `steer` pipelines for language models."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from manifold_sae.core.errors import UserError
from manifold_sae.core.files import PathLike, lock_output_directory, read_document, write_document
from manifold_sae.core.resources import resolve_device
from manifold_sae.core.tensors import hash_tensors
from manifold_sae.discovery import DEFAULT_FDR, Discovery, check_fdr, load_discovery
from manifold_sae.interop import load_sae
from manifold_sae.interop.origin import get_sae_origin
from manifold_sae.language.collection import Collection, collect
from manifold_sae.language.concepts import load_concept
from manifold_sae.language.groups import find_candidate_groups
from manifold_sae.language.matching import check_activations, open_model
from manifold_sae.language.model import LanguageModel, Precision
from manifold_sae.language.steering import run_steering
from manifold_sae.language.texts import Text
from manifold_sae.pipelines.exploration import save_discovery
from manifold_sae.pipelines.run_config import RunConfig
from manifold_sae.pipelines.training_source import validate_training_settings
from manifold_sae.saes import SAE
from manifold_sae.saes.fingerprint import fingerprint_sae
from manifold_sae.training.loggers import LoggerNames, parse_logger_names

STEERING_FILE, OUTCOMES_FILE = "steering.json", "outcomes.json"
ACTIVATIONS_DIRECTORY, RUN_DIRECTORY, DISCOVERY_DIRECTORY = "activations", "sae", "discovery"
REPLICATE_DIRECTORY = "replicate"

_DEFAULT_ARCH = "batchtopk"  # on text: several times faster than `adaptive`, similar findings


def explore(
    text: Text,
    model: str | None = None,
    layer: int | None = None,
    *,
    out: PathLike,
    sae: SAE | PathLike | None = None,
    arch: str | None = None,
    concepts: Iterable[Any] | None = None,
    fdr: float = DEFAULT_FDR,
    replicate: bool = False,
    device: str | torch.device | None = None,
    progress: bool = True,
    log: LoggerNames = None,
    **settings: Any,
) -> dict[str, Any]:
    """Collect activations, train an SAE and run discovery. Repeating the call resumes it.

    Args:
        text: The text to read, as for `collect`.
        model: A Hugging Face causal model, or its directory.
        layer: The index of the block whose input is collected.
        out: The output directory, which gets a subdirectory for each step.
        sae: An SAE to explore instead of training one. It supplies the default model, site, BOS and
            context length.
        arch: The architecture to train. Defaults to "batchtopk".
        concepts: The concepts to probe for. Defaults to weekdays, months and years.
        fdr: The false discovery rate of the ranked features.
        replicate: Whether to train a second SAE with the next seed, into `out/replicate`, and look
            for each feature in it. It can be added to a finished exploration.
        device: The device. Defaults to a CUDA GPU if there is one.
        progress: Whether to show progress bars.
        log: The loggers of the training run, as for `train`.
        **settings: Settings of `collect` and of `train`.

    Returns:
        The discovery's summary.
    """
    directory = Path(out).expanduser()
    collection = {key: settings.pop(key) for key in Collection.model_fields if key in settings}
    loaded_concepts = None if concepts is None else [load_concept(concept) for concept in concepts]
    if (log := parse_logger_names(log)) and sae is not None:
        raise UserError("with `sae` nothing is trained; remove: log")
    check_fdr(fdr)
    if not isinstance(replicate, bool):
        raise UserError(f"replicate must be True or False, got {replicate!r:.60}")
    if replicate and sae is not None:
        raise UserError(
            "with `sae` nothing is trained, so `replicate` has no second SAE; compare two SAEs "
            "with `msae discover SAE ACTIVATIONS --replicate OTHER_SAE`"
        )
    if sae is None:
        validate_training_settings(arch or _DEFAULT_ARCH, settings)
    elif unused := sorted(settings.keys() - {"seed"}) + ["arch"] * (arch is not None):
        raise UserError(f"with `sae` nothing is trained; remove: {', '.join(unused)}")
    sae = None if sae is None else load_sae(sae).to(resolve_device(device))
    with lock_output_directory(directory, "exploration", {}):
        runtime: dict[str, Any] = {"device": device, "progress": progress}
        shard_directory = directory / ACTIVATIONS_DIRECTORY
        shards = collect(text, model, layer, out=shard_directory, sae=sae, **runtime, **collection)
        seed, second_sae = settings.get("seed", 0), None
        if sae is None:
            run_config = RunConfig.from_settings(shards, arch or _DEFAULT_ARCH, settings)
            sae = run_config.train(shards, directory / RUN_DIRECTORY, log=log, **runtime)
            seed = run_config.training.seed
            if replicate:
                config = run_config.replace(training=run_config.training.replace(seed=seed + 1))
                second_sae = config.train(
                    shards, directory / REPLICATE_DIRECTORY, log=log, **runtime
                )
        return save_discovery(
            directory / DISCOVERY_DIRECTORY,
            sae,
            shards,
            None,
            seed,
            progress,
            loaded_concepts,
            fdr=fdr,
            replicate=second_sae,
        )


def steer(
    sae: SAE | PathLike,
    concept: Any = "weekdays",
    model: str | LanguageModel | None = None,
    layer: int | None = None,
    *,
    site: str | None = None,
    groups: Discovery | PathLike | None = None,
    baseline: SAE | PathLike | None = None,
    out: PathLike | None = None,
    bos: bool | None = None,
    precision: Precision = "float32",
    seed: int = 0,
    device: str | torch.device | None = None,
    progress: bool = True,
) -> dict[str, Any]:
    """Steer the group that represents `concept` between its words, and score the model's answers.

    `model`, `layer` (or `site`) and `bos` default to the SAE's origin, and must match it.

    Args:
        sae: An SAE, or anything that `load_sae` accepts.
        concept: A built-in concept's name, or a .toml file. It must have prompts.
        model: A Hugging Face causal model, or its directory.
        layer: The index of the block whose input is edited.
        site: A hook name or module path, instead of `layer`.
        groups: A discovery in this SAE. Without one, only the SAE's own groups are candidates.
        baseline: The SAE whose best scalar latents are a control. Defaults to `sae`.
        out: The output directory, or None to save nothing.
        bos: Whether each prompt begins with the BOS token.
        precision: The model's floating-point type.
        seed: The seed of the random control.
        device: The device. Defaults to a CUDA GPU if there is one.
        progress: Whether to show progress bars.

    Returns:
        The selected group, the success rates of each method, and any warnings.
    """
    concept = load_concept(concept)
    if not concept.prompts:
        raise UserError(f"concept '{concept.name}' has no prompts; define them in a .toml file")
    steered, baseline_sae = load_sae(sae), None if baseline is None else load_sae(baseline)
    saes = [steered] if baseline_sae is None else [steered, baseline_sae]
    origin = get_sae_origin(steered)
    if groups is not None and not isinstance(groups, Discovery):
        groups = load_discovery(groups, steered)
    if not isinstance(model, LanguageModel) and (layer, site, origin.parsed_site) == (None,) * 3:
        raise UserError("the SAE does not record its layer; pass `layer` or `site`")
    model = open_model(origin, model, layer, site, precision, device)
    use_bos = model.window_tokenizer.resolve_bos(origin.bos if bos is None else bos)
    warnings = []
    for each in saes:
        warnings += check_activations(each, model.origin.replace(bos=use_bos))
        each.check_width(model.d)
    metadata = {"model": model.name, "layer": model.layer, "arch": steered.arch}
    metadata |= {"site": model.origin.site} if model.layer is None else {}

    def compute_result() -> dict[str, Any]:
        result = metadata | run_steering(
            steered, model, concept, groups, baseline_sae, use_bos, seed, progress
        )
        return result | {"warnings": warnings + _list_group_warnings(result, groups)}

    if out is None:
        return compute_result()
    fingerprints = {
        "weights_checksum": model.origin.weights_checksum,
        "sae_fingerprints": [fingerprint_sae(each) for each in saes],
        "groups_fingerprint": groups and _fingerprint_groups(steered, groups),
    }
    identity = metadata | {
        "saes": [hash_tensors(each.state_dict()) for each in saes],
        "groups": groups and [groups.samples, groups.seed, [*groups.features, *groups.families]],
        "concept": concept.to_dict(),
        "settings": [model.weights, model.precision, use_bos, seed],
    }

    def migrate_record(stored: dict[str, Any]) -> dict[str, Any]:
        # In a record without fingerprints, a BOS setting of False meant the tokenizer's default.
        if "sae_fingerprints" not in stored and model.window_tokenizer.adds_bos:
            stored = stored | {"settings": [*stored["settings"][:2], True, *stored["settings"][3:]]}
        return fingerprints | stored

    with lock_output_directory(
        out, "steering", identity | fingerprints, migrate_record=migrate_record
    ) as directory:
        if not (directory / OUTCOMES_FILE).exists():
            write_document(directory / OUTCOMES_FILE, "outcomes", compute_result())
        return read_document(directory / OUTCOMES_FILE, "outcomes")


def _fingerprint_groups(sae: SAE, groups: Discovery) -> str:
    """Hash the fields of a discovery that steering reads."""
    tensors = {
        f"{group.name}/{name}": torch.tensor(np.array(value))
        for group in find_candidate_groups(sae, groups)
        for name, value in group._asdict().items()
        if name != "name" and value is not None
    }
    return hash_tensors(tensors)


def _list_group_warnings(result: dict[str, Any], groups: Discovery | None) -> list[str]:
    if result["group"]["name"] is not None:
        return []
    advice = "" if groups else "; `msae discover` may find one, for --groups"
    return [f"no group holds {result['concept']}, so latents were picked with the words{advice}"]
