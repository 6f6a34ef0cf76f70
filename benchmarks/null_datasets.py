"""Datasets without a manifold, and SAEs of them in four states of training."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch

import manifold_sae as ms
from manifold_sae.worlds.presets import get_preset

TRAINING_STATES = {
    "trained": {"arch": "batchtopk", "samples": 400_000},
    "trained TopK": {"arch": "topk", "samples": 200_000},
    "undertrained": {"arch": "batchtopk", "samples": 30_000},
    "untrained": None,
}


def apply_power_law(x, rng):
    """Rotate the rows, and scale axis k so that its variance falls as 1/k."""
    d = x.shape[1]
    return x @ np.linalg.qr(rng.standard_normal((d, d))).Q / np.sqrt(np.arange(1, d + 1))


def sample_student_t(rng):
    return rng.standard_t(3, (30_000, 32))


def sample_elliptical_t(rng):
    scales = np.sqrt(4 / rng.chisquare(4, (40_000, 1)))
    return apply_power_law(scales * rng.standard_normal((40_000, 48)), rng)


def sample_anisotropic_gaussian(rng):
    return apply_power_law(rng.standard_normal((50_000, 64)), rng)


def sample_clusters(rng, count, std):
    centers = rng.standard_normal((count, 48))
    return centers[rng.integers(count, size=40_000)] + std * rng.standard_normal((40_000, 48))


def sample_wide_anisotropic_clusters(rng):
    return apply_power_law(sample_clusters(rng, 12, 0.8), rng)


def sample_mixed_laplace(rng):
    return rng.laplace(size=(40_000, 32)) @ rng.standard_normal((32, 32))


def sample_mixed_sparse(rng):
    """Mix 128 sparse log-normal sources, half of them signed, into 48 dimensions."""
    shape = 40_000, 128
    sources = (rng.random(shape) < 0.03) * rng.lognormal(0, 0.4, shape)
    sources[:, ::2] *= rng.choice([-1, 1], (40_000, 64))
    return sources @ rng.standard_normal((128, 48))


SAMPLERS = {
    "independent Student-t": sample_student_t,
    "elliptical Student-t": sample_elliptical_t,
    "anisotropic Gaussian": sample_anisotropic_gaussian,
    "tight clusters": partial(sample_clusters, count=100, std=0.25),
    "wide anisotropic clusters": sample_wide_anisotropic_clusters,
    "mixed Laplace sources": sample_mixed_laplace,
    "mixed sparse sources": sample_mixed_sparse,
}
SCALAR_WORLDS = {
    "trees": "quick",
    "trees with clustered directions": "clustered",
    "anisotropic log-normal trees": "realistic",
}
DATASETS = (*SAMPLERS, *SCALAR_WORLDS)


def build_dataset(name, seed):
    """Return the rows of the dataset `name`, and the width and L0 of its SAEs."""
    if name in SAMPLERS:
        x = SAMPLERS[name](np.random.default_rng(seed))
        return torch.from_numpy(x).float(), 4 * x.shape[1], 6
    spec = get_preset(SCALAR_WORLDS[name]).replace(manifolds=())
    return ms.load_world(spec, seed).sample(100_000).x, spec.defaults.width, spec.defaults.l0


def build_null_sae(x, width, l0, state, seed):
    if settings := TRAINING_STATES[state]:
        return ms.train(x, width=width, l0=l0, seed=seed, progress=False, **settings)
    return ms.build_random_sae(x, width, l0, seed=seed)


def build_saelens_world(directory, seed):
    """Build SAELens's world of 2,048 scalars in 128 dimensions, with SynthSAEBench's settings."""
    from sae_lens import synthetic

    from benchmarks.saelens_reference import build_published_config

    published = build_published_config(seed)
    hierarchy = replace(published.hierarchy, total_root_nodes=16)
    config = replace(published, num_features=2048, hidden_dim=128, hierarchy=hierarchy)
    synthetic.SyntheticModel(config).save(directory)
    return ms.load_world(directory)
