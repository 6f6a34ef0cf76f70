"""The parametric SAE whose groups are gated by their ancestors in a forest."""

import copy

import numpy as np
import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from manifold_sae.core.spec import Spec
from manifold_sae.grouping import ActivationStatistics
from manifold_sae.grouping.candidates import find_containments
from manifold_sae.ops import Codes, project_sparse
from manifold_sae.ops.codes import filter_pattern
from manifold_sae.saes.base import SAESpec
from manifold_sae.saes.hooks import Edit, Review, Step
from manifold_sae.saes.jumprelu import apply_straight_through_step
from manifold_sae.saes.parametric import Parametric, UnitStructure

_BANDWIDTH = 2.0


class TreeShape(Spec):
    """Limits on the forest. A unit is a leaf, and counts toward neither branching nor depth."""

    roots: PositiveInt | None = None
    """The maximum number of trees with at least one child."""
    branching: PositiveInt | None = None
    """The maximum number of scalar children of a node."""
    depth: PositiveInt = 3
    """The maximum number of levels of scalars below a root."""


class Hierarchical(Parametric):
    """A `parametric` SAE in which a group can be active only if all its ancestors are.

    A group's parent is a more frequent scalar that nearly always fires with it. Training infers the
    edges again at intervals, from the unmasked codes, so a wrong edge does not reinforce itself.
    """

    arch = "hierarchical"
    has_static_shapes = True
    parents: Tensor
    """[width]: the parent latent of each latent's group, or −1 for none."""

    class Options(Parametric.Options):
        containment: float = Field(default=0.8, gt=0, le=1)
        """The minimum P(parent | child) of an edge, rescaled from 0 (independent) to 1."""
        tree: TreeShape = TreeShape()
        """Limits on the forest. A world's true limits give an upper bound on the scores."""

    def __init__(self, spec: SAESpec) -> None:
        super().__init__(spec)
        self.register_buffer("parents", torch.full((spec.width,), -1))

    def read_structure(self) -> UnitStructure:
        children = ancestors = torch.arange(self.width, device=self.device)
        levels = []
        for _ in range(self.options.tree.depth + 1):
            ancestors = self.parents[ancestors]
            children, ancestors = children[ancestors >= 0], ancestors[ancestors >= 0]
            if not len(children):
                break
            levels.append((children, ancestors))
        return super().read_structure()._replace(ancestors=tuple(levels))

    def _constrain_strengths(self, strengths: Tensor) -> Tensor:
        """Replace each strength by the minimum on its path, so that one comparison tests all."""
        constrained = strengths.clone()
        for children, ancestors in self.get_structure().ancestors:
            constrained[:, children] = constrained[:, children].minimum(strengths[:, ancestors])
        return constrained

    def training_code(self, u: Tensor, step: Step) -> Codes:
        """Mask the codes with straight-through gates, which train a parent to fire with a child."""
        codes = super().training_code(u, step)
        mask, ancestors = torch.ones_like(codes.values), codes.columns
        for _ in self.get_structure().ancestors:
            ancestors = self.parents[ancestors].where(ancestors >= 0, -1)
            pattern, entries = filter_pattern(codes.pattern, ancestors >= 0)
            pattern = pattern.with_columns(ancestors[entries], self.width)
            margins = project_sparse(u, self.encoder, pattern) - self.threshold
            gates = 1 + pattern.zero_padding(apply_straight_through_step(margins, _BANDWIDTH) - 1)
            mask = mask.index_copy(0, entries, mask.index_select(0, entries) * gates)
        return codes.with_values(codes.values * mask)

    def revise(self, review: Review) -> Edit | None:
        parents, statistics = self.parents.clone(), self._collect_statistics(review)
        if statistics is not None:
            parents.copy_(torch.from_numpy(self.infer_forest(statistics)[statistics.groups]))
        # Reinitialized latents fit the residual under the new forest, so a shallow copy encodes.
        updated = copy.copy(self)
        updated._buffers = self._buffers | {"parents": parents}
        edit = updated._build_edit(review, statistics) or Edit(parents.new_empty(0), {})
        parents[edit.latents] = -1
        parents[torch.isin(parents, edit.latents)] = -1
        return edit._replace(buffers={"parents": parents})

    def infer_forest(self, statistics: ActivationStatistics) -> np.ndarray:
        """Attach each group, by decreasing firing rate, to the rarest parent with capacity.

        Args:
            statistics: The statistics of a sample's unmasked codes.

        Returns:
            The parent of each group, [width], at the index of its first latent, or −1 for none.
        """
        tree, is_unit = self.options.tree, (self.kinds >= 0).cpu().numpy()
        pairs = find_containments(statistics)
        pairs = pairs.apply_mask((pairs.value > self.options.containment) & ~is_unit[pairs.second])
        counts = statistics.firing_counts
        parents, depths = np.full(self.width, -1), np.zeros(self.width, int)
        scalar_child_counts, roots = np.zeros(self.width, int), set[int]()
        for pair in np.lexsort((counts[pairs.second], -counts[pairs.first])):
            child, parent = pairs.first[pair], pairs.second[pair]
            is_new_root = not depths[parent] and parent not in roots
            is_full = depths[parent] == tree.depth or scalar_child_counts[parent] == tree.branching
            if depths[child] or (is_new_root and len(roots) == tree.roots):
                continue
            if is_unit[child] or not is_full:
                parents[child], depths[child] = parent, depths[parent] + 1
                scalar_child_counts[parent] += not is_unit[child]
                if is_new_root:
                    roots.add(parent)
        return parents
