"""The architecture of a planted world's oracle."""

import torch
from torch import Tensor

from manifold_sae.ops import Codes
from manifold_sae.saes.base import SAESpec
from manifold_sae.saes.linear import LinearSAE


class LeastSquares(LinearSAE):
    """A fixed linear encoder. A group is active where its strength exceeds `threshold`."""

    arch = "least_squares"
    trainable = False
    signed: Tensor
    threshold: Tensor

    def __init__(self, spec: SAESpec) -> None:
        super().__init__(spec)
        self.register_buffer("signed", torch.zeros(spec.width, dtype=torch.bool))
        self.register_buffer("threshold", torch.zeros(spec.width))

    def compute_strengths(self, scores: Tensor) -> Tensor:
        """Return [n, width]: the norm of a signed latent's group, or any other latent's score."""
        energies = torch.zeros_like(scores).index_add_(1, self.groups, scores.square())
        return energies[:, self.groups].sqrt().where(self.signed, scores)

    def code(self, u: Tensor) -> Codes:
        scores = self.scores(u)
        active = Codes.from_dense(scores * (self.compute_strengths(scores) > self.threshold))
        return active.with_values(self.projections(u, active))
