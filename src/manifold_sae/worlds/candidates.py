"""The family of worlds that `fit_world` searches: each has a given covariance spectrum."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from manifold_sae.worlds.anisotropy import compute_knot_ranks, compute_variances
from manifold_sae.worlds.loading import load_world
from manifold_sae.worlds.spec import Spectrum, WorldSpec

_SCALARS_PER_LATENT, _CLUSTER_SIZE = 2, 32
_RATE_RANGE, _MAX_RATE, _RATE_EXPONENT = 16, 0.5, 0.4  # the range is the largest over the smallest
_MIN_RMS_NORM = 12.0  # so that the presets' manifolds, of magnitude 6, have half of it
_MAX_MANIFOLD_FRACTION = 0.3
_COVARIANCE_ROWS = 16_384
_KNOT_COUNT, _SPECTRUM_ITERATIONS = 10, 8
_MIN_RELATIVE_VARIANCE = 1e-3


class WorldParameters(NamedTuple):
    """The parameters of a candidate world that its spectrum does not determine."""

    relative_l0: float
    """The mean number of active scalars, over the L0 of the probe SAE."""
    cosine: float
    subspace_fraction: float
    subspace_rank: float
    log_std: float
    noise_fraction: float
    """The fraction of the variance that is noise."""


@dataclass(frozen=True, eq=False)
class CandidateBuilder:
    """Builds worlds with the manifolds, trees and copula of `base`, sized for `width` and `l0`."""

    base: WorldSpec
    variances: Tensor
    """The covariance eigenvalues to match, in descending order. Missing ones count as 0."""
    width: int
    l0: float
    seed: int

    def build_spec(self, parameters: WorldParameters) -> WorldSpec:
        """Build the world of `parameters`, and solve for its magnitudes, noise and spectrum."""
        d, scalars = self.base.d, self._build_unit_scalars(parameters)
        spec = self.base.replace(scalars=scalars, noise=0.0, spectrum=None)
        world = load_world(spec, self.seed)
        batch = world.sample(_COVARIANCE_ROWS)
        scalar_part = torch.from_numpy(batch.scalars.to_scipy() @ world.directions.numpy())
        manifold_part = batch.x - scalar_part
        manifold_variance = float(manifold_part.var(0).sum())
        total = max(_MIN_RMS_NORM**2, manifold_variance / _MAX_MANIFOLD_FRACTION)
        noise_variance = parameters.noise_fraction * total
        scalar_variance = total - noise_variance - manifold_variance
        mean = _round_value((scalar_variance / float(scalar_part.var(0).sum())) ** 0.5)
        covariance = torch.cov(manifold_part.add_(scalar_part, alpha=mean).T).view(d, d)
        covariance.diagonal().add_(noise_variance / d)
        return spec.replace(
            noise=_round_value((noise_variance / d) ** 0.5),
            scalars=scalars | {"means": (mean, mean)},
            spectrum=self._fit_spectrum(covariance),
            defaults={"width": self.width, "l0": self.l0},
        )

    def _build_unit_scalars(self, parameters: WorldParameters) -> dict[str, object]:
        count = max(_SCALARS_PER_LATENT * self.width, 2)
        curve = np.arange(1, count + 1) ** -_RATE_EXPONENT
        rates = 1 + (_RATE_RANGE - 1) * (curve - curve[-1]) / (1 - curve[-1])
        rates = np.minimum(rates * parameters.relative_l0 * self.l0 / rates.sum(), _MAX_RATE)
        return {
            "count": count,
            "rates": {
                "max": _round_value(rates[0]),
                "min": _round_value(rates[-1]),
                "exponent": _RATE_EXPONENT,
            },
            "means": (1, 1),
            "std": 0,
            "log_std": _round_value(parameters.log_std),
            "clusters": {
                "size": _CLUSTER_SIZE,
                "cosine": _round_value(parameters.cosine),
                "subspaces": {
                    "fraction": _round_value(parameters.subspace_fraction),
                    "rank": round(parameters.subspace_rank),
                },
            },
        }

    def _fit_spectrum(self, covariance: Tensor) -> Spectrum:
        """Find the factors under which `covariance`, [d, d], has the eigenvalues `variances`.

        Frequent features and clusters already make `covariance` anisotropic, so each iteration
        multiplies a knot's factor by the remaining ratio of eigenvalues near its rank.
        """
        d = len(covariance)
        log_ranks, knots = np.log(np.arange(1, d + 1)), np.log(compute_knot_ranks(d, _KNOT_COUNT))
        weights = np.exp(-np.square((log_ranks - knots[:, None]) * 2 / max(knots[1], 0.5)))
        weights /= weights.sum(1, keepdims=True)

        def average_log_variances(variances: Tensor) -> np.ndarray:
            relative = (
                np.pad(variances.numpy(), (0, d - len(variances))) * d / float(variances.sum())
            )
            return weights @ np.log(relative.clip(min=_MIN_RELATIVE_VARIANCE))

        target, factors = average_log_variances(self.variances), np.ones(_KNOT_COUNT)
        for _ in range(_SPECTRUM_ITERATIONS):
            scales = compute_variances(Spectrum(variances=tuple(factors)), d).sqrt().float()
            eigenvalues = torch.linalg.eigvalsh(covariance * scales * scales[:, None]).flip(0)
            factors = np.sort(factors * np.exp(target - average_log_variances(eigenvalues)))[::-1]
            factors = (factors / factors[0]).clip(min=_MIN_RELATIVE_VARIANCE / d)
        return Spectrum(variances=tuple(map(_round_value, factors)))


def _round_value(value: float) -> float:
    """Round to three significant digits, so that a fitted spec is short and is itself measured."""
    return float(f"{value:.3g}")
