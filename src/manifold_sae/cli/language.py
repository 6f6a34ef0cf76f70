"""The commands for language models: `msae collect`, `stream`, `explore` and `steer`."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from manifold_sae.cli import options
from manifold_sae.cli.printing import (
    print_discovery,
    print_json,
    print_rows,
    print_split,
    print_warnings,
)
from manifold_sae.cli.results import Fdr
from manifold_sae.core.errors import UserError

_MODEL = "A Hugging Face causal model, or its directory."
_LAYER = "The input of this block, from 0. The block count means the last block's output."
_DEFAULT_LAYER = f"{_LAYER} By default, three fifths of the depth."
_SITE = "Instead of --layer: a hook such as blocks.3.hook_mlp_out, or a module's path."
_REPEAT = "Repeat it to collect several sites in one pass."

Texts = Annotated[
    list[Path],
    Argument(
        metavar="TEXT...",
        help="Text files (a document a line), JSON lines, directories of them, a .parquet file, "
        "a saved dataset, or hf://datasets/owner/name.",
    ),
]
Model = Annotated[str | None, Option(help=f"{_MODEL} By default, openai-community/gpt2.")]
Layer = Annotated[int | None, Option(help=_DEFAULT_LAYER)]
Site = Annotated[str | None, Option(help=_SITE)]
_SAE_DEFAULTS = "It supplies the default model, site, BOS and context."
Tokens = Annotated[int | None, Option(help="The maximum token count. By default, all the text.")]
Context = Annotated[int | None, Option(help="The context length in tokens. By default, 128.")]
Bos = Annotated[
    bool | None,
    Option(help="Begin each pass with the BOS token. By default, as the SAE or the tokenizer."),
]
Precision = Annotated[
    str | None, Option(help="float32, the default; or bfloat16, which is smaller and often faster.")
]
DeviceMap = Annotated[
    str | None, Option(help="Spread the model over the GPUs, then the CPU: auto or sequential.")
]
Column = Annotated[
    str | None,
    Option(help="The key or column of the documents. By default text, input_ids or messages."),
]
Split = Annotated[str | None, Option(help="The dataset split. By default, train.")]
Subset = Annotated[str | None, Option(help="The subset of a dataset on the Hugging Face Hub.")]


def collect(
    text: Texts,
    model: Model = None,
    layer: Annotated[list[int] | None, Option(help=f"{_DEFAULT_LAYER} {_REPEAT}")] = None,
    site: Annotated[list[str] | None, Option(help=f"{_SITE} {_REPEAT}")] = None,
    sae: Annotated[str | None, Option(help=f"Collect for this SAE. {_SAE_DEFAULTS}")] = None,
    out: options.Out = None,
    tokens: Tokens = None,
    context: Context = None,
    bos: Bos = None,
    precision: Precision = None,
    column: Column = None,
    split: Split = None,
    subset: Subset = None,
    device: options.Device = None,
    device_map: DeviceMap = None,
    modules: options.Modules = None,
) -> None:
    """Write a language model's activations, one row per token. Rerunning resumes."""
    from manifold_sae.language import collection
    from manifold_sae.sources.origin import Origin

    options.import_modules(modules)
    sites: list[int | str] = [*(layer or ()), *(site or ())]
    settings = options.drop_unset(tokens=tokens, context=context, bos=bos, precision=precision)
    settings |= options.drop_unset(model=model, column=column, split=split, subset=subset, sae=sae)
    if len(sites) > 1 and sae is not None:
        raise UserError("--sae has one site; give at most one --layer or --site with it")
    if len(sites) == 1:
        settings["layer" if layer else "site"] = sites[0]
    out = out or options.build_output_path(
        "sites" if len(sites) > 1 else "tokens",
        *map(str, text[:1]),
        more=text[1:] or None,
        **settings,
    )
    runtime: dict[str, Any] = {"out": out, "device": device, "device_map": device_map}
    if len(sites) > 1:
        name = settings.pop("model", None)
        results = collection.collect_sites(text, name, sites, **runtime, **settings)
    else:
        results = {0: collection.collect(text, **runtime, **settings)}
    for shards in results.values():
        origin = Origin.from_record(shards.origin)
        typer.echo(f"{len(shards):,} tokens of {shards.d} dimensions from {origin}")
        typer.echo(f"{collection.describe_exclusions(shards)}\nActivations: {shards.directory}")


