"""The report as one self-contained HTML file."""

import math
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.colors import to_hex
from plotly.offline import get_plotlyjs

from manifold_sae.core import palette
from manifold_sae.core.errors import UserError
from manifold_sae.core.files import PathLike, require_path, write_text
from manifold_sae.pipelines.exploration import SUMMARY_FILE
from manifold_sae.report import glossary, language, sentences, study
from manifold_sae.report.atlas import build_atlas_page
from manifold_sae.report.contents import (
    ComparisonEntry,
    ComparisonResults,
    find_results_directory,
    read_comparison,
)
from manifold_sae.report.table import (
    build_condition_table,
    build_score_table,
    describe_background,
    format_value,
)

REPORT_FILE = "report.html"

_SIGNATURE = b'<meta name="generator" content="manifold-sae-bench">'
_PER_MANIFOLD = (*glossary.PER_MANIFOLD, *glossary.SHAPE, glossary.LATENTS, glossary.REGIME)


def write_report(folder: PathLike, out: PathLike | None = None) -> Path:
    """Write the HTML report of a result directory.

    Args:
        folder: The output directory of another command.
        out: The report's path, which must not exist. By default, `report.html` in `folder` is
            written or refreshed.

    Returns:
        The report's path.
    """
    directory = require_path(folder)
    path = directory / REPORT_FILE if out is None else Path(out).expanduser()
    page = _render_report(find_results_directory(directory), path.parent)
    is_default_path = path.resolve() == directory.resolve() / REPORT_FILE
    if path.exists() and not (is_default_path and _is_generated_report(path)):
        raise UserError(f"{path} already exists; choose another path with --out")
    write_text(path, page)
    return path


def _render_report(directory: Path, report_directory: Path) -> str:
    for marker, build in (sentences.PAGES | language.PAGES | study.PAGES).items():
        if (directory / marker).is_file():
            template, data, context = build(directory)
            return _render_template(template, data, **context)
    if (directory / SUMMARY_FILE).is_file():
        template, data, context = build_atlas_page(directory, report_directory)
        return _render_template(template, data, **context)
    return _render_comparison(read_comparison(directory))


def _is_generated_report(path: Path) -> bool:
    with path.open("rb") as file:
        return _SIGNATURE in file.read(512)


def _render_comparison(comparison: ComparisonResults) -> str:
    entries = comparison.entries
    ranked_count = sum(not entry.is_control for entry in entries)
    data = {
        "manifolds": comparison.manifolds,
        "saes": [_build_plot_data(entry, comparison.groupings) for entry in entries],
        "groupings": list(comparison.groupings),
        "scores": [score._asdict() for score in _PER_MANIFOLD],
        "curves": glossary.CURVES,
    }
    table = build_score_table([entry.scores for entry in entries], ranked_count)
    return _render_template(
        "comparison.html",
        data,
        comparison=comparison,
        table=table,
        conditions=build_condition_table([entry.scores for entry in entries]),
        groupings=comparison.groupings,
    )


def _build_plot_data(entry: ComparisonEntry, groupings: Collection[str]) -> dict[str, Any]:
    manifolds = [
        {grouping: entry.get_manifold_view(index, grouping) for grouping in groupings}
        for index in range(len(entry.scores.get("manifolds", ())))
    ]
    log = {key: [line[key] for line in entry.metrics] for key in ("samples", *glossary.CURVES)}
    return {
        "name": entry.name,
        "oracle": entry.is_oracle,
        "control": entry.is_control,
        "log": log,
        "manifolds": manifolds,
        "map": entry.views.get("map"),
    }


def _render_template(template: str, data: dict[str, Any], **context: Any) -> str:
    loader = PackageLoader("manifold_sae.report", "page")
    environment = Environment(
        loader=loader,
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals["read_asset"] = lambda name: loader.get_source(environment, name)[0]
    environment.filters["format_value"] = format_value
    environment.filters["describe_background"] = describe_background
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    steps = np.linspace(0, 1, 64)
    colors = {
        "series": palette.SERIES,
        "backdrop": palette.BACKDROP,
        "open": [to_hex(color) for color in palette.ramp(cyclic=False)(steps)],
        "cyclic": [to_hex(color) for color in palette.ramp(cyclic=True)(steps)],
    }
    return environment.get_template(template).render(
        data=_to_rounded_json(data | {"colors": colors}), plotly=get_plotlyjs(), **context
    )


def _to_rounded_json(value: Any) -> Any:
    """Convert `value` to JSON data with rounded floats, and null for non-finite values."""
    if isinstance(value, np.ndarray):
        value = (value.astype(float).round(3) if value.dtype.kind == "f" else value).tolist()
    if isinstance(value, dict):
        return {key: _to_rounded_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_rounded_json(item) for item in value]
    if isinstance(value, float):
        return float(f"{value:.5g}") if math.isfinite(value) else None
    return value
