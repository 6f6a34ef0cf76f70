"""The oracle of a planted world: generalized least squares on each true frame."""

from collections.abc import Iterable

import torch
from torch import Tensor

from manifold_sae.saes import SAESpec
from manifold_sae.saes.least_squares import LeastSquares
from manifold_sae.sources.moments import Moments


@torch.no_grad()
def build_least_squares_sae(
    dictionary: Tensor, bias: Tensor, node_ids: Tensor, scalar_count: int, moments: Moments
) -> LeastSquares:
    """Build the SAE whose scores are each feature's unbiased estimate of least variance.

    Args:
        dictionary: The true directions, [width, d].
        bias: The mean of the background, [d].
        node_ids: The feature of each direction, [width], in ascending order.
        scalar_count: The number of scalar features, which come first.
        moments: Of the planted rows, so that the other planted features count as noise.

    Returns:
        A frozen SAE, whose thresholds are 0.
    """
    width, d = dictionary.shape
    sae = LeastSquares(SAESpec(arch=LeastSquares.arch, d_in=d, width=width))
    sizes = torch.bincount(node_ids).tolist()
    whitened = dictionary.double() @ moments.compute_power(-1)
    frames = zip(dictionary.double().split(sizes), whitened.split(sizes), strict=True)
    encoder = torch.cat([torch.linalg.solve(rows @ frame.T, rows) for frame, rows in frames])
    state = {"W_dec": dictionary, "b_dec": bias, "encoder": encoder, "groups": node_ids}
    sae.load_state_dict(sae.state_dict() | state | {"signed": node_ids >= scalar_count})
    return sae.requires_grad_(False).eval()


@torch.no_grad()
def fit_thresholds_(
    sae: LeastSquares, batches: Iterable[tuple[Tensor, Tensor]], magnitudes: Tensor
) -> None:
    """Set each group's threshold to the one with the least squared error against the truth.

    Args:
        sae: The SAE to modify.
        batches: Rows, [n, d], with their true codes, [n, width].
        magnitudes: Each feature's mean magnitude. One that never fires gets half of it.
    """
    group_count = len(magnitudes)
    first_latents = torch.searchsorted(sae.groups, torch.arange(group_count))
    strength_parts, gain_parts = [], []
    for x, truth in batches:
        scores = sae.scores(x - sae.b_dec)
        strength_parts.append(sae.compute_strengths(scores)[:, first_latents])
        gains = truth.square() - (scores - truth).square()  # of firing, over not firing
        gain_parts.append(gains.new_zeros(len(x), group_count).index_add_(1, sae.groups, gains))
    strengths, order = torch.cat(strength_parts).sort(0, descending=True)
    total_gains, last = torch.cat(gain_parts).gather(0, order).double().cumsum(0).max(0)
    bounds = strengths.gather(0, torch.stack([last, (last + 1).clamp(max=len(strengths) - 1)]))
    thresholds = bounds.mean(0).clamp(min=0).where(total_gains > 0, magnitudes / 2)
    sae.threshold.copy_(thresholds[sae.groups])
