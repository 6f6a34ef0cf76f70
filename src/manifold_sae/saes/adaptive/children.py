"""Separation of the features that fire under one parent.

Where a manifold fills much of its parent's rows, the atoms mix it with the parent and with the
parent's other children. On the parent's rows alone, the parent is constant and its children are
independent, so independent component analysis separates them.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.cluster.hierarchy import linkage, to_tree
from scipy.linalg import null_space
from scipy.spatial.distance import squareform

from manifold_sae.geometry.cloud import (
    Array,
    Indices,
    compute_principal_axes,
    compute_typical_size,
    suppress_convergence_warnings,
)
from manifold_sae.grouping.group_output import GroupOutput
from manifold_sae.saes.adaptive.encoded_sample import EncodedSample
from manifold_sae.saes.adaptive.subspaces import (
    MIN_AXIS_ENERGY,
    MIN_ROWS,
    compute_overlaps,
    mark_strong_norms,
)

_MAX_FITTED_ROWS, _MAX_COMPONENTS, _ICA_ITERATIONS = 4000, 48, 60
_MIN_VARIANCE_RATIO = 2.5  # of the median variance, which is noise
_MIN_VARIANCE_FRACTION = 0.002
_MIN_DEPENDENCE, _MAX_RELATIVE_CUT = 0.03, 0.5
_MIN_OFF_FRACTION = 0.1  # of the parent's rows
_MIN_PARENT_RATIO = 0.85  # of its sizes with and without the child
_MAX_OFF_ENERGY, _MAX_SHIFT_ENERGY = 0.04, 0.25  # of the energy where the child is on
_VALLEY_BINS = (0.45, 0.6, 0.8, 0.95)  # of the typical norm
_GATE_MARGIN, _GATE_BOUNDS = 2.5, np.array([0.25, 0.65])  # of the norm when off, and when on
_MAX_COFIRING_RATIO, _MIN_ADJACENT_COSINE = 0.3, 0.35


class _Components(NamedTuple):
    """The parent's rows, as `mean + sources @ directions`."""

    sources: Array
    """[rows, count], with zero mean and unit variance."""
    directions: Array
    mean: Array
    noise_variance: float


class _Child(NamedTuple):
    """Components that switch on and off together."""

    indices: Indices
    axes: Array
    cloud: Array
    """[the parent's rows, span], along `axes`."""
    is_on: np.ndarray


def separate_children(sample: EncodedSample, rows: Indices) -> Iterator[tuple[GroupOutput, float]]:
    """Yield the multi-dimensional features that switch within a parent's `rows`, with gates."""
    points = sample.restore_rows(rows, sample.find_contained_latents(rows))
    components = _compute_components(points, MIN_AXIS_ENERGY * sample.mean_entry_energy)
    if components is None:
        return
    fractions = sample.count_firings(rows)[1]
    blocks = _find_dependent_blocks(components.sources[:_MAX_FITTED_ROWS])
    children = [child for block in blocks if (child := _fit_child(components, block))]
    for child in _merge_exclusive_children(components, children):
        if len(child.axes) < 2:
            continue
        # A parent is as large without the child as with it. An offset or a neighbor is not.
        parent = components.mean - components.mean @ child.axes.T @ child.axes
        sizes = sample.project_rows(rows, np.arange(len(sample.atoms)), parent[None])
        medians = np.median(sizes[child.is_on]), np.median(sizes[~child.is_on])
        if min(medians) < _MIN_PARENT_RATIO * max(medians):
            continue
        cloud = child.cloud[child.is_on]
        energies, rotation = compute_principal_axes(cloud)
        rotation = rotation[energies > MIN_AXIS_ENERGY / 2 * energies.sum()]
        latents = np.flatnonzero(compute_overlaps(sample.atoms, child.axes) > 1)
        # A patch of one manifold is no parent: the latents across it fire mostly elsewhere.
        is_contained = (fractions[latents] - 0.5) @ sample.energies[latents] > 0
        if len(rotation) > 1 and is_contained:
            axes, cloud = rotation @ child.axes, cloud @ rotation.T
            noise = np.median(np.linalg.norm(child.cloud[~child.is_on], axis=1))
            gate = float(np.clip(_GATE_MARGIN * noise, *energies.sum() ** 0.5 * _GATE_BOUNDS))
            yield GroupOutput.from_factors(latents, rows[child.is_on], cloud, axes), gate


