"""The TopK SAE."""

from torch import Tensor

from manifold_sae.core.errors import UserError
from manifold_sae.ops import Codes, top_per_row
from manifold_sae.saes.base import SAESpec
from manifold_sae.saes.linear import LinearSAE

_MAX_CLIPPED_FRACTION = 0.02


class TopK(LinearSAE):
    """An SAE that keeps each row's `l0` largest pre-activations, followed by relu.

    See Gao et al., arXiv 2406.04093.
    """

    arch = "topk"
    has_static_shapes = True

    def __init__(self, spec: SAESpec) -> None:
        super().__init__(spec)
        if self.l0 % 1:
            raise UserError(f"l0={self.l0:g} must be a whole number for arch='{self.arch}'")

    def code(self, u: Tensor) -> Codes:
        selected = self.preactivations(u, top_per_row(self.scores(u), self.b_enc, int(self.l0)))
        return selected.with_values(selected.values.relu())

    def calibrate(self, x: Tensor) -> None:
        """Raise all biases equally if relu would zero more than 2% of the selected entries.

        This happens when `l0` exceeds the number of entries that the data needs.
        """
        selected = top_per_row(self.scores(x - self.b_dec), self.b_enc, int(self.l0))
        values = selected.values + self.b_enc[selected.columns]
        quantile = values.kthvalue(1 + int(_MAX_CLIPPED_FRACTION * len(values))).values
        self.b_enc.sub_(quantile.clamp(max=0))
