"""The types that the trainer and an architecture exchange."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import NamedTuple

import torch
from torch import Tensor

from manifold_sae.ops import Codes
from manifold_sae.ops.select import Reduce, reduce_identity


class Step(NamedTuple):
    """The position of one training step in its run."""

    number: int
    progress: float
    """The completed fraction of training, from 0 to 1."""
    reduce: Reduce = reduce_identity
    """The mean over processes. Pass every batch statistic through it, as a mean over rows."""


class Outcome(NamedTuple):
    """The output of the forward pass on one batch."""

    codes: Codes
    error: Tensor
    """The mean squared norm of the residual, for logging."""
    losses: dict[str, Tensor]
    """Named terms, summed over dimensions and averaged over rows. The trainer adds them."""


class Review(NamedTuple):
    """The inputs of `SAE.revise`, which are identical in every process."""

    progress: float
    firings: Tensor
    """[width]: each latent's firing rate since the previous review."""
    sample: Callable[[int], Tensor]
    """A function that draws n normalized rows, [n, d], independent of the training batches."""
    generator: torch.Generator
    samples: int
    """The total number of training rows in the run."""
    count_distinct: Callable[[int], int] = int
    """A function that returns how many of n sampled rows precede any repetition."""


class Edit(NamedTuple):
    """A structural update, which the trainer applies to the weights and the optimizer state."""

    latents: Tensor
    """[count]: the indices of the rows to replace. Their optimizer state is reset."""
    rows: dict[str, Tensor]
    """The new rows at `latents`, by parameter or buffer name (`groups` is a buffer)."""
    buffers: Mapping[str, Tensor] = MappingProxyType({})
    """New values of entire buffers, by name. They reset no optimizer state."""


def concatenate_edits(edits: list[Edit]) -> Edit | None:
    """Concatenate edits of disjoint latents and the same tensors; return None if there are none."""
    if not edits:
        return None
    rows = {name: torch.cat([edit.rows[name] for edit in edits]) for name in edits[0].rows}
    buffers = {name: value for edit in edits for name, value in edit.buffers.items()}
    return Edit(torch.cat([edit.latents for edit in edits]), rows, buffers)
