"""The JumpReLU SAE."""

import torch
from pydantic import PositiveFloat
from torch import Tensor, nn

from manifold_sae.core.spec import Spec
from manifold_sae.ops import Codes, squared_error
from manifold_sae.saes.base import SAESpec
from manifold_sae.saes.hooks import Outcome, Step
from manifold_sae.saes.penalised import PenalisedSAE


def apply_straight_through_step(margins: Tensor, bandwidth: float) -> Tensor:
    """Compute [margins > 0], with the gradient of a ramp from 0 to 1 of width `bandwidth`."""
    ramp = (margins / bandwidth).clamp(-0.5, 0.5)
    return (margins > 0) + (ramp - ramp.detach())


class JumpReLU(PenalisedSAE):
    """An SAE with codes p·[p > max(θ, 0)], for p = u·W_enc + b_enc and a learned θ per latent.

    The sparsity penalty is L0 (Rajamanoharan et al., arXiv 2407.14435).
    """

    arch = "jumprelu"
    has_static_shapes = True

    class Options(Spec):
        bandwidth: PositiveFloat = 1.0
        """The width of the straight-through gradient around θ, for data of mean variance 1."""

    def __init__(self, spec: SAESpec) -> None:
        super().__init__(spec)
        self.threshold = nn.Parameter(torch.zeros(spec.width))

    def floors(self) -> Tensor:
        return (self.threshold.relu() - self.b_enc).detach()

    def raise_floors(self, amount: float) -> None:
        self.threshold.relu_().add_(amount)
        self.b_enc.sub_(self.threshold.clamp(max=0))  # the remainder that would make θ negative
        self.threshold.relu_()

    def code(self, u: Tensor) -> Codes:
        return self.preactivations(u, self.scores_above(u, self.floors()))

    def train_step(self, x: Tensor, step: Step) -> Outcome:
        u, bandwidth = x - self.b_dec.detach(), self.options.bandwidth
        self.threshold.detach().relu_()
        candidates = self.preactivations(u, self.scores_above(u, self.floors() - bandwidth / 2))
        margins = candidates.values - self.threshold.index_select(0, candidates.columns)
        gates = apply_straight_through_step(margins, bandwidth)
        codes = candidates.with_values(candidates.values * gates)
        loss, error = squared_error(codes, self.W_dec, self.b_dec, x)
        sparsity = self.controller(candidates.pattern.zero_padding(gates).sum(), codes, step)
        return Outcome(codes, error, {"reconstruction": loss, "sparsity": sparsity})

    def fresh_rows(self, directions: Tensor) -> dict[str, Tensor]:
        threshold = self.threshold.detach().median().expand(len(directions))
        return super().fresh_rows(directions) | {"threshold": threshold}
