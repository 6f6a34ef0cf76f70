"""Splines through the word means of one component of the activations."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from scipy.interpolate import CubicSpline

from manifold_sae.geometry.cloud import Array, Indices, compute_principal_axes
from manifold_sae.language.code_edits import compute_edit_delta, move_output
from manifold_sae.language.groups import EncodedMentions
from manifold_sae.language.latent_sets import LatentSet


@dataclass(frozen=True, eq=False)
class SteeringSpline:
    """A cubic spline that passes through the mean of word i at coordinate i.

    Steering changes one component of an activation, within the span of the word means, and leaves
    the remainder unchanged.
    """

    means: Array
    """[words, d]: the component's mean on each word."""
    cyclic: bool
    component: LatentSet | None = None
    """The latents whose decoded output is steered; by default, the whole activation is."""
    rank: int | None = None
    """The number of leading `axes` that steering may use; by default, all."""

    @classmethod
    def from_latents(cls, mentions: EncodedMentions, latents: Indices, cyclic: bool) -> Self:
        """Steer the decoded output of `latents`, keeping the other latents and the error term."""
        means = mentions.compute_means(mentions.decode_latents(latents))
        return cls(means, cyclic, LatentSet.parse(mentions.sae, latents))

    @cached_property
    def axes(self) -> Array:
        """[rank, d]: the principal axes of the word means."""
        means = self.means.astype(np.float64)
        variances, axes = compute_principal_axes(means - means.mean(0))
        return axes[variances > 1e-8 * variances.max(initial=0)]

    def hold_out_word(self, word: int) -> Self:
        """Return a copy in which the mean at index `word` is interpolated from the others."""
        means = self.means.copy()
        means[word] = self.interpolate_point(word, excluded_word=word)
        return replace(self, means=means)

    def interpolate_point(self, coordinate: float, excluded_word: int | None = None) -> Array:
        """Return the point, [d], at `coordinate` of the spline fitted without `excluded_word`."""
        count = len(self.means)
        knots = np.array([index for index in range(count) if index != excluded_word])
        if not self.cyclic:
            return CubicSpline(knots, self.means[knots], bc_type="natural")(coordinate)
        knots = np.append(knots, knots[0] + count)
        return CubicSpline(knots, self.means[knots % count], bc_type="periodic")(coordinate)

    @torch.no_grad()
    def compute_deltas(self, x: Array, points: Array) -> Array:
        """Compute the vectors, [n, d], that move the component of `x`, [d], to `points`, [n, d].

        For latents, this is the edit of `Splice.set_coordinate`.
        """
        axes, points = self.axes[: self.rank], np.atleast_2d(points)
        if self.component is None:
            return (points - x) @ axes.T @ axes
        sae = self.component.sae
        rows = torch.ones(len(points), dtype=torch.bool, device=sae.device)
        codes = sae.encode(x[None]).select_rows(torch.zeros_like(rows, dtype=torch.long))
        arrays = (axes, points @ axes.T)
        moved = move_output(codes, self.component, rows, *map(codes.values.new_tensor, arrays))
        return compute_edit_delta(sae, codes, moved).cpu().numpy()
