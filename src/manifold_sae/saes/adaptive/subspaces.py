"""Completion of a set of latents into the subspace of the feature that they are part of.

The rows on which the latents fire give principal axes, the axes give the latents that lie in their
span, and those give more rows. All other latents stay subtracted, which removes most of the noise.
"""

import numpy as np

from manifold_sae.geometry.cloud import Array, Indices, compute_principal_axes, compute_typical_size
from manifold_sae.grouping.group_output import GroupOutput
from manifold_sae.saes.adaptive.encoded_sample import EncodedSample

MIN_ROWS = 30
MAX_GATE = 0.6
"""A norm is strong above this fraction of the typical one."""
MIN_AXIS_ENERGY = 0.025
"""Of the feature's variance, and of the mean squared activation."""
MAX_DRIFT = 0.025
"""The rise in the norms' coefficient of variation that marks a union of two features."""
MIN_OFFSET_RATE = 0.8
"""A latent that holds a feature's offset fires in this fraction of the feature's rows."""

_MAX_LEAKED_ENERGY = 0.15  # of the feature's; a parent has more
_MAX_LEAKED_ENERGY_WITH_WEAK_FIRINGS = 0.5
_MAX_RANK = 16
_NOISE_EDGE_MARGIN = 1.25
_MIN_AXIS_DENSITY = 0.4  # E[|c|]² / E[c²], which is the firing rate of a binary feature
_MIN_OVERLAP = 0.5  # the squared cosine of a member with the span
_MIN_EXCESS_OVERLAP = 0.1  # beyond twice that of a random direction
_MIN_COFIRING, _MIN_LIFT = 0.15, 5
_MIN_CONTAINMENT = 0.8
_MIN_GROWTH, _MAX_NORM_RATIO = 1.05, 1.1
_MAX_RATE_RATIO = 8  # a latent that is this much more frequent serves other features too
_MIN_MEDIAN_PROJECTION = 0.15  # of the typical one
_MAX_ITERATIONS, _POWER_ITERATIONS, _MAX_FITTED_ROWS = 5, 3, 1000


def compute_weak_ratio(norms: Array, typical_norm: float) -> float:
    """Compute the number of `norms` just below the gate, over the number above it."""
    gate = MAX_GATE * typical_norm
    weak_count = ((norms > MAX_GATE * gate) & (norms <= gate)).sum()
    return int(weak_count) / max(int((norms > gate).sum()), 1)


def mark_strong_norms(norms: Array) -> np.ndarray:
    return norms > MAX_GATE * compute_typical_size(norms)


def compute_norm_variation(output: GroupOutput) -> float:
    """Compute the coefficient of variation of the strong norms."""
    norms = np.linalg.norm(output.cloud, axis=1)
    norms = norms[mark_strong_norms(norms)]
    return float(norms.std() / norms.mean())


def find_neighbors(sample: EncodedSample, latent: int) -> np.ndarray:
    """Mark the latents that may cover a patch adjacent to that of `latent`, [width]."""
    cofires = _mark_cofiring_latents(sample, _select_strong_rows(sample, np.array([latent])))
    return cofires | (sample.atoms @ sample.atoms[latent] > MAX_GATE)


def mark_adjacent_latents(sample: EncodedSample, group: GroupOutput) -> np.ndarray:
    """Mark the latents that may cover a part of the manifold that `group` lacks, [width]."""
    is_adjacent = mark_overlapping_atoms(sample.atoms, group.axes)
    is_adjacent |= _mark_cofiring_latents(sample, group.rows)
    return is_adjacent & (sample.effective_counts < _MAX_RATE_RATIO * len(group.rows))


