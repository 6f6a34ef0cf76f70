import numpy as np
import pytest

from manifold_sae.core.seeds import create_generator
from manifold_sae.manifolds import parse_manifold


@pytest.fixture
def sample_cloud():
    """A sampler of (cloud, true points): a manifold in a random frame, with 2 noise dimensions."""

    def sample_points(
        shape, seed=100, noise=0.05, magnitude_std=0.0, n=3000, discrete=0, points=None
    ):
        manifold, rng = parse_manifold(shape), np.random.default_rng(seed)
        if discrete:
            points = manifold.grid(discrete)[rng.integers(discrete, size=n)]
        elif points is None:
            points = manifold.sample(n, create_generator(seed))
        frame = np.linalg.qr(rng.normal(size=(manifold.span + 2, manifold.span)))[0].T
        clean = rng.normal(1, magnitude_std, (n, 1)) * manifold.embed(points).numpy() @ frame
        return clean + noise * rng.normal(size=clean.shape), points

    return sample_points
