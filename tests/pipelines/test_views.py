import numpy as np
import pytest
import scipy.sparse
import torch

from manifold_sae.core.seeds import create_generator
from manifold_sae.manifolds import parse_manifold
from manifold_sae.manifolds.projection import compute_view_matrix
from manifold_sae.pipelines.views import build_decoder_map, compute_tuning_curves
from manifold_sae.saes import SAESpec


@pytest.mark.parametrize(
    "kind", ["circle", "sphere", "torus", "disk", "simplex", "swiss_roll", "helix", "mobius"]
)
def test_2d_projection_of_shape_is_not_degenerate(kind):
    shape = parse_manifold({"kind": kind, "offset": 0.5})
    flat = (shape.embed(shape.sample(2000, create_generator(0))) @ compute_view_matrix(shape))[
        :, :2
    ]
    singular_values = torch.linalg.svdvals(flat - flat.mean(0))
    assert singular_values[1] > 0.4 * singular_values[0]


def test_tuning_curves_are_bin_means_with_the_strongest_first():
    coordinate = (torch.arange(2400) + 0.5) / 2400
    codes = np.stack([coordinate < 0.25, 3 * coordinate], axis=1)
    curves = compute_tuning_curves(scipy.sparse.csr_array(codes), np.array([7, 9]), coordinate)
    assert curves["tuned"].tolist() == [9, 7]
    assert torch.allclose(curves["tuning"][0], 3 * (torch.arange(24) + 0.5) / 24, atol=1e-3)
    assert curves["tuning"][1].tolist() == [1] * 6 + [0] * 18


def test_decoder_map_embeds_opposite_directions_as_neighbors():
    sae = SAESpec(arch="topk", d_in=64, width=40, l0=1).build()
    rows = torch.randn(20, 64, generator=create_generator(0))
    sae.W_dec.data = torch.cat([rows, -rows])
    points = build_decoder_map(sae, [])["map/tsne"]
    nearest = torch.cdist(points, points).fill_diagonal_(torch.inf).argmin(1)
    assert (nearest == torch.arange(40).roll(20)).float().mean() > 0.8
