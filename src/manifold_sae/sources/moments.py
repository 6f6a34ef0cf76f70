"""The mean and covariance of a source's rows."""

from typing import NamedTuple

import torch
from torch import Tensor

from manifold_sae.core.resources import require_memory
from manifold_sae.core.seeds import derive_seed
from manifold_sae.sources.base import Source

_MIN_ROWS, _ROWS_PER_DIMENSION = 32_768, 16
_RELATIVE_RANK_TOLERANCE = 1e-10


class Moments(NamedTuple):
    """A float64 mean, [d], and the non-zero eigenvalues, [rank], and eigenvectors, [rank, d]."""

    mean: Tensor
    variances: Tensor
    """In descending order."""
    axes: Tensor

    def compute_power(self, exponent: float) -> Tensor:
        """Return the covariance to the power `exponent`, [d, d], within its range."""
        return self.axes.T * self.variances**exponent @ self.axes


def estimate_moments(source: Source) -> Moments:
    """Estimate the moments of `source` from up to max(32,768, 16·d) of its rows."""
    d = source.d
    require_memory(32 * d**2, f"the covariance of {d:,} dimensions")
    key, count = derive_seed(0, "moments"), source.distinct(max(_MIN_ROWS, _ROWS_PER_DIMENSION * d))
    origin = source.rows(key, 0, 1)[0].cpu().double()  # so that a large offset costs no precision
    total, products = origin.new_zeros(d), origin.new_zeros(d, d)
    for block in source.stream(key, count):
        x = block.cpu().double().sub_(origin)
        total += x.sum(0)
        products.addmm_(x.T, x)
    mean = total / count
    variances, axes = torch.linalg.eigh(products / count - torch.outer(mean, mean))
    is_nonzero = variances > _RELATIVE_RANK_TOLERANCE * variances[-1]
    return Moments(origin + mean, variances[is_nonzero].flip(0), axes.T[is_nonzero].flip(0))
