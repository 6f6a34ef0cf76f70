"""SAEs without encoder weights, which find each row's code by pursuit over the decoder."""

import math
from typing import NamedTuple

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from manifold_sae.core.spec import Spec
from manifold_sae.ops import Codes
from manifold_sae.ops.codes import compute_offsets
from manifold_sae.ops.pursuit import GroupLayout, encode_by_pursuit
from manifold_sae.ops.pursuit_gradient import attach_pursuit_gradient
from manifold_sae.saes.base import SAE, SAESpec


class UsedLatents(NamedTuple):
    """The latents that can fire."""

    order: Tensor
    """Their indices, group by group, with the smallest groups first."""
    offsets: Tensor
    """[groups + 1]: the boundaries of the groups in `order`."""
    max_size: int

    @classmethod
    def from_mask(cls, groups: Tensor, is_used: Tensor) -> "UsedLatents":
        """Sort the latents in the mask `is_used` by their labels `groups`, both [width]."""
        group_sizes = torch.bincount(groups)[groups]
        order = (group_sizes * len(groups) + groups).argsort(stable=True)
        order = order[is_used[order]]
        offsets = compute_offsets(groups[order].unique_consecutive(return_counts=True)[1])
        return cls(order, offsets, int(group_sizes[order[-1]]) if len(order) else 1)


class Dictionary(SAE):
    """Greedy pursuit over fixed groups of orthonormal rows, as used by a world's oracle.

    A group is active where the norm of its component of the row exceeds its `threshold`.
    """

    arch = "dictionary"
    trainable = False
    signed: Tensor
    threshold: Tensor

    class Options(Spec):
        rounds: int = Field(default=3, gt=0, le=100)
        """The number of pursuit iterations, each comparing the residual with all decoder rows."""
        proposals: PositiveInt | None = None
        """The maximum number of groups added per iteration. By default, `l0`."""

    def __init__(self, spec: SAESpec) -> None:
        super().__init__(spec)
        self.register_buffer("signed", torch.zeros(spec.width, dtype=torch.bool))
        self.register_buffer("threshold", torch.zeros(spec.width))

    @property
    def atoms(self) -> Tensor:
        """The rows that the pursuit fits, [width, d]."""
        return self.W_dec

    def code(self, u: Tensor) -> Codes:
        return self.run_pursuit(u, self.options.rounds, is_differentiable=True)[0]

    def run_pursuit(
        self, u: Tensor, rounds: int, is_differentiable: bool = False
    ) -> tuple[Codes, Tensor]:
        """Run `rounds` iterations on `u`, [n, d]; return the codes and the residual, [n, d].

        Only the codes have gradients, and only with `is_differentiable`.
        """
        order, offsets, max_size = self.get_structure()
        first_latents = order[offsets[:-1]]
        costs, signed = self.threshold[first_latents].square(), self.signed[first_latents]
        rows = (self.atoms if is_differentiable else self.atoms.detach())[order]
        layout = GroupLayout(offsets, costs, signed, max_size)
        inputs = u, rows, layout, rounds, self.options.proposals or math.ceil(self.l0)
        codes, residual = encode_by_pursuit(*inputs, self.precision, self.capacity)
        values = attach_pursuit_gradient(codes, *inputs) if is_differentiable else codes.values
        return Codes(codes.pattern.with_columns(order[codes.columns], self.width), values), residual

    def read_structure(self) -> UsedLatents:
        return UsedLatents.from_mask(self.groups, self.threshold.isfinite())
