"""The null model of a comparison: a frozen random dictionary."""

from typing import Any

import torch

from manifold_sae.saes import SAE
from manifold_sae.saes.batchtopk import BatchTopK
from manifold_sae.sources import ArraySource
from manifold_sae.sources.splits import split_rows
from manifold_sae.training import Trainer, TrainSpec
from manifold_sae.training.run import build_sae_spec
from manifold_sae.worlds import open_source


def build_random_sae(
    source: Any, width: int | None = None, l0: float | None = None, *, seed: int = 0
) -> SAE:
    """Build an untrained BatchTopK SAE of random unit directions, with a tied encoder.

    The data determines only its bias, which is the mean, and its threshold, which gives `l0`.

    Args:
        source: A world, or stored activations of shape [n, d].
        width: The number of latents. The default is that of `train`.
        l0: The mean number of non-zero latents per row. The default is that of `train`.
        seed: The seed of the directions.

    Returns:
        A frozen SAE on the CPU, which takes inputs in the units of `source`.
    """
    data, training = open_source(source), TrainSpec.parse({"seed": seed})
    spec = build_sae_spec(data, BatchTopK, width, l0, {})
    split = None
    if isinstance(data, ArraySource):
        split = split_rows(data, training.validation_fraction, training.exclude_outliers)
    rows = split.training if split else data
    sae = Trainer(spec, training, rows, torch.device("cpu"), split=split).export()
    del sae.metadata["planned_samples"]  # it would mark an unfinished run
    return sae
