from types import SimpleNamespace

import numpy as np
import scipy.sparse
import torch

from manifold_sae.discovery.families import find_families, subsample_by_token

GATE, CONTEXT = 0, 9


def find_synthetic_families(tokens_matter):
    """Find families where latent 0 gates tokens 0 to 7, and latents 1 to 8 distinguish them."""
    rng, rows = np.random.default_rng(0), np.arange(6000)
    tokens, codes = rng.integers(60, size=6000), np.zeros((6000, 40), np.float32)
    codes[tokens < 8, GATE] = 3
    codes[rows, 1 + (tokens if tokens_matter else rng.permutation(tokens)) % 8] = 1
    codes[rows, rng.integers(CONTEXT, 40, size=6000)] = 2
    selected, weights = subsample_by_token(tokens)
    sae = SimpleNamespace(W_dec=torch.eye(40), groups=torch.arange(40))
    codes = scipy.sparse.csr_array(codes[selected])
    return {f.label: f for f in find_families(sae, codes, tokens[selected], selected, weights, 0)}


def test_family_contains_gated_tokens_and_discriminating_latents():
    family = find_synthetic_families(tokens_matter=True)[GATE]
    assert family.tokens.tolist() == list(range(8))
    assert family.latents.tolist() == list(range(CONTEXT))
    assert min(family.coverage, family.reliability) > 0.95
    assert abs(family.rate - 8 / 60) < 0.015


def test_tokens_with_equal_means_form_no_family():
    assert find_synthetic_families(tokens_matter=False) == {}
