"""The ReLU SAE."""

from torch import Tensor

from manifold_sae.ops import Codes, squared_error
from manifold_sae.saes.hooks import Outcome, Step
from manifold_sae.saes.penalised import PenalisedSAE


class ReLU(PenalisedSAE):
    """An SAE with codes relu(u·W_enc + b_enc) and an L1 penalty.

    See Cunningham et al., arXiv 2309.08600.
    """

    arch = "relu"
    has_static_shapes = True

    def code(self, u: Tensor) -> Codes:
        return self.preactivations(u, self.scores_above(u, self.floors()))

    def train_step(self, x: Tensor, step: Step) -> Outcome:
        codes = self.code(x - self.b_dec.detach())
        loss, error = squared_error(codes, self.W_dec, self.b_dec, x)
        sparsity = self.controller(codes.values.sum(), codes, step)
        return Outcome(codes, error, {"reconstruction": loss, "sparsity": sparsity})
