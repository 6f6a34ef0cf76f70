"""The base class of SAEs whose encoder starts with one affine map."""

import torch
from torch import Tensor, nn

from manifold_sae.ops import Codes, above, matmul_no_grad, project_sparse
from manifold_sae.ops.dense import matmul_above
from manifold_sae.saes.base import SAE, SAESpec


class LinearSAE(SAE):
    """An SAE with pre-activations u·W_enc + b_enc. A subclass selects the entries to keep."""

    def __init__(self, spec: SAESpec) -> None:
        super().__init__(spec)
        # One row per latent, so that a sparse gradient touches contiguous memory.
        self.encoder = nn.Parameter(torch.zeros(spec.width, spec.d_in))
        self.b_enc = nn.Parameter(torch.zeros(spec.width))

    @property
    def W_enc(self) -> Tensor:
        """The encoder matrix, [d, width]."""
        return self.encoder.T

    def scores(self, u: Tensor) -> Tensor:
        """Compute the dense product u·W_enc, without gradient.

        Args:
            u: The centered input, [n, d].

        Returns:
            The scores, [n, width]. In training, the product may use low precision.
        """
        return matmul_no_grad(u, self.encoder, self.precision)

    def scores_above(self, u: Tensor, floors: Tensor) -> Codes:
        """Select the entries of `scores(u)` that exceed a per-latent threshold.

        Args:
            u: The centered input, [n, d].
            floors: The thresholds, [width].

        Returns:
            The selected scores, [n, width], without gradient.
        """
        if self.capacity is not None:
            return above(self.scores(u), floors, self.capacity)
        return matmul_above(u, self.encoder, floors, self.precision)

    def projections(self, u: Tensor, chosen: Codes) -> Tensor:
        """Compute selected entries of u·W_enc in float32, with gradients.

        Args:
            u: The centered input, [n, d].
            chosen: The selected entries of `scores(u)`, [n, width].

        Returns:
            One value per entry of `chosen`.
        """
        precomputed = chosen.values if self.precision == "float32" else None
        return project_sparse(u, self.encoder, chosen.pattern, precomputed)

    def preactivations(self, u: Tensor, chosen: Codes) -> Codes:
        """Compute selected entries of u·W_enc + b_enc in float32, with gradients.

        Args:
            u: The centered input, [n, d].
            chosen: The selected entries of `scores(u)`, [n, width].

        Returns:
            Codes with the sparsity pattern of `chosen`.
        """
        bias = self.b_enc.index_select(0, chosen.columns)
        return chosen.with_values(self.projections(u, chosen) + bias)

    def fresh_rows(self, directions: Tensor) -> dict[str, Tensor]:
        bias = directions.new_zeros(len(directions))
        return {"W_dec": directions, "encoder": directions, "b_enc": bias}
