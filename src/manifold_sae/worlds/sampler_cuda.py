"""The Triton sampler of a world's firings, with one launch for each depth of its hierarchy."""

from weakref import WeakKeyDictionary

import torch
import triton
import triton.language as tl
from torch import Tensor

from manifold_sae.ops.codes import Codes, compute_offsets
from manifold_sae.ops.cuda.rows import launch_kernel
from manifold_sae.ops.select import above
from manifold_sae.worlds.distribution import FeatureDistribution

TILE_SIZE = 256  # pairs of a row and an exclusion group, in one program
_CHUNK_SIZE = 2**28

_exclusion_groups: WeakKeyDictionary[FeatureDistribution, list[tuple[Tensor, Tensor]]] = (
    WeakKeyDictionary()
)


def draw_firings_with_triton(
    distribution: FeatureDistribution, keys: Tensor, shared: Tensor
) -> Codes:
    """Compute `draw_firings` on a GPU, without storing its random numbers."""
    if distribution not in _exclusion_groups:
        _exclusion_groups[distribution] = [
            _build_exclusion_groups(level, distribution.rivals) for level in distribution.levels
        ]
    slopes, intercepts = distribution.drive
    parameters = (distribution.means, distribution.stds, distribution.parents, distribution.scaled)
    parts, chunk_rows = [], max(1, _CHUNK_SIZE // len(intercepts))
    for row_keys, factors in zip(keys.split(chunk_rows), shared.split(chunk_rows), strict=True):
        margins = torch.addmm(intercepts, factors, slopes.T)
        values = torch.zeros_like(margins)
        for offsets, nodes in _exclusion_groups[distribution]:
            sizes = (*values.shape, len(offsets) - 1)
            grid = (triton.cdiv(len(values) * sizes[-1], TILE_SIZE),)
            launch_kernel(
                _draw_level,
                grid,
                row_keys,
                margins,
                offsets,
                nodes,
                *parameters,
                values,
                *sizes,
                TILE_SIZE,
            )
        parts.append(above(values, values.new_zeros(())))
    return Codes.concatenate(parts)


def _build_exclusion_groups(nodes: Tensor, group_ids: Tensor) -> tuple[Tensor, Tensor]:
    """Return offsets, and `nodes` sorted by exclusion group. An id of −1 is a group of one."""
    sorted_ids, order = torch.where(group_ids[nodes] < 0, -1 - nodes, group_ids[nodes]).sort(
        stable=True
    )
    return compute_offsets(sorted_ids.unique_consecutive(return_counts=True)[1]), nodes[order]


@triton.jit(do_not_specialize=["row_count", "width", "group_count"])
def _draw_level(
    keys: tl.tensor,
    margins: tl.tensor,
    offsets: tl.tensor,
    nodes: tl.tensor,
    means: tl.tensor,
    stds: tl.tensor,
    parents: tl.tensor,
    scaled: tl.tensor,
    values: tl.tensor,
    row_count: tl.tensor,
    width: tl.tensor,
    group_count: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    pair = tl.program_id(0) * TILE + tl.arange(0, TILE)
    row, group = pair // group_count % row_count, pair % group_count
    key, start = tl.load(keys + row), tl.load(offsets + group)
    parent = tl.load(parents + tl.load(nodes + start))
    inherited = tl.load(values + row * width + parent, parent >= 0, 1.0)
    size = tl.load(offsets + group + 1) - start
    size = tl.where((pair < row_count * group_count) & (inherited > 0), size, 0)
    selected, selected_value = tl.full((TILE,), -1, tl.int64), tl.zeros((TILE,), tl.float32)
    max_priority = tl.full((TILE,), float("-inf"), tl.float32)
    for i in range(tl.max(size)):
        node = tl.load(nodes + start + i, i < size, 0)
        noise, deviation, priority, _ = tl.randn4x(key, node)
        margin = tl.load(margins + row * width + node, i < size, float("-inf"))
        value = tl.load(means + node) + tl.load(stds + node) * deviation
        is_selected = (margin > noise) & (value > 0) & (priority > max_priority)
        selected, selected_value = (
            tl.where(is_selected, node, selected),
            tl.where(is_selected, value, selected_value),
        )
        max_priority = tl.where(is_selected, priority, max_priority)
    inherits = tl.load(scaled + selected, selected >= 0, 0) & (parent >= 0)
    gain = tl.where(inherits, inherited / tl.load(means + parent, inherits, 1.0), 1.0)
    tl.store(values + row * width + selected, selected_value * gain, selected >= 0)
