"""The tokens of a discovered feature, and a readable label made of them."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from manifold_sae.discovery import Family, Feature
from manifold_sae.geometry.cloud import Array, Indices
from manifold_sae.sources import Shards

_MAX_COUNTED_ROWS = 1_000_000
_MAX_GROUP_TOKENS, _MIN_GROUP_TOKEN_ROWS = 32, 3
_MAX_LABEL_LENGTH, _MAX_LABEL_TOKENS, _MAX_TOKEN_LENGTH = 60, 8, 24
_SEPARATOR = " · "


class FeatureTokens(NamedTuple):
    """The t tokens of a feature, the most frequent first."""

    texts: list[str]
    means: Array
    """[t, r]: each token's mean, in the frame of the feature's cloud."""
    row_tokens: Indices
    """[n]: each cloud row's index into `texts`, or -1 if its token is not listed."""


def count_tokens(shards: Shards) -> Counter[int]:
    """Count each token ID in up to a million evenly spaced rows of `shards`."""
    rows = torch.arange(0, len(shards), math.ceil(len(shards) / _MAX_COUNTED_ROWS))
    return Counter(shards.read_numbers("token", rows).tolist())


def read_feature_tokens(
    shards: Shards, feature: Feature, token_counts: Counter[int]
) -> FeatureTokens:
    """List all tokens of a family, or up to 32 frequent tokens of a group.

    Args:
        shards: The activations in which `feature` was discovered.
        feature: A feature whose `rows` index `shards`.
        token_counts: The result of `count_tokens`.

    Returns:
        The tokens, sorted by their frequency in the corpus (a family) or in the cloud (a group).
    """
    rows = torch.from_numpy(np.asarray(feature.rows))
    row_ids = shards.read_numbers("token", rows).numpy()
    if isinstance(feature, Family):
        order = np.argsort([-token_counts[t] for t in feature.tokens.tolist()], kind="stable")
        ids, means = feature.tokens[order], feature.means[order]
        examples = torch.from_numpy(feature.examples[order])
    else:
        counts = Counter(row_ids.tolist()).most_common(_MAX_GROUP_TOKENS)
        frequent = [token for token, count in counts if count >= _MIN_GROUP_TOKEN_ROWS]
        ids = np.array(frequent or [token for token, _ in counts], np.int64)
        masks = ids[:, None] == row_ids
        means = masks @ feature.cloud / masks.sum(1, keepdims=True)
        examples = rows[[int(mask.argmax()) for mask in masks]]
    indices = {token: index for index, token in enumerate(ids.tolist())}
    row_tokens = np.array([indices.get(token, -1) for token in row_ids.tolist()], np.int64)
    return FeatureTokens(shards.read_texts("text", examples), means, row_tokens)


def format_token(text: str) -> str:
    """Format a token on one line: stripped, with control characters escaped, and never empty."""
    escaped = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text.strip() or text)
    return escaped if text.strip() else f'"{escaped}"'


def shorten_token(text: str) -> str:
    """Format a token with `format_token`, and truncate it to 24 characters."""
    name = format_token(text)
    return name if len(name) <= _MAX_TOKEN_LENGTH else f"{name[: _MAX_TOKEN_LENGTH - 1]}…"


def build_token_label(texts: Sequence[str], coordinates: Sequence[float] | Array) -> str:
    """Join the first distinct tokens that fit in 60 characters, in the order of their coordinate.

    Args:
        texts: The tokens, the most frequent first. Those that differ only in case or in
            surrounding whitespace count as one.
        coordinates: Each token's position along the feature.

    Returns:
        A label such as "one · two · three +9", where 9 distinct tokens were omitted.
    """
    distinct: dict[str, tuple[float, str]] = {}
    for text, coordinate in zip(texts, coordinates, strict=True):
        distinct.setdefault(format_token(text).casefold(), (coordinate, shorten_token(text)))
    candidates = list(distinct.values())[:_MAX_LABEL_TOKENS]
    lengths = np.cumsum([len(name) + 1 for _, name in candidates])
    selected = sorted(candidates[: (lengths <= _MAX_LABEL_LENGTH).sum()], key=lambda pair: pair[0])
    omitted_count = len(distinct) - len(selected)
    suffix = f" +{omitted_count}" if omitted_count else ""
    return _SEPARATOR.join(name for _, name in selected) + suffix
