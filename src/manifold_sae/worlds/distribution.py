"""The distribution of a world's firings: a Gaussian copula with a hierarchy."""

from dataclasses import dataclass, fields
from functools import cached_property

import torch
from torch import Tensor

from manifold_sae.ops.codes import compute_offsets

NODE_BLOCK_SIZE = 256
_MAX_INTERCEPT = 1e4  # a finite substitute for infinity that dominates any shared factor


@dataclass(frozen=True, eq=False)
class FeatureDistribution:
    """The joint distribution of a world's nodes, which are its scalars and manifolds.

    Each tensor has one row per node. The field names are the tensor keys of a saved world.
    """

    rates: Tensor
    """The firing probability, before the hierarchy is applied."""
    factors: Tensor
    """[nodes, rank]: node i fires when F_i·ε + sqrt(1 − ‖F_i‖²)·η_i > Φ⁻¹(1 − rate)."""
    means: Tensor
    stds: Tensor
    parents: Tensor
    """The index of the node that must be positive for this node to fire, or −1."""
    rivals: Tensor
    """The exclusion group ID, or −1. Of a group's siblings that fire, a random one is kept."""
    scaled: Tensor
    """Whether the magnitude is multiplied by the ratio of the parent's magnitude to its mean."""

    @property
    def device(self) -> torch.device:
        return self.rates.device

    def get_tensors(self) -> dict[str, Tensor]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @cached_property
    def drive(self) -> tuple[Tensor, Tensor]:
        """The probit slopes and intercepts: P(a node fires | ε) = Φ(slopes·ε + intercept)."""
        residual_std = (1 - self.factors.square().sum(1)).sqrt()
        intercepts = torch.special.ndtri(self.rates) / residual_std
        return self.factors / residual_std[:, None], intercepts.clamp(
            -_MAX_INTERCEPT, _MAX_INTERCEPT
        )

    @cached_property
    def levels(self) -> list[Tensor]:
        """The node indices at each depth of the hierarchy."""
        levels, at_depth = [], self.parents < 0
        while at_depth.any():
            levels.append(at_depth.nonzero()[:, 0])
            at_depth = at_depth[self.parents] & (self.parents >= 0)
        return levels

    @cached_property
    def layout(self) -> tuple[Tensor, ...]:
        """The CPU kernel's layout: unconstrained nodes in blocks, and the others by parent."""
        slopes, intercepts = self.drive
        is_free = (self.parents < 0) & (self.rivals < 0)
        free = is_free.nonzero()[:, 0]
        padding = -len(free) % NODE_BLOCK_SIZE
        pad = torch.nn.functional.pad
        block_slopes = pad(slopes[free], (0, 0, 0, padding)).unflatten(0, (-1, NODE_BLOCK_SIZE))
        block_slopes = block_slopes.transpose(1, 2).contiguous()
        block_intercepts = pad(intercepts[free], (0, padding), value=-_MAX_INTERCEPT)
        block_intercepts = block_intercepts.view(-1, NODE_BLOCK_SIZE)
        children = (~is_free).nonzero()[:, 0]
        children = children[self.rivals[children].argsort(stable=True)]
        children = children[self.parents[children].argsort(stable=True)]
        child_counts = torch.bincount(self.parents[children] + 1, minlength=len(self.rates) + 1)
        child_slopes = pad(slopes[children], (0, -slopes.shape[1] % 16))  # pad to the SIMD width
        child_offsets = compute_offsets(child_counts)
        return free, block_slopes, block_intercepts, children, child_offsets, child_slopes
