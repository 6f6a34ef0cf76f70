"""The `msae study` command."""

import textwrap
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from manifold_sae.cli import options
from manifold_sae.cli.printing import print_json, print_rows
from manifold_sae.core.errors import UserError

_LINE_WIDTH = 100
_PLANTED_ONLY = "for sensitivity, or leaderboard with --activations."


def study(
    name: Annotated[
        str,
        Argument(
            metavar="NAME",
            help="hypotheses, dynamics, scaling, ablations, consistency, predictions, "
            "leaderboard, sensitivity, or a .toml sweep.",
        ),
    ],
    scale: Annotated[str | None, Option(help="quick (the default), small or full.")] = None,
    out: options.Out = None,
    shard: Annotated[
        str, Option(metavar="I/N", help="Do every N-th run, from the I-th. I counts from 0.")
    ] = "0/1",
    scheduler: Annotated[
        str | None, Option(metavar="ADDRESS", help="Run on the workers of this Dask scheduler.")
    ] = None,
    workers: Annotated[
        int | None, Option(help="Local processes. By default one for each core, or for each GPU.")
    ] = None,
    threads: Annotated[int, Option(help="Threads per run. The count affects rounding.")] = 1,
    arch: Annotated[
        list[str] | None,
        Option(help="An architecture to train beside the study's own; for sensitivity, instead."),
    ] = None,
    sae: Annotated[
        list[str] | None, Option(metavar="[NAME=]SAE", help="A trained SAE to score beside them.")
    ] = None,
    world: Annotated[
        str | None, Option(help="The world to score --sae on. By default, its training world.")
    ] = None,
    activations: Annotated[
        list[str] | None,
        Option(
            metavar="[NAME=]PATH",
            help="A real model's stored rows. sensitivity and leaderboard plant features in them; "
            "other studies compare them with the worlds.",
        ),
    ] = None,
    plant: Annotated[
        str | None,
        Option(
            metavar="PRESET|TOML",
            help="For leaderboard, the planting (strong by default). For sensitivity, the shapes.",
        ),
    ] = None,
    width: Annotated[int | None, Option(help=f"Decoder rows, {_PLANTED_ONLY}")] = None,
    l0: Annotated[float | None, Option(help=f"Non-zero entries per row, {_PLANTED_ONLY}")] = None,
    samples: Annotated[int | None, Option(help=f"Rows to train on, {_PLANTED_ONLY}")] = None,
    assignments: options.Assignments = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Count the runs, estimate their cost, and stop.")
    ] = False,
    as_json: options.Json = False,
    log: options.Log = None,
    device: options.Device = None,
    modules: options.Modules = None,
) -> None:
    """Run a study or a sweep over several seeds, and write a report.

    Rerunning executes only the missing runs.
    """
    from manifold_sae.report import study as study_report
    from manifold_sae.report import write_report
    from manifold_sae.studies import engine
    from manifold_sae.studies.catalogue.registry import PLANTED_STUDIES

    options.import_modules(modules)
    # Paths are made absolute, since a worker may have another working directory.
    absolute_modules = [
        str(Path(m).expanduser().resolve()) if m.endswith(".py") else m for m in modules or ()
    ]
    paths = _parse_named_paths(activations or [], "--activations")
    settings = options.drop_unset(width=width, l0=l0, samples=samples)
    settings |= options.parse_settings(assignments)
    names = ["study", name, *filter(None, [scale])]
    if name.lower() in PLANTED_STUDIES:
        names += [*paths, *(arch or () if name.lower() == "sensitivity" else ())]
    default = options.build_output_path(*names, plant=plant, settings=settings or None)
    out = (out or default).expanduser()
    findings = engine.study(
        name,
        scale,
        out=out,
        shard=shard,
        scheduler=scheduler,
        workers=workers,
        threads=threads,
        archs=arch or (),
        saes=_parse_named_paths(sae or [], "--sae"),
        activations=paths,
        plant=plant,
        settings=settings,
        world=world,
        device=device,
        setup=partial(options.import_modules, absolute_modules) if absolute_modules else None,
        dry_run=dry_run,
        log=log,
    )
    if as_json:
        print_json(findings)
    if dry_run:
        return
    with engine.lock_study_directory(out):
        report = write_report(out)
    if not as_json:
        _print_findings(findings)
    for line in study_report.describe_missing_runs(findings):
        typer.echo(line, err=True)
    typer.echo(f"Results: {out / 'runs.csv'}\nReport: {report}", err=as_json)
    if findings["failures"]:
        raise typer.Exit(1)


def _print_findings(findings: dict[str, Any]) -> None:
    from manifold_sae.report import study as study_report
    from manifold_sae.report import study_sensitivity

    if "sensitivity" in findings:
        for grid in findings["sensitivity"]:
            typer.echo(study_sensitivity.format_title(grid))
            print_rows(study_sensitivity.build_grid_table(grid))
        typer.echo(textwrap.fill(study_sensitivity.TABLE_LEGEND, _LINE_WIDTH) + "\n")
        for grid in findings["sensitivity"]:
            statements = (grid[key]["statement"] for key in study_sensitivity.MEASURES)
            typer.echo("\n  ".join(statements) + "\n")
        return
    for section in findings["sections"]:
        typer.echo(section["title"])
        print_rows(study_report.build_section_table(section))
        if differences := study_report.build_difference_table(section):
            typer.echo(study_report.DIFFERENCES_NOTE)
            print_rows(differences)
    if "plan" in findings:
        print_rows(study_report.build_verdict_table(findings["plan"]))


def _parse_named_paths(texts: list[str], option: str) -> dict[str, str]:
    """Parse the `[NAME=]PATH` values of `option`. The default name is the path's last part."""
    paths: dict[str, str] = {}
    for text in texts:
        name, equals, path = text.partition("=")
        if not (equals and name) or Path(text).expanduser().exists():
            name, path = Path(text).resolve().name, text
        if name in paths:
            raise UserError(
                f"two values of {option} are named '{name}'; rename one, as in {option} "
                f"other={path}"
            )
        paths[name] = path
    return paths
