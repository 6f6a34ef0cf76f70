"""A sample of whitened rows with their codes, which the search for groups reads."""

import numpy as np
import scipy.sparse

from manifold_sae.geometry.cloud import Array, Indices
from manifold_sae.grouping.group_output import GroupOutput
from manifold_sae.ops.dispatch import compile_inline
from manifold_sae.ops.products import dot

_COVARIANCE_ROWS = 16_384

type _Entries = tuple[Indices, Indices, Array, int]
"""The offsets, columns and values of CSR codes, and their width."""


class EncodedSample:
    """A sample of n whitened rows, stored as `codes @ atoms + residual`.

    Args:
        codes: [n, width].
        residual: [n, d].
        atoms: The unit rows that the pursuit fits, [width, d].
        has_weak_firings: Whether most latents' firings fade into noise, as a language model's do.
    """

    def __init__(
        self,
        codes: scipy.sparse.csr_array,
        residual: Array,
        atoms: Array,
        has_weak_firings: bool = False,
    ) -> None:
        self.codes, self.columns, self.has_weak_firings = codes, codes.tocsc(), has_weak_firings
        self._entries = codes.indptr, codes.indices, codes.data, len(atoms)
        self.residual, self.atoms = residual, atoms
        self.errors = np.einsum("ij,ij->i", residual, residual)
        covariance = residual[:_COVARIANCE_ROWS].T @ residual[:_COVARIANCE_ROWS]
        self.noise_shape = covariance / max(covariance.diagonal().mean(), 1e-30)
        """[d, d]: the residual's covariance, scaled to a mean variance of 1."""
        self.firing_counts = np.diff(self.columns.indptr)
        self.means = codes.mean(0)
        squares = self.columns.astype(np.float64).power(2)
        self.energies = squares.sum(0)
        self.mean_entry_energy = float(self.energies.sum()) / max(codes.nnz, 1)
        self.effective_counts = self.energies**2 / squares.power(2).sum(0).clip(min=1e-300)
        """[width]: the number of equal firings that would concentrate the energy as much."""

    def __len__(self) -> int:
        return len(self.residual)

    def compute_output(self, latents: Indices) -> GroupOutput:
        if len(latents) == 1:
            return GroupOutput.from_latent(self.columns, self.atoms, latents[0])
        return GroupOutput.from_codes(self.columns, self.atoms, latents)

    def sum_codes(self, rows: Indices) -> Array:
        """Sum each latent's firings on `rows` to the powers 0, 1 and 2, [3, width]."""
        return _sum_powers(self._entries, rows, len(self.atoms)).T

    def count_firings(self, rows: Indices) -> tuple[Array, Array]:
        """Return each latent's number of firings on `rows`, and their fraction of its energy."""
        counts, _, energies = self.sum_codes(rows)
        return counts, energies / self.energies.clip(1e-300)

    def find_contained_latents(self, rows: Indices) -> Indices:
        """Find the latents that have most of their energy on `rows`."""
        return np.flatnonzero(self.count_firings(rows)[1] > 0.5)

    def extend_rows(self, rows: Indices, latents: Indices) -> Indices:
        """Return the sorted union of `rows` and of those on which any of `latents` fires."""
        mask = np.zeros(len(self), bool)
        mask[rows] = mask[self.columns[:, latents].indices] = True
        return np.flatnonzero(mask)

    def restore_rows(self, rows: Indices, latents: Indices) -> Array:
        """Return `rows` without the output of all latents but `latents`, [rows, d]."""
        return _add_output(self._entries, rows, latents, self.atoms[latents], self.residual[rows])

    def project_rows(self, rows: Indices, latents: Indices, axes: Array) -> Array:
        """Compute `restore_rows(rows, latents) @ axes.T` faster."""
        output = _project_rows(self.residual, rows, np.ascontiguousarray(axes, np.float32))
        return _add_output(self._entries, rows, latents, self.atoms[latents] @ axes.T, output)


@compile_inline
def _sum_powers(entries: _Entries, rows: Indices, width: int) -> Array:
    offsets, columns, values, _ = entries
    sums = np.zeros((width, 3))
    for row in rows:
        for entry in range(offsets[row], offsets[row + 1]):
            column, value = columns[entry], values[entry]
            sums[column, 0] += 1
            sums[column, 1] += value
            sums[column, 2] += value * value
    return sums


@compile_inline
def _add_output(
    entries: _Entries, rows: Indices, latents: Indices, directions: Array, output: Array
) -> Array:
    """Add `codes[rows][:, latents] @ directions` to `output`, and return it."""
    offsets, columns, values, width = entries
    positions = np.full(width, -1)
    for position, latent in enumerate(latents):
        positions[latent] = position
    for index, row in enumerate(rows):
        for entry in range(offsets[row], offsets[row + 1]):
            position, value = positions[columns[entry]], values[entry]
            if position >= 0:
                for axis in range(output.shape[1]):
                    output[index, axis] += value * directions[position, axis]
    return output


@compile_inline
def _project_rows(matrix: Array, rows: Indices, axes: Array) -> Array:
    output = np.empty((len(rows), len(axes)), np.float32)
    for index, row in enumerate(rows):
        for axis in range(len(axes)):
            output[index, axis] = dot(matrix[row], axes[axis])
    return output
