import numpy as np
import pytest

from manifold_sae.discovery.display import compute_path_coordinate


@pytest.mark.parametrize("turns", [0.8, 1.0], ids=["horseshoe", "ring"])
def test_path_coordinate_follows_a_curve_that_a_linear_axis_folds(turns):
    rng = np.random.default_rng(0)
    indices = rng.permutation(12)
    angles = 2 * np.pi * turns * indices / 12
    points = np.c_[np.cos(angles), np.sin(angles)] + rng.normal(0, 0.02, (12, 2))
    steps = np.diff(indices[compute_path_coordinate(points).argsort()]) % 12
    assert set(steps) in ({1}, {11})


@pytest.mark.parametrize("count", [1, 2, 5, 401])
def test_path_coordinate_of_identical_points_spans_the_unit_range(count):
    coordinate = compute_path_coordinate(np.zeros((count, 3)))
    np.testing.assert_allclose(np.sort(coordinate), np.linspace(0, 1, count), atol=1e-6)