def _compute_components(points: Array, min_variance: float) -> _Components | None:
    """Compute the independent components that exceed `min_variance`, if there are several."""
    from sklearn.decomposition import FastICA  # slow to import

    mean = points.mean(0)
    points = points - mean
    variances, axes = compute_principal_axes(points[:_MAX_FITTED_ROWS])
    if len(variances) < 3:
        return None
    noise_variance = float(np.median(variances))
    limit = max(_MIN_VARIANCE_RATIO * noise_variance, _MIN_VARIANCE_FRACTION * sum(variances))
    if (count := min(int((variances > limit).sum()), _MAX_COMPONENTS)) < 2:
        return None
    axes = np.linalg.qr(np.r_[axes[:count], mean[None]].T).Q
    whitened, scales = np.linalg.qr(points @ axes)
    # The direction that is steadiest relative to its mean is the parent's magnitude.
    parent = mean @ axes @ np.linalg.pinv(scales)
    whitened = whitened @ null_space(parent[None])[:, :count] * len(points) ** 0.5
    model = FastICA(whiten=False, fun="exp", max_iter=_ICA_ITERATIONS, w_init=np.eye(count))
    with suppress_convergence_warnings():
        sources = model.fit(whitened[:_MAX_FITTED_ROWS]).transform(whitened)
    directions = sources.T @ points / len(points)
    is_large = np.square(directions).sum(1) > min_variance
    if is_large.sum() < 2:
        return None
    return _Components(sources[:, is_large], directions[is_large], mean, noise_variance)


def _compute_dependence(sources: Array) -> Array:
    """Sum the squared canonical correlations of four sinusoids of each pair of columns."""
    count = sources.shape[1]
    features = np.stack([f(k * sources.T) for k in (1, 2) for f in (np.cos, np.sin)], 2)
    features = np.linalg.qr(features - features.mean(1, keepdims=True)).Q.mT.reshape(4 * count, -1)
    sums = np.square(features @ features.T).reshape(count, 4, count, 4).sum((1, 3))
    return (sums - 4**2 / len(sources)) * (1 - np.eye(count))  # less the sum that chance gives


def _find_dependent_blocks(sources: Array) -> Iterator[Indices]:
    """Partition the columns, by cutting their dendrogram where the dependence is weak."""
    weights = _compute_dependence(sources)
    is_dependent = weights.max(1) > _MIN_DEPENDENCE
    yield from np.argwhere(~is_dependent)
    if len(columns := np.flatnonzero(is_dependent)) < 2:
        return
    weights = weights[np.ix_(columns, columns)]
    nodes = [to_tree(linkage(weights.max() - squareform(weights, checks=False), "average"))]
    while nodes:
        node = nodes.pop()
        members = node.pre_order()
        if not node.is_leaf():
            parts = node.left.pre_order(), node.right.pre_order()
            sets = (each for each in (*parts, members) if len(each) > 1)
            cohesion = min(np.median(weights[np.ix_(each, each)].max(1)) for each in sets)
            if weights[np.ix_(*parts)].max() < _MAX_RELATIVE_CUT * cohesion:
                nodes += [node.left, node.right]
                continue
        yield columns[members]


def _fit_child(components: _Components, indices: Indices) -> _Child | None:
    """Find the rows on which the components `indices` are all zero, if those form a tight mode."""
    sources, directions = components.sources[:, indices], components.directions[indices]
    axes = np.linalg.qr(directions.T).Q.T
    cloud = sources @ (directions @ axes.T) + components.mean @ axes.T
    shift = np.zeros(len(axes))  # the projection of the parent and of its other children
    for _ in range(4):
        norms = np.linalg.norm(cloud - shift, axis=1)
        is_on = mark_strong_norms(norms)
        if (~is_on).mean() < _MIN_OFF_FRACTION or is_on.sum() < MIN_ROWS:
            return None
        shift = np.median(cloud[~is_on], 0)
    # A component that varies while the child is off belongs to another.
    squares = np.square(sources - np.median(sources[~is_on], 0))
    is_gated = squares[~is_on].mean(0) < squares[is_on].mean(0) / 2
    if not is_gated.all():
        return _fit_child(components, indices[is_gated]) if is_gated.any() else None
    off_energy, energy = (np.median(norms[mask]) ** 2 for mask in (~is_on, is_on))
    excess_energy = off_energy - 2 * len(axes) * components.noise_variance
    if excess_energy > _MAX_OFF_ENERGY * energy or shift @ shift > _MAX_SHIFT_ENERGY * energy:
        return None
    # The dense center of a cloud is wider than the noise, and has no valley around it.
    valley_count, _, mode_count = np.histogram(norms / compute_typical_size(norms), _VALLEY_BINS)[0]
    if excess_energy > 0 and valley_count > mode_count:
        return None
    return _Child(indices, axes, cloud - shift, is_on)


def _merge_exclusive_children(components: _Components, children: list[_Child]) -> Iterator[_Child]:
    """Merge adjacent children that never fire together, as the points of a discrete ring do."""
    children = sorted(children, key=lambda child: child.is_on.sum())
    while children:
        child = children.pop()
        for index, other in enumerate(children):
            max_count = _MAX_COFIRING_RATIO * child.is_on.sum() * other.is_on.mean() - 2
            if (
                (child.is_on & other.is_on).sum() < max_count
                and np.linalg.norm(child.axes @ other.axes.T, 2) > _MIN_ADJACENT_COSINE
                and (union := _fit_child(components, np.r_[child.indices, other.indices]))
            ):
                children = [*children[:index], *children[index + 1 :], union]
                break
        else:
            yield child
