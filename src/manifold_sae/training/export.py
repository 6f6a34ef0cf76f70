"""Conversion of an SAE in training into one that takes unnormalized inputs."""

import copy

import torch
from torch import Tensor

from manifold_sae.core.errors import UserError
from manifold_sae.core.seeds import derive_seed
from manifold_sae.saes import SAE
from manifold_sae.sources import Source
from manifold_sae.sources.recognition import METADATA_KEY, record_training_data
from manifold_sae.sources.splits import RowSplit
from manifold_sae.training.loader import NormalizedBatchLoader
from manifold_sae.training.shuffle_buffer import ShuffleBuffer
from manifold_sae.training.spec import TrainSpec

_MAX_CALIBRATION_ROWS = 16_384
_MAX_CALIBRATION_SCORES = 2**25
_MAX_FVU_ROWS = 8192
_ROWS_PER_STRATUM = 20


def count_calibration_rows(width: int) -> int:
    """Return the number of rows on which an SAE with `width` latents is calibrated."""
    return max(256, min(_MAX_CALIBRATION_ROWS, _MAX_CALIBRATION_SCORES // width))


@torch.no_grad()
def export_trained_sae(
    trained: SAE,
    loader: NormalizedBatchLoader,
    spec: TrainSpec,
    step: int,
    split: RowSplit | None = None,
) -> SAE:
    """Return a calibrated copy of `trained`, after `step` steps, in the input's units.

    If `loader` reads the training rows of a `split` or a stream, calibration uses its validation
    rows.
    """
    parts = loader.source if isinstance(loader.source, ShuffleBuffer) else split
    if isinstance(parts, ShuffleBuffer) and step:
        loader.get_batch(step - 1)  # a run that has just resumed still holds the first segment
    sae = copy.deepcopy(trained).eval()
    sae.precision = "float32"
    row_count = count_calibration_rows(sae.width)
    x = loader.sample_auxiliary_rows(row_count, "calibrate")
    if parts and len(parts.validation):
        validation = _sample_rows(parts.validation, row_count, sae.device)
        x = _match_norms(validation.sub_(loader.mean).div_(loader.scale), x)
    sae.calibrate(x)
    _fold_and_verify(sae, x[:256], loader.mean, loader.scale)
    sae.metadata = {"samples": step * spec.batch_size}
    if step < spec.steps:
        sae.metadata["planned_samples"] = spec.steps * spec.batch_size
    if origin := loader.source.origin:
        sae.metadata["source"] = origin
    if parts:
        sae.metadata |= parts.count_rows()
        if step >= spec.steps:
            sae.metadata["training_fvu"] = _measure_fvu(sae, parts.training)
            sae.metadata["validation_fvu"] = _measure_fvu(sae, parts.validation)
    if split:
        sae.metadata[METADATA_KEY] = record_training_data(split, spec.exclude_outliers)
    return sae.requires_grad_(False)


def _sample_rows(source: Source, max_count: int, device: torch.device) -> Tensor:
    """Return up to `max_count` distinct rows, [n, d]."""
    return source.rows(derive_seed(0, "export"), 0, source.distinct(max_count)).to(device)


def _match_norms(validation: Tensor, training: Tensor) -> Tensor:
    """Resample a small `validation`, [n, d], to the distribution of the norms of `training`.

    A row's L0 depends mostly on its norm, so this stratification removes most sampling error.
    """
    if len(validation) >= len(training):
        return validation
    norms, order = validation.norm(dim=1).cpu().sort()
    bounds = norms[_ROWS_PER_STRATUM::_ROWS_PER_STRATUM].contiguous()
    strata = torch.bucketize(norms, bounds)
    training_strata = torch.bucketize(training.norm(dim=1).cpu(), bounds)
    weights = (
        training_strata.bincount(minlength=len(bounds) + 1)[strata] / strata.bincount()[strata]
    )
    quantiles = (torch.arange(len(norms)) + 0.5) / len(norms)
    cumulative = weights.cumsum(0)
    return validation[order[torch.searchsorted(cumulative, quantiles * cumulative[-1])]]


def _measure_fvu(sae: SAE, source: Source) -> float | None:
    """Return the FVU on a sample of `source`, or None if it has no finite, positive variance."""
    if source.distinct(2) < 2:
        return None
    x = _sample_rows(source, _MAX_FVU_ROWS, sae.device)
    scale = sae.input_scale  # so that the squares stay within float32
    error = sae(x).sub_(x).div_(scale).square_().sum()
    fvu = error / x.sub_(x.mean(0)).div_(scale).square_().sum()
    return float(fvu) if fvu.isfinite() else None


def _fold_and_verify(sae: SAE, x: Tensor, mean: Tensor, scale: float) -> None:
    """Fold the normalization into `sae`, and raise a `UserError` if that changes its output."""
    raw = x * scale + mean
    before = sae((raw - mean) / scale)
    sae.fold(mean, scale)
    change = ((sae(raw) - mean) / scale - before).norm(dim=1).median()
    rounding_error = 1e-4 * float(mean.norm()) / scale
    if change > 0.01 * sae.d_in**0.5 + rounding_error:
        raise UserError(
            f"the output of '{sae.arch}' changes by {change:.3g} when input_scale={scale:.3g} is "
            "folded into it; list every tensor that scales with the input in its `in_input_units`"
        )
