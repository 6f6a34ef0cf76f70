"""Mesh-based nearest points and geodesic distances, for manifolds without closed forms."""

from collections.abc import Callable
from itertools import product

import numpy as np
import torch
from scipy.sparse import csr_array
from scipy.sparse.csgraph import shortest_path
from torch import Tensor

from manifold_sae.manifolds.calculus import compute_jacobian
from manifold_sae.manifolds.numerics import clip_norms, compute_norms

_SCORE_CHUNK_SIZE = 1 << 20
_ITERATIONS_PER_DIM = 3
# Gauss–Newton ignores curvature, so far from the manifold its step size can be wrong by a large
# factor. The line search includes zero, so an iteration never increases the error.
_STEP_SCALES = (0.0, 0.15, 0.4, 0.7, 1.0, 1.6, 4.0)
_NEIGHBOR_COUNT = 24
_ANCHOR_COUNT = 6


def find_nearest_nodes(targets: Tensor, nodes: Tensor, count: int = 1) -> Tensor:
    """Return the indices, [n, count], of the `nodes` nearest to each target, in bounded memory."""
    bias = -0.5 * nodes.square().sum(-1)
    indices = []
    for chunk in targets.split(max(1, _SCORE_CHUNK_SIZE // len(nodes))):
        scores = torch.addmm(bias, chunk, nodes.T)
        indices.append((scores.max(1, keepdim=True) if count == 1 else scores.topk(count)).indices)
    return torch.cat(indices)


def refine_by_gauss_newton(
    targets: Tensor,
    points: Tensor,
    image: Callable[[Tensor], Tensor],
    step: Callable[[Tensor, Tensor], Tensor],
    confine: Callable[[Tensor], Tensor],
    dim: int,
) -> Tensor:
    """Minimize ‖image(points) − targets‖ by Gauss–Newton with a line search.

    Args:
        targets: [n, k].
        points: The initial points, [n, point_dim].
        image: Maps points [..., point_dim] to [..., k].
        step: Applies tangent steps [..., dim] to points, ignoring boundaries.
        confine: Wraps or clips the result of `step` to the manifold.
        dim: The intrinsic dimension.

    Returns:
        The refined points, [n, point_dim].
    """
    scales = targets.new_tensor(_STEP_SCALES)[:, None, None]
    damping = 1e-5 * torch.eye(dim, dtype=targets.dtype, device=targets.device)
    rows = torch.arange(len(targets), device=targets.device)

    def update_points(start: Tensor) -> Tensor:
        jacobian = compute_jacobian(lambda steps: image(step(start, steps)), dim, targets)
        grad = (jacobian * (targets - image(start))[:, None]).sum(-1)
        normal = (jacobian[:, None] * jacobian[:, :, None]).sum(-1) + damping
        update = grad / normal[:, 0] if dim == 1 else torch.linalg.solve_ex(normal, grad).result
        candidates = confine(step(start, scales * clip_norms(update.nan_to_num(), 0.5)))
        return candidates[compute_norms(image(candidates) - targets)[..., 0].min(0).indices, rows]

    for _ in range(_ITERATIONS_PER_DIM * dim):
        points = update_points(points)
    return points


def compute_path_lengths(nodes: Tensor) -> Tensor:
    """Compute all-pairs shortest path lengths, [m, m], on the nearest-neighbor graph of `nodes`."""
    chords = torch.cdist(nodes, nodes)
    neighbors = chords.topk(_NEIGHBOR_COUNT + 1, largest=False)
    offsets = np.arange(0, neighbors.indices.numel() + 1, _NEIGHBOR_COUNT + 1)
    weights, columns = neighbors.values.numpy().ravel(), neighbors.indices.numpy().ravel()
    graph = csr_array((weights, columns, offsets))
    return torch.from_numpy(shortest_path(graph, method="D", directed=False))


def compute_path_distance(x: Tensor, y: Tensor, nodes: Tensor, paths: Tensor) -> Tensor:
    """Approximate geodesic distances by shortest paths through nearby mesh nodes.

    Args:
        x: Embedded points, [..., k].
        y: Embedded points, [..., k], broadcastable with `x`.
        nodes: The embedded mesh nodes, [m, k].
        paths: The shortest path lengths between the nodes, [m, m].

    Returns:
        [...].
    """

    def find_anchors(points: Tensor) -> list[tuple[Tensor, Tensor]]:
        index = find_nearest_nodes(points.reshape(-1, points.shape[-1]), nodes, _ANCHOR_COUNT)
        index = index.reshape(*points.shape[:-1], _ANCHOR_COUNT)
        distances = compute_norms(nodes[index] - points[..., None, :])[..., 0]
        return list(zip(index.unbind(-1), distances.unbind(-1), strict=True))

    from_x, from_y = find_anchors(x), find_anchors(y)
    chord = compute_norms(x - y)[..., 0]
    # Use the chord for nearby points, where the mesh's discretization error would dominate.
    best = torch.where(chord < from_x[-1][1] + from_y[-1][1], chord, torch.inf)
    for (a, entry_distance), (b, exit_distance) in product(from_x, from_y):
        best = torch.minimum(best, paths[a, b] + (entry_distance + exit_distance))
    return best
