"""The decoded output of a set of latents in factored form, and the sum of two such outputs."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import scipy.sparse

from manifold_sae.geometry.cloud import Array, Indices, compute_principal_axes
from manifold_sae.grouping import merge_statistics
from manifold_sae.grouping.merge_statistics import OutputSummary
from manifold_sae.ops.dispatch import compile_inline

_MIN_ENERGY_FRACTION = 1e-3
_RIDGE = 1e-10  # the Gram matrix of two outputs' axes is singular if their spans intersect


@dataclass(frozen=True, eq=False)
class GroupOutput:
    """The decoded output of some latents: `cloud @ axes` on `rows`, and zero elsewhere."""

    latents: Indices
    rows: Indices
    """The sorted indices of the rows on which the latents fire."""
    cloud: Array
    """[rows, span]: the output along `axes`."""
    axes: Array
    """[span, d], orthonormal: the uncentered principal axes."""

    @classmethod
    def from_factors(cls, latents: Indices, rows: Indices, values: Any, directions: Array) -> Self:
        """Build the output from any factorization `values @ directions`.

        Args:
            latents: Latent indices, [count].
            rows: Sorted row indices, [n].
            values: A dense or sparse array, [n, k].
            directions: The right factor, [k, d].

        Returns:
            The output, without the axes of negligible energy.
        """
        frame, mixing = np.linalg.qr(directions.T.astype(np.float64))
        cloud = values @ mixing.T
        energies, axes = compute_principal_axes(cloud)
        rotation = axes[energies > _MIN_ENERGY_FRACTION * energies.sum()].T
        return cls(latents, rows, (cloud @ rotation).astype(np.float32), (frame @ rotation).T)

    @classmethod
    def from_codes(cls, codes: scipy.sparse.csc_array, decoder: Array, latents: Indices) -> Self:
        """Decode some latents on the rows where any of them fires.

        Args:
            codes: The codes of all latents, [n, width].
            decoder: The decoder rows, [width, d].
            latents: The indices of the latents to decode, [count].

        Returns:
            Their output.
        """
        columns = codes[:, latents]
        rows, indices = np.unique(columns.indices, return_inverse=True)
        shape = len(rows), len(latents)
        values = scipy.sparse.csc_array((columns.data, indices, columns.indptr), shape)
        return cls.from_factors(latents, rows, values, decoder[latents])

    @classmethod
    def from_latent(cls, codes: scipy.sparse.csc_array, decoder: Array, latent: int) -> Self:
        """Compute `from_codes` faster for one latent. `codes` must have sorted indices."""
        entries, norm = slice(*codes.indptr[latent : latent + 2]), np.linalg.norm(decoder[latent])
        cloud = norm * codes.data[entries, None]
        return cls(np.array([latent]), codes.indices[entries], cloud, decoder[[latent]] / norm)

    def __add__(self, other: "GroupOutput") -> "GroupOutput":
        """Compute the sum's `from_factors` faster, from Gram matrices. Axis signs are arbitrary."""
        rows, values = _join_clouds(self.summary, other.summary)
        latents = np.sort(np.concatenate([self.latents, other.latents]))
        directions = np.concatenate([self.axes, other.axes], dtype=np.float64)
        mixing = np.linalg.cholesky(directions @ directions.T + _RIDGE * np.eye(len(directions)))
        moments = (values.T @ values) @ mixing
        energies, rotation = np.linalg.eigh(mixing.T @ moments)
        kept = np.flatnonzero(energies > _MIN_ENERGY_FRACTION * energies.sum())[::-1]
        energies, rotation = energies[kept], rotation[:, kept]
        cloud = values @ (mixing @ rotation).astype(np.float32)
        axes = (moments @ rotation / energies).T @ directions
        return GroupOutput(latents, rows, cloud, axes.astype(np.float32))

    @property
    def span(self) -> int:
        return len(self.axes)

    @property
    def energy(self) -> float:
        """The sum of the output's squared norms, Σ‖y‖²."""
        return self.summary.energy

    @property
    def offset(self) -> Array:
        """[d]: the direction of the mean output, or zero if the output is nearly centered."""
        return self.summary.offset @ self.axes

    def find_shared_rows(self, other: "GroupOutput") -> tuple[Indices, Indices]:
        """Find the indices, in `self.rows` and in `other.rows`, of the rows where both fire."""
        return np.intersect1d(self.rows, other.rows, assume_unique=True, return_indices=True)[1:]

    def compute_merge_gain(
        self, other: "GroupOutput", own_indices: Indices, other_indices: Indices
    ) -> float:
        """Compute `merge_statistics.compute_merge_gain`, with the result of `find_shared_rows`."""
        a, b = self.summary, other.summary
        cosines = merge_statistics.compute_axis_cosines(a, b)
        indices = own_indices.astype(np.uint32), other_indices.astype(np.uint32)
        return merge_statistics.compute_merge_gain(a, b, cosines, *indices)

    def compute_span_overlap(self, other: "GroupOutput") -> float:
        """Compute the fraction of this output's energy that lies in the span of `other`."""
        a, b = self.summary, other.summary
        return merge_statistics.compute_overlaps(a, b, merge_statistics.compute_axis_cosines(a, b))[
            0
        ]

    @cached_property
    def summary(self) -> OutputSummary:
        return merge_statistics.summarize_output(self.rows, self.cloud, self.axes)


@compile_inline
def _join_clouds(a: OutputSummary, b: OutputSummary) -> tuple[Indices, Array]:
    """Return the union of two outputs' rows, and both clouds on it, [n, a's span + b's span]."""
    rows = np.empty(len(a.rows) + len(b.rows), np.intp)
    values = np.zeros((len(rows), len(a.axes) + len(b.axes)), np.float32)
    i = j = count = 0
    while i < len(a.rows) or j < len(b.rows):
        in_a = j == len(b.rows) or (i < len(a.rows) and a.rows[i] <= b.rows[j])
        in_b = i == len(a.rows) or (j < len(b.rows) and b.rows[j] <= a.rows[i])
        rows[count] = a.rows[i] if in_a else b.rows[j]
        for axis in range(len(a.axes) if in_a else 0):
            values[count, axis] = a.cloud[i, axis]
        for axis in range(len(b.axes) if in_b else 0):
            values[count, len(a.axes) + axis] = b.cloud[j, axis]
        i, j, count = i + in_a, j + in_b, count + 1
    return rows[:count], values[:count]
