"""An SAE's codes and residual on a sample of activations. No label is involved."""

import numpy as np
from torch import Tensor

from manifold_sae.geometry.cloud import Array, Indices, compute_typical_size
from manifold_sae.grouping.group_output import GroupOutput
from manifold_sae.ops import Codes

_MAX_OUTPUT_ROWS, _MAX_STRONG_ROWS = 2048, 512
_MIN_RELATIVE_NORM = 0.6  # of the typical norm; weaker points are mostly isotropic false positives


class ActivationStatistics:
    """A dictionary and its encoding of n sampled rows, as NumPy and SciPy arrays.

    Args:
        codes: The codes, [n, width].
        residual: The reconstruction residual, [n, d].
        decoder: The decoder rows, [width, d].
        groups: Each latent's group, [width]. A group's label is the index of its first latent.
        confirmed: The firings in `codes` that are not interference, [n, width]. By default, all.
    """

    def __init__(
        self,
        codes: Codes,
        residual: Tensor,
        decoder: Tensor,
        groups: Tensor,
        confirmed: Codes | None = None,
    ) -> None:
        self.codes = codes.to_scipy().tocsc()
        self.confirmed = self.codes if confirmed is None else confirmed.to_scipy().tocsc()
        self.residual, self.decoder = residual.cpu().numpy(), decoder.detach().cpu().numpy()
        self.groups = groups.cpu().numpy()
        self.firing_counts = np.diff(self.confirmed.indptr)

    def expand_to_groups(self, latents: Indices) -> Indices:
        """Return the sorted indices of all latents that are in a group with one of `latents`."""
        return np.flatnonzero(np.isin(self.groups, self.groups[latents]))

    def compute_output(self, latents: Indices) -> GroupOutput:
        """Compute the decoded output of some latents, plus the residual within their span.

        Without the residual, a sparse code would reduce any continuum to a few rays.

        Args:
            latents: Latent indices, [count].

        Returns:
            The output along its principal axes, on the first 2,048 rows on which any fires.
        """
        output = GroupOutput.from_codes(self.codes, self.decoder, latents)
        rows = output.rows[:_MAX_OUTPUT_ROWS]
        cloud = output.cloud[:_MAX_OUTPUT_ROWS] + self.residual[rows] @ output.axes.T
        return GroupOutput(latents, rows, cloud, output.axes)

    def compute_strong_output(self, latents: Indices) -> tuple[Array, Array]:
        """Compute the same output on confirmed rows of high norm, in the latents' entire span.

        Unlike `compute_output`, it keeps the axes on which the decoded output is negligible.

        Args:
            latents: Latent indices, [count].

        Returns:
            At most 512 points, [n, r], and the orthonormal basis of their coordinates, [r, d].
        """
        rows = np.unique(self.confirmed[:, latents].indices)[: 2 * _MAX_STRONG_ROWS]
        basis = np.linalg.qr(self.decoder[latents].T).Q.T
        output = self.codes[:, latents][rows] @ self.decoder[latents] + self.residual[rows]
        norms = np.linalg.norm(cloud := output @ basis.T, axis=1)
        is_strong = norms > _MIN_RELATIVE_NORM * compute_typical_size(norms)
        return cloud[is_strong][:_MAX_STRONG_ROWS], basis
