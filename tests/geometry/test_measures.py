"""Dimension, curvature, roundness and irreducibility, against theory and the Gaussian null."""

from functools import partial

import numpy as np
import pytest
import torch
from scipy.stats import ortho_group

from manifold_sae import geometry
from manifold_sae.core.errors import UserError
from manifold_sae.geometry import DoesNotApply, gaussian_null
from manifold_sae.manifolds import Circle, parse_manifold

MEASURES = {
    "rank": geometry.rank,
    "span": geometry.span,
    "dimension": geometry.intrinsic_dimension,
    "circularity": lambda cloud: geometry.circularity(cloud).score,
    "sphericity": lambda cloud: geometry.sphericity(cloud).score,
    "separability": geometry.separability,
    "mixture": geometry.mixture_index,
}


def sample_normal(*shape):
    return np.random.default_rng(0).normal(size=shape)


def test_gaussian_null_preserves_mean_and_covariance(sample_cloud):
    cloud = sample_cloud({"kind": "torus", "offset": 0.3}, noise=0)[0]
    null = gaussian_null(cloud)
    assert null.mean(0) == pytest.approx(cloud.mean(0))
    assert np.cov(null.T) == pytest.approx(np.cov(cloud.T), abs=1e-9)


def test_rank_follows_energy_fraction_and_span_ignores_weak_noise(sample_cloud):
    harmonic_circle = Circle(harmonics=(0.85, 0.15), offset=0.5)
    exact = sample_cloud(harmonic_circle, noise=0)[0]
    assert [geometry.rank(exact, share) for share in (0.9, 1.0)] == [3, 5]
    assert geometry.span(np.pad(exact, ((0, 0), (0, 121))) + 0.03 * sample_normal(3000, 128)) == 5


@pytest.mark.parametrize(
    "shape",
    [
        "circle",
        "sphere",
        "torus",
        "disk",
        "helix",
        "simplex",
        Circle(harmonics=(0.7, 0.3), offset=0.5),
    ],
)
def test_intrinsic_dimension_is_robust_to_noise_and_magnitude(sample_cloud, shape):
    cloud = sample_cloud(shape, noise=0.03, magnitude_std=0.05)[0]
    assert geometry.intrinsic_dimension(cloud) == parse_manifold(shape).intrinsic_dim


def test_intrinsic_dimension_of_gaussian_is_full():
    assert geometry.intrinsic_dimension(sample_normal(2000, 5)) == 5


@pytest.mark.parametrize("kind", ["circle", "sphere", "torus", "disk"])
@pytest.mark.slow
def test_curvature_error_is_below_10_percent_under_noise(sample_cloud, kind):
    manifold = parse_manifold(kind)
    samples = [sample_cloud(kind, seed) for seed in range(100, 120)]
    errors = [
        geometry.curvature_error(cloud, manifold, points).extrinsic for cloud, points in samples
    ]
    print(f"\n{kind}: curvature error median {np.median(errors):.3f}, worst {max(errors):.3f}")
    assert max(errors) < 0.1


@pytest.mark.parametrize("kind", ["sphere", "torus", "ring_torus", "swiss_roll", "hyperbolic_disk"])
def test_curvature_is_recovered_on_noiseless_surface(sample_cloud, kind):
    cloud, points = sample_cloud(kind, noise=0)
    assert max(geometry.curvature_error(cloud, parse_manifold(kind), points)) < 0.05


def test_curvature_scales_with_cloud_and_null_has_high_error(sample_cloud):
    cloud, points = sample_cloud("sphere", noise=0)
    found = geometry.curvature(5 * cloud, dim=2)
    assert found.extrinsic == pytest.approx(1 / 5, rel=0.02)
    assert found.gaussian == pytest.approx(1 / 25, rel=0.04)
    assert geometry.curvature_error(gaussian_null(cloud), parse_manifold("sphere"), points)[0] > 0.9


