"""The search for groups: each seed is completed, split into its parts, and tested."""

from collections import deque
from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np

from manifold_sae.geometry.cloud import Indices, compute_typical_size
from manifold_sae.geometry.order import order
from manifold_sae.grouping.group_output import GroupOutput
from manifold_sae.grouping.linking import link
from manifold_sae.saes.adaptive.acceptance import GroupTest
from manifold_sae.saes.adaptive.children import separate_children
from manifold_sae.saes.adaptive.encoded_sample import EncodedSample
from manifold_sae.saes.adaptive.parents import find_parent_rows
from manifold_sae.saes.adaptive.patches import (
    build_candidate,
    find_lines,
    split_components,
)
from manifold_sae.saes.adaptive.subspaces import (
    MAX_DRIFT,
    MIN_OFFSET_RATE,
    MIN_ROWS,
    complete_subspace,
    compute_norm_variation,
    compute_weak_ratio,
    find_neighbors,
    is_extension,
    mark_adjacent_latents,
)

_MIN_Z_SCORE = 3.0  # half of it keeps an existing group
_MIN_THINNESS = 0.7
_MIN_THINNESS_WITH_WEAK_FIRINGS = 0.85  # a token's variation with its context is not this thin
_MAX_SIBLING_RATE = 0.15  # of the parent's rows
_MAX_LINKED_ROWS = 50_000
_MAX_PARENTS_WITHOUT_GROUP = 48  # consecutive ones; a wide SAE has thousands of parents


class FoundGroup(NamedTuple):
    """An accepted feature. It replaces `output.latents`."""

    output: GroupOutput
    gate: float
    """The norm above which it fires."""
    is_pinned: bool = False
    """Whether gradients must leave it alone, since they would mix in its parent and siblings."""


def find_groups(
    sample: EncodedSample,
    labels: Indices,
    without: Collection[str] = (),
    is_pinned: np.ndarray | bool = False,
) -> list[FoundGroup]:
    """Find every group that `sample` supports, whether it is new or exists.

    Args:
        sample: The encoded rows. If they have weak firings, no parents are searched, and a latent
            without a gate is no seed.
        labels: Each latent's current group, [width].
        without: Parts of the search to skip: "parents", "merge", "complete" and "join".
        is_pinned: Boolean, [width]: the latents of groups that only a parent's child may replace.
    """
    is_free, is_grouped = sample.firing_counts > 0, np.bincount(labels)[labels] > 1
    if len(sample) < MIN_ROWS or sample.atoms.shape[1] < 3 or not is_free.any():
        return []
    test, is_tried = GroupTest(sample), ~is_free
    min_thinness = _MIN_THINNESS_WITH_WEAK_FIRINGS if sample.has_weak_firings else _MIN_THINNESS
    groups: list[FoundGroup] = []
    if not (sample.has_weak_firings or "parents" in without):
        groups += _find_children(test, labels, is_pinned, is_free)
    is_free &= np.logical_not(is_pinned)
    ungated: list[GroupOutput] = []
    seeds = deque((seed, True) for seed in _list_seeds(sample, labels, without))
    fragments: list[set[int]] = []
    while seeds:
        seed, drops_sparse = seeds.popleft()
        if not is_free[seed].all():
            continue
        exists = is_grouped[seed].any()
        if len(seed) == 1:
            if is_tried[seed[0]] or (sample.has_weak_firings and _has_no_gate(sample, seed)):
                continue
            seed = np.flatnonzero(is_free & find_neighbors(sample, seed[0]))
        min_joined_rate = 1 if "join" in without else 0 if exists else MIN_OFFSET_RATE
        is_kept = is_free.copy()
        output = complete_subspace(sample, seed, is_kept, min_joined_rate, drops_sparse)
        if (is_kept != is_free).any():  # the dropped latents may hold an arc's end
            seeds.append((seed, False))
        if not output:
            continue
        is_tried[output.latents] = True
        if lines := find_lines(sample, output):
            groups += [FoundGroup(line, 0.0) for line in lines]
            is_free[output.latents] = False
            continue
        min_z_score = _MIN_Z_SCORE / 2 if exists else _MIN_Z_SCORE
        for candidate in split_components(sample, output, is_grouped):
            if test.is_ordered(candidate, min_thinness, min_z_score):
                group = candidate.gates[0]
                if "join" not in without:
                    group = _extend_group(test, group, labels, is_free, min_thinness)
                ungated.append(group)
                is_free[group.latents] = False
        if is_free[output.latents].all() and "merge" not in without:
            unions = _add_fragment(fragments, set(output.latents.tolist()))
            seeds.extendleft((union, True) for union in unions)
    gated = zip(ungated, test.find_gates(ungated), strict=True)
    return [FoundGroup(output, gate) for output, gate in gated if gate] + groups


