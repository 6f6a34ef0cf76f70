"""HTML rendering of a page. All text is escaped, and there are no scripts or remote resources."""

import base64
from functools import cache
from itertools import cycle, islice
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from manifold_sae.core.palette import SERIES

SIGNATURE = '<meta name="generator" content="manifold-sae-bench page">'

_PLOT_SIZE, _PLOT_MARGIN = 300, 14
_VISIBLE_WHITESPACE = str.maketrans({"\n": "↵", "\r": "↵", "\t": "⇥"})


def render_page(page: Any, is_document: bool) -> str:
    """Render a `LatentPage`.

    Args:
        page: The content.
        is_document: Whether to return a whole document, instead of a fragment for a notebook.

    Returns:
        The HTML.
    """
    colors = [*islice(cycle(SERIES[:-1]), len(page.segments))]  # the labels have the last color
    body = _render_template(
        "page.html",
        page=page,
        peak=max(abs(page.histogram.edges[0]), page.histogram.edges[-1]),
        colors=colors,
        plot=_render_plot(page.segments, colors) if page.segments else None,
    )
    if not is_document:
        return body
    return _render_template("document.html", title=page.name, signature=SIGNATURE, body=body)


def _render_template(name: str, **context: Any) -> str:
    return _create_environment().get_template(name).render(**context)


@cache
def _create_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("manifold_sae.latents"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "format_count": "{:,}".format,
        "format_number": _format_number,
        "format_percent": lambda fraction: f"{_format_number(100 * fraction)}%",
        "show_whitespace": lambda text: text.translate(_VISIBLE_WHITESPACE),
    }
    return environment


def _format_number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:z.3g}"


def _render_plot(segments: list[Any], colors: list[str]) -> str:
    """Render the segments' points as base64 SVG, since notebooks strip inline SVG."""
    clouds = [np.array(segment.points) * (1, -1) for segment in segments]
    low, high = np.concatenate(clouds).min(0), np.concatenate(clouds).max(0)
    scale = (_PLOT_SIZE - 2 * _PLOT_MARGIN) / ((high - low).max() or 1)
    clouds = [(cloud - (low + high) / 2) * scale + _PLOT_SIZE / 2 for cloud in clouds]
    layers = [
        {"color": color, "points": cloud.round(1).tolist(), "center": cloud.mean(0).round(1)}
        for cloud, color in zip(clouds, colors, strict=True)
    ]
    return base64.b64encode(
        _render_template("plot.svg", size=_PLOT_SIZE, layers=layers).encode()
    ).decode()
