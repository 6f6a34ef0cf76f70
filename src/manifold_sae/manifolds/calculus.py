"""Finite-difference derivatives and curvatures of a local parameterization."""

from collections.abc import Callable

import torch
from torch import Tensor

from manifold_sae.manifolds.numerics import normalize

Patch = Callable[[Tensor], Tensor]
"""A function from steps [s, 1, k] at each of n points to the embedded results [s, n, span]."""


def compute_jacobian(patch: Patch, dim: int, like: Tensor) -> Tensor:
    """Compute the Jacobian, [n, dim, span], by central differences in one call of `patch`."""
    spacing = 0.5 * torch.finfo(like.dtype).eps ** (1 / 3)
    steps = spacing * torch.eye(dim, dtype=like.dtype, device=like.device)[:, None]
    forward, backward = patch(torch.cat([steps, -steps])).chunk(2)
    return ((forward - backward) / (2 * spacing)).movedim(0, -2)


def compute_hessian(patch: Patch, dim: int, like: Tensor) -> Tensor:
    """Compute the Hessian, [n, dim, dim, span], by central differences."""
    spacing = 0.5 * torch.finfo(like.dtype).eps ** (1 / 4)
    steps = spacing * torch.eye(dim, dtype=like.dtype, device=like.device)[:, None]
    rows = [
        patch(step + steps) - patch(step - steps) - patch(steps - step) + patch(-step - steps)
        for step in steps
    ]
    return torch.stack(rows).movedim(2, 0) / (4 * spacing**2)


def orthonormalize_vectors(vectors: Tensor) -> Tensor:
    """Apply Gram–Schmidt to [..., k, span]. For small k, it is much faster than batched QR."""
    basis: list[Tensor] = []
    for vector in vectors.unbind(-2):
        for basis_vector in basis:
            vector = vector - basis_vector * (vector * basis_vector).sum(-1, keepdim=True)
        basis.append(normalize(vector))
    return torch.stack(basis, dim=-2)


def compute_second_fundamental_form(jacobian: Tensor, hessian: Tensor) -> Tensor:
    """Compute the normal component of the Hessian in an orthonormal tangent basis.

    Args:
        jacobian: [n, k, span].
        hessian: [n, k, k, span].

    Returns:
        [n, k, k, span].
    """
    tangents = orthonormalize_vectors(jacobian)
    to_chart = torch.linalg.inv_ex(jacobian @ tangents.mT).inverse
    projected = torch.einsum("nai,nbj,nijs->nabs", to_chart, to_chart, hessian)
    return projected - projected @ tangents.mT[:, None] @ tangents[:, None]


def compute_extrinsic_curvature(form: Tensor) -> Tensor:
    """Compute the root mean square principal curvature.

    Args:
        form: The second fundamental form, [n, k, k, span].

    Returns:
        [n]. It is 1/R on a circle or sphere of radius R.
    """
    return (form.square().sum((1, 2, 3)) / form.shape[1]).sqrt()


def compute_gaussian_curvature(form: Tensor) -> Tensor:
    """Compute the Gaussian curvature by the Gauss equation, in any ambient dimension.

    Args:
        form: The second fundamental form of a surface, [n, 2, 2, span].

    Returns:
        [n].
    """
    return (form[:, 0, 0] * form[:, 1, 1] - form[:, 0, 1].square()).sum(-1)
