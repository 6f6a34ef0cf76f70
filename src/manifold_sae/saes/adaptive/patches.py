"""A completed subspace, divided into patches of rows: its connected parts, and its thinness."""

from collections.abc import Iterator

import numpy as np
from scipy.cluster.hierarchy import fcluster, linkage

from manifold_sae.geometry.cloud import Array, Indices, normalize_rows
from manifold_sae.grouping.evidence import Candidate
from manifold_sae.grouping.group_output import GroupOutput
from manifold_sae.saes.adaptive.encoded_sample import EncodedSample
from manifold_sae.saes.adaptive.subspaces import MIN_ROWS, compute_overlaps, fit_axes

_ROWS_PER_PATCH = 6
_MIN_ADJACENT_COSINE, _MIN_MEMBER_COSINE, _MIN_LINE_COSINE = 0.45, 0.85, 0.98
_MIN_GAP, _MIN_GAP_RATIO = 0.7, 1.4  # between unit vectors; and over the next largest gap
_SIMILAR_GAP_RATIO = 1.12
_MIN_PART_FRACTION = 0.15
_MAX_SINGLE_NORM = 1.15  # of the median: two features that fire together are longer


def build_candidate(output: GroupOutput) -> Candidate:
    return Candidate.from_output(output, 0, _ROWS_PER_PATCH)


def build_mean_weights(candidate: Candidate) -> Array:
    """Build the matrix, [patches, rows], that averages the rows of each patch."""
    labels = candidate.patch_labels
    indicators = np.eye(labels.max() + 1, dtype=np.float32)[labels].T
    return indicators / indicators.sum(1, keepdims=True)


def compute_thinness(candidate: Candidate) -> float:
    """Compute the fraction of the directions' variance that lies between patches.

    It is near 1 on a curve or a surface, and lower for noise that fills the span.
    """
    directions = normalize_rows(candidate.gates[0].cloud[: len(candidate.patch_labels)])
    means = (build_mean_weights(candidate) @ directions)[candidate.patch_labels]
    return float(means.var(0).sum()) / max(float(directions.var(0).sum()), 1e-12)


def split_components(
    sample: EncodedSample, output: GroupOutput, is_grouped: np.ndarray
) -> Iterator[Candidate]:
    """Split `output` into the features that no chain of adjacent patches connects.

    Args:
        sample: The encoded rows.
        output: A completed subspace.
        is_grouped: Boolean, [width]. A group's rows mix its parts, so each part replaces them all.

    Yields:
        The parts of two or more dimensions.
    """
    if output.span < 2:
        return
    candidate = build_candidate(output)
    counts = np.bincount(candidate.patch_labels)
    centers: Array = build_mean_weights(candidate) @ output.cloud[: counts.sum()]
    norms = np.linalg.norm(centers, axis=1)
    # Rows on which two features fire would connect them.
    is_single = (norms < _MAX_SINGLE_NORM * np.median(norms)) & (counts > counts.mean() / 2)
    centers = normalize_rows(centers)
    is_adjacent = centers @ centers.T > _MIN_ADJACENT_COSINE
    is_single |= ~is_adjacent[:, is_single].any(1) & (counts > counts.mean() / 2)
    components = _label_components(centers := centers[is_single], counts[is_single] / counts.sum())
    if not components.any():
        yield candidate
        return

    cosines = normalize_rows(output.cloud) @ centers.T
    labels = np.where(cosines.max(1) > _MIN_MEMBER_COSINE, components[cosines.argmax(1)], -1)
    for component in range(components.max() + 1):
        if len(rows := output.rows[labels == component]) < MIN_ROWS:
            continue
        axes = fit_axes(sample, rows, output.latents)
        is_inside = compute_overlaps(sample.atoms[output.latents], axes) > 1
        latents = output.latents[is_inside | is_grouped[output.latents]]
        if len(axes) > 1 and len(latents):
            cloud = sample.project_rows(rows, output.latents, axes)
            yield build_candidate(GroupOutput.from_factors(latents, rows, cloud, axes))


def _label_components(centers: Array, fractions: Array) -> Indices:
    """Label unit `centers`, from 0, by their chains of adjacent ones.

    One gap that is much wider than all others divides a chain too, unless it cuts off few of
    the rows, of which the centers hold `fractions`. A discrete ring has many equal gaps.
    """
    if len(centers) < 2:
        return np.zeros(len(centers), int)
    merges, adjacent_gap = linkage(centers, "single"), (2 - 2 * _MIN_ADJACENT_COSINE) ** 0.5
    gaps = np.r_[0, 0, merges[:, 2]]
    max_gap = max(adjacent_gap, _SIMILAR_GAP_RATIO * gaps[gaps < adjacent_gap][-1])
    second_gap, gap = gaps[gaps < max_gap][-2:]
    coarse, fine = (fcluster(merges, limit, "distance") - 1 for limit in (max_gap, second_gap))
    is_wide = gap > max(_MIN_GAP, _MIN_GAP_RATIO * second_gap)
    is_balanced = np.bincount(fine, fractions).min() > _MIN_PART_FRACTION
    return fine if is_wide and is_balanced else coarse


def find_lines(sample: EncodedSample, output: GroupOutput) -> list[GroupOutput]:
    """Find the lines through zero that make up `output`, if its atoms mix them.

    Such atoms leave no residual, and pruning keeps new latents out of their span.
    """
    directions, lines = normalize_rows(output.cloud), []
    is_left = np.ones(len(directions), bool)
    for _ in range(output.span):
        if is_left.sum() < MIN_ROWS:
            return []
        subset = directions[is_left][:256]
        is_aligned = np.abs(subset @ subset.T) > _MIN_LINE_COSINE
        best = is_aligned.sum(1).argmax()
        axis = normalize_rows(np.sign(subset @ subset[best])[None] * is_aligned[best] @ subset)
        cosines = directions @ axis[0]
        on_line = np.abs(cosines) > _MIN_LINE_COSINE
        if abs(np.sign(cosines[on_line]).mean()) > 0.5:  # a scalar feature has one sign
            return []
        is_left &= ~on_line
        cloud = output.cloud[on_line] @ axis.T
        lines.append(GroupOutput(output.latents, output.rows[on_line], cloud, axis @ output.axes))
    return lines if is_left.mean() < 1 - _MIN_MEMBER_COSINE else []
