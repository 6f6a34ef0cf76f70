"""The Jupyter card of a world."""

from collections.abc import Mapping
from typing import Any

from manifold_sae.core.html_cards import Tile, format_truncation_note, render_card
from manifold_sae.manifolds.projection import compute_view_matrix
from manifold_sae.worlds.spec import WorldSpec
from manifold_sae.worlds.truth import Batch, Firings

_MAX_TILES = 24
_MAX_POINTS = 600


def render_world_card(
    spec: WorldSpec, seed: int | None, batch: Batch, background: Mapping[str, Any] | None = None
) -> str:
    """Render a world's summary, and a thumbnail of its manifolds' points in `batch`, as HTML.

    `background` is that entry of a planted world's `describe()`.
    """
    facts: dict[str, Any] = {
        "d": batch.x.shape[1],
        "scalars": spec.scalars.count,
        "manifolds": len(spec.manifolds),
    }
    if background is None:
        title = "World"
        facts |= {"true L0": f"{batch.l0:.1f}", "noise": f"{spec.noise:g}", "seed": seed}
    else:
        title = "Planted world"
        facts |= {"planted L0": f"{batch.l0:.2f}", "seed": seed} | select_background_facts(
            background
        )
    # Use a stride, since the first manifolds may all have the same kind.
    step = max(1, -(-len(batch.manifolds) // _MAX_TILES))
    tiles = [_build_tile(firings) for firings in batch.manifolds[::step]]
    notes = format_truncation_note(len(tiles), len(batch.manifolds), "manifolds")
    return render_card(f"{title}: {spec.name}", facts, tiles=tiles, notes=notes)


def select_background_facts(background: Mapping[str, Any]) -> dict[str, Any]:
    """Label the model, the layer and the row counts in the description of a background."""
    return {
        key.replace("_", " "): value
        for key, value in background.items()
        if key in ("model", "layer") or key.endswith("_rows")
    }


def _build_tile(firings: Firings) -> Tile:
    shape = firings.manifold.shape
    cloud = firings.embedded[:_MAX_POINTS].cpu() @ compute_view_matrix(shape)
    color = shape.color_coordinate(firings.points[:_MAX_POINTS].cpu())
    rate = len(firings.rows) / firings.height
    caption = f"span {shape.span}, on in {rate:.{1 if rate >= 0.01 else 2}%} of rows"
    return Tile(firings.manifold.name, caption, cloud, color, shape.cyclic)
