"""The gated SAE."""

import torch
from torch import Tensor, nn

from manifold_sae.ops import Codes, squared_error
from manifold_sae.saes.base import SAESpec
from manifold_sae.saes.hooks import Outcome, Step
from manifold_sae.saes.penalised import PenalisedSAE


class Gated(PenalisedSAE):
    """An SAE with codes [s + b_enc > 0]·relu(s·exp(r_mag) + b_mag), for s = u·W_enc.

    `b_enc` is the gate's bias. The step function has no gradient, so the gate has an auxiliary
    reconstruction loss, and carries the L1 penalty (Rajamanoharan et al., arXiv 2404.16014).
    """

    arch = "gated"
    has_static_shapes = True
    in_input_units = ("b_enc", "b_mag")

    def __init__(self, spec: SAESpec) -> None:
        super().__init__(spec)
        self.r_mag = nn.Parameter(torch.zeros(spec.width))
        self.b_mag = nn.Parameter(torch.zeros(spec.width))

    def code(self, u: Tensor) -> Codes:
        return self._compute_gates_and_codes(u)[1]

    def train_step(self, x: Tensor, step: Step) -> Outcome:
        gates, codes = self._compute_gates_and_codes(x - self.b_dec.detach())
        loss, error = squared_error(codes, self.W_dec, self.b_dec, x)
        auxiliary, _ = squared_error(gates, self.W_dec.detach(), self.b_dec.detach(), x)
        sparsity = self.controller(gates.values.sum(), codes, step)
        losses = {"reconstruction": loss, "gate_reconstruction": auxiliary, "sparsity": sparsity}
        return Outcome(codes, error, losses)

    def _compute_gates_and_codes(self, u: Tensor) -> tuple[Codes, Codes]:
        active = self.scores_above(u, self.floors())
        scores = self.projections(u, active)
        bias, gain, offset = (
            tensor.index_select(0, active.columns)
            for tensor in (self.b_enc, self.r_mag.exp(), self.b_mag)
        )
        return active.with_values(scores + bias), active.with_values(
            (scores * gain + offset).relu()
        )

    def fresh_rows(self, directions: Tensor) -> dict[str, Tensor]:
        zeros = directions.new_zeros(len(directions))
        return super().fresh_rows(directions) | {"r_mag": zeros, "b_mag": zeros}
