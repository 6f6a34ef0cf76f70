import numpy as np
import pytest

from manifold_sae.discovery.description import Description


def sample_ring(row_count):
    rng = np.random.default_rng(0)
    angles = rng.uniform(0, 2 * np.pi, row_count)
    return np.c_[np.cos(angles), np.sin(angles)] * rng.normal(1, 0.05, (row_count, 1))


@pytest.mark.parametrize("is_significant", [True, False])
def test_only_significant_feature_is_named(is_significant):
    description = Description.from_cloud(sample_ring(400), is_significant, seed=0)
    assert description.measures["betti"] == [1, 1, 0]
    assert (description.fit.manifold is not None) == is_significant


@pytest.mark.parametrize("cloud", [sample_ring(59), np.zeros((200, 3))], ids=["few rows", "zeros"])
def test_degenerate_cloud_has_no_name_and_a_reason_for_each_missing_measure(cloud):
    description = Description.from_cloud(cloud, True, seed=0)
    assert description.fit.manifold is None and "60 non-zero rows" in description.fit.reason
    missing = {name for name, value in description.measures.items() if value is None}
    assert missing == set(description.reasons) >= {"separability", "mixture_index"}


def test_interval_is_named_only_if_points_lie_between_others():
    rng = np.random.default_rng(0)
    angles = rng.uniform(0, np.pi, 600)
    arc = np.c_[np.cos(angles), 0.65 * np.cos(2 * angles), np.full(600, 0.5)]
    arc += 0.03 * rng.standard_normal(arc.shape)
    assert Description.from_cloud(arc, True, 0, obtuseness=0.04).fit.manifold.kind == "interval"
    assert Description.from_cloud(arc, True, 0, obtuseness=0.0).fit.manifold is None
