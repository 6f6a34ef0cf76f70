"""The local density of each embedding, from its nearest neighbors."""

import torch
from torch import Tensor

from manifold_sae.core.console import show_progress
from manifold_sae.core.seeds import create_generator
from manifold_sae.ops import top_per_row
from manifold_sae.ops.dense import matmul_no_grad

NEIGHBOR_COUNT = 20
MAX_POOL_SIZE = 200_000
"""The cost is quadratic in the row count, so above this the neighbors come from a sample."""

_TILE_SIZE = 2048


def compute_density(
    x: Tensor, device: torch.device, progress: bool = False, pool_size: int = MAX_POOL_SIZE
) -> Tensor:
    """Compute each row's mean cosine to its 20 nearest neighbors, or to all rows if fewer.

    Args:
        x: The embeddings, [n, d].
        device: The device that computes the cosines.
        progress: Whether to show a progress bar.
        pool_size: The maximum number of rows among which neighbors are searched.

    Returns:
        The float64 densities, [n]. A zero row has density NaN, and is no row's neighbor.
    """
    norms = x.norm(dim=1)
    rows = norms.nonzero()[:, 0]
    if len(rows) > pool_size:
        rows = rows[torch.randperm(len(rows), generator=create_generator(0, "density"))]
    result = torch.full((len(x),), torch.nan, dtype=torch.float64)
    if (k := min(NEIGHBOR_COUNT, len(rows) - 1)) < 1:
        return result
    pool_tiles = rows[:pool_size].split(_TILE_SIZE)
    tiles = [*pool_tiles, *(rows[pool_size:].split(_TILE_SIZE) if len(rows) > pool_size else ())]
    nearest = [torch.full((len(tile), k), -torch.inf, device=device) for tile in tiles]

    def load_normalized_tile(tile: int) -> Tensor:
        return x[tiles[tile]].div_(norms[tiles[tile], None]).to(device)

    def update_nearest(tile: int, cosines: Tensor) -> None:
        row_count, column_count = cosines.shape
        best = top_per_row(
            cosines, cosines.new_zeros(column_count), min(k, column_count)
        ).values.view(row_count, -1)
        nearest[tile] = torch.cat([nearest[tile], best], 1).topk(k, sorted=False).values

    product_counts = [min(i + 1, len(pool_tiles)) for i in range(len(tiles))]
    with show_progress("neighbours", sum(product_counts), visible=progress) as update_progress:
        for i, product_count in enumerate(product_counts):
            query = load_normalized_tile(i)
            for j in range(product_count):  # by symmetry, one product updates both tiles
                cosines = matmul_no_grad(query, load_normalized_tile(j), "float32")
                update_nearest(i, cosines.fill_diagonal_(-torch.inf) if i == j else cosines)
                if j < i < len(pool_tiles):
                    update_nearest(j, cosines.T)
            update_progress(sum(product_counts[: i + 1]), "")
    result[rows] = torch.cat(nearest).double().clamp(max=1).mean(1).cpu()
    return result
