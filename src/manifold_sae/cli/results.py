"""The analysis commands: `msae eval`, `msae discover` and `msae report`."""

from pathlib import Path
from typing import Annotated

import typer

from manifold_sae.cli import options
from manifold_sae.cli.printing import print_discovery, print_json, print_scores, print_warnings

Fdr = Annotated[
    float | None,
    typer.Option(metavar="Q", help="The false discovery rate of the features. By default, 0.05."),
]


def evaluate(
    sae: options.SAEName,
    source: options.ScoredSourceName = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Also save the scores and a report here.")
    ] = None,
    samples: Annotated[int | None, typer.Option(help="Rows to score on.")] = None,
    seed: Annotated[int | None, typer.Option(help="The seed that selects the rows.")] = None,
    groups: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Score the groups that `msae discover` saved there."),
    ] = None,
    geometry: options.Geometry = True,
    discover: options.Discover = True,
    tokens: Annotated[
        int | None,
        typer.Option(help="Tokens for the language model's losses. 0 skips them."),
    ] = None,
    as_json: options.Json = False,
    plant: options.TrainedPlant = None,
    world_seed: options.TrainedWorldSeed = None,
    device: options.Device = None,
    modules: options.Modules = None,
) -> None:
    """Score an SAE on a world or on activations."""
    from manifold_sae import report
    from manifold_sae.core.resources import resolve_device
    from manifold_sae.discovery import load_discovery
    from manifold_sae.interop import load_sae
    from manifold_sae.pipelines.evaluate import evaluate as evaluate_sae
    from manifold_sae.pipelines.scorecard import Scoring, save_evaluation
    from manifold_sae.pipelines.training_source import resolve_source

    options.import_modules(modules)
    scoring = Scoring.parse(
        options.drop_unset(
            samples=samples, seed=seed, geometry=geometry, tokens=tokens, discover=discover
        )
    )
    model = load_sae(sae).to(resolve_device(device))
    data, source, plant, warnings = resolve_source(sae, source, world_seed, plant)
    labels = load_discovery(groups, model).groups if groups else None
    if out is None:
        scores = evaluate_sae(model, data, groups=labels, **scoring.to_dict()).to_dict()
    else:
        scores = save_evaluation(out, model, data, scoring, labels)["scores"]
    scores["warnings"] = warnings + scores["warnings"]
    if as_json:
        print_json(scores)
    else:
        print_scores([model.arch], [scores])
    print_warnings(scores["warnings"])
    if out is not None:
        typer.echo(f"Report: {report.write_report(out)}", err=as_json)


def discover(
    sae: options.SAEName,
    source: options.ScoredSourceName = None,
    out: options.Out = None,
    samples: Annotated[
        int | None, typer.Option(help="Rows to read. Rare features need more of them.")
    ] = None,
    seed: Annotated[int, typer.Option(help="The seed that selects the rows.")] = 0,
    fdr: Fdr = None,
    replicate: Annotated[
        str | None,
        typer.Option(
            metavar="OTHER_SAE", help="Look for each feature in this SAE of the same activations."
        ),
    ] = None,
    concepts: options.Concepts = None,
    as_json: options.Json = False,
    plant: options.TrainedPlant = None,
    world_seed: options.TrainedWorldSeed = None,
    device: options.Device = None,
    modules: options.Modules = None,
) -> None:
    """Find the manifolds in an SAE, without labels."""
    from manifold_sae.core.resources import resolve_device
    from manifold_sae.interop import load_sae
    from manifold_sae.pipelines.exploration import save_discovery
    from manifold_sae.pipelines.training_source import resolve_source
    from manifold_sae.report import write_report

    options.import_modules(modules)
    model = load_sae(sae).to(resolve_device(device))
    second_sae = None if replicate is None else load_sae(replicate).to(model.device)
    data, source, plant, warnings = resolve_source(sae, source, world_seed, plant)
    choices = {"samples": samples, "seed": seed or None, "world_seed": world_seed}
    out = out or options.build_output_path(
        "discover", sae, source, plant=plant, fdr=fdr, replicate=replicate, **choices
    )
    settings = options.drop_unset(fdr=fdr, replicate=second_sae)
    summary = save_discovery(out, model, data, samples, seed, True, concepts, **settings)
    summary["warnings"] = warnings + summary["warnings"]
    if as_json:
        print_json(summary)
    else:
        print_discovery(summary)
    print_warnings(summary["warnings"])
    typer.echo(f"Report: {write_report(out)}", err=as_json)


def report(
    directory: Annotated[
        Path, typer.Argument(metavar="DIR", help="The directory that another command wrote.")
    ],
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A new file, instead of DIR/report.html.")
    ] = None,
    figures: Annotated[
        bool, typer.Option("--figures", help="Also draw PDF and PNG figures, into DIR/figures.")
    ] = False,
) -> None:
    """Write the HTML report of a directory of results."""
    from manifold_sae.report import write_figures, write_report

    typer.echo(f"Report: {write_report(directory, out)}")
    for path in write_figures(directory) if figures else ():
        typer.echo(f"Figure: {path}")