def test_curvature_rejects_few_distinct_points(sample_cloud):
    with pytest.raises(DoesNotApply, match="distinct points"):
        geometry.curvature(sample_cloud("circle", noise=0, discrete=12)[0], dim=1)


@pytest.mark.parametrize(("kind", "measure"), [("circle", "circularity"), ("sphere", "sphericity")])
def test_roundness_decreases_from_oracle_to_null(sample_cloud, kind, measure):
    clouds = [sample_cloud(kind, noise=noise)[0] for noise in (0, 0.05, 0.2)]
    oracle, noisy, noisier, null = map(MEASURES[measure], (*clouds, gaussian_null(clouds[0])))
    assert oracle > 0.99 > noisy > noisier > 0.1 > null


def test_circularity_is_low_for_lines_arcs_and_triangles(sample_cloud):
    arc = sample_cloud("circle", noise=0, points=torch.linspace(0, 3, 3000)[:, None])[0]
    for cloud in (
        sample_cloud("interval", noise=0)[0],
        arc,
        sample_cloud("circle", noise=0, discrete=3)[0],
    ):
        assert geometry.circularity(cloud).score < 0.05
    assert geometry.circularity(sample_cloud("circle", noise=0, discrete=7)[0]).score > 0.99
    assert geometry.sphericity(sample_cloud("circle", noise=0)[0]).score < 0.05


def test_irreducibility_distinguishes_circle_from_scalar_features(sample_cloud):
    circle = sample_cloud("circle", noise=0)[0]
    square = np.random.default_rng(0).random((3000, 2)) @ ortho_group.rvs(2, random_state=0)
    exclusive = sample_normal(3000, 1) * np.eye(2)[np.arange(3000) % 2]
    assert geometry.separability(circle) > 1 and geometry.separability(square) < 0.05
    assert geometry.mixture_index(exclusive) > 0.5
    # The best band on a circle touches its rim: c + ε·√(½ + c²) = 1 holds 21.9% of the angles.
    assert geometry.mixture_index(circle) == pytest.approx(0.219, abs=0.025)


@pytest.mark.parametrize("measure", MEASURES.values(), ids=MEASURES)
def test_measures_are_invariant_to_rotation_and_scale(sample_cloud, measure):
    cloud = sample_cloud("sphere", n=1000)[0]
    transformed = 50 * cloud @ ortho_group.rvs(5, random_state=0)
    assert measure(torch.from_numpy(transformed)) == pytest.approx(measure(cloud), abs=1e-3)


@pytest.mark.parametrize("measure", MEASURES.values(), ids=MEASURES)
@pytest.mark.parametrize(
    "cloud", [np.ones((0, 3)), np.eye(3), np.ones((200, 3)), sample_normal(200, 1)]
)
def test_degenerate_cloud_gives_finite_value_or_does_not_apply(measure, cloud):
    try:
        assert np.isfinite(measure(cloud))
    except DoesNotApply as reason:
        assert any(word in str(reason) for word in ("at least", "coincide", "spans fewer"))


@pytest.mark.parametrize(
    "measure",
    [*MEASURES.values(), geometry.homology, geometry.fit_shape, partial(geometry.curvature, dim=1)],
)
def test_invalid_cloud_raises_specific_user_error(measure):
    for cloud, message in (
        (np.full((200, 2), np.nan), "NaN"),
        (np.ones(200), "shape"),
        ([["a"]], "real"),
    ):
        with pytest.raises(UserError, match=message):
            measure(cloud)


def test_four_point_gap_is_zero_for_siblings_and_positive_for_square():
    picks = np.random.default_rng(0).integers(4, size=3000)
    assert geometry.order(np.eye(4)[picks], 128).value == pytest.approx(0, abs=1e-6)
    # Of the 256 draws, the 24 of four different corners have sums 4, 4, 8. Those of three have
    # 2, 6, 6 or 4, 4, 4, and no gap.
    square = geometry.order(np.r_[np.eye(2), -np.eye(2)][picks], 128)
    assert square.value == pytest.approx(4 * (24 / 256) ** 0.5, rel=0.1) and square.passed
