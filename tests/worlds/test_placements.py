"""Each `Placement` option, on a world with one manifold that fires in every row."""

import math

import pytest
import scipy.special
import scipy.stats
import torch
from torch.testing import assert_close

import manifold_sae as ms
from manifold_sae.manifolds import KINDS

N = 8000


def sample_manifold(shape="circle", world=None, **options):
    """Return the firings, and the coordinates of x in the manifold's frame."""
    manifold = {"shape": shape, "rate": 1, "magnitude": 1, "std": 0} | options
    built = ms.load_world({"d": 12, "manifolds": [manifold]} | (world or {}))
    batch = built.sample(N)
    return batch.manifolds[0], batch.x @ built.manifolds[0].frame.T


def compute_angles(embedded):
    return torch.atan2(embedded[:, 1], embedded[:, 0])


def passes_ks_test(values, distribution):
    return scipy.stats.kstest(values.numpy(), distribution.cdf).pvalue > 1e-3


@pytest.mark.parametrize(
    "kind",
    sorted(
        k
        for k, cls in KINDS.items()
        if k != "product" and cls.__module__.startswith("manifold_sae.")
    ),
)
def test_every_kind_has_unit_mean_squared_norm_and_supports_all_options(kind):
    firings, observed = sample_manifold(kind)
    assert_close(observed, firings.embedded)
    assert observed.square().sum(1).mean() == pytest.approx(1, abs=0.04)
    options = {"density": {"concentration": 2, "modes": 3}, "normal_noise": 0.1}
    assert sample_manifold(kind, **options)[1].isfinite().all()
    options |= {"points": 16, "smoothing": 0.2, "tangent_noise": 0.1}
    assert sample_manifold(kind, **options)[1].isfinite().all()


def test_points_are_uniform_by_default():
    assert passes_ks_test(
        compute_angles(sample_manifold()[1]), scipy.stats.uniform(-math.pi, 2 * math.pi)
    )


def test_harmonics_and_offset_set_variance_fractions():
    _, observed = sample_manifold({"kind": "circle", "harmonics": [0.7, 0.3], "offset": 0.4})
    fractions = [part.square().sum(1).mean() for part in observed.split([2, 2, 1], 1)]
    assert fractions == pytest.approx([0.42, 0.18, 0.4], abs=1e-4)


def test_magnitudes_are_gaussian_with_default_std():
    assert passes_ks_test(
        sample_manifold(magnitude=6, std=None)[1].norm(dim=1), scipy.stats.norm(6, 0.6)
    )


def test_discrete_points_are_equally_likely():
    counts = sample_manifold(points=7)[0].points.unique(dim=0, return_counts=True)[1]
    assert len(counts) == 7
    assert scipy.stats.chisquare(counts.numpy()).pvalue > 1e-3


def test_smoothing_averages_point_with_two_neighbors():
    firings, observed = sample_manifold(points=8, smoothing=0.5)
    plain = firings.manifold.shape.embed(firings.points)
    assert_close(observed, plain * (1 + math.cos(math.pi / 4)) / 2)


def test_a_density_on_a_circle_is_von_mises():
    angles = compute_angles(sample_manifold(density={"concentration": 3})[1])
    center = torch.atan2(angles.sin().mean(), angles.cos().mean())
    assert passes_ks_test(
        (angles - center + math.pi) % (2 * math.pi) - math.pi, scipy.stats.vonmises(3)
    )


@pytest.mark.parametrize("points", [None, 64])
def test_density_modes_are_evenly_spaced_on_circle(points):
    angles = compute_angles(
        sample_manifold(density={"concentration": 10, "modes": 3}, points=points)[1]
    )
    moments = [float(torch.polar(torch.ones(N), h * angles).mean().abs()) for h in (1, 2, 3)]
    third = scipy.special.iv(3, 10) / scipy.special.iv(0, 10)
    assert moments == pytest.approx([0, 0, third], abs=0.03)


def test_tangent_noise_moves_the_true_point():
    firings, observed = sample_manifold(points=4, tangent_noise=0.1)
    shape = firings.manifold.shape
    assert_close(observed, shape.embed(firings.points))
    distances = shape.distance(firings.points[:, None], shape.grid(4)[None]).amin(1)
    assert passes_ks_test(distances, scipy.stats.halfnorm(scale=0.1))


def test_normal_noise_is_orthogonal_to_manifold_and_excluded_from_ground_truth():
    firings, observed = sample_manifold("sphere", normal_noise=0.1, magnitude=5)
    assert_close(firings.embedded.norm(dim=1), torch.ones(N))
    assert_close(observed / observed.norm(dim=1, keepdim=True), firings.embedded, atol=1e-4, rtol=0)
    assert passes_ks_test(observed.norm(dim=1), scipy.stats.norm(5, 0.5))


@pytest.mark.parametrize("coupling", [0, 0.8, 1])
def test_coupling_is_the_mean_cosine_between_two_uniform_angles(coupling):
    first, second = map(compute_angles, sample_manifold("torus", coupling=coupling)[1].split(2, 1))
    assert (first - second).cos().mean() == pytest.approx(coupling, abs=0.025)
    assert passes_ks_test(second, scipy.stats.uniform(-math.pi, 2 * math.pi))


@pytest.mark.parametrize("points", [None, 50])
def test_follows_correlates_position_with_scalar_and_keeps_uniform_marginal(points):
    manifold = {"shape": "interval", "rate": 1, "points": points}
    world = ms.load_world(
        {
            "d": 4,
            "scalars": {"count": 1, "rates": {"max": 0.5}},
            "correlation": {"rank": 3, "scale": 9},
            "manifolds": [manifold | {"follows": {"scalar": 0, "strength": 0.8}}, manifold],
        }
    )
    batch = world.sample(N)
    is_scalar_active = batch.scalars.to_dense()[:, 0] > 0
    correlated, independent = (f.manifold.shape.color_coordinate(f.point) for f in batch.manifolds)
    orthant = 0.5 + math.asin(0.8 * 0.99**0.5) / math.pi
    assert ((correlated > 0.5) == is_scalar_active).float().mean() == pytest.approx(
        orthant, abs=0.02
    )
    assert ((independent > 0.5) == is_scalar_active).float().mean() == pytest.approx(0.5, abs=0.02)
    assert scipy.stats.ks_2samp(correlated.numpy(), independent.numpy()).pvalue > 1e-3


def test_manifolds_with_equal_placement_sample_independent_points():
    world = ms.load_world({"d": 8, "manifolds": [{"shape": "circle", "rate": 1}] * 2})
    first, second = (firings.embedded for firings in world.sample(N).manifolds)
    assert (first.T @ second / N).abs().max() < 0.03
