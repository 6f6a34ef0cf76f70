"""The report's figures as PDF and PNG files."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler

from manifold_sae.core.files import PathLike, require_path, write_atomically
from manifold_sae.core.palette import BACKDROP, SERIES, ramp
from manifold_sae.pipelines.bench import FIGURES_DIRECTORY
from manifold_sae.pipelines.difficulty import RECORD_FILE as DIFFICULTY_FILE
from manifold_sae.pipelines.exploration import SUMMARY_FILE
from manifold_sae.pipelines.language import STEERING_FILE
from manifold_sae.report import glossary
from manifold_sae.report.atlas import Atlas, format_unranked_status, read_atlas
from manifold_sae.report.atlas_figures import DPI, draw_atlas_pictures, number_pages
from manifold_sae.report.contents import (
    ComparisonResults,
    find_results_directory,
    read_comparison,
)
from manifold_sae.report.sentence_figures import draw_decomposition, draw_difficulty
from manifold_sae.report.steering_figures import draw_steering
from manifold_sae.report.study import read_findings
from manifold_sae.report.study_figures import draw_study
from manifold_sae.report.table import build_score_table
from manifold_sae.sentences.output_files import RECORD_FILE as DECOMPOSITION_FILE
from manifold_sae.studies.engine import RECORD_FILE

_ROWS_PER_PAGE, _PANELS_PER_ROW = 12, 6
_PANEL_INCHES = 1.15
_MAX_LEGEND_ENTRIES = 18
_BAR_CHART_SCORES = ("recovery", "isolation", "feature_f1", "explained_variance")
STYLE: Any = {
    "font.size": 7,
    "axes.titlesize": 7,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.prop_cycle": cycler(ls=["-", "--", ":"]) * cycler(color=SERIES),
    "legend.frameon": False,
    "lines.linewidth": 1,
    "pdf.fonttype": 42,  # publishers reject the default, Type 3
    "text.parse_math": False,  # labels are user-defined text
}

NamedFigures = Iterator[tuple[str, Figure]]


class Panel(NamedTuple):
    title: str
    row_label: str
    view: dict[str, Any]
    shape: dict[str, Any]
    """The source of the colors and limits, and of the backdrop if it is not `view` itself."""


def write_figures(folder: PathLike) -> list[Path]:
    """Draw the figures of a result directory into its `figures` subdirectory.

    Args:
        folder: The output directory of another command.

    Returns:
        The paths of the PDF and PNG files.
    """
    root, paths = require_path(folder), []
    with matplotlib.rc_context(STYLE):
        for name, figure in _draw_figures(find_results_directory(root)):
            for kind in ("pdf", "png"):
                paths.append(root / FIGURES_DIRECTORY / f"{name}.{kind}")
                with write_atomically(paths[-1]) as temporary_path:
                    figure.savefig(temporary_path, format=kind, dpi=DPI)
    return paths


def _draw_figures(root: Path) -> NamedFigures:
    if (root / RECORD_FILE).is_file():
        return draw_study(read_findings(root))
    if (root / DECOMPOSITION_FILE).is_file():
        return draw_decomposition(root)
    if (root / DIFFICULTY_FILE).is_file():
        return draw_difficulty(root)
    if (root / STEERING_FILE).is_file():
        return draw_steering(root)
    if (root / SUMMARY_FILE).is_file():
        return _draw_discovery(read_atlas(root))
    return _draw_comparison(read_comparison(root))


def _draw_comparison(comparison: ComparisonResults) -> NamedFigures:
    yield from _draw_scores(comparison)
    yield from _draw_training_curves(comparison)
    trained = [entry for entry in comparison.entries if not entry.is_control]
    rows = []
    for index, shape in enumerate(comparison.manifolds):
        rows.append([Panel("truth", shape["name"], shape, shape)])
        for entry, grouping in itertools.product(trained, comparison.groupings):
            title, view = f"{entry.name}\n{grouping}", entry.get_manifold_view(index, grouping)
            rows[-1].append(Panel(title, shape["name"], view, shape))
    yield from _draw_pages("shapes", rows, _plot_cloud)
    yield from _draw_pages("tuning", _filter_rows(rows, "tuning"), _plot_tuning_curves)
    yield from _draw_pages("persistence", _filter_rows(rows, "h1"), _plot_persistence)
    for entry in trained:
        shapes = enumerate(comparison.manifolds)
        matched = {
            shape["name"]: entry.get_manifold_view(i, "best")["latents"] for i, shape in shapes
        }
        yield from _draw_decoder_map(f"directions-{entry.name}", entry.views.get("map"), matched)


def _draw_discovery(atlas: Atlas) -> NamedFigures:
    yield from draw_atlas_pictures(atlas)
    entries = atlas.entries
    panels = [Panel(_format_panel_title(entry), "", entry, entry) for entry in entries]
    for name, key, draw in (
        ("tuning", "tuning", _plot_tuning_curves),
        ("persistence", "h1", _plot_persistence),
    ):
        plotted = [panel for panel in panels if key in panel.view]
        yield from _draw_pages(name, list(itertools.batched(plotted, _PANELS_PER_ROW)), draw)
    mapped = atlas.ranked if atlas.is_tested else entries
    yield from _draw_decoder_map("directions", atlas.map, {e["name"]: e["latents"] for e in mapped})


def _format_panel_title(entry: dict[str, Any]) -> str:
    status = (
        "not tested"
        if entry["q_value"] is None
        else format_unranked_status(entry).partition(" of ")[0]
    )
    return f"{entry['name']}\n" + (f"rank {entry['rank']}" if "rank" in entry else status)


def _draw_scores(comparison: ComparisonResults) -> NamedFigures:
    entries = comparison.entries
    charts = [
        (
            f"{score.label}\n{section.title.split(': ')[-1].lower()}",
            [cell.value or 0 for cell in cells],
            cells,
        )
        for section in build_score_table([entry.scores for entry in entries], ranked_count=0)
        for score, cells in section.rows
        if score.key in _BAR_CHART_SCORES
    ]
    if not charts:
        return
    figure = Figure((1 + 1.3 * len(charts), 0.8 + 0.22 * len(entries)), layout="constrained")
    colors = [BACKDROP if entry.is_control else SERIES[0] for entry in entries]
    grid = figure.subplots(1, len(charts), sharey=True, squeeze=False)[0]
    for axes, (title, values, cells) in zip(grid, charts, strict=True):
        bars = axes.barh([entry.name for entry in entries], np.clip(values, 0, 1), color=colors)
        axes.bar_label(bars, [cell.text for cell in cells], padding=2, fontsize=6)
        axes.set(title=title, xlim=(0, 1.35), xticks=[0, 0.5, 1])
    grid[0].invert_yaxis()
    yield "scores", figure


def _draw_training_curves(comparison: ComparisonResults) -> NamedFigures:
    if not (logged := [entry for entry in comparison.entries if entry.metrics]):
        return
    figure = Figure((7, 2), layout="constrained")
    for column, (key, title) in enumerate(glossary.CURVES.items(), start=1):
        axes = figure.add_subplot(1, len(glossary.CURVES), column)
        for entry in logged:
            points = np.array([(line["samples"] / 1e6, line[key]) for line in entry.metrics])
            axes.plot(*points.T, label=entry.name)
        axes.set(title=title, xlabel="samples (millions)", ylim=(0, None))
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right upper")
    yield "training", figure


def _filter_rows(rows: Sequence[Sequence[Panel]], key: str) -> list[Sequence[Panel]]:
    return [row for row in rows if any(key in panel.view for panel in row)]


def _draw_pages(
    name: str, rows: Sequence[Sequence[Panel]], draw: Callable[[Axes, Panel], None]
) -> NamedFigures:
    for page_name, page in number_pages(name, rows, _ROWS_PER_PAGE):
        yield page_name, _draw_grid(page, draw)


def _draw_grid(rows: Sequence[Sequence[Panel]], draw: Callable[[Axes, Panel], None]) -> Figure:
    """Draw `rows` at explicit positions, since a layout engine takes seconds on 100 axes."""
    pitch, left, top = _PANEL_INCHES, 0.45, 0.15
    width, height = left + pitch * len(rows[0]), top + pitch * len(rows)
    figure = Figure((width, height))
    for i, row in enumerate(rows):
        for j, panel in enumerate(row):
            side = pitch * (0.85 if panel.row_label else 0.72)
            x, y = left + j * pitch, height - top - (i + 1) * pitch + 0.04
            axes = figure.add_axes((x / width, y / height, side / width, side / height))
            axes.set(xticks=[], yticks=[], ylabel=panel.row_label if j == 0 else "")
            if i == 0 or not panel.row_label:
                axes.set_title(panel.title, pad=2)
            draw(axes, panel)
    return figure


def _scatter_points(axes: Axes, points: np.ndarray, **style: Any) -> None:
    axes.scatter(points[:, 0], points[:, 1], lw=0, **style)


def _plot_cloud(axes: Axes, panel: Panel) -> None:
    cloud, shape = panel.view["cloud"], panel.shape
    size = 7 if 0 < (shape["points"] or 0) < 20 else 2.5
    if panel.view is not shape:
        _scatter_points(axes, shape["cloud"], s=size + 0.5, color=BACKDROP, rasterized=True)
    order = cloud[:, 2].argsort()
    colors = ramp(bool(shape["cyclic"]))(shape["colour"][order])
    _scatter_points(axes, cloud[order], s=size, c=colors, rasterized=True)
    axes.set(xlim=shape["limits"][0], ylim=shape["limits"][1], frame_on=False)


def _plot_tuning_curves(axes: Axes, panel: Panel) -> None:
    """Plot the tuning curves, or the point cloud for the ground truth, which has no latents."""
    if "tuning" not in panel.view:
        _plot_cloud(axes, panel)
        return
    for curve in panel.view["tuning"]:
        bins = np.flatnonzero(np.isfinite(curve))
        axes.plot((bins + 0.5) / len(curve), curve[bins])
    axes.set(xlim=(0, 1))


def _plot_persistence(axes: Axes, panel: Panel) -> None:
    """Plot H1 as circles and H2 as diamonds, with one scale for each row."""
    deaths = [panel.shape[degree][:, 1] for degree in ("h1", "h2") if degree in panel.shape]
    limit = max(1.2 * float(np.concatenate([[0], *deaths]).max()), 2.0)
    axes.plot([0, limit], [0, limit], color=BACKDROP)
    for degree, marker, color in (("h1", "o", SERIES[0]), ("h2", "D", SERIES[1])):
        if degree in panel.view:
            _scatter_points(axes, panel.view[degree], s=6, marker=marker, color=color, zorder=3)
    axes.set(xlim=(0, limit), ylim=(0, limit))


def _draw_decoder_map(
    name: str, embeddings: dict[str, Any] | None, latent_sets: dict[str, np.ndarray]
) -> NamedFigures:
    if not embeddings:
        return
    figure = Figure((7, 3), layout="constrained")
    for column, (method, title) in enumerate((("pca", "PCA"), ("tsne", "t-SNE")), start=1):
        axes = figure.add_subplot(1, 2, column, title=title, xticks=[], yticks=[], frame_on=False)
        _scatter_points(axes, embeddings[method], s=5, color=BACKDROP)
        styles = itertools.cycle(itertools.product("o^sD", SERIES))
        for (label, latents), (marker, color) in zip(latent_sets.items(), styles, strict=False):
            points = embeddings[method][np.isin(embeddings["latents"], latents)]
            _scatter_points(axes, points, s=10, marker=marker, color=color, label=label)
    if 0 < len(latent_sets) <= _MAX_LEGEND_ENTRIES:
        figure.legend(*axes.get_legend_handles_labels(), loc="outside right upper")
    yield name, figure
