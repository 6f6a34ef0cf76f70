"""Detection of rows far beyond the tail of the other rows, such as attention sinks."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

NORM_SAMPLE_ROWS = 16_384

_MIN_SAMPLE_ROWS = 20
_MAX_OUTLIER_FRACTION = 0.02  # of outliers that share no direction
_MAX_SINK_FRACTION = 0.3
_MIN_SINK_COSINE = 0.9
_MIN_LIMIT_RATIO = 4.0
_EXTRAPOLATED_DECADES = 5


class NormLimit(NamedTuple):
    """An outlier threshold: the maximum distance `limit` from `center`, [d]."""

    center: Tensor
    limit: float

    def find_outliers(self, x: Tensor) -> Tensor:
        """Return a boolean mask, [...], of the outliers among the rows `x`, [..., d]."""
        return compute_distances(x, self.center) > self.limit


def compute_distances(x: Tensor, center: Tensor) -> Tensor:
    """Compute the Euclidean distance of each row from `center`.

    Args:
        x: Float32 rows, [..., d].
        center: [d], on any device.

    Returns:
        [...].
    """
    return (x - center.to(x.device)).norm(dim=-1)


def compute_norm_limit(x: Tensor) -> NormLimit:
    """Estimate a robust center and the largest distance from it that an ordinary row reaches.

    The limit extrapolates the tail of the distances as a power law, so heavy-tailed data gets a
    high limit. It is at least 4 times their 98th percentile. The sample may itself hold up to 2%
    of outliers, or up to 30% if they share one direction, as attention sinks do.

    Args:
        x: A sample of finite rows, [n, d]. `NORM_SAMPLE_ROWS` rows are enough.

    Returns:
        The coordinate-wise median and the limit, which is infinite for fewer than 20 rows.
    """
    x = x.detach().float().cpu()
    center = x.median(0).values if len(x) else x.new_zeros(x.shape[1])
    distances = compute_distances(x, center)
    distances = distances[(distances > 0) & ~_find_sinks(x, center, distances)]
    if len(distances) < _MIN_SAMPLE_ROWS:
        return NormLimit(center, math.inf)
    # Each of these quantiles has a tenth of the tail probability of the one before it.
    lower = _get_tail_quantile(distances, 10 * _MAX_OUTLIER_FRACTION)
    middle = _get_tail_quantile(distances, _MAX_OUTLIER_FRACTION)
    if math.isinf(middle):  # the squares overflow float32
        return NormLimit(center, math.inf)
    growth = middle / lower
    limit = middle * max(_MIN_LIMIT_RATIO, growth**_EXTRAPOLATED_DECADES)
    # A norm over many heavy-tailed coordinates is concentrated, so its tail appears only at higher
    # quantiles. Capping the growth prevents a small cluster of high-norm rows from being treated as
    # one.
    upper = _get_tail_quantile(distances[distances <= limit], _MAX_OUTLIER_FRACTION / 10)
    upper_growth = min(upper / middle, growth**3)
    return NormLimit(center, max(limit, upper * upper_growth ** (_EXTRAPOLATED_DECADES - 1)))


def _get_tail_quantile(distances: Tensor, fraction: float) -> float:
    """Return the distance that `fraction` of `distances` exceed, or at least 3 of them."""
    exceeding_count = max(3, math.ceil(fraction * len(distances)))
    return float(distances.kthvalue(len(distances) - exceeding_count).values)


def _find_sinks(x: Tensor, center: Tensor, distances: Tensor) -> Tensor:
    """Return a mask, [n], of the distant rows that lie along the distant rows' mean direction."""
    is_sink = torch.zeros(len(x), dtype=torch.bool)
    if len(x) < _MIN_SAMPLE_ROWS:
        return is_sink
    is_distant = distances > _MIN_LIMIT_RATIO * _get_tail_quantile(distances, _MAX_SINK_FRACTION)
    directions = normalize(x[is_distant] - center)
    is_sink[is_distant] = directions @ normalize(directions.sum(0), dim=0) > _MIN_SINK_COSINE
    return is_sink
