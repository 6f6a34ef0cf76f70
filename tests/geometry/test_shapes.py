import re

import numpy as np
import pytest
import torch
from scipy.stats import ortho_group

from manifold_sae.core.errors import UserError
from manifold_sae.geometry import DoesNotApply, fit_shape, gaussian_null, shell_homology
from manifold_sae.manifolds import Circle, Disk, Interval, Simplex, Sphere, parse_manifold

ROWS = 2000


@pytest.mark.parametrize(
    ("shape", "discrete"),
    [
        *((kind, 0) for kind in ("interval", "circle", "sphere", "torus", "hyperbolic_disk")),
        *((kind, 0) for kind in ("ring_torus", "mobius", "swiss_roll", "helix")),
        (Circle(harmonics=(0.7, 0.3)), 0),
        (Circle(harmonics=(0.68, 0.2, 0.12), offset=0.5), 7),
        (Circle(harmonics=(0.45, 0.3, 0.15, 0.1), offset=0.5), 12),
        (Sphere(offset=0.3), 64),
        (Interval(harmonics=(0.7, 0.3), offset=0.5), 0),
        (Interval(harmonics=(0.7, 0.3), offset=0.5), 7),
        (Disk(offset=0.5), 0),
        (Simplex(offset=0.5), 0),
    ],
    ids=str,
)
@pytest.mark.slow
def test_fit_shape_recovers_kind_parameters_and_coordinates(sample_cloud, shape, discrete):
    truth = parse_manifold(shape)
    cloud, points = sample_cloud(truth, noise=0.02, magnitude_std=0.1, discrete=discrete)
    fit = fit_shape(6 * cloud[:ROWS])
    found = fit.manifold
    assert found.kind == truth.kind and fit.clusters == (discrete or None)
    assert found.offset == pytest.approx(truth.offset, abs=0.05)
    assert getattr(found, "harmonics", ()) == pytest.approx(
        getattr(truth, "harmonics", ()), abs=0.04
    )

    test_rows, points = 6 * cloud[-200:], points[-200:]
    estimated = fit.coordinates(test_rows)
    errors = found.distance(estimated[:, None], estimated[None]) - truth.distance(
        points[:, None], points[None]
    )
    assert errors.abs().median() < 0.03 * truth.diameter
    assert np.median(np.linalg.norm(fit.embed(estimated).numpy() - test_rows, axis=1)) < 6 * 0.13


def test_fit_shape_recovers_angles_of_nonuniform_circle(sample_cloud):
    angles = torch.from_numpy(np.random.default_rng(0).vonmises(0, 1, (3000, 1)))
    cloud = sample_cloud("circle", noise=0.02, magnitude_std=0.1, points=angles)[0]
    fit = fit_shape(cloud)
    estimated = fit.coordinates(cloud)
    assert fit.manifold == Circle()
    assert (
        Circle().distance(estimated, estimated[0]) - Circle().distance(angles, angles[0])
    ).abs().mean() < 0.06


def test_fit_shape_is_robust_to_anisotropy_and_outliers(sample_cloud):
    ring = sample_cloud("circle", noise=0.03, magnitude_std=0.1)[0]
    ring[:150] = gaussian_null(ring)[:150]
    assert fit_shape(ring * [1.5, 1, 1, 1]).manifold.kind == "circle"


@pytest.mark.slow
def test_fit_shape_is_invariant_to_rotation_and_scale(sample_cloud):
    cloud = sample_cloud("torus", noise=0.02, magnitude_std=0.1)[0]
    original, transformed = (
        fit_shape(cloud),
        fit_shape(50 * cloud @ ortho_group.rvs(6, random_state=0)),
    )
    assert transformed.manifold == original.manifold and transformed.gain == pytest.approx(
        original.gain, abs=1e-3
    )


def sample_siblings(rng, count, parent):
    directions = rng.normal(size=(count + 1, 128)) / 128**0.5
    child = directions[rng.integers(count, size=ROWS)] * rng.normal(1, 0.1, (ROWS, 1))
    return rng.normal(1, 0.1, (ROWS, 1)) * (child + parent * directions[-1])


def sample_correlated_features(rng, count, correlation):
    shared, own = rng.normal(size=(ROWS, 1)), rng.normal(size=(ROWS, count))
    is_active = correlation**0.5 * shared + (1 - correlation) ** 0.5 * own > 0.3
    return is_active * rng.normal(1, 0.12, is_active.shape)


def sample_thresholded_noise(rng, directions):
    """Decode the latents that exceed a threshold on Gaussian noise, where any of them does."""
    codes = rng.normal(size=(10 * ROWS, directions.shape[1])) @ directions.T
    codes *= codes > 1.6
    return codes[codes.any(1)][:ROWS] @ directions


