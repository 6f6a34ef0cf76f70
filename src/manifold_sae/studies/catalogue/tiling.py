"""The tiling law of Michaud, Gorton and McGrath (arXiv 2509.02565), in worlds that satisfy it.

If rates fall as i^−(1+α) and a manifold's loss as n^−β in its latents, then the features found
grow as N when α < β, and otherwise as N^((1+β)/(1+α)).
"""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from manifold_sae.studies.catalogue.scales import build_sweep
from manifold_sae.studies.summary import Section, fit_exponents, select_rows, summarize_scores
from manifold_sae.studies.sweep import Sweep

ALPHA = 1.0

_ONE, _MANY = "one manifold", "many manifolds"
# With one code entry per point, theory gives β = 2 / n.
_SPHERE_DIMENSIONS = {"circles": 1, "6-spheres": 6}
_MANIFOLD_COUNT = 96
# BatchTopK would assign two adjacent tiles to one row and none to another. At the default learning
# rate, most TopK latents die in a world with so few features.
_TILING_ARCHS: dict[str, Any] = {"topk": {"lr": 0.01}}
_SAMPLES = {"quick": 100_000, "small": 1_000_000, "full": 20_000_000}
_WIDTHS = {"quick": [32, 128], "small": [32, 64, 128, 256], "full": [32, 64, 128, 256]}


def build_sweeps(scale: str) -> dict[str, Sweep]:
    """Build the sweeps over widths for one manifold and for many manifolds."""

    def sweep_widths(worlds: dict[str, Any], widths: list[int], **fields: Any) -> Sweep:
        base = build_sweep(scale, _SAMPLES[scale], worlds=worlds, grid={"width": widths}, **fields)
        settings = base.settings | {"batch_size": 512}
        return base.replace(settings=settings, scoring={"samples": 10_000})

    one = {
        _format_world_label(kind, 1): _build_world_spec(n, 1, l0=1)
        for kind, n in _SPHERE_DIMENSIONS.items()
    }
    many = {
        _format_world_label(kind, l0): _build_world_spec(n, _MANIFOLD_COUNT, l0)
        for kind, n in _SPHERE_DIMENSIONS.items()
        for l0 in ((1,) if n == 1 else (1, n + 1))
    }
    narrower = [width // 2 for width in _WIDTHS[scale]]
    return {
        _ONE: sweep_widths(one, narrower, archs=_TILING_ARCHS),
        _MANY: sweep_widths(many, _WIDTHS[scale], archs=_TILING_ARCHS | {"adaptive": {}}),
    }


def predict_exponent(beta: Any) -> Any:
    """Return min(1, (1 + `beta`) / (1 + `ALPHA`)) for an array `beta`."""
    return ((1 + beta) / (1 + ALPHA)).clip(max=1)


def _format_world_label(kind: str, l0: int) -> str:
    return f"{kind}, L0 {l0}"


def _build_world_spec(n: int, count: int, l0: int) -> dict[str, Any]:
    shape = "circle" if n == 1 else {"kind": "sphere", "dim": n}
    return {
        "name": "tiling",
        "d": 64,
        "active": 1,
        "manifolds": [{"shape": shape}] * count,
        "manifold_rates": {"max": 1, "min": count ** -(1 + ALPHA), "exponent": 1 + ALPHA},
        "defaults": {"l0": l0},
    }


def build_sections(runs: pd.DataFrame) -> Iterator[Section]:
    """Yield the tiling curves, and the predicted and measured exponents."""
    by, many = ["world", "arch", "seed"], select_rows(runs, part=_MANY)
    for world, table in many.groupby("world", sort=False):
        yield summarize_scores(
            table, f"Tiling: {world}", "width", ("manifolds_found", "fvu"), axes="log-log"
        )
    fits = fit_exponents(many, "width", ["manifolds_found"], by)
    if len(single := fit_exponents(select_rows(runs, part=_ONE), "width", ["fvu"], by)):
        beta = -single.pop("fvu_exponent")
        single = single.assign(beta=beta, predicted_exponent=predict_exponent(beta.to_numpy()))
        fits = fits.merge(single, how="outer") if len(fits) else single
    note = (
        f"One of {_MANIFOLD_COUNT} manifolds is on in each row, with rates that fall as rank^−2, "
        "so α is 1. β is measured in a world of one such manifold. An L0 of 1 forces tiling, and "
        "an L0 of 7 lets a 6-sphere be spanned."
    )
    scores = ("beta", "predicted_exponent", "manifolds_found_exponent")
    yield summarize_scores(fits, "The tiling law", "world", scores, note)
