"""The architecture of an anisotropic world's oracle."""

import torch
from torch import Tensor

from manifold_sae.ops import Codes
from manifold_sae.saes.base import SAE, SAESpec
from manifold_sae.saes.dictionary import Dictionary


class WhitenedDictionary(SAE):
    """A `Dictionary`, `pursuit`, that encodes the rows after the linear map `whitening`.

    The groups of `W_dec` need not be orthonormal: those of `W_dec @ whitening` are.
    """

    arch = "whitened_dictionary"
    trainable = False
    whitening: Tensor

    class Options(Dictionary.Options):
        """The options of `pursuit`."""

    def __init__(self, spec: SAESpec) -> None:
        super().__init__(spec)
        self.register_buffer("whitening", torch.eye(spec.d_in))
        self.pursuit = Dictionary(spec)

    @property
    def threshold(self) -> Tensor:
        """The thresholds of `pursuit`, [width], which `fold` rescales."""
        return self.pursuit.threshold

    def code(self, u: Tensor) -> Codes:
        return self.pursuit.code(u @ self.whitening)
