"""The SAE with signed groups of fixed sizes."""

from itertools import cycle

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from manifold_sae.core.spec import Spec
from manifold_sae.grouping.regrouping import FrameProposal, propose_regrouping
from manifold_sae.ops import Codes, above
from manifold_sae.ops.codes import compute_offsets, find_range_ids
from manifold_sae.ops.frames import gather_group_entries, orthonormalize_groups
from manifold_sae.ops.select import compute_group_norms
from manifold_sae.saes.base import SAESpec
from manifold_sae.saes.batchtopk import BatchTopK
from manifold_sae.saes.frames import ORTHONORMALIZATION_INTERVAL
from manifold_sae.saes.hooks import Edit, Review, Step, concatenate_edits

_FIRINGS_PER_REVIEW, _MAX_REVIEW_ROWS = 128, 65_536
_VALUE_CHUNK_SIZE = 2**22
_RESAMPLED_ENCODER_SCALE = 0.5


class Grouped(BatchTopK):
    """BatchTopK over the norms of signed groups of fixed sizes, each active as a whole.

    Groups are ranked by the root mean square of their entries, which measures the error reduction
    per entry of the `l0` budget.
    """

    arch = "grouped"
    has_static_shapes = True
    sizes: Tensor

    class Options(Spec):
        sizes: tuple[PositiveInt, ...] = Field(default=(4,), min_length=1)
        """Group sizes, repeated cyclically up to the width. The last group may be truncated."""
        keep: PositiveInt | None = None
        """If given, the number of entries of largest magnitude that an active group retains."""

    def __init__(self, spec: SAESpec) -> None:
        super().__init__(spec)
        sizes, remaining, size_cycle = [], spec.width, cycle(self.options.sizes)
        while remaining:
            sizes.append(min(next(size_cycle), remaining))
            remaining -= sizes[-1]
        self.register_buffer("sizes", torch.tensor(sizes), persistent=False)
        self.groups = torch.repeat_interleave(self.sizes)

    @property
    def costs(self) -> Tensor:
        """[groups]: the number of code entries of each group when it is active."""
        return self.sizes.clamp(max=self.options.keep or self.width).float()

    def code(self, u: Tensor) -> Codes:
        scores = self.scores(u)
        active = above(self._compute_strengths(scores), self.threshold)
        return self._gather_members(u, scores, active)

    def constrain_weights(self, step: Step) -> None:
        if step.number % ORTHONORMALIZATION_INTERVAL == 0:
            orthonormalize_groups(self.W_dec.detach(), *self._get_layout())

    def training_code(self, u: Tensor, step: Step) -> Codes:
        scores, costs = self.scores(u), self.costs
        strengths = self._compute_strengths(scores)
        active = self.select_top(strengths, torch.zeros_like(costs), self.l0, step, costs)
        return self._gather_members(u, scores, active)

    def _get_layout(self) -> tuple[Tensor, Tensor]:
        """Return the latents in order of their groups, and each group's offset in that order."""
        return torch.arange(self.width, device=self.device), compute_offsets(self.sizes)

    def _compute_strengths(self, scores: Tensor) -> Tensor:
        return compute_group_norms(
            scores, self.b_enc.detach(), compute_offsets(self.sizes), self.costs.rsqrt()
        )

    def _gather_members(self, u: Tensor, scores: Tensor, active: Codes) -> Codes:
        members = gather_group_entries(active.pattern, *self._get_layout(), scores, self.capacity)
        codes = self.preactivations(u, members)
        if self.options.keep is None:
            return codes
        starts = compute_offsets(self.sizes[active.columns])
        firing_indices = find_range_ids(starts, len(codes.values))
        order = codes.values.abs().argsort(descending=True)
        order = order[firing_indices[order].argsort(stable=True)]
        return codes.filter_entries(order.argsort() - starts[firing_indices] < self.options.keep)

    def revise(self, review: Review) -> Edit | None:
        count = min(round(_FIRINGS_PER_REVIEW * self.width / self.l0), _MAX_REVIEW_ROWS)
        chunk_size = max(1, _VALUE_CHUNK_SIZE // self.d_in)
        samples = (review.sample(min(chunk_size, n)) for n in range(count, 0, -chunk_size))
        codes = Codes.concatenate([self.encode(x) for x in samples])
        edits = list(map(self._build_edit, propose_regrouping(codes, self.W_dec, self.groups)))
        # A latent that `keep` always drops is not dead if its group fires.
        firing_rates = torch.bincount(self.groups, review.firings)[self.groups]
        for edit in edits:
            firing_rates[edit.latents] = 1
        if resampled := super().revise(review._replace(firings=firing_rates)):
            # At full scale, a resampled group would displace the live groups from the top k.
            scaled = {"encoder": _RESAMPLED_ENCODER_SCALE * resampled.rows["encoder"]}
            edits.append(Edit(resampled.latents, resampled.rows | scaled))
        return concatenate_edits(edits)

    def _build_edit(self, proposal: FrameProposal) -> Edit:
        """Build the edit, with zero encoder rows on unused axes, which would capture a feature."""
        rows = self.fresh_rows(proposal.directions)
        rows["encoder"] = rows["encoder"] * proposal.is_used[:, None]
        return Edit(proposal.latents, rows)
