"""Tables of probes, lobes and steering, and the steering page."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from manifold_sae.core.errors import UserError
from manifold_sae.core.files import read_document
from manifold_sae.pipelines.language import OUTCOMES_FILE, STEERING_FILE
from manifold_sae.report.table import Page, Rows, format_value

_PROBE_COLUMNS = {
    "latents": ("Latents", 0),
    "recall": ("Recall", 2),
    "precision": ("Precision", 2),
    "share": ("Share", 2),
    "dimension": ("Dimension", 0),
    "neighbours": ("Neighbours", 2),
    "agreement": ("Agreement", 2),
    "p": ("p", 4),
    "circularity": ("Circularity", 2),
    "separability": ("Separability", 2),
    "mixture_index": ("Mixture", 2),
}
_METHODS = {
    "group": "The group",
    "random": "A random subspace of its rank",
    "scalars": "As many best scalar latents",
    "span": "The words' own span, with no SAE",
    "patch": "The whole state, patched",
}
_RATES = {
    "success": "Success",
    "outright": "Outright",
    "amplified": "Amplified",
    "left_out": "Left out",
    "midpoints": "Midpoints",
}


def build_discovery_tables(summary: dict[str, Any]) -> dict[str, Rows]:
    """Format the probes and lobes of a discovery.

    Args:
        summary: The discovery's summary.

    Returns:
        Rows of cells under `probes` and `lobes`, for those that `summary` has.
    """
    tables = {}
    if probes := summary["probes"]:
        groups = [probe["group"] or {} for probe in probes]
        raw = [probe["activations"] or {} for probe in probes]
        tables["probes"] = [
            ["", *(probe["concept"] for probe in probes)],
            ["Mentions", *(format_value(probe["mentions"], 0) for probe in probes)],
            ["Words seen", *(f"{len(p['words'])} of {p['listed']}" for p in probes)],
            ["Held by", *(group.get("name", "none") for group in groups)],
            ["Axes", *(", ".join(str(a + 1) for a in g.get("axes", ())) or "–" for g in groups)],
            *(
                [label, *(format_value(group.get(key), digits) for group in groups)]
                for key, (label, digits) in _PROBE_COLUMNS.items()
            ),
            ["Agreement without an SAE", *(format_value(each.get("agreement"), 2) for each in raw)],
        ]
    if summary["lobes"]:
        digits = {"cosine": 3, "null": 3, "z": 1, "p": 3}
        tables["lobes"] = [["Lobes: firing together in", *digits]] + [
            [name, *(format_value(test[key], count) for key, count in digits.items())]
            for name, test in summary["lobes"].items()
        ]
    return tables


def build_steering_tables(result: dict[str, Any]) -> dict[str, Rows]:
    """Format a steering result.

    Args:
        result: The return value of `steer`.

    Returns:
        Rows of cells under `methods`, `ranks` and `prompts`.
    """
    ranks = result["ranks"] | {
        f"all {result['group']['rank']}": result["methods"]["group"]["success"]
    }
    return {
        "methods": [["Moving", *_RATES.values()]]
        + [
            [_METHODS[name], *(format_value(rates[key], 2) for key in _RATES)]
            for name, rates in result["methods"].items()
        ],
        "ranks": [
            ["Rank", *ranks],
            ["Success", *(format_value(rate, 2) for rate in ranks.values())],
        ],
        "prompts": [["Prompt", "Words known", "Pairs", "Success"]]
        + [
            [p["text"], str(p["known"]), str(p["pairs"]), format_value(p["success"], 2)]
            for p in result["prompts"]
        ],
    }


def _build_steering_page(directory: Path) -> Page:
    if not (directory / OUTCOMES_FILE).exists():
        raise UserError(f"{directory} is unfinished; run `msae steer` again to resume it")
    result = read_document(directory / OUTCOMES_FILE, "outcomes")
    data = {"result": result}
    return "steering.html", data, data | {"tables": build_steering_tables(result)}


PAGES: dict[str, Callable[[Path], Page]] = {STEERING_FILE: _build_steering_page}
