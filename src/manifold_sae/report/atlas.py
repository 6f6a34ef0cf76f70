"""The atlas of a discovery: its stored entries, its ranking table and its page."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np

from manifold_sae.core.files import read_document
from manifold_sae.discovery.display import compute_path_coordinate
from manifold_sae.language.labels import build_token_label, format_token, shorten_token
from manifold_sae.pipelines.atlas import build_shape_label, list_candidates
from manifold_sae.pipelines.exploration import PICTURES_FILE, SUMMARY_FILE
from manifold_sae.report import glossary
from manifold_sae.report.contents import compute_axis_limits, read_views
from manifold_sae.report.language import build_discovery_tables
from manifold_sae.report.table import Page, Rows, build_feature_table

_MAX_LABELS = 40
_MAX_ORDERED_LABELS = 17
_BOUNDS_PERCENTILES, _TOKEN_BOUNDS_PERCENTILES = (1, 99), (5, 95)
_SMALLEST_Q_VALUE = 1e-300


@dataclass(frozen=True)
class Atlas:
    """The stored results of a discovery.

    An entry is a record of `summary.json`. If it is plotted, it also has its arrays, and its
    `picture`: see `_build_picture`.
    """

    summary: dict[str, Any]
    ranked: list[dict[str, Any]]
    """The entries that passed the test, the best supported first. Each has a `rank`, from 1."""
    duplicates: list[dict[str, Any]]
    """The entries that passed the test, but repeat a better supported one."""
    unranked: list[dict[str, Any]]
    """The entries that failed the test or were never tested."""
    concepts: list[dict[str, Any]]
    """The probes. Those that found a group have a `picture`."""
    map: dict[str, Any] | None

    @property
    def entries(self) -> list[dict[str, Any]]:
        return self.ranked + self.duplicates + self.unranked

    @property
    def is_tested(self) -> bool:
        """False for a discovery that a release without the test stored."""
        return self.summary.get("fdr") is not None


def read_atlas(directory: Path) -> Atlas:
    """Read the summary, arrays and contexts of the discovery in `directory`."""
    summary = read_document(directory / SUMMARY_FILE, "summary")
    pictures, views = read_document(directory / PICTURES_FILE, "pictures"), read_views(directory)
    arrays = [views["features"][str(index)] for index in range(len(views.get("features", ())))]
    if "plotted" not in pictures:
        _migrate_unranked_discovery(summary, pictures, arrays)
    arrays_by_name = dict(zip(pictures["plotted"], arrays, strict=True))
    entries = []
    for record in list_candidates(summary):
        entry = record | {"id": record["name"].replace(" ", "-")}
        if view := arrays_by_name.get(record["name"]):
            tokens = record["tokens"] if "means" in view else []
            contexts = pictures["contexts"].get(record["name"])
            entry |= view | {"picture": _build_picture(view, tokens, contexts, is_ordered=False)}
        entries.append(entry)
    ranked_count = len(summary["ranked"])
    ranked = [entry | {"rank": rank} for rank, entry in enumerate(entries[:ranked_count], start=1)]
    concepts = [
        probe | {"picture": picture and _build_concept_picture(probe, picture)}
        for probe, picture in zip(summary["probes"], pictures["probes"], strict=True)
    ]
    duplicates = [entry for entry in entries[ranked_count:] if entry.get("duplicate_of")]
    unranked = [entry for entry in entries[ranked_count:] if not entry.get("duplicate_of")]
    return Atlas(summary, ranked, duplicates, unranked, concepts, views.get("map"))


def _migrate_unranked_discovery(
    summary: dict[str, Any], pictures: dict[str, Any], arrays: list[dict[str, Any]]
) -> None:
    """Convert, in place, the documents of a release that neither tested nor ranked features."""
    untested = {"q_value": None, "replication": None}
    groups, families = summary["features"], summary["families"]
    summary["ranked"], pictures["contexts"] = [], {}
    for record in groups:
        record |= untested | {"name": f"group {record['group']}"}
        record["label"] = build_shape_label(record)
    for record, picture in zip(groups, pictures.get("features", ()), strict=False):
        if tokens := picture["tokens"]:
            record |= {"tokens": tokens, "label": build_token_label(tokens, range(len(tokens)))}
            pictures["contexts"][record["name"]] = picture["contexts"]
    pictures["plotted"] = [record["name"] for record in groups[: len(arrays)]]
    for record in families:
        record |= untested | {"name": f"family {record['gate']}", "kind": None}
        record["label"] = build_token_label(record["tokens"], range(len(record["tokens"])))
    for record, picture in zip(families, pictures.get("families", ()), strict=False):
        token_color = compute_path_coordinate(np.array(picture["means"]))
        record["label"] = build_token_label(record["tokens"], token_color)
        arrays.append(_convert_token_picture(picture, token_color, is_cyclic=False))
        pictures["plotted"].append(record["name"])
        pictures["contexts"][record["name"]] = picture["contexts"]


def _convert_token_picture(
    picture: dict[str, Any], token_color: np.ndarray, is_cyclic: bool
) -> dict[str, Any]:
    """Convert JSON lists of `means`, `points` and each point's token index to a view's arrays."""
    padding = ((0, 0), (0, max(0, 3 - len(picture["means"][0]))))
    return {
        "cloud": np.pad(picture["points"], padding),
        "colour": token_color[picture["words"]],
        "means": np.pad(picture["means"], padding),
        "token_colour": token_color,
        "cyclic": is_cyclic,
    }


def _build_concept_picture(probe: dict[str, Any], picture: dict[str, Any]) -> dict[str, Any]:
    token_color = np.arange(len(probe["words"])) / len(probe["words"])
    view = _convert_token_picture(picture, token_color, probe["cyclic"])
    return _build_picture(view, probe["words"], picture.get("contexts"), is_ordered=True)


def _build_picture(
    view: dict[str, Any], tokens: list[str], contexts: list[Any] | None, is_ordered: bool
) -> dict[str, Any]:
    """Collect what the page and the print figures draw for n points and t tokens on k axes.

    Returns:
        `cloud`, [n, k], with its `colour` and `contexts`; `means`, [t, k], with `token_colour` and
        `names`; `labeled`, the token indices to label, by priority; `bounds`, [k, 2], which hold
        every mean and exclude outlying points; `is_ordered`, whether a line joins the means.
    """
    cloud = view["cloud"]
    means = view.get("means", cloud[:0])
    percentiles = _TOKEN_BOUNDS_PERCENTILES if len(means) else _BOUNDS_PERCENTILES
    extremes = np.percentile(cloud, percentiles, axis=0) if len(cloud) else cloud.sum(0)
    visible = np.vstack([extremes, means])
    # Consecutive words of a long list lie close together, so every `step`-th one is labeled.
    step = -(-len(tokens) // _MAX_ORDERED_LABELS) if is_ordered else 1
    return {
        "cloud": cloud,
        "colour": view["colour"],
        "cyclic": bool(view["cyclic"]),
        "contexts": contexts,
        "means": means,
        "token_colour": view.get("token_colour", np.zeros(0)),
        "names": [shorten_token(token) for token in tokens],
        "labeled": list(range(0, len(tokens), step))[:_MAX_LABELS],
        "is_ordered": is_ordered,
        "bounds": np.stack([visible.min(0), visible.max(0)], axis=1),
    }


def format_q_value(q_value: float | None) -> str:
    """Format a q-value with two significant digits, or None as "not tested"."""
    if q_value is None:
        return "not tested"
    if q_value < _SMALLEST_Q_VALUE:
        return f"q < {_SMALLEST_Q_VALUE:.0e}"
    return f"q = {q_value:.2g}" if q_value >= 1e-3 else f"q = {q_value:.1e}"


def format_replication(replication: dict[str, Any] | None) -> str:
    """Format whether a feature returns in the second SAE. Empty if there was none."""
    if replication is None:
        return ""
    return "replicated" if replication["returns"] else "not replicated"


def format_unranked_status(entry: dict[str, Any]) -> str:
    """State why `entry` of a tested discovery has no rank."""
    return f"duplicate of {name}" if (name := entry.get("duplicate_of")) else "not supported"


def describe_outcome(summary: dict[str, Any]) -> str:
    """State how many candidates passed the test, or what it means that none did."""
    records = list_candidates(summary)
    ranked = records[: len(summary["ranked"])]
    level = f"at a false discovery rate of {100 * summary['fdr']:g}%"
    if not ranked:
        return (
            f"No feature passed the test, of {summary['tested_count']:,} candidates {level}. That "
            "does not show that there are none: a rare or faint feature needs more rows, and the "
            "SAE may have missed it. `msae study sensitivity` measures the weakest planted shape "
            "that training and discovery find in your activations."
        )
    text = f"{len(ranked):,} of {summary['tested_count']:,} candidates passed the test {level}."
    if duplicate_count := sum(bool(record.get("duplicate_of")) for record in records):
        text += f" Duplicates of these, not counted: {duplicate_count:,}."
    if replications := [record["replication"] for record in ranked if record["replication"]]:
        text += f" Replicated in the second SAE: {sum(r['returns'] for r in replications):,}."
    return text


def build_ranking_table(summary: dict[str, Any], row_count: int) -> Rows:
    """Format the `row_count` best-supported features of `summary`, with a header."""
    ranked = list_candidates(summary)[: min(row_count, len(summary["ranked"]))]
    return [["", "Name", "Latents", "Rate", "Evidence", "", "Label"]] + [
        [
            f"{rank}.",
            record["name"],
            str(len(record["latents"])),
            f"{record['rate']:.2%}",
            format_q_value(record["q_value"]),
            format_replication(record["replication"]),
            record["label"] + (f" ({kind})" if (kind := format_token_shape(record)) else ""),
        ]
        for rank, record in enumerate(ranked, start=1)
    ]


def format_token_shape(record: dict[str, Any]) -> str:
    """Format the shape of a feature that is labeled by its tokens. Otherwise return ""."""
    return build_shape_label(record) if record.get("tokens") and record.get("shape") else ""


def build_atlas_page(directory: Path, report_directory: Path) -> Page:
    """Build the page of the discovery in `directory`, with links relative to `report_directory`."""
    atlas = read_atlas(directory)
    entries = atlas.entries
    links = {
        name: quote(Path(os.path.relpath(directory / path, report_directory)).as_posix())
        for name, path in atlas.summary.get("pages", {}).items()
        if (directory / path).is_file()
    }
    measures = dict(build_feature_table(entry for entry in entries if entry["kind"] is not None))
    data = {
        "map": atlas.map,
        "features": [_build_script_entry(entry) for entry in entries],
        "concepts": [{"name": c["concept"], "picture": c["picture"]} for c in atlas.concepts],
    }
    context = {
        "atlas": atlas,
        "entries": {entry["name"]: entry for entry in entries},
        "links": links,
        "rows": measures,
        "measures": glossary.MEASURES,
        "tables": build_discovery_tables(atlas.summary),
        "outcome": describe_outcome(atlas.summary) if atlas.is_tested else None,
        "format_q_value": format_q_value,
        "format_replication": format_replication,
        "format_token_shape": format_token_shape,
        "format_unranked_status": format_unranked_status,
    }
    return "atlas.html", data, context


def _build_script_entry(entry: dict[str, Any]) -> dict[str, Any]:
    keys = ("id", "name", "label", "latents", "reason", "not_applicable", "points", "picture")
    fields = {key: entry[key] for key in (*keys, "tuning", "tuned", "h1", "h2") if key in entry}
    fields["tokens"] = [format_token(token) for token in entry.get("tokens", ())]
    fields["kind"] = entry["kind"].replace("_", " ") if entry.get("shape") else ""
    if "picture" in entry:
        fields["limits"] = compute_axis_limits(entry["cloud"][:, :3])
    return fields
