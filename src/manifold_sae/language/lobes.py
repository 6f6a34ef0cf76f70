"""The lobe test: whether co-firing latents have similar decoder directions."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.sparse
import torch
from scipy.sparse import csr_array
from torch import Tensor

from manifold_sae.core.seeds import derive_seed
from manifold_sae.geometry.cloud import Array, DoesNotApply, create_rng, sample_row_indices
from manifold_sae.language.tokens import find_window_starts, has_tokens
from manifold_sae.saes import SAE
from manifold_sae.worlds import open_source

_MAX_LATENTS, _MIN_LOBE_FIRINGS = 2048, 10
_NEIGHBOR_COUNT, _PERMUTATION_COUNT = 5, 999


def lobes(sae: SAE, source: Any, samples: int = 30_000, seed: int = 0) -> dict[str, Any]:
    """Test the mean decoder cosine of each latent with the five that it co-fires with most.

    The null distribution permutes the decoder's rows.

    Args:
        sae: The SAE to test.
        source: A world or stored activations.
        samples: The maximum number of rows to encode.
        seed: The seed of the samples and of the permutations.

    Returns:
        `cosine`, `null`, `z` and `p` under `rows`, for co-firing on one row. For text, the same
        under `passages`, for co-firing on different tokens of one window, which similar encoder
        directions alone cannot cause.
    """
    source = open_source(source)
    row_count = source.distinct(samples)
    if has_tokens(source):
        blocks: Iterator[Tensor] = map(source.take, torch.arange(row_count).split(source.block))
    else:
        blocks = source.stream(derive_seed(seed, "lobes"), row_count)
    codes = scipy.sparse.vstack([sae.encode(x).to_scipy() for x in blocks], format="csr")
    counts = codes.count_nonzero(axis=0)
    live = np.flatnonzero((counts >= _MIN_LOBE_FIRINGS) & (counts < row_count))
    live = live[sample_row_indices(len(live), _MAX_LATENTS, seed)]
    if len(live) <= 2 * _NEIGHBOR_COUNT:
        raise DoesNotApply(
            f"only {len(live)} latents fire at least {_MIN_LOBE_FIRINGS} times; "
            f"the lobe test needs more than {2 * _NEIGHBOR_COUNT}"
        )
    directions = torch.nn.functional.normalize(sae.W_dec.detach().cpu()[live]).numpy()
    firings, cosines = abs(codes[:, live].sign()), directions @ directions.T
    affinities = {"rows": _compute_phi_coefficients(firings, firings)}
    if has_tokens(source):
        window = find_window_starts(source, torch.arange(row_count)).cumsum(0).numpy()
        # Correlate the two halves of each window, so that no token is on both sides.
        row_numbers = np.arange(row_count) - window.searchsorted(window) + 1
        is_second_half = 2 * row_numbers > np.bincount(window)[window]
        shape = (window[-1] + 1, row_count)
        first_half, second_half = (
            csr_array((half.astype(np.float32), (window, np.arange(row_count))), shape)
            for half in (~is_second_half, is_second_half)
        )
        correlations = _compute_phi_coefficients(
            (first_half @ firings).sign(), (second_half @ firings).sign()
        )
        affinities["passages"] = correlations + correlations.T
    return {key: _run_permutation_test(value, cosines, seed) for key, value in affinities.items()}


def _compute_phi_coefficients(first: csr_array, second: csr_array) -> Array:
    """Compute the phi coefficient of each binary column of `first` with each of `second`."""
    p, q = first.mean(0), second.mean(0)
    covariance = (first.T @ second).toarray() / first.shape[0] - np.outer(p, q)
    return covariance / np.sqrt(np.outer(p * (1 - p), q * (1 - q)).clip(min=1e-20))


def _run_permutation_test(affinity: Array, cosines: Array, seed: int) -> dict[str, float]:
    np.fill_diagonal(affinity, -np.inf)
    neighbors = affinity.argpartition(-_NEIGHBOR_COUNT, axis=1)[:, -_NEIGHBOR_COUNT:]
    rng, count = create_rng(seed, "lobes"), len(cosines)
    permutations = [np.arange(count), *(rng.permutation(count) for _ in range(_PERMUTATION_COUNT))]
    values = np.array([cosines[p[:, None], p[neighbors]].mean() for p in permutations], float)
    null = values[1:]
    return {
        "cosine": float(values[0]),
        "null": float(null.mean()),
        "z": float((values[0] - null.mean()) / max(null.std(), 1e-12)),
        "p": float((values >= values[0]).mean()),
    }
