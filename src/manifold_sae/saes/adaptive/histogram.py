"""Whether, and where, the distribution of activations separates true firings from noise."""

import torch
from torch import Tensor

BIN_COUNT = 12
_MIN_REBOUND, _MIN_BIN_FRACTION = 1.25, 0.002


def build_histogram(
    sizes: Tensor, level: Tensor | float, top: Tensor | float, bin_count: int = BIN_COUNT
) -> Tensor:
    """Count `sizes` in equal bins from `level` to `top`. Smaller and larger ones are ignored."""
    bins = ((sizes - level) * (bin_count / (top - level))).floor().nan_to_num(-1)
    bins = bins.clamp(-1, bin_count).long() + 1
    return sizes.new_zeros(bin_count + 2).index_add_(0, bins, torch.ones_like(sizes))[1:-1]


def has_second_mode(counts: Tensor) -> Tensor:
    """Return whether `counts` rise again after a lower bin. On real activations they only fall."""
    troughs = counts.cummin(0).values
    return (counts > _MIN_REBOUND * troughs + _MIN_BIN_FRACTION * counts.sum()).any()


def find_valley(sizes: Tensor, level: float) -> float:
    """Find the size at which the weak firings above `level` have fallen to the valley's floor."""
    top = max(float(sizes.pow(3).sum() / sizes.square().sum().clamp(min=1e-30)), 2 * level)
    counts = build_histogram(sizes, level, top, bin_count := 2 * BIN_COUNT)
    mode = bin_count // 3 + int(counts[bin_count // 3 :].argmax())
    lowest = counts[: mode + 1].min()
    foot = int((counts <= 1.1 * lowest + (lowest + 1).sqrt()).nonzero()[0])
    return level + (top - level) * foot / bin_count
