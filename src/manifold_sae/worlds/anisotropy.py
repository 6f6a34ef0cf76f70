"""The matrix that multiplies every row of a world that has a `spectrum`."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from manifold_sae.core.seeds import derive_seed
from manifold_sae.ops.random import sample_uniform
from manifold_sae.worlds.spec import Spectrum


def compute_knot_ranks(d: int, knot_count: int) -> np.ndarray:
    """Return the ranks, from 1 to `d`, to which the entries of `Spectrum.variances` refer."""
    return np.geomspace(1, d, knot_count)


def compute_variances(spectrum: Spectrum, d: int) -> Tensor:
    """Compute the factor on the variance along each axis, [d], in float64. Their mean is 1."""
    log_variances = np.interp(
        np.log(np.arange(1, d + 1)),
        np.log(compute_knot_ranks(d, len(spectrum.variances))),
        np.log(spectrum.compute_knot_variances(d)),
    )
    return d * torch.from_numpy(log_variances).softmax(0)


@dataclass(frozen=True, eq=False)
class Anisotropy:
    """The linear map x·diag(scales)·Q, where Q is a real Fourier transform with random signs.

    Q is orthogonal and dense, so no principal axis is a coordinate axis. Unlike a matrix product,
    it takes O(d log d) for a row, and its rounding does not depend on the batch size.
    """

    scales: Tensor
    """[d]: the singular values."""
    weights: Tensor
    """[d]: the signs, times the factors that give the Fourier basis unit norm."""

    @classmethod
    def from_spectrum(cls, spectrum: Spectrum, d: int, device: torch.device | None = None) -> Self:
        """Build the map, which depends only on `spectrum` and `d`, so it is never saved."""
        uniforms = sample_uniform(torch.tensor([derive_seed(0, "spectrum")]), d)[0]
        weights = torch.where(uniforms < 0.5, -1.0, 1.0)
        weights[1 : d - 1 + d % 2] *= math.sqrt(2)  # all but the constant and the Nyquist term
        return cls(compute_variances(spectrum, d).sqrt().float().to(device), weights.to(device))

    def transform_rows(self, x: Tensor) -> Tensor:
        """Multiply `x`, [n, d], by the matrix."""
        if not len(x):  # the FFT rejects an empty batch
            return x
        parts = torch.view_as_real(torch.fft.rfft(x * self.scales, norm="ortho")).flatten(1)
        parts[:, 1] = parts[:, 0]  # the constant term has no imaginary part
        return parts[:, 1 : x.shape[1] + 1] * self.weights

    def compute_inverse(self) -> Tensor:
        """Compute the inverse matrix, [d, d]."""
        return self.transform_rows(torch.diag(self.scales**-2)).T.contiguous()
