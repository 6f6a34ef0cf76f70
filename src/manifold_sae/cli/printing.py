"""Terminal output of results."""

import json
from collections.abc import Collection, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import typer

if TYPE_CHECKING:
    from manifold_sae.report.contents import ComparisonResults

_MAX_PRINTED_FEATURES = 30


def print_json(content: Any) -> None:
    typer.echo(json.dumps(content, indent=2, allow_nan=False))


def print_rows(rows: Sequence[Sequence[str]], left_columns: Collection[int] = (0,)) -> None:
    """Print `rows` in aligned columns, without truncation. A row of one cell is a heading."""
    widths = [max(map(len, cells)) for cells in zip(*(r for r in rows if len(r) > 1), strict=True)]
    for row in rows:
        cells = (
            cell.ljust(width) if index in left_columns else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=False))
        )
        typer.echo("  ".join(cells).rstrip())
    typer.echo()


def print_warnings(warnings: Iterable[str]) -> None:
    for warning in warnings:
        typer.echo(f"Warning: {warning}", err=True)


def print_scores(names: Sequence[str], scores: Sequence[dict[str, Any]]) -> None:
    from manifold_sae.report.table import build_condition_table, build_score_table

    rows = [["", *names]]
    for section in build_score_table(scores, ranked_count=0):
        rows.append([section.title])
        rows += [[f"  {score.label}", *(c.text for c in cells)] for score, cells in section.rows]
    if conditions := build_condition_table(scores):
        rows += [["Conditions"], *([f"  {label}", *cells] for label, *cells in conditions)]
    print_rows(rows)


def print_split(metadata: dict[str, Any]) -> None:
    """Print the FVU of each split and the outlier count, from an SAE's `metadata`."""
    from manifold_sae.sources.recognition import describe_outliers

    for split, note in (("training", " (in-sample)"), ("validation", "")):
        if (fvu := metadata.get(f"{split}_fvu")) is not None:
            row_count = metadata[f"{split}_rows"]
            typer.echo(f"{split.capitalize()} FVU {fvu:.4f}, of {row_count:,} rows{note}")
    if metadata.get("validation_rows") == 0:
        typer.echo("No rows were held out, so validation FVU is not measured.")
    for message in describe_outliers(metadata.get("outlier_rows", 0)):
        typer.echo(message)


def print_comparison(comparison: "ComparisonResults") -> None:
    from manifold_sae.report.table import describe_background

    entries = comparison.entries
    if background := comparison.source.get("background"):
        typer.echo(
            f"{describe_background(background)}\nThe oracle models only the planted features.\n"
        )
    print_scores([entry.name for entry in entries], [entry.scores for entry in entries])
    if len(comparison.ranking) > 1:
        ranks = (f"{rank}. {name}" for rank, name in enumerate(comparison.ranking, start=1))
        typer.echo(f"Ranking by recovery without labels: {', '.join(ranks)}\n")
    print_warnings(comparison.warnings)


def print_discovery(summary: dict[str, Any]) -> None:
    """Print the top of the atlas's ranking, and the tables of the probes and lobes."""
    from manifold_sae.report.atlas import build_ranking_table, describe_outcome
    from manifold_sae.report.language import build_discovery_tables
    from manifold_sae.report.table import describe_background

    if background := summary.get("background"):
        typer.echo(f"{describe_background(background)}\n")
    typer.echo(f"{describe_outcome(summary)}\n")
    if summary["ranked"]:
        print_rows(
            build_ranking_table(summary, _MAX_PRINTED_FEATURES), left_columns=(0, 1, 4, 5, 6)
        )
    if (omitted_count := len(summary["ranked"]) - _MAX_PRINTED_FEATURES) > 0:
        typer.echo(f"The report lists {omitted_count:,} more.\n")
    for lines in build_discovery_tables(summary).values():
        print_rows(lines)
