"""The SAE whose units each output a point of a parametric manifold."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor

from manifold_sae.core.spec import Spec
from manifold_sae.grouping import ActivationStatistics
from manifold_sae.grouping.candidates import find_tiling_sets
from manifold_sae.manifolds import AnyManifold, Manifold
from manifold_sae.ops import Codes, above, project_sparse, sparse_matmul
from manifold_sae.ops.codes import compute_offsets, count_occurrences, filter_pattern
from manifold_sae.ops.frames import gather_group_entries, orthonormalize_groups
from manifold_sae.ops.select import compute_group_norms
from manifold_sae.saes import units
from manifold_sae.saes.base import SAESpec
from manifold_sae.saes.batchtopk import BatchTopK
from manifold_sae.saes.frames import ORTHONORMALIZATION_INTERVAL, sort_by_group
from manifold_sae.saes.hooks import Edit, Outcome, Review, Step, concatenate_edits

_FIRST_SEARCH_PROGRESS, _SEARCH_INTERVAL = 0.2, 0.1  # fractions of training
_FIRINGS_PER_SEARCH, _MAX_SEARCH_ROWS = 400, 65_536
_MIN_CLOUD_ROWS = 64
# A scalar is a tile if this fraction of its squared norm lies in a unit's span.
_MIN_TILE_FRACTION = 0.8


class UnitStructure(NamedTuple):
    """Which latents form units, and which have ancestors."""

    latents: Tensor
    """The latents of all units, unit by unit."""
    first_latents: Tensor
    spans: Tensor
    projected_kinds: list[int]
    """The kinds in use whose cones do not fill their spans."""
    ancestors: tuple[tuple[Tensor, Tensor], ...] = ()
    """For each level of a forest: the latents that have an ancestor there, and those ancestors."""


class Parametric(BatchTopK):
    """Scalar latents, and units that each output r·φ(z) of one shape, under one threshold.

    The norm of a unit's projection gates it. Randomly initialized units are outcompeted by scalars
    that tile the shape, so all latents start as scalars, and a unit replaces the tiles that fit its
    shape.
    """

    arch = "parametric"
    has_static_shapes = True
    kinds: Tensor
    """[width]: each latent's index in `options.shapes`, or −1 for a scalar."""
    next_survey: Tensor

    class Options(Spec):
        shapes: tuple[AnyManifold, ...] = Field(default=units.COMMON_SHAPES, min_length=1)
        """The candidate shapes of a unit. A world's true shapes give an upper bound on scores."""
        tolerance: PositiveFloat = 0.15
        """The maximum fit error, relative to the shape's variance, for tiles to become a unit."""

    def __init__(self, spec: SAESpec) -> None:
        super().__init__(spec)
        # A trainable bias would duplicate the threshold, and a signed unit cannot have one.
        self.b_enc.requires_grad_(False)
        self.register_buffer("kinds", torch.full((spec.width,), -1))
        self.register_buffer("next_survey", torch.tensor(_FIRST_SEARCH_PROGRESS))

    def shapes(self) -> dict[int, Manifold]:
        """Return the shape of each group that is a unit, by group label."""
        pairs = zip(self.groups.tolist(), self.kinds.tolist(), strict=True)
        return {group: self.options.shapes[kind] for group, kind in pairs if kind >= 0}

    def freedom(self) -> Tensor:
        freedoms = [*map(units.compute_freedom, self.options.shapes), 1.0]
        return torch.tensor(freedoms, device=self.device)[self.kinds]

    def read_structure(self) -> UnitStructure:
        latents = (self.kinds >= 0).nonzero()[:, 0]
        latents = latents[self.groups[latents].argsort(stable=True)]
        first_latents, spans = self.groups[latents].unique_consecutive(return_counts=True)
        kinds = sorted(set(self.kinds[first_latents].tolist()))
        projected = [k for k in kinds if not units.is_cone_full_span(self.options.shapes[k])]
        return UnitStructure(latents, first_latents, spans, projected)

    def code(self, u: Tensor) -> Codes:
        scores = self.scores(u)
        strengths = self._constrain_strengths(self._compute_strengths(scores))
        codes = self._confirm_firings(u, self._select_codes(u, scores, strengths), self.kinds >= 0)
        return self._project_units(codes, units.project_to_cone)

    def constrain_weights(self, step: Step) -> None:
        if step.number % ORTHONORMALIZATION_INTERVAL == 0:
            orthonormalize_groups(self.W_dec.detach(), *sort_by_group(self.groups))

    def training_code(self, u: Tensor, step: Step) -> Codes:
        scores = self.scores(u)
        strengths = self._compute_strengths(scores)
        self._update_threshold(self.l0, self._constrain_strengths(strengths), step)
        return self._select_codes(u, scores, strengths)

    def train_step(self, x: Tensor, step: Step) -> Outcome:
        """Add a loss for the units' squared distance from their cones.

        The reconstruction uses the unprojected codes, since a gradient through the projection
        diverges.
        """
        codes, error, losses = super().train_step(x, step)
        with torch.no_grad():
            projected = self._project_units(codes, units.project_to_mesh)
        distance = (codes.values - projected.values).square().sum() / len(x)
        return Outcome(codes, error, losses | {"off_shape": distance})

    def calibrate(self, x: Tensor) -> None:
        """Set the threshold, raising the budget by the entries that `_confirm_firings` drops."""
        u, budget = x - self.b_dec, self.l0
        scores = self.scores(u)
        strengths = self._constrain_strengths(self._compute_strengths(scores))
        for _ in range(8):
            self._update_threshold(budget, strengths, Step(0, 0.0))
            codes = self._select_codes(u, scores, strengths)
            achieved_l0 = self._confirm_firings(u, codes, self.kinds >= 0).l0
            if not 0 < achieved_l0 < 0.995 * self.l0:
                break
            budget *= self.l0 / achieved_l0

    def _compute_strengths(self, scores: Tensor) -> Tensor:
        """Compute each group's gate value, in the column of its first latent: [n, width]."""
        strengths = scores.clone()
        unit_latents, first_latents, spans, *_ = self.get_structure()
        if len(unit_latents):
            # The fourth root gives every span about the same false positive rate on noise.
            bias, offsets = self.b_enc[unit_latents], compute_offsets(spans)
            norms = compute_group_norms(scores[:, unit_latents], bias, offsets, spans**-0.25)
            strengths.index_fill_(1, unit_latents, 0)[:, first_latents] = norms
        return strengths

    def _constrain_strengths(self, strengths: Tensor) -> Tensor:
        """Return the strengths to compare with the threshold. `Hierarchical` lowers some."""
        return strengths

    def _update_threshold(self, budget: float, strengths: Tensor, step: Step) -> None:
        costs = count_occurrences(self.groups, self.width).float()
        self.select_top(strengths, torch.zeros_like(costs), budget, step, costs)

    def _select_codes(self, u: Tensor, scores: Tensor, strengths: Tensor) -> Codes:
        active = above(strengths, self.threshold, self.capacity).pattern
        members = gather_group_entries(active, *sort_by_group(self.groups), scores, self.capacity)
        return self.preactivations(u, members)

    def _confirm_firings(self, u: Tensor, codes: Codes, latents: Tensor) -> Codes:
        """Re-estimate the latents in the mask `latents`, and keep those above the threshold.

        Each estimate adds the projection of the residual. A linear encoder's error is mostly
        interference from other features, which would add noise to a unit's coordinates.
        """
        is_reestimated = latents[codes.columns]
        residual = u - sparse_matmul(codes, self.W_dec)
        values = codes.values + is_reestimated * project_sparse(residual, self.W_dec, codes.pattern)
        firing_indices = (self.groups[codes.columns] == codes.columns).cumsum(0) - 1
        spans = torch.bincount(firing_indices)
        norms = values.new_zeros(len(spans)).index_add_(0, firing_indices, values.square()).sqrt()
        signed = self.kinds[codes.columns] >= 0
        strengths = torch.where(signed, (norms * spans**-0.25)[firing_indices], values)
        return codes.with_values(values).filter_entries(
            (strengths > self.threshold) | ~is_reestimated
        )

    def _project_units(self, codes: Codes, project: Callable[[Manifold, Tensor], Tensor]) -> Codes:
        values, kinds = codes.values, self.kinds[codes.columns]
        for kind in self.get_structure().projected_kinds:
            shape, is_member = self.options.shapes[kind], kinds == kind
            # With padded codes, the entries of other kinds follow, and keep their values.
            entries = filter_pattern(codes.pattern, is_member)[1]
            entries = entries[: len(entries) - len(entries) % shape.span]
            old = values.index_select(0, entries)
            new = project(shape, old.view(-1, shape.span)).flatten()
            values = values.index_copy(0, entries, new.where(is_member[entries], old))
        return codes.with_values(values)

    def revise(self, review: Review) -> Edit | None:
        return self._build_edit(review, self._collect_statistics(review))

    def _build_edit(self, review: Review, statistics: ActivationStatistics | None) -> Edit | None:
        """Build the edit that creates new units and reinitializes dead or replaced latents."""
        reset_mask = torch.bincount(self.groups, review.firings)[self.groups] == 0
        edits = self._propose_units(statistics, reset_mask, review.generator) if statistics else []
        if reset_mask.any():
            latents = reset_mask.nonzero()[:, 0]
            directions = self.unexplained(review, len(latents))
            edits.append(self._initialize_latents(latents, directions, -1))
        return concatenate_edits(edits)

    def _collect_statistics(self, review: Review) -> ActivationStatistics | None:
        """Encode a new sample if the schedule requires one, or else return None."""
        if review.progress < self.next_survey:
            return None
        self.next_survey.fill_(review.progress + _SEARCH_INTERVAL)
        count = min(round(_FIRINGS_PER_SEARCH * self.width / self.l0), _MAX_SEARCH_ROWS)
        residual, chunks = review.sample(max(count, 8192)) - self.b_dec, []
        for u in residual.split(1024):
            scores = self.scores(u)
            codes = self._select_codes(u, scores, self._compute_strengths(scores))
            chunks.append((codes, self._confirm_firings(u, codes, self.groups >= 0)))
            u -= sparse_matmul(codes, self.W_dec)
        all_codes, confirmed = map(Codes.concatenate, zip(*chunks, strict=True))
        return ActivationStatistics(all_codes, residual, self.W_dec, self.groups, confirmed)

    def _propose_units(
        self, statistics: ActivationStatistics, reset_mask: Tensor, generator: torch.Generator
    ) -> list[Edit]:
        """Return an edit per new unit, and add the tiles that they replace to `reset_mask`."""
        shapes, edits = self.options.shapes, []
        is_assigned, is_initialized = reset_mask.clone(), torch.zeros_like(reset_mask)
        frames = {group: self.W_dec[self.groups == group] for group in self.shapes()}
        for tiles in find_tiling_sets(statistics):
            latents = torch.from_numpy(tiles).to(self.device)
            if is_assigned[latents].any():
                continue
            cloud, basis = map(torch.from_numpy, statistics.compute_strong_output(tiles))
            if len(cloud) < _MIN_CLOUD_ROWS:
                continue
            fit = units.fit_unit(shapes, cloud, generator)
            if fit and fit.error < self.options.tolerance:
                frame = frames[int(tiles[0])] = (fit.frame @ basis).to(self.device)
                edits.append(self._initialize_latents(latents[: len(frame)], frame, fit.kind))
                is_assigned[latents] = reset_mask[latents] = True
                is_initialized[edits[-1].latents] = True
        for frame in frames.values():
            in_span_fractions = (self.W_dec @ torch.linalg.qr(frame.T).Q).square().sum(1)
            reset_mask |= (in_span_fractions > _MIN_TILE_FRACTION) & (self.kinds < 0)
        reset_mask &= ~is_initialized
        return edits

    def _initialize_latents(self, latents: Tensor, directions: Tensor, kind: int) -> Edit:
        groups = latents if kind < 0 else latents[:1].expand(len(latents))
        structure = {"groups": groups, "kinds": torch.full_like(latents, kind)}
        return Edit(latents, self.fresh_rows(directions) | structure)
