"""The commands for sentence embeddings."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from manifold_sae.cli import options
from manifold_sae.cli.printing import print_json, print_rows, print_warnings

_EXIT_GATE_FAILED = 1
_EMBEDDINGS = "The output of `msae embed`, or a .npy file"

SAEName = Annotated[
    str,
    Argument(
        metavar="SAE",
        help="A TopK .pt checkpoint, a run directory, or a SAELens or sparsify directory.",
    ),
]
Column = Annotated[
    str | None, Option(help="The table's column of sentences. By default, text or sentence.")
]
Table = Annotated[
    Path | None,
    Option(metavar="FILE", help="Sentences and other columns to join: text, CSV or JSON lines."),
]
Join = Annotated[
    str | None, Option(metavar="row|text", help="By default by text, if both sides have text.")
]
Pair = Annotated[
    Path | None,
    Option(metavar="EMBEDDINGS", help="A second set, aligned by row, whose atoms to compare."),
]


def embed(
    text: Annotated[
        Path, Argument(metavar="TEXT", help="A sentence a line, a CSV table, or JSON lines.")
    ],
    model: Annotated[
        str | None,
        Option(
            help="A sentence-transformers model or SONAR's text encoder, by name or directory. "
            "By default, sentence-transformers/all-MiniLM-L6-v2."
        ),
    ] = None,
    out: options.Out = None,
    column: Column = None,
    language: Annotated[
        str | None, Option(help="SONAR's code for the language. By default, eng_Latn.")
    ] = None,
    prompt_name: Annotated[
        str | None, Option(help="One of the model's prompts, such as query. By default, document.")
    ] = None,
    batch_size: Annotated[int | None, Option(help="Sentences in each batch.")] = None,
    device: options.Device = None,
) -> None:
    """Embed sentences, keeping their table's other columns. Rerunning resumes."""
    from manifold_sae import sentences

    choices = options.drop_unset(
        model=model, column=column, language=language, prompt_name=prompt_name
    )
    out = (out or options.build_output_path("embed", str(text), **choices)).expanduser()
    settings = choices | options.drop_unset(batch_size=batch_size)
    embeddings = sentences.embed(text, out=out, device=device, **settings)
    if embeddings.cut:
        limit = embeddings.provenance["max_tokens"]
        print_warnings(
            [f"Sentences cut at the encoder's limit of {limit} tokens: {embeddings.cut:,}."]
        )
    if embeddings.skipped:
        print_warnings([f"Rows skipped for having no text: {embeddings.skipped:,}."])
    typer.echo(f"{len(embeddings):,} embeddings of {embeddings.d:,} dimensions: {out}")


def decompose(
    sae: SAEName,
    embeddings: Annotated[Path, Argument(metavar="EMBEDDINGS", help=f"{_EMBEDDINGS}.")],
    out: options.Out = None,
    table: Table = None,
    join: Join = None,
    column: Column = None,
    model: Annotated[
        str | None, Option(help="Count the tokens of a bare array's sentences with this encoder.")
    ] = None,
    pair: Pair = None,
    plan: Annotated[
        Path | None, Option(metavar="FILE", help="Gates and predictions, written beforehand.")
    ] = None,
    discovery: Annotated[
        Path | None,
        Option(metavar="DIR", help="Link atoms to the manifolds that `msae discover` saved there."),
    ] = None,
    as_json: options.Json = False,
    device: options.Device = None,
    modules: options.Modules = None,
) -> None:
    """Split each sentence's embedding into an SAE's atoms. Exits with 1 if a gate fails."""
    from manifold_sae import sentences
    from manifold_sae.report import write_report
    from manifold_sae.report.sentences import build_decomposition_tables, format_plan_lines
    from manifold_sae.sentences.output_files import ROWS_FILE

    options.import_modules(modules)
    data: dict[str, Any] = {
        "table": table,
        "join": join,
        "column": column,
        "model": model,
        "pair": pair,
    }
    out = (out or options.build_output_path("decompose", sae, str(embeddings), **data)).expanduser()
    result = sentences.decompose(
        sae,
        embeddings,
        out=out,
        plan=plan,
        discovery=discovery,
        device=device,
        progress=True,
        **options.drop_unset(**data),
    )
    report = write_report(out)
    typer.echo("\n".join(format_plan_lines(result.summary["plan"])) + "\n", err=as_json)
    if as_json:
        print_json(result.summary)
    else:
        for rows in build_decomposition_tables(result.summary):
            print_rows(rows)
    print_warnings(result.summary["warnings"])
    typer.echo(f"Rows: {out / ROWS_FILE}\nReport: {report}", err=as_json)
    if not result.passed:
        raise typer.Exit(_EXIT_GATE_FAILED)


def difficulty(
    training: Annotated[Path, Argument(metavar="TRAINING", help=f"{_EMBEDDINGS}, to train on.")],
    held_out: Annotated[Path, Argument(metavar="HELD_OUT", help="Embeddings to decompose.")],
    out: options.Out = None,
    width: Annotated[
        list[int] | None,
        Option(help="An SAE width; repeatable. By default 2, 4, 8, 16 and 32 per dimension."),
    ] = None,
    seed: Annotated[
        list[int] | None, Option(help="A seed; repeatable. By default 100, 101 and 102.")
    ] = None,
    l0: Annotated[int | None, Option(help="The k of TopK. By default 32, or d/4 if less.")] = None,
    samples: options.Samples = None,
    table: Table = None,
    join: Join = None,
    column: Column = None,
    pair: Pair = None,
    log: options.Log = None,
    device: options.Device = None,
) -> None:
    """Analyze per-sentence reconstruction error across SAE widths. Rerunning resumes."""
    from manifold_sae.pipelines.difficulty import study_difficulty
    from manifold_sae.report import write_report
    from manifold_sae.report.sentences import build_difficulty_tables

    choices = options.drop_unset(widths=width, seeds=seed, l0=l0, samples=samples)
    choices |= options.drop_unset(table=table, join=join, column=column, pair=pair)
    out = out or options.build_output_path("difficulty", str(training), str(held_out), **choices)
    results = study_difficulty(
        training, held_out, out=out, device=device, progress=True, log=log, **choices
    )
    for rows in build_difficulty_tables(results).values():
        print_rows(rows)
    print_warnings(results["warnings"])
    typer.echo(f"Report: {write_report(out)}")