def is_extension(union: GroupOutput, group: GroupOutput) -> bool:
    """Check whether `union` has the rows of `group` and more, with the same steady norm.

    A union with a parent has more rows too, but a larger norm.
    """
    union_norm, norm = (np.median(np.linalg.norm(each.cloud, axis=1)) for each in (union, group))
    return bool(
        len(union.rows) > _MIN_GROWTH * len(group.rows)
        and np.isin(group.rows, union.rows).mean() > _MIN_CONTAINMENT
        and union_norm < _MAX_NORM_RATIO * norm
        and compute_norm_variation(union) < compute_norm_variation(group) + MAX_DRIFT
    )


def _mark_cofiring_latents(sample: EncodedSample, rows: Indices) -> np.ndarray:
    """Mark the latents that fire on many of `rows`, and far above chance, [width]."""
    counts, fractions = sample.count_firings(rows)
    fractions = np.maximum(fractions, counts / sample.firing_counts.clip(min=1))
    min_rates = np.maximum(_MIN_COFIRING, _MIN_LIFT * sample.firing_counts / len(sample))
    return (counts > min_rates * len(rows)) & (fractions > _MIN_COFIRING)


def complete_subspace(
    sample: EncodedSample,
    seed: Indices,
    is_free: np.ndarray,
    min_joined_rate: float,
    drops_sparse: bool = False,
) -> GroupOutput | None:
    """Grow `seed` into the feature that it is part of.

    Args:
        sample: The encoded rows.
        seed: The initial latents.
        is_free: Boolean, [width]: the latents that may become members.
        min_joined_rate: A latent that fires almost only with the feature joins it, if it fires in
            more than this fraction of the feature's rows.
        drops_sparse: Whether to drop the members that are mostly zero, and clear their `is_free`.

    Returns:
        The feature's values on its rows, or None if it has one dimension or no clear gate.
    """
    members, rows = seed, _select_strong_rows(sample, seed)
    result, min_variation = None, np.inf
    for _ in range(_MAX_ITERATIONS):
        if len(rows) < MIN_ROWS:
            break
        counts, fractions = sample.count_firings(rows)
        is_contained = is_free & (fractions > _MIN_CONTAINMENT)
        previous = np.union1d(
            members, np.flatnonzero(is_contained & (counts > min_joined_rate * len(rows)))
        )
        axes = fit_axes(sample, rows, previous)
        if len(axes) < 2:
            break
        overlaps = compute_overlaps(sample.atoms, axes)
        is_member = is_free & (sample.effective_counts < _MAX_RATE_RATIO * len(rows))
        is_member &= overlaps > 1
        is_member[previous] |= is_contained[previous] & (overlaps[previous] > 0.5)
        if not len(members := np.flatnonzero(is_member)):
            break

        nearby = sample.extend_rows(rows, members)
        cloud = sample.project_rows(nearby, members, axes)
        norms = np.linalg.norm(cloud, axis=1)
        typical_norm = compute_typical_size(norms[np.searchsorted(nearby, rows)])
        is_strong = norms > MAX_GATE * typical_norm
        if compute_weak_ratio(norms, typical_norm) > MAX_GATE or is_strong.sum() < MIN_ROWS:
            break
        has_converged = is_strong.sum() < _MIN_GROWTH * len(rows)
        has_converged &= np.array_equal(previous, members)
        rows, cloud, norms = nearby[is_strong], cloud[is_strong], norms[is_strong]

        if drops_sparse:
            is_foreign = _mark_sparse_directions(cloud, sample.atoms[members] @ axes.T)
            is_foreign &= overlaps[members] > 1
            if is_foreign.any() and not is_foreign.all():
                is_free[members[is_foreign]], members = False, members[~is_foreign]
                rows = _select_strong_rows(sample, members)
                continue
        # The norm of one feature is steadier than that of a union with its parent or a neighbor.
        if (variation := float(norms.std() / norms.mean())) > min_variation + MAX_DRIFT:
            break
        result, min_variation = (members, rows, cloud, axes), min(min_variation, variation)
        if has_converged:
            break
    return GroupOutput.from_factors(*result) if result else None


