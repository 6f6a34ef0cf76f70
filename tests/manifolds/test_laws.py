"""Invariants that every manifold satisfies."""

import pickle

import pytest
import torch
from torch.nn.functional import cosine_similarity
from torch.testing import assert_close

from manifold_sae.core.errors import UserError
from manifold_sae.core.seeds import create_generator
from manifold_sae.manifolds import KINDS, parse_manifold

CASES = [
    *("interval", "circle", "sphere", "torus", "disk", "simplex", "hyperbolic_disk"),
    *("ring_torus", "mobius", "swiss_roll", "helix"),
    {"kind": "interval", "harmonics": [1]},
    {"kind": "interval", "harmonics": [0.7, 0.3], "offset": 0.5},
    {"kind": "circle", "harmonics": [0.45, 0.3, 0.15, 0.1], "offset": 0.5},
    {"kind": "sphere", "dim": 3, "offset": 0.3},
    {"kind": "torus", "dim": 3, "offset": 0.2},
    {"kind": "disk", "offset": 0.5},
    {"kind": "disk", "dim": 1, "offset": 0.5},
    {"kind": "disk", "dim": 3},
    {"kind": "simplex", "offset": 0.5},
    {"kind": "simplex", "vertices": 3, "offset": 0.1},
    {"kind": "hyperbolic_disk", "offset": 0.3},
    {"kind": "mobius", "offset": 0.5},
    {"kind": "product", "factors": ["circle", {"kind": "interval", "offset": 0.5}]},
]


@pytest.fixture(
    params=CASES,
    ids=lambda case: "-".join(
        map(str, parse_manifold(case).model_dump(exclude_defaults=True).values())
    ),
)
def manifold(request):
    return parse_manifold(request.param)


def sample_points(manifold, n, label="points"):
    return manifold.sample(n, create_generator(0, label))


def sample_noise(*shape):
    return torch.randn(*shape, generator=create_generator(0, "noise"))


def test_cases_cover_every_builtin_kind():
    built_in = {kind for kind, cls in KINDS.items() if cls.__module__.startswith("manifold_sae")}
    assert {parse_manifold(case).kind for case in CASES} == built_in


def test_copies_are_equal_and_have_equal_hashes(manifold):
    manifold.nearest(sample_noise(2, manifold.span))  # cached constants must not change equality
    for copy in (
        parse_manifold(manifold.to_dict()),
        parse_manifold(manifold.model_dump(exclude_defaults=True)),
        pickle.loads(pickle.dumps(manifold)),
        manifold.replace(),
    ):
        assert copy == manifold and hash(copy) == hash(manifold)
    assert manifold.replace(offset=0.05) != manifold


def test_embedding_has_unit_mean_squared_norm_and_full_rank(manifold):
    points = sample_points(manifold, 40_000)
    phi = manifold.embed(points)
    assert points.shape[1] == manifold.point_dim and phi.shape[1] == manifold.span
    assert phi.square().sum(1).mean() == pytest.approx(1, abs=0.02)
    assert manifold.plain_embed(points).square().sum(1).mean() == pytest.approx(1, abs=0.02)
    assert torch.linalg.eigvalsh(phi.T @ phi / len(phi)).min() > 0.005
    assert manifold.constant_norm == bool(phi.norm(dim=1).std() < 1e-4)
    if manifold.offset:
        assert_close(phi[:, -1] ** 2, torch.full((len(phi),), manifold.offset))


def test_from_uniform_maps_rows_independently(manifold):
    u = torch.rand(50, manifold.draw_dim, generator=create_generator(0))
    assert_close(manifold.from_uniform(u)[7:9], manifold.from_uniform(u[7:9]))


@pytest.mark.slow
def test_samples_are_uniform_across_geodesic_balls(manifold):
    points, radius = sample_points(manifold, 20_000), 0.12 * manifold.diameter
    centers = sample_points(manifold, 12, "centres")
    # A ball that intersects the boundary has less mass. Detect it by steps that are clipped.
    steps = torch.nn.functional.normalize(sample_noise(12 * 40, manifold.intrinsic_dim)) * radius
    starts = centers.repeat_interleave(40, 0)
    is_unclipped = (manifold.move(starts, steps) - manifold._step(starts, steps)).abs().amax(
        1
    ) < 1e-5
    is_interior = is_unclipped.reshape(12, 40).all(1)
    counts = (manifold.distance(centers[:, None], points[None]) < radius).sum(1).float()
    interior_count = counts[is_interior].mean() if is_interior.any() else counts.max()
    tolerance = 4 * interior_count.sqrt() + 0.05 * interior_count
    assert (counts < interior_count + tolerance).all() and (
        counts[is_interior] > interior_count - tolerance
    ).all()


