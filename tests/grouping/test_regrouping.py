import pytest
import torch

from manifold_sae.grouping.regrouping import find_exclusive_subspaces
from manifold_sae.manifolds import Circle, Helix, Sphere


@pytest.mark.parametrize("shape", [Circle(), Circle(harmonics=(0.7, 0.3)), Sphere(), Helix()])
def test_single_manifold_has_no_exclusive_subspaces(shape):
    points = shape.embed(shape.sample(400, torch.Generator().manual_seed(0)))
    assert find_exclusive_subspaces(points) is None
