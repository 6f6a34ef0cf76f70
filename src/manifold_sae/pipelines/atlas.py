"""The labels, arrays and contexts from which the atlas of a discovery is drawn."""

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from manifold_sae.discovery import Discovery, Family, Feature
from manifold_sae.discovery.display import (
    compute_coordinate,
    compute_path_coordinate,
    fit_projection,
    scale_to_unit_range,
)
from manifold_sae.geometry.cloud import Array, Indices
from manifold_sae.language.labels import (
    FeatureTokens,
    build_token_label,
    count_tokens,
    read_feature_tokens,
)
from manifold_sae.language.tokens import Context, read_contexts
from manifold_sae.pipelines.views import (
    build_diagram_views,
    compute_point_count,
    compute_tuning_curves,
    prefix_keys,
)
from manifold_sae.sources import Shards

MAX_PLOTTED = 400


class AtlasData(NamedTuple):
    """The plot data of the first `MAX_PLOTTED` candidates."""

    plotted: list[Feature]
    views: dict[str, Tensor]
    """Arrays keyed by `features/INDEX/NAME`, where INDEX refers to `plotted`."""
    contexts: dict[str, list[Context]]
    """The context of each plotted point, by feature name. Empty without tokens."""


class _Layout(NamedTuple):
    """A feature's n rows and t tokens on its plot's axes, each with a coordinate in [0, 1]."""

    cloud: Array
    color: Array
    means: Array
    token_color: Array


def list_candidates(summary: dict[str, Any]) -> list[dict[str, Any]]:
    """List the records of the groups and families of `summary`: by rank, then by q-value."""
    ranks = {name: rank for rank, name in enumerate(summary["ranked"])}
    return sorted(
        summary["features"] + summary["families"],
        key=lambda record: (
            ranks.get(record["name"], len(ranks)),
            np.inf if record["q_value"] is None else record["q_value"],
        ),
    )


def build_shape_label(record: dict[str, Any]) -> str:
    """Label a feature without tokens by its shape, or else by its span."""
    if record.get("shape"):
        points = f" of {record['points']} points" if record["points"] else ""
        return record["kind"].replace("_", " ") + points
    span = record.get("span") or 0
    return f"unnamed, in {span} dimensions" if span > 1 else "unnamed"


def build_atlas_data(
    summary: dict[str, Any], discovery: Discovery, shards: Shards | None
) -> AtlasData:
    """Project the candidates of a discovery, and add `label` and `tokens` to their records.

    Args:
        summary: The result of `discovery.to_dict`, which is modified in place.
        discovery: The discovery.
        shards: The activations in which it was made, if they have tokens.

    Returns:
        The plot data.
    """
    features = {f.name: f for f in (*discovery.features.values(), *discovery.families.values())}
    records, data = list_candidates(summary), AtlasData([], {}, {})
    point_count = compute_point_count(min(len(records), MAX_PLOTTED))
    token_counts = None if shards is None else count_tokens(shards)
    for index, record in enumerate(records):
        feature, tokens = features[record["name"]], None
        if shards is not None and token_counts is not None and len(feature.cloud):
            tokens = read_feature_tokens(shards, feature, token_counts)
        layout = _compute_layout(feature, bool(record.get("shape")), tokens)
        if tokens is None:
            record["label"] = build_shape_label(record)
        else:
            record["label"] = build_token_label(tokens.texts, layout.token_color)
            record["tokens"] = tokens.texts
        if index < MAX_PLOTTED:
            selected = _select_points(feature, tokens, point_count)
            arrays = _build_arrays(feature, record, layout, selected)
            data.plotted.append(feature)
            data.views.update(prefix_keys(f"features/{index}", arrays))
            if shards is not None and tokens is not None:
                rows = torch.from_numpy(np.asarray(feature.rows)[selected])
                data.contexts[feature.name] = read_contexts(shards, rows)
    return data


def _compute_layout(feature: Feature, has_shape: bool, tokens: FeatureTokens | None) -> _Layout:
    """Project the rows and token means. A family's rows take the coordinate of their token."""
    projection = fit_projection(feature, has_shape)
    points = feature.cloud if tokens is None else np.concatenate([feature.cloud, tokens.means])
    projected, row_count = projection.project_points(points), len(feature.cloud)
    radius = np.sqrt(np.square(projected).sum() / max(len(projected), 1)) or 1
    cloud, means = np.split(projected / radius, [row_count])
    coordinate = (
        compute_coordinate(feature, points) if has_shape else scale_to_unit_range(projected[:, 0])
    )
    color, token_color = np.split(coordinate, [row_count])
    if isinstance(feature, Family) and tokens is not None:
        token_color = token_color if has_shape else compute_path_coordinate(means)
        color = token_color[tokens.row_tokens]
    return _Layout(cloud, color, means, token_color)


def _select_points(feature: Feature, tokens: FeatureTokens | None, count: int) -> Indices:
    """Select up to `count` rows of the cloud. A family's tokens are represented equally."""
    if tokens is None or not isinstance(feature, Family):
        return np.arange(min(count, len(feature.cloud)))
    by_token = tokens.row_tokens.argsort(kind="stable")
    sorted_tokens = tokens.row_tokens[by_token]
    occurrence_ranks = np.arange(len(by_token)) - sorted_tokens.searchsorted(sorted_tokens)
    is_listed = sorted_tokens >= 0
    return by_token[is_listed][occurrence_ranks[is_listed].argsort(kind="stable")[:count]]


def _build_arrays(
    feature: Feature, record: dict[str, Any], layout: _Layout, selected: Indices
) -> dict[str, Tensor]:
    is_described = record["kind"] is not None  # otherwise `shape` would start a slow fit
    points = {"cloud": layout.cloud[selected], "colour": layout.color[selected]}
    if len(layout.means):
        points |= {"means": layout.means, "token_colour": layout.token_color}
    codes, color = scipy.sparse.csr_array(feature.activations), torch.from_numpy(layout.color)
    return (
        {name: torch.from_numpy(array).float() for name, array in points.items()}
        | {"cyclic": torch.tensor(bool(is_described and feature.shape and feature.shape.cyclic))}
        | compute_tuning_curves(codes, feature.latents, color)
        | build_diagram_views(feature.homology if is_described else None)
    )
