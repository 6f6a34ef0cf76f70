"""Print figures of a decomposition and of the difficulty study."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from manifold_sae.core.files import read_document
from manifold_sae.pipelines import difficulty
from manifold_sae.sentences import output_files

_HISTOGRAM_COLUMNS = ("cosine", "m90", "effective_atoms", "jaccard")
_PROBE_INPUTS = ("reconstruction", "residual", "residual_norm")


def draw_decomposition(directory: Path) -> Iterator[tuple[str, Figure]]:
    """Yield the named figures of a decomposition, from the row sample that its report draws."""
    views = output_files.read_views(directory)
    length_column = output_files.read_summary(directory)["length"]
    rows = pd.DataFrame(views["numbers"], dtype=float)[views["sampled"]]

    columns = [name for name in _HISTOGRAM_COLUMNS if name in rows]
    figure, panels = _create_panels(len(columns))
    for axes, name in zip(panels, columns, strict=True):
        axes.hist(rows[name].dropna(), bins=30)
        axes.set(xlabel=name, ylabel="sentences")
    yield "distributions", figure

    columns = [name for name in (length_column, "density", "m90") if name in rows]
    figure, panels = _create_panels(len(columns))
    for axes, name in zip(panels, columns, strict=True):
        axes.scatter(rows[name], rows["cosine"], s=4, lw=0, alpha=0.5, rasterized=True)
        axes.set(xlabel=name, ylabel="cosine")
    yield "correlations", figure

    if firing_counts := sorted(filter(None, views["atoms"]["firings"]), reverse=True):
        figure, (axes,) = _create_panels(1)
        axes.loglog(np.arange(1, len(firing_counts) + 1), firing_counts)
        axes.set(xlabel="atom rank", ylabel="sentences")
        yield "usage", figure


def draw_difficulty(directory: Path) -> Iterator[tuple[str, Figure]]:
    """Yield the named figures of a difficulty study: its estimates against the SAE's width."""
    findings = read_document(directory / difficulty.FINDINGS_FILE, f"{difficulty.KIND}-findings")
    for name, rows, keys in (
        ("scaling", findings["widths"], ("mean(cosine)", "mean(m90)", "cosine_length")),
        ("probes", findings["probes"]["widths"], _PROBE_INPUTS),
    ):
        figure, panels = _create_panels(len(keys))
        for axes, key in zip(panels, keys, strict=True):
            _plot_estimates(axes, rows, key)
        yield name, figure


def _create_panels(count: int) -> tuple[Figure, list[Axes]]:
    figure = Figure((2.3 * count, 2), layout="constrained")
    return figure, list(figure.subplots(1, count, squeeze=False)[0])


def _plot_estimates(axes: Axes, rows: list[dict[str, Any]], key: str) -> None:
    widths = [row["width"] for row in rows]
    value, low, high = (
        np.array([(row[key] or {}).get(field) for row in rows], dtype=float)
        for field in ("value", "low", "high")
    )
    axes.plot(widths, value, marker="o", markersize=3)
    axes.vlines(widths, low, high)
    axes.set(title=key, xlabel="width", xscale="log")
    axes.set_xticks(widths, [f"{width:,}" for width in widths])
    axes.minorticks_off()
