"""The BatchTopK SAE."""

import torch
from torch import Tensor

from manifold_sae.ops import Codes, above, select_batch_topk
from manifold_sae.ops.select import update_batch_threshold
from manifold_sae.saes.base import SAESpec
from manifold_sae.saes.hooks import Step
from manifold_sae.saes.linear import LinearSAE


class BatchTopK(LinearSAE):
    """An SAE trained on each batch's largest pre-activations, `l0` per row on average.

    Inference keeps those above one global threshold (Bussmann et al., arXiv 2412.06410).
    """

    arch = "batchtopk"
    has_static_shapes = True
    threshold: Tensor

    def __init__(self, spec: SAESpec) -> None:
        super().__init__(spec)
        self.register_buffer("threshold", torch.zeros(()))

    def code(self, u: Tensor) -> Codes:
        return self.preactivations(u, self.scores_above(u, self.threshold - self.b_enc))

    def training_code(self, u: Tensor, step: Step) -> Codes:
        selected = self.select_top(self.scores(u), self.b_enc.detach(), self.l0, step)
        return self.preactivations(u, selected)

    def select_top(
        self, scores: Tensor, bias: Tensor, l0: float, step: Step, costs: Tensor | None = None
    ) -> Codes:
        """Select the batch's largest entries, and store their lower bound in `threshold`.

        Args:
            scores: Dense scores, [n, columns].
            bias: Added to `scores` for the ranking, [columns].
            l0: The budget of code entries per row.
            step: The current training step.
            costs: The entries that selecting each column costs, [columns]. By default, 1.

        Returns:
            The selected entries of `scores`.
        """
        if self.capacity is not None:
            update_batch_threshold(scores, bias, costs, l0, self.threshold)
            return above(scores, self.threshold - bias, self.capacity)
        selected, threshold = select_batch_topk(
            scores, bias, l0, float(self.threshold), step.reduce, costs
        )
        self.threshold.fill_(threshold)
        return selected

    def calibrate(self, x: Tensor) -> None:
        self.constrain_weights(step := Step(0, 0.0))
        self.training_code(x - self.b_dec, step)
