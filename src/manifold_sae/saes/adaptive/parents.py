"""The rows of each parent feature, found from the latents that fire under it."""

from collections.abc import Iterator

import numpy as np

from manifold_sae.geometry.cloud import Indices, compute_typical_size
from manifold_sae.saes.adaptive.encoded_sample import EncodedSample

_MIN_PARENT_ROWS, _MAX_PARENT_RATE = 500, 1 / 3
_MIN_LIFT, _MIN_FRACTION = 3, 0.15
_MIN_LATENTS = 3
_ASCENT_ITERATIONS, _REFINEMENT_ITERATIONS = 4, 3


def find_parent_rows(sample: EncodedSample) -> Iterator[Indices]:
    """Find the rows of each parent once, starting from the most frequent latents."""
    is_frequent = sample.firing_counts >= _MIN_PARENT_ROWS
    is_visited = ~is_frequent
    for latent in np.argsort(-sample.effective_counts, kind="stable"):
        if is_visited[latent] or (rows := _ascend_to_parent(sample, latent)) is None:
            continue
        latents = sample.find_contained_latents(rows)
        if 2 * (~is_visited[latents]).sum() > is_frequent[latents].sum():
            is_visited[latents] = True
            yield rows


def _ascend_to_parent(sample: EncodedSample, latent: int) -> Indices | None:
    """Add the latents that fire far above chance on the rows so far, and then their rows."""
    latents, max_row_count = np.array([latent]), _MAX_PARENT_RATE * len(sample)
    rows = sample.compute_output(latents).rows
    for _ in range(_ASCENT_ITERATIONS):
        norms = np.sqrt(sample.columns[:, latents].power(2).sum(1))
        rows = np.flatnonzero(norms > compute_typical_size(norms[rows]) / 2)
        min_fraction = np.clip(_MIN_LIFT * len(rows) / len(sample), _MIN_FRACTION, 0.5)
        latents = np.flatnonzero(sample.count_firings(rows)[1] > min_fraction)
        if len(latents) < _MIN_LATENTS or len(rows) > max_row_count:
            return None
    # A latent that joined by chance brings rows that lack the parent's direction.
    for _ in range(_REFINEMENT_ITERATIONS):
        latents = sample.find_contained_latents(rows)
        mean = sample.restore_rows(rows[:_MIN_PARENT_ROWS], latents).mean(0)
        sizes = sample.residual @ mean + sample.columns[:, latents] @ (sample.atoms[latents] @ mean)
        rows = np.flatnonzero(sizes > mean @ mean / 2)
        if not _MIN_PARENT_ROWS <= len(rows) <= max_row_count:
            return None
    return rows
