"""The print figures of a study."""

import itertools
import re
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from manifold_sae.core.palette import SERIES
from manifold_sae.report import study_sensitivity as sensitivity
from manifold_sae.report.study import format_level
from manifold_sae.report.study_scores import describe_score
from manifold_sae.studies.detection_limits import FOUND

_PANELS_PER_ROW = 4
_MARKER_STYLES = [{"marker": marker, "color": color} for marker in "oDs" for color in SERIES]


def draw_study(findings: dict[str, Any]) -> Iterator[tuple[str, Figure]]:
    """Yield a named figure for each section. An architecture has the same style in all."""
    for number, grid in enumerate(findings.get("sensitivity", ()), start=1):
        yield f"sensitivity-{number}", _draw_heat_maps(grid)
    sections = findings["sections"]
    archs = [*dict.fromkeys(row["arch"] for section in sections for row in section["rows"])]
    for number, section in enumerate(sections, start=1):
        words = re.findall("[a-z0-9]+", section["title"].lower())
        panels = [(section, score, describe_score(score).label) for score in section["scores"]]
        yield f"{number}-{'-'.join(words)[:60]}", draw_panel_figure(panels, archs)


def draw_panel_figure(
    panels: Sequence[tuple[dict[str, Any], str, str]], archs: Sequence[str]
) -> Figure:
    """Draw a grid of `panels`, each a (section, score, title), styled by the order of `archs`."""
    columns = min(len(panels), _PANELS_PER_ROW)
    rows = -(-len(panels) // columns)
    figure = Figure((max(3.2, 1.9 * columns), 0.35 + 1.8 * rows), layout="constrained")
    styles = dict(zip(archs, itertools.cycle(_MARKER_STYLES), strict=False))
    legend: dict[str, Any] = {}
    for index, (section, score, title) in enumerate(panels, start=1):
        axes = figure.add_subplot(rows, columns, index, title=title)
        _plot_score(axes, section, score, styles)
        handles, labels = axes.get_legend_handles_labels()
        legend |= dict(zip(labels, handles, strict=True))
    figure.legend(handles=legend.values(), loc="outside lower center", ncols=min(5, columns + 1))
    return figure


def _draw_heat_maps(grid: sensitivity.Grid) -> Figure:
    """Draw each measure of one shape by magnitude and rate."""
    size = 1.3 + 1.15 * len(grid["magnitudes"]), 1.0 + 0.28 * len(grid["rates"])
    figure = Figure(size, layout="constrained")
    figure.suptitle(sensitivity.format_title(grid))
    panels = figure.subplots(1, len(sensitivity.MEASURES), sharey=True)
    for axes, (measure, title) in zip(panels, sensitivity.MEASURES.items(), strict=True):
        rates, rows = zip(*sensitivity.arrange_cells(grid, measure).items(), strict=True)
        means = np.array(
            [[c["value"] if sensitivity.is_scored(c) else np.nan for c in row] for row in rows]
        )
        image = axes.imshow(means, cmap="Blues", vmin=0, vmax=1, aspect="auto")
        for (y, x), mean in np.ndenumerate(means):
            style = {
                "color": "white" if mean > 0.6 else "black",
                "weight": "bold" if rows[y][x]["status"] == FOUND else "normal",
                "size": 5 if np.isnan(mean) else 7,
            }
            text = textwrap.fill(sensitivity.format_mean(rows[y][x]), 7)
            axes.text(x, y, text, style, ha="center", va="center")
        axes.set_xticks(range(means.shape[1]), map(format_level, grid["magnitudes"]))
        axes.set(title=title, xlabel="magnitude")
    panels[0].set(yticks=range(len(rates)), yticklabels=rates, ylabel="rate")
    figure.colorbar(image, ax=panels, pad=0.02, label="mean (bold: found)")
    return figure


def _plot_score(axes: Axes, section: dict[str, Any], score: str, styles: dict[str, Any]) -> None:
    rows = [row for row in section["rows"] if row["estimates"][score]["value"] is not None]
    levels = [*dict.fromkeys(row["x"] for row in section["rows"])]
    is_numeric = len(levels) > 1 and all(isinstance(each, int | float) for each in levels)
    archs = [*dict.fromkeys(row["arch"] for row in rows)]
    for arch_index, arch in enumerate(archs):
        arch_rows = [row for row in rows if row["arch"] == arch]
        arch_rows.sort(key=lambda row: row["x"] if is_numeric else 0)
        offset = 0.6 * ((arch_index + 0.5) / len(archs) - 0.5)
        x = [row["x"] if is_numeric else levels.index(row["x"]) + offset for row in arch_rows]
        estimates = [
            [row["estimates"][score][key] for row in arch_rows] for key in ("value", "low", "high")
        ]
        value, low, high = np.array(estimates, float)
        style = {"ls": "-" if is_numeric else "", "markersize": 3, "elinewidth": 0.6} | styles[arch]
        axes.errorbar(x, value, np.abs([value - low, high - value]), label=arch, **style)
    if not is_numeric:
        names = [format_level(each) for each in levels] if len(levels) > 1 else []
        rotation: Any = {"rotation": 35, "ha": "right"} if len("".join(names)) > 20 else {}
        axes.set_xticks(range(len(names)), names, **rotation)
        axes.set_xlim(-0.5, len(levels) - 0.5)
    elif min(levels) > 0 and max(levels) >= 4 * min(levels) and len(levels) <= 6:
        axes.set_xscale("log")
        axes.set_xticks(levels, [format_level(each) for each in levels])
        axes.set_xticks([], minor=True)
    axes.set_xlabel(section["x"] if len(levels) > 1 else "")
    means = [row["estimates"][score]["value"] for row in rows]
    _set_y_limits(axes, means, section["axes"] == "log-log")


def _set_y_limits(axes: Axes, means: list[float], logarithmic: bool) -> None:
    """Set the y range from `means`, since one wide interval would compress the other points."""
    if logarithmic and (positive := [mean for mean in means if mean > 0]):
        axes.set(yscale="log", ylim=(min(positive) / 1.4, max(positive) * 1.4))
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter("")
    elif any(means):
        axes.set_ylim(1.15 * min(0, *means), 1.15 * max(0, *means))
