"""The output of a set of latents for one true manifold: the input of every manifold score.

Below, y is the latents' decoded output, t the manifold's true contribution, and r its magnitude.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from manifold_sae.evaluation.encoded_split import EncodedSplit
from manifold_sae.worlds import Firings


def compute_variation(truth: Firings) -> float:
    """Compute Σ‖t − r·μ‖²: the energy that the magnitude and the mean point μ do not explain."""
    centered = truth.embedded.double() - truth.embedded.double().mean(0)
    deviations = truth.manifold.to_basis(truth.magnitudes.double()[:, None] * centered)
    return float(deviations.square().sum())


def compute_output_gram(codes: scipy.sparse.sparray, decoder: np.ndarray) -> np.ndarray:
    """Sum over rows the dot product of each pair of latents' outputs, as [latents, latents]."""
    return (codes.T @ codes).toarray() * (decoder @ decoder.T)


@dataclass(frozen=True, eq=False)
class GroupReconstruction:
    """The codes and decoder rows of the latents that are matched to one manifold."""

    truth: Firings
    latents: np.ndarray
    codes: scipy.sparse.csr_array
    """[n, latents], on every row of the split."""
    decoder: np.ndarray
    """[latents, d]"""

    @classmethod
    def from_split(
        cls, split: EncodedSplit, index: int, decoder: np.ndarray, latents: np.ndarray
    ) -> "GroupReconstruction":
        """Select `latents` from `split` and `decoder`, [width, d], for the manifold `index`."""
        codes = split.codes_csc[:, latents].tocsr()
        return cls(split.manifolds[index], latents, codes, decoder[latents])

    @cached_property
    def is_active(self) -> np.ndarray:
        """[n]: whether any of the latents fires."""
        return np.diff(self.codes.indptr) > 0

    @cached_property
    def found(self) -> np.ndarray:
        """[true firings]: whether any of the latents fires too."""
        return self.is_active[self.truth.rows.numpy()]

    @cached_property
    def true_firing_codes(self) -> scipy.sparse.csr_array:
        """[true firings, latents]: the codes on the rows where the manifold fires."""
        return self.codes[self.truth.rows.numpy()]

    @cached_property
    def in_frame(self) -> Tensor:
        """[true firings, span]: y in the true manifold's frame."""
        dual_frame = self.truth.manifold.dual_frame.numpy()
        return torch.from_numpy(self.true_firing_codes @ (self.decoder @ dual_frame))

    @cached_property
    def nearest_points(self) -> Tensor:
        """[found firings, point_dim]: the point of the true manifold that is nearest to y / r."""
        unit = self.in_frame.float() / self.truth.magnitudes[:, None]
        return self.truth.manifold.shape.nearest(unit[self.found])

    @cached_property
    def cloud(self) -> np.ndarray:
        """[true firings, rank]: y / r in the decoder's span, including off-manifold axes.

        It is in φ's units, so an exact model of a distorted manifold has the undistorted shape.
        """
        if not len(self.latents):
            return np.zeros((len(self.found), 1))
        decoder = self.truth.manifold.remove_distortion(torch.from_numpy(self.decoder).double())
        left, singular_values, _ = np.linalg.svd(decoder.numpy(), full_matrices=False)
        return (
            self.true_firing_codes
            @ (left * singular_values)
            / self.truth.magnitudes.numpy()[:, None]
        )

    def compute_energy(self, codes: scipy.sparse.csr_array) -> float:
        """Compute Σ‖y‖² over the rows of `codes`."""
        return float(compute_output_gram(codes, self.decoder).sum())

    def compute_error(self, codes: scipy.sparse.csr_array) -> float:
        """Compute Σ‖y − t‖² over the rows of `codes`, which include all true firings."""
        t, y = map(self.truth.manifold.to_basis, (self.truth.in_frame, self.in_frame))
        return max(0.0, self.compute_energy(codes) + float((t * (t - 2 * y)).sum()))
