"""The Matryoshka SAE."""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from manifold_sae.core.spec import Spec
from manifold_sae.ops import squared_error
from manifold_sae.saes.base import SAESpec
from manifold_sae.saes.batchtopk import BatchTopK
from manifold_sae.saes.hooks import Outcome, Step


class Matryoshka(BatchTopK):
    """A BatchTopK SAE in which each prefix of the latents must also reconstruct the input.

    The loss is the mean error of the nested prefixes (Bussmann et al., arXiv 2503.17547).
    """

    arch = "matryoshka"
    has_static_shapes = True
    tiers: Tensor
    loss_weights: Tensor

    class Options(Spec):
        prefixes: tuple[Annotated[float, Field(gt=0, lt=1)], ...] = (1 / 32, 1 / 8, 1 / 2)
        """The prefix lengths, as fractions of the width. The full width is always included."""

    def __init__(self, spec: SAESpec) -> None:
        super().__init__(spec)
        prefix_widths = {max(1, round(fraction * spec.width)) for fraction in self.options.prefixes}
        ends = torch.tensor(sorted(prefix_widths | {spec.width}))
        tiers = torch.bucketize(torch.arange(spec.width), ends, right=True)
        self.register_buffer("tiers", tiers, persistent=False)
        self.register_buffer(
            "loss_weights", torch.full(ends.shape, 1 / len(ends)), persistent=False
        )

    def train_step(self, x: Tensor, step: Step) -> Outcome:
        codes = self.training_code(x - self.b_dec.detach(), step)
        loss, error = squared_error(codes, self.W_dec, self.b_dec, x, self.tiers, self.loss_weights)
        return Outcome(codes, error, {"nested_reconstruction": loss})
