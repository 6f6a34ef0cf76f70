"""Agglomerative clustering of latents into manifolds, from their codes and decoder rows alone.

Neighbors merge in order of priority if that lowers the variance of their output's norm, if they
fire on the same rows, or if they overlap in a subspace and the variance barely rises. Split or
absorbed scalar features merge too, so only the nested sets that pass the four-point test are kept.
"""

import heapq
from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import scipy.sparse
from numba.typed import List
from scipy.special import betainccinv

from manifold_sae.geometry.cloud import Array, Indices
from manifold_sae.geometry.order import order
from manifold_sae.grouping.cofiring import (
    LatentPairs,
    estimate_effective_dimension,
    filter_weak_firings,
    find_correlated_pairs,
    find_decoder_neighbors,
)
from manifold_sae.grouping.group_output import GroupOutput
from manifold_sae.grouping.merge_statistics import (
    OutputSummary,
    compute_axis_cosines,
    compute_merge_gain,
    compute_overlaps,
    match_rows,
    summarize_output,
)
from manifold_sae.ops.dispatch import compile_inline

MIN_FIRINGS = 20
"""The minimum number of firings for the four-point test, and for a latent to join a group."""

_MIN_CORRELATION = 0.1
_MIN_COSINE = 0.25
_MAX_NEIGHBORS = 8
_MAX_SPAN = 32
# Decreases in the variance of the log norm, per unit of the smaller output's energy.
_MIN_GAIN, _MIN_OVERLAP_GAIN = 0.01, -0.05
_CONFIDENT_GAIN = 0.01
"""The same decrease per unit of both outputs' energy. It also scales the priority of overlap."""
_P_VALUE, _DEPENDENT_P_VALUE = 1e-6, 2e-3
_INDEPENDENT_LIFT = (0.5, 3.0)
_OVERLAP_BOUNDS = (0.15, 0.95)
_MIN_FIRING_JACCARD = 0.7
_MIN_ORDER_RATIO = 0.85


class _MergeCandidate(NamedTuple):
    """A priority queue entry. The lowest cost is merged first."""

    cost: float
    first: int
    second: int


class _OrderedGroup(NamedTuple):
    latents: Indices
    order: float


def link(codes: scipy.sparse.sparray, decoder: Array, seed: int = 0) -> list[Indices]:
    """Cluster latents into groups that each represent one manifold.

    Args:
        codes: The codes of a sample, [n, width].
        decoder: The decoder rows, [width, d].
        seed: The seed of the four-point test.

    Returns:
        Disjoint arrays of two or more latent indices, sorted by their lowest index.
    """
    filtered = filter_weak_firings(codes)
    live = np.flatnonzero((np.diff(filtered.indptr) >= MIN_FIRINGS) & decoder.any(axis=1))
    if len(live) < 2:
        return []
    filtered, rows = filtered[:, live], decoder[live]
    pairs = LatentPairs.concatenate(
        [
            find_correlated_pairs(abs(filtered), _MIN_CORRELATION),
            find_decoder_neighbors(rows, _MIN_COSINE, _MAX_NEIGHBORS),
        ]
    )
    agglomerator = _Agglomerator(filtered, rows, pairs, estimate_effective_dimension(decoder), seed)
    return sorted((live[latents] for latents in agglomerator.find_groups()), key=min)


class _Agglomerator:
    """Agglomerative clustering on a sparse graph. Each node stores its best ordered subgroups."""

    def __init__(
        self, codes: scipy.sparse.csc_array, decoder: Array, pairs: LatentPairs, d: float, seed: int
    ) -> None:
        self.d, self.seed, self.next_node = d, seed, len(decoder)
        self.neighbors: dict[int, set[int]] = defaultdict(set)
        for first, second in zip(pairs.first.tolist(), pairs.second.tolist(), strict=True):
            self.neighbors[first].add(second)
            self.neighbors[second].add(first)
        self.outputs = {i: GroupOutput.from_latent(codes, decoder, i) for i in self.neighbors}
        self.groups: dict[int, list[_OrderedGroup]] = {node: [] for node in self.outputs}
        self.queue: list[_MergeCandidate] = []
        self.empty_summary = summarize_output(np.empty(0, int), np.empty((0, 0)), np.empty((0, 0)))
        self.summaries = _create_list(self.empty_summary, 2 * len(decoder))
        self.row_lookup = np.full(codes.shape[0], -1, np.int32)
        self.min_overlap = _compute_null_overlap(_P_VALUE, d).clip(*_OVERLAP_BOUNDS)
        self.min_cosine = max(_compute_null_overlap(_DEPENDENT_P_VALUE, d)[1] ** 0.5, _MIN_COSINE)

    def find_groups(self) -> list[Indices]:
        # A pair costs a scan of the earlier node's rows, so rare latents are added first.
        added: set[int] = set()
        for node in sorted(self.outputs, key=lambda node: len(self.outputs[node].rows)):
            self._add_node(node, self.neighbors[node] & added)
            added.add(node)
        while self.queue:
            cost, first, second = heapq.heappop(self.queue)
            if first in self.outputs and second in self.outputs:
                self._merge_nodes(first, second, -cost)
        return [group.latents for groups in self.groups.values() for group in groups]

    def _add_node(self, node: int, neighbors: Collection[int]) -> None:
        """Store the summary of `node`, and enqueue its merges with `neighbors`."""
        _set_item(self.summaries, node, self.outputs[node].summary)
        others = np.fromiter(neighbors, np.intp, len(neighbors))
        priorities = _compute_priorities(
            self.summaries, node, others, self.row_lookup, self.min_overlap, self.min_cosine
        )
        mask = priorities > 0
        for other, priority in zip(others[mask].tolist(), priorities[mask].tolist(), strict=True):
            heapq.heappush(
                self.queue, _MergeCandidate(-priority, min(node, other), max(node, other))
            )

    def _merge_nodes(self, first: int, second: int, priority: float) -> None:
        endpoints, node = {first, second}, self.next_node
        self.next_node += 1
        output = self.outputs[node] = self.outputs.pop(first) + self.outputs.pop(second)
        for endpoint in endpoints:
            _set_item(self.summaries, endpoint, self.empty_summary)  # frees its arrays
        subgroups = self.groups.pop(first) + self.groups.pop(second)
        test = order(output.cloud, self.d, self.seed)
        # An uncertain merge may have joined a manifold to its parent, or to another manifold.
        is_uncertain = priority < _CONFIDENT_GAIN
        is_less_ordered = is_uncertain and any(
            test.value < _MIN_ORDER_RATIO * group.order for group in subgroups
        )
        merged = [_OrderedGroup(output.latents, test.value)]
        self.groups[node] = merged if test.passed and not is_less_ordered else subgroups

        others = (self.neighbors.pop(first) | self.neighbors.pop(second)) - endpoints
        self.neighbors[node] = others
        for other in others:
            self.neighbors[other] -= endpoints
            self.neighbors[other].add(node)
        self._add_node(node, others)