def stream(
    text: Texts,
    model: Model = None,
    layer: Layer = None,
    site: Site = None,
    out: options.Out = None,
    buffer_size: Annotated[
        int | None, Option(help="The maximum rows in the shuffle buffer. By default, 262144.")
    ] = None,
    context: Context = None,
    bos: Bos = None,
    precision: Precision = None,
    column: Column = None,
    split: Split = None,
    subset: Subset = None,
    arch: options.Arch = None,
    width: options.Width = None,
    l0: options.L0 = None,
    samples: options.Samples = None,
    seed: options.Seed = None,
    batch_size: options.BatchSize = None,
    lr: options.LearningRate = None,
    assignments: options.Assignments = None,
    log: options.Log = None,
    device: options.Device = None,
    device_map: DeviceMap = None,
    modules: options.Modules = None,
) -> None:
    """Train an SAE straight from a language model, storing no activations. Rerunning resumes."""
    from manifold_sae.language.streaming import stream_activations
    from manifold_sae.pipelines.training_source import validate_training_settings
    from manifold_sae.training.loggers import parse_logger_names
    from manifold_sae.training.run import DEFAULT_ARCH, train

    options.import_modules(modules)
    source = options.drop_unset(model=model, layer=layer, site=site, context=context, bos=bos)
    source |= options.drop_unset(precision=precision, column=column, split=split, subset=subset)
    source |= options.drop_unset(buffer_size=buffer_size)
    settings = options.drop_unset(
        width=width, l0=l0, samples=samples, seed=seed, batch_size=batch_size, lr=lr
    ) | options.parse_settings(assignments)
    parse_logger_names(log)
    arch = validate_training_settings(arch or DEFAULT_ARCH, settings).sae.arch
    out = out or options.build_output_path(
        "stream", *map(str, text[:1]), arch, more=text[1:] or None, source=source, **settings
    )
    activations = stream_activations(text, device=device, device_map=device_map, **source)
    sae = train(activations, arch, device=device, out=out, log=log, **settings)
    typer.echo(f"{sae.arch}, width {sae.width}, after {sae.metadata['samples']:,} samples")
    print_split(sae.metadata)
    typer.echo(f"Run: {out}")


def explore(
    text: Texts,
    model: Model = None,
    layer: Layer = None,
    site: Site = None,
    sae: Annotated[
        str | None, Option(help=f"Explore this SAE instead of training one. {_SAE_DEFAULTS}")
    ] = None,
    out: options.Out = None,
    concepts: options.Concepts = None,
    fdr: Fdr = None,
    replicate: Annotated[
        bool,
        Option("--replicate", help="Also train the next seed, and look for each feature in it."),
    ] = False,
    tokens: Tokens = None,
    context: Context = None,
    bos: Bos = None,
    precision: Precision = None,
    column: Column = None,
    split: Split = None,
    subset: Subset = None,
    arch: Annotated[str | None, Option(help="The SAE architecture. By default, batchtopk.")] = None,
    width: options.Width = None,
    l0: options.L0 = None,
    samples: options.Samples = None,
    seed: options.Seed = None,
    batch_size: options.BatchSize = None,
    lr: options.LearningRate = None,
    assignments: options.Assignments = None,
    log: options.Log = None,
    device: options.Device = None,
    modules: options.Modules = None,
) -> None:
    """Collect activations, train an SAE, run discovery and write a report."""
    from manifold_sae.language.collection import describe_exclusions
    from manifold_sae.pipelines import language
    from manifold_sae.report import write_report
    from manifold_sae.sources import Shards

    options.import_modules(modules)
    settings = options.drop_unset(model=model, layer=layer, tokens=tokens, context=context, bos=bos)
    settings |= options.drop_unset(precision=precision, column=column, split=split, subset=subset)
    settings |= options.drop_unset(site=site, sae=sae, fdr=fdr)
    settings |= options.drop_unset(arch=arch, width=width, l0=l0, samples=samples, seed=seed)
    settings |= options.drop_unset(batch_size=batch_size, lr=lr) | options.parse_settings(
        assignments
    )
    out = out or options.build_output_path(
        "explore", *map(str, text[:1]), more=text[1:] or None, **settings
    )
    summary = language.explore(
        text, out=out, concepts=concepts, replicate=replicate, device=device, log=log, **settings
    )
    typer.echo(describe_exclusions(Shards(out / language.ACTIVATIONS_DIRECTORY)))
    print_discovery(summary)
    print_warnings(summary["warnings"])
    typer.echo(f"Report: {write_report(out / language.DISCOVERY_DIRECTORY)}")


def steer(
    sae: options.SAEName,
    model: Annotated[str | None, Option(help=f"{_MODEL} By default, the SAE's own.")] = None,
    layer: Annotated[int | None, Option(help=f"{_LAYER} By default, the SAE's own.")] = None,
    site: Site = None,
    concept: Annotated[
        str, Option(metavar="NAME", help="weekdays, months, years, or a .toml file of your own.")
    ] = "weekdays",
    out: options.Out = None,
    groups: Annotated[
        Path | None,
        Option(metavar="DIR", help="Also use the groups that `msae discover` saved there."),
    ] = None,
    baseline: Annotated[
        str | None,
        Option(metavar="SAE", help="The SAE of the scalar control. By default, this SAE."),
    ] = None,
    bos: Bos = None,
    precision: Precision = None,
    seed: Annotated[int | None, Option(help="The seed of the random control.")] = None,
    as_json: options.Json = False,
    device: options.Device = None,
    modules: options.Modules = None,
) -> None:
    """Steer a group between a concept's words, and score the answers against controls."""
    from manifold_sae.pipelines import language
    from manifold_sae.report import write_report
    from manifold_sae.report.language import build_steering_tables

    options.import_modules(modules)
    settings = options.drop_unset(model=model, layer=layer, groups=groups, baseline=baseline)
    settings |= options.drop_unset(site=site, bos=bos, precision=precision, seed=seed)
    out = out or options.build_output_path("steer", concept, sae, place=sae, **settings)
    result = language.steer(sae, concept, out=out, device=device, **settings)
    if as_json:
        print_json(result)
    else:
        group = result["group"]
        typer.echo(
            f"{result['concept']}: {group['name'] or 'no group'}, "
            f"{len(group['latents'])} latents, {result['pairs']} pairs\n"
        )
        for rows in build_steering_tables(result).values():
            print_rows(rows)
    print_warnings(result["warnings"])
    typer.echo(f"Report: {write_report(out)}", err=as_json)
