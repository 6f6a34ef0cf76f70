"""HTML cards for Jupyter. All text is escaped, and a card has no scripts or remote resources."""

import base64
import io
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

# Styles are inline because notebook viewers strip <style>. Colors are inherited for dark themes.
_CARD_TEMPLATE = """
<div style="margin: 0.3em 0; overflow-wrap: anywhere">
<div style="font-size: 1.15em; font-weight: 600">{{ title }}</div>
<div style="display: flex; flex-wrap: wrap; column-gap: 1.8em; margin: 0.4em 0">
{% for label, value in facts.items() %}
<div><div style="font-size: 0.85em; opacity: 0.7">{{ label }}</div><b>{{ value | text }}</b></div>
{% endfor %}
</div>
<div style="display: flex; flex-wrap: wrap">
{% for tile in tiles %}
<div style="width: 112px; margin: 0.3em 0.8em 0.3em 0; font-size: 0.85em; line-height: 1.3">
<img src="data:image/png;base64,{{ tile | png }}" width="112" height="112" alt="">
<div><b>{{ tile.name }}</b></div><div style="opacity: 0.7">{{ tile.caption }}</div>
</div>
{% endfor %}
</div>
{% if rows %}
{% set cell = "padding: 0.2em 0.6em; text-align: right; white-space: nowrap" %}
<div style="overflow-x: auto"><table>
<thead><tr>{% for key in rows[0] %}<th style="{{ cell }}">{{ key }}</th>{% endfor %}</tr></thead>
<tbody>
{% for row in rows %}
<tr>{% for value in row.values() %}<td style="{{ cell }}">{{ value | text }}</td>{% endfor %}</tr>
{% endfor %}
</tbody>
</table></div>
{% endif %}
{% for note in notes %}<div style="opacity: 0.7">{{ note }}</div>{% endfor %}
</div>
"""


class Tile(NamedTuple):
    """A scatter plot thumbnail."""

    name: str
    caption: str
    cloud: Tensor
    """[n, 3]: the horizontal, vertical and depth coordinates. Depth increases toward the viewer."""
    color: Tensor
    """[n]: the colormap coordinates, in [0, 1]."""
    cyclic: bool


def render_card(
    title: str,
    facts: Mapping[str, Any],
    *,
    tiles: Sequence[Tile] = (),
    rows: Sequence[Mapping[str, Any]] = (),
    notes: Sequence[str] = (),
) -> str:
    """Render a summary card.

    Args:
        title: The heading.
        facts: Labeled values, shown in one row.
        tiles: Thumbnails, shown as a gallery.
        rows: Table rows. The keys of the first row are the column headers.
        notes: Footnotes.

    Returns:
        An HTML fragment.
    """
    from jinja2 import Environment  # imported lazily, like Matplotlib: only notebooks need it

    environment = Environment(autoescape=True, trim_blocks=True)
    environment.filters |= {"text": _format_value, "png": _render_png}
    template = environment.from_string(_CARD_TEMPLATE)
    return template.render(title=title, facts=facts, tiles=tiles, rows=rows, notes=notes)


def format_truncation_note(shown_count: int, total_count: int, item_name: str) -> list[str]:
    """Format the footnote of a truncated list.

    Args:
        shown_count: The number of items shown.
        total_count: The number of items in the full list.
        item_name: The plural noun for the items.

    Returns:
        A list of one note, or an empty list if all items are shown.
    """
    note = f"Showing {shown_count} of {total_count:,} {item_name}."
    return [note] if shown_count < total_count else []


def _format_value(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:z.3f}"
    return "–" if value is None else f"{value:,}" if type(value) is int else str(value)


def _render_png(tile: Tile) -> str:
    from matplotlib.figure import Figure

    from manifold_sae.core.palette import ramp

    figure, file = Figure((1, 1), facecolor="#f5f6f8"), io.BytesIO()
    axes = figure.add_axes((0, 0, 1, 1))
    depth_order = tile.cloud[:, 2].argsort()
    colors = ramp(tile.cyclic)(tile.color[depth_order].numpy())
    x, y, _ = tile.cloud[depth_order].T
    marker_size = 18 if len(tile.color.unique()) < 30 else 5  # enlarge sparse discrete points
    axes.scatter(x, y, s=marker_size, lw=0, c=colors)
    axes.margins(0.12)
    axes.axis("equal")
    axes.set_axis_off()
    figure.savefig(file, format="png", dpi=224)
    return base64.b64encode(file.getvalue()).decode()
