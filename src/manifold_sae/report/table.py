"""Result tables, shared by the HTML report and the terminal."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from manifold_sae.report import glossary
from manifold_sae.report.glossary import Score
from manifold_sae.saes.progress import format_progress
from manifold_sae.sources.origin import Origin

Rows = list[list[str]]
"""Rows of cells. The first row is the header."""
Page = tuple[str, dict[str, Any], dict[str, Any]]
"""A template, its script's data, and its context."""


class Cell(NamedTuple):
    value: float | None
    text: str
    is_best: bool
    """Whether the value is the best among the ranked SAEs."""
    reason: str
    """The reason why `value` is None."""


class TableSection(NamedTuple):
    title: str
    note: str
    rows: list[tuple[Score, list[Cell]]]

    @property
    def is_geometry(self) -> bool:
        return all(score in glossary.SHAPE for score, _ in self.rows)


def build_score_table(scores: Sequence[dict[str, Any]], ranked_count: int) -> list[TableSection]:
    """Build the score table, omitting the scores that apply to no SAE.

    Args:
        scores: The scores of each SAE, one for each column.
        ranked_count: The number of leading columns among which the best value is marked.

    Returns:
        The non-empty sections.
    """

    def build_section(
        title: str, note: str, part: str, selected: Iterable[Score], suffix: str = ""
    ) -> TableSection:
        parts = [each.get(part) or {} for each in scores]
        rows = [(s, _build_cells(parts, s, s.key + suffix, ranked_count)) for s in selected]
        rows = [row for row in rows if any(cell.value is not None for cell in row[1])]
        return TableSection(title, note, rows)

    def build_manifold_section(
        heading: tuple[str, str], selected: Iterable[Score], suffix: str = ""
    ) -> TableSection:
        label, note = heading
        return build_section(f"Manifolds: {label.lower()}", note, "summary", selected, suffix)

    own, discovered, best = glossary.GROUPINGS.values()
    headline = (glossary.RECOVERY, glossary.ISOLATION)
    all_scores = (*glossary.PER_MANIFOLD, *glossary.OVER_MANIFOLDS)
    suffixes = {own: "", discovered: "_discovered", best: "_best_grouping"}
    sections = (
        build_manifold_section(glossary.LABEL_FREE, headline, "_label_free"),
        build_manifold_section(own, all_scores),
        build_manifold_section(discovered, all_scores, suffixes[discovered]),
        build_manifold_section(best, (*headline, *glossary.OVER_MANIFOLDS), suffixes[best]),
        *(
            build_section(f"Geometry: {label.lower()}", "", "summary", glossary.SHAPE, suffix)
            for (label, _), suffix in suffixes.items()
        ),
        build_section("Scalar features", "", "standard", glossary.SCALAR_FEATURES),
        build_section("Reconstruction", "", "standard", glossary.RECONSTRUCTION),
        build_section("Language model", "", "language", glossary.LANGUAGE),
    )
    return [each for each in sections if each.rows]


def build_condition_table(scores: Sequence[dict[str, Any]]) -> Rows:
    """Build the rows that describe the scored split and the training progress.

    Args:
        scores: The scores of each SAE, one for each column.

    Returns:
        Rows of a label and one cell for each SAE.
    """
    conditions = [_describe_conditions(each) for each in scores]
    labels = dict.fromkeys(label for each in conditions for label in each)
    return [[label, *(each.get(label, "–") for each in conditions)] for label in labels]


def _describe_conditions(scores: dict[str, Any]) -> dict[str, str]:
    cells = {}
    if selection := scores.get("rows"):
        cells["Split"] = selection["split"].replace("_", "-")
        cells["Rows scored"] = f"{scores['samples']:,}"
        cells["Outlier rows excluded"] = f"{selection['outlier_rows']:,}"
    if (progress := scores.get("training_progress")) is not None:
        cells["Unfinished run, stopped at"] = format_progress(progress)
    return cells


def build_feature_table(features: Iterable[dict[str, Any]]) -> list[tuple[str, list[Cell]]]:
    """Build the table of discovered features.

    Args:
        features: The records of a discovery's summary that have a description.

    Returns:
        Each feature's name, with a cell for each of `glossary.MEASURES`.
    """

    def build_cell(feature: dict[str, Any], measure: Score) -> Cell:
        fields = feature | feature["evidence"] | {"latents": len(feature["latents"])}
        match value := fields[measure.key]:
            case str():
                text = value.replace("_", " ")
            case list():
                text = ",".join(map(str, value))
            case _:
                text = format_value(value, measure.digits)
        return Cell(None, text, False, feature["not_applicable"].get(measure.key, ""))

    return [(f["name"], [build_cell(f, m) for m in glossary.MEASURES]) for f in features]


def describe_background(background: dict[str, Any]) -> str:
    """Describe a planted world's background, from the `background` of `World.describe`."""
    origin = str(Origin.from_record(background))
    counts = (
        f"{background[f'{name}_rows']:,} {name}" for name in ("training", "selection", "test")
    )
    return (
        f"The features are planted in a background of {origin or 'stored activations'}, with "
        + "{}, {} and {} rows.".format(*counts)
    )


def format_value(value: float | None, digits: int) -> str:
    """Format `value` with `digits` decimals, or None as a dash."""
    return "–" if value is None else f"{value:z,.{digits}f}"


def format_interval(estimate: dict[str, float] | None, digits: int = 2, sign: str = "+") -> str:
    """Format `estimate` as `value [low, high]`. `sign` is the format's sign option."""
    if estimate is None or estimate["value"] is None:
        return "–"
    style = f"{sign}z.{digits}f"
    bounds = "" if estimate["low"] is None else " [{low:{0}}, {high:{0}}]".format(style, **estimate)
    return format(estimate["value"], style) + bounds


def _build_cells(
    parts: list[dict[str, Any]], score: Score, key: str, ranked_count: int
) -> list[Cell]:
    values = [part.get(key) for part in parts]
    ranked_values = {
        round(value, score.digits) for value in values[:ranked_count] if value is not None
    }
    best_text = None
    if score.better and len(ranked_values) > 1:
        best = max(ranked_values) if score.better == "higher" else min(ranked_values)
        best_text = format_value(best, score.digits)
    return [
        Cell(
            value,
            format_value(value, score.digits),
            column < ranked_count and format_value(value, score.digits) == best_text,
            part.get("not_applicable", {}).get(key, ""),
        )
        for column, (value, part) in enumerate(zip(values, parts, strict=True))
    ]