@pytest.mark.parametrize("method", ["nearest", "nearest_ray"])
@pytest.mark.slow
def test_nearest_point_is_no_worse_than_any_sampled_point(manifold, method):
    y = manifold.embed(sample_points(manifold, 200)) + 0.5 * sample_noise(200, manifold.span)
    points = getattr(manifold, method)(y)
    found, candidates = (
        manifold.embed(points),
        manifold.embed(sample_points(manifold, 10_000, "rivals")),
    )
    if method == "nearest":
        regret = (found - y).norm(dim=1) - torch.cdist(y, candidates).amin(1)
    else:
        regret = cosine_similarity(y[:, None], candidates[None], dim=-1).amax(
            1
        ) - cosine_similarity(y, found)
    # A ray tangent to a surface's silhouette is a singular point of the search, so it is less
    # exact.
    assert regret.quantile(0.75) < 1e-4 and regret.quantile(0.95) < 2e-3 and regret.max() < 0.02
    assert_close(
        manifold.embed(manifold.move(points, torch.zeros(200, manifold.intrinsic_dim))), found
    )


def test_nearest_inverts_embed(manifold):
    points = sample_points(manifold, 300)
    phi = manifold.embed(points)
    assert_close(manifold.embed(manifold.nearest(phi)), phi, atol=1e-3, rtol=0)
    assert manifold.distance(manifold.nearest(phi), points).max() < 5e-3
    on_ray = manifold.embed(manifold.nearest_ray(7 * phi))
    assert cosine_similarity(on_ray, phi).quantile(0.02) > 1 - 1e-4


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("n", [0, 3])
def test_zero_vectors_and_empty_batches_give_finite_results(manifold, n, dtype):
    y = torch.zeros(n, manifold.span, dtype=dtype)
    drawn = manifold.from_uniform(torch.full((n, manifold.draw_dim), 0.5, dtype=dtype))
    for points in (manifold.nearest(y), manifold.nearest_ray(y), drawn):
        assert points.shape == (n, manifold.point_dim)
        results = (
            manifold.embed(points),
            manifold.distance(points, points),
            manifold.move(points, y.new_full((n, manifold.intrinsic_dim), 100.0)),
            manifold.tangents(points),
            manifold.curvature(points),
        )
        assert all(r.dtype == dtype and len(r) == n and r.isfinite().all() for r in results)


def test_distance_satisfies_metric_axioms_and_approaches_diameter(manifold):
    points = sample_points(manifold, 120)
    d = manifold.distance(points[:, None], points[None])
    assert_close(d, d.T)
    assert_close(d[0], manifold.distance(points[0].expand_as(points), points))
    assert (d.diagonal() == 0).all()
    assert (d[:, None] <= d[:, :, None] + d[None] + 0.03 * manifold.diameter).all()
    assert 0.7 < d.max() / manifold.diameter < 1.03


def test_small_step_moves_distance_equal_to_its_norm(manifold):
    points = sample_points(manifold, 300).double()
    step = 1e-4 * sample_noise(300, manifold.intrinsic_dim).double()
    ratio = manifold.distance(points, manifold.move(points, step)) / step.norm(dim=1)
    assert ((ratio - 1).abs() < 1e-2).float().mean() > 0.98


def test_large_step_stays_on_manifold(manifold):
    moved = manifold.move(
        sample_points(manifold, 200), 3 * sample_noise(200, manifold.intrinsic_dim)
    )
    phi = manifold.embed(moved)
    assert_close(manifold.embed(manifold.nearest(phi)), phi, atol=5e-3, rtol=0)
    colors = manifold.color_coordinate(moved)
    assert colors.shape == (200,) and colors.min() >= 0 and colors.max() <= 1 and colors.std() > 0.1


def test_tangents_are_orthonormal_and_span_small_displacements(manifold):
    points, dim = sample_points(manifold, 100), manifold.intrinsic_dim
    basis = manifold.tangents(points).double()
    assert_close(basis @ basis.mT, torch.eye(dim).double().expand(100, -1, -1), atol=1e-5, rtol=0)
    start = manifold.move(points.double(), torch.zeros(100, dim).double())
    change = manifold.embed(
        manifold.move(start, 1e-6 * sample_noise(100, dim).double())
    ) - manifold.embed(start)
    assert ((basis @ change[..., None])[..., 0].norm(dim=1) / change.norm(dim=1)).min() > 0.999


def test_grid_spacing_exceeds_that_of_random_samples(manifold):
    def compute_neighbor_distance(points):
        d = manifold.distance(points[:, None], points[None]).fill_diagonal_(torch.inf)
        return d.amin(1).quantile(0.2)

    grid = manifold.grid(64)
    assert grid.shape == (64, manifold.point_dim) and grid.dtype == torch.float32
    assert compute_neighbor_distance(grid) > 1.1 * compute_neighbor_distance(
        sample_points(manifold, 64)
    )


def test_invalid_span_and_grid_size_raise_user_error(manifold):
    with pytest.raises(UserError, match=f"span {manifold.span}"):
        manifold.nearest(torch.zeros(2, manifold.span + 1))
    with pytest.raises(UserError, match="at least one point"):
        manifold.grid(0)
