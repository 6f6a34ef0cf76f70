"""A group's gain for perturbations tangent and normal to a manifold."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
import torch
from torch import Tensor
from torch.nn.functional import normalize

from manifold_sae.evaluation.group_reconstruction import GroupReconstruction
from manifold_sae.evaluation.recovery import MIN_FIRINGS_TO_SCORE
from manifold_sae.evaluation.scores import NotApplicable
from manifold_sae.worlds import Firings

GAIN_SCORES = ("tangent_gain", "normal_gain", "gain_contrast")
_MAX_PROBED_FIRINGS = 256
_RELATIVE_STEP = 0.05
"""The size of a perturbation, as a fraction of the firing's magnitude."""

Encoder = Callable[[Tensor], scipy.sparse.csr_array]


class DirectionalDerivatives(NamedTuple):
    """Finite-difference derivatives of the codes along one direction per firing."""

    readouts: np.ndarray
    """[firings, d]: the linear form that gives the component along the direction, in φ's units."""
    slopes: scipy.sparse.csr_array
    """[firings, width]: the derivative of each latent along the direction."""

    def compute_gain(self, group: GroupReconstruction) -> float:
        """Compute the mean derivative of the output of `group`, projected on the directions."""
        projections = self.readouts @ group.decoder.T
        slopes = self.slopes[:, group.latents].toarray()
        return float((slopes * projections).sum()) / len(slopes)


class ProbeResult(NamedTuple):
    """An SAE's response to perturbations at a sample of a manifold's firings."""

    tangent: DirectionalDerivatives
    normal: DirectionalDerivatives | None
    """None if the tangents and the radial direction span the manifold's subspace."""


def probe_encoder(
    encode: Encoder, x: Tensor, truth: Firings, generator: torch.Generator
) -> ProbeResult | None:
    """Perturb the firings in `x`, the split's first [n, d] rows. Return None if too few."""
    count = min(int((truth.rows < len(x)).sum()), _MAX_PROBED_FIRINGS)
    if count < MIN_FIRINGS_TO_SCORE:
        return None
    manifold, span = truth.manifold, truth.manifold.shape.span
    rows, steps = x[truth.rows[:count]], _RELATIVE_STEP * truth.magnitudes[:count]

    def differentiate_codes(in_frame: Tensor) -> DirectionalDerivatives:
        directions = normalize(in_frame)
        deltas = steps[:, None] * (directions.float() @ manifold.frame)
        slopes = (encode(rows + deltas) - encode(rows - deltas)) * (0.5 / steps[:, None].numpy())
        return DirectionalDerivatives((directions @ manifold.dual_frame.T).numpy(), slopes.tocsr())

    tangents = manifold.shape.tangents(truth.points[:count].double())
    gaussian = torch.randn(2, count, 1, span, generator=generator, dtype=torch.float64)
    tangent = differentiate_codes((gaussian[0] @ tangents.mT @ tangents)[:, 0])
    modeled = tangents
    if not manifold.spec.has_constant_magnitude:  # then a model follows the magnitude too
        modeled = torch.cat([tangents, truth.embedded[:count, None].double()], dim=1)
    if modeled.shape[1] >= span:
        return ProbeResult(tangent, None)
    basis = torch.linalg.qr(modeled.mT).Q
    normal = differentiate_codes((gaussian[1] - gaussian[1] @ basis @ basis.mT)[:, 0])
    return ProbeResult(tangent, normal)


def compute_gain_scores(group: GroupReconstruction, response: ProbeResult | None) -> dict[str, Any]:
    """Compute the gains. `gain_contrast` is 1 for a model of the manifold, 0 for its subspace."""
    if response is None:
        return dict.fromkeys(GAIN_SCORES, NotApplicable("it fires too rarely to be perturbed"))
    tangent = response.tangent.compute_gain(group)
    if response.normal is None:
        no_normal = NotApplicable("position and magnitude fill the span, which leaves no normal")
        return dict.fromkeys(GAIN_SCORES, no_normal) | {"tangent_gain": tangent}
    normal = response.normal.compute_gain(group)
    return dict(zip(GAIN_SCORES, (tangent, normal, tangent - normal), strict=True))
