"""Print figures of an atlas's pictures, with labels that never overlap."""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import textalloc
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from manifold_sae.core.palette import ramp
from manifold_sae.report.atlas import (
    Atlas,
    format_q_value,
    format_replication,
    format_token_shape,
    format_unranked_status,
)

_COLUMN_COUNT, _ROW_COUNT = 3, 4
_PANEL_INCHES, _CONCEPT_INCHES, _TITLE_INCHES, _GAP_INCHES = 2.2, 3.2, 0.32, 0.1
_PADDING = 0.14  # of the data's extent on each side, which leaves space for labels
_LABEL_POINTS, _LINE_COLOR = 6, "#8b94a3"
DPI = 200


def number_pages[T](
    name: str, items: Sequence[T], page_size: int
) -> Iterator[tuple[str, Sequence[T]]]:
    """Yield each page's file name and items. The name is numbered if there are several pages."""
    for number, page in enumerate(itertools.batched(items, page_size), start=1):
        yield f"{name}-{number}" if len(items) > page_size else name, page


def draw_atlas_pictures(atlas: Atlas) -> Iterator[tuple[str, Figure]]:
    """Yield the named figures of the ranked features, the unranked candidates and each concept."""
    unranked_name = "unsupported" if atlas.is_tested else "shapes"
    sections = ("shapes", atlas.ranked), ("duplicates", atlas.duplicates)
    for name, entries in (*sections, (unranked_name, atlas.unranked)):
        plotted = (entry for entry in entries if len(entry.get("cloud", ())))
        panels = [(*_format_titles(entry), entry["picture"]) for entry in plotted]
        for page_name, page in number_pages(name, panels, _COLUMN_COUNT * _ROW_COUNT):
            yield page_name, _draw_picture_grid(page, _PANEL_INCHES)
    for number, concept in enumerate(atlas.concepts, start=1):
        if concept["picture"]:
            subtitle = f"{concept['group']['name']}, p = {concept['group']['p']:.4f}"
            panel = (concept["concept"], subtitle, concept["picture"])
            stem = re.sub(r"\W+", "-", concept["concept"], flags=re.ASCII)[:40].strip("-")
            yield f"concept-{number}-{stem}", _draw_picture_grid([panel], _CONCEPT_INCHES)


def _format_titles(entry: dict[str, Any]) -> tuple[str, str]:
    is_excluded = "rank" not in entry and entry["q_value"] is not None
    details = (
        entry["name"],
        format_q_value(entry["q_value"]),
        format_unranked_status(entry) if is_excluded else format_replication(entry["replication"]),
        format_token_shape(entry),
    )
    rank = f"{entry['rank']}. " if "rank" in entry else ""
    return rank + entry["label"], ", ".join(filter(None, details))


def _draw_picture_grid(panels: Sequence[tuple[str, str, dict[str, Any]]], side: float) -> Figure:
    """Draw (title, subtitle, picture) panels of `side` inches, at fixed positions."""
    rows = list(itertools.batched(panels, _COLUMN_COUNT))
    column_pitch, row_pitch = side + _GAP_INCHES, side + _GAP_INCHES + _TITLE_INCHES
    width, height = _GAP_INCHES + column_pitch * len(rows[0]), row_pitch * len(rows)
    # Text extents depend on the resolution, so they are measured at that of the saved file.
    figure = Figure((width, height), dpi=DPI)
    FigureCanvasAgg(figure)
    for row_index, row in enumerate(rows):
        for column_index, (title, subtitle, picture) in enumerate(row):
            x = _GAP_INCHES + column_index * column_pitch
            y = height - (row_index + 1) * row_pitch + _GAP_INCHES
            axes = figure.add_axes((x / width, y / height, side / width, side / height))
            _add_heading(axes, title, 1 + 0.17 / side, size=7, weight="bold")
            _add_heading(axes, subtitle, 1 + 0.05 / side, size=6, color="#5b6575")
            _plot_picture(axes, picture)
            axes.set_visible(False)  # `textalloc` redraws the figure for each panel
    for axes in figure.axes:
        axes.set_visible(True)
    return figure


def _add_heading(axes: Axes, text: str, y: float, **style: Any) -> None:
    """Write `text` at the height `y`, in axes units, truncated to the width of `axes`."""
    heading = axes.text(0, y, text, transform=axes.transAxes, **style)
    while (ratio := axes.bbox.width / heading.get_window_extent().width) < 1:
        text = text[: min(len(text) - 1, int(ratio * len(text)))]
        heading.set_text(f"{text.rstrip(' ·,')}…")


def _plot_picture(axes: Axes, picture: dict[str, Any]) -> None:
    colormap, bounds = ramp(picture["cyclic"]), picture["bounds"][:2]
    half_side = (0.5 + _PADDING) * (np.ptp(bounds, axis=1).max() or 1)
    xlim, ylim = bounds.mean(1, keepdims=True) + np.array([-half_side, half_side])
    axes.set(xlim=xlim, ylim=ylim, xticks=[], yticks=[])
    axes.spines[:].set(visible=True, color="#e2e5ea")
    means, depth_order = picture["means"][:, :2], picture["cloud"][:, 2].argsort()
    style: dict[str, Any] = {"s": 4, "alpha": 0.35} if len(means) else {"s": 6}
    colors = colormap(picture["colour"][depth_order])
    x, y = picture["cloud"][depth_order, :2].T
    axes.scatter(x, y, c=colors, lw=0, **style)
    if not len(means):
        return
    if picture["is_ordered"]:
        path = np.vstack([means, means[:1]]) if picture["cyclic"] else means
        axes.plot(*path.T, color=_LINE_COLOR, lw=0.6, zorder=2)
    colors = colormap(picture["token_colour"])
    x, y = means.T
    axes.scatter(x, y, s=18, c=colors, edgecolors="white", lw=0.5, zorder=3)
    # With `draw_all=False`, a label that has no free position is omitted.
    textalloc.allocate(
        axes,
        x[picture["labeled"]],
        y[picture["labeled"]],
        [picture["names"][index] for index in picture["labeled"]],
        x_scatter=x,
        y_scatter=y,
        textsize=_LABEL_POINTS,
        margin=0.01,
        min_distance=0.025,
        max_distance=0.16,
        draw_all=False,
        linecolor=_LINE_COLOR,
        linewidth=0.4,
        va="bottom",
        zorder=4,
    )