def sample_connected_rays(rng, pairs):
    """Sample three latents that fire alone, except that `pairs` share a quarter of the rows."""
    rows = np.eye(3)[rng.integers(3, size=ROWS)]
    joint_count = ROWS // 4
    first, second = np.eye(3)[np.array(pairs)[rng.integers(len(pairs), size=joint_count)].T]
    angles = rng.uniform(0, np.pi / 2, (joint_count, 1))
    rows[:joint_count] = np.cos(angles) * first + np.sin(angles) * second
    return rows * rng.normal(1, 0.15, (ROWS, 1))


def sample_clusters(rng, centers):
    return centers[rng.integers(len(centers), size=ROWS)] + rng.normal(0, 0.2, (ROWS, 3))


HEXAGON = Circle().embed(Circle().grid(6)).numpy()
NOT_MANIFOLDS = {
    "rays in a path": lambda rng: sample_connected_rays(rng, [(0, 1), (1, 2)]),
    "rays in a cycle": lambda rng: sample_connected_rays(rng, [(0, 1), (1, 2), (2, 0)]),
    "overlapping clusters": lambda rng: sample_clusters(rng, np.eye(3) + 0.5),
    "thresholded noise in a plane": lambda rng: sample_thresholded_noise(rng, HEXAGON),
    "thresholded independent noise": lambda rng: sample_thresholded_noise(rng, np.eye(3)),
    "scalar": lambda rng: rng.normal(5, 0.5, (ROWS, 1)) * np.ones(8),
    "gaussian plane": lambda rng: rng.normal(size=(ROWS, 2)),
    "gaussian space": lambda rng: rng.normal(size=(ROWS, 3)),
    "heavy tails": lambda rng: rng.standard_t(3, (ROWS, 2)),
    "features that fire together": lambda rng: rng.normal(1, 0.15, (ROWS, 2)),
    "three siblings": lambda rng: sample_siblings(rng, 3, parent=0),
    "seven siblings": lambda rng: sample_siblings(rng, 7, parent=0),
    "parent and children": lambda rng: sample_siblings(rng, 6, parent=1),
    "correlated features": lambda rng: sample_correlated_features(rng, 3, 0.5),
    "independent features": lambda rng: sample_correlated_features(rng, 4, 0),
    "few rows": lambda rng: rng.normal(size=(10, 3)),
    "one point": lambda rng: np.ones((ROWS, 3)),
    "all zeros": lambda rng: np.zeros((ROWS, 3)),
}


@pytest.mark.parametrize("sample_rows", NOT_MANIFOLDS.values(), ids=NOT_MANIFOLDS)
def test_fit_shape_rejects_non_manifold_clouds(sample_rows):
    cloud = sample_rows(np.random.default_rng(100))
    fit = fit_shape(cloud)
    assert fit.manifold is None
    with pytest.raises(DoesNotApply, match=re.escape(fit.reason)):
        fit.coordinates(cloud)


def test_fit_shape_selects_only_from_candidates(sample_cloud):
    cloud = sample_cloud("sphere", noise=0.02)[0]
    assert fit_shape(cloud, candidates=["circle", "disk"]).manifold is None
    assert fit_shape(cloud, candidates=["disk", "sphere"]).manifold == Sphere()


def test_fit_shape_rejects_candidate_with_other_betti_numbers(sample_cloud):
    circle, sphere = (sample_cloud(kind, noise=0.02)[0] for kind in ("circle", "sphere"))
    assert fit_shape(circle, ["circle"], homology=shell_homology(circle)).manifold == Circle()
    fit = fit_shape(circle, ["circle"], homology=shell_homology(sphere))
    assert fit.manifold is None and "Betti numbers, (1, 0, 1)" in fit.reason


def test_fit_shape_does_not_name_noisy_sphere_a_ball(sample_cloud):
    cloud = sample_cloud("sphere", noise=0.02, magnitude_std=0.27)[0]
    assert shell_homology(cloud).betti == (1, 0, 0)
    fit = fit_shape(cloud, ["sphere", Disk(dim=3)])
    assert fit.manifold is None and "has a hole" in fit.reason


def test_fit_shape_accepts_ring_of_five_points(sample_cloud):
    fit = fit_shape(sample_cloud("circle", noise=0.02, magnitude_std=0.1, discrete=5)[0])
    assert fit.manifold.kind == "circle" and fit.clusters == 5


def test_fit_accepts_empty_input_and_rejects_wrong_dimension(sample_cloud):
    fit = fit_shape(sample_cloud("circle")[0], candidates=["circle"])
    assert fit.coordinates(np.ones((0, 4))).shape == (0, 1)
    with pytest.raises(UserError, match="4 dimensions, not 3"):
        fit.coordinates(np.ones((5, 3)))
    with pytest.raises(UserError, match="has 1 coordinates"):
        fit.embed(np.ones((5, 2)))
