"""Sampling of the firings of a `FeatureDistribution`: a reference and a CPU kernel."""

import math

import numpy as np
import torch
from numba import prange
from torch import Tensor

from manifold_sae.ops.codes import Codes, CsrIndices, compute_offsets
from manifold_sae.ops.dispatch import DispatchedOp, compile_inline, compile_kernel
from manifold_sae.ops.products import dot
from manifold_sae.ops.random import (
    derive_key,
    derive_keys,
    sample_normal,
    sample_uniform,
    sample_uniform_at,
)
from manifold_sae.ops.vectors import (
    LANES,
    broadcast_scalar,
    count_trailing_zeros,
    load_vector,
    store_vector,
)
from manifold_sae.worlds.distribution import NODE_BLOCK_SIZE, FeatureDistribution

_TILE_ROWS = 16


@DispatchedOp
def draw_firings(distribution: FeatureDistribution, keys: Tensor, shared: Tensor) -> Codes:
    """Sample the magnitude of each node in each row.

    The kernels sample the same distribution as this reference, with different random numbers.

    Args:
        distribution: The nodes' distribution.
        keys: The random key of each row, [rows].
        shared: The copula's shared Gaussian factors ε, [rows, rank].

    Returns:
        Sparse magnitudes, [rows, nodes].
    """
    node_count = len(distribution.rates)
    slopes, intercepts = distribution.drive
    parts = []
    chunk_size = max(1, 2**24 // node_count)
    for row_keys, factors in zip(keys.split(chunk_size), shared.split(chunk_size), strict=True):
        fires = factors @ slopes.T + intercepts > sample_normal(row_keys, node_count)
        noise = sample_normal(row_keys, node_count, node_count)
        values = (distribution.means + distribution.stds * noise).relu() * fires
        # Exact in int64 and distinct within a row, so there is never a tie.
        random_bits = (sample_uniform(row_keys, node_count, 2 * node_count) * 2**24).long()
        priorities = random_bits * node_count + torch.arange(node_count, device=keys.device)
        priorities *= values > 0
        group_ids = (distribution.rivals + 1).expand_as(priorities)
        best = priorities.new_zeros(len(priorities), node_count + 1)
        best.scatter_reduce_(1, group_ids, priorities, "amax")
        values *= (distribution.rivals < 0) | (priorities == best.gather(1, group_ids))
        for level in distribution.levels[1:]:
            parents = distribution.parents[level]
            inherited = values[:, parents]
            ratio = inherited / distribution.means[parents]
            gain = torch.where(distribution.scaled[level], ratio, 1.0)
            values[:, level] *= torch.where(inherited > 0, gain, 0.0)
        parts.append(Codes.from_dense(values))
    return Codes.concatenate(parts)


@draw_firings.on_cuda
def _draw_firings_on_cuda(distribution: FeatureDistribution, keys: Tensor, shared: Tensor) -> Codes:
    from manifold_sae.worlds.sampler_cuda import draw_firings_with_triton  # Triton is optional

    return draw_firings_with_triton(distribution, keys, shared)


@draw_firings.on_cpu
def _draw_firings_on_cpu(distribution: FeatureDistribution, keys: Tensor, shared: Tensor) -> Codes:
    free, *layout = distribution.layout
    parameters = (distribution.drive[1], distribution.means, distribution.stds)
    constraints = (distribution.rivals, distribution.scaled)
    counts = torch.empty(len(keys), dtype=torch.int64)
    capacity = 32 + 8 * math.ceil(float(distribution.rates[free].sum()))
    streams, shared = derive_keys(keys, 0), shared.contiguous()
    while True:
        nodes = torch.empty(len(keys), capacity, dtype=torch.int32)
        values = torch.empty(len(keys), capacity, dtype=torch.float32)
        _draw_rows(streams, shared, free, *layout, *parameters, *constraints, nodes, values, counts)
        if not (counts == capacity).any():
            break
        capacity *= 2  # a row overflowed; retrying with the same keys gives the same rows
    offsets = compute_offsets(counts)
    columns = offsets.new_empty(int(offsets[-1]))
    magnitudes = values.new_empty(len(columns))
    _pack_rows(nodes, values, offsets, columns, magnitudes)
    return Codes(CsrIndices(offsets, columns, len(distribution.rates)), magnitudes)


@compile_inline
def _compute_normal_cdf(probit: float) -> float:
    return 0.5 * math.erfc(-probit / math.sqrt(2))


@compile_inline
def _sample_uniform52(key: int, position: int) -> float:
    """Sample a uniform number with 52 random bits, so that very small rates are accurate."""
    return (np.int64(derive_key(key, position) >> np.uint64(12)) + 0.5) / 2**52


@compile_inline
def _is_below_cdf(uniform: float, probit: float, bounds: np.ndarray) -> bool:
    """Check uniform < Φ(probit). The lookup table `bounds` decides almost every case."""
    step = int(probit * 16 + 129)
    if 0 < step < len(bounds):
        if uniform >= bounds[step]:
            return False
        if uniform < bounds[step - 1]:
            return True
    return uniform < _compute_normal_cdf(probit)


@compile_inline
def _sample_magnitude(key: int, position: int, mean: float, std: float) -> float:
    radius = np.sqrt(np.float32(-2) * np.log(np.float32(sample_uniform_at(key, position))))
    return mean + std * radius * np.cos(np.float32(math.pi * sample_uniform_at(key, position + 1)))


@compile_kernel
def _draw_rows(
    keys: np.ndarray,
    shared: np.ndarray,
    free: np.ndarray,
    block_slopes: np.ndarray,
    block_intercepts: np.ndarray,
    children: np.ndarray,
    child_offsets: np.ndarray,
    child_slopes: np.ndarray,
    intercepts: np.ndarray,
    means: np.ndarray,
    stds: np.ndarray,
    group_ids: np.ndarray,
    scaled: np.ndarray,
    nodes: np.ndarray,
    values: np.ndarray,
    counts: np.ndarray,
) -> None:
    """Sample each row: an unconstrained node fires if its uniform number is below Φ(probit).

    A vectorized test of that number's first 16 bits against a bound on Φ rejects almost every
    node. The remaining bits and the exact Φ are computed only for the others.
    """
    row_count, capacity = nodes.shape
    bounds = np.array([_compute_normal_cdf(step / 16 - 8) for step in range(161)])
    start = block_intercepts.size // 4  # stream positions used for the leading bits
    for tile in prange(-(-row_count // _TILE_ROWS)):
        first, last = _TILE_ROWS * tile, min(_TILE_ROWS * tile + _TILE_ROWS, row_count)
        probits = np.empty((_TILE_ROWS, NODE_BLOCK_SIZE), np.float32)
        words = np.empty(NODE_BLOCK_SIZE // 4, np.uint64)
        marks = np.empty(NODE_BLOCK_SIZE, np.uint8)
        leading, marked = words.view(np.uint16), marks.view(np.uint64)
        positions = np.full(_TILE_ROWS, start)
        counts[first:last] = 0
        for block in range(len(block_slopes)):  # outermost, so its slopes stay in cache
            _compute_block_probits(
                block_slopes[block], block_intercepts[block], shared[first:last], probits
            )
            for row in range(first, last):
                key, offset, probit = keys[row], positions[row - first], probits[row - first]
                for word in range(len(words)):
                    words[word] = derive_key(key, block * len(words) + word)
                for index in range(NODE_BLOCK_SIZE):
                    marks[index] = _can_fire(leading[index], probit[index])
                for word in range(len(marked)):
                    while marked[word]:
                        index = 8 * word + count_trailing_zeros(marked[word]) // 8
                        marked[word] &= marked[word] - np.uint64(1)
                        uniform = (leading[index] + _sample_uniform52(key, offset)) / 2**16
                        if _is_below_cdf(uniform, probit[index], bounds):
                            node = free[block * NODE_BLOCK_SIZE + index]
                            value = _sample_magnitude(key, offset + 1, means[node], stds[node])
                            if value > 0 and counts[row] < capacity:
                                nodes[row, counts[row]], values[row, counts[row]] = node, value
                                counts[row] += 1
                        offset += 3
                positions[row - first] = offset
        child_probits = np.empty(len(children), np.float32)
        factors = np.zeros(child_slopes.shape[1], np.float32)
        for row in range(first, last):
            key, offset, count = keys[row], positions[row - first], counts[row]
            for k in range(shared.shape[1]):
                factors[k] = shared[row, k]
            visited = -1  # the first iteration handles the exclusive nodes that have no parent
            while visited < count:
                parent = nodes[row, visited] if visited >= 0 else -1
                group, group_count = -1, 0
                first_child, last_child = child_offsets[parent + 1], child_offsets[parent + 2]
                for child in range(first_child, last_child):  # a branch-free loop pipelines better
                    child_probits[child - first_child] = dot(child_slopes[child], factors)
                for child in range(first_child, last_child):
                    offset += 4
                    node = children[child]
                    probit = intercepts[node] + child_probits[child - first_child]
                    if not _is_below_cdf(_sample_uniform52(key, offset - 4), probit, bounds):
                        continue
                    value = _sample_magnitude(key, offset - 3, means[node], stds[node])
                    if value <= 0:
                        continue
                    if scaled[node] and parent >= 0:
                        value *= values[row, visited] / means[parent]
                    group_count = group_count + 1 if group_ids[node] == group and group >= 0 else 1
                    group = group_ids[node]
                    if group_count == 1:
                        count = min(count + 1, capacity)
                    if sample_uniform_at(key, offset - 1) * group_count < 1:  # reservoir sampling
                        nodes[row, count - 1], values[row, count - 1] = node, value
                visited += 1
            counts[row] = count


@compile_inline
def _compute_block_probits(
    slopes: np.ndarray, intercepts: np.ndarray, shared: np.ndarray, probits: np.ndarray
) -> None:
    """Compute probits = shared @ slopes + intercepts, accumulating two rows in registers."""
    for offset in range(0, NODE_BLOCK_SIZE, LANES):
        for row in range(0, len(shared), 2):
            other = min(row + 1, len(shared) - 1)
            upper = lower = load_vector(intercepts, offset)
            for k in range(len(slopes)):
                part = load_vector(slopes, k * NODE_BLOCK_SIZE + offset)
                upper += broadcast_scalar(shared[row, k]) * part
                lower += broadcast_scalar(shared[other, k]) * part
            store_vector(probits, row * NODE_BLOCK_SIZE + offset, upper)
            store_vector(probits, other * NODE_BLOCK_SIZE + offset, lower)


@compile_inline
def _can_fire(leading: int, probit: float) -> np.bool_:
    """Return False only if leading / 2¹⁶ ≥ Φ(probit).

    For t ≥ 0, log₂Φ(−t) ≤ −1 − 1.15·t − 0.459·t², and a float's bit pattern gives a lower bound on
    its log₂.
    """
    t = -probit
    log2 = np.float32(np.float32(leading).view(np.int32)) * np.float32(2**-23) - np.float32(143)
    bound = np.float32(-0.999) - t * (np.float32(1.15) + np.float32(0.459) * t)
    return (t < 0) | (leading == 0) | (log2 < bound)


@compile_kernel
def _pack_rows(
    nodes: np.ndarray,
    values: np.ndarray,
    offsets: np.ndarray,
    columns: np.ndarray,
    magnitudes: np.ndarray,
) -> None:
    for row in prange(len(nodes)):
        for index in range(offsets[row + 1] - offsets[row]):
            columns[offsets[row] + index] = nodes[row, index]
            magnitudes[offsets[row] + index] = values[row, index]
