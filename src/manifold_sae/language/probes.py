"""Probes that find which discovered group represents an ordered word list, and its geometry.

The words only select among groups that were discovered without them. The selection ignores the
word order, so permuting that order is a valid null hypothesis.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from manifold_sae.core.errors import UserError
from manifold_sae.discovery import Discovery
from manifold_sae.evaluation.scores import NotApplicable, attach_reasons
from manifold_sae.geometry import DoesNotApply, circularity, mixture_index, rank, separability
from manifold_sae.geometry.cloud import (
    Array,
    Indices,
    compute_principal_scores,
    compute_rms_radius,
    create_rng,
)
from manifold_sae.language.concepts import MIN_WORD_COUNT, Concept, load_concept
from manifold_sae.language.groups import (
    MIN_EXPLAINED_VARIANCE,
    MIN_RECALL,
    EncodedMentions,
    Group,
    find_candidate_groups,
)
from manifold_sae.language.ordering import MAX_AXES, score_ordering
from manifold_sae.language.tokens import find_mentions, has_tokens
from manifold_sae.saes import SAE
from manifold_sae.sources import Source
from manifold_sae.worlds import World, open_source

_MIN_MENTIONS, _MAX_MENTIONS = 3, 300
_MAX_SEARCHED_ROWS, _WORLD_SAMPLE_ELEMENTS = 5_000_000, 2**23
_MIN_PRECISION = 0.25
_MAX_PLOTTED_POINTS = 600


class _MentionSample(NamedTuple):
    x: Array
    """[n, d]"""
    words: Indices
    """[n]: each mention's index in the concept's word list."""
    rows: Indices | None
    """[n]: each mention's row index in the shards; None for a world."""
    word_counts: Indices
    """The number of mentions of each word of the concept, before subsampling."""
    searched_row_count: int


def probe(sae: SAE, source: Any, concept: Any, found: Discovery, seed: int = 0) -> dict[str, Any]:
    """Find the discovered group that represents a concept, and test the order of its words.

    Args:
        sae: The SAE to probe.
        source: The output of `collect`, or a world that has a manifold of the concept's name.
        concept: A built-in name, a TOML file, a mapping of its keys, or a list of words.
        found: A discovery in `sae`, which supplies the candidate groups.
        seed: The seed of the mention sample and of the permutation test.

    Returns:
        The scores of the best `group`, which is None if no group qualifies, and those of the raw
        `activations`. docs/language.md defines the keys.
    """
    concept, source = load_concept(concept), open_source(source)
    check_source(source, concept)
    sample = _sample_mentions(source, concept, seed)
    result: dict[str, Any] = {
        "concept": concept.name,
        "cyclic": concept.cyclic,
        "mentions": int(sample.word_counts.sum()),
        "listed": len(concept.words),
        "words": [concept.words[index] for index in np.unique(sample.words)],
    }
    if len(result["words"]) < MIN_WORD_COUNT:
        reason = f"fewer than {MIN_WORD_COUNT} of the words occur {_MIN_MENTIONS} times"
        missing = dict.fromkeys(("activations", "group"), NotApplicable(reason))
        return attach_reasons(result | missing)
    mentions = EncodedMentions(sae, sample.x, sample.words)
    means = mentions.compute_means(sample.x)
    projected_means = compute_principal_scores(means, MAX_AXES)
    result["activations"] = _score_means(projected_means, means, mentions, concept, seed)
    candidates = [
        (scores, group)
        for group in find_candidate_groups(sae, found)
        if (scores := _score_candidate(group, mentions, sample))
    ]
    if not candidates:
        reason = "no group fires on most of its mentions, on little else, and tells the words apart"
        return attach_reasons(result | {"group": NotApplicable(reason)})
    scores, group = max(candidates, key=lambda pair: np.prod(list(pair[0].values())))
    description = {"name": group.name, "latents": len(group.latents)}
    geometry = _measure_geometry(mentions, group, concept, sample.rows, seed)
    return attach_reasons(result | {"group": description | scores | geometry})


def check_source(source: Source, concept: Concept) -> None:
    """Raise a `UserError` unless a source has labels for a concept.

    Args:
        source: The activations to probe.
        concept: The concept, whose name a world must have among its manifolds.
    """
    manifolds = source.manifolds if isinstance(source, World) else ()
    if not has_tokens(source) and all(manifold.name != concept.name for manifold in manifolds):
        raise UserError(
            f"concept='{concept.name}' requires a source that `collect` wrote, "
            "or a world with a manifold of that name"
        )


