"""Candidate groups and parent–child pairs of latents, proposed from activation statistics."""

from collections.abc import Iterator

import numpy as np

from manifold_sae.geometry.cloud import Indices
from manifold_sae.grouping.cofiring import LatentPairs, find_correlated_pairs
from manifold_sae.grouping.linking import MIN_FIRINGS, link
from manifold_sae.grouping.statistics import ActivationStatistics

_MIN_CONTAINMENT_CORRELATION = 0.05
_MIN_PARENT_RATE_RATIO = 1.2


def find_tiling_sets(statistics: ActivationStatistics) -> Iterator[Indices]:
    """Find the sets of two or more groups that appear to tile one manifold.

    Args:
        statistics: The statistics of a sample.

    Yields:
        The sorted latent indices of each set.
    """
    for latents in link(statistics.confirmed, statistics.decoder):
        if len(np.unique(statistics.groups[latents])) > 1:
            yield statistics.expand_to_groups(latents)


def find_containments(statistics: ActivationStatistics) -> LatentPairs:
    """Find the pairs of a group and a more frequent group that fires with it.

    Args:
        statistics: The statistics of a sample.

    Returns:
        Pairs of group labels, the rarer one first. The value is P(second | first), rescaled so
        that independence gives 0 and certainty gives 1.
    """
    is_active = statistics.confirmed.astype(bool).astype(np.float32)
    counts = is_active.sum(0)
    odds = counts / (is_active.shape[0] - counts + 1)
    pairs = find_correlated_pairs(is_active, _MIN_CONTAINMENT_CORRELATION)
    endpoints = np.stack([pairs.first, pairs.second])
    first, second = np.take_along_axis(endpoints, counts[endpoints].argsort(0), 0)
    mask = (
        (statistics.groups[endpoints] == endpoints).all(0)
        & (counts[first] >= MIN_FIRINGS)
        & (counts[second] > _MIN_PARENT_RATE_RATIO * counts[first])
    )
    containment = pairs.value * np.sqrt(odds[second] / odds[first])
    return LatentPairs(first, second, containment).apply_mask(mask)