# The Python methods of Numba's typed list are compiled again in each process. These are cached.
@compile_inline
def _create_list(item: OutputSummary, length: int) -> list[OutputSummary]:
    items = List()
    for _ in range(length):
        items.append(item)
    return items


@compile_inline
def _set_item(items: list[OutputSummary], index: int, item: OutputSummary) -> None:
    items[index] = item


@compile_inline
def _compute_priorities(
    summaries: list[OutputSummary],
    node: int,
    others: Indices,
    row_lookup: np.ndarray,
    min_overlap: Array,
    min_cosine: float,
) -> Array:
    """Compute the priority of merging `node` with each of `others`. `row_lookup` is all -1."""
    a, priorities = summaries[node], np.zeros(len(others))
    for index in range(len(a.rows)):
        row_lookup[a.rows[index]] = index
    for index in range(len(others)):
        b = summaries[others[index]]
        if len(a.axes) + len(b.axes) <= _MAX_SPAN:
            priorities[index] = _compute_priority(a, b, row_lookup, min_overlap, min_cosine)
    for row in a.rows:
        row_lookup[row] = -1
    return priorities


@compile_inline
def _compute_priority(
    a: OutputSummary,
    b: OutputSummary,
    row_lookup: np.ndarray,
    min_overlap: Array,
    min_cosine: float,
) -> float:
    """Compute the priority of merging two outputs, or 0 if they should not merge.

    Args:
        a: The first output. It is faster if this one has the larger span.
        b: The second output.
        row_lookup: For each row of the sample, its index in `a`, or -1.
        min_overlap: The threshold of a significant overlap with a subspace, by its span.
        min_cosine: The threshold on the offsets' cosine, for outputs that fire dependently.
    """
    a_indices, b_indices = match_rows(row_lookup, b.rows)
    cosines = compute_axis_cosines(a, b)
    gain = compute_merge_gain(a, b, cosines, a_indices, b_indices)
    min_energy, shared_count = min(a.energy, b.energy), len(a_indices)
    priority = gain / (a.energy + b.energy) if gain > _MIN_GAIN * min_energy else 0.0
    if shared_count > _MIN_FIRING_JACCARD * (len(a.rows) + len(b.rows) - shared_count):
        return max(priority, _CONFIDENT_GAIN)  # for example, an offset with its own latent
    if gain <= _MIN_OVERLAP_GAIN * min_energy:
        return priority

    a_overlap, b_overlap, cosine = compute_overlaps(a, b, cosines)
    lift = shared_count * len(row_lookup) / (len(a.rows) * len(b.rows))
    is_independent = _INDEPENDENT_LIFT[0] < lift < _INDEPENDENT_LIFT[1]
    is_significant = (
        a_overlap > min_overlap[len(b.axes)]
        or b_overlap > min_overlap[len(a.axes)]
        or cosine > (min_overlap[1] ** 0.5 if is_independent else min_cosine)
    )
    overlap = min(max(a_overlap, b_overlap, cosine**2), 0.99) if is_significant else 0.0
    return max(priority, _CONFIDENT_GAIN * overlap)


def _compute_null_overlap(probability: float, d: float) -> Array:
    """Compute, by span, the upper quantile of a random direction's energy in a subspace.

    That fraction has a beta distribution.
    """
    spans = np.arange(_MAX_SPAN + 1)
    return np.nan_to_num(betainccinv(spans / 2, (d - spans) / 2, probability), nan=1)
