"""The base class of SAEs with a sparsity penalty, and the controller of the penalty's weight."""

import torch
from torch import Tensor, nn

from manifold_sae.ops import Codes, select_batch_topk
from manifold_sae.saes.base import SAESpec
from manifold_sae.saes.hooks import Step
from manifold_sae.saes.linear import LinearSAE

_INTEGRAL_GAIN = 0.08
_PROPORTIONAL_GAIN = 1.0
_WEIGHT_SCALE = 0.5
_INITIAL_LEVEL = 2.0
_MAX_LEVEL = 12.0  # prevents integral windup when `l0` is unreachable
# Thresholds here may be negative, but `select_batch_topk` finds only positive ones.
_SCORE_OFFSET = 4.0


class Controller(nn.Module):
    """A proportional-integral controller of a penalty's weight, which drives L0 to `target`.

    The weight is proportional to sinh(level), so it changes multiplicatively while it is large, and
    can become negative: on sparse data, L0 may be too low even without a penalty.
    """

    level: Tensor

    def __init__(self, target: float) -> None:
        super().__init__()
        self.target = target
        self.register_buffer("level", torch.tensor(_INITIAL_LEVEL))

    def forward(self, penalty: Tensor, codes: Codes, step: Step) -> Tensor:
        """Update the weight and apply it to a penalty. Call it once per step.

        Args:
            penalty: The scalar penalty, summed over the batch.
            codes: The batch's codes, [n, width].
            step: The current training step.

        Returns:
            The weighted penalty, averaged over rows.
        """
        l0 = step.reduce(codes.values.count_nonzero() / codes.row_count)
        return self.update_weight(l0) * penalty / codes.row_count

    def update_weight(self, l0: Tensor) -> Tensor:
        """Update the controller with the latest `l0`, and return the next weight."""
        log_error = (l0 / self.target).log().clamp(-1, 1)
        self.level.add_(_INTEGRAL_GAIN * log_error).clamp_(-_MAX_LEVEL, _MAX_LEVEL)
        return _WEIGHT_SCALE * (self.level + _PROPORTIONAL_GAIN * log_error).sinh()


class PenalisedSAE(LinearSAE):
    """An SAE with a threshold per latent, and a penalty that controls how often it is exceeded."""

    def __init__(self, spec: SAESpec) -> None:
        super().__init__(spec)
        self.controller = Controller(self.l0)

    def floors(self) -> Tensor:
        """Return the threshold that each latent's score must exceed, [width]."""
        return -self.b_enc.detach()

    def raise_floors(self, amount: float) -> None:
        """Add `amount` to every latent's threshold, in place."""
        self.b_enc.sub_(amount)

    def calibrate(self, x: Tensor) -> None:
        """Shift all thresholds to reach `l0`, at initialization and at the end of training."""
        scores = self.scores(x - self.b_dec)
        _, threshold = select_batch_topk(
            scores, _SCORE_OFFSET - self.floors(), self.l0, _SCORE_OFFSET
        )
        self.raise_floors(threshold - _SCORE_OFFSET)

    def fresh_rows(self, directions: Tensor) -> dict[str, Tensor]:
        # With no bias, a new latent would fire on half of all rows.
        bias = self.b_enc.detach().median().expand(len(directions))
        return super().fresh_rows(directions) | {"b_enc": bias}
