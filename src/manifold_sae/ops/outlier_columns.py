"""Mixed-precision decomposition: outlier input dimensions bypass an int8 product.

A row is quantized with one scale, so a dimension far larger than the others rounds them to zero.
"""

from collections.abc import Callable
from functools import wraps

import numpy as np
import torch
from torch import Tensor

from manifold_sae.ops.dispatch import compile_inline
from manifold_sae.ops.products import dot

_MIN_ENERGY_RATIO = 64  # to the median column: 8 times its root mean square
_MAX_OUTLIER_FRACTION = 1 / 16

Product = Callable[[Tensor, Tensor], Tensor]


def split_outlier_columns(max_energy_ratio: float = np.inf) -> Callable[[Product], Product]:
    """Decorate an approximate x @ weight.T, so that the outlier columns of x are exact.

    Args:
        max_energy_ratio: If a column's energy exceeds this multiple of the median column's, the
            whole product is computed in float32.
    """

    def decorate_product(product: Product) -> Product:
        @wraps(product)
        def multiply_split(x: Tensor, weight: Tensor) -> Tensor:
            x, weight = x.detach().contiguous(), weight.detach()
            columns, energy_ratio = _find_outlier_columns(x)
            if not len(columns):
                return product(x, weight)
            if energy_ratio > max_energy_ratio:
                return x @ weight.T
            scores = product(x.index_fill(1, columns, 0), weight.index_fill(1, columns, 0))
            return scores.addmm_(x[:, columns], weight[:, columns].T)

        return multiply_split

    return decorate_product


def _find_outlier_columns(x: Tensor) -> tuple[Tensor, float]:
    """Return the outlier columns of `x` ([n, d]), and the largest energy over the median one."""
    energies = _sum_column_energies(x.numpy())
    ranked = np.sort(energies)
    median = max(float(ranked[len(ranked) // 2]), 1e-30)
    largest_ineligible = ranked[-1 - int(_MAX_OUTLIER_FRACTION * len(ranked))]
    is_outlier = energies > max(_MIN_ENERGY_RATIO * median, largest_ineligible)
    return torch.from_numpy(np.flatnonzero(is_outlier)), float(ranked[-1]) / median


@compile_inline
def _sum_column_energies(x: np.ndarray) -> np.ndarray:
    """Sum each column's squares over unit-norm rows, since each row has its own scale."""
    energies = np.zeros(x.shape[1], np.float32)
    for i in range(len(x)):
        row = x[i]
        squared_norm = dot(row, row)
        if 1e-30 < squared_norm < np.inf:
            gain = np.float32(1 / squared_norm)
            for j in range(len(row)):
                energies[j] += row[j] * row[j] * gain
    return energies