def _extend_group(
    test: GroupTest, group: GroupOutput, labels: Indices, is_free: np.ndarray, min_thinness: float
) -> GroupOutput:
    """Add to `group` the adjacent latents, while they continue the same manifold.

    Part of a ring or an arc passes the tests, and its span holds little of the rest.
    """
    sample, is_grouped = test.sample, np.bincount(labels)[labels] > 1
    is_adjacent = is_free & mark_adjacent_latents(sample, group)
    seed = np.union1d(group.latents, np.flatnonzero(np.isin(labels, labels[is_adjacent])))
    if not is_free[seed].all():
        return group
    union = complete_subspace(sample, seed, is_free, MIN_OFFSET_RATE)
    if not (union and is_extension(union, group)):
        return group
    for part in split_components(sample, union, is_grouped):
        if part.gates[0] is union and test.is_ordered(part, min_thinness, _MIN_Z_SCORE / 2):
            return _extend_group(test, union, labels, is_free, min_thinness)
    return group


def _add_fragment(fragments: list[set[int]], latents: set[int]) -> list[Indices]:
    """Record the `latents` of a rejected subspace, and list at most one union to try.

    Three points of a discrete ring are not ordered, and do not grow into the others.
    """
    if len(latents) < 2 or latents in fragments:
        return []
    overlapping = [f for f in fragments if latents & f and not (latents < f or f < latents)]
    fragments.append(latents)
    return [np.array(sorted(latents | max(overlapping, key=len)))] if overlapping else []


def _find_children(
    test: GroupTest, labels: Indices, is_pinned: np.ndarray | bool, is_free: np.ndarray
) -> list[FoundGroup]:
    """Find the groups under the most frequent parents. Clears `is_free` for their latents."""
    sample, is_grouped = test.sample, np.bincount(labels)[labels] > 1
    groups: list[FoundGroup] = []
    miss_count = 0
    for rows in find_parent_rows(sample):
        group_count = len(groups)
        for child, gate in separate_children(sample, rows):
            pinned = np.flatnonzero(is_pinned & np.isin(labels, labels[child.latents]))
            is_valid = is_free[child.latents].all() and not _is_worse_than_group(
                sample, pinned, child
            )
            # In the patches' mean rows, a sibling manifold can make a tree look ordered.
            is_valid = is_valid and order(child.cloud, test.test.d, 0).passed
            is_valid = is_valid and not _is_union(test, child, is_grouped)
            if is_valid and test.is_ordered(build_candidate(child), _MIN_THINNESS, _MIN_Z_SCORE):
                groups.append(FoundGroup(child, gate, is_pinned=True))
                is_free[child.latents] = False
        if len(groups) > group_count:
            # Frequent siblings hold part of the children, and so would pass the tests.
            latents = sample.find_contained_latents(rows)
            is_rare = sample.firing_counts < _MAX_SIBLING_RATE * len(rows)
            is_free[latents] &= (is_rare | is_grouped)[latents]
            miss_count = 0
        elif (miss_count := miss_count + 1) == _MAX_PARENTS_WITHOUT_GROUP:
            break
    return groups


def _is_union(test: GroupTest, child: GroupOutput, is_grouped: np.ndarray) -> bool:
    """Check whether `child` splits into several parts that are each ordered."""
    parts = split_components(test.sample, child, is_grouped)
    return sum(test.is_ordered(part, _MIN_THINNESS, _MIN_Z_SCORE) for part in parts) > 1


def _list_seeds(
    sample: EncodedSample, labels: Indices, without: Collection[str]
) -> Iterator[Indices]:
    """List linked sets, then groups from the largest, then single latents from the rarest."""
    if "merge" not in without:
        for latents in link(sample.codes[:_MAX_LINKED_ROWS], sample.atoms):
            yield np.flatnonzero(np.isin(labels, labels[latents]))
    sizes = np.bincount(labels, minlength=len(labels))
    is_seed = (sizes > ("complete" in without)) & (sample.firing_counts >= MIN_ROWS)
    ranking = np.lexsort((sample.effective_counts, -sizes))
    for label in ranking[is_seed[ranking]]:
        yield np.flatnonzero(labels == label)


def _is_worse_than_group(sample: EncodedSample, members: Indices, child: GroupOutput) -> bool:
    """Check whether `child` is worse than a group. A union's norm varies more than a part's."""
    if len(members) in (0, child.span):
        return False
    rise = compute_norm_variation(child) - compute_norm_variation(sample.compute_output(members))
    return rise > (MAX_DRIFT if child.span > len(members) else -MAX_DRIFT)


def _has_no_gate(sample: EncodedSample, latents: Indices) -> bool:
    norms = np.abs(sample.compute_output(latents).cloud[:, 0])
    return compute_weak_ratio(norms, compute_typical_size(norms)) > 1
