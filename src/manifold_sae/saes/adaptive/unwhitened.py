"""Stored `adaptive` SAEs and checkpoints that have no whitening matrix."""

import torch
from torch import Tensor

from manifold_sae.saes.base import SAESpec
from manifold_sae.saes.dictionary import Dictionary

_UNUSED_BUFFERS = ("has_floor", "price", "strictness", "surveys")


class UnwhitenedAdaptive(Dictionary):
    """Such an SAE, with every stored tensor, so that its outputs and its hash are unchanged."""

    l0_is_ceiling = True
    in_input_units = ("threshold", "level")

    def __init__(self, spec: SAESpec, options_class: type[Dictionary.Options]) -> None:
        self.arch, self.Options = spec.arch, options_class  # type: ignore[misc]
        super().__init__(spec)
        for name in ("level", "price", "next_survey"):
            self.register_buffer(name, torch.zeros(()))
        for name in ("rates", "worth", "strictness"):
            self.register_buffer(name, torch.zeros(spec.width))
        self.register_buffer("has_floor", torch.tensor(True))
        self.register_buffer("surveys", torch.zeros(spec.width, dtype=torch.int64))


def add_whitening(checkpoint: dict[str, Tensor], defaults: dict[str, Tensor]) -> dict[str, Tensor]:
    """Convert such a checkpoint to one with the identity as its whitening matrix.

    Args:
        checkpoint: The trainer's stored tensors.
        defaults: The state dict of a new SAE, for the tensors that `checkpoint` lacks.
    """
    tensors = {f"sae.{name}": tensor for name, tensor in defaults.items()}
    for name, tensor in checkpoint.items():
        if name.removeprefix("sae.") not in _UNUSED_BUFFERS:
            tensors[name.replace("optimiser.W_dec.", "optimiser.encoder.")] = tensor
    threshold = checkpoint["sae.threshold"]
    return tensors | {
        "sae.encoder": checkpoint["sae.W_dec"],
        "sae.gates": threshold.where(checkpoint["sae.signed"] | threshold.isinf(), 0),
    }
