"""Signed groups of latents, whose decoder rows form an orthonormal frame."""

from torch import Tensor

from manifold_sae.ops.codes import compute_offsets, count_occurrences

ORTHONORMALIZATION_INTERVAL = 4
"""The number of training steps between orthonormalizations of each group's decoder rows."""


def sort_by_group(groups: Tensor) -> tuple[Tensor, Tensor]:
    """Convert group labels to the layout that the primitives of `ops.frames` take.

    Args:
        groups: Each latent's group, [width], as an index below the width.

    Returns:
        The latent indices sorted by group, [width], and each group's offset in that order.
    """
    return groups.argsort(stable=True), compute_offsets(count_occurrences(groups, len(groups)))
