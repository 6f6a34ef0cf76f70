"""Compiled statistics of a pair of outputs. Linking evaluates dozens of pairs per latent."""

from typing import NamedTuple

import numpy as np

from manifold_sae.geometry.cloud import Array, Indices
from manifold_sae.ops.dispatch import compile_inline
from manifold_sae.ops.vectors import prefetch_line

_MIN_OFFSET_ENERGY_FRACTION = 0.2
_PREFETCH_DISTANCE = 16
_TINY = 1e-300


class OutputSummary(NamedTuple):
    """A `GroupOutput` and its cached statistics, in the form that compiled functions accept."""

    rows: np.ndarray
    """[n], uint32: an unsigned index needs no check for a negative value."""
    cloud: Array
    axes: Array
    norms: Array
    """[n, 2]: ‖y‖² and log‖y‖."""
    energy_fractions: Array
    """[span]: the fraction of Σ‖y‖² along each axis."""
    offset: Array
    """[span]: the direction of the mean output, or zero if the output is nearly centered."""
    energy: float
    """Σ‖y‖². As a weight, ‖y‖² reduces the effect of weak firings."""
    weighted_log_sum: float
    """Σ‖y‖²·log‖y‖."""


def summarize_output(rows: Indices, cloud: Array, axes: Array) -> OutputSummary:
    """Compute the statistics of the output `cloud @ axes` on `rows`."""
    cloud, axes = np.ascontiguousarray(cloud, np.float32), np.ascontiguousarray(axes, np.float32)
    norms, energies, sums = np.empty((len(rows), 2)), np.zeros(len(axes)), np.zeros(len(axes))
    energy, weighted_log_sum = _accumulate_rows(cloud, norms, energies, sums)
    squared_sum = float(sums @ sums)
    is_offset = squared_sum > _MIN_OFFSET_ENERGY_FRACTION * len(rows) * energy
    sums *= squared_sum**-0.5 if is_offset else 0.0
    energies /= max(energy, _TINY)
    return OutputSummary(
        rows.astype(np.uint32), cloud, axes, norms, energies, sums, energy, weighted_log_sum
    )


@compile_inline
def _accumulate_rows(
    cloud: Array, norms: Array, energies: Array, sums: Array
) -> tuple[float, float]:
    """Fill `norms`, add to each axis's `energies` and `sums`, and return Σ‖y‖², Σ‖y‖²·log‖y‖."""
    energy = weighted_log_sum = 0.0
    for row in range(len(cloud)):
        squared_norm = 0.0
        for axis in range(cloud.shape[1]):
            value = np.float64(cloud[row, axis])
            sums[axis] += value
            energies[axis] += value * value
            squared_norm += value * value
        norms[row, 0], norms[row, 1] = squared_norm, _compute_log_norm(squared_norm)
        energy += squared_norm
        weighted_log_sum += squared_norm * norms[row, 1]
    return energy, weighted_log_sum


@compile_inline
def _compute_log_norm(squared_norm: float) -> float:
    return np.log(max(squared_norm, _TINY)) / 2


@compile_inline
def match_rows(lookup: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Find the rows that two outputs share, in time proportional to `len(rows)`.

    Args:
        lookup: For each row of the sample, its index in the first output, or -1.
        rows: The rows of the second output.

    Returns:
        The indices of the shared rows in the first output, and in the second.
    """
    first, second = np.empty(len(rows), np.uint32), np.empty(len(rows), np.uint32)
    count = 0
    for index in range(len(rows)):  # unconditional stores avoid an unpredictable branch
        match = lookup[rows[index]]
        first[np.uint32(count)], second[np.uint32(count)] = match, index
        count += match >= 0
    return first[:count], second[:count]


@compile_inline
def compute_axis_cosines(a: OutputSummary, b: OutputSummary) -> Array:
    """Compute `b.axes @ a.axes.T`, [b's span, a's span]."""
    cosines = np.empty((len(b.axes), len(a.axes)), np.float32)
    for j in range(len(b.axes)):
        for i in range(len(a.axes)):
            cosines[j, i] = _dot_rows(a.axes, i, b.axes, j)
    return cosines


@compile_inline
def _dot_rows(left: Array, left_row: int, right: Array, right_row: int) -> np.float32:
    total = np.float32(0)
    for column in range(left.shape[1]):
        total += left[left_row, column] * right[right_row, column]
    return total


@compile_inline
def compute_merge_gain(
    a: OutputSummary, b: OutputSummary, cosines: Array, a_indices: Indices, b_indices: Indices
) -> float:
    """Compute the decrease in Σ‖y‖²·(log‖y‖ − mean)² from merging two outputs.

    Tiles of a manifold have one magnitude, so each increases as the other decreases, and the gain
    is positive. It is negative for separate features that fire together, and about zero for
    exclusive ones. `a_indices` and `b_indices` are those of the shared rows.
    """
    # The variation is m₂ − m₁² / m₀, with mₖ = Σ‖y‖²·(log‖y‖)ᵏ. Only shared rows change mₖ.
    energy, log_sum, gain = a.energy + b.energy, a.weighted_log_sum + b.weighted_log_sum, 0.0
    squares = np.empty(len(a_indices))
    for k in range(len(squares)):
        upcoming = a_indices[min(k + _PREFETCH_DISTANCE, len(squares) - 1)]
        prefetch_line(a.cloud, upcoming * len(a.axes))
        prefetch_line(a.cloud, (upcoming + 1) * len(a.axes) - 1)
        prefetch_line(a.norms, 2 * upcoming)
        i, j, product = a_indices[k], b_indices[k], 0.0
        for axis in range(len(b.axes)):
            product += _dot_rows(a.cloud, i, cosines, axis) * b.cloud[j, axis]
        a_square, a_log = a.norms[i, 0], a.norms[i, 1]
        b_square, b_log = b.norms[j, 0], b.norms[j, 1]
        squares[k] = a_square + b_square + 2 * product
        energy += 2 * product
        log_sum -= a_square * a_log + b_square * b_log
        gain += a_square * a_log**2 + b_square * b_log**2
    for k in range(len(squares)):  # a separate loop, since calling `log` spills the registers
        log = _compute_log_norm(squares[k])
        log_sum += squares[k] * log
        gain -= squares[k] * log**2
    gain -= a.weighted_log_sum**2 / max(a.energy, _TINY)
    gain -= b.weighted_log_sum**2 / max(b.energy, _TINY)
    return gain + log_sum**2 / max(energy, _TINY)


@compile_inline
def compute_overlaps(
    a: OutputSummary, b: OutputSummary, cosines: Array
) -> tuple[float, float, float]:
    """Compute the fraction of each output's energy in the other's span, and the offsets' cosine."""
    a_overlap = b_overlap = offset_cosine = 0.0
    for j in range(len(b.axes)):
        for i in range(len(a.axes)):
            a_overlap += a.energy_fractions[i] * cosines[j, i] ** 2
            b_overlap += b.energy_fractions[j] * cosines[j, i] ** 2
            offset_cosine += a.offset[i] * b.offset[j] * cosines[j, i]
    return a_overlap, b_overlap, offset_cosine
