import numpy as np
import pytest
from scipy.stats import ortho_group

from manifold_sae.geometry import (
    DoesNotApply,
    bottleneck,
    gaussian_null,
    homology,
    shell_homology,
    topology_score,
    typical_rows,
)
from manifold_sae.manifolds import Circle, Interval, parse_manifold


@pytest.mark.parametrize("kind", ["circle", "sphere", "torus", "disk"])
@pytest.mark.slow
def test_betti_numbers_are_correct_under_noise_in_19_of_20_seeds(sample_cloud, kind):
    found = [
        homology(sample_cloud(kind, seed, 0.1)[0], seed=seed).betti for seed in range(100, 120)
    ]
    correct_count = found.count(parse_manifold(kind).betti)
    print(f"\n{kind}: Betti numbers right in {correct_count} of 20")
    assert correct_count >= 19


def test_discrete_harmonic_circle_has_one_loop(sample_cloud):
    week = Circle(harmonics=(0.68, 0.2, 0.12), offset=0.5)
    assert homology(sample_cloud(week, noise=0.02, discrete=7)[0]).betti == (1, 1, 0)


def test_two_circles_have_two_components(sample_cloud):
    ring = sample_cloud("circle", noise=0.02, n=500)[0]
    assert homology(np.concatenate([ring, ring + 1.5])).betti == (2, 2, 0)


def test_typical_rows_keeps_loop_of_circle_and_adds_none_to_cone(sample_cloud):
    ring = sample_cloud("circle", magnitude_std=0.4)[0]
    cone = sample_cloud({"kind": "disk", "offset": 0.8}, magnitude_std=0.4)[0]
    assert homology(typical_rows(ring)).betti == (1, 1, 0)
    assert homology(typical_rows(cone)).betti == (1, 0, 0)


@pytest.mark.parametrize("kind", ["circle", "sphere", "torus"])
@pytest.mark.slow
def test_topology_score_decreases_from_oracle_to_null(sample_cloud, kind):
    clouds = [sample_cloud(kind, noise=noise)[0] for noise in (0, 0.1, 0.25)]
    truth = homology(clouds[0])
    oracle, noisy, noisier, null = (
        topology_score(homology(cloud), truth) for cloud in (*clouds, gaussian_null(clouds[0]))
    )
    assert oracle == 1 > noisy > noisier >= null and null < 0.1


@pytest.mark.pitfall("bars")
def test_topology_score_rejects_circle_for_torus_and_is_undefined_for_disk(sample_cloud):
    circle, torus, disk = (homology(sample_cloud(kind)[0]) for kind in ("circle", "torus", "disk"))
    assert topology_score(circle, torus) < 0.1
    with pytest.raises(DoesNotApply, match="no loop"):
        topology_score(circle, disk)


def test_diagrams_are_rotation_invariant_and_scale_equivariant(sample_cloud):
    cloud = sample_cloud("torus")[0]
    original, transformed = (
        homology(cloud),
        homology(20 * cloud @ ortho_group.rvs(6, random_state=0) + 1000),
    )
    assert all(
        bottleneck(20 * a, b) < 1e-3
        for a, b in zip(original.diagrams, transformed.diagrams, strict=True)
    )


@pytest.mark.pitfall("bars")
def test_bottleneck_counts_infinite_and_repeated_bars():
    assert bottleneck([[0, 2], [0, 2]], [[0, 2]]) == 1
    assert bottleneck([[0, np.inf]], []) == np.inf
    assert bottleneck([[0, np.inf], [1, 2]], [[3, np.inf], [1, 2]]) == 3
    assert bottleneck([], []) == 0


@pytest.mark.parametrize("n", [0, 1, 2, 3])
@pytest.mark.parametrize("copies", [1, 200])
@pytest.mark.pitfall("homology")
def test_homology_counts_few_distinct_points_as_components(n, copies):
    assert homology(np.tile(np.eye(3)[:n], (copies, 1))).betti == (n, 0, 0)


@pytest.mark.pitfall("homology")
def test_homology_subsamples_large_cloud(sample_cloud):
    assert homology(sample_cloud("sphere", n=20_000)[0]).betti == (1, 0, 1)


def test_shell_homology_is_trivial_for_noise_and_correct_for_shapes(sample_cloud):
    assert shell_homology(np.random.default_rng(0).normal(size=(3000, 2))).betti == (1, 0, 0)
    for shape in (Circle(), Circle(offset=0.5), Interval(harmonics=(0.7, 0.3), offset=0.5)):
        assert (
            shell_homology(sample_cloud(shape, noise=0.02, magnitude_std=0.2)[0]).betti
            == shape.betti
        )


@pytest.mark.parametrize(
    "shape", ["disk", "simplex", "hyperbolic_disk", {"kind": "simplex", "offset": 0.5}], ids=str
)
def test_shell_homology_is_trivial_for_solid_shapes(sample_cloud, shape):
    assert shell_homology(sample_cloud(shape, noise=0.02, magnitude_std=0.1)[0]).betti == (1, 0, 0)


@pytest.mark.parametrize("kind", ["circle", "sphere", "torus"])
def test_shell_homology_ignores_gaps_from_thresholded_latents(sample_cloud, kind):
    shape, points = parse_manifold(kind), sample_cloud(kind)[1]
    codes = shape.embed(points).numpy() * np.random.default_rng(0).normal(1, 0.15, (len(points), 1))
    assert shell_homology(codes * (abs(codes) > 0.2)).betti == shape.betti