def _score_candidate(
    group: Group, mentions: EncodedMentions, sample: _MentionSample
) -> dict[str, float] | None:
    """Return recall, precision and explained variance, or None if one is below its minimum."""
    recalls = mentions.compute_word_recalls(group)
    true_positives = float(recalls @ sample.word_counts[mentions.word_indices])
    precision = min(1.0, true_positives / max((group.rate or 0) * sample.searched_row_count, 1))
    if (
        (recall := float(recalls.mean())) >= MIN_RECALL
        and precision >= _MIN_PRECISION
        and (variance := mentions.compute_explained_variance(group.latents))
        >= MIN_EXPLAINED_VARIANCE
    ):
        return {"recall": recall, "precision": precision, "share": variance}
    return None


def _score_means(
    projected_means: Array, means: Array, mentions: EncodedMentions, concept: Concept, seed: int
) -> dict[str, Any]:
    """Score the order of `projected_means`, [words, r], and the rank of `means`, [words, d]."""
    period = len(concept.words) if concept.cyclic else None
    ordering = score_ordering(_pad_to_plane(projected_means), mentions.word_indices, period, seed)
    dimension = rank(means - means.mean(0))
    return ordering._asdict() | {"axes": list(ordering.axes), "dimension": dimension}


def _pad_to_plane(points: Array) -> Array:
    return np.pad(points, ((0, 0), (0, max(0, 2 - points.shape[1]))))


def _measure_geometry(
    mentions: EncodedMentions, group: Group, concept: Concept, rows: Indices | None, seed: int
) -> dict[str, Any]:
    """Compute the order scores, the irreducibility scores and the plot data of `group`."""
    assert group.axes is not None  # every discovered group has axes
    output = mentions.decode_latents(group.latents)
    projected = _pad_to_plane(output @ group.axes[:MAX_AXES].T)
    scores = _score_means(
        mentions.compute_means(projected), mentions.compute_means(output), mentions, concept, seed
    )
    # A non-cyclic concept has one axis, which is plotted against the leading other axis.
    plane = projected[:, [*scores["axes"], int(scores["axes"][0] == 0)][:2]]
    plane = (plane - mentions.compute_means(plane).mean(0)) / (compute_rms_radius(plane) or 1)
    metrics: dict[str, Callable[[], Any]] = {
        "circularity": lambda: circularity(plane, seed).score,
        "separability": lambda: separability(plane, seed=seed),
        "mixture_index": lambda: mixture_index(plane, seed=seed),
    }
    for name, compute_metric in metrics.items():
        try:
            scores[name] = compute_metric()
        except DoesNotApply as error:
            scores[name] = NotApplicable(str(error))
    plotted = create_rng(seed, "drawn").permutation(len(plane))[:_MAX_PLOTTED_POINTS]
    plot_data = {
        "means": mentions.compute_means(plane).round(3).tolist(),
        "points": plane[plotted].astype(float).round(3).tolist(),
        "words": mentions.labels[plotted].tolist(),
        "rows": None if rows is None else rows[plotted].tolist(),
    }
    return attach_reasons(scores) | {"picture": plot_data}


def _sample_mentions(source: Source, concept: Concept, seed: int) -> _MentionSample:
    """Sample up to `_MAX_MENTIONS` mentions of each word that has at least `_MIN_MENTIONS`."""
    size = len(concept.words)
    if has_tokens(source):
        row_count = min(len(source), _MAX_SEARCHED_ROWS)
        rows, words = find_mentions(source, concept.words, row_count)
    else:
        assert isinstance(source, World)  # `check_source` allows nothing else
        names = [manifold.name for manifold in source.manifolds]
        row_count = _WORLD_SAMPLE_ELEMENTS // source.d
        batch = source.sample(row_count, seed)
        truth = batch.manifolds[names.index(concept.name)]
        coordinate = truth.manifold.shape.color_coordinate(truth.points)
        rows, words = truth.rows, (coordinate * size + 1e-3).long()
        words = words % size if concept.cyclic else words.clamp(max=size - 1)
    counts, rng = np.bincount(words, minlength=size), create_rng(seed, "mentions")
    selected = [
        index
        for word in np.flatnonzero(counts >= _MIN_MENTIONS)
        for index in rng.permutation(np.flatnonzero(words == word))[:_MAX_MENTIONS]
    ]
    rows, words = rows[torch.tensor(selected, dtype=torch.long)], words[selected]
    x, indices = (source.take(rows), rows.numpy()) if has_tokens(source) else (batch.x[rows], None)
    return _MentionSample(x.numpy(), words.numpy(), indices, counts, row_count)