def compute_overlaps(atoms: Array, axes: Array) -> Array:
    """Compute each atom's squared cosine with the span of `axes`. A member's exceeds 1."""
    return np.square(atoms @ axes.T).sum(1) / _MIN_OVERLAP


def mark_overlapping_atoms(atoms: Array, axes: Array) -> np.ndarray:
    """Mark the `atoms` that overlap the span of `axes` beyond chance."""
    return np.square(atoms @ axes.T).sum(1) > _MIN_EXCESS_OVERLAP + 2 * len(axes) / atoms.shape[1]


def fit_axes(sample: EncodedSample, rows: Indices, latents: Indices) -> Array:
    """Find the principal axes of the output of `latents` plus the residual, on `rows`.

    Returns:
        The axes that exceed the noise and that most rows use, [rank, d].
    """
    rows = rows[:_MAX_FITTED_ROWS]
    weights = 1 / (sample.errors[rows] + np.median(sample.errors[rows]) + 1e-12)
    points = sample.restore_rows(rows, latents)
    points += _compute_leaked_offset(sample, rows, latents)
    points *= np.sqrt(weights / weights.mean())[:, None]
    count, d = points.shape
    basis = points[: min(_MAX_RANK, d - 1)].T
    for _ in range(_POWER_ITERATIONS):
        basis = np.linalg.qr(points.T @ (points @ basis)).Q
    cloud = points @ basis
    energies, rotation = compute_principal_axes(cloud)
    cloud, axes = cloud @ rotation.T, (rotation @ basis.T).astype(np.float32)

    remaining = np.maximum(np.vdot(points, points) / count - energies.cumsum(), 0)
    noise = remaining / (d - 1 - np.arange(len(energies)))
    edges = noise * (1 + np.sqrt(d / count)) ** 2  # Marchenko–Pastur
    is_signal = np.logical_and.accumulate(energies > _NOISE_EDGE_MARGIN * edges)
    is_signal &= energies > _NOISE_EDGE_MARGIN * edges * np.vecdot(axes @ sample.noise_shape, axes)
    scale = max(cloud[:, is_signal].var(0).sum(), sample.mean_entry_energy)
    is_dense = np.abs(cloud).mean(0) ** 2 > _MIN_AXIS_DENSITY * energies
    is_kept = is_signal & is_dense & (energies > MIN_AXIS_ENERGY * scale)
    return axes[is_kept]


def _compute_leaked_offset(sample: EncodedSample, rows: Indices, latents: Indices) -> Array:
    """Compute the part of a feature's offset, [d], that latents other than `latents` hold.

    They fire weakly on all of its `rows`. That leaves no residual, so gradients never remove it.
    What they output on the other rows too is no part of the offset.
    """
    rates, means, _ = sample.sum_codes(rows) / len(rows)
    is_leak = 1 - rates < (1 - MIN_OFFSET_RATE) * (1 - sample.firing_counts / len(sample))
    limit = _MAX_LEAKED_ENERGY_WITH_WEAK_FIRINGS if sample.has_weak_firings else _MAX_LEAKED_ENERGY
    excess = (means - sample.means) * len(sample) / max(len(sample) - len(rows), 1)
    is_leak &= np.square(excess) < limit * np.square(means[latents]).sum()
    is_leak[latents] = False
    return excess[is_leak].astype(np.float32) @ sample.atoms[is_leak]


def _select_strong_rows(sample: EncodedSample, latents: Indices) -> Indices:
    output = sample.compute_output(latents)
    return output.rows[mark_strong_norms(np.linalg.norm(output.cloud, axis=1))]


def _mark_sparse_directions(cloud: Array, directions: Array) -> np.ndarray:
    """Mark the `directions` along which most of `cloud` is zero: they have a gate of their own."""
    sizes = np.abs(cloud[:_MAX_FITTED_ROWS] @ directions.T)
    typical_sizes = np.array([compute_typical_size(column) for column in sizes.T])
    return np.median(sizes, 0) < _MIN_MEDIAN_PROJECTION * typical_sizes
